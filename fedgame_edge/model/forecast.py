"""The public forecast types: intervals, local days, the risk of exceeding a power, and flexibility."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from datetime import date, datetime, time, timedelta, tzinfo
from typing import Annotated, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fedgame_edge.model.distribution import compute_exceedance_probability
from fedgame_edge.model.package import PEAK_LEVELS
from fedgame_edge.model.postprocessing import Prediction
from fedgame_edge.schema.reports import HealthWarning
from fedgame_edge.schema.training import QUANTILE_LEVELS
from fedgame_edge.timeseries.load_series import LoadSeries
from fedgame_edge.util.errors import InputError
from fedgame_edge.util.serialization import Key

STALE_AFTER_S = 3600
# Load management holds a site just under its limit, so load this close to the limit has reached it.
LIMIT_REACHED_SHARE = 0.99
UNKNOWN_DEPARTURES_MESSAGE = (
    "flexibility is not available, because departures are unknown: it needs sessions with their unplugging time and "
    "their charging period or power, from a session export, OCPP, evcc or the SDK"
)


class Risk(NamedTuple):
    """The risk that one day's peak demand exceeds one power."""

    power_kw: Annotated[float, Key("power_kw")]
    chance: Annotated[float, Key("chance")]  # from 0 to 1
    headroom_kw: Annotated[float, Key("headroom_kw")]  # `power_kw` minus the P90 of that peak; may be negative


@dataclass(frozen=True)
class DayForecast:
    """One local day, or the rest of today. The peak is the highest mean load of one interval."""

    date: date
    start: datetime  # midnight or, for today, the start of the current interval
    kwh_mean: float
    kwh_p10: float
    kwh_p50: float
    kwh_p90: float
    peak_p10_kw: float
    peak_p50_kw: float
    peak_p90_kw: float
    peak_quantiles_kw: list[float] = field(repr=False)  # at PEAK_LEVELS
    site_limit_kw: float | None = field(repr=False)  # as declared
    applied_limit_kw: float = field(default=math.inf, repr=False)
    demand: "DayForecast | None" = field(default=None, repr=False)  # None if demand equals load
    contract_limit_kw: float | None = field(default=None, repr=False)

    def get_demand(self) -> "DayForecast":
        """Return this day with no load manager. All risks are computed from it."""
        return self.demand or self

    def chance_above(self, power_kw: float) -> float:
        """Return the probability, from 0 to 1, that the day's peak demand exceeds `power_kw`."""
        power_kw, demand = parse_power_kw(power_kw), self.get_demand()
        return round(compute_exceedance_probability(demand.peak_quantiles_kw, power_kw, demand.applied_limit_kw), 3)

    def headroom_kw(self, power_kw: float) -> float:
        """Return the constant load that can be added while demand stays below `power_kw` with 90% probability."""
        return round(parse_power_kw(power_kw) - self.get_demand().peak_p90_kw, 3)

    def compute_risk(self, power_kw: float) -> Risk:
        return Risk(parse_power_kw(power_kw), self.chance_above(power_kw), self.headroom_kw(power_kw))


@dataclass(frozen=True)
class Forecast:
    made_at: datetime
    interval: timedelta
    times: list[datetime]  # each interval's start, in the site's time zone
    p10_kw: list[float]
    p50_kw: list[float]
    p90_kw: list[float]
    last_reading: datetime | None
    stale: bool  # the load ends over an hour before the first interval, or there is none
    mean_kw: list[float]  # unlike quantiles, means add up: over intervals, and over sites
    days: list[DayForecast]  # today's remainder, then each later day that the forecast covers to its end
    warnings: list[HealthWarning]
    site_limit_kw: float | None = None
    month_peak_kw: float | None = None  # the highest interval of this local month so far
    demand: "Forecast | None" = field(default=None, repr=False)  # None if demand equals load
    contract_limit_kw: float | None = None

    def get_demand(self) -> "Forecast":
        """Return the forecast of what the site would draw with no load manager."""
        return self.demand or self

    def risks(self, day: DayForecast, power_kw: float | None = None) -> dict[str, Risk]:
        """Return the risks of `day` by name: `contract_limit`, `site_limit`, `month_peak` and `power`, where known."""
        return compute_day_risks(day, self.times[0].date(), self.month_peak_kw, power_kw)


