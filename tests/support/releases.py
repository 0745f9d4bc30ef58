"""State and code of earlier releases, and a way to kill a process at any SQL statement of a migration."""

import functools
import io
import json
import os
import shutil
import signal
import sqlite3
import subprocess
import tarfile
from contextlib import closing
from dataclasses import asdict
from datetime import datetime

import numpy as np

from fedgame_edge import Station
from fedgame_edge.model.package import Package
from fedgame_edge.schema.messages import RELEASE
from fedgame_edge.schema.training import PACKAGE_FORMATS
from fedgame_edge.storage.migrations.model_packages import load_package
from tests.support.targets import ROOT, Requirement

FIXTURES = ROOT / "tests/upgrade/fixtures"
FIRST_RELEASE_COMMIT = "369c0e4"
PREVIOUS_RELEASE_COMMIT = "a86b465"
# The id of `own.fgm` after conversion. It must never change: stations and coordinators convert independently.
CONVERTED_PACKAGE_ID = "2b2f24b8252012d973e6477a8c56dfa2"
CURRENT_RELEASE_FIELDS = {"release": RELEASE, "formats": list(PACKAGE_FORMATS)}  # of a request or an upload
PRESERVED_STATUS_KEYS = ("name", "timezone", "rounds", "payload_bytes_up", "privacy_epsilon")


def _has_commit(commit):
    command = ["git", "-C", ROOT, "cat-file", "-e", commit]
    return shutil.which("git") and subprocess.run(command, capture_output=True).returncode == 0


FIRST_RELEASE = Requirement(
    f"commit {FIRST_RELEASE_COMMIT} in git's history", lambda: _has_commit(FIRST_RELEASE_COMMIT)
)
PREVIOUS_RELEASE = Requirement(
    f"commit {PREVIOUS_RELEASE_COMMIT} in git's history", lambda: _has_commit(PREVIOUS_RELEASE_COMMIT)
)


def check_out_release(commit, directory):
    """Extract `commit`, and return the environment in which Python runs it. Return None if git lacks the commit."""
    command = ["git", "-C", ROOT, "archive", commit]
    try:
        archive_bytes = subprocess.run(command, capture_output=True, check=True).stdout
    except (OSError, subprocess.CalledProcessError):
        return None
    with tarfile.open(fileobj=io.BytesIO(archive_bytes)) as archive:
        archive.extractall(directory, filter="data")
    paths = [directory, directory / "coordinator", directory / "cli"]
    # PYTHONSAFEPATH excludes the working directory, which may be this checkout.
    return {"PYTHONPATH": os.pathsep.join(map(str, paths)), "PYTHONSAFEPATH": "1"}


def unpack_format_1(directory):
    """Extract the stations `noisy`, `plain` and `custom`, and `coordinator`, `fleet.backup` and `own.fgm`.

    Return the values that release 0.1.0 read from them.
    """
    with tarfile.open(FIXTURES / "format-1.tar.xz") as archive:
        archive.extractall(directory, filter="data")
    return json.loads((directory / "expected.json").read_text())


def list_changes_since_format_1(directory, expected):
    """Return the names of the values that differ from `expected`, which release 0.1.0 read from the same station.

    A station with its operator's package must give the same forecast. Any other must run the current shipped package.
    """
    start, end = datetime.fromisoformat(expected["start"]), datetime.fromisoformat(expected["end"])
    with Station(directory) as station:
        load_kw = np.array(station.load_kw(start, end, 5), float)
        forecast = station.forecast(end)
        status = asdict(station.status())
    quantiles_kw = [forecast.p10_kw, forecast.p50_kw, forecast.p90_kw]
    is_same = {
        "load": np.allclose(load_kw, np.array(expected["load_kw"], float), rtol=1e-6, atol=1e-4, equal_nan=True),
        **{field: status[field] == expected["status"][field] for field in PRESERVED_STATUS_KEYS},
    }
    if expected["status"]["name"] == "custom":
        is_same["model"] = CONVERTED_PACKAGE_ID[:12] in status["model"]
        is_same["forecast"] = np.allclose(quantiles_kw, expected["quantiles_kw"], rtol=1e-4, atol=2e-3)
    else:
        is_same["model"] = Package.load_shipped(900).id.hex()[:12] in status["model"]
    return [name for name, same in is_same.items() if not same]


def dump_database(path):
    """Return a database's format and all of its rows."""
    with closing(sqlite3.connect(path)) as connection:
        tables = [name for (name,) in connection.execute("SELECT name FROM sqlite_master WHERE type = 'table'")]
        rows = {table: connection.execute(f"SELECT * FROM {table}").fetchall() for table in tables}
        return connection.execute("PRAGMA user_version").fetchone()[0], rows


def run_until_killed(job, statement_number):
    """Run `job` in a child process, and kill that at SQL statement `statement_number`. Return whether it was killed."""
    child_pid = os.fork()
    if child_pid:
        status = os.waitstatus_to_exitcode(os.waitpid(child_pid, 0)[1])
        assert status in (0, -signal.SIGKILL), "the job raised an exception"
        return status != 0
    statement_count = 0
    connect = sqlite3.connect

    def count_statement(_):
        nonlocal statement_count
        statement_count += 1
        if statement_count == statement_number:
            os.kill(os.getpid(), signal.SIGKILL)

    def connect_and_count(*arguments, **options):
        connection = connect(*arguments, **options)
        connection.set_trace_callback(count_statement)
        return connection

    sqlite3.connect = connect_and_count
    try:
        job()
        os._exit(0)
    finally:
        os._exit(1)


@functools.cache
def load_converted_package():
    """Return the operator's package of format 1, as converted."""
    with tarfile.open(FIXTURES / "format-1.tar.xz") as archive:
        return load_package(archive.extractfile("own.fgm").read())
