"""A station's signals: parsing, codec, input indices, privacy filter, sync schedule and warnings."""

import time
import zlib
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import msgpack
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedgame_edge import InputError, Station
from fedgame_edge.federation import consent
from fedgame_edge.federation.core import RoundPolicy, StationCore
from fedgame_edge.protocol import codecs
from fedgame_edge.schema.federation import SignalCoverage, SignalState
from fedgame_edge.schema.signals import ExchangeTime, SignalChannel, SignalPlan, SignalSegment, SignalSyncResponse
from fedgame_edge.service.dependency_wiring import StationComponents
from fedgame_edge.service.repair import repair_database
from fedgame_edge.signals.model_inputs import read_forecast_signals
from fedgame_edge.signals.privacy_filter import isolates_hours, share_names
from fedgame_edge.signals.sync_schedule import SyncSchedule, is_sync_due
from fedgame_edge.storage import recovery
from fedgame_edge.storage.state_directory import StateDirectory
from fedgame_edge.timeseries.load_series import DAY_S
from fedgame_edge.timeseries.signal_series import HOUR_S, Signal
from fedgame_edge.util.errors import MessageError
from tests.support.live_fleet import simulate_recent_load
from tests.support.signals import generate_irradiance, generate_prices

MONDAY_S = 1_767_571_200  # 2026-01-05, at midnight UTC
BERLIN = ZoneInfo("Europe/Berlin")
PRICE_PLAN = SignalPlan([SignalChannel("price", "fleet")])
NAN = float("nan")


def create_hourly_signal(values, start_s=MONDAY_S, name="price"):
    return Signal(name, start_s, HOUR_S, np.array(values, np.float32))


def receive_prices(state, values, now_s, plan=PRICE_PLAN, start_s=MONDAY_S):
    segment = SignalSegment(
        "price", b"", b"cursor", start_s // HOUR_S, codecs.encode_series(np.array(values, np.float32), 1)
    )
    state.signals.apply_sync_response(SignalSyncResponse(plan, [segment]), now_s, now_s)


def read_stored_values(state, name="price"):
    return state.signals.read_hourly_means(state.signals.read_state(), name, 0, 2**32).values.tolist()


@given(
    st.lists(st.floats(-(2.0**99), 2.0**99, width=32) | st.just(NAN), max_size=60),
    st.floats(0, 1e6),
)
def test_codec_keeps_gaps_and_stays_within_its_resolution(values, resolution):
    values = np.array(values, np.float32)
    decoded = codecs.decode_series(codecs.encode_series(values, resolution), len(values))
    known = ~np.isnan(values)
    assert np.array_equal(np.isnan(decoded), ~known)
    tolerance = max(resolution / 2, float(np.abs(values[known]).max(initial=0)) / 2**23)
    assert np.all(np.abs(decoded[known].astype(float) - values[known]) <= tolerance)
    assert np.all(decoded[values == 0] == 0)


@given(
    st.binary(max_size=30) | st.lists(st.none() | st.integers(-(2**63), 2**63) | st.floats() | st.text(), max_size=5)
)
def test_codec_decodes_any_input_to_finite_values_or_raises(content):
    data = content if isinstance(content, bytes) else zlib.compress(msgpack.packb(content), 9, -15)
    try:
        values = codecs.decode_series(data, 3)
    except MessageError:
        return
    assert len(values) <= 3
    assert not np.isinf(values).any()


def test_codec_rejects_a_series_that_decompresses_past_the_limit():
    with pytest.raises(MessageError):
        codecs.decode_series(zlib.compress(msgpack.packb([0] * 1_000_000), 9, -15), 48)


def test_rows_may_change_their_step_and_leave_gaps():
    times_s = MONDAY_S + np.array([0, 60, 120, 180, 300, 315, 330, 345]) * 60
    signal = Signal.from_points("price", times_s[::-1], [-8, 7, 6, 5, 4, 3, 2, 1])
    assert np.array_equal(signal.compute_means(MONDAY_S, HOUR_S, 7), [1, 2, 3, 4, NAN, 2.5, NAN], equal_nan=True)


def test_daily_rows_cover_a_day_of_25_hours():
    midnights_s = [datetime(2026, 10, day, tzinfo=BERLIN).timestamp() for day in (24, 25, 26)]
    signal = Signal.from_points("holiday", midnights_s, [1, 2, 3])
    assert signal.compute_means(int(midnights_s[0]), HOUR_S, 73).tolist() == [1] * 24 + [2] * 25 + [3] * 24


