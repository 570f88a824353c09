import shutil

import anyio
import yaml

from service.kube.resources import CRDS, DEPLOYMENTS, ENCRYPTION_POLICIES, PODS, Resource
from service.sandbox import Sandbox, binaries
from tests.support.controller import CHART
from tests.support.escrow import RECIPIENT
from tests.support.waiting import eventually

CLUSTER_ROLES = Resource("rbac.authorization.k8s.io", "v1", "clusterroles", "ClusterRole", namespaced=False)
RESTRICTED = {f"pod-security.kubernetes.io/{mode}": "restricted" for mode in ("enforce", "warn")}
SEALS = f"--set=escrow.recipients={{{RECIPIENT}}}"
POLICY = {
    "metadata": {"name": "main"},
    "spec": {
        "apiServer": {"name": "absent", "kubeconfig": {"secretName": "absent"}},
        "key": {"generated": {}},
    },
}


async def test_helm_installs_upgrades_and_uninstalls_in_a_restricted_namespace(tmp_path):
    program = (await binaries.ensure("helm"))["helm"]
    newer = shutil.copytree(CHART, tmp_path / "newer")
    crd_file = newer / "files" / "encryptionpolicies.yaml"
    crd = yaml.safe_load(crd_file.read_text())
    crd["spec"]["names"]["categories"] = ["upgraded"]
    crd_file.write_text(yaml.safe_dump(crd))
    older = shutil.copytree(CHART, tmp_path / "older")
    values = yaml.safe_load((older / "values.yaml").read_text())
    del values["escrow"]
    (older / "values.yaml").write_text(yaml.safe_dump(values))
    (older / "templates" / "_escrow.tpl").write_text('{{ define "planekeeper.escrowRecipients" }}{{ end }}')

    # Its own cluster, because the release must own the CRD.
    async with Sandbox.start(tmp_path / "sandbox") as sandbox:
        client = sandbox.client

        async def helm(*args, refusal=""):
            command = [program, *args, f"--kubeconfig={sandbox.kubeconfig}", "--namespace=system"]
            done = await anyio.run_process(command, env={"HOME": str(tmp_path)}, check=False)
            assert done.returncode == bool(refusal), done.stderr.decode()
            assert refusal in done.stderr.decode()
            assert b"PodSecurity" not in done.stderr

        async def pods(release):
            found = await client.list(PODS, "system", labels=f"app.kubernetes.io/instance={release}")
            return [pod["spec"]["containers"][0]["args"] for pod in found]

        async def two_admitted():
            return len(await pods("a")) == 2

        async def upgraded():
            wanted = {"--watch-label-selector=shard=a", f"--escrow-recipient={RECIPIENT}"}
            return any(wanted <= set(args) for args in await pods("a"))

        await sandbox.create_namespace("system", RESTRICTED)
        await helm("install", "a", older, "--set=networkPolicy.enabled=true,dashboard.enabled=true")
        await eventually(two_admitted)
        await client.create(ENCRYPTION_POLICIES, "default", POLICY)

        await helm("upgrade", "a", newer, "--reuse-values", refusal="escrow.enabled=false")
        await helm("upgrade", "a", newer, "--reuse-values", SEALS, "--set=watchLabelSelector=shard=a")
        await eventually(upgraded)
        installed = await client.get(CRDS, None, str(ENCRYPTION_POLICIES))
        assert installed["spec"]["names"]["categories"] == ["upgraded"]

        await helm("install", "b", CHART, SEALS, "--set=crds.install=false,namespaces={default,system}")
        await eventually(lambda: pods("b"))

        await helm("uninstall", "a", "b")
        assert await client.list(DEPLOYMENTS, "system") == []
        assert await client.list(CLUSTER_ROLES, labels="app.kubernetes.io/name=planekeeper") == []
        assert "deletionTimestamp" not in (await client.get(CRDS, None, str(ENCRYPTION_POLICIES)))["metadata"]
        assert await client.find(ENCRYPTION_POLICIES, "default", "main")

        await helm("install", "a", CHART, SEALS)  # takes the kept CRD back
