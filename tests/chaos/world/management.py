"""The management cluster's API, as a person's tools use it."""

import json

from service.kube import resources
from service.kube.client import JSON_PATCH, MERGE_PATCH
from service.kube.errors import ApiError
from service.kube.transport import JSON, Request
from tests.chaos.world.loop import call

_RESOURCES = {
    str(each): each
    for each in (
        *resources.WORKLOADS.values(),
        resources.SECRETS,
        resources.ENCRYPTION_POLICIES,
        resources.JOBS,
        resources.CRON_JOBS,
    )
}
_USUAL_MODE = 0o644


class Management:
    """What it has read stands until it writes, or until `refresh`."""

    def __init__(self, client):
        self._client, self._lists = client, {}
        self.version = 0  # how many of its writes have changed something

    def refresh(self):
        self._lists = {}

    def all(self, resource, namespace):
        if (resource, namespace) not in self._lists:
            listed = call(self._client.list, _RESOURCES[resource], namespace)
            self._lists[resource, namespace] = {
                each["metadata"]["name"]: _as_written(each) for each in listed
            }
        return dict(self._lists[resource, namespace])

    def get(self, resource, namespace, name):
        return self.all(resource, namespace).get(name)

    def put(self, resource, namespace, body):
        """Raises Conflict if `body` is an edit of something that has changed since it was read."""
        kind, name = _RESOURCES[resource], body["metadata"]["name"]
        metadata = {field: value for field, value in body["metadata"].items() if field != "managedFields"}
        body = body | {"apiVersion": kind.api_version, "kind": kind.kind, "metadata": metadata}
        old = self.get(resource, namespace, name)
        if old and old.get("immutable") and old.get("data") != body.get("data"):
            self.delete(resource, namespace, name)
            old = None
        if old and old.get("immutable"):
            body["immutable"] = True
        self._write(old, "PUT" if old else "POST", kind.path(namespace, old and name), body)

    def patch(self, resource, namespace, name, patch, subresource=""):
        if old := self.get(resource, namespace, name):
            path = _RESOURCES[resource].path(namespace, name, subresource)
            self._write(old, "PATCH", path, patch, JSON_PATCH if isinstance(patch, list) else MERGE_PATCH)

    def delete(self, resource, namespace, name):
        if self.get(resource, namespace, name):
            options = {"propagationPolicy": "Background"}
            self._write(None, "DELETE", _RESOURCES[resource].path(namespace, name), options)

    def changed(self):
        """By another road, such as the CLI."""
        self.version += 1
        self.refresh()

    def _write(self, old, method, path, body, content_type=JSON):
        self.refresh()
        request = Request(method, path, {"fieldManager": "a-person"}, json.dumps(body).encode(), content_type)
        try:
            new = json.loads(call(self._client.send, request))
        except ApiError as error:
            if (method, error.code) != ("DELETE", 404):
                raise
            return
        self.version += not old or _edition(old) != _edition(new)


def _edition(body):
    """It does not change with the status."""
    metadata = body["metadata"]
    return metadata.get("generation") or metadata["resourceVersion"], metadata.get("annotations")


def _as_written(body):
    """The walks' steps know a volume by what a person would write."""
    for volume in body.get("spec", {}).get("template", {}).get("spec", {}).get("volumes", ()):
        if volume.get("secret", {}).get("defaultMode") == _USUAL_MODE:
            del volume["secret"]["defaultMode"]
    return body
