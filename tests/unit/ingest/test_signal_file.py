"""Price and weather files in the formats that real services export, with synthetic values."""

import json
from datetime import UTC, datetime, timedelta
from itertools import pairwise
from pathlib import Path
from zoneinfo import ZoneInfo

import numpy as np
import pytest

from fedgame_edge.ingest.signal_file import read_signal_file
from fedgame_edge.ingest.tabular.read_options import AmbiguousError, ReadOptions
from fedgame_edge.util.errors import InputError

CASES = Path(__file__).parents[2] / "data" / "signal_cases"
EXPECTED = json.loads((CASES / "expected.json").read_text())


def parse_options(arguments):
    values = dict(zip(arguments[::2], arguments[1::2], strict=True))
    columns = dict([values["--column"].split("=")]) if "--column" in values else {}
    return ReadOptions(values["--timezone"], columns=columns, series=values.get("--series"))


def get_hourly_means(signal, times):
    return {time: signal.compute_means(int(datetime.fromisoformat(time).timestamp()), 3600, 1)[0] for time in times}


@pytest.mark.parametrize("name", EXPECTED)
def test_export_of_a_real_service(name):
    case = EXPECTED[name]
    options = parse_options(case["options"])
    if name == "forecast-solar-sunrise.json":
        with pytest.raises(AmbiguousError, match="start or the end") as error:
            read_signal_file(CASES / name, "signal", options)
        options = options.apply_changes(error.value.choices[1].changes)
    signal = read_signal_file(CASES / name, "signal", options).signal
    assert get_hourly_means(signal, case["values"]) == pytest.approx(case["values"], rel=1e-5)


BERLIN = ZoneInfo("Europe/Berlin")


def make_hours(month, day, count=72):
    """Return each hour's start, end and price, from a local midnight."""
    first = datetime(2026, month, day, tzinfo=BERLIN).astimezone(UTC)
    edges = [(first + timedelta(hours=hour)).astimezone(BERLIN) for hour in range(count + 1)]
    return [(edges[hour], edges[hour + 1], 50.5 + hour) for hour in range(count)]


def make_csv(header, row, hours):
    lines = []
    for start, end, price in hours:
        utc = start.astimezone(UTC)
        lines.append(row.format(s=start, e=end, v=price, next=start.hour + 1, utc=utc, winter=utc + timedelta(hours=1)))
    return "\n".join([header, *lines])


def read_text(text, timezone="Asia/Tokyo", **options):
    data = text if isinstance(text, str) else json.dumps(text)
    return read_signal_file(data.encode(), "price", ReadOptions(timezone, **options))


def assert_prices(signal_file, hours):
    signal = signal_file.signal
    assert (signal.start_s, signal.step_s) == (hours[0][0].timestamp(), 3600)
    assert signal.values.tolist() == [price for *_, price in hours]


LAYOUTS = {
    "hours as a range": ("Date (CET),Hours,Price", "{s:%d/%m/%Y},{s:%H} - {next:02},{v}"),
    "hour ending": ("Date,Hour Ending (CET),Price", "{s:%m/%d/%Y},{next:02}:00,{v}"),
    "numbered hour ending": ("Date (CET),Hour Ending,Price", "{s:%m/%d/%Y},{next},{v}"),
    "day ends at 00:00": ("Time zone: Europe/Berlin\nDate,Time,Price", "{s:%Y-%m-%d},{e:%H:%M},{v}"),
    "a zone for each end": ("Datum;von;Zeitzone von;bis;Zeitzone bis;ct", "{s:%d.%m.%Y;%H:%M;%Z};{e:%H:%M;%Z};{v}"),
    "windows zone": ("Time zone,(UTC+01:00) Amsterdam\ntime,price", "{s:%Y-%m-%d %H:%M},{v}"),
    "zone in a comment": ("# Times: UTC\n# Created 2026-01-13 10:00 CET\ntime,price", "{utc:%Y-%m-%d %H:%M},{v}"),
    "offset below its key": ("lat,utc_offset_seconds,timezone\n52.5,0,Europe/Berlin\ntime,t", "{utc:%FT%H:%M},{v}"),
    "no daylight saving": ("Time (CET without DST),price", "{winter:%F %H:%M},{v}"),
    "utc and local": ("HourUTC,HourDK,Area,Price", "{utc:%FT%T},{s:%FT%T},DK1,{v} ct/kWh"),
    "digits": ("STATIONS_ID;MESS_DATUM_UTC;TT", "433;{utc:%Y%m%d%H};{v}"),
    "digits with a colon": ("time(UTC),G(i)", "{utc:%Y%m%d:%H%M},{v}"),
    "end and duration": ("period_end,period,ghi", "{e:%FT%T%z},PT60M,{v}"),
}


