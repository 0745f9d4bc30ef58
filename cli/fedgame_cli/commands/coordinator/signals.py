"""The commands for signals and the stations' daily calls: `signal`, `signal-token` and `exchange-time`."""

import re
import sys
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from fedgame_cli import options
from fedgame_cli.commands.station import signals as station_signals
from fedgame_cli.output import format_value, print_json, print_table
from fedgame_edge.outputs.text_formatting import format_count
from fedgame_edge.util.errors import InputError

if TYPE_CHECKING:
    from fedgame_coordinator.schema import SeriesSummary, Withdrawal
    from fedgame_coordinator.storage.fleet_store import FleetStore
    from fedgame_coordinator.storage.signals import FleetSignalStore
    from fedgame_edge.ingest.tabular.read_options import ReadOptions


Group = Annotated[str | None, Option(metavar="NAME", help="Applies to this group instead of the whole fleet.")]


def manage_signals(
    name: station_signals.SignalName = None,
    file: station_signals.SignalFile = None,
    group: Group = None,
    remove: station_signals.Remove = False,
    declare: Annotated[bool, Option("--declare", help="Reserves the name for the sites' own values.")] = False,
    withdraw: Annotated[
        bool, Option("--withdraw", help="Undoes the latest publication, if no station has fetched it.")
    ] = False,
    dry_run: station_signals.DryRun = False,
    export: station_signals.Export = False,
    series: options.SeriesOption = None,
    timezone: station_signals.SignalZone = None,
    column: station_signals.SignalColumns = None,
    date_order: options.DateOrderOption = None,
    decimal: options.DecimalOption = None,
    duration_unit: options.DurationUnitOption = None,
    as_json: options.Json = False,
    state: options.FleetState = options.COORDINATOR_STATE,
) -> None:
    """Publish a series that is known in advance, such as a price. Without a file, list the published signals.

    Example: fedgame-edge coordinator signal price prices.csv --group NO1
    """
    from fedgame_coordinator.storage.signals import FleetSignalStore

    flags = {"--remove": remove, "--declare": declare, "--withdraw": withdraw}
    station_signals.require_single_action(name, file, flags, dry_run, export, as_json)
    _check_group_not_empty(group)
    store = options.open_fleet(state)
    signals = FleetSignalStore(store)
    if name is not None and file is not None:
        read_options = options.build_read_options(
            timezone, None, column, date_order, decimal, duration_unit, series=series
        )
        _publish_file(store, file, name, read_options, group or "", dry_run, export, as_json)
        return
    if name is not None and export:
        print(signals.read_hourly_means(name, group or "").format_csv(), end="")
        return
    if name is not None and withdraw:
        _print_withdrawal(signals.withdraw_publication(name, group or ""), as_json)
        return
    if name is not None and remove:
        signals.remove_signal(name, group)
        print(
            "Removed. Stations keep the past values that they have: publish other ones under a new name.",
            file=sys.stderr,
        )
    if name is not None and declare:
        signals.declare_signal(name)
    _print_signals(signals, None if remove else name, as_json)


def print_signal_token(
    new: Annotated[bool, Option("--new", help="Replaces the current token immediately.")] = False,
    state: options.FleetState = options.COORDINATOR_STATE,
) -> None:
    """Print the token with which a program publishes signals over HTTP.

    Example: fedgame-edge coordinator signal-token
    """
    from fedgame_coordinator.storage.signals import FleetSignalStore

    signals = FleetSignalStore(options.open_fleet(state))
    if new:
        signals.rotate_token()
    print(signals.get_token())


