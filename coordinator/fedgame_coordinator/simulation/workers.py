"""Distributes a backtest's stations over worker processes: on this machine, or in a Dask cluster.

A station stays in one worker with its dataset, so only its messages and results are transferred.
"""

import concurrent.futures
import itertools
import multiprocessing
import os
import pkgutil
import signal
import threading
import uuid
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import BrokenExecutor, Executor, Future, ProcessPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from fedgame_coordinator.simulation.scenario import BacktestSetup
from fedgame_coordinator.simulation.station_host import StationHost, Step, StepRunner, create_host
from fedgame_edge.schema.messages import RELEASE
from fedgame_edge.util.errors import FedgameError, InputError

MAX_DEFAULT_WORKER_COUNT = 8  # each needs about 200 MB besides its stations
MIN_STATIONS_PER_WORKER = 4  # by default: fewer do not repay a process's start-up
DEFAULT_BATCH_SIZE = 32
PENDING_TASKS_PER_WORKER = 3  # bounds the memory of results that wait for an earlier station's
CONNECT_TIMEOUT_S = 10
LIVENESS_INTERVAL_S = 2

_hosts: dict[str, StationHost] = {}  # in a worker, by id


class WorkerLostError(FedgameError):
    code = "worker_lost"


@dataclass
class _Worker:
    description: str
    executor: Executor
    is_alive: Callable[[], bool] = lambda: True

    def submit_task[Result](self, function: Callable[..., Result], *arguments: object) -> Callable[[], Result]:
        """Submit a task. Return a function that waits for its result."""
        with self._translate_errors():
            future = self.executor.submit(function, *arguments)
        return lambda: self._wait_for_result(future)

    def _wait_for_result[Result](self, future: Future[Result]) -> Result:
        with self._translate_errors():
            while not concurrent.futures.wait([future], LIVENESS_INTERVAL_S).done:
                if not self.is_alive():  # Dask would wait for it to return
                    raise BrokenExecutor
            return future.result()

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except (BrokenExecutor, concurrent.futures.CancelledError) as error:
            raise WorkerLostError(
                f"{self.description} was lost with its stations' state: check that it has enough memory, and run the "
                "backtest again"
            ) from error


class _WorkerPool:
    """A `StepRunner` whose stations are assigned to the workers in turn."""

    def __init__(self, workers: list[_Worker], names: list[str]) -> None:
        self._workers = workers
        self._host_ids = [uuid.uuid4().hex for _ in workers]
        self._station_indices = {name: index for index, name in enumerate(names)}

    def open_hosts(self, setup: BacktestSetup, methods: Sequence[str]) -> None:
        tasks = []
        for index, indices in self._split_by_worker(self._station_indices).items():
            arguments = self._host_ids[index], setup.select_stations(list(indices)), methods, indices
            tasks.append(self._workers[index].submit_task(_open_host, *arguments))
        for wait_for_task in tasks:
            wait_for_task()

    def close_hosts(self) -> None:
        """Free the stations, because a cluster's workers outlive the backtest."""
        for worker, host_id in zip(self._workers, self._host_ids, strict=True):
            with suppress(WorkerLostError):
                worker.submit_task(_close_host, host_id)()

    def run_step[Argument, Result](
        self, step: Step[Argument, Result], arguments: Mapping[str, Argument], batch_size: int = DEFAULT_BATCH_SIZE
    ) -> Iterator[tuple[str, Result]]:
        pending = deque[tuple[Sequence[str], list[Callable[[], dict[str, Result]]]]]()

        def collect_oldest_batch() -> list[tuple[str, Result]]:
            names, tasks = pending.popleft()
            results = {name: result for wait_for_task in tasks for name, result in wait_for_task().items()}
            return [(name, results[name]) for name in names]

        for names in itertools.batched(arguments, batch_size * len(self._workers), strict=False):
            tasks = [
                self._workers[index].submit_task(_run_step, self._host_ids[index], step, worker_arguments)
                for index, worker_arguments in self._split_by_worker({name: arguments[name] for name in names}).items()
            ]
            pending.append((names, tasks))
            if len(pending) == PENDING_TASKS_PER_WORKER:
                yield from collect_oldest_batch()
        while pending:
            yield from collect_oldest_batch()

    def _split_by_worker[Value](self, by_station: Mapping[str, Value]) -> dict[int, dict[str, Value]]:
        parts: dict[int, dict[str, Value]] = {}
        for name, value in by_station.items():
            parts.setdefault(self._station_indices[name] % len(self._workers), {})[name] = value
        return parts


