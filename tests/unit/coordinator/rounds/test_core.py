from dataclasses import replace

import numpy as np
import pytest

from fedgame_coordinator.rounds import core, rate_limiter
from fedgame_edge.protocol import messages
from fedgame_edge.schema.messages import DecodeErrorReport, Probe
from fedgame_edge.util import serialization
from tests.support.fault_schedules import NAMES, FleetSimulator, derive_key


@pytest.fixture
def simulator():
    return FleetSimulator(0)


def send_uploads(simulator, *names):
    for name in names:
        simulator.send_upload(name)
    simulator.deliver_all()


def finish_round(simulator, *names):
    send_uploads(simulator, *names)
    simulator.advance_time(60)
    simulator.deliver_all()


def send_request(simulator, message):
    replies = simulator.coordinator.handle_message(
        "a", messages.encode_message(message, derive_key("a"), "up"), simulator.now_s
    )
    return [messages.decode_message(reply.payload, derive_key("a"), "down") for reply in replies]


def test_round_closes_on_quorum_without_waiting(simulator):
    send_uploads(simulator, "a", "b")
    assert not simulator.coordinator.close_due_rounds(0)
    send_uploads(simulator, "c")
    assert len(simulator.coordinator.close_due_rounds(0)) == 3


def test_round_closes_on_its_deadline_without_a_quorum(simulator):
    send_uploads(simulator, "a")
    assert [len(simulator.coordinator.close_due_rounds(now_s)) for now_s in (19, 20, 21)] == [0, 1, 0]


def test_absent_station_is_still_a_peer_and_keeps_its_gate(simulator):
    finish_round(simulator, *NAMES)
    gate = simulator.coordinator.round_states["c"].gate
    simulator.restart_coordinator()
    assert np.array_equal(simulator.coordinator.round_states["c"].gate, gate) and gate.any()
    own_gate = simulator.coordinator.round_states["a"].gate
    finish_round(simulator, "a")
    states = simulator.coordinator.round_states
    assert states["a"].peers.keys() == {"b", "c"} and sum(states["a"].peers.values()) == pytest.approx(1, abs=1e-3)
    assert np.array_equal(states["c"].gate, gate) and not np.array_equal(states["a"].gate, own_gate)


def test_consensus_is_the_mean_of_latest_heads_regardless_of_upload_time(simulator):
    finish_round(simulator, *NAMES)
    for _ in range(5):
        finish_round(simulator, "a")
    finish_round(simulator, "b")
    heads = [round_state.head for round_state in simulator.coordinator.round_states.values()]
    (cohort,) = simulator.coordinator.cohorts.values()
    np.testing.assert_allclose(cohort.consensus, np.mean(heads, 0), atol=0.01)


def test_removed_station_is_removed_from_peer_lists(simulator):
    finish_round(simulator, *NAMES)
    simulator.coordinator.set_admissions(simulator.build_admissions()[:2])
    assert "c" not in simulator.coordinator.round_states and list(simulator.coordinator.round_states["a"].peers) == [
        "b"
    ]


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"package": bytes(16), "reference": None}, "unknown to this fleet"),
        ({"delta": bytes(4) + np.full(24, np.nan, "<f4").tobytes()}, "not finite"),
        ({"delta": bytes(4) + np.full(24, 500, "<f4").tobytes()}, "at most 100"),
        ({"delta": bytes(4) + bytes(40)}, "24 weights"),
    ],
)
def test_bad_upload_is_refused_with_its_reason_and_changes_no_weights(simulator, change, reason):
    finish_round(simulator, *NAMES)
    before = replace(simulator.coordinator.round_states["a"])
    simulator.train_station("a")
    (receipt,) = send_request(simulator, replace(simulator.stations["a"].outbox, **change))
    assert receipt.outcome == "refused" and reason in receipt.reason
    after = replace(simulator.coordinator.round_states["a"], rejections=0, last_rejection="", rejected_s=0)
    assert serialization.pack_record(after) == serialization.pack_record(before)


def test_replayed_upload_changes_nothing(simulator):
    simulator.train_station("a")
    old = simulator.stations["a"].outbox
    finish_round(simulator, "a"), finish_round(simulator, "a")
    head = simulator.coordinator.round_states["a"].head
    send_request(simulator, old)
    assert (
        simulator.coordinator.round_states["a"].head is head
        and "replayed" in simulator.coordinator.round_states["a"].last_rejection
    )


def test_message_rate_is_limited_and_tokens_refill(simulator):
    probe = Probe(bytes(8))
    assert (
        sum(len(send_request(simulator, probe)) for _ in range(3 * rate_limiter.BURST_TOKENS))
        == rate_limiter.BURST_TOKENS
    )
    assert "too often" in simulator.coordinator.round_states["a"].last_rejection
    simulator.now_s += rate_limiter.TOKEN_REFILL_S
    assert send_request(simulator, probe) == [probe]


def test_log_lines_about_unknown_senders_are_limited(simulator, caplog):
    for _ in range(1000):
        simulator.coordinator.handle_message("revoked", b"", 0)
    assert len(caplog.records) == 1
    for index in range(1000):
        simulator.coordinator.handle_message(str(index), b"", 0)
    assert len(caplog.records) == core.MAX_LOGGED_SENDERS
    simulator.coordinator.handle_message("revoked", b"", core.LOG_WINDOW_S)
    assert len(caplog.records) == core.MAX_LOGGED_SENDERS + 1


def test_log_lines_about_alternating_rejections_are_limited(simulator, caplog):
    for index in range(150):
        send_request(simulator, DecodeErrorReport(reason=f"reason {index % 2}"))
    assert len(caplog.records) == 20 and simulator.coordinator.round_states["a"].rejections == 150
