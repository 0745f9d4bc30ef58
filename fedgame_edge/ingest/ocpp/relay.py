"""Forwards WebSocket traffic between chargers and their back office unchanged, and logs the frames for the station.

The traffic carries billing data, so a separate thread writes the log: if it fails or falls behind, lines are dropped
and forwarding continues. The connection classes make the two connections behave as one. By default, `websockets`
answers pings itself, rejects text that is not UTF-8, and rejects some requests that real chargers send.
"""

import asyncio
import json
import logging
import os
import queue
import re
import signal
import socket
import ssl
import threading
import time
from collections import deque
from contextlib import suppress
from datetime import UTC, datetime
from logging.handlers import RotatingFileHandler
from pathlib import Path
from typing import Any, cast
from urllib.parse import unquote, urlsplit

from websockets.asyncio.client import ClientConnection, connect
from websockets.asyncio.connection import Connection
from websockets.asyncio.server import ServerConnection, serve
from websockets.datastructures import Headers
from websockets.exceptions import ConnectionClosed, InvalidStatus, WebSocketException
from websockets.frames import EXTERNAL_CLOSE_CODES, CloseCode, Frame, Opcode
from websockets.http11 import Request, Response
from websockets.protocol import State

from fedgame_edge.ingest.ocpp.messages import CALL, RESULT, filter_frame, is_profile_call
from fedgame_edge.transport.tls import create_verifying_context
from fedgame_edge.util.errors import InputError

log = logging.getLogger(__name__)

MAX_LOGGED_BYTES = 500_000
MAX_QUEUED_FRAMES = 10_000
MAX_LOG_BYTES = 10_000_000
LOG_BACKUP_COUNT = 3
WARNING_INTERVAL_S = 600
_TRAILING_COMMA = re.compile(r",\s*(?=[\]}])")

MAX_REQUEST_BYTES = 65_536
MAX_UNSENT_BYTES = 1_000_000
_EMPTY_BODY = re.compile(rb"\r\ncontent-length:[ \t]*0+[ \t]*(?=\r\n)", re.IGNORECASE)
# OCPP's security profiles list these TLS_RSA suites, and some chargers offer no other. They have the lowest priority.
_RSA_SUITES = ("AES128-GCM-SHA256", "AES256-GCM-SHA384")

MAX_MESSAGE_BYTES = 16_000_000
SHUTDOWN_TIMEOUT_S = 2  # short, because no charger can connect while the relay waits for a peer or the disk
DRAIN_DELAY_S = 5  # to forward the messages that a charger sent just before it disconnected
# Each of the two connections has its own values for these. All other headers are forwarded.
_HOP_HEADERS = {"host", "connection", "keep-alive", "upgrade", "content-length", "transfer-encoding"}
_HOP_HEADERS |= {f"sec-websocket-{name}" for name in ("key", "accept", "version", "extensions")}


