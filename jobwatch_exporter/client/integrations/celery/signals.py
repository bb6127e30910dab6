"""Monitor a Celery app through its signals.

Beat publishes its entries as jobs, and adds a header to each message that it sends for one. A worker reports only the
tasks that have the header, so a manual call of a task cannot hide a missed run.
"""

from contextvars import ContextVar
from typing import Any

from celery import signals
from celery.beat import PersistentScheduler, Scheduler

from jobwatch_exporter.client.integrations.base import NamedRunFactory, suppress_and_warn
from jobwatch_exporter.client.integrations.celery.definitions import DjangoEntryReader, convert_entries, get_job_name
from jobwatch_exporter.client.integrations.celery.task_try import TaskTry
from jobwatch_exporter.client.integrations.definition_publisher import DefinitionPublisher
from jobwatch_exporter.client.warnings import log_warning

JOB_NAME_HEADER = "jobwatch"
POLL_INTERVAL = 5.0  # seconds; the same as django-celery-beat's

_current_entry: ContextVar[Any] = ContextVar("current_entry", default=None)


def install_hooks(app: Any, run_factory: NamedRunFactory, publisher: DefinitionPublisher) -> None:
    """Connect the signal receivers that report runs and publish jobs. A second call for `app` does nothing."""
    listener = _AppListener(app, run_factory, publisher)
    for signal, receiver in (
        (signals.beat_init, listener.on_beat_init),
        (signals.before_task_publish, listener.on_before_task_publish),
        (signals.after_task_publish, listener.on_after_task_publish),
        (signals.task_prerun, listener.on_task_prerun),
        (signals.task_postrun, listener.on_task_postrun),
    ):
        signal.connect(receiver, weak=False, dispatch_uid=f"jobwatch-{id(app)}")


class _AppListener:
    """The signal receivers for one app. Celery's signals are process-wide, so it ignores those of other apps."""

    def __init__(self, app: Any, run_factory: NamedRunFactory, publisher: DefinitionPublisher) -> None:
        self._app = app
        self._run_factory = run_factory
        self._publisher = publisher
        self._entries: list[Any] = []
        self._tries_by_request: dict[int, TaskTry] = {}  # keyed by id(task.request)

    def on_beat_init(self, sender: Any, **_: object) -> None:
        with suppress_and_warn():
            if sender.app is self._app:
                _track_current_entry(sender.scheduler)
                self._start_publishing(sender.scheduler)

    def _start_publishing(self, scheduler: Any) -> None:
        """Start the sync, with the way of reading entries that suits the class of `scheduler`."""
        if DjangoEntryReader.supports_scheduler(scheduler):
            self._publisher.schedule_sync(DjangoEntryReader(scheduler).read_jobs, POLL_INTERVAL)
            return
        if type(scheduler).schedule in (Scheduler.schedule, PersistentScheduler.schedule):
            self._copy_entries_on_tick(scheduler)
        else:  # an overridden `schedule` may be incomplete: RedBeat's has only the entries that are due
            log_warning(f"jobwatch monitors only the beat_schedule entries of {type(scheduler).__name__}")
            configured_entries = self._app.conf.beat_schedule.items()
            self._entries = [
                Scheduler.Entry(**entry_options | {"name": entry_name, "app": self._app})
                for entry_name, entry_options in configured_entries
            ]
        self._publisher.schedule_sync(lambda: convert_entries(self._entries, self._app), POLL_INTERVAL)

    def _copy_entries_on_tick(self, scheduler: Any) -> None:
        """Patch `scheduler.tick` to copy the entries, because only beat's thread may access its schedule file."""
        original_tick = scheduler.tick

        def copy_entries_and_tick(*args: Any, **kwargs: Any) -> Any:
            with suppress_and_warn():
                self._entries = list(scheduler.schedule.values())
            return original_tick(*args, **kwargs)

        self._entries = list(scheduler.schedule.values())
        scheduler.tick = copy_entries_and_tick

    def on_before_task_publish(self, sender: str, headers: dict[str, Any], **_: object) -> None:
        """Add the job's name to `headers` if the message is for a monitored entry, or continues a monitored task.

        A retry and a replacement keep the task's ID, but `retry(headers=...)` and `replace()` drop its headers.
        """
        with suppress_and_warn():
            if (entry := _current_entry.get()) and entry.task == sender and (name := get_job_name(entry)):
                headers[JOB_NAME_HEADER] = name
            for task_try in self._find_open_tries(headers):
                headers[JOB_NAME_HEADER] = task_try.job_name

    def on_after_task_publish(self, headers: dict[str, Any], **_: object) -> None:
        with suppress_and_warn():
            for task_try in self._find_open_tries(headers):
                task_try.record_published_message(headers)

    def _find_open_tries(self, headers: dict[str, Any]) -> list[TaskTry]:
        """Return the tries in this process that have the task ID in `headers`."""
        open_tries = list(self._tries_by_request.values())  # a copy, because other threads modify the dictionary
        return [task_try for task_try in open_tries if task_try.request.id == headers.get("id")]

    def on_task_prerun(self, task: Any, **_: object) -> None:
        with suppress_and_warn():
            if task.app is self._app and (name := (task.request.headers or {}).get(JOB_NAME_HEADER)):
                task_try = TaskTry(name, task.request, self._run_factory(name))
                self._tries_by_request[id(task.request)] = task_try
                task_try.run.start()

    def on_task_postrun(self, task: Any, retval: object, state: str | None, **_: object) -> None:
        with suppress_and_warn():
            if task_try := self._tries_by_request.pop(id(task.request), None):
                task_try.report_outcome(retval, state, acks_late=task.acks_late)


def _track_current_entry(scheduler: Any) -> None:
    """Patch `scheduler.apply_async` to set `_current_entry`, because no signal identifies a message's entry."""
    original_apply_async = scheduler.apply_async

    def apply_with_current_entry(entry: Any, *args: Any, **kwargs: Any) -> Any:
        token = _current_entry.set(entry)
        try:
            return original_apply_async(entry, *args, **kwargs)
        finally:
            _current_entry.reset(token)

    scheduler.apply_async = apply_with_current_entry
