"""The SDK's public API."""

import math
import os
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from datetime import date, datetime
from pathlib import Path
from typing import TYPE_CHECKING, Self, TextIO

from fedgame_edge.model.forecast import UNKNOWN_DEPARTURES_MESSAGE, Flexibility, Forecast
from fedgame_edge.model.package import Package
from fedgame_edge.model.site_parameters import add_capacity_change, validate_limit_kw
from fedgame_edge.schema.reports import HistoryEntry, SignalStatus
from fedgame_edge.schema.settings import Privacy, Profile
from fedgame_edge.service import history
from fedgame_edge.service.dependency_wiring import StationComponents
from fedgame_edge.service.forecasting import ForecastRefresher
from fedgame_edge.service.lifecycle import Lifecycle, Runner, track_public_calls
from fedgame_edge.storage.recorder import Recorder
from fedgame_edge.storage.settings import build_calendar
from fedgame_edge.storage.state_directory import StateDirectory
from fedgame_edge.timeseries.calendar import find_zone
from fedgame_edge.timeseries.load_series import LoadSeries
from fedgame_edge.timeseries.meters import readings
from fedgame_edge.timeseries.meters.readings import SDK_SOURCE, Reading, ReadingKind
from fedgame_edge.timeseries.resampling import SLOT_S, ImportedLoad, convert_series_to_spans
from fedgame_edge.timeseries.signal_series import Signal
from fedgame_edge.util.argument_validation import validate_method_arguments
from fedgame_edge.util.errors import InputError, StorageError
from fedgame_edge.util.sqlite import CorruptDataError

if TYPE_CHECKING:
    from fedgame_edge.schema.reports import Status
    from fedgame_edge.service.backup import RestoreResult
    from fedgame_edge.service.scheduler import Scheduler
    from fedgame_edge.service.workers import Workers

# Methods import TLS and MQTT lazily: a forecast needs neither, and starts faster without them.


