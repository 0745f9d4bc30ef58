"""A site's consent to models and its privacy settings survive upgrades, repairs and restores."""

import sqlite3
import threading
import time
from contextlib import closing
from dataclasses import replace

import msgpack
import pytest
from hypothesis import given
from hypothesis import strategies as st
from typer.testing import CliRunner

from fedgame_cli.main import app
from fedgame_edge import InputError, Privacy, Station
from fedgame_edge.federation import consent
from fedgame_edge.federation.enrollment import Identity
from fedgame_edge.schema.enrollment import SitePreset
from fedgame_edge.schema.messages import Offer
from fedgame_edge.service.dependency_wiring import StationComponents
from fedgame_edge.service.repair import repair_database
from fedgame_edge.service.scheduler import create_round_session
from fedgame_edge.storage import recovery
from fedgame_edge.storage.membership import MembershipFiles
from fedgame_edge.storage.migrations.model_packages import load_package
from fedgame_edge.storage.state_directory import StateDirectory
from fedgame_edge.training import differential_privacy
from tests.support.database_corruption import DATABASE_LOSSES, edit_record
from tests.support.errors import raises_code
from tests.support.releases import unpack_format_1

UNKNOWN_OFFER = Offer(bytes(32), 1_000_000, b"")


@pytest.fixture
def legacy_root(tmp_path):
    """Stations of the first release: `noisy` adds noise, and `custom` runs its operator's own package."""
    unpack_format_1(tmp_path)
    return tmp_path


def build_custom_offer(legacy_root):
    package = load_package((legacy_root / "own.fgm").read_bytes())
    return Offer(package.sha256, len(package.data), b"")


def set_spent_rho(state, rho):
    state.learning.save_progress(replace(state.learning.read_progress(), privacy_rho=rho))


def create_session(state):
    return create_round_session(StationComponents(state), Identity(state.path), threading.Event())


@pytest.mark.parametrize("event", ["upgrade", "restore", "lost database", "damaged setting", "lost settings"])
def test_current_operator_package_stays_allowed_and_others_are_declined(legacy_root, event):
    state = StateDirectory(legacy_root / "custom")
    state.settings.read_settings()
    if event == "restore":
        Station(state.path).backup(legacy_root / "site.backup")
        Station(legacy_root / "new").restore(legacy_root / "site.backup")
        state = StateDirectory(legacy_root / "new")
    elif event == "lost database":
        recovery.write_snapshot(state.database)
        state.database.close()
        DATABASE_LOSSES["overwritten"](state.database.path)
    elif event != "upgrade":
        recovery.get_snapshot_path(state.database).unlink(missing_ok=True)
        corrupt_fields = {"package": 7} if event == "damaged setting" else {"package": b"", "fleet": ""}
        edit_record(state, "settings", lambda fields: fields.update(corrupt_fields))
    repair_database(state)
    status = Station(state.path).status()
    offer, settings = build_custom_offer(legacy_root), state.settings.read_settings()
    assert offer.package.hex()[:12] in status.model and [each.code for each in status.notices] == ["operator_model"]
    assert consent.is_model_allowed(settings, offer) and not consent.is_model_allowed(settings, UNKNOWN_OFFER)


def test_download_from_the_first_release_resumes_only_with_consent(legacy_root):
    state = StateDirectory(legacy_root / "plain")
    state.link.save_record(replace(state.link.read_record(), pending_offer=UNKNOWN_OFFER))
    state.learning.save_progress(
        replace(
            state.learning.read_progress(), trained_at_s=time.time(), quick_rounds_left=0, quick_rounds_history_days=365
        )
    )
    assert not create_session(state).has_work() and Station(state.path).status().declined_model == "0" * 12
    Station(state.path).join(allow_operator_model=True)
    assert create_session(state).has_work() and Station(state.path).status().declined_model is None


@pytest.mark.parametrize("event", ["restore", "repair"])
def test_restore_or_repair_does_not_reenable_withdrawn_consent(legacy_root, event):
    state = StateDirectory(legacy_root / "plain")
    with Station(state.path) as station:
        station.join(allow_operator_model=True)
        station.backup(legacy_root / "site.backup")
        snapshot = recovery.get_snapshot_path(state.database).read_bytes()
        station.join(allow_operator_model=False)
        if event == "restore":
            station.restore(legacy_root / "site.backup")
    if event == "repair":
        recovery.get_snapshot_path(state.database).write_bytes(snapshot)
        DATABASE_LOSSES["overwritten"](state.database.path)
        assert repair_database(state)
    assert not consent.is_model_allowed(state.settings.read_settings(), UNKNOWN_OFFER)


@given(st.floats(0.3, 100), st.floats(0, 3), st.floats(0.01, 100))
def test_remaining_upload_count_is_the_maximum_within_the_epsilon_limit(multiplier, spent_rho, limit):
    noise = Privacy(multiplier)
    uploads_left = differential_privacy.count_remaining_uploads(noise, spent_rho, limit)
    assert not uploads_left or differential_privacy.compute_epsilon(spent_rho + uploads_left * noise.rho) <= limit * (
        1 + 1e-9
    )
    assert differential_privacy.compute_epsilon(spent_rho + (uploads_left + 1) * noise.rho) > limit * (1 - 1e-9)


