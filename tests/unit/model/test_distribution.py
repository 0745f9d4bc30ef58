"""All outputs of a forecast describe one distribution, in the station and in the exported file."""

from datetime import UTC, datetime
from functools import cache
from types import SimpleNamespace

import numpy as np
import onnxruntime  # noqa: TID251 - loads the exported file directly
import pytest

from fedgame_edge import Station
from fedgame_edge.model.forecast import build_day_forecasts
from fedgame_edge.model.onnx_session import Model
from fedgame_edge.model.package import PEAK_LEVELS, Package
from fedgame_edge.model.postprocessing import Prediction
from fedgame_edge.model.preprocessing import LatestReadings, SignalMatrix
from fedgame_edge.model.site_parameters import SiteParameters
from fedgame_edge.schema.training import QUANTILE_LEVELS, ValidationState
from fedgame_edge.timeseries.calendar import Calendar
from fedgame_edge.timeseries.load_series import DAY_S, LoadSeries
from fedgame_edge.training import validation
from fedgame_edge.training.trainer import Learner, TrainingConfig
from fedgame_edge.training.validation import compute_validation_result
from fedgame_edge.util import serialization
from tests.support.live_fleet import simulate_recent_load
from tests.support.releases import load_converted_package

END_S = 19_900 * DAY_S
DAY_COUNT = 70
START_S = END_S - DAY_COUNT * DAY_S
LEVEL_INDICES = [PEAK_LEVELS.index(level) for level in QUANTILE_LEVELS]
SITE_KINDS = ("regular", "short", "idle", "exporting", "price-following")


@cache
def get_model(interval_min, has_mean=True):
    return Model(Package.load_shipped(interval_min * 60) if has_mean else load_converted_package())


def to_signals(price, start_s=START_S):
    values = np.full((4, len(price)), np.nan, np.float32)
    values[0] = price
    return SignalMatrix(values, start_s)


def simulate_history(kind, rng):
    """Return five-minute load and an hourly price."""
    price = rng.random((DAY_COUNT + 4) * 24)
    load_kw = simulate_recent_load(
        int(rng.integers(100)), DAY_COUNT, rng.choice(["workplace", "street", "rapid hub"])
    ).kw.copy()
    if kind == "short":
        load_kw[: -int(rng.integers(10, 4 * 288))] = np.nan
    elif kind == "idle":
        load_kw[-int(rng.integers(14, 55)) * 288 :] = 0
    elif kind == "exporting":
        load_kw -= np.maximum(0, -np.cos(np.arange(len(load_kw)) * 2 * np.pi / 288)) * 6 * load_kw.mean()
    elif kind == "price-following":
        load_kw *= np.repeat(price[: DAY_COUNT * 24] < 0.3, 12)
    return LoadSeries(START_S, 300, load_kw.astype(np.float32)), price


def assert_at_most(lower, upper, tolerance):
    assert np.all(np.asarray(lower) <= np.asarray(upper) + tolerance), np.max(np.asarray(lower) - upper)


def assert_mean_is_feasible(mean, quantiles, floor, maximum, tolerance):
    p10, p50, p90 = np.moveaxis(quantiles, -1, 0)
    assert_at_most(0.1 * floor + 0.4 * p10 + 0.4 * p50 + 0.1 * p90, mean, tolerance)
    assert_at_most(mean, 0.1 * p10 + 0.4 * p50 + 0.4 * p90 + 0.1 * np.maximum(maximum, p90), tolerance)


