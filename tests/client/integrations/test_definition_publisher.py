"""Test `DefinitionPublisher` with a simulated clock."""

import pytest

from jobwatch_exporter.client.integrations.base import ScheduledJob
from jobwatch_exporter.client.integrations.definition_publisher import (
    RECONCILE_INTERVAL,
    REPLACEMENT_GRACE_PERIOD,
    DefinitionPublisher,
)
from jobwatch_exporter.storage import job_definitions
from tests.support.published_jobs import read_published_jobs, read_published_problems

JOBS_A, JOBS_B = ([ScheduledJob(name, {"every": 60.0})] for name in "ab")


@pytest.fixture
def create_publisher(redis_url):
    return lambda: DefinitionPublisher(redis_url, "celery:tasks", {"labels": {"team": "shop"}})


def test_unchanged_jobs_are_not_rewritten(create_publisher, connection):
    first_publisher, second_publisher = create_publisher(), create_publisher()
    first_publisher.publish_jobs(JOBS_A, 0)
    second_publisher.publish_jobs(JOBS_A, 0)
    source_versions = job_definitions.read_versions(connection)
    for now in range(0, 1000, 30):
        first_publisher.publish_jobs(JOBS_A, now)
        second_publisher.publish_jobs(JOBS_A, now)
    assert job_definitions.read_versions(connection) == source_versions


def test_jobs_are_republished_after_redis_data_loss(create_publisher, connection, client):
    (publisher := create_publisher()).publish_jobs(JOBS_A, 0)
    client.flushall()
    publisher.publish_jobs(JOBS_A, RECONCILE_INTERVAL)
    assert list(read_published_jobs(connection)) == ["a"]


def test_old_release_in_rolling_deploy_does_not_restore_jobs(create_publisher, connection):
    (old_publisher := create_publisher()).publish_jobs(JOBS_A, 0)
    create_publisher().publish_jobs(JOBS_B, 10)
    for now in range(10, int(REPLACEMENT_GRACE_PERIOD), 5):
        old_publisher.publish_jobs(JOBS_A, now)
    assert (list(read_published_jobs(connection)), read_published_problems(connection)) == (["b"], {})


def test_shared_source_keeps_both_job_sets_and_reports_problem(create_publisher, connection):
    publisher_a, publisher_b = create_publisher(), create_publisher()
    for now in range(0, 3 * int(REPLACEMENT_GRACE_PERIOD), 30):
        publisher_a.publish_jobs(JOBS_A, now)
        publisher_b.publish_jobs(JOBS_B, now)
    assert sorted(read_published_jobs(connection)) == ["a", "b"]
    assert "pass a distinct `source` to each" in read_published_problems(connection)[""]


def test_invalid_setting_is_problem_and_job_is_still_published(redis_url, connection):
    DefinitionPublisher(redis_url, "celery:tasks", {"grace": object()}).publish_jobs(JOBS_A, 0)
    assert (list(read_published_jobs(connection)), read_published_problems(connection)["a"][:6]) == (["a"], "grace:")
