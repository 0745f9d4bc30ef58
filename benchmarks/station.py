"""A station's footprint and speed, with a year of history and one thread."""

import functools
import json
import os
import resource
import shlex
import shutil
import signal
import statistics
import subprocess
import sys
import tempfile
import time
import timeit
from contextlib import ExitStack
from datetime import UTC, datetime
from pathlib import Path

import numpy as np

from benchmarks.support import speed_worker
from benchmarks.support.flower_deployment import install_flower, run_flower
from benchmarks.support.job_cache import CACHE_DIRECTORY
from benchmarks.support.site_workload import PAGES, SiteWorkload, generate_year_of_signals
from fedgame_edge import Station
from fedgame_edge.service.dependency_wiring import StationComponents
from fedgame_edge.storage.state_directory import StateDirectory
from fedgame_edge.training import trainer
from tests.support import releases, targets
from tests.support.live_fleet import LiveFleet, read_memory_mb, simulate_recent_load
from tests.support.targets import ROOT, print_measurement

YEAR_LOAD = simulate_recent_load(3, 365, "rapid hub")
DEBIAN_PACKAGES = (
    "python3-cryptography python3-dateutil python3-jinja2 python3-msgpack python3-numpy python3-onnxruntime"
    " python3-paho-mqtt python3-prometheus-client python3-typer tzdata"
)
ARM_SYSTEM = targets.Requirement(
    "the program mmdebstrap", lambda: (CACHE_DIRECTORY / "armhf").exists() or shutil.which("mmdebstrap")
)
TEMPORARY_DIRECTORY = tempfile.TemporaryDirectory()
# Simulates years of operation: each round is one day later, with one day's readings and a new connection.
DAILY_ROUNDS_SCRIPT = """
import sys, time
from datetime import UTC, datetime
from fedgame_edge import LinkError, Station
from fedgame_edge.util.heap import configure_allocator
configure_allocator()
now, station = time.time, Station(sys.argv[1])
for day in range(1, 1001):
    time.time = lambda: now() + day * 86_400
    for slot in range(96):
        station.record(slot * day % 37, datetime.fromtimestamp(time.time() - 900 * (96 - slot), UTC))
    station.flush()
    while True:
        try:
            station.run(rounds=1)
            break
        except LinkError:  # the coordinator is being restarted
            time.sleep(0.5)
    print([line for line in open("/proc/self/status") if "VmRSS" in line][0].split()[1], flush=True)
"""
PREVIOUS_STATE_SCRIPT = """
import sys
import numpy as np
from fedgame_edge import Station
from fedgame_edge.load.series import LoadSeries
from fedgame_edge.load.signals import Signal
arrays = np.load(sys.argv[2])
with Station(sys.argv[1], timezone="Europe/London") as station:
    station.import_load(LoadSeries(*arrays["load grid"].tolist(), arrays["load values"]))
    for name in sys.argv[3:]:
        station.import_signal(Signal(name, *arrays[f"{name} grid"].tolist(), arrays[f"{name} values"]))
"""


@functools.cache
def install_station():
    """Install the package without extras in a new virtual environment, and return its `bin` directory."""
    subprocess.run([sys.executable, "-m", "venv", venv := Path(TEMPORARY_DIRECTORY.name, "venv")], check=True)
    pip = [venv / "bin/pip", "install", "--quiet", "--constraint", ROOT / "requirements.txt", ROOT]
    subprocess.run(pip, check=True, stderr=subprocess.DEVNULL)
    return venv / "bin"


def get_size_mb(directory):
    return int(subprocess.check_output(["du", "-sB1", f"{directory}/"]).split()[0]) / 1e6


def measure_size(table):
    table.check_at_most("virtual environment, MB", get_size_mb(install_station().parent), 250, ".0f")


@targets.requires("mosquitto", releases.FIRST_RELEASE)
def measure_memory(table):
    """Measure each step's peak: the resident memory of `join`, plus the private memory of its child processes."""
    with tempfile.TemporaryDirectory() as root, SiteWorkload(Path(root), install_station() / "fedgame-edge") as site:
        site.prepare_state()
        for description, run_step in (
            ("a migration, and 12 hours of log to catch up with", site.run_migration),
            ("an import of a year's sessions", site.add_sessions),
            ("the quick rounds", site.run_quick_rounds),
            ("a renewal, and a round", site.renew_membership),
            ("a change to the five-minute package", site.change_to_shipped_package),
            ("the download of an operator's package", site.change_to_operators_package),
            ("a repair", site.repair_database),
        ):
            run_step()
            peak = site.memory.pop_peak()
            table.check_at_most(f"peak MB through {description}", peak.total_mb, 182, ".1f", goal=115)
            table.check_at_most("  of that, private", peak.total_mb - peak.from_files_mb, 112, ".1f", goal=65)
        print_measurement("MB between rounds, at the end", f"{read_memory_mb(site.process.pid, 'VmRSS'):.0f}")
        print_measurement(
            "peak MB of the relay, which is a service of its own", f"{read_memory_mb(site.relay.pid):.0f}"
        )
        table.check_at_least("times that each page was fetched", min(site.fetch_counts[page] for page in PAGES), 10)
        age_s = time.time() - datetime.fromisoformat(site.get_published_forecast()["made_at"]).timestamp()
        table.check_at_most("age of the forecast on the site's broker, seconds", age_s, 330, ".0f")


