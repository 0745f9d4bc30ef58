"""Requests to join and renew: signatures, invites, vouchers and gateway replacement."""

from dataclasses import replace

import pytest

from fedgame_coordinator.enrollment.handler import EnrollmentHandler
from fedgame_coordinator.service.fleet_setup import create_fleet
from fedgame_coordinator.storage.station_registry import Roster
from fedgame_edge.model.package import Package
from fedgame_edge.protocol import crypto
from fedgame_edge.schema.enrollment import EnrollmentRequest, SitePreset
from fedgame_edge.util.errors import InputError, RefusedError, TimezoneNeededError
from tests.support.synthetic_fleet import CHALLENGE, send_request


@pytest.fixture
def store(tmp_path):
    return create_fleet(tmp_path / "fleet", Package.load_shipped(900), host="127.0.0.1")


def create_token(store, replacing=False, **site):
    return Roster(store).create_invite("a", SitePreset(**site), None, 100, replacing).token


def test_join_is_idempotent_for_the_same_key(store):
    key, token = crypto.generate_private_key(), create_token(store)
    assert send_request(store, key, "join", token).key == send_request(store, key, "join", token).key


def test_invite_stays_valid_after_a_missing_timezone_error(store):
    key, token = crypto.generate_private_key(), create_token(store)
    with pytest.raises(TimezoneNeededError):
        send_request(store, key, "join", token, has_timezone=False)
    assert send_request(store, key, "join", token).name == "a"


def test_renewal_requires_a_signature_of_the_current_challenge_by_the_station_key(store):
    key = crypto.generate_private_key()
    voucher = send_request(store, key, "join", create_token(store)).voucher
    request = EnrollmentRequest("renew", crypto.encode_public_key_der(key), voucher)
    for signature in (
        crypto.sign_payload(crypto.generate_private_key(), request.get_signed_payload(CHALLENGE)),
        crypto.sign_payload(key, request.get_signed_payload(b"1" * 16)),
    ):
        with pytest.raises(RefusedError, match="not signed"):
            EnrollmentHandler(store).handle_request(replace(request, signature=signature), CHALLENGE)


def test_voucher_is_rejected_with_another_key(store):
    voucher = send_request(store, crypto.generate_private_key(), "join", create_token(store)).voucher
    with pytest.raises(RefusedError, match="unknown"):
        send_request(store, crypto.generate_private_key(), "renew", voucher)


def test_old_gateway_is_revoked_only_when_its_replacement_joins(store):
    old_key, new_key = crypto.generate_private_key(), crypto.generate_private_key()
    voucher = send_request(store, old_key, "join", create_token(store, timezone="Europe/Oslo", country="NO")).voucher
    with pytest.raises(InputError, match="--replace"):
        create_token(store)
    token = create_token(store, replacing=True)
    assert send_request(store, old_key, "renew", voucher)
    membership = send_request(store, new_key, "join", token)
    assert membership.site.timezone == "Europe/Oslo" and len(membership.holidays) > 30
    with pytest.raises(RefusedError, match="replaced"):
        send_request(store, old_key, "renew", voucher)
