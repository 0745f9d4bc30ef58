"""When a station synchronizes with its fleet, if the operator has set an exchange time. No I/O.

1. Each station has its own fixed delay after that time. It is never early: if a clock change skips or repeats the
   time, the later interpretation applies.
2. A station that missed its scheduled time connects as soon as it can.
3. If a signal is about to end and has not been extended since the scheduled time, the station retries up to 3 times.
4. If the operator has set a forecast time, a sharing station also sends its forecast then, with the same delay.
"""

import hashlib
from contextlib import suppress
from dataclasses import replace
from datetime import date, datetime, time, timedelta

from fedgame_edge.schema.federation import SignalState
from fedgame_edge.schema.signals import ExchangeTime
from fedgame_edge.timeseries.calendar import find_zone
from fedgame_edge.timeseries.load_series import DAY_S
from fedgame_edge.timeseries.signal_series import HOUR_S
from fedgame_edge.util.errors import InputError

RETRY_DELAYS_S = (HOUR_S, 3 * HOUR_S, 7 * HOUR_S)
LATE_AFTER_S = HOUR_S  # allows for training, a retry and a small clock error


class SyncSchedule:
    def __init__(self, exchange_time: ExchangeTime, station_id: str | None) -> None:
        """If `station_id` is None, there is no delay after `exchange_time`."""
        self._zone = find_zone(exchange_time.timezone)
        self._time = time(*divmod(exchange_time.minute_of_day, 60))
        fraction = int.from_bytes(hashlib.sha256(station_id.encode()).digest()[:4]) / 2**32 if station_id else 0
        self._delay_s = fraction * exchange_time.spread_min * 60

    def get_previous_time_s(self, now_s: float) -> float:
        return max(sync_time_s for sync_time_s in self._list_times_around(now_s) if sync_time_s <= now_s)

    def get_next_time_s(self, now_s: float) -> float:
        return min(sync_time_s for sync_time_s in self._list_times_around(now_s) if sync_time_s > now_s)

    def _list_times_around(self, now_s: float) -> list[float]:
        today = datetime.fromtimestamp(now_s, self._zone).date()
        return [self._get_time_s(today + timedelta(days)) for days in range(-2, 2)]

    def _get_time_s(self, day: date) -> float:
        local_time = datetime.combine(day, self._time, self._zone)
        return max(local_time.timestamp(), local_time.replace(fold=1).timestamp()) + self._delay_s


def create_sync_schedule(state: SignalState, station_id: str | None) -> SyncSchedule | None:
    """Return None if the operator has set no exchange time, or its time zone is unknown on this gateway."""
    return _create_schedule(state.plan.exchange_time, station_id)


def create_forecast_schedule(state: SignalState, station_id: str) -> SyncSchedule | None:
    """Like `create_sync_schedule`, for the forecast time. Only a sharing station acts on it."""
    return _create_schedule(_get_forecast_time(state.plan.exchange_time), station_id)


def _create_schedule(exchange_time: ExchangeTime | None, station_id: str | None) -> SyncSchedule | None:
    if exchange_time:
        with suppress(InputError):
            return SyncSchedule(exchange_time, station_id)
    return None


def is_forecast_call_due(state: SignalState, station_id: str, now_s: float) -> bool:
    """Return whether the forecast time has come since the last sync."""
    schedule = create_forecast_schedule(state, station_id)
    return schedule is not None and state.synced_at_s < schedule.get_previous_time_s(now_s)


def compute_forecast_due_s(exchange_time: ExchangeTime | None, now_s: float) -> float:
    """Return the time since which the coordinator should have received each sharing station's forecast."""
    if exchange_time is None:
        return now_s - DAY_S - LATE_AFTER_S
    latest_s = now_s - exchange_time.spread_min * 60 - LATE_AFTER_S
    call_times = filter(None, (exchange_time, _get_forecast_time(exchange_time)))
    return max(SyncSchedule(each, None).get_previous_time_s(latest_s) for each in call_times) - LATE_AFTER_S


def _get_forecast_time(exchange_time: ExchangeTime | None) -> ExchangeTime | None:
    if exchange_time is None or exchange_time.forecast_minute_of_day is None:
        return None
    return replace(exchange_time, minute_of_day=exchange_time.forecast_minute_of_day)


def list_late_signals(state: SignalState, sync_time_s: float) -> list[str]:
    """Return the signals that end within a day of `sync_time_s`, and have not been extended since then."""
    ending = {name: each for name, each in state.coverage.items() if abs(each.until_s - sync_time_s) < DAY_S}
    return [name for name, coverage in ending.items() if coverage.since_s < sync_time_s]


def is_sync_due(state: SignalState, station_id: str, shares_forecast: bool, now_s: float) -> bool:
    """Return whether to send a sync request now, even if no round is due."""
    if shares_forecast != state.has_shared:
        return True
    if not state.get_fleet_series() and not shares_forecast:
        return False
    schedule = create_sync_schedule(state, station_id)
    if schedule is None:
        return not state.synced_at_s
    sync_time_s = schedule.get_previous_time_s(now_s)
    attempts_s = [sync_time_s]
    if list_late_signals(state, sync_time_s):
        attempts_s += [sync_time_s + delay_s for delay_s in RETRY_DELAYS_S]
    has_clock_jumped_back = state.synced_at_s > now_s + DAY_S
    return has_clock_jumped_back or any(state.synced_at_s < attempt_s <= now_s for attempt_s in attempts_s)
