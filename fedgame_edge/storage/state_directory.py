"""A station's state directory: one database, and a store for each kind of state."""

from pathlib import Path

from fedgame_edge.storage.load import LoadStore
from fedgame_edge.storage.membership import LinkStore
from fedgame_edge.storage.migrations.station_database import SCHEMA
from fedgame_edge.storage.models import PackageStore, TrainingStore
from fedgame_edge.storage.sessions import SessionStore
from fedgame_edge.storage.settings import SettingsStore
from fedgame_edge.storage.signals import SignalStore
from fedgame_edge.util.errors import InputError
from fedgame_edge.util.sqlite import Database


class StateDirectory:
    def __init__(self, path: Path) -> None:
        if path.exists() and not path.is_dir():
            raise InputError(f"the state directory {path} is a file")
        self.path = path
        self.database = Database(path / "station.db", SCHEMA)
        self.settings = SettingsStore(self.database)
        self.load = LoadStore(self.database, lambda: self.settings.read_settings().site_limit_kw or 0)
        self.sessions = SessionStore(self.load)
        self.packages = PackageStore(self.database)
        self.signals = SignalStore(self.database)
        self.learning = TrainingStore(self.database)
        self.link = LinkStore(self.database)
