"""Session exports: their formats, invalid rows, overlapping files and real data."""

import json
from datetime import UTC, datetime, timedelta

import numpy as np
import openpyxl
import pytest

from fedgame_edge import InputError, Station, read_load
from fedgame_edge.ingest.meter_file import read_meter_file
from fedgame_edge.ingest.tabular.read_options import ReadOptions
from fedgame_edge.ingest.tabular.timestamps import parse_duration_s

START = datetime(2024, 3, 25, 22, tzinfo=UTC)
EXPECTED_KW = [5, 5, 5, 0, 3]  # 15 kWh over three hours, an idle hour, and 1.5 kWh in each of two sessions


def read_text(tmp_path, text, name="sessions.csv", **options):
    if text is not None:
        (tmp_path / name).write_text(text)
    return read_meter_file(tmp_path / name, ReadOptions(**{"timezone": "UTC"} | options))


def assert_expected(meter_file):
    (load,) = meter_file.to_fleet_series(3600).values()
    assert load.start_s == START.timestamp()
    np.testing.assert_allclose(load.kw, EXPECTED_KW, rtol=1e-6)


def make_csv(header, first, second):
    return "\n".join([header, first, second, second])


@pytest.mark.parametrize(
    "text",
    [
        make_csv("start,end,kwh", "2024-03-25T22:00Z,2024-03-26T01:00Z,15", "2024-03-26T02:00Z,2024-03-26T02:30Z,1.5"),
        make_csv(
            "Date;Start time;End time;Energy (Wh)", "25.03.2024;22:00;01:00;15.000,0", "26.03.2024;02:00;02:30;1.500,0"
        ),
        make_csv(
            "Start Date,Start Time,End Date,End Time,Total kWh",
            "3/25/24,22:00,3/26/24,1:00,15",
            "3/26/24,2:00,3/26/24,2:30,1.5",
        ),
        make_csv(
            "Started at,Duration (min),Energy (kWh)", "2024-03-25 22:00,180,15 kWh", "2024-03-26 02:00,30,1.5 kWh"
        ),
        make_csv("timestamp,duration,energy", "2024-03-25 22:00,PT3H,15", "2024-03-26 02:00,30m,1.5"),
        make_csv(
            "Start,End,Charging time,kWh",
            "2024-03-25 22:00,2024-03-26 09:00,3,15",
            "2024-03-26 02:00,2024-03-26 02:40,0.5,1.5",
        ),
        make_csv(
            "Start,End,Total duration,kWh",
            "2024-03-25 22:00,1970-01-01 00:00,3:00:00,15",
            "2024-03-26 02:00,,0:30:00,1.5",
        ),
    ],
)
def test_session_csv_variants_give_the_same_load(tmp_path, text):
    assert_expected(read_text(tmp_path, text))


RECORDS = [
    {
        "site": {"name": "A"},
        "startTime": (START + timedelta(hours=hour)).isoformat(),
        "durationSeconds": seconds,
        "energyKwh": kwh,
    }
    for hour, seconds, kwh in ((0, 10_800, 15), (4, 1800, 1.5), (4, 1800, 1.5))
]


def test_json_json_lines_and_xlsx_give_the_same_load(tmp_path):
    assert_expected(read_text(tmp_path, json.dumps({"links": [{"a": 1}], "data": {"items": RECORDS}}), "a.json"))
    assert_expected(read_text(tmp_path, "\n\n".join(map(json.dumps, RECORDS)), "a.jsonl"))
    workbook = openpyxl.Workbook()
    workbook.active.append(["Notes", "none"])
    sheet = workbook.create_sheet()
    for row in (["Sessions"], [], ["Start", "Duration", "Energy (kWh)"]):
        sheet.append(row)
    for each in RECORDS:
        sheet.append(
            [
                datetime.fromisoformat(each["startTime"][:19]),
                timedelta(seconds=each["durationSeconds"]),
                each["energyKwh"],
            ]
        )
    workbook.save(tmp_path / "a.xlsx")
    assert_expected(read_text(tmp_path, None, "a.xlsx"))


