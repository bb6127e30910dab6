"""Find the dates on which an expression fires. croniter iterates over the candidate dates."""

from bisect import bisect_left, bisect_right
from calendar import SATURDAY, SUNDAY, monthrange
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import date, datetime, timedelta
from functools import lru_cache
from typing import NamedTuple

from croniter import CroniterBadDateError, croniter

# The rarest date, 29 February on a given weekday, occurs at least once in 40 years.
_MAX_SEARCH_YEARS = 41


def _get_month_length(day: date) -> int:
    return monthrange(day.year, day.month)[1]


def _find_nearest_weekday(day: date, day_number: int) -> int:
    """Return the day of month of the Monday to Friday nearest to `day_number` in the month of `day`, as Quartz does."""
    weekday = (day.weekday() + day_number - day.day) % 7
    if weekday == SATURDAY:
        return 3 if day_number == 1 else day_number - 1
    if weekday == SUNDAY:
        return day_number - 2 if day_number == _get_month_length(day) else day_number + 1
    return day_number


@dataclass(frozen=True)
class LastDay:
    """The day-of-month rules `L`, `L-3`, `LW` and `L-3W`."""

    days_before: int
    is_weekday_only: bool

    def get_candidates(self) -> Iterable[int]:
        return range(max(1, 26 - self.days_before), min(31, 33 - self.days_before) + 1)

    def matches(self, day: date) -> bool:
        day_number = _get_month_length(day) - self.days_before
        if self.is_weekday_only and day_number > 0:
            day_number = _find_nearest_weekday(day, day_number)
        return day.day == day_number


@dataclass(frozen=True)
class NearestWeekday:
    """A day-of-month rule such as `15W`."""

    day_number: int
    # Quartz moves a Sunday the 31st, or a Saturday "31 April", back to Friday. Spring skips both.
    should_adjust_at_month_end: bool

    def get_candidates(self) -> Iterable[int]:
        return range(max(1, self.day_number - 2), min(31, self.day_number + 2) + 1)

    def matches(self, day: date) -> bool:
        is_past_month_end = self.day_number > _get_month_length(day) or day.day == self.day_number - 2
        if is_past_month_end and not self.should_adjust_at_month_end:
            return False
        return day.day == _find_nearest_weekday(day, self.day_number)


@dataclass(frozen=True)
class NthWeekday:
    """A day-of-week rule such as `FRI#3`, or `FRIL` if `occurrence` is None. Sunday is 0."""

    weekday: int
    occurrence: int | None

    def get_candidates(self) -> Iterable[int]:
        return [self.weekday]

    def matches(self, day: date) -> bool:
        if day.isoweekday() % 7 != self.weekday:
            return False
        return (day.day + 6) // 7 == self.occurrence if self.occurrence else day.day + 7 > _get_month_length(day)


DayRule = LastDay | NearestWeekday | NthWeekday


class DayField(NamedTuple):
    """A day of month or day of week field: plain numbers, and rules that depend on the month."""

    numbers: frozenset[int]
    rules: tuple[DayRule, ...] = ()

    def get_candidates(self) -> frozenset[int]:
        """Return every number that can match in some month. `matches` checks a specific date."""
        return self.numbers.union(*(rule.get_candidates() for rule in self.rules))

    def matches(self, day: date, day_number: int) -> bool:
        return day_number in self.numbers or any(rule.matches(day) for rule in self.rules)


ANY_MONTHDAY = DayField(frozenset(range(1, 32)))
ANY_WEEKDAY = DayField(frozenset(range(7)))


class DayPattern(NamedTuple):
    """The dates that match all four fields. An empty `years` matches every year."""

    monthdays: DayField
    months: frozenset[int]
    weekdays: DayField
    years: tuple[int, ...] = ()

    def split_by_day_field(self) -> list[DayPattern]:
        """Return patterns for the dates that match either the day of month or the day of week."""
        monthday_pattern = self._replace(weekdays=ANY_WEEKDAY)
        weekday_pattern = self._replace(monthdays=ANY_MONTHDAY)
        if self.monthdays == ANY_MONTHDAY:
            return [monthday_pattern]
        return [weekday_pattern] if self.weekdays == ANY_WEEKDAY else [monthday_pattern, weekday_pattern]


@lru_cache(maxsize=16_384)
def find_nearest_day(day_pattern: DayPattern, start: date, step: int) -> date | None:
    """Return the first matching date from `start` inclusive, or None. `step` is 1 for forward or -1 for backward."""
    fields = (day_pattern.monthdays.get_candidates(), day_pattern.months, day_pattern.weekdays.get_candidates())
    iterator = croniter(
        "0 0 " + " ".join(",".join(map(str, sorted(field))) for field in fields),
        day_or=False,
        max_years_between_matches=_MAX_SEARCH_YEARS,
    )
    advance_iterator = iterator.get_next if step > 0 else iterator.get_prev
    day: date | None = start
    while day and (day_pattern.years or abs(day.year - start.year) <= _MAX_SEARCH_YEARS):
        # croniter excludes its start time, so start one hour outside the search range.
        iterator.set_current(datetime(day.year, day.month, day.day) - timedelta(hours=step))
        try:
            day = advance_iterator(datetime).date()
        except CroniterBadDateError, OverflowError, ValueError:
            return None
        if day_pattern.years and day.year not in day_pattern.years:
            day = _get_next_year_boundary(day_pattern.years, day.year, step)
        elif day_pattern.monthdays.matches(day, day.day) and day_pattern.weekdays.matches(day, day.isoweekday() % 7):
            return day
        elif day.year in (date.min.year, date.max.year):
            return None
        else:
            day += timedelta(days=step)
    return None


def _get_next_year_boundary(years: tuple[int, ...], year: int, step: int) -> date | None:
    """Return the first date of the next allowed year in the direction of `step`, or None if there is none."""
    if step > 0:
        later_years = years[bisect_right(years, year) :]
        return date(later_years[0], 1, 1) if later_years else None
    earlier_years = years[: bisect_left(years, year)]
    return date(earlier_years[-1], 12, 31) if earlier_years else None
