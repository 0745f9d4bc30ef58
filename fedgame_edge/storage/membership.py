"""Stores a station's fleet membership: its key and certificate, and the traffic and last error of its connection."""

from dataclasses import replace
from pathlib import Path

from fedgame_edge.schema.enrollment import StoredMembership
from fedgame_edge.schema.settings import LinkRecord
from fedgame_edge.util import serialization
from fedgame_edge.util.atomic_files import write_private_file
from fedgame_edge.util.errors import FedgameError, InputError, StorageError
from fedgame_edge.util.sqlite import CorruptDataError, Database

REJOIN_REMEDY = "ask the operator for `coordinator invite NAME --replace`, and `join` with it here; the history stays"


class MembershipFiles:
    """The identity files. They are outside the database, so that database corruption never requires a site visit."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.key_path = directory / "key.pem"
        self.certificate_path = directory / "certificate.pem"
        self.record_path = directory / "membership"

    def read_membership(self) -> StoredMembership | None:
        """Return None if the station has not joined a fleet."""
        if not self.record_path.exists():
            return None
        try:
            return serialization.unpack_record(StoredMembership, self.record_path.read_bytes())
        except OSError as error:
            raise StorageError(f"cannot read {self.record_path}: {error.strerror}") from error
        except ValueError as error:
            raise CorruptDataError(f"{self.record_path} is damaged ({error}): {REJOIN_REMEDY}") from error

    def read_membership_if_valid(self) -> StoredMembership | None:
        """Also return None for a corrupt file, which a new invite replaces."""
        try:
            return self.read_membership()
        except CorruptDataError:
            return None

    def require_membership(self) -> StoredMembership:
        stored = self.read_membership()
        if stored is None:
            raise InputError(f"the station in {self.directory} has not joined a fleet: run `join INVITE`")
        return stored

    def write_membership(self, stored: StoredMembership) -> None:
        write_private_file(self.certificate_path, stored.membership.certificate.encode())
        self._write_record(stored)

    def record_key_retirement(self, fleet: str, retired_before_s: int) -> None:
        stored = self.read_membership_if_valid()
        if stored and stored.membership.fleet == fleet and stored.retired_before_s < retired_before_s:
            self._write_record(replace(stored, retired_before_s=retired_before_s))

    def get_pending_key_path(self, invite_hash: bytes) -> Path:
        """Return the path that holds a new key until the coordinator accepts it."""
        return self.directory / f"key-{invite_hash.hex()}.pem"

    def commit_pending_key(self, pending_key_path: Path, stored: StoredMembership) -> None:
        """Install the key and membership. The pending key is deleted last, so an interrupted `join` can be repeated."""
        write_private_file(self.key_path, pending_key_path.read_bytes())
        self.write_membership(stored)
        self._delete_pending_keys()

    def delete_files(self) -> None:
        for path in (self.record_path, self.certificate_path, self.key_path):
            path.unlink(missing_ok=True)
        self._delete_pending_keys()

    def _write_record(self, stored: StoredMembership) -> None:
        """Write the record. `retired_before_s` never decreases, even if `stored` was read before a retirement."""
        current = self.read_membership_if_valid()
        if current and current.membership.fleet == stored.membership.fleet:
            stored = replace(stored, retired_before_s=max(stored.retired_before_s, current.retired_before_s))
        write_private_file(self.record_path, serialization.pack_record(stored))

    def _delete_pending_keys(self) -> None:
        for path in self.directory.glob("key-*.pem"):
            path.unlink()


class LinkStore:
    def __init__(self, database: Database) -> None:
        self._database = database

    def read_record(self) -> LinkRecord:
        return self._database.get_record("link", LinkRecord) or LinkRecord()

    def save_record(self, record: LinkRecord) -> None:
        self._database.put_record("link", record)

    def save_link_error(self, error: FedgameError | None) -> None:
        with self._database.transaction():
            record = self.read_record()
            record.set_problem(error)
            self.save_record(record)

    def add_wire_bytes(self, wire_bytes: int) -> None:
        with self._database.transaction():
            record = self.read_record()
            record.add_wire_bytes(wire_bytes)
            self.save_record(record)
