"""Parsing, fire times, DST handling and time zones of `Schedule`."""

import time
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime
from itertools import pairwise
from unittest.mock import Mock
from zoneinfo import ZoneInfoNotFoundError

import pytest
import tzlocal

from jobwatch_exporter import Schedule, ScheduleError
from jobwatch_exporter.schedule import MAX_EXPRESSION_LENGTH, resolve_timezone, timezones

NEW_YORK = "America/New_York"


def parse_timestamp(text):
    return datetime.fromisoformat(text).timestamp()


def format_fire_times(schedule, start_time, fire_time_count, time_format="%m-%d %H:%M%z"):
    times = [parse_timestamp(start_time)]
    for _ in range(fire_time_count):
        times.append(schedule.next_after(times[-1]))
    return [datetime.fromtimestamp(time, schedule.zone).strftime(time_format) for time in times[1:]]


@pytest.mark.parametrize(
    ("expression", "dialect"),
    [
        ("*/5 * * * *", "unix"),
        ("@Daily", "unix"),
        ("0 0 9 * * ?", "quartz"),
        ("0 0 9 ? * MON#1", "quartz"),
        ("0 0 9 ? * 2 *", "quartz"),
        ("0 0 9 * * 1", "spring"),
    ],
)
def test_dialect_is_inferred_from_fields(expression, dialect):
    assert Schedule.parse(expression, "UTC").dialect == dialect


@pytest.mark.parametrize("weekday", ["1", "2-6", "MON,3", "6L", "6#3", "*/2"])
def test_ambiguous_weekday_number_requires_dialect(weekday):
    with pytest.raises(ScheduleError, match="set dialect"):
        Schedule.parse(f"0 0 9 ? * {weekday}", "UTC")


@pytest.mark.parametrize(
    ("expression", "message"),
    [
        ("60 * * * * ?", "bad second '60'"),
        ("61 * * * *", "bad minute '61'"),
        ("0 */0 * * *", "bad hour '\\*/0'"),
        ("0 0 32 * *", "bad day of month '32'"),
        ("0 0 30 2 *", "none of its months has that day"),
        ("0 0 * FOO *", "bad month 'FOO'"),
        ("0 0 * * FRI-MON", "bad day of week 'FRI-MON'"),
        ("0 0 0 1 1 ? 2030-2028", "bad year"),
        ("0 */90 * * * ?", "at most 60"),
        ("0 0 0 L,1 * ?", "no other day beside L"),
        ("0 0 0 L-31 * ?", "at most 30 days"),
        ("0 0 0 L-2W * *", "does not support this syntax"),
        ("0 0 0 * * ？", "'？' has no meaning"),
        ("@reboot", "is not a supported macro"),
        ("", "expected 5, 6 or 7 fields"),
        ("1," * MAX_EXPRESSION_LENGTH + "1 * * * *", "longer than 1000"),
    ],
    ids=lambda value: value[:30],
)
def test_parse_error_names_field_and_cause(expression, message):
    with pytest.raises(ScheduleError, match=message):
        Schedule.parse(expression, "UTC")


def test_unknown_dialect_is_rejected():
    with pytest.raises(ScheduleError, match="unix, quartz, spring"):
        Schedule.parse("* * * * *", "UTC", "jenkins")


@pytest.mark.parametrize(
    ("dialect", "expression", "expected_days"),
    [
        ("quartz", "0 0/60 0/24 * * ?", ["04-02", "04-03", "04-04"]),
        ("quartz", "0 0 0 ? * MONDAY,friday", ["04-02", "04-05", "04-09"]),
        ("quartz", "0 0 0 ? * MONDAY-FRIDAY", ["04-05", "04-12", "04-19"]),
        ("quartz", "0 0 0 1W,15W * ?", ["05-03", "06-01", "07-01"]),
        ("quartz", "0 0 0 ? * 2,6#3", ["04-19", "05-17", "06-21"]),
        ("quartz", "0 0 0 31W 4,10,12 ?", ["04-30", "10-29", "12-31"]),
        ("quartz", "0 0 0 L-1W * ?", ["04-29", "05-31", "06-29"]),
        ("spring", "0 0 0 31W 4,10,12 *", ["12-31", "10-31", "10-31"]),
        ("spring", "0 0 0 * * */2", ["04-02", "04-04", "04-05"]),
        ("spring", "0 0 0 * * SAT-SUN", ["04-03", "04-04", "04-10"]),
        ("spring", "0 0 0 * * MON#1,FRIL", ["04-05", "04-30", "05-03"]),
        ("unix", "0 0 * * */2", ["04-03", "04-04", "04-06"]),
        ("unix", "0 0 L * 1#1", ["04-05", "04-30", "05-03"]),
    ],
)
def test_day_rules_follow_dialect(dialect, expression, expected_days):
    schedule = Schedule.parse(expression, "UTC", dialect)
    assert format_fire_times(schedule, "2027-04-01T00:00Z", 3, "%m-%d") == expected_days


