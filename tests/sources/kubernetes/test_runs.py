"""Runs derived from Jobs and from the status of their CronJob."""

import pytest

from jobwatch_exporter.sources.kubernetes.cronjob_tracker import CronJobTracker
from jobwatch_exporter.sources.kubernetes.source import KubernetesSource
from tests.support.kubernetes_objects import (
    FIRE_TIME,
    build_batch_job,
    build_cronjob,
    format_job_name,
    format_timestamp,
)

HOUR = 3600
MANUAL_JOB_METADATA = {"name": "manual", "annotations": {"cronjob.kubernetes.io/instantiate": "manual"}}


def build_tracker(*objects):
    tracker = CronJobTracker(KubernetesSource())
    for api_object in objects:
        tracker.upsert_object(api_object)
    return tracker


def pop_runs(tracker):
    """Return the (outcome, start, finish, error) of each pending run, with times relative to FIRE_TIME."""
    return [
        (run.outcome, run.start - FIRE_TIME, run.finish and run.finish - FIRE_TIME, run.error)
        for run in tracker.pop_updates()[1]
    ]


def pop_outcomes(tracker):
    return [outcome for outcome, *_ in pop_runs(tracker)]


def build_cronjob_with_status(fire_offset=0, success_offset=None, active_offsets=(), **spec):
    status = {
        "lastScheduleTime": format_timestamp(fire_offset),
        "lastSuccessfulTime": None if success_offset is None else format_timestamp(success_offset),
        "active": [{"name": format_job_name(offset)} for offset in active_offsets],
    }
    return build_cronjob(status=status, **spec)


def test_run_starts_at_job_creation():
    assert pop_runs(build_tracker(build_cronjob(), build_batch_job())) == [("running", 1, None, "")]


def test_complete_job_is_success():
    complete_job = build_batch_job(condition_type="Complete")
    assert pop_runs(build_tracker(build_cronjob(), complete_job)) == [("success", 1, 31, "")]


def test_failed_job_uses_condition_time_and_reason():
    failed_job = build_batch_job(condition_type="Failed", reason="DeadlineExceeded")
    assert pop_runs(build_tracker(build_cronjob(), failed_job)) == [("failure", 1, 31, "DeadlineExceeded")]


@pytest.mark.parametrize(
    "status",
    [
        {"failed": 3},
        {"condition_type": "Suspended"},
        {"condition_type": "FailureTarget"},
        {"conditions": [{"type": "Failed", "status": "False"}]},
    ],
)
def test_unfinished_job_change_emits_no_update(status):
    tracker = build_tracker(build_cronjob(), build_batch_job())
    tracker.pop_updates()
    tracker.upsert_object(build_batch_job(**status))
    assert not tracker.has_updates


def test_overlapping_runs_are_ordered_by_finish_time():
    tracker = build_tracker(
        build_cronjob(), build_batch_job(0, "Failed", duration=2 * HOUR), build_batch_job(HOUR, "Complete")
    )
    assert pop_outcomes(tracker) == ["success", "failure"]


def test_job_received_before_cronjob_is_buffered():
    tracker = build_tracker(build_batch_job())
    assert pop_runs(tracker) == []
    tracker.upsert_object(build_cronjob_with_status(active_offsets=[0]))
    assert pop_outcomes(tracker) == ["running"]


@pytest.mark.parametrize("owners", [[], [{"kind": "CronJob", "uid": "uid-deleted-backup"}]])
def test_unowned_job_is_ignored(owners):
    assert pop_runs(build_tracker(build_cronjob(), build_batch_job(metadata={"ownerReferences": owners}))) == []


def test_manual_jobs_with_same_name_are_distinct_runs():
    first_job = build_batch_job(0, "Failed", metadata=MANUAL_JOB_METADATA | {"uid": "1"})
    second_job = build_batch_job(60, "Complete", metadata=MANUAL_JOB_METADATA | {"uid": "2"})
    assert pop_outcomes(build_tracker(build_cronjob(), first_job, second_job)) == ["failure", "success"]


