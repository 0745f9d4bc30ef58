"""Text decoding, and the limits that bound the cost of a file. benchmarks/files.py measures that cost."""

import gzip
import io
import os
import random
import re
import zipfile

import openpyxl
import pytest

from fedgame_edge.ingest.meter_file import read_meter_file
from fedgame_edge.ingest.signal_file import read_signal_file
from fedgame_edge.ingest.tabular import decoding
from fedgame_edge.ingest.tabular.read_options import ReadOptions
from fedgame_edge.util.errors import InputError
from tests.support import malicious_files
from tests.support.malicious_files import HEADER, MB, ROWS, compress_repeated, format_time, make_rows, make_workbook

OPTIONS = ReadOptions("UTC")


@pytest.fixture
def write_file(tmp_path):
    def write_file(data, name="meter.csv"):
        (tmp_path / name).write_bytes(data)
        return tmp_path / name

    return write_file


@pytest.mark.parametrize("character", ["\u2212", "€", "é", "\u00a0", "千"])
@pytest.mark.parametrize("offset", [0, 100, 8191, 65_535, 200_000])
def test_valid_utf8_with_one_non_ascii_character_is_unchanged(write_file, character, offset):
    content = ("2024-01-01 00:00,1\n" * 11_000)[:offset] + character + "5\n"
    assert "".join(decoding.read_lines(write_file(content.encode()))) == content
    assert decoding.decode_text(content.encode()) == content.rstrip()


