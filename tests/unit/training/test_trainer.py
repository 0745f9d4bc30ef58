"""Training and serving a head: forecast invariants, validation, invalidation and private uploads."""

from dataclasses import replace
from datetime import UTC, datetime

import numpy as np
import pytest

from fedgame_edge.federation.core import RoundPolicy, StationCore
from fedgame_edge.model.onnx_session import Model
from fedgame_edge.model.package import INTERVALS_MIN, Package
from fedgame_edge.protocol import codecs
from fedgame_edge.schema.messages import Receipt, Update
from fedgame_edge.schema.settings import Privacy
from fedgame_edge.schema.training import DailyLoss
from fedgame_edge.timeseries.calendar import Calendar, find_zone
from fedgame_edge.timeseries.load_series import DAY_S, LoadSeries
from fedgame_edge.training import differential_privacy, validation
from fedgame_edge.training.differential_privacy import clip_and_add_noise
from fedgame_edge.training.trainer import Learner
from fedgame_edge.training.validation import add_fresh_losses, reset_head_losses
from tests.support.live_fleet import simulate_recent_load

MODEL = Model(Package.load_shipped(3600))
START_S = 19_700 * DAY_S


def predict_quantiles(learner, history, origin_indices):
    return learner.predict_load(history, history.start_s + origin_indices * history.interval_s).quantiles_kw


def simulate_hourly_load(seed, days=70, kind="depot"):
    return LoadSeries(START_S, 3600, simulate_recent_load(seed, days, kind).kw.reshape(-1, 12).mean(1))


def compute_mean_loss(learner, load, start):
    origins = np.arange(start, len(load.kw) - 48, 11)
    return validation.compute_pinball_loss(
        predict_quantiles(learner, load, origins), load.kw[origins[:, None] + np.arange(48)]
    ).mean()


