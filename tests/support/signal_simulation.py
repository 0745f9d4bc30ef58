"""Signals and shared forecasts for the fault schedules: both sides' real stores, on in-memory databases.

Invariants:
1. A station's value for a past hour never changes.
2. After the faults end, one sync gives a station everything that is published for its group.
3. The operator's total is then the sum of the latest forecasts of exactly the stations that share theirs.
"""

import os
import sqlite3
from pathlib import Path

import numpy as np

from fedgame_coordinator.rounds.signal_sync import SignalSyncHandler, build_signal_plan
from fedgame_coordinator.schema import FleetSettings, RosterEntry
from fedgame_coordinator.storage import migrations
from fedgame_coordinator.storage.fleet_store import FleetStore
from fedgame_coordinator.storage.forecast_totals import SharedForecastStore
from fedgame_coordinator.storage.signals import FleetSignalStore
from fedgame_coordinator.storage.station_registry import Roster
from fedgame_edge.protocol import codecs
from fedgame_edge.schema.enrollment import Broker, SitePreset
from fedgame_edge.schema.signals import FUTURE_HOURS, ExchangeTime, SharedForecast, SignalSyncRequest
from fedgame_edge.storage.migrations import station_database
from fedgame_edge.storage.signals import SignalStore
from fedgame_edge.timeseries.resampling import LATEST_S
from fedgame_edge.timeseries.signal_series import HOUR_S, Signal
from fedgame_edge.util import sqlite
from fedgame_edge.util.sqlite import Database

SIGNALS = ("price", "sunshine")
GROUPS = ("", "north")
FORECAST_HOURS = 6


class MemoryDatabase(Database):
    def __init__(self, schema, image=None):
        super().__init__(Path(os.devnull), schema)  # a path that exists, or the database would read as empty
        self._connection = sqlite3.connect(":memory:", isolation_level=None)
        if image:
            self._connection.deserialize(image)
        else:
            sqlite.apply_migrations(self._connection, schema, sqlite.EMPTY_FORMAT, schema.format)

    def serialize(self):
        return self._connection.serialize()


class SignalSimulation:
    def __init__(self, names, random):
        self._random = random
        self._latest_s = 0  # stands for the end of a station's load, which survives a clock jump
        self.groups = dict.fromkeys(names, "")
        self.shares = dict.fromkeys(names, True)
        self.forecast_kw = dict.fromkeys(names, 0)
        self.stations = {name: SignalStore(MemoryDatabase(station_database.SCHEMA)) for name in names}
        self._store = FleetStore(Path(os.devnull))
        self._store.database = MemoryDatabase(migrations.SCHEMA)
        self._store.database.put_record(
            "fleet", FleetSettings("", "", 1, Broker("mqtt", "127.0.0.1", 1), runs_broker=False)
        )
        for name in names:
            Roster(self._store).save_entry(RosterEntry(name, SitePreset(), b"", 0, name))

    # The coordinator's side

    def create_handler(self):
        self.published = FleetSignalStore(self._store)
        self.handler = SignalSyncHandler(self.published.load_published_series)
        self.handler.set_catalog(self.published.load_catalog())
        return self.handler

    def commit(self):
        if self.handler.forecasts:
            SharedForecastStore(self._store.database).save_forecasts(self.handler.forecasts)
            self.handler.forecasts = {}

    def get_total(self, now_s):
        return SharedForecastStore(self._store.database).compute_totals(now_s)[0].hours

    def create_backup(self):
        return self._store.database.serialize()

    def restore(self, image):
        self._store.database = MemoryDatabase(migrations.SCHEMA, image)

    def run_operator_action(self, now_s):
        """Usually publish values, which may also correct the future or attempt to change the past."""
        name, group, draw = self._random.choice(SIGNALS), self._random.choice(GROUPS), self._random.random()
        if draw < 0.85:
            start_s = (int(now_s) // HOUR_S + self._random.randrange(-6, 6)) * HOUR_S
            values = [
                self._random.randrange(-50, 50) for _ in range(self._random.randint(1, 12))
            ]  # integers encode exactly
            self.published.publish_signal(Signal(name, start_s, HOUR_S, np.float32(values)), group, now_s)
        elif draw < 0.9:
            self.published.set_exchange_time(ExchangeTime(self._random.randrange(1440), "UTC", 60), group)
        elif name in self.published.load_catalog().slots:
            self.published.remove_signal(name, None)
        self.handler.set_catalog(self.published.load_catalog())

    # A station's side

    def reset_database(self, name):
        self.stations[name] = SignalStore(MemoryDatabase(station_database.SCHEMA))

    def build_request(self, name, now_s, with_forecast):
        forecast = None
        if with_forecast and self.shares[name]:
            self.forecast_kw[name] = self._random.randrange(1, 100)
            kw = np.full(FORECAST_HOURS, self.forecast_kw[name], np.float32)
            forecast = SharedForecast(int(now_s) // HOUR_S + 1, codecs.encode_series(kw, 1))
        state = self.stations[name].read_state()
        return SignalSyncRequest(state.plan.compute_digest(), state.cursors, self.shares[name], forecast)

    def apply_response(self, name, response, now_s):
        self._latest_s = max(self._latest_s, now_s)
        if not response.plan and not response.segments:
            return
        station = self.stations[name]
        past = [station.get_fleet_values(signal).read_hourly_means(0, self._latest_s) for signal in SIGNALS]
        station.apply_sync_response(response, now_s, self._latest_s)
        for signal, before in zip(SIGNALS, past, strict=True):
            assert _has_values(station, signal, before), "a past value of a signal has changed"

    def check_convergence(self, now_s):
        """Call this after each station has synced, and sent its forecast if it shares one."""
        catalog = self.published.load_catalog()
        for name, station in self.stations.items():
            assert station.read_state().plan == build_signal_plan(catalog, self.groups[name]), (
                "a station holds an outdated plan"
            )
            for signal in SIGNALS:
                group = catalog.resolve_group(signal, self.groups[name])
                if group is not None:
                    published = self.published.load_published_series(signal, group).hourly
                    future = published.slice_by_time(self._latest_s + HOUR_S, now_s + (FUTURE_HOURS - 1) * HOUR_S)
                    assert _has_values(station, signal, future), "a station lacks a signal's newest values"
        hours = self.get_total(now_s)
        shared_kw = [kw for name, kw in self.forecast_kw.items() if self.shares[name]]
        expected = [(sum(shared_kw), len(shared_kw))] * FORECAST_HOURS if shared_kw else []
        assert [(hour.mean_kw, hour.stations) for hour in hours] == expected, "the operator's total is wrong"


def _has_values(station, signal, expected):
    known = ~np.isnan(expected.values)
    if not known.any():
        return True
    stored = station.get_fleet_values(signal).read_hourly_means(0, LATEST_S).get_values_at(expected.get_times_s())
    return np.array_equal(stored[known], expected.values[known])
