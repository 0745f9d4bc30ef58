"""The sentences that summarize a backtest's report.

They average errors over the stations in kW, on the test days. With scaled errors, a site that was idle for most of the
data would outweigh all others.
"""

import math
import statistics
from collections.abc import Iterable
from typing import Any

from fedgame_coordinator.simulation.baselines import BASELINES
from fedgame_coordinator.simulation.flexibility import describe_flexibility
from fedgame_coordinator.simulation.reliability import RISK_DESCRIPTIONS
from fedgame_coordinator.simulation.scenario import STANDALONE_METHODS
from fedgame_coordinator.simulation.scores import average_scores
from fedgame_edge.outputs.text_formatting import format_amount, format_count

MIN_GAIN = 0.01  # a smaller gain justifies neither running a fleet nor replacing an average
MIN_DOMINANT_SHARE = 0.25  # of the error, for a site that also has twice the others' mean error
MIN_BIN_DAYS = 20  # a reliability bin with fewer site-days says little
MAX_LISTED_NAMES = 10
PROFILE = "daily profile"

Report = dict[str, Any]
StationResults = dict[str, dict[str, Any]]  # one method's results, by station


def compute_gain(
    results: StationResults, reference: StationResults, names: Iterable[str] | None = None
) -> float | None:
    """Return the relative reduction of the quantile score from `reference` to `results`, where both have one."""
    scored_names = [name for name in names or results if results[name]["scores"] and reference[name]["scores"]]
    reference_error_kw = sum(reference[name]["scores"]["qs_kw"] for name in scored_names)
    if reference_error_kw < 1e-3:
        return None
    return float(1 - sum(results[name]["scores"]["qs_kw"] for name in scored_names) / reference_error_kw)


def compute_error_shares(results: StationResults) -> dict[str, float]:
    """Return each scored station's share of the summed quantile score."""
    errors_kw = {name: station["scores"]["qs_kw"] for name, station in results.items() if station["scores"]}
    total_kw = sum(errors_kw.values())
    return {name: error_kw / total_kw for name, error_kw in errors_kw.items() if total_kw}


def summarize_report(report: Report) -> list[str]:
    if not report["scores"]:
        return ["No station has any load in the test days, so there is nothing to score."]
    sentences = [
        _describe_accuracy(report),
        _describe_energy_error(report),
        _describe_profile_gain(report),
        _describe_fleet_gain(report),
        _describe_dominant_site(report),
        _describe_omitted_sites(report),
        _describe_total(report["total"]),
        _describe_total_gaps(report["total"]),
        _describe_reliability(report["reliability"]),
        _describe_history_limit(report),
        _describe_demand(report),
        *describe_flexibility(report["flexibility"]),
    ]
    return [sentence for sentence in sentences if sentence]


def _describe_accuracy(report: Report) -> str:
    scored = [station for station in report["stations"].values() if station["scores"]]
    load_kw = statistics.fmean(station["test_absolute_kw"] for station in scored)
    horizon = _format_duration(report["horizon"] * report["interval_min"])
    return (
        f"Up to {horizon} ahead, a site's forecast would be off by {format_amount(report['scores']['mae_kw'])} kW "
        f"on average, where the average load is {format_amount(load_kw)} kW. The load stayed within the forecast's "
        f"likely range {report['scores']['icp']:.0%} of the time."
    )


def _describe_energy_error(report: Report) -> str:
    scored = [station["energy"] for station in report["stations"].values() if station["energy"]]
    if not scored:
        return ""
    error_kwh = statistics.fmean(each["error_kwh"] for each in scored)
    actual_kwh = statistics.fmean(each["actual_kwh"] for each in scored)
    return (
        f"The energy of the next {_format_duration(60 * scored[0]['hours'])} would be off by "
        f"{format_amount(error_kwh)} kWh, out of {format_amount(actual_kwh)} kWh."
    )


