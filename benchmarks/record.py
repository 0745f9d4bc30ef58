"""Load storage: data loss and false warnings on real load, disk writes, and the cost of reads."""

import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.support.charger_simulator import (
    YEAR_DAYS,
    SimulatedCharger,
    append_to_log,
    generate_history_times_s,
    store_history,
)
from benchmarks.support.site_workload import publish_year_of_signals
from fedgame_edge import Station
from fedgame_edge.service.maintenance import DailyMaintenance
from fedgame_edge.storage.state_directory import StateDirectory
from fedgame_edge.timeseries.load_series import DAY_S
from fedgame_edge.timeseries.meters.readings import OCPP_SOURCE, Reading, ReadingKind
from tests.support import targets
from tests.support.live_fleet import LiveFleet, run_cli, wait_until
from tests.support.meters import REAL_FLEETS, make_time, read_real_fleet, replay_hourly_load
from tests.support.signals import share_clock

TMPFS_DIRECTORY = "/dev/shm" if Path("/dev/shm").is_dir() else None  # for parts that do not measure disk I/O
FORECAST_SCRIPT = """
import sys
from datetime import datetime
from fedgame_edge import Station
with Station(sys.argv[1]) as station:
    now = datetime.fromisoformat(sys.argv[2])
    station.forecast(now)
    station.status()
    station.history()
print([line for line in open("/proc/self/status") if "VmHWM" in line][0].split()[1])
"""
ACCELERATED_SERVICE_SCRIPT = """
import runpy
from fedgame_edge.ingest.sources import file_follower
from fedgame_edge.service import forecasting, scheduler
file_follower.POLL_INTERVAL_S = 0.005
forecasting.POLL_INTERVAL_S = forecasting.MIN_REFRESH_INTERVAL_S = 3
scheduler.POLL_INTERVAL_S = 0.5
scheduler.NICENESS_INCREMENT = 0
read_new_lines = file_follower.FileSource.read_new_lines
def read_and_flush(source, recorder, stop):
    size = source._path.stat().st_size
    read_new_lines(source, recorder, stop)
    recorder.flush_readings()
    print(size, flush=True)
file_follower.FileSource.read_new_lines = read_and_flush
runpy.run_module("fedgame_cli.station_process", run_name="__main__")
"""


class WriteVolume(NamedTuple):
    running_mb: float
    maintenance_mb: float
    snapshot_mb: float
    log_mb: float


@targets.requires(targets.FLEET_FILES)
def measure_power_meters(table):
    """Replay every real station as a power meter, with a forecast each day."""
    replay_real_fleets(table, as_register=False)


@targets.requires(targets.FLEET_FILES)
def measure_registers(table):
    replay_real_fleets(table, as_register=True)


def replay_station(start, hourly_kw, as_register):
    with tempfile.TemporaryDirectory(dir=TMPFS_DIRECTORY) as state_directory:
        return replay_hourly_load(state_directory, start, hourly_kw, as_register, forecasts=not as_register)


def find_out_of_service_days(hourly_kw):
    """Return for each day whether the data has been constant for three days, or zero for nine, at its end."""
    days = []
    for end in range(24, len(hourly_kw) + 1, 24):
        hours = 72 if hourly_kw[end - 1] else 216
        days.append(end >= hours and not np.ptp(hourly_kw[end - hours : end]))
    return np.array(days)


