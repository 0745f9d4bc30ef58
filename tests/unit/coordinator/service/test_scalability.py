"""The coordinator's work per station is independent of the fleet size. Work is counted, not timed."""

import random
import sys
import threading
import time
import tracemalloc
from collections import Counter
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import pytest
import torch

from fedgame_coordinator.monitoring import snapshots, status
from fedgame_coordinator.monitoring.status import StatusReader, read_status
from fedgame_coordinator.rounds import participants
from fedgame_coordinator.rounds.core import RoundSettings
from fedgame_coordinator.rounds.participants import CohortIndex, IndexEntry
from fedgame_coordinator.schema import RoundState
from fedgame_coordinator.service import server
from fedgame_coordinator.service.fleet_setup import create_fleet
from fedgame_coordinator.simulation.demo import find_free_ports
from fedgame_coordinator.storage import fleet_store
from fedgame_coordinator.storage.fleet_store import FleetStore
from fedgame_coordinator.storage.station_registry import Roster
from fedgame_coordinator.util.torch_device import set_thread_count
from fedgame_edge.protocol import messages
from fedgame_edge.protocol.messages import format_topic
from fedgame_edge.schema.enrollment import Broker, SitePreset
from fedgame_edge.schema.messages import Probe, Update, Upload
from fedgame_edge.schema.signals import SignalSyncRequest
from fedgame_edge.timeseries.load_series import DAY_S
from fedgame_edge.transport.mqtt_client import InboundMessage, MqttClient
from tests.support.fault_schedules import make_graphless_package
from tests.support.releases import CURRENT_RELEASE_FIELDS
from tests.support.synthetic_fleet import enroll_stations

PACKAGE = make_graphless_package(24)
NOON_S = time.time() // DAY_S * DAY_S + DAY_S / 2


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    """A frozen clock, which the test advances by assignment."""
    now_s = [NOON_S + 1]
    monkeypatch.setattr(time, "time", lambda: now_s[0])
    return now_s


def create_large_fleet(state_directory, count):
    """Return the store, and the membership of one additional station that can send messages."""
    store = create_fleet(
        state_directory, PACKAGE, broker=Broker("mqtt", "127.0.0.1", 1), enrollment_port=find_free_ports(1)[0]
    )
    ((_, _, membership),), roster = enroll_stations(store, ["sender"]), Roster(store)
    entry, rng = roster.find_entry("name", "sender"), np.random.default_rng(0)
    state = RoundState("", 1, PACKAGE.id, evidence_days=90, trust=0.5, last_upload_s=time.time() - 3600)
    with store.database.transaction():
        for name in map(str, range(count)):
            roster.save_entry(replace(entry, name=name, station_id=name, token=None))
            head = PACKAGE.weights + rng.normal(0, 0.05, 24).astype("f4")
            store.save_rounds([(name, replace(state, station_id=name, head=head))], [])
    return store, membership


@contextmanager
def count_work(work, database):
    """Count Python lines, SQLite steps and peak allocation. The last detects a copy or a sort in C code."""

    def count_line(frame, event, _):
        work["lines"] += 1
        return count_line

    with database.transaction() as connection:
        connection.set_progress_handler(lambda: work.update(["steps"]), 1)
    previous_trace = sys.gettrace()
    tracemalloc.start()
    sys.settrace(count_line)
    try:
        yield
    finally:
        sys.settrace(previous_trace)
        work["bytes"] = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()


def measure_contact_work(state_directory, count, clock, monkeypatch):
    """Run the real server with scripted messages instead of a broker."""
    store, membership = create_large_fleet(state_directory, count)
    stop, sent, work = threading.Event(), [], Counter()
    coordinator = server.CoordinatorServer(state_directory, RoundSettings("fedavg"), torch.device("cpu"), stop)

    def generate_contact(seq):
        Roster(store).create_invite("newcomer", SitePreset("UTC"), None, 3600, False)
        for message in (
            Upload(seq, PACKAGE.id, None, b"", 90, 0.5, 0, 0, **CURRENT_RELEASE_FIELDS),
            Probe(bytes(8), SignalSyncRequest(b"", {})),
        ):
            yield InboundMessage(
                format_topic(store.fleet_id, membership.station_id, "up"),
                messages.encode_message(message, membership.key, "up"),
                False,
            )
            yield None
            clock[0] += 30
            yield None

    def generate_script():
        yield from generate_contact(1)  # warms the caches
        with count_work(work, coordinator._store.database):
            yield from generate_contact(2)
        stop.set()

    inbound = generate_script()
    monkeypatch.setattr(MqttClient, "connect", lambda *_: None)
    monkeypatch.setattr(MqttClient, "receive_message", lambda *_: next(inbound, None))
    monkeypatch.setattr(MqttClient, "publish_message", lambda _, __, payload, retain=False: sent.append(payload))
    coordinator.serve_forever()
    responses = [messages.decode_message(payload, membership.key, "down") for payload in sent]
    assert [response.seq for response in responses if isinstance(response, Update)] == [1, 2]
    return work


def test_work_for_a_contact_a_round_and_an_invite_is_independent_of_fleet_size(tmp_path, clock, monkeypatch):
    monkeypatch.setattr(participants, "MAX_ABSENT_PARTICIPANTS", 4)
    small, large = (measure_contact_work(tmp_path / str(count), count, clock, monkeypatch) for count in (50, 4050))
    # Iterating over the 4,000 additional stations would cost one line, one step or 8 bytes for each.
    assert large["lines"] < small["lines"] + 1000 and large["steps"] < small["steps"] + 1000
    assert large["bytes"] < small["bytes"] + 16_000


