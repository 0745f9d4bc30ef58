"""Renders the fleet overview, with its searchable, sortable and paginated station list, and the station pages."""

import functools
import math
import re
import statistics
import time
import unicodedata
from collections import Counter
from collections.abc import Callable, Mapping
from datetime import date, datetime, timedelta
from typing import Any, NamedTuple
from urllib.parse import urlencode

from fedgame_coordinator.monitoring.problems import PROBLEMS, TRANSIENT_PROBLEMS
from fedgame_coordinator.monitoring.snapshots import Snapshot
from fedgame_coordinator.monitoring.status import STATES, get_problem_key, is_same_month
from fedgame_coordinator.schema import FleetStatus, StationStatus
from fedgame_coordinator.totals.schema import SHARING_STATUSES, DayTotal
from fedgame_coordinator.web import rendering
from fedgame_coordinator.web.rendering import MAX_GRAPH_STATIONS, TEMPLATES, build_peer_graph
from fedgame_edge.outputs.cli_messages import complete_commands
from fedgame_edge.outputs.text_formatting import format_age, format_amount
from fedgame_edge.util import serialization
from fedgame_edge.util.serialization import keyed_field, serializable

PAGE_SIZE = 50
NAME_CACHE_SIZE = 200_000
REFRESH_INTERVAL_S = 3
REFRESH_TTL_FACTOR = 12  # an open page of 100,000 stations refreshes every two minutes
LOADING_REFRESH_INTERVAL_S = 0.3  # while a newer snapshot is being read
STATES_ALWAYS_SHOWN = ("healthy", "warning", "late", "silent")
MAX_NAMES_PER_PROBLEM = 3
MAX_LISTED_RISKS = 10
# Unicode normalization does not decompose these letters.
_TO_ASCII = str.maketrans({"ø": "o", "ł": "l", "đ": "d", "ð": "d", "\u0131": "i", "æ": "ae", "œ": "oe", "þ": "th"})
_PROBLEM_RANKS = {key: rank for rank, key in enumerate(PROBLEMS)}


@functools.lru_cache(NAME_CACHE_SIZE)
def _normalize_text(text: str) -> str:
    """Remove case, accents and redundant whitespace."""
    letters = (each for each in unicodedata.normalize("NFKD", text).casefold() if not unicodedata.combining(each))
    return " ".join("".join(letters).translate(_TO_ASCII).split())


@functools.lru_cache(NAME_CACHE_SIZE)
def _get_natural_sort_key(name: str) -> tuple[str | int, ...]:
    """Compare numbers by value, so that Depot 2 sorts before Depot 100."""
    parts = re.split(r"(\d+)", _normalize_text(name))
    return tuple(int(part) if index % 2 else part for index, part in enumerate(parts))


def _get_severity_sort_key(station: StationStatus) -> tuple[int, int]:
    worst_problem = _PROBLEM_RANKS[station.problems[0]] if station.problems else len(PROBLEMS)
    return STATES.index(station.state), worst_problem


# A key of None is a blank cell.
_SORT_KEYS: dict[str, Callable[[StationStatus], Any]] = {
    "state": _get_severity_sort_key,
    "name": lambda station: _get_natural_sort_key(station.name),
    "heard": lambda station: station.last_contact,
    "gain": lambda station: station.gain,
    "budget": lambda station: station.budget_used_percent if station.last_contact else None,
    "certificate": lambda station: station.certificate_expires,
}


