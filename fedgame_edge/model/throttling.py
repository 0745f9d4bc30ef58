"""The estimate of demand in an exported file, which is given load and no sessions or limits.

At the export, the station fits two parameters to its own estimate of demand. The file applies them to any later load.
`restore_demand_kw` runs on numpy or torch: see `array_ops`.
"""

import math
from typing import Annotated, NamedTuple

import numpy as np

from fedgame_edge.model.array_ops import Array, ArrayLibrary, arange_int64, take_or_nan, to_float32
from fedgame_edge.timeseries.demand import (
    EXCESS_EXPONENT,
    MIN_BINDING_SHARE,
    estimate_demand,
    find_averaged_intervals,
    find_censored_intervals,
    split_into_days,
)
from fedgame_edge.timeseries.load_series import DAY_S, LoadSeries
from fedgame_edge.timeseries.resampling import SLOT_S
from fedgame_edge.timeseries.sessions import LimitPeriods, Sessions
from fedgame_edge.util.serialization import Key

_LEVEL_WINDOW_S = 14 * DAY_S  # before the last throttled interval, so that the level follows a changed limit
_EXCESS_SHARES = np.linspace(0, 2, 21)  # of the level: the candidates for `excess_kw`


class Throttling(NamedTuple):
    """Each field has the shape [1]."""

    level_kw: Annotated[Array, Key("throttling_level_kw")]  # load of at least this is throttled; infinite if none is
    excess_kw: Annotated[Array, Key("throttling_excess_kw")]  # by which demand exceeds load in a period of one hour


NO_THROTTLING = Throttling(*np.array([[math.inf], [0]], np.float32))


def fit_throttling(history: LoadSeries, sessions: Sessions, limits: LimitPeriods) -> Throttling:
    """Return the parameters that reproduce the mean daily peak of `estimate_demand`. `history` is in five minutes."""
    is_estimated = find_censored_intervals(history, sessions, limits) | find_averaged_intervals(history, sessions)
    indices = np.flatnonzero(is_estimated & (history.kw > 0))
    if not len(indices):
        return NO_THROTTLING
    recent_kw = history.kw[indices[indices > indices[-1] - _LEVEL_WINDOW_S // SLOT_S]]
    level_kw = np.array([MIN_BINDING_SHARE * np.median(recent_kw)], np.float32)
    is_throttled_day = (split_into_days(history) >= level_kw).any(1)

    def compute_mean_peak_kw(demand_kw: Array) -> float:
        days_kw = split_into_days(LoadSeries(history.start_s, SLOT_S, demand_kw))
        return float(np.nanmax(days_kw[is_throttled_day], 1).mean())

    candidates_kw = level_kw * _EXCESS_SHARES
    peaks_kw = [
        compute_mean_peak_kw(restore_demand_kw(np, history.kw, Throttling(level_kw, excess_kw)))
        for excess_kw in candidates_kw
    ]
    expected_kw = compute_mean_peak_kw(estimate_demand(history, sessions, limits).kw)
    return Throttling(level_kw, np.array([np.interp(expected_kw, peaks_kw, candidates_kw)], np.float32))


def restore_demand_kw(xp: ArrayLibrary, slots_kw: Array, throttling: Throttling) -> Array:
    """Return `slots_kw`, with energy moved from the second half of each throttled period to its first half."""
    count = slots_kw.shape[0]
    index = arange_int64(xp, 0, count)
    is_throttled = slots_kw >= throttling.level_kw
    previous_kw, next_kw = (take_or_nan(xp, slots_kw, index + shift) for shift in (-1, 1))
    is_first = is_throttled & ~(previous_kw >= throttling.level_kw)
    is_last = is_throttled & ~(next_kw >= throttling.level_kw)

    # Both arrays are indexed by period, from 1. Slots that are no period's first or last write to element 0.
    period = xp.cumsum(xp.asarray(is_first, dtype=xp.int64), 0)
    firsts, lasts = (xp.zeros(count + 1, dtype=xp.int64) for _ in range(2))
    firsts[xp.where(is_first, period, 0)] = index
    lasts[xp.where(is_last, period, 0)] = index
    first, last = firsts[period], lasts[period]
    # A period whose end is unknown is assumed to be half over.
    length = to_float32(xp, xp.clip(last - first + 1, 1, None) * xp.where(xp.isnan(next_kw[last]), 2, 1))
    shape = xp.sin(2 * math.pi * (to_float32(xp, index - first) + 0.5) / length)
    change_kw = throttling.excess_kw * (length * (SLOT_S / 3600)) ** EXCESS_EXPONENT * shape
    return xp.where(is_throttled, xp.clip(slots_kw + change_kw, 0, None), slots_kw)
