"""Runs a station under the workload of a large site, through the operations that use the most memory."""

import json
import os
import re
import sqlite3
import subprocess
import sys
import threading
import time
import urllib.error
import urllib.request
from collections import Counter
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from datetime import UTC, datetime
from itertools import chain, product

import numpy as np
from paho.mqtt import subscribe

from benchmarks.support.charger_simulator import (
    YEAR_DAYS,
    SimulatedCharger,
    append_to_log,
    generate_history_times_s,
    run_chargers_through_relay,
)
from fedgame_coordinator.simulation.demo import find_free_ports
from fedgame_coordinator.storage.fleet_store import FleetStore
from fedgame_coordinator.storage.signals import FleetSignalStore
from fedgame_coordinator.util import subprocesses
from fedgame_edge.model.package import Package
from fedgame_edge.storage.membership import MembershipFiles
from fedgame_edge.storage.state_directory import StateDirectory
from fedgame_edge.timeseries.load_series import DAY_S
from tests.support import rejection_cases, releases
from tests.support.live_fleet import LiveFleet, run_plain_mosquitto, wait_until
from tests.support.memory_monitor import MemoryMonitor
from tests.support.signals import generate_irradiance, generate_prices

CHARGER_COUNT = 20
REPORT_INTERVAL_S = 6
BACKLOG_S = 12 * 3600  # logged by the relay while the station is stopped for its upgrade
SITE_LIMIT_KW = 250  # with a limit, each forecast of load is followed by one of demand
PAGES = ("/", "/forecast", "/forecast?format=csv&demand=1", "/forecast?format=flexibility", "/metrics", "/health")
FETCH_INTERVAL_S = 3
TIMEOUT_S = 600
FIRST_RELEASE_SCRIPT = """
import sys
from datetime import UTC, datetime
import numpy as np
from fedgame_edge import Station
history = np.load(sys.argv[2])
times = [datetime.fromtimestamp(time_s, UTC) for time_s in history["time_s"].tolist()]
with Station(sys.argv[1], timezone="UTC") as station:
    for meter in set(history) - {"time_s"}:
        for timestamp, register_kwh in zip(times, history[meter].tolist()):
            station.record_energy(register_kwh, timestamp, meter=meter)
"""


def record_year_with_first_release(directory, chargers, end_s, release_env):
    time_s = generate_history_times_s(end_s, 900, 3)
    history_file = directory.with_name("history.npz")
    np.savez(
        history_file, time_s=time_s, **{charger.meter: charger.generate_readings(time_s)[0] for charger in chargers}
    )
    command = [sys.executable, "-c", FIRST_RELEASE_SCRIPT, directory, history_file]
    subprocess.run(command, env=os.environ | release_env, check=True)


