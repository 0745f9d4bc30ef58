"""A simulated load manager, which shares a site limit equally among the cars, and seeded sessions to run it on."""

from typing import NamedTuple

import numpy as np

from fedgame_edge.timeseries.load_series import DAY_S, LoadSeries
from fedgame_edge.timeseries.resampling import SLOT_S
from fedgame_edge.timeseries.sessions import NO_LIMITS, NO_SESSIONS, LimitPeriods, Sessions

MONDAY_S = 1_704_067_200  # 1 January 2024, UTC
EVIDENCE_KINDS = ("sessions", "limits", "meter")


class Delivery(NamedTuple):
    """The energy that one car received in one slot."""

    car: int  # the row in the simulated sessions
    start_s: float
    end_s: float
    energy_kwh: float
    limit_kw: float  # for each car; infinite if the site is not throttled


class ManagedSite(NamedTuple):
    load: LoadSeries  # what the meter records
    sessions: Sessions  # as measured
    throttled: LimitPeriods  # the slots in which any car was throttled
    deliveries: list[Delivery]


def create_constant_limit(limit_kw, start_s=0, end_s=np.inf):
    return LimitPeriods(*np.array([[start_s], [end_s], [limit_kw]], np.float64))


def select_evidence(site, kind, limits):
    """Return the sessions and limits that a station has with evidence of `kind`. `limits` are the load manager's."""
    if kind == "sessions":
        return site.sessions, site.throttled
    return NO_SESSIONS, limits if kind == "limits" else NO_LIMITS


def generate_sessions(seed, day_count, daily_count=12, powers_kw=None):
    """Return a workplace's sessions from MONDAY_S. Each car has one of `powers_kw`, or by default its own power."""
    rng = np.random.default_rng(seed)
    day = np.repeat(np.arange(day_count), rng.poisson(daily_count, day_count))
    arrival_s = np.sort(MONDAY_S + day * DAY_S + 3600 * rng.uniform(7, 11, len(day)))
    power_kw = rng.choice(powers_kw, len(day)) if powers_kw else rng.uniform(3, 11, len(day))
    charging_s = 3600 * rng.uniform(1, 3, len(day))
    departure_s = arrival_s + 3600 * rng.uniform(7, 9, len(day))
    energy_kwh = power_kw * charging_s / 3600
    return Sessions(arrival_s, departure_s, arrival_s + charging_s, energy_kwh, power_kw, np.zeros(len(day)))


def _compute_fair_share_kwh(requested_kwh, available_kwh):
    """Return the cap for each car at which the capped `requested_kwh` add up to `available_kwh`."""
    sorted_kwh = sorted(requested_kwh)
    return max(
        (available_kwh - sum(sorted_kwh[:index])) / (len(sorted_kwh) - index) for index in range(len(sorted_kwh))
    )


def simulate_load_manager(sessions, start_s, end_s, limit_kw=np.inf):
    """Replay unthrottled `sessions` under `limit_kw`, a number or one for each slot. A car may leave undercharged."""
    slot_count = (end_s - start_s) // SLOT_S
    # Lists, because numpy is far slower for the few cars of one slot.
    available_kwh = (np.broadcast_to(limit_kw, slot_count) * SLOT_S / 3600).tolist()
    arrival_s, departure_s = sessions.plugged_in_s.tolist(), sessions.unplugged_s.tolist()
    kwh_per_s = (sessions.energy_kwh / (sessions.charging_end_s - sessions.plugged_in_s)).tolist()
    remaining_kwh, charging_end_s, max_power_kw = sessions.energy_kwh.tolist(), arrival_s.copy(), [0.0] * len(arrival_s)
    load_kw, is_throttled = np.zeros(slot_count, np.float32), np.zeros(slot_count, bool)
    pending, cars = np.argsort(sessions.plugged_in_s)[::-1].tolist(), []
    deliveries = []
    for slot, slot_s in enumerate(range(start_s, end_s, SLOT_S)):
        while pending and arrival_s[pending[-1]] < slot_s + SLOT_S:
            cars.append(pending.pop())
        cars = [car for car in cars if departure_s[car] > slot_s and remaining_kwh[car] > 1e-9]
        if not cars:
            continue
        periods_s = [(max(arrival_s[car], slot_s), min(departure_s[car], slot_s + SLOT_S)) for car in cars]
        requested_kwh = [
            min(remaining_kwh[car], kwh_per_s[car] * (to_s - from_s))
            for car, (from_s, to_s) in zip(cars, periods_s, strict=True)
        ]
        load_kw[slot] = min(sum(requested_kwh), available_kwh[slot]) * 3600 / SLOT_S
        cap_kwh = np.inf
        if sum(requested_kwh) > available_kwh[slot]:
            is_throttled[slot] = True
            cap_kwh = _compute_fair_share_kwh(requested_kwh, available_kwh[slot])
        for car, kwh, (from_s, to_s) in zip(cars, requested_kwh, periods_s, strict=True):
            charging_s = to_s - from_s if kwh > cap_kwh else kwh / kwh_per_s[car]
            remaining_kwh[car] -= min(kwh, cap_kwh)
            charging_end_s[car] = from_s + charging_s
            max_power_kw[car] = max(max_power_kw[car], 3600 * min(kwh, cap_kwh) / charging_s)
            deliveries.append(Delivery(car, from_s, from_s + charging_s, min(kwh, cap_kwh), cap_kwh * 3600 / SLOT_S))
    managed = sessions._replace(
        charging_end_s=np.array(charging_end_s),
        energy_kwh=sessions.energy_kwh - remaining_kwh,
        max_power_kw=np.array(max_power_kw),
    )
    edges_s = start_s + float(SLOT_S) * np.flatnonzero(np.diff(is_throttled, prepend=False, append=False))
    throttled = LimitPeriods(edges_s[::2], edges_s[1::2], np.full(len(edges_s) // 2, np.nan))
    load = LoadSeries(start_s, SLOT_S, load_kw)
    return ManagedSite(load, managed.select_rows(managed.energy_kwh > 0), throttled, deliveries)
