"""Read before write, for a KMS: whatever a name is to reach has to decrypt first.

Each function takes one trial a step further, while the gate is open. `canary` says how a trial is made.
"""

from dataclasses import dataclass

from msgspec.structs import replace

from service.api.blockers import Blocker, Reason
from service.keys import canary, plugins, revocation, targets
from service.keys.canary import Proof
from service.keys.key import Key
from service.keys.keyring import Keyring
from service.keys.plugins import Plugins


@dataclass(frozen=True, slots=True)
class Outcome:
    ring: Keyring
    passed: bool = False
    blocker: Blocker | None = None
    wants_proof: bool = False


def of_target(ring: Keyring, proof: Proof | None, state: Plugins) -> Outcome:
    """A new name. If it has the active key's key_id, the two are then compared."""
    assert ring.trial
    shared = plugins.shared_key_id(ring, state.key_ids)
    if ring.trial.against and ring.same_key is not None:
        return Outcome(ring, passed=True)
    outcome = _decrypted(ring, proof, state)
    if not ring.trial.against:
        compares = outcome.passed and shared and ring.same_key is None
        return Outcome(canary.with_another_trial(ring, ring.active)) if compares else outcome
    if _cannot_decrypt(outcome):
        return Outcome(replace(revocation.told_apart(ring, shared), same_key=False), passed=True)
    return Outcome(replace(ring, same_key=True), passed=True) if outcome.passed else outcome


def of_key_id(ring: Keyring, proof: Proof | None, state: Plugins) -> Outcome:
    """A new key_id. The pods write with it already, but a sweep would put every other object under it too."""
    if not (ring.trial or state.across):
        return Outcome(canary.with_another_trial(ring))
    outcome = _decrypted(ring, proof, state)
    return Outcome(replace(ring, tried=dict(state.key_ids), trial=None), True) if outcome.passed else outcome


def of_settings(ring: Keyring, wish: Key, proof: Proof | None, state: Plugins) -> Outcome:
    """Other settings. They have to reach the key that the present ones do."""
    if ring.trial is None:
        return Outcome(canary.with_another_trial(ring, wish.id, wish.kms))
    outcome = _decrypted(ring, proof, state)
    if outcome.passed and state.same_key_id:
        return Outcome(replace(targets.mended(ring, wish, first_contact=False), trial=None), passed=True)
    if not (outcome.passed or _cannot_decrypt(outcome)):
        return outcome
    why = outcome.blocker.message if outcome.blocker else "the plugin reports another key_id"
    message = (
        f"The new settings of {wish.ref} do not reach the same key, so the old ones stay: {why}. "
        "Put them back; to move to another key, change kms.name too"
    )
    return Outcome(ring, blocker=Blocker(Reason.DECRYPT_FAILED, message))


def _decrypted(ring: Keyring, proof: Proof | None, state: Plugins) -> Outcome:
    if proof is None:
        return Outcome(ring, wants_proof=True)
    if proof.sampled:
        return Outcome(canary.with_sample(ring, plugins.target_key_id(ring, state.key_ids)))
    return Outcome(ring, passed=not proof.failure, blocker=proof.failure)


def _cannot_decrypt(outcome: Outcome) -> bool:
    return bool(outcome.blocker and outcome.blocker.reason is Reason.DECRYPT_FAILED)
