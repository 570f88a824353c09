"""`planekeeper init`: a policy for the control plane in a namespace. It writes nothing."""

from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

import click

from service import documents
from service.api.meta import Json, Secret, timestamp
from service.api.policy import STATIC_POD
from service.api.workloads import Workload
from service.cli import files, flags
from service.cli.cluster import Cluster, cluster_flags
from service.cli.exits import Exit, Failure, finish
from service.cli.init import draft, planes
from service.cli.init.draft import Draft, Findings
from service.cli.init.keys import Wish
from service.cli.init.planes import Plane, Vendor
from service.cli.kms_plugins import PLUGINS
from service.cli.policy_file import as_written, policies_in
from service.cli.terminal import Terminal
from service.kube.errors import KubeError, NotFound
from service.kube.resources import ENCRYPTION_POLICIES, SECRETS, WORKLOADS
from service.reconcilers.encryption.reader import Reader
from service.reconcilers.encryption.sources import apiserver_container, config_in_template
from service.reconcilers.encryption.store import KeyringStore
from service.rotation import podspec, staticpods, versions

_SHORT_KINDS = {"deploy": "deployment", "sts": "statefulset"}


@click.command("init")
@click.argument("workload", required=False)
@click.option("--name", type=flags.object_name, metavar="NAME", help="The policy's. Else the workload's.")
@click.option(
    "--kubeconfig-secret", metavar="NAME[/KEY]", help="The guest's kubeconfig. Else it is looked for."
)
@click.option("--tls-secret", metavar="NAME", help="A TLS Secret with the files that this kubeconfig names.")
@click.option("--kms", type=click.Choice(list(PLUGINS)), help="Add this plugin.")
@click.option("--key", metavar="ADDRESS", help="The KMS key's ARN or URL.")
@click.option("--image", metavar="IMAGE", help="The plugin's. Else that of the key before.")
@click.option("--kms-secret", type=flags.object_name, metavar="NAME", help="The plugin's credentials.")
@click.option(
    "-f", "--filename", type=click.Path(), metavar="FILE", help="A policy to print the next key for."
)
@click.option("--snippet", is_flag=True, help="Print only the change that the workload's owner needs.")
@cluster_flags
def command(
    cluster: Cluster,
    kms: str | None,
    key: str | None,
    image: str | None,
    kms_secret: str | None,
    filename: str | None,
    snippet: bool,
    **choices: Any,
) -> None:
    """Print a policy for the control plane in a namespace. Nothing is written.

    WORKLOAD is NAME or KIND/NAME, if there are several. If it has a policy, that gets its next key.
    """
    wish = Wish.of(kms, key, image, kms_secret) if kms or key or image or kms_secret else None
    given = _policy_in(filename) if filename else None

    async def main() -> Exit:
        made = await (_from_file(cluster, given, wish) if given else _from_cluster(cluster, wish, **choices))
        if snippet and not made.snippets:
            raise Failure(Exit.NO, "the workload needs no change")
        Terminal().write(made.snippet_text() if snippet else made.text())
        return Exit.OK

    finish(main)


def _policy_in(filename: str) -> Json:
    try:
        policy, *others = policies_in(files.read(filename))
    except documents.DocumentError as error:
        raise Failure(Exit.BAD_INPUT, f"{filename}: {error}") from None
    if others:
        raise Failure(Exit.BAD_INPUT, f"{filename} holds {1 + len(others)} policies; give one")
    return as_written(policy)


async def _from_file(cluster: Cluster, policy: Json, wish: Wish | None) -> Draft:
    namespace = policy["metadata"].get("namespace")
    if namespace and cluster.namespace not in (None, namespace):
        raise Failure(
            Exit.BAD_INPUT, f"the policy says namespace {namespace}, but -n says {cluster.namespace}"
        )
    try:
        async with cluster.open() as reader:
            return await _following(Reader(reader.client, namespace or reader.namespace), policy, wish)
    except KubeError as error:
        if "reload" in policy["spec"].get("delivery", {}):  # the snippet depends on the workload
            raise
        made = draft.following(policy, None, wish, _trigger())
        made.notes.append(f"The ports of earlier keys are not known, so run `planekeeper plan`: {error}")
        return made


