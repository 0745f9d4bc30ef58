"""Measures the cost of reading a million rows and malicious files, and fuzzes the readers with mutated files."""

import json
import logging
import os
import random
import resource
import signal
import subprocess
import sys
import tempfile
import threading
import traceback
import warnings
from collections import Counter
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import NamedTuple

import typer

from benchmarks.support.file_mutation import mutate_file
from fedgame_cli.main import app
from fedgame_edge import Station
from fedgame_edge.ingest.signal_file import read_signal_file
from fedgame_edge.ingest.sources.source import create_source
from fedgame_edge.ingest.tabular.read_options import ReadOptions
from fedgame_edge.util.errors import InputError
from tests.support import malicious_files, targets

START = datetime(2015, 1, 1, tzinfo=UTC)
MAX_CPU_S = 5
MAX_RESIDENT_MB = 200
MUTATION_COUNT = int(os.environ.get("FEDGAME_MUTATIONS", 20_000))
CASE_DIRECTORIES = [targets.FLEETS.parent / name for name in ("files", "signal-files")]
CASE_FILES = targets.Requirement(
    f"the cases in {' and '.join(map(str, CASE_DIRECTORIES))}", lambda: all(map(Path.is_dir, CASE_DIRECTORIES))
)
PRELUDE = """
import atexit, resource, sys
resource.setrlimit(resource.RLIMIT_CPU, ({cpu_limit_s}, {cpu_limit_s}))
resource.setrlimit(resource.RLIMIT_DATA, (2 << 30, 2 << 30))
atexit.register(lambda: print([line for line in open("/proc/self/status") if "VmHWM" in line][0].split()[1]))
"""
RUN_COMMAND = """
from fedgame_cli.main import main
main()
"""
FOLLOW_LOG = """
import threading
from fedgame_edge import Station
from fedgame_edge.ingest.sources.source import create_source
with Station(sys.argv[2]) as station:
    source = create_source(sys.argv[1], "UTC")
    read = source.run if sys.argv[1] == "stdin:" else source.read_new_lines
    read(station._recorder, threading.Event())
"""


class Cost(NamedTuple):
    cpu_s: float
    resident_mb: float
    outcome: str  # read, refused or crashed


def format_series_row(number, rng):
    return f"{START + timedelta(minutes=5 * number):%Y-%m-%d %H:%M},{50 * rng.random():.3f}\n"


def format_session_row(number, rng):
    start = START + timedelta(minutes=2 * number)
    end = start + timedelta(minutes=rng.randint(9, 500))
    return f"S{number % 40};{start:%d/%m/%Y %H:%M};{end:%d/%m/%Y %H:%M};{rng.randrange(50)},{rng.randrange(100)}\n"


def get_children_cpu_s():
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def measure_process(script, arguments, cpu_limit_s, stdin=subprocess.DEVNULL):
    before_s = get_children_cpu_s()
    command = [sys.executable, "-c", PRELUDE.format(cpu_limit_s=cpu_limit_s) + script, *arguments]
    result = subprocess.run(command, stdin=stdin, capture_output=True, check=False)
    cpu_s = get_children_cpu_s() - before_s
    is_refused = result.returncode > 0 and result.stderr.startswith(b"error: ")
    if b"Traceback" in result.stderr or (result.returncode and not is_refused):
        return Cost(cpu_s, float("nan"), "crashed")
    return Cost(cpu_s, int(result.stdout.split()[-1]) * 1024 / 1e6, "refused" if is_refused else "read")


def measure_million_rows(table):
    for label, header, format_row in (
        ("a time series", "time,kw\n", format_series_row),
        ("sessions", "Site;Start;End;kWh\n", format_session_row),
    ):
        with tempfile.TemporaryDirectory() as root:
            rng = random.Random(0)
            path = Path(root, "meter.csv")
            path.write_text(header + "".join(format_row(number, rng) for number in range(1_000_000)))
            options = ["--all-stations", "--timezone", "Europe/London", "--state", root]
            cost = measure_process(RUN_COMMAND, ["import", path, *options], 120)
            table.check_target(f"{label}, outcome", cost.outcome, "read", cost.outcome == "read")
            table.check_at_most(f"{label}, CPU seconds", cost.cpu_s, 20, ".1f")
            table.check_at_most(f"{label}, peak resident MB", cost.resident_mb, 110, ".0f")


def check_cost(table, label, cost):
    is_met = cost.cpu_s <= MAX_CPU_S and cost.resident_mb <= MAX_RESIDENT_MB
    measured = f"{cost.cpu_s:.1f} s, {cost.resident_mb:.0f} MB"
    table.check_target(f"{label}: {cost.outcome}", measured, f"<= {MAX_CPU_S} s, {MAX_RESIDENT_MB} MB", is_met)


