"""The state machine of one connection to the coordinator, which drives a `StationCore`.

1. A session starts in IDLE, and returns there after each job. IDLE selects the next job, in the order of its row below.
2. An offered package comes first, since it replaces the model that a round would train.
3. State is stored before anything that depends on it is published, so the process may be killed at any instant.
   TRAINING stores the upload, and only UPLOADING sends it.
4. AWAITING_UPDATE lasts until the upload has left the outbox: it was applied or rejected, or must be resent with
   another reference. A stop request also ends the wait. COMMITTING then stores the result.
5. If the receipt says that the round stays open for longer than the profile's `linger_s`, the session does not wait.
   DEFERRING stores the receipt, and the caller is told when to call again.
6. Signals arrive with an upload's receipt. Any remaining signal request is sent last, in SYNCING_SIGNALS or DEFERRING.
7. An error ends the session in any state. The next session starts from what was stored.
8. While a download is postponed or an offer is declined, rounds continue with the current package.
9. A station that waits for its first package from this fleet has no cohort yet, so it trains locally.
10. A head whose load was corrected during its training is neither stored nor sent. The session reloads the history.
"""

import logging
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from enum import Enum, auto

from fedgame_edge.federation import consent
from fedgame_edge.federation.channel import MessageChannel
from fedgame_edge.federation.core import RoundPolicy, add_release_info
from fedgame_edge.federation.download import OfferState, PackageDownloader
from fedgame_edge.federation.enrollment import Identity
from fedgame_edge.federation.learner_manager import LearnerManager
from fedgame_edge.federation.signal_sync import SignalSyncClient
from fedgame_edge.model.package import Package
from fedgame_edge.schema.messages import Receipt, Update, Upload
from fedgame_edge.schema.reports import HealthWarning
from fedgame_edge.schema.signals import SignalSyncRequest
from fedgame_edge.signals.sync_schedule import create_sync_schedule
from fedgame_edge.storage.membership import LinkStore
from fedgame_edge.storage.settings import SettingsStore
from fedgame_edge.storage.signals import SignalStore
from fedgame_edge.util.errors import LinkError, MessageError, RefusedError, StorageError
from fedgame_edge.util.sqlite import Database

log = logging.getLogger(__name__)

QUICK_ROUNDS_UNTIL_PERCENT = 50  # of the monthly byte budget: the rest is reserved for daily rounds


class SessionState(Enum):
    IDLE = auto()
    DOWNLOADING = auto()
    TRAINING = auto()
    UPLOADING = auto()
    AWAITING_UPDATE = auto()
    COMMITTING = auto()
    DEFERRING = auto()
    SYNCING_SIGNALS = auto()
    DEFERRED = auto()
    FINISHED = auto()


class SessionEvent(Enum):
    PACKAGE_OFFERED = auto()
    ROUND_DUE = auto()
    UPLOAD_QUEUED = auto()
    RESPONSE_RECEIVED = auto()
    ROUND_STILL_OPEN = auto()
    DONE = auto()  # the current state has no more work


# A state without a row is final.
TRANSITIONS: dict[SessionState, dict[SessionEvent, SessionState]] = {
    SessionState.IDLE: {
        SessionEvent.PACKAGE_OFFERED: SessionState.DOWNLOADING,
        SessionEvent.ROUND_DUE: SessionState.TRAINING,
        SessionEvent.UPLOAD_QUEUED: SessionState.UPLOADING,
        SessionEvent.DONE: SessionState.SYNCING_SIGNALS,
    },
    SessionState.DOWNLOADING: {SessionEvent.DONE: SessionState.IDLE},
    SessionState.TRAINING: {SessionEvent.DONE: SessionState.IDLE},
    SessionState.UPLOADING: {SessionEvent.DONE: SessionState.AWAITING_UPDATE},
    SessionState.AWAITING_UPDATE: {
        SessionEvent.RESPONSE_RECEIVED: SessionState.AWAITING_UPDATE,
        SessionEvent.ROUND_STILL_OPEN: SessionState.DEFERRING,
        SessionEvent.DONE: SessionState.COMMITTING,
    },
    SessionState.COMMITTING: {SessionEvent.DONE: SessionState.IDLE},
    SessionState.DEFERRING: {SessionEvent.DONE: SessionState.DEFERRED},
    SessionState.SYNCING_SIGNALS: {SessionEvent.DONE: SessionState.FINISHED},
}


class RoundPendingError(LinkError):
    """The coordinator has stored the upload, and will send the update within `wait_s`."""

    code = "round_pending"

    def __init__(self, wait_s: float) -> None:
        super().__init__(f"the coordinator has this station's upload, and its round closes within {wait_s:g} s")
        self.wait_s = wait_s


@dataclass
class _SentUpload:
    upload: Upload
    sync_request: SignalSyncRequest
    round_wait_s: float = 0  # from the latest receipt


