"""Merges a meter's revisions. When a source's options are corrected, its new readings supersede its old ones.

They also supersede the sources of which it is the successor, and no others.
"""

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace

from fedgame_edge.schema.history import Erasure, MeterEntry
from fedgame_edge.timeseries.slot_series import SlotSeries

_MAX_ZONE_SHIFT_S = 26 * 3600  # between two time zones
_MIN_REREAD_OVERLAP_S = 600  # a revision that overlaps an earlier one by this much has reread a log


@dataclass(frozen=True)
class MeterLoad:
    """One meter's load over all its revisions."""

    entry: MeterEntry  # the newest revision
    series: SlotSeries
    start_s: float
    migrated_until_s: float
    retired: bool
    replaced_from_s: float = math.inf  # from this time other meters measure its load, so it is not imputed


def merge_revisions(
    entries: list[MeterEntry], series_by_id: Mapping[int, SlotSeries], erasures: list[Erasure]
) -> list[MeterLoad]:
    """Return each meter's load. All of `series_by_id` must cover the same time, and are not modified."""
    spans_s: dict[str, dict[int, tuple[float, float]]] = defaultdict(dict)  # by source and revision
    revision_entries = {(entry.source, entry.revision): entry for entry in entries}.values()
    for entry in entries:
        start_s, end_s = spans_s[entry.source].get(entry.revision, (entry.start_s, entry.end_s))
        spans_s[entry.source][entry.revision] = min(start_s, entry.start_s), max(end_s, entry.end_s)

    loads: dict[tuple[str, str], MeterLoad] = {}
    for entry in sorted(entries, key=lambda each: (each.revision, each.id)):
        if entry.id not in series_by_id:
            continue
        revisions = spans_s[entry.source]
        later = [spans_s[other.source][other.revision] for other in revision_entries if entry.is_superseded_by(other)]
        cleared_spans_s = [_compute_superseded_span_s(revisions[entry.revision], span_s) for span_s in later]
        replaced_from_s = min((start_s for start_s, _ in cleared_spans_s), default=math.inf)
        cleared_spans_s += [(erasure.start_s, erasure.end_s) for erasure in erasures]
        series = series_by_id[entry.id].copy() if cleared_spans_s else series_by_id[entry.id]
        for span_s in cleared_spans_s:
            series.clear_slots(series.find_slots(*span_s))
        retired = entry.retired or bool(later)
        load = MeterLoad(entry, series, entry.start_s, entry.migrated_until_s, retired, replaced_from_s)
        earlier = loads.get(entry.key)
        loads[entry.key] = _append_revision(earlier, load) if earlier else load
    return list(loads.values())


def _compute_superseded_span_s(earlier_s: tuple[float, float], later_s: tuple[float, float]) -> tuple[float, float]:
    """Return `later_s`, extended over the rest of `earlier_s` if it reread the same log in another time zone."""
    start_s, end_s = later_s
    if start_s < earlier_s[1] - _MIN_REREAD_OVERLAP_S:
        if 0 < start_s - earlier_s[0] <= _MAX_ZONE_SHIFT_S:
            start_s = earlier_s[0]
        if 0 <= earlier_s[1] - end_s <= _MAX_ZONE_SHIFT_S:
            end_s = earlier_s[1] + 3600  # its last sample is held past its timestamp
    return start_s, end_s


def _append_revision(earlier: MeterLoad, later: MeterLoad) -> MeterLoad:
    series = earlier.series.copy()
    series.copy_slots_from(later.series, later.series.is_known() | (later.series.flags != 0))
    start_s = min(earlier.start_s, later.start_s)
    migrated_until_s = max(earlier.migrated_until_s, later.migrated_until_s)
    return replace(later, series=series, start_s=start_s, migrated_until_s=migrated_until_s)
