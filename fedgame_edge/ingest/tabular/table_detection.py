"""Finds the table in a file: its separator or sheet, its header, and the preamble above the header.

The body starts at the first row that has a number, and a time in the same column as most rows. The header is the
nearest row of text above it, so detection needs no keywords in any language.
"""

import itertools
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from fedgame_edge.ingest.tabular.decoding import MAX_COLUMNS, NoRowsError, Row, check_limit, limit_ragged_rows
from fedgame_edge.ingest.tabular.headers import Tag, format_names, normalize_text, parse_header
from fedgame_edge.ingest.tabular.read_options import AmbiguousError, ReadOptions
from fedgame_edge.ingest.tabular.table_readers import SCHEMA_SAMPLE_RECORDS, Table
from fedgame_edge.ingest.tabular.value_types import Column, ValueType, infer_value_type, is_numeric_timestamp
from fedgame_edge.util.errors import InputError

HEADER_SEARCH_ROWS = 100
SAMPLE_ROWS = 1500
SAMPLE_CELLS = 30_000
_SEARCH_CELLS = 60  # at each end of a row
_DATE_TYPES = (ValueType.DATETIME, ValueType.DATE, ValueType.RANGE)
_TIME_TAGS = Tag.TIME | Tag.START | Tag.END
RowTransform = Callable[[Iterable[Row]], Iterator[Row]]


class NoTimeError(InputError):
    """No column holds times."""


