"""What the sealed copy should hold, decided with no cluster."""

from datetime import UTC, datetime

import pytest
from msgspec.structs import replace

from service.api.policy import EscrowSpec
from service.keys import escrow, revocation, sealing
from service.keys.escrow import Copy
from service.keys.key import Key, Kms
from service.keys.keyring import Entry, Owner, new_keyring
from service.keys.sealing import Found
from tests.support.escrow import IDENTITY, OTHER_RECIPIENT, RECIPIENT

NOW = datetime(2030, 1, 1, tzinfo=UTC)
A, B = (Key("secretbox", name, name.encode() * 32) for name in "ab")
VAULT = Key("kms", "vault", kms=Kms("unix:///vault.sock"))
ON, OFF = EscrowSpec((RECIPIENT,)), EscrowSpec((RECIPIENT,), "Disabled")


def ring(write, *retired, target=None, guest="one"):
    keys = [write, *retired, *filter(None, [target])]
    held = new_keyring(Owner("EncryptionPolicy", "p"), "", NOW).with_keys(keys, NOW)
    entry = Entry(write.id, target and target.id, earlier=tuple(key.id for key in retired))
    return replace(held, resources={"secrets": entry}, active=write.id, guest=guest)


def sealed(keyring, found=None, spec=ON, *, prunes=False):
    return sealing.wanted(keyring, spec, found or Copy(), prunes=prunes)


BOTH = sealed(ring(A, target=B))


def test_the_copy_opens_to_the_configs_keys_and_tells_which_is_about_to_write():
    opened = escrow.open_keys(BOTH, [IDENTITY])
    assert {id_: key.secret for id_, key in opened.keys.items()} == {A.id: A.secret, B.id: B.secret}
    assert (BOTH.resources, BOTH.targets) == ({"secrets": (A.id, B.id)}, {"secrets": B.id})


def test_of_a_kms_key_there_is_only_the_name():
    copy = sealed(ring(VAULT))
    assert (copy.keys[VAULT.id].name, "sock" in repr(copy)) == ("vault", False)


def test_a_keyring_that_cannot_tell_its_guest_leaves_an_earlier_keyrings_keys_usable():
    rebuilt = ring(B, guest="")
    copy = sealed(rebuilt, sealed(ring(A)))
    assert escrow.open_keys(copy, [IDENTITY]).keys.keys() == {A.id, B.id}
    assert sealing.verdict(rebuilt, ON, Found(copy)).status == "True"


def test_a_copy_that_is_right_is_not_written_again_whatever_the_recipients_order():
    copy = sealed(ring(A), spec=EscrowSpec((RECIPIENT, OTHER_RECIPIENT)))
    assert sealed(ring(A), copy, EscrowSpec((OTHER_RECIPIENT, RECIPIENT))) is copy


@pytest.mark.parametrize(
    "record",
    [
        replace(BOTH.keys[B.id], sealed=BOTH.keys[A.id].sealed),
        replace(BOTH.keys[B.id], name="other"),
        BOTH.keys[A.id],
        sealed(ring(B, guest="two")).keys[B.id],
        sealed(ring(B), spec=EscrowSpec((OTHER_RECIPIENT,))).keys[B.id],
    ],
    ids=["swapped", "renamed", "another key's", "another guest's", "another recipient's"],
)
def test_a_record_that_is_not_ours_holds_up_the_promotion_until_it_is_replaced(record):
    keyring, forged = ring(A, target=B), replace(BOTH, keys=BOTH.keys | {B.id: record})
    assert "secretbox key b" in sealing.before_promotion(keyring, ON, Found(forged)).message
    mended = sealed(keyring, forged)
    assert sealing.before_promotion(keyring, ON, Found(mended)) is None
    assert mended.keys[A.id] == BOTH.keys[A.id]


@pytest.mark.parametrize(
    ("spec", "found", "waits"),
    [
        (ON, None, True),
        (ON, Found(failure="no answer"), True),
        (ON, Found(forbidden=True), False),
        (EscrowSpec((RECIPIENT,), "Required"), Found(forbidden=True), True),
        (OFF, None, False),
        (EscrowSpec(), None, False),
    ],
)
def test_only_a_want_of_rights_lets_auto_promote_with_no_copy(spec, found, waits):
    assert bool(sealing.before_promotion(ring(A, target=B), spec, found)) == waits


@pytest.mark.parametrize(
    ("keyring", "spec", "prunes", "stays"),
    [
        (ring(B, A), ON, False, True),
        (ring(B, A), ON, True, False),
        (ring(B), ON, True, True),
        (ring(B, A), OFF, True, True),
        (revocation.noted(ring(B, A), ["a"], NOW), OFF, False, True),
        (revocation.noted(ring(B, A), ["a"], NOW), OFF, True, False),
    ],
    ids=["unchecked", "checked", "never the keyring's", "off", "revoked and unchecked", "revoked"],
)
def test_which_key_outside_the_config_stays(keyring, spec, prunes, stays):
    assert (A.id in sealed(keyring, BOTH, spec, prunes=prunes).keys) == stays


def test_a_verdict_stands_only_for_the_keys_and_the_recipients_that_it_was_about():
    last = sealing.verdict(ring(A), ON, Found(BOTH))
    assert (last.status, sealing.condition(ring(A), ON, last)) == ("True", last)
    assert sealing.condition(ring(A, target=B), ON, last) == sealing.NOT_CHECKED
    assert sealing.condition(ring(A), EscrowSpec((OTHER_RECIPIENT,)), last) == sealing.NOT_CHECKED
