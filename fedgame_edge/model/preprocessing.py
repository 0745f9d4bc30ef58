"""Converts a site's load to a model's inputs. Runs on numpy or torch: see `array_ops`.

- Load is aligned to the wall clock, because drivers keep their habits across clock changes. The hour skipped in spring
  is a gap. The hour repeated in autumn keeps its first pass, so that no window contains load after its origin.
- Load before a long gap still shows the weekly pattern, so whole weeks are removed from each gap.
- Load is divided by the capacity at its time, so that a declared capacity change is invisible to the model.

An *index* counts intervals in elapsed time, and a *position* counts them on the wall clock.
"""

import math
from typing import Annotated, NamedTuple

from fedgame_edge.model import array_ops
from fedgame_edge.model.array_ops import Array, ArrayLibrary, arange_int64, compute_nanmean, take_or_nan, to_float32
from fedgame_edge.model.package import CALENDAR_DAYS_AHEAD, RECENT_SLOTS, SIGNAL_HOURS_AHEAD, SIGNAL_HOURS_BACK
from fedgame_edge.model.site_parameters import SiteTables
from fedgame_edge.schema.training import Manifest
from fedgame_edge.timeseries.load_series import DAY_S, WEEK_S
from fedgame_edge.timeseries.resampling import SLOT_S
from fedgame_edge.util.serialization import Key

FULL_RESOLUTION_HORIZON_S = 6 * 3600
LIMIT_TOLERANCE = 1.05  # covers a meter's error and a load manager's overshoot
LIMIT_WINDOW_DAYS = 7  # of known load, so that the window includes every weekday


class SlotLoad(NamedTuple):
    kw: Array  # the mean of each five minutes, NaN in gaps; not empty
    start_s: Array
    step_s: Array  # the interval at which the load was recorded, before upsampling to slots


class LatestReadings(NamedTuple):
    """For each forecast, the readings after the last complete slot."""

    power_kw: Annotated[Array, Key("power_kw")]  # the latest; NaN if unknown
    slot_kw: Annotated[Array, Key("slot_kw")]  # the mean so far of the slot in progress
    slot_measured_s: Annotated[Array, Key("slot_measured_s")]  # the measured duration of that slot


class SignalMatrix(NamedTuple):
    """Hourly series that are known in advance, such as a price."""

    values: Array  # [manifest.signals, hours], NaN where unknown
    start_s: Array


class MeasuredPart(NamedTuple):
    """The measured part of the current interval."""

    share: Array
    kw: Array  # its contribution to the interval's mean


