"""Validates the options of `coordinator init`, and creates a fleet from them."""

import ipaddress
import math
import re
import socket
import ssl
from dataclasses import replace
from pathlib import Path

from fedgame_coordinator.brokers import config_files
from fedgame_coordinator.pki.authority import renew_root_certificate
from fedgame_coordinator.schema import FleetSettings
from fedgame_coordinator.storage.fleet_store import FleetStore
from fedgame_edge.model.package import Package
from fedgame_edge.schema.enrollment import Address, Broker, is_loopback
from fedgame_edge.transport.tls import create_client_context
from fedgame_edge.util.errors import InputError

LOOPBACK = "127.0.0.1"
TLS_PORT = 8883
EMBEDDED_PORT = 1884  # a system broker often uses 1883
ENROLLMENT_PORT = 8884
MAX_NODES = 16  # a station receives all nodes, and tries each one while its own link is down
_ALPN_PATTERN = re.compile(r"[!-~]{1,255}")
_HOSTNAME_OR_IPV4_PATTERN = re.compile(r"[A-Za-z0-9]([A-Za-z0-9.-]{0,251}[A-Za-z0-9])?")


def create_fleet(
    state_directory: Path,
    package: Package,
    *,
    host: str | None = None,
    listen: str | None = None,
    broker: Broker | None = None,
    broker_port: int | None = None,
    enrollment_port: int = ENROLLMENT_PORT,
) -> FleetStore:
    """Without `host`, the fleet listens only on loopback. Without `broker`, `serve` runs a broker."""
    _validate_addresses(host, listen)
    listen = listen or _get_default_listen_address(host)
    if host:
        managed = Broker("mqtts", host, broker_port or TLS_PORT, mqtt5=True)
    else:
        managed = Broker("mqtt", listen, broker_port or EMBEDDED_PORT)
    settings = FleetSettings(host or listen, listen, enrollment_port, broker or managed, runs_broker=broker is None)
    store = FleetStore(state_directory)
    _ = store.broker_directory  # validates the path before any file is created
    with store.database.transaction():
        store.initialize_fleet(settings, package)
        renew_root_certificate(store)
    config_files.write_broker_files(store)
    return store


def _validate_addresses(host: str | None, listen: str | None) -> None:
    """Both values are written to the broker's configuration. An IPv6 zone id can be any text, so `%` is rejected."""
    try:
        if host is not None and not _HOSTNAME_OR_IPV4_PATTERN.fullmatch(host):
            ipaddress.IPv6Address(host.replace("%", " "))
        if listen:
            ipaddress.ip_address(listen.replace("%", " "))
    except ValueError:
        raise InputError("--host takes a DNS name or an IP address, and --listen an IP address") from None
    if listen and not host and not is_loopback(listen):
        raise InputError("--listen beyond loopback needs --host, which turns on TLS")


def _get_default_listen_address(host: str | None) -> str:
    if not host or host == "localhost":
        return LOOPBACK
    if is_loopback(host):
        return host
    return "::" if socket.has_dualstack_ipv6() else "0.0.0.0"


def configure_external_broker(
    urls: list[str],
    *,
    mqtt5: bool = False,
    authority: Path | None = None,
    login: Path | None = None,
    alpn: str = "",
    messages_per_s: float = 0,
    id_as_username: bool = False,
) -> Broker:
    """Return the broker's settings. Multiple `urls` are the nodes of one cluster."""
    first_node, *other_nodes = map(Broker.parse_url, dict.fromkeys(urls))
    if any((node.scheme, node.path) != (first_node.scheme, first_node.path) for node in other_nodes):
        raise InputError("the nodes of a cluster may differ only in their host and port")
    if len(other_nodes) >= MAX_NODES:
        raise InputError(f"give at most {MAX_NODES} nodes or a load balancer, got {len(other_nodes) + 1} nodes")
    if alpn and not (first_node.tls and _ALPN_PATTERN.fullmatch(alpn)):
        raise InputError("--broker-alpn takes a protocol's name, such as x-amzn-mqtt-ca, for a broker with TLS")
    if messages_per_s and not 1 <= messages_per_s < math.inf:
        raise InputError(f"--broker-rate must be at least 1 message per second and finite, got {messages_per_s}")
    username, password = read_login(login)
    pem = read_text(authority) if authority else ""
    try:
        if authority:
            create_client_context(pem)
    except (ssl.SSLError, ValueError, TypeError):
        raise InputError(f"{authority} contains no PEM certificate") from None
    return replace(
        first_node,
        other_nodes=[Address(node.host, node.port) for node in other_nodes],
        mqtt5=mqtt5,
        authority=pem,
        system_trust=not pem,
        username=username,
        password=password,
        alpn=alpn,
        messages_per_s=messages_per_s,
        id_as_username=id_as_username,
    )


def read_login(path: Path | None) -> tuple[str, str]:
    """Read the user name and password from a file, which keeps them out of process lists and shell histories."""
    if path is None:
        return "", ""
    username, colon, password = read_text(path).strip("\r\n").partition(":")
    if not username or not colon:
        raise InputError(f"{path} must contain one line, USERNAME:PASSWORD")
    return username, password


def read_text(path: Path) -> str:
    try:
        return path.read_text("utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object[: error.start].count(b"\n") + 1
        raise InputError(f"cannot read {path}: line {line} is not UTF-8 text. Save the file as UTF-8") from error
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
