"""Model packages on the command line: the `--model` and `--recipe` options, and `coordinator pretrain`."""

import sys
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from fedgame_cli import options
from fedgame_cli.options import DeviceOption, Seed, Timezone, parse_interval
from fedgame_cli.output import show_progress
from fedgame_edge.util.errors import InputError

if TYPE_CHECKING:
    from fedgame_edge.model.package import Package

MAX_PAPER_HORIZON = 500


class RecipeName(StrEnum):
    edge = "edge"
    paper = "paper"


ModelFile = Annotated[Path | None, Option(metavar="FILE", help="A model package to use instead of a recipe.")]
RecipeOption = Annotated[RecipeName, Option(help="edge: the pretrained base and a head. paper: an LSTM from scratch.")]


def print_opt_in_notice(package: "Package") -> None:
    """Print to standard error, because scripts read the standard output of `invite`."""
    from fedgame_edge.model.package import is_released

    if not is_released(package.sha256):
        flags = "--allow-operator-model" + " --allow-whole-model" * package.manifest.uploads_whole_model
        print(
            f"Model {package.id.hex()[:12]} ships in no release, so each site must opt in with `fedgame-edge join "
            f"{flags}`. Until then its station keeps its current model.",
            file=sys.stderr,
        )


def choose_fleet_package(
    model: Path | None,
    recipe: RecipeName,
    interval: str | None,
    default_interval_s: int = 900,
    horizon: int = 0,
    seed: int = 0,
) -> "Package":
    """Like `choose_package`, but reject an `interval` or a `recipe` that conflicts with `model`."""
    interval_s = parse_interval(interval) if interval else default_interval_s
    if model and recipe is not RecipeName.edge:
        raise InputError("give either --model or --recipe")
    package = choose_package(model, recipe, interval_s, horizon, seed)
    if interval and package.manifest.interval_s != interval_s:
        raise InputError(f"--interval is {interval}, but {model} forecasts at {package.manifest.interval_s // 60}min")
    return package


def choose_package(
    model: Path | None, recipe: RecipeName, interval_s: int, horizon: int = 0, seed: int = 0
) -> "Package":
    """Load `model`, or build a package from `recipe`. `horizon` applies to the paper's recipe; 0 means one day."""
    from fedgame_edge.model.onnx_session import Model
    from fedgame_edge.model.package import Package
    from fedgame_edge.storage.migrations.model_packages import load_package

    if model:
        Model(package := load_package(model.read_bytes())).validate_graphs()
        return package
    if recipe is RecipeName.edge:
        return Package.load_shipped(interval_s)
    if interval_s % 300 or horizon > MAX_PAPER_HORIZON:
        raise InputError(f"--recipe paper needs a multiple of 5 minutes, and at most {MAX_PAPER_HORIZON} intervals")

    from fedgame_coordinator.models.export import export
    from fedgame_coordinator.models.paper_recipe import build_paper_recipe

    return export(build_paper_recipe(interval_s, horizon or 86_400 // interval_s, seed))


def pretrain_base(
    out: Annotated[Path, Option(metavar="DIR", help="The output directory for the model packages.")],
    steps: Annotated[int, Option(min=1, help="Training steps. The shipped base used the default.")] = 30_000,
    batch_scale: Annotated[int, Option(min=1, max=64, help="Multiplies the batch size, to occupy a GPU.")] = 1,
    interval: Annotated[list[str] | None, Option(metavar="LENGTH", help="Exports only this interval.")] = None,
    data: Annotated[list[Path] | None, Option(metavar="FILE", help="A meter file of additional training data.")] = None,
    timezone: Timezone = None,
    base: Annotated[
        Path | None, Option(metavar="FILE", help="Exports the base.pt of an earlier run, without training.")
    ] = None,
    seed: Seed = 0,
    device: DeviceOption = options.Device.auto,
) -> None:
    """Train the base on simulated charging, and export a model package for each interval.

    Example: fedgame-edge coordinator pretrain --out models
    """
    from fedgame_coordinator.models.base_network import BaseNetwork
    from fedgame_coordinator.models.edge_recipe import EdgeRecipe
    from fedgame_coordinator.models.export import export
    from fedgame_coordinator.pretraining import dataset, trainer
    from fedgame_coordinator.pretraining.batch_loader import BatchStream
    from fedgame_coordinator.util.torch_device import select_device
    from fedgame_edge.model.package import INTERVALS_MIN
    from fedgame_edge.storage.output_files import check_output_path, write_output

    intervals_min = [options.parse_interval(text) // 60 for text in interval] if interval else list(INTERVALS_MIN)
    if set(intervals_min) - set(INTERVALS_MIN):
        raise InputError("--interval must be 5min, 15min, 30min or 60min")
    if base and data:
        raise InputError("--base skips training, so it cannot be combined with --data")
    torch_device = select_device(device)
    file_options = options.build_read_options(timezone)
    measured_loads = [
        each for file in data or () for each in dataset.split_into_segments(options.read_meter_file(file, file_options))
    ]
    check_output_path(out / "base.pt")
    out.mkdir(parents=True, exist_ok=True)
    if base:
        network = BaseNetwork.load_weights(base)
    else:
        with show_progress("Training", steps) as advance:
            stream = BatchStream(steps, seed, measured_loads, batch_scale)
            network = trainer.pretrain_network(stream, torch_device, lambda _: advance())
        with write_output(out / "base.pt") as temporary_path:
            network.save_weights(temporary_path)
    for interval_min in intervals_min:
        path = out / f"edge-{interval_min}min.fgm"
        with write_output(path) as temporary_path:
            temporary_path.write_bytes(export(EdgeRecipe(network, interval_min * 60)).data)
        print(f"Wrote {path}")
