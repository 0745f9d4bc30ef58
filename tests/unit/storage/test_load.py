from datetime import UTC, datetime

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fedgame_edge import Station
from fedgame_edge.timeseries.calendar import Calendar, find_zone
from fedgame_edge.timeseries.load_series import DAY_S, LoadSeries
from fedgame_edge.timeseries.meters import registers
from fedgame_edge.timeseries.resampling import Slots, Spans
from tests.support.restart import restart_station

START_S = 19_700 * DAY_S
NAN = np.nan


@pytest.fixture
def station(tmp_path):
    with Station(tmp_path) as station:
        yield station


def to_datetime(time_s):
    return datetime.fromtimestamp(START_S + time_s, UTC)


def record_readings(station, meter, times_s, kw):
    for time_s in times_s:
        station.record(kw, to_datetime(time_s), meter=meter)
    restart_station(station)


def read_quarter_hours_kw(station, count):
    return np.array(station.load_kw(to_datetime(0), to_datetime(900 * count)), float)


@given(
    st.lists(st.tuples(st.floats(0, 80_000), st.floats(1, 6000), st.floats(-100, 100)), min_size=1),
    st.sampled_from([300, 3600]),
)
def test_resampling_conserves_energy(rows, slot_s):
    start_s, length_s, kwh = np.array(rows).T
    slots = Slots.from_spans(Spans(start_s, start_s + length_s, kwh), 0, DAY_S, slot_s)
    assert slots.kwh.sum() == pytest.approx(kwh.sum(), abs=1e-4)


def test_coarse_import_is_upsampled_and_a_gap_stays_unknown(station):
    station.import_load(LoadSeries(START_S, 3600, np.array([4, NAN, 8], np.float32)))
    np.testing.assert_allclose(read_quarter_hours_kw(station, 13), [4] * 4 + [NAN] * 4 + [8] * 4 + [NAN])


def test_importing_twice_counts_once(station):
    for kw in (4, 6, 6):
        station.import_load(LoadSeries(START_S, 900, np.full(2, kw, np.float32)))
    np.testing.assert_allclose(read_quarter_hours_kw(station, 2), [6, 6])


def test_silent_meter_is_a_gap_and_late_readings_fill_it(station):
    record_readings(station, "a", [*range(0, 900, 60), *range(2700, 3600, 60)], 7)
    np.testing.assert_allclose(read_quarter_hours_kw(station, 4), [7, NAN, NAN, 7])
    record_readings(station, "a", range(900, 2700, 60), 0)
    np.testing.assert_allclose(read_quarter_hours_kw(station, 4), [7, 0, 0, 7])


@settings(max_examples=15)
@given(st.permutations(range(40)), st.integers(1, 9))
def test_readings_give_the_same_load_in_any_order(tmp_path_factory, order, batch_size):
    station = Station(tmp_path_factory.mktemp("order"))
    for start in range(0, 40, batch_size):
        for index in order[start : start + batch_size]:
            station.record_energy(index * index / 100, to_datetime(90 * index))
        restart_station(station)
    np.testing.assert_allclose(read_quarter_hours_kw(station, 3), [4, 12, 20], rtol=1e-5)


def test_live_readings_override_imported_load(station):
    station.import_load(LoadSeries(START_S, 900, np.full(2, 5, np.float32)))
    record_readings(station, "a", range(900, 1800, 300), 9)
    np.testing.assert_allclose(read_quarter_hours_kw(station, 2), [5, 9])


@pytest.mark.parametrize(
    ("register_kwh", "total_kwh"),
    [
        ([100, 101, 0, 103, 104], 4),  # a dip
        ([100, 101, 0, 0, 104], 4),
        ([100, 101, 0.5, 1.5, 2.5], 3.5),  # a reset
        ([0, 1, 2, 0, 1, 2, 3], 5),  # a counter for each session
        ([100, 101, 900, 103, 104], 4),  # a spike
        ([900, 901, 500, 501], 3),  # another meter
        ([100, 101, 100.999, 102], 2),  # rounding
    ],
)
def test_register_faults_neither_add_nor_lose_energy(register_kwh, total_kwh):
    spans = registers.compute_register_spans(np.arange(len(register_kwh)) * 300.0, np.array(register_kwh, float))
    assert spans.kwh.sum() == pytest.approx(total_kwh, abs=0.01)


@pytest.mark.parametrize("zone", ["Europe/London", "Australia/Lord_Howe", "asia/kolkata"])
def test_offsets_match_the_zone_at_every_hour(zone):
    calendar, times_s = Calendar(find_zone(zone)), START_S + np.arange(0, 400 * DAY_S, 3600)
    assert calendar.get_offsets_s(times_s).tolist() == [calendar.get_offset_s(time_s) for time_s in times_s.tolist()]
