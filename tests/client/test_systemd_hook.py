"""Test `jobwatch run --systemd-hook`. tests/interop/systemd runs it under systemd."""

import os
import socket
import subprocess
import sys
import uuid

import pytest

from jobwatch_exporter.client.wrapper.systemd_hook import build_report
from jobwatch_exporter.client.wrapper.zipapp_builder import build_zipapp
from jobwatch_exporter.protocol.run_arguments import RunOptions
from jobwatch_exporter.storage.run_history import read_history
from tests.support.client_processes import build_ping_env
from tests.support.helpers import scrape_metrics

INVOCATION_ID = uuid.uuid4().hex
PROGRAM = (sys.executable, "-m", "jobwatch_exporter")


def run_hook(hook, program=PROGRAM, stderr=subprocess.PIPE, **variables):
    environment = os.environ | {"INVOCATION_ID": INVOCATION_ID} | variables
    command = [*program, "run", "job", "--systemd-hook", hook]
    return subprocess.run(command, env=environment, stderr=stderr, text=True, check=True).stderr


@pytest.mark.parametrize(
    ("variables", "expected_fields"),
    [
        ("success exited 24", ("success", 24, "", "")),
        ("success killed USR1", ("success", None, "", "")),
        ("success killed TERM", ("killed", None, "SIGTERM", "")),
        ("exec-condition", ("skipped", None, "", "")),
        ("exit-code exited 3", ("failure", 3, "", "")),
        ("exit-code exited 0", ("failure", None, "", "a command other than ExecStart failed")),
        ("oom-kill killed KILL", ("killed", None, "SIGKILL", "oom-kill")),
        ("core-dump dumped SEGV", ("killed", None, "SIGSEGV", "core-dump")),
        ("timeout", ("killed", None, "", "timeout")),
        ("resources", ("failure", None, "", "resources")),
    ],
)
def test_finish_follows_service_result(variables, expected_fields):
    environment = dict(zip(("SERVICE_RESULT", "EXIT_CODE", "EXIT_STATUS"), variables.split(), strict=False))
    options = RunOptions(["job", "--systemd-hook", "finish"])
    report = build_report(options, environment | {"INVOCATION_ID": INVOCATION_ID})
    assert (report.event, report.exit_status, report.signal, report.error) == expected_fields


@pytest.mark.parametrize("transport", ["redis", "zipapp"])
def test_run_without_finish_is_dropped_after_next_run(
    transport, exporter_factory, connection, read_job_record, tmp_path
):
    options = {}
    if transport == "zipapp":
        scrape_metrics(exporter := exporter_factory("ping: {key: s3cret}\njobs: [{name: job, every: 1d}]"))
        (zipapp_path := tmp_path / "jobwatch.pyz").write_bytes(build_zipapp())
        options = {"program": (sys.executable, "-IS", zipapp_path), **build_ping_env(exporter, "s3cret")}
    run_hook("start", INVOCATION_ID=uuid.uuid4().hex, **options)
    run_hook("start", **options)
    assert ["renewed" in run for run in read_job_record()["open"]] == [False, False]
    assert run_hook("finish", SERVICE_RESULT="exit-code", EXIT_CODE="exited", EXIT_STATUS="3", **options) == ""
    runs = {run.outcome: run for run in read_history(connection, "job", "")}
    assert (runs.keys(), runs["failure"].exit_status) == ({"failure", "unknown"}, 3)
    assert runs["failure"].duration_seconds > 0
    assert ("open" in read_job_record(), "pinged" in read_job_record()) == (False, transport == "zipapp")


def test_unresponsive_server_causes_only_a_warning():
    with socket.create_server(("127.0.0.1", 0)) as server:
        url = f"redis://127.0.0.1:{server.getsockname()[1]}"
        assert "did not respond in time" in run_hook("start", JOBWATCH_REDIS_URL=url)


def test_finish_without_service_result_is_not_reported(read_job_record):
    assert "needs $SERVICE_RESULT" in run_hook("finish")
    assert not read_job_record()


def test_warning_does_not_overwrite_output_file(tmp_path):
    (log_path := tmp_path / "log").write_text("output\n")
    with log_path.open("r+") as log_file:
        run_hook("start", stderr=log_file, INVOCATION_ID="")
    assert log_path.read_text().startswith("output\njobwatch could not report")


@pytest.mark.parametrize("arguments", [["--systemd-hook", "stop"], ["--systemd-hook", "start", "--", "true"]])
def test_invalid_hook_is_ignored(arguments):
    options = RunOptions(["job", *arguments])
    assert (options.systemd_hook, len(options.errors)) == ("", 1)
