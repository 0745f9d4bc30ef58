"""A model that runs its frozen network once for each origin, however many methods and evaluations use that origin."""

import hashlib
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fedgame_edge.model.onnx_session import Batch, EncoderOutputs, Model
from fedgame_edge.model.package import Package

BATCH_MULTIPLIER = 8
MAX_CACHED_TARGETS = 250_000  # about 90 MB: three days of five-minute origins, which one day's evaluation reads


class _EncodedOrigin(NamedTuple):
    """One row of `EncoderOutputs`, and its leads."""

    leads: NDArray[np.int64]
    features: NDArray[np.float32]
    bounds_kw: NDArray[np.float32]
    days_kw: NDArray[np.float32] | None

    def select_leads(self, leads: NDArray[np.int64]) -> "_EncodedOrigin | None":
        """Return None unless all `leads` are present."""
        if np.array_equal(leads, self.leads):
            return self
        is_match = leads[:, None] == self.leads
        if not is_match.any(1).all():
            return None
        return _EncodedOrigin(leads, self.features[is_match.argmax(1)], self.bounds_kw, self.days_kw)


class CachingModel(Model):
    """The cache key is a digest of an origin's inputs, so a hit cannot be stale. Not thread-safe."""

    def __init__(self, package: Package) -> None:
        super().__init__(package, batch_multiplier=BATCH_MULTIPLIER)
        self._cache: dict[bytes, _EncodedOrigin] = {}  # oldest first
        self._target_count = 0

    def clear_cache(self) -> None:
        self._cache, self._target_count = {}, 0

    def encode_inputs(self, inputs: Batch) -> EncoderOutputs:
        if not self.manifest.pretrained:  # only a pretrained model must have separate features for each lead
            return super().encode_inputs(inputs)
        keys, leads = _compute_row_digests(inputs), inputs["lead"]
        hits = {row: self._cache[key].select_leads(leads[row]) for row, key in enumerate(keys) if key in self._cache}
        encoded = {row: hit for row, hit in hits.items() if hit}
        if missing := [row for row in range(len(keys)) if row not in encoded]:
            features, bounds_kw, days_kw = super().encode_inputs(
                {key: values[missing] for key, values in inputs.items()}
            )
            for index, row in enumerate(missing):
                row_days_kw = None if days_kw is None else days_kw[index]
                encoded[row] = _EncodedOrigin(leads[row], features[index], bounds_kw[index], row_days_kw)
                self._store_origin(keys[row], encoded[row])
        _, all_features, all_bounds_kw, all_days_kw = zip(*(encoded[row] for row in range(len(keys))), strict=True)
        stacked_days_kw = None if all_days_kw[0] is None else np.stack(all_days_kw)
        return EncoderOutputs(np.stack(all_features), np.stack(all_bounds_kw), stacked_days_kw)

    def encode_features(self, inputs: Batch) -> NDArray[np.float32]:
        return self.encode_inputs(inputs).features

    def _store_origin(self, key: bytes, origin: _EncodedOrigin) -> None:
        if key in self._cache:
            self._evict_origin(key)
        self._cache[key] = origin
        self._target_count += len(origin.leads)
        while self._target_count > MAX_CACHED_TARGETS:
            self._evict_origin(next(iter(self._cache)))

    def _evict_origin(self, key: bytes) -> None:
        self._target_count -= len(self._cache.pop(key).leads)


def _compute_row_digests(inputs: Batch) -> list[bytes]:
    """Return a digest of each origin's inputs, except its leads."""
    arrays = (np.ascontiguousarray(values) for name, values in inputs.items() if name != "lead")
    rows = np.concatenate([values.reshape(len(values), -1).view(np.uint8) for values in arrays], 1)
    return [hashlib.sha256(row.data).digest() for row in rows]
