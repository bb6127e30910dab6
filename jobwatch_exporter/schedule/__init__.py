"""Compute the fire times of cron expressions and fixed periods. docs/schedules.md describes the rules."""

import math
from abc import ABC, abstractmethod
from functools import lru_cache

from jobwatch_exporter.protocol import durations
from jobwatch_exporter.schedule.description import describe_fire_times
from jobwatch_exporter.schedule.dialects import DIALECTS, infer_dialect, kubernetes, parse_expression
from jobwatch_exporter.schedule.dialects.unix import validate_crontab_expression
from jobwatch_exporter.schedule.dst_policy import FireTimeCalculator
from jobwatch_exporter.schedule.error_hints import get_error_hint
from jobwatch_exporter.schedule.errors import NonexistentDateError, ScheduleError
from jobwatch_exporter.schedule.timezones import Zone, get_system_timezone, parse_tz_variable, resolve_timezone

__all__ = [
    "DIALECTS",
    "MAX_EXPRESSION_LENGTH",
    "PERIODIC_SCHEDULE_FACTORIES",
    "NonexistentDateError",
    "Schedule",
    "ScheduleError",
    "Zone",
    "parse_tz_variable",
    "resolve_timezone",
    "validate_crontab_expression",
]

MAX_EXPRESSION_LENGTH = 1000
_MIN_FIXED_DELAY_TIMEOUT = 3600.0  # seconds
_SCHEDULE_CACHE_SIZE = 16_384
_INTERVAL_CACHE_SIZE = 8

# The fire times before and after a timestamp.
FireInterval = tuple[float | None, float | None]


class Schedule(ABC):
    """The fire times of a job, in epoch seconds. Instances compare by value and are thread-safe."""

    is_dialect_inferred = False  # ignored by equality and hashing
    # The timeout in seconds of a job that sets none. None if it is the interval between each run's fire times.
    default_timeout: float | None = None

    def __init__(self, expression: str, dialect: str, timezone: str, period: float | None) -> None:
        self.expression = expression
        self.dialect = dialect
        self.timezone, self.zone = resolve_timezone(timezone)
        self.period = period
        self._comparison_key = (expression, dialect, self.timezone)
        self._hash = hash(self._comparison_key)

    @staticmethod
    def parse(expression: str, timezone: str | None = None, dialect: str | None = None) -> Schedule:
        """Return the schedule for a cron `expression`, or raise ScheduleError.

        `timezone` defaults to the system time zone. If `dialect` is None, it is inferred from the expression, and an
        ambiguous weekday number is rejected.
        """
        if len(expression) > MAX_EXPRESSION_LENGTH:
            raise ScheduleError(f"the expression is longer than {MAX_EXPRESSION_LENGTH} characters")
        if dialect == "kubernetes" and (period := kubernetes.parse_every_period(" ".join(expression.split()))):
            return Schedule.every(period, timezone)
        return _get_cron_schedule(expression, get_system_timezone() if timezone is None else timezone, dialect)

    @staticmethod
    def every(seconds: float, timezone: str | None = None) -> Schedule:
        """Return a schedule that is due `seconds` after each run. `timezone` only affects parsing and display."""
        return _get_periodic_schedule(seconds, get_system_timezone() if timezone is None else timezone)

    @staticmethod
    def fixed_delay(seconds: float, timezone: str | None = None) -> Schedule:
        """Return a schedule that is due `seconds` after each run ends. Its `default_timeout` is at least an hour."""
        return _get_fixed_delay_schedule(seconds, get_system_timezone() if timezone is None else timezone)

    @abstractmethod
    def next_after(self, epoch: float) -> float | None:
        """Return the first fire time strictly after `epoch`, or None if there is none."""

    @abstractmethod
    def slot_at(self, epoch: float) -> FireInterval:
        """Return the latest fire time at or before `epoch`, and the first one after it. Either may be None."""

    @abstractmethod
    def in_words(self) -> str:
        """Return an English description in the schedule's time zone, such as `at 09:00 on Monday to Friday`."""

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Schedule) and self._comparison_key == other._comparison_key

    def __hash__(self) -> int:
        return self._hash

    def __repr__(self) -> str:
        return f"<Schedule {self.expression!r} {self.dialect} {self.timezone}>"


