"""The long-running station process, which `run` and `join` exec after setup. It imports no Typer, to save memory.

Usage: `python -m fedgame_cli.station_process STATE ROUNDS`, where an empty ROUNDS means no limit.
"""

import signal
import sys
from pathlib import Path

from fedgame_cli.process_setup import run_command
from fedgame_edge.station import Station
from fedgame_edge.util import heap


def _run_station(state_directory: Path, round_count: int | None) -> None:
    heap.configure_allocator()
    with Station(state_directory) as station:
        for signal_number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(signal_number, lambda *_: station.stop())
        station.run(round_count)


if __name__ == "__main__":
    _, state, rounds = sys.argv
    run_command(lambda: _run_station(Path(state), int(rounds) if rounds else None), is_service=True)
