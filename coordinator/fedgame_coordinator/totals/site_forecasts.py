"""The forecasts that sites share, as fixed-size numpy records, so that thousands are summed without a Python loop."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fedgame_coordinator.totals.distribution import estimate_std_from_mean
from fedgame_edge.schema.signals import DETAIL_DAYS, DETAIL_HOURS, ContractRisks, EnergySpreads
from fedgame_edge.timeseries.signal_series import HOUR_S
from fedgame_edge.util.serialization import Vector

QUARTER_S = 900
QUARTERS_PER_HOUR = HOUR_S // QUARTER_S
# The stored format. Each series starts at the forecast's first hour, and is padded with NaN.
FORECAST_DTYPE = np.dtype(
    [
        ("mean_kw", "<f4", DETAIL_HOURS * QUARTERS_PER_HOUR),
        ("std_kw", "<f4", DETAIL_HOURS),
        ("deferrable_kwh", "<f4", DETAIL_HOURS),
        ("chance", "<f4", DETAIL_DAYS),  # of exceeding the contract limit, for each local date from `first_date`
        ("headroom_kw", "<f4", DETAIL_DAYS),
        ("contract_limit_kw", "<f4"),
        ("first_date", "<i4"),  # in days since 1970
        ("std_kwh", "<f4", DETAIL_DAYS),  # of the energy of each local date from `first_energy_date`
        ("first_energy_date", "<i4"),
        ("step_min", "<i2"),
        ("can_export", "?"),
        ("has_std", "?"),  # if False, `std_kw` is estimated from the mean
    ]
)


class ReceivedForecast(NamedTuple):
    group: str
    received_s: float
    hour: int  # of the first value, in hours since 1970
    kw: Vector  # the mean
    step_min: int = 60  # of `kw`; the other series are hourly
    std_kw: Vector | None = None
    can_export: bool = False
    deferrable_kwh: Vector | None = None
    risks: ContractRisks | None = None
    energy_spreads: EnergySpreads | None = None

    def get_end_hour(self) -> int:
        return self.hour + len(self.kw) * self.step_min // 60

    def pack_record(self) -> bytes:
        """Return one record of FORECAST_DTYPE."""
        record = np.zeros(1, FORECAST_DTYPE)
        risks = self.risks or ContractRisks(np.nan, 0, [], [])
        spreads = self.energy_spreads or EnergySpreads(0, [])
        for name, values in {
            "mean_kw": np.repeat(self.kw, self.step_min * 60 // QUARTER_S),
            "std_kw": estimate_std_from_mean(self.kw) if self.std_kw is None else self.std_kw,
            "deferrable_kwh": np.empty(0) if self.deferrable_kwh is None else self.deferrable_kwh,
            "chance": np.array(risks.chances_permille) / 1000,
            "headroom_kw": np.array(risks.headrooms_w) / 1000,
            "std_kwh": np.array(spreads.stds_wh) / 1000,
        }.items():
            record[name] = np.nan
            record[name][0, : len(values)] = values
        record["contract_limit_kw"], record["first_date"] = risks.limit_kw, risks.first_date
        record["first_energy_date"] = spreads.first_date
        record["step_min"], record["has_std"] = self.step_min, self.std_kw is not None
        record["can_export"] = self.can_export or (self.kw < 0).any()
        return record.tobytes()


class MissingForecast(NamedTuple):
    """A station has consented to sharing, and its request had no usable forecast."""

    group: str
    has_wrong_clock: bool = False  # it had a forecast that does not start now


class SiteForecasts(NamedTuple):
    """Arrays with one row for each sharing site. A site without a forecast has an `end_hour` of 0."""

    names: NDArray[np.object_]
    groups: NDArray[np.object_]
    received_s: NDArray[np.float64]
    due_s: NDArray[np.float64]  # a forecast that was received before this time is late
    hour: NDArray[np.int64]
    end_hour: NDArray[np.int64]
    has_wrong_clock: NDArray[np.bool_]
    has_broken_meter: NDArray[np.bool_]
    records: NDArray[np.void]  # of FORECAST_DTYPE

    def select_rows(self, rows: list[int]) -> "SiteForecasts":
        return SiteForecasts._make(column[rows] for column in self)

    def get_energy_std_kwh(self, epoch_day: int) -> NDArray[np.float32]:
        """Return [sites], for the local date `epoch_day` in days since 1970. NaN where a site has not shared it."""
        return _take_values(self.records["std_kwh"], epoch_day - self.records["first_energy_date"][:, None])[:, 0]

    def sample_hours(self, name: str, times_s: NDArray[np.int64]) -> NDArray[np.float32]:
        """Return [sites, times]: the hourly means of the series `name`, with NaN outside each forecast."""
        values = self.records[name]
        steps_per_hour = values.shape[1] // DETAIL_HOURS
        hourly = sum(values[:, step::steps_per_hour] for step in range(steps_per_hour)) / np.float32(steps_per_hour)
        return _take_values(hourly, times_s // HOUR_S - self.hour[:, None])

    def sample_extended_series(self, name: str, times_s: NDArray[np.int64]) -> NDArray[np.float32]:
        """Return [sites, times]. A time outside a forecast gets the value at that time of the nearest day in it."""
        values = np.ascontiguousarray(self.records[name])
        steps_per_hour = values.shape[1] // DETAIL_HOURS
        day_length = 24 * steps_per_hour
        lengths = np.count_nonzero(~np.isnan(values), axis=1)
        # Few sites differ in these two, so the indices are computed once for each distinct pair.
        keys, rows = np.unique(self.hour * (values.shape[1] + 1) + lengths, return_inverse=True)
        hour, length = np.divmod(keys[:, None], values.shape[1] + 1)
        index = times_s * steps_per_hour // HOUR_S - hour * steps_per_hour
        wrapped = np.where(index < 0, index + day_length, length - day_length + (index - length) % day_length)
        return _take_values(values, np.where((index < 0) | (index >= length), wrapped, index)[rows])


def _take_values(values: NDArray[np.float32], index: NDArray[np.int64]) -> NDArray[np.float32]:
    """Return each row's values at that row of `index`, with NaN where it is out of range."""
    row_count, length = values.shape
    taken: NDArray[np.float32] = values.take(index + length * np.arange(row_count)[:, None], mode="clip")
    taken[(index < 0) | (index >= length)] = np.nan
    return taken
