"""The estimate of demand from each kind of evidence, on seeded sites whose demand is known."""

import itertools
from dataclasses import replace

import numpy as np
import pytest

from fedgame_edge.timeseries.demand import estimate_demand, rescale_before_fall
from fedgame_edge.timeseries.load_series import DAY_S, LoadSeries
from fedgame_edge.timeseries.resampling import SLOT_S
from fedgame_edge.timeseries.sessions import NO_LIMITS, NO_SESSIONS, LimitPeriods, Sessions
from tests.support.load_manager import (
    EVIDENCE_KINDS,
    MONDAY_S,
    create_constant_limit,
    generate_sessions,
    select_evidence,
    simulate_load_manager,
)

DAY_COUNT = 14
END_S = MONDAY_S + DAY_COUNT * DAY_S
LIMIT_KW = 40


def simulate_site(seed, limit_kw=np.inf, **settings):
    return simulate_load_manager(generate_sessions(seed, DAY_COUNT, **settings), MONDAY_S, END_S, limit_kw)


def get_daily_peaks_kw(load):
    return load.kw.reshape(DAY_COUNT, -1).max(1)


def add_meter_noise(load, seed, share):
    return replace(load, kw=load.kw * np.random.default_rng(seed).normal(1, share, len(load.kw)).astype(np.float32))


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(("evidence", "tolerance"), list(zip(EVIDENCE_KINDS, (0.1, 0.2, 0.2), strict=True)))
def test_demand_conserves_energy_and_recovers_the_peaks(seed, evidence, tolerance):
    site = simulate_site(seed, LIMIT_KW)
    demand = estimate_demand(site.load, *select_evidence(site, evidence, create_constant_limit(LIMIT_KW)))
    expected_kw = get_daily_peaks_kw(simulate_site(seed).load)
    assert demand.kw.reshape(DAY_COUNT, -1).sum(1) == pytest.approx(site.load.kw.reshape(DAY_COUNT, -1).sum(1), 1e-4)
    assert demand.kw.min() >= 0
    error_kw = abs(get_daily_peaks_kw(demand) - expected_kw).mean()
    assert error_kw < tolerance * expected_kw.mean() < abs(get_daily_peaks_kw(site.load) - expected_kw).mean()


@pytest.mark.parametrize("seed", [0, 1, 9])
def test_unthrottled_site_is_unchanged(seed):
    site = simulate_load_manager(generate_sessions(seed, 56), MONDAY_S, MONDAY_S + 56 * DAY_S)
    for day_count, step in itertools.product([10, 18, 56], [1, 3, 12]):
        load = site.load.slice_by_time(MONDAY_S, MONDAY_S + day_count * DAY_S)
        load = replace(load, kw=load.kw.reshape(-1, step).mean(1).repeat(step))
        assert estimate_demand(load, site.sessions, create_constant_limit(1000)) is load


@pytest.mark.parametrize("noise_share", [0, 0.003])
@pytest.mark.parametrize("base_kw", [0, 5])
@pytest.mark.parametrize(
    ("chargers_kw", "step"),  # a `step` of 12 slots is an hourly meter
    [
        ([11], 1),
        ([7, 7], 1),
        ([11] * 4, 1),
        ([3.7, 11, 22], 1),
        ([7.4] * 8, 1),
        ([11], 12),
        ([7, 7], 12),
        ([11] * 4, 12),
    ],
)
def test_few_chargers_at_constant_power_are_not_throttled(chargers_kw, base_kw, step, noise_share):
    rng = np.random.default_rng(len(chargers_kw))
    shape = (len(chargers_kw), DAY_COUNT, 1)
    hour = np.arange(0, 24, SLOT_S / 3600)
    is_charging = (hour > rng.uniform(7, 10, shape)) & (hour < rng.uniform(12, 17, shape))
    load_kw = base_kw + np.tensordot(chargers_kw, is_charging, 1).ravel()
    load = add_meter_noise(LoadSeries(MONDAY_S, SLOT_S, load_kw.astype(np.float32)), 0, noise_share)
    load = replace(load, kw=load.kw.reshape(-1, step).mean(1).repeat(step))
    assert estimate_demand(load, NO_SESSIONS, NO_LIMITS) is load


