"""One guest, one owner. Where that is in doubt, keys are delivered but none is added, promoted or dropped.

A guest is known by the uid of its kube-system namespace, and an owner by its workload and the namespace that
its keyring lives in. The guest's mark names the owner.
"""

from dataclasses import dataclass, field

from service.api.blockers import Blocker, Reason
from service.api.workloads import Workload
from service.keys.canary import digest
from service.keys.keyring import Home, Keyring, workload_slug
from service.rotation.gate import Verdict

UNREAD = Blocker(
    Reason.GUEST_UNREACHABLE,
    "The guest's kube-system namespace, its mark or our own namespace cannot be read",
)


@dataclass(frozen=True, slots=True)
class Claim:
    """Who owns a guest, as its mark says."""

    owner: str = ""
    count: int = 0  # goes up with each change of owner, so that no approval works twice
    version: str | None = None  # of the mark's Lease, if there is one


@dataclass(frozen=True, slots=True)
class Whereabouts:
    """As just read. None stands for a read that failed, or that was not made."""

    home: Home | None = None
    guest: str | None = None  # empty if the kubeconfig may not read it
    claim: Claim | None = None
    tied: bool | None = None  # whether the server that answered is one of the workload's pods


@dataclass(frozen=True, slots=True)
class Standing:
    guest: str = ""
    home: Home | None = None
    doubts: list[Blocker] = field(default_factory=list)
    claim: Claim | None = None  # to write
    unread: bool = False  # so the doubt is only that nothing is known

    @property
    def is_doubted(self) -> bool:
        """Work that is running stops for this, but outlasts a read that failed."""
        return bool(self.doubts and not self.unread)

    @property
    def stalls(self) -> bool:
        return any(doubt.reason.stalls for doubt in self.doubts)


def judge(
    ring: Keyring | None,
    found: Whereabouts,
    workload: Workload,
    verdict: Verdict,
    approvals: frozenset[str],
    *,
    uses_canary: bool,
) -> Standing:
    guest, home = (ring.guest, ring.home) if ring else ("", None)
    unread = found.home is None or found.guest is None or (uses_canary and found.claim is None)
    if unread and (verdict.open or (ring and ring.doubts)):
        return Standing(guest, home, [UNREAD], unread=True)

    tied = found.tied
    if tied is None and any(each.reason is Reason.WRONG_CLUSTER for each in verdict.blockers):
        tied = False
    elif tied is None and verdict.open and (not workload.reuses_hostnames or (ring and ring.swept_at)):
        tied = True  # its identity Leases are named after these pods, or it has served this keyring before

    doubts: dict[Reason, str] = {}
    known = bool(guest) and found.guest == guest
    if tied is False and not known:
        message = f"The kubeconfig leads to another cluster than that of {workload}; correct it"
        return Standing(guest, home, [Blocker(Reason.WRONG_CLUSTER, message)])
    if guest and found.guest and not known:
        doubts[Reason.WRONG_CLUSTER] = (
            "This is not the keyring's guest, as its kube-system namespace has another uid. "
            "Check the kubeconfig and the pods' etcd, or approve if the guest was made anew"
        )
    elif verdict.open and not (known or tied):
        doubts[Reason.WRONG_CLUSTER] = (
            f"Nothing shows that the kubeconfig leads to {workload}, as attestation is Disabled; "
            "approve if it does"
        )
    if home and found.home and _has_moved(home, found.home):
        doubts[Reason.KEYRING_MOVED] = (
            f"The keyring was restored or copied from namespace {home.namespace}; "
            "approve once no other apiserver uses this etcd"
        )
    here = home if home and home.uid and Reason.KEYRING_MOVED not in doubts else found.home or home
    slug = workload_slug(workload.kind, workload.name)
    owner, former = (each and f"{each.namespace}/{slug}/{each.uid}" for each in (here, home))
    claim = found.claim or Claim()
    if owner and claim.owner not in ("", owner, former):
        doubts[Reason.GUEST_CLAIMED] = (
            f"The guest belongs to the keyring of {claim.owner.rpartition('/')[0]!r}; "
            "approve to take it over, once that one's apiservers have stopped"
        )

    token = f"Owner-{digest(owner, found.guest, claim.owner, claim.count)[:8]}"
    if doubts and token not in approvals:
        return Standing(guest, home, [Blocker(reason, message, token) for reason, message in doubts.items()])
    if not (known or tied or Reason.WRONG_CLUSTER in doubts):
        return Standing(guest, here)
    claims = owner and found.claim and claim.owner != owner
    return Standing(
        found.guest or guest,
        here,
        [],
        Claim(owner, claim.count + 1, claim.version) if owner and claims else None,
    )


def _has_moved(home: Home, now: Home) -> bool:
    return home.namespace != now.namespace or bool(home.uid and now.uid and home.uid != now.uid)
