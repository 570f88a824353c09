"""A control-plane Node and the mirror of its apiserver, as the API has them."""

import itertools

import msgspec

from service.api.workloads import ControlPlaneNode, Pod
from tests.walks.world.manifests import HOST_FOLDER as FOLDER
from tests.walks.world.manifests import NAME
from tests.walks.world.static_pods import FLAGS, MIRROR

_serials = itertools.count(1)


def mirror(node, flags=FLAGS, mount=None, host=FOLDER, **spec):
    container = {
        "name": NAME,
        "command": [NAME, *flags],
        "volumeMounts": [{"name": "c", "mountPath": FOLDER} | (mount or {})],
    }
    volumes = [{"name": "c", "hostPath": {"path": host}}]
    metadata = {"name": f"{NAME}-{node}", "uid": f"uid-{next(_serials)}", "annotations": {MIRROR: "x"}}
    return msgspec.convert(
        {
            "metadata": metadata | {"labels": {"component": NAME}},
            "spec": {"nodeName": node, "hostNetwork": True, "containers": [container], "volumes": volumes}
            | spec,
            # What a mirror goes on saying, whatever becomes of its process.
            "status": {"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]},
        },
        Pod,
    )


def node_object(name, address, *, ready=True):
    status = {
        "addresses": [{"type": "Hostname", "address": name}, {"type": "InternalIP", "address": address}],
        "conditions": [{"type": "Ready", "status": str(ready)}],
    }
    return msgspec.convert({"metadata": {"name": name}, "status": status}, ControlPlaneNode)
