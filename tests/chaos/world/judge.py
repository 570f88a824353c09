"""Shows the oracle what is really there, and excuses the harm that a step has done."""

from tests.chaos.world.loop import call
from tests.oracle import claims, configs, values
from tests.oracle.observation import Observation, Server, is_a_test
from tests.oracle.violation import Violation
from tests.walks.world import escrow
from tests.walks.world.pods import MISSING

_KEY_ID_SECONDS = 20  # for how long a write shows which key_id its apiserver uses


class Judge:
    def __init__(self, world, plane):
        self._world, self._plane, self._guest = world, plane, plane.guest
        self._key_ids = {}  # by apiserver and KMS name: the one that it last wrote with, and when
        self._foreign = set()  # the excused configs that were in use at the last look
        self._excused_since_rest = False
        self._stored = set()
        self.looks = self.servers_seen = 0

    def look(self):
        """Nothing stands still, so a config counts only if it is there before and after etcd is read."""
        plane, guest = self._plane, self._guest
        writes, keyless = call(guest.clients.news)
        for write in writes:
            guest.oracle.acknowledged(write.resource, write.name, write.revision)
        self._world.refresh()
        before, sealing = plane.upcoming(), escrow.observed(plane, self._world.default_recipients)
        if not guest.etcd.read():
            return
        self._world.refresh()
        processes = [pod.process for pod in plane.pods if pod.process]
        for process in processes:
            process.ask()
        in_use = {*before, *plane.upcoming(), *(each.config for each in processes)}
        self._note_key_ids(writes)
        self._note_sockets(in_use)
        self._excuse(in_use)
        seen = Observation(
            self._world.time,
            list(guest.etcd.values.values()),
            [self._as_seen(each) for each in processes if each.steady and not each.server.exiting],
            [server for server in plane.next_servers() if server.config in before],
            plane.policy,
            plane.copies() if "revokedKeys" in plane.status else {},
            unseen=guest.out_of_sight,
            attended=self._world.controller.alive,
            hindered=self._is_hindered(),
            escrow=sealing,
        )
        guest.oracle.judge(seen)
        self._check_reads(keyless)
        self.looks, self.servers_seen = self.looks + 1, self.servers_seen + len(seen.servers)

    def acted(self):
        """The controller may replace a foreign config before the next look, and after a pod has loaded it."""
        self._foreign |= set(filter(self._guest.oracle.excuses, self._plane.upcoming()))
        self._excused_since_rest |= bool(self._foreign)

    def has_harmed(self):
        """A step has, so reads may fail until the plane is next at rest."""
        self._excused_since_rest = True

    def at_rest(self):
        self._guest.oracle.excuse_nothing()
        self._excused_since_rest, self._foreign = False, set()

    def _check_reads(self, keyless):
        """They also show the harm that comes and goes between two looks."""
        for resource, read in keyless:
            if not self._excused_since_rest and resource not in self._guest.out_of_sight:
                raise Violation("readable", f"{read} failed for want of a key")

    def _as_seen(self, process):
        key_ids = {
            name: key_id
            for (server, name), (key_id, time) in self._key_ids.items()
            if server is process.server and self._world.time - time < _KEY_ID_SECONDS
        }
        return Server(process.pod.name, process.config, self._guest.may_open, key_ids)

    def _note_key_ids(self, writes):
        for write in writes:
            value = self._guest.etcd.values.get((write.resource, write.name))
            if value and value.revision == write.revision and (key_id := values.key_id(value.data)):
                name = values.label(value.data).partition(":")[2]
                self._key_ids[write.server, name] = key_id, self._world.time

    def _note_sockets(self, in_use):
        for patterns, (writer, *_) in (each for config in in_use for each in configs.sections(config)):
            if writer.endpoint and not all(map(is_a_test, patterns)):
                self._guest.sockets.setdefault(writer.name.partition("~")[0], set()).add(writer.endpoint)

    def _excuse(self, in_use):
        oracle, kms, time = self._guest.oracle, self._world.kms, self._world.time
        stored = self._guest.etcd.values.values()
        # etcd does not say who wrote a value. One that a foreign config may just have written is excused.
        foreign = set(filter(oracle.excuses, in_use))
        new = [value for value in stored if value.data not in self._stored]
        theirs = [v.data for v in new for config in foreign | self._foreign if _would_write(config, v)]
        oracle.excuse(time, values=theirs, disturbs=False)
        self._foreign, self._stored = foreign, {value.data for value in stored}
        self._excused_since_rest |= bool(foreign) or self._plane.damaged
        if self._plane.damaged and self._plane.delivered == MISSING:
            self._plane.excuse_what_its_keyring_missed()
        if not kms.is_well:
            versions = ((value.data, kms.version_of(value.data)) for value in stored)
            oracle.excuse(time, values=[data for data, each in versions if each and kms.is_broken(each)])

    def _is_hindered(self):
        """By a fault that lasts, or by a person who has yet to do what status asks."""
        plane = self._plane
        return bool(
            not (plane.policy and plane.is_installed and plane.has_access and plane.replicas)
            or plane.spec.get("paused")
            or plane.spec["apiServer"].get("attestation") == "Disabled"
            or any(pod.ghost for pod in plane.pods)
            or not self._world.kms.is_well
            or claims.is_true(plane.policy, "Stalled")
            or any("approval" in each for each in plane.status.get("blockers", ()))
        )


def _would_write(config, value):
    writer = configs.providers(config, value.resource)[0]
    return values.is_under(value.data, writer.kind, writer.name)
