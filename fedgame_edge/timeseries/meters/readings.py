"""Converts one meter's readings, of any mix of kinds, to spans of energy. Import is positive.

The register gives the total energy. Power samples or interval energies give its profile, and replace the register where
it is missing or they contradict it. A charger's idle status fills the remaining time with zero. Import and export are
computed separately, because each may have its own register.
"""

import math
import zlib
from collections.abc import Mapping, Sequence
from enum import IntEnum
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fedgame_edge.timeseries import outlier_detection, resampling
from fedgame_edge.timeseries.meters import registers
from fedgame_edge.timeseries.outlier_detection import FAST_CHARGER_KW, MeterRange
from fedgame_edge.timeseries.resampling import Floats, Spans, interpolate_energy_kwh
from fedgame_edge.util.errors import InputError

_STALE_REGISTER_KWH = 0.2  # a constant register is stale once power samples show this much energy
_MIN_REGISTER_FRACTION = 0.1  # of the energy that power samples show
_LIKELY_WATTS_KW = 1000  # no car charges below 1,000 W, so a larger value may be in W instead of kW
_NO_READINGS = np.zeros((2, 0))
_NO_SPANS = Spans(*np.zeros((3, 0)))


class ReadingKind(IntEnum):
    POWER_KW = 0  # import minus export
    REGISTER_KWH = 1
    INTERVAL_KWH = 2  # the energy since the previous reading
    SESSION_START = 3  # its value is unused
    IDLE = 4  # its value is the duration in seconds, unless another reading arrives
    EXPORT_REGISTER_KWH = 5
    EXPORT_INTERVAL_KWH = 6
    CLOCK_ERROR_S = 7  # the meter's clock was ahead by this much
    GAP = 8  # ends the validity of the previous power sample; its value is unused
    # Negative kinds are events, which are no measurement of load. A state holds until the next one of its kind.
    PLUG_STATE = -3
    CHARGE_STATE = -4
    THROTTLED = -5  # 1 while a load manager holds charging back, and otherwise 0
    LIMIT_KW = -6  # on the site's load
    PROFILE_KW = -7  # the limit of a connector's charging profiles
    PROFILE_A = -8
    OFFERED_KW = -9  # what a connector offers to the car
    OFFERED_A = -10
    # The fields of a whole session, each at its plug-in time. SESSION_KWH arrives last, and completes it.
    SESSION_UNPLUGGED_S = -11
    SESSION_CHARGING_END_S = -12
    SESSION_MAX_KW = -13
    SESSION_CONNECTOR = -14
    SESSION_KWH = -15


class PlugState(IntEnum):
    UNPLUGGED = 0
    PLUGGED_IN = 1  # starts a session
    CONNECTED = 2  # starts a session only if none is open


class ChargeState(IntEnum):
    OTHER = 0
    SUSPENDED_BY_CAR = 1
    SUSPENDED_BY_CHARGER = 2


STATE_KINDS = (ReadingKind.SESSION_START, ReadingKind.IDLE, ReadingKind.GAP)
EVENT_STATE_KINDS = tuple(kind for kind in ReadingKind if ReadingKind.OFFERED_A <= kind < 0)
LIMIT_KINDS = tuple(kind for kind in EVENT_STATE_KINDS if kind <= ReadingKind.LIMIT_KW)
SESSION_FIELD_KINDS = tuple(kind for kind in ReadingKind if kind < ReadingKind.OFFERED_A)
NO_LIMIT = resampling.MAX_KW  # the value of a limit that has been lifted


class Reading(NamedTuple):
    meter: str  # its name within its source
    kind: ReadingKind
    time_s: float
    value: float
    received_s: float | None = None  # the arrival time, for a live message that has its own timestamp


class SourceTag(NamedTuple):
    """Identifies the source of readings. Readings with new `options` supersede the source's earlier readings."""

    id: str  # stable across file renames and option changes; contains no password
    label: str
    options: str = ""  # those that change how values are read
    limit_kw: float = 0  # declared for each of its meters; 0 if none


