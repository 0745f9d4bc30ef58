"""Forecasts from a history: the intervals, the days, and the equivalence of the exported file."""

from dataclasses import replace
from datetime import UTC, datetime

import numpy as np
import onnxruntime  # noqa: TID251 - loads the exported file directly
import pytest

from fedgame_edge.model.distribution import compute_exceedance_probability
from fedgame_edge.model.forecast import build_day_forecasts
from fedgame_edge.model.onnx_session import Model
from fedgame_edge.model.package import INTERVALS_MIN, PEAK_LEVELS, Package
from fedgame_edge.model.postprocessing import Prediction
from fedgame_edge.model.preprocessing import LatestReadings, SignalMatrix
from fedgame_edge.model.site_parameters import SiteParameters
from fedgame_edge.schema.settings import CapacityChange
from fedgame_edge.schema.training import QUANTILE_LEVELS
from fedgame_edge.timeseries.calendar import Calendar, find_zone
from fedgame_edge.timeseries.load_series import DAY_S, WEEK_S, LoadSeries
from fedgame_edge.training.trainer import Learner
from fedgame_edge.util import serialization
from tests.support.live_fleet import simulate_recent_load

MODELS = {minutes: Model(Package.load_shipped(minutes * 60)) for minutes in INTERVALS_MIN}
LONDON = Calendar(find_zone("Europe/London"), (20_024,))
SPRING_S = int(datetime(2024, 3, 31, 1, tzinfo=UTC).timestamp())
AUTUMN_S = int(datetime(2024, 10, 27, 1, tzinfo=UTC).timestamp())
END_S = 19_900 * DAY_S
LEVEL_INDICES = [PEAK_LEVELS.index(level) for level in QUANTILE_LEVELS]


def simulate_load(seed, kind="rapid hub", days=70, end_s=END_S):
    return LoadSeries(end_s - days * DAY_S, 300, simulate_recent_load(seed, days, kind).kw.copy())


def create_regular_load(days=56, calendar=None, end_s=END_S):
    """Return 40 kW from 08:00 to 17:00, and otherwise 2 kW: 390 kWh a day."""
    time_s = np.arange(end_s - days * DAY_S, end_s, 300)
    hour = (time_s + (calendar or Calendar()).get_offsets_s(time_s)) % DAY_S // 3600
    return LoadSeries(int(time_s[0]), 300, np.where((hour >= 8) & (hour < 17), 40, 2).astype(np.float32))


def predict(load, now_s=END_S, interval_min=15, fresh=None, calendar=None, **options):
    learner = Learner(MODELS[interval_min], calendar or Calendar(), **options)
    readings = fresh and LatestReadings(*np.array(fresh, np.float32)[:, None])
    return Prediction(*(values[0] for values in learner.predict_load(load, np.array([now_s]), readings)))


@pytest.mark.parametrize("interval_min", INTERVALS_MIN)
def test_regular_site_gets_its_energy_and_peak_for_the_rest_of_today_and_tomorrow(interval_min):
    prediction = predict(create_regular_load(end_s=END_S + 12 * 3600), END_S + 12 * 3600, interval_min)
    assert prediction.date.tolist() == [19_900, 19_901] and prediction.day_covered.all()
    assert prediction.day_mean_kwh == pytest.approx([214, 390], rel=0.04)
    assert prediction.day_quantiles_kwh[:, 1] == pytest.approx([214, 390], rel=0.04)
    assert prediction.day_peak_kw[:, LEVEL_INDICES[1]] == pytest.approx(40, rel=0.03)


def test_mostly_idle_sites_have_unbiased_energy_and_calibrated_peak_p90():
    means_kwh, actual_kwh, is_covered = 0, 0, []
    noons_s = END_S - DAY_S * np.arange(30, 2, -1) + 12 * 3600
    for seed in range(12):
        load = simulate_load(seed, "street", 84)
        prediction = Learner(MODELS[60], Calendar()).predict_load(load, noons_s)
        next_days_kw = load.slice_by_time(END_S - 29 * DAY_S, END_S - DAY_S).kw.reshape(28, 24, 12).mean(2)
        means_kwh += prediction.day_mean_kwh[:, 1].sum() / load.kw.mean()
        actual_kwh += next_days_kw.sum() / load.kw.mean()
        is_covered.append(next_days_kw.max(1) <= prediction.day_peak_kw[:, 1, LEVEL_INDICES[2]] + 1e-3)
    assert means_kwh == pytest.approx(actual_kwh, rel=0.08) and 0.84 < np.mean(is_covered) < 0.96


