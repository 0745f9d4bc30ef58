"""Formats the commands' output: tables, JSON, progress bars, and the libraries' messages.

Advice that applies only to the command line is in `HINTS`, by error code.
"""

import shlex
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path
from typing import Any

from fedgame_edge.outputs.cli_messages import PROGRAM, replace_parameters

HINTS = {
    "privacy_lost": "Give `--noise 0` for no noise",
    "shares_mean_only": "Run `join --no-share-forecast --once`, and then `join --share-forecast`",
    "sharing_with_noise": "Give `--noise 0`, or `--no-share-forecast`",
    "station_database_damaged": "So does `doctor --repair`",
    "unit_directory_not_writable": "Run as root, or give `--unit-dir`",
}


def print_json(report: Any, is_indented: bool = True) -> None:
    from fedgame_edge.util.serialization import encode_json

    print(encode_json(report, indent=2 if is_indented else None))


def format_value(value: object) -> str:
    """Return `value` as text, with control characters escaped so that they cannot affect the terminal."""
    if type(value) is str:
        text = value
    elif isinstance(value, datetime):
        text = f"{value.isoformat(' ', 'minutes')[:16]} {value.tzname()}"  # three times as fast as `strftime`
    else:
        text = "-" if value is None else f"{value:g}" if isinstance(value, float) else str(value)
    return text if text.isprintable() else repr(text)


def format_optional_value(value: float | None, format_spec: str = ".0%") -> str | None:
    return None if value is None else format(value, format_spec)


def format_command(state: Path, *arguments: object) -> str:
    """Return a shell command with its `--state`. Without that, it would apply to the default directory."""
    return shlex.join([PROGRAM, *map(str, arguments), "--state", str(state.absolute())])


def format_peers(peers: dict[str, float]) -> str | None:
    return "; ".join([f"{name} {share:.0%}" for name, share in list(peers.items())[:2]]) or None


def print_table(rows: Sequence[Sequence[object]]) -> None:
    columns = [list(map(format_value, column)) for column in zip(*rows, strict=True)]
    template = "  ".join(f"%-{max(map(len, column))}s" for column in columns)
    print("".join([(template % row).rstrip() + "\n" for row in zip(*columns, strict=True)]), end="")


@contextmanager
def show_progress(label: str, total: int) -> Iterator[Callable[..., None]]:
    """Show a bar on standard error. Yield a function that sets the completed count or, by default, adds 1."""
    from rich.console import Console
    from rich.progress import Progress

    with Progress(console=Console(stderr=True)) as bar:
        task = bar.add_task(label, total=total)
        try:
            yield lambda done=None: bar.update(task, advance=1) if done is None else bar.update(task, completed=done)
        except BaseException:
            bar.remove_task(task)  # so that the error message is the only output
            bar.live.transient = True
            raise
        bar.update(task, completed=total)


def adapt_message(message: str, code: str | None = None) -> str:
    """Return `message` with flags in place of parameter names, followed by the hint for `code`."""
    message = replace_parameters(message)
    return f"{message.removesuffix('.')}. {HINTS[code]}" if code in HINTS else message
