"""Jobs, and the CronJobs that hooks make them from."""

from datetime import datetime

from service.api.meta import Identity, Json, Model, Named


class JobCondition(Model, frozen=True):
    type: str
    status: str
    reason: str = ""


class JobStatus(Model, frozen=True):
    conditions: tuple[JobCondition, ...] = ()
    completion_time: datetime | None = None


class JobIdentity(Identity, frozen=True):
    uid: str = ""
    creation_timestamp: datetime | None = None


class Job(Named, frozen=True):
    metadata: JobIdentity
    status: JobStatus = JobStatus()

    def condition(self, kind: str) -> JobCondition | None:
        """If it is true."""
        return next(
            (each for each in self.status.conditions if (each.type, each.status) == (kind, "True")), None
        )


class JobMetadata(Model, frozen=True):
    labels: dict[str, str] = {}
    annotations: dict[str, str] = {}


class JobTemplate(Model, frozen=True):
    spec: Json = {}
    metadata: JobMetadata = JobMetadata()


class CronJobSpec(Model, frozen=True):
    job_template: JobTemplate


class CronJob(Named, frozen=True):
    spec: CronJobSpec
