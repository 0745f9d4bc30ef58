import json
import tempfile
from pathlib import Path

import pytest
from typer.testing import CliRunner

from fedgame_cli.main import app
from fedgame_coordinator.simulation.demo import find_free_ports
from fedgame_edge import InputError, Privacy
from fedgame_edge.model.package import Package
from fedgame_edge.storage.state_directory import StateDirectory
from tests.support.live_fleet import run_cli
from tests.support.releases import unpack_format_1

HOURS = [f"2024-06-{day:02} {hour:02}:00" for day in range(1, 15) for hour in range(24)]


@pytest.fixture
def meter(tmp_path):
    (path := tmp_path / "meter.csv").write_text("time,A,=B\n" + "".join(f"{time},7,{time[-5:-3]}\n" for time in HOURS))
    return path


def test_import_forecast_export_and_status_without_a_fleet(meter, tmp_path):
    state = ("--state", tmp_path / "state")
    assert "2,352 kWh" in run_cli("import", meter, "--station", "a", "--timezone", "Europe/Oslo", *state).stdout
    report = json.loads(run_cli("forecast", "--format", "json", *state).stdout)
    assert report["stale"] and report["last_reading"] == "2024-06-15T00:00:00+02:00" and len(report["forecast"]) == 192
    rows = run_cli("forecast", "--format", "csv", "--at", "2024-06-15", *state).stdout.splitlines()
    assert rows[1].startswith("2024-06-15T00:00:00+02:00,") and float(rows[1].split(",")[2]) == pytest.approx(
        7, rel=0.05
    )
    assert "stale" in run_cli("forecast", *state).stdout
    run_cli("export", tmp_path / "site.onnx", *state)
    assert (tmp_path / "site.onnx").stat().st_size > 100_000
    assert json.loads(run_cli("status", "--json", *state).stdout)["history_days"] == 14


def test_import_reports_replaced_values(meter, tmp_path):
    options = ("--timezone", "UTC", "--state", tmp_path / "state")
    first, repeated = (run_cli("import", meter, "--station", "A", *options).stderr for _ in range(2))
    corrected = run_cli("import", meter, "--station", "A", "--unit", "W", *options).stderr
    assert "replaced" not in first + repeated and "replaced other values, imported before, for 336.0 h" in corrected


def test_convert_output_round_trips(meter, tmp_path):
    text = run_cli("convert", meter, "--interval", "30min", "--timezone", "Asia/Kolkata").stdout
    assert text.splitlines()[:2] == ["time,station,kw", "2024-06-01T00:00:00+05:30,'=B,0.000"]
    (tmp_path / "again.csv").write_text(text)
    assert run_cli("convert", tmp_path / "again.csv", "--timezone", "Asia/Kolkata").stdout == text


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        (["import", "missing.csv"], "No such file"),
        (["import", "METER", "--timezone", "UTC"], "pick one with --station"),
        (["import", "METER", "--station", "A"], "--timezone"),
        (["import", "METER", "--timezone", "Mars/Olympus"], "unknown time zone"),
        (["import", "METER", "--station", "A", "--timezone", "UTC", "--interval", "10min"], "5, 15, 30 or 60"),
        (["join"], "has not joined"),
        (["join", "nonsense"], "not an invite"),
        (["join", f"127.0.0.1:PORT/{'a' * 52}", "--timezone", "UTC"], "cannot reach the coordinator"),
        (["join", f"127.0.0.1:PORT/{'a' * 52}", "--profile", "x"], "no profile"),
        (["status"], "no station"),
        (["coordinator", "serve"], "no fleet"),
        (["coordinator", "invite", "a"], "no fleet"),
        (["coordinator", "init", "--broker", "mqtt://broker.invalid"], "plain text"),
        (["coordinator", "init", "--model", "METER"], "not a model package"),
    ],
)
def test_invalid_input_gives_one_line_error_and_stores_nothing(meter, tmp_path, arguments, expected_message):
    arguments = [
        argument.replace("METER", str(meter)).replace("PORT", str(find_free_ports(1)[0])) for argument in arguments
    ]
    result = run_cli(*arguments, "--state", tmp_path / "state", check=False)
    assert result.returncode == 1 and expected_message in result.stderr and len(result.stderr.splitlines()) == 1
    assert not (tmp_path / "state").exists()


def test_demo_runs_its_rounds_and_cleans_up(tmp_path):
    (profile := tmp_path / "small-dataset.toml").write_text("training_origins = 128\n")
    with tempfile.TemporaryDirectory() as directory:
        env = {"TMPDIR": directory, "FEDGAME_JOIN_PROFILE": str(profile)}  # the stations inherit the environment
        sites = json.loads(run_cli("demo", "--rounds", 2, "--json", env=env).stdout)
        assert not list(Path(directory).glob("fedgame*"))
    assert len(sites) == 6 and all(site["rounds"] == 2 and site["peers"] and site["error"] > 0 for site in sites)


def test_demo_without_its_broker_fails_with_the_cause():
    result = run_cli("demo", "--broker", f"mqtt://127.0.0.1:{find_free_ports(1)[0]}", check=False)
    assert result.returncode == 1 and "cannot reach the broker" in result.stderr


@pytest.mark.parametrize("command", [["run"], ["join", "INVITE"], ["coordinator", "init"]])
def test_url_without_option_is_rejected_and_redacted(command, tmp_path):
    result = CliRunner().invoke(app, [*command, "mqtt://bob:Zeb/ra77x@host/meter", "--state", str(tmp_path)])
    assert result.exit_code == 2 and "--source" in result.output and "ra77x" not in result.output


def test_url_is_rejected_as_station_name(tmp_path):
    run_cli("coordinator", "init", "--state", tmp_path)
    result = run_cli("coordinator", "invite", "North", "mqtt://bob:ra77x@host", "--state", tmp_path, check=False)
    assert result.returncode == 1 and "--source" in result.stderr and "ra77x" not in result.stderr + result.stdout


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        (["join", "--clip", "0.01"], "needs a --noise"),
        (["join", "--clip", "0.01", "--noise", "0"], "needs a --noise"),
        (["join", "--once", "--install-service"], "at most one"),
        (["join", "--once", "--rounds", "3"], "at most one"),
        (["coordinator", "init", "--model", "PACKAGE", "--interval", "5min"], "forecasts at 15min"),
        (["coordinator", "init", "--model", "PACKAGE", "--recipe", "paper"], "either --model or --recipe"),
    ],
)
def test_option_without_effect_is_rejected(tmp_path, arguments, expected_message):
    (package := tmp_path / "package.fgm").write_bytes(Package.load_shipped(900).data)
    arguments = [argument.replace("PACKAGE", str(package)) for argument in arguments]
    with pytest.raises(InputError, match=expected_message):
        CliRunner().invoke(app, [*arguments, "--state", str(tmp_path / "state")], catch_exceptions=False)
    assert not (tmp_path / "state").exists()


def test_stored_clip_is_kept_when_noise_changes(tmp_path):
    unpack_format_1(tmp_path)
    service = ["--install-service", "--unit-dir", str(tmp_path / "units"), "--state", str(tmp_path / "plain")]
    for options, expected in (
        (["--noise", "5"], Privacy(5, 0.002)),
        (["--noise", "5", "--clip", "0.01"], Privacy(5, 0.01)),
        (["--noise", "8"], Privacy(8, 0.01)),
    ):
        CliRunner().invoke(app, ["join", *options, *service], catch_exceptions=False)
        assert StateDirectory(tmp_path / "plain").settings.read_settings().privacy == expected
