"""The station's read-only HTTP API and page. Each request gets a current forecast."""

import json
import re
import time
from collections.abc import Callable, Sequence
from datetime import datetime
from http import HTTPStatus
from typing import NamedTuple
from urllib.parse import parse_qsl, urlsplit

from fedgame_edge.model.forecast import UNKNOWN_DEPARTURES_MESSAGE, Flexibility, Forecast, parse_power_kw
from fedgame_edge.outputs import formats, http_server
from fedgame_edge.outputs.text_formatting import WEB_DIRECTORY
from fedgame_edge.schema.reports import INFORMATIONAL_CODES, SignalStatus
from fedgame_edge.storage.load import LoadStore
from fedgame_edge.storage.membership import LinkStore
from fedgame_edge.storage.settings import SettingsStore, build_calendar
from fedgame_edge.timeseries.load_series import LoadSeries
from fedgame_edge.transport.url import parse_listen_address
from fedgame_edge.util.errors import FedgameError, InputError
from fedgame_edge.util.sqlite import Database
from fedgame_edge.util.time_parsing import parse_iso_time

# In a query an unescaped + arrives as a space: "12:00+01:00" becomes "12:00 01:00".
_SPACE_BEFORE_OFFSET = re.compile(r"(?<=:\d\d) (?=\d\d(:?\d\d)?$)|(?<=\.\d{3}) |(?<=\.\d{6}) ")


class Response(NamedTuple):
    status: HTTPStatus
    media_type: str
    text: str


def _create_error_response(status: HTTPStatus, reason: object) -> Response:
    return Response(status, "text/plain", f"{reason}\n")


