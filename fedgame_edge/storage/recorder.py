"""Validates readings from the SDK and live sources, and writes them in batches to limit flash wear."""

import logging
import math
import secrets
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from fedgame_edge.schema.history import MIGRATED_SOURCE, MeterEntry, SourceProblem, SourceProblems
from fedgame_edge.storage.history_editor import edit_history
from fedgame_edge.storage.load import LoadStore
from fedgame_edge.storage.meter_readings import CLOCK_CHECK, SKIPPED
from fedgame_edge.storage.write_ahead_log import MeterKey
from fedgame_edge.timeseries.imports.validation import MAX_FUTURE_S
from fedgame_edge.timeseries.meters.clock_correction import MAX_AHEAD_S, MIN_JUMP_S, MeterClock
from fedgame_edge.timeseries.meters.readings import (
    LIMIT_SOURCE,
    OCPP_SOURCE,
    SDK_SOURCE,
    SESSION_FIELD_KINDS,
    SESSION_SOURCE,
    Reading,
    ReadingKind,
    SourceTag,
)
from fedgame_edge.timeseries.resampling import EARLIEST_S, LATEST_S, MAX_KW
from fedgame_edge.util import serialization
from fedgame_edge.util.errors import InputError, StorageError

log = logging.getLogger(__name__)

MAX_PENDING_READINGS = 50_000
# Other processes see only flushed data. A new meter, a new problem or a backlog is therefore flushed early.
EARLY_FLUSH_DELAY_S = 0.25
_BACKLOG_SPAN_S = 3600  # of one meter's pending readings
_PROBLEMS_CHECKPOINT = "source problems"
_MAX_PROBLEMS = 100


def read_source_problems(load: LoadStore) -> SourceProblems:
    packed = load.get_source_checkpoint(_PROBLEMS_CHECKPOINT)
    with suppress(ValueError):
        return serialization.unpack_record(SourceProblems, packed) if packed else SourceProblems()
    return SourceProblems()


