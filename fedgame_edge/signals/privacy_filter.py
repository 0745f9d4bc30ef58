"""Detects the signals that could leak a site's load. No I/O.

The uploaded weights show how a signal correlates with the load. So a station does not train on a signal that isolates
a few hours, and does not upload the weights of one that varies on only a few days. It also limits the signal
names that it shares in a year.
"""

from collections.abc import Sequence

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from fedgame_edge.model.preprocessing import SignalMatrix
from fedgame_edge.schema.federation import SignalState
from fedgame_edge.schema.signals import SIGNAL_CHANNEL_COUNT
from fedgame_edge.timeseries.load_series import LoadSeries
from fedgame_edge.timeseries.signal_series import HOUR_S, Signal

ISOLATED_HOUR_COUNT = 12
MAX_DEVIATION_FRACTION = 0.9
NEIGHBOR_HOURS = 7
MIN_VARYING_DAY_FRACTION = 0.5  # of the days with load, for a signal's weights to be uploaded
VARYING_DAY_BOUNDS = (6, 21)  # the required number of days is clipped to these
MAX_SHARED_NAMES_PER_YEAR = 6
YEAR_S = 365 * 86_400


def build_signal_matrix(signals: Sequence[Signal | None]) -> SignalMatrix | None:
    """Return one row of hourly means for each input index, or None if `signals` hold no values."""
    present = {index: signal for index, signal in enumerate(signals) if signal is not None and len(signal.values)}
    if not present:
        return None
    start_s = min(signal.start_s for signal in present.values()) // HOUR_S * HOUR_S
    hours = -((start_s - max(signal.end_s for signal in present.values())) // HOUR_S)
    values = np.full((SIGNAL_CHANNEL_COUNT, hours), np.nan, np.float32)
    for index, signal in present.items():
        values[index] = signal.compute_means(start_s, HOUR_S, hours)
    return SignalMatrix(values, start_s)


def find_isolating_signals(signals: SignalMatrix, history: LoadSeries) -> list[int]:
    """Return the indices of the signals that must not be trained on with `history`."""
    training_mask = _get_training_mask(signals, history)
    return [index for index, hourly in enumerate(signals.values) if isolates_hours(hourly, training_mask)]


def find_sparse_signals(signals: SignalMatrix, history: LoadSeries) -> list[int]:
    """Return the indices whose weights must not be uploaded, because they depend on too few days of `history`."""
    training_mask = _get_training_mask(signals, history)
    min_days = np.clip(MIN_VARYING_DAY_FRACTION * training_mask.sum() / 24, *VARYING_DAY_BOUNDS)
    indices = find_trainable_signals(signals, history)
    return [index for index in indices if _count_effective_days(signals.values[index], training_mask) < min_days]


def find_trainable_signals(signals: SignalMatrix, history: LoadSeries) -> list[int]:
    """Return the indices of the signals that are known for at least one hour of `history`."""
    training_mask = _get_training_mask(signals, history)
    return [index for index, hourly in enumerate(signals.values) if not np.isnan(hourly[training_mask]).all()]


def _get_training_mask(signals: SignalMatrix, history: LoadSeries) -> NDArray[np.bool_]:
    hours = signals.values.shape[1]
    known_s = history.start_s + history.interval_s * np.flatnonzero(~np.isnan(history.kw))
    known_hours = (known_s - signals.start_s) // HOUR_S
    training_mask = np.zeros(hours, bool)
    training_mask[known_hours[(known_hours >= 0) & (known_hours < hours)]] = True
    return training_mask


def mask_signals(signals: SignalMatrix, indices: Sequence[int]) -> SignalMatrix:
    values = signals.values.copy()
    values[list(indices)] = np.nan
    return SignalMatrix(values, signals.start_s)


def isolates_hours(hourly: NDArray[np.float32], training_mask: NDArray[np.bool_]) -> bool:
    """Return whether training on `training_mask` would reveal the load of only a few hours.

    A head learns from the hours in which a signal deviates from its daily pattern, in value or in rank among the
    neighboring hours. A signal isolates hours if it is known for only a few, if `ISOLATED_HOUR_COUNT` hours make up
    nearly all of either deviation, or if 1% of the hours make up half.
    """
    mask = training_mask & ~np.isnan(hourly)
    if not mask.any():
        return False
    if mask.sum() <= 2 * ISOLATED_HOUR_COUNT:
        return True
    for series in (hourly.astype(np.float64), _compute_local_ranks(hourly)):
        deviations = _compute_deviations(series, mask)
        deviations = np.sort(deviations[~np.isnan(deviations)])
        total = deviations.sum()
        percentile_count = max(1, len(deviations) // 100)
        is_concentrated = deviations[-ISOLATED_HOUR_COUNT:].sum() > MAX_DEVIATION_FRACTION * total
        if is_concentrated or deviations[-percentile_count:].sum() > total / 2:
            return True
    return False


def _compute_local_ranks(hourly: NDArray[np.float32]) -> NDArray[np.float64]:
    """Return each hour's count of lower neighbors minus its count of higher ones. NaN if a neighbor is unknown."""
    padded = np.pad(hourly.astype(np.float64), NEIGHBOR_HOURS, constant_values=np.nan)
    neighbors = sliding_window_view(padded, 2 * NEIGHBOR_HOURS + 1)
    ranks: NDArray[np.float64] = np.sign(hourly[:, None] - neighbors).sum(1)
    return ranks


def _count_effective_days(hourly: NDArray[np.float32], training_mask: NDArray[np.bool_]) -> float:
    """Return the number of days with equal deviations that would be as concentrated as the actual ones."""
    mask = training_mask & ~np.isnan(hourly)
    days = []
    for series in (hourly.astype(np.float64), _compute_local_ranks(hourly)):
        by_day = np.bincount(np.arange(len(series)) // 24, np.nan_to_num(_compute_deviations(series, mask)))
        days.append(by_day.sum() ** 2 / (by_day**2).sum() if by_day.any() else 0.0)
    return float(min(days))


def _compute_deviations(hourly: NDArray[np.float64], mask: NDArray[np.bool_]) -> NDArray[np.float64]:
    """Return each hour's absolute deviation from the median at its time of day. NaN outside `mask`."""
    deviations = np.where(mask, hourly, np.nan)
    for hour in range(24):
        values = deviations[hour::24]
        if not np.isnan(values).all():
            values -= np.nanmedian(values)
    return np.abs(deviations)


def share_names(state: SignalState, names: list[str], now_s: float) -> None:
    """Add `names` to `state.shared_names` within the yearly limit. Only the fleet's signals are comparable."""
    fleet_names = {channel.name for channel in state.get_listings()}
    state.shared_names = [name for name in state.shared_names if name in fleet_names]
    state.shared_at_s = [at_s for at_s in state.shared_at_s if abs(now_s - at_s) < YEAR_S]
    for name in names:
        is_within_limit = len(state.shared_at_s) < MAX_SHARED_NAMES_PER_YEAR
        if is_within_limit and name in fleet_names and name not in state.shared_names:
            state.shared_names.append(name)
            state.shared_at_s.append(now_s)
