"""Infers each channel's unit and whether it is a register, and converts its traces to energy spans.

A unit from the options outranks one in a header, a cell or the preamble, which outranks a keyword. The default is kW,
or kWh under an energy keyword. Values that resemble a counter or are very large make the default ambiguous.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from fedgame_edge.ingest.tabular.headers import POWER_UNITS, UNIT_NAMES, UNITS, Header, Tag, parse_header
from fedgame_edge.ingest.tabular.read_options import AmbiguousError, Choice, ReadOptions
from fedgame_edge.ingest.tabular.row_parser import RowParser
from fedgame_edge.ingest.tabular.sampling_intervals import compute_row_edges_s, infer_sampling_pattern
from fedgame_edge.ingest.tabular.series_reader import Channel, SeriesSchema, Trace
from fedgame_edge.schema.checkpoints import SamplingPattern
from fedgame_edge.timeseries.meters.registers import compute_register_spans
from fedgame_edge.timeseries.resampling import MAX_KW, Floats, Spans
from fedgame_edge.util.errors import InputError

_MAX_SAMPLE_VALUES = 200_000
MAX_UNITLESS_KW = 1500  # a larger value without a unit could be in W
MAX_UNITLESS_INTEGER_KW = 500  # the same limit for integers
MAX_CONSTANT_LOAD_KW = 50  # up to this, a constant energy is a constant load and not an idle register
_PEAK_SAMPLE_ROWS = 200_000
_CHUNK_ROWS = 20_000
_COUNTS_DESCRIPTIONS = {"total": "a running total", "interval": "energy for each interval"}
NO_VALUE_MARKERS = (-999, -9999, -99999, -999.9, -999.99, -9999.9)
_UNSUPPORTED_UNIT = re.compile(
    r"\b([kmg]j|joules?|gwh?|k?btu)\b|[(\[]x? ?(0[.,]0*1 ?[km]?wh?|10+ ?[km]?wh)\b|wh?\W? ?[x*/] ?(0[.,]0*1|10+)\W*$",
    re.I,
)


class ChangeStatistics(NamedTuple):
    """Distinguishes a register from interval energy, for imports and followed logs.

    A non-decreasing value is a register, however rarely it changes. So is one with many increases and occasional
    resets, such as a daily or session counter. Interval energy decreases about as often as it increases.
    """

    rises: int
    falls: int
    resets: int  # decreases to less than half
    level: float  # the median value
    step: float  # the upper quartile of the absolute changes; 0 if the values are constant

    @classmethod
    def from_traces(cls, traces: Iterable[Trace]) -> "ChangeStatistics":
        rises = falls = resets = 0
        level = step = 0.0
        for trace in traces:
            values = np.abs(trace.value[np.isfinite(trace.value)][:: len(trace.value) // _MAX_SAMPLE_VALUES + 1])
            values = _remove_dropouts(values)
            change = np.diff(values)
            rises += int(np.count_nonzero(change > 0))
            falls += int(np.count_nonzero(change < 0))
            resets += int(np.count_nonzero(values[1:] < 0.5 * values[:-1]))
            level = max(level, float(np.median(values)) if len(values) else 0)
            if change.any():
                step = max(step, float(np.quantile(np.abs(change[change != 0]), 0.75, method="lower")))
        return cls(rises, falls, resets, level, step)

    @property
    def has_high_level(self) -> bool:
        return self.level > 10 * self.step

    def is_register(self, has_register_header: bool = False) -> bool | None:
        """Return None if the values are ambiguous."""
        small_falls = self.falls - self.resets
        if not self.rises and not self.falls:
            return True if has_register_header else None
        if not self.falls or (self.rises >= 5 and self.falls <= self.rises / 10):
            return True
        if has_register_header and (self.has_high_level or small_falls <= self.rises / 10):
            return True
        if self.has_high_level and self.falls == self.resets == 1 and self.rises >= 2:  # the meter was replaced
            return True
        if small_falls <= self.falls / 10 and self.rises >= max(4, 2.5 * self.falls):
            return True if self.rises >= 6 * self.falls else None
        return None if has_register_header or (self.rises >= 5 and self.falls <= self.rises / 4) else False

    def is_probable_counter(self, has_power_header: bool) -> bool:
        """Apply a stricter test to values without a unit, which may also be power."""
        if not self.rises or not self.is_register():
            return False
        if has_power_header:
            is_high_and_monotonic = self.rises >= 3 and self.has_high_level and not self.falls
            return self.rises >= max(24, 100 * self.falls) or is_high_and_monotonic
        return self.rises >= 3 or self.has_high_level


def _remove_dropouts(values: Floats) -> Floats:
    """Remove temporary zeros and rounding errors, after which a register returns to its previous value."""
    positive = values[values > 0]
    change = np.diff(positive)
    if len(positive) < 0.7 * len(values) or not np.any(change > 0):
        return values
    is_monotonic = -change[change < 0].sum() <= 0.01 * change[change > 0].sum()
    starts_high = positive[0] > 3 * np.median(change[change > 0])
    return np.maximum.accumulate(positive) if is_monotonic and starts_high else values


class LoadTerm(NamedTuple):
    """One signed channel in the sum that is a station's load."""

    channel: Channel
    sign: int = 1
    station: str = ""  # from the header
    is_station_column: bool = False  # the table has one column for each station
    unit: str = ""  # this and `is_register` are set by `infer_units`
    is_register: bool = False

    def describe_quantity(self) -> str:
        quantity = "a register" if self.is_register else "power" if self.unit in POWER_UNITS else "energy"
        return f"{quantity} in {UNIT_NAMES[self.unit]}{', fed back' if self.sign < 0 else ''}"


