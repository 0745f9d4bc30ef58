"""Load on a regular grid of intervals."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

DAY_S = 86_400
WEEK_S = 7 * DAY_S


def find_known_slice(values: NDArray[np.float32]) -> slice:
    """Return the slice of `values` without its leading and trailing NaN."""
    indices = np.flatnonzero(~np.isnan(values))
    return slice(int(indices[0]), int(indices[-1]) + 1) if len(indices) else slice(0, 0)


@dataclass(frozen=True)
class LoadSeries:
    start_s: int  # Unix time
    interval_s: int
    kw: NDArray[np.float32]  # each interval's mean; NaN where unknown

    @property
    def end_s(self) -> int:
        return self.start_s + len(self.kw) * self.interval_s

    def slice_by_time(self, start_s: int, end_s: int) -> "LoadSeries":
        """Return the load from `start_s` to `end_s`, which must lie on the grid. Uncovered intervals are NaN."""
        kw = np.full((end_s - start_s) // self.interval_s, np.nan, np.float32)
        offset = (start_s - self.start_s) // self.interval_s
        overlap_kw = self.kw[max(offset, 0) : max(offset + len(kw), 0)]
        kw[max(-offset, 0) :][: len(overlap_kw)] = overlap_kw
        return LoadSeries(start_s, self.interval_s, kw)

    def trim_gaps(self) -> "LoadSeries":
        known = find_known_slice(self.kw)
        return LoadSeries(self.start_s + known.start * self.interval_s, self.interval_s, self.kw[known])

    def find_last_known_s(self, before_s: int) -> int | None:
        earlier_load = self.slice_by_time(self.start_s, max(self.start_s, before_s)).trim_gaps()
        return earlier_load.end_s if len(earlier_load.kw) else None

    def count_known_days(self) -> float:
        return int(np.count_nonzero(~np.isnan(self.kw))) * self.interval_s / DAY_S


class LatestPower(NamedTuple):
    """A site's most recent power, and its energy in the current slot."""

    power_kw: float
    power_at_s: float  # the time of the newest reading
    slot_start_s: int  # the start of the current slot
    kwh: float  # the energy in the current slot so far
    measured_s: float  # the duration that `kwh` covers
    estimated_kw: float | None = None  # the part of `power_kw` that is imputed; None if no meter has failed
