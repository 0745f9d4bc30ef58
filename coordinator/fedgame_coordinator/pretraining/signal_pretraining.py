"""Pretrains the base's signal units on simulated sites that respond to a price, sunshine or temperature.

Each site has its own output weights, as a station's head does, and all sites share the units. An L2 penalty on the
sites' weights makes the units represent conditions to which many sites respond.

Shapes: N sites, T targets per site.
"""

from typing import NamedTuple

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from numpy.random import Generator
from torch import Tensor

from fedgame_coordinator.models.base_network import BaseNetwork
from fedgame_coordinator.models.edge_recipe import EdgeRecipe
from fedgame_coordinator.models.features import CALENDAR_DAYS, HISTORY_DAYS, ModelInputs
from fedgame_coordinator.models.recipe import apply_soft_floor, compute_quantile_and_mean_loss
from fedgame_coordinator.models.signal_network import OUTPUT_COUNT, SIGNAL_UNIT_COUNT
from fedgame_coordinator.pretraining import arrival_simulator, site_simulator
from fedgame_coordinator.pretraining.arrival_simulator import (
    SLOTS_PER_HOUR,
    DemandCalendar,
    Floats,
    sample_correlated_noise,
    sample_log_uniform,
)
from fedgame_coordinator.pretraining.dataset import MONDAY_S
from fedgame_coordinator.pretraining.site_simulator import SITE_KINDS, SiteKind
from fedgame_edge.model.package import RECENT_SLOTS, SIGNAL_HOURS_AHEAD, SIGNAL_HOURS_BACK
from fedgame_edge.timeseries.signal_series import HOUR_S
from fedgame_edge.training.trainer import TRAINED_HOURS_AHEAD

LONG_STAY_KINDS = ("homes", "homes", "homes", "depot", "workplace", "car park")
ANY_STAY_KINDS = ("street", "workplace", "homes", "rapid hub", "car park")
REVERSED_SHARE = 0.08  # of prices; for a signal such as the wind power share, high values are preferred
MAX_SITE_COUNT = 128
SIGNAL_SITE_DAYS = 168
ORIGINS_PER_SITE = 512
LEADS_PER_ORIGIN = 12
TARGETS_PER_STEP = 32  # of each site
LEARNING_RATE = 8e-3
UNIT_WEIGHT_DECAY = 0.1
SITE_PENALTY = 3e-4


def _simulate_responsive_site(rng: Generator) -> tuple[Floats, Floats]:
    """Return hourly load and signal, from a Monday's midnight."""
    simulators = _simulate_price_response, _simulate_solar_response, _simulate_temperature_response
    slots_kw, signal = simulators[rng.choice(3, p=[0.5, 0.35, 0.15])](rng, SIGNAL_SITE_DAYS)
    return _average_by_hour(slots_kw), signal


def _simulate_price_response(rng: Generator, day_count: int) -> tuple[Floats, Floats]:
    """Return load and a price that peaks in the morning and evening, and varies with the weather."""
    hour_count = 24 * day_count
    hour = np.arange(hour_count)
    price = rng.uniform(0.3, 1.2) * np.cos(2 * np.pi * (hour - rng.normal(7.5, 0.7)) / 12)
    daily = rng.random() * np.cos(2 * np.pi * (hour / 24 + rng.random()))
    price += daily * (1 + 0.7 * sample_correlated_noise(rng, hour_count, 20))
    short_term = rng.uniform(0.4, 1) * sample_correlated_noise(rng, hour_count, sample_log_uniform(rng, 3, 12))
    price += short_term + sample_correlated_noise(rng, hour_count, 100)

    kind, calendar = _sample_site_setup(rng, LONG_STAY_KINDS, day_count)
    per_day = sample_log_uniform(rng, 2, 40)
    start_h = arrival_simulator.sample_casual_arrivals(rng, calendar, per_day, kind.peaks_h, kind.night_floor, False)
    power_kw, charging_h, stay_h = site_simulator.sample_sessions(rng, kind, start_h, np.arange(len(start_h)))
    is_responsive = rng.random(len(start_h)) < rng.uniform(0.4, 1.3)
    stay_h = np.where(is_responsive, stay_h, charging_h)  # the other sessions charge immediately
    load_kw = site_simulator.schedule_cheapest_slots(start_h, stay_h, charging_h, power_kw, price)
    return load_kw, -price if rng.random() < REVERSED_SHARE else price


def _simulate_solar_response(rng: Generator, day_count: int) -> tuple[Floats, Floats]:
    """Return net load, and a forecast of the solar output whose errors are correlated over some hours."""
    charging_kw = site_simulator.simulate_charging(rng, *_sample_site_setup(rng, ANY_STAY_KINDS, day_count))[0]
    output = site_simulator.simulate_solar_kw(rng, day_count, 1)
    log_error = sample_correlated_noise(rng, 24 * day_count, 4) * rng.uniform(0.1, 0.35)
    forecast = _average_by_hour(output) * np.exp(log_error)
    return charging_kw - output * charging_kw.mean() * sample_log_uniform(rng, 0.6, 4), forecast


