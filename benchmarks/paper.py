"""The paper's comparison of methods. Each part prints one table: palo_alto, shenzhen_36 and shenzhen_247.

Every method has the same network size, step count, stations and number of trials. Its settings are the trial with the
best score on the days before the test days. It is trained once, for the longer horizon, and scored on both.
"""

import functools
from dataclasses import replace
from typing import NamedTuple

from benchmarks.support.gcrn_network import Gcrn
from benchmarks.support.graph_fedavg import run_graph_fedavg
from benchmarks.support.job_cache import submit_job
from benchmarks.support.pag_network import Pag
from fedgame_coordinator.models.export import export
from fedgame_coordinator.models.paper_recipe import build_paper_recipe
from fedgame_edge.federation.core import RoundPolicy
from fedgame_edge.model.package import Package
from fedgame_edge.training.trainer import TrainingConfig
from tests.support import backtests, targets


class PaperFleet(NamedTuple):
    name: str
    interval_s: int
    test_days: int
    origin_stride: int
    station_stride: int  # the table uses every n-th station
    tuning_stride: int  # and the trials every n-th


FLEETS = {
    "palo_alto": PaperFleet("palo-alto-8-sites-daily", 86_400, 300, 1, 1, 3),
    "shenzhen_36": PaperFleet("shenzhen-60min", 3600, 28, 13, 3, 12),
    "shenzhen_247": PaperFleet("shenzhen-247-zones-60min", 3600, 1, 1, 16, 83),
}
HORIZONS = (6, 12)
TRAINING_CONFIG = TrainingConfig(steps=15, batch_origins=32, history_days=2000, half_life_days=1e6)
# The 247 zones have five days of history, with which a live station uploads no trained weights.
POLICY = RoundPolicy(quick_rounds=20, early_stopping_rounds=20, min_active_days=0)
GRAPH_NETWORKS = {"pag-fedavg": Pag, "gcrn-fedavg": Gcrn}  # these read their neighbors' raw load
DEFAULTS = {"rate": 0.01}
SLOW = {"rate": 0.003}
TRIALS = {
    **dict.fromkeys(("local", "fedavg"), (DEFAULTS, SLOW)),
    **dict.fromkeys(("fedprox", "pfedme"), (DEFAULTS, SLOW | {"mu": 0.001})),
    **dict.fromkeys(GRAPH_NETWORKS, (DEFAULTS, SLOW)),
    **dict.fromkeys(("graphsage", "gat", "game"), (DEFAULTS, SLOW | {"gamma": 0.01})),
}
GAME_GOAL = 0.02  # GAME's score over that of the best other method that sends only deltas


@functools.cache
def export_package_bytes(interval_s):
    return export(build_paper_recipe(interval_s, HORIZONS[-1])).data


def create_paper_backtest(fleet, package, is_tuning, **settings):
    """If `is_tuning`, the test days are removed, and the same number of preceding days are scored."""
    return backtests.create_fleet_backtest(
        fleet.name,
        package,
        cut_days=fleet.test_days if is_tuning else 0,
        station_stride=fleet.tuning_stride if is_tuning else fleet.station_stride,
        horizon=HORIZONS[-1],
        test_days=fleet.test_days,
        origin_stride=fleet.origin_stride,
        **settings,
    )


def list_forecasts(backtest, name):
    """A model that is trained from scratch has no daily validation, so one call forecasts all test days."""
    if backtest.package.manifest.pretrained:
        return [(origins, prediction.quantiles_kw) for origins, prediction in backtest.iter_forecasts(name)]
    origins, learner = backtest.origins, backtest.stations[name].core.learner
    history = backtest.get_visible_load(name, int(origins[-1]))
    return [(origins, learner.predict_load(history, backtest.get_time_s(origins)).quantiles_kw)]


def run_backtest(backtest):
    """Return the forecasts by station, and a station's bytes per round."""
    backtest.train_stations()
    return {name: list_forecasts(backtest, name) for name in backtest.loads}, backtests.compute_bytes_per_round(
        backtest
    )


def score_horizons(backtest, forecasts, round_bytes):
    def score_horizon(horizon):
        truncated = {name: [(origins, kw[:, :horizon]) for origins, kw in pairs] for name, pairs in forecasts.items()}
        return backtests.compute_mean_scores(backtest.loads, truncated, horizon)

    return [score_horizon(horizon) | {"bytes": round_bytes} for horizon in HORIZONS]


def measure_method(fleet, package_bytes, method, is_tuning, rate, **overrides):
    backtest = create_paper_backtest(
        fleet,
        Package(package_bytes),
        is_tuning,
        method="local" if method in GRAPH_NETWORKS else method,
        method_overrides=overrides,
        plan=replace(TRAINING_CONFIG, learning_rate=rate),
        policy=POLICY,
    )
    if method in GRAPH_NETWORKS:
        return score_horizons(backtest, *run_graph_fedavg(GRAPH_NETWORKS[method], backtest, rate))
    return score_horizons(backtest, *run_backtest(backtest))


def tune_and_test_method(fleet, package_bytes, method):
    measure_settings = functools.partial(measure_method, fleet, package_bytes, method)
    settings = min(TRIALS[method], key=lambda trial: measure_settings(is_tuning=True, **trial)[-1]["scaled_qs"])
    return settings, measure_settings(is_tuning=False, **settings)


def measure_shipped_model(fleet):
    backtest = create_paper_backtest(fleet, None, is_tuning=False, method="game")
    return {}, score_horizons(backtest, *run_backtest(backtest))


def print_row(method, settings, results, local_results):
    cells = [method, ", ".join(f"{setting} {value:g}" for setting, value in settings.items())]
    for result, local_result in zip(results, local_results, strict=True):
        gain = 1 - result["scaled_qs"] / local_result["scaled_qs"]
        cells += [f"{result['scaled_qs']:.4f}", f"{gain:+.1%}", f"{result['icp']:.0%}"]
    print(f"| {' | '.join(cells)} | {results[-1]['bytes']:,.0f} |", flush=True)


def compare_methods(table, fleet, game_limit):
    package_bytes = export_package_bytes(fleet.interval_s)
    futures = {method: submit_job(tune_and_test_method, fleet, package_bytes, method) for method in TRIALS}
    if fleet.interval_s <= 3600:
        futures["edge, game"] = submit_job(measure_shipped_model, fleet)
    print(
        "| Method | Settings | " + "".join(f"QS, {horizon} | Gain | ICP | " for horizon in HORIZONS) + "Bytes a round |"
    )
    for method, future in futures.items():
        print_row(method, *future.result(), futures["local"].result()[1])
    for column, horizon in enumerate(HORIZONS):
        scores = {method: futures[method].result()[1][column]["scaled_qs"] for method in TRIALS.keys() - GRAPH_NETWORKS}
        excess = scores.pop("game") / min(scores.values()) - 1
        description = f"{horizon} steps: game against the best other that sends only deltas"
        table.check_at_most(description, excess, game_limit, "+.1%", goal=GAME_GOAL)


@targets.requires(targets.FLEET_FILES)
def measure_palo_alto(table):
    compare_methods(table, FLEETS["palo_alto"], GAME_GOAL)


@targets.requires(targets.FLEET_FILES)
def measure_shenzhen_36(table):
    compare_methods(table, FLEETS["shenzhen_36"], 0.045)


@targets.requires(targets.FLEET_FILES)
def measure_shenzhen_247(table):
    compare_methods(table, FLEETS["shenzhen_247"], 0.075)


if __name__ == "__main__":
    targets.run_benchmark(measure_palo_alto, measure_shenzhen_36, measure_shenzhen_247)
