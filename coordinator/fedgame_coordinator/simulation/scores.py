"""Accumulates the error metrics of forecasts."""

import statistics
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from fedgame_edge.timeseries.load_series import LoadSeries
from fedgame_edge.training.validation import compute_pinball_loss

ROUNDING_KW = 1e-3
SPARSE_STRIDE = 13  # coprime with the intervals per day, so the origins cover every time of day
METRICS = ("qs", "icp", "width", "mae")


def compute_scale_kw(load: LoadSeries) -> float:
    """Return the mean absolute load, which scales the errors. The signed mean of a site with solar may be near 0."""
    return float(np.nanmean(np.abs(load.kw), dtype=np.float64)) if load.count_known_days() else 0.0


def average_scores(scores: Iterable[dict[str, float] | None]) -> dict[str, float] | None:
    known = [each for each in scores if each]
    if not known:
        return None
    return {key: statistics.fmean(each[key] for each in known) for key in known[0]}


@dataclass
class ScoreAccumulator:
    """Sums of each metric by lead, over the targets whose load is known."""

    sums: NDArray[np.float64]  # [4, leads], in the order of METRICS
    count: NDArray[np.float64]

    @classmethod
    def create_empty(cls, leads: int) -> "ScoreAccumulator":
        return cls(np.zeros((len(METRICS), leads)), np.zeros(leads))

    def add_forecasts(self, quantiles_kw: NDArray[np.floating], actual_kw: NDArray[np.floating]) -> None:
        low, median, high = np.moveaxis(quantiles_kw, -1, 0)
        is_covered = (low - ROUNDING_KW <= actual_kw) & (actual_kw <= high + ROUNDING_KW)
        loss_kw = compute_pinball_loss(quantiles_kw, actual_kw).mean(-1)
        metrics = np.stack([loss_kw, is_covered, high - low, np.abs(median - actual_kw)])
        is_known = ~np.isnan(actual_kw + median)
        self.sums += np.where(is_known, metrics, 0).sum(1)
        self.count += is_known.sum(0)

    def compute_scores(self, scale_kw: float, lead: int | None = None) -> dict[str, float] | None:
        """Return the mean metrics of `lead`, or of all leads. None if there is no target or `scale_kw` is 0."""
        leads = slice(None) if lead is None else slice(lead, lead + 1)
        count = self.count[leads].sum()
        if not count or not scale_kw > 0:
            return None
        qs, icp, width, mae = (self.sums[:, leads].sum(1) / count).tolist()
        return {
            "qs_kw": qs,
            "mae_kw": mae,
            "width_kw": width,
            "icp": icp,
            "scaled_qs": qs / scale_kw,
            "scaled_width": width / scale_kw,
            "scaled_mae": mae / scale_kw,
        }


@dataclass
class EnergyAccumulator:
    """The energy error over the first `interval_count` intervals of the forecasts whose load is fully known."""

    interval_count: int
    interval_s: int
    forecast_count: int = 0
    error_kwh: float = 0
    actual_kwh: float = 0

    def add_forecasts(self, mean_kw: NDArray[np.floating], actual_kw: NDArray[np.floating]) -> None:
        hours = self.interval_s / 3600
        expected_kwh = mean_kw[:, : self.interval_count].sum(1, np.float64) * hours
        actual_kwh = actual_kw[:, : self.interval_count].sum(1, np.float64) * hours
        is_known = ~np.isnan(expected_kwh + actual_kwh)
        self.forecast_count += int(is_known.sum())
        self.error_kwh += float(np.abs(expected_kwh - actual_kwh)[is_known].sum())
        self.actual_kwh += float(np.abs(actual_kwh)[is_known].sum())

    def compute_scores(self) -> dict[str, float] | None:
        if not self.forecast_count:
            return None
        return {
            "hours": self.interval_count * self.interval_s / 3600,
            "error_kwh": self.error_kwh / self.forecast_count,
            "actual_kwh": self.actual_kwh / self.forecast_count,
        }
