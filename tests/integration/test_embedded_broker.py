"""A fleet on the embedded broker. It has no access control, so these properties hold on any broker."""

import json
import socket
import struct
import zlib
from contextlib import closing

import msgpack
import numpy as np
import pytest

from fedgame_edge import LinkError, Privacy, RefusedError, Station
from fedgame_edge.federation.enrollment import Identity
from fedgame_edge.model.package import Package
from fedgame_edge.protocol import codecs
from fedgame_edge.protocol.messages import format_topic
from fedgame_edge.schema.enrollment import Broker
from fedgame_edge.schema.training import LearnerState
from fedgame_edge.service.dependency_wiring import StationComponents
from fedgame_edge.storage.state_directory import StateDirectory
from fedgame_edge.training.trainer import Learner
from fedgame_edge.transport.mqtt_client import MqttClient
from tests.support.errors import raises_code
from tests.support.live_fleet import LiveFleet, run_cli, run_rounds, simulate_recent_load, wait_until
from tests.support.targets import ROOT


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    with LiveFleet(tmp_path_factory.mktemp("embedded")) as fleet:
        yield fleet


def subscribe_to_all_topics(fleet):
    client = MqttClient(Broker("mqtt", "127.0.0.1", fleet.port), "subscriber", None, 10)
    client.connect(["#"])
    return closing(client)


def is_exact_head_encoding(delta, reference, head):
    """Return whether `delta` encodes exactly the quantized `head`. Decoding alone would ignore trailing bytes."""
    (step,) = struct.unpack_from("<f", delta)
    stream = zlib.decompressobj(-15)
    counts = np.frombuffer(stream.decompress(delta[4:]), np.int8)
    is_rounded = np.array_equal(counts, np.rint((head - reference) / np.float32(step)))
    return stream.eof and not stream.unused_data and is_rounded


def test_delta_check_detects_embedded_readings():
    reference, head = np.random.default_rng(0).normal(0, 0.1, (2, 100)).astype(np.float32)
    readings_kw = np.float32([7.4, 11, 3.7])
    assert is_exact_head_encoding(codecs.encode_delta(head, reference, 1), reference, head)
    assert not is_exact_head_encoding(codecs.encode_delta(head, reference, 1) + readings_kw.tobytes(), reference, head)
    assert not is_exact_head_encoding(
        codecs.encode_delta(np.append(head[:-3], readings_kw / 10), reference, 1), reference, head
    )


def test_station_publishes_only_top_layer_deltas_and_the_documented_fields(fleet, monkeypatch):
    trained, shared_head = [], Learner.get_shared_head
    monkeypatch.setattr(
        Learner, "get_shared_head", lambda self: trained.append(shared_head(self).copy()) or trained[-1]
    )
    load = simulate_recent_load(3, 30, "district")
    state_directory = fleet.enroll_station("private", load=load)
    with subscribe_to_all_topics(fleet) as client:
        run_rounds(state_directory, 3)
        captured = list(iter(lambda: client.receive_message(0.5), None))
    uploads = [(name, payload) for name, payload, _ in captured if name.split("/")[-1] not in ("reply", "update")]
    assert len(uploads) == 3 and {name.split("/", 2)[2] for name, _ in uploads} == {
        f"{Identity(state_directory).get_station_id()}/up"
    }

    section = (ROOT / "docs/security.md").read_text().partition("## What leaves a site")[2].partition("\n## ")[0]
    documented = {line.split("`")[1] for line in section.splitlines() if line.startswith("| `")}
    documented.remove("allows_operator_model")  # this site has not allowed that
    head = Package.load_shipped(900).weights
    for (_, payload), trained_head in zip(uploads, trained, strict=True):
        fields = msgpack.unpackb(payload)
        assert set(fields) == documented and len(payload) - len(fields["delta"]) < 270
        assert fields["evidence_days"] == 30 and fields["reference"] in (None, codecs.compute_digest(head))
        assert fields["inquiry"]["forecast"] is None
        assert is_exact_head_encoding(fields["delta"], head, trained_head)
        head = codecs.decode_delta(fields["delta"], head)
    assert np.array_equal(head, StateDirectory(state_directory).learning.read_progress().upload_state.sent_head)
    assert f"{len(head):,} weights" in section


def test_malformed_and_forged_messages_stop_neither_side(fleet):
    state_directory, other = fleet.enroll_station("target", load=simulate_recent_load(1)), fleet.enroll_station("other")
    fleet_id, station_id = (
        Identity(state_directory).require_membership().membership.fleet,
        Identity(state_directory).get_station_id(),
    )
    with subscribe_to_all_topics(fleet) as client:
        run_rounds(other)
        replayed = next(
            payload for name, payload, _ in iter(lambda: client.receive_message(5), None) if name.endswith("/up")
        )
        for payload in (b"\xc1", bytes(200_000), replayed):
            client.publish_message(format_topic(fleet_id, station_id, "up"), payload)
        client.publish_message(format_topic(fleet_id, "nobody", "up"), b"x")
        client.publish_message(format_topic(fleet_id, station_id, "update"), b"junk", retain=True)
        wait_until(lambda: [client.receive_message(0.1)] and "no such station" in fleet.log.read_text())
    assert fleet.read_round_state("target").head is None and "tag" in fleet.read_round_state("target").last_rejection
    assert run_rounds(state_directory).rounds == 1 and fleet.is_in_sync_with("target", state_directory)


