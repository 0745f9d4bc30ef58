"""Stores each import in multi-day blocks, and derives the imported load from all imports that are in use."""

import sqlite3
import zlib
from collections.abc import Iterable, Iterator

import numpy as np

from fedgame_edge.schema.history import Entry, Erasure, ImportEntry
from fedgame_edge.storage import catalog, daily_slots, meter_events
from fedgame_edge.storage.catalog import Catalog
from fedgame_edge.storage.daily_slots import IMPORTS_ENTRY_ID
from fedgame_edge.timeseries import sessions as site_sessions
from fedgame_edge.timeseries.imports import deduplication, merging
from fedgame_edge.timeseries.imports.deduplication import SessionDeduplicator, Sessions
from fedgame_edge.timeseries.imports.merging import Layer, LayerStack
from fedgame_edge.timeseries.imports.validation import BLOCK_S, ValidatedImport, list_blocks
from fedgame_edge.timeseries.load_series import DAY_S
from fedgame_edge.timeseries.meters.session_detection import concatenate_limits, concatenate_sessions
from fedgame_edge.timeseries.outlier_detection import Mask
from fedgame_edge.timeseries.resampling import MAX_SESSION_S, SLOT_S, Spans
from fedgame_edge.timeseries.slot_series import SlotSeries
from fedgame_edge.util.sqlite import Database

TABLES = (
    "CREATE TABLE import_series (entry INTEGER, block INTEGER, part INTEGER, slots BLOB NOT NULL,"
    " PRIMARY KEY (entry, block, part))",
    "CREATE TABLE import_sessions (entry INTEGER, block INTEGER, sessions BLOB NOT NULL, PRIMARY KEY (entry, block))",
    # The indices, within a block, of the sessions that a later import duplicates.
    "CREATE TABLE import_repeats (entry INTEGER, block INTEGER, later INTEGER, positions BLOB NOT NULL,"
    " PRIMARY KEY (entry, block, later))",
)
# The plug-in, unplugging, end of charging and highest power of each row in the same block of `import_sessions`.
STAYS_TABLE = (
    "CREATE TABLE import_stays (entry INTEGER, block INTEGER, stays BLOB NOT NULL, PRIMARY KEY (entry, block))"
)
TABLE_NAMES = ("import_series", "import_sessions", "import_repeats", "import_stays")
MAX_VERSIONS = 10
_TOLERANCE_KW = 0.01


def write_series(connection: sqlite3.Connection, entry_id: int, block: int, part: int, slots: SlotSeries) -> None:
    blob = daily_slots.pack_slots(slots)
    connection.execute("REPLACE INTO import_series VALUES (?, ?, ?, ?)", (entry_id, block, part, blob))


def write_sessions(connection: sqlite3.Connection, entry_id: int, block: int, sessions: Sessions) -> None:
    blob = daily_slots.pack_columns(np.stack([*sessions.spans, sessions.part]))
    connection.execute("REPLACE INTO import_sessions VALUES (?, ?, ?)", (entry_id, block, blob))


