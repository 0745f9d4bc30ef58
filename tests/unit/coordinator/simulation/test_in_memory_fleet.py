"""Whole fleets in memory, in which some sites follow a price."""

import copy
import json
from dataclasses import replace
from datetime import time

import numpy as np
import pytest
import torch
from typer.testing import CliRunner

from fedgame_cli.main import app
from fedgame_coordinator.simulation.backtest import Backtest
from fedgame_coordinator.simulation.demo import GARAGES, simulate_garages
from fedgame_coordinator.simulation.scenario import NOON, Scenario
from fedgame_edge.federation.core import RoundPolicy
from fedgame_edge.model.package import Package
from fedgame_edge.signals.privacy_filter import build_signal_matrix
from fedgame_edge.timeseries.calendar import Calendar, find_zone
from fedgame_edge.timeseries.load_series import DAY_S
from fedgame_edge.training.trainer import Learner, TrainingConfig
from fedgame_edge.training.validation import FRESH_DAYS_TO_REPLACE_HOLDOUT, compute_pinball_loss
from fedgame_edge.util.errors import InputError
from tests.support.poisoning_attacks import ATTACKS, install_attackers

LOADS, PRICE = simulate_garages(seed=0, interval_s=3600, now_s=1_750_000_000)
FOLLOWER = "Garden Flats"
GRID = LOADS[FOLLOWER]
NOONS_S = GRID.end_s - 12 * 3600 - DAY_S * np.arange(14, 1, -1)
PLAN = TrainingConfig(steps=12, batch_origins=24, max_origins=200)


def make_backtest(loads, calendar=None, **settings):
    scenario = Scenario(signals=(PRICE,), origin_time=NOON, test_days=14, plan=PLAN, policy=RoundPolicy(quick_rounds=8))
    scenario = replace(scenario, **settings)
    return Backtest(loads, calendar or Calendar(), Package.load_shipped(3600), scenario, torch.device("cpu"))


@pytest.fixture(scope="module")
def fleet():
    flat = {name: replace(GRID, kw=np.full_like(GRID.kw, kw)) for name, kw in (("Idle", 0), ("Stuck", 5))}
    backtest = make_backtest(LOADS | flat)
    backtest.train_stations()
    return backtest


def make_follower(fleet, *signals):
    learner = fleet.stations[FOLLOWER].core.learner
    return Learner(learner.model, learner.calendar, copy.deepcopy(learner.state), signals=build_signal_matrix(signals))