def assert_invariants(prediction, history_kw):
    """`prediction` has one origin, in UTC. `history_kw` is all the load before it."""
    quantiles_kw, mean_kw = prediction.quantiles_kw[0], prediction.mean_kw[0]
    interval_h = (prediction.time_s[0, 1] - prediction.time_s[0, 0]) / 3600
    floor_kw, maximum_kw = 1.5 * np.nanmin([0, *history_kw]), np.nanmax([0, *history_kw])
    tolerance = 1e-4 * (max(maximum_kw, quantiles_kw.max()) - floor_kw) + 1e-5
    assert_at_most(floor_kw, quantiles_kw, tolerance)
    assert_at_most(0, np.diff(quantiles_kw), tolerance)
    assert_mean_is_feasible(mean_kw, quantiles_kw, floor_kw, maximum_kw, tolerance)

    for index, day in enumerate(build_day_forecasts(prediction, 0, UTC, None)):
        in_day = prediction.time_s[0] // DAY_S == prediction.date[0, index]
        length_h = in_day.sum() * interval_h
        load_kw = prediction.day_quantiles_kwh[0, index] / length_h
        peak_kw = prediction.day_peak_kw[0, index]
        assert prediction.day_mean_kwh[0, index] / length_h == pytest.approx(mean_kw[in_day].mean(), abs=tolerance)
        assert_at_most(0, [*np.diff(load_kw), *np.diff(peak_kw)], tolerance)
        day_maximum_kw = max(maximum_kw, quantiles_kw[in_day].max())
        assert_mean_is_feasible(mean_kw[in_day].mean(), load_kw, floor_kw, day_maximum_kw, tolerance)
        assert_at_most(quantiles_kw[in_day], peak_kw[LEVEL_INDICES], tolerance)
        assert_at_most(load_kw, peak_kw[LEVEL_INDICES], tolerance)
        assert_at_most((peak_kw[LEVEL_INDICES] - floor_kw) / in_day.sum(), load_kw - floor_kw, tolerance)
        assert_at_most(quantiles_kw[in_day, 0].mean(), load_kw[1], tolerance)
        assert in_day.sum() > 5 or load_kw[1] <= quantiles_kw[in_day, 2].mean() + tolerance
        assert_at_most(peak_kw[LEVEL_INDICES[1]], day_maximum_kw, tolerance)
        assert_at_most(peak_kw, prediction.applied_limit_kw[0], tolerance)
        for level, power_kw in zip(PEAK_LEVELS, day.peak_quantiles_kw, strict=True):
            assert day.chance_above(power_kw) <= 1 - level + 1e-3 <= day.chance_above(power_kw - 1e-6) + 5e-3


def create_random_learner(kind, model, rng):
    history, price = simulate_history(kind, rng)
    limit_kw = float(np.nanmax(history.kw[-8 * 288 :])) or None if rng.random() < 0.3 else None
    learner = Learner(
        model, Calendar(), signals=to_signals(price), site_parameters=SiteParameters(limit_kw), validate_heads=False
    )
    spread = rng.choice([0, 0.03, 0.3, 3])
    learner.state.candidate = learner.state.head + rng.normal(0, spread, len(learner.state.head)).astype(np.float32)
    learner.state.shifts = rng.uniform(-0.3, 0.3, 3).astype(np.float32) * (spread > 0)
    learner.state.error_sums = np.tile(np.float32([30, 600, 200 * spread * (-1) ** len(kind), 1]), 24)
    return learner, history


