"""The situations that the default seeds must contain. Without one, an invariant could hold only vacuously."""

from itertools import pairwise

from tests.evaluation.simulation.oracle import MAX_UNCONFIRMED_FIRE_TIMES
from tests.evaluation.simulation.rules import ShardRules
from tests.evaluation.simulation.timeline import END_TIME, GRACE


def get_features(job, timeline):
    """Return, for each situation, whether `job` is in it at some time."""
    rules = ShardRules(job, END_TIME)
    scenarios = [fire_time.scenario for fire_time in job.fire_times]
    runs = [run for fire_time in job.fire_times for run in fire_time.runs]
    kill_times = [run.end for run in runs if run.outcome == "killed" and job.reporter == "wrapper"]
    acked_open_runs = [
        run
        for run in runs
        for acked_at in rules.ack_times
        if run.start < acked_at < min(run.end, run.start + job.timeout)
    ]
    pauses_with_failures = [
        pause for pause in rules.pauses if any(run.outcome == "failure" and pause.covers(run.end) for run in runs)
    ]
    removal = job.absence.kind if job.absence else ""
    return {
        "an ack while a healthy run is open": bool(acked_open_runs),
        "an overrun after such an ack": any(run.end - run.start > job.timeout for run in acked_open_runs),
        "a kill just after an ack": any(0 < end - acked_at < 10 for end in kill_times for acked_at in rules.ack_times),
        "a kill just after a pause begins": any(
            0 < end - pause.start < 10 for end in kill_times for pause in rules.pauses
        ),
        "failures in repeated pauses": len(pauses_with_failures) > 1,
        "a skip after a miss": ("miss", "skip") in pairwise(scenarios),
        "a threshold that only fire times reach": _reaches_threshold(job, scenarios, "locked_failure"),
        "a threshold that only retries reach": _reaches_threshold(job, scenarios, "retries_only"),
        "a dead job during frequent outages": _count_misses_in_outages(job, timeline) > MAX_UNCONFIRMED_FIRE_TIMES,
        "a job that is unregistered": removal == "unregistered",
        "a dropped job that returns": removal == "dropped" and job.absence.end < END_TIME,
        "a dropped job that does not return": removal == "dropped" and job.absence.end > END_TIME,
    }


def _reaches_threshold(job, scenarios, scenario):
    """Return whether `scenario` repeats `failure_threshold` times in a row, and that is more than once."""
    streak = [scenario] * job.failure_threshold
    return len(streak) > 1 and any(scenarios[index : index + len(streak)] == streak for index in range(len(scenarios)))


def _count_misses_in_outages(job, timeline):
    """Return how many fire times of a stopped job have an outage within their grace."""
    timestamps = [fire_time.timestamp for fire_time in job.fire_times if fire_time.scenario == "stop"]
    outages = [window for window in timeline.disruptions if window.kind == "outage"]
    return sum(any(outage.overlaps(timestamp, timestamp + GRACE) for outage in outages) for timestamp in timestamps)