@pytest.mark.parametrize(
    ("dialect", "expression", "expected_time"),
    [
        ("unix", "30 2 * * *", "03-14 03:00-0400"),
        ("unix", "*/30 2 * * *", "03-15 02:00-0400"),
        ("quartz", "0 30 2 * * ?", "03-15 02:30-0400"),
        ("spring", "0 30 2 * * *", "03-15 02:30-0400"),
        ("kubernetes", "30 2 * * *", "03-15 02:30-0400"),
        ("celery", "30 2 * * *", "03-14 03:30-0400"),
        ("apscheduler", "30 2 * * *", "03-14 03:30-0400"),
        ("systemd", "02:30", "03-15 02:30-0400"),
    ],
)
def test_dst_gap_handling_follows_dialect(dialect, expression, expected_time):
    schedule = Schedule.parse(expression, NEW_YORK, dialect)
    assert format_fire_times(schedule, "2027-03-14T00:00-05:00", 1) == [expected_time]


@pytest.mark.parametrize(
    ("dialect", "expression", "expected_times"),
    [
        ("unix", "30 1 * * *", ["11-07 01:30-0400", "11-08 01:30-0500"]),
        ("unix", "30 * * * *", ["11-07 01:30-0400", "11-07 01:30-0500"]),
        ("quartz", "0 30 1 * * ?", ["11-07 01:30-0500", "11-08 01:30-0500"]),
        ("spring", "0 30 1 * * *", ["11-07 01:30-0400", "11-07 01:30-0500"]),
        ("kubernetes", "30 1 * * *", ["11-07 01:30-0400", "11-07 01:30-0500"]),
        ("celery", "30 * * * *", ["11-07 01:30-0400", "11-07 02:30-0500"]),
        ("apscheduler", "30 1 * * *", ["11-07 01:30-0400", "11-07 01:30-0500"]),
        ("systemd", "*:30", ["11-07 01:30-0400", "11-07 02:30-0500"]),
    ],
)
def test_dst_overlap_handling_follows_dialect(dialect, expression, expected_times):
    schedule = Schedule.parse(expression, NEW_YORK, dialect)
    assert format_fire_times(schedule, "2027-11-07T00:45-04:00", 2) == expected_times


def test_version_dependent_apscheduler_gap_run_is_not_expected():
    schedule = Schedule.parse("30 1,2 * * *", NEW_YORK, "apscheduler")
    assert format_fire_times(schedule, "2027-03-14T01:30-05:00", 1) == ["03-15 01:30-0400"]


def test_transition_with_undefined_behavior_has_no_fire_time():
    schedule = Schedule.parse("40 * * * *", "Australia/Lord_Howe", "apscheduler")
    assert format_fire_times(schedule, "2027-10-03T01:40+10:30", 1) == ["10-03 03:40+1100"]


@pytest.mark.parametrize(("weekday_range", "expected_second_day"), [("SUN-SUN", "Sun"), ("7-7", "Sun"), ("0-7", "Mon")])
def test_spring_sunday_to_sunday_range_is_one_day(weekday_range, expected_second_day):
    schedule = Schedule.parse(f"0 0 9 * * {weekday_range}", "UTC", "spring")
    assert format_fire_times(schedule, "2027-01-03T00:00Z", 2, "%a") == ["Sun", expected_second_day]


