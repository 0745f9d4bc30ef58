"""Finds the columns that identify the station, quantity or series of a row, and selects one series.

A selection scans all rows, because they may be sorted by series.
"""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np

from fedgame_edge.ingest.tabular import headers
from fedgame_edge.ingest.tabular.decoding import Row
from fedgame_edge.ingest.tabular.headers import QUANTITIES, STATION_TAGS, Tag, format_names, tokenize_header
from fedgame_edge.ingest.tabular.read_options import AmbiguousError, ReadOptions, build_column_choices
from fedgame_edge.ingest.tabular.row_parser import RowParser, TimeField, read_timed_rows
from fedgame_edge.ingest.tabular.table_detection import Sheet
from fedgame_edge.ingest.tabular.table_readers import LIST_FIELD
from fedgame_edge.ingest.tabular.time_columns import PERIOD_WORD
from fedgame_edge.ingest.tabular.value_types import Column, ValueType, split_number
from fedgame_edge.timeseries.resampling import Floats
from fedgame_edge.util.errors import InputError

UNNAMED = "unnamed"
MAX_LABELS = 200
_NAME_TAGS = STATION_TAGS | Tag.NAME | Tag.IDENTIFIER | Tag.CHARGING
MAX_SERIES = 10_000


class StationNameNormalizer:
    """Maps each spelling of a station name to the most common one among the sample rows."""

    def __init__(self, columns: list[Column]) -> None:
        self._by_key: dict[str, str] = {}
        for cell, _ in Counter(cell for column in columns for cell in column.cells).most_common():
            self.normalize_name(cell)

    def normalize_name(self, cell: str) -> str:
        name = headers.normalize_text(cell) or UNNAMED
        return self._by_key.setdefault(unicodedata.normalize("NFKC", name).casefold().rstrip("."), name)


def find_key_columns(
    parser: RowParser, time: TimeField, columns: list[Column], values: list[Column]
) -> tuple[list[Column], list[Column]]:
    """Return the station columns and the label columns of a time series, from among `columns`."""
    sheet, options = parser.sheet, parser.options
    has_unit = any(column.header.unit and not column.header.is_other_quantity for column in values)
    flags = [column for column in columns if is_flag_column(column, has_unit or bool(sheet.preamble_unit))]
    stations = sheet.get_columns(options.columns.get("station", ""))
    candidates = [column for column in columns if column not in stations + flags]
    labels = find_label_columns(candidates, any(column.header.has_quantity for column in values))
    if "station" in options.columns:
        return stations, labels

    columns = [column for column in columns if column not in labels]
    time_s = parser.get_sample_times_s(time)
    times_repeat = len(np.unique(time_s)) < len(time_s)
    station = find_station_column([column for column in columns if _can_be_row_key(column, values, times_repeat)])
    stations = [station] if station else []
    others = [column for column in columns if column is not station]
    for column in find_discriminator_columns(others, time_s, stations + labels):
        parsed = map(headers.parse_header, set(column.values))
        are_components = all(header.has_tag(Tag.PART | Tag.TOTAL) and not header.subject for header in parsed)
        (labels if are_components else stations).append(column)
    # JSON lists over the same times may be stations, or one load at several resolutions.
    lists = [column for column in stations if column.reference == LIST_FIELD]
    if lists and len(names := list(count_keys(sheet, lists).get(lists[0], ()))) > 1:
        choices = build_column_choices("each list is a station", "station", [LIST_FIELD])
        choices += options.build_series_choices(names)
        raise AmbiguousError(f"it holds several series: {format_names(names)}", choices)
    return stations, labels


def _can_be_row_key(column: Column, values: list[Column], times_repeat: bool) -> bool:
    """Numbers under "Site" or "Charger" are load values, unless the header marks an ID or times repeat."""
    is_numbered = column.header.has_tag(Tag.IDENTIFIER) or times_repeat
    return not column.is_number or (is_numbered and any(other is not column for other in values))


def find_station_column(columns: list[Column]) -> Column | None:
    """Prefer a site to a station, and a name to a number. A mostly empty column ranks last."""

    def compute_rank(column: Column) -> tuple[bool, ...]:
        is_sparse = len(column.values) < 0.5 * len(column.cells)
        return is_sparse, *(not column.header.has_tag(tag) for tag in (Tag.SITE, Tag.STATION, Tag.NAME))

    return min(filter(_is_station_column, columns), key=compute_rank, default=None)


