"""Stores the signals that the operator publishes for the fleet or a group, and the daily exchange times.

Each series has an undo log of the publications that no station has fetched. Fetching and withdrawing are both write
transactions on that log, so only one of the two succeeds, even if they run in different processes.
"""

import hmac
import secrets
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from datetime import UTC, datetime
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from fedgame_coordinator.rounds.signal_sync import REVISION_BYTES, PublishedSeries
from fedgame_coordinator.schema import (
    WHOLE_FLEET,
    Publication,
    Revision,
    RevisionLog,
    SeriesSummary,
    SignalCatalog,
    UndoEntry,
    UndoLog,
    Withdrawal,
)
from fedgame_coordinator.storage.fleet_store import FleetStore
from fedgame_coordinator.storage.station_registry import Roster, validate_group_name
from fedgame_edge.ingest.tabular.read_options import ReadOptions
from fedgame_edge.schema.signals import FLEET_CHANNEL_COUNT, FORECAST_HOURS, ExchangeTime
from fedgame_edge.storage.signals import MergeResult, SignalValues, check_signal_end
from fedgame_edge.timeseries.load_series import DAY_S
from fedgame_edge.timeseries.resampling import LATEST_S
from fedgame_edge.timeseries.signal_series import HOUR_S, Signal, check_name_case_conflict, validate_name
from fedgame_edge.util.errors import InputError

RETENTION_DAYS = 400
MAX_REVISIONS = 1000  # a station that has missed more receives the whole series
MAX_GROUPS = 1000  # per signal
MAX_UNDO_ENTRIES = 30  # per series
_UNDO_PREFIX = "signal undo "


