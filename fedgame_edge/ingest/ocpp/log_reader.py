"""Reads an OCPP log, as a whole or by line. Each charger is a station. There are two formats:

- JSON Lines with the keys `received`, `charger` and `frame`, as the relay writes.
- The text log of Python's `ocpp` library, as Home Assistant writes: `TIME … CHARGER: receive message FRAME` for a
  frame from a charger, and `TIME … CHARGER: send FRAME` for a frame to it.
"""

import json
import math
import re
from array import array
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from fedgame_edge.ingest.ocpp.charger_clock import parse_timestamp
from fedgame_edge.ingest.ocpp.frame_processor import FrameResult, flush_pending_events, process_frame
from fedgame_edge.ingest.ocpp.messages import CALL, RESULT, is_profile_call, parse_frame
from fedgame_edge.ingest.tabular.decoding import check_limit
from fedgame_edge.ingest.tabular.time_zones import WallClock
from fedgame_edge.ingest.tabular.timestamps import parse_time
from fedgame_edge.schema.checkpoints import OcppCheckpoint
from fedgame_edge.timeseries.load_series import LoadSeries
from fedgame_edge.timeseries.meters import session_detection
from fedgame_edge.timeseries.meters.readings import ReadingKind, compute_meter_spans
from fedgame_edge.timeseries.resampling import SLOT_S, Floats, Slots, Spans, convert_series_to_spans
from fedgame_edge.timeseries.sessions import LimitPeriods, Sessions
from fedgame_edge.timeseries.site_load import sum_meters
from fedgame_edge.timeseries.slot_series import SlotSeries, compute_median_step_s
from fedgame_edge.util.errors import InputError

_ANSI_COLOR = re.compile(r"\x1b\[[\d;]*m")
_TEXT_TIME = re.compile(r"\[?(\d{4}-\d\d-\d\d[ T]\d\d:\d\d:\d\d(?:[.,]\d+)?(?:Z|[-+]\d\d:?\d\d)?)")
_TEXT_FRAME = re.compile(r"([^\s:]{1,200}): (receive|send)(?: message)? (?=\[\s*\d)")
_PREFIX_CHARACTERS = 500


class LogEntry(NamedTuple):
    charger: str
    frame: Any
    received_s: float


def is_ocpp_line(line: str) -> bool:
    if line.lstrip().startswith("{"):
        return '"frame"' in line
    return _TEXT_FRAME.search(line, 0, _PREFIX_CHARACTERS) is not None


def parse_log_line(line: str, clock: WallClock) -> LogEntry | None:
    """Return None for a text line with no relevant frame. Raise ValueError for a malformed line."""
    if line.lstrip().startswith("{"):
        record = json.loads(line)
        if not {"received", "charger", "frame"} <= record.keys():
            raise InputError("each line of an OCPP log must have the keys `received`, `charger` and `frame`")
        frame = json.loads(record["frame"]) if isinstance(record["frame"], str) else record["frame"]
        return LogEntry(str(record["charger"]), frame, _parse_received_s(str(record["received"]), frame, clock))

    line = _ANSI_COLOR.sub("", line).strip()
    if not (match := _TEXT_FRAME.search(line, 0, _PREFIX_CHARACTERS)):
        return None
    charger, direction = match.groups()
    frame = json.loads(line[match.end() :])
    if frame[0] != (RESULT if direction == "send" else CALL) and not is_profile_call(frame):  # the back office's calls
        return None
    if not (time := _TEXT_TIME.match(line)):
        raise InputError("each line of an `ocpp` text log must begin with its date and time")
    return LogEntry(charger, frame, _parse_received_s(time[1].replace(",", "."), frame, clock))


def _parse_received_s(text: str, frame: Any, clock: WallClock) -> float:
    """In the hour that repeats when daylight saving time ends, the frame's own timestamp selects the occurrence."""
    first_s, repeat_offset_s = clock.to_utc_s(parse_time(text, "ymd"))
    if repeat_offset_s > 0:
        with suppress(InputError):
            sent_s = parse_frame(frame, partial(parse_timestamp, zone=clock.zone, received_s=first_s))[0].newest_s
            return first_s + (repeat_offset_s if sent_s and sent_s > first_s + repeat_offset_s / 2 else 0)
    return first_s


