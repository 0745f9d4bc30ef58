"""Generates the `broker/` directory from the database: keys, certificates, and Mosquitto and RabbitMQ configuration.

`broker/rabbitmq/` contains the files that each node of a RabbitMQ cluster needs in `/etc/rabbitmq/`.
"""

import json
import os
import pwd
import time
from contextlib import suppress
from pathlib import Path
from typing import Literal

from fedgame_coordinator.pki import key_rotation, revocation
from fedgame_coordinator.pki.authority import (
    AUTHORITY_LIFETIME_S,
    CERTIFICATE_LIFETIME_S,
    COORDINATOR,
    STATION,
    CertificateAuthority,
    format_user_name,
)
from fedgame_coordinator.schema import FleetSettings
from fedgame_coordinator.storage.fleet_store import FleetStore
from fedgame_edge.protocol import crypto
from fedgame_edge.protocol.messages import format_topic
from fedgame_edge.schema.enrollment import Broker
from fedgame_edge.transport.mqtt_client import MAX_PACKET_BYTES
from fedgame_edge.util.atomic_files import DirectoryLockedError, lock_directory, write_private_file

RABBITMQ_NODE_DIRECTORY = "/etc/rabbitmq"
_VIRTUAL_HOST = "fedgame"
_RABBITMQ_CONFIG = """\
# Written by fedgame-edge. Put your own settings in a file whose name comes later, such as 90-local.conf.
listeners.tcp = none
mqtt.listeners.tcp = none
mqtt.listeners.ssl.default = {port}
mqtt.tcp_listen_options.backlog = 4096
mqtt.tcp_listen_options.nodelay = true

ssl_options.cacertfile = {directory}/fedgame/authority.pem
ssl_options.certfile = {directory}/fedgame/server.pem
ssl_options.keyfile = {directory}/fedgame/server.pem
ssl_options.verify = verify_peer
ssl_options.fail_if_no_peer_cert = true
# A TLS 1.2 session could be resumed without a check of the revocation list.
ssl_options.versions.1 = tlsv1.3
# The list is fetched from the coordinator at each handshake, from the address in the client's certificate.
ssl_options.crl_check = peer
ssl_options.crl_sources.0 = http
ssl_options.crl_sources.0.timeout = 5000

mqtt.allow_anonymous = false
mqtt.ssl_cert_login = true
ssl_cert_login_from = subject_alternative_name
ssl_cert_login_san_type = email
mqtt.ssl_cert_client_id_from = subject_alternative_name
mqtt.ssl_cert_login_san_type = dns
mqtt.vhost = {virtual_host}
definitions.import_backend = local_filesystem
definitions.local.path = {directory}/fedgame/definitions.json

# The protocol uses no retained messages.
mqtt.retained_message_store = rabbit_mqtt_retained_msg_store_noop
mqtt.max_session_expiry_interval_seconds = 0
mqtt.max_packet_size_authenticated = {packet_bytes}
mqtt.prefetch = 200
"""
_MOSQUITTO_CONFIG = """\
# Written by fedgame-edge, and overwritten by `coordinator serve`.
user {user}
log_dest stderr
log_type error
log_type warning
allow_anonymous false
acl_file {directory}/acl
max_packet_size {packet_bytes}
max_queued_messages 50000
max_inflight_messages 200
set_tcp_nodelay true
persistent_client_expiration 1d
persistence true
persistence_location {directory}/
autosave_interval 60

listener {listener}
cafile {directory}/authority.pem
certfile {directory}/server.pem
keyfile {directory}/server.pem
crlfile {directory}/revoked.pem
require_certificate true
use_identity_as_username true
use_username_as_clientid true
"""
# Mosquitto has no setting to disable TLS session tickets. It sends two, each with the station's certificate, and they
# expire within hours, so a station that connects once a day would receive them and never use one.
_OPENSSL_CONFIG = """\
# Written by fedgame-edge, for the Mosquitto that `coordinator serve` starts.
openssl_conf = start
[start]
ssl_conf = tls
[tls]
system_default = listeners
[listeners]
NumTickets = 0
"""


