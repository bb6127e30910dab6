"""The dialect of a systemd timer's `OnCalendar`. The reference is `systemd-analyze calendar` in systemd 252.

The `oncalendar` package is not used: it searches only forward, does not expose the parsed fields, and can return a past
time during a repeated hour.
"""

import re
from datetime import UTC, datetime

from jobwatch_exporter.schedule.day_matching import ANY_WEEKDAY, DayField, DayPattern, LastDay
from jobwatch_exporter.schedule.dialects.systemd_step_overflow import (
    StepOverflows,
    SystemdLocalFireTimes,
    compute_step_overflow,
)
from jobwatch_exporter.schedule.dst_policy import FireTimeCalculator
from jobwatch_exporter.schedule.errors import ScheduleError
from jobwatch_exporter.schedule.field_parser import (
    HOUR,
    MINUTE,
    MONTH,
    MONTHDAY,
    SECOND,
    WEEKDAY,
    YEAR,
    FieldItem,
    FieldSpec,
)
from jobwatch_exporter.schedule.timezones import Zone, is_unaligned_transition, resolve_timezone

_SHORTHANDS = {
    "MINUTELY": "*:*",
    "HOURLY": "*:0",
    "DAILY": "0:0",
    "WEEKLY": "MON",
    "MONTHLY": "*-1",
    "QUARTERLY": "1/3-1",
    **dict.fromkeys(("SEMIANNUALLY", "SEMI-ANNUALLY", "BIANNUALLY", "BI-ANNUALLY"), "1/6-1"),
    **dict.fromkeys(("YEARLY", "ANNUALLY", "ANUALLY"), "1-1"),
}
_LIST_PATTERN = r"[0-9*][0-9*,./]*"
_CALENDAR_PATTERN = re.compile(
    rf"(?:(?P<weekday>[A-Z][A-Z,.-]*) )?"
    rf"(?:(?:(?P<year>{_LIST_PATTERN})-)?(?P<month>{_LIST_PATTERN})(?P<direction>[-~])(?P<day>{_LIST_PATTERN}) )?"
    rf"(?:(?P<hour>{_LIST_PATTERN}):(?P<minute>{_LIST_PATTERN})(?::(?P<second>{_LIST_PATTERN}))? )?"
)
_WEEKDAY = WEEKDAY._replace(min_value=1, max_value=7, names=(*WEEKDAY.names[1:], WEEKDAY.names[0]))
_REVERSE_MONTHDAY = MONTHDAY._replace(max_value=28)


def parse_expression(expression: str) -> FireTimeCalculator:
    """Parse `expression` as systemd does. Raise ScheduleError if it is invalid."""
    text, zone = _split_zone(expression)
    if re.fullmatch("@[0-9]{1,10}", text):
        text, zone = f"{datetime.fromtimestamp(int(text[1:]), UTC):%F %T}", resolve_timezone("UTC")
    match = _CALENDAR_PATTERN.fullmatch(f"{_SHORTHANDS.get(text, text)} ")
    if not match:
        raise ScheduleError(f"{expression[:60]!r} is not a calendar event such as daily or Mon..Fri *-*-* 09:00")
    whole_seconds = re.sub(r"(?<=[0-9])\.[0-9]+", "", match["second"] or "0")
    time_items = [
        _parse_items(whole_seconds, SECOND),
        _parse_items(match["minute"] or "0", MINUTE),
        _parse_items(match["hour"] or "0", HOUR),
    ]
    monthdays = match["day"] or "*"
    is_reverse_monthday = match["direction"] == "~" and monthdays != "*"
    day_items = [] if is_reverse_monthday else _parse_items(monthdays, MONTHDAY)
    day_pattern = DayPattern(
        _parse_reverse_monthdays(monthdays) if is_reverse_monthday else DayField(_expand_items(day_items)),
        _expand_items(_parse_items(match["month"] or "*", MONTH)),
        _parse_weekdays(match["weekday"]) if match["weekday"] else ANY_WEEKDAY,
        _parse_years(match["year"] or "*"),
    )
    overflows = StepOverflows(*map(compute_step_overflow, [*time_items, day_items]))
    local_times = SystemdLocalFireTimes(map(_expand_items, time_items), day_pattern, overflows)
    return FireTimeCalculator(
        local_times, should_fire_in_second_fold=False, is_undefined_at=is_unaligned_transition, zone=zone
    )


def _split_zone(expression: str) -> tuple[str, Zone | None]:
    """Return the calendar event in upper case, and its trailing time zone or None."""
    event, _, last_token = expression.rpartition(" ")
    if not event or not last_token[0].isalpha():
        return expression.upper(), None
    return event.upper(), resolve_timezone("UTC" if last_token.upper() == "UTC" else last_token)


def _parse_items(text: str, field: FieldSpec) -> list[FieldItem]:
    if "*" in text and text != "*":
        raise field.build_error(text, "in systemd * must be the whole field; write a step as 0/5")
    text = re.sub(r"([0-9]+)\.\.([0-9]+)/([1-9][0-9]*)", _align_range_end_to_step, text)
    return [FieldItem.parse(item.replace("..", "-"), field) for item in text.split(",")]


def _align_range_end_to_step(match: re.Match[str]) -> str:
    """Round a range's end down to a step. systemd does this before validation, so hours `0..24/5` are valid."""
    first, last, step = map(int, match.groups())
    return f"{first}..{last - max(last - first, 0) % step}/{step}"


def _expand_items(items: list[FieldItem]) -> frozenset[int]:
    for item in items:
        if item.is_open_ended and len(item.expand_ascending()) == 1:
            raise item.build_error("systemd allows no step that is longer than its range")
    return frozenset(number for item in items for number in item.expand_ascending())


def _parse_reverse_monthdays(text: str) -> DayField:
    """Parse the days after `~`, which count from the end of the month."""
    numbers: set[int] = set()
    for item in _parse_items(text, _REVERSE_MONTHDAY):
        if item.is_open_ended:  # `~7/2` steps towards the end of the month
            steps = _expand_items([item._replace(first=1, last=item.first)])
            numbers.update(item.first + 1 - number for number in steps)
        else:
            numbers.update(item.expand_ascending())
    return DayField(frozenset(), tuple(LastDay(number - 1, is_weekday_only=False) for number in sorted(numbers)))


def _parse_weekdays(text: str) -> DayField:
    numbers = _expand_items(_parse_items(text.removesuffix(","), _WEEKDAY))
    return DayField(frozenset(number % 7 for number in numbers))


def _parse_years(text: str) -> tuple[int, ...]:
    """Parse the year field. The two-digit years 70 to 99 are in the 1900s, and lower ones in the 2000s."""
    if text == "*":
        return ()

    def expand_year(year_match: re.Match[str]) -> str:
        return str(int(year_match[0]) + (1900 if int(year_match[0]) >= 70 else 2000))

    return tuple(sorted(_expand_items(_parse_items(re.sub(r"(?<!/)\b[0-9]{1,2}\b", expand_year, text), YEAR))))
