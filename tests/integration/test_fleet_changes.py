"""Changes in a running fleet: replaced gateways, new model packages and mixed releases."""

import logging
import shutil
import time
from dataclasses import replace
from datetime import UTC, datetime

import numpy as np
import pytest

from fedgame_edge import InputError, LinkError, RefusedError, Station, StorageError
from fedgame_edge.federation.channel import ROUND_BYTES, MessageChannel
from fedgame_edge.federation.download import can_fetch_chunk
from fedgame_edge.federation.enrollment import Identity
from fedgame_edge.protocol import messages
from fedgame_edge.schema.messages import CHUNK_BYTES, Fetch, Receipt, Upload
from fedgame_edge.service.dependency_wiring import StationComponents
from fedgame_edge.storage.state_directory import StateDirectory
from fedgame_edge.timeseries.load_series import DAY_S
from fedgame_edge.transport import enrollment_client
from fedgame_edge.util import serialization
from tests.support.in_process_fleet import InProcessFleet, read_head
from tests.support.live_fleet import run_rounds, simulate_recent_load, wait_until
from tests.support.rejection_cases import write_modified_package


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    with InProcessFleet(tmp_path_factory.mktemp("changes"), serve=("--deadline", "0", "--method", "fedavg")) as fleet:
        yield fleet


@pytest.fixture(scope="module")
def custom_package(tmp_path_factory):
    return write_modified_package(tmp_path_factory.mktemp("package") / "own.fgm", 0.01)


@pytest.fixture
def stalled_downloads(monkeypatch):
    send = MessageChannel.send_message

    def send_or_fail_later_fetches(self, message):
        if isinstance(message, Fetch) and message.offset:
            raise LinkError("connection lost")
        send(self, message)

    monkeypatch.setattr(MessageChannel, "send_message", send_or_fail_later_fetches)


def test_joining_a_running_fleet_logs_no_warning(fleet, caplog):
    first = fleet.enroll_station("first")
    run_rounds(first)
    run_rounds(fleet.enroll_station("second"))
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]


def test_copied_state_directory_rejoins_with_a_new_invite(fleet):
    old_directory = fleet.enroll_station("depot", load=simulate_recent_load(1))
    run_rounds(old_directory, 2)
    first_invite = Identity(old_directory).require_membership().invite
    new_directory = shutil.copytree(old_directory, fleet.root / "depot on its new gateway")
    invite = fleet.create_invite("depot", replacing=True)
    with Station(new_directory) as station:
        station.join(invite)
        station.join(invite)
    old_identity, new_identity = Identity(old_directory), Identity(new_directory)
    assert np.array_equal(read_head(new_directory), read_head(old_directory))
    assert new_identity.get_station_id() != old_identity.get_station_id()
    assert new_identity.require_membership().previous_invite_hashes == [first_invite]
    assert len(list(new_directory.glob("key*"))) == 1

    status = run_rounds(new_directory)
    assert (status.name, status.history_days, status.rounds) == ("depot", 30, 3) and fleet.is_in_sync_with(
        "depot", new_directory
    )
    with pytest.raises(RefusedError, match="replaced"):
        Identity(old_directory).renew_membership()


def test_rejected_or_interrupted_rejoin_loses_nothing(fleet, monkeypatch):
    directory = fleet.enroll_station("interrupted")
    withdrawn = fleet.create_invite("interrupted", replacing=True)
    invite = fleet.create_invite("interrupted", replacing=True)
    with pytest.raises(RefusedError, match="unknown"):
        Station(directory).join(withdrawn)
    assert run_rounds(directory).rounds == 1

    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr("fedgame_edge.storage.membership.MembershipFiles.write_membership", lambda *_: 1 / 0)
        Station(directory).join(invite)
    Station(directory).join(invite)
    assert run_rounds(directory).rounds == 2


@pytest.mark.parametrize("name", ["key.pem", "membership"])
def test_rejoining_after_a_corrupt_identity_keeps_the_history(fleet, name):
    directory = fleet.enroll_station(f"lost {name}", load=simulate_recent_load(2))
    (directory / name).write_bytes(b"torn")
    with pytest.raises(StorageError, match="--replace"):
        Identity(directory).renew_membership()
    Station(directory).join(fleet.create_invite(f"lost {name}", replacing=True))
    assert run_rounds(directory).history_days == 30


def test_empty_replacement_gateway_warns_of_the_missing_history(fleet, caplog):
    run_rounds(fleet.enroll_station("yard", load=simulate_recent_load(3)))
    Station(fleet.root / "empty").join(fleet.create_invite("yard", replacing=True))
    assert "had 30 days of load" in caplog.text and "restore FILE" in caplog.text


