"""Stores signal values, in one record per series and week. The coordinator uses `SignalValues` too.

A known past value is final, even if the coordinator later sends another or withdraws the signal. Gaps can be filled,
and future values can be corrected. On a station, a local value takes precedence over the fleet's.
"""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fedgame_edge.protocol import codecs
from fedgame_edge.schema.federation import SignalCoverage, SignalState
from fedgame_edge.schema.signals import (
    FUTURE_HOURS,
    MIN_STEP_S,
    PAST_HOURS,
    SIGNAL_CHANNEL_COUNT,
    SavedWeek,
    SignalPlan,
    SignalSegment,
    SignalSyncResponse,
    SignalWeek,
)
from fedgame_edge.timeseries.load_series import DAY_S, WEEK_S
from fedgame_edge.timeseries.signal_series import HOUR_S, Signal, check_name_case_conflict, validate_name
from fedgame_edge.util import serialization
from fedgame_edge.util.errors import InputError, MessageError
from fedgame_edge.util.serialization import Vector
from fedgame_edge.util.sqlite import CorruptDataError, Database

log = logging.getLogger(__name__)

RECORD_PREFIX = "signal values "
MAX_AHEAD_DAYS = 400
_SLOTS_PER_WEEK = WEEK_S // MIN_STEP_S
_HOURS_PER_WEEK = WEEK_S // HOUR_S
_MAX_WEEK = 99_999
MAX_WITHDRAWN_SIGNALS = 16  # signals whose past values are kept after the fleet withdraws them
_FLEET_PREFIX = "fleet "
_SITE_PREFIX = "site "


class MergeResult(NamedTuple):
    changed_from_s: int  # both are 0 if nothing changed
    changed_until_s: int
    changed_hours: float
    refused_hours: float  # past hours whose new values were rejected because they differ from the final values


