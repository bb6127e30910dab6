"""The effect of ack, pause and resume actions on the states that the exporter and `status` report."""

import json

import pytest

from jobwatch_exporter.model.actions import OperatorAction
from jobwatch_exporter.storage.action_log import add_actions
from tests.support.simulator import parse_test_time

DAILY = {"cron": "0 2 * * *"}
RUN_ID = "a" * 16


def add_action(simulator, kind, until=None, **fields):
    fields = fields if "labels" in fields else {"job": "j", **fields}
    simulator.advance_clock_to(simulator.now + 1)
    action = OperatorAction(kind, simulator.now, "ann", until=parse_test_time(until) if until else 0, **fields)
    add_actions(simulator.connection, [action])
    simulator.advance_clock_to(simulator.now + 1)


def simulate_failure(simulator):
    simulator.report_run("failure")


def simulate_overrun(simulator):
    simulator.report_run(seconds=120)


def simulate_plain_key_overrun(simulator):
    simulator.set_plain_keys(120, clock_offset=-120)


def simulate_too_fast_run(simulator):
    simulator.report_run(seconds=0)


def simulate_killed_run(simulator):
    simulator.send_report("start", f"{int(simulator.now):016x}", elapsed=0)
    simulator.advance_clock_to(simulator.now + 61)


def simulate_hung_run(simulator):
    simulator.send_report("start", f"{int(simulator.now):016x}")
    simulator.advance_clock_to(simulator.now + 61)


def simulate_missed_run(simulator):
    simulator.advance_clock_to(simulator.now + 200)


STATE_BY_SCENARIO = {
    simulate_failure: "failed",
    simulate_overrun: "timeout",
    simulate_plain_key_overrun: "timeout",
    simulate_too_fast_run: "too_fast",
    simulate_killed_run: "failed",
    simulate_hung_run: "timeout",
    simulate_missed_run: "down",
}
parametrize_scenarios = pytest.mark.parametrize(("run_scenario", "expected_state"), STATE_BY_SCENARIO.items())


@pytest.fixture
def daily_job(simulator):
    simulator.configure_jobs(DAILY | {"timeout": "1m", "min_duration": "1s", "labels": {"team": "db"}})
    simulator.advance_clock_to("03-01 02:02")
    return simulator


def test_unknown_outcome_preserves_ack_and_failure_cause(daily_job):
    daily_job.report_run("failure", exit_status=28)
    add_action(daily_job, "ack")
    for _ in range(2):
        daily_job.advance_clock_to(daily_job.now + 10)
        daily_job.report_run("unknown")
        [shard_view] = daily_job.get_shard_views()
        assert daily_job.get_alert_states() == []
        assert shard_view.status.last_failure.exit_status == 28
    daily_job.advance_clock_to(daily_job.now + 10)
    simulate_failure(daily_job)
    assert daily_job.get_alert_states() == ["failed"]


@parametrize_scenarios
def test_ack_clears_problem_until_it_recurs(daily_job, run_scenario, expected_state):
    run_scenario(daily_job)
    assert daily_job.get_alert_states() == [expected_state]
    add_action(daily_job, "ack", reason="fixed manually")
    [shard_view] = daily_job.get_shard_views()
    assert shard_view.states == ("acknowledged",)
    has_succeeded = run_scenario in (simulate_overrun, simulate_too_fast_run)
    assert (shard_view.status.last_success is not None) == has_succeeded
    assert "acknowledged by ann at 2027-03-01 02:0" in shard_view.format_reason(daily_job.now)
    daily_job.restart_exporter()
    assert daily_job.evaluate_at("03-02 02:02") == daily_job.get_read_only_alert_states() == []
    run_scenario(daily_job)
    assert daily_job.get_alert_states() == [expected_state]


@parametrize_scenarios
def test_problem_before_pause_alerts_after_pause(daily_job, run_scenario, expected_state):
    run_scenario(daily_job)
    add_action(daily_job, "pause", "03-01 12:00")
    assert [shard_view.states for shard_view in daily_job.get_shard_views()] == [("paused",)]
    assert (daily_job.evaluate_at("03-01 11:59:59"), daily_job.evaluate_at("03-01 12:00")) == ([], [expected_state])


@pytest.mark.parametrize(
    "run_scenario", [scenario for scenario in STATE_BY_SCENARIO if scenario is not simulate_hung_run]
)
def test_problem_during_pause_does_not_alert_after_pause(daily_job, run_scenario):
    daily_job.report_run()
    add_action(daily_job, "pause", "03-03 12:00", labels=(("team", "db"),))
    for day in "02", "03":
        daily_job.advance_clock_to(f"03-{day} 02:02")
        run_scenario(daily_job)
        assert [shard_view.states for shard_view in daily_job.get_shard_views()] == [("paused",)]
    assert daily_job.evaluate_at("03-03 12:00") == []
    assert daily_job.evaluate_at("03-04 02:03") == daily_job.get_read_only_alert_states() == []
    assert daily_job.evaluate_at("03-04 02:03:01") == ["down"]


