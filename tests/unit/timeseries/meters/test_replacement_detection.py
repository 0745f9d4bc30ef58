"""The load of a replaced meter counts once."""

import pytest

from fedgame_edge import Station
from tests.support.meters import (
    DAY_KWH,
    list_warning_codes,
    make_time,
    read_energy_kwh,
    record_days,
)


@pytest.fixture
def station(tmp_path):
    with Station(tmp_path / "state", timezone="UTC") as station:
        yield station


@pytest.mark.parametrize("gap_h", [26, 5 * 24, 10 * 24, 20 * 24])
@pytest.mark.parametrize(("old_count", "new_count"), [(1, 1), (1, 3), (3, 1)])
def test_replaced_meter_counts_once_after_any_gap(station, gap_h, old_count, new_count):
    first_day = 3 + gap_h / 24
    for index in range(old_count):
        record_days(station, f"old {index}", 0, 3, 1 / old_count)
    for index in range(new_count):
        record_days(station, f"new {index}", first_day, first_day + 2, 1 / new_count)
    assert read_energy_kwh(station, make_time(3), make_time(first_day + 2)) == pytest.approx(2 * DAY_KWH)
    assert not list_warning_codes(station, make_time(first_day + 2))


def test_meter_is_estimated_until_its_replacement_starts_and_may_be_replaced_again(station):
    record_days(station, "other", 0, 12, 0.1)
    for meter, first_day in (("first", 0), ("second", 5), ("third", 10)):
        record_days(station, meter, first_day, first_day + 2)
    assert read_energy_kwh(station, make_time(0), make_time(12)) == pytest.approx(12 * 1.1 * DAY_KWH, rel=0.001)
    assert not list_warning_codes(station, make_time(12))


@pytest.mark.parametrize(
    ("factor", "expected_days", "codes"), [(1.02, 2.04, []), (0.7, 3.4, [("silent_meter", "old")])]
)
def test_meter_that_duplicates_another_before_that_stops_replaces_it(station, factor, expected_days, codes):
    record_days(station, "old", 0, 4)
    record_days(station, "new", 3, 6, factor)
    assert read_energy_kwh(station, make_time(4), make_time(6)) == pytest.approx(expected_days * DAY_KWH, rel=1e-4)
    assert list_warning_codes(station, make_time(6)) == codes


def test_one_new_meter_replaces_only_one_of_two_equal_meters(station):
    record_days(station, "north", 0, 3)
    record_days(station, "south", 0, 3)
    record_days(station, "new", 5, 7)
    assert read_energy_kwh(station, make_time(5), make_time(7)) == pytest.approx(4 * DAY_KWH)
    assert [code for code, _ in list_warning_codes(station, make_time(7))] == ["silent_meter"]
