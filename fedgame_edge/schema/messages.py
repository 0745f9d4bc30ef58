"""Every message that crosses the broker. A message's record name is its `kind` on the wire.

The protocol version stays at 1, and messages only gain fields. A reader ignores unknown keys, and the default of a new
field describes a sender that predates it. Release 0.1.0 reported neither its release nor its package formats.
"""

from typing import Annotated, Literal

from fedgame_edge.schema.signals import SignalSyncRequest, SignalSyncResponse
from fedgame_edge.util.serialization import Bounds, keyed_field, serializable

RELEASE = "0.3.0"
FIRST_RELEASE = "0.1.0"
PROTOCOL_VERSION = 1
MAX_PACKAGE_BYTES = 16_000_000
CHUNK_BYTES = 16_384
MAX_SEQ = 2**53
NO_SEQ = 0  # in a receipt for a message without a sequence number; uploads start at 1

Release = Annotated[str, Bounds(1, 32)]
Formats = Annotated[list[int], Bounds(1, 16)]  # the package formats that a station supports
Count = Annotated[int, Bounds(0, MAX_SEQ)]
Fraction = Annotated[float, Bounds(0, 1)]
Digest = Annotated[bytes, Bounds(8, 8)]
PackageId = Annotated[bytes, Bounds(16, 16)]
Reason = Annotated[str, Bounds(0, 300)]
WarningCodes = Annotated[list[Annotated[str, Bounds(1, 40)]], Bounds(0, 32)]  # any text, since later releases add codes


def get_first_release_formats() -> list[int]:
    return [1]


@serializable("upload", frozen=True)
class Upload:
    """A station's latest head, with its status."""

    seq: Count = keyed_field("seq")
    package: PackageId = keyed_field("package")
    # the digest of the head that `delta` is relative to; None for the package's initial weights
    reference: Digest | None = keyed_field("reference")
    delta: bytes = keyed_field("delta")
    evidence_days: Annotated[int, Bounds(0, 100_000)] = keyed_field("evidence_days")
    trust: Fraction | None = keyed_field("trust")  # the head's weight in the served forecast
    # the relative reduction of the base model's error
    gain: Annotated[float, Bounds(-1, 1)] | None = keyed_field("gain")
    budget_used: Annotated[int, Bounds(0, 100)] = keyed_field("budget_used")  # percent of the monthly byte budget
    release: Release = keyed_field("release", default=FIRST_RELEASE)
    formats: Formats = keyed_field("formats", default_factory=get_first_release_formats)
    warnings: WarningCodes | None = keyed_field("warnings", default=None)  # None from a release that does not send them
    signal_request: SignalSyncRequest | None = keyed_field("inquiry", default=None)
    allows_operator_model: bool = keyed_field("allows_operator_model", default=False)


@serializable("fetch", frozen=True)
class Fetch:
    """Requests the next chunk of an offered model package."""

    package: PackageId = keyed_field("package")
    offset: Count = keyed_field("offset")


@serializable("probe", frozen=True)
class Probe:
    """The coordinator echoes `nonce`. `doctor` sends only that; between rounds a station adds a signal request."""

    nonce: Digest = keyed_field("nonce")
    signal_request: SignalSyncRequest | None = keyed_field("inquiry", default=None)
    signal_response: SignalSyncResponse | None = keyed_field("bulletin", default=None)
    # if set, the station connects daily but uploads nothing
    at_privacy_limit: bool = keyed_field("at_privacy_limit", default=False)
    retired_before_s: Count = keyed_field("retired_before_s", default=0)  # as in a receipt
    # set if a signal response has changed them since the last upload
    warnings: WarningCodes | None = keyed_field("warnings", default=None)


@serializable("unreadable", frozen=True)
class DecodeErrorReport:
    """A station's report that it could not decode a message. The coordinator uses a receipt for the same purpose."""

    reason: Reason = keyed_field("reason")


@serializable("offer", frozen=True)
class Offer:
    """The model package that a station should run, signed by the fleet's authority."""

    sha256: Annotated[bytes, Bounds(32, 32)] = keyed_field("sha256")
    size: Annotated[int, Bounds(1, MAX_PACKAGE_BYTES)] = keyed_field("size")
    signature: Annotated[bytes, Bounds(0, 128)] = keyed_field("signature")

    @property
    def package(self) -> bytes:
        return self.sha256[:16]

    def get_signed_payload(self) -> bytes:
        return b"fedgame package" + self.sha256 + self.size.to_bytes(8, "big")


@serializable("receipt", frozen=True)
class Receipt:
    """The outcome of the upload with the sequence number `seq`."""

    seq: Count = keyed_field("seq")
    outcome: Literal["stored", "resync", "refused"] = keyed_field("outcome")
    stored_seq: Count = keyed_field("held_seq")
    head: Digest | None = keyed_field("head", default=None)  # the digest of the stored head
    # the maximum time until the round closes
    wait_s: Annotated[int, Bounds(0, 10**7)] = keyed_field("wait_s", default=0)
    reason: Reason = keyed_field("reason", default="")
    offer: Offer | None = keyed_field("offer", default=None)
    signal_response: SignalSyncResponse | None = keyed_field("bulletin", default=None)
    # only triggers a renewal: a station trusts this value only in a certificate
    retired_before_s: Count = keyed_field("retired_before_s", default=0)
    code: Reason = keyed_field("code", default="")  # of a refusal that the station can handle


@serializable("update", frozen=True)
class Update:
    """A round's result for one upload."""

    seq: Count = keyed_field("seq")
    head: Digest = keyed_field("head")
    round: Count = keyed_field("round")
    personal: bytes = keyed_field("personal")  # a delta from the uploaded head
    consensus: bytes = keyed_field("consensus")  # a delta from the personalized head
    mu: Annotated[float, Bounds(0, 1000)] = keyed_field("mu")
    fleet_trust: Fraction = keyed_field("fleet_trust")
    offer: Offer | None = keyed_field("offer", default=None)


@serializable("chunk", frozen=True)
class Chunk:
    package: PackageId = keyed_field("package")
    offset: Count = keyed_field("offset")
    data: Annotated[bytes, Bounds(1, CHUNK_BYTES)] = keyed_field("data")