def _describe_profile_gain(report: Report) -> str:
    gain = compute_gain(report["stations"], report["compared"][PROFILE]["stations"])
    profile = "a simple profile, the usual load at that time of day"
    if gain is None:
        return f"The forecast cannot be compared with {profile}, which has no error or no history here."
    if not _reaches_threshold(gain):
        return f"A site's forecast is no better than {profile}: its error is {_format_small_gain(gain, 'the profile')}."
    return f"The forecast's error is {_format_gain(gain)} that of {profile}."


def _describe_fleet_gain(report: Report) -> str:
    """Compare the first federated method with the best standalone method that was run."""
    methods = {label: each["stations"] for label, each in {report["method"]: report, **report["compared"]}.items()}
    federated = [stations for label, stations in methods.items() if label not in (*STANDALONE_METHODS, *BASELINES)]
    if len(report["stations"]) == 1:
        return "The file has one site, so it cannot show whether joining a fleet pays."
    if not federated:
        return "This run formed no fleet. To see whether joining one pays, add `--compare game`."
    gains = {label: compute_gain(federated[0], methods[label]) for label in STANDALONE_METHODS if label in methods}
    known = {label: gain for label, gain in gains.items() if gain is not None}
    if not known:
        return "No site ran alone here. To see whether joining a fleet pays, add `--compare base,local`."

    best = min(known, key=lambda label: known[label])
    reference = "each site learning alone" if best == "local" else "the model as it is shipped, with no fleet"
    if _reaches_threshold(known[best]):
        conclusion = "pays here" if "local" in known else "may pay here, though learning alone was not tried"
        sentence = f"Joining a fleet {conclusion}: the error is {_format_gain(known[best])} that of {reference}."
    else:
        sentence = f"Joining a fleet does not pay here: the error is {_format_small_gain(known[best], reference)}."
    newcomer_gain = compute_gain(federated[0], methods[best], report["newcomers"]) if report["newcomers"] else None
    if newcomer_gain is not None:
        sentence += f" For the new sites it is {_format_gain(newcomer_gain)} that."
    return sentence


def _describe_dominant_site(report: Report) -> str:
    shares = compute_error_shares(report["stations"])
    if len(shares) < 2:
        return ""
    name = max(shares, key=lambda name: shares[name])
    if shares[name] < max(MIN_DOMINANT_SHARE, 2 * (1 - shares[name]) / (len(shares) - 1)):
        return ""
    sentence = f"One site largely sets these results: {_format_names([name])} has {shares[name]:.0%} of the error."
    gain = compute_gain(report["stations"], report["compared"][PROFILE]["stations"], shares.keys() - {name})
    if gain is not None:
        sentence += f" Without it, the forecast's error is {_format_gain(gain)} that of the profile."
    return f"{sentence} `--exclude` omits a site."


def _describe_omitted_sites(report: Report) -> str:
    unscored = [name for name, station in report["stations"].items() if not station["scores"]]
    names_by_reason = {
        "Left out with `--exclude`": report["excluded"],
        "Left out of all scores and of the total, with no readings in the test days": report["without_readings"],
        "Left out of the sites' averages, with no load at the forecast times": [
            name for name in unscored if name not in report["without_readings"]
        ],
    }
    return " ".join(f"{reason}: {_format_names(names)}." for reason, names in names_by_reason.items() if names)


def _describe_total(total: dict[str, Any]) -> str:
    forecast, average = total["forecast"], total["average"]
    if not forecast:
        return (
            "Tomorrow's total is not scored. That needs a horizon that covers tomorrow, and a total that is known and "
            "not zero in the test days and on earlier days."
        )
    sentence = (
        f"A day ahead, the total of {format_count(total['stations'], 'site')} would be off by "
        f"{format_amount(forecast['mae_kw'])} kW, or {forecast['error']:.0%} of the load, with a bias of "
        f"{forecast['bias']:+z.1%}. It stayed within its likely range {forecast['icp']:.0%} of the time."
    )
    if average["mae_kw"] < 1e-3:
        return f"{sentence} That is no better than an eight-week average, which has no error here."
    gain = 1 - forecast["mae_kw"] / average["mae_kw"]
    if not _reaches_threshold(gain):
        comparison = _format_small_gain(gain, "the average")
        return f"{sentence} That is no better than an eight-week average: the error is {comparison}."
    comparison = f"{_format_gain(gain)} that of"
    if total["gain_std"] is None or gain < 2 * total["gain_std"]:
        return (
            f"{sentence} That is not clearly better than an eight-week average: the error is {comparison} the average, "
            f"which can be chance over {format_count(total['days'], 'day')}."
        )
    return f"{sentence} The error is {comparison} an eight-week average."


