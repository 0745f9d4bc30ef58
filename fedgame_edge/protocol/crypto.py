"""Keys, certificates and signatures. All use ECDSA on P-256 with SHA-256."""

from cryptography import x509
from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat, PublicFormat

PrivateKey = ec.EllipticCurvePrivateKey
_ECDSA = ec.ECDSA(hashes.SHA256())


def generate_private_key() -> PrivateKey:
    return ec.generate_private_key(ec.SECP256R1())


def encode_private_key_pem(key: PrivateKey) -> bytes:
    return key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())


def load_private_key(pem: bytes) -> PrivateKey:
    key = serialization.load_pem_private_key(pem, None)
    if not isinstance(key, PrivateKey):
        raise ValueError("not an elliptic-curve key")
    return key


def encode_public_key_der(key_or_certificate: PrivateKey | x509.Certificate) -> bytes:
    return key_or_certificate.public_key().public_bytes(Encoding.DER, PublicFormat.SubjectPublicKeyInfo)


def load_public_key(der: bytes) -> ec.EllipticCurvePublicKey:
    key = serialization.load_der_public_key(der)
    if not isinstance(key, ec.EllipticCurvePublicKey) or not isinstance(key.curve, ec.SECP256R1):
        raise ValueError("not a P-256 key")
    return key


def load_certificate(pem: str) -> x509.Certificate:
    return x509.load_pem_x509_certificate(pem.encode())


def is_self_signed(certificate: x509.Certificate) -> bool:
    try:
        certificate.verify_directly_issued_by(certificate)
    except (InvalidSignature, UnsupportedAlgorithm, ValueError, TypeError):
        return False
    return True


def encode_certificate_pem(certificate: x509.Certificate) -> str:
    return certificate.public_bytes(Encoding.PEM).decode()


def sign_payload(key: PrivateKey, payload: bytes) -> bytes:
    return key.sign(payload, _ECDSA)


def is_signature_valid(public_key: bytes, payload: bytes, signature: bytes) -> bool:
    try:
        load_public_key(public_key).verify(signature, payload, _ECDSA)
    except (InvalidSignature, UnsupportedAlgorithm, ValueError):
        return False
    return True
