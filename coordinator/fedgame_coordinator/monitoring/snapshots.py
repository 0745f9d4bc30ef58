"""Caches snapshots of the fleet's status for the web server, and tracks whether the main loop is running."""

import threading
import time
from collections import defaultdict
from typing import NamedTuple

from fedgame_coordinator.monitoring.status import StatusReader
from fedgame_coordinator.schema import FleetStatus, SeriesSummary
from fedgame_coordinator.storage.fleet_store import FleetStore
from fedgame_coordinator.storage.forecast_totals import SharedForecastStore
from fedgame_coordinator.storage.signals import FleetSignalStore
from fedgame_coordinator.totals.schema import Total
from fedgame_edge.outputs.text_formatting import format_duration
from fedgame_edge.util.errors import LinkError, StorageError
from fedgame_edge.util.retry import describe_error

STALL_TIMEOUT_S = 60  # the main loop runs every second, and closes the largest round in a few seconds
MAX_SNAPSHOT_AGE_S = 5  # even without writes, because a station's state also changes with time
# A large fleet's database changes constantly, so its snapshots have a time to live (TTL).
STATIONS_PER_TTL_SECOND = 10_000
TOTAL_TTL_FACTOR = 30  # totals are the most expensive part of a snapshot, and change slowly


class Heartbeat:
    """Records each step of the main loop, so that the web server can detect a failure or a stall."""

    def __init__(self) -> None:
        self._stepped_at = time.monotonic()
        self._failure: str | None = None

    def record_step(self, round_error: Exception | None = None) -> None:
        self._stepped_at = time.monotonic()
        if round_error:
            self.record_failure(round_error)
        else:
            self._failure = None

    def record_failure(self, error: Exception) -> None:
        cause = "has lost its broker" if isinstance(error, LinkError) else "cannot run rounds"
        self._failure = f"The coordinator {cause}: {describe_error(error)}."

    def get_failure(self) -> str | None:
        """Return the reason why stations are not being served, or None if they are."""
        idle_s = time.monotonic() - self._stepped_at
        if self._failure is None and idle_s > STALL_TIMEOUT_S:
            return f"The coordinator is stalled: its main loop has not run for {format_duration(idle_s)}."
        return self._failure


class SignalReports(NamedTuple):
    series: SeriesSummary
    # station names by `expected`, by each usage in `StationStatus.signals`, and by `unknown` if they report none
    names: defaultdict[str, list[str]]


class Snapshot(NamedTuple):
    fleet: FleetStatus
    signals: list[SeriesSummary]
    totals: list[Total]  # the fleet's total is first
    state_directory: str = "DIR"  # for the commands that the pages print
    is_current: bool = True
    failure: str | None = None  # the reason why no newer snapshot could be read

    @property
    def ttl_s(self) -> int:
        """How long the snapshot is current regardless of writes. It is 0 for a small fleet."""
        return len(self.fleet.stations) // STATIONS_PER_TTL_SECOND

    def group_signal_reports(self) -> list[SignalReports]:
        """Return, for each published series, the reports of the stations that should receive it."""
        reports = {(each.name, each.group): SignalReports(each, defaultdict(list)) for each in self.signals}
        for name in dict.fromkeys(each.name for each in self.signals):
            for station in self.fleet.stations:
                report = reports.get((name, station.group)) or reports.get((name, None))
                if report and station.station_id:
                    usage = ("unknown",) if station.signals is None else station.signals.get(name, ())
                    for key in ("expected", *usage):
                        report.names[key].append(station.name)
        return list(reports.values())


class SnapshotCache:
    """Refreshes the snapshot in a background thread, so that a request does not wait long for a large fleet."""

    def __init__(self, store: FleetStore) -> None:
        self._store = store
        self._status = StatusReader(store)
        self._version: object = None  # until the first snapshot is read
        self._latest: Snapshot
        self._totals: list[Total] = []
        self._totals_computed_s = 0.0
        self._read_s = 0.0
        self._thread_lock = threading.Lock()
        self._refresh_thread: threading.Thread | None = None

    def get_snapshot(self, timeout_s: float) -> Snapshot:
        """Wait up to `timeout_s` for a current snapshot. The first has no timeout, because there is no other."""
        with self._thread_lock:
            if self._version is None:
                self._replace_snapshot(0)
            if self._refresh_thread is None or not self._refresh_thread.is_alive():
                self._refresh_thread = threading.Thread(target=self._refresh_snapshot, name="fleet status", daemon=True)
                self._refresh_thread.start()
            thread = self._refresh_thread
        thread.join(timeout_s)
        return self._latest._replace(is_current=False) if thread.is_alive() else self._latest

    def _refresh_snapshot(self) -> None:
        age_s = abs(time.time() - self._read_s)
        if age_s < self._latest.ttl_s and not self._latest.failure:
            return
        try:
            if self._read_version() != self._version or age_s > MAX_SNAPSHOT_AGE_S or self._latest.failure:
                self._replace_snapshot(TOTAL_TTL_FACTOR * self._latest.ttl_s)
        except StorageError as error:
            failure = f"The fleet's database cannot be read: {error}."
            self._latest = self._latest._replace(is_current=False, failure=failure)

    def _read_version(self) -> object:
        return self._store.database.query("PRAGMA data_version")

    def _replace_snapshot(self, total_ttl_s: float) -> None:
        version, now_s = self._read_version(), time.time()  # read first, so that a concurrent write is detected later
        if abs(now_s - self._totals_computed_s) >= total_ttl_s:
            self._totals = SharedForecastStore(self._store.database).compute_totals(now_s)
            self._totals_computed_s = now_s
        signals = FleetSignalStore(self._store).list_summaries()
        self._latest = Snapshot(self._status.read_status(), signals, self._totals, str(self._store.directory.resolve()))
        self._read_s, self._version = time.time(), version
