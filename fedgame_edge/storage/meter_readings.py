"""Stores live meters' recent raw readings, so that late readings can be merged in time order.

A `MeterUpdate` applies new readings to a meter's slots in memory. Reads overlay it on the stored slots, and a log
checkpoint saves it, so the checkpoint does not change the load.
"""

import copy
import sqlite3
from array import array
from collections.abc import Iterable

import numpy as np

from fedgame_edge.schema.history import MIGRATED_SOURCE, ClockStep, MeterEntry
from fedgame_edge.storage import catalog, daily_slots
from fedgame_edge.storage.catalog import Catalog
from fedgame_edge.storage.meter_events import MeterEvents
from fedgame_edge.storage.write_ahead_log import MeterKey, ReadingBatch
from fedgame_edge.timeseries import outlier_detection
from fedgame_edge.timeseries.load_series import DAY_S
from fedgame_edge.timeseries.meters import clock_correction, registers
from fedgame_edge.timeseries.meters.clock_correction import is_clock_step_reversed
from fedgame_edge.timeseries.meters.readings import SESSION_SOURCE, STATE_KINDS, ReadingKind, compute_meter_energy
from fedgame_edge.timeseries.outlier_detection import Mask, MeterRange
from fedgame_edge.timeseries.resampling import SLOT_S, Floats
from fedgame_edge.timeseries.site_load import RecentEnergy
from fedgame_edge.timeseries.slot_series import SlotSeries, compute_median_step_s, resample_readings
from fedgame_edge.util.sqlite import Database

TABLES = (
    "CREATE TABLE meter_readings (entry INTEGER, kind INTEGER, block INTEGER, count INTEGER NOT NULL,"
    " readings BLOB NOT NULL, PRIMARY KEY (entry, kind, block))",
)
BLOCK_S = 3 * 3600
SKIPPED = -1  # pseudo kind: a reading with a future timestamp
CLOCK_CHECK = -2  # pseudo kind: the next reading has the gateway's current time. The value is a unique id
MAX_READINGS = 20_000  # for each meter and kind
_MIN_BLOCKS = 24
_MAX_BLOCKS = 500
_REVISABLE_READINGS = 8  # a new reading can change the interpretation of this many neighbors
_CONTEXT_READINGS = 12  # readings on each side of a span that are needed to interpret it
_MAX_CONTEXT_S = 31 * DAY_S
_ROUNDING_S = 1e-4
_MAX_HOLD_S = 2 * 3600
_REGISTER_KINDS = (ReadingKind.REGISTER_KWH, ReadingKind.EXPORT_REGISTER_KWH)
_BLOCKS_QUERY = "SELECT block, readings FROM meter_readings WHERE entry = ?1 AND kind = ?2"
_BLOCK_NUMBERS_QUERY = "SELECT block FROM meter_readings WHERE entry = ?1 AND kind = ?2"
_BLOCKS_WITH_CONTEXT_QUERY = (
    f"SELECT * FROM ({_BLOCK_NUMBERS_QUERY} AND block < ?3 ORDER BY block DESC LIMIT {_CONTEXT_READINGS})"
    f" UNION ALL {_BLOCK_NUMBERS_QUERY} AND block BETWEEN ?3 AND ?4"
    f" UNION ALL SELECT * FROM ({_BLOCK_NUMBERS_QUERY} AND block > ?4 ORDER BY block LIMIT {_CONTEXT_READINGS})"
)


def assign_entries(stored: Catalog, batch: ReadingBatch) -> tuple[Catalog, dict[int, "array[float]"]]:
    """Return a copy of `stored` with an entry for each meter in `batch`, and the readings by entry id."""
    current = Catalog(dict(stored.entries))
    by_source: dict[str, list[MeterEntry]] = {}
    for entry in stored.get_meters():
        by_source.setdefault(entry.source, []).append(entry)
    readings: dict[int, array[float]] = {}
    for key, rows in batch.readings.items():
        entry = _resolve_entry(key, by_source, current.get_next_id())
        current.entries[entry.id] = entry
        readings.setdefault(entry.id, array("d")).extend(rows)
    return current, readings


