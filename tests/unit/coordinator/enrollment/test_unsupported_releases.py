"""The coordinator's responses to a station of an unsupported release, and to undecodable messages."""

import json
import time
import tomllib

import msgpack
import pytest
import torch
from typer.testing import CliRunner

from fedgame_cli.main import app
from fedgame_coordinator.rounds import rate_limiter
from fedgame_coordinator.rounds.core import CoordinatorCore, RoundSettings
from fedgame_coordinator.service.fleet_setup import create_fleet
from fedgame_coordinator.storage.station_registry import Roster
from fedgame_edge import RefusedError
from fedgame_edge.model.package import Package
from fedgame_edge.protocol import crypto, messages
from fedgame_edge.schema.enrollment import SitePreset
from fedgame_edge.schema.messages import NO_SEQ, RELEASE, DecodeErrorReport, Fetch, Update, Upload
from tests.support.releases import CURRENT_RELEASE_FIELDS
from tests.support.synthetic_fleet import send_request
from tests.support.targets import ROOT

NOW_S = time.time() + 86_400  # later than every enrollment


class SingleStationFleet:
    """A real store and core, with one simulated station."""

    def __init__(self, state_directory):
        self.store = create_fleet(state_directory, Package.load_shipped(900))
        self.core = CoordinatorCore(RoundSettings("fedavg"), self.store.get_package, {}, {}, torch.device("cpu"))
        self.key = crypto.generate_private_key()
        self.seq = 0

    def create_invite(self, package=None, replacing=False):
        package_id = package and self.store.add_package(package)
        return Roster(self.store).create_invite("a", SitePreset("UTC"), package_id, 100, replacing).token

    def assign_package(self, package):
        Roster(self.store).assign_package(self.store.add_package(package), [])

    def send_request(self, action, credential, **fields):
        self.membership = send_request(self.store, self.key, action, credential, **fields)
        return self.membership

    def send_message(self, message, **changes):
        """Return the responses, including the update if a round closes. A change to None deletes the field."""
        key = self.membership.key
        fields = msgpack.unpackb(messages.encode_message(message, key, "up"))
        fields = {name: changes.get(name, value) for name, value in fields.items() if changes.get(name, 0) is not None}
        self.core.set_admissions(Roster(self.store).create_admission_cache().refresh_rows().values())
        payload = messages.append_tag(msgpack.packb(fields)[: -messages.TAG_BYTES], key, "up")
        outgoing = self.core.handle_message(self.membership.station_id, payload, NOW_S)
        outgoing += self.core.close_due_rounds(NOW_S)
        self.store.save_rounds(self.core.round_states.items(), self.core.cohorts.items())
        return [messages.decode_message(each.payload, key, "down") for each in outgoing]

    def send_upload(self, package_id, **changes):
        self.seq += 1
        return self.send_message(
            Upload(self.seq, package_id, None, b"", 1, None, None, 0, **CURRENT_RELEASE_FIELDS), **changes
        )

    def run_command(self, *arguments):
        return CliRunner().invoke(app, ["coordinator", *arguments, "--state", str(self.store.directory)])


@pytest.fixture
def fleet(tmp_path):
    return SingleStationFleet(tmp_path / "fleet")


def test_release_is_the_projects_version():
    assert tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"] == RELEASE


def test_upload_of_an_unsupported_release_is_refused_until_the_station_is_upgraded(fleet):
    package_id = fleet.send_request("join", fleet.create_invite()).offer.package
    (receipt,) = fleet.send_upload(package_id, release=None, formats=None)  # release 0.1.0 sends neither field
    assert (receipt.outcome, receipt.offer) == ("refused", None) and "upgrade the station" in receipt.reason
    assert fleet.send_request("renew", fleet.membership.voucher, release="0.1.0", formats=[1]).certificate
    (station,) = json.loads(fleet.run_command("status", "--json").stdout)["stations"]
    assert (station["state"], station["why"], station["release"]) == ("rejected", receipt.reason, "0.1.0")
    assert (station["pending"], station["pending_codes"]) == ([receipt.reason], ["upgrade_required"])

    assert isinstance(fleet.send_upload(package_id)[-1], Update)
    (station,) = json.loads(fleet.run_command("status", "--json").stdout)["stations"]
    assert (station["release"], station["pending"]) == (RELEASE, []) and station["state"] != "rejected"


