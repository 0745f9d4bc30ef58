"""Finds the data of an earlier import that a later import repeats, so that no energy is counted twice.

1. Two sessions *match* if their starts are within a minute, their ends within two, and their energies equal after
   rounding. If the files were read in different time zones, equal wall-clock times are enough.
2. Sessions of stations with different names never match. Those of one named station match by start time alone.
3. If a file names no station, two chargers' sessions may match by chance. So matches count only if they are most of the
   sessions in the files' common time. The files are then *similar*.
4. A similar file with the same name is a correction, and replaces all earlier sessions within its span.
5. A series is a *rezoned copy* of an earlier one if, by wall-clock time, it covers all of it with the same load. A file
   that was read in the right zone matches better unshifted, and so keeps the hours that only it has.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fedgame_edge.schema.history import ImportEntry
from fedgame_edge.timeseries import sessions as site_sessions
from fedgame_edge.timeseries.calendar import compute_zone_shifts_s
from fedgame_edge.timeseries.outlier_detection import Mask
from fedgame_edge.timeseries.resampling import SLOT_S, Floats, Spans
from fedgame_edge.timeseries.slot_series import SlotSeries

_START_TOLERANCE_S = 60
_END_TOLERANCE_S = 120
_ENERGY_TOLERANCE_KWH = 0.51
_ENERGY_TOLERANCE_FRACTION = 0.03  # between a charger's meter and its power samples
_MIN_MATCH_COUNT = 3  # fewer matches may be chance
_MAX_CANDIDATE_COUNT = 500
_UNNAMED = -1
_POWER_TOLERANCE_KW = 0.01
_MIN_EQUAL_FRACTION = 0.95  # below 1: a clock change shifts an hour, and the last row may have been incomplete


class Sessions(NamedTuple):
    """Sessions sorted by start time, with the part index of each."""

    spans: Spans
    part: NDArray[np.intp]

    def select_rows(self, mask: Mask) -> "Sessions":
        return Sessions(self.spans.select_rows(mask), self.part[mask])


class SessionGroup(NamedTuple):
    sessions: site_sessions.Sessions
    stations: NDArray[np.object_]  # the OCPP id of each session's charger; "" if it is unknown


class _BlockMatches(NamedTuple):
    """Masks over the earlier import's sessions in one block."""

    by_name: Mask
    by_similarity: Mask
    in_later_span: Mask


@dataclass
class _MatchStatistics:
    matches_by_block: dict[int, _BlockMatches] = field(default_factory=dict)
    match_count: int = 0
    same_start_count: int = 0  # at a named station, regardless of energy
    earlier_count: int = 0
    later_count: int = 0

    def are_files_similar(self) -> bool:
        fewer, more = sorted((self.earlier_count, self.later_count))
        return 2 * self.match_count > more or (self.match_count >= _MIN_MATCH_COUNT and 2 * self.match_count > fewer)


