"""`planekeeper audit`: what etcd's own bytes say, with no apiserver in between."""

import re
from collections.abc import Callable
from typing import Any

import click

from service.api.workloads import Workload
from service.cli.audit_report import PLAIN, Audit, Expected
from service.cli.cluster import Cluster, Target, cluster_flags, output_flag, target_argument
from service.cli.exits import Exit, Failure, finish
from service.cli.keyrings import keyring_of, required, workload_of
from service.cli.terminal import Terminal
from service.kube import etcd
from service.kube.client import connect
from service.kube.errors import ApiError, CredentialsError, KubeError
from service.kube.resources import DEPLOYMENTS, HOSTED_CONTROL_PLANES, STATEFUL_SETS, WORKLOADS
from service.reconcilers.encryption.reader import Reader
from service.rotation import patterns, template
from service.rotation.keyring import Phase
from service.rotation.keys import KEY_LENGTHS
from service.rotation.stored import StoredKey

DEFAULT_PREFIX = "/registry"
_ENDPOINT = re.compile(r"(https?://)?([\w-]+(\.[\w-]+)*\.?|\[[0-9a-fA-F:]+\]):([0-9]{1,5})/?", re.ASCII)
_FILE = click.Path(exists=True, dir_okay=False)


def _endpoints(text: str) -> list[str]:
    endpoints = [each.strip() for each in text.split(",")]
    if not all((match := _ENDPOINT.fullmatch(each)) and 0 < int(match[4]) < 65536 for each in endpoints):
        raise ValueError("each must look like https://HOST:PORT")  # not quoted: it may hold a password
    return endpoints


def _key(text: str) -> StoredKey:
    provider, _, name = text.partition(":")
    if text in ("plaintext", "identity"):
        return PLAIN
    if provider not in (*KEY_LENGTHS, "kms") or text.endswith(":"):
        raise ValueError("it must be plaintext, a provider, or PROVIDER:NAME such as kms:vault-1")
    return StoredKey(provider, name)


def _resources(text: str) -> list[str]:
    names = [patterns.normalise(each.strip()) for each in text.split(",")]
    if not all(re.fullmatch(r"\*\.\*?|[a-z][-a-z0-9]*|(\*|[a-z][-a-z0-9]*)\.[-a-z0-9.]+", n) for n in names):
        raise ValueError("each must look like secrets, deployments.apps, *.apps or *.*")
    return names


@click.command("audit")
@target_argument(HOSTED_CONTROL_PLANES, DEPLOYMENTS, STATEFUL_SETS, required=False)
@click.option("--endpoints", type=_endpoints, required=True, metavar="URL,URL", help="Tried in this order.")
@click.option("--cacert", type=_FILE, help="The CA of etcd's serving certificate.")
@click.option("--cert", type=_FILE, help="A client certificate.")
@click.option("--key", type=_FILE, help="Its private key.")
@click.option("--tls-server-name", metavar="NAME", help="The name in etcd's certificate, if it differs.")
@click.option("--prefix", metavar="PATH", help=f"Else the workload's --etcd-prefix, else {DEFAULT_PREFIX}.")
@click.option("--expect", type=_key, metavar="KEY", help="In place of NAME: kms:vault-1, aescbc, plaintext.")
@click.option("--resources", type=_resources, metavar="A,B", help="What --expect covers.  [default: secrets]")
@click.option("--max-offenders", type=click.IntRange(0), default=20, show_default=True, help="To name.")
@click.option("--all", "everything", is_flag=True, help="List unencrypted resources one by one too.")
@output_flag
@cluster_flags
def command(
    cluster: Cluster,
    target: Target | None,
    endpoints: list[str],
    prefix: str | None,
    expect: StoredKey | None,
    resources: list[str] | None,
    max_offenders: int,
    everything: bool,
    output: str | None,
    **tls: str | None,
) -> None:
    """Count what etcd holds, by resource and key.

    With NAME, each object must be under the key that the keyring writes it with. With --expect, no cluster
    is asked. It exits with 1 if any object is under another key, or if it finds nothing to check.
    """
    if target and (expect or resources):
        raise click.UsageError("Give either NAME or --expect and --resources.")
    if resources and not expect:
        raise click.UsageError("--resources needs --expect.")
    if tls["key"] and not tls["cert"]:
        raise click.UsageError("--key is the private key of --cert. The encryption key goes in --expect.")
    scheme = "https://" if any(tls.values()) else "http://"
    urls = [each if "://" in each else scheme + each for each in endpoints]
    if any(tls.values()) and not all(url.startswith(scheme) for url in urls):
        raise click.UsageError("With TLS flags, every endpoint must be https.")

    async def main() -> Exit:
        expected = Expected(dict.fromkeys(resources or ["secrets"], expect) if expect else {})
        root = prefix
        if target:
            async with cluster.open() as reader:
                expected = await _expected_by(reader, target)
                root = prefix or await _prefix_of(reader, target)
        # The apiserver cleans its --etcd-prefix in the same way.
        folder = "/".join(["", *filter(None, (root or DEFAULT_PREFIX).split("/")), ""])
        audit = await _scan(urls, tls, lambda: Audit(folder, expected, max_offenders))
        if output:
            Terminal().dump(audit.document(), output)
        else:
            Terminal().show(audit.lines(everything=everything))
        return Exit.NO if audit.problem else Exit.OK

    finish(main)


async def _expected_by(reader: Reader, target: Target) -> Expected:
    ring = required(await keyring_of(reader, target), target)
    if ring.phase is not Phase.IDLE:
        Terminal(stderr=True).say(f"Warning: {target} is in {ring.phase}, so objects may be on their way")
    return Expected.from_keyring(ring)


async def _prefix_of(reader: Reader, target: Target) -> str | None:
    kind, name = await workload_of(reader, target)
    workload = await reader.find(WORKLOADS[kind], name, Workload)
    containers = workload.spec.template.spec.containers if workload else []
    servers = filter(template.runs_apiserver, containers)
    return next((template.flag_value(container, "--etcd-prefix") for container in servers), None)


async def _scan(urls: list[str], tls: dict[str, Any], fresh: Callable[[], Audit]) -> Audit:
    """Each attempt counts from the start, so that a result is always one member's view of one revision."""
    failures = []
    for url in urls:
        for last_try in (False, True):
            audit = fresh()
            try:
                async with connect(etcd.etcd_credentials(url, **tls), etcd.OPTIONS) as client:
                    async for stored in etcd.scan(client, audit.prefix):
                        audit.add(stored.key.decode(errors="replace"), stored.value)
            except CredentialsError:
                message = "--cacert, --cert or --key is not valid PEM, or the last two are not a pair"
                raise Failure(Exit.BAD_INPUT, message) from None
            except KubeError as error:
                compacted = isinstance(error, ApiError) and error.code == 400 and audit.counts
                if compacted and not last_try:
                    continue
                failures.append(f"{url}: {error}")
                break
            for failure in failures:
                Terminal(stderr=True).say(f"Warning: skipped {failure}")
            return audit
    raise Failure(Exit.UNKNOWN, "\n  ".join(["no endpoint of etcd could be read:", *failures]))