SDK_SOURCE = SourceTag("sdk", "")
OCPP_SOURCE = SourceTag("ocpp", "charger")
SESSION_SOURCE = SourceTag("sdk sessions", "recorded sessions")  # its load applies only where no other is known
LIMIT_SOURCE = SourceTag("sdk limit", "recorded limit")

ReadingsByKind = Mapping[ReadingKind, Floats]  # [2, n] of sorted times and values, for each kind that the meter has


class MeterEnergy(NamedTuple):
    spans: Spans
    rejected_s: Floats  # the times of rejected readings
    rejected_kw: Floats  # the power of each rejected reading, or NaN
    meter_range: MeterRange  # updated with the evidence of these readings


def create_limit_reading(meter: str, time_s: float, limit_kw: float | None) -> Reading:
    if limit_kw is not None and not limit_kw >= 0:
        raise InputError(f"`limit_kw` must be at least 0, got {limit_kw}")
    return Reading(meter, ReadingKind.LIMIT_KW, time_s, NO_LIMIT if limit_kw is None else min(limit_kw, NO_LIMIT))


def create_session_readings(
    plugged_in_s: float,
    unplugged_s: float | None,
    charging_end_s: float | None,
    energy_kwh: float,
    max_power_kw: float | None,
    connector: str,
    now_s: float,
) -> list[Reading]:
    """Validate a whole session, and return its readings. `unplugged_s` is None while it is open."""
    times_s = [time_s for time_s in (plugged_in_s, charging_end_s, unplugged_s) if time_s is not None]
    if times_s != sorted(times_s):
        raise InputError("`plugged_in_at`, `charging_ended_at` and `unplugged_at` must be in that order")
    if times_s[-1] - plugged_in_s > resampling.MAX_SESSION_S:
        raise InputError(f"a session must end within {resampling.MAX_SESSION_S // 86_400} days of `plugged_in_at`")
    if times_s[-1] > now_s + 3600:
        raise InputError("a session's times must not be in the future: pass `unplugged_at=None` while it is open")
    if not 0 <= energy_kwh <= registers.MAX_SESSION_KWH:
        raise InputError(f"`energy_kwh` must be from 0 to {registers.MAX_SESSION_KWH}, got {energy_kwh}")
    if max_power_kw is not None and not 0 <= max_power_kw <= outlier_detection.MAX_CHARGER_KW:
        raise InputError(f"`max_power_kw` must be from 0 to {outlier_detection.MAX_CHARGER_KW}, got {max_power_kw}")
    # The margin allows for a `max_power_kw` that was sampled rarely.
    max_kwh = 1 + 2 * (max_power_kw or math.inf) * ((unplugged_s or now_s + 3600) - plugged_in_s + 1) / 3600
    if energy_kwh > max_kwh:
        raise InputError(
            f"`energy_kwh` is {energy_kwh}, but the stay is too short for it at `max_power_kw` {max_power_kw}"
        )
    connector_number = zlib.crc32(connector.encode(errors="replace")) + 1 if connector else 0
    values = unplugged_s, charging_end_s, max_power_kw or None, connector_number, energy_kwh
    return list_session_fields("", plugged_in_s, values)


def list_session_fields(meter: str, plugged_in_s: float, values: Sequence[float | None]) -> list[Reading]:
    """`values` has one item for each of SESSION_FIELD_KINDS. None or NaN is unknown."""
    fields = zip(SESSION_FIELD_KINDS, values, strict=True)
    return [
        Reading(meter, kind, plugged_in_s, value)
        for kind, value in fields
        if value is not None and not math.isnan(value)
    ]


def compute_meter_spans(readings: ReadingsByKind) -> Spans:
    return compute_meter_energy(readings, MeterRange()).spans