def _simulate_temperature_response(rng: Generator, day_count: int) -> tuple[Floats, Floats]:
    charging_kw = site_simulator.simulate_charging(rng, *_sample_site_setup(rng, ANY_STAY_KINDS, day_count))[0]
    hour_count = 24 * day_count
    amplitude = 1 + 0.3 * sample_correlated_noise(rng, hour_count, 30)
    daily = np.cos(2 * np.pi * (np.arange(hour_count) - 15) / 24) * amplitude
    temperature = 2 * sample_correlated_noise(rng, hour_count, 80) + daily
    degree_excess = np.maximum(rng.choice([-1, 1]) * temperature + rng.normal(), 0)
    return charging_kw + charging_kw.std() * rng.uniform(0.3, 1) * degree_excess.repeat(SLOTS_PER_HOUR), temperature


def _sample_site_setup(rng: Generator, names: tuple[str, ...], day_count: int) -> tuple[SiteKind, DemandCalendar]:
    kind = SITE_KINDS[rng.choice(names)]
    return kind, DemandCalendar.sample_calendar(rng, day_count, sample_log_uniform(rng, *kind.day_off_level))


def _average_by_hour(slots: Floats) -> Floats:
    return np.asarray(slots.reshape(-1, SLOTS_PER_HOUR).mean(1))


class SignalSamples(NamedTuple):
    """All are [N, T, ...], or [T, ...] for one site. Load is in units of the site's noise."""

    outputs: Tensor
    floor: Tensor
    hour: Tensor
    context: Tensor
    signal_features: Tensor
    actual: Tensor


def train_signal_units(base: BaseNetwork, steps: int, seed: int) -> None:
    """Train `base.signal_units` in place. This is cheap, and runs on the CPU."""
    rng = np.random.default_rng(seed)
    recipe = EdgeRecipe(base, HOUR_S)
    with torch.no_grad():
        site_samples = [_simulate_samples(recipe, rng) for _ in range(min(MAX_SITE_COUNT, steps))]
    targets = SignalSamples(*map(torch.stack, zip(*site_samples, strict=True)))

    units = base.signal_units
    site_weights = torch.zeros(len(site_samples), SIGNAL_UNIT_COUNT + 1, OUTPUT_COUNT, requires_grad=True)
    optimizer = torch.optim.AdamW(units.parameters(), weight_decay=UNIT_WEIGHT_DECAY)
    optimizer.add_param_group({"params": [site_weights], "weight_decay": 0})
    for step in range(steps):
        indices = torch.from_numpy(rng.integers(ORIGINS_PER_SITE * LEADS_PER_ORIGIN, size=TARGETS_PER_STEP))
        *unit_inputs, actual = batch = SignalSamples(*(values[:, indices] for values in targets))
        outputs = batch.outputs + units(*unit_inputs)[:, :, 0] @ site_weights
        errors = compute_quantile_and_mean_loss(apply_soft_floor(outputs, batch.floor), actual)
        optimizer.zero_grad()
        (errors.mean() + SITE_PENALTY * site_weights.square().sum((1, 2)).mean()).backward()
        for group in optimizer.param_groups:
            group["lr"] = LEARNING_RATE * (1 - step / steps)
        optimizer.step()


def _simulate_samples(recipe: EdgeRecipe, rng: Generator) -> SignalSamples:
    """Return a new site's samples. As at a station, some have a short history, and signals have a limited horizon."""
    load_kw, site_signal = (values.astype(np.float32) for values in _simulate_responsive_site(rng))
    origin = rng.integers(14 * 24, len(load_kw) - SIGNAL_HOURS_AHEAD, ORIGINS_PER_SITE)
    lead = rng.integers(recipe.horizon, size=(ORIGINS_PER_SITE, LEADS_PER_ORIGIN))
    padded_kw = np.pad(load_kw, (24 * HISTORY_DAYS, 0), constant_values=np.nan)
    history_kw = torch.from_numpy(sliding_window_view(padded_kw, 24 * HISTORY_DAYS)[origin])
    inputs = ModelInputs(
        load_kw=history_kw,
        origin_s=torch.from_numpy(MONDAY_S + HOUR_S * origin),
        lead=torch.from_numpy(lead),
        holiday=torch.zeros(ORIGINS_PER_SITE, CALENDAR_DAYS),
        recent_kw=history_kw[:, -2:].repeat_interleave(RECENT_SLOTS // 2, 1),
        latest_kw=torch.full((ORIGINS_PER_SITE,), torch.nan),
        elapsed=torch.zeros(ORIGINS_PER_SITE),
    )
    features = recipe.encode_inputs(inputs).features

    offsets_h = np.arange(-SIGNAL_HOURS_BACK, SIGNAL_HOURS_AHEAD)
    is_published = offsets_h < rng.integers(*TRAINED_HOURS_AHEAD, (ORIGINS_PER_SITE, 1))
    signal = np.where(is_published, site_signal[origin[:, None] + offsets_h], np.float32("nan"))
    signal_features = recipe.encode_signals(torch.from_numpy(signal[:, None]), inputs.origin_s, inputs.lead)

    actual = torch.from_numpy(load_kw[origin[:, None] + lead]) / recipe.get_scaling(features).unit_kw[..., 0]
    signal_context = recipe.trained.forward_load_only(features)
    return SignalSamples(*(values.flatten(0, 1) for values in (*signal_context, signal_features, actual)))