def configure_exchange_time(
    time_of_day: Annotated[str | None, Argument(metavar="[HH:MM]", help="The earliest time; `none` clears.")] = None,
    timezone: Annotated[str | None, Option(metavar="ZONE", help="Its time zone, such as Europe/Berlin.")] = None,
    spread: Annotated[
        int, Option(min=0, max=720, metavar="MINUTES", help="Stations connect within this long after it.")
    ] = 60,
    group: Group = None,
    forecast_time: Annotated[
        str | None,
        Option(metavar="HH:MM", help="A second, short call, in which sharing sites send a forecast; `none` clears."),
    ] = None,
    state: options.FleetState = options.COORDINATOR_STATE,
) -> None:
    """Set or show the time of day after which stations make their daily exchange.

    Example: fedgame-edge coordinator exchange-time 14:00 --forecast-time 09:00 --timezone Europe/Berlin
    """
    from fedgame_coordinator.storage.signals import FleetSignalStore
    from fedgame_coordinator.storage.station_registry import Roster
    from fedgame_edge.schema.signals import ExchangeTime
    from fedgame_edge.timeseries.calendar import find_zone

    store = options.open_fleet(state)
    signals = FleetSignalStore(store)
    roster = Roster(store)
    _check_group_not_empty(group)
    if group and not roster.has_members(roster.validate_group(group)):
        if time_of_day in (None, "none") and group not in signals.load_catalog().exchange_times:
            raise InputError(f"the group {group!r} has no stations and no time: `coordinator group` lists the groups")
        print(f"No station is in the group {group!r} yet: `coordinator group` lists the groups.", file=sys.stderr)
    stored = signals.load_catalog().exchange_times.get(group or "")
    exchange_time = None if time_of_day == "none" else stored
    if time_of_day is not None and time_of_day != "none":
        minute_of_day = _parse_minute_of_day(time_of_day)
        zones = [timezone] if timezone else list(roster.count_timezones(group or ""))
        if len(zones) != 1 or not zones[0]:
            raise InputError("the stations' invites do not name one time zone: give --timezone")
        exchange_time = ExchangeTime(
            minute_of_day, find_zone(zones[0]).key, spread, stored.forecast_minute_of_day if stored else None
        )
    if forecast_time is not None:
        if exchange_time is None:
            raise InputError(
                "--forecast-time needs an exchange time, as in `exchange-time 14:00 --forecast-time 09:00`"
            )
        forecast_minute = None if forecast_time == "none" else _parse_minute_of_day(forecast_time)
        exchange_time = replace(exchange_time, forecast_minute_of_day=forecast_minute)
    if exchange_time and exchange_time.forecast_minute_of_day == exchange_time.minute_of_day:
        raise InputError("--forecast-time must differ from the exchange time, which already carries a forecast")
    if exchange_time != stored:
        signals.set_exchange_time(exchange_time, group or "")
    times = signals.load_catalog().exchange_times
    for group_name, each in sorted(times.items()):
        subject = f"Stations of the group {group_name}" if group_name else "Stations"
        delay = f"within {each.spread_min} minutes after" if each.spread_min else "at"
        print(f"{subject} connect {delay} {_format_minute_of_day(each.minute_of_day)} in {each.timezone}.")
        if each.forecast_minute_of_day is not None:
            start = _format_minute_of_day(each.forecast_minute_of_day)
            print(f"Those that share their forecast also send it {delay} {start}.")
        elif "" in times and times[""].forecast_minute_of_day is not None:
            print(f"They make no second call. To add one, give --forecast-time with --group {group_name}.")
    if "" not in times:
        print(f"{'Other stations' if times else 'Stations'} connect 24 hours after their last round.")


def _check_group_not_empty(group: str | None) -> None:
    if group == "":  # usually an unset variable in a script
        raise InputError("the group is empty: omit --group to select the whole fleet")


def _parse_minute_of_day(text: str) -> int:
    match = re.fullmatch(r"([01]?\d|2[0-3]):([0-5]\d)", text)
    if not match:
        raise InputError(f"{text!r} is not a time of day, such as 14:00")
    return int(match[1]) * 60 + int(match[2])


def _format_minute_of_day(minute_of_day: int) -> str:
    return f"{minute_of_day // 60:02}:{minute_of_day % 60:02}"


def _publish_file(
    store: "FleetStore",
    file: Path,
    name: str,
    read_options: "ReadOptions",
    group: str,
    dry_run: bool,
    export: bool,
    as_json: bool,
) -> None:
    from fedgame_cli.file_reading import load_signal_file
    from fedgame_coordinator.storage import signals as signal_publication
    from fedgame_coordinator.storage.signals import describe_group

    read_options = signal_publication.add_default_timezone(store, read_options, group)
    signal_file = load_signal_file(file, name, read_options)
    publication = signal_publication.publish_signal_file(store, signal_file, read_options.timezone, group, dry_run)
    if as_json:
        print_json(publication)
        return
    print(
        f"{'Dry run: would publish' if dry_run else 'Published'} {publication.new_hours:g} new or corrected hours of "
        f"{name} for {describe_group(group)}, which has {format_count(publication.stations, 'station')}. "
        f"It {'would be' if dry_run else 'is'} {_describe_span(publication.series)}.",
        file=sys.stderr if export else sys.stdout,
    )
    if export:
        print(signal_file.signal.average_by_hour().format_csv(), end="")
    station_signals.print_signal_warnings(publication.refused_hours, publication.series.known_until)


def _print_withdrawal(withdrawal: "Withdrawal", as_json: bool) -> None:
    from fedgame_coordinator.storage.signals import describe_group

    if as_json:
        print_json(withdrawal)
        return
    series = withdrawal.series
    print(
        f"Withdrew the latest publication of {series.name} for {describe_group(series.group)}, which changed values "
        f"from {format_value(withdrawal.withdrawn_from)} to {format_value(withdrawal.withdrawn_until)}. "
        + (f"It is {_describe_span(series)} again." if series.known_from else "No values are left.")
    )


def _describe_span(series: "SeriesSummary") -> str:
    return f"known from {format_value(series.known_from)} to {format_value(series.known_until)}"


def _print_signals(signals: "FleetSignalStore", name: str | None, as_json: bool) -> None:
    summaries = [summary for summary in signals.list_summaries() if name in (None, summary.name)]
    if name is not None and not summaries:
        raise InputError(f"the fleet has no signal {name!r:.60}: give a file to publish it")
    if as_json:
        print_json(summaries)
    elif summaries:
        rows = [(each.name, each.group or "(fleet)", each.known_from, each.known_until) for each in summaries]
        print_table([("signal", "group", "known from", "known until"), *rows])
        for each in summaries:
            if each.gap_hours:
                print(
                    f"Warning: {each.name} of {each.group or 'the fleet'} lacks {each.gap_hours} of the next 48 hours."
                )
    else:
        print("The fleet has no signals.")
