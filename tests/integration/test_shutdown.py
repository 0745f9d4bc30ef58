"""A station stops on request, and keeps its readings, while its server accepts connections but never responds."""

import socket
import threading
from datetime import UTC, datetime, timedelta

import pytest

from fedgame_coordinator.util import subprocesses
from fedgame_edge import Station
from tests.support.live_fleet import COMMAND, LiveFleet, simulate_recent_load


@pytest.fixture(scope="module")
def fleet(mosquitto, tmp_path_factory):
    """A stopped fleet, whose only station would wait minutes for a response."""
    with LiveFleet(tmp_path_factory.mktemp("stopping"), "--host", "127.0.0.1") as fleet:
        directory = fleet.enroll_station("a", load=simulate_recent_load(1, 3))
    with Station(directory) as station:
        station.join(profile=["thin"])
    return fleet


@pytest.fixture(params=["port", "enroll_port"])
def unresponsive_server(fleet, request):
    """Replaces the broker, or the enrollment listener that a station tries when the broker is down."""
    with socket.create_server(("127.0.0.1", getattr(fleet, request.param))) as server:
        server.settimeout(60)
        yield server


def test_join_stops_on_sigterm_during_a_handshake(fleet, unresponsive_server):
    process = subprocesses.spawn_process([*COMMAND, "join", "--state", str(fleet.root / "a")])
    try:
        connection = unresponsive_server.accept()[0]
    finally:
        subprocesses.stop_processes(process)
    connection.close()
    assert process.returncode == 0


def test_close_keeps_the_last_readings_during_a_handshake(fleet, unresponsive_server):
    start = datetime.now(UTC).replace(minute=0, second=0, microsecond=0) - timedelta(hours=1)
    (station := Station(fleet.root / "a")).start()
    power_kw = unresponsive_server.getsockname()[1] % 100 + 1
    with unresponsive_server.accept()[0]:
        for minute in range(6):
            station.record(power_kw, start + timedelta(minutes=minute))
        (close_thread := threading.Thread(target=station.close)).start()
        close_thread.join(subprocesses.STOP_TIMEOUT_S)
        assert not close_thread.is_alive()
    assert Station(fleet.root / "a").load_kw(start, start + timedelta(minutes=5), 5) == [pytest.approx(power_kw)]
