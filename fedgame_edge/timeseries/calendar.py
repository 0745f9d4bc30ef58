"""A site's time zone and public holidays. Dates are days since 1970."""

import sys
import warnings
from dataclasses import dataclass
from datetime import UTC, date, datetime, time, timedelta, timezone, tzinfo
from importlib.util import find_spec
from pathlib import Path
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError, available_timezones

import numpy as np
from numpy.typing import NDArray

from fedgame_edge.timeseries.load_series import WEEK_S
from fedgame_edge.util.errors import InputError

SUPPORTED_YEARS = range(2000, 2101)  # those of the readings that a station accepts, and of their forecasts
_BUNDLED_LIBRARY = Path(__file__).parents[1] / "holidays.zip"  # hatch_build.py puts it into the wheel
_PACKED_DAY_DTYPE = np.dtype("<u2")


def find_zone(name: str) -> ZoneInfo:
    try:
        return ZoneInfo(name)
    except (ZoneInfoNotFoundError, ValueError, OSError):
        for zone_name in available_timezones():
            if zone_name.lower() == name.strip().lower():
                return ZoneInfo(zone_name)
    raise InputError(f"unknown time zone {name!r}: give an IANA name, such as Europe/London")


@dataclass(frozen=True)
class Calendar:
    zone: tzinfo = UTC
    holidays: tuple[int, ...] = ()  # local dates, as days since 1970

    def get_offset_s(self, time_s: float) -> int:
        offset = datetime.fromtimestamp(time_s, self.zone).utcoffset()
        return int(offset.total_seconds()) if offset else 0

    def get_offsets_s(self, times_s: NDArray[np.int64]) -> NDArray[np.int64]:
        """Return the UTC offsets at sorted `times_s`. Bisects, because no offset changes and reverts within a week."""
        if not len(times_s):
            return times_s
        first, last = self.get_offset_s(int(times_s[0])), self.get_offset_s(int(times_s[-1]))
        if len(times_s) == 1 or (first == last and times_s[-1] - times_s[0] <= WEEK_S):
            return np.full(len(times_s), first, np.int64)
        half = len(times_s) // 2
        return np.concatenate([self.get_offsets_s(times_s[:half]), self.get_offsets_s(times_s[half:])])

    def format_times(self, times_s: NDArray[np.int64]) -> list[str]:
        """Return sorted `times_s` in ISO 8601 with their offsets, as `datetime.isoformat` does, but faster."""
        offsets_s = self.get_offsets_s(times_s)
        local_times = (times_s + offsets_s).astype("datetime64[s]").astype(str).tolist()
        suffixes = {
            each: time(tzinfo=timezone(timedelta(seconds=each))).isoformat()[8:] for each in {*offsets_s.tolist()}
        }
        return [local + suffixes[offset_s] for local, offset_s in zip(local_times, offsets_s.tolist(), strict=True)]

    def floor_time(self, time_s: float, interval_s: int) -> int:
        """Return the start of the interval that contains `time_s`. Intervals are aligned to the local hour."""
        return int(time_s) - (int(time_s) + self.get_offset_s(time_s)) % interval_s


def compute_zone_shifts_s(times_s: NDArray[np.int64], from_zone: str, to_zone: str) -> NDArray[np.int64]:
    """Return how far each of sorted `times_s` moves if its wall-clock time in `from_zone` is read in `to_zone`."""
    from_offsets_s = Calendar(find_zone(from_zone)).get_offsets_s(times_s)
    target = Calendar(find_zone(to_zone))
    return from_offsets_s - target.get_offsets_s(times_s + from_offsets_s - target.get_offsets_s(times_s))


def list_holidays(country: str, years: range = SUPPORTED_YEARS) -> list[int]:
    """Return the sorted holidays of `country`: an ISO 3166 code such as NO or GB-SCT, or empty for none."""
    if not country:
        return []
    if not find_spec("holidays"):  # an installed release of the library takes precedence
        sys.path.append(str(_BUNDLED_LIBRARY))
    import holidays  # deferred to save memory: a running station reads the stored dates

    code, _, region = country.upper().partition("-")
    try:
        # The library warns of years whose lunar holidays it cannot compute, and returns the others.
        with warnings.catch_warnings(action="ignore"):
            days = holidays.country_holidays(code, subdiv=region or None, years=years)
    except (NotImplementedError, TypeError):  # the latter if `code` names one of the library's constants
        raise InputError(
            f"no holidays are known for {country!r}: give an ISO 3166 code, such as NO or GB-SCT"
        ) from None
    return sorted((day - date(1970, 1, 1)).days for day in days)


def pack_holidays(days: list[int]) -> bytes:
    """Encode `days` as bytes. A century of holidays as a list would slow down each read of the settings."""
    return np.array(days, _PACKED_DAY_DTYPE).tobytes()


def unpack_holidays(packed: bytes) -> list[int]:
    days: list[int] = np.frombuffer(packed, _PACKED_DAY_DTYPE, len(packed) // _PACKED_DAY_DTYPE.itemsize).tolist()
    return days
