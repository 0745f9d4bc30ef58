import csv
import gzip
import json
import subprocess
import sys
from datetime import UTC, datetime, timedelta

import numpy as np
import pytest
from typer.testing import CliRunner

from fedgame_cli.main import app
from fedgame_coordinator.aggregators import METHODS
from fedgame_coordinator.simulation.scenario import NOON
from fedgame_edge import InputError
from fedgame_edge.model.package import Package, get_shipped_paths
from fedgame_edge.util.errors import FedgameError
from tests.support import backtests, day_ahead_scores
from tests.support.live_fleet import run_cli, simulate_recent_load

DAY_COUNT = 15  # 4 test days, after enough history to upload trained weights
START = datetime(2024, 1, 31, tzinfo=UTC) - timedelta(days=DAY_COUNT)
HORIZON = Package.load_shipped(3600).manifest.horizon
MODEL_PATH = get_shipped_paths()[Package.load_shipped(3600).id]
FEW_ROUNDS = "--rounds", 3  # instead of 20; no tested property depends on the count
NAMES = ['=Dock St, "A"', "b", "c"]
LOADS_KW = np.stack(
    [simulate_recent_load(seed, DAY_COUNT, "district").kw.reshape(-1, 12).mean(1) for seed in range(3)], 1
)


def get_row_index(january_day, hour=0):
    return 24 * (january_day - START.day) + hour


def write_fleet(path, loads_kw=LOADS_KW):
    with path.open("w", newline="") as file:
        rows = ([f"{START + timedelta(hours=hour):%Y-%m-%d %H:%M}", *kw] for hour, kw in enumerate(loads_kw.tolist()))
        csv.writer(file).writerows([["time", *NAMES], *rows])
    return path


def invoke_command(*arguments):
    """Run in this process, which has already imported torch."""
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).stdout


def invoke_with_few_rounds(*arguments):
    return invoke_command(*arguments, *FEW_ROUNDS)


def run_with_two_threads(*arguments):
    run_cli(*arguments, *FEW_ROUNDS, env={"OMP_NUM_THREADS": "2"})


def read_rows(path):
    with path.open(newline="") as file:
        return list(csv.reader(file))


def run_simulate(output_directory, *options, loads_kw=LOADS_KW, run=invoke_with_few_rounds):
    output_directory.mkdir()
    fleet = write_fleet(output_directory / "fleet.csv", loads_kw)
    run("simulate", fleet, "--out", output_directory, "--test-days", 4, "--compare", "none", *options)
    return read_rows(output_directory / "forecasts.csv"), json.loads((output_directory / "report.json").read_text())


@pytest.fixture(scope="module")
def game(tmp_path_factory):
    return run_simulate(tmp_path_factory.mktemp("game") / "out")


def test_every_origin_of_the_test_days_is_written(game):
    (header, *rows), report = game
    assert header == ["station", "origin", "time", "quantile_P10", "quantile_P50", "quantile_P90", "mean"]
    assert report["horizon"] == HORIZON and len(rows) == 3 * sum(min(HORIZON, remaining) for remaining in range(1, 97))
    assert rows[0][:3] == ["'" + NAMES[0], *["2024-01-27T00:00:00+00:00"] * 2]
    assert all(station["bytes_up"] and len(station["peers"]) == 2 for station in report["stations"].values())


def test_settings_apply_and_attention_and_losses_are_written(tmp_path):
    def run_with_settings(name, *options):
        report = run_simulate(tmp_path / name, "--origin-time", "12:00", "--workers", 1, *options)[1]
        return report, read_rows(tmp_path / name / "attention.csv"), read_rows(tmp_path / name / "losses.csv")[1:]

    report, (header, *rows), losses = run_with_settings("game", "--eta", 0.5, "--set", "meta_steps=2")
    assert report["settings"]["method"].items() >= {"eta": 0.5, "meta_steps": 2, "top_k": 4}.items()
    assert "mu" not in report["settings"]["method"]  # the shipped base has no proximal term
    assert header == ["station", "'" + NAMES[0], "b", "c"] and [row[0] for row in rows] == header[1:]
    attention = np.array([row[1:] for row in rows], float)
    assert np.allclose(attention.sum(1), 1) and not attention.diagonal().any()
    assert attention[1, 2] == pytest.approx(report["stations"]["b"]["peers"]["c"], abs=1e-4)
    assert [row[:2] for row in losses] == [[number, name] for number in "123" for name in header[1:]]
    assert (np.array([row[2:] for row in losses], float) > 0).all()

    _, attention_rows, slow_losses = run_with_settings("slow", "--method", "local", "--learning-rate", 1e-7)
    assert attention_rows == [header] and {row[4] for row in slow_losses} == {""}
    assert all(float(row[3]) == pytest.approx(1, abs=1e-3) for row in slow_losses)
    assert float(losses[0][2]) < float(slow_losses[0][2])  # on the same batches


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (("--learning-rate", "nan"), "--learning-rate must be above 0"),
        (("--set", "top_k"), "--set takes NAME=NUMBER"),
        (("--mu", 1, "--set", "mu=2"), "mu is given twice"),
        (("--method", "local", "--eta", 1), "local has no setting 'eta'"),
        (("--compare", "absent_module:aggregate"), "No module named 'absent_module'"),
        (("--method", "operator:neg", "--workers", 1), "operator:neg raised TypeError"),
    ],
)
def test_invalid_research_option_is_rejected(tmp_path, options, message):
    with pytest.raises(FedgameError, match=message):
        run_simulate(tmp_path / "out", *options)
    assert not (tmp_path / "out/forecasts.csv").exists()


