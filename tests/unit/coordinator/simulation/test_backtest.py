from dataclasses import replace
from datetime import UTC, datetime, time
from zoneinfo import ZoneInfo

import numpy as np
import pytest
import torch

from fedgame_coordinator.simulation.backtest import Backtest
from fedgame_coordinator.simulation.baselines import BASELINES
from fedgame_coordinator.simulation.evaluation import score_baselines
from fedgame_coordinator.simulation.scenario import Scenario
from fedgame_edge import Station
from fedgame_edge.model.package import Package
from fedgame_edge.timeseries.calendar import Calendar
from fedgame_edge.timeseries.load_series import LoadSeries
from fedgame_edge.training import calibration
from tests.support.live_fleet import simulate_recent_load


@pytest.mark.parametrize("gap_days", [0, 3, 10, 70])
def test_backtest_matches_station_forecast_after_a_gap(tmp_path, monkeypatch, gap_days):
    monkeypatch.setattr(calibration, "STEP_PER_DAY", 0)  # a station calibrates only in its rounds
    load = simulate_recent_load(1, 100, "rapid hub")
    load = replace(load, interval_s=3600, kw=load.kw.reshape(-1, 12).mean(1))
    load.kw[(98 - gap_days) * 24 : 98 * 24] = np.nan
    scenario = Scenario("base", test_days=2, origin_stride=6)
    backtest = Backtest({"a": load}, Calendar(), Package.load_shipped(3600), scenario, torch.device("cpu"))
    with Station(tmp_path, timezone="UTC") as station:
        station.import_load(load, interval_min=60)
        times = (datetime.fromtimestamp(load.start_s + 3600 * origin, UTC) for origin in backtest.origins.tolist())
        served_kw = [station.forecast(at).p90_kw for at in times]
    simulated_kw = np.concatenate([prediction.quantiles_kw[..., 2] for _, prediction in backtest.iter_forecasts("a")])
    np.testing.assert_allclose(simulated_kw, served_kw, rtol=1e-3, atol=0.01)


def test_backtest_at_15_minutes_reads_five_minute_load_as_a_station_would(tmp_path, monkeypatch):
    # The backtest calibrates daily, and a station that is not started does not.
    monkeypatch.setattr(calibration, "STEP_PER_DAY", 0)
    monkeypatch.setattr(calibration, "update_error_sums", lambda error_sums, *_: error_sums)
    slots = simulate_recent_load(1, 30, "rapid hub")
    quarters = replace(slots, interval_s=900, kw=slots.kw.reshape(-1, 3).mean(1))
    scenario = Scenario("base", test_days=2, origin_stride=37)
    backtest = Backtest(
        {"a": quarters}, Calendar(), Package.load_shipped(900), scenario, torch.device("cpu"), {"a": slots}
    )
    with Station(tmp_path, timezone="UTC") as station:
        station.import_load(slots)
        served = [station.forecast(backtest.get_local_time(origin)) for origin in backtest.origins.tolist()]
    predictions = [prediction for _, prediction in backtest.iter_forecasts("a")]
    means_kw = np.concatenate([each.mean_kw for each in predictions])
    np.testing.assert_allclose(means_kw, [each.mean_kw for each in served], rtol=1e-3, atol=0.01)
    energies_kwh = np.concatenate([each.day_quantiles_kwh[:, 0, 2] for each in predictions])
    np.testing.assert_allclose(energies_kwh, [each.days[0].kwh_p90 for each in served], rtol=1e-3, atol=0.01)


def test_long_forecasts_at_fine_intervals_come_from_every_13th_origin_and_each_noon():
    def get_origins(**settings):
        scenario = Scenario("base", test_days=2, **settings)
        load = simulate_recent_load(1, 3)
        return (
            Backtest({"a": load}, Calendar(), Package.load_shipped(300), scenario, torch.device("cpu")).origins - 288
        ).tolist()

    assert get_origins() == sorted({*range(0, 576, 13), 144, 432})
    assert get_origins(horizon=12) == list(range(576 - 11))
    assert get_origins(origin_time=time(12)) == [144, 432]


def test_baselines_separate_weekends_in_local_time_and_read_no_future_load():
    zone = ZoneInfo("Europe/Oslo")
    start_s = int(datetime(2025, 2, 3, tzinfo=zone).timestamp())
    local_times = [datetime.fromtimestamp(start_s + 3600 * hour, zone) for hour in range(70 * 24)]
    true_kw = np.array(
        [10 * (local_time.hour == 8 and local_time.weekday() < 5) for local_time in local_times], np.float32
    )
    origin = 54 * 24 + 12  # the Saturday before the clocks change
    known = LoadSeries(start_s, 3600, np.where(np.arange(len(true_kw)) < origin, true_kw, 999).astype(np.float32))
    for baseline in BASELINES.values():
        quantiles_kw = baseline(known, Calendar(zone), np.array([origin]), 72)[0]
        np.testing.assert_array_equal(quantiles_kw.T, [true_kw[origin : origin + 72]] * 3)


def test_errors_of_signed_load_are_scaled_by_mean_absolute_load():
    net = LoadSeries(simulate_recent_load(1, 1).start_s, 3600, np.tile(np.float32([-4, 4]), 12 * 15))
    net.kw[-24:] += 1
    scenario = Scenario("base", horizon=1, test_days=1)
    backtest = Backtest({"a": net}, Calendar(), Package.load_shipped(3600), scenario, torch.device("cpu"))
    station = score_baselines(backtest, "a")["same time last week"]
    assert station["mean_absolute_kw"] == 4 and station["scores"]["scaled_mae"] == pytest.approx(1 / 4)
