"""What a real apiserver makes of the CRD's schema and CEL rules."""

import pytest

from service import documents
from service.api.policy import EncryptionPolicy
from service.kube.errors import ApiError
from service.kube.resources import ENCRYPTION_POLICIES
from tests.rotation_e2e.steps import RELOAD
from tests.support.rotation import Policy, policy_body

KMS = {"name": "vault", "endpoint": "unix:///kms/vault.sock"}
SIDECAR = {"name": "kms", "image": "example.com/kms"}


@pytest.fixture
async def policy(sandbox, namespace, policy_crd):
    await sandbox.create_namespace(namespace)
    policy = Policy(sandbox.client, namespace)
    yield policy
    await policy.delete()


@pytest.mark.parametrize(
    ("spec", "complaint"),
    [
        ({"key": {}}, "exactly one"),
        ({"key": {"generated": {}, "plaintext": {}}}, "exactly one"),
        ({"key": {"generated": {"cipher": "rot13"}}}, "cipher"),
        ({"key": {"secretRef": {"name": "other/key"}}}, "secretRef.name"),
        ({"key": {"kms": KMS | {"name": "a:b"}}}, "kms.name"),
        ({"key": {"kms": KMS | {"name": "vault~2"}}}, "kms.name"),
        ({"key": {"kms": KMS | {"endpoint": "/kms/vault.sock"}}}, "kms.endpoint"),
        ({"key": {"kms": KMS | {"timeout": "0s"}}}, "positive"),
        ({"key": {"kms": KMS | {"sidecars": [SIDECAR, SIDECAR]}}}, "Duplicate"),
        ({"key": {"kms": KMS | {"sidecars": [{"name": "kms"}]}}}, "image"),
        ({"delivery": {"mode": "Reload"}}, "reload must be set"),
        ({"delivery": RELOAD | {"mode": "Rollout"}}, "reload must be set"),
        ({"delivery": RELOAD, "key": {"kms": KMS | {"sidecars": [SIDECAR]}}}, "cannot add sidecars"),
        ({"delivery": RELOAD, "key": {"kms": KMS | {"volumes": [{"name": "v"}]}}}, "cannot add sidecars"),
        ({"delivery": RELOAD, "api_server": {"attestation": "Disabled"}}, "needs attestation"),
        ({"api_server": {"kind": "DaemonSet"}}, "kind"),
        ({"api_server": {"name": ".."}}, "apiServer.name"),
        ({"api_server": {"port": 0}}, "port"),
        ({"api_server": {"kubeconfig": {"secretName": "a", "server": "http://127.0.0.1"}}}, "server"),
        ({"resources": []}, "resources"),
        ({"resources": ["Secrets"]}, "resources"),
        ({"resources": ["*"]}, "resources"),
        ({"resources": ["secrets.*"]}, "resources"),
        ({"resources": ["secrets", "secrets"]}, "Duplicate"),
        ({"resources": ["events.events.k8s.io"]}, "share one storage"),
        ({"resources": ["ingresses.extensions"]}, "no longer exists"),
        ({"resources": ["serviceipallocations"]}, "no REST API"),
        ({"rotation": {"every": "30s"}}, "every"),
        ({"rotation": {"every": "0d"}}, "every"),
        ({"rotation": {"holdBefore": ["Migrating"]}}, "holdBefore"),
        ({"previousKeysLimit": 11}, "previousKeysLimit"),
        ({"previousKeysLimit": -1}, "previousKeysLimit"),
    ],
)
async def test_a_bad_spec_is_rejected(policy, spec, complaint):
    with pytest.raises(ApiError, match=complaint) as refusal:
        await policy.create(**spec)
    assert refusal.value.code == 422


async def test_the_workload_and_the_delivery_are_immutable(policy):
    await policy.create()
    for change in (
        {"apiServer": {"name": "b"}},
        {"apiServer": {"kind": "StatefulSet"}},
        {"delivery": RELOAD},
    ):
        with pytest.raises(ApiError, match="immutable"):
            await policy.client.patch(ENCRYPTION_POLICIES, policy.namespace, "main", {"spec": change})


@pytest.mark.parametrize(
    "spec",
    [
        {},
        {"key": {"secretRef": {"name": "mine"}}, "delivery": RELOAD},
        {"key": {"kms": KMS | {"sidecars": [SIDECAR | {"args": ["--key=1"]}]}}},
        {"key": {"plaintext": {}}, "resources": ["*.*", "*.", "*.apps", "widgets.example.com", "events"]},
    ],
)
async def test_the_crd_and_the_model_have_the_same_defaults(policy, spec):
    await policy.create(**spec)
    stored = await policy.client.get(ENCRYPTION_POLICIES, policy.namespace, "main", EncryptionPolicy)
    assert stored.spec == documents.convert(policy_body(**spec), EncryptionPolicy).spec
    assert stored.status.observed_generation == -1
