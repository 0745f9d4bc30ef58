"""Runs a station's operations on request, with this checkout or with commit a86b465, and reports their CPU time.

Usage: `python -P speed_worker.py STATE`. Each line of input names an operation. Each line of output is its CPU seconds.
"""

import importlib.util
import itertools
import sys
import time
from datetime import UTC, datetime, timedelta
from functools import partial
from pathlib import Path

from fedgame_edge import Station
from fedgame_edge.federation.core import RoundPolicy, StationCore


def run_first_round(learners):
    """Run the slowest kind of round, which also reviews four weeks of load. Return the core and its history."""
    core = StationCore(learners.load_learner(), RoundPolicy())
    history = learners.read_training_history(core.learner, time.time())
    learners.attach_signals(core, history)
    core.begin_round(history, time.time())
    core.learner.propose_head(core.learner.blend_fleet_head(core.learner.get_local_head(), history), history)
    return core, history


def run_first_round_of_previous_release(learners):
    core = StationCore(learners.learner(), RoundPolicy())
    history = learners.training_history(core.learner, time.time())
    learners.give_signals(core, history)
    core.begin_round(history, time.time())
    core.learner.propose(core.learner.fitted_answer(core.learner.own_head(), history), history)
    return core, history


def prepare_training(directory):
    """Apply the station process's allocator settings. Return functions that run a round and save its result."""
    if importlib.util.find_spec("fedgame_edge.store"):
        from fedgame_edge.memory import keep_heap_small
        from fedgame_edge.store.folder import StateFolder

        keep_heap_small()
        learners = StateFolder(directory).learning
        return partial(run_first_round_of_previous_release, learners), learners.save
    from fedgame_edge.schema.training import ValidationState
    from fedgame_edge.service.dependency_wiring import StationComponents
    from fedgame_edge.storage.state_directory import StateDirectory
    from fedgame_edge.util.heap import configure_allocator

    configure_allocator()
    learners = StationComponents(StateDirectory(directory)).learners

    def save_trusted_state(learner, progress):
        learner.state.validation = ValidationState(fleet_trust=1.0)  # with no trust, a forecast would do less work
        learners.save_state(learner, progress)

    return partial(run_first_round, learners), save_trusted_state


def serve_requests(directory):
    run_round, save_state = prepare_training(directory)
    station, slot_numbers = Station(directory), itertools.count()
    first_origin = datetime.now(UTC) - timedelta(days=1)

    def save_trained_head():
        core, _ = run_round()
        save_state(core.learner, core.progress)

    operations = {
        "round": run_round,
        "save": save_trained_head,
        "new forecast": lambda: station.forecast(first_origin + timedelta(minutes=5 * next(slot_numbers))),
        "repeated forecast": station.forecast,
    }
    for line in sys.stdin:
        started_s = time.process_time()
        operations[line.strip()]()
        print(time.process_time() - started_s, flush=True)


if __name__ == "__main__":
    serve_requests(Path(sys.argv[1]))
