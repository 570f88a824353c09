"""`rescue` and `audit --decrypt`, on what real apiservers wrote."""

import base64
import json
import os
import sys
from contextlib import suppress

import pytest

from service.kube.errors import NotFound
from service.kube.resources import CONFIG_MAPS, CRDS, SECRETS, Resource
from service.sandbox import MountedConfig, binaries, kms_plugin
from tests.cli.running import Cli
from tests.support import eventually
from tests.support.escrow import IDENTITY, RECIPIENT
from tests.support.rotation import config_text, local_provider

pytestmark = pytest.mark.long

WIDGETS = Resource("example.com", "v1", "widgets", "Widget")
GADGETS = Resource("example.com", "v1", "gadgets", "Gadget", namespaced=False)
GIZMOS = Resource("example.com", "v1", "gizmos", "Gizmo")
# What YAML, or Go's reading of it, would change if it were written carelessly.
TEXTS = [
    "y",
    "on",
    "1e3",
    "0o17",
    "1_000",
    "1:30",
    "~",
    "",
    "2026-01-01",
    " a\n---\n\tb\r\n",
    "é\x85\u2028😀",
    "<<",
]
BYTES = {"all": base64.b64encode(bytes(range(256))).decode(), "number": "1e10", "empty": ""}
SPEC = {"texts": TEXTS, "numbers": [2**63 - 1, 1e21, 1e-7, 0.5], "n": {"<<": {"1": True}}}
BODIES = {
    SECRETS: {"type": "example.com/odd", "immutable": True, "data": BYTES},
    CONFIG_MAPS: {"immutable": True, "data": {str(n): t for n, t in enumerate(TEXTS)}, "binaryData": BYTES},
    **{resource: {"spec": SPEC} for resource in (WIDGETS, GADGETS, GIZMOS)},
}


async def define(guest, resource):
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    spec = {
        "group": resource.group,
        "scope": "Namespaced" if resource.namespaced else "Cluster",
        "names": {"plural": resource.plural, "kind": resource.kind},
        "versions": [{"name": "v1", "served": True, "storage": True, "schema": schema}],
    }
    await guest.client.create(CRDS, None, {"metadata": {"name": str(resource)}, "spec": spec})

    async def served():
        with suppress(NotFound):
            return await guest.client.list(resource, None) == []

    await eventually(served)


async def serve_plugin(sandbox, key, folder):
    """Another process with the same key, as on the machine where a person reads a backup."""
    socket = folder / f"{key[-2:]}.sock"
    process = sandbox.processes.spawn(
        [sys.executable, kms_plugin.__file__, socket, folder, key], folder / "log"
    )
    await eventually(socket.exists)
    return process, f"--kms={key}=unix://{socket}"


