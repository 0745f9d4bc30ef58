"""The main loop of `coordinator serve`: connects the round core to the database, the broker and the listeners."""

import logging
import math
import resource
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from threading import Event

import torch

from fedgame_coordinator.brokers import config_files
from fedgame_coordinator.brokers.process import ManagedBroker
from fedgame_coordinator.enrollment.listener import EnrollmentListener
from fedgame_coordinator.pki import key_rotation, revocation
from fedgame_coordinator.pki.authority import COORDINATOR
from fedgame_coordinator.rounds.core import (
    ROUND_RETRY_DELAY_S,
    CoordinatorCore,
    DirtyKeys,
    OutboundMessage,
    RoundSettings,
)
from fedgame_coordinator.rounds.rate_limiter import RateLimiter
from fedgame_coordinator.rounds.signal_sync import SignalSyncHandler
from fedgame_coordinator.service.certificate_renewal import CertificateRenewer, warn_if_certificate_expires
from fedgame_coordinator.storage.fleet_store import FleetStore
from fedgame_coordinator.storage.forecast_totals import SharedForecastStore
from fedgame_coordinator.storage.signals import FleetSignalStore
from fedgame_coordinator.storage.station_registry import Roster
from fedgame_coordinator.util.torch_device import set_thread_count
from fedgame_coordinator.web.app import WebServer
from fedgame_edge.protocol import messages
from fedgame_edge.protocol.messages import format_topic
from fedgame_edge.schema.enrollment import Broker
from fedgame_edge.schema.messages import NO_SEQ, Receipt
from fedgame_edge.transport.cancellation import POLL_INTERVAL_S
from fedgame_edge.transport.mqtt_client import MqttClient, PacketTooLargeError
from fedgame_edge.transport.tls import RetiredKeyChecker, create_broker_context
from fedgame_edge.util import atomic_files, sqlite
from fedgame_edge.util.errors import LinkError
from fedgame_edge.util.retry import Backoff, run_with_retry
from fedgame_edge.util.sqlite import CorruptDataError

log = logging.getLogger(__name__)

BROKER_TIMEOUT_S = 60
MAX_OPEN_FILES = 65_536
MESSAGE_BATCH_SIZE = 500  # messages per commit
BATCH_TIMEOUT_S = 0.02
PRUNE_INTERVAL_S = 3600
REFUSAL_COST = 20  # in rate limiter tokens; a refused station disconnects


