"""Test that reports are delivered despite transient failures, and when the exit wait ends early."""

import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from jobwatch_exporter import Monitor
from jobwatch_exporter.demo.server_process import find_free_port
from jobwatch_exporter.demo.servers import start_redis
from tests.client.timing import Stopwatch, approx_between
from tests.support.client_processes import (
    CAPTURE_OPTIONS,
    spawn_python,
    spawn_wrapper,
    wait_for_result,
    wait_until_command_exits,
)
from tests.support.faults import restart_redis
from tests.support.helpers import (
    fetch_url,
    get_past_epoch_ms,
    read_run_record,
    resume_process,
    suspend_process,
    wait_until,
)
from tests.support.tcp_proxy import create_certificates, start_tcp_proxy
from tests.support.topologies import create_admin_client, wait_for_cluster

SILENT_SUCCESS = (0, "", "")
LONG_EXIT_WAIT_ENV = {"JOBWATCH_EXIT_WAIT": "1h"}
RELEASED_ACL = (
    "~JobDownException:* ~jobwatch:{JobDownException:* ~jobwatch:reporters +eval +evalsha +time "
    "+mget +mset +set +zadd +zremrangebyscore +zremrangebyrank +expire"
)
SLOW_DNS_SCRIPT = """
import socket, time
resolve = socket.getaddrinfo
socket.getaddrinfo = lambda *arguments: time.sleep(5) or resolve(*arguments)
from jobwatch_exporter import __main__
"""


def test_report_survives_redis_pause_restart_slow_dns_and_slow_tls(stack, tmp_path_factory):
    def start_server(*options):
        server = stack.enter_context(start_redis(tmp_path_factory.mktemp("r"), *options))
        return server, {"JOBWATCH_REDIS_URL": f"redis://{server.address}"}

    def start_pause_case():
        server, env = start_server()
        suspend_process(server)
        process = spawn_wrapper("job", "--", "echo", env=env)
        process.stdout.readline()
        time.sleep(1.3)
        resume_process(server)
        return server, process

    def start_restart_case(spawn_reporter):
        server, env = start_server()
        server.kill()
        process = spawn_reporter(env)
        process.stdout.readline()
        time.sleep(5)
        restart_redis(server, create_admin_client(server))
        return server, process

    def spawn_library_reporter(env):
        code = "import logging; logging.disable()\nwith monitor.run('job'): print(flush=True)"
        return spawn_python(code, env=os.environ | env, **CAPTURE_OPTIONS)

    def start_slow_dns_case():
        server, env = start_server()
        command = [sys.executable, "-c", SLOW_DNS_SCRIPT, "run", "job", "--", "true"]
        return server, subprocess.Popen(command, env=os.environ | env, **CAPTURE_OPTIONS)

    def start_slow_tls_case():
        (ca_path, certificate_path), port = create_certificates(tmp_path_factory.mktemp("tls")), find_free_port()
        certificate_options = "--tls-cert-file", certificate_path, "--tls-key-file", certificate_path
        server, _ = start_server("--tls-port", str(port), "--tls-auth-clients", "no", *certificate_options)
        url = f"rediss://127.0.0.1:{stack.enter_context(start_tcp_proxy(port, round_trip_time=0.13))}"
        env = {"JOBWATCH_REDIS_URL": f"{url}?ssl_ca_certs={ca_path}"}
        return server, spawn_wrapper("job", "--", "true", env=env)

    def run_case(start_case):
        server, process = start_case()
        return wait_for_result(process), read_run_record(create_admin_client(server), "job").get("successes")

    cases = [
        start_pause_case,
        lambda: start_restart_case(lambda env: spawn_wrapper("job", "--", "echo", env=env)),
        lambda: start_restart_case(spawn_library_reporter),
        start_slow_dns_case,
        start_slow_tls_case,
    ]
    with ThreadPoolExecutor(len(cases)) as pool:
        assert list(pool.map(run_case, cases)) == [(SILENT_SUCCESS, 1)] * len(cases)


def test_hung_redis_does_not_delay_command_or_shift_start_time(redis_server, read_job_record):
    suspend_process(redis_server)
    spawn_time = get_past_epoch_ms(0)
    process = spawn_wrapper("job", "--", "date", "+%s%3N")
    command_time = int(process.stdout.readline())
    time.sleep(2)
    delivery_stopwatch = Stopwatch()  # a stored time is late by the latency of the attempt that stores it
    resume_process(redis_server)
    assert wait_for_result(process) == SILENT_SUCCESS
    assert read_job_record()["start"] == approx_between(spawn_time, command_time + delivery_stopwatch.elapsed_ms)


def test_default_exit_wait_is_10_seconds(read_job_record, monkeypatch):
    monkeypatch.delenv("JOBWATCH_EXIT_WAIT")
    process = spawn_wrapper("job", "--", "cat", stdin=subprocess.PIPE)
    assert wait_until(read_job_record)["waits"] == 10_000
    assert wait_for_result(process)[0] == 0


