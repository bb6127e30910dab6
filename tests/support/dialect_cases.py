"""Generate seeded random expressions, and compare a dialect with its scheduler's own evaluator."""

import random
from datetime import datetime
from typing import NamedTuple
from zoneinfo import ZoneInfo

from jobwatch_exporter import Schedule, ScheduleError

TIMES_PER_CASE = 8
SECONDS_PER_DAY = 86_400


class DstTransition(NamedTuple):
    zone: str
    timestamp: int
    hour: int  # the local hour that the transition skips or repeats

    @property
    def is_gap(self):
        zone = ZoneInfo(self.zone)
        time_before, time_after = (
            datetime.fromtimestamp(timestamp, zone) for timestamp in (self.timestamp - 1, self.timestamp)
        )
        return time_after.utcoffset() > time_before.utcoffset()


TRANSITIONS = [
    DstTransition(zone, int(datetime.fromisoformat(iso_time).timestamp()), hour)
    for zone, iso_time, hour in [
        ("Europe/Berlin", "2027-03-28T01:00Z", 2),
        ("Europe/Berlin", "2027-10-31T01:00Z", 2),
        ("America/New_York", "2027-03-14T07:00Z", 2),
        ("America/New_York", "2027-11-07T06:00Z", 1),
        ("Europe/London", "2027-03-28T01:00Z", 1),
        ("Australia/Sydney", "2027-04-03T16:00Z", 2),
        ("Australia/Lord_Howe", "2027-04-03T15:00Z", 1),  # by half an hour
        ("Australia/Lord_Howe", "2027-10-02T15:30Z", 2),
        ("America/Santiago", "2027-04-04T03:00Z", 23),  # at midnight
        ("America/Santiago", "2027-09-05T04:00Z", 0),
        ("Africa/Cairo", "2027-04-29T22:00Z", 0),
        ("America/Havana", "2027-11-07T05:00Z", 0),
        ("Pacific/Chatham", "2027-04-03T14:00Z", 3),  # at 03:45
        ("Pacific/Chatham", "2027-09-25T14:00Z", 3),
    ]
]
# Where the DST gap starts at midnight, or is not one whole hour.
IRREGULAR_GAP_CITIES = ("Cairo", "Santiago", "Lord_Howe", "Chatham")
WEEKDAYS = ["sun", "mon", "tue", "wed", "thu", "fri", "sat"]
MONTHS = ["jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec"]


class DialectCase(NamedTuple):
    expression: str
    zone: str
    start_time: int


class ExpressionGenerator(random.Random):
    """Generates realistic cron fields, a few of which are invalid."""

    def generate_field(self, min_value, max_value, names=(), special_values=(), wildcard_probability=0.4):
        if self.random() < wildcard_probability:
            return "*"
        if special_values and self.random() < 0.3:
            return self.choice(special_values)
        return ",".join(self.generate_item(min_value, max_value, names) for _ in range(self.choice([1, 1, 1, 2, 3])))

    def generate_item(self, min_value, max_value, names):
        bounds = [self.randint(min_value, max_value + (self.random() < 0.03)) for _ in range(2)]
        bounds = sorted(bounds) if self.random() < 0.93 else bounds
        if names and self.random() < 0.4:
            bounds = [names[(bound - min_value) % len(names)] for bound in bounds]
        first, last = bounds
        step = self.choice([1, 2, 2, 3, 5, self.randint(0, max_value + 1)])
        forms = [f"{first}", f"{first}-{last}", f"*/{step}", f"{first}-{last}/{step}"]
        return self.choices([*forms, f"{first}/{step}"], [8, 4, 3, 2, 1])[0]

    def generate_five_fields(self, transition, monthdays=(), weekdays=()):
        if transition:
            hour = transition.hour
            hours = [hour, hour, f"{hour},{(hour + 1) % 24}", f"{hour},{(hour - 1) % 24}"]
            return [
                self.choice(["0", "30", "15,45", "10,40", "*/20", "50", "0,59"]),
                str(self.choice([*hours, "*", "*", "*/2", (hour + 1) % 24, self.randint(0, 23)])),
                self.generate_field(1, 31, wildcard_probability=0.85),
                "*",
                self.generate_field(0, 6, WEEKDAYS, wildcard_probability=0.8),
            ]
        return [
            self.generate_field(0, 59, wildcard_probability=0.1),
            self.generate_field(0, 23, wildcard_probability=0.2),
            self.generate_field(1, 31, special_values=monthdays),
            self.generate_field(1, 12, MONTHS, wildcard_probability=0.6),
            self.generate_field(0, 6, WEEKDAYS, special_values=weekdays),
        ]


