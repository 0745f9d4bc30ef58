"""Demand and flexibility at sites that manage their load: the parts `demand`, `control` and `flexibility`.

Real sessions are replayed through a simulated load manager, which holds each site to its median daily peak. The base
model forecasts, with no training. With the evidence `ocpp`, the station's whole record comes from OCPP frames.
With `export`, a station that has sessions exports its file before the test days, and the file reads the meter.
"""

import functools
import tempfile
from collections import defaultdict
from contextlib import ExitStack, closing
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.support.job_cache import submit_job
from benchmarks.support.ocpp_replay import OcppRecord, list_frames
from benchmarks.support.session_exports import read_sites
from fedgame_coordinator.simulation.baselines import predict_daily_profile
from fedgame_edge.model.distribution import compute_exceedance_probability
from fedgame_edge.model.flexibility import predict_demand, predict_flexibility
from fedgame_edge.model.onnx_session import Model, OnnxSession
from fedgame_edge.model.package import PEAK_LEVELS
from fedgame_edge.model.predictor import Predictor
from fedgame_edge.model.throttling import fit_throttling
from fedgame_edge.schema.training import QUANTILE_LEVELS
from fedgame_edge.timeseries.calendar import Calendar
from fedgame_edge.timeseries.demand import estimate_demand
from fedgame_edge.timeseries.load_series import DAY_S, LoadSeries
from fedgame_edge.timeseries.resampling import SLOT_S
from fedgame_edge.timeseries.sessions import NO_LIMITS, NO_SESSIONS, LimitPeriods, compute_actual_flexibility
from fedgame_edge.training.validation import compute_pinball_loss
from tests.support import targets
from tests.support.backtests import HOURLY_FLEETS, TEST_DAYS, compute_geometric_mean
from tests.support.load_manager import create_constant_limit, select_evidence, simulate_load_manager

INTERVAL_S = 900
HISTORY_S = 56 * DAY_S
BRIER_TARGETS = {"ocpp": 1.1, "limits": 1.25, "meter": 1.4, "export": 1.4}  # over the unthrottled record's score
CONTROL_EVIDENCE = ("ocpp", "limits", "meter")
LIMIT_FACTORS = np.linspace(1, 1.3, 7)
CONTROL_CHANCE = 0.1
FALLEN_DEMAND_SHARE = 0.4
ORIGIN_STRIDE_S = 13 * 3600
UNTHROTTLED_FLEETS = (*HOURLY_FLEETS, "palo-alto-5min", "dundee-5min", "jpl-5min")


class FlexibilitySums(NamedTuple):
    """Sums over the forecasts of deferrable energy, 24 to 48 hours ahead unless the name begins with `near`."""

    mean_kwh: float
    past_mean_kwh: float  # the mean of the history: its bias shows how far the site's level has moved
    actual_kwh: float
    loss: float
    profile_loss: float
    near_loss: float  # for the next two hours
    near_profile_loss: float
    positive_count: int  # the intervals whose P10 is above zero
    held_count: int  # those of them in which the deferrable energy reached its P10


@functools.cache
def _create_predictor(trial, interval_s, calendar):
    return Predictor(Model(trial.get_package(interval_s)), calendar)


