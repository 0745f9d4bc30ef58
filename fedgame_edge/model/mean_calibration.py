"""Corrects the mean forecast's bias at each local hour of the day. `training.calibration` estimates that bias.

It runs on numpy or torch: see `array_ops`. The quantiles are calibrated separately, in the head's graph.
"""

import numpy as np

from fedgame_edge.model.array_ops import Array, ArrayLibrary, arange_int64, to_float32

NO_MEAN_CALIBRATION = np.zeros((24, 2), np.float32)
RAMP_UP_S = 3 * 3600  # the nearest intervals follow the latest readings, and have no such bias


def calibrate_mean(xp: ArrayLibrary, intervals_kw: Array, calibration: Array, local_s: Array, interval_s: int) -> Array:
    """Return `intervals_kw` [n, horizon, 4] with corrected means. `local_s` [n, horizon] has their local starts.

    `calibration` [24, 2] has each hour's relative correction, and the highest mean in kW to which it applies in full.
    """
    hourly = calibration[local_s // 3600 % 24]
    weight = xp.clip(to_float32(xp, arange_int64(xp, 0, local_s.shape[1])) * (interval_s / RAMP_UP_S), None, 1)
    mean_kw = intervals_kw[..., -1]
    mean_kw = mean_kw + weight * hourly[..., 0] * xp.minimum(abs(mean_kw), hourly[..., 1])
    return xp.concatenate([intervals_kw[..., :-1], mean_kw[..., None]], -1)
