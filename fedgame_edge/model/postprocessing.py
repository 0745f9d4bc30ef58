"""Converts a model's outputs to the served forecast. Runs on numpy or torch: see `array_ops`.

The load is scaled to the declared capacity, and the current interval includes its measured part. Daily energy and peak
are derived from the result. `distribution` states the invariants that hold at the end.
"""

import math
from typing import Annotated, NamedTuple

from fedgame_edge.model import array_ops, distribution
from fedgame_edge.model.anomaly_correction import ANOMALY_REFERENCE_DAYS, IdlePeriod, apply_anomaly_correction
from fedgame_edge.model.array_ops import Array, ArrayLibrary, arange_int64, take_along_rows, to_float32
from fedgame_edge.model.distribution import Bounds, constrain_days, constrain_intervals, limit_mean_change
from fedgame_edge.model.mean_calibration import calibrate_mean
from fedgame_edge.model.package import PEAK_LEVELS
from fedgame_edge.model.preprocessing import MeasuredPart, Timeline
from fedgame_edge.schema.training import QUANTILE_LEVELS
from fedgame_edge.timeseries.load_series import DAY_S
from fedgame_edge.util.serialization import Key

_MIN_WIDTH_KW = 1e-4
_HEAD_NOISE = 2.0  # the width from P10 to P90 of the head's error in one interval, over its change to that interval


class BaseDailyForecast(NamedTuple):
    """The base's own forecast, at the declared capacity."""

    intervals_kw: Array  # [n, horizon, 4]
    load_kw: Array  # [n, 2, 4]: the quantiles and the mean of the day's mean load
    peak_kw: Array  # [n, 2, len(PEAK_LEVELS)]