@track_public_calls("stop", "close")
@validate_method_arguments
class Station:
    """The forecaster of one charging site, stored in the directory `state`. All methods are thread-safe.

    `timezone` is an IANA name, and is stored.
    """

    def __init__(self, state: str | os.PathLike[str], *, timezone: str | None = None) -> None:
        self._state = StateDirectory(Path(state))
        if timezone:
            try:
                self._state.settings.read_settings()
            except CorruptDataError:  # otherwise a program that always passes `timezone` never reaches `join`
                from fedgame_edge.service.repair import repair_existing_state

                repair_existing_state(self._state)
            self._state.settings.update_settings(timezone=find_zone(timezone).key)
        self._recorder = Recorder(self._state.load, self._get_flush_interval_s)
        self._components = StationComponents(self._state)
        self._refresher = ForecastRefresher(self._components.forecaster)
        self._runner = Runner(self._state.path, self._create_scheduler, self._create_workers)
        self._lifecycle = Lifecycle(f"the station in {self._state.path}", self._release_resources)

    @property
    def timezone(self) -> str | None:
        with self._lifecycle.track_call():
            return self._state.settings.read_settings().timezone or None

    def record(
        self, power_kw: float, at: datetime | None = None, *, meter: str = "site", limit_kw: float | None = None
    ) -> None:
        """Record the power at the time `at` (default: now). It holds until the next reading. Meters are summed.

        Exported power is negative. Values up to `limit_kw` are never rejected as outliers.
        """
        self._record_reading(Reading(meter, ReadingKind.POWER_KW, _to_unix_s(at), float(power_kw)), limit_kw)

    def record_energy(
        self,
        register_kwh: float,
        at: datetime | None = None,
        *,
        meter: str = "site",
        export: bool = False,
        limit_kw: float | None = None,
    ) -> None:
        """Record the value of an energy register: of imported energy or, with `export`, of exported energy."""
        kind = ReadingKind.EXPORT_REGISTER_KWH if export else ReadingKind.REGISTER_KWH
        self._record_reading(Reading(meter, kind, _to_unix_s(at), float(register_kwh)), limit_kw)

    def record_ocpp(self, charger: str, frame: Sequence[object], received: datetime | None = None) -> None:
        """Record an OCPP 1.6J or 2.0.1 frame: a charger's call, or the result that it received."""
        from fedgame_edge.ingest.sources.source import record_ocpp

        record_ocpp(self._recorder, charger, frame, _to_unix_s(received))

    def record_session(
        self,
        plugged_in_at: datetime,
        unplugged_at: datetime | None,
        energy_kwh: float,
        *,
        charging_ended_at: datetime | None = None,
        max_power_kw: float | None = None,
        connector: str = "",
    ) -> None:
        """Record a session. It gives load only where no meter or import does. `unplugged_at` is None while it is open.

        A later record of the same `connector` and `plugged_in_at` replaces it.
        """
        unplugged_s, charging_end_s = (_to_unix_s(at) if at else None for at in (unplugged_at, charging_ended_at))
        fields = _to_unix_s(plugged_in_at), unplugged_s, charging_end_s, energy_kwh, max_power_kw, connector
        self._recorder.record_events(readings.create_session_readings(*fields, time.time()), readings.SESSION_SOURCE)

    def record_limit(self, limit_kw: float | None, at: datetime | None = None) -> None:
        """Record the limit that a load manager applies to the site from `at` (default: now). None lifts it."""
        self._recorder.record_events(
            [readings.create_limit_reading("", _to_unix_s(at), limit_kw)], readings.LIMIT_SOURCE
        )

    def load_kw(self, start: datetime, end: datetime, interval_min: int = 15) -> list[float | None]:
        """Return the mean load in each interval from `start`, with estimates for failed meters. None is a gap."""
        load = self._state.load.read_load(*_to_grid_s(start, end, interval_min))
        return [None if math.isnan(kw) else kw for kw in load.kw.tolist()]

    def demand_kw(self, start: datetime, end: datetime, interval_min: int = 15) -> list[float | None]:
        """Like `load_kw`, for the estimate of what the site would have drawn with no load manager."""
        grid_s = _to_grid_s(start, end, interval_min)
        demand_kw = (
            self._state.load.read_load(*grid_s).kw + self._components.forecaster.estimate_throttled_kw(*grid_s).kw
        )
        return [None if math.isnan(kw) else kw for kw in demand_kw.tolist()]

    def flush(self) -> None:
        """Write all recorded readings to disk before returning. This also happens once a minute."""
        self._recorder.flush_readings()

    def import_load(
        self, load: ImportedLoad | LoadSeries, *, timezone: str | None = None, interval_min: int | None = None
    ) -> float:
        """Store past load. `timezone` applies if the station has none, and `interval_min` if it never joined.

        Return the number of hours in which a time series replaced different values from an earlier import.
        """
        settings = self._state.settings.read_settings()
        zone = find_zone(timezone).key if timezone else ""
        interval_s = settings.interval_s
        if interval_min and not settings.package:
            interval_s = Package.load_shipped(interval_min * 60).manifest.interval_s
        imported = load if isinstance(load, ImportedLoad) else ImportedLoad([convert_series_to_spans(load)])
        if not any(len(part.kwh) for part in imported.parts):
            return 0
        self.flush()
        learners = self._components.learners
        return history.add_import(self._state.load, self._state.settings, learners, imported, zone, interval_s)

    def history(self) -> list[HistoryEntry]:
        """Return the imports, meters and erasures that make up the load, oldest first."""
        return history.list_entries(self._state.load, self._state.settings.read_settings())

    def drop_history(self, entry_id: int) -> None:
        """Undo an import or an erasure, or exclude all of a meter's readings so far."""
        self.flush()
        history.set_entry_dropped(self._state.load, self._state.settings, self._components.learners, entry_id, True)

    def restore_history(self, entry_id: int) -> None:
        """Undo `drop_history`."""
        self.flush()
        history.set_entry_dropped(self._state.load, self._state.settings, self._components.learners, entry_id, False)

    def erase_history(self, start: datetime, end: datetime) -> int:
        """Erase the load from `start` to `end`. Return the id with which `drop_history` undoes it."""
        self.flush()
        return history.erase_span(self._state.load, self._components.learners, _to_unix_s(start), _to_unix_s(end))

    def retire_meter(self, entry_id: int) -> None:
        """Mark a meter as permanently removed. Its past load is kept, and its missing readings are not a failure."""
        self.flush()
        history.retire_meter(self._state.load, entry_id)

    def export_history(
        self, file: TextIO, start: datetime | None = None, end: datetime | None = None, interval_min: float = 5
    ) -> None:
        """Write the load to the open text `file` as CSV: time, mean kW, and whether it is estimated."""
        start_s = None if start is None else _to_unix_s(start)
        end_s = None if end is None else _to_unix_s(end)
        interval_s = round(interval_min * 60) if math.isfinite(interval_min) else 0
        calendar = build_calendar(self._state.settings.read_settings())
        history.export_csv(self._state.load, calendar, file, start_s, end_s, interval_s)

    def forecast(self, at: datetime | None = None, *, demand: bool = False) -> Forecast:
        """Forecast 48 hours from the interval that contains `at` (default: now). No later load is read.

        With `demand`, forecast what the site would draw with no load manager. Risks always describe that.
        """
        forecast = self._compute_forecast(at)
        return forecast.get_demand() if demand else forecast

    def flexibility(self, at: datetime | None = None) -> Flexibility:
        """Forecast the earliest load, the latest load and the deferrable energy for 48 hours from `at` (default: now).

        Raises InputError with the code `departures_unknown` if the sessions do not show when cars leave.
        """
        flexibility = self._components.forecaster.compute_flexibility(_to_unix_s(at))
        if flexibility is None:
            raise InputError(UNKNOWN_DEPARTURES_MESSAGE, code="departures_unknown")
        return flexibility

    def on_forecast(self, callback: Callable[[Forecast], object]) -> Callable[[], None]:
        """Call `callback`, in its own thread, with each new forecast while the station runs.

        Return a function that unsubscribes. `close` also unsubscribes.
        """
        return self._refresher.subscribe_callback(callback)

    def set_site_limit(self, limit_kw: float | None) -> None:
        """Set the maximum power that the site can draw, which forecasts then do not exceed. None clears it."""
        self._state.settings.update_settings(site_limit_kw=None if limit_kw is None else validate_limit_kw(limit_kw))

    def set_contract_limit(self, limit_kw: float | None) -> None:
        """Set a power that the site can exceed and should not. It adds the risk `contract_limit`. None clears it."""
        limit_kw = None if limit_kw is None else validate_limit_kw(limit_kw, "contract limit")
        self._state.settings.update_settings(contract_limit_kw=limit_kw)

    def set_country(self, country: str | None) -> None:
        """Set the country of the public holidays, as an ISO 3166 code such as NO or GB-SCT. None uses the invite's."""
        from fedgame_edge.service.configuration import parse_country, refresh_holidays, store_country
        from fedgame_edge.storage.membership import MembershipFiles

        store_country(self._state.settings, parse_country(country or ""))
        refresh_holidays(self._state.settings, MembershipFiles(self._state.path))

    def change_capacity(self, factor: float, since: date) -> None:
        """Declare that the site's capacity is multiplied by `factor` from `since`, a local date or a time."""
        settings = self._state.settings.read_settings()
        changes = add_capacity_change(settings.capacity_changes, since, factor, build_calendar(settings).zone)
        self._state.settings.update_settings(capacity_changes=changes)

    def clear_capacity_changes(self) -> None:
        self._state.settings.update_settings(capacity_changes=[])

    def set_signal(
        self, name: str, times: Sequence[datetime], values: Sequence[float | None], *, step_min: int | None = None
    ) -> float:
        """Add values to a series that is known in advance, such as a price. Each holds for one step from its time.

        Without `step_min`, the step is inferred from `times`. Past values are final: return the number of hours in
        which the stored values were therefore kept.
        """
        times_s = [_to_unix_s(at) for at in times]
        ends_s = None if step_min is None else [time_s + step_min * 60 for time_s in times_s]
        return self.import_signal(Signal.from_points(name, times_s, values, ends_s))

    def import_signal(self, signal: Signal) -> float:
        """Like `set_signal`, for a signal that was read from a file."""
        return self._state.signals.merge_local_signal(signal, time.time()).refused_hours

    def remove_signal(self, name: str) -> None:
        """Delete a signal that the site has supplied."""
        if name in self._state.settings.read_settings().signal_sources:
            raise InputError(f"the signal {name!r} has a live source: first set `signals` again without it")
        self._state.signals.remove_local_signal(name)

    def signals(self) -> list[SignalStatus]:
        return self._components.signal_monitor.list_statuses()

    def export(self, path: str | os.PathLike[str]) -> None:
        """Write the personalized forecaster as one ONNX file."""
        from fedgame_edge.storage.output_files import write_output

        content = self._components.forecaster.export_onnx(time.time())
        try:
            with write_output(Path(path), self._state.path) as temporary_path:
                temporary_path.write_bytes(content)
        except StorageError as error:  # the cause is `path`, not the state directory
            raise InputError(str(error)) from error

    def status(self) -> "Status":
        from fedgame_edge.diagnostics.status import read_status

        components = self._components
        with self._state.load.lock_view():
            return read_status(self._state, components.learners, components.health, components.signal_monitor)

    def configure(
        self,
        *,
        timezone: str | None = None,
        profile: Sequence[str] = (),
        sources: Sequence[str] | None = None,
        publish: str | None = None,
        http: str | None = None,
        signals: Mapping[str, str] | None = None,
        interval_min: int | None = None,
        country: str | None = None,
    ) -> None:
        """Store the given options for `start` and `run`. This needs no fleet."""
        from fedgame_edge.service.configuration import SiteOptions, configure_station

        options = SiteOptions(timezone, profile, sources, publish, http, signals, country)
        with self._runner.pause_background_run():
            configure_station(self._state, options, interval_min)

    def join(
        self,
        invite: str | None = None,
        *,
        timezone: str | None = None,
        profile: Sequence[str] = (),
        privacy: Privacy | bool | None = None,
        allow_whole_model: bool | None = None,
        sources: Sequence[str] | None = None,
        publish: str | None = None,
        http: str | None = None,
        signals: Mapping[str, str] | None = None,
        share_forecast: bool | None = None,
        allow_operator_model: bool | None = None,
        max_epsilon: float | None = None,
        country: str | None = None,
    ) -> None:
        """Enroll in a fleet, unless this station has already used `invite`, and store the given options."""
        from fedgame_edge.federation.consent import ConsentOptions
        from fedgame_edge.service.configuration import SiteOptions, join_fleet

        options = SiteOptions(timezone, profile, sources, publish, http, signals, country)
        consent_options = ConsentOptions(privacy, max_epsilon, allow_whole_model, allow_operator_model, share_forecast)
        with self._runner.pause_background_run():
            join_fleet(self._state, invite, options, consent_options, lambda: self._runner.is_closed)

    def run(self, rounds: int | None = None) -> None:
        """Run the sources, training and outputs until `stop`, with or without a fleet, retrying after any error.

        Given `rounds`, run exactly that many rounds with the fleet now, or raise.
        """
        if rounds is None:
            self._runner.run()
        else:
            self._require_fleet()
            self._runner.run_rounds(rounds)

    def start(self) -> None:
        """Like `run`, but in background threads, until `stop` or `close`."""
        self._runner.start()

    def stop(self) -> None:
        """Make `run` return. Safe to call in a signal handler."""
        self._runner.stop()

    def leave(self, *, force: bool = False) -> None:
        """Ask the coordinator to delete this station, and delete its key. Its history and forecaster are kept.

        With `force`, skip the request, for a coordinator that no longer exists.
        """
        from fedgame_edge.service import configuration

        self._require_fleet()
        self._runner.stop_and_join()
        configuration.leave_fleet(self._state, force)

    def backup(self, path: str | os.PathLike[str]) -> None:
        """Write the whole station, including its private key, to one file. Safe while it runs."""
        from fedgame_edge.service.backup import create_backup

        self.flush()
        create_backup(self._state, Path(path))

    def restore(self, path: str | os.PathLike[str]) -> "RestoreResult":
        """Replace the station with the backup at `path`. The previous station is moved aside, not deleted."""
        from fedgame_edge.service.backup import restore_backup

        with self._runner.pause_background_run():
            self.flush()
            restored = restore_backup(self._state, Path(path))
            self._recorder = Recorder(self._state.load, self._get_flush_interval_s)
        return restored

    def close(self) -> None:
        """Stop `run` in any thread, the outputs and the callbacks, and flush the readings. Idempotent.

        Every later call except `stop` raises ClosedError.
        """
        self._runner.close()
        self._lifecycle.close()

    def __enter__(self) -> Self:
        with self._lifecycle.track_call():
            return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _record_reading(self, reading: Reading, limit_kw: float | None) -> None:
        source = SDK_SOURCE if limit_kw is None else SDK_SOURCE._replace(limit_kw=validate_limit_kw(limit_kw))
        self._recorder.record_reading(reading, source)

    def _release_resources(self) -> None:
        self._refresher.close()
        self._runner.stop_and_join()
        try:
            self._recorder.close()
        finally:
            self._state.load.release_cache()
            self._state.database.close()

    def _compute_forecast(self, at: datetime | None) -> Forecast:
        """Not tracked as a call, because the workers use it until `close` has stopped them."""
        return self._components.forecaster.compute_forecast(_to_unix_s(at))

    def _create_scheduler(self, stop: threading.Event) -> "Scheduler":
        from fedgame_edge.service.scheduler import Scheduler

        return Scheduler(self._components, stop)

    def _create_workers(self) -> "Workers":
        from fedgame_edge.service.workers import Workers

        return Workers(self._components, self._recorder, self._compute_forecast, self._refresher)

    def _get_flush_interval_s(self) -> float:
        with suppress(StorageError):  # readings are buffered in memory while the disk fails
            return self._state.settings.get_profile().flush_interval_s
        return Profile().flush_interval_s

    def _require_fleet(self) -> None:
        from fedgame_edge.federation.enrollment import Identity

        Identity(self._state.path).require_membership()


def _to_grid_s(start: datetime, end: datetime, interval_min: int) -> tuple[int, int, int]:
    """Return the start, the end and the interval, with the end rounded up to a whole interval."""
    start_s, interval_s = int(_to_unix_s(start)), interval_min * 60
    if interval_s <= 0 or start_s % SLOT_S or interval_s % SLOT_S:
        raise InputError(f"`start` and `interval_min` must be multiples of five minutes, got {start}, {interval_min}")
    interval_count = max(0, math.ceil((_to_unix_s(end) - start_s) / interval_s))
    return start_s, start_s + interval_count * interval_s, interval_s


def _to_unix_s(at: datetime | None) -> float:
    if at is not None and at.utcoffset() is None:
        raise InputError(f"the time {at} has no time zone")
    return round(time.time() if at is None else at.timestamp(), 3)  # as readings are, so that none is in the future
