"""The state of a control plane as JSON: how it is taken from one world, and planted in another."""

import base64
import json
import lzma
from datetime import timedelta
from pathlib import Path

from tests.walks.world import manifests
from tests.walks.world.management import JOBS, POLICIES, as_manifest
from tests.walks.world.manifests import WORKLOADS

FILE = Path(__file__).with_name("fd7000b.json.xz")


def load():
    return json.loads(lzma.decompress(FILE.read_bytes()))


def save(rotations):
    FILE.write_bytes(lzma.compress(json.dumps(rotations, indent=1).encode()))


def delivery(it):
    """All that an apiserver is given."""
    file = it.template and manifests.config_file(it.template)
    return {"config": it.config.decode(), "secret": file and file[0], "template": it.template}


def waits(it):
    """The approval that status asks for, and the Job that has yet to end."""
    return {"tokens": it.tokens, "jobs": [name for name, job in it.jobs.items() if "status" not in job]}


def let_pass(it):
    if it.tokens:
        it.approve()
    type(it.plane).run_jobs(it.plane)


def keep_jobs_running(it):
    it.plane.run_jobs = lambda: None


def take(it):
    plane, etcd = it.plane, it.guest.etcd
    is_static = plane.kind == "StaticPod"
    resources = ["secrets", POLICIES, JOBS, *([] if is_static else [WORKLOADS[plane.kind]])]
    return {
        "time": it.world.time,
        "keyring": it.keyring.decode(),
        "delivery": delivery(it),
        "waits": waits(it),
        "objects": {
            each: list(it.world.management.all(each, plane.namespace).values()) for each in resources
        },
        "stamps": [node.file.stamp for node in plane.pods if is_static],
        "etcd": [
            [*key, base64.b64encode(value.data).decode(), etcd.bodies[key]]
            for key, value in etcd.values.items()
        ],
        "numbers": etcd.number(),
    }


def plant(it, state):
    """With apiservers that run its config, and a controller that has just started."""
    plane, etcd = it.plane, it.guest.etcd
    it.skip(timedelta(seconds=state["time"] - it.world.time))
    it.world.entropy = it.random.randbytes  # the world's own would give the same keys again
    while etcd.number() < state["numbers"]:
        pass
    etcd.restore(({}, {}, {}, 0))
    for resource, name, data, body in state["etcd"]:
        etcd.put(resource, name, base64.b64decode(data), body)
    it.guest.oracle.rolled_back(etcd.values.values())
    put_objects(it, state)
    for node, stamp in zip(plane.pods, state["stamps"], strict=False):
        node.file.content, node.file.stamp = it.config, stamp
    it.start_pods_again()
    keep_jobs_running(it)
    return it.restart_controller().count_afresh()


def put_objects(it, state):
    for resource, bodies in state["objects"].items():
        for body in bodies:
            it.plane.put(
                resource, as_manifest(body) | {name: body[name] for name in body.keys() & {"status"}}
            )
    it.plane.spec = it.plane.policy["spec"]
