"""Schedules a station's rounds and daily maintenance. After any error, it resumes from the stored state."""

import os
import sys
import threading
import time
from concurrent.futures import Future
from contextlib import suppress
from functools import partial

from fedgame_edge.federation.channel import MessageChannel
from fedgame_edge.federation.client import RoundClient, run_local_rounds
from fedgame_edge.federation.download import PackageDownloader
from fedgame_edge.federation.enrollment import Identity
from fedgame_edge.federation.round_session import RoundPendingError, RoundSession
from fedgame_edge.federation.signal_sync import SignalSyncClient
from fedgame_edge.model.onnx_session import cancel_graphs_on
from fedgame_edge.service.dependency_wiring import StationComponents
from fedgame_edge.service.maintenance import DailyMaintenance
from fedgame_edge.service.polling import PollTimer
from fedgame_edge.util import heap
from fedgame_edge.util.errors import RefusedError, StorageError
from fedgame_edge.util.retry import Backoff, run_with_retry
from fedgame_edge.util.sqlite import CorruptDataError

POLL_INTERVAL_S = 10  # for new days of load, or a clock that has jumped
ROUND_CHECK_INTERVAL_S = 1800
# Training shares the GIL and the database lock with forecasting. At a far lower priority, it would hold them for
# seconds while other programs occupy every core.
NICENESS_INCREMENT = 5


def create_round_session(components: StationComponents, identity: Identity, stop: threading.Event) -> RoundSession:
    state, list_warnings = components.state, components.health.list_warnings
    database, settings, signals = state.database, state.settings, state.signals
    channel = MessageChannel(identity, settings.get_profile(), state.link.read_record(), stop)
    downloader = PackageDownloader(settings, state.packages, identity, channel, components.release_caches)
    signal_sync = SignalSyncClient(
        database,
        settings,
        signals,
        state.load,
        state.learning,
        components.signal_monitor,
        channel,
        identity.get_station_id(),
        list_warnings,
        components.forecaster.compute_forecast,
        components.forecaster.compute_flexibility,
    )
    learners = components.learners
    return RoundSession(
        database, settings, signals, state.link, learners, identity, channel, downloader, signal_sync, list_warnings
    )


def create_round_client(components: StationComponents, stop: threading.Event) -> RoundClient:
    state = components.state
    timeout_s = state.settings.get_profile().answer_timeout_s
    identity = Identity(state.path, timeout_s, state.link.add_wire_bytes, stop.is_set)
    create_session = partial(create_round_session, components, identity, stop)
    return RoundClient(state.settings, state.signals, state.link, state.learning, identity, create_session, stop)


class Scheduler:
    """The caller must hold the state directory's lock."""

    def __init__(self, components: StationComponents, stop: threading.Event) -> None:
        self._state = state = components.state
        self._learners = components.learners
        self._stop = stop
        self._maintenance = DailyMaintenance(state)
        self._maintenance.run_if_due()
        self._round_client = create_round_client(components, stop)
        self._backoff = Backoff(state.settings.get_profile().longest_retry_s)
        self._rounds_before_step: int | None = None
        self._last_schedule_key: object = None
        self._poll_timer = PollTimer()

    def run_rounds(self, rounds: int) -> None:
        """Raise on the first failure that renewing the membership does not fix."""
        with cancel_graphs_on(self._stop):
            self._round_client.run_rounds(rounds)

    def run_forever(self) -> None:
        """Train in a new thread, since a lowered priority is permanent and the caller's thread runs the shutdown."""
        result: Future[None] = Future()
        thread = threading.Thread(target=self._run_at_low_priority, args=(result,), name="training", daemon=True)
        thread.start()
        try:
            result.result()
        finally:  # also after KeyboardInterrupt
            self._stop.set()
            thread.join()

    def _run_at_low_priority(self, result: Future[None]) -> None:
        try:
            if sys.platform == "linux":  # where niceness is per thread
                os.nice(NICENESS_INCREMENT)
            with cancel_graphs_on(self._stop):
                run_with_retry("rounds", self._run_step, self._stop, self._backoff, self._handle_failure)
            result.set_result(None)
        except BaseException as error:
            result.set_exception(error)

    def _run_step(self) -> float:
        self._maintenance.run_if_due()
        with self._poll_timer.measure_poll():
            stored_days = self._state.load.count_stored_days()
        # Checking whether a round is due reads a year of load, so do it only when this key changes.
        schedule_key = stored_days, time.time() // ROUND_CHECK_INTERVAL_S, self._round_client.get_schedule_key()
        if schedule_key != self._last_schedule_key:
            self._rounds_before_step = self._state.learning.read_progress().rounds
            try:
                self._run_due_rounds()
            except RoundPendingError as pending:
                return pending.wait_s
            self._last_schedule_key = schedule_key
        heap.trim_heap()
        return self._poll_timer.compute_interval_s(POLL_INTERVAL_S)

    def _run_due_rounds(self) -> None:
        if not self._round_client.has_fleet():
            run_local_rounds(self._learners, self._state.settings.get_profile().quick_rounds, self._stop)
            return
        try:
            self._round_client.run_rounds()
        except RefusedError:
            run_local_rounds(self._learners, self._state.settings.get_profile().quick_rounds, self._stop)
            raise

    def _handle_failure(self, error: Exception) -> None:
        if isinstance(error, CorruptDataError):
            self._maintenance.mark_due()
        with suppress(StorageError):
            if self._state.learning.read_progress().rounds != self._rounds_before_step:  # the link works intermittently
                self._backoff.reset_delay()
