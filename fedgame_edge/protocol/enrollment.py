"""Invites, key-derived ids, and the framing of enrollment messages.

Enrollment is three messages over TLS, each prefixed by its length in four bytes: the listener's `EnrollmentChallenge`,
the station's `EnrollmentRequest`, and the `EnrollmentResponse`.
"""

import base64
import hashlib
import re
from dataclasses import dataclass, field

from fedgame_edge.protocol.messages import check_version
from fedgame_edge.schema.messages import PROTOCOL_VERSION
from fedgame_edge.util import serialization
from fedgame_edge.util.errors import InputError

LENGTH_PREFIX_BYTES = 4
MAX_REQUEST_BYTES = 8192
MAX_RESPONSE_BYTES = 65_536
SECRET_BYTES = 16


def encode_frame(record: object) -> bytes:
    body = serialization.pack_record(record)
    return len(body).to_bytes(LENGTH_PREFIX_BYTES) + body


def decode_length(prefix: bytes, max_bytes: int) -> int:
    """Return the length of the body that follows `prefix`. Raises ValueError unless it is from 1 to `max_bytes`."""
    length = int.from_bytes(prefix)
    if not 0 < length <= max_bytes:
        raise ValueError(f"not an enrollment message: the length must be from 1 to {max_bytes}, got {length}")
    return length


def decode_fields[Record](record_type: type[Record], fields: dict[object, object]) -> Record:
    """Raises ValueError if `fields` has another protocol version, or an invalid value."""
    check_version(fields.get("v", PROTOCOL_VERSION))
    return serialization.build_record(record_type, fields)


def compute_key_pin(public_key: bytes) -> bytes:
    """Hash a DER SubjectPublicKeyInfo. Pinning the key instead of the certificate allows certificate renewal."""
    return hashlib.sha256(public_key).digest()[:SECRET_BYTES]


def derive_fleet_id(authority_pin: bytes) -> str:
    return authority_pin[:4].hex()


def derive_station_id(public_key: bytes) -> str:
    return compute_key_pin(public_key)[:11].hex()  # MQTT guarantees support for client ids of up to 23 characters


@dataclass(frozen=True)
class Invite:
    host: str
    port: int
    pin: bytes
    token: bytes = field(repr=False)

    @classmethod
    def parse_invite(cls, text: str) -> "Invite":
        match = re.fullmatch(r"([\w.:-]{1,253}):(\d{1,5})/([A-Za-z2-7]{52})", "".join(text.split()), re.ASCII)
        if match and int(match[2]) < 65_536:
            secret = base64.b32decode(match[3] + "====", casefold=True)
            invite = cls(match[1], int(match[2]), secret[:SECRET_BYTES], secret[SECRET_BYTES:])
            # the last base32 character has unused bits, which must be zero
            if invite.to_text().lower() == match[0].lower():
                return invite
        raise InputError("the text is not an invite: expected HOST:PORT/ followed by 52 letters and digits")

    def to_text(self) -> str:
        code = base64.b32encode(self.pin + self.token).decode().rstrip("=").lower()
        return f"{self.host}:{self.port}/{code}"
