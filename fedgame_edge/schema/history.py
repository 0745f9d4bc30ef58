"""The entries of a station's load history (meters, their total, imports and erasures), and its sources' errors.

Each entry can be dropped. Ids increase, so the entry with the higher id is the later one.
"""

from fedgame_edge.util.serialization import keyed_field, serializable

MAIN_METER_SUFFIX = "/0"  # "A/0" measures the sum of "A/1", "A/2" and so on
MIGRATED_SOURCE = ""  # the source of a meter from a release that stored no sources, until the meter reports again


@serializable("clock_step")
class ClockStep:
    """A backward step of the gateway's clock. The new time is assumed correct, until an equal forward step follows."""

    at_s: float = keyed_field("at_s")  # by the clock after the step
    length_s: float = keyed_field("length_s")
    # the new time of the first reading that was moved back; None if none was
    first_reading_s: float | None = keyed_field("first_reading_s")


@serializable("entry", kw_only=True)
class Entry:
    id: int = keyed_field("id")
    dropped: bool = keyed_field("dropped", default=False)
    start_s: float = keyed_field("start_s", default=0)
    end_s: float = keyed_field("end_s", default=0)
    skipped: dict[str, int] = keyed_field("skipped", default_factory=dict)  # rows or readings, by reason


@serializable("erasure", kw_only=True)
class Erasure(Entry):
    """Clears the live load in its span, and the load that was imported before the erasure."""


@serializable("total_entry", kw_only=True)
class TotalEntry(Entry):
    """The sum of the live meters, for the days whose per-meter load was deleted to save space."""


@serializable("meter_entry", kw_only=True)
class MeterEntry(Entry):
    """One meter, as read with one set of options. Its span is from its first reading to its last."""

    source: str = keyed_field("source")
    name: str = keyed_field("name")
    source_label: str = keyed_field("source_label", default="")
    options: str = keyed_field("options", default="")
    revision: int = keyed_field("edition", default=0)  # incremented whenever the source's options change
    limit_kw: float = keyed_field("limit_kw", default=0)
    peak_kw: float = keyed_field("peak_kw", default=0)
    step_s: float = keyed_field("step_s", default=0)  # the median time between its readings
    kinds: list[int] = keyed_field("kinds", default_factory=list)
    retired: bool = keyed_field("retired", default=False)  # no further readings are expected
    # earlier readings were deleted; only their slots remain
    readings_from_s: float = keyed_field("readings_from_s", default=0)
    # before this time, gaps follow the rules of storage format 1
    migrated_until_s: float = keyed_field("migrated_until_s", default=0)
    clock_error_s: float = keyed_field("clock_error_s", default=0)
    clock_wrong_at_s: float = keyed_field("clock_wrong_at_s", default=0)
    # the time of the last reading counted in `skipped`
    last_skipped_s: float = keyed_field("last_skipped_s", default=0)
    # another source that now reads this meter's load, together with other meters'
    successor: str = keyed_field("successor", default="")
    # the first entry id of `successor` that does so
    succeeded_from_id: int = keyed_field("succeeded_from_id", default=0)
    # the two rows of `MeterRange.unconfirmed`
    unconfirmed: list[list[float]] = keyed_field("unconfirmed", default_factory=list)
    # of the reading that arrived last. Unlike `end_s`, a misdated reading does not persist
    last_reading_s: float = keyed_field("last_reading_s", default=0)
    # of the last check of the gateway's clock that was applied
    clock_check_id: float = keyed_field("clock_check_id", default=0)
    # the last backward step of the gateway's clock, while it may be reversed
    clock_step: ClockStep | None = keyed_field("clock_step", default=None)

    def is_superseded_by(self, other: "MeterEntry") -> bool:
        if other.source == self.source:
            return other.revision > self.revision
        return bool(self.successor) and other.source == self.successor and other.id >= self.succeeded_from_id

    @property
    def key(self) -> tuple[str, str]:
        return self.source, self.name

    @property
    def label(self) -> str:
        return f"{self.source_label} {self.name}".strip()

    @property
    def main_meter(self) -> tuple[str, str] | None:
        """The `key` of the meter that would measure all connectors of this connector's charger."""
        charger, slash, _ = self.name.rpartition("/")
        is_connector = slash and not self.name.endswith(MAIN_METER_SUFFIX)
        return (self.source, charger + MAIN_METER_SUFFIX) if is_connector else None


@serializable("import_entry", kw_only=True)
class ImportEntry(Entry):
    name: str = keyed_field("name", default="")
    content_id: str = keyed_field("content_id", default="")
    digest: bytes = keyed_field("digest", default=b"")  # of the load that was read
    are_sessions: bool = keyed_field("are_sessions", default=False)
    stations: list[str] = keyed_field("stations", default_factory=list)  # one for each part; "" if the file names none
    excluded_stations: list[str] = keyed_field("left_out", default_factory=list)
    kwh: float = keyed_field("kwh", default=0)
    last_start_s: float = keyed_field("last_start_s", default=0)  # the latest start time of a row
    # Start and end times. For a series, the span of each part. For sessions, where idle time is known to be zero.
    spans_s: list[list[float]] = keyed_field("spans_s", default_factory=list)
    busy_s: list[list[float]] = keyed_field("busy_s", default_factory=list)  # spans with at least weekly sessions
    timezone: str = keyed_field("timezone", default="")  # in which its times were read
    # the site's time zone, if the user gave one with the import
    site_timezone: str = keyed_field("site_timezone", default="")
    sets_site_timezone: bool = keyed_field("gave_timezone", default=False)  # the station adopted `site_timezone`
    # Pairs of an earlier series' id and a part index, for each part that this import repeats in another time zone.
    rezoned_parts: list[list[int]] = keyed_field("rezoned_parts", default_factory=list)

    def find_replaced_parts(self, imports: list["ImportEntry"]) -> set[int]:
        """Return the indices of the parts that `imports` replace. A reimport replaces all stations that it includes."""
        replaced: set[int] = set()
        for later in imports:
            if not later.dropped:
                replaced.update(part for entry_id, part in later.rezoned_parts if entry_id == self.id)
            if self.content_id and later.content_id == self.content_id and later.id > self.id and not later.dropped:
                excluded = set(later.excluded_stations)
                replaced |= {part for part, station in enumerate(self.stations) if station not in excluded}
        return replaced

    def is_in_use(self, imports: list["ImportEntry"]) -> bool:
        return not self.dropped and len(self.find_replaced_parts(imports)) < len(self.stations)


@serializable("problem")
class SourceProblem:
    label: str = keyed_field("label")
    cause: str = keyed_field("cause")
    remedy: str = keyed_field("remedy")
    until_s: float = keyed_field("until_s", default=0)  # 0 if it lasts until the source is read again


@serializable("problems")
class SourceProblems:
    by_source: dict[str, SourceProblem] = keyed_field("by_source", default_factory=dict)
