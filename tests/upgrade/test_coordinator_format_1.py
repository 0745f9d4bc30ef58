"""A coordinator and a backup of release 0.1.0 open without data loss. Every later release must keep these tests."""

import itertools
import json
import shutil
import sqlite3
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
from typer.testing import CliRunner

from fedgame_cli.main import app
from fedgame_coordinator.enrollment.handler import EnrollmentHandler
from fedgame_coordinator.service.backup import restore_backup
from fedgame_coordinator.service.fleet_setup import create_fleet
from fedgame_coordinator.storage.fleet_store import FleetStore
from fedgame_coordinator.storage.migrations import SCHEMA
from fedgame_coordinator.storage.station_registry import Roster
from fedgame_edge import StorageError
from fedgame_edge.model.package import Package
from fedgame_edge.protocol import crypto
from fedgame_edge.protocol.enrollment import Invite
from fedgame_edge.schema.enrollment import EnrollmentRequest
from fedgame_edge.storage.membership import MembershipFiles
from fedgame_edge.storage.state_directory import StateDirectory
from tests.support.releases import (
    CONVERTED_PACKAGE_ID,
    CURRENT_RELEASE_FIELDS,
    dump_database,
    run_until_killed,
    unpack_format_1,
)

TIME_INDEPENDENT_KEYS = ("name", "last_heard", "rounds", "evidence_days", "trust", "gain", "certificate_expires")


@pytest.fixture
def expected(tmp_path):
    return unpack_format_1(tmp_path)


def assert_state_is_intact(directory, root, expected):
    report = json.loads(CliRunner().invoke(app, ["coordinator", "status", "--json", "--state", str(directory)]).stdout)
    before = expected["coordinator"]
    assert report["fleet"] == before["fleet"] and report["releases"] == {"0.1.0": 3}
    # Only the cohort of the operator's package is kept. The other stations are assigned the current shipped package.
    (cohort,), (earlier,) = report["cohorts"], [each for each in before["cohorts"] if each["recipe"] == "custom"]
    assert {field: cohort[field] for field in earlier} == earlier | {"model": CONVERTED_PACKAGE_ID[:12]}
    for station, earlier in zip(report["stations"], before["stations"], strict=True):
        assert [station[field] for field in TIME_INDEPENDENT_KEYS] == [
            earlier[field] for field in TIME_INDEPENDENT_KEYS
        ]
        package_id = CONVERTED_PACKAGE_ID if station["name"] == "custom" else Package.load_shipped(900).id.hex()
        assert station["model"] == station["assigned_model"] == package_id[:12]

    store = FleetStore(directory)
    round_states, upload_state = (
        store.load_round_states(),
        StateDirectory(root / "custom").learning.read_progress().upload_state,
    )
    assert np.array_equal(round_states["custom"].head, upload_state.sent_head)
    assert round_states["custom"].package == upload_state.package
    assert round_states["noisy"].head is round_states["plain"].head is None
    assert len(Roster(store).list_revoked_ids(0)) == 1
    assert store.get_settings().package == Package.load_shipped(900).id
    offer = store.load_offers()[upload_state.package]
    assert offer.sha256 == store.get_package(upload_state.package).sha256
    assert crypto.is_signature_valid(
        crypto.encode_public_key_der(store.authority_key), offer.get_signed_payload(), offer.signature
    )


def send_request(store, key, action, credential):
    request = EnrollmentRequest(action, crypto.encode_public_key_der(key), credential, **CURRENT_RELEASE_FIELDS)
    signature = crypto.sign_payload(key, request.get_signed_payload(bytes(16)))
    return EnrollmentHandler(store).handle_request(replace(request, signature=signature), bytes(16))


def test_coordinator_is_migrated_intact_and_keeps_a_rollback_copy(tmp_path, expected):
    path = tmp_path / "coordinator/coordinator.db"
    before = dump_database(path)
    assert_state_is_intact(path.parent, tmp_path, expected)
    assert dump_database(path.with_name("coordinator.db.format-1")) == before

    new_path = create_fleet(tmp_path / "fresh", Package.load_shipped(900)).database.path
    assert (
        dump_database(path)[0] == SCHEMA.format and dump_database(path)[1].keys() == dump_database(new_path)[1].keys()
    )


def test_backup_restores_intact_and_is_not_modified(tmp_path, expected):
    backup = tmp_path / "fleet.backup"
    content = backup.read_bytes()
    restore_backup(FleetStore(tmp_path / "restored"), backup)
    assert_state_is_intact(tmp_path / "restored", tmp_path, expected)
    assert backup.read_bytes() == content and list(tmp_path.glob("fleet.backup*")) == [backup]
    assert [path.name for path in (tmp_path / "restored").iterdir()] == ["coordinator.db"]


def test_backup_of_a_newer_release_is_rejected_with_its_path(tmp_path, expected):
    with closing(sqlite3.connect(tmp_path / "fleet.backup")) as connection:
        connection.execute("PRAGMA user_version = 99")
    with pytest.raises(StorageError, match=r"fleet\.backup has format 99"):
        restore_backup(FleetStore(tmp_path / "coordinator"), tmp_path / "fleet.backup")
    assert_state_is_intact(tmp_path / "coordinator", tmp_path, expected)


def test_old_invites_and_vouchers_still_work(tmp_path, expected):
    store = FleetStore(tmp_path / "coordinator")
    assert (
        send_request(
            store, crypto.generate_private_key(), "join", Invite.parse_invite(expected["unused_invite"]).token
        ).name
        == "invited"
    )

    with store.database.transaction() as connection:  # as after restoring a backup from before it joined
        connection.execute("DELETE FROM roster WHERE name = 'plain'")
    files = MembershipFiles(tmp_path / "plain")
    old = files.require_membership().membership
    new = send_request(store, crypto.load_private_key(files.key_path.read_bytes()), "renew", old.voucher)
    assert (new.name, new.key, new.offer.package) == (old.name, old.key, Package.load_shipped(900).id)


@pytest.mark.parametrize("job", ["open", "restore"])
def test_kill_during_the_migration_leaves_the_old_state_or_the_new(tmp_path, expected, job):
    directory = tmp_path / "killed"
    path = directory / "coordinator.db"

    def migrate():
        if job == "restore":
            restore_backup(FleetStore(directory), tmp_path / "fleet.backup")
        else:
            FleetStore(directory).get_settings()

    def dump_without_signatures():
        """The migration signs the new packages, and ECDSA signatures are random."""
        database_format, rows = dump_database(path)
        return database_format, rows | {"packages": [(package_id, data) for package_id, _, data in rows["packages"]]}

    def copy_old_state():
        shutil.rmtree(directory, ignore_errors=True)
        shutil.copytree(tmp_path / "coordinator", directory)

    def kill_at(statement_count):
        copy_old_state()
        if was_killed := run_until_killed(migrate, statement_count):
            crash_states.append(dump_without_signatures())
            assert FleetStore(directory).get_settings().certificate  # leftover files must not prevent opening it
        return was_killed

    copy_old_state()
    old, crash_states = dump_without_signatures(), []
    # Every seventh statement, and then each of the last seven.
    past_end = next(count for count in itertools.count(1, 7) if not kill_at(count))
    next(count for count in itertools.count(past_end - 7) if not kill_at(count))
    new = dump_without_signatures()
    assert crash_states.count(old) > 5 and new in crash_states and all(state in (old, new) for state in crash_states)
    assert_state_is_intact(directory, tmp_path, expected)
