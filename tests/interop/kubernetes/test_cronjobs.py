"""Real CronJob and Job controllers, monitored by real exporters.

A CronJob fires at most once a minute, so all tests run concurrently, each on its own thread and in its own namespace.
No test waits for more than two fire times.
"""

import json
import time
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlencode

import pytest

from jobwatch_exporter.demo.servers import start_prometheus
from tests.interop.kubernetes.control_plane import ControlPlane
from tests.interop.kubernetes.harness import ExporterReplicas, NamespaceHarness, poll_until, sleep_past_fire_time
from tests.support.helpers import fetch_url, resume_process, suspend_process

GRACE = 15
SHORT_GRACE_SETTINGS = {"grace": f"{GRACE}s", "timeout": "10m"}
DEFAULT_GRACE_SETTINGS = {"timeout": "10m"}
LEAP_DAY_SCHEDULE = "0 0 29 2 *"


def concurrent_test(scenario):
    """Turn `scenario` into a test that waits for its result. The fixture `scenario_futures` starts all scenarios."""

    def test(scenario_futures):
        scenario_futures[scenario].result()

    test.scenario = scenario
    return test


@pytest.fixture(scope="module")
def scenario_futures(request, tmp_path_factory):
    tests = [item.function for item in request.session.items if item.module is request.module]
    with (
        ThreadPoolExecutor(len(tests)) as pool,
        ControlPlane(tmp_path_factory.mktemp("kubernetes")) as control_plane,
    ):
        control_plane.start_controllers()
        shared_exporters = ExporterReplicas(
            control_plane, control_plane.admin_kubeconfig, replica_count=2, selector="monitored!=no"
        )
        yield {
            test.scenario: pool.submit(test.scenario, NamespaceHarness(control_plane), shared_exporters)
            for test in tests
        }


def start_dedicated_exporter(namespace, server=None):
    return ExporterReplicas(
        namespace.control_plane, namespace.create_reader_kubeconfig(server), namespaces=[namespace.name]
    )


@concurrent_test
def test_two_replicas_count_each_run_once(namespace, exporters):
    name = namespace.create_cronjob(settings=DEFAULT_GRACE_SETTINGS)
    job = namespace.wait_for_job()
    poll_until(lambda: exporters.is_running(name))
    namespace.finish_pod(job)
    namespace.finish_pod(namespace.wait_for_job(), "Failed")
    poll_until(lambda: exporters.get_run_counts(name)[1])
    assert exporters.get_run_counts(name) == (1, 1)
    assert exporters.get_metric_value("job_last_duration_seconds", name) is not None


@concurrent_test
def test_failed_job_alerts_with_reason_until_next_success(namespace, exporters):
    name = namespace.create_cronjob(settings=DEFAULT_GRACE_SETTINGS)
    namespace.finish_pod(namespace.wait_for_job(), "Failed")
    assert "BackoffLimitExceeded" in poll_until(lambda: exporters.get_states(name).get("failed"))
    namespace.finish_pod(namespace.wait_for_job())
    assert poll_until(lambda: exporters.is_ok(name))


@concurrent_test
def test_retried_pod_is_not_failure(namespace, exporters):
    name = namespace.create_cronjob(settings=DEFAULT_GRACE_SETTINGS, job_spec={"backoffLimit": 1})
    job = namespace.finish_pod(namespace.wait_for_job(), "Failed")
    poll_until(lambda: exporters.is_running(name))
    namespace.wait_for_pod(job)
    exporters.wait_until_stored()
    assert (exporters.is_running(name), exporters.is_ok(name)) == (True, True)
    namespace.finish_pod(job)
    assert exporters.wait_for_run_counts(name, 1) == (1, 0)


@concurrent_test
def test_exceeded_deadline_is_failure(namespace, exporters):
    name = namespace.create_cronjob(settings=DEFAULT_GRACE_SETTINGS, job_spec={"activeDeadlineSeconds": 3})
    assert "DeadlineExceeded" in poll_until(lambda: exporters.get_states(name).get("failed"))


