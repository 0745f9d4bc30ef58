"""`signal` and `coordinator signal`: their summaries, previews and exports, and the manual's recipes."""

import json
import shlex
import shutil
import time
from datetime import UTC, datetime
from zoneinfo import ZoneInfo

import pytest
from typer.testing import CliRunner

from fedgame_cli.main import app
from fedgame_coordinator.service.fleet_setup import create_fleet
from fedgame_edge import InputError
from fedgame_edge.model.package import Package
from tests.support.doc_examples import find_example

HOUR_S = 3600
START_S = int(time.time()) // 86_400 * 86_400
HOURS_S = [START_S + hour * HOUR_S for hour in range(48)]
QUARTER_HOURS_S = range(START_S, START_S + 48 * HOUR_S, 900)
VALUES = [(hour * 37) % 50 - 5.5 for hour in range(48)]


def format_time(time_s, zone=UTC):
    return datetime.fromtimestamp(time_s, zone).isoformat()


def format_export(times_s, values):
    return "time,value\n" + "".join(f"{format_time(at)},{value}\n" for at, value in zip(times_s, values, strict=True))


def get_quarter_hour_value(time_s):
    """Return one of four different values whose mean is that hour's in VALUES."""
    hour, quarter = divmod((time_s - START_S) // 900, 4)
    return VALUES[hour] + quarter - 1.5


def run_command(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


@pytest.fixture(scope="module")
def empty_fleet(tmp_path_factory):
    directory = tmp_path_factory.mktemp("fleet")
    arguments = {"host": None, "listen": None, "broker": None, "broker_port": None, "enrollment_port": 8884}
    create_fleet(directory, Package.load_shipped(900), **arguments).database.close()
    return directory


@pytest.fixture(autouse=True)
def state_directories(empty_fleet, tmp_path, monkeypatch):
    monkeypatch.setenv("FEDGAME_COORDINATOR_STATE", str(shutil.copytree(empty_fleet, tmp_path / "fleet")))
    monkeypatch.setenv("FEDGAME_STATE", str(tmp_path / "station"))
    monkeypatch.chdir(tmp_path)


@pytest.fixture(params=[("signal",), ("coordinator", "signal")], ids=["station", "coordinator"])
def run_signal(request):
    return lambda *arguments: run_command(*request.param, *arguments)


def test_series_is_previewed_stored_and_exported(run_signal, tmp_path):
    rows = [f"{format_time(at)},NO1,7\n{format_time(at)},NO2,{get_quarter_hour_value(at)}\n" for at in QUARTER_HOURS_S]
    del rows[9]  # the third hour is then incomplete
    (tmp_path / "zones.csv").write_text("time,zone,price\n" + "".join(rows))
    expected = format_export(HOURS_S[:2] + HOURS_S[3:], VALUES[:2] + VALUES[3:])
    with pytest.raises(InputError, match="--series NO2"):
        run_signal("price", "zones.csv")

    preview = run_signal("price", "zones.csv", "--series", "NO2", "--dry-run", "--export")
    assert preview.stdout == expected and "47.75 new" in preview.stderr
    assert json.loads(run_signal("--json").stdout) == [] and not (tmp_path / "station").exists()

    summary = run_signal("price", "zones.csv", "--series", "NO2").stderr
    assert "191 of 15 min" in summary and "skipped" in summary
    assert run_signal("price", "--export").stdout == expected
    run_signal("price", "zones.csv", "--series", "NO1", "--dry-run")
    assert run_signal("price", "--export").stdout == expected

    (tmp_path / "export.csv").write_text(expected)
    run_signal("copy", "export.csv")
    assert run_signal("copy", "--export").stdout == expected


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("--export", "needs a signal's name"),
        ("wind --export", "no signal 'wind'"),
        ("price --remove --dry-run", "--dry-run needs"),
        ("price --remove --export", "cannot be combined"),
        ("price prices.csv --export", "cannot be combined"),
        ("price --export --json", "cannot be combined"),
    ],
)
def test_conflicting_arguments_are_rejected(run_signal, arguments, cause):
    with pytest.raises(InputError, match=cause):
        run_signal(*arguments.split())


def test_withdrawn_past_values_can_be_republished(tmp_path):
    past_s = [time_s - 72 * HOUR_S for time_s in HOURS_S]
    (tmp_path / "wrong.csv").write_text(format_export(past_s, [1000 * value for value in VALUES]))
    (tmp_path / "right.csv").write_text(format_export(past_s, VALUES))
    for argument in ("wrong.csv", "--withdraw", "right.csv"):
        run_command("coordinator", "signal", "price", argument, "--group", "NO1")
    exported = run_command("coordinator", "signal", "price", "--export", "--group", "NO1").stdout
    assert exported == format_export(past_s, VALUES)


def format_entsoe_export():
    def format_cell(time_s):
        local = datetime.fromtimestamp(time_s, ZoneInfo("Europe/Berlin"))
        is_repeated = local.replace(fold=0).utcoffset() != local.replace(fold=1).utcoffset()
        return f"{local:%d/%m/%Y %H:%M:%S}" + (f" ({local:%Z})" if is_repeated else "")

    header = (
        '"MTU (CET/CEST)","Area","Sequence","Day-ahead Price (EUR/MWh)",'
        '"Intraday Period (CET/CEST)","Intraday Price (EUR/MWh)"\n'
    )
    return header + "".join(
        f'"{format_cell(at)} - {format_cell(at + 900)}","BZN|DE-LU","Sequence Sequence {sequence}",'
        f'"{get_quarter_hour_value(at) * sequence:.2f}","",""\n'
        for at in QUARTER_HOURS_S
        for sequence in (1, 2)
    )


def format_entsoe_client_output():
    times = [format_time(at, ZoneInfo("Europe/Berlin")).replace("T", " ") for at in QUARTER_HOURS_S]
    values = map(get_quarter_hour_value, QUARTER_HOURS_S)
    return "time,price\n" + "".join(f"{at},{value}\n" for at, value in zip(times, values, strict=True))


def format_energy_charts():
    metadata = {"license_info": "CC BY 4.0", "unit": "EUR / MWh", "deprecated": False}
    return json.dumps(metadata | {"unix_seconds": HOURS_S, "price": VALUES})


def format_open_meteo():
    return json.dumps(
        {
            "latitude": 52.52,
            "longitude": 13.42,
            "generationtime_ms": 0.04,
            "utc_offset_seconds": 0,
            "timezone": "GMT",
            "timezone_abbreviation": "GMT",
            "elevation": 38.0,
            "hourly_units": {"time": "unixtime", "shortwave_radiation": "W/m²"},
            "hourly": {"time": [*HOURS_S, HOURS_S[-1] + HOUR_S], "shortwave_radiation": [None, *VALUES]},
        }
    )


@pytest.mark.parametrize(
    ("file_name", "format_file"),
    [
        ("entsoe-export.csv", format_entsoe_export),
        ("entsoe-api.csv", format_entsoe_client_output),
        ("prices.json", format_energy_charts),
        ("sunshine.json", format_open_meteo),
    ],
)
def test_documented_recipe_stores_expected_hours(tmp_path, file_name, format_file):
    (tmp_path / file_name).write_text(format_file())
    _, *arguments = shlex.split(find_example("signals.md", file_name).splitlines()[-1])
    run_command(*arguments)
    assert run_command(*arguments[:3], "--export", "--group", "DE-LU").stdout == format_export(HOURS_S, VALUES)


def test_documented_program_sets_signal(capsys):
    exec(find_example("signals.md", "station.set_signal"), {})
    assert capsys.readouterr().out == "3:00:00\n"
