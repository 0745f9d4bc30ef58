"""Finds the energy columns of a session export, and reads the start, duration and energy of each session.

The energy is one column, or the difference of a stop and a start register. Row counters and monotonic columns are
excluded. Among several candidates, the registers or a sum must confirm one. A missing unit is inferred from the
plausible energy of a session.
"""

import itertools
import math
from array import array
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fedgame_edge.ingest.tabular.decoding import Row
from fedgame_edge.ingest.tabular.durations import DurationParser
from fedgame_edge.ingest.tabular.headers import DIRECTIONS, POWER_UNITS, UNIT_NAMES, UNITS, Header, Tag, parse_header
from fedgame_edge.ingest.tabular.key_columns import StationNameNormalizer
from fedgame_edge.ingest.tabular.load_columns import Formula, find_formulas, format_formula
from fedgame_edge.ingest.tabular.read_options import AmbiguousError, Choice, build_column_choices
from fedgame_edge.ingest.tabular.row_parser import RowParser, read_timed_rows, reject_row
from fedgame_edge.ingest.tabular.table_detection import Sheet
from fedgame_edge.ingest.tabular.time_columns import START_OR_END
from fedgame_edge.ingest.tabular.time_schema import TimeSchema
from fedgame_edge.ingest.tabular.unit_inference import require_supported_unit
from fedgame_edge.ingest.tabular.value_types import Column, compute_positive_median
from fedgame_edge.timeseries.outlier_detection import MAX_CHARGER_KW
from fedgame_edge.timeseries.resampling import Floats, Spans
from fedgame_edge.util.errors import InputError

MAX_SESSION_KWH = 1500
MAX_CAR_KWH = 300  # above this, a session is valid only if the file's median is also high, as for trucks
_MEDIAN_KWH_RANGE = (0.15, 600)
_MAX_UNAMBIGUOUS_KWH = 150
_MAX_CANDIDATES = 30
MIN_SESSION_S = 60


class SessionEnergy(NamedTuple):
    columns: list[tuple[int, Column]]  # with their signs
    unit: str = "kwh"

    @property
    def may_be_negative(self) -> bool:
        return any(column.header.is_outflow for _, column in self.columns)

    def parse_sample(self, parser: RowParser) -> Floats:
        """Return the energy of each sample row, in the unit of the first column."""
        base = UNITS[self.columns[0][1].unit or "kwh"]
        parts = [
            sign * parser.get_sample_numbers(column) * (UNITS[column.header.unit] / base if column.header.unit else 1)
            for sign, column in self.columns
        ]
        return np.where(np.isnan(parts[0]), np.nan, np.nansum(parts, axis=0))


def find_session_energy(columns: list[Column], parser: RowParser, row_unit: str | None) -> SessionEnergy:
    """`columns` are the numeric columns without another role. `row_unit` comes from a unit column."""
    options = parser.options
    named = parser.sheet.parse_column_expression(options.value_columns)
    energy = SessionEnergy(named or _select_energy_formula(columns, parser))
    parser.require_unambiguous_numbers(column for _, column in energy.columns)
    if options.unit:
        return energy._replace(unit=options.unit.lower())

    first = energy.columns[0][1]
    require_supported_unit(first.header, options)
    unit = first.unit or row_unit or parser.sheet.preamble_unit
    if not unit and (options.columns.get("power") or (not options.value_columns and first.header.has_tag(Tag.POWER))):
        if compute_positive_median(energy.parse_sample(parser)) > _MAX_UNAMBIGUOUS_KWH:
            choices = [Choice(f"power in {unit}", {"unit": unit}) for unit in ("kW", "W")]
            raise AmbiguousError(f"{format_formula(energy.columns)!r} has no unit", choices)
        unit = "kw"
    return energy._replace(unit=unit if unit and unit in POWER_UNITS else _infer_energy_unit(energy, unit, parser))


