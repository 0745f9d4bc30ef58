"""The HTTP API: publishes, lists, exports, withdraws and removes signals, and returns totals and risks.

Signals change what every station trains on, so their endpoints require a separate token, even on loopback. It is
accepted only as a bearer token, which a browser does not add to a cross-site request.
"""

import re
import threading
import time
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route

from fedgame_coordinator.rounds.rate_limiter import TOKEN_REFILL_S, RateLimiter
from fedgame_coordinator.schema import WHOLE_FLEET
from fedgame_coordinator.storage.fleet_store import FleetStore
from fedgame_coordinator.storage.forecast_totals import SharedForecastStore
from fedgame_coordinator.storage.signals import FleetSignalStore, add_default_timezone, publish_signal_file
from fedgame_coordinator.storage.station_registry import Roster
from fedgame_coordinator.totals.formats import format_csv
from fedgame_coordinator.totals.schema import Total
from fedgame_edge.ingest.sources.url_options import SIGNAL_OPTION_NAMES, describe_signal_error, parse_signal_options
from fedgame_edge.ingest.tabular.read_options import ReadOptions
from fedgame_edge.outputs.http_server import has_token
from fedgame_edge.timeseries.calendar import find_zone
from fedgame_edge.timeseries.signal_series import MAX_SIGNAL_BYTES, Signal, validate_name
from fedgame_edge.util.errors import InputError, StorageError
from fedgame_edge.util.serialization import encode_json
from fedgame_edge.util.time_parsing import parse_interval

if TYPE_CHECKING:
    from fedgame_edge.ingest.signal_file import SignalFile

# Totals are cached for this multiple of their computation time, so polling a large fleet uses at most 10% of a core.
CACHE_TTL_FACTOR = 9
MAX_CACHE_TTL_S = 10
_TOTAL_PARAMETERS = {"group": WHOLE_FLEET, "interval": "60min", "timezone": ""}  # with their defaults
_FLAG_VALUES = {"1": True, "true": True, "0": False, "false": False}


def is_signal_request(request: Request) -> bool:
    return f"{request.scope['path']}/".startswith("/signals/")


class SignalApi:
    def __init__(self, store: FleetStore) -> None:
        self._store = store
        self._signals = FleetSignalStore(store)
        self._rate_limiter = RateLimiter()

    def get_routes(self) -> list[Route]:
        return [
            Route("/signals", self._handle_request),
            Route("/signals/{name}", self._handle_request, methods=["GET", "PUT", "POST", "DELETE"]),
            Route("/signals/{name}/withdraw", partial(self._handle_request, is_withdrawal=True), methods=["POST"]),
        ]

    async def _handle_request(self, request: Request, is_withdrawal: bool = False) -> Response:
        try:
            self._authorize_request(request, await run_in_threadpool(self._signals.get_token))
            body = await _read_body(request)
            result = await run_in_threadpool(self._run_operation, request, body, is_withdrawal)
        except InputError as error:
            raise HTTPException(400, f"{describe_signal_error(error)}\n") from error
        except ClientDisconnect as error:
            raise HTTPException(400, f"{error}\n") from error
        except StorageError as error:
            raise HTTPException(503, f"{error}\n") from error
        if isinstance(result, Signal):
            return Response(result.format_csv(), media_type="text/csv")
        return Response(encode_json(result), media_type="application/json")

    def _authorize_request(self, request: Request, token: str) -> None:
        """Only authorized requests count toward the rate limit, so other clients cannot exhaust it."""
        if not has_token(request.headers.get("Authorization", ""), token):
            advice = "give the token from `coordinator signal-token`, as Authorization: Bearer TOKEN\n"
            raise HTTPException(401, advice, {"WWW-Authenticate": 'Bearer realm="signals"'})
        if not self._rate_limiter.try_acquire_tokens("operator", 1, time.monotonic()):
            raise HTTPException(429, "too many requests\n", {"Retry-After": str(TOKEN_REFILL_S)})

    def _run_operation(self, request: Request, body: bytes, is_withdrawal: bool) -> object:
        if "name" not in request.path_params:
            return self._signals.list_summaries()
        name = validate_name(request.path_params["name"])
        parameters = dict(request.query_params)
        group = parameters.pop("group", None)
        is_upload = request.method in ("PUT", "POST") and not is_withdrawal
        unknown = parameters.keys() - ((*SIGNAL_OPTION_NAMES, "dry_run") if is_upload else ())
        if unknown:
            raise InputError(f"unknown query parameter {min(unknown)!r:.60}")
        if group == "":  # probably an unset shell variable, which must not select the whole fleet
            raise InputError("the group is empty: omit it to select the whole fleet")
        if is_upload:
            dry_run = _FLAG_VALUES.get(parameters.pop("dry_run", "0"))
            if dry_run is None:
                raise InputError(f"dry_run must be one of {', '.join(_FLAG_VALUES)}")
            options = add_default_timezone(self._store, parse_signal_options(parameters), group or "")
            signal_file = _parse_body(body, name, options)
            return publish_signal_file(self._store, signal_file, options.timezone, group or "", dry_run)
        if is_withdrawal:
            return self._signals.withdraw_publication(name, group or "")
        if request.method == "DELETE":
            self._signals.remove_signal(name, group)
            return self._signals.list_summaries()
        return self._signals.read_hourly_means(name, group or "")