def replay_real_fleets(table, as_register):
    label = "registers" if as_register else "power meters"
    lost_hours = 0
    days = 0
    warned_days = 0
    warned_in_service = 0
    days_in_service = 0
    by_code = Counter()
    with ProcessPoolExecutor(2) as pool:
        for fleet in REAL_FLEETS:
            start, stations = read_real_fleet(fleet)
            results = pool.map(partial(replay_station, start, as_register=as_register), stations.values())
            for name, result in zip(stations, results, strict=True):
                codes = Counter(code for day in result.codes_by_day for code in day)
                in_service = ~find_out_of_service_days(stations[name])
                if not in_service.all():
                    print(f"      {fleet}, {name}: out of service on days {(np.flatnonzero(~in_service) + 1).tolist()}")
                warned_in_service += np.count_nonzero(in_service & [bool(day) for day in result.codes_by_day])
                days_in_service += np.count_nonzero(in_service)
                if codes or result.lost_hours:
                    print(f"      {fleet}, {name}: {result.lost_hours} hours lost; days warned: {dict(codes)}")
                lost_hours += result.lost_hours
                days += len(result.codes_by_day)
                warned_days += sum(map(bool, result.codes_by_day))
                by_code += codes
            targets.print_measurement(f"up to {fleet}: days warned", f"{warned_days} of {days}")
    table.check_at_most(f"as {label}: hours lost or changed", lost_hours, 0)
    targets.print_measurement(f"as {label}: share of all {days:,} days with a warning", f"{warned_days / days:.2%}")
    table.check_at_most(
        f"as {label}: the same, of {days_in_service:,} in service", warned_in_service / days_in_service, 0.01, ".2%"
    )
    for code, count in by_code.most_common():
        targets.print_measurement(f"days with {code}", count)


def read_write_counters_mb(pid):
    """Return what the kernel wrote to disk, and what the process passed to write. The larger increase counts."""
    counts = dict(line.split(": ") for line in Path(f"/proc/{pid}/io").read_text().splitlines())
    if not int(counts["write_bytes"]):
        sys.exit("the temporary directory is not on a disk: set TMPDIR")
    return np.array([int(counts["write_bytes"]), int(counts["wchar"])]) / 1e6


def follow_chargers(charger_count, step_s, minutes, get_past_times_s):
    """Run a station in a fleet that follows the chargers' log. The clock advances as soon as a minute is stored.

    It starts at 13:00, because a day's slots and a block of readings both grow until they end.
    """
    with ExitStack() as stack:
        root = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        set_time = stack.enter_context(share_clock(root))
        start_s = (int(time.time()) // DAY_S - 2) * DAY_S + 13 * 3600  # Mosquitto rejects future certificates
        set_time(start_s - 600)
        fleet = stack.enter_context(LiveFleet(root, "--host", "127.0.0.1"))
        publish_year_of_signals(fleet, start_s)
        state_directory, frames, profile = root / "station", root / "frames.jsonl", root / "settled.toml"
        chargers = [SimulatedCharger(index) for index in range(charger_count)]
        store_history(state_directory, chargers, get_past_times_s(start_s))
        profile.write_text("quick_rounds = 0\n")
        options = "--share-forecast", "--source", f"file:{frames}", "--profile", profile, "--state", state_directory
        run_cli("join", fleet.create_invite("site"), "--rounds", 2, *options)
        snapshot = state_directory / "station.snapshot"
        frames.touch()

        command = [sys.executable, "-c", ACCELERATED_SERVICE_SCRIPT, state_directory, ""]
        station = stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE))
        stack.callback(station.terminate)
        assert station.stdout.readline()
        at_start_mb = read_write_counters_mb(station.pid)
        for minute_s in range(start_s, start_s + 60 * minutes, 60):
            set_time(minute_s + 60)
            append_to_log(frames, chargers, np.arange(minute_s, minute_s + 60, step_s) + random.random())
            while int(station.stdout.readline()) < frames.stat().st_size:
                pass
        state = StateDirectory(state_directory)
        if minutes * 60 >= DAY_S:
            wait_until(lambda: time.sleep(1) or state.learning.read_progress().rounds > 2, 300, "the day's round")
        assert state.load.find_last_known_s(int(time.time())) > start_s + 60 * minutes - 600
        running_mb = max(read_write_counters_mb(station.pid) - at_start_mb)
        station.terminate()
        station.communicate()
        before_mb = read_write_counters_mb(os.getpid())
        DailyMaintenance(state).run_if_due()  # the station's own follows the monotonic clock, which is not accelerated
        maintenance_mb = max(read_write_counters_mb(os.getpid()) - before_mb)
        return WriteVolume(running_mb, maintenance_mb, *(path.stat().st_size / 1e6 for path in (snapshot, frames)))


