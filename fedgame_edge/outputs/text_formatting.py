"""Formats counts, durations and amounts for pages and commands, and locates the shared web assets."""

from pathlib import Path

WEB_DIRECTORY = Path(__file__).parent / "web"
IDLE_KW = 0.05  # a smaller power is formatted as 0.0


def format_count(count: float, noun: str) -> str:
    """Return text such as "1 day" or "1,200 days"."""
    number = f"{count:,.0f}"
    return f"{number} {noun}" if number == "1" else f"{number} {noun}s"


def format_duration(length_s: float) -> str:
    """Round down, in the largest unit that fits at least twice."""
    for unit, unit_s in (("day", 86_400), ("hour", 3600)):
        if length_s >= 2 * unit_s:
            return format_count(length_s // unit_s, unit)
    return format_count(length_s // 60, "minute")


def format_age(age_s: float) -> str:
    return "just now" if age_s < 60 else f"{format_duration(age_s)} ago"


def format_amount(value: float) -> str:
    """Format a power or an energy, with no more digits than a forecast's accuracy justifies."""
    return f"{value:z,.1f}" if abs(value) < 99.95 else f"{value:,.0f}"


def format_chance(probability: float) -> str:
    """Format a percentage, without claiming certainty."""
    return "under 1%" if probability < 0.01 else "over 99%" if probability > 0.99 else f"{probability:.0%}"
