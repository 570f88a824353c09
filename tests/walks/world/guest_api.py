"""The requests that a guest's apiserver answers."""

import msgspec

from tests.oracle.sealed import RESOURCE as ESCROWS
from tests.walks.world import metrics
from tests.walks.world.etcd import BUILT_IN, CRDS, LEASES
from tests.walks.world.rest import Refusal, check_preconditions, listing, merged, route, selects

_CLUSTER_WIDE = ("namespaces", CRDS, ESCROWS)


def handle(server, request):
    path = request.path
    if path == "/metrics":
        return metrics.render(server)
    if path == "/metrics/slis":
        return b"process_start_time_seconds %d\n" % server.started
    if path == "/version":
        return {"gitVersion": "v{}.{}.0".format(*server.guest.version)}
    if path.startswith("/readyz"):
        return _health(server, path)
    if path.endswith("/selfsubjectaccessreviews"):
        asked = msgspec.json.decode(request.body)["spec"].get("resourceAttributes", {}).get("resource")
        return {"status": {"allowed": asked != "escrows" or server.guest.refuses_the_copy != "rights"}}
    if path.endswith("/apiservices"):
        return listing([], 0)
    if path.count("/") <= (2 if path.startswith("/api/") else 3):
        return _discovery(server, path)
    resource, namespace, name, _ = route(path)
    if resource == ESCROWS and server.guest.refuses_the_copy == "rights":
        raise Refusal(403, "forbidden")
    if not server.serves(resource):
        raise Refusal(404)
    server.requested.add(resource)
    if request.method == "POST":
        body = _admitted(server, resource, request)
        return _create(server, resource, _qualified(namespace, body["metadata"]["name"]), body)
    if not name:
        return _list(server, resource, namespace, request.query)
    if not (value := server.guest.etcd.values.get((resource, _qualified(namespace, name)))):
        raise Refusal(404, name=name)
    stale = server.read(value)
    if request.method == "PATCH":
        value = _patch(server, value, msgspec.json.decode(request.body), stale=stale)
    if request.method == "PUT":
        value = _replace(server, value, _admitted(server, resource, request))
    reply = _object(server, value)
    if request.method == "DELETE":
        _delete(server, value)
    return reply


def _health(server, path):
    if path == "/readyz":
        if not server.ready:
            raise Refusal(500, f"[-]{'kms-providers' if server.unhealthy else 'informer-sync'} failed")
    elif not (server.envelopes or server.reloads):
        raise Refusal(404)
    elif server.unhealthy:
        failures = (
            f"kms-provider-{number}: failed to perform status section of the healthz check for KMS Provider "
            f"{name}, error: rpc error: code = Unavailable"
            for number, name in enumerate(server.unhealthy)
        )
        raise Refusal(500, ", ".join(failures))
    return b"ok"


def _discovery(server, path):
    names = [*BUILT_IN, *(crd.name for crd in server.guest.etcd.of(CRDS))]
    served = [(name, *name.partition(".")[::2]) for name in names if server.serves(name)]
    if path == "/apis":
        groups = dict.fromkeys(group for _, _, group in served if group)
        return {"groups": [{"name": group, "versions": [{"version": "v1"}]} for group in groups]}
    wanted = "" if path == "/api/v1" else path.split("/")[2]
    return {
        "resources": [
            {
                "name": plural,
                "kind": plural,
                "namespaced": name not in _CLUSTER_WIDE,
                "verbs": ["list", "patch"],
            }
            for name, plural, group in served
            if group == wanted
        ]
    }


def _list(server, resource, namespace, query):
    etcd, selector = server.guest.etcd, query.get("labelSelector", "")
    if resource == LEASES and selector:
        return listing([_identity_lease(*each) for each in sorted(etcd.leases.items())], etcd.revision)
    found = [value for value in etcd.of(resource) if not namespace or value.name.startswith(f"{namespace}/")]
    for value in found:
        server.read(value)
    objects = (_object(server, value) for value in found)
    return listing([each for each in objects if selects(selector, each["metadata"])], etcd.revision)


def _identity_lease(hostname, renewed):
    metadata = {"name": metrics.lease_name(hostname), "labels": {"kubernetes.io/hostname": hostname}}
    return {"metadata": metadata, "spec": {"renewTime": str(renewed)}}


def _admitted(server, resource, request):
    body, refusal = msgspec.json.decode(request.body), resource == ESCROWS and server.guest.refuses_the_copy
    if refusal == "admission":
        raise Refusal(403, "a webhook denied the request")
    if refusal == "mutation":  # it keeps the spec as it was
        return body | {
            "spec": server.guest.etcd.bodies.get((resource, body["metadata"]["name"]), {}).get("spec", {})
        }
    return body


def _replace(server, value, body):
    check_preconditions(_object(server, value)["metadata"], body["metadata"])
    body = merged(body, {"metadata": {"resourceVersion": None}})
    return server.guest.store(server, value.resource, value.name, server.encrypt(value.resource), body)


def _create(server, resource, name, body):
    data = server.encrypt(resource)  # before it finds that the name is taken
    if (resource, name) in server.guest.etcd.values:
        raise Refusal(409, "already exists")
    return _object(server, server.guest.store(server, resource, name, data, body))


def _patch(server, value, patch, *, stale):
    old = new = server.guest.etcd.bodies[value.resource, value.name]
    if isinstance(patch, dict):
        check_preconditions(_object(server, value)["metadata"], patch.get("metadata", {}))
        new = merged(old, patch)
    elif patch:  # the only JSON patch that is not empty switches a CRD's version on or off
        new = merged(
            old, {"spec": {"versions": [old["spec"]["versions"][0] | {"served": patch[0]["value"]}]}}
        )
    if new == old and not stale:
        return value
    return server.guest.store(server, value.resource, value.name, server.encrypt(value.resource), new)


def _delete(server, value):
    """What a CRD has that cannot be decrypted stays behind."""
    etcd = server.guest.etcd
    for each in filter(server.as_seen().reads, etcd.of(value.name) if value.resource == CRDS else ()):
        etcd.delete(each.resource, each.name)
    etcd.delete(value.resource, value.name)


def _object(server, value):
    body, (namespace, _, name) = (
        server.guest.etcd.bodies[value.resource, value.name],
        value.name.rpartition("/"),
    )
    identity = {"name": name, "namespace": namespace, "resourceVersion": str(value.revision)}
    return body | {"kind": "PartialObjectMetadata", "metadata": body.get("metadata", {}) | identity}


def _qualified(namespace, name):
    return f"{namespace}/{name}" if namespace else name