@pytest.mark.parametrize(
    ("offsets_s", "values", "cause"),
    [
        ([0], [1], "step"),
        ([0, 60], [1, 2], "five minutes"),
        ([0, 7 * DAY_S], [1, 2], "once a day"),
        ([0, 300], [1, float("inf")], "finite"),
        ([0, 300], [None, None], "no values"),
        ([0, 300], [1, "x"], "numbers"),
        ([0, 300], [1], "one value for each"),
    ],
)
def test_invalid_rows_are_rejected_with_their_cause(offsets_s, values, cause):
    with pytest.raises(InputError, match=cause):
        Signal.from_points("price", MONDAY_S + np.array(offsets_s), values)


def test_past_values_are_final_whatever_the_coordinator_sends(tmp_path):
    state = StateDirectory(tmp_path)
    now_s = MONDAY_S + 2.5 * HOUR_S
    receive_prices(state, [1, NAN, 3, 4], MONDAY_S)
    receive_prices(state, [9, 9, 9, 9], now_s)
    assert read_stored_values(state) == [1, 9, 3, 9]

    state.signals.apply_sync_response(SignalSyncResponse(SignalPlan()), now_s, now_s)
    assert read_stored_values(state) == []
    receive_prices(state, [7, 7, 7, 7], now_s, SignalPlan([SignalChannel(), SignalChannel("price", "group other")]))
    assert read_stored_values(state) == [1, 9, 3, 7]


def test_malicious_sync_response_changes_nothing(tmp_path):
    state = StateDirectory(tmp_path)
    receive_prices(state, [1, 2], MONDAY_S)
    receive_prices(state, [5], MONDAY_S, SignalPlan([SignalChannel("a/b\n", "fleet")]), start_s=MONDAY_S + 500 * DAY_S)
    segments = [
        SignalSegment("price", b"", b"x", 0, b"junk"),
        SignalSegment("other", b"", b"x", 0, codecs.encode_series(np.ones(1, "f4"), 1)),
    ]
    state.signals.apply_sync_response(SignalSyncResponse(None, segments), MONDAY_S, MONDAY_S)
    assert read_stored_values(state) == [1, 2]
    assert state.signals.read_state().cursors == {"price": b"cursor"}


def test_site_values_override_fleet_values(tmp_path):
    state = StateDirectory(tmp_path)
    receive_prices(state, [1, 2, 3], MONDAY_S)
    state.signals.merge_local_signal(create_hourly_signal([20, NAN, 40], MONDAY_S + HOUR_S), MONDAY_S)
    assert read_stored_values(state) == [1, 20, 3, 40]
    assert state.signals.read_state().indices == {"price": 0}
    signals = state.signals.read_state()
    share_names(signals, ["price"], MONDAY_S)
    assert signals.list_unshared_indices() == []


def test_site_signals_get_the_last_indices_and_fleet_signals_take_precedence():
    state = SignalState(site_names=["a", "b", "c"])
    state.assign_indices()
    state.record_training()
    assert state.indices == {"a": 3, "b": 2, "c": 1}
    state.plan = SignalPlan([SignalChannel(), SignalChannel("price", "fleet")])
    state.assign_indices()
    assert state.indices == {"price": 1, "a": 3, "b": 2, "c": 0}
    assert state.list_reassigned_indices() == [1]
    state.plan = SignalPlan(
        [
            SignalChannel("sun", ""),
            SignalChannel("price", "fleet"),
            SignalChannel("x", "fleet"),
            SignalChannel("y", "fleet"),
        ]
    )
    state.assign_indices()
    assert state.indices == {"price": 1, "x": 2, "a": 3}
    share_names(state, list(state.indices), MONDAY_S)
    assert state.list_unshared_indices() == [3]


def generate_isolating_signals():
    rng = np.random.default_rng(0)
    hour = np.arange(60 * 24)
    one_hour = hour == 700
    ramp = 100.0 * (hour % 24)
    yield "one spike", 1.0 * one_hour
    yield "ten spikes", 1.0 * (hour % 149 == 7)
    yield "a spike on a usual day", ramp + 900 * one_hour
    yield "a spike under faint noise", rng.normal(0, 1e-4, len(hour)) + one_hour
    yield "a change of rank under a large drift", ramp + hour / 2 + 250 * one_hour
    yield "known for a few hours", np.where(abs(hour - 700) < 5, rng.normal(size=len(hour)), NAN)


