"""A node's config file is taken over only where nothing else writes it."""

import pytest

from service.operations.errors import Impossible
from tests.support.commands import drafted, planned, told
from tests.walks.scenario import PLAINTEXT, by_hand, own
from tests.walks.world.static_pods import BY_KUBEADM
from tests.walks.world.world import Setup

STATIC, VOUCHED = Setup(kind="StaticPod"), "planekeeper.io/sole-writer"
RKE2 = {"metadata": {"annotations": {"rke2.io/node-args": "[]"}}}


def disguise(it, node=None, *, kubeadm=False, file=None, **annotations):
    (host,), management = it.plane.pods, it.world.management
    management.patch("nodes", "", host.hostname, node or {})
    patch = {"metadata": {"annotations": annotations | ({} if kubeadm else {BY_KUBEADM: None})}}
    if file:
        command = ["kube-apiserver", f"--encryption-provider-config={file}"]
        patch["spec"] = {"containers": [{"name": "kube-apiserver", "command": command}]}
    management.patch("pods", "kube-system", host.name, patch)
    return it


def assert_refused_everywhere(it, words):
    with pytest.raises(Impossible, match=words):
        drafted(it)
    plan = planned(it)
    assert (words in told(plan, "failed"), "change" in plan) == (True, False)
    assert it.tick(3).says("ConfigNotOurs", words)
    assert (it.keyring, it.plane.pods[0].file.content) == (None, by_hand("theirs"))


@pytest.mark.parametrize(
    ("words", "marks"),
    [
        ("RKE2 writes", {"node": RKE2}),
        ("RKE2 writes", {"node": RKE2, VOUCHED: "true"}),
        ("RKE2 writes", {"file": "/data/server/cred/encryption-config.json"}),
        ("Talos writes", {"node": {"status": {"nodeInfo": {"osImage": "Talos (v1.11.0)"}}}}),
        ("kOps writes", {"node": {"metadata": {"labels": {"kops.k8s.io/instancegroup": "a"}}}}),
        ("Kubespray writes", {"kubeadm": True, "file": "/etc/kubernetes/ssl/secrets_encryption.yaml"}),
        (f"add the annotation {VOUCHED}", {}),
    ],
)
def test_another_writer_is_named_and_nothing_is_written(start, words, marks):
    assert_refused_everywhere(disguise(start(setup=STATIC, config=by_hand("theirs")), **marks), words)


def test_k3s_is_named_though_it_has_no_mirror_pod(start):
    it = start(setup=STATIC, config=by_hand("theirs"))
    disguise(it, {"status": {"nodeInfo": {"kubeletVersion": "v1.34.1+k3s1"}}})
    it.plane.delete("pods", it.plane.pods[0].name)
    assert_refused_everywhere(it, "k3s writes")
    with pytest.raises(Impossible, match="k3s writes"):
        drafted(it, namespace="default")


@pytest.mark.parametrize("marks", [{VOUCHED: "true"}, {"kubeadm": True, "node": RKE2}])
def test_kubeadms_manifest_or_a_persons_word_is_evidence_enough(start, marks):
    it = disguise(start(setup=STATIC, config=by_hand("theirs")), **marks)
    assert not drafted(it).snippets
    assert it.finish().stored() == {"generated"}


def test_a_cluster_that_has_our_keys_needs_no_evidence_even_once_its_keyring_is_lost(start):
    it = disguise(start(own("a"), setup=STATIC))
    assert it.edit(own("b")).finish().stored() == {"b"}
    assert it.restore_keyring(None).until(lambda: it.keyring).finish().stored() == {"b"}


def test_a_distribution_that_was_taken_over_keeps_its_keys_gets_no_more_and_can_be_decrypted(start):
    it = disguise(start(own("a"), setup=STATIC), RKE2)
    assert it.edit(own("b")).settle().says("ConfigNotOurs", "plaintext: {}")
    assert "b" not in it.held
    with it.meddling():
        it.plane.pods[0].file.write(by_hand("theirs", "plaintext"))
    it.until(lambda: b"Planekeeper" in it.plane.pods[0].file.content)
    assert {"a", "theirs"} <= set(it.configured())
    assert it.edit(PLAINTEXT).finish().stored() == {"plaintext"}
