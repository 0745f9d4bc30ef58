"""Replies to signal sync requests with the values that a station lacks, and collects shared forecasts. No I/O.

Each change to a series is a revision, with a random id and the time span that it changed. A station's cursor holds its
last revision id, and the end hour of its last sync window. The response has the values that changed since, and those
that have entered the window. An unknown cursor, as after a restore or a change of group, gets the whole window.

A publication can be withdrawn until it is fetched, so each segment is recorded in storage before it is sent.
"""

import logging
import struct
from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from fedgame_coordinator.rounds.participants import Admission
from fedgame_coordinator.schema import WHOLE_FLEET, Revision, SignalCatalog
from fedgame_coordinator.totals.site_forecasts import MissingForecast, ReceivedForecast
from fedgame_edge.protocol import codecs
from fedgame_edge.schema.signals import (
    DETAIL_HOURS,
    FORECAST_HOURS,
    FUTURE_HOURS,
    PAST_HOURS,
    SharedForecast,
    SignalChannel,
    SignalPlan,
    SignalSegment,
    SignalSyncRequest,
    SignalSyncResponse,
)
from fedgame_edge.timeseries.resampling import MAX_KW
from fedgame_edge.timeseries.signal_series import HOUR_S, Signal
from fedgame_edge.util.errors import MessageError
from fedgame_edge.util.serialization import Vector

log = logging.getLogger(__name__)

REVISION_BYTES = 6
QUANTIZATION_STEPS_PER_SPREAD = 300  # fewer steps cause ties, which hide the cheapest hour
SPREAD_WINDOW_HOURS = 28 * 24
CLOCK_TOLERANCE_HOURS = 2
_CURSOR = struct.Struct(f"<{REVISION_BYTES}sI")


def build_signal_plan(catalog: SignalCatalog, group: str) -> SignalPlan:
    listings = [SignalChannel(name, _format_series_name(catalog.resolve_group(name, group))) for name in catalog.slots]
    return SignalPlan(listings, catalog.exchange_times.get(group) or catalog.exchange_times.get(WHOLE_FLEET))


class PublishedSeries(NamedTuple):
    revisions: list[Revision]  # oldest first
    hourly: Signal
    # Call with the span (start_s, end_s) of a segment before sending it. False means that the series has changed since
    # it was read, and that nothing was recorded: read it again.
    record_fetch: Callable[[int, int], bool]


