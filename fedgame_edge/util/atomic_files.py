"""Atomic, durable file replacement, and exclusive directory locks."""

import fcntl
import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from fedgame_edge.util.errors import StorageError

PRIVATE_MODE = 0o600
_TEMPORARY_NAME = ".fedgame-{}.tmp"
_STALE_AFTER_S = 3600  # no write takes this long, so an older temporary path belongs to a killed process

_locked_directories: set[Path] = set()


class DirectoryLockedError(StorageError):
    pass


@contextmanager
def atomic_write(path: Path, mode: int = PRIVATE_MODE) -> Iterator[Path]:
    """Yield the path of a new empty file. If the block succeeds, the file is synced and renamed to `path`."""
    with translate_write_errors(path), create_directory(path.parent), _reserve_path(path.parent) as temporary_path:
        temporary_path.touch(mode, exist_ok=False)
        _remove_stale_paths(temporary_path)
        yield temporary_path
        _sync_path(temporary_path)
        rename_durably(temporary_path, path)


def write_private_file(path: Path, content: bytes) -> None:
    with atomic_write(path) as temporary_path:
        temporary_path.write_bytes(content)


@contextmanager
def translate_write_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StorageError(f"cannot write {path}: {error.strerror}") from error


@contextmanager
def create_directory(directory: Path) -> Iterator[None]:
    """Create `directory` and its parents. If the block raises, remove those that were created and are empty."""
    missing_directories = [each for each in (directory, *directory.parents) if not each.exists()]
    try:
        directory.mkdir(0o700, parents=True, exist_ok=True)
        yield
    except BaseException:
        for each in missing_directories:
            with suppress(OSError):
                each.rmdir()
        raise


@contextmanager
def create_staging_directory(parent: Path) -> Iterator[Path]:
    """Yield a private temporary directory in `parent`, and delete it recursively afterwards."""
    with _reserve_path(parent) as directory:
        with translate_write_errors(parent):
            directory.mkdir(0o700)
        yield directory


@contextmanager
def _reserve_path(directory: Path) -> Iterator[Path]:
    path = directory / _TEMPORARY_NAME.format(secrets.token_hex(8))
    try:
        yield path
    finally:
        _remove_path(path)


def _remove_stale_paths(new_path: Path) -> None:
    """Delete stale temporary paths beside `new_path`, whose mtime gives the file system's current time."""
    for path in new_path.parent.glob(_TEMPORARY_NAME.format("[0-9a-f]" * 16)):
        with suppress(OSError):
            if abs(new_path.stat().st_mtime - path.lstat().st_mtime) > _STALE_AFTER_S:
                _remove_path(path)


def _remove_path(path: Path) -> None:
    with suppress(OSError):
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink()


def rename_durably(source: Path, path: Path) -> None:
    """Rename `source` to `path`, and sync the parent directory."""
    source.replace(path)
    _sync_path(path.parent)


def _sync_path(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def lock_directory(directory: Path) -> Iterator[None]:
    """Hold an exclusive flock on `directory`. It works on a read-only disk, and ends if the process dies."""
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            message = f"another process is already running on {directory}: stop it, or its service, first"
            raise DirectoryLockedError(message) from None
        _locked_directories.add(directory.resolve())
        try:
            yield
        finally:
            _locked_directories.discard(directory.resolve())
    finally:
        os.close(descriptor)


def is_locked_by_another_process(directory: Path) -> bool:
    if directory.resolve() in _locked_directories:
        return False
    try:
        with lock_directory(directory):
            return False
    except DirectoryLockedError:
        return True
