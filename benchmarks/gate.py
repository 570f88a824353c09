"""From the last old pod's going to our next write of the keyring, in real rotations of two replicas."""

import time
from pathlib import Path
from statistics import median

from benchmarks import machine, observing, rig
from benchmarks.figures import Figures, Row, spread
from benchmarks.sizes import Sizes
from service.api.meta import Named
from service.kube.resources import ENCRYPTION_POLICIES, PODS, SECRETS
from service.kube.transport import Request
from service.sandbox import Server
from service.watchers.informer import Change, Informer
from tests.support.rotation import Plane


async def measure(size: Sizes, directory: Path) -> Figures:
    figures: Figures = {"next write": [], "metrics": []}
    async with rig.cluster(directory) as launcher:
        sandbox = launcher.sandbox
        # The grace keeps the old pods until the Deployment's counters agree, so that they are the last cause.
        plane = Plane(sandbox, await sandbox.create_guest("rotated", replicas=2, grace=1))
        await rig.start_controller(launcher)
        await plane.apply(previousKeysLimit=0)
        await plane.policy.ready()
        gone: list[float] = []

        def on_pod(change: Change[Named]) -> None:
            if change.new is None:
                gone.append(time.monotonic())

        def on_secret(change: Change[Named]) -> None:
            if change.latest.name == plane.keyring_name and gone:
                figures["next write"].append(time.monotonic() - gone[-1])
                gone.clear()

        pods, secrets = (
            Informer(sandbox.client, resource, Named, namespaces=[plane.namespace], metadata_only=True)
            for resource in (PODS, SECRETS)
        )
        pods.subscribe(on_pod)
        secrets.subscribe(on_secret)
        async with (
            observing.running(pods, secrets),
            observing.answers(sandbox.client, ENCRYPTION_POLICIES) as answers,
        ):
            for number in range(size.rotations):
                await plane.policy.set(rotation={"trigger": str(number)})
                await answers.take(1)
                for server in plane.guest.servers():
                    await machine.quiet(server.process, seconds=0.2)
                    figures["metrics"].append(await _first_byte_of_metrics(server))
    return figures


async def _first_byte_of_metrics(server: Server) -> float:
    """An apiserver gathers all its metrics before it sends any. No attestation can be quicker."""
    started = time.monotonic()
    async with server.client.transport.open(server.url, Request("GET", "/metrics", accept="text/plain")):
        return time.monotonic() - started


def rows(_size: Sizes, figures: Figures) -> list[Row]:
    seconds = figures["next write"]
    return [
        Row(
            f"Last old pod gone to our next write, {len(seconds)} gates",
            spread(seconds, "ms"),
            f"first byte of one pod's `/metrics` {spread(figures['metrics'], 'ms')}",
            "under 150 ms",
            median(seconds) < 0.15,
        )
    ]
