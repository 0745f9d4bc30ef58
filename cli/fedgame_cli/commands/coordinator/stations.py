"""The commands that change the roster: `invite`, `revoke`, `assign` and `group`."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from fedgame_cli import options
from fedgame_cli.commands.coordinator import models
from fedgame_cli.options import COORDINATOR_STATE, FleetState, Interval, Json, Timezone
from fedgame_cli.output import format_value, print_json, print_table
from fedgame_edge.outputs.text_formatting import format_count
from fedgame_edge.util.errors import InputError

if TYPE_CHECKING:
    from fedgame_edge.schema.enrollment import SitePreset

REPLACEMENT_INSTRUCTIONS = """\
A site's history is only on its gateway. To keep it, tell the installer to run, in this order:
  on the old gateway   fedgame-edge backup FILE
  on the new gateway   fedgame-edge restore FILE
  on the new gateway   fedgame-edge join INVITE
A copy of the old state directory can replace the backup. With neither, `import` the meter's files before joining.
The old gateway works until the new one joins, and its key is then revoked."""


def invite_stations(
    names: Annotated[list[str] | None, Argument(help="The stations' names.")] = None,
    names_file: Annotated[Path | None, Option(metavar="FILE", help="More names, one on each line.")] = None,
    timezone: Timezone = None,
    country: options.Country = "",
    profile: Annotated[list[str] | None, Option(metavar="NAME", help="A shipped profile for the station.")] = None,
    source: Annotated[list[str] | None, Option(metavar="URL", help="A live meter at the site.")] = None,
    group: Annotated[str | None, Option(metavar="NAME", help="Its group, such as a price zone.")] = None,
    interval: Interval = None,
    model: models.ModelFile = None,
    valid_days: Annotated[float, Option(min=0, max=3650, help="Days until the invite expires.")] = 14,
    replace: Annotated[
        bool, Option("--replace", help="Gives an enrolled station a new key, and revokes the old one.")
    ] = False,
    broker_login: Annotated[Path | None, Option(metavar="FILE", help="The station's own USERNAME:PASSWORD.")] = None,
    as_json: Json = False,
    state: FleetState = COORDINATOR_STATE,
) -> None:
    """Print a single-use invite. For several names, print CSV.

    Example: fedgame-edge coordinator invite "North Depot" --timezone Europe/Oslo
    """
    from fedgame_coordinator.storage.station_registry import Roster

    all_names = _collect_names(names, names_file)
    if not all_names:
        raise InputError("name at least one station")
    site = _build_site_preset(timezone, country, profile or [], source or [], broker_login)
    store = options.open_fleet(state)
    package = models.choose_fleet_package(model, models.RecipeName.edge, interval) if model or interval else None

    roster = Roster(store)
    with store.database.transaction():  # all invites are issued, or none
        package_id = store.add_package(package) if package else None
        invites = {
            name: roster.create_invite(name, site, package_id, valid_days * 86_400, replace).to_text()
            for name in all_names
        }
        if group:
            roster.set_group(all_names, _parse_group(group))
        assigned = {entry.package for name in all_names if (entry := roster.find_entry("name", name))}
    for each in assigned:
        models.print_opt_in_notice(store.require_package(each))
    if replace:
        print(REPLACEMENT_INSTRUCTIONS, file=sys.stderr)  # standard output has only the invites, for scripts
    if as_json:
        print_json(invites)
    elif len(invites) == 1 and not names_file:
        print(*invites.values())
    else:
        _print_csv(invites)


def revoke_station(
    name: Annotated[str, Argument(help="The station's name.")], state: FleetState = COORDINATOR_STATE
) -> None:
    """Revoke a station's key or invite, and delete its data.

    Example: fedgame-edge coordinator revoke "North Depot"
    """
    from fedgame_coordinator.brokers.config_files import write_revocation_list
    from fedgame_coordinator.storage.station_registry import Roster

    store = options.open_fleet(state)
    Roster(store).revoke_station(name)
    list_path = write_revocation_list(store)
    print(f"Revoked {format_value(name)}.")
    print(
        "Back up again now, with `coordinator backup FILE`: an older backup readmits the station, "
        f"unless it is restored with a copy of {list_path}."
    )
    if not store.get_settings().runs_broker:
        print("The coordinator now ignores it. To block it at your broker, see docs/brokers.md.")


def assign_model(
    names: Annotated[list[str] | None, Argument(help="The stations to move. Default: all.")] = None,
    model: models.ModelFile = None,
    recipe: models.RecipeOption = models.RecipeName.edge,
    interval: Interval = None,
    state: FleetState = COORDINATOR_STATE,
) -> None:
    """Move stations to another model package: a file, or this release's for an interval.

    Example: fedgame-edge coordinator assign "North Depot" --interval 5min
    """
    from fedgame_coordinator.monitoring.status import read_status
    from fedgame_coordinator.storage.station_registry import Roster

    if not model and not interval:
        raise InputError("give --model or --interval")
    store = options.open_fleet(state)
    package = models.choose_fleet_package(model, recipe, interval)
    with store.database.transaction():
        entries = Roster(store).assign_package(store.add_package(package), names or [])
    assigned_names = {entry.name for entry in entries}
    stations = [station for station in read_status(store).stations if station.name in assigned_names]
    unsupported = [each for each in stations if each.release and package.manifest.format not in each.package_formats]
    declining = [each for each in stations if each.declined_model]
    changing = format_count(len(entries) - len(unsupported) - len(declining), "station")
    print(f"{changing} will change to model {package.id.hex()[:12]} after their next round.")
    if unsupported:
        print(f"{len(unsupported)} more cannot read it, and will change after an upgrade: see `coordinator status`.")
    if declining:
        print(f"{len(declining)} more will decline it: see `coordinator status`.")
    models.print_opt_in_notice(package)


def manage_groups(
    name: Annotated[str | None, Argument(help="The group; `none` removes stations from their group.")] = None,
    stations: Annotated[list[str] | None, Argument(help="The stations to add to it.")] = None,
    names_file: Annotated[Path | None, Option(metavar="FILE", help="More stations, one on each line.")] = None,
    as_json: Json = False,
    state: FleetState = COORDINATOR_STATE,
) -> None:
    """Add stations to a group, such as a price zone. Without stations, list the groups.

    Example: fedgame-edge coordinator group NO1 "North Depot" "South Depot"
    """
    from fedgame_coordinator.storage.signals import FleetSignalStore
    from fedgame_coordinator.storage.station_registry import Roster

    store = options.open_fleet(state)
    all_names = _collect_names(stations, names_file)
    if all_names:
        if name is None:
            raise InputError("name the group first")
        Roster(store).set_group(all_names, _parse_group(name))
        print(f"Moved {format_count(len(all_names), 'station')}. Each gets the group's signals at its next exchange.")
        if missing := FleetSignalStore(store).load_catalog().list_missing_signals(_parse_group(name)):
            print(f"There are no values of {', '.join(missing)} for them, so their forecasts will not use them.")
        return
    members: dict[str, list[str]] = {}
    for entry in Roster(store).list_entries():
        if entry.group and name in (None, entry.group):
            members.setdefault(entry.group, []).append(entry.name)
    if as_json:
        print_json(members)
    else:
        print_table([("group", "station"), *((each, station) for each in sorted(members) for station in members[each])])


def _parse_group(text: str) -> str:
    return "" if text == "none" else text


def _collect_names(names: list[str] | None, path: Path | None) -> list[str]:
    from fedgame_coordinator.service.fleet_setup import read_text
    from fedgame_coordinator.storage.station_registry import normalize_spaces, parse_station_names

    return [*map(normalize_spaces, names or []), *(parse_station_names(read_text(path), path) if path else [])]


def _build_site_preset(
    timezone: str | None, country: str, profile_names: list[str], sources: list[str], broker_login: Path | None
) -> "SitePreset":
    """Validate the values now, so that no error first appears at the site."""
    from fedgame_coordinator.service.fleet_setup import read_login
    from fedgame_edge.schema.enrollment import SitePreset
    from fedgame_edge.service.workers import Workers
    from fedgame_edge.storage import profiles
    from fedgame_edge.timeseries.calendar import find_zone, list_holidays

    shipped = profiles.list_bundled_profiles()
    for name in profile_names:
        if name not in shipped:
            raise InputError(f"an invite can carry only a shipped profile ({', '.join(shipped)}), got {name!r}")
    list_holidays(country, range(0))
    Workers.parse_urls(sources, None, None)
    zone = find_zone(timezone).key if timezone else ""
    username, password = read_login(broker_login)
    return SitePreset(zone, country, profile_names, sources, username, password)


def _print_csv(invites: dict[str, str]) -> None:
    from fedgame_edge.outputs import escape_csv_cell

    print("station,invite")
    for name, text in invites.items():
        print(f"{escape_csv_cell(name)},{text}")
