"""Public holidays at a station, with and without a fleet."""

import csv
import json
import subprocess
import sys
from datetime import date, datetime, timedelta
from zoneinfo import ZoneInfo

import numpy as np
import pytest
from typer.testing import CliRunner

from fedgame_cli.main import app
from fedgame_edge import InputError, Station
from fedgame_edge.storage.settings import build_calendar
from fedgame_edge.timeseries.calendar import Calendar
from tests.support.releases import unpack_format_1

ZONE = ZoneInfo("America/New_York")


def invoke_command(*arguments):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def is_holiday(station, iso_date):
    return (date.fromisoformat(iso_date) - date(1970, 1, 1)).days in build_calendar(
        station._state.settings.read_settings()
    ).holidays


def write_workplace_load(path):
    """From 29 April to 4 July 2024, with no charging at weekends, on Memorial Day, Juneteenth or 4 July."""
    start, days_off = datetime(2024, 4, 29, tzinfo=ZONE), {(5, 27), (6, 19), (7, 4)}
    lines = ["time,kw"]
    for time in (start + timedelta(hours=hour) for hour in range(67 * 24)):
        is_working = time.weekday() < 5 and (time.month, time.day) not in days_off and 8 <= time.hour < 17
        lines.append(f"{time.isoformat()},{is_working * (100 + time.day % 7 + time.hour)}")
    path.write_text("\n".join(lines))


def test_station_with_no_fleet_forecasts_4_july_as_the_backtest_does(tmp_path):
    write_workplace_load(path := tmp_path / "load.csv")
    options = ("--timezone", ZONE.key, "--interval", "60min")
    backtest = ("--method", "base", "--origin-time", "12:00", "--test-days", 2, "--out", tmp_path / "out")
    invoke_command("simulate", path, *options, *backtest, "--country", "US")
    with (tmp_path / "out/forecasts.csv").open() as file:
        rows = [row for row in csv.DictReader(file) if row["origin"].startswith("2024-07-03")]
    expected_kw = [float(row["mean"]) for row in rows if row["time"].startswith("2024-07-04")]
    assert len(expected_kw) == 24

    def forecast_4_july_kw():
        with Station(tmp_path / "state") as station:
            return station.forecast(datetime(2024, 7, 3, 12, tzinfo=ZONE)).mean_kw[12:36]

    state = ("--state", tmp_path / "state")
    invoke_command("import", path, *options, *state)
    invoke_command("run", "--country", "us", "--install-service", "--unit-dir", tmp_path / "units", *state)
    with Station(tmp_path / "state") as station:  # the backtest calibrates each midnight, as a running station does
        learners = station._components.learners
        learner = learners.load_learner()
        learner.evaluate_new_load(
            learners.read_training_history(learner, datetime(2024, 7, 3, tzinfo=ZONE).timestamp())
        )
        learners.save_state(learner, station._state.learning.read_progress())
    assert forecast_4_july_kw() == pytest.approx(expected_kw, abs=0.01)
    invoke_command("site", "--country", "none", *state)
    assert sum(forecast_4_july_kw()) > 2 * sum(expected_kw)


def test_site_and_status_show_the_country(tmp_path):
    assert "GB-SCT" in invoke_command("site", "--country", "gb-sct", "--state", tmp_path)
    for command in ("site", "status"):
        assert json.loads(invoke_command(command, "--json", "--state", tmp_path))["country"] == "GB-SCT"
    assert json.loads(invoke_command("site", "--country", "none", "--json", "--state", tmp_path))["country"] is None


def test_holidays_cover_every_year_of_readings(tmp_path):
    with Station(tmp_path) as station:
        station.configure(country="US")
        station.configure(timezone="UTC")
        assert all(is_holiday(station, f"{year}-07-04") for year in range(2000, 2101))
        assert not is_holiday(station, "2030-07-10")


def test_site_country_overrides_the_invite_country(tmp_path):
    unpack_format_1(tmp_path)
    with Station(tmp_path / "noisy") as station:  # invited with NO

        def get_holiday_flags():
            years = range(2000, 2100)
            return [{is_holiday(station, f"{year}-{day}") for year in years} for day in ("05-17", "07-04")]

        station.join(country="US")
        assert get_holiday_flags() == [{False}, {True}] and station.status().country == "US"
        assert "holidays" not in str(station.status().preset_by_coordinator)
        station.join(country="none")
        assert get_holiday_flags() == [{True}, {False}] and station.status().country == "NO"
        station.leave(force=True)
        station.configure()
        assert get_holiday_flags() == [{True}, {False}] and station.status().country == "NO"
        station.set_country(None)
        assert get_holiday_flags() == [{False}, {False}] and station.status().country is None


@pytest.mark.parametrize("country", ["XX", "US-ZZ", "MON", "Norway"])
def test_unknown_country_is_rejected_and_nothing_is_stored(tmp_path, country):
    with Station(tmp_path / "state") as station, pytest.raises(InputError, match="ISO 3166"):
        station.configure(timezone="UTC", country=country)
    assert not (tmp_path / "state").exists()


def test_running_station_does_not_import_the_holidays_library(tmp_path):
    with Station(tmp_path) as station:
        station.set_country("US")
    program = (
        "import sys; from fedgame_edge import Station\n"
        "with Station(sys.argv[1]) as station: station.start(); station.forecast(); station.status()\n"
        "assert 'holidays' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", program, tmp_path], check=True)


@pytest.mark.parametrize("zone_name", ["UTC", "America/St_Johns", "Australia/Lord_Howe", "Europe/London"])
def test_formatted_times_equal_those_of_datetime(zone_name):
    zone, times_s = ZoneInfo(zone_name), np.arange(1_700_000_000, 1_735_000_000, 12_345)
    expected = [datetime.fromtimestamp(time_s, zone).isoformat() for time_s in times_s.tolist()]
    assert Calendar(zone).format_times(times_s) == expected
