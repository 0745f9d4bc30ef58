"""Limits the CPU time that a running station spends on polling its load.

After new readings, a poll takes time in proportion to the meters: about a second for 200 chargers.
"""

import time
from collections.abc import Iterator
from contextlib import contextmanager

MAX_CPU_SHARE = 0.05
MAX_INTERVAL_S = 40  # a change must reach the forecast within a minute


class PollTimer:
    def __init__(self) -> None:
        self._cpu_s = 0.0

    @contextmanager
    def measure_poll(self) -> Iterator[None]:
        started_s = time.thread_time()
        yield
        self._cpu_s = time.thread_time() - started_s

    def compute_interval_s(self, min_interval_s: float) -> float:
        """Return the time until the next poll, from the CPU time of the last one."""
        return max(min_interval_s, min(self._cpu_s / MAX_CPU_SHARE, MAX_INTERVAL_S))
