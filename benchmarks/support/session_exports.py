"""Reads the real session exports that give both the plugged-in period and the charging period."""

import csv
import functools
import json
from collections import defaultdict
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from typing import NamedTuple

import numpy as np

from fedgame_edge.timeseries.calendar import Calendar, find_zone
from fedgame_edge.timeseries.load_series import DAY_S
from fedgame_edge.timeseries.sessions import Sessions
from tests.support.targets import FLEETS, Requirement

EXPORTS = FLEETS.parent / "exports"
EXPORT_FILES = Requirement(f"the session exports in {EXPORTS}", EXPORTS.is_dir)
SITE_DAYS = 182
MIN_SESSION_COUNT = 200  # with fewer, cars seldom charge together, so there is nothing to manage
OFFICE_CLOSURE = datetime(2020, 3, 1, tzinfo=UTC)  # afterwards acn-office has about five sessions a week


class Site(NamedTuple):
    sessions: Sessions
    calendar: Calendar
    end_s: int  # the last local midnight before the export's last session


def _read_csv_rows(name, delimiter=","):
    with (EXPORTS / name).open(encoding="utf-8-sig") as file:
        yield from csv.DictReader(file, delimiter=delimiter)


def _parse_duration_s(text):
    return sum(int(part) * unit_s for part, unit_s in zip(text.split(":"), (3600, 60, 1), strict=True))


def _read_palo_alto(zone):
    for row in _read_csv_rows("palo-alto.csv"):
        start = datetime.strptime(row["Start Date"], "%m/%d/%Y %H:%M").replace(tzinfo=zone)
        durations_s = (_parse_duration_s(row[f"{name} (hh:mm:ss)"]) for name in ("Total Duration", "Charging Time"))
        yield row["Address 1"], start, *durations_s, float(row["Energy (kWh)"])


def _read_boulder(_):
    for row in _read_csv_rows("boulder.csv"):
        start = datetime.fromisoformat(row["Start_Date___Time"].replace("/", "-"))
        durations_s = (_parse_duration_s(row[f"{name}__hh_mm_ss_"]) for name in ("Total_Duration", "Charging_Time"))
        yield row["Address"], start, *durations_s, float(row["Energy__kWh_"])


def _read_elaadnl(_):
    """The 850 chargers are too sparse to be sites, so they are pooled into two."""
    for row in _read_csv_rows("elaadnl.csv", ";"):
        start = datetime.strptime(row["UTCTransactionStart"], "%d/%m/%Y %H:%M").replace(tzinfo=UTC)
        stay_h, charging_h, energy_kwh = (
            float(row[name].replace(",", ".")) for name in ("ConnectedTime", "ChargeTime", "TotalEnergy")
        )
        yield f"pool {sum(row['ChargePoint'].encode()) % 2}", start, 3600 * stay_h, 3600 * charging_h, energy_kwh


def _read_acn_office(_):
    for row in json.loads((EXPORTS / "acn-office.json").read_text())["_items"]:
        start = parsedate_to_datetime(row["connectionTime"])
        ends = (
            parsedate_to_datetime(row[name] or row["disconnectTime"]) for name in ("disconnectTime", "doneChargingTime")
        )
        if start < OFFICE_CLOSURE:
            yield "office", start, *((end - start).total_seconds() for end in ends), row["kWhDelivered"]


_READERS = {
    "palo-alto": (_read_palo_alto, "America/Los_Angeles"),
    "boulder": (_read_boulder, "America/Denver"),
    "elaadnl": (_read_elaadnl, "Europe/Amsterdam"),
    "acn-office": (_read_acn_office, "America/Los_Angeles"),
}


@functools.cache
def read_sites():
    """Return the last SITE_DAYS of each site that has MIN_SESSION_COUNT sessions in them, by name."""
    sites = {}
    for export, (read_rows, zone_name) in _READERS.items():
        calendar = Calendar(find_zone(zone_name))
        rows_by_site = defaultdict(set)  # a set, because some rows are duplicates
        for name, start, stay_s, charging_s, energy_kwh in read_rows(calendar.zone):
            if 0 < energy_kwh < 300 and min(stay_s, charging_s) >= 60:
                start_s = start.timestamp()
                rows_by_site[name].add((start_s, start_s + stay_s, start_s + min(charging_s, stay_s), energy_kwh))
        end_s = calendar.floor_time(max(max(rows)[0] for rows in rows_by_site.values()), DAY_S)
        for name, rows in sorted(rows_by_site.items()):
            columns = np.array(sorted(rows)).T
            sessions = Sessions(*columns, np.full(len(rows), np.nan), np.zeros(len(rows)))
            sessions = sessions.select_rows(sessions.plugged_in_s >= end_s - SITE_DAYS * DAY_S)
            if len(sessions.plugged_in_s) >= MIN_SESSION_COUNT:
                sites[f"{export}: {name}"] = Site(sessions, calendar, end_s)
    return sites
