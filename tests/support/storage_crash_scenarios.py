"""A crash scenario for each operation that changes a station's storage. Each step starts from the previous result.

1. After a crash, the state is that before or after the step. A step that has returned is never undone.
2. The database needs no repair.
3. Once a lost step is repeated, the station behaves like one that never crashed.
"""

import functools
import os
from contextlib import contextmanager
from datetime import timedelta
from unittest import mock

import numpy as np

from fedgame_edge import Station
from fedgame_edge.protocol import codecs
from fedgame_edge.schema.signals import SignalChannel, SignalPlan, SignalSegment, SignalSyncResponse
from fedgame_edge.service.maintenance import DailyMaintenance
from fedgame_edge.service.repair import repair_database
from fedgame_edge.storage.load import CHECKPOINT_AFTER_FLUSHES
from fedgame_edge.storage.signals import SignalValues, list_stored_series
from fedgame_edge.storage.write_ahead_log import WriteAheadLog
from fedgame_edge.timeseries.load_series import LoadSeries
from fedgame_edge.timeseries.resampling import LATEST_S, ImportedLoad, Spans
from fedgame_edge.timeseries.signal_series import HOUR_S
from fedgame_edge.util.sqlite import Database
from tests.support.crash_injection import CrashScenario
from tests.support.meters import get_site_kw, get_site_register_kwh, make_time
from tests.support.power_loss import recreate_directory

START_S = int(make_time().timestamp())
LIVE_FROM_MINUTE = 4 * 1440 + 420
SENTINEL_AT_FLUSH = 30


def import_series(station, factor=1):
    kw = np.array([factor * get_site_kw(minute) for minute in range(0, 4 * 1440, 15)], np.float32)
    station.import_load(LoadSeries(START_S, 900, kw), timezone="Europe/Oslo")


def import_sessions(station):
    start_s = START_S - HOUR_S * np.array([60.0, 35, 10])
    station.import_load(ImportedLoad([Spans(start_s, start_s + 7200, np.array([9.0, 14, 5]))], True, ["yard"]))


def record_readings(station, *flushes):
    """Flush readings of a power meter, a register and a charger. They include a sentinel value and a future time."""
    for flush_index in flushes:
        minute = LIVE_FROM_MINUTE + 5 * flush_index
        timestamp = make_time(minutes=minute)
        station.record(65_535 if flush_index == SENTINEL_AT_FLUSH else get_site_kw(minute), timestamp, meter="north")
        if flush_index == SENTINEL_AT_FLUSH:
            station.record(1, make_time(60 * 365), meter="north")
        station.record_energy(get_site_register_kwh(minute), timestamp, meter="south")
        values = [{"timestamp": timestamp.isoformat(), "sampledValue": [{"value": 500_000 + 900 * flush_index}]}]
        station.record_ocpp(
            "CP", [2, str(flush_index), "MeterValues", {"connectorId": 1, "meterValue": values}], timestamp
        )
        station.flush()


def find_entry_id(station, kind):
    return next(entry.id for entry in station.history() if entry.kind == kind)


def set_local_signal(station):
    """Set values that span a week boundary, and so two records."""
    station.set_signal("tariff", [make_time(hours=hour) for hour in range(300)], [hour % 7 for hour in range(300)])


def apply_fleet_signal(station):
    segment = SignalSegment(
        "price", b"", b"cursor", START_S // HOUR_S, codecs.encode_series(np.arange(300, dtype=np.float32), 1)
    )
    station._state.signals.apply_sync_response(
        SignalSyncResponse(SignalPlan([SignalChannel("price", "fleet")]), [segment]), START_S, START_S
    )


