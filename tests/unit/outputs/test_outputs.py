"""A forecast's content in each format, over HTTP and MQTT, and in callbacks."""

import json
import time
import urllib.error
import urllib.request
from contextlib import ExitStack
from dataclasses import replace
from datetime import UTC, date, datetime, timedelta
from zoneinfo import ZoneInfo

import jinja2
import numpy as np
import pytest

from fedgame_coordinator.simulation.demo import find_free_ports
from fedgame_edge import InputError
from fedgame_edge.outputs import formats, home_assistant, metrics
from fedgame_edge.outputs.text_formatting import format_chance
from fedgame_edge.timeseries.load_series import DAY_S, LoadSeries
from tests.support.live_fleet import simulate_recent_load, wait_until
from tests.support.outputs import MqttSubscriber, fetch_text, invoke_cli, parse_csv

START = datetime(2025, 1, 6, tzinfo=UTC)
DAYS = 66
END = START + timedelta(days=DAYS)  # 13 March
NOON = END - timedelta(hours=12)


def create_load(kw):
    return LoadSeries(int(START.timestamp()), 300, np.asarray(kw, np.float32))


HUB_LOAD = create_load(simulate_recent_load(1, DAYS, "rapid hub").kw)


def generate_sparse_load(seed):
    """On most days one car takes 11 kW for two hours, at any time. Each single interval is nearly always idle."""
    rng = np.random.default_rng(seed)
    kw = np.zeros((DAYS, 288))
    for day in np.flatnonzero(rng.random(DAYS) < 0.8):
        first = rng.integers(264)
        kw[day, first : first + 24] = 11
    return create_load(kw.ravel())


def get_max_kw(forecast):
    peaks_kw = [kw for day in forecast.days for kw in day.peak_quantiles_kw]
    return max(*forecast.p90_kw, *forecast.mean_kw, *peaks_kw)


def list_midnights(days):
    return [END - timedelta(days=days_ago) for days_ago in range(days, 0, -1)]


def test_emhass_energy_matches_the_actual_energy_of_a_mostly_idle_site(open_station):
    emhass_kwh = actual_kwh = medians_kwh = 0
    for seed in range(3):
        station = open_station(generate_sparse_load(seed), name=str(seed))
        for midnight in list_midnights(28):
            forecast = station.forecast(midnight)
            watts = list(json.loads(formats.format_emhass(forecast))["load_power_forecast"].values())
            emhass_kwh += sum(watts[:48]) / 2000
            medians_kwh += sum(forecast.p50_kw[:96]) / 4
            actual_kwh += sum(station.load_kw(midnight, midnight + timedelta(days=1))) / 4
    assert medians_kwh < 0.1 * actual_kwh and emhass_kwh == pytest.approx(actual_kwh, rel=0.15)


@pytest.mark.parametrize("flushed", [False, True])
def test_current_interval_uses_its_readings_so_far_and_no_later_ones(open_station, flushed):
    station = open_station(generate_sparse_load(0))
    for minute in range(14):
        station.record(50, END + timedelta(minutes=minute))
    if flushed:
        station.flush()
    forecast = station.forecast(END + timedelta(minutes=14))
    assert forecast.times[0] == END and 46.6 <= forecast.p10_kw[0] <= forecast.p90_kw[0] < 55
    assert 46.6 <= forecast.mean_kw[0] < 55 and forecast.days[0].peak_p10_kw >= 46.6

    for second in range(14 * 60 + 10, 30 * 60, 10):
        station.record(5, END + timedelta(seconds=second))
    repeated = station.forecast(END + timedelta(minutes=14))
    assert repeated.mean_kw == pytest.approx(forecast.mean_kw, abs=0.002)


