"""List a scheduler's jobs without modifying its job stores.

A persistent job store deletes every job that it fails to deserialize. The scheduler loads only the jobs that are due,
but `get_jobs` loads all of them, and so would delete a monthly job during a bad deploy that is soon rolled back.
APScheduler has no other API to list jobs. It logs the error before it deletes the job, so a logging filter can abort
the call by raising.
"""

import logging
from contextvars import ContextVar
from typing import Any

_is_reading_jobs = ContextVar("is_reading_jobs", default=False)


class UnloadableJobError(Exception):
    """A job store could not deserialize one of its jobs."""


def list_jobs(scheduler: Any) -> list[Any]:
    """Return all jobs of `scheduler`. Raises UnloadableJobError if a stored job cannot be deserialized."""
    for logger_name in list(logging.root.manager.loggerDict):
        if logger_name.startswith("apscheduler.jobstores."):  # one logger per job store
            logging.getLogger(logger_name).addFilter(_abort_before_job_deletion)
    token = _is_reading_jobs.set(True)
    try:
        return list(scheduler.get_jobs())
    finally:
        _is_reading_jobs.reset(token)


def _abort_before_job_deletion(record: logging.LogRecord) -> bool:
    if _is_reading_jobs.get() and record.exc_info:
        raise UnloadableJobError(f"a stored job cannot be loaded: {record.exc_info[1]}")
    return True
