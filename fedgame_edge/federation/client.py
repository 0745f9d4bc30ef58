"""Runs a station's rounds, locally or in sessions with its fleet, and renews the membership after a link failure."""

import logging
import math
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from fedgame_edge.federation import consent
from fedgame_edge.federation.core import RoundPolicy
from fedgame_edge.federation.enrollment import Identity
from fedgame_edge.federation.learner_manager import LearnerManager
from fedgame_edge.federation.round_session import RoundPendingError, RoundSession
from fedgame_edge.signals.sync_schedule import create_sync_schedule, is_forecast_call_due, is_sync_due
from fedgame_edge.storage.membership import LinkStore
from fedgame_edge.storage.models import TrainingStore
from fedgame_edge.storage.settings import SettingsStore
from fedgame_edge.storage.signals import SignalStore
from fedgame_edge.timeseries.load_series import DAY_S
from fedgame_edge.util.errors import FedgameError, LinkError, StorageError

log = logging.getLogger(__name__)

RENEW_AFTER_S = 90 * DAY_S
BROKER_RESTART_S = 1  # the broker restarts to revoke a key, just as a replacement gateway first connects


@dataclass
class RoundClient:
    settings: SettingsStore
    signals: SignalStore
    link: LinkStore
    learning: TrainingStore
    identity: Identity
    create_session: Callable[[], RoundSession]
    stop: threading.Event

    def __post_init__(self) -> None:
        self._profile = self.settings.get_profile()
        self._renewed_at_s = -math.inf  # on the monotonic clock

    def has_fleet(self) -> bool:
        return self.identity.read_membership() is not None

    def get_schedule_key(self) -> object:
        """Return a value that changes when the exchange time comes, or when signals or forecast sharing need work."""
        signals = self.signals.read_state()
        stored = self.identity.read_membership()
        if stored is None:
            return signals.revision
        station_id = stored.membership.station_id
        schedule = create_sync_schedule(signals, station_id)
        sync_time_s = schedule.get_previous_time_s(time.time()) if schedule else None
        shares_forecast = consent.is_forecast_shared(self.settings.read_settings())
        is_due = is_sync_due(signals, station_id, shares_forecast, time.time())
        return signals.revision, sync_time_s, is_due, is_forecast_call_due(signals, station_id, time.time())

    def run_rounds(self, rounds: int | None = None) -> None:
        """Run the due rounds or, given `rounds`, that many now. An error is stored for `status`, and raised."""
        target_rounds = None if rounds is None else self.learning.read_progress().rounds + rounds
        try:
            self._run_with_renewal(target_rounds)
        except FedgameError as error:
            if self.stop.is_set():
                return
            with suppress(StorageError):
                self.link.save_link_error(error)
            raise

    def _run_with_renewal(self, target_rounds: int | None) -> None:
        if self.settings.read_settings().privacy_lost:
            raise consent.create_privacy_lost_error()
        if abs(time.time() - self.identity.require_membership().renewed_s) > RENEW_AFTER_S:
            self._renew_membership()
        try:
            self._run_session(target_rounds)
        except RoundPendingError:
            raise
        except LinkError:
            # Possible causes: an expired certificate, a moved broker, a coordinator that lost the station's record,
            # or a revocation, whose reason only the enrollment listener can give.
            if self.stop.is_set() or not self._renew_membership():
                raise
            self.stop.wait(BROKER_RESTART_S)
            self._run_session(target_rounds)

    def _run_session(self, target_rounds: int | None) -> None:
        session = self.create_session()
        if target_rounds is None and not session.has_work():
            return
        try:
            session.run_session(target_rounds)
        finally:
            session.close()
            if not self.stop.is_set() and self._is_new_retirement(session.channel.retired_before_s):
                self._renew_membership()

    def _is_new_retirement(self, retired_before_s: int) -> bool:
        """A renewal verifies a retirement of server keys, and acknowledges it to the coordinator."""
        stored = self.identity.require_membership()
        return retired_before_s > min(stored.retired_before_s, stored.membership.issued_s)

    def _renew_membership(self) -> bool:
        """Return whether the membership was renewed."""
        if time.monotonic() - self._renewed_at_s < self._profile.longest_retry_s:
            return False
        previous = self.identity.require_membership().membership
        try:
            membership = self.identity.renew_membership()
        except LinkError as error:
            log.debug("could not renew: %s", error)
            return False
        self._renewed_at_s = time.monotonic()
        self.settings.update_settings(holidays=membership.holidays)
        if str(membership.broker) != str(previous.broker):
            log.warning("the coordinator has moved this station to the broker at %r", str(membership.broker))
        return True


def run_local_rounds(learners: LearnerManager, quick_rounds: int, stop: threading.Event) -> None:
    """Run the due rounds without a fleet, on the same schedule: quick rounds after much new load, then daily."""
    core = learners.load_core(RoundPolicy(quick_rounds=quick_rounds))
    core.progress.rejection_reason = ""  # it would suppress quick rounds, which cost no bytes here
    history = learners.read_training_history(core.learner, time.time())
    learners.attach_signals(core, history)
    history_days = history.count_known_days()
    if not history_days or not core.is_round_due(time.time(), history_days):
        return
    while core.is_round_due(time.time(), history_days) and not stop.is_set():
        core.run_local_round(history, time.time())
        if learners.is_outdated(core.learner):  # the load was corrected meanwhile, so this head is discarded
            return
    learners.save_state(core.learner, core.progress)
    trust, _ = core.learner.get_validation_result()
    log.info("trained on %.0f days of load: serving %.0f%% of the trained head", history_days, 100 * trust)
