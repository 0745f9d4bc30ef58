"""Decodes stored records into read-only views, for scans of the whole fleet.

A view has the attributes and methods of its record type. msgspec builds it about ten times as fast as the record, and
checks types but not bounds. It is not a dataclass, so it cannot be copied with changes or stored.
"""

import dataclasses
import functools
import inspect
import typing
from collections.abc import Callable
from typing import Any

import msgspec

from fedgame_edge.util.serialization import Vector, get_attribute_names
from fedgame_edge.util.sqlite import Database


def create_view_decoder[Record](database: Database, record_type: type[Record]) -> Callable[[bytes], Record]:
    """Return a function that decodes a value of `database`. It raises CorruptDataError if the value is invalid."""
    decode: Callable[[bytes], Record] = msgspec.msgpack.Decoder(_create_view_type(typing.cast(Any, record_type))).decode

    def decode_view(value: bytes) -> Record:
        try:
            return decode(value)
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            raise database.create_corruption_error(error) from error

    return decode_view


@functools.cache
def _create_view_type(annotation: Any) -> Any:
    if annotation is Vector:
        return bytes
    if type(None) in typing.get_args(annotation):  # the only unions are `X | None`
        return _create_view_type(typing.get_args(annotation)[0]) | None
    if not dataclasses.is_dataclass(annotation):
        return annotation
    record_type = typing.cast(type, annotation)
    hints = typing.get_type_hints(record_type, include_extras=True)
    fields = []
    for key, field in zip(get_attribute_names(record_type), dataclasses.fields(annotation), strict=True):
        defaults: dict[str, Any] = {"default": field.default, "default_factory": field.default_factory}
        options = {option: value for option, value in defaults.items() if value is not dataclasses.MISSING}
        fields.append((field.name, _create_view_type(hints[field.name]), msgspec.field(name=key, **options)))
    methods = {name: each for name, each in inspect.getmembers(annotation, inspect.isfunction) if name[0] != "_"}
    return msgspec.defstruct("RecordView", fields, namespace=methods, frozen=True, kw_only=True, gc=False)
