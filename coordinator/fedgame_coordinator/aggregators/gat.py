"""Graph attention (Veličković et al., 2018) instead of GAME: one attention head, with no experts or gates."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional

from fedgame_coordinator.aggregators.attention import Attention, Projections, draw_normal
from fedgame_coordinator.aggregators.game import GAME
from fedgame_coordinator.aggregators.interface import MAX_SETTING, AggregatorState, check_setting


@dataclass(frozen=True)
class Gat(Attention):
    width: int = 16

    def __post_init__(self) -> None:
        super().__post_init__()
        check_setting("width", self.width, 1, MAX_SETTING)

    def init_parameters(
        self, inputs: Tensor, state: AggregatorState, generator: torch.Generator
    ) -> tuple[Tensor, Tensor]:
        shared = state.shared
        if shared is None:
            shared = draw_normal(((inputs.shape[1] + 2) * self.width,), generator, inputs.device)
        return shared, inputs.new_zeros(len(inputs), 0)

    def project_features(
        self, shared: Tensor, gates: Tensor, targets: Tensor, peers: Tensor, noise: Tensor | None
    ) -> Projections:
        matrix = shared.view(-1, self.width)
        query_weights, key_weights = matrix[-2:] @ matrix[:-2].T / self.width
        return Projections(targets @ query_weights, peers @ key_weights)

    def compute_scores(self, projections: Projections, score_bias: Tensor) -> Tensor:
        return functional.leaky_relu(projections.queries[:, None] + projections.keys, 0.2) + score_bias


GAT = replace(GAME, aggregator=Gat())
