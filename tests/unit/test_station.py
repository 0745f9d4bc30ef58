"""The SDK's forecasts, readings and export, also on a failing disk."""

import os
import resource
import signal
import sqlite3
import subprocess
import sys
import tempfile
from contextlib import closing, contextmanager
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from pathlib import Path

import numpy as np
import pytest

from fedgame_edge import InputError, Station, StorageError
from fedgame_edge.schema.settings import Profile
from fedgame_edge.service.dependency_wiring import StationComponents
from fedgame_edge.service.repair import repair_database
from fedgame_edge.storage import recovery
from fedgame_edge.storage.state_directory import StateDirectory
from fedgame_edge.timeseries.load_series import DAY_S, WEEK_S, LoadSeries
from tests.support.errors import raises_code
from tests.support.live_fleet import simulate_recent_load, wait_until
from tests.support.restart import restart_station

LOAD = simulate_recent_load(1, 60, "rapid hub")
END = datetime.fromtimestamp(LOAD.end_s, UTC)


@pytest.fixture
def station(tmp_path):
    with Station(tmp_path / "state", timezone="UTC") as station:
        station.import_load(LOAD)
        yield station


def run_python(code, *arguments, env=None):
    result = subprocess.run([sys.executable, "-c", code, *arguments], capture_output=True, text=True, env=env)
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_station_with_no_history_forecasts_for_now_and_writes_nothing(tmp_path):
    forecast = Station(tmp_path / "new").forecast()
    assert forecast.stale and len(forecast.times) == 192 and max(forecast.p90_kw) < 0.01
    assert timedelta(0) <= datetime.now(UTC) - forecast.times[0] < timedelta(minutes=16)
    assert not (tmp_path / "new").exists()


def test_old_history_gives_a_stale_forecast_with_the_same_weekly_pattern(station):
    fresh, later = station.forecast(END), station.forecast(END + timedelta(seconds=150 * WEEK_S))
    assert (fresh.stale, later.stale, later.last_reading) == (False, True, END)
    np.testing.assert_allclose(later.p90_kw, fresh.p90_kw)


@pytest.mark.parametrize("gap_weeks", [1, 7, 150])
def test_readings_after_a_long_gap_do_not_hide_the_load_before_it(station, tmp_path, gap_weeks):
    def forecast_after_two_hours(station, start):
        station.import_load(LoadSeries(int(start.timestamp()), 3600, np.array([5, 9], np.float32)))
        return station.forecast(start + timedelta(hours=2))

    with Station(tmp_path / "other", timezone=station.timezone) as other:
        other.import_load(replace(LOAD, start_s=LOAD.start_s - gap_weeks * WEEK_S))
        resumed = forecast_after_two_hours(other, END)
    assert not resumed.stale
    np.testing.assert_allclose(resumed.p90_kw, forecast_after_two_hours(station, END).p90_kw)


def test_changing_the_future_changes_no_earlier_forecast(station):
    at = END - timedelta(days=3)
    before, latest_before = station.forecast(at), station.forecast(END)
    station.import_load(replace(LOAD, kw=LOAD.kw * 9).slice_by_time(int(at.timestamp()), LOAD.end_s))
    assert station.forecast(at) == before and station.forecast(END) != latest_before


def test_recorded_readings_reach_the_forecast(tmp_path):
    with Station(tmp_path) as station:
        for minute in range(3 * 1440):
            station.record_energy(minute / 3, END + timedelta(minutes=minute - 3 * 1440 + 1))
        forecast = station.forecast(END)
    assert not forecast.stale and forecast.p50_kw[0] == pytest.approx(20, rel=0.05)


def test_readings_are_written_in_one_batch_after_the_flush_interval(tmp_path):
    observer = StateDirectory(tmp_path)
    observer.settings.update_settings(profile=Profile(flush_interval_s=0.3))
    station = Station(tmp_path)
    for second in range(10):
        station.record(5, END + timedelta(seconds=second))
    wait_until(lambda: observer.load.write_ahead_log.read_contents().batch.count_readings() == 10)
    assert observer.load.write_ahead_log.read_contents().frame_count == 1


@pytest.mark.parametrize(
    ("kw", "at", "reason"),
    [
        (np.nan, END, "got nan"),
        (1e9, END, "got 1000000000"),
        (1, END.replace(tzinfo=None), "zone"),
        (1, END.replace(year=1970), "clock"),
    ],
)
def test_invalid_reading_is_rejected(station, kw, at, reason):
    with pytest.raises(InputError, match=reason):
        station.record(kw, at)


ONNXRUNTIME_SCRIPT = """
import sys, numpy as np, onnxruntime
load_kw, start_s = np.load(sys.argv[2]), int(sys.argv[3])
(quantiles,) = onnxruntime.InferenceSession(sys.argv[1]).run(["quantiles_kw"], {
    "load_kw": load_kw, "start_s": np.array([start_s]), "interval_min": np.array([5])})
assert not [name for name in sys.modules if name.startswith("fedgame")]
np.save(sys.argv[2], quantiles)
"""


