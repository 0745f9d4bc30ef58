"""Checks rounds and pretraining on a CUDA device against the CPU, and measures their speed."""

import numpy as np
import torch

from benchmarks.support.clustered_heads import PACKAGE, create_round_states, run_round, time_round
from fedgame_coordinator.pretraining.batch_loader import BatchStream
from fedgame_coordinator.pretraining.trainer import train_base
from fedgame_coordinator.rounds.aggregation import encode_deltas
from fedgame_coordinator.schema import Cohort
from fedgame_edge.protocol import codecs
from fedgame_edge.schema.settings import DEFAULT_COARSENESS
from tests.support import targets

CUDA = targets.Requirement("a CUDA device", torch.cuda.is_available)
CASES = {"with signals": True, "no signal": False}


@targets.requires(CUDA)
def measure_speed(table, count=100_000):
    """The second round also transfers the stored gates to the device."""
    targets.print_measurement("device", torch.cuda.get_device_name())
    targets.print_measurement(
        "a round of 300 that initializes the device, seconds", f"{time_round(300, 'cuda')[0]:.1f}"
    )
    for case, with_signals in CASES.items():
        cohort, states = Cohort(PACKAGE.weights), create_round_states(count, with_signals=with_signals)
        for number in (1, 2):
            seconds, share = run_round(cohort, states, "cuda")
            table.check_at_most(f"round {number} of {count:,}, {case}, seconds", seconds, 5, ".2f")
            if with_signals:
                table.check_at_least("top peers in the correct group", share, 0.95, ".1%")
    targets.print_measurement("peak device memory, GB", f"{torch.cuda.max_memory_allocated() / 1e9:.1f}")


def compute_exact_updates(count, with_signals, device):
    """Return the unquantized change of each station's head."""
    states = create_round_states(count, with_signals=with_signals)
    run_round(Cohort(PACKAGE.weights), states, device, coarseness=0)
    return np.stack([codecs.decode_delta(state.update.personal, state.head) - state.head for state in states.values()])


@targets.requires(CUDA)
def measure_agreement(table):
    """Rounding can change a station's top experts. The bound on the worst station is the quantization's own error."""
    for count in (200, 10_000, 100_000):
        for case, with_signals in CASES.items():
            expected, actual = (compute_exact_updates(count, with_signals, device) for device in ("cpu", "cuda"))
            errors = np.linalg.norm(actual - expected, axis=1) / np.linalg.norm(expected, axis=1)
            label = f"{count:,} updates, {case}, relative error"
            table.check_at_most(f"{label}, median", np.median(errors), 1e-3, ".1e")
            table.check_at_most(f"{label}, maximum", errors.max(), 0.1, ".1e")


@targets.requires(CUDA)
def measure_coding(table, count=10_000):
    heads = np.stack([state.head for state in create_round_states(count).values()])
    on_device = torch.from_numpy(heads).cuda()
    encoded, _ = encode_deltas(on_device, on_device[:1].expand_as(on_device), DEFAULT_COARSENESS)
    expected = [codecs.encode_delta(head, heads[0], DEFAULT_COARSENESS) for head in heads]
    mismatch_count = sum(actual != each for actual, each in zip(encoded, expected, strict=True))
    table.check_at_most(f"deltas of {count:,} whose bytes differ from the station codec's", mismatch_count, 0)


def compute_losses(steps, device, worker_count):
    losses = []
    train_base(BatchStream(steps, 0), torch.device(device), losses.append, worker_count)
    return torch.stack(losses).cpu().numpy()


@targets.requires(CUDA)
def measure_pretraining(table, steps=60, timed_steps=500):
    """One worker yields the CPU's batches. The timing omits the first steps, which start the workers."""
    expected, actual = compute_losses(steps, "cpu", 0), compute_losses(steps, "cuda", 1)
    table.check_at_most(f"relative error of {steps} losses, maximum", np.abs(actual / expected - 1).max(), 0.01, ".1e")

    events = []
    train_base(
        BatchStream(steps + timed_steps, 0),
        torch.device("cuda"),
        lambda _: events.append(torch.cuda.current_stream().record_event(torch.cuda.Event(enable_timing=True))),
    )
    step_ms = events[-1 - timed_steps].elapsed_time(events[-1]) / timed_steps
    targets.print_measurement("a pretraining step, ms", f"{step_ms:.1f}")


if __name__ == "__main__":
    targets.run_benchmark(measure_speed, measure_agreement, measure_coding, measure_pretraining)
