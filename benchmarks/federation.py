"""The day-ahead gain from federation. These are parts of the accuracy benchmark.

The fleets `smart` and `solar` are partly simulated. A station's name gives the strength of its response to the signal.
Only the scoring reads the names.
"""

import copy
import statistics
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from benchmarks.support.job_cache import submit_job
from fedgame_coordinator.simulation.scenario import NOON
from fedgame_coordinator.simulation.scores import compute_scale_kw
from fedgame_edge.ingest.signal_file import read_signal_file
from fedgame_edge.ingest.tabular.read_options import ReadOptions
from fedgame_edge.model.package import PEAK_LEVELS
from fedgame_edge.schema.training import QUANTILE_LEVELS
from fedgame_edge.training.validation import FRESH_DAYS_TO_REPLACE_HOLDOUT, compute_pinball_loss
from tests.support import backtests, targets
from tests.support.backtests import HOURLY_FLEETS, TEST_DAYS, compute_geometric_mean
from tests.support.day_ahead_scores import TOMORROW
from tests.support.poisoning_attacks import ATTACKS, install_attackers

NEWCOMER_SEEDS = (0, 1, 2)  # each makes another third of the stations new
SMART_FLEET = "smart-60min"
SIGNAL_FILES = {SMART_FLEET: "smart-price.csv", "solar-60min": "solar-sunshine.csv"}
BEST_PEER_WITH_SIGNAL = {SMART_FLEET: 0.2703, "solar-60min": 0.2090}  # pooled LightGBM's scaled QS, on the test days
GROUPS = ("none", "some", "most")
PUBLISHED_HOURS_AHEAD = 36  # all of tomorrow, as for the reference forecasters
NEWCOMER_DAYS = 10
NEWCOMER_ENERGY_DAYS = (1, 3, 7)
DAILY_ROUND_DAYS = 56
MIN_RETAINED_GAIN = 0.8  # under attack


class FleetResult(NamedTuple):
    qs: dict[str, float]  # each station's scaled QS
    first_peers: dict[str, str]
    bytes_per_round: float


def get_group(station):
    return station.partition("-")[0]


def create_day_ahead_backtest(trial, name, with_signal=True, **settings):
    signals = ()
    if with_signal and name in SIGNAL_FILES:
        path = targets.FLEETS.parent / "signals" / SIGNAL_FILES[name]
        signals = (read_signal_file(path, "signal", ReadOptions("UTC")).signal,)
    settings = {"signal_hours_ahead": PUBLISHED_HOURS_AHEAD} | settings
    return trial.create_backtest(trial.read_loads(name), horizon=None, origin_time=NOON, signals=signals, **settings)


def compute_day_ahead_qs(backtest, station, last_days):
    load = backtest.loads[station]
    losses = []
    for origins, prediction in backtest.iter_forecasts(station):
        if len(load.kw) - 24 * last_days <= origins[0] <= len(load.kw) - TOMORROW.stop:
            actual_kw = backtest.get_actual_kw(station, origins)
            losses.append(compute_pinball_loss(prediction.quantiles_kw, actual_kw)[:, TOMORROW].mean())
    return float(np.mean(losses)) / compute_scale_kw(load)


def run_fleet(trial, name, **settings):
    """Train and score a fleet. If there are newcomers, only they are scored."""
    backtest = create_day_ahead_backtest(trial, name, **settings)
    backtest.train_stations()
    scenario = backtest.scenario
    qs = {
        item: compute_day_ahead_qs(backtest, item, scenario.test_days) for item in scenario.newcomers or backtest.loads
    }
    states = backtest.fleet.coordinator.round_states if backtest.fleet.coordinator else {}
    first_peers = {station: next(iter(state.peers), "") for station, state in states.items()}
    return FleetResult(qs, first_peers, backtests.compute_bytes_per_round(backtest))


def compute_mean_qs(futures, group=""):
    """Return the mean QS over the runs and their stations, or over those whose name starts with `group`."""
    scores = (qs for future in futures for station, qs in future.result().qs.items() if station.startswith(group))
    return statistics.fmean(scores)


