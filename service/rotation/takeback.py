"""In Reload, a pod refuses a config with a KMS plugin that does not answer, and goes on with its old one.

The next pod to start would have no old one, and would never be ready. So the new plugins are taken out again,
until someone approves or changes something.
"""

from collections.abc import Collection
from datetime import datetime

from msgspec.structs import replace

from service.api.blockers import Blocker, Reason
from service.keys import canary, plugins
from service.keys.key import Key
from service.keys.keyring import Keyring, TakenBack
from service.keys.plugins import Plugins
from service.rotation.intent import Intent


def adding(ring: Keyring, in_use: Collection[str]) -> tuple[str, ...]:
    """What a delivery of `ring` could take back. Settings on trial go by the trial's name."""
    new = {id_ for id_ in plugins.configured(ring) if id_ in ring.adding or id_ not in in_use}
    new -= {entry.write for entry in ring.resources.values()}
    trial = ring.trial
    return (*sorted(new), *([trial.resource] if trial and trial.settings and trial.reading else []))


def applied(ring: Keyring, intent: Intent, state: Plugins, now: datetime) -> Keyring:
    if state.refused and ring.adding:
        keys = {*ring.adding, *(ring.keys[id_].base.id for id_ in ring.adding if id_ in ring.keys)}
        keys.update(ring.taken_back.keys if ring.taken_back else ())
        taken_back = TakenBack(tuple(sorted(keys)), state.refused, _asked_for(intent, state), ring.serial)
        if ring.target in keys or (ring.trial and ring.trial.settings):
            ring = replace(ring.interrupted(now), trial=None)
        ring = replace(ring, taken_back=taken_back, adding=())
    if ring.taken_back is None:
        return ring
    resources = {
        pattern: replace(entry, read=tuple(id_ for id_ in entry.read if id_ not in ring.taken_back.keys))
        for pattern, entry in ring.resources.items()
    }
    return replace(ring, resources=resources)


def holds_back(ring: Keyring, wish: object) -> bool:
    return bool(ring.taken_back and isinstance(wish, Key) and wish.id in ring.taken_back.keys)


def is_worth_another_try(ring: Keyring, intent: Intent, state: Plugins) -> bool:
    return ring.taken_back is not None and (
        ring.taken_back.asked_for != _asked_for(intent, state)
        or blocker(ring.taken_back).approval in intent.approvals
    )


def blocker(taken_back: TakenBack) -> Blocker:
    remedy = "Start the plugin and approve, or correct the policy"
    message = f"{taken_back.message}, so that config was taken back. {remedy}"
    return Blocker(Reason.KMS_UNHEALTHY, message, f"Retry-{canary.digest(taken_back)[:8]}")


def _asked_for(intent: Intent, state: Plugins) -> str:
    kms = intent.key.kms if isinstance(intent.key, Key) else None
    kept = (sorted(intent.keep_keys), intent.previous_keys_limit)
    return canary.digest(intent.wish, kms, kept, state.template)
