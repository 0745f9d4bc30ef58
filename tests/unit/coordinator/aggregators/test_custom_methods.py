"""`--method MODULE:OBJECT`: loading, settings, stored state, and the isolation of a faulty aggregator."""

import sys
from dataclasses import dataclass, replace

import numpy as np
import pytest
import torch

from fedgame_coordinator.aggregators import METHODS, AggregationResult, AggregatorState
from fedgame_coordinator.aggregators.method_loader import find_unused_settings, list_settings, load_method
from fedgame_coordinator.rounds.core import ROUND_RETRY_DELAY_S
from fedgame_edge import InputError
from fedgame_edge.util import serialization
from tests.support.doc_examples import find_example
from tests.support.fault_schedules import NAMES, FleetSimulator
from tests.support.targets import ROOT

EXAMPLE = "examples.similarity:SimilarityAverage"
FAULTS = {
    r"updates must have the shape \[3, \d+\], got \[2, \d+\]": lambda result: result._replace(updates=result[0][:2]),
    "updates contains NaN": lambda result: result._replace(updates=result.updates * torch.nan),
    "updates contains NaN or infinity": lambda result: result._replace(updates=result.updates.double() + 1e300),
    "updates must be a dense torch.Tensor, got ndarray": lambda result: result._replace(updates=result[0].numpy()),
    "expected AggregationResult.*got Tensor": lambda result: result.updates,
    "state must be an AggregatorState.*got NoneType": lambda result: result._replace(state=None),
    "loss contains NaN": lambda result: result._replace(loss=float("nan")),
    "state.shared contains NaN": lambda result: result._replace(state=AggregatorState(torch.ones(1) / 0, None)),
    r"per_station must have the shape \[3, 1\]": lambda result: result._replace(state=AggregatorState(None, result[0])),
    r"attention must have the shape \[3, 3\]": lambda result: result._replace(attention=torch.ones(3)),
    "peers.rows must be from 0 to 2": lambda result: result._replace(peers=(torch.ones(3, 1), torch.full((3, 1), 3))),
    r"raised ZeroDivisionError: .* \(test_custom_methods.py, line \d+\)": lambda result: 1 / 0,
}
active_faults = []


def count_rounds(deltas, state, generator):
    """Count all rounds, and each station's. It modifies its inputs in place, which must be harmless."""
    shared = torch.zeros(1) if state.shared is None else state.shared
    counts = torch.zeros(len(deltas.own), 1) if state.per_station is None else state.per_station
    result = AggregationResult(deltas.own[deltas.waiting], AggregatorState(shared.add_(1), counts.add_(1)))
    deltas.consensus_step.fill_(torch.nan)
    return active_faults[0](result) if active_faults else result


COUNTER = f"{__name__}:count_rounds"


