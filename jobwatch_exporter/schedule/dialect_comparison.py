"""Compare an expression whose dialect was inferred with the other dialects that accept it."""

from collections import defaultdict
from collections.abc import Mapping
from datetime import datetime, tzinfo
from functools import lru_cache
from itertools import islice

from jobwatch_exporter.schedule import Schedule, ScheduleError
from jobwatch_exporter.schedule.timezones import SECONDS_PER_DAY, OffsetTransition, find_nearby_transition

_ALTERNATIVE_DIALECTS = {
    "unix": ("kubernetes", "celery", "apscheduler"),
    "quartz": ("spring",),
    "spring": (),
}
_TRANSITION_SUFFIX = "when the clocks change"
_MAX_NOTES = 10


def build_dialect_notes(schedules: Mapping[str, Schedule], now: float) -> list[str]:
    """Return a note for each ambiguous expression, followed by one hint. `schedules` is keyed by job name."""
    names_by_schedule: dict[Schedule, list[str]] = defaultdict(list)
    for name, schedule in schedules.items():
        if schedule.is_dialect_inferred:
            names_by_schedule[schedule].append(name)
    # Expressions with a weekday come first, because a wrong day matters more than a DST difference.
    sorted_groups = sorted(names_by_schedule.items(), key=lambda pair: pair[0].expression.endswith("*"))
    all_notes = (
        f"job {first_name!r}{f' and {len(other_names)} more' if other_names else ''}: `{schedule.expression}` "
        f"has no dialect and is read as {schedule.dialect}; {'; '.join(differences)}"
        for schedule, (first_name, *other_names) in sorted_groups
        if (differences := find_dialect_differences(schedule, now))
    )
    notes = list(islice(all_notes, _MAX_NOTES))
    if next(all_notes, None):
        notes.append("more expressions are ambiguous; their notes are omitted")
    hint = "set dialect to select the scheduler; for a crontab, set dialect: unix"
    return [*notes, hint] if notes else []


def find_dialect_differences(schedule: Schedule, now: float) -> list[str]:
    """Describe how each other dialect would fire differently. Return an empty list if the dialect is explicit."""
    dialects_by_difference: dict[str, list[str]] = defaultdict(list)
    description = schedule.in_words()
    for dialect in _ALTERNATIVE_DIALECTS[schedule.dialect] if schedule.is_dialect_inferred else ():
        try:
            alternative = Schedule.parse(schedule.expression, schedule.timezone, dialect)
        except ScheduleError:
            continue
        if (alternative_description := alternative.in_words()) != description:
            dialects_by_difference[f"fire {alternative_description}"].append(dialect)
        elif difference := _find_transition_difference(schedule, alternative, now):
            dialects_by_difference[difference].append(dialect)
    return [f"{' and '.join(dialects)} would {difference}" for difference, dialects in dialects_by_difference.items()]


def _find_transition_difference(schedule: Schedule, alternative: Schedule, now: float) -> str | None:
    """Describe the first difference between the schedules at a DST transition in the next year, or return None."""

    def format_timestamp(timestamp: float) -> str:
        return f"{datetime.fromtimestamp(timestamp, schedule.zone):%Y-%m-%d %H:%M %Z}"

    transitions = _get_upcoming_transitions(schedule.zone, int(now // SECONDS_PER_DAY))
    for transition_at, offset_before, offset_after in transitions:
        shift = abs(offset_after - offset_before)
        timestamp: float | None = transition_at - shift - 1
        while timestamp and timestamp < transition_at + shift:
            fire_time, alternative_time = schedule.next_after(timestamp), alternative.next_after(timestamp)
            if fire_time and alternative_time and fire_time != alternative_time:
                if max(fire_time, alternative_time) < transition_at + shift and offset_after > offset_before:
                    return (
                        f"fire at {format_timestamp(alternative_time)}, not {format_timestamp(fire_time)}, "
                        f"{_TRANSITION_SUFFIX}"
                    )
                verb = "also fire" if alternative_time < fire_time else "not fire"
                return f"{verb} at {format_timestamp(min(fire_time, alternative_time))}, {_TRANSITION_SUFFIX}"
            timestamp = fire_time
    return None


@lru_cache(maxsize=64)
def _get_upcoming_transitions(zone: tzinfo, today: int) -> list[OffsetTransition]:
    """Return the offset transitions of `zone` in the year after `today`, which is in days since the epoch."""
    transitions = {find_nearby_transition(zone, day) for day in range(today + 3, today + 369, 7)}
    return sorted(transition for transition in transitions if transition.timestamp > 0)
