"""Finds the meters that new meters have replaced, so that no estimate is added to load that is measured.

A meter is replaced by those that start after its last reading, however long the gap, if their load is in the range that
it had at the same time of day. Several meters may replace one, and one may replace several. A new meter's load is
attributed only once, so a second meter that has failed is still estimated.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fedgame_edge.timeseries.load_series import DAY_S
from fedgame_edge.timeseries.meters.revisions import MeterLoad
from fedgame_edge.timeseries.resampling import SLOT_S, Floats
from fedgame_edge.timeseries.slot_series import SLOTS_PER_DAY

_COMPARED_DAYS = 7
_REFERENCE_DAYS = 28
_OVERLAP_S = 3600
_DUPLICATE_TOLERANCE = 0.1
_TOLERANCE_FACTOR = 2
_TOLERANCE_KW = 0.5


class MeterStop(NamedTuple):
    meter_index: int
    slot: int  # the first slot of the meter's final gap


class _FlowRange(NamedTuple):
    """The range of a meter's mean import and mean export."""

    low_kw: Floats
    mean_kw: Floats
    high_kw: Floats


def find_replacements(meters: list[MeterLoad], stops: list[MeterStop]) -> dict[MeterStop, int]:
    """Return the slot from which each replaced meter's load is measured by others. All series cover the same time."""
    replaced: dict[MeterStop, int] = {}
    unattributed_share = np.ones(len(meters))
    starts_s = np.array([meter.start_s for meter in meters])

    def has_successor(stop: MeterStop) -> bool:
        old = meters[stop.meter_index]
        earliest_s = max(old.start_s, old.series.start_s + stop.slot * SLOT_S - _COMPARED_DAYS * DAY_S)
        return any(_is_successor(meters[index], meters, stop) for index in np.flatnonzero(starts_s > earliest_s))

    stops = list(filter(has_successor, stops))
    for stop in sorted(stops, key=lambda each: -_get_flows_kw(_get_reference_kw(meters, each)).sum()):
        successors = [index for index, meter in enumerate(meters) if _is_successor(meter, meters, stop)]
        for first in sorted((meters[index] for index in successors), key=lambda meter: meter.start_s):
            group = [index for index in successors if _is_installed_with(meters[index], first)]
            first_slot = max(stop.slot, first.series.find_slots(first.start_s, first.start_s).start)
            window = slice(first_slot, first_slot + _COMPARED_DAYS * SLOTS_PER_DAY)
            loads_kw = np.array([meters[index].series.kw[window] for index in group])
            known = ~np.isnan(loads_kw).all(0)
            if not known.any():
                continue
            slots = first_slot + np.flatnonzero(known)
            new_kw = _get_flows_kw(unattributed_share[group] @ np.nan_to_num(loads_kw[:, known]))
            expected = _compute_flow_range(meters, stop, slots)
            if np.any(_TOLERANCE_FACTOR * (new_kw + _TOLERANCE_KW) < expected.low_kw):
                continue
            stopped = [other for other in stops if _is_successor(first, meters, other)]
            highest_kw = sum(_compute_flow_range(meters, other, slots).high_kw.sum() for other in stopped)
            if new_kw.sum() <= _TOLERANCE_FACTOR * (highest_kw + _TOLERANCE_KW):
                unattributed_share[group] *= max(0, 1 - expected.mean_kw.sum() / max(new_kw.sum(), 1e-9))
                replaced[stop] = first_slot
                break
    return replaced


def _is_successor(new: MeterLoad, meters: list[MeterLoad], stop: MeterStop) -> bool:
    """Return whether `new` starts after the stop, or shortly before it while duplicating the stopped meter's load."""
    old = meters[stop.meter_index]
    stop_s = old.series.start_s + stop.slot * SLOT_S
    if new.start_s > max(old.start_s, stop_s - _OVERLAP_S):
        return True
    if new.start_s <= max(old.start_s + DAY_S, stop_s - _COMPARED_DAYS * DAY_S):
        return False
    old_kw, new_kw = (meter.series.get_view(new.start_s, stop_s).kw for meter in (old, new))
    return bool(np.nansum(np.abs(new_kw - old_kw)) < _DUPLICATE_TOLERANCE * np.nansum(np.abs(old_kw)))


def _is_installed_with(meter: MeterLoad, first: MeterLoad) -> bool:
    """Return whether `meter` was installed together with `first`, and is not its successor."""
    return meter is first or first.start_s <= meter.start_s <= min(first.start_s + DAY_S, first.entry.end_s)


def _get_reference_kw(meters: list[MeterLoad], stop: MeterStop) -> NDArray[np.float32]:
    return meters[stop.meter_index].series.kw[max(0, stop.slot - _REFERENCE_DAYS * SLOTS_PER_DAY) : stop.slot]


def _get_flows_kw(power_kw: NDArray[np.floating]) -> Floats:
    """Return the mean import and the mean export over the known values."""
    return np.array([np.nanmean(np.maximum(sign * power_kw, 0)) for sign in (1, -1)], float)


def _compute_flow_range(meters: list[MeterLoad], stop: MeterStop, slots: NDArray[np.intp]) -> _FlowRange:
    """Return the range of the stopped meter's load over `slots`, shifted back by each whole number of days."""
    reference_kw = _get_reference_kw(meters, stop)
    first_shift = (int(slots[0]) - stop.slot) // SLOTS_PER_DAY + 1
    shifts = np.arange(first_shift, first_shift + _REFERENCE_DAYS + _COMPARED_DAYS)[:, None] * SLOTS_PER_DAY
    indices = slots - shifts - stop.slot + len(reference_kw)
    samples_kw = np.append(reference_kw, np.float32(np.nan))[np.clip(indices, -1, len(reference_kw))]
    known_counts = np.count_nonzero(~np.isnan(samples_kw), 1)
    is_comparable = known_counts > 0.9 * known_counts.max()
    flows_kw = np.array([_get_flows_kw(each) for each in list(samples_kw[is_comparable]) or [reference_kw]])
    return _FlowRange(flows_kw.min(0), flows_kw.mean(0), flows_kw.max(0))
