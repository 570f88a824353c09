import base64
import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.oracle import configs, values
from tests.oracle.observation import Observation, Server
from tests.oracle.oracle import Oracle
from tests.oracle.values import Value
from tests.oracle.violation import Violation


def secret(name):
    return base64.b64encode(name.encode().ljust(32, b".")).decode()


def provider(name):
    if name.startswith("kms"):
        return {"kms": {"apiVersion": "v2", "name": name, "endpoint": "unix:///kms.sock"}}
    return {"aescbc": {"keys": [{"name": name, "secret": secret(name)}]}} if name else {"identity": {}}


def document(*sections):
    listed = [{"resources": names, "providers": list(map(provider, keys))} for names, keys in sections]
    return json.dumps({"resources": listed}).encode()


def on(*keys, **more):
    return Server("pod", document((["secrets"], keys)), **more)


def under(name, revision=1):
    return Value("secrets", "default/one", f"k8s:enc:aescbc:v1:{name}:...".encode(), revision)


def under_kms(name, key_id):
    message = b"\x0a\x81\x01" + b"\x12" * 129 + b"\x12" + bytes([len(key_id)]) + key_id.encode() + b"\x28\x01"
    return Value("secrets", "default/one", f"k8s:enc:kms:v2:{name}:".encode() + message, 1)


def saying(*conditions, swept=False, key=("aescbc", "new"), **status):
    entry = {"resource": "secrets", "key": {"provider": key[0], "name": key[1]}, "swept": swept}
    true = [{"type": each, "status": "True"} for each in conditions]
    return {"status": {"conditions": true, "resources": [entry], **status}}


@pytest.fixture
def oracle():
    return Oracle(claim_seconds=100, repair_seconds=500)


def verdict(oracle, *observation, **more):
    try:
        oracle.judge(Observation(*observation, **more))
    except Violation as violation:
        return violation.rule
    return None


def test_it_imports_nothing_from_the_service():
    folder = Path(__file__).parent
    modules = [f"tests.oracle.{file.stem}" for file in folder.glob("*.py")]
    code = f"import sys, {', '.join(modules)}; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], cwd=folder.parents[1], text=True).split()
    assert "tests.oracle.oracle" in loaded
    assert [name for name in loaded if name.partition(".")[0] == "service"] == []


@pytest.mark.parametrize(
    ("resource", "key"), [("secrets", "a"), ("configmaps", "b"), ("jobs.batch", "c"), ("widgets.x.io", "d")]
)
def test_the_first_section_that_covers_a_resource_is_its_own(resource, key):
    config = document((["secrets"], "a"), (["*."], "b"), (["*.batch"], "c"), (["*.*"], "d"))
    assert [each.name for each in configs.providers(config, resource)] == [key]


def test_the_sections_that_name_a_resource_are_joined():
    config = document((["secrets"], "a"), (["configmaps", "secrets"], "b"), (["*."], "c"))
    assert [each.name for each in configs.providers(config, "secrets")] == ["a", "b"]


@pytest.mark.parametrize(
    "sections",
    [
        [(["*."], "a"), (["secrets"], "b")],
        [(["secrets", "*.*"], "a")],
        [(["secrets"], ["kms"]), (["configmaps"], ["kms"])],
    ],
)
def test_a_config_that_no_apiserver_accepts_is_a_violation(oracle, sections):
    assert verdict(oracle, 0, [], [], [Server("next", document(*sections))]) == "valid config"


def test_a_key_id_is_read_from_behind_the_ciphertext():
    assert values.key_id(under_kms("kms", "version-7").data) == "version-7"
    assert values.key_id(under("a").data) is None


@pytest.mark.parametrize(
    ("server", "value", "reads"),
    [
        (on("a", "b"), under("b"), True),
        (on("a:b"), under("a:b"), True),
        (on("a"), under("ab"), False),
        (on("a", ""), under("b"), False),
        (on("a", ""), Value("secrets", "one", b"k8s\0plain", 1), True),
        (on("a"), Value("secrets", "one", b"k8s\0plain", 1), False),
        (on("a"), Value("configmaps", "one", b"k8s\0plain", 1), True),
        (Server("pod", None), under("a"), False),
        (on("kms"), under_kms("kms", "1"), True),
        (on("kms", opens=lambda provider, data: False), under_kms("kms", "1"), False),
    ],
)
def test_every_server_has_to_read_every_value(oracle, server, value, reads):
    expected = None if reads else "readable"
    assert verdict(oracle, 0, [value], [server]) == expected
    assert verdict(oracle, 0, [value], [], [server]) == expected


def test_a_write_is_owed_until_the_test_rolls_it_back(oracle):
    oracle.acknowledged("secrets", "default/one", 5)
    assert verdict(oracle, 0, [under("a", 6)], []) is None
    assert verdict(oracle, 0, [under("a", 4)], []) == "durable"
    oracle.rolled_back([under("a", 4)])
    assert verdict(oracle, 0, [under("a", 4)], []) is None
    assert verdict(oracle, 0, [], []) == "durable"


def test_an_excuse_covers_only_what_it_names(oracle):
    oracle.excuse(0, values=[under("lost").data], configs=[on("old").config])
    assert verdict(oracle, 1, [under("lost"), under("a")], [on("a"), on("old")]) is None
    assert verdict(oracle, 2, [under("b")], [on("a")]) == "readable"


def test_an_excuse_ends_when_there_has_been_time_for_a_repair(oracle):
    oracle.excuse(0, values=[under("lost").data])
    assert verdict(oracle, 400, [under("lost")], [on("a")], hindered=True) is None
    assert verdict(oracle, 900, [under("lost")], [on("a")]) is None
    assert verdict(oracle, 901, [under("lost")], [on("a")]) == "repaired"


def test_an_excuse_ends_with_the_repair(oracle):
    oracle.excuse(0, values=[under("old").data])
    assert verdict(oracle, 60, [under("old")], [on("a", "old")]) is None
    assert verdict(oracle, 61, [under("old")], [on("a")]) == "readable"


REVOKED = saying(revokedKeys=[{"provider": "aescbc", "name": "old"}])
LIES = [
    ("Ready", [under("old")], [on("new", "old")], {"policy": saying("Ready")}),
    ("Verified", [under("new")], [on("old")], {"policy": saying("Verified")}),
    ("swept", [under("old")], [on("new", "old")], {"policy": saying(swept=True)}),
    (
        "swept",
        [under_kms("kms~2", "1")],
        [on("kms~2", key_ids={"kms~2": "2"})],
        {"policy": saying(swept=True, key=("kms", "kms"))},
    ),
    ("revokedKeys", [], [on("new", "old")], {"policy": REVOKED}),
    ("revokedKeys", [], [on("new")], {"policy": REVOKED, "copies": {"left": secret("old").encode()}}),
]


@pytest.mark.parametrize(("claim", "etcd", "servers", "more"), LIES)
def test_a_claim_that_is_untrue_has_one_interval_to_be_withdrawn(oracle, claim, etcd, servers, more):
    oracle.excuse(0, configs=[on("old").config])
    assert verdict(oracle, 0, [], [on("old")]) is None
    assert verdict(oracle, 10, etcd, servers, **more) is None
    assert verdict(oracle, 110, etcd, servers, **more) is None
    assert verdict(oracle, 111, etcd, servers, **more) == f"true {claim}"
    assert verdict(oracle, 112, etcd, servers, attended=False, **more) is None


def test_true_claims_stand(oracle):
    policy = saying("Ready", "Verified", swept=True)
    assert [verdict(oracle, time, [under("new")], [on("new")], policy=policy) for time in (0, 999)] == [
        None
    ] * 2
