"""A fleet on a real three-node RabbitMQ cluster with client certificates: access control, and node failures."""

import os
import re
import signal
import tempfile
import time
from contextlib import ExitStack, closing, contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path

from benchmarks.support import rabbitmq_cluster
from fedgame_coordinator.pki.authority import CertificateAuthority
from fedgame_coordinator.storage.fleet_store import FleetStore
from fedgame_coordinator.storage.station_registry import Roster
from fedgame_coordinator.util import subprocesses
from fedgame_edge import Station
from fedgame_edge.federation.enrollment import Identity
from fedgame_edge.protocol import crypto
from fedgame_edge.protocol.messages import format_topic
from fedgame_edge.schema.enrollment import SitePreset
from fedgame_edge.storage.state_directory import StateDirectory
from fedgame_edge.transport.mqtt_client import MqttClient
from fedgame_edge.transport.tls import create_client_context
from tests.support import releases, targets
from tests.support.live_fleet import COMMAND, LiveFleet, run_cli, run_rounds, simulate_recent_load, wait_until
from tests.support.rejection_cases import capture_link_error
from tests.support.targets import print_measurement

STATION_COUNT = 12
OLD_STATION_COUNT = 3
ROUND_COUNT = 8
DEADLINE_S = 5
CONNECTION_COUNT = 300
FINISH_TIMEOUT_S = 600
# The `lan` profile's response timeout. Its maximum retry delay would only lengthen the run.
PROFILE = f"quick_rounds = {ROUND_COUNT}\nanswer_timeout_s = 10\nlongest_retry_s = 5\ntraining_origins = 128\n"


@contextmanager
def run_fleet_on_cluster():
    with tempfile.TemporaryDirectory() as root, rabbitmq_cluster.Cluster(Path(root)) as cluster:
        nodes = [argument for node in cluster.nodes for argument in ("--broker", f"mqtts://127.0.0.1:{node.port}")]
        rounds = ("--deadline", DEADLINE_S, "--quorum", 1)
        fleet = LiveFleet(Path(root, "fleet"), "--host", "127.0.0.1", *nodes, "--mqtt5", serve=rounds)
        cluster.start(fleet.state / "broker/rabbitmq")
        with fleet:
            yield fleet, cluster


def create_invite(fleet, name):
    store = FleetStore(fleet.state)
    with closing(store.database):
        return Roster(store).create_invite(name, SitePreset("UTC"), None, 3600, False).to_text()


class StationProcess:
    """A running `fedgame-edge join` process. A non-empty `env` selects the previous release."""

    def __init__(self, fleet, number, env):
        self.name, self.is_previous_release = f"s{number}", bool(env)
        self.directory, self.log = fleet.root / self.name, fleet.root / f"{self.name}.log"
        self._command = [
            *COMMAND,
            "join",
            create_invite(fleet, self.name),
            "--profile",
            fleet.profile,
            "--state",
            self.directory,
        ]
        self._env = os.environ | env
        load = simulate_recent_load(number)
        if not env:
            with Station(self.directory) as station:
                station.import_load(load)
            return
        times = (datetime.fromtimestamp(load.start_s + 300 * slot, UTC) for slot in range(len(load.kw)))
        rows = [f"{at.isoformat()},{kw:.3f}" for at, kw in zip(times, load.kw, strict=True)]
        (meter_file := fleet.root / "meter.csv").write_text("\n".join(["time,kw", *rows]))
        run_cli("import", meter_file, "--timezone", "UTC", "--state", self.directory, env=env)

    def start(self):
        with self.log.open("wb") as output:
            self.process = subprocesses.spawn_process(list(map(str, self._command)), output, self._env)

    def list_applied_rounds(self):
        """Return the numbers of the rounds whose updates the station has applied."""
        text = self.log.read_text()
        assert not re.search("^error:", text, re.MULTILINE), text
        return re.findall(r"round (\d+): serving", text)

    def read_round_count(self):
        state = StateDirectory(self.directory)
        with closing(state.database):
            return state.learning.read_progress().rounds