def find_max_power(columns: list[Column], parser: RowParser) -> SessionEnergy | None:
    """Return the only column with each session's highest power. One that names a subject may be a charger's rating."""
    powers = [each for each in columns if each.unit in POWER_UNITS or each.header.has_tag(Tag.POWER)]
    maxima = [each for each in powers if each.header.has_tag(Tag.EXTREME) and not each.header.subject]
    maxima = [each for each in maxima if not any(word.startswith(("min", "pmin", "low")) for word in each.header.words)]
    if len(maxima) != 1:
        return None
    unit = maxima[0].unit or ("w" if compute_positive_median(parser.get_sample_numbers(maxima[0])) > 1000 else "kw")
    return SessionEnergy([(1, maxima[0])], unit) if unit in POWER_UNITS else None


def _infer_energy_unit(energy: SessionEnergy, stated: str | None, parser: RowParser) -> str:
    values = energy.parse_sample(parser)
    median = compute_positive_median(values)
    possible = [unit for unit in ("kwh", "wh") if _MEDIAN_KWH_RANGE[0] <= median * UNITS[unit] <= _MEDIAN_KWH_RANGE[1]]
    if stated is None and (len(possible) == 1 or median < _MAX_UNAMBIGUOUS_KWH):
        return (possible or ["kwh"])[0]
    if stated:
        largest_kwh = np.nanmax(values, initial=0) * UNITS[stated]
        is_tiny = stated == "wh" and 0 < largest_kwh < _MEDIAN_KWH_RANGE[0]
        if median * UNITS[stated] < MAX_SESSION_KWH and not is_tiny:
            return stated
    choices = [Choice(f"energy in {UNIT_NAMES[unit]}", {"unit": UNIT_NAMES[unit]}) for unit in possible or ["wh"]]
    if stated:
        choices.append(Choice("the unit that the file states", {"unit": UNIT_NAMES[stated]}))
    raise AmbiguousError(f"its median session is {median:,.6g} {UNIT_NAMES.get(stated or '', 'units')}", choices)


def _select_energy_formula(columns: list[Column], parser: RowParser) -> Formula[Column]:
    columns = [each for each in columns if each.values and _can_be_energy(each.header)][:_MAX_CANDIDATES]
    registers = _find_register_pair(columns, parser)
    rest = [each for each in columns if each not in registers and not _is_register_column(each, columns, parser)]
    rest = [column for column in rest if column.header.unit or column.header.is_energy or not column.is_row_counter]
    energies = [column for column in rest if column.unit and column.unit not in POWER_UNITS]
    energies = energies or [column for column in rest if column.header.is_energy]
    outflows = [column for column in energies if column.header.is_outflow]
    inflows = [column for column in energies if column not in outflows]
    export_terms = [(-1, column) for column in outflows if column.header.has_tag(Tag.EXPORT)][:1]

    if registers:
        difference = [(1, registers[1]), (-1, registers[0])]
        increase = SessionEnergy(difference).parse_sample(parser)
        matching = [column for column in energies or rest if _are_close(parser.get_sample_numbers(column), increase)]
        plain = [[(1, column)] for column in inflows if not column.header.subject]
        if plain and not matching:
            raise _build_energy_error([difference, *plain], "its registers contradict")
        return ([(1, matching[0])] if matching else difference) + export_terms
    if energies:
        return _select_energy_columns(inflows or outflows, parser) + (export_terms if inflows else [])

    powers = [column for column in rest if column.unit in POWER_UNITS or column.header.has_tag(Tag.POWER)]
    means = [column for column in powers if {"mean", "avg", "average"} & set(column.header.words)]
    unknown = [column for column in rest if column not in powers]
    if means or (len(powers) == 1 and not unknown and not powers[0].header.subject):
        return [(1, (means or powers)[0])]
    if not rest:
        raise InputError("its rows have a start and an end, but no energy: name it with --column energy=HEADER")
    candidates = [[(1, column)] for column in unknown or rest]
    pairs = itertools.permutations(unknown, 2)
    candidates += [[(1, stop), (-1, start)] for start, stop in pairs if _can_be_register_pair(start, stop, parser)]
    raise _build_energy_error(candidates, "no header names")


