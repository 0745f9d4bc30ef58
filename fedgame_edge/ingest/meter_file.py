"""Reads a meter file for `import`, `convert`, `simulate` and `demo`. An ambiguous file is rejected."""

import hashlib
import itertools
import os
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import Literal

import numpy as np

from fedgame_edge.ingest.ocpp.log_reader import ChargerLog, is_ocpp_line, read_ocpp_log
from fedgame_edge.ingest.tabular.decoding import check_limit, read_lines
from fedgame_edge.ingest.tabular.durations import describe_times
from fedgame_edge.ingest.tabular.headers import UNIT_NAMES, format_names, format_reasons, normalize_text
from fedgame_edge.ingest.tabular.load_columns import format_formula, read_series
from fedgame_edge.ingest.tabular.read_options import MultipleStationsError, ReadOptions, read_or_list_choices
from fedgame_edge.ingest.tabular.sampling_intervals import infer_sampling_pattern
from fedgame_edge.ingest.tabular.schema_inference import infer_schema
from fedgame_edge.ingest.tabular.series_reader import Channel, SeriesSchema
from fedgame_edge.ingest.tabular.session_schema import SessionSchema
from fedgame_edge.ingest.tabular.table_readers import UNSUPPORTED_FORMATS, get_file_format, read_tables
from fedgame_edge.ingest.tabular.time_zones import WallClock
from fedgame_edge.ingest.tabular.unit_inference import LoadTerm, compute_station_spans, group_by_station, infer_units
from fedgame_edge.schema.checkpoints import SamplingPattern
from fedgame_edge.timeseries import resampling
from fedgame_edge.timeseries.calendar import Calendar, find_zone
from fedgame_edge.timeseries.imports import validation
from fedgame_edge.timeseries.load_series import DAY_S, LoadSeries
from fedgame_edge.timeseries.meters.session_detection import convert_export_sessions
from fedgame_edge.timeseries.resampling import MAX_SESSION_S, SLOT_S, Floats, ImportedLoad, Slots, Spans
from fedgame_edge.timeseries.sessions import NO_LIMITS, LimitPeriods, Sessions
from fedgame_edge.util.argument_validation import validate_arguments
from fedgame_edge.util.errors import InputError

FileKind = Literal["series", "sessions", "ocpp"]
DEFAULT_STATION_NAME = "site"  # for a file without station names
STANDARD_INTERVALS_S = (300, 900, 1800, 3600, DAY_S)
EVENT_INTERVAL_S = 900
MAX_FLEET_VALUES = 500_000_000
_KIND_DESCRIPTIONS = {"series": "a time series", "sessions": "charging sessions", "ocpp": "an OCPP log"}
_ONE_PERIOD_NOTE = "one period and no highest power: no flexibility, and peaks are too low if it includes idle time"
_PEAK_CHUNK_SLOTS = 50_000
MAX_STATION_INTERVALS = 50_000_000  # plus 5,000 for each row
_OCPP_DETECTION_LINES = 200


