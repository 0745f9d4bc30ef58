"""Builds a backtest's report, and renders it as one self-contained HTML file."""

from datetime import date
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedgame_coordinator.aggregators.method_loader import find_unused_settings, list_settings, load_method
from fedgame_coordinator.simulation.evaluation import count_fan_intervals
from fedgame_coordinator.simulation.reliability import RISK_DESCRIPTIONS
from fedgame_coordinator.simulation.scenario import STANDALONE_METHODS, BacktestSetup
from fedgame_coordinator.simulation.scores import average_scores
from fedgame_coordinator.simulation.summary import (
    Report,
    StationResults,
    compute_error_shares,
    compute_gain,
    summarize_report,
)
from fedgame_coordinator.simulation.total_backtest import TotalBacktest
from fedgame_coordinator.web.rendering import TEMPLATE_DIRECTORY, build_peer_graph
from fedgame_edge.outputs.rendering import Chart, Scale, Tick, Values, create_environment

LEAD_TICKS = 4
MAX_DAY_LABELS = 8
METHOD_DESCRIPTIONS = {
    "game": "Federated: each site learns most from similar sites. This is the default method.",
    "local": "Standalone: each site trains only on its own load.",
    "base": "Standalone: the shipped model, which reads the site's load but is not trained on it.",
    "fedavg": "Federated: every site receives the average of all sites' weights.",
    "fedprox": "Like fedavg, with a penalty that keeps each site's weights close to the average.",
    "pfedme": "Federated: each site keeps its own weights, with a penalty for their distance from the average.",
    "graphsage": "Federated: each site mixes its weights with the average of its nearest neighbors.",
    "gat": "Federated: each site mixes its weights with the other sites', by a learned attention.",
    "same time last week": "No model: the load of seven days earlier.",
    "daily profile": "No model: the load at the same time on the last eight weeks' weekdays, or on their weekends.",
}


def build_report(
    setup: BacktestSetup, results: dict[str, StationResults], extra_results: dict[str, dict[str, Any]]
) -> Report:
    """`results` are by method or baseline, the scenario's method first. `extra_results` are added as they are."""
    scenario = setup.scenario
    compared = {label: _average_stations(stations) | {"stations": stations} for label, stations in results.items()}
    report = {
        "method": scenario.method,
        "recipe": setup.package.manifest.recipe,
        "model": setup.package.id.hex()[:12],
        "interval_min": setup.grid.interval_s / 60,
        "horizon": setup.horizon,
        "test_days": scenario.test_days,
        "first_origin": setup.get_local_time(int(setup.origins[0])).isoformat(),
        "origins": len(setup.origins),
        "seed": scenario.seed,
        "settings": _list_settings(setup),
        "history_days": scenario.history_days,
        "newcomers": [name for name in scenario.newcomers if name in setup.loads],
        "excluded": list(dict.fromkeys(scenario.excluded)),
        "without_readings": [name for name in setup.loads if not setup.has_test_load(name)],
        **compared.pop(scenario.method),
        **extra_results,
        "compared": compared,
    }
    return {"summary": summarize_report(report), **report}


def _list_settings(setup: BacktestSetup) -> dict[str, Any]:
    scenario = setup.scenario
    method_settings = {}
    if scenario.method not in STANDALONE_METHODS:
        method = load_method(scenario.method, scenario.method_overrides)
        unused = find_unused_settings(method, setup.package.manifest.pretrained)
        method_settings = {key: value for key, value in list_settings(method).items() if key not in unused}
    return {
        "max_rounds": scenario.policy.quick_rounds,
        "local_steps": scenario.plan.steps,
        "learning_rate": scenario.plan.learning_rate or setup.package.manifest.learning_rate,
        "min_upload_days": scenario.policy.min_active_days,
        "method": method_settings,
    }


def _average_stations(stations: StationResults) -> dict[str, Any]:
    by_lead = zip(*(station["by_lead"] for station in stations.values()), strict=True)
    return {
        "scores": average_scores(station["scores"] for station in stations.values()),
        "by_lead": list(map(average_scores, by_lead)),
    }


