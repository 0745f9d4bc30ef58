"""Database snapshots, rebuilding after corruption, and the backup steps that the station and coordinator share."""

import logging
import shutil
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from fedgame_edge.storage.output_files import write_output
from fedgame_edge.util import atomic_files, sqlite
from fedgame_edge.util.atomic_files import atomic_write
from fedgame_edge.util.errors import InputError, StorageError
from fedgame_edge.util.sqlite import EMPTY_FORMAT, CorruptDataError, Database, Schema

log = logging.getLogger(__name__)

Row = Sequence[object]
_MAX_SNAPSHOT_SIZE_RATIO = 1.5
_READ_ERRORS = (sqlite3.DatabaseError, UnicodeDecodeError)
_DEFINITIONS_QUERY = (
    "SELECT type, name, sql FROM sqlite_master WHERE sql NOT NULL AND name NOT LIKE 'sqlite_%' ORDER BY rowid"
)


def get_snapshot_path(database: Database) -> Path:
    return database.path.with_suffix(".snapshot")


def write_snapshot(database: Database) -> None:
    path = get_snapshot_path(database)
    path.with_name(f"{path.name}-journal").unlink(missing_ok=True)  # of an interrupted update of the previous file
    database.copy_to(path)


def update_snapshot(database: Database) -> None:
    """Write only the rows that have changed, since a whole copy of years of load would wear out the flash.

    A snapshot that is missing, corrupt, of another schema or much larger than the database is written anew.
    """
    path = get_snapshot_path(database)
    with database.lock:
        database.check_integrity()
        if path.exists() and path.stat().st_size < _MAX_SNAPSHOT_SIZE_RATIO * database.path.stat().st_size:
            with suppress(*_READ_ERRORS), closing(sqlite3.connect(path, timeout=60, isolation_level=None)) as snapshot:
                snapshot.executescript(sqlite.PRAGMAS)
                if _is_copy_updatable(snapshot, database):
                    snapshot.execute("ATTACH ? AS source", [str(database.path)])
                    snapshot.execute("PRAGMA source.cache_size = -256")
                    _copy_changed_rows(snapshot)
                    return
        write_snapshot(database)


def _is_copy_updatable(snapshot: sqlite3.Connection, database: Database) -> bool:
    queries = _DEFINITIONS_QUERY, "PRAGMA user_version"
    is_same_schema = all(snapshot.execute(query).fetchall() == database.query(query) for query in queries)
    return is_same_schema and snapshot.execute("PRAGMA integrity_check(1)").fetchall() == [("ok",)]


def _copy_changed_rows(snapshot: sqlite3.Connection) -> None:
    """Make each table equal to that of the attached database `source`, in one transaction."""
    with snapshot:
        snapshot.execute("BEGIN")
        for table in [name for kind, name, _ in snapshot.execute(_DEFINITIONS_QUERY) if kind == "table"]:
            columns = [name for (name,) in snapshot.execute("SELECT name FROM pragma_table_info(?)", [table])]
            is_equal = " AND ".join(f'old."{name}" IS new."{name}"' for name in columns)
            old, new = f'main."{table}" AS old', f'source."{table}" AS new'
            snapshot.execute(f"DELETE FROM {old} WHERE NOT EXISTS (SELECT 1 FROM {new} WHERE {is_equal})")
            new_rows = f"SELECT * FROM {new} WHERE NOT EXISTS (SELECT 1 FROM {old} WHERE {is_equal})"
            snapshot.execute(f'INSERT INTO main."{table}" {new_rows}')


def read_snapshot_record(database: Database, name: str) -> bytes | None:
    """Return the packed record `name` from the snapshot, or None if it is missing or unreadable."""
    if (path := get_snapshot_path(database)).exists():
        with suppress(sqlite3.Error), closing(sqlite3.connect(path)) as snapshot:
            return dict(snapshot.execute("SELECT name, value FROM records WHERE name = ?", [name])).get(name)
    return None


def rebuild_database(database: Database, has_lost_rows: bool = False) -> None:
    """Rebuild a corrupt database from its snapshot, overlaid with every row that is still readable.

    The corrupt file is replaced atomically, and a copy is kept with the suffix `.damaged`. Rows are streamed. A fully
    readable table is authoritative, so its deleted rows stay deleted, unless `has_lost_rows` is set (as for a truncated
    file). Table definitions come from each file, which may have an earlier format or unknown tables.
    """
    path = database.path
    damaged_path = path.with_suffix(".damaged")
    with database.lock:
        database.close()
        if path.exists():
            with atomic_write(damaged_path) as temporary_path:
                shutil.copyfile(path, temporary_path)
        try:
            with atomic_write(path) as new_path, closing(sqlite3.connect(new_path, isolation_level=None)) as target:
                target.execute("PRAGMA journal_mode = OFF")  # an incomplete file is discarded
                target.execute("BEGIN")
                _merge_database(get_snapshot_path(database), target, database.schema)
                _merge_database(path, target, database.schema, has_lost_rows)
                sqlite.apply_migrations(target, database.schema, _get_format(target), database.schema.format)
                target.execute("COMMIT")
        except sqlite3.Error as error:
            raise StorageError(f"cannot rebuild {path}: {error}") from error
    log.warning("rebuilt %s from its snapshot and readable rows; the damaged file is now %s", path, damaged_path.name)


def _get_format(connection: sqlite3.Connection) -> int:
    return int(connection.execute("PRAGMA user_version").fetchone()[0])