@pytest.mark.parametrize(
    ("days_since_excess", "days_without_load", "is_applied"), [(1, 0, False), (6, 30, False), (8, 0, True)]
)
def test_limit_is_applied_only_if_the_last_week_of_load_respects_it(days_since_excess, days_without_load, is_applied):
    load = create_regular_load()
    load.kw[-days_since_excess * 288 :][:3] = 50
    now_s = END_S + days_without_load * DAY_S
    prediction = predict(load, now_s, site_parameters=SiteParameters(limit_kw=39))
    assert (prediction.applied_limit_kw[0] == 39) == is_applied == (prediction.day_peak_kw.max() <= 39)


def test_capacity_increase_does_not_invalidate_the_limit():
    facts = SiteParameters(limit_kw=50, capacity_changes=(CapacityChange(END_S, 2),))
    assert predict(create_regular_load(), site_parameters=facts).day_peak_kw.max() == 50


def test_current_interval_includes_its_measured_part():
    load = create_regular_load(end_s=END_S + 600)
    load.kw[-2:] = 50
    prediction = predict(load, END_S + 840, fresh=(50, 50, 240))
    assert prediction.quantiles_kw[0, 0] >= 50 * 14 / 15 - 1e-3 and prediction.mean_kw[0] < 52
    assert compute_exceedance_probability(prediction.day_peak_kw[0].tolist(), 46) > 0.99


@pytest.mark.parametrize("interval_min", [5, 15, 60])
def test_forecast_follows_the_latest_power(interval_min):
    load = simulate_load(1, "street")
    load.kw[-24:] = 0
    power_kw = np.median(load.kw[load.kw > 0])
    idle, busy = (predict(load, interval_min=interval_min, fresh=(values, np.nan, 0)) for values in (0, power_kw))
    assert idle.mean_kw[0] < 0.2 * power_kw and busy.mean_kw[0] > 0.6 * power_kw


