"""Parses the times and interval lengths that a user gives in an option or a query."""

import re
from datetime import datetime, tzinfo

from fedgame_edge.util.errors import InputError


def parse_iso_time(text: str, zone: tzinfo) -> datetime:
    """Parse an ISO 8601 date or time. A value without a UTC offset is in `zone`."""
    try:
        parsed_time = datetime.fromisoformat(text)
    except ValueError:
        raise InputError(f"{text!r:.60} is not an ISO date or time, such as 2025-03-01T08:00") from None
    return parsed_time if parsed_time.tzinfo else parsed_time.replace(tzinfo=zone)


def parse_interval(text: str) -> int:
    """Return the length in seconds. A number without a unit is in minutes."""
    match = re.fullmatch(r"(\d{1,4}) ?(m|min|mins|minutes|h|hour|d|day)?", text.strip().lower())
    if match:
        seconds = int(match[1]) * {"m": 60, "h": 3600, "d": 86_400}[(match[2] or "m")[0]]
        if seconds and 86_400 % seconds == 0:
            return seconds
    raise InputError(f"{text!r} is not an interval that divides a day, such as 15min, 1h or 1d")
