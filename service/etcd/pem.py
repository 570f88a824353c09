"""Checks certificates before gRPC gets them, since it reports a malformed one as a failure to connect."""

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization

from service.etcd.values import Access, InvalidAccess

_PEM = serialization.Encoding.PEM


def checked(access: Access) -> tuple[bytes | None, bytes | None, bytes | None]:
    """The CA, the private key and the client's chain, without the text that a file may have around each."""
    roots = None if access.ca is None else _joined(_certificates(access.ca, "the CA certificate"))
    if access.cert is None:
        return roots, None, None
    chain = _certificates(access.cert, "the client certificate")
    try:
        # One file may hold both. The key is its owner's own, and checking an RSA key blocks for 50 ms.
        key = serialization.load_pem_private_key(
            access.key or access.cert, None, unsafe_skip_rsa_key_validation=True
        )
        is_pair = key.public_key() == chain[0].public_key()
    except (ValueError, TypeError, UnsupportedAlgorithm):
        raise InvalidAccess("the client's private key is not valid PEM, or needs a passphrase") from None
    if not is_pair:
        raise InvalidAccess("the client certificate and the private key are not a pair")
    plain = key.private_bytes(_PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    return roots, plain, _joined(chain)


def _certificates(text: bytes, what: str) -> list[x509.Certificate]:
    try:
        return x509.load_pem_x509_certificates(text)
    except (ValueError, x509.InvalidVersion):
        raise InvalidAccess(f"{what} is not valid PEM") from None


def _joined(certificates: list[x509.Certificate]) -> bytes:
    return b"".join(each.public_bytes(_PEM) for each in certificates)
