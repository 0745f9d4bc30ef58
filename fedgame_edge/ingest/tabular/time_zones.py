"""Finds the time zone that a file states, and converts wall-clock times to UTC across clock changes."""

import re
from collections.abc import Iterable
from datetime import UTC, datetime, timedelta, timezone, tzinfo
from functools import lru_cache
from itertools import pairwise
from zoneinfo import available_timezones

import numpy as np

from fedgame_edge.ingest.tabular.timestamps import Timestamp
from fedgame_edge.ingest.tabular.value_types import Column
from fedgame_edge.timeseries.calendar import find_zone
from fedgame_edge.timeseries.resampling import Floats

# The region that each name stands for. A `STANDARD_TIME_NAME` can also mean the region's winter offset all year.
_ALIASES = {
    "Europe/Brussels": "CES?T|MESZ|Central European( Summer)?",
    "Europe/Helsinki": "EES?T|Eastern European( Summer)?",
    "Europe/Lisbon": "WET(/WEST)?|Western European( Summer)?",
    "Europe/London": "BST|UK [Tt]ime",
    "Etc/GMT-1": "MEZ",
    "Australia/Brisbane": "AEST|Australian Eastern Standard [Tt]ime",
    "Australia/Sydney": "AEDT",
    "Pacific/Auckland": "NZ[SD]T",
    "America/New_York": "E[SDP]T|Eastern( [A-Z][a-z]+)? [Tt]ime",
    "America/Chicago": "C[SDP]T|Central( Standard| Daylight)? [Tt]ime",
    "America/Denver": "M[SDP]T|Mountain( [A-Z][a-z]+)? [Tt]ime",
    "America/Los_Angeles": "P[SDP]T|Pacific( [A-Z][a-z]+)? [Tt]ime",
}
STANDARD_TIME_NAME = re.compile(r"[ECMP]ST|[CEW]ET|NZST|\w+ (European|Standard Time)", re.IGNORECASE)
DAYLIGHT_TIME_NAME = re.compile(r"[ECMP][DP]T|[CE]EST|MESZ|NZDT|.* (Summer|Daylight Time)", re.IGNORECASE)
IANA_NAME = r"(?:Africa|America|Asia|Atlantic|Australia|Europe|Indian|Pacific|Etc|US)(?:/[A-Z][\w+-]*)+"
_ZONE_CELL = rf"(?i:utc|z|(utc|gmt)?[-+]\d\d:\d\d)|{IANA_NAME}"
_ALIAS = re.compile(rf"(?<![A-Z])({'|'.join(_ALIASES.values())})(?![A-Za-z])")
_OFFSET = re.compile(
    r"(?:(?<![A-Z])UTC|Utc|(?<![A-Za-z])(?i:utc|gmt)|^[Zz]$|^(?=[-+]\d\d:))(?: ?([-+]) ?(0\d|1[0-4]|\d):?([0-5]\d)?)?"
)
_TITLE_WITH_ZONE = re.compile(r"(?i:time|zeit)|\bin [A-Z]|[(\[][A-Z]")
_NO_DST = re.compile(r"(no|without|ohne)[ _-](dst|daylight|summer|sommer)|all year", re.IGNORECASE)
ZONE_KEY = re.compile(
    r"time.?zone|zeitzone|tijdzone|tidsz?s?on|fuseau|zona horaria|(?<![a-z])tz(?![a-z])|(utc|gmt).?offset", re.I
)


def get_offsets(zone: tzinfo) -> list[timedelta]:
    """Return the UTC offsets of January and July."""
    return [datetime(2025, month, 1, tzinfo=zone).utcoffset() or timedelta() for month in (1, 7)]


