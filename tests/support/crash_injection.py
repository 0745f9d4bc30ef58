"""Crash injection: kills a job at each of its fsync calls in turn, and once more just after it returns.

Each crash produces three states of the directory: after a kill, a power loss, and a power loss with torn writes. The
scenario's `find_violation` checks each state. Scenarios run in a subprocess, because the shim that intercepts fsync
must be preloaded.
"""

import functools
import importlib
import itertools
import json
import logging
import os
import random
import signal
import subprocess
import sys
import tempfile
import traceback
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from typing import NamedTuple

from tests.support.power_loss import VolatileDirectory, build_shim, recreate_directory
from tests.support.shared_sessions import share_onnx_sessions
from tests.support.targets import ROOT


class CrashScenario(NamedTuple):
    name: str
    files: dict[str, bytes]  # the state directory's content before the job
    job: Callable[[Path], object]
    find_violation: Callable[[Path, bool], str | None]  # takes a directory, and whether the job had returned


class CrashResults(NamedTuple):
    state_counts: dict[str, int]  # the number of checked states, by scenario
    violations: list[str]


def run_crash_scenarios(module, control=None, only=None):
    """Run `module.create_scenarios`. `module.CONTROLS` maps each `control` to a scenario and a bug that it detects."""
    with tempfile.TemporaryDirectory() as work_directory:
        env = os.environ | {"LD_PRELOAD": str(build_shim(Path(work_directory))), "OPENBLAS_NUM_THREADS": "1"}
        command = [sys.executable, "-m", __name__, module.__name__, work_directory, json.dumps([control, only])]
        return CrashResults(*json.loads(subprocess.check_output(command, env=env, cwd=ROOT)))


def _run_until_sync(job, disk, sync_number, inject_bug):
    child_pid = os.fork()
    if not child_pid:
        try:
            os.environ.update(disk.env, DIE_AT_SYNC=str(sync_number))
            with inject_bug():
                job(disk.directory)
            os._exit(0)
        finally:
            traceback.print_exc()
            os._exit(1)
    status = os.waitstatus_to_exitcode(os.waitpid(child_pid, 0)[1])
    assert status in (0, -signal.SIGKILL), "the job raised an exception"
    return status != 0


def _iterate_violations(scenario, work_directory, inject_bug):
    """Yield a violation message, or None, for each crash state."""

    @functools.cache  # many crashes leave identical files
    def find_violation(files, has_returned):
        try:
            return scenario.find_violation(recreate_directory(work_directory / "crashed", dict(files)), has_returned)
        except Exception as error:
            return repr(error)

    rng = random.Random(scenario.name)
    for sync_number in itertools.count(1):
        disk = VolatileDirectory(
            recreate_directory(work_directory / "station", scenario.files), os.environ["LD_PRELOAD"]
        )
        has_returned = not _run_until_sync(scenario.job, disk, sync_number, inject_bug)
        states = disk.read_written_files(), disk.read_synced_files(), disk.read_torn_files(rng)
        for fault, files in zip(("kill", "power loss", "torn writes"), states, strict=True):
            violation = find_violation(frozenset(files.items()), has_returned)
            crash_point = "after returning" if has_returned else f"at sync {sync_number}"
            yield violation and f"{scenario.name}, {fault} {crash_point}: {violation}"
        if has_returned:
            return


@share_onnx_sessions()
def _main(module, work_directory, control, only):
    logging.disable(logging.ERROR)
    only, inject_bug = module.CONTROLS[control] if control else (only, nullcontext)
    results = CrashResults({}, [])
    for scenario in module.create_scenarios(work_directory):
        if only in (None, scenario.name):
            violations = list(_iterate_violations(scenario, work_directory, inject_bug))
            results.state_counts[scenario.name] = len(violations)
            results.violations.extend(filter(None, violations))
        if scenario.name == only:
            break
    print(json.dumps(results))


if __name__ == "__main__":
    _main(importlib.import_module(sys.argv[1]), Path(sys.argv[2]), *json.loads(sys.argv[3]))
