"""pFedMe (Dinh et al., 2020) with one local round: each station keeps the weights that it trained.

Stations train with the proximal term. `eta` is the product of the paper's two step sizes: that of the local copy
towards the trained weights, and that of the server towards the local copies.
"""

import torch

from fedgame_coordinator.aggregators.interface import AggregationResult, AggregatorState, Deltas, Method


def keep_own_deltas(deltas: Deltas, state: AggregatorState, generator: torch.Generator) -> AggregationResult:
    return AggregationResult(deltas.own[deltas.waiting], state)


PFEDME = Method(keep_own_deltas, top_only=False, mu=0.01)