class SignalSyncHandler:
    def __init__(self, read_published: Callable[[str, str], PublishedSeries]) -> None:
        """`read_published` takes a signal name and a group name."""
        # by station id; the caller stores them; None deletes
        self.forecasts: dict[str, ReceivedForecast | MissingForecast | None] = {}
        self._read_published = read_published
        self._catalog = SignalCatalog()
        self._reset_caches()

    def set_catalog(self, catalog: SignalCatalog) -> None:
        if catalog != self._catalog:
            self._catalog = catalog
            self._reset_caches()

    def handle_request(self, admission: Admission, request: SignalSyncRequest, now_s: float) -> SignalSyncResponse:
        self._record_forecast(admission, request, now_s)
        plan, digest = self._get_plan(admission.group)
        segments = []
        for name in self._catalog.slots:
            group = self._catalog.resolve_group(name, admission.group)
            if group is not None:
                segments.append(self._get_segment(name, group, request.cursors.get(name, b""), int(now_s // HOUR_S)))
        return SignalSyncResponse(None if request.plan == digest else plan, [each for each in segments if each])

    def decode_usage(self, group: str, request: SignalSyncRequest) -> dict[str, int] | None:
        """Return the `SignalUsage` of each name, or None if the request has none or refers to an outdated plan."""
        plan, digest = self._get_plan(group)
        return None if request.usage is None or request.plan != digest else plan.unpack_usage(request.usage)

    def _reset_caches(self) -> None:
        """Start new caches. Most stations of a group send the same request, so each response is computed once."""
        self._get_published = lru_cache(1024)(self._read_published)
        self._get_plan = lru_cache(1024)(self._build_plan)
        self._get_segment = lru_cache(4096)(self._build_segment)

    def _build_plan(self, group: str) -> tuple[SignalPlan, bytes]:
        plan = build_signal_plan(self._catalog, group)
        return plan, plan.compute_digest()

    def _build_segment(self, name: str, group: str, cursor: bytes, now_hour: int) -> SignalSegment | None:
        revisions, hourly, record_fetch = self._get_published(name, group)
        if not revisions:  # the series was removed after the catalog was read
            return None
        window_end_hour = now_hour + FUTURE_HOURS
        window_start_s = min(now_hour * HOUR_S, hourly.end_s) - PAST_HOURS * HOUR_S
        window = hourly.slice_by_time(window_start_s, window_end_hour * HOUR_S)
        missing = _find_missing_values(window, revisions, cursor)
        if missing is not None and not len(missing.values):
            return None
        sent = window if missing is None else missing
        if not record_fetch(sent.start_s, sent.end_s):
            self._get_published.cache_clear()
            return self._build_segment(name, group, cursor, now_hour)
        return SignalSegment(
            name,
            base_cursor=b"" if missing is None else cursor,
            cursor=_CURSOR.pack(revisions[-1].id, window_end_hour),
            hour=sent.start_s // HOUR_S,
            values=codecs.encode_series(sent.values, _compute_resolution(window.values)),
        )

    def _record_forecast(self, admission: Admission, request: SignalSyncRequest, now_s: float) -> None:
        station_id, group = admission.station_id, admission.group
        if not request.shares_forecast:
            self.forecasts[station_id] = None
            return
        self.forecasts[station_id] = self.forecasts.get(station_id) or MissingForecast(group)
        if request.forecast is None:
            return
        try:
            if abs(request.forecast.hour - now_s / HOUR_S) > CLOCK_TOLERANCE_HOURS:
                if not isinstance(self.forecasts[station_id], ReceivedForecast):
                    self.forecasts[station_id] = MissingForecast(group, has_wrong_clock=True)
                raise MessageError("it does not start now: it is old, or the station's clock is wrong")
            self.forecasts[station_id] = _decode_forecast(request.forecast, group, now_s)
        except MessageError as error:
            log.warning("excluded the forecast of %r from the total: %s", admission.name, error)


def _find_missing_values(window: Signal, revisions: list[Revision], cursor: bytes) -> Signal | None:
    """Return the part of `window` that a station with `cursor` lacks, or None if `cursor` is unknown."""
    if len(cursor) != _CURSOR.size:
        return None
    revision_id, synced_until_hour = _CURSOR.unpack(cursor)
    ids = [revision.id for revision in revisions]
    if revision_id not in ids:
        return None
    spans_s = [(revision.from_s, revision.until_s) for revision in revisions[ids.index(revision_id) + 1 :]]
    if synced_until_hour * HOUR_S < window.end_s:
        spans_s.append((synced_until_hour * HOUR_S, window.end_s))
    if not spans_s:
        return Signal.create_empty(window.name)
    starts_s, ends_s = zip(*spans_s, strict=True)
    return window.slice_by_time(min(starts_s), max(ends_s)).trim_gaps()


def _compute_resolution(values: Vector) -> float:
    """Return the quantization step. The interquartile range caps the spread, so one spike cannot make it coarse."""
    recent = values[~np.isnan(values)][-SPREAD_WINDOW_HOURS:].astype(np.float64)
    if not len(recent):
        return 0
    low, high = np.percentile(recent, [25, 75])
    spread = min(recent.std(), high - low) if high > low else recent.std()
    return float(spread) / QUANTIZATION_STEPS_PER_SPREAD


def _decode_forecast(forecast: SharedForecast, group: str, now_s: float) -> ReceivedForecast:
    details = forecast.details
    if details is None:
        return ReceivedForecast(group, now_s, forecast.hour, _decode_values(forecast.kw, FORECAST_HOURS))
    steps_per_hour = 60 // details.step_min
    mean_kw = _decode_values(details.mean_kw, DETAIL_HOURS * steps_per_hour)
    std_kw = _decode_values(details.std_kw, DETAIL_HOURS)
    if len(mean_kw) != len(std_kw) * steps_per_hour or (std_kw < 0).any():
        raise MessageError("it must have one non-negative standard deviation for each hour of its mean")
    deferrable_kwh = _decode_values(details.deferrable_kwh, DETAIL_HOURS) if details.deferrable_kwh else None
    if details.risks and len(details.risks.chances_permille) != len(details.risks.headrooms_w):
        raise MessageError("it must have one headroom for each chance")
    return ReceivedForecast(
        group,
        now_s,
        forecast.hour,
        mean_kw,
        details.step_min,
        std_kw,
        details.can_export,
        deferrable_kwh,
        details.risks,
        details.energy_spreads,
    )


def _decode_values(series: bytes, max_value_count: int) -> Vector:
    values = codecs.decode_series(series, max_value_count)
    if not np.all(np.abs(values) <= MAX_KW):
        raise MessageError(f"each of its values must be a number with a magnitude of at most {MAX_KW:g}")
    return values


def _format_series_name(group: str | None) -> str:
    if group is None:
        return ""
    return "fleet" if group == WHOLE_FLEET else f"group {group}"
