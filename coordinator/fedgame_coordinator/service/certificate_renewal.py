"""Renews the certificates and the revocation list in `broker/`.

They are reissued when `serve` starts, monthly, after a revocation or key rotation, after a renewal of the root
certificate, and when the clock has gone back. The root certificate is renewed at half of its lifetime.
"""

import logging
import time
from typing import NamedTuple

from fedgame_coordinator.brokers import config_files
from fedgame_coordinator.pki import key_rotation
from fedgame_coordinator.pki.authority import AUTHORITY_LIFETIME_S, CERTIFICATE_LIFETIME_S, renew_root_certificate
from fedgame_coordinator.schema import FleetSettings
from fedgame_coordinator.storage.fleet_store import FleetStore
from fedgame_coordinator.storage.station_registry import Roster
from fedgame_edge.timeseries.load_series import DAY_S
from fedgame_edge.transport.mqtt_client import MqttClient

log = logging.getLogger(__name__)

RENEWAL_INTERVAL_S = 30 * DAY_S
EXPIRY_WARNING_S = 3 * RENEWAL_INTERVAL_S  # `serve` reconnects at each renewal, so it warns about three times


def warn_if_certificate_expires(client: MqttClient) -> None:
    """Check a broker certificate that `serve` cannot renew: the operator's, or a copy from release 0.1.0."""
    expires_s = client.get_certificate_expiry_s()
    if expires_s - time.time() < EXPIRY_WARNING_S:
        day = time.strftime("%Y-%m-%d", time.gmtime(expires_s))
        log.warning(
            "the certificate of the broker at %s expires on %s: then no station can connect", client.broker, day
        )


class CertificateInputs(NamedTuple):
    """The database values that the files depend on."""

    revoked_ids: list[str]
    authority_renewed_s: float
    retired_before_s: int


class CertificateRenewer:
    def __init__(self, store: FleetStore) -> None:
        self._store = store
        self._stored: CertificateInputs | None = None
        self._applied: CertificateInputs | None = None
        self._applied_s = 0.0

    def reload_inputs(self) -> None:
        """Call this whenever another connection has changed the database."""
        revoked_ids = Roster(self._store).list_revoked_ids(time.time() - CERTIFICATE_LIFETIME_S)
        rotated_s = key_rotation.get_last_rotation_s(self._store.database)
        self._stored = CertificateInputs(revoked_ids, self._store.get_settings().renewed_s, rotated_s)

    def is_due(self) -> bool:
        age_s = time.time() - self._applied_s
        return self._stored != self._applied or not -DAY_S / 2 < age_s < RENEWAL_INTERVAL_S

    def write_files(self, settings: FleetSettings) -> None:
        authority_age_s = time.time() - self._store.get_settings().renewed_s
        if not -DAY_S < authority_age_s < AUTHORITY_LIFETIME_S / 2:
            renew_root_certificate(self._store)
            if not settings.runs_broker:
                log.warning("the authority has a new certificate: copy the new files in broker/ to your broker")
        config_files.write_broker_files(self._store, settings)

    def mark_renewal_applied(self) -> None:
        """Until this is called the renewal stays due, so a partly failed renewal is repeated."""
        self._applied = self._stored
        self._applied_s = time.time()
