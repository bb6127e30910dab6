"""How the runs of each fire time count towards `failure_threshold`."""

import json
import secrets

import pytest

from jobwatch_exporter.protocol.constants import MAX_RECENT_OUTCOMES
from tests.evaluation.test_operator_overrides import add_action
from tests.support.helpers import read_run_record

HOURLY = {"cron": "0 * * * *"}
SCHEDULES = pytest.mark.parametrize("schedule", [HOURLY, {"every": "1h"}], ids=str)


def start_run(simulator):
    run_id = secrets.token_hex(8)
    simulator.send_report("start", run_id, elapsed=0)
    return run_id


def run_at(simulator, timestamp, outcome, **fields):
    """Report a run that starts at `timestamp` and lasts a second, and return the alert states."""
    simulator.advance_clock_to(timestamp)
    simulator.advance_clock_to(simulator.now + 1)
    simulator.report_run(outcome, **fields)
    return simulator.get_alert_states()


def run_replicas(simulator, timestamp, outcome="failure", idle_replica_count=1):
    """One replica works for 20 s, and the others return at once. Return the states during and after the work."""
    simulator.advance_clock_to(timestamp)
    run_id = start_run(simulator)
    simulator.advance_clock_to(simulator.now + 1)
    for _ in range(idle_replica_count):
        simulator.report_run()
    states_during_work = simulator.evaluate_at(simulator.now + 19)
    simulator.send_report(outcome, run_id, elapsed=20)
    return states_during_work, simulator.get_alert_states()


@SCHEDULES
@pytest.mark.parametrize("idle_replica_count", [1, 40])
def test_idle_replicas_do_not_mask_failed_fire_times(simulator, schedule, idle_replica_count):
    simulator.configure_jobs(schedule | {"failure_threshold": 2})
    states = [run_replicas(simulator, f"03-01 0{hour}:00", "failure", idle_replica_count) for hour in (1, 2, 3)]
    assert states == [([], []), ([], ["failed"]), (["failed"], ["failed"])]
    [view] = simulator.get_shard_views()
    assert view.format_reason(simulator.now).startswith("the last 3 fire times failed")
    assert simulator.get_read_only_alert_states() == ["failed"]
    assert run_replicas(simulator, "03-01 04:00", "success") == (["failed"], [])


def test_successful_fire_time_resets_count(simulator):
    simulator.configure_jobs(HOURLY | {"failure_threshold": 2})
    outcomes = ["failure", "success", "failure", "success", "failure"]
    states = [run_replicas(simulator, f"03-01 0{hour}:00", outcome)[1] for hour, outcome in enumerate(outcomes, 1)]
    assert states == [[]] * 5


