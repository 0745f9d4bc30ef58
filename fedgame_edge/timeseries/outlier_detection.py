"""Decides which power values are accepted. Imports, followed logs and live meters all use these rules.

1. A sentinel, the code with which a meter reports "no value", is never accepted.
2. A value is accepted if it is within the meter's declared limit or, without one, near its confirmed peak.
3. Evidence raises the confirmed peak: three readings that agree, either consecutive or on different days, or the rise
   of the meter's register. Values that were rejected before are then accepted too.
4. An increase that no new charger could explain is a wrong unit, however many readings agree.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fedgame_edge.timeseries.load_series import DAY_S
from fedgame_edge.timeseries.resampling import Floats

Mask = NDArray[np.bool_]

PEAK_MARGIN_FACTOR = 3
PEAK_MARGIN_KW = 60
FAST_CHARGER_KW = 400
MAX_CHARGER_KW = 1500
LIMIT_MARGIN_FACTOR = 1.1
UNIT_ERROR_FACTOR = 25
MAX_SITE_KW = 20_000
MIN_AGREEING_COUNT = 3
MAX_PASSES = 2  # over one set of readings: the second applies the peak that the first has confirmed
_UNUSED_BELOW_KW = 1
_AGREEMENT_FACTOR = 2
_MAX_UNCONFIRMED_COUNT = 64
_INTEGER_LIMITS = (2**15 - 1, 2**15, 2**16 - 2, 2**16 - 1, 2**31 - 1, 2**31, 2**32 - 1)
_NINES = (999, 999.9, 999.99, 999.999, 9999, 9999.9, 9999.99, 99_999, 99_999.9, 999_999)
_SCALED_LIMITS = [limit * 10.0**power for limit in _INTEGER_LIMITS for power in range(-6, 2)]
_SENTINELS = np.sort([*_NINES, *(code for code in _SCALED_LIMITS if code > 30)])


class MeterRange(NamedTuple):
    peak_kw: float = 0  # the highest absolute power that evidence has confirmed
    limit_kw: float = 0  # as declared; 0 if none
    unconfirmed: Floats = np.zeros((2, 0))  # [2, n]: times and absolute power of the latest readings above `peak_kw`


def is_sentinel(values: Floats) -> Mask:
    magnitude = np.abs(values)
    nearest = np.searchsorted(_SENTINELS, magnitude * (1 - 2e-7)).clip(max=len(_SENTINELS) - 1)
    return np.asarray(np.abs(_SENTINELS[nearest] - magnitude) <= 2e-7 * magnitude)


def compute_plausible_mask(power_kw: Floats, meter_range: MeterRange) -> Mask:
    """Return which of one meter's values, in order of time, are accepted."""
    magnitude_kw = np.abs(power_kw)
    matches_sentinel = is_sentinel(power_kw)
    if not matches_sentinel.any() and magnitude_kw.max(initial=0) <= meter_range.peak_kw:
        return ~matches_sentinel
    meter_range = _confirm_by_sequence(np.where(matches_sentinel, 0, magnitude_kw), meter_range)
    has_no_evidence = len(magnitude_kw) < MIN_AGREEING_COUNT and not meter_range.peak_kw and not meter_range.limit_kw
    accepted = magnitude_kw <= (MAX_CHARGER_KW if has_no_evidence else get_allowed_kw(meter_range))
    return np.asarray(accepted & ~(matches_sentinel & _is_sentinel_confirmed(power_kw, meter_range.peak_kw)))


def get_allowed_kw(meter_range: MeterRange) -> float:
    """Return the highest power that is accepted without further evidence. A limit below `peak_kw` is ignored."""
    if meter_range.limit_kw and meter_range.peak_kw <= LIMIT_MARGIN_FACTOR * meter_range.limit_kw:
        return LIMIT_MARGIN_FACTOR * meter_range.limit_kw
    if meter_range.peak_kw < _UNUSED_BELOW_KW:
        return FAST_CHARGER_KW
    return max(PEAK_MARGIN_FACTOR * meter_range.peak_kw, meter_range.peak_kw + PEAK_MARGIN_KW)