def _resolve_entry(key: MeterKey, by_source: dict[str, list[MeterEntry]], next_id: int) -> MeterEntry:
    """Return a copy of the meter's entry or of its migrated entry, or else a new entry."""
    source = key.source
    siblings = by_source.setdefault(source.id, [])
    newest = max(siblings, key=lambda each: each.revision, default=None)
    revision = 0 if newest is None else newest.revision + (newest.options != source.options)
    matching = [each for each in siblings if each.revision == revision and each.name == key.name]
    migrated = [each for each in by_source.get(MIGRATED_SOURCE, []) if each.name == key.legacy_name]
    if matching or migrated:
        existing = (matching or migrated)[-1]
        by_source[existing.source].remove(existing)
        entry = copy.copy(existing)
    else:
        entry = MeterEntry(id=next_id, source=source.id, name=key.name)
    entry.source = source.id
    entry.name = key.name
    entry.source_label = source.label
    entry.options = source.options
    entry.revision = revision
    entry.limit_kw = float(source.limit_kw)
    siblings.append(entry)
    return entry


class MeterUpdate:
    """A meter's stored state plus additional readings, held in memory until `save_changes`."""

    def __init__(self, database: Database, entry: MeterEntry, site_limit_kw: float) -> None:
        self.entry = copy.deepcopy(entry)
        self.days: dict[int, SlotSeries] = {}  # the days that the readings change
        self.events = MeterEvents(database, entry.id)
        self._database = database
        self._site_limit_kw = site_limit_kw
        self._changed_blocks: dict[ReadingKind, dict[int, Floats]] = {}
        self._block_cache: dict[tuple[ReadingKind, int], Floats] = {}
        self._stored_block_numbers: dict[tuple[ReadingKind, int, int], list[int]] = {}  # by kind and range
        self._latest_cache: tuple[float, RecentEnergy | None] | None = None

    def add_rows(self, rows: "array[float]") -> None:
        """Apply flattened (kind, time_s, value) triples, in order of arrival."""
        table = np.array(rows).reshape(-1, 3)
        self.events.add_rows(table)
        if self.entry.source == SESSION_SOURCE.id:
            self.days = self.events.compute_session_load(self.entry)
        self.entry.retired &= not np.any(table[:, 0] == ReadingKind.LIMIT_KW)
        # After a crash during a checkpoint, the log still holds committed rows. A clock check must not apply twice.
        applied = np.flatnonzero((table[:, 0] == CLOCK_CHECK) & (table[:, 2] == self.entry.clock_check_id))
        table = table[applied[-1] + 1 :] if len(applied) else table
        self._correct_transient_clock_jumps(table)
        first = 0
        for index in np.flatnonzero(table[:-1, 0] == CLOCK_CHECK).tolist():
            self._add_readings(table[first:index])
            self._check_gateway_clock(float(table[index + 1, 1]))
            self.entry.clock_check_id = float(table[index, 2])
            first = index + 1
        self._add_readings(table[first:])
        self._block_cache = {}

    def _correct_transient_clock_jumps(self, table: Floats) -> None:
        """Correct, in place, the times of readings whose clock jumped and jumped back within `table`."""
        kinds, time_s, _ = table.T
        for kind in np.unique(kinds[_is_reading(kinds)]):
            rows = kinds == kind
            error_s = clock_correction.find_clock_excursions(time_s[rows])[0]
            time_s[rows] -= error_s
            self._record_clock_error(time_s[rows], error_s)

    def _add_readings(self, table: Floats) -> None:
        kinds, time_s, values = table.T
        if np.any(kinds == SKIPPED):
            self._count_skipped_readings(time_s[kinds == SKIPPED])
        is_clock_error = (kinds == SKIPPED) | (kinds == ReadingKind.CLOCK_ERROR_S)
        self._record_clock_error(time_s[is_clock_error], values[is_clock_error])
        is_reading = _is_reading(kinds)
        if not is_reading.any():
            return
        for kind in np.unique(kinds[is_reading]).astype(int).tolist():
            self._insert_readings(ReadingKind(kind), table[kinds == kind, 1:].T)
        if time_s[is_reading].max() > (self.entry.last_reading_s or self.entry.end_s):
            self.entry.retired = False
        self.entry.last_reading_s = float(time_s[is_reading][-1])
        self._update_slots(np.sort(time_s[is_reading]))

    def _check_gateway_clock(self, now_s: float) -> None:
        """Move the readings that the gateway dated before its clock was stepped to `now_s`."""
        entry = self.entry
        offset_s = now_s - entry.end_s - entry.step_s
        if not entry.end_s or -clock_correction.MIN_JUMP_S - entry.step_s <= offset_s <= clock_correction.MIN_JUMP_S:
            return
        step, entry.clock_step = entry.clock_step, None
        if offset_s < 0:
            first_s = self._find_first_misdated_s(-offset_s)
            entry.clock_step = ClockStep(now_s, -offset_s, None if first_s is None else first_s + offset_s)
        elif step and is_clock_step_reversed(step, now_s, offset_s, entry.step_s):
            first_s, offset_s = step.first_reading_s, step.length_s
        else:
            return
        entry.clock_wrong_at_s, entry.clock_error_s = now_s, -offset_s
        if first_s is not None and first_s >= entry.readings_from_s:
            self._move_readings(first_s, offset_s)

    def _find_first_misdated_s(self, step_s: float) -> float | None:
        from_s = max(self.entry.end_s - _MAX_CONTEXT_S, self.entry.readings_from_s)
        readings = self._read_readings(from_s, self.entry.end_s)
        time_s = np.sort(np.concatenate([np.zeros(0), *(rows[0] for rows in readings.values())]))
        first_s = clock_correction.find_first_misdated_s(time_s, self.entry.start_s, step_s)
        return first_s if first_s is not None and first_s >= from_s else None

    def _move_readings(self, first_s: float, offset_s: float) -> None:
        """Add `offset_s` to the time of every reading from `first_s`."""
        entry = self.entry
        first_s -= _ROUNDING_S
        moved_s = []
        previous_s = []
        for kind, rows in self._read_readings(first_s, entry.end_s).items():
            is_moved = rows[0] >= first_s
            previous_s += rows[0, ~is_moved][-1:].tolist()
            if is_moved.any():
                self._remove_readings(kind, first_s, entry.end_s)
                self._insert_readings(kind, rows[:, is_moved] + [[offset_s], [0]])
                moved_s.append(rows[0, is_moved] + offset_s)
        if not moved_s:
            return
        stale_from_s = max(max(previous_s, default=first_s), first_s - _MAX_CONTEXT_S)
        self._edit_days(stale_from_s, entry.end_s + _MAX_CONTEXT_S).clear_slots(slice(None))
        entry.unconfirmed = []
        entry.start_s = entry.start_s if previous_s else 0
        entry.end_s = 0
        self._update_slots(np.sort(np.concatenate([*moved_s, [max(previous_s)] if previous_s else []])))

    def get_recent_energy(self, at_s: float) -> RecentEnergy | None:
        """Return the meter's recent energy, using only the readings up to `at_s`."""
        until_s = min(at_s, self.entry.end_s)
        if self._latest_cache is None or self._latest_cache[0] != until_s:
            nearby = self._read_readings(until_s - 2 * SLOT_S, until_s)
            readings = {kind: rows[:, rows[0] <= until_s] for kind, rows in nearby.items() if rows[0, 0] <= until_s}
            recent_energy = None
            if readings:
                last_reading_s = max(float(rows[0, -1]) for rows in readings.values())
                spans = compute_meter_energy(readings, self._get_meter_range()).spans
                recent_energy = RecentEnergy(spans, last_reading_s, ReadingKind.POWER_KW in readings)
            self._latest_cache = until_s, recent_energy
            self._block_cache = {}
        return self._latest_cache[1]

    def save_changes(self, connection: sqlite3.Connection) -> None:
        for kind, blocks in self._changed_blocks.items():
            for block, readings in blocks.items():
                write_block(connection, self.entry.id, kind, block, readings)
            self._delete_old_readings(connection, kind)
        self.events.save_changes(connection)
        for slots in self.days.values():
            daily_slots.write_slots(connection, self.entry.id, slots)
        catalog.save_entry(connection, self.entry)

    def _get_meter_range(self) -> MeterRange:
        unconfirmed = np.array(self.entry.unconfirmed, float).reshape(2, -1)
        return MeterRange(self.entry.peak_kw, self.entry.limit_kw or self._site_limit_kw, unconfirmed)

    def _count_skipped_readings(self, received_s: Floats) -> None:
        """Count the skipped readings, except those that were committed before a crash during a checkpoint."""
        counted = np.flatnonzero(received_s == self.entry.last_skipped_s)
        new_count = len(received_s) - (int(counted[-1]) + 1 if len(counted) else 0)
        reason = "dated in the future"
        self.entry.skipped[reason] = self.entry.skipped.get(reason, 0) + new_count
        self.entry.last_skipped_s = float(received_s[-1])

    def _record_clock_error(self, time_s: Floats, error_s: Floats) -> None:
        error_indices = np.flatnonzero(error_s)
        if len(error_indices):
            self.entry.clock_wrong_at_s = float(time_s[error_indices[-1]])
            self.entry.clock_error_s = float(error_s[error_indices[-1]])

    def _insert_readings(self, kind: ReadingKind, readings: Floats) -> None:
        """Merge `readings` into their blocks. For equal timestamps, the last to arrive wins."""
        readings = readings[:, np.argsort(readings[0], kind="stable")]
        reading_blocks = (readings[0] // BLOCK_S).astype(np.int64)
        blocks, first_indices = np.unique(reading_blocks, return_index=True)
        existing = self._read_blocks(kind, int(blocks[0]), int(blocks[-1]))
        changed = self._changed_blocks.setdefault(kind, {})
        for block, new in zip(blocks.tolist(), np.split(readings, first_indices[1:], 1), strict=True):
            newest_first = np.concatenate([existing.get(block, np.zeros((2, 0))), new], 1)[:, ::-1]
            changed[block] = newest_first[:, np.unique(newest_first[0], return_index=True)[1]]
        self.entry.kinds = sorted({*self.entry.kinds, int(kind)})

    def _remove_readings(self, kind: ReadingKind, first_s: float, last_s: float) -> None:
        for block, readings in self._read_blocks(kind, int(first_s // BLOCK_S), int(last_s // BLOCK_S)).items():
            self._changed_blocks.setdefault(kind, {})[block] = readings[:, readings[0] < first_s]

    def _read_blocks(self, kind: ReadingKind, first_block: int, last_block: int) -> dict[int, Floats]:
        query = f"{_BLOCKS_QUERY} AND block BETWEEN ?3 AND ?4"
        rows = self._database.query(query, self.entry.id, kind, first_block, last_block)
        blocks = {block: daily_slots.unpack_columns(blob, 2) for block, blob in rows}
        changed = self._changed_blocks.get(kind, {})
        return blocks | {block: readings for block, readings in changed.items() if first_block <= block <= last_block}

    def _update_slots(self, times_s: Floats) -> None:
        entry = self.entry
        entry.start_s = min(entry.start_s or np.inf, float(times_s[0]))
        entry.end_s = max(entry.end_s, float(times_s[-1]))
        # Split at long gaps, so that a clock jump does not cause a recalculation of years.
        for run_s in np.split(times_s, np.flatnonzero(np.diff(times_s) > 2 * DAY_S) + 1):
            self._recalculate_affected_slots(float(run_s[0]), float(run_s[-1]))

    def _recalculate_affected_slots(self, first_s: float, last_s: float) -> None:
        """Recalculate a span, and then the earlier readings that its evidence has made plausible or implausible."""
        before = self._get_meter_range()
        self._recalculate_span(first_s, last_s)
        time_s, size_kw = before.unconfirmed
        was_plausible = size_kw <= outlier_detection.get_allowed_kw(before)
        is_plausible = size_kw <= outlier_detection.get_allowed_kw(self._get_meter_range())
        for reading_s in time_s[(was_plausible != is_plausible) & (time_s >= self.entry.readings_from_s)].tolist():
            self._recalculate_span(reading_s, reading_s)

    def _recalculate_span(self, first_s: float, last_s: float) -> None:
        start_s, end_s = self._find_affected_span_s(first_s, last_s)
        readings = self._read_readings(start_s, end_s)
        slots, meter_range = resample_readings(readings, self._get_meter_range(), start_s, end_s)
        self.entry.peak_kw = meter_range.peak_kw
        self.entry.unconfirmed = meter_range.unconfirmed.tolist()
        self.entry.step_s = min(compute_median_step_s(readings), DAY_S) or self.entry.step_s

        stored = self._edit_days(start_s, end_s)
        # Where older raw readings have been deleted, a late reading replaces only slots that it covers at least as
        # fully.
        update_mask = slots.is_known() & (slots.coverage >= stored.coverage)
        update_mask[: slots.find_slots(first_s, last_s).start] = False
        update_mask[slots.find_slots(first_s, last_s).stop + 1 :] = False
        update_mask[slots.find_slots(self.entry.readings_from_s, end_s)] = True
        stored.copy_slots_from(slots, update_mask)

    def _edit_days(self, start_s: float, end_s: float) -> SlotSeries:
        """Return a writable view of the slots between the two times. Their days are saved with this update."""
        first_day, end_day = int(start_s // DAY_S), -int(-end_s // DAY_S)
        stored = daily_slots.read_slots(self._database, self.entry.id, first_day * DAY_S, end_day * DAY_S)
        for day in range(first_day, end_day):
            if day in self.days:
                stored.copy_slots_from(self.days[day])
            self.days[day] = stored.get_view(day * DAY_S, (day + 1) * DAY_S)
        return stored.get_view(start_s, end_s)

    def _find_affected_span_s(self, first_s: float, last_s: float) -> tuple[int, int]:
        """Return the slot-aligned span that new readings from `first_s` to `last_s` can change."""
        start_s = first_s
        end_s = last_s + _MAX_HOLD_S
        for kind, (time_s, values) in self._read_readings(first_s, last_s).items():
            if kind == ReadingKind.IDLE:
                idle_until_s = time_s + np.minimum(values, _MAX_CONTEXT_S)
                end_s = max(end_s, float(idle_until_s[time_s <= last_s].max(initial=0)))
            if time_s[-1] < first_s or kind == ReadingKind.SESSION_START:
                continue
            revisable_count = 1 if kind in STATE_KINDS else _REVISABLE_READINGS
            before_s = time_s[(time_s < first_s) & (time_s > first_s - _MAX_CONTEXT_S)][-revisable_count:]
            after_s = time_s[(time_s > last_s) & (time_s < last_s + _MAX_CONTEXT_S)][:revisable_count]
            kind_start_s = float(before_s.min(initial=first_s))
            if kind in _REGISTER_KINDS and np.ptp(values[time_s >= kind_start_s]):
                kind_start_s = self._find_last_register_change_s(kind, kind_start_s)
            start_s = min(start_s, kind_start_s)
            end_s = max(end_s, float(after_s.max(initial=0)) + _MAX_HOLD_S)
        return int(start_s // SLOT_S * SLOT_S), int(end_s // SLOT_S * SLOT_S)

    def _find_last_register_change_s(self, kind: ReadingKind, at_s: float) -> float:
        """Return the start of the register's constant run at `at_s`, which a new value can reveal as a dip or stale."""
        for lookback_s in (0, registers.MAX_DIP_S):
            time_s, values = self._read_readings_of_kind(kind, at_s - lookback_s, at_s)
            change_indices = np.flatnonzero(np.diff(values[time_s <= at_s]))
            if len(change_indices):
                return max(float(time_s[change_indices[-1]]), at_s - registers.MAX_DIP_S)
        return max(float(time_s[0]), at_s - registers.MAX_DIP_S)

    def _read_readings(self, start_s: float, end_s: float) -> dict[ReadingKind, Floats]:
        readings = {
            kind: self._read_readings_of_kind(kind, start_s, end_s) for kind in map(ReadingKind, self.entry.kinds)
        }
        return {kind: rows for kind, rows in readings.items() if rows.size}

    def _read_readings_of_kind(self, kind: ReadingKind, start_s: float, end_s: float) -> Floats:
        """Return the readings from `start_s` to `end_s`, plus _CONTEXT_READINGS on each side."""
        first_block = int(start_s // BLOCK_S)
        last_block = int(end_s // BLOCK_S)
        if (key := (kind, first_block, last_block)) not in self._stored_block_numbers:
            rows = self._database.query(_BLOCKS_WITH_CONTEXT_QUERY, self.entry.id, *key)
            self._stored_block_numbers[key] = [block for (block,) in rows]
        changed = self._changed_blocks.get(kind, {})
        blocks = sorted({*self._stored_block_numbers[key], *changed})

        def get_block(block: int) -> Floats:
            if block not in changed and (kind, block) not in self._block_cache:
                self._block_cache[kind, block] = self._read_blocks(kind, block, block).get(block, np.zeros((2, 0)))
            return changed[block] if block in changed else self._block_cache[kind, block]

        before = _take_context_blocks(map(get_block, (block for block in reversed(blocks) if block < first_block)))
        within = [get_block(block) for block in blocks if first_block <= block <= last_block]
        after = _take_context_blocks(map(get_block, (block for block in blocks if block > last_block)))
        readings = np.concatenate([np.zeros((2, 0)), *reversed(before), *within, *after], 1)
        first = int(np.searchsorted(readings[0], start_s))
        end = int(np.searchsorted(readings[0], end_s, "right"))
        return readings[:, max(0, first - _CONTEXT_READINGS) : end + _CONTEXT_READINGS]

    def _delete_old_readings(self, connection: sqlite3.Connection, kind: ReadingKind) -> None:
        """Limit the raw readings by count, not by age, because the clock may be wrong."""
        key = self.entry.id, kind
        query = "SELECT block, count FROM meter_readings WHERE entry = ? AND kind = ? ORDER BY block DESC"
        kept_count = 0
        for index, (block, count) in enumerate(connection.execute(query, key).fetchall()):
            if index >= _MAX_BLOCKS or (index >= _MIN_BLOCKS and kept_count >= MAX_READINGS):
                statement = "DELETE FROM meter_readings WHERE entry = ? AND kind = ? AND block <= ?"
                connection.execute(statement, (*key, block))
                self.entry.readings_from_s = max(self.entry.readings_from_s, (block + 2) * BLOCK_S)
                return
            kept_count += count


def _is_reading(kinds: Floats) -> Mask:
    return np.asarray((kinds >= 0) & (kinds != ReadingKind.CLOCK_ERROR_S))


def _take_context_blocks(blocks: Iterable[Floats]) -> list[Floats]:
    context = []
    for readings in blocks:
        context.append(readings)
        if sum(each.shape[1] for each in context) >= _CONTEXT_READINGS:
            break
    return context


def write_block(connection: sqlite3.Connection, entry_id: int, kind: int, block: int, readings: Floats) -> None:
    key = entry_id, kind, block
    if readings.size:
        row = *key, readings.shape[1], daily_slots.pack_columns(readings)
        connection.execute("REPLACE INTO meter_readings VALUES (?, ?, ?, ?, ?)", row)
    else:
        connection.execute("DELETE FROM meter_readings WHERE entry = ? AND kind = ? AND block = ?", key)