def _parse_body(body: bytes, name: str, options: ReadOptions) -> "SignalFile":
    from fedgame_edge.ingest.signal_file import read_signal_file  # slow to import

    try:
        return read_signal_file(body, name, options)
    except InputError as error:
        is_one_json_value = re.match(rb"(\xef\xbb\xbf)?\s*[\[{]", body) and b"}{" not in body
        if not body or is_one_json_value or re.search(rb"[\r\n]", body.strip()):
            raise
        raise InputError(
            "the body has no line breaks, which CSV and JSON Lines need: "
            "`curl -d` strips them from a file, so use `curl --data-binary @FILE`"
        ) from error


async def _read_body(request: Request) -> bytes:
    size_error = HTTPException(413, f"the body exceeds {MAX_SIGNAL_BYTES:,} bytes: send the signal in parts\n")
    if int(request.headers.get("Content-Length", 0)) > MAX_SIGNAL_BYTES:
        raise size_error
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > MAX_SIGNAL_BYTES:
            raise size_error
    return bytes(body)


class TotalApi:
    def __init__(self, store: FleetStore) -> None:
        self._forecasts = SharedForecastStore(store.database)
        self._roster = Roster(store)
        self._cache_lock = threading.Lock()
        self._cache: dict[tuple[str, ...], tuple[float, list[Total]]] = {}  # by query: the expiry time and the totals

    def get_routes(self) -> list[Route]:
        formats: dict[str, tuple[Callable[[list[Total]], str], str]] = {
            "/total.json": (encode_json, "application/json"),
            "/total.csv": (lambda totals: format_csv(totals[0]), "text/csv"),
            "/risks.json": (lambda totals: encode_json(totals[0].tomorrow.at_risk), "application/json"),
        }
        return [Route(path, partial(self._handle_request, *each)) for path, each in formats.items()]

    def _handle_request(
        self, format_totals: Callable[[list[Total]], str], media_type: str, request: Request
    ) -> Response:
        # A name with a leading underscore is a client's way to bypass caches.
        if unknown := [name for name in request.query_params if name not in _TOTAL_PARAMETERS and name[:1] != "_"]:
            raise HTTPException(400, f"unknown parameter {unknown[0]!r:.60}: give {', '.join(_TOTAL_PARAMETERS)}\n")
        query = tuple(request.query_params.get(name) or default for name, default in _TOTAL_PARAMETERS.items())
        try:
            return Response(format_totals(self._get_cached_totals(query)), media_type=media_type)
        except InputError as error:
            raise HTTPException(400, f"{error}\n") from error
        except StorageError as error:
            raise HTTPException(503, f"{error}\n") from error

    def _get_cached_totals(self, query: tuple[str, ...]) -> list[Total]:
        with self._cache_lock:
            self._cache = {key: entry for key, entry in self._cache.items() if time.monotonic() < entry[0]}
            if query not in self._cache:
                started_s = time.thread_time()
                totals = self._compute_totals(*query)
                ttl_s = min(MAX_CACHE_TTL_S, CACHE_TTL_FACTOR * (time.thread_time() - started_s))
                self._cache[query] = time.monotonic() + ttl_s, totals
            return self._cache[query][1]

    def _compute_totals(self, group: str, interval: str, timezone: str) -> list[Total]:
        if group and not self._roster.has_members(validate_name(group, "group")):
            raise HTTPException(404, f"no station is in the group {group!r}\n")
        zone = find_zone(timezone) if timezone else None
        return self._forecasts.compute_totals(time.time(), parse_interval(interval), group, zone)
