"""The fleet's stations: their names, invites, assigned packages, groups and revoked keys."""

import hashlib
import secrets
import time
import unicodedata
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Literal

from fedgame_coordinator.rounds.participants import Admission
from fedgame_coordinator.schema import WHOLE_FLEET, RosterEntry, SignalCatalog
from fedgame_coordinator.storage.fleet_store import ROUND_TABLES, FleetStore, TableCache, delete_rows
from fedgame_coordinator.storage.record_views import create_view_decoder
from fedgame_edge.protocol import enrollment
from fedgame_edge.protocol.enrollment import Invite
from fedgame_edge.schema.enrollment import SitePreset
from fedgame_edge.schema.messages import Offer
from fedgame_edge.timeseries.signal_series import check_name_case_conflict, validate_name
from fedgame_edge.util import serialization
from fedgame_edge.util.errors import InputError

MAX_NAME_CHARACTERS = 100
_ZERO_WIDTH_CHARACTERS = "\u00ad\u200b\u2060\ufeff"  # line-break hints


def validate_station_name(name: str) -> None:
    if "://" in name:  # the message omits the name, which may contain a password
        raise InputError("a URL cannot name a station: if it is a source, give it with --source")
    if not 0 < len(name) <= MAX_NAME_CHARACTERS or not name.isprintable() or name != name.strip():
        raise InputError(f"{name!r:.120} cannot name a station: use 1 to {MAX_NAME_CHARACTERS} printable characters")


def validate_group_name(group: str) -> str:
    if group == "none":
        raise InputError("a group cannot be named none, which is reserved for no group")
    return group if group == WHOLE_FLEET else validate_name(group, "group")


def normalize_spaces(name: str) -> str:
    """Replace Unicode spaces and remove zero-width characters, so that names that look equal are equal."""
    visible = (character for character in name if character not in _ZERO_WIDTH_CHARACTERS)
    return "".join(" " if unicodedata.category(character) == "Zs" else character for character in visible)


def parse_station_names(text: str, path: Path) -> list[str]:
    """Return the name on each non-empty line of `text`. `path` is used in error messages."""
    names = []
    for line_number, line in enumerate(text.split("\n"), 1):
        name = normalize_spaces(line).strip()
        if not name:
            continue
        try:
            validate_station_name(name)
        except InputError as error:
            raise InputError(f"{path}, line {line_number}: {error}") from error
        names.append(name)
    return names


def hash_token(token: bytes) -> bytes:
    return hashlib.sha256(token).digest()


