"""Demand and flexibility in every output, at a site that a load manager throttles."""

import json
import runpy
import urllib.error
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from unittest import mock

import jinja2
import numpy as np
import onnxruntime  # noqa: TID251 - loads the exported file directly
import pytest

from fedgame_coordinator.simulation.demo import find_free_ports
from fedgame_edge import InputError, Station, read_load
from fedgame_edge.model.predictor import Predictor
from fedgame_edge.outputs import formats, home_assistant
from fedgame_edge.timeseries.load_series import DAY_S
from tests.support.doc_examples import find_example
from tests.support.live_fleet import wait_until
from tests.support.load_manager import MONDAY_S, generate_sessions, simulate_load_manager
from tests.support.outputs import fetch_text, invoke_cli, parse_csv

DAY_COUNT = 21
LIMIT_KW = 80
START = datetime.fromtimestamp(MONDAY_S, UTC)
END = START + timedelta(days=DAY_COUNT)
SESSIONS = generate_sessions(0, DAY_COUNT, daily_count=38)
UNTHROTTLED_LOAD = simulate_load_manager(SESSIONS, MONDAY_S, MONDAY_S + DAY_COUNT * DAY_S).load
THROTTLED = simulate_load_manager(SESSIONS, MONDAY_S, MONDAY_S + DAY_COUNT * DAY_S, LIMIT_KW)


def record_sessions(station, sessions, offset_s=0):
    for *times_s, energy_kwh, max_power_kw, _ in zip(*sessions, strict=True):
        plugged_in_at, unplugged_at, charging_end = (datetime.fromtimestamp(each + offset_s, UTC) for each in times_s)
        station.record_session(
            plugged_in_at, unplugged_at, energy_kwh, charging_ended_at=charging_end, max_power_kw=max_power_kw
        )
    station.flush()


def record_limit(station, limit_kw=LIMIT_KW, at=START):
    station.record_limit(limit_kw, at)
    station.flush()


def serve_http(station):
    (port,) = find_free_ports(1)
    station.configure(http=str(port))
    station.start()
    return port


@pytest.mark.parametrize("evidence", ["meter", "limits", "sessions"])
def test_throttled_hub_has_a_high_chance_of_passing_100_kw(open_station, evidence):
    assert (UNTHROTTLED_LOAD.kw.reshape(DAY_COUNT, -1).max(1) > 100).mean() > 0.9
    station = open_station(THROTTLED.load)
    if evidence != "meter":
        record_limit(station)
    if evidence == "sessions":
        record_sessions(station, THROTTLED.sessions)
    forecast, demand = station.forecast(END), station.forecast(END, demand=True)
    tomorrow = forecast.days[1]
    assert tomorrow.chance_above(100) > 0.7 and tomorrow.headroom_kw(100) < 0
    assert tomorrow.chance_above(LIMIT_KW) > 0.9  # so a controller stays on, though no load ever passed the limit
    assert tomorrow.peak_p50_kw < 1.05 * LIMIT_KW and max(forecast.mean_kw) < 1.05 * LIMIT_KW < max(demand.mean_kw)
    assert forecast.risks(tomorrow, 100) == demand.risks(demand.days[1], 100)


def test_declared_site_limit_does_not_change_the_chance_of_passing_it(open_station):
    station = open_station(UNTHROTTLED_LOAD)
    limit_kw = float(UNTHROTTLED_LOAD.kw[-7 * 288 :].max()) / 1.04  # the lowest that is applied
    expected = station.forecast(END).days[1].compute_risk(limit_kw)
    station.set_site_limit(limit_kw)
    tomorrow = station.forecast(END).days[1]
    assert max(tomorrow.peak_quantiles_kw) == pytest.approx(limit_kw, abs=0.001)
    assert tomorrow.compute_risk(limit_kw) == expected and expected.chance > 0.05


def test_unthrottled_site_computes_one_forecast(open_station):
    station = open_station(UNTHROTTLED_LOAD)
    record_limit(station, 1000)
    with mock.patch.object(Predictor, "predict_load", autospec=True, side_effect=Predictor.predict_load) as predict:
        demand = station.forecast(END, demand=True)
    assert predict.call_count == 1 and demand == station.forecast(END)
    assert station.demand_kw(START, END) == station.load_kw(START, END)


def test_documented_load_manager_throttles_until_demand_falls(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "manager.py").write_text(find_example("load-management.md", "choose_limit_kw"))
    runpy.run_path("manager.py")
    limits = [line.split()[1] for line in capsys.readouterr().out.splitlines()]
    assert set(limits[3:50]) == {"80"} and set(limits[49 + 21 :]) == {"None"}
    with Station("state") as station:
        start = datetime(2025, 1, 9, tzinfo=UTC)
        assert max(station.load_kw(start, start + timedelta(days=70))) == pytest.approx(80, abs=0.1)


