"""Runs the fleet `smart`, which gains most from its heads, under attack or with noise from its first round."""

from contextlib import nullcontext
from unittest import mock

from benchmarks import federation
from benchmarks.support.accuracy_trials import Trial
from fedgame_coordinator.aggregators import consensus_clipping
from fedgame_edge.federation.core import RoundPolicy
from fedgame_edge.schema.settings import DEFAULT_MAX_EPSILON, Privacy
from fedgame_edge.training.differential_privacy import compute_epsilon, count_remaining_uploads
from tests.support.poisoning_attacks import ATTACKS, install_attackers

SEED = 0


def _create_backtest(**settings):
    return federation.create_day_ahead_backtest(Trial(), federation.SMART_FLEET, seed=SEED, **settings)


def measure_honest_qs(method="game", attack=None, is_defended=True):
    """The defenses are the coordinator's bound on deltas, and each station's validation."""
    backtest = _create_backtest(method=method, validate_heads=is_defended)
    if attack:
        install_attackers(backtest, federation.select_attackers(backtest, SEED), ATTACKS[attack])
    with (
        nullcontext() if is_defended else mock.patch.object(consensus_clipping, "clip_deltas", lambda deltas, _: deltas)
    ):
        backtest.train_stations()
    return federation.compute_honest_qs(backtest, SEED)


def measure_with_noise(multiplier):
    """Return the honest stations' QS, their upload count and their epsilon.

    As in production, a station runs its quick rounds locally, and stops uploading at the default epsilon limit. It
    uploads no more often than it would without noise.
    """
    privacy, quick_rounds = Privacy(multiplier), RoundPolicy().quick_rounds
    uploads = min(quick_rounds, count_remaining_uploads(privacy, 0, DEFAULT_MAX_EPSILON))
    backtest = _create_backtest(policy=RoundPolicy(quick_rounds=uploads, privacy=privacy, seeded_noise=True))
    for station in backtest.stations.values():
        for _ in range(quick_rounds):
            station.core.restart_quick_rounds()
            station.core.run_local_round(station.history, 0)
        station.core.restart_quick_rounds()
    backtest.train_stations()
    progress = station.core.progress
    return federation.compute_honest_qs(backtest, SEED), progress.rounds, compute_epsilon(progress.privacy_rho)