# By job key, which is also the `dialect` of the schedule and the first word of its `expression`.
PERIODIC_SCHEDULE_FACTORIES = {"every": Schedule.every, "fixed_delay": Schedule.fixed_delay}


class _PeriodicSchedule(Schedule):
    """A fixed period, which counts from the last run and so has no fixed fire times."""

    period: float
    _job_key = "every"

    def __init__(self, seconds: float, timezone: str) -> None:
        if not 0 < seconds < math.inf:
            raise ScheduleError(f"the period must be longer than zero and finite, not {seconds}")
        super().__init__(f"{self._job_key} {seconds:.15g}s", self._job_key, timezone, float(seconds))
        self.default_timeout = self.period

    def next_after(self, epoch: float) -> float:
        return epoch + self.period

    def slot_at(self, epoch: float) -> FireInterval:
        return epoch, epoch + self.period

    def in_words(self) -> str:
        return f"every {durations.format_duration(self.period)}, counted from the last run"


class _FixedDelaySchedule(_PeriodicSchedule):
    """A delay between the end of one run and the start of the next, which does not limit the duration of a run."""

    _job_key = "fixed_delay"

    def __init__(self, seconds: float, timezone: str) -> None:
        super().__init__(seconds, timezone)
        self.default_timeout = max(self.period, _MIN_FIXED_DELAY_TIMEOUT)

    def in_words(self) -> str:
        return f"{durations.format_duration(self.period)} after each run ends"


class _CronSchedule(Schedule):
    """One expression, or several joined by `;` for a job that is on several lines of a crontab."""

    def __init__(self, expression: str, timezone: str, dialect: str | None) -> None:
        parts = [" ".join(part.split()) for part in expression.split(";")]
        self.is_dialect_inferred = dialect is None
        dialect, calculators = _parse_parts(parts, dialect)
        default_zone = resolve_timezone(timezone)
        zones = [calculator.zone or default_zone for calculator in calculators]
        self._parts = list(zip(calculators, zones, strict=True))
        # Newest first. The tuple is replaced and never mutated, so threads need no lock.
        self._interval_cache: tuple[tuple[float, float, FireInterval], ...] = ()
        display_zone = default_zone if default_zone in zones else zones[0]
        super().__init__("; ".join(parts), dialect, display_zone.name, None)

    def in_words(self) -> str:
        return "; ".join(
            describe_fire_times(calculator.local_times) + ("" if zone_name == self.timezone else f" ({zone_name})")
            for calculator, (zone_name, _) in self._parts
        )

    def next_after(self, epoch: float) -> float | None:
        return self.slot_at(epoch)[1]

    def slot_at(self, epoch: float) -> FireInterval:
        for start, end, interval in self._interval_cache:
            if start <= epoch < end:
                return interval
        start, end, is_cacheable = -math.inf, math.inf, True
        for calculator, (_, zone) in self._parts:
            start = max(start, calculator.find_previous_fire_time(epoch, zone))
            end = min(end, calculator.find_next_fire_time(epoch, zone))
            is_cacheable &= not calculator.is_query_time_dependent(epoch, end, zone)
        interval = (None if start == -math.inf else start, None if end == math.inf else end)
        if is_cacheable:
            self._interval_cache = ((start, end, interval), *self._interval_cache[: _INTERVAL_CACHE_SIZE - 1])
        return interval


def _parse_parts(parts: list[str], explicit_dialect: str | None) -> tuple[str, list[FireTimeCalculator]]:
    """Return the explicit or inferred dialect, and a calculator for each part. Add a hint to a ScheduleError."""
    try:
        dialect, *_ = [infer_dialect(part) if explicit_dialect is None else explicit_dialect for part in parts]
        return dialect, [parse_expression(part, dialect) for part in parts]
    except ScheduleError as error:
        if hint := get_error_hint(parts, explicit_dialect):
            raise type(error)(f"{error}; {hint}") from None
        raise


_get_cron_schedule = lru_cache(maxsize=_SCHEDULE_CACHE_SIZE)(_CronSchedule)
_get_periodic_schedule = lru_cache(maxsize=_SCHEDULE_CACHE_SIZE)(_PeriodicSchedule)
_get_fixed_delay_schedule = lru_cache(maxsize=_SCHEDULE_CACHE_SIZE)(_FixedDelaySchedule)
