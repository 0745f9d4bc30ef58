"""Weights and norm clipping for the consensus average, which bound the influence of any one station."""

import torch
from torch import Tensor

MAX_EVIDENCE_DAYS = 180
MAX_EVIDENCE_TO_MEDIAN = 3
MAX_NORM_TO_MEDIAN = 1.5
MIN_CLIP_RMS = 0.01  # about the change of a weight in one round of training
HALF_LIFE_DAYS = 30
MAX_HALF_LIVES = 20  # keeps a weight above zero, because the attention takes its logarithm


def compute_station_weights(evidence_days: Tensor, age_days: Tensor, sampling_weights: Tensor | None = None) -> Tensor:
    """Return weights that sum to 1. `evidence_days` is self-reported, so it is capped relative to the median.

    If the stations are a sample of the fleet, `sampling_weights` is the number of stations that each represents.
    """
    count = torch.ones_like(evidence_days) if sampling_weights is None else sampling_weights
    median_days = _compute_weighted_median(evidence_days, count * (evidence_days > 0))
    cap = (MAX_EVIDENCE_TO_MEDIAN * median_days).clamp(max=MAX_EVIDENCE_DAYS)
    weight = evidence_days.clamp(max=cap).clamp(min=1e-3) * count
    half_lives = ((age_days - age_days.min()) / HALF_LIFE_DAYS).clamp(max=MAX_HALF_LIVES)
    weight = weight * 0.5**half_lives
    return weight / weight.sum()


def clip_deltas(deltas: Tensor, weight: Tensor) -> Tensor:
    """Scale down each delta whose norm exceeds MAX_NORM_TO_MEDIAN times the weighted median norm."""
    norms: Tensor = deltas.norm(dim=1)
    median = _compute_weighted_median(norms, weight)
    # The lower bound lets the other stations move the consensus when most deltas are zero.
    radius = (MAX_NORM_TO_MEDIAN * median).clamp(min=MIN_CLIP_RMS * deltas.shape[1] ** 0.5)
    clip_factor = (radius / norms.clamp(min=1e-12)).clamp(max=1)
    return deltas * clip_factor[:, None]


def _compute_weighted_median(values: Tensor, weight: Tensor) -> Tensor:
    sorted_values, order = values.sort()
    median_index = (weight[order].cumsum(0) < (0.5 - 1e-6) * weight.sum()).sum()
    return sorted_values[median_index.clamp(max=len(values) - 1)]
