"""Exports a recipe as a model package. It includes the gradient graph, so that a station can train without torch."""

import onnx
import torch
from torch import Tensor
from torch.fx.experimental.proxy_tensor import make_fx

from fedgame_coordinator.models.decompositions import list_decompositions
from fedgame_coordinator.models.features import ModelInputs
from fedgame_coordinator.models.recipe import Recipe
from fedgame_coordinator.models.standalone_graph import build_export_graph
from fedgame_coordinator.models.tracing import prepare_tracing, to_onnx
from fedgame_edge.model.onnx_session import Model, build_personal_vector
from fedgame_edge.model.package import RECENT_SLOTS, SHARED_WEIGHTS, SIGNAL_HOURS_AHEAD, SIGNAL_HOURS_BACK, Package
from fedgame_edge.schema.training import Manifest
from fedgame_edge.util import serialization

# The example inputs' sizes occur nowhere in the model, so that tracing cannot mistake them for a fixed one.
_ORIGIN_COUNT = 89
_LEAD_COUNT = 41
_BY_ORIGIN = {0: "origins"}
_BY_LEAD = {0: "origins", 1: "leads"}
_MIN_SHARED_CONSTANT_BYTES = 256  # smaller constants are shapes, which must stay in their graph


def export(recipe: Recipe) -> Package:
    """Raises InputError, with the operator's name if there is one, if ONNX cannot express the model or its gradient."""
    recipe = recipe.eval().requires_grad_(False)
    initial_weights = recipe.get_initial_weights()
    manifest = Manifest(
        recipe=recipe.name,
        interval_s=recipe.interval_s,
        context=recipe.context,
        horizon=recipe.horizon,
        calendar_days=recipe.calendar_days,
        top_start=recipe.get_weight_layout()[1],
        pretrained=recipe.pretrained,
        learning_rate=recipe.learning_rate,
        signals=recipe.signals,
        signal_width=recipe.signal_width,
        weights_per_signal=recipe.weights_per_signal,
    )
    Package.assemble_package(manifest, initial_weights.numpy(), {})  # checks the limits before the slow tracing
    with prepare_tracing():
        serving = {"forecast": _build_forecast_graph(recipe), "head": _build_head_graph(recipe, initial_weights)}
        if recipe.signals:
            serving["signals"] = _build_signals_graph(recipe)
        frozen = _extract_frozen_weights(serving["forecast"])
        models = {**serving, SHARED_WEIGHTS: frozen, "gradient": _build_gradient_graph(recipe, initial_weights)}
    graphs = {name: model.SerializeToString() for name, model in models.items()}
    export_graph = build_export_graph(Package.assemble_package(manifest, initial_weights.numpy(), graphs))
    package = Package.assemble_package(manifest, initial_weights.numpy(), graphs | {"export": export_graph})
    Model(package).validate_graphs()
    return package


def _create_example_inputs(recipe: Recipe) -> ModelInputs:
    return ModelInputs(
        load_kw=torch.ones(_ORIGIN_COUNT, recipe.context),
        origin_s=torch.zeros(_ORIGIN_COUNT, dtype=torch.int64),
        lead=torch.arange(_ORIGIN_COUNT * _LEAD_COUNT).view(_ORIGIN_COUNT, _LEAD_COUNT) % recipe.horizon,
        holiday=torch.zeros(_ORIGIN_COUNT, recipe.calendar_days),
        recent_kw=torch.ones(_ORIGIN_COUNT, RECENT_SLOTS),
        latest_kw=torch.ones(_ORIGIN_COUNT),
        elapsed=torch.zeros(_ORIGIN_COUNT),
    )


def _create_example_batch(recipe: Recipe) -> tuple[dict[str, Tensor], dict[str, dict[int, str]]]:
    """Return the inputs of the trained part, and the dynamic axes of each."""
    inputs = _create_example_inputs(recipe)
    batch = {"features": recipe.encode_inputs(inputs).features, "lead": inputs.lead}
    if recipe.signals:
        batch["signal_features"] = torch.zeros(_ORIGIN_COUNT, _LEAD_COUNT, recipe.signal_width)
    axes = {name: _BY_LEAD if values.shape[:2] == inputs.lead.shape else _BY_ORIGIN for name, values in batch.items()}
    return batch, axes


