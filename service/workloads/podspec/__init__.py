"""Reads a pod spec as the kubelet does: its variables, then its command line, then its volumes.

`resolved` comes first, and everything else takes the container that it returns. That container may hold
values from Secrets, so it is never written back and never quoted.
"""

from service.workloads.podspec.command import (
    CONFIG_FLAG,
    RELOAD_FLAG,
    flag_value,
    known_flag,
    reloads,
    runs_apiserver,
    secure_port,
    shows_its_flags,
    with_flag,
)
from service.workloads.podspec.variables import (
    CONFIG_MAP,
    UNKNOWN,
    Holders,
    describe,
    find_container,
    holders_of,
    resolved,
)
from service.workloads.podspec.volumes import (
    SecretFile,
    config_candidates,
    config_file,
    files_at,
    mount_of,
    mounts_of,
)

__all__ = [
    "CONFIG_FLAG",
    "CONFIG_MAP",
    "RELOAD_FLAG",
    "UNKNOWN",
    "Holders",
    "SecretFile",
    "config_candidates",
    "config_file",
    "describe",
    "files_at",
    "find_container",
    "flag_value",
    "holders_of",
    "known_flag",
    "mount_of",
    "mounts_of",
    "reloads",
    "resolved",
    "runs_apiserver",
    "secure_port",
    "shows_its_flags",
    "with_flag",
]
