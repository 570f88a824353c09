import msgspec
import pytest

from service.api.blockers import Blocked
from service.api.workloads import Workload
from service.keys.key import Plugin
from service.keys.revision import Revision
from service.workloads import podspec, template
from service.workloads.podspec import CONFIG_FLAG
from service.workloads.template import Layout

APISERVER = {"name": "kas", "command": ["kube-apiserver"], "args": ["--v=2"], "futureField": 1}
THEIRS = {"name": "audit", "image": "audit"}


def workload(*containers, volumes=(), annotations=None, **more):
    pod = {"containers": list(containers), "volumes": list(volumes)}
    spec = {"selector": {}, "template": {"spec": pod} | more}
    metadata = {"name": "kas", "annotations": annotations or {}}
    return msgspec.convert({"kind": "Deployment", "metadata": metadata, "spec": spec}, Workload)


def revision(*sidecars, config=b"config"):
    socket = ({"name": "sockets", "emptyDir": {}},), ({"name": "sockets", "mountPath": "/kms"},)
    return Revision(config, {"vault": Plugin(sidecars, *socket)} if sidecars else {})


def patched(before, wanted, layout=None):
    patch = template.rollout_patch(
        before, before.spec.template.spec.containers[0], layout or Layout(), wanted, "secret"
    )
    body = {"kind": "Deployment", "metadata": {"name": "kas"} | patch["metadata"], "spec": {"selector": {}}}
    body["spec"] |= patch["spec"]
    body["spec"]["template"]["spec"] = {k: v for k, v in body["spec"]["template"]["spec"].items() if v}
    return msgspec.convert(body, Workload)


def carries(it, wanted):
    return template.carries(it, it.spec.template.spec.containers[0], Layout(), wanted)


def test_one_patch_sets_everything_and_a_later_one_removes_only_what_is_ours():
    first, second = revision({"name": "kms", "image": "a"}), revision(config=b"other")
    with_kms = patched(workload(APISERVER, THEIRS), first)
    pod = with_kms.spec.template.spec
    assert [each["name"] for each in pod.containers + pod.init_containers] == ["kas", "audit", "kms"]
    assert (carries(with_kms, first), carries(with_kms, second)) == (True, False)
    assert patched(with_kms, first) == with_kms

    spec = patched(with_kms, second).spec.template.spec
    assert spec.volumes == [{"name": "planekeeper-encryption", "secret": {"secretName": "secret"}}]
    assert spec.containers[1:] == [THEIRS]
    assert spec.containers[0]["futureField"] == 1
    assert spec.containers[0]["args"] == ["--v=2", f"{CONFIG_FLAG}=/etc/planekeeper/encryption/config.yaml"]


@pytest.mark.parametrize("policy", [{}, {"restartPolicy": "Always"}])
def test_a_sidecar_is_native_so_that_it_outlives_the_apiserver(policy):
    after = patched(workload(APISERVER), revision({"name": "kms", "image": "a"} | policy))
    assert after.spec.template.spec.init_containers == [
        {"name": "kms", "image": "a", "restartPolicy": "Always"}
    ]
    assert patched(after, revision()).spec.template.spec.init_containers == []


def test_an_empty_restart_policy_asks_for_an_ordinary_container():
    after = patched(workload(APISERVER), revision({"name": "kms", "image": "a", "restartPolicy": ""}))
    assert after.spec.template.spec.containers[1:] == [{"name": "kms", "image": "a"}]


def test_an_ordinary_sidecar_of_an_earlier_release_stays_until_the_next_revision():
    sidecar = {"name": "kms", "image": "a"}
    released = patched(workload(APISERVER), revision(sidecar))
    pod = released.spec.template.spec
    pod.containers.append(pod.init_containers.pop())
    assert carries(released, revision(sidecar))
    pod = patched(released, revision(sidecar, config=b"next")).spec.template.spec
    assert (len(pod.containers), len(pod.init_containers)) == (1, 1)


def test_a_container_of_the_users_is_never_replaced_or_removed():
    with pytest.raises(Blocked, match="of its own with name audit"):
        patched(workload(APISERVER, THEIRS), revision({"name": "audit", "image": "other"}))
    defaulted = THEIRS | {"imagePullPolicy": "Always"}
    shared = patched(workload(APISERVER, defaulted), revision(THEIRS))
    assert patched(shared, revision()).spec.template.spec.containers[1:] == [defaulted]


@pytest.mark.parametrize(
    "words",
    [
        {"command": ["kube-apiserver", f"{CONFIG_FLAG}=/old", "--v=2"]},
        {"command": ["kube-apiserver"], "args": [CONFIG_FLAG, "/old", "--v=2"]},
        {"command": ["kube-apiserver", "--encryption_provider_config=/old"], "args": ["--v=2"]},
    ],
)
def test_the_flag_is_replaced_however_it_was_written(words):
    container = patched(workload({"name": "kas"} | words), revision()).spec.template.spec.containers[0]
    assert [*container["command"], *container.get("args", [])][:-1] == ["kube-apiserver", "--v=2"]
    assert podspec.flag_value(container, CONFIG_FLAG) == "/etc/planekeeper/encryption/config.yaml"
