"""The timeline of the station's page: its charts, the readout of each interval, and the table of hours."""

import itertools
import math
from collections.abc import Mapping
from datetime import date, datetime, timedelta
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fedgame_edge.model.forecast import Flexibility, Forecast
from fedgame_edge.outputs.rendering import Chart, Scale, Tick
from fedgame_edge.outputs.text_formatting import IDLE_KW, format_amount
from fedgame_edge.timeseries.load_series import LatestPower, LoadSeries

MAX_TICKS = 13
MAX_LIMIT_RATIO = 2  # of a limit to the chart's top: drawing a higher limit would flatten the load
RELATIVE_DAY_NAMES = {-1: "Yesterday", 0: "Today", 1: "Tomorrow"}


class RecentLoad(NamedTuple):
    load: LoadSeries  # of the last week, up to the forecast's first interval
    is_estimated: NDArray[np.bool_]  # for a failed meter
    is_from_sessions: NDArray[np.bool_]  # the sessions' energy is measured, and its timing is estimated
    demand_kw: NDArray[np.float32]
    served_kw: NDArray[np.float32]  # [intervals, 3]: the P10, P50 and P90 that were forecast for them
    latest_power: LatestPower | None
    last_slot_kw: float  # the last known value, however old; NaN if there is none
    is_last_slot_estimated: bool
    is_last_slot_from_sessions: bool
    measured_month_peak_kw: float | None  # over the intervals that contain no estimate
    short_history_s: float | None  # the length of the history, if it is too short for a good forecast


class Interval(NamedTuple):
    """One interval, or the summary of an hour. It has either the load or the forecast; the other fields are NaN."""

    start: datetime
    load_kw: float = math.nan
    is_estimated: bool = False
    expected_kw: float = math.nan
    low_kw: float = math.nan
    high_kw: float = math.nan

    @property
    def is_mean_outside_range(self) -> bool:
        return self.expected_kw > self.high_kw + IDLE_KW or self.expected_kw < self.low_kw - IDLE_KW