class FrameLog:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._is_failing = False
        self._warned_at: dict[str, float] = {}
        self._queue: queue.Queue[tuple[datetime, str, bool, bytes] | None] = queue.Queue(MAX_QUEUED_FRAMES)
        self._writer = threading.Thread(target=self._drain_queue, daemon=True)
        self._writer.start()

    def enqueue_message(self, charger: str, from_charger: bool, message: bytes) -> None:
        logged = message if len(message) <= MAX_LOGGED_BYTES else b""
        with suppress(queue.Full):
            self._queue.put_nowait((datetime.now(UTC), charger, from_charger, logged))

    def close(self, timeout_s: float) -> None:
        with suppress(queue.Full):
            self._queue.put_nowait(None)
        self._writer.join(timeout_s)

    def _drain_queue(self) -> None:
        for received, charger, from_charger, message in iter(self._queue.get, None):
            entry = {"received": received.isoformat(), "charger": charger}
            try:
                if frame := _reduce_frame(message, from_charger):
                    self._append_line(json.dumps(entry | {"frame": frame}))
            except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
                if from_charger:
                    self._warn_invalid_frame(charger)
                    self._append_line(json.dumps(entry | {"frame": None}))  # the text may hold a card id

    def _warn_invalid_frame(self, charger: str) -> None:
        now = time.monotonic()
        self._warned_at = {name: at for name, at in self._warned_at.items() if now - at < WARNING_INTERVAL_S}
        if charger not in self._warned_at:
            self._warned_at[charger] = now
            log.warning("%r sent a frame that is not valid OCPP JSON, or is too long: it was only forwarded", charger)

    def _append_line(self, line: str) -> None:
        try:
            with open(self._path, "a", opener=lambda name, flags: os.open(name, flags, 0o640)) as file:
                file.write(line + "\n")
                is_full = file.tell() > MAX_LOG_BYTES
            if is_full:
                RotatingFileHandler(self._path, backupCount=LOG_BACKUP_COUNT, delay=True).doRollover()
            self._is_failing = False
        except OSError as error:
            if not self._is_failing:
                log.error("cannot write %s: %s; forwarding continues", self._path, error.strerror)
            self._is_failing = True


def _reduce_frame(message: bytes, from_charger: bool) -> list[Any] | None:
    """Return the filtered frame of a charger's call, a profile call, or a result with a transaction id or interval.

    Back offices accept control characters, trailing commas and trailing bytes, so such frames are parsed too.
    """
    decoder = json.JSONDecoder(strict=False)
    text = message.decode(errors="replace").lstrip("\ufeff \t\r\n")
    try:
        frame = decoder.raw_decode(text)[0]
    except ValueError:
        frame = decoder.raw_decode(_TRAILING_COMMA.sub("", text))[0]
    if not isinstance(frame, list):
        raise ValueError("an OCPP-J frame must be a JSON array")
    if is_profile_call(frame):
        return filter_frame(frame)
    filtered = filter_frame(frame) if frame[0] == (CALL if from_charger else RESULT) else None
    return filtered if filtered and (from_charger or filtered[2]) else None


class RelayConnection(Connection):
    """Forwards pings and pongs to its peer, so that the charger and the back office detect each other's failure."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.peer: RelayConnection | None = None
        self._early_ping: Frame | None = None
        self._text_flags: deque[bool] = deque()  # for each buffered message, whether it is text
        self._receive_frame = self.protocol.recv_frame
        self.protocol.recv_frame = self._receive_without_pong  # type: ignore[method-assign]

    def set_peer(self, peer: "RelayConnection") -> None:
        self.peer = peer
        if self._early_ping:
            peer.send_control_frame(self._early_ping)

    async def receive_raw_message(self) -> tuple[bytes, bool]:
        """Return the next message's bytes, and whether it was sent as text."""
        return await self.recv(decode=False), self._text_flags.popleft()

    def send_control_frame(self, frame: Frame) -> None:
        if self.protocol.state is State.OPEN and self.transport.get_write_buffer_size() < MAX_UNSENT_BYTES:
            self.protocol.send_frame(Frame(frame.opcode, frame.data))
            self.send_data()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        # The relay sends no pings, so only TCP keepalive detects that both sides of a pair have failed.
        transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        super().connection_made(transport)

    def _receive_without_pong(self, frame: Frame) -> None:
        if frame.opcode in (Opcode.PING, Opcode.PONG):
            if self.peer:
                self.peer.send_control_frame(frame)
            elif frame.opcode is Opcode.PING:
                self._early_ping = frame
            return
        self._receive_frame(frame)
        if frame.opcode in (Opcode.TEXT, Opcode.BINARY):
            self._text_flags.append(frame.opcode is Opcode.TEXT)


class BackOfficeConnection(RelayConnection, ClientConnection):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        # The charger validates the subprotocol. Some offer none, and accept the one that the back office names.
        self.protocol.process_subprotocol = lambda headers: None  # type: ignore[method-assign]


