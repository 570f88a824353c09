"""The sealed copy, in a real guest."""

import pytest

from service.api.meta import Object
from service.guest.escrow import ESCROWS
from service.keys.patterns import ESCROW
from service.kube.client import JSON_PATCH
from service.kube.resources import CRDS, Resource
from tests.rotation_e2e import steps
from tests.rotation_e2e.test_canary_rights import SWEEP_ONLY, limit_to
from tests.support import eventually
from tests.support.escrow import OTHER_IDENTITY, OTHER_RECIPIENT, RECIPIENT, escrowed, sealed_names

ADMISSION = "admissionregistration.k8s.io"
POLICIES = Resource(ADMISSION, "v1", "validatingadmissionpolicies", "ValidatingAdmissionPolicy", False)
BINDINGS = Resource(ADMISSION, "v1", f"{POLICIES.plural[:-3]}ybindings", f"{POLICIES.kind}Binding", False)


async def until_sealed(plane, names, *identity):
    async def holds():
        assert await sealed_names(plane.guest, *identity) == names
        return True

    await eventually(holds)
    await plane.policy.until(lambda status: escrowed(status, "Sealed"))


async def refuse_writes(guest):
    rule = {"apiGroups": [ESCROWS.group], "apiVersions": ["*"], "operations": ["*"], "resources": ["*"]}
    spec = {
        "matchConstraints": {"resourceRules": [rule]},
        "validations": [{"expression": "false", "reason": "Forbidden"}],
    }
    await guest.client.create(POLICIES, None, {"metadata": {"name": "no"}, "spec": spec})
    binding = {"policyName": "no", "validationActions": ["Deny"]}
    await guest.client.create(BINDINGS, None, {"metadata": {"name": "no"}, "spec": binding})


async def test_a_key_writes_only_once_it_is_sealed_and_each_check_repairs_the_copy(
    make_plane, start_controller
):
    plane = await make_plane()
    guest = plane.guest
    await refuse_writes(guest)
    await start_controller(args=[f"--escrow-recipient={RECIPIENT}", "--verify-interval=1s"])
    await plane.apply(resources=["*.*"], previousKeysLimit=0)
    await plane.policy.blocked("AwaitingEscrow", "denied", phase="ReadOnlyDeploy")
    assert escrowed(await plane.policy.status(), "SealFailed")
    await plane.assert_all_under("identity")

    await guest.client.delete(BINDINGS, None, "no")
    first = (await plane.policy.ready(completed=1))["activeKey"]["name"]
    await until_sealed(plane, {first})

    damage = [
        {"op": "replace", "path": f"/spec/keys/{(await plane.keyring()).active}/sealed", "value": "AAAA"}
    ]
    await guest.client.patch(ESCROWS, None, "keys", damage, kind=JSON_PATCH)
    await until_sealed(plane, {first})
    await guest.client.delete(ESCROWS, None, "keys")
    await until_sealed(plane, {first})

    await plane.policy.set(escrow={"recipients": [OTHER_RECIPIENT]})
    await until_sealed(plane, {first}, OTHER_IDENTITY)
    assert await sealed_names(guest) == set()


@pytest.mark.long
async def test_a_deleted_or_edited_definition_is_repaired_and_a_revoked_key_leaves(
    make_plane, start_controller
):
    plane = await make_plane()
    await start_controller(args=["--verify-interval=1s"])
    await plane.apply(escrow={"recipients": [RECIPIENT]})
    first = (await plane.policy.ready(completed=1))["activeKey"]["name"]
    deleted = await plane.guest.client.get(CRDS, None, ESCROW, Object)
    await plane.guest.client.delete(CRDS, None, ESCROW)

    async def is_made_again():
        found = await plane.guest.client.find(CRDS, None, ESCROW, Object)
        return found and found.metadata.uid != deleted.metadata.uid

    await eventually(is_made_again)
    await until_sealed(plane, {first})
    unserve = [{"op": "replace", "path": "/spec/versions/0/served", "value": False}]
    await plane.guest.client.patch(CRDS, None, ESCROW, unserve, kind=JSON_PATCH)

    await plane.policy.set(revokedKeys=[first])
    status = await plane.policy.until(lambda status: status.get("revokedKeys"))
    assert await sealed_names(plane.guest) == {status["activeKey"]["name"]}


@pytest.mark.long
async def test_without_the_rights_required_stalls_and_auto_goes_on_and_says_so(make_plane, start_controller):
    plane = await make_plane()
    await limit_to(plane, SWEEP_ONLY)
    await start_controller(args=[f"--escrow-recipient={RECIPIENT}"])
    await plane.apply(escrow={"mode": "Required"})
    await steps.stalled(plane.policy, "EscrowUnavailable", f"create {ESCROW}")
    assert (await plane.guest.workload())["metadata"]["generation"] == 1

    await plane.policy.set(escrow={"mode": "Auto"})
    assert escrowed(await plane.policy.ready(completed=1), "Forbidden")
