"""kubectl's flags, the names that commands take, and the connection to the management cluster."""

import functools
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Any

import anyio
import click

from service.api.meta import Named
from service.cli.common import flags
from service.kube.client import connect
from service.kube.credentials import load_credentials
from service.kube.errors import CredentialsError, KubeError, TransportError
from service.kube.resources import (
    DEPLOYMENTS,
    ENCRYPTION_POLICIES,
    ENCRYPTION_POLICY_SETS,
    HOSTED_CONTROL_PLANES,
    STATEFUL_SETS,
    Resource,
)
from service.operations.targets import Target
from service.reconcilers.encryption.reader import Reader

_SHORT_NAMES = {
    ENCRYPTION_POLICIES: ["encpol"],
    ENCRYPTION_POLICY_SETS: ["encset", "set"],
    HOSTED_CONTROL_PLANES: ["hcp"],
    DEPLOYMENTS: ["deploy"],
    STATEFUL_SETS: ["sts"],
}
_COMPLETION_SECONDS = 3


@dataclass(frozen=True, slots=True)
class ClusterFlags:
    kubeconfig: str | None
    context: str | None
    namespace: str | None

    @asynccontextmanager
    async def open(self) -> AsyncIterator[Reader]:
        """In the namespace that was asked for, else the context's."""
        credentials = await load_credentials(self.kubeconfig, self.context)
        try:
            async with connect(credentials) as client:
                yield Reader(client, self.namespace or str(credentials.namespace))
        except CredentialsError as error:
            raise CredentialsError(f"the kubeconfig cannot be used: {error}") from None
        except TransportError as error:
            host = credentials.server.rpartition("@")[2]  # a URL can hold a password
            raise TransportError(f"no usable answer from {host}: {error}") from None


def cluster_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Passes them on as one argument, `cluster`."""

    @click.option("-n", "--namespace", type=flags.namespace_name, metavar="NAME", help="Else the context's.")
    @click.option(
        "--kubeconfig", type=click.Path(), metavar="FILE", help="Else $KUBECONFIG or ~/.kube/config."
    )
    @click.option("--context", metavar="NAME", help="Else the kubeconfig's current one.")
    @functools.wraps(command)
    def with_cluster(kubeconfig: str | None, context: str | None, namespace: str | None, **rest: Any) -> None:
        command(cluster=ClusterFlags(kubeconfig, context, namespace), **rest)

    return with_cluster


output_flag = click.option(
    "-o", "--output", type=click.Choice(["json", "yaml"]), help="Print data, not text."
)


def target_argument(*others: Resource, required: bool = True) -> flags.Decorator:
    """NAME is a policy's. KIND/NAME also takes the kinds in `others`."""
    kinds = (ENCRYPTION_POLICIES, *others)

    def target(text: str) -> Target:
        kind, slash, name = text.rpartition("/")
        for each in kinds:
            spellings = (each.kind.lower(), each.plural, *_SHORT_NAMES[each])
            if not slash or kind.lower().removesuffix(f".{each.group}") in spellings:
                return Target(each, flags.object_name(name))
        raise ValueError(f"the kind must be {' or '.join(each.kind.lower() for each in kinds)}")

    metavar = "NAME" if required else "[NAME]"
    return click.argument("target", type=target, required=required, metavar=metavar, shell_complete=_names)


def _names(ctx: click.Context, _: click.Parameter, incomplete: str) -> list[str]:
    cluster = ClusterFlags(*(ctx.params.get(name) for name in ("kubeconfig", "context", "namespace")))

    kind, slash, start = incomplete.rpartition("/")
    resource = ENCRYPTION_POLICY_SETS if kind in _SHORT_NAMES[ENCRYPTION_POLICY_SETS] else ENCRYPTION_POLICIES

    async def names() -> list[str]:
        if slash and resource == ENCRYPTION_POLICIES:
            return []
        with anyio.move_on_after(_COMPLETION_SECONDS):
            async with cluster.open() as reader:
                found = await reader.client.list(resource, reader.namespace, Named, metadata_only=True)
                return [kind + slash + each.name for each in found if each.name.startswith(start)]
        return []

    try:
        return anyio.run(names)
    except KubeError:  # an error would land in the middle of the command line
        return []
