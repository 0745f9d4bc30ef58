"""`doctor`: checks each step from the gateway to its coordinator until one fails, then the notices, load and disk."""

import secrets
import shutil
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import closing

from fedgame_edge.diagnostics.health_monitor import HealthMonitor
from fedgame_edge.diagnostics.status import read_notices
from fedgame_edge.federation.channel import MessageChannel
from fedgame_edge.federation.enrollment import Identity
from fedgame_edge.model.forecast import STALE_AFTER_S
from fedgame_edge.schema.enrollment import Broker
from fedgame_edge.schema.messages import Probe
from fedgame_edge.schema.reports import CheckResult
from fedgame_edge.storage.state_directory import StateDirectory
from fedgame_edge.util.atomic_files import create_staging_directory, write_private_file
from fedgame_edge.util.errors import FedgameError, LinkError, StorageError
from fedgame_edge.util.retry import describe_error

TIMEOUT_S = 15
MAX_CLOCK_ERROR_S = 300
MIN_FREE_BYTES = 20_000_000
REMEDIES = {
    "name": "Check the gateway's link and its DNS server.",
    "port": "Ask the operator whether `coordinator serve` runs, and whether a firewall allows this port.",
    "tls": "If its key is retired, the operator must give the broker the new files. Otherwise another server "
    "responds at this address: look for a captive portal or a proxy that intercepts TLS.",
    "clock": "Set the clock, with NTP if you can. Readings and forecasts need the right time.",
    "certificate": "If it was revoked or replaced, `join` with a new invite. The history stays.",
    "acl": "The operator must give the broker this fleet's `broker/` files, or this station's login.",
    "coordinator": "Ask the operator whether `coordinator serve` is connected, and the broker's ACL is installed.",
    "disk": "Free some space, remount the disk read-write, or repair the database with `doctor --repair`.",
}


class Doctor:
    """Each `check_` method returns a description of its result, or raises."""

    def __init__(self, state: StateDirectory, health: HealthMonitor) -> None:
        self._state, self._identity = state, Identity(state.path, TIMEOUT_S)
        self._health = health
        self._channel: MessageChannel | None = None
        self._nodes: list[Broker] = []  # the broker nodes that have passed every check so far

    def run_checks(self) -> Iterator[CheckResult]:
        """A station without a fleet skips the connection checks."""
        connection_checks: dict[str, Callable[[], str]] = {
            "name": self.check_dns,
            "port": self.check_ports,
            "tls": self.check_tls,
            "clock": self.check_clock,
            "certificate": self.check_certificate,
            "acl": self.check_acl,
            "coordinator": self.check_coordinator,
        }
        try:
            if self._identity.read_membership():
                yield from self._run_until_failure(connection_checks)
            for notice in read_notices(self._state):  # the site's own choice, and so not a failure
                yield CheckResult("privacy", True, notice.cause, notice.remedy, notice.code)
            yield from self._check_load()
            yield from self._run_until_failure({"disk": self.check_disk})
        except StorageError as error:  # from any check
            yield CheckResult("disk", False, str(error), REMEDIES["disk"])
        finally:
            if self._channel:
                self._channel.disconnect()

    @staticmethod
    def _run_until_failure(checks: dict[str, Callable[[], str]]) -> Iterator[CheckResult]:
        for check_name, check in checks.items():
            try:
                yield CheckResult(check_name, True, check())
            except StorageError:
                raise
            except (FedgameError, OSError) as error:
                yield CheckResult(check_name, False, describe_error(error), REMEDIES[check_name])
                return

    def _check_load(self) -> Iterator[CheckResult]:
        """Yield one result for each warning. A short history needs no action, and so is not a failure."""
        now_s = time.time()
        warnings = self._health.list_warnings(now_s)
        for warning in warnings:
            detail = f"{warning.meter}: {warning.cause}" if warning.meter else warning.cause
            yield CheckResult("meter", warning.code == "short_history", detail, warning.remedy, warning.code)
        if not warnings:
            age_s = now_s - (self._state.load.find_last_known_s(int(now_s)) or now_s)
            stale_detail = f"the load ends {age_s / 3600:,.0f} hours ago"
            yield CheckResult("meter", True, stale_detail if age_s > STALE_AFTER_S else "the load is up to date")

    def _check_nodes(self, attempt: Callable[[str, int], None]) -> str:
        """Drop the broker nodes for which `attempt` fails, and return a note on them. Raise if none is left."""
        failures = []
        for node in list(self._nodes):
            try:
                attempt(node.host, node.port)
            except (LinkError, OSError) as error:
                self._nodes.remove(node)
                failures.append(describe_error(error))
        if not self._nodes:
            raise LinkError("; ".join(failures))
        return f", except for part of the cluster ({'; '.join(failures)})" if failures else ""

    def check_dns(self) -> str:
        def resolve_host(host: str, port: int) -> None:
            try:
                socket.getaddrinfo(host, port)
            except OSError as error:
                raise LinkError(f"{host} does not resolve: {describe_error(error)}") from error

        stored = self._identity.require_membership()
        self._nodes = stored.membership.broker.list_nodes()
        resolve_host(stored.host, stored.port)
        return f"{stored.host} and the broker's name resolve{self._check_nodes(resolve_host)}"

    def check_ports(self) -> str:
        def connect_to_port(host: str, port: int) -> None:
            try:
                socket.create_connection((host, port), TIMEOUT_S).close()
            except OSError as error:
                raise LinkError(f"{host}:{port}: {describe_error(error)}") from error

        stored = self._identity.require_membership()
        connect_to_port(stored.host, stored.port)
        return f"the enrollment listener and the broker accept connections{self._check_nodes(connect_to_port)}"

    def check_tls(self) -> str:
        def perform_handshake(host: str, port: int) -> None:
            tcp_socket = socket.create_connection((host, port), TIMEOUT_S)
            with (
                closing(tcp_socket),
                self._identity.create_broker_context().wrap_socket(tcp_socket, server_hostname=host),
            ):
                pass

        self._greeting = self._identity.fetch_challenge()
        self._clock_error_s = time.time() - self._greeting.time_s
        return f"the servers are the fleet's own{self._check_nodes(perform_handshake) if self._nodes[0].tls else ''}"

    def check_clock(self) -> str:
        if abs(self._clock_error_s) > MAX_CLOCK_ERROR_S:
            raise FedgameError(f"it is {abs(self._clock_error_s) / 60:,.0f} minutes away from the coordinator's")
        return "agrees with the coordinator's"

    def check_certificate(self) -> str:
        return time.strftime("renewed, until %Y-%m-%d", time.gmtime(self._identity.renew_membership().expires_s))

    def check_acl(self) -> str:
        profile = self._state.settings.get_profile()
        self._channel = MessageChannel(self._identity, profile, self._state.link.read_record(), threading.Event())
        self._echo = self._channel.send_probe(Probe(secrets.token_bytes(8)), min(TIMEOUT_S, profile.answer_timeout_s))
        return "the broker accepts this station"

    def check_coordinator(self) -> str:
        if not self._echo:
            raise LinkError("it does not answer through the broker")
        return "answers through the broker"

    def check_disk(self) -> str:
        self._state.database.check_integrity()
        with create_staging_directory(self._state.path) as directory:
            write_private_file(directory / "probe", b"probe")
        if (free_bytes := shutil.disk_usage(self._state.path).free) < MIN_FREE_BYTES:
            raise StorageError(f"only {free_bytes / 1e6:.1f} MB are free")
        return f"writable, with {free_bytes / 1e6:,.0f} MB free"
