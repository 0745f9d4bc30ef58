"""Traces a torch function into an ONNX graph that a station can load."""

import logging
import re
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import onnx
import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from fedgame_edge.model.onnx_session import simplify_graph
from fedgame_edge.util.errors import InputError

# The newest that onnxruntime 1.21, Debian 13's, is known to load.
OPSET = 18
IR_VERSION = 10
_OPERATOR_NAME = re.compile(r"\b(?:aten|prims)(?:\.|::)(\w+)")


class _Function(nn.Module):
    def __init__(self, function: Callable[..., object], owner: nn.Module) -> None:
        super().__init__()
        self.function = function
        self.owner = owner

    def forward(self, *inputs: Tensor) -> object:
        return self.function(*inputs)


@contextmanager
def prepare_tracing() -> Iterator[None]:
    """Disable the fused kernels, which have no ONNX form, and translate a failure into an InputError."""
    for logger_name in ("torch.onnx", "onnxscript", "onnx_ir"):
        logging.getLogger(logger_name).setLevel(logging.ERROR)
    try:
        with (
            warnings.catch_warnings(action="ignore"),
            torch.backends.mkldnn.flags(enabled=False),
            sdpa_kernel(SDPBackend.MATH),
        ):
            yield
    except Exception as error:  # the exceptions of torch and of ONNX Runtime share no narrower base
        raise InputError(_describe_failure(error), code="model_not_exportable") from error


def _describe_failure(error: BaseException) -> str:
    while error.__cause__:
        error = error.__cause__
    message = str(error).strip().partition("\n")[0]
    if operator := _OPERATOR_NAME.search(message):
        # With complex numbers, the operator that fails is often in the gradient and not in the module.
        case = " for complex numbers, such as those of torch.fft" if "complex-valued" in message else ""
        return f"the model cannot be exported: the operator {operator[1]} is not supported{case} ({message})"
    return f"the model cannot be exported: {message or type(error).__name__}"


def to_onnx(
    function: Callable[..., object],
    owner: nn.Module,
    inputs: Mapping[str, Tensor],
    outputs: Sequence[str],
    axes: Mapping[str, Mapping[int, str]],
) -> onnx.ModelProto:
    """Trace `function`. `owner` holds the weights that it uses, and `axes` names each input's dynamic axes."""
    program = torch.onnx.export(
        _Function(function, owner).eval(),
        tuple(inputs.values()),
        input_names=list(inputs),
        output_names=list(outputs),
        dynamic_shapes=(tuple(dict(axes.get(name, {})) for name in inputs),),
        opset_version=OPSET,
        dynamo=True,
        verbose=False,
        optimize=False,  # torch's optimizer is slow, and drops a small constant that prevents a division by zero
    )
    assert program is not None
    model: onnx.ModelProto = program.model_proto
    model.ir_version = IR_VERSION
    model = onnx.load_from_string(simplify_graph(model.SerializeToString()))
    assert {node.domain for node in model.graph.node} == {""}
    del model.opset_import[:]
    model.opset_import.append(onnx.helper.make_opsetid("", OPSET))
    graph = model.graph
    del graph.value_info[:]
    parts: list[Any] = [model, graph, *graph.node, *graph.input, *graph.output, *graph.initializer]
    for part in parts:
        del part.metadata_props[:]  # stack traces, with the paths of the machine that exported
    for node in graph.node:
        node.ClearField("name")
    return model