@pytest.mark.parametrize("days", [3, 60])
def test_exported_model_reproduces_the_forecast_with_only_onnxruntime(tmp_path, days):
    load = LOAD.slice_by_time(LOAD.end_s - days * DAY_S, LOAD.end_s)
    with Station(tmp_path / "state") as station:
        station.import_load(load)
        base = station.forecast(END)
        state = StateDirectory(tmp_path / "state")
        learner = StationComponents(state).learners.load_learner()
        learner.state.candidate = learner.state.head + np.float32(0.02)
        learner.state.validation.fleet_trust, learner.state.shifts = 0.6, np.array([0, 0.1, -0.1], np.float32)
        StationComponents(state).learners.save_state(learner, state.learning.read_progress())
        forecast = station.forecast(END)
        station.export(tmp_path / "site.onnx")
        np.save(tmp_path / "io.npy", np.array(station.load_kw(END - timedelta(days), END, 5), np.float32))
    run_python(ONNXRUNTIME_SCRIPT, tmp_path / "site.onnx", tmp_path / "io.npy", str(load.start_s))
    assert forecast.p50_kw != base.p50_kw
    np.testing.assert_allclose(
        np.load(tmp_path / "io.npy").T, [forecast.p10_kw, forecast.p50_kw, forecast.p90_kw], atol=2e-3, rtol=1e-5
    )


def test_station_imports_no_torch_and_disables_telemetry_before_importing_onnxruntime(tmp_path):
    code = """
import importlib, os, pkgutil, sys
def print_telemetry_setting(event, arguments):
    if event == "import" and arguments[0] == "onnxruntime":
        print(os.environ.get("ORT_DISABLE_TELEMETRY"))
sys.addaudithook(print_telemetry_setting)
import fedgame_edge, fedgame_cli.main
for module in pkgutil.walk_packages(fedgame_edge.__path__, "fedgame_edge."):
    importlib.import_module(module.name)
fedgame_edge.Station(sys.argv[1]).forecast()
assert not {"torch", "pandas", "onnx", "fedgame_coordinator"} & sys.modules.keys()
"""
    # Set to something other than 1, and not removed, so that the test sees the product change it.
    assert run_python(code, tmp_path, env=os.environ | {"ORT_DISABLE_TELEMETRY": "true"}).split() == ["1"]


@contextmanager
def simulate_full_disk():
    before, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (0, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
        signal.signal(signal.SIGXFSZ, handler)


def test_full_disk_still_forecasts_and_loses_no_reading(station, tmp_path):
    for minute in range(0, 30, 5):
        station.record(33, END + timedelta(minutes=minute))
    with simulate_full_disk():
        with pytest.raises(StorageError, match=r"station\.inbox"):
            station.flush()
        forecast = station.forecast(END + timedelta(minutes=30))
    assert forecast.last_reading == END + timedelta(minutes=30)
    station.flush()
    assert Station(tmp_path / "state").load_kw(END, END + timedelta(minutes=30)) == [33, 33]


def test_read_only_directory_still_forecasts():
    code = """
import os, sys
from datetime import datetime
from fedgame_edge import Station, StorageError
station, at = Station(sys.argv[1]), datetime.fromisoformat(sys.argv[2])
expected = station.forecast(at)
station.close()
station = Station(sys.argv[1])
if os.geteuid() == 0:  # root ignores file permissions
    os.seteuid(65534)
assert station.forecast(at) == expected
station.record(1)
try:
    station.flush()
except StorageError as error:
    print(error)
"""
    with tempfile.TemporaryDirectory() as directory:
        with Station(directory) as station:
            station.import_load(LOAD)
        Path(directory, "station.db").chmod(0o444), Path(directory).chmod(0o555)
        assert "Permission denied" in run_python(code, directory, END.isoformat())


@pytest.mark.parametrize(("in_a_day", "snapshot"), [(False, True), (True, True), (True, False)])
def test_corrupt_database_is_rebuilt(station, tmp_path, in_a_day, snapshot):
    state = StateDirectory(tmp_path / "state")
    ((slots,),) = state.database.query("SELECT slots FROM days WHERE day = ?", LOAD.end_s // DAY_S - 9)
    offset = state.database.path.read_bytes().index(slots) if in_a_day else 0
    if snapshot:
        state.database.copy_to(recovery.get_snapshot_path(state.database))
    restart_station(station), state.database.close()
    with state.database.path.open("r+b") as file:
        file.seek(offset // 4096 * 4096)
        file.write(b"\xff" * 4096)
    with raises_code("station_database_damaged", StorageError):
        station.forecast(END)
    assert repair_database(state) and not repair_database(state)
    assert state.load.read_load(LOAD.start_s, LOAD.end_s, 300).count_known_days() == 60
    assert (tmp_path / "state/station.damaged").exists()


def test_state_from_a_newer_release_is_not_modified(station, tmp_path):
    with closing(sqlite3.connect(path := tmp_path / "state/station.db")) as connection:
        connection.execute("PRAGMA user_version = 99")
    before = path.read_bytes()
    with pytest.raises(StorageError, match="format 99"):
        Station(tmp_path / "state").import_load(LOAD)
    assert path.read_bytes() == before


def test_constructor_with_timezone_repairs_a_corrupt_database(station, tmp_path):
    station.close()
    (tmp_path / "state/station.db").write_bytes(b"\xff" * 9000)
    assert Station(tmp_path / "state", timezone="Europe/Oslo").forecast().stale


def test_corrupt_day_reads_as_a_gap(station, tmp_path):
    with closing(sqlite3.connect(tmp_path / "state/station.db")) as connection, connection:
        for age, blob in ((1, b"short"), (2, np.full(576, np.inf, "<f4").tobytes())):
            connection.execute("UPDATE days SET slots = ? WHERE day = ?", (blob, LOAD.end_s // DAY_S - age))
    forecast = station.forecast(END)
    assert forecast.last_reading == END - timedelta(days=2) and np.isfinite(forecast.p90_kw).all()