@concurrent_test
def test_fire_time_skipped_by_forbid_is_not_missed(namespace, exporters):
    name = namespace.create_cronjob(settings=SHORT_GRACE_SETTINGS, concurrencyPolicy="Forbid")
    sleep_past_fire_time(job := namespace.wait_for_job(), 60 + GRACE + 3)
    assert (len(namespace.list_jobs()), exporters.is_ok(name)) == (1, True)
    namespace.finish_pod(job)
    namespace.wait_for_job()  # the controller immediately creates the skipped Job
    assert exporters.wait_for_run_counts(name, 1) == (1, 0)
    assert poll_until(lambda: exporters.is_running(name))


@concurrent_test
def test_hung_job_blocking_next_run_times_out(namespace, exporters):
    name = namespace.create_cronjob(concurrencyPolicy="Forbid")
    sleep_past_fire_time(namespace.wait_for_job(), 60)
    assert poll_until(lambda: "timeout" in exporters.get_states(name))


@concurrent_test
def test_replaced_job_fails_and_successor_runs(namespace, exporters):
    name = namespace.create_cronjob(settings=DEFAULT_GRACE_SETTINGS, concurrencyPolicy="Replace")
    namespace.wait_for_job()
    successor = namespace.wait_for_job()
    assert "Replace" in poll_until(lambda: exporters.get_states(name).get("failed"))
    poll_until(lambda: exporters.is_running(name))
    namespace.finish_pod(successor)
    assert (exporters.wait_for_run_counts(name, 2), exporters.is_running(name)) == ((1, 1), False)


@concurrent_test
def test_manual_job_with_reused_name_is_counted(namespace, exporters):
    name = namespace.create_cronjob(schedule=LEAP_DAY_SCHEDULE)
    for run_count, phase in enumerate(("Failed", "Succeeded"), 1):
        namespace.run_kubectl("create", "job", "manual", "--from=cronjob/work")
        namespace.finish_pod(namespace.wait_for_job(), phase)
        exporters.wait_for_run_counts(name, run_count)
        namespace.run_kubectl("delete", "job", "manual")
    assert (exporters.get_run_counts(name), exporters.is_ok(name)) == ((1, 1), True)


@concurrent_test
def test_manual_job_does_not_suppress_next_missed_run(namespace, exporters):
    # The controller never meets a starting deadline of 0, so it creates no scheduled Job.
    name = namespace.create_cronjob(settings=SHORT_GRACE_SETTINGS, startingDeadlineSeconds=0)
    namespace.run_kubectl("create", "job", "manual", "--from=cronjob/work")
    namespace.finish_pod(namespace.wait_for_job())
    exporters.wait_for_run_counts(name, 1)
    assert poll_until(lambda: "down" in exporters.get_states(name))


@concurrent_test
def test_immediately_deleted_jobs_keep_outcomes(namespace, exporters):
    names = [
        namespace.create_cronjob(
            "limit", DEFAULT_GRACE_SETTINGS, successfulJobsHistoryLimit=0, failedJobsHistoryLimit=0
        ),
        namespace.create_cronjob("ttl", DEFAULT_GRACE_SETTINGS, job_spec={"ttlSecondsAfterFinished": 0}),
    ]
    for phase in "Succeeded", "Failed":
        finished_jobs = [namespace.finish_pod(namespace.wait_for_job(name), phase) for name in ("limit", "ttl")]
    finished_uids = {job["metadata"]["uid"] for job in finished_jobs}

    def list_job_uids():
        return [job["metadata"]["uid"] for job in namespace.list_jobs("limit") + namespace.list_jobs("ttl")]

    poll_until(lambda: finished_uids.isdisjoint(list_job_uids()))
    for name in names:
        assert exporters.wait_for_run_counts(name, 2) == (1, 1)
        assert "BackoffLimitExceeded" in exporters.get_states(name)["failed"]


