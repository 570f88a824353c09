"""Names, configs and sidecars: our own cases always, and HyperShift's vectors where they are at hand."""

import hashlib

import pytest
import yaml
from msgspec.structs import replace

from service.api.blockers import Blocked, Reason
from service.api.hypershift import AWS_IMAGE_ANNOTATION, IBM_IMAGE_ANNOTATION, AzureKey, KeyStatus
from service.api.workloads import PodSpec
from service.hypershift import names, rendering, running, wishes
from service.hypershift.sources import Source, aescbc_key, source_of
from service.hypershift.wishes import Images
from service.keys import config
from service.keys.key import PLAINTEXT, Key, Kms
from tests.hostedcontrolplane.planes import THEIR_IMAGES, TWINS, aws, azure, ibm, key, ring_of, source
from tests.support import upstream

WORKLOAD_IDENTITY = {"keyVaultType": "ManagedHSM", "workloadIdentity": {"clientID": "KMS_CLIENT_ID"}}
TENANT = {"platform": {"azure": {"tenantID": "TENANT_ID"}}}
UNMANAGED = {"auth": {"type": "Unmanaged", "unmanaged": {"credentials": {"name": "ibm-credentials"}}}}


def by_name(items):
    return {item["name"]: item for item in items}


def sockets(revision):
    return [(each.name, each.kms.endpoint) for each in config.parse(revision.config)["secrets"] if each.kms]


def test_an_aes_name_is_the_published_fnv_1_hash():
    assert names.aescbc_name(b"foobar") == f"key-{0x31F0B262}"


def test_fingerprints_are_hashes_of_the_identity():
    def digest(text):
        return hashlib.sha256(text.encode()).hexdigest()

    assert aescbc_key("s", b"k").fingerprint == digest(f"s/{digest('k')}")
    assert key(aws("x")).fingerprint == digest("arn:x")
    assert key(azure("1", keyVaultType="KeyVault")).fingerprint == digest("vault/etcd/1")
    assert key(azure("1", keyVaultType="ManagedHSM")).fingerprint == digest("vault/etcd/1/ManagedHSM")
    assert key(ibm(2, 3)).fingerprint == digest("crk-2/instance-1/2")


def test_json_is_escaped_as_go_does():
    assert names.go_json({"a": "<é&\u2028"}) == '{"a":"\\u003cé\\u0026\\u2028"}'


@pytest.mark.parametrize("spec", [azure, aws])
def test_sockets_swap_at_promotion_and_each_sidecar_follows_its_key(spec):
    one, two = key(spec("1")), key(spec("2"))
    before, after = (rendering.render(ring_of(*keys)) for keys in ((one, two), (two, one)))
    (_, active), (_, backup) = sockets(before)
    assert ("active" in active, "backup" in backup) == (True, True)
    assert sockets(after) == [(two.name, active), (one.name, backup)]
    for revision in (before, after):
        served = running.sources_in(revision.plugin().sidecars)
        assert sorted((each.kms_name, f"unix://{path}") for path, each in served.items()) == sorted(
            sockets(revision)
        )


def test_a_third_key_found_at_takeover_gets_a_socket_and_ports_of_its_own():
    revision = rendering.render(ring_of(*(key(azure(version)) for version in "123")))
    assert len({endpoint for _, endpoint in sockets(revision)}) == 3
    assert len({sidecar["ports"][0]["containerPort"] for sidecar in revision.plugin().sidecars}) == 3


def test_an_old_key_gets_the_new_keys_images_but_keeps_its_region():
    old, new = key(aws("old", region="eu-west-1"), THEIR_IMAGES), key(aws("new"))
    sidecars = by_name(rendering.render(ring_of(old, new, target=new.id)).plugin().sidecars)
    assert {sidecar["image"] for sidecar in sidecars.values()} == {"aws-image", "minter-image"}
    assert "--region=eu-west-1" in sidecars["aws-kms-active"]["args"]


def test_identity_stands_last_even_if_the_adopted_config_lacked_it():
    local = aescbc_key("s", b"\xf1" * 32)
    parsed = config.parse(rendering.render(ring_of(local)).config)
    assert [each.id for each in parsed["secrets"]] == [local.id, PLAINTEXT.id]


