"""`planekeeper report`: every apiserver in the cluster, from five lists."""

from collections.abc import AsyncIterator
from contextlib import suppress
from datetime import UTC, datetime, timedelta

import click
import msgspec
from msgspec.structs import replace

from service.api.hypershift import ControlPlaneSpec, HostedControlPlane, SecretEncryption
from service.api.meta import Object, timestamp
from service.api.policy import EncryptionPolicy
from service.api.workloads import Pod, Workload
from service.cli import flags, report_forms
from service.cli.cluster import Cluster, cluster_flags
from service.cli.exits import Exit, finish
from service.cli.terminal import Terminal
from service.kube.client import Client, UnexpectedReply, decode
from service.kube.errors import NotFound
from service.kube.resources import (
    DEPLOYMENTS,
    ENCRYPTION_POLICIES,
    HOSTED_CONTROL_PLANES,
    PODS,
    STATEFUL_SETS,
    Resource,
)
from service.rotation.fleet import inventory
from service.rotation.fleet.inventory import Report

_STATIC_PODS = "kube-system"


class _Listed(Workload, frozen=True, kw_only=True):
    """The items of a built-in list do not say their kind."""

    kind: str = ""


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
def command(cluster: Cluster, all_namespaces: bool, max_key_age: float | None, output: str) -> None:
    """List every apiserver in the cluster, those with no policy too, and why each is out of policy.

    It reads no Secret and asks no guest.
    """

    async def main() -> Exit:
        async with cluster.open() as reader:
            report = await _gather(reader.client, None if all_namespaces else cluster.namespace, max_key_age)
        terminal = Terminal()
        if output == "table":
            terminal.show(report_forms.as_table(report))
        elif output == "csv":
            terminal.write(report_forms.as_csv(report))
        elif output == "html":
            terminal.write(report_forms.as_page(report))
        else:
            terminal.dump(report, output)
        return Exit.NO if report.past_max_key_age else Exit.OK

    finish(main)


async def _gather(client: Client, namespace: str | None, max_key_age: float | None) -> Report:
    """A list that is refused ends it: a report with a gap must not pass for a whole one."""
    found, policies, planes = list[inventory.Found](), list[EncryptionPolicy](), list[HostedControlPlane]()
    with suppress(NotFound):  # no such CRD
        policies += await client.list(ENCRYPTION_POLICIES, namespace, EncryptionPolicy)
    with suppress(NotFound):
        planes += [_plane(each) async for each in _items(client, HOSTED_CONTROL_PLANES, namespace)]
    for resource in (DEPLOYMENTS, STATEFUL_SETS):
        async for item in _items(client, resource, namespace):
            found.append(inventory.look_at(replace(decode(item, _Listed, str(resource)), kind=resource.kind)))
    if namespace in (None, _STATIC_PODS):
        found += inventory.static_pods(await client.list(PODS, _STATIC_PODS, Pod))

    now, limit = datetime.now(UTC), timedelta(seconds=max_key_age) if max_key_age else None
    return Report(
        timestamp(now),
        client.server.partition("://")[2].rpartition("@")[2],  # a URL can hold a password
        namespace,
        round(max_key_age) if max_key_age else None,
        inventory.entries(found, policies, planes, now, limit),
    )


async def _items(client: Client, resource: Resource, namespace: str | None) -> AsyncIterator[msgspec.Raw]:
    """Page by page: a cluster's Deployments may not fit in memory."""
    async for page in client.pages(resource, namespace):
        for item in page.items or ():
            yield item


def _plane(item: msgspec.Raw) -> HostedControlPlane:
    try:
        return decode(item, HostedControlPlane, HOSTED_CONTROL_PLANES.kind)
    except UnexpectedReply as error:  # not every CRD in use has a schema
        plane = decode(item, Object, HOSTED_CONTROL_PLANES.kind)
        Terminal(stderr=True).say(f"Warning: {plane.key}: {error}")
        return HostedControlPlane(plane.metadata, ControlPlaneSpec(secret_encryption=SecretEncryption()))
