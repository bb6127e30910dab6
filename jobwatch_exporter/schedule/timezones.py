"""Resolve time zone names, and find UTC offset transitions."""

import math
import os
import re
import time
from bisect import bisect_left
from datetime import datetime, timedelta, timezone, tzinfo
from functools import lru_cache
from typing import NamedTuple
from zoneinfo import ZoneInfo

import tzlocal

from jobwatch_exporter.schedule.errors import ScheduleError

SECONDS_PER_DAY = 86_400

_JAVA_OFFSET_PATTERN = re.compile(r"(?:GMT|UTC|UT)?([+-])([0-9]{1,2}):?([0-5][0-9])?")
_POSIX_OFFSET_PATTERN = re.compile(r"(?:[A-Za-z]{3,}|<[^>]+>)([+-]?)([0-9]{1,2}(?::[0-9]{2})?)")


class Zone(NamedTuple):
    """A time zone and its canonical name."""

    name: str  # the canonical spelling, which jobwatch displays and stores
    tzinfo: tzinfo


def resolve_timezone(name: str | None = None) -> Zone:
    """Return the time zone `name`, or the system time zone if `name` is None. Raise ScheduleError if it is unknown."""
    return _load_timezone(get_system_timezone() if name is None else name)


@lru_cache(maxsize=1024)
def _load_timezone(name: str) -> Zone:
    try:
        if match := _JAVA_OFFSET_PATTERN.fullmatch(name):
            offset = timedelta(hours=int(match[2]), minutes=int(match[3] or 0))
            zone = timezone(-offset if match[1] == "-" else offset)
            return Zone(str(zone), zone)
        return Zone(name, ZoneInfo(name))
    except LookupError, ValueError, OSError, TypeError, ImportError:
        raise ScheduleError(
            f"unknown time zone {name[:60]!r}; use a name such as Asia/Shanghai, UTC or GMT+8"
        ) from None


def get_system_timezone() -> str:
    """Return the name of the time zone that cron uses on this machine. Raise ScheduleError if it has no name."""
    return _detect_system_timezone(os.environ.get("TZ"))


@lru_cache(maxsize=8)
def _detect_system_timezone(tz_value: str | None) -> str:
    """Return the system time zone's name. `tz_value` is the TZ environment variable, or None if it is unset."""
    # tzlocal ignores a TZ that is empty, unknown or an offset such as CST-8, and returns the zone in /etc instead.
    if tz_value is not None and not tz_value.startswith(("/", ":/")):
        return parse_tz_variable("TZ", tz_value)
    try:
        name = tzlocal.get_localzone_name()
    except LookupError, ValueError, OSError:  # for example, the files in /etc name conflicting zones
        name = None
    # tzlocal has no name if /etc/localtime is a regular file or is missing, as in many containers. Assume UTC only if
    # the C library agrees.
    if not name and (time.timezone or time.daylight):
        raise ScheduleError("cannot determine the name of the system time zone: set timezone, or the TZ variable")
    return name or "UTC"


def parse_tz_variable(variable_name: str, value: str) -> str:
    """Return the zone name for a TZ `value` as the C library interprets it: `CST-8` is eight hours *ahead* of UTC.

    Raise ScheduleError, which names `variable_name`, if the value is neither a zone name nor a fixed offset.
    """
    name = value.removeprefix(":") or "UTC"
    if match := _POSIX_OFFSET_PATTERN.fullmatch(name):
        name = f"UTC{'+' if match[1] == '-' else '-'}{match[2]}"
    try:
        return resolve_timezone(name).name
    except ScheduleError:
        cause = f"{variable_name}: {value[:60]!r} is not a zone name such as Asia/Shanghai"
        raise ScheduleError(cause) from None


class OffsetTransition(NamedTuple):
    """A change of a time zone's UTC offset. The offsets are seconds."""

    timestamp: float  # minus infinity if the offset does not change
    offset_before: int
    offset_after: int


def is_unaligned_transition(transition: OffsetTransition) -> bool:
    """Return whether the local time jumps from or to a fraction of an hour, such as 02:30 on Lord Howe Island."""
    return any((transition.timestamp + offset) % 3600 for offset in transition[1:])


@lru_cache(maxsize=4096)
def find_nearby_transition(zone: tzinfo, day: int) -> OffsetTransition:
    """Return the transition within three days of `day` (days since the epoch). No zone has two in one week."""

    def get_utc_offset(timestamp: int) -> int:
        return int((datetime.fromtimestamp(timestamp, zone).utcoffset() or timedelta()).total_seconds())

    week = range((day - 3) * SECONDS_PER_DAY, (day + 4) * SECONDS_PER_DAY)
    offset_before, offset_after = get_utc_offset(week[0]), get_utc_offset(week[-1])
    if offset_before == offset_after:
        return OffsetTransition(-math.inf, offset_before, offset_after)
    transition_index = bisect_left(week, True, key=lambda timestamp: get_utc_offset(timestamp) != offset_before)
    return OffsetTransition(week[transition_index], offset_before, offset_after)
