"""From `init` to Ready, on a real guest, with what it prints applied as it is."""

import pytest
import yaml

from service.kube.resources import CONFIG_MAPS, DEPLOYMENTS, NODES, PODS, SECRETS
from service.sandbox import kms
from service.sandbox.manifests import secret
from service.sandbox.pki import Authority
from service.workloads.installers import BY_KUBEADM
from service.workloads.kubeadm import HOST_PATH
from service.workloads.podspec import CONFIG_FLAG
from service.workloads.staticpods import CONTROL_PLANE, MIRROR, NAMESPACE
from tests.cli.running import Cli, manifest
from tests.rotation_e2e import steps
from tests.rotation_e2e.test_docs import apply
from tests.support.rotation import Policy, config_text, local_provider, policy_body

ARN = "arn:aws:kms:eu-west-1:123456789012:key/"
AZURE = "https://safe.vault.azure.net/keys/etcd/" + "a" * 32


@pytest.mark.long
async def test_init_leads_to_ready_and_on_through_three_kms_keys(sandbox, cli, make_plane, start_controller):
    plane = await make_plane()
    await start_controller()
    policy = Policy(plane.client, plane.namespace, "kube-apiserver")
    await plane.put_secret("azure-kms", **{"azure.json": b"{}"})
    wishes = [
        [],
        ["--kms=aws", f"--key={ARN}a", f"--image={kms.IMAGE}"],
        [f"--key={ARN}b"],
        ["--kms=azure", f"--key={AZURE}", f"--image={kms.IMAGE}"],
    ]
    texts = []
    for number, flags in enumerate(wishes, 1):
        made = await cli("init", *flags)
        assert made.code == 0, made.err
        text = made.out
        if not sandbox.isolated:
            text = text.replace("endpoint: unix://", f"endpoint: unix://{kms.PORTABLE_ROOT}")
        texts.append(text)
        planned = await cli("plan", "-f", "-", stdin=text)
        assert planned.code == 0, planned.out + planned.err
        await apply(sandbox, plane.namespace, text)
        await plane.assert_all_under((await policy.ready(completed=number))["activeKey"])

    async def plan(text):
        done = await cli("plan", "-f", "-", stdin=text)
        return done.code, done.out

    assert "This is a return to kms key aws-" in (await plan(texts[1]))[1]
    assert "brings back kms key aws-" in (await plan(texts[3].replace("KeysLimit: 1", "KeysLimit: 2")))[1]
    code, said = await plan(texts[3].replace("--key-name=etcd", "--key-name=other"))
    assert (code, "another --key-name under an unchanged name" in said) == (1, True)
    clashing = (await cli("init", "-f", "-", f"--key={AZURE[:-1]}b", stdin=texts[3])).out
    new, old = (yaml.safe_load(each)["spec"]["key"]["kms"]["sidecars"][0] for each in (clashing, texts[3]))
    code, said = await plan(
        clashing.replace(*(str(each["ports"][0]["containerPort"]) for each in (new, old)))
    )
    assert (code, "would both listen on port" in said) == (1, True)


