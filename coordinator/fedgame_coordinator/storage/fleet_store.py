"""The coordinator's state directory. One SQLite file holds all state, so a copy of it is a complete backup."""

import secrets
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

from fedgame_coordinator.schema import Cohort, DeletionCounter, FleetSettings, RoundState, Secrets
from fedgame_coordinator.storage.migrations import SCHEMA, insert_package
from fedgame_edge.model.package import Package, get_shipped_paths
from fedgame_edge.protocol import crypto, enrollment
from fedgame_edge.schema.messages import Offer
from fedgame_edge.util.errors import InputError
from fedgame_edge.util.serialization import pack_record
from fedgame_edge.util.sqlite import Database

Table = Literal["roster", "round_states", "round_summaries"]

ROUND_TABLES: tuple[Table, ...] = ("round_states", "round_summaries")  # both have a row for the same stations
ROW_BATCH_SIZE = 2000


def delete_rows(database: Database, tables: Iterable[Table], name: str) -> None:
    with database.transaction() as connection:
        if sum(connection.execute(f"DELETE FROM {table} WHERE name = ?", [name]).rowcount for table in tables):
            database.put_record("deletions", DeletionCounter(_get_deletion_count(database) + 1))


def iter_rows_after(database: Database, table: Table, rowid: int = 0) -> Iterator[tuple[int, str, bytes]]:
    """Yield `(rowid, name, value)`. A row that is rewritten meanwhile may appear twice, the newer version last."""
    query = f"SELECT rowid, name, value FROM {table} WHERE rowid > ? ORDER BY rowid LIMIT {ROW_BATCH_SIZE}"
    while rows := database.query(query, rowid):
        yield from rows
        if len(rows) < ROW_BATCH_SIZE:
            return
        rowid = rows[-1][0]


class TableCache[Decoded]:
    """The decoded rows of a table with one row per station, updated incrementally.

    1. Rows are written only with REPLACE, which assigns the highest `rowid`, so changed rows come last.
    2. A deleted row's `rowid` may be reused. Deletions are therefore counted, and cause a full scan, in which only
       changed rows are decoded.
    3. Rows are read in batches, so that rounds do not wait long for the database and no table is in memory twice.
    """

    def __init__(self, database: Database, table: Table, decode: Callable[[bytes], Decoded]) -> None:
        self.by_name: dict[str, Decoded] = {}
        self._database = database
        self._table = table
        self._decode = decode
        self._packed: dict[str, bytes] = {}
        self._last_rowid = 0
        self._deletion_count = 0

    def refresh_rows(self) -> dict[str, Decoded | None]:
        """Return the changed rows by name, with None for a deleted one. On failure the cache is unchanged."""
        deletion_count = _get_deletion_count(self._database)  # read first: the next call detects a concurrent deletion
        is_full_scan = deletion_count != self._deletion_count
        last_rowid = 0 if is_full_scan else self._last_rowid
        found = {}
        for rowid, name, packed in iter_rows_after(self._database, self._table, last_rowid):
            found[name] = packed
            last_rowid = rowid
        changed = {name: packed for name, packed in found.items() if packed != self._packed.get(name)}
        decoded = {name: self._decode(packed) for name, packed in changed.items()}
        deleted = self._packed.keys() - found.keys() if is_full_scan else set()

        self._deletion_count = deletion_count
        self._last_rowid = last_rowid
        self._packed |= changed
        self.by_name |= decoded
        for name in deleted:
            del self._packed[name], self.by_name[name]
        return {**decoded, **dict.fromkeys(deleted)}


def _get_deletion_count(database: Database) -> int:
    return (database.get_record("deletions", DeletionCounter) or DeletionCounter()).count


