"""Parses the cells of a table as times and numbers, with the formats inferred from the whole table."""

import contextlib
import math
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from datetime import timedelta, timezone
from functools import cache
from typing import Literal

import numpy as np

from fedgame_edge.ingest.tabular import time_zones, value_types
from fedgame_edge.ingest.tabular.decoding import Row
from fedgame_edge.ingest.tabular.headers import POWER_UNITS, UNITS
from fedgame_edge.ingest.tabular.read_options import AmbiguousError, Choice, ReadOptions
from fedgame_edge.ingest.tabular.table_detection import Sheet
from fedgame_edge.ingest.tabular.timestamps import DateOrder, Timestamp, detect_date_order, parse_time, parse_time_s
from fedgame_edge.ingest.tabular.value_types import MISSING_VALUES, Column, ValueType, detect_decimal_mark
from fedgame_edge.timeseries.calendar import find_zone
from fedgame_edge.timeseries.load_series import DAY_S
from fedgame_edge.timeseries.resampling import EARLIEST_S, LATEST_S, Floats
from fedgame_edge.util.errors import InputError

_CLOCK_SUFFIX = re.compile(r"[ T,]+\d\d?:\d\d.*")
_MAX_MIDNIGHT_STEP_S = 3 * 3600


@dataclass(frozen=True)
class TimeField:
    """A timestamp, which may span several columns."""

    dates: tuple[Column, ...]  # one, or a year, a month and a day
    clock: Column | None = None
    clock_form: Literal["clock", "digits", "period"] = "clock"  # 14:40; 14.40 or 1440; the day's 30th half hour
    period_s: int = 0
    first_period: int = 1
    zone_name: str = ""  # as the header or the preamble states it
    zone: Column | None = None
    is_end_labeled: bool = False  # it labels an interval's end, and there is no start column
    midnight_ends_day: bool = False  # 00:00 is the last time of its date

    @property
    def columns(self) -> tuple[Column, ...]:
        return (*self.dates, self.clock) if self.clock else self.dates

    @property
    def reference(self) -> str:
        return "+".join(column.reference for column in self.columns)

    def parse_period(self, cells: list[str]) -> int:
        """The repeated DST hour may have a suffix, as in 3A and 3B."""
        return int(cells[self.columns[-1].index].rstrip("ABab*"))

    def get_text(self, cells: list[str]) -> str:
        date = cells[self.dates[0].index]
        if len(self.dates) > 1:
            date = "-".join(cells[column.index] for column in self.dates)
        if self.clock is None or self.clock_form == "period":
            return date
        clock = cells[self.clock.index]
        if not clock or not date:
            return ""
        if self.clock_form == "digits":
            digits = clock.replace(".", "").zfill(4)
            clock = f"{digits[:-2]}:{digits[-2:]}"
        if len(date) == 5 and date.isdigit():  # a spreadsheet's day number
            date = str(np.datetime64("1899-12-30") + np.timedelta64(int(date), "D"))
        return f"{_CLOCK_SUFFIX.sub('', date) if ':' in date else date} {clock}"