@pytest.mark.parametrize(
    ("dialect", "expression", "expected_time"),
    [
        ("unix", "0 0 * * *", "09-05 01:00-0300"),
        ("kubernetes", "0 0 * * *", "09-06 00:00-0300"),
        ("spring", "0 0 0 * * *", "09-06 00:00-0300"),
        ("systemd", "daily", "09-06 00:00-0300"),
        ("spring", "0 0 */2 * * *", "09-05 02:00-0300"),  # although Spring 6.2 skips this run
    ],
)
def test_dst_gap_at_midnight_keeps_existing_fire_times(dialect, expression, expected_time):
    schedule = Schedule.parse(expression, "America/Santiago", dialect)
    assert format_fire_times(schedule, "2027-09-04T23:30-04:00", 1) == [expected_time]


def test_systemd_step_overflow_skips_midnight():
    schedule = Schedule.parse("*:0/7", "UTC", "systemd")
    assert format_fire_times(schedule, "2027-01-04T22:56Z", 1, "%H:%M") == ["23:00"]
    assert format_fire_times(schedule, "2027-01-04T23:56Z", 1, "%H:%M") == ["00:07"]


@pytest.mark.parametrize(
    ("dialect", "expression"),
    [("kubernetes", "TZ=Asia/Tokyo @daily"), ("systemd", "daily Asia/Tokyo")],
)
def test_timezone_in_expression_overrides_argument(dialect, expression):
    schedule = Schedule.parse(expression, "UTC", dialect)
    assert (schedule.timezone, schedule.next_after(0)) == ("Asia/Tokyo", 15 * 3600)


def test_interval_cache_preserves_quartz_result_in_dst_overlap():
    schedule = Schedule.parse("0 31 1 * * ?", NEW_YORK)
    for _ in range(2):
        for start, expected_time in ("07T00:00", "07T01:31"), ("07T01:45", "08T01:31"):
            fire_time = schedule.next_after(parse_timestamp(f"2027-11-{start}-04:00"))
            assert fire_time == parse_timestamp(f"2027-11-{expected_time}-05:00")


def test_weekday_schedule_interval_spans_weekend():
    interval = Schedule.parse("0 9 * * MON-FRI", "UTC").slot_at(parse_timestamp("2027-01-09T12:00Z"))
    assert interval == (parse_timestamp("2027-01-08T09:00Z"), parse_timestamp("2027-01-11T09:00Z"))


def test_joined_expressions_fire_at_union_of_times():
    schedule = Schedule.parse("0 9 * * MON-FRI;0 12 * * SAT", "UTC")
    assert schedule.expression == "0 9 * * MON-FRI; 0 12 * * SAT"
    saturday_noon = parse_timestamp("2027-01-09T12:00Z")
    assert schedule.slot_at(saturday_noon - 1) == (parse_timestamp("2027-01-08T09:00Z"), saturday_noon)
    assert schedule.slot_at(saturday_noon) == (saturday_noon, parse_timestamp("2027-01-11T09:00Z"))


@pytest.mark.parametrize(
    ("expression", "start", "end"),
    [
        ("0 0 0 30 2 ?", None, None),
        ("0 0 0 L-30 2 ?", None, None),
        ("0 0 0 1 * MON#3", None, None),
        ("* * * 30 2 ? 1970-2199", None, None),
        ("* * * * * ? 1999", "1999-12-31T23:59:59Z", None),
        ("* * * * * ? 2199", None, "2199-01-01T00:00Z"),
        ("0 0 0 29 2 MON", "2016-02-29T00:00Z", "2044-02-29T00:00Z"),
    ],
)
def test_impossible_and_distant_dates_resolve_quickly(expression, start, end):
    cpu_start = time.process_time()
    interval = Schedule.parse(expression, "UTC").slot_at(parse_timestamp("2027-01-01T00:00Z"))
    assert interval == (start and parse_timestamp(start), end and parse_timestamp(end))
    assert time.process_time() - cpu_start < 0.5


def test_out_of_range_timestamp_has_no_further_fire_time():
    schedule = Schedule.parse("0 0 L * *", NEW_YORK)
    assert schedule.next_after(1e18) is None
    assert schedule.slot_at(-1e18)[0] is None


