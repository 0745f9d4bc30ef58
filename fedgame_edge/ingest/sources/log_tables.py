"""Parses the table in a followed log with the rules for an imported file.

The schema is inferred from a sample. Until it is final, the inference is repeated as the log grows, and a changed
result makes the source read the log again. The checkpoint stores the result, because the next file may be too short.
"""

import csv
import re
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from fedgame_edge.ingest.sources.log_readings import TraceConverter, convert_sessions
from fedgame_edge.ingest.sources.url_options import format_options_key, require_timezone
from fedgame_edge.ingest.tabular import unit_inference
from fedgame_edge.ingest.tabular.decoding import NoRowsError, Row, parse_json, read_csv_rows
from fedgame_edge.ingest.tabular.headers import POWER_UNITS, QUANTITIES, Tag, parse_header
from fedgame_edge.ingest.tabular.load_columns import format_formula, read_series
from fedgame_edge.ingest.tabular.read_options import AmbiguousError, ReadOptions, build_column_choice
from fedgame_edge.ingest.tabular.sampling_intervals import infer_sampling_pattern
from fedgame_edge.ingest.tabular.schema_inference import TableSchema, infer_schema
from fedgame_edge.ingest.tabular.series_reader import SeriesSchema, Trace
from fedgame_edge.ingest.tabular.session_schema import SessionSchema
from fedgame_edge.ingest.tabular.table_detection import NoTimeError, Sheet, find_sheet
from fedgame_edge.ingest.tabular.table_readers import SEPARATORS, flatten_record, parse_line_tables
from fedgame_edge.ingest.tabular.value_types import CLOCK, split_number
from fedgame_edge.schema.checkpoints import InferredLogFormat, LogCheckpoint, SamplingPattern
from fedgame_edge.timeseries.meters.readings import Reading
from fedgame_edge.util.errors import InputError

MIN_FINAL_ROWS = 500
MIN_FINAL_CHANGES = 30
_ARRIVAL_TIME_HEADER = "arrival time"


@dataclass
class _LogSchema:
    table: TableSchema
    header_lines: set[str]  # the preamble and the header
    is_untimed: bool
    terms: list[unit_inference.LoadTerm] = field(default_factory=list)
    sampling: SamplingPattern = field(default_factory=SamplingPattern)
    labels: set[str] = field(default_factory=set)
    is_used: bool = False  # before its first use, its sample includes the next lines, so a new inference cannot help

    def infer_series(self, table: SeriesSchema, inferred: InferredLogFormat) -> None:
        if table.is_end_labeled is None and inferred.is_end_labeled:
            table = replace(table, is_end_labeled=True)
        table, traces, terms = read_series(table, Counter(), lenient=True)
        if not traces:
            raise InputError("no line has both a valid timestamp and a valid value")
        self.table = table
        self.labels = {trace.channel.label for trace in traces}
        self.terms = unit_inference.infer_units(terms, traces, table)
        _require_one_site(self.terms, table)
        stations = unit_inference.group_by_station(traces, self.terms).values()
        longest = [part.trace for part in max(stations, key=lambda parts: len(parts[0].trace.time_s))]
        is_short = len(longest[0].time_s) < MIN_FINAL_ROWS
        if inferred.sampling and (inferred.is_final or inferred.sampling.on_change) and is_short:
            self.sampling = inferred.sampling
        elif not self.is_untimed:
            self._infer_sampling(table, longest, inferred)
        if not inferred.is_final:
            self._store_value_format(table, longest, inferred)

    def _infer_sampling(self, table: SeriesSchema, traces: list[Trace], inferred: InferredLogFormat) -> None:
        self.sampling = infer_sampling_pattern(traces, table)
        if inferred.is_end_labeled is False and not table.is_end_labeled and not self.sampling.end_offset_s:
            # A log that starts at 00:15 and has just reached midnight only resembles end-labeled whole days.
            self.sampling = replace(self.sampling, is_end_labeled=False)
        has_step = len(traces[0].time_s) > 1 or traces[0].duration_s is not None
        has_energy = any(term.unit not in POWER_UNITS and not term.is_register for term in self.terms)
        if (self.sampling.is_end_labeled or has_energy) and not has_step:
            raise NoRowsError("the duration of its only row is unknown")
        if traces[0].duration_s is None and has_energy:
            unit_inference.require_intervals(self.sampling)
        inferred.sampling = self.sampling if has_step else None
        inferred.is_end_labeled = self.sampling.is_end_labeled

    def _store_value_format(self, table: SeriesSchema, traces: list[Trace], inferred: InferredLogFormat) -> None:
        units = {term.unit for term in self.terms}
        counts = {"total" if term.is_register else "interval" for term in self.terms if term.unit not in POWER_UNITS}
        inferred.unit = units.pop() if len(units) == 1 else ""
        inferred.counts = counts.pop() if len(counts) == 1 else ""
        inferred.columns = {}
        if inferred.unit and not table.labels and not any(term.station for term in self.terms):
            formula = format_formula([(term.sign, term.channel.column) for term in self.terms])
            inferred.columns = {"power" if inferred.unit in POWER_UNITS else "energy": formula}
        changes = unit_inference.ChangeStatistics.from_traces(traces)
        is_long = sum(len(trace.time_s) for trace in traces) >= MIN_FINAL_ROWS or len(table.sheet.sample) >= 1000
        inferred.is_final = is_long and changes.rises + changes.falls >= MIN_FINAL_CHANGES


