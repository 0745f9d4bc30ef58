"""Tomorrow's total and the sites at risk, from real stations through Mosquitto, on a moved clock."""

import csv
import json
import re
import threading
import time
from contextlib import ExitStack
from dataclasses import replace
from datetime import datetime, timedelta
from urllib.request import urlopen
from zoneinfo import ZoneInfo

import numpy as np
import pytest

from fedgame_coordinator.simulation.demo import find_free_ports
from fedgame_edge import Station
from fedgame_edge.service.dependency_wiring import StationComponents
from fedgame_edge.service.scheduler import create_round_client
from fedgame_edge.storage.state_directory import StateDirectory
from tests.support.live_fleet import LiveFleet, simulate_recent_load, wait_until
from tests.support.signals import share_clock

ZONE = ZoneInfo("Europe/Berlin")
# In the past, because Mosquitto uses the real time and rejects certificates from the future.
FIRST_MIDNIGHT = datetime.combine(datetime.now(ZONE).date() - timedelta(4), datetime.min.time(), ZONE)


def get_local_time(day, hour):
    return FIRST_MIDNIGHT + timedelta(days=day, hours=hour)


class Site:
    def __init__(self, fleet, name, seed, *invite_options, **join_options):
        self.load = simulate_recent_load(seed, 20, "rapid hub")
        self.load = replace(self.load, start_s=int(get_local_time(-14, 0).timestamp()))
        self.directory = fleet.enroll_station(name, *invite_options, timezone=str(ZONE), **join_options)
        self.station = Station(self.directory)
        self.state = StateDirectory(self.directory)
        self._imported_until_s = self.load.start_s

    def import_new_load(self):
        now_s = int(time.time()) // 300 * 300
        self.station.import_load(self.load.slice_by_time(self._imported_until_s, now_s))
        self._imported_until_s = now_s

    def run_due_work(self):
        """Do what the scheduler does. Return the number of new rounds, and whether anything was sent."""
        before = self.station.status().rounds, self.state.link.read_record().payload_bytes_up
        create_round_client(StationComponents(self.state), threading.Event()).run_rounds()
        return self.station.status().rounds - before[0], self.state.link.read_record().payload_bytes_up > before[1]


@pytest.fixture(scope="module")
def fleet_at_bid_time(tmp_path_factory, mosquitto):
    """Yield the fleet at 11:00 on day 2, its sites, and a function that fetches a path of its page."""
    root = tmp_path_factory.mktemp("total")
    (page_port,) = find_free_ports(1)
    with ExitStack() as stack:
        set_time = stack.enter_context(share_clock(root))
        set_time(get_local_time(0, 12).timestamp())
        serve = ("--deadline", "0", "--method", "fedavg", "--page", page_port)
        fleet = LiveFleet(root, "--host", "127.0.0.1", "--listen", "127.0.0.1", serve=serve)
        fleet.profile.write_text("answer_timeout_s = 30\nquick_rounds = 0\ntraining_origins = 64\n")
        stack.enter_context(fleet)
        sites = {
            "depot": Site(fleet, "depot", 1, share_forecast=True),
            "mall": Site(fleet, "mall", 2, "--group", "evening", share_forecast=True),
            "harbour": Site(fleet, "harbour", 3, share_forecast=True),
            "airport": Site(fleet, "airport", 4, share_forecast=True),
        }
        for site in sites.values():
            stack.enter_context(site.station)
        fleet.run_command("exchange-time", "14:00", "--forecast-time", "09:00", "--timezone", ZONE)
        fleet.run_command("exchange-time", "18:00", "--timezone", ZONE, "--group", "evening")
        sites["depot"].station.set_contract_limit(20)
        sites["mall"].station.set_contract_limit(10_000)
        for day in range(-14, 0):
            sites["depot"].station.record_session(get_local_time(day, 8), get_local_time(day, 17), 22, max_power_kw=11)

        def make_calls(day, hour, expected):
            """`expected` has the result of `run_due_work` for each site that is online. The airport's meter is dead."""
            set_time(get_local_time(day, hour).timestamp())
            for name in expected.keys() - ({"airport"} if day else set()):
                sites[name].import_new_load()
            assert {name: sites[name].run_due_work() for name in expected} == expected

        has_round, has_short_call, is_idle = (1, True), (0, True), (0, False)
        make_calls(0, 15, dict.fromkeys(sites, has_round))
        for minute in range(0, 60, 5):
            set_time(get_local_time(0, 15 + minute / 60).timestamp())
            sites["airport"].station.record(40 + minute)
        sites["airport"].station.flush()
        make_calls(1, 10, {"depot": has_short_call, "harbour": has_short_call})  # the harbour's last call
        make_calls(1, 15, {"depot": has_round, "airport": has_round})
        make_calls(1, 19, {"depot": is_idle, "mall": has_round})
        make_calls(2, 10, {"depot": has_short_call, "airport": has_short_call, "mall": is_idle})
        set_time(get_local_time(2, 11).timestamp())

        def fetch_text(path):
            with urlopen(f"http://127.0.0.1:{page_port}{path}", timeout=60) as response:
                return response.read().decode()

        yield fleet, sites, fetch_text


