"""Backup and restore, including the revocations made after the backup."""

import shutil
import stat
import subprocess
import sys
import time

import pytest

from fedgame_coordinator.brokers import config_files
from fedgame_coordinator.pki import revocation
from fedgame_coordinator.pki.authority import CertificateAuthority
from fedgame_coordinator.service.backup import create_backup, restore_backup
from fedgame_coordinator.service.fleet_setup import create_fleet
from fedgame_coordinator.storage.fleet_store import FleetStore
from fedgame_coordinator.storage.station_registry import Roster
from fedgame_edge.federation.enrollment import Identity
from fedgame_edge.model.package import Package
from fedgame_edge.protocol import crypto
from fedgame_edge.schema.enrollment import SitePreset
from fedgame_edge.timeseries.load_series import DAY_S
from fedgame_edge.util.errors import InputError, RefusedError
from tests.conftest import require_dependency
from tests.support import releases
from tests.support.live_fleet import run_cli
from tests.support.synthetic_fleet import enroll_stations, send_request


@pytest.fixture
def store(tmp_path):
    return create_fleet(tmp_path / "fleet", Package.load_shipped(900), host="127.0.0.1")


class EnrolledStation:
    def __init__(self, store, name):
        ((_, self.key, self.membership),) = enroll_stations(store, [name])

    def renew_membership(self, store):
        return send_request(store, self.key, "renew", self.membership.voucher)

    def is_listed(self, store):
        _, serials = CertificateAuthority(store.authority_key).parse_revocation_list(
            revocation.build_revocation_list(store, store.get_settings())
        )
        return crypto.load_certificate(self.membership.certificate).serial_number in serials


def restore_fleet(backup_path, state_directory, crl_path=None):
    return restore_backup(FleetStore(state_directory), backup_path, crl_path), FleetStore(state_directory)


@pytest.mark.parametrize("crl_delay_days", [0, 100, 800])
def test_newer_list_revokes_stations_that_joined_before_or_after_the_backup(
    store, tmp_path, monkeypatch, crl_delay_days
):
    early, active = EnrolledStation(store, "early"), EnrolledStation(store, "active")
    create_backup(store, tmp_path / "backup")
    late, newcomer = EnrolledStation(store, "late"), EnrolledStation(store, "newcomer")
    Roster(store).revoke_station("early"), Roster(store).revoke_station("late")
    real_time = time.time
    monkeypatch.setattr(time, "time", lambda: real_time() + crl_delay_days * DAY_S)

    source = store
    for generation, days in enumerate(
        [crl_delay_days, crl_delay_days + 200]
    ):  # the second pass uses the restored fleet's list
        monkeypatch.setattr(time, "time", lambda days=days: real_time() + days * DAY_S)
        crl_path = config_files.write_revocation_list(source)
        result, source = restore_fleet(tmp_path / "backup", tmp_path / f"new {generation}", crl_path)
        assert result.revoked_names == ["early"] and result.revocations_until_s == pytest.approx(time.time(), abs=60)
        assert result.has_timestamp and result.created_s == pytest.approx(real_time(), abs=60)
        for station in (early, late):
            with pytest.raises(RefusedError, match="revoked"):
                station.renew_membership(source)
            assert station.is_listed(source) or days > 365  # by then its certificate has expired
        for station in (active, newcomer):
            assert station.renew_membership(source).key == station.membership.key and not station.is_listed(source)


def test_list_next_to_a_corrupt_database_is_imported_automatically(store, tmp_path):
    stolen = EnrolledStation(store, "stolen")
    create_backup(store, tmp_path / "backup")
    Roster(store).revoke_station("stolen")
    config_files.write_revocation_list(store)
    store.database.close()
    store.database.path.write_bytes(b"\xff" * 5000)
    with pytest.raises(RefusedError, match="revoked"):
        stolen.renew_membership(restore_fleet(tmp_path / "backup", store.directory)[1])