class Timeline:
    def __init__(self, xp: ArrayLibrary, manifest: Manifest, site: SiteTables, load: SlotLoad, now_s: Array) -> None:
        """Align intervals to `load` if it has the model's interval, and otherwise to the local hour at `now_s`."""
        self.xp = xp
        self.manifest = manifest
        self.site = site
        self._load = load
        interval_s = manifest.interval_s
        self._offset_now_s = site.get_utc_offset_s(xp, now_s)
        aligned_now_s = now_s - (now_s + self._offset_now_s) % interval_s
        grid_s = xp.where(load.step_s == interval_s, load.start_s, aligned_now_s)
        # The first interval precedes the load, so that every origin has a previous interval.
        self.start_s = load.start_s - (load.start_s - grid_s) % interval_s - interval_s

        slot_count = interval_s // SLOT_S
        count = load.kw.shape[0] // slot_count + 3
        time_s = self.start_s + interval_s * arange_int64(xp, 0, count)
        slots_kw = take_or_nan(xp, load.kw, self._get_slot(self.start_s) + arange_int64(xp, 0, count * slot_count))
        mean_kw = slots_kw if slot_count == 1 else compute_nanmean(xp, slots_kw.reshape(count, slot_count))
        self.kw = mean_kw / site.get_capacity_factor(xp, time_s)  # by index
        self._is_above_limit = mean_kw > LIMIT_TOLERANCE * site.limit_kw
        self._remove_gap_weeks(time_s)

    def get_origin_s(self, now_s: Array) -> Array:
        """Return the start of the interval that contains each of `now_s`."""
        return now_s - (now_s - self.start_s) % self.manifest.interval_s

    def get_index(self, time_s: Array) -> Array:
        return (time_s - self.start_s) // self.manifest.interval_s

    def select_leads(self, now_s: Array, horizon: int) -> tuple[Array, Array]:
        """Return the leads to run the model on [n, m], and the index into them for each lead [n, horizon].

        Beyond FULL_RESOLUTION_HORIZON_S adjacent slots have nearly equal forecasts, so the base runs once per quarter
        hour. That halves the cost of a five-minute forecast.
        """
        xp, manifest = self.xp, self.manifest
        origin_s = self.get_origin_s(now_s)[:, None]
        all_leads = 0 * origin_s + arange_int64(xp, 0, horizon)
        near_count = FULL_RESOLUTION_HORIZON_S // SLOT_S
        if manifest.interval_s > SLOT_S or horizon <= near_count or not manifest.pretrained:
            return all_leads, all_leads
        quarter_offset = origin_s % 900 // SLOT_S
        quarter_centers = 3 * arange_int64(xp, near_count // 3, horizon // 3 + 2) + 1 - quarter_offset
        far_indices = near_count + (all_leads + quarter_offset - near_count) // 3
        lead_indices = xp.where(all_leads < near_count, all_leads, far_indices)
        return xp.concatenate([all_leads[:, :near_count], quarter_centers], 1), lead_indices

    def build_inputs(self, now_s: Array, leads: Array, fresh: LatestReadings) -> dict[str, Array]:
        """Return the model's inputs at `now_s` [n] for `leads` [n, m]. No load from `now_s` on is read."""
        xp, site, manifest = self.xp, self.site, self.manifest
        origin_s = self.get_origin_s(now_s)
        local_s = origin_s + site.get_utc_offset_s(xp, origin_s)
        position = self._get_position(origin_s)
        target_position = self._get_position(origin_s[:, None] + leads * manifest.interval_s)
        last_date = CALENDAR_DAYS_AHEAD + 1
        dates = local_s[:, None] // DAY_S + arange_int64(xp, last_date - manifest.calendar_days, last_date)
        window_kw, removed_s = self._get_load_window(origin_s, position)
        # If whole weeks were removed from the end of the window, the recent slots are shifted by the same time.
        shifted_s = now_s - removed_s
        shifted_s = shifted_s + site.get_utc_offset_s(xp, now_s) - site.get_utc_offset_s(xp, shifted_s)
        recent_kw = self._get_recent_kw(now_s)
        recent_kw = xp.where(xp.isnan(recent_kw), self._get_recent_kw(shifted_s), recent_kw)
        latest_kw = fresh.power_kw / site.get_capacity_factor(xp, now_s)
        elapsed_s = (now_s - origin_s) // SLOT_S * SLOT_S
        return {
            "load_kw": window_kw,
            "origin_s": local_s,
            "lead": xp.clip(target_position - position[:, None], 0, None),
            "holiday": xp.amax(to_float32(xp, dates[..., None] == site.holidays), -1),
            "recent_kw": _apply_latest_change(xp, recent_kw, latest_kw),
            "latest_kw": latest_kw,
            "elapsed": to_float32(xp, elapsed_s) / manifest.interval_s,
        }

    def compute_measured_part(self, now_s: Array, fresh: LatestReadings) -> MeasuredPart:
        xp, interval_s = self.xp, self.manifest.interval_s
        slot = self._get_slot(self.get_origin_s(now_s))[:, None] + arange_int64(xp, 0, interval_s // SLOT_S)
        is_complete = slot < self._get_slot(now_s)[:, None]
        slots_kw = xp.where(is_complete, take_or_nan(xp, self._load.kw, slot), math.nan)
        total_kw, count = array_ops.sum_and_count(xp, slots_kw)
        is_slot_known = ~xp.isnan(fresh.slot_kw)
        slot_s = xp.where(is_slot_known, xp.clip(fresh.slot_measured_s, 0, SLOT_S), 0.0)
        kw_seconds = total_kw * SLOT_S + xp.where(is_slot_known, fresh.slot_kw, 0.0) * slot_s
        return MeasuredPart((count * SLOT_S + slot_s) / interval_s, kw_seconds / interval_s)

    def is_limit_exceeded(self, now_s: Array) -> Array:
        """Return [n]: whether the last LIMIT_WINDOW_DAYS of load before each of `now_s` exceeded the declared limit."""
        xp = self.xp
        previous_index = xp.clip(self.get_index(self.get_origin_s(now_s)) - 1, 0, self.kw.shape[0] - 1)
        oldest = self._kept_count[previous_index] - LIMIT_WINDOW_DAYS * DAY_S // self.manifest.interval_s
        is_past = arange_int64(xp, 0, self.kw.shape[0]) <= previous_index[:, None]
        in_window = (self._kept_count > oldest[:, None]) & is_past
        return to_float32(xp, in_window & self._is_above_limit).sum(-1) > 0

    def get_signal_window(self, signals: SignalMatrix, local_s: Array) -> Array:
        """Return [n, channels, hours]: each signal on the wall clock, around the local times `local_s` [n]."""
        xp, site = self.xp, self.site
        hour_s = (local_s[:, None] // 3600 + arange_int64(xp, -SIGNAL_HOURS_BACK, SIGNAL_HOURS_AHEAD)) * 3600
        time_s = hour_s - site.get_utc_offset_s(xp, hour_s - site.get_utc_offset_s(xp, hour_s))
        hour = (time_s + 1800 - signals.start_s) // 3600
        return xp.stack([take_or_nan(xp, signals.values[channel], hour) for channel in range(self.manifest.signals)], 1)

    def _get_slot(self, time_s: Array) -> Array:
        return (time_s - self._load.start_s) // SLOT_S

    def _get_recent_kw(self, now_s: Array) -> Array:
        time_s = now_s[:, None] + SLOT_S * arange_int64(self.xp, -RECENT_SLOTS, 0)
        recent_kw = take_or_nan(self.xp, self._load.kw, self._get_slot(time_s))
        return recent_kw / self.site.get_capacity_factor(self.xp, time_s)

    def _get_clock_shift(self, time_s: Array) -> Array:
        """Return the UTC offset at `time_s` minus the current offset, in intervals."""
        interval_s = self.manifest.interval_s
        difference_s = self.site.get_utc_offset_s(self.xp, time_s) - self._offset_now_s
        intervals = (abs(difference_s) + interval_s // 2) // interval_s
        return self.xp.where(difference_s < 0, -intervals, intervals)

    def _get_position(self, time_s: Array) -> Array:
        return self.get_index(time_s) + self._get_clock_shift(time_s)

    def _floor_to_weeks(self, gap: Array) -> Array:
        """Round `gap`, a number of intervals, down to whole weeks."""
        week = WEEK_S // self.manifest.interval_s
        return self.xp.clip(gap, 0, None) // week * week

    def _map_to_wall_clock(self, time_s: Array) -> tuple[Array, Array]:
        """Return each interval's position, and whether it is the second pass after the clock went back."""
        xp = self.xp
        shift = self._get_clock_shift(time_s)
        index = arange_int64(xp, 0, time_s.shape[0])
        backward_shift = shift[xp.clip(index - DAY_S // self.manifest.interval_s, 0, None)] - shift
        is_repeat = shift[xp.clip(index - xp.clip(backward_shift, 0, None), 0, None)] > shift
        return index + shift, is_repeat

    def _remove_gap_weeks(self, time_s: Array) -> None:
        xp, interval_s, count = self.xp, self.manifest.interval_s, time_s.shape[0]
        position, is_repeat = self._map_to_wall_clock(time_s)
        is_kept = ~xp.isnan(self.kw) & ~is_repeat

        # Intervals that are not kept are written to a spare element at the end of each array.
        self._kept_count = xp.cumsum(xp.asarray(is_kept, dtype=xp.int64), 0)
        self._kept_position = xp.zeros(count + 2, dtype=xp.int64)  # indexed by `_kept_count`
        self._kept_position[xp.where(is_kept, self._kept_count, count + 1)] = position
        gap = position - self._kept_position[xp.clip(self._kept_count - 1, 0, None)] - 1
        self._removed_count = xp.cumsum(self._floor_to_weeks(xp.where(is_kept & (self._kept_count > 1), gap, 0)), 0)

        self._margin = DAY_S // interval_s + 1  # no clock has moved by more than a day
        spare_index = count + 2 * self._margin
        self._closed_kw = xp.full((spare_index + 1,), math.nan, dtype=xp.float32)
        closed_index = xp.where(is_kept, position - self._removed_count + self._margin, spare_index)
        self._closed_kw[closed_index] = xp.where(is_kept, self.kw, math.nan)

    def _get_load_window(self, origin_s: Array, position: Array) -> tuple[Array, Array]:
        """Return the load before each origin [n, context], and the seconds removed from the gap that contains it."""
        xp = self.xp
        previous_index = xp.clip(self.get_index(origin_s) - 1, 0, self.kw.shape[0] - 1)
        last_position = self._kept_position[self._kept_count[previous_index]]
        has_load = self._kept_count[previous_index] > 0
        end = position - self._floor_to_weeks(xp.where(has_load, position - last_position - 1, 0))
        index_offset = self._margin - self._removed_count[previous_index]
        last_index = xp.where(has_load, last_position + index_offset, -1)
        closed_index = (end + index_offset)[:, None] + arange_int64(xp, -self.manifest.context, 0)
        is_valid = (closed_index >= 0) & (closed_index <= last_index[:, None])
        window_kw = self._closed_kw[xp.where(is_valid, closed_index, self._closed_kw.shape[0] - 1)]
        return window_kw, (position - end) * self.manifest.interval_s


def _apply_latest_change(xp: ArrayLibrary, recent_kw: Array, latest_kw: Array) -> Array:
    """Assign a later change of power to the last slot's final minute, as a model expects `latest_kw` at that end."""
    last_kw = recent_kw[:, -1]
    change_kw = latest_kw - last_kw
    is_later_change = 20 * abs(last_kw - recent_kw[:, -2]) < abs(change_kw)
    return xp.concatenate([recent_kw[:, :-1], xp.where(is_later_change, last_kw + change_kw / 5, last_kw)[:, None]], 1)
