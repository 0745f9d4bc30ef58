"""Stores what each meter and import reported, and derives the site's load from it.

A reading is pending in memory until a flush appends it to the write-ahead log, which is checkpointed into the database
about hourly. Reads combine all three, and never write.
"""

import threading
import time
from array import array
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from fedgame_edge.schema.history import MeterEntry
from fedgame_edge.storage import catalog, daily_slots, meter_readings
from fedgame_edge.storage.catalog import Catalog
from fedgame_edge.storage.meter_events import MeterEvents
from fedgame_edge.storage.meter_readings import MeterUpdate
from fedgame_edge.storage.write_ahead_log import MeterKey, ReadingBatch, WriteAheadLog
from fedgame_edge.timeseries import site_load
from fedgame_edge.timeseries.load_series import DAY_S, LatestPower, LoadSeries
from fedgame_edge.timeseries.meters import clock_correction
from fedgame_edge.timeseries.meters.imputation import REMOVED_AFTER_DAYS
from fedgame_edge.timeseries.meters.readings import SESSION_SOURCE, ReadingKind
from fedgame_edge.timeseries.meters.revisions import merge_revisions
from fedgame_edge.timeseries.outlier_detection import Mask
from fedgame_edge.timeseries.resampling import SLOT_S
from fedgame_edge.timeseries.site_load import LOOKBACK_DAYS, SiteLoad, compute_site_load
from fedgame_edge.timeseries.slot_series import SlotSeries
from fedgame_edge.util.errors import StorageError
from fedgame_edge.util.sqlite import Database

_WINDOW_S = 66 * DAY_S  # the eight weeks that a forecast reads, plus a margin
CHECKPOINT_AFTER_FLUSHES = 60
CHECKPOINT_AFTER_READINGS = 30_000
_CLOCK_JUMP_DELAY_FACTOR = 4  # a meter's clock jump can be corrected only if it reverses before a log checkpoint
_CHECKPOINT_PREFIX = "bookmark "  # of the record name of a source's checkpoint
_READ_BATCH_S = _WINDOW_S - 5 * DAY_S
_VACUUM_MIN_FREE_PAGES = 64
_DOWNSAMPLE_STEP_S = 10
_DOWNSAMPLED_KINDS = (ReadingKind.REGISTER_KWH, ReadingKind.EXPORT_REGISTER_KWH)


class _CachedUpdate(NamedTuple):
    """An update, and the entry and readings from which it was computed."""

    entry: MeterEntry
    readings: "array[float]"
    update: MeterUpdate


