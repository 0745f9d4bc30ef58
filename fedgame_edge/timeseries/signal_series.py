"""Signals: named series of any unit whose future values are known, such as a price or a solar forecast."""

import math
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fedgame_edge.schema.signals import MIN_STEP_S
from fedgame_edge.timeseries.load_series import DAY_S, find_known_slice
from fedgame_edge.util.errors import InputError

HOUR_S = 3600
MAX_SPAN_S = 20 * 366 * DAY_S
MAX_SIGNAL_VALUE = 1e30
MAX_SIGNAL_BYTES = 4_000_000  # of a signal in an HTTP call or an MQTT message: a year of five-minute values
_NAME_PATTERN = re.compile(r"[A-Za-z0-9][A-Za-z0-9_-]{0,31}")


def validate_name(name: str, kind: str = "signal") -> str:
    if not _NAME_PATTERN.fullmatch(name):
        raise InputError(f"{name!r:.60} cannot name a {kind}: use up to 32 letters and digits, with - or _ between")
    return name


@dataclass(frozen=True, eq=False)
class Signal:
    name: str
    start_s: int  # Unix time, on a multiple of five minutes
    step_s: int  # a multiple of five minutes
    values: NDArray[np.float32]  # each is valid for its whole step; NaN where unknown

    @classmethod
    def create_empty(cls, name: str) -> "Signal":
        return cls(name, 0, MIN_STEP_S, np.zeros(0, np.float32))

    @classmethod
    def from_points(
        cls, name: str, time_s: ArrayLike, values: ArrayLike | Sequence[float | None], end_s: ArrayLike | None = None
    ) -> "Signal":
        """Build a signal in which each value is valid from `time_s` to `end_s`. Rows may be in any order.

        Without `end_s` a value is valid for one step, so missing rows are unknown. The last of duplicate times is used.
        """
        starts = _round_to_slots(time_s)
        try:
            numbers = np.asarray(values, np.float64)
        except (TypeError, ValueError, OverflowError):
            raise InputError("a signal's values must be numbers") from None
        if starts.ndim != 1 or starts.shape != numbers.shape:
            raise InputError(f"a signal needs one value for each time, got {numbers.size} for {starts.size} times")
        if np.any(np.abs(numbers) > MAX_SIGNAL_VALUE):
            raise InputError(f"a signal's values must be finite, with a magnitude of at most {MAX_SIGNAL_VALUE:g}")
        if np.isnan(numbers).all():
            raise InputError("the signal has no values")
        _, reversed_indices = np.unique(starts[::-1], return_index=True)
        rows = len(starts) - 1 - reversed_indices
        starts = starts[rows]
        ends = _infer_ends_s(starts) if end_s is None else _round_to_slots(end_s)[rows]
        if np.any(ends <= starts):
            raise InputError("a value of the signal ends before it starts")
        ends[:-1] = np.minimum(ends[:-1], starts[1:])
        if ends[-1] - starts[0] > MAX_SPAN_S:
            raise InputError("the signal spans more than 20 years: check its times")

        step_s = int(np.gcd.reduce(np.concatenate([starts, ends]) - starts[0]))
        grid_s = np.arange(starts[0], ends[-1], step_s)
        row = np.searchsorted(starts, grid_s, "right") - 1
        grid_values = np.where(grid_s < ends[row], numbers[rows][row], np.nan)
        return cls(name, int(starts[0]), step_s, grid_values.astype(np.float32)).trim_gaps()

    @property
    def end_s(self) -> int:
        return self.start_s + len(self.values) * self.step_s

    def get_times_s(self) -> NDArray[np.int64]:
        return self.start_s + self.step_s * np.arange(len(self.values), dtype=np.int64)

    def get_values_at(self, time_s: NDArray[np.int64]) -> NDArray[np.float32]:
        index = (time_s - self.start_s) // self.step_s
        inside = (index >= 0) & (index < len(self.values))
        values = np.full(time_s.shape, np.nan, np.float32)
        values[inside] = self.values[index[inside]]
        return values

    def compute_means(self, start_s: int, step_s: int, count: int) -> NDArray[np.float32]:
        """Return the means over `count` intervals of `step_s` from `start_s`. A partly unknown interval is NaN."""
        part_s = max(math.gcd(step_s, self.step_s, start_s - self.start_s), math.gcd(step_s, MIN_STEP_S))
        parts = self.get_values_at(start_s + part_s * np.arange(count * (step_s // part_s), dtype=np.int64))
        means: NDArray[np.float32] = parts.reshape(count, step_s // part_s).mean(1, np.float64).astype(np.float32)
        return means

    def slice_by_time(self, start_s: float, end_s: float) -> "Signal":
        """Return the steps that overlap the span from `start_s` to `end_s`."""
        first = int(np.clip(np.floor((start_s - self.start_s) / self.step_s), 0, len(self.values)))
        end = int(np.clip(np.ceil((end_s - self.start_s) / self.step_s), first, len(self.values)))
        return self._slice_by_index(slice(first, end))

    def trim_gaps(self) -> "Signal":
        return self._slice_by_index(find_known_slice(self.values))

    def average_by_hour(self) -> "Signal":
        """Return the means over whole UTC hours. An hour that is only partly known is NaN."""
        start_s = self.start_s // HOUR_S * HOUR_S
        return Signal(self.name, start_s, HOUR_S, self.compute_means(start_s, HOUR_S, (self.end_s - start_s) // HOUR_S))

    def format_csv(self) -> str:
        """Return `time,value` CSV with a row for each known value. Each time is the start of a step, in UTC."""
        rows = (
            f"{datetime.fromtimestamp(time_s, UTC).isoformat()},{value!s}\n"
            for time_s, value in zip(self.get_times_s().tolist(), self.values, strict=True)
            if not np.isnan(value)
        )
        return "time,value\n" + "".join(rows)

    def _slice_by_index(self, steps: slice) -> "Signal":
        return replace(self, start_s=self.start_s + steps.start * self.step_s, values=self.values[steps])


def _round_to_slots(time_s: ArrayLike) -> NDArray[np.int64]:
    times_s = np.asarray(time_s, np.float64)
    if not np.all((times_s >= 0) & (times_s < 2**33)):
        raise InputError("a time of the signal is missing, or outside the years 1970 to 2242")
    slots = np.rint(times_s / MIN_STEP_S)
    if np.any(np.abs(times_s - slots * MIN_STEP_S) > 1):  # an end time is often written as 59:59
        raise InputError("a signal's times must lie on multiples of five minutes")
    return slots.astype(np.int64) * MIN_STEP_S


def _infer_ends_s(starts_s: NDArray[np.int64]) -> NDArray[np.int64]:
    """Return each row's end time. The step may change within a file.

    A row ends at the next row if their distance is the shortest of all, or occurs three times consecutively. Any other
    row lasts for the preceding step.
    """
    if len(starts_s) == 1:
        raise InputError("the step cannot be inferred from one value: give at least two values, or an end time")
    gaps_s = np.diff(starts_s)
    is_day = np.abs(gaps_s - DAY_S) <= HOUR_S
    steps_s = np.where(is_day, DAY_S, gaps_s)
    if steps_s.min() > DAY_S:
        raise InputError("a signal needs a value at least once a day")
    is_step = steps_s == steps_s.min()
    starts_run = (steps_s[:-2] == steps_s[1:-1]) & (steps_s[:-2] == steps_s[2:]) & (steps_s[:-2] <= DAY_S)
    for offset in range(3):
        is_step[offset : offset + len(starts_run)] |= starts_run
    latest_step = np.maximum.accumulate(np.where(is_step, np.arange(len(gaps_s)), np.argmax(is_step)))
    lengths_s = np.where(is_step, gaps_s, steps_s[latest_step])
    ends_s: NDArray[np.int64] = starts_s + np.append(lengths_s, steps_s[latest_step[-1]])
    return ends_s


def check_name_case_conflict(name: str, existing_names: Collection[str], kind: str) -> str:
    """Reject a new `name` that differs from an existing one only in case, which is probably a typing error."""
    similar_names = [each for each in existing_names if each.casefold() == name.casefold()]
    if similar_names and name not in similar_names:
        raise InputError(f"there is already a {kind} {similar_names[0]!r}: use that spelling instead of {name!r}")
    return name
