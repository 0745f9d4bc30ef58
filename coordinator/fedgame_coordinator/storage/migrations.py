"""The schema of the coordinator's database, and the migrations from earlier formats."""

import sqlite3
from dataclasses import replace

import numpy as np

from fedgame_coordinator.totals.site_forecasts import ReceivedForecast
from fedgame_edge.model.package import Package
from fedgame_edge.protocol import crypto
from fedgame_edge.schema.messages import Offer
from fedgame_edge.schema.signals import FORECAST_HOURS
from fedgame_edge.storage.migrations.model_packages import SHIPPED_FORMAT_1_INTERVALS_S
from fedgame_edge.storage.models import upgrade_stored_packages
from fedgame_edge.util.serialization import pack_record, parse_msgpack
from fedgame_edge.util.sqlite import Schema

_CREATE_FORECASTS_TABLE = (
    "CREATE TABLE forecasts (station_id TEXT PRIMARY KEY, group_name TEXT NOT NULL, received_s REAL DEFAULT 0, "
    "hour INTEGER DEFAULT 0, end_hour INTEGER DEFAULT 0, has_wrong_clock INTEGER DEFAULT 0, value BLOB)"
)
_CREATE_FORMAT_2_FORECASTS_TABLE = (
    "CREATE TABLE forecasts (station_id TEXT PRIMARY KEY, group_name TEXT NOT NULL, received_s REAL NOT NULL, "
    "hour INTEGER NOT NULL, kw BLOB NOT NULL) WITHOUT ROWID"
)
# Round states without their weights. In a table of their own, a scan reads a tenth of the pages.
_CREATE_SUMMARIES_TABLE = "CREATE TABLE round_summaries (name TEXT PRIMARY KEY, value BLOB NOT NULL)"
_COLUMNS_WITH_PACKAGE_IDS = (
    ("records", "value"),
    ("roster", "value"),
    ("round_states", "summary"),
    ("round_states", "value"),
)


def insert_package(connection: sqlite3.Connection, package: Package, authority_key: crypto.PrivateKey) -> None:
    """Store `package` with an offer signed by `authority_key`, unless it is already stored."""
    offer = Offer(package.sha256, len(package.data), b"")
    offer = replace(offer, signature=crypto.sign_payload(authority_key, offer.get_signed_payload()))
    connection.execute(
        "INSERT OR IGNORE INTO packages VALUES (?, ?, ?)", (package.id, pack_record(offer), package.data)
    )


def _migrate_format_1_to_2(connection: sqlite3.Connection) -> None:
    """The rows are unchanged: the defaults of their missing fields describe a station of release 0.1.0."""
    connection.execute("ALTER TABLE seats RENAME TO roster")
    connection.execute("ALTER TABLE members RENAME TO round_states")
    connection.execute(_CREATE_FORMAT_2_FORECASTS_TABLE)


def _migrate_format_2_to_3(connection: sqlite3.Connection) -> None:
    """A converted package keeps its cohort. The weights of a replaced package fit no other, and are discarded."""
    _convert_forecasts(connection)
    for old_id, package in upgrade_stored_packages(connection):
        try:
            (secrets,) = connection.execute("SELECT value FROM records WHERE name = 'secrets'").fetchone()
            insert_package(connection, package, crypto.load_private_key(parse_msgpack(secrets)["authority_key"]))
            if old_id in SHIPPED_FORMAT_1_INTERVALS_S:
                _discard_cohort_weights(connection, old_id)
        except (ValueError, LookupError, TypeError) as error:
            raise sqlite3.DatabaseError(f"a record is damaged ({error}): {SCHEMA.remedy}") from error
        connection.execute("DELETE FROM packages WHERE id = ?", [old_id])
        connection.execute("UPDATE OR REPLACE cohorts SET id = ? WHERE id = ?", (package.id, old_id))
        for table, column in _COLUMNS_WITH_PACKAGE_IDS:  # both ids have the same length, so the msgpack stays valid
            rows = connection.execute(f"SELECT name, {column} FROM {table} WHERE instr({column}, ?)", [old_id])
            updates = [(value.replace(old_id, package.id), name) for name, value in rows]
            connection.executemany(f"UPDATE {table} SET {column} = ? WHERE name = ?", updates)


def _convert_forecasts(connection: sqlite3.Connection) -> None:
    """Format 2 stored hourly means as float32, padded with NaN."""
    rows = connection.execute("SELECT station_id, group_name, received_s, hour, kw FROM forecasts").fetchall()
    connection.execute("DROP TABLE forecasts")
    connection.execute(_CREATE_FORECASTS_TABLE)
    for station_id, group, received_s, hour, packed_kw in rows:
        padded_kw = np.frombuffer(packed_kw, "<f4", min(len(packed_kw) // 4, FORECAST_HOURS))
        forecast = ReceivedForecast(group, received_s, hour, padded_kw[np.isnan(padded_kw).cumsum() == 0])
        row = station_id, group, received_s, hour, forecast.get_end_hour(), forecast.pack_record()
        connection.execute("INSERT INTO forecasts VALUES (?, ?, ?, ?, ?, 0, ?)", row)


def _discard_cohort_weights(connection: sqlite3.Connection, package_id: bytes) -> None:
    connection.execute("DELETE FROM cohorts WHERE id = ?", [package_id])
    rows = connection.execute("SELECT name, summary FROM round_states WHERE instr(summary, ?)", [package_id])
    for name, summary in rows.fetchall():  # a summary is the round state without its weights
        state = pack_record(parse_msgpack(summary) | {"waiting_since_s": None, "peers": {}, "experts": {}})
        connection.execute("UPDATE round_states SET summary = ?, value = ? WHERE name = ?", (state, state, name))


def _migrate_format_3_to_4(connection: sqlite3.Connection) -> None:
    connection.execute(_CREATE_SUMMARIES_TABLE)
    connection.execute("INSERT INTO round_summaries SELECT name, summary FROM round_states")
    connection.execute("ALTER TABLE round_states DROP COLUMN summary")


SCHEMA = Schema(
    owner="coordinator",
    application_id=0x4647434F,
    tables=(
        "CREATE TABLE roster (name TEXT PRIMARY KEY, station_id TEXT UNIQUE, token BLOB UNIQUE, value BLOB NOT NULL)",
        "CREATE TABLE revoked (station_id TEXT PRIMARY KEY, at_s REAL NOT NULL, reason TEXT NOT NULL)",
        "CREATE TABLE packages (id BLOB PRIMARY KEY, offer BLOB NOT NULL, data BLOB NOT NULL)",
        "CREATE TABLE round_states (name TEXT PRIMARY KEY, value BLOB NOT NULL)",
        _CREATE_SUMMARIES_TABLE,
        "CREATE TABLE cohorts (id BLOB PRIMARY KEY, value BLOB NOT NULL)",
        _CREATE_FORECASTS_TABLE,
    ),
    remedy="restore a backup with `coordinator restore`",
    migrations=(_migrate_format_1_to_2, _migrate_format_2_to_3, _migrate_format_3_to_4),
)
