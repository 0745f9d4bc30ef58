"""Infers the schema of a table from its headers and its first rows: a time series, or sessions.

`table_detection` finds the table, `time_schema` and `durations` its times, `key_columns` the station of each row, and
`load_columns` or `session_schema` its load. An ambiguous step raises an error that lists the choices.
"""

from dataclasses import replace

import numpy as np

from fedgame_edge.ingest.tabular import durations
from fedgame_edge.ingest.tabular.decoding import NoRowsError
from fedgame_edge.ingest.tabular.durations import DurationParser
from fedgame_edge.ingest.tabular.headers import POWER_UNITS, QUANTITIES, UNITS, Tag, parse_header
from fedgame_edge.ingest.tabular.key_columns import find_key_columns, find_station_column, select_rows
from fedgame_edge.ingest.tabular.read_options import AmbiguousError, ReadOptions, build_column_choices
from fedgame_edge.ingest.tabular.reshaping import reshape_to_long_format
from fedgame_edge.ingest.tabular.row_parser import RowParser
from fedgame_edge.ingest.tabular.series_reader import SeriesSchema
from fedgame_edge.ingest.tabular.session_schema import SessionSchema, find_max_power, find_session_energy
from fedgame_edge.ingest.tabular.table_detection import Sheet, find_sheet
from fedgame_edge.ingest.tabular.table_readers import Table
from fedgame_edge.ingest.tabular.time_columns import get_field_tags, has_clock
from fedgame_edge.ingest.tabular.time_schema import TimeSchema, are_meter_intervals, infer_time_schema
from fedgame_edge.ingest.tabular.value_types import Column, ValueType
from fedgame_edge.util.errors import InputError

TableSchema = SeriesSchema | SessionSchema

_NO_CLOCK_MESSAGE = (
    "its sessions have dates and no clock times, so the charging periods are unknown: export them with their"
    " times, or add them up to one row for each day. If they all start at 00:00, give --column start=HEADER"
)


def infer_schema(tables: list[Table], options: ReadOptions, written_s: float | None = None) -> TableSchema:
    """`written_s` is the time at which a log's last row was written, if known."""
    sheet, unmatched = select_sheet(tables, options)
    if unmatched:
        raise InputError(f"--series: no list, sheet or row is named {unmatched[0]!r}; name a column with --column")
    parser = RowParser(sheet, options, written_s)
    timing = infer_time_schema(parser)
    duration_columns = durations.find_duration_columns(parser, timing)
    time_columns = {column for field in timing.fields for column in field.columns} | set(duration_columns)
    columns = [column for column in sheet.columns if column not in time_columns]
    if not timing.ends and (not duration_columns or _is_sampled_series(timing, columns, parser)):
        _require_no_sessions(timing, columns, parser)
        return _build_series_schema(parser, timing, None, columns)

    if not timing.is_end_labeled and (intervals := _infer_interval_durations(timing, duration_columns, parser)):
        return _build_series_schema(parser, timing, intervals, columns)
    return _build_session_schema(parser, timing, duration_columns, columns)


def select_sheet(tables: list[Table], options: ReadOptions) -> tuple[Sheet, list[str]]:
    """Return the sheet in long format, and the parts of `options.series` that match no list, sheet or row."""
    sheet = reshape_to_long_format(find_sheet(tables, options))
    if not sheet.sample:
        raise NoRowsError("it has a header and no rows")
    for text in options.columns.values():
        sheet.parse_column_expression(text)
    unmatched = []
    for part in options.series_parts:
        if selected := select_rows(sheet, part):
            sheet = selected
        elif part.casefold() != sheet.table.name.casefold():
            unmatched.append(part)
    return sheet, unmatched


def _is_numeric(column: Column) -> bool:
    """A column with a unit is numeric even if it is mostly text. Invalid cells are reported during parsing."""
    if not column.is_text:
        return column.value_type in (ValueType.NUMBER, ValueType.EMPTY)
    header = column.header
    is_value_header = bool(header.unit or header.words in (("state",), ("value",))) and not header.has_tag(Tag.UNIT)
    return is_value_header and any(cell[:1].isdigit() and cell[-1:].isdigit() for cell in column.values[:200])


def _is_sampled_series(timing: TimeSchema, columns: list[Column], parser: RowParser) -> bool:
    """Return whether rows are periodic samples. A charger's log may include the elapsed charging time."""
    steps_s = parser.compute_sample_steps_s(timing.time)
    if len(steps_s) < 3 or parser.options.columns.get("duration") or get_field_tags(timing.time) & Tag.START:
        return False
    headers = [column.header for column in columns if not column.header.has_tag(Tag.EXTREME)]
    has_power = any((header.unit or header.has_tag(Tag.POWER)) and not header.is_energy for header in headers)
    step_s = np.median(steps_s)
    is_regular = np.mean(np.abs(steps_s - step_s) <= 0.1 * step_s) > 0.7
    return bool((is_regular and step_s <= 3600) or (has_power and step_s <= 300))


