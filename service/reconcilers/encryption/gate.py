"""Gathers the evidence that `rotation.gate` judges."""

from dataclasses import replace

import anyio

from service.api.workloads import Pod
from service.kube.client import Client, connect
from service.kube.errors import CredentialsError
from service.reconcilers.encryption.guest import (
    Guest,
    GuestLease,
    attest,
    identity_leases,
    invalid_kubeconfig,
)
from service.reconcilers.encryption.termination import list_pods
from service.rotation.attestation import Attestation
from service.rotation.gate import Evidence, IdentityLease, Verdict, judge, judge_objects


class Gate:
    """One workload's. It remembers when each identity Lease was last seen to change."""

    def __init__(self, management: Client) -> None:
        self._management = management
        self._renewals: dict[tuple[str, str], float] = {}

    async def check(
        self, evidence: Evidence, guest: Guest | None, container: str, *, thorough: bool
    ) -> Verdict:
        """With `thorough`, the pods are asked what they have loaded even if the gate is plainly shut."""
        may_open = not judge_objects(evidence)
        if guest is None or not (may_open or (thorough and evidence.expected.attest)):
            return judge(evidence)
        asked = [
            p for p in evidence.active if p.status.pod_ip and p.runs(container) and evidence.expected.attest
        ]
        attestations: dict[str, Attestation | str] = dict.fromkeys((pod.name for pod in asked), "")
        leases = evidence.leases

        async def ask(client: Client, pod: Pod) -> None:
            attestations[pod.name] = await attest(client.at(guest.url_of(pod)))

        try:
            async with (
                connect(guest.credentials, guest.options) as client,
                anyio.create_task_group() as tasks,
            ):
                for pod in asked:
                    tasks.start_soon(ask, client, pod)
                if may_open:
                    leases = self._timed(
                        await identity_leases(client.at(guest.url_of(asked[0])) if asked else client)
                    )
        except CredentialsError as error:
            raise invalid_kubeconfig(guest.secret_name, error) from None
        pods_after = await list_pods(self._management, evidence.workload) if may_open else None
        return judge(replace(evidence, attestations=attestations, leases=leases, pods_after=pods_after))

    def _timed(self, leases: list[GuestLease] | str) -> list[IdentityLease] | str:
        """A Lease's renewTime comes from another clock, so it is only ever compared with itself."""
        if isinstance(leases, str):
            return leases
        now = anyio.current_time()
        renewals = [(lease.name, lease.spec.renew_time) for lease in leases]
        self._renewals = {renewal: self._renewals.get(renewal, now) for renewal in renewals}
        return [
            IdentityLease(
                lease.name[:253],
                lease.metadata.labels.get("kubernetes.io/hostname", "")[:63],
                now - self._renewals[renewal],
            )
            for lease, renewal in zip(leases, renewals, strict=True)
        ]
