"""An external broker with its own certificate authority and passwords."""

import subprocess
import time

import pytest

from fedgame_coordinator.pki.authority import CertificateAuthority
from fedgame_coordinator.simulation.demo import find_free_ports
from fedgame_coordinator.util import subprocesses
from fedgame_edge.protocol import crypto
from tests.support.live_fleet import LiveFleet, run_cli, run_rounds, wait_until
from tests.support.rejection_cases import capture_link_error


@pytest.fixture(scope="module")
def broker(mosquitto, tmp_path_factory):
    directory, (tls_port, websocket_port) = tmp_path_factory.mktemp("broker"), find_free_ports(2)
    authority, key = CertificateAuthority(crypto.generate_private_key()), crypto.generate_private_key()
    (directory / "ca.pem").write_text(authority.issue_root_certificate(time.time()))
    certificate = authority.issue_server_certificate(["127.0.0.1"], crypto.encode_public_key_der(key), time.time())
    (directory / "server.pem").write_bytes(certificate.encode() + crypto.encode_private_key_pem(key))
    for user in ("operator", "station"):
        (directory / user).write_text(f"{user}:pass:{user}-secret\n")
    (directory / "passwords").write_text("operator:x\nstation:x\n")
    for user in ("operator", "station"):
        subprocess.run(["mosquitto_passwd", "-b", directory / "passwords", user, f"pass:{user}-secret"], check=True)
    tls_config = f"certfile {directory}/server.pem\nkeyfile {directory}/server.pem\n"
    (directory / "conf").write_text(
        f"user {directory.owner()}\npassword_file {directory}/passwords\nlistener {tls_port} 127.0.0.1\n{tls_config}"
        f"listener {websocket_port} 127.0.0.1\nprotocol websockets\nsocket_domain ipv4\n{tls_config}"
    )
    with (directory / "log").open("wb") as log:
        process = subprocesses.spawn_process([mosquitto, "-c", str(directory / "conf")], log)
    wait_until(lambda: "running" in (directory / "log").read_text())
    yield directory, {"mqtts": tls_port, "wss": websocket_port}
    subprocesses.stop_processes(process)


@pytest.mark.parametrize(("scheme", "version"), [("mqtts", []), ("wss", ["--mqtt5"])])
def test_round_through_an_external_broker_with_passwords(broker, tmp_path, scheme, version):
    directory, ports = broker
    broker_options = [
        "--broker",
        f"{scheme}://127.0.0.1:{ports[scheme]}",
        "--broker-ca",
        directory / "ca.pem",
        *version,
    ]
    with LiveFleet(tmp_path, *broker_options, "--broker-login", directory / "operator") as fleet:
        station, unauthorized = (
            fleet.enroll_station("a", "--broker-login", directory / "station"),
            fleet.enroll_station("b"),
        )
        assert run_rounds(station).rounds == 1 and fleet.is_in_sync_with("a", station)
        assert "Not authorized" in capture_link_error(lambda: run_rounds(unauthorized))
        assert "FAILED acl" in run_cli("doctor", "--state", unauthorized, check=False).stdout
        assert b"operator-secret" not in (station / "membership").read_bytes() and "secret" not in fleet.log.read_text()


def test_untrusted_or_unreachable_broker_is_not_stored(broker, tmp_path):
    fleet = LiveFleet(tmp_path)
    for port, reason in ((broker[1]["mqtts"], "not trusted"), (find_free_ports(1)[0], "cannot reach")):
        result = fleet.run_command("serve", "--broker", f"mqtts://127.0.0.1:{port}", check=False)
        assert result.returncode == 1 and reason in result.stderr and len(result.stderr.splitlines()) == 1
    assert f"mqtt://127.0.0.1:{fleet.port}" in fleet.run_command("status").stdout