def run_node_failure(table, hosts_coordinator, failure_signal):
    with run_fleet_on_cluster() as (fleet, cluster), ExitStack() as stack:
        fleet.profile.write_text(PROFILE)
        create_invite(fleet, "absent")  # so that the cohort has no quorum, and each round stays open until its deadline
        old_env = releases.check_out_release(releases.PREVIOUS_RELEASE_COMMIT, fleet.root / "previous release")
        stations = [StationProcess(fleet, n, old_env if n < OLD_STATION_COUNT else {}) for n in range(STATION_COUNT)]
        older, newer = stations[:OLD_STATION_COUNT], stations[OLD_STATION_COUNT:]

        def start_stations(group):
            for station in group:
                station.start()
                stack.callback(subprocesses.stop_processes, station.process)
            wait_until(lambda: all(station.list_applied_rounds() for station in group), 300, "the first round")

        start_stations(newer)
        start_stations(older)
        candidates = [node for node in cluster.nodes if node.has_client(fleet.process.pid) == hosts_coordinator]

        def list_clients(node):
            return [station for station in stations if node.has_client(station.process.pid)]

        def list_waiting_flags(group):
            states = [fleet.read_round_state(station.name) for station in group]
            return [bool(state and state.waiting_since_s) for state in states]

        def is_mid_round():
            has_both_releases = any(list_waiting_flags(older)) and any(list_waiting_flags(newer))
            return has_both_releases and sum(list_waiting_flags(stations)) >= STATION_COUNT // 2

        wait_until(is_mid_round, 120, "rounds that are half full")
        failed_node = max(candidates, key=lambda node: len(list_clients(node)))
        disconnected = list_clients(failed_node)
        failed_node.process.send_signal(failure_signal)
        failed_at = time.monotonic()
        table.check_at_least("stations that waited in the open round", sum(list_waiting_flags(stations)), 1)
        assert hosts_coordinator or disconnected, "the failed node had no clients"
        print_measurement("stations that were on the failed node", len(disconnected))
        print_measurement(
            "of those, of the previous release", sum(station.is_previous_release for station in disconnected)
        )

        def count_finished():
            return sum(len(station.list_applied_rounds()) >= ROUND_COUNT for station in stations)

        print_measurement(
            "remaining rounds", sum(ROUND_COUNT - len(station.list_applied_rounds()) for station in stations)
        )
        with suppress(TimeoutError):
            wait_until(lambda: count_finished() == STATION_COUNT, FINISH_TIMEOUT_S)
        print_measurement("from the failure until the last station finished", f"{time.monotonic() - failed_at:.0f} s")
        table.check_at_least(f"stations that finished their {ROUND_COUNT} rounds", count_finished(), STATION_COUNT)
        subprocesses.stop_processes(*(station.process for station in stations))
        check_no_duplicates(table, fleet, stations)


def check_no_duplicates(table, fleet, stations):
    """An upload that is stored twice, or an update that is applied twice, makes one count exceed the others."""

    def collect_counts(station):
        state, applied = fleet.read_round_state(station.name), station.list_applied_rounds()
        return {len(applied), len(set(applied)), station.read_round_count(), state.rounds, state.seq}

    table.check_at_most(
        "stations whose counts of uploads and updates differ", sum(len(collect_counts(s)) > 1 for s in stations), 0
    )
    differing = sum(not fleet.is_in_sync_with(station.name, station.directory) for station in stations)
    table.check_at_most("stations whose head is not bit-identical to the coordinator's", differing, 0)
    logs = [fleet.log, *(station.log for station in stations)]
    table.check_at_most("tracebacks", sum(log.read_text().count("Traceback") for log in logs), 0)


@targets.requires(*rabbitmq_cluster.REQUIREMENTS, releases.PREVIOUS_RELEASE)
def measure_coordinators_node(table):
    run_node_failure(table, hosts_coordinator=True, failure_signal=signal.SIGKILL)


