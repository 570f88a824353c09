"""The real kubelet and the stand-in, behind the few controls that the contract needs."""

from contextlib import AsyncExitStack, asynccontextmanager

from service.kube.errors import KubeError
from service.kube.resources import PODS
from service.sandbox import UNPULLABLE_IMAGE
from tests.node.scenario import PATIENCE, pin_to, spare_node
from tests.rigs.realnodes.guest import create_guest
from tests.rigs.realnodes.pods import Pod, watching
from tests.support import eventually


class Subject:
    """A guest of one replica, and every state that the API has shown of its pods."""

    def __init__(self, client, guest, node):
        self.client, self.guest, self.node, self.namespace = client, guest, node, guest.namespace
        self.history, self.removed = [], set()

    def record(self, change):
        self.history.append(change.latest)
        if change.new is None:
            self.removed.add(change.latest.metadata.uid)

    @property
    def states(self):
        """Of the first pod. Later ones are its replacements."""
        return [pod for pod in self.history if pod.metadata.uid == self.history[0].metadata.uid]

    async def until(self, check):
        """The first pod's latest state, once that passes `check`."""
        await eventually(lambda: self.states and check(self.states[-1]), timeout=PATIENCE)
        return self.states[-1]

    async def until_removed(self):
        """The last state that a watcher sees of the first pod."""
        return await self.until(lambda pod: pod.metadata.uid in self.removed)

    async def delete_pod(self, **options):
        await self.client.delete(PODS, self.namespace, self.states[0].name, **options)

    async def current(self):
        return await self.client.get(PODS, self.namespace, self.states[0].name, Pod)


async def answers(server):
    try:
        await server.client.fetch("/version", dict, timeout=20)
    except KubeError:
        return False
    return True


class StandIn:
    unpullable = UNPULLABLE_IMAGE

    def __init__(self, sandbox, make_guest):
        self.client, self.kms_key, self._make_guest = sandbox.client, sandbox.kms_key, make_guest

    @asynccontextmanager
    async def run(self, *, own_node=False, **options):
        guest = await self._make_guest(replicas=1, nodes=int(own_node), **options)
        subject = Subject(self.client, guest, guest.nodes[0] if own_node else None)
        async with watching(self.client, guest.namespace, subject.record):
            yield subject

    async def crash(self, subject, container):
        subject.guest.pods()[0].kill(container)

    async def start_kubelet(self, node):
        await node.start_kubelet()


class Real:
    unpullable = "localhost/absent:1"

    def __init__(self, cluster, namespace):
        self.client, self.kms_key = cluster.client, cluster.kms_key
        self._cluster, self._namespace = cluster, namespace

    @asynccontextmanager
    async def run(self, *, own_node=False, edit=lambda workload: None, **options):
        async with AsyncExitStack() as stack:
            node, options["edit"] = None, edit
            if own_node:
                node = await stack.enter_async_context(spare_node(self._cluster, self._namespace))
                options["edit"] = lambda workload: (edit(workload), pin_to(node)(workload))
            guest = await stack.enter_async_context(
                create_guest(self._cluster, self._namespace, 1, **options)
            )
            subject = Subject(self.client, guest, node)
            await stack.enter_async_context(watching(self.client, guest.namespace, subject.record))
            yield subject

    async def crash(self, subject, container):
        await subject.node.kill_container(subject.states[-1].container(container)["containerID"])

    async def start_kubelet(self, node):
        node.start_kubelet()
