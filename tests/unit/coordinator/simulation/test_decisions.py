"""`total.csv`, the reliability of the chances, and the report's statements about them."""

import csv
import json
from collections import defaultdict
from datetime import UTC, datetime, time, timedelta
from zoneinfo import ZoneInfo

import numpy as np
import pytest
from typer.testing import CliRunner

from fedgame_cli.main import app
from fedgame_coordinator.simulation.scenario import BacktestSetup, Scenario
from fedgame_coordinator.simulation.summary import summarize_report
from fedgame_coordinator.simulation.total_backtest import TotalBacktest
from fedgame_coordinator.totals.distribution import compute_total_forecast
from fedgame_coordinator.web.rendering import MAX_LABEL_CHARACTERS, abbreviate_names
from fedgame_edge import InputError
from fedgame_edge.model.package import Package
from fedgame_edge.timeseries.calendar import Calendar
from fedgame_edge.timeseries.load_series import LoadSeries

ZONE = ZoneInfo("Europe/Oslo")
START = datetime(2025, 1, 20, tzinfo=ZONE).astimezone(UTC)
TIMES = [(START + timedelta(hours=hour)).astimezone(ZONE) for hour in range(73 * 24 - 1)]  # clocks change on 30 March
INCLUDED = ("large", "small", "with gap")
CONTRACT_LIMITS_KW = {"large": 520, "small": 50, "with gap": 50}


def generate_loads_kw():
    rng = np.random.default_rng(0)
    profile_kw = np.array([40 if 8 <= each.hour < 12 else 8 for each in TIMES])
    factors = {"large": 10, "small": 1, "with gap": 1, "excluded": 100, "closed": 1}
    loads_kw = {
        name: (factor * profile_kw * rng.uniform(0.6, 1.4, len(TIMES))).round(2) for name, factor in factors.items()
    }
    loads_kw["with gap"][-30:-27] = np.nan
    loads_kw["closed"][-10 * 24 :] = np.nan
    return loads_kw


LOADS_KW = generate_loads_kw()
TOTAL_KW = {each.isoformat(): kw for each, kw in zip(TIMES, sum(LOADS_KW[name] for name in INCLUDED), strict=True)}


@pytest.fixture(scope="module")
def output_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("decisions")
    rows = [
        f"{each.isoformat()},{name},{kw}"
        for name in LOADS_KW
        for each, kw in zip(TIMES, LOADS_KW[name], strict=True)
        if kw >= 0
    ]
    (directory / "fleet.csv").write_text("\n".join(["time,station,power_kw", *rows]))
    arguments = ["simulate", directory / "fleet.csv", "--out", directory, "--timezone", ZONE, "--method", "base"]
    arguments += ["--test-days", 6, "--origin-time", "12:00", "--exclude", "excluded", "--workers", 1]
    arguments += ["--contract-limit", "large=520", "--contract-limit", 50]
    CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    return directory


@pytest.fixture
def report(output_directory):
    return json.loads((output_directory / "report.json").read_text())


def read_rows(path):
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


def is_next_day(row, column):
    return (datetime.fromisoformat(row[column]).date() - datetime.fromisoformat(row["origin"]).date()).days == 1


def test_total_csv_is_the_coordinators_total_of_the_sites_forecasts(output_directory):
    columns = ["mean", "quantile_P10", "quantile_P50", "quantile_P90"]
    rows = read_rows(output_directory / "total.csv")
    assert list(rows[0]) == ["origin", "time", *columns, "actual"]
    actual_kw = [float(row["actual"] or "nan") for row in rows]
    np.testing.assert_allclose(actual_kw, [TOTAL_KW[row["time"]] for row in rows], atol=2e-3)

    def select_short_day(rows):
        selected = (row for row in rows if row["origin"].startswith("2025-03-29") and is_next_day(row, "time"))
        return np.array([[float(row[column]) for column in columns] for row in selected])

    site_rows = read_rows(output_directory / "forecasts.csv")
    assert {row["station"] for row in site_rows} == {*INCLUDED, "closed"}
    sites_kw = select_short_day(row for row in site_rows if row["station"] in INCLUDED).reshape(3, 23, 4)
    expected = compute_total_forecast(sites_kw[..., 0], sites_kw[..., 1:], 3600)
    np.testing.assert_allclose(select_short_day(rows), np.column_stack(expected[:2]), atol=0.01)


def test_total_scores_match_the_csv_and_an_eight_week_average(output_directory, report):
    rows = [row for row in read_rows(output_directory / "total.csv") if is_next_day(row, "time") and row["actual"]]
    actual_kw, mean_kw, p10_kw, p90_kw = (
        np.array([float(row[column]) for row in rows]) for column in ("actual", "mean", "quantile_P10", "quantile_P90")
    )
    total = report["total"]
    assert (total["intervals"], total["unscored_intervals"], total["stations"]) == (len(rows), 3, 3)
    assert total["forecast"]["error"] == pytest.approx(np.abs(mean_kw - actual_kw).sum() / actual_kw.sum(), abs=1e-4)
    assert total["forecast"]["bias"] == pytest.approx(mean_kw.sum() / actual_kw.sum() - 1, abs=1e-4)
    assert total["forecast"]["icp"] == pytest.approx(np.mean((p10_kw <= actual_kw) & (actual_kw <= p90_kw)))

    def average_past_days(row):
        origin, target = (datetime.fromisoformat(row[column]).astimezone(ZONE) for column in ("origin", "time"))
        earlier = [each for days in range(1, 58) if (each := target - timedelta(days)) < origin][:56]
        similar = [each for each in earlier if (each.weekday() < 5) == (target.weekday() < 5)]
        return np.nanmean([TOTAL_KW.get(each.isoformat(), np.nan) for each in similar])

    average_kw = np.array(list(map(average_past_days, rows)))
    assert total["average"]["mae_kw"] == pytest.approx(np.abs(average_kw - actual_kw).mean(), rel=0.005)


