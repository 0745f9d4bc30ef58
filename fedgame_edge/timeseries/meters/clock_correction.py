"""Detects and corrects wrong meter and gateway clocks, from the arrival times or the order of readings."""

from dataclasses import dataclass

import numpy as np

from fedgame_edge.schema.history import ClockStep
from fedgame_edge.timeseries.load_series import DAY_S
from fedgame_edge.timeseries.resampling import Floats

MAX_AHEAD_S = 300
MAX_BEHIND_S = 900
MAX_BACKLOG_S = 60 * DAY_S
MIN_JUMP_S = 1800
_LAG_TOLERANCE_S = 30
_BOOT_SYNC_S = 3600
_REVERSIBLE_FOR_S = 7 * DAY_S
_MIN_CONFIRMATION_COUNT = 3
_MIN_CONFIRMATION_S = 120


@dataclass
class MeterClock:
    """Estimates one meter's clock error from its live messages.

    A message dated in the future gets its arrival time. A late one may be part of a backlog, and keeps its time. But
    the lag of a backlog decreases: if three messages over two minutes have the same lag, the clock is behind.
    """

    error_s: float = 0.0  # subtracted from the reported times
    lag_s: float = 0.0
    lagging_since_s: float = 0.0
    lagging_messages: int = 0

    def correct_time_s(self, reported_s: float, received_s: float) -> float:
        lag_s = received_s - reported_s
        if -MAX_AHEAD_S <= lag_s <= MAX_BEHIND_S:
            self.error_s = 0.0
            self.lagging_messages = 0
            return reported_s
        fits_known_error = self.error_s and -MAX_AHEAD_S <= lag_s + self.error_s <= MAX_BACKLOG_S
        has_constant_lag = self._confirm_constant_lag(lag_s, received_s)
        is_impossible = lag_s < 0 or lag_s > MAX_BACKLOG_S
        if fits_known_error and not (has_constant_lag and lag_s + self.error_s > MAX_BEHIND_S):
            return reported_s - self.error_s
        self.error_s = -lag_s if is_impossible or has_constant_lag else 0.0
        return reported_s - self.error_s

    def _confirm_constant_lag(self, lag_s: float, received_s: float) -> bool:
        if not self.lagging_messages or abs(lag_s - self.lag_s) > _LAG_TOLERANCE_S:
            self.lag_s, self.lagging_since_s, self.lagging_messages = lag_s, received_s, 0
        self.lagging_messages = min(self.lagging_messages + 1, _MIN_CONFIRMATION_COUNT)
        is_confirmed = self.lagging_messages == _MIN_CONFIRMATION_COUNT
        return is_confirmed and received_s - self.lagging_since_s >= _MIN_CONFIRMATION_S


def is_clock_step_reversed(step: ClockStep, now_s: float, forward_s: float, reading_step_s: float) -> bool:
    """Return whether `forward_s` reverses `step`. Without a battery clock, a boot's step also includes the downtime."""
    tolerance_s = max(MAX_AHEAD_S, reading_step_s)
    elapsed_s = now_s - forward_s - step.at_s
    if elapsed_s <= _BOOT_SYNC_S:
        return forward_s >= step.length_s - tolerance_s
    return elapsed_s <= _REVERSIBLE_FOR_S and abs(forward_s - step.length_s) <= tolerance_s


def find_first_misdated_s(time_s: Floats, meter_start_s: float, step_s: float) -> float | None:
    """Return the first of a meter's latest sorted times that were dated `step_s` ahead, or None if that is unknown.

    The clock was ahead since the last gap that is at least as long as the step, or since the meter's first reading.
    """
    gaps = np.flatnonzero(np.diff(time_s) > step_s)
    if len(gaps):
        return float(time_s[gaps[-1] + 1])
    return meter_start_s if len(time_s) and time_s[0] <= meter_start_s else None


def find_clock_excursions(time_s: Floats) -> tuple[Floats, bool]:
    """Return the error of each of `time_s`, in arrival order, and whether the last jump may still be reversed.

    In an excursion the clock jumps, advances normally, and jumps back to the expected time. A backlog differs, because
    it leaves no gap in the adjacent readings.
    """
    error_s = np.zeros(len(time_s))
    steps_s = np.diff(time_s)
    if len(steps_s) < _MIN_CONFIRMATION_COUNT or np.abs(steps_s).max() < MIN_JUMP_S:
        return error_s, False
    median_step_s = float(np.median(steps_s))
    jumps = np.flatnonzero(np.abs(steps_s - median_step_s) > max(MIN_JUMP_S, 2 * median_step_s)).tolist()
    open_jump: int | None = None
    for jump in jumps:
        if (
            open_jump is not None
            and jump - open_jump >= _MIN_CONFIRMATION_COUNT
            and abs(steps_s[open_jump] + steps_s[jump] - 2 * median_step_s) < median_step_s / 2
        ):
            error_s[open_jump + 1 : jump + 1] = steps_s[open_jump] - median_step_s
            open_jump = None
        else:
            open_jump = jump
    return error_s, open_jump is not None
