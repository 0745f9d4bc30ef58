"""A station's network traffic in bytes. The part `month` needs root, for network namespaces."""

import itertools
import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from pathlib import Path

import numpy as np

from benchmarks.support.flower_deployment import run_flower
from benchmarks.support.job_cache import submit_job
from fedgame_coordinator.storage.fleet_store import FleetStore
from fedgame_coordinator.storage.forecast_totals import SharedForecastStore
from fedgame_coordinator.storage.signals import FleetSignalStore
from fedgame_coordinator.util import subprocesses
from fedgame_edge import Station
from fedgame_edge.federation.core import RoundPolicy
from fedgame_edge.schema.settings import DEFAULT_COARSENESS
from fedgame_edge.service.dependency_wiring import StationComponents
from fedgame_edge.storage.state_directory import StateDirectory
from fedgame_edge.timeseries.load_series import DAY_S
from fedgame_edge.timeseries.signal_series import HOUR_S
from tests.support import backtests, targets
from tests.support.live_fleet import COMMAND, LiveFleet, run_cli, simulate_recent_load, wait_until
from tests.support.proxy import Proxy
from tests.support.signals import generate_irradiance, generate_prices, share_clock
from tests.support.targets import print_measurement

MAX_MONTH_BYTES = 250_000
MAX_MONTH_BYTES_WITH_SECOND_CALL = 400_000
MONTH_DAYS = 30
ADDRESSES = {"operator": "192.0.2.1", "site": "192.0.2.2"}  # they exist only inside the two namespaces
FAST_POLLING_SCRIPT = """
import sys
from fedgame_edge import Station
from fedgame_edge.service import scheduler
scheduler.POLL_INTERVAL_S = 0.5
scheduler.NICENESS_INCREMENT = 0
Station(sys.argv[1]).run()
"""


def run_backtest(name, coarseness):
    backtest = backtests.create_fleet_backtest(name, policy=RoundPolicy(coarseness))
    backtest.train_stations()
    return backtests.score_backtest(backtest)["scaled_qs"], backtests.compute_bytes_per_round(backtest)


@targets.requires(targets.FLEET_FILES)
def measure_payload(table):
    runs = [
        [submit_job(run_backtest, name, coarseness) for coarseness in (DEFAULT_COARSENESS, 0)]
        for name in backtests.HOURLY_FLEETS
    ]
    results = [(quantized.result(), exact.result()) for quantized, exact in runs]
    print_measurement("bytes a round with float32 deltas", f"{max(exact[1] for _, exact in results):,.0f}")
    table.check_at_most(
        "payload bytes a round, both ways, on the worst fleet",
        max(quantized[1] for quantized, _ in results),
        2000,
        ",.0f",
    )
    table.check_at_most(
        "QS against float32, on the worst fleet",
        max(quantized[0] / exact[0] - 1 for quantized, exact in results),
        0.003,
        "+.2%",
    )


@contextmanager
def create_network_namespaces():
    """Link two namespaces by a veth pair, with no segmentation offload. Yield the command prefix for each."""

    def run_ip(line):
        subprocess.run(["ip", *line.split()], check=True)

    with ExitStack() as stack:
        names = {role: f"fedgame-{role}-{os.getpid()}" for role in ADDRESSES}
        for name in names.values():
            run_ip(f"netns add {name}")
            stack.callback(run_ip, f"netns delete {name}")
        run_ip(f"link add veth0 netns {names['operator']} type veth peer name veth0 netns {names['site']}")
        for role, name in names.items():
            run_ip(f"-n {name} link set veth0 addrgenmode none gso_max_segs 1")
            run_ip(f"-n {name} address add {ADDRESSES[role]}/24 dev veth0")
            run_ip(f"-n {name} link set veth0 up")
            run_ip(f"-n {name} link set lo up")
        yield [["ip", "netns", "exec", name] for name in names.values()]


