"""Converts the new rows of a followed log to readings that give the same load as an import of the file."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from fedgame_edge.ingest.sources.source import create_reading
from fedgame_edge.ingest.tabular import unit_inference
from fedgame_edge.ingest.tabular.headers import POWER_UNITS, UNITS, Tag
from fedgame_edge.ingest.tabular.sampling_intervals import MAX_ZERO_HOLD_S
from fedgame_edge.ingest.tabular.series_reader import Trace, format_trace_key
from fedgame_edge.ingest.tabular.session_schema import Sessions
from fedgame_edge.ingest.tabular.unit_inference import LoadTerm, TermTrace
from fedgame_edge.schema.checkpoints import LogCheckpoint, SamplingPattern
from fedgame_edge.timeseries.meters.readings import Reading, ReadingKind, list_session_fields
from fedgame_edge.timeseries.meters.session_detection import convert_export_sessions
from fedgame_edge.timeseries.resampling import MAX_POWER_HOLD_S, Spans

MAX_STORED_ROWS = 4  # of each trace, so that the next row's duration is inferred as in an import
MAX_TRACES = 2000
MAX_CONCURRENT_SESSIONS = 200


@dataclass
class TraceConverter:
    """Converts one batch of traces. It stores the last rows of each trace in `checkpoint`, for the next batch."""

    terms: list[LoadTerm]
    checkpoint: LogCheckpoint
    skipped: Counter[str]

    def convert_traces(self, traces: list[Trace], sampling: SamplingPattern | None) -> Iterator[tuple[str, Reading]]:
        """Yield each reading with its station. `sampling` is None for lines that are timestamped on arrival."""
        # Each earlier label of a station gets an empty trace, because an export row may follow its import row.
        missing = self.checkpoint.last_rows.keys() - {format_trace_key(each.station, each.channel) for each in traces}
        empty = {trace.station: trace.select_rows(slice(0)) for trace in traces}.values()
        candidates = (trace._replace(channel=term.channel) for trace in empty for term in self.terms)
        traces = traces + [trace for trace in candidates if format_trace_key(trace.station, trace.channel) in missing]
        for name, parts in unit_inference.group_by_station(traces, self.terms).items():
            station = parts[0].trace.station or (name if any(trace.channel.label for trace, _ in parts) else "")
            meter = name if len({term.station for term in self.terms}) > 1 else station
            readings = (
                self._convert_series(meter, parts, sampling) if sampling else _convert_untimestamped_rows(meter, parts)
            )
            yield from ((station, reading) for reading in readings)

    def _convert_series(self, station: str, parts: list[TermTrace], sampling: SamplingPattern) -> Iterator[Reading]:
        """Registers stay registers. Any other value becomes the mean power of its span."""
        registers = [part for part in parts if part.term.is_register]
        yield from _convert_registers(station, registers, sampling)
        flows = [part for part in parts if not part.term.is_register]
        if any(len(part.trace.time_s) for part in flows):
            first_s = min(part.trace.time_s.min(initial=math.inf) for part in flows)
            joined = [part._replace(trace=self._prepend_last_rows(part.trace)) for part in flows]
            joined = [part for part in joined if len(part.trace.time_s)]
            times_s = np.concatenate([part.trace.time_s for part in joined])
            previous_s = times_s[times_s < first_s].max(initial=-math.inf)  # that row's duration is known only now
            spans = unit_inference.compute_station_spans(joined, sampling, self.skipped)
            meter = f"{station} power" if registers else station
            yield from _convert_spans(meter, spans.select_rows(spans.end_s > previous_s), sampling)
        for part in parts:
            self._store_last_rows(part.trace)

    def _prepend_last_rows(self, trace: Trace) -> Trace:
        stored = self.checkpoint.last_rows.get(format_trace_key(trace.station, trace.channel), [])
        rows = np.array(stored, float).reshape(-1, 3)
        time_s, value, duration_s = rows[rows[:, 0] < trace.time_s.min(initial=math.inf)].T
        trace = trace._replace(time_s=np.append(time_s, trace.time_s), value=np.append(value, trace.value))
        return trace if trace.duration_s is None else trace._replace(duration_s=np.append(duration_s, trace.duration_s))

    def _store_last_rows(self, trace: Trace) -> None:
        key = format_trace_key(trace.station, trace.channel)
        if key in self.checkpoint.last_rows or len(self.checkpoint.last_rows) < MAX_TRACES:
            last = self._prepend_last_rows(trace).select_rows(slice(-MAX_STORED_ROWS, None))
            duration_s = np.zeros(len(last.time_s)) if last.duration_s is None else last.duration_s
            numbers = np.stack([last.time_s, last.value, duration_s], axis=1).ravel().tolist()
            self.checkpoint.last_rows[key] = [number if math.isfinite(number) else None for number in numbers]


def _convert_untimestamped_rows(station: str, parts: list[TermTrace]) -> Iterator[Reading]:
    """Convert lines that are timestamped on arrival. An interval energy covers the time since the previous line."""
    for trace, term in parts:
        meter = station if len(parts) == 1 else f"{station} {trace.channel.key}"
        known = trace.select_rows(np.isfinite(trace.value))
        for time_s, value in zip(known.time_s.tolist(), known.value.tolist(), strict=True):
            if term.is_register or term.unit in POWER_UNITS:
                yield create_reading(meter, term.unit, time_s, value, term.sign)
            else:
                yield Reading(meter, ReadingKind.INTERVAL_KWH, time_s, value * UNITS[term.unit] * term.sign)


def convert_sessions(station: str, sessions: Sessions, checkpoint: LogCheckpoint) -> Iterator[tuple[str, Reading]]:
    """Yield `station` with each reading that a charger would send. Overlapping sessions get separate meters (lanes)."""
    ends_s = checkpoint.lane_ends_s.setdefault(station, [])
    rows = np.transpose([*sessions.spans[:2], *convert_export_sessions(*sessions)[:5]]).tolist()
    for start_s, end_s, plugged_in_s, unplugged_s, charging_end_s, kwh, max_power_kw in rows:
        if end_s <= checkpoint.sessions_until_s:
            continue
        lane = next((lane for lane, free_s in enumerate(ends_s) if free_s < start_s), len(ends_s))
        if lane == MAX_CONCURRENT_SESSIONS:
            raise ValueError(f"over {MAX_CONCURRENT_SESSIONS} sessions of a station overlap, or are out of order")
        meter = f"{station} #{lane + 1}".strip()
        if lane == len(ends_s) and start_s % 3600:
            yield station, Reading(meter, ReadingKind.IDLE, start_s // 3600 * 3600, start_s % 3600)
        ends_s[lane : lane + 1] = [end_s]
        register = ReadingKind.REGISTER_KWH if kwh >= 0 else ReadingKind.EXPORT_REGISTER_KWH
        yield station, Reading(meter, ReadingKind.SESSION_START, start_s, 0)
        yield station, Reading(meter, register, start_s, 0)
        yield station, Reading(meter, register, end_s, abs(kwh))
        yield station, Reading(meter, ReadingKind.IDLE, end_s, MAX_ZERO_HOLD_S)
        if kwh > 0:
            fields = list_session_fields(meter, plugged_in_s, (unplugged_s, charging_end_s, max_power_kw, 0, kwh))
            yield from ((station, field) for field in fields)


def _convert_registers(station: str, parts: list[TermTrace], sampling: SamplingPattern) -> Iterator[Reading]:
    """Tariff registers in one row are summed to one meter. Those in separate rows are separate meters."""
    meters: dict[tuple[str, int], list[TermTrace]] = {}
    for part in sorted(parts, key=lambda part: -part.term.sign):
        label = part.trace.channel.label if part.trace.channel.header.has_tag(Tag.PART) else ""
        meters.setdefault((f"{station} {label}".strip(), part.term.sign), []).append(part)
    for (meter, sign), registers in meters.items():
        kwh = np.sum([np.abs(trace.value) * UNITS[term.unit] for trace, term in registers], axis=0)
        time_s, kwh = unit_inference.get_register_readings(registers[0].trace._replace(value=kwh), "kwh", sampling)
        for reading_s, value in zip(time_s.tolist(), kwh.tolist(), strict=True):
            yield create_reading(meter, "kwh", reading_s, value, sign)


def _convert_spans(meter: str, spans: Spans, sampling: SamplingPattern) -> Iterator[Reading]:
    next_starts_s = [*spans.start_s[1:].tolist(), None]
    rows = zip(spans.start_s.tolist(), spans.end_s.tolist(), spans.kwh.tolist(), next_starts_s, strict=False)
    for start_s, end_s, kwh, next_s in rows:
        power_kw = round(kwh / (end_s - start_s) * 3600, 6)
        is_regular_step = sampling.is_regular and end_s - start_s <= min(1.5 * sampling.step_s, 3600)
        for time_s in [start_s] if is_regular_step else np.arange(start_s, end_s, MAX_POWER_HOLD_S).tolist():
            yield Reading(meter, ReadingKind.POWER_KW, time_s, power_kw)
        if next_s is not None and next_s > end_s:
            yield Reading(meter, ReadingKind.GAP, end_s, 0)
