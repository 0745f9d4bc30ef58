"""Closes one cohort's round: updates the consensus, and computes an update for each waiting station.

1. The participants are the waiting stations and the absent ones, with their latest heads. In a large fleet a random
   sample represents the absent ones, so the cost of a round depends on the number of waiting stations.
2. A station's delta is its head minus the current consensus, so a late head never repeats an earlier consensus step.
3. The consensus moves by the weighted mean of the clipped deltas.
4. The method's aggregator computes a personalized delta for each waiting station. A station with no evidence or an
   untrained head is not a peer, and has negligible weight in the consensus.

All steps are tensor operations on one device. The host only gathers the heads, and compresses and stores the results.

Shapes: N participants, R of them waiting, P weights.
"""

import statistics
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fedgame_coordinator.aggregators import consensus_clipping
from fedgame_coordinator.aggregators.interface import AggregationResult, AggregatorState, Deltas, Method
from fedgame_coordinator.models.edge_recipe import EdgeRecipe
from fedgame_coordinator.rounds.head_features import get_feature_extractor
from fedgame_coordinator.schema import Cohort, RoundState, RoundSummary
from fedgame_coordinator.util.torch_device import CPU, map_batches
from fedgame_edge.model.package import Package
from fedgame_edge.protocol import codecs
from fedgame_edge.schema.messages import Update
from fedgame_edge.timeseries.load_series import DAY_S
from fedgame_edge.util.serialization import Vector

CONSENSUS_COARSENESS_FACTOR = 2  # only the proximal term uses it, and its errors do not accumulate
SERVED_PRECISION_FACTOR = 3  # a head that is served as received has no later training to correct its rounding
PRETRAINED_MAX_SELF_WEIGHT = 0.8
MIN_TRUST_EVIDENCE_DAYS = 21
HALF_SHRINKAGE_DAYS = 14  # the evidence at which a model trained from scratch is halfway to the consensus
UNTRAINED_MAX_RMS = 1e-4  # distance from the initial weights; far less than one round of training
MAX_ROUND_SUMMARIES = 100
MAX_PERSONAL_WEIGHT = codecs.MAX_WEIGHT / 10  # a margin, so that rounding cannot exceed what a station accepts
MIN_REPORTED_EXPERT_SHARE = 0.01


class Participants(NamedTuple):
    names: list[str]
    states: list[RoundState]
    waiting: list[int]  # indices into `names` and `states`
    sampling_weights: list[float]  # the number of stations that each participant represents


def close_round(
    cohort: Cohort,
    round_states: dict[str, RoundState],
    package: Package,
    method: Method,
    coarseness: float,
    now_s: float,
    generator: torch.Generator,
    absent_weight: float = 1,
    device: torch.device = CPU,
) -> dict[str, Update]:
    """Return the new updates by station name. Each of `round_states` must have a head for `package`."""
    participants = _list_participants(round_states, absent_weight)
    names, states, waiting, _ = participants
    waiting_states = [states[row] for row in waiting]
    host_heads = [state.head for state in states if state.head is not None]
    heads = _to_device(np.stack(host_heads), device)  # [N, P]
    old_consensus = _to_device(cohort.consensus, device)
    columns = slice(package.manifest.top_start if method.top_only else 0, None)  # the aggregated weights

    deltas, step = _compute_deltas(heads, participants, old_consensus, package, method, columns, now_s)
    result = method.aggregator(deltas, _load_aggregator_state(cohort, states, device), generator)
    new_consensus = old_consensus + step

    uploaded = heads[deltas.waiting]  # [R, P]
    personal = uploaded.clone()
    if package.manifest.pretrained or not method.top_only:
        torch.add(old_consensus[columns], result.updates, out=personal[:, columns])
    else:  # the paper's step, which diverges from the consensus and degrades a pretrained model
        personal[:, columns] += method.gamma * result.updates
        personal = _shrink_to_consensus(personal, new_consensus, waiting_states)
    personal.clamp_(-MAX_PERSONAL_WEIGHT, MAX_PERSONAL_WEIGHT)

    cohort.consensus = new_consensus.cpu().numpy()
    cohort.round += 1
    _store_aggregator_state(result.state, cohort, states, waiting)
    _record_peers_and_experts(result, participants)
    _record_summary(cohort, states, len(waiting), now_s)

    fleet_trust = _compute_fleet_trust(participants)
    mu = method.mu
    if package.manifest.pretrained:  # stations only serve the update, and continue to train their own heads
        mu = 0
        coarseness /= SERVED_PRECISION_FACTOR
    encoded_personal, decoded_personal = encode_deltas(personal, uploaded, coarseness)
    encoded_consensus = [b""] * len(waiting)
    if mu:  # only the proximal term needs the consensus
        consensus_rows = new_consensus.expand_as(personal)
        encoded_consensus, _ = encode_deltas(consensus_rows, decoded_personal, coarseness * CONSENSUS_COARSENESS_FACTOR)
    updates = {}
    for index, (row, state) in enumerate(zip(waiting, waiting_states, strict=True)):
        encoded = encoded_personal[index], encoded_consensus[index]
        state.update = Update(
            state.seq, codecs.compute_digest(host_heads[row]), cohort.round, *encoded, mu, fleet_trust
        )
        state.waiting_since_s = None
        state.rounds += 1
        updates[names[row]] = state.update
    return updates


