"""Samples pretraining batches from a pool of simulated sites, and from segments of the operator's meter file."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from fedgame_coordinator.models.features import CALENDAR_DAYS, HISTORY_DAYS, ModelInputs
from fedgame_coordinator.pretraining import site_simulator
from fedgame_coordinator.pretraining.arrival_simulator import SLOTS_PER_DAY, SLOTS_PER_WEEK, sample_log_uniform
from fedgame_coordinator.pretraining.site_simulator import SITE_KINDS, SimulatedSite
from fedgame_edge.ingest.meter_file import MeterFile
from fedgame_edge.model.package import RECENT_SLOTS
from fedgame_edge.timeseries.load_series import DAY_S, WEEK_S
from fedgame_edge.timeseries.resampling import SLOT_S
from fedgame_edge.util.errors import InputError

Load = NDArray[np.float32]
Positions = NDArray[np.int64]

SITE_DAYS = 112
MONDAY_S = 4 * DAY_S
PREMISES_SHARE = 0.11
TIMER_SITE_SHARE = 0.02
KIND_SHARES = {
    "street": 0.21,
    "workplace": 0.17,
    "homes": 0.12,
    "depot": 0.06,
    "rapid hub": 0.1,
    "car park": 0.1,
    "quarter": 0.12,
    "district": 0.12,
}
# (origins, leads per origin) by interval in minutes. A finer history costs more to encode, so it gets more leads.
BATCH_SHAPES = {60: (128, 14), 30: (96, 16), 15: (96, 16), 5: (64, 20)}


class LoadSegment(NamedTuple):
    """SITE_DAYS of measured load, from a Monday's midnight."""

    load_kw: Load  # the mean of each five minutes; NaN in gaps
    finest_min: int  # the recording interval; shorter intervals are not trained on


class TrainingBatch(NamedTuple):
    """A batch of inputs and their targets, which are NaN where unknown."""

    inputs: ModelInputs
    actual_kw: torch.Tensor  # [B, L]
    day_mean_kw: torch.Tensor  # [B, 2]: of the rest of today, and of tomorrow
    day_peak_kw: torch.Tensor  # [B, 2]
    error_scale_kw: torch.Tensor  # [B, 1]