@pytest.mark.parametrize(("description", "values"), list(generate_isolating_signals()), ids=lambda each: str(each)[:30])
def test_signal_that_isolates_hours_is_detected(description, values):
    assert isolates_hours(values.astype(np.float32), np.ones(len(values), bool)), description


def test_ordinary_signals_isolate_hours_only_if_constant_during_the_load():
    price = generate_prices(MONDAY_S, 60).compute_means(MONDAY_S, HOUR_S, 60 * 24)
    hour = np.arange(len(price))
    tariff = np.where((hour % 24 >= 7) & (hour // 24 % 7 < 5), 30, 20).astype(np.float32)
    spiky = np.where(hour == 700, np.float32(4000), price)
    for values in (price, spiky, tariff, generate_irradiance(MONDAY_S, 60).values, np.ones_like(price)):
        assert not isolates_hours(values, hour >= 0)
    assert not isolates_hours(price, hour < 240)
    flat_while_measured = np.where((hour >= 600) & (hour != 700), np.float32(0), spiky)
    assert isolates_hours(flat_while_measured, hour >= 600)


@pytest.mark.parametrize("minute_of_day", [0, 150, 14 * 60, 23 * 60 + 30])
@pytest.mark.parametrize("first_day", [datetime(2026, 3, 27, tzinfo=BERLIN), datetime(2026, 10, 23, tzinfo=BERLIN)])
def test_sync_times_are_daily_and_never_early_across_clock_changes(first_day, minute_of_day):
    schedule = SyncSchedule(ExchangeTime(minute_of_day, "Europe/Berlin", 90), "some station")
    sync_time_s = schedule.get_next_time_s(first_day.timestamp() + minute_of_day * 60 - 1)
    for days in range(5):
        local_time = first_day + timedelta(days, minutes=minute_of_day)
        earliest_s = max(local_time.timestamp(), local_time.replace(fold=1).timestamp())
        assert 0 <= sync_time_s - earliest_s < 90 * 60
        assert schedule.get_previous_time_s(sync_time_s + 22 * HOUR_S) == sync_time_s
        sync_time_s = schedule.get_next_time_s(sync_time_s)


def test_sync_times_are_spread_evenly_over_stations():
    sync_times_s = [
        SyncSchedule(ExchangeTime(0, "UTC", 60), f"{n:022x}").get_next_time_s(MONDAY_S - 1) for n in range(1200)
    ]
    counts, _ = np.histogram(sync_times_s, 6, (MONDAY_S, MONDAY_S + HOUR_S))
    assert counts.sum() == 1200
    assert counts.min() > 150


@pytest.mark.parametrize(("arrival_hour", "expected_hours"), [(13, [14]), (16, [14, 15, 17]), (99, [14, 15, 17, 21])])
def test_late_signal_is_retried_at_most_three_times(arrival_hour, expected_hours):
    state = SignalState(
        SignalPlan(PRICE_PLAN.channels, ExchangeTime(14 * 60, "UTC", 0)), synced_at_s=MONDAY_S - 10 * HOUR_S
    )
    state.coverage["price"] = SignalCoverage(MONDAY_S + DAY_S, state.synced_at_s)
    sync_hours = []
    for hour in range(36):
        now_s = MONDAY_S + hour * HOUR_S
        if is_sync_due(state, "station", False, now_s):
            sync_hours.append(hour)
            state.synced_at_s = now_s
            if hour >= arrival_hour:
                state.coverage["price"] = SignalCoverage(MONDAY_S + 2 * DAY_S, now_s)
    assert sync_hours == expected_hours


def test_round_follows_the_schedule_on_a_25_hour_day_and_runs_when_overdue():
    schedule = SyncSchedule(ExchangeTime(14 * 60, "Europe/Berlin", 0), "station")
    core = StationCore(None, RoundPolicy(schedule=schedule))
    core.progress.quick_rounds_history_days = 100
    saturday_s = datetime(2026, 10, 24, 14, tzinfo=BERLIN).timestamp()
    core.progress.trained_at_s = saturday_s
    assert [core.is_round_due(saturday_s + hour * HOUR_S, 100) for hour in (24.5, 25, 70)] == [False, True, True]
    core.progress.trained_at_s = saturday_s - HOUR_S  # moving the exchange time must not force an upload
    assert not core.is_round_due(saturday_s + HOUR_S, 100)


@pytest.mark.parametrize(
    ("values", "at_hour", "cause"),
    [
        ([1] * 24, 13, None),
        ([1] * 24, 18, "late"),
        ([1] * 47, 18, None),
        ([1] * 20 + [NAN] * 3 + [1] * 25, 13, "3 of the hours"),
        ([1] * 24, 30, "no values"),
    ],
)
def test_late_partial_or_missing_signal_gives_a_warning(tmp_path, values, at_hour, cause):
    state = StateDirectory(tmp_path)
    receive_prices(state, values, MONDAY_S)
    warnings = StationComponents(state).signal_monitor.list_warnings(MONDAY_S + at_hour * HOUR_S)
    assert [(each.code, cause in each.cause) for each in warnings] == ([("missing_signal", True)] if cause else [])


def test_signals_are_backed_up_pruned_and_repaired(tmp_path):
    today_s = int(time.time()) // DAY_S * DAY_S
    tariff = generate_prices(today_s - 100 * DAY_S, 102)
    with Station(tmp_path / "old") as station:
        station.import_signal(tariff)
        station.backup(tmp_path / "backup")
    with Station(tmp_path / "new") as station:
        station.restore(tmp_path / "backup")
        assert station.status().signals[0].known_until.timestamp() == tariff.end_s

    state = StateDirectory(tmp_path / "new")
    state.signals.prune_values(60, time.time())
    assert 60 <= (today_s - state.signals.get_local_values("price").get_span_s()[0]) / DAY_S <= 74
    before = read_stored_values(state)
    receive_prices(state, [1], MONDAY_S)
    with state.database.transaction() as connection:
        connection.execute(
            "UPDATE records SET value = x'c1' WHERE name = 'signals' OR name GLOB 'signal values fleet*'"
        )
    assert repair_database(state)
    assert read_stored_values(state) == before
    assert state.signals.read_state().cursors == {}


def test_set_signal_returns_the_final_hours_and_rejects_a_fifth_signal(tmp_path):
    hour = datetime.now(UTC).replace(minute=0, second=0, microsecond=0)
    times = [hour + timedelta(hours=n) for n in (-3, -2, 2)]
    with Station(tmp_path) as station:
        assert station.set_signal("a", times, [1, None, -3]) == 0
        assert station.set_signal("a", times, [5, 5, 5]) == 1
        for name in "bcd":
            station.set_signal(name, [hour], [1], step_min=60)
        with pytest.raises(InputError, match="'e'"):
            station.set_signal("e", times, [1, 2, 3])
        with pytest.raises(InputError, match="time zone"):
            station.set_signal("a", [hour.replace(tzinfo=None)], [1], step_min=60)
        station.remove_signal("b")
        assert [each.name for each in station.signals()] == ["a", "c", "d"]


@pytest.mark.parametrize("damage", [b"\xc1", None])
def test_repair_never_enables_forecast_sharing(tmp_path, damage):
    state = StateDirectory(tmp_path)
    state.settings.update_settings(fleet="0123abcd", shares_with="0123abcd", timezone="UTC")
    recovery.write_snapshot(state.database)
    assert not repair_database(state)
    assert consent.is_forecast_shared(state.settings.read_settings())

    state.settings.update_settings(shares_with="")
    fields = msgpack.unpackb(state.database.get_packed_record("settings")) | {"shares_with": 7}
    with state.database.transaction() as connection:
        connection.execute("UPDATE records SET value = ? WHERE name = 'settings'", [damage or msgpack.packb(fields)])
    assert repair_database(state)
    assert state.settings.read_settings().timezone == "UTC"
    assert not consent.is_forecast_shared(state.settings.read_settings())


def test_restore_does_not_reenable_forecast_sharing(tmp_path):
    state = StateDirectory(tmp_path / "station")
    state.settings.update_settings(fleet="0123abcd", shares_with="0123abcd")
    with Station(state.path) as station:
        station.backup(tmp_path / "backup")
        state.settings.update_settings(shares_with="")
        state.database.close()
        station.restore(tmp_path / "backup")
    assert not consent.is_forecast_shared(state.settings.read_settings())


@pytest.mark.parametrize("event", ["restore", "repair"])
def test_older_copy_does_not_reenable_the_details(tmp_path, event):
    state = StateDirectory(tmp_path / "station")
    state.settings.update_settings(fleet="0123abcd", shares_with="0123abcd", shares_details_with="0123abcd")
    assert consent.are_details_shared(state.settings.read_settings())
    with Station(state.path) as station:
        station.backup(tmp_path / "backup")
        recovery.write_snapshot(state.database)
        if event == "restore":
            state.settings.update_settings(shares_details_with="")
            state.database.close()
            station.restore(tmp_path / "backup")
        else:
            fields = msgpack.unpackb(state.database.get_packed_record("settings")) | {"shares_details_with": 7}
            state.database.put_packed_record("settings", msgpack.packb(fields))
            assert repair_database(state)
    settings = state.settings.read_settings()
    assert consent.is_forecast_shared(settings) == (event == "restore") and not settings.shares_details_with


@pytest.mark.parametrize("event", ["restart", "restore", "repair"])
def test_repeated_share_forecast_does_not_widen_a_mean_only_consent(tmp_path, event):
    state = StateDirectory(tmp_path / "station")

    def apply_consent(share_forecast):
        options = consent.ConsentOptions(share_forecast=share_forecast)
        state.settings.update_settings(consent.bind_to_fleet(state.settings.read_settings(), options, "0123abcd"))
        settings = state.settings.read_settings()
        return consent.is_forecast_shared(settings), consent.are_details_shared(settings)

    state.settings.update_settings(fleet="0123abcd")
    with Station(state.path) as station:
        station.backup(tmp_path / "backup")
        state.settings.update_settings(shares_with="0123abcd")  # as release 0.2.0 stored it
        recovery.write_snapshot(state.database)
        if event == "restore":
            state.database.close()
            station.restore(tmp_path / "backup")
        elif event == "repair":
            fields = msgpack.unpackb(state.database.get_packed_record("settings")) | {"shares_with": 7}
            state.database.put_packed_record("settings", msgpack.packb(fields))
            assert repair_database(state)
    assert [apply_consent(each) for each in (None, True, True)] == [(event == "restart", False), *[(True, False)] * 2]
    assert [apply_consent(each) for each in (False, True, True)] == [(False, False), *[(True, True)] * 2]


def test_training_uses_an_ordinary_signal_but_not_an_isolating_one(tmp_path):
    load = simulate_recent_load(1)
    spike = np.arange(32 * 24) == 300
    with Station(tmp_path, timezone="UTC") as station:
        station.import_load(load)
        station.import_signal(generate_prices(load.start_s, 33))
        station.import_signal(create_hourly_signal(spike, load.start_s, "probe"))
        state = StateDirectory(tmp_path)
        state.signals.apply_sync_response(
            SignalSyncResponse(SignalPlan([SignalChannel("probe"), SignalChannel("price")])), 0, 0
        )
        core = StationCore(StationComponents(state).learners.load_learner(), RoundPolicy())
        StationComponents(state).learners.attach_signals(core, load)
        for matrix in (
            core.learner.signals,
            read_forecast_signals(state.signals, core.learner.model.manifest, time.time()),
        ):
            assert [bool(np.isfinite(row).any()) for row in matrix.values] == [False, True, False, False]
        warnings = [(each.code, each.meter) for each in station.forecast().warnings if "signal" in each.code]
        assert warnings == [("unused_signal", "signal probe")]


def test_signal_restarts_quick_rounds_once_when_it_overlaps_the_load(tmp_path):
    load = simulate_recent_load(1)
    price = generate_prices(load.start_s, 33)
    state = StateDirectory(tmp_path)

    def are_quick_rounds_restarted():
        core = StationCore(StationComponents(state).learners.load_learner(), RoundPolicy())
        core.progress.quick_rounds_history_days = 30
        core.progress.trained_at_s = time.time()
        StationComponents(state).learners.attach_signals(core, load)
        return core.is_round_due(time.time(), 30)

    state.signals.merge_local_signal(price.slice_by_time(load.end_s, price.end_s), time.time())
    assert not are_quick_rounds_restarted()
    state.signals.merge_local_signal(price, time.time())
    assert are_quick_rounds_restarted()
    assert not are_quick_rounds_restarted()
