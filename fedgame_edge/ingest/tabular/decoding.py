"""Decodes text, gzip, CSV, JSON and xlsx into lines, rows and values, within the size limits."""

import codecs
import csv
import gzip
import io
import json
import re
import warnings
import zipfile
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sized
from contextlib import contextmanager
from datetime import timedelta
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

from fedgame_edge.util.errors import InputError

MAX_BYTES = 1_000_000_000  # uncompressed
MAX_LINE_CHARACTERS = 1_000_000
MAX_LINES = 20_000_000
MAX_CELLS = 250_000_000
MAX_EXPANSION = 100  # uncompressed bytes per stored byte
MAX_CSV_EXPANSION = 500  # a wide table of mostly idle stations reaches 250
EXPANSION_ALLOWANCE = 2_000_000  # bytes that any file may expand to
_PADDING = b"\0 ,;\t|\r\n"  # a spreadsheet may append a million rows of it
STRICT_ERROR_HANDLER, LENIENT_ERROR_HANDLER = "windows-1252-strict", "windows-1252-replace"
_DATED_LINE = re.compile(r"[\r\n][^\r\n]*\d(:\d\d|[-/.]\d\d?[-/.]\d|\d{7})")
MAX_COLUMNS = 20_000
MAX_RAGGED_CELLS = 300_000
MAX_JSON_CHARACTERS = 200_000_000  # a JSON document is parsed in memory
MAX_JSON_VALUES = 20_000_000
MAX_XLSX_PARTS = 2000
MAX_XLSX_ROWS = 1_048_576  # as in Excel
MAX_XLSX_METADATA_TAGS = 70_000  # openpyxl builds an object for each style, name and merged range
Row = tuple[int, list[str]]


class NoRowsError(InputError):
    """The file has no data rows, or a followed log has none yet."""


def _decode_windows_1252(errors: str, error: Any) -> tuple[str, int]:
    """Codec error handler. It is called only for invalid bytes, so it cannot change valid UTF-8."""
    if error.encoding != "utf-8":
        return codecs.lookup_error(errors)(error)  # type: ignore[return-value]
    return error.object[error.start : error.end].decode("cp1252", errors), error.end


codecs.register_error(STRICT_ERROR_HANDLER, partial(_decode_windows_1252, "strict"))
codecs.register_error(LENIENT_ERROR_HANDLER, partial(_decode_windows_1252, "replace"))


def detect_encoding(head: bytes) -> str:
    """Return the UTF encoding of `head`. Leading NUL bytes, which log rotation can leave, imply UTF-8."""
    return json.detect_encoding(head if any(head[:4]) else b"").removesuffix("-sig")


def check_limit(count: int, limit: int, unit: str) -> None:
    if count > limit:
        raise InputError(f"it is over the limit of {limit:,} {unit}")


