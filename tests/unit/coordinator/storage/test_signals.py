"""Publication, withdrawal and synchronization of the operator's signals."""

import shutil
import tempfile
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fedgame_cli.commands.coordinator import signals as commands
from fedgame_coordinator.rounds.participants import Admission
from fedgame_coordinator.rounds.signal_sync import SignalSyncHandler
from fedgame_coordinator.schema import RosterEntry
from fedgame_coordinator.service import backup
from fedgame_coordinator.service.fleet_setup import create_fleet
from fedgame_coordinator.storage import signals as signal_publication
from fedgame_coordinator.storage.fleet_store import FleetStore
from fedgame_coordinator.storage.signals import MAX_UNDO_ENTRIES, FleetSignalStore
from fedgame_coordinator.storage.station_registry import Roster
from fedgame_edge import InputError
from fedgame_edge.ingest.signal_file import read_signal_file
from fedgame_edge.ingest.tabular.read_options import ReadOptions
from fedgame_edge.model.package import Package
from fedgame_edge.schema.enrollment import SitePreset
from fedgame_edge.schema.signals import SignalSyncRequest, SignalSyncResponse
from fedgame_edge.storage.state_directory import StateDirectory
from fedgame_edge.timeseries.load_series import DAY_S
from fedgame_edge.timeseries.signal_series import HOUR_S, Signal
from fedgame_edge.util import serialization
from tests.support.signals import generate_prices

MONDAY_S = 1_767_571_200
ADMISSION = Admission("site", "id", b"", None, 0)


@pytest.fixture(scope="module")
def empty_fleet(tmp_path_factory):
    state_directory = tmp_path_factory.mktemp("fleet")
    create_fleet(state_directory, Package.load_shipped(900)).database.close()
    return state_directory


@pytest.fixture
def store(empty_fleet, tmp_path):
    return FleetStore(shutil.copytree(empty_fleet, tmp_path / "fleet"))


def request_sync(signals, station, now_s, group=""):
    """Return the response of a new handler, after a serialization round trip."""
    handler = SignalSyncHandler(signals.load_published_series)
    handler.set_catalog(signals.load_catalog())
    state = station.signals.read_state()
    response = handler.handle_request(
        replace(ADMISSION, group=group), SignalSyncRequest(state.plan.compute_digest(), state.cursors), now_s
    )
    return serialization.unpack_record(SignalSyncResponse, serialization.pack_record(response))


def sync_station(signals, station, now_s, group=""):
    response = request_sync(signals, station, now_s, group)
    station.signals.apply_sync_response(response, now_s, now_s)
    return response


def read_station_prices(station, start_s, hours):
    return station.signals.read_hourly_means(station.signals.read_state(), "price", 0, 2**32).compute_means(
        start_s, HOUR_S, hours
    )


def publish_signal(store, signal, group):
    signal_file = read_signal_file(signal.format_csv().encode(), signal.name, ReadOptions())
    return signal_publication.publish_signal_file(store, signal_file, None, group)


def publish_hours(signals, values, first_hour=0, group=""):
    signal = Signal("price", MONDAY_S + first_hour * HOUR_S, HOUR_S, np.float32(values))
    signals.publish_signal(signal, group, MONDAY_S)


def test_station_receives_half_a_year_of_values_and_then_only_changes(store, tmp_path):
    signals = FleetSignalStore(store)
    station = StateDirectory(tmp_path / "station")
    price = generate_prices(MONDAY_S - 300 * DAY_S, 320)
    signals.publish_signal(price.slice_by_time(0, MONDAY_S + DAY_S), "", MONDAY_S)
    assert len(serialization.pack_record(sync_station(signals, station, MONDAY_S))) < 9000
    assert station.signals.get_fleet_values("price").get_span_s() == (MONDAY_S - 182 * DAY_S, MONDAY_S + DAY_S)
    assert sync_station(signals, station, MONDAY_S + HOUR_S) == SignalSyncResponse()

    signals.publish_signal(price.slice_by_time(0, MONDAY_S + 2 * DAY_S), "", MONDAY_S)
    assert len(serialization.pack_record(sync_station(signals, station, MONDAY_S))) < 170
    signals.publish_signal(price, "", MONDAY_S)
    for day in (1, 2, 9):
        sync_station(signals, station, MONDAY_S + day * DAY_S)
        assert station.signals.get_fleet_values("price").get_span_s()[1] == MONDAY_S + (day + 5) * DAY_S
    span = (MONDAY_S - 182 * DAY_S, 196 * 24)
    expected = price.compute_means(span[0], HOUR_S, span[1])
    assert np.abs(read_station_prices(station, *span) - expected).max() < expected.std() / 300


