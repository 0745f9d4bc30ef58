"""The options of one run of the accuracy benchmark, and the backtests that its worker processes run."""

import hashlib
import inspect
import statistics
import tempfile
import time
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from unittest import mock

import numpy as np

from benchmarks.support import reference_forecasters
from benchmarks.support.job_cache import load_or_compute_array
from fedgame_coordinator.simulation.scenario import NOON
from fedgame_edge import Station
from fedgame_edge.model.package import Package
from fedgame_edge.model.site_parameters import SiteParameters
from fedgame_edge.schema.settings import CapacityChange
from fedgame_edge.timeseries.load_series import DAY_S
from tests.support import backtests, day_ahead_scores, targets
from tests.support.backtests import TEST_DAYS

CAP_LEVEL = 0.9  # a capped site's limit is this quantile of its load while it charges


@dataclass(frozen=True)
class Trial:
    method: str = "game"
    seeds: int = 1
    tuning: bool = False  # scores the 28 days before the test days
    packages: tuple[Path, ...] = ()  # each replaces the shipped package of its interval
    run_peers: bool = False

    def get_package(self, interval_s):
        packages = (Package(path.read_bytes()) for path in self.packages)
        return next(
            (package for package in packages if package.manifest.interval_s == interval_s),
            Package.load_shipped(interval_s),
        )

    def read_loads(self, name):
        return backtests.read_fleet_loads(name, TEST_DAYS if self.tuning else 0)

    def create_backtest(self, loads, **settings):
        package = self.get_package(backtests.get_interval_s(loads))
        return backtests.create_backtest(loads, package, **{"method": self.method} | settings)

    def train_backtest(self, loads, **settings):
        backtest = self.create_backtest(loads, **settings)
        backtest.train_stations()
        return backtest


def measure_short_term_qs(trial, name, scored=None, **settings):
    return backtests.score_backtest(trial.train_backtest(trial.read_loads(name), **settings), scored)["scaled_qs"]


def measure_day_ahead_scores(trial, name, seed):
    return day_ahead_scores.score_day_ahead(
        trial.train_backtest(trial.read_loads(name), horizon=None, origin_time=NOON, seed=seed)
    )


def measure_first_quarter_qs(trial, fleet, from_five_minutes, seed):
    """Both runs forecast the 15-minute file's load, from the same origins."""
    finer_loads = trial.read_loads(f"{fleet}-5min") if from_five_minutes else None
    backtest = trial.train_backtest(trial.read_loads(f"{fleet}-15min"), horizon=1, finer_loads=finer_loads, seed=seed)
    return backtests.score_backtest(backtest)["scaled_qs"]


def measure_peer_qs(trial, peer, name, horizon, stride):
    backtest = trial.create_backtest(trial.read_loads(name), horizon=horizon, origin_stride=stride)
    loads_kw = np.stack([load.kw for load in backtest.loads.values()])
    forecaster = getattr(reference_forecasters, f"forecast_{peer}")
    steps = max(horizon, 12) if peer == "chronos_2" else horizon  # it predicts 16 steps at once in any case
    content = hashlib.sha256((targets.FLEETS / f"{name}.csv.gz").read_bytes()).hexdigest()
    key = inspect.getsource(forecaster), content, backtest.origins.tolist(), steps
    forecasts_kw = load_or_compute_array(lambda: forecaster(loads_kw, backtest.grid, backtest.origins, steps), *key)
    forecasts = {
        station: [(backtest.origins, quantiles_kw[:, :horizon])]
        for station, quantiles_kw in zip(backtest.loads, forecasts_kw, strict=True)
    }
    return backtests.compute_mean_scores(backtest.loads, forecasts, horizon)["scaled_qs"]


def measure_share_above_limit(trial, name, declared):
    """Cap each station's last two weeks of load. Return the share of forecasts with any output above the cap."""
    loads = trial.read_loads(name)
    limits_kw = {station: float(np.quantile(load.kw[load.kw > 0], CAP_LEVEL)) for station, load in loads.items()}
    for station, load in loads.items():
        load.kw[-14 * 24 :] = load.kw[-14 * 24 :].clip(None, limits_kw[station])
    facts = {station: SiteParameters(limit_kw=limit_kw) for station, limit_kw in limits_kw.items() if declared}
    backtest = trial.train_backtest(loads, horizon=None, test_days=7, site_parameters=facts)
    is_above_limit = []
    for station, limit_kw in limits_kw.items():
        for origins, prediction in backtest.iter_forecasts(station):
            outputs_kw = (prediction.quantiles_kw, prediction.mean_kw, prediction.day_peak_kw)
            highest_kw = np.nanmax(np.hstack([result.reshape(len(origins), -1) for result in outputs_kw]), axis=1)
            is_above_limit.extend(highest_kw > np.float32(limit_kw))
    return float(np.mean(is_above_limit))


def measure_first_week_bias(trial, name, declared):
    """Double the load from the first test day. Return the bias of the daily energy forecast over the next week."""
    doubled = {}
    for station, load in trial.read_loads(name).items():
        change_s = load.end_s - TEST_DAYS * DAY_S
        doubled[station] = load.slice_by_time(load.start_s, change_s + 7 * DAY_S)
        doubled[station].kw[-7 * 24 :] *= 2
    facts = {
        station: SiteParameters(capacity_changes=(CapacityChange(change_s, 2.0),)) for station in doubled if declared
    }
    backtest = trial.train_backtest(doubled, horizon=None, test_days=7, origin_stride=24, site_parameters=facts)
    forecast_kwh = sum(
        result.mean_kw[:, :24].sum() for station in doubled for _, result in backtest.iter_forecasts(station)
    )
    return float(forecast_kwh / sum(load.kw[-7 * 24 :].sum() for load in doubled.values()) - 1)


def measure_forecast_cost(trial, interval_min):
    """Return the median CPU ms of a forecast from a new slot with 26 weeks stored, and its horizon in hours."""
    load = next(iter(trial.read_loads("jpl-5min").values()))
    with (
        tempfile.TemporaryDirectory() as directory,
        mock.patch.object(Package, "load_shipped", return_value=trial.get_package(interval_min * 60)),
        Station(directory, timezone="America/Los_Angeles") as station,
    ):
        station.import_load(load, interval_min=interval_min)
        spent_ms = []
        for slots_back in range(100, 0, -1):
            started_s = time.process_time()
            forecast = station.forecast(datetime.fromtimestamp(load.end_s - 300 * slots_back, UTC))
            spent_ms.append(1000 * (time.process_time() - started_s))
    return statistics.median(spent_ms), len(forecast.times) * interval_min / 60


def measure_calibration(trial, name):
    """Return, for each level, the shares of the load below its quantile, and at or below it."""
    backtest = trial.train_backtest(trial.read_loads(name))
    errors_kw = [
        (backtest.get_actual_kw(station, origins)[..., None] - prediction.quantiles_kw).reshape(-1, 3)
        for station in backtest.loads
        for origins, prediction in backtest.iter_forecasts(station)
    ]
    return [np.mean(np.concatenate(errors_kw) < limit_kw, 0) for limit_kw in (-1e-3, 1e-3)]
