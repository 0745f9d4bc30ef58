"""State of commit a86b465 opens without data loss, and its keys, messages, outputs and commands are preserved.

Additions pass. Python names, wording and forecast values are not compared. Every later release must keep these tests.
"""

import json
import shutil
import sqlite3
import tarfile
import time
from contextlib import closing, suppress
from pathlib import Path

import msgpack
import pytest

from tests.upgrade import interfaces, internals
from tests.upgrade.interfaces import STATION_NAMES, run_command

FIXTURES = Path(__file__).parent / "fixtures/format-2"
MESSAGE_KEY = bytes(range(32))
EXPECTED_STATE = json.loads((FIXTURES / "state.json").read_text())
NOW_S = EXPECTED_STATE["now_s"]
# Their values are computed by the running release, and are not stored.
DERIVED_KEYS = {"warnings", "notices", "problems", "pending", "why", "release", "history_days"}


def list_differences(expected, actual, path=""):
    """Yield the path of each key or value of `expected` that `actual` lacks, changes, or has in another order."""
    if isinstance(expected, dict) and isinstance(actual, dict):
        if [key for key in actual if key in expected] != [key for key in expected if key in actual]:
            yield f"{path}: the keys are reordered"
        for key, value in expected.items():
            if key in actual:
                yield from list_differences(value, actual[key], f"{path}.{key}")
            else:
                yield f"{path}.{key} is missing"
    elif isinstance(expected, list) and isinstance(actual, list) and len(expected) == len(actual):
        for index, pair in enumerate(zip(expected, actual, strict=True)):
            yield from list_differences(*pair, f"{path}[{index}]")
    elif expected != actual:
        yield f"{path} is {actual!r:.60}, and was {expected!r:.60}"


def rank_differences(differences):
    """Rank a record's own type, which lacks the fewest top-level keys, before a type that ignores them all."""
    return sum(each.count(".") == 1 for each in differences), len(differences)


def list_record_differences(record):
    """Return what is lost when `record` is decoded and encoded again, by the type that loses the least."""
    outcomes = []
    for record_type in internals.list_record_types():
        with suppress(Exception):  # most types are not this record's, and many are never stored
            reencoded = msgpack.unpackb(internals.reencode_record(record_type, msgpack.packb(record)))
            outcomes.append(list(list_differences(record, reencoded)))
    return min(outcomes, key=rank_differences, default=["no type decodes it"])


def select_stored_values(value):
    """Return a report without its sentences and derived values, and with its floats rounded."""
    if isinstance(value, dict):
        return {key: select_stored_values(value[key]) for key in sorted(value.keys() - DERIVED_KEYS)}
    if isinstance(value, list):
        return list(map(select_stored_values, value))
    if isinstance(value, str) and value.count(" ") > 1:
        return "a sentence"
    return round(value, 3) if isinstance(value, float) else value


def assert_state_is_unchanged(name, actual):
    expected, actual = select_stored_values(EXPECTED_STATE[name]), select_stored_values(actual)
    if name == "standalone":  # with no fleet, a station runs the running release's package
        for key in ("model", "trust", "gain"):
            del expected["status"][key]
    assert list(list_differences(expected, actual)) == []


@pytest.fixture(scope="module")
def extracted_archive(tmp_path_factory):
    directory = tmp_path_factory.mktemp("format-2")
    with tarfile.open(FIXTURES / "state.tar.xz") as archive:
        archive.extractall(directory, filter="data")
    return directory


@pytest.fixture
def root(extracted_archive, tmp_path, monkeypatch):
    """A copy of the archive's files, with the clock stopped at the time when they were written."""
    monkeypatch.setattr(time, "time", lambda: NOW_S)
    return shutil.copytree(extracted_archive, tmp_path / "root")


@pytest.mark.parametrize("name", STATION_NAMES)
def test_station_opens_intact(root, name):
    assert_state_is_unchanged(name, interfaces.capture_station_state(root / name, NOW_S))


def test_station_backup_restores_intact(root):
    run_command("restore", root / "member.backup", "--state", root / "restored")
    assert_state_is_unchanged("restored member", interfaces.capture_station_state(root / "restored", NOW_S))


def test_coordinator_opens_intact(root):
    assert_state_is_unchanged("coordinator", interfaces.capture_coordinator_state(root / "coordinator"))


def test_coordinator_backup_restores_intact(root):
    run_command("coordinator", "restore", root / "coordinator.backup", "--state", root / "restored")
    assert_state_is_unchanged("coordinator", interfaces.capture_coordinator_state(root / "restored"))


def test_shipped_and_operators_packages_still_run(root):
    with closing(sqlite3.connect(root / "member/station.db")) as connection:
        ((shipped,),) = connection.execute("SELECT data FROM packages")
    for data in (shipped, (root / "own.fgm").read_bytes()):
        internals.run_package_graphs(data)
    forecast = interfaces.run_json_command("forecast", "--state", root / "custom")
    assert len(forecast["forecast"]) == 96  # the horizon of the operator's package


def test_every_record_in_the_databases_is_read_without_loss(extracted_archive):
    stored_records = []
    for path in [*extracted_archive.glob("*/*.db"), *extracted_archive.glob("*.backup")]:
        with closing(sqlite3.connect(path)) as connection:
            for (table,) in connection.execute("SELECT name FROM sqlite_master WHERE type = 'table'").fetchall():
                for cell in (cell for row in connection.execute(f"SELECT * FROM {table}") for cell in row):
                    with suppress(ValueError, TypeError):
                        stored_records.append(msgpack.unpackb(cell))
    maps = [record for record in stored_records if isinstance(record, dict)]
    assert len(maps) > 100
    assert [difference for record in maps for difference in list_record_differences(record)] == []


def test_every_stored_key_is_kept():
    def decode_bytes(value):
        return bytes.fromhex(value["$hex"]) if "$hex" in value else value

    lines = (FIXTURES / "records.jsonl").read_text().splitlines()
    golden_records = [json.loads(line, object_hook=decode_bytes) for line in lines]
    assert {f"{label} {each}" for label, record in golden_records for each in list_record_differences(record)} == set()


def test_every_message_is_read_and_written_as_before():
    differences = []
    for direction, kind, text in map(str.split, (FIXTURES / "messages.txt").read_text().splitlines()):
        payload = bytes.fromhex(text)
        expected, actual = map(msgpack.unpackb, (payload, internals.reencode_message(payload, MESSAGE_KEY, direction)))
        expected["tag"] = actual["tag"]  # a new field changes it, and decoding has verified the old one
        differences += list_differences(expected, actual, f"{direction} {kind}")
    assert differences == []


def test_every_command_and_flag_is_kept():
    expected = (FIXTURES / "commands.txt").read_text().splitlines()
    removed = {"fedgame-edge --version reads $FEDGAME_VERSION"}  # a release number in it made every command fail
    assert set(expected) - set(interfaces.list_command_line()) == removed


@pytest.mark.parametrize("name", interfaces.CAPTURES)
def test_every_public_key_is_kept(root, name, request):
    if name == "running station":
        request.getfixturevalue("mosquitto")
    expected = json.loads((FIXTURES / "output-keys.json").read_text())[name]
    assert set(expected) - set(interfaces.list_key_paths(interfaces.CAPTURES[name](root, NOW_S))) == set()
