"""Runs seeded schedules of faults against the two cores in memory, and raises AssertionError if an invariant fails.

All schedules run GAME, with signals and shared forecasts. Training the attention dominates a round's time, and no
invariant depends on its step count, so most schedules train it for one step on a small head. With `as_deployed` they
use all steps and the shipped packages, whose heads are compared by their forecasts.
"""

import functools
import logging
import random
from contextlib import nullcontext
from dataclasses import replace
from unittest import mock

import numpy as np
import torch

from fedgame_coordinator.aggregators import METHODS
from fedgame_coordinator.aggregators.game import GAME
from fedgame_coordinator.rounds.core import CoordinatorCore, RoundSettings
from fedgame_coordinator.rounds.participants import Admission
from fedgame_coordinator.schema import Cohort, RoundState
from fedgame_edge.federation.core import RoundPolicy, StationCore
from fedgame_edge.model.onnx_session import Model
from fedgame_edge.model.package import REQUIRED_GRAPHS, Package
from fedgame_edge.protocol import codecs, messages
from fedgame_edge.schema.federation import RoundProgress
from fedgame_edge.schema.messages import Offer, Probe, Receipt, Update
from fedgame_edge.schema.training import LearnerState, Manifest
from fedgame_edge.timeseries.calendar import Calendar
from fedgame_edge.timeseries.load_series import DAY_S, LoadSeries
from fedgame_edge.timeseries.signal_series import HOUR_S
from fedgame_edge.training.trainer import Learner
from fedgame_edge.util import serialization
from tests.support.signal_simulation import GROUPS, SignalSimulation

NO_LOAD = LoadSeries(0, 900, np.zeros(0, np.float32))
NAMES = ("a", "b", "c")
START_S = 1_767_571_200
QUICK_GAME = replace(GAME, aggregator=replace(GAME.aggregator, meta_steps=1))


def make_graphless_package(weights):
    """Return a package with empty graphs. Without load no graph runs, and noise replaces training."""
    manifest = Manifest("bare", 900, 1, 1, 2, 0, True, 0.1, 0)
    return Package.assemble_package(
        manifest, np.linspace(-1, 1, weights, dtype=np.float32), dict.fromkeys(REQUIRED_GRAPHS, b"")
    )


PACKAGES = {package.id: package for package in map(make_graphless_package, (24, 40))}


@functools.cache
def load_shipped_packages():
    return {package.id: package for package in map(Package.load_shipped, (3600, 900))}


def derive_key(name):
    return name.encode().ljust(32, b"k")


def copy_via_serialization(record):
    return serialization.unpack_record(type(record), serialization.pack_record(record))