class _LoadView:
    """One revision of the database, overlaid with the uncommitted readings. Caches the last requested window."""

    def __init__(self, database: Database, revision: bytes | None) -> None:
        self.revision = revision
        self._database = database
        self._stored_catalog = catalog.read_catalog(database)
        self.catalog = self._stored_catalog
        self._site_limit_kw = 0.0
        self._updates: dict[int, _CachedUpdate] = {}
        self._entry_slots: dict[int, SlotSeries] = {}
        self._site_load: SiteLoad | None = None

    def apply_batch(self, batch: ReadingBatch, site_limit_kw: float) -> None:
        """Replace the overlay with `batch`, all uncommitted readings. Unchanged meters are not recomputed."""
        reusable_updates = self._updates if site_limit_kw == self._site_limit_kw else {}
        current, readings = meter_readings.assign_entries(self._stored_catalog, batch)
        new_updates = {}
        for entry in current.get_meters():
            rows = readings.get(entry.id, array("d"))
            cached = reusable_updates.get(entry.id)
            if cached is None or cached.entry != entry or cached.readings != rows:
                cached = _CachedUpdate(entry, rows, MeterUpdate(self._database, entry, site_limit_kw))
                if rows:
                    cached.update.add_rows(rows)
            new_updates[entry.id] = cached
            current.entries[entry.id] = cached.update.entry
        days_before = self.get_uncommitted_slots().keys()
        self.catalog = current
        self._updates = new_updates
        if days_before - self.get_uncommitted_slots().keys():  # a clock correction moved readings to other days
            self._entry_slots = {}
        self._site_limit_kw = site_limit_kw
        self._site_load = None

    def get_update(self, entry_id: int) -> MeterUpdate:
        return self._updates[entry_id].update

    def get_uncommitted_slots(self) -> dict[tuple[int, int], SlotSeries]:
        """Return the slots that uncommitted readings have changed, by (day, entry id)."""
        updates = [cached.update for cached in self._updates.values()]
        return {(day, update.entry.id): slots for update in updates for day, slots in update.days.items()}

    def get_site_load(self, start_s: int, end_s: int) -> SiteLoad:
        """Return the site's load for a window that includes `start_s` to `end_s`."""
        window = self._entry_slots.get(daily_slots.IMPORTS_ENTRY_ID)
        if window is None or start_s - LOOKBACK_DAYS * DAY_S < window.start_s or end_s > window.end_s:
            last_s = (end_s // DAY_S + 4) * DAY_S
            first_s = (min(start_s, last_s - _WINDOW_S) // DAY_S - LOOKBACK_DAYS) * DAY_S
            self._site_load = None
            self._entry_slots = {}  # frees the old window before the new one is read
            self._entry_slots = daily_slots.read_all_slots(self._database, first_s, last_s)
        if self._site_load is None:
            imported = self._entry_slots[daily_slots.IMPORTS_ENTRY_ID]
            # An update holds whole days and only gains readings, so copying it again is idempotent.
            for (_, entry_id), slots in self.get_uncommitted_slots().items():
                if not imported.start_s <= slots.start_s < imported.end_s:
                    continue
                if entry_id not in self._entry_slots:
                    self._entry_slots[entry_id] = SlotSeries.create_empty(imported.start_s, imported.end_s)
                self._entry_slots[entry_id].copy_slots_from(slots)
            erasures = self.catalog.get_erasures()
            totals = [
                self._entry_slots[entry.id] for entry in self.catalog.get_totals() if entry.id in self._entry_slots
            ]
            loads = merge_revisions(self.catalog.get_meters(), self._entry_slots, erasures)
            meters = [load for load in loads if load.entry.source != SESSION_SOURCE.id]
            self._site_load = compute_site_load(meters, imported, erasures, totals)
            for load in loads:
                if load.entry.source == SESSION_SOURCE.id:
                    series = self._site_load.series.copy()
                    series.copy_slots_from(load.series, load.series.is_known() & ~series.is_known())
                    self._site_load = replace(self._site_load, series=series)
        return self._site_load


class LoadStore:
    def __init__(self, database: Database, get_site_limit_kw: Callable[[], float] = lambda: 0) -> None:
        self.database = database
        self.write_ahead_log = WriteAheadLog(database.path.with_suffix(".inbox"))
        self.get_site_limit_kw = get_site_limit_kw
        # The innermost lock, never held during I/O, so that `add_reading` does not block on the disk.
        self._pending_lock = threading.Lock()
        self._pending = ReadingBatch()
        self._change_count = 0
        self._view: _LoadView | None = None
        self._view_version: Hashable = None
        self._view_read_ns = 0  # on the monotonic clock: the view has every reading from before this time
        self._locked_view: _LoadView | None = None

    def add_reading(self, key: MeterKey, kind: int, time_s: float, value: float) -> None:
        with self._pending_lock:
            rows = self._pending.readings.setdefault(key, array("d"))
            if kind in _DOWNSAMPLED_KINDS:
                _downsample_register(rows, kind, time_s)
            rows.extend((kind, time_s, value))
            self._change_count += 1

    def set_source_checkpoint(self, name: str, packed: bytes) -> None:
        with self._pending_lock:
            self._pending.checkpoints[name] = packed

    def flush_readings(self) -> bool:
        """Persist the pending batch, and return whether it was non-empty. After an error, it remains pending."""
        with self.database.lock:
            with self._pending_lock:
                batch, self._pending = self._pending, ReadingBatch()
            if not batch:
                return False
            try:
                if batch.count_readings() >= CHECKPOINT_AFTER_READINGS or not self.database.path.exists():
                    self._commit_log(batch)
                else:
                    self.write_ahead_log.append_batch(batch)
            except BaseException:
                with self._pending_lock:
                    batch.add_batch(self._pending)
                    self._pending = batch
                raise
            return True

    def is_log_checkpoint_due(self) -> bool:
        with self.database.lock:
            contents = self.write_ahead_log.read_contents()
            if contents.batch.count_readings() >= CHECKPOINT_AFTER_READINGS:
                return True
            if contents.frame_count < CHECKPOINT_AFTER_FLUSHES:
                return False
            can_defer = contents.frame_count < _CLOCK_JUMP_DELAY_FACTOR * CHECKPOINT_AFTER_FLUSHES
            return not (can_defer and any(map(_has_clock_jump, contents.batch.readings.values())))

    def checkpoint_log(self) -> None:
        """Move the write-ahead log into the database. Must not be called inside a transaction."""
        with self.database.lock:
            self._commit_log(ReadingBatch())
            with suppress(StorageError):
                self._vacuum_sparse_database()

    def _vacuum_sparse_database(self) -> None:
        """Reclaim the free pages that a migration leaves, which each daily snapshot would otherwise copy."""
        for free_count, page_count in self.database.query("SELECT * FROM pragma_freelist_count, pragma_page_count"):
            if free_count > max(_VACUUM_MIN_FREE_PAGES, page_count / 4):
                self.database.query("VACUUM")

    def _commit_log(self, pending: ReadingBatch) -> None:
        with self.write_ahead_log.drain_batch() as logged:
            batch = ReadingBatch()
            batch.add_batch(logged)
            batch.add_batch(pending)
            if not batch:
                return
            self._view = None
            with self.database.transaction() as connection:
                current, readings = meter_readings.assign_entries(catalog.read_catalog(self.database), batch)
                for entry in current.get_meters():
                    if entry.id in readings:
                        update = MeterUpdate(self.database, entry, self.get_site_limit_kw())
                        update.add_rows(readings[entry.id])
                        update.save_changes(connection)
                for name, packed in batch.checkpoints.items():
                    self.database.put_packed_record(_CHECKPOINT_PREFIX + name, packed)

    def release_cache(self) -> None:
        with self.database.lock:
            self._view = None

    def get_source_checkpoint(self, name: str) -> bytes | None:
        with self.database.lock:
            return (
                self._pending.checkpoints.get(name)
                or self.write_ahead_log.read_contents().batch.checkpoints.get(name)
                or self.database.get_packed_record(_CHECKPOINT_PREFIX + name)
            )

    def list_source_checkpoints(self) -> list[str]:
        with self.database.lock:
            uncommitted = list(self.write_ahead_log.read_contents().batch.checkpoints)
            record_names = self.database.list_record_names(_CHECKPOINT_PREFIX)
            return sorted({*uncommitted, *(name.removeprefix(_CHECKPOINT_PREFIX) for name in record_names)})

    @contextmanager
    def lock_view(self) -> Iterator[None]:
        """Hold the database lock, and give all reads in the block the same readings. The block must not change load.

        Otherwise each read derives the site's load again if any meter has reported since the previous read. Callers
        that wait for the lock together share one view, which has every reading from before their calls.
        """
        called_ns = time.monotonic_ns()
        with self.database.lock:
            outer_view = self._locked_view
            shared_view = self._view if self._view_read_ns > called_ns else None
            self._locked_view = shared_view or self._get_view()
            try:
                yield
            finally:
                self._locked_view = outer_view

    def get_version(self) -> Hashable:
        """Return a version key that changes whenever the load may have changed."""
        with self.database.lock:
            self._get_view()
            return self._view_version

    def get_catalog(self) -> Catalog:
        with self.database.lock:
            return self._get_view().catalog

    def read_load(self, start_s: int, end_s: int, interval_s: int) -> LoadSeries:
        """Return the load, including estimates for failed meters."""
        return self.read_load_with_mask(start_s, end_s, interval_s)[0]

    def read_measured_load(self, start_s: int, end_s: int, interval_s: int) -> LoadSeries:
        """Return the load with NaN in each interval that contains an estimate, for training and evaluation."""
        load, estimated = self.read_load_with_mask(start_s, end_s, interval_s)
        load.kw[estimated] = np.nan
        return load

    def read_load_with_mask(self, start_s: int, end_s: int, interval_s: int) -> tuple[LoadSeries, Mask]:
        """Return the load, and a mask of the intervals that contain an estimate."""
        count = max(0, (end_s - start_s) // interval_s)
        kw = np.full(count, np.nan, np.float32)
        estimated = np.zeros(count, bool)
        batch_size = max(1, _READ_BATCH_S // interval_s)
        with self.database.lock:
            view = self._get_view()
            first_s, last_s = _get_load_span_s(view.catalog)
            for end in reversed(range(count, 0, -batch_size)):  # newest last, because that window stays cached
                first = max(0, end - batch_size)
                from_s = (start_s + first * interval_s) // SLOT_S * SLOT_S
                until_s = from_s + (end - first) * interval_s
                if until_s > first_s - 3600 and from_s < last_s:
                    slots = SlotSeries.create_empty(from_s, until_s)
                    slots.copy_slots_from(view.get_site_load(from_s, until_s).series.get_view(from_s, last_s))
                    kw[first:end], estimated[first:end] = site_load.resample_to_intervals(slots, interval_s)
        return LoadSeries(start_s, interval_s, kw), estimated

    def get_site_load(self, start_s: int, end_s: int) -> SiteLoad:
        """The caller must hold the database lock while it uses the result."""
        return self._get_view().get_site_load(start_s, end_s)

    def list_events(self) -> list[tuple[MeterEntry, MeterEvents]]:
        """Return each meter with its states and sessions. The caller must hold the database lock while it uses them."""
        view = self._get_view()
        return [(entry, view.get_update(entry.id).events) for entry in view.catalog.get_meters()]

    def find_last_known_s(self, before_s: int) -> int | None:
        """Return the end of the last slot with known load, up to `before_s`."""
        with self.database.lock:
            view = self._get_view()
            end_s = min(before_s // SLOT_S * SLOT_S, _get_load_span_s(view.catalog)[1])
            while (day := self._find_last_day(view, end_s)) is not None:
                end_s = min(end_s, (day + 1 + REMOVED_AFTER_DAYS) * DAY_S)  # imputation extends this far
                slots = view.get_site_load(day * DAY_S, end_s).series.get_view(day * DAY_S, end_s)
                known = np.flatnonzero(slots.is_known())
                if len(known):
                    return slots.start_s + int(known[-1] + 1) * SLOT_S
                end_s = day * DAY_S
            return None

    def get_current_load(self, at_s: float) -> LatestPower | None:
        """Return the power according to the readings up to `at_s`, or None if no meter has reported recently."""
        with self.database.lock:
            view = self._get_view()
            is_erased = any(erasure.start_s <= at_s < erasure.end_s for erasure in view.catalog.get_erasures())
            if is_erased or not view.catalog.get_meters():
                return None
            load = view.get_site_load(int(at_s), int(at_s) + SLOT_S)
            recent_energies = [view.get_update(meter.entry.id).get_recent_energy(at_s) for meter in load.meters]
            return site_load.compute_latest_power(load, recent_energies, at_s)

    def count_stored_days(self, before_s: float | None = None) -> int:
        return len(self.list_days_with_load(time.time() + DAY_S if before_s is None else before_s))

    def list_days_with_load(self, before_s: float) -> list[int]:
        """Return the UTC days with load that start before `before_s`, newest first."""
        with self.database.lock:
            view = self._get_view()
            query = f"SELECT DISTINCT day FROM days WHERE day < ? AND entry IN ({_format_active_ids(view.catalog)})"
            stored_days = {day for (day,) in self.database.query(query, before_s / DAY_S)}
            return sorted(stored_days | _get_uncommitted_days(view, before_s), reverse=True)

    def compute_energies_kwh(self) -> dict[int, float]:
        """Return the total energy of each entry id."""
        with self.database.lock:
            uncommitted = self._get_view().get_uncommitted_slots()
            rows = self.database.query("SELECT day, entry, kwh FROM days")
            daily_kwh = {(day, entry_id): kwh for day, entry_id, kwh in rows}
            daily_kwh |= {key: slots.compute_energy_kwh() for key, slots in uncommitted.items()}
            totals_kwh: dict[int, float] = {}
            for (_, entry_id), kwh in daily_kwh.items():
                totals_kwh[entry_id] = totals_kwh.get(entry_id, 0) + kwh
            return totals_kwh

    def get_first_days(self) -> dict[int, int]:
        """Return the first UTC day for which each entry has slots."""
        with self.database.lock:
            first_days = dict(self.database.query("SELECT entry, min(day) FROM days GROUP BY entry"))
            for day, entry_id in self._get_view().get_uncommitted_slots():
                first_days[entry_id] = min(day, first_days.get(entry_id, day))
            return first_days

    def _get_view(self) -> _LoadView:
        if self._locked_view:
            return self._locked_view
        started_ns, self._view_read_ns = time.monotonic_ns(), 0
        # Read the log first. If another process checkpoints it meanwhile, its readings are seen twice, not missed.
        contents = self.write_ahead_log.read_contents()
        revision = catalog.read_revision(self.database)
        if self._view is None or self._view.revision != revision:
            self._view = _LoadView(self.database, revision)
            self._view_version = None
        if self._view_version != (revision, contents.signature, self._change_count):
            batch = ReadingBatch()
            batch.add_batch(contents.batch)
            with self._pending_lock:
                batch.add_batch(self._pending)
                changes = self._change_count
            self._view.apply_batch(batch, self.get_site_limit_kw())
            self._view_version = revision, contents.signature, changes
        self._view_read_ns = started_ns
        return self._view

    def _find_last_day(self, view: _LoadView, before_s: int) -> int | None:
        ids = _format_active_ids(view.catalog)
        query = f"SELECT day FROM days WHERE day < ? AND +entry IN ({ids}) ORDER BY day DESC LIMIT 1"
        stored = [day for (day,) in self.database.query(query, before_s / DAY_S)]
        return max([*stored, *_get_uncommitted_days(view, before_s)], default=None)


def _format_active_ids(entries: Catalog) -> str:
    meter_ids = (entry.id for entry in (*entries.get_meters(), *entries.get_totals()))
    return ", ".join(map(str, (daily_slots.IMPORTS_ENTRY_ID, *meter_ids)))


def _get_uncommitted_days(view: _LoadView, before_s: float) -> set[int]:
    uncommitted = view.get_uncommitted_slots()
    return {day for (day, _), slots in uncommitted.items() if slots.coverage.any() and day * DAY_S < before_s}


def _get_load_span_s(entries: Catalog) -> tuple[int, int]:
    """Return the span that can contain load. A charger's idle status does not extend it into the future."""
    with_load = [
        entry for entry in (*entries.get_meters(), *entries.get_totals(), *entries.get_imports()) if entry.end_s
    ]
    first_s = min((entry.start_s for entry in with_load), default=np.inf)
    last_s = max([time.time(), *(entry.end_s for entry in with_load)])
    if any(entry.end_s + 3600 > last_s for entry in entries.get_imports()):  # sessions cover their whole last hour
        last_s = -(-last_s // 3600) * 3600 - 1
    return int(min(first_s, last_s)), int(last_s // SLOT_S + 1) * SLOT_S


def _downsample_register(rows: "array[float]", kind: int, time_s: float) -> None:
    """Delete the previous reading if it is redundant. A cumulative register loses no energy by downsampling."""
    offsets = [first for first in range(len(rows) - 3, max(-1, len(rows) - 150), -3) if rows[first] == kind][:2]
    if len(offsets) == 2 and time_s - _DOWNSAMPLE_STEP_S <= rows[offsets[1] + 1] < rows[offsets[0] + 1] < time_s:
        del rows[offsets[0] : offsets[0] + 3]


def _has_clock_jump(rows: "array[float]") -> bool:
    kinds, time_s, _ = np.array(rows).reshape(-1, 3).T
    checked_kinds = ReadingKind.POWER_KW, ReadingKind.REGISTER_KWH
    return any(clock_correction.find_clock_excursions(time_s[kinds == kind])[1] for kind in checked_kinds)
