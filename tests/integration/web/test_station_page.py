"""A station's page in a browser, and its health and metrics endpoints."""

import json
import re
import threading
import time
from contextlib import ExitStack
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import numpy as np
import pytest
from playwright.sync_api import expect

from fedgame_coordinator.simulation.demo import find_free_ports
from fedgame_edge import Station
from fedgame_edge.ingest.sources.source import create_source
from fedgame_edge.model.forecast import DayForecast
from fedgame_edge.outputs import station_page
from fedgame_edge.outputs.http_api import StationHttpServer
from fedgame_edge.service.scheduler import Scheduler
from fedgame_edge.storage import forecast_archive
from fedgame_edge.timeseries.load_series import DAY_S, LoadSeries
from fedgame_edge.timeseries.meters.readings import Reading, ReadingKind
from tests.support.alerts import assert_alerts_firing, assert_valid_metrics, parse_samples
from tests.support.browser import assert_labels_are_readable, read_text, refresh_page, run_page_command
from tests.support.live_fleet import run_plain_mosquitto, wait_until
from tests.support.outputs import invoke_cli
from tests.support.targets import ROOT

OSLO = ZoneInfo("Europe/Oslo")
NOW = datetime(2025, 10, 25, 12, 7, tzinfo=OSLO)  # the clocks go back tomorrow


