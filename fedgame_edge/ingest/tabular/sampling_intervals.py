"""Infers the sampling pattern of a time series, and from it the interval that each row covers.

In a regular series a missing row is a gap. In a series logged on change, each value holds until the next row. Any other
sample holds for a few minutes at most.
"""

from datetime import UTC

import numpy as np

from fedgame_edge.ingest.tabular.series_reader import SeriesSchema, Trace
from fedgame_edge.ingest.tabular.time_schema import is_absolute
from fedgame_edge.schema.checkpoints import SamplingPattern
from fedgame_edge.timeseries.calendar import Calendar
from fedgame_edge.timeseries.load_series import DAY_S
from fedgame_edge.timeseries.resampling import MAX_POWER_HOLD_S, Floats
from fedgame_edge.util.errors import InputError

MAX_NONZERO_HOLD_S = DAY_S
MAX_ZERO_HOLD_S = 31 * DAY_S
MAX_SCHEDULE_HOLD_S = 4 * DAY_S  # a long weekend
_MAX_SAMPLE_ROWS = 50_000


def compute_row_edges_s(sampling: SamplingPattern, trace: Trace) -> tuple[Floats, Floats]:
    """Return the start and the end of each row."""
    if trace.duration_s is not None:
        return trace.time_s, trace.time_s + _round_inclusive_durations_s(trace.duration_s)
    time_s = trace.time_s + sampling.end_offset_s if sampling.end_offset_s else trace.time_s
    if sampling.is_end_labeled:  # in reversed time, an end is a start
        duration_s = _compute_hold_durations_s(sampling, -time_s[::-1], trace.value[::-1])[::-1]
        return np.subtract(time_s, duration_s, out=duration_s), time_s
    duration_s = _compute_hold_durations_s(sampling, time_s, trace.value)
    return time_s, np.add(time_s, duration_s, out=duration_s)


def _compute_hold_durations_s(sampling: SamplingPattern, time_s: Floats, value: Floats) -> Floats:
    duration_s = np.full(len(time_s), np.inf)
    np.subtract(time_s[1:], time_s[:-1], out=duration_s[:-1])
    long_steps = np.flatnonzero(duration_s > max(1.5 * sampling.step_s, 0 if sampling.is_regular else MAX_POWER_HOLD_S))
    if sampling.on_change:
        max_hold_s = np.where(np.abs(value[long_steps]) < 0.05, MAX_ZERO_HOLD_S, MAX_NONZERO_HOLD_S)
        long_steps = long_steps[duration_s[long_steps] > max_hold_s]
    # Three consecutive equal steps are a lower sampling rate, as in a downsampled archive, and not gaps.
    in_run = np.zeros(len(long_steps), bool)
    for shift in range(3):
        first = np.clip(long_steps - shift, 0, max(len(duration_s) - 3, 0))
        steps_s = duration_s[np.minimum(first[:, None] + np.arange(3), len(duration_s) - 1)]
        in_run |= np.all(steps_s == duration_s[long_steps, None], axis=1) & (duration_s[long_steps] <= 3600)
    duration_s[long_steps[~in_run]] = sampling.step_s
    if not sampling.on_change and len(time_s) > 3 and duration_s[-2] == duration_s[-3] == duration_s[-4] <= 3600:
        duration_s[-1] = duration_s[-2]
    return duration_s


def infer_sampling_pattern(traces: list[Trace], schema: SeriesSchema) -> SamplingPattern:
    """Use all traces of one station together, because its import and export rows may alternate."""
    time_s = np.unique(np.concatenate([trace.time_s[:_MAX_SAMPLE_ROWS] for trace in traces]))
    longest = max(traces, key=lambda trace: len(trace.time_s))
    steps_s = np.diff(time_s)
    if not len(steps_s):
        return SamplingPattern(is_end_labeled=bool(schema.is_end_labeled))
    step_s = float(np.quantile(steps_s, 0.5, method="lower"))
    regular_share = np.mean(np.abs(steps_s - step_s) <= 0.1 * step_s)
    is_regular = bool(regular_share > 0.6 or (regular_share >= 0.4 and np.mean(steps_s % step_s == 0) > 0.9))
    on_change = not schema.is_end_labeled and _is_logged_on_change(longest, step_s, is_regular, schema)
    if step_s > 1.1 * DAY_S and longest.duration_s is None and not on_change:
        raise InputError(f"its rows are {step_s / DAY_S:.0f} days apart, and the maximum is 1 day")
    if on_change:
        return SamplingPattern(min(step_s, MAX_POWER_HOLD_S), is_regular, on_change)
    if is_regular and step_s >= 900 and schema.is_end_labeled is not False:
        for end_offset_s in (1, 60):
            if np.all((time_s + end_offset_s) % 900 == 0):
                return SamplingPattern(step_s, is_regular, is_end_labeled=True, end_offset_s=end_offset_s)
    is_end_labeled = schema.is_end_labeled
    if is_end_labeled is None and len(schema.values) <= 2 and longest.channel.header.tags:
        is_end_labeled = is_regular and has_end_labeled_days(longest, step_s, schema)
    return SamplingPattern(step_s, is_regular, is_end_labeled=bool(is_end_labeled))


