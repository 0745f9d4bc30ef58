"""The stored load survives torn writes, corruption, an upgrade and days of operation."""

import sqlite3
import time
from contextlib import closing
from datetime import datetime, timedelta

import numpy as np
import pytest

from fedgame_edge import Station, read_load
from fedgame_edge.model.package import Package
from fedgame_edge.service.maintenance import DailyMaintenance
from fedgame_edge.service.repair import repair_database
from fedgame_edge.storage import recovery
from fedgame_edge.storage.load import CHECKPOINT_AFTER_FLUSHES
from fedgame_edge.storage.state_directory import StateDirectory
from fedgame_edge.timeseries.load_series import LoadSeries
from fedgame_edge.timeseries.meters.readings import Reading, ReadingKind, SourceTag
from tests.support.live_fleet import wait_until
from tests.support.meters import DAY_KWH, get_site_kw, make_time, read_energy_kwh, read_slots_kw
from tests.support.releases import dump_database, unpack_format_1
from tests.support.restart import restart_station


def flush_slots(station, slots):
    for slot in slots:
        station.record(slot, make_time(minutes=5 * slot))
        station.flush()


def test_flushes_do_not_write_the_database_until_a_log_checkpoint(tmp_path):
    with Station(tmp_path, timezone="UTC") as station:
        database = (tmp_path / "station.db").read_bytes()
        flush_slots(station, range(CHECKPOINT_AFTER_FLUSHES - 1))
        with Station(tmp_path) as reader:
            load_kw = reader.load_kw(make_time(0), make_time(hours=4), 5)
        assert load_kw == list(range(48)) and (tmp_path / "station.db").read_bytes() == database
        flush_slots(station, [CHECKPOINT_AFTER_FLUSHES])
        assert not (tmp_path / "station.inbox").stat().st_size
        assert Station(tmp_path).load_kw(make_time(0), make_time(hours=4), 5) == load_kw


def test_torn_or_corrupt_frame_does_not_affect_other_frames(tmp_path):
    station = Station(tmp_path, timezone="UTC")
    flush_slots(station, range(5))
    content = bytearray((tmp_path / "station.inbox").read_bytes())
    content[20] ^= 0xFF
    (tmp_path / "station.inbox").write_bytes(content[:-7])
    flush_slots(Station(tmp_path), [4, 5])
    assert Station(tmp_path).load_kw(make_time(0), make_time(minutes=30), 5) == [None, 1, 2, 3, 4, 5]


def test_backup_by_another_process_includes_the_write_ahead_log(tmp_path):
    flush_slots(Station(tmp_path / "old", timezone="UTC"), range(3))
    flush_slots(Station(tmp_path / "new", timezone="UTC"), range(3, 6))
    Station(tmp_path / "old").backup(tmp_path / "backup")
    with Station(tmp_path / "new") as new:
        replaced = new.restore(tmp_path / "backup").replaced
        assert new.load_kw(make_time(0), make_time(minutes=30), 5) == [0, 1, 2, None, None, None]
    assert Station(replaced).load_kw(make_time(0), make_time(minutes=30), 5) == [None, None, None, 3, 4, 5]