def generate_daily_load(days, until=NOW):
    """About 50 kW from 08:00 to 10:00, and about 5 kW otherwise."""
    end_s = int(until.timestamp()) // 300 * 300
    times_s = np.arange(end_s - days * DAY_S, end_s, 300)
    is_busy = np.isin((times_s // 3600 + 2) % 24, (8, 9))
    noise = np.random.default_rng(0).uniform(0.9, 1.1, len(times_s))
    return LoadSeries(int(times_s[0]), 300, (np.where(is_busy, 50, 5) * noise).astype(np.float32))


def override_with_48_hours(forecast):
    """Return 48 hours in which the site exports 20 kW, except for one hour of 80 kW tomorrow."""
    origin = forecast.times[0].astimezone(UTC)
    times = [(origin + timedelta(minutes=15 * lead)).astimezone(OSLO) for lead in range(192)]
    mean_kw = [80.0 if (start.day, start.hour) == (26, 17) else -20.0 for start in times]
    midnight = datetime(2025, 10, 26, tzinfo=OSLO)
    peaks_kw = [60, 70, 80, 85, 90, 99, 110, 120]
    return replace(
        forecast,
        times=times,
        mean_kw=mean_kw,
        p50_kw=mean_kw,
        p10_kw=[kw - 10 for kw in mean_kw],
        p90_kw=[kw + 10 for kw in mean_kw],
        site_limit_kw=120,
        days=[
            DayForecast(NOW.date(), times[0], -240, -300, -240, -180, -15, -10, -5, [-10] * 8, 120),
            DayForecast(midnight.date(), midnight, -400, -480, -400, -320, 70, 85, 99, peaks_kw, 120),
        ],
    )


def truncate_to_24_hours(forecast):
    """Imitate a model with a horizon of 24 hours."""
    columns = {name: getattr(forecast, name)[:96] for name in ("times", "mean_kw", "p10_kw", "p50_kw", "p90_kw")}
    return replace(forecast, days=forecast.days[:1], **columns)


@pytest.fixture
def serve(tmp_path, move_clock):
    """Start a station at NOW. Only its HTTP server runs, so that no time is spent on training."""
    move_clock(NOW.timestamp() - time.time())
    with ExitStack() as stack:

        def start_server(load=None, transform=lambda forecast: forecast):
            station = stack.enter_context(Station(tmp_path / "site's state", timezone="Europe/Oslo"))
            if load:
                station.import_load(load, interval_min=15)
            name = "<script>window.hit=1</script>"
            port = find_free_ports(1)[0]
            state = station._state
            stores = state.database, state.settings, state.load, state.link
            forecaster = station._components.forecaster
            server = StationHttpServer(
                str(port),
                name,
                *stores,
                lambda at: transform(station.forecast(at)),
                station.signals,
                forecaster.compute_flexibility,
                forecaster.estimate_throttled_kw,
            )
            stack.enter_context(server)
            threading.Thread(target=server.serve_forever, args=[0.02]).start()
            stack.callback(server.shutdown)
            return station, f"http://127.0.0.1:{port}/"

        yield start_server


@pytest.fixture
def start_station(tmp_path, monkeypatch):
    """Start a station with its sources and its page, and without training. Return it and the page's URL."""
    monkeypatch.setattr(Scheduler, "run_forever", lambda scheduler: scheduler._stop.wait())
    with Station(tmp_path / "state", timezone="Europe/Oslo") as station:

        def start_with_source(source_url):
            (port,) = find_free_ports(1)
            station.configure(sources=[source_url], http=str(port))
            station.start()
            return f"http://127.0.0.1:{port}/"

        yield station, start_with_source


def read_hour_rows(tab, day):
    return [row.split("\t") for row in tab.locator(f"#hours details:has-text('{day}') tbody tr").all_inner_texts()]


def test_four_weeks_of_load_give_the_morning_peak_in_local_time(tabs, serve):
    station, url = serve(generate_daily_load(28))
    station.set_signal("price", [NOW.replace(minute=0) + timedelta(hours=hour) for hour in range(12)], range(12))
    for tab in tabs:
        tab.goto(url)
        expected_kw = {hour: float(kw) for hour, kw, _ in read_hour_rows(tab, "Tomorrow")}
        assert 40 < expected_kw["08:00"] < 60 and expected_kw["04:00"] < 10
        assert re.search(r"(around|at) 0[789]:\d\d", tab.locator("#figures section").nth(2).inner_text())
        assert "Europe/Oslo" in tab.inner_text("header") and "kWh" in tab.inner_text("#today")
        assert "price" in tab.inner_text("#signals") and "26 Oct 2025, 00:00" in tab.inner_text("#signals")


def test_tomorrows_peak_and_energy_and_any_hour_can_be_read(tab, serve):
    _, url = serve(generate_daily_load(28), override_with_48_hours)
    tab.goto(url)
    tomorrow = read_text(tab, "#day-2025-10-26")
    assert "Tomorrow, Sunday -400 kWh expected net export 85.0 kW median peak" in tomorrow
    assert "at most 99.0 kW" in tomorrow and "highest around 17:00, at 80.0 kW. The peak is higher, because" in tomorrow
    rows = read_hour_rows(tab, "Tomorrow")
    assert len(rows) == 25 and ["17:00", "80.0", "70.0 to 90.0"] in rows

    plot = tab.locator("#plot")
    plot.scroll_into_view_if_needed()
    box = plot.bounding_box()
    assert {"-50 kW", "0 kW", "100 kW"} <= set(plot.locator(".level").all_inner_texts())
    assert plot.locator(".tick:visible").count() >= 3
    assert_labels_are_readable(tab)
    assert (plot.locator(".now").bounding_box()["x"] - box["x"]) / box["width"] == pytest.approx(1 / 3, abs=0.02)

    move_pointer = tab.touchscreen.tap if tab.viewport_size["width"] < 700 else tab.mouse.move
    move_pointer(box["x"] + box["width"] * (24 + 30.5) / 72, box["y"] + 50)
    expect(tab.locator("#readout")).to_have_text(
        re.compile(r"Tomorrow 17:\d\d to 1[78]:\d\d: 80.0 kW expected, likely 70.0 to 90.0")
    )
    plot.focus()
    for key in ("Home", "PageDown", "ArrowRight"):
        tab.keyboard.press(key)
        refresh_page(tab)
    assert re.fullmatch(r"Yesterday 18:15 to 18:30: [45]\.\d kW measured", tab.inner_text("#readout"))


def test_24_hour_model_shows_the_end_of_its_horizon(tab, serve):
    _, url = serve(generate_daily_load(28), lambda forecast: truncate_to_24_hours(override_with_48_hours(forecast)))
    tab.goto(url)
    assert "Tomorrow, until 11:00" in tab.inner_text("#uncovered") and "kWh" not in tab.inner_text("#uncovered")


def test_no_load_shows_instructions_and_two_minutes_of_load_show_no_chart(tabs, serve):
    station, url = serve()
    for tab in tabs:
        tab.goto(url)
        assert "fedgame-edge import FILE" in tab.inner_text("#no-load") and " kW" not in tab.inner_text("main")
    for seconds_ago, power_kw in ((120, 11.0), (60, 11.0), (0, 12.3)):
        station.record(power_kw, NOW - timedelta(seconds=seconds_ago))
    for tab in tabs:
        refresh_page(tab)
        assert "12.3 kW" in tab.inner_text("#latest") and "12:07:00" in tab.inner_text("#latest")
        assert tab.is_visible("#too-early") and not tab.locator("#plot").count() and "%" not in tab.inner_text("main")


def test_forecast_is_rough_on_a_short_history_and_is_scored_only_after_a_day(tabs, serve):
    station, url = serve(generate_daily_load(5))
    for hours_ago, expected_text in ((2, "not enough data yet"), (50, "within the likely range")):
        forecast_archive.archive_forecast(station._state.database, station.forecast(NOW - timedelta(hours=hours_ago)))
        for tab in tabs:
            tab.goto(url)
            assert expected_text in tab.inner_text("#record") and "rough" in tab.inner_text("#chart h2")


def test_page_refreshes_automatically_after_a_csv_download(tab, serve, monkeypatch):
    monkeypatch.setattr(station_page, "REFRESH_S", 1)
    station, url = serve(generate_daily_load(28))
    tab.goto(url)
    with tab.expect_download() as download:
        tab.click("text=CSV")
    assert download.value.path().read_text().startswith("time,")
    station.record(7.7)
    expect(tab.locator("#latest")).to_contain_text("7.7 kW")


def test_page_shows_a_missing_meter_file_and_a_stopped_station(tabs, tmp_path, monkeypatch):
    monkeypatch.setattr(station_page, "REFRESH_S", 0.5)
    port = find_free_ports(1)[0]
    with Station(tmp_path / "state") as station:
        station.configure(timezone="UTC", sources=[f"file:{tmp_path}/meter.csv"], http=str(port))
        station.start()
        for tab in tabs:
            tab.goto(f"http://127.0.0.1:{port}/")
            expect(tab.locator("#warnings")).to_contain_text("meter.csv")
    for tab in tabs:
        expect(tab.locator("#offline")).to_be_visible()


def test_stale_load_fails_the_health_check_with_a_reason_and_fires_alerts(tabs, serve, promtool, tmp_path):
    station, url = serve(generate_daily_load(28, until=NOW - timedelta(hours=5)))
    http = tabs[0].request
    health = http.get(f"{url}health")
    assert (health.status, http.head(f"{url}health").status, health.json()["status"]) == (503, 503, "stale")
    assert "2025-10-25 07:05" in health.json()["reasons"][0]
    for tab in tabs:
        tab.goto(url)
        assert "no reading since 25 Oct 2025, 07:05" in tab.inner_text("#warnings") and "5 hours ago" in tab.inner_text(
            "#latest"
        )
    assert_alerts_firing(
        promtool, tmp_path, parse_samples(http.get(f"{url}metrics").text()), 16, [("FedgameForecastStale", {})]
    )

    station.record(6.0)
    assert (http.head(f"{url}health").status, http.get(f"{url}health").json()["status"]) == (200, "ok")
    scrape = http.get(f"{url}metrics").text()
    assert_valid_metrics(promtool, scrape)
    assert parse_samples(scrape)["fedgame_load_kilowatts"] == 6
    assert_alerts_firing(promtool, tmp_path, parse_samples(scrape), 16, [])


def test_stuck_meter_is_a_warning_in_health_and_an_alert(tabs, serve, promtool, tmp_path):
    load = generate_daily_load(28)
    load.kw[-4 * 288 :] = 11
    _, url = serve(load)
    health = tabs[0].request.get(f"{url}health")
    assert (health.status, health.json()["status"]) == (200, "warning") and "11 kW" in health.json()["reasons"][0]
    series = parse_samples(tabs[0].request.get(f"{url}metrics").text())
    assert_alerts_firing(promtool, tmp_path, series, 16, [("FedgameSiteWarning", {"code": "stuck_meter"})])


def set_peak_quantiles(forecast):
    """Tomorrow's peak has a P50 of 58 kW and a P75 of 68 kW, so 60 kW is exceeded with 50% - 25% * 2 / 10 = 45%."""
    peaks_kw = [30, 40, 50, 58, 68, 72, 80, 90]
    tomorrow = replace(forecast.days[1].get_demand(), peak_quantiles_kw=peaks_kw, peak_p50_kw=58, peak_p90_kw=72)
    return replace(forecast, days=[forecast.days[0], tomorrow], month_peak_kw=None)


def test_any_power_and_time_can_be_asked_and_a_contract_limit_has_one_chance(tab, serve):
    station, url = serve(generate_daily_load(28), set_peak_quantiles)
    tab.goto(url)
    tab.fill("[name=above]", "60")
    tab.click("#query button")
    tab.wait_for_url("**/?at=&above=60")
    assert read_text(tab, "#day-2025-10-26 .risk") == "45% chance of passing 60.0 kW Headroom: -12.0 kW"

    station.set_contract_limit(60)
    station.set_site_limit(60)
    refresh_page(tab)
    assert read_text(tab, "#day-2025-10-26 .risk.medium").startswith("45% chance of passing the contract limit of 60.0")
    assert tab.locator("#day-2025-10-26 .risk").count() == 1
    assert tab.locator("#plot .limit").all_inner_texts() == ["contract limit"]

    tab.fill("[name=above]", "68")
    tab.fill("[name=at]", "2025-10-20T09:00")
    tab.click("#query button")
    expect(tab.locator("#notice")).to_contain_text("forecast from 20 Oct 2025, 09:00")
    assert tab.locator("#day-2025-10-21 .chance").all_inner_texts() == ["25%", "45%"]
    assert not re.search("Today|Tomorrow|now", read_text(tab, "#day-2025-10-21") + read_text(tab, "#chart"))
    with tab.expect_download() as download:
        tab.click("text=CSV")
    assert download.value.path().read_text().splitlines()[1].startswith("2025-10-20T09:00:00+02:00,")
    tab.go_back()
    expect(tab.locator("[name=above]")).to_have_value("60")

    assert tab.goto(f"{url}?above=<b>lots").status == 400
    assert "'<b>lots' is not a power" in tab.inner_text("#error") and tab.is_visible("#plot")


def test_hour_rows_export_and_a_mean_outside_its_range_are_explained(tabs, serve):
    def add_rare_load(forecast):
        """At 08:00 tomorrow the quarter hours have 20, 40, 50 and 50 kW. At 12:00 the mean exceeds the P90."""
        forecast = override_with_48_hours(forecast)
        first = forecast.times.index(datetime(2025, 10, 26, 8, tzinfo=OSLO))
        forecast.mean_kw[first : first + 4] = [20, 40, 50, 50]
        forecast.p90_kw[first : first + 4] = [30, 50, 60, 60]
        forecast.mean_kw[first + 16] = 3
        return forecast

    _, url = serve(generate_daily_load(28), add_rare_load)
    for tab in tabs:
        tab.goto(url)
        readouts = json.loads(tab.get_attribute("#plot", "data-readouts"))
        assert "Tomorrow 08:00 to 08:15: 20.0 kW expected, likely -30.0 to 30.0 kW" in readouts
        assert ["08:00", "40.0", "-30.0 to 60.0"] in read_hour_rows(tab, "Tomorrow")
        assert "average over the hour that starts then" in tab.inner_text("#hours")
        assert [text[:23] for text in readouts if "outside that range" in text] == ["Tomorrow 12:00 to 12:15"]
        assert tab.is_visible("#skew")
        assert not read_text(tab, "#latest .figure").startswith("-") and tab.is_visible("#export")


def test_load_that_is_spread_over_sessions_is_shown_as_an_estimate(tabs, serve):
    station, url = serve()
    for days_ago in range(4):
        start = NOW.replace(hour=8, minute=0) - timedelta(days=days_ago)
        station.record_session(start, start + timedelta(hours=2), 22)
    for tab in tabs:
        tab.goto(url)
        assert dict(read_hour_rows(tab, "So far"))["Sat 08:00"] == "estimated 11.0"
        assert re.match("Latest load, estimated from sessions .* an estimated 11.0 kW", read_text(tab, "#latest"))
    tab.goto(f"{url}?at=2025-01-01")
    assert "no load before that time" in tab.inner_text("#no-load")


def test_commands_on_the_page_act_on_this_station(tabs, serve, tmp_path):
    station, url = serve()
    tab = tabs[0]
    tab.goto(url)
    meter_file = tmp_path / "meter.csv"
    times = [NOW.replace(minute=0) - timedelta(hours=hours) for hours in range(20 * 24, 0, -1)]
    rows = [f"{at.isoformat()},{at.hour if index < 16 * 24 else 11}" for index, at in enumerate(times)]
    meter_file.write_text("\n".join(["time,power (kW)", *rows]))
    run_page_command(tab.locator("code:has-text('import')"), tmp_path, FILE=meter_file)

    refresh_page(tab)
    assert "11 kW without a change" in tab.inner_text("#warnings")
    run_page_command(tab.locator("#warnings code"), tmp_path)
    refresh_page(tab)
    assert "without a change" not in tab.inner_text("main") and station.status().history_days == 16


def assert_page_marks_the_estimate(tabs, url, tmp_path):
    """Meter `a` reads 12 kW. Meter `b` always drew 30 kW, and has been silent for three hours."""
    for tab in tabs:
        tab.goto(url)
        latest = read_text(tab, "#latest")
        assert re.match(r"Latest load, partly estimated 12.0 kW measured at 12:0\d:\d\d 30.0 kW estimated", latest)
        assert "The site draws about 42.0 kW" in latest and "Estimated load" in tab.inner_text("#chart")
        rows = dict(read_hour_rows(tab, "So far"))
        assert (rows["Sat 08:00"], rows["Sat 10:00"]) == ("40.0", "estimated 40.0")
        readouts = json.loads(tab.get_attribute("#plot", "data-readouts"))
        assert "Today 10:00 to 10:15: 40.0 kW estimated, not measured" in readouts
        measured, estimated = (tab.locator(f"#plot .{name}").bounding_box() for name in ("measured", "estimated"))
        hour_px = tab.locator("#plot").bounding_box()["width"] / 72
        assert estimated["x"] + estimated["width"] - measured["x"] - measured["width"] > 2 * hour_px
    assert parse_samples(tab.request.get(f"{url}metrics").text())["fedgame_load_estimated_kilowatts"] == 30

    run_page_command(tab.locator("#warnings code:has-text('retire')"), tmp_path)
    refresh_page(tab)
    assert read_text(tab, "#latest").startswith("Latest reading 12.0 kW")


def list_two_meter_readings():
    """Return (meter, time, kW) for three days, up to seven minutes before NOW."""
    times = [NOW - timedelta(minutes=minutes) for minutes in range(3 * 1440 + 7, 6, -10)]
    silent_from = NOW - timedelta(hours=3)
    return [(name, at, kw) for at in times for name, kw in (("a", 10), ("b", 30)) if name == "a" or at < silent_from]


def test_silent_mqtt_meter_is_shown_as_an_estimate(tabs, start_station, mosquitto, move_clock, tmp_path):
    station, start_with_source = start_station
    move_clock(NOW.timestamp() - time.time())
    with run_plain_mosquitto(tmp_path) as (port, publish):
        source_url = f"mqtt://127.0.0.1:{port}/meters/+?unit=kW"
        tag = create_source(source_url, "UTC").tag
        for meter, at, power_kw in list_two_meter_readings():
            station._recorder.record_reading(Reading(meter, ReadingKind.POWER_KW, at.timestamp(), power_kw), tag)
        url = start_with_source(source_url)

        def publish_until_recorded():
            publish("meters/a", "12")
            return station.forecast().last_reading >= NOW

        wait_until(publish_until_recorded)
        assert_page_marks_the_estimate(tabs, url, tmp_path)


def test_silent_ocpp_charger_is_shown_as_an_estimate(tabs, start_station, move_clock, tmp_path):
    station, start_with_source = start_station
    move_clock(NOW.timestamp() - time.time())
    with (tmp_path / "frames.jsonl").open("w") as log:
        for index, (charger, at, power_kw) in enumerate([*list_two_meter_readings(), ("a", NOW, 12)]):
            sample = {"value": str(power_kw), "measurand": "Power.Active.Import", "unit": "kW"}
            payload = {"connectorId": 1, "meterValue": [{"timestamp": at.isoformat(), "sampledValue": [sample]}]}
            frame = [2, str(index), "MeterValues", payload]
            print(json.dumps({"received": at.isoformat(), "charger": charger, "frame": frame}), file=log)
    url = start_with_source(f"file:{log.name}")
    wait_until(lambda: station.forecast().last_reading == NOW)
    assert_page_marks_the_estimate(tabs, url, tmp_path)


def test_readme_example_shows_a_full_page_on_every_day_and_commands_agree_with_it(
    tabs, start_station, move_clock, tmp_path
):
    station, start_with_source = start_station
    url = start_with_source(f"file:{ROOT}/examples/meter.csv")
    sample_end = datetime(2026, 3, 1, 23, 45, tzinfo=OSLO)
    wait_until(lambda: (station.forecast().last_reading or NOW) >= sample_end)

    def read_last_reading():
        return json.loads(invoke_cli("forecast", "--json", "--state", tmp_path / "state"))["last_reading"]

    wait_until(lambda: read_last_reading() == station.forecast().last_reading.isoformat(), timeout_s=5)
    assert "no_load" not in invoke_cli("doctor", "--json", "--state", tmp_path / "state")

    pages = set()
    for day in range(7):
        move_clock(day * DAY_S)
        tab = tabs[day % 2]
        tab.goto(url)
        pages.add(read_text(tab, "#figures"))
        assert tab.title() == "Load forecast" and "not today's forecast" in tab.inner_text("#notice")
        assert_labels_are_readable(tab)
        assert 20 < max(float(kw) for _, kw, _ in read_hour_rows(tab, "Tuesday")) < 120
    (page,) = pages
    assert re.search(r"Monday, 2 March [345]\d\d kWh.* Tuesday, 3 March [345]\d\d kWh", page)
    tab.click("text=Show today's")
    expect(tab.locator("#warnings")).to_contain_text("no reading since 2 Mar 2026")