def get_explicit_unit(channel: Channel, parser: RowParser) -> str | None:
    if parser.options.unit and not parse_header(channel.label).unit:
        return parser.options.unit.lower()
    return channel.header.unit or channel.column.unit or parser.sheet.preamble_unit


def require_supported_unit(header: Header, options: ReadOptions) -> None:
    """Reject a unit such as MJ or "0.1 kWh", which would otherwise be read as kWh."""
    if not options.unit and _UNSUPPORTED_UNIT.search(header.text.replace("_", " ")):
        raise InputError(f"{header.text!r} has a unit that is not supported: convert its values to kW or kWh")


def infer_units(terms: Sequence[LoadTerm], traces: Sequence[Trace], schema: SeriesSchema) -> list[LoadTerm]:
    """Return `terms` with their `unit` and `is_register`."""
    by_channel: dict[Channel, list[Trace]] = defaultdict(list)
    for trace in traces:
        by_channel[trace.channel].append(trace)
    options = schema.parser.options
    for term in terms:
        require_supported_unit(term.channel.header, options)
    stated = {term.channel: term.unit or get_explicit_unit(term.channel, schema.parser) for term in terms}
    terms = [term._replace(unit=stated[term.channel] or _get_default_unit(term, options)) for term in terms]
    registers = _find_registers([term for term in terms if term.unit not in POWER_UNITS], by_channel, schema)
    inferred = [term._replace(is_register=term in registers) for term in terms]
    for term in inferred:
        if not stated[term.channel]:
            _check_unitless_values(term, by_channel[term.channel], schema)
    return inferred


def _get_default_unit(term: LoadTerm, options: ReadOptions) -> str:
    if options.columns.get("power"):
        return "kw"
    if options.columns.get("energy") or options.counts:
        return "kwh"
    return "kwh" if term.channel.header.is_energy and not term.is_station_column else "kw"


def _find_registers(terms: list[LoadTerm], traces: dict[Channel, list[Trace]], schema: SeriesSchema) -> set[LoadTerm]:
    """A nearly constant column, such as a rarely used export, gets the classification of the other columns."""
    if schema.parser.options.counts:
        return set(terms) if schema.parser.options.counts == "total" else set()
    statistics = {term: ChangeStatistics.from_traces(traces[term.channel]) for term in terms}
    is_register = {}
    for term, changes in statistics.items():
        is_named = term.channel.header.has_tag(Tag.REGISTER)
        # A row with a start and an end holds interval energy, unless its values clearly accumulate.
        is_interval = schema.durations and changes.rises < 5 and not changes.has_high_level and not is_named
        is_register[term] = False if is_interval else changes.is_register(is_named)

    varying = [term for term, changes in statistics.items() if changes.rises + changes.falls >= 3]
    results = {is_register[term] for term in varying or terms} - {None}
    for term, changes in statistics.items():
        if len(results) == 1 and (is_register[term] is None or term not in varying):
            is_register[term] = next(iter(results))
        elif is_register[term] is None and (changes.step or not _is_constant_load(term, traces[term.channel], schema)):
            choices = [Choice(text, {"counts": counts}) for counts, text in _COUNTS_DESCRIPTIONS.items()]
            raise AmbiguousError(f"{term.channel.key!r} could be a running total or each interval's energy", choices)
    return {term for term, result in is_register.items() if result}


