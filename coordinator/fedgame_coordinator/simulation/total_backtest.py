"""Backtests the fleet's total, from one origin a day, beside an eight-week average of the measured total."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedgame_coordinator.simulation.baselines import predict_daily_average, predict_daily_profile
from fedgame_coordinator.simulation.scenario import BacktestSetup
from fedgame_coordinator.simulation.scores import ROUNDING_KW
from fedgame_coordinator.totals.distribution import compute_total_forecast
from fedgame_edge.timeseries.load_series import DAY_S
from fedgame_edge.training.validation import compute_pinball_loss

CSV_HEADER = "origin,time,mean,quantile_P10,quantile_P50,quantile_P90,actual"

Values = NDArray[np.floating]


class TotalBacktest:
    """Arrays of forecasts are [daily origins, horizon, 4]: the mean, and then the quantiles."""

    def __init__(self, setup: BacktestSetup, forecasts_kw: dict[str, NDArray[np.float32]]) -> None:
        """`forecasts_kw` are by station. A station with no reading in the test days is omitted from the total."""
        self._setup = setup
        self._names = [name for name in forecasts_kw if setup.has_test_load(name)]
        self._origins = setup.select_daily_origins()
        self._targets = self._origins[:, None] + np.arange(setup.horizon)
        # It is unknown wherever one station's load is: a partial sum would look like a forecast error.
        self.actual_kw = np.zeros_like(setup.grid.kw) + (0 if self._names else np.nan)
        for name in self._names:
            self.actual_kw += setup.loads[name].kw

        edges = self._origins[:, None] + np.arange(setup.horizon + 1)
        times_s = setup.grid.start_s + np.arange(edges.max() + 1) * setup.grid.interval_s
        edge_dates = ((times_s + setup.calendar.get_offsets_s(times_s)) // DAY_S)[edges]
        edge_days = edge_dates - edge_dates[:, :1]
        has_tomorrow = ((edge_days > 1) & (edges <= len(setup.grid.kw))).any(1, keepdims=True)
        self._is_tomorrow = (edge_days[:, :-1] == 1) & has_tomorrow

        self._total_kw = np.full((*self._targets.shape, 4), np.nan)
        for row, days in enumerate(edge_days[:, :-1] if self._names else ()):
            # Rounded as a station's forecast is, so that `forecasts.csv` reproduces the total.
            sites_kw = np.stack([forecasts_kw[name][row] for name in self._names], dtype=np.float64).round(3)
            for day in np.unique(days):  # the coordinator combines one day at a time
                day_kw = sites_kw[:, days == day]
                total = compute_total_forecast(day_kw[..., 0], day_kw[..., 1:], setup.grid.interval_s)
                self._total_kw[row, days == day] = np.column_stack([total.mean_kw, total.quantiles_kw])

    def format_csv(self) -> str:
        """An unknown value is an empty cell."""
        lines = [CSV_HEADER]
        for row, lead in np.argwhere(self._targets < len(self.actual_kw)).tolist():
            origin, target = self._targets[row, [0, lead]].tolist()
            times = (self._setup.get_local_time(index).isoformat() for index in (origin, target))
            values_kw = [*self._total_kw[row, lead].tolist(), float(self.actual_kw[target])]
            lines.append(",".join([*times, *("" if math.isnan(kw) else f"{kw:z.3f}" for kw in values_kw)]))
        return "\n".join(lines) + "\n"

    def get_day_ahead_quantiles(self) -> Values:
        """Return [intervals, 3] on the grid: the quantiles forecast on the day before, or NaN."""
        quantiles_kw = np.full((len(self.actual_kw), 3), np.nan)
        quantiles_kw[self._targets[self._is_tomorrow]] = self._total_kw[self._is_tomorrow][:, 1:]
        return quantiles_kw

    def compute_scores(self) -> dict[str, Any]:
        """Score each origin's next day. `forecast` and `average` share their intervals, and are None without any."""
        setup = self._setup
        actual_kw = setup.select_targets(self.actual_kw, self._origins)
        average_kw = self._predict_average()
        is_scored = self._is_tomorrow & ~np.isnan(actual_kw + average_kw[..., 0])
        scores: dict[str, Any] = {
            "stations": len(self._names),
            "stations_with_gaps": [
                name for name in self._names if np.isnan(setup.loads[name].kw[setup.test_start :]).any()
            ],
            "days": int(is_scored.any(1).sum()),
            "intervals": int(is_scored.sum()),
            "unscored_intervals": int(self._is_tomorrow.sum() - is_scored.sum()),
            "forecast": None,
            "average": None,
            "gain_std": None,
        }
        if not np.abs(actual_kw[is_scored]).any():
            return scores
        daily_errors_kw = []
        for label, forecast_kw in (("forecast", self._total_kw), ("average", average_kw)):
            scores[label] = _score_intervals(forecast_kw[is_scored], actual_kw[is_scored])
            errors_kw = np.where(is_scored, np.abs(forecast_kw[..., 0] - actual_kw), 0)
            daily_errors_kw.append(errors_kw.sum(1)[is_scored.any(1)])
        own_kw, reference_kw = daily_errors_kw
        if len(own_kw) > 1 and reference_kw.any():  # the standard error of the relative reduction of `mae_kw`
            scores["gain_std"] = float(
                (own_kw - reference_kw).std(ddof=1) / math.sqrt(len(own_kw)) / reference_kw.mean()
            )
        return scores

    def _predict_average(self) -> Values:
        """The average may read as far back as the station with the longest history."""
        setup = self._setup
        start_s = min(map(setup.get_history_start_s, setup.loads))
        total = replace(setup.grid, kw=self.actual_kw)
        visible = total.slice_by_time(start_s, total.end_s).slice_by_time(total.start_s, total.end_s)
        arguments = visible, setup.calendar, self._origins, setup.horizon
        return np.concatenate([predict_daily_average(*arguments), predict_daily_profile(*arguments)], -1)


def _score_intervals(forecast_kw: Values, actual_kw: Values) -> dict[str, float]:
    """`error` and `bias` are those of the mean, over the mean absolute load."""
    mean_kw, p10_kw, _, p90_kw = forecast_kw.T
    load_kw = np.abs(actual_kw).mean(dtype=np.float64)
    mae_kw = np.abs(mean_kw - actual_kw).mean(dtype=np.float64)
    is_above = actual_kw > p90_kw + ROUNDING_KW
    return {
        "mae_kw": float(mae_kw),
        "error": float(mae_kw / load_kw),
        "bias": float((mean_kw - actual_kw).mean(dtype=np.float64) / load_kw),
        "qs_kw": float(compute_pinball_loss(forecast_kw[:, 1:], actual_kw).mean()),
        "icp": float(((actual_kw >= p10_kw - ROUNDING_KW) & ~is_above).mean()),
        "above_p90": float(is_above.mean()),
    }
