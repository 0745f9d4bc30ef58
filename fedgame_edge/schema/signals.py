"""Signal synchronization and shared forecasts, as optional fields of round messages, and stored signal values.

A station's request lists the signal values that it has, and the coordinator's response carries the missing ones. The
coordinator stores neither, so a lost, duplicated or outdated one is corrected by the next request.
"""

import hashlib
from collections.abc import Mapping
from enum import IntFlag
from typing import Annotated, Literal

import numpy as np

from fedgame_edge.util import serialization
from fedgame_edge.util.serialization import Bounds, Vector, keyed_field, serializable

SIGNAL_CHANNEL_COUNT = 4  # the number of signal inputs of a head
FLEET_CHANNEL_COUNT = 3  # the last channel is reserved for the site's own signal
PAST_HOURS = 26 * 7 * 24  # the history that a new station receives for training
FUTURE_HOURS = 5 * 24  # covers the forecast horizon after two missed exchanges
FORECAST_HOURS = 48
DETAIL_DAYS = 4  # today and three more local days: one missed exchange leaves tomorrow covered
DETAIL_HOURS = DETAIL_DAYS * 24
MAX_SPREAD_MIN = 12 * 60
MIN_STEP_S = 300
_WEEK_S = 7 * 24 * 3600
_STEPS_S = (3600, 1800, 900, MIN_STEP_S)

Hour = Annotated[int, Bounds(0, 2**21)]  # whole hours since 1970
Date = Annotated[int, Bounds(0, 2**17)]  # days since 1970
Name = Annotated[str, Bounds(0, 64)]
MinuteOfDay = Annotated[int, Bounds(0, 1439)]
Series = Annotated[bytes, Bounds(1, 4000)]  # from `codecs.encode_series`
Cursor = Annotated[bytes, Bounds(0, 32)]  # a station's position in a signal; opaque to the station


class SignalUsage(IntFlag):
    """What a station reports about one of the fleet's signals. With noise, it sets neither USED nor UNUSED."""

    STORED = 1  # it has values
    USED = 2
    UNUSED = 4  # the warning `unused_signal`
    MISSING = 8  # the warning `missing_signal`


@serializable("exchange_time", frozen=True)
class ExchangeTime:
    """Stations connect between `minute_of_day` and `spread_min` later."""

    minute_of_day: MinuteOfDay = keyed_field("minute_of_day")
    timezone: Name = keyed_field("timezone")
    spread_min: Annotated[int, Bounds(0, MAX_SPREAD_MIN)] = keyed_field("spread_min")
    # of a second, short call, in which a sharing station sends only its forecast
    forecast_minute_of_day: MinuteOfDay | None = keyed_field("forecast_minute", default=None)


@serializable("listing", frozen=True)
class SignalChannel:
    """The fleet's assignment of one signal input of the head."""

    name: Name = keyed_field("name", default="")  # empty if the channel is unassigned
    # the series that this station receives: "fleet", "group" and a name, or empty for none
    series: Name = keyed_field("series", default="")


@serializable("plan", frozen=True)
class SignalPlan:
    channels: Annotated[list[SignalChannel], Bounds(0, 16)] = keyed_field("places", default_factory=list)
    exchange_time: ExchangeTime | None = keyed_field("exchange_time", default=None)

    def compute_digest(self) -> bytes:
        """An unset forecast time is left out, so that the digest of such a plan is the same in every release."""
        fields = serialization.parse_msgpack(serialization.pack_record(self))
        if exchange_time := fields["exchange_time"]:
            fields["exchange_time"] = {key: value for key, value in exchange_time.items() if value is not None}
        return hashlib.sha256(serialization.pack_record(fields)).digest()[:6]

    def pack_usage(self, usage_by_name: Mapping[str, int]) -> int:
        """Return four bits for each of the fleet's channels, the first in the lowest bits."""
        channels = enumerate(self.channels[:FLEET_CHANNEL_COUNT])
        return sum(int(usage_by_name.get(channel.name, 0)) << 4 * index for index, channel in channels)

    def unpack_usage(self, packed: int) -> dict[str, int]:
        return {channel.name: packed >> 4 * index & 15 for index, channel in enumerate(self.channels) if channel.name}


