"""Sends mutated messages to the decoders of both sides. Most have a valid tag, as from a compromised gateway."""

import itertools
import random
import traceback
from collections import Counter
from dataclasses import replace

import msgpack
import numpy as np

from fedgame_edge.federation.core import StationCore
from fedgame_edge.protocol import messages
from fedgame_edge.protocol.messages import TAG_BYTES
from fedgame_edge.schema.messages import Chunk, DecodeErrorReport, Fetch, Probe, Receipt, Update
from fedgame_edge.signals.privacy_filter import build_signal_matrix
from fedgame_edge.signals.sync_schedule import is_sync_due
from fedgame_edge.util.errors import MessageError
from tests.support.fault_schedules import (
    NO_LOAD,
    PACKAGES,
    START_S,
    FleetSimulator,
    copy_via_serialization,
    derive_key,
    patch_quick_game,
)

BATCH_SIZE = 50  # messages to each side of one new fleet
CRASHED = "crashed"
INVALID_VALUES = [
    None,
    True,
    -1,
    0,
    2**53,
    2**64 - 1,
    1e300,
    float("nan"),
    "",
    "x" * 500,
    b"",
    b"\xff" * 8,
    [],
    {},
    [[[]]],
]
INVALID_BYTES = [
    b"\xdd\xff\xff\xff\xff",
    b"\xdf\xff\xff\xff\xff",
    b"\xc6\xff\xff\xff\xff",
    b"\x91" * 2000,
    b"\x00\x00\xc0\x7f",
]


def _iterate_items(value):
    """Yield each nested list or map of `value` with each of its keys."""
    if isinstance(value, list | dict):
        for key in range(len(value)) if isinstance(value, list) else value:
            yield value, key
            yield from _iterate_items(value[key])


def mutate_payload(payload, direction, rng):
    body = bytearray(payload[:-TAG_BYTES])
    if rng.random() < 0.35:
        fields = msgpack.unpackb(payload)
        container, key = rng.choice(list(_iterate_items(fields))[:-1])  # the last is the tag
        container[key] = rng.choice([*INVALID_VALUES, rng.randbytes(rng.randrange(120))])
        body = bytearray(msgpack.packb(fields)[:-TAG_BYTES])
    else:
        for _ in range(rng.randint(1, 3)):
            start = rng.randrange(len(body) + 1)
            replacement = rng.choice([rng.randbytes(1), rng.randbytes(1), b"", rng.choice(INVALID_BYTES)])
            body[start : start + rng.choice([len(replacement), len(replacement), 1, 50])] = replacement
    return messages.append_tag(bytes(body), derive_key("a"), direction) if rng.random() < 0.95 else bytes(body)


def _create_fleet_with_messages(seed):
    """Return a fleet in which station `b` waits for its round, and one message of each kind from station `a`."""
    fleet = FleetSimulator(seed, start_s=START_S)
    for _ in range(4):
        fleet.signals.run_operator_action(fleet.now_s)
    fleet.send_upload("a")
    fleet.send_sync_request("a")
    fleet.send_message("a", Fetch(next(iter(PACKAGES)), 0))
    fleet.send_message("a", DecodeErrorReport("too new"))
    upstream = [messages.decode_message(payload, derive_key("a"), "up") for _, _, payload in fleet.in_flight]
    fleet.send_upload("b")
    fleet.deliver_message(*fleet.in_flight[-1])
    return fleet, upstream


def _encode_upstream(message):
    return messages.encode_message(message, derive_key("a"), "up")


def _fuzz_coordinator(seed, rng, outcomes):
    fleet, (upload, probe, *others) = _create_fleet_with_messages(seed)
    for _ in range(BATCH_SIZE):
        fleet.now_s += 20
        # An upload's delta is decoded only if its sequence number is new.
        upload = replace(upload, seq=fleet.coordinator.round_states["a"].seq % 2**40 + 1)
        payload = mutate_payload(_encode_upstream(rng.choice([upload] * 4 + [probe] * 2 + others)), "up", rng)
        responses = fleet.coordinator.handle_message("a", payload, fleet.now_s)
        fleet.commit_changes(responses)
        outcomes["answered" if responses else "rejected"] += 1
    fleet.advance_time(100)  # accepted messages must not break the round, the total or a restart
    assert all(np.isfinite(cohort.consensus).all() for cohort in fleet.coordinator.cohorts.values())
    assert all(np.isfinite(hour.mean_kw) for hour in fleet.signals.get_total(fleet.now_s))
    fleet.restart_coordinator()


def _fuzz_station(seed, rng, outcomes):
    fleet, (upload, probe, *_) = _create_fleet_with_messages(seed)
    package, waiting, signals = next(iter(PACKAGES)), fleet.stations["a"], fleet.signals.stations["a"]
    responses = [fleet.coordinator.handle_message("a", _encode_upstream(each), START_S) for each in (upload, probe)]
    responses += [fleet.coordinator.close_due_rounds(START_S + 99)] * 2
    downstream = [response.payload for response in itertools.chain(*responses) if response.station_id == "a"]
    downstream.append(messages.encode_message(Chunk(package, 0, b"data"), derive_key("a"), "down"))
    for _ in range(BATCH_SIZE):
        station = StationCore(fleet.create_learner(package), waiting.policy, copy_via_serialization(waiting.progress))
        try:
            message = messages.decode_message(
                mutate_payload(rng.choice(downstream), "down", rng), derive_key("a"), "down"
            )
            if isinstance(message, Receipt):
                station.handle_receipt(message)
            elif isinstance(message, Update):
                station.handle_update(message, NO_LOAD)
        except MessageError:
            outcomes["rejected"] += 1
            continue
        if isinstance(message, Receipt | Probe) and message.signal_response:
            signals.apply_sync_response(message.signal_response, START_S, START_S)
            state = signals.read_state()
            is_sync_due(state, "a", True, START_S)
            build_signal_matrix([signals.read_hourly_means(state, name, 0, 2 * START_S) for name in state.indices])
            outcomes["decoded, with signals"] += 1
        else:
            outcomes["decoded"] += 1
        assert np.isfinite(station.learner.state.head).all()


def fuzz_decoders(count, seed=0):
    """Return the count of each outcome. Any exception other than `MessageError` is a crash, and ends its batch."""
    rng, outcomes = random.Random(seed), Counter()
    with patch_quick_game():
        for batch in range(count // (2 * BATCH_SIZE)):
            for fuzz_side in (_fuzz_coordinator, _fuzz_station):
                try:
                    fuzz_side(batch, rng, outcomes)
                except Exception:
                    traceback.print_exc()
                    outcomes[CRASHED] += 1
    return outcomes
