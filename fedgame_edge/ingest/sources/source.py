"""The base class of live sources, and their construction from a URL."""

import logging
import math
import threading
import time
from abc import ABC, abstractmethod
from datetime import tzinfo
from pathlib import Path
from pkgutil import resolve_name
from typing import Any
from urllib.parse import quote

from fedgame_edge.ingest.ocpp.frame_processor import process_frame
from fedgame_edge.ingest.tabular.headers import POWER_UNITS, UNITS
from fedgame_edge.schema.checkpoints import OcppCheckpoint
from fedgame_edge.storage.recorder import Recorder
from fedgame_edge.timeseries.load_series import DAY_S
from fedgame_edge.timeseries.meters.readings import OCPP_SOURCE, Reading, ReadingKind, SourceTag
from fedgame_edge.timeseries.resampling import MAX_KW
from fedgame_edge.transport.url import Url
from fedgame_edge.util.errors import InputError

log = logging.getLogger(__name__)

LOG_INTERVAL_S = 600
SKIP_WARNING_DURATION_S = 3600
# A class is imported only when used, because its library may be large or missing.
_SCHEMES = {
    "file": "file_follower:FileSource",
    "stdin": "file_follower:StdinSource",
    "modbus": "modbus:ModbusSource",
    "mqtt": "mqtt:TopicSource",
    "mqtts": "mqtt:TopicSource",
    "everest": "mqtt:EverestSource",
    "evcc": "mqtt:EvccSource",
    "openwb": "mqtt:OpenwbSource",
}


def create_reading(meter: str, unit: str, time_s: float, value: float, scale: float = 1) -> Reading:
    """A `value` in an energy unit is a register. A negative `scale` means that the meter measures export."""
    if unit in POWER_UNITS:
        return Reading(meter, ReadingKind.POWER_KW, time_s, value * UNITS[unit] * scale)
    kind = ReadingKind.EXPORT_REGISTER_KWH if scale < 0 else ReadingKind.REGISTER_KWH
    return Reading(meter, kind, time_s, value * UNITS[unit] * abs(scale))


def record_ocpp(recorder: Recorder, charger: str, frame: Any, received_s: float, zone: tzinfo | None = None) -> None:
    """All OCPP input shares one checkpoint, so a frame counts once even if both a log and the SDK deliver it."""
    with recorder.lock:
        recorder.flush_if_full()
        result = process_frame(recorder.get_checkpoint("ocpp", OcppCheckpoint), charger, frame, received_s, zone)
        for reading in result.readings:
            recorder.record_reading(reading, OCPP_SOURCE)
        recorder.record_events(result.states, OCPP_SOURCE)
        if result.warning:
            recorder.report_problem(
                SourceTag(f"ocpp {charger}", f"charger {charger}"),
                f"it sends {result.warning}",
                "Configure it to send Energy.Active.Import.Register at the start of each session, and during it.",
                duration_s=DAY_S,
            )


class Source(ABC):
    """A live source of readings. Its constructor validates the URL, and does no I/O."""

    remedy = "Check the source's URL, and that the station may read it."

    def __init__(self, url: Url) -> None:
        self.url = url
        self.tag = SourceTag(str(url), str(url), limit_kw=url.pop_number_option("limit", 0, MAX_KW, 0))
        self._logged_at = -math.inf

    @abstractmethod
    def run(self, recorder: Recorder, stop: threading.Event) -> None:
        """Record readings until `stop` is set or the input ends. The caller retries after an exception."""

    def get_tags(self, recorder: Recorder) -> list[SourceTag]:
        """Return the tags under which this source's readings are stored."""
        return [self.tag]

    def report_skipped_reading(self, recorder: Recorder, reason: str) -> None:
        problem = f"readings are being skipped: {reason}"[:300]
        remedy = "Check that the source's options match the data that it sends."
        recorder.report_problem(self.tag, problem, remedy, duration_s=SKIP_WARNING_DURATION_S)
        if time.monotonic() - self._logged_at > LOG_INTERVAL_S:
            self._logged_at = time.monotonic()
            log.warning("%s: skipped a reading: %s", self.url, reason)


def parse_source_url(text: str) -> Url:
    """`-` is standard input, and an absolute path is a file."""
    return Url("stdin:" if text == "-" else f"file:{text}" if text.startswith("/") else text)


def to_absolute_url(text: str) -> str:
    """Make a relative `file:` URL absolute, because a service has another working directory."""
    if text.startswith("file:") and not text.startswith("file:/"):
        return f"file:{quote(str(Path.cwd()).rstrip('/'))}/{text.removeprefix('file:').removeprefix('./')}"
    return text


def create_source(text: str, timezone: str) -> Source:
    url = parse_source_url(text)
    if url.scheme not in _SCHEMES:
        raise InputError(f"a source's URL must start with one of {', '.join(f'{scheme}:' for scheme in _SCHEMES)}")
    try:
        source: Source = resolve_name(f"{__package__}.{_SCHEMES[url.scheme]}")(url, timezone)
    except ModuleNotFoundError as error:
        raise InputError(f"{url} needs {error.name}: install fedgame-edge with its [{url.scheme}] extra") from error
    url.reject_unknown_options()
    return source
