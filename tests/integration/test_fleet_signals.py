"""Signals and the operator's total, through Mosquitto with TLS and a running coordinator."""

import csv
import http.client
import json
import time
from contextlib import closing
from dataclasses import replace
from datetime import UTC, datetime

import numpy as np
import pytest

from fedgame_coordinator.monitoring.status import read_status
from fedgame_coordinator.simulation.demo import find_free_ports
from fedgame_coordinator.storage.fleet_store import FleetStore
from fedgame_coordinator.storage.signals import FleetSignalStore
from fedgame_edge import InputError, Privacy, Station
from fedgame_edge.federation.channel import MessageChannel
from fedgame_edge.service import scheduler
from fedgame_edge.signals import sources
from fedgame_edge.storage.state_directory import StateDirectory
from fedgame_edge.timeseries.load_series import DAY_S
from fedgame_edge.timeseries.signal_series import HOUR_S, MAX_SIGNAL_BYTES
from tests.support.errors import raises_code
from tests.support.live_fleet import LiveFleet, run_plain_mosquitto, run_rounds, simulate_recent_load, wait_until
from tests.support.signals import generate_prices

TODAY_S = int(time.time()) // DAY_S * DAY_S
PRICE = generate_prices(TODAY_S - 20 * DAY_S, 24)


class HttpFleet(LiveFleet):
    def send_request(self, method, path, body=None, token=None, headers=()):
        with closing(http.client.HTTPConnection("127.0.0.1", self.page_port, timeout=60)) as connection:
            connection.request(method, path, body, {"Authorization": f"Bearer {token}", **dict(headers)})
            response = connection.getresponse()
            return response.status, response.read().decode()

    def read_total(self, *options):
        return json.loads(self.run_command("total", "--json", *options).stdout)[0]["hours"]


@pytest.fixture(scope="module")
def fleet(tmp_path_factory, mosquitto):
    (page_port,) = find_free_ports(1)
    serve = ("--deadline", "0", "--method", "fedavg", "--page", page_port)
    fleet = HttpFleet(tmp_path_factory.mktemp("signals"), "--host", "127.0.0.1", "--listen", "127.0.0.1", serve=serve)
    fleet.page_port = page_port
    fleet.profile.write_text("answer_timeout_s = 30\nquick_rounds = 0\ntraining_origins = 64\n")
    with fleet:
        yield fleet


def format_csv(signal):
    rows = zip(signal.get_times_s().tolist(), signal.values.tolist(), strict=True)
    return "time,price\n" + "".join(
        f"{datetime.fromtimestamp(at, UTC).isoformat()},{value:.2f}\n" for at, value in rows
    )


def read_hourly_signal(directory, name):
    signals = StateDirectory(directory).signals
    return signals.read_hourly_means(signals.read_state(), name, 0, 2**32)


def test_signal_api_requires_its_token_on_loopback_and_enforces_limits(fleet):
    token = fleet.run_command("signal-token").stdout.strip()
    body = format_csv(PRICE)
    assert fleet.send_request("POST", "/signals/wind", body)[0] == 401
    assert fleet.send_request("GET", "/signals")[0] == 401
    assert (
        fleet.send_request("PUT", "/signals/wind", None, token, {"Content-Length": str(MAX_SIGNAL_BYTES + 1)})[0] == 413
    )
    for path, content in [("wind", "no signal"), ("a%20b", body), ("wind?grup=x", body), ("wind?group==1", body)]:
        assert fleet.send_request("POST", f"/signals/{path}", content, token)[0] == 400
    status, response_text = fleet.send_request("PUT", "/signals/wind?group=coast", body, token)
    assert (status, json.loads(response_text)["new_hours"]) == (200, 24 * 24)
    assert "coast" in fleet.send_request("GET", "/signals", token=token)[1]
    assert fleet.send_request("DELETE", "/signals/wind", token=token)[0] == 200
    assert "wind" not in fleet.run_command("signal").stdout

    new_token = fleet.run_command("signal-token", "--new").stdout.strip()
    assert fleet.send_request("GET", "/signals", token=token)[0] == 401
    wait_until(lambda: any(fleet.send_request("GET", "/signals", token=new_token)[0] == 429 for _ in range(50)))


