"""The root command: registers the subcommands, and handles `--config`, `--version` and usage errors."""

import os
import sys
from argparse import SUPPRESS, ArgumentError, ArgumentParser
from collections import UserDict
from collections.abc import Callable
from functools import partial
from pathlib import Path
from pkgutil import resolve_name
from typing import Annotated, Any

import typer
from typer.core import TyperGroup
from typer.main import get_group

from fedgame_cli.process_setup import run_command
from fedgame_edge.util.errors import InputError
from fedgame_edge.util.redaction import redact_secrets

_EXTRA_ARGUMENTS = "Got unexpected extra argument"
_FORECAST_VARIABLE_PREFIXES = ("FEDGAME_CONFIG", "FEDGAME_FORECAST_")
# The function or the group of each command, in `fedgame_cli.commands`.
_COMMAND_PATHS = {
    "run": "station.lifecycle:run_station",
    "join": "station.lifecycle:join_fleet",
    "forecast": "station.reports:print_forecast",
    "site": "station.site:configure_site",
    "signal": "station.signals:manage_signals",
    "export": "station.reports:export_model",
    "status": "station.reports:print_status",
    "doctor": "station.reports:run_diagnostics",
    "profiles": "station.reports:list_profiles",
    "backup": "station.lifecycle:back_up_station",
    "restore": "station.lifecycle:restore_station",
    "leave": "station.lifecycle:leave_fleet",
    "demo": "simulation:run_demo_fleet",
    "import": "station.history:import_file",
    "convert": "station.history:convert_file",
    "ocpp-relay": "station.lifecycle:run_ocpp_relay",
    "simulate": "simulation:simulate_fleet",
    "history": "station.history:app",
    "coordinator": "coordinator:app",
}


def read_config(path: Path, root_command: Any) -> dict[str, Any]:
    import tomllib

    try:
        return _parse_defaults(tomllib.loads(path.read_text("utf-8-sig")), root_command, "")
    except ValueError as error:
        raise InputError(f"{path}: {error}") from error


def _parse_defaults(table: dict[str, Any], command: Any, key_prefix: str) -> dict[str, Any]:
    """Convert a TOML table to a `default_map`. Its keys are subcommands and flags; an unknown key is an error."""
    options = {flag.lstrip("-"): parameter for parameter in command.params for flag in parameter.opts}
    subcommands, defaults = getattr(command, "commands", {}), dict[str, Any]()
    for key, value in table.items():
        if key in subcommands and isinstance(value, dict):
            defaults[key] = _parse_defaults(value, subcommands[key], f"{key_prefix}{key}.")
        elif option := options.get(key.replace("_", "-")):
            defaults[option.name] = [value] if option.multiple and not isinstance(value, list) else value
        else:
            raise ValueError(f"there is no setting {key_prefix}{key}")
    return defaults


def _assign_environment_variables(command: Any, prefix: str) -> None:
    """Name each option's variable after its flag. Typer's default is the name of the Python parameter."""
    for option in command.params:
        if option.param_type_name == "option" and not option.envvar:
            option.envvar = f"{prefix}_{option.opts[0].lstrip('-')}".upper().replace("-", "_")
    for name, subcommand in getattr(command, "commands", {}).items():
        _assign_environment_variables(subcommand, f"{prefix}_{name}")


class _LazyCommands(UserDict[str, Any]):
    """Imports and builds a command on its first lookup, so that one command does not pay for all others."""

    def __getitem__(self, name: str) -> Any:
        if isinstance(path := self.data[name], str):
            target = resolve_name(f"fedgame_cli.commands.{path}")
            parent = typer.Typer(add_completion=False, rich_markup_mode=None)
            if isinstance(target, typer.Typer):
                parent.add_typer(target, name=name)
            else:
                parent.command(name)(target)
            self.data[name] = get_group(parent).commands[name]
            _assign_environment_variables(self.data[name], f"FEDGAME_{name}")
        return self.data[name]


class RootGroup(TyperGroup):
    """Redacts secrets from usage errors, which quote arguments. All subcommands are parsed within its `invoke`."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.commands = _LazyCommands(_COMMAND_PATHS)

    def invoke(self, ctx: Any) -> Any:
        try:
            return super().invoke(ctx)
        except Exception as error:  # typer exports no base class for its usage errors
            if isinstance(message := vars(error).get("message"), str):
                # An extra argument may be a bare password, which no pattern can recognize.
                if message.startswith(_EXTRA_ARGUMENTS):
                    message = "Too many arguments. A URL needs its option, such as --source, and spaces need quotes."
                vars(error)["message"] = redact_secrets(message)
            raise


app = typer.Typer(
    cls=RootGroup,
    help="Federated load forecasts for EV charging sites.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,  # they would print local variables, including keys
    rich_markup_mode=None,
)


@app.callback(invoke_without_command=True)
def apply_global_options(
    context: typer.Context,
    config: Annotated[
        Path | None,
        typer.Option(metavar="FILE", envvar="FEDGAME_CONFIG", help="A TOML file with default option values."),
    ] = None,
    version: Annotated[bool, typer.Option("--version", allow_from_autoenv=False, help="Prints the version.")] = False,
) -> None:
    if version:
        from fedgame_edge.schema.messages import RELEASE

        print(RELEASE)
        raise typer.Exit
    if config:
        context.default_map = read_config(config, context.command)


def _is_service(arguments: list[str]) -> bool:
    """Return whether `arguments` name a command that runs until it is stopped."""
    while arguments and arguments[0].startswith("-"):
        arguments = arguments[2 if arguments[0] == "--config" else 1 :]
    return arguments[:1] in (["run"], ["join"], ["ocpp-relay"]) or arguments[:2] == ["coordinator", "serve"]


def find_direct_forecast_call(arguments: list[str]) -> Callable[[], None] | None:
    """Return the call for a valid `forecast` with only its common options. Typer handles all else, and every error.

    Scripts run `forecast` every few minutes, and Typer's validation imports pydantic, which takes a fifth of its time.
    """
    if arguments[:1] != ["forecast"] or any(name.startswith(_FORECAST_VARIABLE_PREFIXES) for name in os.environ):
        return None
    from fedgame_cli.commands.station import reports

    parser = ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False, argument_default=SUPPRESS)
    parser.add_argument("--state", type=Path, default=os.environ.get("FEDGAME_STATE") or SUPPRESS)
    parser.add_argument("--format", type=reports.ForecastFormat, dest="form")
    parser.add_argument("--json", action="store_true", dest="as_json")
    parser.add_argument("--demand", action="store_true")
    try:
        return partial(reports.print_forecast, **vars(parser.parse_args(arguments[1:])))
    except ArgumentError:
        return None


def main() -> None:
    arguments = sys.argv[1:]
    command = find_direct_forecast_call(arguments) or partial(
        app, prog_name="fedgame-edge", auto_envvar_prefix="FEDGAME"
    )
    run_command(command, _is_service(arguments))
