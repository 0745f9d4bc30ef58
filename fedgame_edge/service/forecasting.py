"""Computes forecasts from the stored state, and refreshes the latest one for its subscribers.

A running station refreshes its forecast when
- a five-minute slot starts,
- the site's power differs greatly from its value at the last forecast,
- the stored load has changed, such as by an import, a correction or a meter's backlog, or
- the settings, signals, sessions or limits have changed, in this process or in another.

Polling only reads, and refreshes are at least `MIN_REFRESH_INTERVAL_S` apart, so a fluctuating meter costs no flash
writes and little CPU. Each subscriber has its own thread and gets only the latest forecast, so a slow one skips
forecasts and blocks no other.
"""

import copy
import inspect
import logging
import math
import threading
import time
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field, replace
from datetime import datetime, timedelta, tzinfo
from functools import partial
from typing import Any, NamedTuple, cast

import numpy as np

from fedgame_edge.diagnostics.health_monitor import HealthMonitor
from fedgame_edge.federation.learner_manager import LearnerManager
from fedgame_edge.model.flexibility import predict_demand, predict_flexibility
from fedgame_edge.model.forecast import (
    STALE_AFTER_S,
    Flexibility,
    Forecast,
    attach_demand,
    build_day_forecasts,
    compute_month_peak_kw,
    get_applied_limit_kw,
    round_values,
)
from fedgame_edge.model.postprocessing import Prediction
from fedgame_edge.model.predictor import Predictor
from fedgame_edge.model.preprocessing import LatestReadings
from fedgame_edge.model.site_parameters import SiteParameters
from fedgame_edge.model.throttling import fit_throttling
from fedgame_edge.schema.reports import HealthWarning
from fedgame_edge.schema.settings import Settings
from fedgame_edge.service.polling import PollTimer
from fedgame_edge.signals.model_inputs import read_forecast_signals
from fedgame_edge.storage import catalog
from fedgame_edge.storage.load import LoadStore
from fedgame_edge.storage.sessions import SessionStore
from fedgame_edge.storage.settings import SettingsStore
from fedgame_edge.storage.signals import SignalStore
from fedgame_edge.timeseries.demand import estimate_demand
from fedgame_edge.timeseries.load_series import WEEK_S, LatestPower, LoadSeries
from fedgame_edge.timeseries.resampling import LATEST_S, SLOT_S
from fedgame_edge.timeseries.sessions import LimitPeriods, Sessions
from fedgame_edge.util.errors import InputError
from fedgame_edge.util.sqlite import Database

log = logging.getLogger(__name__)

POLL_INTERVAL_S = 5.0
MIN_REFRESH_INTERVAL_S = 15.0
CALLBACK_TIMEOUT_S = 2.0
# A change of power is large if it exceeds both. The fraction is of the forecast's largest absolute quantile.
LARGE_CHANGE_KW = 1.0
LARGE_CHANGE_FRACTION = 0.1
DEMAND_CONTEXT_S = 8 * WEEK_S  # flat tops and the cars' full powers are estimated from at least this much history


class ForecastCacheKey(NamedTuple):
    """The values that show whether the last forecast is outdated. All are cheap to read."""

    slot: int
    known_until_s: int | None
    revision: bytes | None  # of the stored load: an import or a correction changes it
    settings: Settings
    signal_revision: int
    session_version: Hashable
    power_kw: float | None


