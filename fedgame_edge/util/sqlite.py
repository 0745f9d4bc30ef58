"""A versioned SQLite database with durable commits and schema migrations.

1. SQLite's `application_id` identifies the file's owner, and `user_version` its format.
2. All pending migrations run in one transaction, so a crash leaves either the old or the new format.
3. A rollback copy of the old file is synced before that transaction writes anything.
4. A file with a newer format is rejected and not modified.
"""

import sqlite3
import threading
import time
from collections.abc import Callable, Hashable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fedgame_edge.util import atomic_files, serialization
from fedgame_edge.util.errors import StorageError

Migration = Callable[[sqlite3.Connection], None]

EMPTY_FORMAT = 0  # the format of a file that has no tables yet
ROLLBACK_COPY_RETENTION_S = 86_400
_RECORDS_TABLE = "CREATE TABLE records (name TEXT PRIMARY KEY, value BLOB NOT NULL)"
# Unlike WAL mode, a rollback journal still opens on a read-only disk. EXTRA syncs the directory after the journal is
# deleted; otherwise a power loss could undo a commit.
PRAGMAS = "PRAGMA synchronous = EXTRA; PRAGMA secure_delete = ON; PRAGMA cache_size = -256"


@dataclass(frozen=True)
class Schema:
    owner: str
    application_id: int
    tables: tuple[str, ...]  # of the current format, in addition to `records`
    remedy: str  # appended to corruption errors
    # Item 0 migrates format 1 to 2, and so on. Each runs inside a transaction, and must not commit.
    migrations: tuple[Migration, ...] = ()

    @property
    def format(self) -> int:
        return len(self.migrations) + 1


def read_format(connection: sqlite3.Connection, schema: Schema, path: Path) -> int:
    """Return the file's format. Raises StorageError if it has another owner or a newer format."""
    application_id, file_format = connection.execute(
        "SELECT * FROM pragma_application_id, pragma_user_version"
    ).fetchone()
    if application_id != schema.application_id and (application_id, file_format) != (0, EMPTY_FORMAT):
        raise StorageError(f"{path} is not a {schema.owner}'s database")
    if file_format > schema.format:
        raise StorageError(f"{path} has format {file_format}, but this release supports up to {schema.format}: upgrade")
    return int(file_format)


def write_format(connection: sqlite3.Connection, schema: Schema, new_format: int) -> None:
    connection.execute(f"PRAGMA application_id = {schema.application_id}")
    connection.execute(f"PRAGMA user_version = {new_format}")


def apply_migrations(connection: sqlite3.Connection, schema: Schema, old_format: int, new_format: int) -> None:
    """Migrate inside the caller's transaction. For an empty file, `new_format` must be the current format."""
    if old_format == EMPTY_FORMAT:
        for table in (_RECORDS_TABLE, *schema.tables):
            connection.execute(table)
    else:
        for migration in schema.migrations[old_format - 1 : new_format - 1]:
            migration(connection)
    write_format(connection, schema, new_format)


def migrate_database(connection: sqlite3.Connection, schema: Schema, path: Path) -> None:
    """Write a rollback copy of `path`, which `connection` has open, and migrate it to the current format."""
    with connection:
        connection.execute("BEGIN IMMEDIATE")
        old_format = read_format(connection, schema, path)  # another process may have migrated it
        if old_format not in (EMPTY_FORMAT, schema.format):
            # A connection cannot be copied during its write transaction. That transaction blocks other writers.
            with closing(sqlite3.connect(path)) as reader:
                copy_database(reader, path.with_name(f"{path.name}.format-{old_format}"))
        apply_migrations(connection, schema, old_format, schema.format)


def create_migrated_copy(connection: sqlite3.Connection, schema: Schema, path: Path) -> sqlite3.Connection:
    """Return a read-only temporary database in the current format, for a file that cannot be migrated in place."""
    temporary = sqlite3.connect("", isolation_level=None, check_same_thread=False)
    connection.backup(temporary)
    with temporary:
        temporary.execute("BEGIN")
        apply_migrations(temporary, schema, read_format(temporary, schema, path), schema.format)
    temporary.execute("PRAGMA query_only = ON")
    return temporary


def copy_database(connection: sqlite3.Connection, path: Path) -> None:
    """Write a consistent copy to `path`. Concurrent writers are safe."""
    with atomic_files.atomic_write(path) as temporary_path, closing(sqlite3.connect(temporary_path)) as target:
        target.execute("PRAGMA journal_mode = OFF")  # an incomplete copy is discarded
        connection.backup(target)


def delete_rollback_copies(path: Path) -> None:
    """Delete expired rollback copies of the database at `path`. Call it only while this release runs normally."""
    for copy_path in path.parent.glob(f"{path.name}.format-*"):
        if time.time() - copy_path.stat().st_mtime > ROLLBACK_COPY_RETENTION_S:
            copy_path.unlink()


class CorruptDataError(StorageError):
    pass