def test_threshold_beyond_record_capacity_is_reached(simulator):
    simulator.configure_jobs(HOURLY | {"failure_threshold": 100})
    states = [run_replicas(simulator, simulator.now // 3600 * 3600 + 3600)[1] for _ in range(20)]
    assert (states[14], states[19]) == ([], ["failed"])


@pytest.mark.parametrize(("success_duration", "expected_states"), [(10, []), (30, ["failed"])])
def test_success_ends_failure_only_if_it_started_afterwards(simulator, success_duration, expected_states):
    simulator.configure_jobs(HOURLY)
    run_at(simulator, "03-01 01:00:10", "failure")
    simulator.advance_clock_to("03-01 01:00:30")
    simulator.report_run(seconds=success_duration)
    assert simulator.get_alert_states() == expected_states


def test_report_latency_does_not_make_immediate_retry_overlap(simulator):
    simulator.configure_jobs(HOURLY)
    run_at(simulator, "03-01 01:00:10", "failure")
    simulator.advance_clock_to("03-01 01:00:12")
    simulator.report_run(seconds=1.1)
    assert simulator.get_alert_states() == []


def test_failed_runs_of_one_fire_time_reach_threshold(simulator):
    simulator.configure_jobs(HOURLY | {"failure_threshold": 3})
    assert [run_at(simulator, f"03-01 01:0{minute}", "failure") for minute in (0, 1, 2)] == [[], [], ["failed"]]


def test_long_run_that_fails_after_later_success_alerts(simulator):
    simulator.configure_jobs(HOURLY | {"timeout": "3h"})
    run_at(simulator, "03-01 01:00", "success")
    simulator.advance_clock_to("03-01 01:30")
    simulator.report_run("failure", seconds=5400)
    assert simulator.get_alert_states() == ["failed"]


def test_long_streak_is_counted_exactly_in_bounded_record(simulator):
    simulator.configure_jobs({"cron": "* * * * *", "failure_threshold": 50})
    states = [run_at(simulator, simulator.now + 59, "failure") for _ in range(50)]
    assert states[48:] == [[], ["failed"]]
    assert len(read_run_record(simulator.client, "j")["outcomes"]) == MAX_RECENT_OUTCOMES


@pytest.mark.parametrize(("interval", "success_count"), [(3600, 2), (20, 17)])
def test_recovered_shard_stores_no_outcomes(simulator, interval, success_count):
    simulator.configure_jobs({"every": interval})
    run_at(simulator, simulator.now, "failure")
    for _ in range(success_count):
        run_at(simulator, simulator.now + interval - 1, "success")
    assert "outcomes" not in read_run_record(simulator.client, "j")


@SCHEDULES
def test_retries_fail_once_next_fire_time_has_come(simulator, schedule):
    simulator.configure_jobs(schedule)
    for minute in "00", "20", "40":
        assert run_at(simulator, f"03-01 01:{minute}", "retry", error="ConnectionError") == []
    assert (simulator.evaluate_at("03-01 01:59:59"), simulator.evaluate_at("03-01 02:00:01")) == ([], ["failed"])
    assert "ConnectionError" in simulator.get_shard_views()[0].format_reason(simulator.now)
    assert run_at(simulator, "03-01 02:00:02", "retry") == ["failed"]
    assert run_at(simulator, "03-01 02:01", "success") == []


@pytest.mark.parametrize("last_outcome", ["success", "unknown"])
def test_retry_that_ends_otherwise_is_no_failure(simulator, last_outcome):
    simulator.configure_jobs(HOURLY)
    run_at(simulator, "03-01 01:00", "retry")
    run_at(simulator, "03-01 01:03", last_outcome)
    assert simulator.evaluate_at("03-01 02:01") == []


def test_endless_retries_do_not_displace_earlier_fire_times(simulator):
    simulator.configure_jobs(HOURLY | {"failure_threshold": 3})
    states = [run_at(simulator, simulator.now + 59, "retry") for _ in range(182)]
    assert (states[170], states[181]) == ([], ["failed"])


def test_failures_in_pause_do_not_count_towards_threshold(simulator):
    simulator.configure_jobs(HOURLY | {"failure_threshold": 3})
    run_at(simulator, "03-01 01:00", "failure")
    add_action(simulator, "pause", "03-01 03:30")
    states = [run_at(simulator, f"03-01 0{hour}:00", "failure") for hour in (2, 3, 4, 5)]
    assert states == [[], [], [], ["failed"]]


def test_more_failures_in_pause_than_record_lists_do_not_count(simulator):
    simulator.configure_jobs({"cron": "* * * * *", "failure_threshold": 3})
    run_at(simulator, "03-01 00:01", "failure")
    add_action(simulator, "pause", "03-01 01:00:30")
    for minute in range(2, 60):
        run_at(simulator, f"03-01 00:{minute:02}", "failure")
    assert [run_at(simulator, f"03-01 01:0{minute}", "failure") for minute in (0, 1, 2)] == [[], [], ["failed"]]


@pytest.mark.parametrize(
    ("pause_delay", "pause_duration", "expected_states"), [(3, 600, []), (3, 4, []), (30, 600, ["failed"])]
)
def test_killed_run_is_in_pause_if_its_next_renewal_was(simulator, pause_delay, pause_duration, expected_states):
    simulator.configure_jobs(HOURLY)
    simulator.advance_clock_to("03-01 01:00")
    start_run(simulator)
    simulator.advance_clock_to(simulator.now + pause_delay - 1)
    add_action(simulator, "pause", "03-01 01:30")
    simulator.advance_clock_to(simulator.now + pause_duration)
    add_action(simulator, "resume")
    assert simulator.evaluate_at("03-01 01:20") == expected_states


@pytest.mark.parametrize("failure_count", [1, 2, 5])
def test_streak_stored_without_outcomes_is_continued(simulator, failure_count):
    simulator.configure_jobs(HOURLY | {"failure_threshold": failure_count + 1})
    for hour in range(1, failure_count + 1):
        run_at(simulator, f"03-01 0{hour}:00", "failure")
    record = read_run_record(simulator.client, "j")
    del record["outcomes"]  # as release 0.2.0 stores it
    simulator.client.set("jobwatch:{JobDownException:j}", json.dumps(record))
    assert (simulator.get_alert_states(), simulator.get_shard_views()[0].status.consecutive_failures) == (
        [],
        failure_count,
    )
    assert run_at(simulator, f"03-01 0{failure_count + 1}:00", "failure") == ["failed"]


def test_idle_replica_does_not_mask_retry_that_never_comes(simulator):
    simulator.configure_jobs(HOURLY)
    assert run_replicas(simulator, "03-01 01:00", "retry") == ([], [])
    assert simulator.evaluate_at("03-01 02:00:01") == ["failed"]


def test_schedule_edit_keeps_failed_retries(simulator):
    simulator.configure_jobs(HOURLY)
    assert [run_at(simulator, f"03-01 0{hour}:00", "retry") for hour in (1, 2)] == [[], ["failed"]]
    simulator.configure_jobs({"cron": "0 12 * * *"})
    assert simulator.get_alert_states() == ["failed"]


def test_retry_at_last_fire_time_is_expected_for_an_hour(simulator):
    simulator.configure_jobs({"cron": "0 0 1 1 3 ? 2027"})
    run_at(simulator, "03-01 01:00", "retry")
    assert (simulator.evaluate_at("03-01 02:00"), simulator.evaluate_at("03-01 02:00:02")) == ([], ["failed"])


def test_success_of_pinged_replica_does_not_end_streak(simulator):
    simulator.configure_jobs(HOURLY)
    run_at(simulator, "03-01 01:00", "failure")
    simulator.advance_clock_to("03-01 02:00")
    simulator.send_report("start", "a" * 16)
    simulator.advance_clock_to("03-01 02:00:01")
    simulator.send_report("start", "b" * 16)
    simulator.send_report("success", "b" * 16)
    assert simulator.evaluate_at("03-01 02:10") == ["failed"]


def test_retry_keeps_details_of_last_failure(simulator):
    simulator.configure_jobs(HOURLY)
    run_at(simulator, "03-01 01:00", "failure", error="OldError")
    run_at(simulator, "03-01 02:00", "retry", error="NewError")
    assert simulator.get_shard_views()[0].status.last_failure.error == "OldError"


def test_lease_that_expired_in_outage_is_no_failed_fire_time(simulator):
    simulator.configure_jobs(HOURLY | {"failure_threshold": 2})
    simulator.advance_clock_to("03-01 01:00")
    start_run(simulator)
    with simulator.simulate_outage(900):
        pass
    assert run_replicas(simulator, "03-01 02:00")[1] == []


def test_record_lists_few_successes_after_failure(simulator):
    simulator.configure_jobs({"every": 2})
    for outcome in "failure", *["success"] * 20:
        run_at(simulator, simulator.now + 1, outcome)
    assert [code for _, _, code in read_run_record(simulator.client, "j")["outcomes"]] == ["f", *"s" * 6]