def test_timeout_restarts_after_pause_ends(daily_job):
    add_action(daily_job, "pause", "03-01 12:00")
    simulate_hung_run(daily_job)
    assert (daily_job.evaluate_at("03-01 12:01"), daily_job.evaluate_at("03-01 12:01:01")) == ([], ["timeout"])


def test_failure_during_pause_does_not_clear_earlier_failure(daily_job):
    simulate_failure(daily_job)
    add_action(daily_job, "pause", "03-01 12:00")
    simulate_failure(daily_job)
    assert daily_job.evaluate_at("03-01 12:00") == ["failed"]


def test_success_during_pause_clears_failure_and_keeps_pause(daily_job):
    simulate_failure(daily_job)
    add_action(daily_job, "pause", "03-01 12:00", reason="new disks")
    daily_job.report_run()
    [shard_view] = daily_job.get_shard_views()
    assert shard_view.format_reason(daily_job.now) == (
        "paused by ann at 2027-03-01 02:02 until 2027-03-01 12:00 UTC: new disks"
    )
    assert daily_job.evaluate_at("03-01 12:00") == []


def test_resume_ends_pause_for_one_shard(simulator):
    simulator.configure_jobs(DAILY | {"shards": 2})
    add_action(simulator, "pause", "03-09 00:00")
    simulator.advance_clock_to("03-02 01:00")
    add_action(simulator, "resume", shard="1")
    assert [shard_view.states[0] for shard_view in simulator.get_shard_views()] == ["paused", "waiting"]
    assert simulator.evaluate_at("03-02 02:03:01") == ["down"]


def test_ack_does_not_postpone_next_due_time(simulator):
    simulator.configure_jobs({"every": "10d"})
    simulate_failure(simulator)
    simulator.advance_clock_to("03-09 00:00")
    add_action(simulator, "ack")
    assert simulator.evaluate_at("03-11 00:03:01") == ["down"]


def test_ack_clears_unconfirmed_state(simulator):
    simulator.configure_jobs(DAILY)
    simulator.advance_clock_to("03-01 01:59")
    with simulator.simulate_outage(600):
        pass
    assert simulator.get_alert_states() == ["unconfirmed"]
    add_action(simulator, "ack")
    assert (simulator.get_alert_states(), simulator.evaluate_at("03-02 02:03:01")) == ([], ["down"])


def test_outage_during_pause_does_not_warn(simulator):
    simulator.configure_jobs(DAILY)
    add_action(simulator, "pause", "03-01 03:00")
    simulator.advance_clock_to("03-01 01:59")
    with simulator.simulate_outage(600):
        pass
    assert simulator.evaluate_at("03-01 04:00") == []


def test_pause_suppresses_invalid_record(daily_job):
    daily_job.client.set("JobDownException:j", "soon")
    add_action(daily_job, "pause", "03-01 12:00")
    assert (daily_job.get_alert_states(), daily_job.evaluate_at("03-01 12:00")) == ([], ["invalid"])


def test_pause_is_restored_after_data_loss(daily_job):
    simulate_missed_run(daily_job)
    add_action(daily_job, "pause", "03-01 12:00")
    daily_job.get_alert_states()
    daily_job.restore_backup({})
    assert daily_job.evaluate_at("03-01 03:00") == daily_job.get_read_only_alert_states() == []


def test_future_dated_ack_does_not_suppress_later_failure(daily_job):
    daily_job.step_redis_clock(3600)
    add_actions(daily_job.connection, [OperatorAction("ack", daily_job.now + 3600, "ann", "j")])
    daily_job.get_alert_states()
    daily_job.step_redis_clock(-3600)
    daily_job.get_alert_states()
    daily_job.advance_clock_to(daily_job.now + 10)
    simulate_failure(daily_job)
    assert daily_job.get_alert_states() == ["failed"]
    daily_job.restart_exporter()
    assert daily_job.get_alert_states() == daily_job.get_read_only_alert_states() == ["failed"]


@pytest.mark.parametrize("report_method", ["run", "plain_keys"])
def test_too_fast_success_warns_until_normal_success(simulator, report_method):
    simulator.configure_jobs({"every": "1h", "min_duration": "1m"})

    def report_success(seconds):
        simulator.advance_clock_to(simulator.now + 600)
        if report_method == "run":
            simulator.report_run(seconds=seconds)
        else:
            simulator.set_plain_keys(seconds, clock_offset=-seconds)
        return simulator.get_alert_states()

    assert [report_success(seconds) for seconds in (60, 59.9, 2, 61)] == [[], *[["too_fast"]] * 2, []]