def test_upgrade_past_the_epsilon_limit_withdraws_the_pending_upload(legacy_root):
    state = StateDirectory(legacy_root / "noisy")
    session = create_session(state)
    session.core.begin_round(
        StationComponents(state).learners.read_training_history(session.core.learner, time.time()), time.time()
    )
    state.learning.save_progress(session.core.progress)
    assert create_session(state).core.outbox and not create_session(state).core.should_upload(time.time() + 1e6)
    set_spent_rho(state, 6)
    assert create_session(state).core.outbox is None and not create_session(state).core.should_upload(0, is_forced=True)
    status = Station(state.path).status()
    assert (status.privacy_max_epsilon, status.privacy_uploads_left) == (10, 0)
    assert "--max-epsilon" in CliRunner().invoke(app, ["status", "--state", str(state.path)]).output


@pytest.mark.parametrize("event", [*DATABASE_LOSSES, "restore", "restore over damage", "leave", "damaged copy"])
def test_spent_privacy_budget_survives_repair_restore_and_leave(legacy_root, event):
    state = StateDirectory(legacy_root / "noisy")
    recovery.write_snapshot(state.database)
    with Station(state.path) as station:
        station.backup(legacy_root / "site.backup")
    set_spent_rho(state, 1.5)
    state.database.close()
    if event in DATABASE_LOSSES or event == "restore over damage":
        DATABASE_LOSSES.get(event, DATABASE_LOSSES["overwritten"])(state.database.path)
    with Station(state.path) as station:
        if event.startswith("restore"):
            station.restore(legacy_root / "site.backup")
        elif event == "leave":
            station.leave(force=True)
        elif event == "damaged copy":
            (state.path / "privacy-spent").write_bytes(b"torn")
        else:
            station.join()
        assert station.status().privacy_epsilon == round(differential_privacy.compute_epsilon(1.5), 3)


@pytest.mark.parametrize(
    ("message", "code", "options"),
    [
        ("damage has made the privacy setting unreadable, so nothing is uploaded", "privacy_lost", {"privacy": False}),
        ("Another upload would pass this site's limit on epsilon, so uploads", "privacy_limit", {"max_epsilon": 50}),
    ],
)
def test_problem_stored_without_a_code_is_migrated_and_cleared_by_join(legacy_root, message, code, options):
    with closing(sqlite3.connect(legacy_root / "noisy/station.db")) as connection, connection:
        link = msgpack.packb({"problem": message, "refused_because": ""})
        connection.execute("REPLACE INTO records VALUES ('link', ?)", [link])
    with Station(legacy_root / "noisy") as station:
        station.join()
        assert (station.status().problem, station.status().problem_code) == (message, code)
        station.join(**options)
        assert (station.status().problem, station.status().problem_code) == (None, None)


def test_max_epsilon_changes_only_when_the_site_sets_it(legacy_root):
    state = StateDirectory(legacy_root / "noisy")
    with Station(state.path) as station:
        station.join(max_epsilon=50)
        station.backup(legacy_root / "site.backup")
        station.join(max_epsilon=8)
        station.join(privacy=Privacy(20))
        station.restore(legacy_root / "site.backup")
    assert (state.settings.read_settings().max_epsilon, state.settings.read_settings().privacy) == (8, Privacy(20))
    recovery.get_snapshot_path(state.database).unlink()
    edit_record(state, "settings", lambda fields: fields.update(max_epsilon="eight"))
    assert repair_database(state) and state.settings.read_settings().privacy_lost


@pytest.mark.parametrize(
    ("name", "limit"), [("plain", 5), ("noisy", 0), ("noisy", float("inf")), ("noisy", float("nan"))]
)
def test_invalid_max_epsilon_is_rejected(legacy_root, name, limit):
    with raises_code("max_epsilon_without_noise" if name == "plain" else "invalid_max_epsilon", InputError):
        Station(legacy_root / name).join(max_epsilon=limit)


def test_renewed_presets_are_shown_redacted_and_open_no_file(legacy_root, caplog):
    files = MembershipFiles(legacy_root / "plain")
    stored = files.require_membership()
    (legacy_root / "greedy.toml").write_text("monthly_bytes = 123_456_789\n")
    site = SitePreset(
        "UTC", profiles=[str(legacy_root / "greedy.toml"), "thin"], sources=["evcc://me:s3cret@meter/\x1b[2J"]
    )
    files.write_membership(replace(stored, membership=replace(stored.membership, site=site)))
    state = StateDirectory(legacy_root / "plain")
    edit_record(state, "settings", lambda fields: fields.update(fleet="", profile=None))
    recovery.get_snapshot_path(state.database).unlink(missing_ok=True)
    Station(state.path).join()
    output = CliRunner().invoke(app, ["status", "--state", str(state.path)]).output
    assert "(preset by the coordinator)" in output and "profile thin" in output and "evcc://meter" in caplog.text
    assert not any(text in output + caplog.text for text in ("s3cret", "\x1b", "greedy"))
    assert state.settings.get_profile().monthly_bytes < 123_456_789