@pytest.mark.parametrize("version", ["1.29", "1.34"])
async def test_every_provider_decrypts_and_what_is_rescued_applies(
    sandbox, make_guest, namespace, tmp_path_factory, version
):
    folder = tmp_path_factory.mktemp("kms")  # a socket's path must be short
    plugins = {api: sandbox.kms_key(f"{namespace}-{api}") for api in ("v1", "v2")}
    kms = {
        api: {"kms": {"apiVersion": api, "name": each["name"], "endpoint": each["endpoint"]}}
        for api, each in plugins.items()
    }
    providers = {
        "secrets": kms["v2"],
        "configmaps": kms["v1"],
        str(WIDGETS): local_provider("secretbox", "team:a", os.urandom(32)),
        str(GADGETS): local_provider("aesgcm", "team:a", os.urandom(24)),
        "*.*": local_provider("aescbc", "team:a", os.urandom(16)),
    }
    groups = [{"resources": [resource], "providers": [each]} for resource, each in providers.items()]
    (folder / "config").write_text(config := json.dumps(json.loads(config_text()) | {"resources": groups}))

    def add_plugins(workload):
        pod = workload["spec"]["template"]["spec"]
        for each in plugins.values():
            pod["containers"][0]["volumeMounts"] += each["volumeMounts"]
            pod["containers"] += each["sidecars"]
            pod["volumes"] += each["volumes"]

    options = {"etcd_flags": [], "extra_args": ["--feature-gates=KMSv1=true"], "edit": add_plugins}
    guest = await make_guest(replicas=1, version=version, config=MountedConfig(config), **options)
    owner = {"apiVersion": "v1", "kind": "Pod", "name": "gone", "uid": "1"}
    metadata = {
        "name": "db",
        "labels": {"y": "1"},
        "annotations": {"note": TEXTS[-2]},
        "ownerReferences": [owner],
    }
    created = {}
    for resource, body in BODIES.items():
        if resource.group:
            await define(guest, resource)
        created[resource] = await guest.client.create(resource, "default", body | {"metadata": metadata})
    snapshot = await guest.etcd.save_snapshot(folder / "snapshot")

    served = [await serve_plugin(sandbox, each["name"], folder) for each in plugins.values()]
    flags = ("--snapshot", snapshot, "--config", folder / "config", *(flag for _, flag in served))
    try:
        audit = await Cli()("audit", "--decrypt", *flags, "-ojson")
        references = [f"{each}/{'default/' if each.namespaced else ''}db" for each in BODIES]
        rescued = [await Cli()("rescue", *flags, *references, "-o", form) for form in ("yaml", "json")]
        raw = await Cli()("rescue", *flags, "services/default/kubernetes", "-f", folder / "raw")
    finally:
        for process, _ in served:
            await process.stop()
    assert (audit.code, audit.err, audit.json["prefix"]) == (0, "", f"{guest.etcd_prefix}/")
    assert audit.json["checked"] > 150
    assert {row["key"] for row in audit.json["counts"] if row["ok"]} == {
        *(f"{cipher}:team:a" for cipher in ("secretbox", "aesgcm", "aescbc")),
        *(f"kms:{each['name']}" for each in plugins.values()),
    }
    assert (raw.code, (folder / "raw").read_bytes()[:19]) == (0, b"k8s\0\n\r\n\2v1\x12\7Service")

    kubectl = (await binaries.ensure("kubectl"))["kubectl"]
    for done in rescued:
        assert (done.code, done.err) == (0, "")
        for resource in BODIES:
            await guest.client.delete(resource, "default", "db")
        apply = ("apply", "--cache-dir", folder / "cache", "-f-")
        applied = await Cli(guest.kubeconfig)(*apply, program=kubectl, stdin=done.out)
        assert applied.code == 0, applied.err
        for resource, before in created.items():
            after = await guest.client.get(resource, "default", "db")
            assert after | {"metadata": None} == before | {"metadata": None}
            assert after["metadata"]["labels"] == metadata["labels"]
            assert after["metadata"]["annotations"]["note"] == TEXTS[-2]
            assert "ownerReferences" not in after["metadata"]


async def test_a_snapshot_and_an_identity_are_enough(make_plane, start_controller, tmp_path):
    plane = await make_plane(replicas=1, etcd_flags=[])
    await plane.guest.client.create(SECRETS, "default", {"metadata": {"name": "db"}, "data": BYTES})
    await start_controller(args=[f"--escrow-recipient={RECIPIENT}"])
    await plane.apply(resources=["*.*"])
    key = (await plane.policy.ready(completed=1))["activeKey"]["name"]
    flags = ("--snapshot", await plane.guest.etcd.save_snapshot(tmp_path / "snapshot"))

    locked = await Cli()("rescue", *flags, "secrets/default/db")
    assert (locked.code, locked.out, f"needs the key secretbox:{key}" in locked.err) == (1, "", True)
    rescued = await Cli()("rescue", *flags, "-i-", "-ojson", "secrets/default/db", stdin=str(IDENTITY))
    assert rescued.json["data"] == BYTES
    audit = (await Cli()("audit", "--decrypt", *flags, "-i-", "-ojson", stdin=str(IDENTITY))).json
    assert (audit["passed"], audit["checked"] > 150) == (True, True)
