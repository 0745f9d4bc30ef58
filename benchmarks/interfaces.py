"""Times the station's commands, SDK calls and HTTP routes on sites of three sizes, and checks how the times grow.

The large site has ten times the history and ten times the chargers of the medium one. The station benchmark times
the rounds, and the coordinator benchmark the operator's commands and routes.
"""

import io
import os
import tempfile
import time
from datetime import UTC, datetime, timedelta
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.support.charger_simulator import SimulatedCharger, store_history
from benchmarks.support.daily_workload import fetch_text
from fedgame_coordinator.simulation.demo import find_free_ports
from fedgame_edge import Station, read_load
from fedgame_edge.timeseries.load_series import DAY_S
from tests.support import targets
from tests.support.live_fleet import run_cli

LIVE_DAYS = 28  # the chargers report for this long; earlier load is imported
STEP_S = 900
MAX_GROWTH = 15  # linear growth gives 10, and one timing varies by a third
REPEAT_COUNT = 2
MIN_COMPARED_S = 0.02  # a shorter time is mostly noise, and counts as this in a ratio
FORECAST_FORMATS = ("table", "json", "csv", "days", "emhass", "flexibility")


class SiteSize(NamedTuple):
    history_days: int
    charger_count: int


SITE_SIZES = (SiteSize(56, 2), SiteSize(365, 20), SiteSize(3650, 200))


