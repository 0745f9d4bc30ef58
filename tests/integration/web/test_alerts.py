"""Faults reach the fleet page and fire alerts, with a real broker, coordinator and rounds."""

import signal
import time
from contextlib import ExitStack
from datetime import UTC, datetime
from types import SimpleNamespace

import pytest
from playwright.sync_api import expect

from fedgame_coordinator.simulation.demo import find_free_ports
from fedgame_coordinator.storage.fleet_store import FleetStore
from fedgame_coordinator.storage.station_registry import Roster
from fedgame_edge import Privacy, RefusedError, Station
from fedgame_edge.schema.enrollment import SitePreset
from fedgame_edge.timeseries.load_series import DAY_S
from tests.support.alerts import assert_alerts_firing, parse_samples
from tests.support.browser import is_on_screen
from tests.support.errors import raises_code
from tests.support.live_fleet import LiveFleet, run_plain_mosquitto, run_rounds, simulate_recent_load


@pytest.fixture(scope="module")
def live(tmp_path_factory, mosquitto):
    root = tmp_path_factory.mktemp("alerts")
    port = find_free_ports(1)[0]
    with ExitStack() as broker:
        broker_port, _ = broker.enter_context(run_plain_mosquitto(root))
        serve = ("--deadline", 0, "--method", "fedavg", "--page", port)
        with LiveFleet(
            root, "--broker", f"mqtt://127.0.0.1:{broker_port}", "--interval", "60min", serve=serve
        ) as fleet:
            yield SimpleNamespace(fleet=fleet, url=f"http://127.0.0.1:{port}/", stop_broker=broker.close)


def join_station(fleet, name, stopped_meter=False, profile=(), **options):
    """Join with a month of load and two days of readings from two meters. `stopped_meter` stops one 6 hours ago."""
    invite = Roster(FleetStore(fleet.state)).create_invite(name, SitePreset("UTC"), None, 3600, False).to_text()
    now_s = time.time()
    with Station(fleet.root / name) as station:
        station.import_load(simulate_recent_load(1))
        for step, time_s in enumerate(range(int(now_s) - 2 * DAY_S, int(now_s), 300)):
            station.record(5 + step % 7, datetime.fromtimestamp(time_s, UTC), meter="garage")
            if not stopped_meter or time_s < now_s - 6 * 3600:
                station.record(20 + step % 11, datetime.fromtimestamp(time_s, UTC), meter="yard")
        station.join(invite, profile=[str(fleet.profile), *profile], **options)
    return fleet.root / name


def test_stopped_meter_is_shown_on_the_fleet_page_and_fires_an_alert(live, tabs, promtool, tmp_path):
    run_rounds(join_station(live.fleet, "working"))
    assert_alerts_firing(
        promtool, tmp_path, parse_samples(tabs[0].request.get(f"{live.url}metrics").text()), 90, [], time.time()
    )
    for tab in tabs:
        tab.goto(live.url)

    run_rounds(join_station(live.fleet, "broken", stopped_meter=True))
    for tab in tabs:
        expect(tab.locator("#problem-silent_meter")).to_contain_text("Meter has stopped: broken")
        assert tab.locator("#stations .state").all_inner_texts() == ["warning", "healthy"]
    series = parse_samples(tabs[0].request.get(f"{live.url}metrics").text())
    alert = ("FedgameMeterFault", {"station": "broken", "problem": "silent_meter"})
    assert_alerts_firing(promtool, tmp_path, series, 6, [alert], time.time())


def test_with_noise_only_load_independent_warnings_are_uploaded(live):
    state_directory = join_station(live.fleet, "private", stopped_meter=True, privacy=Privacy(5.0))
    with Station(state_directory) as station:
        station.erase_history(datetime(2000, 1, 1, tzinfo=UTC), datetime.fromtimestamp(time.time() - 3 * DAY_S, UTC))
    assert {warning.code for warning in run_rounds(state_directory).warnings} == {"short_history", "silent_meter"}
    assert live.fleet.read_round_state("private").warnings == ["short_history"]


def test_station_reports_its_spent_budget_before_it_stops_uploading(live, tabs, tmp_path):
    (tmp_path / "small.toml").write_text("monthly_bytes = 50_000\n")
    state_directory = join_station(live.fleet, "limited", profile=[str(tmp_path / "small.toml")])
    with raises_code("budget_spent", RefusedError):
        run_rounds(state_directory, 100)
    for tab in tabs:
        tab.goto(live.url)
        expect(tab.locator("#row-limited")).to_contain_text("byte budget is all but spent")


def test_broker_loss_hang_and_shutdown_show_a_sticky_error_banner(live, tabs, promtool, tmp_path):
    """This test stops the fleet, so it must run last."""
    run_rounds(join_station(live.fleet, "normal"))
    for tab in tabs:
        tab.goto(live.url)
        expect(tab.locator("#tile-healthy")).to_contain_text("healthy")
        tab.locator("footer").scroll_into_view_if_needed()

    live.stop_broker()
    for tab in tabs:
        expect(tab.locator("#trouble")).to_contain_text("has lost its broker")
        assert is_on_screen(tab.locator("#trouble")) and not tab.locator("main .healthy").count()
    health = tabs[0].request.get(f"{live.url}health")
    assert health.status == 503 and "broker" in health.json()["reason"]
    serving = {"fedgame_serving": parse_samples(tabs[0].request.get(f"{live.url}metrics").text())["fedgame_serving"]}
    assert_alerts_firing(promtool, tmp_path, serving, 6, [("FedgameCoordinatorNotServing", {})])

    live.fleet.process.send_signal(signal.SIGSTOP)
    try:
        for tab in tabs:
            expect(tab.locator("#offline")).to_be_visible()
    finally:
        live.fleet.process.send_signal(signal.SIGCONT)
    for tab in tabs:
        expect(tab.locator("#offline")).to_be_hidden()

    live.fleet.stop()
    for tab in tabs:
        expect(tab.locator("#offline")).to_be_visible()
        assert tab.evaluate("scrollY") > 0 and is_on_screen(tab.locator("#offline"))


def create_problem_series(key):
    return {f'fedgame_station_problem{{station="a",problem="{key}"}}': 1}, {"station": "a", "problem": key}


@pytest.mark.parametrize(
    ("alert", "series", "labels", "minutes"),
    [
        ("FedgameCoordinatorDown", {'up{job="fedgame-coordinator"}': 0}, {"job": "fedgame-coordinator"}, 5),
        ("FedgameStationDown", {'up{job="fedgame-station"}': 0}, {"job": "fedgame-station"}, 5),
        ("FedgameNoRounds", {'fedgame_last_round_timestamp_seconds{model="m"}': -35.5 * 3600}, {}, 36),
        ("FedgameMeterFault", *create_problem_series("wrong_unit"), 5),
        ("FedgameNoLoad", *create_problem_series("no_load"), 36 * 60),
        ("FedgameStationAway", *create_problem_series("late"), 60),
        ("FedgameStationNeedsALook", *create_problem_series("budget"), 60),
    ],
)
def test_each_alert_fires_alone_after_its_pending_period(promtool, tmp_path, alert, series, labels, minutes):
    assert_alerts_firing(promtool, tmp_path, series, minutes - 1, [])
    assert_alerts_firing(promtool, tmp_path, series, minutes + 1, [(alert, labels)])
