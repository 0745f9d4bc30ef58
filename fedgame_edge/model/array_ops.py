"""Array operations that run on numpy in a station, and on torch when a package is exported.

Preprocessing and postprocessing are written once, against `xp`, which is either library. The exporter traces them into
the package, so an exported file gives the same results as the station. Such code may use only operations that both
libraries have, and must not branch on array values.
"""

import math
from typing import Any

type Array = Any
type ArrayLibrary = Any  # the module numpy, or torch


def to_float32(xp: ArrayLibrary, values: Any) -> Array:
    return xp.asarray(values, dtype=xp.float32)


def arange_int64(xp: ArrayLibrary, start: int, stop: int) -> Array:
    """Return an int64 range. numpy's default integer has 32 bits on 32-bit ARM, too few for timestamps."""
    return xp.arange(start, stop, dtype=xp.int64)


def take_or_nan(xp: ArrayLibrary, values: Array, index: Array) -> Array:
    """Return `values[index]`, with NaN where `index` is out of range. `values` must not be empty."""
    clipped_index = xp.clip(index, 0, values.shape[0] - 1)
    return xp.where(index == clipped_index, values[clipped_index], math.nan)


def take_along_rows(xp: ArrayLibrary, values: Array, index: Array) -> Array:
    """Return, from each row of `values` [n, k, ...], the items at the same row of `index` [n, m]."""
    return values[arange_int64(xp, 0, index.shape[0])[:, None], index]


def sum_and_count(xp: ArrayLibrary, values: Array) -> tuple[Array, Array]:
    """Return the sum and the count of the non-NaN values along the last axis."""
    is_nan = xp.isnan(values)
    return xp.where(is_nan, 0.0, values).sum(-1), to_float32(xp, ~is_nan).sum(-1)


def compute_nanmean(xp: ArrayLibrary, values: Array) -> Array:
    total, count = sum_and_count(xp, values)
    return xp.where(count > 0, total / xp.clip(count, 1, None), math.nan)


def compute_cumulative_max(xp: ArrayLibrary, values: Array) -> Array:
    """Return the running maximum along the last axis. The cost is quadratic in that axis's length."""
    position = arange_int64(xp, 0, values.shape[-1])
    return xp.amax(xp.where(position <= position[:, None], values[..., None, :], -math.inf), -1)
