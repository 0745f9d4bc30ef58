"""`Station.close` stops all threads, is idempotent, and makes later calls raise."""

import inspect
import os
import signal
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

import pytest

from fedgame_coordinator.simulation.demo import find_free_ports
from fedgame_edge import ClosedError, LinkError, Station
from fedgame_edge.model.onnx_session import Model
from fedgame_edge.util import atomic_files
from tests.support.live_fleet import simulate_recent_load, wait_until

TIMEOUT_S = 30
START = datetime(2025, 3, 3, tzinfo=UTC)


def start_thread(function, *arguments):
    thread = threading.Thread(target=function, args=arguments, daemon=True)
    thread.start()
    return thread


def test_close_stops_run_in_another_thread_with_its_server_and_callbacks(tmp_path):
    threads_before = set(threading.enumerate())
    station, port, has_forecast = Station(tmp_path, timezone="UTC"), find_free_ports(1)[0], threading.Event()
    station.configure(http=str(port))
    station.on_forecast(lambda _: has_forecast.set())
    runner = start_thread(station.run)
    assert has_forecast.wait(TIMEOUT_S)
    with socket.create_connection(("127.0.0.1", port)):
        station.close()
        with atomic_files.lock_directory(tmp_path), pytest.raises(ConnectionRefusedError):
            socket.create_connection(("127.0.0.1", port))
        runner.join(TIMEOUT_S)
        wait_until(lambda: set(threading.enumerate()) <= threads_before, 5)
    with pytest.raises(ClosedError, match="is closed"):
        station.record(5)


def test_every_call_after_close_raises_except_stop_and_close(tmp_path):
    station = Station(tmp_path / "state")
    station.close()
    names = {name for name, _ in inspect.getmembers(Station, inspect.isfunction) if not name.startswith("_")}
    for name in (*(names - {"stop", "close"}), "__enter__", "timezone"):
        with pytest.raises(ClosedError):
            getattr(station, name)()
    station.stop()
    station.close()
    assert not (tmp_path / "state").exists()


def test_each_reading_that_races_with_close_is_stored_or_rejected(tmp_path):
    station, accepted = Station(tmp_path), []

    def record_until_closed():
        with pytest.raises(ClosedError):
            for index in range(20_000):
                station.record(7, START + timedelta(minutes=5 * index))
                accepted.append(index)

    with ThreadPoolExecutor() as pool:
        recording = pool.submit(record_until_closed)
        wait_until(lambda: len(accepted) > 10)
        for future in (pool.submit(station.close), pool.submit(station.close), recording):
            future.result(TIMEOUT_S)
    with Station(tmp_path) as reopened:
        load_kw = reopened.load_kw(START, START + timedelta(minutes=5 * accepted[-1]), 5)
    assert load_kw == [pytest.approx(7)] * accepted[-1]


def test_callback_can_close_the_station(tmp_path):
    station, is_closed = Station(tmp_path, timezone="UTC"), threading.Event()
    station.on_forecast(lambda _: (station.close(), is_closed.set()))
    runner = start_thread(station.run)
    assert is_closed.wait(TIMEOUT_S)
    runner.join(TIMEOUT_S)
    assert not runner.is_alive()


def test_signal_handler_can_close_the_station_that_its_thread_runs(tmp_path):
    station = Station(tmp_path, timezone="UTC")
    for minute in range(6):
        station.record(7, START + timedelta(minutes=minute))
    station.on_forecast(lambda _: signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1))
    previous_handler = signal.signal(signal.SIGUSR1, lambda *_: station.close())
    try:
        station.run()
    finally:
        signal.signal(signal.SIGUSR1, previous_handler)
    with Station(tmp_path) as reopened:
        assert reopened.load_kw(START, START + timedelta(minutes=5), 5) == [pytest.approx(7)]


@pytest.mark.parametrize("batch_method", ["encode_features", "compute_loss_and_gradient", "run_head"])
def test_stop_interrupts_training_at_the_next_batch(tmp_path, monkeypatch, batch_method):
    run_batch, niceness, completed_batches = getattr(Model, batch_method), os.nice(0), []

    def run_batch_and_stop(*arguments):
        result = run_batch(*arguments)
        if threading.current_thread().name == "training":
            completed_batches.append(os.nice(0))
            station.stop()
        return result

    with Station(tmp_path, timezone="UTC") as station:
        station.import_load(simulate_recent_load(3, 20, "district"))
        monkeypatch.setattr(Model, batch_method, run_batch_and_stop)
        station.run()
        assert completed_batches == [min(19, niceness + 5)] and os.nice(0) == niceness
        assert station._state.learning.read_progress().trained_at_s is None


def test_close_cancels_a_join_that_gets_no_response(tmp_path):
    station = Station(tmp_path, timezone="UTC")
    with socket.create_server(("127.0.0.1", 0)) as server, ThreadPoolExecutor() as pool:
        joining = pool.submit(station.join, f"127.0.0.1:{server.getsockname()[1]}/{'a' * 52}")
        with server.accept()[0]:
            station.close()
            with pytest.raises(LinkError, match=r"stop|cancel"):
                joining.result()
