"""Generate a random timeline from a seed.

Runs start and end at even seconds, actions happen at 3 modulo 4, and scrapes at 1 modulo 4. So no result depends on
the order of two simultaneous events.
"""

import random
from math import inf
from typing import NamedTuple

from tests.evaluation.simulation.timeline import (
    END_TIME,
    HOLIDAY_START,
    START_TIME,
    Action,
    SimulatedFireTime,
    SimulatedJob,
    SimulatedRun,
    Timeline,
    Window,
)

TIMEOUT, MIN_DURATION = 60, 4
LONG_RUN_INTERVAL, LONG_RUN_TIMEOUT = 600, 900

# What can happen at one fire time: the (start offset, duration, outcome) of each run.
SCENARIOS = {
    "success": [(0, 16, "success")],
    "failure": [(0, 44, "failure")],
    "miss": [],
    "stop": [],
    "skip": [(0, 0, "skipped")],
    "too_fast": [(0, 2, "success")],
    "overrun": [(0, 100, "success")],
    "long_run": [(0, 760, "success")],  # covers the next fire time
    "kill": [(0, 26, "killed")],
    "hang": [(0, 304, "killed")],
    "endless_hang": [(0, inf, "killed")],
    # Two replicas run under a lock, and the second returns without doing the work.
    "locked_success": [(0, 40, "success"), (2, 2, "success")],
    "locked_failure": [(0, 40, "failure"), (2, 2, "success")],
    "locked_early_failure": [(0, 8, "failure"), (2, 30, "success")],
    "locked_kill": [(0, 26, "killed"), (2, 2, "success")],
    "failure_then_success": [(0, 8, "failure"), (120, 16, "success")],
    "kill_then_success": [(0, 26, "killed"), (120, 16, "success")],
    "success_then_failure": [(0, 8, "success"), (120, 16, "failure")],
    "two_failures": [(0, 8, "failure"), (120, 16, "failure")],
    "retry_then_success": [(0, 8, "retry"), (60, 8, "retry"), (120, 16, "success")],
    "retry_then_failure": [(0, 8, "retry"), (60, 8, "failure")],
    "retries_only": [(0, 8, "retry"), (60, 8, "retry")],
}
FINAL_SCENARIOS = ("stop", "endless_hang")  # the job never runs again


class JobType(NamedTuple):
    reporter: str
    scenarios: tuple[str, ...] = ()  # in addition to "success"
    has_holiday: bool = False
    removal: str = ""  # the kind of its absence


JOB_TYPES = (
    JobType("wrapper", has_holiday=True),
    JobType("wrapper", ("failure", "miss", "skip")),
    JobType("wrapper", ("miss", "skip")),
    JobType("wrapper", ("failure", "kill")),
    JobType("wrapper", ("kill", "hang", "overrun")),
    JobType("wrapper", ("too_fast", "miss")),
    JobType("wrapper", ("locked_success", "locked_failure", "locked_early_failure", "locked_kill")),
    JobType("wrapper", ("locked_failure", "locked_early_failure", "failure", "skip", "miss")),
    JobType("wrapper", ("failure_then_success", "kill_then_success", "success_then_failure", "two_failures")),
    JobType("wrapper", ("retry_then_success", "retry_then_failure", "retries_only")),
    JobType("wrapper", ("retries_only", "failure", "miss")),
    JobType("wrapper", removal="dropped"),
    JobType("wrapper", ("failure", "miss"), removal="dropped"),
    JobType("wrapper", ("failure", "miss"), removal="unregistered"),
    JobType("pings"),
    JobType("pings", ("failure", "overrun", "endless_hang")),
    JobType("pings", ("long_run", "miss")),
    JobType("pings", ("stop",)),
    JobType("finish_only"),
    JobType("finish_only", ("failure", "miss")),
    JobType("plain_keys", has_holiday=True),
    JobType("plain_keys", ("too_fast", "miss")),
    JobType("plain_keys", ("stop",)),
)


def generate_timeline(seed):
    """Return the timeline for `seed`. The seeds take turns: no disruptions, occasional ones, frequent short outages."""
    rng = random.Random(seed)
    generate_disruptions = (lambda rng: [], _generate_occasional_disruptions, _generate_frequent_outages)[seed % 3]
    disruptions = generate_disruptions(rng)

    def is_redis_stable(timestamp):
        """Reporters retry for a few seconds after an outage, and a rollback would lose an action."""
        return not any(window.overlaps(timestamp - 6, timestamp) for window in disruptions)

    jobs = [_generate_job(rng, index, job_type, is_redis_stable) for index, job_type in enumerate(JOB_TYPES)]
    edit_times = [_pick_action_time(rng, START_TIME, END_TIME) for _ in range(rng.randrange(3))]
    scrape_times = [START_TIME + 1]
    while scrape_times[-1] < END_TIME:
        scrape_times.append(scrape_times[-1] + 4 * rng.randrange(1, 60))
    scrape_times[-1] = END_TIME + 90_001  # after the day for which a removed job warns
    return Timeline(
        jobs, disruptions, sorted(filter(is_redis_stable, edit_times)), list(filter(is_redis_stable, scrape_times))
    )


