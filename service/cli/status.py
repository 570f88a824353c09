"""`planekeeper status`: the fleet, or one rotation."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime

import anyio
import click
import msgspec
from rich.text import Text

from service.api.meta import Json, ObjectKey
from service.api.policy import EncryptionPolicy
from service.api.workloads import Pod, Workload
from service.cli import status_view
from service.cli.cluster import Cluster, Target, cluster_flags, list_policies, output_flag, target_argument
from service.cli.exits import Exit, finish
from service.cli.following import polled
from service.cli.terminal import Terminal
from service.kube.client import decode
from service.kube.errors import ApiError
from service.kube.resources import WORKLOADS
from service.reconcilers.encryption.reader import Reader
from service.rotation.blockers import Blocked


@click.command("status")
@target_argument(required=False)
@click.option("-A", "--all-namespaces", is_flag=True, help="List the policies of every namespace.")
@click.option("-w", "--watch", is_flag=True, help="Keep showing changes, until Ctrl-C.")
@output_flag
@cluster_flags
def command(
    cluster: Cluster, target: Target | None, all_namespaces: bool, watch: bool, output: str | None
) -> None:
    """List policies, or show one with its pods, blockers and history.

    It exits with 1 if a policy that it shows is stalled.
    """
    if target and all_namespaces:
        raise click.UsageError("A policy cannot be found by name across all namespaces; use -n.")

    async def main() -> Exit:
        async with cluster.open() as reader:
            view = _View(reader, target, all_namespaces, output, Terminal(), status_view.Pace())
            return await (view.watch() if watch else view.once())

    finish(main)


@dataclass(frozen=True, slots=True)
class _Snapshot:
    documents: list[Json]
    policies: list[EncryptionPolicy]
    pods: Sequence[Pod] | str = ()


@dataclass(frozen=True, slots=True)
class _View:
    reader: Reader
    target: Target | None
    everywhere: bool
    output: str | None
    terminal: Terminal
    pace: status_view.Pace

    async def once(self) -> Exit:
        seen = await self._read()
        if self.output:
            listed = {"apiVersion": "v1", "kind": "List", "items": seen.documents}
            self.terminal.dump(seen.documents[0] if self.target else listed, self.output)
        elif seen.policies:
            self.terminal.show(self._picture(seen))
        else:
            where = "any namespace" if self.everywhere else f"namespace {self.reader.namespace}"
            Terminal(stderr=True).say(f"There is no EncryptionPolicy in {where}.")
        return Exit.NO if "Stalled" in map(status_view.state, seen.policies) else Exit.OK

    async def watch(self) -> Exit:
        versions: dict[ObjectKey, str] | None = None
        with self.terminal.live(keep=True, wanted=not self.output) as draw:
            async for seen in polled(self._read, 1 if self.target else 2):
                if self.terminal.interactive and not self.output:
                    draw(Text("\n").join(self._picture(seen)))
                    continue
                self._print_changes(seen, versions)
                versions = {policy.key: policy.metadata.resource_version for policy in seen.policies}
        return Exit.OK

    def _print_changes(self, seen: _Snapshot, versions: dict[ObjectKey, str] | None) -> None:
        picture = self._picture(seen)
        if versions is None and not self.output:
            self.terminal.show(picture)
            return
        for index, policy in enumerate(seen.policies):
            if (versions or {}).get(policy.key) == policy.metadata.resource_version:
                continue
            if self.output:
                self.terminal.write("---\n" * (self.output == "yaml"))
                self.terminal.dump(seen.documents[index], self.output)
            elif self.target:
                self.terminal.show([status_view.headline(policy, self._seconds_left(policy))])
            else:
                self.terminal.show([picture[1 + index]])

    def _picture(self, seen: _Snapshot) -> list[Text]:
        now = datetime.now(UTC)
        if not self.target:
            return status_view.fleet(seen.policies, now, namespaces=self.everywhere)
        (policy,) = seen.policies
        return status_view.detail(policy, seen.pods, now, self._seconds_left(policy))

    def _seconds_left(self, policy: EncryptionPolicy) -> float | None:
        return self.pace.seconds_left(policy.status.progress, anyio.current_time())

    async def _read(self) -> _Snapshot:
        reader = self.reader
        if self.target:
            documents = [await self.target.read(reader, Json)]
        else:
            documents = await list_policies(reader.client, None if self.everywhere else reader.namespace)
        for document in documents:
            document["metadata"].pop("managedFields", None)
        policies = [decode(msgspec.json.encode(each), EncryptionPolicy, "a policy") for each in documents]
        wants_pods = self.target and not self.output
        return _Snapshot(documents, policies, await _pods(reader, policies[0]) if wants_pods else ())


async def _pods(reader: Reader, policy: EncryptionPolicy) -> Sequence[Pod] | str:
    """Someone who may read policies but not pods still gets the rest."""
    spec = policy.spec.api_server
    try:
        workload = await reader.find(WORKLOADS[spec.kind], spec.name, Workload)
        return await Reader(reader.client, workload.metadata.namespace).pods(workload) if workload else ()
    except (ApiError, Blocked) as error:
        return f"not known: {error}"
