"""The stations of one method in one process, and their forecasts. Worker processes import this, and not torch."""

import copy
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from fedgame_coordinator.simulation.scenario import PUBLICATION_HOUR, BacktestSetup
from fedgame_edge.federation.core import StationCore
from fedgame_edge.model.flexibility import predict_demand
from fedgame_edge.model.onnx_session import Model
from fedgame_edge.model.postprocessing import Prediction
from fedgame_edge.model.site_parameters import SiteParameters
from fedgame_edge.protocol import messages
from fedgame_edge.schema.messages import Receipt, Update
from fedgame_edge.schema.training import LearnerState
from fedgame_edge.signals.privacy_filter import find_sparse_signals, mask_signals
from fedgame_edge.timeseries.demand import estimate_demand
from fedgame_edge.timeseries.load_series import DAY_S, LoadSeries
from fedgame_edge.timeseries.sessions import NO_LIMITS, NO_SESSIONS, LimitPeriods, Sessions
from fedgame_edge.training.dataset import Indices
from fedgame_edge.training.trainer import Learner

KEY = bytes(32)


@dataclass
class SimulatedStation:
    core: StationCore
    history: LoadSeries
    bytes_up: int = 0
    bytes_down: int = 0
    daily_states: dict[int, LearnerState] = field(default_factory=dict)  # by day start, after that day's round

    def set_history(self, history: LoadSeries) -> None:
        self.history = history
        learner = self.core.learner
        if learner.signals is not None:
            learner.private_channels = tuple(find_sparse_signals(learner.signals, history))

    def build_upload(self, now_s: float) -> bytes:
        self.core.begin_round(self.history, now_s)
        if self.core.outbox is None:
            raise RuntimeError("a station has no upload after starting a round")
        payload = messages.encode_message(self.core.outbox, KEY, "up")
        self.bytes_up += len(payload)
        return payload

    def handle_messages(self, payloads: list[bytes]) -> None:
        for payload in payloads:
            self.bytes_down += len(payload)
            message = messages.decode_message(payload, KEY, "down")
            if isinstance(message, Receipt):
                self.core.handle_receipt(message)
            elif isinstance(message, Update):
                self.core.handle_update(message, self.history)

    def save_daily_state(self, day_start: int) -> None:
        state = copy.copy(self.core.learner.state)
        state.validation = copy.copy(state.validation)  # shallow: lists and weights are never mutated
        self.daily_states[day_start] = state


class StationGroup(BacktestSetup):
    def __init__(self, setup: BacktestSetup, method: str, model: Model, station_indices: Mapping[str, int]) -> None:
        """`station_indices` are the positions in the whole fleet, which select the stations' seeds."""
        scenario = replace(setup.scenario, method=method)
        super().__init__(setup.loads, setup.calendar, setup.package, scenario, setup.readings)
        self.model = model
        self.stations = {name: self._create_station(name, station_indices[name]) for name in self.loads}

    def read_inputs(self, name: str, origin: int) -> tuple[LoadSeries, Sessions, LimitPeriods]:
        """Return what a live station would read at `origin`. Later load and departures are hidden."""
        visible, origin_s = self.get_visible_load(name, origin), self.get_time_s(origin)
        learner = self.stations[name].core.learner
        history = learner.read_history(visible.slice_by_time, visible.find_last_known_s, origin_s)
        sessions = self.scenario.sessions.get(name, NO_SESSIONS).truncate_sessions(origin_s)
        sessions = sessions.select_rows(sessions.plugged_in_s >= max(history.start_s, visible.start_s))
        return history, sessions, self.scenario.limits.get(name, NO_LIMITS)

    def iter_forecasts(self, name: str) -> Iterator[tuple[Indices, Prediction]]:
        """Yield each test day's origins and forecasts. As on a live station, heads are validated once a day."""
        station = self.stations[name]
        learner = station.core.learner
        learner.clear_dataset_cache()
        for day_start in self.day_starts:
            if station.daily_states:
                learner.state = station.daily_states[day_start]
            else:
                learner.evaluate_new_load(self.get_visible_load(name, day_start))
            origins = self.origins[(self.origins >= day_start) & (self.origins < day_start + self.day_starts.step)]
            if len(origins):
                origins_s = self.grid.start_s + origins * self.grid.interval_s
                history = self.get_visible_load(name, int(origins[-1]))
                yield origins, learner.predict_load(history, origins_s, None, self._get_signal_hours_ahead(origins_s))

    def predict_demand(self, name: str, origins: Indices, load_prediction: Prediction) -> Prediction:
        """Return the forecasts of demand for the latest item of `iter_forecasts`, while its head is being served."""
        learner = self.stations[name].core.learner
        first_and_last = (self.read_inputs(name, origin) for origin in origins[[0, -1]].tolist())
        is_throttled = any(estimate_demand(*inputs) is not inputs[0] for inputs in first_and_last)
        if not is_throttled and learner.site_parameters.limit_kw is None:
            return load_prediction
        rows = []
        for row, origin in enumerate(origins.tolist()):
            load_row = Prediction(*(values[row : row + 1] for values in load_prediction))
            origin_s = self.get_time_s(origin)
            hours_ahead = self._get_signal_hours_ahead(np.array([origin_s]))
            inputs = self.read_inputs(name, origin)
            rows.append(predict_demand(learner, *inputs, origin_s, None, hours_ahead, load_row))
        return Prediction(*map(np.concatenate, zip(*rows, strict=True)))

    def _get_signal_hours_ahead(self, origins_s: Indices) -> Indices | int:
        """Return the hours of signal values available to each forecast, from the start of its local hour."""
        if self.scenario.signal_hours_ahead is not None:
            return self.scenario.signal_hours_ahead
        hour = (origins_s + self.calendar.get_offsets_s(origins_s)) % DAY_S // 3600
        return np.where(hour < PUBLICATION_HOUR, 24, 48) - hour

    def _create_station(self, name: str, station_index: int) -> SimulatedStation:
        scenario = self.scenario
        learner = Learner(
            self.model,
            self.calendar,
            horizon=self.horizon,
            plan=scenario.plan,
            validate_heads=scenario.validate_heads,
            seed=scenario.seed * 1_000_003 + station_index,
            site_parameters=scenario.site_parameters.get(name, SiteParameters()),
        )
        if self.signal_matrix is not None:
            rejected = self.find_rejected_channels(name)
            learner.signals = mask_signals(self.signal_matrix, rejected) if rejected else self.signal_matrix
        learner.keep_dataset = scenario.daily_rounds
        station = SimulatedStation(
            StationCore(learner, scenario.policy), self.get_training_history(name, self.test_start)
        )
        station.set_history(station.history)
        return station
