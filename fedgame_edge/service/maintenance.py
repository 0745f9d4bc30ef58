"""Daily maintenance of the state directory. The caller must hold its lock."""

import logging
import math
import time

from fedgame_edge.service.repair import repair_database
from fedgame_edge.storage import recovery
from fedgame_edge.storage.history_editor import edit_history
from fedgame_edge.storage.profiles import get_max_meter_days
from fedgame_edge.storage.state_directory import StateDirectory
from fedgame_edge.timeseries.load_series import DAY_S
from fedgame_edge.util import sqlite
from fedgame_edge.util.errors import StorageError

log = logging.getLogger(__name__)


class DailyMaintenance:
    def __init__(self, state: StateDirectory) -> None:
        self._state = state
        self._last_run_s = -math.inf

    def mark_due(self) -> None:
        self._last_run_s = -math.inf

    def run_if_due(self) -> None:
        """Once a day, repair the database, apply the retention limits, and write the snapshot."""
        if time.monotonic() - self._last_run_s < DAY_S:
            return
        state = self._state
        repair_database(state)
        try:
            profile = state.settings.get_profile()
            retention_days = profile.get_retention_days()
            with edit_history(state.load) as editor:
                editor.prune_history(retention_days)
                editor.compact_meters(get_max_meter_days(profile))
            if retention_days:
                state.signals.prune_values(retention_days, time.time())
            recovery.update_snapshot(state.database)
            sqlite.delete_rollback_copies(state.database.path)
        except (StorageError, OSError) as error:
            log.warning("daily maintenance failed, and no snapshot was written: %s", error)
        self._last_run_s = time.monotonic()
