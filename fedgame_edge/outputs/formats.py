"""Formats a forecast as text. Each format includes its creation time, its staleness and its warnings.

The optional `power_kw` adds the risk of exceeding that power. The backtest's files use the same column names.
"""

import json
import math
from collections.abc import Callable
from contextlib import suppress
from datetime import datetime
from functools import partial
from typing import Any, NamedTuple

from fedgame_edge.model.forecast import DayForecast, Flexibility, Forecast, Risk
from fedgame_edge.outputs.text_formatting import IDLE_KW, format_chance
from fedgame_edge.util import serialization
from fedgame_edge.util.errors import InputError
from fedgame_edge.util.time_parsing import parse_interval

QUANTILE_COLUMNS = ("quantile_P10", "quantile_P50", "quantile_P90")
INTERVAL_COLUMNS = (*QUANTILE_COLUMNS, "mean")
DAY_COLUMNS = ("kwh_mean", "kwh_P10", "kwh_P50", "kwh_P90", "peak_P10", "peak_P50", "peak_P90")
RISK_COLUMNS = ("kw", "chance", "headroom_kw")
FLEXIBILITY_FORMAT = "flexibility"
FLEXIBILITY_COLUMNS = (
    "earliest_kw",
    "latest_kw",
    "deferrable_kwh",
    "deferrable_kwh_P10",
    "deferrable_kwh_P50",
    "deferrable_kwh_P90",
)

CHART_WIDTH = 32
DEFAULT_EMHASS_STEP_MIN = 30  # the default of EMHASS's `optimization_time_step`
RISK_LABELS = {
    "contract_limit": "passing the contract limit of",
    "site_limit": "reaching the site limit of",
    "month_peak": "passing this month's peak of",
    "power": "passing",
}


class _Row(NamedTuple):
    time: datetime
    p10_kw: float
    p50_kw: float
    p90_kw: float
    mean_kw: float


def _list_rows(forecast: Forecast) -> list[_Row]:
    columns = (forecast.times, forecast.p10_kw, forecast.p50_kw, forecast.p90_kw, forecast.mean_kw)
    return [_Row(*values) for values in zip(*columns, strict=True)]


def get_day_values(day: DayForecast) -> tuple[float, ...]:
    """Return the values in the order of `DAY_COLUMNS`."""
    return day.kwh_mean, day.kwh_p10, day.kwh_p50, day.kwh_p90, day.peak_p10_kw, day.peak_p50_kw, day.peak_p90_kw


def describe_staleness(forecast: Forecast) -> str:
    if forecast.last_reading is None:
        return "stale: there is no load yet to forecast from"
    description = f"the load is known until {forecast.last_reading:%Y-%m-%d %H:%M}"
    return f"stale: {description}" if forecast.stale else description


def list_warning_codes(forecast: Forecast) -> list[str]:
    return list(dict.fromkeys(warning.code for warning in forecast.warnings))


def select_displayed_risks(forecast: Forecast, day: DayForecast, power_kw: float | None) -> dict[str, Risk]:
    """Return the risks for the table and the page. They omit `month_peak` while the month has had no load."""
    risks = forecast.risks(day, power_kw)
    return {kind: risk for kind, risk in risks.items() if kind != "month_peak" or risk.power_kw >= IDLE_KW}


def describe_day(forecast: Forecast, day: DayForecast, power_kw: float | None = None) -> list[str]:
    """Return a sentence on the day's energy and peak, then one on each risk."""
    name = "The rest of today" if day.start == forecast.times[0] else f"{day.date:%A}"
    sentences = [
        f"{name}, {day.date}: {day.kwh_mean:.1f} kWh expected (P10 {day.kwh_p10:.1f}, P50 {day.kwh_p50:.1f}, "
        f"P90 {day.kwh_p90:.1f}), with a peak of {day.peak_p50_kw:.1f} kW (P10 {day.peak_p10_kw:.1f}, "
        f"P90 {day.peak_p90_kw:.1f})."
    ]
    if (demand := day.get_demand()).peak_p90_kw != day.peak_p90_kw:
        sentences.append(
            f"With no load manager the peak would be {demand.peak_p50_kw:.1f} kW (P90 {demand.peak_p90_kw:.1f}). "
            "The risks describe that demand."
        )
    for kind, risk in select_displayed_risks(forecast, day, power_kw).items():
        sentences.append(
            f"The chance of {RISK_LABELS[kind]} {risk.power_kw:.1f} kW is {format_chance(risk.chance)}, "
            f"and the headroom is {risk.headroom_kw:.1f} kW."
        )
    return sentences


