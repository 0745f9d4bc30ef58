"""The station's MQTT connection to its coordinator: it authenticates and counts messages, and waits for responses.

An authenticated message that cannot be decoded is reported to the coordinator. That happens once for each channel and
never for such a report, so two incompatible releases cannot exchange reports forever.
"""

import logging
import threading
import time
from collections.abc import Callable

from fedgame_edge.federation.enrollment import Identity
from fedgame_edge.protocol import messages
from fedgame_edge.protocol.messages import Message, UnreadableError, format_topic
from fedgame_edge.schema.messages import NO_SEQ, DecodeErrorReport, Probe, Receipt
from fedgame_edge.schema.settings import LinkRecord, Profile
from fedgame_edge.transport.mqtt_client import InboundMessage, MqttClient
from fedgame_edge.util.errors import FedgameError, LinkError, MessageError, RefusedError

log = logging.getLogger(__name__)

ROUND_BYTES = 10_000  # upper bound for one connection with one round


class MessageChannel:
    """Connects on the first `send`. It counts bytes in `record`, which the caller stores."""

    def __init__(self, identity: Identity, profile: Profile, record: LinkRecord, stop: threading.Event) -> None:
        self._identity = identity
        self._membership = identity.require_membership().membership
        self._profile = profile
        self.record = record
        self.stop = stop
        self._client: MqttClient | None = None
        fleet_id, station_id = self._membership.fleet, self._membership.station_id
        self._up_topic = format_topic(fleet_id, station_id, "up")
        self._down_topics = [format_topic(fleet_id, station_id, "update"), format_topic(fleet_id, station_id, "reply")]
        self.unreadable_error: RefusedError | None = None  # about the first message that could not be decoded
        self.retired_before_s = 0  # the key retirement time that the coordinator last reported

    def get_spent_bytes(self) -> int:
        """Return this month's wire bytes, including the open connection."""
        return self.record.add_wire_bytes(0) + (self._client.get_wire_bytes() if self._client else 0)

    def get_budget_used_percent(self) -> int:
        """Return 100 if the next round may be the month's last: afterwards no bytes remain to report it."""
        budget_bytes = self._profile.monthly_bytes
        if self.get_spent_bytes() + 2 * ROUND_BYTES > budget_bytes:
            return 100
        return 100 * self.get_spent_bytes() // budget_bytes

    def send_message(self, message: Message) -> None:
        budget_bytes = self._profile.monthly_bytes
        if self.get_spent_bytes() + ROUND_BYTES > budget_bytes:
            reason = f"this month's {budget_bytes:,} bytes are all but spent: no rounds until next month"
            raise RefusedError(reason, code="budget_spent")
        self._publish_message(message)

    def wait_for_message(self, is_expected: Callable[[Message], bool], timeout_s: float) -> Message | None:
        """Return the first message that satisfies `is_expected`, or None after `timeout_s` or a stop request."""
        deadline = time.monotonic() + timeout_s
        while time.monotonic() < deadline:
            inbound = self._get_connected_client().receive_message(deadline - time.monotonic())
            if inbound is None:
                break
            message = self._decode_message(inbound)
            if isinstance(message, Receipt) and message.seq == NO_SEQ and message.outcome == "refused":
                raise RefusedError(
                    f"the coordinator refused a message: {message.reason}", code=message.code or "message_refused"
                )
            if isinstance(message, Receipt | Probe):
                self.retired_before_s = message.retired_before_s
            if message is not None and is_expected(message):
                return message
        return None

    def send_probe(self, request: Probe, timeout_s: float) -> Probe | None:
        """Send `request`, and return the coordinator's echo, or None after `timeout_s`."""
        self.send_message(request)
        echo = self.wait_for_message(lambda each: isinstance(each, Probe) and each.nonce == request.nonce, timeout_s)
        return echo if isinstance(echo, Probe) else None

    def create_timeout_error(
        self, message: str = "the broker is up, but the coordinator does not answer"
    ) -> FedgameError:
        """Return a RefusedError if an undecodable message replaced the response: an early retry is useless."""
        return self.unreadable_error or LinkError(message, code="no_answer")

    def report_decode_error(self, reason: str, should_reply: bool = True) -> None:
        if self.unreadable_error:
            return
        message = f"this station cannot read a message from the coordinator ({reason})"
        self.unreadable_error = RefusedError(message, code="unreadable_message")
        log.warning("%s", self.unreadable_error)
        if should_reply:
            self._publish_message(DecodeErrorReport(reason))

    def disconnect(self) -> None:
        if self._client:
            self._client.close()
            self.record.add_wire_bytes(self._client.get_wire_bytes())
            self._client = None

    def _get_connected_client(self) -> MqttClient:
        if self._client is None:
            membership = self._membership
            context = self._identity.create_broker_context()
            timeout_s = self._profile.answer_timeout_s
            self._client = MqttClient(membership.broker, membership.station_id, context, timeout_s, self.stop.is_set)
            self._client.connect(self._down_topics, qos=0)  # the station repeats a request whose response is lost
        return self._client

    def _publish_message(self, message: Message) -> None:
        payload = messages.encode_message(message, self._membership.key, "up")
        # A forecast is repeated until its echo arrives, so the broker's acknowledgment would only cost two packets.
        has_forecast = isinstance(message, Probe) and message.signal_request and message.signal_request.forecast
        self._get_connected_client().publish_message(self._up_topic, payload, qos=0 if has_forecast else 1)
        self.record.payload_bytes_up += len(payload)

    def _decode_message(self, inbound: InboundMessage) -> Message | None:
        self.record.payload_bytes_down += len(inbound.payload)
        try:
            return messages.decode_message(inbound.payload, self._membership.key, "down")
        except UnreadableError as error:
            self.report_decode_error(str(error), should_reply=not error.is_error_report)
        except MessageError as error:
            log.warning("ignored a message: %s", error)
        return None
