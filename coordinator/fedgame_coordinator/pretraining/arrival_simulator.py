"""Simulates drivers' arrivals: daily profiles, weekly patterns, holidays, tariffs and drift.

Times are hours since a Monday's midnight.
"""

from dataclasses import dataclass

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Range = tuple[float, float]
SLOTS_PER_HOUR = 12
SLOTS_PER_DAY = 24 * SLOTS_PER_HOUR
SLOTS_PER_WEEK = 7 * SLOTS_PER_DAY
SLOT_HOURS = (np.arange(SLOTS_PER_DAY) + 0.5) / SLOTS_PER_HOUR


def sample_log_uniform(rng: Generator, low: float, high: float) -> float:
    return float(np.exp(rng.uniform(np.log(low), np.log(high))))


def sample_correlated_noise(rng: Generator, length: int, correlation_steps: float) -> Floats:
    """Return unit-variance noise with a correlation time of `correlation_steps`."""
    kernel = np.exp(-np.arange(int(5 * correlation_steps) + 1) / correlation_steps)
    return np.convolve(rng.standard_normal(length + len(kernel) - 1), kernel / np.linalg.norm(kernel), "valid")


def _sample_drift(rng: Generator, length: int, correlation_steps: Range, std: Range) -> Floats:
    noise = sample_correlated_noise(rng, length, sample_log_uniform(rng, *correlation_steps))
    return noise * sample_log_uniform(rng, *std)


@dataclass(frozen=True)
class DemandCalendar:
    holiday: NDArray[np.bool_]
    day_off: NDArray[np.bool_]
    level: Floats  # each day's demand, around 1
    volatility: float  # scales the drift of both the level and the daily profile

    @classmethod
    def sample_calendar(cls, rng: Generator, day_count: int, day_off_level: float) -> "DemandCalendar":
        day = np.arange(day_count)
        rest_days = [(5, 6), (6,), (4, 5)][rng.choice(3, p=[0.91, 0.06, 0.03])]
        holiday = rng.random(day_count) < 0.025
        holiday[1:] |= holiday[:-1] & (rng.random(day_count - 1) < 0.3)
        day_off = np.isin(day % 7, rest_days) | (holiday & (rng.random(day_count) < rng.uniform(0.4, 1.3)))
        if rng.random() < 0.08:  # every other Friday off
            day_off |= day % 14 == rng.choice([4, 11])
        level = np.where(day_off, day_off_level, 1.0)
        volatility = rng.uniform(0.3, 1.2)
        level *= np.exp(rng.normal(0, sample_log_uniform(rng, 0.01, 0.25), 7))[day % 7]
        level *= np.exp(_sample_drift(rng, day_count, (3, 50), (0.03, 0.35)) * volatility)
        level *= np.exp(rng.normal(0, sample_log_uniform(rng, 0.01, 0.15) * volatility, day_count))
        level *= np.exp(rng.normal(0.1, 0.25) * (day - day_count / 2) / 100)
        for _ in range(rng.poisson(0.4)):  # a level shift, such as from a new competitor or price
            level[rng.integers(day_count) :] *= np.exp(rng.normal(0, 0.45))
        for _ in range(rng.poisson(0.5)):  # a holiday season
            distance = (day - rng.integers(day_count)) / rng.uniform(2, 11)
            level *= 1 - rng.uniform(0.2, 0.85) * np.exp(-(distance ** rng.choice([2, 4])))
        return cls(holiday, day_off, level, volatility)


def sample_daily_profile(rng: Generator, peaks_h: tuple[float, ...], floor: float) -> Floats:
    """Return the arrival rate over one day, with mean 1."""
    shape = np.full(SLOTS_PER_DAY, floor * sample_log_uniform(rng, 0.2, 3))
    for rank, peak_h in enumerate(peaks_h):
        distance_h = (SLOT_HOURS - rng.normal(peak_h, 1.2) + 12) % 24 - 12
        shape += np.exp(rng.normal(-0.5 * rank, 0.6) - 0.5 * (distance_h / sample_log_uniform(rng, 0.6, 3.5)) ** 2)
    shape /= shape.mean()
    return shape