def test_invalid_list_is_rejected_and_nothing_is_restored(store, tmp_path):
    create_backup(store, tmp_path / "backup")
    other = create_fleet(tmp_path / "other", Package.load_shipped(900))
    for path, reason in [
        (other.directory / "broker/revoked.pem", "another fleet's"),
        (store.directory / "broker/authority.pem", "not a revocation list"),
        (tmp_path / "missing", "cannot read"),
    ]:
        with pytest.raises(InputError, match=reason):
            restore_fleet(tmp_path / "backup", tmp_path / "new", path)
        assert not (tmp_path / "new").exists()


def test_commands_print_the_backup_date_and_advice(store, tmp_path):
    EnrolledStation(store, "stolen")
    Roster(store).create_invite("later", SitePreset(), None, 1000, False)
    create_backup(store, tmp_path / "backup")
    assert "Back up again" in run_cli("coordinator", "revoke", "stolen", "--state", store.directory).stdout
    crl_path = store.directory / "broker/revoked.pem"  # `serve` does not run, so `revoke` has written it
    output = run_cli(
        "coordinator", "restore", tmp_path / "backup", "--revoked", crl_path, "--state", tmp_path / "new"
    ).stdout
    assert time.strftime("made on %Y-%m-%d", time.gmtime((tmp_path / "backup").stat().st_mtime)) in output
    assert "stay out: stolen" in output and "1 open invite" in output


def test_backup_and_revocation_list_of_the_first_release_are_restored(tmp_path):
    env = require_dependency(
        releases.check_out_release(releases.FIRST_RELEASE_COMMIT, tmp_path / "release"), "the first release's commit"
    )
    expected = releases.unpack_format_1(tmp_path)
    membership = Identity(tmp_path / "plain").require_membership().membership
    shutil.copy(tmp_path / "fleet.backup", tmp_path / "copy")
    authority_key = FleetStore(tmp_path / "coordinator").secrets.authority_key
    script = (
        "import sys, time; from fedgame_coordinator.fleet.authority import Authority, keys; "
        "authority = Authority(keys.load_key(sys.stdin.buffer.read())); "
        f"sys.stdout.buffer.write(authority.revocation_list([{membership.station_id!r}], time.time()))"
    )
    pem = subprocess.check_output([sys.executable, "-c", script], input=authority_key, env=env)
    (tmp_path / "revoked.pem").write_bytes(pem)

    result, store = restore_fleet(tmp_path / "copy", tmp_path / "new", tmp_path / "revoked.pem")
    last_contact = max(each["last_heard"] or "" for each in expected["coordinator"]["stations"])
    assert not result.has_timestamp and time.strftime("%Y-%m-%d", time.gmtime(result.created_s)) == last_contact[:10]
    assert result.revoked_names == ["plain"]
    with pytest.raises(RefusedError, match="revoked"):
        send_request(
            store, crypto.load_private_key((tmp_path / "plain/key.pem").read_bytes()), "renew", membership.voucher
        )


def test_restore_readmits_later_stations_and_keeps_later_revocations(store, tmp_path):
    stolen = EnrolledStation(store, "stolen")
    create_backup(store, tmp_path / "backup")
    late = EnrolledStation(store, "late")
    Roster(store).revoke_station("stolen")
    restore_backup(store, tmp_path / "backup")
    store = FleetStore(store.directory)
    assert Roster(store).list_entries() == []
    assert late.renew_membership(store).key == late.membership.key
    with pytest.raises(RefusedError, match="revoked"):
        stolen.renew_membership(store)


def test_restore_rejects_a_file_that_is_not_a_backup(store, tmp_path):
    (tmp_path / "notes").write_text("not a database, but long enough to have a header" * 9)
    before = store.database.path.read_bytes()
    for name in ("notes", "missing"):
        with pytest.raises(InputError, match="not a coordinator's backup"):
            restore_backup(store, tmp_path / name)
    assert store.database.path.read_bytes() == before


def test_state_files_and_backup_are_private(store):
    create_backup(store, store.directory / "backup")
    assert {stat.S_IMODE(path.stat().st_mode) for path in store.directory.rglob("*") if path.is_file()} == {0o600}
