"""Property tests: a known load is replayed through faulty meters, imports and undo operations in a random order."""

import time
from datetime import timedelta

import numpy as np
import pytest

from fedgame_edge import Station
from fedgame_edge.timeseries.resampling import ImportedLoad, Spans
from tests.support.meters import list_warnings_at, make_time, read_slots_kw

DAY_COUNT = 6
FIRST_LIVE_SLOT = 2 * 288  # earlier slots are imported
SLOT_COUNT = DAY_COUNT * 288
START_S = make_time().timestamp()
POWER_FAULTS = ("sentinel", "spike", "clock", "dropout", "stops")
REGISTER_FAULTS = ("zero", "spike", "replaced", "reset", "clock", "outage")
# Only these faults lose information. All others must leave the energy correct.
WARNING_BY_FAULT = {"sentinel": "implausible_reading", "stops": "silent_meter", "clock": "wrong_clock"}


def make_load_kw(rng, sign):
    """Return a small base load with two to five sessions a day."""
    kw = rng.uniform(1, 3, SLOT_COUNT)
    for day in range(DAY_COUNT):
        for _ in range(rng.integers(2, 6)):
            start = 288 * day + rng.integers(288)
            kw[start : start + rng.integers(6, 60)] += rng.choice([3.7, 7.4, 11, 22])
    return sign * kw


def make_power_readings(rng, kw, faults):
    """Return rows of true slot, reported slot and value. A NaN value is not recorded."""
    rows = np.stack([np.arange(SLOT_COUNT), np.arange(SLOT_COUNT), kw], 1)
    for fault in faults:
        first = rng.integers(FIRST_LIVE_SLOT + 300, SLOT_COUNT - 30)
        if fault == "sentinel":
            rows[first : first + rng.integers(1, 40), 2] = rng.choice([65_535, -32_768, 21_474.83647, 999_999])
        elif fault == "spike":
            rows[first, 2] = rng.uniform(500, 50_000)
        elif fault == "clock":
            rows[first : first + 12, 1] += rng.choice([-5, 10]) * 288
        else:
            rows[first : first + (3 if fault == "dropout" else SLOT_COUNT), 2] = np.nan
    return rows[FIRST_LIVE_SLOT:]


def make_register_readings(rng, kw, faults):
    slots = np.arange(SLOT_COUNT + 1)
    rows = np.stack([slots, slots, rng.uniform(2000, 90_000) + np.append(0, np.cumsum(kw)) / 12], 1)
    for fault in faults:
        first = rng.integers(FIRST_LIVE_SLOT + 20, SLOT_COUNT - 80)
        if fault == "zero":
            rows[first : first + rng.integers(1, 60), 2] = 0
        elif fault == "spike":
            rows[first, 2] += rng.uniform(100, 1e6)
        elif fault == "replaced":
            rows[first:, 2] += rng.uniform(100, 9000)
        elif fault == "reset":
            rows[first + 1 :, 2] -= np.nan_to_num(rows[first, 2])
        elif fault == "clock":
            rows[first : first + 12, 1] += rng.choice([-1, 10]) * 288
        else:
            rows[first : first + rng.integers(1, 60), 2] = np.nan
    return rows[FIRST_LIVE_SLOT:]


def make_import(kw, first_slot, **attributes):
    start_s = START_S + 300.0 * (first_slot + np.arange(len(kw)))
    return ImportedLoad([Spans(start_s, start_s + 300, kw / 12)], **attributes)


