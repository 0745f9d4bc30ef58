"""Stores the states and whole sessions that a source reports. They arrive as readings, through the write-ahead log.

A row is small and is only appended, so a log checkpoint rewrites few pages. Applying a reading twice changes nothing.
"""

import math
import sqlite3
from collections.abc import Iterable

import numpy as np

from fedgame_edge.schema.history import MeterEntry
from fedgame_edge.timeseries.imports.validation import MIN_OUTLIER_GAP_S
from fedgame_edge.timeseries.load_series import DAY_S
from fedgame_edge.timeseries.meters.readings import EVENT_STATE_KINDS, LIMIT_KINDS, SESSION_FIELD_KINDS, ReadingKind
from fedgame_edge.timeseries.resampling import MAX_SESSION_S, SLOT_S, Floats, Slots, Spans, add_idle_span
from fedgame_edge.timeseries.sessions import LimitPeriods, Sessions
from fedgame_edge.timeseries.slot_series import SlotSeries
from fedgame_edge.util.sqlite import Database

TABLES = (
    "CREATE TABLE meter_states (entry INTEGER, kind INTEGER, time_s REAL, value REAL,"
    " PRIMARY KEY (entry, kind, time_s)) WITHOUT ROWID",
    # `number` distinguishes the sessions that have one plug-in time. An unknown value is NULL.
    "CREATE TABLE whole_sessions (entry INTEGER, time_s REAL, number INTEGER, unplugged_s REAL, charging_end_s REAL,"
    " kwh REAL, max_kw REAL, is_open REAL, connector REAL, PRIMARY KEY (entry, time_s, number)) WITHOUT ROWID",
)
TABLE_NAMES = ("meter_states", "whole_sessions")
_SESSION_COLUMNS = ("time_s", "unplugged_s", "charging_end_s", "kwh", "max_kw", "is_open", "connector")
_SESSIONS_QUERY = (
    f"SELECT {', '.join(f'CAST({name} AS REAL)' for name in _SESSION_COLUMNS)} FROM whole_sessions"
    " WHERE entry = ? AND time_s BETWEEN ? AND ?"
)
_LAST_STATE_QUERY = "SELECT max(time_s) FROM meter_states WHERE entry = ?1 AND kind = ?2 AND time_s <= ?3"
_STATES_QUERY = " UNION ALL ".join(
    f"SELECT kind, CAST(time_s AS REAL), CAST(value AS REAL) FROM meter_states WHERE entry = ?1 AND kind = {kind:d}"
    f" AND time_s BETWEEN coalesce(({_LAST_STATE_QUERY.replace('?2', f'{kind:d}')}), 0) AND ?2"
    for kind in EVENT_STATE_KINDS
)
_MIN_SESSION_S = 60
SessionRow = tuple[float, ...]  # the fields of `Sessions`, and a number for the connector; 0 if it has no name