@pytest.mark.parametrize(("limit_kw", "capped_before_kw"), [(60, 60), (60, 150), (22.2225, 150)])
def test_no_forecast_exceeds_the_declared_limit(open_station, limit_kw, capped_before_kw):
    cap_kw = np.where(np.arange(len(HUB_LOAD.kw)) < (DAYS - 10) * 288, capped_before_kw, 1.04 * limit_kw)
    station = open_station(create_load((HUB_LOAD.kw * 3).clip(None, cap_kw)))
    assert get_max_kw(station.forecast(NOON)) > limit_kw
    station.set_site_limit(limit_kw)
    for hours in range(0, 48, 7):
        assert get_max_kw(station.forecast(NOON - timedelta(hours=hours))) <= limit_kw
    forecast = station.forecast(NOON)
    today = forecast.days[0]
    assert today.chance_above(limit_kw) > 0.5 and forecast.risks(today)["site_limit"].chance > 0.5  # both are of demand


def test_first_week_after_a_declared_doubling_has_the_doubled_energy(open_station):
    load = create_load(simulate_recent_load(2, DAYS, "district").kw)
    load.kw[-7 * 288 :] *= 2
    station = open_station(load)

    def compute_energy_ratio():
        return sum(station.forecast(at).days[0].kwh_mean for at in list_midnights(7)) / (load.kw[-7 * 288 :].sum() / 12)

    assert compute_energy_ratio() < 0.9
    for _ in range(2):  # a program may declare it at every start
        station.change_capacity(2, list_midnights(7)[0].date())
    assert compute_energy_ratio() == pytest.approx(1, abs=0.1)


def test_site_command_sets_shows_and_clears(open_station, tmp_path):
    station = open_station(zone="Europe/Oslo")
    state = ("--state", tmp_path / "state")
    invoke_cli(
        "site", "--site-limit", 60, "--capacity-change", "2025-07-01=2", "--capacity-change", "2025-01-01=.5", *state
    )
    status = json.loads(invoke_cli("status", "--json", *state))
    assert status["site_limit_kw"] == 60
    assert status["capacity_changes"] == {"2025-01-01T00:00:00+01:00": 0.5, "2025-07-01T00:00:00+02:00": 2}
    assert "2 times from 2025-07-01" in invoke_cli("status", *state)
    station.change_capacity(1, date(2025, 1, 1))
    assert list(station.status().capacity_changes.values()) == [2]
    assert "contract limit kw  45" in invoke_cli("site", "--contract-limit", 45, *state)
    cleared = invoke_cli("site", "--site-limit", "none", "--capacity-change", "none", "--json", *state)
    assert json.loads(cleared) == {
        "country": None,
        "site_limit_kw": None,
        "contract_limit_kw": 45,
        "capacity_changes": {},
    }
    invoke_cli("site", "--contract-limit", "none", *state)
    assert station.status().contract_limit_kw is None


def test_contract_limit_clips_nothing_and_is_a_risk_in_every_format(open_station, tmp_path):
    station = open_station(HUB_LOAD)
    without_limit = station.forecast(NOON)
    limit_kw = round(without_limit.days[1].get_demand().peak_p50_kw)
    station.set_contract_limit(limit_kw)
    forecast = station.forecast(NOON)
    assert (forecast.p90_kw, forecast.mean_kw) == (without_limit.p90_kw, without_limit.mean_kw)
    risk = forecast.risks(forecast.days[1])["contract_limit"]
    assert risk == without_limit.days[1].compute_risk(limit_kw) and risk.chance == pytest.approx(0.5, abs=0.02)

    options = ("--at", NOON.isoformat(), "--state", tmp_path / "state")
    texts = {name: invoke_cli("forecast", "--format", name, *options) for name in ("table", "days", "json")}
    assert f"passing the contract limit of {limit_kw:.1f} kW is {risk.chance:.0%}" in texts["table"]
    assert json.loads(texts["json"])["days"][1]["risks"]["contract_limit"] == risk._asdict()
    row = parse_csv(texts["days"])[1]
    assert tuple(float(row[f"contract_limit_{column}"]) for column in formats.RISK_COLUMNS) == risk
    assert "power_headroom_kw,made_at,stale,warnings,contract_limit_kw" in texts["days"]  # earlier columns do not move
    metrics_text = metrics.format_metrics(metrics.collect_station_metrics(forecast, None, ""))
    assert f'fedgame_day_risk_chance_ratio{{day="tomorrow",risk="contract_limit"}} {risk.chance}' in metrics_text


