"""A round stays within its profile's CPU budget. The mock clock advances only when a graph runs."""

import time

import numpy as np
import pytest

from fedgame_edge import Station
from fedgame_edge.federation.core import RoundPolicy, StationCore
from fedgame_edge.federation.learner_manager import ROUND_PHASE_COUNT
from fedgame_edge.model.onnx_session import Model
from fedgame_edge.schema.settings import Profile
from fedgame_edge.service.dependency_wiring import StationComponents
from tests.support.live_fleet import simulate_recent_load

LOAD = simulate_recent_load(1, 30, "district")
GRAPH_RUN_S = 1


@pytest.fixture
def run_round(tmp_path, monkeypatch):
    """A function that runs a round, and returns its seconds of encoding and of optimization, and the head's change."""
    spent_s = {}

    def add_cost(name):
        run = getattr(Model, name)

        def run_with_cost(*arguments):
            spent_s[name] += GRAPH_RUN_S
            return run(*arguments)

        monkeypatch.setattr(Model, name, run_with_cost)

    def run_round(training_cpu_s):
        spent_s.update(encode_features=0, compute_loss_and_gradient=0)
        with Station(tmp_path / str(training_cpu_s), timezone="UTC") as station:
            station.import_load(LOAD)
            state = station._state
            state.settings.update_settings(profile=Profile(training_cpu_s=training_cpu_s))
            core = StationCore(StationComponents(state).learners.load_learner(), RoundPolicy())
            core.begin_round(LOAD, LOAD.end_s)
        return *spent_s.values(), np.abs(core.learner.state.head - core.learner.model.package.weights).max()

    add_cost("encode_features")
    add_cost("compute_loss_and_gradient")
    monkeypatch.setattr(time, "thread_time", lambda: sum(spent_s.values()))
    return run_round


def test_each_phase_stops_within_one_graph_run_of_its_budget_and_still_trains(run_round):
    budget_s = 2.5
    max_s = budget_s + GRAPH_RUN_S
    encoding_s, optimization_s, head_change = run_round(ROUND_PHASE_COUNT * budget_s)
    assert encoding_s <= 2 * max_s  # once for the evaluation, and once for the training
    assert budget_s <= optimization_s <= max_s and head_change > 0
    assert min(run_round(3600)[:2]) > 2 * max_s  # control: without the budget, both take longer