class Recorder:
    def __init__(self, load: LoadStore, get_flush_interval_s: Callable[[], float]) -> None:
        self._load = load
        self._get_flush_interval_s = get_flush_interval_s
        self._pending_count = 0
        self._has_written = False
        self._checkpoints: dict[str, object] = {}
        self._packed_checkpoints: dict[str, bytes] = {}  # the last stored value of each
        self._clocks: dict[tuple[str, str], MeterClock] = {}
        self._last_live_s: dict[MeterKey, float] = {}
        self._first_pending_s: dict[MeterKey, float | None] = {}  # for each meter so far; None after a flush
        self._problem_names: set[str] = set()  # of all problems so far
        self._problems: SourceProblems | None = None
        self._timer: threading.Timer | None = None
        self.lock = threading.RLock()  # must be held to modify a checkpoint

    def record_reading(self, reading: Reading, source: SourceTag = SDK_SOURCE, legacy_name: str | None = None) -> None:
        """Queue a reading. `legacy_name` is the meter's name in release 0.1.0, if it differs from `reading.meter`."""
        if reading.kind < 0:
            self.record_events([reading], source, legacy_name)
            return
        if not math.isfinite(reading.value):
            raise InputError(f"a reading must be finite, got {reading.value}")
        if not EARLIEST_S <= (reading.time_s if reading.received_s is None else reading.received_s) < LATEST_S:
            raise InputError("a reading's time must be between the years 2000 and 2100: check the clock")
        if source.id == SDK_SOURCE.id and reading.kind == ReadingKind.POWER_KW and abs(reading.value) > MAX_KW:
            raise InputError(f"a power reading must be from {-MAX_KW:g} to {MAX_KW:g} kW, got {reading.value}")
        if not reading.meter and not source.label:
            raise InputError("`meter` must not be empty")
        key = MeterKey(source, reading.meter, reading.meter if legacy_name is None else legacy_name)
        with self.lock:
            self.flush_if_full()
            time_s = self._correct_time_s(key, reading)
            if time_s is not None:
                self._request_clock_check(key, time_s)
                self._load.add_reading(key, reading.kind, round(time_s, 3), reading.value)
                self._detect_backlog(key, time_s)
            self._pending_count += 1
            if self._problems and source.id in self._problems.by_source:
                self.report_problem(source, None)
            self._schedule_flush()

    def record_events(self, events: list[Reading], source: SourceTag, legacy_name: str | None = None) -> None:
        """Queue states, or the fields of sessions, for one flush. They measure no load, and check no clock."""
        if not events:
            return
        if not all(EARLIEST_S <= event.time_s < LATEST_S for event in events):
            raise InputError("a session's or limit's time must be between the years 2000 and 2100: check the clock")
        with self.lock:
            if len(events) > 1 or events[0].kind not in SESSION_FIELD_KINDS:  # a commit must not split a session
                self.flush_if_full()
            for meter, kind, time_s, value, _ in events:
                self._load.add_reading(MeterKey(source, meter, legacy_name or meter), kind, round(time_s, 3), value)
            self._pending_count += len(events)
            self._schedule_flush()

    def _correct_time_s(self, key: MeterKey, reading: Reading) -> float | None:
        """Return the reading's corrected time, or None if it must be skipped. Record any clock error."""
        if reading.received_s is not None:
            meter_clock = self._clocks.setdefault((key.source.id, key.name), MeterClock())
            time_s = meter_clock.correct_time_s(reading.time_s, reading.received_s)
            if meter_clock.error_s:
                self._load.add_reading(key, ReadingKind.CLOCK_ERROR_S, reading.received_s, meter_clock.error_s)
            return time_s
        now_s = time.time()
        ahead_s = reading.time_s - now_s
        if ahead_s > MIN_JUMP_S:
            kind = SKIPPED if ahead_s > MAX_FUTURE_S else ReadingKind.CLOCK_ERROR_S
            self._load.add_reading(key, kind, now_s, ahead_s)
        return None if ahead_s > MAX_FUTURE_S else reading.time_s

    def _request_clock_check(self, key: MeterKey, time_s: float) -> None:
        """Mark a reading dated now, if the gateway's clock may have been stepped since the meter's previous one."""
        now_s = time.time()
        if abs(time_s - now_s) > MAX_AHEAD_S:
            return
        if abs(now_s - self._last_live_s.get(key, 0)) > MIN_JUMP_S:
            self._load.add_reading(key, CLOCK_CHECK, now_s, secrets.randbits(48) + 1)
        self._last_live_s[key] = now_s

    def _detect_backlog(self, key: MeterKey, time_s: float) -> None:
        """Schedule an early flush for a meter's first reading, and for a backlog."""
        first_s = self._first_pending_s.get(key, math.inf)
        if first_s is None or abs(time_s - first_s) > _BACKLOG_SPAN_S:
            self._first_pending_s[key] = time_s
            self._schedule_flush(is_early=first_s is not None)

    def flush_if_full(self) -> None:
        if self._pending_count >= MAX_PENDING_READINGS:
            self.flush_readings()

    def report_problem(self, source: SourceTag, problem: str | None, remedy: str = "", duration_s: float = 0) -> None:
        """Set the source's problem, or clear it with None. A reading also clears it, unless `duration_s` is set."""
        with self.lock, suppress(StorageError):
            if self._problems is None:
                self._problems = read_source_problems(self._load)
            now_s = time.time()
            before = self._problems.by_source
            after = {name: each for name, each in before.items() if not 0 < each.until_s < now_s}
            name = f"{source.id} for a time" if duration_s else source.id
            if problem is None:
                after.pop(name, None)
            elif name in after or len(after) < _MAX_PROBLEMS:
                until_s = math.ceil((now_s + duration_s) / 60) * 60 if duration_s else 0
                after[name] = SourceProblem(source.label, problem, remedy, until_s)
            self._set_problems(after)

    def set_sources(self, sources: list[SourceTag]) -> None:
        """Clear all source problems, and retire the meters of any source that is not in `sources`."""
        built_in = SDK_SOURCE, OCPP_SOURCE, SESSION_SOURCE, LIMIT_SOURCE
        active_ids = {MIGRATED_SOURCE, *(source.id for source in (*built_in, *sources))}
        with self.lock, suppress(StorageError):
            self._problems = read_source_problems(self._load)
            self._set_problems({})
            self._retire_meters(lambda entry: entry.source not in active_ids)

    def retire_meter(self, source: SourceTag, meter: str, legacy_name: str | None = None) -> None:
        """Mark a meter as retired, so that its missing readings are not treated as a failure."""
        names = {(source.id, meter), (MIGRATED_SOURCE, meter if legacy_name is None else legacy_name)}
        with self.lock, suppress(StorageError):
            self._retire_meters(lambda entry: (entry.source, entry.name) in names)

    def set_successor(self, sources: list[str], successor: str) -> None:
        """Declare that the source `successor` will read the data of `sources` again."""
        with self.lock:
            self.flush_readings()
            with edit_history(self._load) as editor:
                editor.set_successor(sources, successor)

    def _retire_meters(self, should_retire: Callable[[MeterEntry], bool]) -> None:
        if any(should_retire(entry) and not entry.retired for entry in self._load.get_catalog().get_meters()):
            self.flush_readings()
            with edit_history(self._load) as editor:
                editor.retire_meters(should_retire)

    def _set_problems(self, by_source: dict[str, SourceProblem]) -> None:
        if self._problems != SourceProblems(by_source):
            self._problems = SourceProblems(by_source)
            self._load.set_source_checkpoint(_PROBLEMS_CHECKPOINT, serialization.pack_record(self._problems))
            self._schedule_flush(is_early=not self._problem_names.issuperset(by_source))
            self._problem_names.update(by_source)

    def get_checkpoint[Record](self, name: str, create_default: Callable[[], Record]) -> Record:
        """Return a source's mutable state, such as a file offset. It is stored atomically with the readings."""
        with self.lock:
            if name not in self._checkpoints:
                default = create_default()
                self._checkpoints[name] = self.copy_checkpoint(name, type(default)) or default
                self._packed_checkpoints[name] = serialization.pack_record(self._checkpoints[name])
            self._schedule_flush()
            return self._checkpoints[name]  # type: ignore[return-value]

    def copy_checkpoint[Record](self, name: str, record_type: type[Record]) -> Record | None:
        with self.lock:
            cached = self._checkpoints.get(name)
            packed = self._load.get_source_checkpoint(name) if cached is None else serialization.pack_record(cached)
            return None if packed is None else self._load.database.decode_record(record_type, packed)

    def list_checkpoints(self) -> list[str]:
        with self.lock:
            return sorted({*self._checkpoints, *self._load.list_source_checkpoints()} - {_PROBLEMS_CHECKPOINT})

    def flush_readings(self) -> None:
        """Persist the pending readings and checkpoints. After an error, they remain in memory for the next flush."""
        with self.lock:
            for name, checkpoint in self._checkpoints.items():
                packed = serialization.pack_record(checkpoint)
                if packed != self._packed_checkpoints[name]:
                    self._load.set_source_checkpoint(name, packed)
                    self._packed_checkpoints[name] = packed
            has_written = self._load.flush_readings()
            self._has_written |= has_written
            self._pending_count = 0
            self._first_pending_s = dict.fromkeys(self._first_pending_s)
            if self._timer:
                self._timer.cancel()
                self._timer = None
            if has_written and self._load.is_log_checkpoint_due():
                self._checkpoint_log()

    def close(self) -> None:
        """Flush, and checkpoint the log if this recorder has written. A read-only user leaves the log unchanged."""
        with self.lock:
            self.flush_readings()
            if self._has_written:
                self._checkpoint_log()

    def _checkpoint_log(self) -> None:
        try:
            self._load.checkpoint_log()
        except StorageError as error:
            log.error("%s; the readings remain in the write-ahead log %s", error, self._load.write_ahead_log.path)

    def _schedule_flush(self, is_early: bool = False) -> None:
        if is_early and self._timer and self._timer.interval > EARLY_FLUSH_DELAY_S:
            self._timer.cancel()
            self._timer = None
        if self._timer is None:
            delay_s = EARLY_FLUSH_DELAY_S if is_early else self._get_flush_interval_s()
            self._timer = threading.Timer(delay_s, self._flush_on_timer)
            self._timer.daemon = True
            self._timer.start()

    def _flush_on_timer(self) -> None:
        with self.lock:
            self._timer = None
            try:
                self.flush_readings()
            except StorageError as error:
                log.error("%s; %d readings wait in memory", error, self._pending_count)
                self._schedule_flush()
