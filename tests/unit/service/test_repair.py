"""Repair preserves all readable data, and never disables privacy."""

import sqlite3
import tracemalloc
from contextlib import closing

import msgpack
import numpy as np
import pytest

from fedgame_edge import Privacy, RefusedError, Station
from fedgame_edge.service.repair import repair_database
from fedgame_edge.storage import recovery
from fedgame_edge.storage.state_directory import StateDirectory
from tests.support.database_corruption import DATABASE_LOSSES, edit_record
from tests.support.errors import raises_code
from tests.support.live_fleet import simulate_recent_load
from tests.support.releases import dump_database, unpack_format_1

SOURCES = ["file:/var/log/meter.csv"]


@pytest.fixture
def state(tmp_path):
    """The state of a fleet member with noise enabled."""
    unpack_format_1(tmp_path)
    state = StateDirectory(tmp_path / "noisy")
    recovery.write_snapshot(state.database)
    return state


def delete_snapshot(state):
    recovery.get_snapshot_path(state.database).unlink()


def assert_uploads_nothing(state):
    with Station(state.path) as station:
        before = station.status()
        assert before.problem_code == "privacy_lost"
        with raises_code("privacy_lost", RefusedError):
            station.run(rounds=1)
        assert station.status().payload_bytes_up == before.payload_bytes_up


def test_valid_database_is_not_modified(state):
    before = state.database.path.read_bytes()
    assert not repair_database(state) and state.database.path.read_bytes() == before


def test_invalid_setting_does_not_affect_other_settings(state):
    delete_snapshot(state)
    edit_record(state, "settings", lambda fields: fields.update(http=8080))
    assert repair_database(state) and not repair_database(state)
    settings = state.settings.read_settings()
    assert (settings.privacy, settings.sources, settings.timezone) == (Privacy(5), SOURCES, "Europe/Oslo")
    assert not settings.privacy_lost and settings.http == ""


def test_invalid_setting_is_restored_from_the_snapshot(state):
    edit_record(state, "settings", lambda fields: fields.update(sources=3))
    assert repair_database(state) and state.settings.read_settings().sources == SOURCES


@pytest.mark.parametrize(
    "corrupt",
    [
        lambda fields: fields.update(privacy="five"),
        lambda fields: fields["privacy"].update(noise_multiplier=-5.0),
        lambda fields: fields.update(privacx=fields.pop("privacy")),
    ],
    ids=["its type", "its value", "its name"],
)
def test_corrupt_privacy_setting_blocks_uploads_until_it_is_set_again(state, corrupt):
    edit_record(state, "settings", corrupt)
    assert repair_database(state) and state.settings.read_settings().sources == SOURCES
    assert_uploads_nothing(state)
    with Station(state.path) as station:
        station.join()
        assert state.settings.read_settings().privacy_lost
        station.join(privacy=Privacy(3))
        assert not state.settings.read_settings().privacy_lost and station.status().problem is None


@pytest.mark.parametrize("loss", DATABASE_LOSSES)
def test_lost_database_is_restored_from_the_snapshot_with_its_noise_setting(state, loss):
    rho, day_count = state.learning.read_progress().privacy_rho, state.load.count_stored_days()
    state.database.close()
    DATABASE_LOSSES[loss](state.database.path)
    with Station(state.path, timezone="Europe/Oslo") as station:
        station.join()
    assert state.settings.read_settings().privacy == Privacy(5)
    assert state.learning.read_progress().privacy_rho == rho > 0
    assert StateDirectory(state.path).load.count_stored_days() == day_count


@pytest.mark.parametrize("loss", DATABASE_LOSSES)
def test_lost_database_with_no_snapshot_uploads_nothing(state, loss):
    delete_snapshot(state)
    state.database.close()
    DATABASE_LOSSES[loss](state.database.path)
    assert repair_database(state)
    assert_uploads_nothing(state)


