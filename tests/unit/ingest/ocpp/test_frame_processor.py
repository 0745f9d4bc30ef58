"""OCPP frames with common faults give the right load, both from a log file and through the SDK."""

import json
import random
import re
from datetime import UTC, datetime, timedelta
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedgame_edge import InputError, Station
from fedgame_edge.ingest.meter_file import read_meter_file
from fedgame_edge.ingest.ocpp.frame_processor import process_frame
from fedgame_edge.ingest.ocpp.messages import filter_frame
from fedgame_edge.ingest.tabular.read_options import ReadOptions
from fedgame_edge.schema.checkpoints import OcppCheckpoint
from fedgame_edge.util import serialization
from tests.support.restart import restart_station

CASE_DIRECTORY = Path(__file__).parents[3] / "data/ocpp_cases"
EXPECTED = json.loads((CASE_DIRECTORY / "expected.json").read_text())
T0 = datetime(2026, 3, 2, 8, tzinfo=UTC)


def read_case(name):
    return [json.loads(line) for line in (CASE_DIRECTORY / f"{name}.jsonl").read_text().splitlines()]


def find_card_ids(log):
    return re.findall(r'"id(?:Tag|Token)": "([^"]+)"', json.dumps(log))


def test_cases_contain_card_ids():
    assert sum(bool(find_card_ids(read_case(name))) for name in EXPECTED) > len(EXPECTED) / 2


def record_with_sdk(directory, log, day, restart=False):
    """Return the five-minute load in kW of two days from `day`."""
    station = Station(directory)
    for entry in log:
        station.record_ocpp(entry["charger"], entry["frame"], datetime.fromisoformat(entry["received"]))
        if restart:
            station.close()
            station = Station(directory)
    restart_station(station)
    return np.array(station.load_kw(day, day + timedelta(days=2), 5), float)


def convert_log_file(directory, log, day):
    (directory / "log.jsonl").write_text("\n".join(map(json.dumps, log)))
    loads = read_meter_file(directory / "log.jsonl", ReadOptions()).to_fleet_series(300).values()
    return np.nansum(
        [load.slice_by_time(int(day.timestamp()), int(day.timestamp()) + 2 * 86_400).kw for load in loads], 0
    )