def test_groups_receive_their_signals_and_the_total_includes_only_consenting_sites(fleet):
    for name, sign, options in [("fleet.csv", 1, ()), ("north.csv", -1, ("--group", "north"))]:
        (fleet.root / name).write_text(format_csv(replace(PRICE, values=sign * PRICE.values)))
        fleet.run_command("signal", "price", fleet.root / name, *options)
    north = fleet.enroll_station("north", "--group", "north", load=simulate_recent_load(1, 10))
    south = fleet.enroll_station("south", load=simulate_recent_load(2, 10, "rapid hub"))
    expected = PRICE.compute_means(PRICE.start_s, HOUR_S, 24 * 24)
    for directory, sign in [(north, -1), (south, 1)]:
        run_rounds(directory)
        assert np.allclose(read_hourly_signal(directory, "price").values, sign * expected, atol=0.1)
    assert fleet.read_total() == []
    stations = read_status(FleetStore(fleet.state)).stations  # the exchange that fetched the signal also reported it
    assert [station.signals for station in stations] == [{"price": ("stored", "used")}] * 2

    expected_kw = {}
    for directory in (north, south):
        with Station(directory) as station:
            station.join(share_forecast=True)
            with raises_code("sharing_with_noise", InputError):
                station.join(privacy=Privacy(1))
            station.run(1)
            forecast = station.forecast()
        hour_s = int(time.time()) // HOUR_S * HOUR_S + 12 * HOUR_S
        in_hour = [
            kw for at, kw in zip(forecast.times, forecast.mean_kw, strict=True) if 0 <= at.timestamp() - hour_s < HOUR_S
        ]
        expected_kw[directory] = hour_s, np.mean(in_hour), max(forecast.mean_kw)
    rows = list(csv.DictReader(fleet.send_request("GET", "/total.csv")[1].splitlines()))
    assert {(row["group"], row["stations"]) for row in rows} == {("", "2")}
    hour_s, kw, peak_kw = expected_kw[north]
    served = json.loads(fleet.send_request("GET", "/total.json?group=north")[1])[0]["hours"]
    (served_hour,) = [each for each in served if datetime.fromisoformat(each["time"]).timestamp() == hour_s]
    assert served_hour["mean_kw"] == pytest.approx(kw, abs=0.05 * peak_kw)
    assert datetime.fromisoformat(served[0]["time"]).timestamp() > time.time() - served[0]["oldest_age_s"] - 5

    fleet.run_command("group", "north", "south")
    with Station(south) as station:
        station.join(share_forecast=False, privacy=Privacy(5))
        with raises_code("sharing_with_noise", InputError):
            station.join(share_forecast=True)
        station.run(1)
    assert {each["stations"] for each in fleet.read_total()} == {1}
    assert read_status(FleetStore(fleet.state)).stations[1].signals == {"price": ("stored",)}  # with noise
    regrouped = read_hourly_signal(south, "price").values
    assert np.allclose(regrouped[:480], expected[:480], atol=0.1)
    assert np.allclose(regrouped[-24:], -expected[-24:], atol=0.1)
    with Station(north) as station:
        station.leave()
        assert (station.status().shares_forecast, station.signals()) == (False, [])
    assert fleet.read_total() == []


def test_withdrawn_values_are_not_sent_and_a_late_withdrawal_is_rejected(fleet):
    station_directory, path = fleet.enroll_station("undo", "--group", "undo"), fleet.root / "undo.csv"
    for signal in (PRICE.slice_by_time(TODAY_S, PRICE.end_s), replace(PRICE, values=PRICE.values * 1000)):
        path.write_text(format_csv(signal))
        fleet.run_command("signal", "undo", path, "--group", "undo")
    fleet.run_command("signal", "undo", "--withdraw", "--group", "undo")
    run_rounds(station_directory)
    assert np.allclose(
        read_hourly_signal(station_directory, "undo").values, PRICE.compute_means(TODAY_S, HOUR_S, 4 * 24), atol=0.1
    )
    with pytest.raises(InputError, match="a station has fetched it"):
        FleetSignalStore(FleetStore(fleet.state)).withdraw_publication("undo", "undo")
    fleet.run_command("signal", "undo", "--remove")
    fleet.run_command("revoke", "undo")