LAST_FLUSH = CHECKPOINT_AFTER_FLUSHES - 1
# Steps whose names start with "then" are not interrupted.
STEPS = {
    "the first import": import_series,
    "the first flush": lambda station: record_readings(station, 0),
    "a later flush": lambda station: record_readings(station, 1),
    "then an hour's flushes": lambda station: record_readings(station, *range(2, LAST_FLUSH)),
    "the hourly log checkpoint": lambda station: record_readings(station, LAST_FLUSH),
    "then another flush": lambda station: record_readings(station, LAST_FLUSH + 1),
    "an import of sessions": import_sessions,
    "an import that replaces another": lambda station: import_series(station, factor=2),
    "then a third flush": lambda station: record_readings(station, LAST_FLUSH + 2),
    "dropping a meter": lambda station: station.drop_history(find_entry_id(station, "meter")),
    "restoring it": lambda station: station.restore_history(find_entry_id(station, "meter")),
    "an erasure": lambda station: station.erase_history(make_time(3), make_time(minutes=LIVE_FROM_MINUTE + 60)),
    "dropping the erasure": lambda station: station.drop_history(find_entry_id(station, "erasure")),
    "dropping an import": lambda station: station.drop_history(find_entry_id(station, "import")),
    "retiring a meter": lambda station: station.retire_meter(find_entry_id(station, "meter")),
    "a local signal": set_local_signal,
    "the fleet's signal": apply_fleet_signal,
    "removing a signal": lambda station: station.remove_signal("tariff"),
    "then a last flush": lambda station: record_readings(station, LAST_FLUSH + 3),
    "the daily maintenance": lambda station: DailyMaintenance(station._state).run_if_due(),
}


def capture_state(station):
    """Return all state that a user or a later step can observe."""
    state = station._state
    signals = {
        name: SignalValues(state.database, name).read_hourly_means(0, LATEST_S)
        for name in list_stored_series(state.database)
    }
    return {
        "load": station.load_kw(make_time(-3), make_time(6), 5),
        "history": station.history(),
        "time zone": station.timezone,
        "OCPP checkpoint": state.load.get_source_checkpoint("ocpp"),
        "signals": state.signals.read_state(),
        "signal values": {name: (each.start_s, each.values.tobytes()) for name, each in signals.items()},
    }


def continue_recording(station):
    for minute in (0, 5):
        station.record(3, make_time(5) + timedelta(minutes=minute), meter="new")
        station.flush()
    station._state.load.checkpoint_log()
    return capture_state(station)


def format_differences(actual, expected):
    return ", ".join(key for key in expected if actual[key] != expected[key])


def find_violation(step, before, after, continued, directory, has_returned):
    with Station(directory) as station:
        actual = capture_state(station)
        if actual != after and (has_returned or actual != before):
            return (
                f"the step {'was undone' if has_returned else 'is partial'}: {format_differences(actual, after)} differ"
            )
        if repair_database(station._state):
            return "the database needed a repair"
        if actual != after:
            step(station)
        differences = format_differences(continue_recording(station), continued)
        return differences and f"after further readings, {differences} differ"


def create_scenarios(work_directory):
    def run_step(step, files):
        """Run `step` on `files`. Return the resulting files, read before the closing checkpoint, and its result."""
        station = Station(recreate_directory(work_directory / "reference", files))
        result = step(station)
        result_files = {path.name: path.read_bytes() for path in (work_directory / "reference").iterdir()}
        station.close()
        return result_files, result

    files = {}
    for name, step in STEPS.items():
        result_files, _ = run_step(step, files)
        if not name.startswith("then"):
            before, after, continued = (
                run_step(capture_state, files)[1],
                run_step(capture_state, result_files)[1],
                run_step(continue_recording, result_files)[1],
            )
            assert result_files != files, f"{name} wrote nothing"
            yield CrashScenario(
                name,
                files,
                lambda directory, step=step: step(Station(directory)),
                functools.partial(find_violation, step, before, after, continued),
            )
        files = result_files


def _disable_log_sync():
    return mock.patch.object(os, "fdatasync", lambda _: None)


def _truncate_log_before_commit():
    drain_batch = WriteAheadLog.drain_batch

    @contextmanager
    def drain_early(self):
        with drain_batch(self) as batch:
            pass
        yield batch

    return mock.patch.object(WriteAheadLog, "drain_batch", drain_early)


def _disable_transactions():
    return mock.patch.object(Database, "transaction", contextmanager(lambda self: iter([self._get_write_connection()])))


CONTROLS = {
    "the log is not synced": ("a later flush", _disable_log_sync),
    "the log is truncated before the commit": ("the hourly log checkpoint", _truncate_log_before_commit),
    "each statement commits separately": ("the fleet's signal", _disable_transactions),
}
