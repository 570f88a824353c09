"""The management cluster's API: objects as JSON, with versions and preconditions."""

import base64

import msgspec

from tests.walks.world.rest import Refusal, check_preconditions, listing, merged, route, selects

POLICIES, JOBS = "encryptionpolicies.planekeeper.io", "jobs.batch"
HOSTED = "hostedcontrolplanes.hypershift.openshift.io"
OURS = [{"manager": "planekeeper"}]
_ASSIGNED = ("uid", "resourceVersion", "generation", "creationTimestamp")


def secret(name, data, **metadata):
    encoded = {key: base64.b64encode(value).decode() for key, value in data.items()}
    return {"metadata": {"name": name, **metadata}, "data": encoded}


def data_of(secret):
    return {key: base64.b64decode(value) for key, value in (secret or {}).get("data", {}).items()}


def as_manifest(body):
    """What a backup tool keeps of an object."""
    metadata = {name: value for name, value in body["metadata"].items() if name not in _ASSIGNED}
    return {name: value for name, value in body.items() if name != "status"} | {"metadata": metadata}


def _content(body):
    return body | {"metadata": body["metadata"] | dict.fromkeys((*_ASSIGNED, "namespace"))}


class Management:
    def __init__(self, clock):
        self._clock = clock
        self._objects = {}
        self.version = 0
        self.changed_at = {}  # by namespace, the version of its last change
        self.pod_events = []  # for the watch: each pod before and after
        self.writes = []  # the controller's, but for status

    def get(self, resource, namespace, name):
        return self._objects.get((resource, namespace), {}).get(name)

    def all(self, resource, namespace):
        return dict(self._objects.get((resource, namespace), {}))

    def put(self, resource, namespace, body):
        name = body["metadata"]["name"]
        old = self.get(resource, namespace, name)
        if old and _content(old) == _content(body):
            return old
        self.version += 1
        if old:
            assigned = {field: old["metadata"][field] for field in _ASSIGNED}
            assigned["generation"] += old.get("spec") != body.get("spec")
        else:
            created = self._clock.timestamp()
            assigned = {"uid": f"uid-{self.version}", "generation": 1, "creationTimestamp": created}
        metadata = (
            body["metadata"] | assigned | {"namespace": namespace, "resourceVersion": str(self.version)}
        )
        new = self._objects.setdefault((resource, namespace), {})[name] = body | {"metadata": metadata}
        self._changed(resource, namespace, old, new)
        return new

    def patch(self, resource, namespace, name, patch):
        old = self.get(resource, namespace, name)
        return old and self.put(resource, namespace, merged(old, patch))

    def delete(self, resource, namespace, name):
        if old := self._objects.get((resource, namespace), {}).pop(name, None):
            self.version += 1
            self._changed(resource, namespace, old, None)

    def terminate(self, namespace, pod):
        self.patch("pods", namespace, pod, {"metadata": {"deletionTimestamp": "soon"}})

    def _changed(self, resource, namespace, old, new):
        self.changed_at[namespace] = self.version
        if resource == "pods":
            self.pod_events.append((old, new))

    def handle(self, request):
        resource, namespace, name, subresource = route(request.path)
        old = self.get(resource, namespace, name)
        if name and not old:
            raise Refusal(404, name=name)
        if request.method == "GET":
            selector, found = request.query.get("labelSelector", ""), self.all(resource, namespace)
            items = (found[each] for each in sorted(found) if selects(selector, found[each]["metadata"]))
            return old or listing(list(items), self.version)
        body = msgspec.json.decode(request.body)
        if old:
            check_preconditions(old["metadata"], body.get("preconditions") or body.get("metadata", {}))
        if "dryRun" in request.query:
            return old
        if not subresource:
            self.writes.append(str(request))
        if request.method == "DELETE":
            if resource == "pods":
                self.terminate(namespace, name)
            else:
                self.delete(resource, namespace, name)
            return {}
        if not old and self.get(resource, namespace, body["metadata"]["name"]):
            raise Refusal(409, "already exists")
        new = merged(old, body)
        if old and old.get("immutable") and old["data"] != new["data"]:
            raise Refusal(422, "field is immutable")
        return self.put(resource, namespace, merged(new, {"metadata": {"managedFields": OURS}}))
