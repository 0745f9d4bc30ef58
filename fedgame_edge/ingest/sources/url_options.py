"""Parses the read options in the URL of a followed log or a signal, and describes errors in terms of them."""

import re
from collections.abc import Mapping
from typing import Any
from urllib.parse import quote, urlencode

from fedgame_edge.ingest.tabular import read_options
from fedgame_edge.ingest.tabular.headers import UNITS
from fedgame_edge.ingest.tabular.read_options import AmbiguousError, Choice, ReadOptions
from fedgame_edge.ingest.tabular.time_zones import WallClock
from fedgame_edge.ingest.tabular.timestamps import UNIT_S
from fedgame_edge.timeseries.calendar import find_zone
from fedgame_edge.transport.url import Url
from fedgame_edge.util.errors import InputError

_ABSENT = "\0"
_CHOICES = {"date_order": ("dmy", "mdy", "ymd"), "decimal": ("point", "comma"), "duration_unit": tuple(UNIT_S)}
_LOG_CHOICES = _CHOICES | {"unit": tuple(UNITS), "counts": ("total", "interval")}
_LOG_NAMES = {"date_order": "dates", "duration_unit": "durations"}
SIGNAL_COLUMN_ROLES = ("time", "start", "end", "duration", "value")
SIGNAL_OPTION_NAMES = ("timezone", "series", *SIGNAL_COLUMN_ROLES, *_CHOICES)


def require_timezone(clock: WallClock) -> None:
    if clock.assumed_utc:
        raise InputError("its timestamps have no UTC offset, and the station has no time zone", code="timezone_needed")


def parse_log_options(url: Url, timezone: str) -> ReadOptions:
    zone = url.pop_option("timezone", timezone)
    columns = {
        role: header for role in read_options.COLUMN_ROLES if (header := url.pop_option(role, _ABSENT)) != _ABSENT
    }
    values: dict[str, Any] = {
        name: url.pop_option(_LOG_NAMES.get(name, name), "", choices) or None for name, choices in _LOG_CHOICES.items()
    }
    return ReadOptions(str(find_zone(zone)) if zone else None, columns=columns, **values)


def format_options_key(options: ReadOptions) -> str:
    """Return a key that changes whenever the options do. Checkpoints store it, so its format is fixed."""
    settings = (options.timezone, options.unit, options.date_order, options.decimal, options.duration_unit)
    columns = (f"{role}={header.casefold()}" for role, header in sorted(options.columns.items()))
    return " ".join(filter(None, (*settings, options.counts, *columns))) or "defaults"


def describe_log_error(error: InputError | OSError) -> tuple[str, str]:
    """Return the problem of a followed log, and its remedy."""
    if isinstance(error, OSError):
        return error.strerror or str(error), "Check the path, and that the station may read the file."
    if error.code == "timezone_needed":
        return str(error), "Set the site's time zone, or add one to the source's URL, as in ?timezone=Europe/London."
    if isinstance(error, AmbiguousError) and error.choices:
        fixes = (f"{_format_query(each, _LOG_NAMES, safe='+')} for {each.description}" for each in error.choices[:4])
        return error.cause, f"Add to the source's URL: {'; or '.join(fixes)}. The log is then read again."
    remedy = "Check the log with `import FILE --dry-run`. A URL names a column as in ?time=HEADER&power=HEADER."
    return str(error), remedy


def _format_query(choice: Choice, names: Mapping[str, str], safe: str = "") -> str:
    options = {names.get(name, name): value for name, value in choice.changes.items() if name != "columns"}
    return "?" + urlencode(options | choice.changes.get("columns", {}), safe=safe, quote_via=quote)


def parse_signal_options(query: Mapping[str, str]) -> ReadOptions:
    values: dict[str, Any] = {name: query[name] for name in _CHOICES if name in query}
    for name, choice in values.items():
        if choice not in _CHOICES[name]:
            raise InputError(f"`{name}` must be one of {', '.join(_CHOICES[name])}, got {choice!r:.40}")
    timezone = find_zone(query["timezone"]).key if query.get("timezone") else None
    columns = {role: query[role] for role in SIGNAL_COLUMN_ROLES if role in query}
    return ReadOptions(timezone, columns=columns, series=query.get("series"), **values)


def describe_signal_error(error: InputError) -> str:
    """Return the message of `error` with URL options in place of command-line flags."""
    if isinstance(error, AmbiguousError) and error.choices:
        return f"{error.cause}: give {' or '.join(_format_query(choice, {}) for choice in error.choices[:4])}"
    text = re.sub(r"--column(?: (?=\w+=)|(: ))", lambda match: "" if match[1] else "?", str(error))
    return re.sub(r"--(timezone|series) ?", r"?\1=", text).replace("=DATE+TIME", "=DATE%2BTIME")