class FleetStore:
    def __init__(self, state_directory: Path) -> None:
        self.directory = state_directory
        self.database = Database(state_directory / "coordinator.db", SCHEMA)
        self._packages: dict[bytes, Package] = {}

    @property
    def broker_directory(self) -> Path:
        """The absolute path of `broker/`. Raises InputError if a broker's configuration cannot contain it."""
        directory = self.directory.resolve() / "broker"
        if not str(directory).isprintable():
            raise InputError(f"the state directory {str(self.directory)!r} has a control character in its path")
        return directory

    def initialize_fleet(self, settings: FleetSettings, package: Package) -> None:
        with self.database.transaction():
            if self.database.get_record("fleet", FleetSettings):
                raise InputError(f"{self.directory} already holds a fleet")
            authority_pem = crypto.encode_private_key_pem(crypto.generate_private_key())
            self.database.put_record("secrets", Secrets(authority_pem, secrets.token_bytes(32)))
            self.database.put_record("fleet", replace(settings, package=self.add_package(package)))

    def get_settings(self) -> FleetSettings:
        settings = self.database.get_record("fleet", FleetSettings)
        if settings is None:
            raise InputError(f"there is no fleet in {self.directory}: run `coordinator init`")
        return settings

    def update_settings(self, **changes: Any) -> None:
        self.database.put_record("fleet", replace(self.get_settings(), **changes))

    @cached_property
    def secrets(self) -> Secrets:
        found = self.database.get_record("secrets", Secrets)
        if found is None:
            self.get_settings()  # raises InputError if there is no fleet
            raise self.database.create_corruption_error("its keys are missing")
        return found

    @cached_property
    def authority_key(self) -> crypto.PrivateKey:
        return crypto.load_private_key(self.secrets.authority_key)

    @cached_property
    def authority_pin(self) -> bytes:
        return enrollment.compute_key_pin(crypto.encode_public_key_der(self.authority_key))

    @cached_property
    def fleet_id(self) -> str:
        return enrollment.derive_fleet_id(self.authority_pin)

    def add_package(self, package: Package) -> bytes:
        """Store `package` and return its id. Packages are never deleted, because a station may run one for years."""
        with self.database.transaction() as connection:
            insert_package(connection, package, self.authority_key)
        return package.id

    def require_package(self, package_id: bytes) -> Package:
        """Return a package that the roster or a cohort references. If it is missing, the database is corrupt."""
        package = self.get_package(package_id)
        if package is None:
            raise self.database.create_corruption_error(f"model package {package_id.hex()[:12]} is missing")
        return package

    def get_package(self, package_id: bytes) -> Package | None:
        """A shipped package is stored on first use, because a station that declines its assigned model runs one."""
        if package_id not in self._packages:
            is_stored = self.database.query("SELECT 1 FROM packages WHERE id = ?", package_id)
            if not is_stored and (path := get_shipped_paths().get(package_id)):
                self.add_package(Package(path.read_bytes()))
            for (data,) in self.database.query("SELECT data FROM packages WHERE id = ?", package_id):
                self._packages[package_id] = Package(data)
        return self._packages.get(package_id)

    def load_offers(self) -> dict[bytes, Offer]:
        rows = self.database.query("SELECT id, offer FROM packages")
        return {package_id: self.database.decode_record(Offer, value) for package_id, value in rows}

    def load_round_states(self) -> dict[str, RoundState]:
        rows = iter_rows_after(self.database, "round_states")
        return {name: self.database.decode_record(RoundState, value) for _, name, value in rows}

    def get_round_summary(self, name: str) -> RoundState | None:
        """Return a station's round state without its weights."""
        rows = self.database.query("SELECT value FROM round_summaries WHERE name = ?", name)
        return self.database.decode_record(RoundState, rows[0][0]) if rows else None

    def load_cohorts(self) -> dict[bytes, Cohort]:
        rows = self.database.query("SELECT id, value FROM cohorts")
        return {package_id: self.database.decode_record(Cohort, value) for package_id, value in rows}

    def save_rounds(
        self, round_states: Iterable[tuple[str, RoundState | None]], cohorts: Iterable[tuple[bytes, Cohort]]
    ) -> None:
        """A state of None deletes the row. The state of a station that is no longer on the roster is not written."""
        with self.database.transaction() as connection:
            for name, state in round_states:
                if state is None:
                    delete_rows(self.database, ROUND_TABLES, name)
                else:
                    summary = replace(state, head=None, update=None, gate=None)
                    for table, record in zip(ROUND_TABLES, (state, summary), strict=True):
                        statement = f"REPLACE INTO {table} SELECT name, ? FROM roster WHERE name = ?"
                        connection.execute(statement, (pack_record(record), name))
            for package_id, cohort in cohorts:
                connection.execute("REPLACE INTO cohorts VALUES (?, ?)", (package_id, pack_record(cohort)))
