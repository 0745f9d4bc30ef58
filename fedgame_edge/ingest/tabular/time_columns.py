"""Finds the timestamp fields of a table. A field may span several columns, such as a date and a clock time."""

import re
from dataclasses import replace

import numpy as np

from fedgame_edge.ingest.tabular.headers import QUANTITIES, Header, Tag
from fedgame_edge.ingest.tabular.reshaping import INTERVALS_PER_DAY
from fedgame_edge.ingest.tabular.row_parser import TimeField
from fedgame_edge.ingest.tabular.table_detection import Sheet
from fedgame_edge.ingest.tabular.time_zones import find_preamble_zone, find_zone_name, is_zone_column
from fedgame_edge.ingest.tabular.value_types import MIDNIGHT, Column, ValueType, is_numeric_timestamp
from fedgame_edge.timeseries.load_series import DAY_S
from fedgame_edge.util.errors import InputError

START_OR_END = Tag.START | Tag.END
_VALUE_TAGS = QUANTITIES | Tag.VALUE | Tag.METER | Tag.IDENTIFIER | Tag.DURATION
_DATE_PARTS = ("year|yyyy|jahr|annee|ano|anno|jaar", "month|monat|mois|mes|mese|maand", "day|tag|jour|dia|giorno|dag")
PERIOD_WORD = re.compile(r"hours?|hr|he|h|stunde|uur|tunti|period[eo]?|interval|slot|sp|hh|hora|heure|ora|godzina|time")


def is_duration_header(header: Header) -> bool:
    has_time_unit = re.search(r"[(\[](min|minutes|h|hours|s|seconds)[)\]]", header.text)
    if has_time_unit or header.has_tag(Tag.DURATION | Tag.IDLE):
        return True
    is_plugged_in = "connected" in header.words or "connection" in header.words
    if header.has_tag(START_OR_END) and not is_plugged_in:
        return False
    has_time_keyword = header.has_tag(Tag.TIME) or not {"hours", "minutes", "seconds"}.isdisjoint(header.words)
    return has_time_keyword and (is_plugged_in or header.has_tag(Tag.CHARGING | Tag.TOTAL | Tag.SESSION))


def find_time_fields(sheet: Sheet) -> list[TimeField]:
    columns = sheet.columns
    dated = [column for column in columns if column.has_dates]
    dated += _find_numeric_time_columns(columns, named_only=bool(dated))
    dates = [(column,) for column in dated] or _find_date_part_columns(columns)
    days = [date for date in dates if not _has_clock(date)]
    others = [column for column in columns if all(column not in date for date in dates)]
    clocks = [each for each in others if each.value_type is ValueType.CLOCK and not is_duration_header(each.header)]
    if days and not clocks:
        clocks = [column for column in others if _is_numeric_clock_column(column)]
    fields = []
    for clock in clocks if dates else ():
        date = max(days or dates, key=lambda date: _score_date_match(date[0], clock, days, clocks))
        # A full end timestamp shares its date only with a start or an end. Any other clock is a duration.
        if days or clock.header.has_tag(START_OR_END) or not date[0].header.has_tag(Tag.END):
            fields.append(_build_clock_field(date, clock))
    if days and not clocks:
        periods = (_build_period_field(days[0], column) for column in others)
        fields += [field for field in periods if field][:1]
    used = {field.dates for field in fields}
    fields += [TimeField(date) for date in dates if date not in used or date not in days]
    return [_attach_zone(field, sheet) for field in fields]


def resolve_time_field(sheet: Sheet, text: str, found: list[TimeField]) -> TimeField:
    """Return the field for the column expression `text`. A date column keeps its clock, and vice versa."""
    columns = tuple(sheet.get_columns(text))
    for field in sorted(found, key=lambda field: len(field.columns)):
        if set(columns) <= set(field.columns):
            return field
    if len(columns) in (2, 4):
        *date, clock = sorted(columns, key=lambda column: column.value_type is ValueType.CLOCK)
        return _attach_zone(_build_period_field(tuple(date), clock) or _build_clock_field(tuple(date), clock), sheet)
    if columns[0].value_type is ValueType.CLOCK:
        if not found:
            raise InputError(f"{text!r} has no dates: name both columns, with --column time=DATE+TIME")
        return replace(found[0], clock=columns[0], clock_form="clock")
    return _attach_zone(TimeField(columns), sheet)


def has_clock(field: TimeField) -> bool:
    return field.clock is not None or _has_clock(field.dates)


def get_field_tags(field: TimeField) -> Tag:
    """The clock's header determines start or end, because both may share one date column."""
    if field.clock and (field.clock.header.has_tag(START_OR_END) or _has_clock(field.dates)):
        return field.clock.header.tags
    return field.dates[0].header.tags | (field.clock.header.tags if field.clock else Tag.NONE)


