"""Runs a package's graphs. This is the only module that imports ONNX Runtime.

- `forecast`: load and time → `features` from the frozen network, and daily forecasts.
- `signals`: series that are known in advance → their features, which are all 0 without signals.
- `head`: `personal` and features → each interval's forecast. Validation and training thus run the frozen network once.
- `gradient`: weights, features and actual load → loss and gradient.

`personal` is the station-specific input: the head's weights, the trust in them, and each quantile's shift.
"""

import os
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fedgame_edge.model import onnx_protobuf
from fedgame_edge.model.graph_pruning import make_output_conditional, prune_zero_input
from fedgame_edge.model.package import (
    PEAK_LEVELS,
    RECENT_SLOTS,
    SHARED_WEIGHTS,
    SIGNAL_HOURS_AHEAD,
    SIGNAL_HOURS_BACK,
    Package,
    is_released,
)
from fedgame_edge.schema.training import QUANTILE_LEVELS
from fedgame_edge.util import heap
from fedgame_edge.util.errors import InputError
from fedgame_edge.util.serialization import Vector

# Official builds write a device id and report to Microsoft, unless this is set before the import.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

_SIGNAL_WINDOWS_PER_BATCH = 16  # bounds the signals graph's working memory, which is 130 kB for each

_thread_state = threading.local()
Batch = Mapping[str, NDArray[Any]]
_load_lock = threading.Lock()  # prevents threads from loading duplicate sessions, of up to 7 MB each


class _Cancelled(BaseException):
    """Not an Exception, so that no error handler retries it or stores it as a failure."""


@contextmanager
def cancel_graphs_on(stop: threading.Event) -> Iterator[None]:
    """Once `stop` is set, exit the block when this thread next loads or runs a graph, as each batch does."""
    _thread_state.stop = stop
    try:
        with suppress(_Cancelled):
            yield
    finally:
        _thread_state.stop = None


def _raise_if_cancelled() -> None:
    if (stop := getattr(_thread_state, "stop", None)) and stop.is_set():
        raise _Cancelled


def simplify_graph(model: bytes) -> bytes:
    """Return `model` with constants folded and common subexpressions removed, still in standard operators."""
    import tempfile

    import onnxruntime  # noqa: TID251

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 4
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "simplified.onnx")
        options.optimized_model_filepath = str(path)
        onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
        return path.read_bytes()


class OnnxSession:
    def __init__(self, model: bytes, threads: int = 1) -> None:
        _raise_if_cancelled()
        import onnxruntime  # noqa: TID251 - deferred, because it uses 30 MB

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        options.log_severity_level = 4  # errors arrive as exceptions
        # The arena and memory patterns would retain the largest batch's buffers permanently.
        options.enable_cpu_mem_arena = False
        options.enable_mem_pattern = False
        # The exporter has already optimized the graph.
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        try:
            with heap.create_memory_file(model) as path:  # a session retains bytes for its lifetime
                self._session = onnxruntime.InferenceSession(path or model, options, providers=["CPUExecutionProvider"])
        except Exception as error:  # its exceptions share no narrower base
            raise InputError(f"the model's graph does not load: {str(error).splitlines()[0]}") from error
        self._session.disable_fallback()  # it would load the file again, with another provider
        self._inputs = [entry.name for entry in self._session.get_inputs()]
        self._outputs = [entry.name for entry in self._session.get_outputs()]

    def run_with_output_names(self, inputs: Batch) -> dict[str, NDArray[Any]]:
        return dict(zip(self._outputs, self.run_graph(inputs), strict=True))

    def run_graph(self, inputs: Batch) -> list[NDArray[Any]]:
        """Run the graph. Entries of `inputs` that it does not declare are ignored."""
        _raise_if_cancelled()
        try:
            return list(self._session.run(None, {name: inputs[name] for name in self._inputs}))
        except Exception as error:
            raise InputError(f"the model's graph does not run: {str(error).splitlines()[0]}") from error