@lru_cache(256)
def find_zone_name(text: str) -> str:
    """Return the zone that `text` names, in a form that `resolve_zone` takes, or an empty string."""
    if name := re.search(IANA_NAME, text):
        return name[0]
    if aliases := _ALIAS.findall(re.sub(r"_[a-z]+$", lambda suffix: suffix[0].upper(), text)):
        names: list[str] = [match[0] for match in reversed(aliases)]
        alias = next(filter(DAYLIGHT_TIME_NAME.fullmatch, names), names[0])
        return str(timezone(min(get_offsets(resolve_zone(alias, None))))) if _NO_DST.search(text) else alias
    if city := re.search(r"\((?:UTC|GMT)[-+:\d]*\) (\w+)", text):  # Windows labels a region with its winter offset
        return min((name for name in available_timezones() if name.endswith(f"/{city[1]}")), default="")
    offsets = {f"UTC{sign or '+'}{hours:0>2}:{minutes:0>2}" for sign, hours, minutes in _OFFSET.findall(text)}
    return offsets.pop() if len(offsets) == 1 else ""


def is_zone_column(column: Column) -> bool:
    pattern = _ZONE_CELL if column.header.text else f"{_ZONE_CELL}|(?i:{STANDARD_TIME_NAME.pattern})"
    is_zone = find_zone_name if ZONE_KEY.search(column.header.text) else re.compile(pattern).fullmatch
    return bool(column.values) and all(map(is_zone, column.sampled_cells))


