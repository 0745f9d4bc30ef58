"""The load of one meter or import in five-minute slots, with each slot's coverage and quality flags."""

from dataclasses import dataclass
from enum import IntEnum

import numpy as np
from numpy.typing import NDArray

from fedgame_edge.timeseries import outlier_detection
from fedgame_edge.timeseries.load_series import DAY_S
from fedgame_edge.timeseries.meters.readings import STATE_KINDS, ReadingKind, ReadingsByKind, compute_meter_energy
from fedgame_edge.timeseries.outlier_detection import MAX_CHARGER_KW, Mask, MeterRange
from fedgame_edge.timeseries.resampling import SLOT_S, Floats, Slots

SLOTS_PER_DAY = DAY_S // SLOT_S
FULL_COVERAGE = 150  # a slot's coverage is counted in steps of two seconds
_MIN_REPORTING_GAP_S = 3600


class SlotFlag(IntEnum):
    """Bit flags."""

    REJECTED = 1  # a reading was rejected as implausible
    TOO_LARGE = 2  # the rejected reading exceeded any charger's power
    UNREPORTED = 4  # the meter sent nothing, though a later register reading may cover the slot
    ESTIMATED = 8


@dataclass(frozen=True)
class SlotSeries:
    start_s: int
    kw: NDArray[np.float32]  # NaN where unknown
    coverage: NDArray[np.uint8]  # from 0 to FULL_COVERAGE
    flags: NDArray[np.uint8]

    @classmethod
    def create_empty(cls, start_s: int, end_s: int) -> "SlotSeries":
        kw = np.full((end_s - start_s) // SLOT_S, np.nan, np.float32)
        return cls(start_s, kw, np.zeros(len(kw), np.uint8), np.zeros(len(kw), np.uint8))

    @classmethod
    def from_slots(cls, slots: Slots) -> "SlotSeries":
        coverage = np.ceil(slots.covered_s / SLOT_S * FULL_COVERAGE - 1e-4).astype(np.uint8)
        return cls(slots.start_s, slots.compute_mean_kw(), coverage, np.zeros(len(coverage), np.uint8))

    @property
    def end_s(self) -> int:
        return self.start_s + len(self.kw) * SLOT_S

    def is_known(self) -> Mask:
        return np.asarray(~np.isnan(self.kw))

    def has_flag(self, flags: int) -> Mask:
        return np.asarray(self.flags & np.uint8(flags) != 0)

    def has_data(self) -> bool:
        return bool(self.is_known().any() or self.has_flag(SlotFlag.REJECTED).any())

    def compute_energy_kwh(self) -> float:
        return float(np.nansum(self.kw * self.coverage, dtype=float)) * SLOT_S / FULL_COVERAGE / 3600

    def find_slots(self, start_s: float, end_s: float) -> slice:
        """Return the slots that overlap the span from `start_s` to `end_s`."""
        first = int((start_s - self.start_s) // SLOT_S)
        end = -int((self.start_s - end_s) // SLOT_S)
        return slice(min(max(first, 0), len(self.kw)), min(max(end, 0), len(self.kw)))

    def get_view(self, start_s: float, end_s: float) -> "SlotSeries":
        """Return the slots that overlap the span, sharing memory with this series."""
        slots = self.find_slots(start_s, end_s)
        return SlotSeries(self.start_s + slots.start * SLOT_S, self.kw[slots], self.coverage[slots], self.flags[slots])

    def copy(self) -> "SlotSeries":
        return SlotSeries(self.start_s, self.kw.copy(), self.coverage.copy(), self.flags.copy())

    def copy_slots_from(self, other: "SlotSeries", mask: Mask | None = None) -> None:
        """Copy the overlapping slots of `other`. If `mask` is given, it selects among the slots of `other`."""
        target_slots = self.find_slots(other.start_s, other.end_s)
        source_slots = other.find_slots(self.start_s, self.end_s)
        where = True if mask is None else mask[source_slots]
        np.copyto(self.kw[target_slots], other.kw[source_slots], where=where)
        np.copyto(self.coverage[target_slots], other.coverage[source_slots], where=where)
        np.copyto(self.flags[target_slots], other.flags[source_slots], where=where)

    def clear_slots(self, slots: slice | Mask) -> None:
        self.kw[slots] = np.nan
        self.coverage[slots] = 0
        self.flags[slots] = 0

    def set_flag(self, times_s: Floats, flags: int) -> None:
        in_range_s = times_s[(times_s >= self.start_s) & (times_s < self.end_s)]
        self.flags[((in_range_s - self.start_s) // SLOT_S).astype(np.intp)] |= np.uint8(flags)

    def flag_rejected_slots(self, times_s: Floats, reported_kw: Floats) -> None:
        self.set_flag(times_s, SlotFlag.REJECTED)
        too_large = (np.abs(reported_kw) > MAX_CHARGER_KW) & ~outlier_detection.is_sentinel(reported_kw)
        self.set_flag(times_s[too_large], SlotFlag.TOO_LARGE)


def find_runs(mask: Mask) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """Return the start indices and the exclusive end indices of the runs of True in `mask`."""
    padded = np.concatenate([[False], mask, [False]])
    edges = np.flatnonzero(padded[1:] != padded[:-1])
    return edges[::2], edges[1::2]


def compute_median_step_s(readings: ReadingsByKind) -> float:
    """Return the median time between the readings of the most frequently reported kind."""
    measurements = (rows for kind, rows in readings.items() if kind not in STATE_KINDS)
    return min((float(np.median(np.diff(rows[0]))) for rows in measurements if rows.shape[1] > 1), default=0)


def resample_readings(
    readings: ReadingsByKind, meter_range: MeterRange, start_s: int, end_s: int
) -> tuple[SlotSeries, MeterRange]:
    """Return the load from `start_s` to `end_s`, and `meter_range` updated with the evidence of `readings`."""
    energy = compute_meter_energy(readings, meter_range, start_s)
    series = SlotSeries.from_slots(Slots.from_spans(energy.spans, start_s, end_s))
    if len(energy.rejected_s):
        series.flag_rejected_slots(energy.rejected_s, energy.rejected_kw)
    for gap_start_s, gap_end_s in _find_reporting_gaps_s(readings):
        series.flags[series.find_slots(gap_start_s + SLOT_S, gap_end_s - SLOT_S)] |= np.uint8(SlotFlag.UNREPORTED)
    return series, energy.meter_range


def _find_reporting_gaps_s(readings: ReadingsByKind) -> Floats:
    """Return the start and end of each long gap between readings, as [n, 2]. An IDLE reading covers its duration."""
    reading_s = np.concatenate([rows[0] for rows in readings.values()])
    until_s = np.concatenate([rows[0] + rows[1] * (kind == ReadingKind.IDLE) for kind, rows in readings.items()])
    order = np.argsort(reading_s, kind="stable")
    from_s = np.maximum.accumulate(until_s[order])[:-1]
    next_s = reading_s[order][1:]
    is_long = next_s - from_s > _MIN_REPORTING_GAP_S
    if is_long.any():
        is_long &= next_s - from_s > 3 * compute_median_step_s(readings)
    return np.stack([from_s[is_long], next_s[is_long]], 1)
