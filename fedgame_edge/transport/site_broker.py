"""Connects to the site's local MQTT broker, given the URL of a source or an output."""

import ssl
from collections.abc import Callable
from pathlib import Path

from fedgame_edge.transport.mqtt_client import MqttClient, OutboundMessage
from fedgame_edge.transport.tls import create_verifying_context
from fedgame_edge.transport.url import Url
from fedgame_edge.util.errors import InputError, LinkError
from fedgame_edge.util.retry import describe_error


class SiteBroker:
    """Consumes the URL options `tls`, `ca` and `cert`. Each enables TLS. `create_client` reads the files."""

    def __init__(self, url: Url) -> None:
        self._ca_path = _pop_path_option(url, "ca")
        self._certificate_path = _pop_path_option(url, "cert")
        is_tls_requested = url.pop_option("tls", "no", ("yes", "no")) == "yes"
        self._broker = url.to_broker(tls=is_tls_requested or bool(self._ca_path or self._certificate_path))

    def create_client(
        self, client_id: str, timeout_s: float, is_cancelled: Callable[[], bool], will: OutboundMessage | None = None
    ) -> MqttClient:
        context = self._create_tls_context() if self._broker.tls else None
        return MqttClient(self._broker, client_id, context, timeout_s, is_cancelled, will=will)

    def _create_tls_context(self) -> ssl.SSLContext:
        try:
            context = create_verifying_context(self._ca_path)
        except OSError as error:
            raise LinkError(f"cannot load the authority {self._ca_path}: {describe_error(error)}") from error
        try:
            if self._certificate_path:
                # Prevents a password prompt on the terminal.
                context.load_cert_chain(self._certificate_path, password="")
        except OSError as error:
            cause = describe_error(error)
            raise LinkError(f"cannot load the certificate and key {self._certificate_path}: {cause}") from error
        return context


def _pop_path_option(url: Url, option: str) -> str:
    path = url.pop_option(option, "")
    if path and not Path(path).is_absolute():
        raise InputError(f"{url}: the option {option} must be the absolute path of a PEM file")
    return path
