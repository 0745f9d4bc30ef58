"""A synchronous MQTT client, whose network loop runs in the caller's thread.

paho's network thread is not used, because it exits silently on an exception. Every wait has a timeout, and every
failure raises LinkError. Sessions are clean: delivery relies on the outbox and receipts, not on the broker.
"""

import math
import re
import socket
import ssl
import struct
import sys
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, Literal, NamedTuple

from paho.mqtt import client as mqtt
from paho.mqtt.enums import CallbackAPIVersion
from paho.mqtt.packettypes import PacketTypes
from paho.mqtt.properties import Properties
from paho.mqtt.reasoncodes import ReasonCode

from fedgame_edge.protocol.messages import MAX_MESSAGE_BYTES
from fedgame_edge.schema.enrollment import Broker
from fedgame_edge.transport.cancellation import POLL_INTERVAL_S, run_cancellable
from fedgame_edge.util.errors import LinkError, RefusedError
from fedgame_edge.util.retry import describe_error

DEFAULT_MAX_IN_FLIGHT = 20  # MQTT 3.1.1 cannot advertise a limit
MAX_IN_FLIGHT = 200
MAX_PACKET_BYTES = MAX_MESSAGE_BYTES + 1000
_HEADER_BYTES = 52  # IPv4, and TCP with timestamps
_CLOSING_PACKETS = 4


class OutboundMessage(NamedTuple):
    topic: str
    payload: bytes
    retain: bool
    qos: int = 1

    def compute_packet_bytes(self) -> int:
        """Return the size as an MQTT 5 QoS 1 PUBLISH. Topic length, packet id and empty properties take 5 bytes."""
        body_bytes = 5 + len(self.topic.encode()) + len(self.payload)
        return 1 + math.ceil(body_bytes.bit_length() / 7) + body_bytes


class PublishQueue:
    """Outbound queue that respects the broker's in-flight limit, and `messages_per_s` unless that is 0.

    paho's queue always allows 20 messages in flight, has no rate limit, and drops messages when 65,535 are queued.
    """

    def __init__(self, messages_per_s: float) -> None:
        self._min_interval_s = 1 / messages_per_s if messages_per_s else 0
        self._messages: deque[OutboundMessage] = deque()
        self._send_quota = DEFAULT_MAX_IN_FLIGHT
        self._next_send_s = -math.inf

    def set_max_in_flight(self, message_count: int) -> None:
        """Must be called before the first message is sent."""
        self._send_quota = min(message_count, MAX_IN_FLIGHT)

    def add_message(self, message: OutboundMessage) -> None:
        self._messages.append(message)

    def get_delay_s(self, now_s: float) -> float:
        """Return the delay until the next send. Infinite if the queue is empty or awaits an acknowledgment."""
        return max(0, self._next_send_s - now_s) if self._messages and self._send_quota else math.inf

    def pop_message(self, now_s: float) -> OutboundMessage | None:
        if self.get_delay_s(now_s):
            return None
        self._send_quota -= 1
        self._next_send_s = now_s + self._min_interval_s
        return self._messages.popleft()

    def record_acknowledgment(self) -> None:
        self._send_quota += 1


class InboundMessage(NamedTuple):
    topic: str
    payload: bytes
    retained: bool


def measure_wire_bytes(connection: Any) -> int:
    """Return a TCP socket's traffic including headers and closing packets, from kernel counters. 0 except on Linux."""
    with suppress(OSError, struct.error):
        if sys.platform == "linux":
            with socket.fromfd(connection.fileno(), socket.AF_INET, socket.SOCK_STREAM) as tcp:
                info = tcp.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 256)
            sent, received, packets_out, packets_in = struct.unpack_from("QQII", info, 120)
            return int(sent + received + (packets_out + packets_in + _CLOSING_PACKETS) * _HEADER_BYTES)
    return 0


class PacketTooLargeError(RefusedError):
    """The packet exceeds the broker's advertised maximum size. The connection remains usable."""


