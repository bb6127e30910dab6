"""The `kubernetes`, `supercronic` and `spring` dialects against robfig/cron, cronexpr and Spring's `CronExpression`."""

import json
import subprocess
from datetime import datetime
from pathlib import Path
from zoneinfo import ZoneInfo

import pytest

from tests.support.dialect_cases import (
    SECONDS_PER_DAY,
    TIMES_PER_CASE,
    TRANSITIONS,
    DialectCase,
    find_mismatches,
    generate_cases,
    is_near_transition,
    is_near_unaligned_transition,
)

TEST_DIRECTORY = Path(__file__).parent
INSTALL_DIRECTORY = TEST_DIRECTORY.parents[2] / ".interop"
ROBFIG_COMMAND = [INSTALL_DIRECTORY / "go-dialects", "robfig"]
SUPERCRONIC_COMMAND = [INSTALL_DIRECTORY / "go-dialects", "supercronic"]
SPRING_COMMAND = ["java", "-cp", INSTALL_DIRECTORY / "spring" / "*", TEST_DIRECTORY / "SpringFireTimes.java"]
MACROS = ["@hourly", "@daily", "@midnight", "@weekly", "@monthly", "@yearly", "@annually"]


def get_reference_fire_times(command, cases):
    lines = [f"{case.zone}\t{case.start_time}\t{TIMES_PER_CASE}\t{case.expression}\n" for case in cases]
    output = subprocess.check_output(command, input="".join(lines), text=True)
    return [json.loads(line) for line in output.splitlines()]


def generate_kubernetes_expression(generator, transition):
    if transition or generator.random() < 0.9:
        days = ["?", "*/1", "1,*", "?/2", "1,,2"]
        return " ".join(generator.generate_five_fields(transition, [*days, "L"], [*days, "7", "5#3"]))
    prefix = generator.choice(["", "", "TZ=Asia/Tokyo ", "CRON_TZ=UTC "])
    periods = ["@every 1h30m", "@every 90s", "@every 2.5s", "@every 10ms", "@every day"]
    return prefix + generator.choice([*MACROS, *periods, "@reboot", "TZ=Mars @daily", "0 9 * * *"])


def generate_spring_expression(generator, transition):
    if not transition and generator.random() < 0.03:
        return generator.choice(MACROS)
    monthdays = ["?", "L", "L-3", "LW", "1W", "15W", "30W", "31W", "1,L", "L-2W", "L-0"]
    weekdays = ["?", "7", "5-7", "7-2", "5L", "friL", "sun#1", "0#2", "1#5", "mon#1,friL"]
    second = generator.choice(["0", "0", "30", "10/20", "5,59"])
    fields = generator.generate_five_fields(transition, monthdays, weekdays)
    if "W" in fields[2]:  # combined with a weekday, Spring's result for W depends on the query time
        fields[4] = "*"
    return " ".join([second, *fields])


def is_robfig_dst_bug(case):
    """Return whether robfig/cron may skip the rest of the day after a DST gap, so that an alert is correct."""
    return is_near_transition(case.start_time, case.zone, ("Cairo", "Lord_Howe", "Chatham"), 3 * SECONDS_PER_DAY)


def test_kubernetes_dialect_matches_robfig_cron():
    cases = generate_cases(generate_kubernetes_expression, 6000, should_exclude=is_robfig_dst_bug)
    assert find_mismatches("kubernetes", cases, get_reference_fire_times(ROBFIG_COMMAND, cases)) == []


def test_run_dropped_by_robfig_after_midnight_gap_is_still_due():
    thursday = int(datetime.fromisoformat("2027-04-29T12:00+02:00").timestamp())
    case = DialectCase("0 9 * * 5", "Africa/Cairo", thursday)
    [mismatch] = find_mismatches("kubernetes", [case], get_reference_fire_times(ROBFIG_COMMAND, [case]))
    assert "extra ['2027-04-30 09:00:00+0300']" in mismatch


def generate_supercronic_expression(generator, transition):
    monthdays, weekdays = ["?", "L", "LW", "1W", "15W", "1,L", "1,*"], ["?", "7", "5-7", "7-2", "5L", "1#5", "1/2"]
    fields = " ".join(generator.generate_five_fields(transition, monthdays, weekdays))
    return generator.choice([fields, f"{fields} 2020-2099", f"10/20 {fields} *"])


def test_supercronic_dialect_matches_cronexpr():
    def can_omit(case, time):
        return is_near_transition(time, case.zone, [case.zone.rpartition("/")[2]], 2 * 3600)

    cases = generate_cases(generate_supercronic_expression, 3000)
    mismatches = find_mismatches("supercronic", cases, get_reference_fire_times(SUPERCRONIC_COMMAND, cases), can_omit)
    # Only cronexpr rejects a step beyond the field's range, and only jobwatch a descending range with a step.
    assert [text for text in mismatches if "only the scheduler" not in text and "run backwards" not in text] == []


def test_spring_dialect_matches_cron_expression():
    def can_omit(case, time):
        # `31W` fires on Friday 30 April only if Spring is queried on that day.
        day = datetime.fromtimestamp(time, ZoneInfo(case.zone))
        is_30_april = "31W" in case.expression and (day.month, day.day) == (4, 30)
        return (
            is_30_april
            or is_near_unaligned_transition(case, time)
            or is_near_transition(time, case.zone, ["Havana"], 3600)
        )

    cases = generate_cases(generate_spring_expression, 6000)
    assert find_mismatches("spring", cases, get_reference_fire_times(SPRING_COMMAND, cases), can_omit) == []


@pytest.mark.parametrize(
    ("dialect", "command", "seconds_prefix"), [("kubernetes", ROBFIG_COMMAND, ""), ("spring", SPRING_COMMAND, "0 ")]
)
def test_hourly_schedule_matches_reference_across_dst_transitions(dialect, command, seconds_prefix):
    def can_omit(case, time):
        return is_near_unaligned_transition(case, time) or is_near_transition(time, case.zone, ["Havana"], 3600)

    cases = [
        DialectCase(f"{seconds_prefix}{minutes} * * * *", transition.zone, transition.timestamp - 7200)
        for transition in TRANSITIONS
        for minutes in ("0", "30", "15,45", "*/20", "59")
    ]
    assert find_mismatches(dialect, cases, get_reference_fire_times(command, cases), can_omit) == []