def print_and_average(deltas, state, generator):
    print("debug output")
    return METHODS["fedavg"].aggregator(deltas, state, generator)._replace(loss=1.5)


def test_warnings_and_aggregator_output_go_to_standard_error(tmp_path):
    options = f"--method {__name__}:print_and_average --gamma 1 --history-days 3 --newcomer b --compare none --json"
    options += " --rounds 1 --local-steps 1 --test-days 1 --origin-time 12:00"
    arguments = ["simulate", str(write_fleet(tmp_path / "fleet.csv")), "--out", str(tmp_path), *options.split()]
    result = CliRunner().invoke(app, arguments, catch_exceptions=False)
    assert json.loads(result.stdout)["newcomers"] == ["b"]
    for expected in ("debug output", "warning: gamma affects only", "1 of 3 stations upload no trained weights"):
        assert expected in result.stderr
    assert read_rows(tmp_path / "losses.csv")[1][-1] == "1.5"


def test_shorter_horizon_gives_only_complete_forecasts(tmp_path):
    assert len(run_simulate(tmp_path / "out", "--method", "base", "--horizon", 12)[0]) == 1 + 3 * (96 - 11) * 12


def test_days_and_risks_follow_the_declarations(tmp_path):
    options = ("--method", "base", "--origin-time", "12:00")
    plain = run_simulate(tmp_path / "plain", *options)[0]
    limit_kw = round(float(LOADS_KW[-12 * 24 :, 0].max()) / 1.04, 1)
    declared = (
        "--site-limit",
        f"{NAMES[0]}={limit_kw}",
        "--site-limit",
        "c=1",
        "--capacity-change",
        "b=2024-01-27=3",
        "--above",
        1e6,
    )
    rows = run_simulate(tmp_path / "out", *options, *declared)[0]
    assert [row for row in rows if row[0] == "c"] == [row for row in plain if row[0] == "c"]  # its load exceeds 1 kW
    first_means_kw = [sum([float(row[6]) for row in each if row[0] == "b"][:12]) for each in (plain, rows)]
    assert first_means_kw[1] > 1.5 * first_means_kw[0]

    header, *days = read_rows(tmp_path / "out/days.csv")
    assert ",".join(header) == "station,origin,date,kwh_mean,kwh_P10,kwh_P50,kwh_P90,peak_P10,peak_P50,peak_P90"
    assert {day[1][11:16] for day in days} == {"12:00"} and max(day[2] for day in days) == "2024-01-30"
    for station, origin, date, kwh_mean, *_ in days:
        means_kw = [float(row[6]) for row in rows if row[:2] == [station, origin] and row[2].startswith(date)]
        assert float(kwh_mean) == pytest.approx(sum(means_kw), abs=0.02)
    first_day = [row for row in read_rows(tmp_path / "out/risks.csv") if row[:3] == days[0][:3]]
    risks = {row[3]: list(map(float, row[4:])) for row in first_day}
    assert max(float(day[-1]) for day in days if "Dock" in day[0]) <= limit_kw
    assert risks["site_limit"][0] == limit_kw and risks["power"][:2] == [1e6, 0]
    assert risks["month_peak"][0] == pytest.approx(LOADS_KW[: get_row_index(27, 12), 0].max(), abs=0.001)


def test_same_seed_gives_the_same_output_in_another_process_with_more_threads(game, tmp_path):
    assert run_simulate(tmp_path / "again", run=run_with_two_threads) == game
    assert run_simulate(tmp_path / "other", "--seed", 1)[1]["stations"] != game[1]["stations"]