def measure_malicious_files(table):
    for name, generate in malicious_files.GENERATORS.items():
        with tempfile.TemporaryDirectory() as root:
            path = Path(root, name)
            path.write_bytes(generate())
            options = ["--timezone", "UTC", "--state", root]
            for arguments in (["import", path, "--dry-run", "--all-stations"], ["signal", "price", path]):
                cost = measure_process(RUN_COMMAND, arguments + options, MAX_CPU_S + 1)
                check_cost(table, f"{arguments[0]} {name} ({path.stat().st_size / 1000:,.0f} kB)", cost)


def measure_malicious_logs(table):
    for name, generate in malicious_files.LOG_GENERATORS.items():
        with tempfile.TemporaryDirectory() as root:
            path = Path(root, "meter.csv")
            with path.open("wb") as file:
                file.writelines(generate())
            for scheme, url in (("file", f"file:{path}"), ("stdin", "stdin:")):
                with path.open("rb") as file:
                    cost = measure_process(FOLLOW_LOG, [url, Path(root, scheme)], MAX_CPU_S + 1, file)
                check_cost(table, f"{scheme}: {name}", cost)


class CpuTimeout(BaseException):
    """Not an Exception, so that the code under test cannot catch it."""


@contextmanager
def limit_cpu_time(seconds):
    def raise_timeout(*_):
        raise CpuTimeout

    signal.signal(signal.SIGPROF, raise_timeout)
    signal.setitimer(signal.ITIMER_PROF, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)


def read_as_load(command, path, options):
    with Path(os.devnull).open("w", encoding="utf-8") as null, redirect_stdout(null), redirect_stderr(null):
        command.main(["convert", str(path), *options], standalone_mode=False)


def read_as_signal(path, options):
    values = dict(zip(options[::2], options[1::2], strict=True))
    changes = {"columns": dict([values["--column"].split("=")])} if "--column" in values else {}
    changes |= {"series": values["--series"]} if "--series" in values else {}
    read_signal_file(path, "price", ReadOptions(values.get("--timezone")).apply_changes(changes)).format_summary()


def read_as_log(path):
    with tempfile.TemporaryDirectory() as root, Station(root) as station:
        create_source(f"file:{path}", "Europe/Berlin").read_new_lines(station._recorder, threading.Event())


@targets.requires(CASE_FILES)
def fuzz_readers(table):
    """Each file is read as its own kind. One in ten is also read as the other kind, and one in ten is followed."""
    cases = [
        (directory / name, case["options"])
        for directory in CASE_DIRECTORIES
        for name, case in json.loads((directory / "expected.json").read_text()).items()
    ]
    logging.disable()
    command = typer.main.get_command(app)
    outcomes = Counter()
    failure_locations = set()
    root = Path(tempfile.mkdtemp(prefix="mutations-"))
    warnings.simplefilter("error", RuntimeWarning)  # NumPy's would reach the user with a line of source code
    for seed in range(MUTATION_COUNT):
        rng = random.Random(seed)
        original, options = rng.choice(cases)
        name, data = mutate_file(original.name, original.read_bytes(), rng)
        path = root / f"{seed}-{name}"
        path.write_bytes(data)
        is_signal = original.parent.name == "signal-files"
        try:
            with limit_cpu_time(MAX_CPU_S):
                if seed % 10 == 0:
                    read_as_log(path)
                if seed % 10 == 1:
                    is_signal, options = not is_signal, []
                read_as_signal(path, options) if is_signal else read_as_load(command, path, options)
            outcomes["read"] += 1
        except InputError:
            outcomes["refused"] += 1
        except (Exception, CpuTimeout) as error:
            outcomes["hangs" if isinstance(error, CpuTimeout) else "tracebacks"] += 1
            frame = [each for each in traceback.extract_tb(error.__traceback__) if "fedgame_" in each.filename][-1]
            if (frame.filename, frame.lineno) not in failure_locations:
                failure_locations.add((frame.filename, frame.lineno))
                print(f"{path} {' '.join(options)}\n  {frame.filename}:{frame.lineno}: {error!r:.150}", flush=True)
                continue  # the file is kept, to reproduce the failure
        path.unlink()
    if not failure_locations:
        root.rmdir()
    targets.print_measurement(
        f"of {MUTATION_COUNT:,} mutated files, read / refused", f"{outcomes['read']:,} / {outcomes['refused']:,}"
    )
    table.check_at_most("tracebacks", outcomes["tracebacks"], 0)
    table.check_at_most(f"hangs of over {MAX_CPU_S} CPU seconds", outcomes["hangs"], 0)


if __name__ == "__main__":
    targets.run_benchmark(measure_million_rows, measure_malicious_files, measure_malicious_logs, fuzz_readers)