def write_broker_files(store: FleetStore, settings: FleetSettings | None = None) -> Path:
    """Write all files and return their directory. `settings` may contain a broker that is not stored yet."""
    settings = settings or store.get_settings()
    authority = CertificateAuthority(store.authority_key)
    directory = store.broker_directory
    now_s = time.time()
    rotated_s = key_rotation.get_last_rotation_s(store.database)

    def create_server_pem(hosts: list[str], key: crypto.PrivateKey, lifetime_s: int = AUTHORITY_LIFETIME_S) -> bytes:
        public_key = crypto.encode_public_key_der(key)
        certificate = authority.issue_server_certificate(hosts, public_key, now_s, lifetime_s, rotated_s)
        return certificate.encode() + crypto.encode_private_key_pem(key)

    server_key = crypto.generate_private_key()
    node_hosts = [node.host for node in settings.broker.list_nodes()]
    hosts = [settings.host, *node_hosts, get_local_address(settings.listen)]
    contents = {
        "authority.pem": store.get_settings().certificate.encode(),
        "server.pem": create_server_pem(hosts, server_key),
        "page.pem": create_server_pem(hosts, server_key, CERTIFICATE_LIFETIME_S),  # some browsers limit the lifetime
        "coordinator.pem": _get_coordinator_credentials(store, directory / "coordinator.pem", settings, now_s),
        revocation.CRL_FILE_NAME: revocation.build_revocation_list(store, settings),
        "acl": _format_mosquitto_acl(store.fleet_id).encode(),
    }
    if settings.broker.tls:
        contents["mosquitto.conf"] = _format_mosquitto_config(settings, directory).encode()
        contents["openssl.cnf"] = _OPENSSL_CONFIG.encode()
    if settings.broker.scheme == "mqtts" and not settings.runs_broker:
        # This key is copied to other machines, so it must not be valid for the enrollment listener's host name.
        node_pem = create_server_pem(node_hosts, crypto.generate_private_key())
        node_files = _build_rabbitmq_files(store.fleet_id, settings.broker, contents["authority.pem"], node_pem)
        contents |= {f"rabbitmq/{name}": content for name, content in node_files.items()}
    for name, content in contents.items():
        write_private_file(directory / name, content)
    return directory


def write_revocation_list(store: FleetStore) -> Path:
    """Write the current list and return its path. If `serve` holds the directory lock, it writes the list instead."""
    path = store.broker_directory / revocation.CRL_FILE_NAME
    with suppress(DirectoryLockedError), lock_directory(store.directory):
        write_private_file(path, revocation.build_revocation_list(store, store.get_settings()))
    return path


def _get_coordinator_credentials(store: FleetStore, path: Path, settings: FleetSettings, now_s: float) -> bytes:
    """Reuse the certificate at `path` within its period: AWS IoT Core rejects a new certificate's first connection."""
    authority = CertificateAuthority(store.authority_key)
    crl_url = revocation.get_crl_url(settings)
    series = key_rotation.get_coordinator_series(key_rotation.get_last_rotation_s(store.database))

    def issue_certificate(key: crypto.PrivateKey) -> str:
        public_key = crypto.encode_public_key_der(key)
        return authority.issue_client_certificate(COORDINATOR, public_key, now_s, crl_url, series)

    with suppress(OSError, ValueError):
        current_pem = path.read_bytes()
        expected = crypto.load_certificate(issue_certificate(crypto.load_private_key(current_pem)))
        if crypto.load_certificate(current_pem.decode()).tbs_certificate_bytes == expected.tbs_certificate_bytes:
            return current_pem
    key = crypto.generate_private_key()
    return issue_certificate(key).encode() + crypto.encode_private_key_pem(key)


