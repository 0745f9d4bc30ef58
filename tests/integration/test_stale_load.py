"""The coordinator reports a station whose load is stale."""

import json
from dataclasses import replace
from urllib.request import urlopen

from fedgame_coordinator.simulation.demo import find_free_ports
from fedgame_edge import Station
from fedgame_edge.timeseries.load_series import DAY_S
from tests.support.live_fleet import LiveFleet, run_rounds, simulate_recent_load, wait_until


def test_stale_load_is_reported_until_newer_load_is_imported(tmp_path):
    load = simulate_recent_load(0, days=15)
    address = f"127.0.0.1:{find_free_ports(1)[0]}"

    def get_page(path):
        with urlopen(f"http://{address}/{path}", timeout=10) as response:
            return response.read().decode()

    def get_status():
        (status,) = json.loads(fleet.run_command("status", "--json").stdout)["stations"]
        return status["state"], status["warnings"]

    with LiveFleet(tmp_path, serve=("--deadline", "0.2", "--page", address)) as fleet:
        directory = fleet.enroll_station("depot", load=replace(load, start_s=load.start_s - 9 * DAY_S))
        run_rounds(directory)
        assert get_status() == ("warning", ["stale_load"])
        wait_until(lambda: "Load has ended" in get_page(""))
        assert 'fedgame_warnings{code="stale_load"} 1' in get_page("metrics")

        with Station(directory) as station:
            station.import_load(load)
        run_rounds(directory)
        assert get_status() == ("healthy", [])
