"""The dialect of supercronic's crontab. The reference is its package `cronexpr`."""

from collections.abc import Sequence

from jobwatch_exporter.schedule.day_matching import DayPattern, DayRule, NearestWeekday
from jobwatch_exporter.schedule.dialects.base import CronFields, parse_day_field, parse_last_day, parse_nth_weekday
from jobwatch_exporter.schedule.dst_policy import FireTimeCalculator
from jobwatch_exporter.schedule.field_parser import MONTH, MONTHDAY, WEEKDAY_TO_7, FieldItem, FieldSpec, expand_items
from jobwatch_exporter.schedule.local_fire_times import LocalFireTimes


def parse_expression(expression: str) -> FireTimeCalculator:
    """Parse `expression` as supercronic does. Raise ScheduleError if it is invalid."""
    if len(expression.split()) == 6:  # the sixth field is the year
        expression = f"0 {expression}"
    fields = CronFields.from_expression(expression.replace("?", "*"), "supercronic", (5, 6, 7), has_macros=True)
    monthdays, weekdays = fields.monthday.split(","), fields.weekday.split(",")
    day_pattern = DayPattern(
        parse_day_field(monthdays, MONTHDAY, _parse_field, _parse_monthday_rule),
        _parse_field(fields.month, MONTH),
        parse_day_field(weekdays, WEEKDAY_TO_7, _parse_field, parse_nth_weekday),
        fields.parse_years(_parse_field),
    )
    day_patterns = [day_pattern] if "*" in (*monthdays, *weekdays) else day_pattern.split_by_day_field()
    # What cronexpr does in a repeated or skipped hour depends on the zone, so no run is expected there.
    return FireTimeCalculator(
        LocalFireTimes(*fields.parse_times(_parse_field), day_patterns), is_undefined_at=lambda transition: True
    )


def _parse_field(text: str, field: FieldSpec) -> frozenset[int]:
    return expand_items(text.split(","), field, _expand_item)


def _expand_item(item: FieldItem) -> Sequence[int]:
    """Return the item's numbers. The weekday 7 is read as 0, so a step never reaches a second Sunday."""
    if item.field is WEEKDAY_TO_7:
        has_explicit_end = item.last_token or (item.step is None and item.first_token)
        item = item._replace(first=item.first % 7, last=item.last % 7 if has_explicit_end else 6)
    return item.expand_ascending()


def _parse_monthday_rule(item: str, field: FieldSpec) -> DayRule | None:
    if rule := parse_last_day(item):
        if "-" in item:
            raise field.build_error(item, "the supercronic dialect does not support this syntax")
        return rule
    if item.endswith("W"):
        return NearestWeekday(field.parse_value(item[:-1]), should_adjust_at_month_end=False)
    return None
