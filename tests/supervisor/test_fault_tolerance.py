"""Restarts, competing supervisors, and Redis failures."""

import json
import threading
from contextlib import suppress
from functools import partialmethod

import pytest
from redis import Connection, RedisError

from jobwatch_exporter.demo.server_process import Server
from jobwatch_exporter.storage import keys
from jobwatch_exporter.storage.connection import NewerFormatError
from jobwatch_exporter.supervisor.brokers.redis_stream import RedisStreamBroker
from jobwatch_exporter.supervisor.factory import run_supervisors
from jobwatch_exporter.supervisor.state_store import LeasedStore, LeaseLostError
from jobwatch_exporter.supervisor.task_table import TaskTable
from tests.supervisor.harness import KEYS, call_after_method, read_sent_messages, sum_stage_field
from tests.support.helpers import resume_process, suspend_process, wait_until


class SimulatedCrashError(BaseException):
    """Aborts a poll with no further writes, as SIGKILL would."""


def raise_crash():
    raise SimulatedCrashError


@pytest.fixture
def create_successor(harness, client):
    def create_successor():
        client.delete(KEYS.lease)  # simulate its expiry
        return harness.create_supervisor()

    return create_successor


def test_deadlines_and_counts_persist_across_restart(harness, client, create_successor):
    harness.poll(harness.simulate_lost_tasks([1]), 1000)
    new_supervisor = create_successor()
    harness.poll_until(new_supervisor, 1360)
    assert read_sent_messages(client) == [(1, 1)]
    assert sum_stage_field(harness.poll(new_supervisor, 1370), "resends") == 2
    assert read_sent_messages(client) == [(1, 1), (1, 2)]


def test_second_supervisor_is_standby(harness, client):
    harness.simulate_lost_tasks([1])
    client.persist(KEYS.lease)  # it expires on the real clock
    assert (harness.poll(harness.create_supervisor(), 1000), read_sent_messages(client)) == (None, [])


def test_shutdown_releases_lease_immediately(harness):
    harness.simulate_lost_tasks([1]).close()
    standby = harness.create_supervisor()
    assert sum_stage_field(harness.poll(standby, 1000), "resends") == 1


def test_lease_is_renewed_during_slow_poll(harness, client):
    harness.write_config(poll="1s")
    supervisor = harness.simulate_lost_tasks([1])
    client.pexpire(KEYS.lease, 2000)  # a renewal sets it to 3 s

    def run_slow_poll(_):
        return wait_until(lambda: client.pttl(KEYS.lease) > 2500)

    assert run_supervisors([supervisor], run_slow_poll, threading.Event()) == [True]


@pytest.mark.parametrize("method_name", ["list_open_tasks", "read_message"])
def test_stale_leader_sends_nothing(harness, client, create_successor, monkeypatch, method_name):
    def take_over_lease():
        harness.poll(create_successor(), 1020)
        client.delete(KEYS.lease)  # so that only the revision check can reject the write

    stale_leader = harness.simulate_lost_tasks([1])
    call_after_method(monkeypatch, TaskTable, method_name, take_over_lease)
    with pytest.raises(LeaseLostError):
        harness.poll(stale_leader, 1000)
    harness.poll(stale_leader, 1025)
    assert read_sent_messages(client) == [(1, 1)]


@pytest.mark.parametrize(
    ("target", "method_name", "copy_count"),
    [
        (TaskTable, "list_open_tasks", 1),
        (LeasedStore, "save_state", 1),
        (TaskTable, "prepare_resend", 1),
        (RedisStreamBroker, "send_messages", 2),
    ],
)
def test_crash_after_any_step_loses_no_task(
    harness, client, create_successor, monkeypatch, target, method_name, copy_count
):
    crashing_supervisor = harness.simulate_lost_tasks([1])
    call_after_method(monkeypatch, target, method_name, raise_crash)
    with pytest.raises(SimulatedCrashError):
        harness.poll(crashing_supervisor, 1000)
    assert sum_stage_field(harness.poll(create_successor(), 1020), "resends") == 1
    first_message, *duplicates = [fields for _, fields in client.xrange("work")]
    assert duplicates == [first_message] * (copy_count - 1)


def test_repeated_crash_after_send_backs_off(harness, client, create_successor, monkeypatch):
    harness.simulate_lost_tasks([1])
    for elapsed in range(1000, 1600, 15):
        with monkeypatch.context() as patch, suppress(SimulatedCrashError):
            call_after_method(patch, RedisStreamBroker, "send_messages", raise_crash)
            harness.poll(create_successor(), elapsed)
    assert read_sent_messages(client) == [(1, 1)] * 6


def test_partially_saved_first_poll_keeps_tasks_existing(harness, client, create_successor, monkeypatch):
    harness.add_tasks(range(1500))
    crashing_supervisor = harness.create_supervisor()
    call_after_method(
        monkeypatch,
        TaskTable,
        "list_open_tasks",
        lambda: call_after_method(monkeypatch, LeasedStore, "_run_script", raise_crash),
    )
    with pytest.raises(SimulatedCrashError):
        harness.poll(crashing_supervisor, 0)
    assert client.hlen(KEYS.tasks) == 1000
    new_supervisor = create_successor()
    harness.poll(new_supervisor, 5)
    assert sum_stage_field(harness.poll_until(new_supervisor, 400), "overdue") == 1500
    assert read_sent_messages(client) == []


