"""The commands for a station's load history: `import`, `convert`, and the `history` group."""

import math
import sys
from dataclasses import replace
from datetime import datetime
from functools import lru_cache
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

import fedgame_edge
from fedgame_cli import options
from fedgame_cli.commands.station.reports import open_existing_station, parse_local_time
from fedgame_cli.output import format_command, print_json, print_table

app = typer.Typer(
    help="List, correct and export this station's load history.\n\nExample: fedgame-edge history list",
    no_args_is_help=True,
    rich_markup_mode=None,
)
File = Annotated[Path, Argument(help="A meter file.")]
BATCH_ROWS = 10_000
EntryId = Annotated[int, Argument(metavar="ID", help="From `history list`.")]
_TIME_HELP = "An ISO date or time. Without an offset, it is in the site's time zone."


@app.command("list")
def list_entries(as_json: options.Json = False, state: options.State = options.STATION_STATE) -> None:
    """List the imports, meters and erasures.

    Example: fedgame-edge history list
    """
    with open_existing_station(state) as station:
        entries = station.history()
    if as_json:
        print_json(entries)
    elif entries:
        print_table([("id", "kind", "name", "from", "to", "kWh", "state", "notes"), *map(_format_entry, entries)])
    else:
        print("The history is empty.")


@app.command("drop")
def drop_entry(entry_id: EntryId, state: options.State = options.STATION_STATE) -> None:
    """Undo an import or an erasure, or exclude all of a meter's readings so far.

    Example: fedgame-edge history drop 3
    """
    with open_existing_station(state) as station:
        zone = station.timezone
        station.drop_history(entry_id)
        print(f"Dropped {entry_id}. To undo that: {format_command(state, 'history', 'restore', entry_id)}")
        _report_timezone_change(zone, station)


@app.command("restore")
def restore_entry(entry_id: EntryId, state: options.State = options.STATION_STATE) -> None:
    """Restore a dropped entry.

    Example: fedgame-edge history restore 3
    """
    with open_existing_station(state) as station:
        zone = station.timezone
        station.restore_history(entry_id)
        print(f"Restored {entry_id}.")
        _report_timezone_change(zone, station)


@app.command("erase")
def erase_range(
    start: Annotated[str, Argument(metavar="FROM", help=_TIME_HELP)],
    end: Annotated[str, Argument(metavar="TO", help="The end time, exclusive.")],
    state: options.State = options.STATION_STATE,
) -> None:
    """Mark the load between two times as missing.

    Example: fedgame-edge history erase 2025-03-01 2025-03-04T12:00
    """
    with open_existing_station(state) as station:
        entry_id = station.erase_history(parse_local_time(start, station), parse_local_time(end, station))
    print(f"Erased. To undo that: {format_command(state, 'history', 'drop', entry_id)}")


@app.command("retire")
def retire_meter(entry_id: EntryId, state: options.State = options.STATION_STATE) -> None:
    """Mark a meter as removed. Its past load is kept, and its missing readings cause no warning.

    Example: fedgame-edge history retire 3
    """
    with open_existing_station(state) as station:
        station.retire_meter(entry_id)
    print(f"Retired {entry_id}. It is included again if it sends another reading.")


@app.command("export")
def export_history(
    start: Annotated[str | None, Option("--from", metavar="TIME", help=_TIME_HELP)] = None,
    end: Annotated[str | None, Option("--to", metavar="TIME", help="The end time, exclusive.")] = None,
    interval: Annotated[str, Option(metavar="LENGTH", help="Such as 15min or 1h.")] = "5min",
    state: options.State = options.STATION_STATE,
) -> None:
    """Print the site's load as CSV: time, mean kW, and whether it is estimated. Gaps have no row.

    Example: fedgame-edge history export --interval 1h
    """
    with open_existing_station(state) as station:
        start_time = parse_local_time(start, station) if start else None
        end_time = parse_local_time(end, station) if end else None
        station.export_history(sys.stdout, start_time, end_time, options.parse_interval(interval) / 60)


def _format_entry(entry: "fedgame_edge.HistoryEntry") -> tuple[object, ...]:
    notes = [f"skipped {count:,}: {reason}" for reason, count in entry.skipped.items()]
    if entry.timezone:
        notes.insert(0, f"read in {entry.timezone}")
    if entry.stations:
        notes.insert(0, ", ".join(entry.stations) if len(entry.stations) <= 3 else f"{len(entry.stations):,} stations")
    kwh = None if entry.kwh is None else f"{entry.kwh:,.0f}"
    return entry.id, entry.kind, entry.name or None, entry.start, entry.end, kwh, entry.state, "; ".join(notes)


