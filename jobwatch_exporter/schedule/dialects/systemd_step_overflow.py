"""Reproduce the fire times that systemd 252 skips after a step overflows its field.

`*:0/7` steps from 23:56 to minute 63, which is 00:03, and continues from there to 00:07. So it never fires at midnight,
and expecting that run would raise a false alert every night.
"""

import math
from collections.abc import Iterable
from datetime import UTC, datetime
from typing import NamedTuple

from jobwatch_exporter.schedule.day_matching import DayPattern
from jobwatch_exporter.schedule.field_parser import FieldItem
from jobwatch_exporter.schedule.local_fire_times import LocalFireTimes
from jobwatch_exporter.schedule.timezones import SECONDS_PER_DAY


class StepOverflows(NamedTuple):
    """The value that each field wraps to when its step overflows, or 0."""

    second: int
    minute: int
    hour: int
    day: int


def compute_step_overflow(items: list[FieldItem]) -> int:
    """Return the value that the field wraps to, such as 3 for the minutes `0/7`, or 0 if it reaches its maximum."""
    if any(item.expand_ascending()[-1] == item.field.max_value for item in items):
        return 0
    overflows = [
        item.expand_ascending()[-1] + item.step - item.field.size for item in items if item.step and item.is_open_ended
    ]
    return min(overflows, default=0)


class SystemdLocalFireTimes(LocalFireTimes):
    """Local fire times without those that systemd skips after a step overflow."""

    def __init__(self, times: Iterable[Iterable[int]], day_pattern: DayPattern, overflows: StepOverflows) -> None:
        seconds, minutes, hours = times
        super().__init__(seconds, minutes, hours, [day_pattern])
        self._overflows = overflows

    def find_at_or_after(self, local_time: float) -> float:
        while self._is_skipped_by_overflow(local_time := super().find_at_or_after(local_time)):
            local_time += 1
        return local_time

    def find_at_or_before(self, local_time: float) -> float:
        while self._is_skipped_by_overflow(local_time := super().find_at_or_before(local_time)):
            local_time -= 1
        return local_time

    def _is_skipped_by_overflow(self, local_time: float) -> bool:
        """Return whether systemd skips `local_time`. It does so only if an overflow carries into two fields at once."""
        if math.isinf(local_time):
            return False
        date_time, overflows = datetime.fromtimestamp(local_time, UTC), self._overflows
        return (
            (
                date_time.minute == 0
                and date_time.second < overflows.second
                and self._has_fired_in_previous_period(60, local_time)
            )
            or (
                date_time.hour == 0
                and date_time.minute < overflows.minute
                and self._has_fired_in_previous_period(3600, local_time)
            )
            or (
                date_time.day == 1
                and date_time.hour < overflows.hour
                and self._has_fired_in_previous_period(SECONDS_PER_DAY, local_time)
            )
            or (date_time.month == 1 and date_time.day < overflows.day and self._has_december(date_time.year - 1))
        )

    def _has_fired_in_previous_period(self, period: int, local_time: float) -> bool:
        """Return whether there is a fire time in the minute, hour or day (`period` seconds) before `local_time`'s."""
        start = local_time - local_time % period
        return super().find_at_or_before(start - 1) >= start - period

    def _has_december(self, year: int) -> bool:
        [day_pattern] = self.day_patterns
        return 12 in day_pattern.months and (not day_pattern.years or year in day_pattern.years)
