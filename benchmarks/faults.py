"""Fault tolerance and security benchmark: crashes lose no data, and invalid or hostile peers are rejected."""

import logging
import resource
import tempfile
from pathlib import Path

from benchmarks import federation
from benchmarks.support import new_fleet_trials
from benchmarks.support.job_cache import submit_job
from tests.support import chaos, storage_crash_scenarios, targets, upgrade_crash_scenarios
from tests.support.crash_injection import run_crash_scenarios
from tests.support.fault_schedules import run_batch
from tests.support.injected_faults import INJECTED_FAULTS, count_schedules_until_detected
from tests.support.live_fleet import LiveFleet, read_memory_mb
from tests.support.message_fuzzing import CRASHED, fuzz_decoders
from tests.support.poisoning_attacks import ATTACKS
from tests.support.rejection_cases import REJECTION_CASES
from tests.support.releases import PREVIOUS_RELEASE, PREVIOUS_RELEASE_COMMIT, check_out_release

SCHEDULES = 10_000


@targets.requires("mosquitto", "cc", PREVIOUS_RELEASE)
def measure_processes(table):
    with tempfile.TemporaryDirectory() as directory:
        lost_count = chaos.count_readings_lost_without_sync(Path(directory))
        table.check_at_least("control: readings lost to a power loss without fsync", lost_count, 1)
        previous_release = check_out_release(PREVIOUS_RELEASE_COMMIT, Path(directory, "previous release"))
        result = chaos.run_chaos(Path(directory), faults=200, previous_release=previous_release)
    for fault, count in sorted(result.fault_counts.items()):
        targets.print_measurement(fault, count)
    for name, count in result.activity_counts.items():
        table.check_at_least(name, count, 1, ",")
    for name, count in result.violation_counts.items():
        table.check_at_most(name, count, 0)


def check_crash_scenarios(table, module):
    results = run_crash_scenarios(module)
    for name, count in results.state_counts.items():
        targets.print_measurement(f"{name}: crash states", count)
    for violation in results.violations:
        print(violation)
    table.check_at_most(
        f"of those {sum(results.state_counts.values())}, states that violate an invariant", len(results.violations), 0
    )
    for control in module.CONTROLS:
        table.check_at_least(f"control: {control}", len(run_crash_scenarios(module, control).violations), 1)


@targets.requires("cc")
def measure_store(table):
    check_crash_scenarios(table, storage_crash_scenarios)


@targets.requires("cc")
def measure_upgrade(table):
    check_crash_scenarios(table, upgrade_crash_scenarios)


def measure_schedules(table):
    batches = [submit_job(run_batch, range(first, first + 100)) for first in range(0, SCHEDULES, 100)]
    failed_count = update_count = 0
    for number, batch in enumerate(batches, 1):
        for seed, (violation, applied) in batch.result().items():
            update_count += applied
            if violation:
                failed_count += 1
                print(f"seed {seed}: {violation}")
        if number % 10 == 0:
            targets.print_measurement(f"failed of the first {100 * number:,}", failed_count)
    targets.print_measurement("updates applied", f"{update_count:,}")
    table.check_at_most(f"schedules of {SCHEDULES:,} that break an invariant", failed_count, 0)
    for violation in INJECTED_FAULTS:
        count = submit_job(count_schedules_until_detected, violation).result()
        table.check_target(
            f"control: {violation}", f"in schedule {count}" if count else "undetected", "detected", bool(count)
        )


@targets.requires("mosquitto")
def measure_refusals(table):
    with tempfile.TemporaryDirectory() as directory, LiveFleet(Path(directory), "--host", "127.0.0.1") as fleet:
        for case, expected in REJECTION_CASES.items():
            reason = case(fleet)
            table.check_target(
                case.__name__.replace("_", " "), "refused" if reason else "accepted", reason, expected in reason
            )


@targets.requires(targets.FLEET_FILES)
def measure_poisoning(table):
    """Attack a new fleet from its first round. The accuracy benchmark attacks the same fleet after convergence."""
    runs = {
        "base": submit_job(new_fleet_trials.measure_honest_qs, "base"),
        "no attack": submit_job(new_fleet_trials.measure_honest_qs),
    }
    runs |= {label: submit_job(new_fleet_trials.measure_honest_qs, attack=label) for label in ATTACKS}
    # GAME's attention down-weights distant heads, which is a third defense. The control averages all heads.
    runs["control"] = submit_job(new_fleet_trials.measure_honest_qs, "fedavg", attack="huge", is_defended=False)
    qs = {label: run.result() for label, run in runs.items()}
    federation.check_retained_gain(table, qs)
    retained_gain = federation.compute_retained_gain(qs, "control")
    limit = federation.MIN_RETAINED_GAIN
    table.check_target(
        "control: huge deltas, averaged with no bound and no guard",
        f"{retained_gain:.0%}",
        f"< {limit:.0%}",
        retained_gain < limit,
    )


@targets.requires(targets.FLEET_FILES)
def measure_noise(_):
    """Measure the accuracy cost of differential privacy. It has no target."""
    base, noiseless = (
        submit_job(new_fleet_trials.measure_honest_qs, "base"),
        submit_job(new_fleet_trials.measure_honest_qs),
    )
    runs = {multiplier: submit_job(new_fleet_trials.measure_with_noise, multiplier) for multiplier in (2, 5, 20)}
    targets.print_measurement("smart: gain over base, without noise", f"{1 - noiseless.result() / base.result():+.2%}")
    for multiplier, run in runs.items():
        qs, uploads, epsilon = run.result()
        description = f"with --noise {multiplier}: epsilon {epsilon:.1f} after {uploads} uploads"
        targets.print_measurement(description, f"{1 - qs / base.result():+.2%}")


def measure_mutations(table):
    fuzz_decoders(200)  # triggers torch's lazy imports
    original_limits = resource.getrlimit(resource.RLIMIT_DATA)
    resource.setrlimit(resource.RLIMIT_DATA, (int((read_memory_mb("self", "VmData") + 64) * 1e6), original_limits[1]))
    try:
        outcome_counts = fuzz_decoders(100_000)
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, original_limits)
    crash_count = outcome_counts.pop(CRASHED, 0)
    for outcome, count in outcome_counts.items():
        targets.print_measurement(outcome, f"{count:,}")
    table.check_at_most(
        f"crashes on {outcome_counts.total():,} mutated messages, with 64 MB of memory to spare", crash_count, 0
    )


if __name__ == "__main__":
    logging.disable(logging.ERROR)
    targets.run_benchmark(
        measure_processes,
        measure_store,
        measure_upgrade,
        measure_schedules,
        measure_refusals,
        measure_poisoning,
        measure_noise,
        measure_mutations,
    )
