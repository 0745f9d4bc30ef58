"""Baseline forecasts from the load at the same local time on earlier days.

Each reads only load before the origin. Those of BASELINES return [origins, leads, 3] in kW, with NaN where there is no
history.
"""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from fedgame_edge.model.array_ops import compute_nanmean
from fedgame_edge.schema.training import QUANTILE_LEVELS
from fedgame_edge.timeseries.calendar import Calendar
from fedgame_edge.timeseries.load_series import DAY_S, WEEK_S, LoadSeries
from fedgame_edge.training.dataset import Indices

PROFILE_DAYS = 56
_THURSDAY = 3  # the weekday of 1 January 1970; Monday is 0
_SATURDAY = 5

Quantiles = NDArray[np.float32]


def predict_last_week(load: LoadSeries, calendar: Calendar, origins: Indices, horizon: int) -> Quantiles:
    leads = np.arange(horizon)
    weeks_back = leads * load.interval_s // WEEK_S + 1
    time_index = _LocalTimeIndex(load, calendar, horizon)
    earlier_s = time_index.local_s[origins[:, None] + leads] - weeks_back * WEEK_S
    earlier_kw = time_index.get_load_kw(earlier_s, before=origins[:, None])
    return earlier_kw[..., None].repeat(len(QUANTILE_LEVELS), -1)


def predict_daily_profile(load: LoadSeries, calendar: Calendar, origins: Indices, horizon: int) -> Quantiles:
    """Return the quantiles of the same local time over PROFILE_DAYS, with weekdays and weekends kept separate."""
    return _summarize_similar_days(load, calendar, origins, horizon, _compute_quantiles)


def predict_daily_average(load: LoadSeries, calendar: Calendar, origins: Indices, horizon: int) -> NDArray[np.float32]:
    """Return [origins, leads, 1]: the mean of the values whose quantiles `predict_daily_profile` returns."""
    return _summarize_similar_days(load, calendar, origins, horizon, _compute_mean)


def _summarize_similar_days(
    load: LoadSeries,
    calendar: Calendar,
    origins: Indices,
    horizon: int,
    compute_statistics: Callable[[NDArray[np.float32]], NDArray[np.float32]],
) -> NDArray[np.float32]:
    time_index = _LocalTimeIndex(load, calendar, horizon)
    targets = origins[:, None] + np.arange(horizon)
    min_days_back = np.arange(horizon) * load.interval_s // DAY_S + 1
    parts_kw = []
    for days_back in np.unique(min_days_back):
        # Many forecasts share a target, so each target is computed once.
        leads = min_days_back == days_back
        unique_targets, inverse = np.unique(targets[:, leads], return_inverse=True)
        target_s = time_index.local_s[unique_targets, None]
        earlier_s = target_s - (days_back + np.arange(PROFILE_DAYS)) * DAY_S
        earliest_origin = unique_targets[:, None] - days_back * DAY_S // load.interval_s + 1
        earlier_kw = time_index.get_load_kw(earlier_s, before=earliest_origin)
        earlier_kw[_is_weekend(earlier_s) != _is_weekend(target_s)] = np.nan
        parts_kw.append(compute_statistics(earlier_kw)[inverse.reshape(len(origins), -1)])
    return np.concatenate(parts_kw, 1)


class _LocalTimeIndex:
    """Looks up load by local time, because charging follows local time across daylight saving changes."""

    def __init__(self, load: LoadSeries, calendar: Calendar, horizon: int) -> None:
        times_s = load.start_s + np.arange(len(load.kw) + horizon, dtype=np.int64) * load.interval_s
        self.local_s = times_s + calendar.get_offsets_s(times_s)
        self._monotonic_s = np.maximum.accumulate(self.local_s)
        self._load = load

    def get_load_kw(self, local_s: Indices, before: Indices) -> NDArray[np.float32]:
        """Return the load at `local_s`, or NaN before the first value and at indices from `before` on."""
        half_s = self._load.interval_s // 2
        index = np.searchsorted(self._monotonic_s, local_s - half_s)
        is_usable = (local_s + half_s > self.local_s[0]) & (index < before)
        return np.where(is_usable, self._load.kw.take(index, mode="clip"), np.float32("nan"))


def _is_weekend(local_s: Indices) -> NDArray[np.bool_]:
    return (local_s // DAY_S + _THURSDAY) % 7 >= _SATURDAY


def _compute_mean(values_kw: NDArray[np.float32]) -> NDArray[np.float32]:
    return np.asarray(compute_nanmean(np, values_kw)[:, None], np.float32)


def _compute_quantiles(values_kw: NDArray[np.float32]) -> Quantiles:
    """Return each row's quantiles, ignoring NaN. Equal to `np.nanquantile`, which is far slower."""
    sorted_kw = np.sort(values_kw)  # NaN sorts last
    last = np.maximum(np.count_nonzero(~np.isnan(sorted_kw), axis=-1, keepdims=True) - 1, 0)
    index = last * np.array(QUANTILE_LEVELS)
    below_kw = np.take_along_axis(sorted_kw, np.floor(index).astype(np.intp), -1)
    above_kw = np.take_along_axis(sorted_kw, np.ceil(index).astype(np.intp), -1)
    return np.asarray(below_kw + (above_kw - below_kw) * (index % 1), np.float32)


BASELINES: dict[str, Callable[[LoadSeries, Calendar, Indices, int], Quantiles]] = {
    "same time last week": predict_last_week,
    "daily profile": predict_daily_profile,
}