def test_command_and_http_give_demand_in_every_format(open_station, no_training, tmp_path):
    station = open_station(THROTTLED.load)
    record_limit(station)
    port = serve_http(station)
    forecast, demand = station.forecast(END), station.forecast(END, demand=True)
    options = ("--at", END.isoformat(), "--above", 100, "--state", tmp_path / "state")
    query = f"/forecast?at={END.date()}&above=100"
    for name, output_format in formats.FORMATS.items():
        expected = output_format.render(demand, 100) + "\n"
        assert invoke_cli("forecast", "--demand", "--format", name, *options) == expected
        assert fetch_text(port, f"{query}&format={name}&demand=1") == expected
        assert expected != output_format.render(forecast, 100) + "\n"
    day_row = parse_csv(fetch_text(port, f"{query}&format=days"))[1]
    assert float(day_row["power_headroom_kw"]) == pytest.approx(100 - demand.days[1].peak_p90_kw)
    assert "With no load manager" in invoke_cli("forecast", *options)
    with pytest.raises(urllib.error.HTTPError, match="400"):
        fetch_text(port, "/forecast?demand=maybe")


def test_unknown_departures_give_a_reason_and_no_figure(open_station, no_training, tmp_path):
    station = open_station(THROTTLED.load)
    with pytest.raises(InputError) as raised:
        station.flexibility(END)
    assert raised.value.code == "departures_unknown"
    with pytest.raises(InputError, match="departures are unknown"):
        invoke_cli("forecast", "--format", "flexibility", "--state", tmp_path / "state")
    port = serve_http(station)
    with pytest.raises(urllib.error.HTTPError, match="409") as raised:
        fetch_text(port, "/forecast?format=flexibility")
    assert b"departures are unknown" in raised.value.read() and "Departures are unknown" in fetch_text(port, "/")
    assert json.loads(home_assistant.format_flexibility_curve(None)).keys() == {"available", "reason"}


