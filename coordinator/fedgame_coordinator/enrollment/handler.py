"""Handles stations' requests to join, renew and leave.

1. Every request is signed with the station's key, whose hash is the station id. A revoked id is never readmitted.
2. An invite's token binds its name to one key, and revokes the key that had the name before.
3. A station that is not on the roster is readmitted with its voucher: it joined after the restored backup was created.
4. A station that leaves is deleted. Only an open invite for its name remains, so that a new gateway can use it.
"""

import hmac
import time
from dataclasses import replace

from fedgame_coordinator.pki import revocation
from fedgame_coordinator.pki.authority import CertificateAuthority
from fedgame_coordinator.rounds.participants import explain_unsupported_release
from fedgame_coordinator.schema import RosterEntry, RoundState
from fedgame_coordinator.storage.fleet_store import FleetStore
from fedgame_coordinator.storage.station_registry import Roster, hash_token
from fedgame_edge.protocol import crypto, enrollment
from fedgame_edge.schema.enrollment import EnrollmentRequest, Membership
from fedgame_edge.timeseries.calendar import list_holidays
from fedgame_edge.util import serialization
from fedgame_edge.util.errors import RefusedError, TimezoneNeededError

REPLACED_REASON = (
    "another gateway has replaced this one. The history stays here: `backup` and `restore` move it to another "
    "gateway, and `join` with a new --replace invite puts it back in the fleet"
)
_MAC_BYTES = 32


class EnrollmentHandler:
    def __init__(self, store: FleetStore) -> None:
        self._store = store
        self._roster = Roster(store)

    def handle_request(self, request: EnrollmentRequest, challenge: bytes) -> Membership | None:
        """Return the station's membership, or None for a request to leave. Raises RefusedError."""
        if not crypto.is_signature_valid(request.public_key, request.get_signed_payload(challenge), request.signature):
            raise RefusedError("the request is not signed by the station's key")
        station_id = enrollment.derive_station_id(request.public_key)
        now_s = time.time()
        with self._store.database.transaction():
            revocation_reason = revocation.get_revocation_reason(self._store, station_id)
            if request.action == "leave":
                if not revocation_reason:
                    self._remove_station(self._identify_station(request.credential, station_id), now_s)
                return None
            if revocation_reason:
                raise RefusedError(revocation_reason)
            if request.action == "join":
                entry = self._redeem_invite(request, station_id, now_s)
            else:
                entry = self._identify_station(request.credential, station_id)
            return self._issue_membership(entry, request, now_s)

    def _redeem_invite(self, request: EnrollmentRequest, station_id: str, now_s: float) -> RosterEntry:
        entry = self._roster.find_entry("token", hash_token(request.credential))
        if entry is None:
            raise RefusedError("the invite is unknown: it is mistyped or altered, or was withdrawn or reissued")
        if entry.station_id == station_id:  # a retry after a lost response
            return replace(entry, invite_expires_s=None)
        if entry.invite_expires_s is None:
            raise RefusedError("the invite has already been used")
        if not entry.has_open_invite(now_s):
            raise RefusedError("the invite has expired")
        if self._roster.find_entry("station_id", station_id):
            raise RefusedError("this gateway has already used another invite: run `join` with that one")
        if reason := explain_unsupported_release(request.release, request.formats):
            raise RefusedError(f"{reason}. The invite for {entry.name!r} is still valid")
        if not entry.site.timezone and not request.has_timezone:
            raise TimezoneNeededError("the invite names no time zone: give the site's, as in --timezone Europe/London")
        if entry.station_id:
            self._roster.revoke_key(entry.station_id, REPLACED_REASON)
        return replace(entry, station_id=station_id, since_s=now_s, invite_expires_s=None)

    def _identify_station(self, voucher: bytes, station_id: str) -> RosterEntry:
        return self._roster.find_entry("station_id", station_id) or self._restore_from_voucher(voucher, station_id)

    def _restore_from_voucher(self, voucher: bytes, station_id: str) -> RosterEntry:
        packed_entry = voucher[:-_MAC_BYTES]
        if not hmac.compare_digest(voucher, self._create_voucher(packed_entry, station_id)):
            raise RefusedError("this station is unknown to the fleet")
        entry = serialization.unpack_record(RosterEntry, packed_entry)
        current_entry = self._roster.find_entry("name", entry.name)
        if current_entry and current_entry.station_id:  # the gateway that joined last keeps the name
            if current_entry.since_s > entry.since_s:
                raise RefusedError(REPLACED_REASON)
            self._roster.revoke_key(current_entry.station_id, REPLACED_REASON)
        if self._store.get_package(entry.package) is None:
            return replace(entry, package=self._store.get_settings().package)
        return entry

    def _remove_station(self, entry: RosterEntry, now_s: float) -> None:
        self._roster.remove_entry(entry, "this station has left the fleet")
        if entry.has_open_invite(now_s):
            self._roster.save_entry(replace(entry, station_id=None, since_s=now_s, certificate_expires_s=None))

    def _issue_membership(self, entry: RosterEntry, request: EnrollmentRequest, now_s: float) -> Membership:
        station_id = enrollment.derive_station_id(request.public_key)
        store = self._store
        settings = store.get_settings()
        site = entry.site
        authority = CertificateAuthority(store.authority_key)
        crl_url = revocation.get_crl_url(settings)
        certificate = authority.issue_client_certificate(station_id, request.public_key, now_s, crl_url)
        expires_s = crypto.load_certificate(certificate).not_valid_after_utc.timestamp()
        round_state = store.get_round_summary(entry.name) or RoundState(station_id)
        entry = replace(
            entry, certificate_expires_s=expires_s, renewed_s=now_s, release=request.release, formats=request.formats
        )
        self._roster.save_entry(entry)
        year = time.gmtime(now_s).tm_year
        return Membership(
            name=entry.name,
            station_id=station_id,
            issued_s=now_s,
            expires_s=expires_s,
            fleet=store.fleet_id,
            key=store.secrets.derive_key("key", station_id),
            voucher=self._create_voucher(serialization.pack_record(entry), station_id),
            authority=settings.certificate,
            certificate=certificate,
            broker=settings.broker.apply_login(station_id, site.broker_username, site.broker_password),
            site=site,
            holidays=list_holidays(site.country, range(year - 1, year + 3)),
            offer=store.load_offers()[entry.package],
            replaced_days=0 if round_state.station_id == station_id else round_state.evidence_days,
        )

    def _create_voucher(self, packed_entry: bytes, station_id: str) -> bytes:
        return packed_entry + self._store.secrets.derive_key("voucher", station_id, packed_entry)
