"""Resend the due tasks in rate-limited batches: claim, re-read, clean up, send, and record."""

import logging
import threading
from collections.abc import Callable, Sequence
from time import monotonic, perf_counter
from typing import Literal

from jobwatch_exporter.config.pipelines import ResendConfig
from jobwatch_exporter.error_tracker import ErrorTracker
from jobwatch_exporter.sql.errors import DatabaseError, RowLockedError
from jobwatch_exporter.supervisor import resend_policy
from jobwatch_exporter.supervisor.brokers import Broker
from jobwatch_exporter.supervisor.leader_election import LeaderElector
from jobwatch_exporter.supervisor.pipeline_logger import PipelineLogger
from jobwatch_exporter.supervisor.task_state import HistoryEvent, Task
from jobwatch_exporter.supervisor.task_table import PreparedResend, TaskTable
from jobwatch_exporter.supervisor.task_tracker import TaskTracker

MAX_BATCH_SIZE = 200
BATCHES_PER_SECOND = 5
TASK_MISMATCH_MESSAGE = "resend.message or resend.lock does not find the task in the state that query returned"


class Resender:
    """Performs the resends that `resend_policy` selects. `broker` is None with `resend.sql`, and in a dry run."""

    def __init__(
        self,
        settings: ResendConfig,
        task_table: TaskTable,
        broker: Broker | None,
        elector: LeaderElector,
        clock: Callable[[], float],
        logger: PipelineLogger,
    ) -> None:
        self._settings = settings
        self._task_table = task_table
        self._broker = broker
        self._elector = elector
        self._clock = clock
        self._logger = logger
        self._task_errors = ErrorTracker(logger, log_changes=True)  # by task id
        self._batch_size = int(min(max(1, settings.per_second / BATCHES_PER_SECOND), MAX_BATCH_SIZE))
        self._next_batch_at = 0.0
        self._is_broker_failing = False

    def resend_due_tasks(self, tracker: TaskTracker, now: float, deadline: float, stop_event: threading.Event) -> None:
        """Resend the tasks that are due at `now`. Raise any of `REDIS_ERRORS`.

        Stop at `deadline`, on the monotonic clock, or when `stop_event` is set. The next poll resends the remainder.
        """
        for task in resend_policy.mark_exhausted_tasks(tracker, self._settings):
            self._logger.error("task %s is exhausted at stage %s", task.id, task.stage)
        self._clear_resolved_errors(tracker)
        due_tasks = resend_policy.select_due_tasks(tracker, now)
        while due_tasks and self._next_batch_at < deadline:
            if stop_event.wait(self._next_batch_at - monotonic()):
                return
            # During an outage, one message is enough to detect the recovery.
            batch_size = 1 if self._is_broker_failing else self._batch_size
            batch, due_tasks = due_tasks[:batch_size], due_tasks[batch_size:]
            self._resend_batch(tracker, batch, lambda: stop_event.is_set() or monotonic() > deadline)
            self._next_batch_at = monotonic() + len(batch) / self._settings.per_second
            if self._is_broker_failing:
                return

    def poll_events(self) -> None:
        if self._broker:
            self._broker.poll_events()

    def close(self) -> None:
        if self._broker:
            self._broker.close()

    def _resend_batch(self, tracker: TaskTracker, batch: Sequence[Task], should_stop: Callable[[], bool]) -> None:
        # Read the clock now: a Redis call after sending could fail, and lose the acknowledgements.
        now, started_at = self._clock(), perf_counter()
        for task in batch:
            resend_policy.claim_task(tracker, task, self._elector.lease_seconds, now)
        self._elector.save_state()

        prepared_resends = []
        for task in batch:
            if task is not batch[0] and should_stop():
                resend_policy.release_task(tracker, task)
            elif prepared_resend := self._prepare_resend(tracker, task, now):
                prepared_resends.append((task, prepared_resend))
        if prepared_resends:
            errors = self._send_messages(tracker, prepared_resends)
            self._record_results(tracker, prepared_resends, errors, now + (perf_counter() - started_at))
        self._elector.save_state()

    def _prepare_resend(self, tracker: TaskTracker, task: Task, now: float) -> PreparedResend | None:
        """Run the database statements of a resend. Record a failure and return None if it cannot proceed."""
        has_failed_before, task.is_locked = task.failure_count and not task.is_locked, False
        try:
            prepared_resend = self._task_table.prepare_resend(
                task, tracker.native_ids[task.id], dry_run=self._elector.is_dry_run
            )
        except RowLockedError:
            self._record_failure(tracker, task, "", now)  # not an error: a worker is processing the task
            task.is_locked = True
            return None
        except DatabaseError as error:
            self._record_failure(tracker, task, str(error), now)
            return None
        if not prepared_resend:
            # The first time, the task has probably just progressed. If so, the next poll sees that, so a second
            # mismatch means that the statements disagree.
            self._record_failure(tracker, task, TASK_MISMATCH_MESSAGE if has_failed_before else "", now)
            return None
        task.updated_at = prepared_resend.updated_at
        tracker.dirty_ids.add(task.id)
        if prepared_resend.cleaned_row_count is not None:
            self._logger.info("cleaned up after task %s at stage %s", task.id, task.stage)
            _add_history_event(tracker, task, "cleanup", prepared_resend.cleaned_row_count, now)
        return prepared_resend

    def _send_messages(self, tracker: TaskTracker, prepared_resends: list[tuple[Task, PreparedResend]]) -> list[str]:
        """Send the prepared messages, and return for each one its error, or "" on success."""
        if not self._broker:
            return [""] * len(prepared_resends)
        # Verify the lease: another supervisor may have taken over while the batch was prepared.
        self._elector.save_state()
        messages = [
            message.add_resend_headers(task.attempt_count + 1, f"{tracker.pipeline.name}:{task.id}:{task.stage}")
            for task, prepared_resend in prepared_resends
            if (message := prepared_resend.message)
        ]
        errors = self._broker.send_messages(messages)
        self._is_broker_failing = all(errors)
        return errors

    def _record_results(
        self, tracker: TaskTracker, prepared_resends: list[tuple[Task, PreparedResend]], errors: list[str], now: float
    ) -> None:
        resent_tasks = []
        for (task, prepared_resend), error in zip(prepared_resends, errors, strict=True):
            if error:
                self._record_failure(tracker, task, error, now)
                continue
            resent_tasks.append(task)
            _add_history_event(tracker, task, "resend", prepared_resend.requeued_row_count, now)
            self._logger.info(
                "%s task %s at stage %s, attempt %d of %d",
                "would resend" if self._elector.is_dry_run else "resent",
                *(task.id, task.stage, task.attempt_count + 1, self._settings.max_attempts),
            )
        resend_policy.record_resends(tracker, resent_tasks, now)

    def _record_failure(self, tracker: TaskTracker, task: Task, cause: str, now: float) -> None:
        """Postpone the resend of `task`. An empty `cause` means an expected conflict, which is not reported."""
        if cause:
            self._task_errors.record_error(task.id, f"task {task.id} was not resent: {cause}", logging.ERROR)
        resend_policy.record_failure(tracker, task, cause, now)

    def _clear_resolved_errors(self, tracker: TaskTracker) -> None:
        """Clear the logged error of each task that has finished, or whose `error` has been reset."""
        for task_id in list(self._task_errors.errors):
            task = tracker.tasks.get(str(task_id))
            if not (task and task.error):
                self._task_errors.record_success(task_id)


def _add_history_event(
    tracker: TaskTracker, task: Task, action: Literal["resend", "cleanup"], raw_row_count: int | None, now: float
) -> None:
    tracker.state.event_count += 1
    sequence_number, row_count = tracker.state.event_count, None if raw_row_count == -1 else raw_row_count
    event = HistoryEvent(sequence_number, round(now, 3), task.id, task.stage, action, task.attempt_count + 1, row_count)
    tracker.pending_events.append(event)
