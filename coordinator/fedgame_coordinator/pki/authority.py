"""The fleet's certificate authority: issues certificates and revocation lists."""

import ipaddress
import time
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import UTC, datetime

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from fedgame_coordinator.storage.fleet_store import FleetStore
from fedgame_edge.protocol import crypto, enrollment
from fedgame_edge.protocol.key_retirement import CERTIFICATE_BACKDATE_S, format_authority_name, format_retirement_marker
from fedgame_edge.timeseries.load_series import DAY_S
from fedgame_edge.util.errors import InputError

AUTHORITY_LIFETIME_S = 20 * 365 * DAY_S  # also for files copied to an external broker, which are not renewed
CERTIFICATE_LIFETIME_S = 365 * DAY_S
# Client certificates start at multiples of this period, and their serial numbers are derived from the client id and the
# period. All of them can thus be revoked without a record of issued certificates, even after a restore from a backup.
SERIAL_PERIOD_S = 60 * DAY_S
COORDINATOR = "coordinator"
STATION = "station"

RevokedSerials = dict[int, float]  # the revocation time of each serial number


def _to_datetime(time_s: float) -> datetime:
    return datetime.fromtimestamp(time_s, UTC)


def _create_name(common_name: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, common_name)])


def _derive_serial(client_id: str, period: int) -> int:
    return int.from_bytes(enrollment.compute_key_pin(f"{client_id} {period}".encode()))


