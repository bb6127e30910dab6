"""Hints for a rejected expression that another scheduler would accept."""

import re

from jobwatch_exporter.schedule.dialects import DIALECTS, parse_expression
from jobwatch_exporter.schedule.errors import ScheduleError

# Each hint is a template that may refer to the groups of its pattern.
_HINTS_BY_PATTERN = {
    r"(?:CRON_)?TZ=(\S{1,60}) .*": r"remove the time zone from the expression, and set timezone: \1",
    r"@every (\S{1,40})": r"for a period, set every: \1 instead of cron",
    r"rate\(.*\)": "this is AWS syntax: set every instead of cron",
    r"cron\(.*\)|\S+ \S+ (?:\? \S+ \S+|\S+ \S+ \?) (?:\*|\d{4}\S*)": (
        "this is AWS syntax, with the minute first and the year last: "
        "put 0 before its six fields, and set dialect: quartz"
    ),
    r"(?:.*[ ,])?H(?:[ ,/(].*)?": (
        "H is Jenkins syntax for a value that Jenkins picks: write that value, or set every"
    ),
}


def get_error_hint(parts: list[str], dialect: str | None) -> str | None:
    """Return a hint for the rejected expression `parts`, or None. `dialect` is the explicit dialect, if any."""
    for pattern, hint in _HINTS_BY_PATTERN.items():
        for part in parts:
            if match := re.fullmatch(pattern, part):
                return match.expand(hint)
    if dialect is None and (accepting_dialects := [name for name in DIALECTS if _can_parse(parts, name)]):
        return f"to read it as your scheduler does, set dialect: {' or '.join(accepting_dialects)}"
    return None


def _can_parse(parts: list[str], dialect: str) -> bool:
    try:
        for part in parts:
            parse_expression(part, dialect)
    except ScheduleError:
        return False
    return True