def test_period_counts_from_given_timestamp():
    schedule = Schedule.every(30, "UTC")
    assert (schedule.expression, schedule.dialect, schedule.period) == ("every 30s", "every", 30)
    assert schedule.next_after(100.5) == 130.5
    assert schedule.slot_at(100.5) == (100.5, 130.5)


@pytest.mark.parametrize("seconds", [0, -1, float("inf"), float("nan")])
def test_period_must_be_positive_and_finite(seconds):
    with pytest.raises(ScheduleError, match="period"):
        Schedule.every(seconds, "UTC")


@pytest.mark.parametrize("name", ["GMT+8", "GMT+08:00", "GMT+8:00", "UTC+8", "GMT+0800", "+08:00"])
def test_java_offset_formats_resolve_to_same_timezone(name):
    schedule = Schedule.parse("0 8 * * *", name)
    assert schedule.next_after(1) == 86_400
    assert schedule == Schedule.parse("0 8 * * *", schedule.timezone)
    assert schedule.timezone == "UTC+08:00"


@pytest.mark.parametrize("name", ["Asia/Beijing", "Asia", "", "../etc/passwd", "GMT+25", "a\0"])
def test_unknown_timezone_is_rejected(name):
    with pytest.raises(ScheduleError, match="unknown time zone"):
        resolve_timezone(name)


@pytest.mark.parametrize(
    ("tz_value", "expected_zone"),
    [
        ("Asia/Shanghai", "Asia/Shanghai"),
        (":Europe/Berlin", "Europe/Berlin"),
        ("CST-8", "UTC+08:00"),
        ("GMT+8", "UTC-08:00"),
        ("", "UTC"),
    ],
)
def test_default_timezone_follows_tz_variable(monkeypatch, tz_value, expected_zone):
    monkeypatch.setenv("TZ", tz_value)
    assert Schedule.parse("@daily").timezone == resolve_timezone().name == expected_zone


def test_invalid_tz_variable_is_rejected(monkeypatch):
    monkeypatch.setenv("TZ", "Mars/Olympus")
    with pytest.raises(ScheduleError, match="TZ"):
        Schedule.parse("@daily")


@pytest.fixture(params=[None, ZoneInfoNotFoundError("conflicting configurations")], ids=["no name", "conflict"])
def unnamed_system_timezone(request, monkeypatch):
    monkeypatch.delenv("TZ", raising=False)
    monkeypatch.setattr(tzlocal, "get_localzone_name", Mock(side_effect=[request.param]))
    # Bypass the cache, which other tests fill with this machine's time zone.
    monkeypatch.setattr(timezones, "_detect_system_timezone", timezones._detect_system_timezone.__wrapped__)


def test_unnamed_system_timezone_without_offset_is_utc(monkeypatch, unnamed_system_timezone):
    monkeypatch.setattr(timezones, "time", Mock(timezone=0, daylight=0))
    assert resolve_timezone().name == "UTC"


@pytest.mark.parametrize(("offset", "daylight"), [(-28_800, 0), (0, 1)], ids=["Shanghai", "London"])
def test_unnamed_system_timezone_with_offset_is_rejected(monkeypatch, unnamed_system_timezone, offset, daylight):
    monkeypatch.setattr(timezones, "time", Mock(timezone=offset, daylight=daylight))
    with pytest.raises(ScheduleError, match="cannot determine the name of the system time zone"):
        resolve_timezone()


def test_equal_arguments_return_cached_schedule():
    assert Schedule.parse("@daily", "UTC") is Schedule.parse("@daily", timezone="UTC")
    assert Schedule.every(5, "UTC") is Schedule.every(5, timezone="UTC")


def test_schedules_compare_by_value():
    equal_schedules = {Schedule.parse("0 9 * * *", "UTC"), Schedule.parse(" 0\t9  * * *", "UTC", "unix")}
    assert len(equal_schedules) == 1
    assert Schedule.parse("0 9 * * *", NEW_YORK) not in equal_schedules


def test_schedule_is_thread_safe():
    schedule = Schedule.parse("*/5 * * * *", "UTC")
    starts = range(1_800_000_000, 1_800_600_000, 300)
    with ThreadPoolExecutor(8) as pool:
        intervals = list(pool.map(schedule.slot_at, [start + 7 for start in starts[:-1]]))
    assert intervals == list(pairwise(starts))
