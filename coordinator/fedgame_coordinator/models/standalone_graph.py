"""Builds the graph that a station exports: its preprocessing and postprocessing, joined to the model's graphs.

The joined graph is the body of a loop. Its first pass forecasts load, and a second pass, if needed, demand. The station
adds `personal` and the `site_` and `throttling_` constants. `docs/onnx.md` describes the inputs and outputs.
"""

import copy
import gzip
import math
from collections.abc import Mapping
from graphlib import TopologicalSorter

import numpy as np
import onnx
import torch
from onnx import helper, numpy_helper
from torch import Tensor, nn

from fedgame_coordinator.models.features import ModelInputs
from fedgame_coordinator.models.tracing import IR_VERSION, OPSET, prepare_tracing, to_onnx
from fedgame_edge.model.array_ops import take_along_rows
from fedgame_edge.model.distribution import compute_exceedance_probabilities
from fedgame_edge.model.mean_calibration import NO_MEAN_CALIBRATION
from fedgame_edge.model.onnx_session import Model, build_personal_vector
from fedgame_edge.model.package import INTERVALS_MIN, PEAK_LEVELS, Package, get_export_graph_path, get_shipped_paths
from fedgame_edge.model.postprocessing import ModelOutputs, Prediction, postprocess_outputs
from fedgame_edge.model.preprocessing import LatestReadings, SignalMatrix, SlotLoad, Timeline
from fedgame_edge.model.site_parameters import SiteTables
from fedgame_edge.model.throttling import Throttling, restore_demand_kw
from fedgame_edge.schema.training import QUANTILE_LEVELS, Manifest
from fedgame_edge.timeseries.resampling import SLOT_S
from fedgame_edge.util import serialization

# The parts that torch cannot trace: an array whose length depends on a value, and optional inputs. ONNX has no
# assertion, so an invalid `interval_min` causes an out-of-range index, and the error quotes the node's name.
_INPUT_GRAPH = """
entrance (
    float[intervals] load_kw, int64[1] start_s, int64[1] interval_min, optional(int64[1]) now_s,
    optional(float[1]) power_kw, optional(float[1]) slot_kw, optional(float[1]) slot_measured_s,
    optional(float[places, hours]) signals, optional(int64[1]) signals_start_s
) => (float[slots] slots_kw) <int64[1] one = {1}, int64[1] five = {5}, int64[1] flat = {-1}, int64[1] sixty = {60}> {
    column = Unsqueeze(load_kw, one)
    slot_count = Div(interval_min, five)
    at_least_one = Max(slot_count, one)
    rounded_min = Mul(at_least_one, five)
    difference_min = Sub(interval_min, rounded_min)
    error_index = Mul(difference_min, difference_min)
    [interval_min_must_be_a_positive_multiple_of_5] repeats = Gather(slot_count, error_index)
    repeated_shape = Concat <axis = 0> (one, repeats)
    repeated = Expand(column, repeated_shape)
    spread = Reshape(repeated, flat)
    slots_kw = Concat <axis = 0> (spread, unknown)
    step_s = Mul(interval_min, sixty)
    count = Shape(load_kw)
    length_s = Mul(count, step_s)
    end_s = Add(start_s, length_s)
}
"""
_DEFAULTS = {
    "now_s": "end_s",
    "power_kw": "unknown",
    "slot_kw": "unknown",
    "slot_measured_s": "unknown",
    "signals": "no_signals",
    "signals_start_s": "start_s",
}
_RENAMED = {"lead": "model_lead", "load_kw": "window_kw", "signals": "signal_window"}  # in the model's graphs
_RENAMED_FOR_BASE = {"personal": "base_personal", "intervals_kw": "base_intervals_kw"}  # in a second copy of the head
_PASS_INPUTS = ("slots_kw", "given_power_kw", "given_slot_kw", "site_limit_kw")  # these differ between load and demand
_EXAMPLE_LEAD_COUNT = 41  # a size that occurs nowhere else, so that tracing keeps the axis variable


