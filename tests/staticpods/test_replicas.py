"""From Nodes and mirror pods to replicas, and the chart and the text that set a cluster up."""

import anyio
import pytest
import yaml
from msgspec.structs import replace

from service.cli import agent
from service.sandbox import binaries
from service.workloads import kubeadm, staticpods
from service.workloads.hosts import Hosts
from service.workloads.staticpods import Process
from tests.staticpods.objects import FLAGS, FOLDER, NAME, mirror, node_object
from tests.support.controller import ROOT, render

ENABLED = {"staticPods": {"enabled": True}}


def pods_of(nodes, *mirrors):
    return staticpods.pods(NAME, {node.name: node for node in nodes}, staticpods.mirrors(NAME, mirrors))


def test_a_pod_is_ready_only_by_its_own_word_and_on_a_node_that_is_whole():
    nodes = [node_object(name, f"192.0.2.{n}", ready=name != "b") for n, name in enumerate("abcfg", 1)]
    nodes += [node_object(name, "192.0.2.99") for name in "hi"]
    impostor = replace(it := mirror("c"), metadata=replace(it.metadata, annotations={}))
    pods = pods_of(nodes, impostor, *map(mirror, "abdfghi"))
    assert not any(pod.ready for pod in pods)
    said = {"f": Process(1, ready=False), "g": "connection refused"}
    heard = [staticpods.heard(pod, NAME, said.get(pod.spec.node_name, Process(1, True))) for pod in pods]
    assert {pod.spec.node_name: pod.ready or pod.status.message for pod in heard} == {
        "a": True,
        "b": "Node b is not Ready",
        "c": "Node c shows no such mirror pod",
        "d": "Node d is gone",
        "f": "its /readyz fails",
        "g": "it does not answer (connection refused)",
        "h": "Node h has no address of its own",
        "i": "Node i has no address of its own",
    }
    assert all(pod.has_started(NAME) for pod in heard), "one that is silent may be serving"


@pytest.mark.parametrize(
    ("flags", "address"),
    [
        ([], "192.0.2.1"),
        (["--advertise-address=192.0.2.200"], "192.0.2.1"),  # a load balancer's
        (["--bind-address=0.0.0.0"], "192.0.2.1"),
        (["--bind-address", "192.0.2.7"], "192.0.2.7"),
    ],
)
def test_an_apiserver_is_asked_at_an_address_of_its_own(flags, address):
    (pod,) = pods_of([node_object("a", "192.0.2.1")], mirror("a", flags))
    assert pod.status.pod_ip == address


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({}, ""),
        ({"host": "/etc/kubernetes", "mount": {"mountPath": "/etc/kubernetes"}}, ""),
        ({"host": "/etc/kubernetes", "mount": {"subPath": "encryption"}}, ""),
        (
            {
                "flags": ["--encryption-provider-config=/c/config.yaml", FLAGS[1]],
                "mount": {"mountPath": "/c"},
            },
            "",
        ),
        ({"flags": []}, "does not read"),
        ({"host": "/etc/kubernetes/pki"}, "does not read"),
        ({"flags": FLAGS[:1]}, "lacks --encryption-provider-config-automatic-reload"),
        ({"host": kubeadm.HOST_PATH, "mount": {"mountPath": kubeadm.HOST_PATH}}, "by itself"),
        ({"mount": {"mountPath": kubeadm.HOST_PATH, "subPath": "config.yaml"}}, "by itself"),
        ({"securityContext": {"runAsUser": 1000}}, "runs as user 1000"),
    ],
)
def test_a_manifest_must_reload_the_file_from_its_folder(options, said):
    (host,) = Hosts.of([mirror("a", **options)], NAME, kubeadm.HOST_PATH, None).present
    assert said in host.miswired
    assert bool(said) == bool(host.miswired)


async def test_the_chart_has_nothing_for_static_pods_unless_asked():
    rendered = str(await render({"crds": {"install": False}}))
    assert not any(word in rendered for word in ("nodes", "agent"))


async def test_the_agent_has_one_folder_two_secrets_and_no_privilege():
    objects = {o["kind"]: o for o in await render(ENABLED) if o["metadata"]["name"] == "planekeeper-agent"}
    assert [(rule["resourceNames"], rule["verbs"]) for rule in objects["Role"]["rules"]] == [
        (["planekeeper-host-config", "planekeeper-host-exchange"], ["get"]),
        (["planekeeper-host-reports"], ["get", "patch"]),
    ]
    pod = objects["DaemonSet"]["spec"]["template"]["spec"]
    (container,) = pod["containers"]
    assert [volume["hostPath"]["path"] for volume in pod["volumes"]] == [FOLDER]
    assert not {"hostNetwork", "hostPID", "hostIPC"} & pod.keys()
    assert container["securityContext"]["capabilities"] == {"drop": ["ALL"]}
    args = [arg.replace("$(NODE_NAME)", "cp-1").replace("$(POD_IP)", "::1") for arg in container["args"][1:]]
    assert str(agent.command.make_context("agent", args).params["host_path"]) == kubeadm.HOST_PATH


@pytest.mark.parametrize(
    ("values", "said"),
    [
        (
            {"staticPods": {"enabled": True, "hostPath": "/etc/kubernetes/pki/enc.yaml"}},
            "a folder of its own",
        ),
        ({"staticPods": {"enabled": True, "hostPath": "/etc/x/../enc.yaml"}}, "hostPath"),
        (ENABLED | {"namespaces": ["tenant-a"]}, "kube-system"),
        (ENABLED | {"controllers": ["kubevirt"]}, "encryptionpolicy"),
    ],
)
async def test_the_chart_refuses_what_cannot_work_or_is_not_safe(values, said):
    with pytest.raises(ValueError, match=said):
        await render(values)


@pytest.mark.parametrize("version", [(1, 30), (1, 31)])
async def test_kubeadm_accepts_the_change_in_the_form_of_that_version(version, tmp_path):
    text = kubeadm.Change.of(kubeadm.HOST_PATH).text(kubeadm.api_for(version))
    init = {"apiVersion": yaml.safe_load(text)["apiVersion"], "kind": "InitConfiguration"}
    init |= {
        "localAPIEndpoint": {"advertiseAddress": "192.0.2.1"},
        "nodeRegistration": {"criSocket": "unix:///x"},
    }
    file = tmp_path / "kubeadm.yaml"
    file.write_text(f"{text}kubernetesVersion: v{binaries.KUBERNETES_VERSION}\n---\n{yaml.safe_dump(init)}")
    program = (await binaries.ensure(NAME))[NAME].with_name("kubeadm")
    done = await anyio.run_process([program, "config", "validate", f"--config={file}"], check=False)
    assert done.returncode == 0, done.stderr


def test_the_manual_has_the_change_that_plan_prints():
    document = yaml.safe_load(kubeadm.Change.of(kubeadm.HOST_PATH).text("v1beta4"))
    block = (ROOT / "docs" / "static-pods.md").read_text().split("```yaml\n")[1].partition("```")[0]
    assert yaml.safe_load(block)["apiServer"] == document["apiServer"]
