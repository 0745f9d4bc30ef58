"""Sums batches of site forecasts into the total of one group.

1. Tomorrow is a whole local day, and all its intervals sum the same sites.
2. A site is in that sum until its forecast's last hour is over. A forecast that ends too early is extended with its own
   last 24 hours, and the site counts as late.
3. A risk is never extended: it is listed only for a date that the site has forecast.
"""

from datetime import UTC, date, datetime, time, timedelta, tzinfo

import numpy as np
from numpy.typing import NDArray

from fedgame_coordinator.totals import distribution
from fedgame_coordinator.totals.distribution import Values
from fedgame_coordinator.totals.schema import (
    DayTotal,
    DeferrableEnergy,
    DeferrableHour,
    SiteRisk,
    Total,
    TotalInterval,
)
from fedgame_coordinator.totals.site_forecasts import QUARTER_S, SiteForecasts
from fedgame_edge.model.forecast import round_values
from fedgame_edge.schema.signals import FORECAST_HOURS
from fedgame_edge.timeseries.signal_series import HOUR_S
from fedgame_edge.util.errors import InputError

MIN_LISTED_CHANCE = 0.1  # from this chance on, the P90 of a site's peak reaches its limit
INTERVALS_MIN = (15, 30, 60)
_QUARTER_H = QUARTER_S / HOUR_S


def validate_interval(interval_s: int) -> int:
    if interval_s / 60 not in INTERVALS_MIN:
        raise InputError(f"the total's `interval` must be 15min, 30min or 60min, got {interval_s / 60:g}min")
    return interval_s


class _IntervalAccumulator:
    """The moments and forecast ages of consecutive intervals."""

    def __init__(self, start_s: int, end_s: int, interval_s: int) -> None:
        self.starts_s = np.arange(start_s, end_s, interval_s)
        # The last interval is shorter if the day has a clock change of half an hour.
        self.lengths_s = np.diff(self.starts_s, append=end_s)
        self._interval_s = interval_s
        self._moments = np.zeros((distribution.MOMENT_COUNT, len(self.starts_s)))
        self._station_counts, self._age_sums_s, self._oldest_ages_s = np.zeros((3, len(self.starts_s)))

    def add_load(self, mean_kw: Values, std_kw: Values, can_export: NDArray[np.bool_]) -> None:
        self._moments += distribution.sum_moments(mean_kw, std_kw, can_export)

    def add_ages(self, is_reached: NDArray[np.bool_], age_s: NDArray[np.float64]) -> None:
        """`is_reached` [sites, intervals] marks the intervals that each forecast reaches. `age_s` is [sites]."""
        ages_s = is_reached * age_s[:, None]
        self._station_counts += is_reached.sum(0)
        self._age_sums_s += ages_s.sum(0)
        self._oldest_ages_s = np.maximum(self._oldest_ages_s, ages_s.max(0, initial=0))

    def build_intervals(self, zone: tzinfo) -> list[TotalInterval]:
        columns = (
            [_format_time(time_s, zone) for time_s in self.starts_s.tolist()],
            round_values(self._moments[0]),
            self._station_counts.astype(int).tolist(),
            np.rint(self._age_sums_s / np.maximum(self._station_counts, 1)).astype(int).tolist(),
            np.rint(self._oldest_ages_s).astype(int).tolist(),
            *map(round_values, distribution.compute_load_quantiles(self._moments, self._interval_s).T),
            round_values(self._moments[0] * self.lengths_s / HOUR_S),
        )
        return [TotalInterval(*row) for row in zip(*columns, strict=True)]


