"""Parses numbers, and infers the type of a cell or a column from its content.

Whether `1,234` has a thousands separator or a decimal comma is decided once, for the whole file.
"""

import math
import re
import unicodedata
from collections import Counter
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import cached_property, lru_cache
from typing import Literal, get_args

import numpy as np

from fedgame_edge.ingest.tabular import timestamps
from fedgame_edge.ingest.tabular.headers import Header
from fedgame_edge.timeseries.resampling import EARLIEST_S, LATEST_S, Floats

DecimalMark = Literal["point", "comma"]
MISSING_VALUES = frozenset(
    {"", "-", "--", "---", "?", "na", "n/a", "n.a.", "nan", "null", "none", "nil", "\\n", "undefined"}
    | {"unknown", "unavailable", "missing", "no data", "n/e", "#n/a", "#nv", "\u2013", "\u2014"}
)
_SPACES = str.maketrans({**dict.fromkeys(" '\u2019\u00a0\u202f\u2009\x00"), "\u2212": "-"})
_AMBIGUOUS_NUMBER = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")
_GROUPED = {
    mark: re.compile(rf"[-+]?[1-9]\d{{0,2}}(?:[{mark}]\d{{2,3}})*[{mark}]\d{{3}}(?:[^{mark}\d]\d*)?") for mark in ".,"
}
_OTHER_SYMBOL = re.compile(r"[€$£¥%]|/[kM]Wh|°[CF]?|(?<![a-z])(kr\.?|zł|ct|EUR|USD|GBP|CHF|[NSD][OEK]K)(?![a-z])")
_ACCOUNTING_NEGATIVE = re.compile(r"^(?:\(([\d.,]+)\)|([\d.,]+)-)$")
_NUMBER = re.compile(r"([-+]?(?:[.,]?\d[\d.,]*(?:e[-+]?\d+)?|inf(?:inity)?))\*?([km]?wh?)?", re.IGNORECASE)
_DATE_ORDERS = get_args(timestamps.DateOrder)
TYPE_SAMPLE_CELLS = 40
MIDNIGHT = re.compile(r"[ T]0?0:00(:00(\.0+)?)?$")
CLOCK = re.compile(r"([01]?\d|2[0-4]):\d\d(:\d\d([.,]\d+)?)?\s*([ap]\.?m\.?)?\s*(z|uhr|[-+]\d\d(:?00|:?30)?)?", re.I)
_DATE = re.compile(
    r"\d{4}\D{1,2}\d\d?\D{1,2}\d|\d[-/.] ?\d\d?[-/.] ?\d\d|\d{8}[T:]\d|^\d{8} \d|/Date\("
    r"|[^\W\d]{3}\W{1,2}\d\d?\D.*\d\d|\d\W{0,2}(de )?[^\W\d]{3,}\W{0,2}(de )?\d\d"
)
_RANGE = re.compile(
    r"(.*\d:\d\d(?: ?[ap]m)?(?: ?\([a-z]+\))?)(?: ?[-\u2013~] ?| to |/)((?:\d+[-/.]\d+[-/.]\d+[ T])?\d\d?:\d\d.*)", re.I
)


def split_number(cell: str) -> tuple[str, str] | None:
    """Return the digits and any power or energy unit after them, or None if `cell` is not a number."""
    if not cell.isascii():
        cell = unicodedata.normalize("NFKC", cell)
    cell = _OTHER_SYMBOL.sub("", cell).translate(_SPACES)
    match = _NUMBER.fullmatch(_ACCOUNTING_NEGATIVE.sub(r"-\1\2", cell))
    return (match[1], (match[2] or "").lower()) if match else None


def detect_decimal_mark(cell: str) -> DecimalMark | Literal["either"] | None:
    """Return None if `cell` is no evidence of the decimal mark."""
    digits, _ = split_number(cell) or ("", "")
    point, comma = digits.rfind("."), digits.rfind(",")
    if point == comma:
        return None
    if _AMBIGUOUS_NUMBER.fullmatch(digits):
        return "either"
    last_mark = digits[max(point, comma)]
    if digits.count(last_mark) > 1:  # a thousands separator, unless this is a date or an IP address
        if not _GROUPED[last_mark].fullmatch(digits):
            return None
        return "comma" if last_mark == "." else "point"
    return "point" if last_mark == "." else "comma"


def parse_number(cell: str, decimal: DecimalMark) -> float:
    """Return NaN for a missing-value marker. Raises ValueError."""
    if cell.lower() in MISSING_VALUES:
        return math.nan
    digits, _ = split_number(cell) or ("", "")
    grouping = "," if decimal == "point" else "."
    if grouping in digits:
        if not _GROUPED[grouping].fullmatch(digits):
            raise ValueError(f"{cell!r:.40} is not a number with a decimal {decimal}")
        digits = digits.replace(grouping, "")
    try:
        return float(digits.replace(",", "."))
    except ValueError:
        raise ValueError(f"{cell!r:.40} is not a number") from None


