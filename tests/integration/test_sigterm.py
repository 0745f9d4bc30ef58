"""SIGTERM while a command starts gives the same exit status as it does later."""

import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

TIMEOUT_S = 60


def is_importing_commands(pid):
    return f"SigBlk:\t{1 << signal.SIGTERM - 1:016x}" in Path(f"/proc/{pid}/status").read_text()


def is_resident(pid):
    return b"fedgame_cli.station_process" in Path(f"/proc/{pid}/cmdline").read_bytes()


@pytest.mark.parametrize(
    ("arguments", "has_reached_phase", "expected_status"),
    [
        (["run"], is_resident, 0),
        (["run"], is_importing_commands, 0),
        (["--config", "/dev/null", "join"], is_importing_commands, 0),
        (["status"], is_importing_commands, 143),
    ],
)
def test_sigterm_during_startup(tmp_path, arguments, has_reached_phase, expected_status):
    command = [sys.executable, "-m", "fedgame_cli", *arguments, "--state", tmp_path]
    with subprocess.Popen(command, stdin=subprocess.DEVNULL) as process:
        deadline_s = time.monotonic() + TIMEOUT_S
        while process.poll() is None and not has_reached_phase(process.pid) and time.monotonic() < deadline_s:
            time.sleep(0.002)
        process.terminate()
        assert process.wait(TIMEOUT_S) == expected_status
        assert time.monotonic() < deadline_s
