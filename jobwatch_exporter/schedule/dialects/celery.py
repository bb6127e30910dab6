"""The dialect of Celery's `crontab`, as five fields in cron's order. The reference is Celery 5.7."""

from collections.abc import Sequence

from jobwatch_exporter.schedule.day_matching import DayPattern
from jobwatch_exporter.schedule.dialects.base import CronFields, parse_day_field
from jobwatch_exporter.schedule.dst_policy import DstGapPolicy, FireTimeCalculator
from jobwatch_exporter.schedule.field_parser import MONTH, MONTHDAY, WEEKDAY, FieldItem, FieldSpec, expand_items
from jobwatch_exporter.schedule.local_fire_times import LocalFireTimes


def parse_expression(expression: str) -> FireTimeCalculator:
    """Parse `expression` as Celery does. Raise ScheduleError if it is invalid."""
    fields = CronFields.from_expression(expression, "celery", (5,), has_macros=False)
    times = fields.parse_times(_parse_field)
    day_pattern = DayPattern(
        parse_day_field([fields.monthday], MONTHDAY, _parse_field),
        _parse_field(fields.month, MONTH),
        parse_day_field([fields.weekday], WEEKDAY, _parse_field),
    )
    fields.validate_date_exists(day_pattern)
    local_times = LocalFireTimes(*times, [day_pattern])
    return FireTimeCalculator(local_times, should_fire_in_second_fold=False, gap_policy=DstGapPolicy.FIRE_AT_OLD_OFFSET)


def _parse_field(text: str, field: FieldSpec) -> frozenset[int]:
    return expand_items(text.split(","), field, _expand_item)


def _expand_item(item: FieldItem) -> Sequence[int]:
    if item.is_open_ended:
        if item.text[0].isalpha():  # Celery reads the first three letters, and ignores the step
            return [item.first]
        raise item.build_error("Celery needs * or a range before a step")
    return item.expand_wrapping()