def test_short_failure_neither_sets_nor_clears_too_fast(simulator):
    simulator.configure_jobs({"every": "1h", "min_duration": "1m", "failure_threshold": 9})
    for outcome, seconds, expected_states in ("failure", 1, []), ("success", 1, ["too_fast"]):
        simulator.advance_clock_to(simulator.now + 600)
        simulator.report_run(outcome, seconds)
        assert simulator.get_alert_states() == expected_states
    simulator.advance_clock_to(simulator.now + 600)
    simulator.report_run("failure", 100)
    assert simulator.get_alert_states() == ["too_fast"]


def test_skip_dates_exclude_fire_times_in_job_timezone(simulator):
    job = {"cron": "30 0 * * *", "timezone": "Asia/Tokyo", "skip_dates": ["2027-03-02", "spring"]}
    simulator.configure_jobs(job, calendars={"spring": ["2027-03-03..2027-03-04", "2027-03-06"]})
    assert (simulator.evaluate_at("03-04 15:33"), simulator.evaluate_at("03-04 15:33:01")) == ([], ["down"])
    simulator.report_run()
    assert (simulator.evaluate_at("03-06 15:33"), simulator.evaluate_at("03-06 15:33:01")) == ([], ["down"])


@pytest.mark.parametrize("schedule", ["0 1 * * *", "0 02 * * *"])
def test_reschedule_during_pause_keeps_earlier_missed_run(daily_job, schedule):
    simulate_missed_run(daily_job)
    add_action(daily_job, "pause", "03-01 12:00")
    daily_job.configure_jobs({"cron": schedule})
    assert daily_job.evaluate_at("03-01 12:00") == ["down"]


def test_reschedule_during_pause_keeps_earlier_overrun(simulator):
    simulator.configure_jobs({"cron": "0 * * * *"})
    simulator.advance_clock_to("03-01 02:30")
    simulator.report_run(seconds=5400)
    add_action(simulator, "pause", "03-01 02:45")
    simulator.configure_jobs({"cron": "0 */1 * * *"})
    assert simulator.evaluate_at("03-01 02:50") == ["timeout"]


@pytest.mark.parametrize("schedule", [{"every": "1h"}, {"cron": "0 * * * *"}])
@pytest.mark.parametrize("kind", ["ack", "pause"])
def test_plain_key_overrun_stays_suppressed_when_next_run_starts(simulator, schedule, kind):
    simulator.configure_jobs(schedule | {"timeout": "1m"})
    simulator.advance_clock_to("03-01 00:59")
    if kind == "pause":
        add_action(simulator, "pause", "03-01 01:30")
    simulator.advance_clock_to("03-01 01:02")
    simulate_plain_key_overrun(simulator)
    if kind == "ack":
        add_action(simulator, "ack")
    assert simulator.evaluate_at("03-01 02:00") == []
    simulator.set_plain_keys()
    assert simulator.evaluate_at("03-01 02:00:30") == []


def test_pause_without_fire_time_does_not_postpone_periodic_job(simulator):
    simulator.configure_jobs({"every": "1h"})
    simulator.report_run(seconds=0)
    add_action(simulator, "pause", "03-01 00:50")
    assert (simulator.evaluate_at("03-01 01:03"), simulator.evaluate_at("03-01 01:03:01")) == ([], ["down"])


@pytest.mark.parametrize(
    ("zone", "day", "previous_start", "expected_due"),
    [
        ("America/Havana", "2027-03-14", "03-13 05:30", "03-15 04:30"),  # midnight is skipped
        ("America/Havana", "2027-11-07", "11-06 04:30", "11-08 05:30"),  # midnight occurs twice
        ("Europe/Berlin", "2027-03-28", "03-26 23:30", "03-28 22:30"),
        ("Europe/Berlin", "2027-10-31", "10-29 22:30", "10-31 23:30"),
    ],
)
def test_skip_date_covers_whole_day_across_dst_transition(simulator, zone, day, previous_start, expected_due):
    simulator.set_time(previous_start)
    simulator.configure_jobs({"cron": "30 0 * * *", "timezone": zone, "skip_dates": [day]})
    simulator.report_run(seconds=0)
    assert simulator.get_shard_views()[0].status.due_at == parse_test_time(expected_due)


