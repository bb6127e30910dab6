"""What must hold for each shard at every scrape."""

from tests.evaluation.simulation.rules import Miss, Run, ShardRules
from tests.evaluation.simulation.timeline import END_TIME, GRACE, format_time


def check_shard(oracle, shard_view, history, now):
    """Assert every invariant. `shard_view` and `history` are None if the snapshot does not list the job."""
    job = oracle.job
    if job.is_absent(now):
        expected_states = oracle.get_absent_states(now)
        assert (shard_view and shard_view.states) in expected_states, f"expected one of {expected_states}"
        return
    rules = ShardRules(job, now)
    _check_results(job, rules, history, now)
    if rules.is_paused(now):
        assert shard_view.states == ("paused",), "expected paused"
    else:
        _check_down_agrees_with_history(job, rules, shard_view, history, now)
        _check_failed_agrees_with_history(job, rules, shard_view, history, now)
    if now < END_TIME:  # the timeline has no later fire times
        expectation = oracle.get_expectation(now)
        _check_listed_misses(job, expectation, history)
        if not rules.is_paused(now):
            _check_states(expectation, shard_view)


# The product agrees with the ground truth


def _check_states(expectation, shard_view):
    """The shard has each required state, and no alerting state that is not allowed."""
    states = set(shard_view.states)
    assert not (missing_states := expectation.required_states - states), f"missed alert: {missing_states}"
    alerting_states = {*shard_view.problems, *shard_view.warnings} - {"unconfirmed", "never_reported"}
    assert not (extra_states := alerting_states - expectation.allowed_states), f"false alert: {extra_states}"
    if expectation.is_silent:
        assert states & {"down", "unconfirmed"}, "a fire time had no run, but the shard is neither down nor unconfirmed"


def _check_listed_misses(job, expectation, history):
    """The history lists each certain miss, and none at which the job ran or was excluded."""
    if job.is_periodic:  # its missed fire times count from its last run, so they differ from those of the timeline
        return
    listed_misses = {fire_time.timestamp for fire_time in history.fire_times if fire_time.result == "missed"}
    assert not (omitted := expectation.certain_misses - listed_misses), f"unlisted miss: {format_time(min(omitted))}"
    assert not (extra := listed_misses - expectation.possible_misses), f"false miss: {format_time(min(extra))}"


# The history agrees with itself and with the status


def _check_results(job, rules, history, now):
    """Each fire time with runs is listed once, with the result that those runs give."""
    checked_timestamps = set()
    for fire_time in history.fire_times:
        if runs := _convert_runs(job, fire_time, now):
            timestamp = runs[0].fire_time
            is_listed_once = timestamp not in checked_timestamps and all(run.fire_time == timestamp for run in runs)
            assert is_listed_once, f"misgrouped runs: {format_time(timestamp)}"
            checked_timestamps.add(timestamp)
            assert fire_time.result == rules.get_result(runs), f"wrong result: {format_time(timestamp)}"


def _check_down_agrees_with_history(job, rules, shard_view, history, now):
    """The shard is down exactly if the history lists an unacknowledged miss after its last real run."""
    runs = _list_runs(job, history, now)
    timestamps = [fire_time.timestamp for fire_time in history.fire_times if fire_time.result == "missed"]
    # An ack may have come while the shard had either its normal grace or the longer one.
    verdicts = {
        rules.is_down([Miss(timestamp, 0, timestamp + grace) for timestamp in timestamps], runs)
        for grace in (GRACE, shard_view.status.grace)
    }
    assert ("down" in shard_view.states) in verdicts, f"the history disagrees on down: {verdicts}"


def _check_failed_agrees_with_history(job, rules, shard_view, history, now):
    """The shard is failing exactly if the runs in the history reach the threshold."""
    is_failing = rules.is_failing(_list_runs(job, history, now))
    assert ("failed" in shard_view.states) == is_failing, f"the history disagrees on failed: {is_failing}"


def _list_runs(job, history, now):
    return [run for fire_time in history.fire_times for run in _convert_runs(job, fire_time, now)]


def _convert_runs(job, fire_time, now):
    """Return the runs of the product's `fire_time`, each with the timeline's fire time at or before its start."""
    return [
        Run(run.start - run.start % job.interval, run.start, now if run.outcome == "running" else run.end, run.outcome)
        for run in fire_time.runs
    ]
