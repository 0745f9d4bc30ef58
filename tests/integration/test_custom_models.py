"""Models that are trained from scratch: the paper's recipe, and a user's torch module."""

import json
from collections import defaultdict

import numpy as np
import pytest
import torch

from fedgame_coordinator.aggregators import METHODS
from fedgame_coordinator.models.export import export
from fedgame_coordinator.models.paper_recipe import build_paper_recipe
from fedgame_coordinator.models.window import WindowRecipe
from fedgame_coordinator.rounds.aggregation import close_round
from fedgame_coordinator.schema import Cohort, RoundState
from fedgame_edge import InputError, RefusedError, Station
from fedgame_edge.federation.core import RoundPolicy
from fedgame_edge.model.onnx_session import Model, OnnxSession
from fedgame_edge.model.package import Package
from fedgame_edge.protocol import codecs
from fedgame_edge.timeseries.calendar import Calendar
from fedgame_edge.timeseries.load_series import LoadSeries
from fedgame_edge.training.trainer import Learner, TrainingConfig
from tests.support.backtests import create_backtest
from tests.support.doc_examples import find_example
from tests.support.errors import raises_code
from tests.support.graph_checks import assert_graphs_match_torch
from tests.support.live_fleet import LiveFleet, run_cli, run_rounds, simulate_recent_load


@pytest.fixture(scope="module")
def paper_recipe():
    recipe = build_paper_recipe(3600, 6)
    recipe.window = 4  # tracing unrolls the LSTM, so its time is proportional to the window; the weights are the same
    return recipe


@pytest.fixture(scope="module")
def paper_model(paper_recipe, tmp_path_factory):
    path = tmp_path_factory.mktemp("paper") / "paper.fgm"
    path.write_bytes(export(paper_recipe).data)
    return path


def test_paper_recipe_graphs_match_torch(paper_recipe, paper_model):
    assert_graphs_match_torch(paper_recipe, Package(paper_model.read_bytes()))


def test_paper_recipe_runs_live_without_torch_and_only_with_consent(paper_model, tmp_path):
    with LiveFleet(tmp_path, "--model", paper_model) as fleet:
        state_directory = fleet.enroll_station(
            "a", load=simulate_recent_load(1, 30, "district"), allow_whole_model=True
        )
        assert run_rounds(state_directory).model.startswith("edge")
        fleet.run_command("revoke", "a")
        state_directory = fleet.enroll_station(
            "a", load=simulate_recent_load(1, 30, "district"), directory_name="b", allow_operator_model=True
        )
        status = run_rounds(state_directory)
        assert status.model.startswith("edge") and status.problem_code == "whole_model_not_allowed"
        assert len(fleet.read_round_state("a").head) == len(Package.load_shipped(900).weights)
        assert "is declined" in fleet.run_command("status").stdout
        (tmp_path / "torch.py").write_text("raise ImportError('a station has no torch')")
        run_cli(
            "join", "--allow-whole-model", "--rounds", 3, "--state", state_directory, env={"PYTHONPATH": str(tmp_path)}
        )
        start, head = Package(paper_model.read_bytes()).weights, fleet.read_round_state("a").head
        assert np.mean(head[:5000] != start[:5000]) > 0.5 and fleet.is_in_sync_with("a", state_directory)
        with Station(state_directory) as station:
            assert len(station.forecast().times) == 6 and station.status().problem is None
            station.join(allow_whole_model=False)
            with raises_code("whole_model_not_allowed", RefusedError):
                station.run(rounds=1)


def test_model_trained_from_scratch_is_exported_like_any_other(paper_model):
    learner, load = Learner(Model(Package(paper_model.read_bytes())), Calendar()), simulate_recent_load(1, 30, "street")
    now_s = np.array([load.end_s - 4 * 3600 - 600])
    inputs = {"load_kw": load.kw, "start_s": np.array([load.start_s]), "interval_min": np.array([5]), "now_s": now_s}
    exported = OnnxSession(learner.export_onnx()).run_graph(defaultdict(lambda: None, inputs))
    prediction = learner.predict_load(load, now_s)
    no_contract_risk = np.full((1, 2), np.nan)
    expected_outputs = *prediction, prediction.day_peak_kw, no_contract_risk, no_contract_risk
    for actual, expected in zip(exported, expected_outputs, strict=True):
        np.testing.assert_allclose(actual.astype(float), expected[0], atol=1e-2, rtol=0)


