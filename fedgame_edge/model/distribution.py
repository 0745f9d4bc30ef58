"""The invariants that make a forecast's outputs describe one distribution, and the functions that enforce them.

1. Quantiles are ordered, and lie between the floor and the ceiling.
2. A mean is feasible for its quantiles. The quantiles split the probability into bins. The mean is lowest if each bin's
   mass lies at its lower edge, and highest if it lies at its upper edge. The outer edges are the floor and the maximum.
   This holds for each interval and for each day's energy.
3. A day's mean energy is the sum of its intervals' means.
4. At each level, a day's peak is at least each interval's quantile, and at least the day's mean load. Its median is at
   most the maximum.
5. At each level, a day's energy is at least that of one interval at the peak, with all others at the floor. Its median
   is at least the sum of the intervals' P10 and, for up to five intervals, at most the sum of their P90.
6. The probability of exceeding a power is the complement of the peak's distribution function.

For a model that outputs only quantiles, the `estimate_` functions supply the rest. They are fitted on simulated sites.
The array functions run on numpy or torch: see `array_ops`. Quantiles are on the last axis.
"""

import bisect
import math
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from fedgame_edge.model.array_ops import (
    Array,
    ArrayLibrary,
    arange_int64,
    compute_cumulative_max,
    compute_nanmean,
    to_float32,
)
from fedgame_edge.model.package import PEAK_LEVELS
from fedgame_edge.schema.training import QUANTILE_LEVELS
from fedgame_edge.timeseries.load_series import WEEK_S

# The share of the mean's uncertainty by which a head may move it beyond the change that its quantiles imply.
MEAN_TOLERANCE = 0.5
# For each of PEAK_LEVELS: how far the peak may exceed the maximum, in distances from the day's mean to the maximum.
PEAK_MARGINS = (0, 0, 0, 0, 0.25, 0.5, 1, 2)
SWANSON_WEIGHTS = (0.3, 0.4, 0.3)  # Swanson's rule for the mean from P10, P50 and P90
ERROR_CORRELATION_H = 4.0  # the correlation time of forecast errors
DAILY_VARIANCE_SHARE = 0.1  # the share of the error variance that is common to a whole day
_MIN_BIN_WIDTH_KW = 1e-9


class Bounds(NamedTuple):
    """Bounds of the load. Each field has a last axis of length 1."""

    floor_kw: Array  # the lowest possible load
    maximum_kw: Array  # the highest load on record, which bounds the tail beyond the last quantile
    ceiling_kw: Array  # the highest possible load; infinite or very large if none is known


def limit_mean_change(xp: ArrayLibrary, head_kw: Array, base_kw: Array) -> Array:
    """Return `head_kw` [..., 4], with its mean kept near the base's mean plus the change in the quantiles.

    A head predicts the mean separately. Without this limit it could scale the energy and leave the quantiles unchanged.
    """
    change_kw = (head_kw - base_kw)[..., :-1]
    implied_kw = base_kw[..., -1] + compute_swanson_mean(xp, change_kw)
    tail_kw = abs(base_kw[..., -1] - compute_swanson_mean(xp, base_kw[..., :-1]))
    tolerance_kw = MEAN_TOLERANCE * (tail_kw + compute_swanson_mean(xp, abs(change_kw)))
    mean_kw = _clip_values(xp, head_kw[..., -1], implied_kw - tolerance_kw, implied_kw + tolerance_kw)
    return xp.concatenate([head_kw[..., :-1], mean_kw[..., None]], -1)


def constrain_intervals(xp: ArrayLibrary, intervals_kw: Array, bounds: Bounds) -> Array:
    """Enforce invariants 1 and 2 on [..., 4]: three ordered quantiles, and the mean."""
    quantiles_kw = _clip_values(xp, intervals_kw[..., :-1], bounds.floor_kw, bounds.ceiling_kw)
    mean_kw = intervals_kw[..., -1:] + compute_swanson_mean(xp, quantiles_kw - intervals_kw[..., :-1])[..., None]
    maximum_kw = xp.maximum(xp.minimum(bounds.maximum_kw, bounds.ceiling_kw), quantiles_kw[..., -1:])
    lowest_kw = _compute_lowest_mean(xp, quantiles_kw, QUANTILE_LEVELS, bounds.floor_kw)
    highest_kw = _compute_highest_mean(xp, quantiles_kw, QUANTILE_LEVELS, maximum_kw)
    return xp.concatenate([quantiles_kw, xp.minimum(_clip_values(xp, mean_kw, lowest_kw, highest_kw), maximum_kw)], -1)


