"""Serialization of records: dataclasses with explicit keys, validated against their annotations when decoded.

Python names are not the format. A record declares its name with `serializable`, and each key with `keyed_field`, so
its class and fields can be renamed. Decoding ignores unknown keys, so a changed key resets its field to the default.
"""

import dataclasses
import functools
import json
import math
import typing
from collections.abc import Callable, Mapping
from contextlib import suppress
from datetime import datetime
from typing import Annotated, Any, Literal, NamedTuple, dataclass_transform

import msgpack
import numpy as np
from numpy.typing import NDArray

Validator = Callable[[Any], Any]  # returns the value converted to the annotated type, or raises ValueError
Vector = Annotated[NDArray[np.float32], "little-endian float32"]

_MISSING: Any = dataclasses.MISSING
RECORD_NAMES: dict[type, str] = {}  # of every imported record type


class Bounds(NamedTuple):
    """Inclusive bounds on a number, or on the length of any other value."""

    low: float
    high: float


class Key(NamedTuple):
    """The explicit key of a NamedTuple's field, as in `Annotated[float, Key("power_kw")]`."""

    name: str


def keyed_field[Value](
    key: str, *, default: Value = _MISSING, default_factory: Callable[[], Value] = _MISSING, repr: bool = True
) -> Value:
    """Declare a field that is stored or sent under `key`. The other parameters are those of `dataclasses.field`."""
    options: dict[str, Any] = {"default": default, "default_factory": default_factory, "repr": repr}
    return typing.cast(Value, dataclasses.field(metadata={"key": key}, **options))


@dataclass_transform(field_specifiers=(keyed_field,))
def serializable[Record](
    name: str, *, frozen: bool = False, kw_only: bool = False
) -> Callable[[type[Record]], type[Record]]:
    """Make a dataclass a record type. `name` is a message's kind, and the root of the paths in decoding errors."""

    def register_record_type(record_type: type[Record]) -> type[Record]:
        record_type.__doc__ = record_type.__doc__ or name  # `dataclass` would generate one, which slows the start
        dataclasses.dataclass(frozen=frozen, kw_only=kw_only)(record_type)
        get_attribute_names(typing.cast(Any, record_type))
        RECORD_NAMES[record_type] = name
        return record_type

    return register_record_type


@functools.cache
def get_attribute_names(record_type: Any) -> dict[str, str]:
    """Return the attribute name for each key, in field order. Raises TypeError unless each field has a unique key."""
    if dataclasses.is_dataclass(record_type):
        keys = {field.name: field.metadata.get("key") for field in dataclasses.fields(record_type)}
    else:
        keys = {name: _find_key(hint) for name, hint in typing.get_type_hints(record_type, include_extras=True).items()}
        if not keys:
            raise TypeError(f"{record_type!r} is not a record type")
    attribute_names = {}
    for attribute_name, key in keys.items():
        if key is None or key in attribute_names:
            raise TypeError(f"field {attribute_name!r} of {record_type!r} needs an explicit, unique key, got {key!r}")
        attribute_names[key] = attribute_name
    return attribute_names


def _find_key(annotation: Any) -> str | None:
    return next((each.name for each in typing.get_args(annotation) if isinstance(each, Key)), None)


def list_keys(record_type: Any) -> list[str]:
    return list(get_attribute_names(record_type))


def replace_values[Record](record: Record, values_by_key: Mapping[str, object]) -> Record:
    """Like `dataclasses.replace`, but selects fields by key, so that no string repeats a Python name."""
    names = get_attribute_names(typing.cast(Any, record.__class__))
    changes = {names[key]: value for key, value in values_by_key.items()}
    return typing.cast(Record, dataclasses.replace(typing.cast(Any, record), **changes))


def pack_record(record: Any) -> bytes:
    return bytes(msgpack.packb(record, default=to_primitive))


def encode_json(value: Any, indent: int | None = None) -> str:
    """Encode each record in `value` as an object with its explicit keys, and each datetime in ISO 8601."""

    def convert_item(item: Any) -> Any:
        return item.isoformat() if isinstance(item, datetime) else to_primitive(item)

    return json.dumps(value, indent=indent, default=convert_item)


def to_primitive(value: Any) -> Any:
    """Convert a record to a dict by its keys, without recursion, or an array to bytes."""
    if isinstance(value, np.ndarray):
        return value.astype("<f4").tobytes()
    return {key: getattr(value, name) for key, name in get_attribute_names(value.__class__).items()}


def parse_msgpack(data: bytes) -> Any:
    """Raise ValueError unless `data` is msgpack. The msgpack library bounds every length by that of `data`."""
    try:
        return msgpack.unpackb(data)
    except (ValueError, TypeError, msgpack.UnpackException) as error:
        raise ValueError("the data is not valid msgpack") from error


def unpack_record[Record](record_type: type[Record], data: bytes) -> Record:
    return build_record(record_type, parse_msgpack(data))


