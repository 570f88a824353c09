"""Specs for each provider, and a HostedControlPlane on a sandbox guest."""

import base64
import json
from datetime import UTC, datetime
from pathlib import Path

import msgspec
import yaml

from service.api.hypershift import HostedControlPlane
from service.hypershift import rendering, wishes
from service.hypershift.rendering import CONFIG_SECRET, HASH_ANNOTATION
from service.hypershift.sources import kms_key
from service.hypershift.wishes import Images
from service.keys import config
from service.keys.keyring import Entry, Owner, new_keyring
from service.kube.client import JSON_PATCH
from service.kube.resources import DEPLOYMENTS, EVENTS, HOSTED_CONTROL_PLANES, SECRETS
from tests.support import eventually

EXAMPLE = Path(__file__).parents[2] / "examples" / "hostedcontrolplane.yaml"
IMAGES = Images("azure-image", "aws-image", "ibm-image", "minter-image")
THEIR_IMAGES = Images("their-azure", "their-aws", "their-ibm", "their-minter")
NOW = datetime(2026, 1, 1, tzinfo=UTC)
TWINS = (
    b"made up, for tests: 650394ff536e",
    b"made up, for tests: 2011b24d278a",
)  # their 32-bit names collide
CONDITION = "EtcdDataEncryptionUpToDate"
MOUNT_PATH = "/etc/kubernetes/secret-encryption"


def azure_key(version):
    return {"keyVaultName": "vault", "keyName": "etcd", "keyVersion": version}


def azure(version, **more):
    identity = {"kms": {"credentialsSecretName": "kms", "objectEncoding": "utf-8"}}
    settings = {"activeKey": azure_key(version)} | ({} if "workloadIdentity" in more else identity) | more
    return {"type": "kms", "kms": {"provider": "Azure", "azure": settings}}


def aws(name, **more):
    settings = {"activeKey": {"arn": f"arn:{name}"}, "region": "us-east-1", "auth": {"awsKms": "arn:role"}}
    return {"type": "kms", "kms": {"provider": "AWS", "aws": settings | more}}


def ibm_entry(version, crk=None):
    return {
        "crkID": crk or f"crk-{version}",
        "instanceID": "instance-1",
        "correlationID": "corr",
        "url": "https://kms.example.invalid",
        "keyVersion": version,
    }


def ibm(*versions, **more):
    settings = {
        "keyList": [ibm_entry(v) for v in versions],
        "region": "us-south",
        "auth": {"type": "Managed"},
    }
    return {"type": "kms", "kms": {"provider": "IBMCloud", "ibmcloud": settings | more}}


def aescbc(name, **more):
    return {"type": "aescbc", "aescbc": {"activeKey": {"name": name}} | more}


def model(encryption, *, status=None, annotations=None, **spec):
    metadata = {"name": "main", "generation": 1, "annotations": annotations or {}}
    body = {"metadata": metadata, "spec": {"secretEncryption": encryption} | spec, "status": status or {}}
    return msgspec.convert(body, HostedControlPlane)


def source(encryption, images=IMAGES, **options):
    plane = model(encryption, **options)
    return wishes.kms_wish(plane, plane.spec.secret_encryption.kms, images).active


def key(encryption, images=IMAGES, version="v2", **options):
    return kms_key(source(encryption, images, **options), version)


def ring_of(write, *read, **fields):
    entry = Entry(write.id).reading(*(each.id for each in read))
    resources = dict.fromkeys(wishes.KMS_RESOURCES if write.kms else wishes.AESCBC_RESOURCES, entry)
    ring = new_keyring(Owner("HostedControlPlane", "main"), "", NOW).with_keys([write, *read], NOW)
    return msgspec.structs.replace(ring, resources=resources, **{"active": write.id} | fields)


def as_hypershift(*keys):
    """A config in other bytes than ours, and what a pod template needs to run it."""
    revision = rendering.render(ring_of(*keys))
    return json.dumps(yaml.safe_load(revision.config)).encode(), revision.plugin()


def deploy(template, text, plugin):
    """Edits a pod template as HyperShift's operator would."""
    spec = template["spec"]
    apiserver = spec["containers"][0]
    template["metadata"]["annotations"] = {HASH_ANNOTATION: config.digest(text)}
    spec["containers"] = [apiserver, *plugin.sidecars]
    spec["volumes"] = list({each["name"]: each for each in (*spec["volumes"], *plugin.volumes)}.values())
    mounts = (*apiserver["volumeMounts"], *plugin.volume_mounts)
    apiserver["volumeMounts"] = list({each["mountPath"]: each for each in mounts}.values())


class Hosted:
    def __init__(self, plane):
        self.plane, self.guest = plane, plane.guest
        self.client, self.namespace = plane.client, plane.namespace

    async def create(self, encryption, mode="manage", *, status=None, **spec):
        _, body = yaml.safe_load_all(EXAMPLE.read_text())
        body["metadata"] = {"name": "main", "labels": {"planekeeper.io/mode": mode}}
        body["spec"] |= {"secretEncryption": encryption} | spec
        if encryption is None:
            del body["spec"]["secretEncryption"]
        await self.client.create(HOSTED_CONTROL_PLANES, self.namespace, body)
        if status:
            await self.patch({"status": status}, subresource="status")

    async def get(self):
        return await self.client.get(HOSTED_CONTROL_PLANES, self.namespace, "main")

    async def patch(self, body, **options):
        await self.client.patch(HOSTED_CONTROL_PLANES, self.namespace, "main", body, **options)

    async def set(self, encryption):
        await self.patch(
            [{"op": "add", "path": "/spec/secretEncryption", "value": encryption}], kind=JSON_PATCH
        )

    async def until(self, reason, naming=""):
        """`status.secretEncryption`, once the condition has this reason for the present spec."""

        async def reached():
            plane = await self.get()
            status = plane.get("status", {})
            shown = json.dumps(status, indent=1)
            condition = next((c for c in status.get("conditions", []) if c["type"] == CONDITION), {})
            assert condition.get("observedGeneration") == plane["metadata"]["generation"], shown
            assert (condition["reason"], naming in condition["message"]) == (reason, True), shown
            return status

        return (await eventually(reached, timeout=240)).get("secretEncryption", {})

    async def done(self):
        return await self.until("ReEncryptionCompleted", "Stored objects are")

    async def hypershift_rolls_out(self, *keys):
        text, plugin = as_hypershift(*keys)
        await self.plane.put_secret(CONFIG_SECRET, **{"config.yaml": text})
        template = (await self.guest.workload())["spec"]["template"]
        deploy(template, text, plugin)
        await self.client.patch(
            DEPLOYMENTS, self.namespace, "kube-apiserver", {"spec": {"template": template}}
        )

    async def generation(self):
        return (await self.guest.workload())["metadata"]["generation"]

    async def containers(self):
        spec = (await self.guest.workload())["spec"]["template"]["spec"]
        return [*spec["containers"], *spec.get("initContainers", ())]

    async def mirror(self):
        secret = await self.client.get(SECRETS, self.namespace, CONFIG_SECRET)
        return base64.b64decode(secret["data"]["config.yaml"])

    async def events(self, reason):
        return [each for each in await self.client.list(EVENTS, self.namespace) if each["reason"] == reason]

    async def assert_all_under(self, key):
        for resource in ("secrets", "configmaps") if key.kms else ("secrets",):
            await self.plane.assert_all_under(f"{key.provider}:{key.name}", resource)


def chain(status):
    return [(e["from"]["fingerprint"], e["to"]["fingerprint"], e["state"]) for e in status.get("history", [])]