def _is_station_column(column: Column) -> bool:
    header = column.header
    if header.text == LIST_FIELD:
        return True
    if header.unit or not (header.has_tag(STATION_TAGS) and header.has_only_tags(_NAME_TAGS) and column.values):
        return False
    is_numbered = header.has_tag(Tag.IDENTIFIER | Tag.NAME) or len(set(column.values)) * 2 <= len(column.values)
    return not column.is_number or (column.is_integer and (is_numbered or not header.has_tag(Tag.METER)))


def find_label_columns(columns: list[Column], has_quantity_header: bool) -> list[Column]:
    """Return the columns whose cells name a quantity, such as "kWh", "Injection" or "sensor.garage_power".

    A station may be called "Energy Centre", so a station column qualifies only if no value header has a quantity.
    """
    labels = []
    for column in columns:
        names = set(column.values)
        if not column.is_text or len(names) > MAX_LABELS:
            continue
        if has_quantity_header and _is_station_column(column) and column.header.text != LIST_FIELD:
            continue
        parsed = list(map(headers.parse_header, names))
        has_units = column.header.tags & (Tag.UNIT | Tag.TIME) == Tag.UNIT
        has_units &= any(each.unit or each.is_other_quantity for each in parsed)
        are_loads = [header.has_quantity for header in parsed]
        can_be_names = has_quantity_header and not all(are_loads) and any(header.subject for header in parsed)
        is_full = len(column.values) >= 0.9 * len(column.cells)
        if has_units or (is_full and any(are_loads) and not can_be_names):
            labels.append(column)
    return labels


def is_flag_column(column: Column, unit_is_stated: bool) -> bool:
    """Return whether a W in `column` is a status code, as in German load profiles, rather than watts.

    That holds under a header such as "Status", and if the file states its unit elsewhere.
    """
    if not column.is_text or column.header.has_tag(Tag.UNIT):
        return False
    codes = {cell.upper() for cell in column.values}
    has_letter_codes = "W" in codes and all(len(code) == 1 for code in codes)
    return has_letter_codes and (unit_is_stated or column.header.is_other_quantity)


def find_discriminator_columns(columns: list[Column], time_s: Floats, known: list[Column]) -> list[Column]:
    """Return the columns needed beyond `known` to distinguish rows with equal times, regardless of headers."""

    def count_duplicates(keys: list[Column]) -> int:
        rows = zip(time_s.tolist(), *(column.cells for column in keys), strict=True)
        return sum(count - 1 for count in Counter(rows).values())

    selected: list[Column] = []
    candidates = [column for column in columns if 3 * len(set(column.cells)) <= 2 * len(column.cells)]
    identifiers = [each for each in candidates if each.is_integer and has_uniform_counts(each, Counter(each.values))]
    candidates = [column for column in candidates if column.is_text or column in identifiers]
    duplicates = count_duplicates(known)
    while candidates and duplicates > max(1, 0.1 * len(time_s)):
        best = min(candidates, key=lambda column: (count_duplicates([*known, *selected, column]), column.is_integer))
        remaining = count_duplicates([*known, *selected, best])
        if remaining > 0.7 * duplicates:
            break
        selected.append(best)
        candidates.remove(best)
        duplicates = remaining
    return selected if duplicates <= max(1, 0.1 * len(time_s)) else []


def has_uniform_counts(column: Column, cell_counts: Counter[str]) -> bool:
    """Return whether whole numbers could be identifiers: each occurs about as often as any other."""
    counts = np.array(list(cell_counts.values()))
    is_value = column.header.unit or column.header.has_tag(QUANTITIES | Tag.VALUE)
    return not is_value and bool(np.median(counts) >= 0.5 * counts.max() >= 1)


def count_keys(sheet: Sheet, columns: list[Column]) -> dict[Column, Counter[str]]:
    """Count the cells of each column that could name a row's series: text first, and the fewest names first."""
    counts = {column: Counter[str]() for column in columns if not column.is_number or column.is_integer}
    for _, cells in sheet.iterate_rows():
        for column, names in counts.items():
            if len(names) < MAX_SERIES:
                names[cells[column.index]] += 1
    keys = [column for column, names in counts.items() if len(names) < MAX_SERIES]
    keys.sort(key=lambda key: (not key.is_text, len(counts[key]) == 1, len(counts[key])))
    return {key: counts[key] for key in keys}


