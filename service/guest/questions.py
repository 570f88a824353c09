"""Questions put to a guest's apiservers. A guest is not trusted to be quick, brief or well-formed."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace

import anyio
import anyio.lowlevel

from service.api.meta import Model, Object
from service.census import coverage
from service.guest import canary, escrow, identity, mark, reading
from service.guest.access import TIMEOUT, Guest, invalid_kubeconfig
from service.guest.coverage import covered
from service.keys import patterns
from service.kube.client import Client, connect, decode
from service.kube.discovery import Discovered
from service.kube.errors import ApiError, CredentialsError, KubeError, ReplyTooLarge
from service.kube.resources import LEASES
from service.kube.transport import Request
from service.rotation.actions import AskPods
from service.rotation.facts import Answers
from service.rotation.ghosts import IdentityLease
from service.rotation.ownership import Whereabouts
from service.workloads import attestation, versions
from service.workloads.attestation import Attestation, Counters

_READ_TIMEOUT = 3.0
_SHARING_SECONDS = 0.1
_MAX_SERIES = 2000
_MAX_SERIES_BYTES = 1 << 20
_INFLATED_AT_ONCE = 2 << 20
_MAX_LEASES = 1000
_MAX_LEASES_BYTES = 2 << 20


class _Version(Model, frozen=True):
    git_version: str = ""


class _LeaseSpec(Model, frozen=True):
    renew_time: str = ""


class _Lease(Object, frozen=True):
    spec: _LeaseSpec = _LeaseSpec()


async def ask(guest: Guest, asked: AskPods) -> Answers:
    """All but `pods_after`, which is the management cluster's to say."""
    if not (asked.pods or asked.gate or asked.version):
        return Answers()
    try:
        async with connect(guest.credentials, guest.options) as client:
            pods = {pod.name: client.at(guest.url_of(pod)) for pod in asked.pods}
            ready = (pods[pod.name] for pod in asked.pods if pod.ready)
            return await _ask(next(ready, None) or next(iter(pods.values()), client), pods, asked)
    except CredentialsError as error:
        return Answers(refusal=invalid_kubeconfig(guest.secret_name, error).blocker)


async def _ask(server: Client, pods: dict[str, Client], asked: AskPods) -> Answers:
    attestations: dict[str, Attestation | str] = dict.fromkeys(pods, "")
    # A pod that is not ready holds a review up, and one that cannot read may not live for long.
    ready = {pod.name for pod in asked.pods if pod.ready}
    reviews = asked.canary and (ready or not asked.pods)
    answers = Answers(attestations, rights_missing=await canary.missing_rights(server) if reviews else ())
    if answers.rights_missing:
        asked = replace(asked, mark=False, serial=False, write=False)
    with suppress(KubeError), anyio.move_on_after(TIMEOUT):
        if asked.resources:
            resources = await covered(server, asked.resources)
            answers = _with_resources(answers, resources, asked.resources)
            if asked.wake:
                await reading.wake(server, resources)
    # The canary has one object of each kind, which the pods would delete under each other.
    turn = anyio.Lock()

    server_is_free = anyio.Event()

    async def ask_pod(name: str) -> None:
        if pods[name] is server and asked.thorough:  # a second connection costs more than all the requests
            with anyio.move_on_after(_SHARING_SECONDS):
                await server_is_free.wait()
        attestations[name] = await attest(pods[name], asked, turn, is_ready=name in ready)

    async with anyio.create_task_group() as tasks:
        for name in pods:
            tasks.start_soon(ask_pod, name)
        if asked.gate:
            answers = replace(answers, leases=await identity_leases(server), leases_at=anyio.current_time())
        found = Whereabouts(tied=True if pods else None)
        with suppress(KubeError), anyio.move_on_after(TIMEOUT):
            if asked.mark:
                last, claim = await mark.read(server)
                answers, found = replace(answers, mark=last), replace(found, claim=claim)
            if asked.whereabouts:
                found = replace(found, guest=await identity.guest_uid(server) or "")
        answers = replace(answers, whereabouts=found)
        if asked.escrow:
            answers = replace(answers, escrow=await escrow.read(server))
        server_is_free.set()
        with suppress(KubeError), anyio.move_on_after(TIMEOUT):
            if asked.version:
                answers = replace(answers, version=await _version(server, _READ_TIMEOUT))
    return answers


async def attest(
    pod: Client, asked: AskPods | None = None, turn: anyio.Lock | None = None, *, is_ready: bool = True
) -> Attestation | str:
    """What the pod has loaded, or why that is not known."""
    asked, turn = asked or AskPods((), gate=False, thorough=False), turn or anyio.Lock()
    seconds = TIMEOUT * (1 + asked.serial + asked.write)
    with anyio.move_on_after(seconds):
        try:
            wrote = False
            if asked.write:
                async with turn:
                    wrote = await canary.write_a_secret(pod)
            counters = Counters() if asked.thorough else None
            lines = await _metrics(pod, attestation.is_wanted, counters)
            answer = attestation.parse(lines, after_a_write=wrote)
            if counters:
                answer = replace(answer, reads=counters.reads, failed_reads=counters.failures)
            if not answer.config_hash:
                answer = replace(answer, version=await _version(pod, TIMEOUT))
            if asked.serial and answer.too_old:
                may_fail = bool(answer.failed_reads) or (asked.thorough and not is_ready)
                answer = replace(answer, serial=await _serial(pod, turn, may_fail=may_fail))
            # After the key_id was read: the check that reports one fails unless the pod could take it up.
            return replace(answer, unhealthy=await _kms_failures(pod) if asked.kms_health else {})
        except (KubeError, attestation.UnreadableMetrics) as error:
            return str(error)
    return f"no answer within {seconds:g} s"


