"""The total of the forecasts that stations share, from the decoded request to the command's output."""

import csv
import json
import time
from datetime import datetime

import numpy as np
import pytest

from fedgame_cli.commands.coordinator import totals as commands
from fedgame_coordinator.schema import RoundState
from fedgame_coordinator.storage.signals import FleetSignalStore
from fedgame_coordinator.totals.formats import format_csv
from fedgame_edge import InputError
from fedgame_edge.schema.signals import ContractRisks, EnergySpreads, ExchangeTime, SharedForecast
from fedgame_edge.timeseries.load_series import DAY_S
from fedgame_edge.timeseries.signal_series import HOUR_S
from tests.support.sharing_fleet import MONDAY_S, SUNDAY_11_S, SharingFleet, encode_values

HOUR = MONDAY_S // HOUR_S


@pytest.fixture
def fleet(tmp_path, monkeypatch):
    fleet = SharingFleet(tmp_path / "fleet")
    monkeypatch.setattr(time, "time", lambda: SUNDAY_11_S)
    return fleet


def compute_workplace_kw(time_s):
    return 40 if MONDAY_S + 8 * HOUR_S <= time_s < MONDAY_S + 16 * HOUR_S else 0


def test_sunday_morning_total_is_all_of_monday(fleet):
    for name, age_h in (("called yesterday at 14:00", 21), ("called today", 2)):
        fleet.share_details(name, SUNDAY_11_S - age_h * HOUR_S, compute_kw=compute_workplace_kw)
    day = fleet.get_tomorrow()
    assert (day.date, len(day.intervals), day.mean_kwh, len(day.covered)) == ("2026-01-05", 24, 640, 2)
    assert day.find_peak_interval()[0].isoformat() == "2026-01-05T08:00:00+00:00"
    assert day.p10_kwh < day.p50_kwh < day.mean_kwh < day.p90_kwh
    assert all(0 <= each.p10_kw <= each.p50_kw <= each.p90_kw for each in day.intervals)


@pytest.mark.parametrize(
    ("zone", "date", "hour_count"),
    [
        ("Europe/Berlin", "2026-03-29", 23),
        ("Europe/Berlin", "2026-10-25", 25),
        ("Asia/Kathmandu", "2026-03-29", 24),
        ("Australia/Lord_Howe", "2026-10-04", 23.5),
        ("America/Santiago", "2026-09-06", 23),  # midnight is skipped
    ],
)
@pytest.mark.parametrize("interval_s", [900, 3600])
def test_tomorrow_is_a_whole_day_in_the_market_zone(fleet, zone, date, hour_count, interval_s):
    FleetSignalStore(fleet.store).set_exchange_time(ExchangeTime(0, zone, 60), "")
    now_s = int(datetime.fromisoformat(f"{date}T08:00Z").timestamp()) - DAY_S
    fleet.share_details("site", now_s)
    day = fleet.get_tomorrow(now_s, interval_s=interval_s)
    assert (day.date, day.timezone, day.mean_kwh) == (date, zone, 8 * hour_count)
    assert len(day.intervals) == np.ceil(hour_count * HOUR_S / interval_s)
    assert sum(each.mean_kwh for each in day.intervals) == day.mean_kwh
    assert all(each.time.startswith(date) for each in day.intervals)


def test_market_zone_defaults_to_that_of_most_invites(fleet):
    for name, group, zone in (("a", "", "Europe/Oslo"), ("b", "", "Europe/Oslo"), ("c", "west", "America/Denver")):
        fleet.share_means(name, SUNDAY_11_S, [1] * 48, group=group, timezone=zone)
    totals = fleet.forecasts.compute_totals(SUNDAY_11_S)
    assert [total.tomorrow.timezone for total in totals] == ["Europe/Oslo", "America/Denver"]
    assert fleet.get_tomorrow(group="west") == totals[1].tomorrow


