"""No command prints a password, whichever argument contains it."""

import subprocess
import sys

import pytest
from typer.main import get_command
from typer.testing import CliRunner

from fedgame_cli.main import app
from fedgame_edge import InputError, Station
from fedgame_edge.util.redaction import redact_secrets
from tests.support.live_fleet import run_cli
from tests.support.outputs import invoke_cli

URL = "mqtt://bob:Zeb/ra77x@host/meter"


def list_commands(group, prefix=()):
    for name, command in group.commands.items():
        if hasattr(command, "commands"):
            yield from list_commands(command, (*prefix, name))
        else:
            yield (*prefix, name)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (f"no file {URL}", "no file mqtt://bob:***@host/meter"),
        ("mqtt:/bob:ra77x@host: No such file", "mqtt:/bob:***@host: No such file"),
        ("'mqtt://bob:a@b c#d@host' is unknown", "'mqtt://bob:***@host' is unknown"),
        ("wss://bob:1234/x@host", "wss://bob:***@host"),
        ("mqtt://bob:12 34@host", "mqtt://bob:***@host"),
        ("mqtt://:ra77x@host", "mqtt://:***@host"),
        ("'bob:ra77x@host' is not a port", "'bob:***@host' is not a port"),
        ("no role 'mqtt://bob:ra77'", "no role 'mqtt://bob:***'"),
        ("http://host/a?b=1&token=ra77x&c=2", "http://host/a?b=1&token=***&c=2"),
        (f"host:8884/{'a' * 52}", "host:8884/***"),
    ],
)
def test_secret_is_redacted(text, expected):
    assert redact_secrets(text) == expected == redact_secrets(expected)


@pytest.mark.parametrize(
    "text",
    [
        "mqtt://host:1883/meter: refused",
        "mqtt://host: no answer from getty@tty1",
        "the forecast is at http://127.0.0.1:8080/",
        "the forecast is at http://[::1]:8080/",
        "give mqtts://HOST:PORT",
        "file:/var/log/a@b.csv at 2025-03-01T12:00:00+01:00",
    ],
)
def test_other_text_is_unchanged(text):
    assert redact_secrets(text) == text


def test_usage_error_of_every_command_hides_the_password():
    commands = list(list_commands(get_command(app)))
    assert len(commands) > 30
    for arguments in commands:
        result = CliRunner().invoke(app, [*arguments, f"--{URL}"])
        assert result.exit_code == 2 and "bob:***@host" in result.output and "ra77x" not in result.output, arguments


@pytest.mark.parametrize("arguments", [["forecast", "--format"], ["join", "--rounds"], ["history", "drop"]])
def test_invalid_value_is_shown_without_its_password(arguments):
    result = CliRunner().invoke(app, [*arguments, URL])
    assert result.exit_code == 2 and "ra77x" not in result.output


@pytest.mark.parametrize(
    "arguments",
    [["import", "a.csv"], ["convert", "a.csv"], ["history", "list"], ["simulate", "a.csv"], ["history"], []],
)
def test_extra_url_argument_is_redacted(arguments):
    result = CliRunner().invoke(app, [*arguments, URL])
    assert result.exit_code == 2 and "Error" in result.output and "ra77x" not in result.output


@pytest.mark.parametrize("arguments", [["convert"], ["restore"], ["export"], ["join", "--invite-file"], ["--config"]])
def test_url_given_as_file_is_redacted(arguments, tmp_path):
    invoke_cli("site", "--site-limit", 10, "--state", tmp_path)  # `export` needs a station
    result = run_cli(*arguments, URL, check=False, env={"FEDGAME_STATE": str(tmp_path)})
    assert result.returncode == 1 and "bob:***@host" in result.stderr and "ra77x" not in result.stderr + result.stdout


def test_logs_and_tracebacks_hide_the_password():
    program = (
        "import logging, sys; from fedgame_cli.process_setup import run_command\n"
        "run_command(lambda: (logging.error('%s', sys.argv[1]), {}[sys.argv[1]]))"
    )
    stderr = subprocess.run([sys.executable, "-c", program, URL], capture_output=True, text=True).stderr
    assert stderr.count("bob:***@host") == 2 and "KeyError" in stderr and "ra77x" not in stderr


def test_sdk_errors_hide_the_password(tmp_path):
    with pytest.raises(InputError, match=r"bob:\*\*\*@host") as raised:
        Station(tmp_path, timezone=URL)
    assert "ra77x" not in repr(raised.value)
