"""Charging sessions, and the series that they give whatever a load manager does.

- The *earliest* load: each car charges at its full power from plug-in.
- The *latest* load: each car charges at its full power, and finishes as it is unplugged.
- The *deferrable* energy: the cumulative energy of the earliest load minus that of the latest.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fedgame_edge.timeseries.calendar import Calendar
from fedgame_edge.timeseries.load_series import DAY_S
from fedgame_edge.timeseries.resampling import SLOT_S, Floats, Spans, interpolate_energy_kwh

SCENARIO_COUNT = 100
_NEIGHBOR_COUNT = 20  # the completed sessions from which an open session's outcome is sampled
_MIN_POWER_KW = 0.1


class Sessions(NamedTuple):
    plugged_in_s: Floats
    unplugged_s: Floats  # NaN while plugged in, or if unknown
    charging_end_s: Floats  # NaN while charging, or if unknown
    energy_kwh: Floats  # so far, for an open session
    max_power_kw: Floats  # the highest measured; NaN if unknown
    is_open: Floats  # 1 while plugged in, and otherwise 0

    def select_rows(self, selection: NDArray[np.bool_] | NDArray[np.intp]) -> "Sessions":
        return Sessions(*(column[selection] for column in self))

    def truncate_sessions(self, time_s: float) -> "Sessions":
        """Return the sessions as known at `time_s`. The energy of a session that was charging then is prorated."""
        rows = self.select_rows(self.plugged_in_s < time_s)
        implied_end_s = rows.plugged_in_s + 3600 * rows.energy_kwh / np.maximum(rows.max_power_kw, _MIN_POWER_KW)
        needs_end = np.isnan(rows.charging_end_s) & (rows.unplugged_s > time_s)
        end_s = np.where(needs_end, np.fmin(implied_end_s, rows.unplugged_s), rows.charging_end_s)
        is_charging = end_s > time_s
        is_open = is_charging | (rows.unplugged_s > time_s) | (rows.is_open > 0)
        share = np.where(is_charging, (time_s - rows.plugged_in_s) / np.maximum(end_s - rows.plugged_in_s, 1e-3), 1)
        return Sessions(
            plugged_in_s=rows.plugged_in_s,
            unplugged_s=np.where(is_open, np.nan, rows.unplugged_s),
            charging_end_s=np.where(is_charging, np.nan, end_s),
            energy_kwh=rows.energy_kwh * share,
            max_power_kw=np.where(is_charging, np.nan, rows.max_power_kw),
            is_open=is_open.astype(np.float64),
        )

    def get_charging_end_s(self, now_s: float) -> Floats:
        """Return the latest time, up to `now_s`, at which each car may have charged. NaN if it is unknown."""
        end_s = np.fmin(self.charging_end_s, self.unplugged_s)
        return np.where(np.isnan(end_s) & (self.is_open > 0), now_s, end_s)


class LimitPeriods(NamedTuple):
    """The periods in which a load manager applied a limit. They may overlap, and `end_s` may be infinite."""

    start_s: Floats
    end_s: Floats
    limit_kw: Floats  # of the site's load; NaN if it is only known that charging was throttled


NO_SESSIONS = Sessions(*np.empty((len(Sessions._fields), 0)))
NO_LIMITS = LimitPeriods(*np.empty((len(LimitPeriods._fields), 0)))


class ChargingNeeds(NamedTuple):
    """What each car requires. The fields have one shape, with the cars on the last axis."""

    arrival_s: Floats
    departure_s: Floats
    energy_kwh: Floats
    power_kw: Floats

    def select_rows(self, selection: NDArray[np.bool_] | NDArray[np.intp]) -> "ChargingNeeds":
        return ChargingNeeds(*(column[selection] for column in self))

    def compute_cumulative_kwh(self, edges_s: NDArray[np.int64]) -> Floats:
        """Return [2, ..., edges]: the energy of the earliest and of the latest load up to the equidistant `edges_s`.

        Sums over the last axis of the fields. Each car's energy is the difference of two ramps.
        """
        duration_s = 3600 * self.energy_kwh / self.power_kw
        from_s = np.stack([self.arrival_s, np.maximum(self.arrival_s, self.departure_s - duration_s)]) - edges_s[0]
        knots_s = np.concatenate([from_s, from_s + duration_s], -1)
        kwh_per_s = np.broadcast_to(np.concatenate([self.power_kw, -self.power_kw], -1) / 3600, knots_s.shape)
        elapsed_s = edges_s - edges_s[0]
        shape = (*knots_s.shape[:-1], len(edges_s) + 1)
        row_starts = np.arange(0, math.prod(shape), shape[-1]).reshape(*shape[:-1], 1)
        bins = (row_starts + np.searchsorted(elapsed_s, knots_s)).ravel()
        slopes, offsets = (
            np.bincount(bins, weights.ravel(), math.prod(shape)).reshape(shape)[..., :-1].cumsum(-1)
            for weights in (kwh_per_s, kwh_per_s * knots_s)
        )
        return np.asarray(slopes * elapsed_s - offsets, np.float64)


def compute_throttled_s(sessions: Sessions, throttled: Spans, now_s: float) -> Floats:
    """Return how much of each session's charging period lies in the sorted, disjoint `throttled` periods."""
    if not len(throttled.start_s):
        return np.zeros(len(sessions.plugged_in_s))
    durations = throttled._replace(kwh=throttled.end_s - throttled.start_s)
    edges_s = np.stack([sessions.plugged_in_s, sessions.get_charging_end_s(now_s)])
    return np.asarray(np.nan_to_num(np.diff(interpolate_energy_kwh(edges_s, durations), axis=0)[0]))


