"""The migration rules, tested on a minimal schema."""

import itertools
import os
import shutil
import subprocess
import sys
from dataclasses import replace

import pytest

from fedgame_edge import StorageError
from fedgame_edge.storage import recovery
from fedgame_edge.util import atomic_files, sqlite
from fedgame_edge.util.sqlite import Database, Schema
from tests.support.releases import dump_database, run_until_killed


def migrate_to_watts(connection):
    connection.execute("CREATE TABLE watts (day INTEGER PRIMARY KEY, w REAL, note BLOB)")
    connection.execute("INSERT INTO watts SELECT day, 1000 * kw, note FROM kilowatts")
    connection.execute("DROP TABLE kilowatts")


def add_sign_column(connection):
    connection.execute("ALTER TABLE watts ADD COLUMN sign INTEGER DEFAULT 1")


FORMAT_1_SCHEMA = Schema(
    "toy", 7, ("CREATE TABLE kilowatts (day INTEGER PRIMARY KEY, kw REAL, note BLOB)",), "repair it"
)
FORMAT_3_SCHEMA = replace(
    FORMAT_1_SCHEMA,
    tables=("CREATE TABLE watts (day INTEGER PRIMARY KEY, w REAL, note BLOB, sign INTEGER DEFAULT 1)",),
    migrations=(migrate_to_watts, add_sign_column),
)
ROW_COUNT = 600  # more than the page cache holds, so that a migration reaches the disk before it commits
TOTAL_QUERY = "SELECT count(*), sum(w * sign) FROM watts"


@pytest.fixture
def path(tmp_path):
    database = Database(tmp_path / "state/toy.db", FORMAT_1_SCHEMA)
    with database.transaction() as connection:
        connection.executemany(
            "INSERT INTO kilowatts VALUES (?, 2, ?)", [(day, bytes(900)) for day in range(ROW_COUNT)]
        )
    database.close()
    return database.path


def test_first_use_migrates_through_every_format_and_keeps_a_private_copy(path):
    before = dump_database(path)
    assert Database(path, FORMAT_3_SCHEMA).query(TOTAL_QUERY) == [(ROW_COUNT, ROW_COUNT * 2000)]
    copy = path.with_name("toy.db.format-1")
    assert dump_database(path)[0] == 3 and dump_database(copy) == before and copy.stat().st_mode & 0o777 == 0o600

    sqlite.delete_rollback_copies(path)
    assert copy.exists()
    os.utime(copy, (0, 0))
    sqlite.delete_rollback_copies(path)
    assert not copy.exists()


def test_kill_at_every_statement_leaves_the_old_state_or_the_new(path, tmp_path):
    old = dump_database(path)
    crash_states = []
    for statement_number in itertools.count(1):
        copy_path = shutil.copytree(path.parent, tmp_path / str(statement_number)) / path.name
        was_killed = run_until_killed(
            lambda copy_path=copy_path: Database(copy_path, FORMAT_3_SCHEMA).query(TOTAL_QUERY), statement_number
        )
        crash_states.append(dump_database(copy_path))
        assert Database(copy_path, FORMAT_3_SCHEMA).query(TOTAL_QUERY) == [(ROW_COUNT, ROW_COUNT * 2000)]
        if not was_killed:
            break
    new = crash_states[-1]
    assert len(crash_states) > 10 and new[0] == 3 and old in crash_states
    assert all(state in (old, new) for state in crash_states)


def test_failed_migration_changes_nothing(path):
    before = dump_database(path)
    failing_schema = replace(
        FORMAT_3_SCHEMA, migrations=(migrate_to_watts, lambda connection: connection.execute("DROP TABLE absent"))
    )
    with pytest.raises(StorageError, match="absent"):
        Database(path, failing_schema).query(TOTAL_QUERY)
    assert dump_database(path) == before


def test_database_is_readable_but_not_migrated_while_an_earlier_release_runs(path):
    lock_script = (
        "import fcntl, os, sys; fcntl.flock(os.open(sys.argv[1], 0), fcntl.LOCK_EX); print(flush=True); input()"
    )
    database = Database(path, FORMAT_3_SCHEMA)
    with subprocess.Popen([sys.executable, "-c", lock_script, path.parent], stdin=-1, stdout=-1) as lock_holder:
        lock_holder.stdout.readline()
        assert database.query(TOTAL_QUERY) == [(ROW_COUNT, ROW_COUNT * 2000)]
        with pytest.raises(StorageError, match="earlier release still runs"):
            database.put_record("a", 1)
        assert dump_database(path)[0] == 1
        lock_holder.communicate(b"\n")
    with atomic_files.lock_directory(path.parent):
        database.put_record("a", 1)
    assert dump_database(path)[0] == 3


@pytest.mark.parametrize("database_format", [FORMAT_1_SCHEMA, FORMAT_3_SCHEMA], ids=["unmigrated", "migrated"])
def test_rebuilding_uses_a_snapshot_of_an_earlier_format(path, database_format):
    shutil.copy(path, path.with_suffix(".snapshot"))
    database = Database(path, database_format)
    database.put_record("since the snapshot", 1)
    database.close()
    content = bytearray(path.read_bytes())
    content[-30 * 4096 : -20 * 4096] = b"\xff" * 10 * 4096
    path.write_bytes(content)

    database = Database(path, FORMAT_3_SCHEMA)
    recovery.rebuild_database(database)
    assert database.query(TOTAL_QUERY) == [(ROW_COUNT, ROW_COUNT * 2000)] and database.get_packed_record(
        "since the snapshot"
    )