def _generate_occasional_disruptions(rng):
    """Return disruptions that do not overlap, mostly near a fire time, where they can affect a report."""
    disruptions, timestamp = [], START_TIME
    while (timestamp := timestamp // 600 * 600 + rng.choice((1200, 1800, 3000))) < END_TIME - 1200:
        start = timestamp + rng.choice((-30, -3, 0, 2, 18, 40, 100, 300))
        timestamp = start + rng.choice((2, 5, 30, 200, 900))
        disruptions.append(Window(start, timestamp, rng.choice(("outage", "restart", "rollback"))))
    return disruptions


def _generate_frequent_outages(rng):
    """Return 90 minutes of short outages, of which one or two fall within the grace of each fire time."""
    first_start = int(START_TIME) + rng.randrange(3600, 7200)
    return [Window(start, start + 3, "outage") for start in range(first_start, first_start + 5400, 97)]


def _generate_job(rng, index, job_type, is_redis_stable):
    has_long_runs = "long_run" in job_type.scenarios
    # With a period, a second run that neither overlaps nor retries the first is a fire time of its own.
    needs_cron = has_long_runs or "two_failures" in job_type.scenarios
    job = SimulatedJob(
        name=f"{job_type.reporter}-{index}",
        reporter=job_type.reporter,
        interval=LONG_RUN_INTERVAL if has_long_runs else rng.choice((600, 600, 1200)),
        is_periodic=not needs_cron and rng.random() < 0.25,
        timeout=LONG_RUN_TIMEOUT if has_long_runs else TIMEOUT,
        failure_threshold=rng.choice((1, 2, 3)),
        min_duration=MIN_DURATION if "too_fast" in job_type.scenarios else 0,
        has_holiday=job_type.has_holiday,
    )
    if job_type.removal:
        job.absence = _generate_absence(rng, job, job_type.removal, is_redis_stable)
    job.fire_times = list(_generate_fire_times(rng, job, job_type.scenarios))
    actions = [action for fire_time in job.fire_times for action in _generate_actions(rng, job, fire_time)]
    job.actions = sorted(
        {action.timestamp: action for action in actions if is_redis_stable(action.timestamp)}.values(),
        key=lambda action: action.timestamp,
    )
    return job


def _generate_absence(rng, job, kind, is_redis_stable):
    """Return a window that starts and ends between two runs, or never ends."""
    candidate_times = range(int(START_TIME) + 3600 + 303, int(END_TIME), job.interval)
    start, end = sorted(rng.sample(list(filter(is_redis_stable, candidate_times)), 2))
    # jobwatch stops watching an unregistered job, and so cannot tell later whether it existed in the meantime.
    return Window(start, inf if kind == "unregistered" else rng.choice((end, inf)), kind)


def _generate_fire_times(rng, job, scenarios):
    """Yield each fire time with its runs. A scenario tends to repeat, so that streaks reach the threshold."""
    scenario, busy_until = "success", 0
    for timestamp in range(int(START_TIME), int(END_TIME), job.interval):
        if scenario not in FINAL_SCENARIOS and rng.random() < 0.6:
            candidate = rng.choice(("success", *scenarios))
            scenario = "success" if candidate in FINAL_SCENARIOS and rng.random() < 0.6 else candidate
        if job.is_absent(timestamp) or timestamp < busy_until or (job.has_holiday and timestamp >= HOLIDAY_START):
            yield SimulatedFireTime(timestamp, "no run", [])
            continue
        first_start = timestamp + rng.choice((0, 2, 20, 40 if job.is_periodic else 70))
        runs = [
            SimulatedRun(first_start + offset, first_start + offset + duration, outcome)
            for offset, duration, outcome in SCENARIOS[scenario]
        ]
        busy_until = max((run.end for run in runs), default=0)
        yield SimulatedFireTime(timestamp, scenario, runs)


def _generate_actions(rng, job, fire_time):
    """Return an operator's actions around `fire_time`, if any. Half of them come seconds before a run's end."""
    timestamp = _pick_action_time(rng, fire_time.timestamp - 60, fire_time.timestamp + 400)
    if fire_time.runs and (run_end := rng.choice(fire_time.runs).end) < inf and rng.random() < 0.5:
        timestamp = _pick_action_time(rng, run_end - 10, run_end - 2)
    if timestamp < START_TIME:
        return []
    pause = Action("pause", timestamp, timestamp + rng.choice((40, 200, 720, 1800)))
    resume = Action("resume", timestamp + 100)
    next_pause = Action("pause", timestamp + job.interval, timestamp + job.interval + 1800)
    weighted_choices = [
        (75, []),
        (14, [Action("ack", timestamp)]),
        (7, [pause]),
        (2, [pause, resume]),
        (2, [pause, resume, next_pause, Action("resume", next_pause.timestamp + 100)]),
    ]
    weights, choices = zip(*weighted_choices, strict=True)
    return rng.choices(choices, weights)[0]


def _pick_action_time(rng, start, end):
    return rng.randrange(int(start), int(end)) // 4 * 4 + 3
