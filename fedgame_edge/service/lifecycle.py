"""Starts and stops a station's scheduler and workers, and closes the station safely while threads use it."""

import functools
import inspect
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fedgame_edge.util import atomic_files
from fedgame_edge.util.errors import ClosedError

if TYPE_CHECKING:
    from fedgame_edge.service.scheduler import Scheduler
    from fedgame_edge.service.workers import Workers


class Runner:
    """Runs the scheduler and the workers, in the caller's thread or in the background."""

    def __init__(
        self,
        directory: Path,
        create_scheduler: Callable[[threading.Event], "Scheduler"],
        create_workers: Callable[[], "Workers"],
    ) -> None:
        self._directory = directory
        self._create_scheduler = create_scheduler
        self._create_workers = create_workers
        self._stop = threading.Event()
        self._has_run = False
        self.is_closed = False
        self._background_thread: threading.Thread | None = None

    def run_rounds(self, rounds: int) -> None:
        with ExitStack() as stack:
            self._prepare_run(stack).run_rounds(rounds)

    def run(self) -> None:
        with ExitStack() as stack:
            self._prepare_run_with_workers(stack).run_forever()

    def start(self) -> None:
        with ExitStack() as stack:
            scheduler = self._prepare_run_with_workers(stack)
            thread_stack = stack.pop_all()

        def run_in_background() -> None:
            with thread_stack:
                scheduler.run_forever()

        self._background_thread = threading.Thread(target=run_in_background, name="fedgame", daemon=True)
        self._background_thread.start()

    def stop(self) -> None:
        self._stop.set()

    def close(self) -> None:
        """Like `stop`, but also cancel a run that another thread is starting."""
        self.is_closed = True
        self.stop()

    def stop_and_join(self) -> None:
        """Stop the background thread, if there is one, and wait for it."""
        if thread := self._background_thread:
            self.stop()
            thread.join()
            self._background_thread = None

    @contextmanager
    def pause_background_run(self) -> Iterator[None]:
        """Stop a background run during the block, and then restart it with the current settings."""
        was_running = self._background_thread is not None and not self._stop.is_set()
        self.stop_and_join()
        try:
            yield
        finally:
            if was_running and not self.is_closed:
                self.start()

    def _prepare_run(self, stack: ExitStack) -> "Scheduler":
        if self._stop.is_set():
            self.stop_and_join()
        self._directory.mkdir(0o700, parents=True, exist_ok=True)
        stack.enter_context(atomic_files.lock_directory(self._directory))
        if self._has_run:  # a `stop` before the first run still applies
            self._stop.clear()
        if self.is_closed:  # tested after `clear`, which may have undone the `stop` of a concurrent `close`
            self.stop()
        self._has_run = True
        return self._create_scheduler(self._stop)

    def _prepare_run_with_workers(self, stack: ExitStack) -> "Scheduler":
        scheduler = self._prepare_run(stack)
        workers = self._create_workers()
        stack.callback(workers.stop_threads)
        workers.start_threads()
        return scheduler


class Lifecycle:
    """On `close`, calls in progress finish, later calls raise, and the resources are released once."""

    def __init__(self, description: str, release_resources: Callable[[], None]) -> None:
        self._description = description
        self._release_resources = release_resources
        self._condition = threading.Condition()  # its lock is reentrant, as a signal handler needs
        self._calling_threads: list[int] = []  # one entry for each call in progress
        self._deferring_thread: int | None = None
        self._releasing_thread: int | None = None
        self._is_closed = False
        self._is_released = False

    @contextmanager
    def track_call(self) -> Iterator[None]:
        """Raise ClosedError after `close`, unless nested in a call that started earlier."""
        thread = threading.get_ident()
        with self._condition:
            if self._is_closed and thread not in self._calling_threads:
                raise ClosedError(f"{self._description} is closed: create a new Station to use it again")
            self._calling_threads.append(thread)
        try:
            yield
        finally:
            with self._condition:
                self._calling_threads.remove(thread)
                self._condition.notify_all()
            if thread == self._deferring_thread:
                self.close()

    def close(self) -> None:
        """Wait for the calls in progress, and release the resources. If that raises, the next `close` retries.

        Within a call, such as in a signal handler, return immediately: that call completes the close when it ends.
        """
        thread = threading.get_ident()
        with self._condition:
            self._is_closed = True
            if thread in self._calling_threads:
                self._deferring_thread = thread
                return
            if thread == self._releasing_thread:
                return
            self._condition.wait_for(lambda: not self._calling_threads and self._releasing_thread is None)
            if self._is_released:
                return
            self._releasing_thread = thread
        try:
            self._release_resources()
            self._is_released = True
        finally:
            with self._condition:
                self._releasing_thread = None
                self._condition.notify_all()


def track_public_calls[Class: type](*untracked_names: str) -> Callable[[Class], Class]:
    """Wrap each public method of a class, except `untracked_names`, in its `_lifecycle.track_call`."""

    def wrap_method(method: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(method)
        def call_method(self: Any, /, *args: Any, **kwargs: Any) -> Any:
            with self._lifecycle.track_call():
                return method(self, *args, **kwargs)

        return call_method

    def wrap_class(cls: Class) -> Class:
        for name, member in list(vars(cls).items()):
            if inspect.isfunction(member) and not name.startswith("_") and name not in untracked_names:
                setattr(cls, name, wrap_method(member))
        return cls

    return wrap_class