def test_signal_warning_changes_reach_the_coordinator_in_the_same_session(fleet):
    directory, path = fleet.enroll_station("prompt", load=simulate_recent_load(1, 10)), fleet.root / "spot.csv"
    for end_s, is_late in [(time.time() - DAY_S, True), (PRICE.end_s, False)]:
        path.write_text(format_csv(PRICE.slice_by_time(PRICE.start_s, int(end_s) // HOUR_S * HOUR_S)))
        fleet.run_command("signal", "spot", path, "--group", "spot")
        assert "price" not in fleet.run_command("group", "spot", "prompt").stdout
        run_rounds(directory)
        assert ("missing_signal" in fleet.read_round_state("prompt").warnings) == is_late
    assert "no values of spot" in fleet.run_command("group", "sopt", "prompt").stdout
    fleet.run_command("signal", "spot", "--remove")
    fleet.run_command("revoke", "prompt")


def test_running_station_syncs_at_its_scheduled_time_and_gets_no_retained_update(fleet, monkeypatch):
    monkeypatch.setattr(scheduler, "POLL_INTERVAL_S", 0.05)
    messages = []
    decode = MessageChannel._decode_message
    monkeypatch.setattr(
        MessageChannel, "_decode_message", lambda self, message: messages.append(message) or decode(self, message)
    )
    real_time = time.time
    sync_time_s = int(real_time()) // 60 * 60 + 13 * HOUR_S
    directory = fleet.enroll_station("timed", "--group", "timed")
    fleet.run_command(
        "exchange-time", time.strftime("%H:%M", time.gmtime(sync_time_s)), "--spread", 0, "--group", "timed"
    )
    with Station(directory) as station:
        station.start()
        wait_until(lambda: station.status().rounds == 1)
        assert station.status().next_exchange.timestamp() == sync_time_s
        monkeypatch.setattr(time, "time", lambda: min(real_time() + 13 * HOUR_S, sync_time_s - 1))
        time.sleep(0.5)
        assert station.status().rounds == 1
        monkeypatch.setattr(time, "time", lambda: sync_time_s)
        wait_until(lambda: station.status().rounds == 2)
    assert messages
    assert not any(message.retained for message in messages)


def test_station_without_a_fleet_reads_signals_from_a_file_and_mqtt(tmp_path, mosquitto, monkeypatch, caplog):
    monkeypatch.setattr(sources, "POLL_INTERVAL_S", 0.05)
    path = tmp_path / "tariff.csv"
    with run_plain_mosquitto(tmp_path) as (port, publish), Station(tmp_path / "state", timezone="UTC") as station:

        def list_end_times_s():
            return [each.known_until and each.known_until.timestamp() for each in station.signals()]

        def list_unreadable_sources():
            return {each.meter for each in station.status().warnings if each.code == "unreadable_source"}

        path.write_text("not a signal")
        rows = [{"time": TODAY_S + hour * HOUR_S, "value": 5.5 * hour} for hour in range(3)]
        publish("sun", json.dumps({"east": rows, "west": rows[:2]}), retain=True)
        station.configure(signals={"tariff": f"file:{path}", "sun": f"mqtt://127.0.0.1:{port}/sun?series=west"})
        station.start()
        wait_until(
            lambda: (
                list_unreadable_sources() == {"signal tariff"} and list_end_times_s() == [None, TODAY_S + 2 * HOUR_S]
            )
        )
        path.write_text(format_csv(PRICE))
        wait_until(lambda: list_end_times_s()[0] == PRICE.end_s and not list_unreadable_sources())
    assert "signal 'sun'" in caplog.text and "skipped" in caplog.text
