"""The schema of a station's database, and its migrations from formats 1 and 2."""

import itertools
import sqlite3
from contextlib import suppress

import numpy as np

from fedgame_edge.schema.history import MIGRATED_SOURCE, ImportEntry, MeterEntry
from fedgame_edge.storage import catalog, daily_slots, imports, meter_events, meter_readings
from fedgame_edge.storage.migrations.model_packages import SHIPPED_FORMAT_1_INTERVALS_S
from fedgame_edge.storage.models import get_learner_record_name, upgrade_stored_packages
from fedgame_edge.timeseries.calendar import find_zone
from fedgame_edge.timeseries.imports import merging
from fedgame_edge.timeseries.imports.deduplication import Sessions
from fedgame_edge.timeseries.imports.validation import BLOCK_S, list_blocks
from fedgame_edge.timeseries.load_series import DAY_S
from fedgame_edge.timeseries.resampling import MAX_KW, MAX_SESSION_S, SLOT_S, Spans
from fedgame_edge.timeseries.slot_series import FULL_COVERAGE, SLOTS_PER_DAY, SlotSeries
from fedgame_edge.util import serialization
from fedgame_edge.util.sqlite import Schema

_FORMAT_1_IMPORTS_METER = ""  # the pseudo meter name of the imported load
_SESSIONS_ID = 1
_SERIES_ID = 2
_FORMAT_1_MAX_READINGS = 20_000
_LOAD_TABLES = (*catalog.TABLES, *daily_slots.TABLES, *meter_readings.TABLES, *imports.TABLES)
_SESSION_TABLES = (*meter_events.TABLES, imports.STAYS_TABLE)
# Error codes, keyed by a substring of the message that format 2 stored.
_FORMAT_2_CODES = {
    "damage has made the privacy setting unreadable": "privacy_lost",
    "Another upload would pass this site's limit on epsilon": "privacy_limit",
    "uploads all of its weights": "whole_model_not_allowed",
}


def _migrate_load(connection: sqlite3.Connection) -> None:
    """Copy the load of format 1 into the empty tables of format 2, a day or block at a time, without changing it.

    Format 1 stored each meter's slots and recent readings, every imported session, and one daily row for all imports.
    The sessions become one import, so that they are still deduplicated. The rest of those rows becomes a second import.
    """
    _migrate_series(connection, _migrate_sessions(connection))
    query = "SELECT meter FROM load WHERE meter != ? UNION SELECT meter FROM readings"
    names = [name for (name,) in connection.execute(query, [_FORMAT_1_IMPORTS_METER]) if isinstance(name, str)]
    entries = [_migrate_meter(connection, entry_id, name) for entry_id, name in enumerate(names, _SERIES_ID + 1)]
    until_s = max((entry.migrated_until_s for entry in entries), default=0)
    newest_s = max((entry.end_s for entry in entries), default=0)
    for entry in entries:
        entry.retired = entry.migrated_until_s < newest_s - DAY_S  # format 1 treated it as removed
        entry.migrated_until_s = until_s
        catalog.save_entry(connection, entry)
    for table in ("load", "readings", "sessions"):
        connection.execute(f"DROP TABLE {table}")


def _unpack_day(day: int, blob: object) -> SlotSeries:
    """Decode a day of format 1. Out-of-range values, which indicate corruption, become gaps."""
    slots = SlotSeries.create_empty(day * DAY_S, (day + 1) * DAY_S)
    if isinstance(blob, bytes) and len(blob) == 8 * SLOTS_PER_DAY:
        kw, covered_s = np.frombuffer(blob, "<f4").reshape(2, -1)
        is_valid = (kw >= 0) & (kw < 1000 * MAX_KW) & (covered_s > 0) & (covered_s <= SLOT_S)
        slots.kw[is_valid] = kw[is_valid]
        slots.coverage[is_valid] = np.ceil(covered_s[is_valid] / SLOT_S * FULL_COVERAGE)
    return slots


