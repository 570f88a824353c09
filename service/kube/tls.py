"""A TLS context that takes the certificates and keys that kubectl takes. Go is less strict than OpenSSL."""

import base64
import os
import re
import ssl
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from service.kube.errors import CredentialsError

# Python's own level, 2, refuses RSA keys of 1024 bits anywhere in a chain. Level 1 still refuses SHA-1.
_CIPHERS = "@SECLEVEL=1:ECDHE+AESGCM:ECDHE+CHACHA20:ECDHE+AES:!aNULL:!AESCCM"
_BLOCK = re.compile(rb"-----BEGIN ([A-Z0-9 ]{1,40})-----((?:[^-]++|-(?!----))*+)-----END \1-----")
# Go goes by a key's content, and OpenSSL by its label.
_KEY_LABELS = (b"PRIVATE KEY", b"RSA PRIVATE KEY", b"EC PRIVATE KEY")
_KEY_FAULTS = {
    "EE_KEY_TOO_SMALL": "its client key is too short; RSA needs 1024 bits or more",
    "CA_KEY_TOO_SMALL": "a key in its client certificate's chain is too short",
    "CA_MD_TOO_WEAK": "its client certificate is signed with MD5 or SHA-1; issue it again",
    **dict.fromkeys(
        ("KEY_VALUES_MISMATCH", "KEY_TYPE_MISMATCH", "NO_CERTIFICATE_ASSIGNED"),
        "its client key is not the one for its client certificate",
    ),
}


@dataclass(frozen=True, slots=True, repr=False)
class Pems:
    """With no CA, the machine's own are trusted. With no key, it is beside the certificate."""

    ca: bytes | None = None
    cert: bytes | None = None
    key: bytes | None = None

    @classmethod
    def read(cls, ca: str | None, cert: str | None, key: str | None) -> "Pems":
        return cls(_read(ca, "CA"), _read(cert, "client certificate"), _read(cert and key, "client key"))


def context(pems: Pems, *, verify: bool = True) -> ssl.SSLContext:
    made = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    made.set_ciphers(_CIPHERS)
    # Whatever is given is trusted as it is: an intermediate, or the server's own certificate.
    made.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    if not verify:
        made.check_hostname, made.verify_mode = False, ssl.CERT_NONE
    elif pems.ca is not None:
        _trust(made, pems.ca)
    else:
        made.load_default_certs()
    if pems.cert is not None:
        _identify(made, pems.cert, pems.key or pems.cert)
    return made


@contextmanager
def in_memory(content: bytes) -> Iterator[str]:
    """A path for OpenSSL to read `content` from, which on Linux is on no disk."""
    if hasattr(os, "memfd_create"):
        with os.fdopen(os.memfd_create("credential"), "wb") as file:
            file.write(content)
            file.flush()
            yield f"/proc/self/fd/{file.fileno()}"
    else:  # only the command line runs where there is no memfd
        import tempfile

        with tempfile.NamedTemporaryFile() as named:
            named.write(content)
            named.flush()
            yield named.name


def _trust(made: ssl.SSLContext, bundle: bytes) -> None:
    for der in _certificates(bundle):
        with suppress(ssl.SSLError, ValueError):  # one bad certificate does not spoil a bundle
            made.load_verify_locations(cadata=der)
    if not made.cert_store_stats()["x509"]:
        raise CredentialsError("its CA is not valid PEM, or holds no certificate")


def _identify(made: ssl.SSLContext, certificates: bytes, keys: bytes) -> None:
    chain = b"".join(_pem(b"CERTIFICATE", der) for der in _certificates(certificates))
    if not chain:
        raise CredentialsError("its client certificate is not valid PEM")
    label, body = next(
        (each for each in _BLOCK.findall(keys) if each[0].endswith(b"PRIVATE KEY")), (b"", b"")
    )
    if label.startswith(b"ENCRYPTED") or b",ENCRYPTED" in body:
        raise CredentialsError("its client key is protected by a pass phrase")
    for each in sorted(_KEY_LABELS, key=label.__ne__):  # its own first: a try takes a millisecond or two
        try:
            with in_memory(chain + _pem(each, _der(body))) as path:
                made.load_cert_chain(path, password="")
        except ssl.SSLError as error:
            if fault := _KEY_FAULTS.get(error.reason):
                raise CredentialsError(fault) from None
        else:
            return
    raise CredentialsError("its client certificate or key is not valid PEM")


def _certificates(pem: bytes) -> list[bytes]:
    labels = (b"CERTIFICATE", b"X509 CERTIFICATE", b"TRUSTED CERTIFICATE")
    return [der for label, body in _BLOCK.findall(pem) if label in labels and (der := _der(body))]


def _der(body: bytes) -> bytes:
    try:
        return base64.b64decode(b"".join(line for line in body.splitlines() if b":" not in line))
    except ValueError:
        return b""


def _pem(label: bytes, der: bytes) -> bytes:
    return b"-----BEGIN %b-----\n%b-----END %b-----\n" % (label, base64.encodebytes(der), label)


def _read(path: str | None, what: str) -> bytes | None:
    try:
        return Path(path).read_bytes() if path else None
    except OSError as error:
        raise CredentialsError(f"its {what} cannot be read: {error.strerror}") from None
