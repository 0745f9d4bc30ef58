"""Computes the base's input features from raw load and time. Nothing here is learned.

Shapes: B origins, L leads, D past days, S intervals per day, T dates that a forecast covers. Each past day is the 24
hours from the origin's time of day, oldest first, so that column `lead` of every day is the target's time of day.
"""

import math
from typing import Annotated, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from fedgame_edge.model.package import RECENT_SLOTS
from fedgame_edge.timeseries.load_series import DAY_S
from fedgame_edge.util.serialization import Key

HISTORY_DAYS = 56
FORECAST_DATE_COUNT = 3  # 48 hours overlap today, tomorrow and the day after
CALENDAR_DAYS = HISTORY_DAYS + FORECAST_DATE_COUNT
RECENT_INTERVALS = 12
RECENT_DAYS = 14
BUSY_THRESHOLD = 0.05  # of the site's scale
EPSILON = 1e-6
NEXT_LEVEL_COUNT = 7
LAGS_H = (1, 2, 3, 5, 8, 24, 48, 168)
TRAILING_WINDOWS_H = (1, 3, 8, 24)
TRAILING_COLUMNS = (0, 2, 4, 5)  # of `PastLoad.trailing_mean`: one interval, three hours, a day and a week

CONTEXT_WIDTH = 4 * RECENT_INTERVALS + 2 * 24 + 2 * RECENT_DAYS + len(LAGS_H) + 17
PRESENT_WIDTH = 3 * RECENT_SLOTS + 15
CALENDAR_WIDTH = 4 + 7 + 1


class ModelInputs(NamedTuple):
    """A model's inputs. Load is NaN where it is unknown, and times are on the wall clock."""

    load_kw: Annotated[Tensor, Key("load_kw")]  # [B, D * S]: each interval up to the origin
    origin_s: Annotated[Tensor, Key("origin_s")]  # [B]: the start of the current interval
    lead: Annotated[Tensor, Key("lead")]  # [B, L]: the target intervals; 0 is the rest of the current one
    holiday: Annotated[Tensor, Key("holiday")]  # [B, CALENDAR_DAYS]
    recent_kw: Annotated[Tensor, Key("recent_kw")]  # [B, RECENT_SLOTS]: each five minutes up to now
    latest_kw: Annotated[Tensor, Key("latest_kw")]  # [B]: the latest power
    elapsed: Annotated[Tensor, Key("elapsed")]  # [B]: the elapsed share of the current interval


class PastLoad(NamedTuple):
    scale_kw: Tensor  # [B, 1]; all else is in units of it
    load: Tensor  # [B, D * S], 0 in gaps
    known: Tensor  # [B, D * S]
    hourly: Tensor  # [B, D, 24]
    hourly_known: Tensor  # [B, D, 24]
    residual: Tensor  # [B, D, 24]: hourly load minus the daily profile, in units of `noise`
    noise: Tensor  # [B, 1]
    peak: Tensor  # [B, 1]: of the last four weeks
    lowest: Tensor  # [B, 1]: of all the history
    hours_at_peak: Tensor  # [B, 28]: how long each of the last days stayed within 1% of the peak
    trailing_mean: Tensor  # [B, D, 6]: up to each day's end, over one interval, TRAILING_WINDOWS_H and a week
    trailing_known: Tensor  # [B, D, 6]


class PresentLoad(NamedTuple):
    """The latest readings, in units of the site's scale. An unknown reading falls back on the previous one."""

    power: Tensor  # [B, 1]
    next_levels: Tensor  # [B, NEXT_LEVEL_COUNT]: candidates for the next power
    summary: Tensor  # [B, PRESENT_WIDTH]


def compute_weighted_mean(values: Tensor, weight: Tensor, dim: int | tuple[int, ...]) -> Tensor:
    return (values * weight).sum(dim) / weight.sum(dim).clamp(min=EPSILON)


def apply_signed_log(values: Tensor) -> Tensor:
    """Return sign(x) * log(1 + |x|), which preserves small values and keeps outliers from dominating a layer."""
    return values.sign() * torch.log(1 + values.abs())


def split_gaps(values: Tensor) -> tuple[Tensor, Tensor]:
    """Return `values` with 0 for NaN, and a mask that is 1 where they are known."""
    is_nan = values.isnan()
    return values.masked_fill(is_nan, 0), (~is_nan).float()


def get_day_ages(reference: Tensor) -> Tensor:
    return torch.arange(HISTORY_DAYS, 0, -1, device=reference.device)


