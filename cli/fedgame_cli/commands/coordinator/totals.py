"""The commands for the forecasts that sites share: `total` and `risks`."""

import sys
import time
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from fedgame_cli import options
from fedgame_cli.output import print_json, print_table
from fedgame_edge.outputs.text_formatting import format_age, format_amount, format_chance, format_count
from fedgame_edge.util.errors import InputError
from fedgame_edge.util.time_parsing import parse_interval

if TYPE_CHECKING:
    from fedgame_coordinator.totals.schema import DayTotal, Total


class TotalFormat(StrEnum):
    table = "table"
    csv = "csv"
    json = "json"


Group = Annotated[str | None, Option(metavar="NAME", help="Covers this group instead of the whole fleet.")]
MarketZone = Annotated[
    str | None, Option(metavar="ZONE", help="The market's time zone. By default that of `exchange-time`.")
]


def print_total(
    group: Group = None,
    form: Annotated[TotalFormat, Option("--format", help="The output format.")] = TotalFormat.table,
    interval: Annotated[str, Option(metavar="LENGTH", help="15min, 30min or 60min.")] = "60min",
    timezone: MarketZone = None,
    as_json: options.Json = False,
    state: options.FleetState = options.COORDINATOR_STATE,
) -> None:
    """Print tomorrow's total of the forecasts that sites share, with its P10, P50 and P90.

    Example: fedgame-edge coordinator total --interval 15min --format csv
    """
    from fedgame_coordinator.totals.formats import format_csv, list_caveats

    as_json = as_json or form == "json"
    totals = _compute_totals(state, group, timezone, interval, with_groups=as_json)
    day = totals[0].tomorrow
    if as_json:
        print_json(totals)
        return
    if form == "csv":
        print(format_csv(totals[0]), end="")
    elif day.intervals:
        rows = [
            (each.time, *map(format_amount, (each.mean_kw, each.p10_kw, each.p50_kw, each.p90_kw)), each.stations)
            for each in day.intervals
        ]
        print_table([("time", "mean kW", "P10", "P50", "P90", "stations"), *rows])
    for line in (_describe_energy(day), *list_caveats(day)):
        print(line, file=sys.stderr if form == "csv" else sys.stdout)


def print_risks(
    group: Group = None,
    timezone: MarketZone = None,
    as_json: options.Json = False,
    state: options.FleetState = options.COORDINATOR_STATE,
) -> None:
    """List the sites that may exceed their contract limit tomorrow, the worst first, and the deferrable energy.

    Example: fedgame-edge coordinator risks
    """
    from fedgame_coordinator.totals.accumulator import MIN_LISTED_CHANCE
    from fedgame_coordinator.totals.formats import list_risk_caveats

    day = _compute_totals(state, group, timezone, "60min", with_groups=False)[0].tomorrow
    if as_json:
        print_json(day.at_risk)
        return
    if day.at_risk:
        rows = [
            (
                risk.name,
                format_chance(risk.chance),
                format_amount(risk.contract_limit_kw),
                format_amount(risk.headroom_kw),
                format_age(risk.age_s),
            )
            for risk in day.at_risk
        ]
        print_table([("site", "chance", "contract kW", "headroom kW", "received"), *rows])
    if day.contract_stations:
        print(
            f"On {day.date}, the chance of exceeding the contract limit is {MIN_LISTED_CHANCE:.0%} or more at "
            f"{len(day.at_risk):,} of the {format_count(day.contract_stations, 'site')} with a shared risk."
        )
    else:
        print(f"No site has shared a risk for {day.date}. That needs `join --share-forecast --contract-limit KW`.")
    for line in list_risk_caveats(day):
        print(line)
    if deferrable := day.deferrable:
        print(
            f"Up to {format_amount(deferrable.peak.deferrable_kwh)} kWh can be deferred at "
            f"{format_count(deferrable.stations, 'site')}, at the end of the hour from {deferrable.peak.time}."
        )


def _compute_totals(
    state: Path, group: str | None, timezone: str | None, interval: str, with_groups: bool
) -> "list[Total]":
    from fedgame_coordinator.storage.forecast_totals import SharedForecastStore
    from fedgame_coordinator.storage.station_registry import Roster
    from fedgame_edge.timeseries.calendar import find_zone

    store = options.open_fleet(state)
    if group and not Roster(store).has_members(group):
        raise InputError(f"no station is in the group {group!r:.60}: `coordinator group` lists the groups")
    zone = find_zone(timezone) if timezone else None
    return SharedForecastStore(store.database).compute_totals(
        time.time(), parse_interval(interval), group or "", zone, with_groups=with_groups
    )


def _describe_energy(day: "DayTotal") -> str:
    if not day.intervals:
        return f"No station has shared a forecast for {day.date}. A site does so with `join --share-forecast`."
    p10, p50, p90 = map(format_amount, (day.p10_kwh, day.p50_kwh, day.p90_kwh))
    return (
        f"{day.date} in {day.timezone}: {format_amount(day.mean_kwh)} kWh (P10 {p10}, P50 {p50}, P90 {p90}). "
        f"On time: {len(day.covered):,} of {format_count(day.count_sharing_stations(), 'sharing site')}."
    )