@pytest.mark.parametrize("noise_share", [0, 0.003, 0.01])
@pytest.mark.parametrize("powers_kw", [None, [11], [3.7, 7.4, 11]])
def test_flat_top_is_found_with_a_noisy_meter(powers_kw, noise_share):
    load = add_meter_noise(simulate_site(0, LIMIT_KW, powers_kw=powers_kw).load, 0, noise_share)
    assert np.median(get_daily_peaks_kw(estimate_demand(load, NO_SESSIONS, NO_LIMITS))) > 1.15 * LIMIT_KW


@pytest.mark.parametrize("step", [1, 3, 12])
def test_flat_top_is_found_at_a_hub_that_is_throttled_for_hours(step):
    load = simulate_site(0, 80, daily_count=38).load
    load = replace(load, kw=load.kw.reshape(-1, step).mean(1).repeat(step))
    assert np.median(get_daily_peaks_kw(estimate_demand(load, NO_SESSIONS, NO_LIMITS))) > 100


@pytest.mark.parametrize(("limit_kw", "daily_count"), [(11, 3), (44, 12)])
def test_sessions_show_a_limit_of_a_whole_number_of_chargers(limit_kw, daily_count):
    site = simulate_site(0, limit_kw, daily_count=daily_count, powers_kw=[11])
    assert np.median(get_daily_peaks_kw(estimate_demand(site.load, site.sessions, NO_LIMITS))) > 1.15 * limit_kw


def generate_hub_sessions(daily_count, charger_count):
    """Return the sessions of 11 kW cars that arrive throughout the day, and leave at once if no charger is free."""
    rng = np.random.default_rng(0)
    day = np.arange(DAY_COUNT).repeat(daily_count)
    arrivals_s = np.sort(MONDAY_S + day * DAY_S + 3600 * rng.normal(13, 3, len(day)).clip(0, 23))
    free_from_s, rows = np.zeros(charger_count), []
    for arrival_s, hours in zip(arrivals_s, rng.gamma(4, 0.45, len(day)), strict=True):
        if free_from_s.min() < arrival_s:
            end_s = free_from_s[free_from_s.argmin()] = arrival_s + 3600 * hours
            rows.append((arrival_s, end_s + 4 * 3600, end_s, 11 * hours, 11, 0))
    return Sessions(*np.transpose(rows))


@pytest.mark.parametrize(("daily_count", "charger_count"), [(20, 3), (60, 8)])
def test_meter_distinguishes_a_full_hub_from_a_limit_of_the_same_power(daily_count, charger_count):
    limit_kw = 11 * charger_count
    throttled = simulate_load_manager(generate_hub_sessions(daily_count, 100), MONDAY_S, END_S, limit_kw).load
    assert np.median(get_daily_peaks_kw(estimate_demand(throttled, NO_SESSIONS, NO_LIMITS))) > 1.15 * limit_kw
    sessions = generate_hub_sessions(daily_count, charger_count)
    full = simulate_load_manager(sessions, MONDAY_S, END_S).load
    assert np.median(get_daily_peaks_kw(full)) == pytest.approx(limit_kw)
    assert estimate_demand(full, sessions, NO_LIMITS) is full


@pytest.mark.parametrize("seed", range(3))
def test_hourly_site_that_is_never_idle_and_fills_up_is_not_throttled(seed):
    rng = np.random.default_rng(seed)
    daily_cycle = np.cos(2 * np.pi * np.arange(56 * 288) / 288)
    deviation = np.convolve(rng.normal(0, 0.25, len(daily_cycle)), np.ones(100), "same")
    car_counts = (11 + 6 * daily_cycle + deviation).round().clip(2, 19)
    load = LoadSeries(MONDAY_S, 3600, 7 * car_counts.reshape(-1, 12).mean(1).astype(np.float32))
    assert ((load.kw.reshape(56, 24) == 133).sum(1) >= 2).sum() >= 4
    assert estimate_demand(load, NO_SESSIONS, NO_LIMITS) is load