def build_export_graph(package: Package) -> bytes:
    """Return the serialized graph, without the frozen weights."""
    manifest = package.manifest
    names = ["forecast", "head", *(["signals"] if manifest.signals else [])]
    graphs = {name: onnx.load_from_string(package.read_file(f"{name}.onnx")).graph for name in names}
    outputs = _create_example_outputs(package)
    with prepare_tracing():
        processing = _build_processing_graph(manifest, outputs).graph
        passes = _prefix_internal_names(_build_passes_graph().graph, "passes", {})
        risks = _prefix_internal_names(_build_risk_graph().graph, "risks", {})
    parts = [_prefix_internal_names(processing, "site", {})]
    parts += [_prefix_internal_names(graph, name, _RENAMED) for name, graph in graphs.items()]
    input_graph = _build_input_graph(manifest)
    if outputs.base_intervals_kw is not None:
        parts.append(_prefix_internal_names(graphs["head"], "base", _RENAMED | _RENAMED_FOR_BASE))
        mask = build_personal_vector(np.ones_like(package.weights), 0, np.ones(len(QUANTILE_LEVELS), np.float32))
        input_graph.initializer.append(numpy_helper.from_array(mask, "without_trust"))
        input_graph.node.append(helper.make_node("Mul", ["personal", "without_trust"], [_RENAMED_FOR_BASE["personal"]]))
    predictions = [value for value in processing.output if value.name in serialization.list_keys(Prediction)]
    loop = _build_loop_graph([node for part in parts for node in part.node], predictions)
    nodes = [node for part in (input_graph, passes) for node in part.node]
    constants = [constant for part in (input_graph, passes, loop, risks, *parts) for constant in part.initializer]
    nodes = [*_sort_topologically(nodes), *loop.node, *risks.node]
    graph = helper.make_graph(nodes, "forecast", input_graph.input, [*loop.output, *risks.output], constants)
    model = helper.make_model(graph, ir_version=IR_VERSION, opset_imports=[helper.make_opsetid("", OPSET)])
    return bytes(model.SerializeToString())


def write_shipped_export_graphs() -> None:
    """Rewrite the shipped export graphs. Run this after a change to preprocessing or postprocessing."""
    for minutes in INTERVALS_MIN:
        package = Package.load_shipped(minutes * 60)
        path = get_export_graph_path(get_shipped_paths()[package.id])
        path.write_bytes(gzip.compress(build_export_graph(package), mtime=0))


def _create_example_outputs(package: Package) -> ModelOutputs:
    """Return outputs of the right shapes for one origin."""
    model = Model(package)
    batch = model.create_example_batch()
    features, bounds_kw, days_kw = model.encode_inputs(batch)
    column_count = model.run_head(build_personal_vector(package.weights, 0), {**batch, "features": features}).shape[-1]
    intervals_kw, base_kw = (torch.ones(1, _EXAMPLE_LEAD_COUNT, column_count) for _ in range(2))
    if days_kw is None:
        return ModelOutputs(intervals_kw, torch.from_numpy(bounds_kw), None, None)
    return ModelOutputs(intervals_kw, torch.from_numpy(bounds_kw), torch.from_numpy(days_kw), base_kw)


def _build_input_graph(manifest: Manifest) -> onnx.GraphProto:
    graph = onnx.parser.parse_graph(_INPUT_GRAPH)
    channel_count = max(1, manifest.signals)
    for name, shape in (("unknown", [1]), ("no_signals", [channel_count, 1])):
        graph.initializer.append(helper.make_tensor(name, onnx.TensorProto.FLOAT, shape, [torch.nan] * shape[0]))
    for name, default in _DEFAULTS.items():
        element_type = "int64" if name in ("now_s", "signals_start_s") else "float"
        dims = "[?, ?]" if name == "signals" else "[1]"
        choice = f"""given_{name} = If (has_{name}) <
            then_branch = given () => ({element_type}{dims} {name}_1) {{ {name}_1 = OptionalGetElement({name}) }},
            else_branch = left_out () => ({element_type}{dims} {name}_0) {{ {name}_0 = Identity({default}) }}
        >"""
        graph.node.extend(map(onnx.parser.parse_node, [f"has_{name} = OptionalHasElement({name})", choice]))
    return graph


