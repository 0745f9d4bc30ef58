"""Computes a site's load and its latest power, as pure functions of its meters and imports.

1. Live meters are summed. A charger's main meter is used only where its connectors' data is incomplete.
2. While other meters report, a meter's gap is idle or imputed, as `meters.imputation` classifies it. If no meter
   reports, the load is unknown, unless the gaps are classified as idle.
3. Imported load is used wherever the live load is not fully measured.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fedgame_edge.schema.history import Erasure, MeterEntry
from fedgame_edge.timeseries.load_series import LatestPower
from fedgame_edge.timeseries.meters import imputation
from fedgame_edge.timeseries.meters.imputation import REFERENCE_DAYS, REMOVED_AFTER_DAYS, MeterGaps
from fedgame_edge.timeseries.meters.revisions import MeterLoad
from fedgame_edge.timeseries.outlier_detection import Mask
from fedgame_edge.timeseries.resampling import MAX_POWER_HOLD_S, SLOT_S, Spans
from fedgame_edge.timeseries.slot_series import FULL_COVERAGE, SLOTS_PER_DAY, SlotFlag, SlotSeries

LOOKBACK_DAYS = REFERENCE_DAYS + REMOVED_AFTER_DAYS  # the earlier load on which a slot depends
_REGISTER_AVERAGING_S = 30  # a register's last step alone is dominated by its resolution
_MAX_READING_AGE_S = 120


class _State(IntEnum):
    """Bit flags, so that the state of several meters is the union of their states."""

    REPORTING = 1
    MISSING = 2
    FAILED = 4
    ASSUMED_IDLE = 8
    INVALIDATES_TOTAL = 16
    UNCERTAIN = 32


@dataclass(frozen=True)
class Contribution:
    """The load that one or more meters add to the site, and their state in each slot."""

    kw: NDArray[np.float32]
    state: NDArray[np.uint8]

    def __add__(self, other: "Contribution") -> "Contribution":
        return Contribution(self.kw + other.kw, self.state | other.state)

    def has_state(self, states: int) -> Mask:
        return np.asarray(self.state & np.uint8(states) != 0)


@dataclass(frozen=True)
class SiteLoad:
    series: SlotSeries
    imported: SlotSeries  # only where live load does not override it
    meters: list[MeterLoad]
    gaps: list[MeterGaps]  # of each meter


def compute_site_load(
    meters: list[MeterLoad], imported: SlotSeries, erasures: list[Erasure], totals: Sequence[SlotSeries] = ()
) -> SiteLoad:
    """Combine series that all cover the same time. The result is valid from LOOKBACK_DAYS after their start.

    `totals` are stored sums of the meters, and override the meters wherever they are known.
    """
    if not meters and not totals:
        return SiteLoad(imported, imported, [], [])
    gaps = imputation.find_meter_gaps(meters)
    series = SlotSeries.create_empty(imported.start_s, imported.end_s)
    is_measured = np.zeros(len(series.kw), bool)
    if meters:
        live = _sum_live_contributions(meters, gaps)
        is_reporting = live.has_state(_State.REPORTING) & ~live.has_state(_State.INVALIDATES_TOTAL)
        is_idle = live.has_state(_State.ASSUMED_IDLE) & ~live.has_state(_State.FAILED | _State.INVALIDATES_TOTAL)
        is_measured = is_reporting & ~live.has_state(_State.FAILED)
        np.copyto(series.kw, live.kw, where=is_reporting | is_idle)
        series.flags[is_reporting & live.has_state(_State.FAILED | _State.UNCERTAIN)] = SlotFlag.ESTIMATED
    for total in totals:
        series.copy_slots_from(total, total.is_known())
        is_measured |= total.is_known()
    for erasure in erasures:
        slots = series.find_slots(erasure.start_s, erasure.end_s)
        series.clear_slots(slots)
        is_measured[slots] = False
    imported = imported.copy()
    imported.clear_slots(is_measured)
    series.copy_slots_from(imported, imported.is_known())
    return SiteLoad(series, imported, meters, gaps)


def sum_meters(series_by_name: dict[str, SlotSeries]) -> SlotSeries:
    """Return the total of one source's meters, for data that is not in a station's store."""
    meters: list[MeterLoad] = []
    for name, series in series_by_name.items():
        start_s = series.start_s + int(series.is_known().argmax()) * SLOT_S
        entry = MeterEntry(id=len(meters), source="", name=name, end_s=series.end_s)
        meters.append(MeterLoad(entry, series, start_s, 0, False))
    no_imports = SlotSeries.create_empty(meters[0].series.start_s, meters[0].series.end_s)
    return compute_site_load(meters, no_imports, []).series


def _sum_live_contributions(meters: list[MeterLoad], gaps: list[MeterGaps]) -> Contribution:
    is_any_reporting = np.zeros(len(meters[0].series.kw), bool)
    for meter in meters:
        is_any_reporting |= meter.series.is_known()
    keys = {meter.entry.key for meter in meters}
    total = zero = Contribution(np.zeros(len(is_any_reporting), np.float32), np.zeros(len(is_any_reporting), np.uint8))
    connectors_by_key = defaultdict(list)
    for meter, meter_gaps in zip(meters, gaps, strict=True):
        connectors_by_key[meter.entry.main_meter].append((meter, meter_gaps))
    for meter, meter_gaps in zip(meters, gaps, strict=True):
        if meter.entry.main_meter not in keys:
            contribution = compute_meter_contribution(meter, meter_gaps, is_any_reporting)
            if connectors := connectors_by_key.get(meter.entry.key):
                parts = (compute_meter_contribution(*connector, is_any_reporting) for connector in connectors)
                contribution = _compute_charger_contribution(contribution, sum(parts, zero))
            total += contribution
    return total


def _compute_charger_contribution(main: Contribution, connectors: Contribution) -> Contribution:
    is_complete = connectors.has_state(_State.REPORTING) & ~connectors.has_state(_State.MISSING)
    uses_main = ~is_complete & (main.has_state(_State.REPORTING) | (connectors.state == 0))
    return Contribution(np.where(uses_main, main.kw, connectors.kw), np.where(uses_main, main.state, connectors.state))


def compute_meter_contribution(meter: MeterLoad, gaps: MeterGaps, is_any_reporting: Mask) -> Contribution:
    series = meter.series
    known = series.is_known()
    kw = np.where(known, series.kw, np.float32(0))
    state = known.astype(np.uint8)
    if series.flags.any():
        state[known & series.has_flag(SlotFlag.REJECTED)] |= np.uint8(_State.UNCERTAIN)
    migrated_end = series.find_slots(0, meter.migrated_until_s).stop
    rows = zip(*(column.tolist() for column in gaps), strict=True)
    for start, end, is_failure, is_idle, is_unexplained, _, removed_from in rows:
        if start < migrated_end:  # in storage format 1, a gap made the total unknown for a day
            state[start : min(end, start + SLOTS_PER_DAY, migrated_end)] = _State.MISSING | _State.INVALIDATES_TOTAL
        gap = slice(max(start, migrated_end), min(removed_from, start + REMOVED_AFTER_DAYS * SLOTS_PER_DAY))
        if gap.start >= gap.stop:
            continue
        if is_failure:
            state[gap] = _State.MISSING | _State.FAILED
            if is_any_reporting[gap].any():
                kw[gap] = imputation.impute_gap_kw(series.kw, start, gap.stop)[gap.start - start :]
            continue
        state[gap] = _State.MISSING | _State.ASSUMED_IDLE if is_idle else _State.MISSING
        if is_unexplained:  # the meter has too little history for imputation
            state[gap] |= np.uint8(_State.FAILED)
        if is_idle or is_any_reporting[start]:  # it was also idle in the unmeasured part of the adjacent slots
            for slot in (start - 1, end):
                if migrated_end <= slot < len(kw):
                    kw[slot] = series.kw[slot] * (series.coverage[slot] / FULL_COVERAGE)
    return Contribution(kw, state)


def resample_to_intervals(series: SlotSeries, interval_s: int) -> tuple[NDArray[np.float32], Mask]:
    """Return each interval's mean over its known slots, and whether any of its slots is imputed."""
    estimated = series.has_flag(SlotFlag.ESTIMATED)
    if interval_s == SLOT_S:
        return series.kw.copy(), estimated
    slots_kw = series.kw.reshape(-1, interval_s // SLOT_S)
    known = ~np.isnan(slots_kw)
    ones = np.ones(slots_kw.shape[1], np.float32)  # a matrix product sums short rows much faster than `sum`
    with np.errstate(invalid="ignore"):
        mean_kw = (np.where(known, slots_kw, np.float32(0)) @ ones) / (known @ ones)
    return np.asarray(mean_kw, np.float32), estimated.reshape(slots_kw.shape) @ ones > 0


class RecentEnergy(NamedTuple):
    """One meter's energy in the last few minutes before a given time."""

    spans: Spans
    last_reading_s: float
    has_power: bool


def compute_latest_power(site: SiteLoad, latest: list[RecentEnergy | None], at_s: float) -> LatestPower | None:
    """`latest` has an item for each meter. A meter without recent readings adds its imputed load for the slot."""
    slot_start_s = int(at_s // SLOT_S * SLOT_S)
    recent_by_key = {}
    for meter, recent in zip(site.meters, latest, strict=True):
        max_age_s = max(MAX_POWER_HOLD_S if len(site.meters) == 1 else _MAX_READING_AGE_S, 1.5 * meter.entry.step_s)
        if recent and len(recent.spans.kwh) and at_s - recent.spans.end_s[-1] <= max_age_s:
            recent_by_key[meter.entry.key] = recent
    if not recent_by_key:
        return None
    keys = {meter.entry.key for meter in site.meters}
    covered_main_meters = {each.entry.main_meter for each in site.meters if each.entry.key in recent_by_key}
    power_kw = mean_kw = measured_s = 0.0
    estimates_kw = []
    for meter, gaps in zip(site.meters, site.gaps, strict=True):
        key, main = meter.entry.key, meter.entry.main_meter
        if key in covered_main_meters or (main in keys and main not in covered_main_meters):
            continue
        if key in recent_by_key:
            last_kw, kwh, covered_s = _measure_current_slot(recent_by_key[key], slot_start_s, at_s)
            power_kw += last_kw
            mean_kw += kwh / covered_s * 3600 if covered_s else last_kw
            measured_s = max(measured_s, covered_s)
        else:
            estimates_kw += _impute_latest_kw(meter, gaps, slot_start_s)
    last_reading_s = max(recent.last_reading_s for recent in recent_by_key.values())
    estimated_kw = sum(estimates_kw)
    kwh = (mean_kw + estimated_kw) * measured_s / 3600
    return LatestPower(
        power_kw + estimated_kw, last_reading_s, slot_start_s, kwh, measured_s, estimated_kw if estimates_kw else None
    )


def _impute_latest_kw(meter: MeterLoad, gaps: MeterGaps, slot_start_s: int) -> list[float]:
    """Return the imputed power of a meter without recent readings, or no value unless it has failed."""
    slot = meter.series.find_slots(slot_start_s, slot_start_s + SLOT_S).start
    slot += int(not np.isnan(meter.series.kw[slot]))  # its readings ended within the current slot
    if not np.isnan(meter.series.kw[slot]):
        return []
    imputed = compute_meter_contribution(meter, gaps, np.ones(len(meter.series.kw), bool))
    return [float(imputed.kw[slot])] if imputed.state[slot] & _State.FAILED else []


def _measure_current_slot(latest: RecentEnergy, slot_start_s: int, at_s: float) -> tuple[float, float, float]:
    """Return the last power, and the slot's energy and covered seconds with that power extrapolated to `at_s`."""
    spans = latest.spans.select_rows(latest.spans.start_s <= at_s)
    length_s = np.maximum(spans.end_s - spans.start_s, 1e-3)
    is_last = spans.end_s > spans.end_s[-1] - (1e-3 if latest.has_power else _REGISTER_AVERAGING_S)
    last_kw = float(spans.kwh[is_last].sum() / length_s[is_last].sum() * 3600)
    inside_s = np.clip(spans.end_s, slot_start_s, at_s) - np.clip(spans.start_s, slot_start_s, at_s)
    extrapolated_s = max(0.0, at_s - max(float(spans.end_s[-1]), slot_start_s))
    kwh = float((spans.kwh * inside_s / length_s).sum()) + last_kw * extrapolated_s / 3600
    return last_kw, kwh, float(inside_s.sum()) + extrapolated_s
