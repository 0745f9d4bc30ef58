"""Builds training and validation datasets from a site's history.

Samples are chosen by a hash of their timestamp. One more day of load therefore changes only a few samples, so a
backtest with daily rounds can reuse the others and still train exactly as a station does.
"""

import math
import time
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fedgame_edge.model.array_ops import take_or_nan
from fedgame_edge.model.onnx_session import Batch, Model
from fedgame_edge.model.predictor import compute_batch_size, compute_signal_inputs, create_empty_readings
from fedgame_edge.model.preprocessing import SignalMatrix, Timeline
from fedgame_edge.util.serialization import Vector

Indices = NDArray[np.int64]
_TARGETS_PER_BATCH = 384  # bounds the head graph's working memory
_SIGNAL_QUANTIZATION_STEP = np.float32(1 / 32)  # signal features are stored as int8


class SampleIndices(NamedTuple):
    """The origins and leads of the samples to build."""

    origins: Indices  # [n]: indices of a timeline
    leads: Indices  # [n, leads]
    signal_hours_ahead: Indices  # [n]: how far ahead each origin's signals are known

    def select_samples(self, mask: slice | NDArray[np.bool_]) -> "SampleIndices":
        return SampleIndices(*(values[mask] for values in self))


@dataclass(frozen=True)
class Dataset:
    features: dict[str, NDArray[Any]]  # by input name, [origins, ...]; subsets share these arrays
    origin_s: Indices  # of each row of `features`
    rows: Indices  # the rows of `features` in this subset
    lead: Indices  # [rows, leads]
    actual_kw: NDArray[np.float32]  # [rows, leads]; NaN targets are ignored
    target_s: Indices  # [rows, leads]
    is_signal_feature_stored: NDArray[np.bool_]  # the features of an empty channel are 0, and are not stored
    cached_outputs: dict[bytes, NDArray[np.float32]] = field(default_factory=dict, init=False)  # by personal vector

    def get_batch(self, rows: Indices | slice = slice(None)) -> Batch:
        return {**self._get_features(self.rows[rows]), "lead": self.lead[rows], "actual_kw": self.actual_kw[rows]}

    @property
    def is_known(self) -> NDArray[np.bool_]:
        """[rows, leads]: whether each target has a measured load."""
        return ~np.isnan(self.actual_kw)

    def predict_known_targets(self, model: Model, personal: Vector) -> NDArray[np.float32]:
        """Return [known targets, 3 or 4]: the quantiles and any mean. The model must have features for each lead."""
        targets = np.argwhere(self.is_known)
        batch_size = model.batch_multiplier * _TARGETS_PER_BATCH
        parts = []
        for start in range(0, len(targets), batch_size):
            row, column = targets[start : start + batch_size].T[..., None]  # each target is an origin with one lead
            batch = {**self._get_features((self.rows[row], column)), "lead": self.lead[row, column]}
            parts.append(model.run_head(personal, batch)[:, 0])
        return np.concatenate(parts)

    def _get_features(self, index: Indices | tuple[Indices, Indices]) -> Batch:
        features = {name: values[index] for name, values in self.features.items() if name != "feature_step"}
        if "feature_step" in self.features:
            step_by_lead = np.broadcast_to(self.features["feature_step"], self.features["features"].shape)
            features["features"] = features["features"] * step_by_lead[index]
        if "signal_features" in features:
            quantized, is_stored = features["signal_features"], self.is_signal_feature_stored
            features["signal_features"] = np.zeros((*quantized.shape[:-1], len(is_stored)), np.float32)
            features["signal_features"][..., is_stored] = quantized * _SIGNAL_QUANTIZATION_STEP
        return features

    def select_targets(self, mask: NDArray[np.bool_]) -> "Dataset":
        """Return the subset with the targets in `mask`, without the origins that have none."""
        actual_kw = np.where(mask, self.actual_kw, np.float32("nan"))
        keep = ~np.isnan(actual_kw).all(1)
        return replace(
            self, rows=self.rows[keep], lead=self.lead[keep], actual_kw=actual_kw[keep], target_s=self.target_s[keep]
        )