def test_newly_enabled_noise_survives_the_loss_of_the_database(tmp_path):
    unpack_format_1(tmp_path)
    with Station(tmp_path / "plain") as station:
        station.join(privacy=Privacy(7))
    DATABASE_LOSSES["overwritten"](tmp_path / "plain/station.db")
    state = StateDirectory(tmp_path / "plain")
    assert repair_database(state) and state.settings.read_settings().privacy == Privacy(7)


def test_corrupt_progress_keeps_the_spent_privacy_budget(state):
    delete_snapshot(state)
    rho = state.learning.read_progress().privacy_rho
    edit_record(state, "progress", lambda fields: fields.update(exchange=None))
    assert repair_database(state) and state.learning.read_progress().privacy_rho == rho > 0


def test_data_of_a_later_release_survives_repairs_and_updates(state):
    state.database.put_record("signal price", [1, 2, 3])
    edit_record(state, "settings", lambda fields: fields.update(from_a_later_release=True, http=8080))
    with state.database.transaction() as connection:
        connection.execute("CREATE TABLE later (day INTEGER PRIMARY KEY, value)")
        connection.execute("INSERT INTO later VALUES (1, 'kept')")
    assert repair_database(state)
    state.settings.update_settings(http="8080")
    recovery.rebuild_database(state.database)
    assert msgpack.unpackb(state.database.get_packed_record("signal price")) == [1, 2, 3]
    assert msgpack.unpackb(state.database.get_packed_record("settings"))["from_a_later_release"]
    assert state.database.query("SELECT * FROM later") == [(1, "kept")]


def test_row_deleted_after_the_snapshot_stays_deleted(state):
    assert state.database.get_packed_record("link")
    state.database.delete_record("link")
    recovery.rebuild_database(state.database)
    assert state.database.get_packed_record("link") is None


def test_rebuild_streams_rows_and_recovers_those_after_a_corrupt_page(state):
    delete_snapshot(state)
    state.database.close()
    with closing(sqlite3.connect(state.database.path)) as connection, connection:
        connection.execute("CREATE TABLE large (n INTEGER PRIMARY KEY, value BLOB) WITHOUT ROWID")
        connection.executemany("INSERT INTO large VALUES (?, ?)", ((n, bytes(900)) for n in range(10_000)))
    with state.database.path.open("r+b") as file:
        file.seek(-1000 * 4096, 2)
        file.write(b"\xff" * 4096)
    tracemalloc.start()
    try:
        assert repair_database(state)
        assert tracemalloc.get_traced_memory()[1] < 2_000_000  # of the table's 9 MB
    finally:
        tracemalloc.stop()
    assert 9_900 < state.database.query("SELECT count(*) FROM large")[0][0] < 10_000


def test_snapshot_update_writes_only_changed_pages_and_replaces_a_corrupt_file(tmp_path):
    with Station(tmp_path, timezone="UTC") as station:
        station.import_load(simulate_recent_load(1, 200))
        database = station._state.database
        database.put_packed_record("deleted later", b"private")
        recovery.update_snapshot(database)
        before = np.fromfile(path := recovery.get_snapshot_path(database), np.uint8).reshape(-1, 4096)
        inode = path.stat().st_ino

        station.set_site_limit(90)
        station.record(5)
        station.flush()
        station._state.load.checkpoint_log()
        database.delete_record("deleted later")
        recovery.update_snapshot(database)
        after = np.fromfile(path, np.uint8).reshape(-1, 4096)
        assert path.stat().st_ino == inode and (before != after[: len(before)]).any(1).mean() < 0.2
        assert read_sorted_rows(path) == read_sorted_rows(database.path) and b"private" not in path.read_bytes()

        after[1:] = 255
        after.tofile(path)
        recovery.update_snapshot(database)
        assert read_sorted_rows(path) == read_sorted_rows(database.path)


def read_sorted_rows(path):
    return {table: sorted(rows) for table, rows in dump_database(path)[1].items()}