def compute_error_kw(learner):
    prediction = learner.predict_load(GRID, NOONS_S)
    actual_kw = GRID.kw[(prediction.time_s - GRID.start_s) // 3600]
    return compute_pinball_loss(prediction.quantiles_kw, actual_kw).mean(), np.abs(
        prediction.mean_kw - actual_kw
    ).mean()


def test_top_peer_has_the_same_price_response(fleet):
    for name, garage in GARAGES.items():
        first_peer = next(iter(fleet.fleet.coordinator.round_states[name].peers))
        assert GARAGES[first_peer].follows_price == garage.follows_price


def test_constant_load_station_has_peers_but_is_not_a_peer(fleet):
    states = fleet.fleet.coordinator.round_states
    assert {peer for state in states.values() for peer in state.peers} <= set(GARAGES)
    assert states["Idle"].peers


def test_round_with_a_signal_stays_within_2_kb(fleet):
    station = fleet.stations[FOLLOWER]
    assert (station.bytes_up + station.bytes_down) / station.core.progress.rounds < 2000


def test_price_improves_quantiles_and_mean_and_changes_daily_energy(fleet):
    with_price, without = make_follower(fleet, PRICE), make_follower(fleet)
    assert np.all(np.divide(compute_error_kw(with_price), compute_error_kw(without)) < 0.9)
    days = [learner.predict_load(GRID, NOONS_S).day_quantiles_kwh for learner in (with_price, without)]
    assert np.abs(days[0] - days[1]).mean() > 1


def test_forecast_is_invariant_to_signal_scale_and_offset(fleet):
    forecasts_kw = [
        make_follower(fleet, replace(PRICE, values=values)).predict_load(GRID, NOONS_S).quantiles_kw
        for values in (PRICE.values, PRICE.values * 1e-6, PRICE.values * 1e20, PRICE.values - 500)
    ]
    for other_kw in forecasts_kw[1:]:
        np.testing.assert_allclose(other_kw, forecasts_kw[0], atol=0.1)


def test_signal_has_no_effect_after_its_end(fleet):
    now_s = NOONS_S[:1]
    without_kw = make_follower(fleet).predict_load(GRID, now_s).quantiles_kw
    for hours in (-30, 0, 16):
        short = PRICE.slice_by_time(PRICE.start_s, int(now_s[0]) + hours * 3600)
        change_kw = np.abs(make_follower(fleet, short).predict_load(GRID, now_s).quantiles_kw - without_kw)[0].max(1)
        assert change_kw[: max(hours, 0)].all() and not change_kw[max(hours, 0) :].any()


@pytest.mark.parametrize(
    ("local_hour", "signal_hours_ahead", "expected_hours"),
    [(12, None, 12), (13, None, 35), (0, None, 24), (12, 36, 36)],
)
def test_next_day_signal_is_available_from_13_local_time(fleet, local_hour, signal_hours_ahead, expected_hours):
    calendar = Calendar(find_zone("Europe/Helsinki"))
    settings = {"origin_time": time(local_hour), "signal_hours_ahead": signal_hours_ahead, "test_days": 3}
    backtest = make_backtest({FOLLOWER: GRID}, calendar, method="base", **settings)
    learner = backtest.stations[FOLLOWER].core.learner
    learner.state = make_follower(fleet, PRICE).state
    _, prediction = next(backtest.iter_forecasts(FOLLOWER))

    now_s = prediction.time_s[:, 0]
    learner.signals = build_signal_matrix([PRICE.slice_by_time(PRICE.start_s, int(now_s[0]) + expected_hours * 3600)])
    np.testing.assert_array_equal(prediction.quantiles_kw, learner.predict_load(GRID, now_s).quantiles_kw)
    learner.signals = build_signal_matrix([PRICE])
    assert not np.array_equal(prediction.quantiles_kw, learner.predict_load(GRID, now_s).quantiles_kw)


def test_private_signal_weights_are_not_shared_and_can_be_reset(fleet):
    start = fleet.model.package.weights
    own = slice(-fleet.model.manifest.weights_per_signal, None)
    learner = Learner(fleet.model, Calendar(), signals=build_signal_matrix([None, None, None, PRICE]), plan=PLAN)
    learner.private_channels = (3,)
    learner.train_head(GRID, 0)
    learned = learner.state.head[own]
    assert np.abs(learned - start[own]).max() > 0.01 and np.array_equal(learner.get_shared_head()[own], start[own])

    assert np.array_equal(learner.merge_private_weights(start + 1), np.append(start[: own.start] + 1, learned))
    learner.set_training_weights(start + 1, start + 1, mu=0)
    assert np.array_equal(learner.state.head, np.append(start[: own.start] + 1, learned))
    learner.reset_signal_weights(3)
    assert np.array_equal(learner.state.head, np.append(start[: own.start] + 1, start[own]))


def test_cached_dataset_equals_a_fresh_one(fleet):
    caching, fresh = (
        Learner(fleet.model, Calendar(), signals=build_signal_matrix([PRICE]), plan=PLAN) for _ in range(2)
    )
    caching.keep_dataset = True
    caching._get_dataset_split(GRID.slice_by_time(GRID.start_s, GRID.end_s - 3 * DAY_S))
    cached_batch, fresh_batch = (learner._get_dataset_split(GRID).training.get_batch() for learner in (caching, fresh))
    for name, values in fresh_batch.items():
        np.testing.assert_allclose(cached_batch[name], values, rtol=1e-4, atol=0.04)


@pytest.fixture(scope="module")
def mature():
    """Three sites that follow the price, after 45 daily rounds."""
    loads = {name: LOADS[name] for name, garage in GARAGES.items() if garage.follows_price}
    plan = replace(PLAN, steps=5)
    backtest = make_backtest(loads, horizon=12, test_days=52, daily_rounds=True, plan=plan)
    backtest.run_quick_rounds()
    backtest.run_daily_rounds(backtest.day_starts[:46])
    return backtest


def test_random_head_after_45_good_days_gets_no_trust(mature):
    learner = make_follower(mature, PRICE)
    assert (
        len(learner.state.validation.fresh) > FRESH_DAYS_TO_REPLACE_HOLDOUT and learner.get_validation_result()[0] > 0.7
    )
    random_head = np.random.default_rng(0).normal(0, 1, len(learner.state.head)).astype(np.float32)
    learner.propose_head(random_head, mature.stations[FOLLOWER].history)
    assert learner.get_validation_result()[0] == 0


def test_mature_station_keeps_its_gain_with_a_malicious_peer(mature):
    attacked = copy.deepcopy(mature, {id(mature.model): mature.model})
    install_attackers(attacked, ["Van Depot"], ATTACKS["huge"])
    attacked.run_daily_rounds(attacked.day_starts[46:])
    base, before, after = (
        compute_error_kw(learner)[0]
        for learner in (Learner(mature.model, Calendar()), make_follower(mature, PRICE), make_follower(attacked, PRICE))
    )
    assert base - after > 0.8 * (base - before) > 0.05 * base


@pytest.mark.parametrize(
    ("signals", "reason"),
    [
        ((PRICE, PRICE), "two signals are named 'price'"),
        (tuple(replace(PRICE, name=name) for name in "abcde"), "takes 4 signals"),
        ((replace(PRICE, start_s=0),), "no value within the days of the load"),
    ],
)
def test_unusable_signals_are_rejected(signals, reason):
    with pytest.raises(InputError, match=reason):
        make_backtest(LOADS, signals=signals)


def test_simulate_takes_a_signal_and_runs_daily_rounds(tmp_path):
    hours = 24 * 10
    times = (GRID.start_s + 3600 * np.arange(hours)).astype("datetime64[s]")
    for name, values in (("kw", GRID.kw), ("price", PRICE.values)):
        rows = "".join(f"{time},{value}\n" for time, value in zip(times, values[:hours], strict=True))
        (tmp_path / f"{name}.csv").write_text(f"time,{name}\n{rows}")

    def run_simulate(*options):
        arguments = [tmp_path / "kw.csv", "--out", tmp_path, "--timezone", "UTC", "--test-days", 3, "--json"]
        arguments += ["--method", "local", "--compare", "none", "--origin-time", "13:00", *options]
        return json.loads(CliRunner().invoke(app, ["simulate", *map(str, arguments)], catch_exceptions=False).stdout)

    signal = "--signal", f"price={tmp_path / 'price.csv'}"
    (once,), (daily,) = (run_simulate(*signal, *more)["stations"].values() for more in ((), ("--daily-rounds",)))
    assert daily["rounds"] == once["rounds"] + 2
    assert run_simulate(*signal, "--signal-ahead", 0)["scores"]["scaled_qs"] > once["scores"]["scaled_qs"]
    with pytest.raises(InputError, match="NAME=FILE"):
        run_simulate("--signal", "price.csv")
