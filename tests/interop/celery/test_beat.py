"""Test `watch_celery` with a real beat and a prefork worker, each with its minimal Redis ACL."""

import time
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import pytest
from celery import Celery

from jobwatch_exporter.protocol.constants import LEASE_DURATION
from jobwatch_exporter.storage.connection import RedisConnection
from jobwatch_exporter.storage.redis_url import parse_redis_url
from jobwatch_exporter.storage.run_history import read_history
from tests.support.helpers import (
    get_acl_rules,
    get_doc_code_block,
    get_status_json,
    resume_process,
    suspend_process,
    wait_until,
)
from tests.support.published_jobs import read_finished_runs, read_job_runs, read_published_jobs, read_published_problems

APPS_DIRECTORY = Path(__file__).parent / "apps"


@pytest.fixture(scope="module")
def celery_deployment(start_celery, start_module_redis, module_exit_stack):
    broker_url, report_server = f"redis://{start_module_redis().address}/0", start_module_redis()
    connection = module_exit_stack.enter_context(
        closing(RedisConnection(parse_redis_url(f"redis://{report_server.address}/0")))
    )

    def start_with_acl_role(role, *arguments):
        connection.client.execute_command("ACL", "SETUSER", role, "on", ">x", *get_acl_rules(role))
        url = f"redis://{role}:x@{report_server.address}/0"
        return start_celery(APPS_DIRECTORY, "shop", *arguments, CELERY_BROKER_URL=broker_url, JOBWATCH_REDIS_URL=url)

    worker = start_with_acl_role("reporter", "worker", "--concurrency=2", "--without-mingle")
    beat = start_with_acl_role("register", "beat")
    wait_until(lambda: read_published_jobs(connection) and read_finished_runs(connection, "often"), timeout=90)
    return SimpleNamespace(
        connection=connection, redis_server=report_server, broker_url=broker_url, worker=worker, beat=beat
    )


def wait_for_outcomes(deployment, name, run_count):
    wait_until(lambda: len(read_finished_runs(deployment.connection, name)) >= run_count)
    return [(run.outcome, run.error) for run in read_job_runs(deployment.connection, name)]


def test_beat_publishes_entries_with_celery_dialect_and_timezone(celery_deployment):
    published_jobs = read_published_jobs(celery_deployment.connection)
    yearly_schedule = published_jobs["yearly"].schedule
    assert yearly_schedule.in_words() == "at 06:00 on the 1st to 7th of August, if that is Monday"
    assert (yearly_schedule.timezone, published_jobs["yearly"].source) == ("Europe/Berlin", "celery:shop")
    assert (published_jobs["often"].schedule.period, len(published_jobs)) == (0.5, 9)


def test_solar_entry_is_reported_as_problem(celery_deployment):
    assert list(read_published_problems(celery_deployment.connection)) == ["sunset"]
    wait_until(lambda: "jobwatch does not monitor 'sunset'" in celery_deployment.beat.log.read_text())


def test_failure_is_reported_once_with_exception(celery_deployment):
    assert wait_for_outcomes(celery_deployment, "fails", 1) == [("failure", "KeyError")]
    assert "no such order" in read_job_runs(celery_deployment.connection, "fails")[0].output


def test_retry_is_not_failure(celery_deployment):
    retry_outcomes = [("retry", "OSError")] * 2
    assert sorted(wait_for_outcomes(celery_deployment, "recovers", 3)) == [*retry_outcomes, ("success", None)]
    assert sorted(wait_for_outcomes(celery_deployment, "gives-up", 3)) == [("failure", "OSError"), *retry_outcomes]


def test_only_task_with_exhausted_retries_evaluates_as_failed(celery_deployment, write_config):
    for name, run_count in ("recovers", 3), ("skips", 1), ("gives-up", 3):
        wait_for_outcomes(celery_deployment, name, run_count)
    shard_statuses = get_status_json(
        write_config(f"redis: {{url: 'redis://{celery_deployment.redis_server.address}/0'}}")
    )
    states = [shard_statuses[name, ""]["state"] for name in ("recovers", "skips", "gives-up")]
    assert states == ["ok", "ok", "failed"]


def test_ignored_message_has_unknown_outcome(celery_deployment):
    assert wait_for_outcomes(celery_deployment, "skips", 1) == [("unknown", None)]


def test_rejected_message_is_failure_unless_requeued(celery_deployment):
    assert sorted(wait_for_outcomes(celery_deployment, "rejects", 2)) == [("failure", "Reject"), ("retry", "Reject")]


def test_lost_worker_is_killed_run_after_lease_expires(celery_deployment):
    wait_until(lambda: "WorkerLostError" in celery_deployment.worker.log.read_text())
    [run] = read_history(celery_deployment.connection, "dies", "", now=time.time() + LEASE_DURATION + 1)
    assert run.outcome == "killed"


def test_unscheduled_call_is_not_reported(celery_deployment):
    with Celery(broker=celery_deployment.broker_url, set_as_current=False) as app:
        async_result = app.send_task("shop.raise_key_error", ignore_result=True)
    wait_until(lambda: f"[{async_result.id}] raised" in celery_deployment.worker.log.read_text())
    assert wait_for_outcomes(celery_deployment, "fails", 1) == [("failure", "KeyError")]
    assert wait_for_outcomes(celery_deployment, "parent", 1) == [("success", None)]


def test_beat_and_worker_continue_during_redis_hang(celery_deployment):
    def count_succeeded_tasks():
        return celery_deployment.worker.log.read_text().count("succeeded")

    suspend_process(celery_deployment.redis_server)
    try:
        initial_count = count_succeeded_tasks()
        wait_until(lambda: count_succeeded_tasks() >= initial_count + 6)
    finally:
        resume_process(celery_deployment.redis_server)
    resume_time = time.time()
    wait_until(
        lambda: read_finished_runs(celery_deployment.connection, "often")[-1].start_timestamp_seconds > resume_time
    )


def test_custom_scheduler_publishes_beat_schedule_entries(start_celery, connection, redis_url):
    arguments = "beat", "-S", "shop:DueEntriesScheduler"
    with start_celery(APPS_DIRECTORY, "shop", *arguments, CELERY_BROKER_URL=redis_url) as beat:
        assert len(wait_until(lambda: read_published_jobs(connection), timeout=90)) == 9
        assert "monitors only the beat_schedule entries of DueEntriesScheduler" in beat.log.read_text()


def test_documented_example_runs_with_embedded_beat(start_celery, connection, redis_url, tmp_path):
    (tmp_path / "tasks.py").write_text(get_doc_code_block("python-schedulers", "Celery"))
    worker = start_celery(tmp_path, "tasks", "worker", "-B", "-c1", CELERY_BROKER_URL=redis_url)
    with worker:
        assert wait_until(lambda: read_finished_runs(connection, "refresh"), timeout=90)[0].outcome == "success"
        assert sorted(wait_until(lambda: read_published_jobs(connection))) == ["invoice", "refresh"]
