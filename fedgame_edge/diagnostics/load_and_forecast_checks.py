"""Health checks of a site's live and imported load, and of the errors of its recent forecasts."""

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime, tzinfo

import numpy as np
from numpy.typing import NDArray

from fedgame_edge.schema.history import MeterEntry
from fedgame_edge.schema.reports import HealthWarning
from fedgame_edge.timeseries.load_series import DAY_S, WEEK_S
from fedgame_edge.timeseries.meters.imputation import MeterGaps
from fedgame_edge.timeseries.meters.readings import ReadingKind
from fedgame_edge.timeseries.meters.revisions import MeterLoad
from fedgame_edge.timeseries.outlier_detection import MAX_SITE_KW
from fedgame_edge.timeseries.resampling import SLOT_S
from fedgame_edge.timeseries.site_load import SiteLoad
from fedgame_edge.timeseries.slot_series import SLOTS_PER_DAY, SlotFlag, SlotSeries, find_runs

CHECKED_DAYS = 56
MIN_HISTORY_DAYS = 14
SILENT_S = 3600
STUCK_DAYS = 3
IDLE_DAYS = 9
STALE_LOAD_S = 2.5 * DAY_S  # a daily import of the previous day is up to two days old
IMPORTED_LABEL = "imported load"
_STANDBY_KW = 0.1
_MIN_DUPLICATE_LEVELS = 4  # distinct powers; two chargers on one timer share fewer
_MIN_DUPLICATE_SHARE = 0.95
_DUPLICATE_SAMPLE_SLOTS = 128
_ONE_CHARGER_IN_WATTS = 3000
_ONE_CHARGER_IN_MEGAWATTS = 0.4
_NO_LOAD_WARNING = HealthWarning(
    "no_load", None, "The station has no load yet.", "Import a meter file, or give a live meter with `sources`."
)
_UNIT_REMEDY = "Check its unit: correct the source's options, or import the file again with `unit`."
_IDLE_REMEDY = (
    "If the site was closed or unused, the zeros are correct: keep them, and the warning ends with the next load."
    " If cars did charge, check the meter."
)
DRIFT_LOOKBACK_DAYS = 14
DRIFT_DAYS = 7
MAX_BIAS = 0.4  # relative to the larger of the actual and the forecast energy
MAX_OUTSIDE_BAND_FRACTION = 0.45  # of the intervals; 0.2 is expected
_MIN_ERROR_TO_SPREAD_RATIO = 2  # the mean daily error over its standard deviation
_BAND_MARGIN_FRACTION = 0.05  # of the peak
_IDLE_FRACTION = 0.02  # of the peak
_DRIFT_REMEDY = "If the site has changed, declare its new capacity. If a meter was wrong, drop or erase that load."


def check_load(
    site: SiteLoad, known_until_s: int | None, older_days: int, at_s: float, zone: tzinfo
) -> list[HealthWarning]:
    """`site` has the weeks before `known_until_s`, the end of the load. `older_days` counts earlier days with load."""
    end_s = at_s if known_until_s is None else min(at_s, known_until_s + WEEK_S)
    checker = _LoadChecker(site, end_s, at_s, zone)
    warnings = [_NO_LOAD_WARNING] if known_until_s is None else list(checker.check_history_length(older_days))
    for meter, gaps in zip(site.meters, site.gaps, strict=True):
        if not meter.retired:
            warnings += checker.check_reporting_gap(meter, gaps)
            warnings += checker.check_values(meter.entry.label, meter.series, known_until_s or at_s, meter.entry)
    warnings += _find_duplicate_meters(site.meters, known_until_s or at_s)
    return warnings + list(checker.check_values(IMPORTED_LABEL, site.imported, known_until_s or at_s, None))


def _find_duplicate_meters(meters: list[MeterLoad], end_s: float) -> Iterator[HealthWarning]:
    """Yield a warning for each meter that equals an earlier one for a day of the week before `end_s`.

    Both still count: a load manager may give two chargers the same power.
    """
    weeks_kw = np.array([meter.series.get_view(end_s - WEEK_S, end_s).kw for meter in meters])
    reported_ids = set()
    for first_index, second_index in _list_similar_pairs(weeks_kw):
        first, second = meters[first_index].entry, meters[second_index].entry
        first_kw, second_kw = weeks_kw[first_index], weeks_kw[second_index]
        # A charger's main meter is never added to its connector.
        is_one_charger = first.main_meter == second.key or second.main_meter == first.key
        if second.id not in reported_ids and not is_one_charger and _is_same_load(first_kw, second_kw):
            reported_ids.add(second.id)
            cause = f"It reports the same load as {first.label}, so that load counts twice."
            remedy = (
                "If both measure one circuit, stop one of the two sources, and drop its meter with "
                f"`history drop {first.id}` or `history drop {second.id}`."
            )
            yield HealthWarning("duplicate_meter", second.label, cause, remedy)