def test_invite_from_another_fleet_is_rejected_until_a_forced_leave(fleet):
    directory = fleet.enroll_station("guest", load=simulate_recent_load(4))
    files = Identity(directory)._files
    stored = files.require_membership()
    files.write_membership(replace(stored, membership=replace(stored.membership, fleet="00000000")))
    StateDirectory(directory).settings.update_settings(fleet="00000000")
    invite = fleet.create_invite("guest elsewhere")
    with Station(directory) as station:
        with pytest.raises(InputError, match=r"`leave` with `force`.*history, forecaster and settings stay"):
            station.join(invite)
        station.leave(force=True)
        station.join(invite)
    status = run_rounds(directory)
    assert (status.name, status.history_days) == ("guest elsewhere", 30)


def test_rounds_continue_during_a_stalled_download_and_a_withdrawn_offer_cancels_it(
    fleet, custom_package, stalled_downloads
):
    directory = fleet.enroll_station("stalled", load=simulate_recent_load(5), allow_operator_model=True)
    before = run_rounds(directory)
    current_package = StationComponents(StateDirectory(directory)).learners.load_learner().model.package
    head = read_head(directory)
    fleet.assign_package("stalled", custom_package)
    status = run_rounds(directory, 3)
    assert (status.rounds, status.model) == (4, before.model) and not np.array_equal(head, read_head(directory))
    assert "is fetched: connection lost" in status.problem

    fleet.assign_package("stalled", current_package)
    assert run_rounds(directory).problem is None and StateDirectory(directory).link.read_record().pending_offer is None


def test_download_reserves_bytes_for_rounds_and_resumes_next_month(fleet, custom_package):
    directory = fleet.enroll_station("thin", allow_operator_model=True)
    run_rounds(directory)
    fleet.assign_package("thin", custom_package)
    state = StateDirectory(directory)
    remaining_bytes = state.settings.get_profile().monthly_bytes - state.link.read_record().add_wire_bytes(0)
    state.link.add_wire_bytes(remaining_bytes - ROUND_BYTES - CHUNK_BYTES + 1)
    status = run_rounds(directory, 2)
    assert status.rounds == 3 and status.problem_code == "download_over_budget"

    state.link.save_record(replace(state.link.read_record(), month="1999-12"))
    assert custom_package.id.hex()[:12] in run_rounds(directory).model


@pytest.mark.parametrize("monthly_bytes", [50_000, 400_000])
def test_download_and_daily_rounds_both_progress_within_any_budget(monthly_bytes):
    spent_bytes = chunk_count = rounds = 0
    for day in range(31):
        while can_fetch_chunk(spent_bytes, monthly_bytes, datetime(2030, 1, 1, tzinfo=UTC).timestamp() + day * DAY_S):
            spent_bytes += CHUNK_BYTES
            chunk_count += 1
        if spent_bytes + ROUND_BYTES <= monthly_bytes:
            spent_bytes += ROUND_BYTES
            rounds += 1
    assert min(chunk_count * CHUNK_BYTES, rounds * ROUND_BYTES) > 0.3 * monthly_bytes and spent_bytes <= monthly_bytes


def test_new_station_trains_locally_until_its_first_package_is_downloaded(fleet, custom_package, stalled_downloads):
    directory = fleet.enroll_station(
        "newcomer", custom_package, load=simulate_recent_load(6), allow_operator_model=True
    )
    head = read_head(directory)
    with Station(directory) as station:
        station.start()
        wait_until(lambda: "is fetched" in (station.status().problem or ""))
    assert not np.array_equal(head, read_head(directory)) and fleet.read_round_state("newcomer").head is None


def test_station_is_told_why_its_message_cannot_be_decoded(fleet, monkeypatch):
    directory = fleet.enroll_station("newer release")
    monkeypatch.setitem(serialization.RECORD_NAMES, Upload, "unknown_kind")
    with pytest.raises(RefusedError, match=r"kind.*unknown_kind"):
        run_rounds(directory)
    assert "unknown_kind" in Station(directory).status().problem


def test_coordinator_is_told_once_why_its_messages_cannot_be_decoded(fleet, monkeypatch):
    directory = fleet.enroll_station("older release")
    monkeypatch.setitem(messages._MESSAGE_TYPES, "down", (Receipt,))
    with pytest.raises(RefusedError, match="cannot read a message from the coordinator"):
        run_rounds(directory)
    assert "'update'" in Station(directory).status().problem
    assert "'update'" in wait_until(lambda: fleet.read_round_state("older release").last_rejection)
    time.sleep(0.3)
    assert fleet.read_round_state("older release").rejections == 1


def test_listener_reports_an_unsupported_protocol_version(fleet, monkeypatch):
    request = enrollment_client.EnrollmentRequest
    monkeypatch.setattr(
        enrollment_client, "EnrollmentRequest", lambda *fields, **keywords: request(*fields, **keywords, v=2)
    )
    with pytest.raises(RefusedError, match=r"cannot read the request.*protocol version 2"):
        fleet.enroll_station("version two")
