import shutil
from datetime import UTC, datetime, timedelta

import pytest

from fedgame_edge import InputError, Privacy, Station, StorageError
from fedgame_edge.storage.state_directory import StateDirectory
from tests.support.live_fleet import simulate_recent_load
from tests.support.releases import unpack_format_1

LOAD = simulate_recent_load(1, 20)
START, END = (datetime.fromtimestamp(time_s, UTC) for time_s in (LOAD.start_s, LOAD.end_s))


@pytest.fixture
def backup(tmp_path):
    with Station(tmp_path / "old", timezone="Europe/Oslo") as station:
        station.import_load(LOAD)
        for minute in range(16):
            station.record(12, END + timedelta(minutes=minute))
        station.backup(tmp_path / "site.backup")
    return tmp_path / "site.backup"


def test_restored_station_has_the_same_load_settings_and_forecast(backup, tmp_path):
    end = END + timedelta(minutes=15)
    with Station(tmp_path / "old") as old, Station(tmp_path / "new") as new:
        assert new.restore(backup).replaced is None
        assert new.load_kw(START, end) == old.load_kw(START, end) and new.load_kw(END, end) == [12]
        assert new.forecast(end) == old.forecast(end) and new.timezone == "Europe/Oslo"
    assert backup.stat().st_mode & 0o777 == 0o600


def test_restore_moves_the_existing_state_to_a_subdirectory(backup, tmp_path):
    with Station(tmp_path / "new", timezone="UTC") as station:
        for minute in range(16):
            station.record(99, END + timedelta(minutes=minute))
        replaced = station.restore(backup).replaced
        assert station.load_kw(END, END + timedelta(minutes=15)) == [12]
        assert station.restore(backup).replaced != replaced
    assert Station(replaced).load_kw(END, END + timedelta(minutes=15)) == [99]


def test_restore_preserves_the_noise_setting_and_spent_privacy_budget(tmp_path):
    unpack_format_1(tmp_path)
    with Station(tmp_path / "plain") as station:
        station.backup(tmp_path / "before.backup")
    with Station(tmp_path / "noisy") as station:
        spent_epsilon = station.status().privacy_epsilon
        station.restore(tmp_path / "before.backup")
        assert (station.status().name, station.status().privacy_epsilon) == ("plain", spent_epsilon)
    assert StateDirectory(tmp_path / "noisy").settings.read_settings().privacy == Privacy(5)


@pytest.mark.parametrize("kind", ["text", "empty", "truncated", "a coordinator's", "a database"])
def test_invalid_backup_is_rejected_and_changes_nothing(backup, tmp_path, kind):
    if kind == "a coordinator's":
        unpack_format_1(tmp_path)
        shutil.copy(tmp_path / "fleet.backup", backup)
    elif kind == "a database":
        shutil.copy(tmp_path / "old/station.db", backup)
    else:
        backup.write_bytes({"text": b"time,kw\n", "empty": b"", "truncated": backup.read_bytes()[:-5000]}[kind])
    before = {path.name: path.read_bytes() for path in (tmp_path / "old").iterdir()}
    for name in ("old", "new"):
        with Station(tmp_path / name) as station, pytest.raises(InputError, match="not a station's backup"):
            station.restore(backup)
    assert {path.name: path.read_bytes() for path in (tmp_path / "old").iterdir()} == before
    assert not (tmp_path / "new").exists()


def test_backup_from_a_newer_release_is_refused(backup, tmp_path):
    content = bytearray(backup.read_bytes())
    content[63] = 99  # SQLite's user_version
    backup.write_bytes(content)
    with pytest.raises(StorageError, match=r"site\.backup has format 99"):
        Station(tmp_path / "new").restore(backup)


def test_backup_never_overwrites_the_station(backup, tmp_path):
    with pytest.raises(InputError, match="own files"):
        Station(tmp_path / "old").backup(tmp_path / "old/../old/station.db")
