"""The inputs of a backtest, and the test days and origins that follow from them."""

import difflib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import date, datetime, time

import numpy as np
from numpy.typing import NDArray

from fedgame_coordinator.simulation.scores import SPARSE_STRIDE
from fedgame_edge.federation.core import RoundPolicy
from fedgame_edge.model.forecast import (
    DayForecast,
    Risk,
    attach_demand,
    build_day_forecasts,
    compute_day_risks,
    compute_month_peak_kw,
)
from fedgame_edge.model.package import Package
from fedgame_edge.model.postprocessing import Prediction
from fedgame_edge.model.site_parameters import SiteParameters
from fedgame_edge.signals.privacy_filter import build_signal_matrix, find_isolating_signals
from fedgame_edge.timeseries.calendar import Calendar
from fedgame_edge.timeseries.demand import estimate_demand
from fedgame_edge.timeseries.load_series import DAY_S, LoadSeries
from fedgame_edge.timeseries.sessions import NO_LIMITS, NO_SESSIONS, LimitPeriods, Sessions
from fedgame_edge.timeseries.signal_series import Signal
from fedgame_edge.training.dataset import Indices
from fedgame_edge.training.trainer import TrainingConfig
from fedgame_edge.util.errors import InputError

STANDALONE_METHODS = ("base", "local")
NOON = time(12)
PUBLICATION_HOUR = 13  # local time from which tomorrow's signal is known: day-ahead prices follow the noon auction


@dataclass(frozen=True)
class Scenario:
    method: str = "game"
    method_overrides: Mapping[str, float] = field(default_factory=dict)  # only for `method`
    horizon: int | None = None  # None for the model's own horizon
    test_days: int = 28
    origin_stride: int | None = None  # None selects a stride that suits the horizon
    origin_time: time | None = None  # one origin a day, at this local time
    history_days: float | None = None
    newcomers: tuple[str, ...] = ()
    excluded: tuple[str, ...] = ()  # stations that `BacktestSetup.apply_exclusions` removes
    seed: int = 0
    validate_heads: bool = True
    policy: RoundPolicy = field(default_factory=RoundPolicy)
    plan: TrainingConfig = field(default_factory=TrainingConfig)
    site_parameters: Mapping[str, SiteParameters] = field(default_factory=dict)  # by station
    signals: tuple[Signal, ...] = ()  # in channel order
    signal_hours_ahead: int | None = None  # how far ahead the signals are known; None for day-ahead publication
    daily_rounds: bool = False
    sessions: Mapping[str, Sessions] = field(default_factory=dict)  # by station
    limits: Mapping[str, LimitPeriods] = field(default_factory=dict)  # by station


