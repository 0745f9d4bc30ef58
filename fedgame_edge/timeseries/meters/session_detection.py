"""Derives sessions and throttled periods from a connector's states and its load.

The states give the times. The energy and the power come from the load, and so follow its rules for faulty readings.
"""

from collections.abc import Mapping

import numpy as np

from fedgame_edge.timeseries.load_series import WEEK_S
from fedgame_edge.timeseries.meters.readings import NO_LIMIT, ChargeState, PlugState, ReadingKind
from fedgame_edge.timeseries.outlier_detection import MAX_CHARGER_KW, Mask
from fedgame_edge.timeseries.resampling import SLOT_S, Floats, Spans, interpolate_energy_kwh
from fedgame_edge.timeseries.sessions import NO_LIMITS, NO_SESSIONS, LimitPeriods, Sessions
from fedgame_edge.timeseries.slot_series import FULL_COVERAGE, SlotSeries, find_runs

States = Mapping[ReadingKind, Floats]  # [2, n] of sorted times and values. Each value holds until the next
MAX_OPEN_S = WEEK_S  # after this, an open session is assumed to have ended at an unknown time
_NO_STATES = np.zeros((2, 0))
_STANDBY_KW = 0.1
_MAX_SAMPLE_STEP_S = 1800  # with longer steps, the load does not show when a car charged
_MIN_SUSPENSION_S = 60  # chargers report a shorter one while they close or open the contactor
_LIMIT_TOLERANCE = 0.12
# If a car charged for less of the time from plug-in to its end of charging, only its power describes the session.
_MIN_CHARGING_SHARE = 0.8
_KW_PER_AMPERE = 0.23  # on one phase
# For each kind of limit on a connector: the factors that may convert it to kW, and whether it is always reported.
_CONNECTOR_LIMITS = {
    ReadingKind.PROFILE_KW: ((1,), False),
    ReadingKind.PROFILE_A: ((_KW_PER_AMPERE, 3 * _KW_PER_AMPERE), False),
    ReadingKind.OFFERED_KW: ((1,), True),
    ReadingKind.OFFERED_A: ((_KW_PER_AMPERE, 3 * _KW_PER_AMPERE), True),
}


def concatenate_sessions(parts: list[Sessions]) -> Sessions:
    return Sessions(*map(np.concatenate, zip(NO_SESSIONS, *parts, strict=True)))


def concatenate_limits(parts: list[LimitPeriods]) -> LimitPeriods:
    return LimitPeriods(*map(np.concatenate, zip(NO_LIMITS, *parts, strict=True)))


def convert_export_sessions(
    charging: Spans, stays_s: tuple[Floats, Floats] | None, max_power_kw: Floats | None
) -> Sessions:
    """Return a file's sessions. If it gives no `stays_s`, its one period is the stay, and charging may end earlier."""
    start_s, end_s, kwh = charging.start_s, charging.end_s, charging.kwh.astype(np.float64)
    mean_kw = 3600 * kwh / (end_s - start_s)
    power_kw = charging_end_s = np.full(len(kwh), np.nan)
    if max_power_kw is not None:
        is_valid = (max_power_kw > _STANDBY_KW) & (max_power_kw <= MAX_CHARGER_KW)
        power_kw = np.where(is_valid, np.maximum(max_power_kw, mean_kw), np.nan)
    if stays_s:
        is_delayed = end_s - start_s < _MIN_CHARGING_SHARE * (end_s - stays_s[0])
        charging_end_s = np.where(is_delayed, np.nan, end_s)
        power_kw = np.where(is_delayed, np.fmax(power_kw, mean_kw), power_kw)
    plugged_in_s, unplugged_s = stays_s or (start_s, end_s)
    return Sessions(plugged_in_s, unplugged_s, charging_end_s, kwh, power_kw, np.zeros(len(kwh)))


def list_periods(states: States, kind: ReadingKind) -> LimitPeriods:
    """Return the start, end and value of each run of equal values of `kind`. The last has no end."""
    time_s, values = states.get(kind, _NO_STATES)
    is_change = np.diff(values, prepend=np.nan) != 0
    return LimitPeriods(time_s[is_change], np.append(time_s[is_change], np.inf)[1:], values[is_change])


