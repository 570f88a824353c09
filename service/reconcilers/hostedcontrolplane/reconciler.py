from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime

from service.api.blockers import Reason
from service.api.hypershift import HostedControlPlane
from service.api.meta import MODE_LABEL, Named, Object, ObjectKey
from service.hypershift.wishes import Images
from service.kube.client import UnexpectedReply
from service.kube.errors import Conflict
from service.kube.resources import DEPLOYMENTS, HOSTED_CONTROL_PLANES, SECRETS
from service.reconcilers.encryption.engine import Engine, Shared
from service.reconcilers.encryption.store import keyring_name
from service.reconcilers.hostedcontrolplane import status
from service.reconcilers.hostedcontrolplane.observer import Observer
from service.reconcilers.hostedcontrolplane.subject import API_SERVER, Translation
from service.rotation.status import Status
from service.runtime.controller import Result
from service.runtime.manager import Manager

NAME = "hostedcontrolplane"

_STATUS_ATTEMPTS = 5


def register(manager: Manager, shared: Shared, images: Images) -> None:
    _Reconciler(manager, shared, images)


class _Reconciler:
    def __init__(self, manager: Manager, shared: Shared, images: Images) -> None:
        self._manager, self._images, self._recipients = manager, images, shared.recipients
        self._planes = manager.shard_informer(HOSTED_CONTROL_PLANES, Object, opt_in=True, metadata_only=True)
        shared.slots.follow(self._planes)
        self._engine = Engine(manager, shared, NAME, self._planes, [DEPLOYMENTS], self._reconcile)
        self._observer = Observer(manager, self._engine)

    async def _reconcile(self, key: ObjectKey) -> Result:
        cached, plane = self._planes.get(key), None
        try:
            # Read afresh: a cached spec that is older than the keyring would look like a wish to go back.
            plane = await self._read(key) if cached else None
        except UnexpectedReply as error:
            assert cached
            self._manager.events.warning(HOSTED_CONTROL_PLANES, cached, Reason.INVALID_SPEC, str(error))
            raise
        mode = _mode(plane)
        if plane and mode == "observe":
            self._stop_managing(key)
            return await self._observer.look(plane)
        self._observer.forget(key)
        if plane and mode == "manage" and await self._has_encryption(plane):
            return await self._manage(plane)
        self._stop_managing(key)
        return Result()

    async def _read(self, key: ObjectKey) -> HostedControlPlane | None:
        return await self._manager.client.find(HOSTED_CONTROL_PLANES, *key, HostedControlPlane)

    async def _has_encryption(self, plane: HostedControlPlane) -> bool:
        """A plane that is labelled only for its SecretProviderClasses must not be restarted."""
        if plane.spec.secret_encryption is not None:
            return True
        keyring = keyring_name(API_SERVER.kind, API_SERVER.name)
        return await self._engine.reader(plane.key).find(SECRETS, keyring, Named) is not None

    def _stop_managing(self, key: ObjectKey) -> None:
        self._engine.forget(key)
        self._manager.object_metrics.forget(NAME, key)

    async def _manage(self, plane: HostedControlPlane) -> Result:
        translation = Translation(plane, self._images, self._recipients)
        outcome, result = await self._engine.run(translation.subject)
        if outcome is None:
            return result
        failures = self._engine.reporter.failures(plane.key)
        self._manager.object_metrics.set(NAME, plane.key, status.samples(outcome, failures))
        await self._write_status(plane, outcome)
        pause = translation.seconds_paused
        if result.requeue_after and 0 < pause < result.requeue_after:
            return replace(result, requeue_after=pause)
        return result

    async def _write_status(self, plane: HostedControlPlane, outcome: Status) -> None:
        """Many controllers write this status. A whole reconcile is slow enough to lose to them each time."""
        for _ in range(_STATUS_ATTEMPTS - 1):
            with suppress(Conflict):
                return await self._write_once(plane, outcome)
            fresh = await self._read(plane.key)
            if fresh is None or _request(fresh) != _request(plane):
                return None  # the change has woken us
            plane = fresh
        return await self._write_once(plane, outcome)

    async def _write_once(self, plane: HostedControlPlane, outcome: Status) -> None:
        if patch := status.merge_patch(plane, outcome, datetime.now(UTC)):
            await self._engine.write_status(plane, patch)


def _mode(plane: HostedControlPlane | None) -> str | None:
    return plane.metadata.labels.get(MODE_LABEL) if plane and not plane.metadata.deletion_timestamp else None


def _request(plane: HostedControlPlane) -> object:
    return plane.metadata.uid, plane.metadata.generation, _mode(plane)