def _read_sessions(connection: sqlite3.Connection, start_s: int, end_s: int) -> Spans:
    """Return the sessions that start from `start_s` to `end_s`, sorted by start."""
    query = "SELECT start_s, end_s, kwh FROM sessions WHERE minute >= ? AND minute < ?"
    spans = Spans(*np.fromiter(connection.execute(query, (start_s // 60, end_s // 60)), np.dtype((float, 3))).T)
    return spans.select_rows(np.argsort(spans.start_s, kind="stable"))


def _migrate_sessions(connection: sqlite3.Connection) -> ImportEntry | None:
    query = "SELECT min(start_s), max(start_s), max(end_s), sum(kwh) FROM sessions"
    start_s, last_start_s, end_s, kwh = connection.execute(query).fetchone()
    if start_s is None:
        return None
    entry = ImportEntry(id=_SESSIONS_ID, name="sessions from before the upgrade", are_sessions=True, stations=[""])
    entry.start_s, entry.last_start_s, entry.end_s, entry.kwh = start_s, last_start_s, end_s, kwh
    entry.timezone = _read_timezone(connection)
    for block in list_blocks(start_s, last_start_s + 1):
        spans = _read_sessions(connection, block * BLOCK_S, (block + 1) * BLOCK_S)
        if len(spans.kwh):
            imports.write_sessions(connection, entry.id, block, Sessions(spans, np.zeros(len(spans.kwh), np.intp)))
    catalog.save_entry(connection, entry)
    return entry


def _read_timezone(connection: sqlite3.Connection) -> str:
    """Return the site's time zone, in which its files were most likely parsed."""
    for (packed,) in connection.execute("SELECT value FROM records WHERE name = 'settings'"):
        with suppress(ValueError, LookupError, TypeError, AttributeError):
            return find_zone(serialization.parse_msgpack(packed)["timezone"]).key
    return ""


def _migrate_series(connection: sqlite3.Connection, sessions: ImportEntry | None) -> None:
    query = "SELECT min(day), max(day) FROM load WHERE meter = ?"
    first_day, last_day = connection.execute(query, [_FORMAT_1_IMPORTS_METER]).fetchone()
    if first_day is None:
        return
    entry = ImportEntry(id=_SERIES_ID, name="imports from before the upgrade", stations=[""])
    entry.start_s = first_day * DAY_S
    for block in list_blocks(entry.start_s, (last_day + 1) * DAY_S):
        start_s = block * BLOCK_S
        slots = SlotSeries.create_empty(start_s, start_s + BLOCK_S)
        query = "SELECT day, slots FROM load WHERE day >= ? AND day < ? AND meter = ?"
        for day, blob in connection.execute(query, (start_s // DAY_S, slots.end_s // DAY_S, _FORMAT_1_IMPORTS_METER)):
            slots.copy_slots_from(_unpack_day(day, blob))
        if not slots.has_data():
            continue
        entry.end_s = start_s + int(np.flatnonzero(slots.is_known())[-1] + 1) * SLOT_S
        input_ids = [entry.id]
        if sessions and block in list_blocks(sessions.start_s - 3600, sessions.end_s + 3600):
            input_ids.insert(0, sessions.id)
        daily_slots.write_slots(
            connection, daily_slots.IMPORTS_ENTRY_ID, slots, imports.compute_entry_checksum(input_ids)
        )
        if sessions:
            spans = _read_sessions(connection, start_s - MAX_SESSION_S, slots.end_s)
            from_sessions = merging.create_sessions_layer(sessions, "", spans, start_s, slots.end_s).series
            slots.clear_slots(np.isclose(slots.kw, from_sessions.kw, rtol=1e-5, atol=1e-5))
        entry.kwh += slots.compute_energy_kwh()
        imports.write_series(connection, entry.id, block, 0, slots)
    entry.spans_s = [[entry.start_s, entry.end_s]]
    catalog.save_entry(connection, entry)


def _migrate_meter(connection: sqlite3.Connection, entry_id: int, name: str) -> MeterEntry:
    entry = MeterEntry(id=entry_id, source=MIGRATED_SOURCE, name=name)
    for day, blob in connection.execute("SELECT day, slots FROM load WHERE meter = ? ORDER BY day", [name]):
        slots = _unpack_day(day, blob)
        known = np.flatnonzero(slots.is_known())
        if len(known):
            daily_slots.write_slots(connection, entry.id, slots)
            entry.start_s = entry.start_s or slots.start_s + int(known[0]) * SLOT_S
            entry.migrated_until_s = slots.start_s + int(known[-1] + 1) * SLOT_S
            entry.peak_kw = max(entry.peak_kw, float(np.sort(slots.kw[known])[-4:][0]))  # ignores up to 3 spikes
    rows = connection.execute("SELECT kind, time_s, value FROM readings WHERE meter = ? ORDER BY kind, time_s", [name])
    counts: dict[int, int] = {}
    first_times_s: dict[int, float] = {}
    for (kind, block), group in itertools.groupby(rows, lambda row: (row[0], int(row[1] // meter_readings.BLOCK_S))):
        readings = np.array([row[1:] for row in group], float).T
        meter_readings.write_block(connection, entry.id, kind, block, readings)
        counts[kind] = counts.get(kind, 0) + readings.shape[1]
        first_times_s.setdefault(kind, float(readings[0, 0]))
        entry.end_s = max(entry.end_s, float(readings[0, -1]))
    entry.kinds = sorted(counts)
    entry.readings_from_s = max(
        (first_times_s[kind] + 3600 for kind in counts if counts[kind] >= _FORMAT_1_MAX_READINGS), default=0
    )
    entry.end_s = entry.end_s or entry.migrated_until_s
    entry.start_s = entry.start_s or entry.end_s
    return entry


def _migrate_format_1_to_2(connection: sqlite3.Connection) -> None:
    for table in _LOAD_TABLES:
        connection.execute(table)
    _migrate_load(connection)
    connection.execute("ALTER TABLE forecasts ADD COLUMN means BLOB")


def _upgrade_model_packages(connection: sqlite3.Connection) -> None:
    """Upgrade the packages of format 1. A converted package keeps its head; a replaced package's head is deleted."""
    for old_id in SHIPPED_FORMAT_1_INTERVALS_S:
        connection.execute("DELETE FROM records WHERE name = ?", [get_learner_record_name(old_id)])
    for old_id, package in upgrade_stored_packages(connection):
        adopted = "(SELECT max(adopted) FROM packages WHERE id IN (:old, :new))"
        row = {"old": old_id, "new": package.id, "data": package.data}
        connection.execute(f"REPLACE INTO packages VALUES (:new, {adopted}, :data)", row)
        connection.execute("DELETE FROM packages WHERE id = :old", row)
        names = get_learner_record_name(package.id), get_learner_record_name(old_id)
        connection.execute("UPDATE OR REPLACE records SET name = ? WHERE name = ?", names)
        query = "SELECT name, CAST(value AS BLOB) FROM records WHERE name IN ('settings', 'progress')"
        stored = dict(connection.execute(query).fetchall())
        if old_id in SHIPPED_FORMAT_1_INTERVALS_S and any(old_id in value for value in stored.values()):
            with suppress(ValueError, LookupError, TypeError):  # absent, or corrupt and left to the repair
                stored["progress"] = _reset_progress(stored["progress"])
        for name, value in stored.items():  # both ids have the same length, so the msgpack stays valid
            connection.execute("UPDATE records SET value = ? WHERE name = ?", (value.replace(old_id, package.id), name))


def _add_problem_code(connection: sqlite3.Connection) -> None:
    """Derive the error codes in the `link` record, for which format 2 stored only messages."""
    for (packed_link,) in connection.execute("SELECT value FROM records WHERE name = 'link'").fetchall():
        with suppress(ValueError, LookupError, TypeError, AttributeError):  # corrupt, and left to the repair
            link = serialization.parse_msgpack(packed_link)
            for message_key, code_key in (("problem", "problem_code"), ("refused_because", "refused_code")):
                if message := link[message_key]:
                    link[code_key] = next((code for text, code in _FORMAT_2_CODES.items() if text in message), "error")
            connection.execute("UPDATE records SET value = ? WHERE name = 'link'", [serialization.pack_record(link)])


def _migrate_format_2_to_3(connection: sqlite3.Connection) -> None:
    _upgrade_model_packages(connection)
    _add_problem_code(connection)
    for table in _SESSION_TABLES:
        connection.execute(table)


def _reset_progress(packed_progress: bytes) -> bytes:
    """Keep only what outlives a package change: the counters, the privacy budget and the validation rate limit."""
    progress = serialization.parse_msgpack(packed_progress)
    kept = {key: progress[key] for key in ("rounds", "privacy_rho") if key in progress}
    if "told" in progress:
        kept["told"] = {"paid_until_s": progress["told"]["paid_until_s"]}
    return serialization.pack_record(kept | {"exchange": {"seq": progress["exchange"]["seq"]}})


SCHEMA = Schema(
    owner="station",
    application_id=0x46475354,
    tables=(
        *_LOAD_TABLES,
        *_SESSION_TABLES,
        "CREATE TABLE packages (id BLOB PRIMARY KEY, adopted INTEGER NOT NULL, data BLOB NOT NULL)",
        "CREATE TABLE forecasts (origin_s INTEGER PRIMARY KEY, interval_s INTEGER NOT NULL, quantiles BLOB NOT NULL,"
        " means BLOB)",
        "CREATE TABLE chunks (package BLOB, offset INTEGER, data BLOB NOT NULL, PRIMARY KEY (package, offset))",
    ),
    remedy="`run` and `join` repair it automatically",
    migrations=(_migrate_format_1_to_2, _migrate_format_2_to_3),
)
