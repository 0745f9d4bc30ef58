"""Choosing the trust in a head, and blending the local head into the fleet's if the peers are dissimilar."""

import numpy as np
import pytest

from fedgame_edge.model.preprocessing import SignalMatrix
from fedgame_edge.schema.signals import SIGNAL_CHANNEL_COUNT
from fedgame_edge.schema.training import DailyLoss, ValidationState
from fedgame_edge.timeseries.load_series import DAY_S, LoadSeries
from fedgame_edge.timeseries.signal_series import HOUR_S
from fedgame_edge.training import validation
from fedgame_edge.training.validation import add_fresh_losses, compute_local_head_share, compute_validation_result
from tests.support.reconstruction_attacks import TargetStation, get_model
from tests.support.signals import generate_prices

DAYS = 56
START_S = 20_000 * DAY_S


@pytest.fixture(scope="module")
def price_responsive_site():
    """A trained station whose load rises by 60 kW in each day's three cheapest hours, and that load."""
    price = generate_prices(START_S, DAYS + 4).compute_means(START_S, HOUR_S, 24 * (DAYS + 4))
    is_cheap = price.reshape(-1, 24).argsort(1).argsort(1).ravel() < 3
    load = LoadSeries(START_S, HOUR_S, (3 + 60 * is_cheap[: 24 * DAYS]).astype(np.float32))
    values = np.full((SIGNAL_CHANNEL_COUNT, len(price)), np.nan, np.float32)
    values[0] = price
    target = TargetStation()
    target.set_signals(SignalMatrix(values, START_S), load)
    for _ in range(12):
        target.upload(load)
    return target, load


def test_local_head_dominates_if_the_only_peer_ignores_the_price(price_responsive_site):
    target, load = price_responsive_site
    learner, initial_weights = target.core.learner, get_model().package.weights
    target.upload(load, fleet_head=0.3 * learner.get_local_head() + 0.7 * initial_weights)
    local_head = learner.get_local_head()
    assert np.linalg.norm(learner.state.candidate - local_head) < 0.25 * np.linalg.norm(initial_weights - local_head)


def test_equally_good_fleet_head_is_served_unchanged(price_responsive_site):
    target, load = price_responsive_site
    local_head = target.core.learner.get_local_head()
    target.upload(
        load, fleet_head=local_head + np.random.default_rng(0).normal(0, 0.002, len(local_head)).astype(np.float32)
    )
    assert np.array_equal(target.core.learner.state.candidate, target.core.progress.personal_head)


@pytest.mark.parametrize(("day_count", "min_share", "max_share"), [(1, 0, 0.1), (20, 0.8, 1)])
def test_local_head_share_grows_with_the_day_count(day_count, min_share, max_share):
    assert (
        min_share
        <= compute_local_head_share([DailyLoss(5 * day, [1.0, 0.7, 0.6]) for day in range(day_count)])
        <= max_share
    )


def test_fresh_days_override_held_out_days():
    improving_losses, worsening_losses = [10, 9, 8.5], [10, 10.5, 11.5]
    state = ValidationState(held_out=[DailyLoss(day, improving_losses) for day in range(0, 200, 5)])
    assert compute_validation_result(state)[0] > 0.9
    add_fresh_losses(
        state, [DailyLoss(day, worsening_losses) for day in range(200, 200 + validation.FRESH_DAYS_TO_REPLACE_HOLDOUT)]
    )
    assert compute_validation_result(state)[0] == 0
