"""Backward operators that ONNX lacks, written with operators that it has."""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

aten = torch.ops.aten


def list_decompositions() -> dict[Any, Callable[..., Any]]:
    """Return the table with which the gradient graph is traced."""
    linear_maps = {
        aten.avg_pool2d_backward.default: (aten.avg_pool2d, 2),
        aten.replication_pad1d_backward.default: (aten.replication_pad1d, 1),
        aten.reflection_pad1d_backward.default: (aten.reflection_pad1d, 1),
    }
    return {
        **dict(torch.export.default_decompositions().items()),
        **{backward: functools.partial(_differentiate_linear_map, *each) for backward, each in linear_maps.items()},
        aten._adaptive_avg_pool2d_backward.default: _differentiate_adaptive_pooling,
        aten.convolution_backward.default: _differentiate_convolution,
    }


def _differentiate_linear_map(
    forward: Callable[..., Tensor], axis_count: int, gradient: Tensor, inputs: Tensor, *options: Any
) -> Tensor:
    """`forward` is linear in the last `axis_count` axes, so its Jacobian is a constant: its output for the identity."""
    shape = inputs.shape[-axis_count:]
    jacobian = forward(torch.eye(math.prod(shape)).view(-1, 1, *shape), *options).flatten(1)
    return (gradient.flatten(-axis_count) @ jacobian.T).view(inputs.shape)


def _differentiate_adaptive_pooling(gradient: Tensor, inputs: Tensor) -> Tensor:
    return _differentiate_linear_map(aten._adaptive_avg_pool2d, 2, gradient, inputs, gradient.shape[-2:])


def _differentiate_convolution(
    gradient: Tensor,
    inputs: Tensor,
    weight: Tensor,
    bias_sizes: list[int] | None,
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    is_transposed: bool,
    output_padding: list[int],
    groups: int,
    output_mask: list[bool],
) -> tuple[Tensor | None, ...]:
    """Return the gradients of the inputs, the weight and the bias, for those that `output_mask` selects."""
    # A transposed convolution is a convolution from `gradient` to `inputs`, in reverse.
    source, target = (gradient, inputs) if is_transposed else (inputs, gradient)
    kernel, lengths = weight.shape[2:], target.shape[2:]
    padded = functional.pad(source, [size for size in reversed(padding) for _ in range(2)])
    slices_by_axis = [
        [slice(tap * gap, tap * gap + (length - 1) * step + 1, step) for tap in range(size)]
        for size, length, step, gap in zip(kernel, lengths, stride, dilation, strict=True)
    ]
    leading = (slice(None), slice(None))  # batch and channel
    patches = torch.stack([padded[leading + slices] for slices in itertools.product(*slices_by_axis)], 2)
    by_group = (source.shape[0], groups, -1, math.prod(lengths))
    weight_gradient = (target.reshape(by_group) @ patches.reshape(by_group).mT).sum(0).view(weight.shape)

    unread = [size - slices[-1].stop for size, slices in zip(padded.shape[2:], slices_by_axis, strict=True)]
    output_padding = [0] * len(kernel) if is_transposed else unread
    input_gradient = aten.convolution(
        gradient, weight, None, stride, padding, dilation, not is_transposed, output_padding, groups
    )
    gradients = input_gradient, weight_gradient, gradient.sum([0, *range(2, gradient.dim())])
    return tuple(each if is_needed else None for each, is_needed in zip(gradients, output_mask, strict=True))
