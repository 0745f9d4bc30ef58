"""The base of the attention aggregators, which mix a station's delta with an attention-weighted sum of the others.

The attention is trained on Fed-GAME's meta-loss, which keeps the mixed delta close to the station's own. The loss is
exact for up to `sample_size` stations. In a larger fleet each step samples that many peers and computes the loss in a
random projection to that many dimensions. If more stations than that wait, a sample of them trains the shared
parameters, and then each trains its own gate, independently of the others. The updates use at most MAX_PEERS
candidates. So a round's time is linear in the fleet size.

Shapes: N stations, R of them waiting, P weights, and D features of a station's delta.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from torch.optim.adam import adam

from fedgame_coordinator.aggregators.interface import (
    MAX_SETTING,
    REPORTED_PEER_COUNT,
    AggregationResult,
    AggregatorState,
    Deltas,
    TopPeers,
    check_setting,
)
from fedgame_coordinator.util.torch_device import map_batches, use_one_thread

MAX_PEERS = 2048
SELF_SCORE = -1e6  # lower than any learned score
MASKED_SCORE = -1e9
MIN_ATTENTION = 1e-20  # smaller values are set to 0, because arithmetic on subnormal floats is very slow
SAMPLED_STEP_FACTOR = 1.5  # sampled gradients are noisy, so training takes more and smaller steps
FIRST_ROUND_STEP_FACTOR = 2  # for sampled training from random parameters
META_STEPS_PER_GATE_STEP = 6  # a gate outside the sample starts near its optimum


class Adam:
    """Wraps torch's functional Adam. `torch.optim.Adam` imports the compiler, which takes seconds."""

    def __init__(self, parameters: list[Tensor], learning_rate: float) -> None:
        self._parameters = parameters
        self._learning_rate = learning_rate
        self._first_moments = [torch.zeros_like(each) for each in parameters]
        self._second_moments = [torch.zeros_like(each) for each in parameters]
        self._steps = [each.new_zeros(()) for each in parameters]

    def step(self, loss: Tensor) -> None:
        gradients = torch.autograd.grad(loss, self._parameters, materialize_grads=True)
        with torch.no_grad():
            adam(
                self._parameters,
                [each.contiguous() for each in gradients],  # the fused kernel ignores strides
                self._first_moments,
                self._second_moments,
                [],
                self._steps,
                fused=True,
                amsgrad=False,
                beta1=0.9,
                beta2=0.999,
                lr=self._learning_rate,
                weight_decay=0,
                eps=1e-8,
                maximize=False,
            )


class Projections(NamedTuple):
    """The attention's queries for the target stations, and its keys for the candidate peers."""

    queries: Tensor
    keys: Tensor


class MetaInputs(NamedTuple):
    """The inputs of the meta-loss that training does not change."""

    deltas: Deltas
    inputs: Tensor  # [N, D]
    values: Tensor  # `inputs`, or their random projection


class StepSamples(NamedTuple):
    """The random numbers of all training steps."""

    peers: Tensor  # [steps, up to `sample_size`]
    noise: Tensor  # [steps, trained rows, noise width]


