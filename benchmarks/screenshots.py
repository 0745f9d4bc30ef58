"""Takes the manual's screenshots from a real fleet on this machine: `python -m benchmarks.screenshots [DIRECTORY]`.

Only the sites' load is simulated. One site's meter has stopped and one invite is unused, so that the fleet page shows
problems. One site reports sessions, so that it shows deferrable energy. With DIRECTORY, the images go there instead of
into the docs, and phone-sized ones are added.
"""

import shutil
import sys
import tempfile
import time
from contextlib import ExitStack
from datetime import UTC, datetime
from pathlib import Path

import numpy as np

from fedgame_coordinator.pretraining.site_simulator import SITE_KINDS, simulate_site
from fedgame_coordinator.simulation.demo import find_free_ports
from fedgame_coordinator.storage.fleet_store import FleetStore
from fedgame_coordinator.storage.forecast_totals import SharedForecastStore
from fedgame_coordinator.storage.station_registry import Roster
from fedgame_edge import Station
from fedgame_edge.schema.enrollment import SitePreset
from fedgame_edge.timeseries.load_series import DAY_S, WEEK_S, LoadSeries
from tests.support import targets
from tests.support.browser import DESKTOP_VIEWPORT, PHONE_VIEWPORT, launch_chromium
from tests.support.live_fleet import LiveFleet, wait_until
from tests.support.load_manager import MONDAY_S, generate_sessions

SITES = {  # name: (site kind, peak load in kW)
    "Ring Road Hub": ("rapid hub", 300),
    "Head Office": ("workplace", 40),
    "High Street": ("quarter", 180),
    "Harbour Hub": ("rapid hub", 200),
}
SHOWN_SITE = "High Street"
SESSION_SITE = "Science Park"
CONTRACT_LIMITS_KW = {"High Street": 140, "Ring Road Hub": 220, "Head Office": 60, SESSION_SITE: 70}
STALE_SITE = "Harbour Hub"
WEEKS = 12
ROUNDS = 3
ZONE = "Europe/London"


def record_simulated_load(station, kind, peak_kw, seed, until_s):
    """Record the last two days as live readings, and import the weeks before them."""
    monday_s = (until_s - 4 * DAY_S) // WEEK_S * WEEK_S + 4 * DAY_S
    load_kw = simulate_site(np.random.default_rng(seed), SITE_KINDS[kind], 7 * (WEEKS + 1)).load_kw
    load_kw = load_kw * (peak_kw / np.nanmax(load_kw))
    load = LoadSeries(monday_s - WEEKS * WEEK_S, 300, load_kw)
    live_from_s = until_s // 300 * 300 - 2 * DAY_S
    station.import_load(load.slice_by_time(load.start_s, live_from_s))
    for time_s in range(live_from_s, until_s, 300):
        station.record(float(load_kw[(time_s - load.start_s) // 300]), datetime.fromtimestamp(time_s, UTC))


def record_simulated_sessions(station, until_s):
    sessions = generate_sessions(0, 7 * WEEKS)
    shift_s = (until_s - MONDAY_S) // DAY_S * DAY_S - (7 * WEEKS - 1) * DAY_S
    columns = sessions.plugged_in_s, sessions.unplugged_s, sessions.charging_end_s, sessions.energy_kwh
    for *times_s, energy_kwh in zip(*columns, strict=True):
        start, end, charged = (datetime.fromtimestamp(time_s + shift_s, UTC) for time_s in times_s)
        if end.timestamp() < until_s:
            station.record_session(start, end, float(energy_kwh), charging_ended_at=charged)
    station.record(0)


def count_sharing_stations(store):
    whole_fleet = SharedForecastStore(store.database).compute_totals(time.time())[0]
    return max((hour.stations for hour in whole_fleet.hours), default=0)


def take_screenshot(browser, url, last_selector, output_directory, name, with_phone):
    """Capture the page down to the end of the element that `last_selector` selects."""
    sizes = {name: DESKTOP_VIEWPORT, f"{name}-phone": PHONE_VIEWPORT} if with_phone else {name: DESKTOP_VIEWPORT}
    for file, size in sizes.items():
        page = browser.new_page(viewport=size, timezone_id=ZONE)
        page.goto(url)
        page.wait_for_selector("#being-read", state="detached")
        box = page.locator(last_selector).bounding_box()
        clip = {"x": 0, "y": 0, "width": size["width"], "height": box["y"] + box["height"] + 2}
        page.screenshot(path=output_directory / f"{file}.png", full_page=True, clip=clip)


@targets.requires("mosquitto", "chromium")
def take_screenshots(output_directory, with_phone):
    fleet_port, station_port = find_free_ports(2)
    with ExitStack() as stack:
        root = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        fleet = stack.enter_context(LiveFleet(root, serve=("--page", fleet_port, "--quorum", 1, "--deadline", 30)))
        store = FleetStore(fleet.state)
        roster = Roster(store)
        profile = root / "few-rounds.toml"
        profile.write_text(f"quick_rounds = {ROUNDS}\n")
        stations = {}
        for seed, name in enumerate([*SITES, SESSION_SITE]):
            station = stack.enter_context(Station(root / name, timezone=ZONE))
            if name == SESSION_SITE:
                record_simulated_sessions(station, int(time.time()))
            else:
                record_simulated_load(station, *SITES[name], seed, int(time.time()) - 8 * 3600 * (name == STALE_SITE))
            station.set_contract_limit(CONTRACT_LIMITS_KW.get(name))
            invite = roster.create_invite(name, SitePreset(ZONE), None, DAY_S, False).to_text()
            http = str(station_port) if name == SHOWN_SITE else None
            station.join(invite, profile=[str(profile)], http=http, share_forecast=True)
            stations[name] = station
        for station in stations.values():
            station.start()
        wait_until(lambda: count_sharing_stations(store) == len(stations), 600, "the shared forecasts")
        roster.create_invite("Van Depot", SitePreset(ZONE), None, DAY_S, False)

        with launch_chromium(shutil.which("chromium")) as browser:
            take_screenshot(
                browser, f"http://127.0.0.1:{station_port}/", "#chart", output_directory, "station", with_phone
            )
            take_screenshot(
                browser, f"http://127.0.0.1:{fleet_port}/", "#stations", output_directory, "fleet", with_phone
            )


if __name__ == "__main__":
    targets.exit_if_requirements_missing(take_screenshots)
    if len(sys.argv) > 1:
        take_screenshots(Path(sys.argv[1]), with_phone=True)
    else:
        take_screenshots(targets.ROOT / "docs/images", with_phone=False)