@pytest.mark.parametrize(
    "option",
    [
        "--site-limit=0",
        "--site-limit=nan",
        "--site-limit=60kW",
        "--contract-limit=-5",
        "--capacity-change=2",
        "--capacity-change=2025-01-01=0",
    ],
)
@pytest.mark.parametrize("name", ["site", "run", "join"])
def test_invalid_site_option_stores_nothing(tmp_path, name, option):
    with pytest.raises(InputError, match=r"limit|power|capacity"):
        invoke_cli(name, "--capacity-change=2025-02-01=2", option, "--state", tmp_path / "state")
    assert not (tmp_path / "state").exists()


def test_every_format_has_the_same_values_and_warnings(open_station, tmp_path):
    station = open_station(HUB_LOAD.slice_by_time(HUB_LOAD.end_s - 5 * DAY_S, HUB_LOAD.end_s))
    forecast = station.forecast(NOON)
    today = forecast.days[0]
    options = ("--at", NOON.isoformat(), "--above", 90, "--state", tmp_path / "state")
    texts = {format_name: invoke_cli("forecast", "--format", format_name, *options) for format_name in formats.FORMATS}
    (warning,) = forecast.warnings
    assert warning.code == "short_history" and warning.remedy in texts["table"]
    assert all(warning.code in texts[format_name] for format_name in ("csv", "days", "json", "emhass"))
    assert json.loads(home_assistant.format_curve(forecast))["warnings"] == [warning.code]

    assert texts["csv"].startswith("time,quantile_P10,quantile_P50,quantile_P90,made_at,stale,")
    assert [float(row["mean"]) for row in parse_csv(texts["csv"])] == forecast.mean_kw
    report = json.loads(texts["json"])
    assert [point["mean"] for point in report["forecast"]] == forecast.mean_kw
    assert report["days"][0]["risks"]["power"] == today.compute_risk(90)._asdict()
    day_row = parse_csv(texts["days"])[0]
    assert float(day_row["kwh_P90"]) == report["days"][0]["kwh_P90"] == today.kwh_p90
    assert (float(day_row["power_chance"]), day_row["site_limit_chance"]) == (today.chance_above(90), "")
    assert f"passing 90.0 kW is {format_chance(today.chance_above(90))}" in texts["table"]


@pytest.mark.parametrize(("zone", "interval_min"), [("UTC", 5), ("Asia/Kathmandu", 15), ("Asia/Kolkata", 60)])
def test_emhass_half_hour_steps_preserve_the_energy(open_station, zone, interval_min):
    station = open_station(HUB_LOAD, zone=zone, interval_min=interval_min)
    forecast = station.forecast(datetime(2025, 3, 12, 9, tzinfo=ZoneInfo(zone)))
    watts = json.loads(formats.format_emhass(forecast))["load_power_forecast"]
    assert {start[14:16] for start in watts} == {"00", "30"}
    assert sum(watts.values()) / 2000 == pytest.approx(sum(forecast.mean_kw) * interval_min / 60, abs=0.05)


@pytest.mark.parametrize(
    ("step", "expected_w"),
    [
        ("15min", {"00:45": 3000, "01:00": 6000, "01:15": 12_000}),
        ("10", {"00:40": 3000, "00:50": 3000, "01:00": 6000, "01:10": 9000, "01:20": 12_000}),
        ("1h", {"00:00": 3000, "01:00": 9000}),
        (None, {"00:30": 3000, "01:00": 9000}),
    ],
)
def test_emhass_step_is_the_time_weighted_mean(open_station, step, expected_w):
    forecast = open_station().forecast(END + timedelta(minutes=45))
    forecast = replace(forecast, times=forecast.times[:3], mean_kw=[3, 6, 12])
    watts = json.loads(formats.select_format("emhass", step).render(forecast, None))["load_power_forecast"]
    assert {start[11:16]: value for start, value in watts.items()} == expected_w


