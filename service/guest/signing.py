"""The ids under which an apiserver publishes its service account keys."""

import base64
import hashlib
import re
from contextlib import suppress

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.types import PublicKeyTypes
from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat


def key_ids_in(pem: bytes) -> set[str]:
    ids = set[str]()
    for block in re.findall(rb"-----BEGIN [A-Z ]+-----.+?-----END [A-Z ]+-----", pem, re.DOTALL):
        with suppress(ValueError, TypeError, UnsupportedAlgorithm):
            der = _public_key(block).public_bytes(Encoding.DER, PublicFormat.SubjectPublicKeyInfo)
            ids.add(base64.urlsafe_b64encode(hashlib.sha256(der).digest()).decode().rstrip("="))
    return ids


def _public_key(pem: bytes) -> PublicKeyTypes:
    if b"PRIVATE KEY-----" in pem:
        return serialization.load_pem_private_key(pem, None).public_key()
    if b"CERTIFICATE-----" in pem:
        return x509.load_pem_x509_certificate(pem).public_key()
    return serialization.load_pem_public_key(pem)
