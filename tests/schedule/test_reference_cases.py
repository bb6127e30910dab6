"""Fire times that Quartz 2.3.2, Spring 6.2 and cronsim 2.9 computed."""

import json
from itertools import pairwise
from pathlib import Path

import pytest

from jobwatch_exporter import Schedule, ScheduleError

LINES = (Path(__file__).parents[1] / "data" / "cron-cases.jsonl").read_text().splitlines()
CASES = [json.loads(line) for line in LINES]
VALID_CASES = [case for case in CASES if not case.get("invalid")]
INVALID_CASES = [case for case in CASES if case.get("invalid")]
TIMES_PER_CASE = 6


def format_case_id(case):
    return f"{case['dialect']} {case['cron']}"


@pytest.mark.parametrize("case", VALID_CASES, ids=format_case_id)
def test_fire_times_match_reference_scheduler(case):
    schedule = Schedule.parse(case["cron"], case["timezone"], case["dialect"])
    times, time = [], case["after"]
    while len(times) < TIMES_PER_CASE and (time := schedule.next_after(time)) is not None:
        times.append(time)

    assert times == case["next"]
    for start, end in pairwise(times):
        assert schedule.slot_at(start) == schedule.slot_at(end - 0.001) == (start, end)


@pytest.mark.parametrize("case", INVALID_CASES, ids=format_case_id)
def test_expression_rejected_by_reference_scheduler_is_rejected(case):
    with pytest.raises(ScheduleError):
        Schedule.parse(case["cron"], "UTC", case["dialect"])
