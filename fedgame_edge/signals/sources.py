"""Live sources of a site's own signals: a file or an MQTT topic. Each file or message is parsed as a whole."""

import logging
import secrets
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import parse_qsl

from fedgame_edge.ingest.sources import url_options
from fedgame_edge.ingest.sources.source import parse_source_url
from fedgame_edge.storage.recorder import Recorder
from fedgame_edge.storage.signals import SignalStore
from fedgame_edge.timeseries.meters.readings import SourceTag
from fedgame_edge.timeseries.signal_series import MAX_SIGNAL_BYTES, validate_name
from fedgame_edge.transport.site_broker import SiteBroker
from fedgame_edge.transport.url import Url
from fedgame_edge.util.errors import InputError

if TYPE_CHECKING:
    from fedgame_edge.ingest.signal_file import SignalFile as ParsedSignal

log = logging.getLogger(__name__)

POLL_INTERVAL_S = 2
TIMEOUT_S = 30

SignalReader = Callable[[], "ParsedSignal"]  # parses the new content, or raises InputError


class SignalSource(ABC):
    """The constructor validates the URL, and does no I/O."""

    remedy = "Check the signal's URL, and that the station may read it."

    def __init__(self, name: str, url: Url, timezone: str) -> None:
        self.name = validate_name(name)
        self.tag = SourceTag(f"signal {name}", f"signal {name}")
        # `Url` drops blank options, but a blank header means that the file has no such column.
        keys = [key for key, _ in parse_qsl(url.parts.query, keep_blank_values=True)]
        options = {key: "" for key in keys if key in url_options.SIGNAL_COLUMN_ROLES}
        options |= {key: url.pop_option(key) for key in url_options.SIGNAL_OPTION_NAMES if url.has_option(key)}
        self._options = url_options.parse_signal_options({"timezone": timezone, **options})
        self._last_summary: list[str] = []

    def run(self, signals: SignalStore, recorder: Recorder, stop: threading.Event) -> None:
        """Store each new file version or message until `stop` is set. The caller retries after an exception."""
        for read_signal in self._iter_readers(stop):
            try:
                parsed = read_signal()
                merged = signals.merge_local_signal(parsed.signal, time.time())
            except InputError as error:
                remedy = "Check the signal's options against its content."
                recorder.report_problem(self.tag, url_options.describe_signal_error(error)[:300], remedy)
            else:
                recorder.report_problem(self.tag, None)
                self._log_summary(parsed, merged.refused_hours)

    def _log_summary(self, parsed: "ParsedSignal", refused_hours: float) -> None:
        """Log what was read, as a warning if anything was skipped. An unchanged summary is not logged again."""
        summary = parsed.format_summary()
        if refused_hours:
            summary.append(f"  past values are final: {refused_hours:g} hours keep their earlier values")
        if summary != self._last_summary:
            log.log(logging.WARNING if parsed.skipped else logging.INFO, "%s", "\n".join(summary))
        self._last_summary = summary

    @abstractmethod
    def _iter_readers(self, stop: threading.Event) -> Iterator[SignalReader]: ...


class FileSignalSource(SignalSource):
    """Reads a file only after it has stopped changing: a truncated number stored as a past value would be final."""

    def __init__(self, name: str, url: Url, timezone: str) -> None:
        super().__init__(name, url, timezone)
        self._path = Path(url.path)
        if url.parts.netloc or not self._path.is_absolute():
            raise InputError(f"{url}: write a file's URL as file:/PATH")

    def _iter_readers(self, stop: threading.Event) -> Iterator[SignalReader]:
        read_version = None
        previous_version = self._get_file_version()
        while not stop.wait(POLL_INTERVAL_S):
            version = self._get_file_version()
            if version == previous_version and version != read_version:
                yield partial(self._parse_file, version)
                read_version = version
            previous_version = version

    def _parse_file(self, version: tuple[int, int, int]) -> "ParsedSignal":
        from fedgame_edge.ingest.signal_file import read_signal_file

        parsed = read_signal_file(self._path, self.name, self._options)
        if self._get_file_version() != version:
            raise InputError(f"{self._path} changed while it was read, and will be read again")
        return parsed

    def _get_file_version(self) -> tuple[int, int, int]:
        status = self._path.stat()
        return status.st_ino, status.st_ctime_ns, status.st_size


class MqttSignalSource(SignalSource):
    remedy = "Check that the broker runs, and the URL's host, port, login and TLS options."

    def __init__(self, name: str, url: Url, timezone: str) -> None:
        super().__init__(name, url, timezone)
        self._broker = SiteBroker(url)
        self._topic = url.path[1:]
        if not self._topic or set(self._topic) & set("+#\0"):
            raise InputError(f"{url} needs one topic, with no wildcard, as in mqtt://HOST/tariff/prices")

    def _iter_readers(self, stop: threading.Event) -> Iterator[SignalReader]:
        with closing(self._broker.create_client(f"fedgame-{secrets.token_hex(6)}", TIMEOUT_S, stop.is_set)) as client:
            client.connect([self._topic])
            while not stop.is_set():
                message = client.receive_message(1)
                if message and message.payload:
                    yield partial(self._parse_payload, message.payload)

    def _parse_payload(self, payload: bytes) -> "ParsedSignal":
        from fedgame_edge.ingest.signal_file import read_signal_file

        if len(payload) > MAX_SIGNAL_BYTES:
            raise InputError(f"a message may have at most {MAX_SIGNAL_BYTES:,} bytes, got {len(payload):,}")
        return read_signal_file(payload, self.name, self._options)


def create_signal_source(name: str, url_text: str, timezone: str) -> SignalSource:
    url = parse_source_url(url_text)
    if url.scheme not in ("file", "mqtt", "mqtts"):
        raise InputError(f"a signal's URL must start with file:, mqtt: or mqtts:, got {url}")
    source = FileSignalSource(name, url, timezone) if url.scheme == "file" else MqttSignalSource(name, url, timezone)
    url.reject_unknown_options()
    return source
