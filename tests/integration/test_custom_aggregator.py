"""`coordinator serve --method MODULE:OBJECT` with a real station."""

import json
import os
from urllib.error import HTTPError
from urllib.request import urlopen

import pytest

from fedgame_coordinator.simulation.demo import find_free_ports
from fedgame_edge import Station
from tests.support.live_fleet import LiveFleet, run_rounds, simulate_recent_load, wait_until
from tests.support.targets import ROOT

MODULE = """
from examples.similarity import SimilarityAverage

def aggregate(deltas, state, generator):
    result = SimilarityAverage()(deltas, state, generator)
    return result if state.per_station is None else result._replace(updates=result.updates / 0)
"""


def test_live_fleet_survives_an_aggregator_that_fails_in_its_second_round(tmp_path):
    (tmp_path / "mine.py").write_text(MODULE)
    (port,) = find_free_ports(1)
    fleet = LiveFleet(tmp_path, serve=("--deadline", "0.2", "--method", "mine:aggregate", "--page", port))
    fleet.start({"PYTHONPATH": os.pathsep.join([str(tmp_path), str(ROOT), os.environ.get("PYTHONPATH", "")])})
    try:
        directory = fleet.enroll_station("a", load=simulate_recent_load(1, 10, "district"))
        run_rounds(directory)
        assert fleet.is_in_sync_with("a", directory)
        expected_state = fleet.read_round_state("a").gate.tolist()
        with Station(directory) as station:
            station.start()
            wait_until(lambda: "mine:aggregate returned an invalid result" in fleet.log.read_text())
            assert station.forecast().times
        with pytest.raises(HTTPError, match="503") as raised:
            urlopen(f"http://127.0.0.1:{port}/health")
        with raised.value as response:
            assert "updates contains NaN or infinity" in json.load(response)["reason"]
        state = fleet.read_round_state("a")
        assert (state.rounds, state.gate.tolist()) == (1, expected_state) and any(expected_state)
        assert fleet.process.poll() is None
    finally:
        fleet.stop()
