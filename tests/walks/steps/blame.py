"""Tells the oracle what harm a step has done by its own hand. Nothing else is excused."""

from contextlib import contextmanager

from tests.oracle import configs
from tests.oracle.observation import Server
from tests.walks.world.etcd import CRON_JOBS
from tests.walks.world.manifests import BATCH_OFF, flags


@contextmanager
def meddling(world, plane):
    """Around a change of the keyring, the configs or the workload."""
    before, guest = plane.upcoming(), plane.guest
    plane.damaged |= not plane.keyring and any(each.keyring for each in plane.backups)  # a release deleted it
    yield
    placed = [config for config in plane.upcoming() if config not in before]
    guest.oracle.excuse(world.time, configs=placed)
    guest.oracle.escrow.disturbed(world.time)
    plane.meddled_at, plane.meddlings = world.time, plane.meddlings + 1
    delivered = plane.delivered
    # Whoever puts a config in place starts its plugins. One that only lies about needs none.
    for key in (key for config in placed for key in configs.every_provider(config)):
        world.kms.revive([key.endpoint, *guest.sockets.get(key.name, ())])  # a hosted one goes by its name
    if plane.damaged:
        world.kms.revive(world.kms.plugins)
    if plane.damaged or not plane.keyring or plane.spec.get("paused"):
        # Unless it has a true keyring, and may write to it, it knows only the delivered config's keys.
        known = Server("", delivered or None, guest.opens)
        running = [*(pod.process.config for pod in plane.pods if pod.process), *before]
        unread = [value.data for value in guest.etcd.values.values() if not known.reads(value)]
        # A pod that cannot read what is stored is broken already, and no repair waits for it.
        broken = [config for config in running if config != delivered or (unread and plane.damaged)]
        guest.oracle.excuse(world.time, values=unread, configs=broken)
    note_what_is_switched_off(plane)


def note_what_is_switched_off(plane):
    """It is a stated risk that nothing shows a group that was off before the keyring knew of it."""
    off = plane.workload and BATCH_OFF in flags(plane.workload["spec"]["template"])
    off = off or any(pod.process and not pod.process.serves(CRON_JOBS) for pod in plane.pods)
    swept = [each["resource"] for each in plane.status.get("resources", ()) if each["swept"]]
    known = {CRON_JOBS, "*.batch", "*.*"} & set(swept) and not plane.damaged
    if off and not known:
        plane.guest.out_of_sight.add(CRON_JOBS)


def bring_into_sight(world, plane):
    guest = plane.guest
    guest.oracle.excuse(world.time, values=[value.data for value in guest.etcd.of(CRON_JOBS)])
    guest.oracle.escrow.disturbed(world.time)
    guest.out_of_sight.clear()


def fence(plane):
    for pod in [pod for pod in plane.pods if pod.ghost]:
        pod.stop()
