"""The documented rules that turn runs into results and states. They share no code with the product's evaluation.

The oracle applies them to the ground truth, and the invariants apply them to the product's history.
"""

from itertools import groupby
from math import inf
from typing import NamedTuple

from jobwatch_exporter.protocol.constants import LEASE_DURATION, RENEW_INTERVAL

OVERRUN_ALERT_DURATION = 300
FAILED_OUTCOMES = ("failure", "killed")


class Run(NamedTuple):
    """A run as far as it has been reported."""

    fire_time: float
    start: float
    end: float  # the current time if it is running, and the last renewal if it was killed
    outcome: str  # "killed" means that its lease has expired


class Miss(NamedTuple):
    """A fire time with no run. The last two fields differ only if the caller does not know when its grace ends."""

    fire_time: float
    down_from: float  # the shard is down after this time
    ackable_from: float  # an ack after this time covers it. Infinite if it is not known which ack does

    def is_uncertain_at(self, timestamp):
        """Return whether the miss is still within its grace at `timestamp`, and an ack then may not cover it."""
        return self.ackable_from == inf and timestamp < self.down_from


class ShardRules:
    """The rules for `job` at the time `now`."""

    def __init__(self, job, now):
        self._job, self._now = job, now
        self.pauses = job.get_pauses(now)
        self.ack_times = job.get_ack_times(now)
        self.acked_at = max(self.ack_times, default=0)

    def is_paused(self, start, end=None):
        return any(pause.overlaps(start, end or start) for pause in self.pauses)

    def get_result(self, runs):
        """Return the result of a fire time that has `runs`."""
        outcomes = {run.outcome for run in runs}
        failed_runs = self._get_failed_runs(runs)
        last_failure_end = max((run.end for run in failed_runs if not self._has_ended_in_pause(run)), default=0)
        if any(run.outcome == "success" and run.start >= last_failure_end for run in runs):
            return "running" if "running" in outcomes else "success"  # the open run may yet fail
        if last_failure_end:
            return "failure"
        if "running" in outcomes:
            return "running"
        if failed_runs:
            return "excluded"
        if "unknown" in outcomes:
            return "unknown"
        return "running" if "retry" in outcomes else "skipped"

    def get_deadline(self, run):
        """Return when `run` exceeds its limit. A pause that begins before then restarts the limit at its own end."""
        deadline = run.start + self._job.timeout
        for pause in sorted(self.pauses, key=lambda pause: pause.end):
            if pause.overlaps(run.start, deadline):
                deadline = pause.end + self._job.timeout
        return deadline

    def is_down(self, misses, runs):
        """Return whether one of `misses` follows the last real run, and no ack covers it."""
        real_starts = [run.start for run in runs if run.outcome != "skipped"]
        for acked_at in self.ack_times:
            last_start = max((start for start in real_starts if start <= acked_at), default=0)
            # The ack of a shard that is down also covers a fire time that is still within its grace.
            if any(last_start < miss.fire_time and miss.ackable_from < acked_at for miss in misses):
                misses = [miss for miss in misses if miss.fire_time > acked_at or miss.is_uncertain_at(acked_at)]
        last_start = max(real_starts, default=0)
        return any(last_start < miss.fire_time and miss.down_from < self._now for miss in misses)

    def is_failing(self, runs):
        """Return whether a streak has reached the threshold, and no ack covers its last failure."""
        run_streak, fire_time_streak = self._get_failed_run_streak(runs), self._get_failed_fire_time_streak(runs)
        failure_count = max(len(run_streak), len(fire_time_streak))
        return failure_count >= self._job.failure_threshold and max(run_streak + fire_time_streak) > self.acked_at

    def is_overrunning(self, runs):
        """Return whether an open run, the last finished run or a recent one is over its limit, and not acknowledged."""
        finished_runs = [run for run in runs if run.outcome not in ("running", "killed", "skipped")]
        last_end = max((run.end for run in finished_runs), default=0)
        relevant_runs = [run for run in runs if run.outcome == "running"]
        relevant_runs += [
            run for run in finished_runs if run.end == last_end or self._now - run.end < OVERRUN_ALERT_DURATION
        ]
        return any(self.acked_at < self.get_deadline(run) < run.end for run in relevant_runs)

    def is_too_fast(self, runs):
        """Return whether the last success was shorter than `min_duration`, and no ack or pause covers it."""
        run = max((run for run in runs if run.outcome == "success"), key=lambda run: run.end, default=None)
        is_too_short = run is not None and run.end - run.start < self._job.min_duration
        return is_too_short and run.end > self.acked_at and not self.is_paused(run.end)

    def _has_ended_in_pause(self, run):
        # A killed run died at some time before its next renewal was due.
        return self.is_paused(run.end, run.end + RENEW_INTERVAL * (run.outcome == "killed"))

    def _get_next_fire_time(self, runs):
        """Return the fire time after that of `runs`. A period counts from the first of them."""
        first_run = min(runs)
        return (first_run.start if self._job.is_periodic else first_run.fire_time) + self._job.interval

    def _get_failed_runs(self, runs):
        """Return the runs of one fire time that failed. Tries fail only if no other run came by the next one."""
        if self._now >= self._get_next_fire_time(runs) and all(run.outcome == "retry" for run in runs):
            return runs
        return [run for run in runs if run.outcome in FAILED_OUTCOMES]

    def _list_failure_times(self, runs):
        """Return when each of `runs` that failed outside a pause became a problem."""
        failed_runs = (run for run in runs if run.outcome in FAILED_OUTCOMES and not self._has_ended_in_pause(run))
        return [run.end + LEASE_DURATION * (run.outcome == "killed") for run in failed_runs]

    def _get_failed_run_streak(self, runs):
        """Return when each run that has failed since the last success became a problem."""
        last_success = max((run.end for run in runs if run.outcome == "success"), default=0)
        return self._list_failure_times(run for run in runs if run.end > last_success)

    def _get_failed_fire_time_streak(self, runs):
        """Return when each fire time that has failed since the last successful one became a problem."""
        streak = []
        for _, group in groupby(sorted(runs, reverse=True), key=lambda run: run.fire_time):
            fire_time_runs = list(group)
            result = self.get_result(fire_time_runs)
            if result == "success":
                break
            if result == "failure":
                failure_times = self._list_failure_times(fire_time_runs)
                streak.append(max(failure_times, default=self._get_next_fire_time(fire_time_runs)))
        return streak
