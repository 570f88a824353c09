"""What etcd's own bytes are held against."""

import hashlib

import pytest

from service.api.blockers import Blocker, Reason
from service.census.datastore import Census, Datastore
from service.etcd.messages import TYPES
from service.etcd.values import Access
from service.keys.keyring import Phase
from tests.rotation.simulation import START, Simulation, kms, local

STORE = Datastore(Access(("http://etcd:2379",)), "/registry/", "source")
ERASING = Datastore(STORE.access, STORE.prefix, STORE.source, erase=True)
WIDGET, SECRET, ROUTE = (
    b"/registry/" + path for path in (b"example.com/widgets/a", b"secrets/a/b", b"x.io/routes/a")
)


def under(name):
    return f"k8s:enc:aescbc:v1:{name}:".encode() + bytes(32) if name else b"k8s\0"


def sweeping(old="old", **intent):
    simulation = Simulation().want(local(old), resources=("secrets", "*.example.com"), previous_keys_limit=0)
    simulation.settle()
    return simulation.want(local("new"), **{"datastore": STORE} | intent).until(Phase.MIGRATING)


def census(simulation, *values):
    found = Census(simulation.intent.census(simulation.ring), revision=7)
    for path, name in values:
        found.add(path, under(name))
    return found


@pytest.mark.parametrize(
    ("path", "key", "limit", "blocks", "noted"),
    [
        (SECRET, "new", 0, False, False),
        (WIDGET, "old", 0, True, True),
        (WIDGET, "old", 1, False, True),  # the key stays anyway
        (ROUTE, "old", 0, True, True),  # an aggregated server with a copy of the config
        (ROUTE, "new", 0, False, False),
        (ROUTE, "theirs", 0, False, False),
        (ROUTE, None, 0, False, False),
        (WIDGET, "lost", 0, False, True),  # unreadable already
        (b"/registry/canary.planekeeper.io/serials/a", "old", 0, False, False),
    ],
)
def test_only_what_would_be_stranded_keeps_a_key(path, key, limit, blocks, noted):
    found = census(sweeping(previous_keys_limit=limit), (path, key))
    assert [path.decode() in blocker.message for blocker in found.blockers] == [True] * blocks
    assert bool(found.record(START).notes) is noted


@pytest.mark.parametrize("path", [SECRET, ROUTE])
@pytest.mark.parametrize(("key_id", "stray"), [(b"1", True), (b"2", False)])
def test_a_value_under_another_key_id_is_neither_swept_nor_erased(path, key_id, stray):
    simulation = Simulation().want(kms("vault"), datastore=STORE)
    check = simulation.intent.census(simulation.until(Phase.MIGRATING).ring)
    found = Census(check.under({"vault": f"sha256:{hashlib.sha256(b'2').hexdigest()}"}))
    value = b"k8s:enc:kms:v2:vault:" + TYPES["EncryptedObject"](key_id=key_id).SerializeToString()
    found.add(path, value)
    assert (bool(found.check.stray(path, value)), bool(found.stranded)) == (stray, stray)
    assert ["key_id" in blocker.message for blocker in found.blockers] == [True] * stray
    assert (found.check.digest, check.stray(path, value)) == (check.digest, None)


def test_a_key_whose_name_begins_with_the_new_ones_is_not_taken_for_it():
    assert census(sweeping("new:1"), (WIDGET, "new:1")).blockers


def test_a_retired_key_that_is_revoked_is_kept_for_an_object_too():
    simulation = sweeping(datastore=None)
    simulation.settle()
    simulation.want(datastore=STORE, revoked_keys=frozenset(["old"])).until(Phase.MIGRATING)
    assert census(simulation, (WIDGET, "old")).blockers


def test_a_stranded_object_is_named_however_many_other_kinds_there_are():
    others = [(b"/registry/example.com/kind%d/a" % number, "lost") for number in range(1500)]
    found = census(sweeping(), *others, (WIDGET, "old"))
    assert (len(found.blockers), len(found.counts)) == (1, 1001)


@pytest.mark.parametrize(("wish", "blocks"), [({}, True), ({"previous_keys_limit": 5}, False)])
def test_an_etcd_that_cannot_be_read_blocks_only_if_something_rests_on_it(wish, blocks):
    failed = Census(census(sweeping(**wish)).check, failure=Blocker(Reason.DATASTORE_UNREADABLE, "refused"))
    assert (bool(failed.blockers), failed.record(START).checked_at) == (blocks, None)


def test_no_key_leaves_on_a_sweep_without_a_census_of_those_very_keys():
    simulation = sweeping(previous_keys_limit=5)
    lenient = census(simulation, (WIDGET, "old"))
    simulation.want(previous_keys_limit=0)
    for stale in (None, lenient):
        assert simulation.decide(swept=True, census=stale).ring.phase is Phase.MIGRATING
    assert simulation.decide(swept=True, census=census(simulation)).ring.phase is Phase.RETIRING


def test_a_new_datastore_is_tried_at_once_and_erased_only_when_it_has_proven_to_be_the_guests():
    simulation = sweeping(datastore=None)
    simulation.settle()
    step = simulation.want(datastore=ERASING).step()
    assert (step.ring.phase, step.erase) == (Phase.MIGRATING, False)
    step = simulation.step(swept=True, census=census(simulation))
    assert (step.ring.phase, step.erase, step.settled) == (Phase.IDLE, True, False)
    step = simulation.step(erasure_left="")
    assert (step.erase, step.settled, "WAL" in step.ring.etcd.notes[-1]) == (False, True, True)


def test_an_erasure_that_left_something_stalls_and_is_repeated_only_when_asked():
    simulation = sweeping(datastore=ERASING, previous_keys_limit=5)
    simulation.step(swept=True, census=census(simulation))
    simulation.settle()
    simulation.step(erasure_left="3 live")
    step = simulation.settle()
    assert (step.erase, step.blockers) == (False, (Blocker(Reason.ERASURE_FAILED, "3 live"),))
    assert simulation.want(datastore=STORE).settle().settled
    assert simulation.want(datastore=ERASING).settle().erase