def test_page_json_and_csv_give_the_same_complete_day_and_name_both_sites(fleet_at_bid_time):
    fleet, _, fetch_text = fleet_at_bid_time
    day = json.loads(fetch_text("/total.json?interval=15min"))[0]["tomorrow"]
    assert (day["covered"], day["late"], day["missing"]) == (["airport", "depot", "mall"], ["harbour"], [])
    assert (day["broken_meter"], day["estimated_kwh"]) == (["airport"], 0)
    start_s, end_s = (int(get_local_time(index, 0).timestamp()) for index in (3, 4))
    quarters = [datetime.fromtimestamp(time_s, ZONE).isoformat() for time_s in range(start_s, end_s, 900)]
    assert [each["time"] for each in day["intervals"]] == quarters
    assert {each["stations"] for each in day["intervals"]} == {4}
    assert 0 < day["kwh_P10"] < day["mean_kwh"] < day["kwh_P90"]

    command_csv = fleet.run_command("total", "--format", "csv", "--interval", "15min").stdout
    for text in (fetch_text("/total.csv?interval=15min"), command_csv):
        rows = list(csv.DictReader(text.splitlines()))
        for key in ("time", "mean_kw", "quantile_P10", "quantile_P50", "quantile_P90"):
            assert [row[key] for row in rows] == [str(each[key]) for each in day["intervals"]]
        assert sum(float(row["mean_kwh"]) for row in rows) == pytest.approx(day["mean_kwh"], abs=0.05)
        assert {(row["late"], row["broken_meter"]) for row in rows} == {("harbour", "airport")}

    page = fetch_text("/")
    assert f"{day['mean_kwh']:,.0f} kWh" in re.search(r'<section id="total".*?</section>', page, re.S)[0]
    for key, name in (("late", "harbour"), ("broken_meter", "airport")):
        assert name in re.search(f'id="total-{key}".*?</(p|li)>', page, re.S)[0]


def test_status_gives_the_next_forecast_call_of_a_site_that_has_one(fleet_at_bid_time):
    _, sites, _ = fleet_at_bid_time
    assert get_local_time(3, 9) <= sites["depot"].station.status().next_forecast_call < get_local_time(3, 10)
    assert sites["mall"].station.status().next_forecast_call is None


def test_shared_values_are_those_of_the_stations(fleet_at_bid_time):
    _, sites, fetch_text = fleet_at_bid_time
    whole_fleet, evening = (total["tomorrow"] for total in json.loads(fetch_text("/total.json")))
    called_at = get_local_time(2, 10)
    tomorrow = sites["depot"].station.forecast(called_at).days[1]
    (risk,) = json.loads(fetch_text("/risks.json"))
    assert (risk["name"], risk["contract_limit_kw"], whole_fleet["contract_stations"]) == ("depot", 20, 2)
    assert (risk["chance"], risk["headroom_kw"]) == pytest.approx(tomorrow.compute_risk(20)[1:], abs=0.002)

    flexibility = sites["depot"].station.flexibility(called_at)
    in_day = [each.date() == tomorrow.date for each in flexibility.times]
    expected_kwh = np.compress(in_day, flexibility.deferrable_kwh)[3::4]
    shared_kwh = [hour["deferrable_kwh"] for hour in whole_fleet["deferrable"]["hours"]]
    assert expected_kwh.max() > 5 and shared_kwh == pytest.approx(expected_kwh, abs=0.008 * expected_kwh.max())

    forecast = sites["mall"].station.forecast(get_local_time(1, 19))
    quarters_kw = np.compress([each.date() == tomorrow.date for each in forecast.times], forecast.mean_kw)
    expected_kw = quarters_kw.reshape(-1, 4).mean(1)
    shared_kw = [hour["mean_kw"] for hour in evening["intervals"]]
    assert shared_kw[: len(expected_kw)] == pytest.approx(expected_kw, abs=0.008 * expected_kw.max())


def test_site_with_the_former_consent_shares_only_means_until_it_agrees_again(fleet_at_bid_time):
    _, sites, fetch_text = fleet_at_bid_time
    site = sites["depot"]

    def read_details():
        day = json.loads(fetch_text("/total.json?timezone=Europe/Berlin"))[0]["tomorrow"]
        return day["mean_only_stations"], len(day["at_risk"]), day["deferrable"] is not None

    site.state.settings.update_settings(shares_details_with="")  # as an earlier release stored it
    site.station.join(share_forecast=True)  # as an unchanged program does at each start
    site.station.run(1)
    assert read_details() == (1, 0, False)
    assert [notice.code for notice in site.station.status().notices] == ["shares_mean_only"]
    site.station.join(share_forecast=False)
    site.station.join(share_forecast=True)
    assert site.run_due_work() == (0, True) and not site.station.status().notices
    wait_until(lambda: read_details() == (0, 1, True), 15, "the details")