@dataclass
class RoundSession:
    database: Database
    settings: SettingsStore
    signals: SignalStore
    link: LinkStore
    learners: LearnerManager
    identity: Identity
    channel: MessageChannel
    downloader: PackageDownloader
    signal_sync: SignalSyncClient
    list_warnings: Callable[[float], list[HealthWarning]]

    def __post_init__(self) -> None:
        self._settings_snapshot = self.settings.read_settings()
        self._profile = self.settings.get_profile()
        self._record = self.channel.record
        self._stop = self.channel.stop
        self._policy = RoundPolicy(
            self._profile.coarseness,
            self._profile.quick_rounds,
            privacy=self._settings_snapshot.privacy,
            max_epsilon=self._settings_snapshot.max_epsilon,
            schedule=create_sync_schedule(self.signals.read_state(), self.identity.get_station_id()),
        )
        self.state = SessionState.IDLE
        self._target_rounds: int | None = None
        self._sent: _SentUpload  # set in UPLOADING
        self._load_core()

    def has_work(self) -> bool:
        self._attach_signals()
        has_round = self.core.outbox is not None or self._is_round_due()
        return has_round or self.downloader.can_progress() or self.signal_sync.has_work()

    def run_session(self, target_rounds: int | None) -> None:
        """Run jobs until none is due or, given `target_rounds`, until the station has applied that many updates."""
        self._target_rounds = target_rounds
        if self.downloader.get_offer_state() is OfferState.DECLINED and not self._settings_snapshot.package:
            with self.database.transaction():
                self._activate_package(self.core.learner.model.package)
        handlers = {
            SessionState.IDLE: self._select_job,
            SessionState.DOWNLOADING: self._download_package,
            SessionState.TRAINING: self._train_head,
            SessionState.UPLOADING: self._send_upload,
            SessionState.AWAITING_UPDATE: self._receive_response,
            SessionState.COMMITTING: self._commit_response,
            SessionState.DEFERRING: self._defer_round,
            SessionState.SYNCING_SIGNALS: self._sync_signals,
        }
        while self.state in TRANSITIONS:
            self.state = TRANSITIONS[self.state][handlers[self.state]()]
        if self.state is SessionState.DEFERRED:
            raise RoundPendingError(self._sent.round_wait_s)
        download_problem = self.downloader.describe_problem(LinkError)
        if problem := self.channel.unreadable_error or download_problem:
            self._record.set_problem(problem)
        if target_rounds and self.core.progress.rounds < target_rounds and self.core.is_at_privacy_limit():
            raise RefusedError(str(consent.PRIVACY_LIMIT_NOTICE), code=consent.PRIVACY_LIMIT_NOTICE.code)
        if self.downloader.error and download_problem and self.downloader.get_offer() and target_rounds is None:
            raise download_problem  # so that the next attempt waits for the backoff

    def close(self) -> None:
        self.channel.disconnect()
        self.core.learner.release_dataset_cache()  # an exception's traceback keeps the session alive during a renewal
        with suppress(StorageError):
            self.link.save_record(self._record)

    def _select_job(self) -> SessionEvent:
        if self._stop.is_set():
            return SessionEvent.DONE
        if self.learners.is_outdated(self.core.learner):
            self._load_core()
        self._attach_signals()
        if self.downloader.get_offer_state() is OfferState.ACCEPTED:
            return SessionEvent.PACKAGE_OFFERED
        if self._target_rounds is not None and self.core.progress.rounds >= self._target_rounds:
            return SessionEvent.DONE
        can_force = self._target_rounds is not None and self.core.outbox is None and not self.core.is_at_privacy_limit()
        if self._is_round_due() or can_force:
            return SessionEvent.ROUND_DUE
        return SessionEvent.UPLOAD_QUEUED if self.core.outbox else SessionEvent.DONE

    def _download_package(self) -> SessionEvent:
        self.core.learner.release_dataset_cache()
        if package := self.downloader.obtain_package(fallback=self.core.learner.model.package):
            with self.database.transaction():
                self._activate_package(package)
                self.downloader.clear_offer()
                self._save_state()
        return SessionEvent.DONE

    def _train_head(self) -> SessionEvent:
        core = self.core
        is_forced = self._target_rounds is not None
        awaits_package = self.downloader.get_offer() and not (core.progress.rounds and self.downloader.has_package())
        if awaits_package and is_forced:
            problem = self.downloader.error or self.downloader.describe_problem(RefusedError)
            raise problem or RefusedError("the fleet's model package is not yet downloaded")
        if awaits_package or not core.should_upload(time.time(), is_forced):
            core.run_local_round(self._history, time.time())
        else:
            consent.check_upload_scope(self._settings_snapshot, core.learner.model.manifest, RefusedError)
            used_percent = self.channel.get_budget_used_percent()
            core.begin_round(self._history, time.time(), used_percent, self.list_warnings(time.time()))
            if used_percent >= QUICK_ROUNDS_UNTIL_PERCENT:
                core.progress.quick_rounds_left = 0
        if not self.learners.is_outdated(core.learner):
            self._save_state()
        return SessionEvent.DONE

    def _send_upload(self) -> SessionEvent:
        assert self.core.outbox
        self._sent = _SentUpload(self.core.outbox, self.signal_sync.build_request())
        is_allowed = consent.allows_operator_models(self._settings_snapshot) and not self._record.refused_package
        upload = add_release_info(self.core.outbox)  # another release may have put it in the outbox
        self.channel.send_message(
            replace(upload, signal_request=self._sent.sync_request, allows_operator_model=is_allowed)
        )
        return SessionEvent.DONE

    def _receive_response(self) -> SessionEvent:
        sent = self._sent
        if self.core.outbox is not sent.upload or self._stop.is_set():
            return SessionEvent.DONE
        response = self.channel.wait_for_message(
            lambda message: isinstance(message, Receipt | Update) and message.seq == sent.upload.seq,
            sent.round_wait_s + self._profile.answer_timeout_s,
        )
        if isinstance(response, Update):
            self._apply_update(response)
        elif isinstance(response, Receipt):
            self.core.handle_receipt(response)
            self.signal_sync.apply_response(sent.sync_request, response.signal_response)
            self.downloader.set_offer(response.offer)
            sent.round_wait_s = response.wait_s
            if self.core.outbox is sent.upload and response.wait_s > self._profile.linger_s:
                return SessionEvent.ROUND_STILL_OPEN
        elif self._stop.is_set():
            return SessionEvent.DONE
        else:
            raise self.channel.create_timeout_error()
        return SessionEvent.RESPONSE_RECEIVED

    def _commit_response(self) -> SessionEvent:
        """Raise if the upload was refused, unless an offered package may remove the cause."""
        self._save_state()
        offer_state = self.downloader.get_offer_state()
        if not self.core.progress.rejection_reason or offer_state is OfferState.ACCEPTED:
            return SessionEvent.DONE
        if self._record.refused_reason:
            raise RefusedError(self._record.refused_reason, code=self._record.refused_code)
        if download_problem := self.downloader.describe_problem(RefusedError):
            raise download_problem
        message = f"the coordinator refused the upload: {self.core.progress.rejection_reason}"
        if offer_state is OfferState.DECLINED and self._record.pending_offer:
            notice = consent.create_declined_notice(self._record.pending_offer)
            raise RefusedError(f"{message}. {notice}", code=notice.code)
        raise RefusedError(message, code="upload_refused")

    def _defer_round(self) -> SessionEvent:
        self._save_state()
        return self._sync_signals()

    def _sync_signals(self) -> SessionEvent:
        if not self._stop.is_set():
            self.signal_sync.send_pending_probes(self._profile.answer_timeout_s)
        return SessionEvent.DONE

    def _apply_update(self, update: Update) -> None:
        try:
            is_new = self.core.handle_update(update, self._history)
        except MessageError as error:
            self.channel.report_decode_error(str(error))
            raise LinkError(f"the coordinator's update is unusable: {error}", code="unusable_update") from error
        if not is_new:
            return
        self._record.last_update_s = time.time()
        self._record.set_problem(None)
        self.downloader.set_offer(update.offer)
        trust = self.core.learner.get_validation_result()[0]
        log.info("round %d: serving %.0f%% of the personalized head", update.round, 100 * trust)

    def _activate_package(self, package: Package) -> None:
        self.downloader.install_package(package)
        if package.id != self.core.learner.model.package.id:
            self.core.change_model(self.learners.load_learner(self.identity.derive_training_seed()))
            self._load_history()

    def _load_core(self) -> None:
        self.core = self.learners.load_core(self._policy, self.identity.derive_training_seed())
        self.core.withdraw_upload_past_limit()
        self._load_history()

    def _load_history(self) -> None:
        self._history = self.learners.read_training_history(self.core.learner, time.time())
        self._attached_signals: dict[str, int] | None = None  # the input index of each signal that the learner has

    def _attach_signals(self) -> None:
        """Repeat only if a signal was added or removed: new values lie in the future, where nothing is trained."""
        signal_indices = self.signals.read_state().indices
        if signal_indices != self._attached_signals:
            self.learners.attach_signals(self.core, self._history)
            self._attached_signals = signal_indices

    def _is_round_due(self) -> bool:
        return self.core.is_round_due(time.time(), self._history.count_known_days())

    def _save_state(self) -> None:
        with self.database.transaction():
            self.learners.save_state(self.core.learner, self.core.progress)
            self.link.save_record(self._record)