def _require_no_sessions(timing: TimeSchema, columns: list[Column], parser: RowParser) -> None:
    has_power = any(column.header.unit in POWER_UNITS or column.header.has_tag(Tag.POWER) for column in columns)
    steps_s = parser.compute_sample_steps_s(timing.time)
    is_regular = len(steps_s) > 1 and np.mean(steps_s == np.median(steps_s)) > 0.6
    is_start = get_field_tags(timing.time) & Tag.START and not parser.options.columns.get("start")
    if is_start and any(column.header.has_tag(Tag.SESSION) for column in columns) and not has_power and not is_regular:
        message = "its sessions have no end: name one with --column end=HEADER or --column duration=HEADER"
        raise InputError(message if has_clock(timing.time) else _NO_CLOCK_MESSAGE)


def _infer_interval_durations(timing: TimeSchema, columns: list[Column], parser: RowParser) -> DurationParser | None:
    try:
        intervals = durations.infer_interval_parser(timing, columns, parser)
    except AmbiguousError:
        return None
    has_session_header = any(column.header.has_tag(Tag.SESSION) for column in parser.sheet.columns)
    start_s = parser.get_sample_times_s(timing.time)
    is_series = intervals and are_meter_intervals(start_s, intervals.parse_sample_s(), has_session_header)
    return intervals if is_series else None


def _build_series_schema(
    parser: RowParser, timing: TimeSchema, duration_parser: DurationParser | None, columns: list[Column]
) -> SeriesSchema:
    sheet, named = parser.sheet, parser.options.value_columns
    values = sheet.get_columns(named) or list(filter(_is_numeric, columns))
    others = [column for column in columns if column not in values or not named]
    stations, labels = find_key_columns(parser, timing.time, others, values)
    values = [column for column in values if column not in stations and column not in labels]
    if not values:
        raise InputError("it has no column of power or energy: if one is, name it with --column power=HEADER")
    if labels and len(values) > 1:
        labels, values = _select_labeled_values(labels, values)
    return SeriesSchema(sheet, parser, timing.time, timing.is_end_labeled, duration_parser, stations, labels, values)


def _select_labeled_values(labels: list[Column], values: list[Column]) -> tuple[list[Column], list[Column]]:
    """A label applies to the load column, and not to row numbers, costs or flags."""
    loads = [each for each in values if not each.header.is_other_quantity and not each.header.has_tag(Tag.IDENTIFIER)]
    loads = [column for column in loads if column.values and not (len(loads) > 1 and column.is_row_counter)]
    loads = [column for column in loads if not column.is_serial_number]
    with_quantity = [column for column in loads if column.header.unit or column.header.has_tag(QUANTITIES | Tag.VALUE)]
    values = with_quantity or loads or values
    if len(values) > 1 and not with_quantity:
        choices = build_column_choices("the load is {!r}", "power", [column.reference for column in values])
        raise AmbiguousError("several columns could be the load", choices)
    are_labels_constant = all(len(set(label.values)) == 1 for label in labels)
    has_units = all(column.header.unit for column in values)
    return ([] if are_labels_constant and has_units and len(values) > 1 else labels), values


def _build_session_schema(
    parser: RowParser, timing: TimeSchema, duration_columns: list[Column], columns: list[Column]
) -> SessionSchema:
    sheet, options = parser.sheet, parser.options
    is_confirmed = options.columns.get("start") and any(map(has_clock, timing.ends))
    if not has_clock(timing.time) and not is_confirmed:
        raise InputError(_NO_CLOCK_MESSAGE)
    station = find_station_column(columns)
    if "station" in options.columns:
        station = next(iter(sheet.get_columns(options.columns["station"])), None)
    units = next((column for column in columns if _is_energy_unit_column(column)), None)
    row_unit = parse_header(units.values[0]).unit if units else None
    numeric = [column for column in columns if _is_numeric(column) and column is not station]
    energy = find_session_energy(numeric, parser, row_unit)
    if options.unit or energy.columns[0][1].header.unit:
        units = None
    energy_kwh = None if energy.unit in POWER_UNITS else energy.parse_sample(parser) * UNITS[energy.unit]
    timing = replace(timing, ends=[end for end in timing.ends if has_clock(end)] or timing.ends)
    duration_parser = durations.infer_duration_parser(timing, duration_columns, parser, energy_kwh)
    plug_in_parser = durations.infer_plug_in_parser(timing, duration_parser)
    max_power = find_max_power([column for column in numeric if (1, column) not in energy.columns], parser)
    return SessionSchema(sheet, parser, timing, duration_parser, plug_in_parser, station, energy, units, max_power)


def _is_energy_unit_column(column: Column) -> bool:
    headers = [parse_header(cell) for cell in set(column.sampled_cells)] if column.is_text else []
    return bool(headers) and all(header.is_energy and header.unit and not header.name for header in headers)
