"""The forecasts of demand and flexibility, by the shipped model on a seeded workplace."""

from dataclasses import replace

import numpy as np
import pytest

from fedgame_edge.model.distribution import compute_exceedance_probability
from fedgame_edge.model.flexibility import predict_demand, predict_flexibility
from fedgame_edge.model.onnx_session import Model
from fedgame_edge.model.package import Package
from fedgame_edge.model.predictor import Predictor
from fedgame_edge.model.site_parameters import SiteParameters
from fedgame_edge.timeseries.calendar import Calendar
from fedgame_edge.timeseries.load_series import DAY_S
from fedgame_edge.timeseries.sessions import NO_LIMITS, NO_SESSIONS, compute_actual_flexibility
from tests.support.load_manager import (
    EVIDENCE_KINDS,
    MONDAY_S,
    create_constant_limit,
    generate_sessions,
    select_evidence,
    simulate_load_manager,
)

LIMIT_KW = 40
NOW_S = MONDAY_S + 29 * DAY_S + DAY_S // 2
SESSIONS = generate_sessions(0, 33)


@pytest.fixture(scope="module")
def predictor():
    predictor = Predictor(Model(Package.load_shipped(900)), Calendar())
    predictor.site_parameters = SiteParameters(LIMIT_KW)
    return predictor


@pytest.fixture(scope="module")
def site():
    return simulate_load_manager(SESSIONS, MONDAY_S, MONDAY_S + 33 * DAY_S, LIMIT_KW)


def compute_chance(prediction, power_kw):
    return compute_exceedance_probability(prediction.day_peak_kw[0, 1], power_kw, prediction.applied_limit_kw[0, 0])


@pytest.mark.parametrize("evidence", EVIDENCE_KINDS)
def test_neither_a_flat_top_nor_a_declared_limit_clips_demand(predictor, site, evidence):
    records = select_evidence(site, evidence, create_constant_limit(LIMIT_KW))
    assert compute_chance(predict_demand(predictor, site.load, *records, NOW_S), 1.1 * LIMIT_KW) > 0.5
    assert compute_chance(predictor.predict_load(site.load, np.array([NOW_S])), 1.1 * LIMIT_KW) == 0


@pytest.mark.parametrize("predict", [predict_demand, predict_flexibility])
def test_nothing_after_the_origin_is_read(predictor, site, predict):
    sessions = site.sessions
    is_leaving_later = sessions.unplugged_s > NOW_S
    assert (is_leaving_later & (sessions.plugged_in_s < NOW_S)).sum() > 5
    changed = sessions._replace(unplugged_s=sessions.unplugged_s + 20_000 * is_leaving_later)
    changed = changed.select_rows(changed.plugged_in_s < NOW_S)
    actual = predict(predictor, site.load.slice_by_time(MONDAY_S, NOW_S), changed, site.throttled, NOW_S)
    np.testing.assert_equal(actual, predict(predictor, site.load, sessions, site.throttled, NOW_S))


def test_plugged_in_cars_determine_the_first_hours(predictor, site):
    prediction = predict_flexibility(predictor, site.load, site.sessions, site.throttled, NOW_S)
    actual = compute_actual_flexibility(SESSIONS, NOW_S + 900 * np.arange(193))
    assert prediction.time_s.tolist() == list(range(NOW_S, NOW_S + 2 * DAY_S, 900))
    assert prediction.deferrable_kwh[:8] == pytest.approx(actual[2, :8], rel=0.15)
    assert prediction.deferrable_kwh[96:].max() == pytest.approx(12 * 14, rel=0.25)  # cars a day, and kWh a car
    assert (np.diff(prediction.deferrable_quantiles_kwh, prepend=0) >= 0).all()


def test_unknown_departures_give_no_forecast(predictor, site):
    without_departures = site.sessions._replace(unplugged_s=np.full(len(site.sessions.is_open), np.nan))
    for sessions in (NO_SESSIONS, without_departures):
        assert predict_flexibility(predictor, site.load, sessions, NO_LIMITS, NOW_S) is None


@pytest.mark.parametrize("has_meter", [True, False])
def test_end_of_the_session_record_is_not_an_idle_site(predictor, site, has_meter):
    end_s = MONDAY_S + 15 * DAY_S
    sessions = site.sessions.select_rows(site.sessions.plugged_in_s < end_s)
    load = site.load if has_meter else site.load.slice_by_time(MONDAY_S, end_s)
    prediction = predict_flexibility(predictor, load, sessions, site.throttled, NOW_S)
    assert prediction.deferrable_kwh[96:].max() == pytest.approx(12 * 14, rel=0.25)


def test_one_session_and_no_load_give_a_finite_forecast(predictor, site):
    sessions = site.sessions.select_rows(np.array([0]))
    load = replace(site.load, kw=site.load.kw[:0])
    prediction = predict_flexibility(predictor, load, sessions, NO_LIMITS, int(sessions.unplugged_s[0]) + 60)
    assert all(np.isfinite(values).all() for values in prediction)
