"""Converts the readings of an energy register (a cumulative counter) to spans of energy.

1. A step is a *break* if the register decreases, or increases faster than is plausible for this meter.
2. If a later break returns it to the expected value, the readings between them are dropped as a dip or a spike.
3. A register that drops to almost zero was reset, and its value is the energy since the reset.
4. A persistent increase that one more fast charger could explain is load. Any other break is a meter replacement, and
   gives no energy. A short one is interpolated from the adjacent steps.
5. A register that decreases steadily is a net meter, and the site is exporting.
6. A register that stays constant, and then jumps by at most what its peak power could deliver in that time, was frozen.
7. A register that shows 0, and then jumps to at least its previous value, was not reset, however low that value is. The
   exceptions are a session's start, and an increase that is normal for this meter.
"""

from typing import NamedTuple

import numpy as np

from fedgame_edge.timeseries import outlier_detection
from fedgame_edge.timeseries.load_series import DAY_S, WEEK_S
from fedgame_edge.timeseries.outlier_detection import FAST_CHARGER_KW, MIN_AGREEING_COUNT, Mask, MeterRange
from fedgame_edge.timeseries.resampling import SLOT_S, Floats, Spans, interpolate_energy_kwh

MAX_INTERPOLATED_GAP_S = 6 * 3600
MAX_DIP_S = 2 * DAY_S
SHORT_DIP_READINGS = 5
MAX_SESSION_KWH = 1000
_MAX_CONSTANT_GAP_S = 31 * DAY_S
_MAX_UPDATE_INTERVAL_S = 3600  # some registers are polled more often than they are updated
_MIN_SENTINEL_KWH = 2e6
_BREAK_LOOKAHEAD_COUNT = 8
_BATCH_SIZE = 50_000
_BATCH_OVERLAP = 2000


class RegisterEnergy(NamedTuple):
    spans: Spans
    rejected_s: Floats  # the times of rejected readings whose energy could not be recovered
    meter_range: MeterRange  # updated with the evidence of these readings


def compute_register_spans(time_s: Floats, register_kwh: Floats) -> Spans:
    """Convert any number of sorted readings. They are processed in overlapping batches to limit memory use."""
    result = np.empty((3, len(time_s)))
    span_count = 0
    meter_range = MeterRange()
    for first in range(0, len(time_s), _BATCH_SIZE):
        batch = slice(max(0, first - _BATCH_OVERLAP), first + _BATCH_SIZE + _BATCH_OVERLAP)
        spans, _, meter_range = compute_register_energy(time_s[batch], register_kwh[batch], meter_range)
        last = min(first + _BATCH_SIZE, len(time_s)) - 1
        is_in_batch = (spans.end_s >= time_s[first]) & (spans.end_s <= time_s[last])
        batch_count = np.count_nonzero(is_in_batch)
        result[:, span_count : span_count + batch_count] = [column[is_in_batch] for column in spans]
        span_count += int(batch_count)
    return Spans(*result[:, :span_count])


def compute_register_energy(
    time_s: Floats, kwh: Floats, meter_range: MeterRange, starts_s: Floats | None = None, evidence_from_s: float = 0
) -> RegisterEnergy:
    """`starts_s` has the session starts of a charger, which may report only a session's two ends. Else it is None.

    Readings before `evidence_from_s` are only context: without their own predecessors they cannot confirm a peak.
    """
    kwh = kwh.round(7)  # otherwise the rounding error of a unit conversion would be a decrease
    is_valid = ~((kwh > _MIN_SENTINEL_KWH) & outlier_detection.is_sentinel(kwh))
    starts_session = np.isin(time_s, starts_s) if starts_s is not None else np.zeros(len(kwh), bool)
    for _ in range(outlier_detection.MAX_PASSES):
        steps = _RegisterSteps(time_s[is_valid], kwh[is_valid], starts_session[is_valid], meter_range)
        steps = steps.drop_readings(steps.find_false_zeros())
        steps = steps.drop_readings(steps.find_dips_and_spikes())
        steps = steps.drop_readings(steps.find_stale_readings())
        energy = steps.compute_energy(MAX_INTERPOLATED_GAP_S if starts_s is None else WEEK_S, evidence_from_s)
        if not len(energy.rejected_s) or energy.meter_range.peak_kw <= meter_range.peak_kw:
            break
        meter_range = energy.meter_range
    return energy._replace(rejected_s=np.append(energy.rejected_s, time_s[~is_valid]))


