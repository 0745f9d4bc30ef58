"""The Jinja2 environment and the chart geometry of all pages. Import it lazily, since it loads Jinja2.

`web/chart.html` renders a `Chart`. A position is a fraction of the chart's width, from 0 to 1.
"""

import itertools
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import jinja2
import numpy as np
from markupsafe import Markup, escape
from numpy.typing import NDArray

from fedgame_edge.outputs import text_formatting

VIEWBOX_SIZE = 1000  # width and height
MAX_GRID_STEPS = 5
LONG_LABEL_VALUE = 10_000  # from this value on, a label omits its unit

Values = NDArray[np.floating]


def create_environment(*template_directories: Path) -> jinja2.Environment:
    """Return an autoescaping environment that searches `template_directories`, then the shared templates."""
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader([*template_directories, text_formatting.WEB_DIRECTORY]),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "amount": text_formatting.format_amount,
        "ago": text_formatting.format_age,
        "chance": text_formatting.format_chance,
        "counted": text_formatting.format_count,
        "duration": text_formatting.format_duration,
        "inline_code": _format_inline_code,
        "percent": "{:.0%}".format,
        "signed_percent": "{:+z.1%}".format,
        "thousands": "{:,.0f}".format,
    }
    return environment


def _format_inline_code(text: str) -> Markup:
    """Escape `text`, and turn each span between one or two backticks into a code element."""
    return Markup(re.sub(r"(``?)(.+?)\1(?!`)", r"<code>\2</code>", escape(text)))


class SvgPath(NamedTuple):
    css_class: str
    data: str


class Tick(NamedTuple):
    position: float
    label: str
    is_minor: bool = False  # hidden on a narrow screen


@dataclass(frozen=True)
class Scale:
    """A value axis that includes zero and has gridlines at round numbers."""

    bottom: float
    top: float
    step: float

    @classmethod
    def fit_values(cls, *series: Values, min_span: float = 1) -> "Scale":
        values = np.concatenate([[0], *(np.ravel(each) for each in series)])
        lowest = float(np.nanmin(values))
        highest = max(float(np.nanmax(values)), lowest + min_span)
        min_step = (highest - lowest) / MAX_GRID_STEPS
        power_of_ten = 10.0 ** math.floor(math.log10(min_step))
        step = next(factor * power_of_ten for factor in (1, 2, 5, 10) if factor * power_of_ten >= min_step)
        return cls(math.floor(lowest / step) * step, math.ceil(highest / step) * step, step)

    def get_offset(self, value: float) -> float:
        """Return the vertical position of `value`: 0 at the top, 1 at the bottom."""
        return (self.top - value) / (self.top - self.bottom)

    def label_gridlines(self, unit: str) -> dict[float, str]:
        """Return the label of each gridline by its value. Zero always has the `unit` suffix."""
        has_unit = max(self.top, -self.bottom) < LONG_LABEL_VALUE
        indices = range(round(self.bottom / self.step), round(self.top / self.step) + 1)
        values = [index * self.step for index in indices]
        return {value: f"{round(value, 9):,.9g}{unit if has_unit or not value else ''}" for value in values}

    def draw_line(self, values: Values, css_class: str) -> SvgPath:
        """Each value is centered in an equal part of the width. NaN breaks the line; `h0` makes one value a dot."""
        return SvgPath(css_class, "".join(f"M{' '.join(points)}h0" for points in self._split_segments(values)))

    def draw_band(self, low: Values, high: Values, css_class: str) -> SvgPath:
        edges = zip(self._split_segments(low), self._split_segments(high), strict=True)
        return SvgPath(css_class, "".join(f"M{' '.join(lower + upper[::-1])}Z" for lower, upper in edges))

    def draw_bars(self, values: Values, css_class: str) -> SvgPath:
        width = VIEWBOX_SIZE / len(values)
        zero_y = self._format_y(0)
        bars = (
            f"M{(index + 0.1) * width:.1f},{zero_y}V{self._format_y(value)}h{0.8 * width:.1f}V{zero_y}Z"
            for index, value in enumerate(values.tolist())
            if value and not math.isnan(value)
        )
        return SvgPath(css_class, "".join(bars))

    def _split_segments(self, values: Values) -> list[list[str]]:
        """Return the points of each run of values that are not NaN."""
        points = [(VIEWBOX_SIZE * (index + 0.5) / len(values), value) for index, value in enumerate(values.tolist())]
        runs = itertools.groupby(points, lambda point: math.isnan(point[1]))
        return [[f"{x:.1f},{self._format_y(value)}" for x, value in run] for is_gap, run in runs if not is_gap]

    def _format_y(self, value: float) -> str:
        return f"{VIEWBOX_SIZE * self.get_offset(value):.0f}"


@dataclass(frozen=True)
class Chart:
    description: str
    scale: Scale
    unit: str  # with its leading space, if it needs one
    paths: Sequence[SvgPath]
    ticks: Sequence[Tick] = ()
    day_starts: Sequence[Tick] = ()
    viewbox_size = VIEWBOX_SIZE
