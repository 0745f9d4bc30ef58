"""Message authentication and validation."""

from dataclasses import replace

import msgpack
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedgame_edge.protocol import messages
from fedgame_edge.schema.messages import Upload
from fedgame_edge.util.errors import MessageError

KEY = bytes(range(32))
UPLOAD = Upload(3, bytes(16), None, b"delta", 28, 0.5, 0.01, 2)


@given(st.integers(0, 2**53), st.none() | st.binary(min_size=8, max_size=8), st.binary(), st.none() | st.floats(0, 1))
def test_message_round_trip(seq, reference, delta, trust):
    upload = replace(UPLOAD, seq=seq, reference=reference, delta=delta, trust=trust)
    assert messages.decode_message(messages.encode_message(upload, KEY, "up"), KEY, "up") == upload


@pytest.mark.parametrize(("key", "direction"), [(bytes(32), "up"), (KEY, "down")])
def test_message_with_another_key_or_direction_is_rejected(key, direction):
    with pytest.raises(MessageError, match="tag"):
        messages.decode_message(messages.encode_message(UPLOAD, KEY, "up"), key, direction)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"v": 2}, "version 1"),
        ({"kind": "update"}, "kind is unknown"),
        ({"seq": "3"}, "upload.seq must be of type int, got str"),
        ({"seq": -1}, "upload.seq is out of range: it must be from 0 to 9007199254740992, got -1"),
        ({"trust": float("nan")}, "upload.trust is not finite"),
        ({"delta": bytes(200_000)}, "over the limit"),
    ],
)
def test_invalid_message_error_names_the_cause(change, reason):
    fields = msgpack.unpackb(messages.encode_message(UPLOAD, KEY, "up")) | change
    with pytest.raises(MessageError, match=reason):
        messages.decode_message(messages.append_tag(msgpack.packb(fields)[:-16], KEY, "up"), KEY, "up")
