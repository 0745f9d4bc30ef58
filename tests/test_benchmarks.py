"""Part selection, requirement checks and exit codes of the benchmark runner."""

import os
import subprocess
import sys

import pytest

from tests.support import targets


@targets.requires("sh", targets.require_program("no-such-shell", "sh"))
def measure_easy(table):
    table.check_at_most("a figure", 1, 2)


def measure_hard(table):
    table.check_at_least("a figure", 1, 2)


@targets.requires("sh", "no-such-emulator", targets.SUPERUSER)
def measure_emulated(table):
    table.check_at_most("a figure", 1, 2)


@targets.requires("no-such-emulator")
def measure_also_emulated(table):
    table.check_at_most("a figure", 1, 2)


@pytest.fixture
def run_parts(monkeypatch, capsys):
    monkeypatch.setattr(os, "geteuid", lambda: 1000)

    def run_parts(*names):
        monkeypatch.setattr(sys, "argv", ["benchmark", *names])
        with pytest.raises(SystemExit) as exit_info:
            targets.run_benchmark(measure_easy, measure_hard, measure_emulated, measure_also_emulated)
        return exit_info.value.code, *capsys.readouterr()

    return run_parts


def test_missing_requirements_are_listed_before_any_part_runs(run_parts):
    code, out, err = run_parts()
    assert (code, out) == (2, "")
    assert err.splitlines() == [
        "Cannot run emulated, also_emulated without the program no-such-emulator.",
        "Cannot run emulated without root.",
    ]


@pytest.mark.parametrize(("name", "expected_code", "verdict"), [("easy", 0, "ok"), ("hard", 1, "FAIL")])
def test_only_selected_parts_run_and_an_exceeded_limit_exits_with_1(run_parts, name, expected_code, verdict):
    code, out, err = run_parts(name)
    assert (code, out.split()[:2], err) == (expected_code, [name, verdict], "")


def test_missed_goal_is_printed_and_only_the_limit_fails(capsys):
    table = targets.TargetTable()
    table.check_at_most("error", 1.02, 1.03, goal=1.01)
    table.check_at_least("gain", 5, 3, goal=4)
    assert table.missed_count == 0
    table.check_at_least("gain", 2, 3, goal=4)
    assert table.missed_count == 1
    assert [line.split()[-1] for line in capsys.readouterr().out.splitlines()] == ["MISSED", "met", "MISSED"]


def test_unknown_part_is_rejected_before_any_part_runs(run_parts):
    code, out, err = run_parts("easy", "esay")
    assert (code, out) == (2, "")
    assert "no part is named esay; there are easy, hard" in err


def test_benchmark_without_fleet_files_reports_them_and_exits_with_2(tmp_path):
    command = [sys.executable, "-m", "benchmarks.record", "reading", "registers"]
    env = os.environ | {"FEDGAME_FLEETS": str(tmp_path / "nowhere")}
    result = subprocess.run(command, capture_output=True, text=True, cwd=targets.ROOT, env=env)
    assert (result.returncode, result.stdout) == (2, "")
    assert result.stderr.startswith(f"Cannot run registers without the fleet files in {tmp_path}/nowhere")
