"""Runs part of a day's workload against a real `serve`: station exchanges, metrics scrapes and page refreshes.

The clock that `serve` shares with the clients skips idle time, and all work takes its real time. The CPU time of an
idle `serve` is therefore measured separately.
"""

import os
import re
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from urllib.request import urlopen

import numpy as np

from benchmarks.support.load_generator import LoadGenerator
from fedgame_coordinator.storage.fleet_store import FleetStore
from fedgame_coordinator.storage.station_registry import Roster

SCRAPE_INTERVAL_S = 60
RENEWAL_INTERVAL_S = 150  # each of 100,000 stations renews its certificate about twice a year


def read_cpu_s(pid):
    user, system = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:13]
    return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")


def fetch_text(url):
    with urlopen(url, timeout=120) as response:
        return response.read().decode()


class DailyWorkload:
    def __init__(self, fleet, page_url, set_time):
        self._pids = [fleet.process.pid, *fleet.list_broker_pids()]
        self._roster = Roster(FleetStore(fleet.state))
        self._url, self._set_time = page_url, set_time

    def read_cpu_s(self):
        """Return the CPU seconds of `serve` and its Mosquitto so far."""
        return sum(map(read_cpu_s, self._pids))

    def measure_idle_share(self, duration_s):
        """Return the share of one core that is used while idle."""
        before_s = self.read_cpu_s()
        time.sleep(duration_s)
        return (self.read_cpu_s() - before_s) / duration_s

    def run_period(self, duration_s, clients):
        """Start `clients` at random times. Return the CPU seconds used until the last has disconnected."""
        before_s, start_s, generator = self.read_cpu_s(), time.time(), LoadGenerator()
        end_s = start_s + duration_s
        start_times_s = sorted(np.random.default_rng(0).uniform(start_s, end_s, len(clients)), reverse=True)
        pending_clients = list(clients)
        tasks_due_s = dict.fromkeys([self._scrape_metrics, self._refresh_page, self._renew_station], start_s)
        running = {}
        with ThreadPoolExecutor() as pool:
            while (now_s := time.time()) < end_s or pending_clients:
                while start_times_s and start_times_s[-1] <= now_s:
                    start_times_s.pop()
                    generator.add_client(pending_clients.pop())
                for task, due_s in tasks_due_s.items():
                    if task in running and running[task].done():
                        tasks_due_s[task] = now_s + running.pop(task).result()
                    elif task not in running and due_s <= now_s:
                        running[task] = pool.submit(task)
                is_idle = generator.is_only_awaiting_rounds() and not running
                if is_idle:
                    self._set_time(max(time.time(), min(end_s, *start_times_s[-1:], *tasks_due_s.values())))
                generator.poll_sockets(0 if is_idle else 0.01)
            generator.run_until_done(120)
        return self.read_cpu_s() - before_s

    # Each periodic task returns the seconds until its next run.

    def _scrape_metrics(self):
        start_s = time.monotonic()
        assert "fedgame_serving 1" in fetch_text(f"{self._url}metrics")
        return SCRAPE_INTERVAL_S - (time.monotonic() - start_s)

    def _refresh_page(self):
        return float(re.search(r'data-refresh-s="(.+?)"', fetch_text(self._url))[1])

    def _renew_station(self):
        self._roster.save_entry(replace(self._roster.find_entry("name", "Site 00000"), renewed_s=time.time()))
        return RENEWAL_INTERVAL_S
