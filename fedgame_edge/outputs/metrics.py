"""Prometheus metrics. Each scrape computes them from the stored state, so none is cached."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping

from prometheus_client import Metric, generate_latest
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from fedgame_edge.model.forecast import Forecast, Risk
from fedgame_edge.schema.reports import WARNING_DEPENDS_ON_VALUES
from fedgame_edge.timeseries.load_series import LatestPower

MEDIA_TYPE = "text/plain; version=0.0.4"
_RISK_GAUGES = {  # in the order of the fields of `Risk`
    "fedgame_day_risk_power_kilowatts": "The power that a risk refers to.",
    "fedgame_day_risk_chance_ratio": "The probability that a day's peak demand exceeds that power.",
    "fedgame_day_risk_headroom_kilowatts": "That power minus the P90 of a day's peak demand.",
}


class _StaticCollector(Collector):
    def __init__(self, metrics: Iterable[Metric]) -> None:
        self._metrics = metrics

    def collect(self) -> Iterable[Metric]:
        return self._metrics


def format_metrics(metrics: Iterable[Metric]) -> str:
    return generate_latest(_StaticCollector(metrics)).decode()


def create_gauge(name: str, help_text: str, value: float | None) -> Metric:
    """If `value` is None, the gauge has no sample."""
    return GaugeMetricFamily(name, help_text, value)


def create_labeled_gauge(name: str, help_text: str, label: str, values: Mapping[str, float | None]) -> Metric:
    metric = GaugeMetricFamily(name, help_text, labels=[label])
    for key, value in values.items():
        if value is not None:
            metric.add_metric([key], value)
    return metric


def collect_station_metrics(
    forecast: Forecast, latest_power: LatestPower | None, fleet_problem: str
) -> Iterator[Metric]:
    counts = Counter(warning.code for warning in forecast.warnings)
    yield create_gauge("fedgame_forecast_stale", "1 if there is no load, or it ended over an hour ago.", forecast.stale)
    counts_by_code = {code: counts[code] for code in WARNING_DEPENDS_ON_VALUES}
    yield create_labeled_gauge("fedgame_site_warnings", "The number of active warnings.", "code", counts_by_code)
    yield create_gauge("fedgame_fleet_problem", "1 if the last contact with the fleet failed.", bool(fleet_problem))
    if latest_power:
        yield create_gauge("fedgame_load_kilowatts", "The latest power.", latest_power.power_kw)
        estimate_help = "The part of the latest power that is estimated for silent meters."
        yield create_gauge("fedgame_load_estimated_kilowatts", estimate_help, latest_power.estimated_kw)
    if forecast.last_reading:  # a forecast without load is meaningless
        end_s = forecast.last_reading.timestamp()
        yield create_gauge("fedgame_last_reading_timestamp_seconds", "The end of the known load.", end_s)
        yield from _collect_forecast_metrics(forecast)


def _collect_forecast_metrics(forecast: Forecast) -> Iterator[Metric]:
    yield create_gauge("fedgame_expected_kilowatts", "The mean forecast for the current interval.", forecast.mean_kw[0])
    days = dict(zip(("today", "tomorrow"), forecast.days, strict=False))
    energies_kwh = {name: day.kwh_mean for name, day in days.items()}
    peaks_kw = {name: day.peak_p50_kw for name, day in days.items()}
    high_peaks_kw = {name: day.peak_p90_kw for name, day in days.items()}
    energy_help = "The expected energy of the rest of a day."
    yield create_labeled_gauge("fedgame_day_energy_kilowatthours", energy_help, "day", energies_kwh)
    yield create_labeled_gauge("fedgame_day_peak_kilowatts", "The P50 of a day's peak.", "day", peaks_kw)
    yield create_labeled_gauge("fedgame_day_peak_p90_kilowatts", "The P90 of a day's peak.", "day", high_peaks_kw)
    demand_peaks_kw = {name: day.get_demand().peak_p90_kw for name, day in days.items()}
    demand_help = "The P90 of a day's peak with no load manager. A power minus this is its headroom."
    yield create_labeled_gauge("fedgame_day_demand_peak_p90_kilowatts", demand_help, "day", demand_peaks_kw)
    yield from _collect_risk_metrics({name: forecast.risks(day) for name, day in days.items()})


def _collect_risk_metrics(risks_by_day: Mapping[str, Mapping[str, Risk]]) -> Iterator[Metric]:
    metrics = [GaugeMetricFamily(name, help_text, labels=["day", "risk"]) for name, help_text in _RISK_GAUGES.items()]
    for day_name, risks in risks_by_day.items():
        for kind, risk in risks.items():
            for metric, value in zip(metrics, risk, strict=True):
                metric.add_metric([day_name, kind], value)
    yield from metrics
