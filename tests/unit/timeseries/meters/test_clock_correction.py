"""The stored energy is correct despite a wrong gateway clock."""

import time

import numpy as np
import pytest

from fedgame_edge import Station
from fedgame_edge.storage.write_ahead_log import WriteAheadLog
from tests.support.meters import (
    DAY_KWH,
    get_site_kw,
    get_site_register_kwh,
    list_warning_codes,
    make_time,
    read_energy_kwh,
    record_days,
)


@pytest.fixture
def station(tmp_path):
    with Station(tmp_path / "state", timezone="UTC") as station:
        yield station


@pytest.fixture
def set_clock(monkeypatch):
    return lambda timestamp: monkeypatch.setattr(time, "time", timestamp.timestamp)


def record_by_gateway_clock(directory, set_clock, end_day, get_error_days, kind="power", restart_minutes=720):
    """Record the 40 kW site, dated by a clock that is ahead by `get_error_days(minute)`."""
    for first_minute in range(0, end_day * 1440, restart_minutes):
        with Station(directory) as station:
            for minute in range(first_minute, first_minute + restart_minutes, 15):
                set_clock(make_time(get_error_days(minute), minutes=minute))
                station.record(get_site_kw(minute)) if kind == "power" else station.record_energy(
                    get_site_register_kwh(minute)
                )
    set_clock(make_time(end_day))


@pytest.mark.parametrize("kind", ["power", "register"])
@pytest.mark.parametrize(
    ("first_day", "end_day", "error_days"), [(0, 2, 1), (0, 2, 0.25), (0, 1.75, 400), (1, 2.25, 30), (1.25, 2, -3)]
)
def test_readings_follow_a_correction_of_the_gateway_clock(
    station, tmp_path, set_clock, kind, first_day, end_day, error_days
):
    def get_error_days(minute):
        return error_days * (first_day <= minute / 1440 < end_day)

    record_by_gateway_clock(tmp_path / "state", set_clock, 4, get_error_days, kind)
    expected_kw = [get_site_kw(minute) for minute in range(0, 4 * 1440 - 15, 15)]
    np.testing.assert_allclose(
        np.array(station.load_kw(make_time(0), make_time(4, minutes=-15)), float), expected_kw, rtol=1e-4
    )
    (entry,) = station.history()
    assert (entry.start, entry.end) == (make_time(0), make_time(4, minutes=-15)) and entry.kwh == pytest.approx(
        4 * DAY_KWH, abs=1
    )
    assert list_warning_codes(station, make_time(end_day + 0.5)) == [("wrong_clock", "site")]


def test_boot_at_the_last_saved_time_does_not_move_earlier_load(station, tmp_path, set_clock):
    for first_minute, end_minute, error_minutes in ((0, 1440, 0), (1740, 1750, -350), (1750, 2880, 0)):
        with Station(tmp_path / "state") as gateway:
            for minute in range(first_minute, end_minute, 5):
                set_clock(make_time(minutes=minute + error_minutes))
                gateway.record(get_site_kw(minute))
    assert station.load_kw(make_time(0), make_time(1), 5) == [get_site_kw(minute) for minute in range(0, 1440, 5)]


def test_clock_correction_is_applied_once_after_a_crash_in_a_checkpoint(station, set_clock):
    for minute in range(0, 2 * 1440, 15):
        set_clock(make_time(minute < 1440, minutes=minute))
        station.record(get_site_kw(minute))
    station.flush()
    log_path = station._state.load.write_ahead_log.path
    batch = WriteAheadLog(log_path).read_contents().batch
    station._state.load.checkpoint_log()
    WriteAheadLog(log_path).append_batch(batch)
    set_clock(make_time(2))
    assert station.load_kw(make_time(-1), make_time(3), 1440) == pytest.approx([None, DAY_KWH / 24, DAY_KWH / 24, None])


@pytest.mark.parametrize("by_gateway", [True, False])
def test_retired_meter_is_not_imputed_despite_a_reading_dated_a_year_ahead(station, set_clock, by_gateway):
    for minute in range(0, 3 * 1440, 15):
        timestamp = make_time(365 * (minute == 1500), minutes=minute)
        set_clock(timestamp if by_gateway else make_time(800))
        station.record(get_site_kw(minute), timestamp, meter="old")
        if minute == 1500:
            station.flush()
            station._state.load.checkpoint_log()
    set_clock(make_time(6))
    record_days(station, "other", 0, 6, 0.5)
    station.retire_meter(station.history()[0].id)
    assert read_energy_kwh(station, make_time(3), make_time(6)) == pytest.approx(1.5 * DAY_KWH)
