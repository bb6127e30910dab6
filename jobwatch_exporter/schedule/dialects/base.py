"""Parsing that is shared by the dialects with cron-style fields."""

import re
from collections.abc import Callable, Iterable
from typing import NamedTuple

from jobwatch_exporter.schedule.day_matching import DayField, DayPattern, DayRule, LastDay, NthWeekday
from jobwatch_exporter.schedule.errors import NonexistentDateError, ScheduleError
from jobwatch_exporter.schedule.field_parser import HOUR, MINUTE, MONTHDAY, SECOND, YEAR, FieldSpec, expand_items

FieldParser = Callable[[str, FieldSpec], frozenset[int]]

_MACROS = {
    "@YEARLY": "0 0 1 1 *",
    "@ANNUALLY": "0 0 1 1 *",
    "@MONTHLY": "0 0 1 * *",
    "@WEEKLY": "0 0 * * 0",
    "@DAILY": "0 0 * * *",
    "@MIDNIGHT": "0 0 * * *",
    "@HOURLY": "0 * * * *",
}
_MAX_MONTH_LENGTHS = (31, 29, 31, 30, 31, 30, 31, 31, 30, 31, 30, 31)


class CronFields(NamedTuple):
    """The text of each field, in upper case."""

    second: str
    minute: str
    hour: str
    monthday: str
    month: str
    weekday: str
    year: str = "*"

    @classmethod
    def from_expression(
        cls, expression: str, dialect: str, field_counts: tuple[int, ...], *, has_macros: bool
    ) -> CronFields:
        """Split `expression` into fields, expanding a macro such as `@daily`.

        Five fields start with the minute, and six or seven with the second. Raise ScheduleError if the number of fields
        is not in `field_counts`, or if the macro is not supported.
        """
        fields = expression.upper().split()
        if expression.startswith("@"):
            if not has_macros:
                raise ScheduleError(f"{dialect} does not support macros such as {expression[:40]!r}")
            if expression.upper() not in _MACROS:
                macro_names = ", ".join(_MACROS).lower()
                raise ScheduleError(f"{expression[:40]!r} is not a supported macro; expected one of {macro_names}")
            fields = _MACROS[expression.upper()].split()
        elif len(fields) not in field_counts:
            raise ScheduleError(
                f"the {dialect} dialect has {' or '.join(map(str, field_counts))} fields, "
                f"but {expression[:60]!r} has {len(fields)}"
            )
        return cls("0", *fields) if len(fields) == 5 else cls(*fields)

    def parse_times(self, parse_field: FieldParser) -> tuple[frozenset[int], frozenset[int], frozenset[int]]:
        return parse_field(self.second, SECOND), parse_field(self.minute, MINUTE), parse_field(self.hour, HOUR)

    def parse_years(self, parse_field: FieldParser) -> tuple[int, ...]:
        return () if self.year == "*" else tuple(sorted(parse_field(self.year, YEAR)))

    def validate_date_exists(self, day_pattern: DayPattern) -> None:
        """Raise NonexistentDateError if no month in `day_pattern` has any of its days of month."""
        max_month_length = max(_MAX_MONTH_LENGTHS[month - 1] for month in day_pattern.months)
        if min(day_pattern.monthdays.get_candidates()) > max_month_length:
            cause = "none of its months has that day"
            raise NonexistentDateError(f"bad day of month {self.monthday[:40]!r}: {cause}")


def split_nonempty_items(text: str) -> list[str]:
    """Split `text` at commas, dropping empty items. If all are empty, return `[text]`, so that parsing fails."""
    return [item for item in text.split(",") if item] or [text]


def parse_simple_field(text: str, field: FieldSpec) -> frozenset[int]:
    return expand_items(text.split(","), field)


def parse_nth_weekday(item: str, field: FieldSpec) -> NthWeekday | None:
    """Return the rule for an item such as `FRI#3` or `FRIL`, or None for any other item."""
    match = re.fullmatch(r"(\w+)(?:L|#([0-9]{1,9}))", item)
    if not match:
        return None
    occurrence = int(match[2]) if match[2] else None
    if occurrence is not None and not 1 <= occurrence <= 5:
        raise field.build_error(item, "expected 1 to 5 after #")
    return NthWeekday((field.parse_value(match[1]) - field.min_value) % 7, occurrence)


def parse_last_day(item: str) -> LastDay | None:
    """Return the rule for an item such as `L`, `L-3`, `LW` or `L-3W`, or None for any other item."""
    match = re.fullmatch("L(?:-([0-9]{1,9}))?(W?)", item)
    if not match:
        return None
    if (days_before := int(match[1] or 0)) > 30:
        raise MONTHDAY.build_error(item, "at most 30 days before the last")
    return LastDay(days_before, is_weekday_only=bool(match[2]))


def parse_day_field(
    items: Iterable[str],
    field: FieldSpec,
    parse_field: FieldParser,
    parse_rule: Callable[[str, FieldSpec], DayRule | None] = lambda item, field: None,
) -> DayField:
    """Parse each item with `parse_rule`, or with `parse_field` if it is not a rule. Normalize Sunday to 0."""
    numbers: set[int] = set()
    rules: list[DayRule] = []
    for item in items:
        if rule := parse_rule(item, field):
            rules.append(rule)
        else:
            numbers |= parse_field(item, field)
    if field is not MONTHDAY:
        sunday = field.parse_value("SUN")
        numbers = {(number - sunday) % 7 for number in numbers}
    return DayField(frozenset(numbers), tuple(rules))
