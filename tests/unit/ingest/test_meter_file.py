"""Meter files with a time series, and the time and number formats of their cells."""

import gzip
from datetime import UTC, datetime, timedelta

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedgame_edge.ingest.meter_file import read_meter_file
from fedgame_edge.ingest.tabular.read_options import ReadOptions
from fedgame_edge.ingest.tabular.timestamps import parse_time
from fedgame_edge.ingest.tabular.value_types import detect_decimal_mark, parse_number
from fedgame_edge.util.errors import InputError

START = datetime(2024, 3, 25, 14, tzinfo=UTC)
REFERENCE_CSV = "time,kw\n2024-03-25 14:00,1.5\n2024-03-25 15:00,2000.25\n2024-03-25 16:00,0\n"


@pytest.fixture
def read_text(tmp_path):
    def read_text(text, name="meter.csv", **options):
        (path := tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        return read_meter_file(path, ReadOptions(**{"timezone": "UTC"} | options))

    return read_text


def make_csv(header, times, values, separator=","):
    return "\n".join([header, *(f"{time}{separator}{value}" for time, value in zip(times, values, strict=False))])


HOURS = [f"2024-03-25 {hour}:00" for hour in range(14, 24)]


@pytest.mark.parametrize(
    "text",
    [
        REFERENCE_CSV,
        "\ufeff" + REFERENCE_CSV.replace("\n", "\r\n"),
        "Meter report\nDate:,2024-04-01\n\n" + REFERENCE_CSV + "\n,\nTotal,2001.75\n",
        make_csv(
            "Zeit;Leistung (kW)",
            ["25.03.2024 14:00", "25.03.2024 15:00", "25.03.2024 16:00"],
            ["1,5", "2.000,25", 0],
            ";",
        ),
        make_csv("DATE\tTIME\tPOWER", [f"3/25/2024\t{hour}:00 PM" for hour in (2, 3, 4)], [1.5, "2,000.25", 0], "\t"),
        make_csv("timestamp,Power [W]", HOURS, [1500, 2000250, 0]),
        make_csv("time,load\n,W", HOURS, [1500, 2000250, 0]),
        make_csv("time,energy_kwh", HOURS, [1.5, 2000.25, 0]),
        make_csv("Interval end,kW", HOURS[1:], [1.5, 2000.25, 0]),
        make_csv("time,kw", HOURS[2::-1], [0, 2000.25, 1.5]),
        make_csv("time,voltage,power_kw,note", HOURS, ["230,1.5,ok", "231,2000.25,ok", "229,0,ok"]),
        make_csv(",Depot", HOURS, [1.5, 2000.25, 0]),
        make_csv("ts,kw", [int(START.timestamp() + 3600 * n) * 1000 for n in range(3)], [1.5, 2000.25, 0]),
        make_csv("time,station,kw", HOURS, ["A,1.5", "A,2000.25", "A,0"]),
        REFERENCE_CSV.encode("utf-16"),
        REFERENCE_CSV.encode("utf-16-be"),
        REFERENCE_CSV.replace("time,kw", "Période,Puissance (kW)").encode("cp1252"),
        REFERENCE_CSV.replace("time,kw\n", ""),
        REFERENCE_CSV + "2024-03-25 15:00,2000.25\n1970-01-01 00:00,3\n2024-03-25 17:00,-999\n",
    ],
)
def test_csv_variants_give_the_same_load(read_text, text):
    meter_file = read_text(text)
    (load,) = meter_file.to_fleet_series(meter_file.interval_s).values()
    assert (load.start_s, load.interval_s) == (START.timestamp(), 3600)
    np.testing.assert_allclose(load.kw, [1.5, 2000.25, 0])


def test_gzipped_file_with_a_column_for_each_station(read_text):
    text = make_csv('time,"Dock St, Dundee",Car park W,178,note', HOURS, ["1,2,3,ok", "4,,6,ok"])
    fleet = read_text(gzip.compress(text.encode()), "fleet.csv.gz").to_fleet_series(3600)
    assert list(fleet) == ["Dock St, Dundee", "Car park W", "178"]
    np.testing.assert_allclose([load.kw for load in fleet.values()], [[1, 4], [2, np.nan], [3, 6]])


def test_missing_row_is_a_gap(read_text):
    times = [f"2024-03-25 14:{minute:02}" for minute in (0, 5, 10, 20, 25, 30)]
    np.testing.assert_allclose(
        read_text(make_csv("time,kw", times, [1] * 6)).to_load_series("site").kw, [1, 1, 1, np.nan, 1, 1, 1]
    )


@pytest.mark.parametrize("order", [1, -1])
def test_repeated_dst_hour_is_resolved_by_row_order(read_text, order):
    times = [f"2024-10-27 {hour:02}:00" for hour in (0, 1, 1, 2)]
    load = read_text(
        make_csv("time,kw", times[::order], [1, 2, 3, 4][::order]), timezone="Europe/London"
    ).to_load_series("site", 3600)
    assert load.kw.tolist() == [1, 2, 3, 4]
    assert load.start_s == datetime(2024, 10, 26, 23, tzinfo=UTC).timestamp()


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("", "empty"),
        ("time,kw\n", "no rows"),
        ("time\n2024-03-25 14:00\n", "one column"),
        ("when,what\n1,2\n", "--column time="),
        (REFERENCE_CSV.replace("1.5", "lots"), "line 2: 'lots' is not a number"),
        (REFERENCE_CSV + "2024-13-45 17:00,1\n" * 2, "line 5: .* not a date"),
        (REFERENCE_CSV.replace("1.5", "1,5"), "line 2: it has 3 cells"),
        (make_csv("time,kw", ["01/02/2024 10:00", "01/02/2024 11:00"], [1, 2]), "--date-order"),
        (make_csv("time;kw", HOURS, ["1,234", "2,345"], ";"), "--decimal"),
        (make_csv("time,kw", HOURS * 2, range(20)), "--column station="),
        (make_csv("time,A,A", HOURS, ["1,2"] * 3), "both named"),
        (make_csv("time,kw", ["2024-01-01", "2024-02-01", "2024-03-01"], [1, 2, 3]), "days apart"),
        (bytes(range(256)) * 9, "not text"),
        ("x" * 2_000_000, "over the limit"),
    ],
    ids=lambda value: str(value)[:25],
)
def test_invalid_file_error_names_the_cause(read_text, text, reason):
    with pytest.raises(InputError, match=reason):
        read_text(text)


