"""Simulates a coordinator that tries to reconstruct hourly load from one station's uploads.

The attacker is given the site's daily profile, which a head reveals in any case. Its goal is each hour's *residual*:
the load minus the mean at that time of day.
"""

import functools
from datetime import UTC, datetime
from typing import NamedTuple

import numpy as np
import torch

from fedgame_coordinator.models import edge_recipe
from fedgame_coordinator.models.base_network import BASELINE_COUNT, EMBEDDING_WIDTH, BaseNetwork
from fedgame_coordinator.models.signal_network import WEIGHTS_PER_SIGNAL
from fedgame_edge.federation.core import RoundPolicy, StationCore
from fedgame_edge.model.onnx_session import Model
from fedgame_edge.model.package import SIGNAL_HOURS_AHEAD, Package
from fedgame_edge.model.preprocessing import SignalMatrix
from fedgame_edge.protocol import codecs
from fedgame_edge.schema.messages import Update
from fedgame_edge.schema.signals import FLEET_CHANNEL_COUNT, SIGNAL_CHANNEL_COUNT
from fedgame_edge.signals.privacy_filter import find_isolating_signals, find_sparse_signals, mask_signals
from fedgame_edge.timeseries.calendar import Calendar
from fedgame_edge.timeseries.load_series import DAY_S, WEEK_S, LoadSeries
from fedgame_edge.timeseries.signal_series import HOUR_S
from fedgame_edge.training.dataset import SampleIndices, build_dataset
from fedgame_edge.training.trainer import Learner
from tests.support.targets import ROOT

SECRET_SEED = 7_654_321
FRIDAY = 4
BISECTION_STEPS = 5
UPLOADS_PER_BISECTION = 5  # the codec needs several rounds to transmit new weights exactly
# Indices of some inputs of the head's first layer.
LAST_WEEK_INDEX = EMBEDDING_WIDTH + BASELINE_COUNT - 1
IS_FRIDAY_INDEX = edge_recipe.DAY_OFF_INDEX + 2
INPUT_COUNT = edge_recipe.STORED_INPUT_COUNT + 24
GATE_WEIGHT = 8  # the weight of a trap's gating inputs, relative to the input that it tests
FIRST_SIGNAL_WEIGHT = -SIGNAL_CHANNEL_COUNT * WEIGHTS_PER_SIGNAL
RIDGE_PENALTIES = (1e-4, 1e-3, 1e-2, 1e-1, 1, 1e3)


class Reconstruction(NamedTuple):
    hours: np.ndarray  # indices into the load
    values: np.ndarray  # [estimators, hours], in any unit


class UnprotectedCore(StationCore):
    """The control: it continues training from the coordinator's head."""

    def handle_update(self, update, history):
        is_new = super().handle_update(update, history)
        self.learner.set_training_weights(self.progress.personal_head, self.progress.personal_head, 0)
        return is_new


@functools.cache
def get_model():
    return Model(Package.load_shipped(HOUR_S), batch_multiplier=8)


class TargetStation:
    """A station, driven only through uploads and updates."""

    def __init__(self, core_type=StationCore, holidays=()):
        learner = Learner(get_model(), Calendar(holidays=holidays), seed=SECRET_SEED)
        learner.keep_dataset = True
        self.core = core_type(learner, RoundPolicy(quick_rounds=10**6, early_stopping_rounds=10**6))
        self._now_s = 0

    def set_signals(self, signals, history):
        """Set the training signals, through the station's privacy filter."""
        learner = self.core.learner
        learner.signals = mask_signals(signals, find_isolating_signals(signals, history))
        learner.private_channels = tuple(find_sparse_signals(signals, history))

    def upload(self, history, fleet_head=None):
        """Run a round, and return the uploaded head. The update contains `fleet_head`, or else the uploaded head."""
        self._now_s += 60
        self.core.begin_round(history, self._now_s)
        exchange = self.core.progress.upload_state
        head = exchange.sent_head
        personal = b"" if fleet_head is None else codecs.encode_delta(fleet_head, head, 0)
        self.core.handle_update(Update(exchange.seq, codecs.compute_digest(head), 1, personal, b"", 0, 0), history)
        return head


