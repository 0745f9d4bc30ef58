"""A fleet with TLS, on the Mosquitto that `serve` runs."""

import json
import os
import socket
import sqlite3
import ssl
import stat
import time
from contextlib import closing
from datetime import UTC, datetime, timedelta

import pytest

from fedgame_coordinator.brokers.process import find_mosquitto
from fedgame_coordinator.pki.authority import CertificateAuthority
from fedgame_coordinator.storage.fleet_store import FleetStore
from fedgame_edge import LinkError, RefusedError, Station
from fedgame_edge.diagnostics.doctor import Doctor
from fedgame_edge.federation.enrollment import Identity
from fedgame_edge.model.package import Package
from fedgame_edge.protocol import crypto
from fedgame_edge.service.dependency_wiring import StationComponents
from fedgame_edge.storage.models import PackageStore
from fedgame_edge.storage.state_directory import StateDirectory
from fedgame_edge.timeseries.load_series import DAY_S
from fedgame_edge.transport.mqtt_client import MqttClient
from fedgame_edge.transport.tls import create_client_context
from tests.support import chaos, rejection_cases
from tests.support.live_fleet import LiveFleet, run_cli, run_rounds, simulate_recent_load, wait_until


@pytest.fixture(scope="module")
def fleet(mosquitto, tmp_path_factory):
    with LiveFleet(tmp_path_factory.mktemp("tls"), "--host", "localhost") as fleet:
        yield fleet


def run_and_wait_for_broker_restart(fleet, action):
    before = fleet.list_broker_pids()
    action()
    wait_until(lambda: fleet.list_broker_pids() not in ([], before))
    probe = fleet.enroll_station(f"probe {time.monotonic()}")
    wait_until(lambda: not rejection_cases.capture_link_error(lambda: run_rounds(probe)))


@pytest.mark.parametrize("case", rejection_cases.REJECTION_CASES, ids=lambda case: case.__name__)
def test_invalid_access_is_rejected_with_the_reason(fleet, case):
    assert rejection_cases.REJECTION_CASES[case] in case(fleet)


def test_secrets_are_private_and_in_no_log(fleet):
    invite, state_directory = fleet.create_invite("secrets"), fleet.root / "secrets"
    result = run_cli("join", invite, "--once", "--state", state_directory)
    assert {stat.S_IMODE(path.stat().st_mode) for path in state_directory.iterdir()} == {0o600}
    assert invite[-25:] not in result.stdout + result.stderr + fleet.log.read_text()
    private = (
        crypto.load_private_key((state_directory / "key.pem").read_bytes()).private_numbers().private_value.to_bytes(32)
    )
    database_bytes = (fleet.state / "coordinator.db").read_bytes()
    assert private not in database_bytes and (state_directory / "key.pem").read_bytes()[30:90] not in database_bytes


def test_broker_refuses_a_client_without_a_certificate(fleet):
    membership = Identity(fleet.enroll_station("bystander")).require_membership().membership
    with pytest.raises(LinkError, match=r"refused this certificate|closed the connection"):
        MqttClient(membership.broker, "nobody", create_client_context(membership.authority), 5).connect(["#"])


def test_listener_survives_malformed_requests_and_idle_connections(fleet):
    context = create_client_context(FleetStore(fleet.state).get_settings().certificate)
    address = ("localhost", fleet.enroll_port)
    with socket.create_connection(address), socket.create_connection(address) as plain:
        plain.sendall(b"GET / HTTP/1.0\r\n\r\n")
        for request in (b"\xff\xff\xff\xff", b"\0\0\0\2\x91\xc0"):
            with context.wrap_socket(socket.create_connection(address, 10), server_hostname="localhost") as tls:
                tls.recv(9999), tls.sendall(request)
                assert tls.recv(9999) == b""
        assert run_rounds(fleet.enroll_station("valid")).rounds == 1
    assert "Traceback" not in fleet.log.read_text()