def format_table(forecast: Forecast, power_kw: float | None = None) -> str:
    """The days and the warnings come last, where a terminal still shows them after the long table."""
    lines = [
        f"Made at {forecast.made_at:%Y-%m-%d %H:%M} {forecast.made_at.tzinfo}; {describe_staleness(forecast)}",
        f"{'time':16} {'P10 kW':>9} {'P50 kW':>9} {'P90 kW':>9} {'mean kW':>9}",
    ]
    lowest_kw = min(0, *forecast.p10_kw)
    highest_kw = max(0, *forecast.p90_kw)
    cells_per_kw = (CHART_WIDTH - 1) / (highest_kw - lowest_kw or 1)
    for row in _list_rows(forecast):
        low, middle, high = (round((kw - lowest_kw) * cells_per_kw) for kw in (row.p10_kw, row.p50_kw, row.p90_kw))
        band = " " * low + "-" * (middle - low) + "o" + "-" * (high - middle)
        numbers = " ".join(f"{kw:9.2f}" for kw in row[1:])
        lines.append(f"{row.time:%Y-%m-%d %H:%M} {numbers}  |{band}")
    for day in forecast.days:
        lines += ["", "\n  ".join(describe_day(forecast, day, power_kw))]
    for sentence in map(str, forecast.warnings):
        # A warning can contain a meter name, which is untrusted input from a charger.
        lines += ["", f"Warning: {sentence if sentence.isprintable() else ascii(sentence)}"]
    return "\n".join(lines)


def format_csv(forecast: Forecast, power_kw: float | None = None) -> str:
    lines = [",".join(["time", *QUANTILE_COLUMNS, "made_at", "stale", "mean", "warnings"])]
    metadata = _format_metadata_cells(forecast)
    codes = " ".join(list_warning_codes(forecast))
    for row in _list_rows(forecast):
        lines.append(f"{row.time.isoformat()},{row.p10_kw},{row.p50_kw},{row.p90_kw},{metadata},{row.mean_kw},{codes}")
    return "\n".join(lines)


def format_days_csv(forecast: Forecast, power_kw: float | None = None) -> str:
    """The columns are fixed. Those of a risk that does not apply are empty."""

    def list_risk_columns(*kinds: str) -> list[str]:
        return [f"{kind}_{column}" for kind in kinds for column in RISK_COLUMNS]

    columns = ["date", "start", *DAY_COLUMNS, *list_risk_columns("site_limit", "month_peak", "power")]
    columns += ["made_at", "stale", "warnings", *list_risk_columns("contract_limit")]
    lines = [",".join(columns)]
    for day in forecast.days:
        cells = {"date": day.date, "start": day.start.isoformat(), "warnings": " ".join(list_warning_codes(forecast))}
        cells |= {"made_at": forecast.made_at.isoformat(), "stale": str(forecast.stale).lower()}
        values = dict(zip(DAY_COLUMNS, get_day_values(day), strict=True))
        for kind, risk in forecast.risks(day, power_kw).items():
            values |= zip(list_risk_columns(kind), risk, strict=True)
        lines.append(",".join(str(cells.get(column, values.get(column, ""))) for column in columns))
    return "\n".join(lines)


def get_flexibility_columns(flexibility: Flexibility) -> dict[str, list[float]]:
    means = flexibility.earliest_kw, flexibility.latest_kw, flexibility.deferrable_kwh
    quantiles = flexibility.deferrable_p10_kwh, flexibility.deferrable_p50_kwh, flexibility.deferrable_p90_kwh
    return dict(zip(FLEXIBILITY_COLUMNS, means + quantiles, strict=True))


def format_flexibility_csv(flexibility: Flexibility) -> str:
    lines = [",".join(["time", *FLEXIBILITY_COLUMNS, "made_at", "stale"])]
    for start, *values in zip(flexibility.times, *get_flexibility_columns(flexibility).values(), strict=True):
        lines.append(",".join([start.isoformat(), *map(str, values), _format_metadata_cells(flexibility)]))
    return "\n".join(lines)


