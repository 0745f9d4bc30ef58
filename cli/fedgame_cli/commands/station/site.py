"""The `site` command and its options, which `run` and `join` share: country, power limits and capacity changes."""

from datetime import date, datetime
from typing import Annotated, NamedTuple

from typer import Option

import fedgame_edge
from fedgame_cli.options import STATION_STATE, Json, State
from fedgame_cli.output import print_json, print_table
from fedgame_edge.util.errors import InputError

SiteLimit = Annotated[
    str | None, Option(metavar="KW", help="The site's maximum power, which caps forecasts. `none` clears.")
]
ContractLimit = Annotated[
    str | None,
    Option(metavar="KW", help="A power that the site can exceed and should not: adds its risk. `none` clears."),
]
SiteCountry = Annotated[
    str | None,
    Option(metavar="CODE", help="The region for public holidays, such as NO or GB-SCT. `none` clears."),
]
CapacityChanges = Annotated[
    list[str] | None,
    Option(metavar="DATE=FACTOR", help="Multiplies the site's capacity by FACTOR from DATE. `none` clears."),
]


class CapacityOptions(NamedTuple):
    """The limits and the capacity changes, parsed before anything is stored or an invite is used."""

    sets_limit: bool
    limit_kw: float | None
    sets_contract_limit: bool
    contract_limit_kw: float | None
    clears_changes: bool
    changes: list[tuple[date, float]]

    @classmethod
    def parse_options(
        cls, site_limit: str | None, contract_limit: str | None, capacity_changes: list[str] | None
    ) -> "CapacityOptions":
        limit_kw, contract_kw = (
            None if text is None or text == "none" else parse_limit_kw(text, name)
            for text, name in ((site_limit, "site limit"), (contract_limit, "contract limit"))
        )
        texts = capacity_changes or []
        changes = [parse_capacity_change(text) for text in texts if text != "none"]
        return cls(site_limit is not None, limit_kw, contract_limit is not None, contract_kw, "none" in texts, changes)

    def apply_to_station(self, station: "fedgame_edge.Station") -> None:
        """Store the values. Set the time zone of `station` first: the dates are interpreted in it."""
        if self.clears_changes:
            station.clear_capacity_changes()
        for since, factor in self.changes:
            station.change_capacity(factor, since)
        if self.sets_limit:
            station.set_site_limit(self.limit_kw)
        if self.sets_contract_limit:
            station.set_contract_limit(self.contract_limit_kw)


def parse_limit_kw(text: str, name: str = "site limit") -> float:
    from fedgame_edge.model.forecast import parse_power_kw
    from fedgame_edge.model.site_parameters import validate_limit_kw

    return validate_limit_kw(parse_power_kw(text), name)


def parse_capacity_change(text: str) -> tuple[date, float]:
    from fedgame_edge.model.site_parameters import validate_capacity_change

    day, _, factor = text.partition("=")
    try:
        change = date.fromisoformat(day.strip()), float(factor)
    except ValueError:
        raise InputError(f"--capacity-change takes DATE=FACTOR, such as 2025-03-01=2, got {text!r}") from None
    validate_capacity_change(*change)
    return change


def describe_capacity_changes(changes: dict[str, float]) -> str | None:
    phrases = [
        f"{factor:g} times from {datetime.fromisoformat(since):%Y-%m-%d %H:%M}" for since, factor in changes.items()
    ]
    return "; ".join(phrases) or None


def configure_site(
    country: SiteCountry = None,
    site_limit: SiteLimit = None,
    contract_limit: ContractLimit = None,
    capacity_change: CapacityChanges = None,
    as_json: Json = False,
    state: State = STATION_STATE,
) -> None:
    """Set or show the site's country, limits and capacity changes. A running station applies them within a minute.

    Example: fedgame-edge site --country NO --contract-limit 60 --capacity-change 2025-03-01=2
    """
    capacity_options = CapacityOptions.parse_options(site_limit, contract_limit, capacity_change)
    with fedgame_edge.Station(state) as station:
        if country is not None:
            station.set_country(country)
        capacity_options.apply_to_station(station)
        status = station.status()
    fields = {
        "country": status.country,
        "site_limit_kw": status.site_limit_kw,
        "contract_limit_kw": status.contract_limit_kw,
    }
    if as_json:
        print_json(fields | {"capacity_changes": status.capacity_changes})
    else:
        rows = [(key.replace("_", " "), value) for key, value in fields.items()]
        print_table([*rows, ("capacity changes", describe_capacity_changes(status.capacity_changes))])
