"""One pass over a control plane's classes and variables. What blocks one of them does not stop the rest."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import msgspec

from service.api.azure import SecretProviderClass
from service.api.meta import MANAGED_BY, Object, ObjectKey, Secret
from service.api.workloads import Workload
from service.kube.client import JSON_PATCH, Client
from service.kube.errors import ApiError, Conflict, NotFound, api_error
from service.kube.resources import DEPLOYMENTS, SECRET_PROVIDER_CLASSES, SECRETS
from service.reconcilers.secretproviderclass import classes, variables
from service.reconcilers.secretproviderclass.identities import (
    KMS_CLASS,
    NETWORK_CLASS,
    Blocked,
    Environment,
    Identities,
)
from service.reconcilers.secretproviderclass.variables import CREDENTIALS_SECRET, NETWORK_OPERATOR


@dataclass(slots=True)
class Report:
    blocked: list[Blocked] = field(default_factory=list)
    drift: dict[str, str] = field(default_factory=dict)  # how each object still differs
    written: list[str] = field(default_factory=list)
    kept_kms_class: bool = False


@dataclass(slots=True)
class Sync:
    client: Client
    owner: Object
    identities: Identities
    environment: Environment
    write: bool
    report: Report

    async def run(self) -> None:
        try:
            listed = await self.client.list(SECRET_PROVIDER_CLASSES, self._namespace, SecretProviderClass)
        except NotFound:
            raise Blocked(
                "MissingCRD",
                f"The CRD {SECRET_PROVIDER_CLASSES} is missing. Install the Secrets Store CSI driver.",
            ) from None
        existing = {each.name: each for each in listed}
        network_ready = False
        for name, slot in self.identities.slots.items():
            if slot.required and slot.identity is None:
                self.report.blocked.append(Blocked("MissingIdentity", f"{slot.path} is not set."))
            with self._step(f"SecretProviderClass {name}"):
                found = existing.get(name)
                await self._sync_class(name, found)
                # A class that is not ours may serve another control plane, and so may the variables.
                ours = slot.identity is not None or found is None or classes.is_owned(found, self.owner)
                network_ready |= name == NETWORK_CLASS and ours
        with self._step(f"Deployment {NETWORK_OPERATOR}"):
            # Pointing the controller at a class that is not there would leave its pods unable to start.
            await self._sync_variables(write=self.write and network_ready)

    @property
    def _namespace(self) -> str:
        return self.owner.metadata.namespace

    @contextmanager
    def _step(self, what: str) -> Iterator[None]:
        try:
            yield
        except Blocked as blocked:
            self.report.blocked.append(blocked)
        except Conflict:
            raise
        except ApiError as error:
            # An admission policy may quote the Deployment, and with it the tenant id from the Secret.
            cause = api_error(
                what, error.code, msgspec.json.encode({"message": error.cause}), discreet=True
            ).cause
            self.report.blocked.append(Blocked("RequestRefused", f"Cannot reconcile {what}: {cause}."))

    async def _sync_class(self, name: str, existing: SecretProviderClass | None) -> None:
        what = f"SecretProviderClass {name}"
        spec = classes.wanted_spec(self.identities, name, self.environment)
        if spec is None:
            if existing and classes.is_owned(existing, self.owner) and not await self._still_mounted(name):
                self.report.drift[what] = "has no identity"
                if self.write:
                    version = existing.metadata.resource_version
                    await self.client.delete(SECRET_PROVIDER_CLASSES, *existing.key, if_version=version)
                    self._repaired(what, "Deleted")
        elif existing is None:
            self.report.drift[what] = "is missing"
            if self.write:
                metadata = {
                    "name": name,
                    "labels": MANAGED_BY,
                    "ownerReferences": [classes.owner_reference(self.owner)],
                }
                await self.client.create(
                    SECRET_PROVIDER_CLASSES, self._namespace, {"metadata": metadata, "spec": spec}
                )
                self._repaired(what, "Created")
        else:
            # Who owns a class is no difference to report beside an operator that makes them itself.
            patch = classes.adoption_patch(existing, self.owner) if self.write else {}
            fields = ["ownerReferences"] if patch else []
            if changes := classes.spec_patch(existing.spec, spec):
                patch["spec"] = changes
                fields += [*changes.get("parameters", ()), *(changes.keys() - {"parameters"})]
            if patch:
                self.report.drift[what] = f"differs in {', '.join(fields)}"
            if patch and self.write:
                version = existing.metadata.resource_version
                await self.client.patch(SECRET_PROVIDER_CLASSES, *existing.key, patch, if_version=version)
                self._repaired(what, "Updated")

    async def _still_mounted(self, name: str) -> bool:
        """Removing spec.secretEncryption removes no key, and the KMS sidecar needs its class to start."""
        if name != KMS_CLASS:
            return False
        apiserver = await self.client.find(DEPLOYMENTS, self._namespace, "kube-apiserver", Workload)
        self.report.kept_kms_class = bool(
            apiserver and classes.mounts(apiserver.spec.template.spec.volumes, name)
        )
        return self.report.kept_kms_class

    async def _sync_variables(self, *, write: bool) -> None:
        key = ObjectKey(self._namespace, NETWORK_OPERATOR)
        deployment = await self.client.find(DEPLOYMENTS, *key, Workload)
        containers = deployment.spec.template.spec.containers if deployment else []
        index = next((i for i, each in enumerate(containers) if each["name"] == NETWORK_OPERATOR), None)
        if index is None:
            lack = f"has no container {NETWORK_OPERATOR}" if deployment else "does not exist"
            self.report.blocked.append(Blocked("MissingDeployment", f"Deployment {key} {lack}."))
        secret = None
        if self.identities.certificates:
            secret = await self.client.find(SECRETS, self._namespace, CREDENTIALS_SECRET, Secret)
        wanted = variables.wanted_variables(self.identities, self._namespace, secret)
        if deployment is None or index is None:
            return
        what, env = f"Deployment {NETWORK_OPERATOR}", containers[index].get("env", [])
        if names := variables.differing(env, wanted):
            self.report.drift[what] = f"differs in {', '.join(names)}"
        if names and write:
            # A strategic merge would reorder the list. Naming the version makes a stale patch a Conflict.
            patch = [
                {
                    "op": "replace",
                    "path": "/metadata/resourceVersion",
                    "value": deployment.metadata.resource_version,
                },
                {
                    "op": "add",
                    "path": f"/spec/template/spec/containers/{index}/env",
                    "value": variables.with_variables(env, wanted),
                },
            ]
            await self.client.patch(DEPLOYMENTS, *key, patch, kind=JSON_PATCH)
            self._repaired(what, "Updated")

    def _repaired(self, what: str, verb: str) -> None:
        del self.report.drift[what]
        self.report.written.append(f"{verb} {what}.")
