"""The five-field dialect of a crontab. The reference is cronsim 2.9, which follows Debian's cron."""

import re

from jobwatch_exporter.schedule.day_matching import DayPattern, LastDay
from jobwatch_exporter.schedule.dialects.base import (
    CronFields,
    parse_day_field,
    parse_last_day,
    parse_nth_weekday,
    parse_simple_field,
)
from jobwatch_exporter.schedule.dst_policy import DstGapPolicy, FireTimeCalculator
from jobwatch_exporter.schedule.errors import ScheduleError
from jobwatch_exporter.schedule.field_parser import HOUR, MINUTE, MONTH, MONTHDAY, WEEKDAY_TO_7, FieldSpec
from jobwatch_exporter.schedule.local_fire_times import LocalFireTimes

_UNSUPPORTED_CRON_SYNTAX = {
    r"\w+#\d+": "cron has no #: cronie rejects the line, and Debian's cron runs it every week",
    r"LW?|(\d|[A-Z]{3})L": "cron has no L, and rejects the line",
    r"\w+/\d+": "cron needs * or a range before a step, and rejects the line",
    r"(?!@).*[A-Z]{4}.*": "cron accepts only three-letter names, and rejects the line",
}


def parse_expression(expression: str) -> FireTimeCalculator:
    """Parse `expression` as cron does. Raise ScheduleError if it is invalid."""
    fields = CronFields.from_expression(expression, "unix", (5,), has_macros=True)
    times = fields.parse_times(parse_simple_field)
    day_pattern = DayPattern(
        parse_day_field(fields.monthday.split(","), MONTHDAY, parse_simple_field, _parse_monthday_rule),
        parse_simple_field(fields.month, MONTH),
        parse_day_field(fields.weekday.split(","), WEEKDAY_TO_7, parse_simple_field, parse_nth_weekday),
    )
    if fields.monthday.startswith("*") or fields.weekday.startswith("*"):
        fields.validate_date_exists(day_pattern)
        local_times = LocalFireTimes(*times, [day_pattern])
    else:
        local_times = LocalFireTimes(*times, day_pattern.split_by_day_field())
    if fields.minute.startswith("*") or fields.hour.startswith("*"):
        return FireTimeCalculator(local_times)
    return FireTimeCalculator(local_times, should_fire_in_second_fold=False, gap_policy=DstGapPolicy.FIRE_AT_TRANSITION)


def _parse_monthday_rule(item: str, field: FieldSpec) -> LastDay | None:
    if (rule := parse_last_day(item)) and "-" in item:
        raise field.build_error(item, "the unix dialect does not support this syntax")
    return rule


def validate_crontab_expression(expression: str) -> None:
    """Raise ScheduleError for syntax that `parse_expression` accepts but Debian's cron and cronie do not support."""
    if expression.startswith("@") and not expression.islower():
        raise ScheduleError(f"cron accepts {expression[:40]!r} only in lower case")
    fields = (MINUTE, HOUR, MONTHDAY, MONTH, WEEKDAY_TO_7)
    for text, field in zip(expression.upper().split(), fields, strict=False):
        for item in text.split(","):
            for pattern, cause in _UNSUPPORTED_CRON_SYNTAX.items():
                if re.fullmatch(pattern, item):
                    raise field.build_error(item, cause)