@dataclass
class Forecaster:
    database: Database
    settings: SettingsStore
    load: LoadStore
    sessions: SessionStore
    signals: SignalStore
    learners: LearnerManager
    health: HealthMonitor
    _results: dict[str, Any] = field(default_factory=dict, init=False)  # by the name of the method that built each
    _results_key: Hashable = field(default=None, init=False)

    def get_cache_key(self, now_s: float) -> ForecastCacheKey:
        with self.load.lock_view():
            latest_power = self.load.get_current_load(now_s)
            return ForecastCacheKey(
                slot=int(now_s) // SLOT_S,
                known_until_s=self.load.find_last_known_s(int(now_s)),
                revision=catalog.read_revision(self.database),
                settings=self.settings.read_settings(),
                signal_revision=self.signals.read_state().revision,
                session_version=self.sessions.get_version(),
                power_kw=latest_power.power_kw if latest_power else None,
            )

    def compute_forecast(self, at_s: float) -> Forecast:
        """Read no load after `at_s`, and write nothing."""
        _validate_time(at_s)
        with self.load.lock_view():  # serialized, so that concurrent readers use no more memory than one
            forecast = self._share_result(self._build_forecast, at_s)
            return _copy_forecast(forecast, self.health.list_warnings(at_s))

    def compute_flexibility(self, at_s: float) -> Flexibility | None:
        """Return None if departures are unknown. Read no departure after `at_s`."""
        _validate_time(at_s)
        with self.load.lock_view():
            flexibility = self._share_result(self._build_flexibility, at_s)
        return flexibility and _copy_lists(flexibility)

    def _share_result[Result](self, build_result: Callable[[float], Result], at_s: float) -> Result:
        """Return `build_result(at_s)`. Callers in one second share it until the stored state or the load changes."""
        latest_power = self.load.get_current_load(at_s)  # a reading may be dated between two callers' times
        last_reading_s = latest_power.power_at_s if latest_power else None
        key = int(at_s), last_reading_s, self.database.get_version(), self.load.get_version()
        if key != self._results_key:
            self._results, self._results_key = {}, key
        if (name := build_result.__name__) not in self._results:
            self._results[name] = build_result(at_s)
        return cast(Result, self._results[name])

    def _build_flexibility(self, at_s: float) -> Flexibility | None:
        learner = self.learners.load_learner()
        history, sessions, limits = self._read_inputs(learner, at_s)
        prediction = predict_flexibility(learner, history, sessions, limits, int(at_s))
        if prediction is None:
            return None
        last_s = self._find_last_reading_s(self.load.get_current_load(at_s), at_s)
        zone = learner.calendar.zone
        p10_kwh, p50_kwh, p90_kwh = map(round_values, prediction.deferrable_quantiles_kwh.T)
        return Flexibility(
            made_at=datetime.fromtimestamp(int(at_s), zone),
            interval=timedelta(seconds=learner.model.manifest.interval_s),
            times=[datetime.fromtimestamp(start_s, zone) for start_s in prediction.time_s.tolist()],
            earliest_kw=round_values(prediction.earliest_kw),
            latest_kw=round_values(prediction.latest_kw),
            deferrable_kwh=round_values(prediction.deferrable_kwh),
            deferrable_p10_kwh=p10_kwh,
            deferrable_p50_kwh=p50_kwh,
            deferrable_p90_kwh=p90_kwh,
            stale=_is_stale(last_s, int(prediction.time_s[0])) or not (sessions.plugged_in_s > at_s - WEEK_S).any(),
        )

    def export_onnx(self, at_s: float) -> bytes:
        """Return the forecaster as one ONNX file, with the site's throttling as known at `at_s`."""
        with self.load.lock_view():
            learner = self.learners.load_learner()
            return learner.export_onnx(fit_throttling(*self._read_inputs(learner, at_s)))

    def estimate_throttled_kw(self, start_s: int, end_s: int, interval_s: int) -> LoadSeries:
        """Return demand minus load, as known at `end_s`. It is negative where deferred energy was delivered."""
        with self.load.lock_view():
            load = self.load.read_load(min(start_s, end_s - DEMAND_CONTEXT_S), end_s, SLOT_S)
            demand = estimate_demand(load, *self._read_sessions_and_limits(load.start_s, end_s))
        slots_kw = np.nan_to_num(demand.kw - load.kw)[(start_s - load.start_s) // SLOT_S :]
        return LoadSeries(start_s, interval_s, slots_kw.reshape(-1, interval_s // SLOT_S).mean(1))

    def _read_inputs(self, predictor: Predictor, at_s: float) -> tuple[LoadSeries, Sessions, LimitPeriods]:
        read_slots = partial(self.load.read_load, interval_s=SLOT_S)
        history = predictor.read_history(read_slots, self.load.find_last_known_s, at_s)
        return history, *self._read_sessions_and_limits(history.start_s, int(at_s))

    def _read_sessions_and_limits(self, start_s: int, end_s: int) -> tuple[Sessions, LimitPeriods]:
        return self.sessions.read_sessions(start_s, end_s, end_s), self.sessions.read_limits(start_s, end_s)

    def _find_last_reading_s(self, latest_power: LatestPower | None, at_s: float) -> int | None:
        last_s = self.load.find_last_known_s(int(at_s))
        return max(last_s or 0, int(latest_power.power_at_s)) if latest_power else last_s

    def _build_forecast(self, at_s: float) -> Forecast:
        learner = self.learners.load_learner()
        learner.signals = read_forecast_signals(self.signals, learner.model.manifest, at_s)
        zone = learner.calendar.zone
        interval_s = learner.model.manifest.interval_s
        site = learner.site_parameters

        latest_power = self.load.get_current_load(at_s)
        fresh = _to_latest_readings(latest_power, at_s)
        history, sessions, limits = self._read_inputs(learner, at_s)
        prediction = learner.predict_load(history, np.array([at_s], np.int64), fresh)
        times = [datetime.fromtimestamp(start_s, zone) for start_s in prediction.time_s[0].tolist()]
        last_s = self._find_last_reading_s(latest_power, at_s)
        read_intervals = partial(self.load.read_load, interval_s=interval_s)
        create_forecast = partial(
            Forecast,
            made_at=datetime.fromtimestamp(int(at_s), zone),
            interval=timedelta(seconds=interval_s),
            times=times,
            last_reading=None if last_s is None else datetime.fromtimestamp(last_s, zone),
            stale=_is_stale(last_s, times[0].timestamp()),
            warnings=[],
            site_limit_kw=site.limit_kw,
            contract_limit_kw=site.contract_limit_kw,
            month_peak_kw=compute_month_peak_kw(read_intervals, times[0], interval_s),
        )
        forecast = create_forecast(**_convert_prediction(prediction, zone, site))
        demand_prediction = predict_demand(
            learner, history, sessions, limits, int(at_s), fresh, load_prediction=prediction
        )
        if demand_prediction is prediction:
            return forecast
        demand = create_forecast(**_convert_prediction(demand_prediction, zone, site))
        return replace(forecast, days=attach_demand(forecast.days, demand.days), demand=demand)


def _copy_lists[Result: (Forecast, Flexibility)](result: Result) -> Result:
    """Return a copy whose lists a caller may modify."""
    lists: dict[str, Any] = {name: value.copy() for name, value in vars(result).items() if isinstance(value, list)}
    return replace(result, **lists)


def _copy_forecast(forecast: Forecast, warnings: list[HealthWarning]) -> Forecast:
    demand = forecast.demand and _copy_forecast(forecast.demand, warnings)
    return _copy_lists(replace(forecast, days=copy.deepcopy(forecast.days), warnings=warnings, demand=demand))


def _validate_time(at_s: float) -> None:
    if not 0 <= at_s < LATEST_S:
        raise InputError("`at` must be a time between 1970 and 2100")


def _is_stale(last_reading_s: int | None, origin_s: float) -> bool:
    return last_reading_s is None or origin_s - last_reading_s > STALE_AFTER_S


def _convert_prediction(prediction: Prediction, zone: tzinfo, site: SiteParameters) -> dict[str, Any]:
    """Return the fields of `Forecast` that differ between load and demand."""
    applied_limit_kw = get_applied_limit_kw(prediction, 0, site.limit_kw)
    columns_kw = (*prediction.quantiles_kw[0].T, prediction.mean_kw[0])
    rounded_kw = (round_values(column_kw, applied_limit_kw) for column_kw in columns_kw)
    fields = dict(zip(("p10_kw", "p50_kw", "p90_kw", "mean_kw"), rounded_kw, strict=True))
    return {**fields, "days": build_day_forecasts(prediction, 0, zone, site.limit_kw, site.contract_limit_kw)}


def _to_latest_readings(latest_power: LatestPower | None, at_s: float) -> LatestReadings | None:
    if latest_power is None:
        return None
    measured_s = latest_power.measured_s if latest_power.slot_start_s == at_s // SLOT_S * SLOT_S else 0
    slot_kw = latest_power.kwh * 3600 / measured_s if measured_s else math.nan
    return LatestReadings(*np.array([[latest_power.power_kw], [slot_kw], [measured_s]], np.float32))


class ForecastRefresher:
    def __init__(self, forecaster: Forecaster) -> None:
        self._forecaster = forecaster
        self._condition = threading.Condition()
        self._latest_forecast: Forecast | None = None
        self._cache_key: ForecastCacheKey | None = None  # of the latest forecast
        self._refreshed_at_s = 0.0  # on the monotonic clock
        self._poll_timer = PollTimer()
        self._subscriptions: dict[threading.Event, threading.Thread] = {}  # setting an event stops its thread

    def get_latest_forecast(self) -> Forecast | None:
        """Return None while the station is not running."""
        return self._latest_forecast

    def run_refresh_loop(self, stop: threading.Event) -> None:
        try:
            while not stop.is_set():
                self.refresh_forecast(time.time())
                until_next_slot_s = max(POLL_INTERVAL_S, SLOT_S - time.time() % SLOT_S)
                stop.wait(min(self._poll_timer.compute_interval_s(POLL_INTERVAL_S), until_next_slot_s))
        finally:
            self.clear_forecast()

    def refresh_forecast(self, now_s: float) -> None:
        """Compute a new forecast and notify the subscribers, if the latest one is outdated."""
        if self._latest_forecast is not None and time.monotonic() - self._refreshed_at_s < MIN_REFRESH_INTERVAL_S:
            return
        with self._poll_timer.measure_poll():
            cache_key = self._forecaster.get_cache_key(now_s)
        if not self._is_outdated(cache_key):
            return
        forecast = self._forecaster.compute_forecast(now_s)
        with self._condition:
            self._latest_forecast = forecast
            self._cache_key = cache_key
            self._refreshed_at_s = time.monotonic()
            self._condition.notify_all()

    def iter_forecasts(self, cancelled: threading.Event) -> Iterator[Forecast]:
        """Yield the latest forecast, then each new one. To stop, set `cancelled` and call `clear_forecast`."""
        delivered = None
        while True:
            with self._condition:
                while not cancelled.is_set() and (self._latest_forecast is None or self._latest_forecast is delivered):
                    self._condition.wait()
                delivered = self._latest_forecast
            if cancelled.is_set() or delivered is None:
                return
            yield delivered

    def subscribe_callback(self, callback: Callable[[Forecast], object]) -> Callable[[], None]:
        """Call `callback` with the latest forecast, then with each new one. Return a function that unsubscribes."""
        if not callable(callback) or inspect.iscoroutinefunction(callback):
            raise InputError("`callback` must be a plain function: from asyncio, use loop.call_soon_threadsafe in it")
        cancelled = threading.Event()
        thread = threading.Thread(
            target=self._run_callback, args=(callback, cancelled), name="fedgame callback", daemon=True
        )
        with self._condition:
            self._subscriptions[cancelled] = thread
            thread.start()

        def unsubscribe_callback() -> None:
            with self._condition:
                if not cancelled.is_set():
                    cancelled.set()
                    del self._subscriptions[cancelled]
                    self._condition.notify_all()

        return unsubscribe_callback

    def clear_forecast(self) -> None:
        """Discard the latest forecast, which would be outdated when the station runs again."""
        with self._condition:
            self._latest_forecast = None
            self._condition.notify_all()

    def close(self) -> None:
        """Cancel every subscription, and wait up to `CALLBACK_TIMEOUT_S` for running callbacks."""
        with self._condition:
            threads = set(self._subscriptions.values()) - {threading.current_thread()}
            for cancelled in self._subscriptions:
                cancelled.set()
            self._subscriptions.clear()
            self._condition.notify_all()
        deadline = time.monotonic() + CALLBACK_TIMEOUT_S
        for thread in threads:
            thread.join(max(0, deadline - time.monotonic()))

    def _is_outdated(self, key: ForecastCacheKey) -> bool:
        forecast, previous_key = self._latest_forecast, self._cache_key
        if forecast is None or previous_key is None or key._replace(power_kw=previous_key.power_kw) != previous_key:
            return True
        if key.power_kw is None or previous_key.power_kw is None:
            return key.power_kw != previous_key.power_kw
        max_load_kw = max(max(forecast.p90_kw), -min(forecast.p10_kw))
        return abs(key.power_kw - previous_key.power_kw) > max(LARGE_CHANGE_KW, LARGE_CHANGE_FRACTION * max_load_kw)

    def _run_callback(self, callback: Callable[[Forecast], object], cancelled: threading.Event) -> None:
        last_error = ""
        for forecast in self.iter_forecasts(cancelled):
            try:
                callback(copy.deepcopy(forecast))  # it may modify lists that other subscribers read
                last_error = ""
            except (Exception, SystemExit) as error:
                # Logging the same error every five minutes would fill the journal.
                if repr(error) != last_error and not cancelled.is_set():
                    log.exception("a callback for new forecasts failed; it will be called again with the next one")
                last_error = repr(error)
