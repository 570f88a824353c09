"""Certificates and kubeconfigs. Keys are ECDSA, which is far cheaper to make and use than RSA."""

import base64
import ipaddress
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from pathlib import Path

import yaml
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID


@dataclass(frozen=True)
class KeyPair:
    certificate: bytes
    key: bytes


class Authority:
    def __init__(self, name: str) -> None:
        self._key = _new_key()
        self._name = _subject(name, ())
        self.certificate = self._sign(
            _template(self._name, self._key)
            .add_extension(x509.BasicConstraints(ca=True, path_length=0), critical=True)
            .add_extension(_key_usage(signs_certificates=True), critical=True)
        )

    def server(self, *names: str) -> KeyPair:
        """A serving certificate for these DNS names and IP addresses."""
        key = _new_key()
        template = (
            _template(_subject(names[0], ()), key)
            .add_extension(x509.SubjectAlternativeName(map(_alternative_name, names)), critical=False)
            .add_extension(x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]), critical=False)
        )
        return KeyPair(self._sign(template), _pem(key))

    def client(self, user: str, groups: Sequence[str] = ()) -> KeyPair:
        key = _new_key()
        template = _template(_subject(user, groups), key).add_extension(
            x509.ExtendedKeyUsage([ExtendedKeyUsageOID.CLIENT_AUTH]), critical=False
        )
        return KeyPair(self._sign(template), _pem(key))

    def apiserver_files(self, *names: str) -> dict[str, bytes]:
        serving = self.server(*dict.fromkeys((*names, "kubernetes.default.svc")))
        return {
            "ca.crt": self.certificate,
            "tls.crt": serving.certificate,
            "tls.key": serving.key,
            "service-account.key": _pem(_new_key()),
        }

    def kubeconfig(
        self,
        server: str,
        *,
        user: str = "admin",
        groups: Sequence[str] = ("system:masters",),
        token: str | None = None,
        tls_server_name: str | None = None,
    ) -> bytes:
        cluster = {"server": server, "certificate-authority-data": encode(self.certificate)}
        if tls_server_name:
            cluster["tls-server-name"] = tls_server_name
        if token:
            login = {"token": token}
        else:
            pair = self.client(user, groups)
            login = {"client-certificate-data": encode(pair.certificate), "client-key-data": encode(pair.key)}
        document = {
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": "sandbox", "cluster": cluster}],
            "users": [{"name": user, "user": login}],
            "contexts": [{"name": "sandbox", "context": {"cluster": "sandbox", "user": user}}],
            "current-context": "sandbox",
        }
        return yaml.safe_dump(document).encode()

    def _sign(self, template: x509.CertificateBuilder) -> bytes:
        # Python 3.13 verifies strictly, and refuses a chain without key identifiers.
        identifier = x509.AuthorityKeyIdentifier.from_issuer_public_key(self._key.public_key())
        signed = (
            template.issuer_name(self._name)
            .add_extension(identifier, critical=False)
            .sign(self._key, hashes.SHA256())
        )
        return signed.public_bytes(serialization.Encoding.PEM)


def encode(content: bytes) -> str:
    return base64.b64encode(content).decode()


def write_private(path: Path, content: bytes) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.touch(mode=0o600)
    path.write_bytes(content)
    return path


def _new_key() -> ec.EllipticCurvePrivateKey:
    return ec.generate_private_key(ec.SECP256R1())


def _pem(key: ec.EllipticCurvePrivateKey) -> bytes:
    return key.private_bytes(
        serialization.Encoding.PEM,
        serialization.PrivateFormat.TraditionalOpenSSL,
        serialization.NoEncryption(),
    )


def _subject(name: str, groups: Sequence[str]) -> x509.Name:
    organizations = [x509.NameAttribute(NameOID.ORGANIZATION_NAME, group) for group in groups]
    return x509.Name([*organizations, x509.NameAttribute(NameOID.COMMON_NAME, name)])


def _template(subject: x509.Name, key: ec.EllipticCurvePrivateKey) -> x509.CertificateBuilder:
    now = datetime.now(UTC)
    return (
        x509.CertificateBuilder()
        .subject_name(subject)
        .public_key(key.public_key())
        .serial_number(x509.random_serial_number())
        .not_valid_before(now - timedelta(hours=1))
        .not_valid_after(now + timedelta(days=365))
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)
    )


def _key_usage(*, signs_certificates: bool) -> x509.KeyUsage:
    return x509.KeyUsage(
        digital_signature=True,
        key_cert_sign=signs_certificates,
        crl_sign=False,
        content_commitment=False,
        key_encipherment=False,
        data_encipherment=False,
        key_agreement=False,
        encipher_only=False,
        decipher_only=False,
    )


def _alternative_name(name: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(name))
    except ValueError:
        return x509.DNSName(name)
