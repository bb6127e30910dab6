"""Convert Celery beat entries and django-celery-beat rows to `ScheduledJob`s."""

import sys
import time
from collections.abc import Iterable
from copy import copy
from typing import Any

from celery import schedules
from celery.utils.time import LocalTimezone

from jobwatch_exporter.client.integrations.base import ScheduledJob, get_timezone_name, sanitize_job_name
from jobwatch_exporter.schedule.field_parser import group_consecutive

# Not monitored: every app has this entry, so the runs of one app would hide the missed runs of another.
_BACKEND_CLEANUP_ENTRY = "celery.backend_cleanup"
_FULL_RELOAD_INTERVAL = 300.0  # seconds; a bulk update sets no change marker, and beat also reloads this often
_CRONTAB_CLASS_NAMES = ("celery.schedules.crontab", "django_celery_beat.tzcrontab.TzAwareCrontab")


def get_job_name(entry: Any) -> str | None:
    """Return the job name of a beat entry or a django-celery-beat row, or None if it is not monitored."""
    is_one_off = getattr(getattr(entry, "model", entry), "one_off", False)
    return None if is_one_off or entry.name == _BACKEND_CLEANUP_ENTRY else sanitize_job_name(str(entry.name))


def convert_entries(entries: Iterable[Any], app: Any) -> list[ScheduledJob]:
    """Return the monitored `entries` of `app` as jobs."""
    return [_convert_entry(name, entry, app) for entry in entries if (name := get_job_name(entry))]


class DjangoEntryReader:
    """Reads jobs from django-celery-beat's table, because its scheduler loads only enabled rows that are due soon."""

    @staticmethod
    def supports_scheduler(scheduler: object) -> bool:
        module = sys.modules.get("django_celery_beat.schedulers")
        return module is not None and isinstance(scheduler, module.DatabaseScheduler)

    def __init__(self, scheduler: Any) -> None:
        self._scheduler = scheduler
        self._version: object = None
        self._rows_with_jobs: list[tuple[Any, ScheduledJob]] = []

    def read_jobs(self) -> list[ScheduledJob]:
        """Return a job for each recurring row. Reload the rows after a change, and every _FULL_RELOAD_INTERVAL."""
        from django.db import connections
        from django.utils import timezone

        scheduler = self._scheduler
        try:
            version = scheduler.Changes.last_change(), time.monotonic() // _FULL_RELOAD_INTERVAL
            if version != self._version:
                rows = scheduler.Model.objects.select_related("crontab", "interval", "solar")
                self._rows_with_jobs = [
                    (row, _convert_entry(name, row, scheduler.app))
                    for row in rows.order_by("name")
                    if (name := get_job_name(row))
                ]
                self._version = version
        finally:
            connections.close_all()  # closes only this thread's connections, which would otherwise go stale
        now = timezone.now()
        return [job._replace(is_paused=not _is_row_active(row, now)) for row, job in self._rows_with_jobs]


def _is_row_active(row: Any, now: Any) -> bool:
    has_started = row.start_time is None or row.start_time <= now
    return bool(row.enabled and has_started and (row.expires is None or now < row.expires))


def _convert_entry(name: str, entry: Any, app: Any) -> ScheduledJob:
    try:
        return ScheduledJob(name, _build_schedule_settings(entry.schedule, app))
    except Exception as error:  # one invalid entry must not prevent monitoring the others
        return ScheduledJob(name, {}, unsupported_reason=str(error))


def _build_schedule_settings(schedule: Any, app: Any) -> dict[str, Any]:
    """Return the job settings for a Celery `schedule`. Raises ValueError if its type is not supported."""
    # Compare exact types, because a subclass can override when it is due.
    class_name = f"{type(schedule).__module__}.{type(schedule).__name__}"
    if type(schedule) is schedules.schedule:
        return {"every": schedule.seconds, "timezone": _get_celery_timezone_name(app.timezone)}
    if class_name not in _CRONTAB_CLASS_NAMES:
        raise ValueError(f"the fire times of a {type(schedule).__name__} schedule cannot be computed")
    # Use a copy, because the schedule caches its time zone. Without `app`, it would use this thread's current app.
    schedule = copy(schedule)
    schedule.app = app
    fields = (
        _format_cron_field(schedule.minute, range(60)),
        _format_cron_field(schedule.hour, range(24)),
        _format_cron_field(schedule.day_of_month, range(1, 32)),
        _format_cron_field(schedule.month_of_year, range(1, 13)),
        _format_cron_field(schedule.day_of_week, range(7)),
    )
    return {"cron": " ".join(fields), "dialect": "celery", "timezone": _get_celery_timezone_name(schedule.tz)}


def _get_celery_timezone_name(timezone: Any) -> str:
    """Return the name of `timezone`. Celery uses an unnamed LocalTimezone if tzlocal cannot read the system's."""
    return get_timezone_name(None if isinstance(timezone, LocalTimezone) else timezone)


def _format_cron_field(values: set[int], full_range: range) -> str:
    """Format `values` as a compact cron field, such as `*/15` or `9-10,17`. Celery expands fields to sets."""
    sorted_values = sorted(values)
    if sorted_values == list(full_range):
        return "*"
    if len(sorted_values) > 2 and sorted_values == list(full_range[:: (step := sorted_values[1] - sorted_values[0])]):
        return f"*/{step}"
    groups = group_consecutive(sorted_values)
    return ",".join(f"{group[0]}-{group[-1]}" if group[1:] else str(group[0]) for group in groups)
