"""The relay's opening handshake, against a TLS back office that sends literal HTTP responses."""

import http.client
import shutil
import socketserver
import ssl
import subprocess
import threading
from contextlib import ExitStack, closing
from types import SimpleNamespace

import pytest
from websockets.utils import accept_key, generate_key

from fedgame_coordinator.simulation.demo import find_free_ports
from fedgame_coordinator.util import subprocesses
from fedgame_edge.transport.tls import create_verifying_context
from tests.conftest import require_dependency
from tests.support.live_fleet import COMMAND, wait_until

UPGRADE = b"HTTP/1.1 101 \r\nUpgrade: websocket\r\nConnection: Upgrade\r\nSec-WebSocket-Accept: ACCEPT_KEY\r\n"
UNAUTHORIZED = b'HTTP/1.1 401 Unauthorized\r\nWWW-Authenticate: Basic realm="ocpp"\r\n'
RESPONSES = {
    "/accepted": UPGRADE + b"Sec-WebSocket-Protocol: ocpp1.6\r\n\r\n",
    "/no-subprotocol": UPGRADE + b"\r\n",
    "/headers": UPGRADE + "Set-Cookie: a=1\r\nSet-Cookie: b=2\r\nDate: today\r\nServer: Büro\r\n\r\n".encode(),
    "/chunked": UNAUTHORIZED + b"Transfer-Encoding: chunked\r\n\r\n8\r\nunknown \r\n7\r\ncharger\r\n0\r\n\r\n",
    "/with-length": UNAUTHORIZED + b"Connection: keep-alive\r\nContent-Length: 15\r\n\r\nunknown charger",
    "/until-eof": UNAUTHORIZED + b"\r\nunknown charger",
}


class BackOfficeHandler(socketserver.StreamRequestHandler):
    def handle(self):
        path = self.rfile.readline().split()[1].decode()
        self.server.last_headers = headers = http.client.parse_headers(self.rfile)
        self.wfile.write(RESPONSES[path].replace(b"ACCEPT_KEY", accept_key(headers["Sec-WebSocket-Key"]).encode()))


@pytest.fixture(scope="module")
def back_office(tmp_path_factory):
    """Its certificate is for 127.0.0.1, from an authority that has only the extensions of `openssl req -x509`."""
    directory = tmp_path_factory.mktemp("back-office")
    openssl = require_dependency(shutil.which("openssl"), "OpenSSL")
    (directory / "extensions").write_text("subjectAltName=IP:127.0.0.1")
    new_key = "-newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes"
    for arguments in (
        f"req -x509 {new_key} -subj /CN=authority -keyout ca.key -out ca.pem",
        f"req {new_key} -subj /CN=back-office -keyout server.key -out server.csr",
        "x509 -req -in server.csr -CA ca.pem -CAkey ca.key -set_serial 1 -extfile extensions -out server.pem",
        "verify -CAfile ca.pem server.pem",
    ):
        subprocess.run([openssl, *arguments.split()], cwd=directory, check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(directory / "server.pem", directory / "server.key")
    with socketserver.TCPServer(("127.0.0.1", 0), BackOfficeHandler) as server:
        server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield SimpleNamespace(server=server, port=server.server_address[1], ca_file=directory / "ca.pem")
        server.shutdown()


@pytest.fixture(scope="module")
def relay_port(back_office, tmp_path_factory):
    directory = tmp_path_factory.mktemp("relay")
    (port,) = find_free_ports(1)
    log = directory / "relay.log"
    options = ["--listen", port, "--log", directory / "frames.jsonl", "--back-office-ca", back_office.ca_file]
    with ExitStack() as stack:
        command = [*COMMAND, "ocpp-relay", f"wss://127.0.0.1:{back_office.port}", *map(str, options)]
        stack.callback(
            subprocesses.stop_processes, subprocesses.spawn_process(command, stack.enter_context(log.open("wb")))
        )
        wait_until(lambda: "relaying" in log.read_text())
        yield port


def request_upgrade(port, path, extra_headers):
    """Return the response and its body."""
    key = generate_key()
    headers = {"Connection": "Upgrade", "Upgrade": "websocket", "Sec-WebSocket-Version": "13", "Sec-WebSocket-Key": key}
    with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=30)) as connection:
        connection.request("GET", path, headers=headers | extra_headers)
        response = connection.getresponse()
        assert response.headers.get_all("Sec-WebSocket-Accept") == (
            [accept_key(key)] if response.status == 101 else None
        )
        return response, response.read()


@pytest.mark.parametrize("offer", [None, "", "ocpp1.6", "ocpp2.0.1,ocpp1.6", "ocpp1.6; ocpp1.5", "OCPP1.6"])
@pytest.mark.parametrize(("path", "expected"), [("/accepted", ["ocpp1.6"]), ("/no-subprotocol", None)])
def test_subprotocol_offer_and_choice_are_forwarded_verbatim(back_office, relay_port, offer, path, expected):
    response, _ = request_upgrade(relay_port, path, {} if offer is None else {"Sec-WebSocket-Protocol": offer})
    assert (response.status, response.headers.get_all("Sec-WebSocket-Protocol")) == (101, expected)
    assert back_office.server.last_headers["Sec-WebSocket-Protocol"] == offer


def test_headers_are_forwarded_in_both_directions(back_office, relay_port):
    response, _ = request_upgrade(relay_port, "/headers", {"User-Agent": "Säule".encode()})
    assert back_office.server.last_headers["User-Agent"].encode("latin-1") == "Säule".encode()
    assert response.headers["Server"].encode("latin-1") == "Büro".encode()
    assert response.headers.get_all("Set-Cookie") == ["a=1", "b=2"]
    assert (response.headers.get_all("Date"), response.headers.get_all("Upgrade")) == (["today"], ["websocket"])


@pytest.mark.parametrize("path", ["/chunked", "/with-length", "/until-eof"])
def test_rejection_keeps_its_status_headers_and_body(relay_port, path):
    response, body = request_upgrade(relay_port, path, {})
    assert (response.status, body) == (401, b"unknown charger")
    assert response.headers.get_all("Content-Length") == [str(len(body))]
    assert response.headers["WWW-Authenticate"] == 'Basic realm="ocpp"' and response.will_close


def test_unknown_authority_and_wrong_host_name_are_rejected(back_office, site_certificate):
    for ca_file, host in ((None, "127.0.0.1"), (site_certificate, "127.0.0.1"), (back_office.ca_file, "localhost")):
        connection = http.client.HTTPSConnection(host, back_office.port, context=create_verifying_context(ca_file))
        with closing(connection), pytest.raises(ssl.SSLCertVerificationError):
            connection.connect()
