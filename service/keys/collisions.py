"""A key's name is in each stored value, but does not identify the key: two keys may share one."""

from collections.abc import Iterable

from msgspec.structs import replace

from service.api.blockers import Blocked, Reason
from service.keys.key import Key
from service.keys.keyring import Keyring, Providers


class KmsKeys:
    """Tells whether a KMS provider in a config is a key that we hold, or another with its name."""

    def __init__(self, held: Iterable[Key]) -> None:
        self._held = [key for key in held if key.kms]

    def identify(self, providers: Providers, *, ours: bool) -> Providers:
        """In our own configs a v2 name is one key, whose socket a repair may have moved."""
        return {
            pattern: tuple(self._identify(key, ours) for key in keys) for pattern, keys in providers.items()
        }

    def _identify(self, key: Key, ours: bool) -> Key:
        kms = key.kms
        if kms is None or key.fingerprint:  # an API that has fingerprints derives the name from the key
            return key
        namesakes = [
            (other, other.kms)
            for other in self._held
            if other.kms and (other.name, other.kms.api_version) == (key.name, kms.api_version)
        ]
        for other, its in namesakes:
            if kms.endpoint in (its.endpoint, *its.former_endpoints):
                return other
        if namesakes and kms.api_version != "v1":
            if ours:
                return namesakes[0][0]
            raise moved_kms_key(key.name, namesakes[0][1].endpoint, kms.endpoint)
        self._held.append(replace(key, kms=replace(kms, shares_name=bool(namesakes))))
        return self._held[-1]


def moved_kms_key(name: str, endpoint: str, other: str) -> Blocked:
    return Blocked(
        Reason.KEY_NAME_COLLISION,
        f"KMS name {name} stands for {endpoint} and also for {other}, which may be two keys. "
        "If they are one key, use one endpoint for now; if not, give the newer key a name of its own. "
        "If one is in an old config whose pods stored nothing, take that config out of the workload",
    )


def refuse_new_aescbc_namesakes(before: Keyring, after: Keyring) -> None:
    """aescbc has no checksum, so of two keys with one name the wrong one passes for one value in 256."""
    for pattern, name in sorted(_namesakes(after) - _namesakes(before)):
        raise Blocked(
            Reason.KEY_NAME_COLLISION,
            f"Two different aescbc keys for {pattern} are both named {name}, and an apiserver with both "
            "would misread some objects. Keep a copy of each, and take out the one that has not written",
        )


def _namesakes(ring: Keyring) -> set[tuple[str, str]]:
    names = [
        (p, key.name) for p, keys in ring.providers().items() for key in keys if key.provider == "aescbc"
    ]
    return {each for each in names if names.count(each) > 1}