def test_changing_the_future_changes_no_earlier_forecast(game, tmp_path):
    changed_kw, change = LOADS_KW.copy(), get_row_index(29, 7)
    changed_kw[change:] *= 5
    rows, last_origin = (
        run_simulate(tmp_path / "changed", loads_kw=changed_kw)[0],
        (START + timedelta(hours=change)).isoformat(),
    )
    same = [row == before for row, before in zip(rows[1:], game[0][1:], strict=True)]
    early = [row[1] <= last_origin for row in rows[1:]]
    assert np.array(same)[early].all() and np.mean(np.array(same)[np.logical_not(early)]) < 0.1


@pytest.mark.parametrize("method", ["base", "local", "fedavg"])
def test_other_methods_run(tmp_path, method):
    report = run_simulate(tmp_path / method, "--method", method)[1]
    station = report["stations"]["b"]
    assert 0.6 < report["scores"]["icp"] < 0.95
    assert (bool(station["rounds"]), bool(station["bytes_up"])) == (method != "base", method == "fedavg")


def test_newcomer_uses_only_its_history_days(tmp_path):
    hidden_kw = LOADS_KW.copy()
    hidden_kw[: get_row_index(24), 1] *= 50
    options = ("--newcomer", "b", "--history-days", 2, "--until", "2024-01-30")
    assert run_simulate(tmp_path / "a", *options)[0] == run_simulate(tmp_path / "b", *options, loads_kw=hidden_kw)[0]


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        (["--test-days", 40], "lower --test-days"),
        (["--horizon", 49], "exceeds the model's"),
        (["--origin-time", "12:30"], "no interval"),
        (["--origin-time", "noon"], "time of day"),
        (["--site-limit", "60"], "STATION=KW"),
        (["--site-limit", "x=60"], "not a station"),
        (["--contract-limit", "x=60"], "not a station"),
        (["--contract-limit", "0"], "contract limit must be above 0"),
        (["--exclude", "x"], "not a station"),
        ([option for name in NAMES for option in ("--exclude", name)], "leaves no station"),
        (["--model", MODEL_PATH, "--interval", "15min"], "forecasts at 60min"),
        (["--model", MODEL_PATH, "--recipe", "paper"], "either --model or --recipe"),
        (["--method", "x"], "unknown method"),
        (["--compare", "missing_module:aggregate"], "cannot load the method"),
    ],
)
def test_invalid_backtest_names_the_cause_and_writes_nothing(tmp_path, options, reason):
    fleet = write_fleet(tmp_path / "fleet.csv")
    with pytest.raises(InputError, match=reason):
        invoke_command("simulate", fleet, "--out", tmp_path / "out", "--test-days", 4, *options)
    assert not (tmp_path / "out").exists()


def test_real_fleet_beats_the_daily_profile_by_an_independent_scorer(real_data, tmp_path):
    fleet = real_data / "fleets/jpl-60min.csv.gz"
    options = "--horizon", 12, "--origin-stride", 13, "--compare", "none", "--json"
    report = json.loads(invoke_with_few_rounds("simulate", fleet, "--out", tmp_path, *options))
    scorer = [sys.executable, real_data.parent / "tools/score_forecasts.py", fleet, tmp_path / "forecasts.csv"]
    scaled_qs = json.loads(subprocess.check_output(scorer))["scaled_qs"]
    assert report["compared"]["same time last week"]["scores"]["scaled_qs"] == pytest.approx(0.3483, abs=5e-4)
    assert scaled_qs < report["compared"]["daily profile"]["scores"]["scaled_qs"]
    assert report["scores"]["scaled_qs"] == pytest.approx(scaled_qs, rel=1e-3)


def test_day_ahead_benchmark_agrees_with_an_independent_scorer(real_data, tmp_path):
    with gzip.open(real_data / "fleets/jpl-60min.csv.gz", "rt", newline="") as file:
        header, *rows = (row[:3] for row in csv.reader(file))
    fleet = tmp_path / "two-stations.csv"
    with fleet.open("w", newline="") as file:
        csv.writer(file).writerows([header, *rows])
    invoke_command("simulate", fleet, "--out", tmp_path, "--method", "base", "--origin-time", "12:00")
    scorer = [sys.executable, real_data.parent / "tools/score_day_ahead.py", fleet, tmp_path]
    loads = {name: backtests.read_fleet_loads("jpl-60min")[name] for name in header[1:]}
    scores = day_ahead_scores.score_day_ahead(
        backtests.create_backtest(loads, method="base", horizon=None, origin_time=NOON)
    )._asdict()
    del scores["profile_qs"], scores["chance_bins"]
    scores = {name: value for name, value in scores.items() if not name.startswith("total_")}
    scores = {name.replace("_loss_ratio", "_over_usual"): value for name, value in scores.items()}  # the scorer's keys
    assert scores == pytest.approx(json.loads(subprocess.check_output(scorer)), abs=1e-3)
