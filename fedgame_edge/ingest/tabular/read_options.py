"""Defines the options for reading a file, and the error that lists the options that resolve an ambiguity."""

import shlex
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

from fedgame_edge.ingest.tabular.headers import UNITS
from fedgame_edge.ingest.tabular.timestamps import DateOrder
from fedgame_edge.ingest.tabular.value_types import DecimalMark
from fedgame_edge.util.errors import InputError

COLUMN_ROLES = ("station", "time", "start", "end", "duration", "energy", "power", "value")
SERIES_SEPARATOR = "&&"
EnergyAccumulation = Literal["total", "interval"]
MAX_CHOICES = 12
MAX_TRIALS = 40


@dataclass(frozen=True)
class ReadOptions:
    timezone: str | None = None  # of times that carry no offset
    unit: str | None = None
    columns: Mapping[str, str] = field(default_factory=dict)  # role: header, or "" if no column has that role
    date_order: DateOrder | None = None
    decimal: DecimalMark | None = None
    duration_unit: str | None = None
    counts: EnergyAccumulation | None = None
    one_site: bool = False  # sum the selected stations, and require a known time zone
    stations: Sequence[str] = ()
    all_stations: bool = False
    series: str | None = None  # selects one of a file's lists, sheets or labeled series

    def __post_init__(self) -> None:
        if self.unit and self.unit.lower() not in UNITS:
            raise InputError(f"unknown unit {self.unit!r}: choose from W, kW, MW, Wh, kWh and MWh")
        for role in self.columns:
            if role not in COLUMN_ROLES:
                raise InputError(f"--column: there is no role {role!r}; choose from {', '.join(COLUMN_ROLES)}")

    @property
    def value_columns(self) -> str:
        return self.columns.get("power") or self.columns.get("energy") or self.columns.get("value", "")

    @property
    def series_parts(self) -> list[str]:
        return [part.strip() for part in (self.series or "").split(SERIES_SEPARATOR) if part.strip()]

    def is_selected(self, name: str) -> bool:
        return name.casefold() in map(str.casefold, self.series_parts)

    def build_series_choices(self, names: Sequence[str]) -> "list[Choice]":
        """Return a choice for each of `names`, which narrows the current `series` selection."""
        joined = (f" {SERIES_SEPARATOR} ".join([*self.series_parts, name]) for name in names)
        return [Choice(f"the series {name!r}", {"series": series}) for name, series in zip(names, joined, strict=True)]

    def apply_changes(self, changes: Mapping[str, Any]) -> "ReadOptions":
        columns = {**self.columns, **changes.get("columns", {})}
        return replace(self, **{**changes, "columns": columns})


class Choice(NamedTuple):
    """One interpretation of an ambiguous file."""

    description: str
    changes: Mapping[str, Any]  # to the fields of ReadOptions

    def combine_choices(self, other: "Choice") -> "Choice":
        columns = {**self.changes.get("columns", {}), **other.changes.get("columns", {})}
        changes = {**self.changes, **other.changes} | ({"columns": columns} if columns else {})
        return Choice(f"{self.description}, and {other.description}", changes)

    def to_arguments(self) -> list[str]:
        """Return the command-line arguments that select this choice."""
        arguments = []
        for name, value in self.changes.items():
            if name == "columns":
                arguments += [part for role, header in value.items() for part in ("--column", f"{role}={header}")]
            elif name == "all_stations":
                arguments.append("--all-stations")
            else:
                arguments += [f"--{name.replace('_', '-')}", value]
        return arguments


def build_column_choice(description: str, **columns: str) -> Choice:
    return Choice(description, {"columns": columns})


def build_column_choices(template: str, role: str, references: Sequence[str]) -> list[Choice]:
    """Return a choice for each column that could have `role`. `template` formats its description."""
    return [Choice(template.format(reference), {"columns": {role: reference}}) for reference in references]


class AmbiguousError(InputError):
    """The file has several interpretations, or one that the user must confirm."""

    def __init__(self, cause: str, choices: Sequence[Choice]) -> None:
        alternatives = " or ".join(shlex.join(choice.to_arguments()) for choice in choices[:4])
        super().__init__(f"{cause}: give {alternatives}" if choices else cause)
        self.cause = cause
        self.choices = list(choices)


def read_or_list_choices[T](
    read: Callable[[ReadOptions], T], options: ReadOptions, describe: Callable[[T], str], prefix: str
) -> T:
    """Return `read(options)`, or raise an error whose message starts with `prefix`.

    Each choice is tried, and one that is still ambiguous is expanded. `describe` summarizes its result.
    """
    try:
        return read(options)
    except AmbiguousError as error:
        cause, pending = error.cause, deque(error.choices)
    except InputError as error:
        raise InputError(f"{prefix}{error}") from error
    valid_choices, errors = list[Choice](), []
    for _ in range(MAX_TRIALS):
        if not pending or len(valid_choices) == MAX_CHOICES:
            break
        choice = pending.popleft()
        try:
            description = describe(read(options.apply_changes(choice.changes)))
            valid_choices.append(Choice(f"{choice.description}: {description}", choice.changes))
        except AmbiguousError as error:
            refinements = [choice.combine_choices(refinement) for refinement in error.choices]
            pending.extendleft(each for each in reversed(refinements) if each.changes != choice.changes)
        except MultipleStationsError:
            pending.appendleft(choice.combine_choices(Choice("all stations added up", {"all_stations": True})))
        except InputError as error:
            errors.append(str(error))
    if errors and not valid_choices:
        raise InputError(f"{prefix}{errors[0]}")
    raise AmbiguousError(f"{prefix}{cause}", valid_choices)


class MultipleStationsError(InputError):
    """The file has several stations, and no option selects those of the site."""
