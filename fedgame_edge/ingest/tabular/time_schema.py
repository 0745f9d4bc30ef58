"""Selects the timestamp fields that give the start and the end of each row.

Two times, of which one follows the other, are a start and an end. Keywords only select among several such pairs.
Contiguous rows are meter intervals, and any other rows with a duration are sessions.
"""

import itertools
import re
from dataclasses import dataclass, replace

import numpy as np

from fedgame_edge.ingest.tabular import time_columns
from fedgame_edge.ingest.tabular.headers import Tag
from fedgame_edge.ingest.tabular.read_options import AmbiguousError, build_column_choice
from fedgame_edge.ingest.tabular.row_parser import RowParser, TimeField
from fedgame_edge.ingest.tabular.table_detection import NoTimeError, Sheet
from fedgame_edge.ingest.tabular.time_columns import START_OR_END, get_field_tags, has_clock
from fedgame_edge.ingest.tabular.value_types import MIDNIGHT, ValueType
from fedgame_edge.timeseries.load_series import DAY_S, WEEK_S
from fedgame_edge.timeseries.resampling import Floats

MIN_TIME_DIFFERENCE_S = 50  # closer times are one event, such as a measurement and its storage
_FieldPair = tuple[TimeField, TimeField]  # a start and an end
_PLANNED = re.compile("schedul|plan|estimat|expect|desir|target", re.IGNORECASE)


@dataclass(frozen=True)
class TimeSchema:
    time: TimeField
    ends: list[TimeField]  # in order of time, so the end of charging comes before the unplugging
    is_end_labeled: bool | None  # for a time without an end; None if unknown
    fields: list[TimeField]  # all timestamp fields of the table
    plug_in: TimeField | None = None  # if that comes before `time`, which is then the start of charging


def infer_time_schema(parser: RowParser) -> TimeSchema:
    timing = _select_time_fields(parser)
    parser.resolve_standard_time(timing.time)
    return timing


def _select_time_fields(parser: RowParser) -> TimeSchema:
    sheet, options = parser.sheet, parser.options
    found = time_columns.find_time_fields(sheet)
    headers = {role: options.columns.get(role) for role in ("time", "start", "end")}
    named = {role: time_columns.resolve_time_field(sheet, header, found) for role, header in headers.items() if header}
    all_fields = list(dict.fromkeys([*found, *named.values()]))
    if not all_fields:
        listed = f"{', '.join(sheet.headers)!r:.150}"
        raise NoTimeError(f"no column holds dates, in {listed}: if one does, name it with --column time=HEADER")
    parser.resolve_date_order(all_fields, sheet.sample)
    fields = _select_varying_fields(all_fields, parser)
    start = named.get("start") or named.get("time")
    end = named.get("end")
    if start and end:
        return TimeSchema(start, [end], None, all_fields)
    # An empty header in `options.columns` means that there is no such column.
    starts = [] if options.columns.get("start") == "" else [start] if start else fields
    ends = [end] if end else [] if "end" in options.columns or options.columns.get("duration") else fields
    pairs = [pair for pair in itertools.product(starts, ends) if _is_start_end_pair(pair, parser, bool(start))]
    if pairs:
        return _build_schema_from_pairs(pairs, starts, parser, all_fields)
    time = start or end or min(fields, key=lambda field: _rank_start_field(field, parser))
    ends_day = _is_midnight_end_of_day(time, sheet, parser) and "start" not in named
    is_end_labeled = end is not None if "start" in named or end else ends_day or _infer_end_labeling(time, sheet)
    if time.clock_form == "period":  # "hour ending 1" is the day's first hour, like any other period 1
        is_end_labeled = False
    if is_end_labeled:
        return TimeSchema(replace(time, is_end_labeled=True, midnight_ends_day=ends_day), [], True, all_fields)
    plug_in, time = _find_starts(time, starts, parser)
    return TimeSchema(time, [], is_end_labeled, all_fields, plug_in)


def compute_sample_durations_s(parser: RowParser, start: TimeField, end: TimeField) -> Floats:
    """An end that shares the start's date column may be on the next day."""
    duration_s = parser.get_sample_times_s(end) - parser.get_sample_times_s(start)
    return np.where(duration_s < 0, duration_s + DAY_S, duration_s) if end.dates == start.dates else duration_s