class TotalAccumulator:
    def __init__(self, group: str | None, now_s: float, zone: tzinfo, interval_s: int = HOUR_S) -> None:
        """`zone` is the market's, and defines tomorrow."""
        self._group, self._now_s, self._zone, self._interval_s = group, now_s, zone, validate_interval(interval_s)
        self._date = datetime.fromtimestamp(now_s, zone).date() + timedelta(1)
        self._epoch_day = (self._date - date(1970, 1, 1)).days
        start_s, end_s = (
            int(datetime.combine(self._date + timedelta(days), time(), zone).timestamp()) for days in (0, 1)
        )
        self._day = _IntervalAccumulator(start_s, end_s, interval_s)
        hour_s = int(now_s) // HOUR_S * HOUR_S
        self._hours = _IntervalAccumulator(hour_s, hour_s + (FORECAST_HOURS + 1) * HOUR_S, HOUR_S)
        self._energy_moments = np.zeros((distribution.MOMENT_COUNT, 1))
        self._covered: list[str] = []
        self._late: list[str] = []
        self._missing: list[str] = []
        self._broken_meter: list[str] = []
        self._wrong_clock: list[str] = []
        self._estimated_kwh = self._broken_meter_kwh = 0.0
        self._mean_only_count = self._subhourly_count = self._contract_count = self._deferrable_count = 0
        self._risks: list[SiteRisk] = []
        self._day_quarters_s = np.arange(start_s, end_s, QUARTER_S)
        self._day_hours_s = np.arange(start_s, end_s, HOUR_S)
        self._deferrable_kwh = np.zeros(len(self._day_hours_s))

    def add_sites(self, sites: SiteForecasts) -> None:
        self._broken_meter += sites.names[sites.has_broken_meter].tolist()
        self._wrong_clock += sites.names[sites.has_wrong_clock].tolist()
        age_s = np.maximum(0, self._now_s - sites.received_s)
        is_current = sites.end_hour * HOUR_S > self._now_s
        self._add_hours(sites, age_s, is_current)
        self._add_day(sites, age_s, is_current)
        self._add_risks(sites, age_s, is_current)
        self._add_deferrable_energy(sites, is_current)

    def build_total(self) -> Total:
        energy_kwh = np.array(
            [self._energy_moments[0, 0], *distribution.compute_energy_quantiles(self._energy_moments)]
        )
        mean_kwh, p10_kwh, p50_kwh, p90_kwh = round_values(energy_kwh)
        tomorrow = DayTotal(
            date=self._date.isoformat(),
            timezone=str(self._zone),
            interval_min=self._interval_s // 60,
            mean_kwh=mean_kwh,
            p10_kwh=p10_kwh,
            p50_kwh=p50_kwh,
            p90_kwh=p90_kwh,
            covered=sorted(self._covered),
            late=sorted(self._late),
            missing=sorted(self._missing),
            broken_meter=sorted(self._broken_meter),
            wrong_clock=sorted(self._wrong_clock),
            estimated_kwh=round(self._estimated_kwh, 3),
            broken_meter_kwh=round(self._broken_meter_kwh, 3),
            mean_only_stations=self._mean_only_count,
            subhourly_stations=self._subhourly_count,
            contract_stations=self._contract_count,
            at_risk=sorted(self._risks, key=lambda risk: (-risk.chance, risk.headroom_kw, risk.name)),
            deferrable=self._build_deferrable_energy(),
            intervals=self._day.build_intervals(self._zone) if self._covered or self._late else [],
        )
        return Total(self._group, [hour for hour in self._hours.build_intervals(UTC) if hour.stations], tomorrow)

    def _add_hours(self, sites: SiteForecasts, age_s: NDArray[np.float64], is_current: NDArray[np.bool_]) -> None:
        mean_kw, std_kw = (sites.sample_hours(name, self._hours.starts_s) for name in ("mean_kw", "std_kw"))
        is_reached = is_current[:, None] & ~np.isnan(mean_kw)
        self._hours.add_load(
            np.where(is_reached, mean_kw, 0), np.where(is_reached, std_kw, 0), sites.records["can_export"]
        )
        self._hours.add_ages(is_reached, age_s)

    def _add_day(self, sites: SiteForecasts, age_s: NDArray[np.float64], is_current: NDArray[np.bool_]) -> None:
        quarters_s = self._day_quarters_s
        mean_kw, std_kw = (sites.sample_extended_series(name, quarters_s) for name in ("mean_kw", "std_kw"))
        is_summed = is_current & ~np.isnan(mean_kw).any(1)
        is_reached = (quarters_s >= sites.hour[:, None] * HOUR_S) & (quarters_s < sites.end_hour[:, None] * HOUR_S)
        is_covered = is_summed & is_reached[:, -1] & (sites.received_s >= sites.due_s)
        self._covered += sites.names[is_covered].tolist()
        self._late += sites.names[is_summed & ~is_covered].tolist()
        self._missing += sites.names[~is_summed].tolist()

        mean_kw, std_kw, is_reached = mean_kw[is_summed], std_kw[is_summed], is_reached[is_summed]
        can_export = sites.records["can_export"][is_summed]
        first_quarters = np.searchsorted(quarters_s, self._day.starts_s)
        weights = np.add.reduceat(np.eye(len(quarters_s)), first_quarters, 1) * (QUARTER_S / self._day.lengths_s)
        self._day.add_load(mean_kw @ weights, std_kw @ weights, can_export)
        self._day.add_ages(is_reached[:, first_quarters], age_s[is_summed])
        std_kwh = sites.get_energy_std_kwh(self._epoch_day)[is_summed]
        self._energy_moments += distribution.sum_energy_moments(mean_kw, std_kw, std_kwh, can_export, QUARTER_S)
        self._estimated_kwh += float(mean_kw[~is_reached].sum(dtype=np.float64)) * _QUARTER_H
        self._broken_meter_kwh += float(mean_kw[sites.has_broken_meter[is_summed]].sum(dtype=np.float64)) * _QUARTER_H
        self._mean_only_count += int(np.sum(is_summed & ~sites.records["has_std"]))
        self._subhourly_count += int(np.sum(is_summed & (sites.records["step_min"] < 60)))

    def _add_risks(self, sites: SiteForecasts, age_s: NDArray[np.float64], is_current: NDArray[np.bool_]) -> None:
        records = sites.records
        dates = records["first_date"][:, None] + np.arange(records["chance"].shape[1])
        is_known = is_current[:, None] & (dates == self._epoch_day) & ~np.isnan(records["chance"])
        self._contract_count += int(is_known.sum())
        rows, days = np.nonzero(is_known & (records["chance"] >= np.float32(MIN_LISTED_CHANCE)))
        columns = (
            sites.names[rows],
            [group or None for group in sites.groups[rows]],
            round_values(records["contract_limit_kw"][rows]),
            round_values(records["chance"][rows, days]),
            round_values(records["headroom_kw"][rows, days]),
            np.rint(age_s[rows]).astype(int).tolist(),
        )
        self._risks += [SiteRisk(*row) for row in zip(*columns, strict=True)]

    def _add_deferrable_energy(self, sites: SiteForecasts, is_current: NDArray[np.bool_]) -> None:
        deferrable_kwh = sites.sample_extended_series("deferrable_kwh", self._day_hours_s)
        is_known = is_current & ~np.isnan(deferrable_kwh).any(1)
        self._deferrable_count += int(is_known.sum())
        self._deferrable_kwh += deferrable_kwh[is_known].sum(0, np.float64)

    def _build_deferrable_energy(self) -> DeferrableEnergy | None:
        if not self._deferrable_count:
            return None
        pairs = zip(self._day_hours_s.tolist(), round_values(self._deferrable_kwh), strict=True)
        hours = [DeferrableHour(_format_time(time_s, self._zone), energy_kwh) for time_s, energy_kwh in pairs]
        return DeferrableEnergy(self._deferrable_count, max(hours, key=lambda hour: hour.deferrable_kwh), hours)


def _format_time(time_s: int, zone: tzinfo) -> str:
    return datetime.fromtimestamp(time_s, zone).isoformat()
