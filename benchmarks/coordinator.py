"""Measures the coordinator with thousands of stations."""

import os
import resource
import shutil
import subprocess
import sys
import tempfile
import time
import timeit
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from torch.nn import functional

from benchmarks.support import round_timing
from benchmarks.support.clustered_heads import compute_same_group_share, generate_deltas, time_round
from benchmarks.support.daily_workload import DailyWorkload, fetch_text, read_cpu_s
from benchmarks.support.load_generator import LoadGenerator, count_unserved
from benchmarks.support.mature_fleet import populate_mature_fleet, save_shared_forecasts
from fedgame_coordinator.aggregators.attention import mix_deltas
from fedgame_coordinator.aggregators.game import Game
from fedgame_coordinator.aggregators.interface import AggregatorState, Deltas
from fedgame_coordinator.simulation.demo import find_free_ports
from fedgame_coordinator.storage.fleet_store import FleetStore
from fedgame_coordinator.storage.station_registry import Roster
from fedgame_edge.timeseries.load_series import DAY_S
from tests.support import releases, targets
from tests.support.browser import launch_chromium
from tests.support.live_fleet import LiveFleet, read_memory_mb, run_cli, wait_until
from tests.support.signals import share_clock
from tests.support.synthetic_fleet import populate_fleet

HOUR_S = 3600
DEFAULT_CURVE = "X25519"  # for the key exchange: OpenSSL's default
TWO_THREADS = {"OMP_NUM_THREADS": "2"}  # torch's default on two cores
SPEEDUPS = {"`coordinator status`": (2, 5), "the start of `serve`": (1.8, 3)}  # the limit and the goal
POPULATE_WITH_PREVIOUS_RELEASE = """
import sys
from pathlib import Path
from benchmarks.coordinator import USUAL_CURVE, FleetStore, establish
establish(FleetStore(Path(sys.argv[1])), int(sys.argv[2]), 1, USUAL_CURVE)
"""


def run_reference_game(game, u, generator):
    """Run GAME as in the paper's equations, with every pair scored by every expert. Return each top peer."""
    count, u = len(u), u / u.norm(dim=1).mean()
    shared, gates = (part.requires_grad_() for part in game.init_parameters(u, AggregatorState(None, None), generator))
    on_self = torch.zeros(game.expert_count, game.width, requires_grad=True)
    optimizer, half = torch.optim.Adam([shared, gates, on_self], game.learning_rate), torch.full((count,), 0.5)

    def compute_attention(noise):
        encoder, bias, on_peer = game.unflatten_parameters(shared)
        e = u @ encoder + bias
        pairs = torch.cat([e.expand(count, -1, -1), e[:, None].expand(-1, count, -1)], 2)
        expert_weights = game.project_features(shared, gates, u, u[:1], noise).queries
        scores = functional.linear(pairs, torch.cat([on_peer, on_self], 1))
        scores = (scores * expert_weights[:, None]).sum(2) / game.temperature
        return scores.masked_fill(torch.eye(count, dtype=torch.bool), -torch.inf).softmax(1)

    for _ in range(game.meta_steps):
        optimizer.zero_grad()
        game.compute_meta_loss(
            mix_deltas(u, compute_attention(torch.randn(count, game.expert_count, generator=generator)) @ u, half), u
        ).backward()
        optimizer.step()
    with torch.no_grad():
        return compute_attention(None).argmax(1)


def time_game(count):
    u, ones = torch.from_numpy(generate_deltas(count)), torch.ones(count)
    deltas, start_s = Deltas(u, u, ones / count, ones / 2, torch.arange(count)), time.perf_counter()
    top_peers = Game()(deltas, AggregatorState(None, None), torch.Generator()).peers[1][:, 0]
    return time.perf_counter() - start_s, compute_same_group_share(top_peers)


def measure_aggregation(table):
    time_round(300)  # warms up torch's lazy imports
    round_s, share_at_10_000 = time_round(10_000)
    table.check_at_most("a round of 10,000, meta-training and coding included, seconds", round_s, 15, ".1f")
    table.check_at_most("peak resident memory, MB", read_memory_mb("self"), 2000, ".0f")
    table.check_at_most(
        "share of its time that a GPU would leave on the host", round_timing.measure_host_share(10_000), 1 / 3, ".0%"
    )
    for count, share in ((2000, time_round(2000)[1]), (10_000, share_at_10_000)):
        table.check_at_least(f"top peers in the correct group, in a real round of {count:,}", share, 0.95, ".1%")
    targets.print_measurement("the same at 2,000, with twice the noise", f"{time_round(2000, noise=1)[1]:.1%}")


