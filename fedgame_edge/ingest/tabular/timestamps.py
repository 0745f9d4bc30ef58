"""Parses timestamps and durations as spreadsheets, databases, JavaScript and web APIs write them."""

import math
import re
import time
from collections.abc import Iterable
from contextlib import suppress
from datetime import date, datetime, timedelta
from functools import lru_cache
from typing import Literal, NamedTuple

from fedgame_edge.ingest.tabular.headers import strip_accents

DateOrder = Literal["dmy", "mdy", "ymd"]
_EPOCH = datetime(1970, 1, 1)  # noqa: DTZ001
# Prefixes of month names in western European languages.
_MONTHS = (
    *("jan|ene|gen", "feb|fev", "mar(?!di|te)|mrz|mrt|maa(?!n)", "apr|avr|abr", "may|mai|mei|mag|maj"),
    *("jun|juin|giu", "jul|juil|lug", "aug|aou|ago", "sep|set", "oct|okt|ott|out", "nov", "dec|dez|dic|des"),
)
_CLOCK = re.compile(r"(?<![\d+])(\d{1,2}):(\d\d)(?::(\d\d(?:[.,]\d+)?))?(?:\s*([ap])\.?m\b\.?)?", re.IGNORECASE)
# "14.40" and "14h40" are clocks only after a date.
_OTHER_CLOCK = re.compile(r"(?<=\d)([ ,T_]+(?:klo |kl\.? )?)(\d{1,2})[.h](\d\d)(?:\.(\d\d))?(?=$|[ Z+])")
_OFFSET = re.compile(
    r"(?:z|utc|gmt|(?:utc|gmt)?\s*([-+])(\d\d?):?(\d\d)?)(?:\s*[(\[].*[)\]]|\s+[a-z]{3,5})?", re.IGNORECASE
)
_NUMERIC_DATE = re.compile(r"(?<![\d./:-])(\d{1,2})([./-]) ?(\d{1,2})\2 ?(\d{4}|\d\d)(?!\d)")
_NUMERIC_TIMESTAMP = re.compile(r"(?:/Date\()?(\d{5}|\d{9,19})(?:[.,](\d+))?(?:(?:[-+]\d{4})?\)/)?")
_SPREADSHEET_DAYS_TO_1970 = 25_569
UNIT_S = {"ns": 1e-9, "ms": 0.001, "s": 1, "min": 60, "h": 3600, "d": 86_400}
_UNIT_WORDS = {
    "ns": "ns|nanos(econds)?",
    "ms": "ms|millis(econds)?",
    "s": r"s|se[ckg]s?|se[ckg][ou]nd\w*",
    "min": r"m|mn|mins?|minu+t\w*",
    "h": "h|hrs?|hours?|std|stunden?|heures?|horas?|ore|u|uur|uren|t|timer|tim|timmar|godz",
    "d": "d|days?|tage?|jours?|dagen",
}
_H_MM_SS = re.compile(r"(?:(\d+)(?: days?,? |d |[.:](?=\d+:\d\d:)))?(\d+):(\d\d)(?::(\d\d(?:[.,]\d+)?))?(?: ?h)?")
_ISO_DURATION = re.compile(r"(?<![^/])P(?=T?\d)(\d+D)?(T[\d.HMS]+)?(?![^/])")
_DURATION_PART = re.compile(r"(\d+(?:[.,]\d+)?) ?([a-z]+)[ ,.:]*")


class Timestamp(NamedTuple):
    seconds: float  # since 1970
    is_utc: bool  # False for a wall-clock time
    zone_name: str = ""  # such as PDT; `resolve_zone` needs the site's zone to interpret it


def detect_date_order(cell: str) -> DateOrder | Literal["either"] | None:
    """Return None if `cell` is no evidence of the date order."""
    if not (match := _NUMERIC_DATE.search(cell)):
        return None
    first, second = int(match[1]), int(match[3])
    if first == second or min(first, second) > 12:
        return None
    if first > 12 or second > 12:
        return "dmy" if first > 12 else "mdy"
    return "dmy" if match[2] == "." else "either"  # dates with dots are never month first


def normalize_clock(cell: str) -> str:
    """Rewrite a clock time such as 14.40 or 14h40 as 14:40:00."""
    return _OTHER_CLOCK.sub(lambda clock: f" {clock[2]}:{clock[3]}:{clock[4] or '00'}", cell, count=1)


def parse_time(cell: str, order: DateOrder) -> Timestamp:
    """Raises ValueError if `cell` is not a valid date, with or without a clock time."""
    if ":" not in cell:
        cell = normalize_clock(cell)
    if cell[4:5] == "-" or cell[8:9] == "T":
        try:
            iso = datetime.fromisoformat(cell)
            return Timestamp(iso.timestamp(), True) if iso.tzinfo else Timestamp((iso - _EPOCH).total_seconds(), False)
        except ValueError:
            pass
    try:
        clock = _CLOCK.search(cell, cell.find(":") - 2)  # scanning the date would take most of the time
        if not clock:
            return _parse_numeric_timestamp(cell) or Timestamp(_parse_epoch_day(cell, order) * 86_400, False)
        hour, minute, second, meridiem = clock.groups()
        seconds = float(second.replace(",", ".")) if second else 0
        if seconds >= 61:
            raise ValueError
        midnight_s, is_utc, zone_name = _parse_date_and_zone(cell[: clock.start()], cell[clock.end() :], order)
        return Timestamp(midnight_s + _parse_clock_s(hour, minute, meridiem) + seconds, is_utc, zone_name)
    except (ValueError, OverflowError):
        raise ValueError(f"{cell!r:.50} is not a date and time") from None


