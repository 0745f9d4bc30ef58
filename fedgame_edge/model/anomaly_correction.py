"""Corrects the forecast in two cases that the base handles badly. Runs on numpy or torch: see `array_ops`.

- Long idle periods. The base expects a closed site to reopen on almost any working day. A closure that has lasted n
  days ends on a given day with a probability of about 1 / n, so a day's probability of load is limited to
  REOPENING_RATE / n.
- Anomalous power. At a very regular site the base weights the daily pattern above the latest readings. That is right
  for noise, and wrong for an unscheduled bus or a tripped breaker. So a power far outside the previous days' range at
  this time of day is assumed to persist, with exponential decay.
"""

import math
from collections.abc import Sequence

from fedgame_edge.model.array_ops import Array, ArrayLibrary, arange_int64, to_float32
from fedgame_edge.schema.training import QUANTILE_LEVELS
from fedgame_edge.timeseries.load_series import DAY_S

MIN_IDLE_DAYS = 7  # a shorter pause may be part of the weekly pattern
REOPENING_RATE = 1.5
ANOMALY_DECAY_S = 3600  # the time constant of an anomaly's decay
ANOMALY_REFERENCE_DAYS = 27


class IdlePeriod:
    def __init__(self, xp: ArrayLibrary, inputs: dict[str, Array], interval_s: int) -> None:
        self._xp = xp
        load_kw = xp.concatenate([inputs["load_kw"], inputs["recent_kw"], inputs["latest_kw"][:, None]], 1)
        is_known = ~xp.isnan(load_kw)
        load_kw = xp.where(is_known, abs(load_kw), 0.0)
        index = to_float32(xp, arange_int64(xp, 1, load_kw.shape[1] + 1))
        is_idle = index > xp.amax(to_float32(xp, load_kw > 0) * index, 1)[:, None]
        window_length = inputs["load_kw"].shape[1]
        idle_days = to_float32(xp, is_known & is_idle)[:, :window_length].sum(1) * (interval_s / DAY_S)
        day_length = min(DAY_S // interval_s, window_length)
        day_count = window_length // day_length
        daily_kw = load_kw[:, : day_count * day_length].reshape(-1, day_count, day_length).sum(2) / day_length
        active_day_count = xp.clip(to_float32(xp, daily_kw > 0).sum(1), 1, None)
        self._is_idle = (idle_days >= MIN_IDLE_DAYS)[:, None, None]
        self._load_probability = (REOPENING_RATE / xp.clip(idle_days, 1, None))[:, None, None]
        self._active_mean_kw = (daily_kw.sum(1) / active_day_count)[:, None, None]  # of the days with load

    def limit_quantiles(self, quantiles_kw: Array, levels: Sequence[float]) -> Array:
        """Return `quantiles_kw` [n, m, levels], with 0 at the levels that lie within the probability of an idle day."""
        xp = self._xp
        is_zero = self._is_idle & (1 - to_float32(xp, levels) >= self._load_probability)
        return xp.where(is_zero & (quantiles_kw > 0), 0.0, quantiles_kw)

    def limit_intervals(self, intervals_kw: Array) -> Array:
        """Limit [n, horizon, 4]: the quantiles, and the means by a common factor."""
        xp = self._xp
        mean_kw = intervals_kw[..., -1:]
        average_kw = xp.clip(abs(mean_kw).sum(1)[:, None] / mean_kw.shape[1], 1e-9, None)
        factor = xp.clip(self._load_probability * self._active_mean_kw / average_kw, None, 1)
        quantiles_kw = self.limit_quantiles(intervals_kw[..., :-1], QUANTILE_LEVELS)
        return xp.concatenate([quantiles_kw, xp.where(self._is_idle, mean_kw * factor, mean_kw)], -1)


def apply_anomaly_correction(
    xp: ArrayLibrary, intervals_kw: Array, bounds_kw: Array, inputs: dict[str, Array], interval_s: int
) -> Array:
    """Return `intervals_kw` [n, horizon, 4], moved towards an anomalous latest power. The far quantile is unchanged."""
    power_kw = xp.where(xp.isnan(inputs["latest_kw"]), inputs["recent_kw"][:, -1], inputs["latest_kw"])
    anomaly_score = _compute_anomaly_score(xp, power_kw, inputs["load_kw"], interval_s)[:, None, None]
    power_kw = xp.minimum(xp.where(xp.isnan(power_kw), 0.0, power_kw), bounds_kw[:, 1])
    power_kw = xp.maximum(power_kw, bounds_kw[:, 0])[:, None, None]

    elapsed = inputs["elapsed"][:, None]
    lead = to_float32(xp, arange_int64(xp, 0, intervals_kw.shape[1]))
    middle_s = ((xp.maximum(lead, elapsed) + lead + 1) / 2 - elapsed) * interval_s
    persistence = xp.exp(-middle_s / ANOMALY_DECAY_S)[..., None]
    up_kw = xp.clip(power_kw - intervals_kw, 0, None) * to_float32(xp, (0, 1, 1, 1)) * xp.clip(anomaly_score, 0, None)
    down_kw = xp.clip(intervals_kw - power_kw, 0, None) * to_float32(xp, (1, 1, 0, 1)) * xp.clip(anomaly_score, None, 0)
    return intervals_kw + persistence * (up_kw + down_kw)


def _compute_anomaly_score(xp: ArrayLibrary, power_kw: Array, window_kw: Array, interval_s: int) -> Array:
    """Return [n]: 0 within one width of the previous days' range at this time, and 1 or -1 from two widths away."""
    day_offsets = DAY_S // interval_s * arange_int64(xp, 1, ANOMALY_REFERENCE_DAYS + 1)
    reference_kw = window_kw[:, (window_kw.shape[1] - day_offsets[:, None] + arange_int64(xp, -1, 2)).reshape(-1)]
    is_nan = xp.isnan(reference_kw)
    high_kw = xp.amax(xp.where(is_nan, -math.inf, reference_kw), 1)
    low_kw = xp.amin(xp.where(is_nan, math.inf, reference_kw), 1)
    is_comparable = (high_kw >= low_kw) & ~xp.isnan(power_kw)
    high_kw, low_kw, power_kw = (xp.where(is_comparable, values, 0.0) for values in (high_kw, low_kw, power_kw))
    width_kw = xp.clip(high_kw - low_kw + 0.1 * xp.maximum(abs(high_kw), abs(power_kw)), 1e-3, None)
    above = xp.clip((power_kw - high_kw) / width_kw - 1, 0, 1)
    below = xp.clip((low_kw - power_kw) / width_kw - 1, 0, 1)
    return above - below