def read_stays(
    database: Database, entries: Catalog, entry: ImportEntry, start_s: float, end_s: float
) -> site_sessions.Sessions:
    """Return the sessions of a session import that no other import replaces, from the blocks that overlap the span."""
    query = (
        "SELECT block, sessions, stays FROM import_sessions LEFT JOIN import_stays USING (entry, block)"
        " WHERE entry = ? AND block BETWEEN ? AND ?"
    )
    replaced_parts = list(entry.find_replaced_parts(entries.get_imports()))
    parts = []
    for block, spans_blob, stays_blob in database.query(query, entry.id, start_s // BLOCK_S, end_s // BLOCK_S + 1):
        from_s, until_s, kwh, part = daily_slots.unpack_columns(spans_blob, 4)
        stays = daily_slots.unpack_columns(stays_blob, 4)
        if stays.shape[1] != len(kwh):  # the file gives one period, or an earlier release stored only one
            stays = np.stack([from_s, until_s, *np.full((2, len(kwh)), np.nan)])
        is_active = ~np.isin(part, replaced_parts) & ~_find_repeated_rows(database, entries, entry, block, len(kwh))
        sessions = site_sessions.Sessions(stays[0], stays[1], stays[2], kwh, stays[3], np.zeros(len(kwh)))
        parts.append(sessions.select_rows(is_active & (kwh > 0)))
    return concatenate_sessions(parts)


def _find_repeated_rows(database: Database, entries: Catalog, entry: ImportEntry, block: int, row_count: int) -> Mask:
    """Return the sessions of a block that a later import, which is in use, duplicates."""
    is_repeated = np.zeros(row_count, bool)
    query = "SELECT later, positions FROM import_repeats WHERE entry = ? AND block = ?"
    for later_id, blob in database.query(query, entry.id, block):
        later = entries.entries.get(later_id)
        if isinstance(later, ImportEntry) and later.is_in_use(entries.get_imports()):
            indices = daily_slots.unpack_columns(blob, 1)[0].astype(np.intp)
            is_repeated[indices[indices < row_count]] = True
    return is_repeated


class ImportStore:
    """Valid only during the transaction of `connection`."""

    def __init__(self, database: Database, connection: sqlite3.Connection, entries: Catalog) -> None:
        self._database = database
        self._connection = connection
        self._catalog = entries

    def add_import(self, validated: ValidatedImport) -> float:
        """Store an import, and return the number of hours in which its series replaced other values."""
        entry = validated.entry
        self.store_sessions(validated, entry.id)
        if entry.are_sessions:
            for earlier in self._catalog.get_imports():
                if earlier.are_sessions and not (entry.content_id and earlier.content_id == entry.content_id):
                    self._store_duplicates(earlier, entry)
        else:
            for part, block, slots in validated.iterate_series_blocks():
                write_series(self._connection, entry.id, block, part, slots)
            entry.rezoned_parts = self._find_timezone_shifted_parts(entry)
        self._catalog.entries[entry.id] = entry
        catalog.save_entry(self._connection, entry)
        replaced_count = self.recompute_blocks(self.find_affected_blocks(entry), None if entry.are_sessions else entry)
        return replaced_count * SLOT_S / 3600

    def store_sessions(self, validated: ValidatedImport, entry_id: int) -> None:
        """Store the sessions and the throttled periods of an import. Storing them again changes nothing."""
        connection = self._connection
        if validated.entry.are_sessions:
            for block, sessions, stays in validated.iterate_session_blocks():
                write_sessions(connection, entry_id, block, sessions)
                if stays is not None:
                    columns = site_sessions.Sessions(*stays)
                    blob = daily_slots.pack_columns(np.stack([*columns[:3], columns.max_power_kw]))
                    connection.execute("REPLACE INTO import_stays VALUES (?, ?, ?)", (entry_id, block, blob))
        else:
            rows = ((*row, part) for part, each in enumerate(validated.sessions) for row in np.transpose(each).tolist())
            meter_events.write_sessions(connection, entry_id, rows)
            periods = concatenate_limits([site_sessions.LimitPeriods(*each) for each in validated.throttled])
            meter_events.write_throttled_periods(connection, entry_id, periods)
        catalog.update_revision(connection)

    def find_corrected_imports(self, entry: ImportEntry) -> list[ImportEntry]:
        """Return the earlier imports of the same file, or with some of the same sessions."""
        query = "SELECT DISTINCT entry FROM import_repeats WHERE later = ?"
        duplicated_ids = {entry_id for (entry_id,) in self._connection.execute(query, [entry.id])}
        return [
            earlier
            for earlier in self._catalog.get_imports()
            if earlier.id in duplicated_ids or (earlier.id < entry.id and earlier.find_replaced_parts([entry]))
        ]

    def find_affected_blocks(self, entry: Entry) -> list[int]:
        """Return the blocks whose load may depend on whether `entry` is in use."""
        imports = self._catalog.get_imports()
        if isinstance(entry, ImportEntry):
            related = [entry, *(each for each in imports if entry.content_id and each.content_id == entry.content_id)]
            rezoned_ids = {entry_id for entry_id, _ in entry.rezoned_parts}
            related += [each for each in imports if each.id in rezoned_ids]
            blocks = _collect_blocks(related)
            if entry.are_sessions:  # the sessions that it duplicates may end later than its own
                nearby_blocks = list_blocks(entry.start_s - 2 * DAY_S, entry.end_s + MAX_SESSION_S)
                blocks |= _collect_blocks(self.find_corrected_imports(entry)).intersection(nearby_blocks)
            return sorted(blocks)
        return sorted(_collect_blocks(imports).intersection(list_blocks(entry.start_s, entry.end_s)))

    def recompute_blocks(self, blocks: Iterable[int], series: ImportEntry | None = None) -> int:
        """Recompute the imported load of `blocks`. Return the number of slots in which `series` replaced a value."""
        replaced_count = 0
        for block in blocks:
            total, stamp = self._compute_block(block)
            if series:
                before = daily_slots.read_slots(self._database, IMPORTS_ENTRY_ID, total.start_s, total.end_s)
                layers = self._read_series_layers(series, block, set())
                series_kw = sum(np.nan_to_num(layer.series.kw) for layer in layers)
                change_kw = total.kw - before.kw
                is_addition = abs(change_kw - series_kw) <= _TOLERANCE_KW
                replaced_count += int(np.count_nonzero((abs(change_kw) > _TOLERANCE_KW) & ~is_addition))
            daily_slots.write_slots(self._connection, IMPORTS_ENTRY_ID, total, stamp)
        return replaced_count

    def delete_superseded_imports(self) -> None:
        """Delete all but the last MAX_VERSIONS imports of a growing file, where that does not change the load."""
        for entry in self._catalog.get_imports():
            later = [
                each
                for each in self._catalog.get_imports()
                if each.id > entry.id and each.name == entry.name and not each.dropped
                if each.start_s <= entry.start_s and entry.end_s <= each.end_s
            ]
            if len(later) < MAX_VERSIONS or entry.sets_site_timezone:
                continue
            blocks = self.find_affected_blocks(entry)
            if entry.dropped or self._is_redundant(entry, blocks):
                del self._catalog.entries[entry.id]
                catalog.delete_entry(self._connection, entry)
                for table in (*TABLE_NAMES, *meter_events.TABLE_NAMES):
                    self._connection.execute(f"DELETE FROM {table} WHERE entry = ?", [entry.id])
                self.recompute_blocks(blocks)

    def trim_entries(self, cutoff_s: int) -> None:
        """Make each import's start and energy describe what is still stored from `cutoff_s`."""
        for entry in self._catalog.get_imports():
            table = "import_sessions" if entry.are_sessions else "import_series"
            ((first_block,),) = self._database.query(f"SELECT min(block) FROM {table} WHERE entry = ?", entry.id)
            stored_from_s = entry.end_s if first_block is None else first_block * BLOCK_S
            start_s = min(max(stored_from_s, cutoff_s), entry.end_s)
            if start_s <= entry.start_s:
                continue
            entry.start_s = start_s
            entry.kwh = sum(self._get_stored_kwh(entry, block) for block in _get_entry_blocks(entry))
            entry.digest = b""  # so that importing the file again is not skipped as a duplicate
            catalog.save_entry(self._connection, entry)
            if first_block is not None and not cutoff_s:  # earlier releases deleted days of a block that they kept
                self.recompute_blocks([first_block])

    def _get_stored_kwh(self, entry: ImportEntry, block: int) -> float:
        if entry.are_sessions:
            spans = self._read_sessions(entry, block, block).spans
            return float(spans.kwh.sum(where=spans.start_s >= entry.start_s))
        entry_slots = (layer.series for layer in self._read_series_layers(entry, block, set()))
        return sum(slots.get_view(entry.start_s, slots.end_s).compute_energy_kwh() for slots in entry_slots)

    def _is_redundant(self, entry: ImportEntry, blocks: list[int]) -> bool:
        entry.dropped = True
        try:
            for block in blocks:
                total = self._compute_block(block)[0]
                stored = daily_slots.read_slots(self._database, IMPORTS_ENTRY_ID, total.start_s, total.end_s)
                if not np.allclose(total.kw, stored.kw, equal_nan=True):
                    return False
            return True
        finally:
            entry.dropped = False

    def reconcile_days(self) -> None:
        """Recompute only the days with a wrong stamp: the repair may have lost the source rows of the others."""
        query = "SELECT day, stamp FROM days WHERE entry = ?"
        stamps = dict(self._connection.execute(query, [IMPORTS_ENTRY_ID]).fetchall())
        blocks = {day * DAY_S // BLOCK_S for day in stamps}
        for block in blocks | _collect_blocks(self._catalog.get_imports()):
            total, stamp = self._compute_block(block)
            for start_s in range(total.start_s, total.end_s, DAY_S):
                if stamps.get(start_s // DAY_S) != stamp:
                    day_slots = total.get_view(start_s, start_s + DAY_S)
                    daily_slots.write_slots(self._connection, IMPORTS_ENTRY_ID, day_slots, stamp)

    def _compute_block(self, block: int) -> tuple[SlotSeries, int]:
        stack = LayerStack(*_get_block_span_s(block))
        imports = self._catalog.get_imports()
        input_ids = []
        for entry in self._catalog.entries.values():
            if entry.dropped or block not in list_blocks(entry.start_s - 3600, entry.end_s + 3600):
                continue
            if isinstance(entry, Erasure):
                stack.apply_erasure(entry)
                input_ids.append(entry.id)
            elif isinstance(entry, ImportEntry) and entry.is_in_use(imports):
                read_layers = self._read_session_layers if entry.are_sessions else self._read_series_layers
                stack.add_import(read_layers(entry, block, entry.find_replaced_parts(imports)))
                input_ids.append(entry.id)
        return stack.compute_total(), compute_entry_checksum(input_ids)

    def _read_series_layers(self, entry: ImportEntry, block: int, replaced_parts: set[int]) -> list[Layer]:
        query = "SELECT part, slots FROM import_series WHERE entry = ? AND block = ?"
        return [
            merging.create_series_layer(entry, part, daily_slots.unpack_slots(blob, *_get_block_span_s(block)))
            for part, blob in self._connection.execute(query, (entry.id, block))
            if part not in replaced_parts and part < len(entry.stations)
        ]

    def _read_session_layers(self, entry: ImportEntry, block: int, replaced_parts: set[int]) -> list[Layer]:
        """Return one layer for each station that also appears in a series import, and one for all other stations."""
        start_s = block * BLOCK_S
        imports = self._catalog.get_imports()
        active_sessions = []
        for start_block in list_blocks(start_s - MAX_SESSION_S, start_s + BLOCK_S):
            sessions = self._read_sessions(entry, start_block, start_block)
            is_active = (sessions.spans.end_s > start_s) & ~np.isin(sessions.part, list(replaced_parts))
            is_active &= ~_find_repeated_rows(self._database, self._catalog, entry, start_block, len(is_active))
            active_sessions.append(sessions.select_rows(is_active))
        series_stations = {"", *(station for each in imports if not each.are_sessions for station in each.stations)}
        parts_by_station: dict[str | None, list[int]] = {}
        for part, station in enumerate(entry.stations):
            if part not in replaced_parts:
                parts_by_station.setdefault(station if station in series_stations else None, []).append(part)
        layers = []
        for name, parts in parts_by_station.items():
            selected = (each.spans.select_rows(np.isin(each.part, parts)) for each in active_sessions)
            spans = Spans(*map(np.concatenate, zip(*selected, strict=True)))
            layers.append(merging.create_sessions_layer(entry, name, spans, start_s, start_s + BLOCK_S))
        return layers

    def _read_sessions(self, entry: ImportEntry, first_block: int, last_block: int) -> Sessions:
        query = "SELECT sessions FROM import_sessions WHERE entry = ? AND block BETWEEN ? AND ? ORDER BY block"
        rows = self._connection.execute(query, (entry.id, first_block, last_block))
        arrays = [daily_slots.unpack_columns(blob, 4) for (blob,) in rows]
        start_s, end_s, kwh, part = arrays[0] if len(arrays) == 1 else np.concatenate([np.zeros((4, 0)), *arrays], 1)
        return Sessions(Spans(start_s, end_s, kwh), part.astype(np.intp))

    def _find_timezone_shifted_parts(self, later: ImportEntry) -> list[list[int]]:
        """Return the [entry id, part] of each earlier series that `later` duplicates in another time zone."""

        def iterate_pairs(earlier: ImportEntry, part: int, later_part: int) -> Iterator[tuple[SlotSeries, SlotSeries]]:
            for block in _get_entry_blocks(earlier):
                earlier_slots = self._read_series(earlier, part, block, block)
                yield earlier_slots, self._read_series(later, later_part, block - 1, block + 1)

        return [
            [earlier.id, part]
            for earlier in self._catalog.get_imports()
            for part, later_part in deduplication.find_timezone_shift_candidates(earlier, later)
            if deduplication.is_timezone_shifted_copy(earlier, later, iterate_pairs(earlier, part, later_part))
        ]

    def _read_series(self, entry: ImportEntry, part: int, first_block: int, last_block: int) -> SlotSeries:
        slots = SlotSeries.create_empty(first_block * BLOCK_S, (last_block + 1) * BLOCK_S)
        query = "SELECT block, slots FROM import_series WHERE entry = ? AND part = ? AND block BETWEEN ? AND ?"
        for block, blob in self._connection.execute(query, (entry.id, part, first_block, last_block)):
            slots.copy_slots_from(daily_slots.unpack_slots(blob, *_get_block_span_s(block)))
        return slots

    def _store_duplicates(self, earlier: ImportEntry, later: ImportEntry) -> None:
        deduplicator = SessionDeduplicator(earlier, later)
        start_s = max(earlier.start_s, later.start_s) - 2 * DAY_S
        end_s = min(earlier.last_start_s, later.last_start_s) + 2 * DAY_S
        for block in list_blocks(start_s, end_s):
            sessions = self._read_sessions(earlier, block, block), self._read_sessions(later, block - 1, block + 1)
            deduplicator.add_block(block, *sessions, _get_block_span_s(block))
        for block, is_duplicate in deduplicator.find_duplicates().items():
            row = earlier.id, block, later.id, daily_slots.pack_columns(np.flatnonzero(is_duplicate).astype(float))
            self._connection.execute("REPLACE INTO import_repeats VALUES (?, ?, ?, ?)", row)


def compute_entry_checksum(entry_ids: list[int]) -> int:
    return zlib.crc32(repr(entry_ids).encode())


def _get_block_span_s(block: int) -> tuple[int, int]:
    return block * BLOCK_S, (block + 1) * BLOCK_S


def _collect_blocks(entries: list[ImportEntry]) -> set[int]:
    return {block for entry in entries for block in _get_entry_blocks(entry)}


def _get_entry_blocks(entry: ImportEntry) -> range:
    return list_blocks(entry.start_s, entry.end_s + 1)