class CoordinatorServer:
    def __init__(self, state_directory: Path, rounds: RoundSettings, device: torch.device, stop: Event) -> None:
        self._store = FleetStore(state_directory)
        self._rounds = rounds
        self._device = device
        self._max_threads = torch.get_num_threads()
        self._stop = stop
        self._admissions = Roster(self._store).create_admission_cache()
        self._signals = FleetSignalStore(self._store)
        self._refusal_limiter = RateLimiter()
        self._forecasts = SharedForecastStore(self._store.database)
        self._signal_handler = SignalSyncHandler(self._signals.load_published_series)
        self._pruned_at = -math.inf
        self._renewer = CertificateRenewer(self._store)
        self._settings = self._store.get_settings()
        self._managed_broker: ManagedBroker | None = None
        self._web_server: WebServer | None = None
        self._client: MqttClient | None = None
        self._core: CoordinatorCore | None = None
        self._rounds_checked_at = 0.0
        self._undelivered_count = 0
        self._data_version: object = None

    def serve_forever(self, broker: Broker | None = None, web_server: WebServer | None = None) -> None:
        """Raise if start-up fails. After that, retry on broker and disk failures until stopped.

        `broker` replaces the stored broker if the connection to it succeeds.
        """
        with ExitStack() as stack:
            stack.enter_context(atomic_files.lock_directory(self._store.directory))
            with ThreadPoolExecutor() as pool:  # in a large fleet, the check and the loading each take seconds
                integrity_check = pool.submit(FleetStore(self._store.directory).database.check_integrity)
                self._load_core()
                integrity_check.result()
            _raise_open_file_limit()
            if broker:
                self._settings = replace(self._settings, broker=broker, runs_broker=False)
            if self._settings.runs_broker:
                self._managed_broker = ManagedBroker(self._settings, self._store.broker_directory)
                stack.callback(self._managed_broker.stop_process)
            self._web_server = web_server
            self._listener = EnrollmentListener(self._store.directory)
            stack.callback(self._disconnect_broker)

            self._renewer.reload_inputs()
            self._renew_certificates()
            # An external broker fetches the revocation list from the listener to admit the coordinator.
            self._listener.start_listening()
            self._run_first_step()
            if broker:
                self._store.update_settings(broker=broker, runs_broker=False)
            if web_server:
                web_server.start_serving()
            log.info("serving on %s, with enrollment on port %d", self._settings.broker, self._settings.enrollment_port)
            backoff = Backoff(max_delay_s=30, initial_delay_s=0.2)
            run_with_retry("rounds", self._run_step, self._stop, backoff, self._handle_failure)

    def _run_first_step(self) -> None:
        """A failure here is a configuration error, and is raised, unless the broker process was killed."""
        try:
            self._run_step()
        except LinkError:
            if not (self._managed_broker and self._managed_broker.was_killed()):
                raise
            self._disconnect_broker()
            self._run_first_step()

    def _run_step(self) -> float:
        """Process the received messages and close the due rounds. It blocks only while receiving."""
        core = self._core or self._load_core()
        self._sync_with_database(core)
        if self._renewer.is_due():
            self._renew_certificates()
        client = self._client or self._connect_to_broker()
        has_backlog = self._process_messages(core, client)
        # Closing a round during a backlog would make the remaining stations wait for a second round.
        if not has_backlog or time.monotonic() - self._rounds_checked_at >= self._rounds.deadline_s:
            self._close_rounds(core, client)
        if time.monotonic() - self._pruned_at >= PRUNE_INTERVAL_S:
            self._pruned_at = time.monotonic()
            self._forecasts.prune_forecasts(time.time())
        if self._web_server:
            self._web_server.heartbeat.record_step(next((each.error for each in core.failures.values()), None))
        return 0

    def _handle_failure(self, error: Exception) -> None:
        if isinstance(error, CorruptDataError):
            raise error
        if self._web_server:
            self._web_server.heartbeat.record_failure(error)
        if isinstance(error, LinkError):
            self._disconnect_broker()
        else:
            self._core = None  # it may have uncommitted changes, of which none was sent: reload it

    def _load_core(self) -> CoordinatorCore:
        store = self._store
        self._data_version = None
        states, cohorts = store.load_round_states(), store.load_cohorts()
        core = CoordinatorCore(self._rounds, store.get_package, states, cohorts, self._device, self._signal_handler)
        self._admissions.refresh_rows()
        core.set_admissions(self._admissions.by_name.values())
        self._core = core
        return core

    def _process_messages(self, core: CoordinatorCore, client: MqttClient) -> bool:
        """Process one batch of messages. Return whether more may be queued."""
        replies = []
        message = None
        try:
            for count in range(MESSAGE_BATCH_SIZE):
                message = client.receive_message(BATCH_TIMEOUT_S if count else POLL_INTERVAL_S)
                if message is None:
                    break
                self._sync_with_database(core)  # a station's first upload directly follows its enrollment
                station_id = message.topic.split("/")[-2]
                now_s = time.time()
                responses = core.handle_message(station_id, message.payload, now_s)
                replies += responses or self._create_refusal(station_id, now_s)
        finally:
            self._commit_changes(core)
        self._publish_messages(core, client, replies)
        return message is not None

    def _create_refusal(self, station_id: str, now_s: float) -> list[OutboundMessage]:
        """Notify a revoked station that the broker still admits. An unknown id gets no reply: it may be readmitted."""
        reason = revocation.get_revocation_reason(self._store, station_id)
        if not reason or not self._refusal_limiter.try_acquire_tokens(station_id, REFUSAL_COST, now_s):
            return []
        key = self._store.secrets.derive_key("key", station_id)
        payload = messages.encode_message(Receipt(NO_SEQ, "refused", 0, reason=reason), key, "down")
        return [OutboundMessage(station_id, payload, False)]

    def _close_rounds(self, core: CoordinatorCore, client: MqttClient) -> None:
        set_thread_count(core.get_max_waiting_count(), self._max_threads)
        previous_errors = {str(failure.error) for failure in core.failures.values()}
        updates = core.close_due_rounds(time.time())
        for error in {str(failure.error) for failure in core.failures.values()} - previous_errors:
            log.error("%s; the round changed nothing, and is retried every %d s", error, ROUND_RETRY_DELAY_S)
        self._rounds_checked_at = time.monotonic()
        for package_id in core.dirty.cohorts:
            log.info("round %d of model %s closed", core.cohorts[package_id].round, package_id.hex()[:12])
        self._commit_changes(core)
        self._publish_messages(core, client, updates)
        if updates:  # this release has completed a round, so no rollback is needed
            with suppress(OSError):
                sqlite.delete_rollback_copies(self._store.database.path)

    def _sync_with_database(self, core: CoordinatorCore) -> None:
        """Load the changes written by CLI commands, the HTTP API and the enrollment listener."""
        version = self._store.database.query("PRAGMA data_version")
        if version != self._data_version:
            core.update_admissions(self._admissions.refresh_rows())
            core.retired_before_s = key_rotation.get_last_rotation_s(self._store.database)
            self._signal_handler.set_catalog(self._signals.load_catalog())
            self._renewer.reload_inputs()
            self._data_version = version

    def _renew_certificates(self) -> None:
        self._renewer.write_files(self._settings)
        self._listener.load_certificate(self._store.broker_directory / "server.pem")
        if self._web_server:
            self._web_server.reload_certificate()
        if self._settings.broker.tls:
            self._disconnect_broker()
            if self._managed_broker:  # a reload would keep a revoked station's connection and TLS session
                self._managed_broker.stop_process()
        self._renewer.mark_renewal_applied()

    def _connect_to_broker(self) -> MqttClient:
        broker = self._settings.broker
        fleet_id = self._store.fleet_id
        if self._managed_broker:
            self._managed_broker.ensure_running()
            broker = replace(broker, host=config_files.get_local_address(self._settings.listen))
        client_pem = self._store.broker_directory / "coordinator.pem"
        root_pem = self._store.get_settings().certificate
        context = create_broker_context(broker, root_pem, client_pem, client_pem, clock_is_set=True)
        RetiredKeyChecker(fleet_id, key_rotation.get_last_rotation_s(self._store.database)).attach_to_context(context)
        client_id = f"{COORDINATOR}-{fleet_id}"
        broker = broker.apply_login(client_id, broker.username, broker.password)
        self._client = MqttClient(
            broker, client_id, context, BROKER_TIMEOUT_S, self._stop.is_set, self._log_delivery_failure
        )
        self._client.connect([format_topic(fleet_id, "+", "up")])
        if broker.other_nodes:
            log.info("connected to the node at %s", self._client.broker)
        warn_if_certificate_expires(self._client)
        return self._client

    def _log_delivery_failure(self, reason: str) -> None:
        """Occurs when a station's node is down. The station retries; reconnecting would lose the other replies."""
        self._undelivered_count += 1
        if self._undelivered_count.bit_count() == 1:  # only at powers of two, to limit the log size
            log.warning("the broker could not deliver a message (%s): %d so far", reason, self._undelivered_count)

    def _commit_changes(self, core: CoordinatorCore) -> None:
        dirty = core.dirty
        forecasts = self._signal_handler.forecasts
        core.dirty = DirtyKeys()
        self._signal_handler.forecasts = {}
        if dirty.stations or dirty.cohorts or forecasts:
            with self._store.database.transaction():
                self._store.save_rounds(
                    ((name, core.round_states.get(name)) for name in dirty.stations),
                    ((package_id, core.cohorts[package_id]) for package_id in dirty.cohorts),
                )
                self._forecasts.save_forecasts(forecasts)

    def _publish_messages(self, core: CoordinatorCore, client: MqttClient, outgoing: list[OutboundMessage]) -> None:
        size_error = None
        for station_id, payload, is_update in outgoing:
            if is_update and not core.is_enrolled(station_id):  # revoked later in the same batch
                continue
            topic = format_topic(self._store.fleet_id, station_id, "update" if is_update else "reply")
            try:
                client.publish_message(topic, payload)
            except PacketTooLargeError as error:  # the other messages are still published
                size_error = error
        if size_error:
            log.error("%s", size_error)

    def _disconnect_broker(self) -> None:
        if self._client:
            self._client.close()
        self._client = None


def _raise_open_file_limit() -> None:
    """Mosquitto inherits the limit, and needs one file descriptor per connected station."""
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard_limit, MAX_OPEN_FILES), hard_limit))
