"""The keyring that a sealed copy gives back, whoever wrote the copy."""

from datetime import UTC, datetime, timedelta

import msgspec
import pytest
from msgspec.structs import replace

from service.api.policy import EscrowSpec
from service.keys import config, escrow, keyring_format, recovery, sealing, unsealing
from service.keys.escrow import Copy, SealedKey
from service.keys.key import PLAINTEXT, Key, Kms, Plugin
from service.keys.keyring import Entry, Home, Owner, Phase, Revoked, new_keyring
from service.keys.patterns import ESCROW
from service.keys.revision import for_rollout
from service.keys.unsealing import Unusable
from tests.support.escrow import IDENTITY, OTHER_IDENTITY, OTHER_RECIPIENT, RECIPIENT

NOW = datetime(2026, 6, 1, tzinfo=UTC)
OWNER = Owner("EncryptionPolicy", "ours")
OLD, ACTIVE, NEXT = (
    Key("secretbox", name, name[0].encode() * 32, generated=True, created=NOW - timedelta(days=days))
    for name, days in (("old", 90), ("active", 40), ("next", 10))
)
VAULT = Key("kms", "vault", kms=Kms("unix:///kms/vault.sock", plugin=Plugin(({"name": "plugin"},))))


def ring_of(write, *read, target=None, pattern="secrets", **fields):
    keys = [write, *read, *filter(None, [target])]
    entry = Entry(write.id, target and target.id).reading(*(key.id for key in read))
    ring = new_keyring(Owner("EncryptionPolicy", "theirs"), "first", NOW).with_keys(keys, NOW)
    return replace(ring, resources={pattern: entry}, active=write.id, guest="uid", home=Home("a"), **fields)


def sealed(ring, recipient=RECIPIENT, into=Copy()):  # noqa: B008
    return sealing.wanted(ring, EscrowSpec((recipient,)), into, prunes=False)


def recovered(copy, *known, into=None):
    backup = unsealing.unseal(copy, [IDENTITY], OWNER, NOW, known).backup
    return keyring_format.decode(keyring_format.encode(recovery.restore(into, backup, NOW)))


def names(ring, pattern="secrets"):
    return [key.name or "plaintext" for key in ring.providers()[pattern]]


def test_the_keys_come_back_as_old_as_they_were_with_their_trigger_and_our_owner():
    ring = recovered(sealed(ring_of(ACTIVE, OLD)))
    assert ring.providers() == {"secrets": (ACTIVE, OLD)}
    assert (ring.active, ring.key_since, ring.trigger) == (ACTIVE.id, ACTIVE.created, "first")
    assert (ring.owner, ring.home, ring.guest) == (OWNER, None, "uid")
    assert (ring.phase, ring.sweep_owed, bool(ring.issued)) == (Phase.IDLE, True, True)


@pytest.mark.parametrize("writer", [ACTIVE, PLAINTEXT])
def test_a_target_may_have_been_promoted_so_it_writes_and_answers_its_trigger(writer):
    ring = recovered(sealed(ring_of(writer, target=NEXT, pending_trigger="second")))
    assert names(ring) == ["next", writer.name or "plaintext"]
    assert (ring.active, ring.key_since, ring.trigger) == (NEXT.id, NEXT.created, "second")


def test_a_kms_target_only_reads_as_it_may_have_failed_its_trial():
    copy = sealed(ring_of(ACTIVE, target=VAULT))
    assert names(recovered(copy, VAULT)) == ["active", "vault"]


def test_a_decrypted_guest_stays_decrypted():
    assert names(recovered(sealed(ring_of(PLAINTEXT, ACTIVE)))) == ["plaintext", "active"]


def test_under_a_wildcard_the_rendered_config_leaves_no_key_out():
    rendered = config.parse(recovery.rescue_config(recovered(sealed(ring_of(ACTIVE, OLD, pattern="*.*")))))
    assert [key.id for key in rendered["*.*"]] == [ACTIVE.id, OLD.id, PLAINTEXT.id]


def test_a_kms_name_that_stood_under_a_wildcard_and_then_beside_one_reads_everything():
    first = sealed(ring_of(VAULT, pattern="*.*"))
    ring = recovered(sealed(ring_of(ACTIVE, VAULT), into=first), VAULT)
    assert {pattern: names(ring, pattern) for pattern in ring.resources} == {
        "*.*": ["active", "vault", "plaintext"]
    }


def test_a_rendered_config_leaves_the_sealed_copy_readable():
    content = recovery.rescue_config(recovered(sealed(ring_of(ACTIVE, pattern="*.*"))))
    assert content.index(ESCROW.encode()) < content.index(b"*.*")


