"""The nodes themselves: they have no power over this machine, and can carry static pods."""

import json
from pathlib import Path

import pytest

from service.kube.resources import PODS
from tests.node.scenario import PATIENCE, spare_node
from tests.rigs.realnodes import images
from tests.rigs.realnodes.namespaces import FIRST_ID, child_of
from tests.rigs.realnodes.node import STATIC_PODS
from tests.rigs.realnodes.pods import Pod
from tests.support import eventually

pytestmark = pytest.mark.node


async def test_a_kubelet_is_unprivileged_and_runs_static_pods(cluster, namespace):
    async with spare_node(cluster, namespace) as node:
        process = Path(f"/proc/{child_of(node.kubelet.pid)}")
        status = dict(line.split(":", 1) for line in (process / "status").read_text().splitlines())
        assert status["Name"].strip() == "kubelet"
        assert {*status["Uid"].split(), *status["Gid"].split(), *status["Groups"].split()} == {str(FIRST_ID)}
        for kind in ("user", "mnt", "net", "pid", "uts", "ipc"):
            assert not (process / "ns" / kind).samefile(f"/proc/self/ns/{kind}"), kind

        # A later mount hides an earlier one at the same place.
        mounts = {line.split()[1]: line.split() for line in (process / "mounts").read_text().splitlines()}
        shared = [path for path, fields in mounts.items() if fields[2].startswith("cgroup")]
        for path in (*shared, "/proc/sys/kernel", "/proc/sys/vm", "/proc/sys/fs"):
            assert "ro" in mounts[path][3].split(","), path
        assert await cluster.site.host.run("ip", "route", "show", "default") == ""

        spec = {"hostNetwork": True, "containers": [{"name": "pause", "image": images.PAUSE}]}
        manifest = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "static"}, "spec": spec}
        node.machine.write(f"{STATIC_PODS}/static.json", json.dumps(manifest).encode())

        async def mirrored():
            pod = await cluster.client.find(PODS, "default", f"static-{node.name}", Pod)
            return pod and pod.ready and pod

        pod = await eventually(mirrored, timeout=PATIENCE, interval=1)
        assert pod.status["podIP"] == node.machine.address
