"""Compatibility with an external broker or cluster, as far as Mosquitto can simulate one."""

import socket
import ssl
import threading
import time
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from urllib.request import ProxyHandler, build_opener

import pytest
from cryptography import x509

from fedgame_coordinator.brokers import config_files
from fedgame_coordinator.brokers.process import find_mosquitto
from fedgame_coordinator.enrollment.listener import MAX_CONNECTIONS
from fedgame_coordinator.pki.authority import CertificateAuthority
from fedgame_coordinator.service.fleet_setup import configure_external_broker, create_fleet
from fedgame_coordinator.simulation.demo import find_free_ports
from fedgame_coordinator.storage.fleet_store import FleetStore
from fedgame_coordinator.util import subprocesses
from fedgame_edge import LinkError, RefusedError
from fedgame_edge.diagnostics.doctor import Doctor
from fedgame_edge.federation.enrollment import Identity
from fedgame_edge.model.package import Package
from fedgame_edge.protocol import crypto
from fedgame_edge.schema.enrollment import Address, Broker
from fedgame_edge.service.dependency_wiring import StationComponents
from fedgame_edge.storage.state_directory import StateDirectory
from fedgame_edge.timeseries.load_series import DAY_S
from fedgame_edge.transport.mqtt_client import MqttClient, PacketTooLargeError
from fedgame_edge.transport.tls import create_broker_context
from tests.support import rejection_cases
from tests.support.live_fleet import LiveFleet, run_rounds, wait_until


@contextmanager
def run_mosquitto(directory, port, settings):
    """Yield the process and the path of its log."""
    log, configuration = directory / f"{port}.log", directory / f"{port}.conf"
    configuration.write_text(f"user {directory.owner()}\nlog_type all\nlistener {port} 127.0.0.1\n{settings}")
    with log.open("wb") as output:
        process = subprocesses.spawn_process([find_mosquitto(), "-c", str(configuration)], output)
    try:
        wait_until(lambda: "running" in log.read_text())
        yield process, log
    finally:
        subprocesses.stop_processes(process)


@contextmanager
def connect_client(directory, settings="", **fields):
    """Yield a client that is subscribed to `a/#`."""
    port = find_free_ports(1)[0]
    with (
        run_mosquitto(directory, port, f"allow_anonymous true\n{settings}"),
        closing(MqttClient(Broker("mqtt", "127.0.0.1", port, mqtt5=True, **fields), "a", None, 10)) as client,
    ):
        client.connect(["a/#"])
        yield client


def test_receive_maximum_is_respected(mosquitto, tmp_path):
    with connect_client(tmp_path, "max_inflight_messages 10\n") as client:
        packets = []
        client._client.on_log = lambda _, __, ___, text: packets.append(text)
        for index in range(100):
            client.publish_message("a/b", bytes([index]))
        assert [client.receive_message(10).payload[0] for _ in range(100)] == list(range(100))
    in_flight = [0]
    for text in packets:
        in_flight.append(in_flight[-1] + text.startswith("Sending PUBLISH") - text.startswith("Received PUBACK"))
    assert max(in_flight) == 10


@pytest.mark.parametrize("limit_bytes", [129, 2000, 20_000])
def test_oversized_packet_is_rejected_and_the_connection_stays_open(mosquitto, tmp_path, limit_bytes):
    header_bytes = 1 + (1 + (limit_bytes > 130) + (limit_bytes > 16_386)) + 2 + len("a/b") + 2 + 1
    with connect_client(tmp_path, f"max_packet_size {limit_bytes}\n") as client:
        with pytest.raises(PacketTooLargeError, match=f"{limit_bytes:,} bytes"):
            client.publish_message("a/b", bytes(limit_bytes - header_bytes + 1))
        client.publish_message("a/b", bytes(limit_bytes - header_bytes))
        assert len(client.receive_message(10).payload) == limit_bytes - header_bytes


def test_retain_flag_is_dropped_if_the_broker_does_not_support_it(mosquitto, tmp_path):
    with connect_client(tmp_path, "retain_available false\n") as client:
        client.publish_message("a/b", b"update", retain=True)
        assert client.receive_message(10).payload == b"update"


def test_publishing_respects_the_rate_limit(mosquitto, tmp_path):
    with connect_client(tmp_path, messages_per_s=50) as client:
        started_at = time.monotonic()
        for _ in range(26):
            client.publish_message("a/b", b"")
        assert all(client.receive_message(10) for _ in range(26)) and time.monotonic() - started_at >= 0.5


