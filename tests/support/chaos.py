"""Chaos test: seeded faults against real processes and a real Mosquitto broker with TLS.

One station can run the previous release for the first half. It is then upgraded, with a crash at each fsync.
"""

import os
import random
import signal
import sys
import time
from collections import Counter
from contextlib import ExitStack, suppress
from typing import NamedTuple

import numpy as np

from fedgame_coordinator.util import subprocesses
from fedgame_edge import Station
from fedgame_edge.model.package import Package
from fedgame_edge.schema.messages import RELEASE
from fedgame_edge.storage.state_directory import StateDirectory
from tests.support import gateway
from tests.support.live_fleet import LiveFleet, run_cli, wait_until
from tests.support.power_loss import VolatileDirectory, build_shim
from tests.support.proxy import Proxy
from tests.support.targets import ROOT

FAULT_WEIGHTS = {
    "station killed": 5,
    "station loses power": 3,
    "station loses power, with torn writes": 2,
    "link cut": 5,
    "broker killed": 2,
    "broker's store wiped": 2,
    "coordinator killed": 1.5,
    "coordinator loses power": 1.5,
}


class ChaosResult(NamedTuple):
    fault_counts: Counter
    activity_counts: dict[str, int]  # each must be positive, or the run proves nothing
    violation_counts: dict[str, int]


class GatewayProcess:
    def __init__(self, directory, shim, *options, release=None):
        """`release` is the environment that selects another release's code, including its gateway program."""
        self.state_directory, self.disk, self.options = directory, VolatileDirectory(directory, shim), options
        self.release = release or {}
        self.log, self.epoch_s = directory.with_suffix(".log"), time.time()
        self.log.touch()
        self.start()

    def start(self, **extra_env):
        arguments = [self.state_directory, self.count_acknowledged(), self.epoch_s, *self.options]
        env = os.environ | self.disk.env | {"PYTHONPATH": str(ROOT), "OPENBLAS_NUM_THREADS": "1"} | self.release
        with self.log.open("ab") as output:
            module_name = "benchmarks.rigs.gateway" if self.release else gateway.__name__  # its name in that release
            command = [sys.executable, "-m", module_name, *map(str, arguments)]
            self.process = subprocesses.spawn_process(command, output, env | extra_env)

    def kill(self):
        assert self.process.poll() is None, self.log.read_text()[-2000:]
        self.process.kill()
        self.process.wait()

    def upgrade(self, rng):
        """Kill each start one fsync later than the last, until a reading is acknowledged. Return the start count."""
        self.kill()
        self.release = {}
        acknowledged = self.count_acknowledged()
        sync_number = 0
        while self.count_acknowledged() == acknowledged:
            sync_number += 1
            self.start(DIE_AT_SYNC=str(sync_number))
            assert self.process.wait(60) == -signal.SIGKILL, self.log.read_text()[-2000:]
            if sync_number % 3:
                self.disk.simulate_power_loss(rng if sync_number % 3 == 1 else None)
        self.start()
        return sync_number

    def parse_events(self, event_name):
        lines = self.log.read_text().splitlines()
        return [tuple(map(int, line.split()[1:])) for line in lines if line.startswith(event_name)]

    def count_acknowledged(self):
        return max(self.parse_events("acknowledged"), default=(-1,))[0] + 1

    def count_lost_readings(self):
        count, state = self.count_acknowledged(), StateDirectory(self.state_directory)
        state.database.check_integrity()
        stored_kw = state.load.read_load(gateway.FIRST_READING_S, gateway.FIRST_READING_S + 300 * count, 300).kw
        state.database.close()
        return int(np.count_nonzero(~np.isclose(stored_kw, gateway.get_reading_kw(np.arange(count)))))

    def count_duplicate_updates(self):
        """A reapplied update repeats an upload's sequence number, and a lost update repeats a round count."""
        return sum(len(column) - len(set(column)) for column in zip(*self.parse_events("applied"), strict=True))


def count_readings_lost_without_sync(root):
    with Station(directory := root / "control", timezone="UTC"):
        control = GatewayProcess(directory, build_shim(root), "unsynced")
    wait_until(lambda: control.count_acknowledged() >= 20)
    control.kill()
    control.disk.simulate_power_loss()
    return control.count_lost_readings()


def enroll_with_release(release, fleet, name):
    directory = fleet.root / name
    run_cli("join", fleet.create_invite(name), "--once", "--profile", fleet.profile, "--state", directory, env=release)
    return directory


def is_up_to_date(fleet, name):
    state = fleet.read_round_state(name)
    return (state.release, state.package) == (RELEASE, Package.load_shipped(900).id)


