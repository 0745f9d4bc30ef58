"""Archives a sample of the served forecasts, to score them against the measured load."""

import numpy as np
from numpy.typing import NDArray

from fedgame_edge.model.forecast import Forecast
from fedgame_edge.schema.training import QUANTILE_LEVELS
from fedgame_edge.timeseries.load_series import LoadSeries
from fedgame_edge.util.sqlite import Database

ARCHIVE_INTERVAL_S = 6 * 3600
MAX_ARCHIVED_FORECASTS = 60  # 15 days; the drift check uses 14


def archive_forecast(database: Database, forecast: Forecast) -> None:
    """Store `forecast`, unless it is based on no load or another is within `ARCHIVE_INTERVAL_S` of it."""
    origin_s = int(forecast.times[0].timestamp())
    if forecast.last_reading is None:
        return
    if database.query("SELECT 1 FROM forecasts WHERE abs(origin_s - ?) < ?", origin_s, ARCHIVE_INTERVAL_S):
        return
    quantiles = np.array([forecast.p10_kw, forecast.p50_kw, forecast.p90_kw], "<f4").tobytes()
    means = np.array(forecast.mean_kw, "<f4").tobytes()
    with database.transaction() as connection:
        connection.execute(
            "INSERT INTO forecasts (origin_s, interval_s, quantiles, means) VALUES (?, ?, ?, ?)",
            (origin_s, forecast.interval.total_seconds(), quantiles, means),
        )
        # Evict by distance from now, so that entries from a clock that was far ahead cannot displace valid ones.
        connection.execute(
            "DELETE FROM forecasts WHERE origin_s NOT IN"
            " (SELECT origin_s FROM forecasts ORDER BY abs(origin_s - ?) LIMIT ?)",
            (origin_s, MAX_ARCHIVED_FORECASTS),
        )


def list_archived_intervals_s(database: Database, start_s: int, end_s: int) -> list[int]:
    """Return the interval length of each forecast archived from `start_s` to `end_s`, newest first."""
    query = "SELECT interval_s FROM forecasts WHERE origin_s BETWEEN ? AND ? ORDER BY origin_s DESC"
    return [int(interval_s) for (interval_s,) in database.query(query, start_s, end_s)]


def read_archived_kw(database: Database, grid: LoadSeries) -> NDArray[np.float32]:
    """Return [intervals, 4]: P10, P50, P90 and the mean, from the newest archived forecast of each interval of `grid`.

    Missing values are NaN. The first release stored no means.
    """
    archived_kw = np.full((len(grid.kw), len(QUANTILE_LEVELS) + 1), np.nan, np.float32)
    query = "SELECT origin_s, quantiles, means FROM forecasts WHERE interval_s = ? ORDER BY origin_s"
    for origin_s, quantiles, means in database.query(query, grid.interval_s):
        quantiles_kw = np.frombuffer(quantiles, "<f4").reshape(len(QUANTILE_LEVELS), -1)
        means_kw = np.frombuffer(means, "<f4") if means else np.full(quantiles_kw.shape[1], np.nan)
        indices = (origin_s - grid.start_s) // grid.interval_s + np.arange(len(means_kw))
        is_on_grid = (indices >= 0) & (indices < len(archived_kw))
        archived_kw[indices[is_on_grid]] = np.vstack([quantiles_kw, means_kw]).T[is_on_grid]
    return archived_kw
