"""What a malicious coordinator can and cannot learn from uploads. `make bench-privacy` measures the remainder."""

from dataclasses import replace

import numpy as np
import pytest

from fedgame_coordinator.simulation.demo import simulate_garages
from fedgame_edge.federation.core import VALIDATION_REPORT_BURST, StationCore
from fedgame_edge.protocol import codecs
from fedgame_edge.schema.federation import SignalState
from fedgame_edge.schema.messages import Update
from fedgame_edge.schema.signals import SignalChannel, SignalPlan
from fedgame_edge.signals.privacy_filter import (
    MAX_SHARED_NAMES_PER_YEAR,
    build_signal_matrix,
    find_sparse_signals,
    share_names,
)
from fedgame_edge.timeseries.calendar import Calendar
from fedgame_edge.timeseries.load_series import DAY_S, WEEK_S
from fedgame_edge.training.trainer import Learner
from tests.support import reconstruction_attacks
from tests.support.reconstruction_attacks import TargetStation, UnprotectedCore, create_noise_signals

LOADS, PRICE = simulate_garages(seed=0, interval_s=3600, now_s=1_750_000_000)
INITIAL_WEIGHTS = reconstruction_attacks.get_model().package.weights


def get_last_days(days):
    load = LOADS["Garden Flats"]
    return load.slice_by_time(load.end_s - days * DAY_S, load.end_s)


def upload_after_update(core_type, fleet_head, mu):
    target = TargetStation(core_type)
    load = get_last_days(10)
    target.upload(load)
    target.core.begin_round(load, 0)
    exchange = target.core.progress.upload_state
    encoded = codecs.encode_delta(fleet_head, exchange.sent_head, 0)
    assert target.core.handle_update(
        Update(exchange.seq, codecs.compute_digest(exchange.sent_head), 1, encoded, encoded, mu, 1), load
    )
    learner = target.core.learner
    assert (
        np.linalg.norm(learner.state.candidate - fleet_head)
        <= np.linalg.norm(learner.get_local_head() - fleet_head) / 2 + 1e-5
    )
    return target.upload(load)


@pytest.mark.parametrize(("core_type", "is_steered"), [(StationCore, False), (UnprotectedCore, True)])
def test_fleet_head_is_served_but_does_not_affect_the_next_upload(core_type, is_steered):
    other = np.random.default_rng(0).normal(0, 0.3, len(INITIAL_WEIGHTS)).astype(np.float32)
    first, second = upload_after_update(core_type, INITIAL_WEIGHTS, mu=0), upload_after_update(core_type, other, mu=100)
    assert not np.array_equal(first, INITIAL_WEIGHTS)
    assert np.array_equal(first, second) != is_steered


def test_station_with_under_a_week_of_load_uploads_initial_weights():
    new_station, older_station = TargetStation(), TargetStation()
    assert np.array_equal(new_station.upload(get_last_days(5)), INITIAL_WEIGHTS)
    assert not np.array_equal(new_station.core.learner.get_local_head(), INITIAL_WEIGHTS)
    assert not np.array_equal(older_station.upload(get_last_days(8)), INITIAL_WEIGHTS)


def test_weights_of_a_signal_that_covers_few_of_the_days_stay_at_the_site():
    load = get_last_days(60)
    target = TargetStation()
    target.set_signals(create_noise_signals(load, 0, known_days=10), load)
    assert not target.upload(load)[reconstruction_attacks.FIRST_SIGNAL_WEIGHT :].any()
    assert target.core.learner.state.candidate[reconstruction_attacks.FIRST_SIGNAL_WEIGHT :].any()


def test_signal_padded_with_its_daily_profile_stays_private():
    load = get_last_days(60)
    daily_profile = np.resize(PRICE.values[:24], len(PRICE.values))
    is_recent = PRICE.get_times_s() >= load.end_s - 10 * DAY_S
    padded = replace(PRICE, values=np.where(is_recent, PRICE.values, daily_profile))
    assert find_sparse_signals(build_signal_matrix([PRICE, padded]), load) == [1]


@pytest.mark.parametrize("days", [10, 28, 140])
def test_ordinary_price_is_not_private(days):
    assert find_sparse_signals(build_signal_matrix([PRICE]), get_last_days(days)) == []


def test_only_a_few_new_names_a_year_have_their_weights_uploaded():
    state = SignalState()

    def is_shared(name, day):
        state.plan = SignalPlan([SignalChannel(name, "fleet")])
        state.assign_indices()
        share_names(state, [name], day * DAY_S)
        return not state.list_unshared_indices()

    # a reused name counts again, because it may have a different history
    names = ["a", "b"] * MAX_SHARED_NAMES_PER_YEAR
    shared = [is_shared(name, day) for day, name in enumerate(names)]
    assert shared == [True] * MAX_SHARED_NAMES_PER_YEAR + [False] * MAX_SHARED_NAMES_PER_YEAR
    assert not is_shared("b", 300)
    assert is_shared("b", 366)
    assert is_shared("b", 367) and is_shared("b", 2000)


def test_validation_reports_are_rounded_and_rate_limited_across_package_changes(monkeypatch):
    core = TargetStation().core
    gains = iter(np.arange(1, 200) * 0.005 + 0.0012)
    monkeypatch.setattr(Learner, "train_head", lambda *_: None)
    monkeypatch.setattr(Learner, "propose_head", lambda *_: 1.0)
    monkeypatch.setattr(Learner, "get_validation_result", lambda _: (0.83, float(next(gains))))

    def get_report(now_s):
        core.begin_round(get_last_days(10), now_s)
        return core.outbox.trust, core.outbox.gain

    assert get_report(1e9) == (0.8, 0.005)
    assert len({get_report(1e9) for _ in range(2 * VALIDATION_REPORT_BURST)}) == VALIDATION_REPORT_BURST - 1
    core.change_model(Learner(reconstruction_attacks.get_model(), Calendar()))
    assert get_report(1e9 + WEEK_S - 1) == (None, None)
    assert get_report(1e9 + WEEK_S) == get_report(1e9 + WEEK_S + DAY_S) != (None, None)


def test_served_head_keeps_the_fleet_offset_while_offline():
    target = TargetStation()
    target.upload(get_last_days(10))
    learner = target.core.learner
    target.upload(get_last_days(10), fleet_head=learner.get_local_head() + np.float32(0.5))
    target.core.begin_round(get_last_days(10), DAY_S)
    before, fleet_offset = learner.state.candidate, np.mean(learner.state.candidate - learner.get_local_head())
    longer_history = replace(get_last_days(11), start_s=get_last_days(10).start_s)
    target.core.begin_round(longer_history, 2 * DAY_S)
    assert not np.array_equal(learner.state.candidate, before) and fleet_offset > 0.25
    assert np.mean(learner.state.candidate - learner.get_local_head()) == pytest.approx(fleet_offset, abs=0.01)