def detect_sessions(states: States, load: SlotSeries, step_s: float, as_of_s: float) -> Sessions:
    """Return the sessions as known at `as_of_s`. `step_s` is the median time between the meter's readings."""
    start_s, unplugged_s, end_s = _list_stays(states, as_of_s)
    is_in_load = (start_s >= load.start_s) & (start_s < load.end_s)
    start_s, unplugged_s, end_s = start_s[is_in_load], unplugged_s[is_in_load], end_s[is_in_load]
    if not len(start_s):
        return NO_SESSIONS
    is_open = end_s >= as_of_s
    load = load.get_view(start_s[0] - SLOT_S, load.end_s)
    kw = np.nan_to_num(load.kw).astype(np.float64)
    slot_s = load.start_s + np.arange(len(kw)) * float(SLOT_S)
    covered_s = load.coverage * (SLOT_S / FULL_COVERAGE)
    first = ((start_s - load.start_s) // SLOT_S).astype(np.intp)
    last = np.clip(np.ceil((end_s - load.start_s) / SLOT_S) - 1, first, len(kw) - 1).astype(np.intp)

    # A slot that two sessions share belongs to the later one, unless the earlier one was still charging.
    is_shared = np.append(False, last[:-1] == first[1:])
    is_split = is_shared & (kw[np.maximum(first - 1, 0)] > _STANDBY_KW)
    from_s = np.where(is_split, start_s, slot_s[first])
    until_s = np.minimum(slot_s[last] + SLOT_S, np.append(from_s[1:], as_of_s))
    spans = Spans(slot_s, slot_s + covered_s, kw * covered_s / 3600)
    energy_kwh = np.diff(interpolate_energy_kwh(np.stack([from_s, until_s]), spans), axis=0)[0]
    last = np.maximum(last - np.append(is_shared[1:], False), first)

    indices = np.arange(len(kw))
    last_active = np.maximum.accumulate(np.where(kw > _STANDBY_KW, indices, -1))[last]
    last_known = np.maximum.accumulate(np.where(load.is_known(), indices, -1))[last]
    has_charged = last_active >= first
    previous_kw = np.maximum(kw[np.maximum(last_active - 1, 0)], _STANDBY_KW)
    share = np.where(last_active > first + 1, kw[last_active] / previous_kw, 1)
    charging_end_s = np.clip(slot_s[last_active] + SLOT_S * np.minimum(share, 1), start_s, end_s)
    charging_end_s = np.where(np.append(is_split[1:], False), end_s, np.where(has_charged, charging_end_s, start_s))
    max_power_kw = np.maximum.reduceat(np.append(kw, 0), np.stack([first, last + 1], 1).ravel())[::2]
    max_power_kw = np.maximum(max_power_kw, 3600 * energy_kwh / np.maximum(charging_end_s - start_s, 60))

    state_s, state = _get_states_at(states, ReadingKind.CHARGE_STATE, end_s)
    is_full = (state == ChargeState.SUSPENDED_BY_CAR) & (state_s >= start_s)
    is_held = state == ChargeState.SUSPENDED_BY_CHARGER
    for kind in states.keys() & _CONNECTOR_LIMITS:
        is_held |= _get_states_at(states, kind, end_s)[1] == 0
    is_charging = is_open & ~is_full & (is_held | ~has_charged | (last_active == last_known))
    is_unresolved = (step_s > _MAX_SAMPLE_STEP_S or not step_s) & ~(state_s >= start_s)
    charging_end_s = np.where(is_full, np.minimum(charging_end_s, state_s), charging_end_s)
    charging_end_s[is_charging | is_unresolved] = np.nan
    if len(states) == 1:  # nothing shows why a car paused
        active_counts = np.append(0, np.cumsum(kw > _STANDBY_KW))
        active_s = SLOT_S * (active_counts[last + 1] - active_counts[first])
        charging_end_s[~is_open & (active_s < _MIN_CHARGING_SHARE * (charging_end_s - start_s))] = np.nan
    max_power_kw[~has_charged | is_unresolved] = np.nan
    sessions = Sessions(start_s, unplugged_s, charging_end_s, energy_kwh.clip(0), max_power_kw, 1.0 * is_open)
    return sessions.select_rows(is_open | (energy_kwh > 0))


def detect_throttling(states: States, load: SlotSeries, as_of_s: float) -> LimitPeriods:
    """Return the periods in which the charger suspended a car, or the car drew as much as its limit allowed."""
    start_s, _, end_s = _list_stays(states, as_of_s)
    if not len(start_s):
        return NO_LIMITS
    charge = list_periods(states, ReadingKind.CHARGE_STATE)
    stay = np.maximum(np.searchsorted(start_s, charge.start_s + _MIN_SUSPENSION_S, "right") - 1, 0)
    from_s, until_s = np.maximum(charge.start_s, start_s[stay]), np.minimum(charge.end_s, end_s[stay])
    is_suspended = (charge.limit_kw == ChargeState.SUSPENDED_BY_CHARGER) & (until_s - from_s >= _MIN_SUSPENSION_S)
    from_s, until_s = from_s[is_suspended], until_s[is_suspended]

    if any(kind in states for kind in _CONNECTOR_LIMITS):
        middle_s = load.start_s + (np.arange(len(load.kw)) + 0.5) * SLOT_S
        is_waiting = middle_s < np.append(0, end_s)[np.searchsorted(start_s, middle_s)]
        is_waiting &= _get_states_at(states, ReadingKind.CHARGE_STATE, middle_s)[1] != ChargeState.SUSPENDED_BY_CAR
        first, end = find_runs(is_waiting & _find_slots_at_limit(states, load))
        from_s = np.append(from_s, load.start_s + first * SLOT_S)
        until_s = np.append(until_s, np.minimum(load.start_s + end * SLOT_S, as_of_s))
    return LimitPeriods(from_s, until_s, np.full(len(from_s), np.nan))


def _find_slots_at_limit(states: States, load: SlotSeries) -> Mask:
    """A load far above a limit shows that the charger did not apply it."""
    edges_s = load.start_s + np.arange(len(load.kw) + 1) * float(SLOT_S)
    is_at_limit = np.zeros(len(load.kw), bool)
    for kind, (factors, is_always_reported) in _CONNECTOR_LIMITS.items():
        if kind not in states:
            continue
        time_s, limits = states[kind]
        if is_always_reported:  # the highest value is the charger's rating, unless the load has exceeded it
            rating = max(limits.max(), np.nan_to_num(load.kw).max() / max(factors) / (1 + _LIMIT_TOLERANCE))
            limits = np.where(limits < 0.97 * rating, limits, NO_LIMIT)
        start_s = np.append(min(edges_s[0], time_s[0]), time_s)
        end_s = np.append(time_s, max(edges_s[-1], time_s[-1]))
        integral = interpolate_energy_kwh(
            edges_s, Spans(start_s, end_s, np.append(NO_LIMIT, limits) * (end_s - start_s))
        )
        for factor in factors:
            limit_kw = factor * np.diff(integral) / SLOT_S
            is_at_limit |= abs(load.kw - limit_kw) <= _LIMIT_TOLERANCE * limit_kw + _STANDBY_KW
    return is_at_limit


def _list_stays(states: States, as_of_s: float) -> tuple[Floats, Floats, Floats]:
    """Return each plug-in before `as_of_s`, its unplugging or NaN, and the latest time that the car may have stayed."""
    rows = states.get(ReadingKind.PLUG_STATE, _NO_STATES)
    time_s, state = rows[:, rows[0] <= as_of_s]
    was_plugged_in = np.append(PlugState.UNPLUGGED, state)[:-1] != PlugState.UNPLUGGED
    is_change = ~(was_plugged_in & (state == PlugState.CONNECTED))
    time_s, state = time_s[is_change].round(2), state[is_change]
    starts = np.flatnonzero(state != PlugState.UNPLUGGED)
    next_s = np.append(time_s, as_of_s)[starts + 1]
    is_unplugged = np.append(state, np.nan)[starts + 1] == PlugState.UNPLUGGED
    end_s = np.where(is_unplugged, np.minimum(next_s, as_of_s - 1e-3), np.minimum(next_s, time_s[starts] + MAX_OPEN_S))
    return time_s[starts], np.where(is_unplugged, next_s, np.nan), end_s


def _get_states_at(states: States, kind: ReadingKind, time_s: Floats) -> Floats:
    """Return [2, len(time_s)]: the start and the value of the state just before each time. NaN if there is none."""
    periods = list_periods(states, kind)
    rows = np.stack([np.append(np.nan, periods.start_s), np.append(np.nan, periods.limit_kw)])
    return np.asarray(rows[:, np.searchsorted(periods.start_s, time_s)])
