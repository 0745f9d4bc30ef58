"""User operations on the load history: import, list, drop, restore, erase, retire and export.

A correction also invalidates what was learned from the changed load. Dropping an import also removes a time zone that
the station took from it.
"""

import csv
import itertools
import math
import time
from collections.abc import Iterator
from dataclasses import replace
from datetime import datetime, timedelta
from typing import Literal, TextIO

import numpy as np

from fedgame_edge.federation.learner_manager import LearnerManager
from fedgame_edge.schema.history import Entry, ImportEntry, MeterEntry, TotalEntry
from fedgame_edge.schema.reports import HistoryEntry
from fedgame_edge.schema.settings import Settings
from fedgame_edge.storage import catalog
from fedgame_edge.storage.catalog import Catalog
from fedgame_edge.storage.history_editor import HistoryEditor, edit_history
from fedgame_edge.storage.load import LoadStore
from fedgame_edge.storage.settings import SettingsStore, build_calendar
from fedgame_edge.timeseries.calendar import Calendar
from fedgame_edge.timeseries.load_series import DAY_S
from fedgame_edge.timeseries.meters.readings import ReadingKind
from fedgame_edge.timeseries.resampling import SLOT_S, ImportedLoad
from fedgame_edge.util.errors import InputError

_MAX_INTERVAL_DAYS = 36_500
_EXPORT_BATCH_S = 60 * DAY_S


def list_entries(load: LoadStore, settings: Settings) -> list[HistoryEntry]:
    """Return a report of each entry, oldest first."""
    zone = build_calendar(settings).zone
    entries, energies_kwh, first_days = load.get_catalog(), load.compute_energies_kwh(), load.get_first_days()
    limit_spans_s = _read_limit_spans_s(load)
    reports = []
    for entry in entries.entries.values():
        start_s, end_s = limit_spans_s.get(entry.id) or (_get_stored_start_s(entry, first_days), entry.end_s)
        start = None if start_s is None else datetime.fromtimestamp(int(start_s), zone)
        end = None if start_s is None else datetime.fromtimestamp(int(end_s), zone)
        kind, state = catalog.get_entry_kind(entry), _get_entry_state(entry, entries)
        report = HistoryEntry(entry.id, kind, "", start, end, None, state, [], None, dict(entry.skipped))
        if isinstance(entry, MeterEntry | TotalEntry):
            name = entry.label if isinstance(entry, MeterEntry) else "all meters"
            report = replace(report, name=name, kwh=round(energies_kwh.get(entry.id, 0.0), 3))
        elif isinstance(entry, ImportEntry):
            stations, timezone = list(filter(None, entry.stations)), entry.timezone or None
            report = replace(report, name=entry.name, kwh=round(entry.kwh, 3), stations=stations, timezone=timezone)
        reports.append(report)
    return reports


def _read_limit_spans_s(load: LoadStore) -> dict[int, tuple[float, float]]:
    """Return the times of the first and the last site limit of each entry that has limits and no load."""
    with load.database.lock:
        states = {entry.id: events.read_states(0, math.inf) for entry, events in load.list_events() if not entry.end_s}
    times_s = {
        entry_id: each[ReadingKind.LIMIT_KW][0] for entry_id, each in states.items() if ReadingKind.LIMIT_KW in each
    }
    return {entry_id: (each[0], each[-1]) for entry_id, each in times_s.items()}


def _get_stored_start_s(entry: Entry, first_days: dict[int, int]) -> float | None:
    """Return the time from which the entry's load is still stored, or None if none is."""
    if not isinstance(entry, MeterEntry | TotalEntry):
        return entry.start_s if entry.start_s < entry.end_s else None
    if entry.id not in first_days:
        return None
    return min(max(entry.start_s, first_days[entry.id] * DAY_S), entry.end_s)


def _get_entry_state(entry: Entry, entries: Catalog) -> Literal["in use", "dropped", "replaced", "retired"]:
    if entry.dropped:
        return "dropped"
    if isinstance(entry, ImportEntry) and not entry.is_in_use(entries.get_imports()):
        return "replaced"
    if isinstance(entry, MeterEntry):
        if any(entry.is_superseded_by(other) for other in entries.get_meters()):
            return "replaced"
        if entry.retired:
            return "retired"
    return "in use"


def add_import(
    load: LoadStore,
    settings_store: SettingsStore,
    learners: LearnerManager,
    imported: ImportedLoad,
    timezone: str,
    interval_s: int,
) -> float:
    """Store an import, and return the number of hours in which its series replaced other values."""
    with edit_history(load) as editor:
        entry, replaced_h, corrected = editor.add_import(imported)
        settings = settings_store.read_settings()
        corrects_timezone = _has_set_timezone(corrected, settings.timezone)
        if timezone:
            entry.site_timezone = timezone
            entry.sets_site_timezone = not settings.timezone or corrects_timezone
            editor.save_entry(entry)
        settings_store.update_settings(
            timezone=timezone if timezone and entry.sets_site_timezone else settings.timezone, interval_s=interval_s
        )
        # A longer export of the same load is not a correction, and invalidates nothing.
        reparsed = [each for each in corrected if each is not entry and _is_parsed_differently(each, entry)]
        if replaced_h or reparsed:
            spans = [entry, *reparsed]
            learners.invalidate_span(min(each.start_s for each in spans), max(each.end_s for each in spans))
    return replaced_h


def _has_set_timezone(imports: list[ImportEntry], timezone: str) -> bool:
    return any(entry.sets_site_timezone and entry.site_timezone == timezone for entry in imports)


