"""Retention limits over years of load, and the history list and export."""

import csv
import io
from dataclasses import replace
from datetime import datetime, timedelta
from zoneinfo import ZoneInfo

import numpy as np
import pytest

from fedgame_edge import Station, read_load
from fedgame_edge.service.maintenance import DailyMaintenance
from fedgame_edge.storage import profiles
from fedgame_edge.timeseries.load_series import DAY_S, LoadSeries
from fedgame_edge.timeseries.resampling import ImportedLoad, Spans
from tests.support.meters import make_time


@pytest.fixture
def station(tmp_path):
    with Station(tmp_path / "state", timezone="UTC") as station:
        yield station


def run_maintenance(station, directory, profile_text=None):
    if profile_text is not None:
        (directory / "site.toml").write_text(profile_text)
        station.configure(profile=[str(directory / "site.toml")])
    DailyMaintenance(station._state).run_if_due()


def make_days(day_count, are_sessions=False):
    """Return 24 kWh a day, up to day 0."""
    start_s = make_time(-day_count).timestamp() + DAY_S * np.arange(day_count)
    return ImportedLoad([Spans(start_s, start_s + DAY_S, np.full(day_count, 24.0))], are_sessions)


def get_daily_kw(station, first_day, end_day=0):
    return np.array(station.load_kw(make_time(first_day), make_time(end_day), 1440), float)


@pytest.mark.parametrize("stored_by_earlier_release", [False, True])
def test_ten_years_are_kept_by_default(station, tmp_path, stored_by_earlier_release):
    station.import_load(make_days(3650))
    station.configure()
    if stored_by_earlier_release:
        station._state.settings.update_settings(
            profile=replace(profiles.merge_profiles([]), retention_days=800, max_meter_days=None)
        )
    run_maintenance(station, tmp_path)
    np.testing.assert_allclose(get_daily_kw(station, -3650), 1, rtol=1e-5)


@pytest.mark.parametrize("are_sessions", [False, True])
def test_retention_deletes_older_load_and_the_list_shows_the_rest(station, tmp_path, are_sessions):
    station.import_load(make_days(500, are_sessions))
    run_maintenance(station, tmp_path, "retention_days = 400")
    assert np.isnan(get_daily_kw(station, -500)).tolist() == [True] * 100 + [False] * 400
    (entry,) = station.history()
    assert (entry.start, entry.end, entry.kwh) == (make_time(-400), make_time(0), pytest.approx(400 * 24))

    station.import_load(make_days(500, are_sessions))
    np.testing.assert_allclose(get_daily_kw(station, -500), 1, rtol=1e-5)


def test_site_total_is_kept_after_per_meter_days_are_deleted(station, tmp_path):
    def record_days(first_day, end_day):
        for hour in range(24 * first_day, 24 * end_day):
            station.record(5 + hour % 3, make_time(hours=hour), meter="north")
            if not 20 <= hour // 24 < 40:
                station.record(2, make_time(hours=hour), meter="south")

    def export_csv():
        station.export_history(text := io.StringIO(), interval_min=60)
        return text.getvalue()

    for first_day, end_day in ((0, 110), (110, 115)):
        record_days(first_day, end_day)
        station.flush()
        expected = export_csv()
        run_maintenance(station, tmp_path, "max_meter_days = 100")
        assert export_csv() == expected and ",yes" in expected
        north, _, total = station.history()
        assert north.start == make_time(end_day - 84) and north.kwh == pytest.approx(84 * 24 * 6)
        assert (total.kind, total.start) == ("total", make_time(0))

    erasure_id = station.erase_history(make_time(1), make_time(2))
    assert station.load_kw(make_time(0), make_time(2), 1440) == [8, None]
    station.drop_history(erasure_id)
    assert export_csv() == expected


@pytest.mark.parametrize("idle_days", [60, 200])
def test_station_of_a_fleet_export_is_idle_until_the_file_ends(station, tmp_path, idle_days):
    sessions = [("X", day) for day in range(10)] + [("Y", day) for day in (*range(10 + idle_days), 20_000)]
    rows = [f"{name},{make_time(day, 8).isoformat()},{make_time(day, 10).isoformat()},24" for name, day in sessions]
    (tmp_path / "fleet.csv").write_text("\n".join(["station,start,end,kwh", *rows]))
    station.import_load(read_load(tmp_path / "fleet.csv", station="X"))
    assert station.load_kw(make_time(9), make_time(11 + idle_days), 1440) == pytest.approx(
        [1] + [0] * idle_days + [None]
    )
    assert station.history()[0].end == make_time(9 + idle_days, 10)


@pytest.mark.parametrize("interval_h", [1, 6, 24])
@pytest.mark.parametrize(("month", "day", "change_h"), [(3, 29, -1), (10, 25, 1)])
def test_export_intervals_follow_the_wall_clock(tmp_path, interval_h, month, day, change_h):
    start = datetime(2024, month, day, tzinfo=ZoneInfo("Europe/Berlin"))
    hours = [datetime.fromtimestamp(start.timestamp() + 3600 * hour, start.tzinfo) for hour in range(120 + change_h)]
    with Station(tmp_path, timezone="Europe/Berlin") as station:
        station.import_load(LoadSeries(int(start.timestamp()), 3600, np.array([each.day for each in hours], "f4")))
        station.export_history(text := io.StringIO(), end=start + timedelta(days=5), interval_min=60 * interval_h)
    rows = [(row["time"], float(row["kw"])) for row in csv.DictReader(text.getvalue().splitlines())]
    assert rows == [(each.isoformat(), each.day) for each in hours if each.hour % interval_h == 0]
