"""`planekeeper report`: every apiserver in the cluster, and whether it is within policy."""

import click

from service.cli.common import flags
from service.cli.common.cluster import ClusterFlags, cluster_flags
from service.cli.common.exits import Exit, finish
from service.cli.common.terminal import Terminal, warn
from service.cli.report import view
from service.operations.reporting import gather


@click.command("report")
@click.option("-A", "--all-namespaces", is_flag=True, help="The default, unless -n is given.")
@click.option(
    "--max-key-age",
    type=flags.seconds,
    metavar="DURATION",
    help="Such as 90d. Exit with 1 unless every apiserver is shown to have a key no older than this.",
)
@click.option("-o", "--output", type=click.Choice(["table", "json", "yaml", "csv", "html"]), default="table")
@cluster_flags
def command(cluster: ClusterFlags, all_namespaces: bool, max_key_age: float | None, output: str) -> None:
    """List every apiserver in the cluster, those with no policy too, and why each is out of policy.

    It reads no Secret and asks no guest.
    """

    async def main() -> Exit:
        async with cluster.open() as reader:
            namespace = None if all_namespaces else cluster.namespace
            report = await gather(reader.client, namespace, max_key_age, warn)
        terminal = Terminal()
        if output == "table":
            terminal.show(view.as_table(report))
        elif output == "csv":
            terminal.write(view.as_csv(report))
        elif output == "html":
            terminal.write(view.as_page(report))
        else:
            terminal.dump(report, output)
        return Exit.NO if report.past_max_key_age else Exit.OK

    finish(main)
