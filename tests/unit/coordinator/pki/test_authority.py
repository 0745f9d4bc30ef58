"""The certificate authority's revocation lists."""

import time

from cryptography import x509

from fedgame_coordinator.pki.authority import CertificateAuthority
from fedgame_edge.protocol import crypto


def test_revocation_list_covers_every_unexpired_certificate():
    authority = CertificateAuthority(crypto.generate_private_key())
    now_s, public_key = time.time(), crypto.encode_public_key_der(crypto.generate_private_key())
    crl = x509.load_pem_x509_crl(authority.create_revocation_list(["id"], now_s))
    unexpired_serials = []
    for days_ago in range(0, 2000, 20):
        pem = authority.issue_client_certificate("id", public_key, now_s - days_ago * 86_400)
        certificate = crypto.load_certificate(pem)
        if certificate.not_valid_after_utc.timestamp() > now_s:
            unexpired_serials.append(certificate.serial_number)
    assert 10 < len(unexpired_serials) < 100 and set(unexpired_serials) <= {entry.serial_number for entry in crl}
