"""Signal synchronization within a session: fetches missing signals and, with the site's consent, shares a forecast.

The request is attached to the upload, and so costs no message. A probe carries it when no round is due. The forecast
is sent last, in its own probe, so that it uses the signals and the head that have just arrived. At the operator's
forecast time, that probe is the whole session. A station at its epsilon limit has no uploads, so it sends a probe
after each day's training.

A response can change the signals' warnings and usage after the upload has reported them. A probe then reports them
again. A forecast always comes with the current warnings, so that the operator knows whether it rests on a broken meter.
"""

import secrets
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from fedgame_edge.federation import consent
from fedgame_edge.federation.channel import MessageChannel
from fedgame_edge.federation.core import get_reportable_codes
from fedgame_edge.federation.forecast_sharing import build_detailed_forecast, build_shared_forecast
from fedgame_edge.model.forecast import Flexibility, Forecast
from fedgame_edge.schema.messages import Probe
from fedgame_edge.schema.reports import HealthWarning
from fedgame_edge.schema.signals import SharedForecast, SignalPlan, SignalSyncRequest, SignalSyncResponse, SignalUsage
from fedgame_edge.signals.monitor import SignalMonitor
from fedgame_edge.signals.sync_schedule import is_forecast_call_due, is_sync_due
from fedgame_edge.storage.load import LoadStore
from fedgame_edge.storage.models import TrainingStore
from fedgame_edge.storage.settings import SettingsStore
from fedgame_edge.storage.signals import SignalStore
from fedgame_edge.timeseries.load_series import DAY_S
from fedgame_edge.timeseries.resampling import LATEST_S
from fedgame_edge.util.sqlite import Database


@dataclass
class SignalSyncClient:
    database: Database
    settings: SettingsStore
    signals: SignalStore
    load: LoadStore
    learning: TrainingStore
    signal_monitor: SignalMonitor
    channel: MessageChannel
    station_id: str
    list_warnings: Callable[[float], list[HealthWarning]]
    compute_forecast: Callable[[float], Forecast]
    compute_flexibility: Callable[[float], Flexibility | None]
    _has_unsent_warnings: bool = field(default=False, init=False)

    def has_work(self) -> bool:
        return self._is_sync_due() or self._is_forecast_pending()

    def build_request(self, forecast: SharedForecast | None = None) -> SignalSyncRequest:
        """Consent is read on each call, since another process may have changed it."""
        signals = self.signals.read_state()
        is_shared = consent.is_forecast_shared(self.settings.read_settings())
        usage = signals.plan.pack_usage(self.signal_monitor.get_fleet_usage(time.time()))
        return SignalSyncRequest(
            signals.plan.compute_digest(), signals.cursors, is_shared, forecast if is_shared else None, usage
        )

    def apply_response(self, request: SignalSyncRequest, response: SignalSyncResponse | None) -> None:
        """Store the `response` to `request`. If it is None, no forecast is sent."""
        now_s = time.time()
        # If the clock jumped back, the end of the stored load still shows which hours are past.
        final_until_s = max(now_s, self.load.find_last_known_s(LATEST_S) or 0)
        previous_report = self._get_signal_report(now_s)
        with self.database.transaction():
            if response is not None:
                self.signals.apply_sync_response(response, now_s, final_until_s)
            with self.signals.edit_state() as signals:
                signals.synced_at_s = now_s
                signals.has_shared = request.shares_forecast
                signals.is_forecast_pending = signals.has_shared and request.forecast is None and response is not None
        self._has_unsent_warnings |= self._get_signal_report(now_s) != previous_report

    def send_pending_probes(self, timeout_s: float) -> None:
        """Send the requests, the forecast and the warnings that no upload of this session has carried."""
        if self._is_sync_due():
            self._send_probe(self.build_request(), timeout_s)
        forecast = self._build_forecast() if self._is_forecast_pending() else None
        if forecast or self._has_unsent_warnings or self._is_forecast_call_due():
            self._send_probe(self.build_request(forecast), timeout_s)
        if not forecast and self._is_forecast_pending():
            with self.signals.edit_state() as signals:
                signals.is_forecast_pending = False

    def _build_forecast(self) -> SharedForecast | None:
        if consent.are_details_shared(self.settings.read_settings()):
            return build_detailed_forecast(self.compute_forecast, self.compute_flexibility, time.time())
        return build_shared_forecast(self.compute_forecast(time.time()))

    def _send_probe(self, request: SignalSyncRequest, timeout_s: float) -> None:
        codes = None
        if self._has_unsent_warnings or request.forecast:
            codes = get_reportable_codes(self.list_warnings(time.time()), self.settings.read_settings().privacy)
            self._has_unsent_warnings = False
        probe = Probe(secrets.token_bytes(8), request, at_privacy_limit=self._is_at_privacy_limit(), warnings=codes)
        echo = self.channel.send_probe(probe, timeout_s)
        if echo is None:
            raise self.channel.create_timeout_error()
        self.apply_response(request, echo.signal_response)

    def _get_signal_report(self, now_s: float) -> tuple[set[str], dict[str, SignalUsage], SignalPlan | None]:
        """The plan is a part of it, because the coordinator ignores usage that refers to an outdated plan."""
        codes = {warning.code for warning in self.signal_monitor.list_warnings(now_s)}
        usage = self.signal_monitor.get_fleet_usage(now_s)
        return codes, usage, self.signals.read_state().plan if usage else None

    def _is_sync_due(self) -> bool:
        is_shared = consent.is_forecast_shared(self.settings.read_settings())
        signals = self.signals.read_state()
        if self._is_at_privacy_limit():
            trained_at_s = self.learning.read_progress().trained_at_s or 0
            if not trained_at_s <= signals.synced_at_s <= time.time() + DAY_S:  # or the clock went back
                return True
        return is_sync_due(signals, self.station_id, is_shared, time.time())

    def _is_at_privacy_limit(self) -> bool:
        spent_rho = self.learning.read_progress().privacy_rho
        return consent.count_uploads_left(self.settings.read_settings(), spent_rho) == 0

    def _is_forecast_pending(self) -> bool:
        is_pending = self.signals.read_state().is_forecast_pending
        return (
            is_pending and consent.is_forecast_shared(self.settings.read_settings())
        ) or self._is_forecast_call_due()

    def _is_forecast_call_due(self) -> bool:
        is_due = is_forecast_call_due(self.signals.read_state(), self.station_id, time.time())
        return is_due and consent.is_forecast_shared(self.settings.read_settings())
