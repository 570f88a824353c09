"""Observe mode's judgement: was the gate shut when someone else advanced the config?

We learn of a change only afterwards, and the gate may have opened since we last looked. So that it was shut
then proves nothing. What counts is a pod that kept it shut before the change and is still there after it.
"""

from collections.abc import Mapping
from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Server:
    name: str
    config: str | None  # its hash; empty with no config, None if the pod does not tell
    terminating: bool = False


@dataclass(frozen=True, slots=True)
class Sighting:
    config: str  # the hash of the delivered config, which did not change while the pods were looked at
    servers: Mapping[str, Server]  # by the pod's uid

    @property
    def serving(self) -> set[str]:
        return {server.config for server in self.servers.values() if server.config is not None}


def left_behind(before: Sighting, after: Sighting) -> list[Server]:
    """The pods that prove that the config changed, between the two sightings, while the gate was shut."""
    if before.config == after.config:
        return []
    # Of two superseded configs, whichever came second was replaced before everyone had it.
    superseded = after.serving - {after.config}

    def kept_it_shut(uid: str, server: Server) -> bool:
        earlier = before.servers.get(uid)
        if earlier is None:
            return False
        outdated = server.config == earlier.config and server.config in superseded - {before.config}
        return earlier.terminating or outdated

    proven = [server for uid, server in after.servers.items() if kept_it_shut(uid, server)]
    if proven or len(superseded) < 2:
        return proven
    return [server for server in after.servers.values() if server.config in superseded]