@pytest.mark.parametrize("day", [(3, 28), (10, 24)])
@pytest.mark.parametrize("name", LAYOUTS)
def test_table_is_read_across_a_dst_transition(name, day):
    hours = make_hours(*day)
    signal_file = read_text(make_csv(*LAYOUTS[name], hours))
    assert_prices(signal_file, hours)
    assert all(reason.startswith("other columns") for reason in signal_file.skipped)


def test_series_that_starts_after_the_sample_is_found_and_counted():
    hours = make_hours(1, 1, 1600)
    text = make_csv("time,zone,price", "{s:%FT%T%z},SE3,1.5", hours) + make_csv("", "{s:%FT%T%z},SE4,{v}", hours)
    with pytest.raises(AmbiguousError, match="--series SE3 or --series SE4"):
        read_text(text)
    signal_file = read_text(text, series="se4")
    assert_prices(signal_file, hours)
    assert signal_file.skipped == {"rows of other series: 'SE3'": 1600}
    with pytest.raises(InputError, match="no series 'SE5'; choose from 'SE3', 'SE4'"):
        read_text(text, series="SE5")


def test_series_in_two_columns_has_a_command_for_each_pair():
    hours = make_hours(7, 1, 24)
    keys = ["NL,1,1.5", "NL,2,2.5", "BE,1,3.5", "BE,2,{v}"]
    text = make_csv("time,area,auction,value", "\n".join("{s:%FT%T%z}," + key for key in keys), hours)
    with pytest.raises(AmbiguousError) as error:
        read_text(text)
    signal_files = [read_text(text, **choice.changes) for choice in error.value.choices]
    assert [each.signal.values[0] for each in signal_files] == [1.5, 2.5, 3.5, 50.5]


def test_days_with_lists_of_hours_are_one_series_and_a_summary_is_counted():
    hours = make_hours(7, 1, 48)
    days = [
        {
            "date": f"{hours[first][0]:%F}",
            "hours": [{"hour": start.hour, "eur": price} for start, _, price in hours[first:][:24]],
        }
        for first in (0, 24)
    ]
    signal_file = read_text({"location": {"tz_id": "Europe/Berlin"}, "days": days})
    assert_prices(signal_file, hours)
    assert signal_file.skipped == {"other lists or sheets: 'days'": 1}


def test_unix_time_outranks_its_copy_as_text():
    hours = make_hours(7, 1, 24)
    rows = [
        {"dt": int(start.timestamp()), "t": price, "dt_txt": f"{start.astimezone(UTC):%F %T}"}
        for start, _, price in hours
    ]
    assert_prices(read_text({"list": rows, "city": {"timezone": 7200}}), hours)


def test_local_hours_from_one_to_midnight_have_a_command_for_each_edge():
    hours = make_hours(7, 1, 25)[1:]
    text = make_csv("time,price", "{s:%F %H:%M},{v}", hours)
    with pytest.raises(AmbiguousError) as error:
        read_text(text, "Europe/Berlin")
    starts_s = [read_text(text, "Europe/Berlin", **choice.changes).signal.start_s for choice in error.value.choices]
    assert starts_s == [hours[0][0].timestamp(), hours[0][0].timestamp() - 3600]


def test_rows_without_a_usable_time_or_value_are_counted():
    cells = ["00:00,1", "01:00,-999", "02:00,3", "03:00,n/e", "04:00,5", "04:00,5"]
    signal_file = read_text(
        "time,price\n" + "".join(f"2026-03-29 {cell}\n" for cell in cells) + "Mean,3", "Europe/Berlin"
    )
    assert signal_file.skipped == {
        "a marker for no value, such as -999": 1,
        "no such time on the local clock": 1,
        "no value": 1,
        "a time given twice": 1,
        "no usable time": 1,
    }


def test_first_row_without_a_value_is_not_the_header():
    hours = make_hours(7, 21, 4)
    text = make_csv("MTU (CET/CEST),Area,Price", "{s:%d/%m/%Y %T} - {e:%d/%m/%Y %T},NL,{v}", hours)
    assert_prices(read_text(text.replace("50.5", "n/e")), hours[1:])