@pytest.mark.parametrize("encoding", ["cp1252", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("is_compressed", [False, True])
def test_other_encodings_are_decoded(write_file, encoding, is_compressed):
    content = "".join(f"{format_time(number)};{number}\r\n" for number in range(4000)) + "Mäki;Töyry;5 €"
    data = content.encode(encoding)
    path = write_file(gzip.compress(data), "meter.csv.gz") if is_compressed else write_file(data)
    assert "".join(decoding.read_lines(path)) == decoding.decode_text(data) == content


def test_invalid_byte_does_not_change_the_valid_utf8_around_it():
    assert decoding.decode_text("\u22121,".encode() + b"M\xe4ki," + "€2".encode()) == "\u22121,Mäki,€2"


def make_aliased_sheets():
    result = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(make_workbook(sheet_count=2))) as source, zipfile.ZipFile(result, "w") as target:
        for name in source.namelist():
            target.writestr(name, source.read(name).replace(b"sheet2.xml", b"sheet1.xml"))
    return result.getvalue()


OVERSIZED_FILES = {
    "blank.csv.gz": (lambda: compress_repeated(HEADER, b"\n", 10 * MB), "decompress it first"),
    "repeated.csv.gz": (lambda: gzip.compress(HEADER + b"1700000000,1\n" * 140_000), "empty or repeated"),
    "blank.csv": (lambda: HEADER + b" ,\r" * 200_000 + ROWS, "empty or repeated"),
    "blank.log": (lambda: b"\n" * 200_000 + ROWS, "empty or repeated"),
    "nul.csv": (lambda: HEADER + ROWS + bytes(2 * MB) + ROWS, "line 5 is over the limit of 1,000,000 characters"),
    "wide.csv": (lambda: HEADER + b"2024-01-01 00:00" + b",1" * 20_000, "20,000 columns"),
    "short.csv": (lambda: malicious_files.make_short_rows(5000, 200), "lack or exceed its 5,001 columns"),
    "keys.json": (lambda: malicious_files.make_distinct_keys(300), "lack or exceed its 6,002 columns"),
    "objects.json.gz": (lambda: compress_repeated(b"[", b"{},", 10 * MB, b"{}]"), "decompress it first"),
    "objects.json": (lambda: b"[" + b"{}," * 20_000 + b"{}]", "most are empty"),
    "arrays.jsonl": (lambda: b'{"a": [' + b"[]," * 20_000 + b"[]]}", "most are empty"),
    "row.xlsx": (malicious_files.GENERATORS["row-2-billion.xlsx"], "1,048,576 rows"),
    "expansion.xlsx": (lambda: make_workbook(fragments=[b" " * 3 * MB]), "100 times its compressed size"),
    "cells.xlsx": (lambda: make_workbook(fragments=[b"<row>", b"<c/>" * 200_000, b"</row>"]), "XML elements"),
    "styles.xlsx": (lambda: make_workbook("xl/styles", b"</cellXfs>", [b"<xf/>" * 70_000]), "70,000 styles"),
    "ranges.xlsx": (lambda: make_workbook(before=b"<pageM", fragments=[b"<mergeCell/>" * 70_000]), "70,000 styles"),
    "entities.xlsx": (malicious_files.GENERATORS["entities.xlsx"], "XML entities"),
    "aliases.xlsx": (make_aliased_sheets, "several sheets refer to one part"),
}


@pytest.mark.parametrize("name", OVERSIZED_FILES)
def test_file_over_a_limit_is_rejected_as_load_and_as_signal(write_file, name):
    generate, cause = OVERSIZED_FILES[name]
    path = write_file(generate(), name)
    with pytest.raises(InputError, match=re.escape(cause)):
        read_meter_file(path, OPTIONS)
    with pytest.raises(InputError, match=re.escape(cause)):
        read_signal_file(path, "price", OPTIONS)


@pytest.mark.parametrize("name", ["blank.csv", "wide.csv", "objects.json"])
def test_upload_has_the_limits_of_a_file(name):
    generate, cause = OVERSIZED_FILES[name]
    with pytest.raises(InputError, match=cause):
        read_signal_file(generate(), "price", OPTIONS)


@pytest.mark.parametrize(
    ("module", "limit", "name", "unit"),
    [
        (decoding, "MAX_BYTES", "meter.csv", "uncompressed bytes"),
        (decoding, "MAX_LINES", "meter.csv", "lines"),
        (decoding, "MAX_CELLS", "meter.csv", "cells"),
        (decoding, "MAX_JSON_CHARACTERS", "meter.json", "characters"),
        (decoding, "MAX_JSON_VALUES", "meter.json", "JSON values"),
        (decoding, "MAX_XLSX_PARTS", "meter.xlsx", "xlsx parts"),
    ],
)
def test_absolute_limit_is_enforced(write_file, monkeypatch, module, limit, name, unit):
    monkeypatch.setattr(module, limit, 3)
    data = {"meter.csv": HEADER + ROWS, "meter.json": b"[[1, 2], [3, 4]]"}.get(name) or make_workbook()
    with pytest.raises(InputError, match=f"over the limit of 3 {unit}"):
        read_meter_file(write_file(data, name), OPTIONS)


def test_sparse_cells_of_all_sheets_share_one_limit(write_file):
    rows = make_rows(b'<row r="#"><c r="XFD#"><v>1</v></c></row>', 100)
    path = write_file(make_workbook("xl/worksheets", fragments=rows, sheet_count=2), "meter.xlsx")
    read_first, read_second = decoding.read_worksheets(path).values()
    assert len(list(read_first())) == len(list(read_first())) == 104
    with pytest.raises(InputError, match="cells and characters"):
        list(read_second())


def test_ocpp_log_of_few_frames_over_decades_is_rejected(write_file):
    with pytest.raises(InputError, match="five-minute values for 40 frames"):
        read_meter_file(write_file(malicious_files.make_sparse_ocpp_log(20), "ocpp.jsonl"), OPTIONS)


def test_few_sessions_of_many_stations_over_decades_are_rejected(write_file):
    with pytest.raises(InputError, match="station intervals for 200 rows"):
        read_meter_file(write_file(malicious_files.make_sparse_sessions(200)), OPTIONS)


def test_short_rows_among_full_rows_are_accepted():
    rows = [(number, [""] * (1 if number % 4 else 850)) for number in range(4, 4000)]
    assert list(decoding.limit_ragged_rows(rows, 850)) == rows


def test_named_pipe_is_rejected_without_blocking(tmp_path):
    os.mkfifo(tmp_path / "meter.csv")
    with pytest.raises(InputError, match="not a regular file"):
        read_meter_file(tmp_path / "meter.csv", OPTIONS)


def test_million_trailing_empty_rows_from_a_spreadsheet_are_accepted(write_file):
    meter_file = read_meter_file(write_file(HEADER + ROWS + b",\r\n" * 1_048_572), OPTIONS)
    assert meter_file.stations["site"].kwh.tolist() == [1, 2, 3]


def test_highly_compressible_fleet_files_are_within_the_limits(write_file):
    """850 stations, of which three charge at any time, as in a national network of public chargers."""
    rng = random.Random(0)
    times = [format_time(5 * number) for number in range(2500)]
    wide_rows = []
    for number, time in enumerate(times):
        if number % 30 == 0:
            cells = rng.sample(["0.000"] * 847 + [f"{11 * rng.random():.3f}" for _ in range(3)], 850)
        wide_rows.append(f"{time},{','.join(cells)}\n")
    wide = "".join(wide_rows)
    long = "".join(f"{time},Station {station},0.000\n" for time in times for station in range(100))
    for name, content in (("wide.csv.gz", wide), ("long.csv.gz", long)):
        path = write_file(gzip.compress(content.encode(), 6), name)
        assert "".join(decoding.read_lines(path)) == content


def test_hidden_sheets_and_chart_sheets_are_not_read(tmp_path):
    workbook = openpyxl.Workbook()
    workbook.active.append(["time", "kw"])
    workbook.create_sheet("Lookup").sheet_state = "hidden"
    workbook.create_chartsheet("Chart")
    workbook.save(tmp_path / "meter.xlsx")
    sheets = decoding.read_worksheets(tmp_path / "meter.xlsx")
    assert {title: list(read_rows()) for title, read_rows in sheets.items()} == {"Sheet": [(1, ["time", "kw"])]}
