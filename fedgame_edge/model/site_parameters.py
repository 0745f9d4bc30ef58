"""A site's parameters besides its load: UTC offsets, holidays, the declared limits and declared capacity changes."""

import bisect
import math
from dataclasses import dataclass
from datetime import date, datetime, time, tzinfo
from functools import lru_cache
from typing import Annotated, NamedTuple

import numpy as np

from fedgame_edge.model.array_ops import Array, ArrayLibrary
from fedgame_edge.schema.settings import CapacityChange
from fedgame_edge.timeseries.calendar import Calendar
from fedgame_edge.timeseries.load_series import DAY_S, WEEK_S
from fedgame_edge.util.errors import InputError
from fedgame_edge.util.serialization import Key

_MAX_CALENDAR_DAYS = 1000  # how far before its origin a model may read holidays
MAX_LIMIT_KW = 1e6
MAX_CAPACITY_CHANGES = 50


@dataclass(frozen=True)
class SiteParameters:
    limit_kw: float | None = None
    capacity_changes: tuple[CapacityChange, ...] = ()
    contract_limit_kw: float | None = None  # unlike `limit_kw`, it clips nothing


class SiteTables(NamedTuple):
    """A calendar and the site's parameters as non-empty arrays, so that an exported file can hold them as constants."""

    first_week_s: Annotated[Array, Key("site_first_week_s")]  # [1]: the start of the UTC offset tables
    week_offset_s: Annotated[Array, Key("site_week_offset_s")]  # [weeks + 1]: the UTC offset as each week begins
    # [weeks]: the time in each week from which the next week's offset applies
    clock_change_s: Annotated[Array, Key("site_clock_change_s")]
    holidays: Annotated[Array, Key("site_holidays")]  # local dates, as days since 1970
    capacity_from_s: Annotated[Array, Key("site_capacity_from_s")]  # sorted; the first precedes all load
    # the capacity from each of those times, relative to the initial capacity
    capacity_factor: Annotated[Array, Key("site_capacity_factor")]
    limit_kw: Annotated[Array, Key("site_limit_kw")]  # [1]; infinite if there is none
    mean_calibration: Annotated[Array, Key("site_mean_calibration")]  # [24, 2]: see `calibrate_mean`

    @classmethod
    def build_tables(
        cls, calendar: Calendar, parameters: SiteParameters, start_s: int, end_s: int, mean_calibration: Array
    ) -> "SiteTables":
        """Build tables whose UTC offsets are exact from `start_s` to `end_s`, and constant outside that range."""
        first_week = start_s // WEEK_S
        week_offset_s, clock_change_s = _build_utc_offset_tables(calendar.zone, first_week, end_s // WEEK_S + 1)
        changes = sorted(parameters.capacity_changes, key=lambda change: change.from_s)
        first_day, last_day = start_s // DAY_S - _MAX_CALENDAR_DAYS, end_s // DAY_S
        holidays = [day for day in calendar.holidays if first_day <= day <= last_day]
        return cls(
            first_week_s=np.array([first_week * WEEK_S], np.int64),
            week_offset_s=week_offset_s,
            clock_change_s=clock_change_s,
            holidays=np.array(holidays or [-(2**40)], np.int64),
            capacity_from_s=np.array([-(2**60), *(change.from_s for change in changes)], np.int64),
            capacity_factor=np.cumprod([1, *(change.factor for change in changes)], dtype=np.float32),
            limit_kw=np.array([math.inf if parameters.limit_kw is None else parameters.limit_kw], np.float32),
            mean_calibration=mean_calibration,
        )

    def get_utc_offset_s(self, xp: ArrayLibrary, time_s: Array) -> Array:
        week = xp.clip((time_s - self.first_week_s) // WEEK_S, 0, self.clock_change_s.shape[0] - 1)
        return self.week_offset_s[xp.where(time_s >= self.clock_change_s[week], week + 1, week)]

    def get_capacity_factor(self, xp: ArrayLibrary, time_s: Array) -> Array:
        has_started = xp.asarray(self.capacity_from_s[:, None] <= time_s.reshape(-1), dtype=xp.int64)
        return self.capacity_factor[has_started.sum(0) - 1].reshape(time_s.shape)


@lru_cache(maxsize=2)
def _build_utc_offset_tables(zone: tzinfo, first_week: int, end_week: int) -> tuple[Array, Array]:
    calendar = Calendar(zone)
    weeks_s = range(first_week * WEEK_S, end_week * WEEK_S + 1, WEEK_S)
    offsets_s = [calendar.get_offset_s(week_s) for week_s in weeks_s]
    changes_s = [_find_clock_change_s(calendar, week_s) for week_s in weeks_s[:-1]]
    return np.array(offsets_s, np.int64), np.array(changes_s, np.int64)


def _find_clock_change_s(calendar: Calendar, week_s: int) -> int:
    """Return the first second of the week that has the week's final UTC offset. Assumes at most one change a week."""
    last_offset_s = calendar.get_offset_s(week_s + WEEK_S)
    if calendar.get_offset_s(week_s) == last_offset_s:
        return week_s
    seconds = range(week_s, week_s + WEEK_S)
    return week_s + bisect.bisect(seconds, False, key=lambda time_s: calendar.get_offset_s(time_s) == last_offset_s)


def validate_limit_kw(limit_kw: float, name: str = "site limit") -> float:
    if isinstance(limit_kw, bool) or not 0 < limit_kw <= MAX_LIMIT_KW:
        raise InputError(f"the {name} must be above 0 and at most {MAX_LIMIT_KW:,.0f} kW, got {limit_kw}")
    return float(limit_kw)


def validate_capacity_change(since: date, factor: float) -> None:
    if not 0.01 <= factor <= 100:
        raise InputError(f"a capacity factor must be from 0.01 to 100 (2 doubles the capacity), got {factor}")
    if not 2000 <= since.year < 2100:
        raise InputError(f"the date of a capacity change must be between 2000 and 2100, got {since}")


def add_capacity_change(
    changes: list[CapacityChange], since: date, factor: float, zone: tzinfo
) -> list[CapacityChange]:
    """Return `changes` with a new change, which replaces any at the same time. A `factor` of 1 only removes that one.

    If `since` is a date, it means that date's midnight in `zone`.
    """
    validate_capacity_change(since, factor)
    start = since if isinstance(since, datetime) else datetime.combine(since, time(), zone)
    if start.utcoffset() is None:
        raise InputError(f"the time {start} has no time zone")
    from_s = int(start.timestamp())
    result = [change for change in changes if change.from_s != from_s]
    if factor != 1:
        result.append(CapacityChange(from_s, float(factor)))
    if len(result) > MAX_CAPACITY_CHANGES:
        raise InputError(f"a station keeps at most {MAX_CAPACITY_CHANGES} capacity changes: remove old ones")
    return sorted(result, key=lambda change: change.from_s)
