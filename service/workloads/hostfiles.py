"""Reload delivery to static pods: an order that each node's agent carries out. See `workloads.hosts`."""

import hashlib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

import msgspec

from service.api.blockers import Blocked, Blocker, Reason
from service.api.meta import MANAGED_BY, FieldManager, ManagedMetadata, Secret
from service.api.workloads import Pod
from service.keys import config
from service.keys.keyring import Keyring
from service.keys.revision import FoundConfig, Revision, for_reload, serial_in
from service.workloads import copies, staticpods
from service.workloads.attestation import Attestations, loaded_by, too_old
from service.workloads.delivery import Delivery, Refusal
from service.workloads.hosts import (
    ORDER_SECRET,
    REPORTS_SECRET,
    REWIRE,
    Host,
    Hosts,
    Order,
    check_files,
    proof,
    unconfirmed,
    unreported,
)
from service.workloads.replicas import Replicas
from service.workloads.writes import Confirm, Write, WriteSecret

_WAIT = "change no flag until the policy is applied, and its status says that every node has the file"


def static_replicas(listed: Replicas, heard: Sequence[Pod], hosts: Hosts) -> Replicas:
    name = listed.workload.name
    tokens = {node: proof(file.stamp if file else "", node)[:16] for node, file in hosts.departed.items()}
    workload = staticpods.workload(name, heard) or listed.workload
    hosts = replace(hosts, present=[replace(h, pod=pod) for h, pod in zip(hosts.present, heard, strict=True)])
    return Replicas(
        workload, listed.container, heard, staticpods.watched(name, listed.watched, tokens), hosts
    )


