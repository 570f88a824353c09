"""Credentials that the operator gave us: a kubeconfig file or the pod's service account."""

import base64
import os
import re
import time
import weakref
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any
from urllib.parse import quote

import anyio

from service import documents
from service.api.meta import Json
from service.kube import tls
from service.kube.errors import CredentialsError
from service.kube.library import Configuration, KubeConfigLoader, load_incluster_config
from service.kube.proxies import proxy_for

_SERVICE_ACCOUNT_NAMESPACE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")
_PATH_FIELDS = ("certificate-authority", "client-certificate", "client-key", "tokenFile")
_REFRESH_SECONDS = 60
_IN_EVERY_CERTIFICATE = "kubernetes.default.svc"


class Credentials:
    """Where a server is and how to prove who we are. It outlives any one connection."""

    def __init__(self) -> None:
        self.configuration: Any = Configuration()
        self.impersonation: Sequence[tuple[str, str]] = ()  # headers
        self.namespace = "default"
        self.embedded: tls.Pems | None = None  # in place of files, each of which would cost a descriptor
        # For one apiserver at its own address. `server` may be a name that only one of them has.
        self.replica_tls_name = _IN_EVERY_CERTIFICATE
        self.replica_proxy: str | None = None
        self.refresh: Callable[[], Awaitable[None]] | None = None
        self._fresh_until = time.monotonic() + _REFRESH_SECONDS
        self._refreshing = anyio.Lock()

    @property
    def server(self) -> str:
        return str(self.configuration.host)

    def pems(self) -> tls.Pems:
        given = self.configuration
        ca = given.ssl_ca_cert if given.verify_ssl else None
        return self.embedded or tls.Pems.read(ca, given.cert_file, given.key_file)

    async def authorization(self) -> str | None:
        if self.refresh and time.monotonic() >= self._fresh_until:
            async with self._refreshing:
                if time.monotonic() >= self._fresh_until:
                    await self.refresh()
                    self._fresh_until = time.monotonic() + _REFRESH_SECONDS
        header: str | None = await self.configuration.get_api_key_with_prefix("BearerToken")
        return header.strip() if header else None

    def expire(self) -> None:
        """The server refused these credentials: fetch new ones before the next call."""
        self._fresh_until = 0

    def in_memory(self, content: bytes) -> str:
        """A path for OpenSSL to read `content` from. It is on no disk, and lasts as long as this object."""
        file = ExitStack()
        weakref.finalize(self, file.close)
        return file.enter_context(tls.in_memory(content))


async def load_credentials(kubeconfig: Path | str | None = None, context: str | None = None) -> Credentials:
    """From the given file, else $KUBECONFIG, else the service account, else ~/.kube/config."""
    credentials = await _load(str(kubeconfig or os.environ.get("KUBECONFIG", "")), context)
    configuration = credentials.configuration
    credentials.replica_tls_name = configuration.tls_server_name or credentials.replica_tls_name
    credentials.replica_proxy = configuration.proxy  # NO_PROXY seldom lists the nodes
    configuration.proxy = configuration.proxy or proxy_for(credentials.server)
    return credentials


async def _load(named: str, context: str | None) -> Credentials:
    if not named and context is None and "KUBERNETES_SERVICE_HOST" in os.environ:
        return _from_service_account()
    named = named or "~/.kube/config"
    try:
        return await _from_kubeconfig(_merge(named.split(os.pathsep)), context)
    except (CredentialsError, documents.DocumentError) as error:
        raise CredentialsError(f"kubeconfig {named}: {error}") from None
    except (TypeError, KeyError, AttributeError, ValueError):
        raise CredentialsError(f"kubeconfig {named}: it is not laid out as a kubeconfig") from None


def _from_service_account() -> Credentials:
    credentials = Credentials()
    try:
        load_incluster_config(credentials.configuration)  # re-reads the token every minute
        credentials.namespace = _SERVICE_ACCOUNT_NAMESPACE.read_text().strip()
    except Exception:
        raise CredentialsError("the service account's token is not mounted; pass --kubeconfig") from None
    credentials.replica_tls_name = os.environ["KUBERNETES_SERVICE_HOST"]  # any of them may answer there
    return credentials


