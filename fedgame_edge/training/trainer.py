"""Trains a station's head, and keeps its validation and calibration state up to date."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fedgame_edge.model.distribution import limit_mean_change
from fedgame_edge.model.onnx_session import Model, build_personal_vector
from fedgame_edge.model.predictor import Predictor
from fedgame_edge.model.preprocessing import SignalMatrix, Timeline
from fedgame_edge.model.site_parameters import SiteParameters
from fedgame_edge.schema.training import (
    QUANTILE_LEVELS,
    DailyLoss,
    LearnerState,
    Manifest,
    ValidationState,
    create_zero_error_sums,
    create_zero_shifts,
)
from fedgame_edge.timeseries.calendar import Calendar
from fedgame_edge.timeseries.load_series import DAY_S, LoadSeries
from fedgame_edge.training import calibration, validation
from fedgame_edge.training.dataset import Dataset, Indices, SampleIndices, build_dataset, hash_to_uniform
from fedgame_edge.util.serialization import Vector

MAX_EVALUATION_DAYS = 28  # the most new load that one evaluation scores
EVALUATION_ORIGINS_PER_DAY = 24
# The range of hours ahead for which a sample's signals are known, so that a head tolerates a signal that ends early.
TRAINED_HOURS_AHEAD = (24, 72)
AVERAGING_RATE = 0.3  # of the moving average of the head, which smooths the noise of the last steps
CACHED_HEAD_COUNT = 4  # the base, and the local, fleet and blended heads


@dataclass(frozen=True)
class TrainingConfig:
    steps: int = 25
    learning_rate: float | None = None  # None for the model's own
    batch_origins: int = 32
    max_origins: int = 1536
    leads_per_origin: int = 12
    history_days: int = 365
    half_life_days: float = 365
    weight_decay: float = 0.012  # per step, towards a pretrained model's initial weights
    cpu_budget_s: float = math.inf  # for each of evaluation, building the dataset and optimization


def optimize_head(
    model: Model,
    weights: Vector,
    consensus: Vector,
    mu: float,
    dataset: Dataset,
    plan: TrainingConfig,
    rng: np.random.Generator,
) -> tuple[Vector, float | None]:
    """Return `weights` after Adam steps on `forecast_loss + mu / 2 * |weights - consensus|²`, and the mean
    `forecast_loss` of those steps.
    """
    learning_rate = plan.learning_rate or model.manifest.learning_rate
    age_days = (dataset.target_s.max() - dataset.target_s[:, 0]) / 86_400
    probability = 0.5 ** (age_days / plan.half_life_days)
    batches = rng.choice(len(probability), (plan.steps, plan.batch_origins), p=probability / probability.sum())
    weights = weights.copy()
    first_moment = np.zeros_like(weights)
    second_moment = np.zeros_like(weights)
    losses = []
    deadline_s = time.thread_time() + plan.cpu_budget_s
    for step, rows in enumerate(batches, 1):
        if time.thread_time() > deadline_s:
            break
        loss, gradient = model.compute_loss_and_gradient(weights, dataset.get_batch(rows))
        gradient = gradient + mu * (weights - consensus)
        if not np.isfinite(gradient).all():
            continue
        losses.append(loss)
        first_moment += 0.1 * (gradient - first_moment)
        second_moment += 0.01 * (gradient * gradient - second_moment)
        variance = _pool_signal_moments(second_moment, model.manifest) / (1 - 0.99**step)
        direction = first_moment / (1 - 0.9**step) / (np.sqrt(variance) + 1e-6)
        weights -= learning_rate * direction
        if model.manifest.pretrained:  # without weight decay, daily rounds would overfit
            weights -= plan.weight_decay * (weights - model.package.weights)
    return weights, sum(losses) / len(losses) if losses else None


def _pool_signal_moments(second_moment: Vector, manifest: Manifest) -> Vector:
    """Return `second_moment`, averaged within each signal channel so that its weights share one step size.

    Otherwise Adam moves a weight that depends on only a few hours as far as any other, and memorizes those hours.
    """
    if not manifest.signals:
        return second_moment
    load_moments, signal_moments = np.split(
        second_moment, [len(second_moment) - manifest.signals * manifest.weights_per_signal]
    )
    means = signal_moments.reshape(manifest.signals, -1).mean(1)
    return np.concatenate([load_moments, means.repeat(manifest.weights_per_signal)])


class DatasetSplit(NamedTuple):
    training: Dataset
    held_out: Dataset


class _CachedDataset(NamedTuple):
    """A dataset, and the inputs that it was built from."""

    history: LoadSeries
    signals: SignalMatrix | None
    site_parameters: SiteParameters
    dataset: Dataset
    split: DatasetSplit


@dataclass
class TrainingCache:
    """Learners may share one if their model, calendar, horizon, plan and seed are equal, as compared methods' are."""

    dataset: _CachedDataset | None = None
    # The last result of `optimize_head` on `dataset`, by its other arguments.
    optimized: dict[tuple[bytes, bytes, float, int], tuple[Vector, float | None]] = field(default_factory=dict)