def generate_cases(generate_expression, case_count, should_exclude=lambda case: False):
    """Return cases that start before a DST transition (half) or before New Year, when every field rolls over.

    `generate_expression(generator, transition)` returns an expression. `transition` is None for a New Year case.
    """
    generator = ExpressionGenerator(1)
    cases = []
    for number in range(case_count):
        if number % 2:
            transition = generator.choice(TRANSITIONS)
            lead_time = generator.choice([generator.randint(3700, 7200), generator.randint(7200, 3 * SECONDS_PER_DAY)])
            expression = generate_expression(generator, transition)
            cases.append(DialectCase(expression, transition.zone, transition.timestamp - lead_time))
        else:
            zone = generator.choice(["UTC", "Asia/Shanghai", "Asia/Kolkata"])
            new_year = datetime(2028, 1, 1, tzinfo=ZoneInfo(zone)).timestamp()
            lead_time = generator.choice(
                [generator.randint(1, max_lead) for max_lead in (90, 5400, SECONDS_PER_DAY, 365 * SECONDS_PER_DAY)]
            )
            cases.append(DialectCase(generate_expression(generator, None), zone, int(new_year) - lead_time))
    return [case for case in cases if not should_exclude(case)]


def is_near_transition(time, zone, cities, seconds):
    """Return whether `zone` belongs to one of `cities`, and has a DST transition within `seconds` of `time`."""
    return zone.rpartition("/")[2] in cities and any(
        transition.zone == zone and abs(time - transition.timestamp) <= seconds for transition in TRANSITIONS
    )


def is_near_unaligned_transition(case, time):
    return is_near_transition(time, case.zone, ("Lord_Howe", "Chatham"), 7200)


def find_mismatches(dialect, cases, reference_times, can_omit=lambda case, time: False):
    mismatches = (find_mismatch(dialect, *pair, can_omit) for pair in zip(cases, reference_times, strict=True))
    return list(filter(None, mismatches))


def find_mismatch(dialect, case, expected_times, can_omit):
    """Describe how jobwatch differs from the scheduler on `case`, or return None if they agree.

    `expected_times` is the scheduler's next fire times, or None if it rejects the expression. jobwatch must have no
    other fire times, and may omit only those for which `can_omit` returns true.
    """
    try:
        schedule = Schedule.parse(case.expression, case.zone, dialect)
    except ScheduleError as error:
        return None if expected_times is None else f"{case}: jobwatch rejects it: {error}"
    if expected_times is None:
        return f"{case}: only the scheduler rejects it"
    # A reference evaluator searches only a few years ahead.
    end = (
        expected_times[-1]
        if len(expected_times) == TIMES_PER_CASE
        else max([case.start_time, *expected_times]) + 3 * 365 * SECONDS_PER_DAY
    )
    actual_times, time = [], case.start_time
    while (time := schedule.next_after(time)) and time <= end and len(actual_times) <= TIMES_PER_CASE:
        if actual_times and not schedule.period and schedule.slot_at(time - 0.5) != (actual_times[-1], time):
            return f"{case}: the backward search from {time} returns a different fire time"
        actual_times.append(time)
    extra_times = set(actual_times) - set(expected_times)
    missing_times = {time for time in set(expected_times) - set(actual_times) if not can_omit(case, time)}

    def format_times(times):
        return [f"{datetime.fromtimestamp(timestamp, schedule.zone):%F %T%z}" for timestamp in sorted(times)[:3]]

    if extra_times or missing_times:
        return f"{case}: extra {format_times(extra_times)}, missing {format_times(missing_times)}"
    return None