def _can_be_energy(header: Header) -> bool:
    is_candidate = bool(header.unit) or header.is_energy or not header.has_tag(Tag.IDENTIFIER | Tag.CONNECTOR)
    return is_candidate and not header.is_other_quantity and not header.has_tag(Tag.EXTREME)


def _find_register_pair(columns: list[Column], parser: RowParser) -> list[Column]:
    """Return a start and a stop register: labeled so, or with stop values that recur as start values."""
    readings = [column for column in columns if column.unit not in POWER_UNITS and not column.is_row_counter]
    for start, stop in itertools.permutations(readings, 2):
        if start.header.unit != stop.header.unit or not _can_be_register_pair(start, stop, parser):
            continue
        before, after = parser.get_sample_numbers(start), parser.get_sample_numbers(stop)
        stops = after[after > before]
        is_continuous = np.count_nonzero(np.isin(stops, before)) >= max(2, 0.25 * len(stops))
        has_meter_header = start.header.unit or start.header.has_tag(Tag.METER | Tag.REGISTER | Tag.ENERGY | Tag.VALUE)
        is_named = has_meter_header and start.header.has_tag(Tag.START) and stop.header.has_tag(Tag.END)
        if is_named or (is_continuous and (start.header.unit or np.nanmax(after) > 100)):
            return [start, stop]
    return []


def _can_be_register_pair(start: Column, stop: Column, parser: RowParser) -> bool:
    before, after = parser.get_sample_numbers(start), parser.get_sample_numbers(stop)
    increase = (after - before)[np.isfinite(after - before)]
    is_named = start.header.has_tag(Tag.START) and stop.header.has_tag(Tag.END)
    is_small = compute_positive_median(increase) <= compute_positive_median(before)
    return bool(np.any(increase > 0) and np.mean(increase >= 0) >= 0.8 and (is_named or is_small))


def _is_register_column(column: Column, columns: list[Column], parser: RowParser) -> bool:
    """Return whether `column` is a register: by its header, as another column's running sum, or monotonic."""
    header = column.header
    if header.has_tag(Tag.REGISTER) or (header.has_tag(START_OR_END) and not header.has_tag(Tag.CHARGING | DIRECTIONS)):
        return True
    change = np.diff(parser.get_sample_numbers(column))
    if len(change) < 2 or not (np.all(change >= 0) or np.all(change <= 0)) or np.mean(change != 0) < 0.8:
        return False
    others = [parser.get_sample_numbers(other) for other in columns if other is not column]
    is_running_sum = any(_are_close(change, other[1:]) or _are_close(-change, other[:-1]) for other in others)
    largest_kwh = np.nanmax(parser.get_sample_numbers(column)) * UNITS[header.unit or "kwh"]
    return is_running_sum or bool(len(change) >= 8 and largest_kwh > MAX_CAR_KWH)


def _are_close(left: Floats, right: Floats) -> bool:
    """Return whether most rows agree within 5%, allowing for a factor of 1,000 between units."""
    is_valid = (left > 0) & (right > 0)
    ratio = left[is_valid] / right[is_valid]
    return len(ratio) > 0 and any(np.mean(np.abs(ratio / factor - 1) <= 0.05) >= 0.7 for factor in (1, 1000, 0.001))