@pytest.mark.parametrize(
    "spec",
    [azure("1"), azure("1", **WORKLOAD_IDENTITY), aws("$(HOME) --key=x"), ibm(2, 10), ibm(1, **UNMANAGED)],
)
def test_a_sidecar_reads_back_as_the_key_that_it_was_made_from(spec):
    made = key(spec, **TENANT)
    sidecars = rendering.render(ring_of(made)).plugin().sidecars
    (found,) = running.sources_in(sidecars).values()
    assert found == source_of(made)


def test_the_kubelet_is_kept_from_expanding_variables_in_a_users_text():
    sidecars = by_name(rendering.render(ring_of(key(aws("$(HOME)")))).plugin().sidecars)
    assert sidecars["aws-kms-active"]["args"][0] == "--key=arn:$$(HOME)"


@pytest.mark.parametrize(
    ("spec", "annotation"), [(aws("x"), AWS_IMAGE_ANNOTATION), (ibm(1), IBM_IMAGE_ANNOTATION)]
)
def test_an_annotation_overrides_the_image_flag(spec, annotation):
    assert source(spec, annotations={annotation: "mine"}).access.image == "mine"


@pytest.mark.parametrize(
    ("spec", "images", "naming"),
    [
        (azure("1"), Images(), "--azure-kms-image"),
        (aws("x"), Images(aws="a"), "--token-minter-image"),
        (ibm(1), Images(), "--ibmcloud-kms-image"),
        (azure(""), THEIR_IMAGES, "activeKey.keyVersion"),
        (azure("1", **WORKLOAD_IDENTITY), THEIR_IMAGES, "platform.azure.tenantID"),
        (aws("x", backupKey={}), THEIR_IMAGES, "backupKey.arn"),
        (ibm(), THEIR_IMAGES, "keyList"),
        (ibm(1, auth={"type": "Unmanaged"}), THEIR_IMAGES, "credentials.name"),
        ({"type": "kms", "kms": {"provider": "GCP"}}, THEIR_IMAGES, "provider"),
    ],
)
def test_what_is_missing_is_named(spec, images, naming):
    with pytest.raises(Blocked, match=naming) as raised:
        source(spec, images)
    assert raised.value.blocker.reason.stalls


def test_the_kms_api_version_in_use_is_kept():
    assert wishes.api_version("new", [PLAINTEXT, key(aws("old"), version="v1")]) == "v1"
    assert wishes.api_version("new", [PLAINTEXT]) == "v2"
    assert key(ibm(1), version="v1").kms.api_version == "v2"


def test_two_keys_with_one_name_stall():
    local, twin = (aescbc_key("s", secret) for secret in TWINS)
    remote = key(aws("one"))
    for wanted, held in (
        ([twin], [local]),
        ([local, twin], []),
        ([replace(remote, fingerprint="x")], [remote]),
    ):
        with pytest.raises(Blocked) as raised:
            wishes.refuse_collisions(wanted, held)
        assert raised.value.blocker.reason is Reason.KEY_NAME_COLLISION
    wishes.refuse_collisions([aescbc_key("renamed", local.secret), key(ibm(2))], [local, key(ibm(1))])


def test_a_policys_kms_key_is_never_given_a_clouds_sidecar():
    with pytest.raises(Blocked, match="vault-1"):
        rendering.render(ring_of(Key("kms", "vault-1", kms=Kms("unix:///kms.sock"))))


def test_mounts_and_volumes_that_serve_something_else_are_not_claimed():
    mounts = [{"name": "scratch", "mountPath": "/tmp"}, {"name": "kms-socket", "mountPath": "/opt"}]
    apiserver = {"name": "kube-apiserver", "volumeMounts": mounts}
    other = {"name": "webhook", "volumeMounts": [{"name": "pod-identity-token", "mountPath": "/token"}]}
    claimed = rendering.layout_of(PodSpec(containers=[apiserver, other]), apiserver).claimed
    assert claimed.mounts == ("/opt",)
    assert ("kms-socket" in claimed.volumes, "pod-identity-token" in claimed.volumes) == (True, False)


def local_key(given):
    return aescbc_key(given["secretName"], bytes.fromhex(given["keyHex"]))


