"""The fleet's Prometheus metrics, which the rules in `deploy/alerts.yml` evaluate."""

from collections import Counter
from collections.abc import Iterator

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

from fedgame_coordinator.monitoring.problems import PROBLEMS, TRANSIENT_PROBLEMS
from fedgame_coordinator.monitoring.snapshots import SignalReports, Snapshot
from fedgame_coordinator.monitoring.status import STATES, get_problem_key
from fedgame_coordinator.schema import FleetStatus
from fedgame_coordinator.totals.schema import DayTotal, SiteRisk
from fedgame_edge.outputs.metrics import create_gauge, create_labeled_gauge
from fedgame_edge.schema.reports import WARNING_DEPENDS_ON_VALUES

# Limits the number of time series during an outage of a large fleet.
MAX_STATIONS_PER_PROBLEM = 200
_SIGNAL_LABELS = ("signal", "group")


def collect_fleet_metrics(snapshot: Snapshot, is_serving: bool) -> Iterator[Metric]:
    fleet = snapshot.fleet
    yield create_gauge("fedgame_serving", "1 while the broker and the disk work and rounds are running.", is_serving)
    yield from _collect_station_counts(fleet)
    yield _collect_station_problems(fleet)
    yield from _collect_round_metrics(fleet)
    yield from _collect_signal_metrics(snapshot.group_signal_reports())
    for total in snapshot.totals[:1]:
        yield from _collect_total_metrics(total.tomorrow)
        yield from _collect_risk_metrics(total.tomorrow.at_risk)


def _collect_station_counts(fleet: FleetStatus) -> Iterator[Metric]:
    stations = fleet.stations
    states = dict.fromkeys(STATES, 0) | Counter(station.state for station in stations)
    yield create_labeled_gauge("fedgame_stations", "Stations in each state.", "state", states)

    warnings = (station.warnings for station in stations if station.warnings)
    warning_counts = Counter(key for codes in warnings for key in set(map(get_problem_key, codes)))
    by_code = {key: warning_counts[key] for key in (*map(get_problem_key, WARNING_DEPENDS_ON_VALUES), "other")}
    yield create_labeled_gauge("fedgame_warnings", "Stations whose last upload carried each warning.", "code", by_code)

    warned_count = sum(bool(station.notices) for station in stations)
    yield create_gauge("fedgame_stations_warned", "Stations near their budget or certificate expiry.", warned_count)
    declining_count = sum(station.declined_model is not None for station in stations)
    yield create_gauge(
        "fedgame_stations_declining", "Stations that decline the model assigned to them.", declining_count
    )
    rejections = sum(station.rejections for station in stations)
    yield create_gauge("fedgame_rejected_messages", "Messages rejected from the current stations.", rejections)


def _collect_station_problems(fleet: FleetStatus) -> Metric:
    names: dict[str, list[str]] = {key: [] for key in PROBLEMS if key not in TRANSIENT_PROBLEMS}
    for station in fleet.stations:
        for key in station.problems:
            if key in names:
                names[key].append(station.name)
    return _create_station_gauge("fedgame_station_problem", "1 for each problem that a station has.", names)


def _create_station_gauge(metric_name: str, help_text: str, names_by_problem: dict[str, list[str]]) -> Metric:
    metric = GaugeMetricFamily(metric_name, help_text, labels=["station", "problem"])
    for key, stations in names_by_problem.items():
        for name in stations[:MAX_STATIONS_PER_PROBLEM]:
            metric.add_metric([name, key], 1)
    return metric


def _collect_round_metrics(fleet: FleetStatus) -> Iterator[Metric]:
    last_rounds = {cohort.model: cohort.recent_rounds[-1] for cohort in fleet.cohorts}
    rounds = CounterMetricFamily("fedgame_rounds", "Rounds closed.", labels=["model"])
    for model, summary in last_rounds.items():
        rounds.add_metric([model], summary.round)
    yield rounds
    closed_s = {model: summary.closed_s for model, summary in last_rounds.items()}
    yield create_labeled_gauge("fedgame_last_round_timestamp_seconds", "When a round last closed.", "model", closed_s)
    gains = {model: summary.mean_gain for model, summary in last_rounds.items()}
    yield create_labeled_gauge("fedgame_gain_ratio", "The mean fraction of the base's error removed.", "model", gains)


def _collect_signal_metrics(all_reports: list[SignalReports]) -> Iterator[Metric]:
    ends = GaugeMetricFamily(
        "fedgame_signal_end_timestamp_seconds", "The end time of a signal's published values.", labels=_SIGNAL_LABELS
    )
    gaps = GaugeMetricFamily(
        "fedgame_signal_gap_seconds",
        "Time without values in the next 48 hours, before that end.",
        labels=_SIGNAL_LABELS,
    )
    counts = GaugeMetricFamily(
        "fedgame_signal_stations", "Stations with each usage of a signal.", labels=[*_SIGNAL_LABELS, "usage"]
    )
    for series, names in all_reports:
        labels = [series.name, series.group or ""]
        if series.known_until:
            ends.add_metric(labels, series.known_until.timestamp())
            gaps.add_metric(labels, 3600 * series.gap_hours)
        for usage in ("expected", "stored", "used", "unused", "missing", "unknown"):
            counts.add_metric([*labels, usage], len(names[usage]))
    yield from (ends, gaps, counts)


def _collect_total_metrics(day: DayTotal) -> Iterator[Metric]:
    names = day.get_names_by_status()
    counts = {status: len(stations) for status, stations in names.items()}
    yield create_labeled_gauge("fedgame_total_stations", "Sharing stations in each status.", "status", counts)
    del names["covered"]
    yield _create_station_gauge("fedgame_total_problem", "1 for each station that impairs tomorrow's total.", names)
    if day.intervals:
        energies_kwh = {"mean": day.mean_kwh, "P10": day.p10_kwh, "P50": day.p50_kwh, "P90": day.p90_kwh}
        name, peak_kw = "fedgame_total_energy_kilowatthours", day.find_peak_interval()[1].mean_kw
        yield create_labeled_gauge(name, "Tomorrow's energy at the sharing stations.", "statistic", energies_kwh)
        yield create_gauge("fedgame_total_peak_kilowatts", "Their highest hourly mean load tomorrow.", peak_kw)
    if day.deferrable:
        peak_kwh = day.deferrable.peak.deferrable_kwh
        yield create_gauge("fedgame_total_deferrable_kilowatthours", "Tomorrow's most deferrable energy.", peak_kwh)


def _collect_risk_metrics(at_risk: list[SiteRisk]) -> Iterator[Metric]:
    yield create_gauge(
        "fedgame_stations_at_risk", "Stations that may pass their contract limit tomorrow.", len(at_risk)
    )
    worst = at_risk[:MAX_STATIONS_PER_PROBLEM]
    chances, headrooms_kw = {each.name: each.chance for each in worst}, {each.name: each.headroom_kw for each in worst}
    yield create_labeled_gauge("fedgame_contract_chance_ratio", "The probability for each.", "station", chances)
    headroom_help = "The contract limit minus the P90 of tomorrow's peak demand."
    yield create_labeled_gauge("fedgame_contract_headroom_kilowatts", headroom_help, "station", headrooms_kw)
