import pytest

from tests.alerts.scenario import (
    EXPORTER_HEALTHY,
    JOB_DOWN,
    JOB_FAILED,
    JOB_HEALTHY,
    JOB_INVALID,
    JOB_TIMED_OUT,
    build_state_series,
)


@pytest.fixture(autouse=True)
def healthy_exporter(scenario):
    scenario.add_metrics(EXPORTER_HEALTHY)


@pytest.mark.parametrize(
    ("alert", "metrics_at_limit", "metrics_over_limit"),
    [
        ("JobDown", {"job_seconds_since_last_run": 240}, {"job_seconds_since_last_run": 240.1}),
        ("JobTimeout", {"job_running_seconds": 60}, {"job_running_seconds": 60.1}),
        (
            "JobTimeout",
            {"job_last_duration_seconds": 7200, "job_last_timeout_seconds": 7200},
            {"job_last_duration_seconds": 7200.1},
        ),
        ("JobFailed", {}, JOB_FAILED),
    ],
    ids=["down", "open run", "finished run", "failures"],
)
def test_job_alert_fires_immediately_over_limit_and_resolves(scenario, alert, metrics_at_limit, metrics_over_limit):
    scenario.add_metrics(JOB_HEALTHY | metrics_at_limit, job_name="sync")
    scenario.add_metrics(metrics_over_limit, 1, 2, job_name="sync")
    scenario.assert_firing({0: [], 1: [alert], 2: []})


def test_start_delay_shifts_deadline(scenario):
    for name, seconds_since_run, delay in [("by-hand", 211, 30), ("early", 245, -5)]:
        gauges = {"job_seconds_since_last_run": seconds_since_run, "job_last_start_delay_seconds": delay}
        scenario.add_metrics(JOB_HEALTHY | gauges, job_name=name)
    scenario.assert_firing({0: ["by-hand"]}, group_by="job_name")


def test_schedule_without_next_fire_time_does_not_alert(scenario):
    infinite_limits = {"job_interval_seconds": "+Inf", "job_timeout_seconds": "+Inf"}
    scenario.add_metrics(JOB_DOWN | infinite_limits | {"job_running_seconds": 1e6}, job_name="once")
    scenario.assert_firing({0: []})


def test_only_down_shard_fires(scenario):
    for shard, gauges in [("0", JOB_HEALTHY), ("1", JOB_DOWN), ("2", JOB_HEALTHY)]:
        scenario.add_metrics(gauges, job_name="sync", shard=shard)
    scenario.assert_firing({0: ["1"]}, group_by="shard")


def test_superseded_overrun_fires_for_five_minutes(scenario):
    scenario.add_metrics(JOB_HEALTHY, job_name="sync")
    scenario.add_metrics({"job_last_overrun_timestamp_seconds": 60}, 1, job_name="sync")
    scenario.assert_firing({0: [], 1: ["JobTimeout"], 5: ["JobTimeout"], 6: []})


def test_simultaneous_overruns_produce_one_alert(scenario):
    other_overruns = {"job_running_seconds": 70, "job_last_overrun_timestamp_seconds": 0}
    scenario.add_metrics(JOB_TIMED_OUT | other_overruns, job_name="sync")
    scenario.assert_firing({0: ["JobTimeout"]})


def test_never_reported_job_fires_warning_only(scenario):
    scenario.add_metrics(JOB_HEALTHY | {"job_never_reported": 1}, job_name="retired")
    scenario.add_metrics(JOB_DOWN | build_state_series("never_reported"), 1, job_name="retired")
    scenario.assert_firing({0: [], 1: ["JobNeverReported"]})


def test_formula_overrides_job_state_series(scenario):
    scenario.add_metrics(JOB_HEALTHY | build_state_series("down") | build_state_series("timeout"), job_name="sync")
    scenario.assert_firing({0: []})


def test_stale_cause_series_does_not_break_rule(scenario):
    """After a restart, Prometheus does not mark the series that have gone as stale."""
    state_series = (
        build_state_series("down", "due 02:00")
        | build_state_series("down", "due 03:00")
        | build_state_series("failed", "killed")
    )
    scenario.add_metrics(JOB_FAILED | JOB_DOWN | state_series, job_name="sync")
    scenario.assert_firing({0: ["JobDown", "JobFailed"]})


def test_invalid_record_fires_until_repaired(scenario):
    scenario.add_metrics(JOB_INVALID, 0, 1, job_name="sync")
    scenario.add_metrics(JOB_HEALTHY, 1, job_name="sync")
    scenario.assert_firing({0: ["JobRecordInvalid"], 1: []})


def test_unconfirmed_run_warns_until_resolved(scenario):
    scenario.add_metrics(JOB_HEALTHY, job_name="sync")
    scenario.add_metrics(build_state_series("unconfirmed"), 1, 2, job_name="sync")
    scenario.assert_firing({0: [], 1: ["JobUnconfirmed"], 2: []})


def test_unclaimed_report_warns_after_one_minute(scenario):
    scenario.add_metrics({"job_unclaimed": 1}, 0, 2, job_name="bakcup")
    scenario.assert_firing({0: [], 1: ["JobUnclaimed"], 2: []})


def test_unclaimed_alert_is_suppressed_while_catalogue_loads(scenario):
    scenario.add_metrics({"jobwatch_catalogue_complete": 0})
    scenario.add_metrics({"job_unclaimed": 1}, job_name="discovered")
    scenario.assert_firing({3: []})


def test_removed_job_resolves_alerts(scenario):
    scenario.add_metrics(JOB_DOWN | {"job_running_seconds": 70}, 0, 1, job_name="sync")
    scenario.assert_firing({0: ["JobDown", "JobTimeout"], 1: []})


def test_invalid_record_holds_existing_alerts(scenario):
    scenario.add_metrics(JOB_TIMED_OUT | JOB_FAILED | JOB_DOWN, 0, 1, job_name="sync")
    scenario.add_metrics(JOB_INVALID, 1, 10, job_name="sync")
    scenario.add_metrics(JOB_HEALTHY, 10, job_name="sync")
    scenario.assert_firing({9: ["JobDown", "JobTimeout", "JobFailed", "JobRecordInvalid"], 10: []})
