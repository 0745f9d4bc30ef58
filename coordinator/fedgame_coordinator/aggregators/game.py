"""GAME, the graph attention mixture of experts of Fed-GAME (Li et al., arXiv 2603.01363, section 2).

An expert scores the pair (j, i) as a linear map of [e_j, e_i]. Its e_i half and its bias are the same for every j, and
cancel in the softmax. The result is dot-product attention with query c_i (the gate's expert weights) and key (each
expert's score of e_j), which needs no N x N x M tensor.

Shapes: E is the embedding width, and M the number of experts.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from fedgame_coordinator.aggregators.attention import Attention, Projections, draw_normal
from fedgame_coordinator.aggregators.interface import MAX_SETTING, AggregatorState, Method, check_setting


class SharedParameters(NamedTuple):
    encoder: Tensor  # [P, E]
    bias: Tensor  # [E]
    experts: Tensor  # [M, E]: each expert's weights on e_j


@dataclass(frozen=True)
class Game(Attention):
    width: int = 16
    expert_count: int = 16
    top_k: int = 4
    temperature: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        check_setting("width", self.width, 1, MAX_SETTING)
        check_setting("expert_count", self.expert_count, 1, MAX_SETTING)
        check_setting("top_k", self.top_k, 1, self.expert_count)
        check_setting("temperature", self.temperature, 1 / MAX_SETTING, MAX_SETTING)

    def init_parameters(
        self, inputs: Tensor, state: AggregatorState, generator: torch.Generator
    ) -> tuple[Tensor, Tensor]:
        shared = state.shared
        if shared is None:
            size = (inputs.shape[1] + 1 + self.expert_count) * self.width
            shared = draw_normal((size,), generator, inputs.device)
        gate_size = 2 * self.width * self.expert_count
        return shared, inputs.new_zeros(len(inputs), gate_size) if state.per_station is None else state.per_station

    def unflatten_parameters(self, shared: Tensor) -> SharedParameters:
        """Split `shared`, which is initialized at one scale, and scale down the bias and the experts."""
        matrix = shared.view(-1, self.width)
        bias_row = len(matrix) - self.expert_count - 1
        return SharedParameters(matrix[:bias_row], matrix[bias_row] / 10, matrix[bias_row + 1 :] / self.width)

    def project_features(
        self, shared: Tensor, gates: Tensor, targets: Tensor, peers: Tensor, noise: Tensor | None
    ) -> Projections:
        encoder, bias, experts = self.unflatten_parameters(shared)
        embeddings = targets @ encoder + bias  # [targets, E]
        pairs = gates.view(-1, 2, self.width, self.expert_count)  # G_i and N_i
        logits, noise_scale = (embeddings[:, None, :, None] * pairs).sum(2).unbind(1)  # each [targets, M]
        if noise is not None:
            logits = logits + noise * functional.softplus(noise_scale)
        top_logits, top_indices = logits.topk(self.top_k)
        queries = torch.zeros_like(logits).scatter(1, top_indices, top_logits.softmax(1))  # [targets, M]
        keys = (peers @ encoder + bias) @ experts.T / self.temperature  # [peers, M]
        return Projections(queries, keys)

    def get_noise_width(self) -> int:
        return self.expert_count

    def get_expert_weights(self, queries: Tensor) -> Tensor:
        return queries


GAME = Method(Game(), top_only=True, compares_forecasts=True, mu=0.001)
