"""Reads the charging sessions and the known limits of all meters and imports that are in use.

They are stored with their history entries, and so are dropped, restored and erased with them.
"""

import math
import time
from collections.abc import Hashable, Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fedgame_edge.schema.history import Entry, Erasure, ImportEntry, MeterEntry
from fedgame_edge.storage import imports
from fedgame_edge.storage.catalog import Catalog, read_revision
from fedgame_edge.storage.load import LoadStore
from fedgame_edge.storage.meter_events import MeterEvents
from fedgame_edge.timeseries.imports.deduplication import SessionGroup, merge_session_groups
from fedgame_edge.timeseries.load_series import DAY_S
from fedgame_edge.timeseries.meters import session_detection
from fedgame_edge.timeseries.meters.readings import NO_LIMIT, OCPP_SOURCE, ReadingKind
from fedgame_edge.timeseries.meters.session_detection import MAX_OPEN_S, States, concatenate_limits
from fedgame_edge.timeseries.resampling import MAX_SESSION_S
from fedgame_edge.timeseries.sessions import LimitPeriods, Sessions
from fedgame_edge.timeseries.slot_series import SlotSeries

_MAX_REREAD_SHIFT_S = 26 * 3600  # of a log that is read again in another time zone
_IMPORT_CURRENT_S = 3600  # how long after its end an imported log's open sessions are assumed to be open


class MeterRecord(NamedTuple):
    entry: MeterEntry
    events: MeterEvents
    states: States
    load: SlotSeries | None  # only for a connector