def measure_signals(trial, table):
    variants = {method: {"method": method} for method in ("game", "local", "fedavg", "base")}
    variants["no signal"] = {"method": "game", "with_signal": False}
    runs = {
        (name, label): [submit_job(run_fleet, trial, name, seed=seed, **settings) for seed in range(trial.seeds)]
        for name in SIGNAL_FILES
        for label, settings in variants.items()
    }
    for (name, label), futures in runs.items():
        by_group = " ".join(f"{compute_mean_qs(futures, group):.4f}" for group in GROUPS)
        targets.print_measurement(f"{name}, {label}: QS (groups: {by_group})", f"{compute_mean_qs(futures):.4f}")

    def compute_gain(label, group=""):
        ratios = (
            compute_mean_qs(runs[name, "game"], group) / compute_mean_qs(runs[name, label], group)
            for name in SIGNAL_FILES
        )
        return 1 - compute_geometric_mean(ratios)

    table.check_at_least("gain of game from the signal", compute_gain("no signal"), 0.033, "+.2%", goal=0.08)
    if not trial.tuning:
        ratios = (compute_mean_qs(runs[name, "game"]) / qs for name, qs in BEST_PEER_WITH_SIGNAL.items())
        table.check_at_most("QS over the best peer's with the signal", compute_geometric_mean(ratios), 1, ".3f")
    for method in ("local", "fedavg"):
        table.check_at_least(f"gain of game over {method}", compute_gain(method), 0, "+.2%", goal=0.02)
    table.check_at_least(
        "gain of the `none` stations from the signal", compute_gain("no signal", "none"), -0.005, "+.2%"
    )
    results = [future.result() for future in runs[SMART_FLEET, "game"]]
    in_group = [get_group(own) == get_group(peer) for item in results for own, peer in item.first_peers.items()]
    table.check_at_least("smart: first peers in the station's own group", np.mean(in_group), 0.8, ".0%")
    table.check_at_most("smart: payload of a round, bytes", max(item.bytes_per_round for item in results), 2000, ".0f")


def measure_signal_newcomers(trial, table):
    """A different third of the `most` stations is new for each seed."""

    def start_runs(name, method):
        most = [station for station in trial.read_loads(name) if get_group(station) == "most"]
        settings = {"method": method, "history_days": NEWCOMER_DAYS}
        return [
            submit_job(
                run_fleet, trial, name, seed=seed, newcomers=tuple(most[seed :: len(NEWCOMER_SEEDS)]), **settings
            )
            for seed in NEWCOMER_SEEDS
        ]

    futures = {name: (start_runs(name, "game"), start_runs(name, "local")) for name in SIGNAL_FILES}
    ratios = {name: compute_mean_qs(game) / compute_mean_qs(local) for name, (game, local) in futures.items()}
    for name, ratio in ratios.items():
        targets.print_measurement(f"{name}: gain of a newcomer over local", f"{1 - ratio:+.2%}")
    description = f"gain of a `most` station with {NEWCOMER_DAYS} days over local"
    table.check_at_least(description, 1 - compute_geometric_mean(ratios.values()), 0.04, "+.2%")


class DayScores(NamedTuple):
    """One station's errors for tomorrow, over its mean absolute load."""

    qs: float
    peak_loss: float
    energy_error: float


def score_days(backtest, station):
    """Return the station's `DayScores`. Its learner is left unchanged, so that it can be scored again."""
    learner = backtest.stations[station].core.learner
    state = copy.deepcopy(learner.state)
    load = backtest.loads[station]
    peak_indices = [PEAK_LEVELS.index(level) for level in QUANTILE_LEVELS]
    rows = []
    for origins, prediction in backtest.iter_forecasts(station):
        if origins[0] <= len(load.kw) - TOMORROW.stop:
            actual_kw = backtest.get_actual_kw(station, origins)[0, TOMORROW]
            qs = compute_pinball_loss(prediction.quantiles_kw[0, TOMORROW], actual_kw).mean()
            peak_loss = compute_pinball_loss(prediction.day_peak_kw[0, 1, peak_indices], actual_kw.max()).mean()
            rows.append([qs, peak_loss, abs(prediction.day_mean_kwh[0, 1] - actual_kw.sum()) / 24])
    learner.state = state
    return DayScores(*np.mean(rows, 0) / compute_scale_kw(load))


def score_signal_availability(trial, name, seed):
    """Return each station's scores with tomorrow's signal published, at a noon bid, and with no signal."""
    backtest = create_day_ahead_backtest(trial, name, seed=seed)
    backtest.train_stations()
    scores = {}
    for label, hours_ahead in (("published", PUBLISHED_HOURS_AHEAD), ("noon bid", None), ("no signal", 0)):
        backtest.scenario = replace(backtest.scenario, signal_hours_ahead=hours_ahead)
        scores[label] = {station: score_days(backtest, station) for station in backtest.loads}
    return scores


def measure_signal_availability(trial, table):
    futures = {
        name: [submit_job(score_signal_availability, trial, name, seed) for seed in range(trial.seeds)]
        for name in SIGNAL_FILES
    }

    def compute_mean(name, label, field, group=""):
        scores = (item for future in futures[name] for item in future.result()[label].items())
        return statistics.fmean(getattr(each, field) for station, each in scores if station.startswith(group))

    def compute_ratio(name, label, *selection):
        return compute_mean(name, label, *selection) / compute_mean(name, "no signal", *selection)

    for name in SIGNAL_FILES:
        for label in ("published", "noon bid"):
            description = f"{name}, {label}: gain in QS ({compute_mean(name, label, 'qs'):.4f})"
            targets.print_measurement(description, f"{1 - compute_ratio(name, label, 'qs'):+.2%}")
            targets.print_measurement(
                "the same, at the `most` sites", f"{1 - compute_ratio(name, label, 'qs', 'most'):+.2%}"
            )
    peak_ratios = {name: compute_ratio(name, "published", "peak_loss", "most") for name in SIGNAL_FILES}
    for name, ratio in peak_ratios.items():
        targets.print_measurement(f"{name}: gain in the peak's loss at the `most` sites", f"{1 - ratio:+.2%}")
    table.check_at_least(
        "the same, geometric mean", 1 - compute_geometric_mean(peak_ratios.values()), -0.01, "+.2%", goal=0.05
    )