class LogTableParser:
    def __init__(self, options: ReadOptions) -> None:
        self.options = options
        self.schema: _LogSchema | None = None
        self._last_arrival_s = 0.0

    @np.errstate(all="ignore")  # cells such as 1e308 overflow before their rows are skipped
    def infer_schema(self, sample: list[str], checkpoint: LogCheckpoint, mtime_s: float) -> bool:
        """Return whether the log must be read again. Raise InputError if it is unreadable, or still ambiguous."""
        self.schema = None
        lines = list(filter(_is_complete_line, sample))
        schema = self._create_schema(lines, checkpoint, mtime_s)
        if isinstance(schema.table, SeriesSchema):
            schema.infer_series(schema.table, checkpoint.inferred)
            kinds = ", ".join(sorted({term.describe_quantity() for term in schema.terms}))
            columns = ", ".join(sorted({term.channel.column.reference for term in schema.terms}))
            summary = f"{kinds} from {columns}" + (", on change" if schema.sampling.on_change else "")
        else:
            energy, end = schema.table.energy, schema.table.durations.sources[0]
            summary = f"{format_formula(energy.columns)} in {energy.unit} until {end.reference}"
            checkpoint.inferred.is_final |= len(lines) >= MIN_FINAL_ROWS
        self.schema = schema
        effective_options = f"{format_options_key(self.options)}: {summary}"  # stored, so the wording is fixed
        has_changed = checkpoint.effective_options not in ("", effective_options)
        checkpoint.effective_options = effective_options
        return has_changed and not schema.is_untimed

    def count_table_lines(self, lines: list[str], is_table_start: bool) -> int:
        """Count the lines before another header. A table has at least its first line, so that reading advances."""
        if self.schema and (separator := self.schema.table.sheet.table.separator):
            for index, line in enumerate(lines):
                if not line[:1].isdigit() and line.strip() not in self.schema.header_lines:
                    cells = [cell.strip().strip('"') for cell in line.split(separator)]
                    if (index or not is_table_start) and self.schema.table.sheet.is_other_header_row(cells):
                        return index
        return len(lines)

    def _create_schema(self, lines: list[str], checkpoint: LogCheckpoint, mtime_s: float) -> _LogSchema:
        is_untimed = False
        if checkpoint.header and lines and not _has_header(lines):  # a truncated log may continue without its header
            lines = [*checkpoint.header.splitlines(), *lines]
        try:
            table = self._infer_table(lines, checkpoint, mtime_s)
        except NoTimeError:
            if not _may_lack_timestamps(lines, self.options):
                raise
            is_untimed = True
            table = self._infer_table(_add_timestamps(lines, time.time() - len(lines), 1), checkpoint, mtime_s)
        line_count = table.sheet.header_line if table.sheet.original_headers and not _is_single_number(lines) else 0
        header_lines = [line.strip() for line in lines[:line_count] if line.strip()]
        header = "\n".join(header_lines if len(header_lines) <= 2 else header_lines[-1:])
        is_new_table = header and checkpoint.header and header.splitlines()[-1] != checkpoint.header.splitlines()[-1]
        checkpoint.header = header or checkpoint.header
        if is_new_table:
            checkpoint.inferred = InferredLogFormat()
            return self._create_schema(lines, checkpoint, mtime_s)
        return _LogSchema(table, set(header_lines), is_untimed)

    def _infer_table(self, lines: list[str], checkpoint: LogCheckpoint, mtime_s: float) -> TableSchema:
        inferred = checkpoint.inferred
        names = ["date_order", "decimal", *(["unit", "counts"] if inferred.is_final else [])]
        known = {name: getattr(inferred, name) for name in names}
        changes = {name: value for name, value in known.items() if value and not getattr(self.options, name)}
        if inferred.is_final and not self.options.value_columns:
            changes["columns"] = inferred.columns
        try:
            return infer_schema(parse_line_tables(lambda: lines), self.options.apply_changes(changes), mtime_s)
        except InputError as error:
            if not inferred.columns or isinstance(error, NoRowsError | NoTimeError):
                raise
        checkpoint.inferred = InferredLogFormat()  # the log's columns have changed
        return self._infer_table(lines, checkpoint, mtime_s)

    @np.errstate(all="ignore")
    def parse_readings(
        self, lines: list[str], checkpoint: LogCheckpoint, skipped: Counter[str]
    ) -> list[tuple[str, Reading]] | None:
        """Return each reading with its station, or None if the lines have a label that the schema lacks."""
        if (schema := self.schema) is None:
            return []
        table, parser = schema.table, schema.table.parser
        lines = [line for line in lines if line.strip() and line.strip() not in schema.header_lines]
        if schema.is_untimed:
            first_s = max(time.time(), self._last_arrival_s)
            self._last_arrival_s = first_s + len(lines) / 1000
            lines = _add_timestamps(lines, first_s, 0.001, table.sheet.table.separator)
        rows = list(table.sheet.apply_transforms(_parse_rows(lines, table.sheet, skipped)))
        last_times_s = {key: values[-3] or 0 for key, values in checkpoint.last_rows.items()}
        parser.detect_formats(rows)
        time_field = table.time_schema.time if isinstance(table, SessionSchema) else table.time
        parser.resolve_date_order([time_field], rows, max(last_times_s.values(), default=None))
        checkpoint.inferred.date_order, checkpoint.inferred.decimal = parser.date_order or "", parser.decimal or ""
        if isinstance(table, SessionSchema):
            parser.require_unambiguous_numbers(column for _, column in table.energy.columns)
            stations = dict(table.read_sessions(rows, skipped, lenient=True))
            require_timezone(parser.clock)
            return [pair for name in stations for pair in convert_sessions(name, stations[name], checkpoint)]
        parser.require_unambiguous_numbers(table.values)
        traces = table.read_traces(rows, skipped, True, last_times_s)
        require_timezone(parser.clock)
        if schema.is_used and not {trace.channel.label for trace in traces} <= schema.labels:
            return None
        schema.is_used = True
        converter = TraceConverter(schema.terms, checkpoint, skipped)
        readings = list(converter.convert_traces(traces, None if schema.is_untimed else schema.sampling))
        del skipped["a time given twice"]
        return readings