def _select_energy_columns(columns: list[Column], parser: RowParser) -> Formula[Column]:
    values = {column: parser.get_sample_numbers(column) for column in columns}
    for total in columns:
        parts = [values[column] for column in columns if column is not total]
        sums = (np.nansum(subset, axis=0) for size in (2, 3) for subset in itertools.combinations(parts[:6], size))
        if any(_are_close(values[total], summed) for summed in sums):
            return [(1, total)]

    plain = [column for column in columns if not column.header.subject] or columns
    candidates = [[(1, column) for _, column in formula] for formula in find_formulas(plain, ())]
    if candidates[0][0][1].header.has_tag(Tag.PART):
        candidates += [[(1, column)] for column in columns if column not in plain]
    first, *others = (SessionEnergy(candidate).parse_sample(parser) for candidate in candidates)
    comparable = [values[column] for column in columns if column.header.unit == plain[0].header.unit]
    is_largest = max(map(compute_positive_median, comparable)) <= 1.05 * compute_positive_median(first)
    is_clear = not others and not plain[0].header.has_tag(Tag.STOPWORD)
    if is_clear or (is_largest and all(_are_close(other, first) for other in others)):
        return candidates[0]
    whole = [(1, column) for column in columns]
    raise _build_energy_error([*([term] for term in whole), whole], "several columns could be")


def _build_energy_error(candidates: list[Formula[Column]], cause: str) -> AmbiguousError:
    choices = build_column_choices("the energy is {!r}", "energy", list(map(format_formula, candidates)))
    return AmbiguousError(f"{cause} the sessions' energy", choices)


class _SessionBuffers(NamedTuple):
    start_s: "array[float]"
    duration_s: "array[float]"
    kwh: "array[float]"
    delay_s: "array[float]"  # from plug-in to the start of charging; empty if the file gives only one period
    plugged_in_s: "array[float]"
    max_power_kw: "array[float]"  # empty if the file gives none


class Sessions(NamedTuple):
    spans: Spans  # the charging periods
    plug_in_periods: tuple[Floats, Floats] | None  # plug-in and unplug times, if the file gives them as well
    max_power_kw: Floats | None