class ChargerConnection(RelayConnection, ServerConnection):
    _request_buffer: bytes | None = b""

    def data_received(self, data: bytes) -> None:
        """Remove `Content-Length: 0` from the request, because websockets before version 17 rejects that header."""
        if self._request_buffer is None:
            super().data_received(data)
            return
        self._request_buffer += data
        head, blank_line, rest = self._request_buffer.partition(b"\r\n\r\n")
        if blank_line or len(head) > MAX_REQUEST_BYTES:
            self._request_buffer = None
            super().data_received(_EMPTY_BODY.sub(b"", head + blank_line) + rest)

    async def handshake(self, *args: Any, **kwargs: Any) -> None:
        host = (self.remote_address or ["a charger"])[0]  # unavailable after it disconnects
        try:
            await super().handshake(*args, **kwargs)
        finally:
            if error := self.protocol.handshake_exc:  # only some releases of websockets raise it
                error_type = type(error.__cause__ or error).__name__  # its message may quote a header with a password
                log.warning("%s did not make a valid WebSocket request (%s)", host, error_type)


class _LoggedHandshake(ssl.SSLObject):
    """Logs a failed TLS handshake, which asyncio does not report."""

    def do_handshake(self) -> None:
        try:
            super().do_handshake()
        except ssl.SSLError as error:
            if not isinstance(error, ssl.SSLWantReadError | ssl.SSLWantWriteError):
                log.warning("TLS with a charger failed: %s", (error.reason or "unknown").replace("_", " ").lower())
            raise


def create_charger_tls_context(certificate: Path) -> ssl.SSLContext:
    """`certificate` is a PEM file with the certificate and its private key."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate)
    default_suites = [suite["name"] for suite in context.get_ciphers()]
    context.set_ciphers(":".join([*default_suites, *_RSA_SUITES]))
    context.sslobject_class = _LoggedHandshake
    return context


class _ConnectWithoutRedirect(connect):
    def process_redirect(self, exc: Exception) -> Exception:
        """Follow no redirect, so that a charger's password reaches only the configured back office."""
        return exc


