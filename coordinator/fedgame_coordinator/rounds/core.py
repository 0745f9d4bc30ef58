"""The coordinator's side of the round protocol. No I/O: it takes payloads and the time, and returns payloads.

1. An upload is stored if its `seq` is higher than the last, and its `reference` is the stored head's digest or None.
2. A duplicate upload gets the same reply again. Any other stale upload gets a `resync` receipt.
3. A cohort's round closes when a quorum of its active stations is waiting, or the first has waited for the deadline.
4. An authenticated message that is unreadable or invalid gets a `refused` receipt. An error report gets no reply.
5. The caller must store the states named in `dirty` before it publishes any returned message.
6. No message or round scans the fleet. Only the removal of a station and a change of method do.
7. A round whose aggregator fails changes nothing. It is listed in `failures`, and retried.
"""

import logging
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
import torch

from fedgame_coordinator.aggregators.interface import AggregationResult, AggregatorState, Deltas, Method
from fedgame_coordinator.aggregators.method_loader import load_method
from fedgame_coordinator.aggregators.validation import AggregatorError
from fedgame_coordinator.rounds.aggregation import close_round
from fedgame_coordinator.rounds.participants import Admission, ParticipantIndex, explain_unsupported_release
from fedgame_coordinator.rounds.rate_limiter import RateLimiter
from fedgame_coordinator.rounds.signal_sync import SignalSyncHandler
from fedgame_coordinator.schema import Cohort, RoundState
from fedgame_edge.model.package import Package
from fedgame_edge.protocol import codecs, messages
from fedgame_edge.protocol.messages import Message, UnreadableError
from fedgame_edge.schema.messages import (
    CHUNK_BYTES,
    NO_SEQ,
    Chunk,
    DecodeErrorReport,
    Fetch,
    Offer,
    Probe,
    Receipt,
    Update,
    Upload,
)
from fedgame_edge.schema.settings import DEFAULT_COARSENESS
from fedgame_edge.schema.signals import SignalSyncRequest, SignalSyncResponse
from fedgame_edge.util.errors import MessageError
from fedgame_edge.util.serialization import Vector

log = logging.getLogger(__name__)

FETCH_COST = 0.1  # in rate limiter tokens; any other message costs 1
LOG_LINE_COST = 10  # in tokens of the log's rate limiter: 20 rejections at once, then one every 100 s
LOG_WINDOW_S = 3600
MAX_LOGGED_SENDERS = 50
MAX_UPLOADED_WEIGHT = 100  # trained weights stay near 1
ROUND_RETRY_DELAY_S = 60
SEED_STRIDE = 1_000_003  # so that rounds with different `seed` settings use different random numbers


@dataclass(frozen=True)
class RoundSettings:
    method: str = "game"
    quorum: float = 0.8
    deadline_s: float = 20
    coarseness: float = DEFAULT_COARSENESS
    seed: int = 0
    method_overrides: Mapping[str, float] = field(default_factory=dict)


class RoundFailure(NamedTuple):
    time_s: float
    error: AggregatorError


class OutboundMessage(NamedTuple):
    station_id: str
    payload: bytes
    is_update: bool


@dataclass
class DirtyKeys:
    stations: set[str] = field(default_factory=set)
    cohorts: set[bytes] = field(default_factory=set)


