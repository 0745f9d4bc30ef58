"""The messages of the enrollment listener, and the membership that a station stores."""

import ipaddress
import random
from dataclasses import replace
from typing import Annotated, Literal
from urllib.parse import urlsplit

from fedgame_edge.schema.messages import (
    FIRST_RELEASE,
    PROTOCOL_VERSION,
    Formats,
    Offer,
    Release,
    get_first_release_formats,
)
from fedgame_edge.util.errors import InputError
from fedgame_edge.util.serialization import Bounds, keyed_field, serializable

_DEFAULT_PORTS = {"mqtt": 1883, "mqtts": 8883, "ws": 80, "wss": 443}

Action = Literal["join", "renew", "leave"]


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


@serializable("address", frozen=True)
class Address:
    host: str = keyed_field("host")
    port: int = keyed_field("port")

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


@serializable("broker", frozen=True)
class Broker:
    scheme: Literal["mqtt", "mqtts", "ws", "wss"] = keyed_field("scheme")
    host: str = keyed_field("host")
    port: int = keyed_field("port")
    path: str = keyed_field("path", default="")
    mqtt5: bool = keyed_field("mqtt5", default=False)
    authority: str = keyed_field("authority", default="")  # PEM certificates to trust in addition to the fleet's
    system_trust: bool = keyed_field("system_trust", default=False)
    username: str = keyed_field("username", default="")
    password: str = keyed_field("password", default="", repr=False)
    other_nodes: list[Address] = keyed_field("other_nodes", default_factory=list)  # the other nodes of a cluster
    alpn: str = keyed_field("alpn", default="")  # the ALPN protocol name for the TLS handshake
    # the publish rate limit per connection; 0 for none
    messages_per_s: float = keyed_field("messages_per_s", default=0)
    # a client without a login sends its client id as its username
    id_as_username: bool = keyed_field("id_as_username", default=False)

    @classmethod
    def parse_url(cls, url: str) -> "Broker":
        try:
            parts = urlsplit(url)
            if parts.scheme not in _DEFAULT_PORTS or not parts.hostname:
                raise ValueError
            broker = cls(parts.scheme, parts.hostname, parts.port or _DEFAULT_PORTS[parts.scheme], parts.path)  # type: ignore[arg-type]
        except ValueError:
            raise InputError("a broker's URL must be mqtts://HOST[:PORT] or wss://HOST[:PORT][/PATH]") from None
        if parts.username or parts.password:
            raise InputError("a broker's URL must contain no login, which other users could see: use `broker_login`")
        broker.reject_plaintext()
        return broker

    @property
    def tls(self) -> bool:
        return self.scheme in ("mqtts", "wss")

    def reject_plaintext(self) -> None:
        for node in self.list_nodes():
            if not node.tls and not is_loopback(node.host):
                raise InputError(f"{node} is plain text to a host other than loopback: use {node.scheme}s://")

    def list_nodes(self) -> list["Broker"]:
        """Return each node as a single-node broker."""
        return [replace(self, host=each.host, port=each.port, other_nodes=[]) for each in self._list_addresses()]

    def shuffle_nodes(self) -> "Broker":
        addresses = self._list_addresses()
        first, *others = random.sample(addresses, len(addresses))
        return replace(self, host=first.host, port=first.port, other_nodes=others)

    def apply_login(self, client_id: str, username: str, password: str) -> "Broker":
        return replace(self, username=username or (client_id if self.id_as_username else ""), password=password)

    def _list_addresses(self) -> list[Address]:
        return [Address(self.host, self.port), *self.other_nodes]

    def __str__(self) -> str:
        """List the URLs of all nodes, sorted so that node order has no effect."""
        return ", ".join(sorted(f"{self.scheme}://{each}{self.path}" for each in self._list_addresses()))


@serializable("site_preset", frozen=True)
class SitePreset:
    """Site settings that the operator supplies with an invite, so that the installer need not enter them."""

    timezone: str = keyed_field("timezone", default="")
    country: str = keyed_field("country", default="")
    profiles: list[str] = keyed_field("profiles", default_factory=list)
    sources: list[str] = keyed_field("sources", default_factory=list, repr=False)
    broker_username: str = keyed_field("broker_username", default="")
    broker_password: str = keyed_field("broker_password", default="", repr=False)


@serializable("greeting", frozen=True)
class EnrollmentChallenge:
    authority: str = keyed_field("authority")  # PEM
    challenge: Annotated[bytes, Bounds(16, 16)] = keyed_field("challenge")
    time_s: float = keyed_field("time_s")
    v: int = keyed_field("v", default=PROTOCOL_VERSION)


@serializable("request", frozen=True)
class EnrollmentRequest:
    action: Action = keyed_field("action")
    public_key: bytes = keyed_field("public_key")  # P-256, DER
    credential: bytes = keyed_field("credential", repr=False)  # the invite's token for a join, otherwise the voucher
    has_timezone: bool = keyed_field("knows_timezone", default=True)
    signature: bytes = keyed_field("signature", default=b"")
    release: Release = keyed_field("release", default=FIRST_RELEASE)
    formats: Formats = keyed_field("formats", default_factory=get_first_release_formats)
    v: int = keyed_field("v", default=PROTOCOL_VERSION)

    def get_signed_payload(self, challenge: bytes) -> bytes:
        """Return the bytes that the station signs to prove that it currently has the private key."""
        return b"fedgame " + self.action.encode() + challenge + self.credential


@serializable("membership", frozen=True)
class Membership:
    """The identity and settings that a station receives when it joins, and at each renewal."""

    name: str = keyed_field("name")
    station_id: str = keyed_field("station_id")
    issued_s: float = keyed_field("issued_s")
    expires_s: float = keyed_field("expires_s")  # of the certificate
    fleet: Annotated[str, Bounds(8, 8)] = keyed_field("fleet")
    key: bytes = keyed_field("key", repr=False)  # the HMAC key for the station's messages
    # lets a coordinator that was restored from an older backup recognize the station
    voucher: bytes = keyed_field("voucher", repr=False)
    authority: str = keyed_field("authority")
    certificate: str = keyed_field("certificate")
    broker: Broker = keyed_field("broker")
    site: SitePreset = keyed_field("site")
    holidays: list[int] = keyed_field("holidays")
    offer: Offer = keyed_field("offer")
    # at a join: the days of load last reported by the previous gateway with this name
    replaced_days: int = keyed_field("replaced_days", default=0)


@serializable("answer", frozen=True)
class EnrollmentResponse:
    membership: Membership | None = keyed_field("membership", default=None)
    refusal: Annotated[str, Bounds(0, 300)] = keyed_field("refusal", default="")
    needs_timezone: bool = keyed_field("needs_timezone", default=False)


@serializable("stored_membership", frozen=True)
class StoredMembership:
    """A membership, with the listener that issued it and the invites that were used."""

    host: str = keyed_field("host")  # of the enrollment listener
    port: int = keyed_field("port")
    membership: Membership = keyed_field("membership")
    renewed_s: float = keyed_field("renewed_s")
    invite: bytes = keyed_field("invite")  # a hash, with which `join` detects an invite that it has already used
    # a systemd unit may still pass one of these invites
    previous_invite_hashes: list[bytes] = keyed_field("earlier_invites", default_factory=list)
    # server keys certified before this time are rejected
    retired_before_s: int = keyed_field("retired_before_s", default=0)
