"""The features, frozen units and trained layer that model a site's response to signals, such as a price.

A signal is any series that is known in advance, in any unit. Sites respond in two ways. Drivers choose the best hours
of their stay, so an hour's *rank* among its neighbors matters. Solar panels and heaters follow the *level*. The base
already models the daily profile, so both are also given as a *residual* from that hour's mean over the last week.

Shapes: B origins, S signals, H hours, L leads, and A neighboring hours.
"""

import math

import torch
from torch import Tensor, nn

from fedgame_coordinator.models.features import apply_signed_log, compute_weighted_mean, split_gaps
from fedgame_edge.model.package import SIGNAL_HOURS_AHEAD, SIGNAL_HOURS_BACK
from fedgame_edge.schema.signals import SIGNAL_CHANNEL_COUNT
from fedgame_edge.schema.training import QUANTILE_LEVELS

NEIGHBOR_RADIUS_H = 12
BASELINE_DAYS = 7
RECENT_DAYS = 3  # the days that the base weights most
FULL_PRESENCE_DAYS = 3  # a signal with a shorter history is scaled down
RANK_WINDOWS_H = ((-1, 1), (-2, 2), (-4, 4), (-8, 8), (-3, 0), (0, 3), (-10, 0), (0, 10))
LEVEL_WINDOWS_H = ((0, 0), (-1, 1), (-NEIGHBOR_RADIUS_H, NEIGHBOR_RADIUS_H))
STAY_START_H = 16  # of an overnight stay
STAY_END_H = 7
CHARGING_HOURS = 3
RESIDUAL_GAIN = 1.5
STAY_WIDTH = 3
# Stay features, ranks, residuals of ranks and levels, level, recent residual, unknown share ahead, presence.
SIGNAL_FEATURE_WIDTH = STAY_WIDTH + 2 * len(RANK_WINDOWS_H) + len(LEVEL_WINDOWS_H) + 4
TIE_TOLERANCE = 1e-3  # closer levels, in standard deviations of the signal, count partly as equal
HOUR_COUNT = SIGNAL_HOURS_BACK + SIGNAL_HOURS_AHEAD - 2 * NEIGHBOR_RADIUS_H  # the hours that have all their neighbors
FUTURE_HOURS = slice(SIGNAL_HOURS_BACK - NEIGHBOR_RADIUS_H, HOUR_COUNT)  # from the origin's hour on
SIGNAL_UNIT_COUNT = 48
BIAS_UNIT_VALUE = 0.3  # the value of an extra, constant unit
EXTRA_CONTEXT_WIDTH = 10  # in addition to the base's embedding
OUTPUT_COUNT = len(QUANTILE_LEVELS) + 1
WEIGHTS_PER_SIGNAL = (SIGNAL_UNIT_COUNT + 1) * OUTPUT_COUNT
SIGNAL_WEIGHT_SCALE = 4.0  # makes the signal weights learn faster than the rest of the head


def extract_signal_features(signals: Tensor, hour: Tensor, hour_of_day: Tensor) -> Tensor:
    """Return [B, L, S * SIGNAL_FEATURE_WIDTH] for `signals` [B, S, hours] at `hour` [B, L] after the origin's hour.

    Each signal's last feature is its presence, from 0 to 1. All features of an unknown signal are 0.
    """
    level, known = _standardize_signals(signals)
    # Hours are the last axis, and sums over them are matrix products: both are much faster in ONNX Runtime.
    neighbor_levels = _stack_neighbors(level)  # [B, S, A, H]
    neighbor_known = _stack_neighbors(known)
    level = level[:, :, None, NEIGHBOR_RADIUS_H:-NEIGHBOR_RADIUS_H]
    known = known[:, :, None, NEIGHBOR_RADIUS_H:-NEIGHBOR_RADIUS_H]

    is_higher = ((neighbor_levels - level) / TIE_TOLERANCE).clamp(-1, 1) * neighbor_known  # unknown counts as a tie
    rank_windows = _build_window_masks(RANK_WINDOWS_H)
    ranks = (rank_windows / (rank_windows.sum(1, keepdim=True) - 1)) @ is_higher
    level_windows = _build_window_masks(LEVEL_WINDOWS_H)
    levels = (level_windows @ neighbor_levels) / (level_windows @ neighbor_known).clamp(min=1)
    features = torch.cat([ranks, RESIDUAL_GAIN * levels], 2) * known

    baseline_days = _build_previous_day_mask(BASELINE_DAYS)
    recent_days = _build_previous_day_mask(RECENT_DAYS)
    days_known = known @ baseline_days
    residual = features[..., FUTURE_HOURS] - (features @ baseline_days) / days_known.clamp(min=1)
    recent_residual = level[..., FUTURE_HOURS] - (level @ recent_days) / (known @ recent_days).clamp(min=1)
    known_windows = _build_window_masks(((-2, 2), (1, NEIGHBOR_RADIUS_H)))
    share_known = (known_windows / known_windows.sum(1, keepdim=True)) @ neighbor_known[..., FUTURE_HOURS]
    presence = known[..., FUTURE_HOURS] * share_known[:, :, :1] * (days_known / FULL_PRESENCE_DAYS).clamp(max=1)
    sizes = torch.cat([RESIDUAL_GAIN * residual, level[..., FUTURE_HOURS], RESIDUAL_GAIN * recent_residual], 2)
    by_hour = [ranks[..., FUTURE_HOURS], apply_signed_log(sizes), 1 - share_known[:, :, 1:], presence]

    at_target = _select_hours(torch.cat(by_hour, 2), hour)
    lower_hours = _select_hours((-is_higher[..., FUTURE_HOURS]).relu(), hour) @ _build_dwell_masks()[hour_of_day]
    stay_rank = 2 * (-lower_hours / CHARGING_HOURS).exp() - 1
    is_present = (at_target[..., -1:] > 0).float()
    return (torch.cat([stay_rank, at_target], -1) * is_present).flatten(2)


