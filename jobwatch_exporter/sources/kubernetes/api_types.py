"""The fields of Kubernetes API objects that jobwatch reads, under the API's names. Decoding skips all others."""

from datetime import datetime

from msgspec import Struct


class _ApiObject(Struct, rename="camel", frozen=True, gc=False):
    pass


class OwnerReference(_ApiObject, frozen=True):
    kind: str
    uid: str


class ObjectMeta(_ApiObject, frozen=True):
    namespace: str
    name: str
    uid: str
    creation_timestamp: datetime
    deletion_timestamp: datetime | None = None
    annotations: dict[str, str] = {}
    owner_references: tuple[OwnerReference, ...] = ()


class JobCondition(_ApiObject, frozen=True):
    type: str
    status: str
    reason: str = ""
    last_transition_time: datetime | None = None


class JobStatus(_ApiObject, frozen=True):
    conditions: tuple[JobCondition, ...] = ()
    completion_time: datetime | None = None  # set only on success


class BatchJob(_ApiObject, frozen=True):
    """A Kubernetes Job, which jobwatch treats as one run."""

    metadata: ObjectMeta
    status: JobStatus = JobStatus()

    @property
    def cronjob_uid(self) -> str | None:
        """The UID of the CronJob that owns this Job, or None."""
        owners = self.metadata.owner_references
        return next((owner.uid for owner in owners if owner.kind == "CronJob"), None)


class JobSpec(_ApiObject, frozen=True):
    ttl_seconds_after_finished: int | None = None


class JobTemplate(_ApiObject, frozen=True):
    spec: JobSpec = JobSpec()


class CronJobSpec(_ApiObject, frozen=True):
    schedule: str
    time_zone: str | None = None
    suspend: bool = False
    starting_deadline_seconds: int = 0
    concurrency_policy: str = "Allow"
    job_template: JobTemplate = JobTemplate()


class ActiveJob(_ApiObject, frozen=True):
    name: str


class CronJobStatus(_ApiObject, frozen=True):
    active: tuple[ActiveJob, ...] = ()
    last_schedule_time: datetime | None = None
    last_successful_time: datetime | None = None


class CronJob(_ApiObject, frozen=True):
    metadata: ObjectMeta
    spec: CronJobSpec
    status: CronJobStatus = CronJobStatus()
