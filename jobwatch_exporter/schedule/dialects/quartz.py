"""The dialect of Quartz, which ElasticJob uses. The reference is Quartz 2.3.2."""

from collections.abc import Sequence

from jobwatch_exporter.schedule.day_matching import (
    ANY_MONTHDAY,
    ANY_WEEKDAY,
    DayField,
    DayPattern,
    DayRule,
    NearestWeekday,
    NthWeekday,
)
from jobwatch_exporter.schedule.dialects.base import (
    CronFields,
    parse_day_field,
    parse_last_day,
    parse_nth_weekday,
    split_nonempty_items,
)
from jobwatch_exporter.schedule.dst_policy import FireTimeCalculator
from jobwatch_exporter.schedule.errors import ScheduleError
from jobwatch_exporter.schedule.field_parser import MONTH, MONTHDAY, WEEKDAY, YEAR, FieldItem, FieldSpec, expand_items
from jobwatch_exporter.schedule.local_fire_times import LocalFireTimes

_WEEKDAY = WEEKDAY._replace(min_value=1, max_value=7)


def parse_expression(expression: str) -> FireTimeCalculator:
    """Parse `expression` as Quartz does. Raise ScheduleError if it is invalid."""
    fields = CronFields.from_expression(expression, "quartz", (6, 7), has_macros=False)
    times = fields.parse_times(_parse_field)
    day_pattern = DayPattern(
        _parse_monthdays(fields.monthday),
        _parse_field(fields.month, MONTH),
        _parse_weekdays(fields.weekday),
        fields.parse_years(_parse_field),
    )
    if (fields.monthday == "?") == (fields.weekday == "?"):
        raise ScheduleError("Quartz needs ? in exactly one of day of month and day of week")
    return FireTimeCalculator(LocalFireTimes(*times, [day_pattern]), should_fire_in_first_fold=False)


def _split_items(text: str) -> list[str]:
    """Split a field into items. Quartz treats `/5` as `*/5`."""
    items = split_nonempty_items(text)
    return [f"*{item}" if item.startswith("/") else item for item in items]


def _parse_field(text: str, field: FieldSpec) -> frozenset[int]:
    return expand_items(_split_items(text), field, _expand_item)


def _expand_item(item: FieldItem) -> Sequence[int]:
    if not item.first_token:
        if (item.step or 1) > item.field.size:
            raise item.build_error(f"the step may be at most {item.field.size}")
        item = item._replace(step=item.step or 1)
    elif item.first_token.isalpha():
        # Quartz reads three letters, then `-` and three more, and ignores the rest.
        is_range = item.last_token and len(item.first_token) == 3
        item = item._replace(last=item.last if is_range else item.first, step=None)
    elif item.step == 0:
        return [item.first]
    return item.expand_ascending() if item.field is YEAR else item.expand_wrapping()


def _parse_monthday_rule(item: str, field: FieldSpec) -> DayRule | None:
    if (rule := parse_last_day(item)) or not item.endswith("W"):
        return rule
    return NearestWeekday(field.parse_value(item[:-1]), should_adjust_at_month_end=True)


def _parse_monthdays(text: str) -> DayField:
    if text == "?":
        return ANY_MONTHDAY
    items = _split_items(text)
    day_field = parse_day_field(items, MONTHDAY, _parse_field, _parse_monthday_rule)
    nearest_weekday_numbers = [rule.day_number for rule in day_field.rules if isinstance(rule, NearestWeekday)]
    if len(day_field.rules) > len(nearest_weekday_numbers) and len(items) > 1:
        raise MONTHDAY.build_error(text, "Quartz allows no other day beside L")
    if nearest_weekday_numbers:  # if any item has a W, Quartz uses only the lowest day in the list
        return DayField(frozenset(), (NearestWeekday(min([*day_field.numbers, *nearest_weekday_numbers]), True),))
    return day_field


def _parse_weekdays(text: str) -> DayField:
    if text == "?":
        return ANY_WEEKDAY
    items = _split_items("SAT" if text == "L" else text)
    day_field = parse_day_field(items, _WEEKDAY, _parse_field, parse_nth_weekday)
    if not day_field.rules or len(items) == 1:
        return day_field
    match day_field.rules:
        case [NthWeekday(weekday, int(occurrence))]:
            # If any item has a #, Quartz uses only the earliest day of the week in the list.
            return DayField(frozenset(), (NthWeekday(min(*day_field.numbers, weekday), occurrence),))
    raise _WEEKDAY.build_error(text, "Quartz allows only one #, and no other day beside L")
