"""The load and warnings that result from faulty live meters."""

import time
from datetime import UTC, datetime, timedelta

import numpy as np
import pytest

from fedgame_edge import Station
from fedgame_edge.timeseries.load_series import LoadSeries
from fedgame_edge.timeseries.meters.readings import Reading, ReadingKind, SourceTag
from tests.support.meters import (
    DAY_KWH,
    get_site_kw,
    get_site_register_kwh,
    list_warning_codes,
    list_warnings_at,
    make_time,
    read_energy_kwh,
    read_real_fleet,
    read_slots_kw,
    replay_hourly_load,
)
from tests.support.restart import restart_station


@pytest.fixture
def station(tmp_path):
    with Station(tmp_path, timezone="UTC") as station:
        yield station


def make_minute_range(days, step=5, first_day=0):
    return range(round(first_day * 1440), round(days * 1440), step)


def record_power(station, minutes, kw=get_site_kw, meter="site"):
    for minute in minutes:
        station.record(kw(minute), make_time(minutes=minute), meter=meter)


REGISTER_FAULTS = {
    "reads 0 six times": lambda minute, kwh: 0 if 2040 <= minute < 2046 else kwh,
    "reads 0 for five hours": lambda minute, kwh: 0 if 2040 <= minute < 2340 else kwh,
    "is replaced by a higher one": lambda minute, kwh: kwh + 5000 * (minute >= 2040),
    "is replaced by a slightly higher one, at night": lambda minute, kwh: kwh + 30 * (minute >= 1500),
    "is replaced by a lower one": lambda minute, kwh: kwh - 5000 * (minute >= 2040),
    "is reset": lambda minute, kwh: kwh - get_site_register_kwh(2040) * (minute > 2040),
    "spikes": lambda minute, kwh: kwh * 10 if minute == 2040 else kwh,
    "reports a sentinel for an hour": lambda minute, kwh: 4_294_967.295 if 2040 <= minute < 2100 else kwh,
    "updates every 15 minutes": lambda minute, kwh: get_site_register_kwh(minute // 15 * 15),
    "counts whole kWh": lambda minute, kwh: int(kwh),
}


@pytest.mark.parametrize("restart_every", [173, 10**6], ids=["live", "batch"])
@pytest.mark.parametrize("fault", REGISTER_FAULTS)
def test_register_faults_do_not_change_the_energy(station, fault, restart_every):
    for minute in range(2 * 1440 + 30):
        station.record_energy(REGISTER_FAULTS[fault](minute, get_site_register_kwh(minute)), make_time(minutes=minute))
        if minute % restart_every == 0:
            restart_station(station)
    assert read_energy_kwh(station, make_time(1), make_time(2)) == pytest.approx(DAY_KWH, abs=1)
    assert np.max(station.load_kw(make_time(1), make_time(2))) < 45


@pytest.mark.parametrize("error_days", [10, -5])
@pytest.mark.parametrize("kind", ["power", "register", "register, stored within the hour"])
def test_clock_that_jumps_for_an_hour_changes_no_energy(station, error_days, kind):
    for minute in range(0, 30 * 1440 + 1, 10):
        is_clock_wrong = 0 <= minute - (12 * 1440 + 990) < 60
        timestamp = make_time(error_days * is_clock_wrong, minutes=minute)
        if kind == "power":
            station.record(get_site_kw(minute), timestamp)
        else:
            station.record_energy(get_site_register_kwh(minute), timestamp)
        if is_clock_wrong and "stored" in kind:
            restart_station(station)
    assert read_energy_kwh(station, make_time(-9), make_time(30)) == pytest.approx(11_700, abs=1)
    if "stored" not in kind:
        assert list_warning_codes(station, make_time(13)) == [("wrong_clock", "site")]


def test_readings_dated_in_the_future_are_skipped_and_counted(station):
    now = datetime.now(UTC)
    station.record(5, now)
    station.record(5, now + timedelta(days=3650))
    assert station.history()[0].skipped == {"dated in the future": 1}
    assert station.history()[0].end <= now and list_warning_codes(station, now) == [("wrong_clock", "site")]


def test_slow_clock_is_corrected_and_backlog_keeps_its_times(station):
    def send_reading(meter, minute, received_minute):
        reading = Reading(meter, ReadingKind.POWER_KW, make_time(minutes=minute).timestamp(), 6)
        station._recorder.record_reading(reading._replace(received_s=make_time(minutes=received_minute).timestamp()))

    for minute in range(60):
        send_reading("backlog", 60 + minute, 600)
        send_reading("slow", 600 + minute - 300, 600 + minute)
    assert (
        station.load_kw(make_time(hours=1), make_time(hours=2), 60)
        == [6]
        == station.load_kw(make_time(hours=10), make_time(hours=11), 60)
    )
    (warning,) = [each for each in list_warnings_at(station, make_time(hours=11)) if each.code == "wrong_clock"]
    assert warning.meter == "slow" and "5 hours behind" in warning.cause


@pytest.mark.parametrize(
    ("kw", "repeat_count"), [(65_535, 1), (65_535, 50), (65.535, 5), (-32_768, 5), (500, 1), (190, 2)]
)
def test_sentinels_and_spikes_are_rejected_with_a_warning(station, kw, repeat_count):
    record_power(
        station,
        make_minute_range(2, 1),
        lambda minute: kw if 0 <= minute - 2040 < repeat_count else get_site_kw(minute),
    )
    assert np.nanmax(np.abs(read_slots_kw(station, make_time(0), make_time(2)))) == 40
    assert list_warning_codes(station, make_time(2)) == [("implausible_reading", "site")]


def test_first_fast_charger_counts_from_its_start_once_three_readings_agree(station):
    record_power(station, make_minute_range(1.5))
    for index in range(3):
        station.record(190 + index, make_time(1.5, minutes=5 * index))
        restart_station(station)
        assert (np.nanmax(read_slots_kw(station, make_time(1), make_time(2))) > 40) == (index == 2)
    assert station.load_kw(make_time(1.5), make_time(1.5, minutes=15), 5) == [190, 191, 192]
    assert not list_warning_codes(station, make_time(1.5, minutes=15))


def test_declared_limit_bounds_accepted_values(station):
    for minute, kw in enumerate([3, 3, 3, 300, 3, 3, 400, 3]):
        station.record(kw, make_time(minutes=5 * minute), limit_kw=320)
    assert station.load_kw(make_time(0), make_time(minutes=40), 5) == [3, 3, 3, 300, 3, 3, 3, 3]


def test_solar_and_export_registers_are_negative(station):
    for minute in range(0, 61, 5):
        station.record(50, make_time(minutes=minute), meter="chargers")
        station.record(-30, make_time(minutes=minute), meter="solar")
        station.record_energy(100 + min(minute, 30) / 10, make_time(1, minutes=minute), meter="grid")
        station.record_energy(700 + max(minute - 30, 0) / 5, make_time(1, minutes=minute), meter="grid", export=True)
        station.record_energy(900 - minute / 6, make_time(2, minutes=minute), meter="net")
    assert station.load_kw(make_time(0), make_time(hours=1), 60) == [20]
    assert station.load_kw(make_time(1), make_time(1, 1), 30) == pytest.approx([6, -12])
    assert station.load_kw(make_time(2), make_time(2, 1), 60) == pytest.approx([-10])


@pytest.mark.parametrize("kind", ["power", "register"])
@pytest.mark.parametrize("has_site_meter", [True, False], ids=["with site meter", "only meter"])
def test_intermittent_charger_is_idle_between_sessions(station, kind, has_site_meter):
    for day in range(5):
        if has_site_meter:
            record_power(station, make_minute_range(day + 1, first_day=day))
        for minute in range(120 + (kind == "register")):
            timestamp = make_time(day, 18, 2 + minute)
            if kind == "power":
                station.record(11, timestamp, meter="charger")
            else:
                station.record_energy(22 * day + 11 * minute / 60, timestamp, meter="charger")
        restart_station(station)
    first_day = 0 if has_site_meter else 3
    assert read_slots_kw(station, make_time(first_day), make_time(5)).sum() / 12 / (5 - first_day) == pytest.approx(
        390 * has_site_meter + 22, abs=0.2
    )
    assert not list_warning_codes(station, make_time(5)) and not station.forecast(make_time(5)).stale


@pytest.mark.parametrize("hours", [20, 48])
def test_failed_meter_is_reported_imputed_and_excluded_from_training(station, hours):
    end = make_time(8, hours)
    record_power(station, make_minute_range(8), meter="large")
    record_power(station, make_minute_range(8 + hours / 24), lambda minute: 4 + minute % 2, "small")
    true_kw = [get_site_kw(minute) + 4 + minute % 2 for minute in make_minute_range(8 + hours / 24, first_day=8)]
    np.testing.assert_allclose(read_slots_kw(station, make_time(8), end), true_kw)
    assert list_warning_codes(station, end) == [("silent_meter", "large")]
    learners = station._components.learners
    assert learners.read_training_history(learners.load_learner(), end.timestamp()).end_s == make_time(8).timestamp()

    station.retire_meter(station.history()[0].id)
    assert read_slots_kw(station, make_time(8), end).max() == 5 and not list_warning_codes(station, end)


def test_renamed_meter_counts_once(station):
    record_power(station, make_minute_range(2), meter="old")
    record_power(station, make_minute_range(4, first_day=2), meter="new")
    assert read_energy_kwh(station, make_time(0), make_time(4)) == pytest.approx(
        4 * DAY_KWH
    ) and not list_warning_codes(station, make_time(4))


def test_new_charger_does_not_hide_that_the_sites_meter_has_failed(station):
    record_power(station, make_minute_range(2))
    record_power(station, make_minute_range(3, first_day=2), lambda minute: minute % 2, "charger")
    assert read_energy_kwh(station, make_time(2), make_time(3)) == pytest.approx(DAY_KWH + 12)
    assert list_warning_codes(station, make_time(3)) == [("silent_meter", "site")]


def make_faulty_load(day, faulty_kw):
    return lambda minute: faulty_kw(minute) if minute >= day * 1440 else get_site_kw(minute)


@pytest.mark.parametrize("imported", [False, True], ids=["live", "imported"])
@pytest.mark.parametrize(
    ("kw", "days", "code"),
    [
        (make_faulty_load(7, lambda _: 17.3), 10, "stuck_meter"),
        (make_faulty_load(7, lambda _: 17.3), 9, None),
        (make_faulty_load(7, lambda _: 0), 17, "stuck_meter"),
        (make_faulty_load(7, lambda _: 0), 13, None),
        (lambda minute: 1000 * get_site_kw(minute), 2, "wrong_unit"),
        (lambda minute: 7400 * (get_site_kw(minute) > 2), 2, "wrong_unit"),
        (lambda minute: get_site_kw(minute) / 1000, 4, "wrong_unit"),
        (make_faulty_load(7, lambda minute: 1000 * get_site_kw(minute)), 8, "wrong_unit"),
        (
            make_faulty_load(7, lambda minute: 65_535 if minute % 1440 == 600 else get_site_kw(minute)),
            8,
            "implausible_reading",
        ),
        (get_site_kw, 20, None),
    ],
)
def test_live_and_imported_load_raise_the_same_warnings(station, imported, kw, days, code):
    if imported:
        station.import_load(
            LoadSeries(int(make_time().timestamp()), 900, np.array([*map(kw, make_minute_range(days, 15))], "f4"))
        )
    else:
        record_power(station, make_minute_range(days, 15), kw)
    warnings = list_warnings_at(station, make_time(days + 400 * imported))
    assert [each.code for each in warnings] == ([code] if code else [])
    assert all(each.meter and each.cause and each.remedy for each in warnings)


def test_no_load_and_short_history_raise_warnings(station):
    assert [each.code for each in station.status().warnings] == ["no_load"]
    for days, expected in ((13, ["short_history"]), (14, [])):
        station.import_load(
            LoadSeries(
                int(make_time().timestamp()), 3600, np.array([*map(get_site_kw, make_minute_range(days, 60))], "f4")
            )
        )
        assert [each.code for each in station.status().warnings] == expected


def test_unreadable_source_warning_clears_after_a_reading(station, tmp_path):
    source = SourceTag("meter 1", "modbus://meter")
    station._recorder.report_problem(source, "it does not answer")
    station.flush()
    (warning,) = [each for each in Station(tmp_path).status().warnings if each.code == "unreadable_source"]
    assert str(warning).startswith("modbus://meter: It does not answer. Check") and not warning.depends_on_values
    station._recorder.record_reading(Reading("", ReadingKind.POWER_KW, time.time(), 1), source)
    assert not list_warning_codes(station, datetime.now(UTC))


@pytest.mark.parametrize(("factor", "shift_h"), [(1000, 0), (1, 5), (1, -5)], ids=["unit", "zone ahead", "zone behind"])
def test_corrected_options_supersede_only_that_sources_readings(station, factor, shift_h):
    def read_log(options, factor, shift_h):
        for minute in make_minute_range(2):
            reading = Reading(
                "", ReadingKind.POWER_KW, make_time(0, shift_h, minute).timestamp(), factor * get_site_kw(minute)
            )
            station._recorder.record_reading(reading, SourceTag("log", "meter.csv", options))
        restart_station(station)

    record_power(station, make_minute_range(2), lambda minute: minute % 2, "other")
    read_log("", factor, shift_h)
    wrong_kw = read_slots_kw(station, make_time(-1), make_time(3))
    read_log("corrected", 1, 0)
    assert read_energy_kwh(station, make_time(-1), make_time(3)) == pytest.approx(2 * DAY_KWH + 24)
    assert [entry.state for entry in station.history()] == ["in use", "replaced", "in use"]
    station.drop_history(station.history()[-1].id)
    np.testing.assert_array_equal(read_slots_kw(station, make_time(-1), make_time(3)), wrong_kw)


def test_meters_of_a_removed_source_are_retired(station):
    for minute in make_minute_range(2):
        station._recorder.record_reading(
            Reading("", ReadingKind.POWER_KW, make_time(minutes=minute).timestamp(), 9), SourceTag("a", "a")
        )
    record_power(station, make_minute_range(3))
    assert read_energy_kwh(station, make_time(2), make_time(3)) == pytest.approx(DAY_KWH + 9 * 24)
    station._recorder.set_sources([])
    assert read_energy_kwh(station, make_time(2), make_time(3)) == pytest.approx(DAY_KWH) and not list_warning_codes(
        station, make_time(3)
    )


def test_dropped_meter_gets_a_new_entry_and_can_be_restored(station):
    record_power(station, range(0, 60, 5), lambda _: 7000)
    station.drop_history(station.history()[0].id)
    record_power(station, range(60, 120, 5), lambda _: 7)
    assert station.load_kw(make_time(0), make_time(hours=2), 60) == [None, 7]
    station.restore_history(station.history()[0].id)
    assert station.load_kw(make_time(0), make_time(hours=2), 60) == [7000, 7]


def test_latest_power_ignores_later_readings(station):
    record_power(station, range(30), lambda minute: 50 if 12 <= minute < 20 else 0)
    record_power(station, range(30), lambda _: 2, "lights")
    for _ in ("pending", "stored"):
        latest_power = station._state.load.get_current_load(make_time(minutes=14.5).timestamp())
        assert (
            latest_power.power_kw == pytest.approx(52) and latest_power.power_at_s == make_time(minutes=14).timestamp()
        )
        assert (latest_power.kwh, latest_power.measured_s) == pytest.approx((50 * 2.5 / 60 + 2 * 4.5 / 60, 270))
        assert station._state.load.get_current_load(make_time(hours=1).timestamp()) is None
        restart_station(station)


@pytest.mark.parametrize(
    ("fleet", "index", "as_register"), [("boulder", 3, True), ("jpl", 0, False), ("shenzhen", 0, False)]
)
def test_real_station_loses_nothing_and_raises_no_warning(real_data, tmp_path, fleet, index, as_register):
    start, stations = read_real_fleet(fleet)
    result = replay_hourly_load(tmp_path, start, list(stations.values())[index][: 15 * 24], as_register)
    assert result.lost_hours == 0 and not any(result.codes_by_day)


@pytest.mark.parametrize("restart_every", [12, 10**6], ids=["live", "batch"])
@pytest.mark.parametrize(
    ("frozen_h", "jump_kwh", "lost_kwh"), [(7, 0, 0), (30, 0, 0), (7, 5000, 126)], ids=["7 h", "30 h", "replaced"]
)
def test_frozen_register_loses_no_energy(station, frozen_h, jump_kwh, lost_kwh, restart_every):
    thaw_step = 100 + 12 * frozen_h
    for step in range(2 * 288 + 6):
        reported_step = 100 if 100 < step < thaw_step else step
        station.record_energy(1000 + 1.5 * reported_step + jump_kwh * (step >= thaw_step), make_time(minutes=5 * step))
        if step % restart_every == 0:
            restart_station(station)
    assert read_energy_kwh(station, make_time(0), make_time(2)) == pytest.approx(864 - lost_kwh, abs=1.5)
    assert np.max(station.load_kw(make_time(0), make_time(2))) < 19


def count_measured_hours(station, start, end):
    measured = station._state.load.read_measured_load(int(start.timestamp()), int(end.timestamp()), 3600)
    return np.count_nonzero(~np.isnan(measured.kw))


@pytest.mark.parametrize("hours", [0.5, 10, 17])
def test_gap_of_a_new_meter_is_not_treated_as_idle(station, hours):
    record_power(station, make_minute_range(4), lambda minute: 4 + minute % 2, "small")
    record_power(station, make_minute_range(hours / 24), meter="large")
    assert list_warning_codes(station, make_time(2)) == [("silent_meter", "large")]
    assert count_measured_hours(station, make_time(1), make_time(2)) == 0

    record_power(station, make_minute_range(4, first_day=2), meter="large")
    assert not list_warning_codes(station, make_time(4))
    assert count_measured_hours(station, make_time(1), make_time(4)) == 48


def test_gap_of_a_new_charger_is_idle_after_its_next_session(station):
    record_power(station, make_minute_range(4))
    record_power(station, range(600, 720), lambda _: 11, "charger")
    assert read_energy_kwh(station, make_time(1), make_time(2)) == pytest.approx(DAY_KWH)
    record_power(station, range(3000, 3120), lambda _: 11, "charger")
    assert (
        not list_warning_codes(station, make_time(4))
        and count_measured_hours(station, make_time(0), make_time(4)) == 96
    )


@pytest.mark.parametrize("restart_every", [12, 10**6], ids=["live", "batch"])
def test_low_register_that_reads_zero_for_hours_adds_no_energy(station, restart_every):
    for step in range(288 + 1):
        station.record_energy(0 if 100 < step < 160 else 10 + step / 4, make_time(minutes=5 * step))
        if step % restart_every == 0:
            restart_station(station)
    assert station.load_kw(make_time(0), make_time(1), 60) == pytest.approx([3] * 24)


def test_nightly_register_reset_is_not_a_false_zero(station):
    for hour in range(4 * 24 + 1):
        station.record_energy([6, 7, 5, 8, 0][hour // 24] * (hour % 24 > 8), make_time(hours=hour))
    assert [read_energy_kwh(station, make_time(day), make_time(day + 1)) for day in range(4)] == pytest.approx(
        [6, 7, 5, 8]
    )
