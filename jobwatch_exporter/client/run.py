"""Build and enqueue the start and finish reports of a run."""

import os
import sys
import threading
import time
from contextlib import suppress
from functools import lru_cache
from typing import TYPE_CHECKING, Any

from jobwatch_exporter.client.outbox import Outbox
from jobwatch_exporter.client.warnings import REPORT_FAILED_PREFIX, log_warning
from jobwatch_exporter.protocol.names import validate_name
from jobwatch_exporter.protocol.report import Report, RunEvent, truncate_output

if TYPE_CHECKING:
    import asyncio


class Run:
    """A sync and async context manager that reports runs of one shard. It never raises or suppresses an exception.

    Where a method takes `wait`, True blocks for one delivery attempt, for at most the outbox's send wait.
    `started_at` and `finished_at` are monotonic times, and default to now.
    """

    def __init__(
        self, outbox: Outbox, name: str, shard: object, *, keep_output: bool = False, should_resolve_shard: bool = False
    ) -> None:
        self._outbox = outbox
        self._name = str(name).strip()
        self._shard = "" if shard is None else str(shard).strip()
        self._keep_output = keep_output
        self._should_resolve_shard = should_resolve_shard
        # The (PID, start report) of each open run, by task or thread ID. One instance may be entered concurrently.
        self._open_runs: dict[object, tuple[tuple[int, Report], ...]] = {}

    def start(self, *, wait: bool = True, started_at: float | None = None) -> None:
        """Report the start of a run. If the name or shard is invalid, log a warning and report nothing."""
        if _is_reportable(self._name, self._shard):
            started_at = time.monotonic() if started_at is None else started_at
            start_report = self._build_report("start", self._outbox.generate_run_id(), started_at, 0)
            caller_id = _get_caller_id()
            self._open_runs[caller_id] = (*self._open_runs.pop(caller_id, ()), (os.getpid(), start_report))
            try:
                self._enqueue_report(start_report, wait)
            except BaseException:  # such as KeyboardInterrupt; an unfinished run's lease would be renewed forever
                self.finish(succeeded=False, wait=False)
                raise

    def finish(
        self, *, succeeded: bool, wait: bool = True, finished_at: float | None = None, **report_fields: Any
    ) -> None:
        """Report the end of the open run. `report_fields` are fields of `Report`; a failure with `signal` is killed."""
        if report := self._build_finish_report(succeeded=succeeded, finished_at=finished_at, **report_fields):
            self._enqueue_report(report, wait)

    def finish_with_exception(self, error: BaseException | None, *, wait: bool = True) -> None:
        """Report the end of the open run, with the outcome given by `error`, the exception that ended it or None."""
        self.finish(wait=wait, **self._build_outcome_fields(error))

    def finish_with_event(self, event: RunEvent, *, wait: bool = True, **report_fields: Any) -> None:
        """Report the end of the open run as `event`, such as `killed` or `unknown`."""
        if report := self._build_finish_report(succeeded=False, **report_fields):
            # The exporter parses `unknown` with an `elapsed_ms` of 0 as a skip.
            elapsed = max(report.elapsed or 0, 0.001)
            self._enqueue_report(report._replace(event=event, elapsed=elapsed), wait)

    def skip(self) -> None:
        """Report that the job had nothing to do at this fire time. Replaces both `start` and `finish`."""
        if _is_reportable(self._name, self._shard):
            report = self._build_report("skipped", self._outbox.generate_run_id(), time.monotonic(), 0)
            self._enqueue_report(report, wait=True)

    def __enter__(self) -> None:
        self.start()

    def __exit__(self, _type: object, error: BaseException | None, _traceback: object) -> None:
        self.finish_with_exception(error)

    async def __aenter__(self) -> None:
        self.start(wait=False)

    async def __aexit__(self, _type: object, error: BaseException | None, _traceback: object) -> None:
        loop = get_running_loop()
        if loop is None and isinstance(error, GeneratorExit):  # the coroutine was closed after its event loop
            self.finish(succeeded=False, wait=False)
        elif loop is None or self._is_delivery_delayed() or isinstance(error, GeneratorExit):
            self.finish_with_exception(error, wait=False)
        elif report := self._build_finish_report(**self._build_outcome_fields(error)):
            attempt_future = loop.create_future()
            self._outbox.enqueue_report(report, lambda: loop.call_soon_threadsafe(attempt_future.set_result, None))
            await sys.modules["asyncio"].wait([attempt_future], timeout=self._outbox.send_wait_timeout)
            self._outbox.on_finish(self._outbox, report, not (attempt_future.done() and self._outbox.is_responsive))

    def _build_outcome_fields(self, error: BaseException | None) -> dict[str, Any]:
        """Return the keyword arguments of `finish` for a run that ended with `error`."""
        if error is None or is_success(error):
            return {"succeeded": True}
        outcome_fields = {"succeeded": False, "error": type(error).__name__}
        if isinstance(error, SystemExit) and isinstance(error.code, int):
            outcome_fields["exit_status"] = error.code % 256
        if self._keep_output:
            from traceback import format_exception

            with suppress(Exception):  # such as RecursionError
                outcome_fields["output"] = truncate_output("".join(format_exception(error)))
        return outcome_fields

    def _build_finish_report(
        self, *, succeeded: bool, finished_at: float | None = None, **report_fields: Any
    ) -> Report | None:
        """Remove the caller's latest open run, or else the latest of any caller, and return its finish report.

        Return None if no run is open, or if the run belongs to the parent process.
        """
        caller_id = _get_caller_id()
        if not (caller_runs := self._open_runs.pop(caller_id, None)):
            try:
                caller_id, caller_runs = self._open_runs.popitem()
            except KeyError:
                return None
        if len(caller_runs) > 1:
            self._open_runs[caller_id] = caller_runs[:-1]
        pid, start_report = caller_runs[-1]
        if pid != os.getpid():  # a forked child is exiting a block that its parent entered
            return None
        event: RunEvent = "success" if succeeded else "killed" if report_fields.get("signal") else "failure"
        now = time.monotonic() if finished_at is None else finished_at
        return self._build_report(event, start_report.run_id, now, now - start_report.occurred_at, **report_fields)

    def _build_report(self, event: RunEvent, run_id: str, now: float, elapsed: float, **report_fields: Any) -> Report:
        report_fields.update(exit_wait=self._outbox.exit_wait, host=self._outbox.host)
        if self._should_resolve_shard:
            report_fields["should_resolve_shard"] = True
        return Report(self._name, self._shard, event, run_id, now, elapsed, **report_fields)

    def _enqueue_report(self, report: Report, wait: bool) -> None:
        # Waiting delivers the report even if the process then calls os._exit, as pool workers do.
        if wait and self._outbox.is_responsive and get_running_loop() is None:
            has_timed_out = not self._outbox.enqueue_and_wait(report)
        else:
            has_timed_out = False
            self._outbox.enqueue_report(report)
        if report.event != "start":
            self._outbox.on_finish(self._outbox, report, has_timed_out or self._is_delivery_delayed())

    def _is_delivery_delayed(self) -> bool:
        return not self._outbox.is_responsive or self._outbox.has_backlog


def is_success(error: BaseException | None) -> bool:
    """Return whether a run that ended with `error` succeeded: no exception, `sys.exit(0)` or a closed generator."""
    if isinstance(error, SystemExit):
        return error.code in (0, None)
    return error is None or isinstance(error, GeneratorExit)


def _get_caller_id() -> object:
    """Return the current asyncio task, or else the current thread's ID."""
    loop = get_running_loop()
    return (loop and sys.modules["asyncio"].current_task(loop)) or threading.get_ident()


def get_running_loop() -> "asyncio.AbstractEventLoop | None":
    # Do not import asyncio, which would double the wrapper's startup time. If it is not loaded, no loop is running.
    try:  # unlike asyncio.get_running_loop, this returns None instead of raising, which is faster
        loop: asyncio.AbstractEventLoop | None = sys.modules["asyncio"]._get_running_loop()
    except (KeyError, AttributeError):
        return None
    return loop


@lru_cache(maxsize=1024)  # so that an invalid name is logged only once
def _is_reportable(name: str, shard: str) -> bool:
    try:
        validate_name(name)
        if shard:
            validate_name(shard, "shard")
    except ValueError as error:
        log_warning(f"{REPORT_FAILED_PREFIX}Cause: {error}")
        return False
    return True
