"""A model package's manifest, and the state of training and validation that a station stores for each package."""

from typing import Annotated

import numpy as np

from fedgame_edge.schema.messages import MAX_PACKAGE_BYTES
from fedgame_edge.util.serialization import Bounds, Vector, keyed_field, serializable

PACKAGE_FORMATS: tuple[int, ...] = (2,)  # that this release runs; `model_packages` migrates older packages
QUANTILE_LEVELS = (0.1, 0.5, 0.9)
MAX_WEIGHTS = 100_000  # two encoded vectors must fit in one message


@serializable("manifest", frozen=True)
class Manifest:
    recipe: Annotated[str, Bounds(1, 64)] = keyed_field("recipe")
    interval_s: Annotated[int, Bounds(300, 86_400)] = keyed_field("interval_s")
    context: Annotated[int, Bounds(1, 100_000)] = keyed_field("context")  # intervals of history that a forecast reads
    horizon: Annotated[int, Bounds(1, 1000)] = keyed_field("horizon")
    calendar_days: Annotated[int, Bounds(2, 1000)] = keyed_field("calendar_days")  # the length of the `holiday` input
    # the index of the first weight of the top layers
    top_start: Annotated[int, Bounds(0, MAX_WEIGHTS)] = keyed_field("top_start")
    # whether the initial weights are accurate enough to be the fallback in validation
    pretrained: bool = keyed_field("pretrained")
    learning_rate: Annotated[float, Bounds(0, 1)] = keyed_field("learning_rate")
    # unused, and always 0: the key is part of the stored manifest
    personal_offset: Annotated[int, Bounds(0, MAX_PACKAGE_BYTES)] = keyed_field("personal_offset", default=0)
    format: int = keyed_field("format", default=PACKAGE_FORMATS[-1])
    signals: Annotated[int, Bounds(0, 16)] = keyed_field("signals", default=0)  # the number of signal channels
    # the feature count of all channels together
    signal_width: Annotated[int, Bounds(0, 1000)] = keyed_field("signal_width", default=0)
    # the head's last weights, ordered by channel
    weights_per_signal: Annotated[int, Bounds(0, MAX_WEIGHTS)] = keyed_field("weights_a_signal", default=0)

    @property
    def lookback_s(self) -> int:
        """The history that a forecast reads: its context, plus an hour in case daylight saving time ended."""
        return (self.context + -(-3600 // self.interval_s)) * self.interval_s

    @property
    def uploads_whole_model(self) -> bool:
        return self.top_start > 0 or not self.pretrained


@serializable("testimony")
class DailyLoss:
    day: int = keyed_field("day")  # since 1970
    errors: list[float] = keyed_field("errors")  # the quantile loss of the base, the even blend, and the head
    # The same three for each output that follows the mean: see `_compute_squared_errors`. Empty without a mean.
    squared_errors: list[list[float]] = keyed_field("squared_errors", default_factory=list)


@serializable("guard")
class ValidationState:
    held_out: list[DailyLoss] = keyed_field("held_out", default_factory=list)  # of the current head
    # on new days, of the head that was current on each
    fresh: list[DailyLoss] = keyed_field("fresh", default_factory=list)
    fleet_trust: float = keyed_field("fleet_trust", default=0.0)
    # on new days, of the current head; None if stored by a release without this field
    own_fresh: list[DailyLoss] | None = keyed_field("own_fresh", default=None)


def create_zero_shifts() -> Vector:
    return np.zeros(len(QUANTILE_LEVELS), np.float32)


def create_zero_error_sums() -> Vector:
    return np.zeros(24 * 4, np.float32)


@serializable("learner_state")
class LearnerState:
    head: Vector = keyed_field("head")  # training continues from these weights
    consensus: Vector = keyed_field("consensus")
    candidate: Vector = keyed_field("candidate")  # served with the weight that validation gives it
    shifts: Vector = keyed_field("shifts", default_factory=create_zero_shifts)
    mu: float = keyed_field("mu", default=0.0)
    validation: ValidationState = keyed_field("guard", default_factory=ValidationState)
    # no head has been trained or validated on later load
    validated_until_s: int = keyed_field("reviewed_until_s", default=0)
    # the running mean of `head` since it was last replaced
    averaged_head: Vector | None = keyed_field("steadied", default=None)
    # of the mean forecast, by local hour: see `training.calibration`
    error_sums: Vector = keyed_field("error_sums", default_factory=create_zero_error_sums)