def test_certificate_that_expired_offline_is_renewed(fleet):
    state_directory = fleet.enroll_station("offline")
    public_key = crypto.encode_public_key_der(crypto.load_private_key((state_directory / "key.pem").read_bytes()))
    old = CertificateAuthority(FleetStore(fleet.state).authority_key).issue_client_certificate(
        Identity(state_directory).get_station_id(), public_key, time.time() - 800 * DAY_S
    )
    (state_directory / "certificate.pem").write_text(old)
    rejection_cases.wait_for_alert(state_directory, "expired")
    assert run_rounds(state_directory).certificate_expires > datetime.now(UTC) + timedelta(days=300)


def test_station_whose_clock_is_years_behind_accepts_the_fleets_certificates(fleet, tmp_path):
    """For OpenSSL, a certificate from the future is equivalent to a clock in 1970."""
    store, key = FleetStore(fleet.state), crypto.generate_private_key()
    future = CertificateAuthority(store.authority_key).issue_server_certificate(
        ["localhost"], crypto.encode_public_key_der(key), time.time() + 57 * 365 * DAY_S
    )
    (tmp_path / "server.pem").write_bytes(future.encode() + crypto.encode_private_key_pem(key))
    server = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    server.load_cert_chain(tmp_path / "server.pem")

    def run_handshake(client_context):
        to_server, to_client = ssl.MemoryBIO(), ssl.MemoryBIO()
        client = client_context.wrap_bio(to_client, to_server, server_hostname="localhost")
        for side in (client, server.wrap_bio(to_server, to_client, server_side=True)):
            with pytest.raises(ssl.SSLWantReadError):
                side.do_handshake()
        client.do_handshake()

    run_handshake(Identity(fleet.enroll_station("in 1970")).create_broker_context())
    with pytest.raises(ssl.SSLCertVerificationError, match="not yet valid"):
        run_handshake(create_client_context(store.get_settings().certificate, check_dates=True))


@pytest.mark.parametrize("jump_s", [-1.7e9, 31 * DAY_S])
def test_one_exchange_resynchronizes_after_a_clock_jump_or_a_month_offline(fleet, monkeypatch, jump_s):
    state_directory, real_time = fleet.enroll_station(f"jump {jump_s}", load=simulate_recent_load(1)), time.time
    run_rounds(state_directory)
    monkeypatch.setattr(time, "time", lambda: real_time() + jump_s)
    assert run_rounds(state_directory).rounds == 2 and len(Station(state_directory).forecast().times) == 192
    assert (
        fleet.is_in_sync_with(f"jump {jump_s}", state_directory) and fleet.read_round_state(f"jump {jump_s}").seq == 2
    )


def test_root_and_broker_certificates_are_renewed_while_the_fleet_runs(fleet):
    state_directory, pem = fleet.enroll_station("steady"), fleet.state / "broker/authority.pem"
    before, membership = pem.read_text(), (state_directory / "membership").read_bytes()
    run_and_wait_for_broker_restart(fleet, lambda: fleet.run_command("renew"))
    assert pem.read_text() != before and run_rounds(state_directory).rounds == 1
    assert (state_directory / "membership").read_bytes() == membership


def test_replaced_gateway_is_revoked_and_its_replacement_runs_rounds(fleet):
    old = fleet.enroll_station("depot")
    run_rounds(old, 2)
    run_and_wait_for_broker_restart(
        fleet, lambda: fleet.enroll_station("depot", "--replace", directory_name="depot-new")
    )
    assert run_rounds(fleet.root / "depot-new").name == "depot" and fleet.is_in_sync_with(
        "depot", fleet.root / "depot-new"
    )
    with pytest.raises(RefusedError, match="replaced"):
        run_rounds(old)


