"""Estimates demand: what a site would have drawn with no load manager.

Demand is censored where the load is at a known limit, or at a flat top. There, sessions give it directly. Without
sessions, the deferred energy is moved back to the start of the censored period. Either way energy is conserved.
Sessions also give demand where the load is only their energy, averaged over their stays.
"""

import numpy as np
from numpy.typing import NDArray

from fedgame_edge.timeseries.load_series import DAY_S, LoadSeries
from fedgame_edge.timeseries.resampling import Floats, Slots, Spans
from fedgame_edge.timeseries.sessions import (
    LimitPeriods,
    Sessions,
    compute_conditional_median,
    compute_throttled_s,
    estimate_full_power_kw,
)

Mask = NDArray[np.bool_]
MIN_BINDING_SHARE = 0.95  # a load manager holds the load just under its limit
_MAX_BINDING_SHARE = 1.3  # a load that stays further above a limit was not held by it
_MAX_DIP_S = 600
_BASE_LOAD_LEVEL = 0.05  # the quantile of the load that is taken as the load with no car
_MIN_TOLERANCE, _MAX_TOLERANCE = 0.001, 0.03  # of a flat top, over its level: from an exact limit to a noisy meter
_MIN_TOP_DENSITY = 4  # the intervals at a noisy flat top, over those in the band below it
_MIN_GRADUAL_SHARE = 0.1  # of the rises to a flat top: those from a partial load, which one charger does not have
_MIN_PAIR_SHARE = 0.002  # of the pairs of partial loads: those that add up to the chargers' capacity
_IDLE_SHARE = 0.05  # of a flat top's height over the base load
_MIN_DROP_COUNT = 10  # the decreases in load from which a car's charging time is estimated
_MIN_FLAT_DAYS = 4
_MIN_FALL_DAYS = 14
_MAX_IDLE_PEAK_SHARE = 0.1  # of a busy day's peak
_MIN_SESSION_SHARE = 0.5  # of a period's energy, for the sessions to give its demand
_MAX_FULL_POWER_SHARE = 0.5  # of the stays. Above it, tapering may explain why the mean power is below the highest
_MIN_AVERAGED_SHARE = 0.8  # of a busy period's intervals: those whose load equals the sessions' mean power
# A censored period of h hours hides a peak of _EXCESS_FACTOR * h ** EXCESS_EXPONENT times the hourly change in load.
_EXCESS_FACTOR = 0.8
EXCESS_EXPONENT = 0.4


def estimate_demand(load: LoadSeries, sessions: Sessions, limits: LimitPeriods) -> LoadSeries:
    """Return the demand on the grid of `load`, as known at its end. Returns `load` itself if it was never throttled."""
    is_averaged = find_averaged_intervals(load, sessions)
    is_censored = find_censored_intervals(load, sessions, limits) & ~is_averaged
    if np.isnan(load.kw[is_censored | is_averaged]).all():
        return load
    sessions = sessions.truncate_sessions(load.end_s)
    demand_kw = load.kw.astype(np.float64)
    is_explained = _apply_sessions(demand_kw, load, sessions, is_censored)
    _restore_deferred_energy(demand_kw, load, is_censored & ~is_explained)
    if is_averaged.any():
        stays, at_full_power = _list_stays_and_full_power_spans(sessions)
        change_kw = _resample_kw(at_full_power, load) - _resample_kw(stays, load)
        demand_kw[is_averaged] = np.maximum(demand_kw + change_kw, 0)[is_averaged]
    return LoadSeries(load.start_s, load.interval_s, demand_kw.astype(np.float32))


