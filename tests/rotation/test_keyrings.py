"""What is done with a keyring and no cluster, and what no single EncryptionPolicy can show."""

from datetime import UTC, datetime

import pytest

from service.api.blockers import Blocked
from service.keys import canary, keyring_format, plugins, targets
from service.keys.key import Key, Kms
from service.keys.keyring import Entry, Owner, new_keyring
from service.keys.recovery import rescue_config, restore
from tests.walks.scenario import by_hand, keys_in, kms, own


def test_importing_another_guests_backup_only_adds_keys(start):
    here, elsewhere = (
        keyring_format.decode(start(own(name), config=by_hand(name, "plaintext")).keyring)
        for name in ("ours", "theirs")
    )
    now = here.phase_since
    merged = restore(here, elsewhere, now, foreign=True)
    assert merged.keys.items() >= here.keys.items()
    assert [key.name for key in merged.providers()["secrets"]] == ["ours", "theirs", ""]
    assert restore(merged, elsewhere, now, foreign=True) == merged


def test_a_rendered_export_reads_all_that_it_holds_but_a_retired_kms_key(start):
    export = start(kms("c"), own("a"), own("b"), previousKeysLimit=0).keyring
    assert keys_in(rescue_config(keyring_format.decode(export))) == ["b", "a", "plaintext"]


def test_a_new_key_with_the_name_of_another_is_refused(start):
    """Only a HostedControlPlane chooses the name of a local key."""
    ring = keyring_format.decode(start(own("a"), config=by_hand("a")).keyring)
    with pytest.raises(Blocked, match="use a different key"):
        targets.refuse_namesake(ring, Key("aescbc", "a", b"x" * 32))


@pytest.mark.parametrize(("name", "stays_apart"), [("a", True), ("a~2", False)])
def test_a_new_resource_joins_its_wildcard_only_if_they_share_a_kms_name(name, stays_apart):
    now, settings = datetime(2026, 1, 1, tzinfo=UTC), Kms("unix:///a.sock")
    wide, own = Key("kms", "a~2", kms=settings), Key("kms", name, kms=settings)
    ring = new_keyring(Owner("EncryptionPolicy", "main"), "", now).with_keys([wide, own], now)
    ring = ring.with_resources({"*.*": Entry().reading(wide.id)})
    joined = ring.with_resources(ring.resources | {"configmaps": Entry().reading(own.id)})
    assert ("configmaps" in joined.resources) is stays_apart
    assert own.id in joined.entry("configmaps").read


def test_new_settings_can_be_tried_for_a_key_of_which_the_keyring_has_only_an_alias():
    now, alias = datetime(2026, 1, 1, tzinfo=UTC), Key("kms", "a", kms=Kms("unix:///a.sock")).alias(2)
    ring = new_keyring(Owner("EncryptionPolicy", "main"), "", now).with_keys([alias], now)
    ring = ring.with_resources({"*.*": Entry().reading(alias.id)})
    ring = canary.with_another_trial(ring, alias.base.id, Kms("unix:///b.sock"))
    assert keyring_format.decode(keyring_format.encode(ring)) == ring
    assert plugins.trial_has_the_key_id(ring, {"a~2": "1", "a~canary": "1"})
    assert not plugins.trial_has_the_key_id(ring, {"a~2": "1", "a~canary": "2"})