class SignalValues:
    def __init__(self, database: Database, series: str) -> None:
        self._database = database
        self._series = series

    def merge_signal(self, signal: Signal, now_s: float) -> MergeResult:
        """Merge `signal` into the stored values. NaN leaves a stored value unchanged."""
        weeks = range(signal.start_s // WEEK_S, -(-signal.end_s // WEEK_S))
        changed_s = [np.zeros(0, np.int64)]
        refused_slots = 0
        with self._database.transaction():
            stored = self._read_weeks(weeks.start, weeks.stop)
            for week in weeks:
                times_s = _get_slot_times_s(week)
                old = stored[week].to_slots() if week in stored else np.full(_SLOTS_PER_WEEK, np.nan, np.float32)
                new = signal.get_values_at(times_s)
                differs = ~np.isnan(new) & (new != old)
                is_final = (times_s < now_s) & ~np.isnan(old)
                changes = differs & ~is_final
                refused_slots += int(np.count_nonzero(differs & is_final))
                if changes.any():
                    self._write_week(week, np.where(changes, new, old))
                    changed_s.append(times_s[changes])
        slots_s = np.concatenate(changed_s)
        refused_hours = refused_slots * MIN_STEP_S / HOUR_S
        if not len(slots_s):
            return MergeResult(0, 0, 0, refused_hours)
        changed_hours = len(slots_s) * MIN_STEP_S / HOUR_S
        return MergeResult(int(slots_s[0]), int(slots_s[-1]) + MIN_STEP_S, changed_hours, refused_hours)

    def read_hourly_means(self, start_s: float, end_s: float) -> Signal:
        """Return the means of whole UTC hours, for the stored part of the span."""
        stored = self._read_weeks(max(0, int(start_s // WEEK_S)), int(end_s // WEEK_S) + 1)
        if not stored:
            return Signal.create_empty(self._series)
        first = min(stored)
        means = np.full((max(stored) + 1 - first, _HOURS_PER_WEEK), np.nan, np.float32)
        for week, content in stored.items():
            means[week - first] = content.values.reshape(_HOURS_PER_WEEK, -1).mean(1, np.float64)
        return Signal(self._series, first * WEEK_S, HOUR_S, means.ravel()).slice_by_time(start_s, end_s).trim_gaps()

    def get_span_s(self) -> tuple[int, int] | None:
        """Return the span from the first known value to the end of the last, or None."""
        weeks = self._list_weeks()
        known_s = [
            _get_slot_times_s(week)[~np.isnan(content.to_slots())]
            for end in weeks[:1] + weeks[-1:]
            for week, content in self._read_weeks(end, end + 1).items()
        ]
        return (int(known_s[0][0]), int(known_s[-1][-1]) + MIN_STEP_S) if known_s else None

    @contextmanager
    def track_changes(self) -> Iterator[list[SavedWeek]]:
        """Yield a list that, after the block, holds the previous content of each week that the block changed."""
        saved_weeks: list[SavedWeek] = []
        with self._database.transaction():
            before = self._read_weeks(0, _MAX_WEEK)
            yield saved_weeks
            after = self._read_weeks(0, _MAX_WEEK)
        for week in sorted(before.keys() | after.keys()):
            if serialization.pack_record(before.get(week)) != serialization.pack_record(after.get(week)):
                saved_weeks.append(SavedWeek(week, before.get(week)))

    def restore_weeks(self, saved_weeks: list[SavedWeek]) -> None:
        with self._database.transaction():
            for saved in saved_weeks:
                if saved.content is None:
                    self._delete_weeks(saved.week, saved.week + 1)
                else:
                    self._database.put_record(self._get_record_name(saved.week), saved.content)

    def delete_values_from(self, from_s: float) -> None:
        with self._database.transaction():
            for week, content in self._read_weeks(int(from_s // WEEK_S), _MAX_WEEK).items():
                is_kept = _get_slot_times_s(week) < from_s
                self._write_week(week, np.where(is_kept, content.to_slots(), np.float32(np.nan)))

    def delete_values(self) -> None:
        self._delete_weeks(0, _MAX_WEEK)

    def prune_values(self, keep_days: int, now_s: float) -> None:
        """Keep `keep_days` before `now_s` or the newest week, whichever is earlier: a clock jump deletes nothing."""
        weeks = self._list_weeks()
        if weeks:
            first_kept = int(min(now_s, weeks[-1] * WEEK_S) - keep_days * DAY_S) // WEEK_S
            if weeks[0] < first_kept:
                self._delete_weeks(0, first_kept)

    def _get_record_name(self, week: int) -> str:
        return f"{RECORD_PREFIX}{self._series}/{week:05d}"

    def _list_weeks(self) -> list[int]:
        query = "SELECT name FROM records WHERE name >= ? AND name < ? ORDER BY name"
        rows = self._database.query(query, *map(self._get_record_name, (0, _MAX_WEEK)))
        return [int(name[-5:]) for (name,) in rows]

    def _read_weeks(self, first_week: int, end_week: int) -> dict[int, SignalWeek]:
        """Return the weeks in the range. A corrupt week is omitted, so that forecasts continue without it."""
        query = "SELECT name, value FROM records WHERE name >= ? AND name < ?"
        weeks = {}
        for name, value in self._database.query(query, *map(self._get_record_name, (first_week, end_week))):
            with suppress(ValueError):
                weeks[int(name[-5:])] = serialization.unpack_record(SignalWeek, value)
        return weeks

    def _write_week(self, week: int, slots: Vector) -> None:
        if np.isnan(slots).all():
            self._delete_weeks(week, week + 1)
        else:
            self._database.put_record(self._get_record_name(week), SignalWeek.from_slots(slots))

    def _delete_weeks(self, first_week: int, end_week: int) -> None:
        with self._database.transaction() as connection:
            names = (self._get_record_name(first_week), self._get_record_name(end_week))
            connection.execute("DELETE FROM records WHERE name >= ? AND name < ?", names)


def check_signal_end(signal: Signal, now_s: float) -> None:
    if signal.end_s > now_s + MAX_AHEAD_DAYS * DAY_S:
        raise InputError(f"the signal ends more than {MAX_AHEAD_DAYS} days ahead: check its timestamps")


def list_stored_series(database: Database, prefix: str = "") -> list[str]:
    """Return the names of the stored series that start with `prefix`, with that prefix removed."""
    names = database.list_record_names(RECORD_PREFIX + prefix)
    return sorted({name.removeprefix(RECORD_PREFIX + prefix).rpartition("/")[0] for name in names})


def _get_slot_times_s(week: int) -> NDArray[np.int64]:
    return week * WEEK_S + MIN_STEP_S * np.arange(_SLOTS_PER_WEEK, dtype=np.int64)


class SignalStore:
    def __init__(self, database: Database) -> None:
        self._database = database

    def read_state(self) -> SignalState:
        with suppress(CorruptDataError):  # forecasts use no signals until the repair
            return self._database.get_record("signals", SignalState) or SignalState()
        return SignalState()

    @contextmanager
    def edit_state(self) -> Iterator[SignalState]:
        """Yield the state, and save it in the same transaction, because other processes may update it concurrently."""
        with self._database.transaction():
            state = self._database.get_record("signals", SignalState) or SignalState()
            before = serialization.pack_record(state)
            yield state
            state.assign_indices()
            if serialization.pack_record(state) != before:
                self._database.put_record("signals", state)

    def get_fleet_values(self, name: str) -> SignalValues:
        return SignalValues(self._database, _FLEET_PREFIX + name)

    def get_local_values(self, name: str) -> SignalValues:
        return SignalValues(self._database, _SITE_PREFIX + name)

    def read_hourly_means(self, state: SignalState, name: str, start_s: float, end_s: float) -> Signal:
        empty = Signal.create_empty(name)
        fleet = (
            self.get_fleet_values(name).read_hourly_means(start_s, end_s) if name in state.get_fleet_series() else empty
        )
        local = self.get_local_values(name).read_hourly_means(start_s, end_s) if name in state.site_names else empty
        if not len(local.values) or not len(fleet.values):
            return local if len(local.values) else fleet
        times_s = np.arange(min(local.start_s, fleet.start_s), max(local.end_s, fleet.end_s), HOUR_S)
        values = local.get_values_at(times_s)
        return Signal(name, int(times_s[0]), HOUR_S, np.where(np.isnan(values), fleet.get_values_at(times_s), values))

    def merge_local_signal(self, signal: Signal, now_s: float) -> MergeResult:
        check_signal_end(signal, now_s)
        with self.edit_state() as state:
            _add_local_name(state, signal.name)
            merged = self.get_local_values(signal.name).merge_signal(signal, now_s)
            state.revision += merged.changed_hours > 0
        return merged

    def register_local_signal(self, name: str) -> None:
        """Declare that the site will supply the signal `name`, so that missing values cause a warning."""
        with self.edit_state() as state:
            _add_local_name(state, name)

    def remove_local_signal(self, name: str) -> None:
        with self.edit_state() as state:
            if name not in state.site_names:
                raise InputError(f"this site supplies no signal {name!r:.60}")
            state.site_names.remove(name)
            state.revision += 1
            self.get_local_values(name).delete_values()

    def apply_sync_response(self, response: SignalSyncResponse, now_s: float, final_until_s: float) -> None:
        with self.edit_state() as state:
            if response.plan is not None:
                self._apply_plan(state, response.plan, final_until_s)
            for segment in response.segments:
                is_contiguous = segment.base_cursor in (b"", state.cursors.get(segment.name))
                if segment.name in state.get_fleet_series() and is_contiguous:
                    self._apply_segment(state, segment, now_s, final_until_s)

    def reset_sync_state(self) -> None:
        """Make the coordinator resend all values, after a repair that may have lost some."""
        with self.edit_state() as state:
            state.cursors = {}
            state.synced_at_s = 0
            stored = list_stored_series(self._database, _SITE_PREFIX)
            state.site_names = list(dict.fromkeys([*state.site_names, *stored]))

    def delete_fleet_signals(self) -> None:
        """Delete all fleet signals, because another fleet may use the same names for different series."""
        with self.edit_state() as state:
            state.plan = SignalPlan()
            state.cursors = {}
            state.coverage = {}
            state.synced_at_s = 0
            state.has_shared = False
            state.is_forecast_pending = False
            for name in list_stored_series(self._database, _FLEET_PREFIX):
                self.get_fleet_values(name).delete_values()

    def prune_values(self, keep_days: int, now_s: float) -> None:
        for each in list_stored_series(self._database):
            SignalValues(self._database, each).prune_values(keep_days, now_s)

    def _apply_plan(self, state: SignalState, plan: SignalPlan, final_until_s: float) -> None:
        try:
            for channel in plan.channels:
                if channel.name:
                    validate_name(channel.name)
        except InputError as error:
            log.warning("ignored the fleet's list of signals: %s", error)
            return
        for name in state.site_names:
            try:
                check_name_case_conflict(name, [channel.name for channel in plan.channels], "signal in the fleet named")
            except InputError as error:
                log.warning("the site's own signal is learned apart from the fleet's, since %s", error)
        before = state.get_fleet_series()
        state.plan = plan
        after = state.get_fleet_series()
        state.revision += 1
        for name, series_before in before.items():
            if after.get(name) != series_before:  # it was withdrawn, or the station's group has changed
                self.get_fleet_values(name).delete_values_from(_ceil_to_hour_s(final_until_s))
                state.cursors.pop(name, None)
                state.coverage.pop(name, None)
        withdrawn = [name for name in list_stored_series(self._database, _FLEET_PREFIX) if name not in after]
        withdrawn.sort(key=self._get_fleet_end_s, reverse=True)
        for name in withdrawn[MAX_WITHDRAWN_SIGNALS:]:
            self.get_fleet_values(name).delete_values()

    def _apply_segment(self, state: SignalState, segment: SignalSegment, now_s: float, final_until_s: float) -> None:
        try:
            values = codecs.decode_series(segment.values, PAST_HOURS + FUTURE_HOURS)
            signal = Signal(segment.name, segment.hour * HOUR_S, HOUR_S, values)
            check_signal_end(signal, final_until_s)
        except (MessageError, InputError) as error:
            log.warning("ignored values of the signal %r: %s", segment.name, error)
            return
        self.get_fleet_values(segment.name).merge_signal(signal, _ceil_to_hour_s(final_until_s))
        state.cursors[segment.name] = segment.cursor
        state.revision += 1
        end_s = self._get_fleet_end_s(segment.name)
        if segment.name not in state.coverage or end_s > state.coverage[segment.name].until_s:
            state.coverage[segment.name] = SignalCoverage(end_s, now_s)

    def _get_fleet_end_s(self, name: str) -> int:
        span_s = self.get_fleet_values(name).get_span_s()
        return span_s[1] if span_s else 0


def _add_local_name(state: SignalState, name: str) -> None:
    if validate_name(name) in state.site_names:
        return
    known_names = [*state.site_names, *(channel.name for channel in state.get_listings())]
    state.site_names.append(check_name_case_conflict(name, known_names, "signal"))
    state.assign_indices()
    if name not in state.indices:
        raise InputError(f"cannot add {name!r}: a station takes {SIGNAL_CHANNEL_COUNT} signals, including the fleet's")


def _ceil_to_hour_s(time_s: float) -> float:
    return -(-time_s // HOUR_S) * HOUR_S
