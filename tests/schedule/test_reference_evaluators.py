"""Compare dialects with their schedulers' own evaluators. tests/interop/dialects covers two more dialects."""

import os
import re
import subprocess
from contextlib import nullcontext
from datetime import UTC, datetime
from zoneinfo import ZoneInfo

import pytest
from apscheduler.triggers.cron import CronTrigger
from celery import Celery
from celery.schedules import crontab

from jobwatch_exporter.schedule import Schedule, ScheduleError, validate_crontab_expression
from tests.support.dialect_cases import (
    IRREGULAR_GAP_CITIES,
    SECONDS_PER_DAY,
    TIMES_PER_CASE,
    TRANSITIONS,
    WEEKDAYS,
    find_mismatches,
    generate_cases,
    is_near_transition,
    is_near_unaligned_transition,
)


def generate_celery_expression(generator, transition):
    return " ".join(generator.generate_five_fields(transition))


def get_celery_fire_times(case):
    """Compute fire times as Celery beat does: each from the previous run's time, which it records slightly late."""
    app = Celery(set_as_current=False)
    app.conf.timezone = case.zone
    times = [case.start_time]
    minute, hour, day, month, weekday = case.expression.split()
    try:
        schedule = crontab(minute, hour, weekday, day, month)
    except ValueError:
        return None
    schedule.app = app
    schedule.nowfun = lambda: datetime.fromtimestamp(times[-1] + 0.25, ZoneInfo(case.zone))
    for _ in range(TIMES_PER_CASE):
        times.append(times[-1] + 0.25 + schedule.remaining_estimate(schedule.now()).total_seconds())
    return times[1:]


def generate_apscheduler_expression(generator, transition):
    monthdays = ["last", "1,last", "2nd fri", "last sun", "5th mon,15", "1st sat,3rd sat"]
    fields = generator.generate_five_fields(transition, monthdays, ["mon-5", "sat-sun", "mon-sun"])
    if generator.random() < 0.3:
        fields.insert(0, generator.choice(["0", "30", "10,59"]))
        if generator.random() < 0.3:
            fields.append(generator.choice(["*", "2027", "2027-2031/2", "*/2", "2028/3"]))
    return " ".join(fields)


def get_apscheduler_fire_times(case):
    fields = re.split(r"(?<!st|nd|rd|th) | (?!mon|fri|sat|sun)", case.expression)
    names = ["second", "minute", "hour", "day", "month", "day_of_week", "year"]
    try:
        if len(case.expression.split()) == 5:
            trigger = CronTrigger.from_crontab(case.expression, case.zone)
        else:
            named_fields = zip(names[len(fields) == 5 :], fields, strict=False)
            trigger = CronTrigger(**dict(named_fields), timezone=case.zone)
    except ValueError:
        return None
    trigger.end_date = datetime(2060, 1, 1, tzinfo=UTC)  # otherwise it searches for 30 February until the year 9999
    times = []
    time = trigger.get_next_fire_time(None, datetime.fromtimestamp(case.start_time + 1, trigger.timezone))
    while time and len(times) < TIMES_PER_CASE:
        times.append(time.timestamp())
        time = trigger.get_next_fire_time(time, time)
    return times


