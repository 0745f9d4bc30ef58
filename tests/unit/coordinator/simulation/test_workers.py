"""Backtests in worker processes and on a real Dask cluster, against the same backtest in one process."""

import multiprocessing
import socket
import sys
from contextlib import nullcontext
from dataclasses import replace
from unittest import mock

import distributed
import numpy as np
import pytest
import torch

from fedgame_coordinator.simulation import station_host, workers
from fedgame_coordinator.simulation.backtest import Backtest
from fedgame_coordinator.simulation.demo import simulate_garages
from fedgame_coordinator.simulation.runner import run_backtest
from fedgame_coordinator.simulation.scenario import BacktestSetup, Scenario
from fedgame_edge.federation.core import RoundPolicy
from fedgame_edge.model.onnx_session import Model
from fedgame_edge.model.package import Package
from fedgame_edge.timeseries.calendar import Calendar, find_zone
from fedgame_edge.training.dataset import Dataset
from fedgame_edge.training.trainer import TrainingConfig
from fedgame_edge.util.errors import InputError
from tests.support.errors import raises_code

ALL_LOADS, PRICE = simulate_garages(seed=0, interval_s=3600, now_s=1_750_000_000)
LOADS = dict(list(ALL_LOADS.items())[:3])
CALENDAR = Calendar(find_zone("Europe/Oslo"))
PACKAGE = Package.load_shipped(3600)
SCENARIO = Scenario(
    "examples.similarity:SimilarityAverage",
    test_days=2,
    origin_stride=6,
    history_days=10,
    newcomers=(next(iter(LOADS)),),
    policy=RoundPolicy(quick_rounds=2),
    plan=TrainingConfig(steps=3, max_origins=64),
    signals=(PRICE,),
    daily_rounds=True,
)
SETUP = BacktestSetup(LOADS, CALENDAR, PACKAGE, SCENARIO)
COMPARED = ("base", "local", "fedavg")


def write_results(output_directory, compared=COMPARED, setup=SETUP, **options):
    def show_progress(label, total):
        return nullcontext(lambda: None)

    return run_backtest(
        setup, compared, output_directory, device=torch.device("cpu"), show_progress=show_progress, **options
    )


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


@pytest.fixture(scope="module")
def single_process(tmp_path_factory):
    directory = tmp_path_factory.mktemp("single")
    return write_results(directory, worker_count=1), read_files(directory)


def test_worker_processes_write_the_same_files(single_process, tmp_path):
    write_results(tmp_path, worker_count=2)
    assert read_files(tmp_path) == single_process[1]
    assert not multiprocessing.active_children()


def test_cluster_of_two_workers_writes_the_same_files_and_reports_a_lost_worker(single_process, tmp_path, monkeypatch):
    monkeypatch.setattr(workers, "LIVENESS_INTERVAL_S", 0.1)
    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "scheduler_kwargs": {"dashboard": False}}
    with (
        distributed.LocalCluster(n_workers=2, threads_per_worker=2, **options) as cluster,
        cluster.get_client() as client,
    ):
        write_results(tmp_path, cluster=cluster.scheduler_address)
        assert read_files(tmp_path) == single_process[1]
        states = client.run(lambda: (len(workers._hosts), "torch" in sys.modules))
        assert list(states.values()) == [(0, False)] * 2

        with mock.patch.object(workers, "RELEASE", "99.0.0"), pytest.raises(InputError, match="needs fedgame-edge 99"):
            write_results(tmp_path, cluster=cluster.scheduler_address)

        with workers.start_workers(SETUP, ["base"], cluster=cluster.scheduler_address) as runner:
            assert list(client.run(lambda: len(workers._hosts)).values()) == [1, 1]
            client.retire_workers(list(states)[:1], close_workers=True)
            with raises_code("worker_lost"):
                list(runner.run_step(station_host.end_day, dict.fromkeys(LOADS, 0)))


def test_killed_worker_process_is_reported():
    with workers.start_workers(SETUP, ["base"], worker_count=2) as runner:
        multiprocessing.active_children()[0].kill()
        with raises_code("worker_lost"):
            list(runner.run_step(station_host.end_day, dict.fromkeys(LOADS, 0)))


def test_unreachable_scheduler_is_reported_and_nothing_is_written(tmp_path, monkeypatch):
    monkeypatch.setattr(workers, "CONNECT_TIMEOUT_S", 0.2)
    with socket.socket() as reserved, raises_code("cluster_unavailable"):
        reserved.bind(("127.0.0.1", 0))  # bound and not listening, so it refuses connections
        write_results(tmp_path / "out", cluster=f"tcp://127.0.0.1:{reserved.getsockname()[1]}")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("method", COMPARED)
def test_compared_method_scores_as_it_does_alone(single_process, tmp_path, method):
    alone = write_results(tmp_path, (), BacktestSetup(LOADS, CALENDAR, PACKAGE, replace(SCENARIO, method=method)))
    assert single_process[0]["compared"][method]["scores"] == pytest.approx(alone["scores"], rel=1e-5)


def test_compared_methods_repeat_no_encoding_and_no_training(tmp_path):
    setup = BacktestSetup(LOADS, CALENDAR, PACKAGE, replace(SCENARIO, method="fedavg"))

    def count_work(compared):
        with (
            mock.patch.object(Model, "encode_inputs", autospec=True, side_effect=Model.encode_inputs) as encode,
            mock.patch.object(Model, "encode_features", autospec=True, side_effect=Model.encode_features) as features,
            mock.patch.object(
                Model, "compute_loss_and_gradient", autospec=True, side_effect=Model.compute_loss_and_gradient
            ) as compute_gradient,
        ):
            write_results(tmp_path, compared, setup)
        calls = encode.call_args_list + features.call_args_list
        return sum(call.args[1]["lead"].size for call in calls), compute_gradient.call_count

    assert count_work(("base", "local", "pfedme")) == count_work(()) > (0, 0)


def test_rounds_score_no_head_twice_on_one_dataset():
    scenario = replace(SCENARIO, method="fedavg", history_days=None, newcomers=(), daily_rounds=False)
    backtest = Backtest(LOADS, CALENDAR, PACKAGE, scenario, torch.device("cpu"))
    spy = {"autospec": True, "side_effect": Dataset.predict_known_targets}
    with mock.patch.object(Dataset, "predict_known_targets", **spy) as predict:
        backtest.train_stations()
    scored = [(id(dataset), personal.tobytes()) for (dataset, _, personal), _ in predict.call_args_list]
    assert len(set(scored)) == len(scored) > len(LOADS) * scenario.policy.quick_rounds


def test_cached_encoding_gives_the_forecasts_of_a_plain_model():
    scenario = replace(SCENARIO, method="base", origin_stride=1, test_days=3)
    name = list(LOADS)[-1]
    cached, plain = (Backtest(LOADS, CALENDAR, PACKAGE, scenario, torch.device("cpu")) for _ in range(2))
    plain.stations[name].core.learner.model = Model(PACKAGE)
    for (_, actual), (_, expected) in zip(cached.iter_forecasts(name), plain.iter_forecasts(name), strict=True):
        np.testing.assert_allclose(actual.quantiles_kw, expected.quantiles_kw, atol=1e-3)
        np.testing.assert_allclose(actual.day_peak_kw, expected.day_peak_kw, atol=1e-3)