def _has_clock(date: tuple[Column, ...]) -> bool:
    cells = date[0].values
    if date[0].value_type is ValueType.DATETIME:
        return not all(map(MIDNIGHT.search, cells))
    return date[0].is_number and not all(re.fullmatch(r"\d{4,5}([.,]0+)?|\d{8}", cell) for cell in cells)


def _find_numeric_time_columns(columns: list[Column], named_only: bool) -> list[Column]:
    """Numbers are times if their header says so. Without any other time, Unix time is detected by magnitude."""
    numeric = [each for each in columns if each.is_number and not (each.header.unit or each.header.tags & _VALUE_TAGS)]
    candidates = [each for each in numeric if np.mean(list(map(is_numeric_timestamp, each.sampled_cells))) >= 0.8]
    zoned = [column for column in candidates if find_zone_name(column.header.text)]
    time_tags = Tag.TIME if named_only else Tag.TIME | START_OR_END | Tag.RECORDED
    named = [column for column in candidates if column.header.has_tag(time_tags) or column in zoned]
    if named_only:
        return [column for column in named if not is_duration_header(column.header)]
    named = [column for column in candidates if column in named or "at" in column.header.words]
    varied = [column for column in candidates if len(set(column.values)) > 1 or len(column.values) == 1]
    unix = [column for column in varied if len(column.values[0].partition(".")[0]) >= 8]
    return named or unix or [column for column in varied if column.index == 0]


def _find_date_part_columns(columns: list[Column]) -> list[tuple[Column, ...]]:
    names = {column: " ".join(column.header.words) for column in columns if column.is_integer}
    parts = tuple(column for pattern in _DATE_PARTS for column, name in names.items() if re.fullmatch(pattern, name))
    return [parts] if len(parts) == 3 else []


def _is_numeric_clock_column(column: Column) -> bool:
    header = column.header
    if not header.has_tag(Tag.TIME | START_OR_END) or header.has_tag(_VALUE_TAGS) or is_duration_header(header):
        return False
    is_clock = all(re.fullmatch(r"([01]?\d|2[0-4])\.?[0-5]\d|[0-5]?\d", cell) for cell in column.sampled_cells)
    return is_clock and any(len(cell) >= 4 for cell in column.values)


def _score_date_match(
    date: Column, clock: Column, days: list[tuple[Column, ...]], clocks: list[Column]
) -> tuple[int, ...]:
    """Return a sort key that is higher for the date to which `clock` more likely belongs."""
    same_end = clock.header.tags & START_OR_END == date.header.tags & START_OR_END
    shared_words = len(set(clock.header.words) & set(date.header.words))
    same_position = len(days) == len(clocks) and days[clocks.index(clock)][0] is date
    is_event_time = not date.header.has_tag(Tag.RECORDED)
    distance = clock.index - date.index
    return is_event_time, same_end, shared_words, same_position, distance > 0, -abs(distance)


def _build_clock_field(date: tuple[Column, ...], clock: Column) -> TimeField:
    return TimeField(date, clock, "digits" if clock.is_number else "clock")


def _build_period_field(date: tuple[Column, ...], column: Column) -> TimeField | None:
    """Return None unless `column` numbers the intervals of each day."""
    numbers = column.integers[np.isfinite(column.integers)]
    if not column.is_integer or column.header.unit or len(numbers) < 2 or numbers.max() > 300:
        return None
    days = set(zip(*(part.cells for part in date), strict=True))
    is_named = any(map(PERIOD_WORD.fullmatch, column.header.words)) and not is_duration_header(column.header)
    is_sequential = np.mean(np.isin(np.diff(numbers), (-1, 0, 1))) > 0.8 and len(set(numbers)) > 1
    if not is_sequential or len(days) * 2 > len(numbers) or not (is_named or (numbers.min() <= 1 and len(days) > 1)):
        return None
    first = 0 if numbers.min() == 0 else 1
    count = next(count for count in INTERVALS_PER_DAY if numbers.max() <= count + count // 24)
    return TimeField(date, column, "period", DAY_S // count, first)


def _attach_zone(field: TimeField, sheet: Sheet) -> TimeField:
    """A zone in the header outranks a column of zones, which outranks the preamble."""
    name = next(filter(None, (find_zone_name(column.header.text) for column in field.columns)), "")
    zones = [] if name else [column for column in sheet.columns if is_zone_column(column)]
    zone = min(zones, key=lambda zone: abs(zone.index - field.columns[-1].index - 0.5), default=None)
    name = find_zone_name(zone.values[0]) if zone else name
    if not name and get_field_tags(field) & Tag.END:  # a zone that every start's header names holds for the end too
        names = {find_zone_name(each.header.text) for each in sheet.columns if each.header.has_tag(Tag.START)}
        name = names.pop() if len(names) == 1 else ""
    return replace(field, zone_name=name or find_preamble_zone(sheet.preamble), zone=zone)
