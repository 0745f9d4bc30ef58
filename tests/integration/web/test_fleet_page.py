"""The fleet page, served in this process from synthetic fleet state."""

import json
import re
import ssl
import threading
import time
from contextlib import ExitStack
from dataclasses import replace
from datetime import datetime
from pathlib import Path
from urllib.parse import quote
from zoneinfo import ZoneInfo

import numpy as np
import pytest
import torch
from playwright.sync_api import Error as BrowserError
from playwright.sync_api import expect
from typer.testing import CliRunner

from fedgame_cli.main import app
from fedgame_coordinator.monitoring import metrics, snapshots
from fedgame_coordinator.monitoring.problems import PROBLEMS
from fedgame_coordinator.monitoring.status import StatusReader
from fedgame_coordinator.rounds.core import CoordinatorCore, RoundSettings
from fedgame_coordinator.schema import RoundState
from fedgame_coordinator.service.fleet_setup import create_fleet
from fedgame_coordinator.simulation.demo import find_free_ports
from fedgame_coordinator.storage.forecast_totals import SharedForecastStore
from fedgame_coordinator.storage.signals import FleetSignalStore
from fedgame_coordinator.storage.station_registry import Roster
from fedgame_coordinator.totals.site_forecasts import MissingForecast, ReceivedForecast
from fedgame_coordinator.web import app as web_app
from fedgame_edge import InputError, StorageError
from fedgame_edge.model.package import Package
from fedgame_edge.outputs.cli_messages import complete_commands
from fedgame_edge.schema.enrollment import SitePreset
from fedgame_edge.schema.reports import WARNING_DEPENDS_ON_VALUES
from fedgame_edge.schema.signals import ContractRisks, SignalUsage
from fedgame_edge.timeseries.load_series import DAY_S
from fedgame_edge.timeseries.signal_series import Signal
from tests.support.alerts import assert_alerts_firing, assert_valid_metrics, parse_samples
from tests.support.browser import (
    DESKTOP_VIEWPORT,
    PHONE_VIEWPORT,
    assert_labels_are_readable,
    is_on_screen,
    read_text,
    refresh_page,
    run_page_command,
)
from tests.support.doc_examples import parse_command_line
from tests.support.sharing_fleet import MONDAY_S, SUNDAY_11_S
from tests.support.synthetic_fleet import enroll_stations, populate_fleet

INJECTION_NAMES = ["<script>window.hit=1</script>", '"><img src=x onerror=window.hit=1>', "{{7*7}} &amp; ../?#% \\ 'a'"]
NAMES = ["Depot 100", "Depot 2", "Zürich Nord", "Tromsø", "W" * 100, *INJECTION_NAMES]


class ServedFleet:
    def __init__(self, root, stack, **options):
        self.store = create_fleet(root / "coordinator", Package.load_shipped(3600), **options)
        self.roster = Roster(self.store)
        self.url = f"http://127.0.0.1:{find_free_ports(1)[0]}/"
        self.web_server = web_app.WebServer(self.store.directory, self.url.split("/")[2], None)
        self.web_server.start_serving()
        stack.callback(self.web_server.stop_serving)

    def add_stations(self, *names, **fields):
        """Add stations that have just uploaded."""
        for station_id, _, membership in enroll_stations(self.store, names):
            state = RoundState(
                station_id, last_upload_s=time.time(), warnings=[], package=self.store.get_settings().package
            )
            self.store.save_rounds([(membership.name, replace(state, **fields))], [])

    def update_station(self, name, **fields):
        self.store.save_rounds([(name, replace(self.store.get_round_summary(name), **fields))], [])

    def run_command(self, *arguments):
        arguments = ["coordinator", *map(str, arguments), "--state", str(self.store.directory)]
        return CliRunner().invoke(app, arguments, catch_exceptions=False).stdout


