"""The SDK, called with arguments of the wrong type."""

import inspect
import io
from contextlib import suppress
from datetime import UTC, datetime, timedelta

import numpy as np
import pytest

from fedgame_edge import FedgameError, InputError, Station, read_load
from fedgame_edge.timeseries.load_series import LoadSeries

START_TIME = datetime(2025, 3, 1, tzinfo=UTC)
HOUR = timedelta(hours=1)
VALID_ARGUMENTS = {
    "power_kw": 5,
    "register_kwh": 5,
    "limit_kw": 50,
    "factor": 2,
    "entry_id": 1,
    "start": START_TIME,
    "end": START_TIME + HOUR,
    "since": START_TIME,
    "plugged_in_at": START_TIME,
    "energy_kwh": 5,
    "path": "output",
    "charger": "A",
    "frame": [2, "1", "Heartbeat", {}],
    "name": "price",
    "times": [START_TIME, START_TIME + HOUR],
    "values": [1, 2],
    "load": LoadSeries(int(START_TIME.timestamp()), 900, np.ones(4, np.float32)),
    "file": io.StringIO(),
}
INVALID_VALUES = ["twenty", b"20", ["x"], [None], {"x": 1.5}, 1.5, float("nan"), None, START_TIME.date(), object()]
METHODS = [name for name, member in vars(Station).items() if inspect.isfunction(member) and name[0] != "_"]


@pytest.fixture
def station(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # an invalid argument may be a valid relative path
    with Station("state", timezone="UTC") as station:
        yield station


@pytest.mark.parametrize(
    "method", [name for name in METHODS if len(inspect.signature(vars(Station)[name]).parameters) > 1]
)
def test_invalid_argument_raises_only_sdk_errors(station, method):
    call = getattr(station, method)
    parameters = inspect.signature(call).parameters
    required = {name: VALID_ARGUMENTS.get(name) for name, each in parameters.items() if each.default is each.empty}
    for name in parameters:
        with pytest.raises(InputError, match=f"^{name} must be "):
            call(**required | {name: object()})
        for value in INVALID_VALUES:
            if value is not parameters[name].default:
                with suppress(FedgameError):
                    call(**required | {name: value})


def test_unambiguous_values_are_converted(station):
    station.set_site_limit("20")
    station.record(np.float32(7), START_TIME, meter=1)
    assert station.forecast(START_TIME).site_limit_kw == 20
    assert station.load_kw(START_TIME, START_TIME + HOUR, np.int64(15))[0] == 7


def test_ambiguous_values_are_rejected(station):
    with pytest.raises(InputError, match="share_forecast must be True or False"):
        station.join(share_forecast="no")
    with pytest.raises(InputError, match="sources must be a list") as raised:
        station.configure(sources="mqtt://me:SECRET@localhost/power")
    assert "SECRET" not in str(raised.value)
    with pytest.raises(InputError, match="timezone must be a string"):
        read_load("meter.csv", timezone=UTC)
