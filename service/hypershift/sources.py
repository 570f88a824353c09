"""What the keyring keeps of a HyperShift key: enough to run its sidecar after the spec has moved on."""

import msgspec

from service import documents
from service.api.blockers import Blocked, Reason
from service.api.hypershift import AESCBC, AWS, AZURE, IBM, AescbcStatus, IbmKey, KeyStatus, Reference
from service.api.meta import Json, Model
from service.hypershift import names
from service.keys.key import Key, Kms

_SOCKETS = {
    AWS: "/var/run/awskms{role}.sock",
    AZURE: "/opt/azurekms{role}.socket",
    IBM: "/tmp/keyprotectprovider.sock",
}


class PluginAccess(Model, frozen=True):
    """How a sidecar reaches its cloud. None of it decides which key it is."""

    image: str = ""
    minter_image: str = ""
    region: str = ""
    client_id: str = ""  # Azure workload identity; without it, a managed identity
    tenant_id: str = ""
    credentials: str = ""  # IBM: the Secret with an API key; without it, service to service


class Source(Model, frozen=True):
    key: KeyStatus
    access: PluginAccess = PluginAccess()
    managed_hsm: bool = False
    key_list: tuple[IbmKey, ...] = ()  # all that IBM's one sidecar holds, by version

    @property
    def provider(self) -> str:
        return self.key.provider

    @property
    def kms_name(self) -> str:
        return names.kms_name(self.key, managed_hsm=self.managed_hsm)

    @property
    def fingerprint(self) -> str:
        return names.fingerprint(self.key, managed_hsm=self.managed_hsm)

    def stored(self) -> Json:
        """Through JSON, so that it equals what is read back from the keyring."""
        return msgspec.json.decode(msgspec.json.encode(self), type=Json)


def source_of(key: Key) -> Source | None:
    try:
        return documents.convert(key.source, Source) if key.source else None
    except documents.DocumentError as error:
        raise Blocked(Reason.KEYRING_UNREADABLE, f"The keyring's record of {key.ref}: {error}") from None


def role(rank: int) -> str:
    """HyperShift has two. More are needed only when a takeover finds more keys than that in use."""
    return ("active", "backup")[rank] if rank < 2 else f"backup{rank}"


def socket(provider: str, rank: int) -> str:
    return _SOCKETS[provider].format(role=role(rank))


def kms_key(source: Source, api_version: str = "v2") -> Key:
    version = "v2" if source.provider == IBM else api_version
    cache_size = 100 if (source.provider, version) == (AWS, "v1") else None
    kms = Kms(f"unix://{socket(source.provider, 0)}", "35s", version, cache_size)
    return Key("kms", source.kms_name, kms=kms, fingerprint=source.fingerprint, source=source.stored())


def aescbc_key(secret_name: str, secret: bytes) -> Key:
    source = Source(KeyStatus(AESCBC, aescbc=AescbcStatus(Reference(secret_name), names.sha256(secret))))
    name = names.aescbc_name(secret)
    return Key("aescbc", name, secret, fingerprint=source.fingerprint, source=source.stored())
