"""A threaded HTTP server with limits on connections, header size and time. Each connection carries one request.

The coordinator's server uses the same security headers, host check and token check.
"""

import base64
import hmac
import io
import select
import socket
import threading
import time
from contextlib import suppress
from dataclasses import dataclass
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from socketserver import TCPServer, ThreadingMixIn
from typing import Any
from urllib.parse import urlsplit

from fedgame_edge.schema.enrollment import is_loopback

MAX_CONNECTIONS = 32  # more wait in the kernel's backlog
MAX_HEADER_BYTES = 32_768  # with the request line
REQUEST_TIMEOUT_S = 10.0  # from accepting a connection to the end of its headers
RESPONSE_TIMEOUT_S = 30.0  # from then to the end of the response
EVICTION_AGE_S = 0.5  # at the limit, a connection without a complete request is evicted at this age
STOP_TIMEOUT_S = 2.0
SECURITY_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'self'; style-src 'unsafe-inline'; img-src data:; form-action 'self'; frame-ancestors 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}
FORBIDDEN_HOST_MESSAGE = "the Host header must be localhost or a loopback address"


@dataclass
class _Connection:
    since_s: float  # on the monotonic clock: when it was accepted, or its request was complete
    has_request: bool = False


class BoundedServer(ThreadingMixIn, TCPServer):
    """Not an `HTTPServer`, whose constructor can block in a reverse DNS lookup."""

    allow_reuse_address = True
    daemon_threads = True
    request_queue_size = 128
    timeout = 0

    def __init__(self, address: tuple[str, int], handler: type["BoundedHandler"]) -> None:
        self.address_family = socket.AF_INET6 if ":" in address[0] else socket.AF_INET
        self._connections: dict[socket.socket, _Connection] = {}
        self._condition = threading.Condition()
        self._serving_lock = threading.Lock()
        self._stop = threading.Event()
        super().__init__(address, handler)

    def serve_forever(self, poll_interval: float = 0.5) -> None:
        """Return immediately if `shutdown` was already called."""
        with self._serving_lock:
            poller = select.poll()
            if not self._stop.is_set():
                poller.register(self.socket, select.POLLIN)
            while not self._stop.is_set():
                has_new_client = bool(poller.poll(1000 * poll_interval))
                with self._condition:
                    self._close_expired_connections(has_new_client)
                    if has_new_client and len(self._connections) >= MAX_CONNECTIONS:
                        self._condition.wait(EVICTION_AGE_S / 10)
                        continue
                if has_new_client:
                    self.handle_request()

    def shutdown(self) -> None:
        """Stop `serve_forever`, whether or not it has started, and close every connection."""
        self._stop.set()
        with self._serving_lock, self._condition:
            for connection in self._connections:
                _disconnect_socket(connection)
            self._condition.wait_for(lambda: not self._connections, STOP_TIMEOUT_S)

    def process_request(self, request: Any, client_address: Any) -> None:
        with self._condition:
            self._connections[request] = _Connection(time.monotonic())
        super().process_request(request, client_address)

    def start_response(self, connection: socket.socket) -> None:
        with self._condition:
            self._connections[connection] = _Connection(time.monotonic(), has_request=True)

    def close_request(self, request: Any) -> None:
        with self._condition:
            self._connections.pop(request, None)
            super().close_request(request)
            self._condition.notify_all()

    def _close_expired_connections(self, has_new_client: bool) -> None:
        needs_slot = has_new_client and len(self._connections) >= MAX_CONNECTIONS
        request_timeout_s = EVICTION_AGE_S if needs_slot else REQUEST_TIMEOUT_S
        now_s = time.monotonic()
        for connection, state in self._connections.items():
            if now_s - state.since_s > (RESPONSE_TIMEOUT_S if state.has_request else request_timeout_s):
                _disconnect_socket(connection)


class BoundedHandler(BaseHTTPRequestHandler):
    server: BoundedServer

    def handle(self) -> None:
        with suppress(ConnectionError):  # the client or the server has closed the connection
            header_bytes = self._read_headers()
            if header_bytes is not None:
                self.server.start_response(self.connection)
                self.rfile.close()
                self.rfile = io.BytesIO(header_bytes)
                self.handle_one_request()

    def _read_headers(self) -> bytes | None:
        """Return the request line and the headers, or None if they are incomplete or too large."""
        header_bytes = bytearray()
        while line := self.rfile.readline(MAX_HEADER_BYTES + 1 - len(header_bytes)):
            header_bytes += line
            if len(header_bytes) > MAX_HEADER_BYTES:
                self._reject_large_headers()
                break
            if line in (b"\r\n", b"\n"):
                return bytes(header_bytes)
        return None

    def _reject_large_headers(self) -> None:
        self.requestline = self.request_version = self.command = ""  # `send_error` reads them
        self.send_error(HTTPStatus.REQUEST_HEADER_FIELDS_TOO_LARGE, explain=f"The limit is {MAX_HEADER_BYTES} bytes")


def _disconnect_socket(connection: socket.socket) -> None:
    """Interrupt the handler's blocked read or write. The handler's thread then closes the socket."""
    with suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)


def is_host_allowed(listen_host: str, host_header: str) -> bool:
    """A server on loopback accepts only loopback names. This stops a web page from reading it by DNS rebinding."""
    try:
        return not is_loopback(listen_host) or is_loopback(urlsplit(f"//{host_header}").hostname or "localhost")
    except ValueError:
        return False


def has_token(authorization_header: str, token: str, *, allow_basic: bool = False) -> bool:
    """Return whether the header has `token` as its bearer token or, with `allow_basic`, as its Basic password.

    A browser adds stored Basic credentials to requests from other sites, so allow them only for reading.
    """
    scheme, _, value = authorization_header.partition(" ")
    if allow_basic and scheme.lower() == "basic":
        try:
            return hmac.compare_digest(base64.b64decode(value).partition(b":")[2], token.encode())
        except ValueError:
            return False
    return scheme.lower() == "bearer" and hmac.compare_digest(value.strip().encode(), token.encode())
