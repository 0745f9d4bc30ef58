"""Reports the status and the warnings of a station's signals.

Like day-ahead prices, a signal should cover today and, from `EVENING_HOUR`, tomorrow.
"""

from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime, time, timedelta, tzinfo

import numpy as np

from fedgame_edge.schema.federation import SignalState
from fedgame_edge.schema.reports import HealthWarning, SignalStatus
from fedgame_edge.schema.signals import SIGNAL_CHANNEL_COUNT, SignalUsage
from fedgame_edge.schema.training import Manifest
from fedgame_edge.signals.sync_schedule import create_sync_schedule, list_late_signals
from fedgame_edge.storage.settings import SettingsStore, build_calendar
from fedgame_edge.storage.signals import SignalStore
from fedgame_edge.timeseries.load_series import DAY_S
from fedgame_edge.timeseries.signal_series import HOUR_S

EVENING_HOUR = 18
TOLERANCE_S = 2 * HOUR_S  # a market's time zone may differ from the site's
_FLEET_SIGNAL_REMEDY = "Ask the operator to publish it, and to set the fleet's exchange time after its publication."
_SITE_SIGNAL_REMEDY = "Supply newer values, or remove it with `signal {name} --remove`."


@dataclass
class SignalMonitor:
    store: SignalStore
    settings: SettingsStore
    get_manifest: Callable[[], Manifest]

    def list_statuses(self) -> list[SignalStatus]:
        state = self.store.read_state()
        zone = build_calendar(self.settings.read_settings()).zone
        statuses = []
        for name in state.list_names():
            values_by_source = {}
            if name in state.site_names:
                values_by_source["site"] = self.store.get_local_values(name)
            if name in state.get_fleet_series():
                values_by_source[state.get_fleet_series()[name]] = self.store.get_fleet_values(name)
            bounds_s = [bound_s for values in values_by_source.values() for bound_s in values.get_span_s() or ()]
            known_from = datetime.fromtimestamp(min(bounds_s), zone) if bounds_s else None
            known_until = datetime.fromtimestamp(max(bounds_s), zone) if bounds_s else None
            in_use = bool(bounds_s) and self._check_usage(state, name) is None
            statuses.append(SignalStatus(name, " and ".join(values_by_source), known_from, known_until, in_use))
        return statuses

    def list_warnings(self, at_s: float) -> list[HealthWarning]:
        state = self.store.read_state()
        names = state.list_names()
        warnings = (self._check_usage(state, name) or self._check_coverage(state, name, at_s) for name in names)
        return [warning for warning in warnings if warning]

    def get_fleet_usage(self, at_s: float) -> dict[str, SignalUsage]:
        """Return the usage of each signal that the fleet names. With noise, omit what depends on load values."""
        state = self.store.read_state()
        usage = {channel.name: SignalUsage(0) for channel in state.get_listings() if channel.name}
        for status in self.list_statuses() if usage else ():
            if status.name in usage:
                flags = SignalUsage.STORED if status.known_until else SignalUsage(0)
                if self._check_coverage(state, status.name, at_s):
                    flags |= SignalUsage.MISSING
                if status.known_until and not self.settings.read_settings().privacy:
                    flags |= SignalUsage.USED if status.in_use else SignalUsage.UNUSED
                usage[status.name] = flags
        return usage

    def _check_usage(self, state: SignalState, name: str) -> HealthWarning | None:
        if name not in state.indices:
            cause = f"It is not used: a station takes {SIGNAL_CHANNEL_COUNT} signals, and the fleet's come first."
            remedy = "Remove one of the site's own signals."
        elif state.indices[name] >= self.get_manifest().signals:
            cause = "It is not used, because this station's model package takes no signals."
            remedy = "Change to this release's package: in a fleet, the operator assigns it."
        elif name in state.withheld_names:
            cause = "It is not used, because it isolates a few hours, and training on it could show their load."
            remedy = "It is used automatically once it varies over more of the days whose load is known."
        else:
            return None
        return HealthWarning("unused_signal", f"signal {name}", cause, remedy)

    def _check_coverage(self, state: SignalState, name: str, at_s: float) -> HealthWarning | None:
        zone = build_calendar(self.settings.read_settings()).zone
        hour_s = int(at_s // HOUR_S) * HOUR_S
        future = self.store.read_hourly_means(state, name, hour_s, hour_s + 2 * DAY_S)
        gap_hours = (future.end_s - hour_s) // HOUR_S - int(np.count_nonzero(~np.isnan(future.values)))
        if not len(future.values):
            cause = "It has no values for the hours ahead, so the forecast does not use it."
        elif gap_hours:
            cause = f"It lacks values for {gap_hours} of the hours ahead. The forecast does not use it there."
        elif future.end_s < _get_expected_end_s(at_s, zone) or _has_missed_sync(state, name, at_s):
            cause = f"It is late: its values end at {datetime.fromtimestamp(future.end_s, zone):%Y-%m-%d %H:%M}."
            cause += " The forecast does not use it after that time."
        else:
            return None
        remedy = _SITE_SIGNAL_REMEDY.format(name=name) if name in state.site_names else _FLEET_SIGNAL_REMEDY
        return HealthWarning("missing_signal", f"signal {name}", cause, remedy)


def _get_expected_end_s(at_s: float, zone: tzinfo) -> float:
    now = datetime.fromtimestamp(at_s, zone)
    days = 2 if now.hour >= EVENING_HOUR else 1
    return datetime.combine(now.date() + timedelta(days), time(), zone).timestamp() - TOLERANCE_S


def _has_missed_sync(state: SignalState, name: str, at_s: float) -> bool:
    schedule = create_sync_schedule(state, station_id=None)
    if schedule is None or name in state.site_names:
        return False
    earliest_s = schedule.get_previous_time_s(at_s)
    return state.synced_at_s >= earliest_s and name in list_late_signals(state, earliest_s)