@serializable("selection", frozen=True)
class StationQuery:
    """The query parameters of the overview page."""

    q: str = keyed_field("q", default="")
    state: str = keyed_field("state", default="")
    problem: str = keyed_field("problem", default="")
    total: str = keyed_field("total", default="")  # `sharing`, or one of SHARING_STATUSES
    sort: str = keyed_field("sort", default="state")  # a leading minus reverses the order
    page: int = keyed_field("page", default=1)

    @classmethod
    def from_query(cls, parameters: Mapping[str, str]) -> "StationQuery":
        """Ignore invalid values, so that the page can display every active filter."""
        state = parameters.get("state", "")
        problem = parameters.get("problem", "")
        total = parameters.get("total", "")
        sort = parameters.get("sort", "")
        page = parameters.get("page", "")
        return cls(
            q=parameters.get("q", "").strip(),
            state=state if state in STATES else "",
            problem=problem if problem in PROBLEMS else "",
            total=total if total in ("sharing", *SHARING_STATUSES) else "",
            sort=sort if sort.removeprefix("-") in _SORT_KEYS else "state",
            page=max(1, int(page)) if page.isdecimal() and len(page) < 9 else 1,
        )

    def build_filter_url(self, **filters: str) -> str:
        """Return the URL with only `filters` and the order, so that its rows match the count on the link."""
        return StationQuery(sort=self.sort).build_url(**filters)

    def build_url(self, **changes: Any) -> str:
        """Return the URL of this query with `changes` applied. `page` is reset to 1 unless `changes` sets it."""
        parameters = serialization.to_primitive(serialization.replace_values(self, {"page": 1, **changes}))
        defaults = serialization.to_primitive(StationQuery())
        return f"./?{urlencode({key: value for key, value in parameters.items() if value != defaults[key]})}#stations"


class ResultPage(NamedTuple):
    stations: list[StationStatus]  # on this page
    match_count: int
    page: int
    page_count: int


def list_stations(stations: list[StationStatus], query: StationQuery) -> ResultPage:
    matches = _sort_stations(_filter_stations(stations, query), query.sort)
    page_count = max(1, math.ceil(len(matches) / PAGE_SIZE))
    page = min(query.page, page_count)
    return ResultPage(matches[(page - 1) * PAGE_SIZE : page * PAGE_SIZE], len(matches), page, page_count)


def _filter_stations(stations: list[StationStatus], query: StationQuery) -> list[StationStatus]:
    if query.q:
        text = _normalize_text.__wrapped__(query.q)  # bypasses the cache
        stations = [station for station in stations if text in _normalize_text(station.name)]
    if query.state:
        stations = [station for station in stations if station.state == query.state]
    if query.problem:
        stations = [station for station in stations if query.problem in station.problems]
    return stations


def _sort_stations(stations: list[StationStatus], sort: str) -> list[StationStatus]:
    """Blank cells sort last in both directions. Ties are sorted by name."""
    get_sort_key = _SORT_KEYS[sort.removeprefix("-")]
    by_name = sorted(stations, key=_SORT_KEYS["name"])
    keys = list(map(get_sort_key, by_name))
    filled = [row for row, key in enumerate(keys) if key is not None]
    blank = [row for row, key in enumerate(keys) if key is None]
    return [by_name[row] for row in sorted(filled, key=keys.__getitem__, reverse=sort.startswith("-")) + blank]


def render_overview(snapshot: Snapshot, failure: str | None, parameters: Mapping[str, str]) -> str:
    fleet = snapshot.fleet
    query = StationQuery.from_query(parameters)
    day, signal_reports = snapshot.totals[0].tomorrow, snapshot.group_signal_reports()
    name_lists = {"sharing": [*day.covered, *day.late, *day.missing], **day.get_names_by_status()}
    listed_names = set(name_lists.get(query.total, ()))
    stations = [each for each in fleet.stations if each.name in listed_names] if query.total else fleet.stations
    results = list_stations(stations, query)
    counts = Counter(station.state for station in fleet.stations)
    shown_states = {*counts, *STATES_ALWAYS_SHOWN, query.state}
    peers = {station.name: station.peers for station in results.stations}
    return _render_template(
        "fleet.html",
        snapshot,
        failure,
        query=query,
        results=results,
        counts={state: counts[state] for state in reversed(STATES) if state in shown_states},
        stations_by_problem=_group_by_problem(fleet.stations),
        max_names=MAX_NAMES_PER_PROBLEM,
        graph=build_peer_graph(peers) if results.match_count <= PAGE_SIZE else None,
        signal_reports=signal_reports,
        day=day,
        total=_build_total_context(day),
        groups=snapshot.totals[1:],
        max_risks=MAX_LISTED_RISKS,
        **_build_training_context(fleet),
    )


