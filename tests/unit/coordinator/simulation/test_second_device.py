from dataclasses import replace

import numpy as np

from fedgame_coordinator.rounds import aggregation, core
from fedgame_coordinator.simulation.backtest import Backtest
from fedgame_coordinator.simulation.scenario import Scenario
from fedgame_edge.model.package import Package
from fedgame_edge.timeseries.calendar import Calendar
from tests.support.emulated_device import CPU, DEVICE, EmulatedDevice
from tests.support.live_fleet import simulate_recent_load

MAX_TRANSFERS_PER_ROUND = 32


def run_backtest(device):
    loads = {str(seed): simulate_recent_load(seed, 15, "rapid hub") for seed in range(3)}
    loads = {name: replace(load, interval_s=3600, kw=load.kw.reshape(-1, 12).mean(1)) for name, load in loads.items()}
    scenario = Scenario("game", test_days=1, origin_stride=24)
    scenario = replace(scenario, policy=replace(scenario.policy, quick_rounds=2))
    backtest = Backtest(loads, Calendar(), Package.load_shipped(3600), scenario, device)
    backtest.train_stations()
    return np.concatenate([each.quantiles_kw for name in loads for _, each in backtest.iter_forecasts(name)])


def test_backtest_on_a_second_device_equals_the_backtest_on_the_cpu(monkeypatch):
    """The first round also transfers the frozen layers and inputs of the head features."""
    expected_kw, counts = run_backtest(CPU), []

    def close_round_and_count(*arguments, **options):
        updates = aggregation.close_round(*arguments, **options)
        counts.append(device.transfer_count)
        return updates

    monkeypatch.setattr(core, "close_round", close_round_and_count)
    with EmulatedDevice() as device:
        np.testing.assert_array_equal(run_backtest(DEVICE), expected_kw)
    assert 0 < np.diff(counts).min() <= np.diff(counts).max() <= MAX_TRANSFERS_PER_ROUND
