"""High values are accepted if evidence confirms them, and rejected otherwise."""

import numpy as np
import pytest

from fedgame_edge import Station, read_load
from tests.support.live_fleet import wait_until
from tests.support.meters import (
    list_warning_codes,
    list_warnings_at,
    make_time,
    read_slots_kw,
    record_days,
)


@pytest.fixture
def station(tmp_path):
    with Station(tmp_path / "state", timezone="UTC") as station:
        yield station


def make_quarter_hours_kw(day_count, session_days, session_kw=150, session_length=2, session_hours=(10, 18)):
    """Return an 11 kW site, with sessions of `session_length` readings on `session_days`."""
    power_kw = np.zeros((day_count, 96))
    power_kw[:, 28:80] = 11
    for hour in session_hours:
        power_kw[list(session_days), 4 * hour : 4 * hour + session_length] = session_kw
    return power_kw.ravel()


def store_quarter_hours(station, directory, power_kw, method):
    register_kwh = 5000 + np.append(0, np.cumsum(power_kw)) / 4
    if method.startswith("imported"):
        header, values = ("power (kW)", power_kw) if "power" in method else ("meter reading (kWh)", register_kwh)
        rows = [f"{make_time(minutes=15 * index).isoformat()},{value}" for index, value in enumerate(values)]
        (directory / "load.csv").write_text("\n".join([f"time,{header}", *rows, ""]))
        station.import_load(read_load(directory / "load.csv"))
        return
    for index, kwh in enumerate(register_kwh):
        if "register" in method:
            station.record_energy(kwh, make_time(minutes=15 * index))
        if "power" in method and index < len(power_kw):
            station.record(power_kw[index], make_time(minutes=15 * index))
        if index % 41 == 0:
            station.flush()
            station._state.load.checkpoint_log()


@pytest.mark.parametrize("method", ["power", "register", "power and register", "imported power", "imported register"])
@pytest.mark.parametrize(("session_kw", "session_length"), [(150, 2), (350, 1), (600, 2)])
def test_recurring_short_sessions_on_a_new_fast_charger_are_kept(station, tmp_path, method, session_kw, session_length):
    power_kw = make_quarter_hours_kw(6, range(2, 6), session_kw, session_length)
    store_quarter_hours(station, tmp_path, power_kw, method)
    np.testing.assert_allclose(station.load_kw(make_time(0), make_time(6)), power_kw, atol=1e-3)
    assert not list_warning_codes(station, make_time(6))


@pytest.mark.parametrize("method", ["register", "power and register", "imported register"])
def test_register_confirms_a_single_session(station, tmp_path, method):
    power_kw = make_quarter_hours_kw(3, [2], session_hours=[10])
    store_quarter_hours(station, tmp_path, power_kw, method)
    np.testing.assert_allclose(station.load_kw(make_time(0), make_time(3)), power_kw, atol=1e-3)
    assert not list_warning_codes(station, make_time(3))


@pytest.mark.parametrize("method", ["power", "imported power"])
@pytest.mark.parametrize(("spike_kw", "spike_days"), [(150, [2]), (4000, range(1, 5)), (999.9, range(1, 5))])
def test_spikes_of_one_day_and_impossible_values_are_rejected(station, tmp_path, method, spike_kw, spike_days):
    store_quarter_hours(station, tmp_path, make_quarter_hours_kw(5, spike_days, spike_kw, 1, (9, 12, 15)), method)
    assert np.nanmax(read_slots_kw(station, make_time(0), make_time(5))) == pytest.approx(11)
    assert len(list_warning_codes(station, make_time(5))) == 1


def test_followed_log_equals_its_import(station, tmp_path):
    power_kw = make_quarter_hours_kw(6, range(2, 6))
    with Station(tmp_path / "imported") as imported:
        store_quarter_hours(imported, tmp_path, power_kw, "imported power")
        expected_kw = imported.load_kw(make_time(0), make_time(6))
    station.configure(sources=[f"file:{tmp_path / 'load.csv'}"])
    station.start()
    wait_until(lambda: station.load_kw(make_time(6, minutes=-15), make_time(6)) != [None])
    assert station.load_kw(make_time(0), make_time(6)) == pytest.approx(expected_kw)


def test_closed_site_is_advised_to_keep_its_zeros(station):
    record_days(station, "site", 0, 7)
    record_days(station, "site", 7, 28, 0)
    (warning,) = list_warnings_at(station, make_time(28))
    assert "the zeros are correct: keep them" in warning.remedy and "erase" not in warning.remedy