class FleetSignalStore:
    def __init__(self, store: FleetStore) -> None:
        store.get_settings()  # raises InputError if there is no fleet
        self._store = store
        self._database = store.database

    def load_catalog(self) -> SignalCatalog:
        return self._database.get_record("signals", SignalCatalog) or SignalCatalog()

    def declare_signal(self, name: str) -> None:
        """Allocate an input channel for `name` in every station's head."""
        with self._edit_catalog() as catalog:
            _allocate_slot(catalog, name)
            _clear_provisional_name(catalog, name)

    def publish_signal(self, signal: Signal, group: str, now_s: float) -> MergeResult:
        check_signal_end(signal, now_s)
        name = signal.name
        values = self._open_values(name, validate_group_name(group))
        with self._edit_catalog() as catalog:
            if name not in catalog.slots:
                _allocate_slot(catalog, name)
                catalog.provisional_names.append(name)
            groups = catalog.latest_revision_ids.setdefault(name, {})
            if group not in groups and len(groups) >= MAX_GROUPS:
                raise InputError(f"a signal can have values for {MAX_GROUPS} groups at most")
            with values.track_changes() as saved_weeks:
                merged = values.merge_signal(signal, now_s)
                if merged.changed_hours:
                    values.prune_values(RETENTION_DAYS, now_s)
            if merged.changed_hours:
                entry = UndoEntry(merged.changed_from_s, merged.changed_until_s, saved_weeks)
                groups[group] = self._add_revision(name, group, entry)
                undo_log = self._read_undo_log(name, group)
                follows_fetch = undo_log.follows_fetch and len(undo_log.entries) < MAX_UNDO_ENTRIES
                entries = [*undo_log.entries, entry][-MAX_UNDO_ENTRIES:]
                self._write_undo_log(name, group, entries, follows_fetch)
        return merged

    def withdraw_publication(self, name: str, group: str) -> Withdrawal:
        """Undo the latest publication of a series. Raises InputError if a station has fetched any of its values."""
        with self._edit_catalog() as catalog:
            _require_series(catalog, name, group)
            undo_log = self._read_undo_log(name, group)
            if not undo_log.entries:
                raise InputError(_explain_refusal(name, group, undo_log))
            entry = undo_log.entries[-1]
            values = self._open_values(name, group)
            values.restore_weeks(entry.saved_weeks)
            if values.get_span_s() is None:
                self._delete_series(catalog, name, group)
                if not catalog.latest_revision_ids[name] and name in catalog.provisional_names:
                    _delete_name(catalog, name)
            else:
                # A new revision, because stations' cursors may already name the withdrawn one.
                catalog.latest_revision_ids[name][group] = self._add_revision(name, group, entry)
                self._write_undo_log(name, group, undo_log.entries[:-1], undo_log.follows_fetch)
            span = (datetime.fromtimestamp(time_s, UTC) for time_s in (entry.from_s, entry.until_s))
            return Withdrawal(self.get_summary(name, group), *span)

    def clear_undo_logs(self) -> None:
        """Make every publication final. Stations may have fetched a restored backup's values since it was created."""
        with self._database.transaction() as connection:
            connection.execute("DELETE FROM records WHERE name GLOB ?", [f"{_UNDO_PREFIX}*"])

    def remove_signal(self, name: str, group: str | None) -> None:
        """Delete the values of `group` or, if `group` is None, the name and all its values."""
        with self._edit_catalog() as catalog:
            groups = _require_groups(catalog, name)
            if group is not None and group not in groups:
                raise InputError(f"the signal {name!r} has no values for the group {group!r:.60}")
            for each in list(groups) if group is None else [group]:
                self._delete_series(catalog, name, each)
            if group is None:
                _delete_name(catalog, name)
            elif not groups:
                _clear_provisional_name(catalog, name)

    def read_hourly_means(self, name: str, group: str) -> Signal:
        """Return the stored hourly means of a series. Raises InputError if there is no such series."""
        _require_series(self.load_catalog(), name, group)
        return self._open_values(name, group).read_hourly_means(0, LATEST_S)

    def load_published_series(self, name: str, group: str) -> PublishedSeries:
        """The revisions are read first, so that `record_fetch` detects a change between the two reads."""
        revisions = self._load_revisions(name, group)
        hourly = self._open_values(name, group).read_hourly_means(0, LATEST_S)
        return PublishedSeries(revisions, hourly, partial(self._record_fetch, name, group, revisions[-1:]))

    def list_summaries(self) -> list[SeriesSummary]:
        catalog = self.load_catalog()
        groups = {name: sorted(catalog.latest_revision_ids.get(name) or [""]) for name in catalog.slots if name}
        return [self.get_summary(name, group) for name in groups for group in groups[name]]

    def get_summary(self, name: str, group: str) -> SeriesSummary:
        values = self._open_values(name, group)
        span_s = values.get_span_s()
        if span_s is None:
            return SeriesSummary(name, group or None, None, None)
        start, end = (datetime.fromtimestamp(time_s, UTC) for time_s in span_s)
        hour_s = int(time.time()) // HOUR_S * HOUR_S
        hour_count = max(0, min(FORECAST_HOURS, (span_s[1] - hour_s) // HOUR_S))
        ahead = values.read_hourly_means(hour_s, hour_s + hour_count * HOUR_S)
        gap_hours = hour_count - int(np.count_nonzero(~np.isnan(ahead.values)))
        return SeriesSummary(name, group or None, start, end, gap_hours)

    def set_exchange_time(self, exchange_time: ExchangeTime | None, group: str) -> None:
        with self._edit_catalog() as catalog:
            catalog.exchange_times.pop(validate_group_name(group), None)
            if exchange_time:
                catalog.exchange_times[group] = exchange_time

    def get_token(self) -> str:
        """Return the bearer token of the signal API. It differs from the fleet page's read-only token."""
        purpose = f"signals {self.load_catalog().token_generation}".encode()
        return hmac.digest(self._store.secrets.master, purpose, "sha256")[:20].hex()

    def rotate_token(self) -> None:
        with self._edit_catalog() as catalog:
            catalog.token_generation += 1

    @contextmanager
    def _edit_catalog(self) -> Iterator[SignalCatalog]:
        with self._database.transaction():
            catalog = self.load_catalog()
            yield catalog
            if catalog != self.load_catalog():
                self._database.put_record("signals", catalog)

    def _record_fetch(self, name: str, group: str, latest_revisions: list[Revision], start_s: int, end_s: int) -> bool:
        """Finalize the last publication that overlaps the span, and all earlier ones. See `PublishedSeries`."""
        with self._database.transaction():
            if self._load_revisions(name, group)[-1:] != latest_revisions:
                return False
            entries = self._read_undo_log(name, group).entries
            for index, entry in reversed(list(enumerate(entries))):
                if max(entry.from_s, start_s) < min(entry.until_s, end_s):
                    self._write_undo_log(name, group, entries[index + 1 :], follows_fetch=True)
                    break
        return True

    def _add_revision(self, name: str, group: str, change: UndoEntry) -> bytes:
        """Append a revision for the span of `change`, and return its id."""
        revision = Revision(secrets.token_bytes(REVISION_BYTES), change.from_s, change.until_s)
        revisions = [*self._load_revisions(name, group), revision][-MAX_REVISIONS:]
        self._database.put_record(_get_revisions_key(name, group), RevisionLog(revisions))
        return revision.id

    def _delete_series(self, catalog: SignalCatalog, name: str, group: str) -> None:
        with self._database.transaction() as connection:
            self._open_values(name, group).delete_values()
            keys = (_get_revisions_key(name, group), _get_undo_key(name, group))
            connection.execute("DELETE FROM records WHERE name IN (?, ?)", keys)
        del catalog.latest_revision_ids[name][group]

    def _read_undo_log(self, name: str, group: str) -> UndoLog:
        return self._database.get_record(_get_undo_key(name, group), UndoLog) or UndoLog()

    def _write_undo_log(self, name: str, group: str, entries: list[UndoEntry], follows_fetch: bool) -> None:
        self._database.put_record(_get_undo_key(name, group), UndoLog(entries, follows_fetch))

    def _open_values(self, name: str, group: str) -> SignalValues:
        return SignalValues(self._database, f"{name} {group}")

    def _load_revisions(self, name: str, group: str) -> list[Revision]:
        return (self._database.get_record(_get_revisions_key(name, group), RevisionLog) or RevisionLog()).revisions


def describe_group(group: str | None) -> str:
    return f"the group {group}" if group else "the fleet"


def _require_groups(catalog: SignalCatalog, name: str) -> dict[str, bytes]:
    if validate_name(name) not in catalog.slots:
        raise InputError(f"the fleet has no signal {name!r}")
    return catalog.latest_revision_ids.get(name, {})


def _require_series(catalog: SignalCatalog, name: str, group: str) -> None:
    groups = _require_groups(catalog, name)
    if validate_group_name(group) not in groups:
        others = f", only for {', '.join(map(describe_group, sorted(groups))):.200}" if groups else ""
        raise InputError(f"the signal {name!r} has no values for {describe_group(group)}{others}")


def _explain_refusal(name: str, group: str, undo_log: UndoLog) -> str:
    cause = "a station has fetched it"
    if not undo_log.follows_fetch:
        cause = f"it predates an upgrade, a restore or {MAX_UNDO_ENTRIES} other publications, and may have been fetched"
    return (
        f"the latest publication of {name!r} for {describe_group(group)} cannot be withdrawn: {cause}. "
        "Publish corrections for future hours; if past hours are wrong, remove the signal and use a new name"
    )


def _clear_provisional_name(catalog: SignalCatalog, name: str) -> None:
    catalog.provisional_names = [each for each in catalog.provisional_names if each != name]


def _delete_name(catalog: SignalCatalog, name: str) -> None:
    _clear_provisional_name(catalog, name)
    catalog.latest_revision_ids.pop(name, None)
    catalog.slots[catalog.slots.index(name)] = ""


def _allocate_slot(catalog: SignalCatalog, name: str) -> None:
    """Prefer a slot that was never used, because the heads have no stale weights for it."""
    slots = catalog.slots
    if check_name_case_conflict(validate_name(name), slots, "signal") in slots:
        return
    if len(slots) < FLEET_CHANNEL_COUNT:
        slots.append(name)
    elif "" in slots:
        slots[slots.index("")] = name
    else:
        raise InputError(f"a fleet can have {FLEET_CHANNEL_COUNT} signals and has {', '.join(slots)}: remove one first")


def _get_undo_key(name: str, group: str) -> str:
    return f"{_UNDO_PREFIX}{name} {group}"


def _get_revisions_key(name: str, group: str) -> str:
    return f"signal revisions {name} {group}"


if TYPE_CHECKING:
    from fedgame_edge.ingest.signal_file import SignalFile


def add_default_timezone(store: FleetStore, options: ReadOptions, group: str) -> ReadOptions:
    """Unless `options` names a time zone, use the one that all stations of the group or the fleet share, if any."""
    zones = _count_timezones(store, group)
    if options.timezone or len(zones) != 1:
        return options
    return replace(options, timezone=next(iter(zones)) or None)


def publish_signal_file(
    store: FleetStore, signal_file: "SignalFile", timezone: str | None, group: str, dry_run: bool = False
) -> Publication:
    """Publish a signal that was read with the default `timezone`. With `dry_run`, the changes are rolled back."""
    signals = FleetSignalStore(store)
    station_count = _count_timezones(store, group).total()
    signal = signal_file.signal
    now_s = time.time()
    if signal.end_s < now_s - RETENTION_DAYS * DAY_S:
        raise InputError(f"the signal ends more than {RETENTION_DAYS} days ago: check its times")
    with store.database.transaction() as connection:
        merged = signals.publish_signal(signal, group or WHOLE_FLEET, now_s)
        series = signals.get_summary(signal.name, group)
        if dry_run:
            connection.rollback()
    return Publication(
        series,
        station_count,
        timezone,
        round(float(merged.changed_hours), 2),
        round(float(merged.refused_hours), 2),
        signal_file.format_summary(),
        dict(signal_file.skipped),
        dry_run,
    )


def _count_timezones(store: FleetStore, group: str) -> Counter[str]:
    """Count the stations in each time zone. Raises InputError if `group` is not a valid name."""
    roster = Roster(store)
    return roster.count_timezones(roster.validate_group(group))
