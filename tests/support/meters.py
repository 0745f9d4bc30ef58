"""Known loads, and helpers that replay them to a station as live readings."""

import csv
import gzip
from datetime import UTC, datetime, timedelta
from typing import NamedTuple

import numpy as np

from fedgame_edge import Station
from fedgame_edge.storage import forecast_archive
from tests.support.targets import FLEETS

REAL_FLEETS = ("palo-alto", "boulder", "dundee", "jpl", "trondheim", "shenzhen")
START_TIME = datetime(2024, 1, 1, tzinfo=UTC)  # a Monday
DAY_KWH = 390


def make_time(days=0, hours=0, minutes=0):
    return START_TIME + timedelta(days=days, hours=hours, minutes=minutes)


def get_site_kw(minute):
    """Return the reference site's load: 40 kW from 08:00 to 17:00, and 2 kW otherwise."""
    return 40 if 480 <= minute % 1440 < 1020 else 2


def get_site_register_kwh(minute, first_kwh=12_000):
    days, minute_of_day = divmod(minute, 1440)
    return first_kwh + DAY_KWH * days + (2 * minute_of_day + 38 * min(max(minute_of_day - 480, 0), 540)) / 60


def read_slots_kw(station, start, end):
    return np.array(station.load_kw(start, end, 5), float)


def read_energy_kwh(station, start, end):
    return np.nansum(read_slots_kw(station, start, end)) / 12


def list_warnings_at(station, timestamp):
    """Return all health warnings except `short_history`."""
    return [
        each for each in station._components.health.list_warnings(timestamp.timestamp()) if each.code != "short_history"
    ]


def list_warning_codes(station, timestamp):
    return [(each.code, each.meter) for each in list_warnings_at(station, timestamp)]


def record_days(station, meter, first_day, end_day, factor=1.0):
    for minute in range(round(first_day * 1440), round(end_day * 1440), 30):
        station.record(factor * get_site_kw(minute), make_time(minutes=minute), meter=meter)


def read_real_fleet(name):
    """Return the fleet's start time, and each station's hourly kW."""
    with gzip.open(FLEETS / f"{name}-60min.csv.gz", "rt") as file:
        header, *rows = csv.reader(file)
    start = datetime.fromisoformat(rows[0][0]).replace(tzinfo=UTC)
    return start, dict(zip(header[1:], np.array([row[1:] for row in rows], float).T, strict=True))


class ReplayResult(NamedTuple):
    lost_hours: int
    codes_by_day: list[set[str]]


def replay_hourly_load(state_directory, start, hourly_kw, as_register=False, forecasts=False):
    """Record hourly readings and collect each day's warning codes. `forecasts` archives a forecast each midnight."""
    register_kwh = 1000 + np.append(0, np.cumsum(hourly_kw))
    codes_by_day = []
    with Station(state_directory, timezone="UTC") as station:
        station.configure(interval_min=60)
        if as_register:
            station.record_energy(register_kwh[0], start)
        for hour, kw in enumerate(hourly_kw):
            if as_register:
                station.record_energy(register_kwh[hour + 1], start + timedelta(hours=hour + 1))
            else:
                station.record(kw, start + timedelta(hours=hour))
            if hour % 24 == 23:
                midnight = start + timedelta(hours=hour + 1)
                station.flush()
                station._state.load.checkpoint_log()
                codes_by_day.append({each.code for each in list_warnings_at(station, midnight)})
                if forecasts:
                    forecast_archive.archive_forecast(station._state.database, station.forecast(midnight))
        stored_kw = np.array(station.load_kw(start, start + timedelta(hours=len(hourly_kw)), 60), float)
    return ReplayResult(int(np.count_nonzero(~np.isclose(stored_kw, hourly_kw, rtol=1e-4, atol=1e-3))), codes_by_day)
