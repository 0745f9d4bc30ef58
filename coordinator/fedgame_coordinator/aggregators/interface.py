"""The inputs and outputs of an aggregator. Shapes: N stations, R of them waiting, P weights."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from fedgame_edge.util.errors import InputError

REPORTED_PEER_COUNT = 3
MAX_SETTING = 1000  # the highest `mu` that a station accepts


@dataclass(frozen=True)
class Deltas:
    """Each station's latest uploaded weights minus the consensus."""

    own: Tensor  # [N, P]
    clipped: Tensor  # [N, P]: `own` after norm clipping, as used for the other stations
    weight: Tensor  # [N]: from evidence and age; positive, with sum 1
    self_weight: Tensor  # [N]: the share of `own` in each station's update
    waiting: Tensor  # [R]: the rows that need an update
    consensus_step: Tensor | None = None  # [P]: the change of the consensus in this round
    peer_mask: Tensor | None = None  # [N]: True for the stations that may be peers; None allows all
    features: Tensor | None = None  # [N, D]: for comparing stations; None compares `clipped`
    names: Sequence[str] = ()  # [N]: the station of each row
    needs_attention: bool = False  # whether the caller reads `AggregationResult.attention`


@dataclass(frozen=True)
class AggregatorState:
    """An aggregator's learned parameters, as flat vectors. None means not initialized."""

    shared: Tensor | None
    per_station: Tensor | None  # [N, G]; a row starts as zeros, and persists when other stations join or leave


class TopPeers(NamedTuple):
    """The peers with the highest attention for each waiting station. Both are [R, up to REPORTED_PEER_COUNT]."""

    shares: Tensor
    rows: Tensor


class AggregationResult(NamedTuple):
    updates: Tensor  # [R, P]
    state: AggregatorState
    peers: TopPeers | None = None
    experts: Tensor | None = None  # [R, M]: each station's expert weights
    attention: Tensor | None = None  # [R, N]: each peer's share
    loss: Tensor | None = None  # a scalar: the aggregator's own training loss


class Aggregator(Protocol):
    """`generator` is on the CPU for every device, so that all devices get the same random numbers."""

    def __call__(self, deltas: Deltas, state: AggregatorState, generator: torch.Generator) -> AggregationResult: ...


@dataclass(frozen=True)
class Method:
    aggregator: Aggregator
    top_only: bool = False  # whether only the top layers are aggregated; the others stay local
    compares_forecasts: bool = False  # whether heads are compared by their forecasts, if the model takes signals
    mu: float = 0.0  # the coefficient of the stations' proximal term
    eta: float = 1.0  # the step size of the consensus
    gamma: float = 0.1  # the step size of the personalized update, for a model trained from scratch
    max_self_weight: float = 0.6
    half_self_weight_days: float = 90  # the evidence at which the self weight is half of `max_self_weight`

    def __post_init__(self) -> None:
        for name in ("mu", "eta", "gamma"):
            check_setting(name, getattr(self, name), 0, MAX_SETTING)
        check_setting("max_self_weight", self.max_self_weight, 0, 1)
        check_setting("half_self_weight_days", self.half_self_weight_days, 1, MAX_SETTING)


def check_setting(name: str, value: float, low: float, high: float) -> None:
    if not low <= value <= high:
        raise InputError(f"{name} must be from {low:g} to {high:g}, got {value:g}")