def compute_meter_energy(readings: ReadingsByKind, meter_range: MeterRange, evidence_from_s: float = 0) -> MeterEnergy:
    """Readings before `evidence_from_s` are only context, and confirm no peak."""
    for _ in range(outlier_detection.MAX_PASSES):
        result = _EnergyCalculator(readings, meter_range, evidence_from_s).compute_energy()
        if not len(result.rejected_s) or result.meter_range.peak_kw <= meter_range.peak_kw:
            break
        meter_range = result.meter_range
    return result


class _EnergyCalculator:
    def __init__(self, readings: ReadingsByKind, meter_range: MeterRange, evidence_from_s: float) -> None:
        self._readings = readings
        self._evidence_from_s = evidence_from_s
        self._starts_s = self._get_readings(ReadingKind.SESSION_START)[0]
        self._idle = self._get_readings(ReadingKind.IDLE)
        self._is_charger = bool(self._starts_s.size or self._idle.size)
        if self._is_charger and not meter_range.limit_kw:
            meter_range = meter_range._replace(limit_kw=FAST_CHARGER_KW)
        self._meter_range = meter_range
        self._rejected = [_NO_READINGS]

    def compute_energy(self) -> MeterEnergy:
        idle = self._compute_idle_spans()
        power, confirmed_power = self._compute_power_spans()
        intervals = self._subtract_export(*self._compute_interval_spans())
        net = _overlay_spans(idle, _overlay_spans(power, intervals))
        import_kind, export_kind = ReadingKind.REGISTER_KWH, ReadingKind.EXPORT_REGISTER_KWH
        if self._get_readings(import_kind).size or self._get_readings(export_kind).size:
            confirmed = _overlay_spans(confirmed_power, intervals)
            imported = self._apply_register(import_kind, _select_direction(net, 1), _select_direction(confirmed, 1))
            exported = self._apply_register(export_kind, _select_direction(net, -1), _select_direction(confirmed, -1))
            net = self._subtract_export(imported, exported)
        rejected_s, rejected_kw = np.concatenate(self._rejected, 1)
        return MeterEnergy(net, rejected_s, rejected_kw, self._meter_range)

    def _get_readings(self, kind: ReadingKind) -> Floats:
        return self._readings.get(kind, _NO_READINGS)

    def _validate_power(self, time_s: Floats, power_kw: Floats) -> NDArray[np.bool_]:
        self._meter_range = outlier_detection.add_readings(self._meter_range, time_s, power_kw)
        accepted = outlier_detection.compute_plausible_mask(power_kw, self._meter_range)
        self._rejected.append(np.stack([time_s[~accepted], power_kw[~accepted]]))
        return accepted

    def _compute_power_spans(self) -> tuple[Spans, Spans]:
        """Return the spans with each sample held until the next, and with only the power that the next confirms."""
        time_s, power_kw = self._get_readings(ReadingKind.POWER_KW)
        if not len(time_s):
            return _NO_SPANS, _NO_SPANS
        step_s = min(float(np.median(np.diff(time_s))), 3600) if len(time_s) > 1 else 60
        may_be_watts = np.count_nonzero(np.abs(power_kw) > max(_LIKELY_WATTS_KW, self._meter_range.limit_kw)) > 1
        accepted = self._validate_power(time_s, power_kw)
        time_s = time_s[accepted]
        power_kw = power_kw[accepted]
        end_s = time_s + resampling.compute_hold_durations_s(time_s, step_s)
        for cuts_s in (self._idle[0], self._get_readings(ReadingKind.GAP)[0]):
            end_s = np.minimum(end_s, np.append(cuts_s, np.inf)[np.searchsorted(cuts_s, time_s)])
        start_s = self._extend_to_session_start(time_s, end_s, step_s)
        hours = (end_s - start_s) / 3600

        next_kw = np.where(end_s == np.append(time_s[1:], np.inf), np.append(power_kw[1:], 0), 0)
        confirmed_kw = np.clip(next_kw, np.minimum(power_kw, 0), np.maximum(power_kw, 0))
        confirmed_spans = _NO_SPANS if may_be_watts else Spans(start_s, end_s, confirmed_kw * hours)
        return Spans(start_s, end_s, power_kw * hours), confirmed_spans

    def _extend_to_session_start(self, time_s: Floats, end_s: Floats, step_s: float) -> Floats:
        """Return the spans' starts. A session's first sample comes one step after its start, and covers that step."""
        session_start_s = _find_previous_s(self._starts_s, time_s)
        is_first = session_start_s >= np.append(-np.inf, end_s)[:-1]
        is_first &= session_start_s > _find_previous_s(self._idle[0], time_s)
        return np.where(is_first & (time_s - session_start_s <= 1.5 * step_s), session_start_s, time_s)

    def _compute_interval_spans(self) -> list[Spans]:
        """Return the import spans and the export spans."""
        directions = []
        for kind in (ReadingKind.INTERVAL_KWH, ReadingKind.EXPORT_INTERVAL_KWH):
            end_s, kwh = self._get_readings(kind)
            if not len(end_s):
                directions.append(_NO_SPANS)
                continue
            boundaries_s = np.sort(np.concatenate([[-np.inf], end_s, self._starts_s]))
            start_s = boundaries_s[np.searchsorted(boundaries_s, end_s) - 1]
            if len(end_s) > 1:  # after a gap, a reading still covers only the median interval
                step_s = np.median(np.diff(end_s))
                start_s = np.where(end_s - start_s > 1.5 * step_s, end_s - step_s, start_s)
            power_kw = kwh / np.maximum(end_s - start_s, 60) * 3600
            matches_sentinel = outlier_detection.is_sentinel(kwh)
            known = np.isfinite(start_s) & self._validate_power(end_s, np.where(matches_sentinel, kwh, power_kw))
            directions.append(Spans(start_s[known], end_s[known], kwh[known]))
        return directions

    def _compute_idle_spans(self) -> Spans:
        time_s, duration_s = self._idle
        if not len(time_s):
            return _NO_SPANS
        breaks_s = np.sort(np.concatenate([time_s, self._starts_s, [np.inf]]))
        end_s = np.minimum(time_s + duration_s, breaks_s[np.searchsorted(breaks_s, time_s, "right")])
        return Spans(time_s, end_s, np.zeros(len(time_s)))

    def _apply_register(self, kind: ReadingKind, profile: Spans, confirmed: Spans) -> Spans:
        """Distribute a register's energy in proportion to `profile`. Use `profile` where `confirmed` contradicts it."""
        time_s, kwh = self._get_readings(kind)
        if not len(time_s):
            return profile if kind == ReadingKind.REGISTER_KWH or profile.kwh.any() else _NO_SPANS
        is_current = ~_find_stale_readings(time_s, kwh, confirmed) | np.isin(time_s, self._starts_s)
        starts_s = self._starts_s if self._is_charger else None
        spans, rejected_s, self._meter_range = registers.compute_register_energy(
            time_s[is_current], kwh[is_current], self._meter_range, starts_s, self._evidence_from_s
        )
        if len(rejected_s):
            self._rejected.append(np.stack([rejected_s, np.full(len(rejected_s), np.nan)]))
        if len(profile.kwh) and len(rejected_s):  # power samples are more accurate than interpolation
            spans = spans.select_rows(~np.isin(spans.end_s, rejected_s))
        spans = spans.select_rows(~_find_contradicted_spans(spans, confirmed))
        return _overlay_spans(profile, spans, use_lower_profile=True)

    @staticmethod
    def _subtract_export(imported: Spans, exported: Spans) -> Spans:
        if not len(exported.kwh):
            return imported
        if not len(imported.kwh):
            return exported._replace(kwh=-exported.kwh)
        edges_s = _merge_edges_s(imported, exported)
        imports = _split_spans(imported, edges_s)
        exports = _split_spans(exported, edges_s)
        return Spans(edges_s[:-1], edges_s[1:], imports.kwh - exports.kwh).select_rows(imports.inside | exports.inside)