async def _from_cluster(
    cluster: Cluster,
    wish: Wish | None,
    workload: str | None,
    name: str | None,
    kubeconfig_secret: str | None,
    tls_secret: str | None,
) -> Draft:
    async with cluster.open() as reader:
        there = await _planes(reader)
        plane = _chosen(there, workload, reader.namespace)
        with suppress(NotFound):  # the CRD may be yet to come
            for policy in await reader.list(ENCRYPTION_POLICIES, dict):
                if _names(policy) == (plane.workload.kind, plane.workload.name):
                    existing = policy["metadata"]["name"]
                    if kubeconfig_secret or tls_secret or name not in (None, existing):
                        message = (
                            f"{plane.workload} has policy {existing}, of which only the key is changed here"
                        )
                        raise Failure(Exit.BAD_INPUT, f"{message}; edit that policy")
                    return await _following(reader, as_written(policy), wish)
        found, kubeconfig = await _look(reader, plane), None
    if plane.vendor is not Vendor.KUBEADM:
        alone = len(there) == 1
        kubeconfig = planes.best_kubeconfig(plane, found.secrets, kubeconfig_secret, tls_secret, alone=alone)
    return draft.first(found, name or plane.name, kubeconfig, wish)


async def _following(reader: Reader, policy: Json, wish: Wish | None) -> Draft:
    kind, name = _names(policy)
    if (workload := await reader.workload(kind, name)) is None:
        raise Failure(Exit.NO, f"there is no {kind} {name} in namespace {reader.namespace}")
    container = policy["spec"]["apiServer"].get("container", "kube-apiserver")
    plane = planes.recognise(workload) or Plane(Vendor.PLAIN, workload, container, name)
    return draft.following(policy, await _look(reader, plane), wish, _trigger())


async def _planes(reader: Reader) -> list[Plane]:
    workloads = []
    for kind, resource in WORKLOADS.items():  # the items of a list have no kind
        workloads += [
            documents.convert(each | {"kind": kind}, Workload) for each in await reader.list(resource, dict)
        ]
    if reader.namespace == staticpods.NAMESPACE and (
        static := await reader.workload(STATIC_POD, "kube-apiserver")
    ):
        workloads.append(static)
    return list(filter(None, map(planes.recognise, workloads)))


def _chosen(there: list[Plane], asked: str | None, namespace: str) -> Plane:
    kind, _, name = (asked or "").lower().rpartition("/")
    kind = _SHORT_KINDS.get(kind, kind.removesuffix(".apps").removesuffix("s"))
    fitting = [
        each
        for each in there
        if kind in ("", each.workload.kind.lower()) and name in ("", each.name, each.workload.name)
    ]
    if len(fitting) == 1:
        return fitting[0]
    if not there:
        raise Failure(
            Exit.NO,
            f"no workload in namespace {namespace} runs kube-apiserver; kubeadm's is in kube-system, "
            "and those of k3s, RKE2, Talos and managed clouds are not covered",
        )
    names = ", ".join(f"{each.workload.kind.lower()}/{each.workload.name}" for each in there)
    raise Failure(Exit.BAD_INPUT, f"name one of the control planes in namespace {namespace}: {names}")


async def _look(reader: Reader, plane: Plane) -> Findings:
    workload = plane.workload
    container = await apiserver_container(reader, workload, plane.container)
    ring = (await KeyringStore.read(reader, workload.kind, workload.name)).ring
    if plane.vendor is Vendor.KUBEADM:
        version = versions.parse((await reader.client.fetch("/version", dict)).get("gitVersion", ""))
        return Findings(plane, container, {}, None, None, ring, version)
    secrets = {each.name: each for each in await reader.list(SECRETS, Secret)}
    if podspec.shows_its_flags(container):
        file, content = await config_in_template(reader, workload, container) or (None, None)
    else:
        file = planes.mounted_config(plane, secrets)
        content = secrets[file.secret].data[file.key] if file else None
    return Findings(plane, container, secrets, file, content, ring)


def _names(policy: Json) -> tuple[str, str]:
    return policy["spec"]["apiServer"].get("kind", "Deployment"), policy["spec"]["apiServer"]["name"]


def _trigger() -> str:
    return timestamp(datetime.now(UTC))
