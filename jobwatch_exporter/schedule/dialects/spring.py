"""The dialect of Spring's `@Scheduled`. The reference is `CronExpression` in Spring 7.1."""

from collections.abc import Sequence

from jobwatch_exporter.schedule.day_matching import DayPattern, DayRule, NearestWeekday
from jobwatch_exporter.schedule.dialects.base import (
    CronFields,
    parse_day_field,
    parse_last_day,
    parse_nth_weekday,
    parse_simple_field,
)
from jobwatch_exporter.schedule.dst_policy import FireTimeCalculator
from jobwatch_exporter.schedule.field_parser import MONTH, MONTHDAY, WEEKDAY_TO_7, FieldItem, FieldSpec, expand_items
from jobwatch_exporter.schedule.local_fire_times import LocalFireTimes
from jobwatch_exporter.schedule.timezones import SECONDS_PER_DAY, OffsetTransition, is_unaligned_transition


def parse_expression(expression: str) -> FireTimeCalculator:
    """Parse `expression` as Spring does. Raise ScheduleError if it is invalid."""
    fields = CronFields.from_expression(expression, "spring", (6,), has_macros=True)
    times = fields.parse_times(parse_simple_field)
    day_pattern = DayPattern(
        parse_day_field(_split_day_items(fields.monthday), MONTHDAY, parse_simple_field, _parse_monthday_rule),
        parse_simple_field(fields.month, MONTH),
        parse_day_field(_split_day_items(fields.weekday), WEEKDAY_TO_7, _parse_weekdays, parse_nth_weekday),
    )
    return FireTimeCalculator(LocalFireTimes(*times, [day_pattern]), is_undefined_at=_is_undefined_at)


def _is_undefined_at(transition: OffsetTransition) -> bool:
    is_shift_to_midnight = (transition.timestamp + transition.offset_after) % SECONDS_PER_DAY == 0
    return is_shift_to_midnight or is_unaligned_transition(transition)


def _split_day_items(text: str) -> list[str]:
    return ["*"] if text == "?" else text.split(",")


def _parse_monthday_rule(item: str, field: FieldSpec) -> DayRule | None:
    if rule := parse_last_day(item):
        if "-" in item and (rule.is_weekday_only or not rule.days_before):
            raise field.build_error(item, "the spring dialect does not support this syntax")
        return rule
    if item.endswith("W"):
        return NearestWeekday(field.parse_value(item[:-1]), should_adjust_at_month_end=False)
    return None


def _parse_weekdays(item: str, field: FieldSpec) -> frozenset[int]:
    return expand_items([item], field, _expand_weekday_item)


def _expand_weekday_item(item: FieldItem) -> Sequence[int]:
    """Return the item's weekdays. Spring's week starts on Monday, and SUN is 7 unless it starts a longer range."""
    first, last = item.first, item.last
    if not item.first_token:
        first, last = 1, 7
    elif item.last_token:
        last = 7 if item.last_token.startswith("SUN") else last
        is_start_sunday = first == 7 or item.first_token.startswith("SUN")
        first = 7 if is_start_sunday and last == 7 else first % 7
    elif item.first_token.startswith("SUN"):
        first, last = 7, 7
    return item._replace(first=first, last=last).expand_ascending()
