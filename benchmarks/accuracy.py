"""Forecast accuracy against the best reference forecasters, and the gain from federation.

Parts: day_ahead, total, hourly, fine, fresh, solar, declared, cost, signals, signal_availability, signal_newcomers,
newcomer_energy, daily_rounds, poisoning, load_alone, short_history, newcomers, calibration, demand,
control, flexibility.
"""

import argparse
import sys
from pathlib import Path

import numpy as np

from benchmarks import federation, flexibility
from benchmarks.support import accuracy_trials, recorded_scores
from benchmarks.support.job_cache import submit_job
from benchmarks.support.session_exports import EXPORT_FILES
from fedgame_coordinator.simulation.scores import SPARSE_STRIDE
from fedgame_edge.model.package import INTERVALS_MIN
from tests.support import backtests, targets
from tests.support.backtests import HOURLY_FLEETS, compute_geometric_mean
from tests.support.day_ahead_scores import DayAheadScores

MIXED_FLEET = "mixed-60min"
FIVE_MINUTE_FLEETS = ("palo-alto", "dundee", "jpl")
PEERS = ("lightgbm_pooled", "chronos_2")
# Minutes, horizon, and a stride that gives about 50 origins and shares no factor with the day.
SUBHOURLY_SETTINGS = ((5, 6, 161), (5, 12, 161), (15, 96, 53))


def print_row(label, *cells):
    texts = (cell if isinstance(cell, str) else f"{cell:.4f}" for cell in cells)
    print(f"      {label:18}" + "".join(f"{text:>11}" for text in texts), flush=True)


def get_mean_result(futures):
    return np.mean([future.result() for future in futures], axis=0)