def find_stated_zone(entries: Iterable[tuple[str, str]]) -> str:
    """Search pairs of a key and its value. A numeric offset from UTC holds for every row, so it outranks a name."""
    names = []
    for key, value in entries:
        if ZONE_KEY.search(key) and re.fullmatch(r"[-+]?\d{1,5}(\.\d+)?", value):
            size = abs(float(value))
            offset_s = float(value) * (3600 if size <= 14 else 60 if size <= 840 else 1)
            if abs(offset_s) <= 14 * 3600 and ("offset" in key.lower()) == bool(re.search("utc|gmt", key, re.I)):
                return str(timezone(timedelta(minutes=offset_s // 60)))
        elif ZONE_KEY.search(key) or re.fullmatch(IANA_NAME, value):
            names.append(find_zone_name(value))
    return next(filter(None, names), "")


def find_preamble_zone(preamble: list[list[str]]) -> str:
    """A value is after its key or below it. A title may name a zone too, but a timestamp states only its own."""
    lines = [" ".join(row)[:300] for row in preamble]
    entries = [pair for row in preamble for pair in pairwise(row)]
    entries += [pair for rows in pairwise(preamble) for pair in zip(*rows, strict=False)]
    titles = (line for line in lines if ZONE_KEY.search(line) or _TITLE_WITH_ZONE.search(line))
    titles = (line for line in titles if len(re.findall(r"(?<![-+\d:])\d\d?:\d\d", line)) != 1)
    return find_stated_zone([*entries, *(("time zone", title) for title in titles)])


@lru_cache(256)
def resolve_zone(name: str, site_zone: tzinfo | None) -> tzinfo:
    """An abbreviation that `site_zone` uses means that zone, as CST does in Shanghai. Raises ValueError if unknown."""
    if re.fullmatch(IANA_NAME, name):
        return find_zone(name)
    if offset := _OFFSET.fullmatch(name):
        size = timedelta(hours=int(offset[2] or 0), minutes=int(offset[3] or 0))
        return timezone(-size if offset[1] == "-" else size)
    if site_zone and name.upper() in {datetime(2025, month, 1, tzinfo=site_zone).tzname() for month in (1, 7)}:
        return site_zone
    for key, aliases in _ALIASES.items():
        if re.fullmatch(aliases, name, re.IGNORECASE):
            return find_zone(key)
    raise ValueError(f"its time is in {name}, which {site_zone or 'UTC'} does not use: give the right --timezone")


@lru_cache(1024)
def _get_fold_offsets_s(zone: tzinfo, quarter_hour: int) -> tuple[float, ...]:
    """Return the UTC offset of a wall time at its first occurrence, and at its second."""
    wall = datetime.fromtimestamp(quarter_hour * 900, UTC).replace(tzinfo=zone)
    return tuple(quarter_hour * 900 - wall.replace(fold=fold).timestamp() for fold in (0, 1))


@lru_cache(1024)
def _get_constant_offset_s(zone: tzinfo, day: int) -> float | None:
    """Return None if `day` has a DST transition."""
    offsets_s = {*_get_fold_offsets_s(zone, 96 * day), *_get_fold_offsets_s(zone, 96 * day + 95)}
    return offsets_s.pop() if len(offsets_s) == 1 else None


def is_dst(zone: tzinfo, time_s: float) -> bool:
    return bool(datetime.fromtimestamp(time_s, zone).dst())


def detect_dst(times_s: Floats, region: tzinfo, window_hours: int) -> bool | None:
    """Return whether times, read at the standard offset, skip or repeat an hour at a DST transition of `region`.

    Return None unless the rows are regular around a transition. The window starts one hour before it. An autumn
    transition without a repeated hour proves nothing, because many exports in local time drop one of its passes.
    """
    results = set()
    for hour_s in (np.unique(times_s // 3600) * 3600).tolist():
        if is_dst(region, hour_s) != is_dst(region, hour_s + 3600):
            hours, seconds = divmod(np.sort(times_s[times_s >= hour_s]) - hour_s, 3600)
            if np.array_equal(seconds[hours == 0], seconds[hours == window_hours - 1]):
                extra_hours = float(np.sum(hours < window_hours) / np.sum(hours == 0) - window_hours)
                evidence = {1.0: True} if is_dst(region, hour_s) else {0.0: False, -1.0: True}
                results.add(evidence.get(extra_hours))
    return max((result for result in results if result is not None), default=None)


class WallClock:
    def __init__(self, zone: tzinfo | None) -> None:
        self.zone = zone
        self.assumed_utc = False  # set when a wall-clock time is converted without a zone
        self.used_zone = False
        self.named_zones: dict[str, tzinfo] = {}  # the meaning of each zone name that was used so far
        self.is_name_constant = False  # the rows have one name, such as EST, in both occurrences of a repeated hour

    def get_zone(self, name: str) -> tzinfo:
        return self.named_zones.get(name) or self.named_zones.setdefault(name, resolve_zone(name, self.zone))

    def to_utc_s(self, time: Timestamp, stated_zone: str = "", is_end_labeled: bool = False) -> tuple[float, float]:
        """Return the Unix time and the DST fold offset: how much later the second occurrence of that wall time is.

        The fold offset is positive in a repeated hour, negative in a skipped hour, and otherwise 0. The timestamp's own
        zone outranks `stated_zone`, which outranks `self.zone`. An interval's end (`is_end_labeled`) may have the UTC
        offset that applied during that interval.
        """
        seconds, is_utc, name = time
        if is_utc:
            return seconds, 0
        zone = self.get_zone(name or stated_zone) if name or stated_zone else self.zone
        if zone is None:
            self.assumed_utc = True
            return seconds, 0
        self.used_zone |= zone is self.zone
        offset_s = _get_constant_offset_s(zone, int(seconds // 86_400))
        if offset_s is not None:
            return seconds - offset_s, 0
        first_s, second_s = _get_fold_offsets_s(zone, int(seconds // 900))
        if name.isalpha() and not self.is_name_constant:  # an abbreviation identifies the occurrence
            second = datetime.fromtimestamp(seconds, UTC).replace(tzinfo=zone, fold=1)
            return seconds - (second_s if second.tzname() == name.upper() else first_s), 0
        if is_end_labeled and first_s <= second_s:
            before_s = _get_fold_offsets_s(zone, int((seconds - 1) // 900))
            first_s, second_s = before_s if before_s[0] >= before_s[1] else (first_s, second_s)
        return seconds - first_s, first_s - second_s
