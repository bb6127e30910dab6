"""Test the unmodified examples of docs/java.md on the real ElasticJob and Spring."""

import re
import subprocess
import time
from functools import cache

import pytest

from jobwatch_exporter import resources
from jobwatch_exporter.demo.server_process import Server
from jobwatch_exporter.storage.run_history import read_history
from tests.interop.java.toolchain import JAVA_EXECUTABLE, JVM_OPTIONS, SOURCE_DIRECTORY, compile_java
from tests.support.client_processes import build_ping_env
from tests.support.helpers import ROOT, get_past_epoch_ms, read_doc_page, read_run_record, scrape_metrics, wait_until
from tests.support.zookeeper import start_zookeeper

COMMON_IMPORTS = """java.io.IOException java.util.List java.util.logging.Logger jobwatch.Jobwatch
org.springframework.stereotype.Component org.springframework.scheduling.annotation.Scheduled
org.springframework.data.redis.core.StringRedisTemplate"""
ELASTICJOB_IMPORTS = {
    "v2": """com.dangdang.ddframe.job.api.ShardingContext
        com.dangdang.ddframe.job.api.simple.SimpleJob
        com.dangdang.ddframe.job.api.dataflow.DataflowJob""",
    "v3": """org.apache.shardingsphere.elasticjob.api.ShardingContext
        org.apache.shardingsphere.elasticjob.simple.job.SimpleJob
        org.apache.shardingsphere.elasticjob.dataflow.job.DataflowJob""",
}


def extract_code_blocks(language):
    """Return the `language` code blocks of docs/java.md, with the daily schedule changed to every second."""
    page = read_doc_page("java").replace("0 0 6 * * *", "* * * * * *")
    return re.findall(rf"(?sm)^```{language}\n(.*?)^```", page)


@pytest.fixture(scope="module")
def build_class_path(tmp_path_factory):
    """A function that compiles the examples and fixtures against an ElasticJob version and returns the class path."""

    @cache
    def compile_sources(version):
        build_directory = tmp_path_factory.mktemp(version)
        fixture_sources = [
            *set(SOURCE_DIRECTORY.glob("*.java")) - {SOURCE_DIRECTORY / "Cases.java"},
            SOURCE_DIRECTORY / version / "Scheduler.java",
        ]
        import_header = "".join(f"import {name};" for name in f"{COMMON_IMPORTS} {ELASTICJOB_IMPORTS[version]}".split())
        for code in [*extract_code_blocks("java"), *(source_file.read_text() for source_file in fixture_sources)]:
            (build_directory / (re.search(r"class (\w+).* \{", code)[1] + ".java")).write_text(import_header + code)
        class_path = f"{build_directory}:{ROOT}/.interop/spring-5/*:{ROOT}/.interop/elasticjob-{version[1:]}/*"
        compile_java(build_directory, [resources.JAVA_REPORTER, *build_directory.glob("*.java")], "-cp", class_path)
        return class_path

    return compile_sources


@pytest.fixture
def build_java_command(build_class_path, redis_server, tmp_path):
    system_properties = f"-Dflag.directory={tmp_path}", f"-Dredis.port={redis_server.port}"
    java_command = JAVA_EXECUTABLE, *JVM_OPTIONS, *system_properties
    return lambda version, *arguments: [*java_command, "-cp", build_class_path(version), *arguments]


@pytest.fixture
def start_java(build_java_command, stack, tmp_path):
    def start_process(exporter, *arguments):
        log_path, env = tmp_path / "java.log", build_ping_env(exporter)
        return stack.enter_context(Server(build_java_command(*arguments), 0, log_path, env=env, is_ready=lambda: True))

    return start_process