def encode_deltas(weights: Tensor, references: Tensor, coarseness: float) -> tuple[list[bytes], Tensor]:
    """Return `codecs.encode_delta` of each row of `weights` [R, P], and the weights that it decodes to."""
    decoded = torch.empty_like(references)

    def quantize_batch(batch: slice) -> tuple[Tensor, Tensor]:
        steps, values = codecs.quantize_deltas(torch, weights[batch] - references[batch], coarseness)
        decoded[batch] = references[batch] + values * steps.where(steps != 0, 1)
        return steps, values

    quantized = map_batches(quantize_batch, len(weights), weights.device)
    steps, values = (torch.cat(parts).cpu().numpy() for parts in zip(*quantized, strict=True))

    def pack_batch(batch: slice) -> list[bytes]:
        return list(map(codecs.pack_delta, steps[batch, 0].tolist(), values[batch]))

    return [delta for deltas in map_batches(pack_batch, len(weights), CPU) for delta in deltas], decoded


def _list_participants(round_states: dict[str, RoundState], absent_weight: float) -> Participants:
    states = list(round_states.values())
    waiting = [row for row, state in enumerate(states) if state.waiting_since_s is not None]
    sampling_weights = [absent_weight if state.waiting_since_s is None else 1 for state in states]
    return Participants(list(round_states), states, waiting, sampling_weights)


def _compute_deltas(
    heads: Tensor,
    participants: Participants,
    consensus_head: Tensor,
    package: Package,
    method: Method,
    columns: slice,
    now_s: float,
) -> tuple[Deltas, Tensor]:
    """Return the aggregator's input, and the change of the consensus."""
    states, device = participants.states, heads.device
    is_trained = (heads - _to_device(package.weights, device)).square_().mean(1) > UNTRAINED_MAX_RMS**2
    evidence_days = _to_device([state.evidence_days for state in states], device) * is_trained
    age_days = _to_device([(now_s - state.last_upload_s) / DAY_S for state in states], device)
    sampling_weights = _to_device(participants.sampling_weights, device)
    weight = consensus_clipping.compute_station_weights(evidence_days, age_days, sampling_weights)
    own = heads - consensus_head
    clipped = consensus_clipping.clip_deltas(own, weight)
    step = method.eta * (weight @ clipped)

    features = None
    if method.compares_forecasts and package.manifest.signals and package.manifest.recipe == EdgeRecipe.name:
        features = get_feature_extractor(package, device).compute_features(consensus_head, clipped)
    # A pretrained model's head is mixed only once before it is served, so it needs a higher self weight.
    max_self_weight = PRETRAINED_MAX_SELF_WEIGHT if package.manifest.pretrained else method.max_self_weight
    deltas = Deltas(
        own=own[:, columns],
        clipped=clipped[:, columns],
        weight=weight,
        self_weight=max_self_weight * evidence_days / (evidence_days + method.half_self_weight_days),
        waiting=torch.tensor(participants.waiting, device=device),
        consensus_step=step[columns],
        peer_mask=evidence_days > 0 if evidence_days.any() & ~evidence_days.all() else None,
        features=features,
        names=participants.names,
    )
    return deltas, step