def write_year_of_sessions(path, end_s):
    """Write an export with two sessions a day for each charger, in which each car stays after it is full."""
    rng = np.random.default_rng(0)
    lines = ["Station,Plug in,Charging end,Unplug,Energy (kWh)"]
    for start_s, number in product(range(end_s - YEAR_DAYS * DAY_S, end_s - DAY_S, DAY_S // 2), range(CHARGER_COUNT)):
        times_s = start_s + np.cumsum(rng.integers(3600, 4 * 3600, 3))
        times = ",".join(datetime.fromtimestamp(time_s, UTC).isoformat() for time_s in times_s.tolist())
        lines.append(f"CP{number},{times},{7 * (times_s[1] - times_s[0]) / 3600:.2f}")
    path.write_text("\n".join(lines))


def publish_year_of_signals(fleet, now_s):
    store = FleetStore(fleet.state)
    for signal in generate_year_of_signals(now_s):
        FleetSignalStore(store).publish_signal(signal, "", now_s)
    store.database.close()


def generate_year_of_signals(now_s):
    start_s = (int(now_s) // DAY_S - YEAR_DAYS) * DAY_S
    return generate_prices(start_s, YEAR_DAYS + 4), generate_irradiance(start_s, YEAR_DAYS + 7)


class SiteWorkload(ExitStack):
    """Each public step returns when its operation is complete, and raises if that does not happen in time."""

    def __init__(self, root, program):
        """`program` is the path of the gateway's `fedgame-edge` command."""
        super().__init__()
        self._root = root
        self._program = program
        self._directory = root / "station"
        self._frame_log = root / "frames.jsonl"
        self._log = root / "station.log"
        self._chargers = [SimulatedCharger(number) for number in range(CHARGER_COUNT)]
        self.fetch_counts = Counter()

    def prepare_state(self):
        """Record a year with release 0.1.0. The chargers continue to report after it stops."""
        self._fleet = self.enter_context(LiveFleet(self._root, "--host", "127.0.0.1"))
        now_s = int(time.time())
        release_env = releases.check_out_release(releases.FIRST_RELEASE_COMMIT, self._root / "first-release")
        record_year_with_first_release(self._directory, self._chargers, now_s - BACKLOG_S, release_env)
        assert _read_storage_format(self._directory) == 1

        publish_year_of_signals(self._fleet, now_s)
        append_to_log(self._frame_log, self._chargers, range(now_s - BACKLOG_S, int(time.time()), 60))
        self.relay = self.enter_context(run_chargers_through_relay(self._frame_log, self._chargers, REPORT_INTERVAL_S))
        self._site_broker_port, _ = self.enter_context(run_plain_mosquitto(self._root))

    def run_migration(self):
        """Start the current `join` on that state, and wait until it has read the whole log."""
        (self._http_port,) = find_free_ports(1)
        options = {
            "--state": self._directory,
            "--source": f"file:{self._frame_log}",
            "--http": self._http_port,
            "--publish": f"mqtt://127.0.0.1:{self._site_broker_port}/site",
        }
        command = [
            self._program,
            "join",
            self._fleet.create_invite("site"),
            "--share-forecast",
            "--allow-operator-model",
        ]
        command += chain(*options.items())
        self.process = subprocesses.spawn_process(list(map(str, command)), self.enter_context(self._log.open("wb")))
        self.callback(subprocesses.stop_processes, self.process)
        self.memory = self.enter_context(closing(MemoryMonitor(self.process.pid)))
        self._wait_until("its page", lambda: "the forecast is at" in self._log.read_text())
        assert _read_storage_format(self._directory) > 1
        self._state = StateDirectory(self._directory)
        self.callback(self._state.database.close)
        self._start_polling_pages()
        self._wait_until("the log's last lines", self._is_up_to_date)

    def run_quick_rounds(self):
        self._wait_for_training(Package.load_shipped(900))

    def add_sessions(self):
        """Import a year of sessions and declare a limit, so that the pages forecast demand and flexibility."""
        write_year_of_sessions(export := self._root / "sessions.csv", int(time.time()) - BACKLOG_S)
        for arguments in (["import", export, "--all-stations"], ["site", "--site-limit", str(SITE_LIMIT_KW)]):
            subprocess.run([self._program, *arguments, "--state", self._directory], check=True, capture_output=True)
        self.fetch_counts.clear()
        self._wait_until("each page", lambda: all(self.fetch_counts[page] > 1 for page in PAGES))

    def change_to_shipped_package(self):
        """Assign the five-minute package, which reads the most load."""
        self._fleet.run_command("assign", "site", "--interval", "5min")
        self._trigger_round()
        self._wait_for_training(Package.load_shipped(300))

    def change_to_operators_package(self):
        """Assign a package that the station must download and verify."""
        package = rejection_cases.write_modified_package(self._root / "own.fgm", 1)
        self._fleet.run_command("assign", "site", "--model", self._root / "own.fgm")
        self._trigger_round()
        self._wait_for_training(package)

    def renew_membership(self):
        """Backdate the membership by 100 days, so that the station renews it."""
        files = MembershipFiles(self._directory)
        started_s = time.time()
        files.write_membership(replace(files.require_membership(), renewed_s=started_s - 100 * DAY_S))
        self._trigger_round()
        self._wait_until("a renewal", lambda: files.require_membership().renewed_s > started_s)
        self._wait_until("a round", lambda: (self._state.link.read_record().last_update_s or 0) > started_s)

    def repair_database(self):
        """Corrupt the root page of the `days` table while the station runs, and wait for the repair and a round."""
        database = self._state.database
        ((page_bytes,),) = database.query("PRAGMA page_size")
        ((page,),) = database.query("SELECT rootpage FROM sqlite_master WHERE name = 'days'")
        rounds = self._state.learning.read_progress().rounds
        with database.path.open("r+b") as file:
            os.pwrite(file.fileno(), b"\xff" * page_bytes, (page - 1) * page_bytes)
        self._trigger_round()
        database.close()
        self._wait_until("the repair", lambda: "rebuilt" in self._log.read_text())
        self._wait_until("a round", lambda: self._state.learning.read_progress().rounds > rounds)
        self._wait_until("new readings", self._is_up_to_date)

    def get_published_forecast(self):
        return json.loads(subscribe.simple("site", hostname="127.0.0.1", port=self._site_broker_port).payload)

    def _fetch_page(self, page):
        with urllib.request.urlopen(f"http://127.0.0.1:{self._http_port}{page}", timeout=TIMEOUT_S) as response:
            return response.read().decode()

    def _start_polling_pages(self):
        """Poll each page from its own thread, all at the same instant."""
        stop = threading.Event()

        def poll_page(page):
            while not stop.wait(FETCH_INTERVAL_S - time.time() % FETCH_INTERVAL_S):
                with suppress(urllib.error.HTTPError):  # until there are sessions, and while the database is damaged
                    self._fetch_page(page)
                    self.fetch_counts[page] += 1

        for page in PAGES:
            reader = threading.Thread(target=poll_page, args=[page], daemon=True)
            reader.start()
            self.callback(reader.join)
        self.callback(stop.set)

    def _is_up_to_date(self):
        match = re.search(r"^fedgame_last_reading_timestamp_seconds (\S+)", self._fetch_page("/metrics"), re.MULTILINE)
        return match and time.time() - float(match[1]) < 2 * REPORT_INTERVAL_S

    def _trigger_round(self):
        """Backdate the last round by a day, and change the signals' revision so that the scheduler checks again."""
        time.sleep(2)  # for the previous exchange to end
        with self._state.signals.edit_state() as signals:
            progress = self._state.learning.read_progress()
            self._state.learning.save_progress(replace(progress, trained_at_s=progress.trained_at_s - DAY_S))
            signals.revision += 1

    def _wait_for_training(self, package):
        def is_trained():
            progress = self._state.learning.read_progress()
            is_idle = (
                progress.quick_rounds_history_days > 0
                and not progress.quick_rounds_left
                and not progress.upload_state.outbox
            )
            return is_idle and len(self._state.signals.read_state().quick_trained_names) == 2

        self._wait_until("the package", lambda: self._state.settings.read_settings().package == package.id)
        self._wait_until("its quick rounds, with both signals", is_trained)

    def _wait_until(self, description, condition):
        def is_met():
            time.sleep(1)
            assert self.process.poll() is None, self._log.read_text()
            return condition()

        wait_until(is_met, TIMEOUT_S, description)


def _read_storage_format(directory):
    with closing(sqlite3.connect(directory / "station.db")) as connection:
        return connection.execute("PRAGMA user_version").fetchone()[0]