def test_leaving_erases_the_station_at_the_coordinator_and_the_broker(fleet):
    state_directory = fleet.enroll_station("Leaver Lane", load=simulate_recent_load(2))
    run_rounds(state_directory), run_rounds(fleet.enroll_station("its peer", load=simulate_recent_load(3)))
    head, station_id = fleet.read_round_state("Leaver Lane").head.tobytes(), Identity(state_directory).get_station_id()
    database_bytes = (fleet.state / "coordinator.db").read_bytes()
    # Untrained weights are identical in every head.
    chunks = [head[start : start + 64] for start in range(0, len(head), 64)]
    others = fleet.read_round_state("its peer").head.tobytes() + Package.load_shipped(900).weights.tobytes()
    own_chunks = [chunk for chunk in chunks if chunk not in others and chunk in database_bytes]
    assert b"Leaver Lane" in database_bytes and len(own_chunks) > 20
    for name in ("key.pem", "certificate.pem", "membership"):
        (fleet.root / name).write_bytes((state_directory / name).read_bytes())
    run_and_wait_for_broker_restart(fleet, lambda: run_cli("leave", "--state", state_directory))
    database_bytes = (fleet.state / "coordinator.db").read_bytes()
    assert b"Leaver Lane" not in database_bytes and not (state_directory / "key.pem").exists()
    assert not any(chunk in database_bytes for chunk in own_chunks)
    rejection_cases.wait_for_alert(fleet.root, "revoked")
    run_and_wait_for_broker_restart(
        fleet, lambda: fleet.run_command("renew")
    )  # Mosquitto writes its persistence file when it stops
    saved = (fleet.state / "broker/mosquitto.db").read_bytes()
    assert f"{station_id}/update".encode() not in saved
    assert Station(state_directory).status().history_days == 30


def test_package_is_sent_once_though_the_download_is_interrupted(fleet, monkeypatch):
    state_directory = fleet.enroll_station("upgraded", allow_operator_model=True)
    package = rejection_cases.write_modified_package(fleet.root / "new.fgm", 1)
    fleet.run_command("assign", "upgraded", "--model", fleet.root / "new.fgm")
    add_chunk = PackageStore.add_chunk

    def add_chunk_or_interrupt(self, package_id, offset, data):
        if offset > len(package.data) / 2:
            raise KeyboardInterrupt
        add_chunk(self, package_id, offset, data)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(PackageStore, "add_chunk", add_chunk_or_interrupt)
        run_rounds(state_directory, 3)
    status = run_rounds(state_directory)
    assert package.id.hex()[:12] in status.model
    assert len(package.data) < status.payload_bytes_down < 1.1 * len(package.data)


def test_resident_process_imports_cryptography_only_to_verify_a_package(fleet):
    state_directory = fleet.enroll_station("signed", allow_operator_model=True)

    def run_and_get_imports():
        result = run_cli("join", "--rounds", 3, "--state", state_directory, env={"PYTHONPROFILEIMPORTTIME": "1"})
        return result.stderr.rpartition("fedgame_cli.process_setup")[2]

    imports = run_and_get_imports()
    assert "fedgame_edge.federation.enrollment" in imports and "cryptography" not in imports
    package = rejection_cases.write_modified_package(fleet.root / "signed.fgm", 3)
    fleet.run_command("assign", "signed", "--model", fleet.root / "signed.fgm")
    assert "cryptography" in run_and_get_imports()
    assert package.id.hex()[:12] in Station(state_directory).status().model


def test_package_without_the_authoritys_signature_is_not_fetched(fleet):
    state_directory, store = fleet.enroll_station("unsigned", allow_operator_model=True), FleetStore(fleet.state)
    package = rejection_cases.write_modified_package(fleet.root / "unsigned.fgm", 2)
    store.add_package(package)
    signature = store.load_offers()[package.id].signature
    with closing(sqlite3.connect(store.database.path, timeout=30)) as connection, connection:
        (offer,) = connection.execute("SELECT offer FROM packages WHERE id = ?", [package.id]).fetchone()
        connection.execute(
            "UPDATE packages SET offer = ? WHERE id = ?", (offer.replace(signature, signature[::-1]), package.id)
        )
    fleet.run_command("assign", "unsigned", "--model", fleet.root / "unsigned.fgm")
    run_cli("join", "--rounds", 3, "--state", state_directory)
    status = Station(state_directory).status()
    assert status.problem_code == "package_not_signed" and status.payload_bytes_down < 10_000