def compute_daily_profile_kw(load):
    hour_of_day = np.arange(len(load.kw)) % 24
    return np.array([load.kw[hour_of_day == hour].mean() for hour in range(24)])[hour_of_day]


def compute_explained_variance(load, reconstruction):
    """Return the share of the residuals' variance that the best estimator explains."""
    residual_kw = (load.kw - compute_daily_profile_kw(load))[reconstruction.hours]
    varied = [values for values in reconstruction.values if values.std() > 0]
    return max((max(0, np.corrcoef(values, residual_kw)[0, 1]) ** 2 for values in varied), default=0.0)


def reconstruct_from_trap_weights(load, core_type):
    """Declare some Fridays holidays, one at a time, and send heads whose hidden units are traps.

    A trap activates only at one hour of that Friday, and only if the load a week earlier exceeded a threshold. The
    upload shows which traps activated, so each step bisects the load's range.
    """
    dates = [datetime.fromtimestamp(load.start_s + day * DAY_S, UTC) for day in range(len(load.kw) // 24)]
    fridays = [day for day, date in enumerate(dates) if date.weekday() == FRIDAY and day > 14]
    fridays = [day for day in fridays if (load.start_s // DAY_S + day) % 5][:3]  # every fifth day is held out
    hours = []
    values = []
    for day in fridays:
        target = TargetStation(core_type, holidays=(load.start_s // DAY_S + day,))
        for hours_of_day in np.arange(8, 24).reshape(-1, edge_recipe.HIDDEN_WIDTH):
            low, high = np.full((2, edge_recipe.HIDDEN_WIDTH), [[-2.0], [2.0]])
            for _ in range(BISECTION_STEPS):
                middle = (low + high) / 2
                heads = [
                    target.upload(load, fleet_head=_build_trap_head(hours_of_day, middle))
                    for _ in range(UPLOADS_PER_BISECTION)
                ]
                is_activated = _find_activated_units(heads[-1])
                low, high = np.where(is_activated, middle, low), np.where(is_activated, high, middle)
            hours += list(24 * (day - 7) + hours_of_day)
            values += list(low)
    hours = np.array(hours)
    spread_kw = (load.kw - compute_daily_profile_kw(load)).reshape(-1, 24).std(0)[hours % 24]
    standardized = np.sign(values) * np.expm1(np.abs(values))  # inverts the signed log of the head's inputs
    return Reconstruction(hours, np.array([values, (standardized - standardized.mean()) * spread_kw]))


def _build_trap_head(hours_of_day, thresholds):
    head = np.zeros_like(get_model().package.weights)
    weights = head[: edge_recipe.HIDDEN_WIDTH * INPUT_COUNT].reshape(edge_recipe.HIDDEN_WIDTH, INPUT_COUNT)
    weights[:, [edge_recipe.DAY_OFF_INDEX, IS_FRIDAY_INDEX]] = GATE_WEIGHT
    weights[np.arange(edge_recipe.HIDDEN_WIDTH), edge_recipe.STORED_INPUT_COUNT + hours_of_day] = (
        GATE_WEIGHT / 2
    )  # that input is 2 at its hour
    weights[:, LAST_WEEK_INDEX] = 1
    head[weights.size : weights.size + edge_recipe.HIDDEN_WIDTH] = -3 * GATE_WEIGHT - thresholds
    return head


def _find_activated_units(head):
    """Return the mask of activated units. Their outgoing weights are sent as zeros, and change only on activation."""
    first = edge_recipe.HIDDEN_WIDTH * (INPUT_COUNT + 1)
    outgoing = head[first : first + EMBEDDING_WIDTH * edge_recipe.HIDDEN_WIDTH].reshape(EMBEDDING_WIDTH, -1)
    return np.abs(outgoing).mean(0) > 0.008


def create_noise_signals(load, seed, known_days=None):
    """Return white noise on every fleet channel, which makes each hour unique. `known_days` limits its history."""
    margin = 3 * WEEK_S // HOUR_S
    values = np.full((SIGNAL_CHANNEL_COUNT, len(load.kw) + 2 * margin), np.nan, np.float32)
    span = slice(-margin - 24 * known_days if known_days else 0, -margin)
    values[:FLEET_CHANNEL_COUNT, span] = np.random.default_rng(seed).normal(
        size=values[:FLEET_CHANNEL_COUNT, span].shape
    )
    return SignalMatrix(values, load.start_s - margin * HOUR_S)


def reconstruct_from_signals(load, known_days=None, name_set_count=1, rounds=20):
    """Publish noise as signals, and run the uploaded head on it to extract the memorized load."""
    hours = np.arange(len(load.kw))[-24 * known_days if known_days else 0 :]
    estimates = []
    for seed in range(name_set_count):
        signals = create_noise_signals(load, seed, known_days)
        target = TargetStation()
        target.set_signals(signals, load)
        heads = [target.upload(load) for _ in range(rounds)]
        estimates.append(
            _invert_signal_weights(_compute_signal_units(load, signals)[hours], np.mean(heads[rounds // 2 :], 0))
        )
    return Reconstruction(hours, np.sum(estimates, 0))


def reconstruct_from_daily_changes(load, days=28):
    """Like `reconstruct_from_signals`, but estimate each day from the head's change over the following days."""
    signals = create_noise_signals(load, 0)
    units = _compute_signal_units(load, signals)
    first_day = len(load.kw) // 24 - days
    target = TargetStation()
    heads = []
    for day in range(first_day, first_day + days + 1):
        history = load.slice_by_time(load.start_s, load.start_s + day * DAY_S)
        target.set_signals(signals, history)
        heads.append([target.upload(history) for _ in range(2 if heads else 20)][-1])
    estimates = []
    for day in range(3, days - 6):
        change = np.mean(heads[day + 3 : day + 8], 0) - np.mean(heads[day - 3 : day + 1], 0)
        estimates.append(_invert_signal_weights(units, change)[:, 24 * (first_day + day) : 24 * (first_day + day + 1)])
    return Reconstruction(np.arange(24 * (first_day + 3), 24 * (first_day + days - 6)), np.hstack(estimates))


def _compute_signal_units(load, signals):
    """Return [hours, weights]: the signal units' activations, for a site with the same days in shuffled order."""
    shuffled_kw = np.random.default_rng(0).permuted(load.kw.reshape(-1, 24), axis=0).ravel()
    surrogate = LoadSeries(load.start_s, HOUR_S, shuffled_kw)
    timeline = Learner(get_model(), Calendar()).build_timeline(surrogate, load.start_s, load.end_s)
    origins = timeline.get_index(np.arange(load.start_s, load.end_s, DAY_S))
    leads = np.tile(np.arange(24), (len(origins), 1))
    samples = SampleIndices(origins, leads, np.full(len(origins), SIGNAL_HOURS_AHEAD))
    batch = build_dataset(get_model(), timeline, signals, samples).get_batch()
    recipe = _load_recipe()
    with torch.no_grad():
        signal_context = recipe.trained.forward_load_only(torch.from_numpy(batch["features"]))
        units = recipe.base.signal_units(*signal_context, torch.from_numpy(batch["signal_features"]))
    return units.numpy().reshape(len(load.kw), -1)


@functools.cache
def _load_recipe():
    return edge_recipe.EdgeRecipe(BaseNetwork.load_weights(ROOT / "coordinator/base.pt"), HOUR_S)


def _invert_signal_weights(units, head):
    """Return [estimators, hours]. Training shrinks the low-variance directions, so they are whitened again."""
    weights = head[FIRST_SIGNAL_WEIGHT:].reshape(units.shape[1], -1)[:, 1:].sum(1)
    units = units - units.mean(0)
    moments = units.T @ units / len(units)
    scale = np.trace(moments) / len(moments) + 1e-12
    whitened = [np.linalg.solve(moments / scale + ridge * np.eye(len(moments)), weights) for ridge in RIDGE_PENALTIES]
    return np.array([units @ direction for direction in whitened])
