"""A load generator: thousands of stations in one thread, each with its own certificate and TLS connection.

Each client sends the same packets as a station's daily exchange: TLS handshake, connect, subscribe, an upload with a
signal sync request, then, after the receipt and the update, a shared forecast and a disconnect. There are no retries,
so one lost message leaves one client unfinished. MQTT 5 is encoded here, as paho needs a thread per connection.
"""

import secrets
import selectors
import socket
import ssl
import struct
import time
from collections import deque
from dataclasses import replace

import numpy as np

from fedgame_coordinator.schema import RoundState
from fedgame_edge.protocol import codecs, crypto, messages
from fedgame_edge.protocol.messages import format_topic
from fedgame_edge.schema.messages import Probe, Receipt, Update
from fedgame_edge.schema.signals import FORECAST_HOURS, SharedForecast
from fedgame_edge.transport.mqtt_client import MAX_PACKET_BYTES
from fedgame_edge.transport.tls import create_broker_context

MAX_CONCURRENT_HANDSHAKES = 64  # enough that the broker never waits for the generator
KEEPALIVE_S = 600  # the clients send no pings
CONNECT, CONNACK, PUBLISH, SUBSCRIBE, SUBACK, DISCONNECT = 0x10, 0x20, 0x30, 0x82, 0x90, 0xE0
AT_LEAST_ONCE = 2
NO_PROPERTIES = b"\0"
FORECAST_KW = codecs.encode_series(np.random.default_rng(0).uniform(0, 50, FORECAST_HOURS).astype("f4"), 0.1)


def _encode_string(value):
    return struct.pack(">H", len(value)) + value.encode()


def _encode_packet(first_byte, body):
    length, size = len(body), b""
    while length > 127:
        size, length = size + bytes([length & 127 | 128]), length >> 7
    return bytes([first_byte]) + size + bytes([length]) + body


def _split_packet(buffer):
    """Return the first packet's type and body and the remaining bytes, or None if the packet is incomplete."""
    length = 0
    for index, byte in enumerate(buffer[1:5]):
        length |= (byte & 127) << 7 * index
        if byte < 128:
            end = index + 2 + length
            return (buffer[0] & 0xF0, buffer[index + 2 : end], buffer[end:]) if len(buffer) >= end else None
    return None