def test_options_resolve_ambiguous_formats(read_text):
    text = make_csv("Wann;Wieviel", ["01/02/2024 10:00", "01/02/2024 11:00"], ["1,234", "2,345"], ";")
    columns = {"time": "wann", "power": "Wieviel"}
    load = read_text(text, columns=columns, date_order="mdy", decimal="point", unit="W").to_load_series("site", 3600)
    assert load.start_s == datetime(2024, 1, 2, 10, tzinfo=UTC).timestamp()
    np.testing.assert_allclose(load.kw, [1.234, 2.345])


def test_site_import_requires_a_time_zone(read_text):
    with pytest.raises(InputError, match="--timezone"):
        read_text(REFERENCE_CSV, timezone=None, one_site=True)


TIME_FORMATS = [
    "%Y-%m-%dT%H:%M:%S.000Z",
    "%Y-%m-%d %H:%M:%S UTC",
    "%Y/%m/%d %H:%M:%S+00",
    "%d/%m/%Y %H:%M:%S",
    "%d.%m.%y, %H:%M:%S",
    "%d-%b-%Y %I:%M:%S %p",
    "%B %d, %Y at %I:%M:%S%p",
    "%a, %d %b %Y %H:%M:%S GMT",
    "%a %b %d %H:%M:%S UTC %Y",
    "%a %b %d %Y %H:%M:%S GMT+0000 (Coordinated Universal Time)",
    "%Y%m%dT%H%M%SZ",
    "%Y%m%d%H%M%S",
    "%H:%M:%S %d/%m/%Y",
]


@given(st.integers(-(10**8), 10**9), st.sampled_from(TIME_FORMATS))
def test_time_round_trips_in_every_format(seconds, time_format):
    time = START + timedelta(seconds=seconds)
    assert parse_time(time.strftime(time_format), "dmy").seconds == time.timestamp()


@pytest.mark.parametrize(
    "text", ["2024/03/25 09:00 -05:00", "Mon Mar 25 2024 19:30:00 GMT+0530 (IST)", "/Date(1711375200000)/"]
)
def test_time_with_an_offset_is_exact(text):
    assert parse_time(text, "dmy")[:2] == (START.timestamp(), True)


@given(st.integers(0, 10**10), st.sampled_from([",.", ".,", " ,", "'."]))
def test_number_round_trips_with_every_separator(cents, marks):
    text = f"{cents / 100:,.2f}".translate(str.maketrans(",.", marks))
    assert parse_number(text, detect_decimal_mark(text)) == cents / 100
