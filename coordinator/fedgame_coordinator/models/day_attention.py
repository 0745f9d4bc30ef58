"""Attention over past days, and the weighted statistics of their load at each target's time.

Shapes are those of `features`, with H attention heads.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from fedgame_coordinator.models import features
from fedgame_coordinator.models.features import FORECAST_DATE_COUNT, HISTORY_DAYS, DaySimilarity, PastLoad

HEAD_COUNT = 6
FORECASTS_PER_HEAD = 4
SINGLE_DAYS_AGO = (1, 2, 3, 4, 5, 6, 7, 14, 21)
SUMMARY_WIDTH = 19 * HEAD_COUNT + 2 * len(SINGLE_DAYS_AGO)


class DayAttention(nn.Module):
    """Computes H sets of weights over the past days, for each forecast date."""

    def __init__(self, site_width: int) -> None:
        super().__init__()
        self.by_load = nn.Linear(10, 16)
        self.by_date = nn.Linear(5, 16, bias=False)
        self.by_site = nn.Linear(site_width, FORECAST_DATE_COUNT * 16)
        self.score = nn.Linear(16, HEAD_COUNT)
        self.direct_by_load = nn.Linear(10, HEAD_COUNT, bias=False)
        self.direct_by_date = nn.Linear(5, HEAD_COUNT, bias=False)
        with torch.no_grad():  # initialize the heads to distinct, conventional daily profiles
            profiles = [[0, 0, 0, -0.5], [3, 0, 0, -1], [1, 3, 0, -0.5], [2, 0, -3, 0], [0, 0, -4, 0], [1, 0, 0, 0]]
            self.direct_by_date.weight.zero_()
            self.direct_by_date.weight[:, 1:] = torch.tensor(profiles)
            self.direct_by_load.weight.zero_()
            self.direct_by_load.weight[-1, :2] = -2

    def forward(self, similarity: DaySimilarity, site: Tensor) -> Tensor:
        """Return weights [B, T, H, D] that sum to 1 over the days."""
        by_site = self.by_site(site).reshape(-1, FORECAST_DATE_COUNT, 1, 16)
        hidden = self.by_load(similarity.by_load)[:, None] + self.by_date(similarity.by_date) + by_site
        direct = self.direct_by_load(similarity.by_load)[:, None] + self.direct_by_date(similarity.by_date)
        score: Tensor = self.score(hidden.relu()) + direct
        return score.transpose(2, 3).softmax(-1)


class AttentionOutputs(NamedTuple):
    summary: Tensor  # [B, L, SUMMARY_WIDTH]
    forecasts: Tensor  # [B, L, FORECASTS_PER_HEAD * H], the weighted means first
    single_days: Tensor  # [B, L, len(SINGLE_DAYS_AGO)]


def rescale_baseline(baseline: Tensor, deviation: Tensor, level: Tensor, noise: Tensor) -> Tensor:
    """Return `baseline`, scaled by the current load's relative `deviation` from its expected `level`."""
    return baseline + baseline.abs() * (deviation / (level.abs() + 0.25 * noise)).clamp(-1, 2)


