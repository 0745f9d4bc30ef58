"""The forecast that a real station shares, and the total that the coordinator makes of it."""

from dataclasses import replace
from datetime import datetime
from zoneinfo import ZoneInfo

import numpy as np
import pytest

from fedgame_coordinator.totals.distribution import compute_total_forecast
from fedgame_edge import Station
from fedgame_edge.federation.forecast_sharing import build_detailed_forecast
from fedgame_edge.service.dependency_wiring import StationComponents
from fedgame_edge.storage.state_directory import StateDirectory
from fedgame_edge.timeseries.load_series import DAY_S
from tests.support.live_fleet import simulate_recent_load
from tests.support.sharing_fleet import SharingFleet

ZONE = ZoneInfo("Europe/Berlin")


def share_forecast(fleet, directory, called_at, interval_min=15):
    """Import six weeks of a workplace's load, and share its forecast. Return the station's own forecast."""
    now_s = int(called_at.timestamp())
    load = simulate_recent_load(1, 56)
    monday_s = (now_s // DAY_S - called_at.weekday() - 42) * DAY_S
    with Station(directory, timezone=str(ZONE)) as station:
        station.import_load(replace(load, start_s=monday_s).slice_by_time(monday_s, now_s), interval_min=interval_min)
        station.set_contract_limit(0.01)
    forecaster = StationComponents(StateDirectory(directory)).forecaster
    shared = build_detailed_forecast(forecaster.compute_forecast, forecaster.compute_flexibility, now_s)
    fleet.send_request(directory.name, now_s, shared, timezone=str(ZONE))
    return forecaster.compute_forecast(now_s)


@pytest.mark.parametrize(
    ("called_at", "interval_min"),
    [("2025-10-23T14:10", 15), ("2025-10-24T23:50", 60), ("2025-03-27T00:05", 5), ("2025-03-28T09:00", 30)],
)
def test_one_call_covers_three_more_days_across_a_clock_change(tmp_path, called_at, interval_min):
    fleet, called_at = SharingFleet(tmp_path / "fleet"), datetime.fromisoformat(called_at).replace(tzinfo=ZONE)
    share_forecast(fleet, tmp_path / "site", called_at, interval_min)
    noon_s = called_at.replace(hour=12).timestamp()
    days = [fleet.get_tomorrow(noon_s + index * DAY_S) for index in range(3)]
    assert {len(day.intervals) for day in days} in ({23, 24}, {24, 25})
    assert all({each.stations for each in day.intervals} == {1} and day.estimated_kwh == 0 for day in days)
    assert [day.contract_stations for day in days] == [1, 1, 1]


@pytest.mark.parametrize("interval_min", [15, 60])
def test_live_total_equals_the_backtests_except_for_rounding(tmp_path, interval_min):
    fleet, called_at = SharingFleet(tmp_path / "fleet"), datetime(2025, 6, 3, 9, tzinfo=ZONE)
    forecast = share_forecast(fleet, tmp_path / "site", called_at, interval_min)
    is_tomorrow = [each.day == 4 for each in forecast.times]
    columns_kw = np.array([forecast.mean_kw, forecast.p10_kw, forecast.p50_kw, forecast.p90_kw]).T[None, is_tomorrow]
    own = forecast.days[1]
    own_kwh = np.array([[own.kwh_p10, own.kwh_p50, own.kwh_p90]])
    expected = compute_total_forecast(columns_kw[..., 0], columns_kw[..., 1:], interval_min * 60, own_kwh)
    day = fleet.get_tomorrow(called_at.timestamp(), interval_s=interval_min * 60)
    quantiles_kw = np.array([(each.p10_kw, each.p50_kw, each.p90_kw) for each in day.intervals])
    assert np.abs(quantiles_kw - expected.quantiles_kw).mean() < 0.01 * expected.quantiles_kw.max()
    assert [day.p10_kwh, day.p50_kwh, day.p90_kwh] == pytest.approx(expected.quantiles_kwh, rel=0.02)
    assert day.mean_kwh == pytest.approx(own.kwh_mean, rel=0.01)
    assert day.p90_kwh - day.p10_kwh == pytest.approx(own.kwh_p90 - own.kwh_p10, rel=0.1)