def select_rows(sheet: Sheet, series: str) -> Sheet | None:
    """Keep the rows that have the cell `series`, which may be written HEADER=CELL. Return None if no row has it."""
    for key, names in count_keys(sheet, sheet.columns).items():
        kept = {name for name in names if series.casefold() in (name.casefold(), f"{key.reference}={name}".casefold())}
        if kept:
            others = [name for name in names if name not in kept]
            reason = f"rows of other series: {format_names(others)}"
            skipped = sheet.skipped + Counter({reason: sum(names[name] for name in others)})

            def filter_rows(rows: Iterable[Row], index: int = key.index, kept: set[str] = kept) -> Iterator[Row]:
                return (row for row in rows if row[1][index] in kept)

            return replace(sheet, transforms=[*sheet.transforms, filter_rows], skipped=skipped)
    return None


def find_series_names(parser: RowParser, time: TimeField, columns: list[Column]) -> list[str]:
    """Return the values, as arguments of `select_rows`, of the column that best distinguishes equal times."""
    keys = {key: names for key, names in count_keys(parser.sheet, columns).items() if 1 < len(names) < names.total()}
    keys = {key: names for key, names in keys.items() if not key.is_number or has_uniform_counts(key, names)}
    first_rows: dict[float, list[str]] = {}
    differences: Counter[Column] = Counter()
    rows = parser.sheet.iterate_rows() if keys else ()
    for _, row, time_s, fold_s in read_timed_rows(parser, rows, [time], Counter(), True):
        if not fold_s:
            first = first_rows.setdefault(time_s, [row[key.index] for key in keys])
            differences.update(key for key, name in zip(keys, first, strict=True) if row[key.index] != name)
    key = max(keys, key=lambda key: (key.header.text == LIST_FIELD, differences[key]), default=None)
    if key is None or (differences[key] <= 1 and key.header.text != LIST_FIELD):
        return []
    is_unique = key.is_text and sum(bool(names.keys() & keys[key]) for names in keys.values()) == 1
    return [name if is_unique and name else f"{key.reference}={name}" for name in keys[key]]


def find_value_columns(parser: RowParser, columns: list[Column]) -> list[Column]:
    """Return those of `columns` that hold numbers, even if only after the sample, and do not number the rows."""
    empty = [column for column in columns if column.value_type is ValueType.EMPTY]
    rows = parser.sheet.iterate_rows() if empty else ()
    late = {column for _, cells in rows for column in empty if split_number(cells[column.index])}
    numeric = [column for column in columns if column.is_number or column in late]
    return [column for column in numeric if not _is_index(column, parser.options)] or numeric


def _is_index(column: Column, options: ReadOptions) -> bool:
    first, is_constant = column.cells[0], len(set(column.cells)) == 1
    if options.is_selected(f"{column.reference}={first}") or (options.is_selected(first) and is_constant):
        return True
    last_word = "".join(column.header.words[-1:])
    return column.is_integer and bool(column.header.last_word_tags & Tag.IDENTIFIER or PERIOD_WORD.fullmatch(last_word))


def matches_series_name(column: Column, series: str) -> bool:
    """Return whether the words of `series` occur in the header, as NO1 does in "NO1 Price (EUR)"."""
    return f" {' '.join(tokenize_header(series))} " in f" {' '.join(tokenize_header(column.reference))} "


def select_value_column(columns: list[Column], name: str) -> Column:
    """Return the only column, or the one that is called `name` apart from its unit."""
    words = tokenize_header(name)
    named = [each for each in columns if tokenize_header(re.sub(r"[(\[].*", "", each.header.text)) == words]
    if len(named or columns) == 1:
        return (named or columns)[0]
    if not columns:
        raise InputError("it has no column of numbers")
    references = [column.reference for column in columns if not column.is_integer or len(set(column.cells)) > 1]
    choices = build_column_choices("the signal is {!r}", "value", references or [each.reference for each in columns])
    names = format_names([column.reference for column in columns], 60)
    raise AmbiguousError(f"several columns could be the signal: {names}", choices)