@dataclass(frozen=True)
class SessionSchema:
    sheet: Sheet
    parser: RowParser
    time_schema: TimeSchema  # if end-labeled, the time is the session's end, and its start is computed
    durations: DurationParser
    plug_in_durations: DurationParser | None  # from plug-in to unplugging, if that is not the charging period
    station: Column | None
    energy: SessionEnergy
    units: Column | None  # the column with each row's unit
    max_power: SessionEnergy | None = None

    def read_sessions(
        self, rows: Iterable[Row], skipped: Counter[str], lenient: bool
    ) -> Iterator[tuple[str, Sessions]]:
        """Yield each station's name and valid sessions, sorted by start. Without a station column it is ""."""
        stations = self._read_rows(rows, skipped, lenient)
        stride = sum(len(sessions.kwh) for sessions in stations.values()) // 50_000 + 1
        sampled = [np.asarray(sessions.kwh)[::stride] for sessions in stations.values()]
        median_kwh = compute_positive_median(np.concatenate([np.zeros(0), *sampled]))
        del sampled
        for name in list(stations):
            start_s, duration_s, kwh, delay_s, plugged_in_s, max_power_kw = map(np.asarray, stations.pop(name))
            indices = np.flatnonzero(self._compute_valid_mask(duration_s, kwh, median_kwh, skipped)).astype(np.int32)
            indices = indices[np.argsort(start_s[indices], kind="stable")]
            # Sort in place, because a file may have a million sessions.
            for column in (start_s, duration_s, kwh):
                column[: len(indices)] = column[indices]
            kept = slice(len(indices))
            spans = Spans(start_s[kept], start_s[kept] + duration_s[kept].clip(MIN_SESSION_S), kwh[kept])
            periods = None
            if self.plug_in_durations:
                plug_in_s = spans.start_s - delay_s[indices]
                periods = plug_in_s, np.fmax(plug_in_s + plugged_in_s[indices], spans.end_s)
            yield name, Sessions(spans, periods, max_power_kw[indices] if self.max_power else None)

    def _read_rows(self, rows: Iterable[Row], skipped: Counter[str], lenient: bool) -> dict[str, _SessionBuffers]:
        stations: dict[str, _SessionBuffers] = {}
        names = StationNameNormalizer([self.station] if self.station else [])

        @lru_cache(20_000)
        def get_buffers(cell: str | None) -> _SessionBuffers:
            name = "" if cell is None else names.normalize_name(cell)
            return stations.setdefault(name, _SessionBuffers(array("d"), *(array("f") for _ in range(5))))

        unit, time, plug_in = self.energy.unit, self.time_schema.time, self.time_schema.plug_in
        first_unit = self.energy.columns[0][1].header.unit
        terms = []
        for sign, column in self.energy.columns:
            column_unit = column.header.unit if column.header.unit != first_unit else None
            terms.append((column.index, column.unit or unit, sign * UNITS[column_unit or unit]))
        is_difference = len(terms) > 1 and terms[1][2] < 0 and not self.energy.may_be_negative
        parse_number = self.parser.parse_number
        delay = DurationParser(self.parser, plug_in, [time]) if plug_in else None
        for line, row, start_s, _ in read_timed_rows(self.parser, rows, [plug_in or time, time], skipped, lenient):
            try:
                parts = [parse_number(row[index], cell_unit) * factor for index, cell_unit, factor in terms]
                plugged_in_s = self.plug_in_durations.parse_row(row, start_s) if self.plug_in_durations else math.nan
                delay_s = delay.parse_row(row, start_s) if delay else 0
                if math.isnan(delay_s) or delay_s >= plugged_in_s:
                    delay_s = 0
                start_s += delay_s
                duration_s = self.durations.parse_row(row, start_s)
                if duration_s > plugged_in_s - delay_s > 0 and (delay_s or duration_s > 1.05 * plugged_in_s + 120):
                    duration_s = plugged_in_s - delay_s  # charging ends at the unplugging, at the latest
            except ValueError as error:
                reject_row(line, str(error), skipped, lenient)
                continue
            kwh = sum(parts)
            if len(parts) > 1 and math.isnan(kwh) and not is_difference and not all(map(math.isnan, parts)):
                kwh = float(np.nansum(parts))  # an empty tariff is zero, but an empty register is unknown
            if self.units:
                kwh *= UNITS[parse_header(row[self.units.index]).unit or unit] / UNITS[unit]
            sessions = get_buffers(row[self.station.index] if self.station else None)
            sessions.start_s.append(start_s - duration_s if self.time_schema.is_end_labeled else start_s)
            sessions.duration_s.append(duration_s)
            if self.plug_in_durations:
                sessions.delay_s.append(delay_s)
                sessions.plugged_in_s.append(plugged_in_s)
            if self.max_power:
                sessions.max_power_kw.append(self._parse_max_power_kw(row, self.max_power))
            sessions.kwh.append(kwh * duration_s / 3600 if unit in POWER_UNITS else kwh)
        return stations

    def _parse_max_power_kw(self, row: list[str], power: SessionEnergy) -> float:
        try:
            return self.parser.parse_number(row[power.columns[0][1].index], power.unit) * UNITS[power.unit]
        except ValueError:  # the session's load is valid without it
            return math.nan

    def _compute_valid_mask(
        self, duration_s: NDArray[np.float32], kwh: NDArray[np.float32], median_kwh: float, skipped: Counter[str]
    ) -> NDArray[np.bool_]:
        absolute_kwh = np.abs(kwh)
        is_implausible = absolute_kwh > np.maximum(MAX_CAR_KWH / 2, MAX_CHARGER_KW * duration_s / 3600)
        is_implausible |= absolute_kwh >= np.clip(5 * median_kwh, MAX_CAR_KWH, MAX_SESSION_KWH)
        reasons = {
            "open, or without an energy": np.isnan(kwh),
            "negative energy": (kwh < 0) & (not self.energy.may_be_negative),
            "absurd energy": is_implausible,
            "no usable end or duration": np.isnan(duration_s),
        }
        keep = np.ones(len(kwh), bool)
        for reason, is_invalid in reasons.items():
            skipped[reason] += int(np.count_nonzero(keep & is_invalid))
            keep &= ~is_invalid
        return keep
