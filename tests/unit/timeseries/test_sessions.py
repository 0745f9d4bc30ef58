"""The series that sessions give, each car's full power, and the sampled outcomes of open sessions."""

import numpy as np
import pytest

from fedgame_edge.timeseries.calendar import Calendar
from fedgame_edge.timeseries.load_series import DAY_S
from fedgame_edge.timeseries.sessions import (
    NO_SESSIONS,
    Sessions,
    compute_actual_flexibility,
    estimate_full_power_kw,
    has_departures,
    remove_unmet_slack,
    sample_open_needs,
)
from tests.support.load_manager import MONDAY_S, generate_sessions

NAN = np.nan


def create_sessions(*rows):
    """Each row has the fields of `Sessions`, with its three times in hours."""
    return Sessions(*(np.array(rows, float) * [3600, 3600, 3600, 1, 1, 1]).T)


@pytest.mark.parametrize("row", [(1, 6, 3, 20, NAN, 0), (1, 6, NAN, 20, 10, 0)])
def test_series_of_one_session_from_its_charging_period_or_its_power(row):
    earliest_kw, latest_kw, deferrable_kwh = compute_actual_flexibility(create_sessions(row), 3600 * np.arange(8))
    assert earliest_kw == pytest.approx([0, 10, 10, 0, 0, 0, 0])
    assert latest_kw == pytest.approx([0, 0, 0, 0, 10, 10, 0])
    assert deferrable_kwh == pytest.approx([0, 10, 20, 20, 10, 0, 0])


@pytest.mark.parametrize("seed", range(3))
def test_series_conserve_energy_and_add_up_across_sites(seed):
    sessions = generate_sessions(seed, 10)
    edges_s = np.arange(MONDAY_S, MONDAY_S + 10 * DAY_S + 1, 900)
    series = compute_actual_flexibility(sessions, edges_s)
    assert series[:2].sum(1) / 4 == pytest.approx(sessions.energy_kwh.sum())
    assert series[2] == pytest.approx(np.cumsum(series[0] - series[1]) / 4, abs=1e-3)
    is_large = sessions.energy_kwh > 12
    parts = [compute_actual_flexibility(sessions.select_rows(rows), edges_s) for rows in (is_large, ~is_large)]
    assert sum(parts) == pytest.approx(series, abs=1e-3)


def test_truncation_hides_everything_after_its_time():
    sessions = create_sessions(
        (0, 1, 1, 5, 5, 0), (0, 9, 1, 5, 5, 0), (1, 9, 5, 20, 7, 0), (1, 9, NAN, 20, 5, 0), (3, 9, 5, 5, 5, 0)
    )
    expected = create_sessions(
        (0, 1, 1, 5, 5, 0), (0, NAN, 1, 5, 5, 1), (1, NAN, NAN, 5, NAN, 1), (1, NAN, NAN, 5, NAN, 1)
    )
    np.testing.assert_allclose(sessions.truncate_sessions(7200), expected)
    np.testing.assert_allclose(expected.truncate_sessions(7200), expected)


def test_full_power_of_a_throttled_car_is_not_its_measured_power():
    unthrottled = [(0, 8, 2, 22, 11, 0)] * 3
    partly_throttled, always_throttled = (0, 8, 4, 14, 7, 0), (0, 8, 4, 12, 3, 0)
    sessions = create_sessions(*unthrottled, partly_throttled, always_throttled)
    power_kw = estimate_full_power_kw(sessions, 3600 * np.array([0, 0, 0, 3, 4]), DAY_S)
    assert power_kw == pytest.approx([11, 11, 11, 7, 11])


def test_undercharged_car_has_no_slack_where_no_car_finishes_early():
    sessions = create_sessions((0, 2, 2, 20, 10, 0), (0, 4, 4, 20, 10, 0), (0, 8, 4, 20, 10, 0))
    adjusted = remove_unmet_slack(sessions, np.array([0, 3600, 3600]), np.full(3, 10))
    assert adjusted.unplugged_s / 3600 == pytest.approx([2, 2, 8])


@pytest.mark.parametrize(
    ("row", "expected"),
    [((0, 8, 2, 9, NAN, 0), True), ((0, NAN, 2, 9, 5, 0), False), ((0, 8, NAN, 9, NAN, 0), False)],
)
def test_departures_need_both_periods(row, expected):
    assert has_departures(create_sessions(row)) == expected
    assert not has_departures(NO_SESSIONS)


@pytest.mark.parametrize("hour", [9, 12, 17])
def test_sampled_outcomes_are_feasible_and_near_the_actual_departures(hour):
    now_s = MONDAY_S + 28 * DAY_S + hour * 3600
    actual = generate_sessions(0, 29)
    sessions = actual.truncate_sessions(now_s)
    power_kw = estimate_full_power_kw(sessions, np.zeros(len(sessions.is_open)), now_s)
    samples = sample_open_needs(sessions, power_kw, now_s, Calendar())
    open_indices = np.flatnonzero(sessions.is_open)
    added_kwh = samples.energy_kwh - sessions.energy_kwh[open_indices]
    assert (samples.departure_s > now_s).all()
    assert (added_kwh >= 0).all()
    assert (added_kwh <= samples.power_kw * (samples.departure_s - now_s) / 3600 + 1e-6).all()
    assert abs(samples.departure_s.mean(0) - actual.unplugged_s[open_indices]).mean() < 3600


def test_car_that_outstays_all_others_departs_in_the_future():
    sessions = create_sessions((0, 2, 1, 5, 5, 0), (3, NAN, 4, 5, 5, 1))
    samples = sample_open_needs(sessions, np.full(2, 5.0), DAY_S, Calendar())
    assert (samples.departure_s >= DAY_S).all()
    assert (samples.energy_kwh == 5).all()
