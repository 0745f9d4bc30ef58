"""Actions that a fleet with TLS must reject. Each takes a running fleet and returns the error message."""

import io
import sqlite3
import zipfile
from contextlib import closing

import numpy as np

from fedgame_coordinator.storage.fleet_store import FleetStore
from fedgame_edge.federation.enrollment import Identity
from fedgame_edge.model.package import Package
from fedgame_edge.protocol.messages import format_topic
from fedgame_edge.transport.mqtt_client import MqttClient
from fedgame_edge.util.errors import LinkError
from tests.support.live_fleet import run_cli, run_rounds, wait_until


def run_failing_join(fleet, invite, state_directory):
    result = run_cli("join", invite, "--once", "--state", fleet.root / state_directory, check=False)
    assert result.returncode == 1 and not (fleet.root / state_directory / "membership").exists()
    return result.stderr.strip()


def join_with_used_invite(fleet):
    invite = fleet.create_invite("used")
    run_cli("join", invite, "--once", "--state", fleet.root / "used-first")
    return run_failing_join(fleet, invite, "used-second")


def join_with_expired_invite(fleet):
    return run_failing_join(fleet, fleet.create_invite("expired", "--valid-days", "0"), "expired")


def alter_character(invite, index):
    return invite[:index] + ("a" if invite[index] != "a" else "b") + invite[index + 1 :]


def join_with_altered_token(fleet):
    return run_failing_join(fleet, alter_character(fleet.create_invite("token"), -5), "token")


def join_with_altered_pin(fleet):
    return run_failing_join(fleet, alter_character(fleet.create_invite("pin"), -45), "pin")


def open_link(state_directory, topics=None):
    identity = Identity(state_directory)
    membership, station_id = identity.require_membership().membership, identity.get_station_id()
    client = MqttClient(membership.broker, station_id, identity.create_broker_context(), 5)
    client.connect(topics or [format_topic(membership.fleet, station_id, "reply")])
    return client


def capture_link_error(action):
    try:
        action()
    except LinkError as error:
        return str(error)
    return ""


def wait_for_alert(state_directory, alert):
    """Reconnect until the error contains `alert`. The broker's TCP reset sometimes arrives before its TLS alert."""

    def is_alert_received():
        error = capture_link_error(lambda: open_link(state_directory).close())
        assert error, "the broker accepted the connection"
        return alert in error

    wait_until(is_alert_received, 20, f"the alert {alert!r}")


def connect_with_revoked_certificate(fleet):
    state_directory = fleet.enroll_station("stolen")
    client, broker_pids = open_link(state_directory), fleet.list_broker_pids()
    fleet.run_command("revoke", "stolen")
    assert capture_link_error(lambda: client.receive_message(10)), "the open connection was not closed"
    wait_until(lambda: fleet.list_broker_pids() not in ([], broker_pids))
    wait_for_alert(state_directory, "revoked")
    return run_cli("join", "--once", "--state", state_directory, check=False).stderr.strip()


def access_foreign_topic(fleet):
    target, intruder = fleet.enroll_station("victim"), fleet.enroll_station("spy")
    fleet_id, target_id = Identity(intruder).require_membership().membership.fleet, Identity(target).get_station_id()
    with closing(open_link(intruder, ["#", format_topic(fleet_id, target_id, "update")])) as client:
        run_rounds(target)
        assert client.receive_message(0.5) is None, "a station read another station's topic"
        client.publish_message(format_topic(fleet_id, target_id, "up"), b"forged upload")
        return capture_link_error(lambda: client.receive_message(5))


def write_modified_package(path, weight_offset):
    """Write and return the shipped package with different initial weights, and therefore a different id."""
    shipped = Package.load_shipped(900)
    weights = shipped.weights.copy()
    weights[0] += np.float32(weight_offset)
    files = zipfile.Path(io.BytesIO(shipped.data)).iterdir()
    graphs = {each.stem: each.read_bytes() for each in files if each.suffix == ".onnx"}
    path.write_bytes((package := Package.assemble_package(shipped.manifest, weights, graphs)).data)
    return package


def download_tampered_package(fleet):
    state_directory = fleet.enroll_station("tampered", allow_operator_model=True)
    original_model, package = run_rounds(state_directory).model, write_modified_package(fleet.root / "signed.fgm", 0.5)
    FleetStore(fleet.state).add_package(package)
    with closing(sqlite3.connect(fleet.state / "coordinator.db", timeout=30)) as connection, connection:
        other = write_modified_package(fleet.root / "other.fgm", 0.25).data.ljust(len(package.data), b"\0")
        connection.execute("UPDATE packages SET data = ? WHERE id = ?", (other, package.id))
    fleet.run_command("assign", "tampered", "--model", fleet.root / "signed.fgm")
    status = run_rounds(state_directory, 3)
    assert status.model == original_model, "the station did not keep its last valid package"
    return status.problem or ""


REJECTION_CASES = {
    join_with_used_invite: "already been used",
    join_with_expired_invite: "has expired",
    join_with_altered_token: "mistyped or altered",
    join_with_altered_pin: "not the fleet that the invite pins",
    connect_with_revoked_certificate: "revoked this station",
    access_foreign_topic: "Not authorized",
    download_tampered_package: "not what the authority signed",
}