@targets.requires("mosquitto")
def measure_years(table):
    with tempfile.TemporaryDirectory() as root, LiveFleet(Path(root), "--host", "localhost") as fleet:
        directory, resident_mb = fleet.enroll_station("a", load=YEAR_LOAD), []
        command = [install_station() / "python", "-c", DAILY_ROUNDS_SCRIPT, directory]
        env = os.environ | {"OPENBLAS_NUM_THREADS": "1"}
        with subprocess.Popen(command, stdout=subprocess.PIPE, cwd=root, env=env) as process:
            for line in process.stdout:
                resident_mb.append(int(line) * 1024 / 1e6)
                if len(resident_mb) % 150 == 0:  # restart the coordinator, to reset its rate limit
                    process.send_signal(signal.SIGSTOP)
                    fleet.stop()
                    fleet.start()
                    process.send_signal(signal.SIGCONT)
        assert len(resident_mb) == 1000
        early_mb, late_mb = np.median(resident_mb[50:150]), np.median(resident_mb[-100:])
        table.check_at_most(
            f"growth over 1,000 daily rounds from {early_mb:.0f} MB, in MB", late_mb - early_mb, 3, "+.1f"
        )
        print_measurement("its database after them, MB", f"{(directory / 'station.db').stat().st_size / 1e6:.1f}")


def time_training_steps_s(learner, dataset):
    weights, rng = learner.state.head, np.random.default_rng(0)
    train = functools.partial(trainer.optimize_head, learner.model, weights, weights, 0.001, dataset, learner.plan, rng)
    return statistics.median(timeit.repeat(train, timer=time.process_time, repeat=9, number=1))


def create_previous_state(directory, env):
    """Store a year of load and two signals with the previous release, whose state this checkout can also open."""
    signals = {each.name: each for each in generate_year_of_signals(time.time())}
    arrays = {f"{name} values": each.values for name, each in signals.items()}
    arrays |= {f"{name} grid": [each.start_s, each.step_s] for name, each in signals.items()}
    arrays |= {"load values": YEAR_LOAD.kw, "load grid": [YEAR_LOAD.start_s, YEAR_LOAD.interval_s]}
    np.savez(path := directory.with_suffix(".npz"), **arrays)
    subprocess.run([sys.executable, "-c", PREVIOUS_STATE_SCRIPT, directory, path, *signals], env=env, check=True)


def time_command_s(arguments, env):
    started_s = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    subprocess.run([sys.executable, "-m", "fedgame_cli", *arguments], env=env, stdout=subprocess.DEVNULL, check=True)
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - started_s


def time_worker_operation_s(worker, operation):
    print(operation, file=worker.stdin, flush=True)
    return float(worker.stdout.readline())


def check_time_ratio(table, description, timers, repeat_count, limit, goal):
    """Alternate between the two `timers`, this checkout's and the previous release's, so that both meet one noise."""
    times_s = np.array([[time_once() for time_once in timers] for _ in range(repeat_count + 1)])[1:]
    table.check_at_most(description, np.median(times_s[:, 0] / times_s[:, 1]), limit, ".2f", goal=goal)
    print_measurement("  CPU ms: now; then", "{:.1f}; {:.1f}".format(*1000 * np.median(times_s, 0)))


@targets.requires(releases.PREVIOUS_RELEASE)
def measure_speed(table):
    """Measure CPU time over that of the previous release, with a year of load and two signals."""
    with tempfile.TemporaryDirectory() as root, ExitStack() as stack:
        previous_env = releases.check_out_release(releases.PREVIOUS_RELEASE_COMMIT, Path(root, "previous release"))
        base_env = os.environ | {"OPENBLAS_NUM_THREADS": "1", "PYTHONPYCACHEPREFIX": f"{root}/bytecode"}
        base_env.pop("PYTHONDONTWRITEBYTECODE", None)
        envs = base_env | {"PYTHONPATH": f"{ROOT}:{ROOT / 'cli'}"}, base_env | previous_env
        directories = Path(root, "current"), Path(root, "previous")
        create_previous_state(directories[1], envs[1])
        shutil.copytree(directories[1], directories[0])
        with Station(directories[0]) as station:
            assert [each.in_use for each in station.signals()] == [True, True]

        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        workers = [
            stack.enter_context(subprocess.Popen([sys.executable, "-P", speed_worker.__file__, path], env=env, **pipes))
            for path, env in zip(directories, envs, strict=True)
        ]

        def create_timers(operation):
            return [functools.partial(time_worker_operation_s, worker, operation) for worker in workers]

        check_time_ratio(table, "the longest round, from the database up", create_timers("round"), 5, 0.55, 0.5)
        for save_head in create_timers("save"):
            save_head()
        check_time_ratio(table, "a forecast in a new five-minute slot", create_timers("new forecast"), 200, 1.2, 0.5)
        check_time_ratio(table, "a repeated forecast", create_timers("repeated forecast"), 200, 0.3, 0.5)
        timers = [
            functools.partial(time_command_s, ["forecast", "--state", path], env)
            for path, env in zip(directories, envs, strict=True)
        ]
        check_time_ratio(table, "the command `forecast`", timers, 15, 0.75, 0.7)
        timers = [functools.partial(time_command_s, ["--help"], env) for env in envs]
        check_time_ratio(table, "`--help`", timers, 9, 1.2, None)


