"""An output file never overwrites a state file or an unrelated file."""

import os
import stat
from concurrent.futures import ThreadPoolExecutor

import pytest
from typer.testing import CliRunner

from fedgame_cli.main import app
from fedgame_edge import InputError, Station, StorageError
from fedgame_edge.storage.output_files import check_output_path, write_output
from fedgame_edge.util import atomic_files

STATE_FILE_NAMES = (
    "station.db",
    "station.db-journal",
    "station.db.format-1",
    "station.inbox",
    "station.snapshot",
    "station.damaged",
    "key.pem",
    "key-0a.pem",
    "certificate.pem",
    "membership",
    "privacy-spent",
    "privacy-spent/nested",
)


@pytest.fixture
def station(tmp_path):
    with Station(tmp_path / "state", timezone="UTC") as station:
        yield station


def read_tree(directory):
    return {path: path.is_file() and path.read_bytes() for path in directory.rglob("*")}


def invoke_command(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


@pytest.mark.parametrize("method", ["export", "backup"])
def test_state_files_are_refused_by_any_path(station, tmp_path, monkeypatch, method):
    state = tmp_path / "state"
    Station(tmp_path / "other", timezone="UTC").close()
    (tmp_path / "symlink").symlink_to(state / "station.db")
    (tmp_path / "dangling").symlink_to(state / "privacy-spent")
    (tmp_path / "directory").symlink_to(state)
    (tmp_path / "hard-link").hardlink_to(state / "station.db")
    monkeypatch.chdir(state)
    expected = read_tree(tmp_path)
    aliases = ("symlink", "dangling", "directory/key.pem", "hard-link", "other/station.db", "other/../state/membership")
    for path in (*STATE_FILE_NAMES, *(tmp_path / name for name in aliases)):
        with pytest.raises(InputError, match="station's own files"):
            getattr(station, method)(path)
    assert read_tree(tmp_path) == expected


def test_target_of_a_symlinked_database_is_refused(tmp_path):
    Station(tmp_path / "state", timezone="UTC").close()
    (tmp_path / "state/station.db").rename(tmp_path / "moved.db")
    (tmp_path / "state/station.db").symlink_to(tmp_path / "moved.db")
    with pytest.raises(InputError, match="own files"):
        check_output_path(tmp_path / "moved.db", tmp_path / "state")


def test_coordinator_files_are_refused_by_every_command(station, tmp_path):
    fleet = tmp_path / "fleet"
    invoke_command("coordinator", "init", "--state", fleet)
    expected = read_tree(tmp_path)
    for name in ("coordinator.db", "coordinator.db-journal", "page-token", "broker/revoked.pem"):
        for arguments in (
            ("coordinator", "backup", fleet / name, "--state", fleet),
            ("backup", fleet / name, "--state", tmp_path / "state"),
            ("ocpp-relay", "ws://127.0.0.1:1", "--log", fleet / name),
        ):
            with pytest.raises(InputError, match="coordinator's own files"):
                invoke_command(*arguments)
    assert read_tree(tmp_path) == expected


def test_unrelated_files_are_not_modified(station, tmp_path):
    state = tmp_path / "state"
    (state / "restoring").mkdir()
    unrelated_paths = [
        state / name for name in ("X.new", "X.new.new", "station.snapshot.new", "probe", "restoring/notes")
    ]
    for path in unrelated_paths:
        path.write_text("keep")
    station.export(state / "station.onnx")
    station.backup(state / "X")
    station.restore(state / "X")
    invoke_command("doctor", "--state", state)
    assert [path.read_text() for path in unrelated_paths] == ["keep"] * len(unrelated_paths)
    assert not list(state.glob(".*"))


@pytest.mark.parametrize("command", [["restore"], ["coordinator", "restore"]])
def test_refused_restore_leaves_no_directory(tmp_path, command):
    (backup := tmp_path / "backup").write_text("time,kw\n")
    with pytest.raises(InputError, match="backup"):
        invoke_command(*command, backup, "--state", tmp_path / "a/b/state")
    assert list(tmp_path.iterdir()) == [backup]


def test_failed_write_keeps_the_previous_content(tmp_path):
    (path := tmp_path / "output").write_text("previous")
    with pytest.raises(StorageError, match="No space"), write_output(path) as temporary_path:
        temporary_path.write_text("partial")
        raise OSError(28, "No space left on device")
    assert read_tree(tmp_path) == {path: b"previous"}


def test_overlapping_writes_do_not_share_a_temporary_file(tmp_path):
    with atomic_files.atomic_write(tmp_path / "X") as outer:
        outer.write_text("outer")
        atomic_files.write_private_file(tmp_path / "X", b"inner")
    assert read_tree(tmp_path) == {tmp_path / "X": b"outer"}


def test_temporary_file_of_a_killed_process_is_removed(tmp_path):
    stale, user_file = tmp_path / f".fedgame-{'0' * 16}.tmp", tmp_path / ".fedgame-notes.tmp"
    for path in (stale, user_file):
        path.touch()
        os.utime(path, (0, 0))
    atomic_files.write_private_file(tmp_path / "X", b"")
    assert set(tmp_path.iterdir()) == {user_file, tmp_path / "X"}


def test_output_follows_symlinks_and_keeps_permissions(station, tmp_path):
    (target := tmp_path / "target.onnx").touch(0o640)
    (link := tmp_path / "link.onnx").symlink_to(target)
    station.export(link)
    assert link.is_symlink() and target.stat().st_size > 100_000 and stat.S_IMODE(target.stat().st_mode) == 0o640
    station.backup(link)
    assert stat.S_IMODE(target.stat().st_mode) == 0o600


def test_pipe_is_written_and_not_replaced(station, tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with ThreadPoolExecutor() as pool:
        content = pool.submit(pipe.read_bytes)
        station.backup(pipe)
    assert content.result().startswith(b"SQLite") and pipe.is_fifo()