def generate_systemd_expression(generator, transition):
    if not transition and generator.random() < 0.1:
        return generator.choice(
            ["minutely", "Hourly", "daily", "weekly", "monthly", "quarterly", "semiannually",
             "yearly", "daily UTC", "weekly Asia/Tokyo", "@1870000000", "Sat", "12-24", "often"]
        )  # fmt: skip
    if not transition and generator.random() < 0.15:
        step = f"{generator.randint(1, 3)}/{generator.randint(4, 19)}"
        return generator.choice(["*:*:{}", "*:{}", "0,23:{}", "0..24/5:{}", "{}:0", "*-{}"]).format(step)
    minute, hour, day, month, _ = (
        re.sub(r"\*/", "*/" if generator.random() < 0.05 else f"{min_value}/", field).replace("-", "..")
        for field, min_value in zip(generator.generate_five_fields(transition), (0, 0, 1, 1, 0), strict=True)
    )
    tokens = [f"{hour}:{minute}" + generator.choice(["", "", ":00", ":30", ":10/20"])]
    if re.search("[a-z]", month):
        month = "*"
    if day != "*" or month != "*" or generator.random() < 0.5:
        year = "*-" if transition else generator.choice(["", "*-", "*-", "2028-", "27..30-", "2026/2-"])
        tokens.insert(0, f"{year}{month}{'-' if ',' in day else generator.choice('--~')}{day}")
    if generator.random() < 0.3:
        first, last = generator.choices(WEEKDAYS, k=2)
        forms = [first, f"{first},{last}", f"{first}..{last}", "Mon-Fri", "Saturday,", "Mon..Sun"]
        tokens.insert(0, generator.choice(forms))
    if not transition and generator.random() < 0.2:
        tokens.append(generator.choice(["UTC", "Asia/Tokyo", "Asia/Beijing"]))
    return " ".join(tokens)


def get_systemd_fire_times(case):
    command = ["systemd-analyze", "calendar", f"--iterations={TIMES_PER_CASE}"]
    result = subprocess.run(
        [*command, f"--base-time=@{case.start_time}", case.expression],
        env={"PATH": os.environ["PATH"], "TZ": case.zone},
        capture_output=True,
        text=True,
    )
    if "Failed to parse" in result.stderr:
        return None
    times = re.findall(r": \w{3} (\d{4}-\d\d-\d\d \d\d:\d\d:\d\d) UTC$", result.stdout, re.M)
    return [datetime.fromisoformat(f"{time}Z").timestamp() for time in times]


def test_celery_dialect_matches_beat():
    cases = generate_cases(generate_celery_expression, 1000)
    assert find_mismatches("celery", cases, map(get_celery_fire_times, cases)) == []


def test_apscheduler_dialect_matches_cron_trigger():
    def can_omit(case, time):
        hours = case.expression.split()[1 if len(case.expression.split()) == 5 else 2]
        is_skipped = any(
            0 <= time - transition.timestamp < 3600
            for transition in TRANSITIONS
            if transition.zone == case.zone and transition.is_gap
        )
        return is_near_unaligned_transition(case, time) or (is_skipped and "," in hours)

    cases = generate_cases(generate_apscheduler_expression, 1000)
    reference_times = map(get_apscheduler_fire_times, cases)
    assert find_mismatches("apscheduler", cases, reference_times, can_omit) == []


def test_systemd_dialect_matches_systemd_analyze():
    def is_systemd_dst_bug(case):
        """Return whether a step lands in a DST gap at which systemd 252 fails, so that an alert is correct."""
        return "0/2:" in case.expression and is_near_transition(
            case.start_time, case.zone, IRREGULAR_GAP_CITIES, 3 * SECONDS_PER_DAY
        )

    cases = generate_cases(generate_systemd_expression, 400, should_exclude=is_systemd_dst_bug)
    assert find_mismatches("systemd", cases, map(get_systemd_fire_times, cases), is_near_unaligned_transition) == []


@pytest.mark.parametrize(
    "expression",
    ["0 0 L * *", "0 0 LW * *", "0 0 * * 5L", "0 0 * * friL", "5/15 * * * *", "0 0 * * monday",
     "@Daily", "@daily", "0 0 1 jul *", "5-50/15 */2 1,15 jan-jun MON-fri", "0 0 * * 7"],
)  # fmt: skip
def test_crontab_validation_matches_debian_cron(expression, tmp_path):
    (tmp_path / "crontab").write_text(f"{expression} true\n")
    dry_run = subprocess.run(["crontab", "-n", tmp_path / "crontab"], capture_output=True)
    Schedule.parse(expression, "UTC", "unix")

    with pytest.raises(ScheduleError, match="cron") if dry_run.returncode else nullcontext():
        validate_crontab_expression(expression)


def test_crontab_validation_rejects_nth_weekday_syntax():
    with pytest.raises(ScheduleError, match="bad day of week '5#3': cron has no #"):
        validate_crontab_expression("0 0 * * 5#3")
