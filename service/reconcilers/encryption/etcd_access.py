"""Turns a policy's spec.datastore into the way to its etcd, and the place of the guest's objects there."""

import posixpath
from dataclasses import dataclass

from service.api.meta import Json, Secret
from service.api.policy import Datastore
from service.etcd.values import Access
from service.kube.resources import SECRETS
from service.reconcilers.encryption.reader import Reader
from service.rotation import template
from service.rotation.blockers import Blocked, Reason

DEFAULT_PREFIX = "/registry"
_PREFIX_FLAG = "--etcd-prefix"
_OVERRIDES_FLAG = "--etcd-servers-overrides"


@dataclass(frozen=True, slots=True)
class GuestEtcd:
    access: Access
    prefix: str  # with a slash at each end, so that it takes in no neighbour
    elsewhere: tuple[str, ...]  # the resources that the apiserver keeps in another etcd


async def etcd_of(reader: Reader, spec: Datastore, container: Json) -> GuestEtcd:
    """`container` is the apiserver's. Raises `Blocked`."""
    prefix = folder(spec.prefix) if spec.prefix else prefix_of(container)
    return GuestEtcd(await access_to(reader, spec), prefix, stored_elsewhere(container))


async def access_to(reader: Reader, spec: Datastore) -> Access:
    if not spec.secret_name:
        return Access(spec.endpoints)
    where = f"Secret {spec.secret_name}, for spec.datastore,"
    secret = await reader.find(SECRETS, spec.secret_name, Secret)
    if secret is None:
        raise Blocked(Reason.SECRET_NOT_FOUND, f"{where} does not exist")
    data = {name: value for name, value in secret.data.items() if value}
    for pair in (("tls.crt", "tls.key"), ("username", "password")):
        for present, missing in (pair, pair[::-1]):
            if present in data and missing not in data:
                raise Blocked(Reason.SECRET_NOT_FOUND, f"{where} has {present} but no data key {missing}")
    if not data.keys() & {"ca.crt", "tls.crt", "username"}:
        raise Blocked(
            Reason.SECRET_NOT_FOUND,
            f"{where} has none of ca.crt, tls.crt and tls.key, or username and password",
        )
    try:
        # A Secret made from a file has the file's BOM and last newline.
        username, password = (
            data.get(n, b"").decode("utf-8-sig").rstrip("\r\n") for n in ("username", "password")
        )
    except UnicodeDecodeError:
        raise Blocked(Reason.INVALID_SPEC, f"{where} has a username or password that is not UTF-8") from None
    return Access(
        spec.endpoints,
        data.get("ca.crt"),
        data.get("tls.crt"),
        data.get("tls.key"),
        username or None,
        password or None,
    )


def folder(prefix: str) -> str:
    """The apiserver cleans its --etcd-prefix in the same way."""
    return posixpath.normpath("/" + prefix.lstrip("/")).rstrip("/") + "/"


def prefix_of(container: Json, default: str = DEFAULT_PREFIX) -> str:
    prefix = template.flag_value(container, _PREFIX_FLAG)
    if prefix and "$(" in prefix:
        raise Blocked(
            Reason.INVALID_SPEC,
            f"Cannot resolve the apiserver's {_PREFIX_FLAG}={prefix}; set spec.datastore.prefix",
        )
    return folder(default if prefix is None else prefix)


def stored_elsewhere(container: Json) -> tuple[str, ...]:
    """The flag may be repeated, and each holds a list of GROUP/RESOURCE#SERVERS."""
    words = [*container.get("command", ()), *container.get("args", ())]
    lists = (template.flag_value({"args": words[at : at + 2]}, _OVERRIDES_FLAG) for at in range(len(words)))
    names = (each.partition("#")[0].partition("/") for text in lists if text for each in text.split(","))
    return tuple(sorted({f"{resource}.{group}".rstrip(".") for group, _, resource in names if resource}))