class Replay(ExitStack):
    """One site's test days, and the history before them. Forecasts must be made in the order of their times."""

    def __init__(self, trial, site):
        super().__init__()
        self.predictor = _create_predictor(trial, INTERVAL_S, site.calendar)
        self.end_s = site.calendar.floor_time(site.end_s - trial.tuning * TEST_DAYS * DAY_S + DAY_S // 2, DAY_S)
        self.test_start_s = self.end_s - TEST_DAYS * DAY_S
        self.start_s = self.test_start_s - HISTORY_S - DAY_S
        self.sessions = site.sessions.select_rows(site.sessions.plugged_in_s >= self.start_s)
        self.apply_limit(np.inf)
        self.peaks_kw = self.compute_daily_peaks_kw()
        self.limit_kw = float(np.median(self.peaks_kw[:-TEST_DAYS]))
        self.limits = create_constant_limit(self.limit_kw)
        state_directory = Path(self.enter_context(tempfile.TemporaryDirectory()))
        self._exported = None
        self._ocpp_record = self.enter_context(closing(OcppRecord(state_directory)))

    def apply_limit(self, limit_kw):
        self._managed = simulate_load_manager(self.sessions, self.start_s, self.end_s, limit_kw)
        self._frames = None

    def compute_daily_peaks_kw(self):
        """Return each local day's highest interval."""
        load = self._managed.load
        times_s = np.arange(load.start_s, load.end_s, INTERVAL_S)
        dates = (times_s + self.predictor.calendar.get_offsets_s(times_s)) // DAY_S
        first_indices = np.searchsorted(dates, np.arange(dates[-1] - len(load.kw) * SLOT_S // DAY_S, dates[-1]) + 1)
        return np.maximum.reduceat(load.kw.reshape(len(times_s), -1).mean(1), first_indices)

    def read_inputs(self, evidence, now_s):
        """Return the load, the sessions and the limits that a station with `evidence` has at `now_s`."""
        if evidence == "ocpp":
            self._frames = self._frames or list_frames(self.sessions, self._managed)
            return self._ocpp_record.read_inputs(self._frames, now_s - HISTORY_S, now_s)
        history = self._managed.load.slice_by_time(now_s - HISTORY_S, now_s)
        return history, *select_evidence(self._managed, evidence, self.limits)

    def predict_chances(self, evidence, day, powers_kw):
        """Return the chances that the peak of test day `day` exceeds `powers_kw`, as forecast on the noon before."""
        now_s = self.test_start_s + day * DAY_S - DAY_S // 2
        history, sessions, limits = self.read_inputs(evidence, now_s)
        if evidence == "load":
            peaks_kw = self.predictor.predict_load(history, np.array([now_s])).day_peak_kw[0]
        elif evidence == "export":
            peaks_kw = self._run_exported_file(history)
        else:
            peaks_kw = predict_demand(self.predictor, history, sessions, limits, now_s).day_peak_kw[0]
        return np.array([compute_exceedance_probability(peaks_kw[1], power_kw) for power_kw in powers_kw])

    def _run_exported_file(self, history):
        if self._exported is None:
            throttling = fit_throttling(*self.read_inputs("sessions", history.end_s))
            self._exported = OnnxSession(self.predictor.export_onnx(throttling))
        inputs = {"load_kw": history.kw, "start_s": np.array([history.start_s]), "interval_min": np.array([5])}
        return self._exported.run_with_output_names(defaultdict(lambda: None, inputs))["day_demand_peak_kw"]


def measure_brier_scores(replay):
    """Return the scores of the unthrottled record, of each evidence, and of the throttled load taken as demand."""
    powers_kw = replay.limit_kw * LIMIT_FACTORS
    is_exceeded = replay.peaks_kw[-TEST_DAYS:, None] > powers_kw

    def compute_brier_score(evidence):
        chances = [replay.predict_chances(evidence, day, powers_kw) for day in range(TEST_DAYS)]
        return np.mean((np.array(chances) - is_exceeded) ** 2)

    reference = compute_brier_score("load")
    replay.apply_limit(replay.limit_kw)
    return np.array([reference, *map(compute_brier_score, (*BRIER_TARGETS, "load"))])


def run_controller(replay, evidence, demand_share=1.0):
    """Return, for each test day, whether the controller throttled and whether the load passed its limit.

    It has throttled throughout the history. Each car that arrives on a test day has `demand_share` of its power.
    """
    shares = np.where(replay.sessions.plugged_in_s >= replay.test_start_s, demand_share, 1)
    replay.sessions = replay.sessions._replace(energy_kwh=replay.sessions.energy_kwh * shares)
    starts_s = np.arange(replay.start_s, replay.end_s, DAY_S, dtype=np.float64)
    is_on = np.ones(len(starts_s), bool)
    replay.apply_limit(replay.limit_kw)
    for day in range(TEST_DAYS):
        replay.limits = LimitPeriods(starts_s[is_on], starts_s[is_on] + DAY_S, np.full(is_on.sum(), replay.limit_kw))
        (chance,) = replay.predict_chances(evidence, day, [replay.limit_kw])
        if (chance > CONTROL_CHANCE) != is_on[day - TEST_DAYS]:  # the simulation is causal, so the past is unchanged
            is_on[day - TEST_DAYS :] = chance > CONTROL_CHANCE
            replay.apply_limit(np.where(is_on, replay.limit_kw, np.inf).repeat(DAY_S // SLOT_S))
    return is_on[-TEST_DAYS:], replay.compute_daily_peaks_kw()[-TEST_DAYS:] > 1.001 * replay.limit_kw


def measure_unthrottled_fleet(trial, name):
    """Return the share of the daily histories that `estimate_demand` changes, and the change in the peak's loss."""
    cases = []
    for load in trial.read_loads(name).values():
        for day_s in range(load.end_s - TEST_DAYS * DAY_S, load.end_s, DAY_S):
            history = load.slice_by_time(day_s - DAY_S // 2 - HISTORY_S, day_s - DAY_S // 2)
            history = LoadSeries(history.start_s, SLOT_S, history.kw.repeat(load.interval_s // SLOT_S))  # as stored
            peak_kw = load.slice_by_time(day_s, day_s + DAY_S).kw.max()
            cases.append((history, estimate_demand(history, NO_SESSIONS, NO_LIMITS), peak_kw, np.nanmean(abs(load.kw))))
    changed_share = np.mean([demand is not history for history, demand, *_ in cases])
    if not changed_share:
        return 0.0, 0.0
    levels = [PEAK_LEVELS.index(level) for level in QUANTILE_LEVELS]

    def compute_peak_loss(series, peak_kw, scale_kw):
        prediction = _create_predictor(trial, load.interval_s, Calendar()).predict_load(
            series, np.array([series.end_s])
        )
        return compute_pinball_loss(prediction.day_peak_kw[0, 1, levels], np.asarray(peak_kw)).mean() / scale_kw

    losses = np.zeros(2)
    for history, demand, *actual in cases:
        loss = compute_peak_loss(history, *actual)
        losses += loss, loss if demand is history else compute_peak_loss(demand, *actual)
    return changed_share, losses[1] / losses[0] - 1


def measure_flexibility_sums(replay):
    """Forecast from the throttled OCPP record. The actual values and the profile come from the original sessions."""
    replay.apply_limit(replay.limit_kw)
    horizon = replay.predictor.horizon
    actual_kwh = compute_actual_flexibility(replay.sessions, np.arange(replay.start_s, replay.end_s + 1, INTERVAL_S))[2]
    origins_s = np.arange(replay.test_start_s, replay.end_s - horizon * INTERVAL_S + 1, ORIGIN_STRIDE_S)
    origins = (origins_s - replay.start_s) // INTERVAL_S
    actual = LoadSeries(replay.start_s, INTERVAL_S, actual_kwh.astype(np.float32))
    profile_kwh = predict_daily_profile(actual, replay.predictor.calendar, origins, horizon)
    past_mean_kwh = np.stack(
        [np.full(horizon, actual_kwh[end - HISTORY_S // INTERVAL_S : end].mean()) for end in origins]
    )
    actual_kwh = actual_kwh[origins[:, None] + np.arange(horizon)]
    predictions = [
        predict_flexibility(replay.predictor, *replay.read_inputs("ocpp", now_s), now_s) for now_s in origins_s.tolist()
    ]
    quantiles_kwh = np.stack([prediction.deferrable_quantiles_kwh for prediction in predictions])
    mean_kwh = np.stack([prediction.deferrable_kwh for prediction in predictions])
    near, far = np.s_[:, : 7200 // INTERVAL_S], np.s_[:, DAY_S // INTERVAL_S :]
    loss, profile_loss = (compute_pinball_loss(values, actual_kwh) for values in (quantiles_kwh, profile_kwh))
    p10_kwh = quantiles_kwh[far][..., 0].round(3)
    return FlexibilitySums(
        *(values[far].sum() for values in (mean_kwh, past_mean_kwh, actual_kwh, loss, profile_loss)),
        *(values[near].sum() for values in (loss, profile_loss)),
        (p10_kwh > 0).sum(),
        ((p10_kwh > 0) & (actual_kwh[far] >= p10_kwh)).sum(),
    )


def _run_for_each_site(job, trial, *arguments):
    return dict(
        zip(read_sites(), [submit_job(_run_job, job, trial, name, *arguments) for name in read_sites()], strict=True)
    )


def _run_job(job, trial, name, *arguments):
    with Replay(trial, read_sites()[name]) as replay:
        return job(replay, *arguments)


def measure_demand(trial, table):
    futures = _run_for_each_site(measure_brier_scores, trial)
    fleet_futures = {name: submit_job(measure_unthrottled_fleet, trial, name) for name in UNTHROTTLED_FLEETS}
    targets.print_measurement("Brier score", f"unthrottled, {', '.join(BRIER_TARGETS)}, load as demand")
    for name, future in futures.items():
        targets.print_measurement(name, "  ".join(f"{score:.3f}" for score in future.result()))
    reference, *scores, control = np.mean([future.result() for future in futures.values()], axis=0)
    for (evidence, limit), score in zip(BRIER_TARGETS.items(), scores, strict=True):
        table.check_at_most(f"{evidence}: Brier score over the unthrottled record's", score / reference, limit, ".3f")
    table.check_at_least("control: the same, with load taken as demand", control / reference, 1.4, ".3f")
    for name, future in fleet_futures.items():
        changed_share, loss_change = future.result()
        table.check_at_most(
            f"{name}: {changed_share:.1%} of histories change; the peak's loss", loss_change, 0.003, "+.2%"
        )


def measure_control(trial, table):
    futures = {
        evidence: _run_for_each_site(run_controller, trial, evidence) for evidence in (*CONTROL_EVIDENCE, "load")
    }
    fallen_futures = {
        evidence: _run_for_each_site(run_controller, trial, evidence, FALLEN_DEMAND_SHARE)
        for evidence in CONTROL_EVIDENCE
    }
    for evidence, by_site in futures.items():
        is_on, is_passed = np.stack([future.result() for future in by_site.values()], 1)
        description = (
            f"{evidence}: days above the limit (on {is_on.mean():.0%}, worst site {is_passed.mean(1).max():.0%})"
        )
        if evidence == "load":
            table.check_at_least(f"control, {description}", is_passed.mean(), 0.02, ".1%")
        else:
            table.check_at_most(description, is_passed.mean(), 0.1, ".1%")
    for evidence, by_site in fallen_futures.items():
        last_days = [np.flatnonzero(future.result()[0]).max(initial=-1) + 1 for future in by_site.values()]
        description = f"{evidence}: last throttled day after a fall ({' '.join(map(str, last_days))})"
        table.check_at_most(description, max(last_days), 21, "d")


def measure_flexibility(trial, table):
    """The sites of an export are summed, because some have too little deferrable energy for a ratio."""
    by_export = defaultdict(int)
    for name, future in _run_for_each_site(measure_flexibility_sums, trial).items():
        by_export[name.partition(":")[0]] += np.array(future.result())
    sums = FlexibilitySums(*np.transpose(list(by_export.values())))
    biases, past_biases = sums.mean_kwh / sums.actual_kwh - 1, sums.past_mean_kwh / sums.actual_kwh - 1
    ratios, near_ratios = sums.loss / sums.profile_loss, sums.near_loss / sums.near_profile_loss
    targets.print_measurement(
        "deferrable energy", "bias (the history's); loss over the profile's: a day ahead, two hours"
    )
    for name, bias, past_bias, ratio, near_ratio in zip(
        by_export, biases, past_biases, ratios, near_ratios, strict=True
    ):
        targets.print_measurement(name, f"{bias:+.1%} ({past_bias:+.1%})  {ratio:.3f}  {near_ratio:.3f}")
    total_bias = sums.mean_kwh.sum() / sums.actual_kwh.sum() - 1
    table.check_at_most("a day ahead: absolute bias of all sites' sum", abs(total_bias), 0.15, ".1%")
    table.check_at_most("a day ahead: bias by export, mean absolute", abs(biases).mean(), 0.37, ".1%", goal=0.15)
    table.check_at_most(
        "a day ahead: loss over the profile's, geometric mean", compute_geometric_mean(ratios), 1.02, ".3f", goal=1
    )
    count = sums.positive_count.sum()
    table.check_at_least(
        f"a day ahead: P10 holds, of {count:.0f} above zero", sums.held_count.sum() / count, 0.85, ".1%"
    )
    table.check_at_most(
        "two hours: loss over the profile's, geometric mean", compute_geometric_mean(near_ratios), 0.8, ".3f", goal=0.6
    )
