"""Client for the coordinator's enrollment listener.

`crypto` is imported lazily: it uses 11 MB of memory, and daily rounds do not need it.
"""

import socket
import ssl
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

from fedgame_edge.protocol import enrollment, messages
from fedgame_edge.schema.enrollment import Action, EnrollmentChallenge, EnrollmentRequest, EnrollmentResponse
from fedgame_edge.schema.messages import RELEASE
from fedgame_edge.schema.training import PACKAGE_FORMATS
from fedgame_edge.transport.mqtt_client import measure_wire_bytes
from fedgame_edge.transport.tls import RetiredKeyChecker, create_client_context
from fedgame_edge.util.errors import LinkError, RefusedError, TimezoneNeededError
from fedgame_edge.util.retry import describe_error

SignFunction = Callable[[bytes], tuple[bytes, bytes]]  # returns the public key and the signature of a payload


@dataclass(frozen=True)
class EnrollmentClient:
    host: str
    port: int
    timeout_s: float
    add_wire_bytes: Callable[[int], None]
    retired_keys: RetiredKeyChecker

    def fetch_authority(self, pin: bytes) -> str:
        """Return the CA certificate if its key matches `pin`. Nothing is sent on this unverified connection."""
        from fedgame_edge.protocol import crypto

        unverified_context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        unverified_context.check_hostname = False
        unverified_context.verify_mode = ssl.CERT_NONE
        with self._open_connection(unverified_context) as (_, greeting):
            certificate = crypto.load_certificate(greeting.authority)
        if enrollment.compute_key_pin(crypto.encode_public_key_der(certificate)) != pin:
            raise RefusedError(
                f"{self.host} is not the fleet that the invite pins: the invite is altered, or it is an impostor"
            )
        return crypto.encode_certificate_pem(certificate)  # discards any other certificates in the PEM text

    def fetch_challenge(self, authority: str) -> EnrollmentChallenge:
        with self._open_connection(self._create_context(authority)) as (_, greeting):
            return greeting

    def send_request(
        self, authority: str, sign: SignFunction, action: Action, credential: bytes, knows_timezone: bool = True
    ) -> EnrollmentResponse:
        """Sign and send a request. Raises RefusedError if the coordinator rejects it."""
        request = EnrollmentRequest(
            action, b"", credential, knows_timezone, release=RELEASE, formats=list(PACKAGE_FORMATS)
        )
        with self._open_connection(self._create_context(authority)) as (connection, greeting):
            public_key, signature = sign(request.get_signed_payload(greeting.challenge))
            connection.sendall(enrollment.encode_frame(replace(request, public_key=public_key, signature=signature)))
            response = _read_frame(connection, EnrollmentResponse)
        if response.needs_timezone:
            raise TimezoneNeededError(response.refusal)
        if response.refusal:
            raise RefusedError(response.refusal)
        return response

    def _create_context(self, authority: str) -> ssl.SSLContext:
        return self.retired_keys.attach_to_context(create_client_context(authority))

    @contextmanager
    def _open_connection(self, context: ssl.SSLContext) -> Iterator[tuple[ssl.SSLSocket, EnrollmentChallenge]]:
        try:
            tcp_socket = socket.create_connection((self.host, self.port), self.timeout_s)
            with context.wrap_socket(tcp_socket, server_hostname=self.host) as connection:
                greeting = _read_frame(connection, EnrollmentChallenge)
                yield connection, greeting
                self.add_wire_bytes(measure_wire_bytes(connection))
        except (OSError, ValueError) as error:
            cause = describe_error(error)
            raise LinkError(f"cannot reach the coordinator at {self.host}:{self.port}: {cause}") from error


def _read_frame[Record](connection: ssl.SSLSocket, record_type: type[Record]) -> Record:
    with connection.makefile("rb") as stream:
        length = enrollment.decode_length(stream.read(enrollment.LENGTH_PREFIX_BYTES), enrollment.MAX_RESPONSE_BYTES)
        body = stream.read(length)
    if len(body) < length:
        raise ValueError("its response is truncated")
    try:
        return enrollment.decode_fields(record_type, messages.parse_map(body))
    except ValueError as error:
        raise ValueError(f"its response cannot be decoded ({error})") from error
