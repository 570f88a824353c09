"""Which copies of a revoked key are cleared, which are left, and which hold up forgetting it."""

from datetime import UTC, datetime

import msgspec
import pytest
from msgspec.structs import replace

from service.api.blockers import Blocked
from service.api.meta import Secret
from service.api.workloads import Pod, Workload
from service.keys import revocation
from service.keys.key import Key
from service.keys.keyring import Entry, Owner, Phase, new_keyring
from service.keys.keyring_format import encode
from service.keys.revision import for_reload, for_rollout
from service.workloads.copies import LAST_APPLIED, NOTHING, Clearing, config_prefix
from service.workloads.reload import Leftovers
from service.workloads.replicas import Replicas

NOW = datetime(2026, 1, 1, tzinfo=UTC)
LEAKED, NEW = Key("aescbc", "leaked", b"1" * 32), Key("aescbc", "new", b"2" * 32)
ROLLED_OUT = config_prefix("Deployment", "kas") + "1"


def ring_of(key, serial):
    ring = new_keyring(Owner("EncryptionPolicy", "main"), "", NOW).with_keys([LEAKED, NEW], NOW)
    return replace(ring, resources={"secrets": Entry(key.id)}, active=key.id, serial=serial)


RING = revocation.noted(ring_of(NEW, 5), ["leaked"], NOW)
EDITED, PLAIN = for_reload(ring_of(LEAKED, 2)).config, for_rollout(ring_of(LEAKED, 2)).config


def secret(name, data, manager="planekeeper", annotations=None, **more):
    metadata = {"name": name, "managedFields": [{"manager": manager}], "annotations": annotations or {}}
    return msgspec.convert({"metadata": metadata, "data": data} | more, Secret)


def mounting(*names):
    return {"volumes": [{"name": "v", "projected": {"sources": [{"secret": {"name": n}} for n in names]}}]}


def replicas(*mounts):
    spec = {"selector": {"matchLabels": {"app": "kas"}}, "template": {"spec": mounting(*mounts)}}
    body = {"kind": "Deployment", "metadata": {"name": "kas"}, "spec": spec}
    return Replicas(msgspec.convert(body, Workload), {}, [])


def cleared(found, ours=(), theirs=(), ring=RING):
    other = msgspec.convert({"metadata": {"name": "other"}, "spec": mounting(*theirs)}, Pod)
    return [each.data for each in Clearing.of(ring, replicas(*ours), [found], [other], "mirror").actions()]


def test_only_the_file_that_we_wrote_is_emptied_and_one_that_is_mounted_stays_a_config():
    old = secret("old", {"a.yaml": EDITED, "theirs.yaml": PLAIN})
    assert cleared(old) == [{"a.yaml": b""}]
    assert cleared(old, ours=["old"]) == [{"a.yaml": for_reload(RING).config}]
    assert cleared(secret("mirror", {"config.yaml": PLAIN})) == [{"config.yaml": for_reload(RING).config}]


@pytest.mark.parametrize(
    ("data", "applied"),
    [({"a": EDITED}, {}), ({}, {"data": {"a": EDITED}}), ({}, {"stringData": {"a": EDITED.decode()}})],
)
def test_a_forgotten_key_that_a_restore_has_brought_back_is_found_unless_the_copy_is_anothers(data, applied):
    def returned(manager="planekeeper", theirs=()):
        found = secret("old", data, manager, {LAST_APPLIED: msgspec.json.encode(applied).decode()})
        other = msgspec.convert({"metadata": {"name": "other"}, "spec": mounting(*theirs)}, Pod)
        clearing = Clearing.of(revocation.forgotten(RING), replicas(), [found], [other], "mirror")
        return [each.keys_of("secrets") for each in clearing.returned]

    assert returned() == [[LEAKED.id]]
    assert returned(manager="kubectl") == returned(theirs=["old"]) == []


def test_two_keyrings_that_have_revoked_one_key_do_not_wait_for_each_other():
    assert cleared(secret("planekeeper-keyring-deployment-other", {"keyring.json": encode(RING)})) == []


def test_an_annotation_goes_from_what_we_wrote_to_and_a_users_copy_is_left_whole():
    assert cleared(secret("order", {}, annotations={LAST_APPLIED: "{}"})) == [{}]
    assert cleared(secret("backup", {"a.yaml": EDITED}, "kubectl", {LAST_APPLIED: "{}"})) == []


@pytest.mark.parametrize(
    ("found", "mounts"),
    [
        (secret("old", {"a": EDITED}), {"theirs": ["old"]}),
        (secret("old", {"a": EDITED}, immutable=True), {}),
        (secret(config_prefix("Deployment", "renamed") + "1", {"config.yaml": PLAIN}), {}),
        (secret("planekeeper-keyring-deployment-renamed", {"keyring.json": encode(ring_of(LEAKED, 2))}), {}),
        (secret("old", {"a": for_reload(ring_of(LEAKED, 6)).config}), {}),
        (secret(ROLLED_OUT, {"config.yaml": PLAIN}, immutable=True), {"ours": [ROLLED_OUT]}),
    ],
)
def test_a_copy_that_has_to_stay_holds_up_forgetting_but_no_rotation(found, mounts):
    with pytest.raises(Blocked, match=found.name):
        cleared(found, **mounts)
    assert cleared(found, ring=replace(RING, phase=Phase.READ_ONLY_DEPLOY), **mounts) == []


@pytest.mark.parametrize(
    ("name", "serial", "mounts", "adopted_and_deleted"),
    [
        (ROLLED_OUT, "5", [], (0, 1)),
        (ROLLED_OUT, "6", [], (1, 0)),
        (ROLLED_OUT, "5", [ROLLED_OUT], (0, 0)),
        ("their-copy", "5", [], (0, 0)),
    ],
)
def test_reload_deletes_a_rollouts_secret_once_it_is_adopted_and_unmounted(
    name, serial, mounts, adopted_and_deleted
):
    found = secret(name, {"config.yaml": PLAIN}, annotations={"planekeeper.io/serial": serial})
    left = Leftovers.of(replicas(*mounts), RING, [found], NOTHING)
    assert (len(left.ahead), len(left.unused)) == adopted_and_deleted
