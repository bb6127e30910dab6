"""Property-based tests of `Schedule`."""

from datetime import datetime, timedelta

from hypothesis import given, settings
from hypothesis import strategies as st

from jobwatch_exporter import Schedule, ScheduleError
from jobwatch_exporter.schedule import DIALECTS

TRANSITIONS = [
    (zone, int(datetime.fromisoformat(iso_time).timestamp()))
    for zone, iso_time in [
        ("America/New_York", "2027-03-14T07:00Z"),
        ("America/New_York", "2027-11-07T06:00Z"),
        ("Australia/Lord_Howe", "2027-04-03T15:00Z"),  # by half an hour
        ("Australia/Lord_Howe", "2027-10-02T15:30Z"),
        ("America/Santiago", "2027-04-04T03:00Z"),  # at midnight
        ("America/Santiago", "2027-09-05T04:00Z"),
    ]
]

cron_like_expressions = st.lists(
    st.sampled_from(["*", "*", "?", "0", "1"])
    | st.text("0123456789*/,-?LW#;", min_size=1, max_size=5)
    | st.sampled_from(["MON", "SUN-SAT", "JAN/2", "5L", "LW", "2027"]),
    min_size=5,
    max_size=7,
).map(" ".join)
calendar_like_expressions = st.lists(
    st.sampled_from([*"**-~:: ,/.0127", "..", "31", "Mon", "UTC", "@"]), max_size=12
).map("".join)


@st.composite
def draw_schedule_near_transition(draw):
    zone, transition_at = draw(st.sampled_from(TRANSITIONS))
    dialect = draw(st.sampled_from(list(DIALECTS)))
    minute = draw(st.sampled_from(["*", "0", "30", "*/20", "15,45", "59"]))
    hour = draw(st.sampled_from(["*", "0", "1", "2", "23", "0-3", "*/2"]))
    day = draw(st.sampled_from(["*", "*", "L", "4,7,14", "*/3"]))
    second = draw(st.sampled_from(["0", "59", "10/20"]))
    fields = f"{minute} {hour} {day} *"
    expression = f"{second} {fields} ?" if dialect in ("quartz", "spring") else f"{fields} *"
    if dialect == "systemd":
        expression = f"*-{day} {hour}:{minute}:{second}".replace("0-3", "0..3")
        expression = expression.replace("-*/", "-1/").replace("*/", "0/").replace("-L", "~1")
    elif dialect not in ("unix", "quartz", "spring"):
        expression = expression.replace("L", "31")
    epoch = transition_at + draw(st.integers(-7200, 7200) | st.floats(-400_000, 400_000))
    return Schedule.parse(expression, zone, dialect), epoch


@settings(max_examples=800)
@given(st.text() | cron_like_expressions | calendar_like_expressions, st.sampled_from([None, *DIALECTS]))
def test_arbitrary_text_parses_or_raises_schedule_error(text, dialect):
    try:
        schedule = Schedule.parse(text, "Europe/Berlin", dialect)
    except ScheduleError as error:
        assert 0 < len(str(error)) < 1000
    else:
        start, end = schedule.slot_at(1_800_000_000)
        assert (start or 0) <= 1_800_000_000 < (end or 1e18)
        assert schedule.in_words()
        assert schedule == Schedule.parse(schedule.expression, schedule.timezone, schedule.dialect)


@settings(max_examples=400)
@given(draw_schedule_near_transition())
def test_interval_spans_consecutive_fire_times(case):
    schedule, epoch = case
    start, end = schedule.slot_at(epoch)

    assert start <= epoch < end == schedule.next_after(epoch)
    assert schedule.next_after(start - 1) == start
    assert schedule.slot_at(end)[0] == end
    if schedule.dialect != "quartz":  # if queried in the first fold, Quartz skips part of the second
        assert schedule.next_after(start) == end
        assert schedule.slot_at(end - 1) == (start, end)


@given(st.integers(1, 31), st.sets(st.integers(1, 12), min_size=1), st.dates())
def test_adjacent_fire_days_match_brute_force_search(monthday, months, today):
    today = datetime(2027 + today.year % 4, today.month, min(today.day, 28))
    days = (today + timedelta(days=offset) for offset in range(-1500, 1500))
    epoch = (today - datetime(1970, 1, 1)).total_seconds()
    times = [epoch + (day - today).total_seconds() for day in days if day.day == monthday and day.month in months]
    schedule = Schedule.parse(f"0 0 0 {monthday} {','.join(map(str, months))} ?", "UTC")

    assert schedule.slot_at(epoch) == (
        max((time for time in times if time <= epoch), default=None),
        min((time for time in times if time > epoch), default=None),
    )
