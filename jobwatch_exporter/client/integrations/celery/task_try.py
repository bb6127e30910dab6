"""Determine and report the outcome of one execution of a Celery task."""

import sys
from dataclasses import dataclass
from typing import Any

from celery import states
from celery.exceptions import Reject, Retry
from celery.utils.serialization import UnpickleableExceptionWrapper

from jobwatch_exporter.client.run import Run


@dataclass
class TaskTry:
    """One execution of a monitored task, which is reported as one run.

    A try that is to be repeated reports `retry`. Its worker cannot know whether the message will expire, be revoked or
    be lost, so the exporter counts a failure if the next fire time comes first.
    """

    job_name: str
    request: Any  # the task's `celery.app.task.Context`
    run: Run
    retry_error: str = ""  # the type of the exception that was being handled when a retry was published

    def record_published_message(self, headers: dict[str, Any]) -> None:
        """Record whether a message with this task's ID is a retry. With `throw=False`, nothing else reveals one."""
        if (headers.get("retries") or 0) > self.request.retries:
            self.retry_error = self.retry_error or _get_error_type(sys.exception() or Retry())

    def report_outcome(self, result: object, state: str | None, *, acks_late: bool) -> None:
        """Finish the run. Call this from a receiver of `task_postrun`, with its `retval` as `result`."""
        if state is None:  # Celery sends the signal from a `finally` block, while the exception propagates
            result = sys.exception()
        # Without `acks_late`, the message is already acknowledged, and Celery ignores `requeue`.
        is_requeued = state == states.REJECTED and getattr(result, "requeue", False) and acks_late
        if isinstance(result, Retry | Reject) and (state == states.RETRY or is_requeued):
            self.run.finish_with_event("retry", error=_get_error_type(result))
        elif self.retry_error:
            self.run.finish_with_event("retry", error=self.retry_error)
        elif state == states.SUCCESS:
            self.run.finish(succeeded=True)
        elif state == states.IGNORED:  # not a success, which would reset the failure streak
            self.run.finish_with_event("unknown")
        elif isinstance(result, Exception):
            self.run.finish_with_exception(_get_cause(result))
        else:  # such as SystemExit when the worker shuts down
            self.run.finish_with_event("killed", error=type(result).__name__ if result else "WorkerShutdown")


def _get_cause(error: BaseException) -> BaseException:
    """Return the exception that led to `error` if that is a `Retry` or a `Reject` and has one, or else `error`."""
    cause: BaseException | None = None
    if isinstance(error, Retry | Reject):
        cause = error.exc if isinstance(error, Retry) else error.reason
        if not isinstance(cause, Exception) or isinstance(cause, UnpickleableExceptionWrapper):
            cause = error.__context__
    return error if cause is None else cause


def _get_error_type(error: BaseException) -> str:
    return type(_get_cause(error)).__name__