def _list_similar_pairs(weeks_kw: NDArray[np.float32]) -> Iterator[tuple[int, int]]:
    """Yield the pairs of rows for which `_is_same_load` may hold. A sample of each row's load excludes most others."""
    is_active = np.abs(weeks_kw) > _STANDBY_KW
    active_counts = is_active.sum(-1)
    for first, first_kw in enumerate(weeks_kw[:-1]):
        slots = np.flatnonzero(is_active[first])
        slots = slots[:: max(1, len(slots) // _DUPLICATE_SAMPLE_SLOTS)]
        is_different = np.abs(weeks_kw[first + 1 :, slots] - first_kw[slots]) > 1e-3 * np.abs(first_kw[slots])
        max_active_counts = np.minimum(active_counts[first] + active_counts[first + 1 :], len(first_kw))
        is_similar = is_different.sum(1) <= (1 - _MIN_DUPLICATE_SHARE) * max_active_counts + 1
        yield from ((first, int(second)) for second in first + 1 + np.flatnonzero(is_similar) if len(slots))


def _is_same_load(first_kw: NDArray[np.float32], second_kw: NDArray[np.float32]) -> bool:
    """Return whether two series overlap for a day, and have equal, varying values wherever either shows load."""
    difference_kw = np.abs(first_kw - second_kw)
    overlaps = ~np.isnan(difference_kw)
    is_active = overlaps & (np.maximum(np.abs(first_kw), np.abs(second_kw)) > _STANDBY_KW)
    equal_kw = first_kw[is_active & (difference_kw <= 1e-3 * np.abs(first_kw))]
    if overlaps.sum() < SLOTS_PER_DAY or len(equal_kw) < _MIN_DUPLICATE_SHARE * is_active.sum():
        return False
    return len(np.unique(equal_kw.round(1))) >= _MIN_DUPLICATE_LEVELS


def check_load_age(known_until_s: int | None, at_s: float, zone: tzinfo) -> list[HealthWarning]:
    """Return a warning if the load has ended. It is for joined stations, whose operator cannot see their load."""
    if known_until_s is None or at_s - known_until_s <= STALE_LOAD_S:
        return []
    end = datetime.fromtimestamp(known_until_s, zone)
    cause = f"The station's load ends at {end:%Y-%m-%d %H:%M}, {_format_duration(at_s - known_until_s)} ago."
    return [HealthWarning("stale_load", None, cause, "Give a live meter with `sources`, or import newer load.")]


def check_meter_clocks(meters: list[MeterEntry], at_s: float) -> Iterator[HealthWarning]:
    for meter in meters:
        if meter.clock_error_s and not meter.retired and -SLOT_S <= at_s - meter.clock_wrong_at_s <= DAY_S:
            direction = "ahead" if meter.clock_error_s > 0 else "behind"
            cause = f"Its clock was {_format_duration(abs(meter.clock_error_s))} {direction}."
            remedy = "Set the clock and the time zone of the meter, and of this gateway."
            yield HealthWarning("wrong_clock", meter.label, cause, remedy)


@dataclass(frozen=True)
class _LoadChecker:
    site: SiteLoad
    end_s: float
    at_s: float
    zone: tzinfo

    def check_history_length(self, older_days: int) -> Iterator[HealthWarning]:
        days = older_days + np.count_nonzero(self.site.series.get_view(0, self.end_s).is_known()) / SLOTS_PER_DAY
        if days < MIN_HISTORY_DAYS - 0.05:  # tolerates a few missed readings
            cause = f"The station has {days:.1f} days of load, and needs {MIN_HISTORY_DAYS} for an accurate forecast."
            yield HealthWarning("short_history", None, cause, "Wait, or import a file of earlier load.")

    def check_reporting_gap(self, meter: MeterLoad, gaps: MeterGaps) -> Iterator[HealthWarning]:
        series = meter.series
        now_slot = min(int(self.at_s - series.start_s) // SLOT_S, len(series.kw) - 1)
        gap_index = int(np.searchsorted(gaps.start, now_slot, "right")) - 1
        if gap_index < 0 or gaps.removed_from[gap_index] <= now_slot or self._has_connectors(meter):
            return
        start = int(gaps.start[gap_index])
        since_s = series.start_s + start * SLOT_S
        site_has_load = self.site.series.get_view(since_s + SILENT_S, self.at_s).is_known().any()
        may_have_failed = gaps.is_failure[gap_index] or gaps.is_unexplained[gap_index]
        is_expected = gaps.is_idle[gap_index] or (site_has_load and not may_have_failed)
        allowed_s = max(SILENT_S, 2.5 * meter.entry.step_s)
        if is_expected:
            allowed_s = np.inf if self._has_other_reporting_meter(meter, now_slot) else IDLE_DAYS * DAY_S
        is_rejected = series.has_flag(SlotFlag.REJECTED)[max(start, now_slot - 12) : now_slot + 1].any()
        if self.at_s - since_s > allowed_s and not is_rejected:
            cause = f"It has sent nothing since {self._format_time(since_s)}."
            remedy = f"Check the meter and its link. If it was removed, run `history retire {meter.entry.id}`."
            if gaps.is_unexplained[gap_index]:
                remedy += " If it is a new charger that reports only while it charges, wait for its next session."
            yield HealthWarning("silent_meter", meter.entry.label, cause, remedy)

    def _has_other_reporting_meter(self, meter: MeterLoad, now_slot: int) -> bool:
        window = slice(max(0, now_slot - IDLE_DAYS * SLOTS_PER_DAY), now_slot + 1)
        return any(not np.isnan(other.series.kw[window]).all() for other in self.site.meters if other is not meter)

    def _has_connectors(self, meter: MeterLoad) -> bool:
        """Return whether `meter` is a charger's main meter. Only its connectors are checked for gaps."""
        return any(other.entry.main_meter == meter.entry.key for other in self.site.meters)

    def check_values(
        self, label: str, series: SlotSeries, until_s: float, entry: MeterEntry | None
    ) -> Iterator[HealthWarning]:
        """Yield warnings for faults in the week before `until_s`."""
        series = series.get_view(until_s - CHECKED_DAYS * DAY_S, self.end_s)
        week = series.get_view(until_s - WEEK_S, self.end_s)
        unit_cause = _detect_wrong_unit(week, series, bool(entry and entry.limit_kw))
        rejected_slots = np.flatnonzero(week.has_flag(SlotFlag.REJECTED))
        if unit_cause:
            yield HealthWarning("wrong_unit", label, unit_cause, _UNIT_REMEDY)
        elif len(rejected_slots):
            time_text = self._format_time(week.start_s + int(rejected_slots[-1]) * SLOT_S)
            cause = f"It reported implausible values, last at {time_text}. They were excluded."
            remedy = "Check the meter. If such values are correct, declare the site's limit or the meter's."
            yield HealthWarning("implausible_reading", label, cause, remedy)
        if week.is_known().any():
            yield from self._check_constant_value(label, series, entry.kinds if entry else [])

    def _check_constant_value(self, label: str, series: SlotSeries, kinds: list[int]) -> Iterator[HealthWarning]:
        known = series.is_known()
        last = len(known) - 1 - int(known[::-1].argmax())
        last_kw = float(series.kw[last])
        is_idle = abs(last_kw) < _STANDBY_KW
        # An increasing register is not stuck, and a charger's idle status is trusted.
        if (ReadingKind.IDLE if is_idle else ReadingKind.REGISTER_KWH) in kinds:
            return
        differs = np.abs(series.kw[: last + 1] - last_kw) > 1e-5 * abs(last_kw) + 1e-6
        first = last + 1 - int(differs[::-1].argmax()) if differs.any() else int(known.argmax())
        slot_count = np.count_nonzero(known[first:])
        min_slot_count = (IDLE_DAYS if is_idle else STUCK_DAYS) * SLOTS_PER_DAY - 1
        if slot_count < max(min_slot_count, 0.8 * (last - first)):
            return
        start, end = find_runs(np.abs(series.kw[:first]) < _STANDBY_KW)
        if is_idle and slot_count < 1.5 * (end - start).max(initial=0):  # it has had a similar idle period before
            return
        since = self._format_time(series.start_s + first * SLOT_S)
        cause = f"It has shown {last_kw + 0:,.4g} kW without a change since {since}."
        start_text, end_text = (
            datetime.fromtimestamp(series.start_s + slot * SLOT_S, self.zone).isoformat(timespec="minutes")
            for slot in (first, last + 1)
        )
        remedy = f"Check the meter. If it was wrong, erase that period with `history erase {start_text} {end_text}`."
        yield HealthWarning("stuck_meter", label, cause, _IDLE_REMEDY if is_idle else remedy)

    def _format_time(self, time_s: float) -> str:
        return f"{datetime.fromtimestamp(time_s, self.zone):%Y-%m-%d %H:%M}"


def _detect_wrong_unit(week: SlotSeries, series: SlotSeries, has_limit: bool) -> str | None:
    """Return the cause for a `wrong_unit` warning about `week`, the last week of `series`."""
    if np.count_nonzero(week.has_flag(SlotFlag.TOO_LARGE)) >= 6:
        return "It repeatedly reports values far above its earlier ones, probably in W. They were excluded."
    week_kw = np.abs(week.kw[week.is_known()])
    if not len(week_kw) or has_limit:
        return None
    peak_kw = float(week_kw.max())
    # A real megawatt site has many chargers, so it is seldom idle and seldom at its peak.
    if peak_kw > _ONE_CHARGER_IN_WATTS:
        is_on_or_off = np.mean((week_kw < 0.02 * peak_kw) | (week_kw > 0.98 * peak_kw)) > 0.3 and len(week_kw) > 2
        if peak_kw > MAX_SITE_KW or is_on_or_off:
            return f"It shows up to {peak_kw:,.0f} kW, which suggests values in W."
    if 0.002 < peak_kw < _ONE_CHARGER_IN_MEGAWATTS and len(week_kw) >= STUCK_DAYS * SLOTS_PER_DAY:
        varies = np.quantile(week_kw, 0.97) > 5 * np.quantile(week_kw, 0.2)
        if varies and np.nanmax(np.abs(series.kw)) < _ONE_CHARGER_IN_MEGAWATTS:
            return f"It has never shown more than {peak_kw:.3f} kW, which is probably 1,000 times too small."
    return None


def _format_duration(length_s: float) -> str:
    if length_s >= 2 * DAY_S:
        return f"{length_s / DAY_S:,.0f} days"
    if length_s >= 2 * 3600:
        return f"{length_s / 3600:.0f} hours"
    return f"{length_s / 60:.0f} minutes"


def check_forecast_drift(actual_kw: NDArray[np.float32], served_kw: NDArray[np.float32]) -> Iterator[HealthWarning]:
    """Yield warnings for systematic forecast errors in the last seven days with load.

    `actual_kw` is [days, intervals]. `served_kw` adds an axis of P10, P50, P90 and the mean. Both may contain NaN. Idle
    days are excluded, because a closure is unpredictable. They do count for "too low", because the true mean of a site
    that is often idle is below each busy day.
    """
    scored = ~np.isnan(actual_kw) & ~np.isnan(served_kw).any(2)
    actual_kw = np.where(scored, actual_kw, 0)
    served_kw = np.where(scored[..., None], served_kw, 0)
    peak_kw = max(np.abs(actual_kw).max(), np.abs(served_kw).max())
    days = np.flatnonzero((scored.mean(1) > 0.5) & (np.abs(actual_kw).max(1) > _IDLE_FRACTION * peak_kw))[-DRIFT_DAYS:]
    if len(days) < DRIFT_DAYS:
        return
    error_with_idle_days = (served_kw[days[0] :, :, -1] - actual_kw[days[0] :]).sum()
    actual_kw = actual_kw[days]
    p10_kw, p90_kw, mean_kw = (served_kw[days, :, column] for column in (0, 2, -1))

    errors = (mean_kw - actual_kw).sum(1)
    error = errors.sum() if errors.sum() > 0 else np.minimum(error_with_idle_days, 0)
    bias = float(error) / max(float(np.abs(actual_kw).sum()), float(np.abs(mean_kw).sum()))
    is_one_sided = np.all(errors * bias > 0) and abs(errors.mean()) > _MIN_ERROR_TO_SPREAD_RATIO * errors.std()
    if abs(bias) > MAX_BIAS and is_one_sided:
        direction = "high" if bias > 0 else "low"
        cause = f"The forecast was too {direction} on each of the last {DRIFT_DAYS} days with load."
        yield HealthWarning("biased_forecast", None, cause, _DRIFT_REMEDY)

    outside = np.maximum(p10_kw - actual_kw, actual_kw - p90_kw) > _BAND_MARGIN_FRACTION * peak_kw
    outside_fraction = np.count_nonzero(outside) / np.count_nonzero(scored[days])
    if outside_fraction > MAX_OUTSIDE_BAND_FRACTION:
        cause = f"The load was outside P10 to P90 for {outside_fraction:.0%} of the last {DRIFT_DAYS} days with load."
        yield HealthWarning("outside_band", None, cause, _DRIFT_REMEDY)