def rescale_before_fall(demand: LoadSeries) -> LoadSeries:
    """Return `demand`, with any days before a lasting fall scaled to the new level.

    The model's tail would keep the old peaks for weeks, and so a controller would keep throttling. Idle days are no
    evidence of a fall: they are days off, or a closure after which the old demand returns.
    """
    days_kw = split_into_days(demand)
    days = np.flatnonzero(np.isnan(days_kw).mean(1) < 0.5)
    if len(days) <= _MIN_FALL_DAYS:
        return demand
    peaks_kw = np.nanmax(days_kw[days], 1)
    base_kw = max(0, np.nanquantile(days_kw, _BASE_LOAD_LEVEL))
    is_active = peaks_kw - base_kw > _MAX_IDLE_PEAK_SHARE * (np.quantile(peaks_kw, 0.9) - base_kw)
    days, peaks_kw = days[is_active], peaks_kw[is_active]
    splits = np.arange(_MIN_FALL_DAYS // 2, len(days) - _MIN_FALL_DAYS // 2)
    splits = splits[days[splits] <= len(days_kw) - _MIN_FALL_DAYS]
    if not len(splits):
        return demand
    cumulative_kw = np.cumsum(peaks_kw - peaks_kw.mean())[splits - 1]
    split = splits[np.argmax(cumulative_kw / np.sqrt(splits * (len(days) - splits)))]  # the least-squares change point
    before_kw, after_kw = peaks_kw[:split], peaks_kw[split:]
    if peaks_kw.min() < 0 or np.quantile(after_kw, 0.9) >= np.median(before_kw):
        return demand
    days_kw[: days[split]] *= after_kw.mean() / before_kw.mean()
    return LoadSeries(demand.start_s, demand.interval_s, days_kw.ravel()[-len(demand.kw) :].astype(np.float32))


def find_censored_intervals(load: LoadSeries, sessions: Sessions, limits: LimitPeriods) -> Mask:
    """Return the intervals in which a load manager throttled the site. A limit that the load is below has no effect."""
    is_censored = _find_flat_tops(load, sessions)
    limit_kw = np.full(len(load.kw), np.inf)
    edges = np.clip((np.stack([limits.start_s, limits.end_s]) - load.start_s) / load.interval_s, 0, len(load.kw))
    for first, end, period_kw in zip(np.floor(edges[0]), np.ceil(edges[1]), limits.limit_kw.tolist(), strict=True):
        period = slice(int(first), int(end))
        if period_kw > 0:
            limit_kw[period] = np.minimum(limit_kw[period], period_kw)
        else:  # a pause, or a limit of unknown value
            is_censored[period] = True
    shares = load.kw / limit_kw
    for first, end in _find_runs(shares >= MIN_BINDING_SHARE).tolist():
        if np.median(shares[first:end]) > _MAX_BINDING_SHARE:
            shares[first:end] = 0
    if (shares >= MIN_BINDING_SHARE).any():
        # If the load manager holds its level exactly, a load just below that level is not throttled.
        level, upper = np.quantile(shares[shares >= MIN_BINDING_SHARE], [0.75, 0.95])
        is_censored |= shares >= max(MIN_BINDING_SHARE, min(level, 1) - 4 * (upper - level) - 2 * _MIN_TOLERANCE)
    for first, end in _find_runs(~is_censored).tolist():  # a short dip or gap does not end a period
        if first > 0 and end < len(load.kw) and (end - first) * load.interval_s <= _MAX_DIP_S:
            is_censored[first:end] = True
    return is_censored


def find_averaged_intervals(load: LoadSeries, sessions: Sessions) -> Mask:
    """Return the intervals in which the load is each session's energy over its stay, though charging ended far earlier.

    That is the load of an export with a highest power and no end of charging. It has none of the site's peaks.
    """
    is_averaged = np.zeros(len(load.kw), bool)
    sessions = sessions.truncate_sessions(load.end_s)
    stays, at_full_power = _list_stays_and_full_power_spans(sessions)
    if np.sum(at_full_power.end_s - stays.start_s) >= _MAX_FULL_POWER_SHARE * np.sum(stays.end_s - stays.start_s):
        return is_averaged
    spans = Spans(sessions.plugged_in_s, sessions.get_charging_end_s(load.end_s), sessions.energy_kwh)
    is_equal = np.isclose(load.kw, _resample_kw(spans.select_rows(spans.end_s > spans.start_s), load), 0.01, 0.01)
    for first, end in _find_runs(_resample_kw(stays, load) > 1e-3).tolist():
        is_averaged[first:end] = is_equal[first:end].mean() >= _MIN_AVERAGED_SHARE
    return is_averaged


def _list_stays_and_full_power_spans(sessions: Sessions) -> tuple[Spans, Spans]:
    """Return the stays that have a highest power and no end of charging, and their charging periods at that power."""
    rows = sessions.select_rows(
        np.isnan(sessions.charging_end_s) & (sessions.max_power_kw > 0) & (sessions.unplugged_s > sessions.plugged_in_s)
    )
    stays = Spans(rows.plugged_in_s, rows.unplugged_s, rows.energy_kwh)
    duration_s = np.maximum(3600 * rows.energy_kwh / rows.max_power_kw, 1)
    return stays, stays._replace(end_s=np.minimum(stays.end_s, stays.start_s + duration_s))


def _resample_kw(spans: Spans, grid: LoadSeries) -> Floats:
    return Slots.from_spans(spans, grid.start_s, grid.end_s, grid.interval_s).kwh * 3600 / grid.interval_s


def convert_mask_to_spans(load: LoadSeries, mask: Mask) -> Spans:
    """Return the runs of `mask`, which lies on the grid of `load`, as spans with no energy."""
    start_s, end_s = load.start_s + _find_runs(mask).T * float(load.interval_s)
    return Spans(start_s, end_s, np.zeros(len(start_s)))


def split_into_days(load: LoadSeries) -> Floats:
    """Return [days, intervals]: the periods of 24 hours up to the end of `load`. The first is padded with NaN."""
    per_day = DAY_S // load.interval_s
    return np.append(np.full(-len(load.kw) % per_day, np.nan), load.kw).reshape(-1, per_day)


def _find_runs(mask: Mask) -> NDArray[np.intp]:
    """Return [runs, 2]: the first index and the end index of each run of True."""
    return np.flatnonzero(np.diff(mask, prepend=False, append=False)).reshape(-1, 2)


def _find_flat_tops(load: LoadSeries, sessions: Sessions) -> Mask:
    """Return the intervals at a level that is the peak of nearly all days that reach it, unless it is a capacity."""
    days_kw = split_into_days(load)
    padding = days_kw.size - len(load.kw)
    peaks_kw = np.nan_to_num(days_kw).max(1, initial=0)
    is_flat = np.zeros(days_kw.shape, bool)
    # Load that was recorded at a longer interval repeats each value `step` times.
    run_lengths = np.diff(np.flatnonzero(abs(np.diff(load.kw)) > 0))
    if not len(run_lengths):
        return is_flat.ravel()[padding:]
    step = int(np.clip(np.quantile(run_lengths, 0.1), 1, max(1, 3600 // load.interval_s)))
    shares = days_kw / np.where(peaks_kw > 0, peaks_kw, np.nan)[:, None]
    near_peak = np.where(shares >= MIN_BINDING_SHARE, shares, np.nan)
    noise = abs(near_peak[:, step:] - near_peak[:, :-step])
    if np.isnan(noise).all():
        return is_flat.ravel()[padding:]
    tolerance = float(np.clip(3 * np.nanmedian(noise), _MIN_TOLERANCE, _MAX_TOLERANCE))

    # The wider the tolerance, the longer an ordinary peak stays within it by chance.
    is_exact = tolerance <= 2 * _MIN_TOLERANCE
    min_count = max(2 * step, 900 // load.interval_s) if is_exact else max(3 * step, 3600 // load.interval_s)
    is_candidate = (shares >= 1 - 2 * tolerance).sum(1) >= min_count
    arrivals = padding + (sessions.plugged_in_s - load.start_s) // load.interval_s
    while is_candidate.any():
        levels_kw = peaks_kw[is_candidate, None]
        matches = is_candidate & (abs(peaks_kw - levels_kw) <= tolerance * levels_kw)
        days = np.flatnonzero(matches[matches.sum(1).argmax()])
        if len(days) < _MIN_FLAT_DAYS:
            break
        is_candidate[days] = False
        period = slice(days[0], days[-1] + 1)
        level_shares = days_kw[period] / np.median(peaks_kw[days])
        is_exceeded = (level_shares > 1 + 2 * tolerance).any(1, keepdims=True)
        is_top = (level_shares >= 1 - 2 * tolerance) & ~is_exceeded
        # Censored load accumulates at the limit. A rounded peak has nearly as many intervals just below it.
        below_count = ((level_shares >= 1 - 4 * tolerance) & ~is_top & ~is_exceeded).sum()
        is_limit = 4 * is_exceeded.sum() < len(days) and (is_exact or is_top.sum() > _MIN_TOP_DENSITY * below_count)
        if not is_limit:
            continue
        top_mask = np.zeros_like(is_flat)
        top_mask[period] = is_top
        base_kw = float(np.nanquantile(days_kw[period], _BASE_LOAD_LEVEL))
        is_capacity = _is_charger_capacity(days_kw.ravel(), top_mask.ravel(), base_kw, step, tolerance)
        if not is_capacity or _has_arrivals_at_top(top_mask.ravel(), arrivals, step):
            is_flat |= top_mask
    return is_flat.ravel()[padding:]


def _has_arrivals_at_top(is_top: Mask, arrivals: Floats, step: int) -> bool:
    """Return whether cars plug in, at the indices `arrivals`, while the load stays flat. At a full site none can."""
    indices = arrivals[:, None].astype(np.intp) + step * np.array([-1, 0, 1])
    arrival_count = np.pad(is_top, 1).take(indices + 1, mode="clip").all(1).sum()
    return bool(arrival_count >= max(_MIN_FLAT_DAYS, len(_find_runs(is_top)) / 2))


def _is_charger_capacity(load_kw: Floats, is_top: Mask, base_kw: float, step: int, tolerance: float) -> bool:
    """Return whether the load at `is_top` is that of one charger, or of several that each have a constant power."""
    top_kw = np.median(load_kw[is_top])
    if base_kw >= MIN_BINDING_SHARE * top_kw:
        return True
    shares = (load_kw - base_kw) / (top_kw - base_kw)
    is_partial = (shares > _IDLE_SHARE) & (shares < MIN_BINDING_SHARE)
    # One charger reaches its power from idle, with at most one partial interval.
    entries = _find_runs(is_top)[:, :1] - step * np.array([1, 2])
    if is_partial.take(entries, mode="clip").all(1).mean() < _MIN_GRADUAL_SHARE:
        return True
    # The lowest load is a building's, or that of a site which is never idle.
    is_sum = any(_is_sum_of_levels(each[is_partial], tolerance) for each in (shares, load_kw / top_kw))
    return is_sum and not _is_longer_than_session(shares[::step], is_top[::step], tolerance)


def _is_sum_of_levels(shares: Floats, tolerance: float) -> bool:
    """Return whether two of `shares` add up to 1 far more often than to a nearby value."""
    levels = np.sort(shares)
    complements = np.linspace(0.85, 1.15, 31)[:, None] - levels[:: 1 + len(levels) // 500]
    counts = np.searchsorted(levels, complements + tolerance) - np.searchsorted(levels, complements - tolerance)
    pair_shares = counts.mean(1) / len(levels)
    return bool(pair_shares[15] > _MIN_PAIR_SHARE + 2 * pair_shares.mean())


def _is_longer_than_session(shares: Floats, is_top: Mask, tolerance: float) -> bool:
    """Return whether the load stays at its top for longer than a car charges, which full chargers cannot do.

    A car's mean charging time follows from Little's law, on the load of each busy period before its first top.
    """
    is_idle = ~(shares > _IDLE_SHARE)
    index = np.arange(len(shares))
    is_before_top = np.maximum.accumulate(index * is_top) <= np.maximum.accumulate(index * is_idle)
    is_counted = (is_before_top & ~is_idle)[:-1]
    drops = -np.diff(shares)[is_counted]
    drops = drops[drops > 2 * tolerance]
    top_length = is_top.sum() / max(1, len(_find_runs(is_top)))
    return bool(len(drops) >= _MIN_DROP_COUNT and top_length * drops.sum() > shares[:-1][is_counted].sum())


def _apply_sessions(demand_kw: Floats, load: LoadSeries, sessions: Sessions, is_censored: Mask) -> Mask:
    """Write the earliest load into `demand_kw` while throttled cars charged. Return the intervals that were written."""
    is_explained = np.zeros(len(load.kw), bool)
    throttled_s = compute_throttled_s(sessions, convert_mask_to_spans(load, is_censored), load.end_s)
    power_kw = estimate_full_power_kw(sessions, throttled_s, load.end_s)
    start_s, end_s = sessions.plugged_in_s, sessions.get_charging_end_s(load.end_s)
    is_usable = ~np.isnan(power_kw)

    def resample_kw(duration_s: Floats, kwh: Floats, rows: Mask) -> Floats:
        return _resample_kw(Spans(start_s, start_s + duration_s, kwh).select_rows(rows), load)

    # A car that is still charging needs more than its energy so far.
    is_charging = (sessions.is_open > 0) & np.isnan(sessions.charging_end_s)
    typical_kwh = compute_conditional_median(sessions.energy_kwh[~is_charging], sessions.energy_kwh)
    needed_kwh = np.where(is_charging, typical_kwh, sessions.energy_kwh)
    delivered_kw, earliest_kw = (
        resample_kw(3600 * kwh / power_kw, kwh, is_usable) for kwh in (sessions.energy_kwh, needed_kwh)
    )
    is_affected = resample_kw(end_s - start_s, end_s - start_s, is_usable & (throttled_s > 0)) > 1e-3
    base_kw = np.nanquantile(load.kw, _BASE_LOAD_LEVEL)
    for first, end in _find_runs(is_affected):
        indices = first + np.flatnonzero(~np.isnan(load.kw[first:end]))
        if not is_censored[indices].any():
            continue
        load_kw, session_kw = demand_kw[indices], delivered_kw[first:end].mean()
        if session_kw <= _MIN_SESSION_SHARE * max(load_kw.mean() - base_kw, 0):
            continue
        # The difference is load with no sessions, such as a building's. Only a site that exports has negative load.
        scale = min(1, load_kw.mean() / session_kw) if load_kw.min() >= 0 else 1
        estimate_kw = load_kw.mean() + scale * (earliest_kw[indices] - session_kw)
        # If no car has shown its full power, the sessions only repeat the limit.
        if estimate_kw.max() > (1 + _MIN_TOLERANCE) * load_kw[is_censored[indices]].max():
            demand_kw[indices] = estimate_kw
            is_explained[first:end] = True
    return is_explained


def _restore_deferred_energy(demand_kw: Floats, load: LoadSeries, is_censored: Mask) -> None:
    """Move energy in `demand_kw` from the second half of each censored period, and from its rebound, to earlier."""
    if np.isnan(load.kw[is_censored]).all():
        return
    lag = max(1, 3600 // load.interval_s)
    is_busy = load.kw[lag:] + load.kw[:-lag] > np.nanmedian(load.kw[is_censored])
    changes_kw = (load.kw[lag:] - load.kw[:-lag])[is_busy & ~(is_censored[lag:] & is_censored[:-lag])]
    volatility_kw = float(np.sqrt(np.mean(changes_kw**2))) if len(changes_kw) else 0.0
    for first, end in _find_runs(is_censored):
        indices = first + np.flatnonzero(~np.isnan(load.kw[first:end]))
        if not len(indices):
            continue
        # A period that is still in progress is assumed to be half over. Its deferred energy is yet to be delivered.
        length = len(indices) * (2 if end == len(load.kw) else 1)
        excess_kw = _EXCESS_FACTOR * volatility_kw * (length * load.interval_s / 3600) ** EXCESS_EXPONENT
        shape = np.sin(2 * np.pi * (np.arange(len(indices)) + 0.5) / length)
        movable_kw = np.maximum(demand_kw[indices], 1e-9)
        if end < len(load.kw):
            shape -= np.average(shape, weights=movable_kw)
        # If the load rises as the limit is lifted, half of that rebound is deferred energy.
        rebound_kw = demand_kw[end : 2 * end - first] - load.kw[indices[-1]]
        rebound_kw = rebound_kw[: np.append(rebound_kw > 0, False).argmin()] / 2
        demand_kw[indices] += movable_kw * shape * min(excess_kw / movable_kw.mean(), 1 / max(1, -shape.min()))
        demand_kw[indices] += rebound_kw.sum() / len(indices)
        demand_kw[end : end + len(rebound_kw)] -= rebound_kw