def build_record[Record](record_type: type[Record], value: Any) -> Record:
    """Raise ValueError with the path of an invalid field. Ignore unknown keys, which a later release may add."""
    validate = _create_validator(typing.cast(Any, record_type), RECORD_NAMES.get(record_type, "value"))
    return typing.cast(Record, validate(value))


def filter_valid_fields(record_type: Any, fields: dict[str, Any]) -> dict[str, Any]:
    """Return `fields` without the values that fail validation. Unknown keys are kept."""
    validators = _create_field_validators(record_type, "value")
    valid_fields = {}
    for key, value in fields.items():
        with suppress(ValueError):
            if key in validators:
                validators[key](value)
            valid_fields[key] = value
    return valid_fields


@functools.cache
def _create_validator(annotation: Any, path: str) -> Validator:
    """Return a function that validates values against `annotation`. Its error messages start with `path`."""
    origin = typing.get_origin(annotation)
    arguments = typing.get_args(annotation)
    if annotation is Vector:
        return functools.partial(_validate_vector, path)
    if annotation is float:
        return functools.partial(_validate_float, path)
    if dataclasses.is_dataclass(annotation):
        return _create_record_validator(annotation, path)
    if origin is None:
        return functools.partial(_validate_type, path, annotation)
    if origin is Literal:
        return functools.partial(_validate_choice, path, arguments)
    validate_inner = _create_validator(arguments[0], path)
    if origin is Annotated:
        return functools.partial(_validate_bounds, path, validate_inner, arguments[1])
    if origin is list:
        return lambda value: [validate_inner(each) for each in _validate_type(path, list, value)]
    if origin is dict:
        validate_item = _create_validator(arguments[1], path)
        return lambda value: {
            validate_inner(key): validate_item(each) for key, each in _validate_type(path, dict, value).items()
        }
    return lambda value: None if value is None else validate_inner(value)  # the only unions are `X | None`


def _validate_type(path: str, annotation: type, value: Any) -> Any:
    if type(value) is not annotation:  # the message omits the value, which may be secret or large
        raise ValueError(f"{path} must be of type {annotation.__name__}, got {type(value).__name__}")
    return value


def _validate_choice(path: str, choices: tuple[object, ...], value: Any) -> Any:
    if value not in choices:
        raise ValueError(f"{path} must be one of {', '.join(map(repr, choices))}")
    return value


def _validate_float(path: str, value: Any) -> float:
    if type(value) is not int and not math.isfinite(_validate_type(path, float, value)):
        raise ValueError(f"{path} is not finite")
    return float(value)


def _validate_vector(path: str, value: Any) -> NDArray[np.float32]:
    if len(_validate_type(path, bytes, value)) % 4:
        raise ValueError(f"{path} must have 4 bytes for each float32, got {len(value)} bytes")
    return np.frombuffer(value, "<f4").astype(np.float32)


def _validate_bounds(path: str, validate_inner: Validator, bounds: Bounds, value: Any) -> Any:
    valid_value = validate_inner(value)
    size, unit = (valid_value, "") if isinstance(valid_value, int | float) else (len(valid_value), " in length")
    if not bounds.low <= size <= bounds.high:
        raise ValueError(f"{path} is out of range: it must be from {bounds.low} to {bounds.high}{unit}, got {size}")
    return valid_value


def _create_field_validators(record_type: Any, path: str) -> dict[str, Validator]:
    hints = typing.get_type_hints(record_type, include_extras=True)
    names = get_attribute_names(record_type)
    return {key: _create_validator(hints[name], f"{path}.{key}") for key, name in names.items()}


def _create_record_validator(record_type: Any, path: str) -> Validator:
    validators = _create_field_validators(record_type, path)
    names = get_attribute_names(record_type)
    fields_by_key = zip(names, dataclasses.fields(record_type), strict=True)
    required_keys = {key for key, field in fields_by_key if field.default is field.default_factory is _MISSING}

    hints = typing.get_type_hints(record_type, include_extras=True)
    plain_types = {key: _get_plain_types(hints[name]) for key, name in names.items()}

    def validate_record(value: Any) -> Any:
        fields = _validate_type(path, dict, value)
        if not required_keys <= fields.keys():
            raise ValueError(f"{path} lacks {min(required_keys - fields.keys())}")
        arguments = {
            names[key]: each if type(each) in plain_types[key] else validators[key](each)
            for key, each in fields.items()
            if key in names
        }
        return record_type(**arguments)

    return validate_record


def _get_plain_types(annotation: Any) -> set[type]:
    """Return the types whose every value is valid for `annotation`. Skipping their validators is only for speed."""
    alternatives = typing.get_args(annotation) if type(None) in typing.get_args(annotation) else (annotation,)
    return {each for each in (str, bytes, int, bool, type(None)) if each in alternatives}
