"""Charger behavior over several days: connector states, clock errors, register faults and export."""

import json
import random
from collections import Counter
from datetime import UTC, datetime, timedelta
from pathlib import Path
from zoneinfo import ZoneInfo

import numpy as np
import pytest

from fedgame_edge import Station
from fedgame_edge.ingest.ocpp.frame_processor import process_frame
from fedgame_edge.ingest.ocpp.log_reader import is_ocpp_line, parse_log_line, read_ocpp_log
from fedgame_edge.ingest.ocpp.messages import filter_frame
from fedgame_edge.ingest.tabular.time_zones import WallClock
from fedgame_edge.schema.checkpoints import OcppCheckpoint
from fedgame_edge.service.dependency_wiring import StationComponents
from fedgame_edge.storage.state_directory import StateDirectory
from fedgame_edge.timeseries.meters.readings import ReadingKind
from fedgame_edge.timeseries.resampling import Slots
from fedgame_edge.util import serialization

LIVE_CASE_DIRECTORY = Path(__file__).parents[3] / "data/ocpp_live_cases"
LOG_DIRECTORY = Path(__file__).parents[3] / "data/ocpp_logs"
LIVE_EXPECTED = json.loads((LIVE_CASE_DIRECTORY / "expected.json").read_text())
LOG_EXPECTED = json.loads((LOG_DIRECTORY / "expected.json").read_text())
T0 = datetime(2026, 3, 2, 8, tzinfo=UTC)