@pytest.mark.parametrize("name", EXPECTED)
def test_case_has_expected_energy_from_file_and_sdk(tmp_path, name):
    case, log = EXPECTED[name], read_case(name)
    first, last = (datetime.fromisoformat(case[key]) for key in ("from", "to"))
    day = first.replace(hour=0, minute=0)
    inside = slice((first - day) // timedelta(minutes=5), -((day - last) // timedelta(minutes=5)))
    filtered = [entry | {"frame": filter_frame(entry["frame"])} for entry in log]
    from_file = convert_log_file(tmp_path, log, day)
    for load_kw in (
        from_file,
        record_with_sdk(tmp_path / "a", log, day),
        record_with_sdk(tmp_path / "b", filtered, day, restart=True),
    ):
        assert np.nansum(load_kw) / 12 == pytest.approx(case["kwh"], rel=case["tolerance"])
        assert load_kw[inside].sum() / 12 == pytest.approx(case["kwh"], rel=case["tolerance"])
        np.testing.assert_allclose(np.nan_to_num(load_kw), from_file, atol=0.02)
    stored = json.dumps(filtered).encode() + (tmp_path / "a/station.db").read_bytes()
    assert not any(card.encode() in stored for card in find_card_ids(log))


def test_load_follows_the_meter_values(tmp_path):
    load_kw = convert_log_file(tmp_path, read_case("multiplier-replay-201"), datetime(2026, 3, 28, 14, tzinfo=UTC))
    assert load_kw[0] == pytest.approx(61.2, rel=0.01) and load_kw[11] < load_kw[5] < load_kw[0]


def build_call(minute, action, received=None, **payload):
    if action != "Heartbeat":
        payload.setdefault("timestamp", (T0 + timedelta(minutes=minute)).isoformat())
    received_at = T0 + timedelta(minutes=minute if received is None else received)
    return {"received": received_at.isoformat(), "charger": "A", "frame": [2, f"{action}{minute}", action, payload]}


def build_meter_values(minute, *values, received=None, connector=1, shift_h=0):
    group = {"timestamp": (T0 + timedelta(minutes=minute, hours=shift_h)).isoformat(), "sampledValue": list(values)}
    return build_call(minute, "MeterValues", received, connectorId=connector, meterValue=[group])


def build_session(samples, start_wh=500_000, stop_wh=506_000, start=0, **options):
    """Return a session of 6 kWh in one hour: 4 kWh in its first half, and 2 kWh in its second."""
    stop = build_call(start + 60, "StopTransaction", transactionId=7, meterStop=stop_wh, **options)
    return [build_call(start, "StartTransaction", connectorId=1, meterStart=start_wh), *samples, stop]


POWER, INTERVAL = {"measurand": "Power.Active.Import"}, {"measurand": "Energy.Active.Import.Interval"}
FAULTY_LOGS = {
    "a number for a string": build_session([build_meter_values(30, {"value": 504_000})]),
    "kWh with no unit": build_session([build_meter_values(30, {"value": "504.0"})]),
    "Wh labeled as kWh": build_session([build_meter_values(30, {"value": "504000", "unit": "kWh"})]),
    "by phase": build_session(
        [build_meter_values(30, *({"value": 168_000, "phase": phase} for phase in ("L1", "L2-N", "L3", "N")))]
    ),
    "phases and a total": build_session([build_meter_values(30, {"value": 1, "phase": "L1"}, {"value": 504_000})]),
    "signed data beside the value": build_session(
        [build_meter_values(30, {"value": "OCMF|{}", "format": "SignedData"}, {"value": 504_000})]
    ),
    "only power": build_session(
        [build_meter_values(m, POWER | {"value": 8000 if m < 30 else 4000}) for m in range(0, 60, 10)]
    ),
    "only interval energy": build_session(
        [build_meter_values(30, INTERVAL | {"value": 4000}), build_meter_values(60, INTERVAL | {"value": 2000})]
    ),
    "all from zero": build_session([build_meter_values(30, {"value": 4000})], 0, 6000),
    "a stop from zero": build_session([build_meter_values(30, {"value": 4000})], stop_wh=6000),
    "a spike": build_session(
        [
            build_meter_values(15, {"value": 502_000}),
            build_meter_values(20, {"value": 4_294_967_295}),
            build_meter_values(30, {"value": 504_000}),
        ]
    ),
    "a long dip": build_session(
        [*(build_meter_values(m, {"value": 0}) for m in (10, 15, 20)), build_meter_values(30, {"value": 504_000})]
    ),
    "a clock ahead": build_session([build_meter_values(30, {"value": 504_000}, shift_h=2)]),
    "after the stop": [*build_session([]), build_meter_values(30, {"value": 504_000}, received=90)],
    "everything twice": build_session([build_meter_values(30, {"value": 504_000})]) * 2,
}


@pytest.mark.parametrize("name", FAULTY_LOGS)
def test_faulty_log_gives_expected_load(tmp_path, name):
    for load_kw in (
        convert_log_file(tmp_path, FAULTY_LOGS[name], T0),
        record_with_sdk(tmp_path / "a", FAULTY_LOGS[name], T0, True),
    ):
        np.testing.assert_allclose(load_kw[:12], [8] * 6 + [4] * 6, rtol=1e-3)
        assert np.nansum(load_kw[12:]) == 0


def test_register_reset_between_adjacent_sessions(tmp_path):
    log = build_session([], 0, 6000) + build_session([], 0, 9000, start=60)
    np.testing.assert_allclose(record_with_sdk(tmp_path, log, T0)[:24], [6] * 12 + [9] * 12, rtol=1e-3)


def test_idle_charger_is_zero_and_offline_charger_is_missing(tmp_path):
    load_kw = record_with_sdk(
        tmp_path, build_session([]) + [build_call(minute, "Heartbeat") for minute in range(90, 600, 30)], T0
    )
    assert not load_kw[12:120].any() and np.isnan(load_kw[130:]).all()


@given(st.sampled_from(list(EXPECTED)), st.integers(0, 10**6))
def test_corrupt_frames_are_rejected_or_give_finite_readings(name, seed):
    rng, checkpoint = random.Random(seed), OcppCheckpoint()

    def corrupt_value(value):
        if rng.random() < 0.03:
            return rng.choice([None, [], {}, "", "x", -1, 1e308, 10**400, True, [[]], "NaN"])
        if isinstance(value, dict):
            return {key: corrupt_value(item) for key, item in value.items()}
        return list(map(corrupt_value, value)) if isinstance(value, list) else value

    for entry in read_case(name):
        try:
            readings = process_frame(
                checkpoint, "A", corrupt_value(entry["frame"]), datetime.fromisoformat(entry["received"]).timestamp()
            ).readings
        except InputError:
            continue
        assert all(np.isfinite(reading.value) for reading in readings)
    assert serialization.unpack_record(OcppCheckpoint, serialization.pack_record(checkpoint)) == checkpoint