def _is_constant_load(term: LoadTerm, traces: list[Trace], schema: SeriesSchema) -> bool:
    peak_kw = _estimate_peak_kw(term, traces, schema)
    could_be_register = term.channel.header.has_tag(Tag.TOTAL | Tag.IMPORT | Tag.EXPORT | Tag.METER)
    return peak_kw == 0 or schema.durations is not None or (peak_kw <= MAX_CONSTANT_LOAD_KW and not could_be_register)


def _check_unitless_values(term: LoadTerm, traces: list[Trace], schema: SeriesSchema) -> None:
    header = term.channel.header
    is_power = term.unit in POWER_UNITS
    has_power_header = header.has_tag(Tag.POWER) or term.is_station_column
    if is_power and ChangeStatistics.from_traces(traces).is_probable_counter(has_power_header):
        choices = [Choice(f"a register in {unit}", {"unit": unit, "counts": "total"}) for unit in ("kWh", "Wh")]
        choices += [Choice(f"power in {unit}", {"unit": unit}) for unit in ("kW", "W")]
        raise AmbiguousError(f"{term.channel.key!r} has no unit, and rises like a counter", choices)
    if term.is_station_column:
        return
    peak_kw = _estimate_peak_kw(term, traces, schema)
    is_integer = all(np.all(np.nan_to_num(trace.value[:9999]) % 1 == 0) for trace in traces)
    names_station = bool(header.subject) and not header.has_tag(Tag.POWER | Tag.VALUE) and is_power
    if (is_integer and peak_kw > MAX_UNITLESS_INTEGER_KW) or (peak_kw > MAX_UNITLESS_KW and not names_station):
        units = ("W", "kW") if is_power else ("Wh", "kWh")
        choices = [Choice(f"in {unit}", {"unit": unit}) for unit in units]
        if is_power and not header.has_tag(Tag.POWER):
            choices.append(Choice("in Wh", {"unit": "Wh"}))
        cause = f"{term.channel.key!r} has no unit, and in {units[1]} would reach {peak_kw:,.0f} kW"
        raise AmbiguousError(cause, choices)


def _estimate_peak_kw(term: LoadTerm, traces: list[Trace], schema: SeriesSchema) -> float:
    """Return the 98th percentile of the nonzero power, because the highest values may be faults."""
    peak_kw = 0.0
    for trace in traces:
        part = trace.select_rows(slice(_PEAK_SAMPLE_ROWS))
        if term.unit in POWER_UNITS:
            power_kw = part.value * UNITS[term.unit]
        elif term.is_register:
            power_kw = np.diff(part.value).clip(0) * UNITS[term.unit] / np.maximum(np.diff(part.time_s), 60) * 3600
        else:
            start_s, end_s = compute_row_edges_s(infer_sampling_pattern([part], schema), part)
            power_kw = part.value * UNITS[term.unit] / np.maximum(end_s - start_s, 1) * 3600
        nonzero_kw = np.abs(power_kw[np.isfinite(power_kw) & (power_kw != 0)])
        if len(nonzero_kw):
            peak_kw = max(peak_kw, float(np.quantile(nonzero_kw, 0.98, method="lower")))
    return peak_kw


def get_register_readings(trace: Trace, unit: str, sampling: SamplingPattern) -> tuple[Floats, Floats]:
    """Return the times and the readings in kWh. A row with a start and an end is a reading at its end."""
    time_s = trace.time_s if trace.duration_s is None else compute_row_edges_s(sampling, trace)[1]
    known = np.isfinite(trace.value) & np.isfinite(time_s)
    value = trace.value if known.all() else trace.value[known]
    return time_s if known.all() else time_s[known], np.abs(value) * UNITS[unit]


