"""The mechanisms that limit a station's memory, and `MemoryMonitor`. The benchmark checks the actual figures."""

import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from datetime import UTC, datetime

import numpy as np
import pytest

from fedgame_edge import Station
from fedgame_edge.model import onnx_session
from fedgame_edge.service.dependency_wiring import StationComponents
from fedgame_edge.signals.privacy_filter import build_signal_matrix
from fedgame_edge.storage.state_directory import StateDirectory
from fedgame_edge.training import dataset
from tests.support.live_fleet import simulate_recent_load
from tests.support.memory_monitor import MemoryMonitor
from tests.support.signals import generate_prices


@pytest.fixture
def loaded_graphs(monkeypatch):
    loaded = []

    class SlowSession(onnx_session.OnnxSession):
        def __init__(self, content, threads):
            loaded.append(content)
            time.sleep(0.05)
            super().__init__(content, threads)

    monkeypatch.setattr(onnx_session, "OnnxSession", SlowSession)
    return loaded


def test_concurrent_threads_load_each_graph_once(tmp_path, loaded_graphs):
    learners = StationComponents(StateDirectory(tmp_path)).learners
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: learners.load_learner().model.validate_graphs(), range(4)))
    assert len(loaded_graphs) == len(set(loaded_graphs)) == 4


def test_forecast_blocks_while_caches_are_released_and_is_unchanged(tmp_path, loaded_graphs):
    with Station(tmp_path, timezone="UTC") as station, ThreadPoolExecutor(1) as pool:
        station.import_load(simulate_recent_load(1, 7))
        at = datetime.now(UTC).replace(second=0)
        before = station.forecast(at)
        count = len(loaded_graphs)
        with station._components.release_caches():
            after = pool.submit(station.forecast, at.replace(second=1))
            time.sleep(0.2)
            assert len(loaded_graphs) == count and not after.done()
        assert after.result().p90_kw == before.p90_kw and len(loaded_graphs) == 2 * count


def test_dataset_omits_unused_signal_channels_without_changing_batches(tmp_path, monkeypatch):
    history = simulate_recent_load(1, 20)
    learner = StationComponents(StateDirectory(tmp_path)).learners.load_learner()
    learner.signals = build_signal_matrix([None, generate_prices(history.start_s, 24)])
    timeline, origins = learner.build_timeline(history, history.start_s, history.end_s), np.arange(1200, 1216)
    sparse = learner._build_dataset(timeline, origins)
    monkeypatch.setattr(dataset, "_get_stored_signal_mask", lambda model, _: np.ones(model.manifest.signal_width, bool))
    dense = learner._build_dataset(timeline, origins)
    assert 4 * sparse.features["signal_features"].nbytes == dense.features["signal_features"].nbytes
    assert dense.get_batch()["signal_features"].any()
    assert np.array_equal(sparse.get_batch()["signal_features"], dense.get_batch()["signal_features"])


def test_resident_process_does_not_import_large_libraries():
    script = "import sys, fedgame_cli.station_process, fedgame_edge.outputs.http_api; print(*sys.modules)"
    module_names = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not {"cryptography", "jinja2", "typer"} & set(module_names)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_monitor_measures_a_short_peak_and_child_memory():
    script = """if True:
        import subprocess, sys
        input(); b"x" * 60_000_000; print(flush=True)
        input(); subprocess.run([sys.executable, "-c", "data = b'x' * 40_000_000; print(flush=True); input()"])
    """
    process = subprocess.Popen([sys.executable, "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0)
    peaks = []
    with process, closing(MemoryMonitor(process.pid)) as monitor:
        for _ in range(2):
            process.stdin.write(b"\n")
            process.stdout.readline()
            peaks.append(monitor.pop_peak())
        process.stdin.write(b"\n")
    assert 60 < peaks[0].total_mb < 90 and not peaks[0].children_mb
    assert 40 < peaks[1].children_mb < peaks[1].total_mb
