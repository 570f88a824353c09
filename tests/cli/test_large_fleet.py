"""The commands over 10,000 KMS tenants, each with a long past, on a real apiserver."""

import base64
import json
import os
import sys
from datetime import UTC, datetime
from unittest.mock import AsyncMock

import msgspec
import pyrage
import pytest
from msgspec.structs import replace

from service.api import crd_manifest
from service.api.meta import timestamp
from service.keys import keyring, keyring_format
from service.keys.key import Key, Kms, Plugin
from service.keys.keyring import COMPLETED, Entry, Home, Owner, Rotation
from service.reconcilers.encryption.store import DATA_KEY, KEYRING_LABEL, keyring_name
from service.sandbox import Sandbox
from tests.cli.running import PROGRAMS, Cli, manifest
from tests.fleet.sets import APISERVER, workload
from tests.support.rotation import policy_body

TENANTS, NOW = int(os.environ.get("TENANTS", 10_000)), datetime(2026, 1, 1, tzinfo=UTC)

# A child's peak starts at its parent's size, so a small process stands between the command and pytest.
_MEASURE = """import resource, subprocess, sys
with open(sys.argv[1], "wb") as out:
    code = subprocess.run(sys.argv[2:], stdout=out, stderr=subprocess.STDOUT).returncode
print(code, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss >> 10)"""


def kms_key(name):
    sidecar = {
        "name": f"kms-{name}",
        "image": "registry.example.com/vault-kubernetes-kms:1.4.0",
        "args": [f"--flag-{n}=/var/run/kms/{name}/{n}" for n in range(8)],
        "env": [
            {"name": f"VAULT_{n}", "valueFrom": {"secretKeyRef": {"name": name, "key": str(n)}}}
            for n in range(4)
        ],
        "resources": {part: {"cpu": "50m", "memory": "64Mi"} for part in ("requests", "limits")},
        "securityContext": {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}},
        "volumeMounts": [{"name": "kms", "mountPath": "/var/run/kms"}],
    }
    return Key("kms", name, kms=Kms(f"unix:///var/run/kms/{name}.sock", plugin=Plugin((sidecar,))))


def stored(etcd_url):
    """One tenant's objects, by their paths in etcd. TENANT stands for its name."""
    keys = [kms_key(f"TENANT-{n}") for n in range(11)]
    ring = replace(
        keyring.new_keyring(Owner("EncryptionPolicy", "main"), "", NOW).with_keys(keys, NOW),
        resources={"secrets": Entry(keys[0].id, earlier=tuple(key.id for key in keys[1:]))},
        active=keys[0].id,
        history=tuple(Rotation(keys[n + 1].ref, keys[n].ref, COMPLETED, NOW, NOW) for n in range(5)),
        home=Home("TENANT"),
    )
    kms = {"name": keys[0].name, "endpoint": keys[0].kms.endpoint, "sidecars": keys[0].kms.plugin.sidecars}
    policy = json.loads(
        manifest(policy_body(key={"kms": kms}, datastore={"endpoints": [etcd_url], "prefix": "TENANT"}))
    )
    policy["metadata"]["annotations"] = {
        "kubectl.kubernetes.io/last-applied-configuration": json.dumps(policy)
    }
    condition = {"reason": "UpToDate", "message": "Stored objects are under a key " * 4}
    policy["status"] = msgspec.to_builtins(
        {
            "observedGeneration": 1,
            "phase": "Idle",
            "activeKey": keys[0].ref,
            "keyCreationTime": NOW,
            "resources": [{"resource": "secrets", "key": keys[0].ref, "swept": True}],
            "history": ring.history,
            "conditions": [
                condition | {"type": kind, "status": "True", "lastTransitionTime": timestamp(NOW)}
                for kind in ("Ready", "Verified", "Escrowed", "EtcdDataEncryptionUpToDate")
            ],
        }
    )
    server = APISERVER | {"args": ["--encryption-provider-config=/config.yaml"]}
    return (
        ring,
        policy,
        {"apiVersion": "apps/v1", "kind": "Deployment"} | workload("kube-apiserver", container=server),
    )


def pairs(etcd_url):
    template, policy, deployment = stored(etcd_url)
    text = keyring_format.encode(template).decode()
    for tenant in (f"tenant-{n:05}" for n in range(TENANTS)):
        ring = text.replace("TENANT", tenant)
        for key in template.keys.values():
            ring = ring.replace(key.id, replace(key, name=key.name.replace("TENANT", tenant)).id)
        secret = {
            "apiVersion": "v1",
            "kind": "Secret",
            "metadata": {
                "name": keyring_name("Deployment", "kube-apiserver"),
                "labels": {KEYRING_LABEL: "true"},
            },
            "data": {DATA_KEY: base64.b64encode(ring.encode()).decode()},
        }
        namespace = {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": tenant, "uid": tenant}}
        yield f"/registry/namespaces/{tenant}", json.dumps(namespace).encode()
        yield f"/{tenant}/secrets/default/s", f"k8s:enc:kms:v2:{tenant}-0:".encode()
        for folder, body in (
            ("secrets", secret),
            ("deployments", deployment),
            ("planekeeper.io/encryptionpolicies", policy),
        ):
            metadata = body["metadata"] | {"namespace": tenant, "uid": tenant, "generation": 1}
            value = json.dumps(body | {"metadata": metadata}).replace("TENANT", tenant)
            yield f"/registry/{folder}/{tenant}/{metadata['name']}", value.encode()


@pytest.mark.long
@pytest.mark.timeout(2400)
async def test_10_000_tenants_fit_in_200_mib(tmp_path, report, monkeypatch):
    monkeypatch.setattr(Sandbox, "_start_controller_manager", AsyncMock())  # it would make 10,000 ReplicaSets
    identity, export, out = (tmp_path / name for name in ("identity", "fleet.age", "out"))
    identity.write_text(str(mine := pyrage.x25519.Identity.generate()))
    source, peaks = ("-f", export, "-i", identity), {}
    async with Sandbox.start(tmp_path / "sandbox") as sandbox:
        await sandbox.etcd.put_all(pairs(sandbox.etcd_url))
        await sandbox.install_crds([crd_manifest()])
        for command, mark, count in (
            (
                ("keyring", "export", "-A", "-f", export, "-r", mine.to_public()),
                f"Wrote {TENANTS:,} keyrings",
                1,
            ),
            (("keyring", "show", *source), " writes ", TENANTS),
            (("status", "-A", "-owide"), " Ready ", TENANTS),
            (("status", "-A", "-ojson"), '"phase": "Idle"', TENANTS),
            (("report", "-ohtml"), '<b class="good">Within policy', TENANTS),
            (("audit", "-A", "-ojson"), '"passed": true', TENANTS + 1),
            (("keyring", "import", "-A", *source), f"Restored {TENANTS:,} of {TENANTS:,}", 1),
            (("rotate", "-A", "--yes"), "asked for a fresh sweep", TENANTS),
        ):
            arguments = ("-c", _MEASURE, out, PROGRAMS / "planekeeper", *command)
            async with Cli(sandbox.kubeconfig).start(*arguments, program=sys.executable) as process:
                code, peak = map(int, (await process.communicate())[0].split())
            text, name = out.read_text(), " ".join(map(str, command[:3]))
            assert (code, text.count(mark)) == (0, count), f"{name}: {text[-1000:]}"
            peaks[name] = peak
    report(f"{TENANTS:,} tenants, with an export of {export.stat().st_size >> 20} MiB, peak MiB: {peaks}")
    export.unlink()
    assert max(peaks.values()) < 200, peaks
