"""A running station reports source problems as warnings, without exposing passwords."""

import logging
from datetime import UTC, datetime, timedelta

from fedgame_coordinator.simulation.demo import find_free_ports
from fedgame_edge import Station
from tests.support.live_fleet import run_plain_mosquitto, wait_until


def list_warnings(station, code="unreadable_source"):
    station.flush()
    return [str(warning) for warning in station.forecast().warnings if warning.code == code]


def test_source_problems_are_reported_until_recovery(mosquitto, tmp_path, caplog):
    caplog.set_level(logging.INFO)
    with run_plain_mosquitto(tmp_path) as (port, publish), Station(tmp_path / "state", timezone="UTC") as station:
        publish("evcc/status", "offline", retain=True)
        login = "user:hun/ter2@127.0.0.1"
        sources = [
            f"evcc://{login}:{port}",
            f"mqtt://{login}:{port}/shed?unit=W",
            f"openwb://{login}:{find_free_ports(1)[0]}",
            f"modbus://{tmp_path}/tty?model=em24",
        ]
        station.configure(sources=sources)
        station.start()

        def has_all_warnings():
            publish("shed", "unavailable")
            return len(list_warnings(station)) == 4

        wait_until(has_all_warnings)
        text = " ".join(list_warnings(station))
        for cause in ("evcc is offline", "readings are being skipped", "cannot reach the broker", "no serial port"):
            assert cause in text.lower()
        publish("evcc/loadpoints/1/chargePower", "7000")
        wait_until(lambda: len(list_warnings(station)) == 3)
        output = text + caplog.text + repr(station.status()) + repr(station.history())
    assert "evcc://127.0.0.1" in output and "hun" not in output and "ter2" not in output


def test_slow_clock_and_current_without_voltage_are_reported(tmp_path):
    now = datetime.now(UTC)
    with Station(tmp_path, timezone="UTC") as station:
        for minutes_ago in (15, 10, 5):
            received = now - timedelta(minutes=minutes_ago)
            values = [{"value": "16", "measurand": "Current.Import"}]
            meter_value = {"timestamp": (received - timedelta(hours=5)).isoformat(), "sampledValue": values}
            station.record_ocpp(
                "Elm", [2, "1", "MeterValues", {"connectorId": 1, "meterValue": [meter_value]}], received
            )
        (clock,) = list_warnings(station, "wrong_clock")
        (current,) = list_warnings(station)
    assert "Elm" in clock and "behind" in clock and "Elm" in current and "230 V" in current
