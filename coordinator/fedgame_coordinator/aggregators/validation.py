"""Isolates a round from a user's aggregator: copies its inputs, and validates its result before anything is stored."""

import copy
import traceback
from dataclasses import dataclass
from numbers import Real
from pathlib import Path

import torch
from torch import Tensor

from fedgame_coordinator.aggregators.interface import (
    REPORTED_PEER_COUNT,
    AggregationResult,
    Aggregator,
    AggregatorState,
    Deltas,
    TopPeers,
)
from fedgame_edge.util.errors import FedgameError


class AggregatorError(FedgameError):
    """An aggregator raised an exception or returned an invalid result. The round changed nothing."""

    code = "aggregator_failed"


@dataclass(frozen=True)
class ValidatedAggregator:
    name: str
    aggregator: Aggregator

    def __call__(self, deltas: Deltas, state: AggregatorState, generator: torch.Generator) -> AggregationResult:
        try:
            # The tensors share memory with the stored state, which an in-place operation must not change.
            result = self.aggregator(copy.deepcopy(deltas), copy.deepcopy(state), generator)
        except Exception as error:
            raise AggregatorError(f"the method {self.name} raised {describe_exception(error)}") from error
        try:
            return _validate_result(result, deltas, state)
        except ValueError as error:
            raise AggregatorError(f"the method {self.name} returned an invalid result: {error}") from error


def describe_exception(error: Exception) -> str:
    """Return one line with the type and message of `error`, and the innermost location outside of the libraries."""
    library_directories = [Path(each).parent for each in (__file__, traceback.__file__, torch.__path__[0])]
    paths = [(Path(frame.filename), frame.lineno) for frame in traceback.extract_tb(error.__traceback__)]
    locations = [
        f" ({path.name}, line {line})"
        for path, line in paths
        if path.is_file() and not any(map(path.is_relative_to, library_directories))
    ]
    return f"{type(error).__name__}: {str(error).partition('\n')[0]}{''.join(locations[-1:])}"


def _validate_result(result: object, deltas: Deltas, state: AggregatorState) -> AggregationResult:
    """Return `result` as float32 tensors on the round's device, with the top peers of its attention."""
    if not isinstance(result, AggregationResult):
        raise ValueError(f"expected AggregationResult(updates, state), got {type(result).__name__}")
    if not isinstance(result.state, AggregatorState):
        raise ValueError(f"state must be an AggregatorState, such as the argument, got {type(result.state).__name__}")
    (station_count, weight_count), waiting_count = deltas.own.shape, len(deltas.waiting)

    def validate_optional(name: str, values: object, *shape: int | None) -> Tensor | None:
        return None if values is None else _validate_tensor(name, values, shape, deltas.own.device)

    updates = _validate_tensor("updates", result.updates, (waiting_count, weight_count), deltas.own.device)
    # Absent stations keep their stored rows, so the row length cannot change.
    row_length = None if state.per_station is None else state.per_station.shape[1]
    new_state = AggregatorState(
        validate_optional("state.shared", result.state.shared, None),
        validate_optional("state.per_station", result.state.per_station, station_count, row_length),
    )
    attention = validate_optional("attention", result.attention, waiting_count, station_count)
    peers = None
    if attention is not None:
        peers = TopPeers(*attention.topk(min(REPORTED_PEER_COUNT, station_count)))
    elif result.peers is not None:
        shares = _validate_tensor("peers.shares", result.peers[0], (waiting_count, None), deltas.own.device)
        rows = _validate_tensor("peers.rows", result.peers[1], tuple(shares.shape), deltas.own.device).long()
        if ((rows < 0) | (rows >= station_count)).any():
            raise ValueError(f"peers.rows must be from 0 to {station_count - 1}")
        peers = TopPeers(shares, rows)
    experts = validate_optional("experts", result.experts, waiting_count, None)
    loss = torch.tensor(float(result.loss)) if isinstance(result.loss, Real) else result.loss
    return AggregationResult(updates, new_state, peers, experts, attention, validate_optional("loss", loss))


def _validate_tensor(name: str, values: object, shape: tuple[int | None, ...], device: torch.device) -> Tensor:
    """`shape` has None for a dimension of any size."""
    if not isinstance(values, Tensor) or values.layout != torch.strided:
        raise ValueError(f"{name} must be a dense torch.Tensor, got {type(values).__name__}")
    sizes = list(values.shape)
    if len(sizes) != len(shape) or any(
        expected not in (None, size) for size, expected in zip(sizes, shape, strict=True)
    ):
        raise ValueError(f"{name} must have the shape {str(list(shape)).replace('None', 'any')}, got {sizes}")
    values = values.detach().to(device, torch.float32, copy=True)
    if not values.isfinite().all():
        raise ValueError(f"{name} contains NaN or infinity")
    return values