def estimate_full_power_kw(sessions: Sessions, throttled_s: Floats, now_s: float) -> Floats:
    """Return the mean power at which each car charges unthrottled. NaN if no session shows a power."""
    charging_s = np.maximum(sessions.get_charging_end_s(now_s) - sessions.plugged_in_s, 1)
    mean_kw = 3600 * sessions.energy_kwh / charging_s
    has_period = ~np.isnan(sessions.charging_end_s) | ((sessions.is_open > 0) & np.isnan(sessions.max_power_kw))
    seen_kw = np.where(has_period, mean_kw, np.fmax(sessions.max_power_kw, mean_kw + 0 * sessions.max_power_kw))
    is_throttled = throttled_s > 0
    is_reference = ~is_throttled & (seen_kw > _MIN_POWER_KW) & (sessions.is_open == 0)

    # Charging tapers, so a car's mean power is below its highest.
    ratios = (seen_kw / np.maximum(sessions.max_power_kw, _MIN_POWER_KW))[is_reference]
    taper = min(1.0, float(np.nanmedian(ratios))) if np.isfinite(ratios).any() else 1.0
    lower_kw = np.fmax(mean_kw, taper * sessions.max_power_kw)
    # The highest power is the full power only if the car charged unthrottled for some time.
    is_revealed = ~np.isnan(sessions.max_power_kw) & (charging_s - throttled_s >= SLOT_S)
    power_kw = np.where(is_throttled, np.where(is_revealed, lower_kw, np.nan), seen_kw)

    # Any other car gets the median of the known powers that are at least its own lower bound.
    known_kw = power_kw[(power_kw > _MIN_POWER_KW) & (sessions.is_open == 0)]
    if not len(known_kw):
        return np.maximum(np.where(np.isnan(seen_kw), np.nan, lower_kw), _MIN_POWER_KW)
    return np.where(power_kw > _MIN_POWER_KW, power_kw, compute_conditional_median(known_kw, np.nan_to_num(lower_kw)))