def _standardize_signals(signals: Tensor) -> tuple[Tensor, Tensor]:
    """Return each signal's z-scores, with 0 where it is unknown, and a mask that is 1 where it is known."""
    values, known = split_gaps(signals)
    values = values / values.abs().amax(2, keepdim=True).clamp(min=1e-30)  # so that no square overflows
    deviation = (values - compute_weighted_mean(values, known, 2)[..., None]) * known
    std = compute_weighted_mean(deviation.square(), known, 2).sqrt() + 1e-4
    return deviation / std[..., None], known


def _stack_neighbors(values: Tensor) -> Tensor:
    """Return [B, S, A, H]: the neighbors of each hour of `values` [B, S, hours]."""
    return torch.stack([values[..., first : first + HOUR_COUNT] for first in range(2 * NEIGHBOR_RADIUS_H + 1)], 2)


def _build_window_masks(spans_h: tuple[tuple[int, int], ...]) -> Tensor:
    """Return [windows, A]: 1 for the hours inside each window."""
    offsets_h = range(-NEIGHBOR_RADIUS_H, NEIGHBOR_RADIUS_H + 1)
    return torch.tensor([[float(first <= offset_h <= last) for offset_h in offsets_h] for first, last in spans_h])


def _build_previous_day_mask(day_count: int) -> Tensor:
    """Return [H, future hours]: 1 for the same hour on each of the previous `day_count` days."""
    earlier_h = torch.arange(FUTURE_HOURS.start, FUTURE_HOURS.stop) - torch.arange(HOUR_COUNT)[:, None]
    return ((earlier_h % 24 == 0) & (earlier_h > 0) & (earlier_h <= 24 * day_count)).float()


def _build_dwell_masks() -> Tensor:
    """Return [24, A, STAY_WIDTH]: for each hour of day, the overnight stay's hours before it, after it, and both."""
    offsets_h = torch.arange(-NEIGHBOR_RADIUS_H, NEIGHBOR_RADIUS_H + 1)
    hour_of_day = torch.arange(24)[:, None]
    before = (offsets_h < 0) & (-offsets_h <= (hour_of_day + 24 - STAY_START_H) % 24)
    after = (offsets_h > 0) & (offsets_h <= (24 + STAY_END_H - 1 - hour_of_day) % 24)
    return torch.stack([before, after, before | after], -1).float()


def _select_hours(values: Tensor, hour: Tensor) -> Tensor:
    """Return [B, L, S, width]: `values` [B, S, width, future hours] at each of `hour` [B, L]."""
    one_hot = (hour[..., None] == torch.arange(FUTURE_HOURS.stop - FUTURE_HOURS.start)).float()
    return (values @ one_hot.transpose(1, 2)[:, None]).permute(0, 3, 1, 2)


class SignalUnits(nn.Module):
    """The frozen hidden layer for signals, which is pretrained on simulated sites.

    Each unit detects a condition, such as the cheapest hour of a busy night. A head learns its site's response to it.
    """

    def __init__(self, embedding_width: int) -> None:
        super().__init__()
        self.on_signal = nn.Linear(SIGNAL_FEATURE_WIDTH, SIGNAL_UNIT_COUNT, bias=False)
        self.on_context = nn.Linear(embedding_width + EXTRA_CONTEXT_WIDTH, SIGNAL_UNIT_COUNT)

    def forward(self, outputs: Tensor, floor: Tensor, hour: Tensor, target_context: Tensor, features: Tensor) -> Tensor:
        """Return [B, L, S, SIGNAL_UNIT_COUNT + 1]: 0 for an unknown signal, and larger where the band is wide.

        `outputs` is the load-only forecast, in units of the site's noise. `target_context` is the base's embedding, the
        day-off flag and the target's proximity.
        """
        bounded = torch.maximum(outputs, floor)
        width = (bounded[..., 2:3] - bounded[..., :1]).abs()
        angle = hour * (torch.tensor([1.0, 2.0], device=hour.device) * math.pi / 12)
        sizes = apply_signed_log(torch.cat([bounded[..., 3:], bounded[..., 1:2], width, floor], -1))
        context = torch.cat([sizes, angle.sin(), angle.cos(), target_context], -1)

        by_signal = features.unflatten(-1, (-1, SIGNAL_FEATURE_WIDTH))
        presence = by_signal[..., -1:]
        units = (self.on_signal(by_signal) + self.on_context(context)[..., None, :]).relu()
        strength = presence * ((width + 1) / 8)[..., None]
        return torch.cat([units * strength, BIAS_UNIT_VALUE * strength], -1)


class SignalHead(nn.Module):
    """The trained layer for signals. Each channel has one weight per frozen unit and output.

    The response is linear in the weights, so averaging two sites' weights averages their responses, even if each
    trained alone. A missing signal changes nothing, and an unused channel adds no bytes to an upload.
    """

    def __init__(self) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(SIGNAL_CHANNEL_COUNT * (SIGNAL_UNIT_COUNT + 1), OUTPUT_COUNT))

    def forward(self, units: Tensor) -> Tensor:
        """Return the change of the outputs [B, L, OUTPUT_COUNT], from `units` [B, L, S, SIGNAL_UNIT_COUNT + 1]."""
        return units.flatten(-2) @ (self.weight * SIGNAL_WEIGHT_SCALE)
