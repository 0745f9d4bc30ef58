"""Python names are not the format: a record type declares its name and keys, so its class and fields can be renamed."""

import dataclasses
import functools
import json
import operator
import re
import typing
import zlib
from array import array
from pathlib import Path

import msgpack
import pytest

from fedgame_edge.protocol import messages
from fedgame_edge.schema.messages import Upload
from fedgame_edge.schema.signals import ExchangeTime, SignalChannel, SignalPlan
from fedgame_edge.storage.write_ahead_log import MeterKey, ReadingBatch
from fedgame_edge.timeseries.meters.readings import SourceTag
from fedgame_edge.util import serialization
from fedgame_edge.util.serialization import keyed_field, serializable
from tests.upgrade import internals

FIXTURES = Path(__file__).parent / "fixtures/format-2"
MESSAGE_KEY = bytes(range(32))


@pytest.fixture(autouse=True)
def record_types(monkeypatch):
    """The product's record types by name. Types that a test declares are unregistered afterwards."""
    product_types = internals.list_record_types()
    monkeypatch.setattr(serialization, "RECORD_NAMES", dict(serialization.RECORD_NAMES))
    types_by_name = {serialization.RECORD_NAMES[each]: each for each in product_types}
    assert len(types_by_name) == len(product_types)
    return types_by_name


def rename_types(annotation):
    """Return `annotation` with each record type replaced by a copy that has other class and field names."""
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if dataclasses.is_dataclass(annotation):
        annotations, attributes = {}, {}
        for index, field in enumerate(dataclasses.fields(annotation)):
            annotations[f"field_{index}"] = rename_types(field.type)
            attributes[f"field_{index}"] = keyed_field(
                field.metadata["key"], default=field.default, default_factory=field.default_factory
            )
        renamed_type = type("Renamed", (), {"__annotations__": annotations, **attributes})
        return serializable(serialization.RECORD_NAMES[annotation], kw_only=True)(renamed_type)
    if origin in (list, dict):
        return origin[tuple(map(rename_types, arguments))]
    if type(None) in arguments:
        return functools.reduce(operator.or_, map(rename_types, arguments))
    if origin is typing.Annotated and annotation is not serialization.Vector:
        return typing.Annotated[rename_types(arguments[0]), arguments[1]]
    return annotation


def list_dataclasses(annotation):
    nested_types = [each for argument in typing.get_args(annotation) for each in list_dataclasses(argument)]
    return [annotation] if dataclasses.is_dataclass(annotation) else nested_types


@pytest.mark.parametrize("definition", [0, dataclasses.field(default=0), keyed_field("first", default=0)])
def test_field_without_its_own_key_is_an_error_when_declared(definition):
    with pytest.raises(TypeError, match="'second'"):

        @serializable("example")
        class Example:
            first: int = keyed_field("first")
            second: int = definition


def test_types_without_keys_cannot_be_encoded_or_decoded():
    dataclass_type = dataclasses.make_dataclass("Example", [("count", int)])

    class TupleType(typing.NamedTuple):
        count: int

    with pytest.raises(TypeError, match="'count'"):
        serialization.pack_record(dataclass_type(1))
    with pytest.raises(TypeError, match="'count'"):
        serialization.build_record(dataclass_type, {"count": 1})
    with pytest.raises(TypeError, match="'count'"):
        serialization.to_primitive(TupleType(1))


def test_records_contain_only_dataclasses_that_are_records(record_types):
    fields = [field for each in record_types.values() for field in dataclasses.fields(each)]
    nested_types = {each for field in fields for each in list_dataclasses(field.type)}
    assert len(nested_types) > 30
    assert nested_types - set(record_types.values()) == set()


def test_renaming_classes_and_fields_changes_no_stored_byte(record_types):
    def decode_bytes(value):
        return bytes.fromhex(value["$hex"]) if "$hex" in value else value

    for line in (FIXTURES / "records.jsonl").read_text().splitlines():
        label, fields = json.loads(line, object_hook=decode_bytes)
        record_type = record_types["_".join(re.findall("[A-Z][a-z]+", label.split(": ")[1])).lower()]
        renamed_record = serialization.build_record(rename_types(record_type), fields)
        assert serialization.pack_record(renamed_record) == serialization.pack_record(
            serialization.build_record(record_type, fields)
        ), label


def test_renaming_classes_and_fields_changes_no_sent_byte(record_types):
    for direction, kind, text in map(str.split, (FIXTURES / "messages.txt").read_text().splitlines()):
        payload = bytes.fromhex(text)
        renamed_message = serialization.unpack_record(
            rename_types(record_types[msgpack.unpackb(payload)["kind"]]), payload
        )
        expected = internals.reencode_message(payload, MESSAGE_KEY, direction)
        assert messages.encode_message(renamed_message, MESSAGE_KEY, direction) == expected, kind


def test_decoding_error_gives_keys_because_a_receipt_carries_it():
    fields = {"seq": "3", "package": bytes(16), "reference": None, "delta": b"", "evidence_days": 0}
    with pytest.raises(ValueError, match=r"^upload\.seq "):
        serialization.build_record(rename_types(Upload), fields | {"trust": None, "gain": None, "budget_used": 0})


def test_plan_digest_is_that_of_format_2():
    plan = SignalPlan([SignalChannel("price", "fleet")], ExchangeTime(840, "UTC", 30))
    renamed_plan = serialization.unpack_record(rename_types(SignalPlan), serialization.pack_record(plan))
    assert plan.compute_digest().hex() == SignalPlan.compute_digest(renamed_plan).hex() == "067c9dd50760"


def test_replace_values_selects_fields_by_key():
    listing = serialization.build_record(rename_types(SignalChannel), {"name": "price"})
    assert serialization.to_primitive(serialization.replace_values(listing, {"series": "fleet"})) == {
        "name": "price",
        "series": "fleet",
    }


def test_write_ahead_log_has_the_column_order_of_format_2():
    source = SourceTag(id="id", label="label", options="options", limit_kw=22.0)
    rows = array("d", [1, 2, 3])
    batch = ReadingBatch({MeterKey(source=source, name="name", legacy_name="former"): rows}, {"log": b"x"})
    expected = [[[["id", "label", "options", 22.0], "name", "former", rows.tobytes()]], {"log": b"x"}]
    assert msgpack.unpackb(zlib.decompress(batch.to_bytes())) == expected
    assert ReadingBatch.from_bytes(batch.to_bytes()) == batch