def _format_mosquitto_acl(fleet_id: str) -> str:
    """Rules use %u, the certificate's common name. The client chooses its own %c, so that is not authenticated."""
    rules = [
        f"pattern write {format_topic(fleet_id, '%u', 'up')}",
        f"pattern read {format_topic(fleet_id, '%u', 'reply')}",
        f"pattern read {format_topic(fleet_id, '%u', 'update')}",
        f"user {COORDINATOR}",
        f"topic read {format_topic(fleet_id, '+', 'up')}",
        f"topic write {format_topic(fleet_id, '+', 'reply')}",
        f"topic write {format_topic(fleet_id, '+', 'update')}",
    ]
    return "\n".join(rules) + "\n"


def _format_mosquitto_config(settings: FleetSettings, directory: Path) -> str:
    listener = str(settings.broker.port)
    if settings.listen != "::":  # without an address, Mosquitto listens on all IPv4 and IPv6 addresses
        listener += f" {settings.listen}"
    user = pwd.getpwuid(os.geteuid()).pw_name  # otherwise Mosquitto drops root and cannot read its keys
    return _MOSQUITTO_CONFIG.format(user=user, directory=directory, listener=listener, packet_bytes=MAX_PACKET_BYTES)


def _build_rabbitmq_files(fleet_id: str, broker: Broker, authority_pem: bytes, server_pem: bytes) -> dict[str, bytes]:
    """Return the files' contents by their paths relative to RABBITMQ_NODE_DIRECTORY."""
    configuration = _RABBITMQ_CONFIG.format(
        port=broker.port, directory=RABBITMQ_NODE_DIRECTORY, virtual_host=_VIRTUAL_HOST, packet_bytes=MAX_PACKET_BYTES
    )
    return {
        "conf.d/50-fedgame.conf": configuration.encode(),
        "enabled_plugins": b"[rabbitmq_mqtt].\n",
        "fedgame/definitions.json": json.dumps(_build_rabbitmq_definitions(fleet_id), indent=2).encode(),
        "fedgame/authority.pem": authority_pem,
        "fedgame/server.pem": server_pem,
    }


def _build_rabbitmq_definitions(fleet_id: str) -> dict[str, object]:
    """RabbitMQ admits only known users, so all stations share one user and are distinguished by client id.

    The certificate contains both, and RabbitMQ rejects any other id. Users have no password, so only certificates work.
    """

    def format_pattern(station: str, *suffixes: Literal["up", "reply", "update"]) -> str:
        """RabbitMQ matches routing keys, which use `.` for `/` and `*` for `+`."""
        return "|".join(f"^{format_topic(fleet_id, station, suffix)}$".replace("/", r"\.") for suffix in suffixes)

    station_rules = {
        "write": format_pattern("{client_id}", "up"),
        "read": format_pattern("{client_id}", "reply", "update"),
    }
    coordinator_rules = {"write": format_pattern("[0-9a-f]+", "reply", "update"), "read": format_pattern(r"\*", "up")}
    topics = {
        format_user_name(STATION, fleet_id): station_rules,
        format_user_name(COORDINATOR, fleet_id): coordinator_rules,
    }
    queue = "^mqtt-subscription-"  # RabbitMQ names it after the client id
    queue_or_exchange = rf"{queue}|^amq\.topic$"
    resources = {"configure": queue, "write": queue_or_exchange, "read": queue_or_exchange}
    return {
        "vhosts": [{"name": _VIRTUAL_HOST}],
        "users": [{"name": user, "password_hash": "", "tags": []} for user in topics],
        "permissions": [{"user": user, "vhost": _VIRTUAL_HOST, **resources} for user in topics],
        "topic_permissions": [
            {"user": user, "vhost": _VIRTUAL_HOST, "exchange": "amq.topic", **rules} for user, rules in topics.items()
        ],
    }


def get_local_address(listen: str) -> str:
    return "127.0.0.1" if listen in ("0.0.0.0", "::") else listen
