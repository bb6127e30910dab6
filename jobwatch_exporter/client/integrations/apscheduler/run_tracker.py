"""Match APScheduler's submission and completion events, which arrive on several threads and in any order."""

import threading
from collections.abc import Sequence
from concurrent.futures import BrokenExecutor
from dataclasses import dataclass
from datetime import datetime
from typing import NamedTuple

from jobwatch_exporter.client.run import Run, is_success

_MISFIRE_EVENT_TIMEOUT = 0.5  # seconds


class Completion(NamedTuple):
    """The executor's result for one fire time."""

    fire_time: datetime | None  # None if the executor lost the whole submission
    error: BaseException | None
    was_executed: bool = True  # False for a misfire


@dataclass(eq=False)
class _Submission:
    """The fire times, usually one, that the scheduler submits to an executor together. Reported as one run."""

    fire_times: Sequence[datetime]
    run: Run | None  # None if the submission is not reported, or has finished
    has_started: bool = False

    def start(self) -> None:
        if self.run and not self.has_started:
            self.has_started = True
            self.run.start(wait=False)

    def finish(self, completions: Sequence[Completion]) -> None:
        """Report the outcome of `completions`. Report nothing for a misfire whose start was not reported."""
        if any(completion.was_executed for completion in completions):
            self.start()
        run, self.run = self.run, None
        if not run or not self.has_started:
            return
        error = next((completion.error for completion in completions if not is_success(completion.error)), None)
        if isinstance(error, BrokenExecutor) and completions[-1].fire_time is None:
            run.finish_with_event("killed", wait=False, error=type(error).__name__)
        elif any(completion.was_executed for completion in completions):
            run.finish_with_exception(error, wait=False)
        else:  # misfired while queued for a worker: report a failure, or the start would hide the missed run
            run.finish(succeeded=False, wait=False, error="Misfire")


class SubmissionTracker:
    """Starts a run for each submission, and finishes it once all its completions have arrived. Thread-safe."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        # Both are keyed by job ID. The completion of a short job can arrive before its submission event.
        self._open_submissions: dict[str, list[_Submission]] = {}
        self._unmatched_completions: dict[str, list[Completion]] = {}

    def add_submission(
        self, job_id: str, fire_times: Sequence[datetime], run: Run | None, *, can_misfire: bool
    ) -> None:
        """Track a submission and start its `run`.

        If `can_misfire`, delay the start by _MISFIRE_EVENT_TIMEOUT, so that none is reported if the executor drops the
        submission as a misfire.
        """
        submission = _Submission(fire_times, run)
        with self._lock:
            self._open_submissions.setdefault(job_id, []).append(submission)
            self._finish_completed_submissions(job_id)
        if can_misfire:
            threading.Timer(_MISFIRE_EVENT_TIMEOUT, self._start_submission, [submission]).start()
        else:
            self._start_submission(submission)

    def add_completion(self, job_id: str, completion: Completion) -> None:
        with self._lock:
            self._unmatched_completions.setdefault(job_id, []).append(completion)
            self._finish_completed_submissions(job_id)

    def _start_submission(self, submission: _Submission) -> None:
        with self._lock:
            submission.start()

    def _finish_completed_submissions(self, job_id: str) -> None:
        """Finish each submission of `job_id` that has a completion for every fire time, or that was lost."""
        submissions, completions = self._open_submissions.pop(job_id, []), self._unmatched_completions.pop(job_id, [])
        for submission in submissions:
            matching_completions = [c for c in completions if c.fire_time in submission.fire_times]
            if len(matching_completions) < len(submission.fire_times):
                matching_completions = [c for c in completions if c.fire_time is None][:1]
            if matching_completions:
                completions = [c for c in completions if c not in matching_completions]
                submission.finish(matching_completions)
            else:
                self._open_submissions.setdefault(job_id, []).append(submission)
        if completions:
            self._unmatched_completions[job_id] = completions