def apply_and_undo_change(rng, station):
    before_kw = read_slots_kw(station, make_time(-1), make_time(DAY_COUNT + 1))
    first = int(rng.integers(SLOT_COUNT - 100))
    change = rng.choice(["series", "sessions", "erase", "drop"])
    in_use = [entry.id for entry in station.history() if entry.state == "in use"]
    if change == "erase":
        station.drop_history(station.erase_history(make_time(minutes=5 * first), make_time(1, minutes=5 * first)))
    elif change == "drop" and in_use:
        station.drop_history(entry_id := int(rng.choice(in_use)))
        station.restore_history(entry_id)
    else:
        station.import_load(make_import(rng.uniform(0, 90, 400), first, are_sessions=change == "sessions"))
        station.drop_history(station.history()[-1].id)
    np.testing.assert_array_equal(read_slots_kw(station, make_time(-1), make_time(DAY_COUNT + 1)), before_kw)


def replay_random_events(state_directory, seed, max_fault_count):
    """Return the relative error of the stored energy, the final warnings, and the warnings for its faults."""
    rng = np.random.default_rng(seed)
    loads_kw = {"north": make_load_kw(rng, 1), "south": make_load_kw(rng, 1), "solar": make_load_kw(rng, -0.3)}
    total_kw = sum(loads_kw.values())
    events = []
    fault_warnings = set()
    for meter, kw in loads_kw.items():
        is_register = rng.random() < 0.5
        faults = rng.choice(
            REGISTER_FAULTS if is_register else POWER_FAULTS, rng.integers(max_fault_count + 1)
        ).tolist()
        fault_warnings |= {(WARNING_BY_FAULT[fault], meter) for fault in faults if fault in WARNING_BY_FAULT}
        rows = make_register_readings(rng, np.abs(kw), faults) if is_register else make_power_readings(rng, kw, faults)
        events += [
            (slot, "register" if is_register else "power", meter, reported_slot, value)
            for slot, reported_slot, value in rows
        ]
    for first, end in ((0, 400), (300, FIRST_LIVE_SLOT + 100), (0, 400)):
        events.append((rng.uniform(0, SLOT_COUNT), "import", first, end))
    events += [(rng.uniform(0, SLOT_COUNT), str(action)) for action in rng.choice(["undo", "restart", "flush"], 9)]

    station = Station(state_directory)
    for _, action, *details in sorted(events, key=lambda event: event[0]):
        if action in ("power", "register") and not np.isnan(details[2]):
            meter, reported_slot, value = details
            if action == "power":
                station.record(value, make_time(minutes=5 * reported_slot), meter=meter)
            else:
                station.record_energy(value, make_time(minutes=5 * reported_slot), meter=meter, export=meter == "solar")
        elif action == "import":
            station.import_load(make_import(total_kw[details[0] : details[1]], details[0]))
        elif action == "undo":
            apply_and_undo_change(rng, station)
        elif action == "flush":
            station.flush()
        elif action == "restart":
            station.close()
            station = Station(state_directory)
    with station:
        error = np.nansum(read_slots_kw(station, make_time(-9), make_time(DAY_COUNT))) / total_kw.sum() - 1
        warnings = {
            (each.code, each.meter) for each in list_warnings_at(station, make_time(DAY_COUNT) - timedelta(seconds=1))
        }
        return error, warnings, fault_warnings


@pytest.mark.parametrize("seed", range(12))
def test_energy_is_correct_or_has_a_warning_and_undo_restores_the_load(tmp_path, seed):
    error, warnings, fault_warnings = replay_random_events(tmp_path, seed, max_fault_count=3)
    assert abs(error) < 0.02 or warnings & fault_warnings
    assert abs(error) < 0.25  # the load of a stopped meter is imputed


@pytest.mark.parametrize("seed", range(100, 103))
def test_clean_load_is_exact_and_raises_no_warning(tmp_path, seed):
    error, warnings, _ = replay_random_events(tmp_path, seed, max_fault_count=0)
    assert abs(error) < 1e-5 and not warnings