@dataclass(frozen=True)
class MeterFile:
    path: Path
    kind: FileKind
    stations: dict[str, Spans]  # each sorted by start time
    calendar: Calendar
    assumed_utc: bool  # the file has wall-clock times, and no time zone is known
    skipped: Counter[str]
    column_descriptions: list[str] = field(default_factory=list)  # the selected columns and their roles
    wall_clock_zone: str = ""  # the zone applied to times without an offset
    excluded_stations: Sequence[str] = ()  # set by `select_site_stations`
    from_registers: bool = False  # every value of the time series is a register difference
    file_end_s: float = 0  # end of the last session of any station, if some are excluded
    # Each station's plug-in and unplug times. Empty unless the file gives a separate charging period.
    plug_in_periods: dict[str, tuple[Floats, Floats]] = field(default_factory=dict)
    max_powers_kw: dict[str, Floats] = field(default_factory=dict)  # of each session, if the file gives them
    charger_logs: dict[str, ChargerLog] = field(default_factory=dict)  # of an OCPP log

    @property
    def energy_kwh(self) -> float:
        return sum(float(spans.kwh.sum()) for spans in self.stations.values())

    @property
    def interval_s(self) -> int:
        """The longest of `STANDARD_INTERVALS_S` that does not exceed the file's sampling interval."""
        if self.kind != "series":
            return EVENT_INTERVAL_S
        step_s = min(float(np.median(spans.end_s[:9999] - spans.start_s[:9999])) for spans in self.stations.values())
        return max((standard_s for standard_s in STANDARD_INTERVALS_S if standard_s <= 1.05 * step_s), default=SLOT_S)

    def to_load_series(self, station: str, interval_s: int = SLOT_S) -> LoadSeries:
        """Return the load of `station` from its first row to its last."""
        return self._resample_load(station, *self._get_time_range_s([station], interval_s), interval_s)

    def to_fleet_series(self, interval_s: int, names: Sequence[str] = ()) -> dict[str, LoadSeries]:
        """Return the load of `names`, or of all stations, on one grid and over one time range."""
        names = names or list(self.stations)
        start_s, end_s = self._get_time_range_s(names, interval_s)
        if len(names) * (end_s - start_s) // interval_s > MAX_FLEET_VALUES:
            raise InputError(f"the fleet is over the limit of {MAX_FLEET_VALUES:,} values: give a longer --interval")
        return {name: self._resample_load(name, start_s, end_s, interval_s) for name in names}

    def to_fleet_sessions(self) -> dict[str, Sessions]:
        """Return each station's sessions. A time series has none."""
        if self.kind == "sessions":
            periods, powers_kw = self.plug_in_periods.get, self.max_powers_kw.get
            return {
                name: convert_export_sessions(spans, periods(name), powers_kw(name))
                for name, spans in self.stations.items()
            }
        return {name: self.charger_logs[name].sessions for name in self.stations if name in self.charger_logs}

    def to_fleet_limits(self) -> dict[str, LimitPeriods]:
        """Return the periods in which each station was throttled. Only an OCPP log shows any."""
        return {name: self.charger_logs[name].throttled if self.charger_logs else NO_LIMITS for name in self.stations}

    def select_site_stations(self, requested: Sequence[str] = (), all_stations: bool = False) -> "MeterFile":
        """Keep the stations whose sum is the site's load. The file's time zone must be known."""
        if self.assumed_utc:
            raise InputError("the file's times carry no offset: give the site's zone, as in --timezone Europe/London")
        names = list(dict.fromkeys(map(self._resolve_station_name, requested))) or list(self.stations)
        if len(names) > 1 and not (requested or all_stations or self.kind == "ocpp"):
            hint = f"add them up with --all-stations, or {self._format_station_hint()}"
            raise MultipleStationsError(f"the file holds {len(names)} stations: {hint}")
        excluded = [name for name in self.stations if name not in names]
        ends_s = (float(spans.end_s.max()) for spans in self.stations.values())
        file_end_s = max(ends_s) if excluded and self.kind == "sessions" else 0
        stations = {name: self.stations[name] for name in names}
        return replace(self, stations=stations, excluded_stations=excluded, file_end_s=file_end_s)

    def to_imported_load(self) -> ImportedLoad:
        """Return the argument of `Station.import_load`."""
        with self.path.open("rb") as file:
            content_id = hashlib.file_digest(file, "sha256").hexdigest()[:32]
        has_sessions = self.plug_in_periods or self.max_powers_kw or self.charger_logs
        return ImportedLoad(
            list(self.stations.values()),
            are_sessions=self.kind == "sessions",
            stations=["" if name == DEFAULT_STATION_NAME else name for name in self.stations],
            name=self.path.name.encode(errors="replace").decode(),
            content_id=content_id,
            timezone=self.wall_clock_zone,
            skipped=dict(self.skipped),
            excluded_stations=self.excluded_stations,
            is_validated=self.from_registers or self.kind == "ocpp",
            file_end_s=self.file_end_s,
            sessions=list(self.to_fleet_sessions().values()) if has_sessions else (),
            throttled=list(self.to_fleet_limits().values()),
        )

    def format_summary(self) -> list[str]:
        """Return report lines with the columns, stations, time range, totals and skipped rows."""
        interval_s = self.interval_s
        start_s, end_s = self._get_time_range_s(list(self.stations), interval_s)
        first_s = min(spans.start_s[0] for spans in self.stations.values())
        first, last = (datetime.fromtimestamp(time_s, self.calendar.zone) for time_s in (first_s, end_s))
        zone = "as the file has them" if self.assumed_utc else str(self.calendar.zone)
        exported_kwh = -sum(float(spans.kwh.sum(where=spans.kwh < 0)) for spans in self.stations.values())
        net = f" net, after {exported_kwh:,.1f} kWh fed back" if exported_kwh >= 0.05 else ""
        peak_kw, peak_s = self._find_peak(start_s, end_s, interval_s)
        peak_at = datetime.fromtimestamp(peak_s, self.calendar.zone)
        has_one_period = self.kind == "sessions" and not (self.plug_in_periods or self.max_powers_kw)
        return [
            f"Read as {_KIND_DESCRIPTIONS[self.kind]}.",
            *([f"  columns   {'; '.join(self.column_descriptions)}"] if self.column_descriptions else []),
            f"  stations  {len(self.stations):,}: {format_names(list(self.stations))}",
            f"  span      {first:%Y-%m-%d %H:%M} to {last:%Y-%m-%d %H:%M} ({zone})",
            f"  energy    {self.energy_kwh:,.1f} kWh{net}",
            f"  peak      {peak_kw:,.1f} kW in all, over {interval_s // 60} min from {peak_at:%Y-%m-%d %H:%M}",
            *([f"  note      {_ONE_PERIOD_NOTE}"] if has_one_period else []),
            *(f"  skipped {count:,}: {reason}" for reason, count in self.skipped.most_common()),
        ]

    def _find_peak(self, start_s: int, end_s: int, interval_s: int) -> tuple[float, int]:
        """Return the peak of the summed load in kW, and its time. Chunks bound the memory use."""
        peak = (-np.inf, start_s)
        for first_s in range(start_s, end_s, _PEAK_CHUNK_SLOTS * interval_s):
            last_s = min(end_s, first_s + _PEAK_CHUNK_SLOTS * interval_s)
            bounds_s = [first_s - MAX_SESSION_S, last_s]
            nearby = (each.select_rows(slice(*each.start_s.searchsorted(bounds_s))) for each in self.stations.values())
            kwh = sum(Slots.from_spans(spans, first_s, last_s, interval_s).kwh for spans in nearby)
            slot = int(np.argmax(kwh))
            peak = max(peak, (float(np.max(kwh)) * 3600 / interval_s, first_s + slot * interval_s))
        return peak

    def _resolve_station_name(self, requested: str) -> str:
        matches = [name for name in self.stations if name.casefold() == normalize_text(requested).casefold()]
        if requested not in self.stations and len(matches) != 1:
            raise InputError(f"the file has no station {requested!r}: {self._format_station_hint()}")
        return requested if requested in self.stations else matches[0]

    def _format_station_hint(self) -> str:
        return f"pick one with --station, from {format_names(list(self.stations))}"

    def _get_time_range_s(self, names: Sequence[str], interval_s: int) -> tuple[int, int]:
        first_s = min(self.stations[name].start_s.min() for name in names)
        last_s = max(self.file_end_s, *(self.stations[name].end_s.max() for name in names))
        return self.calendar.floor_time(first_s, interval_s), int(np.ceil(last_s))

    def _resample_load(self, name: str, start_s: int, end_s: int, interval_s: int) -> LoadSeries:
        spans = self.stations[name]
        if self.kind == "sessions":  # before its first session, a station may not have existed
            spans = resampling.add_idle_span(spans, spans.start_s.min(), end_s)
        slots = Slots.from_spans(spans, start_s, end_s, interval_s)
        return (slots if self.kind == "series" else slots.fill_partial_slots()).to_series()