@pytest.mark.parametrize("interval_min", INTERVALS_MIN)
@pytest.mark.parametrize("kw", [[], [np.nan], [0] * 500, [7], [1e-6, 0] * 99, [1e6] + [0] * 99, [3, np.nan, 9] * 7000])
def test_quantiles_are_ordered_and_not_negative_for_any_history_and_head(interval_min, kw):
    learner = Learner(Model(Package.load_shipped(interval_min * 60)), Calendar(), validate_heads=False)
    learner.state.candidate = np.random.default_rng(0).normal(size=len(learner.state.head)).astype(np.float32)
    learner.state.shifts = np.array([0.5, -0.5, -0.5], np.float32)
    quantiles = predict_quantiles(
        learner, LoadSeries(START_S, interval_min * 60, np.array(kw, np.float32)), np.array([len(kw)])
    )
    assert quantiles.shape == (1, 2880 // interval_min, 3)
    assert np.isfinite(quantiles).all() and (quantiles >= 0).all() and (np.diff(quantiles) >= 0).all()


def test_forecast_scales_with_the_load():
    load, learner, origin = simulate_hourly_load(1), Learner(MODEL, Calendar()), np.array([1500])
    large = predict_quantiles(learner, replace(load, kw=load.kw * 1000), origin)
    np.testing.assert_allclose(large / 1000, predict_quantiles(learner, load, origin), rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("change", [datetime(2024, 3, 31, tzinfo=UTC), datetime(2024, 10, 27, tzinfo=UTC)])
def test_daily_pattern_keeps_its_wall_clock_time_across_a_clock_change(change):
    calendar, start_s = Calendar(find_zone("Europe/London")), int(change.timestamp()) - 40 * DAY_S
    times_s = start_s + np.arange(43 * 24) * 3600
    load = LoadSeries(
        start_s, 3600, ((times_s + calendar.get_offsets_s(times_s)) // 3600 % 24 == 9).astype(np.float32) * 50
    )
    for origin in (40 * 24 - 3, 41 * 24):
        medians_kw = predict_quantiles(Learner(MODEL, calendar), load, np.array([origin]))[0, :24, 1]
        assert medians_kw.argmax() == load.kw[origin : origin + 24].argmax()


def test_no_forecast_around_the_repeated_hour_reads_the_future():
    learner = Learner(MODEL, Calendar(find_zone("Europe/London")))
    load = replace(simulate_hourly_load(2, 10, "district"), start_s=int(datetime(2024, 10, 22, tzinfo=UTC).timestamp()))
    for origin in range(5 * 24 - 1, 5 * 24 + 5):
        past = replace(load, kw=load.kw[:origin])
        np.testing.assert_array_equal(
            *(predict_quantiles(learner, history, np.array([origin])) for history in (load, past))
        )


def test_holiday_lowers_a_workplace_forecast():
    hours = np.arange(56 * 24)
    working = ((START_S // DAY_S + hours // 24 + 3) % 7 < 5) & (abs(hours % 24 - 11) < 4)
    load = LoadSeries(
        START_S, 3600, (working * np.random.default_rng(0).uniform(30, 50, len(hours))).astype(np.float32)
    )
    origin = int(np.flatnonzero(working)[-1] // 24 * 24)
    workday, holiday = (
        predict_quantiles(Learner(MODEL, Calendar(UTC, days)), load, np.array([origin]))[0, :24, 1].sum()
        for days in ((), (START_S // DAY_S + origin // 24,))
    )
    assert holiday < workday / 2


def simulate_alternating_load(days):
    """Return load whose level alternates from day to day, which the base does not predict."""
    rng, level = np.random.default_rng(0), [0.0]
    for _ in range(days - 1):
        level.append(-0.95 * level[-1] + rng.normal(0, 0.3))
    return LoadSeries(
        START_S, 3600, (20 + 5 * np.repeat(level, 24) + rng.normal(0, 0.3, days * 24)).clip(0).astype(np.float32)
    )


def test_head_that_helps_on_unseen_load_is_served():
    load, learner = simulate_alternating_load(150), Learner(MODEL, Calendar())
    past, base_loss = replace(load, kw=load.kw[: 120 * 24]), compute_mean_loss(learner, load, 120 * 24)
    for round_number in range(10):
        learner.train_head(past, round_number)
    learner.propose_head(learner.state.head, past)
    assert learner.get_validation_result()[0] > 0.5 and compute_mean_loss(learner, load, 120 * 24) < 0.9 * base_loss


def test_harmful_head_is_not_served_despite_full_fleet_trust():
    load, learner = simulate_hourly_load(3), Learner(MODEL, Calendar())
    learner.state.validation.fleet_trust = 1.0
    harmful = np.random.default_rng(0).normal(0, 4, len(learner.state.head)).astype(np.float32)
    assert learner.propose_head(harmful, load) > 1.3
    assert learner.get_validation_result()[0] < 0.2
    # Validation bounds the loss increase on the held-out days, which are a fifth of these.
    assert compute_mean_loss(learner, load, 1000) < 1.1 * compute_mean_loss(Learner(MODEL, Calendar()), load, 1000)


@pytest.mark.parametrize("spread", [0.4, 4])
def test_trust_in_earlier_heads_does_not_transfer_to_a_new_head(spread):
    load, learner = simulate_hourly_load(3), Learner(MODEL, Calendar())
    today = load.end_s // DAY_S
    learner.evaluate_new_load(load)
    reset_head_losses(learner.state.validation)
    add_fresh_losses(learner.state.validation, [DailyLoss(day, [10, 9, 8.5]) for day in range(today - 45, today)])
    assert learner.get_validation_result()[0] > 0.9
    perturbation = np.random.default_rng(0).normal(0, spread, len(learner.state.head)).astype(np.float32)
    assert learner.propose_head(learner.state.head + perturbation, load) > 1.005
    assert learner.get_validation_result()[0] < (0.5 if spread < 1 else 1e-9)
    assert compute_mean_loss(learner, load, 1000) < 1.01 * compute_mean_loss(Learner(MODEL, Calendar()), load, 1000)


def test_invalidated_load_no_longer_affects_the_forecast():
    load, learner = simulate_hourly_load(3), Learner(MODEL, Calendar())
    wrong = replace(load, kw=load.kw * np.linspace(1, 9, len(load.kw), dtype=np.float32) ** 3)
    learner.train_head(wrong, 0)
    learner.propose_head(learner.state.head, wrong)
    trained_loss = compute_mean_loss(learner, load, 1000)
    learner.invalidate_load(wrong.end_s, wrong.end_s + DAY_S)
    assert compute_mean_loss(learner, load, 1000) == trained_loss
    learner.invalidate_load(wrong.start_s, wrong.end_s)
    assert (
        compute_mean_loss(learner, load, 1000)
        == compute_mean_loss(Learner(MODEL, Calendar()), load, 1000)
        != trained_loss
    )


def test_held_out_targets_are_never_trained_on():
    training, held_out = Learner(MODEL, Calendar())._get_dataset_split(simulate_hourly_load(4))
    targets_s = [set(part.target_s[~np.isnan(part.actual_kw)].tolist()) for part in (training, held_out)]
    assert all(targets_s) and not targets_s[0] & targets_s[1]


def test_proximal_term_holds_the_head_near_the_consensus():
    distances = []
    for mu in (0, 10):
        learner = Learner(MODEL, Calendar())
        learner.state.mu = mu
        learner.train_head(simulate_hourly_load(5), 0)
        distances.append(np.linalg.norm(learner.state.head - learner.state.consensus))
    assert distances[1] < distances[0] / 3


def test_daily_rounds_follow_quick_rounds_and_survive_a_clock_jump():
    load, core = simulate_hourly_load(6, 20), StationCore(Learner(MODEL, Calendar()), RoundPolicy(quick_rounds=3))
    rounds = 0
    while core.is_round_due(1e9, load.count_known_days()):
        core.begin_round(load, 1e9)
        assert not core.is_round_due(1e9, load.count_known_days())  # until it is answered
        exchange = core.progress.upload_state
        rounds += core.handle_update(
            Update(exchange.seq, codecs.compute_digest(exchange.sent_head), 1, b"", b"", 0, 0), load
        )
    assert rounds == 3
    assert [core.is_round_due(now_s, 20) for now_s in (1e9 + 3600, 1e9 + DAY_S, 0)] == [False, True, True]
    assert core.is_round_due(1e9, history_days=180)


def test_private_upload_is_clipped_noised_counted_and_carries_no_score():
    start, setting = MODEL.package.weights, Privacy(noise_multiplier=5, clip=0.01)
    low_noise = clip_and_add_noise(Privacy(1e-3, 0.01), start + 1, start)
    assert np.linalg.norm(low_noise - start) == pytest.approx(0.01, rel=0.02)
    core = StationCore(Learner(MODEL, Calendar()), RoundPolicy(privacy=setting))
    core.learner.propose_head(start + 0.01, simulate_hourly_load(7))
    core.begin_round(simulate_hourly_load(7), 0)
    assert np.std(core.progress.upload_state.sent_head - start) == pytest.approx(0.05, rel=0.1)
    assert (core.outbox.trust, core.outbox.gain) == (None, None)
    noisy = core.progress.upload_state.sent_head
    core.handle_receipt(Receipt(core.outbox.seq, "resync", 0))  # sends the same noisy head again, at no further cost
    assert np.abs(core.progress.upload_state.sent_head - noisy).max() < 0.01
    assert differential_privacy.compute_epsilon(core.progress.privacy_rho) == pytest.approx(2.0, abs=0.01)
