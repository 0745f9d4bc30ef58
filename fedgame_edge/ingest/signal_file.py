"""Reads a signal, such as a price or an irradiance forecast, with the table reader for meter files.

Values may have any unit or sign, and times may be in the future, so no physical plausibility check applies.
"""

from collections import Counter
from dataclasses import replace
from datetime import UTC, datetime, tzinfo
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fedgame_edge.ingest.tabular import key_columns, sampling_intervals
from fedgame_edge.ingest.tabular.decoding import decode_text
from fedgame_edge.ingest.tabular.durations import describe_times, find_duration_columns, infer_interval_parser
from fedgame_edge.ingest.tabular.headers import format_names, format_reasons
from fedgame_edge.ingest.tabular.read_options import AmbiguousError, Choice, ReadOptions, read_or_list_choices
from fedgame_edge.ingest.tabular.row_parser import RowParser
from fedgame_edge.ingest.tabular.schema_inference import select_sheet
from fedgame_edge.ingest.tabular.series_reader import SeriesSchema, Trace
from fedgame_edge.ingest.tabular.table_readers import parse_text_tables, read_tables
from fedgame_edge.ingest.tabular.time_schema import infer_time_schema, is_absolute
from fedgame_edge.ingest.tabular.unit_inference import NO_VALUE_MARKERS
from fedgame_edge.ingest.tabular.value_types import ValueType
from fedgame_edge.schema.checkpoints import SamplingPattern
from fedgame_edge.schema.signals import MIN_STEP_S
from fedgame_edge.timeseries.signal_series import HOUR_S, Signal, validate_name
from fedgame_edge.util.errors import InputError


class SignalFile(NamedTuple):
    """A signal, and the report of how its file was read."""

    signal: Signal
    zone: tzinfo  # for displaying times
    column_descriptions: list[str]
    skipped: Counter[str]

    def format_summary(self) -> list[str]:
        """Return report lines with the columns, time range, values and skipped rows."""
        signal = self.signal
        first, last = (datetime.fromtimestamp(time_s, self.zone) for time_s in (signal.start_s, signal.end_s))
        return [
            f"Read as the signal {signal.name!r}.",
            f"  columns   {'; '.join(self.column_descriptions)}",
            f"  span      {first:%Y-%m-%d %H:%M} to {last:%Y-%m-%d %H:%M} ({self.zone})",
            f"  values    {self.describe_values()}",
            *(f"  skipped {count:,}: {reason}" for reason, count in self.skipped.most_common()),
        ]

    def describe_values(self) -> str:
        known = self.signal.values[~np.isnan(self.signal.values)]
        unknown_count = len(self.signal.values) - len(known)
        gaps = f"; {unknown_count:,} more in the span have no value" if unknown_count else ""
        return f"{len(known):,} of {self.signal.step_s // 60} min, from {known.min():g} to {known.max():g}{gaps}"


def read_signal_file(source: Path | bytes, name: str, options: ReadOptions) -> SignalFile:
    """Read a file, or JSON, JSON Lines or CSV in memory. Raises InputError, or AmbiguousError with the choices."""
    prefix = f"{source}: " if isinstance(source, Path) else ""
    read = partial(_parse_signal_file, source, validate_name(name))
    return read_or_list_choices(read, options, SignalFile.describe_values, prefix)


