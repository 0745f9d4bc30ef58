"""Infers each row's duration from an end time or a duration column. Charging time has the highest priority."""

import math
import re
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from fedgame_edge.ingest.tabular.headers import Tag
from fedgame_edge.ingest.tabular.read_options import AmbiguousError, Choice, build_column_choices
from fedgame_edge.ingest.tabular.row_parser import RowParser, TimeField
from fedgame_edge.ingest.tabular.time_columns import START_OR_END, get_field_tags, is_duration_header
from fedgame_edge.ingest.tabular.time_schema import TimeSchema, compute_sample_durations_s
from fedgame_edge.ingest.tabular.time_zones import STANDARD_TIME_NAME
from fedgame_edge.ingest.tabular.timestamps import UNIT_S, find_duration_unit, parse_duration_s
from fedgame_edge.ingest.tabular.value_types import Column, ValueType, compute_positive_median
from fedgame_edge.timeseries.resampling import MAX_SESSION_S, Floats

MAX_MEDIAN_SESSION_KW = 400
_MEDIAN_DURATION_RANGE_S = (120, 36 * 3600)


class DurationField(NamedTuple):
    column: Column
    unit: str | None  # of cells that are plain numbers
    minutes_first: bool  # 12:30 means minutes and seconds

    @property
    def reference(self) -> str:
        return self.column.reference

    def parse_row(self, row: list[str], parser: RowParser) -> float:
        """Return the duration in seconds, or NaN. Raises ValueError."""
        cell = row[self.column.index]
        if not cell.isdigit() and (parsed_s := parse_duration_s(cell, self.minutes_first)) is not None:
            return parsed_s
        return math.nan if self.unit is None or cell.startswith("-") else parser.parse_number(cell) * UNIT_S[self.unit]


@dataclass(frozen=True)
class DurationParser:
    parser: RowParser
    start: TimeField
    sources: list[TimeField | DurationField]  # in order of priority

    def parse_row(self, row: list[str], start_s: float, repeated_s: float = 0) -> float:
        """Return the first valid duration in seconds that `sources` give, or NaN. Raises ValueError.

        `repeated_s` is the length of the DST fold if the row starts in one, because it may be the second occurrence.
        """
        best_s = math.nan
        for source in self.sources:
            if isinstance(source, DurationField):
                duration_s = source.parse_row(row, self.parser)
            else:
                duration_s = self._compute_time_to_end_s(row, source, start_s)
                duration_s -= repeated_s if duration_s > repeated_s else 0
            if 0 < duration_s <= MAX_SESSION_S:
                return duration_s
            if duration_s == 0:
                best_s = 0
        return best_s

    def _compute_time_to_end_s(self, row: list[str], end: TimeField, start_s: float) -> float:
        for days_later in (0, 1):
            try:
                end_s, fold_s = self.parser.parse_time_s(row, end, days_later) or (math.nan, 0)
            except ValueError:
                return math.nan
            if end_s <= start_s < end_s + fold_s:  # the end is in the second occurrence of the repeated hour
                return end_s + fold_s - start_s
            if end_s >= start_s or end.dates != self.start.dates:  # only a shared date can roll over at midnight
                break
        return end_s - start_s

    def parse_sample_s(self) -> Floats:
        parse_time_s = partial(self.parser.parse_time_s, field=self.start)
        return self.parser.map_sample(lambda row: self.parse_row(row, (parse_time_s(row) or (math.nan, 0))[0]))


def find_duration_columns(parser: RowParser, timing: TimeSchema) -> list[Column]:
    if "duration" in parser.options.columns:
        return parser.sheet.get_columns(parser.options.columns["duration"])
    instants = [field for field in timing.fields if get_field_tags(field) & (START_OR_END | Tag.RECORDED)]
    used = {column for field in (timing.time, *timing.ends, *instants) for column in field.columns}
    return [column for column in parser.sheet.columns if column not in used and _is_duration_column(column)]