def are_meter_intervals(start_s: Floats, duration_s: Floats, has_session_header: bool) -> bool:
    """Meter intervals are contiguous except for a few missing rows. Sessions have idle time between them."""
    known = np.isfinite(start_s) & (duration_s > 0)
    start_s, rows = np.unique(start_s[known], return_index=True)
    duration_s = duration_s[known][rows]
    if len(start_s) < 2:
        return False
    gap_s = np.diff(start_s) - duration_s[:-1]
    contiguous_share = np.mean((gap_s >= 0) & (gap_s <= 60))
    median_s = np.median(duration_s)
    is_regular = np.mean(np.abs(duration_s - median_s) < 1) > 0.85
    if contiguous_share >= 0.97 and (is_regular or (len(start_s) >= 5 and not has_session_header)):
        return True
    coverage = duration_s.sum() / (start_s[-1] + duration_s[-1] - start_s[0])
    is_meter_interval = median_s <= 3600 or median_s >= DAY_S - 60
    is_mostly_covered = contiguous_share >= 0.9 or (contiguous_share >= 0.5 and coverage >= 0.6)
    return bool(is_regular and is_meter_interval and is_mostly_covered and not has_session_header)


def _select_varying_fields(fields: list[TimeField], parser: RowParser) -> list[TimeField]:
    """Drop nearly constant fields, such as a query's time range or an invoice date."""
    clocked = [field for field in fields if has_clock(field)]
    if clocked and all(get_field_tags(field) & Tag.END for field in clocked):  # each row may start at 00:00
        midnights = (field for field in fields if field.dates[0].value_type is ValueType.DATETIME)
        clocked += [field for field in midnights if get_field_tags(field) & START_OR_END == Tag.START]
    fields = clocked or fields
    counts = {field: len(np.unique(_drop_nan(parser.get_sample_times_s(field)))) for field in fields}
    actual_counts = [count for field, count in counts.items() if not get_field_tags(field) & Tag.RECORDED]
    max_count = max(actual_counts or counts.values())
    valid_share = {field: np.isfinite(parser.get_sample_times_s(field)).mean() for field in fields}
    varying = [field for field in fields if 2 * counts[field] > max_count * valid_share[field] - 0.5]
    return varying if varying and max_count else fields


def _drop_nan(values: Floats) -> Floats:
    return values[np.isfinite(values)]


def _is_start_end_pair(pair: _FieldPair, parser: RowParser, start_is_named: bool) -> bool:
    start, end = map(get_field_tags, pair)
    if pair[0] == pair[1] or (end & (Tag.RECORDED | Tag.START) and not end & Tag.END):
        return False
    if start & Tag.END and not start & Tag.START and not start_is_named:
        return False
    duration_s = _drop_nan(compute_sample_durations_s(parser, *pair))
    if start & Tag.START and end & Tag.END and not len(duration_s[duration_s != 0]):
        return True  # open sessions, or dates without clock times
    if not len(duration_s) or np.mean(duration_s >= 0) < 0.7:
        return False
    if _is_local_copy(*pair, parser) and not (start & Tag.START and end & Tag.END):
        return False
    longest_s = 31 * DAY_S if end & Tag.END else WEEK_S
    typical_s = np.quantile(duration_s, 0.75) if end & Tag.END else np.median(duration_s)
    return bool(typical_s >= MIN_TIME_DIFFERENCE_S and np.median(duration_s) <= longest_s)


def _is_local_copy(first: TimeField, second: TimeField, parser: RowParser) -> bool:
    duration_s = _drop_nan(compute_sample_durations_s(parser, first, second))
    first_is_utc, second_is_utc = (parser.parse_first_timestamp(field).is_utc for field in (first, second))
    differ = first.zone_name != second.zone_name or first_is_utc != second_is_utc
    return bool(differ and np.all(duration_s % 900 == 0) and len(set(duration_s)) <= 2)


def _sort_by_time(best: TimeField, fields: list[TimeField], parser: RowParser) -> list[TimeField]:
    """Sort `best` and the other actual times of a session, without copies in another zone or planned times."""
    delays_s = {best: 0.0}
    for field in fields:
        delay_s = _drop_nan(parser.get_sample_times_s(field) - parser.get_sample_times_s(best))
        if field.dates == best.dates:
            delay_s = (delay_s + DAY_S / 2) % DAY_S - DAY_S / 2
        is_actual = not get_field_tags(field) & (Tag.RECORDED | Tag.OTHER) and not _PLANNED.search(field.reference)
        if is_actual and np.any(np.abs(delay_s) >= MIN_TIME_DIFFERENCE_S) and not _is_local_copy(best, field, parser):
            delays_s[field] = float(np.mean(delay_s.clip(-DAY_S, DAY_S)))
    return sorted(delays_s, key=delays_s.__getitem__)


def _can_bound_charging(field: TimeField) -> bool:
    """A time with another subject, such as "grace period start", does not bound the charging period."""
    has_charging_keyword = get_field_tags(field) & (Tag.CHARGING | Tag.ENERGY | Tag.POWER)
    return bool(has_charging_keyword) or not field.columns[-1].header.subject


def _find_starts(best: TimeField, fields: list[TimeField], parser: RowParser) -> tuple[TimeField | None, TimeField]:
    """Return the plug-in, if the file has one of its own, and the start of charging: the first start and the last."""
    starts = [field for field in fields if get_field_tags(field) & (START_OR_END | Tag.IDLE) == Tag.START]
    starts = _sort_by_time(best, starts if get_field_tags(best) & Tag.START else [], parser)
    starts[1:] = [start for start in starts[1:] if _can_bound_charging(start)]
    return starts[0] if len(starts) > 1 else None, starts[-1]