@pytest.fixture(scope="module", autouse=True)
def long_timeouts():
    """No main loop records a heartbeat here, and a busy machine must not cause a stale snapshot."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(snapshots, "STALL_TIMEOUT_S", 10**6)
        patch.setattr(web_app, "PAGE_TIMEOUT_S", 30)
        yield


@pytest.fixture
def fleet(tmp_path):
    with ExitStack() as stack:
        yield ServedFleet(tmp_path, stack)


@pytest.fixture(scope="module")
def large_fleet(tmp_path_factory):
    """A shared fleet, which tests must not modify."""
    with ExitStack() as stack:
        fleet = ServedFleet(tmp_path_factory.mktemp("large"), stack)
        populate_fleet(fleet.store, 60)
        fleet.add_stations(*NAMES)
        for name in INJECTION_NAMES:
            fleet.update_station(name, peers=dict.fromkeys(INJECTION_NAMES, 0.3), warnings=["stuck_meter", name[:40]])
        fleet.run_command("invite", "Not yet")
        yield fleet


def get_names(tab):
    return tab.locator("#stations tbody th").all_inner_texts()


def get_states(tab):
    return tab.locator("#stations .state").all_inner_texts()


def wait_for_navigation(tab, action):
    with tab.expect_navigation():
        action()


def search_stations(tab, text):
    tab.fill("[name=q]", text)
    wait_for_navigation(tab, lambda: tab.press("[name=q]", "Enter"))


def open_url(tabs, url):
    for tab in tabs:
        tab.goto(url)


def test_empty_fleet_invited_station_and_expired_invite_each_show_a_remedy(tabs, fleet, move_clock, tmp_path):
    open_url(tabs, fleet.url)
    assert "coordinator invite" in fleet.run_command("status")
    for tab in tabs:
        assert "fedgame-edge coordinator invite" in tab.inner_text("#empty")
    run_page_command(tab.locator("#empty code").first, tmp_path)
    fleet.run_command("revoke", "North Depot")  # raises unless the command acted on this fleet
    fleet.run_command("invite", "O'Hare Depot")
    for tab in tabs:
        refresh_page(tab)
        assert "fedgame-edge join INVITE" in tab.inner_text("#attention")
    move_clock(15 * DAY_S)
    for tab in tabs:
        refresh_page(tab)
        assert get_states(tab) == ["expired"]
        wait_for_navigation(tab, lambda tab=tab: tab.click("#attention a"))
        assert """coordinator invite 'O'"'"'Hare Depot' --state """ in tab.inner_text("#attention")


def test_warning_changes_the_state_but_a_short_history_does_not(tabs, fleet):
    fleet.add_stations("dead", warnings=["silent_meter"])
    fleet.add_stations("empty", warnings=["no_load"])
    fleet.add_stations("later release", warnings=["hot_transformer"])
    fleet.add_stations("new", warnings=["short_history"])
    fleet.add_stations("old release", warnings=None)
    fleet.add_stations("thousandfold", warnings=["stuck_meter", "wrong_unit"])
    open_url(tabs, f"{fleet.url}?sort=name")
    for tab in tabs:
        assert get_states(tab) == ["warning", "warning", "warning", "healthy", "healthy", "warning"]
        assert "Meter has stopped: dead" in tab.inner_text("#attention") and "hot_transformer" in tab.inner_text(
            "#stations"
        )
        tab.goto(f"{fleet.url}station?name=old+release")
        assert "its release does not send them" in tab.inner_text("#station")

    stations = json.loads(fleet.run_command("status", "--json"))["stations"]
    assert stations == tabs[0].request.get(f"{fleet.url}fleet.json").json()["stations"]
    assert [each["warnings"] for each in stations[2:5]] == [["hot_transformer"], ["short_history"], []]
    assert re.search(r"thousandfold +warning .*stuck_meter; wrong_unit", fleet.run_command("status"))
    series = parse_samples(tabs[0].request.get(f"{fleet.url}metrics").text())
    assert [series[f'fedgame_warnings{{code="{code}"}}'] for code in ("wrong_unit", "other", "wrong_clock")] == [
        1,
        1,
        0,
    ]


def test_every_warning_code_has_a_problem_description():
    assert WARNING_DEPENDS_ON_VALUES.keys() <= PROBLEMS.keys()


def test_station_becomes_late_then_silent_and_its_values_expire(tabs, fleet, move_clock):
    fleet.add_stations("Depot", budget_used=90, gain=0.02, trust=0.5)
    open_url(tabs, fleet.url)
    for days, state in ((1.4, "healthy"), (1.6, "late"), (6.9, "late"), (7.1, "silent")):
        move_clock(days * DAY_S)
        for tab in tabs:
            refresh_page(tab)
            assert get_states(tab) == [state] and tab.inner_text(f"#tile-{state} b") == "1"
    move_clock(40 * DAY_S)
    for tab in tabs:
        refresh_page(tab)
        assert "90%" not in tab.inner_text("main") and "No station has reported a gain" in tab.inner_text("#gains")
        tab.goto(f"{fleet.url}station?name=Depot")
        assert "no upload this month" in tab.inner_text("#station") and "40 days ago" in tab.inner_text("#station")


def test_times_are_in_the_browser_time_zone(tab, large_fleet):
    tab.goto(large_fleet.url)
    time_element = tab.locator("#as-of time")
    text, iso = time_element.evaluate("time => [time.textContent, time.dateTime]")
    assert f"{datetime.fromisoformat(iso).astimezone(ZoneInfo('Asia/Tokyo')):%H:%M}" in text


def test_refresh_preserves_focus_input_and_a_click_while_rows_move(tab, fleet):
    fleet.add_stations("a", "b", "c")
    tab.goto(fleet.url)
    for presses in range(1, 7):  # five tiles come first
        tab.keyboard.press("Tab")
        fleet.update_station("a", gain=presses / 100, trust=1)
        refresh_page(tab)
    tab.keyboard.type("half typed")
    fleet.run_command("invite", "d")
    refresh_page(tab)
    expect(tab.locator("[name=q]")).to_be_focused()
    assert tab.input_value("[name=q]") == "half typed"

    link = tab.locator("#row-c th a")
    link.focus()
    fleet.update_station("c", warnings=["stuck_meter"])
    refresh_page(tab)
    assert get_names(tab)[0] == "c" and link.evaluate("link => link === document.activeElement")

    link.hover()
    tab.mouse.down()
    fleet.update_station("c", budget_used=7)
    refresh_page(tab)
    wait_for_navigation(tab, tab.mouse.up)
    assert tab.inner_text("h1") == "c"


def test_revoked_station_is_removed_from_its_open_page_the_chart_and_the_peers(tabs, fleet):
    fleet.add_stations("gone", gain=0.3, trust=1)
    fleet.add_stations("stays", gain=0.01, trust=1, peers={"gone": 0.9})
    tabs[0].goto(fleet.url)
    assert "30%" in tabs[0].inner_text("#gains") and "gone" in tabs[0].inner_text("#row-stays")
    open_url(tabs, f"{fleet.url}station?name=gone")
    fleet.run_command("revoke", "gone")  # while `serve` is not running
    for tab in tabs:
        expect(tab.locator("#missing")).to_contain_text("revoked")  # after the periodic refresh
        expect(tab.locator("#offline")).to_be_hidden()
        wait_for_navigation(tab, lambda tab=tab: tab.click("text=All stations"))
        assert "30%" not in tab.inner_text("#gains") and "gone" not in tab.locator("main").text_content()

    core = CoordinatorCore(
        RoundSettings(), fleet.store.get_package, fleet.store.load_round_states(), {}, torch.device("cpu")
    )
    core.set_admissions(fleet.roster.create_admission_cache().refresh_rows().values())
    assert core.round_states["stays"].peers == {} and "stays" in core.dirty.stations


def test_search_sort_filter_and_pagination_scroll_to_the_results(tab, large_fleet):
    def are_results_visible():
        return is_on_screen(tab.locator("#stations tbody th a").first)

    tab.goto(large_fleet.url)
    assert len(get_names(tab)) == 50 and "not finite" in tab.locator("#stations tbody tr").first.inner_text()
    wait_for_navigation(tab, lambda: tab.click("#stations thead >> text=Station"))
    first_page = get_names(tab)
    assert are_results_visible() and first_page.index("Depot 2") + 1 == first_page.index("Depot 100")
    wait_for_navigation(tab, lambda: tab.click("#next"))
    assert are_results_visible() and len({*first_page, *get_names(tab)}) == 69
    wait_for_navigation(tab, lambda: tab.click("#tile-silent"))
    assert are_results_visible() and get_states(tab) == ["silent"] * 3
    search_stations(tab, "site 0002")
    assert are_results_visible() and get_names(tab) == ["Site 00027"]
    wait_for_navigation(tab, lambda: tab.click("text=Show all"))
    for text, name in (("zurich", "Zürich Nord"), ("tromso", "Tromsø"), ("depot\u00a0 2 ", "Depot 2")):
        search_stations(tab, text)
        assert get_names(tab) == [name]


def test_blank_cells_sort_last_both_ways(tab, large_fleet):
    for sort in ("gain", "-gain"):
        tab.goto(f"{large_fleet.url}?sort={sort}&page=2")
        gains = tab.locator("[data-label=Gain]").all_text_contents()
        assert list(map(bool, gains)) == [True] * 10 + [False] * 9


def test_filter_without_matches_is_displayed(tab, large_fleet):
    tab.goto(f"{large_fleet.url}?state=expired")
    assert tab.get_attribute("#tile-expired", "aria-current") and "0 of 69" in tab.inner_text("#found")
    tab.goto(f"{large_fleet.url}?state=nonsense&problem=nonsense&sort=--gain&page=²")
    assert tab.get_attribute("#tile-", "aria-current") and len(get_names(tab)) == 50


def test_names_are_escaped(tab, large_fleet):
    for name in (*INJECTION_NAMES[1:], "W" * 100):  # the first is a peer on the pages of these
        tab.goto(f"{large_fleet.url}?q={quote(name)}")
        assert get_names(tab) == [name] and tab.input_value("[name=q]") == name
        wait_for_navigation(tab, lambda: tab.click("#stations tbody a"))
        assert tab.inner_text("h1") == name and tab.evaluate("window.hit") is None


def test_metrics_are_well_formed_and_do_not_grow_with_an_outage(tabs, large_fleet, promtool, move_clock, monkeypatch):
    scrape = tabs[0].request.get(f"{large_fleet.url}metrics").text()
    assert_valid_metrics(promtool, scrape)
    assert (
        f'fedgame_station_problem{{problem="stuck_meter",station={json.dumps(INJECTION_NAMES[2])}}}'
        in parse_samples(scrape)
    )
    monkeypatch.setattr(metrics, "MAX_STATIONS_PER_PROBLEM", 5)
    move_clock(10 * DAY_S)
    series = parse_samples(tabs[0].request.get(f"{large_fleet.url}metrics").text())
    assert series['fedgame_stations{state="silent"}'] == 67 and sum('problem="silent"' in name for name in series) == 5


def test_stale_snapshot_is_marked_while_a_new_one_is_read(tabs, fleet, monkeypatch):
    fleet.add_stations("a")
    open_url(tabs, fleet.url)
    may_finish = threading.Event()
    read_status = StatusReader.read_status
    monkeypatch.setattr(StatusReader, "read_status", lambda reader: may_finish.wait(60) and read_status(reader))
    monkeypatch.setattr(web_app, "PAGE_TIMEOUT_S", 0.05)
    monkeypatch.setattr(web_app, "API_TIMEOUT_S", 0.05)
    fleet.add_stations("b")
    open_url(tabs, fleet.url)
    assert all(get_names(tab) == ["a"] and tab.is_visible("#being-read") for tab in tabs)
    assert tabs[0].request.get(f"{fleet.url}fleet.json").status == 503
    may_finish.set()
    for tab in tabs:
        expect(tab.locator("#stations tbody th")).to_have_text(["a", "b"])
        expect(tab.locator("#being-read")).to_be_hidden()


def test_stalled_main_loop_and_disk_failure_show_the_error_banner(tabs, fleet, monkeypatch):
    def raise_storage_error(reader):
        raise StorageError("disk I/O error")

    fleet.add_stations("a")
    open_url(tabs, fleet.url)
    with monkeypatch.context() as patch:
        patch.setattr(snapshots, "STALL_TIMEOUT_S", 0)
        for tab in tabs:
            refresh_page(tab)
            assert "is stalled" in tab.inner_text("#trouble") and get_states(tab) == ["unknown"]
        assert tabs[0].request.get(f"{fleet.url}health").status == 503
    monkeypatch.setattr(StatusReader, "read_status", raise_storage_error)
    fleet.add_stations("b")
    for tab in tabs:
        refresh_page(tab)
        assert "disk I/O error" in tab.inner_text("#trouble")


def share_workplace_forecasts(fleet, now_s):
    """On Monday a site draws 2 kW, and 40 kW from 08:00 to 17:00: 390 kWh. On Sunday it draws 2 kW.

    `depot` and `yard` are on time, and `yard` draws twice as much on a dead meter. `office` has missed a day, and its
    forecast ends on Monday at 20:00. `kiosk` has a wrong clock, and `private` does not share.
    """
    fleet.add_stations("depot", "office", "kiosk", "private")
    fleet.add_stations("yard", warnings=["silent_meter"])

    def create_forecast(received_s, hour_count, factor=1, chance_permille=None, **fields):
        hours = int(received_s // 3600) + 1 + np.arange(hour_count)
        power_kw = np.where((hours >= MONDAY_S // 3600) & (hours % 24 >= 8) & (hours % 24 < 17), 40, 2).astype("f4")
        if chance_permille:
            fields["risks"] = ContractRisks(60, MONDAY_S // DAY_S, [chance_permille], [-20 * chance_permille])
            fields["deferrable_kwh"] = np.where(hours == MONDAY_S // 3600 + 10, 70, 5).astype("f4")
        std_kw = np.full(hour_count, 4, "f4")
        return ReceivedForecast("north", received_s, int(hours[0]), factor * power_kw, std_kw=std_kw, **fields)

    forecasts = {
        "depot": create_forecast(now_s - 3600, 60, chance_permille=450),
        "yard": create_forecast(now_s - 3600, 60, factor=2, chance_permille=800),
        "office": create_forecast(MONDAY_S - 53 * 3600, 72),
        "kiosk": MissingForecast("", has_wrong_clock=True),
    }
    station_ids = {entry.name: entry.station_id for entry in fleet.roster.list_entries()}
    SharedForecastStore(fleet.store.database).save_forecasts({station_ids[name]: forecasts[name] for name in forecasts})


def test_sunday_page_gives_mondays_total_its_impaired_sites_and_the_risks(tabs, fleet, promtool, tmp_path, move_clock):
    move_clock(SUNDAY_11_S - time.time())
    share_workplace_forecasts(fleet, SUNDAY_11_S)
    day = tabs[0].request.get(f"{fleet.url}fleet.json").json()["tomorrow"]
    assert day["kwh_P10"] < day["mean_kwh"] == 4 * 390 < day["kwh_P90"]
    assert [risk["name"] for risk in day["at_risk"]] == ["yard", "depot"]
    open_url(tabs, fleet.url)
    for tab in tabs:
        assert read_text(tab, "#total h2") == "Tomorrow's total: Monday, 5 January"
        assert read_text(tab, "#total-figures") == (
            f"1,560 kWh expected, likely {day['kwh_P10']:,.0f} to {day['kwh_P90']:,.0f} "
            "160 kW expected in the highest hour, from 08:00"
        )
        assert "3 of 4 sharing sites, 2 of them on time. The fleet has 5 stations" in read_text(tab, "#coverage")
        assert re.fullmatch(
            r"Late forecast: office .* that estimate is 8.0 kWh, or 1% .*", read_text(tab, "#total-late")
        )
        assert re.fullmatch(
            r"Broken meter: yard .* 780 kWh, or 50% of the total.", read_text(tab, "#total-broken_meter")
        )
        assert read_text(tab, "#total-wrong_clock").startswith("Wrong clock: kiosk The latest forecast was refused")
        assert "1,560 kWh" in tab.inner_text("#groups")
        assert tab.inner_text("#readout").startswith("The hour from 08:00: 160 kW expected, likely 1")
        assert [" ".join(text.split()) for text in tab.locator("#risks .risk").all_inner_texts()] == [
            "yard 80% Limit 60.0 kW, headroom -16.0 kW, on a broken meter",
            "depot 45% Limit 60.0 kW, headroom -9.0 kW",
        ]
        assert "may be at risk too" in read_text(tab, "#risks-caveat")
        assert "140 kWh expected at 11:00" in read_text(tab, "#deferrable")
        assert_labels_are_readable(tab)
        wait_for_navigation(tab, lambda tab=tab: tab.click("#coverage a"))
        assert sorted(get_names(tab)) == ["depot", "kiosk", "office", "yard"]
    for name, text in (("yard", "Shared: on time, broken meter"), ("private", "Not shared")):
        tab.goto(f"{fleet.url}station?name={name}")
        assert tab.inner_text("#sharing") == text

    scrape = tab.request.get(f"{fleet.url}metrics").text()
    assert_valid_metrics(promtool, scrape)
    series = parse_samples(scrape)
    assert series['fedgame_total_energy_kilowatthours{statistic="mean"}'] == 1560
    assert series["fedgame_total_deferrable_kilowatthours"] == 140
    impaired = [("office", "late"), ("kiosk", "missing"), ("kiosk", "wrong_clock"), ("yard", "broken_meter")]
    expected_alerts = [
        ("FedgameMeterFault", {"station": "yard", "problem": "silent_meter"}),
        *(("FedgameContractLimitAtRisk", {"station": name}) for name in ("yard", "depot")),
        *(("FedgameTotalImpaired", {"station": name, "problem": problem}) for name, problem in impaired),
    ]
    assert_alerts_firing(promtool, tmp_path, series, 61, expected_alerts, SUNDAY_11_S)


def test_signals_show_before_the_first_invite_with_their_gaps_and_usage(tabs, fleet, promtool, tmp_path, move_clock):
    move_clock(SUNDAY_11_S + 1800 - time.time())
    with_gap = np.arange(100, dtype="f4")
    with_gap[24:61] = np.nan  # the rest of today, and tomorrow
    for name, values in (("price", np.arange(20, dtype="f4")), ("sunshine", with_gap), ("wind", np.ones(60, "f4"))):
        FleetSignalStore(fleet.store).publish_signal(Signal(name, SUNDAY_11_S - DAY_S, 3600, values), "", time.time())
    open_url(tabs, fleet.url)
    for tab in tabs:
        pattern = r"price Its values ended 4 hours ago.* sunshine It has a gap: 37 of the next 48 .* wind It has values"
        assert re.search(pattern, read_text(tab, "#signals"))
    assert "sunshine of the fleet lacks 37 of the next 48 hours" in fleet.run_command("signal")

    stored, used, unused, missing = map(int, SignalUsage)
    fleet.add_stations("a", "b", signal_usage={"wind": stored | used})
    fleet.add_stations("noisy", signal_usage={"wind": stored})
    fleet.add_stations("withholds", signal_usage={"wind": stored | unused}, warnings=["unused_signal"])
    fleet.add_stations("waits", signal_usage={"wind": missing}, warnings=["missing_signal"])
    fleet.add_stations("old release")
    for tab in tabs:
        refresh_page(tab)
        assert re.search(
            "Stored at 4 of 6 stations, and used by 2. .* 1 station with noise. .* no report from 1 station.* "
            "hours ahead: waits Not used by: withholds$",
            read_text(tab, "#signals dd >> nth=2"),
        )
        assert "Signal is missing (wind): waits" in tab.inner_text("#attention")
        assert "Signal is not used: wind" in tab.inner_text("#row-withholds")
        assert "join --share-forecast" in tab.inner_text("#total")
    series = parse_samples(tabs[0].request.get(f"{fleet.url}metrics").text())
    assert series['fedgame_signal_stations{group="",signal="wind",usage="used"}'] == 2
    expected_alerts = [("FedgameSignalRanOut", {"signal": "price"}), ("FedgameSignalHasGap", {"signal": "sunshine"})]
    assert_alerts_firing(promtool, tmp_path, series, 6, expected_alerts, time.time())


def test_search_box_and_rows_agree_after_back_and_after_a_tile(tab, large_fleet):
    tab.goto(large_fleet.url)
    assert_labels_are_readable(tab)
    search_stations(tab, "zurich")
    search_stations(tab, "tromso")
    tab.go_back()
    expect(tab.locator("[name=q]")).to_have_value("zurich")
    assert get_names(tab) == ["Zürich Nord"]
    wait_for_navigation(tab, lambda: tab.click("#tile-silent"))
    assert (tab.input_value("[name=q]"), len(get_names(tab))) == ("", int(tab.inner_text("#tile-silent b")))
    tab.fill("[name=q]", "not submitted")
    tab.click("#tile-silent")  # the same URL, which loads nothing
    expect(tab.locator("[name=q]")).to_have_value("")


def test_every_command_in_a_remedy_parses_and_names_a_state_directory():
    remedies = " ".join(complete_commands(problem.remedy, "DIR", name="-1") for problem in PROBLEMS.values())
    commands = re.findall(r"``fedgame-edge (.+?)``", remedies)
    assert len(commands) == remedies.count("fedgame-edge") > 20
    for line in commands:
        assert parse_command_line(line.replace("EPSILON", "20")).params["state"] == Path("DIR")


def test_names_file_normalizes_spaces_and_reports_the_invalid_line(tabs, fleet, tmp_path):
    path = tmp_path / "names.txt"
    for content, cause in ((b"a\n\nb\x07c\n", "line 3"), (b"a\nNorth\xa0Depot\n", "line 2 is not UTF-8")):
        path.write_bytes(content)
        with pytest.raises(InputError, match=cause):
            fleet.run_command("invite", "--names-file", path)
    path.write_text("North\u00a0Depot\r\nSouth\u202fDepot\u200b\u00a0\r\n", "utf-8")
    fleet.run_command("invite", "--names-file", path)
    open_url(tabs, fleet.url)
    assert all(get_names(tab) == ["North Depot", "South Depot"] for tab in tabs)


def test_page_on_loopback_rejects_another_host_header(tabs, large_fleet):
    assert tabs[0].request.get(large_fleet.url, headers={"Host": "rebound.invalid"}).status == 403


@pytest.mark.parametrize("size", [DESKTOP_VIEWPORT, PHONE_VIEWPORT], ids=["desktop", "phone"])
def test_non_loopback_address_requires_tls_and_the_token(chrome, tmp_path, monkeypatch, caplog, size):
    monkeypatch.setattr(web_app, "is_loopback", lambda _: False)  # the test itself stays on loopback
    caplog.set_level("INFO")
    with ExitStack() as stack:
        fleet = ServedFleet(tmp_path, stack, host="127.0.0.1")
        url = fleet.url.replace("http:", "https:")
        token = (fleet.store.directory / "page-token").read_text()

        def open_tab(password):
            credentials = {"username": "anyone", "password": password}
            context = chrome.new_context(viewport=size, http_credentials=credentials, ignore_https_errors=True)
            return stack.enter_context(context).new_page()

        tab = open_tab("wrong")
        assert tab.goto(url).status == 401 and "Fleet" not in tab.content()
        for header, status in (("", 401), ("Basic ?", 401), ("Bearer wrong", 401), (f"Bearer {token}", 200)):
            assert tab.request.get(f"{url}metrics", headers={"Authorization": header}).status == status
        with pytest.raises(BrowserError):
            tab.request.get(fleet.url)

        tab = open_tab(token)
        tab.goto(url)
        fleet.roster.create_invite("Newcomer", SitePreset("UTC"), None, 3600, False)
        refresh_page(tab)
        assert get_names(tab) == ["Newcomer"] and token not in caplog.text

        # The browser ignores certificate errors, so verify the certificate against the fleet's authority here.
        address = ("127.0.0.1", int(url.split(":")[2].strip("/")))
        assert ssl.get_server_certificate(address, ca_certs=fleet.store.directory / "broker/authority.pem")