def test_running_station_serves_flexibility_and_demand(site_broker, open_station, tmp_path):
    url, subscriber = site_broker
    offset_s = int(datetime.now(UTC).timestamp() - END.timestamp()) // 300 * 300 + DAY_S // 2  # now is the last noon
    load = THROTTLED.load.slice_by_time(MONDAY_S, THROTTLED.load.end_s - DAY_S // 2)
    station = open_station(replace(load, start_s=MONDAY_S + offset_s))
    record_limit(station, at=START + timedelta(seconds=offset_s))
    record_sessions(station, THROTTLED.sessions.select_rows(THROTTLED.sessions.unplugged_s < load.end_s), offset_s)
    station.configure(publish=f"{url}/site?above=100")
    port = serve_http(station)
    wait_until(lambda: subscriber.read_json("/summary"))
    message = subscriber.read_json("site/flexibility")["site/flexibility"]
    at = datetime.fromisoformat(message["made_at"])
    flexibility = station.flexibility(at)
    assert len(flexibility.times) * flexibility.interval == timedelta(hours=48) and not flexibility.stale
    assert max(flexibility.deferrable_p10_kwh) > 100 and max(flexibility.earliest_kw) > LIMIT_KW
    assert message["deferrable_kwh"] == pytest.approx(flexibility.deferrable_kwh, abs=0.5)
    assert subscriber.read_json("/summary")["site/summary"]["days"][1]["risks"]["power"]["headroom_kw"] < 0
    configs = [each for each in subscriber.read_json("/config").values() if each["state_topic"] == "site/flexibility"]
    states = {
        each["name"]: float(jinja2.Template(each["value_template"]).render(value_json=message)) for each in configs
    }
    assert states == {
        "Deferrable energy": message["deferrable_kwh"][0],
        "Deferrable energy P10": message["deferrable_kwh_P10"][0],
    }

    text = invoke_cli("forecast", "--format", "flexibility", "--at", at.isoformat(), "--state", tmp_path / "state")
    assert text.startswith("time,earliest_kw,latest_kw,deferrable_kwh,deferrable_kwh_P10,")
    assert text == fetch_text(port, f"/forecast?format=flexibility&at={at.isoformat()}")
    assert [float(row["latest_kw"]) for row in parse_csv(text)] == flexibility.latest_kw
    page = fetch_text(port, "/")
    assert page.count('<path class="demand" d="M') == 2 and "The deferrable energy" in page
    metrics = dict(line.split() for line in fetch_text(port, "/metrics").splitlines() if not line.startswith("#"))
    assert float(metrics['fedgame_day_demand_peak_p90_kilowatts{day="tomorrow"}']) > 100


def run_exported_file(path, load, **inputs):
    """Return tomorrow's peak of load, and of demand."""
    inputs = {"load_kw": load.kw, "start_s": [load.start_s], "interval_min": [5], **inputs}
    arrays = {name: np.asarray(value) for name, value in inputs.items()}
    outputs = onnxruntime.InferenceSession(path).run(["day_peak_kw", "day_demand_peak_kw"], arrays)
    return [peaks_kw[1].tolist() for peaks_kw in outputs]


@pytest.mark.parametrize("evidence", ["meter", "sessions"])
def test_exported_file_estimates_demand_from_later_load(open_station, tmp_path, evidence):
    early_end_s = MONDAY_S + 10 * DAY_S
    station = open_station(THROTTLED.load.slice_by_time(MONDAY_S, early_end_s))
    if evidence == "sessions":
        record_sessions(station, THROTTLED.sessions.select_rows(THROTTLED.sessions.unplugged_s < early_end_s))
    invoke_cli("export", tmp_path / "site.onnx", "--state", tmp_path / "state")
    station.import_load(THROTTLED.load)
    if evidence == "sessions":
        record_sessions(station, THROTTLED.sessions)
    now = END - timedelta(hours=12)  # the site is throttled then
    tomorrow = station.forecast(now).days[1]
    load_kw, demand_kw = run_exported_file(tmp_path / "site.onnx", THROTTLED.load, now_s=[int(now.timestamp())])
    assert load_kw == pytest.approx(tomorrow.peak_quantiles_kw, rel=0.02)
    assert demand_kw[3:6] == pytest.approx(tomorrow.get_demand().peak_quantiles_kw[3:6], rel=0.15)
    assert demand_kw[2] > 100
    past_load = THROTTLED.load.slice_by_time(MONDAY_S, int(now.timestamp()))
    assert run_exported_file(tmp_path / "site.onnx", past_load) == [load_kw, demand_kw]


def test_exported_file_of_an_unthrottled_site_has_unclipped_load_as_demand(open_station, tmp_path):
    station = open_station(UNTHROTTLED_LOAD)
    station.export(tmp_path / "free.onnx")
    expected_kw, demand_kw = run_exported_file(tmp_path / "free.onnx", UNTHROTTLED_LOAD)
    assert demand_kw == expected_kw
    limit_kw = float(UNTHROTTLED_LOAD.kw[-7 * 288 :].max()) / 1.04
    station.set_site_limit(limit_kw)
    station.export(tmp_path / "limited.onnx")
    load_kw, demand_kw = run_exported_file(tmp_path / "limited.onnx", UNTHROTTLED_LOAD)
    assert demand_kw == pytest.approx(expected_kw) and max(load_kw) == pytest.approx(limit_kw) != max(demand_kw)


def test_export_with_a_highest_power_and_no_end_of_charging_gives_demand(tmp_path):
    rng = np.random.default_rng(0)
    arrivals_s = MONDAY_S + DAY_S * np.arange(DAY_COUNT).repeat(10) + rng.integers(7 * 3600, 8 * 3600, 10 * DAY_COUNT)

    def open_with_export(max_power_kw):
        rows = (f"{arrival_s},{arrival_s + 8 * 3600},22,{max_power_kw}\n" for arrival_s in arrivals_s)
        (tmp_path / "sessions.csv").write_text("Plug in,Unplug,Energy (kWh),Max power (kW)\n" + "".join(rows))
        station = Station(tmp_path / f"state {max_power_kw}", timezone="UTC")
        station.import_load(read_load(tmp_path / "sessions.csv", timezone="UTC"))
        return station

    with open_with_export(11) as station:
        start = START + timedelta(days=1)
        load_kw, demand_kw = (read(start, start + timedelta(days=7)) for read in (station.load_kw, station.demand_kw))
        assert (max(load_kw), max(demand_kw), sum(demand_kw)) == pytest.approx((27.5, 110, sum(load_kw)), rel=0.01)
        assert station.forecast(END).days[1].chance_above(60) > 0.9
        station.export(tmp_path / "site.onnx")
        load = replace(UNTHROTTLED_LOAD, kw=np.array(station.load_kw(START, END, 5), np.float32))
        assert run_exported_file(tmp_path / "site.onnx", load)[1][3] > 60
    with open_with_export(4) as station:  # tapering may explain a mean of 2.75 kW
        assert station.forecast(END).demand is None