def _is_duration_column(column: Column) -> bool:
    header = column.header
    if header.has_other_unit or header.has_tag(Tag.IDLE) or re.search("cost|fee|price", header.text.lower()):
        return False
    is_numeric = column.is_number and is_duration_header(header) and not header.unit
    return is_numeric or column.value_type in (ValueType.DURATION, ValueType.CLOCK)


def infer_duration_parser(
    timing: TimeSchema, columns: list[Column], parser: RowParser, energy_kwh: Floats | None = None
) -> DurationParser:
    """`energy_kwh` holds the energy of each sample row, which bounds the plausible duration units."""
    plugged_in_s = compute_sample_durations_s(parser, timing.time, timing.ends[-1]) if timing.ends else None
    durations = [_build_duration_field(column, parser, plugged_in_s) for column in columns]
    if not parser.options.columns.get("duration"):
        durations.sort(key=lambda duration: not duration.column.header.has_tag(Tag.CHARGING))
        if plugged_in_s is not None:
            return _rank_durations_and_ends(timing, durations, parser, energy_kwh)
        # With no end to compare them with, only their headers distinguish durations.
        named = [duration for duration in durations if is_duration_header(duration.column.header)]
        if len(columns) > 1 and not named:
            choices = build_column_choices("for {!r}", "duration", [column.reference for column in columns])
            raise AmbiguousError(f"several columns could be the duration from {timing.time.reference!r}", choices)
        durations = named or durations
    first = durations[0]
    if first.unit is None and first.column.is_number:
        durations[0] = first._replace(unit=_infer_unit(first.column, timing, parser, energy_kwh))
    return DurationParser(parser, timing.time, [*durations, *timing.ends])


def infer_interval_parser(timing: TimeSchema, columns: list[Column], parser: RowParser) -> DurationParser | None:
    """For the intervals of a series, an end time outranks any of the duration `columns`."""
    if timing.ends:
        return DurationParser(parser, timing.time, [*timing.ends])
    return infer_duration_parser(timing, columns, parser) if columns else None


def infer_plug_in_parser(timing: TimeSchema, duration_parser: DurationParser) -> DurationParser | None:
    """Return the parser of the time from plug-in to unplugging, or None if the file gives only one period."""
    durations = [each for each in duration_parser.sources if isinstance(each, DurationField)]
    sources: list[TimeField | DurationField] = [*timing.ends[-1:]]
    sources += [each for each in durations if not each.column.header.has_tag(Tag.CHARGING) and not timing.ends]
    has_both = timing.plug_in or (sources and sources[0] != duration_parser.sources[0] and not timing.is_end_labeled)
    return DurationParser(duration_parser.parser, timing.plug_in or timing.time, sources) if has_both else None


def _rank_durations_and_ends(
    timing: TimeSchema, durations: list[DurationField], parser: RowParser, energy_kwh: Floats | None
) -> DurationParser:
    """A duration below the plugged-in time is the charging time if it is consistent with the energy."""
    plugged_in_s = compute_sample_durations_s(parser, timing.time, timing.ends[-1])
    charging, fallbacks = [], []
    for duration in durations:
        duration_s = parser.map_sample(partial(duration.parse_row, parser=parser))
        is_valid = (duration_s >= 0) & (plugged_in_s > 0)
        if not is_valid.any() or np.mean(np.abs(duration_s - plugged_in_s)[is_valid] <= 120) > 0.9:
            fallbacks.append(duration)
        elif np.mean(duration_s[is_valid] <= 1.05 * plugged_in_s[is_valid] + 120) > 0.9:
            valid_kwh = None if energy_kwh is None else energy_kwh[is_valid]
            if _is_charging_duration(duration.column, duration_s[is_valid], plugged_in_s[is_valid], valid_kwh):
                charging.append(duration)
    # Priority: an end of charging before the unplugging, then the charging time, then any other end.
    position = 0 if get_field_tags(timing.ends[-1]) & Tag.CHARGING else -1
    first_ends, last_ends = timing.ends[:position], timing.ends[position:]
    return DurationParser(parser, timing.time, [*first_ends, *charging[:1], *last_ends, *fallbacks])


