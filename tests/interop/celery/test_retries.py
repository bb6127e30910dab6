"""Test what a real Celery worker reports for each way of retrying a task."""

from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import pytest

from jobwatch_exporter.storage.connection import RedisConnection
from jobwatch_exporter.storage.redis_url import parse_redis_url
from tests.support.helpers import get_status_json, wait_until
from tests.support.published_jobs import read_finished_runs, read_published_jobs

APPS_DIRECTORY = Path(__file__).parent / "apps"


@pytest.fixture(scope="module")
def deployment(start_celery, start_module_redis, module_exit_stack):
    broker_url, redis_url = (f"redis://{start_module_redis().address}/0" for _ in range(2))
    connection = module_exit_stack.enter_context(closing(RedisConnection(parse_redis_url(redis_url))))
    environment = {"CELERY_BROKER_URL": broker_url, "JOBWATCH_REDIS_URL": redis_url}
    worker = start_celery(APPS_DIRECTORY, "retries", "worker", "--concurrency=2", "--without-mingle", **environment)
    start_celery(APPS_DIRECTORY, "retries", "beat", **environment)
    wait_until(
        lambda: read_published_jobs(connection) and read_finished_runs(connection, "unlimited_retries"), timeout=90
    )
    return SimpleNamespace(connection=connection, redis_url=redis_url, worker=worker)


def wait_for_outcomes(deployment, job_name, run_count):
    """Return the sorted outcomes and errors of the job's runs, once `run_count` of them have finished."""
    wait_until(lambda: len(read_finished_runs(deployment.connection, job_name)) >= run_count)
    return sorted((run.outcome, run.error) for run in read_finished_runs(deployment.connection, job_name))


@pytest.mark.parametrize(
    ("job_name", "expected_outcomes"),
    [
        ("autoretry", [("failure", "ConnectionError"), ("retry", "ConnectionError")]),
        ("without_exc", [("failure", "MaxRetriesExceededError"), ("retry", "KeyError")]),
        ("without_exception", [("retry", "Retry"), ("success", None)]),
        ("without_throw", [("retry", "ZeroDivisionError"), ("success", None)]),
        ("without_throw_then_ignore", [("retry", "Retry"), ("success", None)]),
        ("custom_headers", [("retry", "OSError"), ("success", None)]),
        ("retry_without_message", [("retry", "Retry")]),
        ("unpublishable_retry", [("failure", "SerializerNotInstalled")]),
        ("requeue_after_ack", [("failure", "OSError")]),
        ("replaced", [("failure", "KeyError"), ("unknown", None)]),
        ("exits", [("killed", "SystemExit")]),
    ],
)
def test_each_try_reports_outcome_and_error(deployment, job_name, expected_outcomes):
    assert wait_for_outcomes(deployment, job_name, len(expected_outcomes)) == expected_outcomes


@pytest.mark.parametrize("job_name", ["expired_retry", "revoked_retry"])
def test_discarded_retry_leaves_retry_as_last_outcome(deployment, job_name):
    wait_until(lambda: f"Discarding revoked task: retries.{job_name}" in deployment.worker.log.read_text())
    assert wait_for_outcomes(deployment, job_name, 1) == [("retry", "OSError")]


def test_task_with_unlimited_retries_reports_only_retries(deployment):
    assert set(wait_for_outcomes(deployment, "unlimited_retries", 2)) == {("retry", "ConnectionError")}


def test_task_with_unlimited_retries_fails_at_next_fire_time(deployment, write_config):
    config_path = write_config(f"redis: {{url: '{deployment.redis_url}'}}")
    wait_for_outcomes(deployment, "retry_without_message", 1)
    wait_until(lambda: get_status_json(config_path)["unlimited_retries", ""]["state"] == "failed")
    assert get_status_json(config_path)["retry_without_message", ""]["state"] == "ok"  # next due in an hour