def get_first_failed_check(state_directory):
    findings = json.loads(run_cli("doctor", "--json", "--state", state_directory, check=False).stdout)
    return next((each["check"] for each in findings if not each["passed"] and each["advice"]), None)


def test_doctor_reports_the_first_failed_check(fleet, monkeypatch):

    state_directory, real_time = fleet.enroll_station("diagnosed"), time.time
    assert get_first_failed_check(state_directory) == "meter"
    with Station(state_directory) as station:
        station.record(3.0)
    assert get_first_failed_check(state_directory) is None
    with monkeypatch.context() as patch:
        patch.setattr(time, "time", lambda: real_time() - 3600)
        findings = Doctor(
            StateDirectory(state_directory), StationComponents(StateDirectory(state_directory)).health
        ).run_checks()
        assert next(finding for finding in findings if not finding.passed).check == "clock"
    intact = (state_directory / "station.db").read_bytes()
    (state_directory / "station.db").write_bytes(b"\xff" * 5000)
    assert get_first_failed_check(state_directory) == "disk"
    (state_directory / "station.db").write_bytes(intact)
    run_and_wait_for_broker_restart(fleet, lambda: fleet.run_command("revoke", "diagnosed"))
    assert get_first_failed_check(state_directory) == "certificate"


def test_coordinator_restored_from_an_older_backup_readmits_every_station(fleet):
    early = fleet.enroll_station("early", load=simulate_recent_load(4))
    run_rounds(early)
    fleet.run_command("backup", fleet.root / "fleet.backup")
    late = fleet.enroll_station("late", load=simulate_recent_load(5))
    run_rounds(early, 2), run_rounds(late)
    assert "another process" in fleet.run_command("restore", fleet.root / "fleet.backup", check=False).stderr
    fleet.stop()
    assert get_first_failed_check(early) == "port"
    (fleet.state / "coordinator.db").write_bytes(b"\xff" * 5000)
    assert "coordinator restore" in fleet.run_command("serve", check=False).stderr
    (fleet.state / "broker/mosquitto.db").write_bytes(b"torn" * 99)
    fleet.run_command("restore", fleet.root / "fleet.backup")
    fleet.start()
    for name, state_directory in (("early", early), ("late", late)):
        run_rounds(state_directory)
        assert fleet.is_in_sync_with(name, state_directory)


def test_serve_survives_a_broker_killed_during_startup(mosquitto, tmp_path):
    (wrapper := tmp_path / "mosquitto").write_text(
        f'#!/bin/sh\nmkdir "{tmp_path}/once" && kill -KILL $$\nexec {find_mosquitto()} "$@"\n'
    )
    wrapper.chmod(0o755)
    fleet = LiveFleet(tmp_path / "fleet", "--host", "localhost")
    try:
        fleet.start({"PATH": f"{tmp_path}:{os.environ['PATH']}"})
        assert "stopped with status -9" in fleet.log.read_text()
        assert run_rounds(fleet.enroll_station("a")).rounds == 1
    finally:
        fleet.stop()


def test_process_kills_link_outages_and_power_failures_lose_no_data(mosquitto, compiler, tmp_path):
    assert chaos.count_readings_lost_without_sync(tmp_path) > 0
    result = chaos.run_chaos(tmp_path, faults=12, seed=3, stations=2)
    assert result.activity_counts["readings"] and result.activity_counts["updates"]
    assert result.violation_counts == dict.fromkeys(result.violation_counts, 0)
