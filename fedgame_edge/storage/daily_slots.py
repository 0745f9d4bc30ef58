"""Stores five-minute slots as compressed blobs: one row per UTC day for each meter, and one for all imports.

The spans of all reads and writes must be whole days. A corrupt blob reads as missing data.
"""

import sqlite3
import zlib

import numpy as np
from numpy.typing import NDArray

from fedgame_edge.timeseries.load_series import DAY_S
from fedgame_edge.timeseries.resampling import Floats
from fedgame_edge.timeseries.slot_series import SLOTS_PER_DAY, SlotSeries
from fedgame_edge.util.sqlite import Database

_COMPRESSION_LEVEL = 3
_BYTES_PER_SLOT = 6
# The imports' row is derived data. Its `stamp` identifies the entries from which it was computed.
TABLES = (
    "CREATE TABLE days (day INTEGER, entry INTEGER, kwh REAL NOT NULL, lowest_kw REAL NOT NULL,"
    " stamp INTEGER NOT NULL, slots BLOB NOT NULL, PRIMARY KEY (day, entry))",
)
IMPORTS_ENTRY_ID = 0  # the pseudo entry id of the imports' row


def pack_columns(columns: Floats) -> bytes:
    return zlib.compress(_shuffle_bytes(np.ascontiguousarray(columns, "<f8").ravel()), _COMPRESSION_LEVEL)


def unpack_columns(blob: object, column_count: int) -> Floats:
    """Return an array of shape [column_count, n]."""
    data = _decompress_blob(blob)
    if len(data) % (8 * column_count):
        return np.zeros((column_count, 0))
    return data.reshape(8, -1).T.copy().view("<f8").reshape(column_count, -1)


def pack_slots(slots: SlotSeries) -> bytes:
    kw = _shuffle_bytes(np.ascontiguousarray(slots.kw, "<f4"))
    return zlib.compress(kw + slots.coverage.tobytes() + slots.flags.tobytes(), _COMPRESSION_LEVEL)


def unpack_slots(blob: object, start_s: int, end_s: int) -> SlotSeries:
    slots = SlotSeries.create_empty(start_s, end_s)
    _unpack_into_slots(slots, 0, len(slots.kw), blob)
    return slots


def _unpack_into_slots(slots: SlotSeries, first_slot: int, slot_count: int, blob: object) -> None:
    data = _decompress_blob(blob)
    if len(data) == _BYTES_PER_SLOT * slot_count:
        planes = data.reshape(_BYTES_PER_SLOT, slot_count)
        slots.kw[first_slot : first_slot + slot_count] = planes[:4].T.copy().view("<f4")[:, 0]
        slots.coverage[first_slot : first_slot + slot_count] = planes[4]
        slots.flags[first_slot : first_slot + slot_count] = planes[5]


def _shuffle_bytes(values: NDArray[np.floating]) -> bytes:
    """Group the bytes by significance, so that similar numbers compress several times better."""
    return values.view(np.uint8).reshape(-1, values.itemsize).T.tobytes()


def _decompress_blob(blob: object) -> NDArray[np.uint8]:
    try:
        return np.frombuffer(zlib.decompress(blob) if isinstance(blob, bytes) else b"", np.uint8)
    except zlib.error:
        return np.zeros(0, np.uint8)


def read_all_slots(database: Database, start_s: int, end_s: int) -> dict[int, SlotSeries]:
    """Return the slots of each entry id."""
    entry_slots = {IMPORTS_ENTRY_ID: SlotSeries.create_empty(start_s, end_s)}
    query = "SELECT day, entry, slots FROM days WHERE day >= ? AND day < ?"
    for day, entry_id, blob in database.query(query, start_s // DAY_S, end_s // DAY_S):
        if entry_id not in entry_slots:
            entry_slots[entry_id] = SlotSeries.create_empty(start_s, end_s)
        _unpack_into_slots(entry_slots[entry_id], (day - start_s // DAY_S) * SLOTS_PER_DAY, SLOTS_PER_DAY, blob)
    return entry_slots


def read_slots(database: Database, entry_id: int, start_s: int, end_s: int) -> SlotSeries:
    slots = SlotSeries.create_empty(start_s, end_s)
    query = "SELECT day, slots FROM days WHERE day >= ? AND day < ? AND entry = ?"
    for day, blob in database.query(query, start_s // DAY_S, end_s // DAY_S, entry_id):
        _unpack_into_slots(slots, (day - start_s // DAY_S) * SLOTS_PER_DAY, SLOTS_PER_DAY, blob)
    return slots


def write_slots(connection: sqlite3.Connection, entry_id: int, slots: SlotSeries, stamp: int = 0) -> None:
    """Write each day that has changed, and delete the days without data."""
    for start_s in range(slots.start_s, slots.end_s, DAY_S):
        day = slots.get_view(start_s, start_s + DAY_S)
        key = start_s // DAY_S, entry_id
        if not day.has_data():
            connection.execute("DELETE FROM days WHERE day = ? AND entry = ?", key)
            continue
        lowest_kw = float(day.kw.min(initial=0, where=day.is_known()))
        connection.execute(
            "INSERT INTO days VALUES (?, ?, ?, ?, ?, ?) ON CONFLICT (day, entry) DO UPDATE"
            " SET kwh = excluded.kwh, lowest_kw = excluded.lowest_kw, stamp = excluded.stamp, slots = excluded.slots"
            " WHERE slots IS NOT excluded.slots OR stamp IS NOT excluded.stamp",
            (*key, day.compute_energy_kwh(), lowest_kw, stamp, pack_slots(day)),
        )
