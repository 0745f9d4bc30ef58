"""Backs up and restores the coordinator. A backup is a copy of its database."""

import shutil
import time
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path

from fedgame_coordinator.pki import key_rotation, revocation
from fedgame_coordinator.pki.authority import CertificateAuthority
from fedgame_coordinator.schema import BackupMetadata, FleetSettings, RoundState
from fedgame_coordinator.storage.fleet_store import ROUND_TABLES, FleetStore
from fedgame_coordinator.storage.migrations import SCHEMA
from fedgame_coordinator.storage.signals import FleetSignalStore
from fedgame_coordinator.storage.station_registry import Roster
from fedgame_edge.storage.recovery import stage_backup, translate_backup_errors, write_backup
from fedgame_edge.util import atomic_files
from fedgame_edge.util.errors import InputError, StorageError
from fedgame_edge.util.sqlite import Database

_METADATA_RECORD = "backed_up"


@dataclass(frozen=True)
class RestoreResult:
    created_s: float
    has_timestamp: bool  # if false, `created_s` is the latest timestamp in the backup's data
    revocations_until_s: float  # later revocations may be missing
    revoked_names: list[str]  # stations in the backup that were revoked after it
    open_invite_count: int


def create_backup(store: FleetStore, path: Path) -> None:
    store.get_settings()  # raises InputError if there is no fleet
    metadata = BackupMetadata(time.time())
    with write_backup(store.database, path) as temporary_path, closing(Database(temporary_path, SCHEMA)) as copy:
        copy.put_record(_METADATA_RECORD, metadata)


def restore_backup(store: FleetStore, path: Path, crl_path: Path | None = None) -> RestoreResult:
    """Restore `path`. Later revocations are taken from `crl_path`, and from any readable state in the directory."""
    with (
        stage_backup(path, store.database, "coordinator") as directory,
        closing((staged := FleetStore(directory)).database),
    ):
        with translate_backup_errors(path, staged.database, "coordinator"):
            if not staged.database.get_record("fleet", FleetSettings):
                raise staged.database.create_corruption_error("no fleet")
            staged.database.check_integrity()
        result = _update_staged_store(staged, store, crl_path)
        _replace_database(staged.database, store.database)
    return result


def _update_staged_store(staged: FleetStore, replaced: FleetStore, crl_path: Path | None) -> RestoreResult:
    metadata = staged.database.get_record(_METADATA_RECORD, BackupMetadata)
    created_s = metadata.created_s if metadata else _find_latest_timestamp_s(staged)
    staged.database.delete_record(_METADATA_RECORD)
    FleetSignalStore(staged).clear_undo_logs()
    roster = Roster(staged)
    names = [entry.name for entry in roster.list_entries()]

    _copy_revocations(replaced, staged)
    listed_s = _import_revocation_file(staged, crl_path) if crl_path else created_s
    with suppress(InputError):  # the file may be missing or corrupt
        _import_revocation_file(staged, replaced.broker_directory / revocation.CRL_FILE_NAME)

    entries = roster.list_entries()
    revoked_names = sorted({*names} - {entry.name for entry in entries})
    open_invite_count = sum(entry.has_open_invite(time.time()) for entry in entries)
    return RestoreResult(created_s, metadata is not None, max(created_s, listed_s), revoked_names, open_invite_count)


def _find_latest_timestamp_s(store: FleetStore) -> float:
    """Backups of release 0.1.0 have no timestamp, and copying a file changes its modification time."""
    summaries = store.database.query("SELECT value FROM round_summaries")
    times_s = [
        store.get_settings().renewed_s,
        *(max(entry.since_s, entry.renewed_s) for entry in Roster(store).list_entries()),
        *(store.database.decode_record(RoundState, summary).last_upload_s for (summary,) in summaries),
        *(at_s for (at_s,) in store.database.query("SELECT at_s FROM revoked")),
    ]
    return max(times_s)


def _import_revocation_file(staged: FleetStore, path: Path) -> float:
    """Import the revocation list at `path`, and return its creation time."""
    try:
        created_s, serials = CertificateAuthority(staged.authority_key).parse_revocation_list(path.read_bytes())
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    except InputError as error:
        raise InputError(f"cannot use {path}: {error}") from error
    revocation.import_revocations(staged, serials)
    return created_s


def _copy_revocations(replaced: FleetStore, staged: FleetStore) -> None:
    try:
        revoked = replaced.database.query("SELECT * FROM revoked")
        inherited = revocation.load_inherited_serials(replaced.database)
        rotation_times_s = key_rotation.load_rotation_times_s(replaced.database)
    except StorageError:
        return
    with staged.database.transaction() as connection:
        connection.executemany("REPLACE INTO revoked VALUES (?, ?, ?)", revoked)
        connection.execute("DELETE FROM roster WHERE station_id IN (SELECT station_id FROM revoked)")
        connection.execute("DELETE FROM forecasts WHERE station_id IN (SELECT station_id FROM revoked)")
        for table in ROUND_TABLES:
            connection.execute(f"DELETE FROM {table} WHERE name NOT IN (SELECT name FROM roster)")
        key_rotation.add_rotation_times(staged.database, rotation_times_s)
        revocation.import_revocations(staged, inherited)


def _replace_database(staged: Database, replaced: Database) -> None:
    staged.close()
    replaced.close()
    path = replaced.path
    if path.exists():
        with atomic_files.atomic_write(path.with_name("coordinator.replaced")) as copy:
            shutil.copyfile(path, copy)
    path.with_name(f"{path.name}-journal").unlink(missing_ok=True)  # SQLite would apply it to the new file
    atomic_files.rename_durably(staged.path, path)
