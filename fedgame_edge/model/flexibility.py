"""Forecasts demand and flexibility, by running a predictor on the series that sessions and limits give."""

import copy
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fedgame_edge.model.package import SIGNAL_HOURS_AHEAD
from fedgame_edge.model.postprocessing import Prediction
from fedgame_edge.model.predictor import Predictor
from fedgame_edge.model.preprocessing import LatestReadings
from fedgame_edge.schema.training import QUANTILE_LEVELS
from fedgame_edge.timeseries.calendar import Calendar
from fedgame_edge.timeseries.demand import (
    convert_mask_to_spans,
    estimate_demand,
    find_censored_intervals,
    rescale_before_fall,
)
from fedgame_edge.timeseries.load_series import DAY_S, WEEK_S, LoadSeries
from fedgame_edge.timeseries.resampling import Floats
from fedgame_edge.timeseries.sessions import (
    SCENARIO_COUNT,
    ChargingNeeds,
    LimitPeriods,
    Sessions,
    compute_flexibility_series,
    compute_throttled_s,
    estimate_full_power_kw,
    get_completed_needs,
    has_departures,
    is_day_off,
    remove_unmet_slack,
    sample_open_needs,
)

_SCENARIO_DECAY_S = 6 * 3600  # the lead over which the weight moves from the scenarios to the model
_MIN_SCENARIO_WEIGHT = 0.4
_QUANTILE_FACTORS = (0.9, 0.92, 1.05)  # the scenarios omit the error in each car's power, so their band is too narrow
_P10_MARGIN = 0.02  # of the band's width. Otherwise the average is above 0 where only one source excludes an idle site
_SCENARIO_DAYS = 56  # the past days whose arrivals are sampled
_MAX_SESSION_GAP_S = 4 * DAY_S  # after this time with the usual load and no session, sessions are no longer reported


class FlexibilityPrediction(NamedTuple):
    time_s: NDArray[np.int64]  # [horizon]: each interval's start
    earliest_kw: Floats  # the mean
    latest_kw: Floats  # the mean
    deferrable_kwh: Floats  # the mean, at the interval's end
    deferrable_quantiles_kwh: Floats  # [horizon, 3]: P10, P50 and P90


def predict_demand(
    predictor: Predictor,
    history: LoadSeries,
    sessions: Sessions,
    limits: LimitPeriods,
    now_s: int,
    fresh: LatestReadings | None = None,
    signal_hours_ahead: NDArray[np.int64] | int = SIGNAL_HOURS_AHEAD,
    load_prediction: Prediction | None = None,
) -> Prediction:
    """Return the forecast of demand at `now_s`, as one row. Nothing after `now_s` is read.

    `load_prediction` is the forecast of load at `now_s`. It is returned itself if no limit affects it or `history`.
    """
    history = _truncate_history(history, now_s)
    demand = estimate_demand(history, sessions, limits)
    if load_prediction and demand is history and not np.isfinite(load_prediction.applied_limit_kw).any():
        return load_prediction
    if not np.array_equal(demand.kw[-1:], history.kw[-1:], equal_nan=True):
        fresh = None  # the site is throttled now, so its readings are not demand
    has_declared_change = any(change.from_s > history.start_s for change in predictor.site_parameters.capacity_changes)
    if demand is not history and not has_declared_change:
        demand = rescale_before_fall(demand)
    unlimited = copy.copy(predictor)  # a declared site limit does not clip demand
    unlimited.site_parameters = replace(predictor.site_parameters, limit_kw=None)
    return unlimited.predict_load(demand, np.array([now_s]), fresh, signal_hours_ahead)


