"""Classifies a meter's gaps from the four weeks before them, and imputes the load of a failed meter.

1. A *continuous* meter reports for most of a day at a time. Its gap is a failure, and its load is imputed.
2. Any other meter reports only while it charges. Once it has resumed twice, its gaps are known to be *idle*.
3. A meter that stops in its first 36 hours may be either, so the site's load is uncertain until it resumes. If it then
   reports for most of a day, the gap was a failure.
4. A meter is removed after a gap of two weeks, or from the start of its replacements: see `replacement_detection`.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fedgame_edge.timeseries.meters.replacement_detection import MeterStop, find_replacements
from fedgame_edge.timeseries.meters.revisions import MeterLoad
from fedgame_edge.timeseries.outlier_detection import Mask
from fedgame_edge.timeseries.resampling import SLOT_S
from fedgame_edge.timeseries.slot_series import SLOTS_PER_DAY, SlotFlag, find_runs

REFERENCE_DAYS = 28
REMOVED_AFTER_DAYS = 14
_MIN_CONTINUOUS_SLOTS = 18 * 12
_MAX_DROPOUT_SLOTS = 12
_HOLD_SLOTS = 3
_MIN_INTERMITTENT_RESUME_COUNT = 2
_NEW_METER_SLOTS = 36 * 12


class MeterGaps(NamedTuple):
    """The runs of slots in which a meter's load is unknown, after its first known slot."""

    start: NDArray[np.intp]
    end: NDArray[np.intp]
    is_failure: Mask
    is_idle: Mask
    is_unexplained: Mask
    is_final: Mask  # the gap follows the meter's last reading
    removed_from: NDArray[np.intp]  # the slot from which the meter is no longer expected; `end` if it still is


def find_meter_gaps(meters: list[MeterLoad]) -> list[MeterGaps]:
    """Return the classified gaps of each of `meters`."""
    gaps = [_classify_gaps(meter) for meter in meters]
    stops = [
        MeterStop(meter_index, int(each.start[index]))
        for meter_index, each in enumerate(gaps)
        for index in np.flatnonzero(each.is_final & (each.is_failure | each.is_unexplained)).tolist()[:1]
    ]
    for stop, replaced_from in find_replacements(meters, stops).items():
        removed_from = gaps[stop.meter_index].removed_from
        np.minimum(removed_from, replaced_from, out=removed_from, where=gaps[stop.meter_index].start >= stop.slot)
    return gaps


def _classify_gaps(meter: MeterLoad) -> MeterGaps:
    series = meter.series
    known = series.is_known()
    start, end = find_runs(~known)
    start, end = start[start > 0], end[start > 0]

    run_start, run_end = find_runs(known & ~series.has_flag(SlotFlag.UNREPORTED))
    edges = np.stack([run_start, run_end], 1).ravel()
    reported_by_edge = np.cumsum(np.stack([0 * run_start, run_end - run_start], 1).ravel())
    reference_start = start - REFERENCE_DAYS * SLOTS_PER_DAY
    reported_count = np.zeros(len(start))
    if len(edges):
        reported_count = np.interp(start, edges, reported_by_edge) - np.interp(reference_start, edges, reported_by_edge)
    resume_slots = run_start[1:][run_start[1:] - run_end[:-1] > _MAX_DROPOUT_SLOTS]
    resume_count = np.searchsorted(resume_slots, start) - np.searchsorted(resume_slots, reference_start)
    is_continuous = reported_count / (resume_count + 1) >= _MIN_CONTINUOUS_SLOTS

    stopped_s = series.start_s + start * SLOT_S
    is_new = stopped_s - meter.start_s < _NEW_METER_SLOTS * SLOT_S
    next_run_slots = np.append(run_end - run_start, 0)[np.searchsorted(run_start, end)]
    is_continuous |= is_new & (next_run_slots >= _MIN_CONTINUOUS_SLOTS)
    is_idle = ~is_continuous & (resume_count >= _MIN_INTERMITTENT_RESUME_COUNT) & ~is_new
    last_reading_s = meter.entry.last_reading_s or meter.entry.end_s
    outlasts_readings = (end == len(known)) | (series.start_s + end * SLOT_S > last_reading_s)
    is_final = outlasts_readings & (stopped_s >= last_reading_s - 3600)
    is_dropout = (resume_count == 0) & (end - start <= _MAX_DROPOUT_SLOTS) & (end < len(known))  # of a new meter
    is_removed = (is_final & meter.retired) | (stopped_s > meter.replaced_from_s - SLOT_S)
    is_unexplained = is_final & is_new & ~is_continuous & (resume_count < _MIN_INTERMITTENT_RESUME_COUNT)
    removed_from = np.where(is_removed, start, end)
    return MeterGaps(start, end, is_continuous | is_dropout, is_idle, is_unexplained, is_final, removed_from)


def impute_gap_kw(kw: NDArray[np.float32], start: int, end: int) -> NDArray[np.float32]:
    """Impute slots `start` to `end`: the last value for 15 minutes, then the mean at that time of the week or day."""
    estimated_kw = np.full(end - start, kw[start - 1], np.float32)
    if end - start <= _HOLD_SLOTS:
        return estimated_kw
    reference_kw = np.full(REFERENCE_DAYS * SLOTS_PER_DAY, np.nan, np.float32)
    reference_kw[-min(start, len(reference_kw)) :] = kw[max(0, start - len(reference_kw)) : start]
    for period in (SLOTS_PER_DAY, 7 * SLOTS_PER_DAY):
        samples_kw = reference_kw.reshape(-1, period)[:, np.arange(_HOLD_SLOTS, end - start) % period]
        counts = np.count_nonzero(~np.isnan(samples_kw), 0)
        np.divide(np.nansum(samples_kw, 0), counts, out=estimated_kw[_HOLD_SLOTS:], where=counts > 0, casting="unsafe")
    return estimated_kw
