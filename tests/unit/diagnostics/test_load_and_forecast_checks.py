"""Two meters that report the same varying load raise a warning."""

import re
from datetime import UTC, datetime, timedelta

import numpy as np
import pytest

from fedgame_edge import Station

START = datetime(2026, 3, 2, tzinfo=UTC)
STEP = timedelta(minutes=15)
VARYING_KW = np.random.default_rng(0).uniform(3, 30, 120)
SWITCHED_KW = np.tile(np.repeat([0.0, 11.0], 20), 3)


def record_meters(station, **meters_kw):
    for meter, values_kw in meters_kw.items():
        for index, power_kw in enumerate(values_kw):
            station.record(float(power_kw), START + index * STEP, meter=meter)
    station.flush()


def get_duplicate_warnings(station):
    return [each for each in station.forecast(START + 120 * STEP).warnings if each.code == "duplicate_meter"]


def test_warning_names_both_meters_and_its_remedy_counts_the_load_once(tmp_path):
    with Station(tmp_path, timezone="UTC") as station:
        record_meters(station, inlet=VARYING_KW, copy=VARYING_KW.round(3), other=VARYING_KW[::-1])
        (warning,) = get_duplicate_warnings(station)
        assert "inlet" in str(warning) and "copy" in str(warning)
        station.drop_history(int(re.findall(r"history drop (\d+)", warning.remedy)[1]))
        assert not get_duplicate_warnings(station)
        load_kw = station.load_kw(START, START + 96 * STEP, 15)
        assert load_kw == pytest.approx((VARYING_KW + VARYING_KW[::-1])[:96], abs=0.01)


@pytest.mark.parametrize(
    ("first_kw", "second_kw"),
    [(np.full(120, 11.0),) * 2, (SWITCHED_KW,) * 2, (VARYING_KW, 1.02 * VARYING_KW), (VARYING_KW, VARYING_KW[:48])],
    ids=["constant", "one timer", "similar", "half a day"],
)
def test_two_chargers_are_not_duplicates(tmp_path, first_kw, second_kw):
    with Station(tmp_path, timezone="UTC") as station:
        record_meters(station, first=first_kw, second=second_kw)
        assert not get_duplicate_warnings(station)
