"""Runs each source and output in its own thread with retries, so that a failure in one affects no other."""

import logging
import secrets
import socket
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import datetime
from functools import partial
from typing import NamedTuple

from fedgame_edge.ingest.sources.source import Source, create_source, to_absolute_url
from fedgame_edge.model.forecast import Forecast
from fedgame_edge.outputs.mqtt import ForecastPublisher
from fedgame_edge.service.dependency_wiring import StationComponents
from fedgame_edge.service.forecasting import ForecastRefresher
from fedgame_edge.signals.sources import SignalSource, create_signal_source
from fedgame_edge.storage import forecast_archive
from fedgame_edge.storage.membership import MembershipFiles
from fedgame_edge.storage.recorder import Recorder
from fedgame_edge.storage.settings import SettingsStore
from fedgame_edge.timeseries.meters.readings import SourceTag
from fedgame_edge.transport.url import parse_listen_address
from fedgame_edge.util.errors import InputError, StorageError
from fedgame_edge.util.retry import Backoff, describe_error, run_with_retry

ID_BYTES = 11  # the length of a fleet's station ids
log = logging.getLogger(__name__)

MAX_RETRY_DELAY_S = 60
STOP_TIMEOUT_S = 5


class StationName(NamedTuple):
    id: str  # hexadecimal and constant, so that sensors and topics survive joining, leaving and moving
    name: str


def get_station_name(settings: SettingsStore, membership_files: MembershipFiles) -> StationName:
    """Return the id and name that the station's outputs use. The id is created on first use."""
    stored = membership_files.read_membership()
    output_id = settings.read_settings().output_id
    if not output_id:
        output_id = stored.membership.station_id if stored else secrets.token_hex(ID_BYTES)
        with suppress(StorageError):  # the outputs must also work on a failing disk
            settings.update_settings(output_id=output_id)
    return StationName(output_id, stored.membership.name if stored else socket.gethostname())


class Workers:
    def __init__(
        self,
        components: StationComponents,
        recorder: Recorder,
        compute_forecast: Callable[[datetime | None], Forecast],
        refresher: ForecastRefresher,
    ) -> None:
        self._state = components.state
        self._signal_monitor = components.signal_monitor
        self._forecaster = components.forecaster
        self._recorder = recorder
        self._compute_forecast = compute_forecast
        self._refresher = refresher
        self._stop = threading.Event()
        self._threads: list[threading.Thread] = []
        self._http_cleanups: list[Callable[[], None]] = []

    @staticmethod
    def parse_urls(sources: Sequence[str] | None, publish: str | None, http: str | None) -> dict[str, object]:
        """Return the settings for the arguments that are not None. Raises InputError for an invalid URL."""
        if sources is not None:
            sources = list(dict.fromkeys(map(to_absolute_url, sources)))
        for url in sources or ():
            create_source(url, "")
        if publish:
            ForecastPublisher(publish)
        if http:
            parse_listen_address(http)
        values = {"sources": sources, "publish": publish, "http": http}
        return {name: value for name, value in values.items() if value is not None}

    def start_threads(self) -> None:
        membership_files = MembershipFiles(self._state.path)
        output_id, name = get_station_name(self._state.settings, membership_files)
        settings = self._state.settings.read_settings()
        sources = self._create_sources(settings.sources, settings.timezone)
        if settings.http:
            from fedgame_edge.outputs.http_api import StationHttpServer

            stores = self._state.database, self._state.settings, self._state.load, self._state.link
            list_signals = self._signal_monitor.list_statuses
            flexibility_sources = self._forecaster.compute_flexibility, self._forecaster.estimate_throttled_kw
            server = StationHttpServer(
                settings.http,
                name if membership_files.read_membership() else "",
                *stores,
                self._compute_forecast,
                list_signals,
                *flexibility_sources,
            )
            self._start_worker("the HTTP endpoint", server.serve_forever)
            self._http_cleanups = [server.shutdown, server.server_close]
            log.info("the forecast is at http://%s:%d/", *parse_listen_address(settings.http))
        self._start_worker("forecasting", partial(self._refresher.run_refresh_loop, self._stop))
        self._start_worker("the forecast archive", self._archive_forecasts)
        if settings.publish:
            publisher = ForecastPublisher(settings.publish)
            get_forecast = self._refresher.get_latest_forecast
            arguments = output_id, name, get_forecast, self._forecaster.compute_flexibility, self._stop
            self._start_worker(str(publisher.url), partial(publisher.publish_forecasts, *arguments))
        for source in sources:
            self._start_worker(str(source.url), partial(self._run_source, source, source.run))
        for name, url in settings.signal_sources.items():
            signal_source = create_signal_source(name, url, settings.timezone)
            run_source = partial(signal_source.run, self._state.signals)
            self._start_worker(signal_source.tag.label, partial(self._run_source, signal_source, run_source))

    def stop_threads(self) -> None:
        self._stop.set()
        self._refresher.clear_forecast()
        for close in self._http_cleanups:
            close()
        deadline = time.monotonic() + STOP_TIMEOUT_S
        for thread in self._threads:
            thread.join(max(0, deadline - time.monotonic()))

    def _create_sources(self, urls: list[str], timezone: str) -> list[Source]:
        """Report and skip a stored URL that is no longer usable, such as one whose extra was uninstalled."""
        sources = []
        tags = []
        for number, url in enumerate(urls, 1):
            try:
                sources.append(create_source(url, timezone))
                tags += sources[-1].get_tags(self._recorder)
            except InputError as error:
                log.warning("source %d: %s", number, error)
                tags.append(SourceTag(f"source {number}", f"source {number}"))
                self._recorder.report_problem(tags[-1], str(error), "Set all `sources` again.")
        self._recorder.set_sources(tags)
        return sources

    def _run_source(self, source: Source | SignalSource, run: Callable[[Recorder, threading.Event], None]) -> None:
        try:
            run(self._recorder, self._stop)
        except Exception as error:
            if not self._stop.is_set():
                self._recorder.report_problem(source.tag, describe_error(error), source.remedy)
            raise

    def _archive_forecasts(self) -> None:
        for forecast in self._refresher.iter_forecasts(self._stop):
            forecast_archive.archive_forecast(self._state.database, forecast)

    def _start_worker(self, name: str, job: Callable[[], None]) -> None:
        """`job` returns when it is stopped, or when it has finished permanently."""
        arguments = (name, job, self._stop, Backoff(MAX_RETRY_DELAY_S))
        thread = threading.Thread(target=run_with_retry, args=arguments, name=name, daemon=True)
        self._threads.append(thread)
        thread.start()
