"""The enrollment listener. Each TLS connection carries one request to join, renew or leave, and one response.

The same port serves the revocation list over plain HTTP, so an external broker needs no second port.
"""

import asyncio
import logging
import math
import secrets
import socket
import ssl
import threading
import time
from collections import Counter
from collections.abc import Awaitable, Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from fedgame_coordinator.enrollment.handler import EnrollmentHandler
from fedgame_coordinator.pki import revocation
from fedgame_coordinator.storage.fleet_store import FleetStore
from fedgame_edge.protocol import enrollment, messages
from fedgame_edge.schema.enrollment import EnrollmentChallenge, EnrollmentRequest, EnrollmentResponse
from fedgame_edge.util.errors import InputError, RefusedError, StorageError, TimezoneNeededError

log = logging.getLogger(__name__)

CONNECTION_TIMEOUT_S = 60
MAX_CONNECTIONS = 512  # leaves file descriptors for the rounds
EVICTION_GRACE_S = 2
WARNING_INTERVAL_S = 600
POLL_INTERVAL_S = 0.05
_TLS_HANDSHAKE = b"\x16"


class _Connection(NamedTuple):
    address: str
    accepted_at: float


class ConnectionLimiter:
    """Limits the connections to a public port, so that idle connections cannot block stations.

    At the limit, the oldest connection of the address with the most connections is closed. None is closed within
    EVICTION_GRACE_S, so during a burst of real stations new connections wait in the kernel's backlog.
    """

    def __init__(self, handler: Callable[[socket.socket], Awaitable[None]]) -> None:
        self._handler = handler
        self._connections: dict[asyncio.Task[None], _Connection] = {}  # oldest first
        self._warned_at = -math.inf

    async def serve_forever(self, server_socket: socket.socket) -> None:
        server_socket.setblocking(False)
        while True:
            try:
                connection, (address, *_) = await asyncio.get_running_loop().sock_accept(server_socket)
            except OSError as error:  # for example, no file descriptor is available
                self._log_throttled_warning(f"the enrollment port cannot accept a connection: {error.strerror}")
                await asyncio.sleep(POLL_INTERVAL_S)
                continue
            while len(self._connections) >= MAX_CONNECTIONS:
                await self._evict_connection()
            task = asyncio.create_task(self._run_handler(connection))
            self._connections[task] = _Connection(address, time.monotonic())
            task.add_done_callback(self._connections.pop)

    async def _run_handler(self, connection: socket.socket) -> None:
        # A connection that fails, times out or sends malformed data is closed without a response.
        with connection, suppress(OSError, EOFError, ValueError, asyncio.LimitOverrunError):
            async with asyncio.timeout(CONNECTION_TIMEOUT_S):
                await self._handler(connection)

    async def _evict_connection(self) -> None:
        address, count = Counter(each.address for each in self._connections.values()).most_common(1)[0]
        oldest = next(task for task, each in self._connections.items() if each.address == address)
        if time.monotonic() - self._connections[oldest].accepted_at >= EVICTION_GRACE_S:
            self._log_throttled_warning(
                f"the enrollment port is full: {count} of its {MAX_CONNECTIONS} connections are from {address}. "
                "Closing the oldest ones"
            )
            oldest.cancel()
        await asyncio.wait([oldest], timeout=POLL_INTERVAL_S)

    def _log_throttled_warning(self, text: str) -> None:
        if time.monotonic() - self._warned_at >= WARNING_INTERVAL_S:
            self._warned_at = time.monotonic()
            log.warning("%s", text)


class EnrollmentListener:
    def __init__(self, state_directory: Path) -> None:
        self._store = FleetStore(state_directory)
        self._handler = EnrollmentHandler(self._store)
        self._crl_path = self._store.broker_directory / revocation.CRL_FILE_NAME
        self._context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        settings = self._store.get_settings()
        host, port = settings.listen, settings.enrollment_port
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        try:
            self._socket = socket.create_server(
                (host, port), family=family, backlog=socket.SOMAXCONN, dualstack_ipv6=host == "::"
            )
        except OSError as error:
            raise InputError(f"cannot listen on {host}:{port}: {error.strerror}") from error

    def load_certificate(self, path: Path) -> None:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.minimum_version = ssl.TLSVersion.TLSv1_3
        context.num_tickets = 0  # no client resumes a session, and tickets cost bytes
        context.load_cert_chain(path)
        self._context = context

    def start_listening(self) -> None:
        coroutine = ConnectionLimiter(self._handle_connection).serve_forever(self._socket)
        threading.Thread(target=asyncio.run, args=[coroutine], name="enrollment", daemon=True).start()

    async def _handle_connection(self, connection: socket.socket) -> None:
        is_tls = await _peek_first_byte(connection) == _TLS_HANDSHAKE
        loop = asyncio.get_running_loop()
        reader = asyncio.StreamReader(enrollment.MAX_REQUEST_BYTES)
        transport, protocol = await loop.connect_accepted_socket(
            lambda: asyncio.StreamReaderProtocol(reader), connection, ssl=self._context if is_tls else None
        )
        writer = asyncio.StreamWriter(transport, protocol, reader, loop)
        try:
            await (self._serve_enrollment if is_tls else self._serve_crl)(reader, writer)
            writer.close()
            await writer.wait_closed()
        finally:
            transport.abort()

    async def _serve_crl(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        """Respond over plain HTTP, as brokers require. The list is signed and contains no station name or id."""
        request = await reader.readuntil(b"\r\n\r\n")
        if request.startswith(f"GET /{revocation.CRL_FILE_NAME} ".encode()):
            status, body = "200 OK", self._crl_path.read_bytes()
        else:
            status, body = "404 Not Found", b""
        writer.write(f"HTTP/1.1 {status}\r\nContent-Length: {len(body)}\r\nConnection: close\r\n\r\n".encode() + body)

    async def _serve_enrollment(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        challenge = secrets.token_bytes(16)
        try:
            certificate = self._store.get_settings().certificate
            writer.write(enrollment.encode_frame(EnrollmentChallenge(certificate, challenge, time.time())))
            prefix = await reader.readexactly(enrollment.LENGTH_PREFIX_BYTES)
            length = enrollment.decode_length(prefix, enrollment.MAX_REQUEST_BYTES)
            request = _parse_request(await reader.readexactly(length))
            response = EnrollmentResponse(self._handler.handle_request(request, challenge))
            log.info("%s: %s", request.action, repr(response.membership.name) if response.membership else "a station")
        except RefusedError as error:
            log.warning("refused an enrollment request: %s", error)
            response = EnrollmentResponse(refusal=str(error), needs_timezone=isinstance(error, TimezoneNeededError))
        except StorageError as error:
            log.error("%s", error)
            return
        writer.write(enrollment.encode_frame(response))


async def _peek_first_byte(connection: socket.socket) -> bytes:
    loop = asyncio.get_running_loop()
    is_readable = asyncio.Event()
    loop.add_reader(connection, is_readable.set)
    try:
        await is_readable.wait()
    finally:
        loop.remove_reader(connection)
    return connection.recv(1, socket.MSG_PEEK)


def _parse_request(body: bytes) -> EnrollmentRequest:
    """Raise RefusedError for an invalid map, which may come from another release, and ValueError for a non-map."""
    fields = messages.parse_map(body)
    try:
        return enrollment.decode_fields(EnrollmentRequest, fields)
    except ValueError as error:
        raise RefusedError(f"the coordinator cannot read the request ({error})") from error