def _build_passes_graph() -> onnx.ModelProto:
    """Return a graph that computes `pass_count`, and each of `_PASS_INPUTS` with a row for load and one for demand."""
    examples = {name: torch.ones(61 if name == "slots_kw" else 1) for name in _PASS_INPUTS}
    examples |= {name: torch.zeros(1, dtype=torch.int64) for name in ("start_s", "given_now_s")}
    examples |= {name: torch.ones(1) for name in serialization.list_keys(Throttling)}

    def stack_passes(*values: Tensor) -> tuple[Tensor, ...]:
        slots_kw, power_kw, slot_kw, limit_kw, start_s, now_s, *parameters = values
        throttling = Throttling(*parameters)
        is_past = torch.arange(slots_kw.shape[0]) < (now_s - start_s) // SLOT_S
        demand_kw = restore_demand_kw(torch, torch.where(is_past, slots_kw, math.nan), throttling)
        is_throttled_now = (power_kw >= throttling.level_kw) | (slot_kw >= throttling.level_kw)
        fresh_kw = (torch.where(is_throttled_now, math.nan, each) for each in (power_kw, slot_kw))
        demand_inputs = demand_kw, *fresh_kw, torch.full_like(limit_kw, math.inf)
        pass_count = torch.where(torch.minimum(limit_kw, throttling.level_kw) < math.inf, 2, 1)[0]
        return pass_count, *map(torch.stack, zip(values, demand_inputs, strict=False))

    names = ["pass_count", *(f"stacked_{name}" for name in _PASS_INPUTS)]
    return to_onnx(stack_passes, nn.Identity(), examples, names, {"slots_kw": {0: "slots"}})


def _build_loop_graph(nodes: list[onnx.NodeProto], predictions: list[onnx.ValueInfoProto]) -> onnx.GraphProto:
    """Return a graph that runs `nodes` for each pass. It outputs the first one's `predictions`, and the last's peak."""
    names = [value.name for value in predictions]
    body = onnx.parser.parse_graph("body (int64 pass, bool is_on) => (bool stays_on) { stays_on = Identity(is_on) }")
    forecast = helper.make_graph(_sort_topologically(nodes), "forecast", [], predictions)
    _rename_values(forecast, {name: f"pass.{name}" for name in (*_PASS_INPUTS, *names)})
    body.node.extend(helper.make_node("Gather", [f"stacked_{name}", "pass"], [f"pass.{name}"]) for name in _PASS_INPUTS)
    body.node.extend(forecast.node)
    body.output.extend(forecast.output)

    demand_peak = copy.deepcopy(predictions[names.index("day_peak_kw")])
    demand_peak.name = "day_demand_peak_kw"
    loop_nodes = [
        helper.make_node("Loop", ["pass_count", ""], [f"stacked_{name}" for name in names], body=body),
        *(helper.make_node("Gather", [f"stacked_{name}", "first_pass"], [name]) for name in names),
        helper.make_node("Gather", ["stacked_day_peak_kw", "last_pass"], [demand_peak.name]),
    ]
    indices = {"first_pass": 0, "last_pass": -1}
    constants = [numpy_helper.from_array(np.array(index, np.int64), name) for name, index in indices.items()]
    return helper.make_graph(loop_nodes, "loop", [], [*predictions, demand_peak], constants)


def _build_risk_graph() -> onnx.ModelProto:
    """Return a graph that computes each day's risk for the contract limit. It is NaN if the limit or the day is."""
    examples = {"day_demand_peak_kw": torch.ones(2, len(PEAK_LEVELS)), "site_contract_limit_kw": torch.ones(1)}

    def compute_risks(peak_kw: Tensor, limit_kw: Tensor) -> tuple[Tensor, ...]:
        headroom_kw = limit_kw - peak_kw[:, PEAK_LEVELS.index(QUANTILE_LEVELS[-1])]
        chance = compute_exceedance_probabilities(torch, peak_kw, limit_kw)
        return torch.where(torch.isnan(headroom_kw), math.nan, chance), headroom_kw

    return to_onnx(compute_risks, nn.Identity(), examples, ["contract_limit_chance", "contract_limit_headroom_kw"], {})


