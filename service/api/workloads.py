"""Pods, and the Deployments and StatefulSets that own them."""

from datetime import datetime

from service.api.meta import Identity, Json, ManagedMetadata, Metadata, Model, Named, Object, Selector


class ContainerState(Model, frozen=True):
    running: Json | None = None
    terminated: Json | None = None
    waiting: Json | None = None


class ContainerStatus(Model, frozen=True):
    name: str
    restart_count: int = 0
    state: ContainerState = ContainerState()


class PodCondition(Model, frozen=True):
    type: str
    status: str


class PodPhase(Model, frozen=True):
    phase: str = "Pending"

    @property
    def finished(self) -> bool:
        """The kubelet has seen every container exit, and will start none again."""
        return self.phase in ("Succeeded", "Failed")


class PodStatus(PodPhase, frozen=True, rename={"pod_ip": "podIP", "container_statuses": "containerStatuses"}):
    pod_ip: str = ""
    conditions: tuple[PodCondition, ...] = ()
    container_statuses: tuple[ContainerStatus, ...] = ()


class Placement(Model, frozen=True):
    node_name: str = ""
    host_network: bool = False
    hostname: str = ""

    def hostname_of(self, pod_name: str) -> str:
        return self.node_name if self.host_network else (self.hostname or pod_name)[:63].rstrip("-.")


class PodSpec(Placement, frozen=True):
    # Left as JSON: they are written back, and a field that we do not know must survive that.
    containers: list[Json] = []
    init_containers: list[Json] = []
    volumes: list[Json] = []


class PodMetadata(Metadata, frozen=True):
    creation_timestamp: datetime | None = None


class Pod(Object, frozen=True):
    metadata: PodMetadata
    spec: PodSpec = PodSpec()
    status: PodStatus = PodStatus()

    @property
    def terminating(self) -> bool:
        return self.metadata.deletion_timestamp is not None

    @property
    def ready(self) -> bool:
        return PodCondition("Ready", "True") in self.status.conditions

    @property
    def hostname(self) -> str:
        return self.spec.hostname_of(self.name)

    @property
    def restarts(self) -> int:
        return sum(status.restart_count for status in self.status.container_statuses)

    def has_started(self, container: str) -> bool:
        statuses = (status for status in self.status.container_statuses if status.name == container)
        return any(status.restart_count or status.state.waiting is None for status in statuses)

    def runs(self, container: str) -> bool:
        return any(
            s.name == container and s.state.running is not None for s in self.status.container_statuses
        )


class PodIdentity(Identity, frozen=True):
    uid: str = ""
    labels: dict[str, str] = {}


class PodSummary(Named, frozen=True):
    """What is cached of every pod: enough to tell whose it is and how it ended."""

    metadata: PodIdentity
    spec: Placement = Placement()
    status: PodPhase = PodPhase()


class TemplateMetadata(Model, frozen=True):
    annotations: dict[str, str] = {}


class PodTemplate(Model, frozen=True):
    metadata: TemplateMetadata = TemplateMetadata()
    spec: PodSpec = PodSpec()


class RollingUpdate(Model, frozen=True):
    partition: int = 0


class UpdateStrategy(Model, frozen=True):
    type: str = "RollingUpdate"
    rolling_update: RollingUpdate = RollingUpdate()


class WorkloadSpec(Model, frozen=True):
    selector: Selector
    template: PodTemplate = PodTemplate()
    replicas: int = 1
    paused: bool = False
    update_strategy: UpdateStrategy = UpdateStrategy()


class WorkloadStatus(Model, frozen=True):
    observed_generation: int = 0
    replicas: int = 0
    updated_replicas: int = 0
    ready_replicas: int = 0
    available_replicas: int = 0
    current_revision: str = ""


class Workload(Object, frozen=True):
    metadata: ManagedMetadata
    kind: str
    spec: WorkloadSpec
    status: WorkloadStatus = WorkloadStatus()

    def __str__(self) -> str:
        return f"{self.kind} {self.name}"

    @property
    def reuses_hostnames(self) -> bool:
        """Whether a new pod can take the hostname, and so the identity Lease, of an old one."""
        template = self.spec.template.spec
        return self.kind == "StatefulSet" or template.host_network or bool(template.hostname)
