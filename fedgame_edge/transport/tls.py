"""TLS client contexts, and rejection of a fleet's retired server keys."""

import ssl
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fedgame_edge.protocol.key_retirement import CERTIFICATE_BACKDATE_S, format_authority_name, parse_retirement_marker
from fedgame_edge.schema.enrollment import Broker

_NO_CHECK_TIME = 0x200000  # OpenSSL's X509_V_FLAG_NO_CHECK_TIME, which `ssl` has no name for
_TLSEXT_PADDING = 0x10  # SSL_OP_TLSEXT_PADDING: adds 200 bytes per connection, for a 2013 load balancer bug


def create_client_context(authority: str, check_dates: bool = False) -> ssl.SSLContext:
    """Return a context that trusts only the PEM text `authority`.

    Dates are not checked by default: a gateway may boot in 1970, and only the operator holds server certificates.
    """
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.load_verify_locations(cadata=authority)
    if not check_dates:
        context.verify_flags |= _NO_CHECK_TIME
    return context


def create_verifying_context(ca_file: Path | str | None = None) -> ssl.SSLContext:
    """Return a client context that trusts only `ca_file`, or by default the system's authorities. Raises OSError.

    It verifies the chain, the dates and the host name. Unlike `ssl.create_default_context` it does not set
    VERIFY_X509_STRICT, which rejects an authority from `openssl req -x509` for lacking the key usage extension.
    """
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN  # `ca_file` may hold an intermediate authority
    if ca_file:
        context.load_verify_locations(ca_file)
    else:
        context.load_default_certs()
    return context


def create_broker_context(
    broker: Broker, authority: str, certificate: Path, key: Path, clock_is_set: bool
) -> ssl.SSLContext:
    trusts_other_cas = broker.system_trust or bool(broker.authority)
    context = create_client_context(authority + broker.authority, check_dates=clock_is_set and trusts_other_cas)
    if broker.system_trust:
        context.load_default_certs()
    if broker.alpn:
        context.set_alpn_protocols([broker.alpn])
    if not trusts_other_cas:
        # The curve of the fleet's certificates. OpenSSL 3.5's default offers a post-quantum key share, which adds
        # 1.3 kB to each connection, or 2.4 kB if the broker accepts it.
        context.set_ecdh_curve("prime256v1")
        context.set_ciphers("ECDHE+ECDSA+AESGCM")  # for TLS 1.2; those certificates cannot use the RSA suites
    context.load_cert_chain(certificate, key)
    context.options &= ~_TLSEXT_PADDING
    context.options |= ssl.OP_NO_TICKET  # no session is ever resumed
    return context


@dataclass
class RetiredKeyChecker:
    fleet: str
    retired_before_s: int  # keys whose certificates were issued before this time are retired
    on_retirement: Callable[[int], None] = lambda before_s: None

    def attach_to_context(self, context: ssl.SSLContext, trusts_other_authorities: bool = False) -> ssl.SSLContext:
        """Make `context` check each server certificate right after the handshake, before any data is sent.

        With `trusts_other_authorities`, retirement markers are ignored: another CA could use the fleet CA's name.
        """
        check_certificate = self._check_certificate

        class CheckedSocket(ssl.SSLSocket):
            def do_handshake(self, block: bool = False) -> None:
                super().do_handshake(block)
                try:
                    check_certificate(self.getpeercert() or {}, accepts_marker=not trusts_other_authorities)
                except BaseException:
                    self.close()
                    raise

        context.sslsocket_class = CheckedSocket
        return context

    def _check_certificate(self, certificate: dict[str, Any], accepts_marker: bool) -> None:
        if _parse_distinguished_name(certificate["issuer"]).get("commonName") != format_authority_name(self.fleet):
            return
        if ssl.cert_time_to_seconds(certificate["notBefore"]) + CERTIFICATE_BACKDATE_S < self.retired_before_s:
            retired_at = time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime(self.retired_before_s))
            error = ssl.SSLCertVerificationError("retired key")
            error.verify_message = f"the fleet retired its key on {retired_at}"
            raise error
        subject = _parse_distinguished_name(certificate["subject"])
        marker_s = parse_retirement_marker(subject.get("organizationalUnitName", ""))
        if accepts_marker and marker_s > self.retired_before_s:
            self.retired_before_s = marker_s
            self.on_retirement(marker_s)


def _parse_distinguished_name(name: Any) -> dict[str, str]:
    return {key: value for part in name for key, value in part}