def constrain_days(
    xp: ArrayLibrary, load_kw: Array, peak_kw: Array, highest_kw: Array, average_kw: Array, count: Array, bounds: Bounds
) -> tuple[Array, Array]:
    """Enforce invariants 1, 2, 4 and 5 on the quantiles of a day's mean load [..., 3] and of its peak [..., 8].

    The day has `count` intervals. `average_kw` [..., 4] is their average of each quantile and of the mean, and
    `highest_kw` [..., 5] their highest of the floor and of the same four. The intervals are never changed.
    """
    floor_kw, maximum_kw, ceiling_kw = bounds
    mean_kw = average_kw[..., -1:]
    levels = to_float32(xp, QUANTILE_LEVELS)
    highest_floor_kw, highest_quantiles_kw = highest_kw[..., :1], highest_kw[..., 1:-1]
    maximum_kw = xp.maximum(xp.minimum(maximum_kw, ceiling_kw), xp.amax(highest_kw, -1)[..., None])

    min_load_kw = floor_kw + (highest_quantiles_kw - floor_kw) / count
    min_load_kw = xp.where(levels >= 0.5, xp.maximum(min_load_kw, average_kw[..., :1]), min_load_kw)
    max_load_kw = xp.where((levels <= 0.5) & (count <= 5), average_kw[..., 2:3], ceiling_kw)
    max_load_kw = xp.where(levels <= 0.5, xp.minimum(max_load_kw, maximum_kw), max_load_kw)
    load_kw = compute_cumulative_max(xp, _clip_values(xp, load_kw, min_load_kw, max_load_kw))
    load_kw = _lower_quantiles_to_mean(xp, load_kw, QUANTILE_LEVELS, min_load_kw, floor_kw, mean_kw)
    load_kw = _raise_quantiles_to_mean(xp, load_kw, QUANTILE_LEVELS, xp.maximum(maximum_kw, load_kw[..., -1:]), mean_kw)

    # A bound at one of QUANTILE_LEVELS also holds for the peak's levels above it (a minimum) or below it (a maximum).
    level_below = [bisect.bisect_right(QUANTILE_LEVELS, level) for level in PEAK_LEVELS]
    level_above = [bisect.bisect_left(QUANTILE_LEVELS, level) for level in PEAK_LEVELS]
    min_peak_kw = xp.concatenate([highest_floor_kw, xp.maximum(highest_quantiles_kw, load_kw)], -1)[..., level_below]
    min_peak_kw = xp.concatenate([min_peak_kw[..., :-1], xp.maximum(min_peak_kw[..., -1:], highest_kw[..., -1:])], -1)
    max_peak_kw = xp.concatenate([floor_kw + (load_kw - floor_kw) * count, ceiling_kw], -1)[..., level_above]
    max_peak_kw = xp.minimum(max_peak_kw, maximum_kw + (maximum_kw - mean_kw) * to_float32(xp, PEAK_MARGINS))
    peak_kw = compute_cumulative_max(xp, _clip_values(xp, peak_kw, min_peak_kw, xp.minimum(max_peak_kw, ceiling_kw)))
    max_mean_peak_kw = floor_kw + (mean_kw - floor_kw) * count
    return load_kw, _lower_quantiles_to_mean(xp, peak_kw, PEAK_LEVELS, min_peak_kw, floor_kw, max_mean_peak_kw)


def _clip_values(xp: ArrayLibrary, values: Array, minimum: Array, maximum: Array) -> Array:
    """Clip `values`. `minimum` has priority where the bounds cross."""
    return xp.maximum(xp.minimum(values, maximum), minimum)