def _merge_database(path: Path, target: sqlite3.Connection, schema: Schema, has_lost_rows: bool = False) -> None:
    if not path.exists():
        return
    with closing(sqlite3.connect(path)) as source:
        try:
            source_format = sqlite.read_format(source, schema, path)
            definitions = source.execute(_DEFINITIONS_QUERY).fetchall()
        except _READ_ERRORS:
            return
        # After a rollback to an earlier release, the snapshot can have a newer format than the database.
        if source_format == EMPTY_FORMAT or source_format < _get_format(target):
            return
        if _get_format(target) == EMPTY_FORMAT and source_format < schema.format:
            sqlite.write_format(target, schema, source_format)
        else:
            sqlite.apply_migrations(target, schema, _get_format(target), source_format)
        existing_names = {name for _, name, _ in target.execute(_DEFINITIONS_QUERY)}
        for kind, name, sql in definitions:
            if name not in existing_names:
                target.execute(sql)
            if kind == "table":
                _copy_table(name, source, target, has_lost_rows)


def _copy_table(name: str, source: sqlite3.Connection, target: sqlite3.Connection, has_lost_rows: bool) -> None:
    table = _quote_identifier(name)
    scan = f"SELECT * FROM {table} NOT INDEXED"
    if _is_fully_readable(source, scan):
        if not has_lost_rows:
            target.execute(f"DELETE FROM {table}")
        _insert_rows(_iterate_readable_rows(source, scan), table, target)
        return
    # A scan stops at the first corrupt page. A reverse scan and index lookups reach the rows after it.
    key_columns = target.execute("SELECT name FROM pragma_table_info(?) WHERE pk ORDER BY pk", [name])
    key = [_quote_identifier(column) for (column,) in key_columns]
    _insert_rows(_iterate_readable_rows(source, scan), table, target)
    if key:
        descending_order = ", ".join(f"{column} DESC" for column in key)
        _insert_rows(
            _iterate_readable_rows(source, f"SELECT * FROM {table} ORDER BY {descending_order}"), table, target
        )
        lookup = f"SELECT * FROM {table} WHERE {' AND '.join(f'{column} = ?' for column in key)}"
        for values in _iterate_readable_rows(source, f"SELECT {', '.join(key)} FROM {table}"):
            _insert_rows(_iterate_readable_rows(source, lookup, values), table, target)


def _is_fully_readable(source: sqlite3.Connection, scan: str) -> bool:
    try:
        for _ in source.execute(scan):
            pass
    except _READ_ERRORS:
        return False
    return True


def _iterate_readable_rows(source: sqlite3.Connection, sql: str, parameters: Row = ()) -> Iterator[Row]:
    with suppress(*_READ_ERRORS):
        yield from source.execute(sql, parameters)


def _insert_rows(rows: Iterator[Row], table: str, target: sqlite3.Connection) -> None:
    for row in rows:
        with suppress(sqlite3.IntegrityError):
            target.execute(f"REPLACE INTO {table} VALUES ({', '.join('?' * len(row))})", row)


def _quote_identifier(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


@contextmanager
def write_backup(database: Database, backup_path: Path) -> Iterator[Path]:
    """Yield the path of a private copy of `database`, which becomes `backup_path` if the block succeeds."""
    with write_output(backup_path, database.path.parent, is_private=True) as temporary_path:
        database.copy_to(temporary_path)
        yield temporary_path


def write_station_backup(database: Database, backup_path: Path, files: dict[str, bytes]) -> None:
    """Write a copy of `database` with an extra table, `backup`, that holds `files`."""
    with write_backup(database, backup_path) as temporary_path:
        try:
            with closing(sqlite3.connect(temporary_path)) as connection, connection:
                connection.execute("CREATE TABLE backup (name TEXT PRIMARY KEY, content BLOB NOT NULL)")
                connection.executemany("INSERT INTO backup VALUES (?, ?)", files.items())
        except sqlite3.Error as error:
            raise StorageError(f"cannot write {backup_path}: {error}") from error


def pop_backup_files(staged_database: Database) -> dict[str, bytes]:
    """Return the files in the table `backup`, and drop it. Raises CorruptDataError for an invalid backup."""
    with suppress(sqlite3.Error, ValueError), closing(sqlite3.connect(staged_database.path)) as connection, connection:
        if connection.execute("PRAGMA integrity_check(1)").fetchall() == [("ok",)]:
            files = dict(connection.execute("SELECT name, content FROM backup"))
            connection.execute("DROP TABLE backup")
            return files
    raise staged_database.create_corruption_error("the integrity check failed, or the table `backup` is missing")


@contextmanager
def stage_backup(backup_path: Path, database: Database, owner: str) -> Iterator[Path]:
    """Lock the directory of `database`, and yield a temporary state directory whose database is a copy of the backup.

    Opening a database migrates it, so the backup itself is never opened.
    """
    if not backup_path.is_file():
        raise InputError(f"{backup_path} is not a {owner}'s backup: there is no such file")
    state_directory = database.path.parent
    with (
        atomic_files.create_directory(state_directory),
        atomic_files.lock_directory(state_directory),
        atomic_files.create_staging_directory(state_directory) as staging_directory,
    ):
        try:
            with (
                backup_path.open("rb") as source,
                atomic_write(staging_directory / database.path.name) as temporary_path,
                temporary_path.open("wb") as target,
            ):
                shutil.copyfileobj(source, target)
        except OSError as error:
            raise InputError(f"cannot read {backup_path}: {error.strerror}") from error
        yield staging_directory


@contextmanager
def translate_backup_errors(backup_path: Path, staged_database: Database, owner: str) -> Iterator[None]:
    """Report an error of `staged_database`, such as corruption or a newer format, as one of the backup."""
    try:
        yield
    except CorruptDataError as error:
        raise InputError(f"{backup_path} is not a {owner}'s backup, or is damaged") from error
    except StorageError as error:
        raise StorageError(str(error).replace(str(staged_database.path), str(backup_path))) from error
