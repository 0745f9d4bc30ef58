"""Renders the station's page: the latest reading, the days and their risks, the timeline, and past accuracy."""

from collections.abc import Callable, Sequence
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlencode

import numpy as np
from numpy.typing import NDArray

from fedgame_edge.model.forecast import DayForecast, Flexibility, Forecast, Risk, compute_month_peak_kw
from fedgame_edge.outputs.cli_messages import complete_commands
from fedgame_edge.outputs.formats import RISK_LABELS, list_warning_codes, select_displayed_risks
from fedgame_edge.outputs.rendering import create_environment
from fedgame_edge.outputs.station_timeline import RecentLoad, Timeline
from fedgame_edge.outputs.text_formatting import IDLE_KW, format_amount, format_count
from fedgame_edge.schema.reports import SignalStatus
from fedgame_edge.storage import forecast_archive
from fedgame_edge.storage.catalog import Catalog
from fedgame_edge.storage.load import LoadStore
from fedgame_edge.timeseries.load_series import DAY_S, LoadSeries
from fedgame_edge.timeseries.meters.readings import SESSION_SOURCE
from fedgame_edge.timeseries.resampling import MAX_POWER_HOLD_S, SLOT_S
from fedgame_edge.util.sqlite import Database

SCORED_DAYS = 7
MIN_SCORED_HOURS = 24
SHORT_HISTORY_WITHIN_DAYS = 56
LOAD_ENDED_AFTER_DAYS = 28
ROUNDING_KW = 1e-3
REFRESH_S = 10
MIN_HISTORY_S = DAY_S  # a forecast from less load would look more certain than it is, so the page omits it
_TEMPLATES = create_environment()


class StationDetails(NamedTuple):
    name: str  # empty outside a fleet
    state_directory: Path
    signals: Sequence[SignalStatus]
    fleet_problem: str


class PageQuery(NamedTuple):
    power_kw: float | None = None
    at: str = ""  # as given: an ISO time, or `now`
    is_at_end_of_load: bool = False  # no time was given, and the load ended long ago
    error: str = ""  # why the given parameters were ignored

    @property
    def is_live(self) -> bool:
        return self.at in ("", "now") and not self.is_at_end_of_load


def has_load_ended(forecast: Forecast) -> bool:
    """Return whether the load is so old, as a sample file's is, that the page defaults to the forecast at its end."""
    return (
        forecast.last_reading is not None and (forecast.made_at - forecast.last_reading).days >= LOAD_ENDED_AFTER_DAYS
    )


def read_recent_load(
    forecast: Forecast,
    store: LoadStore,
    database: Database,
    estimate_throttled_kw: Callable[[int, int, int], LoadSeries],
) -> RecentLoad:
    origin_s = int(forecast.times[0].timestamp())
    interval_s = int(forecast.interval.total_seconds())
    load, is_estimated = store.read_load_with_mask(origin_s - SCORED_DAYS * DAY_S, origin_s, interval_s)
    end_s = store.find_last_known_s(int(forecast.made_at.timestamp())) or origin_s
    short_history_s = None
    if {"no_load", "short_history"} & set(list_warning_codes(forecast)):
        recent = store.read_load(end_s - SHORT_HISTORY_WITHIN_DAYS * DAY_S, end_s, SLOT_S)
        short_history_s = DAY_S * recent.count_known_days()
    throttled_kw = estimate_throttled_kw(load.start_s, origin_s, interval_s).kw if forecast.demand else 0
    last_slot, is_last_slot_estimated = store.read_load_with_mask(end_s - SLOT_S, end_s, SLOT_S)
    catalog = store.get_catalog()

    def read_measured_load(start_s: int, end_s: int) -> LoadSeries:
        measured = store.read_measured_load(start_s, end_s, interval_s)
        measured.kw[_find_session_intervals(catalog, measured)] = np.nan
        return measured

    return RecentLoad(
        load=load,
        is_estimated=is_estimated,
        is_from_sessions=_find_session_intervals(catalog, load),
        demand_kw=load.kw + throttled_kw,
        served_kw=forecast_archive.read_archived_kw(database, load)[:, :3],
        latest_power=store.get_current_load(forecast.made_at.timestamp() + 1),  # `made_at` is rounded down
        last_slot_kw=float(last_slot.kw[0]),
        is_last_slot_estimated=bool(is_last_slot_estimated[0]),
        is_last_slot_from_sessions=bool(_find_session_intervals(catalog, last_slot)[0]),
        measured_month_peak_kw=compute_month_peak_kw(read_measured_load, forecast.times[0], interval_s),
        short_history_s=short_history_s,
    )


