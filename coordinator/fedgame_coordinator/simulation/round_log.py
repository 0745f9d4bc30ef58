"""Records the losses and the attention of a backtest's rounds, and writes them as CSV."""

from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from fedgame_coordinator.aggregators.interface import AggregationResult, Deltas
from fedgame_coordinator.simulation.station_host import RoundLosses
from fedgame_edge.outputs import escape_csv_cell
from fedgame_edge.storage.output_files import write_output

LOSS_COLUMNS = ("round", "station", "training_loss", "held_out_loss_ratio", "aggregator_loss")


class RoundLog:
    def __init__(self, names: Iterable[str]) -> None:
        self._columns = {name: column for column, name in enumerate(names)}
        self._attention: dict[str, NDArray[np.float32]] = {}  # by station: its row in its last round
        self._aggregator_loss: float | None = None
        self._rounds: list[tuple[dict[str, RoundLosses], float | None]] = []

    def record_aggregation(self, deltas: Deltas, result: AggregationResult) -> None:
        self._aggregator_loss = None if result.loss is None else result.loss.item()
        if result.attention is not None:
            attention = np.zeros((len(deltas.waiting), len(self._columns)), np.float32)
            attention[:, [self._columns[name] for name in deltas.names]] = result.attention.cpu().numpy()
            for row, shares in zip(deltas.waiting.tolist(), attention, strict=True):
                self._attention[deltas.names[row]] = shares.copy()  # a view would keep the whole array in memory

    def record_losses(self, losses: dict[str, RoundLosses]) -> None:
        """End a round. `losses` is by station, for those that took part."""
        self._rounds.append((losses, self._aggregator_loss))
        self._aggregator_loss = None

    def write_files(self, output_directory: Path) -> None:
        """A file with no rows still replaces that of an earlier run."""
        names = list(self._columns)
        attention_rows = ([name, *self._attention[name].tolist()] for name in names if name in self._attention)
        _write_csv(output_directory / "attention.csv", ["station", *names], attention_rows)
        loss_rows = (
            [number, name, *losses[name], aggregator_loss]
            for number, (losses, aggregator_loss) in enumerate(self._rounds, 1)
            for name in names
            if name in losses
        )
        _write_csv(output_directory / "losses.csv", LOSS_COLUMNS, loss_rows)


def _write_csv(path: Path, header: Sequence[str], rows: Iterable[Sequence[str | float | None]]) -> None:
    with write_output(path) as temporary_path, temporary_path.open("w", encoding="utf-8", newline="") as file:
        file.write(",".join(map(escape_csv_cell, header)) + "\n")
        file.writelines(",".join(map(_format_cell, row)) + "\n" for row in rows)


def _format_cell(value: str | float | None) -> str:
    return escape_csv_cell(value) if isinstance(value, str) else "" if value is None else f"{value:.6g}"
