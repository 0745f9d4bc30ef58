"""Encoding, authentication and topics of broker messages.

A message is one msgpack map: `v`, `kind`, its fields, and last `tag`, an HMAC of all bytes before the tag's value. Each
station has its own key, so no station can impersonate another, even on a broker without access control.
"""

import hmac
from typing import Literal

from fedgame_edge.schema.messages import (
    MAX_SEQ,
    NO_SEQ,
    PROTOCOL_VERSION,
    RELEASE,
    Chunk,
    DecodeErrorReport,
    Fetch,
    Probe,
    Receipt,
    Update,
    Upload,
)
from fedgame_edge.util import serialization
from fedgame_edge.util.errors import MessageError

MAX_MESSAGE_BYTES = 120_000  # the limit of AWS IoT Core is 128 kB
TAG_BYTES = 16
_OMITTED_IF_EMPTY = ("inquiry", "bulletin", "allows_operator_model", "at_privacy_limit", "retired_before_s", "code")

Message = Upload | Fetch | Probe | DecodeErrorReport | Receipt | Update | Chunk
Direction = Literal["up", "down"]
_MESSAGE_TYPES: dict[Direction, tuple[type[Message], ...]] = {
    "up": (Upload, Fetch, Probe, DecodeErrorReport),
    "down": (Receipt, Update, Chunk, Probe),
}


class UnreadableError(MessageError):
    """The message is authentic, but has another protocol version, an unknown kind or an invalid field."""

    def __init__(self, reason: str, fields: dict[object, object]) -> None:
        super().__init__(reason)
        seq = fields.get("seq")
        self.seq = seq if type(seq) is int and 0 <= seq <= MAX_SEQ else NO_SEQ
        self.is_error_report = fields.get("kind") == serialization.RECORD_NAMES[DecodeErrorReport]  # gets no reply


def format_topic(fleet: str, station_id: str, leaf: Literal["up", "reply", "update"]) -> str:
    """Return a station's topic. Both ids are hexadecimal, so no user input reaches a topic."""
    return f"fedgame/{fleet}/{station_id}/{leaf}"


def append_tag(body: bytes, key: bytes, direction: Direction) -> bytes:
    return body + hmac.digest(key, direction.encode() + body, "sha256")[:TAG_BYTES]


def encode_message(message: Message, key: bytes, direction: Direction) -> bytes:
    fields = {"v": PROTOCOL_VERSION, "kind": serialization.RECORD_NAMES[type(message)]}
    fields |= serialization.to_primitive(message) | {"tag": bytes(TAG_BYTES)}
    fields = {name: value for name, value in fields.items() if name not in _OMITTED_IF_EMPTY or value}  # saves bytes
    return append_tag(serialization.pack_record(fields)[:-TAG_BYTES], key, direction)


def decode_message(payload: bytes, key: bytes, direction: Direction) -> Message:
    if len(payload) > MAX_MESSAGE_BYTES:
        raise MessageError(f"a message of {len(payload)} bytes is over the limit of {MAX_MESSAGE_BYTES}")
    if not hmac.compare_digest(payload, append_tag(payload[:-TAG_BYTES], key, direction)):
        raise MessageError("the message's tag does not match this station's key")
    fields = {}
    try:
        fields = parse_map(payload)
        check_version(fields.get("v"))
        for message_type in _MESSAGE_TYPES[direction]:
            if fields.get("kind") == serialization.RECORD_NAMES[message_type]:
                return serialization.build_record(message_type, fields)
        raise ValueError(f"the message kind is unknown to release {RELEASE}: {fields.get('kind')!r:.40}")
    except ValueError as error:
        raise UnreadableError(str(error), fields) from error


def parse_map(data: bytes) -> dict[object, object]:
    fields = serialization.parse_msgpack(data)
    if not isinstance(fields, dict):
        raise ValueError("the message is not a msgpack map")
    return fields


def check_version(version: object) -> None:
    if version != PROTOCOL_VERSION:
        raise ValueError(f"got protocol version {version!r:.20}; release {RELEASE} requires version {PROTOCOL_VERSION}")