class Timeline:
    """Recent load in the first third, then the forecast."""

    def __init__(self, forecast: Forecast, past: RecentLoad, is_live: bool) -> None:
        self._forecast = forecast
        self._relative_day_names = RELATIVE_DAY_NAMES if is_live else {}
        self.interval_s = past.load.interval_s
        first_index = max(0, len(past.load.kw) - math.ceil(len(forecast.times) / 2))
        self.start_s = past.load.start_s + first_index * self.interval_s
        self._served_kw = past.served_kw[first_index:]
        self.has_past_forecasts = not np.isnan(self._served_kw).all()
        is_estimated = past.is_estimated | past.is_from_sessions
        measured = zip(past.load.kw[first_index:].tolist(), is_estimated[first_index:].tolist(), strict=True)
        self._past = [
            Interval(datetime.fromtimestamp(self.start_s + index * self.interval_s, forecast.made_at.tzinfo), *values)
            for index, values in enumerate(measured)
        ]
        self._future = [
            Interval(start, expected_kw=expected_kw, low_kw=low_kw, high_kw=high_kw)
            for start, expected_kw, low_kw, high_kw in zip(
                forecast.times, forecast.mean_kw, forecast.p10_kw, forecast.p90_kw, strict=True
            )
        ]
        self.intervals = self._past + self._future
        self._demand_kw = np.append(past.demand_kw[first_index:], forecast.get_demand().mean_kw)
        self._is_throttled = abs(self._demand_kw - np.append(past.load.kw[first_index:], forecast.mean_kw)) > IDLE_KW
        self.has_demand = bool(self._is_throttled.any())
        self.has_estimates = any(each.is_estimated for each in self._past)
        self.has_mean_outside_range = any(each.is_mean_outside_range for each in self._future)
        self.has_export = any(each.load_kw < -IDLE_KW or each.low_kw < -IDLE_KW for each in self.intervals)

    def get_day_name(self, day: date) -> str:
        return self._relative_day_names.get((day - self._forecast.made_at.date()).days, f"{day:%A}")

    def find_peak(self, day: date) -> Interval:
        """Return the interval of `day` with the highest expected load."""
        return max((each for each in self._future if each.start.date() == day), key=lambda each: each.expected_kw)

    def get_position(self, time: datetime) -> float:
        """Return the horizontal position of `time` in the chart, from 0 to 1."""
        return (time.timestamp() - self.start_s) / self.interval_s / len(self.intervals)

    def build_chart(self, limits_kw: Mapping[str, float]) -> Chart:
        """Return the chart. Its scale includes the days' median peaks, and those of `limits_kw` that are near."""
        load_kw, expected_kw, low_kw, high_kw = np.array(
            [(each.load_kw, each.expected_kw, each.low_kw, each.high_kw) for each in self.intervals]
        ).T
        served_kw = np.pad(self._served_kw, ((0, len(self._future)), (0, 0)), constant_values=np.nan)
        peaks_kw = np.array([day.peak_p50_kw for day in self._forecast.days])
        values_kw = load_kw, expected_kw, low_kw, high_kw, served_kw, self._demand_kw, peaks_kw
        max_limit_kw = MAX_LIMIT_RATIO * Scale.fit_values(*values_kw).top
        scale = Scale.fit_values(*values_kw, np.array([kw for kw in limits_kw.values() if 0 < kw <= max_limit_kw]))
        is_estimated = np.array([each.is_estimated for each in self.intervals])
        adjoins_estimate = np.convolve(is_estimated, np.ones(3))[1:-1] > 0  # so that the two lines connect
        paths = [
            scale.draw_band(served_kw[:, 0], served_kw[:, 2], "earlier"),
            scale.draw_band(low_kw, high_kw, "band"),
            *([scale.draw_line(self._demand_kw, "demand")] if self.has_demand else []),
            scale.draw_line(expected_kw, "expected"),
            scale.draw_line(np.where(adjoins_estimate, load_kw, np.nan), "estimated"),
            scale.draw_line(np.where(is_estimated, np.nan, load_kw), "measured"),
        ]
        return Chart(
            "The last hours' load, and the forecast", scale, " kW", paths, *self._build_time_axis(self.intervals)
        )

    def build_flexibility_charts(self, flexibility: Flexibility) -> tuple[Chart, Chart]:
        """Return the chart of the earliest and the latest load, and that of the deferrable energy."""
        axis = self._build_time_axis(self._future)
        earliest_kw, latest_kw = np.array([flexibility.earliest_kw, flexibility.latest_kw])
        scale = Scale.fit_values(earliest_kw, latest_kw)
        paths = [scale.draw_line(earliest_kw, "demand"), scale.draw_line(latest_kw, "measured")]
        load_chart = Chart("The earliest and the latest load", scale, " kW", paths, *axis)
        energies_kwh = np.array(
            [flexibility.deferrable_p10_kwh, flexibility.deferrable_p90_kwh, flexibility.deferrable_kwh]
        )
        scale = Scale.fit_values(energies_kwh)
        paths = [
            scale.draw_band(energies_kwh[0], energies_kwh[1], "band"),
            scale.draw_line(energies_kwh[2], "expected"),
        ]
        return load_chart, Chart("The deferrable energy", scale, " kWh", paths, *axis)

    def format_readouts(self) -> list[str]:
        """Return the text that `readout.js` shows for each interval."""
        ends = [each.start for each in self.intervals[1:]]
        ends.append(self.intervals[-1].start + timedelta(seconds=self.interval_s))
        return [
            f"{self.get_day_name(each.start.date())} {each.start:%H:%M} to {end:%H:%M}: {_describe_load(each)}"
            + (f"; demand {format_amount(demand_kw)} kW" if is_throttled else "")
            for each, end, demand_kw, is_throttled in zip(
                self.intervals, ends, self._demand_kw.tolist(), self._is_throttled, strict=True
            )
        ]

    def summarize_past_hours(self) -> list[Interval]:
        return [
            Interval(hour[0].start, sum(known_kw) / len(known_kw), any(each.is_estimated for each in hour))
            for hour in _group_by_hour(self._past)
            if (known_kw := [each.load_kw for each in hour if not math.isnan(each.load_kw)])
        ]

    def summarize_future_hours(self) -> list[tuple[date, list[Interval]]]:
        """Return the hours of each day. An hour's range covers the ranges of all its intervals."""
        hours = [
            Interval(
                hour[0].start,
                expected_kw=sum(each.expected_kw for each in hour) / len(hour),
                low_kw=min(each.low_kw for each in hour),
                high_kw=max(each.high_kw for each in hour),
            )
            for hour in _group_by_hour(self._future)
        ]
        return [(day, list(group)) for day, group in itertools.groupby(hours, lambda hour: hour.start.date())]

    def _build_time_axis(self, intervals: list[Interval]) -> tuple[list[Tick], list[Tick]]:
        """Return the ticks of the hours, and those of the days."""
        span_h = len(intervals) * self.interval_s / 3600
        step_h = next((hours for hours in (1, 2, 3, 6) if span_h / hours <= MAX_TICKS), 12)
        ticks = []
        day_starts: dict[date, Tick] = {}
        for index, (start, *_) in enumerate(intervals):
            position = index / len(intervals)
            day_starts.setdefault(start.date(), Tick(position, self.get_day_name(start.date())))
            if start.minute == 0 and start.hour % step_h == 0:
                ticks.append(Tick(position, f"{start:%H:%M}", is_minor=start.hour % (2 * step_h) != 0))
        return ticks, list(day_starts.values())


def _describe_load(interval: Interval) -> str:
    if not math.isnan(interval.expected_kw):
        likely_range = f"{format_amount(interval.low_kw)} to {format_amount(interval.high_kw)} kW"
        reason = " (rare load moves the average outside that range)" if interval.is_mean_outside_range else ""
        return f"{format_amount(interval.expected_kw)} kW expected, likely {likely_range}{reason}"
    if math.isnan(interval.load_kw):
        return "no reading"
    return f"{format_amount(interval.load_kw)} kW {'estimated, not measured' if interval.is_estimated else 'measured'}"


def _group_by_hour(intervals: list[Interval]) -> list[list[Interval]]:
    """The hour that repeats when daylight saving time ends gives two groups."""
    groups = itertools.groupby(intervals, lambda each: (each.start.date(), each.start.hour, each.start.utcoffset()))
    return [list(hour) for _, hour in groups]
