"""Monitor an APScheduler 3 scheduler through its events."""

import logging
import math
import time
import weakref
from typing import Any, cast

from apscheduler import events
from apscheduler.schedulers.base import STATE_RUNNING

from jobwatch_exporter.client.integrations.apscheduler.definitions import (
    assign_job_names,
    convert_job,
    has_random_id,
    is_fire_time,
    is_recurring,
)
from jobwatch_exporter.client.integrations.apscheduler.job_stores import UnloadableJobError, list_jobs
from jobwatch_exporter.client.integrations.apscheduler.run_tracker import Completion, SubmissionTracker
from jobwatch_exporter.client.integrations.base import (
    NamedRunFactory,
    ScheduledJob,
    sanitize_job_name,
    suppress_and_warn,
)
from jobwatch_exporter.client.integrations.definition_publisher import DefinitionPublisher

POLL_INTERVAL = 30.0  # seconds; detects changes that another process makes to a shared job store

_COMPLETION_EVENTS = events.EVENT_JOB_EXECUTED | events.EVENT_JOB_ERROR | events.EVENT_JOB_MISSED
_CHANGE_EVENTS = (
    events.EVENT_SCHEDULER_STARTED
    | events.EVENT_SCHEDULER_RESUMED
    | events.EVENT_JOBSTORE_ADDED
    | events.EVENT_JOBSTORE_REMOVED
    | events.EVENT_ALL_JOBS_REMOVED
    | events.EVENT_JOB_ADDED
    | events.EVENT_JOB_MODIFIED
    | events.EVENT_JOB_REMOVED
)

_instrumented_schedulers: weakref.WeakSet[Any] = weakref.WeakSet()


def install_hooks(scheduler: Any, run_factory: NamedRunFactory, publisher: DefinitionPublisher) -> None:
    """Add the listeners that report runs and publish jobs. A second call for `scheduler` does nothing."""
    if scheduler in _instrumented_schedulers:
        return
    listener = _SchedulerListener(scheduler, run_factory)

    def on_change(_event: object) -> None:
        with suppress_and_warn():
            if scheduler.running:  # start no thread earlier: the process may fork before it starts the scheduler
                publisher.schedule_sync(listener.read_jobs, POLL_INTERVAL)

    scheduler.add_listener(listener.on_job_submitted, events.EVENT_JOB_SUBMITTED)
    scheduler.add_listener(listener.on_job_completed, _COMPLETION_EVENTS)
    scheduler.add_listener(on_change, _CHANGE_EVENTS)
    _instrumented_schedulers.add(scheduler)
    on_change(None)


class _SchedulerListener:
    """Reads the jobs of one scheduler, and converts its events to runs."""

    def __init__(self, scheduler: Any, run_factory: NamedRunFactory) -> None:
        self._scheduler = scheduler
        self._run_factory = run_factory
        self._names_by_job_id: dict[str, str] = {}
        self._submission_tracker = SubmissionTracker()

    def read_jobs(self) -> list[ScheduledJob] | None:
        """Return the recurring jobs sorted by name, or None unless the scheduler is running.

        A stopped scheduler lists no jobs, and a paused one may be a standby, so neither may replace the published jobs.
        """
        if self._scheduler.state != STATE_RUNNING:
            return None
        jobs = list_jobs(self._scheduler)
        names_by_job_id = self._names_by_job_id = assign_job_names(jobs)
        now = time.time()
        jobs_by_name = {name: convert_job(name, job, now) for job in jobs if (name := names_by_job_id.get(job.id))}
        is_running = self._scheduler.state == STATE_RUNNING
        return [jobs_by_name[name] for name in sorted(jobs_by_name)] if is_running else None

    def on_job_submitted(self, event: Any) -> None:
        """Track a submission. It is reported as a run only if it is for a fire time of a recurring job."""
        fire_times = event.scheduled_run_times
        run, can_misfire = None, False
        with suppress_and_warn():
            if job := self._scheduler.get_job(event.job_id, event.jobstore):
                logger = logging.getLogger(f"apscheduler.executors.{job.executor}")
                logger.addFilter(self._on_executor_log)
                fire_time = fire_times[-1].timestamp()
                if is_recurring(job) and is_fire_time(job.trigger, fire_time):
                    run = self._run_factory(self._get_job_name(job))
                    can_misfire = time.time() > fire_time + (job.misfire_grace_time or math.inf)
        with suppress_and_warn():
            self._submission_tracker.add_submission(event.job_id, fire_times, run, can_misfire=can_misfire)

    def on_job_completed(self, event: Any) -> None:
        with suppress_and_warn():
            was_executed = event.code != events.EVENT_JOB_MISSED
            completion = Completion(event.scheduled_run_time, event.exception, was_executed)
            self._submission_tracker.add_completion(event.job_id, completion)

    def _on_executor_log(self, record: logging.LogRecord) -> bool:
        """Logging filter that detects a job lost by its pool, as when its process is killed. That emits no event."""
        with suppress_and_warn():
            if record.msg == "Error running job %s" and record.exc_info:
                job_id = cast(tuple[str], record.args)[0]
                self._submission_tracker.add_completion(job_id, Completion(None, record.exc_info[1]))
        return True

    def _get_job_name(self, job: Any) -> str:
        if not has_random_id(job):
            return sanitize_job_name(job.id)
        if job.id not in self._names_by_job_id:  # the job fired before the first sync
            try:
                self._names_by_job_id = assign_job_names([job, *list_jobs(self._scheduler)])
            except UnloadableJobError:  # the publisher logs this error
                return assign_job_names([job])[job.id]
        return self._names_by_job_id[job.id]