class RowParser:
    """Holds a table, its read options, and its inferred date order and decimal mark.

    `written_s` is the time at which a log's last row was written, if known.
    """

    def __init__(self, sheet: Sheet, options: ReadOptions, written_s: float | None = None) -> None:
        self.clock = time_zones.WallClock(find_zone(options.timezone) if options.timezone else None)
        self.date_order = options.date_order
        self.decimal = options.decimal
        self.sheet, self.options = sheet, options
        self._written_s = written_s
        self._date_columns = [column for column in sheet.columns if column.has_dates]
        numeric = [column for column in sheet.columns if column.value_type in (ValueType.NUMBER, ValueType.EMPTY)]
        self._numeric_columns = sorted(numeric, key=lambda each: (not each.header.unit, each.header.is_other_quantity))
        self._ambiguous_date = ""
        self._ambiguous_numbers: dict[Column, str] = {}
        self.get_sample_numbers = cache(self._parse_sample_numbers)
        self.get_sample_times_s = cache(self._parse_sample_times_s)
        self._get_last_periods = cache(self._find_last_periods)
        for column in self._numeric_columns:
            self._detect_decimal_mark(sheet.sample, [column])
        self.detect_formats(sheet.iterate_rows())

    def detect_formats(self, rows: Iterable[Row]) -> None:
        """Scan `rows` until the date order and decimal mark are known. A later contradicting row fails to parse."""
        dated = [each for each in self._date_columns if not all(cell[:4].isdigit() for cell in each.sampled_cells)]
        for row in rows:
            if self.decimal and (self.date_order or not dated):
                return
            self._detect_decimal_mark([row], self._numeric_columns)
            for column in () if self.date_order else dated:
                detected = detect_date_order(row[1][column.index])
                if detected == "either":
                    self._ambiguous_date = self._ambiguous_date or f"line {row[0]}: {row[1][column.index]!r}"
                elif detected:
                    self.date_order = detected

    def _detect_decimal_mark(self, rows: list[Row], columns: list[Column]) -> None:
        for line, cells in rows:
            for column in columns:
                if self.decimal:
                    return
                cell = cells[column.index]
                detected = None if not cell or cell.isdigit() else detect_decimal_mark(cell)
                if detected != "either":
                    self.decimal = detected
                elif "," in cell or self.sheet.table.separator == ";":
                    self._ambiguous_numbers.setdefault(column, f"line {line}: {cell!r}")

    def resolve_date_order(self, fields: list[TimeField], rows: list[Row], near_s: float | None = None) -> None:
        """If no date determines the order, infer it from rows that cross midnight or end near `near_s`."""
        if self.date_order or not self._ambiguous_date:
            return
        orders: list[DateOrder] = ["dmy", "mdy"]
        plausible = [order for order in orders if _is_plausible_order(order, fields, rows, near_s or self._written_s)]
        if len(plausible) != 1:
            choices = [Choice("day first", {"date_order": "dmy"}), Choice("month first", {"date_order": "mdy"})]
            raise AmbiguousError(f"{self._ambiguous_date} could be day or month first, like every date here", choices)
        self.date_order = plausible[0]

    def parse_first_timestamp(self, field: TimeField) -> Timestamp:
        """A date that is joined with a clock column loses its own clock time and offset."""
        for row in self.sheet.sample_cells:
            with contextlib.suppress(ValueError):
                return parse_time(field.get_text(row), self.date_order or "dmy")
        return Timestamp(0, False)

    def resolve_standard_time(self, field: TimeField) -> None:
        """Decide whether a name such as EST is a fixed offset or the region's wall clock. Raises AmbiguousError.

        The rows decide if they cover a DST transition or also use a name such as EDT. Otherwise the site's zone does.
        """
        first, clock = self.parse_first_timestamp(field), self.clock
        name = first.zone_name or field.zone_name
        if first.is_utc or not time_zones.STANDARD_TIME_NAME.fullmatch(name):
            return
        region = time_zones.resolve_zone(name, None)
        offsets = time_zones.get_offsets(region)
        if min(time_zones.get_offsets(clock.get_zone(name))) != min(offsets):  # such as CST in Shanghai
            return
        fixed = clock.named_zones[name] = timezone(min(offsets))
        values = [column.index for column in self._numeric_columns if column not in field.columns]
        rows = self.sheet.iterate_rows()  # without placeholder rows, which some files have for a skipped hour
        rows = (row for row in rows if any(row[1][index].lower() not in MISSING_VALUES for index in values))
        times_s = np.fromiter((row[2] for row in read_timed_rows(self, rows, [field], Counter(), True)), float)
        # Numbered periods gain or lose their hour at the end of the day.
        has_dst = time_zones.detect_dst(times_s, region, 26 if field.clock_form == "period" else 4)
        has_daylight_name = any(map(time_zones.DAYLIGHT_TIME_NAME.fullmatch, clock.named_zones))
        clock.is_name_constant = bool(has_dst) and not has_daylight_name
        has_dst = has_daylight_name or has_dst
        site_offsets = time_zones.get_offsets(clock.zone) if clock.zone else []
        if has_dst is None and site_offsets in (offsets, time_zones.get_offsets(fixed)):
            has_dst = site_offsets == offsets
        if has_dst is None and any(time_zones.is_dst(region, 3600 * hour) for hour in np.unique(times_s // 3600)):
            fixed_name = f"Etc/GMT{-min(offsets) // timedelta(hours=1):+}"
            choices = [Choice(f"{fixed} all year", {"timezone": fixed_name})]
            choices.append(Choice("with daylight saving", {"timezone": str(region)}))
            raise AmbiguousError(f"its times are in {name}, which could be with or without daylight saving", choices)
        if has_dst is not False:
            clock.named_zones[name] = clock.zone if clock.zone and site_offsets == offsets else region
        self.get_sample_times_s.cache_clear()

    def require_unambiguous_numbers(self, columns: Iterable[Column]) -> None:
        ambiguous = [self._ambiguous_numbers[column] for column in columns if column in self._ambiguous_numbers]
        if ambiguous and not self.decimal:
            choices = [Choice(f"a decimal {mark}", {"decimal": mark}) for mark in ("point", "comma")]
            raise AmbiguousError(f"{ambiguous[0]} could be thousands or decimals, like every number here", choices)

    def parse_time_s(self, cells: list[str], field: TimeField, days_later: int = 0) -> tuple[float, float] | None:
        """Return the result of `WallClock.to_utc_s`, or None for no date or one out of range. Raises ValueError."""
        text = field.get_text(cells)
        if not text[:1].isdigit():
            is_note = text[:1] == "#" or sum(map(bool, cells)) == 1
            if is_note or not any(map(str.isdigit, text)):
                return None
        timestamp = parse_time(text, self.date_order or "dmy")
        if not EARLIEST_S <= timestamp.seconds < LATEST_S:
            return None
        if days_later or (field.midnight_ends_day and timestamp.seconds % DAY_S == 0):
            timestamp = timestamp._replace(seconds=timestamp.seconds + DAY_S)
        if field.zone and not timestamp.is_utc and not timestamp.zone_name:
            timestamp = timestamp._replace(zone_name=time_zones.find_zone_name(cells[field.zone.index]))
        if not field.clock or field.clock_form != "period":
            return self.clock.to_utc_s(timestamp, field.zone_name, field.is_end_labeled)
        since_midnight_s = (field.parse_period(cells) - field.first_period) * field.period_s
        if field.first_period == 0 or self._get_last_periods(field).get(text) == DAY_S // field.period_s:
            timestamp = timestamp._replace(seconds=timestamp.seconds + since_midnight_s)
            return self.clock.to_utc_s(timestamp, field.zone_name)
        return self.clock.to_utc_s(timestamp, field.zone_name)[0] + since_midnight_s, 0

    def _find_last_periods(self, field: TimeField) -> dict[str, int]:
        """On a DST transition day, periods up to 24 follow the wall clock, and up to 23 or 25 count hours."""
        last: dict[str, int] = {}
        for _, cells in self.sheet.iterate_rows():
            with contextlib.suppress(ValueError):
                date = field.get_text(cells)
                last[date] = max(last.get(date, 0), field.parse_period(cells))
        return last

    def parse_number(self, cell: str, unit: str | None = None) -> float:
        """Return the value in `unit`, converting a cell with its own unit, such as "900 W". Raises ValueError."""
        if not cell:
            return math.nan
        if self.decimal != "comma" or "." not in cell:
            try:
                return float(cell.replace(",", ".") if self.decimal == "comma" else cell)
            except ValueError:
                pass
        value = value_types.parse_number(cell, self.decimal or "point")
        _, cell_unit = value_types.split_number(cell) or ("", "")
        if not cell_unit:
            return value
        if unit is None or (cell_unit in POWER_UNITS) != (unit in POWER_UNITS):
            raise ValueError(f"{cell!r:.40} is not in the unit of its column")
        return value * UNITS[cell_unit] / UNITS[unit]

    def map_sample(self, parse_row: Callable[[list[str]], float]) -> Floats:
        """Parse each sample row, with NaN for failures. This does not change `clock.assumed_utc`."""
        assumed_utc = self.clock.assumed_utc
        values = np.full(len(self.sheet.sample_cells), math.nan)
        for index, row in enumerate(self.sheet.sample_cells):
            with contextlib.suppress(ValueError):
                values[index] = parse_row(row)
        self.clock.assumed_utc = assumed_utc
        return np.where(np.isfinite(values), values, math.nan)

    def _parse_sample_numbers(self, column: Column) -> Floats:
        decimal = self.decimal or ("comma" if "comma" in map(detect_decimal_mark, column.sampled_cells) else "point")
        return self.map_sample(lambda row: value_types.parse_number(row[column.index], decimal))

    def _parse_sample_times_s(self, field: TimeField) -> Floats:
        return self.map_sample(lambda row: (self.parse_time_s(row, field) or (math.nan, 0))[0])

    def compute_sample_steps_s(self, field: TimeField) -> Floats:
        """Return the differences between the sample's distinct times, in order of time."""
        times_s = self.get_sample_times_s(field)
        return np.diff(np.unique(times_s[np.isfinite(times_s)]))


def _is_plausible_order(order: DateOrder, fields: list[TimeField], rows: list[Row], near_s: float | None) -> bool:
    for field in fields:
        times_s = list(filter(None, (parse_time_s(field.get_text(cells), order) for _, cells in rows)))
        sorted_s = np.unique(times_s)
        changes_day = np.diff(sorted_s // DAY_S) > 0
        if np.any(changes_day & (np.diff(sorted_s) <= _MAX_MIDNIGHT_STEP_S)):
            return True
        if times_s and near_s and abs(times_s[-1] - near_s) < 2 * DAY_S:
            return True
    return False


def read_timed_rows(
    parser: RowParser, rows: Iterable[Row], fields: Sequence[TimeField], skipped: Counter[str], lenient: bool
) -> Iterator[tuple[int, list[str], float, float]]:
    """Yield each row's line number, cells, time and DST fold offset (see `WallClock.to_utc_s`).

    The time is that of the first of `fields`, or else of the last. Rows without a time are counted in `skipped`. Unless
    `lenient`, many such rows raise InputError.
    """
    width = len(parser.sheet.headers)
    first_error = ""
    timed_count = invalid_count = blank_count = 0
    for line, row in rows:
        try:
            parsed_time = parser.parse_time_s(row, fields[0]) or parser.parse_time_s(row, fields[-1])
            blank_count += parsed_time is None
        except ValueError as error:
            parsed_time = None
            first_error = first_error or f"line {line}: {error}"
            invalid_count += 1
        if parsed_time is None:
            if not lenient and parser.sheet.is_other_header_row(row):
                raise InputError(f"line {line} starts a table with other headers: save each table as a file of its own")
        elif len(row) > width and any(row[width:]):
            reject_row(line, f"it has {len(row)} cells under {width} headers", skipped, lenient)
        else:
            timed_count += 1
            yield line, row, parsed_time[0], parsed_time[1]

    skipped.update({"an impossible date": invalid_count, "no usable time": blank_count})
    if not lenient and invalid_count > (max(1, 0.02 * timed_count) if timed_count else 0):
        raise InputError(f"{first_error}, and {invalid_count:,} rows have an invalid time")
    if not lenient and blank_count > max(10, timed_count):
        raise InputError(f"most of its rows have no time under {fields[0].reference!r}")


def reject_row(line: int, reason: str, skipped: Counter[str], lenient: bool) -> None:
    if not lenient:
        raise InputError(f"line {line}: {reason}")
    skipped[reason] += 1