STEPS = st.one_of(
    st.tuples(st.just("publish"), st.integers(-30, 150), st.integers(1, 40), st.sampled_from(["", "north"])),
    st.tuples(st.just("withdraw"), st.sampled_from(["", "north"])),
    st.tuples(st.just("wait"), st.integers(1, 60)),
    st.tuples(st.just("repeat"), st.integers(0, 20)),
    st.tuples(st.sampled_from(["exchange", "lose", "back up", "restore fleet", "restore station", "regroup"])),
)


@settings(max_examples=15)
@given(st.lists(STEPS, min_size=8, max_size=25))
def test_one_sync_recovers_from_loss_replay_or_restore_and_past_values_never_change(empty_fleet, steps):
    with tempfile.TemporaryDirectory() as root:
        store = FleetStore(shutil.copytree(empty_fleet, Path(root, "fleet")))
        signals = FleetSignalStore(store)
        station = StateDirectory(Path(root, "station"))
        station.settings.update_settings(timezone="UTC")
        databases = {"restore fleet": store.database, "restore station": station.database}
        backups = {name: database.path.read_bytes() for name, database in databases.items()}
        now_s = MONDAY_S
        group = ""
        sent = [SignalSyncResponse()]
        for index, (action, *arguments) in enumerate(steps):
            past = (MONDAY_S - 30 * HOUR_S, 30 + (now_s - MONDAY_S) // HOUR_S)
            before = read_station_prices(station, *past)
            if action == "publish":
                lead, count, target_group = arguments
                values = np.float32(index * 8) + np.arange(count, dtype=np.float32) % 7
                signals.publish_signal(Signal("price", now_s + lead * HOUR_S, HOUR_S, values), target_group, now_s)
            elif action == "withdraw":
                with suppress(InputError):
                    signals.withdraw_publication("price", arguments[0])
            elif action == "wait":
                now_s += arguments[0] * HOUR_S
            elif action == "repeat":
                station.signals.apply_sync_response(sent[arguments[0] % len(sent)], now_s, now_s)
            elif action in ("exchange", "lose"):
                sent.append((sync_station if action == "exchange" else request_sync)(signals, station, now_s, group))
            elif action == "back up":
                backups = {name: database.path.read_bytes() for name, database in databases.items()}
            elif action == "regroup":
                group = "" if group else "north"
            else:
                databases[action].close()
                databases[action].path.write_bytes(backups[action])
            if action != "restore station":
                stored = (
                    station.signals.get_fleet_values("price")
                    .read_hourly_means(0, 2**32)
                    .compute_means(past[0], HOUR_S, past[1])
                )
                assert np.array_equal(stored[~np.isnan(before)], before[~np.isnan(before)])

        sync_station(signals, station, now_s, group)
        served = signals.load_catalog().resolve_group("price", group)
        if served is not None:
            published = signals.load_published_series("price", served).hourly
            future_values = published.compute_means(now_s, HOUR_S, 120)
            assert np.array_equal(
                read_station_prices(station, now_s, 120)[~np.isnan(future_values)],
                future_values[~np.isnan(future_values)],
            )
            past_values = published.slice_by_time(0, now_s)
            assert not np.isnan(
                read_station_prices(station, past_values.start_s, len(past_values.values))[
                    ~np.isnan(past_values.values)
                ]
            ).any()
        assert sync_station(signals, station, now_s, group) == SignalSyncResponse()
        for database in databases.values():
            database.close()


def test_past_values_are_immutable_and_a_fleet_has_three_signal_slots(store):
    signals = FleetSignalStore(store)
    signals.publish_signal(Signal("price", MONDAY_S, HOUR_S, np.ones(4, np.float32)), "", MONDAY_S)
    merged = signals.publish_signal(
        Signal("price", MONDAY_S, 900, np.full(16, -2, np.float32)), "", MONDAY_S + 1.5 * HOUR_S
    )
    assert (merged.refused_hours, merged.changed_hours) == (1.5, 2.5)
    assert signals.load_published_series("price", "").hourly.values.tolist() == [1, -0.5, -2, -2]
    signals.remove_signal("price", None)
    for name in "abc":
        signals.declare_signal(name)
    assert signals.load_catalog().slots == ["c", "a", "b"]
    with pytest.raises(InputError, match="remove one"):
        signals.declare_signal("d")
    assert signals.load_published_series("price", "").hourly.values.tolist() == []


def test_withdrawals_restore_each_earlier_state_including_past_gaps(store):
    signals = FleetSignalStore(store)
    states = []
    for values, first_hour in [([1, np.nan, 3, 4, 5], -3), ([9] * 400, -200), ([7, 7], 1)]:
        publish_hours(signals, values, first_hour)
        states.append(signals.read_hourly_means("price", "").format_csv())
    assert len(set(states)) == 3
    for expected in reversed(states[:-1]):
        FleetSignalStore(FleetStore(store.directory)).withdraw_publication("price", "")
        assert signals.read_hourly_means("price", "").format_csv() == expected
    assert signals.withdraw_publication("price", "").series.known_until is None
    assert signals.list_summaries() == []
    assert store.database.query("SELECT name FROM records WHERE name GLOB 'signal *'") == []


def test_withdrawal_keeps_a_declared_name_and_other_groups(store):
    signals = FleetSignalStore(store)
    for is_declared in (False, True):
        for group in ("north", "south"):
            publish_hours(signals, [1, 2], group=group)
        if is_declared:
            signals.declare_signal("price")
        with pytest.raises(InputError, match="only for the group north, the group south"):
            signals.withdraw_publication("price", "")
        signals.withdraw_publication("price", "north")
        assert [each.group for each in signals.list_summaries()] == ["south"]
        signals.withdraw_publication("price", "south")
        assert ("price" in signals.load_catalog().slots) == is_declared


def test_only_fetched_values_become_final(store, tmp_path):
    signals = FleetSignalStore(store)
    station = StateDirectory(tmp_path / "station")
    publish_hours(signals, [1, 2])
    publish_hours(signals, [5, 6], group="north")
    publish_hours(signals, [8, 9], first_hour=30 * 24)  # beyond the five days that a station is sent
    sync_station(signals, station, MONDAY_S)
    publish_hours(signals, [3, 4])

    restarted = FleetSignalStore(FleetStore(store.directory))
    for group in ("north", "", ""):
        restarted.withdraw_publication("price", group)
    with pytest.raises(InputError, match="a station has fetched it"):
        restarted.withdraw_publication("price", "")
    sync_station(signals, station, MONDAY_S + 29 * DAY_S)
    assert station.signals.get_fleet_values("price").read_hourly_means(0, 2**32).values.tolist() == [1, 2]


@pytest.mark.parametrize("expected", [[], [1, 2]])
def test_a_server_that_has_cached_withdrawn_values_does_not_send_them(store, tmp_path, expected):
    operator = FleetSignalStore(store)
    if expected:
        publish_hours(operator, expected)
    publish_hours(operator, [666, 666, 666])
    server = FleetSignalStore(FleetStore(store.directory))
    pending_withdrawals = ["price"]

    def read_then_withdraw(name, group):
        published = server.load_published_series(name, group)
        if pending_withdrawals:
            operator.withdraw_publication(pending_withdrawals.pop(), group)
        return published

    handler = SignalSyncHandler(read_then_withdraw)
    handler.set_catalog(server.load_catalog())
    station = StateDirectory(tmp_path / "station")
    station.signals.apply_sync_response(
        handler.handle_request(ADMISSION, SignalSyncRequest(b"", {}), MONDAY_S), MONDAY_S, MONDAY_S
    )
    assert station.signals.get_fleet_values("price").read_hourly_means(0, 2**32).values.tolist() == expected


def test_a_restored_publication_cannot_be_withdrawn(store, tmp_path):
    publish_hours(FleetSignalStore(store), [1, 2])
    backup.create_backup(store, tmp_path / "backup")
    backup.restore_backup(store, tmp_path / "backup")
    with pytest.raises(InputError, match="may have been fetched"):
        FleetSignalStore(store).withdraw_publication("price", "")


def test_the_undo_log_is_bounded(store):
    signals = FleetSignalStore(store)
    for value in range(MAX_UNDO_ENTRIES + 1):
        publish_hours(signals, [value])
    for _ in range(MAX_UNDO_ENTRIES):
        signals.withdraw_publication("price", "")
    with pytest.raises(InputError, match="cannot be withdrawn"):
        signals.withdraw_publication("price", "")
    assert signals.read_hourly_means("price", "").values.tolist() == [0]


def test_signal_beyond_the_retention_period_allocates_no_slot(store):
    def publish_old_signal(days_ago):
        start_s = (int(time.time()) // DAY_S - days_ago) * DAY_S
        signal = Signal("price", start_s, HOUR_S, np.ones(24, np.float32))
        return publish_signal(store, signal, "")

    with pytest.raises(InputError, match="400 days ago"):
        publish_old_signal(402)
    assert FleetSignalStore(store).load_catalog().slots == []
    assert publish_old_signal(398).new_hours == 24


def add_station_to_group(store, group):
    Roster(store).save_entry(RosterEntry("a", SitePreset(), b"", 0, "a"))
    Roster(store).set_group(["a"], group)


def test_exchange_time_for_an_empty_group_is_stored_with_a_warning(store, capsys):
    with pytest.raises(InputError, match="no stations and no time"):
        commands.configure_exchange_time("none", group="NO1", state=store.directory)
    commands.configure_exchange_time("14:00", "UTC", group="NO1", state=store.directory)
    assert "No station is in the group 'NO1'" in capsys.readouterr().err
    with pytest.raises(InputError, match="already a group 'NO1'"):
        add_station_to_group(store, "no1")
    add_station_to_group(store, "NO1")
    with pytest.raises(InputError, match="already a group 'NO1'"):
        commands.configure_exchange_time("15:00", "UTC", group="No1", state=store.directory)
    commands.configure_exchange_time("15:00", "UTC", group="NO1", state=store.directory)
    assert not capsys.readouterr().err
    assert list(FleetSignalStore(store).load_catalog().exchange_times) == ["NO1"]


def test_forecast_time_needs_an_exchange_time_and_stays_until_it_is_cleared(store, capsys):
    def configure_times(*arguments, **options):
        commands.configure_exchange_time(*arguments, state=store.directory, **options)
        exchange_time = FleetSignalStore(store).load_catalog().exchange_times[""]
        return exchange_time.minute_of_day, exchange_time.forecast_minute_of_day

    with pytest.raises(InputError, match="needs an exchange time"):
        configure_times(forecast_time="09:00")
    assert configure_times("14:00", "UTC", forecast_time="00:00") == (840, 0)
    assert "also send it within 60 minutes after 00:00" in capsys.readouterr().out
    with pytest.raises(InputError, match="not a time of day"):
        configure_times("16:00", "UTC", forecast_time="9")
    with pytest.raises(InputError, match="must differ from the exchange time"):
        configure_times(forecast_time="14:00")
    assert configure_times("15:00", "UTC") == (900, 0)
    configure_times("18:00", "UTC", spread=0, group="north")
    assert "north connect at 18:00 in UTC.\nThey make no second call." in capsys.readouterr().out
    assert configure_times(forecast_time="none") == (900, None)


def test_name_that_differs_only_in_case_creates_no_signal_or_group(store, tmp_path, caplog):
    now_s = int(time.time()) // HOUR_S * HOUR_S
    price = Signal("price", now_s, HOUR_S, np.ones(24, np.float32))
    mistyped = replace(price, name="Price")
    publish_signal(store, price, "NO1")
    with pytest.raises(InputError, match="already a signal 'price'"):
        publish_signal(store, mistyped, "NO1")
    with pytest.raises(InputError, match="already a group 'NO1'"):
        publish_signal(store, price, "no1")

    early, late = StateDirectory(tmp_path / "early"), StateDirectory(tmp_path / "late")
    early.signals.merge_local_signal(mistyped, now_s)
    for station in (early, late):
        sync_station(FleetSignalStore(store), station, now_s)
    assert "learned apart" in caplog.text
    with pytest.raises(InputError, match="already a signal 'price'"):
        late.signals.merge_local_signal(mistyped, now_s)
