"""Backtests one method in this process, so that a program can inspect and alter its stations.

`runner` backtests several methods in worker processes, with the same classes.
"""

from collections.abc import Iterable

import torch

from fedgame_coordinator.simulation.caching_model import CachingModel
from fedgame_coordinator.simulation.in_memory_fleet import RoundDriver, SimulatedFleet
from fedgame_coordinator.simulation.scenario import BacktestSetup, Scenario
from fedgame_coordinator.simulation.station_group import StationGroup
from fedgame_coordinator.simulation.station_host import StationHost
from fedgame_edge.model.package import Package
from fedgame_edge.timeseries.calendar import Calendar
from fedgame_edge.timeseries.load_series import LoadSeries


class Backtest(StationGroup):
    def __init__(
        self,
        loads: dict[str, LoadSeries],
        calendar: Calendar,
        package: Package,
        scenario: Scenario,
        device: torch.device,
        finer_loads: dict[str, LoadSeries] | None = None,
    ) -> None:
        setup = BacktestSetup(loads, calendar, package, scenario, finer_loads)
        setup.check_station_names()
        self.fleet = SimulatedFleet(setup, scenario.method, device)
        self._caching_model = CachingModel(package)
        super().__init__(setup, scenario.method, self._caching_model, {name: index for index, name in enumerate(loads)})

    def train_stations(self) -> None:
        if self.scenario.method != "base":
            self._create_driver().train_stations()

    def add_stations(self, names: Iterable[str]) -> None:
        self._create_driver().add_stations(list(names))

    def run_quick_rounds(self) -> None:
        self._create_driver().run_quick_rounds()

    def run_daily_rounds(self, day_starts: range) -> None:
        self._create_driver().run_daily_rounds(day_starts)

    def _create_driver(self) -> RoundDriver:
        method = self.scenario.method
        return RoundDriver(self, {method: self.fleet}, StationHost({method: self}, self._caching_model))
