"""Why a rotation is not moving."""

from dataclasses import dataclass
from enum import StrEnum


class Reason(StrEnum):
    # These pass by themselves, or on approval.
    ROLLOUT_IN_PROGRESS = "RolloutInProgress"
    SCALED_TO_ZERO = "ScaledToZero"
    POD_TERMINATING = "PodTerminating"
    POD_NOT_READY = "PodNotReady"
    POD_OUTDATED = "PodOutdated"
    PODS_CHANGED = "PodsChanged"
    POD_LIST_FAILED = "PodListFailed"
    ATTESTATION_FAILED = "AttestationFailed"
    CONFIG_NOT_LOADED = "ConfigNotLoaded"
    KEY_ID_MISMATCH = "KeyIDMismatch"
    GHOST_APISERVER = "GhostAPIServer"
    POD_VANISHED = "PodVanished"
    GUEST_UNREACHABLE = "GuestUnreachable"
    AWAITING_APPROVAL = "AwaitingApproval"
    AWAITING_SLOT = "AwaitingSlot"
    OUTSIDE_WINDOW = "OutsideWindow"
    HOOK_RUNNING = "HookRunning"
    ERASING = "Erasing"
    DRAINING_WRITES = "DrainingWrites"
    SWEEP_FAILED = "SweepFailed"
    CANARY_FAILED = "CanaryFailed"
    KEYRING_MOVED = "KeyringMoved"
    PAUSED = "Paused"
    API_ERROR = "APIError"

    # These need someone to change something.
    WORKLOAD_NOT_FOUND = "WorkloadNotFound"
    CONTAINER_NOT_FOUND = "ContainerNotFound"
    UNSUPPORTED_COMMAND = "UnsupportedCommand"
    UPDATE_STRATEGY = "UpdateStrategy"
    WORKLOAD_CLAIMED = "WorkloadClaimed"
    SECRET_NOT_FOUND = "SecretNotFound"
    INVALID_KEY = "InvalidKey"
    INVALID_KUBECONFIG = "InvalidKubeconfig"
    INVALID_SPEC = "InvalidSpec"
    KEY_NAME_COLLISION = "KeyNameCollision"
    KEY_NOT_FOUND = "KeyNotFound"
    KEYRING_LOST = "KeyringLost"
    KEYRING_UNREADABLE = "KeyringUnreadable"
    CONFIG_UNREADABLE = "ConfigUnreadable"
    UNKNOWN_CONFIG = "UnknownConfig"
    CONFIG_NOT_EXPRESSIBLE = "ConfigNotExpressible"
    SIDECAR_CONFLICT = "SidecarConflict"
    DELIVERY_REJECTED = "DeliveryRejected"
    REPEATEDLY_REVERTED = "RepeatedlyReverted"
    NOT_MOUNTED = "NotMounted"
    SUB_PATH_MOUNT = "SubPathMount"
    ATTESTATION_UNSUPPORTED = "AttestationUnsupported"
    UNSUPPORTED_VERSION = "UnsupportedVersion"
    WRONG_CLUSTER = "WrongCluster"
    GUEST_CLAIMED = "GuestClaimed"
    DECRYPT_FAILED = "DecryptFailed"
    KMS_UNHEALTHY = "KMSUnhealthy"
    CANARY_UNAVAILABLE = "CanaryUnavailable"
    UNREADABLE_DATA = "UnreadableData"
    RESOURCE_NOT_SERVED = "ResourceNotServed"
    SWEEP_BLOCKED = "SweepBlocked"
    KEY_REVOKED = "KeyRevoked"
    KEY_STILL_IN_USE = "KeyStillInUse"
    HOOK_FAILED = "HookFailed"
    DATASTORE_UNREADABLE = "DatastoreUnreadable"
    ERASURE_FAILED = "ErasureFailed"

    @property
    def stalls(self) -> bool:
        return self in _STALLING


_STALLING = frozenset(list(Reason)[list(Reason).index(Reason.WORKLOAD_NOT_FOUND) :])


@dataclass(frozen=True, slots=True)
class Blocker:
    reason: Reason
    message: str
    approval: str = ""  # the token that lifts it


class Blocked(Exception):
    """Carries a refusal out of the code that finds it, to where it becomes a `Blocker`."""

    def __init__(self, reason: Reason, message: str) -> None:
        super().__init__(message)
        self.blocker = Blocker(reason, message)
