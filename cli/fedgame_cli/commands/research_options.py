"""The options of `simulate` for training and aggregation."""

import sys
from typing import TYPE_CHECKING, Annotated

from typer import Option

from fedgame_edge.util.errors import InputError

if TYPE_CHECKING:
    from fedgame_coordinator.simulation.scenario import BacktestSetup
    from fedgame_edge.federation.core import RoundPolicy
    from fedgame_edge.training.trainer import TrainingConfig

Rounds = Annotated[int | None, Option(min=1, help="The rounds before the test days. Default: up to 20.")]
LocalSteps = Annotated[int | None, Option(min=1, help="A station's training steps in a round. Default: 25.")]
LearningRate = Annotated[float | None, Option(help="The stations' learning rate. Default: the model's.")]
MinUploadDays = Annotated[
    int | None, Option(min=0, help="The days of load that a station needs to upload trained weights. Default: 7.")
]
Mu = Annotated[float | None, Option(help="The weight of the proximal term, for --method.")]
Gamma = Annotated[float | None, Option(help="The step size of the personalized update, for --method.")]
Eta = Annotated[float | None, Option(help="The step size of the consensus, for --method.")]
Assignments = Annotated[
    list[str] | None, Option("--set", metavar="NAME=VALUE", help="Another setting of --method, such as top_k=2.")
]


def build_round_policy(rounds: int | None, min_upload_days: int | None) -> "RoundPolicy":
    from fedgame_edge.federation.core import MIN_ACTIVE_DAYS, RoundPolicy

    min_active_days = MIN_ACTIVE_DAYS if min_upload_days is None else min_upload_days
    if rounds is None:
        return RoundPolicy(min_active_days=min_active_days)
    return RoundPolicy(quick_rounds=rounds, early_stopping_rounds=rounds, min_active_days=min_active_days)


def build_training_config(local_steps: int | None, learning_rate: float | None) -> "TrainingConfig":
    from fedgame_edge.training.trainer import TrainingConfig

    if learning_rate is not None and not 0 < learning_rate <= 1:
        raise InputError(f"--learning-rate must be above 0 and at most 1, got {learning_rate:g}")
    return TrainingConfig(steps=local_steps or TrainingConfig.steps, learning_rate=learning_rate)


def parse_method_overrides(assignments: list[str] | None, **values: float | None) -> dict[str, float]:
    """Return the settings of `assignments`, each NAME=VALUE, and those of `values` that are not None."""
    overrides = {name: value for name, value in values.items() if value is not None}
    for text in assignments or ():
        name, _, value = text.partition("=")
        if name in overrides:
            raise InputError(f"the setting {name} is given twice")
        try:
            overrides[name] = float(value)
        except ValueError:
            raise InputError(f"--set takes NAME=NUMBER, got {text!r}") from None
    return overrides


def warn_about_unused_overrides(setup: "BacktestSetup") -> None:
    from fedgame_coordinator.aggregators.method_loader import find_unused_settings, load_method
    from fedgame_coordinator.simulation.scenario import STANDALONE_METHODS

    name, overrides = setup.scenario.method, setup.scenario.method_overrides
    if overrides and name not in STANDALONE_METHODS:
        for key, case in find_unused_settings(load_method(name, overrides), setup.package.manifest.pretrained).items():
            if key in overrides:
                print(f"warning: {key} affects only {case}", file=sys.stderr)


def warn_about_short_histories(setup: "BacktestSetup", methods: list[str]) -> None:
    """Count the stations that upload no trained weights, if any of `methods` is federated."""
    from fedgame_coordinator.simulation.scenario import STANDALONE_METHODS
    from fedgame_edge.federation.core import count_active_days

    min_days = setup.scenario.policy.min_active_days
    names = setup.loads.keys() - setup.scenario.excluded
    short_count = sum(
        count_active_days(setup.get_training_history(name, setup.test_start)) < min_days for name in names
    )
    if short_count and set(methods) - set(STANDALONE_METHODS):
        print(
            f"warning: before the test days, {short_count} of {len(names)} stations upload no trained weights, because "
            f"their load changes on fewer than {min_days} days (--min-upload-days)",
            file=sys.stderr,
        )
