"""Online calibration of the quantiles and the mean."""

import numpy as np
import pytest

from fedgame_edge.model.mean_calibration import calibrate_mean
from fedgame_edge.schema.training import create_zero_error_sums
from fedgame_edge.training import calibration


def test_calibration_widens_a_band_that_is_too_narrow():
    actual_kw, shifts = np.random.default_rng(0).normal(50, 10, 500).astype(np.float32), np.zeros(3, np.float32)
    narrow_kw = np.tile(np.array([43, 50, 57], np.float32), (500, 1))
    for _ in range(60):
        shifts = calibration.update_quantile_shifts(shifts, narrow_kw + 14 * shifts, actual_kw, day_count=1)
    assert shifts[0] < -0.1 and abs(shifts[1]) < 0.05 and shifts[2] > 0.1


def test_mean_is_corrected_where_its_bias_exceeds_the_noise():
    """The model expects 0.5 kW at night, when the site is closed. At 08:00 it is 20% low, and at 12:00 only noisy."""
    hours = np.arange(28 * 24)
    mean_kw = np.where(hours % 24 < 6, 0.5, 20).astype(np.float32)
    noise_kw = 15 * np.random.default_rng(0).standard_normal(len(hours))
    actual_kw = np.select([hours % 24 < 6, hours % 24 == 8, hours % 24 == 12], [0, 25, 20 + noise_kw], 20)
    error_sums = calibration.update_error_sums(create_zero_error_sums(), mean_kw, actual_kw, 3600 * hours)
    table = calibration.compute_mean_calibration(error_sums)

    def calibrate_day(first_hour, day_kw):
        intervals_kw = np.repeat(np.float32(day_kw)[None, :, None], 4, -1)
        calibrated_kw = calibrate_mean(np, intervals_kw, table, 3600 * (first_hour + hours[None, :24]), 3600)
        assert np.array_equal(calibrated_kw[..., :3], intervals_kw[..., :3])
        return calibrated_kw[0, :, -1]

    calibrated_kw = calibrate_day(0, mean_kw[:24])
    assert calibrated_kw[4] < 0.05 and 22.5 < calibrated_kw[8] < 25 and calibrated_kw[10] == 20
    assert calibrated_kw[12] == pytest.approx(20, abs=1)
    assert calibrate_day(0, [30] * 24)[4] > 29  # the model has seen the site open at night
    assert calibrate_day(4, [0.5] * 24)[0] == 0.5  # the current interval follows the latest readings
