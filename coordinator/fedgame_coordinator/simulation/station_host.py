"""Holds some of a fleet's stations for all compared methods, and runs the steps of a round on them.

A *step* is a function of the groups, a station's name and one argument. It handles all methods of that station in turn,
so that they share its dataset, its local training and its encoded origins.
"""

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple, Protocol

from fedgame_coordinator.simulation.caching_model import CachingModel
from fedgame_coordinator.simulation.scenario import BacktestSetup
from fedgame_coordinator.simulation.station_group import StationGroup
from fedgame_edge.training.trainer import TrainingCache

Groups = dict[str, StationGroup]  # by method
type Step[Argument, Result] = Callable[[Groups, str, Argument], Result]


class StepRunner(Protocol):
    def run_step[Argument, Result](
        self, step: Step[Argument, Result], arguments: Mapping[str, Argument], batch_size: int = ...
    ) -> Iterator[tuple[str, Result]]:
        """Yield each station's name and result, in the order of `arguments`, which is keyed by station.

        A worker receives `batch_size` stations in one task.
        """


class StationHost:
    """A `StepRunner` in this process."""

    def __init__(self, groups: Groups, model: CachingModel) -> None:
        self._groups = groups
        self._model = model
        self._lock = threading.Lock()  # a Dask worker may run tasks in several threads

    def run_step[Argument, Result](
        self, step: Step[Argument, Result], arguments: Mapping[str, Argument], batch_size: int = 1
    ) -> Iterator[tuple[str, Result]]:
        for name, argument in arguments.items():
            with self._lock:
                self._model.clear_cache()  # so that no rounding depends on the other stations of this host
                result = step(self._groups, name, argument)
            yield name, result


def create_host(setup: BacktestSetup, methods: Sequence[str], station_indices: Mapping[str, int]) -> StationHost:
    model = CachingModel(setup.package)
    groups = {method: StationGroup(setup, method, model, station_indices) for method in methods}
    for name in setup.loads:
        cache = TrainingCache()
        for group in groups.values():
            learner = group.stations[name].core.learner
            learner.cache, learner.keep_dataset = cache, True  # another method may need it after this one's last round
    return StationHost(groups, model)


class RoundLosses(NamedTuple):
    training_loss: float | None
    held_out_loss_ratio: float | None  # over the base's


def begin_day(groups: Groups, name: str, day_start: int) -> None:
    """Give the station its load before the index `day_start`, and evaluate what is new."""
    for group in groups.values():
        station = group.stations[name]
        station.set_history(group.get_training_history(name, day_start))
        station.core.learner.evaluate_new_load(station.history)


def end_day(groups: Groups, name: str, day_start: int) -> None:
    for group in groups.values():
        group.stations[name].save_daily_state(day_start)


def begin_round(groups: Groups, name: str, times_s: dict[str, float]) -> dict[str, bytes | None]:
    """Train for each method of `times_s` that has a round due at its time. Return their uploads; `local` has none."""
    uploads: dict[str, bytes | None] = {}
    for method, now_s in times_s.items():
        station = groups[method].stations[name]
        if not station.core.is_round_due(now_s, station.history.count_known_days()):
            continue
        if method == "local":
            station.core.run_local_round(station.history, now_s)
        uploads[method] = None if method == "local" else station.build_upload(now_s)
    return uploads


def end_round(groups: Groups, name: str, replies: dict[str, list[bytes]]) -> dict[str, RoundLosses]:
    """Handle the coordinators' `replies`, which are by method, and return the losses of those methods."""
    losses = {}
    for method, payloads in replies.items():
        station = groups[method].stations[name]
        station.handle_messages(payloads)
        losses[method] = RoundLosses(station.core.learner.training_loss, station.core.learner.held_out_loss_ratio)
    return losses