@contextmanager
def start_workers(
    setup: BacktestSetup, methods: Sequence[str], worker_count: int | None = None, cluster: str | None = None
) -> Iterator[StepRunner]:
    """Yield a runner of all stations. `cluster` is the address of a Dask scheduler.

    `worker_count` defaults to all of a cluster's workers, or to the CPU count. One local worker is this process.
    """
    names = list(setup.loads)
    if worker_count is None and cluster is None:
        cpu_count = os.process_cpu_count() or 1
        worker_count = min(cpu_count, MAX_DEFAULT_WORKER_COUNT, max(1, len(names) // MIN_STATIONS_PER_WORKER))
    worker_count = min(worker_count or len(names), len(names))
    if worker_count == 1 and cluster is None:
        yield create_host(setup, methods, {name: index for index, name in enumerate(names)})
        return
    with ExitStack() as stack:
        if cluster is None:
            pool = _WorkerPool([_start_process(index, stack) for index in range(worker_count)], names)
        else:
            pool = _WorkerPool(_connect_to_cluster(cluster, stack)[:worker_count], names)
            stack.callback(pool.close_hosts)
        pool.open_hosts(setup, methods)
        yield pool


def _start_process(index: int, stack: ExitStack) -> _Worker:
    # A fork would copy torch's threads and memory.
    executor = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _initialize_process)
    stack.callback(executor.shutdown, cancel_futures=True)
    return _Worker(f"worker process {index + 1}", executor)


def _initialize_process() -> None:
    """Leave Ctrl-C to the parent, and exit if the parent is killed."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)

    def exit_after_parent() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    threading.Thread(target=exit_after_parent, daemon=True).start()


def _connect_to_cluster(address: str, stack: ExitStack) -> list[_Worker]:
    try:
        import distributed
    except ImportError as error:
        raise InputError(
            "--cluster needs Dask: pip install 'fedgame-edge[cluster]'", code="cluster_unavailable"
        ) from error
    try:
        client: Any = stack.enter_context(distributed.Client(address, timeout=CONNECT_TIMEOUT_S, set_as_default=False))
    except (OSError, ValueError) as error:
        raise InputError(
            f"cannot connect to the Dask scheduler at {address}: {error}", code="cluster_unavailable"
        ) from error

    def create_worker(worker_address: str) -> _Worker:
        def is_alive() -> bool:
            return client.status == "running" and worker_address in client.nthreads()

        return _Worker(
            f"the Dask worker {worker_address}", client.get_executor(workers=[worker_address], pure=False), is_alive
        )

    # A function of the standard library, which a worker with any release, or none, can run.
    releases = client.run(pkgutil.resolve_name, "fedgame_edge.schema.messages:RELEASE", on_error="return")
    if not releases:
        raise InputError(f"the Dask scheduler at {address} has no workers", code="cluster_unavailable")
    for worker_address, release in releases.items():
        if release != RELEASE:
            raise InputError(
                f"the Dask worker {worker_address} needs fedgame-edge {RELEASE}, got {release!r}",
                code="cluster_unavailable",
            )
    return list(map(create_worker, sorted(releases)))


def _open_host(host_id: str, setup: BacktestSetup, methods: Sequence[str], station_indices: dict[str, int]) -> None:
    _hosts[host_id] = create_host(setup, methods, station_indices)


def _close_host(host_id: str) -> None:
    _hosts.pop(host_id, None)


def _run_step[Argument, Result](
    host_id: str, step: Step[Argument, Result], arguments: dict[str, Argument]
) -> dict[str, Result]:
    if host_id not in _hosts:
        raise BrokenExecutor("the worker has restarted")
    return dict(_hosts[host_id].run_step(step, arguments))
