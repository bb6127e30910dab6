"""What an ack covers of an open run, and when a run is slow."""

import json

import pytest

from tests.evaluation.test_failure_streaks import start_run
from tests.evaluation.test_operator_overrides import add_action
from tests.support.helpers import read_run_record

DAILY = {"cron": "0 2 * * *"}


def test_ack_of_one_shard_keeps_timeout_of_another(simulator):
    simulator.configure_jobs(DAILY | {"shards": ["a", "b"], "timeout": "1h"})
    simulator.advance_clock_to("03-01 02:00:01")
    simulator.report_run("failure", shard="a")
    simulator.send_report("start", shard="b")
    add_action(simulator, "ack")
    assert [view.states for view in simulator.get_shard_views()] == [("acknowledged",), ("running",)]
    assert simulator.evaluate_at("03-01 03:00:02") == ["timeout"]


def test_run_that_finishes_over_limit_after_ack_alerts(simulator):
    simulator.configure_jobs(DAILY | {"timeout": "1m"})
    simulator.advance_clock_to("03-01 02:00")
    run_id = start_run(simulator)
    add_action(simulator, "ack")
    simulator.advance_clock_to("03-01 02:02")
    simulator.send_report("success", run_id, elapsed=120)
    assert simulator.get_alert_states() == ["timeout"]


def test_run_killed_just_after_ack_alerts(simulator):
    simulator.configure_jobs(DAILY)
    simulator.advance_clock_to("03-01 02:00")
    start_run(simulator)
    add_action(simulator, "ack")
    assert simulator.evaluate_at("03-01 02:01:01") == ["failed"]


def test_acknowledged_overrun_does_not_hide_later_one(simulator):
    simulator.configure_jobs(DAILY | {"timeout": "10s"})
    simulator.advance_clock_to("03-01 02:00")
    start_run(simulator)
    simulator.advance_clock_to("03-01 02:00:15")
    add_action(simulator, "ack")
    start_run(simulator)
    assert (simulator.get_alert_states(), simulator.evaluate_at("03-01 02:00:30")) == ([], ["timeout"])
    status = simulator.get_shard_views()[0].status
    assert (status.get_running_duration(simulator.now), status.timeout) == (13, 10)


def start_run_after_successes(simulator, durations, **settings):
    """Report one success a day for each of `durations`, and start a pinged run at the next fire time."""
    simulator.configure_jobs(DAILY | settings)
    fire_time = simulator.now + 2 * 3600
    for duration in durations:
        simulator.advance_clock_to(fire_time + duration)
        simulator.report_run(seconds=duration)
        fire_time += 86_400
    simulator.advance_clock_to(fire_time)
    simulator.send_report("start")
    return fire_time


@pytest.mark.parametrize(
    ("durations", "slow_limit"),
    [([120] * 5, 720), ([1200, *[60] * 30], 3600), ([1200, *[60] * 64], 660)],
    ids=["margin", "factor", "old run is forgotten"],
)
def test_run_is_slow_past_longest_recent_success(simulator, durations, slow_limit):
    start = start_run_after_successes(simulator, durations)
    assert (simulator.evaluate_at(start + slow_limit), simulator.evaluate_at(start + slow_limit + 1)) == ([], ["slow"])
    [view] = simulator.get_shard_views()
    assert (view.problems, view.warnings) == ([], ["slow"])
    simulator.send_report("success")
    assert simulator.get_alert_states() == []


@pytest.mark.parametrize(("success_count", "settings"), [(4, {}), (5, {"timeout": "10h"})])
def test_run_is_not_slow_with_few_successes_or_timeout(simulator, success_count, settings):
    start = start_run_after_successes(simulator, [120] * success_count, **settings)
    assert simulator.evaluate_at(start + 5 * 3600) == []


@pytest.mark.parametrize(("elapsed", "expected_states"), [(7200, []), (7201, ["slow"])])
def test_longest_duration_is_migrated_from_history(simulator, elapsed, expected_states):
    start = start_run_after_successes(simulator, [2400] * 5 + [60])
    record = read_run_record(simulator.client, "j")
    del record["longest"], record["open"]  # as release 0.2.0 stores it
    simulator.client.set("jobwatch:{JobDownException:j}", json.dumps(record))
    simulator.send_report("start")
    assert simulator.evaluate_at(start + elapsed) == expected_states


def test_ack_of_slow_run_keeps_its_timeout(simulator):
    start = start_run_after_successes(simulator, [120] * 5)
    simulator.advance_clock_to(start + 3600)
    assert simulator.get_shard_views()[0].format_reason(simulator.now) == (
        "its longest recent run took 2 min; running for 1 h, limit 1 d"
    )
    add_action(simulator, "ack")
    assert (simulator.get_alert_states(), simulator.evaluate_at(start + 86_401)) == ([], ["timeout"])