@pytest.mark.parametrize("schedule", [{"every": "1h"}, {"cron": "0 * * * *"}])
@pytest.mark.parametrize(
    ("pause_start", "pause_end", "expected_states"),
    [("01:01", "05:30", []), ("01:01", "01:30", ["down"]), ("01:04", "05:30", ["down"])],
)
def test_pause_starting_within_grace_excludes_pending_fire_time(
    simulator, schedule, pause_start, pause_end, expected_states
):
    simulator.configure_jobs(schedule)
    simulator.report_run(seconds=0)
    simulator.advance_clock_to(f"03-01 {pause_start}")
    add_action(simulator, "pause", f"03-01 {pause_end}")
    assert simulator.evaluate_at(f"03-01 {pause_end}") == expected_states
    assert simulator.evaluate_at("03-01 06:34") == ["down"]


def test_run_interrupted_by_outage_during_pause_does_not_warn(simulator):
    simulator.configure_jobs(DAILY)
    add_action(simulator, "pause", "03-01 03:00")
    simulator.advance_clock_to("03-01 02:00")
    simulator.send_report("start", RUN_ID, elapsed=0)
    with simulator.simulate_outage(600):
        pass
    assert simulator.evaluate_at("03-01 04:00") == []


@pytest.mark.parametrize("paused_again_at", ["01:20", "01:40"])
def test_failures_in_repeated_pauses_do_not_alert(simulator, paused_again_at):
    simulator.configure_jobs({"cron": "0 * * * *"})
    add_action(simulator, "pause", "03-01 01:30")
    simulator.advance_clock_to("03-01 01:00")
    simulate_failure(simulator)
    simulator.advance_clock_to(f"03-01 {paused_again_at}")
    add_action(simulator, "pause", "03-01 02:30")
    simulator.advance_clock_to("03-01 02:00")
    simulate_failure(simulator)
    assert simulator.evaluate_at("03-01 02:31") == []


@pytest.fixture(params=["ack", "pause"])
def next_plain_run(request, simulator):
    """Return a simulator in which a run started at 02:00, after a too-fast run that an ack or a pause suppressed."""
    simulator.configure_jobs(DAILY | {"min_duration": "1m"})
    if request.param == "pause":
        add_action(simulator, "pause", "03-01 12:00")
    simulator.advance_clock_to("03-01 02:00:02")
    simulator.set_plain_keys(2, clock_offset=-2)
    if request.param == "ack":
        add_action(simulator, "ack")
    assert simulator.get_alert_states() == []
    simulator.advance_clock_to("03-02 02:00")
    simulator.set_plain_keys()
    return simulator


def test_plain_key_too_fast_stays_suppressed_during_next_run(next_plain_run):
    simulator = next_plain_run
    assert simulator.evaluate_at("03-02 02:00:01") == simulator.evaluate_at("03-02 02:10") == []
    simulator.restart_exporter()
    assert simulator.evaluate_at("03-02 02:20") == simulator.get_read_only_alert_states() == []
    simulator.set_plain_keys(1200, clock_offset=-1200)
    assert simulator.evaluate_at("03-02 12:00") == []


def test_new_plain_key_too_fast_duration_warns_immediately(next_plain_run):
    next_plain_run.client.set("JobDurationMillis:j", 2001)
    assert next_plain_run.evaluate_at("03-02 02:00:03") == ["too_fast"]


def test_too_fast_duration_equal_to_suppressed_value_still_warns(next_plain_run):
    simulator = next_plain_run
    assert (simulator.evaluate_at("03-02 02:59:59"), simulator.evaluate_at("03-02 03:00:01")) == ([], ["too_fast"])
    simulator.advance_clock_to("03-03 02:00")
    simulator.set_plain_keys()
    assert simulator.evaluate_at("03-03 02:00:03") == ["too_fast"]


def test_pause_covers_stored_streak_without_start_time_after_paused_success(daily_job):
    add_action(daily_job, "pause", "03-01 12:00")
    for outcome in "success", "failure", "failure":
        daily_job.report_run(outcome)
        daily_job.advance_clock_to(daily_job.now + 60)
    delete_failure_details(daily_job)
    assert daily_job.evaluate_at("03-01 12:00") == []


def delete_failure_details(simulator):
    """Remove two fields that are optional in format 1."""
    key = "jobwatch:{JobDownException:j}"
    record = json.loads(simulator.client.get(key))
    del record["failing_since"], record["last_failure"]
    simulator.client.set(key, json.dumps(record))


def test_pause_does_not_cover_stored_streak_without_start_time(daily_job):
    for _ in range(2):
        simulate_failure(daily_job)
    delete_failure_details(daily_job)
    add_action(daily_job, "pause", "03-01 12:00")
    simulate_failure(daily_job)
    assert daily_job.evaluate_at("03-01 12:00") == ["failed"]