def test_quarter_hours_are_kept_and_hourly_sites_are_flat(fleet):
    fleet.share_details("quarters", SUNDAY_11_S, compute_kw=lambda time_s: time_s % HOUR_S // 900 * 4)
    fleet.share_means("hours", SUNDAY_11_S, [10] * 48)
    day = fleet.get_tomorrow(interval_s=900)
    assert [each.mean_kw for each in day.intervals] == [10, 14, 18, 22] * 24
    assert (day.subhourly_stations, day.mean_only_stations) == (1, 1)
    assert [each.mean_kw for each in fleet.get_tomorrow().intervals] == [16] * 24
    with pytest.raises(InputError, match="15min, 30min or 60min, got 5min"):
        fleet.get_tomorrow(interval_s=300)


@pytest.mark.parametrize(("days_ago", "expected_std_kwh"), [(0, 48), (1, 5), (2, 20.7), (-1, 20.7)])
def test_energy_band_uses_the_sites_spread_for_that_date_or_else_its_hourly_spreads(fleet, days_ago, expected_std_kwh):
    spreads = EnergySpreads(MONDAY_S // DAY_S - days_ago, [48_000, 5_000])
    fleet.share_details("site", SUNDAY_11_S, energy_spreads=spreads)
    day = fleet.get_tomorrow()
    assert day.p90_kwh - day.p10_kwh == pytest.approx(2 * 1.2816 * expected_std_kwh, rel=0.02)


def test_late_site_never_shortens_the_day_and_is_named(fleet):
    for name in ("a", "b"):
        fleet.share_means(name, SUNDAY_11_S, [10] * 48)
    fleet.share_means("late", SUNDAY_11_S - 30 * HOUR_S, [7] * 24 + [5] * 24, group="north")
    fleet.share_means("expired", SUNDAY_11_S - 50 * HOUR_S, [900] * 48)
    whole_fleet, north = (total.tomorrow for total in fleet.forecasts.compute_totals(SUNDAY_11_S))
    assert (whole_fleet.covered, whole_fleet.late, whole_fleet.missing) == (["a", "b"], ["late"], ["expired"])
    assert [(each.mean_kw, each.stations) for each in whole_fleet.intervals] == [(25, 3)] * 6 + [(25, 2)] * 18
    assert (whole_fleet.mean_kwh, whole_fleet.estimated_kwh, north.mean_kwh) == (600, 90, 120)


@pytest.mark.parametrize(
    ("forecast_minute", "now_hour", "is_late"), [(None, 11, False), (540, 10, False), (540, 11, True)]
)
def test_site_is_late_once_it_has_missed_a_scheduled_call(fleet, forecast_minute, now_hour, is_late):
    FleetSignalStore(fleet.store).set_exchange_time(ExchangeTime(840, "UTC", 60, forecast_minute), "")
    fleet.share_details("site", SUNDAY_11_S - 21 * HOUR_S)
    day = fleet.get_tomorrow(SUNDAY_11_S + (now_hour - 11) * HOUR_S)
    assert (bool(day.late), bool(day.covered), day.estimated_kwh) == (is_late, not is_late, 0)


def test_sites_with_a_broken_meter_or_a_wrong_clock_are_named_until_they_recover(fleet):
    fleet.share_means("sound", SUNDAY_11_S, [11] * 48)
    fleet.share_means("dead meter", SUNDAY_11_S, [9] * 48)
    fleet.send_request("fast clock", SUNDAY_11_S, SharedForecast(HOUR + 24, encode_values([1] * 48)))
    fleet.send_request("no load", SUNDAY_11_S, None)
    fleet.send_request("does not share", SUNDAY_11_S, None, is_shared=False)
    states = {"dead meter": ["short_history", "stale_load"], "sound": ["short_history"]}
    fleet.store.save_rounds([(name, RoundState(f"id {name}", warnings=codes)) for name, codes in states.items()], [])
    day = fleet.get_tomorrow()
    assert (day.broken_meter, day.broken_meter_kwh / day.mean_kwh) == (["dead meter"], 0.45)
    assert (day.wrong_clock, day.missing, day.count_sharing_stations()) == (
        ["fast clock"],
        ["fast clock", "no load"],
        4,
    )
    fleet.share_means("fast clock", SUNDAY_11_S, [1] * 48)
    assert (fleet.get_tomorrow().wrong_clock, fleet.get_tomorrow().missing) == ([], ["no load"])


def test_csv_has_one_series_and_names_sites_as_text(fleet, capsys):
    fleet.share_means("a", SUNDAY_11_S, [10] * 48, group="north")
    fleet.share_means('=1+1, "b"', SUNDAY_11_S - 30 * HOUR_S, [5] * 48, group="south")
    commands.print_total(form="csv", interval="15min", state=fleet.directory)
    output = capsys.readouterr()
    rows = list(csv.DictReader(output.out.splitlines()))
    assert len(rows) == 96 and sum(float(row["mean_kwh"]) for row in rows) == 360
    assert {(row["group"], row["late"], row["missing"]) for row in rows} == {("", '\'=1+1, "b"', "")}
    assert "360 kWh" in output.err and "1 of 2 sharing sites" in output.err and '=1+1, "b"' in output.err
    north = fleet.forecasts.compute_totals(SUNDAY_11_S, group="north")
    assert format_csv(north[0]).splitlines()[1].startswith("north,2026-01-05T00:00:00+00:00,10.0,1,")
    with pytest.raises(InputError, match="no station is in the group 'nort'"):
        commands.print_total("nort", state=fleet.directory)


def test_risks_are_listed_worst_first_and_deferrable_energy_is_summed(fleet, capsys):
    sunday = MONDAY_S // DAY_S - 1
    deferrable_kwh = encode_values([30 if index == 12 + 9 else 10 for index in range(48)])
    for name, first_date, chances in [
        ("likely", sunday, [0, 450]),
        ("worst", sunday - 1, [0, 0, 900]),
        ("at the threshold", sunday, [0, 100]),
        ("only today", sunday, [990, 99]),
        ("ends today", sunday, [990]),
    ]:
        risks = ContractRisks(60, first_date, chances, [-12_500] * len(chances))
        fleet.share_details(name, SUNDAY_11_S, risks=risks, deferrable_kwh=deferrable_kwh if "today" in name else None)
    day = fleet.get_tomorrow()
    assert (day.contract_stations, day.deferrable.stations, len(day.deferrable.hours)) == (4, 2, 24)
    assert (day.deferrable.peak.time, day.deferrable.peak.deferrable_kwh) == ("2026-01-05T09:00:00+00:00", 60)
    commands.print_risks(as_json=True, state=fleet.directory)
    listed = [(each["name"], each["chance"], each["headroom_kw"]) for each in json.loads(capsys.readouterr().out)]
    assert listed == [("worst", 0.9, -12.5), ("likely", 0.45, -12.5), ("at the threshold", 0.1, -12.5)]
    fleet.send_request("no load", SUNDAY_11_S, None)
    fleet.share_means("earlier consent", SUNDAY_11_S, [5] * 48)
    fleet.share_details("offline", SUNDAY_11_S - 30 * HOUR_S)
    commands.print_risks(state=fleet.directory)
    output = capsys.readouterr().out
    assert all(text in output for text in ("90%", "3 of the 4 sites", "60.0 kWh can be deferred at 2 sites"))
    assert "for lack of a forecast (1 site): no load\n" in output and "outdated or missing (1 site): offline" in output
    assert "for sharing only means (1 site)" in output


def test_hours_count_stations_and_reflect_roster_changes(fleet):
    fleet.share_means("a", MONDAY_S - 2 * HOUR_S, [9, 1, 2], group="north")
    fleet.share_means("b", MONDAY_S, [-10, 20])
    fleet.send_request("b", MONDAY_S, SharedForecast(HOUR, encode_values([700, 700])))  # delayed, and so ignored

    def list_hours():
        totals = fleet.forecasts.compute_totals(MONDAY_S)
        return {each.group: [(hour.mean_kw, hour.stations, hour.mean_age_s) for hour in each.hours] for each in totals}

    assert list_hours() == {None: [(1, 1, 7200), (-8, 2, 3600), (20, 1, 0)], "north": [(1, 1, 7200), (2, 1, 7200)]}
    fleet.roster.set_group(["b"], "south")
    fleet.roster.revoke_station("a")
    assert list_hours() == {None: [(-10, 1, 0), (20, 1, 0)], "south": [(-10, 1, 0), (20, 1, 0)]}
    for hour, is_kept in ((2, True), (3, False)):
        fleet.forecasts.prune_forecasts(MONDAY_S + hour * HOUR_S)
        assert fleet.store.database.query("SELECT value IS NOT NULL FROM forecasts") == [(is_kept,)]


@pytest.mark.parametrize("hourly_kw", [[1e12] * 48, [1] * 49, [1] * 47 + [np.nan]])
def test_invalid_means_are_excluded_from_the_total(fleet, hourly_kw):
    fleet.share_means("site", SUNDAY_11_S, hourly_kw)
    assert (fleet.get_tomorrow().missing, fleet.get_tomorrow().intervals) == (["site"], [])


@pytest.mark.parametrize(
    "fields",
    [
        {"hour_count": 97},
        {"std_kw": encode_values([1] * 79)},
        {"std_kw": encode_values([-1] * 80)},
        {"deferrable_kwh": b"corrupt"},
        {"risks": ContractRisks(60, 0, [1, 2], [1])},
    ],
)
def test_invalid_details_are_excluded_from_the_total(fleet, fields):
    fleet.share_details("site", SUNDAY_11_S, **fields)
    assert fleet.get_tomorrow().missing == ["site"]