def test_flat_tops_are_found_after_the_limit_changes():
    limits_kw = np.repeat([30, LIMIT_KW], DAY_COUNT * DAY_S // SLOT_S // 2)
    peaks_kw = get_daily_peaks_kw(estimate_demand(simulate_site(0, limits_kw).load, NO_SESSIONS, NO_LIMITS))
    assert (np.median(peaks_kw.reshape(2, -1), 1) > 1.15 * np.array([30, LIMIT_KW])).all()


def test_sessions_that_never_show_a_full_power_do_not_bound_demand():
    site = simulate_site(0, LIMIT_KW)
    sessions = site.sessions._replace(max_power_kw=np.full(len(site.sessions.is_open), np.nan))
    while_charging = LimitPeriods(sessions.plugged_in_s, sessions.charging_end_s, sessions.max_power_kw)
    demand = estimate_demand(site.load, sessions, while_charging)
    assert np.median(get_daily_peaks_kw(demand)) > 1.05 * LIMIT_KW


def test_limit_that_the_load_stays_far_above_was_not_applied():
    load = simulate_site(0).load
    load = replace(load, kw=load.kw + 2 * LIMIT_KW)
    assert estimate_demand(load, NO_SESSIONS, create_constant_limit(LIMIT_KW)) is load


def test_load_without_sessions_is_kept():
    site = simulate_site(0, LIMIT_KW)
    demand = estimate_demand(site.load, site.sessions, site.throttled)
    with_building = estimate_demand(replace(site.load, kw=site.load.kw + 100), site.sessions, site.throttled)
    assert with_building.kw == pytest.approx(demand.kw + 100, abs=0.01)


@pytest.mark.parametrize("evidence", EVIDENCE_KINDS)
def test_gaps_stay_unknown(evidence):
    site = simulate_site(0, LIMIT_KW)
    site.load.kw[np.random.default_rng(0).random(len(site.load.kw)) < 0.02] = np.nan
    demand = estimate_demand(site.load, *select_evidence(site, evidence, create_constant_limit(LIMIT_KW)))
    assert np.array_equal(np.isnan(demand.kw), np.isnan(site.load.kw))
    assert np.median(np.nanmax(demand.kw.reshape(DAY_COUNT, -1), 1)) > 1.15 * LIMIT_KW


@pytest.mark.parametrize("evidence", EVIDENCE_KINDS)
def test_demand_is_at_least_the_limit_while_throttling_has_just_begun(evidence):
    site = simulate_site(0, LIMIT_KW)
    load = site.load.slice_by_time(MONDAY_S, int(site.throttled.start_s[-1]) + 1800)
    demand = estimate_demand(load, *select_evidence(site, evidence, create_constant_limit(LIMIT_KW)))
    assert demand.kw[-1] > LIMIT_KW


@pytest.mark.parametrize(("low_day_count", "is_rescaled"), [(0, False), (10, False), (14, True), (40, True)])
def test_only_a_lasting_fall_rescales_the_days_before_it(low_day_count, is_rescaled):
    demand = simulate_load_manager(generate_sessions(0, 56), MONDAY_S, MONDAY_S + 56 * DAY_S).load
    days_kw = demand.kw.reshape(56, -1)
    days_kw[56 - low_day_count :] *= 0.4
    rescaled = rescale_before_fall(demand)
    assert rescaled.kw[:2880].sum() / demand.kw[:2880].sum() == pytest.approx(0.4 if is_rescaled else 1, abs=0.1)
    assert np.array_equal(rescaled.kw[-2880:], demand.kw[-2880:])


@pytest.mark.parametrize("base_kw", [0, 20])
def test_days_off_and_a_closure_are_not_a_fall(base_kw):
    demand = simulate_load_manager(generate_sessions(0, 56), MONDAY_S, MONDAY_S + 56 * DAY_S).load
    days_kw = demand.kw.reshape(56, -1)
    days_kw[np.arange(56) % 7 >= 4] = 0
    closed = replace(demand, kw=base_kw + demand.kw * (np.arange(56) < 35).repeat(288))
    assert rescale_before_fall(closed) is closed
    days_kw[35:] *= 0.4
    fallen = replace(demand, kw=base_kw + demand.kw)
    assert rescale_before_fall(fallen).kw.max() < 0.7 * fallen.kw.max()


def test_energy_of_a_pause_is_moved_back_into_it():
    load = LoadSeries(MONDAY_S, 3600, np.array([0, 10, 0, 0, 30, 20, 0, 0], np.float32))
    pause = create_constant_limit(0, MONDAY_S + 2 * 3600, MONDAY_S + 4 * 3600)
    demand = estimate_demand(load, NO_SESSIONS, pause)
    assert demand.kw.sum() == pytest.approx(load.kw.sum())
    assert demand.kw[2:4].min() > 0


@pytest.mark.parametrize("load_kw", [[], [np.nan] * 600, [0] * 2000, [-5] * 2000, [5] * 2000])
def test_load_with_no_peaks_is_unchanged(load_kw):
    load = LoadSeries(MONDAY_S, SLOT_S, np.array(load_kw, np.float32))
    assert estimate_demand(load, NO_SESSIONS, create_constant_limit(LIMIT_KW)) is load
