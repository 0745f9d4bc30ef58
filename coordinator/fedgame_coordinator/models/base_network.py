"""The frozen base: attention over past days at the target's time, an MLP shared by all leads, and a daily network.

The same weights serve every interval. Shapes are those of `features`. The submodules' attribute names are the keys of
`base.pt`, so they cannot be renamed.
"""

from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from fedgame_coordinator.models import day_attention, features
from fedgame_coordinator.models.day_attention import HEAD_COUNT, SINGLE_DAYS_AGO, DayAttention, rescale_baseline
from fedgame_coordinator.models.features import EPSILON, HISTORY_DAYS, ModelInputs, PastLoad, apply_signed_log
from fedgame_coordinator.models.signal_network import SignalUnits
from fedgame_edge.model.package import PEAK_LEVELS
from fedgame_edge.schema.training import QUANTILE_LEVELS
from fedgame_edge.timeseries.load_series import DAY_S
from fedgame_edge.util.errors import InputError

DAILY_WIDTH = 96
QUANTILE_BANDS = ((0.0, 0.2), (0.2, 0.4), (0.4, 0.6), (0.6, 0.8), (0.8, 0.95), (0.95, 1.0))  # of past days
DAILY_ANCHOR_COUNT = 2 * HEAD_COUNT + len(QUANTILE_BANDS) + 6
DAILY_SUMMARY_WIDTH = DAILY_ANCHOR_COUNT + HEAD_COUNT + 1
WIDTH = 128
EMBEDDING_WIDTH = 32
ANCHOR_COUNT = day_attention.FORECASTS_PER_HEAD * HEAD_COUNT + features.NEXT_LEVEL_COUNT + 7
BASELINE_COUNT = 2 * HEAD_COUNT + 3
LEAD_WIDTH = 7
NO_CAP = 1e6  # in units of the site's scale


class ResidualBlock(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, width), nn.ReLU(), nn.Linear(width, width))

    def forward(self, hidden: Tensor) -> Tensor:
        change: Tensor = self.layers(hidden)
        return hidden + change


class AnchorBlend(nn.Module):
    """Computes each output as a convex combination of simple forecasts, the anchors.

    Smooth loads need more precision than a network reaches if it must reconstruct the level itself.
    """

    def __init__(self, width: int, anchors: int, outputs: int) -> None:
        super().__init__()
        self.shape = (outputs, anchors)
        self.choose = nn.Linear(width, outputs * anchors)
        self.by_output = nn.Buffer(torch.eye(outputs).repeat_interleave(anchors, 0), persistent=False)

    def forward(self, embedding: Tensor, anchors: Tensor) -> Tensor:
        anchor_weights = self.choose(embedding).unflatten(-1, self.shape).softmax(-1).flatten(-2)
        # The sum is a matrix product: its gradient would broadcast along a short axis, which is slow in ONNX Runtime.
        blended: Tensor = (anchor_weights * torch.cat([anchors] * self.shape[0], -1)) @ self.by_output
        return blended