def read_meter_file(path: Path, options: ReadOptions) -> MeterFile:
    """Raises InputError, or AmbiguousError with the choices, each of which has been read successfully."""
    read = partial(_parse_meter_file, path)
    return read_or_list_choices(read, options, lambda result: f"{result.energy_kwh:,.1f} kWh", f"{path}: ")


@validate_arguments
def read_load(
    path: str | os.PathLike[str], *, timezone: str | None = None, unit: str | None = None, station: str | None = None
) -> ImportedLoad:
    """Read one station's load from a meter file, for `Station.import_load`."""
    options = ReadOptions(timezone, unit, one_site=True, stations=[station] if station else [])
    return read_meter_file(Path(path), options).to_imported_load()


@np.errstate(all="ignore")  # overflowing values such as 1e308 are skipped later
def _parse_meter_file(path: Path, options: ReadOptions) -> MeterFile:
    zone = find_zone(options.timezone) if options.timezone else None
    file = MeterFile(path, "ocpp", {}, Calendar(zone or UTC), False, Counter())
    is_table = get_file_format(path) in ("xlsx", "xlsm", "json", "csv", *UNSUPPORTED_FORMATS)
    if not is_table and any(map(is_ocpp_line, itertools.islice(read_lines(path), _OCPP_DETECTION_LINES))):
        clock = WallClock(zone)
        file.charger_logs.update(read_ocpp_log(read_lines(path), file.skipped, clock))
        file.stations.update({name: log.load for name, log in file.charger_logs.items()})
    else:
        schema = infer_schema(read_tables(path), options)
        clock = schema.parser.clock
        file = _read_sessions(schema, file) if isinstance(schema, SessionSchema) else _read_series(schema, file)
        file.skipped.update(schema.sheet.count_skipped_items())

    stations = {name or DEFAULT_STATION_NAME: spans for name, spans in file.stations.items() if len(spans.kwh)}
    if not stations:
        raise InputError(f"it holds no usable load{format_reasons(file.skipped)}")
    span_s = max(each.end_s.max() for each in stations.values()) - min(each.start_s[0] for each in stations.values())
    row_count = sum(len(spans.kwh) for spans in stations.values())
    unit = f"station intervals for {row_count:,} rows: split it by year"
    check_limit(int(len(stations) * span_s / 900), MAX_STATION_INTERVALS + 5000 * row_count, unit)
    file = replace(file, stations=stations, skipped=+file.skipped, assumed_utc=clock.assumed_utc)
    file = replace(file, wall_clock_zone=str(zone) if clock.used_zone else "")
    return file.select_site_stations(options.stations, options.all_stations) if options.one_site else file