class HostFiles(Delivery):
    def __init__(
        self, hosts: Hosts, secret: Secret | None, clearing: copies.Clearing = copies.NOTHING
    ) -> None:
        self._hosts, self._order, self._clearing = hosts, Order.of(secret), clearing
        self._files = {host.node: host.file for host in hosts.present if host.file}
        self._resource_version = secret.metadata.resource_version if secret else None
        # Not the resourceVersion: the Secret is stored in the cluster that is swept, and a sweep rewrites it.
        state = msgspec.json.encode((secret and secret.metadata.uid, self._order.data))
        self.version = hashlib.sha256(state).hexdigest()[:16]
        self.config_hash = config.digest(self._order.config) if self._order.config else "missing"
        self.configs: Sequence[FoundConfig] = [*self._configs(), *clearing.returned]
        # A file that is neither ours nor about to be replaced may have been loaded, as in a revert.
        self._strays = {
            node: file
            for node, file in self._files.items()
            if not (
                self._order.applies_to(node, file) or (file.placed and file.content == self._order.config)
            )
        }
        self.target = self._fought_over() if self._strays else secret.metadata if secret else None

    def render(self, ring: Keyring) -> Revision:
        return for_reload(ring)

    def carries(self, revision: Revision) -> bool:
        return self._order.config == revision.config and not self._strays

    def refusal(self, answers: Attestations, ring: Keyring | None) -> Refusal | None:
        """With a keyring, one node's trouble only shuts the gate: the others' files are still kept."""
        if self._hosts.version is None:
            message = f"Secret {REPORTS_SECRET} does not exist; the chart makes it with staticPods.enabled"
            again = [WriteSecret(REPORTS_SECRET, {}, None, {"labels": MANAGED_BY})] if ring else []
            return Refusal(Blocker(Reason.SECRET_NOT_FOUND, message), again)
        if ring:
            return None
        for host in self._hosts.present:
            if blocker := unreported(host):
                return Refusal(blocker)
            if not host.container:
                message = f"Node {host.node} shows no {host.pod.name} with the apiserver's container"
                return Refusal(Blocker(Reason.POD_NOT_READY, message))
        return self._set_up(answers)

    def undelivered(self) -> list[Blocker]:
        return list(check_files(self._hosts.present, self.config_hash))

    def unheard(self) -> list[Blocker]:
        """An apiserver that answers and is not ready may be waiting for the very repair that follows."""
        pods = (host.pod for host in self._hosts.present if host.pod.status.phase != "Running")
        down = [
            Blocker(Reason.POD_NOT_READY, f"{pod.name} is not ready: {pod.status.message}") for pod in pods
        ]
        return [*down, *filter(None, map(unconfirmed, self._hosts.present))]

    def deliver(self, revision: Revision, serial: int, *, cleaned: bool) -> list[Write]:
        """Every file that it names is among `configs`, so its keys are in the keyring by now."""
        return [self._write(Order(revision.config, {node: file.stamp for node, file in self._files.items()}))]

    def confirm(self) -> Confirm:
        return Confirm("Secret", ORDER_SECRET, self._resource_version)

    def clean_up(self) -> list[Write]:
        """No agent is left to replace the report of a node that is gone, and it holds keys."""
        blanks = dict.fromkeys(self._hosts.departed, b"")
        blanking = [WriteSecret(REPORTS_SECRET, blanks, self._hosts.version)] if blanks else []
        return [*blanking, *self._clearing.actions()]

    def _fought_over(self) -> ManagedMetadata | None:
        """What to name if it keeps being reverted. Nodes that join, with a copy or none, are no fight."""
        for node, file in self._strays.items():
            joins = node not in self._order.replaces and file.content == self._order.config
            if (file.content is not None and not joins) or file.problem:
                return ManagedMetadata(file.path, managed_fields=(FieldManager(f"Something on node {node}"),))
        return None

    def _configs(self) -> Iterator[FoundConfig]:
        """Where no pod can say what it has loaded, the first decides which key writes."""
        order, blank = self._order.config, config.write({})
        places = {order: f"Secret {ORDER_SECRET}"} if order and order != blank else {}
        for node, file in sorted(self._files.items(), key=lambda it: it[1].content == blank):
            if file.content is not None:
                places.setdefault(file.content, f"{file.path} on node {node}")
        for content, where in places.items():
            yield FoundConfig.parse(content, where, {}, serial=serial_in(content))
        for left in {file.content for file in self._hosts.departed.values() if file} - {None, *places}:
            with suppress(Blocked):  # nobody could mend it
                yield FoundConfig.parse(left or b"", "", {}, in_use=False, serial=serial_in(left or b""))

    def _set_up(self, answers: Attestations) -> Refusal | None:
        """An apiserver does not start without its file, nor read without its keys, so files come first."""
        hosts, blank = self._hosts.present, config.write({})
        contents = {host.node: self._files[host.node].content for host in hosts}

        def encrypts(host: Host) -> bool:
            """Whether it may have keys that its node's file lacks."""
            content, loaded = contents[host.node], loaded_by(answers).get(host.pod.name)
            if host.reads_the_file and content is not None:
                return False
            if loaded is not None:
                return loaded not in ("", config.digest(blank if content is None else content))
            waits_for_the_file = host.reads_the_file and host.pod.name not in too_old(answers)
            return host.has_flag and content in (None, blank) and not waits_for_the_file

        has_keys = any(each.hash != config.digest(blank) for each in self.configs)
        for host in hosts:
            if encrypts(host) or (has_keys and contents[host.node] is None):
                message = (
                    f"The cluster has a config, but {host.path} on node {host.node} does not hold it; "
                    "copy it there, and change no flag before that"
                )
                return Refusal(Blocker(Reason.CONFIG_UNREADABLE, message))
        if lacking := {node: self._files[node].stamp for node, found in contents.items() if found is None}:
            message = f"{hosts[0].path} is not on {', '.join(lacking)} yet; {_WAIT}"
            order = Order(blank, lacking)
            return Refusal(
                Blocker(Reason.NOT_MOUNTED, message), [self._write(order)] if order != self._order else []
            )
        miswired = next((f"{host.pod.name} {host.miswired}" for host in hosts if host.miswired), None)
        if not miswired:
            return None
        message = f"Every node has the file, but {miswired}; {REWIRE}"
        if doubt := next(filter(None, map(unconfirmed, hosts)), None):
            message = f"{miswired}; {_WAIT}. {doubt.message}"
        return Refusal(Blocker(Reason.NOT_MOUNTED, message))

    def _write(self, order: Order) -> WriteSecret:
        return WriteSecret(ORDER_SECRET, order.data, self._resource_version, {"labels": MANAGED_BY})
