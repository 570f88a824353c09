import json
import tempfile
from pathlib import Path

import pytest
import yaml

from service.kube import credentials as module
from service.kube.client import connect
from service.kube.credentials import load_credentials
from service.kube.errors import ApiError, CredentialsError
from service.kube.guest_credentials import guest_credentials
from service.kube.resources import NAMESPACES
from service.sandbox.pki import Authority
from tests.support.proxy import Proxy, reply

AUTHORITY = Authority("test")
EXEC_API = "client.authentication.k8s.io/v1"


def kubeconfig(server="https://127.0.0.1:1", *, user=None, cluster=None):
    config = yaml.safe_load(AUTHORITY.kubeconfig(server, token="canary"))
    config["clusters"][0]["cluster"] |= cluster or {}
    if user is not None:
        config["users"][0]["user"] = user
    return yaml.safe_dump(config).encode()


def write(path, content):
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(content)
    return path


async def test_embedded_keys_work_and_never_reach_the_disk(sandbox, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    ours = await load_credentials(sandbox.kubeconfig)
    for credentials in (ours, guest_credentials(sandbox.kubeconfig.read_bytes(), "default")):
        async with connect(credentials) as client:
            assert await client.find(NAMESPACES, None, "default")
    assert list(tmp_path.iterdir()) == []


def test_a_guests_credentials_hold_no_descriptor():
    text = Authority("guest").kubeconfig("https://127.0.0.1:1", token="x")
    before = len(list(Path("/proc/self/fd").iterdir()))
    held = [guest_credentials(text, "tenant") for _ in range(20)]
    assert len(list(Path("/proc/self/fd").iterdir())) - before < len(held)


async def test_files_in_the_variable_merge_as_kubectl_merges_them(tmp_path, monkeypatch):
    first = write(tmp_path / "a" / "config", kubeconfig("https://127.0.0.1:1", user={"tokenFile": "token"}))
    second = write(tmp_path / "b" / "config", kubeconfig("https://127.0.0.1:2"))
    write(tmp_path / "a" / "token", b"from-file\n")
    monkeypatch.setenv("KUBECONFIG", f"{tmp_path / 'absent'}:{first}:{second}")
    credentials = await load_credentials()
    assert (credentials.server, await credentials.authorization()) == (
        "https://127.0.0.1:1",
        "Bearer from-file",
    )
    assert (await load_credentials(second)).server == "https://127.0.0.1:2"


async def test_a_token_file_is_read_again_as_it_ages(tmp_path, monkeypatch):
    monkeypatch.setattr(module, "_REFRESH_SECONDS", 0)
    token = write(tmp_path / "token", b"first")
    credentials = await load_credentials(write(tmp_path / "config", kubeconfig(user={"tokenFile": "token"})))
    token.write_text("second")
    assert await credentials.authorization() == "Bearer second"


async def test_an_exec_plugin_runs_again_after_a_401(tmp_path):
    def issue(token):
        document = {"apiVersion": EXEC_API, "kind": "ExecCredential", "status": {"token": token}}
        return write(tmp_path / "issued", json.dumps(document).encode())

    user = {"exec": {"apiVersion": EXEC_API, "command": "cat", "args": [str(issue("first"))]}}
    async with Proxy(AUTHORITY) as proxy:
        proxy.inject(reply(401), times=None)
        credentials = await load_credentials(write(tmp_path / "config", kubeconfig(proxy.url, user=user)))
        issue("second")
        async with connect(credentials) as client:
            for _ in range(2):
                with pytest.raises(ApiError):
                    await client.get(NAMESPACES, None, "default")
    assert [seen.headers["Authorization"] for seen in proxy.requests] == ["Bearer first", "Bearer second"]


async def test_a_netrc_file_has_no_say_in_who_we_are(tmp_path, monkeypatch):
    monkeypatch.setenv("NETRC", str(write(tmp_path / "netrc", b"default login someone password else")))
    async with Proxy(AUTHORITY) as proxy:
        proxy.inject(reply(404))
        credentials = await load_credentials(write(tmp_path / "config", kubeconfig(proxy.url)))
        async with connect(credentials) as client:
            await client.find(NAMESPACES, None, "default")
    assert [seen.headers["Authorization"] for seen in proxy.requests] == ["Bearer canary"]


@pytest.mark.parametrize(
    ("host", "cluster", "expected"),
    [
        ("api.example.com", {}, "http://127.0.0.1:2"),
        ("192.0.2.129", {}, "http://127.0.0.1:2"),
        ("api.example.com", {"proxy-url": "http://127.0.0.1:3"}, "http://127.0.0.1:3"),
        ("api.example.org", {}, None),
        ("192.0.2.1", {}, None),
        ("localhost", {}, None),
        ("[::1]", {}, None),
    ],
)
async def test_the_proxy_is_the_one_that_kubectl_would_use(tmp_path, monkeypatch, host, cluster, expected):
    monkeypatch.setenv("https_proxy", "127.0.0.1:2")
    monkeypatch.setenv("no_proxy", ".example.org, 192.0.2.0/25")
    path = write(tmp_path / "config", kubeconfig(f"https://{host}:6443", cluster=cluster))
    assert (await load_credentials(path)).configuration.proxy == expected


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "no such file"),
        (b"token: canary\n  : [", "not valid YAML"),
        (b"users: canary", "not laid out as a kubeconfig"),
        (b"kind: Config", "no current-context"),
        (kubeconfig(user={"exec": {"apiVersion": EXEC_API, "command": "false"}}), "exec plugin failed"),
        (kubeconfig(user={"tokenFile": "absent"}), "a file or provider"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_an_unusable_kubeconfig_is_explained_without_being_quoted(tmp_path, content, cause):
    path = write(tmp_path / "config", content) if content else tmp_path / "config"
    with pytest.raises(CredentialsError, match=cause) as raised:
        await load_credentials(path)
    assert "canary" not in str(raised.value)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"user": {"exec": {"command": "true"}}}, "`exec`"),
        ({"user": {"tokenFile": "token"}}, "`tokenFile`"),
        ({"user": {"client-key": "key"}}, "`client-key`"),
        ({"user": {"auth-provider": {"name": "oidc"}}}, "`auth-provider`"),
        ({"user": {"token": "canary", "as": "admin"}}, "`as`"),
        ({"user": {"token": "canary\r\nX: y"}}, "header"),
        ({"user": {}}, "no `client-certificate-data`"),
        ({"cluster": {"proxy-url": "http://127.0.0.1:1"}}, "`proxy-url`"),
        ({"cluster": {"insecure-skip-tls-verify": True}}, "`insecure-skip-tls-verify`"),
        ({"cluster": {"certificate-authority": "ca"}}, "`certificate-authority`"),
        ({"cluster": {"certificate-authority-data": "canary!"}}, "not base64"),
        ({"server": "http://127.0.0.1:1"}, "https"),
        ({"server": "https://a:canary@127.0.0.1:1"}, "https"),
        ({"server": "https://127.0.0.1:1/a/../b"}, "https"),
        ({"server": "https://127.0.0.1:canary"}, "not a URL"),
    ],
)
def test_a_guests_kubeconfig_may_hold_only_embedded_credentials_for_an_https_server(change, cause):
    with pytest.raises(CredentialsError, match=cause) as raised:
        guest_credentials(kubeconfig(**change), "tenant")
    assert "canary" not in str(raised.value)


def test_a_bare_service_name_resolves_in_the_guests_namespace_and_keeps_its_tls_name(monkeypatch):
    monkeypatch.setenv("https_proxy", "127.0.0.1:2")
    credentials = guest_credentials(kubeconfig("https://kube-apiserver:6443"), "tenant")
    assert credentials.server == "https://kube-apiserver.tenant.svc:6443"
    assert credentials.configuration.tls_server_name == "kube-apiserver"
    assert credentials.configuration.proxy is None