class StationClient:
    """Its key and upload are prepared in advance, because that work belongs to the gateway and is not measured."""

    def __init__(self, key, membership, upload, curve, pem_path):
        pem_path.write_bytes(membership.certificate.encode() + crypto.encode_private_key_pem(key))
        self._context = create_broker_context(membership.broker, membership.authority, pem_path, pem_path, False)
        self._context.set_ecdh_curve(curve)  # otherwise this machine's OpenSSL settings would select the curve
        self._upload, self._buffer = upload, b""
        self.membership, self.socket = membership, None
        self.stage = "handshake"  # then "reply" while it awaits a reply, and "round" while it awaits its update
        self.receipt = self.update = self.probe_reply = None

    def run_exchange(self):
        """A generator that yields whenever it must wait for its socket."""
        membership = self.membership
        yield from self._connect_tls(membership.broker)
        packet_limit = b"\5\x27" + struct.pack(">I", MAX_PACKET_BYTES)
        header = _encode_string("MQTT") + b"\5\2" + struct.pack(">H", KEEPALIVE_S) + packet_limit
        self.socket.sendall(_encode_packet(CONNECT, header + _encode_string(membership.station_id)))
        assert (yield from self._await_packet(CONNACK))[1] == 0
        filters = b"".join(_encode_string(self._get_topic(leaf)) + b"\0" for leaf in ("update", "reply"))
        self.socket.sendall(_encode_packet(SUBSCRIBE, b"\0\1" + NO_PROPERTIES + filters))
        yield from self._await_packet(SUBACK)

        self.stage = "reply"
        self.receipt = yield from self._send_request(self._upload, Receipt)
        self.stage = "round"
        self.update = yield from self._await_message(Update)

        self.stage = "reply"
        cursors = {segment.name: segment.cursor for segment in self.receipt.signal_response.segments}
        forecast = SharedForecast(int(time.time() // 3600) + 1, FORECAST_KW)
        request = replace(self._upload.signal_request, cursors=cursors, forecast=forecast)
        self.probe_reply = yield from self._send_request(Probe(secrets.token_bytes(8), request), Probe)
        self.socket.sendall(_encode_packet(DISCONNECT, b""))

    def _connect_tls(self, broker):
        tcp_socket = socket.socket()
        tcp_socket.connect((broker.host, broker.port))
        tcp_socket.setblocking(False)
        self.socket = self._context.wrap_socket(tcp_socket, server_hostname=broker.host, do_handshake_on_connect=False)
        while True:
            try:
                return self.socket.do_handshake()
            except ssl.SSLWantReadError:
                yield

    def _get_topic(self, leaf):
        return format_topic(self.membership.fleet, self.membership.station_id, leaf)

    def _send_request(self, message, kind):
        payload = messages.encode_message(message, self.membership.key, "up")
        header = _encode_string(self._get_topic("up")) + b"\0\2" + NO_PROPERTIES
        self.socket.sendall(_encode_packet(PUBLISH | AT_LEAST_ONCE, header + payload))
        return (yield from self._await_message(kind))

    def _await_message(self, kind):
        body = yield from self._await_packet(PUBLISH)
        payload = body[2 + int.from_bytes(body[:2]) + len(NO_PROPERTIES) :]
        message = messages.decode_message(payload, self.membership.key, "down")
        assert isinstance(message, kind), message
        return message

    def _await_packet(self, expected_type):
        while True:
            while packet := _split_packet(self._buffer):
                kind, body, self._buffer = packet
                if kind == expected_type:
                    return body
            yield
            try:
                received = self.socket.recv(65_536)
            except ssl.SSLWantReadError:
                continue
            if not received:
                raise ConnectionError(f"the broker disconnected {self.membership.name}")
            self._buffer += received


class LoadGenerator:
    def __init__(self):
        self._selector = selectors.DefaultSelector()
        self._queue = deque()
        self._clients_by_stage = {"handshake": set(), "reply": set(), "round": set()}

    def add_client(self, client):
        self._queue.append(client)

    def is_only_awaiting_rounds(self):
        return not (self._queue or self._clients_by_stage["handshake"] or self._clients_by_stage["reply"])

    def poll_sockets(self, timeout_s):
        while self._queue and len(self._clients_by_stage["handshake"]) < MAX_CONCURRENT_HANDSHAKES:
            client = self._queue.popleft()
            exchange = client.run_exchange()
            self._resume_client(client, exchange)
            self._selector.register(client.socket, selectors.EVENT_READ, (client, exchange))
        for ready, _ in self._selector.select(timeout_s):
            self._resume_client(*ready.data)

    def run_until_done(self, timeout_s):
        deadline = time.monotonic() + timeout_s
        while (self._queue or self._selector.get_map()) and time.monotonic() < deadline:
            self.poll_sockets(1)

    def _resume_client(self, client, exchange):
        self._clients_by_stage[client.stage].discard(client)
        try:
            next(exchange)
            self._clients_by_stage[client.stage].add(client)
        except StopIteration:
            self._selector.unregister(client.socket)
            client.socket.close()


def count_unserved(clients, store):
    """Count the clients that lack their two signals, their stored update, or their forecast in the total."""
    shared_s = dict(store.database.query("SELECT station_id, received_s FROM forecasts"))

    def is_served(client):
        if client.probe_reply is None or len(client.receipt.signal_response.segments) != 2:
            return False
        ((packed,),) = store.database.query("SELECT value FROM round_states WHERE name = ?", client.membership.name)
        state = store.database.decode_record(RoundState, packed)
        return state.update == client.update and shared_s[state.station_id] > state.last_upload_s

    return sum(not is_served(client) for client in clients)