class Learner(Predictor):
    def __init__(
        self,
        model: Model,
        calendar: Calendar,
        state: LearnerState | None = None,
        *,
        site_parameters: SiteParameters | None = None,
        signals: SignalMatrix | None = None,
        horizon: int | None = None,
        plan: TrainingConfig | None = None,
        validate_heads: bool = True,
        seed: int = 0,
    ) -> None:
        initial_weights = model.package.weights
        super().__init__(model, calendar)
        self.state = state or LearnerState(initial_weights, initial_weights, initial_weights)
        self.site_parameters = site_parameters or SiteParameters()
        self.signals = signals
        self.private_channels: tuple[int, ...] = ()  # the signal channels whose weights are not uploaded
        self.keep_dataset = False  # between daily rounds, which trades memory for CPU time
        self.cache = TrainingCache()
        self.horizon = horizon or model.manifest.horizon
        self.plan = plan or TrainingConfig()
        self.seed = seed
        self.training_loss: float | None = None  # of the last `train_head`
        self.held_out_loss_ratio: float | None = None  # of the last proposed head, over the base's
        self._validate_heads = validate_heads and model.manifest.pretrained

    def get_validation_result(self) -> tuple[float, float | None]:
        """Return the candidate's trust, and its gain over the base if known."""
        return validation.compute_validation_result(self.state.validation) if self._validate_heads else (1.0, None)

    def get_personal_vector(self) -> Vector:
        return build_personal_vector(self.state.candidate, self.get_validation_result()[0], self.state.shifts)

    def get_mean_calibration(self) -> NDArray[np.float32]:
        return calibration.compute_mean_calibration(self.state.error_sums)

    def train_head(self, history: LoadSeries, round_number: int) -> None:
        self.evaluate_new_load(history)
        split = self._get_dataset_split(history)
        if not split or not len(split.training.lead):
            return
        state = self.state
        key = state.head.tobytes(), state.consensus.tobytes(), state.mu, round_number
        if key not in self.cache.optimized:
            rng = np.random.default_rng([self.seed, round_number])
            result = optimize_head(self.model, state.head, state.consensus, state.mu, split.training, self.plan, rng)
            self.cache.optimized = {key: result}
        state.head, self.training_loss = self.cache.optimized[key]
        if self.model.manifest.pretrained:
            previous = state.head if state.averaged_head is None else state.averaged_head
            state.averaged_head = previous + AVERAGING_RATE * (state.head - previous)

    def get_local_head(self) -> Vector:
        """Return the head trained on the station's own load, as its moving average if there is one."""
        return self.state.head if self.state.averaged_head is None else self.state.averaged_head

    def propose_head(self, candidate: Vector, history: LoadSeries) -> float:
        """Validate and serve `candidate`. Return its held-out loss over the base's, or 1 if that is unknown."""
        self.evaluate_new_load(history)
        if not np.array_equal(candidate, self.state.candidate):
            validation.reset_head_losses(self.state.validation)
        self.state.candidate = candidate
        held_out = self._get_held_out_dataset(history)
        if held_out is None:
            return 1.0
        losses = self._compute_candidate_losses(held_out)
        self.state.validation.held_out = losses
        base_loss = sum(day.errors[0] for day in losses)
        self.held_out_loss_ratio = sum(day.errors[-1] for day in losses) / base_loss if base_loss else 1.0
        return self.held_out_loss_ratio

    def evaluate_new_load(self, history: LoadSeries) -> None:
        """Update the candidate's validation and the calibration with the load recorded since the last evaluation."""
        state = self.state
        history = history.trim_gaps()
        if not len(history.kw) or not self.model.manifest.pretrained:
            return
        since_s = max(state.validated_until_s, history.end_s - MAX_EVALUATION_DAYS * DAY_S, history.start_s)
        state.validated_until_s = history.end_s
        # Losses dated after the end of the history can only come from a wrong clock.
        validation.drop_fresh_losses_from(state.validation, history.end_s)
        dataset = self._build_dataset_since(history, since_s) if since_s < history.end_s else None
        if dataset is None:
            return
        served_kw = dataset.predict_known_targets(self.model, self.get_personal_vector())
        day_count = (history.end_s - since_s) / DAY_S
        actual_kw = dataset.actual_kw[dataset.is_known]
        state.shifts = calibration.update_quantile_shifts(state.shifts, served_kw, actual_kw, day_count)
        if served_kw.shape[1] > len(QUANTILE_LEVELS):  # the model forecasts a mean
            target_s = dataset.target_s[dataset.is_known]
            local_s = target_s + self.calendar.get_offsets_s(target_s)
            state.error_sums = calibration.update_error_sums(state.error_sums, served_kw[:, -1], actual_kw, local_s)
        if not np.array_equal(state.candidate, self.model.package.weights):
            validation.add_fresh_losses(state.validation, self._compute_candidate_losses(dataset))

    def invalidate_load(self, start_s: int, end_s: int) -> None:
        """Discard the state derived from the load between `start_s` and `end_s`, which was changed or removed.

        Later forecasts also read that load, so all validation and calibration state is reset. The base is served until
        a head is validated again. The head itself is kept: it recovers as training continues.
        """
        state = self.state
        self.clear_dataset_cache()
        if not self.model.manifest.pretrained or end_s <= start_s or start_s >= state.validated_until_s:
            return
        state.candidate = self.model.package.weights
        state.validation = ValidationState(fleet_trust=state.validation.fleet_trust)
        state.shifts, state.error_sums = create_zero_shifts(), create_zero_error_sums()
        state.validated_until_s = 0

    def reset_signal_weights(self, channel: int) -> None:
        """Reset the weights of `channel`, because another signal now uses it."""
        state = self.state
        mask = self._get_signal_weight_mask([channel])
        initial_weights = self.model.package.weights
        state.head = np.where(mask, initial_weights, state.head)
        state.consensus = np.where(mask, initial_weights, state.consensus)
        state.candidate = np.where(mask, initial_weights, state.candidate)
        if state.averaged_head is not None:
            state.averaged_head = np.where(mask, initial_weights, state.averaged_head)

    def get_shared_head(self) -> Vector:
        """Return the head to upload: the local head, with initial weights in the private channels."""
        return self._set_private_weights(self.get_local_head(), self.model.package.weights)

    def merge_private_weights(self, head: Vector) -> Vector:
        """Return `head` with the local weights of the private channels."""
        return self._set_private_weights(head, self.get_local_head())

    def blend_fleet_head(self, fleet_head: Vector, history: LoadSeries) -> Vector:
        """Return `fleet_head`, moved towards the local head if that is significantly better on the held-out days.

        The coordinator mixes in the nearest peers, and cannot detect that even those differ from the site.
        """
        fleet_head, local_head = self.merge_private_weights(fleet_head), self.get_local_head()
        held_out = self._get_held_out_dataset(history)
        if held_out is None:
            return fleet_head
        fleet_kw, local_kw = (self._predict_dataset(held_out, head) for head in (fleet_head, local_head))
        share = validation.compute_local_head_share(validation.compute_daily_losses(held_out, fleet_kw, local_kw))
        return fleet_head + share * (local_head - fleet_head)

    def set_training_weights(self, head: Vector, consensus: Vector, mu: float) -> None:
        """Continue training from `head`, with a proximal term of weight `mu` towards `consensus`."""
        state = self.state
        state.head = self.merge_private_weights(head)
        state.averaged_head = None
        state.consensus = self._set_private_weights(consensus, self.model.package.weights)
        state.mu = mu

    def release_dataset_cache(self) -> None:
        """Clear the dataset cache unless `keep_dataset` is set. Call this when no round follows soon."""
        if not self.keep_dataset:
            self.clear_dataset_cache()

    def clear_dataset_cache(self) -> None:
        self.cache.dataset, self.cache.optimized = None, {}

    def _set_private_weights(self, head: Vector, source: Vector) -> Vector:
        return np.where(self._get_signal_weight_mask(self.private_channels), source, head)

    def _get_signal_weight_mask(self, channels: Sequence[int]) -> NDArray[np.bool_]:
        """Return the mask of the weights of `channels`. Signal weights come last, in equal blocks by channel."""
        manifest = self.model.manifest
        mask = np.isin(np.arange(manifest.signals), channels).repeat(manifest.weights_per_signal)
        return np.pad(mask, (len(self.state.head) - len(mask), 0))

    def _get_held_out_dataset(self, history: LoadSeries) -> Dataset | None:
        """Return None if there are no held-out targets, or validation is disabled."""
        split = self._get_dataset_split(history) if self._validate_heads else None
        return split.held_out if split and len(split.held_out.lead) else None

    def _compute_candidate_losses(self, dataset: Dataset) -> list[DailyLoss]:
        base_kw = self._predict_dataset(dataset, self.model.package.weights)
        return validation.compute_daily_losses(dataset, base_kw, self._predict_dataset(dataset, self.state.candidate))

    def _predict_dataset(self, dataset: Dataset, head: Vector) -> NDArray[np.float32]:
        """Return what `head` would serve for the known targets, if it were fully trusted."""
        base_kw = self._run_head(dataset, self.model.package.weights)
        head_kw = self._run_head(dataset, head)
        return limit_mean_change(np, head_kw, base_kw) if head_kw.shape[1] == 4 else head_kw  # column 3 is the mean

    def _run_head(self, dataset: Dataset, head: Vector) -> NDArray[np.float32]:
        """Return the outputs of `head`. They are cached, because a round scores each head more than once."""
        personal = build_personal_vector(head, 1, self.state.shifts)
        key = personal.tobytes()
        outputs = dataset.cached_outputs.pop(key, None)
        dataset.cached_outputs[key] = (
            dataset.predict_known_targets(self.model, personal) if outputs is None else outputs
        )
        if len(dataset.cached_outputs) > CACHED_HEAD_COUNT:
            del dataset.cached_outputs[next(iter(dataset.cached_outputs))]
        return dataset.cached_outputs[key]

    def _build_dataset_since(self, history: LoadSeries, since_s: int) -> Dataset | None:
        """Return samples of the load from `since_s` on, with about one origin per hour."""
        interval_s = self.model.manifest.interval_s
        timeline = self.build_timeline(history, history.start_s, history.end_s)
        first_s = max(history.start_s + interval_s, since_s - (self.horizon - 1) * interval_s)
        first, end = timeline.get_index(np.array([first_s, history.end_s]))
        origins = np.arange(first, end, max(1, DAY_S // interval_s // EVALUATION_ORIGINS_PER_DAY))
        if not len(origins):
            return None
        dataset = self._build_dataset(timeline, origins)
        dataset = dataset.select_targets(dataset.target_s >= since_s)
        return dataset if len(dataset.lead) else None

    def _get_dataset_split(self, history: LoadSeries) -> DatasetSplit | None:
        """Return the training and held-out datasets. They are cached, so that consecutive rounds share them."""
        history = history.trim_gaps()
        if self.cache.dataset and not self._is_cache_valid(self.cache.dataset, history):
            self.clear_dataset_cache()
        if self.cache.dataset and self.cache.dataset.history.end_s == history.end_s:
            return self.cache.dataset.split
        previous = self.cache.dataset.dataset if self.cache.dataset and self.keep_dataset else None
        self.clear_dataset_cache()
        if not len(history.kw):
            return None
        timeline = self.build_timeline(history, history.start_s, history.end_s)
        origins = self._sample_origins(timeline)
        if not len(origins):
            return None
        dataset = self._build_dataset(timeline, origins, previous)
        held_out = validation.is_held_out(dataset.target_s) & self.model.manifest.pretrained
        split = DatasetSplit(dataset.select_targets(~held_out), dataset.select_targets(held_out))
        self.cache.dataset = _CachedDataset(history, self.signals, self.site_parameters, dataset, split)
        return split

    def _sample_origins(self, timeline: Timeline) -> Indices:
        """An origin needs some preceding load, and must be an interval with a measurement."""
        interval_s = self.model.manifest.interval_s
        origins = np.flatnonzero(~np.isnan(timeline.kw)).astype(np.int64)
        origins = origins[max(1, min(len(origins) // 8, 14 * DAY_S // interval_s)) :]
        order = hash_to_uniform(timeline.start_s + origins * interval_s, self.seed, 1)[:, 0].argsort(kind="stable")
        return origins[order[: self.plan.max_origins]]

    def _is_cache_valid(self, cache: _CachedDataset, history: LoadSeries) -> bool:
        """Return whether the inputs are unchanged, except that `history` may have advanced."""
        previous = cache.history
        if cache.site_parameters != self.site_parameters or not _are_signals_equal(cache.signals, self.signals):
            return False
        if previous.interval_s != history.interval_s or not previous.start_s <= history.start_s < previous.end_s:
            return False
        overlap_kw = previous.kw[(history.start_s - previous.start_s) // previous.interval_s :]
        return np.array_equal(overlap_kw, history.kw[: len(overlap_kw)], equal_nan=True)

    def _build_dataset(self, timeline: Timeline, origins: Indices, previous: Dataset | None = None) -> Dataset:
        count = min(self.horizon, self.plan.leads_per_origin)
        origin_s = timeline.start_s + origins.astype(np.int64) * self.model.manifest.interval_s
        uniform = hash_to_uniform(origin_s, self.seed, count + 2)[:, 1:]  # the first column selected the origins
        # Stratified sampling: one lead from each of `count` equal parts of the horizon.
        leads = ((np.arange(count) + uniform[:, :count]) * self.horizon / count).astype(np.int64)
        hours_ahead = np.interp(uniform[:, count], (0, 1), TRAINED_HOURS_AHEAD).astype(np.int64)
        samples = SampleIndices(origins, leads, hours_ahead)
        return build_dataset(self.model, timeline, self.signals, samples, self.plan.cpu_budget_s, previous)


def _are_signals_equal(first: SignalMatrix | None, second: SignalMatrix | None) -> bool:
    if first is None or second is None:
        return first is second
    return first.start_s == second.start_s and np.array_equal(first.values, second.values, equal_nan=True)
