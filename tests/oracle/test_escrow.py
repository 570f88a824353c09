import base64
import json

import pyrage
import pytest

from tests.oracle import sealed
from tests.oracle.configs import Provider
from tests.oracle.observation import Escrow, Server
from tests.oracle.oracle import Oracle
from tests.oracle.test_oracle import document, on, saying, secret, under, under_kms, verdict
from tests.oracle.values import Value

IDENTITIES = OURS, THEIRS = tuple(pyrage.x25519.Identity.generate() for _ in range(2))
ESCROWED = saying("Escrowed", resources=[])
REVOKED = saying(revokedKeys=[{"provider": "aescbc", "name": "old"}])


def record(name, to=(OURS,), bytes_of=None):
    if name.startswith("kms"):
        return {"provider": "kms", "name": name}
    content = json.dumps({"secret": secret(bytes_of or name)}).encode()
    box = pyrage.encrypt(content, [each.to_public() for each in to])
    return {"provider": "aescbc", "name": name, "sealed": base64.b64encode(box).decode()}


def copy(*keys, prefix=b""):
    records = {str(number): record(key) if isinstance(key, str) else key for number, key in enumerate(keys)}
    return Value(sealed.RESOURCE, sealed.NAME, prefix + json.dumps({"spec": {"keys": records}}).encode(), 1)


@pytest.fixture
def oracle():
    return Oracle(claim_seconds=100, repair_seconds=500, reconcile_seconds=10)


@pytest.fixture
def look(oracle):
    """At a guest that has had escrow, and no key, for long."""

    def judge(time, etcd, server, *, to=(OURS,), policy=None, **more):
        def opens(key, _):
            return base64.b64encode(key.secret).decode() == secret(key.name)

        escrow = Escrow(frozenset(str(each.to_public()) for each in to), IDENTITIES, opens, **more)
        return verdict(oracle, time, etcd, [server], [server], policy=policy, escrow=escrow)

    assert judge(-1000, [], on("")) is None
    return judge


@pytest.mark.parametrize(
    ("stored", "holds"),
    [
        (copy("a"), True),
        (copy({"provider": "aescbc"}, [], record("a", to=IDENTITIES)), True),
        (copy("b"), False),
        (copy(record("a", to=[THEIRS])), False),
        (copy(record("a", bytes_of="b")), False),
        (copy(record("a") | {"sealed": "AAAA"}), False),
        (copy(record("a") | {"provider": "aesgcm"}), False),
        (copy("a", prefix=b"k8s:enc:aescbc:v1:a:"), False),
    ],
)
def test_the_copy_alone_has_to_open_what_is_stored(look, stored, holds):
    assert look(0, [under("a"), stored], on("", "a")) == (None if holds else "escrowed")


def test_the_copy_has_to_name_a_kms_key(look):
    assert look(0, [under_kms("kms", "1"), copy("kms")], on("kms", "kms~2")) is None
    assert look(1, [under_kms("kms~2", "1"), copy("kms")], on("kms", "kms~2")) == "escrowed"


def test_a_key_is_owed_once_it_may_write_and_not_while_it_only_reads(look):
    assert look(0, [], on("", "a")) is None
    assert look(1, [], Server("pod", document((["secrets"], [""]), (["secrets"], ["a"])))) is None
    assert look(2, [], on("a", "")) == "escrowed"
    assert look(3, [], on("", "kms"), promoted=[Provider("kms", "kms")]) == "escrowed"


def test_nothing_is_owed_without_a_recipient_and_a_new_one_gets_time(look):
    assert look(0, [under("a")], on("a"), to=[]) is None
    assert look(1, [under("a")], on("a")) is None
    assert look(2, [under("a"), copy("a")], on("a")) is None
    assert look(3, [under("a"), copy("a")], on("a"), to=IDENTITIES) is None
    assert look(503, [under("a"), copy("a")], on("a"), to=IDENTITIES) == "sealed again"


def test_tampering_is_excused_until_there_has_been_time_for_a_repair(oracle, look):
    assert look(0, [under("a"), copy("a")], on("a")) is None
    oracle.escrow.tampered(0)
    assert look(1, [under("a")], on("a")) is None
    assert look(900, [under("a")], on("a"), hindered=True) is None
    assert look(1400, [under("a")], on("a")) is None
    assert look(1401, [under("a")], on("a")) == "sealed again"