def test_join_of_an_unsupported_release_is_refused_and_the_invite_stays_valid(fleet):
    token = fleet.create_invite()
    with pytest.raises(RefusedError, match="upgrade the station"):
        fleet.send_request("join", token, release="0.1.0", formats=[1])
    assert fleet.send_request("join", token).name == "a"


def test_assigned_package_is_offered_until_the_station_runs_it(fleet):
    package_id = fleet.send_request("join", fleet.create_invite()).offer.package
    assigned = Package.load_shipped(3600)
    fleet.assign_package(assigned)
    assert {response.offer.package for response in fleet.send_upload(package_id)} == {assigned.id}
    assert f"model {assigned.id.hex()[:12]} is on offer" in fleet.run_command("status").stdout
    assert {response.offer for response in fleet.send_upload(assigned.id)} == {None}
    assert "Pending" not in fleet.run_command("status").stdout


@pytest.mark.parametrize(
    ("changes", "seq", "reason"),
    [
        ({"v": 2}, 7, "protocol version 2"),
        ({"kind": "no_such_kind"}, 7, "kind is unknown"),
        ({"delta": None}, 7, "lacks delta"),
        ({"seq": "seven"}, NO_SEQ, "upload.seq"),
        ({"kind": "x" * 5000}, 7, "kind is unknown"),
    ],
)
def test_undecodable_message_gets_a_receipt_with_the_reason(fleet, changes, seq, reason):
    upload = Upload(7, fleet.send_request("join", fleet.create_invite()).offer.package, None, b"", 1, None, None, 0)
    (receipt,) = fleet.send_message(upload, **changes)
    assert (receipt.seq, receipt.outcome) == (seq, "refused") and reason in receipt.reason
    assert reason in fleet.run_command("status").stdout


def test_fetch_of_a_package_that_does_not_exist_is_refused(fleet):
    fleet.send_request("join", fleet.create_invite())
    (receipt,) = fleet.send_message(Fetch(bytes(16), 0))
    assert receipt.seq == NO_SEQ and "does not exist" in receipt.reason


@pytest.mark.parametrize("changes", [{}, {"v": 2}, {"reason": 5}])
def test_decode_error_report_is_shown_and_gets_no_response(fleet, changes):
    fleet.send_request("join", fleet.create_invite())
    assert fleet.send_message(DecodeErrorReport("too new"), **changes) == []
    assert "rejected" in fleet.run_command("status").stdout


def test_undecodable_messages_count_toward_the_rate_limit(fleet, monkeypatch):
    monkeypatch.setattr(rate_limiter, "BURST_TOKENS", 3)
    fleet.send_request("join", fleet.create_invite())
    assert [len(fleet.send_message(Fetch(bytes(16), 0), v=2)) for _ in range(5)] == [1, 1, 1, 0, 0]


def test_leaving_keeps_the_invite_of_the_replacement_gateway_valid(fleet):
    voucher = fleet.send_request("join", fleet.create_invite()).voucher
    token = fleet.create_invite(replacing=True)
    assert "a new gateway is invited" in fleet.run_command("status").stdout
    fleet.send_request("leave", voucher)
    with pytest.raises(RefusedError, match="has left"):
        fleet.send_request("join", token)
    fleet.key = crypto.generate_private_key()
    assert fleet.send_request("join", token).name == "a"


def test_invite_of_a_joined_station_explains_how_to_keep_its_history(fleet):
    fleet.send_request("join", fleet.create_invite())
    assert "fedgame-edge backup FILE" in str(fleet.run_command("invite", "a").exception)
    result = fleet.run_command("invite", "a", "--replace")
    assert "fedgame-edge restore FILE" in result.stderr and len(result.stdout.split()) == 1