@targets.requires(releases.PREVIOUS_RELEASE)
def measure_round_speed(table, count=10_000):
    """Needs two idle cores."""
    commit = releases.PREVIOUS_RELEASE_COMMIT
    with tempfile.TemporaryDirectory() as root:
        env = releases.check_out_release(commit, Path(root))
        released_s, released_share = round_timing.time_round_in_subprocess(count, round_timing.RELEASED_TIMER, env)
    idle_s, share = round_timing.time_round_in_subprocess(count)
    with round_timing.occupy_one_core():
        busy_s, _ = round_timing.time_round_in_subprocess(count)
    targets.print_measurement(f"a round of {count:,} at {commit} and now, seconds", f"{released_s:.1f}, {idle_s:.1f}")
    table.check_at_least(f"speed over that of {commit}", released_s / idle_s, 3, ".1f")
    table.check_at_most(f"time while one core is busy ({busy_s:.1f} s), over the idle time", busy_s / idle_s, 2, ".2f")
    table.check_at_least(
        f"top peers in the correct group ({released_share:.2%} at {commit})", share, released_share - 0.005, ".2%"
    )


def compare_with_reference(table):
    """The equations compare weights, so the optimized form does too in this part."""
    time_game(300)
    torch.set_flush_denormal(True)  # subnormal floats would make the reference form several times slower
    (fast_s, share_in_group), start_s = time_game(2000), time.perf_counter()
    reference_share = compute_same_group_share(
        run_reference_game(Game(), torch.from_numpy(generate_deltas(2000)), torch.Generator())
    )
    reference_s = time.perf_counter() - start_s
    torch.set_flush_denormal(False)
    table.check_at_least(
        f"speed at 2,000 over the reference form's ({fast_s:.2f} s, {reference_s:.1f} s)",
        reference_s / fast_s,
        10,
        ".1f",
    )
    table.check_at_least(
        "top peers in the correct group, against the reference form's", share_in_group, reference_share - 0.005, ".1%"
    )


@contextmanager
def create_mature_fleet(root, count, client_count, curve, *serve_options):
    """Yield the fleet, not yet started, and its clients."""
    max_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (max_files, max_files))
    fleet = LiveFleet(Path(root), "--host", "127.0.0.1", serve=serve_options)
    try:
        yield fleet, populate_mature_fleet(FleetStore(fleet.state), count, client_count, curve)
    finally:
        fleet.stop()


@targets.requires("mosquitto")
def measure_concurrent_exchanges(table, count=10_000):
    seconds = time_concurrent_exchanges(table, count, DEFAULT_CURVE)
    table.check_at_most(f"{count:,} stations connect, exchange and disconnect, seconds", seconds, 50, ".1f")


@targets.requires("mosquitto")
def measure_p384_exchanges(table, count=10_000):
    """Some systems prefer the P-384 curve, which takes OpenSSL 3.0 over twenty times as long."""
    targets.print_measurement(
        f"{count:,} stations that ask for P-384, seconds", f"{time_concurrent_exchanges(table, count, 'secp384r1'):.1f}"
    )


def time_concurrent_exchanges(table, count, curve):
    with tempfile.TemporaryDirectory() as root, create_mature_fleet(root, count, count, curve) as (fleet, clients):
        fleet.start(TWO_THREADS)
        pids = {"`serve`": fleet.process.pid, "Mosquitto": fleet.list_broker_pids()[0], "the stations": "self"}
        before_s = {process_name: read_cpu_s(pid) for process_name, pid in pids.items()}
        generator, start_s = LoadGenerator(), time.monotonic()
        for client in clients:
            generator.add_client(client)
        generator.run_until_done(300)
        seconds = time.monotonic() - start_s
        for process_name, pid in pids.items():
            targets.print_measurement(
                f"CPU seconds of {process_name}", f"{read_cpu_s(pid) - before_s[process_name]:.1f}"
            )
        targets.print_measurement("rounds", len({client.update.round for client in clients if client.update}))
        targets.print_measurement(
            "peak resident memory of `serve` and Mosquitto, MB", f"{read_peak_memory_mb(fleet):.0f}"
        )
        table.check_at_most(
            "stations that were not served in full", count_unserved(clients, FleetStore(fleet.state)), 0
        )
    return seconds