def test_emhass_steps_are_evenly_spaced_over_a_clock_change(open_station):
    forecast = open_station(HUB_LOAD, zone="Europe/Oslo").forecast(datetime(2025, 10, 25, 12, tzinfo=UTC))
    watts = json.loads(formats.format_emhass(forecast, step_min=15))["load_power_forecast"]
    assert list(watts) == [start.isoformat() for start in forecast.times]


@pytest.mark.parametrize(
    ("name", "step"), [("emhass", "7min"), ("emhass", "45min"), ("emhass", "0"), ("emhass", ""), ("csv", "15min")]
)
def test_invalid_step_is_rejected(name, step):
    with pytest.raises(InputError, match="`step`"):
        formats.select_format(name, step)


@pytest.mark.parametrize("size_kw", [0.9, 95, 950, 90_000])
def test_curve_of_48_hours_in_five_minutes_fits_home_assistant(open_station, size_kw):
    values_kw = np.random.default_rng(0).uniform(-size_kw, size_kw, 576).round(3).tolist()
    columns = dict.fromkeys(("p10_kw", "p50_kw", "p90_kw", "mean_kw"), values_kw)
    text = home_assistant.format_curve(replace(open_station().forecast(NOON), **columns))
    assert len(text) < 16_000 and json.loads(text)["mean_kw"] == pytest.approx(values_kw, abs=size_kw / 100)


def test_table_draws_negative_load_to_the_left_of_positive(open_station):
    forecast = open_station().forecast(NOON)
    values_kw = [-5.0, 5.0]
    columns = dict.fromkeys(("p10_kw", "p50_kw", "p90_kw", "mean_kw"), values_kw)
    lines = formats.format_table(replace(forecast, times=forecast.times[:2], **columns)).splitlines()
    assert [line.partition("|")[2].index("o") for line in lines[2:4]] == [0, formats.CHART_WIDTH - 1]


def test_capacity_change_with_a_string_date_is_rejected(open_station):
    with pytest.raises(InputError, match=r"since`? must be a date"):
        open_station(HUB_LOAD).change_capacity(2, "2025-03-01")


def test_table_omits_an_idle_month_peak_and_claims_no_certainty(open_station):
    forecast = open_station(HUB_LOAD).forecast(NOON)
    assert "this month's peak" in formats.format_table(forecast)
    table = formats.format_table(replace(forecast, month_peak_kw=0.0), 10_000)
    assert "this month's peak" not in table and "passing 10000.0 kW is under 1%" in table


def test_http_forecast_uses_the_at_parameter_and_rejects_invalid_queries(open_station, no_training):
    station = open_station(HUB_LOAD, zone="Europe/Oslo")
    (port,) = find_free_ports(1)
    station.configure(http=str(port))
    station.start()
    expected = formats.format_json(station.forecast(NOON), 80) + "\n"
    for at in ("2025-03-12T13:00", "2025-03-12T12:00Z", "2025-03-12T14:00+02:00", "2025-03-12%2014:00%2B02:00"):
        assert fetch_text(port, f"/forecast?at={at}&above=80") == expected
    assert parse_csv(fetch_text(port, "/forecast?format=days&at=2025-03-12"))[0]["start"] == "2025-03-12T00:00:00+01:00"
    for query in ("at=yesterday", "at=", "at=9999-12-31", "at=0001-01-01", "above=lots", "above=inf", "format=xml"):
        with pytest.raises(urllib.error.HTTPError, match="400"):
            fetch_text(port, f"/forecast?{query}")
    assert "The rest of today" in fetch_text(port, "/?at=now")
    assert "This is not today's forecast" in fetch_text(port, "/")  # the load ended long ago