@np.errstate(all="ignore")  # overflowing values such as 1e308 are rejected later
def _parse_signal_file(source: Path | bytes, name: str, options: ReadOptions) -> SignalFile:
    tables = read_tables(source) if isinstance(source, Path) else parse_text_tables(decode_text(source))
    sheet, unmatched = select_sheet(tables, options)
    parser = RowParser(sheet, options)
    timing = infer_time_schema(parser)
    durations = find_duration_columns(parser, timing)
    durations = [each for each in durations if "duration" in options.columns or each.value_type is ValueType.DURATION]
    time_columns = {column for field in timing.fields for column in field.columns} | set(durations)
    numeric = key_columns.find_value_columns(parser, [column for column in sheet.columns if column not in time_columns])
    keys = [column for column in sheet.columns if column not in timing.time.columns]
    names = key_columns.find_series_names(parser, timing.time, keys)
    if not options.series and name.casefold() in map(str.casefold, names):
        return _parse_signal_file(source, name, replace(options, series=name))
    values = sheet.get_columns(options.value_columns) or numeric
    for part in unmatched:
        values = [column for column in values if key_columns.matches_series_name(column, part)]
        if not values:
            known = format_names(names or [column.reference for column in numeric], 60)
            raise InputError(f"--series: it has no series {part!r:.60}; choose from {known}")
    if names:
        raise AmbiguousError(f"it holds several series: {format_names(names, 60)}", options.build_series_choices(names))
    if options.value_columns and len(values) > 1:
        raise InputError(f"--column: a signal is one column, not {options.value_columns!r:.60}")
    value = key_columns.select_value_column(values, name)
    parser.require_unambiguous_numbers([value])
    others = [column.reference for column in numeric if column is not value]
    skipped = Counter({f"other columns of numbers: {format_names(others)}": len(others)})
    duration_parser = infer_interval_parser(timing, durations, parser)
    schema = SeriesSchema(sheet, parser, timing.time, timing.is_end_labeled, duration_parser, [], [], [value])
    traces = schema.read_traces(sheet.iterate_rows(), skipped, lenient=False)
    skipped = sheet.count_skipped_items() + skipped
    if not traces:
        raise InputError(f"it has no usable rows{format_reasons(skipped)}")
    if parser.clock.assumed_utc:
        raise InputError("its times carry no offset: give their time zone, as in --timezone Europe/London")
    signal, is_end_labeled = _build_signal(name, traces[0], schema, skipped)
    role = f"the {'end' if is_end_labeled else 'start'} of each interval"
    columns = describe_times(parser, timing.time, role, duration_parser)
    return SignalFile(signal, parser.clock.zone or UTC, [*columns, f"{value.reference!r} is the value"], +skipped)


def _build_signal(name: str, trace: Trace, schema: SeriesSchema, skipped: Counter[str]) -> tuple[Signal, bool]:
    """Return the signal, and whether its times label the ends of their intervals."""
    is_marker = np.isin(trace.value, NO_VALUE_MARKERS)
    skipped["a marker for no value, such as -999"] += int(is_marker.sum())
    skipped["no value"] += int(np.isnan(trace.value).sum())
    trace = trace._replace(value=np.where(is_marker, np.nan, trace.value))
    if trace.duration_s is not None:
        usable = trace.duration_s > 0
        skipped["no usable end or duration"] += int(np.sum(~usable))
        trace = trace.select_rows(usable)
        sampling = SamplingPattern(is_end_labeled=bool(schema.is_end_labeled))
        if schema.is_end_labeled:
            trace = trace._replace(time_s=trace.time_s - np.asarray(trace.duration_s))
    elif edges_s := sampling_intervals.find_schedule_edges_s(trace, bool(schema.is_end_labeled)):
        return Signal.from_points(name, edges_s[0], trace.value, edges_s[1]), bool(schema.is_end_labeled)
    else:
        sampling = sampling_intervals.infer_sampling_pattern([trace], schema)
        if schema.is_end_labeled is None and not sampling.end_offset_s:
            is_local = not is_absolute(schema.time, schema.parser) or sampling.step_s < HOUR_S
            is_end_labeled = is_local and sampling_intervals.has_end_labeled_days(trace, sampling.step_s, schema)
            sampling = replace(sampling, is_end_labeled=is_end_labeled)
        off_grid = (trace.time_s + sampling.end_offset_s + 1) % MIN_STEP_S > 2
        if schema.is_end_labeled is None:
            _require_unambiguous_edge(schema.time.reference, sampling, float(off_grid.mean()))
        if 0 < off_grid.mean() < 0.5:
            skipped["a time that is no multiple of five minutes"] += int(off_grid.sum())
            trace = trace.select_rows(~off_grid)
            sampling = sampling_intervals.infer_sampling_pattern([trace], schema)
        if not sampling.is_end_labeled:
            return Signal.from_points(name, trace.time_s, trace.value), False
        if len(trace.time_s) == 1:
            raise InputError("one value does not determine its interval: give at least two, or its start")
    start_s, end_s = sampling_intervals.compute_row_edges_s(sampling, trace)
    return Signal.from_points(name, start_s, trace.value, end_s), sampling.is_end_labeled


def _require_unambiguous_edge(time: str, sampling: SamplingPattern, off_grid_share: float) -> None:
    """Hours from 01:00 to 00:00 may be end labels, or start labels of a market one time zone to the west."""
    is_ambiguous = sampling.step_s == HOUR_S and sampling.is_end_labeled and not sampling.end_offset_s
    if is_ambiguous or 0 < off_grid_share < 0.5:
        choices = [Choice(f"each time is an interval's {edge}", {"columns": {edge: time}}) for edge in ("start", "end")]
        raise AmbiguousError(f"{time!r} could be the start or the end of each interval", choices)