def _compute_moving_mean(past: PastLoad, hours: int) -> Tensor:
    """Return [B, D * 24]: the centered moving mean of the known hours."""

    def compute_moving_sum(values: Tensor) -> Tensor:
        cumulative = functional.pad(values.flatten(1), (hours // 2 + 1, hours // 2)).cumsum(1)
        return cumulative[:, hours:] - cumulative[:, :-hours]

    return compute_moving_sum(past.hourly * past.hourly_known) / compute_moving_sum(past.hourly_known).clamp(min=0.05)


def attend_past_days(past: PastLoad, power: Tensor, weight: Tensor, lead: Tensor, date: Tensor) -> AttentionOutputs:
    """Return each head's weighted statistics of past load at `lead` [B, L], whose date offsets are `date` [B, L]."""
    load, known = features.gather_past_days([past.load, past.known], lead)
    lead_hour = lead // (past.load.shape[1] // HISTORY_DAYS // 24)
    hourly = past.hourly.flatten(1)
    before, after = (features.gather_past_days([hourly], lead_hour + shift)[0] for shift in (-1, 1))
    # One interval on a few days is mostly noise. The surrounding hours estimate those days' level better.
    moving_means = [_compute_moving_mean(past, hours) for hours in (5, 13)]
    surrounding = features.gather_past_days([hourly, *moving_means], lead_hour)
    peak = past.peak[..., None]
    above = [(load > level).float() for level in (features.BUSY_THRESHOLD, peak * 0.25, peak * 0.55)]
    trailing_mean = features.shift_by_one_day(past.trailing_mean)
    last, hours, day, week = (trailing_mean[..., column, None] for column in features.TRAILING_COLUMNS)

    def sum_weighted(values: Tensor, by_day: Tensor | None = None) -> Tensor:
        """Return [B, H, L]: the sum of `values` [B, D, L] over past days, with the weights for each lead's date."""
        weights = weight if by_day is None else weight * by_day[:, None, None, :, 0]
        sums: Tensor = (weights.flatten(1, 2) @ values).unflatten(1, (FORECAST_DATE_COUNT, HEAD_COUNT))
        return sums.gather(1, date[:, None, None].expand(-1, 1, HEAD_COUNT, -1))[:, 0]

    # Each value is averaged over the days on which the load at the target's time is known.
    weight_sum = sum_weighted(known)
    normalizer = 1 / (weight_sum + features.EPSILON)
    mean = sum_weighted(load) * normalizer
    square = sum_weighted(load * load) * normalizer
    nearby = [sum_weighted(hours * known) * normalizer for hours in (before, after, *surrounding)]
    shares_above = [sum_weighted(term * known) * normalizer for term in above]
    baselines = [sum_weighted(known, term) * normalizer for term in (last, hours, day, week)]
    last_baseline, hours_baseline, day_baseline, _ = baselines
    last_variance = (sum_weighted(known, last * last) * normalizer - last_baseline * last_baseline).clamp(min=0)
    covariance = sum_weighted(load, last) * normalizer - mean * last_baseline

    noise = past.noise[..., None]
    now, now_known = past.trailing_mean[:, -1:], past.trailing_known[:, -1:]
    last_deviation, hours_deviation, day_deviation, week_deviation = (
        (now[..., column, None] - baseline) * now_known[..., column, None]
        for column, baseline in zip(features.TRAILING_COLUMNS, baselines, strict=True)
    )
    slope = covariance / (last_variance + 0.2 * noise * noise)
    regressed = mean + slope * last_deviation
    by_hours = rescale_baseline(mean, last_deviation + hours_deviation, last_baseline + hours_baseline, 2 * noise)
    by_day = rescale_baseline(mean, day_deviation, day_baseline, noise)
    spread = ((square - mean * mean).clamp(min=0) + 1e-4).sqrt()
    differences = [spread, *(term - mean for term in nearby[:-1])]
    differences += [last_deviation, hours_deviation, 2 * day_deviation, 2 * week_deviation]
    differences += [regressed - mean, mean - power[..., None], 3 * (mean - mean.mean(1, keepdim=True))]
    differences.append(4 * (nearby[-1] - nearby[-1].mean(1, keepdim=True)))

    rows = [HISTORY_DAYS - ago for ago in SINGLE_DAYS_AGO]
    single, single_known = load[:, rows], known[:, rows]
    differences.append((single - mean[:, :1]) * single_known)
    sizes = features.apply_signed_log(torch.cat([torch.cat(differences, 1) / noise, mean, slope], 1))
    summary = torch.cat([sizes, weight_sum, *shares_above, 1 - single_known], 1)
    forecasts = torch.cat([mean, by_hours, by_day, regressed], 1)
    return AttentionOutputs(summary.transpose(1, 2), forecasts.transpose(1, 2), single.transpose(1, 2))
