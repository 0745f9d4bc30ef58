"""A recipe for any torch module that maps a window of recent load to quantiles. The `paper` recipe is one."""

import math

import torch
from torch import Tensor, nn

from fedgame_coordinator.models import features
from fedgame_coordinator.models.base_network import NO_CAP, compute_floor
from fedgame_coordinator.models.features import ModelInputs
from fedgame_coordinator.models.recipe import Encoding, Recipe, Scaling
from fedgame_edge.schema.training import QUANTILE_LEVELS
from fedgame_edge.timeseries.load_series import DAY_S
from fedgame_edge.util.errors import InputError

CHANNELS = 6
SCALE_DAYS = 28


def extract_window(load_kw: Tensor, origin_s: Tensor, window: int, interval_s: int) -> tuple[Tensor, Tensor]:
    """Return [B, window, CHANNELS], and the scale in kW [B, 1].

    The channels are load over its root mean square, 1 where it is known, and the sine and cosine of the day and week.
    """
    load_kw, known = features.split_gaps(load_kw)
    scale_kw = features.compute_weighted_mean(load_kw.square(), known, 1).sqrt().clamp(min=1e-4)[:, None]
    time_s = origin_s[:, None] + interval_s * torch.arange(-window, 0, device=origin_s.device)
    day = features.get_hour_of_day(time_s) * (math.pi / 12)
    week = (features.get_weekday(time_s) * 2 * math.pi + day) / 7
    channels = [load_kw[:, -window:] / scale_kw, known[:, -window:], day.sin(), day.cos(), week.sin(), week.cos()]
    return torch.stack(channels, -1), scale_kw


class _LeadSelector(nn.Module):
    def __init__(self, network: nn.Module, horizon: int) -> None:
        super().__init__()
        self.network = network
        self.horizon = horizon

    def forward(self, features: Tensor, lead: Tensor, signal_features: None) -> Tensor:
        quantiles: Tensor = self.network(features[:, 2:].unflatten(1, (-1, CHANNELS)))
        one_hot = lead.clamp(max=self.horizon - 1)[..., None] == torch.arange(self.horizon, device=lead.device)
        return one_hot.float() @ quantiles


class WindowRecipe(Recipe):
    """`network` takes the channels of `extract_window`, and returns [B, horizon, 3] in units of its scale.

    All its weights are trained from their current values, and uploaded. GAME personalizes those of `top_layers`.
    """

    pretrained = False

    def __init__(
        self,
        network: nn.Module,
        *,
        top_layers: tuple[str, ...],
        interval_s: int,
        horizon: int,
        window: int = 24,
        name: str = "custom",
        learning_rate: float = 1e-2,
    ) -> None:
        super().__init__()
        layers = [layer for layer, module in network.named_modules() if layer and list(module.parameters())]
        if not top_layers or set(top_layers) - set(layers):
            raise InputError(f"top_layers must name some of the network's layers: {', '.join(layers)}")
        shape = tuple(network.eval()(torch.zeros(2, window, CHANNELS)).shape)
        if shape != (expected := (2, horizon, len(QUANTILE_LEVELS))):
            raise InputError(f"for two windows the network returns {shape}, expected {expected}")
        self.trained = _LeadSelector(network, horizon)
        self.top_layers = tuple(f"network.{layer}" for layer in top_layers)
        self.name = name
        self.learning_rate = learning_rate
        self.window = window
        self.interval_s = interval_s
        self.horizon = horizon
        self.context = max(window, SCALE_DAYS * DAY_S // interval_s)

    def encode_inputs(self, inputs: ModelInputs) -> Encoding:
        """Return the scale, the floor and the flattened channels as the features."""
        channels, scale_kw = extract_window(inputs.load_kw, inputs.origin_s, self.window, self.interval_s)
        lowest_kw = features.split_gaps(inputs.load_kw)[0].amin(1, keepdim=True)
        return Encoding(torch.cat([scale_kw, compute_floor(lowest_kw / scale_kw), channels.flatten(1)], 1))

    def get_scaling(self, features: Tensor) -> Scaling:
        unit_kw, floor = features[:, None, :2].split(1, -1)
        return Scaling(unit_kw, floor, torch.full_like(floor, NO_CAP))