def test_reliability_matches_risks_csv_and_the_measured_peaks(output_directory, report):
    by_bin = defaultdict(list)
    for row in read_rows(output_directory / "risks.csv"):
        if row["risk"] == "contract_limit" and row["station"] in INCLUDED and is_next_day(row, "date"):
            assert float(row["kw"]) == CONTRACT_LIMITS_KW[row["station"]]
            peak_kw = LOADS_KW[row["station"]][[str(each.date()) == row["date"] for each in TIMES]].max()
            if not np.isnan(peak_kw):
                chance = float(row["chance"])
                by_bin[min(int(chance * 5), 4)].append((chance, peak_kw > float(row["kw"])))
    results = report["reliability"]["contract_limit"]
    assert results["days"] == 3 * 5 - 1 and 0 < results["occurred"] < results["days"]
    for index, each in enumerate(results["bins"]):
        expected = np.mean(by_bin[index], 0).tolist() if by_bin[index] else [None, None]
        assert [each["days"], each["chance"], each["frequency"]] == pytest.approx([len(by_bin[index]), *expected])


@pytest.mark.parametrize(
    ("days", "expected_text"),
    [
        (20, "In each fifth of their range, the chances were within 25 percentage points of what happened."),
        (19, "In 1 fifth of their range, the chances were within 7 percentage points of what happened. The rest"),
    ],
)
def test_summary_says_how_much_of_the_range_of_chances_it_judges(report, days, expected_text):
    bins = report["reliability"]["contract_limit"]["bins"]
    for each in bins:
        each.update(days=days, chance=0.5, frequency=0.25)
    bins[-1].update(days=55, frequency=0.4375)
    assert expected_text in " ".join(summarize_report(report))


def test_summary_names_the_dominant_site_and_those_left_out(report):
    text = " ".join(report["summary"])
    errors_kw = [report["stations"][name]["scores"]["qs_kw"] for name in INCLUDED]
    assert f'"large" has {errors_kw[0] / sum(errors_kw):.0%} of the error. Without it' in text
    assert '`--exclude`: "excluded".' in text and 'with no readings in the test days: "closed".' in text
    assert '3 intervals of the total could not be scored. It is unknown during the gaps of "with gap".' in text
    report["stations"]["large"] = report["stations"]["small"]
    assert "sets these results" not in " ".join(summarize_report(report))


@pytest.mark.parametrize(
    ("mae_kw", "gain_std", "expected_text"),
    [
        (10.5, 0.01, "no better than an eight-week average: the error is 5.0% larger"),
        (9.96, 0.001, "no better than an eight-week average: the error is only 0.4% smaller"),
        (9.7, 0.02, "not clearly better than an eight-week average: the error is 3.0% smaller"),
        (9.0, 0.02, "The error is 10.0% smaller than that of an eight-week average."),
    ],
)
def test_summary_says_when_the_total_is_no_better_than_the_average(report, mae_kw, gain_std, expected_text):
    total = report["total"]
    total["forecast"]["mae_kw"], total["average"]["mae_kw"], total["gain_std"] = mae_kw, 10, gain_std
    assert expected_text in " ".join(summarize_report(report))


def create_setup(**settings):
    load = LoadSeries(int(START.timestamp()), 3600, LOADS_KW["small"][: 20 * 24].astype(np.float32))
    return BacktestSetup({"a": load}, Calendar(ZONE), Package.load_shipped(3600), Scenario(test_days=2, **settings))


@pytest.mark.parametrize(
    ("settings", "hours"), [({}, [12, 12]), ({"origin_stride": 5}, [10, 11]), ({"origin_time": time(14)}, [14, 14])]
)
def test_daily_origin_is_the_last_until_noon(settings, hours):
    setup = create_setup(**settings)
    assert [setup.get_local_time(origin).hour for origin in setup.select_daily_origins().tolist()] == hours


def test_mistyped_station_name_gets_the_closest_names():
    with pytest.raises(InputError, match=r"'a ' is not a station of this file\. The closest names are 'a'"):
        create_setup(excluded=("a ",)).check_station_names()


def test_total_is_not_scored_if_the_horizon_ends_before_tomorrow_does():
    total = TotalBacktest(create_setup(horizon=35), {"a": np.ones((1, 35, 4), np.float32)})
    assert total.compute_scores()["forecast"] is None and len(total.format_csv().splitlines()) == 1 + 35


@pytest.mark.parametrize(
    ("names", "expected_ends"),
    [
        (
            ["Queen Street Multi-storey Car Park, north", "Queen Street Multi-storey Car Park, south"],
            ["north", "south"],
        ),
        (["A" * 30, "A" * 30 + " 2", "Depot"], ["A", "A 2", "Depot"]),
        (["A" * 25 + middle + "x" * 20 + end for middle in "BC" for end in "12"], ["x1", "x2", "x1", "x2"]),
    ],
)
def test_graph_labels_are_short_and_distinct(names, expected_ends):
    labels = list(abbreviate_names(names).values())
    assert len(set(labels)) == len(names) and max(map(len, labels)) <= MAX_LABEL_CHARACTERS + len("1. ")
    assert all(map(str.endswith, labels, expected_ends))
