"""Validates an import's timestamps and values before it is stored, with the same rules as live load.

Rows are processed in batches, because a file may have a million of them.
"""

import hashlib
from collections import Counter
from collections.abc import Iterator

import numpy as np

from fedgame_edge.schema.history import ImportEntry
from fedgame_edge.timeseries import outlier_detection
from fedgame_edge.timeseries.imports.deduplication import Sessions
from fedgame_edge.timeseries.load_series import DAY_S
from fedgame_edge.timeseries.outlier_detection import Mask, MeterRange
from fedgame_edge.timeseries.resampling import EARLIEST_S, SLOT_S, Floats, ImportedLoad, Slots, Spans
from fedgame_edge.timeseries.slot_series import SlotSeries, find_runs
from fedgame_edge.util.errors import InputError

MAX_FUTURE_S = DAY_S  # exceeds the UTC offset of any time zone
MIN_OUTLIER_GAP_S = 90 * DAY_S
_MAX_OUTLIER_ROW_COUNT = 2
_MAX_OUTLIER_FRACTION = 0.01
_SAMPLE_ROW_COUNT = 20_000
BLOCK_S = 16 * DAY_S
_BATCH_SIZE = 50_000
_CONTEXT_ROW_COUNT = 8
_BUSY_DAYS = 7


def find_timestamp_outliers_s(parts_s: list[Floats], now_s: float) -> tuple[Floats, Floats]:
    """Return the future times and the outlier times in `parts_s`, which has each station's sorted times.

    A subsample is checked first, because sorting all times of a large file takes much memory.
    """
    stride = sum(map(len, parts_s)) // _SAMPLE_ROW_COUNT + 1
    samples = [np.append(part_s[::stride], part_s[-1:]) for part_s in parts_s]
    sample_s = np.sort(np.concatenate([np.zeros(0), *samples]))
    is_in_range = np.all((sample_s >= EARLIEST_S) & (sample_s <= now_s))
    if is_in_range and np.diff(sample_s).max(initial=0) <= MIN_OUTLIER_GAP_S:
        return np.zeros(0), np.zeros(0)
    all_s = np.concatenate(parts_s)
    all_s.sort()
    is_future, is_outlier = find_timestamp_outlier_rows(all_s, now_s)
    return all_s[is_future], all_s[is_outlier]


def find_timestamp_outlier_rows(start_s: Floats, now_s: float) -> tuple[Mask, Mask]:
    """Return masks of the future times in sorted `start_s`, and of the outliers among the others.

    Outliers are a small cluster, separated by a gap that is long both absolutely and relative to the other gaps.
    """
    is_future = start_s > now_s + MAX_FUTURE_S
    is_outlier = start_s < EARLIEST_S
    first = int(np.count_nonzero(is_outlier))
    gaps_s = np.diff(start_s[first : len(start_s) - np.count_nonzero(is_future)])
    if gaps_s.max(initial=0) <= MIN_OUTLIER_GAP_S:
        return is_future, is_outlier
    typical_gap_s = np.quantile(gaps_s[gaps_s > 0], 0.75 if len(gaps_s) > 8 else 0, method="lower")
    is_long = gaps_s > max(MIN_OUTLIER_GAP_S, 20 * typical_gap_s)
    edges = np.concatenate([[0], np.flatnonzero(is_long) + 1, [len(gaps_s) + 1]])
    sizes = np.diff(edges)
    max_size = min(max(_MAX_OUTLIER_ROW_COUNT, _MAX_OUTLIER_FRACTION * sizes.sum()), sizes.max() / 2)
    is_outlier[first : first + edges[-1]] = np.repeat(sizes <= max_size, sizes)
    return is_future, is_outlier


