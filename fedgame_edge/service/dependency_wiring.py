"""Creates the long-lived objects of an open station, and gives each the stores that it uses."""

from collections.abc import Iterator
from contextlib import contextmanager

from fedgame_edge.diagnostics.health_monitor import HealthMonitor
from fedgame_edge.federation.learner_manager import LearnerManager
from fedgame_edge.service.forecasting import Forecaster
from fedgame_edge.signals.monitor import SignalMonitor
from fedgame_edge.storage.state_directory import StateDirectory
from fedgame_edge.util import heap


class StationComponents:
    """Only composition roots hold this: `Station`, the service's start-up and the CLI."""

    def __init__(self, state: StateDirectory) -> None:
        self.state = state
        database, settings, load, signals = state.database, state.settings, state.load, state.signals
        self.learners = LearnerManager(database, settings, state.packages, load, signals, state.learning)
        self.signal_monitor = SignalMonitor(signals, settings, self.learners.get_manifest)
        self.health = HealthMonitor(database, settings, load, self.learners, self.signal_monitor)
        self.forecaster = Forecaster(database, settings, load, state.sessions, signals, self.learners, self.health)

    @contextmanager
    def release_caches(self) -> Iterator[None]:
        """Free the forecast's caches for a short job that needs much memory. Forecasts wait until the block ends."""
        with self.state.database.lock:
            self.learners.unload_model()
            self.state.load.release_cache()
            heap.trim_heap()
            yield