class Benchmark:
    """Each part submits all its jobs before it waits for any, so that they run in parallel."""

    def __init__(self, trial):
        self.trial = trial

    def _submit_seeds(self, job, *arguments, **settings):
        return [submit_job(job, self.trial, *arguments, seed=seed, **settings) for seed in range(self.trial.seeds)]

    def _check_against_recorded(self, table, description, value, limit, goal=None):
        """Check a target unless tuning: the recorded scores apply only to the test days."""
        if not self.trial.tuning:
            table.check_at_most(description, value, limit, ".3f", goal)

    def _compute_day_ahead_scores(self, names):
        futures = {name: self._submit_seeds(accuracy_trials.measure_day_ahead_scores, name) for name in names}
        scores = {}
        for name in names:
            fields = zip(*(future.result() for future in futures[name]), strict=True)
            scores[name] = DayAheadScores(*(np.mean(values, axis=0) for values in fields))
        return scores

    def _run_day_ahead(self, names):
        scores = self._compute_day_ahead_scores(names)
        print_row("", "QS", "/ profile", "/ peer", "portfolio", "/ peer", "bias", "kWh", "in P90", "peak", "in P90")
        for name, score in scores.items():
            best = recorded_scores.DAY_AHEAD[name]
            print_row(
                name,
                score.scaled_qs,
                score.scaled_qs / score.profile_qs,
                "-" if self.trial.tuning else score.scaled_qs / best.scaled_qs,
                score.portfolio_error,
                "-" if self.trial.tuning else score.portfolio_error / best.portfolio_error,
                f"{score.energy_bias:+.1%}",
                score.kwh_loss_ratio,
                f"{score.kwh_within_p90:.1%}",
                score.peak_loss_ratio,
                f"{score.peak_within_p90:.1%}",
            )
        return scores

    def measure_day_ahead(self, table):
        scores = self._run_day_ahead(HOURLY_FLEETS)
        fleet_scores = scores.values()
        profile_ratio = compute_geometric_mean(score.scaled_qs / score.profile_qs for score in fleet_scores)
        targets.print_measurement("QS over the daily profile's, geometric mean", f"{profile_ratio:.4f}")
        targets.print_measurement(
            "portfolio error, geometric mean",
            f"{compute_geometric_mean(score.portfolio_error for score in fleet_scores):.4f}",
        )
        for label, field, limit, goal in (
            ("QS", "scaled_qs", 0.996, 0.99),
            ("portfolio error", "portfolio_error", 0.988, 0.98),
        ):
            ratios = (
                getattr(scores[name], field) / getattr(recorded_scores.DAY_AHEAD[name], field) for name in HOURLY_FLEETS
            )
            self._check_against_recorded(
                table, f"{label} over the best peer's, geometric mean", compute_geometric_mean(ratios), limit, goal
            )
        table.check_at_most(
            "energy bias, mean absolute", np.mean([abs(score.energy_bias) for score in fleet_scores]), 0.06, ".1%"
        )
        for label, output in (("energy", "kwh"), ("peak", "peak")):
            ratio = compute_geometric_mean(getattr(score, f"{output}_loss_ratio") for score in fleet_scores)
            table.check_target(
                f"the day's {label}: loss over similar past days', geometric mean", f"{ratio:.3f}", "< 1", ratio < 1
            )
            share = np.mean([getattr(score, f"{output}_within_p90") for score in fleet_scores])
            table.check_target(
                f"the day's {label}: days within its P90", f"{share:.1%}", "85 to 95%", 0.85 <= share <= 0.95
            )
        chance_bins = sum(score.chance_bins for score in fleet_scores)
        for index, (count, chance_sum, passed_count) in enumerate(chance_bins):
            span = f"{index / len(chance_bins):.0%} to {(index + 1) / len(chance_bins):.0%}"
            figures = f"{count:,.0f} chances, {chance_sum / count:.1%} against {passed_count / count:.1%}"
            table.check_at_most(
                f"contract limit, {span}: {figures}", abs(chance_sum - passed_count) / count, 0.1, ".3f"
            )

    def measure_total(self, table):
        """The coordinator's total of the same forecasts as in `day_ahead`."""
        scores = self._compute_day_ahead_scores(HOURLY_FLEETS)
        print_row("", "/ profile", "below P10", "above P90", "kWh in band")
        for name, score in scores.items():
            shares = score.total_below_p10, score.total_above_p90, score.total_kwh_in_band
            print_row(name, score.total_loss_ratio, *(f"{share:.1%}" for share in shares))
        ratio = compute_geometric_mean(score.total_loss_ratio for score in scores.values())
        table.check_at_most("loss over the summed load's daily profile's, geometric mean", ratio, 0.97, ".3f", goal=0.9)
        shares = [score.total_above_p90 for score in scores.values()]
        table.check_at_least("intervals above P90, on the fleet with the fewest", min(shares), 0.05, ".1%")
        table.check_at_most("intervals above P90, on the fleet with the most", max(shares), 0.165, ".1%", goal=0.15)

    def measure_solar(self, table):
        """Day-ahead net load of a partly simulated fleet, without its signal."""
        name = "solar-60min"
        ratio = self._run_day_ahead([name])[name].scaled_qs / recorded_scores.DAY_AHEAD[name].scaled_qs
        self._check_against_recorded(table, "QS over the best peer's", ratio, 1)

    def _run_short_term(self, names, horizon, stride):
        """Print a row for each fleet. Return the QS ratios to the better reference forecaster, and to release 0.1.0."""
        peers = PEERS if self.trial.run_peers else ()
        model_futures = {
            name: self._submit_seeds(accuracy_trials.measure_short_term_qs, name, horizon=horizon, origin_stride=stride)
            for name in names
        }
        peer_futures = {
            name: [
                submit_job(accuracy_trials.measure_peer_qs, self.trial, peer, name, horizon, stride) for peer in peers
            ]
            for name in names
        }
        print_row(f"{horizon} steps", "model", "best peer", "0.1.0")
        peer_ratios = []
        first_release_ratios = []
        for name in names:
            reference = recorded_scores.SHORT_TERM[name, horizon]
            peers_qs = [future.result() for future in peer_futures[name]]
            if not self.trial.tuning:
                peers_qs += [reference.lightgbm_pooled, reference.chronos_2]
            model_qs = get_mean_result(model_futures[name])
            best = min(peers_qs, default=np.nan)
            print_row(name, model_qs, best if peers_qs else "-", "-" if self.trial.tuning else reference.first_release)
            peer_ratios.append(model_qs / best)
            first_release_ratios.append(model_qs / reference.first_release)
        targets.print_measurement(
            "model QS, geometric mean", f"{compute_geometric_mean(map(get_mean_result, model_futures.values())):.4f}"
        )
        return peer_ratios, first_release_ratios

    def measure_hourly(self, table):
        peer_ratios, _ = self._run_short_term(HOURLY_FLEETS, 12, SPARSE_STRIDE)
        self._check_against_recorded(
            table, "QS over the better peer's, geometric mean", compute_geometric_mean(peer_ratios), 0.974, 0.97
        )
        self._check_against_recorded(table, "the same, on the worst fleet", max(peer_ratios), 1.03, 1.01)

    def measure_fine(self, table):
        for minutes, horizon, stride in SUBHOURLY_SETTINGS:
            names = [f"{fleet}-{minutes}min" for fleet in FIVE_MINUTE_FLEETS]
            peer_ratios, first_release_ratios = self._run_short_term(names, horizon, stride)
            self._check_against_recorded(
                table, "QS over release 0.1.0's, geometric mean", compute_geometric_mean(first_release_ratios), 1.012, 1
            )
            self._check_against_recorded(
                table, "QS over the better peer's, geometric mean", compute_geometric_mean(peer_ratios), 1
            )
            self._check_against_recorded(table, "the same, on the worst fleet", max(peer_ratios), 1.04, 1.03)

    def measure_fresh(self, table):
        """The five-minute file of jpl only repeats each quarter hour's value, so it can show no gain."""
        futures = {
            fleet: [
                self._submit_seeds(accuracy_trials.measure_first_quarter_qs, fleet, is_finer)
                for is_finer in (False, True)
            ]
            for fleet in FIVE_MINUTE_FLEETS
        }
        for fleet, pair in futures.items():
            coarse, finer = map(get_mean_result, pair)
            description = f"{fleet}: first 15 minutes, gain of 5-minute load ({coarse:.4f}, {finer:.4f})"
            table.check_at_least(description, 1 - finer / coarse, -0.005 if fleet == "jpl" else 0.1, ".1%")

    def measure_declared(self, table):
        """A declared limit and a declared capacity change. Each has a control with the same load and no declaration."""

        def start_with_control(job, name):
            return [submit_job(job, self.trial, name, declared) for declared in (True, False)]

        limits = start_with_control(accuracy_trials.measure_share_above_limit, "jpl-60min")
        doublings = {name: start_with_control(accuracy_trials.measure_first_week_bias, name) for name in HOURLY_FLEETS}
        table.check_at_most("jpl, capped: forecasts that exceed the declared limit", limits[0].result(), 0, ".2%")
        table.check_at_least("control: those that exceed it undeclared", limits[1].result(), 0.01, ".2%")
        print_row("first week's bias", "declared", "undeclared")
        for name, pair in doublings.items():
            print_row(name, *(f"{future.result():+.1%}" for future in pair))
        biases = [abs(declared.result()) for declared, _ in doublings.values()]
        table.check_at_most("after a declared doubling: energy error, mean absolute", np.mean(biases), 0.1, ".1%")
        targets.print_measurement("the same, on the worst fleet", f"{max(biases):.1%}")

    def measure_cost(self, table):
        for minutes in INTERVALS_MIN:
            spent_ms, hours = submit_job(accuracy_trials.measure_forecast_cost, self.trial, minutes).result()
            table.check_at_least(f"{minutes} minutes: hours ahead", hours, 48, "g")
            table.check_at_most(f"{minutes} minutes: CPU ms for Station.forecast", spent_ms, 20, ".1f", goal=8)
            table.check_at_most(
                f"{minutes} minutes: package MB", len(self.trial.get_package(minutes * 60).data) / 1e6, 2, ".2f"
            )

    def _start_comparison(self, name, method, **settings):
        return self._submit_seeds(accuracy_trials.measure_short_term_qs, name, method=method, **settings)

    def measure_signals(self, table):
        federation.measure_signals(self.trial, table)

    def measure_signal_newcomers(self, table):
        federation.measure_signal_newcomers(self.trial, table)

    def measure_signal_availability(self, table):
        federation.measure_signal_availability(self.trial, table)

    def measure_newcomer_energy(self, table):
        federation.measure_newcomer_energy(self.trial, table)

    def measure_daily_rounds(self, table):
        federation.measure_daily_rounds(self.trial, table)

    def measure_poisoning(self, table):
        federation.measure_poisoning(self.trial, table)

    def measure_load_alone(self, _):
        """The gain from federation without signals, 12 intervals ahead. It has no target."""
        methods = ("base", "local", "fedavg", "game")
        futures = {
            name: {method: self._start_comparison(name, method) for method in methods}
            for name in [*HOURLY_FLEETS, MIXED_FLEET]
        }
        print_row("fleet", *methods)
        for name, row in futures.items():
            print_row(name, *map(get_mean_result, row.values()))
        for label, names in (("hourly fleets", HOURLY_FLEETS), ("mixed", [MIXED_FLEET])):
            for other in ("base", "local", "fedavg"):
                ratios = (
                    get_mean_result(futures[name]["game"]) / get_mean_result(futures[name][other]) for name in names
                )
                targets.print_measurement(
                    f"{label}: gain of game over {other}", f"{1 - compute_geometric_mean(ratios):+.2%}"
                )

    def measure_short_history(self, table):
        futures = {
            days: [
                [self._start_comparison(name, method, history_days=days) for method in ("game", "base")]
                for name in HOURLY_FLEETS
            ]
            for days in (3, 7, 14, 28)
        }
        for days, pairs in futures.items():
            changes = [get_mean_result(game) / get_mean_result(base) - 1 for game, base in pairs]
            by_fleet = " ".join(f"{change:+.2%}" for change in changes)
            targets.print_measurement(f"{days} days of history: QS of game against base", by_fleet)
            table.check_at_most("the worst fleet", max(changes), 0.01, "+.2%")

    def measure_newcomers(self, _):
        """A quarter of each fleet is new, a different one for each seed. The goal of 3% is not enforced."""

        def start_pair(name, days, seed):
            new = tuple(list(backtests.read_fleet_loads(name))[seed::4])
            settings = {"seed": seed, "history_days": days, "newcomers": new}
            return [
                submit_job(accuracy_trials.measure_short_term_qs, self.trial, name, new, method=m, **settings)
                for m in ("game", "base")
            ]

        seeds = range(self.trial.seeds)
        futures = {
            days: [[start_pair(name, days, seed) for seed in seeds] for name in HOURLY_FLEETS] for days in (1, 3, 7)
        }
        for days, fleets in futures.items():
            ratios = [compute_geometric_mean(game.result() / base.result() for game, base in pairs) for pairs in fleets]
            by_fleet = " ".join(f"{1 - ratio:+.1%}" for ratio in ratios)
            targets.print_measurement(
                f"gain of a newcomer with {days} days ({by_fleet})", f"{1 - compute_geometric_mean(ratios):+.2%}"
            )

    def measure_calibration(self, _):
        """Idle intervals tie with a quantile of 0, so a level is met if it lies between the two shares. One seed."""
        futures = {name: submit_job(accuracy_trials.measure_calibration, self.trial, name) for name in HOURLY_FLEETS}
        for name, future in futures.items():
            shares = zip(*future.result(), strict=True)
            targets.print_measurement(
                f"{name}: P10, P50, P90", "  ".join(f"{below:.0%}-{at:.0%}" for below, at in shares)
            )

    @targets.requires(EXPORT_FILES)
    def measure_demand(self, table):
        flexibility.measure_demand(self.trial, table)

    @targets.requires(EXPORT_FILES)
    def measure_control(self, table):
        flexibility.measure_control(self.trial, table)

    @targets.requires(EXPORT_FILES)
    def measure_flexibility(self, table):
        flexibility.measure_flexibility(self.trial, table)


@targets.requires(targets.FLEET_FILES)
def measure_accuracy():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--method", default="game", help="`base` runs no rounds, and is much quicker")
    parser.add_argument("--seeds", type=int, default=1, help="the number of seeds to average")
    parser.add_argument("--tuning", action="store_true", help="scores the 28 days before the test days")
    parser.add_argument("--package", type=Path, action="append", default=[], help="replaces its interval's package")
    parser.add_argument("--run-peers", action="store_true", help="also runs LightGBM and Chronos-2, for hours")
    options, sys.argv[1:] = parser.parse_known_args()
    targets.exit_if_requirements_missing(measure_accuracy)
    trial = accuracy_trials.Trial(
        options.method, options.seeds, options.tuning, tuple(options.package), options.run_peers
    )
    benchmark = Benchmark(trial)
    targets.run_benchmark(*(getattr(benchmark, name) for name in vars(Benchmark) if name.startswith("measure_")))


if __name__ == "__main__":
    measure_accuracy()
