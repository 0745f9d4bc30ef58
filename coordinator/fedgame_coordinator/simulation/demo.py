"""Runs a live demo fleet on this machine: a broker, a coordinator and stations, each in its own process.

The default sites are simulated garages with overnight parking, some of which charge when a simulated price is low.
"""

import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fedgame_coordinator.pretraining import arrival_simulator
from fedgame_coordinator.pretraining.arrival_simulator import DemandCalendar, Floats
from fedgame_coordinator.pretraining.site_simulator import schedule_cheapest_slots
from fedgame_coordinator.schema import WHOLE_FLEET, SiteResult
from fedgame_coordinator.service.fleet_setup import LOOPBACK, create_fleet
from fedgame_coordinator.simulation.scores import SPARSE_STRIDE, ScoreAccumulator, compute_scale_kw
from fedgame_coordinator.storage.fleet_store import FleetStore
from fedgame_coordinator.storage.signals import FleetSignalStore
from fedgame_coordinator.storage.station_registry import Roster
from fedgame_coordinator.util import subprocesses
from fedgame_edge.model.package import Package
from fedgame_edge.schema.enrollment import Broker, SitePreset
from fedgame_edge.service.dependency_wiring import StationComponents
from fedgame_edge.signals.privacy_filter import build_signal_matrix
from fedgame_edge.station import Station
from fedgame_edge.storage.state_directory import StateDirectory
from fedgame_edge.timeseries.calendar import Calendar
from fedgame_edge.timeseries.load_series import DAY_S, WEEK_S, LoadSeries
from fedgame_edge.timeseries.resampling import SLOT_S
from fedgame_edge.timeseries.signal_series import HOUR_S, Signal
from fedgame_edge.training.trainer import Learner
from fedgame_edge.util.errors import FedgameError, InputError

TEST_DAYS = 14
MAX_STATIONS = 64  # each process uses about 90 MB
STARTUP_TIMEOUT_S = 120

FIRST_MONDAY_S = 4 * DAY_S  # of 1970
DAYS = 140  # whole weeks
DAYS_AHEAD = 3  # how far the price extends past the load


class Garage(NamedTuple):
    drivers: int
    arrival_h: float
    follows_price: bool


GARAGES = {
    "Garden Flats": Garage(40, 18, True),
    "Harbour Flats": Garage(25, 19, True),
    "Van Depot": Garage(30, 17, True),
    "Park Court": Garage(40, 18, False),
    "Station Mews": Garage(25, 19, False),
    "Taxi Yard": Garage(30, 17, False),
}


def find_free_ports(count: int) -> list[int]:
    with ExitStack() as stack:
        return [stack.enter_context(socket.create_server((LOOPBACK, 0))).getsockname()[1] for _ in range(count)]