class CoordinatorCore:
    def __init__(
        self,
        settings: RoundSettings,
        find_package: Callable[[bytes], Package | None],
        round_states: dict[str, RoundState],
        cohorts: dict[bytes, Cohort],
        device: torch.device,
        signal_handler: SignalSyncHandler | None = None,
    ) -> None:
        self.settings = settings
        self.round_states = round_states  # by station name
        self.cohorts = cohorts  # by package id
        self.dirty = DirtyKeys()
        self.failures: dict[bytes, RoundFailure] = {}  # by package id: the cohorts whose last round failed
        self.on_aggregation: Callable[[Deltas, AggregationResult], None] | None = None  # gets the full attention
        self.retired_before_s = 0  # of the server keys; for stations that cannot read it from the broker certificate
        self._find_package = find_package
        self._device = device
        self._signal_handler = signal_handler
        self._admissions: dict[str, Admission] = {}  # by station name
        self._enrolled: dict[str, Admission] = {}  # by station id
        self._participants = ParticipantIndex()
        self._message_limiter = RateLimiter()
        self._log_limiter = RateLimiter()
        self._logged_senders: set[str] = set()  # unknown or revoked station ids, in the current window
        self._log_window_start_s = -math.inf

    def set_admissions(self, admissions: Iterable[Admission]) -> None:
        """Replace the whole roster, and remove the stations that are not in `admissions`."""
        known = dict.fromkeys([*self._admissions, *self.round_states])
        self.update_admissions({**known, **{admission.name: admission for admission in admissions}})
        self._prune_peers()  # a station revoked while no core was running has no state, but may be a peer

    def update_admissions(self, changes: Mapping[str, Admission | None]) -> None:
        """Apply roster changes, by station name. None removes a station."""
        for name in changes:
            previous = self._admissions.pop(name, None)
            if previous:
                self._enrolled.pop(previous.station_id, None)
                self._participants.remove_station(name)
        has_removed_state = False
        for name, admission in changes.items():
            if admission and admission.station_id:
                self._enroll_station(admission)
            elif self.round_states.pop(name, None):
                self.dirty.stations.add(name)
                has_removed_state = True
            if admission:
                self._admissions[name] = admission
                self._participants.update_station(admission, self.round_states.get(name))
        if has_removed_state:
            self._prune_peers()

    def handle_message(self, station_id: str, payload: bytes, now_s: float) -> list[OutboundMessage]:
        admission = self._enrolled.get(station_id)
        if admission is None:
            self._log_unknown_sender(station_id, now_s)
            return []
        try:
            reply = self._dispatch_message(admission, payload, now_s)
        except MessageError as error:
            self._record_rejection(admission, str(error), now_s)
            return []
        if self.retired_before_s and isinstance(reply, Receipt | Probe):
            reply = replace(reply, retired_before_s=self.retired_before_s)
        return [] if reply is None else [_build_outbound_message(admission, reply)]

    def is_enrolled(self, station_id: str) -> bool:
        return station_id in self._enrolled

    def get_max_waiting_count(self) -> int:
        """Return the highest number of waiting stations in any one cohort."""
        return max((index.count_waiting_stations() for index in self._participants.cohorts.values()), default=0)

    def close_due_rounds(self, now_s: float) -> list[OutboundMessage]:
        outgoing = []
        for package_id, index in self._participants.cohorts.items():
            failure = self.failures.get(package_id)
            if failure and abs(now_s - failure.time_s) < ROUND_RETRY_DELAY_S:
                continue
            self.failures.pop(package_id, None)
            if index.is_due(self.settings.quorum, self.settings.deadline_s, now_s):
                try:
                    outgoing += self._close_round(package_id, now_s)
                except AggregatorError as error:
                    self.failures[package_id] = RoundFailure(now_s, error)
        return outgoing

    def _log_unknown_sender(self, station_id: str, now_s: float) -> None:
        """Log each `station_id` once per window, and at most MAX_LOGGED_SENDERS of them."""
        if abs(now_s - self._log_window_start_s) >= LOG_WINDOW_S:
            self._log_window_start_s = now_s
            self._logged_senders.clear()
        if station_id not in self._logged_senders and len(self._logged_senders) < MAX_LOGGED_SENDERS:
            self._logged_senders.add(station_id)
            log.warning("rejected a message from %.40r: no such station is enrolled", station_id)

    def _enroll_station(self, admission: Admission) -> None:
        """Reset the round state if the station id is new. A replacement gateway keeps the station's gate."""
        self._enrolled[admission.station_id] = admission
        previous = self.round_states.get(admission.name) or RoundState("")
        if previous.station_id != admission.station_id:
            state = RoundState(admission.station_id, package=previous.package, gate=previous.gate)
            self.round_states[admission.name] = state
            self.dirty.stations.add(admission.name)

    def _prune_peers(self) -> None:
        names = set(self.round_states)
        for name, state in self.round_states.items():
            if not names.issuperset(state.peers):
                state.peers = {peer: share for peer, share in state.peers.items() if peer in names}
                self.dirty.stations.add(name)

    def _dispatch_message(self, admission: Admission, payload: bytes, now_s: float) -> Message | None:
        try:
            message = messages.decode_message(payload, admission.key, "up")
        except UnreadableError as error:
            self._check_rate_limit(admission, 1, now_s)
            receipt = self._build_refusal(admission, error.seq, f"its message cannot be read ({error})", now_s)
            return None if error.is_error_report else receipt
        self._check_rate_limit(admission, FETCH_COST if isinstance(message, Fetch) else 1, now_s)
        if isinstance(message, Upload):
            self._record_release(admission, message)
            if reason := explain_unsupported_release(message.release, message.formats):
                return self._build_refusal(admission, message.seq, reason, now_s)
            reply = self._handle_upload(admission, message, now_s)
            if isinstance(reply, Receipt):
                reply = replace(reply, signal_response=self._sync_signals(admission, message.signal_request, now_s))
            return replace(reply, offer=self._get_offer(admission, message.package))
        if isinstance(message, Probe):
            self._record_probe(admission, message, now_s)
            return Probe(message.nonce, signal_response=self._sync_signals(admission, message.signal_request, now_s))
        if isinstance(message, Fetch):
            return self._handle_fetch(admission, message, now_s)
        if isinstance(message, DecodeErrorReport):
            self._record_rejection(admission, f"it cannot read the coordinator's message: {message.reason!r}", now_s)
        return None

    def _sync_signals(
        self, admission: Admission, request: SignalSyncRequest | None, now_s: float
    ) -> SignalSyncResponse | None:
        if request is None or self._signal_handler is None:
            return None
        state, usage = self.round_states[admission.name], self._signal_handler.decode_usage(admission.group, request)
        if usage is None and request.usage is not None:
            usage = state.signal_usage or {}  # it reports again once it has the current plan
        if usage != state.signal_usage:
            state.signal_usage = usage
            self.dirty.stations.add(admission.name)
        return self._signal_handler.handle_request(admission, request, now_s)

    def _record_probe(self, admission: Admission, probe: Probe, now_s: float) -> None:
        state = self.round_states[admission.name]
        if probe.at_privacy_limit:
            state.at_privacy_limit_s = now_s
            self.dirty.stations.add(admission.name)
        if probe.warnings is not None:
            state.warnings = probe.warnings
            self.dirty.stations.add(admission.name)

    def _record_release(self, admission: Admission, upload: Upload) -> None:
        """Record the release of any upload, also a duplicate: one that was queued during an upgrade is sent again."""
        state = self.round_states[admission.name]
        reported = upload.release, upload.formats, upload.allows_operator_model
        if (state.release, state.formats, state.allows_operator_model) != reported:
            state.release, state.formats, state.allows_operator_model = reported
            self.dirty.stations.add(admission.name)

    def _handle_upload(self, admission: Admission, upload: Upload, now_s: float) -> Receipt | Update:
        state = self.round_states[admission.name]
        stored_head = state.head if state.package == upload.package else None
        if upload.seq == state.seq and stored_head is not None:
            # If this upload differs from the stored one, the station detects that from the digest.
            return state.update or self._build_stored_receipt(upload, stored_head)

        resync = Receipt(upload.seq, "resync", state.seq)
        if upload.seq <= state.seq:
            # Duplicate delivery also causes this, so it does not affect the station's health.
            self._record_rejection(admission, "an upload older than the last was replayed", now_s, affects_health=False)
            return resync
        if upload.reference is None:
            stored_head = None
        elif stored_head is None or codecs.compute_digest(stored_head) != upload.reference:
            return resync

        try:
            head = self._decode_head(upload, stored_head)
        except MessageError as error:
            return self._build_refusal(admission, upload.seq, str(error), now_s)
        _store_upload(state, upload, head, now_s)
        self._participants.update_station(admission, state)
        self.dirty.stations.add(admission.name)
        return self._build_stored_receipt(upload, head)

    def _decode_head(self, upload: Upload, reference: Vector | None) -> Vector:
        package = self._find_package(upload.package)
        if package is None:
            raise MessageError(f"model package {upload.package.hex()[:12]} is unknown to this fleet")
        head = codecs.decode_delta(upload.delta, package.weights if reference is None else reference)
        if np.abs(head).max() > MAX_UPLOADED_WEIGHT:
            raise MessageError(f"the head's weights are out of range: magnitudes must be at most {MAX_UPLOADED_WEIGHT}")
        return head

    def _build_stored_receipt(self, upload: Upload, head: Vector) -> Receipt:
        wait_s = math.ceil(self.settings.deadline_s)
        return Receipt(upload.seq, "stored", upload.seq, codecs.compute_digest(head), wait_s)

    def _handle_fetch(self, admission: Admission, fetch: Fetch, now_s: float) -> Chunk | Receipt:
        package = self._find_package(fetch.package)
        if package is None or fetch.offset >= len(package.data):
            reason = "the requested chunk of the model package does not exist"
            return replace(self._build_refusal(admission, NO_SEQ, reason, now_s), code="package_not_found")
        return Chunk(fetch.package, fetch.offset, package.data[fetch.offset : fetch.offset + CHUNK_BYTES])

    def _close_round(self, package_id: bytes, now_s: float) -> list[OutboundMessage]:
        settings = self.settings
        package = self._find_package(package_id)
        assert package is not None  # packages are never removed
        cohort = self.cohorts.get(package_id) or Cohort(package.weights, method=settings.method)
        seed = settings.seed * SEED_STRIDE + cohort.round
        names, absent_weight = self._participants.cohorts[package_id].sample_participants(seed)
        states = {name: self.round_states[name] for name in names}
        is_new_method = cohort.method != settings.method
        if is_new_method:  # copies, so that the previous method's state is kept if this round fails
            cohort = replace(cohort, method=settings.method, shared=None)
            states = {name: replace(state, gate=None, experts={}) for name, state in states.items()}
        generator = torch.Generator().manual_seed(seed)
        method = self._load_method()
        updates = close_round(
            cohort, states, package, method, settings.coarseness, now_s, generator, absent_weight, self._device
        )
        if is_new_method:
            self._reset_gates(package_id)
            self.round_states.update(states)
        self.cohorts[package_id] = cohort
        self.dirty.stations.update(updates)
        self.dirty.cohorts.add(package_id)

        outgoing = []
        for name, update in updates.items():
            admission = self._admissions[name]
            self._participants.update_station(admission, states[name])
            offer = self._get_offer(admission, package_id)
            outgoing.append(_build_outbound_message(admission, replace(update, offer=offer)))
        return outgoing

    def _load_method(self) -> Method:
        method = load_method(self.settings.method, self.settings.method_overrides)
        if (callback := self.on_aggregation) is None:
            return method

        def aggregate_deltas(deltas: Deltas, state: AggregatorState, generator: torch.Generator) -> AggregationResult:
            result = method.aggregator(replace(deltas, needs_attention=True), state, generator)
            callback(deltas, result)
            return result

        return replace(method, aggregator=aggregate_deltas)

    def _reset_gates(self, package_id: bytes) -> None:
        """Reset the stations' learned parameters, which are specific to a method. A replaced gateway has some too."""
        for name, state in self.round_states.items():
            if state.package == package_id:
                state.gate = None
                state.experts = {}
                self.dirty.stations.add(name)

    def _check_rate_limit(self, admission: Admission, cost: float, now_s: float) -> None:
        if not self._message_limiter.try_acquire_tokens(admission.name, cost, now_s):
            raise MessageError("messages are coming too often")

    def _build_refusal(self, admission: Admission, seq: int, reason: str, now_s: float) -> Receipt:
        self._record_rejection(admission, reason, now_s)
        return Receipt(seq, "refused", self.round_states[admission.name].seq, reason=reason)

    def _record_rejection(self, admission: Admission, reason: str, now_s: float, affects_health: bool = True) -> None:
        """Count a rejection and, if `affects_health`, record its time.

        A repeated `reason` is logged and stored only when the count has doubled, which bounds log and disk use.
        """
        state = self.round_states[admission.name]
        state.rejections += 1
        changes_health = affects_health and state.rejected_s <= state.last_upload_s
        count_has_doubled = state.rejections.bit_count() == 1
        if reason != state.last_rejection or changes_health or count_has_doubled:
            if self._log_limiter.try_acquire_tokens(admission.name, LOG_LINE_COST, now_s):  # the reasons may alternate
                log.warning("rejected a message from %r: %s", admission.name, reason)
            state.last_rejection = reason
            if affects_health:
                state.rejected_s = now_s
            self.dirty.stations.add(admission.name)

    def _get_offer(self, admission: Admission, current_package_id: bytes) -> Offer | None:
        """Return the offer of the assigned package, or None if the station already runs it."""
        return None if current_package_id == admission.offer.package else admission.offer


def _store_upload(state: RoundState, upload: Upload, head: Vector, now_s: float) -> None:
    if state.package != upload.package:  # the station has moved to another cohort
        state.gate = None
        state.peers = {}
        state.waiting_since_s = None
    if state.waiting_since_s is None:
        state.waiting_since_s = now_s
    state.seq = upload.seq
    state.package = upload.package
    state.head = head
    state.update = None
    state.evidence_days = upload.evidence_days
    state.trust = upload.trust
    state.gain = upload.gain
    state.budget_used = upload.budget_used
    state.warnings = upload.warnings
    state.last_upload_s = now_s


def _build_outbound_message(admission: Admission, message: Message) -> OutboundMessage:
    payload = messages.encode_message(message, admission.key, "down")
    return OutboundMessage(admission.station_id, payload, isinstance(message, Update))