class Site:
    """A state directory with live chargers and their sessions, and the files of its earlier load and of a price."""

    def __init__(self, root, size):
        self.root, self.state = root, root / "state"
        self.load_file, self.price_file = root / "load.csv", root / "price.csv"
        end_s = int(time.time()) // STEP_S * STEP_S
        start_s, live_s = end_s - size.history_days * DAY_S, end_s - LIVE_DAYS * DAY_S
        self.start, self.end = datetime.fromtimestamp(start_s, UTC), datetime.fromtimestamp(end_s, UTC)
        self.chargers = [SimulatedCharger(index) for index in range(size.charger_count)]
        store_history(self.state, self.chargers, np.arange(live_s, end_s + 1.0, STEP_S))
        write_series(self.load_file, "power_kw", np.arange(start_s, live_s, STEP_S), 3.5 * size.charger_count)
        write_series(self.price_file, "price", np.arange(start_s // 3600 * 3600, end_s + 2 * DAY_S, 3600), 80)
        rng = np.random.default_rng(0)
        with Station(self.state) as station:
            for day in range(1, LIVE_DAYS):
                for charger in self.chargers:
                    plugged_in_at = self.end - timedelta(days=day, hours=rng.uniform(0, 8))
                    unplugged_at = plugged_in_at + timedelta(hours=rng.uniform(4, 9))
                    station.record_session(plugged_in_at, unplugged_at, 20, max_power_kw=11, connector=charger.meter)


def write_series(path, header, times_s, mean):
    noise = np.random.default_rng(0).gamma(20, 1 / 20, len(times_s))
    values = mean * (1 + 0.8 * np.sin(2 * np.pi * times_s / DAY_S)) * noise
    rows = (f"{moment}Z,{value:.3f}\n" for moment, value in zip(times_s.astype("datetime64[s]"), values, strict=True))
    path.write_text(f"time,{header}\n" + "".join(rows))


def list_commands(site):
    """Yield a label and a function for each operation, in an order in which each one succeeds."""

    def bind_command(label, *arguments):
        return label, partial(run_cli, *label.split(), *arguments, "--state", site.state)

    yield "convert", partial(run_cli, "convert", site.load_file)
    yield bind_command("import", site.load_file)
    yield bind_command("signal", "price", site.price_file)
    yield bind_command("signal price --export")
    yield bind_command("site --country NO")
    for label in ("forecast", "forecast --demand", "forecast --format flexibility", "status", "history list"):
        yield bind_command(label)
    yield "doctor", partial(run_cli, "doctor", "--state", site.state, check=False)
    yield bind_command("history export")
    yield bind_command("export", site.root / "site.onnx")
    yield bind_command("backup", site.root / "backup")
    yield "restore", partial(run_cli, "restore", site.root / "backup", "--state", site.root / "restored")
    with Station(site.state) as station:
        import_id, meter_id = find_entry_ids(station)
    yield bind_command("history drop", import_id)
    yield bind_command("history restore", import_id)
    yield bind_command("history retire", meter_id)
    yield bind_command("history erase", f"{site.start:%F}", f"{site.start + timedelta(days=7):%F}")


def find_entry_ids(station):
    """Return the ids of the import and of one meter."""
    entries = station.history()
    return [next(entry.id for entry in entries if entry.kind == kind) for kind in ("import", "meter")]


def list_sdk_calls(site):
    with Station(site.state) as station:
        yield "read_load, import_load", lambda: station.import_load(read_load(site.load_file, timezone="UTC"))
        hours = [site.end + timedelta(hours=hour) for hour in range(48)]
        yield "set_signal", partial(station.set_signal, "price", hours, range(48))
        yield "forecast, the first", station.forecast
        yield "forecast, again", station.forecast
        yield "record_ocpp from each charger, flush", partial(record_frames, station, site.chargers)
        yield "forecast, after those", station.forecast
        yield "forecast(demand=True)", partial(station.forecast, demand=True)
        for name in ("flexibility", "status", "history", "signals"):
            yield name, getattr(station, name)
        yield "record, flush", lambda: (station.record(1.0), station.flush())
        yield "record_energy, flush", lambda: (station.record_energy(1.0, meter="other"), station.flush())
        yield "record_session", partial(station.record_session, site.end, None, 0, connector="other")
        yield "record_limit", partial(station.record_limit, 5000)
        yield "load_kw, all", partial(station.load_kw, site.start, site.end)
        yield "demand_kw, all", partial(station.demand_kw, site.start, site.end)
        yield "export_history", partial(station.export_history, io.StringIO())
        yield "set_site_limit", partial(station.set_site_limit, 5000)
        yield "change_capacity", partial(station.change_capacity, 1.1, site.end.date())
        yield "export", partial(station.export, site.root / "site.onnx")
        yield "backup", partial(station.backup, site.root / "backup")
        import_id, meter_id = find_entry_ids(station)
        yield "drop_history", partial(station.drop_history, import_id)
        yield "restore_history", partial(station.restore_history, import_id)
        yield "retire_meter", partial(station.retire_meter, meter_id)
        yield "erase_history", partial(station.erase_history, site.start, site.start + timedelta(days=7))
        yield "close", station.close


def record_frames(station, chargers):
    for charger in chargers:
        for call, result in charger.generate_calls(time.time()):
            station.record_ocpp(charger.name, call)
            station.record_ocpp(charger.name, result)
    station.flush()


def list_http_routes(site):
    """The station trains meanwhile, as it does after every start."""
    (port,) = find_free_ports(1)
    with Station(site.state) as station:
        station.import_load(read_load(site.load_file, timezone="UTC"))
        station.configure(http=str(port))
        # Otherwise the first route's time would depend on whether the station's own first forecast is complete.
        yield "start, and the first response", lambda: (station.start(), fetch_text(f"http://127.0.0.1:{port}/health"))
        forecast_paths = [f"/forecast?format={name}" for name in FORECAST_FORMATS]
        for path in (*forecast_paths, "/forecast?demand=1", f"/forecast?at={site.end:%F}", "/", "/metrics", "/health"):
            yield path, partial(fetch_text, f"http://127.0.0.1:{port}{path}")


def time_operations(list_operations, size):
    with tempfile.TemporaryDirectory() as root:
        site, times_s = Site(Path(root), size), {}
        os.sync()
        for label, operation in list_operations(site):
            time.sleep(1 - time.time() % 1)  # calls within one second would share a forecast
            start_s = time.perf_counter()
            operation()
            times_s[label] = time.perf_counter() - start_s
        return times_s


def time_fastest_operations(list_operations, size):
    """Most operations change the site, so each repetition has a new one."""
    runs = [time_operations(list_operations, size) for _ in range(REPEAT_COUNT)]
    return {label: min(times_s[label] for times_s in runs) for label in runs[0]}


def check_growth(table, list_operations):
    print("      Milliseconds at the small, the medium and the large site; then the large over the medium.")
    small, medium, large = (time_fastest_operations(list_operations, size) for size in SITE_SIZES)
    for label in large:
        times_ms = "".join(f"{1000 * times_s[label]:8,.0f}" for times_s in (small, medium, large))
        growth = max(large[label], MIN_COMPARED_S) / max(medium[label], MIN_COMPARED_S)
        table.check_at_most(f"{label:40}{times_ms}", growth, MAX_GROWTH, ".1f", goal=12)


def measure_commands(table):
    check_growth(table, list_commands)


def measure_sdk(table):
    check_growth(table, list_sdk_calls)


def measure_http(table):
    check_growth(table, list_http_routes)


if __name__ == "__main__":
    targets.run_benchmark(measure_commands, measure_sdk, measure_http)