class SessionDeduplicator:
    """Compares the sessions of two imports, one storage block at a time."""

    def __init__(self, earlier: ImportEntry, later: ImportEntry) -> None:
        self._earlier = earlier
        self._later = later
        station_ids = {name: index for index, name in enumerate({*earlier.stations, *later.stations})} | {"": _UNNAMED}
        self._earlier_stations = np.array([station_ids[name] for name in earlier.stations])
        self._later_stations = np.array([station_ids[name] for name in later.stations])
        self._unshifted = _MatchStatistics()
        self._by_wall_clock = _MatchStatistics()

    def add_block(self, block: int, earlier: Sessions, later: Sessions, block_span_s: tuple[int, int]) -> None:
        """`earlier` has the sessions that start in the block. `later` must cover at least a day more on each side."""
        self._compare_block(self._unshifted, block, earlier, later, block_span_s)
        if self._earlier.timezone and self._later.timezone and self._earlier.timezone != self._later.timezone:
            start_s, end_s, kwh = earlier.spans
            shift_s = compute_zone_shifts_s(start_s.astype(np.int64), self._earlier.timezone, self._later.timezone)
            shifted = Spans(start_s + shift_s, end_s + shift_s, kwh)
            self._compare_block(self._by_wall_clock, block, Sessions(shifted, earlier.part), later, block_span_s)

    def find_duplicates(self) -> dict[int, Mask]:
        """Return a mask of the superseded earlier sessions, for each block that has any."""
        statistics = self._by_wall_clock if self._should_match_by_wall_clock() else self._unshifted
        is_corrected = bool(self._later.name) and self._later.name == self._earlier.name
        duplicates = {}
        for block, matches in statistics.matches_by_block.items():
            duplicates[block] = matches.by_name
            if statistics.are_files_similar():
                duplicates[block] = matches.by_name | matches.by_similarity | (matches.in_later_span & is_corrected)
        return {block: mask for block, mask in duplicates.items() if mask.any()}

    def _should_match_by_wall_clock(self) -> bool:
        """Compare match counts, then start times: sessions with corrected energies match only by start time."""
        shifted, unshifted = self._by_wall_clock, self._unshifted
        if shifted.match_count > unshifted.match_count:
            return True
        most_starts_match = 2 * shifted.same_start_count > max(shifted.earlier_count, shifted.later_count)
        is_significant = shifted.same_start_count >= max(_MIN_MATCH_COUNT, unshifted.same_start_count + 1)
        return most_starts_match and is_significant and not unshifted.are_files_similar()

    def _compare_block(
        self, statistics: _MatchStatistics, block: int, earlier: Sessions, later: Sessions, span_s: tuple[int, int]
    ) -> None:
        earlier_station = self._earlier_stations[earlier.part]
        later_station = self._later_stations[later.part]
        strict, loose = _match_sessions(earlier.spans, earlier_station, later.spans, later_station)
        is_named = (earlier_station != _UNNAMED) & (_UNNAMED not in self._later_stations)
        in_later_span = _is_within_import(self._later, self._later_stations, earlier.spans.start_s, earlier_station)
        in_earlier_span = _is_within_import(self._earlier, self._earlier_stations, later.spans.start_s, later_station)
        in_block = (later.spans.start_s >= span_s[0]) & (later.spans.start_s < span_s[1])
        statistics.matches_by_block[block] = _BlockMatches(loose & is_named, loose, in_later_span)
        statistics.same_start_count += int(np.count_nonzero(loose & is_named))
        statistics.match_count += int(np.count_nonzero(strict))
        statistics.earlier_count += int(np.count_nonzero(in_later_span))
        statistics.later_count += int(np.count_nonzero(in_earlier_span & in_block))


def _is_within_import(
    entry: ImportEntry, entry_stations: NDArray[np.intp], start_s: Floats, station: NDArray[np.intp]
) -> Mask:
    has_station = np.isin(station, entry_stations) | (station == _UNNAMED) | (_UNNAMED in entry_stations)
    first_s, last_s = entry.start_s - _START_TOLERANCE_S, entry.last_start_s + _START_TOLERANCE_S
    return np.asarray(has_station & (start_s >= first_s) & (start_s <= last_s))


def _match_sessions(
    earlier: Spans, earlier_station: NDArray[np.intp], later: Spans, later_station: NDArray[np.intp]
) -> list[Mask]:
    """Return the earlier sessions that match in full, and then those that match at least by start time.

    Sessions are paired one to one, because two cars may have identical sessions.
    """
    earlier_matched, later_matched = np.zeros(len(earlier.kwh), bool), np.zeros(len(later.kwh), bool)
    first = np.searchsorted(later.start_s, earlier.start_s - _START_TOLERANCE_S, "right")
    end = np.searchsorted(later.start_s, earlier.start_s + _START_TOLERANCE_S)
    masks = []
    for is_strict in (True, False):
        for candidate in range(min(int((end - first).max(initial=0)), _MAX_CANDIDATE_COUNT)):
            earlier_index = np.flatnonzero(~earlier_matched & (first + candidate < end))
            later_index = first[earlier_index] + candidate
            is_match = earlier_station[earlier_index] == later_station[later_index]
            is_match |= (earlier_station[earlier_index] == _UNNAMED) | (later_station[later_index] == _UNNAMED)
            is_match &= ~later_matched[later_index]
            if is_strict:
                is_match &= np.abs(earlier.end_s[earlier_index] - later.end_s[later_index]) <= _END_TOLERANCE_S
                is_match &= np.abs(earlier.kwh[earlier_index] - later.kwh[later_index]) <= _ENERGY_TOLERANCE_KWH
            matched_indices, first_match = np.unique(later_index[is_match], return_index=True)
            later_matched[matched_indices] = True
            earlier_matched[earlier_index[is_match][first_match]] = True
        masks.append(earlier_matched.copy())
    return masks


