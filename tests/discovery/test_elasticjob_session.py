"""Discovery of ElasticJob job definitions from a real ZooKeeper, through the job catalogue."""

import json
import logging
import sys

import pytest
from kazoo.security import make_digest_acl

from jobwatch_exporter.config.loader import load_config
from jobwatch_exporter.discovery import source_runner
from jobwatch_exporter.sources.elasticjob import session
from tests.support.helpers import ROOT, resume_process, run_jobwatch, suspend_process, wait_until

FIELD_CASES = [
    case["input"]
    for case in map(json.loads, (ROOT / "tests/data/field-cases.jsonl").read_text().splitlines())
    if case["kind"] == "elasticjob"
]


@pytest.fixture(autouse=True)
def short_backoff(monkeypatch):
    monkeypatch.setattr(source_runner, "MAX_BACKOFF_SECONDS", 1)


@pytest.fixture
def catalogue(namespace, catalogue_factory, refresh_until):
    catalogue = catalogue_factory(namespace.build_config())
    refresh_until(catalogue, lambda: catalogue.sources_up[namespace.source_name])
    return catalogue


def test_job_uses_quartz_dialect_and_source_timezone(catalogue, namespace):
    job = catalogue.jobs["sync"]
    assert (job.schedule.dialect, job.schedule.timezone) == ("quartz", "Asia/Tokyo")
    assert (job.shards, job.source, job.is_reporting_optional) == (("0", "1"), namespace.source_name, True)
    assert catalogue.is_complete


def test_job_creation_update_and_deletion_are_synced(catalogue, namespace, refresh_until):
    namespace.put_node("/late/instances")
    namespace.put_job("new", timeZone="GMT+8")
    refresh_until(catalogue, lambda: "new" in catalogue.jobs)
    assert catalogue.jobs["new"].schedule.timezone == "UTC+08:00"
    namespace.put_job("late")
    namespace.put_job("new", shardingItemParameters="0=A")
    namespace.client.delete("/sync", recursive=True)
    expected = {"late": ("0", "1"), "new": ("0=A", "1")}
    refresh_until(catalogue, lambda: {name: job.shards for name, job in catalogue.jobs.items()} == expected)
    assert catalogue.removed_shards.keys() == {"sync:0", "sync:1"}


def test_shard_disabled_state_is_synced(catalogue, namespace, refresh_until):
    for _ in range(2):
        namespace.put_node("/sync/sharding/1/disabled")
        refresh_until(catalogue, lambda: catalogue.jobs["sync"].monitored_shards == ("0",))
        namespace.client.delete("/sync/sharding/1/disabled")
        refresh_until(catalogue, lambda: catalogue.jobs["sync"].monitored_shards == ("0", "1"))


def test_server_status_is_synced(catalogue, namespace, refresh_until):
    namespace.put_node("/sync/servers/10.0.0.1", b"DISABLED")
    namespace.put_node("/sync/servers/10.0.0.2", b"ENABLED")
    namespace.put_node("/sync/instances/10.0.0.1@-@7", ephemeral=True)
    refresh_until(catalogue, lambda: catalogue.jobs["sync"].disabled)
    namespace.put_node("/sync/servers/10.0.0.1", b"ENABLED")
    refresh_until(catalogue, lambda: not catalogue.jobs["sync"].disabled)


def test_invalid_job_is_reported_and_keeps_last_valid_definition(catalogue, namespace, refresh_until):
    namespace.put_node("/sync/config", b"[")
    namespace.put_job("bad-cron", cron="0 0 25 * * ?")
    namespace.put_job("good")
    refresh_until(catalogue, lambda: "good" in catalogue.jobs)
    assert catalogue.jobs.keys() == {"sync", "good"}
    assert [problem.job_name for problem in catalogue.problems] == ["bad-cron", "sync"]


def test_reload_with_exclude_drops_jobs_and_problems(catalogue, namespace, refresh_until, write_config):
    namespace.put_node("/test-bad/config", b"[")
    namespace.put_job("test-good")
    refresh_until(catalogue, lambda: "test-good" in catalogue.jobs)
    catalogue.apply_config(load_config(write_config(namespace.build_config(exclude=["test-*"]))))
    assert (catalogue.jobs.keys(), catalogue.problems) == ({"sync"}, ())


def test_source_removed_from_config_drops_jobs(catalogue, write_config, connection):
    catalogue.apply_config(load_config(write_config("jobs: []")))
    catalogue.refresh(connection)
    assert (catalogue.jobs, catalogue.sources_up) == ({}, {})


def test_outage_keeps_jobs_across_restart_and_recovers(
    catalogue, namespace, zookeeper, catalogue_factory, refresh_until, connection
):
    zookeeper.kill()
    try:
        refresh_until(catalogue, lambda: not catalogue.sources_up[namespace.source_name])
        restarted_catalogue = catalogue_factory(namespace.build_config())
        restarted_catalogue.refresh(connection)
        assert catalogue.jobs.keys() == restarted_catalogue.jobs.keys() == {"sync"}
        assert restarted_catalogue.is_complete
    finally:
        zookeeper.start()
    namespace.client.restart()
    namespace.put_job("new")
    refresh_until(catalogue, lambda: "new" in catalogue.jobs and catalogue.sources_up[namespace.source_name])


