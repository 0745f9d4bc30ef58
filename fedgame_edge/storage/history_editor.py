"""Transactional edits of the load history: import, drop, erase, retire, prune and reconcile."""

import itertools
import sqlite3
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from fedgame_edge.schema.history import Entry, Erasure, ImportEntry, MeterEntry, TotalEntry
from fedgame_edge.storage import catalog, daily_slots, imports, meter_events, meter_readings
from fedgame_edge.storage.imports import ImportStore
from fedgame_edge.storage.load import LoadStore
from fedgame_edge.storage.sessions import SessionStore, clip_periods
from fedgame_edge.timeseries.imports import validation
from fedgame_edge.timeseries.imports.validation import ValidatedImport
from fedgame_edge.timeseries.load_series import DAY_S
from fedgame_edge.timeseries.meters import session_detection
from fedgame_edge.timeseries.meters.readings import EVENT_STATE_KINDS, ReadingKind
from fedgame_edge.timeseries.resampling import ImportedLoad
from fedgame_edge.timeseries.site_load import LOOKBACK_DAYS
from fedgame_edge.timeseries.slot_series import FULL_COVERAGE
from fedgame_edge.util.errors import InputError

_MIN_DETAIL_DAYS = 2 * LOOKBACK_DAYS  # so that the stored total ends six weeks before the newest load
_TOTAL_BATCH_S = 60 * DAY_S


class ImportResult(NamedTuple):
    entry: ImportEntry
    replaced_h: float
    corrected: list[ImportEntry]  # earlier imports of the same file or sessions


@contextmanager
def edit_history(load: LoadStore) -> Iterator["HistoryEditor"]:
    """Checkpoint the write-ahead log, and yield an editor in a new transaction. Must not be called inside another."""
    load.checkpoint_log()
    with load.database.transaction() as connection:
        yield HistoryEditor(load, connection)


def reconcile_history(load: LoadStore) -> None:
    """Reconcile the tables after a repair, before a log checkpoint can give a lost entry's id to a new meter."""
    with load.database.transaction() as connection:
        HistoryEditor(load, connection).reconcile_tables()