@dataclass(frozen=True)
class Flexibility:
    """How much of the sessions' charging can be deferred. Powers and `deferrable_kwh` are means."""

    made_at: datetime
    interval: timedelta
    times: list[datetime]  # each interval's start, in the site's time zone
    earliest_kw: list[float]  # if each car charges at its full power from plug-in
    latest_kw: list[float]  # if each car finishes as it is unplugged
    deferrable_kwh: list[float]  # at the interval's end: the earliest load's cumulative energy minus the latest's
    deferrable_p10_kwh: list[float]
    deferrable_p50_kwh: list[float]
    deferrable_p90_kwh: list[float]
    stale: bool  # the load is stale, or no session started in the last week


def compute_day_risks(
    day: DayForecast, today: date, month_peak_kw: float | None, power_kw: float | None
) -> dict[str, Risk]:
    """Return the risks of `day` by name. A site may be unable to exceed its limit, so that risk is of reaching it."""
    risks = {}
    if day.contract_limit_kw is not None:
        risks["contract_limit"] = day.compute_risk(day.contract_limit_kw)
    limit_kw = day.site_limit_kw
    if limit_kw is not None:
        chance = day.chance_above(LIMIT_REACHED_SHARE * limit_kw)
        risks["site_limit"] = Risk(limit_kw, chance, day.headroom_kw(limit_kw))
    if month_peak_kw is not None and day.date.month == today.month:
        risks["month_peak"] = day.compute_risk(month_peak_kw)
    if power_kw is not None:
        risks["power"] = day.compute_risk(power_kw)
    return risks


def build_day_forecasts(
    prediction: Prediction, row: int, zone: tzinfo, limit_kw: float | None, contract_limit_kw: float | None = None
) -> list[DayForecast]:
    """Return the days that the forecast at `row` of `prediction` covers to their end."""
    origin = datetime.fromtimestamp(int(prediction.time_s[row, 0]), zone)
    applied_limit_kw = get_applied_limit_kw(prediction, row, limit_kw)
    days = []
    for day_index in np.flatnonzero(prediction.day_covered[row]):
        local_date = date(1970, 1, 1) + timedelta(days=int(prediction.date[row, day_index]))
        start = datetime.combine(local_date, time(), zone) if day_index else origin
        (kwh_mean,) = round_values(prediction.day_mean_kwh[row, [day_index]])
        kwh_p10, kwh_p50, kwh_p90 = round_values(prediction.day_quantiles_kwh[row, day_index])
        peaks_kw = round_values(prediction.day_peak_kw[row, day_index], applied_limit_kw)
        p10_kw, p50_kw, p90_kw = (peaks_kw[PEAK_LEVELS.index(level)] for level in QUANTILE_LEVELS)
        outputs = kwh_mean, kwh_p10, kwh_p50, kwh_p90, p10_kw, p50_kw, p90_kw
        days.append(
            DayForecast(local_date, start, *outputs, peaks_kw, limit_kw, applied_limit_kw, None, contract_limit_kw)
        )
    return days


def attach_demand(days: list[DayForecast], demand_days: list[DayForecast]) -> list[DayForecast]:
    """Return `days` with the risks of `demand_days`, which cover the same dates."""
    return [replace(day, demand=demand) for day, demand in zip(days, demand_days, strict=True)]


def get_applied_limit_kw(prediction: Prediction, row: int, limit_kw: float | None) -> float:
    """Return the declared `limit_kw` at full precision if the forecast applies it, and infinity otherwise."""
    return limit_kw if limit_kw is not None and np.isfinite(prediction.applied_limit_kw[row, 0]) else math.inf


def compute_month_peak_kw(read: Callable[[int, int], LoadSeries], origin: datetime, interval_s: int) -> float | None:
    """Return the local month's highest complete interval before `origin`. `read` takes a start and an end time."""
    origin_s = int(origin.timestamp())
    month_start_s = int(datetime.combine(origin.date().replace(day=1), time(), origin.tzinfo).timestamp())
    interval_count = (origin_s - month_start_s) // interval_s
    load = read(origin_s - interval_count * interval_s, origin_s)
    return round(float(np.nanmax(load.kw)), 3) if load.count_known_days() else None


def round_values(values: NDArray[np.floating], limit_kw: float = math.inf) -> list[float]:
    """Round to three decimals. The result has no -0.0, and does not exceed `limit_kw`."""
    return list(np.minimum(values.astype(float).round(3) + 0, limit_kw).tolist())


def parse_power_kw(power: float | str) -> float:
    try:
        power_kw = float(power)
    except ValueError:
        power_kw = math.nan
    if not math.isfinite(power_kw):
        raise InputError(f"{power!r:.40} is not a power: give a number of kW, such as 60")
    return power_kw
