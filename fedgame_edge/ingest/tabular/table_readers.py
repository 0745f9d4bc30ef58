"""Reads CSV, xlsx, JSON and JSON Lines as candidate tables of text cells. Nested JSON records are flattened."""

import itertools
import re
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from fedgame_edge.ingest.tabular import decoding, timestamps
from fedgame_edge.ingest.tabular.decoding import Row, check_limit, format_cell, parse_json
from fedgame_edge.ingest.tabular.headers import ENERGY_UNITS, QUANTITIES, Tag, parse_header
from fedgame_edge.ingest.tabular.time_zones import STANDARD_TIME_NAME, find_stated_zone, resolve_zone
from fedgame_edge.ingest.tabular.value_types import ValueType, infer_value_type, is_numeric_timestamp
from fedgame_edge.util.errors import InputError

SEPARATORS = ",;\t|"
UNSUPPORTED_FORMATS = ("xls", "ods", "zip", "pdf", "xml", "parquet")
MAX_NESTING = 20
MAX_LISTS = 20_000
LIST_FIELD = "JSON list"  # names the list that a record came from
_MAX_METADATA_KEYS = 100
_QUALIFIER_TAGS = QUANTITIES | Tag.START | Tag.END | Tag.OTHER
SCHEMA_SAMPLE_RECORDS = 1000


@dataclass(frozen=True)
class Table:
    """A candidate table: CSV with one of the separators, one sheet, or one group of JSON lists."""

    iterate_rows: Callable[[], Iterator[Row]]  # omits empty rows
    separator: str = ""
    name: str = ""  # of a sheet or a list
    ignored_fields: Collection[str] = ()  # JSON fields that are not columns; complete after all rows are read


def get_file_format(path: Path) -> str:
    return path.name.lower().removesuffix(".gz").rpartition(".")[2]


def read_tables(path: Path) -> list[Table]:
    if get_file_format(path) in ("xlsx", "xlsm"):
        return [Table(read_rows, name=name) for name, read_rows in decoding.read_worksheets(path).items()]
    if get_file_format(path) in UNSUPPORTED_FORMATS:
        raise InputError(f"{get_file_format(path)} files are not read: save it as CSV or xlsx")
    if get_file_format(path) != "json":
        return parse_line_tables(partial(decoding.read_lines, path))
    return parse_text_tables(decoding.read_json_text(path), is_json=True)


def parse_text_tables(content: str, is_json: bool = False) -> list[Table]:
    """Parse `content` as JSON, JSON Lines or CSV."""
    if not content or content.isspace() or not (is_json or re.match(r"\s*[\[{]", content)):
        return parse_line_tables(lambda: content.splitlines(keepends=True))
    if re.match(r"\s*\{[^\n]*\}\s*\n\s*\{", content):  # JSON Lines
        return parse_line_tables(lambda: content.split("\n"))
    groups = find_record_groups(parse_json(content, 1))
    return [_build_json_table(partial(iterate_records, lists), name) for name, lists in groups.items()]


def parse_line_tables(lines: Callable[[], Iterable[str]]) -> list[Table]:
    """Return one table for JSON Lines, or else one CSV candidate for each separator."""
    if next(filter(str.strip, lines()), "").lstrip().startswith("{"):
        return [_build_json_table(lambda: ((n, parse_json(row, n)) for n, row in enumerate(lines(), 1) if row.strip()))]
    return [Table(partial(decoding.read_csv_rows, lines, separator), separator) for separator in SEPARATORS]


class _RecordList(NamedTuple):
    path: tuple[str, ...]
    records: list[Any]
    metadata: dict[str, str]  # the unit, date and time zone that the enclosing objects state


def find_record_groups(document: Any) -> dict[str, list[_RecordList]]:
    """Group the lists by their fields. Each group is one table, named after the path that its lists share."""
    shapes: dict[object, list[_RecordList]] = {}
    for count, found in enumerate(_find_lists(document, (), {}), 1):
        check_limit(count, MAX_LISTS, "lists")
        first = next(iter(found.records), None)
        shape = frozenset(first) if isinstance(first, dict) else found.path[-1:] * (not first)
        shapes.setdefault(shape, []).append(found)

    groups: dict[str, list[_RecordList]] = {}
    for lists in shapes.values():
        shared = set.intersection(*(set(each.path) for each in lists))
        name = next((key for key in reversed(lists[0].path) if key in shared and key[:1] != "#"), "list")
        groups[f"{name} {len(groups) + 1}" if name in groups else name] = _label_series(lists)
    return groups