def is_absolute(field: TimeField, parser: RowParser) -> bool:
    return field.zone_name.startswith("UTC") or parser.parse_first_timestamp(field).is_utc


def _rank_start_field(field: TimeField, parser: RowParser) -> tuple[bool, ...]:
    """Return a sort key that is lower for the field that is more likely the start of a row."""
    tags = get_field_tags(field)
    return (
        bool(np.isfinite(parser.get_sample_times_s(field)).mean() < 0.7),
        not tags & Tag.START,
        bool(tags & Tag.RECORDED or _PLANNED.search(field.reference)),
        bool(tags & Tag.END),
        not tags & Tag.CHARGING,
        not parser.parse_first_timestamp(field).is_utc,
        not is_absolute(field, parser),
    )


def _build_schema_from_pairs(
    pairs: list[_FieldPair], starts: list[TimeField], parser: RowParser, fields: list[TimeField]
) -> TimeSchema:
    pairs = [(start, end) for start, end in pairs if get_field_tags(end) & (Tag.END | Tag.CHARGING)] or pairs
    ranks = {field: _rank_start_field(field, parser) for field in fields}
    pairs.sort(key=lambda pair: (ranks[pair[0]], not get_field_tags(pair[1]) & Tag.END, ranks[pair[1]]))
    pairs = [(start, end) for start, end in pairs if ranks[start][:3] == ranks[pairs[0][0]][:3]]
    if not all(get_field_tags(field) & START_OR_END for field in pairs[0]):
        pairs = _select_pairs_by_content(pairs, parser)

    ends = [end for start, end in pairs if start == pairs[0][0]]
    plug_in, start = _find_starts(pairs[0][0], starts, parser)
    *inner_ends, last_end = _sort_by_time(ends[0], ends, parser)
    return TimeSchema(start, [*filter(_can_bound_charging, inner_ends), last_end], None, fields, plug_in)


def _select_pairs_by_content(pairs: list[_FieldPair], parser: RowParser) -> list[_FieldPair]:
    """Without keywords, the values must leave one pair. Raises AmbiguousError otherwise."""
    ambiguous = [pair for pair in pairs if _can_be_duration(*pair, parser)]
    certain = [pair for pair in pairs if pair not in ambiguous]
    if certain:
        first_s = compute_sample_durations_s(parser, *certain[0])
        differences_s = (_drop_nan(np.abs(compute_sample_durations_s(parser, *pair) - first_s)) for pair in certain)
        if not any(len(each) and np.median(each) >= MIN_TIME_DIFFERENCE_S for each in differences_s):
            return certain
    choices = []
    for start, end in pairs:
        first, last = start.reference, end.reference
        choices.append(build_column_choice(f"from {first!r} to {last!r}", start=first, end=last))
        if end.clock and (start, end) in ambiguous:
            duration = end.clock.reference
            choices.append(build_column_choice(f"from {first!r} for {duration!r}", start=first, duration=duration))
    raise AmbiguousError("several pairs of columns could be the start and the end", choices)


def _can_be_duration(start: TimeField, end: TimeField, parser: RowParser) -> bool:
    """A second clock with the same date may be a duration, which is seldom later than the first."""
    if start.dates != end.dates or get_field_tags(end) & Tag.END:
        return False
    duration_s = _drop_nan(parser.get_sample_times_s(end) - parser.get_sample_times_s(start))
    return not (np.mean(duration_s > 0) >= 0.8 and start.columns[-1].index < end.columns[-1].index)


def _is_midnight_end_of_day(time: TimeField, sheet: Sheet, parser: RowParser) -> bool:
    """Return whether 00:00 follows the late evening of the same date, and never adjoins that date's first hour."""
    midnight = np.array([bool(MIDNIGHT.search(time.get_text(row))) for row in sheet.sample_cells])
    steps_s = np.abs(np.diff(parser.get_sample_times_s(time)))[midnight[1:] != midnight[:-1]]
    return bool(np.any(steps_s < DAY_S) and np.all(steps_s >= DAY_S - 7200) and midnight.mean() < 0.2)


def _infer_end_labeling(time: TimeField, sheet: Sheet) -> bool | None:
    tags = get_field_tags(time)
    if tags & START_OR_END:
        return not tags & Tag.START
    if not time.dates[0].is_number and any(" 24:00" in time.get_text(row) for row in sheet.sample_cells):
        return True
    # French load curves are end-labeled without stating it.
    above = " ".join(itertools.chain(*sheet.preamble, sheet.headers)).casefold()
    return True if "courbe de charge" in above or ("horodate" in above and "prm" in above) else None
