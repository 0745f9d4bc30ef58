"""GraphSAGE's mean aggregator (Hamilton et al., 2017) instead of GAME, over the nearest deltas by cosine similarity.

The mean is weighted by the score bias of `Attention`: evidence, and the distance between features.
There is no learned layer after the mean: under the meta-loss it would learn to return the station's own delta.
"""

from dataclasses import dataclass, field, replace

import torch
from torch import Tensor
from torch.nn import functional

from fedgame_coordinator.aggregators.attention import SELF_SCORE, Attention, Projections
from fedgame_coordinator.aggregators.game import GAME
from fedgame_coordinator.aggregators.interface import MAX_SETTING, AggregatorState, check_setting


@dataclass(frozen=True)
class GraphSage(Attention):
    neighbor_count: int = 5
    # There is no meta-training, so its parameters are not settings.
    meta_steps: int = field(default=0, init=False)
    sample_size: int = field(default=Attention.sample_size, init=False)
    learning_rate: float = field(default=0, init=False)
    alpha: float = field(default=0, init=False)
    beta: float = field(default=0, init=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        check_setting("neighbor_count", self.neighbor_count, 1, MAX_SETTING)

    def init_parameters(
        self, inputs: Tensor, state: AggregatorState, generator: torch.Generator
    ) -> tuple[Tensor, Tensor]:
        return inputs.new_zeros(0), inputs.new_zeros(len(inputs), 0)

    def project_features(
        self, shared: Tensor, gates: Tensor, targets: Tensor, peers: Tensor, noise: Tensor | None
    ) -> Projections:
        return Projections(targets, functional.normalize(peers))

    def compute_scores(self, projections: Projections, score_bias: Tensor) -> Tensor:
        similarity = (projections.queries @ projections.keys.T).masked_fill(score_bias <= SELF_SCORE, -torch.inf)
        nearest = similarity.topk(min(self.neighbor_count, len(projections.keys) - 1)).indices
        return torch.full_like(similarity, SELF_SCORE).scatter(1, nearest, 0) + score_bias


GRAPHSAGE = replace(GAME, aggregator=GraphSage())