def compute_serial(client_id: str, time_s: float) -> int:
    return _derive_serial(client_id, int(time_s // SERIAL_PERIOD_S))


def list_valid_serials(client_id: str, now_s: float) -> list[int]:
    """Return the serial number of every unexpired certificate that the client can have."""
    periods = range(int((now_s - CERTIFICATE_LIFETIME_S) // SERIAL_PERIOD_S), int(now_s // SERIAL_PERIOD_S) + 2)
    return [_derive_serial(client_id, period) for period in periods]


def format_user_name(role: str, fleet_id: str) -> str:
    """Return a name in the form of an email address, which fits an otherwise unused certificate field."""
    return f"{role}@{fleet_id}.invalid"


@dataclass(frozen=True)
class CertificateAuthority:
    key: crypto.PrivateKey

    @property
    def _fleet_id(self) -> str:
        return enrollment.derive_fleet_id(enrollment.compute_key_pin(crypto.encode_public_key_der(self.key)))

    @property
    def _subject(self) -> x509.Name:
        return _create_name(format_authority_name(self._fleet_id))

    def issue_root_certificate(self, now_s: float) -> str:
        """All root certificates share one key and subject, so issued certificates stay valid after a renewal."""
        key_usage = x509.KeyUsage(
            digital_signature=True,
            key_cert_sign=True,
            crl_sign=True,
            content_commitment=False,
            key_encipherment=False,
            data_encipherment=False,
            key_agreement=False,
            encipher_only=False,
            decipher_only=False,
        )
        return self._issue_certificate(
            self._subject,
            self.key.public_key(),
            x509.random_serial_number(),
            (now_s - CERTIFICATE_LIFETIME_S, now_s + AUTHORITY_LIFETIME_S),
            [x509.BasicConstraints(ca=True, path_length=0), key_usage],
            [x509.SubjectKeyIdentifier.from_public_key(self.key.public_key())],
        )

    def issue_client_certificate(
        self, client_id: str, public_key: bytes, now_s: float, crl_url: str = "", series: str = ""
    ) -> str:
        """The serial number is derived from `series`, or else from `client_id`.

        `crl_url` adds the extensions that an external broker needs. They enlarge each handshake, so they are optional.
        """
        period = int(now_s // SERIAL_PERIOD_S)
        return self._issue_certificate(
            _create_name(client_id),
            crypto.load_public_key(public_key),
            _derive_serial(series or client_id, period),
            (period * SERIAL_PERIOD_S - DAY_S, period * SERIAL_PERIOD_S + CERTIFICATE_LIFETIME_S),
            [x509.ExtendedKeyUsage([ExtendedKeyUsageOID.CLIENT_AUTH])],  # prevents use as a server certificate
            self._create_external_broker_extensions(client_id, crl_url) if crl_url else [],
        )

    def issue_server_certificate(
        self,
        hosts: Iterable[str],
        public_key: bytes,
        now_s: float,
        lifetime_s: float = AUTHORITY_LIFETIME_S,
        retired_before_s: int = 0,
    ) -> str:
        subject = _create_name("server")
        if retired_before_s:
            marker = x509.NameAttribute(NameOID.ORGANIZATIONAL_UNIT_NAME, format_retirement_marker(retired_before_s))
            subject = x509.Name([*subject, marker])
        issued_s = max(now_s, retired_before_s)  # stations reject earlier certificates, even if the clock went back
        names: list[x509.GeneralName] = []
        for host in dict.fromkeys(hosts):
            try:
                names.append(x509.IPAddress(ipaddress.ip_address(host)))
            except ValueError:
                names.append(x509.DNSName(host))
        return self._issue_certificate(
            subject,
            crypto.load_public_key(public_key),
            x509.random_serial_number(),
            (issued_s - CERTIFICATE_BACKDATE_S, issued_s + lifetime_s),
            [x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH])],
            [x509.SubjectAlternativeName(names)],
        )

    def create_revocation_list(
        self, client_ids: Iterable[str], now_s: float, extra_serials: RevokedSerials | None = None, crl_url: str = ""
    ) -> bytes:
        """The list is valid as long as the authority, because a broker with an expired list rejects every client."""
        serials = (extra_serials or {}) | {
            serial: now_s for each in client_ids for serial in list_valid_serials(each, now_s)
        }
        entries = [
            x509.RevokedCertificateBuilder(serial, _to_datetime(revoked_s - DAY_S)).build()
            for serial, revoked_s in serials.items()
        ]
        builder = x509.CertificateRevocationListBuilder(self._subject, revoked_certificates=entries)
        builder = builder.last_update(_to_datetime(now_s - DAY_S))
        builder = builder.next_update(_to_datetime(now_s + AUTHORITY_LIFETIME_S))
        if crl_url:
            scope = x509.IssuingDistributionPoint(
                full_name=[x509.UniformResourceIdentifier(crl_url)],
                relative_name=None,
                only_contains_user_certs=False,
                only_contains_ca_certs=False,
                only_some_reasons=None,
                indirect_crl=False,
                only_contains_attribute_certs=False,
            )
            builder = builder.add_extension(scope, critical=True)
        return builder.sign(self.key, hashes.SHA256()).public_bytes(serialization.Encoding.PEM)

    def parse_revocation_list(self, pem: bytes) -> tuple[float, RevokedSerials]:
        """Return the list's creation time and entries. Raises InputError unless this authority signed it."""
        try:
            crl = x509.load_pem_x509_crl(pem)
        except ValueError:
            raise InputError("it is not a revocation list") from None
        if not crl.is_signature_valid(self.key.public_key()):
            raise InputError("it is another fleet's revocation list, or has been altered")
        serials = {entry.serial_number: entry.revocation_date_utc.timestamp() + DAY_S for entry in crl}
        return crl.last_update_utc.timestamp() + DAY_S, serials

    def _create_external_broker_extensions(self, client_id: str, crl_url: str) -> list[x509.ExtensionType]:
        """Return the MQTT client id and user name, for RabbitMQ, and the CRL URL, for RabbitMQ and EMQX."""
        is_station = client_id != COORDINATOR
        mqtt_id = x509.DNSName(client_id if is_station else f"{COORDINATOR}-{self._fleet_id}")
        user = x509.RFC822Name(format_user_name(STATION if is_station else COORDINATOR, self._fleet_id))
        point = x509.DistributionPoint([x509.UniformResourceIdentifier(crl_url)], None, None, None)
        return [x509.SubjectAlternativeName([mqtt_id, user]), x509.CRLDistributionPoints([point])]

    def _issue_certificate(
        self,
        subject: x509.Name,
        public_key: ec.EllipticCurvePublicKey,
        serial: int,
        validity_s: tuple[float, float],
        critical: list[x509.ExtensionType],
        noncritical: Iterable[x509.ExtensionType] = (),
    ) -> str:
        builder = x509.CertificateBuilder().issuer_name(self._subject).subject_name(subject).serial_number(serial)
        builder = builder.public_key(public_key).not_valid_before(_to_datetime(validity_s[0]))
        builder = builder.not_valid_after(_to_datetime(validity_s[1]))
        for extension in (
            *critical,
            *noncritical,
            x509.AuthorityKeyIdentifier.from_issuer_public_key(self.key.public_key()),
        ):
            builder = builder.add_extension(extension, extension in critical)
        return crypto.encode_certificate_pem(builder.sign(self.key, hashes.SHA256()))


def renew_root_certificate(store: FleetStore) -> None:
    """Store a new root certificate. A running `serve` then reissues the other certificates."""
    now_s = time.time()
    certificate = CertificateAuthority(store.authority_key).issue_root_certificate(now_s)
    store.update_settings(certificate=certificate, renewed_s=now_s)
