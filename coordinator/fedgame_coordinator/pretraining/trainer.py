"""Trains the base on a stream of simulated sites, and on any measured load that the operator adds."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from fedgame_coordinator.models.base_network import BaseNetwork
from fedgame_coordinator.models.features import HISTORY_DAYS, split_gaps
from fedgame_coordinator.models.recipe import apply_soft_floor, compute_pinball_loss, compute_quantile_and_mean_loss
from fedgame_coordinator.pretraining.batch_loader import BatchStream, load_batches, move_batch
from fedgame_coordinator.pretraining.constant_cache import ConstantCache
from fedgame_coordinator.pretraining.dataset import TrainingBatch
from fedgame_coordinator.pretraining.muon_optimizer import Muon
from fedgame_coordinator.pretraining.signal_pretraining import train_signal_units
from fedgame_edge.model.package import PEAK_LEVELS
from fedgame_edge.schema.training import QUANTILE_LEVELS

WARM_UP_STEPS = 100
MUON_LEARNING_RATE = 2.5e-3
ADAM_LEARNING_RATE = 4e-3
DAILY_LOSS_WEIGHT = 0.1
LEAD_WEIGHT_EXPONENT = 0.35
SIGNAL_STEPS_SHARE = 0.05


def pretrain_network(stream: BatchStream, device: torch.device, on_step: Callable[[Tensor], None]) -> BaseNetwork:
    """Train the base, and then its signal units."""
    base = train_base(stream, device, on_step)
    train_signal_units(base, math.ceil(stream.steps * SIGNAL_STEPS_SHARE), stream.seed)
    return base


def train_base(
    stream: BatchStream, device: torch.device, on_step: Callable[[Tensor], None], worker_count: int | None = None
) -> BaseNetwork:
    """Return a new base, on the CPU. `on_step` gets each loss on `device`; reading it waits for the device."""
    torch.manual_seed(stream.seed)
    base = BaseNetwork().to(device)
    trainer = _Trainer(base, device)
    for step, batch in enumerate(load_batches(stream, device, worker_count)):
        trainer.rate_factor.fill_(min((step + 1) / WARM_UP_STEPS, 1 - step / stream.steps))
        on_step(trainer.run_step(batch, step % 2 == 0))  # the daily network is small, and needs fewer steps
    return base.cpu().eval()


class _Trainer:
    """The optimizers' state. A step reads no value from the device, so the host never waits for it."""

    def __init__(self, base: BaseNetwork, device: torch.device) -> None:
        self.rate_factor = torch.zeros((), device=device)  # multiplies the learning rates
        self._base = base
        self._device = device
        self._constant_cache = ConstantCache()
        # Muon reaches Adam's loss in far fewer steps, but applies only to the hidden matrices.
        self._muon = Muon([parameter for parameter in base.parameters() if _is_hidden_matrix(parameter)])
        others = [parameter for parameter in base.parameters() if not _is_hidden_matrix(parameter)]
        self._adam_rate = torch.zeros((), device=device)
        self._adam = torch.optim.Adam(others, self._adam_rate, fused=True)

    def run_step(self, batch: TrainingBatch, with_days: bool) -> Tensor:
        batch = move_batch(batch, self._device)
        with self._constant_cache:
            loss = _compute_loss(self._base, batch, with_days)
        self._base.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(self._base.parameters(), 0.5, foreach=True)
        self._muon.step(self.rate_factor * MUON_LEARNING_RATE)
        self._adam_rate.copy_(self.rate_factor * ADAM_LEARNING_RATE)
        self._adam.step()
        return loss.detach()


def _is_hidden_matrix(parameter: Tensor) -> bool:
    return parameter.ndim == 2 and min(parameter.shape) >= 96


def _compute_loss(base: BaseNetwork, batch: TrainingBatch, with_days: bool) -> Tensor:
    """Return the loss, in units of each site's `error_scale_kw`."""
    inputs = batch.inputs
    forecast = base(inputs, with_days)
    unit = (forecast.scale_kw / batch.error_scale_kw)[..., None]
    intervals = apply_soft_floor(forecast.intervals, forecast.floor[..., None]) * unit
    actual, known = split_gaps(batch.actual_kw / batch.error_scale_kw)
    # Short leads have small errors, so they are weighted up to keep the long leads from dominating.
    ahead_h = (inputs.lead + 1) * (24 * HISTORY_DAYS / inputs.load_kw.shape[1])
    lead_weight = (ahead_h / 3).clamp(max=1) ** -LEAD_WEIGHT_EXPONENT
    loss = (compute_quantile_and_mean_loss(intervals, actual) * known * lead_weight).mean()
    if forecast.days is None:
        return loss

    days = apply_soft_floor(forecast.days, forecast.floor[..., None]) * unit
    day_loads, day_peaks = days.split([len(QUANTILE_LEVELS) + 1, len(PEAK_LEVELS)], -1)
    day_mean, day_known = split_gaps(batch.day_mean_kw / batch.error_scale_kw)
    day_peak, _ = split_gaps(batch.day_peak_kw / batch.error_scale_kw)
    peak_loss = compute_pinball_loss(day_peaks, day_peak, PEAK_LEVELS)
    daily_loss = compute_quantile_and_mean_loss(day_loads, day_mean) + peak_loss / 2
    return loss + DAILY_LOSS_WEIGHT * (daily_loss * day_known).mean()
