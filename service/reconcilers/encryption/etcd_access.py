"""Turns a policy's spec.datastore into the way to its etcd, and the place of the guest's objects there."""

import posixpath
from dataclasses import dataclass

from service.api.blockers import Blocked, Reason
from service.api.meta import Json, Secret
from service.api.policy import Datastore
from service.census.datastore import UNTOLD
from service.etcd.values import Access
from service.kube.resources import SECRETS
from service.reconcilers.encryption.reader import Reader
from service.workloads import podspec

DEFAULT_PREFIX = "/registry"
HYPERSHIFT_PREFIX = "/kubernetes.io"
_PREFIX_FLAG = "--etcd-prefix"
_OVERRIDES_FLAG = "--etcd-servers-overrides"
# The second is in Kamaji's Secret, and is a client's despite its name.
_CLIENT_PAIRS = (("tls.crt", "tls.key"), ("server.crt", "server.key"))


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
    cert, key = next((pair for pair in _CLIENT_PAIRS if data.keys() & pair), _CLIENT_PAIRS[0])
    for pair in ((cert, key), ("username", "password")):
        for present, missing in (pair, pair[::-1]):
            if present in data and missing not in data:
                raise Blocked(Reason.SECRET_NOT_FOUND, f"{where} has {present} but no data key {missing}")
    if not data.keys() & {"ca.crt", cert, "username"}:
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
        data.get(cert),
        data.get(key),
        username or None,
        password or None,
    )


def folder(prefix: str) -> str:
    """The apiserver cleans its --etcd-prefix in the same way."""
    return posixpath.normpath("/" + prefix.lstrip("/")).rstrip("/") + "/"


def prefix_of(container: Json, default: str | None = None) -> str:
    try:
        prefix = podspec.known_flag(container, _PREFIX_FLAG, "the apiserver", Reason.INVALID_SPEC)
    except Blocked as error:
        raise Blocked(Reason.INVALID_SPEC, f"{error}, or set spec.datastore.prefix") from None
    if prefix is not None:
        return folder(prefix)
    # HyperShift puts its flags in the file that this one names.
    hosted = podspec.flag_value(container, "--openshift-config") is not None
    return folder(default or (HYPERSHIFT_PREFIX if hosted else DEFAULT_PREFIX))


def stored_elsewhere(container: Json) -> tuple[str, ...]:
    """The flag may be repeated, and each holds a list of GROUP/RESOURCE#SERVERS."""
    words = [*container.get("command", ()), *container.get("args", ())]
    parts = (container, *({"args": words[at : at + 2]} for at in range(len(words))))
    lists = filter(None, (podspec.flag_value(part, _OVERRIDES_FLAG) for part in parts))
    names = set()
    for name in (each.partition("#")[0] for text in lists for each in text.split(",")):
        group, _, resource = name.partition("/")
        names.add(UNTOLD if podspec.UNKNOWN in name else f"{resource}.{group}".rstrip("."))
    return tuple(sorted(filter(None, names)))
