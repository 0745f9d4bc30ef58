"""Enrolls stations without a network, and fills a fleet with synthetic state."""

import time
from dataclasses import replace

import numpy as np

from fedgame_coordinator.enrollment.handler import EnrollmentHandler
from fedgame_coordinator.schema import Cohort, RoundState, RoundSummary
from fedgame_coordinator.storage.station_registry import Roster
from fedgame_edge.protocol import crypto
from fedgame_edge.schema.enrollment import EnrollmentRequest, SitePreset
from fedgame_edge.schema.messages import RELEASE
from fedgame_edge.schema.training import PACKAGE_FORMATS

CHALLENGE = bytes(16)


def generate_site_names(count):
    return [f"Site {number:05}" for number in range(count)]


def send_request(store, key, action, credential, **fields):
    """Sign a request of the current release with `key`, and return the enrollment handler's response."""
    fields = {"release": RELEASE, "formats": list(PACKAGE_FORMATS)} | fields
    request = EnrollmentRequest(action, crypto.encode_public_key_der(key), credential, **fields)
    signature = crypto.sign_payload(key, request.get_signed_payload(CHALLENGE))
    return EnrollmentHandler(store).handle_request(replace(request, signature=signature), CHALLENGE)


def enroll_stations(store, names):
    """Enroll `names` without the listener. Return each station's id, private key and membership."""
    roster, stations = Roster(store), []
    with store.database.transaction():
        for name in names:
            key = crypto.generate_private_key()
            token = roster.create_invite(name, SitePreset("UTC"), None, 3600, False).token
            membership = send_request(store, key, "join", token)
            stations.append((membership.station_id, key, membership))
    return stations


def populate_fleet(store, count):
    """Add `count` stations in various states, with heads of the real size."""
    rng, now_s, package = np.random.default_rng(0), time.time(), store.get_package(store.get_settings().package)
    roster, round_states = Roster(store), {}
    for number, (station_id, _, membership) in enumerate(enroll_stations(store, generate_site_names(count))):
        round_states[membership.name] = RoundState(
            station_id,
            package=package.id,
            head=package.weights,
            gain=round(rng.normal(0.012, 0.008), 3),
            trust=0.7,
            budget_used=90 if number % 40 == 3 else 6,
            last_upload_s=now_s - 86_400 * {1: 3, 2: 20}.get(number % 25, 0.3),
            peers={f"Site {other:05}": 0.1 for other in rng.integers(count, size=3)},
            last_rejection="the delta's weights are not finite" * (number % 60 == 0),
            warnings={4: ["silent_meter"], 5: ["short_history"]}.get(number % 50, []),
            rejected_s=now_s * (number % 60 == 0),
        )
    with store.database.transaction():
        for entry in roster.list_entries():
            roster.save_entry(replace(entry, since_s=now_s - 99 * 86_400))
        recent = [RoundSummary(number, now_s, count, 0.012) for number in range(1, 31)]
        store.save_rounds(round_states.items(), [(package.id, Cohort(package.weights, 30, recent, "game"))])
