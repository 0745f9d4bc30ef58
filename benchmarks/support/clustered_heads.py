"""Generates heads in groups that differ in their forecasts.

Each group has one synthetic site, whose load responds to two signals. The groups' responses are eight equally spaced
directions in the plane, so adjacent groups are correlated. A group's delta is the result of training on its site.

A station's delta is its group's plus random noise. The noise is scaled by its effect on that site's forecasts, not by
its norm: random weights change a forecast much more, or much less, than trained weights of the same norm.
"""

import functools
import time

import numpy as np
import torch

from fedgame_coordinator.aggregators.game import GAME
from fedgame_coordinator.pretraining.site_simulator import SITE_KINDS, simulate_site
from fedgame_coordinator.rounds.aggregation import close_round
from fedgame_coordinator.schema import Cohort, RoundState
from fedgame_edge.model.onnx_session import Model, build_personal_vector
from fedgame_edge.model.package import SIGNAL_HOURS_AHEAD, Package
from fedgame_edge.model.preprocessing import SignalMatrix
from fedgame_edge.schema.settings import DEFAULT_COARSENESS
from fedgame_edge.timeseries.calendar import Calendar
from fedgame_edge.timeseries.load_series import LoadSeries
from fedgame_edge.training.dataset import SampleIndices, build_dataset
from fedgame_edge.training.trainer import Learner, TrainingConfig, optimize_head

PACKAGE = Package.load_shipped(900)
GROUPS = 8
DAYS = 90
ORIGINS = 128
RESPONSE = 0.3  # the change in log load per standard deviation of a signal


def generate_deltas(count, noise=0.5):
    """Station n is in group n % GROUPS. A `noise` of 1 changes forecasts as much as the group's signal response."""
    deltas, noise_scales = (each[np.arange(count) % GROUPS] for each in _train_groups())
    return deltas + noise * noise_scales * np.random.default_rng(0).standard_normal(deltas.shape, "f4")


def compute_same_group_share(top_peers):
    return float(np.mean(np.asarray(top_peers) % GROUPS == np.arange(len(top_peers)) % GROUPS))


def create_round_states(count, noise=0.5, with_signals=True):
    deltas = generate_deltas(count, noise)
    if not with_signals:
        deltas[:, -PACKAGE.manifest.signals * PACKAGE.manifest.weights_per_signal :] = 0
    heads = PACKAGE.weights + deltas
    return {str(row): RoundState("", head=head, evidence_days=90) for row, head in enumerate(heads)}


def run_round(cohort, round_states, device="cpu", coarseness=DEFAULT_COARSENESS):
    """Close a round for which all stations wait. Return its seconds, and the share of top peers in their group."""
    for state in round_states.values():
        state.waiting_since_s = 0
    start_s = time.perf_counter()
    close_round(cohort, round_states, PACKAGE, GAME, coarseness, 0, torch.Generator(), device=torch.device(device))
    seconds = time.perf_counter() - start_s
    return seconds, compute_same_group_share([int(next(iter(state.peers))) for state in round_states.values()])


def time_round(count, device="cpu", noise=0.5):
    return run_round(Cohort(PACKAGE.weights), create_round_states(count, noise), device)


@functools.cache
def _train_groups():
    """Return each group's delta, and the standard deviation of each of its weights at a `noise` of 1."""
    model, rng, plan = Model(PACKAGE), np.random.default_rng(0), TrainingConfig(steps=100)
    manifest, start = PACKAGE.manifest, PACKAGE.weights
    base_kw = simulate_site(rng, SITE_KINDS["workplace"], DAYS).load_kw
    values = np.full((manifest.signals, 24 * DAYS), np.nan, np.float32)
    for slot in range(2):
        smooth = np.convolve(rng.standard_normal(24 * DAYS), np.hanning(9), "same")
        values[slot] = smooth / smooth.std()

    deltas, noise_scales = [], []
    for angle in 2 * np.pi * np.arange(GROUPS) / GROUPS:
        factor = np.exp(RESPONSE * (np.cos(angle) * values[0] + np.sin(angle) * values[1]))
        load = LoadSeries(0, 300, (base_kw * factor.repeat(12)).astype(np.float32))
        timeline = Learner(model, Calendar()).build_timeline(load, load.start_s, load.end_s)
        origins = timeline.get_index(3600 * np.linspace(24 * 28, 24 * (DAYS - 3), ORIGINS).astype(np.int64))
        leads = rng.integers(manifest.horizon, size=(ORIGINS, plan.leads_per_origin))
        indices = SampleIndices(origins, leads, np.full(ORIGINS, SIGNAL_HOURS_AHEAD))
        examples = build_dataset(model, timeline, SignalMatrix(values, load.start_s), indices)
        deltas.append(optimize_head(model, start, start, 0, examples, plan, rng)[0] - start)
        noise_scales.append(_compute_noise_scale(model, examples.get_batch(slice(None, None, 4)), deltas[-1], rng))
    return np.stack(deltas), np.stack(noise_scales)


def _compute_noise_scale(model, batch, delta, rng):
    manifest, is_nonzero = PACKAGE.manifest, (delta != 0).astype("f4")
    is_signal_weight = np.arange(len(delta)) >= len(delta) - manifest.signals * manifest.weights_per_signal

    def predict_kw(change):
        return model.run_head(build_personal_vector(PACKAGE.weights + is_signal_weight * change, 1), batch)

    trained_kw, trial_scale = predict_kw(delta), is_nonzero * delta.std() / 10
    perturbed_kw = np.stack([predict_kw(delta + trial_scale * rng.standard_normal(len(delta))) for _ in range(16)])
    ratio = np.mean((trained_kw - predict_kw(0)) ** 2) / np.mean((perturbed_kw - trained_kw) ** 2)
    return (trial_scale * ratio**0.5).astype("f4")
