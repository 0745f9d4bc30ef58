"""Reads the rows of a time series into traces: one for each station, column and label."""

from array import array
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from time import gmtime
from typing import NamedTuple

import numpy as np

from fedgame_edge.ingest.tabular.decoding import Row
from fedgame_edge.ingest.tabular.durations import DurationParser
from fedgame_edge.ingest.tabular.headers import POWER_UNITS, UNITS, Header, Tag, parse_header
from fedgame_edge.ingest.tabular.key_columns import StationNameNormalizer
from fedgame_edge.ingest.tabular.read_options import AmbiguousError, build_column_choices
from fedgame_edge.ingest.tabular.row_parser import RowParser, TimeField, read_timed_rows, reject_row
from fedgame_edge.ingest.tabular.table_detection import Sheet
from fedgame_edge.ingest.tabular.value_types import Column, split_number
from fedgame_edge.timeseries.resampling import Floats


class Channel(NamedTuple):
    """One quantity: a column or, if rows have labels, its values with one label."""

    column: Column
    label: str = ""

    @property
    def header(self) -> Header:
        header = self.column.header
        if not self.label:
            return header
        if not header.unit and header.has_only_tags(Tag.VALUE):
            return parse_header(self.label)
        return parse_header(f"{self.label} {header.name if parse_header(self.label).unit else header.text}")

    @property
    def key(self) -> str:
        return f"{self.column.reference} {self.label}".strip()


class Trace(NamedTuple):
    station: str  # "" if no column names one
    channel: Channel
    time_s: Floats  # ascending
    value: Floats
    duration_s: Floats | None  # None unless rows have an end or a duration

    def select_rows(self, rows: slice | np.ndarray) -> "Trace":
        duration_s = None if self.duration_s is None else self.duration_s[rows]
        return self._replace(time_s=self.time_s[rows], value=self.value[rows], duration_s=duration_s)


def format_trace_key(station: str, channel: Channel) -> str:
    return f"{station}|{channel.key}"


@dataclass
class _RowGroup:
    """The rows of one station and label."""

    time_s: "array[float]" = field(default_factory=lambda: array("d"))
    values: "array[float]" = field(default_factory=lambda: array("d"))
    duration_s: "array[float]" = field(default_factory=lambda: array("f"))
    ambiguous_times: list[tuple[int, float]] = field(default_factory=list)  # row index and DST fold offset

    def resolve_repeated_hour(self, previous_s: float, is_end_labeled: bool) -> None:
        """Shift the second occurrence of a repeated DST hour in place. It starts where the times step back."""
        time_s = np.frombuffer(self.time_s)
        rows_by_year: dict[int, list[tuple[int, float]]] = {}
        is_descending = time_s[0] > time_s[-1] and np.sum(time_s[1:] < time_s[:-1]) >= np.sum(time_s[1:] > time_s[:-1])
        for row_index, fold_s in self.ambiguous_times[:: -1 if is_descending else 1]:
            rows_by_year.setdefault(gmtime(time_s[row_index]).tm_year, []).append((row_index, fold_s))
        for rows in rows_by_year.values():
            times_s = [float(time_s[row_index]) for row_index, _ in rows]
            are_paired = times_s[::2] == times_s[1::2]  # as when rows are hourly, or were sorted by the clock
            is_second = times_s[0] < previous_s or (times_s[0] == previous_s and previous_s % 3600 == 0)
            for index, (row_index, fold_s) in enumerate(rows):
                if are_paired:
                    is_second = index % 2 == 1
                elif index and times_s[index] < times_s[index - 1] + is_end_labeled:
                    is_second = True
                time_s[row_index] += fold_s if is_second else 0