def test_a_config_that_would_encrypt_the_copy_puts_its_repair_off(oracle, look):
    everything = Server("pod", document((["*.*"], "a")))
    oracle.escrow.disturbed(0)
    assert [look(time, [under("a")], everything) for time in (0, 9999)] == [None] * 2
    oracle.excuse_nothing()
    assert look(9999, [under("a")], everything) == "escrowed"


@pytest.mark.parametrize(("time", "expected"), [(10, None), (11, "escrowed")])
def test_tampering_excuses_a_promotion_only_if_that_was_under_way(oracle, look, time, expected):
    assert look(0, [under("a"), copy("a", "b")], on("a", "b")) is None
    oracle.escrow.tampered(0)
    assert look(0, [under("a")], on("a", "b")) is None
    assert look(time, [under("a")], on("b", "a"), hindered=True) == expected


def test_a_foreign_config_excuses_its_key(oracle, look):
    oracle.excuse(0, configs=[on("a").config])
    assert look(0, [under("a")], on("a")) is None


@pytest.mark.parametrize(("server", "expected"), [(on("a", "b"), None), (on("b", "a"), "escrowed")])
def test_a_rebuilt_keyring_may_go_on_only_with_the_key_that_its_source_wrote_with(look, server, expected):
    assert look(0, [], on(""), adoptable=[on("a", "b").config]) is None
    assert look(20, [], server) == expected


def test_a_key_in_use_stays_in_the_copy_whatever_is_excused(oracle, look):
    oracle.excuse(0, values=[under("lost").data])
    assert look(0, [under("lost"), copy("lost", "unused", "a")], on("a")) is None
    assert look(1, [under("lost"), copy("lost", "a")], on("a")) is None
    oracle.escrow.disturbed(1)
    assert look(2, [under("lost"), copy("a")], on("a")) == "stays sealed"


@pytest.mark.parametrize(
    "text",
    [
        secret("a"),
        base64.b64decode(secret("a")).hex(),
        base64.b64encode(json.dumps({"secret": secret("a")}).encode()).decode(),
    ],
)
def test_no_key_is_in_the_clear(look, text):
    assert look(0, [copy(record("a"), {"sealed": text})], on("a")) == "sealed"


@pytest.mark.parametrize(
    ("claim", "stored", "server", "more"),
    [
        (None, copy("new", "kms", "old"), on("new", "kms"), {"policy": ESCROWED}),
        ("Escrowed", copy("new"), on("new", "next"), {"policy": ESCROWED}),
        ("Escrowed", copy("new"), on("new", "kms"), {"policy": ESCROWED}),
        ("Escrowed", copy("new"), on("new"), {"policy": ESCROWED, "to": [THEIRS]}),
        ("Escrowed", copy(record("new", to=IDENTITIES)), on("new"), {"policy": ESCROWED}),
        ("Escrowed", copy(), on(""), {"policy": ESCROWED, "to": []}),
        (None, copy("new"), on("new"), {"policy": REVOKED}),
        ("revokedKeys", copy("new", "old"), on("new"), {"policy": REVOKED}),
        ("revokedKeys", copy(record("old", to=[THEIRS])), on("new"), {"policy": REVOKED, "to": []}),
    ],
)
def test_a_claim_about_the_copy_has_one_interval_to_be_withdrawn(look, claim, stored, server, more):
    assert look(0, [], on("", "old")) is None
    verdicts = [look(time, [stored], server, **more) for time in (10, 110, 111)]
    assert verdicts == [None, None, claim and f"true {claim}"]


def test_a_revoked_key_that_a_restore_brings_back_has_the_time_of_a_repair(oracle, look):
    assert look(0, [copy("new")], on("new", "old")) is None
    oracle.escrow.tampered(0)
    verdicts = [look(time, [copy("new", "old")], on("new"), policy=REVOKED) for time in (1, 500, 501)]
    assert verdicts == [None, None, "sealed again"]


def test_a_revoked_key_may_stay_in_a_copy_that_the_controller_has_no_right_to(look):
    assert look(0, [copy("new", "old")], on("new", "old"), to=[], forbidden=True) is None
    verdicts = [look(time, [copy("new", "old")], on("new"), to=[], policy=REVOKED) for time in (1, 9999)]
    assert verdicts == [None, None]
