"""The write-ahead log `station.inbox`, which holds acknowledged readings until they are committed to the database.

The smallest SQLite commit writes six pages and syncs four times, which once a minute would wear out a gateway's flash.
So a flush appends one frame to this file: a length, a checksum, and a batch of readings and source checkpoints. A torn
frame was never acknowledged, and is truncated. Replaying a batch is idempotent.
"""

import fcntl
import os
import struct
import zlib
from array import array
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np

from fedgame_edge.timeseries.meters.readings import SourceTag
from fedgame_edge.util import atomic_files, serialization
from fedgame_edge.util.errors import StorageError

_MAGIC = b"FGin"
_HEADER = struct.Struct("<4sII")


class MeterKey(NamedTuple):
    source: SourceTag
    name: str
    legacy_name: str


@dataclass
class ReadingBatch:
    readings: dict[MeterKey, "array[float]"] = field(default_factory=dict)  # kind, time and value, in order of arrival
    checkpoints: dict[str, bytes] = field(default_factory=dict)

    def count_readings(self) -> int:
        return sum(map(len, self.readings.values())) // 3

    def __bool__(self) -> bool:
        return bool(self.readings or self.checkpoints)

    def add_batch(self, later: "ReadingBatch") -> None:
        for key, rows in later.readings.items():
            self.readings.setdefault(key, array("d")).extend(rows)
        self.checkpoints |= later.checkpoints

    def to_bytes(self) -> bytes:
        """Return the stored form, a list of rows whose column order is part of the format."""
        readings = []
        for key, rows in self.readings.items():
            source = [key.source.id, key.source.label, key.source.options, key.source.limit_kw]
            readings.append([source, key.name, key.legacy_name, np.asarray(rows, "<f8").tobytes()])
        return zlib.compress(serialization.pack_record([readings, self.checkpoints]), 1)

    @classmethod
    def from_bytes(cls, data: bytes) -> "ReadingBatch":
        readings, checkpoints = serialization.parse_msgpack(zlib.decompress(data))
        batch = cls(checkpoints=checkpoints)
        for (source_id, label, options, limit_kw), name, legacy_name, rows in readings:
            source = SourceTag(id=source_id, label=label, options=options, limit_kw=limit_kw)
            key = MeterKey(source=source, name=name, legacy_name=legacy_name)
            batch.readings[key] = array("d", np.frombuffer(rows, "<f8").tolist())
        return batch


@dataclass
class LogContents:
    signature: tuple[int, int, int] | None = None  # of the file that was read
    batch: ReadingBatch = field(default_factory=ReadingBatch)
    frame_count: int = 0
    valid_bytes: int = 0


class WriteAheadLog:
    """Safe for concurrent processes, but not for threads: the owner must serialize calls."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._contents = LogContents()

    def read_contents(self) -> LogContents:
        with self._translate_errors():
            try:
                signature = _get_signature(self.path.stat())
                if signature != self._contents.signature:
                    self._contents = _parse_frames(self.path.read_bytes(), signature)
            except FileNotFoundError:
                self._contents = LogContents()
        return self._contents

    def append_batch(self, batch: ReadingBatch) -> None:
        """Append one frame, and sync it before returning."""
        body = batch.to_bytes()
        frame = _HEADER.pack(_MAGIC, len(body), zlib.crc32(body)) + body
        with self._lock_file() as file:
            contents = self.read_contents()
            if contents.signature and contents.signature[1] != contents.valid_bytes:
                file.truncate(contents.valid_bytes)
            file.seek(contents.valid_bytes)
            file.write(frame)
            file.flush()
            os.fdatasync(file.fileno()) if hasattr(os, "fdatasync") else os.fsync(file.fileno())
            contents.batch.add_batch(batch)
            contents.frame_count += 1
            contents.valid_bytes += len(frame)
            contents.signature = _get_signature(os.fstat(file.fileno()))

    @contextmanager
    def drain_batch(self) -> Iterator[ReadingBatch]:
        """Yield all logged data, and truncate the log if the block succeeds."""
        if not self.read_contents().valid_bytes:
            yield ReadingBatch()
            return
        with self._lock_file() as file:
            yield self.read_contents().batch
            file.truncate(0)
            os.fsync(file.fileno())

    @contextmanager
    def _lock_file(self) -> Iterator[BinaryIO]:
        with self._translate_errors():
            if not self.path.exists():
                self._create_file()
            with self.path.open("r+b") as file:
                fcntl.flock(file, fcntl.LOCK_EX)
                yield file

    def _create_file(self) -> None:
        self.path.touch(0o600)
        if os.geteuid() == 0:  # otherwise the service's user could not open a file that root created
            directory_stat = self.path.parent.stat()
            os.chown(self.path, directory_stat.st_uid, directory_stat.st_gid)
        atomic_files.rename_durably(self.path, self.path)  # syncs the directory entry

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise StorageError(f"cannot use {self.path}: {error.strerror}") from error


def _get_signature(status: os.stat_result) -> tuple[int, int, int]:
    return status.st_ino, status.st_size, status.st_mtime_ns


def _parse_frames(data: bytes, signature: tuple[int, int, int]) -> LogContents:
    """Parse all valid frames. A corrupt frame is skipped, and does not affect later frames."""
    contents = LogContents(signature)
    position = data.find(_MAGIC)
    while 0 <= position <= len(data) - _HEADER.size:
        _, length, checksum = _HEADER.unpack_from(data, position)
        body = data[position + _HEADER.size : position + _HEADER.size + length]
        if length and len(body) == length and zlib.crc32(body) == checksum:
            contents.batch.add_batch(ReadingBatch.from_bytes(body))
            contents.frame_count += 1
            contents.valid_bytes = position + _HEADER.size + length
        position = data.find(_MAGIC, max(position + 1, contents.valid_bytes))
    return contents