def _is_charging_duration(column: Column, duration_s: Floats, plugged_in_s: Floats, energy_kwh: Floats | None) -> bool:
    """Distinguish charging time from idle time: at constant power, energy is proportional to charging time."""
    if column.header.has_tag(Tag.CHARGING):
        return True
    if energy_kwh is None or not (charged := energy_kwh > 0.5).any() or np.mean(duration_s[charged] > 60) < 0.95:
        return False
    power_kw = energy_kwh[charged] / np.maximum(duration_s[charged], 60) * 3600
    is_known = column.header.has_only_tags(Tag.DURATION | Tag.TIME | Tag.EXTREME)
    is_steadier = np.std(np.log(power_kw)) <= np.std(np.log(energy_kwh[charged] / plugged_in_s[charged]))
    return bool(np.median(power_kw) <= MAX_MEDIAN_SESSION_KW and (is_known or is_steadier))


def _build_duration_field(column: Column, parser: RowParser, plugged_in_s: Floats | None) -> DurationField:
    """Without a unit in the header, use the largest one that keeps the rows within their end times."""
    words = column.header.words
    unit = parser.options.duration_unit or find_duration_unit(word for word in words if word not in set("dtum"))
    if not unit and plugged_in_s is not None:
        number = parser.get_sample_numbers(column)
        is_valid = (number > 0) & (plugged_in_s > 0)
        max_unit_s = 1.1 * np.quantile(plugged_in_s[is_valid] / number[is_valid], 0.25) if is_valid.any() else 0
        unit = next((unit for unit in reversed(UNIT_S) if UNIT_S[unit] <= max_unit_s), None)
    return DurationField(column, unit, words[-2:] == ("mm", "ss") and "hh" not in words)


def _infer_unit(column: Column, timing: TimeSchema, parser: RowParser, energy_kwh: Floats | None) -> str:
    median = compute_positive_median(parser.get_sample_numbers(column)) or 1
    steps_s = parser.compute_sample_steps_s(timing.time)
    for unit, unit_s in UNIT_S.items():
        if len(steps_s) > 1 and np.mean(np.abs(steps_s - median * unit_s) < 1) > 0.9:  # the rows are contiguous
            return unit

    median_kwh = 0 if energy_kwh is None else compute_positive_median(energy_kwh)
    min_duration_s = max(_MEDIAN_DURATION_RANGE_S[0], median_kwh / MAX_MEDIAN_SESSION_KW * 3600)
    units = (unit for unit in UNIT_S if unit != "d" or median < 1)
    possible = [unit for unit in units if min_duration_s <= median * UNIT_S[unit] <= _MEDIAN_DURATION_RANGE_S[1]]
    if len(possible) == 1:
        return possible[0]
    choices = [Choice(f"durations in {unit}", {"duration_unit": unit}) for unit in possible or ("s", "min", "h")]
    raise AmbiguousError(f"{column.reference!r} has no duration unit", choices)


def describe_times(parser: RowParser, time: TimeField, role: str, duration_parser: DurationParser | None) -> list[str]:
    zone = f", and the file puts local times in {time.zone_name}" if time.zone_name else ""
    if STANDARD_TIME_NAME.fullmatch(time.zone_name):
        zone += f", read as {parser.clock.get_zone(time.zone_name)}"
    phrases = [f"{time.reference!r} is {role}{zone}"]
    for source in duration_parser.sources[:1] if duration_parser else ():
        label = "the duration" if isinstance(source, DurationField) else "the end"
        if isinstance(source, DurationField) and source.unit and source.column.is_number:
            label += f" in {source.unit}"
        phrases.append(f"{source.reference!r} is {label}")
    return phrases
