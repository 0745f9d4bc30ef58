"""Scores forecasts of tomorrow, made at each noon of an hourly fleet's test days."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from fedgame_coordinator.simulation.baselines import predict_daily_profile
from fedgame_coordinator.simulation.scores import ROUNDING_KW, compute_scale_kw
from fedgame_coordinator.totals.distribution import compute_total_forecast
from fedgame_edge.model.distribution import compute_exceedance_probabilities
from fedgame_edge.model.package import PEAK_LEVELS
from fedgame_edge.schema.training import QUANTILE_LEVELS
from fedgame_edge.timeseries.load_series import DAY_S
from fedgame_edge.training.validation import compute_pinball_loss

TOMORROW = slice(12, 36)  # the leads, from noon
BASELINE_DAYS_AGO = np.arange(2, 58)  # eight weeks of days that are complete at the origin
CONTRACT_LEVELS = (0.25, 0.5, 0.75, 0.9)  # a site's contract limits: these quantiles of its earlier daily peaks
CHANCE_BIN_COUNT = 5


class DayAheadScores(NamedTuple):
    scaled_qs: float
    profile_qs: float  # the same for the daily profile
    portfolio_error: float  # the hourly error of the stations' summed means, over their energy
    energy_bias: float
    kwh_loss_ratio: float  # the pinball loss of the day's energy, over that of similar past days' quantiles
    kwh_within_p90: float
    peak_loss_ratio: float
    peak_within_p90: float
    chance_bins: np.ndarray  # [CHANCE_BIN_COUNT, 3]: the count of chances, their sum, and the count of passed limits
    total_loss_ratio: float  # the pinball loss of the fleet's total, over that of the summed load's daily profile
    total_below_p10: float  # the share of intervals
    total_above_p90: float
    total_kwh_in_band: float  # the share of days whose total energy lies from its P10 to its P90


class _DailyScoreAccumulator:
    """Accumulates the scores of one daily output: energy or peak."""

    def __init__(self, aggregate):
        self._aggregate = aggregate
        self._loss = 0.0
        self._baseline_loss = 0.0
        self._covered = []

    def add(self, load, start, quantiles):
        """`start` is the index of the day's first hour."""
        past = start - 24 * BASELINE_DAYS_AGO
        similar = past[(past >= 0) & (_is_weekend(load, past) == _is_weekend(load, start))]
        baseline = np.quantile(
            self._aggregate(load.kw[similar[:, None] + np.arange(24)], axis=1), QUANTILE_LEVELS, method="weibull"
        )
        actual = np.asarray(self._aggregate(load.kw[start : start + 24]))
        scale = compute_scale_kw(load)
        self._loss += float(compute_pinball_loss(quantiles, actual).mean()) / scale
        self._baseline_loss += float(compute_pinball_loss(baseline, actual).mean()) / scale
        self._covered.append(actual <= quantiles[-1] + ROUNDING_KW)

    def get_scores(self):
        return self._loss / self._baseline_loss, float(np.mean(self._covered))


def _bin_contract_chances(load, starts, peaks_kw):
    """Return `chance_bins` for the days from `starts`. The limits depend only on load before the first forecast."""

    def compute_peaks_kw(day_starts):
        return load.kw[day_starts[:, None] + np.arange(24)].max(1)

    past = starts[0] - 24 * BASELINE_DAYS_AGO
    limits_kw = np.quantile(compute_peaks_kw(past[past >= 0]), CONTRACT_LEVELS)
    limits_kw = limits_kw[limits_kw > 0]
    chances = compute_exceedance_probabilities(np, peaks_kw[:, None], limits_kw[:, None]).ravel()
    is_passed = (compute_peaks_kw(starts)[:, None] > limits_kw).ravel()
    bins = np.minimum(chances * CHANCE_BIN_COUNT, CHANCE_BIN_COUNT - 1).astype(int)
    return np.transpose([np.bincount(bins, weights, CHANCE_BIN_COUNT) for weights in (None, chances, is_passed)])