class DailyAggregator:
    """Derives daily energy and peak from the served intervals. Shapes begin with [n, 2]: today's rest, and tomorrow.

    The intervals' quantiles do not determine their correlation, so the base forecasts whole days directly. That
    forecast excludes the later adjustments: the head, the signals, fresh readings and the site limit. It is therefore
    given the change in location and scale from the base's intervals to the served ones. Both include the calibration,
    which corrects the coverage of intervals and does not apply to days.
    """

    def __init__(self, xp: ArrayLibrary, in_day: Array, interval_s: int) -> None:
        """`in_day` [n, 2, horizon] marks the intervals of each day."""
        self._xp = xp
        self._in_day = in_day
        self._interval_s = interval_s
        self.interval_count = xp.clip(to_float32(xp, in_day).sum(-1), 1, None)[..., None]
        self._uniform_weights = to_float32(xp, in_day) / self.interval_count

    def compute_mean(self, values: Array) -> Array:
        """Return each day's mean [n, 2, k] of `values` [n, horizon, k]."""
        return self._uniform_weights @ values

    def compute_max(self, values: Array) -> Array:
        """Return each day's maximum [n, 2, k] of `values` [n, horizon, k], or the first interval's for an empty day."""
        xp = self._xp
        highest = xp.amax(xp.where(self._in_day[..., None], values[:, None], -math.inf), 2)
        return xp.where(highest == -math.inf, values[:, :1], highest)

    def compute_daily_quantiles(
        self, intervals_kw: Array, bounds: Bounds, base: BaseDailyForecast | None, idle_period: IdlePeriod
    ) -> tuple[Array, Array]:
        """Return the quantiles of each day's mean load and of its peak. `bounds` are those of each interval."""
        xp, count = self._xp, self.interval_count
        average_kw = self.compute_mean(intervals_kw)
        columns = [-bounds.floor_kw, bounds.maximum_kw, bounds.ceiling_kw, bounds.floor_kw, intervals_kw]
        highest_kw = self.compute_max(xp.concatenate(columns, -1))
        day_bounds = Bounds(-highest_kw[..., :1], highest_kw[..., 1:2], highest_kw[..., 2:3])

        load_kw = distribution.estimate_day_load(xp, average_kw, count[..., 0], self._interval_s)
        peak_kw = distribution.estimate_day_peak(xp, intervals_kw[..., :-1], self._in_day, self._interval_s)
        if base is not None:
            base_load_kw, base_peak_kw = self._rescale_base_daily_forecast(base, intervals_kw, day_bounds.floor_kw)
            load_kw = xp.where(count == 1, load_kw, base_load_kw)  # the estimates are exact for a single interval
            peak_kw = xp.where(count == 1, peak_kw, base_peak_kw)
        load_kw = idle_period.limit_quantiles(load_kw, QUANTILE_LEVELS)
        peak_kw = idle_period.limit_quantiles(peak_kw, PEAK_LEVELS)
        return constrain_days(xp, load_kw, peak_kw, highest_kw[..., 3:], average_kw, count, day_bounds)

    def denoise_energy(self, intervals_kw: Array, base_intervals_kw: Array, base_load_kw: Array) -> Array:
        """Return `intervals_kw`, with the head's change to each day's energy shrunk by its signal-to-noise ratio."""
        xp = self._xp
        change_kw = (intervals_kw - base_intervals_kw)[..., -1:]
        noise_share = self._compute_noise_share(self._uniform_weights, change_kw, _compute_width(base_load_kw))
        excess = noise_share * self.compute_mean(change_kw) / xp.clip(self.compute_mean(abs(change_kw)), 1e-9, None)
        correction_kw = (to_float32(xp, self._in_day) * excess).sum(1)[..., None] * abs(change_kw)
        return xp.concatenate([intervals_kw[..., :-1], intervals_kw[..., -1:] - correction_kw], -1)

    def _rescale_base_daily_forecast(
        self, base: BaseDailyForecast, intervals_kw: Array, floor_kw: Array
    ) -> tuple[Array, Array]:
        xp = self._xp
        base_average_kw, average_kw = self.compute_mean(base.intervals_kw), self.compute_mean(intervals_kw)
        base_width_kw = _compute_width(base_average_kw)
        base_load_kw = xp.maximum(base.load_kw, floor_kw)
        # Only uncertainty that the intervals share affects the daily outputs. A signal that merely moves load within
        # the day narrows the intervals' bands, and not the day's.
        day_width_kw = _compute_width(base_load_kw)
        correlation = xp.clip(day_width_kw / base_width_kw, 0, 1) ** 2

        def rescale_values(quantiles_kw: Array, center_kw: Array, before_kw: Array, after_kw: Array) -> Array:
            # At a site that is mostly idle, the intervals' bands are near 0 and account for little of the day's.
            width_change_kw = _compute_width(after_kw) - _compute_width(before_kw)
            scale = 1 + correlation * width_change_kw / xp.maximum(_compute_width(before_kw), day_width_kw)
            return xp.maximum(center_kw + (quantiles_kw - center_kw) * scale, floor_kw)

        base_mean_kw = base_load_kw[..., -1:]
        load_kw = rescale_values(base_load_kw[..., :-1], base_mean_kw, base_average_kw, average_kw)
        # A decrease is proportional. An increase is additive, but lifts a quantile off the floor only as far as the
        # intervals' quantiles of that level have risen.
        change_kw, height_kw = average_kw[..., -1:] - base_mean_kw, load_kw - floor_kw
        decrease_kw = change_kw * height_kw / xp.clip(base_mean_kw - floor_kw, _MIN_WIDTH_KW, None)
        risen_kw = array_ops.compute_cumulative_max(xp, (average_kw - base_average_kw)[..., :-1])
        increase_kw = xp.minimum(change_kw, xp.maximum(height_kw, risen_kw))
        load_kw = load_kw + xp.where(change_kw < 0, decrease_kw, increase_kw)

        weights = self._compute_peak_weights(base.intervals_kw[..., -2], base_width_kw)
        before_kw, after_kw = weights @ base.intervals_kw, weights @ intervals_kw
        peak_kw = xp.maximum(base.peak_kw, floor_kw)
        peak_width_kw = _compute_width(peak_kw[..., [PEAK_LEVELS.index(level) for level in QUANTILE_LEVELS]])
        noise_share = self._compute_noise_share(weights, (intervals_kw - base.intervals_kw)[..., -1:], peak_width_kw)
        transformed_kw = (
            rescale_values(peak_kw, before_kw[..., -1:], before_kw, after_kw) + (after_kw - before_kw)[..., -1:]
        )
        return load_kw, transformed_kw + noise_share * (peak_kw - transformed_kw)

    def _compute_noise_share(self, weights: Array, change_kw: Array, width_kw: Array) -> Array:
        """Return [n, 2, 1]: the expected share of error in a weighted sum of `change_kw` [n, horizon, 1].

        If a signal moves load within the day, the changes should cancel, and the remainder is mostly error. That error
        grows with the changes, while the true change is bounded by `width_kw`, the base's P90 - P10 for that output.
        """
        intervals_per_hour = max(1, 3600 // self._interval_s)  # signals are hourly, so these share their error
        variance = _HEAD_NOISE**2 * intervals_per_hour * (weights**2 @ change_kw**2)
        return variance / (variance + width_kw**2)

    def _compute_peak_weights(self, p90_kw: Array, width_kw: Array) -> Array:
        """Return [n, 2, horizon]: each interval's probability of being the peak, as a softmax of P90 / `width_kw`."""
        xp = self._xp
        logits = xp.clip(p90_kw[:, None] - self.compute_max(p90_kw[..., None]), None, 0) / width_kw
        weights = xp.exp(logits) * to_float32(xp, self._in_day)
        return weights / xp.clip(weights.sum(-1), 1, None)[..., None]


def _compute_width(values_kw: Array) -> Array:
    """Return P90 - P10, with a last axis of length 1. The result is positive."""
    return abs(values_kw[..., 2:3] - values_kw[..., :1]) + _MIN_WIDTH_KW


class ModelOutputs(NamedTuple):
    """The model's outputs, at the site's initial capacity. The first interval covers only its remaining part."""

    # [n, horizon, 3 or 4]: the quantiles, and the mean if the model has one
    intervals_kw: Annotated[Array, Key("intervals_kw")]
    # [n, 2]: the lowest and the highest load that the site's history allows
    bounds_kw: Annotated[Array, Key("bounds_kw")]
    # [n, 2, 12]: the quantiles and the mean of a day's mean load, then its peak's quantiles
    days_kw: Annotated[Array | None, Key("days_kw")]
    # `intervals_kw` with no trust in the head; None if `days_kw` is
    base_intervals_kw: Annotated[Array | None, Key("base_intervals_kw")]


class Prediction(NamedTuple):
    """Forecasts for n origins. An axis of length 2 is the rest of today, from the first interval on, and tomorrow."""

    time_s: Annotated[Array, Key("time_s")]  # [n, horizon]: each interval's start
    quantiles_kw: Annotated[Array, Key("quantiles_kw")]  # [n, horizon, 3]
    mean_kw: Annotated[Array, Key("mean_kw")]  # [n, horizon]
    date: Annotated[Array, Key("date")]  # [n, 2]: local dates, as days since 1970
    # [n, 2]: whether the horizon reaches the day's end. If not, its values are NaN
    day_covered: Annotated[Array, Key("day_covered")]
    day_mean_kwh: Annotated[Array, Key("day_mean_kwh")]  # [n, 2]
    day_quantiles_kwh: Annotated[Array, Key("day_quantiles_kwh")]  # [n, 2, 3]
    day_peak_kw: Annotated[Array, Key("day_peak_kw")]  # [n, 2, len(PEAK_LEVELS)]: quantiles of the highest interval
    # [n, 1]: the declared limit; infinite if there is none, or the load has exceeded it
    applied_limit_kw: Annotated[Array, Key("applied_limit_kw")]


def postprocess_outputs(
    timeline: Timeline, now_s: Array, inputs: dict[str, Array], measured: MeasuredPart, outputs: ModelOutputs
) -> Prediction:
    xp, site, interval_s = timeline.xp, timeline.site, timeline.manifest.interval_s
    horizon = outputs.intervals_kw.shape[1]
    edges_s = timeline.get_origin_s(now_s)[:, None] + interval_s * arange_int64(xp, 0, horizon + 1)
    capacity = site.get_capacity_factor(xp, edges_s[:, :-1])[..., None]
    limit_kw = xp.where(timeline.is_limit_exceeded(now_s), math.inf, site.limit_kw)[:, None]

    local_edges_s = edges_s + site.get_utc_offset_s(xp, edges_s)
    edge_date = local_edges_s // DAY_S
    date = edge_date[:, :1] + arange_int64(xp, 0, 2)
    in_day = edge_date[:, None, :-1] == date[..., None]  # [n, 2, horizon]
    is_covered = (edge_date[:, -1:] > date) & (to_float32(xp, in_day).sum(-1) > 0)
    aggregator = DailyAggregator(xp, in_day, interval_s)

    # The bounds are scaled and combined with the measured part exactly as the forecast is.
    model_bounds_kw = _compute_bounds(xp, inputs, outputs.bounds_kw)[:, None] * xp.ones_like(capacity)
    idle_period = IdlePeriod(xp, inputs, interval_s)
    intervals_kw = _complete_intervals(timeline, now_s, inputs, outputs, aggregator)
    intervals_kw = calibrate_mean(xp, intervals_kw, site.mean_calibration, local_edges_s[:, :-1], interval_s)
    intervals_kw = idle_period.limit_intervals(intervals_kw)
    columns_kw = xp.concatenate([intervals_kw, model_bounds_kw], -1) * capacity
    current_kw = measured.kw[:, None, None] + (1 - measured.share[:, None, None]) * columns_kw[:, :1]
    columns_kw = xp.concatenate([current_kw, columns_kw[:, 1:]], 1)
    bounds_kw = xp.minimum(columns_kw[..., -3:], limit_kw[..., None])
    bounds = Bounds(bounds_kw[..., :1], bounds_kw[..., 1:2], bounds_kw[..., 2:])
    intervals_kw = constrain_intervals(xp, columns_kw[..., :-3], bounds)

    base = _scale_base_days(aggregator, outputs, capacity, idle_period)
    load_kw, peak_kw = aggregator.compute_daily_quantiles(intervals_kw, bounds, base, idle_period)
    length_h = xp.where(is_covered[..., None], aggregator.interval_count * (interval_s / 3600), math.nan)
    return Prediction(
        time_s=edges_s[:, :-1],
        quantiles_kw=intervals_kw[..., :-1],
        mean_kw=intervals_kw[..., -1],
        date=date,
        day_covered=is_covered,
        day_mean_kwh=(aggregator.compute_mean(intervals_kw[..., -1:]) * length_h)[..., 0],
        day_quantiles_kwh=load_kw * length_h,
        day_peak_kw=xp.where(is_covered[..., None], peak_kw, math.nan),
        applied_limit_kw=limit_kw,
    )


def _complete_intervals(
    timeline: Timeline, now_s: Array, inputs: dict[str, Array], outputs: ModelOutputs, aggregator: DailyAggregator
) -> Array:
    """Return [n, horizon, 4]: the quantiles and the mean."""
    xp, manifest = timeline.xp, timeline.manifest
    intervals_kw = outputs.intervals_kw
    if intervals_kw.shape[2] == len(QUANTILE_LEVELS):
        _, lead_indices = timeline.select_leads(now_s, intervals_kw.shape[1])
        lead = take_along_rows(xp, inputs["lead"], lead_indices)
        mean_kw = distribution.estimate_mean(xp, intervals_kw, inputs["load_kw"], lead, manifest.interval_s)
        return xp.concatenate([intervals_kw, mean_kw[..., None]], -1)
    if outputs.days_kw is not None and outputs.base_intervals_kw is not None:
        intervals_kw = limit_mean_change(xp, intervals_kw, outputs.base_intervals_kw)
        intervals_kw = aggregator.denoise_energy(intervals_kw, outputs.base_intervals_kw, outputs.days_kw)
    if manifest.context * manifest.interval_s > ANOMALY_REFERENCE_DAYS * DAY_S:
        intervals_kw = apply_anomaly_correction(xp, intervals_kw, outputs.bounds_kw, inputs, manifest.interval_s)
    return intervals_kw


def _compute_bounds(xp: ArrayLibrary, inputs: dict[str, Array], model_bounds_kw: Array) -> Array:
    """Return [n, 3]: the fields of `Bounds`, before capacity and limit."""
    observed_kw = xp.concatenate([inputs["load_kw"], inputs["recent_kw"][:, -1:], inputs["latest_kw"][:, None]], 1)
    maximum_kw = xp.amax(xp.where(xp.isnan(observed_kw), model_bounds_kw[:, :1], observed_kw), 1)
    return xp.stack([model_bounds_kw[:, 0], maximum_kw, model_bounds_kw[:, 1]], 1)


def _scale_base_days(
    aggregator: DailyAggregator, outputs: ModelOutputs, capacity: Array, idle_period: IdlePeriod
) -> BaseDailyForecast | None:
    if outputs.days_kw is None or outputs.base_intervals_kw is None:
        return None
    return BaseDailyForecast(
        intervals_kw=idle_period.limit_intervals(outputs.base_intervals_kw) * capacity,
        load_kw=outputs.days_kw[..., : len(QUANTILE_LEVELS) + 1] * aggregator.compute_mean(capacity),
        peak_kw=outputs.days_kw[..., len(QUANTILE_LEVELS) + 1 :] * aggregator.compute_max(capacity),
    )
