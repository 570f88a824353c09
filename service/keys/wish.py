"""Which keys an owner wants, whichever API it said so in."""

from dataclasses import dataclass

from service.keys.key import Generated, Key


@dataclass(frozen=True, slots=True, kw_only=True)
class Wish:
    # A local key with no name stands for any key with its bytes. None asks for no new key.
    key: Key | Generated | None
    resources: tuple[str, ...] | None = None  # None: what is encrypted already, else secrets
    previous_keys_limit: int = 1
    keep_keys: frozenset[str] = frozenset()  # by name
    revoked_keys: frozenset[str] = frozenset()  # by name

    # HyperShift's layout: key names are fixed, a config has room for two keys, and plaintext stays readable.
    fixed_layout: bool = False
    backup_keys: tuple[Key, ...] = ()  # readable until the first whole sweep

    # For a KMS key whose settings list its versions, and that has no key_id to tell of them.
    new_version: bool = False  # `key` writes with another than the keyring's copy does
    after_sweep: Key | None = None  # `key` without the versions that only a whole sweep may take out