class BacktestSetup:
    def __init__(
        self,
        loads: dict[str, LoadSeries],
        calendar: Calendar,
        package: Package,
        scenario: Scenario,
        finer_loads: dict[str, LoadSeries] | None = None,
    ) -> None:
        """`loads` must share one time span and the interval of `package`. Stations read `finer_loads`, if given."""
        self.loads = loads
        self.calendar = calendar
        self.package = package
        self.scenario = scenario
        self.readings = finer_loads or loads
        self.grid = next(iter(loads.values()))
        self.horizon = scenario.horizon or package.manifest.horizon
        self.test_start = len(self.grid.kw) - scenario.test_days * DAY_S // self.grid.interval_s
        self._check_scenario()
        self._check_signals()
        self.origins = self._choose_origins()
        self.day_starts = range(self.test_start, len(self.grid.kw), DAY_S // self.grid.interval_s)
        self.signal_matrix = build_signal_matrix(scenario.signals)

    def select_stations(self, names: Sequence[str]) -> "BacktestSetup":
        """Return a setup with the data of only these stations."""

        def select_items[Value](by_station: Mapping[str, Value]) -> dict[str, Value]:
            return {name: by_station[name] for name in names if name in by_station}

        scenario = replace(
            self.scenario, sessions=select_items(self.scenario.sessions), limits=select_items(self.scenario.limits)
        )
        loads, readings = select_items(self.loads), select_items(self.readings)
        return BacktestSetup(loads, self.calendar, self.package, scenario, readings)

    def apply_exclusions(self) -> "BacktestSetup":
        """Check the scenario's station names, and return a setup without the excluded stations."""
        self.check_station_names()
        names = [name for name in self.loads if name not in self.scenario.excluded]
        if not names:
            raise InputError("--exclude leaves no station")
        return self.select_stations(names)

    def check_station_names(self) -> None:
        for name in (*self.scenario.newcomers, *self.scenario.excluded, *self.scenario.site_parameters):
            if name not in self.loads:
                similar = difflib.get_close_matches(name, self.loads, cutoff=0.5)
                hint = f". The closest names are {', '.join(map(repr, similar))}" if similar else ""
                raise InputError(f"{name!r} is not a station of this file{hint}")

    def get_time_s(self, index: int) -> int:
        return self.grid.start_s + index * self.grid.interval_s

    def get_local_time(self, index: int) -> datetime:
        return datetime.fromtimestamp(self.get_time_s(index), self.calendar.zone)

    def has_test_load(self, name: str) -> bool:
        return not np.isnan(self.loads[name].kw[self.test_start :]).all()

    def select_daily_origins(self) -> Indices:
        """Return each local day's origin for decisions about the next: its last until noon, or else its first."""
        by_date: dict[date, int] = {}
        for origin in self.origins.tolist():
            now = self.get_local_time(origin)
            if now.time() <= NOON or now.date() not in by_date:
                by_date[now.date()] = origin
        return np.array(list(by_date.values()), np.int64)

    def get_actual_kw(self, name: str, origins: Indices) -> NDArray[np.float32]:
        """Return the load [origins, horizon], with NaN after the end of the data."""
        return self.select_targets(self.loads[name].kw, origins)

    def select_targets(self, values: NDArray[np.float32], origins: Indices) -> NDArray[np.float32]:
        """Return [origins, horizon] of `values`, which lie on the grid, with NaN after their end."""
        targets = origins[:, None] + np.arange(self.horizon)
        return np.where(targets < len(values), values.take(targets, mode="clip"), np.float32("nan"))

    def estimate_actual_demand_kw(self, name: str) -> NDArray[np.float32] | None:
        """Return the demand on the grid, estimated with hindsight. None if the station was never throttled."""
        load = self.readings[name].slice_by_time(self.grid.start_s, self.grid.end_s)
        scenario = self.scenario
        demand = estimate_demand(load, scenario.sessions.get(name, NO_SESSIONS), scenario.limits.get(name, NO_LIMITS))
        if demand is load:
            return None
        throttled_kw = np.nan_to_num(demand.kw - load.kw).reshape(len(self.grid.kw), -1).mean(1)
        return np.asarray(self.loads[name].kw + throttled_kw, np.float32)

    def get_history_start_s(self, name: str) -> int:
        """Return the time of the earliest load that the station may use."""
        scenario = self.scenario
        is_new = name in scenario.newcomers or not scenario.newcomers
        if scenario.history_days is None or not is_new:
            return self.grid.start_s
        return self.get_time_s(max(0, self.test_start - int(scenario.history_days * DAY_S / self.grid.interval_s)))

    def get_visible_load(self, name: str, end_index: int) -> LoadSeries:
        """Return the load that the station may use before `end_index`, at the finest available interval."""
        return self.readings[name].slice_by_time(self.get_history_start_s(name), self.get_time_s(end_index))

    def get_training_history(self, name: str, end_index: int) -> LoadSeries:
        history = self.get_visible_load(name, end_index)
        oldest_s = max(history.start_s, history.end_s - self.scenario.plan.history_days * DAY_S)
        return history.slice_by_time(oldest_s, history.end_s)

    def build_days(self, name: str, load: Prediction, demand: Prediction, row: int) -> list[DayForecast]:
        """Return the days that the forecast at `row` and the load both cover to their end."""
        site, zone = self.scenario.site_parameters.get(name, SiteParameters()), self.calendar.zone
        days = build_day_forecasts(load, row, zone, site.limit_kw, site.contract_limit_kw)
        if demand is not load:
            days = attach_demand(days, build_day_forecasts(demand, row, zone, site.limit_kw, site.contract_limit_kw))
        end_date = self.get_local_time(len(self.grid.kw)).date()
        return [day for day in days if day.date < end_date]

    def compute_risks(
        self, name: str, origin: int, days: list[DayForecast], power_kw: float | None
    ) -> list[dict[str, Risk]]:
        """Return the risks of each of `days`, as forecast at `origin`. `power_kw` is an additional threshold."""
        load, history_start_s, now = self.loads[name], self.get_history_start_s(name), self.get_local_time(origin)
        peak_kw = compute_month_peak_kw(
            lambda start, end: load.slice_by_time(max(start, history_start_s), end), now, load.interval_s
        )
        return [compute_day_risks(day, now.date(), peak_kw, power_kw) for day in days]

    def find_rejected_channels(self, name: str) -> list[int]:
        """Return the signal channels that the station does not use, because they isolate a few of its hours."""
        if self.signal_matrix is None:
            return []
        return find_isolating_signals(self.signal_matrix, self.get_training_history(name, self.test_start))

    def _check_signals(self) -> None:
        channel_count = self.package.manifest.signals
        names = [signal.name for signal in self.scenario.signals]
        if len(names) > channel_count:
            raise InputError(f"this model takes {channel_count or 'no'} signals, got {len(names)}")
        for signal in self.scenario.signals:
            if names.count(signal.name) > 1:
                raise InputError(f"two signals are named {signal.name!r}")
            if signal.end_s <= self.grid.start_s or signal.start_s >= self.grid.end_s:
                raise InputError(f"the signal {signal.name!r} has no value within the days of the load")

    def _check_scenario(self) -> None:
        scenario = self.scenario
        if self.horizon > self.package.manifest.horizon:
            raise InputError(f"--horizon {self.horizon} exceeds the model's {self.package.manifest.horizon} intervals")
        if self.test_start < 1:
            days = len(self.grid.kw) * self.grid.interval_s / DAY_S
            raise InputError(
                f"the file's {days:.3g} days leave none before {scenario.test_days} test days: lower --test-days"
            )
        if scenario.newcomers and scenario.history_days is None:
            raise InputError("--newcomer needs --history-days, the length of its history")
        if scenario.origin_time and scenario.origin_stride:
            raise InputError("--origin-time and --origin-stride cannot be combined")

    def _choose_origins(self) -> Indices:
        """Return the origins' indices.

        A pretrained model's full horizon is forecast from all test days, and truncated at the end of the data. Any
        other horizon is forecast only where it fits.
        """
        scenario = self.scenario
        manifest = self.package.manifest
        is_full_horizon = self.horizon == manifest.horizon and manifest.pretrained
        last = len(self.grid.kw) - (1 if is_full_horizon else self.horizon)
        candidates = np.arange(self.test_start, last + 1, dtype=np.int64)
        if not len(candidates):
            raise InputError(f"--horizon {self.horizon} is longer than the {scenario.test_days} test days")
        if scenario.origin_time:
            daily = self._filter_by_local_time(candidates, scenario.origin_time)
            if not len(daily):
                raise InputError(f"no interval of the test days starts at {scenario.origin_time:%H:%M}")
            return daily
        if scenario.origin_stride is None and is_full_horizon and self.grid.interval_s < 3600:
            # All origins would give gigabytes of output: 4.6 million rows per station at five minutes.
            return np.union1d(candidates[::SPARSE_STRIDE], self._filter_by_local_time(candidates, NOON))
        return candidates[:: scenario.origin_stride or 1]

    def _filter_by_local_time(self, indices: Indices, time_of_day: time) -> Indices:
        times_s = self.grid.start_s + indices * self.grid.interval_s
        time_of_day_s = (times_s + self.calendar.get_offsets_s(times_s)) % DAY_S
        return np.compress(time_of_day_s == time_of_day.hour * 3600 + time_of_day.minute * 60, indices)
