"""The weight delta codec."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from fedgame_edge.protocol import codecs
from fedgame_edge.util.errors import MessageError

vectors = arrays(np.float32, 50, elements=st.floats(-50, 50, width=32))


@given(vectors, vectors, st.floats(0.05, 3))
def test_delta_error_is_at_most_half_a_step(weights, reference, coarseness):
    delta = codecs.encode_delta(weights, reference, coarseness)
    step = np.frombuffer(delta[:4], "<f4")[0] if delta else 0
    assert np.abs(codecs.decode_delta(delta, reference) - weights).max() <= step / 2 + 2e-5


def test_delta_uses_about_two_bits_per_weight():
    weights = np.random.default_rng(0).normal(size=2000).astype(np.float32)
    assert len(codecs.encode_delta(weights, weights * 0, 1.0)) * 8 / 2000 < 2.4


@given(st.binary(max_size=80))
def test_arbitrary_delta_decodes_to_finite_weights_or_raises(delta):
    try:
        assert np.isfinite(codecs.decode_delta(delta, np.zeros(8, np.float32))).all()
    except MessageError as error:
        assert "delta" in str(error)


@pytest.mark.parametrize("value", [np.nan, np.inf, 1e30])
def test_delta_with_non_finite_or_huge_weights_is_rejected(value):
    with pytest.raises(MessageError, match="not finite"):
        codecs.decode_delta(bytes(4) + np.full(8, value, "<f4").tobytes(), np.zeros(8, np.float32))


def test_oversized_delta_is_rejected():
    oversized_delta = codecs.encode_delta(np.ones(500_000, np.float32), np.zeros(500_000, np.float32), 1)
    with pytest.raises(MessageError, match="8 weights"):
        codecs.decode_delta(oversized_delta, np.zeros(8, np.float32))
