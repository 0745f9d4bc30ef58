"""Compares the chances that were given for tomorrow's risks with what happened."""

from collections.abc import Iterable, Iterator
from datetime import datetime, time, timedelta
from typing import Any, NamedTuple

import numpy as np

from fedgame_coordinator.simulation.scenario import BacktestSetup
from fedgame_edge.model.forecast import LIMIT_REACHED_SHARE, DayForecast, Risk
from fedgame_edge.timeseries.load_series import LoadSeries

BIN_COUNT = 5
RISK_DESCRIPTIONS = {  # by kind, in the order of the report
    "contract_limit": "passing the contract limit",
    "power": "passing the power of `--above`",
    "site_limit": "reaching the site limit",
    "month_peak": "passing the month's peak",
}


class RiskOutcome(NamedTuple):
    kind: str
    chance: float
    has_occurred: bool


def iter_outcomes(
    setup: BacktestSetup, demand: LoadSeries, day: DayForecast, risks: dict[str, Risk]
) -> Iterator[RiskOutcome]:
    """Yield nothing if `demand` has a gap on `day`, because the peak may lie in it."""
    end = datetime.combine(day.date + timedelta(days=1), time(), setup.calendar.zone)
    start_index, end_index = (
        -((demand.start_s - int(each.timestamp())) // demand.interval_s) for each in (day.start, end)
    )
    peak_kw = float(demand.kw[start_index:end_index].max())
    if not np.isnan(peak_kw):
        for kind, risk in risks.items():
            threshold_kw = risk.power_kw * (LIMIT_REACHED_SHARE if kind == "site_limit" else 1)
            yield RiskOutcome(kind, risk.chance, round(peak_kw, 3) > threshold_kw)


def compute_reliability(outcomes: Iterable[RiskOutcome], min_listed_chance: float) -> dict[str, Any]:
    """Return the results by kind of risk. A site is listed as at risk from `min_listed_chance` on."""
    by_kind: dict[str, list[RiskOutcome]] = {kind: [] for kind in RISK_DESCRIPTIONS}
    for outcome in outcomes:
        by_kind[outcome.kind].append(outcome)
    return {kind: _summarize_outcomes(each, min_listed_chance) for kind, each in by_kind.items() if each}


def _summarize_outcomes(outcomes: list[RiskOutcome], min_listed_chance: float) -> dict[str, Any]:
    chances = np.array([outcome.chance for outcome in outcomes])
    has_occurred = np.array([outcome.has_occurred for outcome in outcomes])
    is_listed = chances >= min_listed_chance
    bin_indices = np.minimum((chances * BIN_COUNT).astype(int), BIN_COUNT - 1)
    bins = []
    for index in range(BIN_COUNT):
        in_bin = bin_indices == index
        chance, frequency = (
            float(values[in_bin].mean()) if in_bin.any() else None for values in (chances, has_occurred)
        )
        bounds = {"from": index / BIN_COUNT, "to": (index + 1) / BIN_COUNT}
        bins.append(bounds | {"days": int(in_bin.sum()), "chance": chance, "frequency": frequency})
    return {
        "days": len(outcomes),
        "occurred": int(has_occurred.sum()),
        "listed_chance": min_listed_chance,
        "listed": int(is_listed.sum()),
        "listed_and_occurred": int((is_listed & has_occurred).sum()),
        "bins": bins,
    }
