"""The station's `signal` command, and the options that it shares with `coordinator signal`."""

import sys
import tempfile
import time
from contextlib import ExitStack, closing
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

import fedgame_edge
from fedgame_cli import options
from fedgame_cli.output import format_value, print_json, print_table
from fedgame_edge.util.errors import InputError

if TYPE_CHECKING:
    from fedgame_edge import SignalStatus
    from fedgame_edge.timeseries.signal_series import Signal

SignalName = Annotated[str | None, Argument(help="The signal's name, such as price.")]
SignalFile = Annotated[Path | None, Argument(help="A file of times and values.")]
Remove = Annotated[bool, Option("--remove", help="Removes the signal.")]
DryRun = Annotated[bool, Option("--dry-run", help="Reads and checks the file, and stores nothing.")]
Export = Annotated[
    bool,
    Option("--export", help="Prints the stored hourly values as CSV or, with --dry-run, those of the file."),
]
SignalZone = Annotated[str | None, Option(metavar="ZONE", help="The time zone, if the file has no zone or offset.")]
SignalColumns = Annotated[
    list[str] | None, Option(metavar="ROLE=HEADER", help="ROLE is time, start, end, duration or value.")
]
SignalSources = Annotated[
    list[str] | None,
    Option(metavar="NAME=URL", help="Reads a signal from a file or the site's broker. `none` clears."),
]


def manage_signals(
    name: SignalName = None,
    file: SignalFile = None,
    remove: Remove = False,
    dry_run: DryRun = False,
    export: Export = False,
    series: options.SeriesOption = None,
    timezone: SignalZone = None,
    column: SignalColumns = None,
    date_order: options.DateOrderOption = None,
    decimal: options.DecimalOption = None,
    duration_unit: options.DurationUnitOption = None,
    as_json: options.Json = False,
    state: options.State = options.STATION_STATE,
) -> None:
    """Store a series that is known in advance, such as a price. Without a file, list the station's signals.

    Example: fedgame-edge signal price prices.csv
    """
    require_single_action(name, file, {"--remove": remove}, dry_run, export, as_json)
    if name is not None and file is not None:
        from fedgame_cli.file_reading import load_signal_file

        with fedgame_edge.Station(state) as station:
            timezone = timezone or station.timezone
        read_options = options.build_read_options(
            timezone, None, column, date_order, decimal, duration_unit, series=series
        )
        _store_signal(state, load_signal_file(file, name, read_options).signal, dry_run, export, as_json)
        return
    with fedgame_edge.Station(state) as station:
        if name is not None and remove:
            station.remove_signal(name)
        statuses = [each for each in station.signals() if remove or name in (None, each.name)]
    if name is not None and not statuses and not remove:
        raise InputError(f"this station has no signal {name!r:.60}: give a file to supply it")
    if name is not None and export:
        _export_signal(state, name)
    else:
        _print_statuses(statuses, as_json)


def require_single_action(
    name: str | None, file: Path | None, flags: dict[str, bool], dry_run: bool, export: bool, as_json: bool
) -> None:
    """Reject arguments that select more than one action. `flags` has the command's actions that take no file."""
    actions = {"a file": file is not None, **flags, "--export": export and not dry_run}
    chosen = [action for action, is_chosen in actions.items() if is_chosen]
    if dry_run and file is None:
        raise InputError("--dry-run needs a signal's name and a file")
    if len(chosen) > 1:
        raise InputError(f"{chosen[0]} and {chosen[1]} cannot be combined")
    if chosen and name is None:
        raise InputError(f"{chosen[0]} needs a signal's name")
    if export and as_json:
        raise InputError("--export prints CSV, and cannot be combined with --json")


def parse_signal_sources(texts: list[str] | None) -> dict[str, str] | None:
    """Return the URLs by signal name. The error does not quote the input, which may contain a password."""
    if not texts:
        return None
    sources = {}
    for text in texts:
        name, separator, url = text.partition("=")
        if text == "none":
            continue
        if not separator or ":" in name or name in sources:
            raise InputError("--signal takes NAME=URL, once for each name, as in price=file:/var/lib/prices.csv")
        sources[name] = url
    return sources


def describe_signals(signals: "list[SignalStatus]") -> str | None:
    return "; ".join(f"{each.name} until {format_value(each.known_until)}" for each in signals) or None


def print_signal_warnings(refused_hours: float, known_until: datetime | None) -> None:
    if refused_hours:
        print(f"Past values are final: for {refused_hours:g} hours, the earlier values stay.", file=sys.stderr)
    if known_until and known_until.timestamp() < time.time():
        print("The signal ends in the past, so it cannot help a forecast yet.", file=sys.stderr)


def _store_signal(state: Path, signal: "Signal", dry_run: bool, export: bool, as_json: bool) -> None:
    from fedgame_edge.service.dependency_wiring import StationComponents
    from fedgame_edge.storage.state_directory import StateDirectory

    with ExitStack() as stack:
        directory = StateDirectory(state)
        if dry_run and not directory.database.path.exists():  # a transaction would create the database
            directory = StateDirectory(Path(stack.enter_context(tempfile.TemporaryDirectory())))
        stack.enter_context(closing(directory.database))
        with directory.database.transaction() as connection:
            merged = directory.signals.merge_local_signal(signal, time.time())
            statuses = [
                each for each in StationComponents(directory).signal_monitor.list_statuses() if each.name == signal.name
            ]
            if dry_run:
                connection.rollback()
    verb = "Dry run: would store" if dry_run else "Stored"
    print(f"{verb} {round(merged.changed_hours, 2):g} new or corrected hours.", file=sys.stderr)
    if export:
        print(signal.average_by_hour().format_csv(), end="")
    else:
        _print_statuses(statuses, as_json)
    print_signal_warnings(merged.refused_hours, statuses[0].known_until)


def _export_signal(state: Path, name: str) -> None:
    from fedgame_edge.storage.state_directory import StateDirectory
    from fedgame_edge.timeseries.resampling import LATEST_S

    directory = StateDirectory(state)
    with closing(directory.database):
        print(
            directory.signals.read_hourly_means(directory.signals.read_state(), name, 0, LATEST_S).format_csv(),
            end="",
        )


def _print_statuses(statuses: "list[SignalStatus]", as_json: bool) -> None:
    if as_json:
        print_json(statuses)
    elif statuses:
        rows = [
            (each.name, each.supplier, each.known_from, each.known_until, "yes" if each.in_use else "no")
            for each in statuses
        ]
        print_table([("signal", "from", "known from", "known until", "in use"), *rows])
    else:
        print("This station has no signals.")