def score_newcomer_energy(trial, name, seed):
    """Return each newcomer's energy error over the base's, by its days of load. A third of the stations is new."""
    newcomers = tuple(list(trial.read_loads(name))[seed :: len(NEWCOMER_SEEDS)])
    mature = create_day_ahead_backtest(trial, name, seed=seed, newcomers=newcomers, history_days=0)
    mature.add_stations(station for station in mature.stations if station not in newcomers)
    ratios = {}
    for days in NEWCOMER_ENERGY_DAYS:
        backtest = create_day_ahead_backtest(trial, name, seed=seed, newcomers=newcomers, history_days=days)
        base_errors = {station: score_days(backtest, station).energy_error for station in newcomers}
        backtest.fleet = copy.deepcopy(mature.fleet)
        backtest.add_stations(newcomers)
        ratios[days] = [score_days(backtest, station).energy_error / base_errors[station] for station in newcomers]
    return ratios


def measure_newcomer_energy(trial, table):
    futures = {
        name: [submit_job(score_newcomer_energy, trial, name, seed) for seed in NEWCOMER_SEEDS] for name in SIGNAL_FILES
    }
    for name, runs in futures.items():
        for days in NEWCOMER_ENERGY_DAYS:
            ratios = [ratio for future in runs for ratio in future.result()[days]]
            description = f"{name}, {days} days: energy error over the base's (mean {np.mean(ratios):.3f}), worst"
            table.check_at_most(description, max(ratios), 1.25, ".3f")


def measure_daily_rounds(trial, table):
    """Daily rounds on the real fleets, which have no signal."""

    def start_runs(name, method):
        settings = {"method": method, "test_days": DAILY_ROUND_DAYS, "daily_rounds": True}
        return [submit_job(run_fleet, trial, name, seed=seed, **settings) for seed in range(trial.seeds)]

    futures = {name: (start_runs(name, "game"), start_runs(name, "base")) for name in HOURLY_FLEETS}
    for name, (game, base) in futures.items():
        description = f"{name}: QS of game ({compute_mean_qs(game):.4f}) against base"
        table.check_at_most(description, compute_mean_qs(game) / compute_mean_qs(base) - 1, 0.005, "+.2%")


def select_attackers(backtest, seed):
    return list(backtest.stations)[seed::5]


def compute_honest_qs(backtest, seed):
    attackers = select_attackers(backtest, seed)
    return statistics.fmean(
        compute_day_ahead_qs(backtest, item, TEST_DAYS) for item in backtest.loads if item not in attackers
    )


def compute_retained_gain(qs, label):
    """Return the share of the honest stations' gain over `base` that remains under the attack `label`."""
    return (qs["base"] - qs[label]) / (qs["base"] - qs["no attack"])


def check_retained_gain(table, qs):
    """`qs` is the honest stations' QS under each attack, with no attack, and under `base`."""
    gain = 1 - qs["no attack"] / qs["base"]
    table.check_at_least("smart: the honest stations' gain over base, with no attack", gain, 0.01, "+.2%")  # control
    for label in ATTACKS:
        description = f"the share of it kept, a fifth sending {label} deltas"
        table.check_at_least(description, compute_retained_gain(qs, label), MIN_RETAINED_GAIN, ".0%")


def run_attacks(trial, seed):
    """Return the honest stations' QS under each attack, with no attack, and under `base`.

    Daily rounds run until validation relies only on fresh days. Then every fifth station attacks, for all the test
    days.
    """
    settings = {"test_days": FRESH_DAYS_TO_REPLACE_HOLDOUT + TEST_DAYS, "daily_rounds": True, "seed": seed}
    mature = create_day_ahead_backtest(trial, SMART_FLEET, method="game", **settings)
    mature.run_quick_rounds()
    mature.run_daily_rounds(mature.day_starts[:FRESH_DAYS_TO_REPLACE_HOLDOUT])
    qs = {"base": compute_honest_qs(create_day_ahead_backtest(trial, SMART_FLEET, method="base", **settings), seed)}
    for label, attack in {"no attack": None, **ATTACKS}.items():
        backtest = copy.deepcopy(mature, {id(mature.model): mature.model})  # graphs cannot be copied
        install_attackers(backtest, select_attackers(backtest, seed) if attack else (), attack)
        backtest.run_daily_rounds(backtest.day_starts[FRESH_DAYS_TO_REPLACE_HOLDOUT:])
        qs[label] = compute_honest_qs(backtest, seed)
    return qs


def measure_poisoning(trial, table):
    results = [future.result() for future in [submit_job(run_attacks, trial, seed) for seed in range(trial.seeds)]]
    check_retained_gain(table, {label: statistics.fmean(item[label] for item in results) for label in results[0]})
