"""The cause and reason texts of shard states."""

import pytest

from jobwatch_exporter.evaluation.states import STATES


@pytest.mark.parametrize(
    ("report_fields", "expected_reason"),
    [
        ({}, "the last run failed at 02:00"),
        ({"host": "db1"}, "the last run failed on db1 at 02:00"),
        ({"exit_status": 1, "error": "gzip"}, "the last run failed: exit 1 (gzip), at 02:00"),
        ({"host": "db1", "exit_status": 28}, "the last run failed: exit 28 on db1, at 02:00"),
        ({"error": "failedJob"}, "the last run failed: failedJob, at 02:00"),
    ],
)
def test_failure_reason_includes_reported_details(simulator, report_fields, expected_reason):
    simulator.configure_jobs({"cron": "0 2 * * *"})
    simulator.advance_clock_to("03-01 02:00")
    simulator.report_run("failure", **report_fields)
    assert [shard_view.format_reason(simulator.now) for shard_view in simulator.get_shard_views()] == [expected_reason]


def test_only_down_cause_mentions_never_reported(simulator):
    simulator.configure_jobs({"cron": "0 2 * * *"})
    simulator.advance_clock_to("03-01 02:10")
    [shard_view] = simulator.get_shard_views()
    assert [STATES[name].format_cause(shard_view.job, shard_view.status) for name in ("never_reported", "down")] == [
        "due 2027-03-01 02:00 UTC",
        "due 2027-03-01 02:00 UTC, has never reported",
    ]
