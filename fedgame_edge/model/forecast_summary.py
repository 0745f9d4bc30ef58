"""Reduces a forecast's quantiles to a standard deviation, which can be combined across sites."""

import numpy as np
from numpy.typing import NDArray

from fedgame_edge.model.distribution import SWANSON_WEIGHTS
from fedgame_edge.timeseries.signal_series import HOUR_S

STD_INTERVAL_EXPONENT = 0.05  # the standard deviation of an interval's mean load falls with this power of its length
VARIANCE_FACTOR = 1.1  # three quantiles omit the variance within the tails

Values = NDArray[np.floating]


def estimate_hourly_std_kw(mean_kw: Values, quantiles_kw: Values, interval_s: int) -> Values:
    """Return [..., n]: for each interval, the standard deviation of the mean load of an hour like it.

    `mean_kw` is [..., n], and `quantiles_kw` is [..., n, 3]. The part of the mean that the quantiles do not explain is
    rare load, whose size is taken to be the highest P90.
    """
    return np.asarray(_estimate_std(mean_kw, quantiles_kw) * min(interval_s / HOUR_S, 1) ** STD_INTERVAL_EXPONENT)


def estimate_energy_std_kwh(mean_kwh: Values, quantiles_kwh: Values) -> Values:
    """Return [n], from the `mean_kwh` [n] and `quantiles_kwh` [n, 3] of separate days."""
    return _estimate_std(mean_kwh[:, None], quantiles_kwh[:, None])[:, 0]


def _estimate_std(mean: Values, quantiles: Values) -> Values:
    variance = (quantiles - mean[..., None]) ** 2 @ SWANSON_WEIGHTS
    rare_part = np.maximum(mean - quantiles @ SWANSON_WEIGHTS, 0)
    variance += rare_part * np.maximum(quantiles[..., -1].max(-1, keepdims=True), 0)
    return np.asarray(np.sqrt(VARIANCE_FACTOR * variance))
