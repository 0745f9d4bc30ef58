"""Reads meter and signal files for commands. For an ambiguous file, the error lists a command per interpretation."""

import shlex
import sys
from pathlib import Path

from fedgame_edge.ingest.meter_file import MeterFile, read_meter_file
from fedgame_edge.ingest.signal_file import SignalFile, read_signal_file
from fedgame_edge.ingest.tabular.read_options import AmbiguousError, Choice, ReadOptions
from fedgame_edge.util.errors import InputError


def load_meter_file(path: Path, options: ReadOptions) -> MeterFile:
    try:
        return read_meter_file(path, options)
    except AmbiguousError as error:
        commands = ("import", "convert", "simulate")
        raise InputError(_describe_choices(error, options, commands, ["convert"], [str(path)])) from error


def load_signal_file(path: Path, name: str, options: ReadOptions) -> SignalFile:
    try:
        signal_file = read_signal_file(path, name, options)
    except AmbiguousError as error:
        converter = ["signal", "--dry-run", "--export"]
        raise InputError(_describe_choices(error, options, ("signal",), converter, [name, str(path)])) from error
    print_summary(signal_file)
    return signal_file


def print_summary(contents: MeterFile | SignalFile) -> None:
    print("\n".join(contents.format_summary()), file=sys.stderr)


def _describe_choices(
    error: AmbiguousError, options: ReadOptions, commands: tuple[str, ...], converter: list[str], operands: list[str]
) -> str:
    """Return the error's cause, and a command line for each of its choices.

    Only `commands` accept the choices' flags. For any other command, the lines run `converter` on `operands`.
    """
    if not error.choices:
        return error.cause
    arguments = sys.argv[1:]
    advice = "Run the command that is right:"
    if not any(word in commands for word in arguments[:4]):
        arguments = [*converter, *(["--timezone", options.timezone] if options.timezone else []), "--", *operands]
        advice = "Save what the right command prints, and give that file instead:"
    lines = [f"{error.cause}. {advice}"]
    for choice in error.choices:
        lines += [f"  # {choice.description}", f"  {_format_command(arguments, choice, options)}"]
    return "\n".join(lines)


def _format_command(arguments: list[str], choice: Choice, options: ReadOptions) -> str:
    """Return `arguments` with the flags of `choice` added. A later value of an option overrides an earlier one."""
    if "columns" in choice.changes:  # any --column overrides all those from a settings file or the environment
        inherited = {role: header for role, header in options.columns.items() if f"{role}={header}" not in arguments}
        choice = Choice("", {"columns": inherited}).combine_choices(choice)
    end = arguments.index("--") if "--" in arguments else len(arguments)
    return shlex.join(["fedgame-edge", *arguments[:end], *choice.to_arguments(), *arguments[end:]])
