"""The fleet page's Jinja2 environment, and the geometry of its charts and peer graph."""

import math
from datetime import datetime
from itertools import zip_longest
from pathlib import Path
from typing import Any

import numpy as np

from fedgame_coordinator.schema import RoundSummary
from fedgame_coordinator.totals.schema import DeferrableHour, TotalInterval
from fedgame_edge.outputs.rendering import Chart, Scale, Tick, create_environment

MAX_GRAPH_STATIONS = 60
GRAPH_RADIUS = 200
MAX_LABEL_CHARACTERS = 22
BINS_PER_STEP = 4
ROUND_TICK_COUNT = 5
TICK_STEP_H = 3
MIN_STATION_SPAN = 5  # keeps the gridlines of a station count at whole numbers
TEMPLATE_DIRECTORY = Path(__file__).parent / "templates"
TEMPLATES = create_environment(TEMPLATE_DIRECTORY)


def build_peer_graph(peers: dict[str, dict[str, float]]) -> dict[str, Any] | None:
    """Return the context of `peer_graph.html`: stations on a circle, with a chord to each peer on the circle."""
    if len(peers) > MAX_GRAPH_STATIONS or not any(peers.values()):
        return None
    angle = {name: 360 * index / len(peers) - 90 for index, name in enumerate(peers)}
    points = {name: _format_circle_point(angle_deg) for name, angle_deg in angle.items()}
    chords = [
        (name, peer, share, f"M{points[name]}Q0,0 {points[peer]}")
        for name, shares in peers.items()
        for peer, share in shares.items()
        if peer in points
    ]
    labels = abbreviate_names(list(peers))
    return {"angle": angle, "chords": chords, "labels": labels, "longest_name": max(map(len, labels.values()))}


def abbreviate_names(names: list[str]) -> dict[str, str]:
    """Return a distinct label for each name. A long one keeps its start, and the part where it differs from others."""
    labels = {}
    for name in names:
        shared_length = max((_count_shared_characters(name, other) for other in names if other != name), default=0)
        label = name
        if len(name) > MAX_LABEL_CHARACTERS and shared_length >= MAX_LABEL_CHARACTERS - 1:
            half = MAX_LABEL_CHARACTERS // 2
            label = f"{name[: half - 1]}…{name[min(shared_length - 3, len(name) - half) :]}"
        labels[name] = label if len(label) <= MAX_LABEL_CHARACTERS else f"{label[: MAX_LABEL_CHARACTERS - 1]}…"
    if len(set(labels.values())) == len(labels):
        return labels
    return {name: f"{number}. {label}" for number, (name, label) in enumerate(labels.items(), 1)}


def _count_shared_characters(first: str, second: str) -> int:
    """Return the length of the common prefix."""
    return next((index for index, pair in enumerate(zip_longest(first, second)) if pair[0] != pair[1]), len(first))


def _format_circle_point(angle_deg: float) -> str:
    angle_rad = math.radians(angle_deg)
    return f"{GRAPH_RADIUS * math.cos(angle_rad):.0f},{GRAPH_RADIUS * math.sin(angle_rad):.0f}"


def plot_gain_histogram(gains: list[float]) -> Chart:
    percent = 100 * np.array(gains)
    axis = Scale.fit_values(percent)
    step_count = round((axis.top - axis.bottom) / axis.step)
    counts, _ = np.histogram(percent.clip(axis.bottom, axis.top), step_count * BINS_PER_STEP, (axis.bottom, axis.top))
    heights = counts.astype(float)
    scale = Scale.fit_values(heights, min_span=MIN_STATION_SPAN)
    ticks = [
        Tick(step / step_count, f"{axis.bottom + step * axis.step:z.3g}%", is_minor=step_count > 3 and step % 2 == 1)
        for step in range(step_count + 1)
    ]
    return Chart(f"The gains of {len(gains)} stations", scale, "", [scale.draw_bars(heights, "bar")], ticks)


def plot_station_counts(rounds: list[RoundSummary]) -> Chart:
    heights = np.array([each.stations for each in rounds], float)
    scale = Scale.fit_values(heights, min_span=MIN_STATION_SPAN)
    return Chart("Stations in each recent round", scale, "", [scale.draw_bars(heights, "band")], _label_rounds(rounds))


def plot_mean_gains(rounds: list[RoundSummary]) -> Chart:
    percent = 100 * np.array([each.mean_gain for each in rounds], float)  # None becomes NaN
    scale = Scale.fit_values(percent)
    line = scale.draw_line(percent, "expected")
    return Chart("The mean gain after each recent round", scale, "%", [line], _label_rounds(rounds))


def plot_total(intervals: list[TotalInterval]) -> Chart:
    low_kw, high_kw, mean_kw = np.array([(each.p10_kw, each.p90_kw, each.mean_kw) for each in intervals]).T
    scale = Scale.fit_values(low_kw, high_kw, mean_kw)
    paths = [scale.draw_band(low_kw, high_kw, "band"), scale.draw_line(mean_kw, "expected")]
    return Chart("Tomorrow's load in each hour", scale, " kW", paths, _label_hours([each.time for each in intervals]))


def plot_deferrable_energy(hours: list[DeferrableHour]) -> Chart:
    energy_kwh = np.array([hour.deferrable_kwh for hour in hours])
    scale = Scale.fit_values(energy_kwh)
    ticks = _label_hours([hour.time for hour in hours])
    return Chart("The deferrable energy after each hour", scale, " kWh", [scale.draw_bars(energy_kwh, "bar")], ticks)


def _label_hours(iso_times: list[str]) -> list[Tick]:
    """The labels are in the times' own zone."""
    times = list(map(datetime.fromisoformat, iso_times))
    return [
        Tick(index / len(times), f"{start:%H:%M}", is_minor=start.hour % (2 * TICK_STEP_H) != 0)
        for index, start in enumerate(times)
        if start.hour % TICK_STEP_H == 0
    ]


def _label_rounds(rounds: list[RoundSummary]) -> list[Tick]:
    indices = range(len(rounds) - 1, -1, -(len(rounds) // ROUND_TICK_COUNT + 1))
    return [
        Tick((index + 0.5) / len(rounds), str(rounds[index].round), is_minor=number % 2 == 1)
        for number, index in enumerate(indices)
    ]
