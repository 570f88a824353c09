"""Kubeconfigs that real kubectl and Planekeeper are each given for one real apiserver."""

import asyncio
import json
import socket
import ssl
from datetime import UTC, datetime, timedelta
from ipaddress import ip_address

import anyio
import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec, ed25519, rsa
from cryptography.hazmat.primitives.serialization import (
    BestAvailableEncryption,
    Encoding,
    NoEncryption,
    PrivateFormat,
)

from service.kube import tls
from service.kube.client import connect
from service.kube.credentials import load_credentials
from service.kube.errors import CertificateError, CredentialsError, KubeError
from service.kube.guest_credentials import guest_credentials
from service.kube.resources import SECRETS, Resource
from service.sandbox import binaries, manifests
from service.sandbox.pki import encode

REVIEWS = Resource("authentication.k8s.io", "v1", "selfsubjectreviews", "SelfSubjectReview", namespaced=False)


class Pair:
    def __init__(self, name, issuer=None, key=None, *, ca=False):
        self.key = key or ec.generate_private_key(ec.SECP256R1())
        self.name = x509.Name.from_rfc4514_string(f"CN={name},O=system:masters")
        names = [x509.DNSName("localhost"), x509.IPAddress(ip_address("127.0.0.1"))]
        now, issuer = datetime.now(UTC), issuer or self
        self.pem = (
            x509.CertificateBuilder(
                issuer.name, self.name, self.key.public_key(), x509.random_serial_number()
            )
            .not_valid_before(now - timedelta(hours=1))
            .not_valid_after(now + timedelta(days=1))
            .add_extension(x509.BasicConstraints(ca, None), critical=True)
            .add_extension(x509.SubjectAlternativeName(names), critical=False)
            .sign(issuer.key, hashes.SHA256())
            .public_bytes(Encoding.PEM)
        )

    def key_pem(self, form=PrivateFormat.PKCS8, label=None, protection=None):
        pem = self.key.private_bytes(Encoding.PEM, form, protection or NoEncryption())
        return pem.replace(pem.split(b"-----")[1].removeprefix(b"BEGIN "), label) if label else pem

    def user(self, key=None):
        return {"client-certificate-data": encode(self.pem), "client-key-data": encode(key or self.key_pem())}


ROOT = Pair("root", key=rsa.generate_private_key(65537, 1024), ca=True)
MIDDLE = Pair("middle", ROOT, ca=True)
SERVER, ADMIN, STRANGER = Pair("server", MIDDLE), Pair("admin", ROOT), Pair("stranger", ca=True)
SHORT = Pair("short", ROOT, rsa.generate_private_key(65537, 1024))
ED = Pair("ed", ROOT, ed25519.Ed25519PrivateKey.generate())
OLD = PrivateFormat.TraditionalOpenSSL
GARBAGE = b"-----BEGIN CERTIFICATE-----\nAAAA\n-----END CERTIFICATE-----\n"
PARAMETERS = b"-----BEGIN EC PARAMETERS-----\nBggqhkjOPQMBBw==\n-----END EC PARAMETERS-----\n"
PATHS = {"client-certificate": "tls.crt", "client-key": "tls.key"}
FILES = {"ca.crt": ROOT.pem, "tls.crt": ADMIN.pem, "tls.key": ADMIN.key_pem()}


def ca(pem):
    return {"certificate-authority-data": encode(pem)}