def render_report(
    setup: BacktestSetup, report: Report, fans_kw: dict[str, NDArray[np.float32]], total: TotalBacktest
) -> str:
    methods = {report["method"]: report, **report["compared"]}
    environment = create_environment(Path(__file__).parent / "templates", TEMPLATE_DIRECTORY)
    return environment.get_template("report.html").render(
        report=report,
        scenario=setup.scenario,
        methods=methods,
        descriptions=METHOD_DESCRIPTIONS,
        gain=compute_gain,
        lead_charts=_build_lead_charts(methods, report["interval_min"]),
        fans={
            name: _build_fan_chart(setup, int(setup.origins[0]), setup.loads[name].kw, fan)
            for name, fan in fans_kw.items()
        },
        total_chart=_build_total_chart(setup, total),
        reliability_charts={
            kind: _build_reliability_chart(each["bins"]) for kind, each in report["reliability"].items()
        },
        risk_descriptions=RISK_DESCRIPTIONS,
        error_shares=compute_error_shares(report["stations"]),
        graph=build_peer_graph({name: station["peers"] for name, station in report["stations"].items()}),
    )


def _build_lead_charts(methods: dict[str, Any], interval_min: float) -> dict[str, Chart]:
    """Return one chart per method, on a common scale. In a single chart, close lines would hide each other."""
    errors_kw = {
        label: np.array([scores["qs_kw"] if scores else np.nan for scores in method["by_lead"]])
        for label, method in methods.items()
    }
    main_error_kw = next(iter(errors_kw.values()))
    scale = Scale.fit_values(*errors_kw.values(), min_span=0.01)
    lead_count = len(main_error_kw)
    labeled = range(lead_count, 0, -max(1, lead_count // LEAD_TICKS))
    ticks = [Tick((lead - 0.5) / lead_count, f"{lead * interval_min / 60:.3g} h") for lead in labeled]
    main_band = scale.draw_band(0 * main_error_kw, main_error_kw, "band")
    return {
        label: Chart(f"The error of {label}", scale, " kW", [main_band, scale.draw_line(kw, "expected")], ticks)
        for label, kw in errors_kw.items()
    }


def _build_reliability_chart(bins: list[dict[str, Any]]) -> Chart:
    chance, frequency = (100 * np.array([each[key] for each in bins], float) for key in ("chance", "frequency"))
    scale = Scale(0, 100, 20)
    paths = [scale.draw_bars(frequency, "band"), scale.draw_line(chance, "expected")]
    ticks = [Tick(index / len(bins), f"{index / len(bins):.0%}") for index in range(len(bins) + 1)]
    return Chart("The chance that was given, and how often it happened", scale, "%", paths, ticks)


def _build_total_chart(setup: BacktestSetup, total: TotalBacktest) -> Chart | None:
    quantiles_kw = total.get_day_ahead_quantiles()
    known = np.flatnonzero(~np.isnan(quantiles_kw[:, 0])).tolist()
    if not known:
        return None
    fan_kw = quantiles_kw[known[0] : known[-1] + 1][: count_fan_intervals(setup)]
    return _build_fan_chart(setup, known[0], total.actual_kw, fan_kw)


def _build_fan_chart(setup: BacktestSetup, first: int, load_kw: Values, fan: Values) -> Chart:
    """`fan` is [intervals, 3], from the index `first` of `load_kw` on."""
    actual_kw = load_kw[first : first + len(fan)]
    low_kw, median_kw, high_kw = fan.T
    scale = Scale.fit_values(fan, actual_kw)
    paths = [
        scale.draw_band(low_kw, high_kw, "band"),
        scale.draw_line(median_kw, "expected"),
        scale.draw_line(actual_kw, "measured"),
    ]
    day_starts: dict[date, Tick] = {}
    for index in range(len(fan)):
        day = setup.get_local_time(first + index).date()
        day_starts.setdefault(day, Tick(index / len(fan), f"{day:%a} {day.day} {day:%b}"))
    labeled = list(day_starts.values())[:: (len(day_starts) - 1) // MAX_DAY_LABELS + 1]
    return Chart("The forecast and the load", scale, " kW", paths, day_starts=labeled)