def _label_series(lists: list[_RecordList]) -> list[_RecordList]:
    """Label the lists with the keys that separate overlapping times. Others, as today and tomorrow, are one series."""
    ends = ([_get_time_s(each.records[end], each.metadata) or 0 for end in (0, -1)] for each in lists if each.records)
    ranges = list(map(sorted, ends))
    paths = [each.path for each in lists]
    for depth in reversed(range(max(map(len, paths)))):
        shorter = [path[:depth] + path[depth + 1 :] for path in paths]
        pairs = itertools.pairwise(sorted(zip(shorter, ranges, strict=False)))
        if not any(path == other and later[0] <= earlier[1] for (path, earlier), (other, later) in pairs):
            paths = shorter
    labels = [{LIST_FIELD: " ".join(path)} if any(paths) else {} for path in paths]
    return [each._replace(metadata=label | each.metadata) for each, label in zip(lists, labels, strict=True)]


def iterate_records(lists: list[_RecordList]) -> Iterator[tuple[int, Any]]:
    records = ((record, each.metadata) for each in lists for record in each.records)
    for number, (record, metadata) in enumerate(records, 1):
        if isinstance(record, dict | list):
            yield number, metadata | record if isinstance(record, dict) else [*record, *metadata.values()]


def _find_lists(node: Any, path: tuple[str, ...], metadata: dict[str, str]) -> Iterator[_RecordList]:
    if len(path) > MAX_NESTING or not node or not isinstance(node, dict | list):
        return
    if isinstance(node, list):
        if all(isinstance(item, list) and item and isinstance(item[0], dict) for item in node):
            node = [record for group in node for record in group]
        if not any(isinstance(item, dict | list) for item in node[:10]):
            yield _RecordList(path, [], {})  # values without times: it is only counted as skipped
            return
        nested = [each for item in node[:10] if isinstance(item, dict) for each in _find_lists(item, (*path, ""), {})]
        is_timed = _get_time_s(node[0], {}) is not None
        if is_timed:  # so it needs no date from the enclosing object
            metadata = {key: value for key, value in metadata.items() if infer_value_type(value) is not ValueType.DATE}
        if is_timed or not any(each.records for each in nested):
            yield _RecordList(path, node, metadata)
        if nested and ((is_timed and _is_session(node[0])) or not any(each.records for each in nested)):
            yield from (_RecordList(each.path, [], {}) for each in nested)
        elif nested:
            for label, item in zip(_label_items(node), node, strict=True):
                yield from _find_lists(item, (*path, label), metadata)
        return
    if len(node) > 1 and all(key[:4].isdigit() and len(key) >= 10 and not isinstance(node[key], list) for key in node):
        values = (value if isinstance(value, dict) else {"value": value} for value in node.values())
        records = [{"time": key, **value} for key, value in zip(node, values, strict=True)]
        yield from _find_lists(records, path, metadata)
        return
    metadata = metadata | _read_metadata(node)
    arrays: dict[int, dict[str, list[Any]]] = {}
    for key, value in node.items():
        if isinstance(value, list) and value and not any(isinstance(item, dict | list) for item in value[:10]):
            arrays.setdefault(len(value), {})[key] = value
        else:
            yield from _find_lists(value, (*path, key), metadata)
    for columns in arrays.values():
        records = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
        skipped = [_RecordList((*path, *columns), [], {})]
        yield from _find_lists(records, path, metadata) if len(columns) > 1 else skipped


def _label_items(items: list[Any]) -> list[str]:
    """Name the objects of a list by a text field that differs among all of them, or else by their positions."""
    objects = [flatten_record(item) if isinstance(item, dict) else {} for item in items[:MAX_LISTS]]
    for key, cell in objects[0].items():
        labels = [fields.get(key, "") for fields in objects]
        if infer_value_type(cell) is ValueType.TEXT and len(set(labels)) == len(items):
            return labels
    return [f"#{index}" for index in range(1, len(items) + 1)]


