"""Backtests of the benchmark's fleet files, scored as docs/benchmarks.md describes."""

import functools
import sys

import numpy as np
import torch

from fedgame_coordinator.simulation.backtest import Backtest
from fedgame_coordinator.simulation.scenario import Scenario
from fedgame_coordinator.simulation.scores import SPARSE_STRIDE, ScoreAccumulator, compute_scale_kw
from fedgame_edge.ingest.meter_file import read_meter_file
from fedgame_edge.ingest.tabular.read_options import ReadOptions
from fedgame_edge.model.package import Package
from fedgame_edge.timeseries.calendar import Calendar
from fedgame_edge.timeseries.load_series import DAY_S
from tests.support.targets import FLEETS

HOURLY_FLEETS = [f"{name}-60min" for name in ("palo-alto", "boulder", "dundee", "jpl", "trondheim", "shenzhen")]
TEST_DAYS = 28


@functools.cache
def _read_fleet_file(name):
    path = FLEETS / f"{name}.csv.gz"
    if not path.exists():
        sys.exit(f"{path} is missing: set FEDGAME_FLEETS to the directory of fleet files")
    meter_file = read_meter_file(path, ReadOptions("UTC"))
    return meter_file.to_fleet_series(meter_file.interval_s)


def read_fleet_loads(name, cut_days=0):
    """Return each station's load, without the last `cut_days`."""
    return {
        key: load.slice_by_time(load.start_s, load.end_s - cut_days * DAY_S)
        for key, load in _read_fleet_file(name).items()
    }


def get_interval_s(loads):
    return next(iter(loads.values())).interval_s


def create_fleet_backtest(name, package=None, cut_days=0, station_stride=1, **settings):
    loads = dict(list(read_fleet_loads(name, cut_days).items())[::station_stride])
    return create_backtest(loads, package, **settings)


def create_backtest(loads, package=None, finer_loads=None, **settings):
    """Return a backtest that by default forecasts 12 intervals from every 13th origin."""
    torch.set_num_threads(1)
    stride = None if settings.get("origin_time") else SPARSE_STRIDE
    scenario = Scenario(**{"horizon": 12, "origin_stride": stride} | settings)
    package = package or Package.load_shipped(get_interval_s(loads))
    return Backtest(loads, Calendar(), package, scenario, torch.device("cpu"), finer_loads)


def compute_mean_scores(loads, forecasts, horizon):
    """Return the scores' means over stations. `forecasts` maps stations to pairs of origins and quantiles."""
    scores = []
    for name, pairs in forecasts.items():
        accumulator = ScoreAccumulator.create_empty(horizon)
        for origins, quantiles_kw in pairs:
            accumulator.add_forecasts(quantiles_kw, loads[name].kw[origins[:, None] + np.arange(horizon)])
        scores.append(accumulator.compute_scores(compute_scale_kw(loads[name])))
    known = [station_scores for station_scores in scores if station_scores]
    return {key: float(np.mean([station_scores[key] for station_scores in known])) for key in known[0]}


def score_backtest(backtest, names=None):
    def iterate_quantiles(name):
        return ((origins, prediction.quantiles_kw) for origins, prediction in backtest.iter_forecasts(name))

    return compute_mean_scores(
        backtest.loads, {name: iterate_quantiles(name) for name in names or backtest.loads}, backtest.horizon
    )


def compute_bytes_per_round(backtest):
    """Return one station's mean payload per round, in both directions."""
    stations = backtest.stations.values()
    rounds = sum(station.core.progress.rounds for station in stations)
    return sum(station.bytes_up + station.bytes_down for station in stations) / max(1, rounds)


def compute_geometric_mean(values):
    return float(np.exp(np.mean(np.log(list(values)))))