@concurrent_test
def test_cronjob_changes_are_synced(namespace, exporters):
    name = namespace.create_cronjob(schedule=LEAP_DAY_SCHEDULE, startingDeadlineSeconds=600)
    assert poll_until(lambda: exporters.get_metric_value("job_grace_seconds", name)) == 780
    namespace.patch_cronjob({"spec": {"schedule": "30 2 * * *", "timeZone": "Europe/Berlin"}})
    poll_until(lambda: exporters.get_metric_value("job_info", name, timezone="Europe/Berlin", dialect="kubernetes"))
    namespace.patch_cronjob({"spec": {"suspend": True}})
    poll_until(lambda: exporters.get_metric_value("job_grace_seconds", name) is None)
    namespace.patch_cronjob({"spec": {"suspend": False}, "metadata": {"annotations": {"jobwatch/grace": "9"}}})
    assert poll_until(lambda: exporters.get_metric_value("job_grace_seconds", name)) == 9
    namespace.patch_cronjob({"metadata": {"labels": {"monitored": "no"}}})
    assert poll_until(lambda: "removed" in exporters.get_states(name))


@concurrent_test
def test_deleted_cronjob_leaves_no_alert_state(namespace, exporters):
    name = namespace.create_cronjob(settings=DEFAULT_GRACE_SETTINGS)
    poll_until(lambda: exporters.is_running(name))
    namespace.run_kubectl("delete", "cronjob", "work", "--cascade=foreground")
    poll_until(lambda: "removed" in exporters.get_states(name))
    namespace.create_cronjob(schedule=LEAP_DAY_SCHEDULE)
    poll_until(lambda: "removed" not in exporters.get_states(name))
    assert not exporters.is_running(name)
    exporters.wait_until_stored()
    assert (exporters.is_ok(name), exporters.get_run_counts(name)) == (True, (0, 0))


@concurrent_test
def test_fire_time_without_cronjob_is_excluded(namespace, exporters):
    name = namespace.create_cronjob(settings=SHORT_GRACE_SETTINGS)
    job = namespace.finish_pod(namespace.wait_for_job())
    exporters.wait_for_run_counts(name, 1)
    namespace.run_kubectl("delete", "cronjob", "work")
    assert poll_until(lambda: exporters.get_states(name).get("removed")).startswith("left the source kubernetes:")
    assert exporters.get_metric_value("job_seconds_since_last_run", name) is None
    sleep_past_fire_time(job, 60 + GRACE + 3)
    namespace.create_cronjob(settings=SHORT_GRACE_SETTINGS)
    poll_until(lambda: "removed" not in exporters.get_states(name))
    assert exporters.is_ok(name)


@concurrent_test
def test_runs_during_exporter_downtime_are_backfilled(namespace, _):
    exporter = start_dedicated_exporter(namespace)
    minute = time.gmtime(time.time() + 5).tm_min
    two_run_schedule = f"{(minute + 1) % 60},{(minute + 2) % 60} * * * *"
    phases = {"kept": "Failed", "succeeds": "Succeeded", "fails": "Failed"}
    names = [
        namespace.create_cronjob(
            cronjob_name,
            SHORT_GRACE_SETTINGS,
            schedule=two_run_schedule,
            successfulJobsHistoryLimit=history_limit,
            failedJobsHistoryLimit=history_limit,
        )
        for cronjob_name, history_limit in zip(phases, (2, 0, 0), strict=True)
    ]
    poll_until(lambda: all(map(exporter.is_running, names)))
    exporter.servers[0].kill()
    for _ in range(2):
        jobs = [namespace.finish_pod(namespace.wait_for_job(name), phase) for name, phase in phases.items()]
    poll_until(lambda: not namespace.list_jobs("succeeds") + namespace.list_jobs("fails"))
    sleep_past_fire_time(jobs[0], GRACE + 3)

    for _ in range(2):  # the second restart must not count any run twice
        exporter.servers[0].start()
        poll_until(lambda: exporter.is_source_up)
        exporter.wait_until_stored()
        # A CronJob's status records only the last of its deleted Jobs.
        assert list(map(exporter.wait_for_run_counts, names, (2, 1, 1), strict=True)) == [(0, 2), (1, 0), (0, 1)]
        poll_until(lambda: not any(map(exporter.is_running, names)))
        assert [set(exporter.get_states(name)) for name in names] == [{"failed"}, {"ok"}, {"failed"}]
        exporter.servers[0].kill()