class _ChargerReadings:
    """Stores times and values interleaved in arrays, because a log may hold millions of readings."""

    def __init__(self) -> None:
        self.meters: dict[str, dict[ReadingKind, array[float]]] = {}
        self.states: dict[str, dict[ReadingKind, array[float]]] = {}
        self.sessions: list[Sessions] = []  # set by `compute_load`, for each connector
        self.throttled: list[LimitPeriods] = []
        self.first_s, self.last_s = math.inf, 0.0

    def add_readings(self, result: FrameResult) -> None:
        for state in result.states:
            self.states.setdefault(state.meter, {}).setdefault(state.kind, array("d")).extend(
                (state.time_s, state.value)
            )
        for reading in result.readings:
            kinds = self.meters.setdefault(reading.meter, {})
            kinds.setdefault(reading.kind, array("d")).extend((reading.time_s, reading.value))
            self.first_s, self.last_s = min(self.first_s, reading.time_s), max(self.last_s, reading.time_s)

    def compute_load(self, end_s: int) -> Spans | None:
        """Return the sum of the connectors, or None if nothing was measured."""
        spans, steps_s = {}, {}
        for meter, kinds in self.meters.items():
            readings = {kind: _sort_and_deduplicate(rows) for kind, rows in kinds.items()}
            spans[meter], steps_s[meter] = compute_meter_spans(readings), compute_median_step_s(readings)
        first_s = min((each.start_s[0] for each in spans.values() if len(each.kwh)), default=end_s)
        if first_s >= end_s:
            return None
        start_s = int(first_s // SLOT_S * SLOT_S)
        slots = (Slots.from_spans(each, start_s, end_s).fill_partial_slots() for each in spans.values())
        loads = dict(zip(spans, map(SlotSeries.from_slots, slots), strict=True))
        for meter, load in loads.items():
            states = {kind: _sort_and_deduplicate(rows) for kind, rows in self.states.get(meter, {}).items()}
            self.sessions.append(session_detection.detect_sessions(states, load, steps_s[meter], end_s + 1))
            self.throttled.append(session_detection.detect_throttling(states, load, end_s))
        total = sum_meters(loads)
        return convert_series_to_spans(LoadSeries(start_s, SLOT_S, total.kw))


class ChargerLog(NamedTuple):
    load: Spans
    sessions: Sessions
    throttled: LimitPeriods


def read_ocpp_log(lines: Iterable[str], skipped: Counter[str], clock: WallClock) -> Iterator[tuple[str, ChargerLog]]:
    """Yield each charger's id and record. `skipped` counts unreadable lines and warnings, by reason."""
    checkpoint = OcppCheckpoint()
    chargers: dict[str, _ChargerReadings] = defaultdict(_ChargerReadings)
    last_s = 0.0
    frame_count = 0
    for line in filter(str.strip, lines):
        try:
            entry = parse_log_line(line, clock)
            if entry is None:
                continue
            result = process_frame(checkpoint, entry.charger, entry.frame, entry.received_s, clock.zone)
        except (ValueError, RecursionError):
            skipped["not an OCPP frame with its charger and time"] += 1
            continue
        frame_count += 1
        chargers[entry.charger].add_readings(result)
        last_s = max(last_s, entry.received_s, chargers[entry.charger].last_s)
        if result.warning:
            skipped[f"not skipped, but {result.warning}"] += 1
    slot_count = int(sum(len(each.meters) * max(0, last_s - each.first_s) for each in chargers.values()) / SLOT_S)
    check_limit(slot_count, 3_000_000 + 1000 * frame_count, f"five-minute values for {frame_count:,} frames: split it")
    for charger, readings in chargers.items():
        readings.add_readings(flush_pending_events(checkpoint, charger))
        if (spans := readings.compute_load(math.ceil(last_s / SLOT_S) * SLOT_S)) is not None:
            sessions = session_detection.concatenate_sessions(readings.sessions)
            yield charger, ChargerLog(spans, sessions, session_detection.concatenate_limits(readings.throttled))


def _sort_and_deduplicate(rows: "array[float]") -> Floats:
    """Return [2, n], sorted by time. Of two readings with one time the later is kept, as in a station's database."""
    newest_first = np.frombuffer(rows).reshape(-1, 2)[::-1]
    _, indices = np.unique(newest_first[:, 0], return_index=True)
    return np.asarray(newest_first[indices].T)