@pytest.mark.parametrize("version", ["v2", "v3"])
def test_elasticjob_shards_report_under_registry_names(
    version, start_java, exporter_factory, connection, client, stack, tmp_path
):
    zookeeper = stack.enter_context(start_zookeeper(tmp_path))
    registry_config = f"{{servers: '{zookeeper.address}', namespace: {version}, timezone: UTC}}"
    exporter = exporter_factory(f"ping: {{key: k}}\ndiscovery: {{elasticjob: [{registry_config}]}}")
    start_java(exporter, version, "Scheduler", zookeeper.address)

    def read_reported_runs(job, shard):
        """Return the finished runs that the job reported, without those observed in the registry."""
        runs = read_history(connection, f"{version}-{job}", shard)
        return [run for run in runs if run.outcome not in ("running", "unknown")]

    expected_outcomes = {
        ("sync", "0=Beijing"): {("success", None)},
        ("sync", "1"): {("failure", "SQLException")},
        ("import", "0=Beijing"): {("success", None)},  # its fetch returns nothing
        ("import", "1"): {("success", None)},
        ("import", "2"): {("failure", "ArithmeticException")},
        ("import", "3"): {("failure", "NoSuchElementException")},
    }
    if version == "v3":
        expected_outcomes["stream", "1"] = {("success", None)}  # its fetch is never empty, and each batch is a run
    wait_until(lambda: all(len(read_reported_runs(*shard)) > 1 for shard in expected_outcomes), timeout=120)
    assert {
        shard_key: {(run.outcome, run.error) for run in read_reported_runs(*shard_key)}
        for shard_key in expected_outcomes
    } == expected_outcomes
    assert min(run.duration_seconds for run in read_reported_runs("import", "1")) >= 0.199
    assert scrape_metrics(exporter)("job_consecutive_failures", f"{version}-sync", shard="1") > 0

    if version == "v3":  # ElasticJob 2 instantiates jobs itself, so a template cannot be injected
        duration_keys = [f"JobDurationMillis:v3-stock:{shard}" for shard in ("0=Beijing", "1")]
        wait_until(lambda: client.exists(*duration_keys) == 2)
        wait_until(lambda: "observed" not in read_run_record(client, "v3-stock:0=Beijing"))
        last_run_age_samples = scrape_metrics(exporter).get_samples("job_seconds_since_last_run", job_name="v3-stock")
        assert [sample.value < 30 for sample in last_run_age_samples] == [True, True]


@pytest.fixture
def spring_application(start_java, exporter_factory, redis_url):
    return start_java(exporter_factory(f"ping: {{key: k}}\n{extract_code_blocks('yaml')[0]}"), "v3", "Application")


def test_spring_scheduled_method_reports_success_and_failure(spring_application, connection, tmp_path):
    def read_outcomes():
        return {(run.outcome, run.error) for run in read_history(connection, "daily-report", "")}

    wait_until(lambda: ("success", None) in read_outcomes(), timeout=90)
    (tmp_path / "fail").touch()
    wait_until(lambda: ("failure", "IOException") in read_outcomes())


def test_run_finished_during_graceful_shutdown_is_success(spring_application, client, tmp_path):
    (tmp_path / "block").touch()
    wait_until(lambda: "blocked" in spring_application.log.read_text(), timeout=90)
    spring_application.process.terminate()
    wait_until(lambda: "stopping" in spring_application.log.read_text())
    wait_until(lambda: read_run_record(client, "daily-report").get("open"))
    time.sleep(0.5)  # let the reporter's shutdown hook finish
    (tmp_path / "block").unlink()
    spring_application.process.wait(30)
    record = read_run_record(client, "daily-report")
    assert ("open" in record, "failures" in record, record["successes"] > 0) == (False, False, True)


def test_jackson_values_parse_and_jdk_serialization_is_invalid(build_java_command, exporter_factory, redis_url):
    subprocess.run(build_java_command("v3", "Templates", str(get_past_epoch_ms(600))), check=True)
    shards = ["Long", "String", "Date"]
    jobs = [{"name": name, "every": "1d", "shards": shards} for name in ("generic", "plain", "jdk")]
    metrics = scrape_metrics(exporter_factory(f"jobs: {jobs}"))
    for job in "generic", "plain":
        for shard in shards:
            assert 599 < metrics("job_seconds_since_last_run", job, shard=shard) < 720
            assert metrics("job_last_duration_seconds", job, shard=shard) == 1.5
    assert len(metrics.get_samples("job_record_invalid", job_name="jdk")) == 3