@pytest.mark.parametrize("interval_min", [5, 15, 60])
@pytest.mark.parametrize(("hour", "power_kw", "regular_kw"), [(2, 50, 2), (12, 0, 40)])
def test_regular_site_follows_anomalous_power_temporarily(interval_min, hour, power_kw, regular_kw):
    now_s = END_S + hour * 3600
    prediction = predict(create_regular_load(end_s=now_s), now_s + 30, interval_min, (power_kw, power_kw, 30))
    for kw in (prediction.mean_kw, prediction.quantiles_kw[:, 1]):
        assert abs(kw[0] - power_kw) < 0.45 * abs(regular_kw - power_kw)
        assert kw[24 * 60 // interval_min] == pytest.approx(regular_kw, abs=2)


def test_anomalous_power_moves_todays_mean_energy_and_its_quantiles():
    now_s = END_S + 21 * 3600
    prediction = predict(create_regular_load(end_s=now_s), now_s + 30, 15, (50, 50, 30))
    _, median_kwh, high_kwh = prediction.day_quantiles_kwh[0]
    assert prediction.day_mean_kwh[0] > 30  # the daily pattern gives 6
    assert median_kwh == pytest.approx(prediction.day_mean_kwh[0], rel=0.1) and high_kwh > median_kwh


def test_power_at_the_end_of_a_regular_session_is_not_anomalous():
    now_s = END_S + 17 * 3600
    assert predict(create_regular_load(end_s=now_s), now_s, fresh=(40, np.nan, 0)).mean_kw[0] < 6


def test_forecast_is_negative_only_if_the_site_has_exported():
    load = simulate_load(2, "street")
    solar_kw = np.maximum(0, -np.cos(np.arange(len(load.kw)) * 2 * np.pi / 288)) * 10 * load.kw.mean()
    net = replace(load, kw=(load.kw - solar_kw).astype(np.float32))
    prediction = predict(net)
    assert prediction.quantiles_kw[48, 1] < 0 and prediction.day_mean_kwh[1] == pytest.approx(
        net.kw.mean() * 24, rel=0.3
    )
    assert all(values.min() >= 0 for values in predict(load))


def test_site_that_is_capped_in_practice_is_not_forecast_above_its_cap():
    load = simulate_load(3, "workplace")
    cap_kw = np.quantile(load.kw, 0.9)
    prediction = Learner(MODELS[15], Calendar()).predict_load(
        replace(load, kw=load.kw.clip(max=cap_kw)), END_S - 7200 * np.arange(24)[::-1]
    )
    assert 0.95 * cap_kw < prediction.quantiles_kw.max() <= prediction.day_peak_kw.max() <= cap_kw * 1.0001


def test_no_output_exceeds_a_declared_limit():
    learner = Learner(Model(Package.load_shipped(900)), Calendar(), site_parameters=SiteParameters(limit_kw=30))
    load = create_regular_load()
    load.kw[-7 * 288 :] = load.kw[-7 * 288 :].clip(max=31)
    prediction = learner.predict_load(load, np.array([END_S]))
    assert prediction.quantiles_kw.max() == np.nanmax(prediction.day_peak_kw) == 30 >= prediction.mean_kw.max()
    assert prediction.day_mean_kwh[0, 0] == pytest.approx(300, rel=0.05)


@pytest.mark.parametrize("days_since", [-1, 0, 3])
def test_capacity_change_applies_once_from_its_date(days_since):
    load, from_s = create_regular_load(), END_S - days_since * DAY_S
    load.kw[(from_s - load.start_s) // 300 :] *= 2
    prediction = predict(load, site_parameters=SiteParameters(capacity_changes=(CapacityChange(from_s, 2),)))
    today = 1 if days_since < 0 else 2
    assert prediction.day_mean_kwh == pytest.approx([390 * today, 780], rel=0.04)
    assert prediction.day_peak_kw[:, LEVEL_INDICES[1]] == pytest.approx([40 * today, 80], rel=0.03)


@pytest.mark.parametrize("gap_days", [7, 23, 200])
def test_load_from_before_a_long_gap_keeps_its_wall_clock_time(gap_days):
    now_s = AUTUMN_S - 3600 + 20 * DAY_S + gap_days * DAY_S
    load = create_regular_load(60, LONDON, now_s - gap_days * DAY_S)
    prediction = predict(load, now_s, 60, calendar=LONDON)
    hour = (prediction.time_s + LONDON.get_offsets_s(prediction.time_s)) % DAY_S // 3600
    assert ((prediction.quantiles_kw[:, 1] > 21) == ((hour >= 8) & (hour < 17))).all()


@pytest.mark.parametrize("seed", range(8))
def test_read_history_spans_long_gaps_and_excludes_future_load(seed):
    rng, load = np.random.default_rng(seed), simulate_load(seed, "district", 250)
    for start in rng.integers(len(load.kw), size=5):
        load.kw[start : start + rng.integers(40 * 288)] = np.nan
    learner = Learner(MODELS[60], LONDON)
    for now_s in rng.integers(load.start_s, END_S + 3 * WEEK_S, 4).tolist():
        history = learner.read_history(load.slice_by_time, load.find_last_known_s, now_s)
        assert history.end_s <= now_s
        np.testing.assert_array_equal(
            *(learner.predict_load(values, np.array([now_s])).mean_kw for values in (load, history))
        )


def test_head_learns_a_signal_and_without_it_forecasts_as_before():
    rng = np.random.default_rng(0)
    price = rng.random(122 * 24).astype(np.float32)
    load = LoadSeries(END_S - 120 * DAY_S, 3600, 30 - 20 * price[:-48])
    values = np.full((MODELS[60].manifest.signals, len(price)), np.nan, np.float32)
    unknown = predict(load, interval_min=60, signals=SignalMatrix(values.copy(), load.start_s))
    np.testing.assert_array_equal(unknown.mean_kw, predict(load, interval_min=60).mean_kw)

    values[1] = price
    learner = Learner(MODELS[60], Calendar(), signals=SignalMatrix(values, load.start_s))
    for round_number in range(6):
        learner.train_head(load, round_number)
    learner.propose_head(learner.state.head, load)
    assert np.corrcoef(learner.predict_load(load, np.array([END_S])).mean_kw[0], price[-48:])[0, 1] < -0.7


def test_exceedance_probability_decreases_and_matches_the_quantiles():
    peak_kw = [10, 20, 25, 30, 35, 40, 45, 55]
    assert [compute_exceedance_probability(peak_kw, kw) for kw in peak_kw] == pytest.approx(
        [1 - level for level in PEAK_LEVELS]
    )
    probabilities = [compute_exceedance_probability(peak_kw, kw) for kw in range(-20, 90)]
    assert (np.diff(probabilities) < 0).all() and probabilities[0] > 0.9999 and probabilities[-1] < 1e-4
    assert compute_exceedance_probability(peak_kw, 40, ceiling_kw=40) == compute_exceedance_probability([0] * 8, 0) == 0


@pytest.mark.parametrize("interval_min", [5, 15, 60])
def test_exported_file_matches_the_station_forecast(interval_min):
    rng = np.random.default_rng(0)
    facts = SiteParameters(limit_kw=300, capacity_changes=(CapacityChange(AUTUMN_S - 9 * DAY_S, 1.5),))
    signal_start_s = SPRING_S - 30 * DAY_S
    signals = SignalMatrix(rng.random((MODELS[interval_min].manifest.signals, 6000)).astype(np.float32), signal_start_s)
    learner = Learner(MODELS[interval_min], LONDON, site_parameters=facts, validate_heads=False)
    learner.state.candidate = learner.state.head + rng.normal(0, 0.03, len(learner.state.head)).astype(np.float32)
    learner.state.shifts = np.array([-0.05, 0.02, 0.1], np.float32)
    learner.state.error_sums = rng.uniform([20, 100, -100, 10], [30, 900, 100, 50], (24, 4)).astype(np.float32).ravel()
    exported = onnxruntime.InferenceSession(learner.export_onnx())
    expected_metadata = {"interval_min": str(interval_min), "timezone": "Europe/London", "holidays": "2024-10-28"}
    assert exported.get_modelmeta().custom_metadata_map == expected_metadata

    def assert_outputs_match(load, now_s=None, fresh=None):
        inputs = {"load_kw": load.kw, "start_s": [load.start_s], "interval_min": [load.interval_s // 60]}
        inputs |= {"now_s": [now_s]} if now_s else {}
        inputs |= serialization.to_primitive(fresh) if fresh else {}
        inputs |= {"signals": signals.values, "signals_start_s": [signal_start_s]} if learner.signals else {}
        outputs = exported.run(
            serialization.list_keys(Prediction), {name: np.asarray(value) for name, value in inputs.items()}
        )
        for actual, expected in zip(
            outputs, learner.predict_load(load, np.array([now_s or load.end_s]), fresh), strict=True
        ):
            np.testing.assert_allclose(actual, expected[0], rtol=1e-4 * (expected.dtype == np.float32), atol=1e-3)

    for end_s in (SPRING_S - 7200, SPRING_S + 9 * DAY_S, AUTUMN_S - 900, AUTUMN_S + 1500, AUTUMN_S + 20 * DAY_S):
        assert_outputs_match(simulate_load(4, end_s=end_s))
    load = simulate_load(5, days=120, end_s=AUTUMN_S + 5 * DAY_S)
    load.kw[-30 * 288 : -4 * 288] = np.nan
    assert_outputs_match(load)
    assert_outputs_match(load, load.end_s + 100 * DAY_S + 77)
    assert_outputs_match(load, load.end_s - 400, LatestReadings(*np.array([[80], [60], [200]], np.float32)))
    assert_outputs_match(LoadSeries(load.start_s, 900, load.kw.reshape(-1, 3).mean(1)))
    assert_outputs_match(replace(load, kw=load.kw[:0]))
    learner.signals = signals
    assert_outputs_match(load)


@pytest.mark.parametrize("share_of_median", [0.01, 0.9, 3, None])
def test_exported_file_gives_the_risk_of_the_contract_limit(share_of_median):
    load = simulate_load(4, end_s=AUTUMN_S - 20 * DAY_S)
    learner = Learner(MODELS[60], LONDON, validate_heads=False)
    days = build_day_forecasts(learner.predict_load(load, np.array([load.end_s])), 0, LONDON.zone, None)
    limit_kw = share_of_median and share_of_median * days[1].peak_p50_kw
    site_limit_kw = 1.01 * float(np.nanmax(load.kw))  # it clips the load, and not the risk
    learner.site_parameters = SiteParameters(site_limit_kw, contract_limit_kw=limit_kw)
    inputs = {"load_kw": load.kw, "start_s": np.array([load.start_s]), "interval_min": np.array([5])}
    outputs = ["contract_limit_chance", "contract_limit_headroom_kw"]
    actual = onnxruntime.InferenceSession(learner.export_onnx()).run(outputs, inputs)
    expected = [day.compute_risk(limit_kw)[1:] if limit_kw else (np.nan, np.nan) for day in days]
    assert days[1].peak_p50_kw > 1
    np.testing.assert_allclose(np.transpose(actual), expected, atol=0.003)
