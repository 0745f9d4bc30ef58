"""Simulates a site's metered load: charging sessions, load management, a building, solar panels and a battery.

Every series is the mean kW of each five minutes, from a Monday's midnight.
"""

import heapq
from collections.abc import Callable
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from fedgame_coordinator.pretraining import arrival_simulator
from fedgame_coordinator.pretraining.arrival_simulator import (
    SLOT_HOURS,
    SLOTS_PER_DAY,
    SLOTS_PER_HOUR,
    DemandCalendar,
    Floats,
    Range,
    sample_log_uniform,
)


def _sample_smooth_noise(rng: Generator, slot_count: int, correlation_h: Range) -> Floats:
    """Like `sample_correlated_noise`, but interpolated between half-hourly samples, which is much faster."""
    correlation_steps = 2 * sample_log_uniform(rng, *correlation_h)
    knots = arrival_simulator.sample_correlated_noise(rng, slot_count // 6 + 1, correlation_steps)
    return np.interp(np.arange(slot_count) / 6, np.arange(len(knots)), knots)


def simulate_building_kw(rng: Generator, calendar: DemandCalendar, mean_kw: float) -> Floats:
    """Return a building's load: a base load, opening hours, and weather-dependent heating or cooling."""
    day_count = len(calendar.level)
    opens_h = rng.normal(7.5, 1.5)
    closes_h = rng.uniform(15, 23)
    ramp_h = sample_log_uniform(rng, 0.1, 1.5)
    is_open = (np.tanh((SLOT_HOURS - opens_h) / ramp_h) - np.tanh((SLOT_HOURS - closes_h) / ramp_h)) / 2
    variation = rng.uniform(0, 0.5) * np.cos(2 * np.pi * (SLOT_HOURS / rng.choice([12, 24]) + rng.random()))
    occupancy = np.where(calendar.day_off, rng.choice([0.05, 0.5, 1.1]), 1) * np.exp(rng.normal(0, 0.05, day_count))
    load = sample_log_uniform(rng, 0.1, 2) + np.outer(occupancy, is_open * np.exp(variation)).ravel()
    weather = _sample_smooth_noise(rng, len(load), (12, 150)) * sample_log_uniform(rng, 0.02, 0.25)
    activity = _sample_smooth_noise(rng, len(load), (0.3, 3)) * sample_log_uniform(rng, 0.01, 0.2)
    load *= np.exp(weather + activity + rng.normal(0, sample_log_uniform(rng, 0.005, 0.15), len(load)))
    return np.asarray(load * mean_kw / load.mean())


def simulate_solar_kw(rng: Generator, day_count: int, mean_kw: float) -> Floats:
    """Return solar output from the seasonal solar elevation, and cloud cover that lasts hours or days."""
    latitude = np.radians(rng.uniform(15, 58))
    declination = np.radians(23.4) * np.sin(2 * np.pi * (np.arange(day_count)[:, None] / 365 + rng.random()))
    hour_angle = (SLOT_HOURS - rng.normal(12.5, 0.8)) * np.pi / 12
    height = np.sin(latitude) * np.sin(declination) + np.cos(latitude) * np.cos(declination) * np.cos(hour_angle)
    clear = np.maximum(height, 0).ravel() ** rng.uniform(0.8, 1.5)
    fronts = _sample_smooth_noise(rng, len(clear), (6, 40)) * rng.uniform(1, 2.2)
    clouds = _sample_smooth_noise(rng, len(clear), (0.3, 3)) * rng.uniform(0.4, 1.3)
    clearness = 0.08 + 0.92 / (1 + np.exp(-(rng.uniform(-1, 2) + fronts + clouds)))
    output = np.minimum(clear * clearness, clear.max() * rng.uniform(0.7, 1.3))  # the inverter's limit
    return np.asarray(output * mean_kw / output.mean())


def defer_charging(demand_kw: Floats, available_kw: Floats) -> Floats:
    """Return the served load, if demand above `available_kw` is deferred until capacity is available."""
    excess = np.cumsum(demand_kw - available_kw)
    backlog = excess - np.minimum.accumulate(np.minimum(excess, 0))
    served_kw = demand_kw - np.diff(backlog, prepend=0)
    return np.where(served_kw > 1e-6, served_kw, 0)


def schedule_cheapest_slots(
    start_h: Floats, stay_h: Floats, charging_h: Floats, power_kw: Floats, price: Floats
) -> Floats:
    """Return each slot's kW, if each car charges in the cheapest slots of its stay. `price` is hourly."""
    slot_price = price.repeat(SLOTS_PER_HOUR)
    load_kw = np.zeros(len(slot_price))
    in_slots = np.rint(np.stack([start_h, start_h + stay_h, charging_h], 1) * SLOTS_PER_HOUR).astype(np.intp).clip(0)
    for (first, end, slot_count), car_kw in zip(in_slots.tolist(), power_kw.tolist(), strict=True):
        load_kw[first + np.argsort(slot_price[first:end], kind="stable")[:slot_count]] += car_kw
    return load_kw


def simulate_battery_kw(rng: Generator, net_kw: Floats) -> Floats:
    """Return a battery's load. It holds an exporting site at 0, and otherwise shaves peaks or follows a schedule."""
    power_kw = net_kw.std() * sample_log_uniform(rng, 0.5, 3)
    capacity = power_kw * rng.uniform(1, 4) * SLOTS_PER_HOUR  # in kW for one slot
    if net_kw.min() < 0:
        demand_kw = -net_kw
    elif rng.random() < 0.6:
        demand_kw = net_kw.mean() + net_kw.std() * rng.uniform(0, 1.5) - net_kw
    else:
        is_cheap = np.tile((SLOT_HOURS - rng.integers(-2, 3)) % 24 < 5, len(net_kw) // SLOTS_PER_DAY)
        demand_kw = np.where(is_cheap, power_kw, -net_kw)

    def update_charge(stored: float, change: float) -> float:
        return min(max(stored + change, 0.0), capacity)

    return np.diff(list(accumulate(np.clip(demand_kw, -power_kw, power_kw).tolist(), update_charge, initial=0.0)))


@dataclass(frozen=True)
class SiteKind:
    """The parameters of one kind of site. Each site samples its own values from the ranges."""

    sessions_per_day: Range
    peaks_h: tuple[float, ...]
    night_floor: float
    day_off_level: Range
    regular_share: Range
    powers_kw: tuple[float, ...]
    charging_h: Range
    stay_h: Range
    tariff_probability: float
    port_limit_probability: float
    constant_power_probability: float = 0.04


SITE_KINDS = {
    "street": SiteKind(
        (0.3, 25), (9, 13, 18), 0.04, (0.3, 1.4), (0, 0.6), (3.3, 6.6, 11), (1, 3.5), (1.5, 7), 0.05, 0.8
    ),
    "workplace": SiteKind((1, 150), (7.5, 13), 0.005, (0.01, 0.3), (0.3, 1), (3.3, 6.6, 11), (2, 6), (5, 9), 0.02, 0.7),
    "homes": SiteKind((0.4, 50), (18, 21), 0.04, (0.6, 1.3), (0.2, 1), (3.6, 7.2, 11), (1.5, 5), (8, 14), 0.15, 0.2),
    "depot": SiteKind((1, 100), (17, 12), 0.03, (0.03, 1), (0.5, 1), (7, 22, 50), (1.5, 6), (6, 16), 0.25, 0.4),
    "rapid hub": SiteKind(
        (2, 300), (12, 17, 22), 0.15, (0.7, 1.5), (0, 0.1), (22, 50, 150), (0.3, 1), (0.4, 1.5), 0.2, 0.4
    ),
    "car park": SiteKind((3, 200), (20, 9, 14), 0.04, (0.6, 1.3), (0, 0.6), (7, 11), (2, 6), (2, 9), 0.3, 0.5, 0.65),
    "quarter": SiteKind((15, 600), (20, 9, 13), 0.15, (0.8, 1.15), (0, 0.4), (7,), (2, 6), (2, 9), 0.4, 0.3, 0.85),
    "district": SiteKind(
        (60, 3000), (0, 13, 20), 0.6, (0.8, 1.2), (0, 0.1), (30, 7, 60), (0.5, 3), (0.6, 4), 0.85, 0, 0.3
    ),
}


class SimulatedSite(NamedTuple):
    load_kw: NDArray[np.float32]  # the mean of each five minutes, from a Monday's midnight
    power_kw: NDArray[np.float32]  # the power at the end of each five minutes
    holiday: NDArray[np.bool_]  # for each day


def simulate_site(rng: Generator, kind: SiteKind, day_count: int) -> SimulatedSite:
    """Simulate a site whose meter measures only its chargers."""
    return _simulate_metered_site(
        rng, kind, day_count, lambda kw, _: _sample_load_management(rng, kw, np.zeros_like(kw))
    )


def simulate_premises(rng: Generator, kind: SiteKind, day_count: int) -> SimulatedSite:
    """Simulate a site whose meter also measures a building, solar panels or both, and possibly a battery."""

    def compute_net_kw(charging_kw: Floats, calendar: DemandCalendar) -> Floats:
        size_kw = charging_kw.mean() + 0.01
        other_kw = np.zeros_like(charging_kw)
        has_solar = rng.random() < 0.7
        if has_solar:
            other_kw -= simulate_solar_kw(rng, day_count, size_kw * sample_log_uniform(rng, 0.2, 4))
        if not has_solar or rng.random() < 0.4:
            other_kw += simulate_building_kw(rng, calendar, size_kw * sample_log_uniform(rng, 0.2, 8))
        load_kw = _sample_load_management(rng, charging_kw, other_kw) + other_kw
        if rng.random() < 0.2:
            load_kw += simulate_battery_kw(rng, load_kw)
        if rng.random() < 0.08:  # an export limit of 0
            load_kw = np.maximum(load_kw, 0)
        return np.where(np.abs(load_kw) > 1e-6, load_kw, 0)

    return _simulate_metered_site(rng, kind, day_count, compute_net_kw)


def simulate_timer_site(rng: Generator, day_count: int) -> SimulatedSite:
    """Simulate a site that charges on timers, such as a bus depot, with occasional unscheduled sessions."""
    calendar = DemandCalendar.sample_calendar(rng, day_count, rng.choice([0, 0.3, 1, 1]))
    timer_count = rng.integers(1, 4)
    round_to_h = rng.choice([1, 1, 0.25])
    start_h = np.round(rng.uniform(0, 24, timer_count) / round_to_h) * round_to_h + 24 * np.arange(day_count)[:, None]
    length_h = np.tile(np.ceil(rng.uniform(0, 14 / timer_count, timer_count) / round_to_h) * round_to_h, day_count)
    level = np.where(calendar.day_off, calendar.level, calendar.level ** rng.choice([0, 0, 0.3]))
    power_kw = np.outer(level if rng.random() < 0.6 else np.ones(day_count), rng.uniform(5, 50, timer_count)).ravel()
    power_kw *= np.exp(rng.normal(0, sample_log_uniform(rng, 0.001, 0.1), len(power_kw)))
    charging = _rasterize_sessions(start_h.ravel(), length_h, power_kw, day_count)
    count = rng.poisson(sample_log_uniform(rng, 1, 30))
    unscheduled = rng.uniform(0, 24 * day_count, count), rng.gamma(2, 1, count), rng.uniform(5, 60, count)
    charging += _rasterize_sessions(*unscheduled, day_count)
    mean_kw, at_end_kw = charging + rng.choice([0, rng.uniform(0, 10)])
    noise = np.exp(rng.normal(0, sample_log_uniform(rng, 0.001, 0.15) * (rng.random() < 0.6), len(mean_kw)))
    return SimulatedSite((mean_kw * noise).astype(np.float32), (at_end_kw * noise).astype(np.float32), calendar.holiday)


def _simulate_metered_site(
    rng: Generator, kind: SiteKind, day_count: int, compute_metered_kw: Callable[[Floats, DemandCalendar], Floats]
) -> SimulatedSite:
    calendar = DemandCalendar.sample_calendar(rng, day_count, sample_log_uniform(rng, *kind.day_off_level))
    charging = simulate_charging(rng, kind, calendar)
    if rng.random() < 0.2:  # a second kind of user shares the meter
        second_kind = SITE_KINDS[rng.choice(["street", "homes", "rapid hub", "workplace"])]
        charging += simulate_charging(rng, second_kind, calendar)
    mean_kw, at_end_kw = charging
    load_kw = _add_meter_effects(rng, compute_metered_kw(mean_kw, calendar))
    # A car that starts or stops within a slot affects the power at its end, unless the load is held constant.
    has_step = np.abs(np.diff(load_kw, prepend=0)) > 1e-6
    power_kw = np.clip(load_kw + (at_end_kw - mean_kw) * has_step, min(load_kw.min(), 0), load_kw.max())
    return SimulatedSite(load_kw.astype(np.float32), power_kw.astype(np.float32), calendar.holiday)


def _sample_load_management(rng: Generator, charging_kw: Floats, other_kw: Floats) -> Floats:
    """Return the charging load, limited at some sites by the chargers' supply or by the whole connection."""
    if rng.random() > 0.17:
        return charging_kw
    if rng.random() < 0.5:
        other_kw = np.zeros_like(other_kw)
    total_kw = charging_kw + other_kw
    min_limit_kw = max(other_kw.max(), other_kw.mean() + 1.3 * charging_kw.mean())
    available_kw = max(total_kw.max() * rng.uniform(0.3, 0.9), min_limit_kw) - other_kw
    if rng.random() < 0.4:  # the excess energy is lost, not deferred
        return np.asarray(np.minimum(charging_kw, available_kw))
    return defer_charging(charging_kw, available_kw)


def simulate_charging(rng: Generator, kind: SiteKind, calendar: DemandCalendar) -> Floats:
    """Return [2, slots]: the chargers' mean power in each slot, and their power at its end."""
    day_count = len(calendar.level)
    per_day = sample_log_uniform(rng, *kind.sessions_per_day)
    has_tariff = rng.random() < kind.tariff_probability
    peaks_h = kind.peaks_h if rng.random() < 0.8 else tuple(rng.uniform(0, 24, 3))
    regular_share = rng.uniform(*kind.regular_share)
    driver_count = round(2 * per_day * regular_share)
    rate = per_day * (1 - regular_share)
    casual_h = arrival_simulator.sample_casual_arrivals(rng, calendar, rate, peaks_h, kind.night_floor, has_tariff)
    regular_h, driver = arrival_simulator.sample_regular_arrivals(rng, calendar, driver_count, peaks_h[0])

    start_h = np.concatenate([regular_h, casual_h])
    car = np.concatenate([driver, driver_count + np.arange(len(casual_h))])
    power_kw, charging_h, stay_h = sample_sessions(rng, kind, start_h, car)
    is_served = np.ones(len(car), bool)
    if rng.random() < kind.port_limit_probability and per_day < 150:
        port_count = round(per_day * np.median(stay_h if len(car) else 1) / 12 * sample_log_uniform(rng, 0.5, 2.5))
        is_served = _assign_ports(start_h, start_h + stay_h, max(1, port_count))
    if has_tariff and kind.stay_h[0] > 4:  # timers delay charging until the night tariff
        cheap_h = np.full(day_count, rng.choice([21, 22, 23, 0, 0.5, 1]))
        if rng.random() < 0.35:  # or for the cheapest hours, which move from night to night
            cheap_h = np.round(rng.normal(1.5, 1.5, day_count))
        night = np.clip((start_h - 12) // 24, 0, day_count - 1).astype(np.intp)
        wait_h = (cheap_h[night] - start_h) % 24
        start_h = start_h + wait_h * (wait_h < 9) * (rng.random(len(car)) < rng.uniform(0.3, 1.2))
    control_mode = rng.random()
    if control_mode < kind.constant_power_probability:  # a fixed share of the supply for as long as a car stays
        power_kw, charging_h = np.full(len(car), kind.powers_kw[0]), stay_h
    elif control_mode > 0.75:  # managed charging spreads the energy over the stay
        power_kw, charging_h = power_kw * charging_h / stay_h, stay_h

    # Load that is derived from session records also has no taper.
    if control_mode < kind.constant_power_probability or rng.random() < 0.5:
        return _rasterize_sessions(start_h, charging_h, power_kw * is_served, day_count)
    return _simulate_taper(rng, start_h, charging_h, power_kw * is_served, day_count)


def _simulate_taper(rng: Generator, start_h: Floats, charging_h: Floats, power_kw: Floats, day_count: int) -> Floats:
    """Return the load of sessions whose power decays as the battery fills. Rapid charging tapers for longer."""
    tapered_share = np.where(power_kw > 25, 0.6, 0.25) * rng.uniform(0.3, 1.2) * rng.uniform(0, 1.3, len(start_h))
    # The exponential decay is approximated by `count` equal layers of power that end one after another.
    count = 4
    decay = -np.log((np.arange(count) + 0.5) / count)[:, None]
    length_h = charging_h * (1 - tapered_share + tapered_share * decay / decay.mean())
    return _rasterize_sessions(np.tile(start_h, count), length_h.ravel(), np.tile(power_kw / count, count), day_count)


def sample_sessions(
    rng: Generator, kind: SiteKind, start_h: Floats, car: NDArray[np.intp]
) -> tuple[Floats, Floats, Floats]:
    car_count, count = int(car.max(initial=0)) + 1, len(car)
    power_kw = rng.choice(kind.powers_kw, car_count, p=rng.dirichlet([0.5] * len(kind.powers_kw)))[car]
    power_kw = power_kw * np.exp(rng.normal(0, sample_log_uniform(rng, 0.005, 0.25), count))
    # Sessions that start at one time of day run longer than the rest, as overnight ones do.
    duration_factor = rng.uniform(0, 0.6) * np.cos(2 * np.pi * (start_h - rng.normal(kind.peaks_h[0], 4)) / 24)
    energy_factor = rng.normal(0, 0.35, car_count)[car] + rng.normal(0, rng.uniform(0.15, 0.7), count)
    charging_h = sample_log_uniform(rng, *kind.charging_h) * np.exp(energy_factor + duration_factor)
    charging_h *= (np.mean(kind.powers_kw) / power_kw) ** rng.uniform(0, 0.6)
    stay_h = sample_log_uniform(rng, *kind.stay_h) * np.exp(
        rng.normal(0, rng.uniform(0.15, 1), count) + duration_factor
    )
    if rng.random() < 0.6:  # departures at night are delayed until the morning
        night_h, morning_h = rng.normal(23, 1.2), rng.normal(7.3, 0.7)
        end_h = start_h + stay_h
        ends_at_night = ((end_h - night_h) % 24 < (morning_h - night_h) % 24) & (
            rng.random(count) < rng.uniform(0.6, 1.2)
        )
        stay_h += ends_at_night * ((morning_h - end_h) % 24 + rng.exponential(rng.uniform(0.5, 2), count))
    overstays = rng.random(count) < sample_log_uniform(rng, 0.001, 0.04)
    stay_h += overstays * rng.exponential(sample_log_uniform(rng, 10, 120), count)
    if rng.random() < 0.5:
        return power_kw, np.minimum(charging_h, stay_h), stay_h
    return power_kw, charging_h, np.maximum(charging_h, stay_h)


def _assign_ports(start_h: Floats, end_h: Floats, port_count: int) -> NDArray[np.bool_]:
    """Return the mask of the sessions that find a free port. The others are dropped."""
    is_served = np.zeros(len(start_h), bool)
    free_at = [-np.inf] * port_count
    order = np.argsort(start_h)
    for session, start, end in zip(order.tolist(), start_h[order].tolist(), end_h[order].tolist(), strict=True):
        if free_at[0] <= start:
            heapq.heapreplace(free_at, end)
            is_served[session] = True
    return is_served


def _rasterize_sessions(start_h: Floats, length_h: Floats, power_kw: Floats, day_count: int) -> Floats:
    slot_count = day_count * SLOTS_PER_DAY
    edge = np.clip(np.concatenate([start_h, start_h + length_h]) * SLOTS_PER_HOUR, 0, slot_count)
    slot = edge.astype(np.intp)
    step_kw = np.concatenate([power_kw, -power_kw])
    at_end_kw = np.cumsum(np.bincount(slot, step_kw, slot_count + 1)[:slot_count])
    partial_slot_kw = np.bincount(slot, step_kw * (edge - slot), slot_count + 1)[:slot_count]
    load_kw = np.stack([at_end_kw - partial_slot_kw, at_end_kw])
    return np.where(load_kw > 1e-6, load_kw, 0.0)


def _add_meter_effects(rng: Generator, load_kw: Floats) -> Floats:
    """Return `load_kw` with standby load, outages, stalled readings and noise."""
    slot_count = len(load_kw)
    if rng.random() < 0.15:
        load_kw = load_kw + np.abs(load_kw).mean() * sample_log_uniform(rng, 0.005, 1.5)
    for _ in range(rng.poisson(0.5)):
        start = rng.integers(slot_count)
        load_kw[start : start + int(sample_log_uniform(rng, 2, 300) * SLOTS_PER_HOUR)] *= rng.choice([0, 0, 0.5])
    for _ in range(rng.poisson(0.3)):  # a stalled logger repeats its last value
        start = rng.integers(slot_count)
        load_kw[start : start + int(sample_log_uniform(rng, 2, 60) * SLOTS_PER_HOUR)] = load_kw[start]
    if rng.random() < 0.25:
        load_kw = load_kw * np.exp(rng.normal(0, sample_log_uniform(rng, 0.003, 0.1), slot_count))
    return load_kw
