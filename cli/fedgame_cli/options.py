"""Options that several commands share, and their parsing."""

import os
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from fedgame_edge.util.errors import InputError
from fedgame_edge.util.time_parsing import parse_interval as parse_interval

if TYPE_CHECKING:
    from fedgame_coordinator.storage.fleet_store import FleetStore
    from fedgame_edge.ingest.meter_file import MeterFile
    from fedgame_edge.ingest.tabular.read_options import ReadOptions

_STATE_HOME = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state") / "fedgame-edge"
STATION_STATE = _STATE_HOME / "station"
COORDINATOR_STATE = _STATE_HOME / "coordinator"


# Options use only what Debian 13's Typer 0.15 supports: enums instead of Literal, and `help`, `min` and `max`.
class DateOrder(StrEnum):
    dmy = "dmy"
    mdy = "mdy"
    ymd = "ymd"


class DecimalMark(StrEnum):
    point = "point"
    comma = "comma"


class DurationUnit(StrEnum):
    ns = "ns"
    ms = "ms"
    s = "s"
    min = "min"
    h = "h"
    d = "d"


class Counts(StrEnum):
    total = "total"
    interval = "interval"


class Device(StrEnum):
    auto = "auto"
    cpu = "cpu"
    cuda = "cuda"


State = Annotated[Path, Option(metavar="DIR", envvar="FEDGAME_STATE", help="The station's state directory.")]
FleetState = Annotated[
    Path, Option(metavar="DIR", envvar="FEDGAME_COORDINATOR_STATE", help="The coordinator's state directory.")
]
Json = Annotated[bool, Option("--json", help="Prints JSON.")]
Timezone = Annotated[str | None, Option(metavar="ZONE", help="The site's time zone, such as Europe/London.")]
Unit = Annotated[str | None, Option(metavar="UNIT", help="W, kW, MW, Wh, kWh or MWh, if not in the header.")]
Columns = Annotated[
    list[str] | None,
    Option(metavar="ROLE=HEADER", help="ROLE is station, time, start, end, duration, energy or power."),
]
DateOrderOption = Annotated[DateOrder | None, Option(help="For dates such as 01/02/2025.")]
DecimalOption = Annotated[DecimalMark | None, Option(help="For numbers such as 1,234.")]
DurationUnitOption = Annotated[
    DurationUnit | None,
    Option(help="The unit of durations, if the header has none."),
]
CountsOption = Annotated[Counts | None, Option(help="How energy values accumulate.")]
SeriesOption = Annotated[
    str | None, Option(metavar="NAME", help="Selects one of a file's several series, such as a price zone.")
]
Interval = Annotated[str | None, Option(metavar="LENGTH", help="5min, 15min, 30min or 60min.")]
DeviceOption = Annotated[Device, Option(help="The torch device; auto prefers a GPU.")]
Seed = Annotated[int, Option(min=0, max=2**31, help="The random seed. The same seed gives the same result.")]
Country = Annotated[str, Option(metavar="CODE", help="The region for public holidays, such as NO or GB-SCT.")]


def build_read_options(
    timezone: str | None,
    unit: str | None = None,
    columns: list[str] | None = None,
    date_order: DateOrderOption = None,
    decimal: DecimalOption = None,
    duration_unit: DurationUnitOption = None,
    counts: CountsOption = None,
    series: str | None = None,
) -> "ReadOptions":
    from fedgame_edge.ingest.tabular.read_options import ReadOptions

    roles = {}
    for column in columns or ():
        role, separator, header = column.partition("=")
        if not separator:
            raise InputError(f"--column takes ROLE=HEADER, got {column!r}")
        roles[role.strip().lower()] = header
    choices: tuple[Any, Any, Any, Any] = date_order, decimal, duration_unit, counts  # each equals its literal value
    return ReadOptions(timezone, unit, roles, *choices, series=series)


def open_fleet(state: Path) -> "FleetStore":
    from fedgame_coordinator.storage.fleet_store import FleetStore

    store = FleetStore(state)
    store.get_settings()  # raises InputError if there is no fleet
    return store


def read_meter_file(path: Path, file_options: "ReadOptions") -> "MeterFile":
    """Read the file, and print a summary of it to standard error."""
    from fedgame_cli.file_reading import load_meter_file, print_summary

    meter_file = load_meter_file(path, file_options)
    print_summary(meter_file)
    return meter_file
