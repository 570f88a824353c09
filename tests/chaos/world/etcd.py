"""The bytes in a guest's etcd."""

from contextlib import suppress

from service.etcd.client import connect
from service.etcd.values import EtcdError
from tests.chaos.world.loop import call
from tests.oracle.values import Value
from tests.walks.world.etcd import CRDS

# The folders that a guest of the sandbox fills. A custom resource's is its group's, and then its own.
_BUILT_IN = {
    **{name: name for name in ("secrets", "configmaps", "namespaces", "serviceaccounts", "events")},
    **{
        name: f"{name}.{group}"
        for group, names in {
            "batch": ("cronjobs",),
            "coordination.k8s.io": ("leases",),
            "flowcontrol.apiserver.k8s.io": ("flowschemas", "prioritylevelconfigurations"),
            "networking.k8s.io": ("ipaddresses", "servicecidrs"),
            "rbac.authorization.k8s.io": ("roles", "rolebindings", "clusterroles", "clusterrolebindings"),
            "scheduling.k8s.io": ("priorityclasses",),
        }.items()
        for name in names
    },
    "services": "services",
}


class Etcd:
    def __init__(self, guest):
        self._guest = guest
        self.values = {}  # by resource and name, as of the last `read`
        self.snapshot = {}

    def read(self):
        """Returns whether etcd answered. The controller may be compacting or defragmenting it."""
        with suppress(EtcdError):
            stored = call(self._scan)
            self.snapshot = {each.key.decode(): each.value for each in stored}
            self.values = {
                (each.resource, each.name): each for each in filter(None, map(self._value, stored))
            }
            return True
        return False

    def of(self, resource):
        return [value for value in self.values.values() if value.resource == resource]

    def is_unserved(self, resource):
        definition = self.values.get((CRDS, resource))
        return bool(definition) and b'"served":false' in definition.data

    async def _scan(self):
        async with connect(self._guest.etcd.access) as client:
            return [each async for each in client.scan(f"{self._guest.etcd_prefix}/")]

    def _value(self, stored):
        folder, _, name = stored.key.decode().removeprefix(f"{self._guest.etcd_prefix}/").partition("/")
        resource = _BUILT_IN.get(folder)
        if "." in folder:
            plural, _, name = name.partition("/")
            resource = f"{plural}.{folder}"
        return resource and Value(resource, name, stored.value, stored.mod_revision)