def _shrink_to_consensus(personal: Tensor, consensus_head: Tensor, states: list[RoundState]) -> Tensor:
    """Move each row of `personal` towards the consensus, further for a station with less evidence.

    The paper's step does not share the lower layers, and a few days of one site's load cannot train them.
    """
    days = _to_device([state.evidence_days for state in states], personal.device)[:, None]
    own_share = days**2 / (days**2 + HALF_SHRINKAGE_DAYS**2)
    return consensus_head + own_share * (personal - consensus_head)


def _to_device(values: Vector | list[float], device: torch.device) -> Tensor:
    return torch.as_tensor(values, dtype=torch.float32, device=device)


def _load_aggregator_state(cohort: Cohort, states: list[RoundState], device: torch.device) -> AggregatorState:
    """Return the aggregator's parameters from earlier rounds. The gates are copied to `device` in one transfer."""
    shared = None if cohort.shared is None else _to_device(cohort.shared, device)
    stored_gate = next((state.gate for state in states if state.gate is not None), None)
    if stored_gate is None:
        return AggregatorState(shared, None)
    initial_gate = np.zeros_like(stored_gate)
    gates = np.stack([initial_gate if state.gate is None else state.gate for state in states])
    return AggregatorState(shared, _to_device(gates, device))


def _store_aggregator_state(
    aggregator_state: AggregatorState, cohort: Cohort, states: list[RoundState], waiting: list[int]
) -> None:
    """Store the shared parameters, and the gates of the waiting stations, the only ones trained, in one transfer."""
    cohort.shared = None if aggregator_state.shared is None else aggregator_state.shared.cpu().numpy()
    if aggregator_state.per_station is not None:
        gates = aggregator_state.per_station.cpu().numpy()
        for row in waiting:
            states[row].gate = gates[row].copy()  # a view would keep the whole array in memory


def _record_peers_and_experts(result: AggregationResult, participants: Participants) -> None:
    """Store the top peers and expert weights, for `coordinator status` and the fleet page."""
    names, states, waiting, _ = participants
    waiting_states = [states[row] for row in waiting]
    for state in waiting_states:
        state.peers = {}
        state.experts = {}
    if result.peers is not None:
        peer_shares, rows = result.peers
        own_rows = torch.tensor(waiting, device=rows.device)[:, None]
        for index, row, share in _list_shares(peer_shares, rows, (peer_shares > 0) & (rows != own_rows), 4):
            waiting_states[index].peers[names[row]] = share
    if (shares := result.experts) is not None:
        numbers = torch.arange(1, shares.shape[1] + 1, device=shares.device).expand_as(shares)
        for index, number, share in _list_shares(shares, numbers, shares >= MIN_REPORTED_EXPERT_SHARE, 2):
            waiting_states[index].experts[str(number)] = share


def _list_shares(shares: Tensor, keys: Tensor, mask: Tensor, decimals: int) -> Iterator[tuple[int, int, float]]:
    """Return the row, the key and the rounded share of each entry that `mask` selects."""
    rounded = shares[mask].double().round(decimals=decimals)
    return zip(mask.nonzero()[:, 0].tolist(), keys[mask].tolist(), rounded.tolist(), strict=True)


def _record_summary(cohort: Cohort, states: list[RoundState], waiting_count: int, now_s: float) -> None:
    gains = [state.gain for state in states if state.gain is not None]
    mean_gain = statistics.fmean(gains) if gains else None
    cohort.recent = [*cohort.recent, RoundSummary(cohort.round, now_s, waiting_count, mean_gain)][-MAX_ROUND_SUMMARIES:]


def _compute_fleet_trust(participants: Participants) -> float:
    """Return the weighted median trust of the n stations with enough evidence, times (n - 1) / n: 0 for one station."""
    reports = sorted(
        (state.trust, round(count))
        for state, count in zip(participants.states, participants.sampling_weights, strict=True)
        if state.trust is not None and state.evidence_days >= MIN_TRUST_EVIDENCE_DAYS
    )
    if not reports:
        return 0.0
    ranks = np.cumsum([count for _, count in reports])
    report_count = int(ranks[-1])
    low, high = np.searchsorted(ranks, [(report_count - 1) // 2, report_count // 2], "right")
    median = statistics.fmean([reports[low][0], reports[high][0]])
    return round(median * (report_count - 1) / report_count, 2)