def make_changing_site(rng):
    """Return the quarter-hourly load of a site that gains a fast charger, and its meter's name, or None in a gap."""
    old_days, gap_length, new_days = int(rng.integers(5, 9)), int(rng.integers(1, 961)), int(rng.integers(3, 6))
    length = 96 * (old_days + new_days) + gap_length
    power_kw = rng.uniform(0.5, 1.5, length)
    first_fast_day, fast_kw = rng.integers(1, 3), rng.uniform(100, 350)
    for day in range(length // 96):
        for start in 96 * day + rng.integers(96, size=rng.integers(1, 4)):
            power_kw[start : start + rng.integers(4, 20)] += rng.choice([3.7, 7.4, 11])
        for start in 96 * day + rng.choice(range(0, 96, 4), rng.integers(1, 4) * (day >= first_fast_day), False):
            power_kw[start : start + rng.integers(1, 3)] += fast_kw * rng.uniform(0.7, 1)
    return power_kw, ["old"] * (96 * old_days) + [None] * gap_length + ["new"] * (96 * new_days)


def make_clock_errors_s(rng, length):
    """Return the gateway clock's error at each reading: for up to two of the first four days it is wrong."""
    errors_s = np.zeros(length)
    first = int(rng.choice([0, rng.integers(8, 192)]))
    sign = 1 if first == 0 else rng.choice([1, -1])  # a clock that starts behind cannot be told from an outage
    errors_s[first : first + rng.integers(1, 192)] = sign * 3600 * rng.choice([2, 24, 24 * 9, 24 * 365])
    return errors_s


@pytest.mark.parametrize("seed", range(10))
def test_new_fast_charger_replaced_meter_and_wrong_gateway_clock_change_no_energy(tmp_path, monkeypatch, seed):
    rng = np.random.default_rng(seed)
    power_kw, meters = make_changing_site(rng)
    errors_s = make_clock_errors_s(rng, len(meters))
    register_kwh = {name: rng.uniform(2000, 90_000) + np.cumsum(power_kw) / 4 - power_kw / 4 for name in ("old", "new")}
    is_register = {name: rng.random() < 0.5 for name in register_kwh}
    now_s = START_S
    monkeypatch.setattr(time, "time", lambda: now_s)
    for indices in np.split(np.arange(len(meters)), np.sort(rng.integers(len(meters), size=12))):
        with Station(tmp_path) as station:
            for index in indices:
                now_s = START_S + 900 * index + errors_s[index]
                if (meter := meters[index]) and is_register[meter]:
                    station.record_energy(register_kwh[meter][index], meter=meter)
                elif meter:
                    station.record(power_kw[index], meter=meter)

    # A register's last reading has no successor, so that interval is not measured.
    is_measured = np.array([bool(meter) for meter in meters])
    is_measured[[meters.index(None) - 1, -1]] = not is_register["old"], not is_register["new"]
    now_s = START_S + 900 * len(meters)
    with Station(tmp_path) as station:
        end = make_time(minutes=15 * len(meters))
        stored_kw = np.array(station.load_kw(make_time(0), end), float)
        np.testing.assert_allclose(stored_kw[is_measured], power_kw[is_measured], rtol=1e-3)
        assert np.nansum(stored_kw[~is_measured]) == 0
        assert sum(entry.kwh for entry in station.history()) == pytest.approx(power_kw[is_measured].sum() / 4, rel=1e-3)
        assert not list_warnings_at(station, end)


@pytest.mark.parametrize("silent_min", [3, 6, 8, 12, 40])
def test_latest_power_keeps_a_meter_that_has_just_fallen_silent_as_an_estimate(tmp_path, silent_min):
    with Station(tmp_path) as station:
        for minute in range(2 * 1440 + silent_min + 1):
            station.record(10, make_time(minutes=minute), meter="a")
            if minute <= 2 * 1440:
                station.record(30, make_time(minutes=minute), meter="b")
        latest = station._state.load.get_current_load(make_time(days=2, minutes=silent_min).timestamp())
    assert (latest.power_kw, latest.estimated_kw) == pytest.approx((40, 30 if silent_min > 5 else None))