def record_hourly_kw(directory, log, hours, start=T0):
    """Record the filtered frames through the SDK, with a restart halfway. Return the hourly load in kW."""
    for half in (log[: len(log) // 2], log[len(log) // 2 :]):
        with Station(directory) as station:
            for entry in half:
                received = datetime.fromisoformat(entry["received"])
                station.record_ocpp(entry["charger"], filter_frame(entry["frame"]), received)
    with Station(directory) as station:
        return np.array(station.load_kw(start, start + timedelta(hours=hours), 5), float).reshape(hours, 12).mean(1)


def read_log_kw(lines, hours, start=T0, zone=None):
    start_s = int(start.timestamp())
    chargers = read_ocpp_log(lines, Counter(), WallClock(zone))
    return sum(Slots.from_spans(log.load, start_s, start_s + 3600 * hours).kwh for _, log in chargers) * 12


def assert_hourly_kw(directory, log, expected):
    from_file = read_log_kw(map(json.dumps, log), len(expected)).reshape(-1, 12).mean(1)
    np.testing.assert_allclose(from_file, expected, atol=0.03)
    np.testing.assert_allclose(record_hourly_kw(directory, log, len(expected)), expected, atol=0.03)


@pytest.mark.parametrize("name", LIVE_EXPECTED)
def test_live_case_has_its_energy_and_no_gap(tmp_path, name):
    case = LIVE_EXPECTED[name]
    log = [json.loads(line) for line in (LIVE_CASE_DIRECTORY / f"{name}.jsonl").read_text().splitlines()]
    hourly_kw = record_hourly_kw(tmp_path, log, case["hours"], datetime.fromisoformat(case["from"]))
    assert hourly_kw.sum() == pytest.approx(case["kwh"], rel=0.005)
    end_s = datetime.fromisoformat(case["from"]).timestamp() + 3600 * case["hours"]
    assert {warning.code for warning in StationComponents(StateDirectory(tmp_path)).health.list_warnings(end_s)} == {
        "short_history"
    }


@pytest.mark.parametrize("name", LOG_EXPECTED)
def test_log_has_expected_energy_and_time_range(name):
    case = LOG_EXPECTED[name]
    first, last = (datetime.fromisoformat(case[key]) for key in ("from", "to"))
    lines = (LOG_DIRECTORY / name).read_text().splitlines()
    assert is_ocpp_line(lines[0])
    hourly_kw = read_log_kw(lines, 24, first - timedelta(hours=8), ZoneInfo(case["options"][1]))
    loaded = np.flatnonzero(hourly_kw.reshape(-1, 12).sum(1) > 0.1)
    assert hourly_kw.sum() / 12 == pytest.approx(case["kwh"], rel=0.005)
    assert (loaded[0], loaded[-1]) == (8, 8 + (last - first) // timedelta(hours=1))


def test_text_log_keeps_charger_frames_and_resolves_repeated_hour():
    clock = WallClock(ZoneInfo("Europe/Berlin"))
    start = "2026-10-25 02:30:00,100 INFO (MainThread) [ocpp] A:"
    assert parse_log_line("2026-10-25 02:30:00 WARNING (MainThread) [homeassistant] other news", clock) is None
    assert parse_log_line(f'{start} send [2,"1","GetConfiguration",{{}}]', clock) is None
    for hour in (0, 1):
        sent = datetime(2026, 10, 25, hour, 30, tzinfo=UTC)
        frame = [2, "1", "StatusNotification", {"timestamp": sent.isoformat()}]
        entry = parse_log_line(f"\x1b[32m{start} receive message {json.dumps(frame)}\x1b[0m", clock)
        assert entry == ("A", frame, pytest.approx(sent.timestamp() + 0.1, abs=0.01))


def format_time(minute):
    return (T0 + timedelta(minutes=minute)).isoformat()


def build_call(minute, action, **payload):
    if action != "Heartbeat":
        payload["timestamp"] = format_time(minute)
    return {"received": format_time(minute), "charger": "A", "frame": [2, f"{action}{minute}", action, payload]}


def build_meter_value(minute, *values):
    return [{"timestamp": format_time(minute), "sampledValue": list(values)}]


def build_meter_values(minute, *values):
    entry = build_call(minute, "MeterValues", connectorId=1, meterValue=build_meter_value(minute, *values))
    del entry["frame"][3]["timestamp"]
    return entry


def build_status(minute, state):
    return build_call(minute, "StatusNotification", connectorId=1, status=state)


def build_sample(number, measurand="Energy.Active.Import.Register", **details):
    return {"value": number, "measurand": measurand, **details}


def build_power(watts, **details):
    return build_sample(watts, "Power.Active.Import", **details)


def build_session(start, values=lambda wh: [build_sample(wh)], start_wh=500_000, stop_wh=None, interval_min=5):
    """Return a session of one hour at 6 kW. `values` maps the true register in Wh to a message's samples."""
    samples = [
        build_meter_values(start + m, *values(start_wh + 100 * m)) for m in range(interval_min, 60, interval_min)
    ]
    stop_wh = start_wh + 6000 if stop_wh is None else stop_wh
    return [
        build_call(start, "StartTransaction", connectorId=1, meterStart=start_wh),
        *samples,
        build_call(start + 60, "StopTransaction", transactionId=7, meterStop=stop_wh),
    ]


def build_heartbeats(first, last, interval_min=5):
    return [build_call(minute, "Heartbeat") for minute in range(first, last + 1, interval_min)]


def build_event(minute, event_type, *values, transaction="t", state=None, **payload):
    info = {"transactionId": transaction} | ({"chargingState": state} if state else {})
    meter_value = build_meter_value(minute, *values) if values else []
    return build_call(
        minute, "TransactionEvent", eventType=event_type, transactionInfo=info, meterValue=meter_value, **payload
    )


def merge_logs(*logs):
    return sorted((entry for log in logs for entry in log), key=lambda entry: entry["received"])


def delay_receipt(log, delay_min):
    """Simulate a charger clock that is `delay_min` behind, with a few seconds of jitter in the receive times."""
    shift = timedelta(minutes=delay_min)
    return [
        entry | {"received": (datetime.fromisoformat(entry["received"]) + shift + timedelta(seconds=n % 3)).isoformat()}
        for n, entry in enumerate(log)
    ]


def send_as_backlog(log, until_minute):
    return [entry | {"received": format_time(until_minute + n / 60)} for n, entry in enumerate(log)]


def get_clock_errors_h(log):
    checkpoint = OcppCheckpoint()
    results = (
        process_frame(checkpoint, "A", each["frame"], datetime.fromisoformat(each["received"]).timestamp())
        for each in log
    )
    readings = [reading for result in results for reading in result.readings]
    return {round(each.value / 3600, 1) for each in readings if each.kind == ReadingKind.CLOCK_ERROR_S}


SECOND_SESSION = {"start_wh": 506_000}
CLOCK_CASES = {
    "five hours behind": (delay_receipt(build_session(-300), 300), [6], {-5}),
    "behind, with only a start and a stop": (delay_receipt(build_session(-300, interval_min=60), 300), [6], {-5}),
    "ten days ahead": (delay_receipt(build_session(14_400), -14_400), [6], {240}),
    "falls behind while idle": (
        build_session(0) + build_heartbeats(65, 115) + delay_receipt(build_session(-180, **SECOND_SESSION), 300),
        [6, 0, 6],
        {-5},
    ),
    "falls behind in a session": (build_session(0)[:6] + delay_receipt(build_session(-300)[6:], 300), [6], {-5}),
    "is corrected": (delay_receipt(build_session(-300), 300) + build_session(120, **SECOND_SESSION), [6, 0, 6], {-5}),
    "is corrected by a reboot": (
        delay_receipt(build_session(300), -300) + build_session(480, **SECOND_SESSION),
        [6, *[0] * 7, 6],
        {5},
    ),
    "a backlog as old as the clock is ahead": (
        delay_receipt(build_session(300), -300) + send_as_backlog(build_session(420, **SECOND_SESSION), 420),
        [6, 0, 6, 0],
        {5},
    ),
    "a heartbeat, and then the backlog of a session that continues": (
        [
            *build_session(0),
            *build_heartbeats(150, 150),
            *send_as_backlog(build_session(120, **SECOND_SESSION)[:6], 150),
            *build_session(120, **SECOND_SESSION)[6:],
        ],
        [6, 0, 6],
        set(),
    ),
    "a backlog, as the first messages": (send_as_backlog(build_session(0), 360), [6, 0, 0], set()),
    "a backlog after a live status": (
        [build_status(-5, "Available"), build_status(359, "Available"), *send_as_backlog(build_session(0), 360)],
        [6, 0],
        set(),
    ),
    "two backlogs, equally late": (
        send_as_backlog(build_session(0), 300) + send_as_backlog(build_session(360, **SECOND_SESSION), 660),
        [6, 0, 0, 0, 0, 0, 6],
        set(),
    ),
    "one queued stop": (build_session(0)[:-1] + send_as_backlog(build_session(0)[-1:], 360), [6, 0], set()),
    "a backlog from a clock that is behind": (
        delay_receipt(build_session(-300), 300) + send_as_backlog(build_session(-180, **SECOND_SESSION), 400),
        [6, 0, 6, 0],
        {-5},
    ),
}


@pytest.mark.parametrize("name", CLOCK_CASES)
def test_clock_error_is_corrected_and_backlog_is_accepted(tmp_path, name):
    log, hourly_kw, errors_h = CLOCK_CASES[name]
    assert_hourly_kw(tmp_path, log, hourly_kw)
    assert get_clock_errors_h(log) == errors_h


def build_current(number, **details):
    return build_sample(number, "Current.Import", unit="A", **details)


def build_zero_register_log(values):
    return build_session(0, lambda _: [build_sample(0), *values], 0, 0) + build_session(
        120, lambda _: [build_sample(0), *values], 0, 0
    )


def build_inlet_values(minute):
    return build_meter_values(
        minute, build_sample(9_000_000 + 333 * minute, location="Inlet"), build_power(20_000, location="Inlet")
    )


def build_export_session(values):
    samples = [build_event(minute, "Updated", *values(minute)) for minute in range(5, 60, 5)]
    return [build_event(0, "Started", *values(0), evse={"id": 1}), *samples, build_event(60, "Ended", *values(60))]


def build_availability(minute, state, plug=1):
    component = {"name": "Connector", "evse": {"id": 1, "connectorId": plug}}
    report = {"timestamp": format_time(minute), "actualValue": state, "component": component}
    return build_call(minute, "NotifyEvent", eventData=[report | {"variable": {"name": "AvailabilityState"}}])


PHASES = ("L1", "L2", "L3")
CHARGER_CASES = {
    "the building's meter is upstream": (
        build_export_session(
            lambda m: [
                build_sample(900 * m, location="Upstream"),
                build_power(54_000, location="Upstream"),
                build_power(6000),
            ]
        ),
        [6],
    ),
    "current by phase, and a register of 0": (
        build_zero_register_log([build_current(10, phase=phase) for phase in PHASES]),
        [6.9, 0, 6.9],
    ),
    "current with its voltage": (
        build_zero_register_log([build_current(125), build_sample(400, "Voltage"), build_power(0)]),
        [50, 0, 50],
    ),
    "current beside a working register": (build_session(0, lambda wh: [build_sample(wh), build_current(32)]), [6]),
    "power, and a register of 0": (build_zero_register_log([build_power(6000)]), [6, 0, 6]),
    "watts labeled as kW beside a true register": (
        build_session(0, lambda wh: [build_sample(wh), build_power(6000, unit="kW")]),
        [6],
    ),
    "a coarse register beside power": (
        build_session(0, lambda wh: [build_sample(wh // 1000 * 1000), build_power(6000)], interval_min=1),
        [6],
    ),
    "the car is full just after a sample": (
        build_session(
            0,
            lambda wh: [build_sample(min(wh, 503_000)), build_power(6000 if wh <= 503_000 else 0)],
            stop_wh=503_000,
            interval_min=15,
        ),
        [3],
    ),
    "inlet values only": (build_session(0, lambda wh: [build_sample(wh, location="Inlet")]), [6]),
    "an export register": (
        build_export_session(
            lambda m: [build_sample(500_000), build_sample(70_000 + 100 * m, "Energy.Active.Export.Register")]
        ),
        [-6],
    ),
    "export power": (build_export_session(lambda _: [build_power(0), build_sample(6000, "Power.Active.Export")]), [-6]),
    "export power beside a constant import register": (
        build_export_session(lambda _: [build_sample(500_000), build_sample(6000, "Power.Active.Export")]),
        [-6],
    ),
    "export intervals": (
        build_export_session(lambda m: [build_sample(500, "Energy.Active.Export.Interval")] if m else []),
        [-6],
    ),
    "statuses show when a session without samples charged": (
        [
            build_call(0, "StartTransaction", connectorId=1, meterStart=500_000),
            *[
                build_status(2, "SuspendedEVSE"),
                *build_heartbeats(5, 55),
                build_status(60, "Charging"),
                build_status(120, "SuspendedEV"),
            ],
            build_call(180, "StopTransaction", transactionId=7, meterStop=506_200),
        ],
        [0.2, 6, 0],
    ),
    "the last power is repeated after the car is full": (
        [
            *build_session(0, lambda wh: [build_sample(wh), build_power(6000)])[:-1],
            build_meter_values(60, build_sample(506_000), build_power(6000)),
            build_status(60, "SuspendedEV"),
            *(build_meter_values(minute, build_sample(506_000), build_power(6000)) for minute in range(65, 125, 5)),
        ],
        [6, 0],
    ),
    "2.1 reports its status as an event": (
        [build_availability(0, "Available"), *build_heartbeats(60, 180, 60)],
        [0, 0, 0],
    ),
    "an EVSE's other plug is unavailable while one charges": (
        [
            build_event(0, "Started", build_sample(0), evse={"id": 1, "connectorId": 1}),
            build_availability(5, "Unavailable", plug=2),
            build_event(120, "Ended", build_sample(12_000)),
        ],
        [6, 6],
    ),
    "a card is shown and withdrawn while another car charges": (
        [
            build_event(0, "Started", build_sample(0), evse={"id": 1}),
            build_event(10, "Started", transaction="card"),
            build_event(12, "Ended", transaction="card"),
            build_event(120, "Ended", build_sample(12_000)),
        ],
        [6, 6],
    ),
    "only heartbeats": (build_heartbeats(0, 120), [0, 0]),
}


@pytest.mark.parametrize("name", CHARGER_CASES)
def test_charger_case_gives_expected_load(tmp_path, name):
    assert_hourly_kw(tmp_path, *CHARGER_CASES[name])


@pytest.mark.parametrize("first_minute", [1, 7])
def test_separate_inlet_messages_do_not_distort_load(first_minute):
    log = merge_logs(
        build_session(0, lambda wh: [build_sample(wh), build_power(6000)]),
        map(build_inlet_values, range(first_minute, 60, 5)),
    )
    np.testing.assert_allclose(read_log_kw(map(json.dumps, log), 1), 6, rtol=1e-3)


def test_charger_without_heartbeats_adds_to_site_meter(tmp_path):
    """40 kW from 08:00 to 17:00 and 2 kW otherwise, and on two days of four the charger's 22 kWh."""
    with Station(tmp_path) as station:
        for minute in range(0, 4 * 1440, 15):
            station.record(40 if minute % 1440 < 540 else 2, T0 + timedelta(minutes=minute))
    charge = [build_session(day * 1440, lambda wh: [], 22_000 * n, 22_000 * (n + 1)) for n, day in enumerate((0, 3))]
    daily_kwh = record_hourly_kw(tmp_path, merge_logs(*charge), 96).reshape(4, 24).sum(1)
    np.testing.assert_allclose(daily_kwh, [412, 390, 390, 412], rtol=1e-3)


def test_checkpoint_of_release_0_1_resumes_open_session():
    open_session = {
        "start_s": T0.timestamp(),
        "start_kwh": 500.0,
        "is_open": True,
        "ids": ["7"],
        "from_zero": ["sample.periodic"],
    }
    connectors = {"2": {"sessions": [open_session], "last_kwh": 503.0, "idle_noted_s": 0}}
    charger = {
        "connectors": connectors,
        "clock_error_s": None,
        "booted_s": 0,
        "heartbeat_s": 7200,
        "last_heartbeat_s": 0,
    }
    checkpoint = serialization.build_record(OcppCheckpoint, {"chargers": {"A": charger}})
    stop = build_call(
        60,
        "StopTransaction",
        transactionId=7,
        meterStop=506_000,
        transactionData=build_meter_value(45, build_sample(4500)),
    )
    readings = process_frame(checkpoint, "A", stop["frame"], T0.timestamp() + 3600).readings
    registers = [(each.meter, each.value) for each in readings if each.kind == ReadingKind.REGISTER_KWH]
    assert registers == [("A/2", 504.5), ("A/2", 506)]


def generate_random_day(rng, is_ocpp2):
    """Return the log of one day's sessions on one connector, and each minute's load in kW."""
    load_kw, log, wh, minute = np.zeros(1440), [], 500_000, 0
    interval_min, reports_power, reports_status = rng.choice([1, 5, 15]), rng.random() < 0.5, rng.random() < 0.7
    while (minute := minute + rng.randrange(15, 240, 15)) < 1100:
        kw, length, parked_min = rng.choice([3.6, 12, 48, 150]), rng.randrange(30, 150, 15), rng.choice([0, 60])
        load_kw[minute : minute + length] = kw
        name, end = f"t{minute}", minute + length + parked_min
        if is_ocpp2:
            log.append(
                build_event(
                    minute, "Started", build_sample(wh, context="Transaction.Begin"), transaction=name, evse={"id": 1}
                )
            )
        else:
            log.append(build_call(minute, "StartTransaction", connectorId=1, meterStart=wh))
        for step in range(interval_min, length + 1, interval_min):
            values = [
                build_sample(wh + round(kw * step * 1000 / 60)),
                *[build_power(1000 * kw * (step < length))] * reports_power,
            ]
            log.append(
                build_event(minute + step, "Updated", *values, transaction=name)
                if is_ocpp2
                else build_meter_values(minute + step, *values)
            )
        wh += round(kw * length * 1000 / 60)
        if parked_min and reports_status:
            full = minute + length
            log.append(
                build_event(full, "Updated", transaction=name, state="SuspendedEV")
                if is_ocpp2
                else build_status(full, "SuspendedEV")
            )
        if is_ocpp2:
            log.append(build_event(end, "Ended", build_sample(wh, context="Transaction.End"), transaction=name))
        else:
            log.append(build_call(end, "StopTransaction", transactionId=minute, meterStop=wh))
        log += [build_status(end, "Available")] * reports_status
        minute = end
    return merge_logs(log, build_heartbeats(0, 1440, rng.choice([5, 60, 720]))), load_kw


@pytest.mark.parametrize("seed", range(40))
def test_load_is_recovered_despite_outage_and_clock_error(seed):
    rng = random.Random(seed)
    log, load_kw = generate_random_day(rng, is_ocpp2=seed % 2)
    # A live message precedes the outage. Otherwise the backlog's true times could not be known.
    outage_start = rng.randrange(400, 900)
    outage_end = outage_start + rng.choice([0, 45, 300])
    offline = [entry for entry in log if format_time(outage_start) < entry["received"] <= format_time(outage_end)]
    backlog = send_as_backlog([entry for entry in offline if entry["frame"][2] != "Heartbeat"], outage_end)
    log = merge_logs(
        [entry for entry in log if entry not in offline],
        [each | {"received": format_time(outage_end + 0.5)} for each in backlog],
    )
    shift_min = rng.choice([0, 0, 60, 300, -300, 100_000])
    start = T0 + timedelta(minutes=shift_min)
    read_kw = read_log_kw(map(json.dumps, delay_receipt(log, shift_min)), 24, start)
    relative_error = np.abs(read_kw - load_kw.reshape(-1, 5).mean(1)).sum() / load_kw.sum() * 5
    assert read_kw.sum() * 5 == pytest.approx(load_kw.sum(), rel=0.002) and relative_error < 0.02


@pytest.mark.parametrize("lifetime_wh", [40_000, 420_000, 8_765_000])
def test_sessions_that_open_at_a_false_zero_keep_their_energy(tmp_path, lifetime_wh):
    log = build_session(0, start_wh=lifetime_wh)
    for number in (1, 2):
        start, *rest = build_session(120 * number, start_wh=lifetime_wh + 6000 * number)
        start["frame"][3]["meterStart"] = 0
        log += [start, *rest]
    assert_hourly_kw(tmp_path, log, [6, 0, 6, 0, 6])


def test_per_session_register_is_not_a_false_zero(tmp_path):
    log = build_session(0, start_wh=0) + build_session(120, start_wh=0, stop_wh=9000, interval_min=60)
    assert_hourly_kw(tmp_path, log, [6, 0, 9])


@pytest.mark.parametrize("reads_zero_when_idle", [False, True])
@pytest.mark.parametrize("sample_minutes", [1, 15, 60])
@pytest.mark.parametrize("powers_kw", [(3.6, 11, 22), (11, 11, 11), (3.6, 50, 3.6)])
def test_per_session_register_keeps_a_short_session_before_a_longer_one(
    tmp_path, powers_kw, sample_minutes, reads_zero_when_idle
):
    log = []
    for start, length, power_kw in zip((0, 60, 120), (3, 30, 60), powers_kw, strict=True):
        log.append(build_call(start, "StartTransaction", connectorId=1, meterStart=0))
        for minute in range(sample_minutes, length, sample_minutes):
            log.append(build_meter_values(start + minute, build_sample(round(power_kw * minute * 1000 / 60))))
        log.append(
            build_call(
                start + length, "StopTransaction", transactionId=7, meterStop=round(power_kw * length * 1000 / 60)
            )
        )
        if reads_zero_when_idle and length < 60:
            log.append(build_meter_values(start + 45, build_sample(0)))
    assert_hourly_kw(tmp_path, log, [powers_kw[0] / 20, powers_kw[1] / 2, powers_kw[2]])


def test_register_between_two_false_zeros_causes_no_spike(tmp_path):
    log = [build_meter_values(m, build_sample(0 if m in (0, 150) else 700_000 + 100 * m)) for m in range(0, 241, 5)]
    assert_hourly_kw(tmp_path, log, [6, 6, 6, 6])


FALSE_ZEROS = {  # by the minute of the second session, and of the idle time after it
    "at its start": lambda minute: minute == 0,
    "at its start and its first samples": lambda minute: 0 <= minute <= 15,
    "for most of it": lambda minute: 0 < minute < 50,
    "whenever it is idle": lambda minute: minute % 120 > 60,
    "at every start but the first": lambda minute: minute in (0, 120),
    "from the idle time before it": lambda minute: -60 < minute <= 0,
}


@pytest.mark.parametrize("lifetime_wh", [0, 24_000])
@pytest.mark.parametrize("fault", FALSE_ZEROS)
def test_low_register_that_reads_a_false_zero_adds_no_energy(tmp_path, fault, lifetime_wh):
    def get_reported_wh(minute):
        true_wh = lifetime_wh + 100 * (minute // 120 * 60 + min(minute % 120, 60))
        return 0 if FALSE_ZEROS[fault](minute - 120) else true_wh

    log = []
    for start in (0, 120, 240):
        log.append(build_call(start, "StartTransaction", connectorId=1, meterStart=get_reported_wh(start)))
        log += [
            build_meter_values(minute, build_sample(get_reported_wh(minute)))
            for minute in range(start + 5, start + 60, 5)
        ]
        log.append(build_call(start + 60, "StopTransaction", transactionId=7, meterStop=get_reported_wh(start + 60)))
        log += [
            build_meter_values(minute, build_sample(get_reported_wh(minute)))
            for minute in range(start + 75, start + 120, 15)
        ]
    assert_hourly_kw(tmp_path, log, [6, 0, 6, 0, 6])