class Database:
    """A thread-safe database. The first write creates the file; until then, queries return no rows.

    An older format is migrated on first use. If that fails because the disk is full or read-only, or because an earlier
    release holds the directory lock, reads use a migrated temporary copy and writes raise StorageError.
    """

    def __init__(self, path: Path, schema: Schema) -> None:
        self.path = path
        self.schema = schema
        self.lock = threading.RLock()
        self._connection: sqlite3.Connection | None = None
        self._migrated_copy: sqlite3.Connection | None = None

    @contextmanager
    def transaction(self) -> Iterator[sqlite3.Connection]:
        """Open a write transaction. A nested call joins the outer transaction."""
        with self.lock, self._translate_errors():
            connection = self._get_write_connection()
            if connection.in_transaction:
                yield connection
                return
            with connection:
                connection.execute("BEGIN IMMEDIATE")
                yield connection

    def query(self, sql: str, *parameters: object) -> list[Any]:
        with self.lock, self._translate_errors():
            if not self.path.exists():
                return []
            return self._get_read_connection().execute(sql, parameters).fetchall()

    def get_version(self) -> Hashable:
        """Return a key that changes with each write by any process. It is unique during a transaction."""
        with self.lock:
            other_versions = self.query("PRAGMA data_version")  # counts the commits of other connections
            connection = self._connection
            if connection is None or connection.in_transaction:
                return object()
            return connection, connection.total_changes, *other_versions

    def get_record[Record](self, name: str, record_type: type[Record]) -> Record | None:
        value = self.get_packed_record(name)
        return None if value is None else self.decode_record(record_type, value)

    def put_record(self, name: str, record: object) -> None:
        self.put_packed_record(name, serialization.pack_record(record))

    def put_packed_record(self, name: str, packed: bytes) -> None:
        with self.transaction() as connection:
            connection.execute("REPLACE INTO records VALUES (?, ?)", (name, packed))

    def delete_record(self, name: str) -> None:
        with self.transaction() as connection:
            connection.execute("DELETE FROM records WHERE name = ?", [name])

    def list_record_names(self, prefix: str = "") -> list[str]:
        """Return the names that start with `prefix`, which must contain no GLOB wildcard."""
        return [name for (name,) in self.query("SELECT name FROM records WHERE name GLOB ?", f"{prefix}*")]

    def get_packed_record(self, name: str) -> bytes | None:
        rows = self.query("SELECT value FROM records WHERE name = ?", name)
        return rows[0][0] if rows else None

    def decode_record[Record](self, record_type: type[Record], value: bytes) -> Record:
        try:
            return serialization.unpack_record(record_type, value)
        except ValueError as error:
            raise self.create_corruption_error(error) from error

    def create_corruption_error(self, cause: object) -> CorruptDataError:
        return CorruptDataError(
            f"{self.path} is damaged ({cause}): {self.schema.remedy}", code=f"{self.schema.owner}_database_damaged"
        )

    def check_integrity(self) -> None:
        rows = self.query("PRAGMA integrity_check(1)")
        if rows and rows != [("ok",)]:
            raise self.create_corruption_error(" ".join(rows[0][0].split()))

    def copy_to(self, path: Path) -> None:
        """Write a consistent copy to `path`. A corrupt database raises first, and never replaces a valid copy."""
        self.check_integrity()
        with self.lock, self._translate_errors():
            copy_database(self._get_read_connection(), path)

    def close(self) -> None:
        with self.lock:
            for connection in (self._connection, self._migrated_copy):
                if connection:
                    connection.close()
            self._connection = self._migrated_copy = None

    def _get_read_connection(self) -> sqlite3.Connection:
        if connection := self._connection or self._migrated_copy:
            return connection
        try:
            with self._translate_errors():
                return self._get_write_connection()
        except CorruptDataError:
            raise
        except StorageError:
            with self._open_connection() as unmigrated:
                self._migrated_copy = create_migrated_copy(unmigrated, self.schema, self.path)
            unmigrated.close()
            return self._migrated_copy

    def _get_write_connection(self) -> sqlite3.Connection:
        if self._connection:
            return self._connection
        if not self.path.exists():
            self.path.parent.mkdir(0o700, parents=True, exist_ok=True)
            self.path.touch(0o600)
        with self._open_connection() as connection:
            file_format = read_format(connection, self.schema, self.path)
            if file_format != self.schema.format:
                if file_format != EMPTY_FORMAT and atomic_files.is_locked_by_another_process(self.path.parent):
                    raise StorageError(f"an earlier release still runs on {self.path.parent}: restart it first")
                migrate_database(connection, self.schema, self.path)
        self.close()
        self._connection = connection
        return connection

    @contextmanager
    def _open_connection(self) -> Iterator[sqlite3.Connection]:
        """Yield a new connection, which is closed only if the block raises."""
        connection = sqlite3.connect(self.path, timeout=60, isolation_level=None, check_same_thread=False)
        try:
            connection.executescript(PRAGMAS)
            yield connection
        except BaseException:
            connection.close()
            raise

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.Error as error:
            primary_code = getattr(error, "sqlite_errorcode", 0) & 0xFF
            if primary_code in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB):
                raise self.create_corruption_error(error) from error
            raise StorageError(f"cannot use {self.path}: {error}") from error
        except OSError as error:
            raise StorageError(f"cannot use {error.filename or self.path}: {error.strerror}") from error
