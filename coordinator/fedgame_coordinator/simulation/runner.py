"""Backtests several methods in worker processes, and writes the output directory."""

import json
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack
from pathlib import Path
from typing import Any

import torch

from fedgame_coordinator.simulation.csv_writer import create_csv_files
from fedgame_coordinator.simulation.evaluation import evaluate_station
from fedgame_coordinator.simulation.in_memory_fleet import RoundDriver, SimulatedFleet
from fedgame_coordinator.simulation.reliability import compute_reliability
from fedgame_coordinator.simulation.report import build_report, render_report
from fedgame_coordinator.simulation.scenario import BacktestSetup
from fedgame_coordinator.simulation.summary import Report, StationResults
from fedgame_coordinator.simulation.total_backtest import TotalBacktest
from fedgame_coordinator.simulation.workers import start_workers
from fedgame_coordinator.totals.accumulator import MIN_LISTED_CHANCE
from fedgame_coordinator.util.torch_device import set_thread_count
from fedgame_edge.storage.output_files import write_output

ProgressBar = Callable[[str, int], AbstractContextManager[Callable[[], None]]]


def run_backtest(
    setup: BacktestSetup,
    compared_methods: Sequence[str],
    output_directory: Path,
    *,
    device: torch.device,
    show_progress: ProgressBar,
    power_kw: float | None = None,
    worker_count: int | None = None,
    cluster: str | None = None,
) -> Report:
    """Write the forecasts of the scenario's method, compare `compared_methods` with it, and return the report.

    `power_kw` is an additional threshold for `risks.csv`. `start_workers` describes `worker_count` and `cluster`.
    """
    setup = setup.apply_exclusions()
    methods = list(dict.fromkeys([setup.scenario.method, *compared_methods]))
    fleets = {method: SimulatedFleet(setup, method, device) for method in methods}
    set_thread_count(len(setup.loads), torch.get_num_threads())
    results: dict[str, StationResults] = defaultdict(dict)
    extra_results: dict[str, dict[str, Any]] = {"demand": {}, "flexibility": {}}
    fans_kw, daily_forecasts_kw, risk_outcomes = {}, {}, []
    with start_workers(setup, methods, worker_count, cluster) as runner, ExitStack() as stack:
        output_directory.mkdir(parents=True, exist_ok=True)
        csv_files = create_csv_files(setup, output_directory, stack)
        driver = RoundDriver(setup, fleets, runner)
        with show_progress("rounds   ", driver.count_expected_rounds()) as driver.on_round:
            driver.train_stations()
        with show_progress("forecasts", len(setup.loads)) as advance:
            for name, evaluation in runner.run_step(evaluate_station, dict.fromkeys(setup.loads, power_kw), 1):
                for file_name, rows in evaluation.csv_rows.items():
                    csv_files[file_name].write(rows)
                for label, result in evaluation.results.items():
                    results[label][name] = result | (
                        {"peers": fleets[label].get_peers(name)} if label in fleets else {}
                    )
                for key, result in evaluation.extra_results.items():
                    extra_results[key][name] = result
                fans_kw[name] = evaluation.fan_kw
                daily_forecasts_kw[name] = evaluation.daily_forecasts_kw
                risk_outcomes += evaluation.risk_outcomes
                advance()
    fleets[setup.scenario.method].log.write_files(output_directory)
    total = TotalBacktest(setup, daily_forecasts_kw)
    decisions = {"total": total.compute_scores(), "reliability": compute_reliability(risk_outcomes, MIN_LISTED_CHANCE)}
    report = build_report(setup, results, extra_results | decisions)
    texts = {
        "total.csv": total.format_csv(),
        "report.json": json.dumps(report) + "\n",
        "report.html": render_report(setup, report, fans_kw, total),
    }
    for file_name, text in texts.items():
        with write_output(output_directory / file_name) as path:
            path.write_text(text, "utf-8")
    return report
