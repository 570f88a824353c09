"""How a static pod's keys are written into the etcd that they protect: only ever sealed.

The keyring, the order and the reports are sealed to the newest of the `Identities` on the nodes. Those travel
only sealed to a recipient that one process keeps in its memory. So neither an earlier key nor a copy of a
node's folder opens what is sealed to a later identity.
"""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass

import msgspec
from msgspec.structs import replace

from service.api.meta import Model, Secret
from service.keys import age, keyring, keyring_format
from service.keys.identities import Identities
from service.workloads.hosts import CONFIG, ORDER_SECRET, REPORTS_SECRET, Report, decoded
from service.workloads.staticpods import NAMESPACE

EXCHANGE_SECRET = "planekeeper-host-exchange"
IDENTITIES_SUFFIX = ".identities"  # after the config's path
PUBLISHED_PATH = "/published"
KEYRING_PREFIX = "planekeeper-keyring-staticpod-"
RECIPIENT, OFFER, OUTLINE = "recipient", "identities.age", "outline.json"  # data keys
_KEYRING, _SEALED = "keyring.json", ".age"
_WITH_KEYS = (_KEYRING, CONFIG)
_MOST_BORROWERS = 64

Patch = dict[str, bytes | None]  # of a Secret's data


def applies_to(namespace: str, name: str) -> bool:
    return namespace == NAMESPACE and (name == ORDER_SECRET or name.startswith(KEYRING_PREFIX))


def seal(content: bytes, recipients: Iterable[str]) -> bytes:
    return age.seal(content, [age.recipient(each) for each in recipients])


def sealed(data: Mapping[str, bytes], recipient: str) -> Patch:
    """It also removes what a release that did not seal has left."""
    patch: Patch = {**data, RECIPIENT: recipient.encode()}
    for key in data.keys() & _WITH_KEYS:
        patch |= {key: None, key + _SEALED: seal(data[key], [recipient])}
    with suppress(keyring_format.UnreadableKeyring):
        ring = keyring_format.decode(data.get(_KEYRING, b""))
        keys = {
            id_: replace(key, secret=b"", fingerprint=key.ref.fingerprint) for id_, key in ring.keys.items()
        }
        patch[OUTLINE] = keyring_format.encode(replace(ring, keys=keys))
    return patch


def outline_of(secret: Secret) -> keyring.Keyring | None:
    """A sealed keyring less its keys' bytes, for those who need only names. No import would take it."""
    return decoded(secret.data.get(OUTLINE, b""), keyring.Keyring) if recipient_of(secret) else None


def recipient_of(secret: Secret | None) -> str:
    """Empty if its keys are in the clear."""
    data = secret.data if secret and not secret.data.keys() & _WITH_KEYS else {}
    return data.get(RECIPIENT, b"").decode(errors="replace")


def opened(secret: Secret, identities: Identities) -> Secret:
    """As if nothing were sealed, less what cannot be opened. A value in the clear was put there later."""
    if secret.name == REPORTS_SECRET:
        reports = {node: each.open(identities).encode() for node, each in Published.in_(secret).items()}
        return replace(secret, data=secret.data | reports)
    data = {key: value for key, value in secret.data.items() if key not in (RECIPIENT, OUTLINE)}
    for key in _WITH_KEYS:
        if (content := identities.open(data.pop(key + _SEALED, b""))) is not None:
            data.setdefault(key, content)
    return replace(secret, data=data)


class Published(Model, frozen=True):
    """An agent's entry among the reports. A release that did not seal takes it for no report at all."""

    file: Report  # without its content
    recipient: str  # of the agent's process
    holds: str  # the digest of the identities on its disk
    sealed_to: str = ""  # empty while it lacks the identity in use, and so says nothing of the content
    content: bytes | None = None  # sealed
    borrowers: tuple[str, ...] = ()
    lent: bytes = b""  # its identities, sealed to them

    @classmethod
    def of(cls, file: Report, recipient: str, held: Identities, exchange: "Exchange") -> "Published":
        # An identity that is no longer in use may have leaked along with the keys of its time.
        sealed_to = held.recipient if exchange.recipient in ("", *held.recipients) else ""
        content = seal(file.content, [sealed_to]) if sealed_to and file.content is not None else None
        lent = seal(held.encode(), exchange.borrowers) if exchange.borrowers else b""
        file = replace(file, content=None)
        return cls(file, recipient, held.digest, sealed_to, content, exchange.borrowers, lent)

    @classmethod
    def in_(cls, reports: Secret | None) -> dict[str, "Published"]:
        """By node."""
        found = {node: cls.decode(data) for node, data in (reports.data if reports else {}).items()}
        return {node: each for node, each in found.items() if each}

    @classmethod
    def decode(cls, data: bytes) -> "Published | None":
        return decoded(data, cls)

    def encode(self) -> bytes:
        return msgspec.json.encode(self)

    def open(self, identities: Identities) -> Report:
        content = None if self.content is None else identities.open(self.content)
        if self.sealed_to and (content is None) == (self.content is None):
            return replace(self.file, content=content)
        # With no stamp, no order can name the file, and nobody takes it for missing.
        return replace(self.file, stamp="", content=None, placed=False, sealed=True)


@dataclass(frozen=True, slots=True)
class Exchange:
    """A Secret that the agents may only read. Whoever may write it may have the keys."""

    recipient: str = ""  # of the identity in use
    offer: bytes = b""  # the controller's identities, sealed to the agents that lack any
    borrowers: tuple[str, ...] = ()  # the recipients that ask for the agents', each a data key

    @classmethod
    def of(cls, secret: Secret | None) -> "Exchange":
        data = secret.data if secret else {}
        asking = [key for key in sorted(data) if key.startswith("age1") and not age.why_no_recipient(key)]
        return cls(recipient_of(secret), data.get(OFFER, b""), tuple(asking[:_MOST_BORROWERS]))
