"""Rewrites the backticked spans of a library message as flags and complete commands.

A library message names no flag. It names a parameter in backticks, which `FLAGS` maps to its flag: "`join` with
`privacy`" becomes "`join --noise`".
"""

import re
import shlex

PROGRAM = "fedgame-edge"
FLAGS = {
    "allow_operator_model": "--allow-operator-model",
    "allow_whole_model": "--allow-whole-model",
    "broker_login": "--broker-login",
    "force": "--force",
    "max_epsilon": "--max-epsilon",
    "privacy": "--noise",
    "share_forecast": "--share-forecast",
    "signals": "--signal",
    "sources": "--source",
    "unit": "--unit",
}
_PARAMETER = re.compile(rf"(?:`(\w+)` with )?`({'|'.join(FLAGS)})`")
_METAVARS = {"--max-epsilon": "EPSILON", "--noise": "MULTIPLE"}
_STATION_COMMANDS = "backup|doctor|history|import|join|leave|restore|run|signal|site|status"
_COMMAND = re.compile(rf"`(?:{PROGRAM} )?((?:{_STATION_COMMANDS}|coordinator)(?: [^`]+)?)`")


def replace_parameters(message: str) -> str:
    return _PARAMETER.sub(lambda match: f"`{f'{match[1]} ' if match[1] else ''}{FLAGS[match[2]]}`", message)


def complete_commands(message: str, station_state: str, coordinator_state: str = "DIR", name: str = "NAME") -> str:
    """Give each command in `message` the program's name and its `--state`, and replace the argument NAME by `name`.

    Without `--state`, a pasted command would create and change another station in the default directory.
    """

    def format_command(match: re.Match[str]) -> str:
        words = match[1].split()
        words += [_METAVARS[words[-1]]] if words[-1] in _METAVARS else []
        words += ["--state", coordinator_state if words[0] == "coordinator" else station_state]
        if "NAME" in words and name.startswith("-"):
            words.remove("NAME")
            words += ["--", "NAME"]
        command = shlex.join([PROGRAM, *(name if word == "NAME" else word for word in words)])
        return f"``{command}``"  # two backticks, since a name or a path may contain one

    return _COMMAND.sub(format_command, replace_parameters(message))
