"""Reshapes a table to the long format: one row for each time, and one time in each cell."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np

from fedgame_edge.ingest.tabular.decoding import Row
from fedgame_edge.ingest.tabular.headers import STATION_TAGS, Tag
from fedgame_edge.ingest.tabular.table_detection import Sheet
from fedgame_edge.ingest.tabular.time_zones import find_zone_name
from fedgame_edge.ingest.tabular.value_types import MIDNIGHT, MISSING_VALUES, Column, ValueType, split_range
from fedgame_edge.util.errors import InputError

INTERVALS_PER_DAY = (24, 48, 96, 144, 288)
_CLOCK_IN_HEADER = re.compile(r"(?<![\d:])(\d\d?)[:.h](\d\d)(?::00)?(?: ?([ap])m)?", re.IGNORECASE)
_NUMBERED_HEADER = re.compile(
    r"(?:(h|hh|he|hr|hour(?: ending)?|hora|heure|stunde|sp|period|qh|interval)|p|q|kwh?)?[ _]?"
    r"(?:\d\d?h? ?- ?)?(\d{1,3})([ab*]?)h?(?: ?[(\[].*)?",
    re.IGNORECASE,
)


def reshape_to_long_format(sheet: Sheet) -> Sheet:
    for column in sheet.columns:
        if column.value_type is ValueType.RANGE:
            return _split_range_column(sheet, column)
    dates = [column for column in sheet.columns if _is_date_column(column)]
    if not dates or any(column.value_type is ValueType.CLOCK for column in sheet.columns):
        return sheet
    if not sheet.original_headers and sum(column.is_number for column in sheet.columns) >= INTERVALS_PER_DAY[0]:
        raise InputError(
            "it has many values for each day, and no header that labels them:"
            " add one that gives each column's clock time, as in Date,00:00,00:30"
        )
    if clocks := _find_clock_headers(sheet.columns):
        first, *_, last = clocks.values()
        are_ranges = any(len(column.header.text) <= 80 and split_range(column.header.text) for column in clocks)
        is_end_labeled = first != "00:00" and last in ("24:00", "23:59") and not are_ranges
        return _unpivot_days(sheet, dates[0], clocks, "End time" if is_end_labeled else "Start time")
    periods = _find_numbered_headers(sheet.columns)
    return _unpivot_days(sheet, dates[0], periods, "Period") if periods else sheet


def _is_date_column(column: Column) -> bool:
    if column.value_type is ValueType.DATETIME:  # spreadsheets export a date with the time 00:00
        return all(map(MIDNIGHT.search, column.values))
    return column.value_type is ValueType.DATE or (column.is_integer and column.header.has_tag(Tag.TIME))


def _split_range_column(sheet: Sheet, column: Column) -> Sheet:
    index = column.index

    def split_rows(rows: Iterable[Row]) -> Iterator[Row]:
        for line, cells in rows:
            start, end = split_range(cells[index]) or (cells[index], "")
            yield line, [*cells[:index], start, end, *cells[index + 1 :]]

    suffix = "".join(re.findall(r"\(\w+/\w+\)$", column.values[0]))
    zone = _format_zone(column.header.text) or _format_zone(suffix)
    headers = [*sheet.headers[:index], f"Start{zone}", f"End{zone}", *sheet.headers[index + 1 :]]
    return replace(sheet, headers=headers, transforms=[*sheet.transforms, split_rows])


def _find_clock_headers(columns: list[Column]) -> dict[Column, str]:
    """Return the clock time in each column's header, if at least 12 columns have one."""
    clocks = {}
    for column in columns:
        clock = _CLOCK_IN_HEADER.search(column.header.text)
        if clock and column.value_type in (ValueType.NUMBER, ValueType.EMPTY):
            hour = int(clock[1]) % 12 + 12 * (clock[3].lower() == "p") if clock[3] else int(clock[1])
            clocks[column] = f"{hour:02}:{clock[2]}"
    if len(clocks) < 12:
        return {}
    last = list(clocks)[-1]
    if clocks[last] == "00:00":
        clocks[last] = "24:00"
    return clocks


def _find_numbered_headers(columns: list[Column]) -> dict[Column, str]:
    """Find columns numbered 1 to 24, 48 or 96. The repeated DST hour comes last, or is marked as in 3A and 3B."""
    matches = {column: match for column in columns if (match := _NUMBERED_HEADER.fullmatch(column.header.text))}
    numbers = list(dict.fromkeys(int(match[2]) for match in matches.values()))
    in_order = len(numbers) > 1 and numbers[0] <= 1 and np.all(np.diff(numbers) == 1)
    if in_order and any(len(numbers) in (count, count + count // 24) for count in INTERVALS_PER_DAY):
        return {column: str(int(match[2])) for column, match in matches.items()}
    if sum(bool(match[1]) for match in matches.values()) >= 12:
        raise InputError(f"its {len(matches)} numbered columns are not a day: name each by its clock time, as 00:30")
    return {}


def _unpivot_days(sheet: Sheet, date: Column, intervals: dict[Column, str], clock_header: str) -> Sheet:
    """Convert one row for each day to one for each interval. This settlement format holds energy by default."""
    others = [column for column in sheet.columns if column is not date and column not in intervals]
    names = [column for column in others if column.is_text or column.header.has_tag(STATION_TAGS)]
    units = {column.header.unit for column in intervals} - {None}
    value_header = f"Energy ({units.pop()})" if len(units) == 1 else "Energy"

    def unpivot_rows(rows: Iterable[Row]) -> Iterator[Row]:
        for line, cells in rows:
            shared = [cells[date.index], *(cells[column.index] for column in names)]
            for column, clock in intervals.items():
                if cells[column.index].lower() not in MISSING_VALUES:
                    yield line, [*shared, clock, cells[column.index]]

    date_header = f"Date{_format_zone(date.header.text)}"
    headers = [date_header, *(column.header.text for column in names), clock_header, value_header]
    return replace(sheet, headers=headers, transforms=[*sheet.transforms, unpivot_rows])


def _format_zone(text: str) -> str:
    return f" ({name})" if (name := find_zone_name(text)) else ""