class ValidatedImport:
    """An import's accepted rows, split into storage blocks, and its history entry."""

    def __init__(self, imported: ImportedLoad, entry_id: int, now_s: float, limit_kw: float) -> None:
        self._imported = imported
        self._skipped = Counter(imported.skipped)
        parts = [_sort_by_start(part) for part in imported.parts]
        date_masks = self._validate_dates(parts, now_s)
        stations = list(imported.stations) or [""] * len(parts)
        used_indices = [index for index, accepted in enumerate(date_masks) if accepted.any()]
        if not used_indices:
            reasons = "".join(f"; {count} rows: {reason}" for reason, count in (+self._skipped).items())
            raise InputError(f"{imported.name or 'the load'} has no valid rows{reasons}")
        self._parts = [parts[index] for index in used_indices]
        self.sessions = [imported.sessions[index] for index in used_indices if imported.sessions]
        self.throttled = [imported.throttled[index] for index in used_indices if imported.throttled]
        self._date_masks = [date_masks[index] for index in used_indices]
        self._accepted_masks = self._date_masks
        if not imported.are_sessions and not imported.is_validated:
            self._accepted_masks = [
                self._validate_power(*each, limit_kw) for each in zip(self._parts, self._date_masks, strict=True)
            ]
        self.entry = self._build_entry(entry_id, [stations[index] for index in used_indices])
        if imported.are_sessions:
            self._extend_idle_time(min(imported.file_end_s, now_s))

    def iterate_series_blocks(self) -> Iterator[tuple[int, int, SlotSeries]]:
        """Yield the part index, the block number and the load, for each block in which a part has data."""
        for index, part in enumerate(self._parts):
            date_mask, accepted = self._date_masks[index], self._accepted_masks[index]
            rejected = part.select_rows(date_mask & ~accepted)
            durations_s = (batch.end_s - batch.start_s for batch in _iterate_batches(part, date_mask))
            max_duration_s = max(float(each.max(initial=0)) for each in durations_s)
            for block in list_blocks(*self.entry.spans_s[index]):
                start_s = block * BLOCK_S
                rows = slice(*np.searchsorted(part.start_s, [start_s - max_duration_s, start_s + BLOCK_S]))
                slots = Slots(start_s, SLOT_S, *np.zeros((2, BLOCK_S // SLOT_S)))
                for batch in _iterate_batches(part.select_rows(rows), accepted[rows]):
                    batch_slots = Slots.from_spans(batch, start_s, start_s + BLOCK_S)
                    slots.kwh[:] += batch_slots.kwh
                    slots.covered_s[:] = np.minimum(slots.covered_s + batch_slots.covered_s, SLOT_S)
                series = SlotSeries.from_slots(slots)
                series.flag_rejected_slots(rejected.start_s, _compute_power_kw(rejected))
                if series.has_data():
                    yield index, block, series

    def iterate_session_blocks(self) -> Iterator[tuple[int, Sessions, Floats | None]]:
        """Yield each block number with the sessions that start in that block, and their `self.sessions` if any."""
        blocks = list_blocks(self.entry.start_s, self.entry.last_start_s + 1)
        edges_s = np.arange(blocks.start, blocks.stop + 1) * BLOCK_S
        edges = np.array([np.searchsorted(part.start_s, edges_s) for part in self._parts])
        for block, starts, ends in zip(blocks, edges.T[:-1], edges.T[1:], strict=True):
            part_indices = np.flatnonzero(ends > starts)
            batches = []
            stays = []
            for index in part_indices:
                rows = slice(starts[index], ends[index])
                batches.append(self._parts[index].select_rows(rows).select_rows(self._accepted_masks[index][rows]))
                if self.sessions:
                    columns = np.stack([column[rows] for column in self.sessions[index]])
                    stays.append(columns[:, self._accepted_masks[index][rows]])
            counts = [len(batch.kwh) for batch in batches]
            if any(counts):
                spans = Spans(*map(np.concatenate, zip(*batches, strict=True)))
                order = np.argsort(spans.start_s, kind="stable")
                sessions = Sessions(spans.select_rows(order), np.repeat(part_indices, counts)[order])
                yield block, sessions, np.concatenate(stays, 1)[:, order] if stays else None

    def _validate_dates(self, parts: list[Spans], now_s: float) -> list[Mask]:
        """Return a mask of the rows with a plausible date, for each of `parts`."""
        _, outliers_s = find_timestamp_outliers_s([part.start_s for part in parts], now_s)
        date_masks = []
        for part in parts:
            is_future = part.end_s > now_s + 2 * MAX_FUTURE_S
            is_future |= part.start_s > now_s + MAX_FUTURE_S
            is_outlier = np.isin(part.start_s, outliers_s)
            self._skipped["dated in the future"] += int(np.count_nonzero(is_future))
            self._skipped["dated far from the others"] += int(np.count_nonzero(is_outlier & ~is_future))
            date_masks.append(~is_future & ~is_outlier & np.isfinite(part.kwh))
        return date_masks

    def _validate_power(self, part: Spans, date_mask: Mask, limit_kw: float) -> Mask:
        """Return the rows that are plausible, given the evidence of all rows."""
        meter_range = MeterRange(limit_kw=limit_kw)
        for batch in _iterate_batches(part, date_mask):
            meter_range = outlier_detection.add_readings(meter_range, batch.start_s, _compute_power_kw(batch))
        accepted = np.zeros(len(date_mask), bool)
        for first in range(0, len(date_mask), _BATCH_SIZE):
            context_count = min(first, _CONTEXT_ROW_COUNT)
            rows = slice(first - context_count, first + _BATCH_SIZE + _CONTEXT_ROW_COUNT)
            power_kw = _compute_power_kw(part.select_rows(rows))
            plausible = outlier_detection.compute_plausible_mask(np.nan_to_num(power_kw), meter_range)
            accepted[first : first + _BATCH_SIZE] = plausible[context_count:][:_BATCH_SIZE]
        self._skipped["implausible for this meter"] += int(np.count_nonzero(date_mask & ~accepted))
        return accepted & date_mask

    def _build_entry(self, entry_id: int, stations: list[str]) -> ImportEntry:
        digest = hashlib.sha256(repr((stations, self._imported.are_sessions, self._imported.content_id)).encode())
        spans_s = []
        last_start_s = kwh = 0.0
        for part, date_mask, accepted in zip(self._parts, self._date_masks, self._accepted_masks, strict=True):
            spans_s.append([float(part.start_s[date_mask.argmax()]), float(part.end_s.max(where=date_mask, initial=0))])
            last_start_s = float(part.start_s.max(where=date_mask, initial=last_start_s))
            for batch in _iterate_batches(part, accepted):
                kwh += float(batch.kwh.sum())
                digest.update(np.array(batch).tobytes())
        entry = ImportEntry(
            id=entry_id,
            start_s=min(start_s for start_s, _ in spans_s),
            end_s=max(end_s for _, end_s in spans_s),
            skipped=dict(+self._skipped),
            name=self._imported.name,
            content_id=self._imported.content_id,
            digest=digest.digest()[:16],
            are_sessions=self._imported.are_sessions,
            stations=stations,
            excluded_stations=list(self._imported.excluded_stations),
            kwh=kwh,
            last_start_s=last_start_s,
            spans_s=spans_s,
            timezone=self._imported.timezone,
        )
        if entry.are_sessions:
            entry.spans_s = self._find_active_spans_s(entry, MIN_OUTLIER_GAP_S // DAY_S)
            entry.busy_s = self._find_active_spans_s(entry, _BUSY_DAYS)
        return entry

    def _extend_idle_time(self, file_end_s: float) -> None:
        """Record zero load from the last session until `file_end_s`."""
        if file_end_s > self.entry.end_s:
            self.entry.end_s = file_end_s
            self.entry.spans_s[-1][1] = -(-file_end_s // 3600) * 3600
            self.entry.digest += b"idle"  # distinct from an import of the same rows that ended at the last session

    def _find_active_spans_s(self, entry: ImportEntry, idle_days: int) -> list[list[float]]:
        """Return the whole hours from the first session to the last, excluding gaps longer than `idle_days`."""
        first_day = int(entry.start_s // DAY_S)
        changes = np.zeros(int(entry.end_s // DAY_S) - first_day + 2, np.int64)
        for part, accepted in zip(self._parts, self._accepted_masks, strict=True):
            for batch in _iterate_batches(part, accepted):
                np.add.at(changes, (batch.start_s // DAY_S).astype(np.intp) - first_day, 1)
                np.add.at(changes, (batch.end_s // DAY_S).astype(np.intp) - first_day + 1, -1)
        start, end = find_runs(np.cumsum(changes) > 0)
        is_split = start[1:] - end[:-1] > idle_days
        days = np.stack([start[np.append(True, is_split)], end[np.append(is_split, True)]], 1) + first_day
        spans_s = np.clip(days * DAY_S, entry.start_s // 3600 * 3600, -(-entry.end_s // 3600) * 3600)
        return list(spans_s.tolist())


def list_blocks(start_s: float, end_s: float) -> range:
    return range(int(start_s // BLOCK_S), -int(-end_s // BLOCK_S))


def _sort_by_start(part: Spans) -> Spans:
    if np.any(part.start_s[1:] < part.start_s[:-1]):
        return part.select_rows(np.argsort(part.start_s, kind="stable"))
    return part


def _iterate_batches(part: Spans, mask: Mask) -> Iterator[Spans]:
    for first in range(0, len(mask), _BATCH_SIZE):
        rows = slice(first, first + _BATCH_SIZE)
        yield part.select_rows(rows).select_rows(mask[rows])


def _compute_power_kw(spans: Spans) -> Floats:
    """Return each span's mean power. An energy that is a sentinel is not converted, so that it is still detected."""
    matches_sentinel = (np.abs(spans.kwh) > 9000) & outlier_detection.is_sentinel(spans.kwh)
    return np.where(matches_sentinel, spans.kwh, spans.kwh / np.maximum(spans.end_s - spans.start_s, 1e-3) * 3600)
