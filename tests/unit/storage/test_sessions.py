"""Sessions and limits in the record: from the SDK, exports and OCPP, and through every edit of the history."""

import json
import math
import re
import sqlite3
from contextlib import closing
from datetime import UTC, datetime, timedelta

import numpy as np
import pytest

from fedgame_edge import InputError, Station, read_load
from fedgame_edge.ingest.meter_file import read_meter_file
from fedgame_edge.ingest.ocpp.messages import filter_frame
from fedgame_edge.ingest.ocpp.relay import FrameLog
from fedgame_edge.ingest.tabular.read_options import ReadOptions
from fedgame_edge.storage.history_editor import edit_history, reconcile_history
from fedgame_edge.timeseries.meters.readings import PlugState, Reading, ReadingKind, SourceTag
from tests.support.meters import make_time

T0 = make_time(-10)
NAN = math.nan
EXPORT = "Plug in,Charge end,Unplug,Energy (kWh)\n" + "".join(
    f"{make_time(day - 10, 8).isoformat()},{make_time(day - 10, 10).isoformat()},"
    f"{make_time(day - 10, 17).isoformat()},{20 + day}\n"
    for day in range(3)
)
EXPORT_ROWS = [[24 * day + 8, 24 * day + 17, 24 * day + 10, 20 + day, NAN, 0] for day in range(3)]


@pytest.fixture
def station(tmp_path):
    with Station(tmp_path / "state", timezone="UTC") as station:
        yield station


def to_time(hours):
    return T0 + timedelta(hours=hours)


def assert_sessions(station, expected, as_of_h=240):
    """Each expected row has plug-in, unplugging and end of charging in hours from T0, then kWh, kW and is_open."""
    as_of_s = to_time(as_of_h).timestamp()
    rows = np.transpose(station._state.sessions.read_sessions(0, as_of_s, as_of_s))
    rows[:, :3] = (rows[:, :3] - T0.timestamp()) / 3600
    np.testing.assert_allclose(rows, np.reshape(expected, (-1, 6)), atol=0.02)


def assert_limits(station, expected):
    rows = np.transpose(station._state.sessions.read_limits(T0.timestamp(), to_time(100).timestamp()))
    rows[:, :2] = (rows[:, :2] - T0.timestamp()) / 3600
    np.testing.assert_allclose(rows, np.reshape(expected, (-1, 3)), atol=0.02)


def import_text(station, path, text):
    path.write_text(text)
    station.import_load(read_load(path, timezone="UTC"))


def get_hourly_kw(station, first_h, end_h):
    return np.array(station.load_kw(to_time(first_h), to_time(end_h), 60), float).round(2).tolist()


def commit_log(station):
    station.flush()
    station._state.load.checkpoint_log()


