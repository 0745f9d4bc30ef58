"""The `edge` recipe: the frozen base, and a head in two parts.

The first part corrects the base from load alone. The second adds the site's response to signals. Each part has its own
loss, so the first gives the correct forecast whenever the signals are missing.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from fedgame_coordinator.models import features, signal_network
from fedgame_coordinator.models.base_network import ANCHOR_COUNT, BASELINE_COUNT, EMBEDDING_WIDTH, BaseNetwork
from fedgame_coordinator.models.features import HISTORY_DAYS, ModelInputs, apply_signed_log
from fedgame_coordinator.models.recipe import Encoding, Recipe, Scaling
from fedgame_coordinator.models.signal_network import WEIGHTS_PER_SIGNAL, SignalHead
from fedgame_edge.schema.signals import SIGNAL_CHANNEL_COUNT
from fedgame_edge.timeseries.load_series import DAY_S

HORIZON_S = 2 * DAY_S
STORED_INPUT_COUNT = EMBEDDING_WIDTH + BASELINE_COUNT + 7
FEATURE_WIDTHS = (STORED_INPUT_COUNT, 1, ANCHOR_COUNT, 3)  # inputs, hour of day, anchors, `Scaling`
DAY_OFF_INDEX = EMBEDDING_WIDTH + BASELINE_COUNT  # indices into the stored inputs
PROXIMITY_INDEX = DAY_OFF_INDEX + 4
HIDDEN_WIDTH = 8


class SignalContext(NamedTuple):
    """The load-only forecast, and the signal units' other inputs besides the signals. Each is [B, L, ...]."""

    outputs: Tensor
    floor: Tensor
    hour: Tensor
    context: Tensor


class Head(nn.Module):
    """The load-only part corrects the embedding, not the quantiles, so the read-out keeps them within the anchors."""

    def __init__(self, base: BaseNetwork) -> None:
        super().__init__()
        self.hidden = nn.Linear(STORED_INPUT_COUNT + 24, HIDDEN_WIDTH)
        self.out = nn.Linear(HIDDEN_WIDTH, EMBEDDING_WIDTH)
        # These are bound methods, not submodules, so that their weights are not parameters of the head.
        self._read_out = base.read_out.forward
        self._signal_units = base.signal_units.forward
        generator = torch.Generator().manual_seed(0)
        with torch.no_grad():  # the untrained head leaves the base's forecast unchanged
            for parameter in self.parameters():
                parameter.zero_()
            self.hidden.weight.normal_(0, self.hidden.in_features**-0.5, generator=generator)
        self.signals = SignalHead()  # its weights must come last

    def forward(
        self, features: Tensor, lead: Tensor, signal_features: Tensor | None, for_training: bool = False
    ) -> Tensor:
        """Return the outputs with signals, if any. If `for_training`, stack the load-only outputs before them."""
        load_only, floor, hour, context = self.forward_load_only(features)
        if signal_features is None:
            return load_only
        units = self._signal_units(load_only.detach(), floor, hour, context, signal_features)
        with_signals: Tensor = load_only.detach() + self.signals(units)
        return torch.stack([load_only, with_signals]) if for_training else with_signals

    def forward_load_only(self, features: Tensor) -> SignalContext:
        inputs, hour, anchors, scaling = features.split(list(FEATURE_WIDTHS), -1)
        # The hour is expanded only here, because a station keeps the features of thousands of samples in memory.
        hours_apart = (hour - torch.arange(24, device=hour.device)).abs()
        hour_encoding = 2 * (1 - torch.minimum(hours_apart, 24 - hours_apart) / 1.5).relu()
        correction = self.out(self.hidden(torch.cat([inputs, hour_encoding], -1)).relu())
        half_embedding = inputs[..., :EMBEDDING_WIDTH]
        outputs = self._read_out(2 * half_embedding + correction, anchors)
        context = torch.cat([half_embedding, inputs[..., DAY_OFF_INDEX, None], inputs[..., PROXIMITY_INDEX, None]], -1)
        return SignalContext(outputs, scaling[..., 1:2], hour, context)


class EdgeRecipe(Recipe):
    name = "edge"
    calendar_days = features.CALENDAR_DAYS
    signals = SIGNAL_CHANNEL_COUNT
    signal_width = SIGNAL_CHANNEL_COUNT * signal_network.SIGNAL_FEATURE_WIDTH
    weights_per_signal = WEIGHTS_PER_SIGNAL
    pretrained = True
    learning_rate = 3e-3
    trained: Head

    def __init__(self, base: BaseNetwork, interval_s: int) -> None:
        super().__init__()
        self.base = base
        self.trained = Head(base)
        self.interval_s = interval_s
        self.horizon = HORIZON_S // interval_s
        self.context = HISTORY_DAYS * DAY_S // interval_s

    def encode_inputs(self, inputs: ModelInputs) -> Encoding:
        forecast = self.base(inputs)
        noise = forecast.noise[..., None]
        low, median, high, _ = torch.maximum(forecast.intervals, forecast.floor[..., None]).split(1, -1)
        size = (high - low).abs() / 2 + noise / 10
        target_s = inputs.origin_s[:, None] + inputs.lead * self.interval_s
        weekday = features.get_weekday(target_s)
        holiday = inputs.holiday[:, HISTORY_DAYS:].gather(1, features.get_date_offset(inputs.origin_s, target_s))
        day_off = torch.maximum((weekday >= 5).float(), holiday)
        lead_h = (inputs.lead + 1) * (self.interval_s / 3600)
        day_flags = [day_off, (weekday == 6).float(), (weekday == 4).float()]
        # Load is in units of the site's noise, so that the loss, and with it mu, means the same at every site.
        unit_kw = forecast.noise * forecast.scale_kw
        scaling = torch.cat([unit_kw, forecast.floor / forecast.noise, forecast.cap / forecast.noise], 1)
        parts = [
            forecast.embedding / 2,
            apply_signed_log((forecast.baselines - median) / size),
            torch.stack([*day_flags, lead_h.log() / 2, 2 * (-lead_h / 2).exp()], -1),
            apply_signed_log(median),
            (size / noise).log() / 2,
            features.get_hour_of_day(target_s)[..., None],
            forecast.anchors / noise,
            scaling[:, None].expand(-1, inputs.lead.shape[1], -1),
        ]
        return Encoding(torch.cat(parts, -1), forecast.days * forecast.scale_kw[..., None])

    def get_scaling(self, features: Tensor) -> Scaling:
        return Scaling(*features[:, :1, -3:].split(1, -1))

    def encode_signals(self, signals: Tensor, origin_s: Tensor, lead: Tensor) -> Tensor:
        hour = (origin_s[:, None] % 3600 + lead * self.interval_s) // 3600
        return signal_network.extract_signal_features(signals, hour, (origin_s[:, None] // 3600 + hour) % 24)

    def run_for_training(self, weights: Tensor, *inputs: Tensor | None) -> Tensor:
        return self.run(weights, *inputs, True)
