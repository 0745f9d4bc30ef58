"""Selects torch's device and thread count, and runs batches of stations in parallel."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import torch

from fedgame_edge.util.errors import InputError

STATIONS_PER_THREAD = 1000
CPU_BATCH_ROWS = 256  # few enough for the cache
GPU_BATCH_ROWS = 8192  # enough to occupy a GPU; the head features of a batch take up to 3 GB
MAX_BATCH_THREADS = 8  # more only contend for the GIL
CPU = torch.device("cpu")


def select_device(name: str) -> torch.device:
    """`name` is auto, cpu or cuda."""
    if name != "cpu" and torch.cuda.is_available():
        return torch.device("cuda")
    if name == "cuda":
        raise InputError("--device cuda: torch finds no CUDA device on this machine")
    return CPU


def map_batches[Result](function: Callable[[slice], Result], row_count: int, device: torch.device) -> list[Result]:
    """Return `function` of each batch of `row_count` rows, in order. `function` must be thread-safe.

    On the CPU, each of torch's threads takes whole batches, so a thread that shares its core only processes fewer.
    """
    batch_rows = CPU_BATCH_ROWS if device == CPU else GPU_BATCH_ROWS
    batches = [slice(start, start + batch_rows) for start in range(0, row_count, batch_rows)]
    thread_count = min(torch.get_num_threads(), len(batches), MAX_BATCH_THREADS)
    with use_one_thread():
        if device != CPU or thread_count <= 1:
            return [function(batch) for batch in batches]
        with ThreadPoolExecutor(thread_count, initializer=torch.set_num_threads, initargs=(1,)) as pool:
            return list(pool.map(function, batches))


@contextmanager
def use_one_thread() -> Iterator[None]:
    """Disable parallelism within each operation, which waits for its slowest thread when another process has a core."""
    thread_count = torch.get_num_threads()
    _change_thread_count(1)
    try:
        yield
    finally:
        _change_thread_count(thread_count)


def set_thread_count(station_count: int, max_threads: int) -> None:
    """Use few threads for a small round: between its short operations, idle torch threads only busy-wait."""
    _change_thread_count(min(max_threads, 1 + station_count // STATIONS_PER_THREAD))


def _change_thread_count(thread_count: int) -> None:
    if thread_count != torch.get_num_threads():  # the setter restarts a thread pool
        torch.set_num_threads(thread_count)