ACCEPTED = {
    "root": (ca(ROOT.pem), ADMIN.user()),
    "intermediate": (ca(MIDDLE.pem), ADMIN.user()),
    "pinned": (ca(SERVER.pem), ADMIN.user()),
    "untidy bundle": (ca(b"# NOT ENCRYPTED \xc3\xa9\n" + GARBAGE + STRANGER.pem + ROOT.pem), ADMIN.user()),
    "CRLF": (ca(ROOT.pem.replace(b"\n", b"\r\n")), ADMIN.user(ADMIN.key_pem().replace(b"\n", b"\r\n"))),
    "short": (ca(ROOT.pem), SHORT.user()),
    "PKCS 1 as PKCS 8": (ca(ROOT.pem), SHORT.user(SHORT.key_pem(OLD, b"PRIVATE KEY"))),
    "PKCS 8 as PKCS 1": (ca(ROOT.pem), SHORT.user(SHORT.key_pem(label=b"RSA PRIVATE KEY"))),
    "SEC 1 as RSA": (ca(ROOT.pem), ADMIN.user(ADMIN.key_pem(OLD, b"RSA PRIVATE KEY"))),
    "ECDSA label": (ca(ROOT.pem), ADMIN.user(ADMIN.key_pem(OLD, b"ECDSA PRIVATE KEY"))),
    "Ed25519 label": (ca(ROOT.pem), ED.user(ED.key_pem(label=b"ED25519 PRIVATE KEY"))),
    "parameters first": (ca(ROOT.pem), ADMIN.user(PARAMETERS + ADMIN.key_pem(OLD))),
    "one file": (ca(ROOT.pem), dict.fromkeys(ADMIN.user(), encode(ADMIN.key_pem() + ADMIN.pem))),
    "empty fields": (
        ca(ROOT.pem) | {"certificate-authority": ""},
        ADMIN.user() | {"token": "", "exec": None},
    ),
}
IMPERSONATING = {
    "as": "ann",
    "as-uid": "7",
    "as-groups": ["a", "b"],
    "as-user-extra": {"x.io/why": ["c", "d"]},
}
PLUGIN = {"apiVersion": "client.authentication.k8s.io/v1beta1", "command": "false", "args": None, "env": None}
ONLY_OUR_OWN = {
    "paths": ({"certificate-authority": "ca.crt"}, PATHS),
    "insecure": ({"insecure-skip-tls-verify": True}, ADMIN.user()),
    "as": (ca(ROOT.pem), ADMIN.user() | IMPERSONATING),
    "needless plugin": (ca(ROOT.pem), ADMIN.user() | {"exec": PLUGIN}),
    "plugin beside it": (ca(ROOT.pem), {"exec": PLUGIN | {"command": "./plugin"}}),
}
REFUSED = {
    "another CA": (ca(STRANGER.pem), ADMIN.user(), CertificateError, "certificate was not accepted"),
    "a sibling": (ca(ADMIN.pem), ADMIN.user(), CertificateError, "certificate was not accepted"),
    "pinned under another name": (
        ca(SERVER.pem) | {"tls-server-name": "else"},
        ADMIN.user(),
        CertificateError,
        "mismatch",
    ),
    "no CA in it": (ca(GARBAGE), ADMIN.user(), CredentialsError, "holds no certificate"),
    "another key": (ca(ROOT.pem), ADMIN.user(SERVER.key_pem()), CredentialsError, "not the one for"),
    "another kind of key": (ca(ROOT.pem), ADMIN.user(ED.key_pem()), CredentialsError, "not the one for"),
    "no key in it": (ca(ROOT.pem), ADMIN.user(ADMIN.pem), CredentialsError, "not valid PEM"),
    **{
        f"locked {form}": (
            ca(ROOT.pem),
            ADMIN.user(ADMIN.key_pem(form, protection=BestAvailableEncryption(b"x"))),
            CredentialsError,
            "pass phrase",
        )
        for form in (OLD, PrivateFormat.PKCS8)
    },
    "groups alone": (ca(ROOT.pem), ADMIN.user() | {"as-groups": ["a"]}, CredentialsError, "`as"),
    "two lines": (ca(ROOT.pem), ADMIN.user() | {"as": "a\nX: y"}, CredentialsError, "`as`"),
}


def kubeconfig(server, cluster, user):
    cluster = {"server": f"https://{server}", "tls-server-name": "localhost"} | cluster
    return json.dumps(
        {
            "current-context": "it",
            "contexts": [{"name": "it", "context": {"cluster": "it", "user": "it"}}],
            "clusters": [{"name": "it", "cluster": cluster}],
            "users": [{"name": "it", "user": user}],
        }
    ).encode()


async def who(credentials):
    async with connect(credentials) as client:
        return (await client.create(REVIEWS, None, {}))["status"]["userInfo"]