def _build_forecast_graph(recipe: Recipe) -> onnx.ModelProto:
    def run_forecast(*inputs: Tensor) -> list[Tensor]:
        features, days_kw = recipe.encode_inputs(ModelInputs(*inputs))
        return [features, recipe.compute_bounds_kw(features), *([] if days_kw is None else [days_kw])]

    inputs = _create_example_inputs(recipe)
    outputs = ["features", "bounds_kw", "days_kw"][: len(run_forecast(*inputs))]
    axes = dict.fromkeys(serialization.list_keys(ModelInputs), _BY_ORIGIN) | {"lead": _BY_LEAD}
    return to_onnx(run_forecast, recipe, serialization.to_primitive(inputs), outputs, axes)


def _build_signals_graph(recipe: Recipe) -> onnx.ModelProto:
    inputs = _create_example_inputs(recipe)
    signals = torch.zeros(_ORIGIN_COUNT, recipe.signals, SIGNAL_HOURS_BACK + SIGNAL_HOURS_AHEAD)
    examples = {"signals": signals, "origin_s": inputs.origin_s, "lead": inputs.lead}
    axes = {"signals": {0: "origins", 1: "places"}, "origin_s": _BY_ORIGIN, "lead": _BY_LEAD}
    return to_onnx(recipe.encode_signals, recipe, examples, ["signal_features"], axes)


def _build_head_graph(recipe: Recipe, initial_weights: Tensor) -> onnx.ModelProto:
    def run_head(personal: Tensor, features: Tensor, lead: Tensor, signal_features: Tensor | None = None) -> Tensor:
        return recipe.predict_intervals(personal, initial_weights, features, lead, signal_features)

    batch, axes = _create_example_batch(recipe)
    personal = torch.from_numpy(build_personal_vector(initial_weights.numpy(), 0))
    return to_onnx(run_head, recipe, {"personal": personal, **batch}, ["intervals_kw"], axes)


def _build_gradient_graph(recipe: Recipe, initial_weights: Tensor) -> onnx.ModelProto:
    def compute_loss_and_gradient(
        weights: Tensor, actual_kw: Tensor, features: Tensor, lead: Tensor, *signals: Tensor
    ) -> object:
        # Not torch.func.grad: under it a linear layer fixes the batch's size into the trace.
        loss = recipe.compute_loss(weights, features, lead, signals[0] if signals else None, actual_kw)
        return [loss, torch.autograd.grad(loss, weights)[0]]

    batch, axes = _create_example_batch(recipe)
    examples = {"weights": initial_weights, "actual_kw": torch.ones(_ORIGIN_COUNT, _LEAD_COUNT), **batch}
    # After an ONNX export, torch 2.16 still dispatches these to its while-loop kernels, whose gradients have no ONNX
    # form. It has no public way to clear that cache.
    for operator in (torch.ops.aten.lstm.input, torch.ops.aten.gru.input):
        operator._dispatch_cache.clear()
    tracer = make_fx(compute_loss_and_gradient, list_decompositions(), "symbolic", _allow_non_fake_inputs=True)
    traced = tracer(*(examples | {"weights": initial_weights.clone().requires_grad_()}).values())
    return to_onnx(traced, recipe, examples, ["loss", "gradient"], axes | {"actual_kw": _BY_LEAD})


def _extract_frozen_weights(model: onnx.ModelProto) -> onnx.ModelProto:
    """Move the large constants to a separate model, which a station appends to each graph that uses them."""
    frozen = onnx.ModelProto()
    renamed = {}
    for constant in list(model.graph.initializer):
        if len(constant.raw_data) >= _MIN_SHARED_CONSTANT_BYTES:
            model.graph.initializer.remove(constant)
            renamed[constant.name] = f"{SHARED_WEIGHTS}.{constant.name}"
            constant.name = renamed[constant.name]
            frozen.graph.initializer.append(constant)
    for node in model.graph.node:
        node.input[:] = [renamed.get(name, name) for name in node.input]
    return frozen