@pytest.mark.parametrize(("inject_fault", "recover"), [(Server.kill, Server.start), (suspend_process, resume_process)])
def test_resend_during_redis_outage_is_recorded_after_recovery(
    harness, client, redis_server, monkeypatch, inject_fault, recover
):
    def start_outage():
        inject_fault(redis_server)
        patch.setattr(Connection, "read_response", partialmethod(Connection.read_response, timeout=0.2))

    supervisor = harness.simulate_lost_tasks([1])
    call_after_method(monkeypatch, RedisStreamBroker, "send_messages", start_outage)
    with monkeypatch.context() as patch, pytest.raises(RedisError):
        harness.poll(supervisor, 1000)
    recover(redis_server)
    assert (sum_stage_field(harness.poll(supervisor, 1050), "resends"), read_sent_messages(client)) == (1, [(1, 1)])


def test_redis_out_of_memory_suspends_resends(harness, client):
    supervisor = harness.simulate_lost_tasks([1])
    client.config_set("maxmemory", 1)
    with pytest.raises(RedisError, match="maxmemory"):
        harness.poll(supervisor, 1000)
    client.config_set("maxmemory", 0)
    assert read_sent_messages(client) == []
    harness.poll(supervisor, 1005)
    assert read_sent_messages(client) == [(1, 1)]


def test_resend_before_out_of_memory_is_not_repeated(harness, client, monkeypatch):
    supervisor = harness.simulate_lost_tasks([1])
    call_after_method(monkeypatch, RedisStreamBroker, "send_messages", lambda: client.config_set("maxmemory", 1))
    for elapsed in range(1000, 1300, 50):
        with pytest.raises(RedisError):
            harness.poll(supervisor, elapsed)
    client.config_set("maxmemory", 0)
    assert (sum_stage_field(harness.poll(supervisor, 1300), "resends"), read_sent_messages(client)) == (1, [(1, 1)])


def test_script_flush_has_no_effect(harness, client):
    supervisor = harness.simulate_lost_tasks([1])
    client.script_flush()
    assert sum_stage_field(harness.poll(supervisor, 1000), "resends") == 1


def test_redis_data_loss_keeps_alerts_without_resends(harness, client):
    supervisor = harness.simulate_lost_tasks([1, 2])
    client.flushall()
    assert (sum_stage_field(harness.poll(supervisor, 1000), "overdue"), read_sent_messages(client)) == (2, [])
    assert (client.hlen(KEYS.tasks), client.exists(keys.FORMAT_VERSION)) == (2, 1)


def test_writes_lost_in_failover_are_rewritten(harness, client, create_successor):
    supervisor = harness.simulate_lost_tasks([1, 2])
    stale_values = {key: client.dump(key) for key in (KEYS.tasks, KEYS.revision, KEYS.progress)}
    harness.finish_task(2)
    harness.poll(supervisor, 1000)
    for key, value in stale_values.items():
        client.restore(key, 0, value, replace=True)
    harness.poll(supervisor, 1005)
    assert client.hkeys(KEYS.tasks) == [b"1"]
    harness.poll(create_successor(), 1010)
    assert read_sent_messages(client) == [(1, 1)]


def test_corrupt_record_alerts_without_affecting_other_tasks(harness, client, create_successor):
    harness.simulate_lost_tasks([1, 2])
    client.hset(KEYS.tasks, "1", b"\xff{")
    new_supervisor = create_successor()
    harness.poll(new_supervisor, 1000)
    assert "1" in [task.id for task in harness.poll_until(new_supervisor, 1185).stuck_tasks]
    assert read_sent_messages(client) == [(2, 1)]


def test_format_1_records_are_decoded(harness, client):
    enqueued_at, polled_at = harness.get_time() - 500, harness.get_time() - 5
    client.hset(
        KEYS.tasks,
        "1",
        f'{{"id":"1","stage":"1","budget":2,"joined_at":{enqueued_at},"deadline":{enqueued_at + 2},'
        '"attempts":2,"resent":true,"unsendable":true}',
    )
    client.set(
        KEYS.progress,
        f'{{"started":true,"polled_at":{polled_at},"resends":{{"1":41}},'
        '"stages":{"1":{"alive_at":8,"stalled":false,"alarm_at":0}}}',
    )
    harness.add_tasks([1])
    summary = harness.poll(harness.create_supervisor(), 0)
    assert (sum_stage_field(summary, "resends"), summary.oldest_age, read_sent_messages(client)) == (42, 500, [(1, 3)])


def test_format_1_advancing_backlog_is_not_presumed_lost(harness, client):
    now = harness.get_time()
    task = {"id": "1", "stage": "1", "budget": 2, "joined_at": now - 900, "deadline": now + 900}
    stages = {"1": {"alive_at": now - 5, "stalled": False, "alarm_at": 0}}
    client.hset(KEYS.tasks, "1", json.dumps(task))
    client.set(KEYS.progress, json.dumps({"started": True, "polled_at": now - 5, "stages": stages}))
    harness.add_tasks([1])
    assert (harness.poll(harness.create_supervisor(), 0).stuck_tasks, read_sent_messages(client)) == ([], [])


def test_newer_format_stops_supervisor_without_writes(harness, client):
    client.set(keys.FORMAT_VERSION, 999)
    with pytest.raises(NewerFormatError):
        harness.create_supervisor().run(threading.Event())
    assert client.keys() == [keys.FORMAT_VERSION.encode()]
