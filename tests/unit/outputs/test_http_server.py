"""The HTTP server's limits, and its Host and Authorization checks."""

import base64
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from http.client import HTTPConnection

import pytest

from fedgame_coordinator.simulation.demo import find_free_ports
from fedgame_edge import Station
from fedgame_edge.outputs import http_server
from fedgame_edge.outputs.http_api import StationHttpServer
from fedgame_edge.outputs.http_server import has_token, is_host_allowed
from tests.support.live_fleet import wait_until

TIMEOUT_S = 20
BASIC_HEADER = f"Basic {base64.b64encode(b'anyone:secret').decode()}"


@pytest.fixture
def server(tmp_path):
    with (
        Station(tmp_path, timezone="UTC") as station,
        StationHttpServer(
            str(find_free_ports(1)[0]),
            "site",
            (state := station._state).database,
            state.settings,
            state.load,
            state.link,
            station.forecast,
            station.signals,
            station._components.forecaster.compute_flexibility,
            station._components.forecaster.estimate_throttled_kw,
        ) as server,
    ):
        yield server
        server.shutdown()


@pytest.fixture
def address(server):
    threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
    return server.server_address


def get_status(address, headers=None):
    with closing(HTTPConnection(*address, timeout=TIMEOUT_S)) as connection:
        connection.request("GET", "/live.js", headers=headers or {})
        return connection.getresponse().status


def test_headers_over_the_limit_get_431(address):
    assert get_status(address, {"Cookie": "a" * 30_000}) == 200
    assert get_status(address, {"Cookie": "a" * 20_000, "Other": "a" * 14_000}) == 431


def test_unfinished_headers_of_6_mb_are_not_read(address):
    for _ in range(30):
        with socket.create_connection(address, TIMEOUT_S) as client, pytest.raises(ConnectionError):
            client.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)
            client.sendall(b"GET / HTTP/1.1\r\n" + (b"X: " + b"a" * 60_000 + b"\r\n") * 99)
    assert get_status(address) == 200


def test_request_timeout_covers_all_reads_together(address, monkeypatch):
    monkeypatch.setattr(http_server, "REQUEST_TIMEOUT_S", 0.2)
    with socket.create_connection(address, TIMEOUT_S) as client, pytest.raises(ConnectionError):
        for _ in range(1000):
            client.sendall(b"G")
            time.sleep(0.02)


def test_client_that_reads_no_response_is_disconnected(server, address, monkeypatch):
    monkeypatch.setattr(http_server, "RESPONSE_TIMEOUT_S", 0.3)
    response = server.route_request("/live.js", "localhost")._replace(text="a" * 20_000_000)
    monkeypatch.setattr(server, "route_request", lambda *_: response)
    with socket.create_connection(address, TIMEOUT_S) as client:
        client.sendall(b"GET / HTTP/1.1\r\n\r\n")
        assert client.recv(1)
        wait_until(lambda: not server._connections, TIMEOUT_S)


def test_idle_connections_are_limited_and_evicted_for_a_request(server, address, monkeypatch):
    monkeypatch.setattr(http_server, "REQUEST_TIMEOUT_S", 1000)
    with ExitStack() as clients:
        for _ in range(http_server.MAX_CONNECTIONS + 10):
            clients.enter_context(socket.create_connection(address, TIMEOUT_S))
        assert get_status(address) == 200
        assert len(server._connections) <= http_server.MAX_CONNECTIONS


def test_burst_over_the_connection_limit_is_fully_served(address):
    with ThreadPoolExecutor(80) as pool:
        assert list(pool.map(get_status, [address] * 80)) == [200] * 80


def test_shutdown_before_serve_forever_does_not_block(server):
    for function in (server.shutdown, server.server_close, server.serve_forever):
        (thread := threading.Thread(target=function, daemon=True)).start()
        thread.join(TIMEOUT_S)
        assert not thread.is_alive()


def test_shutdown_closes_open_connections(server, address):
    with socket.create_connection(address, 5) as client:
        client.sendall(b"GET / HTTP/1.1\r\n")
        wait_until(lambda: server._connections)
        server.shutdown()
        with suppress(ConnectionResetError):
            assert client.recv(1) == b""


@pytest.mark.parametrize(
    ("host_header", "is_allowed"),
    [
        ("localhost:8880", True),
        ("[::1]:8880", True),
        ("", True),
        ("rebound.invalid", False),
        ("localhost.rebound.invalid", False),
        ("[", False),
    ],
)
def test_only_a_loopback_server_checks_the_host_header(host_header, is_allowed):
    assert is_host_allowed("127.0.0.1", host_header) == is_allowed
    assert is_host_allowed("0.0.0.0", host_header)


@pytest.mark.parametrize("header", ["", "secret", "Bearer", "Bearer wrong", "Bearer é", "Basic é", "Basic secret"])
def test_wrong_or_malformed_credential_is_rejected(header):
    assert not has_token(header, "secret", allow_basic=True)


def test_basic_password_is_accepted_only_with_allow_basic():
    assert has_token("bearer secret", "secret")
    assert has_token(BASIC_HEADER, "secret", allow_basic=True)
    assert not has_token(BASIC_HEADER, "secret")