def compute_trace_spans(trace: Trace, term: LoadTerm, sampling: SamplingPattern, skipped: Counter[str]) -> Spans:
    if term.is_register:
        spans = compute_register_spans(*get_register_readings(trace, term.unit, sampling))
        np.multiply(spans.kwh, term.sign, out=spans.kwh)
        return spans
    if term.unit not in POWER_UNITS and trace.duration_s is None:
        require_intervals(sampling)
    start_s, end_s = compute_row_edges_s(sampling, trace)
    kwh = np.empty(len(start_s))
    for first in range(0, len(kwh), _CHUNK_ROWS):
        rows = slice(first, first + _CHUNK_ROWS)
        value, hours = trace.value[rows], (end_s[rows] - start_s[rows]) / 3600
        row_kwh = value * UNITS[term.unit] * (hours if term.unit in POWER_UNITS else 1)
        is_marker = np.isin(value, NO_VALUE_MARKERS) & (term.unit in ("kw", "kwh"))
        is_implausible = np.abs(row_kwh) > MAX_KW * hours
        skipped["a marker for no value, such as -999"] += int(np.count_nonzero(is_marker))
        skipped["absurdly large"] += int(np.count_nonzero(is_implausible))
        kwh[rows] = np.where(is_marker | is_implausible | ~(hours > 0), np.nan, row_kwh)
    if term.sign < 0:  # files give export with either sign
        np.copysign(kwh, -1, out=kwh)
    spans = Spans(start_s, end_s, kwh)
    known = np.isfinite(kwh)
    return spans if known.all() else spans.select_rows(known)


def require_intervals(sampling: SamplingPattern) -> None:
    if sampling.on_change or (not sampling.is_regular and sampling.step_s > 1200):
        raise InputError(
            "its rows have an energy and uneven times, like sessions, but no end: name one with --column end=HEADER or"
            " --column duration=HEADER"
        )


class TermTrace(NamedTuple):
    trace: Trace
    term: LoadTerm


def group_by_station(traces: Sequence[Trace], terms: Sequence[LoadTerm]) -> dict[str, list[TermTrace]]:
    by_channel: dict[str, list[LoadTerm]] = {}
    for term in terms:
        by_channel.setdefault(term.channel.key, []).append(term)
    stations: dict[str, list[TermTrace]] = {}
    for trace in traces:
        for term in by_channel.get(trace.channel.key, ()):
            name = " / ".join(filter(None, (trace.station, term.station)))
            stations.setdefault(name, []).append(TermTrace(trace, term))
    return stations


def compute_station_spans(term_traces: Sequence[TermTrace], sampling: SamplingPattern, skipped: Counter[str]) -> Spans:
    """Sum the terms. A missing register makes the sum unknown; other terms may alternate, as tariffs do."""
    parts = [compute_trace_spans(trace, term, sampling, skipped) for trace, term in term_traces]
    requires_all = all(term.is_register and not trace.channel.label for trace, term in term_traces)
    parts = [part for part in parts if len(part.kwh)] or parts[:1]
    first = parts[0]
    if all(np.array_equal(part.start_s, first.start_s) and np.array_equal(part.end_s, first.end_s) for part in parts):
        for part in parts[1:]:
            np.add(first.kwh, part.kwh, out=first.kwh)
        return first
    edges_s = np.unique(np.concatenate([edge_s for part in parts for edge_s in part[:2]]))
    start_s, end_s = edges_s[:-1], edges_s[1:]
    kwh = np.zeros(len(start_s))
    term_counts = np.zeros(len(start_s), np.int16)
    for part in parts:
        row = np.maximum(np.searchsorted(part.start_s, start_s, "right") - 1, 0)
        inside = (part.start_s[row] <= start_s) & (start_s < part.end_s[row])
        kwh += inside * (end_s - start_s) * (part.kwh / np.maximum(part.end_s - part.start_s, 1e-3))[row]
        term_counts += inside
    known = term_counts >= (len(parts) if requires_all else 1)
    return Spans(start_s[known], end_s[known], kwh[known])