def test_undeliverable_message_does_not_affect_other_messages():
    """RabbitMQ sends this reason code for a station whose node is down. Mosquitto never does, so this uses a mock."""
    failures = []
    with socket.create_server(("127.0.0.1", 0)) as server:

        def run_mock_broker():
            with server.accept()[0] as connection:
                connection.recv(999)
                connection.sendall(bytes([0x20, 6, 0, 0, 3, 0x21, 0, 1]))  # CONNACK: one message in flight
                for packet_id, reason in enumerate([0x83, 0, 0x87], 1):
                    connection.recv(999)
                    connection.sendall(bytes([0x40, 4, 0, packet_id, reason, 0]))
                connection.recv(999)

        threading.Thread(target=run_mock_broker, daemon=True).start()
        broker = Broker("mqtt", *server.getsockname(), mqtt5=True)
        with closing(MqttClient(broker, "a", None, 10, on_publish_failure=failures.append)) as client:
            client.connect([])
            for _ in range(3):
                client.publish_message("a", b"")
            with pytest.raises(LinkError, match="Not authorized"):
                client.receive_message(10)
    assert failures == ["Implementation specific error"]


def test_unreachable_and_unresponsive_nodes_are_skipped(mosquitto, tmp_path):
    closed_port, open_port = find_free_ports(2)
    with socket.create_server(("127.0.0.1", 0)) as unresponsive:
        broker = Broker("mqtt", "127.0.0.1", closed_port, other_nodes=[Address(*unresponsive.getsockname())])
        with pytest.raises(LinkError, match=f"cannot reach .*:{closed_port}.*; .* does not answer"):
            MqttClient(broker, "a", None, 0.2).connect(["a"])
        with run_mosquitto(tmp_path, open_port, "allow_anonymous true\n"):
            broker = replace(broker, other_nodes=[*broker.other_nodes, Address("127.0.0.1", open_port)])
            for _ in range(3):
                with closing(MqttClient(broker, "a", None, 1)) as client:
                    client.connect(["a"])
                    assert client.broker.port == open_port


@pytest.fixture(scope="module")
def cluster(mosquitto, tmp_path_factory):
    """Two Mosquitto nodes with the fleet's generated files. They share no state, so only one runs at a time."""
    root, ports = tmp_path_factory.mktemp("cluster"), find_free_ports(2)
    nodes = [argument for port in ports for argument in ("--broker", f"mqtts://127.0.0.1:{port}")]
    fleet = LiveFleet(root, "--host", "127.0.0.1", *nodes, "--mqtt5", "--broker-id-as-user", "--broker-alpn", "mqtt")
    files = fleet.state / "broker"
    authority, key = CertificateAuthority(FleetStore(fleet.state).authority_key), crypto.generate_private_key()
    expiring = authority.issue_server_certificate(
        ["127.0.0.1"], crypto.encode_public_key_der(key), time.time(), 40 * DAY_S
    )
    (root / "expiring.pem").write_bytes(expiring.encode() + crypto.encode_private_key_pem(key))
    with ExitStack() as stack:
        node = stack.enter_context(ExitStack())

        def switch_node(index, pem=files / "server.pem"):
            node.close()
            tls = f"cafile {files}/authority.pem\ncertfile {pem}\nkeyfile {pem}\ncrlfile {files}/revoked.pem\n"
            rules = f"require_certificate true\nuse_identity_as_username true\nacl_file {files}/acl\n"
            node.enter_context(run_mosquitto(root, ports[index], f"{tls}{rules}max_inflight_messages 10\n"))

        switch_node(0, root / "expiring.pem")
        fleet.switch_node, fleet.node_ports = switch_node, ports
        yield stack.enter_context(fleet)


def test_expiring_broker_certificate_logs_a_warning(cluster):
    assert time.strftime("expires on %Y-%m", time.gmtime(time.time() + 40 * DAY_S)) in cluster.log.read_text()


def test_coordinator_and_station_fail_over_to_the_other_node(cluster):
    directory = cluster.enroll_station("failover")
    run_rounds(directory)
    cluster.switch_node(1)
    wait_until(lambda: f"node at mqtts://127.0.0.1:{cluster.node_ports[1]}" in cluster.log.read_text())
    assert run_rounds(directory).rounds == 2 and cluster.is_in_sync_with("failover", directory)
    findings = {
        each.check: each
        for each in Doctor(StateDirectory(directory), StationComponents(StateDirectory(directory)).health).run_checks()
    }
    assert findings["coordinator"].passed and f":{cluster.node_ports[0]}: Connection refused" in findings["port"].detail