class MeterEvents:
    """An entry's stored states and sessions, overlaid with the uncommitted ones."""

    def __init__(self, database: Database, entry_id: int) -> None:
        self._database = database
        self._entry_id = entry_id
        self._states: dict[ReadingKind, Floats] = {}
        self._sessions: dict[float, list[SessionRow]] = {}  # all sessions of each plug-in time that has changed
        self._changed_span_s = math.inf, -math.inf

    def add_rows(self, table: Floats) -> None:
        """Apply the (kind, time_s, value) rows of the kinds that are events, in order of arrival."""
        kinds = table[:, 0]
        if kinds.min(initial=0) > ReadingKind.PLUG_STATE:
            return
        for kind in EVENT_STATE_KINDS:
            if np.any(kinds == kind):
                rows = _keep_last_arrivals(table[kinds == kind, 1:].T)
                self._states[kind] = _downsample_limits(rows) if kind in LIMIT_KINDS else rows
        fields: dict[float, float] = {}
        for kind, time_s, value in table[np.isin(kinds, SESSION_FIELD_KINDS)].tolist():
            fields[kind] = value
            if kind == ReadingKind.SESSION_KWH:
                unplugged_s, end_s, max_kw, connector, kwh = (
                    fields.get(each, math.nan) for each in SESSION_FIELD_KINDS
                )
                self._add_session((time_s, unplugged_s, end_s, kwh, max_kw, float(math.isnan(unplugged_s)), connector))
                fields = {}

    def _add_session(self, new: SessionRow) -> None:
        """Replace the session of the same connector and plug-in time. With no connector: an open or an equal one."""
        time_s, connector = new[0], new[-1]
        if time_s not in self._sessions:
            self._sessions[time_s] = list(map(tuple, self._read_stored_sessions(time_s, time_s).tolist()))
        rows = self._sessions[time_s]

        def is_replaced(old: SessionRow) -> bool:
            return old[-1] == connector and bool(connector or old[5] or (old[1], old[3]) == (new[1], new[3]))

        last_s = np.nanmax([row[:3] for row in (*rows, new)])
        self._changed_span_s = min(self._changed_span_s[0], time_s), max(self._changed_span_s[1], float(last_s))
        rows[:] = [*(row for row in rows if not is_replaced(row)), new]

    def read_states(self, start_s: float, end_s: float) -> dict[ReadingKind, Floats]:
        """Return [2, n] of times and values for each kind that the entry has, including the state at `start_s`."""
        states = {}
        stored = np.array(self._database.query(_STATES_QUERY, self._entry_id, end_s, start_s), float).reshape(-1, 3).T
        for kind in map(ReadingKind, {*map(int, stored[0].tolist()), *self._states}):
            rows = stored[1:, stored[0] == kind]
            rows = _keep_last_arrivals(np.concatenate([rows, self._states.get(kind, rows[:, :0])], 1))
            states[kind] = rows[:, (rows[0] <= end_s) & ~np.isnan(rows[1])]
        return {kind: rows for kind, rows in states.items() if rows.size}

    def get_version(self) -> bytes:
        """Return a key that changes with each uncommitted session, plug-in, unplugging or change of the site's limit.

        It is empty if there are none. A connector's limits are excluded, because a charger may report them constantly.
        """
        parts = [np.array(rows) for rows in self._sessions.values()]
        for kind in self._states.keys() & {ReadingKind.PLUG_STATE, ReadingKind.LIMIT_KW}:
            values = self._states[kind][1]
            parts.append(values[np.diff(values, prepend=np.nan) != 0])
        return b"".join(part.tobytes() for part in parts)

    def read_sessions(self, start_s: float, end_s: float) -> tuple[Sessions, Floats]:
        """Return the sessions that were plugged in from `start_s` to `end_s`, and the connector of each."""
        stored = self._read_stored_sessions(start_s, end_s)
        changed = [row for time_s, rows in self._sessions.items() if start_s <= time_s <= end_s for row in rows]
        if self._sessions:
            stored = stored[~np.isin(stored[:, 0], list(self._sessions))]
        *columns, connectors = np.concatenate([stored, np.reshape(changed, (-1, len(_SESSION_COLUMNS)))]).T
        return Sessions(*columns), connectors

    def _read_stored_sessions(self, start_s: float, end_s: float) -> Floats:
        rows = self._database.query(_SESSIONS_QUERY, self._entry_id, start_s, end_s)
        return np.array(rows, float).reshape(-1, len(_SESSION_COLUMNS))

    def compute_session_load(self, entry: MeterEntry) -> dict[int, SlotSeries]:
        """Return the load of each day that the new sessions change, and extend the span of `entry`."""
        if not self._sessions:
            return {}
        margin_s = MIN_OUTLIER_GAP_S + MAX_SESSION_S
        sessions, _ = self.read_sessions(self._changed_span_s[0] - margin_s, self._changed_span_s[1] + margin_s)
        sessions = sessions.select_rows(~np.isnan(np.fmin(sessions.unplugged_s, sessions.charging_end_s)))
        if not len(sessions.energy_kwh):
            return {}
        start_s, unplugged_s, end_s, kwh, max_kw, _ = sessions.select_rows(np.argsort(sessions.plugged_in_s))
        end_s = np.where(np.isnan(end_s), np.fmin(unplugged_s, start_s + 3600 * kwh / max_kw), end_s)
        spans = Spans(start_s, np.maximum(end_s, start_s + _MIN_SESSION_S), kwh)
        busy_until_s = np.maximum.accumulate(np.fmax(unplugged_s, spans.end_s))
        is_first = np.append(True, start_s[1:] - busy_until_s[:-1] > MIN_OUTLIER_GAP_S)  # a longer gap is unknown
        for from_s, until_s in np.transpose([start_s[is_first], busy_until_s[np.roll(is_first, -1)]]).tolist():
            spans = add_idle_span(spans, from_s // 3600 * 3600, until_s)
        # The idle time since the previous session, and until the next, may have become known.
        first_s = start_s[start_s < self._changed_span_s[0]].max(initial=0) or self._changed_span_s[0]
        last_s = min(start_s[start_s > self._changed_span_s[1]], default=self._changed_span_s[1]) + _MIN_SESSION_S
        days = range(int(first_s // DAY_S), int(last_s // DAY_S) + 1)
        slots = Slots.from_spans(spans, days.start * DAY_S, days.stop * DAY_S)
        series = SlotSeries.from_slots(slots.fill_partial_slots())
        entry.start_s = min(entry.start_s or math.inf, float(start_s[0]))
        entry.end_s = max(entry.end_s, float(busy_until_s[-1]))
        return {day: series.get_view(day * DAY_S, (day + 1) * DAY_S) for day in days}

    def save_changes(self, connection: sqlite3.Connection) -> None:
        for kind, rows in self._states.items():
            _write_states(connection, self._entry_id, kind, rows.T.tolist())
        for time_s, sessions in self._sessions.items():
            connection.execute("DELETE FROM whole_sessions WHERE entry = ? AND time_s = ?", (self._entry_id, time_s))
            write_sessions(connection, self._entry_id, sessions)


def write_sessions(connection: sqlite3.Connection, entry_id: int, rows: Iterable[SessionRow]) -> None:
    numbered = ((entry_id, row[0], number, *row[1:]) for number, row in enumerate(rows))
    connection.executemany("REPLACE INTO whole_sessions VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)", numbered)


def write_throttled_periods(connection: sqlite3.Connection, entry_id: int, periods: LimitPeriods) -> None:
    """Store the union of `periods`, which may overlap."""
    time_s = np.unique([periods.start_s, periods.end_s])
    started, ended = (np.searchsorted(np.sort(edges_s), time_s, "right") for edges_s in periods[:2])
    rows = np.stack([time_s, started > ended])
    _write_states(connection, entry_id, ReadingKind.THROTTLED, rows[:, np.diff(rows[1], prepend=0) != 0].T.tolist())


def _write_states(connection: sqlite3.Connection, entry_id: int, kind: int, rows: list[list[float]]) -> None:
    connection.executemany("REPLACE INTO meter_states VALUES (?, ?, ?, ?)", ((entry_id, kind, *row) for row in rows))


def delete_states_before(connection: sqlite3.Connection, cutoff_s: float, kinds: Iterable[ReadingKind]) -> None:
    """Delete the states of `kinds` that had ended by `cutoff_s`."""
    statement = f"DELETE FROM meter_states WHERE entry = ?1 AND kind = ?2 AND time_s < ({_LAST_STATE_QUERY})"
    entry_ids = [entry_id for (entry_id,) in connection.execute("SELECT DISTINCT entry FROM meter_states")]
    connection.executemany(statement, [(entry_id, kind, cutoff_s) for kind in kinds for entry_id in entry_ids])


def _keep_last_arrivals(rows: Floats) -> Floats:
    """Sort [2, n] by time. For equal times, the last to arrive wins."""
    newest_first = rows[:, ::-1]
    return np.asarray(newest_first[:, np.unique(newest_first[0], return_index=True)[1]])


def _downsample_limits(rows: Floats) -> Floats:
    """Keep the lowest and the last limit of each slot, because a load manager may send one every second."""
    slot = rows[0] // SLOT_S
    is_kept = np.diff(slot, append=np.inf) > 0
    is_kept[np.lexsort((rows[1], slot))[np.diff(slot, prepend=-np.inf) > 0]] = True
    return np.asarray(rows[:, is_kept])
