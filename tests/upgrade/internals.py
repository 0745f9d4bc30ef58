"""The only internal names that the tests of format 2 use. After a rename or a new serializer, change only this file."""

import functools
import importlib
import pkgutil
from contextlib import contextmanager

from fedgame_cli.main import app
from fedgame_coordinator.simulation.demo import find_free_ports
from fedgame_coordinator.web.app import WebServer
from fedgame_edge.model.onnx_session import Model
from fedgame_edge.model.package import Package
from fedgame_edge.protocol import messages
from fedgame_edge.util import serialization
from tests.support.live_fleet import run_plain_mosquitto, wait_until

__all__ = ["app", "find_free_ports", "run_plain_mosquitto", "wait_until"]


@functools.cache
def list_record_types():
    """Return every type that is stored, sent or reported, wherever it is defined."""
    for package in map(importlib.import_module, ("fedgame_edge", "fedgame_coordinator")):
        for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
            importlib.import_module(module.name)
    return {each for each in serialization.RECORD_NAMES if each.__module__.startswith("fedgame_")}


def reencode_record(record_type, data):
    """Decode msgpack `data` as `record_type`, and encode it again. Raises if it is no such record."""
    return serialization.pack_record(serialization.unpack_record(record_type, data))


def reencode_message(payload, key, direction):
    return messages.encode_message(messages.decode_message(payload, key, direction), key, direction)


def run_package_graphs(data):
    """Run the forecast and training graphs of a model package. Raises if a tensor is missing."""
    Model(Package(data)).validate_graphs()


@contextmanager
def serve_fleet_page(state_directory, address):
    page = WebServer(state_directory, address, None)
    page.start_serving()
    try:
        yield
    finally:
        page.stop_serving()
