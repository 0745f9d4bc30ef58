"""The site simulator, the sampling of pretraining batches, and pretraining on measured load."""

from datetime import UTC, datetime, timedelta
from types import SimpleNamespace
from zoneinfo import ZoneInfo

import numpy as np
import pytest
import torch

from fedgame_coordinator.pretraining import batch_loader, dataset, signal_pretraining, site_simulator
from fedgame_coordinator.pretraining.batch_loader import BatchStream
from fedgame_coordinator.pretraining.dataset import SitePool, split_into_segments
from fedgame_coordinator.pretraining.site_simulator import SITE_KINDS, simulate_premises, simulate_site
from fedgame_coordinator.pretraining.trainer import pretrain_network, train_base
from fedgame_edge.ingest.meter_file import read_meter_file
from fedgame_edge.ingest.tabular.read_options import ReadOptions
from fedgame_edge.util.errors import InputError
from tests.support.emulated_device import CPU, DEVICE, EmulatedDevice


@pytest.fixture
def small_batches(monkeypatch):
    """Reduce each batch's origin count, to which the time of a training step is proportional."""
    shapes = {minutes: (12, lead_count) for minutes, (_, lead_count) in dataset.BATCH_SHAPES.items()}
    monkeypatch.setattr(dataset, "BATCH_SHAPES", shapes)
    monkeypatch.setattr(signal_pretraining, "ORIGINS_PER_SITE", 16)


def pretrain_weights(seed, measured=(), device=CPU):
    return pretrain_network(BatchStream(4, seed, measured), device, lambda _: None).target.weight


def create_measured_segments(directory, days, step_h=1):
    """Return segments of 9 kW on Mondays from 8 to 9 in Oslo, and otherwise 1 kW. They include a clock change."""
    start, zone = datetime(2024, 2, 1, tzinfo=UTC), ZoneInfo("Europe/Oslo")
    times = [(start + timedelta(hours=hour)).astimezone(zone) for hour in range(0, days * 24, step_h)]
    rows = (f"{time.isoformat()},{9 if (time.weekday(), time.hour) == (0, 8) else 1}\n" for time in times)
    (directory / "own.csv").write_text("time,kw\n" + "".join(rows))
    return split_into_segments(read_meter_file(directory / "own.csv", ReadOptions(zone.key)))


def test_pretraining_is_seeded_and_equal_on_a_second_device(small_batches):
    with EmulatedDevice():
        weights = pretrain_weights(1, device=DEVICE)
    assert torch.equal(weights, pretrain_weights(1)) and not torch.equal(weights, pretrain_weights(2))


def test_later_pretraining_steps_transfer_only_their_batch(small_batches):
    """A batch has 11 tensors. Any other transfer would make the host wait for the device."""
    counts = []
    with EmulatedDevice() as device:
        train_base(BatchStream(3, 0), DEVICE, lambda _: counts.append(device.transfer_count))
    assert np.diff(counts).tolist() == [11, 11]


def test_workers_take_the_steps_in_turn_and_simulate_different_sites(monkeypatch):
    stream = BatchStream(2, 0, batch_scale=2)

    def list_worker_batches(worker_index):
        monkeypatch.setattr(batch_loader, "get_worker_info", lambda: SimpleNamespace(id=worker_index, num_workers=2))
        return list(stream)

    expected = next(iter(stream))
    (first,), (second,) = list_worker_batches(0), list_worker_batches(1)
    assert (first.actual_kw.shape, second.actual_kw.shape) == ((256, 14), (192, 16))
    assert torch.equal(first.error_scale_kw, expected.error_scale_kw)
    assert not torch.isin(second.error_scale_kw, first.error_scale_kw).any()


