"""Database repair. The caller must hold the state directory's lock, except where noted.

1. Corrupt pages: the database is rebuilt from the daily snapshot and all readable rows.
2. A corrupt record loses only its invalid fields. Unknown records and fields are preserved, so that a rollback loses
   nothing. Lost settings are restored from the snapshot, and a lost head from the fleet.
3. Repair never disables privacy: if the noise setting is lost, uploads stop until the site sets it again. It also never
   enables a consent (to share the forecast, or to run the operator's models).
"""

import logging
from contextlib import suppress
from fnmatch import fnmatchcase
from typing import Any

from fedgame_edge.diagnostics.status import list_invite_profiles
from fedgame_edge.federation import consent
from fedgame_edge.schema.checkpoints import LogCheckpoint, MeterAliases, OcppCheckpoint
from fedgame_edge.schema.federation import RoundProgress, SignalState
from fedgame_edge.schema.settings import LinkRecord, Settings
from fedgame_edge.schema.signals import SignalWeek
from fedgame_edge.schema.training import LearnerState
from fedgame_edge.storage import profiles, recovery
from fedgame_edge.storage.history_editor import reconcile_history
from fedgame_edge.storage.membership import MembershipFiles
from fedgame_edge.storage.state_directory import StateDirectory
from fedgame_edge.util import atomic_files, serialization
from fedgame_edge.util.errors import StorageError
from fedgame_edge.util.sqlite import CorruptDataError

log = logging.getLogger(__name__)

# Record types by glob pattern of the record name.
RECORD_TYPES: dict[str, type] = {
    "settings": Settings,
    "progress": RoundProgress,
    "link": LinkRecord,
    "learner *": LearnerState,
    "signals": SignalState,
    "signal values *": SignalWeek,
    "bookmark ocpp": OcppCheckpoint,
    "bookmark twins *": MeterAliases,
    "bookmark file:*": LogCheckpoint,
}
# Invalid fields of these records are taken from the snapshot. In other records, old fields could be inconsistent.
_SNAPSHOT_FALLBACK_RECORDS = ("settings", "progress")


def repair_existing_state(state: StateDirectory) -> None:
    """Lock and repair the state directory if it exists. Raises DirectoryLockedError if another process uses it."""
    if state.path.exists():
        with atomic_files.lock_directory(state.path):
            repair_database(state)


def repair_database(state: StateDirectory) -> bool:
    """Repair any corruption, and return whether there was any."""
    previous = Settings()  # if the settings are unreadable, every consent is reset
    with suppress(StorageError):
        previous = state.settings.read_settings()
    is_corrupt = _repair_pages(state)
    for name in state.database.list_record_names():
        record_type = next((each for pattern, each in RECORD_TYPES.items() if fnmatchcase(str(name), pattern)), None)
        if record_type and not _is_record_valid(state, name, record_type):
            _repair_record(state, name, record_type)
            is_corrupt = True
    is_corrupt |= _recover_lost_settings(state)
    state.settings.update_settings(consent.restrict_after_repair(previous, state.settings.read_settings()))
    if is_corrupt:
        reconcile_history(state.load)
        state.signals.reset_sync_state()
    if is_corrupt and state.settings.read_settings().privacy_lost:
        error = consent.create_privacy_lost_error()
        log.error("%s", error)
        state.link.save_link_error(error)
    return is_corrupt


def _repair_pages(state: StateDirectory) -> bool:
    try:
        state.database.check_integrity()
    except CorruptDataError:
        recovery.rebuild_database(state.database)
        return True
    return False


def _is_record_valid(state: StateDirectory, name: str, record_type: type) -> bool:
    """Return whether the record decodes. SQLite's integrity check does not cover the content of rows."""
    try:
        state.database.get_record(name, record_type)
    except CorruptDataError:
        return False
    # Every release stores this field, so a missing one means corruption, not the default.
    return record_type is not Settings or "privacy" in _parse_fields(state.database.get_packed_record(name))


def _repair_record(state: StateDirectory, name: str, record_type: type) -> None:
    stored = _parse_fields(state.database.get_packed_record(name))
    valid = serialization.filter_valid_fields(record_type, stored)
    snapshot_fields = _read_snapshot_fields(state, name, record_type) if name in _SNAPSHOT_FALLBACK_RECORDS else {}
    repaired = snapshot_fields | valid
    if record_type is Settings:
        is_limit_lost = "max_epsilon" in stored and "max_epsilon" not in repaired and repaired.get("privacy")
        if "privacy" not in (valid if stored else snapshot_fields) or is_limit_lost:
            repaired |= {"privacy": None, "privacy_lost": True}
        if "package" not in valid and repaired.get("fleet"):  # the snapshot may name the previous package
            repaired["package"] = state.packages.get_last_adopted_id() or repaired.get("package", b"")
    try:
        serialization.build_record(record_type, repaired)
    except ValueError:
        state.database.delete_record(name)
        log.warning("deleted the corrupt record %r", name)
    else:
        state.database.put_record(name, repaired)
        log.warning("repaired the record %r; invalid fields: %s", name, sorted(map(str, stored.keys() - valid.keys())))


def _recover_lost_settings(state: StateDirectory) -> bool:
    """Recover settings that do not name the membership's fleet, which usually means that the database was lost."""
    stored_membership = MembershipFiles(state.path).read_membership_if_valid()
    if stored_membership is None or state.settings.read_settings().fleet == stored_membership.membership.fleet:
        return False
    membership = stored_membership.membership
    snapshot_fields = _read_snapshot_fields(state, "settings", Settings)
    if snapshot_fields.get("fleet") == membership.fleet and "privacy" in snapshot_fields:
        progress = _read_snapshot_fields(state, "progress", RoundProgress)
        if state.database.path.exists():
            state.database.put_record("settings", snapshot_fields)
            state.database.put_record("progress", progress)
        recovery.rebuild_database(state.database, has_lost_rows=True)
        return True
    with state.database.transaction():
        state.settings.apply_fleet_defaults(membership)
        settings = state.settings.read_settings()
        state.settings.update_settings(
            profile=settings.profile or profiles.merge_profiles(list_invite_profiles(membership)),
            package=settings.package or state.packages.get_last_adopted_id(),
            privacy_lost=settings.privacy is None,
        )
    return True


def _read_snapshot_fields(state: StateDirectory, name: str, record_type: type) -> dict[str, Any]:
    fields = _parse_fields(recovery.read_snapshot_record(state.database, name))
    return serialization.filter_valid_fields(record_type, fields)


def _parse_fields(packed: bytes | None) -> dict[str, Any]:
    """Return the record's fields, or an empty dict if it is not a valid msgpack map."""
    try:
        fields = serialization.parse_msgpack(packed or b"")
    except ValueError:
        return {}
    return fields if isinstance(fields, dict) else {}