def measure_flower(table):
    """Compare with Flower, which this part installs with torch. Neither side uses signals."""
    venv = install_flower()
    build = "CUDA" if any(venv.glob("lib/*/site-packages/nvidia")) else "CPU"  # the package index decides
    print_measurement(f"Flower's virtual environment, with torch's {build} build, MB", f"{get_size_mb(venv):.0f}")
    with tempfile.TemporaryDirectory() as root, Station(directory := Path(root, "station")) as station:
        station.import_load(YEAR_LOAD)
        core, history = speed_worker.run_first_round(StationComponents(StateDirectory(directory)).learners)
        dataset = core.learner._get_dataset_split(history).training
        ours_s = time_training_steps_s(core.learner, dataset)
        peer = run_flower(Path(root), dataset, rounds=3)
    print_measurement("our steps, and the torch client's, CPU ms", f"{1000 * ours_s:.1f}, {1000 * peer['steps_s']:.1f}")
    print_measurement("its process: CPU seconds a round, peak MB", f"{peer['all_s']:.1f}, {peer['peak_mb']:.0f}")
    table.check_at_least("the torch client's steps over ours", peer["steps_s"] / ours_s, 1.6, ".1f", goal=2)


@targets.requires("mosquitto", "qemu-arm-static", ARM_SYSTEM)
def measure_arm32(table):
    if not (system := CACHE_DIRECTORY / "armhf").exists():
        CACHE_DIRECTORY.mkdir(exist_ok=True)
        subprocess.run(
            [
                "mmdebstrap",
                "--quiet",
                "--variant=extract",
                "--arch=armhf",
                f"--include={DEBIAN_PACKAGES}",
                "trixie",
                system,
            ],
            check=True,
        )
    libraries = [system / "usr/lib/arm-linux-gnueabihf" / part for part in ("", "blas", "lapack")]
    variables = {
        "LD_LIBRARY_PATH": ":".join(map(str, libraries)),
        "PYTHONHOME": system / "usr",
        "CRYPTOGRAPHY_OPENSSL_NO_LEGACY": 1,  # OpenSSL looks for its modules outside the unpacked tree
        "PYTHONPATH": f"{ROOT}:{ROOT / 'cli'}",
    }
    emulated = [
        "qemu-arm-static",
        "-L",
        system / "usr",
        *(argument for pair in variables.items() for argument in ("-E", "{}={}".format(*pair))),
    ]
    with tempfile.TemporaryDirectory() as root, LiveFleet(Path(root), "--host", "127.0.0.1") as fleet:
        directory, started_at = Path(root, "station"), time.monotonic()

        # Python treats this script as its executable, so it can start subprocesses without binfmt_misc.
        command = shlex.join(
            map(str, [*emulated, "-0", python := Path(root, "python3"), system / "usr/bin/python3", "-B"])
        )
        python.write_text(f'#!/bin/sh\nexec {command} "$@"\n')
        python.chmod(0o755)

        def run_on_arm(*arguments):
            result = subprocess.run(
                [python, "-m", "fedgame_cli", *arguments, "--state", directory],
                capture_output=True,
            )
            assert result.returncode == 0, result.stderr.decode()[-2000:]
            return result.stdout

        Station(directory).import_load(simulate_recent_load(3, 14, "rapid hub"))
        run_on_arm("join", fleet.create_invite("arm"), "--rounds", "2")
        origin = datetime.now(UTC)  # a forecast depends on how much of its first interval is over
        arm_forecast = json.loads(run_on_arm("forecast", "--json", "--at", origin.isoformat()))["forecast"]
        host_forecast, status = Station(directory).forecast(origin), json.loads(run_on_arm("status", "--json"))
        difference_kw = np.abs(np.subtract([each["quantile_P90"] for each in arm_forecast], host_forecast.p90_kw)).max()
        is_trained = np.any(
            fleet.read_round_state("arm").head
            != StationComponents(StateDirectory(directory)).learners.load_learner().model.package.weights
        )
        is_met = (
            is_trained
            and status["rounds"] == 2
            and fleet.is_in_sync_with("arm", directory)
            and "arm32" in status["profile"]
        )
        table.check_target(
            "joins, trains and forecasts under qemu",
            f"{time.monotonic() - started_at:.0f} s",
            "bit-identical heads",
            is_met,
        )
        table.check_at_most("its forecast against this machine's, kW", difference_kw, 0.01, ".3f")


if __name__ == "__main__":
    targets.run_benchmark(measure_size, measure_memory, measure_years, measure_speed, measure_flower, measure_arm32)
