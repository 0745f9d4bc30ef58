"""Formats tomorrow's total as CSV and as sentences."""

from fedgame_coordinator.totals.schema import DayTotal, Total, TotalInterval
from fedgame_edge.outputs import escape_csv_cell
from fedgame_edge.outputs.text_formatting import format_amount, format_count
from fedgame_edge.util.serialization import list_keys, to_primitive

MAX_LISTED_NAMES = 10  # the JSON has all of them
_NAME_COLUMNS = ("late", "missing", "broken_meter", "wrong_clock")  # keys of `DayTotal`


def format_csv(total: Total) -> str:
    """Return one row for each interval of tomorrow. The fleet's rows have an empty group."""
    day = to_primitive(total.tomorrow)
    names = [escape_csv_cell(text) if (text := format_names(day[key])) else "" for key in _NAME_COLUMNS]
    rows = ([total.group or "", *to_primitive(interval).values(), *names] for interval in total.tomorrow.intervals)
    header = ["group", *list_keys(TotalInterval), *_NAME_COLUMNS]
    return "".join(",".join(map(str, row)) + "\n" for row in (header, *rows))


def format_names(names: list[str]) -> str:
    omitted_count = len(names) - MAX_LISTED_NAMES
    return "; ".join(names[:MAX_LISTED_NAMES]) + (f"; and {omitted_count:,} more" if omitted_count > 0 else "")


def list_caveats(day: DayTotal) -> list[str]:
    """Return one sentence for each kind of site that makes the total less reliable."""
    estimate = f"; {format_amount(day.estimated_kwh)} kWh past its end repeat its last day" if day.estimated_kwh else ""
    part = f", and {format_amount(day.broken_meter_kwh)} kWh of the total" if day.broken_meter_kwh else ""
    return _format_causes(
        (day.late, f"Late, and in the total with an older forecast{estimate}"),
        (day.missing, "Not in the total, for lack of a forecast"),
        (day.broken_meter, f"With a broken meter{part}"),
        (day.wrong_clock, "With a wrong clock, so that the latest forecast was refused"),
    )


def list_risk_caveats(day: DayTotal) -> list[str]:
    """Return one sentence for each kind of site whose risk is unknown or unreliable, whether it is listed or not."""
    caveats = _format_causes(
        (day.missing, "Not assessed, for lack of a forecast"),
        (day.late, "Late, so that any risk is outdated or missing"),
        (day.broken_meter, "With a broken meter, so that any risk is unreliable"),
    )
    if day.mean_only_stations:
        caveats.append(
            f"Not assessed, for sharing only means ({format_count(day.mean_only_stations, 'site')}): each needs an "
            "upgrade or a new consent, which `status` on its gateway explains"
        )
    return caveats


def _format_causes(*causes: tuple[list[str], str]) -> list[str]:
    return [f"{cause} ({format_count(len(names), 'site')}): {format_names(names)}" for names, cause in causes if names]
