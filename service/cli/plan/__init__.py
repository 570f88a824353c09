"""`planekeeper plan`: what applying a policy would do. It writes nothing."""

import click
import msgspec

from service import documents
from service.api.meta import Json
from service.api.policy import EncryptionPolicy
from service.cli import files
from service.cli.cluster import Cluster, cluster_flags, output_flag
from service.cli.exits import Exit, Failure, finish
from service.cli.plan.checks import examine
from service.cli.plan.controller import Account
from service.cli.plan.report import Plan
from service.cli.policy_file import LAST_APPLIED, policies_in
from service.cli.terminal import Terminal
from service.cli.text import line
from service.kube.client import Client, decode
from service.kube.errors import ApiError, Conflict, NotFound
from service.kube.resources import ENCRYPTION_POLICIES
from service.kube.transport import Request

_ATTEMPTS = 5


@click.command("plan")
@click.option("-f", "--filename", required=True, type=click.Path(), metavar="FILE", help="Or - for stdin.")
@click.option(
    "--controller",
    type=Account.parse,
    metavar="NAMESPACE/NAME",
    help="The controller's ServiceAccount. Else it is looked for.",
)
@output_flag
@cluster_flags
def command(cluster: Cluster, filename: str, controller: Account | None, output: str | None) -> None:
    """Check a policy and show what it would do. Nothing is written.

    It exits with 1 if the rotation would stall, and with 2 if the file is not valid.
    """
    try:
        policies = policies_in(files.read(filename))
    except documents.DocumentError as error:
        raise Failure(Exit.BAD_INPUT, f"{filename}: {error}") from None

    async def main() -> Exit:
        plans = []
        async with cluster.open() as reader:
            for document in policies:
                metadata = document["metadata"]
                namespace = metadata["namespace"] = metadata.get("namespace") or reader.namespace
                if cluster.namespace not in (None, namespace):
                    message = f"{filename} says namespace {namespace}, but -n says {cluster.namespace}"
                    raise Failure(Exit.BAD_INPUT, message)
                plans.append(plan := Plan(f"{namespace}/{metadata['name']}"))
                await examine(plan, await _admitted(plan, document, reader.client), reader.client, controller)
        if output:
            Terminal().dump({"plans": [plan.document() for plan in plans]}, output)
        else:
            Terminal().show([each for plan in plans for each in (line(), *plan.lines())][1:])
        return Exit.NO if any(plan.failed for plan in plans) else Exit.OK

    finish(main)


async def _admitted(plan: Plan, document: Json, client: Client) -> EncryptionPolicy:
    """The policy as the apiserver would store it or, if that cannot be asked, as the file has it."""
    try:
        policy = await _dry_run(document, client)
    except ApiError as error:
        if error.code in (400, 422) or error.details.kind == "namespaces":
            raise Failure(Exit.BAD_INPUT, f"{plan.policy} would be refused: {error.cause}") from None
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
