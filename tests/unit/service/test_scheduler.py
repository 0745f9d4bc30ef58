"""Running a station without a fleet."""

import threading

import numpy as np
import pytest

from fedgame_edge import InputError, Station, StorageError
from fedgame_edge.service.dependency_wiring import StationComponents
from fedgame_edge.service.workers import get_station_name
from fedgame_edge.storage.membership import MembershipFiles
from fedgame_edge.storage.state_directory import StateDirectory
from fedgame_edge.util import atomic_files
from tests.support.live_fleet import run_cli, simulate_recent_load, wait_until


@pytest.fixture
def quick_profile(tmp_path):
    (tmp_path / "quick.toml").write_text("training_origins = 128\nquick_rounds = 3\n")
    return str(tmp_path / "quick.toml")


def is_locked(directory):
    try:
        with atomic_files.lock_directory(directory):
            return False
    except StorageError:
        return True


def test_start_trains_and_calibrates_without_a_fleet(tmp_path, quick_profile):
    state = StateDirectory(tmp_path / "state")
    with Station(state.path, timezone="UTC") as station:
        station.import_load(simulate_recent_load(3, 30, "district"))
        station.configure(profile=[quick_profile])
        station.start()
        assert wait_until(lambda: state.learning.read_progress().local_rounds) == 3
        status = station.status()
    learner = StationComponents(state).learners.load_learner()
    assert not np.array_equal(learner.state.candidate, learner.model.package.weights) and learner.state.shifts.any()
    assert (status.name, status.payload_bytes_up, status.upload_waiting, status.problem) == (None, 0, False, None)
    assert status.gain is not None


def test_station_restarts_after_stop(tmp_path):
    with Station(tmp_path / "state") as station:
        for _ in range(3):
            (tmp_path / "state/station.snapshot").unlink(missing_ok=True)
            station.configure(timezone="UTC")
            runner = threading.Thread(target=station.run)
            runner.start()
            wait_until((tmp_path / "state/station.snapshot").exists)
            runner.join(0.3)
            assert runner.is_alive()
            station.stop()
            runner.join()
            station.stop()
        for _ in range(2):
            station.start()
            assert is_locked(tmp_path / "state")
            station.stop()
    assert not is_locked(tmp_path / "state")


def test_configuring_a_started_station_leaves_it_running(tmp_path):
    with Station(tmp_path, timezone="UTC") as station:
        station.start()
        name = get_station_name(StateDirectory(tmp_path).settings, MembershipFiles(tmp_path))
        station.configure(interval_min=60)
        with pytest.raises(InputError, match="5, 15, 30 or 60"):
            station.configure(interval_min=7)
        assert is_locked(tmp_path) and station.status().interval_min == 60
        assert get_station_name(StateDirectory(tmp_path).settings, MembershipFiles(tmp_path)) == name


def test_run_with_rounds_requires_a_fleet(tmp_path):
    with pytest.raises(InputError, match="has not joined"):
        Station(tmp_path).run(rounds=1)


def test_run_installs_the_systemd_unit_without_a_fleet(tmp_path):
    options = ["--timezone", "UTC", "--http", "8080", "--profile", "arm32-controller", "--state", tmp_path / "state"]
    run_cli("run", *options, "--install-service", "--unit-dir", tmp_path / "units")
    unit = (tmp_path / "units/fedgame-edge.service").read_text()
    assert f'fedgame_cli run --state "{tmp_path / "state"}"' in unit and "MemoryMax=160M" in unit
    assert StateDirectory(tmp_path / "state").settings.read_settings().http == "8080"
