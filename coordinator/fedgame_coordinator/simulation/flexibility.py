"""Backtests the flexibility forecast, and computes an upper bound on the saving from shifting the charging."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from fedgame_coordinator.simulation.baselines import predict_daily_profile
from fedgame_coordinator.simulation.csv_writer import CsvFormatter
from fedgame_coordinator.simulation.scores import ROUNDING_KW
from fedgame_coordinator.simulation.station_group import StationGroup
from fedgame_edge.model.flexibility import FlexibilityPrediction, predict_flexibility
from fedgame_edge.outputs.text_formatting import format_amount, format_count
from fedgame_edge.timeseries.load_series import LoadSeries
from fedgame_edge.timeseries.resampling import SLOT_S
from fedgame_edge.timeseries.sessions import (
    ChargingNeeds,
    Sessions,
    compute_actual_flexibility,
    estimate_full_power_kw,
    get_completed_needs,
    has_departures,
)
from fedgame_edge.timeseries.signal_series import Signal
from fedgame_edge.training.validation import compute_pinball_loss

ORIGIN_SPACING_S = 13 * 3600  # coprime with 24 hours, so the origins cover every time of day
PRICE_SIGNAL = "price"


def evaluate_flexibility(group: StationGroup, name: str, formatter: CsvFormatter) -> dict[str, Any] | None:
    """Return the results of a station that has sessions, or None if its departures are unknown."""
    sessions = group.scenario.sessions[name]
    # Cars leave after the load ends, and the scores need those departures.
    sessions = sessions.select_rows((sessions.plugged_in_s < group.grid.end_s) & (sessions.energy_kwh > 0))
    if not has_departures(sessions):
        return None
    forecasts = dict(_iter_forecasts(group, name))
    for origin, prediction in forecasts.items():
        formatter.add_flexibility(origin, prediction)
    power_kw = estimate_full_power_kw(sessions, np.zeros(len(sessions.is_open)), group.grid.end_s)
    needs = get_completed_needs(sessions, power_kw)
    needs = needs.select_rows(needs.arrival_s >= group.get_time_s(group.test_start))
    price = next((signal for signal in group.scenario.signals if signal.name == PRICE_SIGNAL), None)
    return {
        "scores": _score_forecasts(group, name, sessions, forecasts) if forecasts else None,
        "costs": compute_costs(needs, price) if price else None,
    }


def compute_costs(needs: ChargingNeeds, price: Signal) -> dict[str, float]:
    """Return the cost of charging from plug-in, and in each stay's cheapest slots, in kWh times the unit of `price`.

    A session is excluded if `price` is unknown during any part of it.
    """
    costs = {"earliest": 0.0, "cheapest": 0.0}
    for arrival_s, departure_s, energy_kwh, power_kw in zip(*needs, strict=True):
        end_s = max(departure_s, arrival_s + 3600 * energy_kwh / power_kw)
        edges_s = SLOT_S * np.arange(arrival_s // SLOT_S, np.ceil(end_s / SLOT_S) + 1, dtype=np.int64)
        prices = price.get_values_at(edges_s[:-1])
        if np.isnan(prices).any():
            continue
        capacity_kwh = np.diff(edges_s.clip(arrival_s, end_s)) * power_kw / 3600
        for schedule, order in (("earliest", np.arange(len(prices))), ("cheapest", np.argsort(prices))):
            charged_kwh = np.diff(np.minimum(capacity_kwh[order].cumsum(), energy_kwh), prepend=0)
            costs[schedule] += float(charged_kwh @ prices[order])
    return costs


def describe_flexibility(results: dict[str, Any]) -> list[str]:
    known = [result for result in results.values() if result]
    sentences = []
    if unknown_count := len(results) - len(known):
        sites = format_count(unknown_count, "site")
        sentences.append(f"Departures are unknown at {sites}, so no flexibility is given there.")
    if scores := [result["scores"] for result in known if result["scores"]]:
        actual, expected, error, profile_error = (
            format_amount(float(np.mean([each[key] for each in scores])))
            for key in ("actual_kwh", "expected_kwh", "qs_kwh", "profile_qs_kwh")
        )
        sentences.append(
            f"On average {actual} kWh of a site's charging could be deferred, and {expected} kWh was forecast. "
            f"The error is {error} kWh, and that of the daily profile is {profile_error} kWh."
        )
    costs = [result["costs"] for result in known if result["costs"]]
    if (earliest_cost := sum(each["earliest"] for each in costs)) > 0:
        saving = 1 - sum(each["cheapest"] for each in costs) / earliest_cost
        sentences.append(
            f"Shifting the charging would have saved at most {saving:.1%} of its cost at the signal {PRICE_SIGNAL}. "
            "That is an upper bound: it assumes known departures and prices, and no limit on the site's power."
        )
    return sentences


def _iter_forecasts(group: StationGroup, name: str) -> Iterator[tuple[int, FlexibilityPrediction]]:
    if not group.model.manifest.pretrained:  # flexibility is forecast by the base
        return
    learner = group.stations[name].core.learner
    offsets_s = (group.origins - group.origins[0]) * group.grid.interval_s
    for origin in group.origins[np.unique(offsets_s // ORIGIN_SPACING_S, return_index=True)[1]].tolist():
        if prediction := predict_flexibility(learner, *group.read_inputs(name, origin), group.get_time_s(origin)):
            yield origin, prediction


def _score_forecasts(
    group: StationGroup, name: str, sessions: Sessions, forecasts: dict[int, FlexibilityPrediction]
) -> dict[str, float | None] | None:
    """Score the deferrable energy. The profile reads its past values with hindsight, which favors the profile."""
    grid, origins = group.grid, np.array(list(forecasts))
    edges_s = grid.start_s + grid.interval_s * np.arange(len(grid.kw) + 1)
    deferrable_kwh = compute_actual_flexibility(sessions, edges_s)[2].astype(np.float32)
    deferrable_kwh[np.isnan(group.loads[name].kw) | (edges_s[:-1] < group.get_history_start_s(name))] = np.nan
    deferrable_kwh[edges_s[1:] > sessions.plugged_in_s[sessions.is_open > 0].min(initial=np.inf)] = np.nan
    series = LoadSeries(grid.start_s, grid.interval_s, deferrable_kwh)
    profile_kwh = predict_daily_profile(series, group.calendar, origins, group.horizon)
    actual_kwh = group.select_targets(deferrable_kwh, origins)
    is_known = ~np.isnan(actual_kwh + profile_kwh[..., 1])
    if not is_known.any():
        return None
    actual_kwh = actual_kwh[is_known]
    mean_kwh = np.stack([each.deferrable_kwh for each in forecasts.values()])[is_known]
    quantiles_kwh = np.stack([each.deferrable_quantiles_kwh for each in forecasts.values()])[is_known]
    is_p10_met = (actual_kwh + ROUNDING_KW >= quantiles_kwh[:, 0])[quantiles_kwh[:, 0] > ROUNDING_KW]
    return {
        "actual_kwh": float(actual_kwh.mean()),
        "expected_kwh": float(mean_kwh.mean()),
        "qs_kwh": float(compute_pinball_loss(quantiles_kwh, actual_kwh).mean()),
        "profile_qs_kwh": float(compute_pinball_loss(profile_kwh[is_known], actual_kwh).mean()),
        "p10_coverage": float(is_p10_met.mean()) if len(is_p10_met) else None,
    }