def predict_flexibility(
    predictor: Predictor, history: LoadSeries, sessions: Sessions, limits: LimitPeriods, now_s: int
) -> FlexibilityPrediction | None:
    """Return the forecast at `now_s`, or None if departures are unknown. Nothing after `now_s` is read.

    `history` is the load. It shows when the site was throttled, and when nothing was recorded.
    """
    sessions = sessions.truncate_sessions(now_s)
    if not has_departures(sessions):
        return None
    history = _truncate_history(history, now_s)
    throttled = convert_mask_to_spans(history, find_censored_intervals(history, sessions, limits))
    throttled_s = compute_throttled_s(sessions, throttled, now_s)
    power_kw = estimate_full_power_kw(sessions, throttled_s, now_s)
    sessions = remove_unmet_slack(sessions, throttled_s, power_kw)
    completed = get_completed_needs(sessions, power_kw)
    open_samples = sample_open_needs(sessions, power_kw, now_s, predictor.calendar)

    manifest = predictor.model.manifest
    interval_s = manifest.interval_s
    origin_s = predictor.calendar.floor_time(now_s, interval_s)
    record_end_s = _find_record_end_s(history, sessions, now_s)
    record_start_s = max(sessions.plugged_in_s.min(), record_end_s - manifest.lookback_s)
    past_edges_s = origin_s + interval_s * np.arange(min(int(record_start_s - origin_s) // interval_s, -1), 1)
    all_samples = ChargingNeeds(*map(np.ravel, open_samples))  # as one scenario, which needs far less memory
    past_kwh = completed.compute_cumulative_kwh(past_edges_s)
    past_kwh += all_samples.compute_cumulative_kwh(past_edges_s) / SCENARIO_COUNT
    past = compute_flexibility_series(past_kwh, interval_s).astype(np.float32)
    past[:, _find_gaps(history, past_edges_s[:-1]) | (past_edges_s[:-1] > record_end_s)] = np.nan
    past_series = [LoadSeries(int(past_edges_s[0]), interval_s, values) for values in past]

    # The head and the signals were fitted to load, so the base forecasts these series.
    base = Predictor(predictor.model, predictor.calendar)
    base.site_parameters, base.horizon = replace(predictor.site_parameters, limit_kw=None), predictor.horizon
    predictions = [base.predict_load(series, np.array([origin_s])) for series in past_series]

    edges_s = origin_s + interval_s * np.arange(predictor.horizon + 1)
    scenarios_kwh = completed.compute_cumulative_kwh(edges_s)[:, None] + open_samples.compute_cumulative_kwh(edges_s)
    scenarios_kwh += _sample_arrivals_kwh(completed, past_series[0], now_s, edges_s, predictor.calendar)
    return _blend_forecasts(predictions, compute_flexibility_series(scenarios_kwh, interval_s), edges_s[:-1])


def _blend_forecasts(
    predictions: list[Prediction], scenarios: Floats, time_s: NDArray[np.int64]
) -> FlexibilityPrediction:
    """Average the model's forecasts of the three series with `scenarios` [3, SCENARIO_COUNT, horizon]."""
    weight = _MIN_SCENARIO_WEIGHT + (1 - _MIN_SCENARIO_WEIGHT) * np.exp((time_s[0] - time_s) / _SCENARIO_DECAY_S)
    means = (1 - weight) * np.stack([prediction.mean_kw[0] for prediction in predictions]) + weight * scenarios.mean(1)
    quantiles_kwh = (1 - weight) * predictions[2].quantiles_kw[0].T
    quantiles_kwh += weight * np.quantile(scenarios[2], QUANTILE_LEVELS, axis=0)
    quantiles_kwh *= np.reshape(_QUANTILE_FACTORS, (-1, 1))
    quantiles_kwh[0] = np.maximum(0, quantiles_kwh[0] - _P10_MARGIN * (quantiles_kwh[2] - quantiles_kwh[0]))
    return FlexibilityPrediction(time_s, means[0], means[1], means[2], quantiles_kwh.T)


def _sample_arrivals_kwh(
    completed: ChargingNeeds, record: LoadSeries, now_s: int, edges_s: NDArray[np.int64], calendar: Calendar
) -> Floats:
    """Return [2, SCENARIO_COUNT, edges]: the cumulative energy of the cars that arrive after `now_s`.

    In each scenario, each date has the arrivals of a past date of its type on which `record` has no gap.
    """
    offset_s = calendar.get_offset_s(now_s)
    today, last_date = (now_s + offset_s) // DAY_S, (int(edges_s[-1]) + offset_s) // DAY_S
    past_dates = np.arange((record.start_s + offset_s) // DAY_S, today)
    midnights_s = past_dates * DAY_S - calendar.get_offsets_s(past_dates * DAY_S + DAY_S // 2 - offset_s)
    indices = (midnights_s[:, None] + np.arange(0, DAY_S, 3600) - record.start_s) // record.interval_s
    is_recorded = ~np.isnan(record.kw.take(indices, mode="clip")).any(1)
    past_dates, midnights_s = past_dates[is_recorded][-_SCENARIO_DAYS:], midnights_s[is_recorded][-_SCENARIO_DAYS:]
    cumulative_kwh = np.zeros((2, SCENARIO_COUNT, len(edges_s)))
    for date in range(today, last_date + 1) if len(past_dates) else ():
        is_day_offs = is_day_off(np.append(past_dates, date).astype(np.float64), calendar)
        is_similar = is_day_offs[:-1] == is_day_offs[-1]
        similar_s = midnights_s[is_similar] if is_similar.any() else midnights_s
        date_s = date * DAY_S - offset_s
        days_kwh = []
        for midnight_s in similar_s[::-1]:
            time_of_day_s = completed.arrival_s - midnight_s
            arrivals = completed.select_rows((time_of_day_s >= max(now_s - date_s, 0)) & (time_of_day_s < DAY_S))
            days_kwh.append(arrivals.compute_cumulative_kwh(edges_s + midnight_s - date_s))
        order = np.random.default_rng([SCENARIO_COUNT, date - today]).permutation(SCENARIO_COUNT)
        cumulative_kwh += np.stack(days_kwh, 1)[:, order % len(days_kwh)]
    return cumulative_kwh


def _find_record_end_s(history: LoadSeries, sessions: Sessions, now_s: int) -> float:
    """Return the time up to which the lack of a session means that no car came."""
    last_s = now_s if sessions.is_open.any() else float(np.nanmax([sessions.plugged_in_s, sessions.unplugged_s]))
    known = history.trim_gaps()
    if not len(known.kw):
        return now_s if now_s - last_s < WEEK_S else last_s
    later_kw = known.kw[max(0, int(last_s - known.start_s) // known.interval_s) :]
    if known.end_s - last_s > _MAX_SESSION_GAP_S and 2 * np.nanmean(later_kw) > np.nanmean(known.kw):
        return last_s
    return max(last_s, known.end_s)


def _find_gaps(history: LoadSeries, times_s: NDArray[np.int64]) -> NDArray[np.bool_]:
    """Return whether each of `times_s` lies in a gap between two known intervals of `history`."""
    known = history.trim_gaps()
    is_gap = np.append(np.isnan(known.kw), False)
    return np.asarray(is_gap.take((times_s - known.start_s) // known.interval_s, mode="clip"))


def _truncate_history(history: LoadSeries, now_s: int) -> LoadSeries:
    return replace(history, kw=history.kw[: max(0, (now_s - history.start_s) // history.interval_s)])