def _is_parsed_differently(earlier: ImportEntry, later: ImportEntry) -> bool:
    is_same_file = bool(later.content_id) and earlier.content_id == later.content_id
    return earlier.timezone != later.timezone or (is_same_file and earlier.digest != later.digest)


def set_entry_dropped(
    load: LoadStore, settings_store: SettingsStore, learners: LearnerManager, entry_id: int, dropped: bool
) -> None:
    with edit_history(load) as editor:
        entry = editor.get_entry(entry_id)
        if entry.dropped == dropped:
            return
        editor.set_entry_dropped(entry, dropped)
        if isinstance(entry, ImportEntry) and entry.sets_site_timezone:
            _update_timezone(settings_store, editor)
        learners.invalidate_span(entry.start_s, entry.end_s)


def _update_timezone(settings_store: SettingsStore, editor: HistoryEditor) -> None:
    """Take the time zone from the imports that are in use, unless the user or a fleet has set one since."""
    settings = settings_store.read_settings()
    imports = editor.catalog.get_imports()
    if settings.timezone and not _has_set_timezone(imports, settings.timezone):
        return
    candidates = [each for each in imports if each.site_timezone and each.is_in_use(imports)]
    source_entry = max(candidates, key=lambda each: (each.sets_site_timezone, each.id), default=None)
    if source_entry:
        source_entry.sets_site_timezone = True
        editor.save_entry(source_entry)
        settings_store.update_settings(timezone=source_entry.site_timezone)
    elif not settings.fleet:
        settings_store.update_settings(timezone="")


def erase_span(load: LoadStore, learners: LearnerManager, start_s: float, end_s: float) -> int:
    """Erase the slots that overlap the span, except future ones. Return the id of the erasure."""
    if start_s >= end_s:
        raise InputError("the start of the span to erase must be before its end")
    newest_s = max([time.time(), *(entry.end_s for entry in load.get_catalog().entries.values())])
    if start_s >= newest_s:
        raise InputError("the start of the span to erase must not be in the future")
    with edit_history(load) as editor:
        erasure = editor.erase_span(int(start_s // SLOT_S) * SLOT_S, math.ceil(min(end_s, newest_s) / SLOT_S) * SLOT_S)
        learners.invalidate_span(erasure.start_s, erasure.end_s)
    return erasure.id


def retire_meter(load: LoadStore, entry_id: int) -> None:
    with edit_history(load) as editor:
        if not isinstance(editor.get_entry(entry_id), MeterEntry):
            raise InputError(f"entry {entry_id} is not a meter")
        editor.retire_meters(lambda entry: entry.id == entry_id)


def export_csv(
    load: LoadStore, calendar: Calendar, file: TextIO, start_s: float | None, end_s: float | None, interval_s: int
) -> None:
    """Write the load as CSV that `import` can read. An interval without data has no row."""
    if not 0 < interval_s <= _MAX_INTERVAL_DAYS * DAY_S or interval_s % SLOT_S:
        raise InputError(f"the interval must be a multiple of five minutes, and at most {_MAX_INTERVAL_DAYS:,} days")
    writer = csv.writer(file, lineterminator="\n")
    writer.writerow(("time", "kw", "estimated"))
    writer.writerows(_iterate_rows(load, calendar, start_s, end_s, interval_s))


def _iterate_rows(
    load: LoadStore, calendar: Calendar, start_s: float | None, end_s: float | None, interval_s: int
) -> Iterator[tuple[str, ...]]:
    days = load.list_days_with_load(math.inf)
    if not days:
        return
    known_until_s = load.find_last_known_s(int(time.time() + 3 * DAY_S)) or 0
    last_s = min(known_until_s, math.inf if end_s is None else end_s)
    intervals = _iterate_intervals(calendar, max(days[-1] * DAY_S, start_s or 0), last_s, interval_s)
    for batch in itertools.batched(intervals, max(1, _EXPORT_BATCH_S // interval_s), strict=False):
        from_s = max(batch[0][0], days[-1] * DAY_S)
        series, estimated = load.read_load_with_mask(from_s, min(batch[-1][1], known_until_s), SLOT_S)
        starts_s = np.array([interval_start_s for interval_start_s, _ in batch], np.int64)
        first_slots = np.maximum(0, starts_s - from_s) // SLOT_S
        known_counts = np.add.reduceat(~np.isnan(series.kw), first_slots, dtype=int).tolist()
        sums_kw = np.add.reduceat(np.nan_to_num(series.kw), first_slots, dtype=float).tolist()
        has_estimates = np.logical_or.reduceat(estimated, first_slots).tolist()
        times = calendar.format_times(starts_s)
        for start_time, count, sum_kw, has_estimate in zip(times, known_counts, sums_kw, has_estimates, strict=True):
            if count:
                yield start_time, f"{sum_kw / count:.3f}", "yes" if has_estimate else "no"


def _iterate_intervals(calendar: Calendar, start_s: float, end_s: float, interval_s: int) -> Iterator[tuple[int, int]]:
    """Yield the start and end of each interval that overlaps the span.

    Intervals over an hour follow the wall clock, so the one that holds a clock change is shorter or longer.
    """
    edges_s: Iterator[int] = itertools.count(calendar.floor_time(start_s, interval_s), interval_s)
    if interval_s > 3600:
        local_start_s = int(start_s + calendar.get_offset_s(start_s))
        local_edges_s = itertools.count(local_start_s // interval_s * interval_s, interval_s)
        epoch = datetime(1970, 1, 1, tzinfo=calendar.zone)
        edges_s = (int((epoch + timedelta(seconds=local_s)).timestamp()) for local_s in local_edges_s)
    return itertools.takewhile(lambda edges: max(edges[0], start_s) < end_s, itertools.pairwise(edges_s))