def _find_stale_readings(time_s: Floats, register_kwh: Floats, profile: Spans) -> NDArray[np.bool_]:
    """Return which readings of a register stay constant although `profile` shows load."""
    if not profile.kwh.any():
        return np.zeros(len(time_s), bool)
    cumulative_kwh = interpolate_energy_kwh(time_s, profile)
    has_changed = np.append(True, np.diff(register_kwh) != 0)
    run_index = np.cumsum(has_changed) - 1
    since_change_kwh = cumulative_kwh - cumulative_kwh[has_changed][run_index]
    run_total_kwh = since_change_kwh[np.append(has_changed[1:], True)][run_index]
    return np.asarray((since_change_kwh > 1e-6) & (run_total_kwh > _STALE_REGISTER_KWH))


def _find_contradicted_spans(measured: Spans, confirmed: Spans) -> NDArray[np.bool_]:
    """Return the spans in which a register shows almost none of `confirmed`: it has failed, or labels kWh as Wh."""
    if not confirmed.kwh.any() or not len(measured.kwh):
        return np.zeros(len(measured.kwh), bool)
    start_kwh, end_kwh = (interpolate_energy_kwh(time_s, confirmed) for time_s in (measured.start_s, measured.end_s))
    expected_kwh = end_kwh - start_kwh
    is_too_low = (expected_kwh > 1e-6) & (measured.kwh < _MIN_REGISTER_FRACTION * expected_kwh)
    # A low-resolution register is also too low between two increments, but only by a small amount.
    run = np.cumsum(~is_too_low)
    missing_kwh = np.bincount(run, expected_kwh * is_too_low)[run]
    return np.asarray(is_too_low & (missing_kwh > _STALE_REGISTER_KWH))