def test_hung_zookeeper_is_reported_within_timeout(namespace, zookeeper, catalogue_factory, monkeypatch):
    monkeypatch.setattr(session, "CONNECT_TIMEOUT_SECONDS", 1)
    suspend_process(zookeeper)
    try:
        catalogue = catalogue_factory(namespace.build_config())
        catalogue.wait_for_sources(6)
    finally:
        resume_process(zookeeper)
    assert "is unreachable" in catalogue.source_errors[namespace.source_name]


def test_missing_namespace_is_reported_and_not_created(namespace, catalogue_factory, connection):
    catalogue = catalogue_factory(namespace.build_config(namespace=f"{namespace.name}/typo"))
    catalogue.refresh(connection)
    catalogue.wait_for_sources(30)
    [error] = catalogue.source_errors.values()
    assert "has no namespace" in error
    assert (catalogue.is_complete, namespace.client.exists("/typo")) == (True, None)
    assert catalogue.incomplete_reasons == (f"{namespace.source_name}/typo: its jobs are not known: {error}",)


def test_digest_authenticates_and_is_not_logged(namespace, catalogue_factory, refresh_until, caplog):
    namespace.put_node("/secret")
    namespace.put_job("secret", acl=[make_digest_acl("watcher", "hunter2", read=True)])
    with caplog.at_level(logging.NOTSET + 1):
        unauthorized_catalogue = catalogue_factory(namespace.build_config(digest="watcher:hunter3"), persist=False)
        authorized_catalogue = catalogue_factory(namespace.build_config(digest="watcher:hunter2"), persist=False)
        refresh_until(authorized_catalogue, lambda: "secret" in authorized_catalogue.jobs)
        [problem] = refresh_until(unauthorized_catalogue, lambda: unauthorized_catalogue.problems)
    assert (problem.job_name, "check digest" in problem.cause) == ("secret", True)
    assert "hunter" not in caplog.text


def list_server_watches(namespace):
    lines = namespace.client.command(b"wchp").splitlines()
    return [line for line in lines if line.startswith(f"/{namespace.name}/sync/servers")]


def test_stale_servers_are_ignored(namespace, catalogue_factory, refresh_until):
    for index in range(30):
        namespace.put_node(f"/sync/servers/10.1.0.{index}", b"ENABLED")
    namespace.put_node("/sync/servers/10.0.0.1", b"DISABLED")
    namespace.put_node("/sync/sharding/0/instance", b"10.0.0.1@-@7")
    catalogue = catalogue_factory(namespace.build_config())
    assert refresh_until(catalogue, lambda: catalogue.jobs.get("sync")).disabled
    assert list_server_watches(namespace) == [f"/{namespace.name}/sync/servers/10.0.0.1"]


def test_unassigned_job_uses_listed_server_statuses(namespace, catalogue_factory, refresh_until):
    namespace.put_node("/sync/servers/10.0.0.1", b"DISABLED")
    catalogue = catalogue_factory(namespace.build_config())
    assert refresh_until(catalogue, lambda: catalogue.jobs.get("sync")).disabled


def test_removed_servers_do_not_leak_watches(catalogue, namespace, monkeypatch):
    monkeypatch.setattr(session, "_MAX_STALE_WATCHES", 1)
    for address in ("10.0.0.1", "10.0.0.2"):
        namespace.put_node(f"/sync/servers/{address}", b"ENABLED")
        namespace.client.delete("/sync/instances", recursive=True)
        namespace.put_node(f"/sync/instances/{address}@-@7")
        expected = [f"/{namespace.name}/sync/servers/{address}"]
        wait_until(lambda expected=expected: list_server_watches(namespace) == expected)


@pytest.mark.parametrize("case", FIELD_CASES, ids=lambda case: case["namespace"])
def test_empty_namespace_is_reported(case, namespace, write_config, redis_url):
    namespace.put_node(case["node"], json.dumps({"jobName": "j", "cron": "0 0 * * * ?"}).encode())
    entry = namespace.build_config(namespace=f"{namespace.name}/{case['namespace']}", exclude="*")
    check_result = run_jobwatch("check", "--config", write_config(entry))
    assert (check_result.returncode, "contains no job" in check_result.stderr) == (1, True)


def test_wrong_digest_after_restart_keeps_jobs(catalogue, namespace, catalogue_factory, refresh_until):
    namespace.client.set_acls("/sync/config", [make_digest_acl("watcher", "pw", read=True)])
    restarted_catalogue = catalogue_factory(namespace.build_config(digest="watcher:wrong"))
    refresh_until(restarted_catalogue, lambda: restarted_catalogue.problems)
    assert restarted_catalogue.jobs.keys() == {"sync"}


def test_unauthorized_namespace_marks_source_down(namespace, catalogue_factory):
    namespace.client.set_acls("/", [make_digest_acl("watcher", "pw", read=True)])
    catalogue = catalogue_factory(namespace.build_config())
    catalogue.wait_for_sources(30)
    assert catalogue.sources_up == {namespace.source_name: False}
    assert "check digest" in catalogue.source_errors[namespace.source_name]


def test_missing_kazoo_error_names_extra(namespace, catalogue_factory, monkeypatch):
    monkeypatch.delitem(sys.modules, session.__name__)
    monkeypatch.setitem(sys.modules, "kazoo.client", None)
    catalogue = catalogue_factory(namespace.build_config())
    catalogue.wait_for_sources(30)
    assert "[zookeeper]" in catalogue.source_errors[namespace.source_name]