@dataclass(frozen=True)
class Attention(ABC):
    meta_steps: int = 30
    sample_size: int = 256
    learning_rate: float = 0.02
    alpha: float = 1.0
    beta: float = 1.0
    distance_penalty: float = 5.0  # subtracted from a peer's score at the mean squared distance between features

    def __post_init__(self) -> None:
        for name in ("meta_steps", "learning_rate", "alpha", "beta", "distance_penalty"):
            check_setting(name, getattr(self, name), 0, MAX_SETTING)
        check_setting("sample_size", self.sample_size, 2, math.inf)

    @abstractmethod
    def init_parameters(
        self, inputs: Tensor, state: AggregatorState, generator: torch.Generator
    ) -> tuple[Tensor, Tensor]:
        """Return the flat shared parameters, and one row of gate parameters for each station."""

    @abstractmethod
    def project_features(
        self, shared: Tensor, gates: Tensor, targets: Tensor, peers: Tensor, noise: Tensor | None
    ) -> Projections:
        """Project the features of `targets` and `peers`. `gates` belongs to `targets`; `noise` is for training."""

    def compute_scores(self, projections: Projections, score_bias: Tensor) -> Tensor:
        """Return the logits [targets, peers]."""
        return torch.addmm(score_bias, projections.queries, projections.keys.T)

    def get_noise_width(self) -> int:
        """Return the number of standard normal values that `project_features` takes for each target."""
        return 0

    def get_expert_weights(self, queries: Tensor) -> Tensor | None:
        return None

    def __call__(self, deltas: Deltas, state: AggregatorState, generator: torch.Generator) -> AggregationResult:
        waiting = deltas.waiting
        features = deltas.clipped if deltas.features is None else deltas.features
        mean_norm = features.norm(dim=1).mean()
        if len(deltas.own) == 1 or mean_norm == 0:  # no peer, or all deltas are zero
            return AggregationResult(deltas.own[waiting], state)
        inputs = features / mean_norm  # [N, D]; normalized, so that no setting depends on the deltas' scale

        shared, gates = self.init_parameters(inputs, state, generator)
        loss = None
        if self.meta_steps:
            shared, gates, loss = self._train_attention(shared, gates, inputs, deltas, state.shared is None, generator)
        candidates = torch.arange(len(inputs), device=inputs.device)
        if len(inputs) > MAX_PEERS:
            candidates = _sample_row_indices(len(inputs), MAX_PEERS, generator).to(inputs.device)
        projections = self.project_features(shared, gates[waiting], inputs[waiting], inputs[candidates], None)
        updates, peers, attention = self._compute_updates(projections, candidates, deltas)
        experts = self.get_expert_weights(projections.queries)
        return AggregationResult(updates, AggregatorState(shared, gates), peers, experts, attention, loss)

    def compute_attention(self, projections: Projections, rows: Tensor, peers: Tensor, deltas: Deltas) -> Tensor:
        """Return the attention [rows, peers], biased towards peers with more evidence, newer heads and closer features.

        Stations outside `deltas.peer_mask` get none. A station attends to itself only if it has no other peer.
        """
        evidence_bias = deltas.weight[peers].log()
        if deltas.peer_mask is not None:
            evidence_bias = evidence_bias.masked_fill(~deltas.peer_mask[peers], MASKED_SCORE)
        is_self = rows[:, None] == peers
        score_bias = evidence_bias
        if deltas.features is not None:
            left, right = _factor_relative_distances(
                _select_rows(deltas.features, rows), _select_rows(deltas.features, peers)
            )
            score_bias = torch.addmm(evidence_bias, left, right.T, alpha=-self.distance_penalty)
        scores = self.compute_scores(projections, torch.where(is_self, SELF_SCORE, score_bias))
        if deltas.peer_mask is not None:  # an untrained head carries no information on similarity
            scores = torch.where(deltas.peer_mask[rows, None], scores, torch.where(is_self, SELF_SCORE, evidence_bias))
        return scores.softmax(1)

    def _compute_updates(
        self, projections: Projections, candidates: Tensor, deltas: Deltas
    ) -> tuple[Tensor, TopPeers, Tensor | None]:
        """Return the waiting stations' mixed deltas [R, P], their top peers, and if needed the attention [R, N]."""
        # Skip the last columns if they are zero everywhere: the weights of unused signal channels.
        columns = slice(max(deltas.clipped.any(0).nonzero()[-1:, 0].tolist(), default=-1) + 1)
        values = deltas.clipped[candidates, columns]
        updates = deltas.own[deltas.waiting]
        full_attention = updates.new_zeros(len(updates), len(deltas.own)) if deltas.needs_attention else None

        def mix_batch(batch: slice) -> TopPeers:
            rows = deltas.waiting[batch]
            batch_projections = Projections(projections.queries[batch], projections.keys)
            attention = self.compute_attention(batch_projections, rows, candidates, deltas)
            attention = functional.threshold(attention, MIN_ATTENTION, 0, inplace=True)
            updates[batch, columns] = mix_deltas(updates[batch, columns], attention @ values, deltas.self_weight[rows])
            if full_attention is not None:
                full_attention[batch, candidates] = attention
            top = attention.topk(min(REPORTED_PEER_COUNT, len(candidates) - 1))
            return TopPeers(top.values, candidates[top.indices])

        shares, peer_rows = zip(*map_batches(mix_batch, len(updates), updates.device), strict=True)
        return updates, TopPeers(torch.cat(shares), torch.cat(peer_rows)), full_attention

    def _train_attention(
        self, shared: Tensor, gates: Tensor, inputs: Tensor, deltas: Deltas, is_first: bool, generator: torch.Generator
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return the shared parameters, all gates and the last loss. Absent stations stabilize the first."""
        shuffled = _sample_row_indices(len(inputs), len(inputs), generator).to(inputs.device)
        is_waiting = torch.isin(shuffled, deltas.waiting)
        absent = shuffled[~is_waiting][: self.sample_size]
        is_sampled = len(deltas.waiting) > self.sample_size
        trained = shuffled[is_waiting][: self.sample_size] if is_sampled else deltas.waiting

        values, steps, learning_rate = inputs, self.meta_steps, self.learning_rate
        if len(inputs) > self.sample_size:
            steps = round(steps * SAMPLED_STEP_FACTOR * (FIRST_ROUND_STEP_FACTOR if is_first else 1))
            learning_rate /= SAMPLED_STEP_FACTOR
            if inputs.shape[1] > self.sample_size:
                projection = draw_normal((inputs.shape[1], self.sample_size), generator, inputs.device)
                values = inputs @ projection / self.sample_size**0.5  # [N, sample_size]
        meta_inputs = MetaInputs(deltas, inputs, values)

        rows = torch.cat([trained, absent])
        absent_gates = gates[absent]
        trained_gates = gates[trained].requires_grad_()
        shared = shared.clone().requires_grad_()
        optimizer = Adam([shared, trained_gates], learning_rate)
        with use_one_thread():
            for peers, noise in zip(*self._draw_samples(steps, inputs, len(rows), generator), strict=True):
                row_gates = torch.cat([trained_gates, absent_gates])
                optimizer.step(loss := self._compute_step_loss(meta_inputs, shared, row_gates, rows, peers, noise))
        shared, gates = shared.detach(), gates.index_copy(0, trained, trained_gates.detach())
        if is_sampled and gates.shape[1]:
            remaining = shuffled[is_waiting][self.sample_size :]
            _initialize_gates(gates, values, remaining[~gates[remaining].any(1)], trained)
            self._train_gates(meta_inputs, shared, gates, remaining, generator)
        return shared, gates, loss.detach()

    def _train_gates(
        self, meta_inputs: MetaInputs, shared: Tensor, gates: Tensor, rows: Tensor, generator: torch.Generator
    ) -> None:
        """Train `gates[rows]` in place. A gate depends only on its own row, so the batch size changes no result."""
        steps = math.ceil(self.meta_steps / META_STEPS_PER_GATE_STEP)
        samples = self._draw_samples(steps, meta_inputs.inputs, len(rows), generator)

        def train_batch(batch: slice) -> None:
            batch_gates = gates[rows[batch]].requires_grad_()
            optimizer = Adam([batch_gates], self.learning_rate / SAMPLED_STEP_FACTOR)
            for peers, noise in zip(samples.peers, samples.noise[:, batch], strict=True):
                mean_loss = self._compute_step_loss(meta_inputs, shared, batch_gates, rows[batch], peers, noise)
                optimizer.step(mean_loss * (len(batch_gates) / self.sample_size))
            gates[rows[batch]] = batch_gates.detach()

        map_batches(train_batch, len(rows), gates.device)

    def _draw_samples(self, steps: int, inputs: Tensor, row_count: int, generator: torch.Generator) -> StepSamples:
        """Draw the random numbers of all `steps` on the CPU, and copy them to the device of `inputs` together."""
        peers = torch.empty(steps, min(len(inputs), self.sample_size), dtype=torch.int64)
        noise = torch.empty(steps, row_count, self.get_noise_width())
        for step in range(steps):
            peers[step] = _sample_row_indices(len(inputs), self.sample_size, generator)
            noise[step].normal_(generator=generator)
        return StepSamples(peers.to(inputs.device), noise.to(inputs.device))

    def _compute_step_loss(
        self, meta_inputs: MetaInputs, shared: Tensor, gates: Tensor, rows: Tensor, peers: Tensor, noise: Tensor
    ) -> Tensor:
        """Return the meta-loss of `rows`, which attend to `peers`. `gates` and `noise` belong to `rows`."""
        deltas, inputs, values = meta_inputs
        projections = self.project_features(
            shared, gates, _select_rows(inputs, rows), _select_rows(inputs, peers), noise
        )
        attention = self.compute_attention(projections, rows, peers, deltas)
        own = _select_rows(values, rows)
        mixed = mix_deltas(own, attention @ _select_rows(values, peers), deltas.self_weight[rows])
        return self.compute_meta_loss(mixed, own)

    def compute_meta_loss(self, mixed: Tensor, own: Tensor) -> Tensor:
        """Return the squared distance plus the cosine distance, both computed from three inner products."""
        mixed_square = (mixed * mixed).sum(1)
        own_square = (own * own).sum(1)
        product = (mixed * own).sum(1)
        squared_distance = mixed_square + own_square - 2 * product
        cosine = product * (mixed_square * own_square).clamp(min=1e-12).rsqrt()
        return (self.alpha * squared_distance + self.beta * (1 - cosine)).mean()


def draw_normal(shape: tuple[int, ...], generator: torch.Generator, device: torch.device) -> Tensor:
    return torch.randn(shape, generator=generator).to(device)


def _sample_row_indices(row_count: int, sample_size: int, generator: torch.Generator) -> Tensor:
    """Return up to `sample_size` distinct random indices below `row_count`, on the CPU."""
    return torch.randperm(row_count, generator=generator)[:sample_size]


def _initialize_gates(gates: Tensor, values: Tensor, rows: Tensor, trained: Tensor) -> None:
    """Set each of `gates[rows]` to the gate of the nearest `trained` row. From zeros, a gate needs many more steps."""
    nearest = torch.cdist(_select_rows(values, rows), _select_rows(values, trained)).argmin(1)
    gates.index_copy_(0, rows, _select_rows(gates, trained[nearest]))


def _select_rows(values: Tensor, rows: Tensor) -> Tensor:
    """Return `values[rows]`. On the CPU this copies whole rows, which is several times faster."""
    return values.index_select(0, rows)


def _factor_relative_distances(targets: Tensor, peers: Tensor) -> tuple[Tensor, Tensor]:
    """Return `left` and `right`: `left @ right.T` is the squared distances, each divided by the mean of its row."""
    center = peers.mean(0)
    targets, peers = targets - center, peers - center
    target_squares, peer_squares = targets.square().sum(1, keepdim=True), peers.square().sum(1, keepdim=True)
    left = torch.cat([targets, target_squares, torch.ones_like(target_squares)], 1)
    right = torch.cat([-2 * peers, torch.ones_like(peer_squares), peer_squares], 1)
    return left / (target_squares + peer_squares.mean()).clamp(min=1e-12), right


def mix_deltas(own: Tensor, others: Tensor, self_weight: Tensor) -> Tensor:
    return torch.lerp(others, own, self_weight[:, None])
