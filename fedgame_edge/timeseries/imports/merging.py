"""Merges several imports into one load.

1. Files that name different stations are summed, and so are sessions: `deduplication` has removed their duplicates.
2. Otherwise a later import overrides an earlier one wherever it has data. But sessions only fill the gaps of a series
   that measures their station.
3. An erasure clears everything that was imported before it.
4. Where one station's series has a gap and another's has data, the missing load is imputed.
"""

from dataclasses import dataclass

import numpy as np

from fedgame_edge.schema.history import Erasure, ImportEntry
from fedgame_edge.timeseries.outlier_detection import Mask
from fedgame_edge.timeseries.resampling import Slots, Spans
from fedgame_edge.timeseries.slot_series import FULL_COVERAGE, SLOTS_PER_DAY, SlotFlag, SlotSeries


@dataclass(frozen=True)
class Layer:
    station: str | None  # "" if the file names none. None for the sessions of stations that no series names
    are_sessions: bool
    series: SlotSeries
    overrides: Mask  # the slots in which it overrides earlier layers
    expected: Mask  # the slots from its first to its last

    def has_conflict(self, other: "Layer") -> bool:
        is_same_station = self.station == other.station or "" in (self.station, other.station)
        return is_same_station and not (self.are_sessions and other.are_sessions)


def create_series_layer(entry: ImportEntry, part: int, series: SlotSeries) -> Layer:
    expected = _create_span_mask(series, entry.spans_s[part : part + 1])
    return Layer(entry.stations[part], False, series, series.is_known(), expected)


def create_sessions_layer(entry: ImportEntry, station: str | None, sessions: Spans, start_s: int, end_s: int) -> Layer:
    slots = Slots.from_spans(sessions, start_s, end_s).fill_partial_slots()
    series = SlotSeries.from_slots(slots)
    idle = _create_span_mask(series, entry.spans_s) & ~series.is_known()
    series.kw[idle] = 0
    series.coverage[idle] = FULL_COVERAGE
    return Layer(station, True, series, _create_span_mask(series, entry.busy_s), np.zeros(len(idle), bool))


def _create_span_mask(series: SlotSeries, spans_s: list[list[float]]) -> Mask:
    inside = np.zeros(len(series.kw), bool)
    for start_s, end_s in spans_s:
        inside[series.find_slots(start_s, end_s)] = True
    return inside


class LayerStack:
    """Accumulates the imports and erasures of a range of whole days, in the order in which they were made."""

    def __init__(self, start_s: int, end_s: int) -> None:
        self._start_s = start_s
        self._end_s = end_s
        self._layers: list[Layer] = []

    def add_import(self, layers: list[Layer]) -> None:
        """Add the layers of one import, which do not override each other."""
        for earlier in self._layers:
            for layer in filter(earlier.has_conflict, layers):
                if layer.are_sessions and earlier.station in ("", layer.station):
                    is_measured = earlier.series.is_known()
                    layer.series.clear_slots(is_measured)
                    layer.overrides[is_measured] = False
                earlier.series.clear_slots(layer.overrides)
                earlier.expected[layer.overrides] = False
        self._layers = [layer for layer in self._layers if layer.series.has_data()] + layers

    def apply_erasure(self, erasure: Erasure) -> None:
        for layer in self._layers:
            slots = layer.series.find_slots(erasure.start_s, erasure.end_s)
            layer.series.clear_slots(slots)
            layer.expected[slots] = False

    def compute_total(self) -> SlotSeries:
        total = SlotSeries.create_empty(self._start_s, self._end_s)
        total_kw = np.zeros(len(total.kw))
        known = np.zeros(len(total.kw), bool)
        for layer in self._layers:
            total_kw += np.nan_to_num(layer.series.kw)
            known |= layer.series.is_known()
            total.flags[:] |= layer.series.flags
            np.maximum(total.coverage, layer.series.coverage, out=total.coverage)
        for layer in self._layers:
            missing = self._find_missing_slots(layer, known)
            if missing.any():
                total_kw[missing] += _compute_daily_profile_kw(layer.series)[missing]
                total.flags[missing] |= np.uint8(SlotFlag.ESTIMATED)
        total.kw[known] = total_kw[known]
        return total

    def _find_missing_slots(self, layer: Layer, site_known: Mask) -> Mask:
        missing = layer.expected & site_known & ~layer.series.is_known()
        if missing.any():
            for other in filter(layer.has_conflict, self._layers):
                if layer.station or other.station == "":
                    missing &= ~other.series.is_known()
                    other.expected[missing] = False  # so that two files of one station do not both impute its gap
        return np.asarray(missing & bool(layer.station))


def _compute_daily_profile_kw(series: SlotSeries) -> np.ndarray:
    """Return, for each slot, the mean load at its time of day."""
    days_kw = series.kw.reshape(-1, SLOTS_PER_DAY)
    mean_kw: np.ndarray = np.nansum(days_kw, 0) / np.maximum(np.count_nonzero(~np.isnan(days_kw), 0), 1)
    return np.tile(mean_kw, len(days_kw))