def _get_peak_kw(spans: Spans, from_s: float) -> float:
    """Return the highest absolute mean power over five minutes after `from_s`. Shorter steps are mostly rounding."""
    end_s = spans.end_s[spans.start_s >= from_s]
    if not len(end_s):
        return 0
    kwh = interpolate_energy_kwh(end_s, spans) - interpolate_energy_kwh(np.maximum(end_s - SLOT_S, from_s), spans)
    return float(np.abs(kwh).max()) * 3600 / SLOT_S


def _compute_rate_kw(kwh: Floats, length_s: Floats) -> Floats:
    return np.asarray(kwh / np.maximum(length_s, 60) * 3600)


class _RegisterSteps:
    """Step `n` leads from reading `n` to reading `n + 1`."""

    def __init__(self, time_s: Floats, kwh: Floats, starts_session: Mask, meter_range: MeterRange) -> None:
        self.time_s = time_s
        self.kwh = kwh
        self.starts_session = starts_session
        self.meter_range = meter_range
        self.length_s = np.diff(time_s)
        self.delta_kwh = np.diff(kwh)
        self.changes = np.flatnonzero(self.delta_kwh)  # the steps in which the value changes
        since_change_s = np.diff(np.append(time_s[:1], time_s[self.changes + 1])).clip(max=_MAX_UPDATE_INTERVAL_S)
        self.change_duration_s = np.maximum(self.length_s[self.changes], since_change_s)
        self.rate_kw = np.zeros(len(self.delta_kwh))
        self.rate_kw[self.changes] = _compute_rate_kw(self.delta_kwh[self.changes], self.change_duration_s)
        self.is_break = self._find_discontinuities()
        self.peak_kw = float(np.abs(self.rate_kw[~self.is_break]).max(initial=meter_range.peak_kw))
        self.allowed_kw = outlier_detection.get_allowed_kw(meter_range._replace(peak_kw=self.peak_kw))

    def drop_readings(self, mask: Mask) -> "_RegisterSteps":
        if not mask.any():
            return self
        return _RegisterSteps(self.time_s[~mask], self.kwh[~mask], self.starts_session[~mask], self.meter_range)

    def _find_discontinuities(self) -> Mask:
        rate_kw = self.rate_kw[self.changes]
        decreases = rate_kw < 0
        steady_decreases = np.zeros(len(decreases), bool)
        if np.count_nonzero(decreases) >= MIN_AGREEING_COUNT:
            window = np.ones(MIN_AGREEING_COUNT)
            steady_decreases = np.convolve(np.convolve(decreases, window, "valid") == MIN_AGREEING_COUNT, window) > 0
        is_checked = ~decreases | steady_decreases
        is_break = np.zeros(len(self.delta_kwh), bool)
        is_break[self.changes] = True
        # A rate is computed, not transmitted, so it can equal a sentinel only by chance.
        is_plausible = outlier_detection.compute_plausible_mask(rate_kw[is_checked] * (1 - 1e-5), self.meter_range)
        is_break[self.changes[is_checked]] = ~is_plausible
        if self.starts_session.any():
            from_start, to_start = self.starts_session[:-1], self.starts_session[1:]
            is_break &= ~(from_start & (self.rate_kw >= 0) & (self.rate_kw <= outlier_detection.MAX_CHARGER_KW))
            is_break |= to_start & (self.delta_kwh > MAX_SESSION_KWH)
            is_break |= to_start & ~from_start & (self.kwh[:-1] == 0) & (self.delta_kwh > 0)
        return is_break

    def find_false_zeros(self) -> Mask:
        """Return the readings of 0 after which the register continues from its previous value."""
        is_false = np.zeros(len(self.kwh), bool)
        positive = np.flatnonzero(self.kwh > 0)
        gaps = np.flatnonzero(np.diff(positive) > 1)
        before, after = positive[gaps], positive[gaps + 1]
        continues = (self.kwh[after] >= self.kwh[before]) & (self.time_s[after] - self.time_s[before] <= MAX_DIP_S)
        before, after = before[continues], after[continues]
        is_normal = ~self.is_break
        is_normal[after - 1] = False
        peak_kw = np.abs(self.rate_kw[is_normal]).max(initial=self.meter_range.peak_kw)
        rate_kw = _compute_rate_kw(self.kwh[after], self.length_s[after - 1])
        is_too_fast = rate_kw > outlier_detection.PEAK_MARGIN_FACTOR * peak_kw
        is_not_reset = is_too_fast if peak_kw else self.kwh[after] == self.kwh[before]
        is_not_reset |= self.starts_session.any()  # a charger's register resets only at a session start
        for first, end in zip(before[is_not_reset] + 1, after[is_not_reset], strict=True):
            is_false[first:end] = not self.starts_session[first:end].any() and not self.kwh[first:end].any()
        return is_false

    def find_dips_and_spikes(self) -> Mask:
        is_outlier = np.zeros(len(self.kwh), bool)
        breaks = np.flatnonzero(self.is_break)
        for index, step in enumerate(breaks.tolist()):
            if is_outlier[step] or self.starts_session[step + 1]:
                continue
            later_breaks = breaks[index + 1 : index + 1 + _BREAK_LOOKAHEAD_COUNT]
            end = self._find_reversing_discontinuity(step, later_breaks) or self._find_short_dip_end(step)
            if end:
                is_outlier[step + 1 : end] = True
            elif step and not is_outlier[step - 1] and self.kwh[step] > self.kwh[step + 1] >= self.kwh[step - 1]:
                is_outlier[step] = self.kwh[step + 1] > self.kwh[step] / 2  # a spike too small to be a break
        return is_outlier

    def _find_reversing_discontinuity(self, step: int, later_breaks: np.ndarray) -> int | None:
        """Return the index of the reading at which one of `later_breaks` reverses the break at `step`."""
        for end in (later_breaks + 1).tolist():
            duration_s = self.time_s[end] - self.time_s[step]
            delta_kwh = self.kwh[end] - self.kwh[step]
            if duration_s > MAX_DIP_S or self.starts_session[step + 1 : end].any():
                return None
            is_opposite = self.delta_kwh[end - 1] * self.delta_kwh[step] < 0
            if is_opposite and 0 <= delta_kwh <= self.allowed_kw * max(duration_s, 60) / 3600:
                return None if self._has_increase_between_zeros(step, end) else int(end)
        return None

    def _has_increase_between_zeros(self, step: int, end: int) -> bool:
        """Return whether the register increases between two readings of 0. Then the zeros are the false readings."""
        between = slice(step + 1, end - 1)
        increases = (self.delta_kwh[between] > 0) & ~self.is_break[between]
        return bool(self.kwh[step] == self.kwh[end] == 0 and np.count_nonzero(increases) >= MIN_AGREEING_COUNT)

    def _find_short_dip_end(self, step: int) -> int | None:
        """Return the end of a short dip in a register too low for its return to be a break. A reset is gradual."""
        before_kwh = self.kwh[step]
        next_kwh = self.kwh[step + 1 : step + 2 + SHORT_DIP_READINGS]
        end = int(np.argmax(next_kwh >= before_kwh))
        if not end or self.starts_session[step + 1 : step + 1 + end].any():
            return None
        is_small_drop = next_kwh[0] > 0.9 * before_kwh
        is_sudden_return = next_kwh[end] - next_kwh[end - 1] > max(before_kwh / 2, 2 * (next_kwh[end] - before_kwh))
        return step + 1 + end if is_small_drop or is_sudden_return else None

    def find_stale_readings(self) -> Mask:
        """Return the constant readings before an isolated jump, whose energy belongs to the time that they cover."""
        stale = np.zeros(len(self.kwh), bool)
        is_next_constant = np.append(self.delta_kwh[1:], 0)[self.changes] == 0
        too_fast = _compute_rate_kw(self.delta_kwh[self.changes], self.length_s[self.changes]) > self.allowed_kw
        is_jump = is_next_constant & too_fast & ~self.is_break[self.changes]
        for step, duration_s in zip(self.changes[is_jump], self.change_duration_s[is_jump], strict=True):
            stale[np.searchsorted(self.time_s, self.time_s[step + 1] - duration_s + 1e-3) : step + 1] = True
        return stale & ~self.starts_session

    def _find_frozen_steps(self) -> list[slice]:
        """Return, for each time that the register was frozen, the constant steps and the jump that ends them."""
        if self.starts_session.any():  # a charger's register is constant between sessions
            return []
        frozen = []
        for index in np.flatnonzero(self.is_break[self.changes[1:]]).tolist():
            last_change, jump = self.changes[index : index + 2].tolist()
            constant_s = self.time_s[jump] - self.time_s[last_change + 1]
            duration_s = constant_s + self.length_s[jump]
            is_plausible = (
                0 < self.delta_kwh[jump] <= outlier_detection.LIMIT_MARGIN_FACTOR * self.peak_kw * duration_s / 3600
            )
            if is_plausible and constant_s > 0 and duration_s <= MAX_DIP_S and not self.is_break[last_change]:
                frozen.append(slice(last_change + 1, jump + 1))
        return frozen

    def _find_persistent_jumps(self, frozen_steps: list[slice]) -> Mask:
        """Return the short upward breaks that the next reading does not reverse, and that nothing else explains."""
        is_jump = self.is_break & (self.delta_kwh > 0) & (self.length_s <= _MAX_UPDATE_INTERVAL_S)
        is_jump &= np.append(self.delta_kwh[1:] >= 0, False) & np.append(True, self.delta_kwh[:-1] >= 0)
        is_jump &= (self.kwh[:-1] > 0) & ~self.starts_session[1:]
        for steps in frozen_steps:
            is_jump[steps] = False
        return is_jump

    def compute_energy(self, max_gap_s: float, evidence_from_s: float) -> RegisterEnergy:
        if not len(self.delta_kwh):
            return RegisterEnergy(Spans(*np.zeros((3, 0))), np.zeros(0), self.meter_range)
        frozen_steps = self._find_frozen_steps()
        is_jump = self._find_persistent_jumps(frozen_steps)
        max_session_kw = 0 if self.meter_range.limit_kw else self.peak_kw + FAST_CHARGER_KW  # one more fast charger
        is_session = is_jump & (self.delta_kwh <= max_session_kw * self.length_s / 3600)
        kwh = np.where(self.is_break & ~is_session, 0, self.delta_kwh)
        end_kwh = self.kwh[1:]
        decreased = self.is_break & (self.delta_kwh < 0)
        is_session_reset = decreased & self.starts_session[1:]  # no energy precedes the new session
        was_reset = decreased & ~is_session_reset & (end_kwh >= 0)
        was_reset &= _compute_rate_kw(end_kwh, self.length_s) <= 2 * self.peak_kw
        was_rounded = decreased & (self.delta_kwh > -0.02)
        is_replaced = self.is_break & ~(is_session_reset | was_reset | was_rounded | is_session)
        kwh = np.where(was_reset & ~was_rounded, end_kwh, kwh)

        if len(kwh) > 1:
            kwh_per_s = np.pad(kwh / np.maximum(self.length_s, 1e-3), 1, "reflect")
            kwh = np.where(is_replaced, (kwh_per_s[:-2] + kwh_per_s[2:]) / 2 * self.length_s, kwh)
        median_step_s = float(np.median(self.length_s))
        is_short = self.length_s <= max(max_gap_s, min(1.5 * median_step_s, 1.5 * DAY_S))
        # The energy of a long gap cannot be assigned to a time, unless it is almost zero.
        is_constant = np.abs(kwh) <= self.peak_kw * min(2 * median_step_s, 1800) / 3600
        is_constant &= self.length_s <= _MAX_CONSTANT_GAP_S
        is_isolated = ~(np.append(False, is_replaced[:-1]) | np.append(is_replaced[1:], False)) & (len(kwh) > 1)
        known = np.where(is_replaced, (self.length_s <= _MAX_UPDATE_INTERVAL_S) & is_isolated, is_short | is_constant)
        for steps in frozen_steps:  # the jump is still reported, because it may be a meter replacement
            kwh[steps] = self.delta_kwh[steps].sum() * self.length_s[steps] / self.length_s[steps].sum()
            known[steps] = True
        is_total_lost = was_reset & (self.kwh[:-1] > MAX_SESSION_KWH) & (end_kwh == 0)
        spans = Spans(self.time_s[:-1][known], self.time_s[1:][known], kwh[known])
        peak_kw = max(self.meter_range.peak_kw, _get_peak_kw(spans, evidence_from_s))
        meter_range = self.meter_range._replace(peak_kw=peak_kw)
        outliers = is_jump & (self.time_s[:-1] >= evidence_from_s)
        meter_range = outlier_detection.add_outliers(meter_range, self.time_s[1:][outliers], self.rate_kw[outliers])
        return RegisterEnergy(spans, self.time_s[1:][is_replaced | is_total_lost], meter_range)