def test_cli_and_http_accept_the_emhass_step(open_station, no_training, tmp_path):
    station = open_station(HUB_LOAD)
    (port,) = find_free_ports(1)
    station.configure(http=str(port))
    station.start()
    forecast = station.forecast(NOON)
    expected_w = {
        start.isoformat(): round(1000 * kw) for start, kw in zip(forecast.times, forecast.mean_kw, strict=True)
    }
    options = ("--format", "emhass", "--step", "15min", "--at", NOON.isoformat(), "--state", tmp_path / "state")
    for text in (
        invoke_cli("forecast", *options),
        fetch_text(port, "/forecast?format=emhass&step=15min&at=2025-03-12T12:00Z"),
    ):
        assert json.loads(text)["load_power_forecast"] == expected_w
    with pytest.raises(urllib.error.HTTPError, match="400"):
        fetch_text(port, "/forecast?format=emhass&step=7min")


def test_two_stations_on_one_broker_have_their_own_sensors(site_broker, open_station):
    url, subscriber = site_broker
    for limit_kw in (2, 3):
        load = simulate_recent_load(1, 20, "district")  # clipped, since a limit that the load exceeds is not applied
        station = open_station(replace(load, kw=load.kw.clip(None, limit_kw)), name=str(limit_kw))
        station.set_site_limit(limit_kw)
        station.configure(publish=url)
        station.start()
    wait_until(lambda: len(subscriber.read_json("/summary")) == 2)
    sensors = subscriber.read_json("/config").values()
    curves = [
        subscriber.read_json("/curve")[each["state_topic"]] for each in sensors if each["name"] == "Load forecast"
    ]
    assert sorted(max(curve["p90_kw"]) for curve in curves) == [2, 3]
    assert len({each["unique_id"] for each in sensors}) == 28 and len(subscriber.read_json("/forecast")) == 2

    station.set_site_limit(None)
    wait_until(lambda: len(subscriber.read_json("/config")) == 24, description="the limit's four sensors to be removed")


def is_available(config, payloads, now):
    """Evaluate a sensor's `availability` list as Home Assistant does in the mode `all`."""
    functions = {"now": now.isoformat, "as_timestamp": lambda text: datetime.fromisoformat(text).timestamp()}
    states = []
    for entry in config["availability"]:
        state = payloads.get(entry["topic"], b"").decode()
        if state and "value_template" in entry:
            state = jinja2.Template(entry["value_template"]).render(value_json=json.loads(state), **functions)
        states.append(state)
    return config["availability_mode"] == "all" and set(states) == {"online"}


def test_sensors_are_available_only_while_the_station_runs(site_broker, open_station):
    url, subscriber = site_broker
    station = open_station(simulate_recent_load(1, 20, "street"))
    station.set_site_limit(60)
    station.configure(publish=url)

    def count_available(subscriber, delay=timedelta()):
        configs = subscriber.read_json("/config").values()
        return sum(is_available(config, subscriber.read_payloads(), datetime.now(UTC) + delay) for config in configs)

    station.start()
    wait_until(lambda: count_available(subscriber) == 14)
    assert count_available(subscriber, timedelta(minutes=16)) == 0  # a broker that lost power retains `online`

    station.close()
    wait_until(lambda: count_available(subscriber) == 0)
    with ExitStack() as stack:  # a restarted Home Assistant receives only the retained messages
        restarted = MqttSubscriber(stack, int(url.rpartition(":")[2]), "restarted")
        wait_until(
            lambda: b"offline" in restarted.read_payloads().values() and len(restarted.read_json("/config")) == 14
        )
        assert count_available(restarted) == 0

    station = open_station()
    station.set_site_limit(None)
    station.start()
    wait_until(lambda: count_available(subscriber) == 10, description="all sensors but the removed limit's four")


