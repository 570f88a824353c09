"""Whether the guest's backups will carry its keys, and why not. No I/O."""

from collections.abc import Sequence
from dataclasses import dataclass

from service.api.policy import EscrowSpec
from service.keys import sealing
from service.keys.keyring import Keyring
from service.operations.preflight.plan import Check
from service.operations.wording import counted, first_few

_NOT = "The keys will not be escrowed"
_SHOWN = 5


@dataclass(frozen=True, slots=True)
class Rights:
    """Of whoever writes the sealed copy."""

    who: str
    denied: Sequence[str]


def to_preview(own: EscrowSpec, default: tuple[str, ...] | None) -> EscrowSpec:
    """`default` is None if the controller's recipients are not known, which is no reason to refuse."""
    if own.recipients or own.mode == sealing.DISABLED:
        return own
    return EscrowSpec() if default is None else EscrowSpec(default, own.mode)


def check_escrow(
    own: EscrowSpec, default: tuple[str, ...] | None, last: Keyring, rights: Rights | None
) -> Check:
    """`last` is the keyring as the policy would leave it. `rights` is None if they were not checked."""
    recipients = own.recipients or default
    if own.mode == sealing.DISABLED:
        return "ok", f"{_NOT}, as spec.escrow.mode is Disabled"
    if recipients == ():
        return "warning", f"{_NOT}: set spec.escrow.recipients, or the chart's escrow.recipients"
    if rights and rights.denied:
        why = f"{rights.who} may not {first_few(rights.denied, _SHOWN)}"
        return (
            ("failed", f"Escrow is Required, but {why}")
            if own.mode == "Required"
            else ("warning", f"{_NOT}: {why}")
        )
    if not sealing.is_stored_in_the_clear(last):
        return "warning", f"{_NOT} until the next rotation, as this config would encrypt the sealed copy too"
    if recipients is None:
        otherwise = "; without one the policy stalls" if own.mode == "Required" else ""
        message = "The keys will be escrowed only if the controller has a recipient, which is not known here"
        return "warning", message + otherwise
    whose = "the policy's" if own.recipients else "the controller's"
    message = f"The keys will be escrowed, sealed to {whose} {counted(len(set(recipients)), 'recipient')}"
    if rights is None:
        return "warning", f"{message}, if the controller may write them; its rights were not checked"
    if any(key.kms for keys in last.providers().values() for key in keys):
        return "ok", f"{message}. Of a KMS key only the name is kept"
    return "ok", message