def sample_tariff_response(rng: Generator) -> Floats:
    """Return a time-of-use tariff's factor on the arrival rate: low at high prices, with a surge after a price drop."""
    changes_h = np.sort(rng.choice(24, rng.integers(2, 8), replace=False)) + rng.choice([0, 0.5], p=[0.85, 0.15])
    discount = rng.normal(0, rng.uniform(0.1, 0.8), len(changes_h))
    response = np.exp(discount[np.searchsorted(changes_h, SLOT_HOURS) - 1])
    for change_h, price_drop in zip(changes_h, discount - np.roll(discount, 1), strict=True):
        surge = max(price_drop, 0) * rng.uniform(0, 4)
        response *= 1 + surge * np.exp(-((SLOT_HOURS - change_h) % 24) / rng.uniform(0.1, 0.8))
    return response


def sample_casual_arrivals(
    rng: Generator, calendar: DemandCalendar, per_day: float, peaks_h: tuple[float, ...], floor: float, has_tariff: bool
) -> Floats:
    """Return the Poisson arrival times of one-time drivers."""
    day_count = len(calendar.level)
    workday = sample_daily_profile(rng, peaks_h, floor)
    similarity = rng.random() ** (0.3 if has_tariff else 1)
    day_off = similarity * workday + (1 - similarity) * sample_daily_profile(rng, (13, 17), floor)
    rate = np.where(calendar.day_off[:, None], day_off, workday)
    if has_tariff:
        rate *= sample_tariff_response(rng)
        if rng.random() < 0.2:
            rate[rng.integers(day_count) :] *= sample_tariff_response(rng) ** rng.uniform(0.3, 1)
    for _ in range(3):  # profile drift: some hours gain as others lose
        drift = _sample_drift(rng, day_count, (1, 30), (0.02, 0.3)) * calendar.volatility
        rate *= np.exp(np.outer(drift, np.cos(2 * np.pi * (SLOT_HOURS * rng.integers(1, 4) / 24 + rng.random()))))
    rate_noise = _sample_drift(rng, day_count * 24, (1, 24), (0.02, 0.3)) * calendar.volatility
    expected = (rate * calendar.level[:, None]).ravel() * np.exp(rate_noise).repeat(SLOTS_PER_HOUR)
    counts = rng.poisson(expected * per_day / rate.mean() / SLOTS_PER_DAY)
    slots = np.repeat(np.arange(len(counts)), counts)
    return (slots + rng.random(len(slots))) / SLOTS_PER_HOUR


def sample_regular_arrivals(
    rng: Generator, calendar: DemandCalendar, driver_count: int, mean_arrival_h: float
) -> tuple[Floats, NDArray[np.intp]]:
    """Return the arrival times of regular drivers, and the driver index of each."""
    day_count = len(calendar.level)
    day = np.arange(day_count)[:, None]
    visit_probability = rng.beta(2, sample_log_uniform(rng, 0.3, 5), driver_count)
    weekly = np.where(rng.random((7, driver_count)) < rng.uniform(0, 0.3), 0.2, 1)[day[:, 0] % 7]
    first_day = rng.uniform(-3 * day_count, day_count, driver_count) * (rng.random(driver_count) < 0.7)
    end_day = np.maximum(first_day, 0) + rng.exponential(5 * day_count, driver_count)
    probability = visit_probability * weekly * calendar.level[:, None] * (day >= first_day) * (day < end_day)
    has_visit = rng.random((day_count, driver_count)) < probability
    if rng.random() < 0.4:  # drivers often skip the day after a charge
        has_visit[1:] &= ~has_visit[:-1] | (rng.random((day_count - 1, driver_count)) < 0.6)
    visit_day, driver = np.nonzero(has_visit)
    driver_mean_h = rng.normal(rng.normal(mean_arrival_h, 1), sample_log_uniform(rng, 0.4, 3), driver_count)
    jitter_h = sample_log_uniform(rng, 0.15, 2.5) * np.exp(rng.normal(0, 0.4, driver_count))
    jitter_h = jitter_h[driver] * np.where(calendar.day_off[visit_day], 2, 1)
    return visit_day * 24 + driver_mean_h[driver] + jitter_h * rng.standard_t(4, len(driver)), driver
