"""The invariants of docs/protocol.md, over the model's states and the controller's writes.

A server on a config that someone else put in place may lack keys through no fault of ours, and may write
with one that the others lack. Only that server and that key are excused, and only until they are repaired,
which the search checks at the end of each run.
"""

from service.api.blockers import Reason
from service.keys.keyring import Phase
from tests.model.api import REFUSED
from tests.model.state import KEYRING


class Violation(Exception):
    pass


def _require(holds, invariant, why):
    if not holds:
        raise Violation(f"Invariant {invariant}: {why}")


def always(state):
    writers = {server.loaded.write for server in state.servers} - state.stray
    needed = state.needed - state.stray
    for server in (server for server in state.servers if server.loaded not in state.foreign):
        _require(
            writers <= server.loaded.keys, "2, read before write", f"{server} cannot read another's writes"
        )
        _require(needed <= server.loaded.keys, "1, readable", f"{server} lacks a key that has written")


def on_delivery(state, config, run):
    before, ring = state.target, state.keyring
    _require(
        state.damaged or config.keys <= ring.keys.keys(),
        "4, stored before used",
        f"{config} has an unstored key",
    )
    dropped = (before.keys if before else frozenset()) - config.keys
    if before in state.foreign:
        # Invariant 6: a retired KMS key returns for a pod that has it or a failed read, not for a config.
        retired = {id_ for entry in ring.resources.values() for id_ in entry.retired if ring.keys[id_].kms}
        dropped -= retired - {server.loaded.write for server in state.servers}
    _require(not dropped & state.needed, "1, readable", f"{config} drops a key that an object needs")
    _require(
        run.swept or not dropped & state.ever_wrote,
        "3, whole sweep",
        f"{config} drops a key with no fresh sweep",
    )
    for server in state.servers:
        sound = server.loaded not in state.foreign and state.needed <= server.loaded.keys
        _require(
            config.write in server.loaded.keys or not sound,
            "2, read before write",
            f"{server} cannot read {config}",
        )
    promotes_kms = config.writes_kms and before and before.write != config.write
    _require(
        state.decrypts or not promotes_kms, "2, read before write", f"no pod can decrypt what {config} writes"
    )
    _require(config.write not in run.superseded, "6, no downgrade", f"{config} writes with an older key")


def on_write(before, after, run):
    """For any write of the controller's."""
    held, kept = ({key for secret in each.secrets for key in secret.content.keys} for each in (before, after))
    _require(
        not (held - kept) & before.needed - {"identity"},
        "4, stored before used",
        "the last copy of a key in use is gone",
    )
    old, new = before.keyring, after.keyring
    if old is None or new is old:
        return
    swept = old.sweep_owed and not new.sweep_owed
    promoted = old.phase is Phase.READ_ONLY_DEPLOY and new.phase is Phase.WRITE_PROMOTE and not old.imported
    opened = new.settled not in ("", old.settled)
    _require(
        not (run.blind and (swept or promoted or opened)),
        "5, unknown is no",
        "it went on after a failed read",
    )
    if swept:
        recorded = {f"{new.active}#{key_id}" for key_id in new.key_ids.values()}
        # No write to the keyring can depend on a pod. What changes after its last answer is the next check's.
        stored = after.stored - (run.late or set())
        true = stored <= recorded if recorded else {each.partition("#")[0] for each in stored} == {new.active}
        _require(true, "7, say only what is so", "a sweep was called whole with objects under another key")


def superseded(state):
    """The keys that a reconcile which begins now has the evidence never to go back to."""
    ring, asked = state.keyring, state.established
    writers = {each.content.config.write for each in state.secrets if not each.name.startswith(KEYRING)}
    entry = ring and ring.entry("secrets")
    known = entry.write == asked and not entry.promoting if ring else writers == {asked}
    return state.superseded if known else frozenset()


def is_lost(state):
    """The faults have destroyed a key, or what tells that it was in use, and no export has helped."""
    held = {key for secret in state.secrets if secret.content.config for key in secret.content.keys}
    held |= set(state.keyring.entry("secrets").configured) if state.keyring else set()
    return state.damaged and not state.needed <= held


def _needs_a_person(bounds, state):
    """A retired key is not put back by itself if it is revoked, or is a KMS key that no mark names."""
    ring = state.keyring
    retired = (state.needed & ring.keys.keys()) - set(ring.entry("secrets").configured) if ring else ()
    keys = (ring.keys[id_] for id_ in retired)
    return any(ring.is_revoked(key) or (key.kms and not bounds.canary) for key in keys)


def at_rest(bounds, state, status):
    """Nothing more will happen. Returns whether that is as it should be."""
    refused = (state.policy.wish in REFUSED and status.stall) or status.waits_for(Reason.KEY_REVOKED)
    broken = any(state.established not in server.loaded.keys for server in state.servers)
    if broken and bounds.attestation != "Disabled":
        verified = status.verification and status.verification.passed
        _require(
            not (status.settled or verified), "7, say only what is so", "it is Ready, and nothing can be read"
        )
    if is_lost(state):
        return True
    if refused and state.keyring is None:
        return True
    if status.stall and _needs_a_person(bounds, state):
        return True
    if not (status.settled or (refused and status.ring.phase in (Phase.IDLE, Phase.READ_ONLY_DEPLOY))):
        return False
    for server in state.servers:
        _require(state.needed <= server.loaded.keys, "1, readable", f"{server} was never repaired")
    if status.settled and "revoking" in state.policy.wish:
        kept = any(b"unix:///vault" in data for each in state.secrets for data in each.content.data.values())
        _require(not kept, "7, say only what is so", "it is Ready, and a Secret of ours has the revoked key")
    if status.settled and not state.unseen:
        stored = state.needed if bounds.attestation == "Disabled" else state.stored
        true = state.needed == {status.ring.active} and len(stored) == 1
        _require(true, "7, say only what is so", "it is Ready with objects under another key")
    return True