def _merge(paths: list[str]) -> Json:
    """kubectl's rules: the first file to name something wins, and paths are relative to their file."""
    files = [path for path in (Path(name).expanduser() for name in paths if name) if path.exists()]
    if not files:
        raise CredentialsError("no such file")
    merged: Json = {"cluster": {}, "context": {}, "user": {}, "current-context": None}
    for file in files:
        try:
            with file.open("rb") as stream:
                config = documents.load(stream.read(documents.MAX_OWN_BYTES + 1), dict[str, Any], own=True)
        except OSError as error:
            raise CredentialsError(error.strerror) from None
        merged["current-context"] = merged["current-context"] or config.get("current-context")
        for section in ("cluster", "context", "user"):
            for entry in config.get(f"{section}s") or []:
                fields = _given(entry.get(section) or {})
                fields |= {name: str(file.parent / fields[name]) for name in _PATH_FIELDS if fields.get(name)}
                if "/" in (plugin := _given(fields.get("exec", {}))).get("command", ""):
                    plugin["command"] = str(file.absolute().parent / plugin["command"])
                fields |= {"exec": plugin} if plugin else {}
                merged[section].setdefault(entry["name"], fields)
    return merged


def _given(fields: Json) -> Json:
    """To kubectl an empty field is an absent one, and it writes such fields itself."""
    return {name: value for name, value in fields.items() if value not in (None, "", [], {})}


def _impersonation(user: Json) -> Iterator[tuple[str, str]]:
    """Left out, we would act with the rights that the kubeconfig has given up."""
    named = [("User", user["as"])] if "as" in user else []
    named += [("Uid", user["as-uid"])] if "as-uid" in user else []
    lists = {"Group": user.get("as-groups", [])}
    lists |= {f"Extra-{quote(name, safe='')}": each for name, each in user.get("as-user-extra", {}).items()}
    if not all(isinstance(each, list) for each in lists.values()):
        raise CredentialsError("its `as-groups`, and each entry of its `as-user-extra`, must be a list")
    for name, value in (*named, *((name, value) for name, values in lists.items() for value in values)):
        if "as" not in user:
            raise CredentialsError("it names a uid, groups or extras to act as, but no user in `as`")
        if not (isinstance(value, str) and value.strip() and value.isprintable()):
            raise CredentialsError("whom it acts `as` is not text that a header can hold")
        yield f"Impersonate-{name}", value


async def _from_kubeconfig(merged: Json, context_name: str | None) -> Credentials:
    context_name = context_name or merged["current-context"]
    if context_name not in merged["context"]:
        raise CredentialsError(f"no context named {context_name!r}" if context_name else "no current-context")
    context = merged["context"][context_name]
    cluster, user = merged["cluster"].get(context["cluster"]), merged["user"].get(context.get("user"), {})
    if not cluster or not cluster.get("server"):
        raise CredentialsError(
            f"cluster {context['cluster']!r} of context {context_name!r} is missing or has no server"
        )

    credentials = Credentials()
    credentials.namespace = context.get("namespace") or "default"
    credentials.impersonation = list(_impersonation(user))
    if user.keys() & {"client-certificate", "client-certificate-data", "token", "tokenFile", "username"}:
        user.pop("exec", None)  # kubectl runs no plugin then, and it might give us another identity
    if "tokenFile" in user and await anyio.Path(user["tokenFile"]).exists():
        user.pop("token", None)
    if not re.match("https?://", cluster.get("proxy-url", "http://")):
        raise CredentialsError("its proxy-url is neither http nor https; SOCKS is not supported")
    for fields in (cluster, user):
        for name in _PATH_FIELDS:
            if encoded := fields.pop(f"{name}-data", None):  # the library would write it to a temp file
                try:
                    fields[name] = credentials.in_memory(base64.b64decode(encoded))
                except ValueError:
                    raise CredentialsError(f"its {name}-data is not base64") from None
    config = {
        "current-context": "it",
        "contexts": [{"name": "it", "context": {"cluster": "it", "user": "it"}}],
        "clusters": [{"name": "it", "cluster": cluster}],
        "users": [{"name": "it", "user": user}],
    }
    configuration = credentials.configuration

    async def load() -> None:
        try:
            with anyio.fail_after(120):
                await KubeConfigLoader(config).load_and_set(configuration)
        except Exception:  # whatever it raises may quote a token
            cause = "its exec plugin failed" if "exec" in user else "a file or provider that it names failed"
            raise CredentialsError(f"cannot get credentials: {cause}") from None
        # The library swallows a plugin's failure, and would go on as the anonymous user.
        if "exec" in user and not (configuration.api_key.get("BearerToken") or configuration.cert_file):
            raise CredentialsError("cannot get credentials: its exec plugin failed")

    await load()
    if user.keys() & {"exec", "tokenFile", "auth-provider"}:
        credentials.refresh = load
    return credentials
