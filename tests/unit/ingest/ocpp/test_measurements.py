"""Registers whose samples have no `context`, so that no value is labelled as a session's opening value."""

import json
from collections import Counter
from datetime import UTC, datetime, timedelta

import pytest

from fedgame_edge import Station
from fedgame_edge.ingest.ocpp.log_reader import read_ocpp_log
from fedgame_edge.ingest.tabular.time_zones import WallClock

START = datetime(2026, 3, 2, 8, tzinfo=UTC)
ENERGIES_KWH = [20, 5, 30, 30, 8, 40]


def build_frames(energies_kwh, sample_minutes, version="2.0.1", lifetime_kwh=None):
    """Yield the time and frame of each message of one-hour sessions that start two hours apart."""
    for index, energy_kwh in enumerate(energies_kwh):
        opening_kwh = 0 if lifetime_kwh is None else lifetime_kwh + sum(energies_kwh[:index])
        for minute in sorted({0, *sample_minutes, 60}):
            time = START + timedelta(hours=2 * index, minutes=minute)
            register_wh = 1000 * (opening_kwh + energy_kwh * minute / 60)
            payload = {"timestamp": time.isoformat()}
            if minute in sample_minutes:
                payload["meterValue"] = [payload | {"sampledValue": [{"value": register_wh}]}]
            if version == "1.6":
                action, fields = {
                    0: ("StartTransaction", {"meterStart": register_wh}),
                    60: ("StopTransaction", {"meterStop": register_wh}),
                }.get(minute, ("MeterValues", {}))
                payload |= {"connectorId": 1, **fields}
            else:
                action, event_type = "TransactionEvent", {0: "Started", 60: "Ended"}.get(minute, "Updated")
                payload |= {"eventType": event_type, "evse": {"id": 1}, "transactionInfo": {"transactionId": index}}
            yield time, [2, f"{index}-{minute}", action, payload]


def record_frames(directory, frames):
    """Return each session's energy in kWh, and the causes of the source warnings."""
    with Station(directory) as station:
        for time, frame in frames:
            station.record_ocpp("A", frame, time)
        station.flush()
        load_kw = station.load_kw(START, START + timedelta(hours=12), 120)
        return [2 * kw for kw in load_kw], [each.cause for each in station.forecast(time).warnings if each.meter]


@pytest.mark.parametrize(
    ("version", "lifetime_kwh", "sample_minutes"),
    [
        *(("2.0.1", lifetime_kwh, (0, 60)) for lifetime_kwh in (None, 0, 500)),
        ("2.0.1", None, (0, 15, 30, 45, 60)),
        ("1.6", None, (15, 30, 45)),
    ],
)
def test_each_session_has_its_energy(tmp_path, version, lifetime_kwh, sample_minutes):
    frames = build_frames(ENERGIES_KWH, sample_minutes, version, lifetime_kwh)
    assert record_frames(tmp_path, frames) == (pytest.approx(ENERGIES_KWH, abs=0.01), [])


def test_register_reset_makes_later_sessions_count_from_zero(tmp_path):
    energies_kwh, _ = record_frames(tmp_path, build_frames(ENERGIES_KWH, (60,)))
    assert energies_kwh[1:] == pytest.approx(ENERGIES_KWH[1:], abs=0.01)


@pytest.mark.parametrize(("lifetime_kwh", "warning_count"), [(None, 6), (5000, 0)])
def test_ambiguous_register_is_reported(lifetime_kwh, warning_count):
    frames = build_frames([10, 12, 14, 16, 18, 20], (60,), lifetime_kwh=lifetime_kwh)
    lines = (json.dumps({"received": time.isoformat(), "charger": "A", "frame": frame}) for time, frame in frames)
    skipped = Counter()
    list(read_ocpp_log(lines, skipped, WallClock(None)))
    assert sum(count for reason, count in skipped.items() if "no opening value" in reason) == warning_count
