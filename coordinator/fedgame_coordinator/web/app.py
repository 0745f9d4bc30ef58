"""The web server: serves the fleet page, its JSON, metrics and health from a snapshot, and mounts the HTTP API."""

import hmac
import logging
import socket
import ssl
import threading
from contextlib import suppress
from pathlib import Path

import uvicorn
from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.middleware.base import BaseHTTPMiddleware, RequestResponseEndpoint
from starlette.requests import Request
from starlette.responses import FileResponse, HTMLResponse, JSONResponse, PlainTextResponse, Response
from starlette.routing import Route

from fedgame_coordinator.monitoring.metrics import collect_fleet_metrics
from fedgame_coordinator.monitoring.snapshots import Heartbeat, Snapshot, SnapshotCache
from fedgame_coordinator.storage.fleet_store import FleetStore
from fedgame_coordinator.web import views
from fedgame_coordinator.web.api import SignalApi, TotalApi, is_signal_request
from fedgame_edge.outputs import metrics
from fedgame_edge.outputs.http_server import FORBIDDEN_HOST_MESSAGE, SECURITY_HEADERS, has_token, is_host_allowed
from fedgame_edge.outputs.text_formatting import WEB_DIRECTORY
from fedgame_edge.schema.enrollment import is_loopback
from fedgame_edge.transport.url import parse_listen_address
from fedgame_edge.util.atomic_files import write_private_file
from fedgame_edge.util.errors import InputError
from fedgame_edge.util.serialization import encode_json, to_primitive

log = logging.getLogger(__name__)

DEFAULT_ADDRESS = "127.0.0.1:8880"
# Timeouts for a current snapshot. After them, a page is marked as stale and an API client gets status 503.
PAGE_TIMEOUT_S = 0.3
API_TIMEOUT_S = 8


def create_web_server(state_directory: Path, address: str | None, certificate: Path | None) -> "WebServer | None":
    """Return None if `address` is "none", or if the default port is in use, which must not prevent rounds."""
    if address == "none":
        return None
    try:
        return WebServer(state_directory, address or DEFAULT_ADDRESS, certificate)
    except InputError as error:
        if address or certificate:
            raise
        log.warning("no fleet page: %s", error)
        return None


class WebServer:
    """On an address other than loopback, it requires TLS and a token."""

    def __init__(self, state_directory: Path, address: str, certificate: Path | None) -> None:
        self._host, self._port = parse_listen_address(address)
        self._store = FleetStore(state_directory)
        self._is_loopback = is_loopback(self._host)
        self._certificate = certificate
        if certificate is None and not self._is_loopback:
            self._certificate = self._store.broker_directory / "page.pem"
        self._token = hmac.digest(self._store.secrets.master, b"fleet page", "sha256")[:20].hex()
        self._snapshots = SnapshotCache(self._store)
        self._tls: ssl.SSLContext | None = None
        self.heartbeat = Heartbeat()
        try:
            if certificate:
                ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(certificate)
            family = socket.AF_INET6 if ":" in self._host else socket.AF_INET
            self._socket = socket.create_server((self._host, self._port), family=family)
        except OSError as error:
            raise InputError(f"cannot serve the page on {address}: {error.strerror}") from error

    def start_serving(self) -> None:
        routes = [
            Route("/", self._get_overview),
            Route("/station", self._get_station),
            Route("/fleet.json", self._get_fleet_json),
            Route("/metrics", self._get_metrics),
            Route("/health", self._get_health),
            Route("/live.js", lambda _: FileResponse(WEB_DIRECTORY / "live.js")),
            Route("/readout.js", lambda _: FileResponse(WEB_DIRECTORY / "readout.js")),
            *SignalApi(FleetStore(self._store.directory)).get_routes(),
            *TotalApi(FleetStore(self._store.directory)).get_routes(),
        ]
        app = Starlette(routes=routes, middleware=[Middleware(BaseHTTPMiddleware, dispatch=self._authorize_request)])
        config = uvicorn.Config(
            app, ssl_certfile=self._certificate, log_config=None, log_level="error", ws="none", lifespan="off"
        )
        config.load()
        self._tls = config.ssl
        self._server = uvicorn.Server(config)
        threading.Thread(target=self._server.run, args=[[self._socket]], name="page", daemon=True).start()
        # A large fleet's first snapshot takes seconds, for which the stations should not wait.
        threading.Thread(target=self._snapshots.get_snapshot, args=[0], name="fleet status", daemon=True).start()
        log.info("the fleet page is at %s://%s:%d/", "https" if self._tls else "http", self._host, self._port)
        if not self._is_loopback:
            path = self._store.directory / "page-token"
            write_private_file(path, self._token.encode())
            log.info("its password, or bearer token, is in %s", path)

    def stop_serving(self) -> None:
        self._server.should_exit = True

    def reload_certificate(self) -> None:
        if self._tls and self._certificate:
            with suppress(OSError):
                self._tls.load_cert_chain(self._certificate)

    async def _authorize_request(self, request: Request, call_next: RequestResponseEndpoint) -> Response:
        if not is_host_allowed(self._host, request.headers.get("Host", "")):
            return PlainTextResponse(f"{FORBIDDEN_HOST_MESSAGE}\n", 403)
        needs_token = not self._is_loopback and not is_signal_request(request)
        if needs_token and not has_token(request.headers.get("Authorization", ""), self._token, allow_basic=True):
            return PlainTextResponse(
                "the fleet page's token is required\n", 401, {"WWW-Authenticate": 'Basic realm="fleet"'}
            )
        response = await call_next(request)
        response.headers.update(SECURITY_HEADERS)
        return response

    def _get_overview(self, request: Request) -> Response:
        snapshot = self._snapshots.get_snapshot(PAGE_TIMEOUT_S)
        return HTMLResponse(views.render_overview(snapshot, self.heartbeat.get_failure(), request.query_params))

    def _get_station(self, request: Request) -> Response:
        snapshot = self._snapshots.get_snapshot(PAGE_TIMEOUT_S)
        name = request.query_params.get("name", "")
        html = views.render_station(snapshot, self.heartbeat.get_failure(), name)
        if html is None:
            return HTMLResponse(views.render_station_not_found(snapshot, self.heartbeat.get_failure(), name), 404)
        return HTMLResponse(html)

    def _get_fleet_json(self, request: Request) -> Response:
        snapshot = self._snapshots.get_snapshot(API_TIMEOUT_S)
        if not snapshot.is_current:
            return _create_unavailable_response(snapshot)
        report = to_primitive(snapshot.fleet) | {"tomorrow": snapshot.totals[0].tomorrow}
        return Response(encode_json(report), media_type="application/json")

    def _get_metrics(self, request: Request) -> Response:
        snapshot = self._snapshots.get_snapshot(API_TIMEOUT_S)
        if not snapshot.is_current:
            return _create_unavailable_response(snapshot)
        text = metrics.format_metrics(collect_fleet_metrics(snapshot, is_serving=self.heartbeat.get_failure() is None))
        return Response(text, media_type=metrics.MEDIA_TYPE)

    def _get_health(self, request: Request) -> Response:
        failure = self.heartbeat.get_failure()
        if failure:
            return JSONResponse({"serving": False, "reason": failure}, 503)
        return JSONResponse({"serving": True})


def _create_unavailable_response(snapshot: Snapshot) -> Response:
    return PlainTextResponse(f"{snapshot.failure or 'The fleet status is still being read: retry later.'}\n", 503)
