"""One look at a control plane, which a simulation or a real cluster can give alike."""

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field

from tests.oracle import configs, values


@dataclass(frozen=True)
class Server:
    name: str
    config: bytes | None  # that it has really loaded
    # Whether a provider whose name fits a value decrypts it too. Two keys may share a name.
    opens: Callable[[configs.Provider, bytes], bool] = lambda provider, data: True
    key_ids: Mapping[str, str] = field(default_factory=dict)  # by KMS name, the one that it writes with
    serves: Callable[[str], bool] = lambda resource: True

    def reads(self, value):
        for provider in configs.providers(self.config, value.resource):
            if values.is_under(value.data, provider.kind, provider.name) and self.opens(provider, value.data):
                return True
        return False


@dataclass(frozen=True)
class Escrow:
    recipients: frozenset[str] = frozenset()  # none, unless it is in force
    identities: tuple = ()  # of these, and of any former ones
    opens: Callable[[configs.Provider, bytes], bool] = lambda provider, data: True  # as a server's
    promoted: Sequence[configs.Provider] = ()  # the keyring's write keys
    forbidden: bool = False  # the controller lacks the rights to the copy
    hindered: bool = False  # something else keeps it from writing that
    newborn: bool = False  # the keyring says that it was made before any apiserver ran
    adoptable: Sequence[bytes] = ()  # the configs that a lost or rolled-back keyring is rebuilt from


@dataclass(frozen=True)
class Observation:
    time: float
    etcd: Sequence[values.Value]
    servers: Sequence[Server]  # every process that runs, whatever its pod says
    upcoming: Sequence[Server] = ()  # as one would be if it started or reloaded now
    policy: Mapping | None = None  # as JSON
    copies: Mapping[str, bytes] = field(default_factory=dict)  # each Secret that the controller has written
    unseen: Collection[str] = ()  # resources that the controller has had no way to know of
    attended: bool = True  # a controller runs, and can write the status
    hindered: bool = False  # something keeps it from making repairs
    escrow: Escrow = Escrow()

    @property
    def readers(self):
        return [*self.servers, *self.upcoming]

    @functools.cached_property
    def data(self):
        """The values that have to be readable."""
        return [each for each in self.etcd if not (is_a_test(each.resource) or each.resource in self.unseen)]


def is_a_test(resource):
    """The controller's test objects hold nothing, and a failed trial leaves one unreadable by design."""
    return resource.endswith(".canary.planekeeper.io")
