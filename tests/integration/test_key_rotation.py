"""Rotates the server keys of a running fleet. A second server on loopback then presents the old key to the stations."""

import json
import shutil
import socket
import ssl
import threading
import time
from contextlib import closing, contextmanager, suppress
from dataclasses import replace

import pytest

from fedgame_coordinator.brokers import config_files
from fedgame_coordinator.pki import key_rotation, revocation
from fedgame_coordinator.pki.authority import CertificateAuthority
from fedgame_coordinator.service import backup
from fedgame_coordinator.service.fleet_setup import create_fleet
from fedgame_coordinator.storage.fleet_store import FleetStore
from fedgame_edge import LinkError, Station
from fedgame_edge.federation.enrollment import Identity
from fedgame_edge.model.package import Package
from fedgame_edge.protocol import crypto
from fedgame_edge.schema.enrollment import EnrollmentResponse
from fedgame_edge.storage.membership import MembershipFiles
from fedgame_edge.transport.enrollment_client import EnrollmentClient
from fedgame_edge.transport.mqtt_client import MqttClient
from fedgame_edge.transport.tls import create_broker_context
from tests.support import rejection_cases
from tests.support.live_fleet import LiveFleet, run_rounds, wait_until

STATIONS = ("daily", "offline", "other broker")


@pytest.fixture(scope="module")
def fleet(mosquitto, tmp_path_factory):
    """The keys are rotated after the stations join, and after `before.backup` and the copy `stolen` are created."""
    serve = ("--deadline", "0", "--method", "fedavg")
    with LiveFleet(tmp_path_factory.mktemp("retired"), "--host", "localhost", serve=serve) as fleet:
        for name in STATIONS:
            fleet.enroll_station(name)
        Station(fleet.root / "daily").backup(fleet.root / "daily.backup")
        fleet.run_command("backup", fleet.root / "before.backup")
        shutil.copytree(fleet.state / "broker", fleet.root / "stolen")
        before = fleet.list_broker_pids()
        fleet.run_command("retire-keys")
        wait_until(lambda: fleet.list_broker_pids() not in ([], before))
        wait_until(lambda: time.time() > key_rotation.get_last_rotation_s(FleetStore(fleet.state).database))
        wait_until(lambda: not rejection_cases.capture_link_error(lambda: run_rounds(fleet.root / "daily")))
        yield fleet


@contextmanager
def run_tls_server(pem):
    """Run a TLS server for one connection. Yield its port, and a list of the bytes received after the handshake."""
    context, received = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), []
    context.load_cert_chain(pem)
    context.num_tickets = 0

    def accept_connection(listener):
        with suppress(OSError), context.wrap_socket(listener.accept()[0], server_side=True) as connection:
            connection.settimeout(0.3)
            received.append(connection.recv(9999))

    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.settimeout(10)
        thread = threading.Thread(target=accept_connection, args=[listener])
        thread.start()
        yield listener.getsockname()[1], received
        thread.join()


def is_refused_as_broker(state_directory, pem):
    identity = Identity(state_directory)
    with run_tls_server(pem) as (port, received):
        broker = replace(identity.require_membership().membership.broker, host="127.0.0.1", port=port)
        with closing(MqttClient(broker, "station", identity.create_broker_context(), 5)) as client:
            is_refused = "retired its key" in rejection_cases.capture_link_error(lambda: client.connect([]))
    assert any(received) != is_refused
    return is_refused


def is_refused_as_listener(state_directory, pem):
    files = MembershipFiles(shutil.copytree(state_directory, state_directory.with_name(f"copy {time.monotonic()}")))
    with run_tls_server(pem) as (port, _):
        files.write_membership(replace(files.require_membership(), host="127.0.0.1", port=port))
        return "retired its key" in rejection_cases.capture_link_error(Identity(files.directory).renew_membership)


def get_station_status(fleet, name):
    stations = json.loads(fleet.run_command("status", "--json").stdout)["stations"]
    return next(station for station in stations if station["name"] == name)


def change_broker(state_directory, **changes):
    files = MembershipFiles(state_directory)
    membership = files.require_membership().membership
    files.write_membership(
        replace(
            files.require_membership(), membership=replace(membership, broker=replace(membership.broker, **changes))
        )
    )


@pytest.mark.parametrize("is_refused", [is_refused_as_broker, is_refused_as_listener])
def test_station_refuses_the_old_key_after_one_exchange(fleet, is_refused):
    assert is_refused(fleet.root / "daily", fleet.root / "stolen/server.pem")
    assert not is_refused(fleet.root / "daily", fleet.state / "broker/server.pem")