def _read_metadata(node: dict[str, Any]) -> dict[str, str]:
    texts = [(key, value) for key, value in node.items() if isinstance(value, str)]
    metadata = {key: text for key, text in texts if "unit" in key.lower() or infer_value_type(text) is ValueType.DATE}
    if zone := find_stated_zone(_iterate_scalars(node, depth=3)):
        metadata["time zone"] = zone if STANDARD_TIME_NAME.fullmatch(zone) else str(resolve_zone(zone, None))
    return metadata


def _iterate_scalars(node: dict[str, Any], depth: int) -> Iterator[tuple[str, str]]:
    for key, value in itertools.islice(node.items(), _MAX_METADATA_KEYS):
        if not isinstance(value, dict | list):
            yield key, format_cell(value)
        elif isinstance(value, dict) and depth:
            yield from _iterate_scalars(value, depth - 1)


def _get_time_s(record: Any, metadata: dict[str, str]) -> float | None:
    """Return the first time in a record, or else in its metadata. It is only compared with those of similar records."""
    values = record.values() if isinstance(record, dict) else record if isinstance(record, list) else ()
    for text in (format_cell(value) for value in (*values, *metadata.values()) if not isinstance(value, dict | list)):
        cell, _ = timestamps.split_iso_interval(text) or (text, "")
        is_date = infer_value_type(cell) in (ValueType.DATETIME, ValueType.DATE)
        if is_date or (len(cell) >= 10 and is_numeric_timestamp(cell)):
            return timestamps.parse_time_s(cell, "mdy" if timestamps.detect_date_order(cell) == "mdy" else "dmy")
    return None


def _is_session(record: Any) -> bool:
    """A record with its own clock time and energy is complete, so the lists inside it are details."""
    fields = flatten_record(record) if isinstance(record, dict) else {}
    has_energy = any(each.unit in ENERGY_UNITS or each.has_tag(Tag.ENERGY) for each in map(parse_header, fields))
    has_clock = (_get_time_s(record, {}) or 0) % 3600 or ValueType.DATETIME in map(infer_value_type, fields.values())
    return has_energy and bool(has_clock)


def flatten_record(record: dict[str, Any], depth: int = 0) -> dict[str, str]:
    """Key each nested field by its name or, if that is generic or already used, by its path."""
    if depth > MAX_NESTING:
        raise InputError(f"its records are nested more than {MAX_NESTING} deep")
    fields = {key: format_cell(value) for key, value in record.items() if not isinstance(value, dict | list)}
    for key, value in record.items():
        if isinstance(value, dict):
            qualifies = parse_header(key).unit or parse_header(key).has_tag(_QUALIFIER_TAGS)
            for name, cell in flatten_record(value, depth + 1).items():
                is_generic = name in ("id", "name", "total", "value") or timestamps.find_duration_unit([name])
                fields[f"{key} {name}" if qualifies or is_generic or name in fields else name] = cell
    return fields


def _build_json_table(records: Callable[[], Iterator[tuple[int, Any]]], name: str = "") -> Table:
    ignored_fields: set[str] = set()
    return Table(lambda: read_record_rows(records(), ignored_fields), name=name, ignored_fields=ignored_fields)


def read_record_rows(records: Iterator[tuple[int, Any]], ignored_fields: set[str]) -> Iterator[Row]:
    """The columns are the fields of the first records. Any other field is added to `ignored_fields`."""
    first = list(itertools.islice(records, SCHEMA_SAMPLE_RECORDS))
    headers = dict.fromkeys(key for _, record in first if isinstance(record, dict) for key in flatten_record(record))
    if headers:
        yield 0, list(headers)
    kept = (pair for pair in itertools.chain(first, records) if pair[1] and isinstance(pair[1], dict | list))
    fields = ((number, flatten_record(record) if isinstance(record, dict) else record) for number, record in kept)
    for number, record in decoding.limit_ragged_rows(fields, len(headers) or 100):
        if isinstance(record, list):
            yield number, list(map(format_cell, record))
            continue
        for key in record.keys() - headers.keys() - ignored_fields:
            if parse_header(key).is_outflow:
                raise InputError(
                    f"record {number} has the field {key!r:.60}, which the first {SCHEMA_SAMPLE_RECORDS:,} lack:"
                    " add it to the first record, as 0, or split the file there"
                )
            ignored_fields.add(key)
            check_limit(len(ignored_fields), decoding.MAX_COLUMNS, "columns")
        if headers:
            yield number, [record.get(header, "") for header in headers]