def _read_sessions(schema: SessionSchema, file: MeterFile) -> MeterFile:
    skipped = file.skipped
    sessions = dict(schema.read_sessions(schema.sheet.iterate_rows(), skipped, lenient=False))
    outliers_s = _find_outlier_times_s([each.spans.start_s for each in sessions.values()], skipped)
    stations, periods = {}, {}
    for name, (spans, period, max_power_kw) in sessions.items():
        kept = ~np.isin(spans.start_s, outliers_s) if len(outliers_s) else slice(None)
        stations[name] = spans.select_rows(kept)
        if max_power_kw is not None:
            file.max_powers_kw[name or DEFAULT_STATION_NAME] = max_power_kw[kept]
        if period:
            periods[name or DEFAULT_STATION_NAME] = period[0][kept], period[1][kept]
    timing = schema.time_schema
    role = "the end" if timing.is_end_labeled else "the start"
    columns = describe_times(schema.parser, timing.time, role, schema.durations)
    if timing.plug_in:
        columns.append(f"{timing.plug_in.reference!r} is the plug-in")
    if schema.plug_in_durations and timing.ends[-1:] != schema.durations.sources[:1]:
        columns += [f"{end.reference!r} is the unplugging" for end in timing.ends[-1:]]
    columns.append(f"{format_formula(schema.energy.columns)!r} is in {UNIT_NAMES[schema.energy.unit]}")
    if schema.max_power:
        columns.append(f"{schema.max_power.columns[0][1].reference!r} is the highest power")
    if schema.station:
        columns.append(f"{schema.station.reference!r} names the station")
    return replace(file, kind="sessions", stations=stations, column_descriptions=columns, plug_in_periods=periods)


