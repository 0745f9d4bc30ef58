"""An aggregator that averages the deltas of the stations whose training has moved in a similar direction."""

from dataclasses import dataclass

import torch
from torch.nn.functional import normalize

from fedgame_coordinator.aggregators import AggregationResult, AggregatorState, Deltas


@dataclass(frozen=True)
class SimilarityAverage:
    temperature: float = 0.5
    momentum: float = 0.5

    def __call__(self, deltas: Deltas, state: AggregatorState, generator: torch.Generator) -> AggregationResult:
        directions = normalize(deltas.clipped)  # [N, P]
        if state.per_station is not None:
            directions = normalize(directions.lerp(state.per_station, self.momentum))
        similarity = directions[deltas.waiting] @ directions.T  # [R, N]
        attention = (similarity / self.temperature + deltas.weight.log()).softmax(1)
        updates = attention @ deltas.clipped  # [R, P]
        return AggregationResult(updates, AggregatorState(None, directions), attention=attention)
