"""What the apiservers' counts of reads lead to, with no I/O."""

import pytest

from service.census.witness import Witnessed
from service.keys.canary import Mark
from service.keys.keyring import Phase
from service.workloads import attestation
from service.workloads.attestation import Attestation, Counters, Read
from tests.rotation.simulation import Simulation, kms, local
from tests.rotation.test_recovery import held_before_promotion, names, through


def line(prefix, count, status="OK", way="from_storage", resource='resource="secrets",'):
    labels = f'{resource}status="{status}",transformation_type="{way}",transformer_prefix="{prefix}"'
    return f"{attestation.TRANSFORMED}{{{labels}}} {count}".encode()


def witnessed(ring, process="pod/0", key_ids=None, **reads):
    counts = dict.fromkeys(reads.pop("reads", ()), 1) | {Read(key): n for key, n in reads.items()}
    return Witnessed.of(ring, {process: Attestation(reads=counts, key_ids=key_ids or {})})


def test_each_read_counts_once_under_its_keys_name():
    counters = Counters()
    for each in (
        line("k8s:enc:secretbox:v1:", 7),
        line("a:b:", 7),
        line("a:b:", 9, way="to_storage"),
        line("identity", "1e+06", resource=""),
        line("k8s:enc:kms:v2:vault~2:", 2, resource='resource="UNKNOWN",'),
        line("unknown", 31, status="unknown-non-grpc"),
    ):
        counters.add(each)
    assert counters.reads == {Read("a:b", "secrets"): 7, Read(""): 10**6, Read("vault~2"): 2}
    assert counters.failures == 31


@pytest.mark.parametrize(
    ("read", "is_stale"),
    [
        (Read("b"), False),
        (Read("b~2", "secrets"), False),
        (Read("b", key_id="now"), False),
        (Read("b~canary"), False),
        (Read("serial-3-0000aaaa"), False),
        (Read("b", key_id="earlier"), True),
        (Read("a", "secrets"), True),
        (Read(""), True),
        (Read("of-a-config-that-we-never-saw"), True),
    ],
)
def test_a_read_is_stale_unless_it_is_under_the_key_that_writes_or_the_canarys(read, is_stale):
    ring = through("a", kms("b")).ring
    assert bool(witnessed(ring, key_ids={"b": "now"}, reads=[read]).counts) == is_stale


def test_plaintext_is_stale_only_for_a_resource_that_is_encrypted():
    simulation = through("a").want(resources=("secrets", "configmaps"))
    simulation.settle()
    ring = simulation.want(resources=("secrets",), previous_keys_limit=1).settle().ring
    assert not witnessed(ring, reads=[Read("", "configmaps")]).counts
    assert witnessed(ring, reads=[Read("", "secrets")]).counts


def test_only_what_is_read_after_the_last_sweep_brings_another():
    simulation = through("a", "b", limit=1)
    ring = simulation.step(witnessed=witnessed(simulation.ring, a=20)).ring  # as after an upgrade
    assert simulation.decide(witnessed=witnessed(ring, a=20, b=99)).settled
    assert simulation.decide(witnessed=witnessed(ring, "pod/1", b=20)).settled
    for later in (witnessed(ring, a=21), witnessed(ring, "pod/1", a=20)):
        step = simulation.decide(witnessed=later)
        assert (step.ring.phase, step.ring.history) == (Phase.MIGRATING, ring.history)


def test_a_retired_kms_key_comes_back_only_if_it_was_read_since_and_a_read_has_failed():
    simulation = through(kms("dead"), kms("a"), kms("b"))
    ring = simulation.step(witnessed=witnessed(simulation.ring, dead=5, a=5)).ring
    since = witnessed(ring, dead=5, a=6)
    assert names(simulation.decide(witnessed=since).ring) == ["b"]
    assert names(simulation.decide(witnessed=since, lacks_key=True).ring) == ["b", "a", "plaintext"]


def test_plaintext_can_be_put_back_by_a_keyring_that_has_never_known_it():
    simulation = Simulation({"secrets": (local("a"),)}).want(local("a"))
    simulation.settle()
    assert names(simulation.decide(lacks_key=True).ring) == ["a", "plaintext"]


@pytest.mark.parametrize("evidence", ["mark", "witnessed", "lacks_key"])
def test_a_restored_keyring_does_not_give_up_a_target_that_has_written_since(evidence):
    simulation = held_before_promotion("a").want(local("another"))
    if evidence == "lacks_key":  # the pods could not be asked in time
        assert "new" not in names(simulation.step(gate_open=False).ring)
    seen = {
        "mark": Mark("later", keys=(local("new").id,)),
        "witnessed": witnessed(simulation.ring, new=20),
        "lacks_key": True,
    }
    assert "new" in names(simulation.decide(**{evidence: seen[evidence]}).ring)