@serializable("piece", frozen=True)
class SignalSegment:
    """Hourly means of one signal."""

    name: Name = keyed_field("name")
    # the cursor that this segment continues from; empty if the segment is the whole signal
    base_cursor: Cursor = keyed_field("after")
    cursor: Cursor = keyed_field("cursor")  # the cursor after this segment
    hour: Hour = keyed_field("hour")  # of the first value
    values: bytes = keyed_field("values")


@serializable("contract_risks", frozen=True)
class ContractRisks:
    """The `contract_limit` risk of consecutive local dates."""

    limit_kw: Annotated[float, Bounds(0, 1e9)] = keyed_field("kw")
    first_date: Date = keyed_field("date")
    chances_permille: Annotated[list[Annotated[int, Bounds(0, 1000)]], Bounds(0, DETAIL_DAYS)] = keyed_field("permille")
    headrooms_w: Annotated[list[int], Bounds(0, DETAIL_DAYS)] = keyed_field("headroom")


@serializable("energy_spreads", frozen=True)
class EnergySpreads:
    """The standard deviation of the energy of consecutive local dates."""

    first_date: Date = keyed_field("date")
    stds_wh: Annotated[list[Annotated[int, Bounds(0, 10**12)]], Bounds(0, DETAIL_DAYS)] = keyed_field("wh")


@serializable("forecast_details", frozen=True)
class ForecastDetails:
    """What a site shares only after it has consented to the details. Each series has up to DETAIL_HOURS."""

    step_min: Literal[15, 30, 60] = keyed_field("min")
    mean_kw: Series = keyed_field("kw")  # for each `step_min`; the other series are hourly
    std_kw: Series = keyed_field("std")
    can_export: bool = keyed_field("exports")  # a P10 is negative
    deferrable_kwh: Series | None = keyed_field("defer")  # the mean, at each hour's end
    risks: ContractRisks | None = keyed_field("risks")
    energy_spreads: EnergySpreads | None = keyed_field("days", default=None)


@serializable("shared_forecast", frozen=True)
class SharedForecast:
    """A site's mean load in kW, for whole hours that have not begun."""

    hour: Hour = keyed_field("hour")
    kw: Annotated[bytes, Bounds(1, 1000)] = keyed_field("kw")
    details: ForecastDetails | None = keyed_field("details", default=None)


@serializable("inquiry", frozen=True)
class SignalSyncRequest:
    plan: Cursor = keyed_field("plan")  # the digest of the station's `SignalPlan`
    cursors: Annotated[dict[Name, Cursor], Bounds(0, 16)] = keyed_field("cursors")
    # if False, the coordinator deletes this station's forecast
    shares_forecast: bool = keyed_field("shares", default=False)
    forecast: SharedForecast | None = keyed_field("forecast", default=None)
    # from `SignalPlan.pack_usage`; None from a release that does not report it
    usage: Annotated[int, Bounds(0, 2**53)] | None = keyed_field("use", default=None)


@serializable("bulletin", frozen=True)
class SignalSyncResponse:
    plan: SignalPlan | None = keyed_field("plan", default=None)  # None if the station's plan is current
    segments: Annotated[list[SignalSegment], Bounds(0, 16)] = keyed_field("pieces", default_factory=list)


@serializable("signal_week", frozen=True)
class SignalWeek:
    values: Vector = keyed_field("values")  # at the longest lossless step

    def __post_init__(self) -> None:
        if len(self.values) not in [_WEEK_S // step_s for step_s in _STEPS_S] or np.isinf(self.values).any():
            raise ValueError(f"a signal week has an invalid length or an infinite value, got {len(self.values)} values")

    @classmethod
    def from_slots(cls, slots: Vector) -> "SignalWeek":
        candidates = (cls(slots[:: step_s // MIN_STEP_S]) for step_s in _STEPS_S)
        return next(week for week in candidates if np.array_equal(week.to_slots(), slots, equal_nan=True))

    def to_slots(self) -> Vector:
        return np.repeat(self.values, _WEEK_S // MIN_STEP_S // len(self.values))


@serializable("saved_week", frozen=True)
class SavedWeek:
    """The content of a week before a change."""

    week: int = keyed_field("week")  # since 1970
    content: SignalWeek | None = keyed_field("content")  # None if the week had no values
