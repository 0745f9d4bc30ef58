"""Builds learners from the stores, supplies their training data, and saves them."""

import weakref
from dataclasses import dataclass

from fedgame_edge.federation.core import RoundPolicy, StationCore
from fedgame_edge.model.onnx_session import Model
from fedgame_edge.model.package import Package
from fedgame_edge.schema.federation import RoundProgress
from fedgame_edge.schema.training import Manifest
from fedgame_edge.signals.model_inputs import set_training_signals
from fedgame_edge.storage.load import LoadStore
from fedgame_edge.storage.models import PackageStore, TrainingStore
from fedgame_edge.storage.settings import SettingsStore, build_calendar, get_site_parameters
from fedgame_edge.storage.signals import SignalStore
from fedgame_edge.timeseries.load_series import DAY_S, LoadSeries
from fedgame_edge.timeseries.resampling import LATEST_S, SLOT_S
from fedgame_edge.training.trainer import Learner, TrainingConfig
from fedgame_edge.util.sqlite import Database

ROUND_PHASE_COUNT = 3  # validation, building the dataset and training share a round's CPU budget


@dataclass
class LearnerManager:
    """Create one for each open station: it caches the model, whose graphs are slow to load."""

    database: Database
    settings: SettingsStore
    packages: PackageStore
    load: LoadStore
    signals: SignalStore
    learning: TrainingStore

    def __post_init__(self) -> None:
        self._model: Model | None = None
        self._model_key: tuple[bytes, int, int] | None = None  # the settings that selected it
        self._correction_tokens: weakref.WeakKeyDictionary[Learner, bytes | None] = weakref.WeakKeyDictionary()

    def load_learner(self, seed: int = 0) -> Learner:
        """Return the learner as last stored by any process. `seed` selects its training samples."""
        model = self._get_model()
        profile = self.settings.get_profile()
        correction_token = self.learning.read_correction_token()
        learner_state = self.learning.read_learner_state(model.package.id)
        cpu_budget_s = profile.training_cpu_s / ROUND_PHASE_COUNT
        config = TrainingConfig(max_origins=profile.training_origins, cpu_budget_s=cpu_budget_s)
        settings = self.settings.read_settings()
        calendar, site_parameters = build_calendar(settings), get_site_parameters(settings)
        learner = Learner(model, calendar, learner_state, plan=config, site_parameters=site_parameters, seed=seed)
        self._correction_tokens[learner] = correction_token
        return learner

    def load_core(self, policy: RoundPolicy, seed: int = 0) -> StationCore:
        return StationCore(self.load_learner(seed), policy, self.learning.read_progress())

    def is_outdated(self, learner: Learner) -> bool:
        """Return whether the stored load was corrected after `learner` was loaded."""
        correction_token = self.learning.read_correction_token()
        return self._correction_tokens.get(learner, correction_token) != correction_token

    def save_state(self, learner: Learner, progress: RoundProgress) -> None:
        with self.database.transaction():
            if self.is_outdated(learner):
                learner.invalidate_load(0, LATEST_S)
            self.learning.save_learner_state(learner.model.package.id, learner.state)
            self.learning.save_progress(progress)

    def invalidate_span(self, start_s: float, end_s: float) -> None:
        """Discard what was learned from the load between `start_s` and `end_s`, after a correction."""
        self.learning.record_correction()
        if self.learning.has_learner_state():
            learner = self.load_learner()
            learner.invalidate_load(int(start_s), int(end_s) + 1)
            self.learning.save_learner_state(learner.model.package.id, learner.state)

    def read_training_history(self, learner: Learner, now_s: float) -> LoadSeries:
        """Return the newest measured load before `now_s`, however long ago it ended."""
        interval_s = learner.model.manifest.interval_s
        now_s = learner.calendar.floor_time(now_s, interval_s)
        with self.load.lock_view():
            end_s = learner.calendar.floor_time(self.load.find_last_known_s(now_s) or now_s, interval_s)
            return self.load.read_measured_load(end_s - learner.plan.history_days * DAY_S, end_s, SLOT_S).trim_gaps()

    def attach_signals(self, core: StationCore, history: LoadSeries) -> None:
        """Give the core's learner the signals for `history`. A new signal restarts quick rounds, unless with noise."""
        learner = core.learner
        learner.signals = None
        learner.private_channels = ()
        if not (self.signals.read_state().indices and learner.model.manifest.signals and history.count_known_days()):
            return
        with self.database.transaction():  # the head and the signal state must change together
            changes = set_training_signals(self.signals, learner, history)
            if changes.has_new_signal and not core.policy.privacy:
                core.restart_quick_rounds()
            if changes.has_new_signal or changes.has_reassigned_input:
                self.save_state(learner, core.progress)

    def get_manifest(self) -> Manifest:
        return self._get_model().manifest

    def unload_model(self) -> None:
        """Free the model's graphs. They load again on their next use."""
        if self._model:
            self._model.unload_graphs()

    def _get_model(self) -> Model:
        with self.database.lock:  # otherwise two threads could each create one
            settings = self.settings.read_settings()
            threads = self.settings.get_profile().threads
            key = (settings.package, settings.interval_s, threads)
            if self._model is None or key != self._model_key:
                package = self.packages.get_package(settings.package) or Package.load_shipped(settings.interval_s)
                # A fleet may assign the package that is already in use. A second model would load its graphs again.
                if self._model is None or (self._model.package.id, self._model.threads) != (package.id, threads):
                    self.unload_model()
                    self._model = Model(package, threads)
                self._model_key = key
            return self._model