def _format_metadata_cells(forecast: Forecast | Flexibility) -> str:
    return f"{forecast.made_at.isoformat()},{str(forecast.stale).lower()}"


def format_emhass(forecast: Forecast, power_kw: float | None = None, step_min: int = DEFAULT_EMHASS_STEP_MIN) -> str:
    """Return EMHASS's runtime parameters: the time-weighted mean in W for each step of the local clock."""
    first = forecast.times[0]
    interval_min = int(forecast.interval.total_seconds()) // 60
    minute_means_kw = (mean_kw for mean_kw in forecast.mean_kw for _ in range(interval_min))
    steps_kw: dict[int, list[float]] = {}
    for minute, mean_kw in enumerate(minute_means_kw, first.minute):
        steps_kw.setdefault(minute - minute % step_min, []).append(mean_kw)
    hour_start_s = int(first.timestamp()) - 60 * first.minute
    watts = {
        datetime.fromtimestamp(hour_start_s + 60 * minute, first.tzinfo).isoformat(): round(
            1000 * math.fsum(means_kw) / len(means_kw)
        )
        for minute, means_kw in steps_kw.items()
    }
    return json.dumps({"load_power_forecast": watts, **build_metadata(forecast)})


def format_json(forecast: Forecast, power_kw: float | None = None) -> str:
    points = [
        {"time": row.time.isoformat(), **dict(zip(INTERVAL_COLUMNS, row[1:], strict=True))}
        for row in _list_rows(forecast)
    ]
    return json.dumps({**build_summary(forecast, power_kw), "forecast": points})


def build_summary(forecast: Forecast, power_kw: float | None = None) -> dict[str, Any]:
    """Return the content of the JSON format without its intervals."""
    days = [
        {
            "date": day.date.isoformat(),
            "start": day.start.isoformat(),
            **dict(zip(DAY_COLUMNS, get_day_values(day), strict=True)),
            "risks": {kind: serialization.to_primitive(risk) for kind, risk in forecast.risks(day, power_kw).items()},
        }
        for day in forecast.days
    ]
    return {
        **build_metadata(forecast),
        "last_reading": forecast.last_reading and forecast.last_reading.isoformat(),
        "interval_min": forecast.interval.total_seconds() / 60,
        "unit": "kW",
        "days": days,
    }


def build_metadata(forecast: Forecast) -> dict[str, Any]:
    warnings = [serialization.to_primitive(warning) for warning in forecast.warnings]
    return {"made_at": forecast.made_at.isoformat(), "stale": forecast.stale, "warnings": warnings}


class OutputFormat(NamedTuple):
    render: Callable[[Forecast, float | None], str]
    media_type: str


FORMATS = {
    "table": OutputFormat(format_table, "text/plain"),
    "csv": OutputFormat(format_csv, "text/csv"),
    "days": OutputFormat(format_days_csv, "text/csv"),
    "json": OutputFormat(format_json, "application/json"),
    "emhass": OutputFormat(format_emhass, "application/json"),
}


FORMAT_NAMES = (*FORMATS, FLEXIBILITY_FORMAT)


def validate_format(name: str, step: str | None) -> None:
    if name not in FORMAT_NAMES:
        raise InputError(f"{name!r} is not a format: give one of {', '.join(FORMAT_NAMES)}")
    if step is not None and name != "emhass":
        raise InputError(f"`step` applies only to the format emhass, got the format {name}")


def select_format(name: str, step: str | None = None) -> OutputFormat:
    """Return the format `name`. `step` is EMHASS's time step as the user typed it, such as `15min`, `15` or `1h`."""
    validate_format(name, step)
    if step is None:
        return FORMATS[name]
    return FORMATS[name]._replace(render=partial(format_emhass, step_min=_parse_step_min(step)))


def _parse_step_min(step: str) -> int:
    with suppress(InputError):
        if 3600 % (step_s := parse_interval(step)) == 0:
            return step_s // 60
    raise InputError(f"`step` must be a number of minutes that divides an hour, such as 15min, got {step!r}")