class FleetSimulator:
    def __init__(self, seed, packages=PACKAGES, start_s=0):
        self.random, self.noise = random.Random(seed), np.random.default_rng(seed)
        self.packages, self.settings = packages, RoundSettings(deadline_s=20)
        self.now_s = self.start_s = start_s
        self.assigned = dict.fromkeys(NAMES, next(iter(packages)))
        self.evidence_days = dict.fromkeys(NAMES, 90)
        self.stations = {name: StationCore(self.create_learner(self.assigned[name]), RoundPolicy()) for name in NAMES}
        self.signals = SignalSimulation(NAMES, self.random)
        self.in_flight, self.applied, self.expected_heads = [], set(), {}
        self.disk = {"round_states": {}, "cohorts": {}}
        self.backups = []
        self.create_backup()
        self.restart_coordinator()

    def create_learner(self, package_id, state=None):
        return Learner(Model(self.packages[package_id]), Calendar(), state)

    def build_admissions(self):
        offers = {key: Offer(package.sha256, len(package.data), b"") for key, package in self.packages.items()}
        return [
            Admission(name, name, derive_key(name), offers[self.assigned[name]], self.start_s, group=group)
            for name, group in self.signals.groups.items()
        ]

    def restart_coordinator(self):
        round_states = {
            name: serialization.unpack_record(RoundState, row) for name, row in self.disk["round_states"].items()
        }
        cohorts = {key: serialization.unpack_record(Cohort, row) for key, row in self.disk["cohorts"].items()}
        self.coordinator = CoordinatorCore(
            self.settings, self.packages.get, round_states, cohorts, torch.device("cpu"), self.signals.create_handler()
        )
        self.coordinator.set_admissions(self.build_admissions())

    def create_backup(self):
        self.backups.append(({table: dict(rows) for table, rows in self.disk.items()}, self.signals.create_backup()))

    def restore_backup(self):
        disk, image = self.random.choice(self.backups)
        self.disk = {table: dict(rows) for table, rows in disk.items()}
        self.signals.restore(image)
        self.restart_coordinator()

    def commit_changes(self, outgoing):
        """Store only the states that the core marks as dirty, as the service does."""
        core = self.coordinator
        self.disk["round_states"] |= {
            name: serialization.pack_record(core.round_states[name]) for name in core.dirty.stations
        }
        self.disk["cohorts"] |= {key: serialization.pack_record(core.cohorts[key]) for key in core.dirty.cohorts}
        core.dirty.stations, core.dirty.cohorts = set(), set()
        self.signals.commit()
        for name, payload, is_update in outgoing:
            if is_update:
                round_state = core.round_states[name]
                self.expected_heads[payload] = codecs.decode_delta(round_state.update.personal, round_state.head)
            self.in_flight.append(("down", name, payload))

    def train_station(self, name):
        state = self.stations[name].learner.state
        state.head = state.head + self.noise.normal(0, 0.05, len(state.head)).astype(np.float32)
        with mock.patch("fedgame_edge.federation.core.count_active_days", lambda _: 90):
            self.stations[name].begin_round(NO_LOAD, self.now_s)
        upload_state = self.stations[name].progress.upload_state
        upload_state.outbox = replace(upload_state.outbox, evidence_days=self.evidence_days[name])

    def send_upload(self, name):
        if self.stations[name].outbox is None:
            self.train_station(name)
        request = self.signals.build_request(name, self.now_s, with_forecast=False)
        self.send_message(name, replace(self.stations[name].outbox, signal_request=request))

    def send_sync_request(self, name):
        self.send_message(name, Probe(bytes(8), self.signals.build_request(name, self.now_s, with_forecast=True)))

    def send_message(self, name, message):
        self.in_flight.append(("up", name, messages.encode_message(message, derive_key(name), "up")))

    def deliver_message(self, direction, name, payload):
        if direction == "up":
            self.commit_changes(self.coordinator.handle_message(name, payload, self.now_s))
            return
        station, message = self.stations[name], messages.decode_message(payload, derive_key(name), "down")
        if isinstance(message, Receipt | Probe) and message.signal_response:
            self.signals.apply_response(name, message.signal_response, self.now_s)
        if isinstance(message, Receipt):
            is_accepted = station.handle_receipt(message)
        elif is_accepted := isinstance(message, Update) and station.handle_update(message, NO_LOAD):
            assert (name, message.seq, message.head) not in self.applied, "an update was applied twice"
            assert np.array_equal(station.progress.personal_head, self.expected_heads[payload]), (
                "the sides decoded different heads"
            )
            self.applied.add((name, message.seq, message.head))
        if is_accepted and message.offer and message.offer.package != station.learner.model.package.id:
            station.change_model(self.create_learner(message.offer.package))

    def advance_time(self, seconds):
        self.now_s += seconds
        self.commit_changes(self.coordinator.close_due_rounds(self.now_s))

    def apply_random_event(self):
        name, in_flight = self.random.choice(NAMES), self.in_flight
        if self.random.random() < 0.5 and in_flight:  # in any order: delivered, duplicated or lost
            sample, index = self.random.random(), self.random.randrange(len(in_flight))
            message = in_flight[index] if sample < 0.2 else in_flight.pop(index)
            if sample < 0.85:
                self.deliver_message(*message)
            return
        event_weights = {
            lambda: self.send_upload(name): 22,
            lambda: self.advance_time(self.random.choice([1, 30, 30, 30, -500, HOUR_S, 40 * DAY_S])): 10,
            lambda: self.send_sync_request(name): 5,
            lambda: self.signals.run_operator_action(self.now_s): 4,
            lambda: self.restart_station(name): 4,
            lambda: self.train_station(name): 3,  # a day passes without an update
            self.restart_coordinator: 3,
            self.create_backup: 3,
            self.restore_backup: 2,
            lambda: self.reassign_station(name): 2,
            lambda: self.change_site(name): 2,
            lambda: self.delete_database(name): 1,
        }
        self.random.choices(list(event_weights), list(event_weights.values()))[0]()

    def restart_station(self, name):
        station = self.stations[name]
        state: LearnerState = copy_via_serialization(station.learner.state)
        learner = self.create_learner(station.learner.model.package.id, state)
        self.stations[name] = StationCore(learner, station.policy, copy_via_serialization(station.progress))

    def delete_database(self, name):
        self.stations[name] = StationCore(self.create_learner(self.assigned[name]), RoundPolicy(), RoundProgress())
        self.signals.reset_database(name)

    def reassign_station(self, name):
        self.assigned[name] = self.random.choice(list(self.packages))
        self.signals.groups[name] = self.random.choice(GROUPS)
        self.coordinator.set_admissions(self.build_admissions())

    def change_site(self, name):
        self.evidence_days[name] = self.random.choice([0, 3, 400])
        self.signals.shares[name] = self.random.random() < 0.5

    def deliver_all(self):
        while self.in_flight:
            self.deliver_message(*self.in_flight.pop(0))

    def run_until_converged(self):
        """Run without faults, and check that every station finishes a round on its assigned package."""
        self.deliver_all()
        rounds = {name: station.progress.rounds for name, station in self.stations.items()}
        for _ in range(6):
            for name, station in self.stations.items():
                runs_assigned_package = station.learner.model.package.id == self.assigned[name]
                if (
                    station.outbox
                    or station.progress.rounds <= rounds[name] + 1
                    or not runs_assigned_package
                    or station.progress.personal_head is None
                ):
                    self.send_upload(name)
            self.deliver_all()
            self.advance_time(1000)
            self.deliver_all()
        for name in NAMES:
            self.send_sync_request(name)
        self.deliver_all()
        self.check_converged(rounds)

    def dump_learned_state(self):
        """Return the cohorts' consensus and shared parameters, and the stations' gates."""
        gates = {name: state.gate for name, state in self.coordinator.round_states.items()}
        vectors = [*gates.values(), *(cohort.shared for cohort in self.coordinator.cohorts.values())]
        assert all(np.isfinite(each).all() for each in vectors if each is not None), "the attention is not finite"
        return serialization.parse_msgpack(serialization.pack_record([gates, self.coordinator.cohorts]))

    def check_converged(self, rounds):
        learned = self.dump_learned_state()
        self.restart_coordinator()  # the remaining checks apply to the stored state
        assert self.dump_learned_state() == learned, "the coordinator's learned state was not stored"
        self.signals.check_convergence(self.now_s)
        for name, station in self.stations.items():
            round_state = self.coordinator.round_states[name]
            assert station.progress.rounds > rounds[name] and station.outbox is None, "a station did not finish a round"
            assert round_state.package == self.assigned[name], "a station is on the wrong package"
            assert np.array_equal(round_state.head, station.progress.upload_state.sent_head), (
                "the sides hold different uploads"
            )
            assert np.array_equal(
                codecs.decode_delta(round_state.update.personal, round_state.head), station.progress.personal_head
            ), "the sides hold different personal heads"


def patch_quick_game():
    return mock.patch.dict(METHODS, game=QUICK_GAME)


def run_schedule(seed, as_deployed=False, steps=120):
    """Return the number of updates applied."""
    simulator = FleetSimulator(seed, load_shipped_packages() if as_deployed else PACKAGES, START_S)
    with nullcontext() if as_deployed else patch_quick_game():
        for _ in range(steps):
            simulator.apply_random_event()
        simulator.run_until_converged()
    return len(simulator.applied)


def find_violation(seed, as_deployed=False):
    """Return the message of the violated invariant or None, and the number of updates applied."""
    try:
        return None, run_schedule(seed, as_deployed)
    except AssertionError as error:
        return str(error), 0


def run_batch(seeds):
    """Run the schedules in a worker process, the first of them with `as_deployed`."""
    logging.disable(logging.ERROR)
    return {seed: find_violation(seed, as_deployed=seed == seeds[0]) for seed in seeds}