def render_station(snapshot: Snapshot, failure: str | None, name: str) -> str | None:
    """Return None if the fleet has no station `name`."""
    by_name = {station.name: station for station in snapshot.fleet.stations}
    station = by_name.get(name)
    if station is None:
        return None
    followers = sorted((each for each in by_name.values() if name in each.peers), key=lambda each: -each.peers[name])
    neighbors = list(dict.fromkeys([name, *station.peers, *(each.name for each in followers)]))
    day = snapshot.totals[0].tomorrow
    shown_names = neighbors[: MAX_GRAPH_STATIONS // 3]
    return _render_template(
        "station.html",
        snapshot,
        failure,
        station=station,
        followers=followers,
        graph=build_peer_graph({each: by_name[each].peers for each in shown_names if each in by_name}),
        sharing_statuses=[status for status, names in day.get_names_by_status().items() if name in names],
        risk=next((risk for risk in day.at_risk if risk.name == name), None),
    )


def render_station_not_found(snapshot: Snapshot, failure: str | None, name: str) -> str:
    return _render_template("not_found.html", snapshot, failure, name=name)


def _render_template(template: str, snapshot: Snapshot, failure: str | None, **values: Any) -> str:
    now_s = time.time()

    def has_contact_this_month(station: StationStatus) -> bool:
        return station.last_contact is not None and is_same_month(station.last_contact.timestamp(), now_s)

    is_loading = not snapshot.is_current and snapshot.failure is None
    refresh_s = max(REFRESH_INTERVAL_S, REFRESH_TTL_FACTOR * snapshot.ttl_s)
    return TEMPLATES.get_template(template).render(
        values,
        fleet=snapshot.fleet,
        failure=failure or snapshot.failure,
        is_loading=is_loading,
        refresh_s=LOADING_REFRESH_INTERVAL_S if is_loading else refresh_s,
        complete_commands=functools.partial(
            complete_commands, station_state="DIR", coordinator_state=snapshot.state_directory
        ),
        problems=PROBLEMS,
        transient_problems=TRANSIENT_PROBLEMS,
        get_problem_key=get_problem_key,
        format_time_ago=lambda timestamp: format_age(now_s - timestamp.timestamp()),
        has_contact_this_month=has_contact_this_month,
    )


def _group_by_problem(stations: list[StationStatus]) -> dict[str, list[StationStatus]]:
    """Return the stations that have each problem, most severe problem first."""
    stations_by_problem: dict[str, list[StationStatus]] = {key: [] for key in PROBLEMS}
    for station in stations:
        for key in station.problems:
            stations_by_problem[key].append(station)
    return {key: matches for key, matches in stations_by_problem.items() if matches}


def _build_total_context(day: DayTotal) -> dict[str, Any]:
    values: dict[str, Any] = {"date": date.fromisoformat(day.date)}
    if day.intervals:
        starts = [datetime.fromisoformat(each.time) for each in day.intervals]
        values["chart"] = rendering.plot_total(day.intervals)
        values["start_s"] = int(starts[0].timestamp())
        values["readouts"] = [
            f"The hour from {start:%H:%M}: {format_amount(each.mean_kw)} kW expected, "
            f"likely {format_amount(each.p10_kw)} to {format_amount(each.p90_kw)} kW"
            for start, each in zip(starts, day.intervals, strict=True)
        ]
    if day.deferrable:
        values["deferrable_chart"] = rendering.plot_deferrable_energy(day.deferrable.hours)
        values["deferrable_peak_end"] = datetime.fromisoformat(day.deferrable.peak.time) + timedelta(hours=1)
    return values


def _build_training_context(fleet: FleetStatus) -> dict[str, Any]:
    """Exclude silent stations, whose gains are over a week old. The round charts show the largest cohort."""
    gains = [station.gain for station in fleet.stations if station.gain is not None and station.state != "silent"]
    values: dict[str, Any] = {"gain_count": len(gains)}
    if gains:
        values["positive_gain_count"] = sum(gain > 0 for gain in gains)
        values["mean_gain"] = statistics.fmean(gains)
        values["gains_chart"] = rendering.plot_gain_histogram(gains)
    if fleet.cohorts:
        recent = max(fleet.cohorts, key=lambda cohort: cohort.stations).recent_rounds
        values["rounds_chart"] = rendering.plot_station_counts(recent)
        values["mean_gains_chart"] = rendering.plot_mean_gains(recent)
    return values
