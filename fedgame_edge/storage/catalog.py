"""Stores the entries of a station's history: meters, imports, erasures and totals.

Each entry is stored in two tables, and therefore on two pages, with a change counter. One corrupt page can neither lose
an entry nor restore from the snapshot an entry that was dropped later.
"""

import secrets
import sqlite3
from contextlib import suppress
from dataclasses import dataclass, field

from fedgame_edge.schema.history import Entry, Erasure, ImportEntry, MeterEntry, TotalEntry
from fedgame_edge.util import serialization
from fedgame_edge.util.sqlite import Database

_TABLE_NAMES = ("entries", "entries_copy")
TABLES = tuple(
    f"CREATE TABLE {name} (id INTEGER PRIMARY KEY, changes INTEGER NOT NULL, kind TEXT NOT NULL, entry BLOB NOT NULL)"
    for name in _TABLE_NAMES
)
ENTRY_TYPES: dict[str, type[Entry]] = {
    "meter": MeterEntry,
    "import": ImportEntry,
    "erasure": Erasure,
    "total": TotalEntry,
}
_REVISION_RECORD = "load revision"
_ALL_ROWS_QUERY = f"SELECT * FROM {_TABLE_NAMES[0]} UNION ALL SELECT * FROM {_TABLE_NAMES[1]}"


@dataclass
class Catalog:
    """The getters exclude dropped entries, except `get_imports`."""

    entries: dict[int, Entry] = field(default_factory=dict)  # ordered by id

    def get_next_id(self) -> int:
        return max(self.entries, default=0) + 1

    def get_meters(self) -> list[MeterEntry]:
        return [entry for entry in self.entries.values() if isinstance(entry, MeterEntry) and not entry.dropped]

    def get_totals(self) -> list[TotalEntry]:
        return [entry for entry in self.entries.values() if isinstance(entry, TotalEntry) and not entry.dropped]

    def get_erasures(self) -> list[Erasure]:
        return [entry for entry in self.entries.values() if isinstance(entry, Erasure) and not entry.dropped]

    def get_imports(self) -> list[ImportEntry]:
        return [entry for entry in self.entries.values() if isinstance(entry, ImportEntry)]


def read_catalog(database: Database) -> Catalog:
    catalog = Catalog()
    for entry_id, _, kind, packed in database.query(f"{_ALL_ROWS_QUERY} ORDER BY id, changes DESC"):
        if entry_id not in catalog.entries:
            with suppress(ValueError, KeyError):
                catalog.entries[entry_id] = serialization.unpack_record(ENTRY_TYPES[kind], packed)
    return catalog


def get_entry_kind(entry: Entry) -> str:
    return next(kind for kind, entry_type in ENTRY_TYPES.items() if isinstance(entry, entry_type))


def save_entry(connection: sqlite3.Connection, entry: Entry) -> None:
    (changes,) = connection.execute(f"SELECT max(changes) FROM ({_ALL_ROWS_QUERY}) WHERE id = ?", [entry.id]).fetchone()
    row = entry.id, (changes or 0) + 1, get_entry_kind(entry), serialization.pack_record(entry)
    for name in _TABLE_NAMES:
        connection.execute(f"REPLACE INTO {name} VALUES (?, ?, ?, ?)", row)
    update_revision(connection)


def delete_entry(connection: sqlite3.Connection, entry: Entry) -> None:
    for name in _TABLE_NAMES:
        connection.execute(f"DELETE FROM {name} WHERE id = ?", [entry.id])


def read_revision(database: Database) -> bytes | None:
    """Return a token that changes whenever any process changes the stored load, and after a restore."""
    return database.get_packed_record(_REVISION_RECORD)


def update_revision(connection: sqlite3.Connection) -> None:
    token = serialization.pack_record(secrets.token_bytes(8))
    connection.execute("REPLACE INTO records VALUES (?, ?)", (_REVISION_RECORD, token))
