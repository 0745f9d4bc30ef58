"""Demand, flexibility and the saving from shifting, in `simulate`."""

import json
from datetime import UTC, datetime

import numpy as np
import pytest

from fedgame_coordinator.simulation.flexibility import compute_costs
from fedgame_edge.timeseries.load_series import DAY_S
from fedgame_edge.timeseries.sessions import ChargingNeeds
from fedgame_edge.timeseries.signal_series import Signal
from tests.support.load_manager import MONDAY_S, generate_sessions, simulate_load_manager
from tests.support.outputs import invoke_cli, parse_csv

DAY_COUNT = 18
END_S = MONDAY_S + DAY_COUNT * DAY_S


def format_time(time_s):
    return datetime.fromtimestamp(round(time_s), UTC).isoformat()


def run_simulate(directory, lines, *options):
    directory.mkdir()
    (directory / "input.csv").write_text("\n".join(lines))
    options += ("--method", "base", "--test-days", 3, "--origin-time", "12:00", "--interval", "1h", "--timezone", "UTC")
    return json.loads(invoke_cli("simulate", directory / "input.csv", "--out", directory, "--json", *options))


def format_sessions(sessions):
    rows = zip(*(map(format_time, times_s) for times_s in sessions[:3]), map(str, sessions.energy_kwh), strict=True)
    return ["connectionTime,disconnectTime,doneChargingTime,kWhDelivered", *map(",".join, rows)]


def test_cheapest_schedule_uses_the_cheapest_hours_of_the_stay():
    price = Signal("price", 0, 3600, np.float32([4, 3, 1, 2, 0]))
    # The first car charges for 1.5 hours, and leaves before the free hour. The second stays beyond the prices.
    needs = ChargingNeeds(*np.array([[1800, 4 * 3600, 15, 10], [0, 6 * 3600, 15, 10]], float).T)
    assert compute_costs(needs, price) == pytest.approx({"earliest": 5 * 4 + 10 * 3, "cheapest": 10 * 1 + 5 * 2})


def test_session_export_is_scored_and_no_forecast_sees_a_later_departure(tmp_path):
    sessions = generate_sessions(0, DAY_COUNT)
    prices = (
        f"{format_time(time_s)},{50 if time_s % DAY_S < 12 * 3600 else 25}" for time_s in range(MONDAY_S, END_S, 3600)
    )
    (tmp_path / "prices.csv").write_text("\n".join(["time,price", *prices]))
    options = ("--signal", f"price={tmp_path / 'prices.csv'}")
    report = run_simulate(tmp_path / "first", format_sessions(sessions), *options)
    (result,) = report["flexibility"].values()
    assert result["scores"]["expected_kwh"] == pytest.approx(result["scores"]["actual_kwh"], rel=0.35)
    assert 0.5 <= result["costs"]["cheapest"] / result["costs"]["earliest"] < 0.65
    assert "upper bound" in report["summary"][-1] and not report["demand"]

    last_noon_s = END_S - DAY_S // 2
    departure_s = np.maximum(sessions.charging_end_s, last_noon_s + 600)  # the last day's cars leave hours sooner
    changed = sessions._replace(unplugged_s=np.minimum(sessions.unplugged_s, departure_s))
    (changed_result,) = run_simulate(tmp_path / "changed", format_sessions(changed), *options)["flexibility"].values()
    first_rows, changed_rows = (
        parse_csv((tmp_path / name / "flexibility.csv").read_text()) for name in ("first", "changed")
    )
    assert first_rows == changed_rows and first_rows[-1]["origin"] == format_time(last_noon_s)
    assert changed_result["scores"]["actual_kwh"] < result["scores"]["actual_kwh"]


def test_risks_of_a_throttled_meter_describe_demand(tmp_path):
    load = simulate_load_manager(generate_sessions(0, DAY_COUNT, daily_count=38), MONDAY_S, END_S, 80).load
    rows = (f"{format_time(MONDAY_S + 300 * slot)},{kw}" for slot, kw in enumerate(load.kw.tolist()))
    report = run_simulate(tmp_path / "out", ["time,power_kw", *rows], "--above", 90)
    risks = [row for row in parse_csv((tmp_path / "out/risks.csv").read_text()) if row["risk"] == "power"]
    tomorrow = [row for row in risks if not row["origin"].startswith(row["date"])]
    assert len(tomorrow) == 2 and all(float(row["chance"]) > 0.5 > float(row["headroom_kw"]) for row in tomorrow)
    (scores,) = report["demand"].values()
    assert scores["scaled_mae"] < 0.5 and scores["icp"] > 0.8 and not report["flexibility"]
