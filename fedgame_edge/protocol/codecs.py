"""Lossy codecs for weight vectors and time series.

A weight vector is a quantized, entropy-coded delta from a reference that both sides have. Decoding is one float32
multiplication and one addition per weight, which IEEE 754 defines exactly, so all machines get the same vector.

A series takes one or two bytes per value. Values are rounded to multiples of a power of two, so zero stays zero and
equal values stay equal. The format is a deflated msgpack list: the exponent, then for each value its difference from
the previous one in multiples, or nil for a missing value.
"""

import hashlib
import math
import struct
import zlib
from types import ModuleType
from typing import Any

import msgpack
import numpy as np
from numpy.typing import NDArray

from fedgame_edge.util import serialization
from fedgame_edge.util.errors import MessageError
from fedgame_edge.util.serialization import Vector

MAX_WEIGHT = 1e4
_MIN_ZERO_RUN_LENGTH = 256
_STEP_FORMAT = struct.Struct("<f")
_RAW_DEFLATE_WBITS = -15  # selects a stream with no header and no checksum
_FLOAT32_BITS = 24
_FLOAT32_EXPONENTS = range(-149, 128)
_MAX_BYTES_PER_NUMBER = 9


def compute_digest(weights: Vector) -> bytes:
    return hashlib.sha256(np.ascontiguousarray(weights, "<f4").data).digest()[:8]


def encode_delta(weights: Vector, reference: Vector, coarseness: float) -> bytes:
    """Encode `weights` as a delta from `reference`.

    `coarseness` is the quantization step divided by the delta's RMS: 1 costs about 2 bits per weight, and 0.25 about 4.
    With 0 the delta is sent as float32.
    """
    step, values = quantize_deltas(np, weights - reference, coarseness)
    return pack_delta(step.item(), values)


def quantize_deltas(xp: ModuleType, deltas: Any, coarseness: float) -> tuple[Any, Any]:
    """Return the steps [..., 1] of `deltas` [..., weights], and their multiples. `xp` is numpy or torch.

    A step of 0 means that the values are the delta itself.
    """
    if not coarseness:
        return xp.zeros_like(deltas[..., :1]), deltas
    squares = xp.asarray(deltas, dtype=xp.float64) ** 2
    nonzero_count = xp.count_nonzero(deltas, -1)
    root_mean_square = xp.sqrt(squares.sum(-1) / nonzero_count.clip(min=1))
    min_step = xp.sqrt(xp.amax(squares, -1)) / 127  # the largest change must fit a signed byte
    steps = xp.asarray(xp.maximum(coarseness * root_mean_square, min_step).clip(min=1e-30)[..., None], dtype=xp.float32)
    return steps * (nonzero_count[..., None] > 0), xp.asarray((deltas / steps).round(), dtype=xp.int8)


def pack_delta(step: float, values: NDArray[Any]) -> bytes:
    """Return the wire format of one delta from `quantize_deltas`."""
    if not step:
        return _STEP_FORMAT.pack(0) + values.astype("<f4").tobytes() if values.any() else b""
    data = values.tobytes()
    # Long runs of zeros favor run-length coding: the head's weights for an unused signal never change.
    strategy = zlib.Z_RLE if bytes(_MIN_ZERO_RUN_LENGTH) in data else zlib.Z_HUFFMAN_ONLY
    # A block holds 2 ** (memLevel + 6) - 1 symbols. Larger buffers than `data` needs only take longer to clear.
    memory_level = min(max(len(data).bit_length() - 5, 1), zlib.DEF_MEM_LEVEL + 1)
    compressor = zlib.compressobj(9, zlib.DEFLATED, _RAW_DEFLATE_WBITS, memory_level, strategy)
    return _STEP_FORMAT.pack(step) + compressor.compress(data) + compressor.flush()


def decode_delta(delta: bytes, reference: Vector) -> Vector:
    if not delta:
        return reference
    try:
        (step,) = _STEP_FORMAT.unpack_from(delta)
        body = delta[_STEP_FORMAT.size :]
        if step == 0:
            change = np.frombuffer(body, "<f4")
        else:
            # One extra byte detects an oversized delta without decompressing all of it.
            quantized = zlib.decompressobj(_RAW_DEFLATE_WBITS).decompress(body, len(reference) + 1)
            change = np.frombuffer(quantized, np.int8).astype("f4")
    except (struct.error, zlib.error, ValueError) as error:
        raise MessageError("the delta is corrupt") from error
    if len(change) != len(reference):
        raise MessageError(f"the delta must have the model's {len(reference)} weights")
    with np.errstate(all="ignore"):
        weights: Vector = reference + change * np.float32(step or 1)
    if not np.all(np.abs(weights) <= MAX_WEIGHT):
        raise MessageError(f"the delta's weights are not finite, or their magnitude exceeds {MAX_WEIGHT:g}")
    return weights


def encode_series(values: Vector, resolution: float) -> bytes:
    """Encode `values` with an error of at most half of `resolution`, or the float32 precision of the largest."""
    is_known = ~np.isnan(values)
    known_values = values[is_known].astype(np.float64)
    min_resolution = np.abs(known_values).max(initial=0) / 2**_FLOAT32_BITS
    exponent = math.floor(math.log2(max(resolution, min_resolution, 2.0 ** _FLOAT32_EXPONENTS[0])))
    multiples = np.rint(known_values / 2.0**exponent).astype(np.int64)
    differences = np.full(len(values), None)
    differences[is_known] = np.diff(multiples, prepend=0).tolist()
    return zlib.compress(msgpack.packb([exponent, *differences]), 9, _RAW_DEFLATE_WBITS)


def decode_series(data: bytes, max_value_count: int) -> Vector:
    try:
        packed = zlib.decompressobj(_RAW_DEFLATE_WBITS).decompress(data, (max_value_count + 2) * _MAX_BYTES_PER_NUMBER)
        numbers = serialization.parse_msgpack(packed)
    except (zlib.error, ValueError) as error:
        raise MessageError(f"the series is corrupt, or has more than {max_value_count} values") from error
    if type(numbers) is not list or not 1 <= len(numbers) <= max_value_count + 1:
        raise MessageError(f"the series must be a list of at most {max_value_count} values")
    exponent, *items = numbers
    if type(exponent) is not int or exponent not in _FLOAT32_EXPONENTS or set(map(type, items)) - {int, type(None)}:
        raise MessageError("the series must contain a float32 exponent, and then only integers or nil")
    differences = np.array(items, np.float64)
    with np.errstate(over="ignore"):
        values: Vector = (np.nancumsum(differences) * 2.0**exponent).astype(np.float32)
    values[np.isnan(differences)] = np.nan
    if np.isinf(values).any():
        raise MessageError("the series contains a value that is not finite")
    return values