class EncoderOutputs(NamedTuple):
    """The frozen network's outputs. `postprocessing.ModelOutputs` describes the last two."""

    features: NDArray[np.float32]
    bounds_kw: NDArray[np.float32]
    days_kw: NDArray[np.float32] | None


def build_personal_vector(weights: Vector, trust: float, shifts: Vector | None = None) -> Vector:
    shifts = np.zeros(len(QUANTILE_LEVELS), np.float32) if shifts is None else shifts
    return np.concatenate([weights, [trust], shifts], dtype=np.float32)


class Model:
    def __init__(self, package: Package, threads: int = 1, batch_multiplier: int = 1) -> None:
        """A larger `batch_multiplier` is faster, and uses proportionally more memory."""
        self.package = package
        self.manifest = package.manifest
        self.batch_multiplier = batch_multiplier
        self.threads = threads
        self._sessions: dict[tuple[str, bool], OnnxSession] = {}
        self._can_prune = is_released(package.sha256)
        self._is_training = False

    def unload_graphs(self) -> None:
        """Free the sessions. Each is loaded again on its next use."""
        self._sessions = {}

    def encode_inputs(self, inputs: Batch) -> EncoderOutputs:
        session = self._get_session("forecast", self._is_training)
        outputs = session.run_with_output_names({**inputs, "with_days": np.array(True)})
        if "features" not in outputs:
            raise InputError("the model's graphs do not match its manifest")
        features = outputs["features"]
        default_bounds_kw = np.tile(np.array([0, np.finfo(np.float32).max / 1e6], np.float32), (len(features), 1))
        return EncoderOutputs(features, outputs.get("bounds_kw", default_bounds_kw), outputs.get("days_kw"))

    def encode_features(self, inputs: Batch) -> NDArray[np.float32]:
        """Return only the features of `encode_inputs`. The daily forecasts, a fifth of its run time, are skipped."""
        if not self._can_prune:
            return self.encode_inputs(inputs).features
        if not self._is_training:  # a process that only forecasts does not spend time on rewriting the graph
            self._is_training = True
            self.unload_graphs()
        session = self._get_session("forecast", True)
        return session.run_with_output_names({**inputs, "with_days": np.array(False)})["features"]

    def encode_signals(self, signals: NDArray[np.float32], inputs: Batch) -> NDArray[np.float32]:
        """Return the features [origins, leads, signal_width] of `signals`. Empty channels are skipped, and stay 0."""
        manifest = self.manifest
        shape = inputs["lead"].shape
        features = np.zeros((*shape, manifest.signals, manifest.signal_width // manifest.signals), np.float32)
        channels = np.flatnonzero(~np.isnan(signals).all((0, 2)))
        batch_size = max(1, self.batch_multiplier * _SIGNAL_WINDOWS_PER_BATCH // max(1, len(channels)))
        for start in range(0, len(signals), batch_size) if len(channels) else ():
            rows = slice(start, start + batch_size)
            batch = {name: values[rows] for name, values in inputs.items()} | {"signals": signals[rows, channels]}
            channel_features = self._get_session("signals").run_graph(batch)[0]
            features[rows, :, channels] = channel_features.reshape(-1, shape[1], len(channels), features.shape[-1])
        return features.reshape(*shape, -1)

    def run_head(self, personal: Vector, batch: Batch) -> NDArray[np.float32]:
        """Return [origins, leads, 3 or 4] in kW: the quantiles, and the mean if the model has one."""
        if self._can_prune and not self._responds_to_signals(personal):
            batch = {name: values for name, values in batch.items() if name != "signal_features"}
        return self._run_trained_part("head", batch, personal=personal)[0]

    def compute_loss_and_gradient(self, weights: Vector, batch: Batch) -> tuple[float, Vector]:
        loss, gradient = self._run_trained_part("gradient", batch, weights=weights)
        return float(loss), gradient

    def export_onnx(self, constants: Batch, metadata: Mapping[str, str]) -> bytes:
        """Return a standalone ONNX file whose `constants` are every input of a forecast except load and signals."""
        graph = self.package.read_export_graph() + onnx_protobuf.encode_constants(constants)
        return graph + onnx_protobuf.encode_metadata(metadata)

    def create_example_batch(self) -> dict[str, NDArray[Any]]:
        """Return valid inputs for one origin and the whole horizon."""
        manifest = self.manifest
        return {
            "load_kw": np.ones((1, manifest.context), np.float32),
            "origin_s": np.zeros(1, np.int64),
            "lead": np.arange(manifest.horizon, dtype=np.int64)[None],
            "holiday": np.zeros((1, manifest.calendar_days), np.float32),
            "recent_kw": np.ones((1, RECENT_SLOTS), np.float32),
            "latest_kw": np.ones(1, np.float32),
            "elapsed": np.zeros(1, np.float32),
            "actual_kw": np.ones((1, manifest.horizon), np.float32),
        }

    def validate_graphs(self) -> None:
        """Raise InputError unless each graph that a station runs returns finite values of the expected shape."""
        manifest, weights = self.manifest, self.package.weights
        batch = self.create_example_batch()
        batch["features"], bounds_kw, days_kw = self.encode_inputs(batch)
        if manifest.signals:
            signals = np.ones((1, manifest.signals, SIGNAL_HOURS_BACK + SIGNAL_HOURS_AHEAD), np.float32)
            batch["signal_features"] = self.encode_signals(signals, batch)
        personal = build_personal_vector(weights, 0)
        intervals_kw = self.run_head(personal, batch)
        gradient = self.compute_loss_and_gradient(weights, batch)[1]
        shape_checks = [
            intervals_kw.shape in [(1, manifest.horizon, len(QUANTILE_LEVELS) + mean_count) for mean_count in (0, 1)],
            gradient.shape == weights.shape,
            bounds_kw.shape == (1, 2),
            days_kw is None or days_kw.shape == (1, 2, len(QUANTILE_LEVELS) + 1 + len(PEAK_LEVELS)),
        ]
        if not all(shape_checks):
            raise InputError("the model's graphs do not match its manifest")
        outputs = intervals_kw, gradient, bounds_kw, days_kw
        if not all(np.isfinite(values).all() for values in outputs if values is not None):
            raise InputError("the model returns values that are not finite")

    def _responds_to_signals(self, personal: Vector) -> bool:
        """The response is linear in a head's last weights, which are 0 in each released package."""
        end = len(self.package.weights)
        start = end - self.manifest.signals * self.manifest.weights_per_signal
        return bool(personal[end] and personal[start:end].any())  # the trust follows the weights

    def _get_session(self, name: str, is_pruned: bool = False) -> OnnxSession:
        sessions = self._sessions  # another thread may unload them meanwhile
        with _load_lock:
            if (name, is_pruned) not in sessions:
                graph = self._read_pruned_graph(name) if is_pruned else self.package.read_graph(name)
                sessions[name, is_pruned] = OnnxSession(graph, self.threads)
                heap.trim_heap()
        return sessions[name, is_pruned]

    def _read_pruned_graph(self, name: str) -> bytes:
        """The head and the gradient lose their branch for signals, which is a third of their run time or more."""
        graph = self.package.read_file(f"{name}.onnx")
        if name != "forecast":
            return prune_zero_input(graph, "signal_features")
        frozen_weights = self.package.read_file(f"{SHARED_WEIGHTS}.onnx")
        return make_output_conditional(graph, "days_kw", "with_days", "bounds_kw") + frozen_weights

    def _run_trained_part(self, name: str, batch: Batch, **vectors: Vector) -> list[NDArray[Any]]:
        no_signals = np.zeros((*batch["lead"].shape, self.manifest.signal_width), np.float32)
        session = self._get_session(name, "signal_features" not in batch and self._can_prune)
        return session.run_graph({"signal_features": no_signals, **batch, **vectors})
