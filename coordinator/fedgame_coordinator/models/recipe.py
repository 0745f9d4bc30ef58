"""The interface between a forecaster and the exporter, and the losses that pretraining and stations minimize."""

from abc import ABC, abstractmethod
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from fedgame_coordinator.models.features import ModelInputs, split_gaps
from fedgame_edge.model.distribution import compute_swanson_mean
from fedgame_edge.schema.training import QUANTILE_LEVELS

MEAN_LOSS_WEIGHT = 0.1


def apply_soft_floor(values: Tensor, floor: Tensor) -> Tensor:
    """Clip `values` at `floor` with a leaky slope, so that values below the floor still get a gradient."""
    return floor + functional.leaky_relu(values - floor, 0.1)


def compute_pinball_loss(quantiles: Tensor, actual: Tensor, levels: tuple[float, ...] = QUANTILE_LEVELS) -> Tensor:
    """Return the pinball loss of `quantiles` [..., levels] against `actual` [...], averaged over the levels."""
    error = actual[..., None] - quantiles
    return (error * (torch.tensor(levels, device=error.device) - (error < 0).float())).mean(-1)


def compute_quantile_and_mean_loss(outputs: Tensor, actual: Tensor) -> Tensor:
    """Return the loss of `outputs` [..., 4], which are three quantiles and the mean, against `actual` [...].

    The mean needs a squared error. Dividing that by the band's width gives it the scale of the pinball loss.
    """
    quantiles, mean = outputs[..., :-1], outputs[..., -1]
    width = (quantiles[..., -1] - quantiles[..., 0]).detach().abs() + 1
    return compute_pinball_loss(quantiles, actual) + MEAN_LOSS_WEIGHT * (actual - mean).square() / width


class Encoding(NamedTuple):
    """The outputs of a forecaster's frozen part."""

    features: Tensor  # with the batch first
    days_kw: Tensor | None = None  # see `fedgame_edge.model.postprocessing.ModelOutputs`


class Scaling(NamedTuple):
    """The unit and the bounds of the trained part's outputs. Each is [B, 1, 1] or [B, L, 1]."""

    unit_kw: Tensor
    floor: Tensor  # the lowest load that may be forecast, in units of `unit_kw`
    cap: Tensor  # the highest, in the same unit


