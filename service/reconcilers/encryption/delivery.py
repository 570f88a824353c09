"""How a revision reaches the apiservers. An instance lasts for one reconcile."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Protocol

from msgspec.structs import replace

from service import documents
from service.api.meta import ManagedMetadata
from service.api.workloads import Pod
from service.rotation import config
from service.rotation.adoption import FoundConfig
from service.rotation.blockers import Blocked, Reason
from service.rotation.gate import Verdict
from service.rotation.keyring import Keyring
from service.rotation.keys import Key, Plugin
from service.rotation.revision import Revision


class Delivery(Protocol):
    # Of the object that `prepare` writes to, as it was read. None if there is none yet.
    target: ManagedMetadata | None
    # What a pod on the delivered revision carries. None if its spec cannot tell.
    annotations: Mapping[str, str] | None
    # Of the delivered config. It is set by `find_configs`.
    config_hash: str

    async def find_configs(self, pods: Sequence[Pod], ring: Keyring | None) -> list[FoundConfig]:
        """Every config that is in use, the delivered one first, and any that `settle` may destroy."""

    def render(self, ring: Keyring) -> Revision: ...

    def carries(self, revision: Revision) -> bool: ...

    def check(self, verdict: Verdict, ring: Keyring | None) -> None:
        """Raises `Blocked` if the pods' answers show that a delivery could not reach them."""

    def prepare(self, revision: Revision) -> Callable[[], Awaitable[None]]:
        """Raises `Blocked` now, before the keyring is written, for whatever can be known now."""

    async def confirm_target(self) -> None:
        """Raises `Conflict` if the target has changed since it was read."""

    async def nudge(self, pods: Sequence[Pod]) -> None:
        """Helps along a delivery that would not finish by itself."""

    async def settle(self) -> None:
        """The gate has opened on the delivered revision."""


def read_config(
    data: bytes, where: str, plugins: Mapping[str, Plugin], *, in_use: bool = True
) -> FoundConfig:
    def with_plugin(key: Key) -> Key:
        return replace(key, kms=replace(key.kms, plugin=plugins.get(key.name, Plugin()))) if key.kms else key

    try:
        providers = config.parse(data)
    except documents.DocumentError as error:
        raise Blocked(Reason.CONFIG_UNREADABLE, f"The config in {where} cannot be read: {error}") from None
    providers = {pattern: tuple(map(with_plugin, keys)) for pattern, keys in providers.items()}
    return FoundConfig(config.digest(data), providers, in_use)