@dataclass(frozen=True)
class SeriesSchema:
    sheet: Sheet
    parser: RowParser
    time: TimeField
    is_end_labeled: bool | None
    durations: DurationParser | None
    stations: list[Column]
    labels: list[Column]
    values: list[Column]

    def read_traces(
        self, rows: Iterable[Row], skipped: Counter[str], lenient: bool, last_s: Mapping[str, float] | None = None
    ) -> list[Trace]:
        """`lenient` skips invalid rows instead of raising. `last_s` is each trace's last time before `rows`."""
        groups: dict[tuple[str, str], _RowGroup] = {}
        keys = [column.index for column in (*self.stations, *self.labels)]
        columns = [(column.index, column.unit) for column in self.values]
        parse_number = self.parser.parse_number
        names = StationNameNormalizer(self.stations)

        @lru_cache(20_000)
        def get_group(*key: str) -> tuple[_RowGroup, float, bool]:
            station = " / ".join(map(names.normalize_name, key[: len(self.stations)]))
            label, factor = parse_label(key[len(self.stations) :])
            return groups.setdefault((station, label), _RowGroup()), factor, bool(label)

        for line, row, time_s, fold_s in read_timed_rows(self.parser, rows, [self.time], skipped, lenient):
            if fold_s < 0:
                skipped["no such time on the local clock"] += 1
                continue
            group, factor, has_label = get_group(*[row[index] for index in keys])
            try:
                values = [parse_number(row[index], unit) * factor for index, unit in columns]
                if self.durations:
                    group.duration_s.append(self.durations.parse_row(row, time_s, fold_s))
            except ValueError as error:
                if has_label and not any(split_number(row[index]) for index, _ in columns):
                    skipped["no number, in a labelled row"] += not lenient  # such as a switch's "on"
                else:
                    reject_row(line, str(error), skipped, lenient)
                continue
            if fold_s:
                group.ambiguous_times.append((len(group.time_s), fold_s))
            group.time_s.append(time_s)
            group.values.extend(values)
        traces = []
        for station, label in list(groups):
            group = groups.pop((station, label))
            if group.time_s:
                previous_s = (last_s or {}).get(format_trace_key(station, Channel(self.values[0], label)), 0)
                group.resolve_repeated_hour(previous_s, self.time.is_end_labeled)
                traces += self._build_traces(station, label, group, skipped, lenient and last_s is not None)
        return traces

    def _build_traces(
        self, station: str, label: str, group: _RowGroup, skipped: Counter[str], allow_conflicts: bool
    ) -> list[Trace]:
        time_s = np.frombuffer(group.time_s)
        table = np.frombuffer(group.values).reshape(len(time_s), -1)
        duration_s = np.asarray(group.duration_s, float) if self.durations else None
        if np.any(time_s[1:] <= time_s[:-1]):
            order = self._sort_rows(time_s, table, skipped, allow_conflicts)
            time_s[: len(order)] = time_s[order]  # in place, to bound memory use
            table[: len(order)] = table[order]
            time_s, table = time_s[: len(order)], table[: len(order)]
            duration_s = None if duration_s is None else duration_s[order]
        channels = (Channel(column, label) for column in self.values)
        return [Trace(station, channel, time_s, table[:, index], duration_s) for index, channel in enumerate(channels)]

    def _sort_rows(self, time_s: Floats, table: Floats, skipped: Counter[str], lenient: bool) -> np.ndarray:
        """Return the sorted row indices. The last duplicate wins, but many conflicts imply a missing key."""
        order = np.argsort(time_s, kind="stable").astype(np.int32)
        duplicates = np.flatnonzero(np.diff(time_s[order]) == 0)
        differ = np.any(np.abs(table[order[duplicates]] - table[order[duplicates + 1]]) > 0, axis=1)
        conflict_count = 0 if lenient else np.count_nonzero(differ)
        steps_s = np.diff(np.unique(time_s[:9999]))
        is_daily = len(steps_s) and steps_s.min() >= 23 * 3600
        if conflict_count > (0 if is_daily else max(1 if len(time_s) < 12 else 4, len(time_s) / 10)):
            used = {*self.time.columns, *self.values, *self.stations, *self.labels}
            raise _build_conflict_error([column for column in self.sheet.columns if column not in used])
        skipped["a time given twice"] += len(duplicates)
        return np.delete(order, duplicates)


def _build_conflict_error(unused: list[Column]) -> AmbiguousError:
    keys = [column for column in unused if 0 < 2 * len(set(column.values)) <= len(column.values)]
    names = [column.reference for column in keys if not column.header.unit and not column.is_row_counter]
    return AmbiguousError(
        "many times are duplicated with different values. If the rows are sessions, they need a clock time and an end."
        " If they are of several stations, name that column with --column station=HEADER",
        build_column_choices("{!r} names the stations", "station", names),
    )


def parse_label(cells: tuple[str, ...]) -> tuple[str, float]:
    """Return the label with the unit kW or kWh, and the factor that converts the row's value to that unit."""
    headers = [parse_header(cell) for cell in cells if cell]
    unit = next((header.unit for header in headers if header.unit), None)
    names = [f"({header.name})" if len(header.name) < 3 else header.name for header in headers if header.name]
    if unit is None:
        return " ".join(names), 1
    return " ".join([*names, "(kW)" if unit in POWER_UNITS else "(kWh)"]), UNITS[unit]
