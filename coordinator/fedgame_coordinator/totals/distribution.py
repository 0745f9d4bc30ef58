"""The distribution of a sum of sites' loads, from each site's mean and standard deviation.

Quantiles do not add up, because the sites' errors partly cancel. Moments do. The sum's quantiles are those of a Pearson
type III (shifted gamma) distribution. Unless a site exports, it is censored at zero, which gives idle hours their mass.

The coordinator has no measured load, so it cannot calibrate. Each station calibrates its own quantiles online. The
constants here describe only how errors combine, and are fitted on the tuning days of six real fleets.
"""

from statistics import NormalDist
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fedgame_edge.model.forecast_summary import STD_INTERVAL_EXPONENT, estimate_energy_std_kwh, estimate_hourly_std_kw
from fedgame_edge.schema.training import QUANTILE_LEVELS
from fedgame_edge.timeseries.signal_series import HOUR_S

SITE_CORRELATION = 0.03  # between two sites' errors in one hour
SITE_CORRELATION_OF_ENERGY = 0.06  # the same, for a day's energy
HOUR_CORRELATION = 0.15  # between one site's errors in two hours of a day, if it shares no spread for that day
SKEWNESS_PER_VARIATION = 1.2  # skewness over the coefficient of variation: 1 for a Poisson count, and 2 for a gamma
ARRIVAL_NOISE_KW = 4.0  # variance over mean, at a small site
LEVEL_ERROR_SHARE = 0.3  # standard deviation over mean, at a large site
MOMENT_COUNT = 5
_SKEWNESS_BOUNDS = (1e-3, 4.0)  # the range in which the Wilson-Hilferty approximation is usable
_NORMAL_QUANTILES = np.array([NormalDist().inv_cdf(level) for level in QUANTILE_LEVELS])

Values = NDArray[np.floating]


class TotalForecast(NamedTuple):
    mean_kw: Values  # [intervals]
    quantiles_kw: Values  # [intervals, 3]: P10, P50 and P90
    mean_kwh: float  # of all intervals
    quantiles_kwh: Values  # [3]


def compute_total_forecast(
    mean_kw: Values, quantiles_kw: Values, interval_s: int, day_quantiles_kwh: Values | None = None
) -> TotalForecast:
    """Return the total of one day's site forecasts: `mean_kw` [sites, intervals], `quantiles_kw` [sites, intervals, 3].

    `day_quantiles_kwh` [sites, 3] are those of each site's energy, and affect only the result's `quantiles_kwh`.
    In a live fleet, the stations run the first step and the coordinator runs the rest.
    """
    std_kw = estimate_hourly_std_kw(mean_kw, quantiles_kw, interval_s)
    can_export = (quantiles_kw[..., 0] < 0).any(1)
    std_kwh: Values = np.full(len(mean_kw), np.nan)
    if day_quantiles_kwh is not None:
        std_kwh = estimate_energy_std_kwh(mean_kw.sum(1) * interval_s / HOUR_S, day_quantiles_kwh)
    load = sum_moments(mean_kw, std_kw, can_export)
    energy = sum_energy_moments(mean_kw, std_kw, std_kwh, can_export, interval_s)
    quantiles_kwh = compute_energy_quantiles(energy)
    return TotalForecast(load[0], compute_load_quantiles(load, interval_s), float(energy[0, 0]), quantiles_kwh)


def sum_moments(mean: Values, std: Values, can_export: NDArray[np.bool_]) -> Values:
    """Return [MOMENT_COUNT, n] from `mean` and `std` [sites, n]. The means' sum is first. Results can be added."""
    terms = mean, np.abs(mean), std, std**2, np.broadcast_to(can_export[:, None], mean.shape)
    return np.stack([term.sum(0, np.float64) for term in terms])


def sum_energy_moments(
    mean_kw: Values, std_kw: Values, std_kwh: Values, can_export: NDArray[np.bool_], interval_s: int
) -> Values:
    """Like `sum_moments`, for the energy of all intervals.

    Where `std_kwh` [sites] is NaN, it is estimated from `std_kw`, which is that of the hour around each interval.
    """
    interval_h = interval_s / HOUR_S
    std_sum_kwh, square_sum_kwh2 = std_kw.sum(1) * interval_h, (std_kw**2).sum(1) * interval_h * max(interval_h, 1)
    estimate_kwh = np.sqrt(_compute_sum_variance(std_sum_kwh, square_sum_kwh2, HOUR_CORRELATION))
    std_kwh = np.where(np.isnan(std_kwh), estimate_kwh, std_kwh)
    return sum_moments(mean_kw.sum(1, keepdims=True) * interval_h, std_kwh[:, None], can_export)


def compute_energy_quantiles(moments: Values) -> Values:
    """Return [3], from the result of `sum_energy_moments`."""
    return _compute_quantiles(moments, SITE_CORRELATION_OF_ENERGY).reshape(-1)


def compute_load_quantiles(moments: Values, interval_s: int) -> Values:
    """Return [n, 3]. The moments' standard deviations are hourly, and the load of a shorter interval varies more."""
    return _compute_quantiles(moments, SITE_CORRELATION, max(HOUR_S / interval_s, 1) ** STD_INTERVAL_EXPONENT)


def estimate_std_from_mean(mean_kw: Values) -> Values:
    """Return the typical hourly standard deviation for a mean: arrival noise, and an error in the level."""
    return np.sqrt(ARRIVAL_NOISE_KW * np.abs(mean_kw) + (LEVEL_ERROR_SHARE * mean_kw) ** 2)


def _compute_sum_variance(std_sum: Values, square_sum: Values, correlation: float) -> Values:
    """Return the variance of a sum whose terms all have the same pairwise `correlation`."""
    return (1 - correlation) * square_sum + correlation * std_sum**2


def _compute_quantiles(moments: Values, correlation: float, std_factor: float = 1) -> Values:
    mean, magnitude, std_sum, square_sum, exporter_count = moments[..., None]
    std = std_factor * np.sqrt(_compute_sum_variance(std_sum, square_sum, correlation))
    skewness = np.clip(SKEWNESS_PER_VARIATION * std / np.maximum(magnitude, 1e-9), *_SKEWNESS_BOUNDS)
    standardized = 2 / skewness * ((1 - skewness**2 / 36 + _NORMAL_QUANTILES * skewness / 6) ** 3 - 1)
    return np.asarray(np.maximum(mean + std * standardized, np.where(exporter_count > 0, -np.inf, 0)))
