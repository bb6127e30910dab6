"""Fire times in local time, independent of any time zone.

A local time is the number of seconds since 1970-01-01 00:00 on the local clock. Plus or minus infinity means that there
is no fire time.
"""

import math
from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Sequence
from datetime import date

from jobwatch_exporter.schedule.day_matching import DayPattern, find_nearest_day
from jobwatch_exporter.schedule.timezones import SECONDS_PER_DAY

_EPOCH_ORDINAL = date(1970, 1, 1).toordinal()


class LocalFireTimes:
    """The local times that match an expression.

    The time of day is found by binary search in a table, which is much faster than a croniter step.
    """

    def __init__(
        self,
        seconds: Iterable[int],
        minutes: Iterable[int],
        hours: Iterable[int],
        day_patterns: Sequence[DayPattern],  # a day matches if any pattern matches it
    ) -> None:
        self.seconds, self.minutes, self.hours = sorted(seconds), sorted(minutes), sorted(hours)
        self.day_patterns = day_patterns
        self._minutes_of_day = array("H", [hour * 60 + minute for hour in self.hours for minute in self.minutes])

    def find_at_or_after(self, local_time: float) -> float:
        """Return the first fire time at or after `local_time`, or infinity."""
        today, second_of_day = divmod(int(local_time), SECONDS_PER_DAY)
        minute, second = divmod(second_of_day, 60)
        if second > self.seconds[-1]:
            minute, second = minute + 1, 0
        index = bisect_left(self._minutes_of_day, minute)
        day = self._find_nearest_day(today if index < len(self._minutes_of_day) else today + 1, 1)
        if day != today:
            return day * SECONDS_PER_DAY + self._minutes_of_day[0] * 60 + self.seconds[0]
        second = second if self._minutes_of_day[index] == minute else 0
        second = self.seconds[bisect_left(self.seconds, second)]
        return day * SECONDS_PER_DAY + self._minutes_of_day[index] * 60 + second

    def find_at_or_before(self, local_time: float) -> float:
        """Return the latest fire time at or before `local_time`, or minus infinity."""
        today, second_of_day = divmod(int(local_time), SECONDS_PER_DAY)
        minute, second = divmod(second_of_day, 60)
        if second < self.seconds[0]:
            minute, second = minute - 1, 59
        index = bisect_right(self._minutes_of_day, minute) - 1
        day = self._find_nearest_day(today if index >= 0 else today - 1, -1)
        if day != today:
            return day * SECONDS_PER_DAY + self._minutes_of_day[-1] * 60 + self.seconds[-1]
        second = second if self._minutes_of_day[index] == minute else 59
        second = self.seconds[bisect_right(self.seconds, second) - 1]
        return day * SECONDS_PER_DAY + self._minutes_of_day[index] * 60 + second

    def _find_nearest_day(self, start: int, step: int) -> float:
        """Return the nearest matching day from `start` in the direction of `step`. Both are days since the epoch."""
        start_date = date.fromordinal(start + _EPOCH_ORDINAL)
        distance = math.inf
        for day_pattern in self.day_patterns:
            if matching_date := find_nearest_day(day_pattern, start_date, step):
                distance = min(distance, abs((matching_date - start_date).days))
        return start + distance * step
