"""The periods in which each of a shard's recent schedules was in force."""

from math import inf
from typing import NamedTuple

from msgspec.structs import replace

from jobwatch_exporter.model.exclusions import ShardMetadata
from jobwatch_exporter.model.job import Job
from jobwatch_exporter.schedule.serialization import deserialize_schedule


class SchedulePeriod(NamedTuple):
    """The job and the shard's metadata as they were while one schedule was in force, from `start` to `end`."""

    job: Job
    metadata: ShardMetadata
    start: float
    end: float


def list_schedule_periods(job: Job, metadata: ShardMetadata) -> list[SchedulePeriod]:
    """Return a period for each of the shard's stored earlier schedules and for the current one, oldest first."""
    periods, start = [], -inf
    for excluded_until, end, schedule_text in metadata.earlier_schedules:
        if schedule := deserialize_schedule(schedule_text, job.schedule.timezone):
            earlier_metadata = replace(metadata, rescheduled_at=excluded_until, enabled_at=0)
            periods.append(SchedulePeriod(replace(job, schedule=schedule), earlier_metadata, start, end))
            start = end
    return [*periods, SchedulePeriod(job, metadata, start, inf)]