async def etcd_size(server: Client) -> int:
    """Of its file, or 0 if the server does not say."""
    with suppress(attestation.UnreadableMetrics):
        return attestation.parse(await _metrics(server, attestation.is_wanted)).etcd_size
    return 0


async def _serial(pod: Client, turn: anyio.Lock, *, may_fail: bool) -> str:
    """A pod that cannot read what is stored may be unable to write one, and has to be asked all the more."""
    with suppress(*[KubeError] * may_fail), anyio.move_on_after(TIMEOUT if may_fail else None):
        before = await _metrics(pod, attestation.is_serial)
        async with turn:
            await canary.write_a_serial(pod)
        after = await _metrics(pod, attestation.is_serial)
        return attestation.serial_used(before, after)
    return ""


async def _kms_failures(pod: Client) -> dict[str, str]:
    """Only the check's own path has the plugin's words, but it needs a right, and KMS v1 moves it."""
    for path in ("/readyz/kms-providers", "/readyz"):
        try:
            await pod.send(Request("GET", path, accept="text/plain", timeout=TIMEOUT, quote=True))
        except ApiError as error:
            if error.code == 500 and path == "/readyz":  # which also fails in a pod that is shutting down
                return {"": "its /readyz fails"} if "[-]kms-provider" in error.cause else {}
            if error.code == 500:
                return attestation.kms_failures(error.cause)
            if error.code not in (403, 404) or path == "/readyz":
                raise
        else:
            break
    return {}


def _with_resources(answers: Answers, found: Discovered, wanted: Sequence[str]) -> Answers:
    served = {
        coverer
        for name in (*map(str, found.resources), *found.unserved)
        for coverer in patterns.coverers(name)
    }
    # CRDs come and go under a wildcard, and take their objects with them.
    lasting = [name for name in map(str, found.resources) if name in wanted or name not in found.custom]
    if len(lasting) > coverage.MAX_SERVED:
        raise ReplyTooLarge("discovery names more built-in resources than the limit")
    return replace(answers, unserved=[name for name in wanted if name not in served], served=lasting)


async def _version(server: Client, timeout: float) -> versions.Version | None:
    return versions.parse((await server.fetch("/version", _Version, timeout=timeout)).git_version)


async def identity_leases(server: Client) -> list[IdentityLease] | str:
    """The Lease of each apiserver that has lately used this cluster's etcd, or why they are not known."""
    with anyio.move_on_after(TIMEOUT):
        try:
            return await _leases(server)
        except KubeError as error:
            return str(error)
    return f"no answer within {TIMEOUT:g} s"


async def _leases(server: Client) -> list[IdentityLease]:
    leases, size = list[IdentityLease](), 0
    labels = "apiserver.kubernetes.io/identity=kube-apiserver"
    async for page in server.pages(LEASES, "kube-system", labels=labels):
        for item in page.items or ():
            size += len(item)
            if size > _MAX_LEASES_BYTES or len(leases) == _MAX_LEASES:
                raise ReplyTooLarge("there are more of them than the limit")
            lease = decode(item, _Lease, str(LEASES))
            hostname = lease.metadata.labels.get("kubernetes.io/hostname", "")
            leases.append(
                IdentityLease(lease.name[:253], hostname[:63], renew_time=lease.spec.renew_time[:63])
            )
    return leases


async def _metrics(
    pod: Client, is_wanted: Callable[[bytes], bool], counters: Counters | None = None
) -> list[bytes]:
    """It reads to the end, as an apiserver logs errors for a reply that is broken off."""
    sieve, wanted = attestation.Sieve(), list[bytes]()

    def take(chunk: bytes) -> None:
        for line in sieve.feed(chunk):
            if is_wanted(line):
                wanted.append(line)
            elif counters:
                counters.add(line)
        if len(wanted) > _MAX_SERIES or sum(map(len, wanted)) > _MAX_SERIES_BYTES:
            raise ReplyTooLarge("its metrics are larger than the limit")

    # Inflating them costs half as much as taking in the hundreds of small records that they otherwise are.
    request, size = Request("GET", "/metrics", accept="text/plain", compressed=True), 0
    async with pod.transport.open(pod.server, request) as response:
        async for chunk in response.content.iter_any():
            take(chunk)
            if (size := size + len(chunk)) > _INFLATED_AT_ONCE:  # a few bytes on the wire can be very many
                size = 0
                await anyio.lowlevel.checkpoint()
    take(b"")
    return wanted
