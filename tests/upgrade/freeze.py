"""Runs whatever `service` is on the path through each rotation, and saves every state that it stops in."""

import itertools
import json

from tests.upgrade import states
from tests.walks.scenario import DATASTORE, GENERATED, PHASES, PROMOTE, READ_ONLY, RETIRING, Scenario, kms
from tests.walks.world.world import Setup

DELIVERIES = {"Rollout": {}, "Reload": {"reloads": True}, "StaticPod": {"kind": "StaticPod"}}
# A keyring was written in the oldest format that could hold it. A mark needs 2, and a census 3.
FORMATS = {
    2: {"holdBefore": [READ_ONLY, PROMOTE, RETIRING]},
    3: {"hooks": [{"before": phase, "cronJob": "backup"} for phase in PHASES[1:]], "datastore": DATASTORE},
}


def kms_key(name, *, with_sidecar):
    mounts = [{"name": f"kms-{name}", "mountPath": f"/kms-{name}"}]
    plugin = {
        "sidecars": [{"name": f"kms-{name}", "image": "plugin:1", "volumeMounts": mounts}],
        "volumes": [{"name": f"kms-{name}", "emptyDir": {}}],
        "volumeMounts": mounts,
    }
    return kms(name, **plugin if with_sidecar else {})


def rotation(delivery, key, version):
    """Format 2 has a lone replica. Format 3 has two, a wildcard, and in Reload pods that cannot attest."""
    setup, spec = DELIVERIES[delivery], {"previousKeysLimit": 0}
    if version == 3:
        setup = setup | {"replicas": 2, "minor": 33 if delivery == "Reload" else 34}
        spec |= {"resources": ["secrets", "*.batch"], "datastore": DATASTORE}
    old, new = (
        GENERATED if key == "local" else kms_key(name, with_sidecar=delivery == "Rollout") for name in "ab"
    )
    it = Scenario(Setup(**setup))
    it.edit(old, **spec).finish()
    taken = [states.take(it)]
    states.keep_jobs_running(it)
    it.edit(new, trigger="again", **FORMATS[version])
    while not it.ready:
        it.tick().world.stir(it.random, 30)
        state = states.take(it)
        if any(state[part] != taken[-1][part] for part in ("keyring", "waits")):
            taken.append(state)
        states.let_pass(it)
        assert it.world.time < 3600, it.blockers
    it.close()
    assert {json.loads(state["keyring"])["version"] for state in taken} == {version}
    return {"setup": setup, "states": taken}


if __name__ == "__main__":
    kinds = itertools.product(DELIVERIES, ("local", "kms"), FORMATS)
    states.save({"{}-{}-format{}".format(*kind): rotation(*kind) for kind in kinds})
