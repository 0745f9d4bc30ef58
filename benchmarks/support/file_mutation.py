"""Seeded mutations of sample files: of their bytes, lines, cells, JSON values, encoding and container."""

import csv
import gzip
import io
import json
import re
import zipfile

import openpyxl

TOKENS = [
    *("", " ", "0", "-1", "1e999", "-1e308", "1e-320", "nan", "inf", "9" * 30, "9" * 5000, "1,5", "1.234", "\u2212"),
    *(
        "\u00b2",
        "\u0663",
        "\u20ac",
        "\0",
        '"',
        "'",
        ",",
        ";",
        "\t",
        "|",
        "\n",
        "\r",
        "\ufeff",
        "{",
        "[",
        "]",
        "}",
        "%s",
    ),
    *("24:00", "25:61", "0001-01-01 00:00", "9999-12-31T23:59:59-23:59", "1970-01-01", "2026-02-30", "31/12/99"),
    *("2026-03-29 02:30", "2026-10-25 02:30", "+99:99", "Z", "(CET)", "UTC+25", "Europe/../x", "PT1H", "99999h"),
    *("time", "start", "end", "kWh", "MW", "unit", "station", "duration", "total", "Hour 1", "timezone", "null"),
]
JSON_VALUES = [
    None,
    True,
    0,
    -1,
    1e308,
    10**400,
    float("nan"),
    [],
    {},
    [[]],
    [{}],
    [None],
    {"": None},
    "\ud800",
    *TOKENS,
]
_FIELD = re.compile(rb'[^,;\t\r\n"{}\[\]]+')
_NUMBER = re.compile(rb"\d+")


def mutate_bytes(data, rng):
    start = rng.randrange(len(data) + 1)
    end = start + rng.choice([0, 1, 1, 4, 40, len(data)])
    return (
        data[:start]
        + rng.choice([b"", rng.randbytes(1), rng.choice(TOKENS).encode(), data[start:end] * 2])
        + data[end:]
    )


def mutate_lines(data, rng):
    lines = data.splitlines(keepends=True)
    start = rng.randrange(min(len(lines), rng.choice([3, len(lines)])) + 1)
    end = start + rng.choice([1, 2, 10, len(lines)])
    part = lines[start:end]
    lines[start:end] = rng.choice([[], part * 2, part[::-1], rng.sample(part, len(part)), part[:1] * len(part)])
    return b"".join(lines)


def mutate_field(data, rng):
    """Replace one field or number, or every occurrence of its text."""
    matches = list(rng.choice([_FIELD, _NUMBER]).finditer(data[: rng.choice([200, len(data)])]))
    if not matches:
        return data
    match = rng.choice(matches)
    replacement = rng.choice([rng.choice(TOKENS).encode(), rng.choice(matches)[0], b"%d" % rng.randrange(100)])
    if rng.random() < 0.4:
        return data.replace(match[0], replacement)
    return data[: match.start()] + replacement + data[match.end() :]


def mutate_structure(data, rng):
    """Replace a JSON value, or a whole CSV column."""
    lines = data.splitlines(keepends=True) or [b""]
    if data.lstrip().startswith((b"{", b"[")):
        index = rng.randrange(len(lines))
        for head, text, tail in ([], data, []), (lines[:index], lines[index], lines[index + 1 :]):
            try:
                return b"".join([*head, json.dumps(replace_value(json.loads(text), rng)).encode(), b"\n", *tail])
            except ValueError:
                continue
    separator = max([b",", b";"], key=data.count)
    rows = [line.rstrip(b"\r\n").split(separator) for line in lines]
    index = rng.randrange(len(rows[-1]))
    replacement = rng.choice([[], [rng.choice(TOKENS).encode()]])
    for row in rows[bool(replacement) :]:
        row[index : index + 1] = replacement
    return b"\n".join(map(separator.join, rows))


def replace_value(value, rng):
    if not isinstance(value, dict | list) or not value or rng.random() < 0.15:
        return rng.choice(JSON_VALUES)
    key = rng.choice(list(value)) if isinstance(value, dict) else rng.randrange(len(value))
    value[key] = replace_value(value[key], rng)
    return value


def convert_to_xlsx(data, rng):
    """Save CSV as a workbook, and mutate the XML of one part."""
    text = re.sub(r"[\0-\x08\x0b-\x1f]", "", data.decode(errors="replace"))
    workbook = openpyxl.Workbook()
    for line in text.splitlines()[:100]:
        workbook.active.append(next(csv.reader([line[:10_000]], delimiter=max(",;", key=text.count))))
    original, result = io.BytesIO(), io.BytesIO()
    workbook.save(original)
    with zipfile.ZipFile(original) as source, zipfile.ZipFile(result, "w", zipfile.ZIP_DEFLATED) as target:
        names = [name for name in source.namelist() if not name.startswith("docProps")]  # those hold the time of saving
        mutated_name = rng.choice(names)
        for name in names:
            content = source.read(name)
            target.writestr(zipfile.ZipInfo(name), mutate_field(content, rng) if name == mutated_name else content)
    return result.getvalue()


def mutate_file(name, data, rng):
    """Return the mutated file's name and content."""
    for _ in range(rng.choice([1, 1, 2, 4])):
        data = rng.choice([mutate_bytes, mutate_lines, mutate_field, mutate_field, mutate_structure])(data, rng)
    container = rng.random()
    if container < 0.03 and name.endswith(".csv"):
        name, data = f"{name}.xlsx", convert_to_xlsx(data, rng)
    elif 0.03 <= container < 0.06:
        name, data = f"{name}.gz", gzip.compress(data, mtime=0)
    elif 0.06 <= container < 0.09:
        data = data.decode(errors="replace").encode(rng.choice(["utf-16", "utf-16-be", "utf-32", "cp1252"]), "replace")
    return name, mutate_bytes(data, rng) if container < 0.09 and rng.random() < 0.4 else data
