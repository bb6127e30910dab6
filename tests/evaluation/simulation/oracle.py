"""Derive the states that a shard must have and may have from the ground truth.

The two sets are equal unless something is uncertain: a disruption may have lost a report, or the job has a period,
whose fire times move with its runs. The required states are those of the best case, and the allowed states are those
of the worst case.
"""

from math import inf
from typing import NamedTuple

from jobwatch_exporter.protocol.constants import DEFAULT_EXIT_WAIT, LEASE_DURATION
from tests.evaluation.simulation.rules import Miss, Run, ShardRules
from tests.evaluation.simulation.timeline import GRACE, HOLIDAY_END, HOLIDAY_START, MAX_RUN_DELAY, START_TIME

MAX_UNCONFIRMED_FIRE_TIMES = 3
REMOVAL_WARNING_DURATION = 86_400  # unless the shard had a problem


class Expectation(NamedTuple):
    required_states: set[str]
    allowed_states: set[str]
    is_silent: bool  # it has missed a fire time, so it is down, or else unconfirmed because of a disruption
    certain_misses: set[float]  # the fire times that the history must list as missed
    possible_misses: set[float]  # those that it may list as missed


class JobOracle:
    def __init__(self, job, timeline):
        self.job, self._timeline = job, timeline
        self._disrupted_fire_times = {
            fire_time.timestamp for fire_time in job.fire_times if self._is_disrupted(fire_time)
        }

    def get_expectation(self, now):
        """Return what is expected at `now`, if the job is neither paused nor absent."""
        rules = ShardRules(self.job, now)
        runs = list(self._iter_reported_runs(now))
        certain_runs = [run for run in runs if run.fire_time not in self._disrupted_fire_times]
        disrupted_runs = [run for run in runs if run.fire_time in self._disrupted_fire_times]
        best_misses, worst_misses, silent_misses = self._list_misses(rules, runs, now)

        best_runs = certain_runs + [self._assume_healthy(run) for run in disrupted_runs]
        required_states = _get_run_states(rules, best_runs)
        if self.job.reporter == "plain_keys" and runs and now <= runs[-1].start + self.job.timeout:
            required_states.discard("too_fast")  # the duration may be left over from an acknowledged run
        if rules.is_down(best_misses, runs):
            required_states.add("down")

        allowed_states = set()
        for stored_runs in _iter_worst_cases(disrupted_runs):
            allowed_states |= _get_run_states(rules, certain_runs + stored_runs)
        if rules.is_down(worst_misses, certain_runs):
            allowed_states.add("down")

        return Expectation(
            required_states,
            allowed_states,
            is_silent=rules.is_down(silent_misses, runs),
            certain_misses={
                miss.fire_time for miss in best_misses if miss.down_from < now and self._is_listable(miss, now)
            },
            possible_misses={miss.fire_time for miss in worst_misses if miss.down_from < now},
        )

    def get_absent_states(self, now):
        """Return the possible values of the shard's states while its source omits it. None means it is not listed."""
        job, rules = self.job, ShardRules(self.job, now)
        removed_at = job.absence.start
        if job.absence.kind == "unregistered" or rules.acked_at > removed_at:
            return {None}
        if rules.is_paused(now):
            return {("paused",)}
        if now < removed_at + REMOVAL_WARNING_DURATION:
            return {("removed",)}
        expectation = self.get_expectation(removed_at)
        if expectation.required_states:
            return {("removed",)}
        return {("removed",), None} if expectation.allowed_states else {None}

    # Runs

    def _iter_reported_runs(self, now):
        """Yield each run as it is known at `now` if no report was lost."""
        reporter = self.job.reporter
        for fire_time in self.job.fire_times:
            for run in fire_time.runs:
                if run.start > now:
                    return
                if reporter == "finish_only":
                    if run.end <= now:
                        yield Run(fire_time.timestamp, run.end, run.end, run.outcome)
                elif run.outcome == "killed" and reporter == "wrapper" and run.last_renewal + LEASE_DURATION < now:
                    yield Run(fire_time.timestamp, run.start, run.last_renewal, "killed")
                elif run.outcome == "killed" or now < run.end:
                    yield Run(fire_time.timestamp, run.start, now, "running")
                else:
                    yield Run(fire_time.timestamp, run.start, run.end, run.outcome)

    def _assume_healthy(self, run):
        """Return the form of a disrupted `run` that raises least."""
        outcome = run.outcome if run.outcome in ("success", "skipped") else "unknown"
        return Run(run.fire_time, run.start, run.start + self.job.min_duration, outcome)

    def _is_disrupted(self, fire_time):
        """Return whether a disruption may have lost a report of `fire_time`, or may excuse its absence."""
        job, timestamp = self.job, fire_time.timestamp
        last_report_time = max((run.end + LEASE_DURATION for run in fire_time.runs), default=0)
        end = max(last_report_time, timestamp + GRACE + self._get_max_delay(timestamp))
        start = timestamp - job.interval if job.is_periodic and not fire_time.runs else timestamp
        return any(
            window.overlaps(start, end) and self._can_lose_report(window, timestamp)
            for window in self._timeline.disruptions
        )

    def _can_lose_report(self, disruption, timestamp):
        if disruption.kind == "rollback" or not self._get_earlier_runs(timestamp):  # its transport is not yet known
            return True
        if disruption.kind == "restart":
            return self.job.reporter in ("pings", "finish_only")
        return self.job.reporter != "wrapper" or disruption.end - disruption.start >= DEFAULT_EXIT_WAIT - 1

    def _get_earlier_runs(self, timestamp):
        return [run for fire_time in self.job.fire_times for run in fire_time.runs if run.start < timestamp]

    # Misses

    def _list_misses(self, rules, runs, now):
        """Return the misses of the best case, of the worst case, and of the best case if disruptions excused none."""
        best_misses, worst_misses, silent_misses = [], [], []
        silent_streak = []  # the fire times in a row whose reports did not come, or may not have come
        for fire_time in self.job.fire_times:
            timestamp = fire_time.timestamp
            if timestamp > now:
                break
            is_disrupted = timestamp in self._disrupted_fire_times
            if fire_time.runs and not is_disrupted:
                silent_streak = []
                continue
            if self._is_excluded(rules, runs, timestamp):
                continue
            silent_streak.append(fire_time)
            earliest, latest = timestamp + GRACE, timestamp + GRACE + self._get_max_delay(timestamp)
            possible_miss = Miss(timestamp, down_from=earliest, ackable_from=inf)
            if fire_time.runs:
                worst_misses += [possible_miss] if len(silent_streak) > MAX_UNCONFIRMED_FIRE_TIMES else []
                continue
            is_owed = not self._may_be_excluded(rules, runs, timestamp, latest)
            is_certain = is_owed and (not is_disrupted or self._is_past_unconfirmed_limit(rules, silent_streak, now))
            best_misses.append(Miss(timestamp, latest if is_certain else inf, earliest))
            worst_misses.append(Miss(timestamp, earliest, latest) if is_owed and not is_disrupted else possible_miss)
            # An outage within the grace moves the fire time of a period to its own end.
            warning_time = latest + GRACE if self.job.is_periodic and is_disrupted else latest
            silent_misses.append(Miss(timestamp, warning_time if is_owed else inf, earliest))
        return best_misses, worst_misses, silent_misses

    def _is_listable(self, miss, now):
        """Return whether the history has the facts to list `miss` as missed."""
        timestamp, disruptions = miss.fire_time, self._timeline.disruptions
        if timestamp in self._disrupted_fire_times:  # it may be unconfirmed while an earlier one makes the shard down
            return False
        if not self._get_earlier_runs(timestamp):
            # A data loss may delete the start of the history, and a removal the time since which the job is watched.
            losses = [window for window in disruptions if window.kind == "rollback"] + [self.job.absence]
            return not any(window and window.end <= now for window in losses)
        # Only a running exporter adds the runs of plain keys to the history.
        is_unobserved = any(window.overlaps(timestamp, timestamp + GRACE) for window in disruptions)
        return not (self.job.reporter == "plain_keys" and is_unobserved)

    def _get_max_delay(self, timestamp):
        """Return by how much the grace of the fire time at `timestamp` may end later than GRACE after it."""
        job, earlier_runs = self.job, self._get_earlier_runs(timestamp)
        # A pinged run whose start was lost looks like one that reports only its finish, and so may a first run.
        has_longer_grace = job.reporter in ("pings", "finish_only") or not earlier_runs
        delay = job.timeout if has_longer_grace else 0
        if job.is_periodic and earlier_runs:  # the period counts from the end of the last run, or from its limit
            delay += max(min(run.end, run.start + MAX_RUN_DELAY) for run in earlier_runs) % job.interval
        return delay

    def _is_excluded(self, rules, runs, timestamp):
        """Return whether the job's absence, a holiday, a pause or an earlier long run covers the fire time."""
        job = self.job
        if job.is_absent(timestamp) or (job.has_holiday and HOLIDAY_START <= timestamp < HOLIDAY_END):
            return True
        if any(run.fire_time not in self._disrupted_fire_times for run in _find_long_runs(rules, runs, timestamp)):
            return True
        if job.is_periodic:
            return any(pause.covers(timestamp) and pause.covers(timestamp + MAX_RUN_DELAY) for pause in rules.pauses)
        next_fire_time = timestamp + job.interval
        return rules.is_paused(timestamp) or any(
            timestamp < pause.start <= timestamp + GRACE and next_fire_time <= pause.end for pause in rules.pauses
        )

    def _may_be_excluded(self, rules, runs, timestamp, grace_end):
        """Return whether it is uncertain that the fire time at `timestamp` was owed."""
        job = self.job
        if _find_long_runs(rules, runs, timestamp):  # its start may have been lost
            return True
        if job.is_periodic:  # each of these restarts the period
            restart_times = [START_TIME - 1, *rules.ack_times, job.absence.end if job.absence else 0]
            start = timestamp - job.interval
            return rules.is_paused(start, grace_end) or any(start < time < grace_end for time in restart_times)
        # An ack within the grace covers it only if the shard was down then.
        is_past_uncertain = grace_end > timestamp + GRACE or min(self._disrupted_fire_times, default=inf) < timestamp
        if is_past_uncertain and any(timestamp < acked_at < grace_end for acked_at in rules.ack_times):
            return True
        return any(timestamp + GRACE < pause.start <= grace_end for pause in rules.pauses)

    def _is_past_unconfirmed_limit(self, rules, silent_streak, now):
        """Return whether the last of `silent_streak` follows as many misses as outages can excuse."""
        streak = silent_streak[-MAX_UNCONFIRMED_FIRE_TIMES - 1 - self.job.is_periodic :]
        if len(streak) <= MAX_UNCONFIRMED_FIRE_TIMES + self.job.is_periodic or any(entry.runs for entry in streak):
            return False
        start, end = streak[0].timestamp, streak[-1].timestamp + GRACE
        if rules.is_paused(start, end) or any(start < acked_at < end for acked_at in rules.ack_times):
            return False
        disruptions = [window for window in self._timeline.disruptions if window.end > silent_streak[0].timestamp]
        return sum(window.end - window.start for window in disruptions if window.start < now) < (end - start) / 2


def _find_long_runs(rules, runs, timestamp):
    """Return the runs that were in progress at `timestamp`, and within their limit."""
    return [run for run in runs if run.start < timestamp <= run.end and timestamp <= rules.get_deadline(run)]


def _iter_worst_cases(disrupted_runs):
    """Yield the subsets of `disrupted_runs` that raise most if only their reports were stored."""
    yield []
    if failed_runs := [run for run in disrupted_runs if run.outcome != "success"]:
        yield failed_runs
    yield from ([run] for run in disrupted_runs)


def _get_run_states(rules, runs):
    """Return the states that `runs` cause."""
    matches = {
        "failed": rules.is_failing(runs),
        "timeout": rules.is_overrunning(runs),
        "too_fast": rules.is_too_fast(runs),
    }
    return {state for state, is_match in matches.items() if is_match}
