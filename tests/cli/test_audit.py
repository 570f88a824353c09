"""`audit` against a real etcd, with no cluster to ask."""

import ipaddress
from contextlib import suppress
from datetime import UTC, datetime, timedelta

import msgspec
import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from service.kube import etcd
from service.kube.client import connect
from service.kube.discovery import discover
from service.kube.errors import KubeError
from service.kube.resources import Resource
from service.kube.transport import Request
from service.rotation.stored import resource_of
from service.sandbox import binaries
from service.sandbox.network import free_port
from service.sandbox.pki import Authority
from tests.cli.running import Cli

NEW, OLD = b"k8s:enc:kms:v2:vault-2:hunter2", b"k8s:enc:aescbc:v1:old:hunter2"


def audit(*arguments):
    return Cli()("audit", *arguments)


async def test_a_dead_endpoint_is_skipped_and_offenders_are_named_up_to_a_limit(
    sandbox, namespace, dead_port
):
    values = {f"/{namespace}/secrets/default/s{n}": OLD if n < 3 else NEW for n in range(5)}
    await sandbox.etcd.replace(f"/{namespace}/", values)
    await sandbox.etcd.put(f"/{namespace}-neighbour/secrets/default/s", OLD)
    endpoints = f"127.0.0.1:{dead_port},{sandbox.etcd_url}"
    done = await audit(
        "--endpoints", endpoints, "--prefix", namespace, "--expect=kms:vault-2", "--max-offenders=2"
    )
    assert done.code == 1
    assert ["secrets", "kms:vault-2", "2", "ok"] in done.rows
    assert ["secrets", "aescbc:old", "3", "expected", "kms:vault-2"] in done.rows
    assert done.out.count("/secrets/default/") == 2
    assert "and 1 more" in done.out
    assert "connection refused" in done.err
    assert "hunter2" not in done.out + done.err


async def test_seeing_nothing_is_no_pass(sandbox, dead_port):
    empty = await audit("--endpoints", sandbox.etcd_url, "--prefix=/nothing", "--expect=kms")
    assert empty.code == 1
    assert "holds no object under /nothing/" in empty.out
    assert (await audit("--endpoints", f"127.0.0.1:{dead_port}", "--expect=kms")).code == 3
    assert (await audit("--expect=kms")).code == 2


async def test_values_too_large_for_one_page_are_each_read_once(sandbox, namespace):
    values = {f"/{namespace}/secrets/default/s{n}": NEW + bytes(600_000) for n in range(12)}
    await sandbox.etcd.replace(f"/{namespace}/", values)
    async with connect(etcd.etcd_credentials(sandbox.etcd_url), etcd.OPTIONS) as client:
        assert [each.key.decode() async for each in etcd.scan(client, f"/{namespace}/")] == sorted(values)
    await sandbox.etcd.replace(f"/{namespace}/", {})


async def test_what_a_real_apiserver_stores_is_named_as_its_api_names_it(sandbox, policy):
    client, namespace, selector = sandbox.client, policy.namespace, {"app": "none"}
    pod = {"metadata": {"labels": selector}, "spec": {"containers": [{"name": "a", "image": "a"}]}}
    backend = {"service": {"name": "a", "port": {"number": 80}}}
    odd = {
        Resource("", "v1", "nodes", "Node", False): {},
        Resource("", "v1", "endpoints", "Endpoints"): {},
        Resource("", "v1", "services", "Service"): {"spec": {"clusterIP": "None"}},
        Resource("", "v1", "replicationcontrollers", "ReplicationController"): {
            "spec": {"replicas": 0, "template": pod}
        },
        Resource("networking.k8s.io", "v1", "ingresses", "Ingress"): {"spec": {"defaultBackend": backend}},
    }
    for resource, body in odd.items():
        await client.create(resource, namespace, {"metadata": {"name": "odd-path"}} | body)
    named = {resource_of(path.removeprefix("/registry/")) for path in await sandbox.etcd.read("/registry/")}
    for resource in odd:
        await client.delete(resource, namespace, "odd-path")

    served = set(map(str, (await discover(client, lambda group: True, core_only=False)).resources))
    assert {*map(str, odd), "encryptionpolicies.planekeeper.io"} <= named - {None} <= served
    built_in = {name for name in served if name.endswith(".k8s.io") or name.count(".") < 2}
    groups_with_folders = ("events.k8s.io", "apiextensions.k8s.io", "apiregistration.k8s.io")
    for name in built_in - set(map(str, odd)):
        plural, _, group = name.partition(".")
        assert group in groups_with_folders or resource_of(f"{plural}/x") == name


@pytest.fixture
async def etcd_with_tls(sandbox, tmp_path):
    """Its gateway dials etcd with the serving certificate, so that must do for a client too."""
    key, name = ec.generate_private_key(ec.SECP256R1()), x509.Name.from_rfc4514_string("CN=etcd")
    now, address = datetime.now(UTC), x509.IPAddress(ipaddress.ip_address("127.0.0.1"))
    certificate = (
        x509.CertificateBuilder(name, name, key.public_key(), 1, now - timedelta(1), now + timedelta(1))
        .add_extension(x509.BasicConstraints(ca=True, path_length=None), critical=True)
        .add_extension(x509.SubjectAlternativeName([address]), critical=False)
        .sign(key, hashes.SHA256())
    )
    pem, crt, secret = serialization.Encoding.PEM, tmp_path / "tls.crt", tmp_path / "tls.key"
    crt.write_bytes(certificate.public_bytes(pem))
    secret.write_bytes(
        key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    )
    url = f"https://127.0.0.1:{free_port('127.0.0.1')}"
    command = f"""--data-dir={tmp_path}/data --listen-client-urls={url} --advertise-client-urls={url}
        --listen-peer-urls=http://127.0.0.1:0 --heartbeat-interval=50 --election-timeout=250 --unsafe-no-fsync
        --cert-file={crt} --key-file={secret} --trusted-ca-file={crt} --client-cert-auth""".split()
    process = sandbox.processes.spawn([(await binaries.ensure("etcd"))["etcd"], *command], tmp_path / "log")
    credentials = etcd.etcd_credentials(url, cacert=str(crt), cert=str(crt), key=str(secret))
    body = msgspec.json.encode({"key": b"/registry/secrets/default/s", "value": NEW})

    async def stored():
        with suppress(KubeError):
            return bool(await client.send(Request("POST", "/v3/kv/put", body=body)))

    async with connect(credentials) as client:
        await process.until(stored)
    yield url, crt, secret
    await process.stop()


async def test_it_reads_over_mutual_tls_and_checks_the_server(etcd_with_tls, tmp_path):
    url, crt, key = etcd_with_tls
    flags = ("--endpoints", url, "--cert", crt, "--key", key, "--expect=kms:vault-2")
    done = await audit(*flags, "--cacert", crt)
    assert (done.code, done.rows[1]) == (0, ["secrets", "kms:vault-2", "1", "ok"])

    (tmp_path / "other.crt").write_bytes(Authority("other").certificate)
    refused = await audit(*flags, "--cacert", tmp_path / "other.crt")
    assert refused.code == 3
    assert "certificate was not accepted" in refused.err
