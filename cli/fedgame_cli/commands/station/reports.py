"""The commands that query a station: `forecast`, `export`, `status`, `doctor` and `profiles`."""

from dataclasses import replace
from datetime import datetime
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

import fedgame_edge
from fedgame_cli.commands.station.signals import describe_signals
from fedgame_cli.commands.station.site import describe_capacity_changes
from fedgame_cli.options import STATION_STATE, Json, State
from fedgame_cli.output import adapt_message, format_value, print_json, print_table
from fedgame_edge.util.errors import InputError
from fedgame_edge.util.time_parsing import parse_iso_time


class ForecastFormat(StrEnum):
    table = "table"
    csv = "csv"
    days = "days"
    json = "json"
    emhass = "emhass"
    flexibility = "flexibility"


def print_forecast(
    form: Annotated[ForecastFormat, Option("--format", help="The output format.")] = ForecastFormat.table,
    as_json: Json = False,
    at: Annotated[str | None, Option(metavar="TIME", help="Forecasts from this ISO time instead of now.")] = None,
    above: Annotated[
        float | None,
        Option(metavar="KW", help="Adds each day's risk of exceeding this power, and its headroom."),
    ] = None,
    step: Annotated[
        str | None,
        Option(metavar="LENGTH", help="The emhass format's time step, such as 15min. Default: 30min."),
    ] = None,
    demand: Annotated[
        bool, Option("--demand", help="Forecasts what the site would draw with no load manager.")
    ] = False,
    state: State = STATION_STATE,
) -> None:
    """Print the next 48 hours' load, and each day's energy and peak.

    Example: fedgame-edge forecast --format csv
    """
    from fedgame_edge.model.forecast import parse_power_kw
    from fedgame_edge.outputs import formats, home_assistant

    power_kw = None if above is None else parse_power_kw(above)
    if form == formats.FLEXIBILITY_FORMAT:
        formats.validate_format(form, step)
        with open_existing_station(state) as station:
            flexibility = station.flexibility(parse_local_time(at, station) if at else None)
        print((home_assistant.format_flexibility_curve if as_json else formats.format_flexibility_csv)(flexibility))
        return
    output_format = formats.select_format("json" if as_json else form, step)
    with open_existing_station(state) as station:
        result = station.forecast(parse_local_time(at, station) if at else None, demand=demand)
    print(output_format.render(replace(result, warnings=_adapt_warnings(result.warnings)), power_kw))


def export_model(
    file: Annotated[Path, Argument(help="The output file.")],
    state: State = STATION_STATE,
) -> None:
    """Write this station's model as one ONNX file.

    Example: fedgame-edge export site.onnx
    """
    with open_existing_station(state) as station:
        station.export(file)
    print(f"Wrote {file}")


def print_status(as_json: Json = False, state: State = STATION_STATE) -> None:
    """Show this station's history, training and network traffic.

    Example: fedgame-edge status --json
    """
    from fedgame_edge.util import serialization

    with open_existing_station(state) as station:
        report = station.status()
    report = replace(
        report,
        problem=report.problem and adapt_message(report.problem, report.problem_code),
        warnings=_adapt_warnings(report.warnings),
        notices=[replace(notice, remedy=adapt_message(notice.remedy, notice.code)) for notice in report.notices],
    )
    if as_json:
        print_json(report)
    else:
        fields = serialization.to_primitive(report)
        fields["capacity_changes"] = describe_capacity_changes(report.capacity_changes)
        fields["signals"] = describe_signals(report.signals)
        fields["sources"] = "; ".join(map(str, report.sources)) or None
        fields["preset_by_coordinator"] = "; ".join(report.preset_by_coordinator) or None
        del fields["problem_code"], fields["warnings"], fields["notices"]
        print_table([(key.replace("_", " "), value) for key, value in fields.items()])
        for notice in report.notices:
            print(f"Notice: {notice}")
        for warning in report.warnings:
            print(f"Warning: {format_value(str(warning))}")


def run_diagnostics(
    repair: Annotated[bool, Option("--repair", help="First rebuilds the database, if it is damaged.")] = False,
    as_json: Json = False,
    state: State = STATION_STATE,
) -> None:
    """Run diagnostic checks, and print a remedy for each failure.

    Example: fedgame-edge doctor
    """
    from fedgame_edge.diagnostics.doctor import Doctor
    from fedgame_edge.service.dependency_wiring import StationComponents
    from fedgame_edge.service.repair import repair_database
    from fedgame_edge.storage.state_directory import StateDirectory
    from fedgame_edge.util.atomic_files import lock_directory

    require_station(state)
    state_directory, findings = StateDirectory(state), []
    if repair:
        with lock_directory(state):
            repair_database(state_directory)
    for finding in Doctor(state_directory, StationComponents(state_directory).health).run_checks():
        finding = replace(finding, detail=adapt_message(finding.detail), advice=adapt_message(finding.advice))
        findings.append(finding)
        if not as_json:
            outcome = "ok" if finding.passed else "FAILED"
            print(f"{outcome:7}{finding.check:13}{format_value(finding.detail)}", flush=True)
            if finding.advice:
                print(f"{'':20}{finding.advice}", flush=True)
    if as_json:
        print_json(findings)
    raise typer.Exit(0 if all(finding.passed for finding in findings) else 1)


def list_profiles(as_json: Json = False) -> None:
    """List the shipped hardware and link profiles.

    Example: fedgame-edge profiles
    """
    from fedgame_edge.storage import profiles

    found = {name: profiles.read_profile(name) for name in profiles.list_bundled_profiles()}
    if as_json:
        print_json(found)
        return
    defaults = (profiles.detect_hardware_profile(), "cellular")
    print_table([(name, "default" if name in defaults else "", each["description"]) for name, each in found.items()])


def _adapt_warnings(warnings: "list[fedgame_edge.HealthWarning]") -> "list[fedgame_edge.HealthWarning]":
    return [replace(warning, remedy=adapt_message(warning.remedy)) for warning in warnings]


def parse_local_time(text: str, station: "fedgame_edge.Station") -> datetime:
    from fedgame_edge.timeseries.calendar import find_zone

    return parse_iso_time(text, find_zone(station.timezone or "UTC"))


def open_existing_station(state: Path) -> "fedgame_edge.Station":
    require_station(state)
    return fedgame_edge.Station(state)


def require_station(state: Path) -> None:
    if not (state / "station.db").exists() and not (state / "membership").exists():
        raise InputError(f"there is no station in {state}: `run` one, `join` a fleet or `import` a file first")