def test_negative_prices_in_accounting_formats():
    text = "time;price\n2026-07-01 00:00;(4,50 €)\n2026-07-01 01:00;1.204,25-\n2026-07-01 02:00;3,00 €"
    assert read_text(text).signal.values.tolist() == [-4.5, -1204.25, 3]


@pytest.mark.parametrize("day", [(1, 8), (3, 27), (10, 23)])
@pytest.mark.parametrize("header", ["time", "end"])
@pytest.mark.parametrize("change_hours", [(6, 22), (16, 17), (0, 6, 17, 21), (7, 11, 15, 19)])
def test_tariff_with_a_row_for_each_change_holds_until_the_next_row(day, header, change_hours):
    hours = make_hours(*day, 6 * 24)
    changes = [index for index, (start, *_) in enumerate(hours) if start.hour in change_hours][
        : 4 * len(change_hours) + 1
    ]
    periods = [(hours[first][0], hours[end][0], hours[first][0].hour + 0.5) for first, end in pairwise(changes)]
    row = "{e:%FT%T%z},{v}" if header == "end" else "{s:%FT%T%z},{v}"
    signal = read_text(make_csv(f"{header},price", row, periods)).signal.average_by_hour()
    expected = [price for (*_, price), count in zip(periods, np.diff(changes), strict=True) for _ in range(count)]
    assert (signal.start_s, signal.values.tolist()) == (periods[0][0].timestamp(), expected)


def test_tariff_holds_over_a_weekend_but_not_over_a_missing_month():
    hours = [*make_hours(1, 5, 12 * 24), *make_hours(2, 23, 4 * 24)]
    changes = [(start, end, start.hour) for start, end, _ in hours if start.weekday() < 5 and start.hour in (7, 21)]
    signal = read_text(make_csv("time,price", "{s:%FT%T%z},{v}", changes)).signal
    values = get_hourly_means(signal, ["2026-01-11T12:00Z", "2026-01-17T05:00Z", "2026-01-17T06:00Z"])
    np.testing.assert_equal(list(values.values()), [21, 21, np.nan])


@pytest.mark.parametrize("step_hours", [1, 3])
def test_forecast_for_the_daylight_hours_does_not_hold_overnight(step_hours):
    hours = [each for each in make_hours(7, 1) if each[0].hour in range(6, 19, step_hours)]
    signal = read_text(make_csv("time,ghi", "{s:%FT%T%z},{v}", hours)).signal
    assert np.isnan(get_hourly_means(signal, ["2026-07-01T23:00Z"])["2026-07-01T23:00Z"])


@pytest.mark.parametrize(
    "intervals",
    [
        ["2026-07-13T00:00:00+00:00/PT2H", "2026-07-13T02:00:00+00:00/PT60M", "2026-07-13T04:00:00+00:00/P1DT1H"],
        ["PT2H/2026-07-13T02:00Z", "PT1H/2026-07-13T03:00Z", "PT25H/2026-07-14T05:00Z"],
        [
            f"2026-07-{each}:00Z"
            for each in ("13T00:00Z/2026-07-13T02", "13T02:00Z/2026-07-13T03", "13T04:00Z/2026-07-14T05")
        ],
        [
            "2026-07-12T19:00-05:00/2026-07-12T21:00-05:00",
            "2026-07-12T21:00-05:00/PT1H",
            "2026-07-12T23:00-05:00/PT25H",
        ],
        ["2026-07-13T09:00/PT2H", "2026-07-13T11:00/PT1H", "2026-07-13T13:00/PT25H"],
    ],
)
def test_iso_8601_interval_is_a_start_and_an_end(intervals):
    records = [{"validTime": interval, "value": index + 0.5} for index, interval in enumerate(intervals)]
    csv_text = "\n".join(["period,value", *("{validTime},{value}".format(**record) for record in records)])
    for source in (csv_text, {"skyCover": {"values": records}}, {"today": records[:2], "tomorrow": records[2:]}):
        signal = read_text(source).signal
        assert (signal.start_s, signal.step_s) == (datetime(2026, 7, 13, tzinfo=UTC).timestamp(), 3600)
        np.testing.assert_equal(signal.values, [0.5, 0.5, 1.5, np.nan] + [2.5] * 25)


def test_iso_8601_month_is_not_read_as_a_minute():
    with pytest.raises(InputError):
        read_text("period,value\n2026-07-01T00:00Z/P5M,1.5\n2026-12-01T00:00Z/P5M,2.5")
