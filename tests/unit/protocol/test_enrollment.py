"""Invites, enrollment records and broker URLs."""

import msgpack
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedgame_edge.protocol.enrollment import Invite
from fedgame_edge.schema.enrollment import Broker, EnrollmentRequest, EnrollmentResponse
from fedgame_edge.util import serialization
from fedgame_edge.util.errors import InputError


@given(
    st.recursive(st.none() | st.integers(0, 9) | st.binary(max_size=3) | st.text(max_size=3), st.lists, max_leaves=4)
)
def test_enrollment_records_reject_invalid_values(value):
    for record_type, field in ((EnrollmentRequest, "action"), (EnrollmentResponse, "membership")):
        if value is not None:
            with pytest.raises(ValueError, match=f"^{serialization.RECORD_NAMES[record_type]}"):
                serialization.unpack_record(record_type, msgpack.packb({field: value}))


@given(
    st.sampled_from(["fleet.example.org", "10.0.0.1", "::1"]),
    st.integers(1, 65535),
    st.binary(min_size=32, max_size=32),
)
def test_invite_parsing_ignores_case_and_whitespace(host, port, secret):
    invite = Invite(host, port, secret[:16], secret[16:])
    address, _, code = invite.to_text().partition("/")
    assert Invite.parse_invite(f" {address}/{code[:20].upper()}\n{code[20:]}\r\n") == invite
    assert "token" not in repr(invite)


@pytest.mark.parametrize("text", ["", "host:1/abc", "host:99999/" + "a" * 52, "host:1/" + "a" * 51 + "b"])
def test_malformed_invite_is_rejected(text):
    with pytest.raises(InputError, match="not an invite"):
        Invite.parse_invite(text)


@pytest.mark.parametrize("url", ["mqtt://broker.invalid", "ws://broker.invalid/mqtt", "mqtt://localhost.invalid"])
def test_plaintext_broker_is_rejected_unless_on_loopback(url):
    with pytest.raises(InputError, match="plain text"):
        Broker.parse_url(url)
