"""The speed of `simulate` beside the previous release's, and its time and memory for a large fleet."""

import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil

from fedgame_coordinator.pretraining.site_simulator import SITE_KINDS, simulate_site
from tests.support import releases, targets

SPEED_CASES = (((), 1.2, 2), (("--compare", "base,local,fedavg"), 2.4, 3))  # the options, the limit and the goal
FLEET_DAYS = 91  # enough for a dataset of the full size, which dominates the memory
# Rounds and test days add the same time for each station, and no memory that lasts.
SCALE_OPTIONS = ("--rounds", 2, "--test-days", 2, "--origin-time", "12:00", "--compare", "base")
MEMORY_SAMPLE_INTERVAL_S = 0.25


class Measurement(NamedTuple):
    wall_s: float
    cpu_s: float
    memory_gb: float  # the peak of the summed resident memory of all processes
    report: dict


def time_simulate(fleet_path, options, env=None):
    with tempfile.TemporaryDirectory() as output_directory:
        arguments = [
            "simulate",
            fleet_path,
            "--out",
            output_directory,
            "--timezone",
            "UTC",
            "--device",
            "cpu",
            *options,
        ]
        command = [sys.executable, "-m", "fedgame_cli", *map(str, arguments)]
        start_s, start_cpu_s, memory_bytes = time.monotonic(), get_children_cpu_s(), 0
        with tempfile.TemporaryFile("w+") as log:
            process = psutil.Popen(command, env=os.environ | (env or {}), stdout=log, stderr=log)
            while process.poll() is None:
                with suppress(psutil.NoSuchProcess):
                    processes = [process, *process.children(recursive=True)]
                    memory_bytes = max(memory_bytes, sum(each.memory_info().rss for each in processes))
                time.sleep(MEMORY_SAMPLE_INTERVAL_S)
            if process.returncode:
                log.seek(0)
                raise subprocess.SubprocessError(f"simulate exited with {process.returncode}:\n{log.read()}")
        report = json.loads(Path(output_directory, "report.json").read_text())
    return Measurement(time.monotonic() - start_s, get_children_cpu_s() - start_cpu_s, memory_bytes / 1e9, report)


def get_children_cpu_s():
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def print_times(label, measurement):
    text = f"{measurement.wall_s:.0f} s, {measurement.cpu_s:.0f} s, {measurement.memory_gb:.2f} GB"
    targets.print_measurement(f"{label}: wall time, CPU time, memory", text)


@targets.requires(releases.PREVIOUS_RELEASE, targets.FLEET_FILES)
def measure_speed(table):
    """Wall times need idle cores."""
    commit, fleet_path = releases.PREVIOUS_RELEASE_COMMIT, targets.FLEETS / "dundee-60min.csv.gz"
    with tempfile.TemporaryDirectory() as root:
        # That release runs its stations in as many threads as torch has.
        release_env = releases.check_out_release(commit, Path(root)) | {"OMP_NUM_THREADS": str(os.process_cpu_count())}
        for options, limit, goal in SPEED_CASES:
            print(" ".join(["simulate", fleet_path.name, *options]))
            previous, current = (time_simulate(fleet_path, options, env) for env in (release_env, None))
            print_times(commit, previous)
            print_times("this release", current)
            table.check_at_least("speedup in CPU time", previous.cpu_s / current.cpu_s, limit, ".2f", goal)
            table.check_at_least("speedup in wall time", previous.wall_s / current.wall_s, limit, ".2f", goal)
            error_ratio = current.report["scores"]["scaled_qs"] / previous.report["scores"]["scaled_qs"]
            table.check_at_most(f"scaled QS over that of {commit}", error_ratio, 1.005, ".4f")


def write_simulated_fleet(path, station_count):
    rng, kinds = np.random.default_rng(0), list(SITE_KINDS.values())
    sites = (simulate_site(rng, kinds[index % len(kinds)], FLEET_DAYS) for index in range(station_count))
    loads_kw = np.stack([site.load_kw.reshape(-1, 12).mean(1) for site in sites], 1)
    times = np.datetime64("2025-01-06T00:00") + np.arange(len(loads_kw)).astype("timedelta64[h]")
    header = ",".join(["time", *(f"site {index} (kW)" for index in range(station_count))])
    rows = (f"{start},{','.join(map('{:.2f}'.format, kw))}" for start, kw in zip(times, loads_kw.tolist(), strict=True))
    path.write_text("\n".join([header, *rows]).replace("nan", ""))


def measure_scale(table, station_count=500):
    measurements = []
    with tempfile.TemporaryDirectory() as root:
        for count in (station_count // 10, station_count):
            write_simulated_fleet(fleet_path := Path(root, "fleet.csv"), count)
            measurements.append(time_simulate(fleet_path, (*SCALE_OPTIONS, "--workers", 2)))
            print_times(f"{len(measurements[-1].report['stations'])} stations", measurements[-1])
    small, large = measurements
    table.check_at_most(f"memory for {station_count} stations, GB", large.memory_gb, 4, ".2f")
    table.check_at_most("CPU time for ten times the stations", large.cpu_s / small.cpu_s, 12, ".1f")
    table.check_at_most("wall time for ten times the stations", large.wall_s / small.wall_s, 12, ".1f")


if __name__ == "__main__":
    targets.run_benchmark(measure_speed, measure_scale)