def _find_session_intervals(catalog: Catalog, load: LoadSeries) -> NDArray[np.bool_]:
    """Return the known intervals of `load` that lie outside the span of every meter and every imported series."""
    meters = [entry for entry in catalog.get_meters() if entry.source != SESSION_SOURCE.id]
    imports = [entry for entry in catalog.get_imports() if not entry.dropped]
    series = [entry for entry in imports if not entry.are_sessions]
    has_sessions = len(meters) < len(catalog.get_meters()) or len(series) < len(imports)
    start_s = load.start_s + load.interval_s * np.arange(len(load.kw))
    is_from_sessions = has_sessions & ~np.isnan(load.kw)
    for entry in (*meters, *series, *catalog.get_totals()):
        is_from_sessions &= (start_s + load.interval_s <= entry.start_s) | (start_s > entry.end_s + MAX_POWER_HOLD_S)
    return np.asarray(is_from_sessions)


def describe_accuracy(past: RecentLoad) -> str:
    """Score the archived forecasts against the measured load. Estimated load is excluded."""
    is_scored = ~np.isnan(past.load.kw + past.served_kw[:, 1]) & ~past.is_estimated
    hours = np.count_nonzero(is_scored) * past.load.interval_s / 3600
    if hours < MIN_SCORED_HOURS:
        return f"There is not enough data yet. The station must first run for {MIN_SCORED_HOURS} hours with readings."
    actual_kw = past.load.kw[is_scored]
    low_kw, median_kw, high_kw = past.served_kw[is_scored].T
    coverage = np.mean((low_kw - ROUNDING_KW <= actual_kw) & (actual_kw <= high_kw + ROUNDING_KW))
    mean_error_kw, mean_load_kw = float(np.abs(median_kw - actual_kw).mean()), float(actual_kw.mean())
    return (
        f"Over {format_count(hours, 'hour')} of the last {SCORED_DAYS} days, the load was within the likely range "
        f"{coverage:.0%} of the time. The aim is 80% or more. The forecast was off by "
        f"{format_amount(mean_error_kw)} kW on average, at an average load of {format_amount(mean_load_kw)} kW."
    )


def list_risks(forecast: Forecast, day: DayForecast, power_kw: float | None) -> dict[str, Risk]:
    """Return one risk for each distinct power: `power_kw` first, under the name of a limit that equals it."""
    risks = select_displayed_risks(forecast, day, power_kw)
    kinds_by_power: dict[float, str] = {}
    for kind in ("contract_limit", "power", "site_limit", "month_peak"):
        if kind in risks:
            kinds_by_power.setdefault(risks[kind].power_kw, kind)
    kinds = sorted(kinds_by_power.values(), key=lambda kind: risks[kind].power_kw != power_kw)
    return {kind: risks[kind] for kind in kinds}


def render_page(
    station: StationDetails, query: PageQuery, forecast: Forecast, flexibility: Flexibility | None, past: RecentLoad
) -> str:
    def build_forecast_url(format_name: str) -> str:
        at = None if query.is_live else forecast.made_at.isoformat()
        parameters = {"format": format_name, "at": at, "above": query.power_kw}
        return f"forecast?{urlencode({name: value for name, value in parameters.items() if value is not None})}"

    has_enough_history = past.short_history_s is None or past.short_history_s >= MIN_HISTORY_S
    limits_kw = {query.power_kw: "asked", forecast.site_limit_kw: "site", forecast.contract_limit_kw: "contract"}
    return _TEMPLATES.get_template("station.html").render(
        station=station,
        query=query,
        forecast=forecast,
        flexibility=flexibility,
        past=past,
        timeline=Timeline(forecast, past, query.is_live) if forecast.last_reading and has_enough_history else None,
        limits_kw={kind: limit_kw for limit_kw, kind in limits_kw.items() if limit_kw is not None},
        has_load_ended=has_load_ended(forecast),
        accuracy=describe_accuracy(past),
        list_risks=partial(list_risks, forecast, power_kw=query.power_kw),
        build_forecast_url=build_forecast_url,
        complete_commands=partial(complete_commands, station_state=str(station.state_directory.resolve())),
        to_local_time=partial(datetime.fromtimestamp, tz=forecast.made_at.tzinfo),
        refresh_s=REFRESH_S,
        idle_kw=IDLE_KW,
        risk_labels=RISK_LABELS,
    )
