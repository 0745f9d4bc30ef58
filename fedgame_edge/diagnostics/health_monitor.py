"""Collects a station's health warnings: the one list that the forecast, `status`, `doctor` and the pages show."""

from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from fedgame_edge.diagnostics import load_and_forecast_checks
from fedgame_edge.federation.learner_manager import LearnerManager
from fedgame_edge.model.preprocessing import LIMIT_WINDOW_DAYS
from fedgame_edge.schema.reports import HealthWarning
from fedgame_edge.schema.settings import Settings
from fedgame_edge.signals.monitor import SignalMonitor
from fedgame_edge.storage import catalog, forecast_archive
from fedgame_edge.storage.load import LoadStore
from fedgame_edge.storage.recorder import read_source_problems
from fedgame_edge.storage.settings import SettingsStore, build_calendar
from fedgame_edge.timeseries.load_series import DAY_S
from fedgame_edge.timeseries.resampling import SLOT_S
from fedgame_edge.util.sqlite import Database

_DEFAULT_SOURCE_REMEDY = "Check the source's address, its options and what it connects to."

_Check = Callable[[Settings, int], list[HealthWarning]]  # takes the start of the current slot


@dataclass
class HealthMonitor:
    database: Database
    settings: SettingsStore
    load: LoadStore
    learners: LearnerManager
    signal_monitor: SignalMonitor
    _cache: dict[str, tuple[Hashable, list[HealthWarning]]] = field(default_factory=dict, init=False)

    def list_warnings(self, at_s: float) -> list[HealthWarning]:
        """Return the warnings as of `at_s`. The slow checks are cached until the slot or the stored load changes."""
        slot_s = int(at_s // SLOT_S) * SLOT_S
        with self.load.lock_view():
            settings, version = self.settings.read_settings(), self.load.get_version()

            def run_cached(name: str, check: _Check, *key: object) -> list[HealthWarning]:
                if name not in self._cache or self._cache[name][0] != (slot_s, *key):
                    self._cache[name] = (slot_s, *key), check(settings, slot_s)
                return self._cache[name][1]

            return [
                *run_cached("load", self._check_load, version, settings.fleet),
                *_iter_source_warnings(self.load, at_s),
                *self.signal_monitor.list_warnings(at_s),
                *run_cached("limit", self._check_site_limit, version, settings.site_limit_kw),
                *run_cached("drift", self._check_drift, catalog.read_revision(self.database)),
            ]

    def _check_load(self, settings: Settings, slot_s: int) -> list[HealthWarning]:
        known_until_s = self.load.find_last_known_s(slot_s + SLOT_S)
        end_s = known_until_s or slot_s
        span_s = end_s - load_and_forecast_checks.CHECKED_DAYS * DAY_S, min(slot_s + SLOT_S, end_s + 2 * DAY_S)
        site = self.load.get_site_load(*span_s)
        zone = build_calendar(settings).zone
        start_s, older_days = site.series.start_s, 0
        if any(0 < entry.start_s < start_s for entry in self.load.get_catalog().entries.values()):
            is_mostly_known = site.series.is_known().mean() > 0.5
            older_days = (
                load_and_forecast_checks.MIN_HISTORY_DAYS if is_mostly_known else self.load.count_stored_days(start_s)
            )
        warnings = load_and_forecast_checks.check_load(site, known_until_s, older_days, slot_s + SLOT_S - 1, zone)
        if settings.fleet:
            warnings += load_and_forecast_checks.check_load_age(known_until_s, slot_s, zone)
        return [*warnings, *load_and_forecast_checks.check_meter_clocks(self.load.get_catalog().get_meters(), slot_s)]

    def _check_site_limit(self, settings: Settings, slot_s: int) -> list[HealthWarning]:
        limit_kw = settings.site_limit_kw
        if limit_kw is None:
            return []
        learner = self.learners.load_learner()
        read_slots = partial(self.load.read_load, interval_s=SLOT_S)
        history = learner.read_history(read_slots, self.load.find_last_known_s, slot_s)
        if not learner.build_timeline(history, slot_s, slot_s).is_limit_exceeded(np.array([slot_s], np.int64))[0]:
            return []
        cause = (
            f"The load exceeded the declared site limit of {limit_kw:g} kW within its last {LIMIT_WINDOW_DAYS} days, "
            "so the forecast does not apply the limit."
        )
        remedy = (
            "Correct it with `site --site-limit KW`, or clear it with `none`. If a load manager has just begun to "
            f"enforce it, it applies after {LIMIT_WINDOW_DAYS} days within it."
        )
        return [HealthWarning("site_limit_exceeded", None, cause, remedy)]

    def _check_drift(self, settings: Settings, slot_s: int) -> list[HealthWarning]:
        lookback_s = load_and_forecast_checks.DRIFT_LOOKBACK_DAYS * DAY_S
        intervals_s = forecast_archive.list_archived_intervals_s(self.database, slot_s - lookback_s, slot_s)
        if len(intervals_s) < load_and_forecast_checks.DRIFT_DAYS or DAY_S % intervals_s[0]:
            return []
        interval_s = intervals_s[0]
        end_s = build_calendar(settings).floor_time(slot_s, interval_s)
        actual = self.load.read_measured_load(end_s - lookback_s, end_s, interval_s)
        served_kw = forecast_archive.read_archived_kw(self.database, actual)
        shape = load_and_forecast_checks.DRIFT_LOOKBACK_DAYS, -1
        served_kw = served_kw.reshape(*shape, served_kw.shape[1])
        return list(load_and_forecast_checks.check_forecast_drift(actual.kw.reshape(shape), served_kw))


def _iter_source_warnings(load: LoadStore, at_s: float) -> Iterator[HealthWarning]:
    for problem in read_source_problems(load).by_source.values():
        if not 0 < problem.until_s < at_s:
            remedy = _format_sentence(problem.remedy or _DEFAULT_SOURCE_REMEDY)
            yield HealthWarning("unreadable_source", problem.label, _format_sentence(problem.cause), remedy)


def _format_sentence(text: str) -> str:
    return text[:1].upper() + text[1:] + ("" if text.endswith((".", "?", "!")) else ".")
