from datetime import UTC, datetime

from service.api.meta import Object, ObjectKey
from service.api.policy import EncryptionPolicy
from service.kube.resources import DEPLOYMENTS, ENCRYPTION_POLICIES, STATEFUL_SETS
from service.reconcilers.encryption.engine import Engine, Shared
from service.reconcilers.encryptionpolicy import status
from service.reconcilers.encryptionpolicy.subject import subject_of
from service.runtime.controller import Result
from service.runtime.manager import Manager


def register(manager: Manager, shared: Shared) -> None:
    policies = manager.shard_informer(ENCRYPTION_POLICIES, Object, metadata_only=True)
    shared.slots.follow(policies)

    async def reconcile(key: ObjectKey) -> Result:
        # Read afresh: a cached spec that is older than the keyring would look like a wish to go back.
        policy = (
            await manager.client.find(ENCRYPTION_POLICIES, *key, EncryptionPolicy)
            if policies.get(key)
            else None
        )
        if not policy or policy.metadata.deletion_timestamp:
            engine.forget(key)
            return Result()
        outcome, result = await engine.run(subject_of(policy, shared.recipients))
        if outcome and (wanted := status.project(policy, outcome, datetime.now(UTC))) != policy.status:
            await engine.write_status(policy, status.merge_patch(policy.status, wanted))
        return result

    engine = Engine(manager, shared, "encryptionpolicy", policies, [DEPLOYMENTS, STATEFUL_SETS], reconcile)
