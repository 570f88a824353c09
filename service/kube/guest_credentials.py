"""Credentials from a kubeconfig that a tenant can write.

A full kubeconfig can run commands, send our own files as a token and name a proxy. This reader takes
embedded certificates and tokens, or a kubernetes.io/tls Secret in place of files, and nothing else.
"""

import base64
import re
from collections.abc import Mapping
from typing import Any
from urllib.parse import urlsplit

from service import documents
from service.api.meta import Json
from service.kube.credentials import Credentials
from service.kube.errors import CredentialsError
from service.kube.tls import Pems

_CLUSTER_FIELDS = {"server", "certificate-authority-data", "tls-server-name", "disable-compression"}
_USER_FIELDS = {"client-certificate-data", "client-key-data", "token"}
_IN_TLS_SECRET = {"certificate-authority": "ca.crt", "client-certificate": "tls.crt", "client-key": "tls.key"}
_INSECURE = "insecure-skip-tls-verify"
_HOST = re.compile(r"[A-Za-z0-9_-]{1,63}(\.[A-Za-z0-9_-]{1,63})*\.?|[0-9A-Fa-f:.]+")


def guest_credentials(
    kubeconfig: bytes,
    namespace: str,
    *,
    server: str | None = None,
    tls_server_name: str | None = None,
    tls_secret: Mapping[str, bytes] | None = None,
) -> Credentials:
    """`namespace` is where the kubeconfig was found, and so where a bare Service name in it resolves."""
    try:
        given = _current(documents.load(kubeconfig, dict[str, Any]))
    except documents.DocumentError as error:
        raise CredentialsError(str(error)) from None
    except (TypeError, KeyError, AttributeError):
        raise CredentialsError("it is not laid out as a kubeconfig") from None

    if tls_secret is not None:
        _stand_in(*given, tls_secret)
    cluster, user = _allowed(given[0], _CLUSTER_FIELDS), _allowed(given[1], _USER_FIELDS)
    host, port, prefix = _split(server or cluster.get("server", ""))
    tls_name = tls_server_name or cluster.get("tls-server-name") or host
    if not _HOST.fullmatch(tls_name):
        raise CredentialsError("its TLS server name is not a host name")
    if host != "localhost" and not {".", ":"} & set(host):
        host = f"{host}.{namespace}.svc"

    credentials = Credentials()
    configuration = credentials.configuration
    configuration.host = server_url(host, port) + prefix
    configuration.tls_server_name = tls_name
    ca, identity = _pem(cluster, "certificate-authority-data"), list[bytes]()
    if token := user.get("token", "").strip():
        if not re.fullmatch(r"[!-~]+", token):
            raise CredentialsError("its token holds characters that a header cannot")
        configuration.api_key["BearerToken"] = f"Bearer {token}"
    if not token or "client-certificate-data" in user:
        identity = [_pem(user, "client-certificate-data"), _pem(user, "client-key-data")]
    credentials.embedded = Pems(ca, *identity)
    return credentials


def server_url(host: str, port: int) -> str:
    return f"https://[{host}]:{port}" if ":" in host else f"https://{host}:{port}"


def _current(config: Json) -> tuple[Json, Json]:
    contexts = config.get("contexts") or []
    current = config.get("current-context") or (contexts[0]["name"] if len(contexts) == 1 else None)
    context = _entry(config, "context", current)
    return _entry(config, "cluster", context["cluster"]), _entry(config, "user", context["user"])


def _stand_in(cluster: Json, user: Json, secret: Mapping[str, bytes]) -> None:
    """Embeds the Secret's files for those that are named or left out. No path is ever opened."""
    cluster.pop(_INSECURE, None)  # the server is verified all the same
    for name, key in _IN_TLS_SECRET.items():
        fields = cluster if key == "ca.crt" else user
        named = fields.pop(name, None)
        # A token is an identity already, which a certificate that was not asked for would override.
        if not fields.get(f"{name}-data") and (named or fields is cluster or not user.get("token")):
            if not secret.get(key):
                raise CredentialsError(f"the Secret in tlsSecretName has no {key} to stand in for `{name}`")
            fields[f"{name}-data"] = base64.b64encode(secret[key]).decode()


def _entry(config: Json, section: str, name: str | None) -> Json:
    for entry in config.get(f"{section}s") or []:
        if entry["name"] == name:
            return dict(entry[section].items())
    raise CredentialsError(f"the {section} of its current-context is missing")


def _allowed(fields: Json, allowed: set[str]) -> dict[str, str]:
    given = {name: value for name, value in fields.items() if value and name != "extensions"}
    for name in (name for name in given if name not in allowed):
        if name in _IN_TLS_SECRET or name == _INSECURE:
            raise CredentialsError(
                f"it uses `{name}`, which a kubeconfig in a Secret may not; embed its CA, certificate and "
                "key, or name a kubernetes.io/tls Secret with ca.crt, tls.crt and tls.key in "
                "kubeconfig.tlsSecretName"
            )
        shown = f"`{name}`" if re.fullmatch(r"[A-Za-z-]{1,26}", str(name)) else "an unknown field"
        raise CredentialsError(f"it uses {shown}; only an embedded CA with a token or certificate is allowed")
    return {name: str(value) for name, value in given.items()}


def _split(server: str) -> tuple[str, int, str]:
    try:
        url = urlsplit(server.strip())
        host, port = url.hostname or "", url.port or 443
    except ValueError:
        raise CredentialsError("its server is not a URL") from None
    plain = _HOST.fullmatch(host) and re.fullmatch(r"(/[\w-][\w.-]*)*/?", url.path, re.ASCII)
    if url.scheme != "https" or not plain or "@" in url.netloc or url.query or url.fragment:
        raise CredentialsError("its server is not a plain https:// URL")
    return host, port, url.path.rstrip("/")


def _pem(fields: dict[str, str], name: str) -> bytes:
    if name not in fields:
        raise CredentialsError(f"it has no `{name}`")
    try:
        return base64.b64decode("".join(fields[name].split()), validate=True)
    except ValueError:
        raise CredentialsError(f"its `{name}` is not base64") from None
