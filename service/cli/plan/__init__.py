"""`planekeeper plan`: what applying a policy or a set would do. It writes nothing."""

import click

from service.cli.common import files, flags
from service.cli.common.cluster import ClusterFlags, cluster_flags, output_flag
from service.cli.common.exits import CommandError, Exit, finish
from service.cli.common.terminal import Terminal
from service.cli.common.text import line
from service.cli.plan import view
from service.kube.resources import ENCRYPTION_POLICIES, ENCRYPTION_POLICY_SETS
from service.operations.preflight.admission import admitted
from service.operations.preflight.checks import examine
from service.operations.preflight.controller import Account
from service.operations.preflight.plan import Plan
from service.operations.preflight.rollout import plan_sets


def _account(text: str) -> Account:
    namespace, slash, name = text.partition("/")
    if not slash:
        raise ValueError(f"{text!r} is not NAMESPACE/SERVICEACCOUNT")
    return Account(flags.namespace_name(namespace), flags.object_name(name))


@click.command("plan")
@click.option("-f", "--filename", required=True, type=click.Path(), metavar="FILE", help="Or - for stdin.")
@click.option(
    "--controller",
    type=_account,
    metavar="NAMESPACE/NAME",
    help="The controller's ServiceAccount. Else it is looked for.",
)
@output_flag
@cluster_flags
def command(cluster: ClusterFlags, filename: str, controller: Account | None, output: str | None) -> None:
    """Check a policy, or a set and each of its tenants, and show what it would do. It starts nothing.

    It exits with 1 if a rotation would stall, and with 2 if the file is not valid.
    """
    objects = files.objects(filename)
    policies = [each for each in objects if each["kind"] == ENCRYPTION_POLICIES.kind]
    owners = [each for each in objects if each["kind"] == ENCRYPTION_POLICY_SETS.kind]

    async def main() -> Exit:
        plans = []
        async with cluster.open() as reader:
            for document in policies:
                metadata = document["metadata"]
                namespace = metadata["namespace"] = metadata.get("namespace") or reader.namespace
                if cluster.namespace not in (None, namespace):
                    message = f"{filename} says namespace {namespace}, but -n says {cluster.namespace}"
                    raise CommandError(Exit.BAD_INPUT, message)
                plans.append(plan := Plan(f"{namespace}/{metadata['name']}"))
                await examine(plan, await admitted(plan, document, reader.client), reader.client, controller)
            with Terminal(stderr=True).live(wanted=bool(owners)) as draw:
                sets = await plan_sets(
                    owners,
                    reader.client,
                    controller,
                    lambda done, total: draw(f"{done:,} of {total:,} checked"),
                )
        if output:
            of_sets = {"sets": [each.document() for each in sets]} if sets else {}
            Terminal().dump({"plans": [plan.document() for plan in plans]} | of_sets, output)
        else:
            parts = [*map(view.lines, plans), *map(view.set_lines, sets)]
            Terminal().show([each for part in parts for each in (line(), *part)][1:])
        if not all(tenant.answered for each in sets for tenant in each.tenants):
            return Exit.UNKNOWN
        failures = [*(plan.failed for plan in plans), *(each.failed for each in sets)]
        return Exit.NO if any(failures) else Exit.OK

    finish(main)
