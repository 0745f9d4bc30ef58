"""Validates a trained head on load that it was not trained on, and chooses the share of it to serve: the *trust*.

There are two validation sets. *Held-out* days are excluded from training, but reusing them in every round
underestimates the error. *Fresh* days were recorded after the head that they validate was trained. Each round produces
a new head, so most fresh days validated earlier heads. Two results are computed, and the lower trust applies:

- For the current head: its held-out days and its own fresh days. Results of earlier heads do not count.
- For the station's history: all fresh days. The weight of the held-out days falls to 0 as these accumulate.

Each day gives the loss of three blends of base and head: 0, ½ and 1. These determine a parabola, whose minimum is the
best blend. Its variance between days sets its weight against the prior, which is the fleet's trust.

The pinball loss chooses the blend. The blend is then reduced until it does not degrade the means, energy or peak.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fedgame_edge.model.array_ops import Array
from fedgame_edge.schema.training import QUANTILE_LEVELS, DailyLoss, ValidationState
from fedgame_edge.timeseries.load_series import DAY_S
from fedgame_edge.training.dataset import Dataset, Indices

HOLDOUT_PERIOD_DAYS = 5  # coprime with the week
FRESH_DAYS_TO_REPLACE_HOLDOUT = 42
HALF_LIFE_DAYS = 28
MAX_FRESH_DAYS = 4 * HALF_LIFE_DAYS
PRIOR_STD = 0.4
MAX_LOSS_INCREASE = 0.05  # the highest allowed loss increase over the base, whatever the fleet's trust
MAX_SQUARED_ERROR_INCREASE = 0.05  # over the base's, for each output that follows the mean; plus 0.5 / day count
NOISE_IN_BAND_WIDTHS = 0.03
REJECTION_LOSS_RATIO = 1.5  # a head with this multiple of the base's loss gets no trust
MIN_LOCAL_GAIN = 0.01  # a smaller relative gain over the fleet's head is validation noise
DAILY_BLEND_STD = 2.0  # the prior standard deviation of one day's best blend


def is_held_out(target_s: Indices) -> NDArray[np.bool_]:
    return np.asarray(target_s // DAY_S % HOLDOUT_PERIOD_DAYS == 0)


def compute_pinball_loss(quantiles_kw: NDArray[np.floating], actual_kw: NDArray[np.floating]) -> NDArray[np.float64]:
    """Return [..., 3]: the loss of each quantile."""
    error = actual_kw[..., None] - quantiles_kw
    return np.asarray(error * (np.array(QUANTILE_LEVELS) - (error < 0)))


class ValidationResult(NamedTuple):
    trust: float  # the share of the head to serve
    gain: float | None  # the relative reduction of the base's loss at this trust, if known


def compute_daily_losses(
    dataset: Dataset, base_kw: NDArray[np.float32], head_kw: NDArray[np.float32]
) -> list[DailyLoss]:
    """Return each day's mean losses for the three blends, multiplied by the share of its hours that have targets.

    `base_kw` and `head_kw` are the outputs for the known targets of `dataset`.
    """
    actual_kw = dataset.actual_kw[dataset.is_known]
    target_s = dataset.target_s[dataset.is_known]
    days, day_index = np.unique(target_s // DAY_S, return_inverse=True)
    hourly_index = np.unique(target_s // 3600, return_index=True)[1]
    coverage = np.bincount(day_index[hourly_index])[:, None] / 24
    blends_kw = (base_kw, (base_kw + head_kw) / 2, head_kw)
    losses = [
        _average_by_day(day_index, compute_pinball_loss(blend_kw[:, : len(QUANTILE_LEVELS)], actual_kw).mean(1))
        for blend_kw in blends_kw
    ]
    errors = np.stack(losses, 1) * coverage
    squared_errors = np.zeros((len(days), 0, len(blends_kw)))
    if base_kw.shape[1] > len(QUANTILE_LEVELS):
        by_blend = [_compute_squared_errors(day_index, loss[:, -1] - actual_kw, base_kw) for loss in blends_kw]
        squared_errors = np.stack(by_blend, -1) * coverage[..., None]
    rows = zip(days.tolist(), errors.tolist(), squared_errors.tolist(), strict=True)
    return [DailyLoss(*row) for row in rows if np.isfinite(row[1]).all() and np.isfinite(row[2]).all()]


def _average_by_day(day_index: Indices, values: Array, weights: Array = 1.0) -> NDArray[np.float64]:
    return np.bincount(day_index, values * weights) / np.bincount(day_index, np.ones_like(values) * weights)


def _compute_squared_errors(day_index: Indices, error_kw: Array, base_kw: Array) -> NDArray[np.float64]:
    """Return [days, 3]: the squared error of the intervals' means, of the energy, and of the load that sets the peak.

    The last weights the intervals as `DailyAggregator` does. A constant from the base's band is added to all three:
    over few days the base's error can be near 0 by chance, and would then be an unusable scale for the head's.
    """
    error_kw = error_kw.astype(np.float64)
    p90_kw = base_kw[:, 2].astype(np.float64)
    width_kw = _average_by_day(day_index, p90_kw - base_kw[:, 0])
    highest_kw = np.full(len(width_kw), -np.inf)
    np.maximum.at(highest_kw, day_index, p90_kw)
    peak_weights = np.exp((p90_kw - highest_kw[day_index]) / (width_kw[day_index] + 1e-9))
    outputs = [
        _average_by_day(day_index, error_kw**2),
        _average_by_day(day_index, error_kw) ** 2,
        _average_by_day(day_index, error_kw, peak_weights) ** 2,
    ]
    return np.stack(outputs, 1) + (NOISE_IN_BAND_WIDTHS * width_kw[:, None]) ** 2


def reset_head_losses(state: ValidationState) -> None:
    state.held_out = []
    state.own_fresh = []


def add_fresh_losses(state: ValidationState, days: list[DailyLoss]) -> None:
    state.fresh = _merge_daily_losses(state.fresh, days)
    if state.own_fresh is not None:
        state.own_fresh = _merge_daily_losses(state.own_fresh, days)


def drop_fresh_losses_from(state: ValidationState, time_s: int) -> None:
    state.fresh = [loss for loss in state.fresh if loss.day * DAY_S < time_s]
    if state.own_fresh:
        state.own_fresh = [loss for loss in state.own_fresh if loss.day * DAY_S < time_s]


def compute_validation_result(state: ValidationState) -> ValidationResult:
    history_result = _choose_trust(state.held_out, state.fresh, state.fleet_trust)
    head_result = _choose_trust(state.held_out, state.own_fresh or [], state.fleet_trust)
    # A head stored by an earlier release keeps its trust until the next round, if its held-out days show a gain.
    if state.own_fresh is None and (head_result.gain or 0) > 0:
        return history_result
    return head_result if head_result.trust < history_result.trust else history_result


def compute_local_head_share(days: list[DailyLoss]) -> float:
    """Return the share of the fleet's head to replace by the local head. `days` has the fleet's head as its base.

    Only the quantiles' loss counts here. The resulting head is then validated against the real base on all outputs.
    """
    share, gain = _choose_trust([DailyLoss(loss.day, loss.errors) for loss in days], [], fleet_trust=0)
    return share if (gain or 0) > MIN_LOCAL_GAIN else 0.0


def _merge_daily_losses(earlier: list[DailyLoss], later: list[DailyLoss]) -> list[DailyLoss]:
    """Merge two lists of losses, adding the parts of a day that is in both. Keeps the last MAX_FRESH_DAYS."""
    by_day = {loss.day: loss for loss in earlier}
    for loss in later:
        first = by_day.get(loss.day, DailyLoss(loss.day, [0.0] * len(loss.errors)))
        squared_errors = np.add(first.squared_errors or 0, loss.squared_errors or 0).tolist() or []
        by_day[loss.day] = DailyLoss(loss.day, np.add(first.errors, loss.errors).tolist(), squared_errors)
    return [by_day[day] for day in sorted(by_day)[-MAX_FRESH_DAYS:]]


def _choose_trust(held_out: list[DailyLoss], fresh: list[DailyLoss], fleet_trust: float) -> ValidationResult:
    days = held_out + fresh
    if not days:
        return ValidationResult(fleet_trust, None)
    dates = np.array([loss.day for loss in days])
    weight = 0.5 ** ((dates.max() - dates) / HALF_LIFE_DAYS)
    weight[: len(held_out)] *= max(0, 1 - len(fresh) / FRESH_DAYS_TO_REPLACE_HOLDOUT)
    base, half, head = np.array([loss.errors for loss in days]).T * weight
    day_count = weight.sum() ** 2 / (weight**2).sum()
    max_trust = _compute_max_trust(days, weight, MAX_SQUARED_ERROR_INCREASE + 0.5 / day_count)
    if base.sum() <= 0 or np.array_equal(base, head):  # no load, or nothing learned yet
        return ValidationResult(0.0, None)
    if head.sum() > REJECTION_LOSS_RATIO * base.sum():
        return ValidationResult(0.0, 0.0)

    # Each day's loss at the blend t is base + (increase - curvature) * t + curvature * t².
    increase = head - base
    curvature = 2 * (base + head - 2 * half)
    best, variance = _find_best_blend(increase, curvature, base.sum())
    data_weight = PRIOR_STD**2 / (PRIOR_STD**2 + variance + (DAILY_BLEND_STD / day_count) ** 2)
    trust = float(np.clip(fleet_trust + data_weight * (best - fleet_trust), 0, max_trust))
    gain = float(-((increase - curvature).sum() * trust + curvature.sum() * trust**2) / base.sum())
    if gain < -MAX_LOSS_INCREASE:  # the loss is convex in the blend, so its increase shrinks at least as the trust does
        return ValidationResult(trust * MAX_LOSS_INCREASE / -gain, -MAX_LOSS_INCREASE)
    return ValidationResult(trust, min(gain, 1))


def _compute_max_trust(days: list[DailyLoss], weight: NDArray[np.float64], max_increase: float) -> float:
    """Return the highest blend at which no squared error exceeds the base's by more than the share `max_increase`."""
    weighted = [np.multiply(day.squared_errors, w) for day, w in zip(days, weight, strict=True) if day.squared_errors]
    if not weighted:
        return 1.0
    base, half, head = np.sum(weighted, 0).T[..., None]
    blends = np.linspace(0, 1, 101)
    curvature = 2 * (base + head - 2 * half)
    increase = (head - base - curvature) * blends + curvature * blends**2
    return float(blends[(increase <= max_increase * base).all(0)].max())


def _find_best_blend(increase: Array, curvature: Array, base_loss: float) -> tuple[float, float]:
    """Return the minimum of the days' summed parabola, and its variance as estimated from the days' residuals."""
    # A nearly linear loss has a distant minimum. Added curvature brings it within 0.5 of the range from 0 to 1.
    missing_curvature = max(abs(increase.sum()) / 2, 1e-9 * base_loss) - curvature.sum()
    adjusted_curvature = curvature + max(0, missing_curvature) * abs(increase) / abs(increase).sum()
    numerator = (adjusted_curvature - increase) / 2
    best = numerator.sum() / adjusted_curvature.sum()
    return best, ((numerator - best * adjusted_curvature) ** 2).sum() / adjusted_curvature.sum() ** 2
