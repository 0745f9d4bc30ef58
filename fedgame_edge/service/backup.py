"""Station backup and restore. A backup is a copy of the database, plus the write-ahead log and identity files."""

import time
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from pathlib import Path

from fedgame_edge.federation import consent
from fedgame_edge.model.package import Package
from fedgame_edge.schema.settings import Settings
from fedgame_edge.service.repair import repair_database
from fedgame_edge.storage import recovery
from fedgame_edge.storage.membership import MembershipFiles
from fedgame_edge.storage.recovery import stage_backup, translate_backup_errors
from fedgame_edge.storage.state_directory import StateDirectory
from fedgame_edge.util import atomic_files
from fedgame_edge.util.errors import InputError, StorageError

# In installation order: the station is a fleet member once the last file exists.
IDENTITY_FILES = ("key.pem", "certificate.pem", "membership")
_CREATED_AT_KEY = "made at"


@dataclass(frozen=True)
class RestoreResult:
    made_at: datetime  # of the backup
    replaced: Path | None  # the directory to which the previous state was moved, if there was any
    keeps_key: bool = False  # this gateway replaced the backup's gateway, whose key is revoked


def create_backup(state: StateDirectory, path: Path) -> None:
    if not state.database.path.exists():
        raise InputError(f"there is no station in {state.path}")
    # Read the log first. If the station checkpoints it meanwhile, the readings are in both copies, which is harmless.
    with atomic_files.translate_write_errors(path):
        names = (state.load.write_ahead_log.path.name, *IDENTITY_FILES)
        files = {name: (state.path / name).read_bytes() for name in names if (state.path / name).exists()}
    files[_CREATED_AT_KEY] = datetime.now(UTC).isoformat(timespec="seconds").encode()
    recovery.write_station_backup(state.database, path, files)


def restore_backup(state: StateDirectory, path: Path) -> RestoreResult:
    """Validate and migrate the backup in a staging directory, and only then install it. Safe to repeat."""
    with (
        stage_backup(path, state.database, "station") as directory,
        closing((staged := StateDirectory(directory)).database),
    ):
        with translate_backup_errors(path, staged.database, "station"):
            made_at = _unpack_backup(staged)
        _preserve_privacy(state, staged)
        _preserve_key_retirement(state, staged)
        staged.database.close()
        keeps_key = _has_newer_key(state, staged)
        identity = () if keeps_key else IDENTITY_FILES
        with state.database.lock:
            state.database.close()
            replaced = _archive_current_state(state, identity)
            for name in (state.database.path.name, state.load.write_ahead_log.path.name, *identity):
                if (staged.path / name).exists():
                    atomic_files.rename_durably(staged.path / name, state.path / name)
        recovery.write_snapshot(state.database)
    return RestoreResult(made_at, replaced, keeps_key)


def _unpack_backup(staged: StateDirectory) -> datetime:
    """Extract the backup's files into `staged`, and return the time at which the backup was created."""
    files = recovery.pop_backup_files(staged.database)
    try:
        made_at = datetime.fromisoformat(files[_CREATED_AT_KEY].decode())
    except (KeyError, ValueError) as error:
        raise staged.database.create_corruption_error("the creation time is missing or invalid") from error
    for name in files.keys() & {staged.load.write_ahead_log.path.name, *IDENTITY_FILES}:
        atomic_files.write_private_file(staged.path / name, files[name])
    repair_database(staged)
    return made_at


def _preserve_privacy(state: StateDirectory, staged: StateDirectory) -> None:
    """Carry the current noise setting, epsilon limit and spent privacy budget over to `staged`.

    A consent stays disabled if the current station is in the same fleet and has not given it.
    """
    with suppress(StorageError):  # the current state may be corrupt
        current, restored = state.settings.read_settings(), staged.settings.read_settings()
        staged.settings.update_settings(consent.restrict_after_restore(current, restored))
        package = staged.packages.get_package(restored.package)
        if package and not consent.can_restore_package(current, restored, package):
            _preserve_package(state, staged)
        progress = staged.learning.read_progress()
        spent_rho = max(progress.privacy_rho, state.learning.read_progress().privacy_rho)
        staged.learning.save_progress(replace(progress, privacy_rho=spent_rho))


def _preserve_package(state: StateDirectory, staged: StateDirectory) -> None:
    """Make the restored station run the package that the replaced one runs."""
    running = Package.load_shipped(Settings.interval_s)
    with suppress(StorageError):  # corruption here must not prevent carrying over the spent budget
        running = state.packages.get_package(state.settings.read_settings().package) or running
    staged.packages.save_package(running)
    staged.settings.update_settings(package=running.id, interval_s=running.manifest.interval_s)
    staged.learning.reset_progress()


def _preserve_key_retirement(state: StateDirectory, staged: StateDirectory) -> None:
    """Keep a server key retired if that happened after the backup."""
    if current := MembershipFiles(state.path).read_membership_if_valid():
        MembershipFiles(staged.path).record_key_retirement(current.membership.fleet, current.retired_before_s)


def _has_newer_key(state: StateDirectory, staged: StateDirectory) -> bool:
    """Return whether `state` is the same station with a newer key. A revoked key is never renewed, so dates suffice."""
    current, restored = (MembershipFiles(each.path).read_membership_if_valid() for each in (state, staged))
    if current is None or restored is None or not MembershipFiles(state.path).key_path.exists():
        return False
    new, old = current.membership, restored.membership
    is_same_station = (new.fleet, new.name) == (old.fleet, old.name)
    return is_same_station and new.station_id != old.station_id and new.issued_s > old.issued_s


def _archive_current_state(state: StateDirectory, identity: tuple[str, ...]) -> Path | None:
    """Move the current state into a new subdirectory, from which it can still be run or backed up."""
    data_paths = recovery.get_snapshot_path(state.database), state.load.write_ahead_log.path, state.database.path
    names = [*reversed(identity), *(path.name for path in data_paths), f"{state.database.path.name}-journal"]
    existing_names = [name for name in names if (state.path / name).exists()]
    if not existing_names:
        return None
    number = 1
    while (directory := state.path / f"replaced-{time.strftime('%Y-%m-%d')}-{number}").exists():
        number += 1
    directory.mkdir(0o700)
    for name in existing_names:
        atomic_files.rename_durably(state.path / name, directory / name)
    return directory
