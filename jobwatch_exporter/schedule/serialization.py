"""The text form in which a schedule is stored."""

from jobwatch_exporter.schedule import PERIODIC_SCHEDULE_FACTORIES, Schedule, ScheduleError


def serialize_schedule(schedule: Schedule) -> str:
    if schedule.period:  # a period does not depend on the time zone
        return schedule.expression
    return f"{schedule.expression} {schedule.dialect} {schedule.timezone}"


def deserialize_schedule(text: str, timezone: str) -> Schedule | None:
    """Parse a stored schedule. Return None if it is no longer valid: its change then excludes no fire time."""
    try:
        job_key, _, period = text.partition(" ")
        if create_schedule := PERIODIC_SCHEDULE_FACTORIES.get(job_key):
            return create_schedule(float(period.removesuffix("s")), timezone)
        expression, dialect, timezone = text.rsplit(" ", 2)
        return Schedule.parse(expression, timezone, dialect)
    except ValueError, ScheduleError:
        return None
