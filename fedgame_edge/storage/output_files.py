"""Writes user-specified output files, and prevents them from overwriting station or coordinator state."""

import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from fnmatch import fnmatchcase
from pathlib import Path

from fedgame_edge.util import atomic_files
from fedgame_edge.util.errors import InputError

# Glob patterns for the entries of a state directory. A subdirectory's pattern also covers its contents.
_STATE_ENTRIES = {
    "station": (
        "station.db",
        "station.db-*",
        "station.db.format-*",
        "station.inbox",
        "station.snapshot",
        "station.snapshot-journal",
        "station.damaged",
        "key.pem",
        "key-*.pem",
        "certificate.pem",
        "membership",
        "privacy-spent",
    ),
    "coordinator": (
        "coordinator.db",
        "coordinator.db-*",
        "coordinator.db.format-*",
        "coordinator.replaced",
        "page-token",
        "broker",
    ),
}
# Any of these files identifies a state directory, even after its database has been lost.
_MARKER_FILES = {
    "station": ("station.db", "station.inbox", "station.snapshot", "membership"),
    "coordinator": ("coordinator.db", "broker/coordinator.pem"),
}


def check_output_path(path: Path, state_directory: Path | None = None) -> None:
    """Raise InputError if `path` is, or would be, a state file of any station or coordinator.

    Symlinks and relative paths are resolved. The files of `state_directory`, the caller's own, are also recognized
    through hard links, and where they are symlinks to another location.
    """
    if re.match(r"[A-Za-z][\w+.-]+:/", str(path)) and not path.parent.is_dir():
        raise InputError(f"the output path must be a file, got the URL {path}")
    owner = _find_owner_by_name(path, state_directory) or _find_owner_by_inode(path, state_directory)
    if owner:
        raise InputError(f"{path} is one of the {owner}'s own files: give another output path")


@contextmanager
def write_output(path: Path, state_directory: Path | None = None, *, is_private: bool = False) -> Iterator[Path]:
    """Validate `path`, and yield a temporary file whose content is written to `path` if the block succeeds.

    A symlink is followed, and a pipe or a device is written to. A file that is replaced keeps its permissions, unless
    `is_private` restricts them to the owner.
    """
    check_output_path(path, state_directory)
    if path.is_dir():
        raise InputError(f"cannot write {path}: it is a directory")
    if path.exists() and not path.is_file():
        with atomic_files.translate_write_errors(path), tempfile.TemporaryDirectory() as directory:
            yield (temporary_path := Path(directory, "output"))
            with temporary_path.open("rb") as source, path.open("wb") as stream:
                shutil.copyfileobj(source, stream)
        return
    target = path.resolve()
    with atomic_files.atomic_write(target, atomic_files.PRIVATE_MODE if is_private else 0o666) as temporary_path:
        if target.exists() and not is_private:
            shutil.copymode(target, temporary_path)
        yield temporary_path


def _find_owner_by_name(path: Path, state_directory: Path | None) -> str | None:
    resolved = path.resolve()
    for entry in (path.parent.resolve() / path.name, resolved, *resolved.parents):
        is_in_own_directory = state_directory is not None and entry.parent == state_directory.resolve()
        for owner, patterns in _STATE_ENTRIES.items():
            is_reserved = any(fnmatchcase(entry.name, pattern) for pattern in patterns)
            markers = (entry.parent / name for name in _MARKER_FILES[owner])
            if is_reserved and (is_in_own_directory or any(map(os.path.isfile, markers))):
                return owner
    return None


def _find_owner_by_inode(path: Path, state_directory: Path | None) -> str | None:
    if state_directory is None:
        return None
    for owner, patterns in _STATE_ENTRIES.items():
        for pattern in patterns:
            for entry in (*state_directory.glob(pattern), *state_directory.glob(f"{pattern}/**/*")):
                with suppress(OSError):  # `path` is new, or `entry` has just been removed
                    if entry.samefile(path):
                        return owner
    return None
