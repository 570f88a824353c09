"""Whether the apiserver would take a policy, asked in a dry run."""

import msgspec

from service import documents
from service.api.meta import Json
from service.api.policy import EncryptionPolicy
from service.kube.client import Client, decode
from service.kube.errors import ApiError, Conflict, NotFound
from service.kube.resources import ENCRYPTION_POLICIES
from service.kube.transport import Request
from service.operations.errors import BadInput
from service.operations.policy_file import LAST_APPLIED
from service.operations.preflight.plan import Plan

_ATTEMPTS = 5


async def admitted(plan: Plan, document: Json, client: Client) -> EncryptionPolicy:
    """The policy as the apiserver would store it or, if that cannot be asked, as the file has it."""
    try:
        policy = await _dry_run(document, client)
    except ApiError as error:
        if error.code in (400, 422) or error.details.kind == "namespaces":
            raise BadInput(f"{plan.policy} would be refused: {error.cause}") from None
        if error.code not in (403, 404):
            raise
        why = "The CRD is not installed" if isinstance(error, NotFound) else error.cause
        plan.note("warning", f"{why}, so the policy was checked only against this release's schema")
        return documents.convert(document, EncryptionPolicy)
    plan.note("ok", "The apiserver accepts the policy in a dry run")
    return policy


async def _dry_run(document: Json, client: Client, attempts: int = _ATTEMPTS) -> EncryptionPolicy:
    """A create or a replace. An apply would merge a new `spec.key` with another field manager's old one."""
    namespace, name = document["metadata"]["namespace"], document["metadata"]["name"]
    live = await client.find(ENCRYPTION_POLICIES, namespace, name, EncryptionPolicy)
    request = Request(
        "PUT" if live else "POST",
        ENCRYPTION_POLICIES.path(namespace, name if live else None),
        {"dryRun": "All", "fieldValidation": "Strict"},
        msgspec.json.encode(_over(live, document) if live else document),
    )
    try:
        return decode(await client.send(request), EncryptionPolicy, "the policy")
    except Conflict:  # the controller wrote its status
        if attempts == 1:
            raise
        return await _dry_run(document, client, attempts - 1)


def _over(live: EncryptionPolicy, document: Json) -> Json:
    """With what `kubectl apply` would leave in place: approvals, and the trigger that `rotate` set."""
    metadata, spec, annotations = document["metadata"], document["spec"], live.metadata.annotations
    metadata = metadata | {
        "resourceVersion": live.metadata.resource_version,
        "annotations": annotations | metadata.get("annotations", {}),
    }
    if live.spec.rotation.trigger and '"trigger":' not in annotations.get(LAST_APPLIED, ""):
        spec = spec | {"rotation": {"trigger": live.spec.rotation.trigger} | spec.get("rotation", {})}
    return document | {"metadata": metadata, "spec": spec}