def test_step_in_load_reaches_the_broker_http_and_the_callback(site_broker, open_station):
    url, subscriber = site_broker
    station = open_station(simulate_recent_load(1, 20, "street"), interval_min=5)
    (port,) = find_free_ports(1)
    forecasts = []
    station.configure(publish=f"{url}/my/topic?discovery=none&above=30", http=str(port))
    station.on_forecast(forecasts.append)
    now = datetime.fromtimestamp(time.time(), UTC)
    for seconds in range(1200, 0, -10):
        station.record(0, now - timedelta(seconds=seconds))
    station.start()

    def read_published_kw():
        return subscriber.read_json("my/topic/curve").get("my/topic/curve", {}).get("mean_kw", [0, 0])[1]

    wait_until(lambda: forecasts and subscriber.read_json("/summary"))
    before_kw = forecasts[-1].mean_kw[1]

    def has_forecast_increased():
        station.record(40)
        return min(forecasts[-1].mean_kw[1], read_published_kw()) > before_kw + 10

    wait_until(has_forecast_increased)
    assert json.loads(fetch_text(port, "/forecast"))["forecast"][1]["mean"] > before_kw + 10
    assert "power" in subscriber.read_json("/summary")["my/topic/summary"]["days"][0]["risks"]
    assert not subscriber.read_json("/config")


def test_daily_peak_exceeds_its_p90_on_about_one_day_in_ten(open_station):
    exceeds_peak_p90, exceeds_interval_p90 = [], []
    for seed, kind in enumerate(("rapid hub", "street", "homes")):
        station = open_station(create_load(simulate_recent_load(seed, DAYS, kind).kw), name=kind)
        for midnight in list_midnights(28):
            forecast = station.forecast(midnight)
            peak_kw = max(station.load_kw(midnight, midnight + timedelta(days=1)))
            exceeds_peak_p90.append(peak_kw > forecast.days[0].peak_p90_kw)
            exceeds_interval_p90.append(peak_kw > max(forecast.p90_kw[:96]))
    assert 0.02 < np.mean(exceeds_peak_p90) < 0.2 and np.mean(exceeds_interval_p90) > 0.35


@pytest.mark.parametrize("zone", ["Europe/Oslo", "Asia/Kolkata"])
def test_days_are_local_and_their_energy_is_the_sum_of_the_means(open_station, zone):
    station = open_station(HUB_LOAD, zone=zone, interval_min=60)
    forecast = station.forecast(datetime(2025, 3, 29, 12, 20, tzinfo=ZoneInfo(zone)))  # Oslo's clocks change next night
    assert len(forecast.times) == 48 and [day.date for day in forecast.days] == [date(2025, 3, 29), date(2025, 3, 30)]
    assert [day.start.hour for day in forecast.days] == [12, 0]
    for day in forecast.days:
        means_kw = [kw for start, kw in zip(forecast.times, forecast.mean_kw, strict=True) if start.date() == day.date]
        assert day.kwh_mean == pytest.approx(sum(means_kw), abs=0.05)
        assert day.kwh_p10 < day.kwh_mean < day.kwh_p90 and day.peak_p10_kw < day.peak_p50_kw < day.peak_p90_kw


def test_risks_match_the_peak_quantiles_and_the_month_peak(open_station):
    station = open_station(HUB_LOAD)
    at = datetime(2025, 2, 28, 12, tzinfo=UTC)
    forecast = station.forecast(at)
    today, first_of_march = forecast.days
    assert forecast.month_peak_kw == pytest.approx(max(station.load_kw(at.replace(day=1, hour=0), at)), abs=0.001)
    assert list(forecast.risks(today, 5)) == ["month_peak", "power"] and not forecast.risks(first_of_march)
    demand = today.get_demand()
    assert demand.peak_p90_kw > today.peak_p90_kw  # the hub is throttled to its cap on over 10% of days
    assert today.compute_risk(demand.peak_p90_kw) == (demand.peak_p90_kw, 0.1, 0)
    assert today.chance_above(demand.peak_p50_kw) == pytest.approx(0.5, abs=0.002)
    assert (today.chance_above(-1e6), today.chance_above(1e6)) == (1, 0)
    assert station.forecast(datetime(2025, 3, 1, tzinfo=UTC)).month_peak_kw is None
