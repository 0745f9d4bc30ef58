"""Starts and stops child processes that terminate with their parent."""

import ctypes
import signal
import subprocess
import sys
from typing import IO, Any

_PR_SET_PDEATHSIG = 1
STOP_TIMEOUT_S = 10


def spawn_process(
    command: list[str], output: IO[Any] | None = None, env: dict[str, str] | None = None
) -> subprocess.Popen[bytes]:
    """Start `command`. On Linux it receives SIGTERM even if the parent is killed, which releases its ports."""
    prctl = ctypes.CDLL(None).prctl if sys.platform == "linux" else lambda *_: None
    return subprocess.Popen(
        command,
        stdin=subprocess.DEVNULL,
        stdout=output,
        stderr=output,
        env=env,
        start_new_session=True,  # only the parent receives Ctrl-C, and stops its children in order
        preexec_fn=lambda: prctl(_PR_SET_PDEATHSIG, signal.SIGTERM),
    )


def stop_processes(*processes: subprocess.Popen[bytes]) -> None:
    for process in processes:
        process.terminate()
    for process in processes:
        try:
            process.wait(STOP_TIMEOUT_S)
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()
