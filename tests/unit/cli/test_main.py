"""Help texts, option defaults, profiles and the service unit."""

import inspect
import json
import shlex
import shutil
import subprocess
from dataclasses import replace

import pytest
from typer.main import get_command

from fedgame_cli.main import app, find_direct_forecast_call
from fedgame_edge import InputError, Station
from fedgame_edge.schema.settings import Profile
from fedgame_edge.storage import profiles
from tests.conftest import require_dependency
from tests.support.live_fleet import COMMAND, LiveFleet, run_cli
from tests.support.outputs import invoke_cli
from tests.support.targets import ROOT


def iter_commands(group):
    for command in group.commands.values():
        yield from iter_commands(command) if hasattr(command, "commands") else [command]


def test_every_command_has_an_example_in_its_help():
    commands = list(iter_commands(get_command(app)))
    assert {"join", "serve", "erase"} <= {command.name for command in commands}
    for command in commands:
        assert f" {command.name}" in command.help.partition("Example: fedgame-edge")[2], command.name


@pytest.mark.parametrize("options", ["", "--state a --json", "--format=csv --demand", "--format days --format json"])
@pytest.mark.parametrize("state_variable", ["", "b"])
def test_direct_forecast_call_has_the_arguments_that_typer_gives(options, state_variable, monkeypatch):
    monkeypatch.setenv("FEDGAME_STATE", state_variable)
    expected = get_command(app).commands["forecast"].make_context("forecast", options.split()).params
    call = find_direct_forecast_call(["forecast", *options.split()])
    assert {name: each.default for name, each in inspect.signature(call).parameters.items()} == expected


@pytest.mark.parametrize("options", ["--help", "--at 2026-01-01", "--format xml", "--stat a", "--state", "extra"])
def test_other_forecast_options_go_to_typer(options):
    assert find_direct_forecast_call(["forecast", *options.split()]) is None


def test_command_line_overrides_environment_and_config_file(tmp_path):
    invoke_cli("site", "--site-limit", 10, "--state", tmp_path)
    (config := tmp_path / "edge.toml").write_text(f'[forecast]\nformat = "csv"\nstate = "{tmp_path}"\n')
    assert run_cli("--config", config, "forecast").stdout.startswith("time,")
    variables = {"FEDGAME_CONFIG": str(config), "FEDGAME_FORECAST_FORMAT": "json"}
    assert json.loads(run_cli("forecast", env=variables).stdout)["stale"]
    assert run_cli("forecast", "--format", "table", env=variables).stdout.startswith("Made at")
    config.write_text("[coordinator.serve]\nquorom = 1\n")
    assert "no setting coordinator.serve.quorom" in run_cli("--config", config, "profiles", check=False).stderr


@pytest.mark.parametrize(
    ("path", "variable", "value", "parameter", "expected"),
    [
        ("status", "FEDGAME_STATUS_JSON", "1", "as_json", True),
        ("history export", "FEDGAME_HISTORY_EXPORT_FROM", "2026-01-01", "start", "2026-01-01"),
        ("coordinator total", "FEDGAME_COORDINATOR_TOTAL_FORMAT", "csv", "form", "csv"),
    ],
)
def test_environment_variable_is_named_after_the_flag(path, variable, value, parameter, expected, monkeypatch):
    monkeypatch.setenv(variable, value)
    command = get_command(app)
    for name in path.split():
        command = command.commands[name]
    assert command.make_context(path, []).params[parameter] == expected


def test_printed_commands_apply_to_the_same_station(tmp_path):
    state = tmp_path / "site's state"
    invoke_cli("import", ROOT / "examples/meter.csv", "--timezone", "UTC", "--state", state)
    expected = invoke_cli("history", "export", "--state", state)
    for arguments in (("drop", 1), ("erase", "2026-02-03", "2026-02-04")):
        undo_command = invoke_cli("history", *arguments, "--state", state).splitlines()[0].partition("fedgame-edge")[2]
        assert invoke_cli("history", "export", "--state", state) != expected
        invoke_cli(*shlex.split(undo_command))
        assert invoke_cli("history", "export", "--state", state) == expected
    invoke_cli("backup", tmp_path / "site.backup", "--state", state)
    output = invoke_cli("restore", tmp_path / "site.backup", "--state", tmp_path / "new")
    assert f"`fedgame-edge run --state {tmp_path}/new`" in output


@pytest.mark.parametrize("command", ["forecast", "forecast --format flexibility", "export site.onnx", "status"])
def test_reports_refuse_a_directory_with_no_station(command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match="there is no station in misspelled"):
        invoke_cli(*command.split(), "--state", "misspelled")
    assert not list(tmp_path.iterdir())


def test_version_variable_is_ignored():
    assert "cellular" in run_cli("profiles", env={"FEDGAME_VERSION": "0.3.0"}).stdout


def test_forecast_prints_no_error_when_its_reader_exits(tmp_path):
    with Station(tmp_path, timezone="UTC") as station:
        station.record(5)
    command = [*COMMAND, "forecast", "--json", "--state", tmp_path]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 1)


def test_profiles_combine_and_custom_profile_is_validated(tmp_path):
    shipped = json.loads(run_cli("profiles", "--json").stdout)
    assert "thin" in shipped and all(profiles.merge_profiles([name]).description for name in shipped)
    assert replace(profiles.merge_profiles(["arm64-gateway"]), description="") == Profile(max_meter_days=80_000)
    both = profiles.merge_profiles(["arm32-controller", "thin"])
    assert (both.memory_mb, both.monthly_bytes) == (160, 400_000)
    for text, reason in (
        ("threads = 0", "threads is out of range"),
        ("thread = 1", "no setting 'thread'"),
        ("=", "line 1"),
    ):
        (tmp_path / "own.toml").write_text(text)
        with pytest.raises(InputError, match=reason):
            profiles.merge_profiles([str(tmp_path / "own.toml")])


def test_installed_unit_is_valid_hardened_and_enabled(tmp_path):
    systemd_analyze, state_directory = (
        require_dependency(shutil.which("systemd-analyze"), "systemd-analyze"),
        tmp_path / "100% state",
    )
    with LiveFleet(tmp_path) as fleet:
        run_cli(
            "join",
            fleet.create_invite("a"),
            "--state",
            state_directory,
            "--profile",
            "arm32-controller",
            "--install-service",
            "--unit-dir",
            tmp_path,
        )
    unit = tmp_path / "fedgame-edge.service"
    assert (tmp_path / "multi-user.target.wants" / unit.name).resolve() == unit and Station(
        state_directory
    ).status().name == "a"
    assert "MemoryMax=160M" in unit.read_text() and f'ReadWritePaths="{tmp_path}/100%% state"' in unit.read_text()
    assert subprocess.run([systemd_analyze, "verify", unit], capture_output=True, text=True).stderr == ""
    subprocess.run(
        [systemd_analyze, "security", "--offline=true", "--threshold=40", unit], check=True, capture_output=True
    )