def test_offline_station_keeps_working_and_is_pending_until_it_receives_the_rotation(fleet):
    state_directory, stolen = fleet.root / "offline", fleet.root / "stolen/server.pem"
    assert get_station_status(fleet, "offline")["pending_codes"] == ["keys_retired"] and not is_refused_as_broker(
        state_directory, stolen
    )
    assert run_rounds(state_directory).server_keys_retired and is_refused_as_broker(state_directory, stolen)
    assert get_station_status(fleet, "offline")["pending"] == []


def test_external_authority_cannot_retire_keys_so_the_station_queries_the_listener(fleet, tmp_path, monkeypatch):
    state_directory, store, key = fleet.root / "other broker", FleetStore(fleet.state), crypto.generate_private_key()
    monkeypatch.setattr(CertificateAuthority, "_subject", CertificateAuthority(store.authority_key)._subject)
    same_name_authority = CertificateAuthority(crypto.generate_private_key())
    change_broker(state_directory, authority=same_name_authority.issue_root_certificate(time.time()))
    forged = same_name_authority.issue_server_certificate(
        ["127.0.0.1"], crypto.encode_public_key_der(key), time.time(), retired_before_s=int(time.time()) + 999
    )
    (tmp_path / "forged.pem").write_bytes(forged.encode() + crypto.encode_private_key_pem(key))
    assert not is_refused_as_broker(state_directory, tmp_path / "forged.pem")
    assert Identity(state_directory).require_membership().retired_before_s == 0
    run_rounds(state_directory)
    assert Identity(state_directory).require_membership().retired_before_s == key_rotation.get_last_rotation_s(
        store.database
    )


def test_renewal_cannot_change_the_authority(fleet, monkeypatch):
    identity = Identity(fleet.root / "daily")
    membership, other = identity.require_membership().membership, CertificateAuthority(crypto.generate_private_key())
    real_key = CertificateAuthority(FleetStore(fleet.state).authority_key).key.public_key()
    renamed_certificate = other._issue_certificate(other._subject, real_key, 1, (0, 1), [])

    def renew_with_response(**changes):
        monkeypatch.setattr(
            EnrollmentClient, "send_request", lambda *_: EnrollmentResponse(replace(membership, **changes))
        )
        return identity.renew_membership()

    for changes in (
        {"authority": other.issue_root_certificate(time.time())},
        {"authority": renamed_certificate},
        {"authority": "nonsense"},
        {"fleet": "00000000"},
    ):
        with pytest.raises(LinkError, match="impostor"):
            renew_with_response(**changes)
    assert renew_with_response(authority=membership.authority + other.issue_root_certificate(time.time())) == membership


def test_broker_refuses_the_coordinators_old_certificate(fleet):
    settings, stolen = FleetStore(fleet.state).get_settings(), fleet.root / "stolen/coordinator.pem"
    context = create_broker_context(settings.broker, settings.certificate, stolen, stolen, True)
    wait_until(
        lambda: (
            "revoked"
            in rejection_cases.capture_link_error(lambda: MqttClient(settings.broker, "x", context, 5).connect([]))
        ),
        10,
    )


def test_restoring_an_older_station_backup_does_not_trust_the_old_key_again(fleet):
    state_directory = shutil.copytree(fleet.root / "daily", fleet.root / "restored")
    Station(state_directory).restore(fleet.root / "daily.backup")
    assert is_refused_as_broker(state_directory, fleet.root / "stolen/server.pem")


def test_coordinator_restored_from_before_the_rotation_keeps_its_stations(fleet):
    fleet.stop()
    shutil.rmtree(fleet.state)
    fleet.run_command("restore", fleet.root / "before.backup")
    fleet.start()
    assert key_rotation.get_last_rotation_s(FleetStore(fleet.state).database) == 0
    Identity(fleet.root / "daily").renew_membership()
    assert run_rounds(fleet.root / "daily").problem is None
    assert is_refused_as_broker(fleet.root / "daily", fleet.root / "stolen/server.pem")


@pytest.mark.parametrize("remaining_file", ["database", "list"])
def test_restore_imports_rotations_from_the_database_or_the_revocation_list(tmp_path, remaining_file):
    store = create_fleet(tmp_path / "fleet", Package.load_shipped(900), host="127.0.0.1")
    backup.create_backup(store, tmp_path / "backup")
    rotation_times_s = [key_rotation.rotate_keys(store.database) for _ in range(2)]
    if remaining_file == "list":
        config_files.write_broker_files(store)
        store.database.close()
        store.database.path.unlink()
    backup.restore_backup(FleetStore(store.directory), tmp_path / "backup")
    restored = FleetStore(store.directory)
    assert key_rotation.load_rotation_times_s(restored.database) == rotation_times_s
    certificate = crypto.load_certificate((config_files.write_broker_files(restored) / "coordinator.pem").read_text())
    _, serials = CertificateAuthority(restored.authority_key).parse_revocation_list(
        revocation.build_revocation_list(restored, restored.get_settings())
    )
    assert serials and certificate.serial_number not in serials
