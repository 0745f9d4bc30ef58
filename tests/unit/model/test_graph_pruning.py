import numpy as np
import onnx
import pytest

from fedgame_edge.model.graph_pruning import make_output_conditional, prune_zero_input
from fedgame_edge.model.onnx_session import Model, build_personal_vector
from fedgame_edge.model.package import RELEASED_PACKAGE_HASHES, Package, get_shipped_paths

PACKAGES = [Package(path.read_bytes()) for path in get_shipped_paths().values()]


@pytest.mark.parametrize("package", PACKAGES, ids=lambda package: str(package.manifest.interval_s))
def test_conditional_daily_outputs_change_no_result(package):
    model = Model(package)
    batch = model.create_example_batch()
    batch["load_kw"] = np.random.default_rng(0).gamma(1, 5, batch["load_kw"].shape).astype(np.float32)
    expected = model.encode_inputs(batch)
    np.testing.assert_array_equal(model.encode_features(batch), expected.features)
    np.testing.assert_equal(model.encode_inputs(batch), expected)

    graph = make_output_conditional(package.read_file("forecast.onnx"), "days_kw", "with_days", "bounds_kw")
    assert "TopK" not in {node.op_type for node in onnx.load_from_string(graph).graph.node}


def test_each_released_package_is_tested():
    assert {package.sha256.hex() for package in PACKAGES} == RELEASED_PACKAGE_HASHES


@pytest.mark.parametrize("package", PACKAGES, ids=lambda package: str(package.manifest.interval_s))
def test_pruned_graphs_give_the_outputs_of_zero_signal_features(package):
    model, rng = Model(package), np.random.default_rng(0)
    batch = {name: values.repeat(3, 0) for name, values in model.create_example_batch().items()}
    batch["load_kw"] = rng.gamma(1, 5, batch["load_kw"].shape).astype(np.float32)
    batch["features"] = model.encode_inputs(batch).features
    with_zeros = batch | {"signal_features": np.zeros((*batch["lead"].shape, model.manifest.signal_width), np.float32)}
    weights = package.weights + rng.normal(0, 0.1, len(package.weights)).astype(np.float32)
    personal = build_personal_vector(weights, 0.7)

    np.testing.assert_array_equal(model.run_head(personal, batch), model.run_head(personal, with_zeros))
    assert not package.weights[-model.manifest.signals * model.manifest.weights_per_signal :].any()
    pruned, full = (model.compute_loss_and_gradient(weights, inputs) for inputs in (batch, with_zeros))
    assert pruned[0] == full[0] and full[1].any()
    np.testing.assert_array_equal(pruned[1], full[1])
    for name in ("head", "gradient"):
        nodes = onnx.load_from_string(prune_zero_input(package.read_graph(name), "signal_features")).graph.node
        assert not any("signal_features" in node.input or node.op_type == "Cos" for node in nodes)
