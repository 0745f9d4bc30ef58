"""Small files that would take unbounded time or memory without limits. Each generator returns one file's content."""

import gzip
import io
import json
import random
import zipfile
from datetime import UTC, datetime, timedelta

import openpyxl

START = datetime(2024, 1, 1, tzinfo=UTC)
HEADER = b"time,kw\n"
ROWS = b"2024-01-01 00:00,1\n2024-01-01 01:00,2\n2024-01-01 02:00,3\n"
SHEET = "xl/worksheets/sheet1.xml"
MB = 1_000_000


def format_time(minutes):
    return f"{START + timedelta(minutes=minutes):%Y-%m-%d %H:%M}"


def compress_repeated(head, unit, byte_count, tail=b""):
    """Concatenate gzip members, so that hundreds of megabytes are compressed only once."""
    member = gzip.compress(unit * max(1, 10 * MB // len(unit)))
    return gzip.compress(head) + member * (byte_count // (10 * MB)) + gzip.compress(tail)


def make_workbook(part_name=SHEET, before=b"</sheetData>", fragments=(), sheet_count=1):
    """Return a workbook of three readings, with `fragments` inserted in each part that starts with `part_name`."""
    workbook = openpyxl.Workbook()
    for sheet in [workbook.active, *(workbook.create_sheet() for _ in range(sheet_count - 1))]:
        for row in (HEADER + ROWS).decode().splitlines():
            sheet.append(row.split(","))
    original, result = io.BytesIO(), io.BytesIO()
    workbook.save(original)
    with zipfile.ZipFile(original) as source, zipfile.ZipFile(result, "w", zipfile.ZIP_DEFLATED) as target:
        for name in source.namelist():
            with target.open(name, "w") as part:
                head, marker, tail = source.read(name).partition(before)
                part.writelines([head, *(fragments if name.startswith(part_name) else ()), marker, tail])
    return result.getvalue()


def make_rows(template, row_count):
    return [template.replace(b"#", b"%d" % number) for number in range(5, 5 + row_count)]


def make_entity_declarations():
    levels = (b'<!ENTITY e%d "%s">' % (level + 1, b"&e%d;" % level * 10) for level in range(9))
    return [b'<!DOCTYPE worksheet [<!ENTITY e0 "<row/>">', *levels, b"]>"]


def make_noisy_repetition(unit, count):
    """Random whitespace keeps the compression ratio under the limit."""
    rng = random.Random(0)
    return b"".join(unit * 60 + b" " * rng.randrange(8) + unit * rng.randrange(40) for _ in range(count // 80))


def make_short_rows(column_count, row_count):
    header = "time," + ",".join(f"S{number}" for number in range(column_count))
    return "\n".join([header, *(f"{format_time(5 * number)},1" for number in range(row_count))]).encode()


def make_distinct_keys(record_count):
    records = [{"time": format_time(5 * number), "kw": 1} for number in range(record_count)]
    for number, record in enumerate(records[:900]):
        record.update({f"k{number}x{key}": 1 for key in range(20)})
    return json.dumps(records).encode()


def make_sparse_sessions(station_count):
    """One session for each station, spread over 20 years."""
    starts = [-number * (20 * 525_600 // station_count + 7) for number in range(station_count)]
    rows = (f"S{start},{format_time(start)},{format_time(start + 60 + start % 97)},5" for start in starts)
    return "\n".join(["station,start,end,kwh", *rows]).encode()


def make_sparse_ocpp_log(charger_count):
    """One session for each charger, spread over 20 years."""
    lines = []
    for number in reversed(range(charger_count)):
        for minutes, action, key in ((0, "StartTransaction", "meterStart"), (60, "StopTransaction", "meterStop")):
            time = format_time(minutes - number * 20 * 525_600 // charger_count).replace(" ", "T") + ":00Z"
            payload = {"connectorId": 1, "idTag": "A", "transactionId": 1, "timestamp": time, key: 100 * minutes}
            lines.append(json.dumps({"received": time, "charger": f"C{number}", "frame": [2, key, action, payload]}))
    return "\n".join(lines).encode()


CELL = b'<c r="%s#"><v>1</v></c>'
GENERATORS = {
    "row-2-billion.xlsx": lambda: make_workbook(fragments=[b'<row r="2000000000"><c><v>1</v></c></row>']),
    "20-million-styles.xlsx": lambda: make_workbook("xl/styles", b"</cellXfs>", [b"<xf/>" * 100_000] * 200),
    "distinct-styles.xlsx": lambda: make_workbook("xl/styles", b"</cellXfs>", make_rows(b'<xf xfId="#"/>', MB)),
    "styles-at-limit.xlsx": lambda: make_workbook("xl/styles", b"</cellXfs>", make_rows(b'<xf xfId="#"/>', 69_000)),
    "last-column.xlsx": lambda: make_workbook(fragments=make_rows(b'<row r="#">%s</row>' % CELL % b"XFD", 100_000)),
    "200-tall-sheets.xlsx": lambda: make_workbook("xl/worksheets", fragments=[b'<row r="1048576"/>'], sheet_count=200),
    "empty-cells.xlsx": lambda: make_workbook(fragments=[b"<row>", *[b"<c/>" * 100_000] * 200, b"</row>"]),
    "empty-cells-at-limit.xlsx": lambda: make_workbook(fragments=[b"<row>", b"<c/>" * 120_000, b"</row>"]),
    "long-string.xlsx": lambda: make_workbook(
        fragments=[b'<row><c t="str"><v>', *[b"x" * MB] * 300, b"</v></c></row>"]
    ),
    "merged-cells.xlsx": lambda: make_workbook(
        before=b"<pageMargins",
        fragments=[b"<mergeCells>", *make_rows(b'<mergeCell ref="C#:XFD#"/>', 400_000), b"</mergeCells>"],
    ),
    "entities.xlsx": lambda: make_workbook(before=b"<worksheet", fragments=make_entity_declarations()),
    "empty-objects.json.gz": lambda: compress_repeated(b"[", b"{},", 800 * MB, b"{}]"),
    "fewer-empty-objects.json.gz": lambda: compress_repeated(b"[", b"{},", 150 * MB, b"{}]"),
    "noisy-empty-objects.json.gz": lambda: gzip.compress(b"[" + make_noisy_repetition(b"{},", 10 * MB) + b"{}]", 4),
    "zeros.json.gz": lambda: compress_repeated(b"[", b"0,", 150 * MB, b"0]"),
    "empty-objects.json": lambda: b"[" + b"{}," * 10 * MB + b"{}]",
    "deep.json": lambda: b'{"some key": ' * 100_000 + b"1" + b"}" * 100_000,
    "deep-cell.json": lambda: b'[["2024-01-01 00:00", ' + b"[" * 9000 + b"]" * 9000 + b"]]",
    "distinct-keys.json": lambda: make_distinct_keys(20_000),
    "empty-objects.jsonl": lambda: b"{}\n" * MB,
    "empty-objects.jsonl.gz": lambda: compress_repeated(b"", b"{}\n", 50 * MB),
    "blank-lines.csv.gz": lambda: compress_repeated(HEADER, b"\n", 800 * MB, ROWS),
    "fewer-blank-lines.csv.gz": lambda: compress_repeated(HEADER, b"\n", 10 * MB, ROWS),
    "blank-lines.log.gz": lambda: compress_repeated(b"", b"\r\n", 30 * MB),
    "blank-lines.csv": lambda: HEADER + b"\n" * 19 * MB + ROWS,
    "leading-blank-lines.csv": lambda: b" \n" * MB + HEADER + ROWS,
    "blank-lines-at-limit.csv": lambda: b" \n" * 99_000 + HEADER + ROWS,
    "trailing-empty-rows.csv": lambda: HEADER + ROWS + b",\n" * MB,
    "separators.csv.gz": lambda: compress_repeated(HEADER, b"," * 99_999 + b"\n", 800 * MB),
    "one-row-repeated.csv.gz": lambda: compress_repeated(HEADER, ROWS, 300 * MB),
    "one-line.csv.gz": lambda: compress_repeated(HEADER, b"\xe4", 800 * MB),
    "words.csv": lambda: HEADER + ROWS * 40 + b"x,y\n" * MB,
    "wide-rows.csv": lambda: HEADER + (b"2024-01-01 00:00" + b",1" * 100_000 + b"\n") * 100,
    "short-rows.csv": lambda: make_short_rows(19_000, 20_000),
    "short-rows-at-limit.csv": lambda: make_short_rows(2900, 100),
    "long-cells.csv": lambda: HEADER + ROWS * 40 + (b"1:1 " * 30_000 + b"," + b"1." * 60_000 + b"x\n") * 10,
    "nul.csv": lambda: HEADER + ROWS + bytes(30 * MB),
    "sparse-sessions.csv": lambda: make_sparse_sessions(5000),
    "sparse-chargers.jsonl": lambda: make_sparse_ocpp_log(500),
}
LOG_GENERATORS = {
    "300 MB of NUL": lambda: [bytes(MB)] * 300,
    "300 MB of NUL before the header": lambda: [*[bytes(MB)] * 300, HEADER, ROWS],
    "300 MB of NUL between rows": lambda: [HEADER, ROWS, *[bytes(MB)] * 300, b"2024-01-01 03:00,4\n"],
    "300 MB of blank lines": lambda: [HEADER, ROWS, *[b"\r\n" * MB] * 150],
    "a line of 300 MB": lambda: [HEADER, ROWS, *[b"x" * MB] * 300],
    "a line of 300 MB that is not UTF-8": lambda: [HEADER, ROWS, *[b"\xff" * MB] * 300],
    "long lines with no header": lambda: [b"x" * 100_000 + b"\n"] * 1000,
    "lines of empty objects": lambda: [b'{"frame": [' + b"{}," * 300_000 + b"{}]}\n"] * 30,
    "short rows": lambda: [make_short_rows(19_000, 20_000)],
}