class ValueType(Enum):
    EMPTY = auto()
    DATETIME = auto()  # a date with its clock time
    DATE = auto()
    CLOCK = auto()  # or a duration that is written like one
    RANGE = auto()  # as in 06:00 - 06:15
    DURATION = auto()
    NUMBER = auto()
    TEXT = auto()


@lru_cache(4096)
def infer_value_type(cell: str) -> ValueType:
    if cell.lower() in MISSING_VALUES:
        return ValueType.EMPTY
    if len(cell) > 80 or not any(map(str.isdigit, cell)):
        return ValueType.TEXT
    if split_range(cell):
        return ValueType.RANGE
    if _DATE.search(cell) and any(timestamps.parse_time_s(cell, order) is not None for order in _DATE_ORDERS):
        has_clock = ":" in timestamps.normalize_clock(cell) or re.search(r"\dT\d|/Date", cell)
        return ValueType.DATETIME if has_clock else ValueType.DATE
    if CLOCK.fullmatch(cell):
        return ValueType.CLOCK
    if split_number(cell):
        return ValueType.NUMBER
    return ValueType.TEXT if timestamps.parse_duration_s(cell) is None else ValueType.DURATION


def split_range(cell: str) -> tuple[str, str] | None:
    """Return the start and end of a time range, or None. The -05:00 of 2024-03-25 09:00-05:00 is an offset."""
    hours = re.fullmatch(r"([0-2]\d)\s?[-\u2013]\s?([0-2]\d)", cell)
    if hours and (int(hours[2]) - int(hours[1])) % 24 == 1:
        return f"{hours[1]}:00", f"{hours[2]}:00"
    if (interval := timestamps.split_iso_interval(cell)) or not (match := _RANGE.fullmatch(cell)):
        return interval
    start, end = match[1], re.sub(r" ?\((?![A-Z]{3,4}\)).*\)$", "", match[2])
    could_be_offset = not CLOCK.fullmatch(start) and CLOCK.fullmatch(end) and not cell[match.start(2) - 1].isspace()
    return None if could_be_offset or re.fullmatch(r"\d\d:\d\d:\d\d-0\d:[03]0", cell) else (start, end)


def compute_positive_median(values: Floats) -> float:
    """Return 0 if no value is positive."""
    return float(np.median(values[values > 0])) if np.any(values > 0) else 0


def is_numeric_timestamp(cell: str) -> bool:
    """Return whether `cell` could be Unix time, a spreadsheet's serial day, or YYYYMMDD."""
    return EARLIEST_S <= (timestamps.parse_time_s(cell, "ymd") or 0) < LATEST_S


@dataclass(eq=False)
class Column:
    index: int
    header: Header
    cells: list[str]  # of the table's first rows
    reference: str  # its name for --column: the header, or else the position, as in #3

    def __post_init__(self) -> None:
        if any(_OTHER_SYMBOL.search(cell) and infer_value_type(cell) is ValueType.NUMBER for cell in self.cells[:20]):
            self.header = replace(self.header, has_other_unit=True)

    @cached_property
    def values(self) -> list[str]:
        """The cells that are not missing."""
        return [cell for cell in self.cells if cell.lower() not in MISSING_VALUES]

    @cached_property
    def sampled_cells(self) -> list[str]:
        return self.values[:: len(self.values) // TYPE_SAMPLE_CELLS + 1]

    @cached_property
    def value_type(self) -> ValueType:
        """The most common type among the sampled cells. Other cells are handled during parsing."""
        counts = Counter(map(infer_value_type, self.sampled_cells))
        if counts[ValueType.DATETIME]:  # some writers omit the clock time at midnight
            counts[ValueType.DATETIME] += counts.pop(ValueType.DATE, 0)
        if counts[ValueType.DURATION]:
            counts[ValueType.DURATION] += counts.pop(ValueType.CLOCK, 0)
        return max(counts, key=lambda each: (counts[each], each is not ValueType.TEXT), default=ValueType.EMPTY)

    @property
    def is_number(self) -> bool:
        return self.value_type is ValueType.NUMBER

    @property
    def has_dates(self) -> bool:
        return self.value_type in (ValueType.DATETIME, ValueType.DATE)

    @property
    def is_text(self) -> bool:
        return self.value_type is ValueType.TEXT

    @cached_property
    def integers(self) -> Floats:
        """The cells that are plain digits, and NaN for the others."""
        return np.array([float(cell) if cell.isdecimal() else math.nan for cell in self.cells])

    @property
    def unit(self) -> str | None:
        """The header's unit or, if it has none, the first that a cell gives."""
        units = (number[1] for number in map(split_number, self.sampled_cells) if number and number[1])
        return self.header.unit or next(units, None)

    @property
    def is_integer(self) -> bool:
        return bool(self.values and np.count_nonzero(self.integers >= 0) >= 0.8 * len(self.values))

    @property
    def is_serial_number(self) -> bool:
        return self.is_integer and len(set(self.values)) == 1 and len(self.values[0]) >= 7

    @property
    def is_row_counter(self) -> bool:
        steps = np.diff(self.integers[np.isfinite(self.integers)])
        return bool(self.is_integer and len(steps) >= 2 and max(np.mean(steps == 1), np.mean(steps == -1)) > 0.97)