def _require_one_site(terms: list[unit_inference.LoadTerm], table: SeriesSchema) -> None:
    """Numbered chargers can be summed. Columns such as grid, solar and wallbox cannot."""
    names = {re.sub(r"\d+|\b\w\b", "", term.station.casefold()).strip() for term in terms}
    if len(names) > 1 and not table.labels:
        role = "power" if terms[0].unit in POWER_UNITS else "energy"
        texts = [term.channel.column.reference for term in terms]
        choices = [build_column_choice("their sum", **{role: "+".join(texts)})]
        choices += [build_column_choice(f"only {text!r}", **{role: text}) for text in texts]
        raise AmbiguousError("several columns could be the site's load", choices)


def _parse_rows(lines: list[str], sheet: Sheet, skipped: Counter[str]) -> Iterator[Row]:
    """Parse each line separately, so that an unclosed quote cannot consume the next line."""
    for line in lines:
        try:
            if sheet.table.separator:
                yield from read_csv_rows(partial(iter, [line]), sheet.table.separator)
            elif isinstance(record := parse_json(line, 1), dict):
                fields = flatten_record(record)
                yield 1, [fields.get(header, "") for header in sheet.original_headers]
            else:
                skipped["a line is not a JSON object"] += 1
        except InputError as error:
            skipped[str(error).replace("line 1", "a line", 1)] += 1


def _is_complete_line(line: str) -> bool:
    if line.lstrip().startswith("{"):
        with suppress(InputError):
            return isinstance(parse_json(line, 1), dict)
        return False
    return line.count('"') % 2 == 0 and len(line) < csv.field_size_limit()


def _may_lack_timestamps(lines: list[str], options: ReadOptions) -> bool:
    """Exclude lines with a time of day but no date, and a preamble, which has no power or energy header."""
    cells = [cell.strip() for line in lines[:9] for cell in re.split(r'[,;\t|"]', line)]
    has_load_header = any(header.unit or header.has_tag(QUANTITIES | Tag.VALUE) for header in map(parse_header, cells))
    has_values = bool(has_load_header or options.value_columns or _is_single_number(lines))
    return has_values and not any(map(CLOCK.fullmatch, cells))


def _has_header(lines: list[str]) -> bool:
    try:
        return bool(find_sheet(parse_line_tables(lambda: lines), ReadOptions()).original_headers)
    except NoRowsError:
        return True
    except NoTimeError:
        return not _is_single_number(lines)


def _is_single_number(lines: list[str]) -> bool:
    """Return whether the first non-empty line is only a number."""
    return split_number(next((line.strip() for line in lines if line.strip()), "")) is not None


def _add_timestamps(lines: list[str], first_s: float, step_s: float, separator: str | None = None) -> list[str]:
    """Add a time column to untimed lines. With no `separator`, they are a sample, whose first line is a header."""
    lines = [line.strip() for line in lines if line.strip()]
    times = [f"{first_s + step_s * index:.3f}" for index in range(len(lines))]
    if lines and lines[0].startswith("{"):
        return [f'{{"{_ARRIVAL_TIME_HEADER}": {text}, {line[1:]}' for text, line in zip(times, lines, strict=True)]
    header = []
    if separator is None and _is_single_number(lines):
        separator = "\t"
        header = [f"{_ARRIVAL_TIME_HEADER}\tpower (kW)"]
    elif separator is None:
        separator = max(("\t", *SEPARATORS), key=lines[0].count)
        times[0] = _ARRIVAL_TIME_HEADER
    return header + [f"{text}{separator}{line}" for text, line in zip(times, lines, strict=True)]
