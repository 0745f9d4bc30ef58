"""Builds the certificate revocation list (CRL), and imports a newer one into a restored fleet.

1. A station renews with only its key, so a revoked key stays listed permanently: with the serial number of every
   unexpired certificate, and afterwards with one serial number.
2. A list contains serial numbers only. A station id can be tested against it, but not recovered from it.
3. A restored fleet revokes its stations that match the newer list, and inherits the other serial numbers. These belong
   to stations that joined after the backup, which are refused when they connect and stay in every later list.
"""

import time
from itertools import product

from fedgame_coordinator.pki import key_rotation
from fedgame_coordinator.pki.authority import (
    CERTIFICATE_LIFETIME_S,
    CertificateAuthority,
    RevokedSerials,
    compute_serial,
    list_valid_serials,
)
from fedgame_coordinator.schema import FleetSettings, InheritedRevocations
from fedgame_coordinator.storage.fleet_store import FleetStore
from fedgame_coordinator.storage.station_registry import Roster
from fedgame_edge.schema.enrollment import Address
from fedgame_edge.util.sqlite import Database

CRL_FILE_NAME = "revoked.pem"
LISTED_REASON = "this station's key is on the revocation list: it was revoked or replaced, or it has left the fleet"
_RECORD = "inherited_revocations"


def get_crl_url(settings: FleetSettings) -> str:
    """Return the URL for an external broker, or "" if `serve` runs the broker. EMQX supports only plain HTTP."""
    return "" if settings.runs_broker else f"http://{Address(settings.host, settings.enrollment_port)}/{CRL_FILE_NAME}"


def build_revocation_list(store: FleetStore, settings: FleetSettings) -> bytes:
    now_s = time.time()
    roster = Roster(store)
    serials = load_inherited_serials(store.database)
    serials |= {compute_serial(station_id, now_s): now_s for station_id in roster.list_revoked_ids(0)}
    serials |= key_rotation.list_retired_serials(store.database)
    recent_ids = roster.list_revoked_ids(now_s - CERTIFICATE_LIFETIME_S)
    authority = CertificateAuthority(store.authority_key)
    return authority.create_revocation_list(recent_ids, now_s, serials, get_crl_url(settings))


def load_inherited_serials(database: Database) -> RevokedSerials:
    record = database.get_record(_RECORD, InheritedRevocations) or InheritedRevocations()
    return {int(serial): listed_s for serial, listed_s in record.listed_s.items()}


def get_revocation_reason(store: FleetStore, station_id: str) -> str | None:
    if reason := Roster(store).get_revocation_reason(station_id):
        return reason
    return LISTED_REASON if _find_listed_stations(load_inherited_serials(store.database), [station_id]) else None


def import_revocations(store: FleetStore, serials: RevokedSerials) -> None:
    """Remove the stations that `serials` lists, and store the serial numbers that match no revoked station."""
    roster = Roster(store)
    with store.database.transaction():
        key_rotation.import_rotations(store.database, serials)
        entries = {entry.station_id: entry for entry in roster.list_entries() if entry.station_id}
        for station_id in _find_listed_stations(serials, list(entries)):
            roster.remove_entry(entries[station_id], LISTED_REASON)
        pairs = product(roster.list_revoked_ids(0), set(serials.values()))
        known = {serial for station_id, time_s in pairs for serial in list_valid_serials(station_id, time_s)}
        unknown = {serial: serials[serial] for serial in serials.keys() - known}
        if inherited := load_inherited_serials(store.database) | unknown:
            record = InheritedRevocations({str(serial): time_s for serial, time_s in inherited.items()})
            store.database.put_record(_RECORD, record)


def _find_listed_stations(serials: RevokedSerials, station_ids: list[str]) -> list[str]:
    """For each revoked id, the list of any release contains the serial number for the time of its entry."""
    times_s = set(serials.values())
    return [each for each in station_ids if any(compute_serial(each, time_s) in serials for time_s in times_s)]