def _select_direction(net: Spans, sign: int) -> Spans:
    return net._replace(kwh=np.maximum(sign * net.kwh, 0))


def _find_previous_s(boundaries_s: Floats, time_s: Floats) -> Floats:
    return np.asarray(np.append(-np.inf, boundaries_s)[np.searchsorted(boundaries_s, time_s, "right")])


class _Segments(NamedTuple):
    """For each interval between consecutive edges: the span that contains it, if any, and its part of the energy."""

    span: NDArray[np.intp]
    inside: NDArray[np.bool_]
    kwh: Floats


def _merge_edges_s(first: Spans, second: Spans) -> Floats:
    return np.unique(np.concatenate([first.start_s, first.end_s, second.start_s, second.end_s]))


def _split_spans(spans: Spans, edges_s: Floats) -> _Segments:
    start_s = edges_s[:-1]
    span = np.maximum(np.searchsorted(spans.start_s, start_s, "right") - 1, 0)
    inside = (spans.start_s[span] <= start_s) & (start_s < spans.end_s[span])
    kwh_per_s = spans.kwh / np.maximum(spans.end_s - spans.start_s, 1e-3)
    return _Segments(span, inside, inside * np.diff(edges_s) * kwh_per_s[span])


def _overlay_spans(lower: Spans, upper: Spans, use_lower_profile: bool = False) -> Spans:
    """Return `upper` over `lower`. `use_lower_profile` distributes each upper span in proportion to `lower`."""
    if not len(lower.kwh) or not len(upper.kwh):
        return lower if len(lower.kwh) else upper
    edges_s = _merge_edges_s(lower, upper)
    lower_segments = _split_spans(lower, edges_s)
    upper_segments = _split_spans(upper, edges_s)
    upper_kwh = upper_segments.kwh
    if use_lower_profile:
        weight = np.where(lower_segments.inside, lower_segments.kwh, upper_segments.kwh) * upper_segments.inside
        total = np.bincount(upper_segments.span, weight, len(upper.kwh))[upper_segments.span]
        weighted_kwh = upper.kwh[upper_segments.span] * weight / np.maximum(total, 1e-300)
        upper_kwh = np.where(total > 0, weighted_kwh, upper_segments.kwh)
    kwh = np.where(upper_segments.inside, upper_kwh, lower_segments.kwh)
    return Spans(edges_s[:-1], edges_s[1:], kwh).select_rows(lower_segments.inside | upper_segments.inside)
