"""Schedule descriptions, error hints and dialect comparison notes."""

import json
from datetime import datetime
from pathlib import Path

import pytest

from jobwatch_exporter import Schedule, ScheduleError
from jobwatch_exporter.schedule.dialect_comparison import build_dialect_notes, find_dialect_differences

NOW = datetime.fromisoformat("2027-01-04T12:00Z").timestamp()
LINES = (Path(__file__).parents[1] / "data" / "field-cases.jsonl").read_text().splitlines()
REAL_WORLD_CASES = [case["input"] for case in map(json.loads, LINES) if case["kind"] == "cron"]
# For each expression: the hint in its error, a dialect that accepts it, and its description in that dialect.
EXPECTED_RESULTS = {
    "0 0 0 ? * ?": ("dialect: spring", "spring", "at 00:00 every day"),
    "0 */120 * * * ?": ("dialect: spring", "spring", "at minute 0 of every hour"),
    "0 0 ? * MON": ("dialect: kubernetes", "kubernetes", "at 00:00 on Monday"),
    "CRON_TZ=Asia/Shanghai 0 9,18 * * *": (
        "timezone: Asia/Shanghai",
        "kubernetes",
        "at 09:00 and 18:00 every day",
    ),
    "@every 1h": ("every: 1h", "kubernetes", "every 1 h, counted from the last run"),
    "0 10 * * ? *": ("AWS syntax", None, None),
    "H 2 * * *": ("H is Jenkins syntax", None, None),
    "0 9 * * mon-sun": ("dialect: celery or apscheduler", "apscheduler", "at 09:00 every day"),
    "0 22 * * sat-sun": ("celery or apscheduler", "celery", "at 22:00 on Saturday and Sunday"),
    "0 0 31 2 *": ("dialect: kubernetes", "kubernetes", "at 00:00 on the 31st of February"),
}


@pytest.mark.parametrize("expression", REAL_WORLD_CASES)
def test_real_world_expression_has_hint_and_parses_in_its_dialect(expression):
    expected_hint, dialect, expected_description = EXPECTED_RESULTS[expression.strip()]
    with pytest.raises(ScheduleError, match=expected_hint):
        Schedule.parse(expression, "UTC")
    if dialect:
        assert Schedule.parse(expression, "UTC", dialect).in_words() == expected_description


@pytest.mark.parametrize(
    ("expression", "expected_hint"),
    [
        ("cron(0 10 * * ? *)", "AWS"),
        ("0 18 ? * MON-FRI *", "AWS"),
        ("rate(5 minutes)", "AWS syntax: set every"),
        ("H/15 * * * *", "Jenkins"),
        ("0 H(0-7) * * *", "Jenkins"),
        ("Mon..Fri 09:00", "dialect: systemd"),
        ("daily", "dialect: systemd"),
    ],
)
def test_error_hint_identifies_foreign_syntax(expression, expected_hint):
    with pytest.raises(ScheduleError, match=expected_hint):
        Schedule.parse(expression, "UTC")


@pytest.mark.parametrize(("expression", "dialect"), [("61 * * * *", None), ("0 0 ? * 1", "unix")])
def test_no_dialect_hint_for_invalid_value_or_explicit_dialect(expression, dialect):
    with pytest.raises(ScheduleError) as exc_info:
        Schedule.parse(expression, "UTC", dialect)
    assert "dialect:" not in str(exc_info.value)


@pytest.mark.parametrize(
    ("dialect", "expression", "expected_description"),
    [
        ("unix", "* * * * *", "every minute"),
        ("unix", "*/5 * * * *", "every 5 minutes"),
        ("unix", "*/25 * * * *", "at minutes 0, 25 and 50 of every hour"),
        ("unix", "15 */2 * * *", "at minute 15 of every 2nd hour"),
        ("unix", "*/10 9-17 * * 1-5", "every 10 minutes from 09:00 to 17:59 on Monday to Friday"),
        ("unix", "30 2 * * *; 0 12 * * 6,7", "at 02:30 every day; at 12:00 on Saturday and Sunday"),
        ("unix", "0 6 1-7 * 1", "at 06:00 on the 1st to 7th of the month and on Monday"),
        ("unix", "0 6 1-31 * 1", "at 06:00 every day"),
        ("celery", "0 6 1-7 * 1", "at 06:00 on the 1st to 7th of the month, if that is Monday"),
        ("apscheduler", "0 6 * * 1", "at 06:00 on Tuesday"),
        ("apscheduler", "0 6 2nd fri * *", "at 06:00 on the second Friday of the month"),
        ("apscheduler", "0 6 2nd fri * mon", "never"),
        ("spring", "*/10 * * * * *", "every 10 seconds"),
        ("spring", "30 * * * * *", "at second 30 of every minute"),
        ("spring", "30 */5 * * * *", "at second 30, every 5 minutes"),
        ("spring", "0 0 0 L-2 * *", "at 00:00 on the 3rd last day of the month"),
        ("quartz", "5 0 9 ? 3 6L 2030", "at 09:00:05 on the last Friday in March, in 2030"),
        ("quartz", "0 0 9 12W * ?", "at 09:00 on the weekday nearest the 12th of the month"),
        ("systemd", "quarterly", "at 00:00 on the 1st of January, April, July and October"),
        ("systemd", "9:00; 9:00 Asia/Tokyo", "at 09:00 every day; at 09:00 every day (Asia/Tokyo)"),
    ],
)
def test_description_follows_dialect(dialect, expression, expected_description):
    assert Schedule.parse(expression, "UTC", dialect).in_words() == expected_description


@pytest.mark.parametrize(
    ("expression", "zone", "expected_differences"),
    [
        ("30 2 * * *", "UTC", []),
        ("0 9 * * MON-FRI", "Europe/Berlin", []),
        ("0 6 * * 1", "UTC", ["apscheduler would fire at 06:00 on Tuesday"]),
        (
            "0 6 1-7 * mon",
            "UTC",
            ["celery and apscheduler would fire at 06:00 on the 1st to 7th of the month, if that is Monday"],
        ),
        (
            "30 2 * * *",
            "Europe/Berlin",
            [
                "kubernetes would not fire at 2027-03-28 03:00 CEST, when the clocks change",
                "celery and apscheduler would fire at 2027-03-28 03:30 CEST, "
                "not 2027-03-28 03:00 CEST, when the clocks change",
            ],
        ),
        (
            "0 30 2 * * ?",
            "Europe/Berlin",
            ["spring would also fire at 2027-10-31 02:30 CEST, when the clocks change"],
        ),
    ],
)
def test_inferred_dialect_is_compared_with_alternatives(expression, zone, expected_differences):
    assert find_dialect_differences(Schedule.parse(expression, zone), NOW) == expected_differences


def test_explicit_dialect_or_period_has_no_differences():
    assert find_dialect_differences(Schedule.parse("0 6 * * 1", "UTC", "unix"), NOW) == []
    assert find_dialect_differences(Schedule.every(5, "UTC"), NOW) == []


def test_dialect_notes_are_capped_and_list_weekday_differences_first():
    jobs = {f"j{index}": Schedule.parse(f"{index % 20} 2 * * *", "Europe/Berlin") for index in range(100)}
    notes = build_dialect_notes(jobs | {"weekly": Schedule.parse("0 6 * * 1", "UTC")}, NOW)

    assert notes[0].startswith("job 'weekly': `0 6 * * 1` has no dialect and is read as unix; aps")
    assert notes[1].startswith("job 'j0' and 4 more: `0 2 * * *`")
    assert notes[10] == "more expressions are ambiguous; their notes are omitted"
    assert len(notes) == 12
