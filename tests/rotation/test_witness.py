"""Which of the reads that an apiserver counts are stale."""

from service.census.witness import Witnessed
from service.keys import keyring_format
from service.workloads import attestation
from service.workloads.attestation import Attestation, Counters, Read
from tests.walks.scenario import kms, own


def line(prefix, count, status="OK", way="from_storage", resource='resource="secrets",'):
    labels = f'{resource}status="{status}",transformation_type="{way}",transformer_prefix="{prefix}"'
    return f"{attestation.TRANSFORMED}{{{labels}}} {count}".encode()


def stale(ring, read, key_ids=None):
    return Witnessed.of(ring, {"pod/0": Attestation(reads={read: 1}, key_ids=key_ids or {})}).counts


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


def test_a_read_is_stale_unless_it_is_under_the_key_that_writes_or_the_canarys(start):
    ring = keyring_format.decode(start(kms("a"), kms("b")).keyring)
    fresh = [
        Read("b"),
        Read("b~2", "secrets"),
        Read("b", key_id="now"),
        Read("b~canary"),
        Read("serial-3-0000aaaa"),
    ]
    others = [
        Read("b", key_id="earlier"),
        Read("a", "secrets"),
        Read(""),
        Read("of-a-config-that-we-never-saw"),
    ]
    assert [read for read in (*fresh, *others) if stale(ring, read, {"b": "now"})] == others


def test_plaintext_is_stale_only_for_a_resource_that_is_encrypted(start):
    it = start(own("a"), resources=["secrets", "configmaps"]).edit(resources=["secrets"]).finish()
    ring = keyring_format.decode(it.keyring)
    assert not stale(ring, Read("", "configmaps"))
    assert stale(ring, Read("", "secrets"))