def read_peak_memory_mb(fleet):
    return sum(map(read_memory_mb, [fleet.process.pid, *fleet.list_broker_pids()]))


@targets.requires("mosquitto")
def measure_daily_workload(table, count=100_000, even_s=HOUR_S, busy_s=60, quiet_s=600):
    """Connections are spread over the whole day, or over the hour after the operator's exchange time."""
    even_count, busy_count = round(count * even_s / DAY_S), round(count * busy_s / HOUR_S)
    port = find_free_ports(1)[0]
    url = f"http://127.0.0.1:{port}/"
    with (
        tempfile.TemporaryDirectory() as root,
        create_mature_fleet(root, count, even_count + busy_count, DEFAULT_CURVE, "--page", port) as (fleet, clients),
    ):
        with share_clock(root) as set_time:
            start_s = time.monotonic()
            fleet.start(TWO_THREADS, wait=False)
            wait_until(lambda: "serving on" in fleet.log.read_text(), 600, "serve")
            workload = DailyWorkload(fleet, url, set_time)
            startup_cpu_s = workload.read_cpu_s()
            targets.print_measurement(
                f"the start with {count:,} stations, seconds", f"{time.monotonic() - start_s:.0f}"
            )
            fixed_s = startup_cpu_s + DAY_S * workload.measure_idle_share(20)
            even_hour_s = workload.run_period(even_s, clients[:even_count]) * HOUR_S / even_s
            busy_hour_s = workload.run_period(busy_s, clients[even_count:]) * HOUR_S / busy_s
            quiet_hour_s = workload.run_period(quiet_s, []) * HOUR_S / quiet_s
        targets.print_measurement(
            "CPU seconds to start, and to idle for a day", f"{startup_cpu_s:.0f}, {fixed_s - startup_cpu_s:.0f}"
        )
        hours_s = f"{even_hour_s:.0f}, {busy_hour_s:.0f}, {quiet_hour_s:.0f}"
        targets.print_measurement("CPU seconds of an hour with a 24th of the exchanges, with all, with none", hours_s)
        table.check_at_most(
            "a day of evenly spread exchanges, CPU hours", (fixed_s + 24 * even_hour_s) / HOUR_S, 2, ".2f"
        )
        exchange_day_s = fixed_s + busy_hour_s + 23 * quiet_hour_s
        table.check_at_most("a day with all exchanges in one hour, CPU hours", exchange_day_s / HOUR_S, 2, ".2f")
        table.check_at_most(
            "stations that were not served in full", count_unserved(clients, FleetStore(fleet.state)), 0
        )
        time_operator_commands(fleet, url)
        table.check_at_most(
            "peak resident memory of `serve` and Mosquitto, MB", read_peak_memory_mb(fleet), 4000, ".0f"
        )


def time_operator_commands(fleet, url):
    for path in ("", "?q=site+07&sort=-gain&page=3", "station?name=Site+00500", "metrics", "total.csv", "fleet.json"):
        start_s = time.monotonic()
        fetch_text(url + path)
        targets.print_measurement(f"/{path}, seconds", f"{time.monotonic() - start_s:.1f}")
    backup = ["backup", fleet.root / "fleet.backup"]
    for command in (["status"], ["status", "--json"], ["total"], ["invite", "New"], backup, ["revoke", "Site 00001"]):
        start_s = time.monotonic()
        fleet.run_command(*command)
        label = " ".join(word for word in command if isinstance(word, str))
        targets.print_measurement(f"coordinator {label}, seconds", f"{time.monotonic() - start_s:.1f}")