@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGINT])
def test_signal_ends_exit_wait_and_preserves_exit_status(signal_number):
    code = """
flush = outbox.Outbox.flush
outbox.Outbox.flush = lambda *arguments: print(flush=True) or flush(*arguments)  # the exit wait has begun
with monitor.run("job"): exit(3)
"""
    library_process = spawn_python(code, env=os.environ | LONG_EXIT_WAIT_ENV, **CAPTURE_OPTIONS)
    wrapper_process = spawn_wrapper("job", "--", "sh", "-c", "echo; exit 3", env=LONG_EXIT_WAIT_ENV)
    for process in library_process, wrapper_process:
        process.stdout.readline()
    wait_until_command_exits(wrapper_process)
    time.sleep(0.7)  # a process that skipped its exit wait would exit meanwhile
    for process in library_process, wrapper_process:
        assert process.poll() is None
        process.send_signal(signal_number)
        exit_status, _, stderr = wait_for_result(process)
        assert (exit_status, len(stderr.splitlines())) == (3, 1)


def test_terminated_wrapper_skips_full_exit_wait():
    process = spawn_wrapper("job", "--", "sh", "-c", "echo; exec sleep 99", env=LONG_EXIT_WAIT_ENV)
    process.stdout.readline()
    process.terminate()
    assert wait_for_result(process)[0] == -signal.SIGTERM


def test_permanent_error_ends_exit_wait_immediately(redis_server, client):
    client.execute_command("ACL", "SETUSER", "unprivileged", "on", ">hunter2")
    client.set("jobwatch:{JobDownException:job}", '{"format": 2}')
    expected_messages = {
        f"redis://nobody:hunter2@{redis_server.address}": "invalid username-password",
        f"redis://unprivileged:hunter2@{redis_server.address}": "lists the ACL",
        f"redis://{redis_server.address}/99": "out of range",
        f"redis://{redis_server.address}": "format 2",
        "redis://:hunter2/@host": "not of the form",
    }
    for url, expected_message in expected_messages.items():
        process = spawn_wrapper("job", "--", "true", env=LONG_EXIT_WAIT_ENV | {"JOBWATCH_REDIS_URL": url})
        exit_status, _, stderr = wait_for_result(process)
        assert (exit_status, expected_message in stderr, "hunter2" in stderr) == (0, True, False), stderr


def test_invalid_exit_wait_warns_and_run_is_reported(read_job_record):
    exit_status, _, stderr = wait_for_result(spawn_wrapper("job", "--", "true", env={"JOBWATCH_EXIT_WAIT": "soon"}))
    assert (exit_status, "JOBWATCH_EXIT_WAIT: 'soon'" in stderr, read_job_record()["successes"]) == (0, True, 1)


def test_client_name_works_with_minimal_acl(redis_server, client):
    client.execute_command("ACL", "SETUSER", "job", "on", ">pw", *RELEASED_ACL.split())
    with Monitor(f"redis://job:pw@{redis_server.address}?client_name=billing").run("job"):
        wait_until(lambda: len(client.client_list()) == 3)
        wait_until(lambda: "billing" in [client_info["name"] for client_info in client.client_list()])
    wait_until(lambda: client.exists("jobwatch:{JobDownException:job}:history"))
    assert client.acl_log() == []


def test_rejected_report_blocks_no_others_and_is_retried(redis_server, client, monkeypatch):
    monkeypatch.setattr("jobwatch_exporter.client.outbox.RENEW_INTERVAL", 0.2)
    client.execute_command("ACL", "SETUSER", "job", "on", ">pw", "+@all", "~*allowed*")
    monitor = Monitor(f"redis://job:pw@{redis_server.address}")
    with monitor.run("denied"), monitor.run("allowed"):
        pass
    wait_until(lambda: read_run_record(client, "allowed").get("successes"))
    client.execute_command("ACL", "SETUSER", "job", "allkeys")
    wait_until(lambda: read_run_record(client, "denied").get("successes"))


def test_server_rejecting_cross_slot_scripts_stores_all_reports(stack, tmp_path, exporter_factory, monkeypatch):
    options = "--cluster-enabled", "yes", "--cluster-port", str(find_free_port())
    server = stack.enter_context(start_redis(tmp_path, *options))
    (node_client := create_admin_client(server)).execute_command("CLUSTER", "ADDSLOTSRANGE", 0, 16383)
    wait_for_cluster(server)
    monkeypatch.setenv("JOBWATCH_REDIS_URL", f"redis://{server.address}")
    exporter = exporter_factory("ping: {key: k}\njobs: [{name: pinged, every: 1h, shards: 30}]")
    monitor = Monitor()
    suspend_process(server)  # so that the reports accumulate into batches
    with ThreadPoolExecutor(30) as pool:
        responses = pool.map(fetch_url, [f"http://{exporter.address}/ping/k/pinged:{i}" for i in range(30)])
        for shard_index in range(30):
            with monitor.run("job", shard_index):
                pass
        resume_process(server)
        list(responses)
    shard_names = [f"{name}:{shard_index}" for name in ("job", "pinged") for shard_index in range(30)]
    wait_until(lambda: all(read_run_record(node_client, shard_name).get("successes") for shard_name in shard_names))
