"""Load forecasts for an EV charging site, trained on its gateway and improved by its fleet."""

from importlib import import_module
from typing import TYPE_CHECKING

from fedgame_edge.util.errors import ClosedError, FedgameError, InputError, LinkError, RefusedError, StorageError

if TYPE_CHECKING:
    from fedgame_edge.ingest.meter_file import read_load
    from fedgame_edge.model.forecast import DayForecast, Flexibility, Forecast, Risk
    from fedgame_edge.schema.reports import HealthWarning, HistoryEntry, SignalStatus, Status
    from fedgame_edge.schema.settings import Privacy
    from fedgame_edge.station import Station

__all__ = [
    "ClosedError",
    "DayForecast",
    "FedgameError",
    "Flexibility",
    "Forecast",
    "HealthWarning",
    "HistoryEntry",
    "InputError",
    "LinkError",
    "Privacy",
    "RefusedError",
    "Risk",
    "SignalStatus",
    "Station",
    "Status",
    "StorageError",
    "read_load",
]
_LAZY_EXPORT_MODULES = {
    **dict.fromkeys(("DayForecast", "Flexibility", "Forecast", "Risk"), "model.forecast"),
    **dict.fromkeys(("HealthWarning", "HistoryEntry", "SignalStatus", "Status"), "schema.reports"),
    "Privacy": "schema.settings",
    "Station": "station",
    "read_load": "ingest.meter_file",
}


def __getattr__(name: str) -> object:
    """Import `name` on first use, so that a command that needs no model does not load ONNX Runtime."""
    if name not in _LAZY_EXPORT_MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_LAZY_EXPORT_MODULES[name]}"), name)