@pytest.mark.parametrize("vector", upstream.cases("keys", "aescbc", "collision"))
def test_aescbc_vectors_are_met(vector):
    made = local_key(vector["input"])
    found = (made.name, made.fingerprint, source_of(made).key.aescbc.data_hash)
    assert found == (vector["name"], vector["fingerprint"], vector["dataHash"])


@upstream.needed
def test_the_colliding_pair_stalls():
    first, second = (local_key(vector["input"]) for vector in upstream.cases("keys", "collision"))
    with pytest.raises(Blocked, match=first.name):
        wishes.refuse_collisions([second], [first])


@pytest.mark.parametrize("vector", upstream.cases("keys", "aws"))
def test_aws_vectors_are_met(vector):
    made = key(aws("", activeKey=vector["input"]))
    assert (made.name, made.fingerprint) == (vector["name"], vector["fingerprint"])


@pytest.mark.parametrize("vector", upstream.cases("keys", "azure"))
def test_azure_vectors_are_met(vector):
    given = vector["input"]
    named = KeyStatus("Azure", azure=AzureKey(given["keyVaultName"], given["keyName"], given["keyVersion"]))
    made = Source(named, managed_hsm=given["keyVaultType"] == "ManagedHSM")
    assert (made.kms_name, made.fingerprint) == (vector["name"], vector["fingerprint"])


@pytest.mark.parametrize("vector", upstream.cases("keys", "ibmcloud"))
def test_ibm_vectors_are_met(vector):
    made = key(ibm(**vector["input"]))
    assert (made.name, made.fingerprint) == (vector["name"], vector["status_fingerprint"])


@pytest.mark.parametrize(
    "vector", upstream.cases("configs", "configs"), ids=lambda v: f"{v.get('provider')}-{v.get('case')}"
)
def test_config_vectors_are_met_to_the_byte(vector):
    given, provider = vector["input"], vector["provider"]
    if provider == "aescbc":
        hexes = filter(None, map(given.get, ("writeKeyHex", "readKeyHex")))
        keys = [aescbc_key("any", bytes.fromhex(each)) for each in hexes]
    else:
        named = list(filter(None, map(given.get, ("write", "read"))))
        specs = {
            "aws": [aws("", activeKey=each) for each in named],
            "azure": [azure("", activeKey=each, keyVaultType=given.get("keyVaultType")) for each in named],
            "ibmcloud": [ibm(keyList=given.get("keyList"))],
        }[provider]
        keys = [key(spec, version=given["kmsAPIVersion"]) for spec in specs]
    revision = rendering.render(ring_of(*keys))
    assert yaml.safe_load(revision.config) == yaml.safe_load(vector["yaml"])
    assert revision.config_hash == vector["hash"]


def vault(**more):
    names = {"keyVaultName": "example-vault", "keyName": "etcd-key"}
    return [azure("", activeKey=names | {"keyVersion": f"{r}-version"}, **more) for r in ("write", "read")]


SPECS = {
    "aws": [aws(f"aws:kms:us-east-1:111122223333:key/{role}") for role in ("write", "read")],
    "azure-managed-identity": vault(),
    "azure-workload-identity-managed-hsm": vault(**WORKLOAD_IDENTITY),
    "ibmcloud-managed": [ibm(1, 2)],
    "ibmcloud-unmanaged": [ibm(1, 2, **UNMANAGED)],
}


@upstream.needed
@pytest.mark.parametrize("case", SPECS)
def test_sidecar_vectors_are_met(case):
    images = Images("AZURE_KMS_IMAGE", "AWS_KMS_IMAGE", "IBM_KMS_IMAGE", "TOKEN_MINTER_IMAGE")
    plugin = rendering.render(ring_of(*(key(spec, images, **TENANT) for spec in SPECS[case]))).plugin()
    vectors = upstream.vectors("sidecars")
    assert vectors.keys() == {"source", *SPECS}
    vector = vectors[case]
    assert by_name(plugin.sidecars) == by_name(vector["containers"])
    assert by_name(plugin.volumes) == by_name(vector["volumes"])
    assert list(plugin.volume_mounts) == vector["apiserverVolumeMounts"]