class SessionStore:
    def __init__(self, load: LoadStore) -> None:
        self._load = load
        self._database = load.database

    def get_version(self) -> Hashable:
        """Return a key that changes when a session opens or closes or a limit changes, and not with each reading."""
        with self._database.lock:
            versions = ((entry.id, events.get_version()) for entry, events in self._load.list_events())
            return read_revision(self._database), *(version for version in versions if version[1])

    def read_sessions(self, start_s: float, end_s: float, as_of_s: float | None = None) -> Sessions:
        """Return the sessions that overlap the span, sorted by plug-in, as known at `as_of_s` (default: now)."""
        as_of_s = time.time() if as_of_s is None else as_of_s
        end_s = min(end_s, as_of_s)
        groups: dict[str, list[SessionGroup]] = {}  # by source. A source does not duplicate its own sessions
        with self._database.lock:
            entries = self._load.get_catalog()
            erasures = entries.get_erasures()

            def add_sessions(source: str, entry: Entry, sessions: Sessions, stations: list[str]) -> None:
                if not stations:
                    return
                is_kept = ~_find_erased_sessions(sessions, entry, erasures)
                group = SessionGroup(sessions.select_rows(is_kept), np.array(stations, object)[is_kept])
                groups.setdefault(source, []).append(group)

            for entry, events, states, load in self.iterate_meters(start_s, as_of_s):
                parts = [_remove_superseded(events.read_sessions(start_s - MAX_SESSION_S, end_s)[0], entry, entries)]
                if load is not None:
                    parts.append(session_detection.detect_sessions(states, load, entry.step_s, as_of_s))
                station = entry.name.rpartition("/")[0] if entry.source == OCPP_SOURCE.id else ""
                for sessions in parts:
                    add_sessions(entry.source, entry, sessions, [station] * len(sessions.energy_kwh))
            for imported in reversed(_list_imports_in_use(entries, start_s, end_s)):
                if imported.are_sessions:  # the import has already deduplicated these
                    sessions = imports.read_stays(self._database, entries, imported, start_s - MAX_SESSION_S, end_s)
                    add_sessions("exports", imported, sessions, [""] * len(sessions.energy_kwh))
                else:
                    log_sessions, stations = self._read_log_sessions(imported, entries, start_s, as_of_s)
                    add_sessions(f"import {imported.id}", imported, log_sessions, stations)
        sessions = merge_session_groups(list(groups.values()))
        sessions.is_open[sessions.plugged_in_s < as_of_s - MAX_OPEN_S] = 0
        last_s = np.fmax.reduce([sessions.plugged_in_s, sessions.unplugged_s, sessions.charging_end_s])
        is_in_span = (sessions.plugged_in_s < end_s) & ((last_s >= start_s) | (sessions.is_open > 0))
        return sessions.select_rows(is_in_span).truncate_sessions(as_of_s)

    def read_limits(self, start_s: float, end_s: float) -> LimitPeriods:
        """Return the limits and the throttled periods that overlap the span, clipped to it and sorted by start."""
        parts = []
        with self._database.lock:
            entries = self._load.get_catalog()
            erasures = entries.get_erasures()
            for entry, _, states, load in self.iterate_meters(start_s, end_s):
                if states.keys() <= {ReadingKind.PLUG_STATE}:
                    continue
                found = [_list_throttled_periods(states)]
                if load is not None:
                    found.append(session_detection.detect_throttling(states, load, min(end_s, time.time())))
                if ReadingKind.LIMIT_KW in states and not any(map(entry.is_superseded_by, entries.get_meters())):
                    periods = session_detection.list_periods(states, ReadingKind.LIMIT_KW)
                    if entry.retired:  # nothing will lift its last limit
                        periods.end_s[-1] = states[ReadingKind.LIMIT_KW][0, -1]
                    found.append(_select_periods(periods, periods.limit_kw < NO_LIMIT))
                parts.append(_cut_erasures(concatenate_limits(found), entry, erasures))
            for imported in _list_imports_in_use(entries, start_s, end_s):
                states = MeterEvents(self._database, imported.id).read_states(start_s, end_s)
                parts.append(_cut_erasures(_list_throttled_periods(states), imported, erasures))
        limits = clip_periods(concatenate_limits(parts), start_s, end_s)
        return _select_periods(limits, np.argsort(limits.start_s, kind="stable"))

    def iterate_meters(self, start_s: float, end_s: float) -> Iterator[MeterRecord]:
        """Yield each meter with its states in the span. The caller must hold the database lock."""
        start_s -= MAX_OPEN_S
        meters = [(entry, events, events.read_states(start_s, end_s)) for entry, events in self._load.list_events()]
        connectors = [entry for entry, _, states in meters if ReadingKind.PLUG_STATE in states and entry.end_s]
        loads = {}
        if connectors:
            from_s = int(max(start_s, min(entry.start_s for entry in connectors)) // DAY_S * DAY_S)
            until_s = int(min(end_s, max(entry.end_s for entry in connectors) + DAY_S) // DAY_S + 1) * DAY_S
            if from_s < until_s:  # the site's load also covers several weeks before the requested start
                site = self._load.get_site_load(min(from_s + MAX_OPEN_S + DAY_S, until_s), until_s)
                loads = {meter.entry.id: meter.series.get_view(from_s, until_s) for meter in site.meters}
        for entry, events, states in meters:
            yield MeterRecord(entry, events, states, loads.get(entry.id) if ReadingKind.PLUG_STATE in states else None)

    def _read_log_sessions(
        self, entry: ImportEntry, entries: Catalog, start_s: float, as_of_s: float
    ) -> tuple[Sessions, list[str]]:
        """Return the sessions of an imported OCPP log, and the station of each."""
        sessions, parts = MeterEvents(self._database, entry.id).read_sessions(start_s - MAX_SESSION_S, as_of_s)
        if as_of_s > entry.end_s + _IMPORT_CURRENT_S:
            sessions.is_open[:] = 0
        active_parts = set(range(len(entry.stations))) - entry.find_replaced_parts(entries.get_imports())
        is_active = np.isin(parts, list(active_parts))
        return sessions.select_rows(is_active), [entry.stations[int(part)] for part in parts[is_active]]


def _list_imports_in_use(entries: Catalog, start_s: float, end_s: float) -> list[ImportEntry]:
    all_imports = entries.get_imports()
    nearby = [
        each for each in all_imports if each.start_s - MAX_SESSION_S < end_s and each.end_s > start_s - MAX_SESSION_S
    ]
    return [entry for entry in nearby if entry.is_in_use(all_imports)]


def _remove_superseded(sessions: Sessions, entry: MeterEntry, entries: Catalog) -> Sessions:
    """Remove the sessions that a later revision of the meter's log has read again."""
    if not len(sessions.energy_kwh):
        return sessions
    starts_s = [each.start_s for each in entries.get_meters() if each.end_s and entry.is_superseded_by(each)]
    return sessions.select_rows(sessions.plugged_in_s < min(starts_s, default=math.inf) - _MAX_REREAD_SHIFT_S)


def _list_erased_spans_s(entry: Entry, erasures: list[Erasure]) -> list[tuple[float, float]]:
    """An erasure does not apply to a later import."""
    return [(each.start_s, each.end_s) for each in erasures if each.id > entry.id or isinstance(entry, MeterEntry)]


def _find_erased_sessions(sessions: Sessions, entry: Entry, erasures: list[Erasure]) -> NDArray[np.bool_]:
    """Return the sessions that charged during an erasure."""
    end_s = np.fmax(np.fmin(sessions.charging_end_s, sessions.unplugged_s), sessions.plugged_in_s + 1)
    is_erased = np.zeros(len(end_s), bool)
    for erased_from_s, erased_until_s in _list_erased_spans_s(entry, erasures):
        is_erased |= (sessions.plugged_in_s < erased_until_s) & (end_s > erased_from_s)
    return is_erased


def _cut_erasures(periods: LimitPeriods, entry: Entry, erasures: list[Erasure]) -> LimitPeriods:
    for start_s, end_s in _list_erased_spans_s(entry, erasures):
        periods = concatenate_limits([clip_periods(periods, 0, start_s), clip_periods(periods, end_s, math.inf)])
    return periods


def _list_throttled_periods(states: States) -> LimitPeriods:
    start_s, end_s, is_throttled = session_detection.list_periods(states, ReadingKind.THROTTLED)
    return _select_periods(LimitPeriods(start_s, end_s, np.full(len(start_s), np.nan)), is_throttled > 0)


def clip_periods(periods: LimitPeriods, start_s: float, end_s: float) -> LimitPeriods:
    clipped = periods._replace(start_s=periods.start_s.clip(min=start_s), end_s=periods.end_s.clip(max=end_s))
    return _select_periods(clipped, clipped.start_s < clipped.end_s)


def _select_periods(periods: LimitPeriods, selection: NDArray[np.bool_] | NDArray[np.intp]) -> LimitPeriods:
    return LimitPeriods(*(column[selection] for column in periods))
