"""A real coordinator, broker and stations on loopback, controlled through the CLI."""

import os
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from paho.mqtt import publish
from typer.testing import CliRunner

from fedgame_cli.main import app
from fedgame_coordinator.brokers.process import find_mosquitto
from fedgame_coordinator.pretraining.site_simulator import SITE_KINDS, simulate_site
from fedgame_coordinator.simulation.demo import find_free_ports
from fedgame_coordinator.storage.fleet_store import FleetStore
from fedgame_coordinator.util import subprocesses
from fedgame_edge import Station
from fedgame_edge.protocol import codecs
from fedgame_edge.service.dependency_wiring import StationComponents
from fedgame_edge.storage.state_directory import StateDirectory
from fedgame_edge.timeseries.load_series import DAY_S, LoadSeries

COMMAND = [sys.executable, "-m", "fedgame_cli"]
SHORT_TIMEOUT_PROFILE = (
    "answer_timeout_s = 3\nlongest_retry_s = 0.5\nmonthly_bytes = 1_000_000_000\ntraining_origins = 128\n"
)


def run_cli(*arguments, check=True, env=None, timeout=300, prefix=()):
    command = [*prefix, *COMMAND, *map(str, arguments)]
    result = subprocess.run(
        command, capture_output=True, text=True, stdin=subprocess.DEVNULL, timeout=timeout, env=os.environ | (env or {})
    )
    assert not check or result.returncode == 0, result.stderr
    return result


def wait_until(condition, timeout_s=60, description="a condition"):
    deadline = time.monotonic() + timeout_s
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {timeout_s} s for {description}")
        time.sleep(0.05)
    return result


def read_memory_mb(pid, field="VmHWM"):
    """Return a field of /proc/PID/status in MB. VmHWM is the peak resident size, and VmRSS the current one."""
    line = next(line for line in Path(f"/proc/{pid}/status").read_text().splitlines() if line.startswith(field))
    return int(line.split()[1]) * 1024 / 1e6


def simulate_recent_load(seed, days=30, kind="workplace"):
    """Return simulated load that ends at the last midnight UTC."""
    load_kw = simulate_site(np.random.default_rng(seed), SITE_KINDS[kind], days).load_kw
    return LoadSeries((int(time.time()) // DAY_S - days) * DAY_S, 300, load_kw)


@contextmanager
def run_plain_mosquitto(directory):
    """Run a site's local broker without TLS. Yield its port and a function that publishes to it."""
    port, log = find_free_ports(1)[0], directory / "site-broker.log"
    (directory / "site.conf").write_text(f"listener {port} 127.0.0.1\nallow_anonymous true\nuser {directory.owner()}\n")
    with log.open("wb") as output:
        process = subprocesses.spawn_process([find_mosquitto(), "-c", str(directory / "site.conf")], output)
    try:
        wait_until(lambda: "running" in log.read_text())
        yield port, lambda topic, text, retain=False: publish.single(topic, text, 1, retain, "127.0.0.1", port)
    finally:
        subprocesses.stop_processes(process)


class LiveFleet:
    def __init__(self, root: Path, *init_options, serve=("--deadline", "0.2"), env=None):
        """`env` can select another release's code for the commands."""
        self.env = env or {}
        self.root, self.state, self.serve_options = root, root / "coordinator", ["--page", "none", *serve]
        self.port, self.enroll_port = find_free_ports(2)
        self.log, self.profile, self.process = root / "serve.log", root / "short-timeouts.toml", None
        root.mkdir(exist_ok=True)
        self.profile.write_text(SHORT_TIMEOUT_PROFILE)
        self.run_command("init", "--port", self.port, "--enrol-port", self.enroll_port, *init_options)

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()

    def run_command(self, *arguments, check=True):
        """Run a coordinator command. To save time, it runs in this process if `check` is set and `env` is empty."""
        command_line = ["coordinator", *map(str, arguments), "--state", str(self.state)]
        if self.env or not check:
            return run_cli(*command_line, check=check, env=self.env)
        result = CliRunner().invoke(app, command_line, catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return result

    def start(self, env=None, wait=True, prefix=()):
        def count_starts():
            return self.log.read_text().count("serving on")

        command = [*prefix, *COMMAND, "coordinator", "serve", "--state", self.state, *self.serve_options]
        env = os.environ | {"OMP_NUM_THREADS": "1"} | self.env | (env or {})
        with self.log.open("ab") as output:
            start_count = count_starts()
            self.process = subprocesses.spawn_process(list(map(str, command)), output, env)
        if wait:
            wait_until(lambda: count_starts() > start_count or self.process.poll(), description="serve")
            assert self.process.poll() is None, self.log.read_text()

    def stop(self):
        if self.process:
            subprocesses.stop_processes(self.process)

    def list_broker_pids(self):
        pid = self.process.pid
        return [int(child) for child in Path(f"/proc/{pid}/task/{pid}/children").read_text().split()]

    def create_invite(self, name, *options):
        return self.run_command("invite", name, "--timezone", "UTC", *options).stdout.strip()

    def enroll_station(self, name, *invite_options, load=None, directory_name=None, **join_options):
        """Enroll a new station, and return its state directory."""
        directory = self.root / (directory_name or name)
        with Station(directory) as station:
            if load is not None:
                station.import_load(load)
            station.join(self.create_invite(name, *invite_options), profile=[str(self.profile)], **join_options)
        return directory

    def read_round_state(self, name):
        store = FleetStore(self.state)
        try:
            return store.load_round_states().get(name)
        finally:
            store.database.close()

    def is_in_sync_with(self, name, directory):
        """Return whether both sides hold bit-identical uploaded and personalized heads, and the station serves it."""
        state, round_state = StateDirectory(directory), self.read_round_state(name)
        progress, learner = state.learning.read_progress(), StationComponents(state).learners.load_learner()
        state.database.close()
        return (
            round_state.update is not None
            and np.array_equal(round_state.head, progress.upload_state.sent_head)
            and np.array_equal(
                codecs.decode_delta(round_state.update.personal, round_state.head), progress.personal_head
            )
            and _is_between(learner.state.candidate, progress.personal_head, learner.get_local_head())
        )


def _is_between(served, personal, local):
    """Return whether `served` interpolates between the personalized head and the local head."""
    if np.array_equal(served, personal):
        return True
    weight = (served - personal) @ (local - personal) / ((local - personal) @ (local - personal))
    return 0 < weight < 1.001 and np.allclose(served, personal + weight * (local - personal), atol=1e-5)


def run_rounds(directory, rounds=1):
    with Station(directory) as station:
        station.run(rounds)
        return station.status()
