"""The backtest's `report.html` and its summary sentences."""

import json
import re

import numpy as np
import pytest
from typer.testing import CliRunner

from fedgame_cli.main import app
from fedgame_coordinator.simulation import summary
from tests.support.browser import assert_labels_are_readable

DAYS = 60
TEST_DAYS = 4
SCRIPT_NAME = "<script>window.hit=1</script>"


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    """Two sites that have always run, and one that drew nothing until a day before the test days."""
    output_directory = tmp_path_factory.mktemp("report")
    hours = np.arange(DAYS * 24)
    loads_kw = np.where(hours % 24 // 4 == 2, 40, 8) * np.random.default_rng(0).uniform(0.6, 1.4, (3, len(hours)))
    loads_kw[2, : -24 * (TEST_DAYS + 1)] = 0
    times = np.datetime64("2025-01-06T00") + hours.astype("timedelta64[h]")
    rows = [
        f"{time}:00Z,{name},{kw:.2f}"
        for name, load_kw in zip(("Depot", SCRIPT_NAME, "Opened late"), loads_kw, strict=True)
        for time, kw in zip(times, load_kw, strict=True)
    ]
    (output_directory / "fleet.csv").write_text("\n".join(["time,station,power_kw", *rows]))
    options = ["--test-days", TEST_DAYS, "--origin-time", "12:00", "--history-days", 10, "--method", "fedavg"]
    options += ["--contract-limit", 50]
    arguments = map(
        str, ["simulate", output_directory / "fleet.csv", "--out", output_directory, "--timezone", "UTC", *options]
    )
    printed = CliRunner().invoke(app, list(arguments), catch_exceptions=False).stdout
    return output_directory, printed


def test_summary_states_errors_in_kw_and_kwh(tab, results):
    output_directory, printed = results
    tab.goto((output_directory / "report.html").as_uri())
    text = tab.inner_text("#summary")
    mae_kw = float(re.search(r"off by ([\d.]+) kW on average", text)[1])
    assert mae_kw == pytest.approx(_compute_mae_kw(output_directory), abs=0.06)
    assert re.search(r"off by [\d.]+ kWh, out of 3\d\d kWh", text) and "simple profile" in text
    assert re.search("Joining a fleet (does not pay|pays) here", text) and "only 10 days" in text
    assert "Joining a fleet" in printed and not tab.locator("script, link, img").count()


def _compute_mae_kw(output_directory):
    """Compute the mean absolute error from the CSV files, independently of the report."""
    actual_kw = {}
    for line in (output_directory / "fleet.csv").read_text().splitlines()[1:]:
        time, name, kw = line.split(",")
        actual_kw[name, time[:13]] = float(kw)
    rows = [line.split(",") for line in (output_directory / "forecasts.csv").read_text().splitlines()[1:]]
    return np.mean([abs(float(row[4]) - actual_kw[row[0], row[2][:13]]) for row in rows])


def test_each_method_has_a_description_a_visible_gain_and_a_chart(tab, results):
    output_directory, _ = results
    report = json.loads((output_directory / "report.json").read_text())
    methods = [report["method"], *report["compared"]]
    tab.goto((output_directory / "report.html").as_uri())
    assert tab.locator("#methods tbody th b").all_inner_texts() == methods
    assert list(map(bool, tab.locator("#methods tbody th .quiet").all_inner_texts())) == [True] * len(methods)
    gains = [cell.bounding_box() for cell in tab.locator(".gain").all()]
    assert len(gains) == 4 * len(report["compared"])
    assert all(box["x"] + box["width"] <= tab.viewport_size["width"] for box in gains)
    assert [plot.locator(".expected").count() for plot in tab.locator("#leads .plot").all()] == [1] * len(methods)
    assert SCRIPT_NAME in tab.locator("h3").all_inner_texts()


def test_total_and_reliability_show_the_figures_of_the_json(tab, results):
    report = json.loads((results[0] / "report.json").read_text())
    tab.goto((results[0] / "report.html").as_uri())
    scores = [report["total"][label] for label in ("forecast", "average")]
    assert tab.locator('#total [data-label="Error"]').all_inner_texts() == [f"{each['error']:.1%}" for each in scores]
    assert tab.locator('#total [data-label="Bias"]').all_inner_texts() == [f"{each['bias']:+z.1%}" for each in scores]
    day_counts = tab.locator("#risk-contract_limit tbody td:nth-of-type(1)").all_inner_texts()
    assert len(day_counts) == 5 and sum(map(int, day_counts)) == 3 * (TEST_DAYS - 1)
    assert tab.locator("#risk-contract_limit .expected").get_attribute("d").startswith("M")
    assert_labels_are_readable(tab)


def test_site_that_opened_late_does_not_dominate_the_gain(results):
    report = json.loads((results[0] / "report.json").read_text())
    stations = report["stations"]
    assert stations["Opened late"]["test_absolute_kw"] == pytest.approx(stations["Depot"]["test_absolute_kw"], rel=0.15)
    # Half the error at two sites and the same at the third is a gain of 1/3, whatever the third's earlier load.
    reference = {name: {"scores": {"qs_kw": 2.0}} for name in stations}
    for name, error_kw in zip(sorted(stations, key="Opened late".__eq__), (1.0, 1.0, 2.0), strict=True):
        stations[name]["scores"]["qs_kw"] = error_kw
    assert summary.compute_gain(stations, reference) == pytest.approx(1 / 3)


@pytest.mark.parametrize(
    ("errors_kw", "expected_text"),
    [
        ({"game": 0.9, "base": 1.0, "local": 0.95}, "pays here: the error is 5.3% smaller than that of each site"),
        ({"game": 0.9, "base": 1.0, "local": 0.88}, "does not pay here: the error is 2.3% larger"),
        ({"game": 0.997, "base": 1.0}, "does not pay here: the error is only 0.3% smaller"),
        ({"game": 0.997, "base": 1.0}, "with no fleet, and a gain counts from 1%."),
        ({"game": 0.9903, "base": 1.0, "local": 1.0}, "pays here: the error is 1.0% smaller"),
        ({"game": 1.0, "base": 1.0}, "does not pay here: the error is the same as"),
        ({"game": 0.9, "base": 1.0}, "may pay here"),
        ({"local": 1.0, "game": 0.9}, "pays here: the error is 10.0% smaller"),
        ({"local": 1.0}, "--compare game"),
        ({"game": 1.0}, "--compare base,local"),
    ],
)
def test_fleet_is_compared_with_the_best_standalone_method(results, errors_kw, expected_text):
    report = json.loads((results[0] / "report.json").read_text())
    methods = {
        label: {"stations": {name: each | {"scores": {"qs_kw": kw}} for name, each in report["stations"].items()}}
        for label, kw in errors_kw.items()
    }
    main = next(iter(methods))
    report |= {
        "method": main,
        **methods.pop(main),
        "compared": methods | {summary.PROFILE: report["compared"][summary.PROFILE]},
    }
    assert expected_text in " ".join(summary.summarize_report(report))
