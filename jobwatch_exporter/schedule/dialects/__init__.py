"""The table of dialects. Each dialect parses an expression as its scheduler does."""

import re
from collections.abc import Callable
from functools import lru_cache

from jobwatch_exporter.schedule.dialects import (
    apscheduler,
    celery,
    kubernetes,
    quartz,
    spring,
    supercronic,
    systemd,
    unix,
)
from jobwatch_exporter.schedule.dst_policy import FireTimeCalculator
from jobwatch_exporter.schedule.errors import ScheduleError

DIALECTS: dict[str, Callable[[str], FireTimeCalculator]] = {
    "unix": unix.parse_expression,
    "quartz": quartz.parse_expression,
    "spring": spring.parse_expression,
    "kubernetes": kubernetes.parse_expression,
    "celery": celery.parse_expression,
    "apscheduler": apscheduler.parse_expression,
    "systemd": systemd.parse_expression,
    "supercronic": supercronic.parse_expression,
}


def infer_dialect(expression: str) -> str:
    """Return the dialect that the fields of `expression` imply. Raise ScheduleError if it is invalid or ambiguous."""
    fields = expression.split()
    if len(fields) == 5 or expression.startswith("@"):
        return "unix"
    if len(fields) not in (6, 7):
        raise ScheduleError(f"expected 5, 6 or 7 fields, but {expression[:60]!r} has {len(fields)}")
    if len(fields) == 7:
        return "quartz"
    if "?" not in expression:
        return "spring"
    if fields[3] == "?" and re.search(r"(^|[,-])([0-9]|\*?/)", fields[5]):
        raise ScheduleError(
            f"the day of week {fields[5][:40]!r} means different days in Quartz (1 is Sunday) and "
            "in Spring (1 is Monday), unlike a name such as MON"
        )
    return "quartz"


@lru_cache(maxsize=4096)
def parse_expression(expression: str, dialect: str) -> FireTimeCalculator:
    """Parse a single `expression` in `dialect`. Raise ScheduleError if either is invalid."""
    if dialect not in DIALECTS:
        raise ScheduleError(f"the dialect {dialect[:40]!r} is not one of {', '.join(DIALECTS)}")
    if non_ascii_match := re.search("[^ -~]", expression):
        raise ScheduleError(f"{non_ascii_match[0]!r} has no meaning in a cron expression; use plain ASCII")
    return DIALECTS[dialect](expression)
