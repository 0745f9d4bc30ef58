"""Resolves a method's name, which is built in or MODULE:OBJECT, and overrides its settings."""

import dataclasses
import functools
import math
import pkgutil
import re
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fedgame_coordinator.aggregators import METHODS
from fedgame_coordinator.aggregators.attention import Attention
from fedgame_coordinator.aggregators.fedavg import FEDAVG
from fedgame_coordinator.aggregators.interface import Aggregator, Method
from fedgame_coordinator.aggregators.pfedme import PFEDME
from fedgame_coordinator.aggregators.validation import ValidatedAggregator, describe_exception
from fedgame_edge.util.errors import InputError

_IMPORT_PATH = re.compile(r"\w+(\.\w+)*(?<!\.py):\w+(\.\w+)*")


def load_method(name: str, overrides: Mapping[str, float] | None = None) -> Method:
    """Return the method `name`, with the values of `overrides`, whose keys are those of `list_settings`."""
    if name in METHODS and not overrides:
        return METHODS[name]
    method = _override_settings(name, METHODS.get(name) or _import_method(name), overrides or {})
    return dataclasses.replace(method, aggregator=ValidatedAggregator(name, method.aggregator))


def list_settings(method: Method) -> dict[str, float]:
    """Return the numeric fields of `method`, and those of its aggregator if that is a dataclass."""
    return _list_numeric_fields(method) | _list_numeric_fields(_unwrap_aggregator(method))


def find_unused_settings(method: Method, is_pretrained: bool) -> dict[str, str]:
    """Return the settings that have no effect on the model, each with the case in which it has one."""
    aggregator = _unwrap_aggregator(method)
    unused = {}
    if is_pretrained:
        unused = dict.fromkeys(
            ("mu", "gamma", "max_self_weight"), "a model trained from scratch, such as --recipe paper"
        )
    if not method.top_only:
        unused["gamma"] = "a method with top_only, such as game"
    if aggregator in (FEDAVG.aggregator, PFEDME.aggregator):
        unused |= dict.fromkeys(("max_self_weight", "half_self_weight_days"), "a method that mixes peers, such as game")
    unused = {key: case for key, case in unused.items() if key not in _list_numeric_fields(aggregator)}
    if isinstance(aggregator, Attention) and not is_pretrained:
        unused["distance_penalty"] = "the shipped base, whose heads are compared by their forecasts"
    return unused


def _unwrap_aggregator(method: Method) -> Aggregator:
    aggregator = method.aggregator
    return aggregator.aggregator if isinstance(aggregator, ValidatedAggregator) else aggregator


@functools.cache
def _import_method(name: str) -> Method:
    if not _IMPORT_PATH.fullmatch(name):
        raise InputError(
            f"unknown method {name!r}: choose from {', '.join(METHODS)}, or give MODULE:OBJECT with a dotted module "
            "name and no .py, such as my_package.methods:aggregate",
            code="unknown_method",
        )
    if (working_directory := str(Path.cwd())) not in sys.path:
        sys.path.append(working_directory)  # last, so that no file in it shadows an installed module
    try:
        imported = pkgutil.resolve_name(name)
        if isinstance(imported, type):
            imported = imported()
    except Exception as error:
        raise InputError(
            f"cannot load the method {name}: {describe_exception(error)}", code="unknown_method"
        ) from error
    method: Method = imported if isinstance(imported, Method) else Method(imported)
    if not callable(method.aggregator):
        raise InputError(
            f"the method {name} must be a Method or a callable aggregator, got {type(method.aggregator).__name__}",
            code="unknown_method",
        )
    return method


def _override_settings(name: str, method: Method, overrides: Mapping[str, float]) -> Method:
    settings = list_settings(method)
    if unknown := [key for key in overrides if key not in settings]:
        raise InputError(f"the method {name} has no setting {unknown[0]!r}: it has {', '.join(settings)}")
    aggregator = _replace_fields(method.aggregator, overrides)
    # An aggregator's field shadows the Method's field of the same name, such as `eta`.
    method_keys = overrides.keys() - _list_numeric_fields(aggregator)
    overridden: Method = _replace_fields(method, {key: overrides[key] for key in method_keys})
    return dataclasses.replace(overridden, aggregator=aggregator)


def _replace_fields(record: Any, overrides: Mapping[str, float]) -> Any:
    """Return `record` with those of `overrides` that name its numeric fields. An `int` field takes only integers."""
    changes: dict[str, Any] = {}
    for key in overrides.keys() & _list_numeric_fields(record):
        value = overrides[key]
        field_type = next(field.type for field in dataclasses.fields(record) if field.name == key)
        is_integer = field_type in (int, "int")
        if not math.isfinite(value) or (is_integer and value % 1):
            raise InputError(f"{key} must be {'an integer' if is_integer else 'finite'}, got {value:g}")
        changes[key] = int(value) if is_integer else value
    return dataclasses.replace(record, **changes) if changes else record


def _list_numeric_fields(record: object) -> dict[str, float]:
    fields = dataclasses.fields(record) if dataclasses.is_dataclass(record) else ()
    values = {field.name: getattr(record, field.name) for field in fields if field.init}
    return {key: value for key, value in values.items() if type(value) in (int, float)}
