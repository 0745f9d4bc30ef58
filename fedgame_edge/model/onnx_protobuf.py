"""Encodes and decodes the protobuf fields of ONNX files, so that a station needs no ONNX library.

An ONNX file is one protobuf message, and concatenated messages are parsed as their union. So constants and metadata are
added by appending them. The field numbers below are from `onnx.proto`.
"""

import io
from collections.abc import Iterator, Mapping
from typing import Any

from numpy.typing import NDArray

MODEL_GRAPH = 7
_MODEL_METADATA = 14
GRAPH_INITIALIZER = 5
_TENSOR_DIMENSION = 1
_TENSOR_TYPE = 2
TENSOR_NAME = 8
_TENSOR_BYTES = 9
_TYPES = {"float32": 1, "int64": 7}


def encode_constants(values: Mapping[str, NDArray[Any]]) -> bytes:
    tensors = [encode_field(GRAPH_INITIALIZER, _encode_tensor(name, array)) for name, array in values.items()]
    return encode_field(MODEL_GRAPH, b"".join(tensors))


def encode_metadata(metadata: Mapping[str, str]) -> bytes:
    entries = (encode_field(1, key.encode()) + encode_field(2, value.encode()) for key, value in metadata.items())
    return b"".join(encode_field(_MODEL_METADATA, entry) for entry in entries)


def _encode_tensor(name: str, array: NDArray[Any]) -> bytes:
    fields = [encode_field(_TENSOR_DIMENSION, size) for size in array.shape]
    fields.append(encode_field(_TENSOR_TYPE, _TYPES[array.dtype.name]))
    fields.append(encode_field(TENSOR_NAME, name.encode()))
    fields.append(encode_field(_TENSOR_BYTES, array.astype(array.dtype.newbyteorder("<")).tobytes()))
    return b"".join(fields)


def encode_field(number: int, value: int | bytes) -> bytes:
    if isinstance(value, int):
        return _encode_varint(number << 3) + _encode_varint(value)
    return _encode_varint(number << 3 | 2) + _encode_varint(len(value)) + value


def _encode_varint(number: int) -> bytes:
    """Encode seven bits per byte, least significant first. The top bit marks a continuation."""
    if number < 0x80:
        return bytes([number])
    return bytes([number & 0x7F | 0x80]) + _encode_varint(number >> 7)


def decode_fields(message: int | bytes) -> Iterator[tuple[int, int | bytes]]:
    """Yield the number and value of each field. Raises ValueError unless all are varints or length-delimited."""
    if isinstance(message, int):
        raise ValueError("an ONNX file has an integer in place of a message")
    stream = io.BytesIO(message)
    while stream.tell() < len(message):
        number, wire_type = divmod(_read_varint(stream), 8)
        if wire_type not in (0, 2):
            raise ValueError(f"an ONNX file has the unexpected protobuf wire type {wire_type}")
        value = _read_varint(stream)
        yield number, stream.read(min(value, len(message))) if wire_type else value


def _read_varint(stream: io.BytesIO) -> int:
    number = 0
    for shift in range(0, 64, 7):
        if not (byte := stream.read(1)):
            break
        number |= (byte[0] & 0x7F) << shift
        if byte[0] < 0x80:
            return number
    raise ValueError("an ONNX file has a truncated or overlong varint")