@pytest.mark.parametrize(
    ("policy", "error"), [("Allow", "Deleted"), ("Replace", "Deleted (concurrencyPolicy: Replace)")]
)
def test_job_deleted_while_running_is_failure(policy, error):
    tracker = build_tracker(build_cronjob(concurrencyPolicy=policy), build_batch_job())
    tracker.remove_object(build_batch_job(), FIRE_TIME + HOUR + 0.3)
    assert pop_runs(tracker) == [("failure", 1, HOUR, error)]


@pytest.mark.parametrize(
    ("condition", "outcome"),
    [("Complete", "success"), ("SuccessCriteriaMet", "success"), ("FailureTarget", "failure")],
)
def test_job_deleted_after_final_condition_keeps_outcome(condition, outcome):
    tracker = build_tracker(build_cronjob(), build_batch_job())
    tracker.remove_object(build_batch_job(condition_type=condition), FIRE_TIME + HOUR)
    assert pop_runs(tracker) == [(outcome, 1, 31, "")]


@pytest.mark.parametrize("is_foreground", [False, True])
def test_cronjob_deletion_drops_job_and_ends_run_as_unknown(is_foreground):
    tracker = build_tracker(build_cronjob(), build_batch_job())
    if is_foreground:
        tracker.upsert_object(build_cronjob(metadata={"deletionTimestamp": format_timestamp(10)}))
    else:
        tracker.remove_object(build_cronjob(), FIRE_TIME + 10)
    tracker.remove_object(build_batch_job(), FIRE_TIME + 11)
    definition_set, [run] = tracker.pop_updates()
    assert (definition_set.definitions, run.outcome, run.finish) == ((), "unknown", FIRE_TIME + 10)


def test_status_only_change_emits_no_update():
    tracker = build_tracker(build_cronjob())
    tracker.pop_updates()
    tracker.upsert_object(build_cronjob_with_status(active_offsets=[0]))
    assert not tracker.has_updates


def test_status_does_not_duplicate_existing_jobs():
    tracker = build_tracker(
        build_batch_job(-HOUR, "Complete"), build_batch_job(0, "Failed"), build_cronjob_with_status(0, 31 - HOUR)
    )
    assert pop_outcomes(tracker) == ["success", "failure"]


def test_success_inferred_from_status_keeps_run_identity():
    [observed_run], [inferred_run] = (
        build_tracker(*objects).pop_updates()[1]
        for objects in ((build_cronjob(), build_batch_job()), [build_cronjob_with_status(0, 31)])
    )
    assert (inferred_run.run_key, inferred_run.outcome) == (observed_run.run_key, "success")
    assert (inferred_run.finish, inferred_run.has_exact_finish) == (FIRE_TIME + 31, False)


def test_removed_job_without_success_is_failure():
    tracker = build_tracker(build_batch_job(-HOUR, "Complete"), build_cronjob_with_status(0, 31 - HOUR))
    assert pop_runs(tracker)[-1] == ("failure", 0, None, "Removed without having succeeded")


def test_removed_job_with_short_ttl_has_unknown_outcome():
    zero_ttl_cronjob = build_cronjob_with_status(jobTemplate={"spec": {"ttlSecondsAfterFinished": 0}})
    assert pop_outcomes(build_tracker(zero_ttl_cronjob)) == ["unknown"]


def test_manual_success_is_not_attributed_to_removed_job():
    tracker = build_tracker(
        build_batch_job(600, "Complete", metadata=MANUAL_JOB_METADATA), build_cronjob_with_status(0, 631)
    )
    assert pop_outcomes(tracker) == ["unknown", "success"]


def test_removed_success_is_ordered_after_retained_failure():
    tracker = build_tracker(
        build_batch_job(-5 * HOUR, "Failed"),
        build_batch_job(),
        build_cronjob_with_status(0, 31 - HOUR, active_offsets=[0]),
    )
    assert pop_outcomes(tracker) == ["failure", "success", "running"]


def test_stale_status_defers_run_until_updated():
    tracker = build_tracker(build_cronjob_with_status(active_offsets=[0]))
    assert pop_outcomes(tracker) == []
    tracker.upsert_object(build_cronjob_with_status(0, 31))
    assert pop_outcomes(tracker) == ["success"]
