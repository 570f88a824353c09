"""Reverts that are not repaired: in a pause, and in a fight, which each repair would feed with a restart."""

from dataclasses import dataclass

from service.api.blockers import Blocker, Reason
from service.api.meta import FIELD_MANAGER
from service.keys.keyring import Keyring
from service.keys.revision import Revision
from service.workloads.delivery import Delivery, Mode

_MAX_REPAIRS, _SECONDS = 3, 600


@dataclass(frozen=True, slots=True)
class Reverts:
    delivered: str = ""  # the revision that the target last carried
    times: tuple[float, ...] = ()
    by: str = ""  # who had last written the target when the last one was seen

    def seeing(self, delivery: Delivery, stored: Revision, clock: float, *, is_delivered: bool) -> "Reverts":
        """A keyring that has moved on, by an import or another controller's step, is no revert."""
        times = tuple(time for time in self.times if clock - time < _SECONDS)
        if self.delivered == stored.name and not is_delivered:
            writer = delivery.target.last_writer(FIELD_MANAGER) if delivery.target else "Someone"
            return Reverts("", (*times, clock), writer)
        return Reverts(stored.name if is_delivered else "", times, self.by if times else "")

    def fight(self, delivery: Delivery) -> Blocker | None:
        if not (len(self.times) > _MAX_REPAIRS and delivery.target):
            return None
        remedy = "leave our fields alone, or use Reload delivery" if delivery.mode is Mode.ROLLOUT else "stop"
        message = f"{self.by} keeps reverting {delivery.target.name}; make it {remedy}"
        return Blocker(Reason.REPEATEDLY_REVERTED, message)


def unrepaired(delivery: Delivery, ring: Keyring, *, is_delivered: bool) -> Blocker | None:
    """For an owner that is paused. The keyring accounts for a config that it has issued."""
    if is_delivered or delivery.config_hash in ring.issued:
        return None
    message = "The config is not the keyring's, so the pods may lack a key; unpause to have it repaired"
    return Blocker(Reason.REVERTED_WHILE_PAUSED, message)
