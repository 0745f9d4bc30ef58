"""The benchmark runner: selects parts, checks their requirements, and prints results against targets."""

import argparse
import operator
import os
import shutil
import sys
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[2]
FLEETS = Path(os.environ.get("FEDGAME_FLEETS", ROOT.parent / "shared/data/fleets"))


class Requirement(NamedTuple):
    description: str
    is_met: Callable[[], object]


def require_program(*names):
    """Require any one of `names`. Also searches sbin, which holds servers such as Mosquitto and may not be on PATH."""

    def is_installed():
        path = os.pathsep.join([*os.get_exec_path(), "/usr/sbin", "/usr/local/sbin"])
        return any(shutil.which(name, path=path) for name in names)

    return Requirement(f"the program {' or '.join(names)}", is_installed)


SUPERUSER = Requirement("root", lambda: os.geteuid() == 0)
FLEET_FILES = Requirement(f"the fleet files in {FLEETS} (FEDGAME_FLEETS selects another directory)", FLEETS.is_dir)


def requires(*requirements):
    """Decorate a part with its requirements. Each is a `Requirement` or the name of a program."""

    def decorate_part(part):
        part.requirements = [require_program(each) if isinstance(each, str) else each for each in requirements]
        return part

    return decorate_part


def _get_part_name(part):
    return part.__name__.removeprefix("measure_")


def exit_if_requirements_missing(*parts):
    """Print all unmet requirements of `parts` and exit with 2, so that a long run does not fail midway."""
    parts_by_requirement = {}
    for part in parts:
        for requirement in getattr(part, "requirements", ()):
            if not requirement.is_met():
                parts_by_requirement.setdefault(requirement.description, []).append(_get_part_name(part))
    for description, names in parts_by_requirement.items():
        print(f"Cannot run {', '.join(names)} without {description}.", file=sys.stderr)
    if parts_by_requirement:
        sys.exit(2)


class TargetTable:
    """Prints one row for each check. A `limit` detects a regression from the achieved value, and fails the benchmark.

    A `goal` is a value that has not been achieved, or not reliably. It is printed, and does not affect the exit status.
    """

    def __init__(self):
        self.missed_count = 0

    def check_target(self, description, measured, target, is_met):
        self.missed_count += not is_met
        print(f"{'ok  ' if is_met else 'FAIL'}  {description:66} {measured:>18}   limit {target}", flush=True)

    def check_at_most(self, description, value, limit, format_spec="", goal=None):
        self._check_bound(description, value, "<=", limit, format_spec, goal)

    def check_at_least(self, description, value, limit, format_spec="", goal=None):
        self._check_bound(description, value, ">=", limit, format_spec, goal)

    def _check_bound(self, description, value, symbol, limit, format_spec, goal):
        compare = {"<=": operator.le, ">=": operator.ge}[symbol]
        target = f"{symbol} {limit:{format_spec}}"
        if goal is not None:
            target += f", goal {goal:{format_spec}}: {'met' if compare(value, goal) else 'MISSED'}"
        self.check_target(description, format(value, format_spec), target, compare(value, limit))


def print_measurement(description, measured):
    print(f"      {description:66} {measured:>18}", flush=True)


def run_benchmark(*parts):
    """Run the parts named on the command line, or all. Exit with 1 if a limit is exceeded, and 2 if it cannot run.

    A part's name is the name of its function, without the prefix `measure_`.
    """
    by_name = {_get_part_name(part): part for part in parts}
    parser = argparse.ArgumentParser()
    parser.add_argument("parts", nargs="*", help=", ".join(by_name))
    names = parser.parse_args().parts or list(by_name)
    if unknown := [name for name in names if name not in by_name]:
        parser.error(f"no part is named {', '.join(unknown)}; there are {', '.join(by_name)}")
    exit_if_requirements_missing(*(by_name[name] for name in names))
    targets = TargetTable()
    for name in names:
        print(f"\n{name}", flush=True)
        by_name[name](targets)
    sys.exit(1 if targets.missed_count else 0)