def compute_conditional_median(values: Floats, minimums: Floats) -> Floats:
    """Return, for each of `minimums`, the median of the `values` that reach it, or the minimum itself if none does."""
    sorted_values = np.append(np.sort(values), -np.inf)
    medians = sorted_values[(np.searchsorted(sorted_values[:-1], minimums) + len(values)) // 2]
    return np.asarray(np.maximum(medians, minimums))


def has_departures(sessions: Sessions) -> bool:
    """Return whether most completed sessions have a departure, and a charging period or a power to compare it with."""
    has_power = ~np.isnan(sessions.charging_end_s) | ~np.isnan(sessions.max_power_kw)
    is_usable = (has_power & ~np.isnan(sessions.unplugged_s))[sessions.is_open == 0]
    return bool(2 * is_usable.sum() > len(is_usable))


def get_completed_needs(sessions: Sessions, power_kw: Floats) -> ChargingNeeds:
    """Return the needs of the completed sessions. One with no departure has no deferrable energy."""
    departure_s = np.fmax(sessions.unplugged_s, sessions.plugged_in_s)
    needs = ChargingNeeds(sessions.plugged_in_s, departure_s, sessions.energy_kwh, power_kw)
    return needs.select_rows(sessions.is_open == 0)


def compute_flexibility_series(cumulative_kwh: Floats, interval_s: int) -> Floats:
    """Return [3, ..., intervals]: the earliest kW, the latest kW and the deferrable kWh at each interval's end."""
    earliest_kw, latest_kw = np.diff(cumulative_kwh) * (3600 / interval_s)
    series = np.stack([earliest_kw, latest_kw, (cumulative_kwh[0] - cumulative_kwh[1])[..., 1:]])
    return np.where(series > 1e-4, series, 0)


def compute_actual_flexibility(sessions: Sessions, edges_s: NDArray[np.int64]) -> Floats:
    """Return `compute_flexibility_series` of the completed `sessions`, taken as unthrottled, between `edges_s`."""
    power_kw = estimate_full_power_kw(sessions, np.zeros(len(sessions.plugged_in_s)), float(edges_s[-1]))
    cumulative_kwh = get_completed_needs(sessions, power_kw).compute_cumulative_kwh(edges_s)
    return compute_flexibility_series(cumulative_kwh, int(edges_s[1] - edges_s[0]))


def remove_unmet_slack(sessions: Sessions, throttled_s: Floats, power_kw: Floats) -> Sessions:
    """Return `sessions`, with earlier departures for the throttled cars that left before they were full.

    Such a car needed more energy than it got, so the time that its energy leaves spare at full power is too long. It
    is scaled by the share of the site's unthrottled cars that finish before they leave.
    """
    is_unfinished = sessions.unplugged_s - sessions.charging_end_s < SLOT_S
    is_reference = (throttled_s == 0) & (sessions.is_open == 0)
    finished_share = (is_reference & ~is_unfinished).sum() / max(1, int(is_reference.sum()))
    earliest_end_s = sessions.plugged_in_s + 3600 * sessions.energy_kwh / power_kw
    departure_s = earliest_end_s + finished_share * (sessions.unplugged_s - earliest_end_s)
    return sessions._replace(unplugged_s=np.where(is_unfinished & (throttled_s > 0), departure_s, sessions.unplugged_s))


def sample_open_needs(sessions: Sessions, power_kw: Floats, now_s: float, calendar: Calendar) -> ChargingNeeds:
    """Return [SCENARIO_COUNT, open sessions]: equally likely departures and final energies, given the state at `now_s`.

    They are those of the most similar completed sessions that stayed at least as long.
    """
    past = get_completed_needs(sessions, power_kw)
    past = past.select_rows(past.departure_s > past.arrival_s)
    past_stay_s = past.departure_s - past.arrival_s
    offset_s = calendar.get_offset_s(now_s)
    past_is_day_off = is_day_off((past.arrival_s + offset_s) // DAY_S, calendar)
    open_is_day_off = is_day_off((sessions.plugged_in_s + offset_s) // DAY_S, calendar)
    open_indices = np.flatnonzero(sessions.is_open)
    samples = np.empty((len(ChargingNeeds._fields), SCENARIO_COUNT, len(open_indices)))
    for column, index in enumerate(open_indices):
        arrival_s, energy_kwh, full_kw = sessions.plugged_in_s[index], sessions.energy_kwh[index], power_kw[index]
        is_charging = np.isnan(sessions.charging_end_s[index])
        age_s = now_s - arrival_s
        distance = (
            abs((past.arrival_s - arrival_s + DAY_S / 2) % DAY_S - DAY_S / 2) / 3600
            + 2 * (past_is_day_off != open_is_day_off[index])
            + 12 * abs(np.log(past.power_kw / full_kw))  # a similar power suggests the same car
        )
        if is_charging:
            distance += 100 * (past.energy_kwh < energy_kwh)
        else:
            distance += 2 * abs(np.log((past.energy_kwh + 1) / (energy_kwh + 1)))
        candidates = np.flatnonzero(past_stay_s > age_s)
        if len(candidates) > _NEIGHBOR_COUNT:
            candidates = candidates[np.argpartition(distance[candidates], _NEIGHBOR_COUNT)[:_NEIGHBOR_COUNT]]
        neighbors = candidates[np.argsort(distance[candidates], kind="stable")]
        # The seed is fixed so that a forecast is reproducible. The permutation makes the cars independent.
        order = np.random.default_rng(column).permutation(SCENARIO_COUNT)
        stay_s = age_s * (1 + order / SCENARIO_COUNT)  # for a car that has stayed longer than any other
        final_kwh = np.full(SCENARIO_COUNT, energy_kwh)
        if len(neighbors):
            chosen = neighbors[len(neighbors) * order**2 // SCENARIO_COUNT**2]  # the nearest are chosen most often
            stay_s = past_stay_s[chosen]
            if is_charging:
                final_kwh = np.clip(past.energy_kwh[chosen], energy_kwh, energy_kwh + full_kw * (stay_s - age_s) / 3600)
        samples[..., column] = np.broadcast_arrays(arrival_s, arrival_s + stay_s, final_kwh, full_kw)
    return ChargingNeeds(*samples)


def is_day_off(dates: Floats, calendar: Calendar) -> NDArray[np.bool_]:
    """Return whether each of `dates`, in days since Thursday 1 January 1970, is a weekend day or a holiday."""
    return np.asarray(((dates + 3) % 7 >= 5) | np.isin(dates, calendar.holidays))