def get_weekday(local_s: Tensor) -> Tensor:
    return (local_s // DAY_S + 3) % 7  # Monday is 0; 1970 began on a Thursday


def get_hour_of_day(local_s: Tensor) -> Tensor:
    return (local_s % DAY_S).float() / 3600


def get_date_offset(origin_s: Tensor, target_s: Tensor) -> Tensor:
    """Return [B, L]: 0 for a target today, 1 for tomorrow, and 2 for any later one."""
    return (target_s // DAY_S - origin_s[:, None] // DAY_S).clamp(max=FORECAST_DATE_COUNT - 1)


def encode_calendar(local_s: Tensor, holiday: Tensor) -> Tensor:
    angle = get_hour_of_day(local_s)[..., None] * torch.tensor([1.0, 2.0], device=local_s.device) * (math.pi / 12)
    one_hot = get_weekday(local_s)[..., None] == torch.arange(7, device=local_s.device)
    return torch.cat([angle.sin(), angle.cos(), one_hot.float(), holiday[..., None]], -1)


def extract_past_features(inputs: ModelInputs) -> PastLoad:
    per_day = inputs.load_kw.shape[1] // HISTORY_DAYS
    load_kw, known = split_gaps(inputs.load_kw)
    hourly_known = _average_by_hour(known, per_day)
    hourly_kw = _average_by_hour(load_kw, per_day) / hourly_known.clamp(min=EPSILON)
    weight = hourly_known * 0.5 ** (get_day_ages(known)[:, None] / 21)
    typical_kw = compute_weighted_mean(hourly_kw.square(), weight, (1, 2)).sqrt()
    # The latest readings bound the scale from below, because a site's first load has no history.
    newest_kw = split_gaps(torch.cat([inputs.recent_kw[:, -3:], inputs.latest_kw[:, None]], 1))[0]
    scale_kw = torch.maximum(typical_kw, newest_kw.abs().amax(1) / 20).clamp(min=1e-4)[:, None]
    load = load_kw / scale_kw
    hourly = hourly_kw / scale_kw[..., None]

    deviation = (hourly - compute_weighted_mean(hourly, weight, 1)[:, None]) * hourly_known
    # One or two days fit their own profile exactly, so a short history gets a prior variance.
    prior_variance = 1 / (1 + weight.sum((1, 2)) / 12) ** 2
    noise = (compute_weighted_mean(deviation.square(), weight, (1, 2)) + prior_variance).sqrt()[:, None]

    month = load[:, -28 * per_day :]
    peak = month.amax(1, keepdim=True)
    at_peak = (month > 0.99 * peak).float().reshape(-1, 28, per_day)
    trailing_mean, trailing_known = _compute_trailing_means(load, known, hourly, hourly_known)
    return PastLoad(
        scale_kw=scale_kw,
        load=load,
        known=known,
        hourly=hourly,
        hourly_known=hourly_known,
        residual=deviation / noise[..., None],
        noise=noise,
        peak=peak,
        lowest=load.amin(1, keepdim=True),
        hours_at_peak=at_peak.mean(2) * 24,
        trailing_mean=trailing_mean,
        trailing_known=trailing_known,
    )


def _average_by_hour(series: Tensor, per_day: int) -> Tensor:
    per_hour = per_day // 24
    if per_hour > 1:  # a matrix product is several times faster than a mean along a short axis
        series = series.reshape(-1, per_hour) @ torch.full((per_hour, 1), 1 / per_hour, device=series.device)
    return series.reshape(-1, HISTORY_DAYS, 24)


def _compute_trailing_means(load: Tensor, known: Tensor, hourly: Tensor, hourly_known: Tensor) -> tuple[Tensor, Tensor]:
    per_day = load.shape[1] // HISTORY_DAYS
    hours_left = torch.arange(24, 0, -1, device=load.device)
    last_hours = (hours_left[:, None] <= torch.tensor(TRAILING_WINDOWS_H, device=load.device)).float()  # [24, 4]
    days_apart = get_day_ages(load)[:, None] - get_day_ages(load)
    last_week = ((days_apart >= 0) & (days_apart < 7)).float()  # [D, D]

    def sum_windows(series: Tensor, by_hour: Tensor) -> Tensor:
        last_interval = series.reshape(-1, HISTORY_DAYS, per_day)[..., -1:]
        return torch.cat([last_interval, by_hour @ last_hours, (by_hour.sum(2) @ last_week)[..., None]], -1)

    count = sum_windows(known, hourly_known)
    return sum_windows(load, hourly * hourly_known) / count.clamp(min=EPSILON), (count > 0).float()


def extract_present_features(inputs: ModelInputs, past: PastLoad) -> PresentLoad:
    recent, known = split_gaps(inputs.recent_kw / past.scale_kw)
    latest, latest_known = split_gaps(inputs.latest_kw[:, None] / past.scale_kw)
    slot_number = torch.arange(1, RECENT_SLOTS + 1, device=recent.device)
    newest = (known * slot_number).amax(1, keepdim=True)
    last_slot = (recent * (slot_number == newest)).sum(1, keepdim=True)
    power = torch.where(latest_known > 0, latest, last_slot)

    steps = functional.pad((recent[:, 1:] - recent[:, :-1]) * known[:, 1:] * known[:, :-1], (1, 0)) / past.noise
    # Hourly or quarter-hourly load that was upsampled to slots has no steps within its intervals.
    has_step = (steps.abs() > 1e-4).float()
    last_interval = past.load[:, -1:]
    interval_step = (last_interval - past.load[:, -2:-1]) * past.known[:, -2:].amin(1, keepdim=True)
    step = steps[:, -1:] * past.noise
    slots = HISTORY_DAYS * 288 // past.load.shape[1]
    if slots > 1:
        is_coarse = (has_step[:, 1 - slots :].amax(1, keepdim=True) == 0) & (inputs.elapsed[:, None] == 0)
        step = torch.where(is_coarse, interval_step, step)
    # The mean of a slot in which a car started or stopped includes only part of the step.
    step_size = _estimate_step_size(past)
    rest_of_step = step.sign() * (step_size - step.abs()).relu() * (10 * step.abs() / step_size).clamp(max=1)
    stepped_levels = [power + step_size, power - step_size, last_slot + step, last_slot + rest_of_step]
    next_levels = torch.cat([power, last_slot, last_interval, *stepped_levels], 1)
    sizes = [
        4 * step / step_size,
        4 * step.abs() / step_size,
        4 * rest_of_step / step_size,
        4 * interval_step.abs() / step_size,
        power / step_size,
        4 * (power - last_slot) / step_size,
        2 * step_size / past.noise,
        (recent - power) * known / past.noise,
        4 * steps,
        power,
        power / (past.peak.abs() + BUSY_THRESHOLD),
        4 * (power - last_slot) / past.noise,
    ]
    flags = [
        1 - known,
        latest_known,
        2 * inputs.elapsed[:, None],
        has_step[:, -2:].amax(1, keepdim=True),
        has_step[:, -11:].amax(1, keepdim=True),
        (power.abs() < BUSY_THRESHOLD / 5).float(),
    ]
    return PresentLoad(power, next_levels, torch.cat([apply_signed_log(torch.cat(sizes, 1)), *flags], 1))


def _estimate_step_size(past: PastLoad) -> Tensor:
    """Return [B, 1]: the typical change in load over the last week, which at a small site is one car's power."""
    week = 7 * past.load.shape[1] // HISTORY_DAYS
    load = past.load[:, -week:]
    known = past.known[:, -week:]
    change = (load[:, 2:] - load[:, :-2]).abs() * known[:, 2:] * known[:, :-2]
    return compute_weighted_mean(change, change, 1)[:, None] + 0.01 * past.noise


def extract_context_features(past: PastLoad) -> Tensor:
    """Return [B, CONTEXT_WIDTH]: the last hours and days in detail, and summary statistics of the site."""
    per_day = past.load.shape[1] // HISTORY_DAYS
    load = past.load[:, -2 * per_day :]
    known = past.known[:, -2 * per_day :]
    steps = (load[:, 1:] - load[:, :-1]) * known[:, 1:] * known[:, :-1] / past.noise
    recent = load[:, -RECENT_INTERVALS:]
    recent_days = past.residual[:, -RECENT_DAYS:]
    detail = [
        recent,
        recent / (past.peak.abs() + BUSY_THRESHOLD),
        steps[:, -RECENT_INTERVALS:],
        past.hourly[:, -1],
        past.residual[:, -1],
        2 * recent_days.mean(2),
        recent_days.abs().mean(2),
    ]

    age_h = torch.arange(2 * per_day, 0, -1, device=load.device) * (24 / per_day)
    busy = (load > BUSY_THRESHOLD).float()
    has_risen = functional.pad((steps > 0.3).float(), (1, 0))
    since_busy_h, since_idle_h, since_known_h, since_rise_h = (
        (age_h + 48 * (1 - event)).amin(1).clamp(max=48) for event in (busy, known - busy, known, has_risen)
    )
    energy_since_idle = (load * busy * (age_h < since_idle_h[:, None])).sum(1) * (24 / per_day)

    residual = past.residual.flatten(1)
    hourly = past.hourly.flatten(1)
    hourly_known = past.hourly_known.flatten(1)
    variation = residual.square().sum(1) + 1
    statistics = [
        *((residual[:, lag:] * residual[:, :-lag]).sum(1) / variation * 2 for lag in LAGS_H),
        *(hours.log() / 2 for hours in (since_busy_h, since_idle_h, since_known_h, since_rise_h)),
        torch.log(1 + energy_since_idle) / 2,
        compute_weighted_mean(hourly, hourly_known, 1),
        compute_weighted_mean((hourly > BUSY_THRESHOLD).float(), hourly_known, 1),
        compute_weighted_mean(residual.abs(), hourly_known, 1),
        compute_weighted_mean(residual[:, -168:].abs(), hourly_known[:, -168:], 1),
        torch.log(steps.abs().mean(1) + 0.01) / 2,
        torch.log(1 + hourly_known.sum(1)) / 3 - 1.5,
        torch.log(1 + past.hours_at_peak.sum(1)) / 2,
        past.noise[:, 0].log(),
        apply_signed_log(past.peak[:, 0]),
        apply_signed_log(2 * past.lowest[:, 0]),
        (past.lowest[:, 0] < -BUSY_THRESHOLD).float(),
        torch.full_like(variation, math.log(per_day / 72)),
    ]
    gaps = 1 - known[:, -RECENT_INTERVALS:]
    return torch.cat([apply_signed_log(torch.cat(detail, 1)), gaps, torch.stack(statistics, 1)], 1)


def shift_by_one_day(values: Tensor) -> Tensor:
    """Shift `values` [B, D, n] by one day, so that each day holds the previous day's values."""
    return functional.pad(values[:, :-1], (0, 0, 1, 0))


class DaySimilarity(NamedTuple):
    by_load: Tensor  # [B, D, 10]: the distance between the load before each past day and the load before now
    by_date: Tensor  # [B, T, D, 5]: each past day's calendar similarity to each forecast date, and its age
    same_kind: Tensor  # [B, T, D]: both are working days, or both are days off


def compute_day_similarity(past: PastLoad, origin_s: Tensor, holiday: Tensor) -> DaySimilarity:
    both_known = shift_by_one_day(past.trailing_known) * past.trailing_known[:, -1:]
    difference = shift_by_one_day(past.trailing_mean) - past.trailing_mean[:, -1:]
    distance = difference.abs() * both_known / past.noise[..., None]
    shape_distance = (shift_by_one_day(past.residual) - past.residual[:, -1:]).abs()
    measured = [shape_distance.mean(2), shape_distance[..., -6:].mean(2), past.residual.mean(2), both_known[..., 0]]
    by_load = apply_signed_log(torch.cat([distance, torch.stack(measured, -1)], -1))

    age_days = get_day_ages(distance)
    date_offsets_s = DAY_S * torch.arange(FORECAST_DATE_COUNT, device=age_days.device)
    forecast_day = get_weekday(origin_s[:, None] + date_offsets_s)[..., None]
    past_day = (forecast_day + 7 * HISTORY_DAYS - age_days) % 7
    past_holiday = torch.stack([holiday[:, date : date + HISTORY_DAYS] for date in range(FORECAST_DATE_COUNT)], 1)
    # A holiday counts as a Sunday.
    forecast_day = forecast_day.masked_fill(holiday[:, HISTORY_DAYS:, None] > 0, 6)
    past_day = past_day.masked_fill(past_holiday > 0, 6)
    same_kind = ((forecast_day >= 5) == (past_day >= 5)).float()
    ones = torch.ones_like(same_kind)
    same_weekday = (past_day == forecast_day).float()
    by_date = [past_holiday, same_kind, same_weekday, ones * age_days.log() / 2, ones * age_days / 28]
    return DaySimilarity(by_load, torch.stack(by_date, -1), same_kind)


def gather_past_days(series: list[Tensor], position: Tensor) -> list[Tensor]:
    """Return each of `series` [B, D * n] as [B, D, L]: its values at `position` [B, L] from each past day's start.

    Positions range from -n to below 3 * n. Values outside the history are 0.
    """
    per_day = series[0].shape[1] // HISTORY_DAYS
    day_start = per_day * torch.arange(1, HISTORY_DAYS + 1, device=position.device)
    index = position[:, None] + day_start[:, None]
    padded = (functional.pad(values, (per_day, 2 * per_day)) for values in series)
    return [values.gather(1, index.flatten(1)).reshape(index.shape) for values in padded]