def merge_session_groups(sources: list[list[SessionGroup]]) -> site_sessions.Sessions:
    """Return the sessions of all `sources`, sorted by plug-in. Of two reports of a session, the fuller one is kept.

    Reports of different sources are paired one to one, if they agree on the charger, the plug-in and the energy.
    """
    merged, stations = np.array(site_sessions.NO_SESSIONS), np.zeros(0, object)
    for groups in sources:
        rows = np.concatenate([np.array(group.sessions) for group in groups], 1)
        row_stations = np.concatenate([group.stations for group in groups])
        first, end = np.searchsorted(merged[0], rows[0] + [[-_END_TOLERANCE_S], [_END_TOLERANCE_S]])
        is_new, is_unpaired = np.ones(rows.shape[1], bool), np.ones(merged.shape[1], bool)
        replacements = {}
        for index in sorted(np.flatnonzero(end > first), key=lambda each: np.isnan(rows[1, each])):
            candidates = np.arange(first[index], end[index])
            row, others = site_sessions.Sessions(*rows[:, index]), site_sessions.Sessions(*merged[:, candidates])
            difference_kwh = others.energy_kwh - row.energy_kwh
            tolerance_kwh = _ENERGY_TOLERANCE_KWH + _ENERGY_TOLERANCE_FRACTION * row.energy_kwh
            # The energy of a session with no unplugging may be incomplete.
            is_match = (difference_kwh <= tolerance_kwh) | np.isnan(row.unplugged_s)
            is_match &= (difference_kwh >= -tolerance_kwh) | np.isnan(others.unplugged_s)
            if row_stations[index]:
                is_match &= (stations[candidates] == row_stations[index]) | (stations[candidates] == "")
            is_match &= is_unpaired[candidates]
            if is_match.any():
                distance = abs(difference_kwh) + abs(others.plugged_in_s - row.plugged_in_s) / _START_TOLERANCE_S
                match = candidates[np.where(is_match, distance, np.inf).argmin()]
                is_new[index] = is_unpaired[match] = False
                replacements[match] = max(merged[:, match], rows[:, index], key=_get_session_completeness_key)
        for match, report in replacements.items():
            merged[:, match] = report
        merged, stations = np.concatenate([merged, rows[:, is_new]], 1), np.append(stations, row_stations[is_new])
        order = np.argsort(merged[0], kind="stable")
        merged, stations = merged[:, order], stations[order]
    return site_sessions.Sessions(*merged)


def _get_session_completeness_key(row: Floats) -> tuple[bool, int]:
    session = site_sessions.Sessions(*row)
    return not np.isnan(session.unplugged_s), int(np.isfinite(row).sum())


def find_timezone_shift_candidates(earlier: ImportEntry, later: ImportEntry) -> list[tuple[int, int]]:
    """Return the earlier and later part index of each station whose later part covers the earlier by wall clock."""
    if earlier.are_sessions or not earlier.timezone or later.timezone in ("", earlier.timezone):
        return []
    pairs = []
    for part, station in enumerate(earlier.stations):
        if station in later.stations:
            later_part = later.stations.index(station)
            span_s = np.array(earlier.spans_s[part], np.int64)
            start_s, end_s = span_s + compute_zone_shifts_s(span_s, earlier.timezone, later.timezone)
            later_start_s, later_end_s = later.spans_s[later_part]
            if later_start_s - SLOT_S <= start_s and end_s <= later_end_s + SLOT_S:
                pairs.append((part, later_part))
    return pairs


def is_timezone_shifted_copy(
    earlier: ImportEntry, later: ImportEntry, series_pairs: Iterable[tuple[SlotSeries, SlotSeries]]
) -> bool:
    """`series_pairs` has each block of the earlier load, with the later load from two days before to two days after."""
    slot_count = unshifted_count = shifted_count = 0
    for earlier_series, later_series in series_pairs:
        active_slots = np.flatnonzero(np.abs(earlier_series.kw) > _POWER_TOLERANCE_KW)  # idle slots match in any zone
        time_s = earlier_series.start_s + active_slots.astype(np.int64) * SLOT_S
        shifted_s = time_s + compute_zone_shifts_s(time_s, earlier.timezone, later.timezone)
        slot_count += len(active_slots)
        unshifted_count += _count_equal_slots(earlier_series.kw[active_slots], time_s, later_series)
        shifted_count += _count_equal_slots(earlier_series.kw[active_slots], shifted_s, later_series)
    return shifted_count > unshifted_count and shifted_count >= _MIN_EQUAL_FRACTION * slot_count


def _count_equal_slots(kw: np.ndarray, time_s: np.ndarray, series: SlotSeries) -> int:
    return int(np.count_nonzero(np.abs(series.kw[(time_s - series.start_s) // SLOT_S] - kw) <= _POWER_TOLERANCE_KW))