@pytest.fixture(autouse=True)
def isolate_globals(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    active_faults.clear()


def set_method(simulator, name):
    simulator.settings = replace(simulator.settings, method=name)
    simulator.restart_coordinator()
    return simulator


def run_round(simulator, names=NAMES):
    for name in names:
        simulator.send_upload(name)
    simulator.deliver_all()
    simulator.advance_time(ROUND_RETRY_DELAY_S)
    simulator.deliver_all()


def dump_aggregation_state(core):
    states = [(state.gate, state.rounds, state.peers) for _, state in sorted(core.round_states.items())]
    return serialization.pack_record([states, list(core.cohorts.values())])


def test_state_survives_a_restart_and_an_absence():
    simulator = set_method(FleetSimulator(0), COUNTER)
    run_round(simulator)
    simulator.restart_coordinator()
    run_round(simulator, ["a", "c"])
    simulator.restart_coordinator()
    (cohort,) = simulator.coordinator.cohorts.values()
    assert cohort.shared.tolist() == [2] and np.isfinite(cohort.consensus).all()
    assert [simulator.coordinator.round_states[name].gate.tolist() for name in NAMES] == [[2], [1], [2]]


@pytest.mark.parametrize("message", FAULTS)
def test_failed_round_changes_nothing_and_is_retried(message):
    simulator = set_method(FleetSimulator(0), COUNTER)
    run_round(simulator)
    core = simulator.coordinator
    expected = dump_aggregation_state(core)
    active_faults.append(FAULTS[message])
    run_round(simulator)
    (failure,) = core.failures.values()
    with pytest.raises(type(failure.error), match=f"the method {COUNTER} .*{message}"):
        raise failure.error
    assert dump_aggregation_state(core) == expected

    active_faults.clear()
    assert not core.close_due_rounds(failure.time_s + ROUND_RETRY_DELAY_S - 1)
    assert len(core.close_due_rounds(failure.time_s + ROUND_RETRY_DELAY_S)) == 3 and not core.failures


def test_previous_method_keeps_its_state_until_a_round_succeeds():
    simulator = set_method(FleetSimulator(0), EXAMPLE)
    run_round(simulator)
    assert set(simulator.coordinator.round_states["a"].peers) == {"b", "c"}
    expected = dump_aggregation_state(set_method(simulator, COUNTER).coordinator)
    active_faults.append(FAULTS["updates contains NaN"])
    run_round(simulator, ["a"])
    assert dump_aggregation_state(simulator.coordinator) == expected

    active_faults.clear()
    run_round(simulator, [])
    simulator.restart_coordinator()
    assert [simulator.coordinator.round_states[name].gate for name in NAMES] == [[1], None, None]


def test_change_of_method_resets_the_state_of_a_replaced_gateway():
    simulator = set_method(FleetSimulator(0), EXAMPLE)
    run_round(simulator)
    core = set_method(simulator, COUNTER).coordinator
    core.update_admissions({"c": replace(simulator.build_admissions()[2], station_id="replacement")})
    assert core.round_states["c"].gate is not None
    run_round(simulator, ["a", "b"])
    assert core.round_states["c"].gate is None


@pytest.mark.parametrize(
    ("name", "source", "message"),
    [
        ("gaem", "", "unknown method 'gaem': choose from game.*MODULE:OBJECT"),
        ("./mine.py:aggregate", "", "dotted module name"),
        ("mine.py:aggregate", "", "no .py"),
        ("absent_module:aggregate", "", "No module named 'absent_module'"),
        ("empty_module:aggregate", "", "has no attribute 'aggregate'"),
        ("constant_module:aggregate", "aggregate = 3", "a Method or a callable aggregator, got int"),
        ("invalid_module:aggregate", "\ndef", r"SyntaxError.*invalid_module.py, line 2"),
        ("failing_module:aggregate", "\nimport absent_library", r"'absent_library' \(failing_module.py, line 2\)"),
    ],
)
def test_wrong_import_names_its_cause(tmp_path, monkeypatch, name, source, message):
    monkeypatch.chdir(tmp_path)
    if name.partition(":")[0].endswith("_module") and not name.startswith("absent"):
        (tmp_path / f"{name.partition(':')[0]}.py").write_text(source)
    with pytest.raises(InputError, match=message):
        load_method(name)


def test_overrides_reach_the_method_and_its_aggregator():
    overrides = {"mu": 0.5, "top_k": 2.0, "temperature": 3}
    settings = list_settings(load_method("game", overrides))
    assert settings == list_settings(METHODS["game"]) | overrides and type(settings["top_k"]) is int
    assert list_settings(load_method(EXAMPLE, {"momentum": 0}))["momentum"] == 0


@dataclass(frozen=True)
class ScaledAggregator:
    gamma: float = 1

    def __call__(self, deltas, state, generator):
        return AggregationResult(self.gamma * deltas.own[deltas.waiting], state)


def test_aggregator_field_shadows_the_method_field_of_the_same_name():
    method = load_method(f"{__name__}:ScaledAggregator", {"gamma": -3})
    assert list_settings(method)["gamma"] == -3 and method.gamma == METHODS["game"].gamma
    assert "gamma" not in find_unused_settings(method, is_pretrained=True)


@pytest.mark.parametrize(
    ("name", "is_pretrained", "expected"),
    [
        ("game", True, {"mu", "gamma", "max_self_weight"}),
        ("game", False, {"distance_penalty"}),
        ("fedprox", False, {"gamma", "max_self_weight", "half_self_weight_days"}),
        (EXAMPLE, False, {"gamma"}),
    ],
)
def test_unused_settings_depend_on_the_method_and_the_model(name, is_pretrained, expected):
    assert find_unused_settings(load_method(name), is_pretrained).keys() == expected


@pytest.mark.parametrize(
    ("name", "overrides", "message"),
    [
        ("fedavg", {"top_k": 2}, "no setting 'top_k': it has mu, eta"),
        ("game", {"top_k": 17}, "top_k must be from 1 to 16, got 17"),
        ("game", {"top_k": 1.5}, "must be an integer"),
        ("game", {"eta": float("nan")}, "eta must be finite"),
        ("game", {"mu": -1}, "mu must be from 0"),
        ("game", {"sample_size": 0}, "sample_size must be from 2"),
        ("game", {"meta_steps": -1}, "meta_steps must be from 0"),
        ("gat", {"learning_rate": -1}, "learning_rate must be from 0"),
        ("gat", {"width": 0}, "width must be from 1"),
        ("graphsage", {"neighbor_count": 0}, "neighbor_count must be from 1"),
        ("graphsage", {"meta_steps": 5}, "no setting 'meta_steps'"),
    ],
)
def test_invalid_override_is_rejected(name, overrides, message):
    with pytest.raises(InputError, match=message):
        load_method(name, overrides)


def test_manual_shows_the_example_file():
    assert find_example("research.md", "class SimilarityAverage") in (ROOT / "examples/similarity.py").read_text()
