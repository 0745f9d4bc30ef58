"""The shipped ONNX graphs match the torch model, and load on the oldest supported ONNX Runtime."""

import onnx
import pytest
import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx

from fedgame_coordinator.models.base_network import BaseNetwork
from fedgame_coordinator.models.decompositions import list_decompositions
from fedgame_coordinator.models.edge_recipe import EdgeRecipe
from fedgame_coordinator.models.export import export
from fedgame_coordinator.models.paper_recipe import build_paper_recipe
from fedgame_coordinator.models.tracing import prepare_tracing, to_onnx
from fedgame_coordinator.util.torch_device import select_device
from fedgame_edge.model.package import (
    INTERVALS_MIN,
    REQUIRED_GRAPHS,
    Package,
)
from fedgame_edge.util.errors import InputError
from tests.support.graph_checks import assert_graphs_match_torch
from tests.support.targets import ROOT

CPU = torch.device("cpu")


@pytest.mark.parametrize("interval_min", INTERVALS_MIN)
def test_shipped_graphs_match_torch_outputs_and_gradients(interval_min):
    """If this fails after a change to the model, run `coordinator pretrain`, with `--base` if the base is the same."""
    recipe = EdgeRecipe(BaseNetwork.load_weights(ROOT / "coordinator/base.pt"), interval_min * 60)
    assert_graphs_match_torch(recipe, Package.load_shipped(interval_min * 60))


@pytest.mark.parametrize(
    "layer",
    [
        nn.Conv1d(4, 6, 3, stride=3, padding=2, dilation=2, groups=2),
        nn.Conv1d(4, 2, 3, padding="same", padding_mode="reflect", bias=False),
        nn.ConvTranspose1d(4, 6, 3, stride=2, padding=1, output_padding=1, groups=2),
        nn.Sequential(nn.Unflatten(1, (2, 2)), nn.Conv2d(2, 3, (2, 4), stride=(1, 2), padding=(1, 0))),
        nn.Sequential(nn.ReplicationPad1d(2), nn.AvgPool1d(3, 2, 1, count_include_pad=False), nn.AdaptiveAvgPool1d(3)),
    ],
    ids=["strided", "reflected", "transposed", "two axes", "pooling"],
)
def test_decomposed_gradients_match_torch(layer):
    def compute_gradients(inputs, parameters):
        loss = torch.func.functional_call(layer, parameters, inputs).sin().sum()
        return torch.autograd.grad(loss, [inputs, *parameters.values()])

    inputs = torch.randn(3, 4, 11, generator=torch.Generator().manual_seed(0)).requires_grad_()
    arguments = inputs, dict(layer.named_parameters())
    traced = make_fx(compute_gradients, list_decompositions())(*arguments)
    assert not [node for node in traced.graph.nodes if "backward" in str(node.target)]
    torch.testing.assert_close(traced(*arguments), compute_gradients(*arguments), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (torch.lgamma, r"the operator lgamma is not supported \("),
        (lambda values: torch.fft.fft(values).where(values > 0, torch.fft.fft(-values)).real, "where .* torch.fft"),
    ],
)
def test_unsupported_operator_is_named(function, message):
    with pytest.raises(InputError, match=message), prepare_tracing():
        to_onnx(function, nn.Identity(), {"values": torch.ones(2)}, ["result"], {})


def test_package_limits_are_checked_before_tracing(monkeypatch):
    monkeypatch.setattr(torch.onnx, "export", None)
    with pytest.raises(InputError, match=r"interval_s .* got 60"):
        export(build_paper_recipe(60, 6))


def test_file_that_is_not_a_base_is_rejected(tmp_path):
    (tmp_path / "base.pt").write_text("time,kw")
    with pytest.raises(InputError, match="is not a base"):
        BaseNetwork.load_weights(tmp_path / "base.pt")


@pytest.mark.parametrize("name", [*REQUIRED_GRAPHS, "signals", "export"])
def test_shipped_graphs_use_the_onnx_versions_of_debian_13(name):
    graph = onnx.load_from_string(Package.load_shipped(900).read_graph(name))
    assert graph.ir_version <= 10 and [(opset.domain, opset.version) for opset in graph.opset_import] == [("", 18)]


def test_cuda_device_is_selected_or_rejected():
    if torch.cuda.is_available():
        assert select_device("auto").type == select_device("cuda").type == "cuda"
    else:
        with pytest.raises(InputError, match="no CUDA device"):
            select_device("cuda")
    assert select_device("cpu") == CPU