def run_chaos(root, faults, seed=0, stations=3, previous_release=None):
    rng, shim, fault_counts = random.Random(seed), build_shim(root), Counter()
    with ExitStack() as stack:
        # Stations connect to 127.0.0.2, where proxies forward to the real listeners.
        fleet = stack.enter_context(LiveFleet(root, "--host", "127.0.0.2", "--listen", "127.0.0.1"))
        broker_proxy, enrollment_proxy = (
            Proxy(("127.0.0.2", port), ("127.0.0.1", port)) for port in (fleet.port, fleet.enroll_port)
        )
        stack.callback(broker_proxy.close), stack.callback(enrollment_proxy.close)
        releases = {f"s{index}": None for index in range(stations)} | {"s0": previous_release}
        directories = {
            name: enroll_with_release(release, fleet, name) if release else fleet.enroll_station(name)
            for name, release in releases.items()
        }
        fleet.stop()
        disk = VolatileDirectory(fleet.state, shim)
        fleet.start(disk.env)
        gateways = {
            name: GatewayProcess(directory, shim, release=releases[name]) for name, directory in directories.items()
        }
        stack.callback(lambda: subprocesses.stop_processes(*(each.process for each in gateways.values())))

        def kill_brokers():
            for pid in fleet.list_broker_pids():
                with suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)

        upgraded = gateways["s0"]
        for index, fault in enumerate(rng.choices(list(FAULT_WEIGHTS), list(FAULT_WEIGHTS.values()), k=faults)):
            if upgraded.release and index == faults // 2:
                old_updates, old_readings = len(upgraded.parse_events("applied")), upgraded.count_acknowledged()
                fault_counts["start of the upgrade killed, or without power"] = upgraded.upgrade(rng)
            time.sleep(rng.uniform(0, 1.5))
            assert fleet.process.poll() is None, fleet.log.read_text()[-2000:]
            fault_counts[fault] += 1
            if fault.startswith("station"):
                target = rng.choice(list(gateways.values()))
                target.kill()
                if "power" in fault:
                    target.disk.simulate_power_loss(rng if "torn" in fault else None)
                target.start()
            elif fault == "link cut":
                broker_proxy.cut_after_bytes.append(rng.randrange(200, 8000))
            elif fault.startswith("broker"):
                wait_until(fleet.list_broker_pids, description="a broker to kill")
                kill_brokers()
                if "wiped" in fault:
                    (fleet.state / "broker/mosquitto.db").unlink(missing_ok=True)
            else:
                if "power" in fault:
                    kill_brokers()
                fleet.process.kill()
                fleet.process.wait()
                if "power" in fault:
                    time.sleep(0.1)  # lets a broker that has just started exit with its parent
                    disk.simulate_power_loss()
                fleet.start(disk.env, wait=rng.random() < 0.7)

        wait_until(lambda: not broker_proxy.cut_after_bytes, 120, "the last link cuts")
        before = {name: len(each.parse_events("applied")) for name, each in gateways.items()}

        def count_active_stations():
            return sum(len(each.parse_events("applied")) >= before[name] + 2 for name, each in gateways.items())

        with suppress(TimeoutError):
            wait_until(lambda: count_active_stations() == stations, 90)
        subprocesses.stop_processes(*(each.process for each in gateways.values()))
        for directory in directories.values():  # stopping may have left an upload unacknowledged
            with Station(directory) as station:
                if station.status().upload_waiting:
                    station.run(rounds=1)
        activity_counts = {
            "links cut": broker_proxy.cut_count,
            "readings": sum(each.count_acknowledged() for each in gateways.values()),
            "updates": sum(len(each.parse_events("applied")) for each in gateways.values()),
        }
        if previous_release:
            activity_counts["readings that the previous release acknowledged"] = old_readings
            activity_counts["updates that it applied"] = old_updates
            activity_counts["updates of that station since its upgrade"] = (
                len(upgraded.parse_events("applied")) - old_updates
            )
        violation_counts = {
            "readings lost": sum(each.count_lost_readings() for each in gateways.values()),
            "updates repeated": sum(each.count_duplicate_updates() for each in gateways.values()),
            "out of sync": sum(not fleet.is_in_sync_with(name, directory) for name, directory in directories.items()),
            "dropped out": stations - count_active_stations(),
            "not on the current release and package": sum(not is_up_to_date(fleet, name) for name in directories),
            "databases rebuilt": sum((directory / "station.damaged").exists() for directory in directories.values()),
            "crashes": sum(
                log.read_text().count("Traceback") for log in [fleet.log, *(g.log for g in gateways.values())]
            ),
        }
        return ChaosResult(fault_counts, activity_counts, violation_counts)
