"""Test that a Redis failure or an invalid target never blocks or fails the job."""

import asyncio
import time

import pytest
import redis

from jobwatch_exporter import Monitor
from jobwatch_exporter.client import outbox
from tests.client.timing import Stopwatch, approx_between, assert_takes_less_than
from tests.support.client_processes import spawn_python
from tests.support.faults import FAULT_INJECTORS
from tests.support.helpers import get_past_epoch_ms, read_run_record, run_jobwatch, suspend_process, wait_until


@pytest.mark.parametrize("fault_name", ["kill", "suspend", "exhaust_memory", "demote"])
def test_redis_fault_warns_once_and_reports_are_delivered_later(redis_server, client, caplog, fault_name):
    monitor = Monitor()
    run_job = monitor.job("job")(abs)
    run_job(0)
    wait_until(lambda: read_run_record(client, "job").get("successes"))
    with FAULT_INJECTORS[fault_name](redis_server, client):
        first_start = get_past_epoch_ms(0)
        with assert_takes_less_than(1):
            assert [run_job(-value) for value in range(50)] == list(range(50))
        last_start = get_past_epoch_ms(0)
        wait_until(lambda: caplog.messages)
        time.sleep(1.5)  # so that the event times differ from the delivery times
        delivery_stopwatch = Stopwatch()  # a stored time is late by the latency of the attempt that stores it
    wait_until(lambda: read_run_record(client, "job").get("successes") == 51)
    stored_start = int(client.get("JobDownException:job"))
    assert stored_start == approx_between(first_start, last_start + delivery_stopwatch.elapsed_ms)
    assert len(caplog.messages) == 1


def test_hung_user_supplied_client_does_not_block_job(redis_server, redis_url):
    monitor = Monitor(redis.Redis.from_url(redis_url, socket_timeout=None))
    suspend_process(redis_server)
    with assert_takes_less_than(1), monitor.run("job"):
        pass


def test_hung_redis_does_not_block_event_loop(redis_server, redis_url, monkeypatch):
    monkeypatch.setattr(outbox.Outbox, "enqueue_and_wait", lambda *_: pytest.fail("the event loop was blocked"))
    monkeypatch.setattr(outbox.Outbox, "is_responsive", True)  # so that the client never skips a wait
    suspend_process(redis_server)
    monitor, execution_order = Monitor(), []

    async def main():
        asyncio.get_running_loop().call_later(0.01, execution_order.append, "loop")
        async with monitor.run("a"):
            pass
        with monitor.run("b"):
            execution_order.append("job")

    asyncio.run(main())
    assert execution_order == ["loop", "job"]


def test_buffer_is_bounded_and_keeps_newest_reports(redis_server, client, monkeypatch):
    monkeypatch.setattr(outbox, "MAX_BUFFERED_REPORTS", 20)
    monitor = Monitor()
    with FAULT_INJECTORS["kill"](redis_server, client):
        for shard_index in range(500):
            with monitor.run("job", shard_index):
                pass
        wait_until(lambda: len(monitor._outbox.get_unsent_reports()) <= 21)  # one more for the one open run
    wait_until(lambda: read_run_record(client, "job:499").get("successes"))
    assert len(client.keys("JobDownException:*")) <= 21


@pytest.mark.parametrize("target", ["redis://:hunter2/@host", "nonsense", object()])
def test_invalid_target_warns_without_leaking_password(caplog, target):
    assert Monitor(target).job("job")(abs)(-1) == 1
    assert len(wait_until(lambda: caplog.messages)) == 1
    assert "hunter2" not in caplog.text


@pytest.mark.parametrize("fault_name", ["kill", "suspend", "exhaust_memory", "demote"])
def test_wrapped_command_runs_during_redis_fault_and_warns_once(redis_server, client, fault_name, monkeypatch):
    monkeypatch.setenv("JOBWATCH_EXIT_WAIT", "0.3")
    with FAULT_INJECTORS[fault_name](redis_server, client):
        result = run_jobwatch("run", "job", "--", "sh", "-c", "echo out; exit 3")
    assert (result.returncode, result.stdout) == (3, "out\n")
    [warning] = result.stderr.splitlines()
    assert redis_server.address in warning


def test_blocked_signal_is_not_delivered_to_outbox_thread(redis_url):
    process = spawn_python("""
import os, signal
with monitor.run("job"):
    with monitor.run("job"):  # the delivery thread has set its signal mask by now
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    os.kill(os.getpid(), signal.SIGTERM)
    signal.sigwait([signal.SIGTERM])
""")
    assert process.wait(60) == 0
