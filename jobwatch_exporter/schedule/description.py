"""Describe fire times in English. The input is the parsed expression, so this works for every dialect."""

from collections.abc import Callable, Iterable, Sequence

from jobwatch_exporter.schedule.day_matching import (
    ANY_MONTHDAY,
    ANY_WEEKDAY,
    DayPattern,
    DayRule,
    LastDay,
    NearestWeekday,
)
from jobwatch_exporter.schedule.field_parser import MONTH, WEEKDAY, group_consecutive
from jobwatch_exporter.schedule.local_fire_times import LocalFireTimes

_MAX_LISTED_TIMES = 6
_OCCURRENCE_NAMES = ("last", "first", "second", "third", "fourth", "fifth")


def describe_fire_times(local_times: LocalFireTimes) -> str:
    """Return a description such as `at 09:00 on Monday to Friday` or `every 5 minutes`."""
    times_text = _describe_times(local_times.seconds, local_times.minutes, local_times.hours)
    days_text = " and ".join(map(_describe_days, local_times.day_patterns))
    if not local_times.day_patterns:
        return "never"
    if days_text == "every day" and not _should_list_times(local_times.seconds, local_times.minutes, local_times.hours):
        return times_text
    return f"{times_text} {days_text}"


def _should_list_times(seconds: Sequence[int], minutes: Sequence[int], hours: Sequence[int]) -> bool:
    return len(seconds) * len(minutes) * len(hours) <= _MAX_LISTED_TIMES


def _describe_times(seconds: list[int], minutes: list[int], hours: list[int]) -> str:
    if _should_list_times(seconds, minutes, hours):
        template = "{:02}:{:02}" if seconds == [0] else "{:02}:{:02}:{:02}"
        return "at " + _join_phrases(
            [template.format(hour, minute, second) for hour in hours for minute in minutes for second in seconds]
        )
    if seconds == [0]:
        description = _describe_time_field(minutes, "minute", 60)
    elif len(minutes) < 60:
        description = f"{_describe_time_field(seconds, 'second', 60)}, {_describe_time_field(minutes, 'minute', 60)}"
    else:
        suffix = "" if _get_uniform_step(seconds, 60) else " of every minute"
        description = _describe_time_field(seconds, "second", 60) + suffix
    if len(hours) == 24:
        return description if _get_uniform_step(minutes, 60) else f"{description} of every hour"
    if step := _get_uniform_step(hours, 24):
        return f"{description} of every {_format_ordinal(step)} hour"
    hour_ranges = [f"from {group[0]:02}:00 to {group[-1]:02}:59" for group in group_consecutive(hours)]
    return f"{description} {_join_phrases(hour_ranges)}"


def _describe_time_field(numbers: list[int], unit: str, size: int) -> str:
    if step := _get_uniform_step(numbers, size):
        return f"every {unit}" if step == 1 else f"every {step} {unit}s"
    return f"at {unit}{'s' if len(numbers) > 1 else ''} {_format_range_list(numbers)}"


def _get_uniform_step(numbers: list[int], size: int) -> int | None:
    """Return the step if `numbers` start at 0 and are evenly spaced, wrapping around at `size`, or else None."""
    step = size // len(numbers)
    return step if step < size and numbers == list(range(0, size, step)) and not size % step else None


def _describe_days(day_pattern: DayPattern) -> str:
    # Monday first, so that Saturday and Sunday are adjacent.
    numbers = [(number - 1) % 7 for number in day_pattern.weekdays.numbers]
    weekdays = _format_ranges(numbers, lambda number: WEEKDAY.names[(number + 1) % 7].title())
    weekdays += map(_describe_day_rule, day_pattern.weekdays.rules)
    monthdays = [f"the {range_text}" for range_text in _format_ranges(day_pattern.monthdays.numbers, _format_ordinal)]
    monthdays += map(_describe_day_rule, day_pattern.monthdays.rules)
    months = _format_range_list(day_pattern.months, lambda number: MONTH.names[number - 1].title())
    is_every_month = len(day_pattern.months) == MONTH.size

    if day_pattern.monthdays != ANY_MONTHDAY:
        description = f"on {_join_phrases(monthdays)} of {'the month' if is_every_month else months}"
        if day_pattern.weekdays != ANY_WEEKDAY:
            description += f", if that is {_join_phrases(weekdays, 'or')}"
    else:
        description = "every day" if day_pattern.weekdays == ANY_WEEKDAY else f"on {_join_phrases(weekdays)}"
        if not is_every_month:
            description += f" in {months}"
        elif day_pattern.weekdays.rules:
            description += " of the month"
    return f"{description}, in {_format_range_list(day_pattern.years)}" if day_pattern.years else description


def _describe_day_rule(rule: DayRule) -> str:
    if isinstance(rule, LastDay):
        day_text = f"the {_format_ordinal(rule.days_before + 1)} last day" if rule.days_before else "the last day"
        return f"the weekday nearest {day_text}" if rule.is_weekday_only else day_text
    if isinstance(rule, NearestWeekday):
        return f"the weekday nearest the {_format_ordinal(rule.day_number)}"
    return f"the {_OCCURRENCE_NAMES[rule.occurrence or 0]} {WEEKDAY.names[rule.weekday].title()}"


def _format_ordinal(number: int) -> str:
    suffixes = {} if 10 < number < 14 else {1: "st", 2: "nd", 3: "rd"}
    return f"{number}{suffixes.get(number % 10, 'th')}"


def _format_ranges(numbers: Iterable[int], format_number: Callable[[int], str]) -> list[str]:
    ranges: list[str] = []
    for group in group_consecutive(numbers):
        if len(group) > 2:
            ranges.append(f"{format_number(group[0])} to {format_number(group[-1])}")
        else:
            ranges += map(format_number, group)
    return ranges


def _format_range_list(numbers: Iterable[int], format_number: Callable[[int], str] = str) -> str:
    return _join_phrases(_format_ranges(numbers, format_number))


def _join_phrases(phrases: Sequence[str], conjunction: str = "and") -> str:
    return phrases[0] if len(phrases) == 1 else f"{', '.join(phrases[:-1])} {conjunction} {phrases[-1]}"