class StationHttpServer(http_server.BoundedServer):
    def __init__(
        self,
        address: str,
        name: str,
        database: Database,
        settings: SettingsStore,
        load: LoadStore,
        link: LinkStore,
        compute_forecast: Callable[[datetime | None], Forecast],
        list_signals: Callable[[], Sequence[SignalStatus]],
        compute_flexibility: Callable[[float], Flexibility | None],
        estimate_throttled_kw: Callable[[int, int, int], LoadSeries],
    ) -> None:
        host, port = parse_listen_address(address)
        self._host = host
        self._name = name
        self._database = database
        self._settings = settings
        self._load = load
        self._link = link
        self._compute_forecast = compute_forecast
        self._list_signals = list_signals
        self._compute_flexibility = compute_flexibility
        self._estimate_throttled_kw = estimate_throttled_kw
        try:
            super().__init__((host, port), _RequestHandler)
        except OSError as error:
            raise InputError(f"cannot listen on {host}:{port}: {error.strerror}") from error

    def route_request(self, target: str, host_header: str) -> Response:
        url = urlsplit(target)
        if not http_server.is_host_allowed(self._host, host_header):
            return _create_error_response(HTTPStatus.FORBIDDEN, http_server.FORBIDDEN_HOST_MESSAGE)
        options = dict(parse_qsl(url.query, keep_blank_values=True))
        if url.path == "/forecast":
            return self._serve_forecast(options)
        if url.path == "/":
            with self._load.lock_view():
                return self._serve_page(options)
        if url.path in ("/live.js", "/readout.js"):
            return Response(HTTPStatus.OK, "text/javascript", (WEB_DIRECTORY / url.path[1:]).read_text("utf-8"))
        if url.path == "/metrics":
            with self._load.lock_view():
                return self._serve_metrics()
        if url.path == "/health":
            with self._load.lock_view():
                return self._serve_health()
        hint = f"try /, /health, /metrics, or /forecast?format={'|'.join(formats.FORMAT_NAMES)}"
        return _create_error_response(HTTPStatus.NOT_FOUND, hint)

    def _serve_forecast(self, options: dict[str, str]) -> Response:
        format_name, demand = options.get("format") or "json", options.get("demand", "0")
        formats.validate_format(format_name, options.get("step"))
        if demand not in ("0", "1", "false", "true"):
            raise InputError(f"`demand` must be 1 or 0, got {demand!r:.40}")
        power_kw = parse_power_kw(options["above"]) if "above" in options else None
        at = self._parse_time(options["at"]) if "at" in options else None
        if format_name == formats.FLEXIBILITY_FORMAT:
            return self._serve_flexibility(at.timestamp() if at else time.time())
        output_format = formats.select_format(format_name, options.get("step"))
        forecast = self._compute_forecast(at)
        text = output_format.render(forecast.get_demand() if demand in ("1", "true") else forecast, power_kw)
        return Response(HTTPStatus.OK, output_format.media_type, f"{text}\n")

    def _parse_time(self, text: str) -> datetime:
        zone = build_calendar(self._settings.read_settings()).zone
        return parse_iso_time(_SPACE_BEFORE_OFFSET.sub("+", text), zone)

    def _serve_flexibility(self, at_s: float) -> Response:
        flexibility = self._compute_flexibility(at_s)
        if flexibility is None:
            return _create_error_response(HTTPStatus.CONFLICT, UNKNOWN_DEPARTURES_MESSAGE)
        return Response(HTTPStatus.OK, "text/csv", f"{formats.format_flexibility_csv(flexibility)}\n")

    def _serve_page(self, options: dict[str, str]) -> Response:
        """A blank option is absent, as the page's form sends it. An invalid one is reported on the page."""
        from fedgame_edge.outputs import station_page  # lazily, since it loads Jinja2

        above, at_text = options.get("above", "").strip(), options.get("at", "").strip()
        try:
            query = station_page.PageQuery(parse_power_kw(above) if above else None, at_text)
            forecast = self._compute_forecast(self._parse_time(at_text) if at_text not in ("", "now") else None)
        except InputError as error:
            query, forecast = station_page.PageQuery(error=str(error)), self._compute_forecast(None)
        if not query.at and station_page.has_load_ended(forecast):
            forecast = self._compute_forecast(forecast.last_reading)
            query = query._replace(is_at_end_of_load=True)
        recent_load = station_page.read_recent_load(forecast, self._load, self._database, self._estimate_throttled_kw)
        flexibility = self._compute_flexibility(forecast.made_at.timestamp())
        problem = self._link.read_record().problem
        station = station_page.StationDetails(self._name, self._database.path.parent, self._list_signals(), problem)
        html = station_page.render_page(station, query, forecast, flexibility, recent_load)
        return Response(HTTPStatus.BAD_REQUEST if query.error else HTTPStatus.OK, "text/html", html)

    def _serve_metrics(self) -> Response:
        from fedgame_edge.outputs import metrics  # lazily, so that only a scraped station uses its memory

        latest_power, problem = self._load.get_current_load(time.time()), self._link.read_record().problem
        families = metrics.collect_station_metrics(self._compute_forecast(None), latest_power, problem)
        return Response(HTTPStatus.OK, metrics.MEDIA_TYPE, metrics.format_metrics(families))

    def _serve_health(self) -> Response:
        """Only stale load fails the check. With a warning, the forecast is still the best available."""
        forecast = self._compute_forecast(None)
        reasons = [str(warning) for warning in forecast.warnings if warning.code not in INFORMATIONAL_CODES]
        status = "warning" if reasons else "ok"
        if forecast.stale:
            status = "stale"
            reasons.insert(0, f"The forecast is {formats.describe_staleness(forecast)}.")
        report = {
            "status": status,
            "reasons": reasons,
            **formats.build_metadata(forecast),
            "fleet_problem": self._link.read_record().problem or None,
        }
        code = HTTPStatus.SERVICE_UNAVAILABLE if forecast.stale else HTTPStatus.OK
        return Response(code, "application/json", json.dumps(report))


class _RequestHandler(http_server.BoundedHandler):
    server: StationHttpServer

    def do_GET(self) -> None:
        try:
            response = self.server.route_request(self.path, self.headers.get("Host", ""))
        except ValueError as error:  # InputError is one
            response = _create_error_response(HTTPStatus.BAD_REQUEST, error)
        except FedgameError as error:
            response = _create_error_response(HTTPStatus.SERVICE_UNAVAILABLE, error)
        body = response.text.encode()
        self.send_response(response.status)
        self.send_header("Content-Type", f"{response.media_type}; charset=utf-8")
        self.send_header("Content-Length", str(len(body)))
        for name, value in http_server.SECURITY_HEADERS.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def do_HEAD(self) -> None:
        self.do_GET()

    def log_message(self, format: str, *args: object) -> None:
        """Log nothing, since polling would fill the journal."""
