"""The dialect of APScheduler's `CronTrigger`. The reference is `from_crontab` in APScheduler 3.11.

A trigger can express more than `from_crontab` parses, so this dialect also accepts a leading second field, a trailing
year field, and a day of month such as `2nd fri`.
"""

import re
from collections.abc import Sequence

from jobwatch_exporter.schedule.day_matching import ANY_MONTHDAY, DayField, DayPattern, LastDay, NthWeekday
from jobwatch_exporter.schedule.dialects.base import CronFields, parse_day_field
from jobwatch_exporter.schedule.dst_policy import DstGapPolicy, FireTimeCalculator
from jobwatch_exporter.schedule.field_parser import MONTH, MONTHDAY, WEEKDAY, FieldItem, FieldSpec, expand_items
from jobwatch_exporter.schedule.local_fire_times import LocalFireTimes
from jobwatch_exporter.schedule.timezones import is_unaligned_transition

_WEEKDAY = WEEKDAY._replace(names=(*WEEKDAY.names[1:], WEEKDAY.names[0]))  # 0 is Monday
_OCCURRENCES = {"1ST": 1, "2ND": 2, "3RD": 3, "4TH": 4, "5TH": 5, "LAST": None}
_NTH_WEEKDAY_PATTERN = re.compile(rf"({'|'.join(_OCCURRENCES)})[ _](MON|TUE|WED|THU|FRI|SAT|SUN)")


def parse_expression(expression: str) -> FireTimeCalculator:
    """Parse `expression` as APScheduler does. Raise ScheduleError if it is invalid."""
    normalized_expression = _NTH_WEEKDAY_PATTERN.sub(r"\1_\2", expression.upper())
    fields = CronFields.from_expression(normalized_expression, "apscheduler", (5, 6, 7), has_macros=False)
    times = fields.parse_times(_parse_field)
    items = fields.monthday.split(",")
    nth_weekday_matches = [match for item in items if (match := _NTH_WEEKDAY_PATTERN.fullmatch(item))]
    other_items = [item for item in items if not _NTH_WEEKDAY_PATTERN.fullmatch(item)]
    day_pattern = DayPattern(
        parse_day_field(other_items, MONTHDAY, _parse_field, _parse_monthday_rule),
        _parse_field(fields.month, MONTH),
        parse_day_field([fields.weekday], _WEEKDAY, _parse_field),
        fields.parse_years(_parse_field),
    )
    day_patterns = [day_pattern] if other_items else []
    rules = [NthWeekday(WEEKDAY.parse_value(match[2]), _OCCURRENCES[match[1]]) for match in nth_weekday_matches]
    if applicable_rules := tuple(rule for rule in rules if rule.weekday in day_pattern.weekdays.numbers):
        weekdays = DayField(frozenset(), applicable_rules)
        day_patterns.append(day_pattern._replace(monthdays=ANY_MONTHDAY, weekdays=weekdays))
    local_times = LocalFireTimes(*times, day_patterns)
    # If the job also runs in the hour before a DST gap, only some 3.11 releases fire for the skipped time.
    has_adjacent_hours = any((hour + 1) % 24 in local_times.hours for hour in local_times.hours)
    gap_policy = DstGapPolicy.SKIP if has_adjacent_hours else DstGapPolicy.FIRE_AT_OLD_OFFSET
    return FireTimeCalculator(local_times, gap_policy=gap_policy, is_undefined_at=is_unaligned_transition)


def _parse_monthday_rule(item: str, field: FieldSpec) -> LastDay | None:
    return LastDay(0, is_weekday_only=False) if item == "LAST" else None


def _parse_field(text: str, field: FieldSpec) -> frozenset[int]:
    return expand_items(text.split(","), field, _expand_item)


def _expand_item(item: FieldItem) -> Sequence[int]:
    if item.first_token and item.first_token.isalpha():
        # APScheduler reads a name, then `-` and another name, and ignores the rest.
        is_range = item.last_token and item.last_token.isalpha()
        item = item._replace(last=item.last if is_range else item.first, step=None)
    numbers = item.expand_ascending()
    if item.step and item.step > (item.last or item.field.max_value) - item.first:
        raise item.build_error("APScheduler allows no step that is longer than its range")
    return numbers
