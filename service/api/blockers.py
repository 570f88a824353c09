"""Why a rotation is not moving."""

from dataclasses import dataclass
from enum import StrEnum

_PASSES = False


class Reason(StrEnum):
    _value_: str
    stalls: bool

    def __new__(cls, value: str, stalls: bool = True) -> "Reason":
        reason = str.__new__(cls, value)
        reason._value_, reason.stalls = value, stalls
        return reason

    # These pass by themselves, or on approval.
    ROLLOUT_IN_PROGRESS = "RolloutInProgress", _PASSES
    SCALED_TO_ZERO = "ScaledToZero", _PASSES
    POD_TERMINATING = "PodTerminating", _PASSES
    POD_NOT_READY = "PodNotReady", _PASSES
    POD_OUTDATED = "PodOutdated", _PASSES
    PODS_CHANGED = "PodsChanged", _PASSES
    POD_LIST_FAILED = "PodListFailed", _PASSES
    ATTESTATION_FAILED = "AttestationFailed", _PASSES
    CONFIG_NOT_LOADED = "ConfigNotLoaded", _PASSES
    KEY_ID_MISMATCH = "KeyIDMismatch", _PASSES
    GHOST_APISERVER = "GhostAPIServer", _PASSES
    POD_VANISHED = "PodVanished", _PASSES
    GUEST_UNREACHABLE = "GuestUnreachable", _PASSES
    AWAITING_APPROVAL = "AwaitingApproval", _PASSES
    AWAITING_SLOT = "AwaitingSlot", _PASSES
    OUTSIDE_WINDOW = "OutsideWindow", _PASSES
    HOOK_RUNNING = "HookRunning", _PASSES
    ERASING = "Erasing", _PASSES
    DRAINING_WRITES = "DrainingWrites", _PASSES
    AWAITING_COMPACTION = "AwaitingCompaction", _PASSES
    SWEEP_FAILED = "SweepFailed", _PASSES
    CANARY_FAILED = "CanaryFailed", _PASSES
    AWAITING_ESCROW = "AwaitingEscrow", _PASSES
    KEYRING_MOVED = "KeyringMoved", _PASSES
    PAUSED = "Paused", _PASSES
    RELEASING = "Releasing", _PASSES
    API_ERROR = "APIError", _PASSES

    # These need someone to change something.
    ACCESS_DENIED = "AccessDenied"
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
    CONFIG_NOT_OURS = "ConfigNotOurs"
    CONFIG_UNREADABLE = "ConfigUnreadable"
    UNKNOWN_CONFIG = "UnknownConfig"
    CONFIG_NOT_EXPRESSIBLE = "ConfigNotExpressible"
    SIDECAR_CONFLICT = "SidecarConflict"
    DELIVERY_REJECTED = "DeliveryRejected"
    REPEATEDLY_REVERTED = "RepeatedlyReverted"
    REVERTED_WHILE_PAUSED = "RevertedWhilePaused"
    NOT_MOUNTED = "NotMounted"
    SUB_PATH_MOUNT = "SubPathMount"
    ATTESTATION_UNSUPPORTED = "AttestationUnsupported"
    UNSUPPORTED_VERSION = "UnsupportedVersion"
    WRONG_CLUSTER = "WrongCluster"
    GUEST_CLAIMED = "GuestClaimed"
    DECRYPT_FAILED = "DecryptFailed"
    KMS_UNHEALTHY = "KMSUnhealthy"
    CANARY_UNAVAILABLE = "CanaryUnavailable"
    ESCROW_UNAVAILABLE = "EscrowUnavailable"
    UNREADABLE_DATA = "UnreadableData"
    RESOURCE_NOT_SERVED = "ResourceNotServed"
    SWEEP_BLOCKED = "SweepBlocked"
    KEY_REVOKED = "KeyRevoked"
    KEY_STILL_IN_USE = "KeyStillInUse"
    HOOK_FAILED = "HookFailed"
    DATASTORE_UNREADABLE = "DatastoreUnreadable"
    ERASURE_FAILED = "ErasureFailed"


@dataclass(frozen=True, slots=True)
class Blocker:
    reason: Reason
    message: str
    approval: str = ""  # the token that lifts it


class Blocked(Exception):
    """Carries a refusal out of the code that finds it, to where it becomes a `Blocker`."""

    def __init__(self, reason: Reason, message: str, approval: str = "") -> None:
        super().__init__(message)
        self.blocker = Blocker(reason, message, approval)
