"""`planekeeper plan`: what applying a policy would do. It writes nothing."""

import click

from service.cli.common import files, flags
from service.cli.common.cluster import ClusterFlags, cluster_flags, output_flag
from service.cli.common.exits import CommandError, Exit, finish
from service.cli.common.terminal import Terminal
from service.cli.common.text import line
from service.cli.plan import view
from service.operations.preflight.admission import admitted
from service.operations.preflight.checks import examine
from service.operations.preflight.controller import Account
from service.operations.preflight.plan import Plan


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
    """Check a policy and show what it would do. Nothing is written.

    It exits with 1 if the rotation would stall, and with 2 if the file is not valid.
    """
    policies = files.policies(filename)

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
        if output:
            Terminal().dump({"plans": [plan.document() for plan in plans]}, output)
        else:
            Terminal().show([each for plan in plans for each in (line(), *view.lines(plan))][1:])
        return Exit.NO if any(plan.failed for plan in plans) else Exit.OK

    finish(main)