def _report_timezone_change(previous_timezone: str | None, station: "fedgame_edge.Station") -> None:
    if station.timezone != previous_timezone:
        print(f"The station's time zone came with an import. It is now {station.timezone or 'not set'}.")


def import_file(
    file: File,
    station: Annotated[
        list[str] | None, Option(metavar="NAME", help="Selects a station in the file. Several are summed.")
    ] = None,
    all_stations: Annotated[bool, Option("--all-stations", help="Sums all stations in the file.")] = False,
    interval: Annotated[str | None, Option(metavar="LENGTH", help="The interval without a fleet.")] = None,
    timezone: options.Timezone = None,
    unit: options.Unit = None,
    column: options.Columns = None,
    date_order: options.DateOrderOption = None,
    decimal: options.DecimalOption = None,
    duration_unit: options.DurationUnitOption = None,
    counts: options.CountsOption = None,
    series: options.SeriesOption = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Summarizes the file, and stores nothing.")] = False,
    state: options.State = options.STATION_STATE,
) -> None:
    """Import past meter data into this station.

    Example: fedgame-edge import meter.csv --timezone Europe/London
    """
    from fedgame_cli.file_reading import load_meter_file, print_summary

    interval_s = options.parse_interval(interval) if interval else 0
    with fedgame_edge.Station(state) as target:
        file_format = unit, column, date_order, decimal, duration_unit, counts, series
        read_options = options.build_read_options(timezone or target.timezone, *file_format)
        read_options = replace(read_options, one_site=True, stations=station or (), all_stations=all_stations)
        meter_file = load_meter_file(file, read_options)
        if dry_run:
            print_summary(meter_file)
            return
        load = meter_file.to_imported_load()
        replaced_h = target.import_load(load, timezone=timezone, interval_min=interval_s // 60)
        print_summary(meter_file)
        start = datetime.fromtimestamp(load.start_s, meter_file.calendar.zone)
        end = datetime.fromtimestamp(load.end_s, meter_file.calendar.zone)
        kwh = sum(part.kwh.sum() for part in load.parts)
        print(f"Imported {kwh:,.0f} kWh, from {start:%Y-%m-%d %H:%M} to {end:%Y-%m-%d %H:%M}.")
        if replaced_h:
            print(
                f"This replaced other values, imported before, for {replaced_h:,.1f} h."
                " `fedgame-edge history drop` undoes an import.",
                file=sys.stderr,
            )
        if not target.timezone:
            print("This station has no time zone, so it uses UTC days: give --timezone.", file=sys.stderr)


def convert_file(
    file: File,
    interval: options.Interval = None,
    timezone: options.Timezone = None,
    unit: options.Unit = None,
    column: options.Columns = None,
    date_order: options.DateOrderOption = None,
    decimal: options.DecimalOption = None,
    duration_unit: options.DurationUnitOption = None,
    counts: options.CountsOption = None,
    series: options.SeriesOption = None,
) -> None:
    """Print a file's parsed load as CSV: time, station, mean kW. Export is negative. Gaps have no row.

    Example: fedgame-edge convert meter.csv --interval 15min
    """
    from fedgame_edge.outputs import escape_csv_cell

    interval_s = options.parse_interval(interval) if interval else 0
    file_format = unit, column, date_order, decimal, duration_unit, counts, series
    meter_file = options.read_meter_file(file, options.build_read_options(timezone, *file_format))

    @lru_cache(200_000 if len(meter_file.stations) > 1 else 0)
    def format_time(time_s: int) -> str:
        local_time = datetime.fromtimestamp(time_s, meter_file.calendar.zone)
        return (local_time.replace(tzinfo=None) if meter_file.assumed_utc else local_time).isoformat()

    interval_s = interval_s or meter_file.interval_s
    print("time,station,kw")
    for name in sorted(meter_file.stations):
        load = meter_file.to_load_series(name, interval_s)
        cell = escape_csv_cell(name)
        for offset in range(0, len(load.kw), BATCH_ROWS):
            rows = enumerate(load.kw[offset : offset + BATCH_ROWS].tolist(), offset)
            known_rows = ((format_time(load.start_s + row * interval_s), kw) for row, kw in rows if not math.isnan(kw))
            sys.stdout.write("".join(f"{time},{cell},{kw:z.3f}\n" for time, kw in known_rows))