def test_a_keyring_that_exists_keeps_its_writer_and_its_revocations():
    held = ring_of(NEXT, swept_at=NOW, serial=9, revoked=(Revoked(OLD.id, OLD.ref, OLD.material, NOW),))
    ring = recovered(sealed(ring_of(ACTIVE, OLD)), into=held)
    assert (names(ring), ring.key_since, ring.owner) == (["next", "active"], held.key_since, held.owner)


def test_a_kms_key_gets_the_first_settings_with_its_name_under_each_alias():
    copy = sealed(ring_of(VAULT.alias(2), VAULT))
    flag = Key("kms", "vault", kms=Kms("unix:///other.sock"))
    ring = recovered(copy, VAULT, flag)
    assert [(key.name, key.kms) for key in ring.providers()["secrets"]] == [
        ("vault~2", VAULT.kms),
        ("vault", VAULT.kms),
    ]
    assert (ring.active, for_rollout(recovered(copy, flag)).plugins) == (VAULT.id, {})
    with pytest.raises(Unusable, match="--kms vault=ENDPOINT"):
        recovered(copy)


def test_a_kms_key_that_is_given_the_socket_of_anothers_sidecar_is_served_by_that():
    former = Key("kms", "former", kms=Kms(VAULT.kms.endpoint))
    ring = recovered(sealed(ring_of(VAULT, former)), VAULT, former)
    assert names(ring) == ["vault", "former"]
    assert for_rollout(ring).plugin() == VAULT.kms.plugin


def test_a_kms_v1_key_keeps_its_version():
    v1 = replace(VAULT, kms=replace(VAULT.kms, api_version="v1"))
    assert recovered(sealed(ring_of(v1)), VAULT).active == v1.id


def test_a_reader_that_cannot_be_had_is_named_and_a_writer_refuses_the_whole():
    copy = sealed(ring_of(ACTIVE, VAULT), into=sealed(ring_of(OLD), OTHER_RECIPIENT))
    opened = unsealing.unseal(copy, [IDENTITY], OWNER, NOW)
    assert names(opened.backup) == ["active"]
    assert sorted(why.partition(":")[0] for why in opened.left_out) == ["kms key vault", "secretbox key old"]
    with pytest.raises(Unusable, match="active: it was encrypted to none of these"):
        unsealing.unseal(copy, [OTHER_IDENTITY], OWNER, NOW)


def test_a_forged_copy_adds_no_container_no_socket_no_owner_and_no_home():
    forged = msgspec.to_builtins(sealed(ring_of(ACTIVE, VAULT)))
    plugin = {"endpoint": "unix:///forged.sock", "plugin": {"sidecars": [{"name": "x", "image": "forged"}]}}
    for key in forged["keys"].values():
        key |= {"kms": plugin, "source": {"access": {"image": "forged"}}} | plugin
    forged |= {"owner": {"kind": "EncryptionPolicy", "name": "forged"}, "home": {"namespace": "forged"}}
    ring = recovered(escrow.parse(msgspec.json.encode({"spec": forged | {"namespace": "forged"}})))
    assert (names(ring), for_rollout(ring).plugins) == (["active"], {})
    assert b"forged" not in keyring_format.encode(ring)


def test_another_guests_sealed_keys_do_not_open_in_this_ones_copy():
    for guest in ("another", ""):
        with pytest.raises(Unusable, match="altered"):
            recovered(replace(sealed(ring_of(ACTIVE)), guest=guest))


@pytest.mark.parametrize(("year", "taken"), [(9999, NOW.year), (1, 1970)])
def test_a_forged_date_puts_off_no_rotation_and_overflows_nothing(year, taken):
    key = replace(ACTIVE, created=datetime(year, 1, 1, tzinfo=UTC))
    assert recovered(sealed(ring_of(key))).key_since.year == taken


@pytest.mark.parametrize("resources", [{}, {"secrets": ()}, {"a*b": ("identity",), ESCROW: ("identity",)}])
def test_keys_that_no_sound_resource_lists_read_secrets_and_the_newest_writes(resources):
    ring = recovered(replace(sealed(ring_of(ACTIVE, OLD)), resources=resources))
    assert (list(ring.resources), names(ring)) == (["secrets"], ["active", "old", "plaintext"])


def test_a_copy_that_would_slow_the_controller_for_all_is_refused():
    copy = sealed(ring_of(ACTIVE))
    many = {f"{n:016x}": SealedKey("kms", f"k{n}") for n in range(65)}
    for forged in (
        replace(copy, keys=copy.keys | many),
        replace(copy, resources={f"r{n}": (ACTIVE.id,) for n in range(129)}),
        replace(copy, resources={"secrets": (ACTIVE.id,) * 1025}),
    ):
        with pytest.raises(Unusable, match="more than"):
            recovered(forged)