@targets.requires("mosquitto", "ip", "ss", targets.SUPERUSER)
def measure_month(table):
    """Run a station and a real coordinator for 30 days, on a clock that is advanced to each call.

    Each day has the morning's short call and the afternoon's exchange, whose bytes are counted separately.
    """
    with ExitStack() as stack:
        root = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        operator, site = stack.enter_context(create_network_namespaces())
        set_time = stack.enter_context(share_clock(root))

        def read_interface_bytes():
            time.sleep(0.3)
            (interface,) = json.loads(
                subprocess.check_output([*site, "ip", "-json", "-stats", "link", "show", "veth0"])
            )
            return interface["stats64"]["rx"]["bytes"] + interface["stats64"]["tx"]["bytes"]

        # Mosquitto uses the real time, and rejects certificates from the future. So the month starts in the
        # past, and in the evening: it then ends before the coordinator's monthly renewal.
        first_day_s = (int(time.time()) // DAY_S - 1) * DAY_S
        set_time(first_day_s + 20 * HOUR_S)
        address = ADDRESSES["operator"]
        fleet = LiveFleet(root, "--host", address, "--listen", address, serve=("--deadline", "0.5"))
        fleet.start(prefix=operator)
        stack.callback(fleet.stop)
        fleet.run_command("exchange-time", "14:00", "--forecast-time", "09:00", "--timezone", "UTC")
        store = FleetStore(fleet.state)
        price = generate_prices(first_day_s - 200 * DAY_S, 240)
        load = replace(simulate_recent_load(1, 181, "rapid hub"), start_s=first_day_s - 150 * DAY_S)
        rng = np.random.default_rng(0)
        directory = root / "station"
        station = stack.enter_context(Station(directory))
        station.set_contract_limit(float(load.kw.max()) / 2)
        state = StateDirectory(directory)

        def advance_to_afternoon(day):
            """Publish tomorrow's prices and a revised week of weather, and add yesterday's load and sessions."""
            day_s = first_day_s + day * DAY_S
            set_time(max(time.time(), day_s + 13.5 * HOUR_S))
            past_days = 1 if day else 200
            irradiance = generate_irradiance(day_s - past_days * DAY_S, past_days + 7, seed=day)
            for signal in (price.slice_by_time(0, day_s + 2 * DAY_S), irradiance):
                FleetSignalStore(store).publish_signal(signal, "", time.time())
            station.import_load(load.slice_by_time(day_s - DAY_S if day else load.start_s, day_s))
            for past_s in range(day_s - (1 if day else 28) * DAY_S, day_s, 8 * HOUR_S):
                plugged_in_at = datetime.fromtimestamp(past_s + rng.integers(4 * HOUR_S), UTC)
                unplugged_at = plugged_in_at + timedelta(hours=rng.uniform(2, 4))
                station.record_session(plugged_in_at, unplugged_at, rng.uniform(5, 20), max_power_kw=11)
            set_time(max(time.time(), day_s + 15 * HOUR_S))

        def advance_to_morning(day):
            set_time(first_day_s + day * DAY_S + 10 * HOUR_S)

        def is_exchange_complete():
            is_idle = (
                state.learning.read_progress().quick_rounds_left == 0
                and state.link.read_record().month_bytes != reported_before
            )
            totals = SharedForecastStore(store.database).compute_totals(time.time())[0].hours
            return is_idle and totals and totals[0].oldest_age_s < HOUR_S and not list_connections(site)

        advance_to_afternoon(0)
        peer = root / "peer"  # without a peer, each update would be empty
        with Station(peer) as other:
            other.import_load(simulate_recent_load(2, 180))
        run_cli("join", fleet.create_invite("peer"), "--rounds", 10, "--state", peer, prefix=operator)
        run_cli("join", fleet.create_invite("site"), "--share-forecast", "--once", "--state", directory, prefix=site)
        command = [*site, sys.executable, "-c", FAST_POLLING_SCRIPT, str(directory)]
        with (root / "station.log").open("wb") as log:
            stack.callback(subprocesses.stop_processes, subprocesses.spawn_process(command, log))
        reported_before = 0
        wait_until(lambda: time.sleep(1) or is_exchange_complete(), 900, "the quick rounds")
        enrollment_bytes = read_interface_bytes()
        rounds_before = state.learning.read_progress().rounds

        reported_bytes = 0
        interface_bytes = dict.fromkeys((advance_to_morning, advance_to_afternoon), 0)
        for day, advance_clock in itertools.product(range(1, MONTH_DAYS + 1), interface_bytes):
            before = state.link.read_record()
            reported_before = before.month_bytes
            advance_clock(day)
            wait_until(lambda: time.sleep(0.5) or is_exchange_complete(), 300, f"a call of day {day}")
            after = state.link.read_record()
            reported_bytes += after.month_bytes - (before.month_bytes if after.month == before.month else 0)
            interface_bytes[advance_clock] += read_interface_bytes() - enrollment_bytes - sum(interface_bytes.values())
        exchange_bytes, month_bytes = interface_bytes[advance_to_afternoon], sum(interface_bytes.values())
        tomorrow = SharedForecastStore(store.database).compute_totals(time.time())[0].tomorrow
        rounds = state.learning.read_progress().rounds - rounds_before
        current_signals = [
            each.name for each in station.signals() if each.known_until.timestamp() > time.time() + DAY_S
        ]

    print_measurement(
        f"enrollment, 26 weeks of two signals and {rounds_before} quick rounds, once", f"{enrollment_bytes:,}"
    )
    table.check_target("rounds in 30 days", str(rounds), str(MONTH_DAYS), rounds == MONTH_DAYS)
    table.check_target(
        "signals that cover tomorrow at the end", ", ".join(current_signals), "both", len(current_signals) == 2
    )
    has_details = bool(tomorrow.subhourly_stations and tomorrow.contract_stations and tomorrow.deferrable)
    table.check_target("quarter hours, a risk and deferrable energy are shared", str(has_details), "True", has_details)
    table.check_at_most(
        "30 days with two signals and a shared forecast, at the interface", exchange_bytes, MAX_MONTH_BYTES, ","
    )
    table.check_at_most("the same, with the second daily call", month_bytes, MAX_MONTH_BYTES_WITH_SECOND_CALL, ",")
    table.check_at_most("`status` against the interface", abs(reported_bytes / month_bytes - 1), 0.1, ".1%")


def list_connections(prefix):
    command = [*prefix, "ss", "--tcp", "--no-header", "state", "established", "dst", ADDRESSES["operator"]]
    return subprocess.check_output(command).splitlines()


def measure_flower(table):
    with tempfile.TemporaryDirectory() as root:
        directory = Path(root, "station")
        with Station(directory) as station:
            station.import_load(simulate_recent_load(1, 180, "rapid hub"))
        state = StateDirectory(directory)
        learner = StationComponents(state).learners.load_learner()
        dataset = learner._get_dataset_split(
            StationComponents(state).learners.read_training_history(learner, time.time())
        )[0]
        measured = run_flower(Path(root), dataset, 1, idle_s=60)
    on_demand = 30 * measured["busy_bytes"]
    always_on = measured["idle_bytes"] * 30 * 1440 + on_demand
    print_measurement("Flower, always connected (60 s of idling, scaled up), above TCP", f"{always_on:,}")
    print_measurement("Flower, started for each round (one, times 30), above TCP", f"{on_demand:,}")
    table.check_at_least("Flower's default traffic over our monthly limit", always_on / MAX_MONTH_BYTES, 1000, ",.0f")


@targets.requires("mosquitto")
def measure_thin(table):
    with (
        tempfile.TemporaryDirectory() as root,
        LiveFleet(Path(root), "--host", "127.0.0.2", "--listen", "127.0.0.1") as fleet,
        ExitStack() as stack,
    ):
        proxy, _ = (
            stack.enter_context(closing(Proxy(("127.0.0.2", port), ("127.0.0.1", port), bytes_per_s=1250, delay_s=2)))
            for port in (fleet.port, fleet.enroll_port)
        )
        proxy.cut_after_bytes = [700, 1500, 2500, 3200]  # within the TLS handshake, and within the exchange
        directory, started_at = Path(root, "station"), time.monotonic()
        (station := Station(directory)).import_load(simulate_recent_load(1))
        with Path(root, "log").open("wb") as log:
            command = [*COMMAND, "join", fleet.create_invite("far", "--profile", "thin"), "--state", str(directory)]
            stack.callback(subprocesses.stop_processes, subprocesses.spawn_process(command, log))
        wait_until(lambda: time.sleep(1) or station.status().rounds, 600, "a round")
        summary = f"{time.monotonic() - started_at:.0f} s, {proxy.cut_count} cuts"
        table.check_target(
            "enrollment and a round at 10 kbit/s, 2 s each way", summary, "a round, after 4 cuts", proxy.cut_count == 4
        )


if __name__ == "__main__":
    targets.run_benchmark(measure_payload, measure_month, measure_flower, measure_thin)