def _is_weekend(load, index):
    return ((load.start_s + index * 3600) // DAY_S + 3) % 7 >= 5


def _score_total(backtest, origins, mean_kw, quantiles_kw, quantiles_kwh):
    """`mean_kw` is [stations, origins, hours], `quantiles_kw` adds the levels, and `quantiles_kwh` has no hours."""
    totals = [
        compute_total_forecast(mean_kw[:, day], quantiles_kw[:, day], 3600, quantiles_kwh[:, day])
        for day in range(len(origins))
    ]
    total_kw, total_kwh = (
        np.array([each.quantiles_kw for each in totals]),
        np.array([each.quantiles_kwh for each in totals]),
    )
    load = replace(backtest.grid, kw=sum(each.kw for each in backtest.loads.values()))
    actual_kw = backtest.select_targets(load.kw, origins)[:, TOMORROW]
    profile_kw = predict_daily_profile(load, backtest.calendar, origins, TOMORROW.stop)[:, TOMORROW]
    return (
        float(compute_pinball_loss(total_kw, actual_kw).mean() / compute_pinball_loss(profile_kw, actual_kw).mean()),
        float(np.mean(actual_kw < total_kw[..., 0] - ROUNDING_KW)),
        float(np.mean(actual_kw > total_kw[..., -1] + ROUNDING_KW)),
        float(np.mean((total_kwh[:, 0] <= actual_kw.sum(1)) & (actual_kw.sum(1) <= total_kwh[:, -1]))),
    )


def score_day_ahead(backtest):
    """`backtest` has its origins at noon, and a horizon of 36 hours or more."""
    origins = backtest.origins[backtest.origins + TOMORROW.stop <= len(backtest.grid.kw)]
    peak_levels = [PEAK_LEVELS.index(level) for level in QUANTILE_LEVELS]
    energy = _DailyScoreAccumulator(np.sum)
    peak = _DailyScoreAccumulator(np.max)
    scaled_qs = []
    profile_qs = []
    total_error_kw = 0
    total_kwh = 0
    chance_bins = 0
    means_kw, bands_kw, bands_kwh = [], [], []
    for name, load in backtest.loads.items():
        predictions = [prediction for _, prediction in backtest.iter_forecasts(name)][: len(origins)]
        actual_kw = backtest.get_actual_kw(name, origins)[:, TOMORROW]
        quantiles_kw = np.concatenate([result.quantiles_kw[:, TOMORROW] for result in predictions])
        profile_kw = predict_daily_profile(load, backtest.calendar, origins, TOMORROW.stop)[:, TOMORROW]
        scaled_qs.append(compute_pinball_loss(quantiles_kw, actual_kw).mean() / compute_scale_kw(load))
        profile_qs.append(compute_pinball_loss(profile_kw, actual_kw).mean() / compute_scale_kw(load))
        means_kw.append(np.concatenate([result.mean_kw[:, TOMORROW] for result in predictions]))
        bands_kw.append(quantiles_kw)
        bands_kwh.append(np.concatenate([result.day_quantiles_kwh[:, 1] for result in predictions]))
        total_error_kw += means_kw[-1] - actual_kw
        total_kwh += np.abs(actual_kw).sum()
        peaks_kw = np.concatenate([result.day_peak_kw[:, 1] for result in predictions])
        chance_bins += _bin_contract_chances(load, origins + TOMORROW.start, peaks_kw)
        for start, prediction in zip(origins + TOMORROW.start, predictions, strict=True):
            energy.add(load, start, prediction.day_quantiles_kwh[0, 1])
            peak.add(load, start, prediction.day_peak_kw[0, 1, peak_levels])
    return DayAheadScores(
        float(np.mean(scaled_qs)),
        float(np.mean(profile_qs)),
        float(np.abs(total_error_kw).sum() / total_kwh),
        float(total_error_kw.sum() / total_kwh),
        *energy.get_scores(),
        *peak.get_scores(),
        chance_bins,
        *_score_total(backtest, origins, np.array(means_kw), np.array(bands_kw), np.array(bands_kwh)),
    )
