"""Extracts code examples from the docs."""

import re
import shlex

from typer.main import get_command

from fedgame_cli.main import app
from tests.support.targets import ROOT


def find_example(page, containing):
    """Return the only fenced block of `page` that contains the text `containing`."""
    blocks = re.findall(r"^```\w*\n(.*?)^```", (ROOT / "docs" / page).read_text(), re.MULTILINE | re.DOTALL)
    (found,) = (block for block in blocks if containing in block)
    return found


def parse_command_line(line):
    """Parse the arguments of `fedgame-edge` without running it. Return the subcommand's context."""
    command, arguments = get_command(app), shlex.split(line, comments=True)
    while hasattr(command, "commands"):
        command = command.commands[arguments.pop(0)]
    return command.make_context(command.name, arguments)