def add_readings(meter_range: MeterRange, time_s: Floats, power_kw: Floats) -> MeterRange:
    """Return `meter_range` with the evidence of one meter's consecutive values."""
    magnitude_kw = np.abs(power_kw)
    if magnitude_kw.max(initial=0) <= meter_range.peak_kw:
        return meter_range
    magnitude_kw[is_sentinel(magnitude_kw)] = 0
    return add_outliers(_confirm_by_sequence(magnitude_kw, meter_range), time_s, magnitude_kw)


def add_outliers(meter_range: MeterRange, time_s: Floats, magnitude_kw: Floats) -> MeterRange:
    """Return `meter_range` with the evidence of absolute values that need not be consecutive. Each time counts once."""
    above_peak = magnitude_kw > meter_range.peak_kw
    readings = np.concatenate([np.stack([time_s[above_peak], magnitude_kw[above_peak]]), meter_range.unconfirmed], 1)
    if not readings.size:
        return meter_range
    readings = readings[:, np.unique(readings[0], return_index=True)[1]]
    peak_kw = _confirm_by_recurrence(readings, meter_range.peak_kw)
    return MeterRange(peak_kw, meter_range.limit_kw, readings[:, readings[1] > peak_kw][:, -_MAX_UNCONFIRMED_COUNT:])


def _confirm_by_sequence(magnitude_kw: Floats, meter_range: MeterRange) -> MeterRange:
    """Raise the peak to the highest power on which three consecutive readings agree, unless the unit is wrong."""
    first, second, third = magnitude_kw[:-2], magnitude_kw[1:-1], magnitude_kw[2:]
    highest_kw = np.maximum(np.maximum(first, second), third)
    lowest_kw = np.minimum(np.minimum(first, second), third)
    agreed_kw = np.where(highest_kw <= _AGREEMENT_FACTOR * lowest_kw, highest_kw, 0)
    while True:
        level_kw = np.maximum.accumulate(np.append(meter_range.peak_kw, agreed_kw))
        previous_kw = level_kw[:-1]
        ceiling_kw = np.maximum(UNIT_ERROR_FACTOR * previous_kw, previous_kw + MAX_CHARGER_KW + meter_range.limit_kw)
        jumps = np.flatnonzero((agreed_kw > ceiling_kw) & (previous_kw >= _UNUSED_BELOW_KW))
        if not len(jumps):
            return meter_range._replace(peak_kw=float(level_kw[-1]))
        since_jump_kw = agreed_kw[jumps[0] :]
        since_jump_kw[since_jump_kw > ceiling_kw[jumps[0]]] = 0


def _confirm_by_recurrence(readings: Floats, peak_kw: float) -> float:
    """Return the highest power on which readings from different days agree.

    Three readings are required for each FAST_CHARGER_KW by which they exceed `peak_kw`, up to MAX_CHARGER_KW.
    """
    time_s, magnitude_kw = readings[:, np.argsort(readings[1], kind="stable")]
    lowest_index = np.searchsorted(magnitude_kw, magnitude_kw / _AGREEMENT_FACTOR)
    agreeing_count = np.arange(len(magnitude_kw)) - lowest_index + 1
    day_changes = np.cumsum(np.diff(time_s // DAY_S, prepend=0) != 0)
    spans_days = day_changes > day_changes[lowest_index]
    increase_kw = magnitude_kw - peak_kw
    has_enough = agreeing_count >= MIN_AGREEING_COUNT * np.ceil(increase_kw / FAST_CHARGER_KW)
    return float(magnitude_kw.max(initial=peak_kw, where=spans_days & has_enough & (increase_kw <= MAX_CHARGER_KW)))


def _is_sentinel_confirmed(power_kw: Floats, level_kw: float) -> Mask:
    """Return which values are repeated, very negative or a new peak. A real load only passes through 32.767 kW."""
    equals_next = power_kw[1:] == power_kw[:-1]
    repeated = np.append(equals_next, False) | np.append(False, equals_next)
    return np.asarray(repeated | (power_kw < -100) | (np.abs(power_kw) > min(1.25 * level_kw, MAX_SITE_KW)))