@pytest.mark.long
async def test_we_connect_where_kubectl_connects_and_as_the_same_user(
    sandbox, namespace, make_guest, tmp_path
):
    def serve_our_chain(workload):
        pod = workload["spec"]["template"]["spec"]
        pod["volumes"].append({"name": "chain", "secret": {"secretName": "chain"}})
        pod["containers"][0]["volumeMounts"].append({"name": "chain", "mountPath": "/chain"})

    await sandbox.create_namespace(namespace)
    served = {"ca.crt": ROOT.pem, "tls.crt": SERVER.pem + MIDDLE.pem, "tls.key": SERVER.key_pem()}
    await sandbox.client.create(SECRETS, namespace, manifests.secret(namespace, "chain", served))
    flags = ["--client-ca-file=/chain/ca.crt", "--tls-cert-file=/chain/tls.crt"]
    flags.append("--tls-private-key-file=/chain/tls.key")
    guest = await make_guest(replicas=1, extra_args=flags, edit=serve_our_chain)
    server = f"{guest.pods()[0].address}:{sandbox.port}"
    kubectl, path = (await binaries.ensure("kubectl"))["kubectl"], tmp_path / "config"
    status = {"clientCertificateData": ED.pem.decode(), "clientKeyData": ED.key_pem().decode()}
    issued = json.dumps({"apiVersion": PLUGIN["apiVersion"], "kind": "ExecCredential", "status": status})
    for name, content in (FILES | {"plugin": f"#!/bin/sh\ncat <<'END'\n{issued}\nEND\n".encode()}).items():
        (tmp_path / name).write_bytes(content)
    (tmp_path / "plugin").chmod(0o700)

    async def kubectl_says(cluster, user):
        path.write_bytes(kubeconfig(server, cluster, user))
        command = [kubectl, f"--kubeconfig={path}", f"--cache-dir={tmp_path}", "auth", "whoami", "-ojson"]
        done = await anyio.run_process(command, check=False)
        return done.stderr if done.returncode else json.loads(done.stdout)["status"]["userInfo"]

    for case, given in (ACCEPTED | ONLY_OUR_OWN).items():
        expected = await kubectl_says(*given)
        assert await who(await load_credentials(path)) == expected, case
        if case in ACCEPTED:
            assert await who(guest_credentials(path.read_bytes(), namespace)) == expected, case
        elif case in ("paths", "insecure"):
            assert await who(guest_credentials(path.read_bytes(), namespace, tls_secret=FILES)) == expected
    for case, (cluster, user, kind, cause) in REFUSED.items():
        assert isinstance(await kubectl_says(cluster, user), bytes), case
        with pytest.raises(kind, match=cause):
            await who(await load_credentials(path))
        with pytest.raises(kind, match=cause):
            await who(guest_credentials(path.read_bytes(), namespace))

    path.write_bytes(kubeconfig(server, *ONLY_OUR_OWN["insecure"]))
    with pytest.raises(CertificateError):
        await who(guest_credentials(path.read_bytes(), namespace, tls_secret={"ca.crt": STRANGER.pem}))


async def test_acting_as_someone_else_gives_up_our_own_rights(sandbox, tmp_path):
    pair, path = sandbox.authority.client("admin", ["system:masters"]), tmp_path / "config"
    user = {"client-certificate-data": encode(pair.certificate), "client-key-data": encode(pair.key)}
    server = sandbox.url.removeprefix("https://")
    path.write_bytes(kubeconfig(server, ca(sandbox.authority.certificate), user | IMPERSONATING))
    async with connect(await load_credentials(path)) as client:
        with pytest.raises(KubeError, match='User "ann" cannot list'):
            await client.list(SECRETS)


async def test_a_front_end_that_refuses_our_certificate_is_a_certificate_error():
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cadata=STRANGER.pem.decode())
    context.verify_mode = ssl.CERT_REQUIRED
    with tls.in_memory(SERVER.pem + SERVER.key_pem()) as path:
        context.load_cert_chain(path)

    def refuse(listener):
        with context.wrap_socket(listener.accept()[0], server_side=True, do_handshake_on_connect=False) as it:
            with pytest.raises(ssl.SSLError):
                it.do_handshake()
            while socket.socket.recv(it, 4096):  # closed with a request unread, it would lose its alert
                pass

    with socket.create_server(("127.0.0.1", 0)) as listener:
        serving = asyncio.create_task(asyncio.to_thread(refuse, listener))
        text = kubeconfig(f"127.0.0.1:{listener.getsockname()[1]}", ca(SERVER.pem), ADMIN.user())
        with pytest.raises(CertificateError, match="our client certificate was not accepted: unknown ca"):
            await who(guest_credentials(text, "team"))
        await serving


@pytest.mark.parametrize("case", ACCEPTED)
def test_every_anchor_and_key_that_kubectl_takes_is_loaded(case):
    credentials = guest_credentials(kubeconfig("127.0.0.1:1", *ACCEPTED[case]), "team")
    assert tls.context(credentials.pems()).check_hostname


@pytest.mark.parametrize("case", ["paths", "insecure"])
def test_a_tenants_paths_are_never_opened_and_the_way_round_is_named(case):
    text = kubeconfig("127.0.0.1:1", *ONLY_OUR_OWN[case])
    with pytest.raises(CredentialsError, match=r"kubeconfig\.tlsSecretName"):
        guest_credentials(text, "team")
    with pytest.raises(CredentialsError, match=r"has no ca\.crt"):
        guest_credentials(text, "team", tls_secret={})
    credentials = guest_credentials(text, "team", tls_secret=FILES)
    assert credentials.configuration.verify_ssl


def test_a_tls_secret_lifts_no_other_restriction_and_overrides_no_token():
    for field in ("tokenFile", "as", "exec"):
        with pytest.raises(CredentialsError, match=f"`{field}`"):
            guest_credentials(kubeconfig("127.0.0.1:1", {}, {field: "x"}), "team", tls_secret=FILES)
    credentials = guest_credentials(kubeconfig("127.0.0.1:1", {}, {"token": "x"}), "team", tls_secret=FILES)
    assert credentials.pems().cert is None
