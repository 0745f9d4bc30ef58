"""Measures the peak memory of a process and its children, on Linux.

Sampling alone would miss a short peak, so each sample reads and resets the kernel's high-water mark. The larger of the
children's memory at the start and at the end of the sampling interval is added to it.
"""

import threading
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

SAMPLE_INTERVAL_S = 0.01
_RESET_HIGH_WATER_MARK = "5"
_PF_FORKNOEXEC = 0x40  # a child that has not called exec still shares its parent's memory


class PeakMemory(NamedTuple):
    total_mb: float = 0
    from_files_mb: float = 0  # file-backed pages of the process, which the kernel can evict
    children_mb: float = 0


def _read_sizes_mb(path):
    """Return the sizes in a /proc file by name. A process that has just exited has none."""
    lines = (line.split() for line in path.read_text().splitlines() if line.endswith(" kB"))
    return {name.rstrip(":"): int(size) * 1024 / 1e6 for name, size, _ in lines}


def _iterate_descendants(process):
    for thread in (process / "task").iterdir():
        with suppress(OSError):
            for pid in (thread / "children").read_text().split():
                yield Path("/proc", pid)
                yield from _iterate_descendants(Path("/proc", pid))


def _measure_unshared_mb(child):
    """Return the private memory of `child`, plus what it has freed since its peak."""
    with suppress(OSError, KeyError):
        flags = int((child / "stat").read_text().rpartition(")")[2].split()[6])
        if not flags & _PF_FORKNOEXEC:
            pages, status = _read_sizes_mb(child / "smaps_rollup"), _read_sizes_mb(child / "status")
            return pages["Private_Clean"] + pages["Private_Dirty"] + status["VmHWM"] - status["VmRSS"]
    return 0


class MemoryMonitor:
    """Samples a process's resident memory, plus its children's unshared memory."""

    def __init__(self, pid):
        self._process = Path("/proc", str(pid))
        self._lock = threading.Lock()
        self._peak = PeakMemory()
        self._children_mb = 0
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._run_sampling_loop, daemon=True)
        self._thread.start()

    def pop_peak(self):
        """Return the peak since the previous call. Raises if the process has exited."""
        self._sample_memory()
        with self._lock:
            peak, self._peak = self._peak, PeakMemory()
        return peak

    def close(self):
        self._closed.set()
        self._thread.join()

    def _run_sampling_loop(self):
        while not self._closed.wait(SAMPLE_INTERVAL_S):
            with suppress(OSError, KeyError):
                self._sample_memory()

    def _sample_memory(self):
        with self._lock:
            children_mb = sum(map(_measure_unshared_mb, _iterate_descendants(self._process)))
            sizes_mb = _read_sizes_mb(self._process / "status")
            (self._process / "clear_refs").write_text(_RESET_HIGH_WATER_MARK)
            max_children_mb = max(children_mb, self._children_mb)
            self._peak = max(
                self._peak, PeakMemory(sizes_mb["VmHWM"] + max_children_mb, sizes_mb["RssFile"], max_children_mb)
            )
            self._children_mb = children_mb