class Recipe(nn.Module, ABC):
    """A forecaster in two parts: `encode`, which is frozen, and `trained`, whose weights the stations learn.

    `trained` takes the features, the leads and the signals' features, if the recipe has signals. It returns
    [B, L, 3] quantiles, or [B, L, 4] with the mean after them.
    """

    name: str
    interval_s: int
    context: int
    horizon: int
    calendar_days: int = 3
    signals: int = 0
    signal_width: int = 0
    weights_per_signal: int = 0
    pretrained: bool
    learning_rate: float
    trained: nn.Module
    top_layers: tuple[str, ...] = ("",)  # names of submodules of `trained`; "" is all of it

    @abstractmethod
    def encode_inputs(self, inputs: ModelInputs) -> Encoding:
        """Run the frozen part. `inputs` has `context` intervals of load."""

    @abstractmethod
    def get_scaling(self, features: Tensor) -> Scaling: ...

    def encode_signals(self, signals: Tensor, origin_s: Tensor, lead: Tensor) -> Tensor:
        """Encode `signals` [B, channels, hours] as [B, L, signal_width], with 0 for an unknown signal."""
        raise NotImplementedError

    def get_weight_layout(self) -> tuple[dict[str, Tensor], int]:
        """Return the trained parameters in the weight vector's order, top layers last, and the top layers' offset."""
        named_parameters: dict[str, Tensor] = dict(self.trained.named_parameters())
        prefixes = tuple(f"{layer}." if layer else "" for layer in self.top_layers)
        lower = {name: value for name, value in named_parameters.items() if not name.startswith(prefixes)}
        return lower | named_parameters, sum(value.numel() for value in lower.values())

    def get_initial_weights(self) -> Tensor:
        return torch.cat([value.detach().flatten() for value in self.get_weight_layout()[0].values()])

    def split_weights(self, weights: Tensor) -> dict[str, Tensor]:
        """Return the parameters of `trained` in the vector `weights`, by name."""
        layout = self.get_weight_layout()[0]
        pieces = weights.split([value.numel() for value in layout.values()])
        return {name: piece.view(layout[name].shape) for name, piece in zip(layout, pieces, strict=True)}

    def run(self, weights: Tensor, *inputs: Tensor | bool | None) -> Tensor:
        """Run `trained` with the parameter vector `weights`."""
        outputs: Tensor = torch.func.functional_call(self.trained, self.split_weights(weights), inputs)
        return outputs

    def run_for_training(self, weights: Tensor, *inputs: Tensor | None) -> Tensor:
        """Like `run`, but may stack several outputs, whose losses are summed."""
        return self.run(weights, *inputs)

    def compute_loss(
        self, weights: Tensor, features: Tensor, lead: Tensor, signal_features: Tensor | None, actual_kw: Tensor
    ) -> Tensor:
        unit_kw, floor, _ = self.get_scaling(features)
        actual, known = split_gaps(actual_kw / unit_kw[..., 0])
        outputs = apply_soft_floor(self.run_for_training(weights, features, lead, signal_features), floor)
        has_mean = outputs.shape[-1] > len(QUANTILE_LEVELS)
        errors = compute_quantile_and_mean_loss(outputs, actual) if has_mean else compute_pinball_loss(outputs, actual)
        return (errors * known).sum() / known.sum().clamp(min=1)

    def predict_intervals(
        self, personal: Tensor, initial_weights: Tensor, features: Tensor, lead: Tensor, signal_features: Tensor | None
    ) -> Tensor:
        """Return the outputs in kW, sorted and clipped to the bounds. `personal` is the weights, trust and shifts."""
        weights, trust, shifts = personal.split([len(initial_weights), 1, len(QUANTILE_LEVELS)])
        scaling = self.get_scaling(features)
        outputs = _sort_and_clip_outputs(self.run(weights, features, lead, signal_features), scaling)
        if self.pretrained:
            untrained = _sort_and_clip_outputs(self.run(initial_weights, features, lead, signal_features), scaling)
            outputs = (1 - trust) * untrained + trust * outputs

        # A quantile at the floor means that the site is idle at least that often, so no shift may raise it.
        quantiles = outputs[..., : len(QUANTILE_LEVELS)]
        shift = torch.minimum(shifts * (quantiles[..., -1:] - quantiles[..., :1]), quantiles - scaling.floor)
        if outputs.shape[-1] > len(QUANTILE_LEVELS):
            mean_shift = compute_swanson_mean(torch, torch.maximum(shift, scaling.floor - quantiles))
            shift = torch.cat([shift, mean_shift[..., None]], -1)
        return _sort_and_clip_outputs(outputs + shift, scaling) * scaling.unit_kw

    def compute_bounds_kw(self, features: Tensor) -> Tensor:
        """Return [B, 2]: the floor and the cap."""
        unit_kw, floor, cap = self.get_scaling(features)
        return (torch.cat([floor, cap], -1) * unit_kw)[:, 0]


def _sort_and_clip_outputs(outputs: Tensor, scaling: Scaling) -> Tensor:
    """Sort the three quantiles with operations that are fast in ONNX Runtime, and clip them and any mean."""
    first, second, third, *mean = torch.minimum(torch.maximum(outputs, scaling.floor), scaling.cap).split(1, -1)
    low = torch.minimum(first, second)
    high = torch.maximum(first, second)
    middle = torch.maximum(low, torch.minimum(high, third))
    return torch.cat([torch.minimum(low, third), middle, torch.maximum(high, third), *mean], -1)
