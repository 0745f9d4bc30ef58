"""How much of the hourly load a coordinator can reconstruct from a station's uploads, without noise.

Each figure is a share of the variance around the site's daily profile, averaged over some real sites. It favors the
attacker, who knows the daily profile, and whose best estimator is chosen afterwards.
"""

import statistics

import torch

from benchmarks.support.job_cache import submit_job
from fedgame_edge.federation.core import MIN_ACTIVE_DAYS, StationCore
from fedgame_edge.schema.signals import FLEET_CHANNEL_COUNT
from fedgame_edge.signals.privacy_filter import MAX_SHARED_NAMES_PER_YEAR, VARYING_DAY_BOUNDS
from fedgame_edge.timeseries.load_series import DAY_S
from tests.support import backtests, targets
from tests.support.reconstruction_attacks import (
    UnprotectedCore,
    compute_explained_variance,
    reconstruct_from_daily_changes,
    reconstruct_from_signals,
    reconstruct_from_trap_weights,
)
from tests.support.targets import FLEET_FILES, requires

FLEETS = ("dundee-60min", "palo-alto-60min", "trondheim-60min")  # the busiest site of each
CHANCE_LEVEL = 0.1  # the better of two estimates of 48 hours explains up to this much by chance


def run_attack(name, days, attack, *arguments):
    torch.set_num_threads(1)
    busiest = max(backtests.read_fleet_loads(name).values(), key=lambda load: load.kw.mean())
    load = busiest.slice_by_time(busiest.end_s - days * DAY_S, busiest.end_s)
    return compute_explained_variance(load, attack(load, *arguments))


def compute_mean_recovery(days, attack, *arguments):
    futures = [submit_job(run_attack, name, days, attack, *arguments) for name in FLEETS]
    return statistics.fmean(future.result() for future in futures)


@requires(FLEET_FILES)
def measure_starting_weights(table):
    control = compute_mean_recovery(42, reconstruct_from_trap_weights, UnprotectedCore)
    table.check_at_least("control: traps, if a station continues from the fleet's head", control, 0.5, ".0%")
    table.check_at_most(
        "traps", compute_mean_recovery(42, reconstruct_from_trap_weights, StationCore), CHANCE_LEVEL, ".0%"
    )


@requires(FLEET_FILES)
def measure_signals(table):
    """The remaining leakage has no target: only differential privacy bounds it."""
    short_history_share = compute_mean_recovery(MIN_ACTIVE_DAYS - 2, reconstruct_from_signals)
    table.check_at_most(
        f"noise as three signals, with {MIN_ACTIVE_DAYS - 2} days of load", short_history_share, 0, ".0%"
    )
    table.check_at_most(
        "with 26 weeks, and known for only 5 days", compute_mean_recovery(182, reconstruct_from_signals, 5), 0, ".0%"
    )
    for days in (MIN_ACTIVE_DAYS, 14, 28, 182):
        targets.print_measurement(
            f"noise as three signals, with {days} days of load",
            f"{compute_mean_recovery(days, reconstruct_from_signals):.0%}",
        )
    days = VARYING_DAY_BOUNDS[1] + 2
    targets.print_measurement(
        f"with 26 weeks, and known for {days} days", f"{compute_mean_recovery(182, reconstruct_from_signals, days):.0%}"
    )
    renamed = compute_mean_recovery(
        182, reconstruct_from_signals, days, MAX_SHARED_NAMES_PER_YEAR // FLEET_CHANNEL_COUNT
    )
    targets.print_measurement("the same, under all the names that a year allows", f"{renamed:.0%}")
    targets.print_measurement(
        "with 26 weeks, from the head's daily changes",
        f"{compute_mean_recovery(182, reconstruct_from_daily_changes):.0%}",
    )


if __name__ == "__main__":
    targets.run_benchmark(measure_starting_weights, measure_signals)
