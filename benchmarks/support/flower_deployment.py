"""A real Flower deployment on loopback, in a virtual environment of its own, with its telemetry off."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, closing, suppress
from pathlib import Path

import numpy as np

from benchmarks.support.job_cache import CACHE_DIRECTORY
from fedgame_coordinator.simulation.demo import find_free_ports
from fedgame_coordinator.util import subprocesses
from tests.support.live_fleet import wait_until
from tests.support.proxy import Proxy

VENV = CACHE_DIRECTORY / "flower"
PACKAGES = ("flwr==1.42.0", "torch==2.13.0")


def install_flower():
    if not (VENV / "bin/flwr").exists():
        subprocess.run([sys.executable, "-m", "venv", VENV], check=True)
        subprocess.run([VENV / "bin/pip", "install", "--quiet", *PACKAGES], check=True)
    return VENV


def _is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def _stop_process_group(process):
    """Stop `process` and its children, which are in the session that `spawn_process` created for it."""
    subprocesses.stop_processes(process)
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)


def run_flower(directory, dataset, rounds, idle_s=0):
    """Join one node, train `rounds` rounds, and idle for `idle_s`. Byte counts are TCP payload, without TLS."""
    directory, (superlink_port, proxy_port, node_port) = directory / "flower", find_free_ports(3)
    directory.mkdir()
    for name, values in dataset.get_batch().items():
        np.save(directory / f"{name}.npy", values)
    (directory / "config.toml").write_text(
        f'[superlink]\ndefault = "own"\n[superlink.own]\naddress = "127.0.0.1:{superlink_port}"\ninsecure = true\n'
    )
    env = os.environ | {"FLWR_TELEMETRY_ENABLED": "0", "FLWR_DISABLE_UPDATE_CHECK": "1", "FLWR_HOME": str(directory)}
    env |= {"PATH": f"{install_flower() / 'bin'}:{env['PATH']}", "OMP_NUM_THREADS": "1", "PYTHONPATH": ""}
    with ExitStack() as stack:
        log = stack.enter_context((directory / "log").open("wb"))

        def spawn_service(*command):
            stack.callback(
                _stop_process_group, process := subprocesses.spawn_process(list(map(str, command)), log, env)
            )
            return process

        spawn_service(
            "flower-superlink",
            "--insecure",
            "--host",
            "127.0.0.1",
            "--port",
            superlink_port,
            "--disable-runtime-dependency-installation",
        )
        wait_until(lambda: _is_listening(superlink_port), description="the SuperLink")
        proxy = stack.enter_context(closing(Proxy(("127.0.0.1", proxy_port), ("127.0.0.1", superlink_port))))
        run = spawn_service(
            "flwr", "run", Path(__file__).parent / "flower_app", "own", "--run-config", f"rounds={rounds}", "--stream"
        )
        wait_until(
            lambda: b"ROUND 1" in (directory / "log").read_bytes() or run.poll() is not None, 120, "the ServerApp"
        )
        node_options = "--host", "127.0.0.1", "--port", node_port, "--node-config", f'directory="{directory}"'
        spawn_service("flower-supernode", "--insecure", "--superlink", f"127.0.0.1:{proxy_port}", *node_options)
        wait_until(
            lambda: (directory / "log").read_bytes().count(b"Sent successfully") >= rounds or run.poll() is not None,
            300,
            "the rounds",
        )
        assert (directory / "rounds.jsonl").exists(), (directory / "log").read_text()[-3000:]
        busy_bytes = proxy.byte_count
        time.sleep(idle_s)
        round_results = [json.loads(line) for line in (directory / "rounds.jsonl").read_text().splitlines()]
        medians = {key: float(np.median([each[key] for each in round_results])) for key in round_results[0]}
        return medians | {"busy_bytes": busy_bytes, "idle_bytes": proxy.byte_count - busy_bytes}
