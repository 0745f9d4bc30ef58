"""A coordinator that receives shared forecasts directly, with no broker."""

from dataclasses import replace

import numpy as np
import pytest

from fedgame_coordinator.rounds.participants import Admission
from fedgame_coordinator.rounds.signal_sync import SignalSyncHandler
from fedgame_coordinator.schema import RosterEntry
from fedgame_coordinator.service.fleet_setup import create_fleet
from fedgame_coordinator.storage.forecast_totals import SharedForecastStore
from fedgame_coordinator.storage.station_registry import Roster
from fedgame_edge.model.package import Package
from fedgame_edge.protocol import codecs
from fedgame_edge.schema.enrollment import SitePreset
from fedgame_edge.schema.signals import ForecastDetails, SharedForecast, SignalSyncRequest
from fedgame_edge.timeseries.signal_series import HOUR_S

MONDAY_S = 1_767_571_200  # 2026-01-05, 00:00 UTC
SUNDAY_11_S = MONDAY_S - 13 * HOUR_S


class SharingFleet:
    """The real request handler and database, with forecasts that the test supplies."""

    def __init__(self, directory):
        self.directory = directory
        self.store = create_fleet(directory, Package.load_shipped(900))
        self.roster = Roster(self.store)
        self.forecasts = SharedForecastStore(self.store.database)

    def send_request(self, name, at_s, forecast, group="", timezone="", is_shared=True):
        if not self.roster.find_entry("name", name):
            self.roster.save_entry(RosterEntry(name, SitePreset(timezone=timezone), b"", 0, f"id {name}", group=group))
        handler = SignalSyncHandler(lambda *_: pytest.fail("there is no signal to read"))
        admission = Admission(name, f"id {name}", b"", None, 0, group)
        handler.handle_request(admission, SignalSyncRequest(b"", {}, is_shared, forecast), at_s)
        self.forecasts.save_forecasts(handler.forecasts)

    def share_means(self, name, at_s, hourly_kw, **options):
        self.send_request(name, at_s, SharedForecast(at_s // HOUR_S + 1, encode_values(hourly_kw)), **options)

    def share_details(self, name, at_s, hour_count=80, compute_kw=lambda _: 8, **fields):
        """`compute_kw` takes each quarter hour's start time."""
        first_hour = at_s // HOUR_S + 1
        mean_kw = [compute_kw(first_hour * HOUR_S + 900 * index) for index in range(4 * hour_count)]
        details = ForecastDetails(15, encode_values(mean_kw), encode_values([2] * hour_count), False, None, None)
        self.send_request(name, at_s, SharedForecast(first_hour, encode_values([0]), replace(details, **fields)))

    def get_tomorrow(self, now_s=SUNDAY_11_S, **options):
        return self.forecasts.compute_totals(now_s, **options)[0].tomorrow


def encode_values(values):
    return codecs.encode_series(np.float32(values), 1)