@pytest.mark.parametrize("kind", SITE_KINDS)
@pytest.mark.parametrize(("interval_min", "has_mean"), [(5, True), (15, True), (60, True), (60, False)])
def test_invariants_hold_for_random_heads(kind, interval_min, has_mean):
    rng = np.random.default_rng([SITE_KINDS.index(kind), interval_min])
    for _ in range(4):
        learner, history = create_random_learner(kind, get_model(interval_min, has_mean), rng)
        for now_s in (END_S, END_S - 60, *rng.integers(END_S - DAY_S, END_S, 2)):
            power_kw = rng.choice([np.nan, 0, 2 * np.nanmax(history.kw)])
            fresh = LatestReadings(*np.array([[power_kw], [power_kw], [now_s % 300]], np.float32))
            prediction = learner.predict_load(history, np.array([now_s]), fresh)
            assert_invariants(prediction, [*history.slice_by_time(START_S, now_s // 300 * 300).kw, power_kw])


@pytest.mark.parametrize("kind", SITE_KINDS)
def test_invariants_hold_in_the_exported_file(kind):
    rng = np.random.default_rng(SITE_KINDS.index(kind) + 100)
    learner, history = create_random_learner(kind, get_model(30), rng)
    session = onnxruntime.InferenceSession(learner.export_onnx())
    inputs = {"load_kw": history.kw, "start_s": [START_S], "interval_min": [5]}
    inputs |= {"signals": learner.signals.values, "signals_start_s": [START_S]}
    for now_s in (END_S - 60, *rng.integers(END_S - DAY_S, END_S, 4)):
        arrays = {name: np.asarray(value) for name, value in (inputs | {"now_s": [now_s]}).items()}
        prediction = Prediction(*(output[None] for output in session.run(serialization.list_keys(Prediction), arrays)))
        assert_invariants(prediction, history.slice_by_time(START_S, now_s // 300 * 300).kw)


def test_exported_file_rejects_interval_that_is_not_a_multiple_of_five():
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    session = onnxruntime.InferenceSession(Learner(get_model(60), Calendar()).export_onnx(), options)
    for interval_min in (1, 7, 0, -5):
        inputs = {"load_kw": np.full(3000, 41, np.float32), "start_s": np.array([START_S])}
        with pytest.raises(Exception, match="interval_min_must_be_a_positive_multiple_of_5"):
            session.run(None, inputs | {"interval_min": np.array([interval_min])})


@pytest.mark.parametrize("idle_days", [16, 35, 50])
@pytest.mark.parametrize("kind", ["workplace", "street", "rapid hub"])
def test_idle_site_quantiles_are_consistent_with_the_mean(kind, idle_days):
    load_kw = simulate_recent_load(1, DAY_COUNT, kind).kw.copy()
    load_kw[-idle_days * 288 :] = 0
    prediction = Learner(get_model(15), Calendar()).predict_load(
        LoadSeries(START_S, 300, load_kw), END_S - np.arange(4)[::-1] * 3600
    )
    for row in range(4):
        tomorrow = build_day_forecasts(prediction, row, UTC, None)[1]
        assert tomorrow.kwh_p90 <= 10 * tomorrow.kwh_mean + 0.01
        assert tomorrow.chance_above(0) <= 0.1 and tomorrow.kwh_mean < 0.25 * 24 * load_kw[: -idle_days * 288].mean()


def simulate_night_charging(day_count, rng):
    """Return load and signals for a site that charges about 470 kWh in each night's four cheapest hours."""
    price = rng.random((day_count + 4) * 24)
    nights = price[18 : 18 + (day_count + 1) * 24].reshape(-1, 24)[:, :13]
    hours = 18 + 24 * np.arange(len(nights))[:, None] + nights.argsort(1)[:, :4]
    load_kw = np.zeros(len(price), np.float32)
    load_kw[hours] = 118 * rng.uniform(0.9, 1.1, (len(nights), 1))
    start_s = END_S - day_count * DAY_S
    return LoadSeries(start_s, 3600, load_kw[: day_count * 24]), to_signals(price, start_s)


def propose_inflated_mean(learner, history):
    """The head leaves the quantiles nearly as they are, and its signal weights add to the mean in every hour."""
    head = learner.model.package.weights.copy()
    signal_weights = head[-4 * learner.model.manifest.weights_per_signal :].reshape(-1, 4)
    signal_weights[:, 3] = 0.5
    signal_weights[:, 2] = -0.0003
    learner.state.validation.fleet_trust = 1.0
    learner.propose_head(head, history)


@pytest.mark.parametrize("history_days", [3, 4, 7])
def test_new_site_mean_is_limited_by_its_quantiles(history_days):
    history, signals = simulate_night_charging(30, np.random.default_rng(0))
    history = history.slice_by_time(END_S - history_days * DAY_S, END_S)
    learner = Learner(get_model(60), Calendar(), signals=signals)
    now_s = np.array([END_S])
    base_kwh = learner.predict_load(history, now_s).day_mean_kwh[0, 1]
    propose_inflated_mean(learner, history)
    assert learner.predict_load(history, now_s).day_mean_kwh[0, 1] < 1.25 * base_kwh < 1.25 * 600


@pytest.mark.parametrize(
    ("mean_error_kw", "is_trusted"),
    [
        (lambda hour: 0 * hour, True),
        (lambda hour: 15 * (-1) ** hour, False),  # degrades only the intervals' means
        (lambda hour: 5 + 0 * hour, False),  # small relative to an interval's noise, but large for the energy
        (lambda hour: np.where(hour == 12, 12, -12 / 23), False),  # degrades only the interval that sets the peak
    ],
)
def test_validation_covers_mean_energy_and_peak(mean_error_kw, is_trusted):
    hour = np.arange(40 * 24)
    profile_kw = np.where(hour % 24 == 12, 500, 50)
    actual_kw = np.random.default_rng(0).normal(profile_kw, 10)
    examples = SimpleNamespace(actual_kw=actual_kw, target_s=hour * 3600, is_known=hour >= 0)
    base_kw = profile_kw[:, None] + np.array([-30.0, 0, 30, 0])
    head_kw = profile_kw[:, None] + np.array([-13.0, 0, 13, 0])  # its quantiles are better than the base's
    head_kw[:, -1] += mean_error_kw(hour % 24)
    trust = compute_validation_result(
        ValidationState(held_out=validation.compute_daily_losses(examples, base_kw, head_kw), fleet_trust=1)
    ).trust
    assert trust > 0.95 if is_trusted else trust < 0.55


def test_signal_moves_the_peak_and_the_energy_in_both_directions():
    rng = np.random.default_rng(0)
    is_expensive = np.append(rng.random(90) < 0.5, [False, True, False, True, False])
    price = np.repeat(np.where(is_expensive, 200, 50), 24) + rng.normal(0, 3, 95 * 24)
    load_kw = np.repeat(np.where(is_expensive, 20, 100), 24) * rng.normal(1, 0.03, 95 * 24)
    load = LoadSeries(END_S - 90 * DAY_S, 3600, load_kw.astype(np.float32))
    history = load.slice_by_time(load.start_s, END_S)
    learner = Learner(
        get_model(60), Calendar(), signals=to_signals(price, load.start_s), plan=TrainingConfig(max_origins=600)
    )
    for round_number in range(8):
        learner.train_head(history, round_number)
    learner.propose_head(learner.get_local_head(), history)

    prediction = learner.predict_load(load, END_S + 14 * 3600 + np.arange(2) * DAY_S)
    expensive, cheap = (build_day_forecasts(prediction, row, UTC, None)[1] for row in range(2))
    assert expensive.peak_p50_kw < 45 and expensive.chance_above(60) < 0.15 and expensive.kwh_p90 < 24 * 60
    assert 85 < cheap.peak_p50_kw < 125 and cheap.chance_above(60) > 0.85 and cheap.kwh_p10 > 24 * 50


def test_signal_that_only_moves_load_within_the_day_changes_the_energy_and_the_peak_little(monkeypatch):
    rng = np.random.default_rng(1)
    price = rng.uniform(30, 130, (72, 1)) + rng.normal(0, 15, (72, 24))
    load_kw = 40 * (price.argsort(1).argsort(1) < 4) * rng.uniform(0.9, 1, price.shape)  # 152 kWh a day
    load = LoadSeries(START_S, 3600, load_kw.ravel().astype(np.float32))
    history = load.slice_by_time(START_S, END_S - 10 * DAY_S)
    learner = Learner(
        get_model(60),
        Calendar(),
        signals=to_signals(price.ravel()),
        plan=TrainingConfig(max_origins=400),
        validate_heads=False,
    )
    for round_number in range(6):
        learner.train_head(history, round_number)
    learner.propose_head(learner.get_local_head(), history)

    now_s = history.end_s + 14 * 3600 + np.arange(10) * DAY_S
    prediction = learner.predict_load(load, now_s)
    monkeypatch.setattr("fedgame_edge.model.postprocessing._HEAD_NOISE", 0)
    error, control_error = (
        np.abs(result.day_mean_kwh[:, 1] - 152).mean() for result in (prediction, learner.predict_load(load, now_s))
    )
    assert error < 0.8 * control_error
    assert prediction.day_peak_kw[:, 1, LEVEL_INDICES[1]] == pytest.approx(39, rel=0.1)


def test_small_change_to_the_intervals_of_a_sparse_site_changes_its_days_little():
    rng = np.random.default_rng(0)
    load_kw = np.zeros((DAY_COUNT, 24), np.float32)
    for day in np.flatnonzero(rng.random(DAY_COUNT) < 0.4):
        load_kw[day, rng.integers(24)] = 7
    load = LoadSeries(START_S, 3600, load_kw.ravel())
    learner = Learner(get_model(60), Calendar(), validate_heads=False)
    now_s = END_S - np.arange(8)[::-1] * DAY_S
    base = learner.predict_load(load, now_s)
    for _ in range(4):
        learner.state.candidate = learner.state.head + rng.normal(0, 0.03, len(learner.state.head)).astype(np.float32)
        peak_kw = learner.predict_load(load, now_s).day_peak_kw[:, 1, LEVEL_INDICES[2]]
        assert peak_kw == pytest.approx(base.day_peak_kw[:, 1, LEVEL_INDICES[2]], rel=0.1)


def test_site_that_always_exports_has_a_negative_peak():
    load = LoadSeries(END_S - 30 * DAY_S, 300, np.full(30 * 288, -10, np.float32))
    prediction = Learner(get_model(15), Calendar()).predict_load(load, np.array([END_S]))
    assert prediction.day_peak_kw[0, 1, LEVEL_INDICES] == pytest.approx(-10, abs=1)


def test_site_that_exceeds_its_declared_limit_gets_a_warning_and_its_real_load(tmp_path):
    hour = np.arange(30 * 288) // 12 % 24
    load = LoadSeries(END_S - 30 * DAY_S, 300, np.where((hour >= 8) & (hour < 12), 100, 5).astype(np.float32))
    at = datetime.fromtimestamp(END_S, UTC)
    with Station(tmp_path, timezone="UTC") as station:
        station.import_load(load)
        expected = station.forecast(at)
        station.set_site_limit(60)
        forecast = station.forecast(at)
        assert forecast.mean_kw == expected.mean_kw and forecast.days[1].chance_above(60) > 0.95
        assert [warning.code for warning in forecast.warnings] == ["site_limit_exceeded"]
        station.set_site_limit(100)
        assert station.forecast(at).warnings == []
