"""Simulated OCPP chargers: their reading history, their frames, and their connections through the relay."""

import itertools
import json
import threading
import time
from array import array
from contextlib import ExitStack, contextmanager
from datetime import UTC, datetime

import numpy as np
from websockets.sync.client import connect
from websockets.sync.server import serve

from fedgame_coordinator.simulation.demo import find_free_ports
from fedgame_coordinator.util import subprocesses
from fedgame_edge.storage.state_directory import StateDirectory
from fedgame_edge.storage.write_ahead_log import MeterKey, ReadingBatch
from fedgame_edge.timeseries.load_series import DAY_S
from fedgame_edge.timeseries.meters.readings import OCPP_SOURCE, ReadingKind
from tests.support.live_fleet import COMMAND, wait_until

YEAR_DAYS = 365
SESSION_S = 4 * 3600


class SimulatedCharger:
    """Draws power half of the time, with measurement noise, and starts a new transaction every four hours."""

    def __init__(self, number):
        self.name = f"CP{number}"
        self.meter = f"{self.name}/1"
        self._phase_s = 5820 * number
        self._rng = np.random.default_rng(number)
        self._register_kwh = 1000.0
        self._read_at_s = None
        self._transaction = None

    def generate_readings(self, time_s):
        """Return the register in kWh and the power in kW at `time_s`, which must follow the previous call's times."""
        noise = 1 + 0.02 * self._rng.standard_normal(len(time_s))
        power_kw = np.maximum(0, 11 * np.sin((time_s + self._phase_s) / 8400)) * noise
        hours = np.diff(time_s, prepend=self._read_at_s or time_s[0]) / 3600
        register_kwh = self._register_kwh + np.cumsum(power_kw * hours)
        self._register_kwh, self._read_at_s = register_kwh[-1], time_s[-1]
        return register_kwh.round(3), power_kw.round(3)

    def generate_calls(self, time_s):
        """Return the calls that the charger sends at `time_s`, each with the back office's result."""
        register_wh, power_w = (round(1000 * each[0]) for each in self.generate_readings(np.array([time_s])))
        timestamp = {"timestamp": datetime.fromtimestamp(time_s, UTC).isoformat(timespec="milliseconds")}
        transaction = int(time_s + self._phase_s) // SESSION_S
        exchanges = []
        if transaction != self._transaction:
            if self._transaction:
                stop = {"transactionId": self._transaction, "meterStop": register_wh, **timestamp}
                exchanges.append(("StopTransaction", stop, {}))
            start = {"connectorId": 1, "meterStart": register_wh, **timestamp}
            exchanges.append(("StartTransaction", start, {"transactionId": transaction}))
            self._transaction = transaction
        values = [{"value": str(register_wh)}, {"measurand": "Power.Active.Import", "value": str(power_w)}]
        report = {"connectorId": 1, "transactionId": transaction, "meterValue": [{"sampledValue": values, **timestamp}]}
        exchanges.append(("MeterValues", report, {}))
        return [
            ([2, f"{time_s:.0f}-{number}", action, payload], [3, f"{time_s:.0f}-{number}", result])
            for number, (action, payload, result) in enumerate(exchanges)
        ]


def generate_history_times_s(end_s, step_s, dense_days, day_count=YEAR_DAYS):
    """Return times that are `step_s` apart, and 60 s apart in the last `dense_days`. Each has up to 1 s of jitter."""
    dense_from_s = end_s - dense_days * DAY_S
    time_s = np.append(np.arange(end_s - day_count * DAY_S, dense_from_s, step_s), np.arange(dense_from_s, end_s, 60))
    return time_s + np.random.default_rng(0).random(len(time_s)).round(3)


def store_history(directory, chargers, time_s):
    """Store the registers at `time_s`, and the power of the last 15 days: a station keeps no older power readings."""
    state = StateDirectory(directory)
    state.settings.update_settings(timezone="UTC")
    for charger in chargers:
        register_kwh, power_kw = charger.generate_readings(time_s)
        register = np.stack([np.full(len(time_s), ReadingKind.REGISTER_KWH), time_s, register_kwh], 1)
        power = np.stack([np.full(len(time_s), ReadingKind.POWER_KW), time_s, power_kw], 1)
        rows = array("d", np.append(register, power[time_s >= time_s[-1] - 15 * DAY_S]).tobytes())
        state.load.write_ahead_log.append_batch(
            ReadingBatch({MeterKey(OCPP_SOURCE, charger.meter, charger.meter): rows})
        )
        state.load.checkpoint_log()
    state.database.close()


def append_to_log(path, chargers, times_s):
    """Append the lines that the relay would have logged at `times_s`, in one write."""
    lines = []
    for time_s, charger in itertools.product(times_s, chargers):
        entry = {"received": datetime.fromtimestamp(time_s, UTC).isoformat(), "charger": charger.name}
        for call, result in charger.generate_calls(time_s):
            lines += [json.dumps({**entry, "frame": frame}) + "\n" for frame in (call, result) if frame[-1]]
    with path.open("ab", buffering=0) as log:
        log.write("".join(lines).encode())


@contextmanager
def run_chargers_through_relay(path, chargers, interval_s):
    """Report to a back office through a real relay that logs to `path`. Yield the relay's process."""
    relay_port, back_office_port = find_free_ports(2)
    results = {}
    stop = threading.Event()

    def handle_charger(connection):
        for message in connection:
            connection.send(json.dumps(results.pop(json.loads(message)[1])))

    def send_reports(connections):
        while not stop.wait(interval_s):
            for charger, connection in zip(chargers, connections, strict=True):
                for call, result in charger.generate_calls(time.time()):
                    results[call[1]] = result
                    connection.send(json.dumps(call))
                    connection.recv()

    with ExitStack() as stack:
        server = stack.enter_context(serve(handle_charger, "127.0.0.1", back_office_port, subprotocols=["ocpp1.6"]))
        threading.Thread(target=server.serve_forever, daemon=True).start()
        relay_log = path.with_name("relay.log")
        command = [
            *COMMAND,
            "ocpp-relay",
            f"ws://127.0.0.1:{back_office_port}",
            "--listen",
            str(relay_port),
            "--log",
            str(path),
        ]
        relay = subprocesses.spawn_process(command, stack.enter_context(relay_log.open("wb")))
        stack.callback(subprocesses.stop_processes, relay)
        wait_until(lambda: f":{relay_port}" in relay_log.read_text(), description="the relay")
        connections = [
            stack.enter_context(
                connect(f"ws://127.0.0.1:{relay_port}/{charger.name}", subprotocols=["ocpp1.6"], proxy=None)
            )
            for charger in chargers
        ]
        reporter = threading.Thread(target=send_reports, args=[connections], daemon=True)
        reporter.start()
        stack.callback(reporter.join)
        stack.callback(stop.set)
        yield relay
