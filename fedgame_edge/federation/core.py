"""The station's round logic: when to train and upload, and how to apply responses. No I/O: `simulate` runs it too.

A station serves the fleet's head, but trains and uploads only its local head: whoever chooses the initial weights
could make an upload reveal single hours of load. Training continues from the fleet's head in only two cases: with
noise, which hides the load anyway, and for a model trained from scratch, which needs the site's consent.

The two sides share one vector, the station's last upload as decoded. All other vectors are encoded relative to it.

1. An upload stays in the outbox, and is resent, until its update arrives.
2. It references the previous upload only if the coordinator has confirmed storing that. Otherwise, and whenever the
   coordinator requests a resync, it is encoded relative to the package's initial weights.
3. An update applies only if it matches the upload in the outbox, which it clears. So no update applies twice.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from fedgame_edge.protocol import codecs
from fedgame_edge.schema.federation import ReportedValidation, RoundProgress, UploadState
from fedgame_edge.schema.messages import RELEASE, Receipt, Update, Upload
from fedgame_edge.schema.reports import HealthWarning
from fedgame_edge.schema.settings import DEFAULT_COARSENESS, Privacy
from fedgame_edge.schema.training import PACKAGE_FORMATS
from fedgame_edge.signals.sync_schedule import SyncSchedule
from fedgame_edge.timeseries.load_series import DAY_S, WEEK_S, LoadSeries
from fedgame_edge.training.differential_privacy import clip_and_add_noise, compute_epsilon, count_remaining_uploads
from fedgame_edge.training.trainer import Learner
from fedgame_edge.util.serialization import Vector

RESYNC_PRECISION_FACTOR = 4  # a whole head is a larger delta than one round's, so it gets more bits
MIN_ACTIVE_DAYS = 7  # a head that is trained on fewer memorizes their hours, and learns no pattern
INITIAL_BEST_ERROR = 1e9  # above any real error, and finite, so that it can be stored
# From a round to the next scheduled time, so that a coordinator cannot force uploads by moving the exchange time.
MIN_ROUND_INTERVAL_S = 12 * 3600
MIN_NOISY_ROUND_INTERVAL_S = 22 * 3600
# The coordinator chooses the head that is validated, so the result can leak load. It is quantized and rate-limited.
TRUST_STEP = 0.1
GAIN_STEP = 0.005
VALIDATION_REPORT_BURST = 40  # then one a week


@dataclass(frozen=True)
class RoundPolicy:
    coarseness: float = DEFAULT_COARSENESS
    quick_rounds: int = 20  # the maximum number of consecutive rounds
    early_stopping_rounds: int = 12  # quick rounds without a better validation error, before daily rounds start
    privacy: Privacy | None = None
    max_epsilon: float | None = None  # None only in simulations, which measure what any number of uploads costs
    schedule: SyncSchedule | None = None  # without one, daily rounds are 24 hours apart
    seeded_noise: bool = False  # only for simulations: seeded noise gives no privacy
    min_active_days: int = MIN_ACTIVE_DAYS  # lower only in simulations


class StationCore:
    def __init__(self, learner: Learner, policy: RoundPolicy, progress: RoundProgress | None = None) -> None:
        self.learner, self.policy, self.progress = learner, policy, progress or RoundProgress()

    @property
    def outbox(self) -> Upload | None:
        return self.progress.upload_state.outbox

    def is_round_due(self, now_s: float, history_days: float) -> bool:
        """A round is due daily, and immediately during quick rounds unless the last upload awaits its update."""
        has_quick_round = self.progress.quick_rounds_left > 0 or self._has_history_grown(history_days)
        return self._is_daily_round_due(now_s) or (has_quick_round and not self._is_awaiting_update())

    def is_at_privacy_limit(self) -> bool:
        """Return whether one more upload would exceed `policy.max_epsilon`."""
        privacy, limit, rho = self.policy.privacy, self.policy.max_epsilon, self.progress.privacy_rho
        return privacy is not None and limit is not None and not count_remaining_uploads(privacy, rho, limit)

    def should_upload(self, now_s: float, is_forced: bool = False) -> bool:
        """Return False if the round should be local.

        Each noisy upload spends privacy budget. So quick rounds upload nothing, and a pending upload is never replaced.
        """
        if not self.policy.privacy:
            return True
        return self.outbox is None and not self.is_at_privacy_limit() and (is_forced or self._is_daily_round_due(now_s))

    def withdraw_upload_past_limit(self) -> None:
        """Clear an upload that was created under a higher `max_epsilon`, or by a release without that limit."""
        limit = self.policy.max_epsilon
        if self.policy.privacy and limit is not None and compute_epsilon(self.progress.privacy_rho) > limit:
            self.progress.upload_state.outbox = None

    def restart_quick_rounds(self) -> None:
        self.progress.quick_rounds_history_days = -1

    def begin_round(
        self, history: LoadSeries, now_s: float, budget_used: int = 0, warnings: Sequence[HealthWarning] = ()
    ) -> None:
        """Train on `history`, and put the head in the outbox. `budget_used` is a percentage of the monthly bytes."""
        self._train_local_head(history, now_s)
        self.progress.rejection_reason = ""
        head = self.learner.get_shared_head()
        codes = get_reportable_codes(warnings, self.policy.privacy)
        report = Upload(0, b"", None, b"", round(history.count_known_days()), None, None, budget_used, warnings=codes)
        if self.policy.privacy:
            head = self._add_noise(head, self.policy.privacy)
        elif count_active_days(history) < self.policy.min_active_days:
            head = self.learner.model.package.weights  # the coordinator uses no untrained head as a peer
        else:
            reported = self._report_validation(now_s)
            report = replace(report, trust=reported.trust, gain=reported.gain)
        self.queue_upload(head, report, self.policy.coarseness)

    def queue_upload(self, head: Vector, report: Upload, coarseness: float) -> None:
        """Encode `head` into the outbox. `report` supplies the fields that describe the station."""
        state, package = self.progress.upload_state, self.learner.model.package
        if state.is_confirmed and state.package == package.id and state.sent_head is not None:
            reference = state.sent_head
            digest = codecs.compute_digest(reference)
        else:
            reference = package.weights
            digest = None
            coarseness /= RESYNC_PRECISION_FACTOR
        delta = codecs.encode_delta(head, reference, coarseness)
        state.sent_head = codecs.decode_delta(delta, reference)
        state.seq += 1
        state.package = package.id
        state.is_confirmed = False
        report = add_release_info(report)
        state.outbox = replace(report, seq=state.seq, package=package.id, reference=digest, delta=delta)

    def run_local_round(self, history: LoadSeries, now_s: float) -> None:
        """Run a round without the fleet: the local head is the candidate for serving."""
        self._train_local_head(history, now_s)
        self.progress.local_rounds += 1
        self._end_round(self.learner.get_local_head(), history)

    def _is_daily_round_due(self, now_s: float) -> bool:
        trained_at_s = self.progress.trained_at_s
        if trained_at_s is None or trained_at_s - now_s >= DAY_S:  # or the clock jumped back
            return True
        if self.policy.schedule is None:
            return now_s - trained_at_s >= DAY_S
        min_interval_s = MIN_NOISY_ROUND_INTERVAL_S if self.policy.privacy else MIN_ROUND_INTERVAL_S
        return self.policy.schedule.get_previous_time_s(now_s) - trained_at_s >= min_interval_s

    def _train_local_head(self, history: LoadSeries, now_s: float) -> None:
        progress = self.progress
        history_days = history.count_known_days()
        if self._has_history_grown(history_days):
            progress.quick_rounds_left = self.policy.quick_rounds if history_days >= 1 else 0
            progress.quick_rounds_history_days = history_days
            progress.best_error = INITIAL_BEST_ERROR
            progress.rounds_since_best = 0
        end_s = history.trim_gaps().end_s
        is_quick_round = progress.quick_rounds_left > 0 and not self._is_awaiting_update()
        if is_quick_round or end_s != progress.trained_until_s:
            before = self.learner.get_local_head()
            self.learner.train_head(history, progress.upload_state.seq + progress.local_rounds)
            if self._is_awaiting_update():
                self.learner.propose_head(self._extrapolate_served_head(before), history)
        progress.trained_at_s = now_s
        progress.trained_until_s = end_s

    def _extrapolate_served_head(self, previous_local_head: Vector) -> Vector:
        """Return the fleet's last head plus the latest local delta, to serve while the fleet is unreachable."""
        learner = self.learner
        if np.array_equal(learner.state.candidate, learner.model.package.weights):
            return learner.get_local_head()
        return learner.get_local_head() + (learner.state.candidate - previous_local_head)

    def _report_validation(self, now_s: float) -> ReportedValidation:
        reported = self.progress.reported_validation
        trust, gain = self.learner.get_validation_result()
        max_until_s = now_s + VALIDATION_REPORT_BURST * WEEK_S
        reported.rate_limit_until_s = min(reported.rate_limit_until_s, max_until_s)  # in case the clock jumped back
        if gain is not None and reported.rate_limit_until_s <= now_s + (VALIDATION_REPORT_BURST - 1) * WEEK_S:
            reported.trust = _round_to_step(trust, TRUST_STEP)
            reported.gain = _round_to_step(gain, GAIN_STEP)
            reported.rate_limit_until_s = max(reported.rate_limit_until_s, now_s) + WEEK_S
        return reported

    def _add_noise(self, head: Vector, privacy: Privacy) -> Vector:
        seed = [self.learner.seed, self.progress.upload_state.seq] if self.policy.seeded_noise else None
        self.progress.privacy_rho += privacy.rho
        return clip_and_add_noise(privacy, head, self._get_public_head(), seed)

    def _is_awaiting_update(self) -> bool:
        return self.outbox is not None or bool(self.progress.rejection_reason)

    def handle_receipt(self, receipt: Receipt) -> bool:
        """Return whether `receipt` matches the upload in the outbox."""
        state = self.progress.upload_state
        if state.outbox is None or state.sent_head is None or receipt.seq != state.seq:
            return False
        state.is_confirmed = receipt.outcome == "stored" and receipt.head == codecs.compute_digest(state.sent_head)
        if not state.is_confirmed:
            state.seq = max(state.seq, receipt.stored_seq)
            if receipt.outcome == "refused":
                state.outbox = None
                self.progress.rejection_reason = receipt.reason or "no reason given"
            else:
                self.queue_upload(state.sent_head, state.outbox, self.policy.coarseness)
        return True

    def _decode_update(self, update: Update) -> tuple[Vector, Vector] | None:
        """Return the personalized and consensus heads, and clear the outbox, if `update` matches the upload in it."""
        state = self.progress.upload_state
        if state.outbox is None or state.sent_head is None or update.seq != state.seq:
            return None
        if update.head != codecs.compute_digest(state.sent_head):  # `seq` was reused after a loss of state
            state.is_confirmed = False
            self.queue_upload(state.sent_head, state.outbox, self.policy.coarseness)
            return None
        personal = codecs.decode_delta(update.personal, state.sent_head)
        consensus = codecs.decode_delta(update.consensus, personal)
        state.outbox = None
        state.is_confirmed = True
        return personal, consensus

    def handle_update(self, update: Update, history: LoadSeries) -> bool:
        """Apply `update`, and return whether it was new."""
        heads = self._decode_update(update)
        if heads is None:
            return False
        personal, consensus = heads
        learner = self.learner
        if self.policy.privacy:
            # Clipping removes nearly all local progress from the upload, and so from the update.
            local_delta = learner.get_local_head() - self._get_public_head()
            learner.set_training_weights(personal + local_delta, consensus, update.mu)
            served = learner.get_local_head()
        elif not learner.model.manifest.pretrained:
            # If the fleet has had only untrained uploads, its weights would discard all local training.
            if not np.array_equal(personal, learner.model.package.weights):
                learner.set_training_weights(personal, consensus, update.mu)
            served = learner.get_local_head()
        else:
            learner.state.mu = 0
            served = learner.blend_fleet_head(personal, history)
        learner.state.validation.fleet_trust = update.fleet_trust
        self.progress.personal_head = personal
        self.progress.rounds += 1
        self._end_round(served, history)
        return True

    def _end_round(self, head: Vector, history: LoadSeries) -> None:
        """Validate `head`, and decide whether another quick round follows."""
        progress = self.progress
        error = self.learner.propose_head(head, history)
        progress.rounds_since_best = 0 if error < progress.best_error else progress.rounds_since_best + 1
        progress.best_error = min(progress.best_error, error)
        # With privacy on, the number of rounds must not depend on the load.
        should_stop_early = progress.rounds_since_best >= self.policy.early_stopping_rounds and not self.policy.privacy
        progress.quick_rounds_left = 0 if should_stop_early else max(0, progress.quick_rounds_left - 1)
        if not progress.quick_rounds_left:
            self.learner.release_dataset_cache()

    def change_model(self, learner: Learner) -> None:
        """Reset the progress, except for the counters, the spent privacy budget and the validation rate limit."""
        old = self.progress
        self.learner = learner
        reported = ReportedValidation(rate_limit_until_s=old.reported_validation.rate_limit_until_s)
        self.progress = RoundProgress(
            UploadState(old.upload_state.seq), old.rounds, privacy_rho=old.privacy_rho, reported_validation=reported
        )

    def _get_public_head(self) -> Vector:
        """Return a head that depends on the station's load only through earlier uploads."""
        head = self.progress.personal_head
        return self.learner.model.package.weights if head is None else head

    def _has_history_grown(self, history_days: float) -> bool:
        """Return whether the history has grown enough, such as by an import, to justify quick rounds."""
        before = self.progress.quick_rounds_history_days
        return before < 0 or history_days >= 2 * before + 7


def add_release_info(upload: Upload) -> Upload:
    """Every upload carries the release, so that the coordinator also detects a rollback."""
    return replace(upload, release=RELEASE, formats=list(PACKAGE_FORMATS))


def get_reportable_codes(warnings: Sequence[HealthWarning], privacy: Privacy | None) -> list[str]:
    """Return the codes that may leave the site. With noise, omit those that depend on load values."""
    return sorted({warning.code for warning in warnings if not (privacy and warning.depends_on_values)})


def _round_to_step(value: float, step: float) -> float:
    return round(round(value / step) * step, 4)


def count_active_days(history: LoadSeries) -> int:
    """Return the number of days on which the load changed."""
    known = np.flatnonzero(~np.isnan(history.kw)).astype(np.int64)
    changes = known[1:][np.diff(history.kw[known]) != 0]
    return len(np.unique(changes * history.interval_s // DAY_S))
