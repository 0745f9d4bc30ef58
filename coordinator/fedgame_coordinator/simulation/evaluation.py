"""Forecasts one station's test days with each method, and scores those forecasts and the baselines."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedgame_coordinator.simulation.baselines import BASELINES
from fedgame_coordinator.simulation.csv_writer import CsvFormatter
from fedgame_coordinator.simulation.flexibility import evaluate_flexibility
from fedgame_coordinator.simulation.reliability import RiskOutcome, iter_outcomes
from fedgame_coordinator.simulation.scenario import BacktestSetup
from fedgame_coordinator.simulation.scores import EnergyAccumulator, ScoreAccumulator, compute_scale_kw
from fedgame_coordinator.simulation.station_group import StationGroup
from fedgame_coordinator.simulation.station_host import Groups
from fedgame_edge.model.postprocessing import Prediction
from fedgame_edge.schema.training import QUANTILE_LEVELS
from fedgame_edge.timeseries.load_series import DAY_S, LoadSeries
from fedgame_edge.training.dataset import Indices

FAN_DAYS = 7
MIN_FAN_INTERVALS = 84  # for intervals as long as a day
BATCH_TARGETS = 200_000  # bounds the baselines' memory

_DayForecasts = tuple[Indices, Prediction, Prediction]  # a test day's origins, and its forecasts of load and of demand


@dataclass
class StationEvaluation:
    """All fields but `results` describe the first method."""

    results: dict[str, dict[str, Any]]  # by method or baseline
    fan_kw: NDArray[np.float32]  # [intervals, 3] over the first test days
    csv_rows: dict[str, str]  # by file name
    daily_forecasts_kw: NDArray[np.float32]  # [daily origins, horizon, 4]: the mean, and then the quantiles
    risk_outcomes: list[RiskOutcome]
    extra_results: dict[str, Any]  # "demand" and "flexibility", where they apply


def evaluate_station(groups: Groups, name: str, power_kw: float | None) -> StationEvaluation:
    """`power_kw` is an additional threshold for `risks.csv`."""
    main = next(iter(groups.values()))
    # The methods advance day by day together, so that the model's cache needs to hold only a few days.
    iterators = (_iter_day_forecasts(group, name, with_demand=group is main) for group in groups.values())
    forecasts = dict(zip(groups, map(list, zip(*zip(*iterators, strict=True), strict=True)), strict=True))
    results = {method: _score_method(group, name, forecasts[method]) for method, group in groups.items()}

    main_forecasts = forecasts[main.scenario.method]
    formatter = CsvFormatter(main, name, power_kw)
    for day_forecasts in main_forecasts:
        formatter.add_forecasts(*day_forecasts)
    extra_results = {}
    if (demand_kw := main.estimate_actual_demand_kw(name)) is not None:
        extra_results["demand"] = _score_demand(main, demand_kw, main_forecasts)
    if name in main.scenario.sessions:
        extra_results["flexibility"] = evaluate_flexibility(main, name, formatter)
    actual_demand = main.loads[name] if demand_kw is None else replace(main.grid, kw=demand_kw)
    return StationEvaluation(
        results | score_baselines(main, name),
        _concatenate_forecasts(main, main_forecasts),
        formatter.get_rows(),
        *_evaluate_daily_origins(main, name, main_forecasts, actual_demand, power_kw),
        extra_results,
    )


def _evaluate_daily_origins(
    setup: BacktestSetup, name: str, forecasts: list[_DayForecasts], actual_demand: LoadSeries, power_kw: float | None
) -> tuple[NDArray[np.float32], list[RiskOutcome]]:
    """Return the forecasts of load at the daily origins, and the outcomes of their risks for the next day."""
    daily_origins = setup.select_daily_origins()
    forecasts_kw = []
    outcomes: list[RiskOutcome] = []
    for origins, load, demand in forecasts:
        for row in np.flatnonzero(np.isin(origins, daily_origins)).tolist():
            origin = int(origins[row])
            forecasts_kw.append(np.column_stack([load.mean_kw[row], load.quantiles_kw[row]]))
            tomorrow = setup.get_local_time(origin).date() + timedelta(days=1)
            days = [day for day in setup.build_days(name, load, demand, row) if day.date == tomorrow]
            for day, risks in zip(days, setup.compute_risks(name, origin, days, power_kw), strict=True):
                outcomes += iter_outcomes(setup, actual_demand, day, risks)
    return np.stack(forecasts_kw, dtype=np.float32), outcomes


def score_baselines(setup: BacktestSetup, name: str) -> dict[str, dict[str, Any]]:
    """Score each baseline on the same history as the station has."""
    load = setup.loads[name]
    history = load.slice_by_time(setup.get_history_start_s(name), load.end_s)
    visible = history.slice_by_time(load.start_s, load.end_s)  # padded with NaN, so that indices match `load`
    results = {}
    for label, baseline in BASELINES.items():
        accumulator = ScoreAccumulator.create_empty(setup.horizon)
        for origins in np.array_split(setup.origins, len(setup.origins) * setup.horizon // BATCH_TARGETS + 1):
            quantiles_kw = baseline(visible, setup.calendar, origins, setup.horizon)
            accumulator.add_forecasts(quantiles_kw, setup.get_actual_kw(name, origins))
        results[label] = _score_station(setup, name, accumulator)
    return results


def _iter_day_forecasts(group: StationGroup, name: str, with_demand: bool) -> Iterator[_DayForecasts]:
    for origins, load in group.iter_forecasts(name):
        yield origins, load, group.predict_demand(name, origins, load) if with_demand else load


def _score_method(group: StationGroup, name: str, forecasts: list[_DayForecasts]) -> dict[str, Any]:
    interval_s = group.grid.interval_s
    accumulator = ScoreAccumulator.create_empty(group.horizon)
    energy = EnergyAccumulator(min(group.horizon, DAY_S // interval_s), interval_s)
    for origins, prediction, _ in forecasts:
        actual_kw = group.get_actual_kw(name, origins)
        accumulator.add_forecasts(prediction.quantiles_kw, actual_kw)
        energy.add_forecasts(prediction.mean_kw, actual_kw)
    station = group.stations[name]
    progress = station.core.progress
    return _score_station(group, name, accumulator) | {
        "energy": energy.compute_scores(),
        "trust": round(station.core.learner.get_validation_result()[0], 3),
        "rounds": progress.upload_state.seq + progress.local_rounds,
        "bytes_up": station.bytes_up,
        "bytes_down": station.bytes_down,
    }


def _score_station(setup: BacktestSetup, name: str, accumulator: ScoreAccumulator) -> dict[str, Any]:
    load = setup.loads[name]
    scale, test_start_s = compute_scale_kw(load), load.end_s - setup.scenario.test_days * DAY_S
    return {
        "mean_kw": float(np.nanmean(load.kw, dtype=np.float64)) if load.count_known_days() else 0.0,
        "mean_absolute_kw": scale,
        "test_absolute_kw": compute_scale_kw(load.slice_by_time(test_start_s, load.end_s)),
        "scores": accumulator.compute_scores(scale),
        "by_lead": [accumulator.compute_scores(scale, lead) for lead in range(setup.horizon)],
    }


def count_fan_intervals(setup: BacktestSetup) -> int:
    return max(MIN_FAN_INTERVALS, FAN_DAYS * DAY_S // setup.grid.interval_s)


def _concatenate_forecasts(setup: BacktestSetup, forecasts: list[_DayForecasts]) -> NDArray[np.float32]:
    """Return consecutive non-overlapping forecasts from the first origin on, for the fan chart."""
    first = int(setup.origins[0])
    length = count_fan_intervals(setup)
    fan = np.full((min(length, len(setup.grid.kw) - first), len(QUANTILE_LEVELS)), np.nan, np.float32)
    end = 0
    for origins, prediction, _ in forecasts:
        for start, quantiles_kw in zip((origins - first).tolist(), prediction.quantiles_kw, strict=True):
            if end <= start < len(fan):
                end = start + setup.horizon
                fan[start:end] = quantiles_kw[: len(fan) - start]
    return fan


def _score_demand(
    setup: BacktestSetup, demand_kw: NDArray[np.float32], forecasts: list[_DayForecasts]
) -> dict[str, float] | None:
    accumulator = ScoreAccumulator.create_empty(setup.horizon)
    for origins, _, demand in forecasts:
        accumulator.add_forecasts(demand.quantiles_kw, setup.select_targets(demand_kw, origins))
    return accumulator.compute_scores(compute_scale_kw(replace(setup.grid, kw=demand_kw)))
