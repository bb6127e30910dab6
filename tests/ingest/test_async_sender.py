"""A batch of reports goes to Redis from the event loop, with the same results as single reports."""

import asyncio
import json
import signal
import time
import uuid

import pytest

from jobwatch_exporter.protocol.report import Report
from jobwatch_exporter.storage.async_sender import AsyncBatchSender
from jobwatch_exporter.storage.connection import NewerFormatError
from jobwatch_exporter.storage.redis_url import parse_redis_url
from jobwatch_exporter.storage.reports import REPORT_SCRIPT, send_reports
from tests.support.faults import FAULT_INJECTORS
from tests.support.helpers import fetch_url, read_run_record, scrape_metrics, suspend_process, wait_until
from tests.support.topologies import create_admin_client, start_tls_redis, start_unix_redis

CONFIG = "ping: {key: k}\njobs: [{name: a, every: 1d}, {name: b, every: 1d}]"


def build_success_reports(*names):
    return [Report(name, "", "success", "", time.monotonic()) for name in names]


def send_batch(url, reports, delayed_callback=bool):
    async def send_and_close():
        asyncio.get_running_loop().call_later(0.4, delayed_callback)
        sender = AsyncBatchSender(parse_redis_url(url))
        try:
            return await sender.send(reports)
        finally:
            await sender.close()

    return asyncio.run(send_and_close())


def post_batch(exporter):
    """Post a success of both jobs, and return their HTTP statuses."""
    fields = {"event": "success", "run_id": uuid.uuid4().hex[:16], "age_ms": 0, "elapsed_ms": 1}
    body = json.dumps({"reports": [fields | {"name": name} for name in "ab"]}).encode()
    _, response_body = fetch_url(f"http://{exporter.address}/ping/k", method="POST", data=body)
    return [result["status"] for result in json.loads(response_body)["results"]]


@pytest.fixture
def batch_poster(client, exporter_factory):
    """Return a function that posts a batch. Two are posted first, to load the script and to connect the sender."""
    scrape_metrics(exporter := exporter_factory(CONFIG))
    assert post_batch(exporter) == post_batch(exporter) == [200, 200]
    return lambda: post_batch(exporter)


@pytest.mark.parametrize("start_topology", [start_tls_redis, start_unix_redis])
def test_batch_uses_url_transport_credentials_and_database(start_topology, stack, tmp_path_factory):
    url, [server] = start_topology(stack, tmp_path_factory.mktemp("r"))
    node = stack.enter_context(create_admin_client(server))
    node.execute_command("ACL", "SETUSER", "ana", "on", ">secret", "~*", "+@all")
    url = url.replace("://", "://ana:secret@") + ("&db=3" if "?" in url else "?db=3")
    node.script_load(REPORT_SCRIPT)
    assert send_batch(url.replace("secret", "wrong"), build_success_reports("a", "b")) is None
    assert send_batch(url, build_success_reports("a", "b")) == [None, None]
    node.select(3)
    assert [read_run_record(node, name)["successes"] for name in "ab"] == [1, 1]


def test_batch_returns_error_per_report(connection, client, redis_url):
    send_reports(connection, build_success_reports("a"))
    client.set("jobwatch:{JobDownException:b}", '{"format": 99}')
    first_error, second_error = send_batch(redis_url, build_success_reports("a", "b"))
    assert (first_error, type(second_error)) == (None, NewerFormatError)


def test_batch_timeout_returns_errors_without_resend(connection, client, redis_url):
    send_reports(connection, build_success_reports("a"))
    client.client_pause(5000, all=False)  # connecting works, and writing waits
    errors = send_batch(f"{redis_url}?socket_timeout=0.1", build_success_reports("a", "b"))
    client.client_unpause()
    assert [type(error).__name__ for error in errors] == ["TimeoutError"] * 2


def test_reply_received_while_event_loop_blocked_is_not_timeout(connection, client, redis_url):
    def block_event_loop():
        client.client_unpause()
        time.sleep(1.2)

    send_reports(connection, build_success_reports("a"))
    client.client_pause(5000, all=False)
    errors = send_batch(f"{redis_url}?socket_timeout=1", build_success_reports("a", "b"), block_event_loop)
    assert errors == [None, None]


def test_shutdown_is_clean_with_hung_redis_and_reloads(stack, exporter_factory, tmp_path_factory):
    url, [server] = start_tls_redis(stack, tmp_path_factory.mktemp("r"))
    scrape_metrics(exporter := exporter_factory(f"redis: {{url: '{url}'}}\n{CONFIG}"))
    assert post_batch(exporter) == post_batch(exporter) == [200, 200]
    suspend_process(server)
    exporter.process.terminate()
    wait_until(lambda: "stopping" in exporter.log.read_text())
    while exporter.process.poll() is None:
        exporter.process.send_signal(signal.SIGHUP)
        time.sleep(0.05)
    assert (exporter.process.returncode, "Traceback" in exporter.log.read_text()) == (0, False)


def test_batch_uses_new_redis_after_reload(stack, exporter_factory, write_config, tmp_path_factory):
    (old_url, _), (new_url, [server]) = (start_unix_redis(stack, tmp_path_factory.mktemp("r")) for _ in "12")
    scrape_metrics(exporter := exporter_factory(f"redis: {{url: '{old_url}'}}\n{CONFIG}"))
    assert post_batch(exporter) == post_batch(exporter) == [200, 200]
    write_config(f"redis: {{url: '{new_url}'}}\n{CONFIG[:-1]}, {{name: c, every: 1d}}]")
    exporter.process.send_signal(signal.SIGHUP)
    wait_until(lambda: scrape_metrics(exporter)("job_grace_seconds", "c"))
    assert post_batch(exporter) == post_batch(exporter) == [200, 200]
    assert read_run_record(stack.enter_context(create_admin_client(server)), "a")["successes"] == 2


def test_batch_is_stored_once_after_script_flush(batch_poster, client):
    client.script_flush()
    assert (batch_poster(), read_run_record(client, "a")["successes"]) == ([200, 200], 3)


def test_batch_is_stored_after_redis_closes_connection(batch_poster, client):
    client.client_kill_filter(_type="normal", skipme=True)
    assert (batch_poster(), read_run_record(client, "a")["successes"]) == ([200, 200], 3)


@pytest.mark.parametrize("fault", ["kill", "suspend", "exhaust_memory", "demote"])
def test_batch_during_fault_returns_503_and_is_stored_once_later(batch_poster, redis_server, client, fault):
    client.config_set("appendfsync", "always")  # so that a kill loses nothing
    assert batch_poster() == [200, 200]
    with FAULT_INJECTORS[fault](redis_server, client):
        assert batch_poster() == [503, 503]
    wait_until(lambda: read_run_record(client, "b")["successes"] == 4)
    assert (batch_poster(), read_run_record(client, "b")["successes"]) == ([200, 200], 5)