@targets.requires("mosquitto")
def measure_writes(table):
    """Ten chargers with ten years of readings report each minute for a day, after which the maintenance runs."""
    get_past_times_s = partial(generate_history_times_s, step_s=300, dense_days=15, day_count=10 * YEAR_DAYS)
    written = follow_chargers(10, 60, 1440, get_past_times_s)
    total_mb = written.running_mb + written.maintenance_mb
    table.check_at_most("MB written in a day, with ten years of load, a round and the snapshot", total_mb, 40, ".1f")
    targets.print_measurement("of that, the maintenance and the snapshot", f"{written.maintenance_mb:.1f}")
    targets.print_measurement("the snapshot's size", f"{written.snapshot_mb:.1f}")
    targets.print_measurement("beside it, the size of the relay's log", f"{written.log_mb:.1f}")


@targets.requires("mosquitto")
def measure_large_site_writes(table):
    """200 chargers report every six seconds for an hour."""
    written = follow_chargers(200, 6, 60, lambda end_s: np.arange(end_s - 13 * 3600, end_s, 6) + 0.123)
    targets.print_measurement(
        "MB written in a day, without the snapshot: an hour, times 24", f"{24 * written.running_mb:,.0f}"
    )
    targets.print_measurement("beside it, the size of the relay's log", f"{24 * written.log_mb:,.0f}")


def measure_median_ms(function, setup=lambda _: None):
    times_ms = []
    for index in range(30):
        setup(index)
        start_s = time.process_time()
        function(index)
        times_ms.append(1000 * (time.process_time() - start_s))
    return statistics.median(times_ms)


def measure_reading(table):
    """Time the reads of one forecast: eight weeks of slots, the latest power, and the warnings."""
    for meters in (1, 20):
        with tempfile.TemporaryDirectory(dir=TMPFS_DIRECTORY) as state_directory:
            chargers = [SimulatedCharger(index) for index in range(meters)]
            store_history(
                Path(state_directory), chargers, generate_history_times_s(make_time(YEAR_DAYS).timestamp(), 300, 15)
            )
            command = [sys.executable, "-c", FORECAST_SCRIPT, state_directory, make_time(YEAR_DAYS).isoformat()]
            resident_mb = int(subprocess.check_output(command)) * 1024 / 1e6
            table.check_at_most(
                f"{meters} meters, a year: resident MB for a forecast and the status", resident_mb, 100, ".0f"
            )
            with Station(state_directory) as station:
                measure_read_time(table, station, chargers)


def measure_read_time(table, station, chargers):
    state = station._state

    def read_forecast_inputs(minute):
        now_s = int(make_time(YEAR_DAYS, minutes=minute).timestamp())
        state.load.read_load(now_s // 300 * 300 - 56 * 86_400, now_s // 300 * 300, 300)
        state.load.find_last_known_s(now_s)
        state.load.get_current_load(now_s)
        station._components.health.list_warnings(now_s)

    def record_readings(minute):
        time_s = make_time(YEAR_DAYS, minutes=minute).timestamp()
        for charger in chargers:
            register_kwh, power_kw = charger.generate_readings(np.array([time_s]))
            for kind, (value,) in ((ReadingKind.REGISTER_KWH, register_kwh), (ReadingKind.POWER_KW, power_kw)):
                station._recorder.record_reading(Reading(charger.meter, kind, time_s, value), OCPP_SOURCE)

    label = f"{len(chargers)} meters: ms of CPU"
    table.check_at_most(
        f"{label} to read, with no new reading", measure_median_ms(lambda _: read_forecast_inputs(0)), 3, ".2f"
    )
    targets.print_measurement(
        f"{label} to read, with a new reading from each",
        f"{measure_median_ms(read_forecast_inputs, record_readings):.2f}",
    )


if __name__ == "__main__":
    targets.run_benchmark(
        measure_power_meters, measure_registers, measure_writes, measure_large_site_writes, measure_reading
    )