def test_certificate_without_broker_extensions_is_replaced_automatically(cluster):
    directory = cluster.enroll_station("early")
    public_key = crypto.encode_public_key_der(crypto.load_private_key((directory / "key.pem").read_bytes()))
    old_certificate = CertificateAuthority(FleetStore(cluster.state).authority_key).issue_client_certificate(
        Identity(directory).get_station_id(), public_key, time.time()
    )
    (directory / "certificate.pem").write_text(old_certificate)
    assert run_rounds(directory).rounds == 1


def test_station_sends_its_id_as_user_name_and_negotiates_alpn(cluster):
    identity = Identity(cluster.enroll_station("login"))
    membership = identity.require_membership().membership
    assert (membership.broker.username, membership.broker.password) == (membership.station_id, "")
    assert membership.station_id in cluster.run_command("status", "--json").stdout

    server = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    server.load_cert_chain(cluster.state / "broker/server.pem")
    server.set_alpn_protocols(["other", "mqtt"])
    client_socket, server_socket = socket.socketpair()
    accepted = []
    accept_thread = threading.Thread(
        target=lambda: accepted.append(server.wrap_socket(server_socket, server_side=True))
    )
    accept_thread.start()
    with identity.create_broker_context().wrap_socket(client_socket, server_hostname="127.0.0.1") as connection:
        accept_thread.join()
        assert connection.selected_alpn_protocol() == "mqtt"
    accepted[0].close()


def test_revocation_list_is_served_at_the_distribution_point(cluster):
    directory = cluster.enroll_station("stolen")
    certificate = crypto.load_certificate((directory / "certificate.pem").read_text())
    (point,) = certificate.extensions.get_extension_for_class(x509.CRLDistributionPoints).value

    def fetch_crl():
        with build_opener(ProxyHandler({})).open(point.full_name[0].value, timeout=10) as response:
            return x509.load_pem_x509_crl(response.read())

    assert (
        fetch_crl().extensions.get_extension_for_class(x509.IssuingDistributionPoint).value.full_name == point.full_name
    )
    assert not fetch_crl().get_revoked_certificate_by_serial_number(certificate.serial_number)
    assert "Back up again" in cluster.run_command("revoke", "stolen").stdout
    wait_until(lambda: fetch_crl().get_revoked_certificate_by_serial_number(certificate.serial_number))
    cluster.switch_node(0)
    rejection_cases.wait_for_alert(directory, "revoked")
    with pytest.raises(RefusedError, match="revoked"):
        Identity(directory).renew_membership()


def test_idle_connections_do_not_block_enrollment(cluster):
    with ExitStack() as stack:
        for _ in range(MAX_CONNECTIONS + 50):
            stack.enter_context(socket.create_connection(("127.0.0.1", cluster.enroll_port)))
        assert Identity(cluster.enroll_station("valid")).require_membership().membership.name == "valid"
    log = cluster.log.read_text()
    assert log.count("the enrollment port is full: 512 of its 512 connections are from 127.0.0.1") == 1
    assert "Traceback" not in log


def test_files_copied_to_a_broker_nine_years_ago_still_work(mosquitto, tmp_path, monkeypatch):
    port, real_time = find_free_ports(1)[0], time.time
    broker = configure_external_broker([f"mqtts://127.0.0.1:{port}"])
    with monkeypatch.context() as patch:
        patch.setattr(time, "time", lambda: real_time() - 9 * 365 * DAY_S)
        store = create_fleet(tmp_path / "fleet", Package.load_shipped(900), host="127.0.0.1", broker=broker)
    copies = (tmp_path / "fleet/broker").rename(tmp_path / "copies")
    client_pem = config_files.write_broker_files(store) / "coordinator.pem"
    tls = f"cafile {copies}/authority.pem\ncertfile {copies}/server.pem\nkeyfile {copies}/server.pem\n"
    rules = f"crlfile {copies}/revoked.pem\nrequire_certificate true\nuse_identity_as_username true\n"
    context = create_broker_context(broker, store.get_settings().certificate, client_pem, client_pem, clock_is_set=True)
    with run_mosquitto(tmp_path, port, tls + rules), closing(MqttClient(broker, "coordinator", context, 10)) as client:
        client.connect(["a"])
        assert client.get_certificate_expiry_s() > real_time() + 10 * 365 * DAY_S