@contextmanager
def run_demo(
    loads: dict[str, LoadSeries],
    calendar: Calendar,
    broker: str,
    rounds: int,
    on_progress: Callable[[int], None],
    page: str = "none",
    signal: Signal | None = None,
) -> Iterator[list[SiteResult]]:
    """Run the rounds, and yield each station's scores on the held-out last days. The coordinator runs until exit.

    `broker` is "embedded", "mosquitto" or a URL.
    """
    grid = next(iter(loads.values()))
    if len(loads) > MAX_STATIONS:
        raise InputError(f"the demo runs at most {MAX_STATIONS} stations, got {len(loads)}: use `simulate`")
    test_days = min(TEST_DAYS, (grid.end_s - grid.start_s) // DAY_S // 3)
    if not test_days:
        raise InputError("the demo needs at least three days of load")
    test_start_s = grid.end_s - test_days * DAY_S
    with tempfile.TemporaryDirectory(prefix="fedgame-demo-") as temporary_directory, ExitStack() as stack:
        root = Path(temporary_directory)
        broker_port, enrollment_port = find_free_ports(2)
        store = create_fleet(
            root / "coordinator",
            Package.load_shipped(grid.interval_s),
            host=LOOPBACK if broker == "mosquitto" else None,
            broker=None if broker in ("embedded", "mosquitto") else Broker.parse_url(broker),
            broker_port=broker_port,
            enrollment_port=enrollment_port,
        )
        stack.callback(store.database.close)
        if signal:
            FleetSignalStore(store).publish_signal(signal, WHOLE_FLEET, time.time())
        site = SitePreset(timezone=str(calendar.zone))
        invites = {name: Roster(store).create_invite(name, site, None, DAY_S, replacing=False) for name in loads}
        serve = ["coordinator", "serve", "--quorum", "1", "--deadline", "120", "--page", page]
        coordinator = _Process(stack, "the coordinator", store.directory, serve)
        directories = {name: root / f"station-{index}" for index, name in enumerate(loads)}
        for name, directory in directories.items():
            with Station(directory) as station:
                station.import_load(loads[name].slice_by_time(grid.start_s, test_start_s))
        coordinator.wait_until_serving()
        stations = [
            _Process(stack, name, directory, ["join", "--rounds", str(rounds)], FEDGAME_INVITE=invites[name].to_text())
            for name, directory in directories.items()
        ]
        while not all([station.has_finished() for station in stations]):  # noqa: C419 - each is checked for failure
            coordinator.has_finished()
            on_progress(max((cohort.round for cohort in store.load_cohorts().values()), default=0))
            time.sleep(0.2)
        on_progress(rounds)
        yield [_evaluate_site(name, directories[name], loads[name], test_start_s, store, signal) for name in loads]


class _Process:
    def __init__(self, stack: ExitStack, name: str, state: Path, arguments: list[str], **variables: str) -> None:
        self._name = name
        self._log = state.with_suffix(".log")
        command = [sys.executable, "-m", "fedgame_cli", *arguments, "--state", str(state)]
        with self._log.open("wb") as output:  # one thread each, because the processes share the CPU
            self._child: subprocess.Popen[bytes] = subprocesses.spawn_process(
                command, output, os.environ | {"OMP_NUM_THREADS": "1"} | variables
            )
        stack.callback(subprocesses.stop_processes, self._child)

    def has_finished(self) -> bool:
        """Return whether the process has exited with status 0. Raise FedgameError for any other status."""
        if self._child.poll():
            last_line = (self._log.read_text().strip().splitlines() or [f"status {self._child.returncode}"])[-1]
            raise FedgameError(f"{self._name} failed: {last_line.removeprefix('error: ')}")
        return self._child.returncode == 0

    def wait_until_serving(self) -> None:
        deadline = time.monotonic() + STARTUP_TIMEOUT_S
        while "serving on" not in self._log.read_text():
            if self.has_finished() or time.monotonic() > deadline:
                raise FedgameError(f"{self._name} did not start")
            time.sleep(0.05)


def _evaluate_site(
    name: str, directory: Path, load: LoadSeries, test_start_s: int, store: FleetStore, signal: Signal | None
) -> SiteResult:
    state = StateDirectory(directory)
    personal = StationComponents(state).learners.load_learner()
    personal.signals = build_signal_matrix([signal])
    link = state.link.read_record()
    rounds = state.learning.read_progress().rounds
    state.database.close()
    base = Learner(personal.model, personal.calendar)
    base.state.shifts = personal.state.shifts
    return SiteResult(
        name=name,
        mean_kw=float(np.nanmean(load.kw)),
        base_error=_compute_scaled_score(base, load, test_start_s),
        error=_compute_scaled_score(personal, load, test_start_s),
        trust=personal.get_validation_result()[0],
        rounds=rounds,
        payload_bytes=link.payload_bytes_up + link.payload_bytes_down,
        link_bytes=link.month_bytes,
        peers=store.load_round_states()[name].peers,
    )


def _compute_scaled_score(learner: Learner, load: LoadSeries, test_start_s: int) -> float | None:
    """Return the scaled quantile score of the first 24 hours, for origins from `test_start_s` on."""
    leads = DAY_S // load.interval_s
    origins = np.arange((test_start_s - load.start_s) // load.interval_s, len(load.kw) - leads + 1, SPARSE_STRIDE)
    prediction = learner.predict_load(load, load.start_s + origins * load.interval_s)
    accumulator = ScoreAccumulator.create_empty(leads)
    accumulator.add_forecasts(prediction.quantiles_kw[:, :leads], load.kw[origins[:, None] + np.arange(leads)])
    scores = accumulator.compute_scores(compute_scale_kw(load))
    return scores["scaled_qs"] if scores else None


def simulate_garages(seed: int, interval_s: int, now_s: float) -> tuple[dict[str, LoadSeries], Signal]:
    """Return the loads and the price. They end in the current week, as the coordinator sends only recent prices."""
    Package.load_shipped(interval_s)  # raises InputError if no shipped model has this interval
    rng = np.random.default_rng(seed)
    start_s = int(now_s) - (int(now_s) - FIRST_MONDAY_S) % WEEK_S - DAYS * DAY_S
    price = _generate_price(rng)
    loads = {}
    for name, garage in GARAGES.items():
        load_kw = _simulate_charging(rng, garage, price).reshape(-1, interval_s // SLOT_S).mean(1)
        loads[name] = LoadSeries(start_s, interval_s, load_kw.astype(np.float32))
    return loads, Signal("price", start_s, HOUR_S, price.astype(np.float32))


def _generate_price(rng: np.random.Generator) -> Floats:
    """Return hourly prices, with morning and evening peaks and autocorrelated noise."""
    hours = 24 * (DAYS + DAYS_AHEAD)
    daily_cycle = 100 + 20 * np.cos(2 * np.pi * (np.arange(hours) - 7.5) / 12)
    fast_noise, slow_noise = (arrival_simulator.sample_correlated_noise(rng, hours, scale) for scale in (6, 100))
    return np.asarray(daily_cycle + 25 * fast_noise + 20 * slow_noise)


def _simulate_charging(rng: np.random.Generator, garage: Garage, price: Floats) -> Floats:
    """Return the kW of each slot. A car charges in the cheapest slots of its stay if `follows_price`, else at once."""
    calendar = DemandCalendar.sample_calendar(rng, DAYS, day_off_level=0.8)
    arrivals_h, _ = arrival_simulator.sample_regular_arrivals(rng, calendar, garage.drivers, garage.arrival_h)
    count = len(arrivals_h)
    charging_h = rng.gamma(4, 0.7, count)
    stay_h = rng.uniform(10, 14, count) if garage.follows_price else charging_h
    load_kw = schedule_cheapest_slots(arrivals_h, stay_h, charging_h, np.full(count, 7.0), price)
    return load_kw[: DAYS * arrival_simulator.SLOTS_PER_DAY]
