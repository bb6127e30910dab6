"""Shard states stay correct when Redis is restored to older data, or its clock is set back."""

import pytest

from tests.support.helpers import read_run_record

DAILY = {"cron": "0 2 * * *"}
RUN_ID = "a" * 16


def get_states_across_restart(simulator):
    states = simulator.get_alert_states()
    simulator.restart_exporter()
    assert simulator.get_alert_states() == simulator.get_read_only_alert_states() == states
    return states


@pytest.mark.parametrize("seconds", [0, 4, 3600])
def test_rolled_back_failure_keeps_alerting(simulator, seconds):
    simulator.configure_jobs(DAILY)
    simulator.advance_clock_to("03-01 02:00")
    simulator.send_report("start", RUN_ID, elapsed=0)
    backup = simulator.create_backup()
    simulator.advance_clock_to(simulator.now + seconds)
    simulator.send_report("failure", RUN_ID, elapsed=seconds, exit_status=3)
    assert simulator.get_alert_states() == ["failed"]
    simulator.restore_backup(backup)
    assert get_states_across_restart(simulator) == ["failed"]
    record = read_run_record(simulator.client, "j")
    assert (record["failures"], record["last_failure"]["exit_status"]) == (1, 3)
    assert "open" not in record


def test_rolled_back_failure_keeps_details_after_run_with_unknown_outcome(simulator):
    simulator.configure_jobs(DAILY)
    simulator.report_run("failure", exit_status=1)
    backup = simulator.create_backup()
    simulator.advance_clock_to("03-01 01:00")
    simulator.report_run("failure", exit_status=2)
    simulator.get_alert_states()
    simulator.restore_backup(backup)
    simulator.advance_clock_to("03-01 02:00")
    simulator.report_run("unknown")
    assert get_states_across_restart(simulator) == ["failed"]
    assert read_run_record(simulator.client, "j")["last_failure"]["exit_status"] == 2


def test_rolled_back_success_does_not_restore_failure(simulator):
    simulator.configure_jobs(DAILY)
    simulator.report_run("failure")
    backup = simulator.create_backup()
    simulator.advance_clock_to("03-01 02:00:01")
    simulator.report_run()
    simulator.get_alert_states()
    simulator.restore_backup(backup)
    simulator.advance_clock_to("03-01 03:00")
    assert get_states_across_restart(simulator) == []


@pytest.mark.parametrize(("duration", "expected_states"), [(1, []), (100, ["timeout"])])
@pytest.mark.parametrize("backed_up_at", ["03-01 02:30", "03-02 01:59:59"])
def test_plain_keys_are_restored_after_rollback(simulator, duration, expected_states, backed_up_at):
    simulator.configure_jobs(DAILY | {"timeout": "1m"})
    simulator.advance_clock_to("03-01 02:00")
    simulator.set_plain_keys(101 - duration)
    simulator.advance_clock_to(backed_up_at)
    backup = simulator.create_backup()
    simulator.advance_clock_to("03-02 02:00:01")
    simulator.set_plain_keys(duration)
    simulator.get_alert_states()
    simulator.restore_backup(backup)
    simulator.advance_clock_to("03-02 03:00")
    assert get_states_across_restart(simulator) == expected_states


@pytest.mark.parametrize(("outcome", "expected_failure_count"), [("start", 2), ("failure", 3), ("success", 0)])
def test_report_before_write_back_is_merged_with_lost_record(simulator, outcome, expected_failure_count):
    simulator.configure_jobs({"every": "1h"})
    for minute in 1, 2:
        simulator.advance_clock_to(f"03-01 00:0{minute}")
        simulator.report_run("failure")
    simulator.get_alert_states()
    simulator.restore_backup({})
    simulator.set_time(simulator.now + 60)
    simulator.report_run(outcome, 0)
    assert simulator.get_shard_views()[0].status.consecutive_failures == expected_failure_count
    assert read_run_record(simulator.client, "j").get("streak", 0) == expected_failure_count


def test_killed_run_lost_in_rollback_stays_failed(simulator):
    simulator.configure_jobs(DAILY)
    simulator.advance_clock_to("03-01 02:00")
    backup = simulator.create_backup()
    simulator.send_report("start", RUN_ID, elapsed=0)
    simulator.advance_clock_to("03-01 02:30")
    assert simulator.get_alert_states() == ["failed"]
    simulator.restore_backup(backup)
    assert get_states_across_restart(simulator) == ["failed"]


def test_older_plain_start_is_accepted_without_data_loss(simulator):
    simulator.configure_jobs({"every": "1h"})
    simulator.set_plain_keys()
    simulator.get_alert_states()
    simulator.set_plain_keys(clock_offset=-7200)
    assert simulator.get_alert_states() == ["down"]


@pytest.mark.parametrize("report_mode", ["run", "plain", "open run", "never"])
@pytest.mark.parametrize("should_read_before_step", [True, False])
def test_stopped_job_is_down_after_clock_steps_back(simulator, report_mode, should_read_before_step):
    simulator.configure_jobs({"name": "other", "every": "1w"})
    simulator.step_redis_clock(3600)
    simulator.configure_jobs({"cron": "* * * * *", "timeout": "1m"})
    if report_mode == "plain":
        simulator.set_plain_keys(clock_offset=3600)
    elif report_mode != "never":
        simulator.report_run("success" if report_mode == "run" else "start", 0)
    if should_read_before_step:
        simulator.get_alert_states()
    simulator.step_redis_clock(-3600)
    assert simulator.get_alert_states() == []
    simulator.advance_clock_to("03-01 00:06")
    assert get_states_across_restart(simulator)[0] == "down"
    assert simulator.engine.data_lost_at is None


def test_future_timestamp_without_observed_clock_step_is_invalid(simulator):
    simulator.step_redis_clock(3600)
    simulator.report_run()
    simulator.step_redis_clock(-3600)
    simulator.configure_jobs({"every": "1m"})
    assert simulator.get_alert_states() == ["invalid"]


def test_future_start_becomes_valid_within_max_clock_lead(simulator):
    simulator.configure_jobs(DAILY)
    simulator.set_plain_keys(clock_offset=303)
    states = [simulator.evaluate_at(f"03-01 00:00:0{second}") for second in (0, 2, 3)]
    assert states == [["invalid"], ["invalid"], []]
