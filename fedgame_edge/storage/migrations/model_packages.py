"""Converts model packages of format 1, which release 0.1.0 wrote, to format 2. No other module knows format 1.

A package that release 0.1.0 shipped is replaced by the shipped package of the same interval. Any other package is
converted, and keeps its weights. Stations and the coordinator convert independently and must compute the same package
id, so the output depends only on the input: it is not compressed, and this conversion must never change.
"""

import io
import json
import zipfile
from hashlib import sha256
from typing import Any

import numpy as np

from fedgame_edge.model import onnx_protobuf
from fedgame_edge.model.onnx_protobuf import GRAPH_INITIALIZER, MODEL_GRAPH, TENSOR_NAME, decode_fields, encode_field
from fedgame_edge.model.package import SHARED_WEIGHTS, Package, read_archive_file
from fedgame_edge.util.errors import InputError

# The id of each package that release 0.1.0 shipped, with its interval in seconds.
SHIPPED_FORMAT_1_INTERVALS_S = {
    bytes.fromhex("866ff90a00e1ea33e089dfb550fb71fc"): 300,
    bytes.fromhex("0511bdd1fc2a396aca08311d80f6f158"): 900,
    bytes.fromhex("8a84fe25a9f973e2c5d04aaac17ed284"): 1800,
    bytes.fromhex("bbf67e7159c6c8f523c138bae7e235f4"): 3600,
}

# Field numbers and one enumeration value in `onnx.proto`.
_GRAPH_NODE, _GRAPH_INPUT = 1, 11
_NODE_INPUT, _NODE_OUTPUT, _NODE_OP_TYPE = 1, 2, 4
_VALUE_NAME, _VALUE_TYPE, _TYPE_TENSOR, _ELEMENT_TYPE = 1, 2, 1, 1
_FLOAT32 = 1
_SLICED_HOLIDAY = b"holiday.sliced"


def load_package(data: bytes) -> Package:
    """Return the package in `data`, upgraded if it has format 1. Raises InputError if it is unusable."""
    if interval_s := SHIPPED_FORMAT_1_INTERVALS_S.get(sha256(data).digest()[:16]):
        return Package.load_shipped(interval_s)
    manifest_json = read_archive_file(data, "manifest.json")
    try:
        manifest = json.loads(manifest_json)
        if isinstance(manifest, dict) and manifest.get("format") == 1:
            data = _convert_package(data, manifest)
    except (ValueError, LookupError, TypeError, RecursionError) as error:
        raise InputError(f"unusable model package: {error}") from error
    return Package(data)


def _convert_package(data: bytes, manifest: dict[str, Any]) -> bytes:
    """Split the format-1 forecast graph, which includes the head and all weights, into the graphs of format 2."""
    model_fields = list(decode_fields(read_archive_file(data, "forecast.onnx")))
    header = b"".join(encode_field(*field) for field in model_fields if field[0] != MODEL_GRAPH)
    graph_fields = []
    frozen_weights = personal_weights = b""
    for number, value in decode_fields(dict(model_fields)[MODEL_GRAPH]):
        if number != GRAPH_INITIALIZER:
            graph_fields.append((number, value))
        elif (TENSOR_NAME, b"personal") in decode_fields(value):
            personal_weights = encode_field(number, value)  # `export` appends the station's own instead
        else:
            frozen_weights += encode_field(number, value)
    manifest = manifest | {"format": 2, "personal_offset": 0, "calendar_days": manifest["calendar_days"] + 1}
    files = {
        "manifest.json": json.dumps(manifest).encode(),
        **{name: read_archive_file(data, name) for name in ("weights.f32", "head.onnx", "gradient.onnx")},
        "forecast.onnx": header + _slice_holiday_input(graph_fields) + encode_field(MODEL_GRAPH, personal_weights),
        "export.onnx": header + encode_field(MODEL_GRAPH, b"".join(encode_field(*field) for field in graph_fields)),
        f"{SHARED_WEIGHTS}.onnx": encode_field(MODEL_GRAPH, frozen_weights),
    }
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, content in files.items():
            archive.writestr(zipfile.ZipInfo(name), content)
    return buffer.getvalue()


def _slice_holiday_input(graph_fields: list[tuple[int, int | bytes]]) -> bytes:
    """Return a graph that drops the last day of its `holiday` input, which ends one day later in format 2."""
    bounds = {"holiday.start": 0, "holiday.end": -1, "holiday.axis": 1}
    slice_node = b"".join(encode_field(_NODE_INPUT, name.encode()) for name in ("holiday", *bounds))
    slice_node += encode_field(_NODE_OUTPUT, _SLICED_HOLIDAY) + encode_field(_NODE_OP_TYPE, b"Slice")
    graph = [encode_field(_GRAPH_NODE, slice_node)]
    for number, value in graph_fields:
        if number == _GRAPH_NODE:
            value = b"".join(
                encode_field(key, _SLICED_HOLIDAY if (key, item) == (_NODE_INPUT, b"holiday") else item)
                for key, item in decode_fields(value)
            )
        elif number == _GRAPH_INPUT and (_VALUE_NAME, b"holiday") in decode_fields(value):
            any_shape = encode_field(_TYPE_TENSOR, encode_field(_ELEMENT_TYPE, _FLOAT32))
            value = encode_field(_VALUE_NAME, b"holiday") + encode_field(_VALUE_TYPE, any_shape)
        graph.append(encode_field(number, value))
    constants = onnx_protobuf.encode_constants({name: np.array([bound], np.int64) for name, bound in bounds.items()})
    return encode_field(MODEL_GRAPH, b"".join(graph)) + constants