def _describe_total_gaps(total: dict[str, Any]) -> str:
    if not total["unscored_intervals"] or not total["stations_with_gaps"]:
        return ""
    return (
        f"{format_count(total['unscored_intervals'], 'interval')} of the total could not be scored. It is unknown "
        f"during the gaps of {_format_names(total['stations_with_gaps'])}."
    )


def _describe_reliability(by_kind: dict[str, Any]) -> str:
    """Describe only the first kind of risk, which is the most relevant."""
    if not by_kind:
        return ""
    kind, results = next(iter(by_kind.items()))
    sentence = (
        f"A day ahead, the chance of {RISK_DESCRIPTIONS[kind]} was {results['listed_chance']:.0%} or more on "
        f"{results['listed']:,} of {format_count(results['days'], 'site-day')}. It happened on "
        f"{results['listed_and_occurred']:,} of those, and on {results['occurred']:,} in all."
    )
    errors = [abs(each["chance"] - each["frequency"]) for each in results["bins"] if each["days"] >= MIN_BIN_DAYS]
    if not errors:
        return sentence
    accuracy = f"within {format_count(math.ceil(100 * max(errors)), 'percentage point')} of what happened"
    if len(errors) == len(results["bins"]):
        return f"{sentence} In each fifth of their range, the chances were {accuracy}."
    return (
        f"{sentence} In {format_count(len(errors), 'fifth')} of their range, the chances were {accuracy}. "
        f"The rest cannot be judged, with under {MIN_BIN_DAYS} site-days in a fifth."
    )


def _describe_history_limit(report: Report) -> str:
    if report["history_days"] is None:
        return ""
    subject = ", ".join(report["newcomers"]) or "Every site"
    days = "1 day" if report["history_days"] == 1 else f"{report['history_days']:g} days"
    return f"{subject} started with only {days} of earlier load, as `--history-days` asked."


def _describe_demand(report: Report) -> str:
    if not (scores := average_scores(report["demand"].values())):
        return ""
    return (
        f"Demand differs from load at {format_count(len(report['demand']), 'site')}. There the forecast of demand "
        f"would be off by {format_amount(scores['mae_kw'])} kW on average, against demand as estimated with hindsight."
    )


def _format_names(names: list[str]) -> str:
    """Names are quoted, because they often contain commas."""
    text = ", ".join(f'"{name}"' for name in names[:MAX_LISTED_NAMES])
    return f"{text} and {len(names) - MAX_LISTED_NAMES:,} more" if len(names) > MAX_LISTED_NAMES else text


def _reaches_threshold(gain: float) -> bool:
    """Compare `gain` as it is printed, so that no sentence says that 1.0% is less than 1%."""
    return round(gain, 3) >= MIN_GAIN


def _format_small_gain(gain: float, reference: str) -> str:
    """Describe a gain under MIN_GAIN. A positive one needs the threshold, or it would contradict its conclusion."""
    text = f"{_format_gain(gain)} that of {reference}"
    return f"only {text}, and a gain counts from {MIN_GAIN:.0%}" if round(gain, 3) > 0 else text


def _format_gain(gain: float) -> str:
    if not round(gain, 3):
        return "the same as"
    return f"{abs(gain):.1%} {'smaller' if gain > 0 else 'larger'} than"


def _format_duration(minutes: float) -> str:
    return format_count(minutes, "minute") if minutes % 60 else format_count(minutes / 60, "hour")