def _build_processing_graph(manifest: Manifest, outputs: ModelOutputs) -> onnx.ModelProto:
    """Return one graph that computes the model's inputs, and postprocesses its outputs."""
    time_s = torch.zeros(1, dtype=torch.int64)  # each input needs its own copy, or tracing merges them
    site = SiteTables(
        first_week_s=time_s.clone(),
        week_offset_s=time_s.repeat(44),
        clock_change_s=time_s.repeat(43),
        holidays=time_s.repeat(47),
        capacity_from_s=time_s.repeat(53),
        capacity_factor=torch.ones(53),
        limit_kw=torch.ones(1),
        mean_calibration=torch.zeros(NO_MEAN_CALIBRATION.shape),
    )
    tables = serialization.to_primitive(site)
    examples = {
        "slots_kw": torch.ones(61 * manifest.interval_s // SLOT_S + 1),
        "start_s": time_s.clone(),
        "step_s": time_s.clone(),
        "given_now_s": time_s.clone(),
        **{f"given_{name}": torch.ones(1) for name in serialization.list_keys(LatestReadings)},
        "given_signals": torch.ones(max(1, manifest.signals), 67),
        "given_signals_start_s": time_s.clone(),
        **tables,
        **{name: values for name, values in serialization.to_primitive(outputs).items() if values is not None},
    }

    def process_tensors(*values: Tensor) -> tuple[Tensor, ...]:
        tensors = dict(zip(examples, values, strict=True))
        now_s = tensors["given_now_s"]
        fresh = LatestReadings(*(tensors[f"given_{name}"] for name in serialization.list_keys(LatestReadings)))
        load = SlotLoad(tensors["slots_kw"], tensors["start_s"], tensors["step_s"])
        timeline = Timeline(torch, manifest, SiteTables(*(tensors[name] for name in tables)), load, now_s)
        leads, lead_indices = timeline.select_leads(now_s, manifest.horizon)
        inputs = timeline.build_inputs(now_s, leads, fresh)
        intervals_kw, base_kw = (
            take_along_rows(torch, tensors[name], lead_indices) if name in tensors else None
            for name in ("intervals_kw", "base_intervals_kw")
        )
        model_outputs = ModelOutputs(intervals_kw, tensors["bounds_kw"], tensors.get("days_kw"), base_kw)
        prediction = postprocess_outputs(
            timeline, now_s, inputs, timeline.compute_measured_part(now_s, fresh), model_outputs
        )
        if manifest.signals:
            signals = SignalMatrix(tensors["given_signals"], tensors["given_signals_start_s"])
            inputs["signals"] = timeline.get_signal_window(signals, inputs["origin_s"])
        return *(value[0] for value in prediction), *(inputs[name] for name in model_inputs)

    model_inputs = [*serialization.list_keys(ModelInputs), *(["signals"] if manifest.signals else [])]
    axes = {name: {0: f"{name}_length"} for name, table in tables.items() if len(table) > 1}
    axes |= {"slots_kw": {0: "slots"}, "given_signals": {1: "hours"}, "intervals_kw": {1: "leads"}}
    axes["base_intervals_kw"] = axes["intervals_kw"]
    names = [*serialization.list_keys(Prediction), *(_RENAMED.get(name, name) for name in model_inputs)]
    return to_onnx(process_tensors, nn.Identity(), examples, names, axes)


def _prefix_internal_names(graph: onnx.GraphProto, prefix: str, aliases: Mapping[str, str]) -> onnx.GraphProto:
    """Return a copy of `graph` with `prefix` on all names except its inputs and outputs, which `aliases` renames."""
    public = {value.name for value in (*graph.input, *graph.output)}
    defined_names = [name for node in graph.node for name in node.output] + [value.name for value in graph.initializer]
    renamed = {name: f"{prefix}.{name}" for name in defined_names if name and name not in public} | dict(aliases)
    prefixed = copy.deepcopy(graph)
    _rename_values(prefixed, renamed)
    return prefixed


def _rename_values(graph: onnx.GraphProto, new_names: Mapping[str, str]) -> None:
    for node in graph.node:
        node.input[:] = [new_names.get(name, name) for name in node.input]
        node.output[:] = [new_names.get(name, name) for name in node.output]
    for value in (*graph.initializer, *graph.output):
        value.name = new_names.get(value.name, value.name)


def _sort_topologically(nodes: list[onnx.NodeProto]) -> list[onnx.NodeProto]:
    producers = {name: index for index, node in enumerate(nodes) for name in node.output}
    dependencies = {}
    for index, node in enumerate(nodes):
        branch_inputs = [name for attribute in node.attribute for inner in attribute.g.node for name in inner.input]
        dependencies[index] = [producers[name] for name in (*node.input, *branch_inputs) if name and name in producers]
    return [nodes[index] for index in TopologicalSorter(dependencies).static_order()]


if __name__ == "__main__":
    write_shipped_export_graphs()
