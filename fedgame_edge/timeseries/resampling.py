"""Resampling: each measurement becomes a time span with an energy, which is distributed evenly over slots."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fedgame_edge.timeseries.load_series import DAY_S, LoadSeries

Floats = NDArray[np.float64]
SLOT_S = 300
MAX_KW = 1e6  # more than the chargers of any city district
EARLIEST_S = 946_684_800  # 2000: an earlier time comes from a clock that was never set
LATEST_S = 4_102_444_800  # 2100
MAX_POWER_HOLD_S = 900
MAX_SESSION_S = 60 * DAY_S
_BATCH_SIZE = 50_000
_ROUNDING_TOLERANCE = 1e-7  # for the floating-point error of a cumulative sum


class Spans(NamedTuple):
    start_s: Floats
    end_s: Floats
    kwh: Floats  # negative for export

    def select_rows(self, selection: NDArray[np.bool_] | NDArray[np.intp] | slice) -> "Spans":
        return Spans(self.start_s[selection], self.end_s[selection], self.kwh[selection])


def interpolate_energy_kwh(time_s: Floats, spans: Spans) -> Floats:
    """Return the cumulative energy of sorted, disjoint `spans` at each of `time_s`."""
    total_kwh = np.cumsum(spans.kwh)
    edges_s = np.stack([spans.start_s, spans.end_s], 1).ravel()
    return np.asarray(np.interp(time_s, edges_s, np.stack([total_kwh - spans.kwh, total_kwh], 1).ravel()))


def compute_hold_durations_s(time_s: Floats, step_s: float, max_hold_s: float = MAX_POWER_HOLD_S) -> Floats:
    """Return how long each sample at sorted `time_s` is valid: until the next one, or for `step_s` before a gap."""
    length_s = np.full(len(time_s), np.inf)
    np.subtract(time_s[1:], time_s[:-1], out=length_s[:-1])
    length_s[length_s > max(max_hold_s, 1.5 * step_s)] = step_s
    return length_s


@dataclass(frozen=True)
class Slots:
    start_s: int
    slot_s: int
    kwh: Floats
    covered_s: Floats  # the measured duration of each slot

    @classmethod
    def from_spans(cls, spans: Spans, start_s: int, end_s: int, slot_s: int = SLOT_S) -> "Slots":
        """Resample `spans`, conserving the energy from `start_s` to `end_s`. Overlapping spans are summed."""
        slot_count = -((start_s - end_s) // slot_s)
        kwh_changes = np.zeros(slot_count + 2)  # first differences between consecutive slots
        covered_changes = np.zeros(slot_count + 2)
        for first in range(0, len(spans.kwh), _BATCH_SIZE):
            batch = spans.select_rows(slice(first, first + _BATCH_SIZE))
            edge = np.clip((np.concatenate([batch.start_s, batch.end_s]) - start_s) / slot_s, 0, slot_count)
            slot = edge.astype(np.intp)
            kwh_per_s = batch.kwh / np.maximum(batch.end_s - batch.start_s, 1e-3)
            for changes, rate in ((kwh_changes, kwh_per_s), (covered_changes, np.ones(len(batch.kwh)))):
                step = np.concatenate([rate, -rate]) * slot_s
                np.add.at(changes, slot, step * (1 - edge + slot))
                np.add.at(changes, slot + 1, step * (edge - slot))
        kwh = np.cumsum(kwh_changes, out=kwh_changes)[:slot_count]
        covered_s = np.cumsum(covered_changes, out=covered_changes)[:slot_count]
        kwh[(kwh > -_ROUNDING_TOLERANCE) & (kwh < _ROUNDING_TOLERANCE)] = 0
        covered_s[covered_s < _ROUNDING_TOLERANCE] = 0
        return cls(start_s, slot_s, kwh, np.minimum(covered_s, slot_s, out=covered_s))

    def compute_mean_kw(self) -> NDArray[np.float32]:
        """Return the mean power over the measured part of each slot, or NaN for an unmeasured slot."""
        mean_kw = np.full(len(self.kwh), np.nan, np.float32)
        np.divide(3600 * self.kwh, self.covered_s, out=mean_kw, where=self.covered_s > 1e-3)
        return mean_kw

    def fill_partial_slots(self) -> "Slots":
        """Treat the rest of each partly measured slot as idle, so that mean power times `slot_s` is its energy."""
        self.covered_s[self.covered_s > 1e-3] = self.slot_s
        return self

    def to_series(self) -> LoadSeries:
        return LoadSeries(self.start_s, self.slot_s, self.compute_mean_kw())


@dataclass(frozen=True)
class ImportedLoad:
    """One site's load as read from a file: for each of its stations, sessions or a series of intervals."""

    parts: list[Spans]  # each sorted by start time
    are_sessions: bool = False
    stations: Sequence[str] = ()  # the name of each part; "" if the file gives none
    name: str = ""  # the file name
    content_id: str = ""  # identifies the file's content, regardless of its name and read options
    timezone: str = ""  # in which its times were read, if they had no offset
    skipped: Mapping[str, int] = field(default_factory=dict)  # rows, by reason
    excluded_stations: Sequence[str] = ()  # the file's stations that were not selected
    is_validated: bool = False  # the energies come from registers or OCPP, and are already validated
    file_end_s: float = 0  # the end of the excluded stations' sessions; the site is idle until then
    # For each part, the columns of its `Sessions`. If `are_sessions`, they have one row for each of its spans.
    sessions: Sequence[Sequence[Floats]] = ()
    throttled: Sequence[Sequence[Floats]] = ()  # for each part, the columns of its `LimitPeriods`

    @property
    def start_s(self) -> float:
        return float(min(part.start_s.min() for part in self.parts))

    @property
    def end_s(self) -> float:
        return float(max(part.end_s.max() for part in self.parts))


def add_idle_span(sessions: Spans, start_s: float, end_s: float) -> Spans:
    """Add a zero-energy span from `start_s` to `end_s`, so that the time between sessions is known to be idle."""
    kwh = np.append(sessions.kwh, np.float64(0))
    return Spans(np.append(sessions.start_s, start_s), np.append(sessions.end_s, end_s), kwh)


def convert_series_to_spans(series: LoadSeries) -> Spans:
    known_indices = np.flatnonzero(~np.isnan(series.kw))
    start_s = series.start_s + known_indices * float(series.interval_s)
    kwh = series.kw[known_indices].astype(np.float64) * series.interval_s / 3600
    return Spans(start_s, start_s + series.interval_s, kwh)