def _get_bin_probabilities(xp: ArrayLibrary, levels: Sequence[float]) -> Array:
    return to_float32(xp, [upper - lower for lower, upper in pairwise((0, *levels, 1))])


def _compute_lowest_mean(xp: ArrayLibrary, quantiles: Array, levels: Sequence[float], floor: Array) -> Array:
    return floor + (quantiles - floor) @ _get_bin_probabilities(xp, levels)[1:, None]


def _compute_highest_mean(xp: ArrayLibrary, quantiles: Array, levels: Sequence[float], maximum: Array) -> Array:
    return quantiles @ _get_bin_probabilities(xp, levels)[:-1, None] + (1 - levels[-1]) * maximum


def _lower_quantiles_to_mean(
    xp: ArrayLibrary, quantiles: Array, levels: Sequence[float], minimum: Array, floor: Array, mean: Array
) -> Array:
    """Lower the quantiles until `mean` is feasible, the lowest first: a low mean makes load rare, and not small."""
    budget = mean - _compute_lowest_mean(xp, minimum, levels, floor)
    return _raise_highest_levels_first(xp, minimum, quantiles, _get_bin_probabilities(xp, levels)[1:], budget)


def _raise_quantiles_to_mean(
    xp: ArrayLibrary, quantiles: Array, levels: Sequence[float], maximum: Array, mean: Array
) -> Array:
    """Raise the quantiles until `mean` is feasible, the highest first."""
    budget = mean - _compute_highest_mean(xp, quantiles, levels, maximum)
    return _raise_highest_levels_first(xp, quantiles, maximum, _get_bin_probabilities(xp, levels)[:-1], budget)


def _raise_highest_levels_first(xp: ArrayLibrary, lower: Array, upper: Array, weights: Array, budget: Array) -> Array:
    """Move each level from `lower` to `upper`, the highest first, until the weighted increase equals `budget`."""
    index = arange_int64(xp, 0, weights.shape[0])
    increase_above = ((upper - lower) * weights) @ to_float32(xp, index[:, None] > index)
    return _clip_values(xp, lower + (budget - increase_above) / weights, lower, upper)


def compute_exceedance_probability(peak_kw: Sequence[float], power_kw: float, ceiling_kw: float = math.inf) -> float:
    """Return the probability that a day's peak, whose quantiles at PEAK_LEVELS are `peak_kw`, exceeds `power_kw`."""
    if power_kw >= ceiling_kw:
        return 0.0
    return float(compute_exceedance_probabilities(np, np.array(peak_kw, float), np.array([power_kw], float)))


def compute_exceedance_probabilities(xp: ArrayLibrary, peak_kw: Array, power_kw: Array) -> Array:
    """Return [...] for `peak_kw` [..., 8] and `power_kw` [..., 1].

    The probability is linear between the quantiles. Beyond them it decays exponentially, at the outermost bin's rate.
    """
    excess_kw = power_kw - peak_kw
    width_kw = xp.clip(peak_kw[..., 1:] - peak_kw[..., :-1], _MIN_BIN_WIDTH_KW, None)
    share_above = xp.where(excess_kw[..., 1:] >= 0, 0.0, xp.clip(-excess_kw[..., 1:] / width_kw, 0, 1))
    inner = (share_above * _get_bin_probabilities(xp, PEAK_LEVELS)[1:-1]).sum(-1)
    lower_tail = _extrapolate_tail(xp, PEAK_LEVELS[0], PEAK_LEVELS[1], -excess_kw[..., 0], width_kw[..., 0])
    upper_tail = _extrapolate_tail(xp, 1 - PEAK_LEVELS[-1], 1 - PEAK_LEVELS[-2], excess_kw[..., -1], width_kw[..., -1])
    # A lowest quantile of 0 is an idle day at a site that does not export. An empty top bin is a bound.
    lower_tail = xp.where((peak_kw[..., 0] == 0) & (excess_kw[..., 0] < 0), 0.0, lower_tail)
    upper_tail = xp.where((peak_kw[..., -1] == peak_kw[..., -2]) & (excess_kw[..., -1] >= 0), 0.0, upper_tail)
    return xp.clip(PEAK_LEVELS[0] - lower_tail + inner + upper_tail, 0, 1)