def parse_time_s(cell: str, order: DateOrder) -> float | None:
    """Return the seconds since 1970 on the cell's own clock, or None if it is no time."""
    with suppress(ValueError):
        return parse_time(cell, order).seconds
    return None


def _parse_numeric_timestamp(cell: str) -> Timestamp | None:
    """Parse a spreadsheet's serial day, Unix time in seconds or finer units, or YYYYMMDDhhmmss."""
    is_date_hour = re.fullmatch(r"20\d{8}", cell) and int(cell) > time.time() + 1e8  # as Unix time, years from now
    if is_date_hour or re.fullmatch(r"20\d{6}(:?\d{4}(\d\d)?)?", cell):
        return parse_time(f"{cell[:8]}T{cell[8:].lstrip(':') or '00'}", "ymd")
    if not (match := _NUMERIC_TIMESTAMP.fullmatch(cell)):
        return None
    value = float(f"{match[1]}.{match[2] or 0}")
    if len(match[1]) == 5:
        return Timestamp(round((value - _SPREADSHEET_DAYS_TO_1970) * 86_400), False)
    return Timestamp(value / 1000 ** ((len(match[1]) - 9) // 3), True)


@lru_cache(4096)
def _parse_clock_s(hour: str, minute: str, meridiem: str | None) -> int:
    if int(hour) > (12 if meridiem else 24) or int(minute) > 59:
        raise ValueError
    return (int(hour) % 12 + 12 * (meridiem.lower() == "p") if meridiem else int(hour)) * 3600 + int(minute) * 60


@lru_cache(4096)
def _parse_date_and_zone(before_clock: str, after_clock: str, order: DateOrder) -> Timestamp:
    day, rest = before_clock.removesuffix("T"), after_clock.strip().removesuffix("Uhr").strip()
    if not day:  # the clock comes first
        day, rest = rest, ""
    elif year := re.search(r"(?:^|\s)(\d{4})$", rest):  # as in "Mon Mar 25 16:24:42 UTC 2019"
        day, rest = f"{day} {year[1]}", rest[: year.start()]
    seconds = _parse_epoch_day(day, order) * 86_400
    rest = re.sub(r"^[(\[](.*)[)\]]$", r"\1", rest)
    if offset := _OFFSET.fullmatch(rest):
        offset_s = int(offset[2] or 0) * 3600 + int(offset[3] or 0) * 60
        return Timestamp(seconds + (offset_s if offset[1] == "-" else -offset_s), True)
    if rest and not re.fullmatch(r"[A-Za-z]{3,5}|[A-Za-z_]+(/[A-Za-z_-]+)+", rest):
        raise ValueError
    return Timestamp(seconds, False, rest)


@lru_cache(4096)
def _parse_epoch_day(text: str, order: DateOrder) -> int:
    numbers = re.findall(r"\d+", text)
    words = reversed(re.findall("[a-z]{3,}", strip_accents(text).lower()))  # a leading weekday may look like a month
    month = next((number for word in words for number, start in enumerate(_MONTHS, 1) if re.match(start, word)), None)
    if len(numbers) == 1 and len(numbers[0]) == 8:
        year, month, day = numbers[0][:4], int(numbers[0][4:6]), numbers[0][6:]
    elif month and len(numbers) == 2:
        year, day = numbers if len(numbers[0]) == 4 else numbers[::-1]
    else:
        fields = dict(zip("ymd" if numbers and len(numbers[0]) == 4 else order, numbers, strict=True))
        year, month, day = fields["y"], int(fields["m"]), fields["d"]
    century = 0 if len(year) > 2 else 2000 if int(year) < 69 else 1900
    return (date(century + int(year), month, int(day)) - _EPOCH.date()).days


def find_duration_unit(words: Iterable[str]) -> str | None:
    found = (unit for word in words for unit, pattern in _UNIT_WORDS.items() if re.fullmatch(pattern, word))
    return next(found, None)


def split_iso_interval(cell: str) -> tuple[str, str] | None:
    """Split ISO 8601 start/end, start/duration or duration/end. A duration in months or years is not supported."""
    first, slash, second = cell.partition("/")
    with suppress(ValueError, OverflowError):
        if slash and (match := _ISO_DURATION.search(cell)):
            edge = datetime.fromisoformat(first if match.start() else second)
            duration = timedelta(seconds=parse_duration_s(match[0]) or 0)
            return (first, str(edge + duration)) if match.start() else (str(edge - duration), second)
        if slash and "T" in first and datetime.fromisoformat(first) and datetime.fromisoformat(second):
            return first, second
    return None


def parse_duration_s(cell: str, minutes_first: bool = False) -> float | None:
    """Parse 1:30, 1:30:00, 1h 30m, 1h30 or PT1H30M. Return None for anything else, such as a plain number."""
    if clock := _H_MM_SS.fullmatch(cell):
        days, hours, minutes, seconds = clock.groups("0")
        if minutes_first and not clock[4]:
            return float(hours) * 60 + float(minutes)
        return float(days) * 86_400 + float(hours) * 3600 + float(minutes) * 60 + float(seconds.replace(",", "."))
    text = cell[:60].lower()
    text = text[1:].replace("t", "") if text.startswith("p") else text
    text = re.sub(r"(?<=\dh)(\d\d)$", r"\1m", text)
    parts = [(float(size.replace(",", ".")), find_duration_unit([word])) for size, word in _DURATION_PART.findall(text)]
    if parts and not _DURATION_PART.sub("", text) and all(unit for _, unit in parts):
        return math.fsum(number * UNIT_S[unit or "s"] for number, unit in parts)
    return None
