"""What an apiserver's own metrics say that it has loaded."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from prometheus_client.parser import text_string_to_metric_families

from service.rotation import versions

CONFIG_INFO = "apiserver_encryption_config_controller_last_config_info"
KEY_ID_STATUS = "apiserver_envelope_encryption_key_id_hash_status_last_timestamp_seconds"

_WANTED = (CONFIG_INFO.encode() + b"{", KEY_ID_STATUS.encode() + b"{")
_HASH = re.compile(r"sha256:[0-9a-f]{64}")


class UnreadableMetrics(Exception):
    pass


@dataclass(frozen=True, slots=True)
class Attestation:
    config_hash: str = ""  # empty if it runs with no config, or is too old to say
    id_hash: str = ""  # of its identity Lease's name
    key_ids: Mapping[str, str] = field(default_factory=dict)  # by KMS name
    version: versions.Version | None = None  # asked only of one that reports no config
    unreadable: str = ""  # why it cannot read a stored Secret, if it was asked to and could not

    @property
    def too_old(self) -> bool:
        """A version that cannot be read is not known to be old."""
        return self.version is not None and self.version < versions.CONFIG_HASH


def is_wanted(line: bytes) -> bool:
    return line.startswith(_WANTED)


def is_past_wanted(line: bytes) -> bool:
    """Families come in alphabetical order, so most of the megabyte need not be read."""
    return line.startswith(b"# HELP ") and line[7:] > KEY_ID_STATUS.encode() + b"~"


def parse(lines: Iterable[bytes]) -> Attestation:
    try:
        text = b"\n".join(line.strip() for line in lines).decode()
        samples = [sample for family in text_string_to_metric_families(text) for sample in family.samples]
    except (ValueError, LookupError):
        raise UnreadableMetrics("its metrics are malformed") from None
    configs = [sample.labels for sample in samples if sample.name == CONFIG_INFO and sample.value == 1]
    if len(configs) > 1 or any(not _HASH.fullmatch(labels.get("hash", "")) for labels in configs):
        raise UnreadableMetrics("its metrics do not name exactly one config")
    # A series stays for every key_id that the plugin has ever reported. The newest is the current one.
    statuses = sorted((sample for sample in samples if sample.name == KEY_ID_STATUS), key=lambda s: s.value)
    key_ids = {s.labels.get("provider_name", ""): s.labels.get("key_id_hash", "")[:71] for s in statuses}
    loaded = configs[0] if configs else {}
    return Attestation(loaded.get("hash", ""), loaded.get("apiserver_id_hash", ""), key_ids)