def test_corrupt_page_never_restores_entries_dropped_after_the_snapshot(tmp_path):
    rng = np.random.default_rng(0)
    with Station(tmp_path) as station:
        for days in (20, 9):
            station.import_load(
                LoadSeries(int(make_time().timestamp()), 300, rng.uniform(0, 9, days * 288).astype("f4"))
            )
        flush_slots(station, range(9))
        restart_station(station)
        recovery.write_snapshot(station._state.database)
        station.drop_history(2)
        station.drop_history(3)
        expected_kw = read_slots_kw(station, make_time(0), make_time(20))
    intact = (tmp_path / "station.db").read_bytes()
    for page in range(1, len(intact) // 4096):
        (tmp_path / "station.db").write_bytes(intact[: 4096 * page] + b"\xff" * 4096 + intact[4096 * (page + 1) :])
        state = StateDirectory(tmp_path)
        repair_database(state)
        state.database.close()
        with Station(tmp_path) as station:
            np.testing.assert_array_equal(
                read_slots_kw(station, make_time(0), make_time(20)), expected_kw, f"page {page}"
            )


def test_meter_with_a_lost_entry_is_recovered_as_dropped(tmp_path):
    with Station(tmp_path) as station:
        flush_slots(station, range(3))
    with closing(sqlite3.connect(tmp_path / "station.db")) as connection:
        connection.executescript(
            "DELETE FROM entries; DELETE FROM entries_copy; REPLACE INTO records VALUES ('link', 'x')"
        )
    assert repair_database(StateDirectory(tmp_path))
    with Station(tmp_path) as station:
        assert station.load_kw(make_time(0), make_time(minutes=15)) == [None]
        station.restore_history(station.history()[0].id)
        assert station.load_kw(make_time(0), make_time(minutes=15)) == [1]


@pytest.fixture
def upgraded(tmp_path):
    """A station of the first release, with imports and three live meters, and the time at which its load ends."""
    end = datetime.fromisoformat(unpack_format_1(tmp_path)["noisy"]["end"])
    with Station(tmp_path / "noisy") as station:
        yield station, end


def test_migrated_meters_continue_without_double_counting(upgraded, monkeypatch):
    station, end = upgraded
    monkeypatch.setattr(time, "time", lambda: end.timestamp() + 9000)
    before_kw = read_slots_kw(station, end - timedelta(days=82), end)
    entry_count = len(station.history())
    for minute in range(-120, 61, 5):  # a log is read again from an earlier line, under its source's new identity
        timestamp = end + timedelta(minutes=minute)
        station.record_energy(1000 + (2880 + minute) / 20, timestamp, meter="south")
        kw = 6 + 5 * np.sin((2880 + minute) / 200) if minute < 0 else 7
        station._recorder.record_reading(
            Reading("", ReadingKind.POWER_KW, timestamp.timestamp(), kw), SourceTag("log", "log", "kw"), "north"
        )
    np.testing.assert_allclose(read_slots_kw(station, end - timedelta(days=82), end), before_kw, rtol=1e-5)
    assert station.load_kw(end, end + timedelta(hours=1), 60) == pytest.approx([10])
    assert len(station.history()) == entry_count


def test_migrated_database_shrinks_before_its_first_snapshot(upgraded):
    state = upgraded[0]._state
    with state.database.transaction() as connection:  # leaves free pages, like a migration of many meters
        connection.execute("CREATE TABLE large AS SELECT zeroblob(3000000)")
        connection.execute("DROP TABLE large")
    DailyMaintenance(state).run_if_due()
    old_path = state.database.path.with_suffix(".db.format-1")
    ((*_, old_package),) = dump_database(old_path)[1]["packages"]  # the migration replaces it with a larger one
    new_bytes = recovery.get_snapshot_path(state.database).stat().st_size - len(Package.load_shipped(900).data)
    assert new_bytes < old_path.stat().st_size - len(old_package)


def test_migrated_imports_can_be_recomputed_and_their_sessions_are_deduplicated(upgraded, tmp_path):
    station, end = upgraded
    start = end - timedelta(days=82)
    before_kw = read_slots_kw(station, start, end)
    station.drop_history(station.erase_history(start, end))
    np.testing.assert_allclose(read_slots_kw(station, start, end), before_kw, rtol=1e-4)
    rows = ["start,end,kwh"]
    for day in range(80, 70, -1):
        session_start = end - timedelta(days=day, hours=-8 - day % 3)
        session_end = session_start + timedelta(minutes=100 + 7 * day % 90)
        rows.append(f"{session_start.isoformat()},{session_end.isoformat()},{10 + day % 7}")
    (tmp_path / "sessions.csv").write_text("\n".join(rows))
    station.import_load(read_load(tmp_path / "sessions.csv"))
    np.testing.assert_allclose(read_slots_kw(station, start, end), before_kw, rtol=1e-4, atol=1e-4)


def test_station_runs_for_days_while_one_of_two_meters_stops_and_returns(tmp_path, monkeypatch):
    logs = {name: tmp_path / f"{name}.csv" for name in ("large", "small")}
    for log in logs.values():
        log.write_text("time,power (kW)\n")
    now = [make_time(0)]
    monkeypatch.setattr(time, "time", lambda: now[0].timestamp())
    (tmp_path / "quick.toml").write_text("training_origins = 64\nquick_rounds = 0\nflush_interval_s = 0.1\n")

    def simulate_day(day, names):
        """Append a day to the logs of `names`, and return the meters that are reported as silent."""
        now[0] = make_time(day + 1)
        for name in names:
            with logs[name].open("a") as log:
                for minute in range(1440 * day, 1440 * (day + 1), 5):
                    kw = get_site_kw(minute) if name == "large" else 4 + minute % 2
                    log.write(f"{make_time(minutes=minute).isoformat()},{kw}\n")
        reader = Station(tmp_path / "state")
        wait_until(lambda: sum(entry.end == make_time(day + 1, minutes=-5) for entry in reader.history()) == len(names))
        warnings = reader.status().warnings
        assert {each.code for each in warnings} <= {"short_history", "silent_meter"}
        assert reader.forecast().warnings == warnings and not reader.forecast().stale
        return [each.meter for each in warnings if each.code == "silent_meter"]

    with Station(tmp_path / "state", timezone="UTC") as station:
        station.configure(sources=[f"file:{log}" for log in logs.values()], profile=[str(tmp_path / "quick.toml")])
        station.start()
        silent = [simulate_day(day, ["small"] if day in (2, 3) else list(logs)) for day in range(5)]
        estimated = station._state.load.read_load_with_mask(
            int(make_time(0).timestamp()), int(make_time(5).timestamp()), 86_400
        )[1]
        assert read_energy_kwh(station, make_time(0), make_time(5)) == pytest.approx(5 * (DAY_KWH + 108))
    assert [len(names) for names in silent] == [0, 0, 1, 1, 0] and "large.csv" in silent[2][0]
    assert estimated.tolist() == [False, False, True, True, False]
