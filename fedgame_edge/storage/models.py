"""Stores model packages, partial downloads, learner state, round progress and the privacy budget spent."""

import secrets
import sqlite3
from collections.abc import Iterator
from contextlib import suppress
from hashlib import sha256

from fedgame_edge.model.package import Package
from fedgame_edge.schema.federation import RoundProgress
from fedgame_edge.schema.training import LearnerState
from fedgame_edge.storage.migrations.model_packages import SHIPPED_FORMAT_1_INTERVALS_S, load_package
from fedgame_edge.util import serialization
from fedgame_edge.util.atomic_files import write_private_file
from fedgame_edge.util.errors import InputError
from fedgame_edge.util.sqlite import Database

MAX_PACKAGES = 3
_CORRECTION_RECORD = "last correction"


def get_learner_record_name(package_id: bytes) -> str:
    return f"learner {package_id.hex()}"


def upgrade_stored_packages(connection: sqlite3.Connection) -> Iterator[tuple[bytes, Package]]:
    """Yield the id and the replacement of each format-1 package in the `packages` table. Skips corrupt rows."""
    for (package_id,) in connection.execute("SELECT id FROM packages").fetchall():
        if interval_s := SHIPPED_FORMAT_1_INTERVALS_S.get(package_id):
            yield package_id, Package.load_shipped(interval_s)
            continue
        package = None
        with suppress(InputError, TypeError):
            (data,) = connection.execute("SELECT data FROM packages WHERE id = ?", [package_id]).fetchone()
            package = load_package(data) if sha256(data).digest()[:16] == package_id else None
        if package and package.id != package_id:
            yield package_id, package


class PackageStore:
    def __init__(self, database: Database) -> None:
        self._database = database

    def get_package(self, package_id: bytes) -> Package | None:
        """Return None if the package is missing or corrupt. The caller then downloads it again."""
        rows = self._database.query("SELECT data FROM packages WHERE id = ?", package_id)
        with suppress(InputError):
            if rows and (package := Package(rows[0][0])).id == package_id:
                return package
        return None

    def get_last_adopted_id(self) -> bytes:
        """Return the id of the most recently saved package, or empty bytes if that is missing or corrupt."""
        rows = self._database.query("SELECT id FROM packages ORDER BY adopted DESC LIMIT 1")
        return rows[0][0] if rows and self.get_package(rows[0][0]) else b""

    def save_package(self, package: Package) -> None:
        """Store `package`. The last MAX_PACKAGES are kept with their heads, so that a station can switch back."""
        with self._database.transaction() as connection:
            next_sequence = "(SELECT coalesce(max(adopted), 0) + 1 FROM packages)"
            connection.execute(f"REPLACE INTO packages VALUES (?, {next_sequence}, ?)", (package.id, package.data))
            expired_query = "SELECT id FROM packages ORDER BY adopted DESC LIMIT -1 OFFSET ?"
            for (old_id,) in connection.execute(expired_query, [MAX_PACKAGES]).fetchall():
                connection.execute("DELETE FROM packages WHERE id = ?", [old_id])
                self._database.delete_record(get_learner_record_name(old_id))

    def count_chunk_bytes(self, package_id: bytes) -> int:
        return int(self._database.query("SELECT total(length(data)) FROM chunks WHERE package = ?", package_id)[0][0])

    def add_chunk(self, package_id: bytes, offset: int, data: bytes) -> None:
        """Store a downloaded chunk, and delete the chunks of any other package."""
        with self._database.transaction() as connection:
            connection.execute("DELETE FROM chunks WHERE package != ?", [package_id])
            connection.execute("INSERT INTO chunks VALUES (?, ?, ?)", (package_id, offset, data))

    def join_chunks(self, package_id: bytes) -> bytes:
        rows = self._database.query("SELECT data FROM chunks WHERE package = ? ORDER BY offset", package_id)
        return b"".join(row[0] for row in rows)

    def delete_chunks(self) -> None:
        with self._database.transaction() as connection:
            connection.execute("DELETE FROM chunks")


class TrainingStore:
    def __init__(self, database: Database) -> None:
        self._database = database
        # A second copy of `privacy_rho`, which never decreases. A repair or a restore does not roll it back.
        self._privacy_spent_path = database.path.parent / "privacy-spent"

    def has_learner_state(self) -> bool:
        return bool(self._database.list_record_names("learner "))

    def read_learner_state(self, package_id: bytes) -> LearnerState | None:
        return self._database.get_record(get_learner_record_name(package_id), LearnerState)

    def save_learner_state(self, package_id: bytes, learner_state: LearnerState) -> None:
        self._database.put_record(get_learner_record_name(package_id), learner_state)

    def read_progress(self) -> RoundProgress:
        progress = self._database.get_record("progress", RoundProgress) or RoundProgress()
        progress.privacy_rho = max(progress.privacy_rho, self._read_spent_rho())
        return progress

    def save_progress(self, progress: RoundProgress) -> None:
        if progress.privacy_rho > self._read_spent_rho():
            write_private_file(self._privacy_spent_path, serialization.pack_record(progress.privacy_rho))
        self._database.put_record("progress", progress)

    def _read_spent_rho(self) -> float:
        try:
            return serialization.unpack_record(float, self._privacy_spent_path.read_bytes())
        except (OSError, ValueError):  # missing or corrupt: the database has the only copy
            return 0.0

    def reset_progress(self) -> None:
        """Restart the quick rounds from the current head. The spent privacy budget is kept."""
        self.save_progress(RoundProgress(privacy_rho=self.read_progress().privacy_rho))

    def read_correction_token(self) -> bytes | None:
        """Return a value that changes with each call of `record_correction`, in any process."""
        return self._database.get_packed_record(_CORRECTION_RECORD)

    def record_correction(self) -> None:
        self._database.put_record(_CORRECTION_RECORD, secrets.token_bytes(8))
