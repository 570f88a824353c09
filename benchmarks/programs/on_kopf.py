"""The same reconciler in kopf: with the handlers that its guide teaches, or with its cheapest kind."""

import sys

import kopf
import uvloop

WIDGETS = ("bench.planekeeper.io", "v1", "widgets")


async def reconcile(meta, status, patch, **_) -> None:
    if status.get("observedGeneration") != meta["generation"]:
        patch.status["observedGeneration"] = meta["generation"]


namespace = sys.argv[1]
for handler in [kopf.on.event] if "--raw-events" in sys.argv else [kopf.on.create, kopf.on.update]:
    handler(*WIDGETS)(reconcile)
kopf.on.login()(kopf.login_with_kubeconfig)
kopf.configure(quiet=True)
settings = kopf.OperatorSettings()
settings.posting.enabled = False
uvloop.run(kopf.operator(standalone=True, namespaces=[namespace], settings=settings))
