"""FedAvg (McMahan et al., 2017): every station receives the weighted average."""

import torch

from fedgame_coordinator.aggregators.interface import AggregationResult, AggregatorState, Deltas, Method


def average_deltas(deltas: Deltas, state: AggregatorState, generator: torch.Generator) -> AggregationResult:
    assert deltas.consensus_step is not None
    return AggregationResult(deltas.consensus_step.expand(len(deltas.waiting), -1), state)


FEDAVG = Method(average_deltas, top_only=False)