def _extrapolate_tail(xp: ArrayLibrary, outer: float, inner: float, distance_kw: Array, step_kw: Array) -> Array:
    """Continue the decay from the probability `inner` to `outer`, which took `step_kw`, over `distance_kw`."""
    return outer * xp.exp(math.log(outer / inner) * xp.clip(distance_kw, 0, None) / step_kw)


def compute_swanson_mean(xp: ArrayLibrary, quantiles: Array) -> Array:
    return quantiles @ to_float32(xp, SWANSON_WEIGHTS)


def estimate_mean(xp: ArrayLibrary, quantiles_kw: Array, window_kw: Array, lead: Array, interval_s: int) -> Array:
    """Return the mean [n, m]. If the median is 0, the quantiles miss rare load, so previous weeks' mean is used."""
    context = window_kw.shape[1]
    week_length = WEEK_S // interval_s
    index = context + lead[..., None] - week_length * arange_int64(xp, 1, context // week_length + 2)
    clipped_index = xp.clip(index, 0, context - 1)
    row = arange_int64(xp, 0, window_kw.shape[0])[:, None, None]
    weekly_kw = compute_nanmean(xp, xp.where(index == clipped_index, window_kw[row, clipped_index], math.nan))
    is_idle = (quantiles_kw[..., 1] == 0) & ~xp.isnan(weekly_kw)
    return xp.where(is_idle, xp.maximum(weekly_kw, quantiles_kw[..., 2] / 10), compute_swanson_mean(xp, quantiles_kw))


def estimate_day_load(xp: ArrayLibrary, average_kw: Array, count: Array, interval_s: int) -> Array:
    """Return [n, 2, 3]: the quantiles of a day's mean load, from `average_kw` [n, 2, 4] of its `count` intervals.

    The intervals' errors partly cancel, so the day's band is narrower than theirs.
    """
    correlated_count = max(1, ERROR_CORRELATION_H * 3600 / interval_s)
    narrowing = xp.sqrt(DAILY_VARIANCE_SHARE + (1 - DAILY_VARIANCE_SHARE) * xp.clip(correlated_count / count, None, 1))
    # The part of the mean that the quantiles miss is rare in one interval, and nearly certain over many.
    center_kw = compute_swanson_mean(xp, average_kw[..., :-1])
    tail_kw = (average_kw[..., -1] - center_kw) * (1 - narrowing * narrowing)
    return (center_kw + tail_kw)[..., None] + narrowing[..., None] * (average_kw[..., :-1] - center_kw[..., None])


def estimate_day_peak(xp: ArrayLibrary, quantiles_kw: Array, in_day: Array, interval_s: int) -> Array:
    """Return [n, 2, len(PEAK_LEVELS)]: the quantiles of the maximum of one independent sample per busy period.

    Each interval's load is assumed to be logistic on either side of its median.
    """
    low_kw, median_kw, high_kw = (quantiles_kw[:, None, None, :, level] for level in range(3))
    in_day = in_day[:, :, None]
    day_high_kw = xp.where(in_day, xp.clip(high_kw, 0, None), 0.0)
    busy_h = day_high_kw.sum(-1) / xp.clip(xp.amax(day_high_kw, -1), 1e-9, None) * (interval_s / 3600)
    period_count = xp.clip(busy_h / max(ERROR_CORRELATION_H, interval_s / 3600), 1, None)
    level = to_float32(xp, PEAK_LEVELS) ** (1 / period_count)
    widths = (xp.log(level / (1 - level)) / math.log(9))[..., None]  # 1 at P90, and -1 at P10
    load_kw = median_kw + widths * xp.where(widths > 0, high_kw - median_kw, median_kw - low_kw)
    return xp.amax(xp.where(in_day, load_kw, -math.inf), -1)
