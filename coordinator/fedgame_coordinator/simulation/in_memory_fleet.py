"""Runs a fleet's rounds in memory, with the same cores and messages as a live fleet."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch

from fedgame_coordinator.aggregators import METHODS
from fedgame_coordinator.aggregators.method_loader import load_method
from fedgame_coordinator.rounds.core import CoordinatorCore, RoundSettings
from fedgame_coordinator.rounds.participants import Admission
from fedgame_coordinator.simulation import station_host
from fedgame_coordinator.simulation.round_log import RoundLog
from fedgame_coordinator.simulation.scenario import STANDALONE_METHODS, BacktestSetup
from fedgame_coordinator.simulation.station_group import KEY
from fedgame_coordinator.simulation.station_host import Step, StepRunner
from fedgame_edge.schema.messages import Offer
from fedgame_edge.timeseries.load_series import DAY_S
from fedgame_edge.util.errors import InputError

ROUND_S = 60


class SimulatedFleet:
    """One method's coordinator and clock. A standalone method has no coordinator."""

    def __init__(self, setup: BacktestSetup, method: str, device: torch.device) -> None:
        package, scenario = setup.package, setup.scenario
        if ":" not in method and method not in (methods := (*STANDALONE_METHODS, *METHODS)):
            raise InputError(f"unknown method {method!r}: choose from {', '.join(methods)}, or give MODULE:OBJECT")
        overrides = scenario.method_overrides if method == scenario.method else {}
        if overrides and method in STANDALONE_METHODS:
            raise InputError(f"the method {method} has no setting {next(iter(overrides))!r}: it forms no fleet")
        self.log = RoundLog(setup.loads)
        self.coordinator = None
        if method not in STANDALONE_METHODS:
            load_method(method, overrides)  # raises before any station has trained
            settings = RoundSettings(
                method, coarseness=scenario.policy.coarseness, seed=scenario.seed, method_overrides=overrides
            )
            self.coordinator = CoordinatorCore(settings, {package.id: package}.get, {}, {}, device)
            if method == scenario.method:
                self.coordinator.on_aggregation = self.log.record_aggregation
        self.now_s = 0.0
        self._offer = Offer(package.sha256, len(package.data), b"")
        self._names: list[str] = []

    def admit_stations(self, names: Iterable[str]) -> None:
        self._names = list(dict.fromkeys([*self._names, *names]))
        if self.coordinator:
            self.coordinator.set_admissions(Admission(name, name, KEY, self._offer, self.now_s) for name in self._names)

    def close_round(self, uploads: dict[str, bytes | None]) -> dict[str, list[bytes]]:
        """Aggregate `uploads`, advance the clock, and return the replies. Both are by station."""
        replies: dict[str, list[bytes]] = {name: [] for name in uploads}
        if coordinator := self.coordinator:
            outbound = []
            for name, upload in uploads.items():
                outbound += coordinator.handle_message(name, upload or b"", self.now_s)
            outbound += coordinator.close_due_rounds(self.now_s + ROUND_S)
            for failure in coordinator.failures.values():
                raise failure.error
            for name, payload, _ in outbound:
                replies.setdefault(name, []).append(payload)
        self.now_s += ROUND_S
        return replies

    def get_peers(self, name: str) -> dict[str, float]:
        return self.coordinator.round_states[name].peers if self.coordinator else {}


@dataclass
class RoundDriver:
    """Runs the rounds on the load before the test days, for all methods in lockstep.

    With `daily_rounds`, each test day also starts with a round on the load before it.
    """

    setup: BacktestSetup
    fleets: dict[str, SimulatedFleet]  # by method
    runner: StepRunner
    on_round: Callable[[], None] = lambda: None

    def count_expected_rounds(self) -> int:
        scenario = self.setup.scenario
        return scenario.policy.quick_rounds + (len(self.setup.day_starts) if scenario.daily_rounds else 0)

    def train_stations(self) -> None:
        self._broadcast_step(station_host.begin_day, self.setup.test_start)
        self.run_quick_rounds()
        if self.setup.scenario.daily_rounds:
            self.run_daily_rounds(self.setup.day_starts)

    def run_quick_rounds(self) -> None:
        """Run the quick rounds of the existing stations, and then those of the newcomers."""
        newcomers = self.setup.scenario.newcomers
        self.add_stations([name for name in self.setup.loads if name not in newcomers])
        self.add_stations([name for name in self.setup.loads if name in newcomers])

    def add_stations(self, names: list[str]) -> None:
        """Admit these stations, and run rounds until none of them has a quick round due."""
        for fleet in self.fleets.values():
            fleet.admit_stations(names)
        while self._run_due_round(names):
            self.on_round()

    def run_daily_rounds(self, day_starts: range) -> None:
        """Run a round for each of `day_starts` but the first test day, whose history the quick rounds have used."""
        for day_start in day_starts:
            if day_start > self.setup.test_start:
                self._broadcast_step(station_host.begin_day, day_start)
                for fleet in self.fleets.values():
                    fleet.now_s += DAY_S
                while self._run_due_round(list(self.setup.loads)):
                    pass  # a longer history can make quick rounds due
            self._broadcast_step(station_host.end_day, day_start)
            self.on_round()

    def _broadcast_step(self, step: Step[int, None], day_start: int) -> None:
        list(self.runner.run_step(step, dict.fromkeys(self.setup.loads, day_start)))

    def _run_due_round(self, names: list[str]) -> bool:
        """Return whether any of these stations had a round due."""
        times_s = {method: fleet.now_s for method, fleet in self.fleets.items() if method != "base"}
        uploads = _swap_keys(self.runner.run_step(station_host.begin_round, dict.fromkeys(names, times_s)))
        replies = _swap_keys((method, self.fleets[method].close_round(each)) for method, each in uploads.items())
        for method, losses in _swap_keys(self.runner.run_step(station_host.end_round, replies)).items():
            self.fleets[method].log.record_losses(losses)
        return bool(uploads)


def _swap_keys[Value](items: Iterable[tuple[str, dict[str, Value]]]) -> dict[str, dict[str, Value]]:
    """Convert values by station and method to values by method and station, or the reverse."""
    swapped: dict[str, dict[str, Value]] = {}
    for outer_key, values in items:
        for inner_key, value in values.items():
            swapped.setdefault(inner_key, {})[outer_key] = value
    return swapped
