from contextlib import ExitStack

import pytest

from fedgame_edge import Station
from fedgame_edge.service import forecasting
from fedgame_edge.service.scheduler import Scheduler
from tests.support.live_fleet import run_plain_mosquitto
from tests.support.outputs import MqttSubscriber


@pytest.fixture
def open_station(tmp_path):
    with ExitStack() as stack:

        def create_station(load=None, name="state", zone="UTC", interval_min=None):
            station = stack.enter_context(Station(tmp_path / name, timezone=zone))
            if load:
                station.import_load(load, interval_min=interval_min)
            return station

        yield create_station


@pytest.fixture
def no_training(monkeypatch):
    monkeypatch.setattr(Scheduler, "run_forever", lambda scheduler: scheduler._stop.wait())


@pytest.fixture
def site_broker(mosquitto, tmp_path, monkeypatch, no_training):
    monkeypatch.setattr(forecasting, "POLL_INTERVAL_S", 0.1)
    monkeypatch.setattr(forecasting, "MIN_REFRESH_INTERVAL_S", 0)
    with ExitStack() as stack:
        port, _ = stack.enter_context(run_plain_mosquitto(tmp_path))
        yield f"mqtt://127.0.0.1:{port}", MqttSubscriber(stack, port)