@targets.requires(*rabbitmq_cluster.REQUIREMENTS, releases.PREVIOUS_RELEASE)
def measure_stations_node(table):
    run_node_failure(table, hosts_coordinator=False, failure_signal=signal.SIGKILL)


@targets.requires(*rabbitmq_cluster.REQUIREMENTS, releases.PREVIOUS_RELEASE)
def measure_frozen_node(table):
    """As after a power failure, the node closes no connection, so only timeouts detect the failure."""
    run_node_failure(table, hosts_coordinator=True, failure_signal=signal.SIGSTOP)


@targets.requires(*rabbitmq_cluster.REQUIREMENTS)
def measure_access(table):
    with run_fleet_on_cluster() as (fleet, cluster):
        directory, other_id = fleet.enroll_station("one"), Identity(fleet.enroll_station("other")).get_station_id()
        membership = Identity(directory).require_membership().membership
        own_id, nodes = membership.station_id, membership.broker.list_nodes()

        def connect_client(
            node, subscribe_to=(own_id, "reply"), publish_to=(own_id, "up"), client_id=own_id, context=None
        ):
            with closing(
                MqttClient(node, client_id, context or Identity(directory).create_broker_context(), 10)
            ) as client:
                client.connect([format_topic(membership.fleet, *subscribe_to)], qos=0)
                if publish_to:
                    client.publish_message(format_topic(membership.fleet, *publish_to), b"")
                    client.receive_message(1)

        def check_rejections(description, expected_count, **options):
            count = sum(bool(capture_link_error(lambda node=node: connect_client(node, **options))) for node in nodes)
            table.check_target(f"nodes that reject {description}", count, expected_count, count == expected_count)

        check_rejections("a station on its own topics", 0)
        check_rejections("a subscription to another station's updates", 3, subscribe_to=(other_id, "update"))
        check_rejections("a subscription to all uploads", 3, subscribe_to=("+", "up"))
        check_rejections("an upload as another station", 3, publish_to=(other_id, "up"))
        check_rejections("an update from a station", 3, publish_to=(own_id, "update"))
        check_rejections(
            "another station's client id", 3, subscribe_to=(other_id, "reply"), publish_to=None, client_id=other_id
        )
        check_rejections("a client with no certificate", 3, context=create_client_context(membership.authority))

        public_key = crypto.encode_public_key_der(crypto.load_private_key((directory / "key.pem").read_bytes()))
        old_certificate = CertificateAuthority(FleetStore(fleet.state).authority_key).issue_client_certificate(
            own_id, public_key, time.time()
        )
        (directory / "certificate.pem").write_text(old_certificate)
        check_rejections("a certificate issued before the move to this broker", 3)
        table.check_at_least("rounds that such a station then completes unaided", run_rounds(directory).rounds, 1)

        context, cpu_before_s = (
            Identity(directory).create_broker_context(),
            sum(node.read_cpu_s() for node in cluster.nodes),
        )
        for number in range(CONNECTION_COUNT):
            connect_client(nodes[number % len(nodes)], publish_to=None, context=context)
        cpu_ms = 1000 * (sum(node.read_cpu_s() for node in cluster.nodes) - cpu_before_s) / CONNECTION_COUNT
        print_measurement("the three nodes' CPU for one connection and subscription", f"{cpu_ms:.0f} ms")

        revocation_list = fleet.state / "broker/revoked.pem"
        before = revocation_list.read_bytes()
        fleet.run_command("revoke", "one")
        wait_until(lambda: revocation_list.read_bytes() != before)
        check_rejections("a revoked station, with no file copied", 3)
        table.check_at_least("rounds that the other station then completes", run_rounds(fleet.root / "other").rounds, 1)


if __name__ == "__main__":
    targets.run_benchmark(measure_access, measure_coordinators_node, measure_stations_node, measure_frozen_node)
