"""The relay forwards pings, nonstandard requests and malformed frames, and accepts old cipher suites."""

import asyncio
import json
import socket
import ssl
import threading
from types import SimpleNamespace

import pytest
from websockets.asyncio.server import serve
from websockets.client import ClientProtocol
from websockets.exceptions import ConnectionClosed
from websockets.frames import Opcode
from websockets.uri import parse_uri

from fedgame_coordinator.simulation.demo import find_free_ports
from fedgame_coordinator.util import subprocesses
from tests.support.live_fleet import COMMAND, wait_until


@pytest.fixture(scope="module")
def relay(tmp_path_factory, site_certificate):
    """A TLS relay to a back office that records each message, and sends a ping on request."""
    directory = tmp_path_factory.mktemp("relay")
    relay_port, back_office_port = find_free_ports(2)
    received, pong_futures = [], []

    async def handle_charger(connection):
        try:
            while True:
                received.append(await connection.recv(decode=False))
                if received[-1] == b"ping me":
                    pong_futures.append(await connection.ping(b"alive?"))
                await connection.send("ack")
        except ConnectionClosed:
            pass

    async def start_server():
        return await serve(handle_charger, "127.0.0.1", back_office_port, ping_interval=None)

    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    server = asyncio.run_coroutine_threadsafe(start_server(), loop).result(30)
    frame_log, log = directory / "frames.jsonl", directory / "relay.log"
    options = ["--listen", str(relay_port), "--log", str(frame_log), "--certificate", str(site_certificate)]
    with log.open("wb") as output:
        process = subprocesses.spawn_process(
            [*COMMAND, "ocpp-relay", f"ws://127.0.0.1:{back_office_port}", *options], output
        )
    try:
        wait_until(lambda: "relaying" in log.read_text())
        yield SimpleNamespace(
            port=relay_port,
            received=received,
            pong_futures=pong_futures,
            frame_log=frame_log,
            log=log,
            ca_file=site_certificate,
        )
    finally:
        subprocesses.stop_processes(process)
        loop.call_soon_threadsafe(server.close)


class ManualCharger:
    """Sends only on an explicit call, so that a ping can stay unanswered."""

    def __init__(self, relay, name="A", extra_header=b"", suites=None):
        tls = ssl.create_default_context(cafile=relay.ca_file)
        if suites:
            tls.maximum_version = ssl.TLSVersion.TLSv1_2
            tls.set_ciphers(suites)
        self.socket = tls.wrap_socket(
            socket.create_connection(("127.0.0.1", relay.port), 30), False, True, True, "localhost"
        )
        self.protocol = ClientProtocol(parse_uri(f"wss://localhost/{name}"))
        self.events = []
        self.protocol.send_request(self.protocol.connect())
        (request,) = self.protocol.data_to_send()
        self.socket.sendall(request[:-2] + extra_header + b"\r\n")

    def __enter__(self):
        assert self.receive().status_code == 101
        return self

    def __exit__(self, *_):
        self.socket.close()

    def flush(self):
        self.socket.sendall(b"".join(self.protocol.data_to_send()))

    def send_text(self, text):
        self.protocol.send_text(text)
        self.flush()

    def receive(self):
        while not self.events:
            data = self.socket.recv(65_536)
            assert data, "the relay closed the connection"
            self.protocol.receive_data(data)
            self.events += self.protocol.events_received()
        return self.events.pop(0)


def test_ping_is_answered_by_the_peer_and_not_by_the_relay(relay):
    with ManualCharger(relay) as charger:
        charger.send_text(b"ping me")
        ping = charger.receive()
        assert (ping.opcode, ping.data) == (Opcode.PING, b"alive?")
        pong = b"".join(charger.protocol.data_to_send())
        assert charger.receive().data == b"ack"
        charger.send_text(b"[]")  # a pong from the relay would have arrived before this
        assert charger.receive().data == b"ack"
        assert not relay.pong_futures[-1].done()
        charger.socket.sendall(pong)
        wait_until(relay.pong_futures[-1].done)

        charger.protocol.send_ping(b"and you?")
        charger.flush()
        response = charger.receive()
        assert (response.opcode, response.data) == (Opcode.PONG, b"and you?")


@pytest.mark.parametrize(
    "quirk",
    [{"extra_header": b"Content-Length: 0\r\n"}, {"suites": "AES128-GCM-SHA256"}, {"suites": "AES256-GCM-SHA384"}],
)
def test_charger_with_a_quirk_connects(relay, quirk):
    with ManualCharger(relay, **quirk) as charger:
        charger.send_text(b'[2, "1", "Heartbeat", {}]')
        assert charger.receive().data == b"ack"


def test_failed_connection_is_logged_without_the_password(relay):
    with pytest.raises(OSError):
        ManualCharger(relay, suites="AES128-SHA")
    wait_until(lambda: "TLS with a charger failed: no shared cipher" in relay.log.read_text())
    with ManualCharger(relay, extra_header=b"Authorization Basic hunter2\r\n").socket:
        wait_until(lambda: "127.0.0.1 did not make a valid WebSocket request" in relay.log.read_text())
    assert "hunter2" not in relay.log.read_text()


def test_malformed_frame_is_forwarded_and_parsed_or_reported(relay):
    messages = [
        b'[2, "1", "StopTransaction", {"meterStop": 1, "idTag": "CARD",},]\0',
        b'[2, "2", "StopTransaction", {"meterStop": 2, "idTag": "CARD\xe9\n"}]',
        b'[2, "3", "StopTransaction", {"meterStop": 3, "idTag": CARD',
    ]
    with ManualCharger(relay, "odd") as charger:
        for message in messages:
            charger.send_text(message)
            charger.receive()
    assert relay.received[-3:] == messages

    def read_logged_frames():
        return [json.loads(line)["frame"] for line in relay.frame_log.read_text().splitlines() if '"odd"' in line]

    wait_until(lambda: relay.frame_log.exists() and len(read_logged_frames()) == 3)
    assert [frame and frame[3] for frame in read_logged_frames()] == [{"meterStop": 1}, {"meterStop": 2}, None]
    assert "'odd' sent a frame that is not valid OCPP JSON" in relay.log.read_text()
    assert "CARD" not in relay.log.read_text() + relay.frame_log.read_text()