def build_dataset(
    model: Model,
    timeline: Timeline,
    signals: SignalMatrix | None,
    samples: SampleIndices,
    cpu_budget_s: float = math.inf,
    previous: Dataset | None = None,
) -> Dataset:
    """Build the dataset for `samples`, which must not be empty. Samples that exceed `cpu_budget_s` are omitted.

    Features are reused from `previous`: a full dataset of the same signals and load, without the newest load.
    """
    interval_s = model.manifest.interval_s
    origin_s = timeline.start_s + samples.origins.astype(np.int64) * interval_s
    is_new = np.ones(len(origin_s), bool) if previous is None else ~np.isin(origin_s, previous.origin_s)
    features = _extract_features(model, timeline, signals, samples.select_samples(is_new), cpu_budget_s)
    built = np.flatnonzero(is_new)[: len(features.get("lead", ()))]
    if previous is not None:
        _, reused, previous_rows = np.intersect1d(origin_s, previous.origin_s[previous.rows], return_indices=True)
        built = np.concatenate([built, reused])
        cached = {name: values[previous.rows[previous_rows]] for name, values in previous.features.items()}
        cached["lead"] = previous.lead[previous_rows]
        features = {name: np.concatenate([features.get(name, values[:0]), values]) for name, values in cached.items()}
    rows = np.argsort(built)
    target_s = origin_s[built[rows], None] + samples.leads[built[rows]] * interval_s
    actual_kw = take_or_nan(np, timeline.kw, timeline.get_index(target_s))
    wall_clock_leads = features.pop("lead")[rows]
    is_stored = _get_stored_signal_mask(model, signals)
    return Dataset(features, origin_s[built], rows, wall_clock_leads, actual_kw, target_s, is_stored)


def _get_stored_signal_mask(model: Model, signals: SignalMatrix | None) -> NDArray[np.bool_]:
    channel_count = model.manifest.signals
    if signals is None or not channel_count:
        return np.zeros(0, bool)
    return np.repeat(~np.isnan(signals.values[:channel_count]).all(1), model.manifest.signal_width // channel_count)


def _quantize_features(features: NDArray[np.float32]) -> dict[str, NDArray[Any]]:
    """Return per-lead features as int16, with a quantization step for each origin. Other features are unchanged."""
    if features.ndim < 3:
        return {"features": features}
    step = np.maximum(np.abs(features).max(1, keepdims=True), 1e-30) / np.iinfo(np.int16).max
    return {"features": np.rint(features / step).astype(np.int16), "feature_step": step}


def _extract_features(
    model: Model, timeline: Timeline, signals: SignalMatrix | None, samples: SampleIndices, cpu_budget_s: float
) -> dict[str, NDArray[Any]]:
    """Return the features and the wall-clock leads, by input name, for as many `samples` as `cpu_budget_s` allows."""
    count = len(samples.origins)
    batch_size = compute_batch_size(model, samples.leads.shape[1])
    features: dict[str, NDArray[Any]] = {}
    is_stored = _get_stored_signal_mask(model, signals)
    deadline_s = time.thread_time() + cpu_budget_s
    for start in range(0, count, batch_size):
        origins, leads, hours_ahead = samples.select_samples(slice(start, start + batch_size))
        origin_s = timeline.start_s + origins.astype(np.int64) * model.manifest.interval_s
        inputs = timeline.build_inputs(origin_s, leads, create_empty_readings(len(origins)))
        batch = {**_quantize_features(model.encode_features(inputs)), "lead": inputs["lead"]}
        for name, values in compute_signal_inputs(model, timeline, signals, inputs, hours_ahead).items():
            batch[name] = np.rint(values[..., is_stored] / _SIGNAL_QUANTIZATION_STEP).clip(-127, 127).astype(np.int8)
        for name, values in batch.items():
            if name not in features:
                features[name] = np.empty((count, *values.shape[1:]), values.dtype)
            features[name][start : start + batch_size] = values
        if time.thread_time() >= deadline_s:
            return {name: values[: start + batch_size] for name, values in features.items()}
    return features


def hash_to_uniform(time_s: NDArray[np.int64], seed: int, count: int) -> NDArray[np.float64]:
    """Return [len(time_s), count] uniform values in [0, 1) that depend only on time and `seed`. Uses SplitMix64."""
    salts = np.random.default_rng(seed).integers(2**63, size=count, dtype=np.uint64)
    bits = time_s.astype(np.uint64)[:, None] * np.uint64(0x9E3779B97F4A7C15) + salts
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        bits = (bits ^ (bits >> np.uint64(shift))) * np.uint64(factor)
    return np.asarray((bits >> np.uint64(32)) / 2**32)
