"""Builds the forecast that a site shares. It starts at the next full hour, since the current one is partly measured.

The details reach further than the model's horizon, so that a delivery day is covered whenever the station last called.
Further forecasts supply those days. Each starts at a future midnight, and treats the load until then as unknown.
"""

from collections.abc import Callable
from dataclasses import replace
from datetime import date, datetime, time, timedelta
from functools import reduce
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

from fedgame_edge.model.forecast import DayForecast, Flexibility, Forecast
from fedgame_edge.model.forecast_summary import estimate_energy_std_kwh, estimate_hourly_std_kw
from fedgame_edge.protocol import codecs
from fedgame_edge.schema.signals import (
    DETAIL_DAYS,
    DETAIL_HOURS,
    FORECAST_HOURS,
    ContractRisks,
    EnergySpreads,
    ForecastDetails,
    SharedForecast,
)
from fedgame_edge.timeseries.signal_series import HOUR_S, Signal
from fedgame_edge.util.serialization import Vector

# The minimum number of quantization steps from zero to a series' peak. Rounding errors cancel in a sum.
MEAN_STEPS = 64
STD_STEPS = 16


def build_shared_forecast(forecast: Forecast) -> SharedForecast | None:
    """Return only the hourly means. None if the site has no load, or the horizon has no whole hour."""
    first_hour = int(forecast.made_at.timestamp()) // HOUR_S + 1
    mean_kw = _convert_to_signal(forecast, forecast.mean_kw)
    hour_count = min(FORECAST_HOURS, mean_kw.end_s // HOUR_S - first_hour)
    if forecast.last_reading is None or hour_count < 1:
        return None
    hourly_kw = mean_kw.compute_means(first_hour * HOUR_S, HOUR_S, hour_count)
    return SharedForecast(first_hour, _encode_values(hourly_kw, MEAN_STEPS))


def build_detailed_forecast(
    compute_forecast: Callable[[float], Forecast],
    compute_flexibility: Callable[[float], Flexibility | None],
    now_s: float,
) -> SharedForecast | None:
    """Like `build_shared_forecast`, with the details."""
    forecasts = [compute_forecast(now_s)]
    shared = build_shared_forecast(forecasts[0])
    if shared is None:
        return None
    start = forecasts[0].times[0]
    end = datetime.combine(start.date() + timedelta(DETAIL_DAYS), time(), start.tzinfo)
    while forecasts[-1].times[0] < (midnight := _find_last_midnight(forecasts[-1])) < end:
        forecasts.append(compute_forecast(midnight.timestamp()))

    start_s = shared.hour * HOUR_S
    mean_kw = reduce(_extend_signal, [_convert_to_signal(each, each.mean_kw) for each in forecasts])
    std_kw = reduce(_extend_signal, [_convert_to_signal(each, _estimate_std_kw(each)) for each in forecasts])
    hour_count = min(DETAIL_HOURS, min(mean_kw.end_s, int(end.timestamp())) // HOUR_S - shared.hour)
    step_min: Literal[15, 30, 60] = 15 if mean_kw.step_s < 1800 else 30 if mean_kw.step_s < HOUR_S else 60
    days = _collect_later_days(forecasts)
    details = ForecastDetails(
        step_min=step_min,
        mean_kw=_encode_values(mean_kw.compute_means(start_s, step_min * 60, hour_count * 60 // step_min), MEAN_STEPS),
        std_kw=_encode_values(std_kw.compute_means(start_s, HOUR_S, hour_count), STD_STEPS),
        can_export=any(min(each.p10_kw) < 0 for each in forecasts),
        deferrable_kwh=_encode_deferrable_energy(compute_flexibility(now_s), start_s),
        risks=_build_contract_risks(days, forecasts[0].contract_limit_kw),
        energy_spreads=_build_energy_spreads(days),
    )
    return replace(shared, details=details)


def _find_last_midnight(forecast: Forecast) -> datetime:
    """Return the last local midnight at or before the end of `forecast`."""
    end = datetime.fromtimestamp(
        forecast.times[-1].timestamp() + forecast.interval.total_seconds(), forecast.made_at.tzinfo
    )
    return datetime.combine(end.date(), time(), end.tzinfo)


def _estimate_std_kw(forecast: Forecast) -> ArrayLike:
    quantiles_kw = np.array([forecast.p10_kw, forecast.p50_kw, forecast.p90_kw]).T
    return estimate_hourly_std_kw(np.array(forecast.mean_kw), quantiles_kw, int(forecast.interval.total_seconds()))


def _encode_deferrable_energy(flexibility: Flexibility | None, start_s: int) -> bytes | None:
    if flexibility is None:
        return None
    energy_kwh = _convert_to_signal(flexibility, flexibility.deferrable_kwh)
    last_seconds_s = np.arange(start_s + HOUR_S - 1, energy_kwh.end_s, HOUR_S)[:DETAIL_HOURS]
    return _encode_values(energy_kwh.get_values_at(last_seconds_s), MEAN_STEPS)


def _collect_later_days(forecasts: list[Forecast]) -> list[DayForecast]:
    """Return the days from tomorrow on. Where forecasts overlap, the first applies."""
    today = forecasts[0].times[0].date()
    days = {day.date: day for each in reversed(forecasts) for day in each.days if day.date > today}
    return [days[key] for key in sorted(days)[: DETAIL_DAYS - 1]]


def _count_epoch_days(day: DayForecast) -> int:
    return (day.date - date(1970, 1, 1)).days


def _build_energy_spreads(days: list[DayForecast]) -> EnergySpreads | None:
    if not days:
        return None
    energy_kwh = np.array([(day.kwh_mean, day.kwh_p10, day.kwh_p50, day.kwh_p90) for day in days])
    stds_kwh = estimate_energy_std_kwh(energy_kwh[:, 0], energy_kwh[:, 1:])
    return EnergySpreads(_count_epoch_days(days[0]), [round(1000 * std_kwh) for std_kwh in stds_kwh.tolist()])


def _build_contract_risks(days: list[DayForecast], limit_kw: float | None) -> ContractRisks | None:
    if limit_kw is None or not days:
        return None
    risks = [day.compute_risk(limit_kw) for day in days]
    return ContractRisks(
        limit_kw=limit_kw,
        first_date=_count_epoch_days(days[0]),
        chances_permille=[round(1000 * risk.chance) for risk in risks],
        headrooms_w=[round(1000 * risk.headroom_kw) for risk in risks],
    )


def _convert_to_signal(forecast: Forecast | Flexibility, values: ArrayLike) -> Signal:
    start_s, step_s = int(forecast.times[0].timestamp()), int(forecast.interval.total_seconds())
    return Signal("", start_s, step_s, np.array(values, np.float32))


def _extend_signal(signal: Signal, later: Signal) -> Signal:
    later_values = later.get_values_at(np.arange(signal.end_s, later.end_s, signal.step_s))
    return replace(signal, values=np.concatenate([signal.values, later_values]))


def _encode_values(values: Vector, step_count: int) -> bytes:
    return codecs.encode_series(values, float(np.abs(values).max(initial=0)) / step_count)