def _read_series(schema: SeriesSchema, file: MeterFile) -> MeterFile:
    skipped = file.skipped
    candidates = [] if schema.labels else [Channel(column) for column in schema.values]
    schema, traces, terms = read_series(schema, skipped)
    row_times_s = {(trace.station, trace.channel.label): trace.time_s for trace in traces}
    outliers_s = _find_outlier_times_s(list(row_times_s.values()), skipped)
    if len(outliers_s):
        traces = [trace.select_rows(~np.isin(trace.time_s, outliers_s)) for trace in traces]
        traces = [trace for trace in traces if len(trace.time_s)]
    terms = infer_units(terms, traces, schema)
    used = {term.channel for term in terms}
    unused = [each.key for each in dict.fromkeys([*candidates, *(one.channel for one in traces)]) if each not in used]
    skipped["no value"] += sum(int(np.isnan(trace.value).sum()) for trace in traces if trace.channel in used)
    pending = group_by_station(traces, terms)
    del traces, row_times_s
    stations, sampling = {}, SamplingPattern()
    for name in list(pending):
        parts = pending.pop(name)
        if all(len(part.trace.time_s) < 2 and part.trace.duration_s is None for part in parts):
            skipped["a station's only row, of unknown length"] += 1
            continue
        sampling = infer_sampling_pattern([part.trace for part in parts], schema)
        stations[name] = compute_station_spans(parts, sampling, skipped)
    columns = _describe_series(schema, terms, sampling) + [f"not used: {format_names(unused)}"] * bool(unused)
    from_registers = all(term.is_register for term in terms)
    return replace(file, kind="series", stations=stations, column_descriptions=columns, from_registers=from_registers)


def _find_outlier_times_s(times_s: list[Floats], skipped: Counter[str]) -> Floats:
    """Return the outliers among each station's sorted times, and count them in `skipped`."""
    future_s, far_s = validation.find_timestamp_outliers_s(times_s, time.time())
    skipped["dated in the future"] += len(future_s)
    skipped["dated far from all the others"] += len(far_s)
    return np.concatenate([far_s, future_s])


def _describe_series(schema: SeriesSchema, terms: list[LoadTerm], sampling: SamplingPattern) -> list[str]:
    role = f"the {'end' if sampling.is_end_labeled else 'start'} of each interval"
    if sampling.on_change:
        role = "the time of each change"
    if all(term.is_register for term in terms):
        role = "the time of each reading"
    columns = describe_times(schema.parser, schema.time, "the start" if schema.durations else role, schema.durations)
    names_by_quantity: dict[str, list[str]] = {}
    for term in terms:
        names_by_quantity.setdefault(term.describe_quantity(), []).append(term.channel.key)
    for quantity, names in names_by_quantity.items():
        columns.append(f"{format_names(names)} {'is' if len(names) == 1 else 'are'} {quantity}")
    return columns + [f"{column.reference!r} names the station" for column in schema.stations]