def test_status_is_recomputed_only_for_changed_stations(tmp_path, clock, monkeypatch):
    store, _ = create_large_fleet(tmp_path, 30)
    reader, build_status, rebuilt_names = StatusReader(FleetStore(tmp_path)), status._build_station_status, []
    clock[0] += 1
    reader.read_status()
    monkeypatch.setattr(
        status,
        "_build_station_status",
        lambda *arguments: rebuilt_names.append(arguments[1].name) or build_status(*arguments),
    )
    store.save_rounds([("7", replace(store.get_round_summary("7"), rounds=5))], [])
    Roster(store).revoke_station("8")
    clock[0] += 60
    assert len(reader.read_status().stations) == 30 and rebuilt_names == ["7"]


def test_incremental_status_equals_a_full_read(tmp_path, clock, monkeypatch):
    monkeypatch.setattr(fleet_store, "ROW_BATCH_SIZE", 2)
    store, _ = create_large_fleet(tmp_path, 5)
    roster, reader, rng = Roster(store), StatusReader(FleetStore(tmp_path)), random.Random(0)
    for _ in range(200):
        name = str(rng.randrange(7))
        with store.database.transaction():
            for action in rng.choices(["revoke", "invite", "upload", "renew", "wait"], [1, 1, 1, 1, 12], k=4):
                entry = roster.find_entry("name", name)
                if action == "wait":
                    clock[0] += rng.uniform(-0.1, 0.3) * DAY_S
                elif action == "invite" or entry is None:
                    roster.create_invite(name, SitePreset("UTC"), None, rng.uniform(0, 2) * DAY_S, True)
                elif action == "revoke":
                    roster.revoke_station(name)
                elif action == "renew":
                    roster.save_entry(replace(entry, station_id=name, certificate_expires_s=clock[0] + 46.2 * DAY_S))
                else:
                    peers = {peer: 0.5 for peer in store.load_round_states() if peer != name}
                    store.save_rounds(
                        [(name, RoundState(name, last_upload_s=clock[0], budget_used=90, peers=peers))], []
                    )
        assert reader.read_status() == read_status(store)


def test_row_inserted_after_a_deletion_is_detected(tmp_path):
    """SQLite reuses the deleted row's `rowid`."""
    store, _ = create_large_fleet(tmp_path, 3)
    roster = Roster(store)
    admissions = roster.create_admission_cache()
    admissions.refresh_rows()
    roster.revoke_station("2")
    roster.create_invite("new", SitePreset("UTC"), None, 3600, False)
    changes = admissions.refresh_rows()
    assert changes.keys() == {"2", "new"} and changes["2"] is None and admissions.refresh_rows() == {}


def test_snapshot_of_a_large_fleet_is_cached_until_its_ttl_expires(tmp_path, clock, monkeypatch):
    monkeypatch.setattr(snapshots, "STATIONS_PER_TTL_SECOND", 1)
    store, _ = create_large_fleet(tmp_path, 9)
    cache = snapshots.SnapshotCache(FleetStore(tmp_path))
    cache.get_snapshot(60)
    Roster(store).revoke_station("0")
    for elapsed_s, stations in ((9, 10), (2, 9)):
        clock[0] += elapsed_s
        snapshot = cache.get_snapshot(60)
        assert snapshot.is_current and len(snapshot.fleet.stations) == stations


@pytest.mark.parametrize(
    ("count", "answered_s", "is_due"), [(1000, -30, True), (1000, -90, False), (1000, 500, False), (100, -30, False)]
)
def test_only_the_end_of_an_upload_burst_in_a_large_cohort_skips_the_deadline(count, answered_s, is_due):
    cohort = CohortIndex()
    for number in range(count):
        entry = IndexEntry(b"", 0, True, 0) if number < count / 10 else IndexEntry(b"", answered_s, True, None)
        cohort.add_station(str(number), entry)
    assert cohort.is_due(0.8, 20, now_s=1) == is_due


def test_only_a_large_round_gets_more_than_one_thread():
    previous_count, thread_counts = torch.get_num_threads(), []
    for waiting in (100_000, 23):
        set_thread_count(waiting, max_threads=2)
        thread_counts.append(torch.get_num_threads())
    torch.set_num_threads(previous_count)
    assert thread_counts == [2, 1]


def test_revocation_within_a_batch_does_not_drop_other_responses(tmp_path, clock, monkeypatch):
    store, revoked = create_large_fleet(tmp_path, 1)
    ((_, _, other),) = enroll_stations(store, ["other"])
    stop, topics = threading.Event(), []

    def create_inbound_message(sender, message):
        return InboundMessage(
            format_topic(store.fleet_id, sender.station_id, "up"),
            messages.encode_message(message, sender.key, "up"),
            False,
        )

    def generate_messages():
        upload = create_inbound_message(
            revoked, Upload(1, PACKAGE.id, None, b"", 90, 0.5, 0, 0, **CURRENT_RELEASE_FIELDS)
        )
        yield from (upload, None)
        clock[0] += 30
        yield None
        assert topics[-1] == format_topic(store.fleet_id, revoked.station_id, "update")
        topics.clear()
        yield upload  # the update is retransmitted
        Roster(store).revoke_station(revoked.name)
        yield create_inbound_message(other, Probe(bytes(8)))
        stop.set()

    inbound = generate_messages()
    monkeypatch.setattr(MqttClient, "connect", lambda *_: None)
    monkeypatch.setattr(MqttClient, "receive_message", lambda *_: next(inbound, None))
    monkeypatch.setattr(
        MqttClient, "publish_message", lambda _, name, payload, retain=False: payload and topics.append(name)
    )
    server.CoordinatorServer(tmp_path, RoundSettings("fedavg"), torch.device("cpu"), stop).serve_forever()
    assert topics == [format_topic(store.fleet_id, other.station_id, "reply")]
