"""Synthetic signals, and a fake clock that is shared with child processes."""

import os
import time
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import numpy as np

from fedgame_edge.timeseries.signal_series import HOUR_S, Signal


def generate_prices(start_s, days, seed=0):
    """Return 15-minute prices in cents, with two daily peaks, a drifting level and some negative hours."""
    rng = np.random.default_rng(seed)
    hour = np.arange(days * 96) / 4
    level = np.repeat(rng.normal(80, 35, days), 96)
    values = level + 30 * np.sin(hour * np.pi / 6) + np.repeat(rng.normal(0, 20, days * 24), 4)
    return Signal("price", start_s, 900, (values + rng.normal(0, 3, len(hour))).round(2).astype(np.float32))


def generate_irradiance(start_s, days, seed=0):
    """Return hourly irradiance in W/m². Each `seed` gives different clouds, like runs of a weather model."""
    rng = np.random.default_rng(seed)
    hour = (start_s // HOUR_S + np.arange(days * 24)) % 24
    clear_sky = np.maximum(0, 900 * np.sin((hour - 5) * np.pi / 14)) * (hour >= 5)
    return Signal("sunshine", start_s, HOUR_S, (clear_sky * rng.uniform(0.1, 1, len(hour))).round().astype(np.float32))


@contextmanager
def share_clock(directory):
    """Yield a function that sets the time for this process and for the Python processes that it starts."""
    real_time = time.time
    shift_file = Path(directory, "clock-shift")

    def set_time(time_s):
        temporary_path = shift_file.with_suffix(".new")
        temporary_path.write_text(str(time_s - real_time()))
        temporary_path.replace(shift_file)

    set_time(real_time())
    paths = [str(Path(__file__).with_name("shifted_clock")), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = {"PYTHONPATH": os.pathsep.join(paths), "CLOCK_SHIFT_FILE": str(shift_file)}
    with (
        mock.patch.dict(os.environ, environment),
        mock.patch("time.time", lambda: real_time() + float(shift_file.read_text())),
    ):
        yield set_time