def test_measured_load_is_aligned_to_the_wall_clock_and_each_hour_is_a_target_once(tmp_path):
    segments = create_measured_segments(tmp_path, 140)
    targets_kw = np.concatenate([segment.load_kw.reshape(16, -1)[8:] for segment in segments])  # [weeks, slots]
    assert set(np.nonzero(targets_kw > 5)[1] // 12) == {8}
    assert np.isfinite(targets_kw).sum() == 140 * 288


def test_measured_load_is_trained_on_only_at_its_interval_or_coarser(tmp_path, small_batches):
    segments = create_measured_segments(tmp_path, 30)
    pool = SitePool(np.random.default_rng(0), 8, segments)
    assert np.nanmax(pool.loads_kw[60][0]) == pytest.approx(9) and np.isnan(pool.loads_kw[15][0]).all()
    assert np.isfinite(pool.loads_kw[15][1:]).all()
    weights, squared = (
        pretrain_weights(1, segments),
        [segment._replace(load_kw=segment.load_kw**2) for segment in segments],
    )
    assert weights.isfinite().all() and not torch.equal(weights, pretrain_weights(1, squared))


@pytest.mark.parametrize(("days", "step_h", "reason"), [(5, 1, "a few weeks"), (50, 24, "got 1440")])
def test_short_or_daily_measured_load_is_rejected(tmp_path, days, step_h, reason):
    with pytest.raises(InputError, match=reason):
        create_measured_segments(tmp_path, days, step_h)


@pytest.mark.parametrize("kind", SITE_KINDS)
def test_simulated_load_is_non_negative_and_not_idle(kind):
    loads_kw = np.stack(
        [simulate_site(np.random.default_rng(seed), SITE_KINDS[kind], 28).load_kw for seed in range(20)]
    )
    assert loads_kw.shape == (20, 28 * 288) and (loads_kw >= 0).all() and np.median(loads_kw.mean(1)) > 0.05


def test_simulated_workplaces_charge_by_day_and_homes_by_night():
    def compute_noon_to_midnight_ratio(kind):
        days = [
            simulate_site(np.random.default_rng(seed), SITE_KINDS[kind], 28).load_kw.reshape(28, 24, 12)
            for seed in range(30)
        ]
        return np.median([(day[:, 11].mean() + 0.01) / (day[:, 23].mean() + 0.01) for day in days])

    assert compute_noon_to_midnight_ratio("workplace") > 2 and compute_noon_to_midnight_ratio("homes") < 0.5


def test_load_management_delays_charging_and_loses_none():
    served_kw = site_simulator.defer_charging(np.array([0, 30, 30, 0, 0, 0, 5, 0.0]), np.full(8, 20.0))
    assert served_kw.tolist() == [0, 20, 20, 20, 0, 0, 5, 0]


def test_battery_shifts_solar_energy_and_creates_none():
    rng = np.random.default_rng(0)
    solar_kw = site_simulator.simulate_solar_kw(rng, 14, 10)
    assert solar_kw.mean() == pytest.approx(10) and not solar_kw.reshape(14, 24, 12)[:, 0].any()
    battery_kw = site_simulator.simulate_battery_kw(rng, 8 - solar_kw)
    assert battery_kw.cumsum().min() > -1e-6 and (battery_kw[solar_kw < 8] <= 0).all()
    assert np.abs(8 - solar_kw + battery_kw).sum() < 0.95 * np.abs(8 - solar_kw).sum()


def test_some_premises_export_and_some_never_fall_to_zero():
    lowest_kw = [
        simulate_premises(np.random.default_rng(seed), SITE_KINDS["street"], 14).load_kw.min() for seed in range(20)
    ]
    assert min(lowest_kw) < 0 < max(lowest_kw)


@pytest.mark.parametrize("minutes", [60, 15])
def test_batch_inputs_contain_no_future_load(minutes):
    pool = SitePool(np.random.default_rng(0), 2, ())
    for step, loads_kw in pool.loads_kw.items():  # each value is the minute at which its interval ends
        loads_kw[:] = step * np.arange(1, loads_kw.shape[1] + 1)
    pool.power_kw[:] = pool.loads_kw[5]
    inputs = pool.sample_batch(minutes).inputs
    origin_min = (inputs.origin_s - 4 * 86_400) / 60
    now_min = origin_min + inputs.elapsed * minutes
    assert (inputs.load_kw.nan_to_num().amax(1) <= origin_min).all() and (inputs.elapsed > 0).any()
    assert (inputs.recent_kw.nan_to_num().amax(1) <= now_min).all() and (inputs.latest_kw.nan_to_num() <= now_min).all()