@targets.requires("mosquitto", releases.PREVIOUS_RELEASE)
def measure_start_up(table, count=100_000):
    """Time the previous release and this one on the same fleet, which the previous release populates."""
    with tempfile.TemporaryDirectory() as root:
        release_env = releases.check_out_release(releases.PREVIOUS_RELEASE_COMMIT, Path(root, "release"))
        fleet = LiveFleet(Path(root), "--host", "127.0.0.1", serve=("--page", *find_free_ports(1)), env=release_env)
        command = [sys.executable, "-c", POPULATE_WITH_PREVIOUS_RELEASE, fleet.state, str(count)]
        subprocess.run(command, env=os.environ | release_env, check=True)
        previous_times_s = time_start_up(fleet)
        fleet.env = {}
        fleet.run_command("renew")  # migrates the database
        times_s = time_start_up(fleet)
    for (label, (limit, goal)), previous_s, current_s in zip(SPEEDUPS.items(), previous_times_s, times_s, strict=True):
        description = f"{label}, speedup with {count:,} stations ({previous_s:.1f} s, {current_s:.1f} s)"
        table.check_at_least(description, previous_s / current_s, limit, ".1f", goal)


def time_start_up(fleet):
    """Return the seconds that `coordinator status` takes, and those until `serve` is ready."""
    os.sync()
    run_status = partial(run_cli, "coordinator", "status", "--state", fleet.state, env=fleet.env)
    status_s = min(timeit.repeat(run_status, number=1, repeat=2))  # the first run may compile and fill the page cache
    fleet.log.write_text("")
    start_s = time.monotonic()
    try:
        fleet.start(TWO_THREADS, wait=False)
        wait_until(lambda: "serving on" in fleet.log.read_text(), 600, "serve")
        return status_s, time.monotonic() - start_s
    finally:
        fleet.stop()


@targets.requires("chromium")
def measure_fleet_page(table):
    """A page is usable when its rows are visible, with figures that are current or are marked as outdated."""
    with tempfile.TemporaryDirectory() as root, launch_chromium(shutil.which("chromium")) as browser:
        port = find_free_ports(1)[0]
        browser_page = browser.new_page()
        fleet = LiveFleet(Path(root), serve=("--page", port))
        store = FleetStore(fleet.state)
        populate_fleet(store, 10_000)

        def time_page_load(label, path=""):
            browser_page.goto("about:blank")
            start_s = time.monotonic()
            browser_page.goto(f"http://127.0.0.1:{port}/{path}", wait_until="domcontentloaded")
            browser_page.wait_for_selector("#stations td, dd")
            table.check_at_most(f"{label} usable with 10,000 stations, seconds", time.monotonic() - start_s, 1, ".2f")
            browser_page.wait_for_selector("#being-read", state="detached")
            targets.print_measurement("and current, seconds", f"{time.monotonic() - start_s:.2f}")

        with fleet:
            for path in ("", "?q=site+07&sort=-gain&page=3", "station?name=Site+05000"):
                time.sleep(6)  # so that its snapshot is out of date
                time_page_load(f"/{path}", path)
            store.save_rounds(
                [(name, replace(state, rounds=1)) for name, state in store.load_round_states().items()], []
            )
            time.sleep(1)
            time_page_load("/ after a round of them all,")


def measure_total(table, count=10_000, group_count=5):
    """Time the commands in this process, so that Python's start-up is not included."""
    with tempfile.TemporaryDirectory() as root:
        fleet = LiveFleet(Path(root))
        store = FleetStore(fleet.state)
        populate_fleet(store, count)
        entries = [entry for entry in Roster(store).list_entries() if entry.station_id]
        save_shared_forecasts(store, [entry.station_id for entry in entries], [time.time()] * len(entries))
        for index in range(group_count):
            Roster(store).set_group([entry.name for entry in entries[index::group_count]], f"zone-{index}")
        for command in (
            "total --interval 15min --format csv",
            "total --interval 15min --json",
            "risks",
            "risks --json",
        ):
            start_s = time.perf_counter()
            fleet.run_command(*command.split())
            description = f"`{command}`, {len(entries):,} sites, seconds"
            table.check_at_most(description, time.perf_counter() - start_s, 1, ".2f")


if __name__ == "__main__":
    targets.run_benchmark(
        measure_aggregation,
        measure_round_speed,
        compare_with_reference,
        measure_concurrent_exchanges,
        measure_p384_exchanges,
        measure_daily_workload,
        measure_start_up,
        measure_fleet_page,
        measure_total,
    )