def make_ocpp_log(powers_kw, start_h=8, end_h=17, calls=(), offers_a=None, start_wh=5000):
    """Return (hours, frame) for one session with one power for each hour. `calls` has (hours, action, payload)."""
    calls = [(start_h, "StartTransaction", {"connectorId": 1, "meterStart": start_wh, "idTag": "CARD-42"}), *calls]
    register_wh = start_wh
    for step in range(round((end_h - start_h) * 12) + 1):
        power_kw = powers_kw[step // 12] if step // 12 < len(powers_kw) else 0
        values = [{"value": register_wh}, {"value": power_kw * 1000, "measurand": "Power.Active.Import"}]
        if offers_a:
            values.append({"value": offers_a[min(step // 12, len(offers_a) - 1)], "measurand": "Current.Offered"})
        meter_value = {"timestamp": to_time(start_h + step / 12).isoformat(), "sampledValue": values}
        calls.append((start_h + step / 12, "MeterValues", {"connectorId": 1, "meterValue": [meter_value]}))
        stop = {"meterStop": register_wh, "transactionId": 1}
        register_wh += power_kw * 1000 / 12
    calls.append((end_h, "StopTransaction", stop))
    return [
        (hours, [2, f"{start_h} {index}", action, payload | {"timestamp": to_time(hours).isoformat()}])
        for index, (hours, action, payload) in enumerate(sorted(calls, key=lambda call: call[0]))
    ]


def record_log(station, log):
    for hours, frame in log:
        station.record_ocpp("A", frame, to_time(hours))


def import_log(station, path, log):
    entries = ({"received": to_time(h).isoformat(), "charger": "A", "frame": filter_frame(frame)} for h, frame in log)
    import_text(station, path, "\n".join(map(json.dumps, entries)))


@pytest.fixture(params=["live", "imported"])
def add_log(request, station, tmp_path):
    if request.param == "live":
        return lambda log: record_log(station, log)
    return lambda log: import_log(station, tmp_path / "frames.jsonl", log)


def make_profile(hours, limits, unit="W", purpose="TxProfile", connector=1, stack_level=0, **fields):
    periods = [{"startPeriod": 3600 * index, "limit": limit} for index, limit in enumerate(limits)]
    profile = {"chargingProfileId": stack_level, "stackLevel": stack_level, "chargingProfilePurpose": purpose}
    schedule = {"chargingRateUnit": unit, "chargingSchedulePeriod": periods} | fields
    profile |= {"chargingProfileKind": "Absolute", "chargingSchedule": schedule}
    return hours, "SetChargingProfile", {"connectorId": connector, "csChargingProfiles": profile}


def make_status(hours, status):
    return hours, "StatusNotification", {"connectorId": 1, "status": status}


@pytest.mark.parametrize("commits", [False, True])
def test_recorded_sessions_count_once_and_close_their_open_record(station, commits):
    def record(*arguments, **options):
        station.record_session(to_time(8), *arguments, **options)
        if commits:
            commit_log(station)

    record(None, 3)
    assert_sessions(station, [8, NAN, NAN, 3, NAN, 1], as_of_h=9)
    for _ in range(2):
        record(to_time(17), 20, charging_ended_at=to_time(10))
        record(to_time(12), 5, max_power_kw=5)
    record(to_time(11), 99, connector="B")
    record(to_time(11), 3, connector="B")
    assert_sessions(station, [[8, 17, 10, 20, NAN, 0], [8, 12, NAN, 5, 5, 0], [8, 11, NAN, 3, NAN, 0]])
    assert get_hourly_kw(station, 8, 13) == [16, 11, 1, 0, 0]


def test_recorded_sessions_give_load_only_where_no_meter_does(station):
    for day in (2, 0):
        station.record_session(to_time(24 * day + 8), to_time(24 * day + 10), 20)
        commit_log(station)
    for minute in range(0, 60, 5):
        station.record(7, to_time(8 + minute / 60))
    assert get_hourly_kw(station, 8, 58) == [7, 10] + [0] * 46 + [10, 10]


@pytest.mark.parametrize(
    ("end_h", "energy_kwh", "options", "name"),
    [
        (7, 1, {}, "unplugged_at"),
        (9, 1, {"charging_ended_at": to_time(10)}, "charging_ended_at"),
        (9, NAN, {}, "energy_kwh"),
        (9, 20_000, {}, "energy_kwh"),
        (9, 1, {"max_power_kw": 11_000}, "max_power_kw"),
        (24 * 61, 1, {}, "within 60 days"),
    ],
)
def test_invalid_session_is_rejected(station, end_h, energy_kwh, options, name):
    with pytest.raises(InputError, match=name):
        station.record_session(to_time(8), to_time(end_h), energy_kwh, **options)
    assert station.history() == []


def test_energy_that_the_highest_power_cannot_deliver_is_rejected(station):
    station.record_session(to_time(8), to_time(9), 12, max_power_kw=11)
    with pytest.raises(InputError, match="stay is too short"):
        station.record_session(to_time(10), to_time(11), 900, max_power_kw=11)  # in Wh


def test_planned_departure_is_rejected(station):
    now = datetime.now(UTC)
    with pytest.raises(InputError, match="future"):
        station.record_session(now, now + timedelta(hours=8), 5)


def test_limit_holds_until_the_next_and_follows_erasure_and_drop(station):
    for hours, limit_kw in [(-50, 80), (2, 80), (3, 0), (4, None), (90, 60)]:
        station.record_limit(limit_kw, to_time(hours))
    commit_log(station)
    assert_limits(station, [[0, 3, 80], [3, 4, 0], [90, 100, 60]])
    assert [(entry.start, entry.end) for entry in station.history()] == [(to_time(-50), to_time(90))]
    station.erase_history(to_time(1), to_time(2))
    assert_limits(station, [[0, 1, 80], [2, 3, 80], [3, 4, 0], [90, 100, 60]])
    station.drop_history(1)
    assert_limits(station, [])
    with pytest.raises(InputError, match="limit_kw"):
        station.record_limit(NAN)


def test_frequent_limits_keep_the_lowest_and_last_of_each_slot(station):
    for second in range(300):
        station.record_limit(40 + abs(second - 90), to_time(second / 3600))
    assert_limits(station, [[90 / 3600, 299 / 3600, 40], [299 / 3600, 100, 249]])


def test_flush_of_sessions_and_limits_only_appends_to_the_log(station):
    before = station._state.database.path.read_bytes()
    station.record_session(to_time(8), to_time(9), 5)
    station.record_limit(50)
    station.flush()
    assert station._state.database.path.read_bytes() == before
    with Station(station._state.path) as reader:
        assert_sessions(reader, [8, 9, NAN, 5, NAN, 0])


def test_exported_sessions_count_once_and_follow_their_import(station, tmp_path):
    import_text(station, tmp_path / "a.csv", EXPORT)
    import_text(station, tmp_path / "b.csv", EXPORT + "\n")
    station.record_session(to_time(8.01), to_time(17), 20.1)
    assert_sessions(station, EXPORT_ROWS)
    assert_sessions(station, [EXPORT_ROWS[0], [32, NAN, NAN, 10.5, NAN, 1]], as_of_h=33)
    erasure_id = station.erase_history(to_time(24), to_time(48))
    assert_sessions(station, EXPORT_ROWS[::2])
    for entry_id in (erasure_id, 2, 3):
        station.drop_history(entry_id)
    assert_sessions(station, EXPORT_ROWS)
    station.drop_history(1)
    assert_sessions(station, [])
    station.restore_history(2)
    assert_sessions(station, EXPORT_ROWS)


def test_import_of_an_earlier_release_gains_its_sessions_and_no_load(station, tmp_path):
    import_text(station, tmp_path / "a.csv", EXPORT)
    with closing(sqlite3.connect(station._state.database.path)) as connection, connection:
        connection.execute("DELETE FROM import_stays")
    load_kw = get_hourly_kw(station, 8, 58)
    assert_sessions(station, [[row[0], row[2], NAN, row[3], NAN, 0] for row in EXPORT_ROWS])
    import_text(station, tmp_path / "a.csv", EXPORT)
    assert_sessions(station, EXPORT_ROWS)
    assert (get_hourly_kw(station, 8, 58), len(station.history())) == (load_kw, 1)


@pytest.mark.parametrize(("header", "cell", "expected_kw"), [("MaxPower", 11, 11), ("Max power (W)", 7400, 7.4)])
def test_export_gives_the_highest_power(station, tmp_path, header, cell, expected_kw):
    text = f"Start,End,Energy (kWh),{header}\n{to_time(8).isoformat()},{to_time(17).isoformat()},20,{cell}\n"
    import_text(station, tmp_path / "a.csv", text)
    assert_sessions(station, [8, 17, NAN, 20, expected_kw, 0])


def test_summary_names_the_unplugging_or_says_that_flexibility_is_unknown(tmp_path):
    def summarize_export(text):
        (tmp_path / "sessions.csv").write_text(text)
        return "".join(read_meter_file(tmp_path / "sessions.csv", ReadOptions("UTC")).format_summary())

    summary = summarize_export(EXPORT)
    assert "'Unplug' is the unplugging" in summary and "no flexibility" not in summary
    summary = summarize_export(re.sub(r"(?m)^([^,]*),[^,]*", r"\1", EXPORT))
    assert "unplugging" not in summary and "no flexibility" in summary


def test_ocpp_gives_sessions_and_no_limit_where_nothing_is_throttled(station, add_log):
    add_log(make_ocpp_log([11, 11, 4], offers_a=[16]) + make_ocpp_log([7], 17, 19, offers_a=[16], start_wh=31_000))
    assert_sessions(station, [[8, 17, 11, 26, 11, 0], [17, 19, 18, 7, 7, 0]])
    assert_limits(station, [])


def test_open_ocpp_session_has_its_energy_so_far_and_expires(station, add_log):
    add_log([(hours, frame) for hours, frame in make_ocpp_log([11, 11]) if hours <= 9])
    assert_sessions(station, [8, NAN, NAN, 11, 11, 1], as_of_h=9)
    assert station._state.sessions.read_sessions(0, to_time(240).timestamp()).is_open.tolist() == [0]


def test_past_read_of_ocpp_sees_nothing_later(station):
    record_log(station, make_ocpp_log([4, 11]))
    assert_sessions(station, [8, NAN, NAN, 4, 4, 1], as_of_h=9)
    assert_sessions(station, [8, NAN, 10, 15, 11, 1], as_of_h=12)


@pytest.mark.parametrize(
    ("powers_kw", "options", "expected"),
    [
        ([4, 4, 11], {"calls": [make_profile(8, [4000]), (10, "ClearChargingProfile", {"id": 0})]}, [8, 10]),
        ([11, 4.1, 11], {"calls": [make_profile(7, [32, 6, 32], "A", "TxDefaultProfile", 0)]}, [9, 10]),
        ([2.3, 7], {"calls": [make_profile(8, [10], "A", duration=3600)]}, [8, 9]),
        ([5, 11], {"calls": [make_profile(1, [5000], purpose="ChargePointMaxProfile", connector=0)]}, [8, 9]),
        ([4, 6], {"calls": [make_profile(8, [6000], stack_level=1), make_profile(8, [4000])]}, [9, 10]),
        ([4, 4], {"calls": [make_profile(2, [4000])]}, []),  # of an earlier transaction
        ([4, 11], {"calls": [make_profile(8, [7000])]}, []),  # not reached, and then not applied
        ([11, 4.1, 11], {"offers_a": [16, 6, 16]}, [9, 10]),
        ([11, 0, 11], {"calls": [make_status(9, "SuspendedEVSE"), make_status(10, "Charging")]}, [9, 10]),
        ([11], {"calls": [make_status(9, "SuspendedEV"), make_profile(10, [0])]}, []),
    ],
)
def test_ocpp_shows_when_a_car_was_held_back(station, add_log, powers_kw, options, expected):
    add_log(make_ocpp_log(powers_kw, **options))
    assert_limits(station, [*expected, NAN] if expected else [])


def test_ocpp_2_profile_is_read_and_the_relay_keeps_no_other_field(station, tmp_path):
    schedule = {"id": 1, "chargingRateUnit": "W", "chargingSchedulePeriod": [{"startPeriod": 0, "limit": 4000}]}
    profile = {"id": 7, "stackLevel": 0, "chargingProfilePurpose": "TxProfile", "chargingSchedule": [schedule]}
    payload = {"evseId": 1, "chargingProfile": profile | {"customData": {"idToken": "CARD-42"}}}
    clear = {"chargingProfileCriteria": {"evseId": 1}}
    log = make_ocpp_log([4, 4], calls=[(8, "SetChargingProfile", payload), (9, "ClearChargingProfile", clear)])
    frame_log = FrameLog(tmp_path / "frames.jsonl")
    for _, frame in [*log, (0, [2, "1", "RemoteStartTransaction", {"idTag": "CARD-42"}])]:
        frame_log.enqueue_message("A", frame[2].startswith(("Start", "Meter", "Stop")), json.dumps(frame).encode())
    frame_log.close(10)
    text = (tmp_path / "frames.jsonl").read_text()
    assert "CARD-42" not in text
    log = [(hours, json.loads(line)["frame"]) for (hours, _), line in zip(log, text.splitlines(), strict=True)]
    record_log(station, log)
    assert_limits(station, [8, 9, NAN])
    with pytest.raises(InputError, match="SetChargingProfile"):
        station.record_ocpp("A", [2, "1", "SetChargingProfile", {"evseId": 1}])


def test_plug_state_and_power_alone_give_sessions(station):
    """evcc repeats its state after a reconnection, and delays a car without saying so."""
    source = SourceTag("evcc", "evcc")
    states = [(8, PlugState.CONNECTED), (9, PlugState.CONNECTED), (12, PlugState.UNPLUGGED)]
    states += [(13, PlugState.CONNECTED), (18, PlugState.UNPLUGGED)]
    events = [Reading("1", ReadingKind.PLUG_STATE, to_time(hours).timestamp(), state) for hours, state in states]
    station._recorder.record_events(events, source)
    for step in range(8 * 12, 19 * 12):
        reading = Reading("1", ReadingKind.POWER_KW, to_time(step / 12).timestamp(), 11 * (step // 12 in (8, 9, 16)))
        station._recorder.record_reading(reading, source)
    assert_sessions(station, [[8, 12, 10, 22, 11, 0], [13, 18, NAN, 11, 11, 0]])


def test_session_of_ocpp_a_log_and_an_export_counts_once_and_survives_backup(station, tmp_path):
    log = make_ocpp_log([10, 10])
    record_log(station, log)
    import_log(station, tmp_path / "frames.jsonl", log)
    import_text(station, tmp_path / "a.csv", EXPORT)
    station.backup(tmp_path / "backup")
    assert b"CARD-42" not in (tmp_path / "backup").read_bytes()
    with Station(tmp_path / "restored") as restored:
        restored.restore(tmp_path / "backup")
        reconcile_history(restored._state.load)
        assert_sessions(restored, [[8, 17, 10, 20, 10, 0], *EXPORT_ROWS[1:]])


def test_compaction_keeps_sessions_and_retention_deletes_them(station):
    first_h = -24 * 100
    record_log(station, make_ocpp_log([4, 11], first_h, first_h + 5, [make_profile(first_h, [4000])]))
    record_log(station, make_ocpp_log([7], start_wh=20_000))
    station.record_limit(50, to_time(first_h))
    for day in range(-100, 0):
        station.record(1, to_time(24 * day))
    station.flush()
    expected = [[first_h, first_h + 5, first_h + 2, 15, 11, 0], [8, 17, 9, 7, 7, 0]]
    limits = station._state.sessions.read_limits(0, T0.timestamp())
    with edit_history(station._state.load) as editor:
        editor.compact_meters(1)
    assert "total" in [entry.kind for entry in station.history()]
    assert_sessions(station, expected)
    np.testing.assert_equal(station._state.sessions.read_limits(0, T0.timestamp()), limits)
    with edit_history(station._state.load) as editor:
        editor.prune_history(60)
    assert_sessions(station, expected[1:])
    assert_limits(station, [0, 100, 50])
