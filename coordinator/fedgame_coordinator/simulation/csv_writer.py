"""Writes a backtest's CSV files, without rows after the end of the load."""

from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path
from typing import TextIO

import numpy as np

from fedgame_coordinator.simulation.scenario import BacktestSetup
from fedgame_edge.model.flexibility import FlexibilityPrediction
from fedgame_edge.model.postprocessing import Prediction
from fedgame_edge.outputs import escape_csv_cell
from fedgame_edge.outputs.formats import (
    DAY_COLUMNS,
    FLEXIBILITY_COLUMNS,
    INTERVAL_COLUMNS,
    RISK_COLUMNS,
    get_day_values,
)
from fedgame_edge.storage.output_files import write_output
from fedgame_edge.training.dataset import Indices

_COLUMNS = {  # after `station` and `origin`
    "forecasts.csv": ("time", *INTERVAL_COLUMNS),
    "days.csv": ("date", *DAY_COLUMNS),
    "risks.csv": ("date", "risk", *RISK_COLUMNS),
    "flexibility.csv": ("time", *FLEXIBILITY_COLUMNS),
}


def create_csv_files(setup: BacktestSetup, output_directory: Path, stack: ExitStack) -> dict[str, TextIO]:
    """Return the files for the rows of `CsvFormatter` by name, with their headers written. `stack` closes them."""
    files: dict[str, TextIO] = {}
    for name, columns in _COLUMNS.items():
        if name != "flexibility.csv" or setup.scenario.sessions:
            path = stack.enter_context(write_output(output_directory / name))
            files[name] = stack.enter_context(path.open("w", encoding="utf-8", newline=""))
            files[name].write(",".join(["station", "origin", *columns]) + "\n")
    return files


class CsvFormatter:
    """Formats one station's rows."""

    def __init__(self, setup: BacktestSetup, name: str, power_kw: float | None) -> None:
        """`power_kw` is an additional threshold for `risks.csv`."""
        self._setup = setup
        self._name = name
        self._power_kw = power_kw
        self._rows: dict[str, list[str]] = defaultdict(list)
        self._first_origin = int(setup.origins[0])
        self._times = [
            setup.get_local_time(index).isoformat() for index in range(self._first_origin, len(setup.grid.kw))
        ]
        self._row_templates = [timestamp + ",%.3f" * len(INTERVAL_COLUMNS) + "\n" for timestamp in self._times]

    def add_forecasts(self, origins: Indices, prediction: Prediction, demand: Prediction) -> None:
        values_kw = np.concatenate([prediction.quantiles_kw, prediction.mean_kw[..., None]], -1).round(3) + 0  # no -0
        station = escape_csv_cell(self._name)
        for row, origin in enumerate(origins.tolist()):
            offset = origin - self._first_origin
            prefix = f"{station},{self._times[offset]},"
            # Format a whole forecast in one call: a call per row would dominate the backtest's run time.
            templates = self._row_templates[offset : offset + self._setup.horizon]
            template = prefix.replace("%", "%%").join(["", *templates])
            self._rows["forecasts.csv"].append(template % tuple(values_kw[row, : len(templates)].ravel().tolist()))
            self._add_days(prefix, origin, prediction, demand, row)

    def add_flexibility(self, origin: int, prediction: FlexibilityPrediction) -> None:
        means = prediction.earliest_kw, prediction.latest_kw, prediction.deferrable_kwh
        rows = np.column_stack([*means, prediction.deferrable_quantiles_kwh]).round(3) + 0
        times = self._times[origin - self._first_origin :]
        prefix = f"{escape_csv_cell(self._name)},{times[0]},"
        for timestamp, values in zip(times, rows.tolist(), strict=False):
            self._rows["flexibility.csv"].append(f"{prefix}{timestamp},{','.join(map(str, values))}\n")

    def get_rows(self) -> dict[str, str]:
        """Return the text to append to each file, by file name."""
        return {file_name: "".join(rows) for file_name, rows in self._rows.items()}

    def _add_days(self, prefix: str, origin: int, prediction: Prediction, demand: Prediction, row: int) -> None:
        days = self._setup.build_days(self._name, prediction, demand, row)
        for day, risks in zip(days, self._setup.compute_risks(self._name, origin, days, self._power_kw), strict=True):
            self._rows["days.csv"].append(f"{prefix}{day.date},{','.join(map(str, get_day_values(day)))}\n")
            for kind, risk in risks.items():
                self._rows["risks.csv"].append(f"{prefix}{day.date},{kind},{','.join(map(str, risk))}\n")
