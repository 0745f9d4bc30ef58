"""Fleets that mix the current code with an earlier release's, which is checked out of git's history."""

import json
import os
import shutil
import subprocess
import sys
import time

from fedgame_coordinator.storage.fleet_store import FleetStore
from fedgame_coordinator.storage.forecast_totals import SharedForecastStore
from fedgame_coordinator.storage.signals import FleetSignalStore
from fedgame_edge import Station
from fedgame_edge.model.package import Package
from fedgame_edge.schema.messages import RELEASE
from tests.conftest import require_dependency
from tests.support.live_fleet import LiveFleet, run_cli, run_rounds, simulate_recent_load, wait_until
from tests.support.releases import FIRST_RELEASE_COMMIT, PREVIOUS_RELEASE_COMMIT, check_out_release, dump_database
from tests.support.signals import generate_prices

# Runs in the previous release, whose file readers need a library that is no longer installed.
IMPORT_LOAD = """
import importlib, sys, numpy
from fedgame_edge import Station
series_type = importlib.import_module(".load.series", "fedgame_edge").LoadSeries
with Station(sys.argv[1], timezone="UTC") as station:
    station.import_load(series_type(1_709_251_200, 3600, 2 + numpy.arange(28 * 24, dtype="float32") % 24 % 9))
"""


def get_release_environment(commit, tmp_path):
    return require_dependency(check_out_release(commit, tmp_path / commit), f"commit {commit} in git's history")


def get_station_reports(fleet):
    return {
        station["name"]: station for station in json.loads(fleet.run_command("status", "--json").stdout)["stations"]
    }


def test_previous_release_finishes_rounds_with_the_current_one_in_both_directions(tmp_path):
    previous_release = get_release_environment(PREVIOUS_RELEASE_COMMIT, tmp_path)
    fleet = LiveFleet(tmp_path / "fleet", env=previous_release)
    database = fleet.state / "coordinator.db"
    rollback_copy = fleet.state / "coordinator.db.format-2"
    with fleet:
        # The current station, with the previous release's coordinator.
        new_station = fleet.enroll_station("new", load=simulate_recent_load(1))
        with Station(new_station) as station:
            station.join(share_forecast=True)
        status = run_rounds(new_station, 3)
        assert (status.rounds, status.problem) == (3, None) and fleet.is_in_sync_with("new", new_station)

        # The current commands are installed, and the old `serve` still runs.
        fleet.env = {}
        rows_before = dump_database(database)
        assert get_station_reports(fleet)["new"]["rounds"] == 3
        fleet.run_command("backup", tmp_path / "between.backup")
        assert "restart" in fleet.run_command("revoke", "new", check=False).stderr
        assert dump_database(database) == rows_before and rows_before[0] == 2
        assert run_rounds(new_station).rounds == 4

    with fleet:
        # The current coordinator continues from that state.
        assert rollback_copy.exists()
        os.utime(rollback_copy, (0, 0))
        store = FleetStore(fleet.state)
        FleetSignalStore(store).publish_signal(generate_prices(int(time.time()) // 3600 * 3600, 2), "", time.time())
        assert run_rounds(new_station).rounds == 5 and fleet.is_in_sync_with("new", new_station)
        wait_until(lambda: not rollback_copy.exists())
        assert [signal.name for signal in Station(new_station).signals()] == ["price"]
        assert SharedForecastStore(store.database).compute_totals(time.time())[0].hours

        # The previous release's station, with the current coordinator.
        old_station = tmp_path / "old"
        invite = fleet.create_invite("old", "--interval", "30min")
        subprocess.run([sys.executable, "-c", IMPORT_LOAD, old_station], env=os.environ | previous_release, check=True)
        run_cli("join", invite, "--rounds", 3, "--profile", fleet.profile, "--state", old_station, env=previous_release)
        assert dump_database(old_station / "station.db")[0] == 2
        assert fleet.is_in_sync_with("old", shutil.copytree(old_station, tmp_path / "copy"))
        report = get_station_reports(fleet)["old"]
        assert (report["release"], report["rounds"], report["pending"]) == ("0.2.0", 3, [])
        assert report["model"] == Package.load_shipped(1800).id.hex()[:12] and report["evidence_days"]

        # After its upgrade it continues with the same head.
        assert run_rounds(old_station).rounds == 4 and fleet.is_in_sync_with("old", old_station)
        assert get_station_reports(fleet)["old"]["release"] == RELEASE
    assert "rejected" not in fleet.log.read_text()


def test_fleet_of_the_first_release_is_refused_until_each_station_is_upgraded(tmp_path):
    first_release = get_release_environment(FIRST_RELEASE_COMMIT, tmp_path)
    fleet = LiveFleet(tmp_path / "fleet", env=first_release)
    member = tmp_path / "member"
    options = ("--rounds", 1, "--profile", fleet.profile, "--state", member)
    with fleet:
        run_cli("join", fleet.create_invite("member"), *options, env=first_release)

    fleet.env = {}
    with fleet:
        refused = run_cli("join", *options, env=first_release, check=False)
        assert refused.returncode and "upgrade the station" in refused.stderr
        report = get_station_reports(fleet)["member"]
        assert report["state"] == "rejected" and "upgrade the station" in report["why"]

        status = run_rounds(member)
        assert (status.rounds, status.problem) == (2, None) and fleet.is_in_sync_with("member", member)
        report = get_station_reports(fleet)["member"]
        assert (report["model"], report["pending"]) == (Package.load_shipped(900).id.hex()[:12], [])