@dataclass(frozen=True)
class Sheet:
    table: Table
    header_line: int
    original_headers: list[str]  # empty if the table has no header
    headers: list[str]  # after reshaping
    preamble: list[list[str]]
    transforms: list[RowTransform] = field(default_factory=list)
    skipped: Counter[str] = field(default_factory=Counter)  # the lists, sheets and series that were not selected

    def iterate_rows(self) -> Iterator[Row]:
        rows = self.table.iterate_rows()
        return self.apply_transforms(itertools.dropwhile(lambda row: row[0] <= self.header_line, rows))

    def count_skipped_items(self) -> Counter[str]:
        """Return the lists, sheets, series and JSON fields that were ignored. Call it after reading all rows."""
        names = sorted(self.table.ignored_fields)
        reason = f"fields that the first {SCHEMA_SAMPLE_RECORDS:,} records lack: {format_names(names)}"
        return self.skipped + Counter({reason: len(names)})

    def apply_transforms(self, rows: Iterable[Row]) -> Iterator[Row]:
        for transform in self.transforms:
            rows = transform(rows)
        return iter(rows)

    @cached_property
    def sample(self) -> list[Row]:
        count = min(SAMPLE_ROWS, max(HEADER_SEARCH_ROWS, SAMPLE_CELLS // len(self.headers)))
        return list(itertools.islice(self.iterate_rows(), count))

    @cached_property
    def sample_cells(self) -> list[list[str]]:
        """The cells of `sample`, without summary and comment rows."""
        dated = [cells for _, cells in self.sample if _find_time_index(cells) is not None]
        return dated if 2 * len(dated) > len(self.sample) else [cells for _, cells in self.sample]

    @cached_property
    def columns(self) -> list[Column]:
        headers = list(map(parse_header, self.headers))
        counts = Counter(header.text.casefold() for header in headers)
        columns = []
        for index, header in enumerate(headers):
            is_unique = header.text and counts[header.text.casefold()] == 1 and header.text.isprintable()
            reference = header.text if is_unique else f"#{index + 1}"
            columns.append(Column(index, header, [cells[index] for cells in self.sample_cells], reference))
        return columns

    @cached_property
    def preamble_unit(self) -> str | None:
        """The unit in a line such as "Unit: kWh". A unit after a number, as in "Total: 125 kWh", is ignored."""
        rows = ([cell for cell in row if cell] for row in self.preamble)
        rows = (row for row in rows if len(row) > 3 or ValueType.NUMBER not in map(infer_value_type, row))
        cells = itertools.chain(*rows)
        units = {parse_header(cell).unit for cell in cells if not re.search(r"\d ?[km]?wh?\b", cell, re.I)} - {None}
        return units.pop() if len(units) == 1 else None

    def parse_column_expression(self, text: str) -> list[tuple[int, Column]]:
        """Return the sign and column of each term in `text`: `A`, `A+B`, `A-B` or `#3`."""
        names = {f"#{column.index + 1}": column for column in self.columns}
        last_words = {column: column.header.text.casefold().rpartition(" ")[2] for column in self.columns}
        counts = Counter(last_words.values())  # a nested JSON field may be named without its path
        names |= {word: column for column, word in last_words.items() if counts[word] == 1}
        names |= {column.header.text.casefold(): column for column in reversed(self.columns)}
        rest = parse_header(text).text.casefold() if len(text) < 300 else normalize_text(text).casefold()
        found: list[tuple[int, Column]] = []
        sign, rest = (-1, rest[1:]) if rest.startswith("-") and rest not in names else (1, rest)
        while rest:
            ends = [len(rest), *(mark.start() for mark in reversed(list(re.finditer("[-+]", rest))))]
            end = next((end for end in ends if end and rest[:end].strip() in names), None)
            if end is None:
                raise InputError(f"--column: there is no header {text!r}, in {', '.join(self.headers)!r:.150}")
            found.append((sign, names[rest[:end].strip()]))
            sign = -1 if rest[end : end + 1] == "-" else 1
            rest = rest[end + 1 :]
        return found

    def get_columns(self, text: str) -> list[Column]:
        return [column for _, column in self.parse_column_expression(text)]

    def is_other_header_row(self, cells: list[str]) -> bool:
        headers = [normalize_text(cell).casefold() for cell in cells if cell]
        original = [normalize_text(cell).casefold() for cell in self.original_headers if cell]
        shares_time = any(header in original and _is_time_header(header) for header in headers)
        return shares_time and headers != original and _can_be_header(cells)


class _Candidate(NamedTuple):
    """The position of the header and the body in one candidate table."""

    table: Table
    rows: list[Row]
    header_index: int | None
    body_index: int
    timed_row_count: int

    def compute_rank(self) -> tuple[bool, bool, int, int]:
        width = _count_nonempty_cells(self.rows[self.body_index if self.header_index is None else self.header_index][1])
        return self.timed_row_count > 0, self.header_index is not None, self.timed_row_count, width


def find_sheet(tables: list[Table], options: ReadOptions) -> Sheet:
    candidates, errors = [], []
    for table in tables:
        try:
            rows = list(itertools.islice(table.iterate_rows(), HEADER_SEARCH_ROWS))
        except InputError as error:  # possibly caused by the wrong separator
            if table.name:
                raise
            errors.append(error)
            continue
        _reject_nem_file(rows)
        if rows:
            candidates.append(_locate_header_and_body(table, rows))
    best = _select_candidate(candidates, options) if candidates else None
    if errors and not (best and best.timed_row_count):
        raise errors[0]
    if best is None:
        raise NoRowsError("it is empty, or has no rows with times")
    if max(len(cells) for _, cells in best.rows) == 1:
        raise NoTimeError("it has one column: it needs a time and a value, separated by a comma, semicolon, tab or bar")
    if best.header_index is None and all(
        _can_be_header(row) or _count_nonempty_cells(row) == 1 for _, row in best.rows
    ):
        raise NoRowsError("it has a header and no rows with a time and a value")
    sheet = _build_sheet(best)
    if others := [table.name for table in tables if table.name != best.table.name]:
        sheet.skipped[f"other lists or sheets: {format_names(others)}"] = len(others)
    return sheet


def _select_candidate(candidates: list[_Candidate], options: ReadOptions) -> _Candidate:
    """A list or sheet with other columns and far fewer rows is a summary. Any other causes an ambiguity."""
    candidates = [each for each in candidates if options.is_selected(each.table.name)] or candidates
    names = [name.casefold() for name in [*options.columns.values(), *options.series_parts] if name]
    if names and candidates[0].table.name:
        candidates = [each for each in candidates if names[-1] in " ".join(each.rows[0][1]).casefold()] or candidates
    best = max(candidates, key=_Candidate.compute_rank)
    min_row_count, first_row = best.timed_row_count / 5, best.rows[0][1]
    large = (each for each in candidates if each.timed_row_count > min_row_count or each.rows[0][1] == first_row)
    titles = [each.table.name for each in large if each.timed_row_count]
    if best.table.name and len(titles) > 1:
        choices = options.build_series_choices(titles)
        raise AmbiguousError(f"it holds several lists or sheets: {format_names(titles)}", choices)
    return best


def _reject_nem_file(rows: list[Row]) -> None:
    """NEM12 and NEM13 rows have different record types, so no column selection can read them correctly.

    Some portals omit the first record, which names the format.
    """
    first, second = ([cells for _, cells in rows[:2]] + [[""], [""]])[:2]
    is_named = first[0] == "100" and first[1:2] in (["NEM12"], ["NEM13"])
    starts_stream = first[0] == "200" and len(first) >= 9 and first[7].isalpha()
    if is_named or (starts_stream and second[0] == "300" and len(second) > 24):
        raise InputError(
            "it is in Australia's NEM12 or NEM13 format, which is not supported:"
            " export the load as a table with a header, and a row for each interval or each day"
        )


def _locate_header_and_body(table: Table, rows: list[Row]) -> _Candidate:
    time_indices = [_find_time_index(cells) if _has_value(cells) else None for _, cells in rows]
    if time_indices.count(None) == len(rows) == HEADER_SEARCH_ROWS:  # values may start later
        time_indices = [_find_time_index(cells) for _, cells in rows]
    counts = Counter(time_index for time_index in reversed(time_indices) if time_index is not None)
    common_index, timed_row_count = max(counts.items(), key=lambda item: item[1], default=(None, 0))
    data_rows = (
        index for index, (_, row) in enumerate(rows) if _count_nonempty_cells(row) > 1 and not _can_be_header(row)
    )
    body = time_indices.index(common_index) if counts else next(data_rows, 0)

    above = [number for number in range(body) if _can_be_header(rows[number][1])]
    wide_enough = [
        number for number in above if 2 * _count_nonempty_cells(rows[number][1]) >= _count_nonempty_cells(rows[body][1])
    ]
    return _Candidate(table, rows, max(wide_enough or above, default=None), body, timed_row_count)


def _build_sheet(candidate: _Candidate) -> Sheet:
    rows = [cells for _, cells in candidate.rows]
    if candidate.header_index is None:
        header_line, original = candidate.rows[candidate.body_index][0] - 1, list[str]()
        top, headers = candidate.body_index, [""] * len(rows[candidate.body_index])
    else:
        header_line, original = candidate.rows[candidate.header_index]
        top, headers = _join_header_rows(rows, candidate.header_index)
    width = len(headers)
    check_limit(width, MAX_COLUMNS, "columns")

    def pad_rows(body: Iterable[Row]) -> Iterator[Row]:
        for line, cells in limit_ragged_rows(body, width):
            yield line, cells if len(cells) >= width else cells + [""] * (width - len(cells))

    return Sheet(candidate.table, header_line, original, headers, rows[:top], [pad_rows])


def _join_header_rows(rows: list[list[str]], last: int) -> tuple[int, list[str]]:
    """Return the first header row's index and the merged headers, with a unit row below or a group row above."""
    top, headers = last, rows[last]
    if top and _is_unit_row(headers) and _can_be_header(rows[top - 1]):
        top -= 1
        pairs = itertools.zip_longest(rows[top], (unit.strip("[]()") for unit in headers), fillvalue="")
        headers = [name if not unit or parse_header(name).unit else f"{name} ({unit})" for name, unit in pairs]
    names = [header for header in headers if header]
    if top and len(set(names)) < len(names) and _count_nonempty_cells(rows[top - 1]) > 1:
        top -= 1
        cells = rows[top] + [""] * len(headers)
        groups: Iterable[str] = itertools.accumulate(cells, lambda left, cell: cell or left)
        headers = [f"{group} {name}".strip() for group, name in zip(groups, headers, strict=False)]
    return top, headers


def _is_unit_row(cells: list[str]) -> bool:
    headers = [parse_header(cell) for cell in cells if cell]
    if any(header.has_tag(_TIME_TAGS) and header.text[0] not in "[(" for header in headers):
        return False
    has_unit = any(header.unit and not header.name for header in headers)
    return has_unit or all(re.fullmatch(r"[\[(].*[\])]", header.text) for header in headers)


def _count_nonempty_cells(cells: list[str]) -> int:
    return sum(map(bool, cells))


def _find_time_index(cells: list[str]) -> int | None:
    indices = range(len(cells))
    searched = [*indices[:_SEARCH_CELLS], *indices[_SEARCH_CELLS:][-_SEARCH_CELLS:]]
    dated = (index for index in searched if infer_value_type(cells[index]) in _DATE_TYPES)
    return next(itertools.chain(dated, (index for index in searched if is_numeric_timestamp(cells[index]))), None)


def _has_value(cells: list[str]) -> bool:
    """Return whether the row has a number in addition to its time."""
    value_types = [infer_value_type(cell) for cell in cells[: 2 * _SEARCH_CELLS]]
    numbers = value_types.count(ValueType.NUMBER)
    return numbers > 1 or (numbers == 1 and any(value_type in _DATE_TYPES for value_type in value_types))


def _is_time_header(cell: str) -> bool:
    header = parse_header(cell)
    return header.has_tag(_TIME_TAGS) and header.has_only_tags(_TIME_TAGS)


def _can_be_header(cells: list[str]) -> bool:
    """A header may contain numbers (station IDs) and clock times (a day's intervals)."""
    types = [infer_value_type(cell) for cell in cells[: 2 * _SEARCH_CELLS]]
    if len(cells) < 2 or ValueType.TEXT not in types or ValueType.DATETIME in types or ValueType.DATE in types:
        return False
    if 0 < types.count(ValueType.RANGE) < 12:
        return False
    if _count_nonempty_cells(cells) == 1:
        return not cells[0] and len(cells) == 2
    if ValueType.NUMBER not in types or types.count(ValueType.NUMBER) >= 23:
        return True
    return any(map(_is_time_header, cells[:_SEARCH_CELLS])) and not any(map(is_numeric_timestamp, cells[:1]))