class HistoryEditor:
    def __init__(self, load: LoadStore, connection: sqlite3.Connection) -> None:
        self._load = load
        self._connection = connection
        self.catalog = catalog.read_catalog(load.database)
        self.imports = ImportStore(load.database, connection, self.catalog)

    def get_entry(self, entry_id: int) -> Entry:
        if entry_id not in self.catalog.entries:
            raise InputError(f"the history has no entry {entry_id}: `history list` shows the ids")
        return self.catalog.entries[entry_id]

    def save_entry(self, entry: Entry) -> None:
        self.catalog.entries[entry.id] = entry
        catalog.save_entry(self._connection, entry)

    def add_import(self, imported: ImportedLoad) -> ImportResult:
        """Store an import, unless it is identical to the newest entry."""
        self._load.release_cache()
        validated = ValidatedImport(imported, self.catalog.get_next_id(), time.time(), self._load.get_site_limit_kw())
        last = self.catalog.entries.get(validated.entry.id - 1)
        if isinstance(last, ImportEntry) and last.digest == validated.entry.digest and not last.dropped:
            self.imports.store_sessions(validated, last.id)  # an earlier release stored only the load
            return ImportResult(last, 0, [last])
        replaced_h = self.imports.add_import(validated)
        return ImportResult(validated.entry, replaced_h, self.imports.find_corrected_imports(validated.entry))

    def erase_span(self, start_s: int, end_s: int) -> Erasure:
        erasure = Erasure(id=self.catalog.get_next_id(), start_s=start_s, end_s=end_s)
        self.save_entry(erasure)
        self.imports.recompute_blocks(self.imports.find_affected_blocks(erasure))
        return erasure

    def set_entry_dropped(self, entry: Entry, dropped: bool) -> None:
        entry.dropped = dropped
        self.save_entry(entry)
        if not isinstance(entry, MeterEntry):
            self.imports.recompute_blocks(self.imports.find_affected_blocks(entry))

    def retire_meters(self, should_retire: Callable[[MeterEntry], bool]) -> None:
        for entry in self.catalog.get_meters():
            if should_retire(entry) and not entry.retired:
                entry.retired = True
                self.save_entry(entry)

    def set_successor(self, sources: list[str], successor: str) -> None:
        """Make future readings of the source `successor` supersede the stored readings of `sources`."""
        for entry in list(self.catalog.entries.values()):
            if isinstance(entry, MeterEntry) and entry.source in sources:
                entry.successor = successor
                entry.succeeded_from_id = self.catalog.get_next_id()
                self.save_entry(entry)

    def prune_history(self, retention_days: int | None) -> None:
        """Delete superseded imports and, given `retention_days`, all but that many of the newest days with load.

        Days after today are not counted, so a wrong clock can only retain more.
        """
        load_days = self._load.list_days_with_load(time.time())
        self.imports.delete_superseded_imports()
        if load_days:
            catalog.update_revision(self._connection)
        cutoff_s = 0
        if retention_days and len(load_days) > retention_days:
            cutoff_s = load_days[retention_days - 1] * DAY_S
            self._delete_load_before(cutoff_s)
        self.imports.trim_entries(cutoff_s)

    def _delete_load_before(self, cutoff_s: int) -> None:
        self._connection.execute("DELETE FROM days WHERE day < ?", [cutoff_s // DAY_S])
        self._connection.execute("DELETE FROM meter_readings WHERE block < ?", [cutoff_s // meter_readings.BLOCK_S])
        for table in imports.TABLE_NAMES:
            self._connection.execute(f"DELETE FROM {table} WHERE block < ?", [cutoff_s // validation.BLOCK_S])
        self._connection.execute("DELETE FROM whole_sessions WHERE time_s < ?", [cutoff_s])
        meter_events.delete_states_before(self._connection, cutoff_s, EVENT_STATE_KINDS)
        for entry in list(self.catalog.entries.values())[:-1]:  # keep the newest, so that no id is reused
            if 0 < entry.end_s < cutoff_s - validation.BLOCK_S - 31 * DAY_S:
                del self.catalog.entries[entry.id]
                catalog.delete_entry(self._connection, entry)
                self._connection.execute("DELETE FROM meter_states WHERE entry = ?", [entry.id])

    def compact_meters(self, max_meter_days: int) -> None:
        """Replace the oldest per-meter days by the site's total, until at most `max_meter_days` remain."""
        meter_ids = ", ".join(str(entry.id) for entry in self.catalog.entries.values() if isinstance(entry, MeterEntry))
        meter_filter = f"entry IN ({meter_ids})"
        query = f"SELECT day, count(*) FROM days WHERE {meter_filter} AND day <= ? GROUP BY day ORDER BY day DESC"
        rows = self._connection.execute(query, [time.time() // DAY_S]).fetchall()
        row_counts = itertools.accumulate(count for _, count in rows)
        kept_day_count = max(_MIN_DETAIL_DAYS, sum(count <= max_meter_days for count in row_counts))
        if kept_day_count >= len(rows):
            return
        cutoff_s = rows[kept_day_count - 1][0] * DAY_S
        self._store_detected_sessions(rows[-1][0] * DAY_S, cutoff_s)
        # The total also covers the days whose estimates depend on the days that are deleted.
        self._store_total(rows[-1][0] * DAY_S, cutoff_s + LOOKBACK_DAYS * DAY_S)
        self._connection.execute(f"DELETE FROM days WHERE {meter_filter} AND day < ?", [cutoff_s // DAY_S])
        self._connection.execute("DELETE FROM meter_readings WHERE block < ?", [cutoff_s // meter_readings.BLOCK_S])
        catalog.update_revision(self._connection)

    def _store_detected_sessions(self, start_s: int, end_s: int) -> None:
        """Store the sessions and throttled periods of the span, before the load that gives them is deleted."""
        for first_s in range(start_s, end_s, _TOTAL_BATCH_S):
            last_s = min(end_s, first_s + _TOTAL_BATCH_S)
            as_of_s = last_s + 2 * session_detection.MAX_OPEN_S
            for entry, _, states, load in SessionStore(self._load).iterate_meters(first_s, as_of_s):
                if load is None:
                    continue
                sessions = session_detection.detect_sessions(states, load, entry.step_s, as_of_s)
                sessions = sessions.select_rows((sessions.plugged_in_s >= first_s) & (sessions.plugged_in_s < last_s))
                rows = np.transpose([*sessions, np.zeros(len(sessions.energy_kwh))])
                meter_events.write_sessions(self._connection, entry.id, rows.tolist())
                periods = session_detection.detect_throttling(states, load, as_of_s)
                meter_events.write_throttled_periods(self._connection, entry.id, clip_periods(periods, first_s, last_s))
        statement = "DELETE FROM meter_states WHERE kind = ? AND time_s < ?"
        self._connection.execute(statement, (ReadingKind.PLUG_STATE, end_s))

    def _store_total(self, start_s: int, end_s: int) -> None:
        totals = self.catalog.get_totals()
        entry = totals[-1] if totals else TotalEntry(id=self.catalog.get_next_id(), start_s=start_s)
        for first_s in range(max(start_s, int(entry.end_s)), end_s, _TOTAL_BATCH_S):
            span_s = first_s, min(end_s, first_s + _TOTAL_BATCH_S)
            site = self._load.get_site_load(*span_s)
            total = site.series.get_view(*span_s).copy()
            total.coverage[total.is_known()] = FULL_COVERAGE
            total.clear_slots(site.imported.get_view(*span_s).is_known())
            daily_slots.write_slots(self._connection, entry.id, total)
        entry.end_s = max(entry.end_s, end_s)
        self.save_entry(entry)

    def reconcile_tables(self) -> None:
        """Make the tables consistent, after a repair has lost some rows and taken others from the snapshot."""
        query = "SELECT entry, min(day), max(day) FROM days WHERE entry != ? GROUP BY entry"
        for entry_id, first_day, last_day in self._connection.execute(query, [daily_slots.IMPORTS_ENTRY_ID]).fetchall():
            if entry_id not in self.catalog.entries:  # it may have been dropped, so the user must restore it
                name = f"recovered meter {entry_id}"
                span_s = {"start_s": first_day * DAY_S, "end_s": (last_day + 1) * DAY_S}
                self.save_entry(MeterEntry(id=entry_id, source=name, name=name, dropped=True, retired=True, **span_s))
        self.catalog.entries = dict(sorted(self.catalog.entries.items()))
        for entry in self.catalog.entries.values():
            catalog.save_entry(self._connection, entry)
        known_ids = ", ".join(map(str, self.catalog.entries))
        for table in ("meter_readings", *imports.TABLE_NAMES, *meter_events.TABLE_NAMES):
            self._connection.execute(f"DELETE FROM {table} WHERE entry NOT IN ({known_ids})")
        self._connection.execute(f"DELETE FROM import_repeats WHERE later NOT IN ({known_ids})")
        self.imports.reconcile_days()
        catalog.update_revision(self._connection)