class Roster:
    def __init__(self, store: FleetStore) -> None:
        self._store = store
        self._database = store.database
        self._offers: dict[bytes, Offer] = {}
        self._decode_view = create_view_decoder(store.database, RosterEntry)

    def list_entries(self) -> list[RosterEntry]:
        rows = self._database.query("SELECT value FROM roster ORDER BY name")
        return [self._database.decode_record(RosterEntry, value) for (value,) in rows]

    def create_admission_cache(self) -> TableCache[Admission]:
        return TableCache(self._database, "roster", self._decode_admission)

    def count_timezones(self, group: str) -> Counter[str]:
        """Count the stations of `group`, or of the whole fleet, by the time zone of their invite."""
        return Counter(entry.site.timezone for entry in self._iter_views() if not group or entry.group == group)

    def has_members(self, group: str) -> bool:
        return group in self._list_groups()

    def validate_group(self, group: str) -> str:
        """Reject a name that differs from a known group only in case. A group need not have members yet."""
        catalog = self._database.get_record("signals", SignalCatalog) or SignalCatalog()
        known = self._list_groups().union(catalog.exchange_times, *catalog.latest_revision_ids.values())
        return check_name_case_conflict(validate_group_name(group), known, "group")

    def _list_groups(self) -> set[str]:
        return {entry.group for entry in self._iter_views()}

    def _iter_views(self) -> Iterator[RosterEntry]:
        return (self._decode_view(value) for (value,) in self._database.query("SELECT value FROM roster"))

    def list_revoked_ids(self, since_s: float) -> list[str]:
        rows = self._database.query("SELECT station_id FROM revoked WHERE at_s > ? ORDER BY station_id", since_s)
        return [station_id for (station_id,) in rows]

    def get_revocation_reason(self, station_id: str) -> str | None:
        rows = self._database.query("SELECT reason FROM revoked WHERE station_id = ?", station_id)
        return str(rows[0][0]) if rows else None

    def find_entry(self, column: Literal["name", "station_id", "token"], value: str | bytes) -> RosterEntry | None:
        rows = self._database.query(f"SELECT value FROM roster WHERE {column} = ?", value)
        return self._database.decode_record(RosterEntry, rows[0][0]) if rows else None

    def create_invite(
        self, name: str, site: SitePreset, package: bytes | None, valid_s: float, replacing: bool
    ) -> Invite:
        """Empty fields of `site` keep their stored values. A replaced gateway stays until the new one joins."""
        validate_station_name(name)
        settings = self._store.get_settings()
        token = secrets.token_bytes(enrollment.SECRET_BYTES)
        now_s = time.time()
        overrides = {key: value for key, value in serialization.to_primitive(site).items() if value}
        with self._database.transaction():
            entry = self.find_entry("name", name) or RosterEntry(name, site, settings.package, now_s)
            if entry.station_id and not replacing:
                raise InputError(
                    f"{name!r} has already joined. To move it with its history, run `fedgame-edge backup FILE` on the "
                    "old gateway and `fedgame-edge restore FILE` on the new one: that needs no invite. If the old "
                    "gateway is lost or its key must be revoked, add --replace"
                )
            invited = replace(
                entry,
                site=serialization.replace_values(entry.site, overrides),
                package=package or entry.package,
                token=hash_token(token),
                invite_expires_s=now_s + valid_s,
            )
            self.save_entry(invited)
        return Invite(settings.host, settings.enrollment_port, self._store.authority_pin, token)

    def assign_package(self, package: bytes, names: list[str]) -> list[RosterEntry]:
        """Return the affected entries. An empty `names` selects all stations, and sets the default for new ones."""
        with self._database.transaction():
            if names:
                entries = [self._require_entry(name) for name in names]
            else:
                entries = self.list_entries()
                self._store.update_settings(package=package)
            for entry in entries:
                self.save_entry(replace(entry, package=package))
        return entries

    def set_group(self, names: list[str], group: str) -> None:
        """An empty `group` removes the stations from their groups."""
        self.validate_group(group)
        with self._database.transaction() as connection:
            for entry in map(self._require_entry, names):
                self.save_entry(replace(entry, group=group))
                connection.execute(
                    "UPDATE forecasts SET group_name = ? WHERE station_id = ?", (group, entry.station_id)
                )

    def revoke_station(self, name: str) -> None:
        self._store.get_settings()  # raises InputError if there is no fleet
        with self._database.transaction():
            self.remove_entry(self._require_entry(name), "the operator has revoked this station")

    def save_entry(self, entry: RosterEntry) -> None:
        row = (entry.name, entry.station_id, entry.token, serialization.pack_record(entry))
        with self._database.transaction() as connection:
            connection.execute("REPLACE INTO roster VALUES (?, ?, ?, ?)", row)

    def revoke_key(self, station_id: str, reason: str) -> None:
        with self._database.transaction() as connection:
            connection.execute("REPLACE INTO revoked VALUES (?, ?, ?)", (station_id, time.time(), reason))
            connection.execute("DELETE FROM forecasts WHERE station_id = ?", [station_id])

    def remove_entry(self, entry: RosterEntry, reason: str) -> None:
        """Delete all data of a station except its revoked id, which is the hash of a public key."""
        with self._database.transaction():
            if entry.station_id:
                self.revoke_key(entry.station_id, reason)
            delete_rows(self._database, ("roster", *ROUND_TABLES), entry.name)

    def _decode_admission(self, packed_entry: bytes) -> Admission:
        entry = self._decode_view(packed_entry)
        if entry.package not in self._offers:
            self._offers = self._store.load_offers()
        key = self._store.secrets.derive_key("key", entry.station_id)
        offer = self._offers[entry.package]
        return Admission(entry.name, entry.station_id or "", key, offer, entry.since_s, entry.group)

    def _require_entry(self, name: str) -> RosterEntry:
        entry = self.find_entry("name", name)
        if entry is None:
            raise InputError(f"the fleet has no station {name!r}")
        return entry
