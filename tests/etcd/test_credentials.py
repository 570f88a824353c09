"""The forms that a datastore's Secret comes in, and the kinds of key that gRPC can use."""

from datetime import UTC, datetime, timedelta
from types import SimpleNamespace

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec, ed25519

from service.api.blockers import Blocked
from service.api.meta import ManagedMetadata, Secret
from service.api.policy import Datastore
from service.etcd.client import connect
from service.etcd.values import Access, EtcdError
from service.reconcilers.encryption.etcd_access import access_to
from service.sandbox import binaries
from service.sandbox.network import free_port
from service.sandbox.pki import write_private

PEM = serialization.Encoding.PEM


async def access_with(*names):
    async def find(*_):
        return Secret(ManagedMetadata("login"), {name: name.encode() for name in names})

    return await access_to(SimpleNamespace(find=find), Datastore(("https://etcd:2379",), "login"))


async def test_kamajis_secret_is_taken_as_it_is_and_no_pair_is_mixed_with_another():
    kamaji = ("ca.crt", "server.crt", "server.key")
    access = await access_with(*kamaji)
    assert (access.ca, access.cert, access.key) == tuple(map(str.encode, kamaji))
    assert (await access_with(*kamaji, "tls.crt", "tls.key")).cert == b"tls.crt"
    with pytest.raises(Blocked, match=r"has tls\.crt but no data key tls\.key"):
        await access_with(*kamaji, "tls.crt")
    with pytest.raises(Blocked, match=r"has server\.crt but no data key server\.key"):
        await access_with("server.crt")


def self_signed(curve):
    key = ec.generate_private_key(curve()) if curve else ed25519.Ed25519PrivateKey.generate()
    name, day = x509.Name.from_rfc4514_string(f"CN={curve.name if curve else 'ed25519'}"), timedelta(days=1)
    now = datetime.now(UTC)
    certificate = (
        x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
        .add_extension(x509.SubjectAlternativeName([x509.DNSName("etcd")]), critical=False)
        .sign(key, hashes.SHA256() if curve else None)
    )
    plain = key.private_bytes(PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    return certificate.public_bytes(PEM), plain


@pytest.mark.parametrize(
    ("server", "client", "said"),
    [
        (ec.SECP521R1, ec.SECP256R1, "its --cert-file must have an RSA, P-256 or P-384 key"),
        (None, ec.SECP256R1, "its --cert-file must have an RSA, P-256 or P-384 key"),
        (ec.SECP384R1, ec.SECP521R1, "gRPC cannot use the client certificate"),
        (ec.SECP384R1, None, "gRPC cannot use the client certificate"),
    ],
)
async def test_a_key_that_grpc_cannot_use_is_named_as_the_cause(machine, tmp_path, server, client, said):
    (processes, addresses), theirs, ours = machine, self_signed(server), self_signed(client)
    address, log = next(addresses), tmp_path / "log"
    url = f"https://{address}:{free_port(address, 2379)}"
    files = {"cert-file": theirs[0], "key-file": theirs[1], "trusted-ca-file": ours[0]}
    flags = {name: write_private(tmp_path / name, content) for name, content in files.items()} | {
        "data-dir": tmp_path / "data",
        "listen-client-urls": url,
        "advertise-client-urls": url,
        "listen-peer-urls": f"http://{address}:{free_port(address, 2380)}",
        "heartbeat-interval": 10,
        "election-timeout": 50,
    }
    program = (await binaries.ensure("etcd"))["etcd"]
    process = processes.spawn([program, *(f"--{name}={value}" for name, value in flags.items())], log)

    async def serves():
        return b"serving client" in log.read_bytes()

    await process.until(serves)
    with pytest.raises(EtcdError, match=said):
        async with connect(Access((url,), theirs[0], *ours, server_name="etcd")):
            pass
