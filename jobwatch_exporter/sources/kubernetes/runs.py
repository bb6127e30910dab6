"""Derive observed runs from Jobs, and from the status of their CronJob. Performs no I/O.

`job_name` is always the name of the jobwatch job, not that of a Kubernetes Job.
"""

from collections.abc import Collection, Iterator
from datetime import datetime

from jobwatch_exporter.model.job_definitions import ObservedRun
from jobwatch_exporter.sources.kubernetes.api_types import BatchJob, CronJob

_MANUAL_JOB_ANNOTATION = "cronjob.kubernetes.io/instantiate"
# With a shorter ttlSecondsAfterFinished, a Job may be deleted before the CronJob controller records its success.
_MIN_SAFE_TTL_SECONDS = 10


def build_run(job_name: str, job: BatchJob) -> ObservedRun:
    """Return the run of `job`. Only its conditions set the outcome, because a Job may succeed after failed pods."""
    return _build_finished_run(job_name, job, "Complete", "Failed") or _build_open_run(job_name, job)


def build_deleted_run(job_name: str, job: BatchJob, cronjob: CronJob, now: float) -> ObservedRun:
    """Return the run of a Job whose deletion was observed at `now`. A Job deleted before it ended is a failure."""
    # SuccessCriteriaMet and FailureTarget precede the terminal conditions, while the remaining pods terminate.
    if run := _build_finished_run(job_name, job, "Complete", "Failed", "SuccessCriteriaMet", "FailureTarget"):
        return run
    is_replaced = cronjob.spec.concurrency_policy == "Replace" and _is_scheduled(job)
    run = _build_open_run(job_name, job)
    return run._replace(
        outcome="failure",
        finish=max(now // 1, run.start),  # in whole seconds, like the next Job's start
        error="Deleted (concurrencyPolicy: Replace)" if is_replaced else "Deleted",
    )


def infer_runs_from_status(job_name: str, cronjob: CronJob, jobs: Collection[BatchJob]) -> Iterator[ObservedRun]:
    """Yield the last scheduled run and the last success from the CronJob's status, if their Jobs are not in `jobs`."""
    last_fire_time, last_success_time = cronjob.status.last_schedule_time, cronjob.status.last_successful_time
    success_run = None
    if last_success_time and all(job.status.completion_time != last_success_time for job in jobs):
        finish_time = last_success_time.timestamp()
        success_run = ObservedRun(
            job_name, "", last_success_time.isoformat(), finish_time, "success", finish_time, has_exact_finish=False
        )
    existing_names = {job.metadata.name for job in jobs} | {job.name for job in cronjob.status.active}
    if last_fire_time and (last_name := _format_batch_job_name(cronjob, last_fire_time)) not in existing_names:
        last_run = ObservedRun(job_name, "", last_name, last_fire_time.timestamp(), "unknown")
        ttl = cronjob.spec.job_template.spec.ttl_seconds_after_finished
        may_have_succeeded = last_success_time is not None and last_success_time >= last_fire_time
        if success_run and may_have_succeeded:
            success_run = success_run._replace(run_key=last_run.run_key, start=last_run.start)
        elif may_have_succeeded or (ttl is not None and ttl < _MIN_SAFE_TTL_SECONDS):
            yield last_run
        else:
            yield last_run._replace(outcome="failure", error="Removed without having succeeded")
    # Yield the success even if it predates the last fire time. Otherwise an older failed Job that is still retained
    # would fire an alert.
    if success_run:
        yield success_run


def is_status_stale(cronjob: CronJob, jobs: Collection[BatchJob]) -> bool:
    """Return whether the status lists a deleted Job as active, and so does not reflect that Job's outcome yet."""
    return bool({job.name for job in cronjob.status.active} - {job.metadata.name for job in jobs})


def _format_batch_job_name(cronjob: CronJob, fire_time: datetime) -> str:
    """Return the name that the CronJob controller gives to the Job of `fire_time`."""
    return f"{cronjob.metadata.name}-{int(fire_time.timestamp()) // 60}"


def _is_scheduled(job: BatchJob) -> bool:
    return _MANUAL_JOB_ANNOTATION not in job.metadata.annotations


def _build_open_run(job_name: str, job: BatchJob) -> ObservedRun:
    metadata = job.metadata
    # A scheduled Job's name can be derived after its deletion. A manual Job's name may be reused, so use its UID.
    run_key = metadata.name if _is_scheduled(job) else metadata.uid
    # Use the creation time: `startTime` is unset while a Job is suspended, and is reset when it resumes.
    return ObservedRun(job_name, "", run_key, metadata.creation_timestamp.timestamp())


def _build_finished_run(job_name: str, job: BatchJob, *condition_types: str) -> ObservedRun | None:
    """Return the finished run for the first of `condition_types` that is true, or None if none is."""
    true_conditions = {condition.type: condition for condition in job.status.conditions if condition.status == "True"}
    condition = next((true_conditions[name] for name in condition_types if name in true_conditions), None)
    if condition is None:
        return None
    finish = job.status.completion_time or condition.last_transition_time
    run = _build_open_run(job_name, job)._replace(finish=finish.timestamp() if finish else None)
    if condition.type in ("Complete", "SuccessCriteriaMet"):
        return run._replace(outcome="success")
    return run._replace(outcome="failure", error=condition.reason)