def _count_lines(file: io.BufferedIOBase, stored_bytes: int) -> int:
    """Check the limits on lines and cells without parsing. Return a line number after which all rows are empty."""
    line_count = cell_count = content_bytes = last_line = 0
    while block := file.read(1 << 20):
        if size := len(block.translate(None, _PADDING)):
            content_bytes += size
            last_line = line_count + len(block.rstrip(_PADDING).splitlines())
        line_count += block.count(b"\n") + block.count(b"\r") - block.count(b"\r\n")
        cell_count += len(block) - len(block.translate(None, b",;\t|\n"))
        check_limit(line_count, MAX_LINES, "lines")
        check_limit(cell_count, MAX_CELLS, "cells")
        # A row has at least 10 bytes of content, perhaps an empty line after it, and 1 compressed byte.
        max_lines = 100_000 + min(content_bytes // 5, stored_bytes)
        check_limit(last_line, max_lines, "lines for its size: most are empty or repeated")
    return last_line


@contextmanager
def _translate_errors() -> Iterator[None]:
    try:
        yield
    except UnicodeError as error:
        raise InputError("it is not text in UTF-8, UTF-16 or Windows-1252: save it as CSV in UTF-8") from error
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(str(getattr(error, "strerror", None) or error)) from error


def _open_binary(path: Path) -> io.BufferedReader | gzip.GzipFile:
    return gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb")


@lru_cache(1)
def _check_file(path: Path, stored_bytes: int, _changed_ns: int, is_json: bool) -> int:
    """Cached by the file's version, because one import opens it several times."""
    if not path.is_file():
        raise InputError("it is not a regular file")
    max_bytes = min(MAX_BYTES, EXPANSION_ALLOWANCE + stored_bytes * (MAX_EXPANSION if is_json else MAX_CSV_EXPANSION))
    with _open_binary(path) as file:
        byte_count = file.seek(max_bytes + 1) if isinstance(file, gzip.GzipFile) else stored_bytes
        check_limit(byte_count, max_bytes, "uncompressed bytes" + (max_bytes < MAX_BYTES) * ": decompress it first")
        file.seek(0)
        return 0 if is_json else _count_lines(file, stored_bytes)


@contextmanager
def open_text(path: Path, is_json: bool = False) -> Iterator[tuple[io.TextIOWrapper, int]]:
    """Yield the text stream, and the line number after which all rows are empty."""
    with _translate_errors():
        status = path.stat()
        line_count = _check_file(path, status.st_size, status.st_ctime_ns, is_json)
        with _open_binary(path) as file:
            yield io.TextIOWrapper(file, detect_encoding(file.peek(4)), STRICT_ERROR_HANDLER, newline=""), line_count


def decode_text(data: bytes) -> str:
    """Decode an upload or a message, under the same limits as a file."""
    with _translate_errors():
        _count_lines(io.BytesIO(data), len(data))
        return data.decode(detect_encoding(data), STRICT_ERROR_HANDLER).lstrip("\ufeff").rstrip()


def read_lines(path: Path) -> Iterator[str]:
    with open_text(path) as (text, line_count):
        for number in range(1, line_count + 1):
            if not (line := text.readline(MAX_LINE_CHARACTERS)):
                return
            if len(line) == MAX_LINE_CHARACTERS:
                raise InputError(f"line {number} is over the limit of {MAX_LINE_CHARACTERS:,} characters")
            yield line.lstrip("\ufeff")


def read_csv_rows(iterate_lines: Callable[[], Iterable[str]], separator: str) -> Iterator[Row]:
    reader = csv.reader(iterate_lines(), delimiter=separator, skipinitialspace=True)
    last_line = width = 0
    try:
        for cells in filter(None, reader):
            # A quoted cell may span lines. One that contains a whole dated row results from an unclosed quote.
            is_multiline = width > 1 and reader.line_num > last_line + 1
            if is_multiline and any(cell.count(separator) >= width - 1 and _DATED_LINE.search(cell) for cell in cells):
                raise InputError(f"line {last_line + 1} opens a quote that its row does not close")
            last_line, width = reader.line_num, len(cells)
            if len(cells) > MAX_COLUMNS:
                raise InputError(f"line {reader.line_num} is over the limit of {MAX_COLUMNS:,} columns")
            cells = list(map(str.strip, cells))
            if any(cells):
                yield reader.line_num, cells
    except csv.Error as error:
        raise InputError(f"line {reader.line_num}: {error}") from error


def limit_ragged_rows[T: Sized](rows: Iterable[tuple[int, T]], width: int) -> Iterator[tuple[int, T]]:
    """Reject rows that are on average over 20 times shorter or longer than `width`, before they are padded."""
    cell_count = 0
    for row in rows:
        length = len(row[1])
        cell_count += width - 20 * length if length < width else length - 20 * width
        if cell_count > MAX_RAGGED_CELLS:
            raise InputError(f"its rows lack or exceed its {width:,} columns by over {MAX_RAGGED_CELLS:,} cells")
        yield row


def parse_json(text: str, first_line: int) -> Any:
    """Count the values before any is allocated. A record with a time and a value takes over 10 characters."""
    container_count = text.count("{") + text.count("[")
    check_limit(container_count + text.count(","), MAX_JSON_VALUES, "JSON values: use JSON Lines")
    check_limit(container_count, 10_000 + len(text) // 10, "objects and arrays: most are empty or nested too deeply")
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise InputError(f"line {first_line + error.lineno - 1} is not valid JSON: {error.msg}") from error
    except (RecursionError, ValueError) as error:
        raise InputError("its JSON is nested too deeply, or has an overlong number") from error


def read_json_text(path: Path) -> str:
    with open_text(path, is_json=True) as (text, _):
        content = text.read(MAX_JSON_CHARACTERS + 1)
    check_limit(len(content), MAX_JSON_CHARACTERS, "characters: use JSON Lines")
    return content.lstrip("\ufeff")


def format_cell(value: Any) -> str:
    if isinstance(value, timedelta):
        return f"{value.total_seconds():.0f}s"
    if isinstance(value, float):  # the exponent prevents confusion with a thousands separator
        return f"{value!r}e0" if abs(value) < 1000 and repr(value)[-4:-3] == "." else repr(value)
    return "" if value is None else str(value).strip()


@contextmanager
def _translate_xlsx_errors() -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except ModuleNotFoundError:
        raise InputError("reading xlsx needs openpyxl: install fedgame-edge with its [xlsx] extra") from None
    except Exception as error:  # zipfile and openpyxl raise a dozen types for a corrupt file
        raise InputError(str(getattr(error, "strerror", None) or "it is not an xlsx workbook")) from error


def _check_archive(archive: zipfile.ZipFile) -> None:
    parts = archive.infolist()
    check_limit(len(parts), MAX_XLSX_PARTS, "xlsx parts")
    check_limit(sum(part.file_size for part in parts), MAX_BYTES, "uncompressed bytes")
    excess_bytes = sum(max(0, part.file_size - MAX_EXPANSION * part.compress_size) for part in parts)
    check_limit(excess_bytes, EXPANSION_ALLOWANCE, f"bytes beyond {MAX_EXPANSION} times its compressed size")
    tag_count = metadata_tag_count = 0
    max_tags = 100_000 + 4 * sum(part.compress_size for part in parts)
    for part in parts:
        is_metadata = bool(re.search("styles|workbook|Content_Types", part.filename))
        with archive.open(part) as file:
            while block := file.read(1 << 20):
                if b"<!ENTITY" in block and part.filename.endswith((".xml", ".rels")):
                    raise InputError(f"its part {part.filename!r:.80} declares XML entities, which xlsx does not allow")
                metadata = block if is_metadata else b"".join(block.partition(b"</sheetData>")[1:])
                is_metadata = bool(metadata)
                tag_count += block.count(b"<") - block.count(b"</")
                metadata_tag_count += metadata.count(b"<") - metadata.count(b"</")
                check_limit(tag_count, max_tags, "XML elements for a workbook of this size")
                check_limit(metadata_tag_count, MAX_XLSX_METADATA_TAGS, "styles, names and ranges: save it as CSV")


def _load_worksheets(data: bytes) -> list[Any]:
    """Run the steps of `openpyxl.load_workbook` that cell values need, without charts, links or hidden sheets."""
    from openpyxl.reader.excel import ExcelReader
    from openpyxl.styles.stylesheet import apply_stylesheet

    warnings.filterwarnings("ignore", module="openpyxl")  # about unsupported styles and extensions
    reader: Any = ExcelReader(io.BytesIO(data), read_only=True, data_only=True, keep_links=False)
    _check_archive(reader.archive)
    reader.read_manifest()
    reader.read_strings()
    reader.read_workbook()
    apply_stylesheet(reader.archive, reader.wb)
    sheets = reader.parser.find_sheets()
    targets = [link.target for sheet, link in sheets if sheet.state == "visible" and "chartsheet" not in link.Type]
    if len(set(targets)) < len(targets):
        raise InputError("it is not an xlsx workbook: several sheets refer to one part")
    reader.valid_files = set(targets) & set(reader.valid_files)
    reader.read_worksheets()
    return list(reader.wb.worksheets)


def read_worksheets(path: Path) -> dict[str, Callable[[], Iterator[Row]]]:
    """Load the workbook once. Return, by title, a function that iterates over each visible sheet's non-empty rows."""
    with _translate_xlsx_errors():
        stored_bytes = path.stat().st_size
        check_limit(stored_bytes, MAX_BYTES // 5, "bytes for xlsx: save it as CSV")
        with path.open("rb") as file:
            sheets = _load_worksheets(file.read(stored_bytes))
    sizes: Counter[Any] = Counter()  # of each sheet as CSV: sparse cells and shared strings expand, too

    def read_rows(sheet: Any) -> Iterator[Row]:
        size, max_size = 0, EXPANSION_ALLOWANCE + MAX_EXPANSION * stored_bytes - (sizes.total() - sizes[sheet])
        with _translate_xlsx_errors():
            sheet.reset_dimensions()  # some writers store wrong dimensions
            for number, values in enumerate(sheet.iter_rows(values_only=True), 1):
                if not values and number % 1000:  # openpyxl generates a row for each unused row number
                    continue
                cells = ["" if value is None else format_cell(value) for value in values]
                character_count = len("".join(cells))
                size += len(cells) + character_count
                sizes[sheet] = max(sizes[sheet], size + 2 * number)
                check_limit(number, MAX_XLSX_ROWS, "rows in a sheet")
                check_limit(sizes[sheet], max(0, max_size), "cells and characters for this sheet: save it as CSV")
                if character_count:
                    yield number, cells

    return {sheet.title: partial(read_rows, sheet) for sheet in sheets}