class MqttClient:
    def __init__(
        self,
        broker: Broker,
        client_id: str,
        tls: ssl.SSLContext | None,
        timeout_s: float,
        is_cancelled: Callable[[], bool] = lambda: False,
        on_publish_failure: Callable[[str], None] | None = None,
        will: OutboundMessage | None = None,
    ) -> None:
        """With `on_publish_failure`, a message that the broker rejects is reported to it instead of raising LinkError.

        The broker publishes `will` when the connection ends for any reason, including `close`.
        """
        self._will = will
        self._on_publish_failure = on_publish_failure
        self._nodes = broker.shuffle_nodes().list_nodes()  # balances a fleet across a cluster
        self._client_id = client_id
        self._tls = tls
        self._timeout_s = timeout_s
        self._is_cancelled = is_cancelled
        self._wire_bytes = 0
        self._previous_nodes_bytes = 0
        self._inbound_queue: deque[InboundMessage] = deque()
        self._select_node(self._nodes[0])

    def connect(self, topics: list[str], qos: int = 1) -> None:
        """Try each broker node in turn, until one accepts the connection and the subscriptions to `topics`."""
        failures: list[str] = []
        for node in self._nodes:
            if failures:
                self.close()
                self._select_node(node)
            try:
                self._connect_node(topics, qos)
                return
            except LinkError as error:
                failures.append(str(error))
                if node is self._nodes[-1] or self._is_cancelled():
                    raise LinkError("; ".join(sorted(failures))) from error

    def publish_message(self, topic: str, payload: bytes, retain: bool = False, qos: int = 1) -> None:
        """Send a message, or queue it to be sent during later calls of `receive`."""
        message = OutboundMessage(topic, payload, retain and self._supports_retain, qos)
        if message.compute_packet_bytes() > self._max_packet_bytes:
            raise PacketTooLargeError(
                f"the broker at {self.broker} takes packets of {self._max_packet_bytes:,} bytes at most, and a message "
                f"is larger: its operator must raise that limit to {MAX_PACKET_BYTES:,}"
            )
        self._publish_queue.add_message(message)
        self._send_queued_messages()

    def get_certificate_expiry_s(self) -> float:
        """Return the expiry time of the broker's certificate, or infinity without TLS."""
        connection = self._client.socket()
        connection = getattr(connection, "_socket", connection)  # paho wraps the socket of a WebSocket connection
        certificate = connection.getpeercert() if isinstance(connection, ssl.SSLSocket) else None
        return ssl.cert_time_to_seconds(str(certificate["notAfter"])) if certificate else math.inf

    def receive_message(self, timeout_s: float) -> InboundMessage | None:
        return self._inbound_queue.popleft() if self._poll_until(lambda: bool(self._inbound_queue), timeout_s) else None

    def get_wire_bytes(self) -> int:
        if connection := self._client.socket():
            self._update_wire_bytes(connection)
        return self._previous_nodes_bytes + self._wire_bytes

    def close(self) -> None:
        if self._will is None:  # a DISCONNECT packet makes the broker discard the will
            self._client.disconnect()
        if connection := self._client.socket():
            self._update_wire_bytes(connection)
            connection.close()
        # Close paho's wake-up socket pair. `reinitialise` would too, but it raises in paho 2.1.
        self._client.__del__()

    def _select_node(self, node: Broker) -> None:
        self.broker = node
        self._previous_nodes_bytes += self._wire_bytes
        self._wire_bytes = 0
        self._refusal = ""
        self._is_subscribed = False
        self._publish_queue = PublishQueue(node.messages_per_s)
        self._max_packet_bytes = math.inf
        self._supports_retain = True
        self._client = self._create_client(node)

    def _create_client(self, node: Broker) -> mqtt.Client:
        transport: Literal["tcp", "websockets"] = "websockets" if node.scheme.startswith("ws") else "tcp"
        client = mqtt.Client(
            CallbackAPIVersion.VERSION2,
            self._client_id,
            protocol=mqtt.MQTTv5 if node.mqtt5 else mqtt.MQTTv311,
            transport=transport,
            reconnect_on_failure=False,
        )
        client.connect_timeout = self._timeout_s
        client.max_inflight_messages = 0  # PublishQueue enforces the limit
        client.ws_set_options(node.path or "/mqtt")
        if node.tls:
            client.tls_set_context(self._tls)
        if self._will:
            client.will_set(self._will.topic, self._will.payload, qos=1, retain=self._will.retain)
        if node.username:
            client.username_pw_set(node.username, node.password or None)
        client.on_message = lambda _, __, message: self._inbound_queue.append(
            InboundMessage(message.topic, bytes(message.payload), message.retain)
        )
        client.on_connect = lambda _, __, ___, reason, limits: self._on_connect(reason, limits)
        client.on_publish = lambda _, __, ___, reason, ____: self._on_publish(reason)
        client.on_subscribe = lambda _, __, ___, reasons, ____: self._on_subscribe(reasons)
        client.on_log = lambda _, __, level, text: self._detect_certificate_rejection(level, text)
        client.on_socket_close = lambda _, __, connection: self._update_wire_bytes(connection)
        return client

    def _connect_node(self, topics: list[str], qos: int) -> None:
        properties = Properties(PacketTypes.CONNECT)  # type: ignore[no-untyped-call]
        properties.MaximumPacketSize = MAX_PACKET_BYTES
        broker = self.broker
        keepalive_s = max(10, round(2 * self._timeout_s))  # also paho's TLS handshake timeout
        connect = partial(
            self._client.connect, broker.host, broker.port, keepalive_s, properties=properties if broker.mqtt5 else None
        )
        try:
            run_cancellable(self._is_cancelled, connect)
        except (OSError, ValueError) as error:
            raise LinkError(f"cannot reach the broker at {self.broker}: {describe_error(error)}") from error
        is_connected = self._poll_until(self._client.is_connected, self._timeout_s)
        if topics:
            self._client.subscribe([(topic, qos) for topic in topics])
        if not is_connected or not self._poll_until(lambda: self._is_subscribed or not topics, self._timeout_s):
            raise LinkError(f"the broker at {self.broker} does not answer")

    def _send_queued_messages(self) -> None:
        while message := self._publish_queue.pop_message(time.monotonic()):
            self._client.publish(message.topic, message.payload, qos=message.qos, retain=message.retain)

    def _poll_until(self, is_ready: Callable[[], bool], timeout_s: float) -> bool:
        deadline_s = time.monotonic() + timeout_s
        while not is_ready():
            now_s = time.monotonic()
            delay_s = self._publish_queue.get_delay_s(now_s)
            try:
                code = self._client.loop(min(POLL_INTERVAL_S, max(0, deadline_s - now_s), delay_s))
                self._send_queued_messages()
            except (OSError, ValueError, struct.error) as error:
                raise LinkError(
                    f"the connection to the broker at {self.broker} failed: {describe_error(error)}"
                ) from error
            if self._refusal or code != mqtt.MQTT_ERR_SUCCESS:
                raise LinkError(f"the broker at {self.broker} {self._refusal or 'closed the connection'}")
            if time.monotonic() >= deadline_s or self._is_cancelled():
                break
        return is_ready()

    def _record_refusal(self, operation: str, reason: ReasonCode) -> None:
        if reason.is_failure:
            self._refusal = f"refused {operation}: {reason}"

    def _on_connect(self, reason: ReasonCode, limits: Properties | None) -> None:
        """Store the CONNACK limits. An MQTT 5 broker disconnects a client that exceeds them."""
        self._record_refusal("the connection", reason)
        self._publish_queue.set_max_in_flight(getattr(limits, "ReceiveMaximum", DEFAULT_MAX_IN_FLIGHT))
        self._max_packet_bytes = getattr(limits, "MaximumPacketSize", math.inf)
        self._supports_retain = bool(getattr(limits, "RetainAvailable", True))

    def _on_publish(self, reason: ReasonCode) -> None:
        self._publish_queue.record_acknowledgment()
        if self._on_publish_failure and reason.is_failure and reason != "Not authorized":
            self._on_publish_failure(str(reason))
        else:
            self._record_refusal("a message", reason)

    def _detect_certificate_rejection(self, level: int, text: str) -> None:
        """Detect a rejected client certificate. TLS 1.3 reports it after the handshake, and paho only logs it."""
        if level == mqtt.MQTT_LOG_ERR and (alert := re.search(r"alert ([a-z ]+[a-z])", text)):
            self._refusal = f"refused this certificate: {alert[1]}"

    def _on_subscribe(self, reasons: list[ReasonCode]) -> None:
        self._is_subscribed = True
        for reason in reasons:
            self._record_refusal("a subscription", reason)

    def _update_wire_bytes(self, connection: Any) -> None:
        self._wire_bytes = max(self._wire_bytes, measure_wire_bytes(connection))