def _is_logged_on_change(trace: Trace, step_s: float, is_regular: bool, schema: SeriesSchema) -> bool:
    """A series logged on change rarely repeats a value, and has several long steps."""
    steps_s = np.diff(trace.time_s[:_MAX_SAMPLE_ROWS])
    value = trace.value[:_MAX_SAMPLE_ROWS]
    is_long = steps_s > max(MAX_POWER_HOLD_S, 1.5 * step_s)
    if "changed" in schema.time.dates[0].header.words:
        return bool(is_long.any()) or not is_regular
    if len(steps_s) < 3 or np.count_nonzero(np.diff(value) == 0) > max(1, 0.15 * len(steps_s)):
        return False
    if not is_regular:
        return bool(np.count_nonzero(is_long) >= 2 and steps_s[is_long].sum() >= 0.3 * steps_s.sum())
    return bool(np.count_nonzero(is_long) >= 2 and np.mean(np.abs(value[:-1][is_long]) < 0.05) >= 0.5)


def find_schedule_edges_s(trace: Trace, is_end_labeled: bool) -> tuple[Floats, Floats] | None:
    """Return the starts and ends if the rows are the changes of a daily schedule, such as a time-of-use tariff.

    Their uneven times recur a day later, apart from weekends, and shift by an hour at a DST transition.
    """
    time_s, value = (-trace.time_s[::-1], trace.value[::-1]) if is_end_labeled else (trace.time_s, trace.value)
    steps_s = np.diff(time_s)[: (len(time_s) - 1) // 2 * 2]  # an even count, for two alternating steps
    count = np.searchsorted(time_s, time_s[-1] - DAY_S + 3600, "right")  # the rows that could recur
    if count < 2 or len(time_s) < 3 or np.ptp(steps_s) <= 3600 or steps_s.min() >= DAY_S - 3600:
        return None
    shifted_s = time_s[:count, None] + [DAY_S, DAY_S - 3600, DAY_S + 3600]
    rows = np.searchsorted(time_s, shifted_s).clip(max=len(time_s) - 1)
    recurs = time_s[rows] == shifted_s
    repeats = np.any(recurs & (value[rows] == value[:count, None]), axis=1)
    is_sampled = np.mean(steps_s == np.median(steps_s)) > 0.5  # such as a forecast for the daylight hours
    if np.mean(recurs[:, 0] | repeats) < 2 / 3 or (is_sampled and not repeats.all()) or np.mean(steps_s <= 3600) > 0.5:
        return None
    next_s = np.append(time_s[1:], np.inf)
    scheduled_s = time_s[np.searchsorted(time_s + DAY_S, time_s, "right")] + DAY_S
    end_s = np.where(next_s - time_s <= MAX_SCHEDULE_HOLD_S, next_s, scheduled_s)
    return (-end_s[::-1], trace.time_s) if is_end_labeled else (time_s, end_s)


def has_end_labeled_days(trace: Trace, step_s: float, schema: SeriesSchema) -> bool:
    """Return whether the trace covers whole days from 00:15 to 00:00, for example. UTC days are excluded."""
    if not 300 <= step_s <= 3600 or (trace.time_s[0] % DAY_S == 0 and is_absolute(schema.time, schema.parser)):
        return False
    clock = schema.parser.clock
    calendar = Calendar(clock.get_zone(schema.time.zone_name) if schema.time.zone_name else clock.zone or UTC)
    first_s, last_s = (time_s + calendar.get_offset_s(time_s) for time_s in trace.time_s[[0, -1]].tolist())
    return bool(first_s % DAY_S == step_s and last_s % DAY_S == 0)


def _round_inclusive_durations_s(duration_s: Floats) -> Floats:
    """Round up durations with an inclusive end: 00:00 to 00:14, or to 00:14:59, is 15 minutes."""
    for end_offset_s in (60, 1):
        duration_s = np.where((duration_s + end_offset_s) % 300 == 0, duration_s + end_offset_s, duration_s)
    return duration_s
