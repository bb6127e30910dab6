"""The dialect of a CronJob's `schedule`. The reference is robfig/cron 3.0.1, which Kubernetes uses."""

import re

from jobwatch_exporter.protocol.durations import parse_duration
from jobwatch_exporter.schedule.day_matching import DayPattern
from jobwatch_exporter.schedule.dialects.base import CronFields, parse_day_field, split_nonempty_items
from jobwatch_exporter.schedule.dst_policy import FireTimeCalculator
from jobwatch_exporter.schedule.errors import ScheduleError
from jobwatch_exporter.schedule.field_parser import MONTH, MONTHDAY, WEEKDAY, FieldSpec, expand_items
from jobwatch_exporter.schedule.local_fire_times import LocalFireTimes
from jobwatch_exporter.schedule.timezones import is_unaligned_transition, resolve_timezone

ZONE_PREFIX = re.compile(r"(?:CRON_)?TZ=(\S+) ")


def parse_expression(expression: str) -> FireTimeCalculator:
    """Parse `expression` as robfig/cron does. Raise ScheduleError if it is invalid."""
    zone = None
    if prefix_match := ZONE_PREFIX.match(expression):
        zone, expression = resolve_timezone(prefix_match[1]), expression[prefix_match.end() :]
    fields = CronFields.from_expression(expression.replace("?", "*"), "kubernetes", (5,), has_macros=True)
    times = fields.parse_times(_parse_field)
    monthdays, weekdays = map(split_nonempty_items, (fields.monthday, fields.weekday))
    day_pattern = DayPattern(
        parse_day_field(monthdays, MONTHDAY, _parse_field),
        _parse_field(fields.month, MONTH),
        parse_day_field(weekdays, WEEKDAY, _parse_field),
    )
    # Unlike in a crontab, `*/2` counts as a restricted day field, and `1,*` does not.
    should_match_both = any(item in ("*", "*/1") for item in (*monthdays, *weekdays))
    local_times = LocalFireTimes(*times, [day_pattern] if should_match_both else day_pattern.split_by_day_field())
    return FireTimeCalculator(local_times, is_undefined_at=is_unaligned_transition, zone=zone)


def parse_every_period(expression: str) -> float | None:
    """Return the period of an expression such as `@every 1h30m`, or None for any other expression.

    Like robfig/cron, round down to whole seconds, with a minimum of one.
    """
    match = re.fullmatch(rf"(?:{ZONE_PREFIX.pattern})?@every (?P<period>\S+)", expression)
    try:
        return max(int(parse_duration(match["period"])), 1) if match else None
    except ValueError as error:
        raise ScheduleError(f"bad period after @every: {error}") from None


def _parse_field(text: str, field: FieldSpec) -> frozenset[int]:
    return expand_items(split_nonempty_items(text), field)