def test_sdk_federates_in_the_background_and_locks_the_state_directory(fleet):
    state_directory = fleet.root / "vendor"
    with Station(state_directory) as station:
        station.join(fleet.create_invite("Vendor / #1 + co"), profile=[str(fleet.profile)])
        station.import_load(simulate_recent_load(2))
        station.start()
        station.record(11.0)
        wait_until(lambda: station.status().rounds >= 2)
        assert "another process" in run_cli("join", "--state", state_directory, check=False).stderr
        assert "P50" in run_cli("forecast", "--state", state_directory).stdout
    report = json.loads(fleet.run_command("status", "--json").stdout)
    assert [each["state"] for each in report["stations"] if each["name"] == "Vendor / #1 + co"] == ["healthy"]


def test_batch_invites_are_accepted_from_a_file_or_the_environment(fleet):
    (fleet.root / "names").write_text("\ufeffby file\r\n\r\nby variable\r\n")
    rows = fleet.run_command("invite", "--names-file", fleet.root / "names", "--timezone", "Asia/Tokyo").stdout.split(
        "\n"
    )
    (fleet.root / "invite").write_text(rows[1].split(",")[1] + "\n")
    run_cli("join", "--invite-file", fleet.root / "invite", "--once", "--state", fleet.root / "file")
    for _ in range(2):  # a service unit passes the same invite at every start
        run_cli("join", "--once", "--state", fleet.root / "variable", env={"FEDGAME_INVITE": rows[2].split(",")[1]})
    status = Station(fleet.root / "variable").status()
    assert (status.name, status.timezone, status.rounds) == ("by variable", "Asia/Tokyo", 2)


def test_cohorts_run_concurrently_and_a_station_can_return_to_its_previous_model(fleet):
    state_directory = fleet.enroll_station("reassigned", load=simulate_recent_load(4))
    first, package_15min = run_rounds(state_directory), Package.load_shipped(900)
    fleet.run_command("assign", "reassigned", "--interval", "60min")
    moved = run_rounds(state_directory, 2)
    previous_head = (
        StateDirectory(state_directory).database.get_record(f"learner {package_15min.id.hex()}", LearnerState).head
    )
    assert (moved.interval_min, moved.history_days) == (60, first.history_days) and moved.payload_bytes_down < 20_000
    assert {each["interval_min"] for each in json.loads(fleet.run_command("status", "--json").stdout)["cohorts"]} == {
        15,
        60,
    }
    fleet.run_command("assign", "reassigned", "--interval", "15min")
    assert run_rounds(state_directory).model == first.model
    current_head = StationComponents(StateDirectory(state_directory)).learners.load_learner().state.head
    assert np.array_equal(current_head, previous_head) and not np.array_equal(current_head, package_15min.weights)


def test_privacy_spent_shows_in_status(fleet):
    with Station(fleet.enroll_station("noisy", load=simulate_recent_load(5))) as station:
        station.join(privacy=Privacy(10))
        station.run(rounds=2)
        assert (station.status().privacy_epsilon, station.status().privacy_delta) == (
            pytest.approx(1.397, abs=0.01),
            1e-5,
        )


def test_station_with_a_spent_byte_budget_skips_its_round_and_reports_it(fleet):
    state_directory = fleet.enroll_station("over budget")
    StateDirectory(state_directory).link.add_wire_bytes(10**9)
    with raises_code("budget_spent", RefusedError):
        run_rounds(state_directory)
    assert (
        Station(state_directory).status().problem_code == "budget_spent"
        and Station(state_directory).status().payload_bytes_up == 0
    )


def test_station_with_a_corrupt_database_repairs_it_and_resumes_rounds(fleet):
    state_directory = fleet.enroll_station("damaged", load=simulate_recent_load(6))
    run_rounds(state_directory, 3)
    (state_directory / "station.db").write_bytes(b"\xff" * 10_000)
    run_cli("join", "--once", "--state", state_directory)
    assert fleet.is_in_sync_with("damaged", state_directory) and Station(state_directory).status().history_days == 30


def test_connection_to_an_unresponsive_broker_times_out():
    with socket.create_server(("127.0.0.1", 0)) as server, pytest.raises(LinkError, match="does not answer"):
        MqttClient(Broker("mqtt", *server.getsockname()), "a", None, 0.5).connect(["a"])


def test_background_federation_survives_an_exception_and_a_coordinator_outage(fleet, monkeypatch):
    state_directory = fleet.enroll_station("retrying", load=simulate_recent_load(7))
    failures, receive = [ZeroDivisionError()], MqttClient.receive_message

    def receive_or_fail(self, timeout_s):
        if failures:
            raise failures.pop()
        return receive(self, timeout_s)

    monkeypatch.setattr(MqttClient, "receive_message", receive_or_fail)
    fleet.stop()
    with Station(state_directory) as station:
        station.start()
        assert "cannot reach the broker" in wait_until(lambda: station.status().problem)
        assert station.status().upload_waiting and max(station.forecast().p90_kw) > 0
        fleet.start()
        wait_until(lambda: station.status().rounds)
        assert not failures
        station.leave()
        assert station.status().name is None