class SitePool:
    """Sites' load at every interval. Sites are replaced in rotation, to prevent overfitting."""

    def __init__(self, rng: np.random.Generator, size: int, measured: Sequence[LoadSegment]) -> None:
        self.rng = rng
        self.size = size
        self.measured = measured
        self.loads_kw = {minutes: np.empty((size, SITE_DAYS * 1440 // minutes), np.float32) for minutes in BATCH_SHAPES}
        self.power_kw = np.empty((size, SITE_DAYS * SLOTS_PER_DAY), np.float32)
        self.error_scale_kw = np.empty(size, np.float32)
        self.holiday = np.empty((size, SITE_DAYS), np.float32)
        for site in range(size):
            self.replace_site(site)

    def replace_site(self, site: int) -> None:
        # Each measured segment counts as one site, so that a small file is not overfitted.
        if site < min(len(self.measured), self.size // 2):
            load_kw, finest_min = self.measured[int(self.rng.integers(len(self.measured)))]
            self.power_kw[site] = np.nan
            self.holiday[site] = 0
        else:
            load_kw, self.power_kw[site], self.holiday[site] = self._simulate_random_site()
            finest_min = 5
        for minutes, loads_kw in self.loads_kw.items():
            mean_kw = load_kw.reshape(-1, minutes // 5) @ np.full(minutes // 5, 5 / minutes, np.float32)
            loads_kw[site] = mean_kw if minutes >= finest_min else np.nan
        # Errors are divided by the site's week-to-week change, so that smooth and erratic sites have equal weight.
        change_kw = load_kw[SLOTS_PER_WEEK:] - load_kw[:-SLOTS_PER_WEEK]
        self.error_scale_kw[site] = np.nanmean(np.abs(change_kw)) + 0.02 * np.nanmean(np.abs(load_kw))

    def _simulate_random_site(self) -> SimulatedSite:
        while True:
            kind = SITE_KINDS[self.rng.choice(list(KIND_SHARES), p=list(KIND_SHARES.values()))]
            site_type = self.rng.random()
            if site_type < TIMER_SITE_SHARE:
                site = site_simulator.simulate_timer_site(self.rng, SITE_DAYS)
            elif site_type < TIMER_SITE_SHARE + PREMISES_SHARE:
                site = site_simulator.simulate_premises(self.rng, kind, SITE_DAYS)
            else:
                site = site_simulator.simulate_site(self.rng, kind, SITE_DAYS)
            if np.mean(site.load_kw > 0) >= 0.01:
                has_holidays = self.rng.random() < 0.35
                return site._replace(holiday=site.holiday & has_holidays)

    def sample_batch(self, minutes: int, batch_scale: int = 1) -> TrainingBatch:
        """Return a batch at an interval of `minutes`, with `batch_scale` times the origins of BATCH_SHAPES."""
        rng = self.rng
        origin_count, lead_count = BATCH_SHAPES[minutes]
        origin_count *= batch_scale
        per_day = 1440 // minutes
        slot_count = minutes // 5
        site = rng.integers(self.size, size=origin_count)
        origin = rng.integers(HISTORY_DAYS * per_day, (SITE_DAYS - 3) * per_day, origin_count)
        # Three days follow the history, because 48 hours that include a clock change can exceed two days.
        windows = sliding_window_view(self.loads_kw[minutes], (HISTORY_DAYS + 3) * per_day, axis=1)
        history_kw = windows[site, origin - HISTORY_DAYS * per_day, : HISTORY_DAYS * per_day]
        future_kw = windows[site, origin - HISTORY_DAYS * per_day, HISTORY_DAYS * per_day :]
        for window in history_kw[: origin_count // 4]:
            _degrade_history(rng, window, per_day)

        recent_kw, latest_kw, elapsed_slots = self._sample_readings(site, origin * slot_count, history_kw, slot_count)
        current_kw = sliding_window_view(self.loads_kw[5], slot_count, axis=1)[site, origin * slot_count]
        rest_kw = current_kw.mean(1, where=np.arange(slot_count) >= elapsed_slots[:, None])
        future_kw[:, 0] = np.where(elapsed_slots > 0, rest_kw, future_kw[:, 0])

        # Stratified sampling of leads, with denser strata at short leads.
        lead_fractions = (np.arange(lead_count) + rng.random((origin_count, lead_count))) / lead_count
        lead = (lead_fractions ** (2.6 if minutes < 60 else 1.9) * per_day * 49 / 24).astype(np.int64)
        date = (origin[:, None] % per_day + np.arange(3 * per_day)) // per_day
        days_kw = [(future_kw, date == day) for day in (0, 1)]

        holiday = self.holiday[site[:, None], origin[:, None] // per_day - HISTORY_DAYS + np.arange(CALENDAR_DAYS)]
        elapsed = (elapsed_slots / slot_count).astype(np.float32)
        inputs = (history_kw, MONDAY_S + origin * minutes * 60, lead, holiday, recent_kw, latest_kw, elapsed)
        return TrainingBatch(
            inputs=ModelInputs(*map(torch.from_numpy, inputs)),
            actual_kw=torch.from_numpy(np.take_along_axis(future_kw, lead, 1)),
            day_mean_kw=torch.from_numpy(np.stack([kw.mean(1, where=day) for kw, day in days_kw], 1)),
            day_peak_kw=torch.from_numpy(np.stack([kw.max(1, where=day, initial=-np.inf) for kw, day in days_kw], 1)),
            error_scale_kw=torch.from_numpy(self.error_scale_kw[site, None]),
        )

    def _sample_readings(
        self, site: Positions, origin_slot: Positions, history_kw: Load, slot_count: int
    ) -> tuple[Load, Load, Positions]:
        """Return the recent slots, the latest power, and the number of elapsed slots in the current interval.

        Some sites record only whole intervals. The others' meters may be a few slots late, or report no power.
        """
        rng = self.rng
        count = len(site)
        is_coarse = (rng.random(count) < (0.6 if slot_count == 12 else 0.35)) & (slot_count > 1)
        elapsed_slots = rng.integers(slot_count, size=count) * (rng.random(count) < 0.5) * ~is_coarse
        slot_offsets = elapsed_slots[:, None] + np.arange(-RECENT_SLOTS, 0)  # slots from the origin
        interval_index = history_kw.shape[1] + np.minimum(slot_offsets // slot_count, -1)
        interval_kw = np.take_along_axis(history_kw, interval_index, 1)
        recent_kw = self.loads_kw[5][site[:, None], origin_slot[:, None] + slot_offsets]
        if slot_count == 12:  # hourly forecasts from quarter-hourly load
            quarters_kw = self.loads_kw[15][site[:, None], (origin_slot[:, None] + slot_offsets) // 3]
            by_quarter = (rng.random(count) < 0.3) & (elapsed_slots % 3 == 0)
            recent_kw[by_quarter] = quarters_kw[by_quarter]
        recent_kw = np.where(is_coarse[:, None] | np.isnan(recent_kw), interval_kw, recent_kw)
        has_resumed = (slot_offsets >= 0) & (rng.random((count, 1)) < 0.3)  # the meter has just resumed after a gap
        recent_kw[np.isnan(interval_kw) & ~has_resumed] = np.nan

        power_kw = self.power_kw[site, origin_slot + elapsed_slots - 1]
        # A power derived from an energy register is a mean over the last minutes.
        instant_share = np.minimum(rng.uniform(0.3, 2.5, count), 1).astype(np.float32)
        latest_kw = recent_kw[:, -1] + instant_share * (power_kw - recent_kw[:, -1])
        latest_kw[is_coarse | (rng.random(count) < 0.55)] = np.nan
        late_slots = rng.integers(1, 4, count) * (rng.random(count) < 0.08)
        is_late = np.arange(RECENT_SLOTS, 0, -1) <= late_slots[:, None]
        recent_kw[is_late] = np.nan
        if slot_count == 1:  # then the history is made of the same slots
            history_kw[:, -RECENT_SLOTS:][is_late] = np.nan
        return recent_kw, latest_kw, elapsed_slots


def _degrade_history(rng: np.random.Generator, window_kw: Load, per_day: int) -> None:
    """Modify `window_kw` in place to resemble a real history: short, stale, with gaps, or partly hourly."""
    length = len(window_kw)
    if rng.random() < 0.1:
        coarse = window_kw[: rng.integers(HISTORY_DAYS + 1) * per_day].reshape(-1, per_day // 24)
        coarse[:] = coarse.mean(1, keepdims=True)
    if rng.random() < 0.65:
        min_days = 0.05 if rng.random() < 0.3 else 2
        window_kw[: -int(sample_log_uniform(rng, min_days, HISTORY_DAYS) * per_day) - 1] = np.nan
    if rng.random() < 0.25:
        window_kw[-int(sample_log_uniform(rng, 0.002, 8) * per_day) - 1 :] = np.nan
    if rng.random() < 0.1:
        window_kw[rng.random(length) < sample_log_uniform(rng, 0.01, 0.5)] = np.nan
    for start in rng.integers(length, size=rng.poisson(0.7)):
        window_kw[start : start + int(sample_log_uniform(rng, 0.05, 14) * per_day)] = np.nan


def split_into_segments(meter_file: MeterFile) -> list[LoadSegment]:
    """Return the usable segments of each station. They overlap by HISTORY_DAYS, which are never targets."""
    finest_min = meter_file.interval_s // 60 if meter_file.kind == "series" else SLOT_S // 60
    if finest_min > 60:
        raise InputError(f"pretraining needs an interval of at most 60 minutes, got {finest_min}")
    segments = []
    for name in meter_file.stations:
        windows = sliding_window_view(_align_to_wall_clock(meter_file, name), SITE_DAYS * SLOTS_PER_DAY)
        for load_kw in windows[:: (SITE_DAYS - HISTORY_DAYS) * SLOTS_PER_DAY]:
            has_weekly_pair = load_kw[SLOTS_PER_WEEK:] + load_kw[:-SLOTS_PER_WEEK] > 0
            if has_weekly_pair[HISTORY_DAYS * SLOTS_PER_DAY - SLOTS_PER_WEEK :].sum() >= SLOTS_PER_DAY:
                segments.append(LoadSegment(load_kw, finest_min))
    if not segments:
        raise InputError("no station in the file has enough load for pretraining, which needs a few weeks")
    return segments


def _align_to_wall_clock(meter_file: MeterFile, name: str) -> NDArray[np.float32]:
    """Return the load from a Monday's midnight, padded with NaN for the first segment's history and the last's end."""
    load = meter_file.to_load_series(name)
    times_s = np.arange(load.start_s, load.end_s, SLOT_S, dtype=np.int64)
    since_monday_s = times_s + meter_file.calendar.get_offsets_s(times_s) - MONDAY_S
    slots = (since_monday_s - since_monday_s.min() // WEEK_S * WEEK_S) // SLOT_S + HISTORY_DAYS * SLOTS_PER_DAY
    load_kw = np.full(slots.max() + (SITE_DAYS - HISTORY_DAYS) * SLOTS_PER_DAY, np.nan, np.float32)
    load_kw[slots] = load.kw
    return load_kw