def assert_outage_fires_no_job_alerts(namespace, exporter, start_outage, end_outage):
    """Keep the source down past a fire time and its grace period, and assert that only jobwatch's own alerts fire."""
    directory = exporter.config_path.parent
    prometheus = start_prometheus(directory, [exporter.servers[0].address])
    namespace.control_plane.enter_context(prometheus)

    def get_fired_alerts():
        query = urlencode({"query": "last_over_time(ALERTS[1h])"})
        _, body = fetch_url(f"http://{prometheus.address}/api/v1/query?{query}")
        return {series["metric"]["alertname"] for series in json.loads(body)["data"]["result"]}

    name = namespace.create_cronjob(settings=SHORT_GRACE_SETTINGS)
    namespace.finish_pod(namespace.wait_for_job())
    exporter.wait_for_run_counts(name, 1)
    start_outage()
    poll_until(lambda: not exporter.is_source_up)
    sleep_past_fire_time(namespace.finish_pod(namespace.wait_for_job()), GRACE + 5)
    poll_until(lambda: "JobwatchSourceDown" in get_fired_alerts())
    end_outage()
    assert exporter.wait_for_run_counts(name, 2) == (2, 0)
    poll_until(lambda: exporter.is_ok(name))
    assert {alert for alert in get_fired_alerts() if not alert.startswith("Jobwatch")} == set()


@concurrent_test
def test_api_server_outage_fires_no_job_alerts(namespace, _):
    server = namespace.control_plane.start_api_server()
    assert_outage_fires_no_job_alerts(namespace, start_dedicated_exporter(namespace, server), server.kill, server.start)


@concurrent_test
def test_revoked_permissions_fire_no_job_alerts(namespace, _):
    def revoke_reader_role():
        namespace.run_kubectl("delete", "rolebinding", "reader")

    assert_outage_fires_no_job_alerts(
        namespace, start_dedicated_exporter(namespace), revoke_reader_role, namespace.grant_reader_role
    )


@concurrent_test
def test_hung_api_server_marks_source_down(namespace, _):
    server = namespace.control_plane.start_api_server()
    exporter = start_dedicated_exporter(namespace, server)
    suspend_process(server)
    poll_until(lambda: not exporter.is_source_up)
    resume_process(server)
    assert poll_until(lambda: exporter.is_source_up)


@concurrent_test
def test_expired_watch_relists_without_warning(namespace, _):
    # Without its cache, the server sends no bookmarks and has only etcd's history.
    server = namespace.control_plane.start_api_server("--watch-cache=false")
    exporter = start_dedicated_exporter(namespace, server)
    for unrelated_name in "first", "second":  # advance etcd's revision past that of the Job watch
        namespace.create_cronjob(unrelated_name, schedule=LEAP_DAY_SCHEDULE)
    namespace.control_plane.compact_etcd()
    poll_until(lambda: namespace.get_audited_requests(server).count(("list", "jobs")) > 1)
    name = namespace.create_cronjob("third", schedule=LEAP_DAY_SCHEDULE)
    poll_until(lambda: exporter.get_states(name))
    assert "WARNING" not in exporter.servers[0].log.read_text()


@concurrent_test
def test_idle_cluster_sends_only_watch_requests(namespace, _):
    name = namespace.create_cronjob(schedule=LEAP_DAY_SCHEDULE)
    exporter = start_dedicated_exporter(namespace)
    poll_until(lambda: exporter.get_states(name) and namespace.get_audited_requests().count(("watch", "jobs")) >= 3)
    non_watch_requests = [request for request in namespace.get_audited_requests() if request[0] != "watch"]
    assert non_watch_requests == [("list", "cronjobs"), ("list", "jobs")]
