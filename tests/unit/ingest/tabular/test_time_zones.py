"""A standard-time name such as EST means a fixed offset or the region's wall clock."""

import json
from datetime import UTC, datetime, timedelta
from itertools import groupby
from zoneinfo import ZoneInfo

import pytest

from fedgame_edge.ingest.meter_file import read_meter_file
from fedgame_edge.ingest.signal_file import read_signal_file
from fedgame_edge.ingest.tabular.read_options import AmbiguousError, ReadOptions

FIXED, REGION = "Etc/GMT+5", "America/New_York"
WINTER, SPRING, SUMMER, AUTUMN = (1, 14), (3, 7), (7, 14), (10, 31)


def make_times(zone, day):
    """Return 72 consecutive hours from a midnight in `zone`."""
    first = datetime(2026, *day, tzinfo=ZoneInfo(zone)).astimezone(UTC)
    return [(first + timedelta(hours=hour)).astimezone(ZoneInfo(zone)) for hour in range(72)]


def make_csv(header, cells):
    return "\n".join([header, *(f"{cell},{index}.5" for index, cell in enumerate(cells))])


def make_periods(times):
    days = groupby(times, datetime.date)
    return [f"{day},{number}" for day, hours in days for number, _ in enumerate(hours, 1)]


def make_pairs(times):
    return [[f"{time:%F %R}", index + 0.5] for index, time in enumerate(times)]


LAYOUTS = {
    "header": lambda times: make_csv("Time (EST),Price", (f"{time:%F %R}" for time in times)),
    "cell": lambda times: make_csv("Time,Price", (f"{time:%F %R} EST" for time in times)),
    "column": lambda times: make_csv("Time,Time zone,Price", (f"{time:%F %R},EST" for time in times)),
    "preamble": lambda times: make_csv("Times are Eastern Standard Time\nDate,Hour Ending,Price", make_periods(times)),
    "json": lambda times: json.dumps({"timezone": "EST", "data": make_pairs(times)}),
}


def assert_times(text, timezone, times):
    signal = read_signal_file(text.encode(), "price", ReadOptions(timezone)).signal
    assert (signal.start_s, signal.values.tolist()) == (times[0].timestamp(), [index + 0.5 for index in range(72)])


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("day", [WINTER, SPRING, AUTUMN])
@pytest.mark.parametrize(("zone", "other_zone"), [(FIXED, REGION), (REGION, FIXED)])
def test_rows_in_winter_or_over_a_transition_are_read_in_their_own_zone(layout, day, zone, other_zone):
    times = make_times(zone, day)
    is_ambiguous = (day, zone) == (AUTUMN, FIXED)
    for site_zone in (zone,) if is_ambiguous else (None, other_zone):
        assert_times(LAYOUTS[layout](times), site_zone, times)


def test_local_times_that_drop_the_repeated_hour_are_not_read_as_a_fixed_offset():
    times = make_times(REGION, AUTUMN)
    text = LAYOUTS["header"]([time for time in times if not time.fold])
    assert read_signal_file(text.encode(), "price", ReadOptions(REGION)).signal.start_s == times[0].timestamp()
    with pytest.raises(AmbiguousError):
        read_signal_file(text.encode(), "price", ReadOptions("America/Chicago"))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_summer_rows_have_a_choice_for_each_interpretation(layout):
    text = LAYOUTS[layout](make_times(FIXED, SUMMER))
    with pytest.raises(AmbiguousError) as error:
        read_signal_file(text.encode(), "price", ReadOptions("America/Chicago"))
    assert [choice.to_arguments() for choice in error.value.choices] == [["--timezone", FIXED], ["--timezone", REGION]]
    for zone in (FIXED, REGION, "America/Panama", "America/Toronto"):
        assert_times(text, zone, make_times(zone, SUMMER))


@pytest.mark.parametrize(
    ("name", "zone", "site_zone"),
    [
        ("EDT/EST", REGION, None),
        ("Eastern Time", REGION, None),
        ("WET/WEST", "Europe/Lisbon", None),
        ("Central European Summer Time", "Europe/Berlin", None),
        ("Australian Eastern Standard Time", "Australia/Brisbane", None),
        ("CST", "Asia/Shanghai", "Asia/Shanghai"),
    ],
)
def test_other_names_are_unambiguous_in_summer(name, zone, site_zone):
    times = make_times(zone, SUMMER)
    assert_times(make_csv(f"Time ({name}),Price", (f"{time:%F %R}" for time in times)), site_zone, times)


def test_empty_row_for_the_skipped_hour_does_not_imply_a_fixed_offset():
    times = make_times(REGION, SPRING)
    assert_times(LAYOUTS["header"](times).replace("\n2026-03-08 03", "\n2026-03-08 02:00,\n2026-03-08 03"), None, times)


def test_sessions_are_ambiguous_unless_they_also_use_the_daylight_time_name(tmp_path):
    path = tmp_path / "sessions.csv"
    text = "Start,Time zone,Duration,kWh\n2026-01-14 10:00,EST,1:30:00,5\n2026-07-14 10:00,{},2:00:00,7"
    path.write_text(text.format("EST"))
    with pytest.raises(AmbiguousError):
        read_meter_file(path, ReadOptions("UTC"))
    path.write_text(text.format("EDT"))
    starts_s = read_meter_file(path, ReadOptions("UTC")).stations["site"].start_s
    assert (starts_s % 86_400 / 3600).tolist() == [15, 14]
