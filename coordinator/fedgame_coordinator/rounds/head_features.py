"""Computes a head's features: its forecasts for a fixed set of synthetic sites and signals.

Heads with different weights can give the same forecast, and most of a weight change is noise that affects no forecast.
So heads are compared by these features, which need no station's load.
"""

import copy
import functools

import numpy as np
import onnx
import torch
from numpy.typing import NDArray
from torch import Tensor

from fedgame_coordinator.models.base_network import BaseNetwork
from fedgame_coordinator.models.edge_recipe import EdgeRecipe, Head
from fedgame_coordinator.util.torch_device import map_batches
from fedgame_edge.model.onnx_session import Model, build_personal_vector
from fedgame_edge.model.package import SIGNAL_HOURS_AHEAD, Package
from fedgame_edge.model.preprocessing import SignalMatrix
from fedgame_edge.timeseries.calendar import Calendar
from fedgame_edge.timeseries.load_series import LoadSeries
from fedgame_edge.training.dataset import SampleIndices, build_dataset
from fedgame_edge.training.trainer import Learner

SYNTHETIC_SITES = ((18, 2), (19, 6), (17, 15), (8, 6), (12, 4), (14, 15))  # (mean arrival hour, daily sessions)
DAYS = 42
ORIGINS_PER_SITE = 2
LEADS = 12
HOUR_S = 3600
SIGNAL_PARAMETER = "signals.weight"


class HeadFeatureExtractor:
    """Runs the head of an `edge` package in torch, for all stations at once."""

    def __init__(self, package: Package, device: torch.device) -> None:
        self._model = Model(package)
        rng = np.random.default_rng(0)
        batches = [self._build_batch(_generate_load(rng, *site), rng) for site in SYNTHETIC_SITES]
        self.batch = {name: np.concatenate([batch[name] for batch in batches]) for name in batches[0]}
        base_kw = self._model.run_head(build_personal_vector(package.weights, 1), self.batch)
        self.width_kw = (base_kw[..., 2] - base_kw[..., 0]).mean(1, keepdims=True) + 1e-3
        self._tensors = {
            name: torch.as_tensor(values, device=device)
            for name, values in (self.batch | {"width_kw": self.width_kw}).items()
        }
        self._recipe = _load_recipe(package).to(device)

    def compute_features(self, consensus: Tensor, deltas: Tensor) -> Tensor:
        """Return [deltas, features]: each delta's change to the consensus's P90, over the base's P10 to P90 width.

        If any signal weight has changed, only the signal weights are used: sites differ in them by far more than noise.
        They enter only the last matrix product, so the layers before it run once. Otherwise the forecast is load-only.
        """
        recipe, tensors = self._recipe, self._tensors
        has_signals = bool(deltas[:, -recipe.signals * recipe.weights_per_signal :].any())
        inputs = tensors["features"], tensors["lead"], tensors["signal_features"] if has_signals else None
        unit_kw, floor, cap = recipe.get_scaling(tensors["features"])

        def predict_p90_kw(head: Head, delta: Tensor) -> Tensor:
            parameters = recipe.split_weights(consensus + delta)
            if has_signals:
                parameters = recipe.split_weights(consensus) | {SIGNAL_PARAMETER: parameters[SIGNAL_PARAMETER]}
            outputs: Tensor = torch.func.functional_call(head, parameters, inputs)
            highest_quantile = outputs[..., :-1].amax(-1, keepdim=True)  # the last output is the mean
            return (highest_quantile.maximum(floor).minimum(cap) * unit_kw)[..., 0]

        def predict_batch(batch: slice) -> Tensor:
            head = copy.deepcopy(recipe.trained)  # `functional_call` temporarily modifies it, which is not thread-safe
            batch_kw: Tensor = torch.vmap(functools.partial(predict_p90_kw, head))(deltas[batch])
            return batch_kw

        p90_kw = torch.cat(map_batches(predict_batch, len(deltas), deltas.device))
        consensus_kw = predict_p90_kw(recipe.trained, torch.zeros_like(consensus))
        return ((p90_kw - consensus_kw) / tensors["width_kw"]).flatten(1)

    def _build_batch(self, load: LoadSeries, rng: np.random.Generator) -> dict[str, NDArray[np.float32]]:
        manifest = self._model.manifest
        timeline = Learner(self._model, Calendar()).build_timeline(load, load.start_s, load.end_s)
        origins = timeline.get_index(load.end_s - HOUR_S * rng.integers(48, 7 * 24, ORIGINS_PER_SITE))
        leads = (np.arange(LEADS) + rng.random((ORIGINS_PER_SITE, LEADS))) * manifest.horizon / LEADS
        signals = SignalMatrix(np.stack([_generate_signal(rng) for _ in range(manifest.signals)]), load.start_s)
        indices = SampleIndices(origins, leads.astype(np.int64), np.full(ORIGINS_PER_SITE, SIGNAL_HOURS_AHEAD))
        return dict(build_dataset(self._model, timeline, signals, indices).get_batch())


@functools.lru_cache(maxsize=8)
def get_feature_extractor(package: Package, device: torch.device) -> HeadFeatureExtractor:
    return HeadFeatureExtractor(package, device)


def _load_recipe(package: Package) -> EdgeRecipe:
    """Return a recipe whose head has the frozen layers of `package`. The rest of its base is untrained.

    The exporter transposes the matrices and drops their names, so each is identified by its shape, which is unique.
    """
    graph = onnx.load_from_string(package.read_graph("head")).graph
    by_shape = {tuple(reversed(constant.dims)): constant for constant in graph.initializer}
    base = BaseNetwork()
    for parameter in (*base.read_out.parameters(), *base.signal_units.parameters()):
        parameter.data = torch.tensor(onnx.numpy_helper.to_array(by_shape[parameter.shape]).T)
    return EdgeRecipe(base, package.manifest.interval_s).requires_grad_(False)


def _generate_load(rng: np.random.Generator, mean_arrival_hour: int, sessions_per_day: int) -> LoadSeries:
    session_count = DAYS * sessions_per_day
    start_h = 24 * rng.integers(DAYS, size=session_count) + rng.normal(mean_arrival_hour, 4, session_count)
    end_h = start_h + rng.gamma(3, 1, session_count)
    hour = np.arange(24 * DAYS)[:, None]
    charging_h = (np.minimum(end_h, hour + 1) - np.maximum(start_h, hour)).clip(0)
    return LoadSeries(0, HOUR_S, (7 * charging_h.sum(1)).astype(np.float32))


def _generate_signal(rng: np.random.Generator) -> NDArray[np.float32]:
    """Return a daily cycle plus noise that is correlated over several hours."""
    hours = 24 * DAYS
    cycle = np.cos(2 * np.pi * (np.arange(hours) / 24 + rng.random()))
    noise = np.convolve(rng.standard_normal(hours), np.hanning(9) / 2, "same")
    return np.asarray(cycle + noise, np.float32)
