"""The pages and examples on rotation, held against the code and a real apiserver."""

import re

import anyio
import pytest
import yaml

from service.api.blockers import Reason
from service.kube.client import JSON_PATCH
from service.sandbox import binaries
from tests.rotation_e2e import steps
from tests.support.controller import ROOT

EXAMPLES = ROOT / "examples"


def test_the_tables_of_blockers_have_every_reason_on_the_right_side_with_a_remedy():
    waiting, stalled = (ROOT / "docs" / "blockers.md").read_text().split("\n## Stalled\n")
    for text, stalls in ((waiting, False), (stalled, True)):
        rows = re.findall(r"^\| `(\w+)` \| [^|]+ \| [^|]+ \|$", text, re.M)
        assert sorted(rows) == sorted(reason for reason in Reason if reason.stalls == stalls)


async def apply(sandbox, namespace, text, *options):
    kubectl = (await binaries.ensure("kubectl"))["kubectl"]
    flags = [f"--kubeconfig={sandbox.kubeconfig}", f"--cache-dir={sandbox.directory / namespace}", *options]
    done = await anyio.run_process(
        [kubectl, "apply", "--validate=strict", f"--namespace={namespace}", "--filename=-", *flags],
        input=text.replace("namespace: tenant-a", f"namespace: {namespace}").encode(),
        check=False,
    )
    assert done.returncode == 0, done.stderr.decode()
    return done.stdout.decode()


async def test_the_crd_accepts_every_policy_in_the_examples_and_the_recipes(sandbox, namespace, policy_crd):
    blocks = re.findall(r"```yaml\n(.*?)```", (ROOT / "docs" / "recipes.md").read_text(), re.S)
    texts = [path.read_text() for path in EXAMPLES.glob("policy-*.yaml")]
    texts += [block for block in blocks if yaml.safe_load(block).get("kind") == "EncryptionPolicy"]
    await sandbox.create_namespace(namespace)
    accepted = await apply(sandbox, namespace, "---\n".join(texts), "--dry-run=server")
    assert accepted.count("encryptionpolicy.planekeeper.io/") == len(texts) >= 7


@pytest.mark.long
async def test_the_examples_rotate_the_sandboxs_guest_one_after_another(
    sandbox, make_plane, start_controller
):
    plane = await make_plane()
    await start_controller()
    for number, (name, provider) in enumerate(
        [("generated", "secretbox"), ("secretref", "aescbc"), ("kms", "kms")], start=1
    ):
        await apply(sandbox, plane.namespace, (EXAMPLES / f"policy-{name}.yaml").read_text())
        key = (await plane.policy.ready(completed=number))["activeKey"]
        assert key["provider"] == provider
        await plane.assert_all_under(key)

    # The recipe for a switch from Rollout to Reload.
    await plane.policy.delete()
    await plane.put_secret("encryption-config", **{"config.yaml": await steps.config_bytes(plane)})

    def reload_from_the_copy(workload):
        volumes = {volume["name"]: volume for volume in steps.pod_spec(workload)["volumes"]}
        volumes["planekeeper-encryption"]["secret"]["secretName"] = "encryption-config"
        steps.apiserver(workload)["args"].append("--encryption-provider-config-automatic-reload=true")

    generation = await steps.edit_workload(plane, reload_from_the_copy)
    await plane.guest.settled()
    kms = yaml.safe_load((EXAMPLES / "policy-kms.yaml").read_text())["spec"]["key"]["kms"]
    await plane.apply(
        delivery=steps.RELOAD, key={"kms": {field: kms[field] for field in ("name", "endpoint")}}
    )
    assert (await plane.policy.ready(completed=3, timeout=600))["activeKey"] == key
    assert (await plane.guest.workload())["metadata"]["generation"] == generation
    await plane.assert_all_under(key)


async def test_the_reload_example_and_its_patch_begin_a_rotation(sandbox, make_plane, start_controller):
    plane = await make_plane()
    await start_controller()
    await apply(sandbox, plane.namespace, (EXAMPLES / "policy-reload.yaml").read_text())
    await steps.stalled(plane.policy, "NotMounted")
    patch = yaml.safe_load((EXAMPLES / "patches" / "reload.yaml").read_text())
    await plane.client.patch(plane.guest.resource, plane.namespace, "kube-apiserver", patch, kind=JSON_PATCH)
    await plane.policy.blocked("ConfigNotLoaded", "still on config", phase="ReadOnlyDeploy")
    assert len(await steps.configured(plane)) == 2
    await plane.assert_all_under("identity")