@pytest.mark.long
async def test_a_config_map_behind_a_launcher_is_adopted_through_a_kubeconfig_of_paths(
    sandbox, cli, namespace, make_plane, start_controller
):
    def as_found(workload):
        container = steps.apiserver(workload)
        container["command"] = ["/go-runner", "--also-stdout", "/usr/local/bin/kube-apiserver"]
        container["args"].append(f"{CONFIG_FLAG}=/files/enc.yaml")
        container["volumeMounts"].append({"name": "files", "mountPath": "/files"})
        sources = [{"configMap": {"name": "own", "items": [{"key": "c", "path": "enc.yaml"}]}}]
        sources.append({"secret": {"name": "kube-apiserver-pki"}})
        steps.pod_spec(workload)["volumes"].append({"name": "files", "projected": {"sources": sources}})

    await sandbox.create_namespace(namespace)
    data = {"c": config_text(local_provider("aescbc", "old", b"k" * 32))}
    await sandbox.client.create(CONFIG_MAPS, namespace, {"metadata": {"name": "own"}, "data": data})
    plane = await make_plane(edit=as_found)
    await plane.assert_all_under("aescbc:old")
    config = yaml.safe_load(plane.guest.kubeconfig.read_bytes())
    config["users"][0]["user"] = {"client-certificate": "/tls.crt", "client-key": "/tls.key"}
    config["clusters"][0]["cluster"] |= {
        "certificate-authority-data": None,
        "certificate-authority": "/ca.crt",
    }
    await plane.put_secret("admin-kubeconfig", kubeconfig=yaml.safe_dump(config).encode())
    refused = await cli("init")
    assert (refused.code, "tlsSecretName" in refused.err) == (1, True)

    pair = plane.guest.authority.client("admin", ["system:masters"])
    files = {"tls.crt": pair.certificate, "tls.key": pair.key}
    await plane.put_secret("files", **files, **{"ca.crt": Authority("another").certificate})
    text = (await cli("init", "--tls-secret=files", "--name=main")).out
    planned = await cli("plan", "-f", "-", stdin=text)
    assert (planned.code, "certificate was not accepted" in planned.out) == (1, True)
    assert "cannot be reached" not in planned.out
    assert "ConfigMap own keeps its keys" in planned.out

    await plane.put_secret("files", **files, **{"ca.crt": plane.guest.authority.certificate})
    await start_controller()
    async with plane.under_traffic():
        await apply(sandbox, namespace, text)
        key = (await plane.policy.ready(completed=1))["activeKey"]
    await plane.assert_all_under(key)
    assert await steps.configured(plane) == [key["name"], "old"]


async def test_a_namespace_with_no_control_plane_or_several_says_so(sandbox, cli, namespace):
    async def add(name, container, **labels):
        labels |= {"name": name}
        template = {"metadata": {"labels": labels}, "spec": {"containers": [container | {"image": "it"}]}}
        spec = {"replicas": 0, "selector": {"matchLabels": labels}, "template": template}
        await sandbox.client.create(DEPLOYMENTS, namespace, {"metadata": {"name": name}, "spec": spec})

    await sandbox.create_namespace(namespace)
    await add("web", {"name": "web"})
    assert (await cli("init")).code == 1
    await add("a", {"name": "syncer"}, app="vcluster")
    await add("b", {"name": "kube-apiserver"}, **{"kamaji.clastix.io/name": "b"})
    several = await cli("init")
    assert (several.code, "deployment/a, deployment/b" in several.err) == (2, True)
    assert yaml.safe_load((await cli("init", "deploy/a")).out)["spec"]["apiServer"]["port"] == 8443


@pytest.mark.long
async def test_kubeadms_policy_comes_with_its_one_time_change_from_init_and_from_plan(
    sandbox, namespace, make_guest
):
    guest = await make_guest(replicas=1)
    node = {"metadata": {"name": "cp-1", "labels": {CONTROL_PLANE: ""}}}
    container = {"name": "kube-apiserver", "image": "it", "command": ["kube-apiserver"]}
    metadata = {"name": "kube-apiserver-cp-1", "annotations": {MIRROR: "it", BY_KUBEADM: "it"}}
    await guest.client.create(NODES, None, node)
    await guest.client.create(
        PODS, NAMESPACE, {"metadata": metadata, "spec": {"nodeName": "cp-1", "containers": [container]}}
    )
    cli = Cli(guest.kubeconfig, NAMESPACE)
    made = await cli("init")
    spec = yaml.safe_load(made.out)["spec"]
    assert (spec["apiServer"]["kind"], spec["delivery"]["reload"]) == ("StaticPod", {"hostPath": HOST_PATH})
    assert "kind: ClusterConfiguration" in made.out
    (planned,) = (await cli("plan", "-f", "-", "-ojson", stdin=made.out)).json["plans"]
    assert yaml.safe_load(planned.get("change", "")) == yaml.safe_load(
        (await cli("init", "--snippet")).out
    ), planned

    await guest.client.create(
        SECRETS, NAMESPACE, secret(NAMESPACE, "own", {"c": guest.kubeconfig.read_bytes()})
    )
    named = yaml.safe_load((await cli("init", "--kubeconfig-secret=own")).out)["spec"]["apiServer"]
    assert named["kubeconfig"] == {"secretName": "own", "dataKey": "c"}


async def test_a_choice_that_a_policys_file_has_made_already_is_refused_and_not_passed_over():
    done = await Cli()("init", "-f", "-", "--name=other", stdin=manifest(policy_body()))
    assert (done.code, done.out, "edit the file" in done.err) == (2, "", True)
