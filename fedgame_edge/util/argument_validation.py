"""Validates the SDK's arguments against their annotations, so that a wrong type raises an error that names it.

Unambiguous values are converted: a numeric string, a NumPy scalar, a path, or any iterable.
"""

import functools
import inspect
import operator
import os
import typing
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from datetime import date, datetime
from types import NoneType, UnionType
from typing import Any

from fedgame_edge.util.errors import InputError

_TYPE_DESCRIPTIONS = {
    float: "a number",
    int: "an integer",
    bool: "True or False",
    str: "a string",
    NoneType: "None",
    date: "a date",
    datetime: "a datetime",
    os.PathLike: "a path",
    Sequence: "a list",
    Mapping: "a dict",
    Callable: "a function",
    typing.TextIO: "an open text file",
}


def validate_arguments[Function: Callable[..., Any]](function: Function) -> Function:
    annotations = function.__annotations__
    code = function.__code__
    positional_names = code.co_varnames[: code.co_argcount]
    empty_by_default = {name for name, default in (function.__kwdefaults__ or {}).items() if not default}

    def convert_argument(name: str, value: Any) -> Any:
        if name not in annotations or (value is None and name in empty_by_default):
            return value
        try:
            return _convert_value(value, annotations[name])
        except (TypeError, ValueError, OverflowError):  # the message omits the value, which may be a password
            expected = _describe_type(annotations[name])
            raise InputError(f"{name} must be {expected}, got {type(value).__name__}") from None

    @functools.wraps(function)
    def call_validated(*args: Any, **kwargs: Any) -> Any:
        kwargs = {name: convert_argument(name, value) for name, value in kwargs.items()}
        return function(*map(convert_argument, positional_names, args), *args[len(positional_names) :], **kwargs)

    return typing.cast(Function, call_validated)


def validate_method_arguments[Class: type](cls: Class) -> Class:
    for name, member in list(vars(cls).items()):
        if inspect.isfunction(member) and (name == "__init__" or not name.startswith("_")):
            setattr(cls, name, validate_arguments(member))
    return cls


def _convert_value(value: Any, annotation: Any) -> Any:
    """Return `value` as the type `annotation`. Raises TypeError, ValueError or OverflowError."""
    if type(value) is annotation:
        return value
    type_arguments = typing.get_args(annotation)
    if isinstance(annotation, UnionType):
        for each in type_arguments:
            with suppress(TypeError, ValueError, OverflowError):
                return _convert_value(value, each)
        raise TypeError
    annotation = typing.get_origin(annotation) or annotation
    if not isinstance(value, bool) and (annotation is float or (annotation is int and float(value).is_integer())):
        return annotation(value)
    if annotation is bool and isinstance(value, typing.SupportsInt) and value in (0, 1):
        return bool(value)
    if annotation is str and not isinstance(value, str | bool):
        return os.fsdecode(value) if isinstance(value, os.PathLike) else str(operator.index(value))
    if annotation is Sequence and isinstance(value, Iterable) and not isinstance(value, str | bytes | Mapping):
        return [_convert_value(each, type_arguments[0]) for each in value]
    if annotation is Mapping and isinstance(value, Mapping):
        key_type, value_type = type_arguments
        return {_convert_value(key, key_type): _convert_value(each, value_type) for key, each in value.items()}
    if annotation is typing.TextIO and hasattr(value, "write"):
        return value
    if annotation in (int, Sequence) or not isinstance(value, annotation):
        raise TypeError
    return value


def _describe_type(annotation: Any) -> str:
    type_arguments = typing.get_args(annotation)
    if isinstance(annotation, UnionType):
        return " or ".join(map(_describe_type, type_arguments))
    annotation = typing.get_origin(annotation) or annotation
    if annotation in (Sequence, Mapping) and type_arguments[-1] is not object:
        return f"{_TYPE_DESCRIPTIONS[annotation]} in which each value is {_describe_type(type_arguments[-1])}"
    return _TYPE_DESCRIPTIONS.get(annotation) or f"a {annotation.__name__}"