def _summarize_past_periods(past: PastLoad, intervals_left: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return [B, 2, D] each: mean, peak and mostly-known mask of the rest of today and of tomorrow, on past days."""
    per_day = past.load.shape[1] // HISTORY_DAYS
    load = past.load.reshape(-1, HISTORY_DAYS, per_day)
    known = past.known.reshape(-1, HISTORY_DAYS, per_day)
    before_midnight = (torch.arange(per_day, device=load.device) < intervals_left[:, None]).float()
    masks = torch.stack([before_midnight, 1 - before_midnight], 1)  # [B, 2, S]

    def shift_to_next_day(values: Tensor) -> Tensor:
        return functional.pad(values[:, 1:], (0, 1))

    def sum_periods(values: Tensor) -> Tensor:
        early, late = (masks @ values.transpose(1, 2)).unbind(1)
        return torch.stack([early, late + shift_to_next_day(early)], 1)

    # Shifted to be non-negative, so that a gap or a masked interval is never the maximum.
    lowest = past.lowest[..., None]
    shifted = (load - lowest) * known
    early, late = ((shifted * part[:, None]).amax(2) for part in masks.unbind(1))
    peak = torch.stack([early, torch.maximum(late, shift_to_next_day(early))], 1) + lowest
    count = sum_periods(known)
    length = torch.stack([intervals_left, torch.full_like(intervals_left, per_day)], 1)
    return sum_periods(load) / count.clamp(min=1), peak, (count >= 0.7 * length[..., None]).float()


def _compute_band_means(values: Tensor, weight: Tensor) -> Tensor:
    """Return [B, 2, len(QUANTILE_BANDS)]: the weighted mean of the days between each pair of quantiles."""
    ordered, order = values.topk(HISTORY_DAYS, largest=False)
    share = weight.gather(2, order) / weight.sum(2, keepdim=True).clamp(min=EPSILON)
    end = share.cumsum(2)[:, :, None]
    start = end - share[:, :, None]
    low, high = torch.tensor(QUANTILE_BANDS, device=values.device)[..., None].unbind(1)
    overlap = (torch.minimum(end, high) - torch.maximum(start, low)).relu()
    return (overlap * ordered[:, :, None]).sum(3) / (high - low)[:, 0]


class DailyNetwork(nn.Module):
    """Forecasts the mean load and the peak of the rest of today and of tomorrow, which form the axis of length 2.

    These do not follow from the intervals' quantiles, which leave the correlation between intervals unknown. So they
    are forecast from the load in the same period of each past day.
    """

    def __init__(self, site_size: int) -> None:
        super().__init__()
        input_width = site_size + 2 * DAILY_SUMMARY_WIDTH + 2 * HEAD_COUNT + features.CALENDAR_WIDTH + 2
        self.read = nn.Linear(input_width, DAILY_WIDTH)
        blocks = ResidualBlock(DAILY_WIDTH), ResidualBlock(DAILY_WIDTH)
        self.blocks = nn.Sequential(*blocks, nn.Linear(DAILY_WIDTH, 32), nn.LayerNorm(32))
        self.mean_load = AnchorBlend(32, DAILY_ANCHOR_COUNT, len(QUANTILE_LEVELS) + 1)
        self.peak = AnchorBlend(32, DAILY_ANCHOR_COUNT, len(PEAK_LEVELS))

    def forward(
        self, inputs: ModelInputs, past: PastLoad, power: Tensor, site: Tensor, weight: Tensor, same_kind: Tensor
    ) -> Tensor:
        """Return [B, 2, ...]: the quantiles of the day's mean load, its mean, and the quantiles of the peak."""
        per_day = past.load.shape[1] // HISTORY_DAYS
        left_s = DAY_S - inputs.origin_s % DAY_S
        period_mean, period_peak, period_known = _summarize_past_periods(past, left_s // (DAY_S // per_day))
        weight = weight[:, :2] * period_known[:, :, None]  # [B, 2, H, D]
        weight_sum = weight.sum(3)
        weight = weight / (weight_sum[..., None] + EPSILON)
        recency_weight = (same_kind[:, :2] + 0.03) * period_known * 0.5 ** (features.get_day_ages(weight) / 21)

        def average_days(values: Tensor) -> Tensor:
            return (weight @ values[..., None])[..., 0]

        noise = past.noise[..., None]
        day = features.TRAILING_COLUMNS[2]
        day_baseline = average_days(features.shift_by_one_day(past.trailing_mean)[:, None, :, day])
        deviation = (past.trailing_mean[:, -1:, day, None] - day_baseline) * past.trailing_known[:, -1:, day, None]
        fixed_levels = torch.cat([power, past.peak, past.lowest, 0 * power], 1)[:, None].expand(-1, 2, -1)

        def summarize_days(values: Tensor) -> tuple[Tensor, Tensor]:
            mean = average_days(values)
            spread = ((average_days(values * values) - mean * mean).clamp(min=0) + 1e-4).sqrt()
            bands = _compute_band_means(values, recency_weight)
            center = mean.mean(-1, keepdim=True)
            outer = [center - 3 * noise, bands[..., -1:] + 4 * noise]
            anchors = torch.cat(
                [mean, rescale_baseline(mean, deviation, day_baseline, noise), bands, fixed_levels, *outer], -1
            )
            return anchors, torch.cat([2 * (anchors - center) / noise, 2 * spread / noise, center], -1)

        load_anchors, load_summary = summarize_days(period_mean)
        peak_anchors, peak_summary = summarize_days(period_peak)
        start_s = torch.stack([inputs.origin_s, inputs.origin_s + left_s], 1)
        length_h = torch.stack([left_s / 3600, torch.full_like(power[:, 0], 24)], 1)[..., None]
        summary = [
            site[:, None].expand(-1, 2, -1),
            apply_signed_log(torch.cat([load_summary, peak_summary, 2 * deviation / noise], -1)),
            weight_sum,
            features.encode_calendar(start_s, inputs.holiday[:, HISTORY_DAYS : HISTORY_DAYS + 2]),
            length_h.log(),
            torch.ones_like(length_h) * torch.tensor([[1.0], [-1.0]], device=site.device),
        ]
        embedding = self.blocks(self.read(torch.cat(summary, -1)))
        return torch.cat([self.mean_load(embedding, load_anchors), self.peak(embedding, peak_anchors)], -1)


class BaseForecast(NamedTuple):
    """The base's outputs, in units of `scale_kw`. They are not yet sorted, or clipped to `floor` and `cap`."""

    intervals: Tensor  # [B, L, 4]: three quantiles and the mean
    days: Tensor | None  # [B, 2, ...]: see `DailyNetwork`
    embedding: Tensor  # [B, L, EMBEDDING_WIDTH]
    anchors: Tensor  # [B, L, ANCHOR_COUNT]: the forecasts that `intervals` combines
    baselines: Tensor  # [B, L, BASELINE_COUNT]: simple forecasts, which are inputs of the head
    scale_kw: Tensor  # [B, 1]
    noise: Tensor  # [B, 1]
    floor: Tensor  # [B, 1]
    cap: Tensor  # [B, 1]


class BaseNetwork(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        site_size = features.CONTEXT_WIDTH + features.PRESENT_WIDTH + features.CALENDAR_WIDTH
        self.site = nn.Sequential(nn.Linear(site_size, WIDTH), nn.ReLU(), nn.Linear(WIDTH, WIDTH), ResidualBlock(WIDTH))
        self.attention = DayAttention(WIDTH)
        self.target = nn.Linear(day_attention.SUMMARY_WIDTH + features.CALENDAR_WIDTH + LEAD_WIDTH, WIDTH)
        self.site_by_lead = nn.Linear(LEAD_WIDTH, WIDTH)
        self.blocks = nn.Sequential(ResidualBlock(WIDTH), ResidualBlock(WIDTH), ResidualBlock(WIDTH))
        self.embed = nn.Sequential(nn.Linear(WIDTH, EMBEDDING_WIDTH), nn.LayerNorm(EMBEDDING_WIDTH))
        self.read_out = AnchorBlend(EMBEDDING_WIDTH, ANCHOR_COUNT, len(QUANTILE_LEVELS) + 1)
        self.whole_days = DailyNetwork(WIDTH)
        self.signal_units = SignalUnits(EMBEDDING_WIDTH)  # only the head runs them

    @classmethod
    def load_weights(cls, path: Path) -> "BaseNetwork":
        base = cls()
        try:
            base.load_state_dict(torch.load(path, weights_only=True))
        except OSError as error:
            raise InputError(f"cannot read {path}: {error.strerror}") from error
        except Exception as error:  # torch raises many error types for other file formats
            raise InputError(f"{path} is not a base that this release's `coordinator pretrain` wrote") from error
        return base.eval()

    def save_weights(self, path: Path) -> None:
        torch.save(self.state_dict(), path)

    def forward(self, inputs: ModelInputs, with_days: bool = True) -> BaseForecast:
        past = features.extract_past_features(inputs)
        present = features.extract_present_features(inputs, past)
        today = features.encode_calendar(inputs.origin_s, inputs.holiday[:, HISTORY_DAYS])
        site = self.site(torch.cat([features.extract_context_features(past), present.summary, today], 1))
        similarity = features.compute_day_similarity(past, inputs.origin_s, inputs.holiday)
        weight = self.attention(similarity, site)

        interval_s = DAY_S * HISTORY_DAYS // inputs.load_kw.shape[1]
        target_s = inputs.origin_s[:, None] + inputs.lead * interval_s
        date = features.get_date_offset(inputs.origin_s, target_s)
        attended = day_attention.attend_past_days(past, present.power, weight, inputs.lead, date)
        target_calendar = features.encode_calendar(target_s, inputs.holiday[:, HISTORY_DAYS:].gather(1, date))
        lead_features = _encode_leads(inputs, interval_s)
        target = self.target(torch.cat([attended.summary, target_calendar, lead_features], -1))
        # The current state matters less at longer leads.
        hidden = target + site[:, None] * self.site_by_lead(lead_features).sigmoid()
        embedding = self.embed(self.blocks(hidden))

        fixed_levels = [present.next_levels, past.peak, past.lowest, 0 * past.peak]
        levels_by_lead = torch.cat(fixed_levels, 1)[:, None].expand(-1, inputs.lead.shape[1], -1)
        # A small weight on these anchors moves an output above or below the others, which gives the band its width.
        centers = torch.cat([attended.forecasts[..., :HEAD_COUNT].mean(-1, keepdim=True), levels_by_lead[..., :1]], -1)
        margin = 3 * past.noise[..., None]
        anchors = torch.cat([attended.forecasts, levels_by_lead, centers - margin, centers + margin], -1)
        yesterday, last_week = (attended.single_days[..., SINGLE_DAYS_AGO.index(ago), None] for ago in (1, 7))
        floor, cap = _compute_bounds(past, present.power)
        days = self.whole_days(inputs, past, present.power, site, weight, similarity.same_kind) if with_days else None
        baselines = [attended.forecasts[..., : 2 * HEAD_COUNT], levels_by_lead[..., :1], yesterday, last_week]
        return BaseForecast(
            intervals=self.read_out(embedding, anchors),
            days=days,
            embedding=embedding,
            anchors=anchors,
            baselines=torch.cat(baselines, -1),
            scale_kw=past.scale_kw,
            noise=past.noise,
            floor=floor,
            cap=cap,
        )


def _encode_leads(inputs: ModelInputs, interval_s: int) -> Tensor:
    """Return [B, L, LEAD_WIDTH]: encodings of the time from now to each target's end."""
    lead = inputs.lead.float()
    end_h = (lead + 1 - inputs.elapsed[:, None]) * (interval_s / 3600)
    decays = [2 * (-end_h / hours).exp() for hours in (0.25, 1, 4)]
    return torch.stack([end_h.log(), end_h / 24, *decays, 1 / (lead + 1), apply_signed_log(lead) / 2], -1)


def compute_floor(lowest: Tensor) -> Tensor:
    """Return the lowest load to forecast: 0 if the site has never exported, and otherwise 1.5 times `lowest`."""
    return 1.5 * lowest.clamp(max=0)


def _compute_bounds(past: PastLoad, power: Tensor) -> tuple[Tensor, Tensor]:
    """Return the floor and the cap of the forecast.

    A site is capped if its load was at its peak for three hours in total, on at least three days, and `power` is not
    more than 10% above that peak.
    """
    hours = past.hours_at_peak.sum(1, keepdim=True)
    days = (past.hours_at_peak > 0).float().sum(1, keepdim=True)
    is_capped = (hours >= 3) & (days >= 3) & (power <= 1.1 * past.peak)
    return compute_floor(torch.minimum(past.lowest, power)), torch.where(is_capped, past.peak, NO_CAP)