class Relay:
    def __init__(self, upstream: str, log_path: Path, upstream_tls: ssl.SSLContext | None = None) -> None:
        parts = urlsplit("" if "@" in upstream else upstream)  # an error of `urlsplit` could quote a password
        if parts.scheme not in ("ws", "wss") or not parts.hostname or parts.query:
            raise InputError("the back office's URL must be ws[s]://HOST[/PATH], with no login, query or charger id")
        self._upstream = upstream.rstrip("/")
        self._log = FrameLog(log_path)
        self._tls = (upstream_tls or create_verifying_context()) if parts.scheme == "wss" else None
        self._back_office_by_charger: dict[ServerConnection, BackOfficeConnection] = {}
        self._cleanup_tasks: set[asyncio.Task[None]] = set()

    async def serve_forever(self, host: str, port: int, tls: ssl.SSLContext | None) -> None:
        """Forward traffic until SIGTERM or SIGINT."""
        stop = asyncio.Event()
        for signal_number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(signal_number, stop.set)
        logging.getLogger("websockets").setLevel(logging.CRITICAL)  # its tracebacks may quote a charger's password
        server = await serve(
            self._handle_connection,
            host,
            port,
            ssl=tls,
            create_connection=ChargerConnection,
            process_request=self._process_request,
            process_response=self._forward_upgrade_headers,
            open_timeout=60,
            ping_interval=None,
            max_size=MAX_MESSAGE_BYTES,
            server_header=None,
        )
        log.info("relaying %s:%d to %s", host, port, self._upstream)
        await stop.wait()
        server.close()
        with suppress(TimeoutError):
            await asyncio.wait_for(server.wait_closed(), SHUTDOWN_TIMEOUT_S)
        for charger, back_office in self._back_office_by_charger.items():
            charger.transport.abort()
            back_office.transport.abort()
        self._log.close(SHUTDOWN_TIMEOUT_S)

    async def _process_request(self, charger: ServerConnection, request: Request) -> Response | None:
        """Connect to the back office first, so that the charger receives its status and its choice of subprotocol."""
        if not request.path.startswith("/") or ".." in unquote(request.path).split("/"):
            return charger.respond(400, "bad path\n")
        try:
            self._back_office_by_charger[charger] = await self._connect_back_office(request)
        except InvalidStatus as rejection:
            response = rejection.response
            log.warning("the back office refused %r with status %d", _parse_charger_id(request), response.status_code)
            headers = _filter_headers(response.headers)
            headers.update({"Content-Length": str(len(response.body)), "Connection": "close"})  # chunks are decoded
            return Response(response.status_code, response.reason_phrase, headers, response.body)
        except (OSError, WebSocketException) as error:
            log.warning("cannot reach the back office: %s", error)
            return charger.respond(502, "the back office cannot be reached\n")
        if "Sec-WebSocket-Protocol" in request.headers:  # already forwarded; websockets would reject a malformed one
            del request.headers["Sec-WebSocket-Protocol"]
        task = asyncio.create_task(self._close_back_office_connection(charger))
        self._cleanup_tasks.add(task)
        task.add_done_callback(self._cleanup_tasks.discard)
        return None

    def _forward_upgrade_headers(self, charger: ServerConnection, request: Request, response: Response) -> None:
        """Add the headers of the back office's 101 response, its subprotocol among them, to the charger's."""
        if response.status_code == 101:
            del response.headers["Date"]
            upstream_response = cast(Response, self._back_office_by_charger[charger].response)
            response.headers.update(_filter_headers(upstream_response.headers))

    async def _connect_back_office(self, request: Request) -> BackOfficeConnection:
        connection = await _ConnectWithoutRedirect(
            self._upstream + request.path,
            create_connection=BackOfficeConnection,
            additional_headers=_filter_headers(request.headers),
            user_agent_header=None,
            ssl=self._tls,
            open_timeout=50,
            ping_interval=None,
            max_size=MAX_MESSAGE_BYTES,
        )
        return cast(BackOfficeConnection, connection)

    async def _close_back_office_connection(self, charger: ServerConnection) -> None:
        """Close the back office's connection after the charger's, also if the charger's handshake never completed."""
        await charger.wait_closed()
        await asyncio.sleep(DRAIN_DELAY_S)
        await self._back_office_by_charger.pop(charger).close(CloseCode.GOING_AWAY)

    async def _handle_connection(self, connection: ServerConnection) -> None:
        charger, back_office = cast(ChargerConnection, connection), self._back_office_by_charger[connection]
        charger.set_peer(back_office)
        back_office.set_peer(charger)
        charger_id = _parse_charger_id(cast(Request, charger.request))
        await asyncio.gather(*(self._forward_messages(each, charger_id) for each in (charger, back_office)))

    async def _forward_messages(self, source: RelayConnection, charger_id: str) -> None:
        sink = cast(RelayConnection, source.peer)
        with suppress(ConnectionClosed):
            while True:
                message, is_text = await source.receive_raw_message()
                await sink.send(message, text=is_text)
                self._log.enqueue_message(charger_id, isinstance(source, ChargerConnection), message)
        code = source.close_code or 0
        is_sendable = code in EXTERNAL_CLOSE_CODES or 3000 <= code < 5000
        await sink.close(code if is_sendable else CloseCode.GOING_AWAY, source.close_reason or "")


def _filter_headers(headers: Headers) -> Headers:
    """Return the end-to-end headers. websockets 15 parses non-ASCII bytes as surrogates, which it cannot serialize."""
    return Headers(
        (name, value.encode(errors="surrogateescape").decode(errors="replace"))
        for name, value in headers.raw_items()
        if name.lower() not in _HOP_HEADERS
    )


def _parse_charger_id(request: Request) -> str:
    return unquote(request.path.partition("?")[0].rstrip("/").rpartition("/")[2])