@pytest.mark.parametrize("name", METHODS)
def test_each_method_updates_the_expected_layers(paper_model, name):
    package, method = Package(paper_model.read_bytes()), METHODS[name]
    heads = package.weights + np.random.default_rng(0).normal(0, 0.1, (2, len(package.weights))).astype(np.float32)
    round_states = {
        str(n): RoundState("", head=head, evidence_days=90, waiting_since_s=0) for n, head in enumerate(heads)
    }
    cohort, top, deltas = Cohort(package.weights), package.manifest.top_start, heads - package.weights
    close_round(cohort, round_states, package, method, 0, 0, torch.Generator())
    expected = heads.mean(0) if name in ("fedavg", "fedprox") else heads[0].copy()
    if method.top_only:  # the only peer has all the attention
        expected[top:] += method.gamma * (0.3 * deltas[0] + 0.7 * deltas[1])[top:]
        expected += (heads.mean(0) - expected) * 14**2 / (90**2 + 14**2)  # the shrinkage at 90 days
    np.testing.assert_allclose(codecs.decode_delta(round_states["0"].update.personal, heads[0]), expected, atol=1e-6)
    np.testing.assert_allclose(cohort.consensus, heads.mean(0), atol=1e-6)
    assert bool(round_states["0"].update.mu) == (name != "fedavg")


def test_fleet_with_only_short_histories_keeps_its_local_training(paper_model):
    loads = {name: LoadSeries(0, 3600, np.random.default_rng(seed).random(120, "f4")) for seed, name in enumerate("ab")}

    def train_heads(method, **policy):
        settings = {"horizon": 6, "test_days": 1, "plan": TrainingConfig(steps=2), "policy": RoundPolicy(**policy)}
        backtest = create_backtest(loads, Package(paper_model.read_bytes()), method=method, **settings)
        backtest.train_stations()
        return [station.core.learner.state.candidate for station in backtest.stations.values()]

    np.testing.assert_array_equal(train_heads("fedavg", quick_rounds=2), train_heads("local", quick_rounds=2))
    np.testing.assert_allclose(*train_heads("fedavg", quick_rounds=2, min_active_days=0, coarseness=0), atol=1e-6)


def test_documented_convolution_and_transformer_match_torch_and_backtest_daily_data(tmp_path, monkeypatch):
    code = find_example("research.md", "WindowRecipe").replace("interval_s=900", "interval_s=86_400").replace("96", "7")
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    exec(code, variables := {})
    assert_graphs_match_torch(variables["recipe"], Package((tmp_path / "mine.fgm").read_bytes()))
    days = np.arange("2022-01-03", "2023-06-01", dtype="datetime64[D]")
    (tmp_path / "daily.csv").write_text(
        "date,a,b\n" + "".join(f"{day},{9 if n % 7 < 5 else 1},{n % 7}\n" for n, day in enumerate(days))
    )
    options = "--model", tmp_path / "mine.fgm", "--horizon", 7, "--compare", "base,gat,graphsage", "--json"
    options += "--rounds", 4, "--workers", 1
    report = json.loads(run_cli("simulate", tmp_path / "daily.csv", "--out", tmp_path, *options).stdout)
    assert report["scores"]["scaled_qs"] < report["compared"]["base"]["scores"]["scaled_qs"] / 3


def test_module_with_wrong_shape_is_rejected():
    network = torch.nn.Sequential(torch.nn.Linear(6, 3))
    with pytest.raises(InputError, match=r"returns \(2, 24, 3\)"):
        WindowRecipe(network, top_layers=("0",), interval_s=900, horizon=4)
    with pytest.raises(InputError, match="top_layers"):
        WindowRecipe(network, top_layers=("head",), interval_s=900, horizon=24)