def test_invalid_rows_are_counted_by_reason(tmp_path):
    invalid_rows = [
        "2024-03-26 01:00,,",
        "2024-03-26 01:00,2024-03-26 02:00,-4",
        "2024-03-26 01:00,2024-03-26 02:00,655.35",
    ]
    valid_text = make_csv(
        "start,end,kwh", "2024-03-25 22:00,2024-03-26 01:00,15", "2024-03-26 02:00,2024-03-26 02:30,1.5"
    )
    meter_file = read_text(tmp_path, "\n".join([valid_text, *invalid_rows, "2024-03-26 01:00,1970-01-01 00:00,4"]))
    assert_expected(meter_file)
    assert sorted(meter_file.skipped.values()) == [1, 1, 1, 1]


def test_rows_of_one_length_are_intervals_and_a_missing_one_is_a_gap(tmp_path):
    lines = [f"2024-03-25 {hour}:00,2024-03-25 {hour + 1}:00,900" for hour in (10, 11, 13, 14)]
    np.testing.assert_allclose(
        read_text(tmp_path, "\n".join(["from,to,kwh", *lines])).to_load_series("site", 3600).kw,
        [900, 900, np.nan, 900, 900],
    )


@pytest.mark.parametrize(
    ("text", "name", "reason"),
    [
        ("start,duration,kwh\n2024-03-25 22:00,3,15", "a.csv", "--duration-unit"),
        ("start,end,Menge\n2024-03-25 22:00,2024-03-25 23:00,15", "a.csv", "energy=Menge"),
        ("start,end,kwh\n2024-03-25 22:00,2024-03-25 23:00,15000", "a.csv", "--unit Wh"),
        ("session,start,kwh\n1,2024-03-25 22:00,15", "a.csv", "--column end="),
        ('{"a": [1,}', "a.json", "line 1 is not valid JSON"),
        ("[" * 200_000, "a.json", "nested too deeply"),
        ("text", "a.xlsx", "not an xlsx"),
    ],
    ids=lambda value: value[:20],
)
def test_invalid_export_error_names_the_cause(tmp_path, text, name, reason):
    with pytest.raises(InputError, match=reason):
        read_text(tmp_path, text, name)


@pytest.mark.parametrize(
    "text", ["26:30", "26:30:00", "1 day, 2:30:00", "1.02:30:00", "26h 30m", "P1DT2H30M", "1590 min"]
)
def test_duration_formats_are_parsed(text):
    assert parse_duration_s(text) == 26.5 * 3600


def test_duplicate_overlapping_and_adjacent_files_count_each_session_once(tmp_path):
    night, late, morning = "2024-03-25 22:00,240,20", "2024-03-25 23:30,30,4", "2024-03-26 01:00,120,6"
    with Station(tmp_path / "state") as station:
        for sessions in ([night, late], [morning], [late, morning], [night, late]):
            (tmp_path / "a.csv").write_text("\n".join(["start,duration (min),kwh", *sessions]))
            station.import_load(read_load(tmp_path / "a.csv", timezone="UTC"))
        assert station.load_kw(START, START + timedelta(hours=6), 60) == pytest.approx([5, 9, 5, 8, 3, None])


@pytest.mark.parametrize(
    ("name", "zone", "total_kwh"),
    [
        ("palo-alto.csv", "America/Los_Angeles", 65_841),
        ("boulder.csv", "America/Denver", 187_366),
        ("dundee.csv", "Europe/London", 144_481),
        ("cary.csv", "America/New_York", 163_201),
        ("trondheim.csv", "Europe/Oslo", 87_493),
        ("elaadnl.csv", "Europe/Amsterdam", 136_352),
        ("acn-office.json", "America/Los_Angeles", 25_100),
    ],
)
def test_real_export_gives_its_total(real_data, name, zone, total_kwh):
    meter_file = read_meter_file(real_data / "exports" / name, ReadOptions(zone))
    assert sum(meter_file.to_load_series(each, 3600).kw.sum() for each in meter_file.stations) == pytest.approx(
        total_kwh, rel=0.01
    )
