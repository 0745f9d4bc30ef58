"""Calibrates the forecast online, as the load drifts.

Each quantile is shifted so that it keeps its coverage. The mean is corrected for each local hour of the day, by the
empirical Bayes estimate of its relative bias: a bias counts as far as it exceeds the noise of that hour's errors.
"""

import numpy as np
from numpy.typing import NDArray

from fedgame_edge.schema.training import QUANTILE_LEVELS
from fedgame_edge.util.serialization import Vector

STEP_PER_DAY = 0.06
DECAY_PER_DAY = 0.02
ERROR_DECAY_PER_DAY = 0.03
# The bias's prior standard deviation has two parts: this share of the hour's mean, and of the highest hour's mean.
PRIOR_BIAS_SHARE = 0.05
MAX_CORRECTED_RATIO = 2  # a mean that far exceeds its hour's usual one describes other load than the errors do


def update_quantile_shifts(
    shifts: Vector, served_kw: NDArray[np.float32], actual_kw: NDArray[np.float32], day_count: float
) -> Vector:
    """Return `shifts` after one gradient step on the pinball loss.

    `served_kw` covers `day_count` days of forecasts that were made with `shifts`. Shifts are in units of P90 - P10.
    """
    served_kw = served_kw[:, : len(QUANTILE_LEVELS)]
    actual_kw = actual_kw[:, None]
    width_kw = served_kw[:, -1:] - served_kw[:, :1]
    if not width_kw.sum() > 0:
        return shifts
    # Zero load under a quantile of 0 is a tie, which contributes no gradient.
    levels = np.array(QUANTILE_LEVELS)
    descent = np.where(actual_kw > served_kw, levels, levels - 1) * np.where(served_kw != 0, width_kw, 0)
    day_count = min(day_count, 7)
    new_shifts = shifts * (1 - DECAY_PER_DAY * day_count) + STEP_PER_DAY * day_count * descent.sum(0) / width_kw.sum()
    return np.asarray(np.clip(new_shifts, -0.5, 0.5), np.float32)


def update_error_sums(
    error_sums: Vector, mean_kw: NDArray[np.float32], actual_kw: NDArray[np.float32], local_s: NDArray[np.int64]
) -> Vector:
    """Return `error_sums` with the uncalibrated forecasts `mean_kw` of the local times `local_s` added.

    For each hour of the day there are four decaying sums over days: of 1, the mean's magnitude, its error, and the
    error's square. All forecasts within one hour of one day are averaged into one sample.
    """
    sums = error_sums.reshape(24, 4).copy()
    hours, index, counts = np.unique(local_s // 3600, return_inverse=True, return_counts=True)
    magnitude_kw, error_kw = (np.bincount(index, each) / counts for each in (np.abs(mean_kw), actual_kw - mean_kw))
    samples = np.stack([np.ones(len(hours)), magnitude_kw, error_kw, error_kw**2], 1)
    for hour, sample in zip((hours % 24).tolist(), samples, strict=True):
        sums[hour] = sums[hour] * (1 - ERROR_DECAY_PER_DAY) + sample
    return sums.reshape(-1)


def compute_mean_calibration(error_sums: Vector) -> NDArray[np.float32]:
    """Return the `calibration` of `calibrate_mean`."""
    day_count, magnitude_sum, error_sum, square_sum = error_sums.reshape(24, 4).T.astype(np.float64)
    usual_kw = magnitude_sum / np.maximum(day_count, 1)
    prior_variance = PRIOR_BIAS_SHARE**2 * (1 + (usual_kw.max() / np.maximum(usual_kw, 1e-9)) ** 2)
    bias = error_sum * magnitude_sum / (magnitude_sum**2 + square_sum / np.minimum(prior_variance, 1) + 1e-18)
    return np.stack([bias.clip(-1, 1), MAX_CORRECTED_RATIO * usual_kw], 1).astype(np.float32)
