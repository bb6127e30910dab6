"""Convert APScheduler jobs to `ScheduledJob`s, with names that are stable across restarts."""

import re
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from apscheduler.triggers.combining import OrTrigger
from apscheduler.triggers.cron import CronTrigger
from apscheduler.triggers.date import DateTrigger
from apscheduler.triggers.interval import IntervalTrigger

from jobwatch_exporter.client.integrations.base import (
    ScheduledJob,
    append_checksum,
    get_timezone_name,
    sanitize_job_name,
)
from jobwatch_exporter.schedule import Schedule

_RANDOM_ID_PATTERN = re.compile(r"(?i)[0-9a-f]{8}(-?[0-9a-f]{4}){3}-?[0-9a-f]{12}")
_MEMORY_ADDRESS_PATTERN = re.compile(r" at 0x[0-9a-fA-F]+")


def is_recurring(job: Any) -> bool:
    return not isinstance(job.trigger, DateTrigger)


def has_random_id(job: Any) -> bool:
    return _RANDOM_ID_PATTERN.fullmatch(job.id) is not None


def assign_job_names(jobs: Iterable[Any]) -> dict[str, str]:
    """Return the name of each recurring job, by job ID.

    A job is named by its ID, or by its `name` if the ID is random. Different jobs with random IDs and the same name get
    a checksum of their fingerprint as a suffix.
    """
    names_by_job_id = {}
    fingerprints_by_name: dict[str, dict[str, str]] = defaultdict(dict)
    for job in filter(is_recurring, jobs):
        name = job.name if has_random_id(job) else job.id
        fingerprints_by_name[name][job.id] = _get_job_fingerprint(job) if has_random_id(job) else ""
    for name, fingerprints in fingerprints_by_name.items():
        has_single_fingerprint = len(set(fingerprints.values())) == 1
        for job_id, fingerprint in fingerprints.items():
            unique_name = append_checksum(name, fingerprint) if fingerprint and not has_single_fingerprint else name
            names_by_job_id[job_id] = sanitize_job_name(unique_name)
    return names_by_job_id


def _get_job_fingerprint(job: Any) -> str:
    """Return a description of the job's function, arguments and trigger that is stable across restarts."""
    fingerprint = f"{job.func_ref} {job.args} {sorted(job.kwargs.items())} {job.trigger}"
    return _MEMORY_ADDRESS_PATTERN.sub("", fingerprint)


def convert_job(name: str, job: Any, now: float) -> ScheduledJob:
    """Return `job` as a `ScheduledJob`, with `unsupported_reason` set if its trigger cannot be converted."""
    try:
        schedule = convert_trigger(job.trigger)
    except ValueError as error:
        return ScheduledJob(name, {}, unsupported_reason=str(error))
    settings: dict[str, Any] = {"cron": schedule.expression, "dialect": schedule.dialect}
    if schedule.period:
        settings = {"every": schedule.period}
    jitter = _get_max_jitter(job.trigger)
    # A job that is deferred past its next fire time, for example by `start_date`, also counts as paused.
    is_paused = job.next_run_time is None or job.next_run_time.timestamp() > (
        (schedule.next_after(now + jitter) or now) + jitter
    )
    end_date = getattr(job.trigger, "end_date", None)
    ends_at = end_date.timestamp() if end_date else 0
    return ScheduledJob(name, settings | {"timezone": schedule.timezone}, is_paused, jitter, ends_at=ends_at)


def is_fire_time(trigger: Any, timestamp: float) -> bool:
    """Return whether `timestamp` is a fire time of `trigger`, and not the time of a manually triggered run.

    Always true for an interval, which is measured from any run, and for an unsupported trigger.
    """
    try:
        last_fire_time = convert_trigger(trigger).slot_at(timestamp)[0]
    except ValueError:
        return True
    return last_fire_time is not None and timestamp - last_fire_time <= _get_max_jitter(trigger)


def convert_trigger(trigger: Any) -> Schedule:
    """Return the `Schedule` of `trigger`. Raises ValueError if the trigger is not supported."""
    if type(trigger) is IntervalTrigger:
        return Schedule.every(trigger.interval.total_seconds(), get_timezone_name(trigger.timezone))
    subtriggers = trigger.triggers if type(trigger) is OrTrigger else [trigger]
    if any(type(subtrigger) is not CronTrigger for subtrigger in subtriggers):
        raise ValueError(f"the fire times of this {type(trigger).__name__} cannot be computed")
    timezone, *other_timezones = {get_timezone_name(subtrigger.timezone) for subtrigger in subtriggers}
    if other_timezones:
        raise ValueError("the triggers in the OrTrigger have different time zones")
    if subtriggers[1:] and any(subtrigger.start_date or subtrigger.end_date for subtrigger in subtriggers):
        raise ValueError("a trigger in the OrTrigger has a start_date or an end_date")
    return Schedule.parse("; ".join(map(_format_cron_expression, subtriggers)), timezone, "apscheduler")


def _format_cron_expression(trigger: Any) -> str:
    """Return the fields of a CronTrigger as an expression in the `apscheduler` dialect."""
    fields = {field.name: str(field) for field in trigger.fields}
    if fields["week"] != "*":
        raise ValueError("the `week` field of a CronTrigger is not supported")
    cron_fields = [fields[name] for name in ("minute", "hour", "day", "month", "day_of_week")]
    if fields["year"] != "*":
        return " ".join([fields["second"], *cron_fields, fields["year"]])
    return " ".join(cron_fields if fields["second"] == "0" else [fields["second"], *cron_fields])


def _get_max_jitter(trigger: Any) -> float:
    subtriggers = getattr(trigger, "triggers", ())
    return float((trigger.jitter or 0) + max((subtrigger.jitter or 0 for subtrigger in subtriggers), default=0))
