"""Which of a guest's resources a sweep must go through."""

from collections.abc import Sequence

from service.keys import patterns
from service.kube.client import Client
from service.kube.discovery import Discovered, discover

_SAME_STORAGE = "events.k8s.io"  # as the core group's events


async def covered(guest: Client, wanted: Sequence[str]) -> Discovered:
    """A resource that is not installed has nothing stored, and is left out."""
    groups = {patterns.group(pattern) for pattern in wanted}

    def wants_group(group: str) -> bool:
        return group not in (_SAME_STORAGE, patterns.CANARY_GROUP) and bool(groups & {group, "*"})

    def is_wanted(resource: str) -> bool:
        return wants_group(patterns.group(resource)) and any(c in wanted for c in patterns.coverers(resource))

    found = await discover(guest, wants_group, core_only=groups <= {""})
    return Discovered(
        [r for r in found.resources if is_wanted(str(r))],
        list(filter(is_wanted, found.unserved)),
        found.custom,
    )
